"""Rendering of reports as Word documents, with tables ruled as in a journal.

Lengths are in points, or in ems (multiples of the font size) where a name says so. Importing this
module raises `MissingExtraError` if python-docx is not installed.
"""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from formulareg.errors import MissingExtraError
from formulareg.formula.tree import measure_display_width
from formulareg.number_formats import get_decimal_suffix, is_number
from formulareg.reporting.render.tables import (
    Notes,
    ReportTable,
    Section,
    SummaryItems,
    escape_xml_text,
)

try:
    import docx
    from docx.document import Document
    from docx.enum.text import WD_ALIGN_PARAGRAPH
    from docx.oxml import OxmlElement
    from docx.oxml.ns import qn
    from docx.shared import Pt
    from docx.table import _Cell
except ImportError:
    raise MissingExtraError.from_extra("Writing a .docx file", "formats") from None

_FONT_NAME, _FONT_SIZES = "Times New Roman", (10, 9, 8)
_MARGIN, _TEXT_WIDTH = 72, 451  # A4 is narrower than US Letter, so a table fits both.
_CELL_MARGINS = 12  # Word's default on both sides, and some slack for rounding
_HEAVY_RULE, _LIGHT_RULE = 8, 4  # in eighths of a point
_MAX_ROWS_ON_ONE_PAGE = 40
_MIN_WRAPPED_EMS, _ITEM_GAP_EMS = 9, 2.0
# Widths in Times New Roman. Digits, stars and most lowercase letters are at most half an em.
_CHARACTER_EMS = {
    **dict.fromkeys(" .,", 0.25),
    **dict.fromkeys("()[]-fr", 0.333),
    **dict.fromkeys("ijlt:", 0.278),
    **dict.fromkeys("+\N{MINUS SIGN}<>=", 0.564),
    **dict.fromkeys("ABCDEFGHKLNOPQRTUVXYZw&", 0.722),
    **dict.fromkeys("MWm%@", 0.944),
    "e": 0.444,
}


def _measure_ems(text: str) -> float:
    return sum(
        _CHARACTER_EMS.get(char) or measure_display_width(char) * (0.5 if char.isascii() else 0.65)
        for char in text
    )


@dataclass(frozen=True)
class _Column:
    """The texts of a column, each with its indent from the side to which it is aligned."""

    texts: list[str]
    indent_ems: list[float]
    is_left_aligned: bool
    full_ems: float
    min_ems: float  # with the text wrapped at spaces

    @classmethod
    def from_texts(
        cls, texts: Sequence[str], indents: list[float], is_left_aligned: bool
    ) -> _Column:
        """Create a column, with minus signs in its numbers unless it is left-aligned."""
        texts = [
            _replace_hyphens(text)
            if is_number(text) and not is_left_aligned
            else escape_xml_text(text)
            for text in texts
        ]
        pairs = list(zip(texts, indents, strict=True))
        full_ems = max(_measure_ems(text) + indent for text, indent in pairs)
        word_ems = (_measure_ems(word) + indent for text, indent in pairs for word in text.split())
        min_ems = min(full_ems, max([_MIN_WRAPPED_EMS, *word_ems]))
        return cls(texts, indents, is_left_aligned, full_ems, min_ems)

    def measure_min_width(self, font_size: int) -> float:
        # Word breaks a word that is longer than its cell.
        return min(self.min_ems * font_size + _CELL_MARGINS, _TEXT_WIDTH / 2)


def _replace_hyphens(number_text: str) -> str:
    return number_text.replace("-", "\N{MINUS SIGN}")


def _compute_decimal_indents(heading: str, texts: Sequence[str]) -> list[float]:
    """Return the right indents, in ems, of `heading` and `texts` in a right-aligned column.

    They align the decimal points of the numbers, and center narrower text over the numbers.
    """
    suffix_ems = {
        text: _measure_ems(_replace_hyphens(suffix))
        for text in texts
        if (suffix := get_decimal_suffix(text)) is not None
    }
    max_suffix_ems = max(suffix_ems.values(), default=0)
    indents = {text: max_suffix_ems - ems for text, ems in suffix_ems.items()}
    number_ems = max((_measure_ems(text) + indent for text, indent in indents.items()), default=0)

    def center_text(text: str) -> float:
        return max(number_ems - _measure_ems(text), 0) / 2

    return [center_text(heading), *(indents.get(text, center_text(text)) for text in texts)]


def render_docx(title: str, subtitle: str, sections: Sequence[Section]) -> bytes:
    """Render a report as a Word document, with the notes in a smaller font.

    A table that is too wide for the page gets a smaller font, and is then split into blocks of
    columns that repeat the row labels.
    """
    document = docx.Document()
    properties, page, style = (
        document.core_properties,
        document.sections[0],
        document.styles["Normal"],
    )
    properties.author = properties.comments = ""
    page.left_margin = page.right_margin = Pt(_MARGIN)
    style.font.name, style.font.size = _FONT_NAME, Pt(_FONT_SIZES[0])
    style.paragraph_format.space_after, style.paragraph_format.line_spacing = Pt(0), 1
    for text, is_bold in ((title, True), (subtitle, False)):
        if text:
            paragraph = document.add_paragraph()
            paragraph.add_run(escape_xml_text(text)).bold = is_bold
            paragraph.paragraph_format.keep_with_next = True
            paragraph.paragraph_format.space_after = Pt(4)
    for section in sections:
        if isinstance(section, Notes):
            _add_notes(document, section)
        elif isinstance(section, SummaryItems):
            _add_summary_items(document, section)
        else:
            _add_report_table(document, section)
    buffer = io.BytesIO()
    document.save(buffer)
    return buffer.getvalue()


