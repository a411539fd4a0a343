"""Rendering of reports as Excel workbooks, with numbers stored as numbers.

Importing this module raises `MissingExtraError` if XlsxWriter is not installed.
"""

import io
import math
import re
from collections.abc import Sequence
from functools import cache
from itertools import zip_longest

from formulareg.errors import DataError, MissingExtraError
from formulareg.formula.tree import measure_display_width
from formulareg.number_formats import get_decimal_suffix
from formulareg.reporting.render.tables import (
    Cell,
    Notes,
    ReportTable,
    Section,
    SummaryItems,
    escape_xml_text,
    is_nan,
)

try:
    import xlsxwriter
except ImportError:
    raise MissingExtraError.from_extra("Writing an .xlsx file", "formats") from None

_MAX_COLUMN_WIDTH = 60  # in characters; longer text wraps
_MIN_NOTE_WIDTH = 70
_LINE_HEIGHT = 15  # in points
_MAX_EXACT_INTEGER = 10**15  # Excel keeps 15 digits.
_NUMBER_PARTS = re.compile(r"(\(?)-?\d+(\.\d+)?(e[-+]\d+)?([)*]*)")


def render_xlsx(title: str, subtitle: str, sections: Sequence[Section]) -> bytes:
    """Render a report as a workbook with one sheet, with its sections one below the other.

    Raise `DataError` if the report exceeds Excel's limit on rows, columns or the length of a text.
    """
    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer, {"in_memory": True}) as workbook:
        writer = _SheetWriter(workbook)
        writer.write_paragraph(title, bold=True)
        writer.write_paragraph(subtitle)
        for section in sections:
            writer.write_section(section)
        writer.finalize_layout()
    return buffer.getvalue()


def _build_number_format(text: str, padding: str) -> str:
    """Return the Excel format that displays a number as `text`, then a blank like `padding`."""
    if (match := _NUMBER_PARTS.fullmatch(text)) is None:  # a bound, such as "<1e-300"
        return f'"{text}"'
    prefix, decimals, exponent, suffix = match.groups("")
    digits = "0" + re.sub(r"\d", "0", decimals) + ("E+00" if exponent else "")
    blank = "".join(f"_{char}" for char in padding)
    return (prefix and f'"{prefix}"') + digits + (suffix and f'"{suffix}"') + blank


