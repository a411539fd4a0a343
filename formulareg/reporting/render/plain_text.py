"""Rendering of reports as fixed-width plain text."""

from collections.abc import Sequence
from itertools import zip_longest

from formulareg.formula.tree import measure_display_width
from formulareg.messages import escape_control_characters
from formulareg.reporting.render.tables import Notes, ReportTable, Section, SummaryItems
from formulareg.reporting.render.text_tables import STANDARD_WIDTH, TextTable, wrap_text

_DEFAULT_WIDTH = 78
_ITEM_GAP = 4  # between two columns of summary items


def render_text(
    title: str, subtitle: str, sections: Sequence[Section], max_width: int | None = None
) -> str:
    """Render a report as text, with no line longer than `max_width` unless that is None.

    Within that limit, the report is 78 characters wide, or as wide as its widest section. An
    untitled report with a single table has no heading or border, and the table's own width.
    """
    layouts = [_lay_out_section(section, max_width) for section in sections]
    widths = [layout.width for layout in layouts if not isinstance(layout, Notes)]
    total_width = min(_DEFAULT_WIDTH, max_width or _DEFAULT_WIDTH)
    lines: list[str] = []
    if has_border := bool(title) or len(widths) != 1 or not isinstance(layouts[0], TextTable):
        total_width = max([total_width, *widths])
        lines += [*wrap_text(title, total_width), *wrap_text(subtitle, total_width)]
        lines.append("=" * total_width)
    for layout in layouts:
        if isinstance(layout, Notes):
            lines += _render_notes(layout, total_width)
        elif has_border:
            lines += [*layout.render_lines(total_width), "=" * total_width]
        else:
            lines += layout.render_lines(layout.width)
    return "\n".join(lines)


def _lay_out_section(section: Section, max_width: int | None) -> TextTable | _TextItems | Notes:
    if isinstance(section, ReportTable):
        return TextTable(section, max_width)
    return _TextItems(section, max_width) if isinstance(section, SummaryItems) else section


class _TextItems:
    """Summary items in two columns, or in one if two do not fit. `width` is what they need."""

    def __init__(self, items: SummaryItems, max_width: int | None) -> None:
        self._columns = items.format_items()
        self._widths = [
            max((measure_display_width(label + value) + 3 for label, value in column), default=0)
            for column in self._columns
        ]
        self.width = sum(self._widths) + _ITEM_GAP * (len(self._widths) - 1)
        if self.width > (limit := max_width or STANDARD_WIDTH):
            self._columns = [[item for column in self._columns for item in column]]
            self.width = min(max(self._widths), limit)

    def render_lines(self, total_width: int) -> list[str]:
        """Return the lines, with labels on the left and values on the right of each column."""
        half_width = (total_width - _ITEM_GAP) // 2
        if len(self._columns) == 1:
            return _render_items(self._columns[0], max(half_width, self.width))
        left_width = min(
            max(half_width, self._widths[0]), total_width - _ITEM_GAP - self._widths[1]
        )
        widths = (left_width, total_width - _ITEM_GAP - left_width)
        rows = zip_longest(
            *map(_render_items, self._columns, widths, strict=True), fillvalue=" " * left_width
        )
        return [(" " * _ITEM_GAP).join(row).rstrip() for row in rows]


def _render_items(items: Sequence[tuple[str, str]], width: int) -> list[str]:
    lines = []
    for label, value in items:
        if (space_count := width - measure_display_width(label + value) - 1) > 0:
            lines.append(f"{label}:{' ' * space_count}{value}")
        else:
            lines += wrap_text(f"{label}: {value}", width, "", "  ")
    return lines


def _render_notes(notes: Notes, total_width: int) -> list[str]:
    if notes.is_code:
        lines = [f"  {escape_control_characters(code)}" for code in notes.lines]
    else:
        lines = [line for note in notes.lines for line in wrap_text(note, total_width, "- ", "  ")]
    return [*wrap_text(f"{notes.title}:", total_width), *lines] if lines else []