def _add_notes(document: Document, notes: Notes) -> None:
    for index, line in enumerate(notes.lines):
        paragraph = document.add_paragraph()
        if index == 0:
            paragraph.add_run(f"{escape_xml_text(notes.title)}: ").italic = True
        paragraph.add_run(escape_xml_text(line))
        for run in paragraph.runs:
            run.font.size = Pt(_FONT_SIZES[1])


def _add_summary_items(document: Document, items: SummaryItems) -> None:
    rows = zip_longest(*items.format_items(), fillvalue=("", ""))
    text_columns = zip(*([text for item in row for text in item] for row in rows), strict=True)
    columns = [
        _Column.from_texts(texts, [_ITEM_GAP_EMS * (index == 2)] * len(texts), index % 2 == 0)
        for index, texts in enumerate(text_columns)
    ]
    for block in _iter_blocks(columns, 0):
        _add_table(document, block, None)


def _add_report_table(document: Document, table: ReportTable) -> None:
    columns = []
    for index, (heading, *texts) in enumerate(
        zip_longest(table.header, *table.format_rows(), fillvalue="")
    ):
        is_left_aligned = index in table.left_aligned_columns
        indents = (
            [0.0] * (len(texts) + 1)
            if is_left_aligned
            else _compute_decimal_indents(heading, texts)
        )
        columns.append(_Column.from_texts([heading, *texts], indents, is_left_aligned))
    for block in _iter_blocks(columns, table.label_column_count):
        _add_table(document, block, table.rule_indices)


def _measure_min_width(columns: Sequence[_Column], font_size: int) -> float:
    return sum(column.measure_min_width(font_size) for column in columns)


def _iter_blocks(columns: Sequence[_Column], label_count: int) -> Iterator[list[_Column]]:
    """Yield runs of `columns` that fit the page, each after the first `label_count` columns."""
    block = list(columns[: label_count + 1])
    for column in columns[label_count + 1 :]:
        if _measure_min_width([*block, column], _FONT_SIZES[-1]) > _TEXT_WIDTH:
            yield block
            block = list(columns[:label_count])
        block.append(column)
    if block:
        yield block


def _compute_widths(columns: Sequence[_Column], font_size: int) -> list[float]:
    """Return the column widths, which fill the page unless the table is much narrower."""
    min_widths = [column.measure_min_width(font_size) for column in columns]
    full_widths = [column.full_ems * font_size + _CELL_MARGINS for column in columns]
    if (spare_width := _TEXT_WIDTH - sum(full_widths)) >= 0:
        return [width + min(spare_width / len(columns), 60) for width in full_widths]
    if (spare_width := _TEXT_WIDTH - sum(min_widths)) <= 0:
        return [width * _TEXT_WIDTH / sum(min_widths) for width in min_widths]
    proportion = spare_width / (sum(full_widths) - sum(min_widths))
    return [
        low + proportion * (high - low) for low, high in zip(min_widths, full_widths, strict=True)
    ]


def _add_table(
    document: Document, columns: Sequence[_Column], rule_indices: Sequence[int] | None
) -> None:
    """Add a table whose first row is a header, unless `rule_indices` is None."""
    font_size = next(
        (size for size in _FONT_SIZES if _measure_min_width(columns, size) <= _TEXT_WIDTH),
        _FONT_SIZES[-1],
    )
    table, row_count = document.add_table(0, len(columns)), len(columns[0].texts)
    table.autofit = False
    for table_column, width in zip(table.columns, _compute_widths(columns, font_size), strict=True):
        table_column.width = Pt(width)
    ruled_rows = set() if rule_indices is None else {index + 1 for index in rule_indices}
    for row_index in range(row_count):
        row, is_header = table.add_row(), row_index == 0 and rule_indices is not None
        row_properties = row._tr.get_or_add_trPr()
        row_properties.append(OxmlElement("w:cantSplit"))
        if is_header:
            row_properties.append(OxmlElement("w:tblHeader"))
        top_rule = _HEAVY_RULE if row_index == 0 else _LIGHT_RULE * (row_index in ruled_rows)
        bottom_rule = _HEAVY_RULE if row_index == row_count - 1 else _LIGHT_RULE * is_header
        for cell, column in zip(row.cells, columns, strict=True):
            _set_rules(cell, {"top": top_rule, "bottom": bottom_rule})
            paragraph = cell.paragraphs[0]
            paragraph.add_run(column.texts[row_index]).font.size = Pt(font_size)
            layout = paragraph.paragraph_format
            layout.space_before = layout.space_after = Pt(1.5)
            layout.keep_with_next = is_header or (
                row_count <= _MAX_ROWS_ON_ONE_PAGE and row_index < row_count - 1
            )
            indent = Pt(column.indent_ems[row_index] * font_size)
            if column.is_left_aligned:
                layout.left_indent = indent
            else:
                layout.alignment, layout.right_indent = WD_ALIGN_PARAGRAPH.RIGHT, indent
    # Word joins two tables that have no paragraph between them.
    document.add_paragraph().paragraph_format.line_spacing = Pt(8)


def _set_rules(cell: _Cell, thickness_by_edge: dict[str, int]) -> None:
    borders = OxmlElement("w:tcBorders")
    for edge, thickness in thickness_by_edge.items():
        if thickness:
            attributes = {qn("w:val"): "single", qn("w:sz"): str(thickness)}
            borders.append(OxmlElement(f"w:{edge}", attributes))
    if len(borders):
        cell._tc.get_or_add_tcPr().append(borders)