class _SheetWriter:
    """Appends rows to a new sheet of `workbook`, and tracks the width that each column needs."""

    def __init__(self, workbook: xlsxwriter.Workbook) -> None:
        self._sheet = workbook.add_worksheet("Table")
        self._get_format = cache(lambda **properties: workbook.add_format(properties))
        self._row_index = 0
        self._widths: dict[int, int] = {}
        self._paragraphs: list[tuple[int, str, bool]] = []

    def write_paragraph(self, text: str, bold: bool = False) -> None:
        """Reserve a row for `text`, which `finalize_layout` spreads over the columns."""
        if text:
            self._paragraphs.append((self._row_index, escape_xml_text(text), bold))
            self._row_index += 1

    def write_section(self, section: Section) -> None:
        """Append `section`, after a blank row unless it is the first content of the sheet."""
        if isinstance(section, Notes) and not section.lines:
            return
        self._row_index += bool(self._row_index)
        if isinstance(section, Notes):
            self.write_paragraph(section.title, bold=True)
            for line in section.lines:
                self.write_paragraph(line)
        elif isinstance(section, SummaryItems):
            for column, items in zip(section.columns, section.format_items(), strict=True):
                values = (value for value in column.values() if not is_nan(value))
                for value, (label, text) in zip(values, items, strict=True):
                    self._write_cell(0, label, label, align="left")
                    self._write_cell(1, value, text, align="right")
                    self._row_index += 1
        else:
            self._write_table(section)

    def _write_table(self, table: ReportTable) -> None:
        aligns = [
            "left" if index in table.left_aligned_columns else "right"
            for index in range(len(table.header))
        ]
        for index, heading in enumerate(table.header):
            self._write_cell(
                index, heading, heading, align=aligns[index], bold=True, top=1, bottom=1
            )
        self._row_index += 1
        text_rows = table.format_rows()
        longest_suffixes = [
            max((get_decimal_suffix(text) or "" for text in column), key=len).upper()
            for column in zip_longest(*text_rows, fillvalue="")
        ]
        for row_index, (values, texts) in enumerate(zip(table.rows, text_rows, strict=True)):
            top, bottom = row_index in table.rule_indices, row_index == len(text_rows) - 1
            for index, (value, text, suffix) in enumerate(
                zip_longest(values, texts, longest_suffixes)
            ):
                cell_suffix = get_decimal_suffix(text or "")
                padding = "" if cell_suffix is None else suffix[len(cell_suffix) :]
                self._write_cell(
                    index,
                    value,
                    text or "",
                    padding,
                    align=aligns[index],
                    top=int(top),
                    bottom=int(bottom),
                )
            self._row_index += 1

    def _write_cell(
        self, column_index: int, value: Cell, text: str, padding: str = "", **properties: object
    ) -> None:
        """Write `value` as a number that displays as `text`, or else write `text` itself."""
        position, width = (self._row_index, column_index), measure_display_width(text + padding)
        self._widths[column_index] = max(self._widths.get(column_index, 0), width)
        if isinstance(value, bool):
            _check_status(
                self._sheet.write_boolean(*position, value, self._get_format(**properties))
            )
        elif (isinstance(value, float) and math.isfinite(value)) or (
            isinstance(value, int) and abs(value) < _MAX_EXACT_INTEGER
        ):
            style = self._get_format(num_format=_build_number_format(text, padding), **properties)
            _check_status(self._sheet.write_number(*position, float(value), style))
        else:
            style = self._get_format(text_wrap=width > _MAX_COLUMN_WIDTH, **properties)
            self._write_text(*position, "" if is_nan(value) else escape_xml_text(text), style)

    def _write_text(self, row_index: int, column_index: int, text: str, style: object) -> None:
        if text.startswith("<r>"):
            # XlsxWriter takes such a string for its own XML, unless it comes in fragments.
            status = self._sheet.write_rich_string(
                row_index, column_index, *text[:2], text[2:], style
            )
        elif text:
            status = self._sheet.write_string(row_index, column_index, text, style)
        else:
            status = self._sheet.write_blank(row_index, column_index, None, style)
        _check_status(status)

    def finalize_layout(self) -> None:
        """Set the column widths, write the paragraphs across them, and fit printing to the page."""
        widths = [min(width, _MAX_COLUMN_WIDTH) + 3 for width in self._widths.values()]
        while len(widths) < 2 or sum(widths) < _MIN_NOTE_WIDTH:
            widths.append(10)
        for index, width in enumerate(widths):
            self._sheet.set_column(index, index, width)
        for row_index, text, is_bold in self._paragraphs:
            style = self._get_format(bold=is_bold, text_wrap=True, valign="top")
            self._sheet.merge_range(row_index, 0, row_index, len(widths) - 1, "", style)
            self._write_text(row_index, 0, text, style)
            # Excel does not fit the height of a merged cell to its text.
            line_count = math.ceil(measure_display_width(text) / sum(widths))
            self._sheet.set_row(row_index, _LINE_HEIGHT * line_count)
        self._sheet.ignore_errors({"number_stored_as_text": "A1:XFD1048576"})
        self._sheet.fit_to_pages(1, 0)


def _check_status(status: int) -> None:
    """Raise `DataError` if XlsxWriter's `status` says that it dropped or truncated a cell."""
    if status:
        raise DataError(
            "The table exceeds Excel's limits of 1,048,576 rows, 16,384 columns and 32,767 "
            "characters in a cell. Save it as a .csv file."
        )
