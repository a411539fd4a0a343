"""The reader for Excel and OpenDocument workbooks."""

import csv
import datetime
import io
import re
from collections.abc import Sequence
from functools import partial

from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from formulareg.data.readers.base import Opener, ReadOptions
from formulareg.data.readers.cell_parsing import format_spreadsheet_cell, infer_decimal_mark
from formulareg.data.readers.text import TextReader
from formulareg.errors import DataError
from formulareg.messages import format_list, format_suggestion

_NON_DATA_SHEET_PATTERN = re.compile(
    r"(?i)notes?\b|read ?me|about|cover|contents|meta|codebook|info|index"
)


class ExcelReader(TextReader):
    """Reader for one worksheet.

    The sheet is converted to CSV in memory, without its empty columns, so that the layout detection
    and type inference for text files apply to it.
    """

    supported_options = "decimal skip header names rows dayfirst sheet missing text"
    line_noun = "row"
    delimiter = ","

    def __init__(self, opener: Opener, name: str, options: ReadOptions) -> None:
        try:
            with opener() as stream, CalamineWorkbook.from_filelike(stream) as workbook:
                sheet_names = workbook.sheet_names
                sheet_name = _select_sheet(workbook, name, options.sheet)
                cell_rows = _read_sheet_cells(workbook, sheet_name)
        except CalamineError as error:
            raise ValueError(error) from error
        text_cells = (cell for row in cell_rows[:100] for cell in row if isinstance(cell, str))
        # Only numbers stored as text have a decimal mark.
        decimal = options.decimal or infer_decimal_mark(text_cells)
        columns = [
            [format_spreadsheet_cell(value, decimal) for value in column]
            for column in zip(*cell_rows, strict=True)
        ]
        csv.writer(csv_buffer := io.StringIO()).writerows(zip(*filter(any, columns), strict=True))
        super().__init__(partial(io.BytesIO, csv_buffer.getvalue().encode()), name, options)
        self.default_decimal = decimal or "?"
        if len(sheet_names) > 1 and options.sheet is None:
            self.notes[
                f"Read the sheet {sheet_name!r}. The workbook has "
                f"{format_list(map(repr, sheet_names))}; select another with sheet=."
            ] = 1
        if any(
            isinstance(value, datetime.time | datetime.timedelta)
            for row in cell_rows[:100]
            for value in row
        ):
            self.notes["Read durations and times of day as days."] = 1


def _select_sheet(workbook: CalamineWorkbook, name: str, sheet: str | int | None) -> str:
    """Return the name of the worksheet that `sheet` identifies, or raise `DataError`.

    If `sheet` is None, select the first sheet that best meets these criteria, in order of priority:
    it is visible, has several rows with non-text cells, is not empty, and is not named like
    documentation.
    """
    sheet_names: list[str] = workbook.sheet_names

    visible_sheets = {
        candidate.name
        for candidate in workbook.sheets_metadata
        if candidate.visible == SheetVisibleEnum.Visible
    }

    def score_sheet(sheet: str) -> tuple[bool, ...]:
        """Return whether `sheet` meets each criterion, in order of priority."""
        rows = workbook.get_sheet_by_name(sheet, load_merged_cells=False).to_python(nrows=100)
        numeric_row_count = sum(any(not isinstance(cell, str) for cell in row) for row in rows)
        return (
            sheet in visible_sheets,
            numeric_row_count > 1,
            bool(rows),
            not _NON_DATA_SHEET_PATTERN.match(sheet),
        )

    if sheet is None:
        return next(
            (candidate for candidate in sheet_names if all(score_sheet(candidate))), None
        ) or max(sheet_names, key=score_sheet)
    if str(sheet) in sheet_names:
        return str(sheet)
    if isinstance(sheet, int) and 0 <= sheet < len(sheet_names):
        return sheet_names[sheet]
    raise DataError(f"{name} has no sheet {sheet!r}. {format_suggestion(str(sheet), sheet_names)}")


def _read_sheet_cells(workbook: CalamineWorkbook, sheet_name: str) -> Sequence[Sequence[object]]:
    """Return the sheet's rows, with a vertically merged cell's value repeated in each row."""
    try:
        sheet = workbook.get_sheet_by_name(sheet_name, load_merged_cells=True)
    except CalamineError:  # not every workbook format reports merged cells
        sheet = workbook.get_sheet_by_name(sheet_name, load_merged_cells=False)
    cell_rows = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in cell_rows[top + 1 : bottom + 1]:
            row[left : left + 1] = cell_rows[top][left : left + 1]
    return cell_rows
