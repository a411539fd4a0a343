"""The layout of a table as fixed-width text, within a limit on the width of its lines."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest

lazy import wcwidth

from formulareg.formula.tree import measure_display_width
from formulareg.messages import escape_control_characters
from formulareg.reporting.render.tables import ReportTable

STANDARD_WIDTH = 80
_GAP, _MAX_GAP = 2, 8
_FORMULA_WIDTH = 48
_MIN_WRAPPED_WIDTH = 14  # Narrower columns of text are hard to read.
_INDENT = "  "


def wrap_text(text: str, width: int, indent: str = "", hanging_indent: str = "") -> list[str]:
    """Wrap `text` to `width` terminal columns, splitting only a word that no line can hold."""
    text = escape_control_characters(text)
    wrap = textwrap.wrap if text.isascii() else wcwidth.wrap
    return list(
        wrap(
            text,
            width,
            initial_indent=indent,
            subsequent_indent=hanging_indent,
            break_on_hyphens=False,
        )
    )


@dataclass(frozen=True)
class _Column:
    """The texts of a column, with the heading first, and the width at which they wrap."""

    texts: Sequence[str]
    is_left_aligned: bool
    width: int

    @property
    def hanging_indent(self) -> str:
        return _INDENT if self.is_left_aligned else ""

    @cached_property
    def min_width(self) -> int:
        """The least width at which no word is split and no number loses its padding."""
        word_widths = (
            measure_display_width(word) + (len(self.hanging_indent) if word_index else 0)
            for text in self.texts
            for word_index, word in enumerate(text.split(" ") if " " in text.strip() else [text])
        )
        return min(self.width, max([_MIN_WRAPPED_WIDTH, *word_widths]))

    def format_cell(self, row_index: int) -> list[str]:
        """Return the lines of a cell, each padded to the column's width."""
        text = self.texts[row_index]
        lines = (
            [text]
            if measure_display_width(text) <= self.width
            else wrap_text(text, self.width, "", self.hanging_indent)
        )
        paddings = (" " * (self.width - measure_display_width(line)) for line in lines)
        return [
            line + padding if self.is_left_aligned else padding + line
            for line, padding in zip(lines, paddings, strict=True)
        ]

    def narrow_to(self, width: int) -> _Column:
        """Return the column wrapped at `width`, with the width of its longest resulting line."""
        if width >= self.width:
            return self
        column = replace(self, width=max(width, self.min_width))
        lines = (line for index in range(len(self.texts)) for line in column.format_cell(index))
        strip = str.rstrip if self.is_left_aligned else str.lstrip
        return replace(self, width=max(measure_display_width(strip(line)) for line in lines))


@dataclass(frozen=True)
class _Grid:
    """Columns that are printed side by side, at least `gap` spaces apart."""

    columns: Sequence[_Column]
    gap: int = _GAP

    @property
    def width(self) -> int:
        return sum(column.width + self.gap for column in self.columns) - self.gap

    def wrap_to(self, width: int) -> _Grid | None:
        """Wrap the widest columns until the grid fits `width`, or return None if it cannot."""
        available_width = width - self.gap * (len(self.columns) - 1)
        if sum(column.min_width for column in self.columns) > available_width:
            return None
        limit = min(width, max(column.width for column in self.columns))
        while available_width < sum(
            max(column.min_width, min(column.width, limit)) for column in self.columns
        ):
            limit -= 1
        return replace(self, columns=[column.narrow_to(limit) for column in self.columns])

    def iter_lines(self, rule_indices: Sequence[int], total_width: int) -> Iterator[str]:
        """Yield the lines, with the gaps widened towards `total_width`."""
        extra_gap = (total_width - self.width) // max(len(self.columns) - 1, 1)
        separator = " " * min(self.gap + extra_gap, _MAX_GAP)
        blanks = [" " * column.width for column in self.columns]
        for row_index in range(len(self.columns[0].texts)):
            if row_index - 1 in rule_indices:
                yield "-" * total_width
            for cells in zip_longest(*(column.format_cell(row_index) for column in self.columns)):
                yield separator.join(
                    cell or blank for cell, blank in zip(cells, blanks, strict=True)
                ).rstrip()
            if row_index == 0:
                yield "-" * total_width


class TextTable:
    """A table laid out as text. `width` is the width that its lines need.

    With `max_width`, it takes the first of these forms that fits: the full table; gaps of one
    space; wrapped text; blocks of columns, each with the row labels; a record for each row.
    Without it, the gaps are narrowed only if the table then fits `STANDARD_WIDTH`.
    """

    def __init__(self, table: ReportTable, max_width: int | None) -> None:
        self._table = table
        self._columns = _build_columns(table)
        if max_width is None and (index := table.formula_column) is not None:
            self._columns[index] = self._columns[index].narrow_to(_FORMULA_WIDTH)
        grid, tight_grid = _Grid(self._columns), _Grid(self._columns, 1)
        limit = max_width or STANDARD_WIDTH
        # With one space between them, columns of several words would run together.
        can_tighten = len(table.left_aligned_columns) <= 2 and table.formula_column is None
        if can_tighten and tight_grid.width <= limit < grid.width:
            self._grids = [tight_grid]
        elif max_width is None or grid.width <= limit:
            self._grids = [grid]
        elif wrapped_grid := grid.wrap_to(limit) or (can_tighten and tight_grid.wrap_to(limit)):
            self._grids = [wrapped_grid]
        else:
            self._grids = self._split_into_blocks(limit)
        self.width = max((grid.width for grid in self._grids), default=limit)

    def _split_into_blocks(self, width: int) -> list[_Grid]:
        """Return grids that each repeat the row labels, or none if a column does not fit."""
        label_count = self._table.label_column_count
        labels = [column.narrow_to(width // 2) for column in self._columns[:label_count]]
        blocks: list[list[_Column]] = []
        for column in self._columns[label_count:]:
            if blocks and _Grid([*blocks[-1], column]).width <= width:
                blocks[-1].append(column)
            else:
                blocks.append([*labels, column])
        grids = [_Grid(block).wrap_to(width) for block in blocks]
        return [grid for grid in grids if grid] if all(grids) else []

    def render_lines(self, total_width: int) -> list[str]:
        """Return the lines of the table, with rules of `total_width` characters."""
        if not self._grids:
            return list(self._iter_record_lines(total_width))
        return [
            line
            for grid in self._grids
            for line in ("", *grid.iter_lines(self._table.rule_indices, total_width))
        ][1:]

    def _iter_record_lines(self, width: int) -> Iterator[str]:
        """Yield the labels of each row, and below them a "heading: value" line for each cell."""
        label_count = self._table.label_column_count
        header, *rows = zip(*(column.texts for column in self._columns), strict=True)
        yield from wrap_text(", ".join(filter(None, header[:label_count])), width)
        for row in rows:
            yield from wrap_text(", ".join(filter(None, row[:label_count])), width, "", _INDENT)
            for heading, text in zip(header[label_count:], row[label_count:], strict=True):
                if text.strip():
                    item = f"{heading}: {text}" if heading else text
                    yield from wrap_text(item, width, _INDENT, _INDENT * 2)


def _build_columns(table: ReportTable) -> list[_Column]:
    """Return the columns of `table` at their full width, with decimal points aligned."""
    texts = table.format_rows()
    rows = [
        [text + " " * padding for text, padding in zip(row, paddings, strict=False)]
        for row, paddings in zip(texts, table.compute_paddings(texts), strict=True)
    ]
    header = list(map(escape_control_characters, table.header))
    return [
        _Column(cells, index in table.left_aligned_columns, max(map(measure_display_width, cells)))
        for index, cells in enumerate(zip_longest(header, *rows, fillvalue=""))
    ]
