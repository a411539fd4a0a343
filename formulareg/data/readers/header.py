"""Header detection from the widths and cell types of a file's first rows.

A *value* is a cell that looks like a number or a date. A *text* cell is neither a value nor a
missing-value token.
"""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from statistics import median_high, median_low

from formulareg.data.columns import MISSING_VALUE_TOKENS
from formulareg.data.readers.cell_parsing import is_number_or_date

TextRow = Sequence[str]

_MAX_COLUMNS = 100  # cell types are examined only in this many leading columns
_MIN_BLOCK_ROWS = 3  # consecutive rows of equal width needed to identify the table


def count_nonempty_cells(row: TextRow) -> int:
    """Return the number of cells in `row` that contain more than whitespace."""
    return len(row) - list(map(str.strip, row)).count("")


def count_value_cells(row: TextRow) -> int:
    """Return the number of numbers and dates in the first `_MAX_COLUMNS` cells of `row`."""
    return sum(map(is_number_or_date, row[:_MAX_COLUMNS]))


def is_text_cell(cell: str) -> bool:
    """Return whether `cell` is not a number, a date, a blank or a missing-value token."""
    return not is_number_or_date(cell) and cell.strip().lower() not in MISSING_VALUE_TOKENS


def select_cells(row: TextRow, columns: Sequence[int]) -> TextRow:
    """Return the cells of `row` at the indices `columns`, ignoring indices beyond its end."""
    return [row[index] for index in columns if index < len(row)]


def has_unexpected_text(
    row: TextRow, columns: Sequence[int], other_rows: Sequence[TextRow]
) -> bool:
    """Return whether `row` has text in `columns`, none of which recurs in `other_rows`.

    Text that recurs in the same column, such as the censored value "<5", is taken to be data.
    """
    text_cells = {
        index: row[index] for index in columns if index < len(row) and is_text_cell(row[index])
    }
    pairs = (
        (select_cells(other_row, [column_index]), text)
        for other_row in other_rows
        for column_index, text in text_cells.items()
    )
    return bool(text_cells) and not any(cells == [text] for cells, text in pairs)


def find_value_columns(rows: Sequence[TextRow]) -> list[int]:
    """Return the indices of the columns with more values than text in a sample of up to 20 rows."""
    column_scores = Counter[int]()
    for row in rows[:: len(rows) // 20 + 1]:
        for index, cell in enumerate(row[:_MAX_COLUMNS]):
            column_scores[index] += 1 if is_number_or_date(cell) else -is_text_cell(cell)
    return [index for index, score in column_scores.items() if score > 0]


def find_header(rows: Sequence[TextRow]) -> int:
    """Return the index of the header in `rows`, or of the first data row if there is no header.

    The data starts at the first full-width row with at least the median number of values. The
    header is the best-scoring candidate above it. At least one of `rows` must be nonempty.
    """
    column_count = _infer_column_count(rows)
    full_width_rows = {
        i: row
        for i, row in enumerate(rows)
        if len(row) == column_count and count_nonempty_cells(row)
    }
    value_columns = find_value_columns(list(full_width_rows.values()))
    value_counts = {
        index: count_value_cells(select_cells(row, value_columns))
        for index, row in full_width_rows.items()
    }
    median_nonempty_count = median_high(map(count_nonempty_cells, full_width_rows.values()))

    def is_title(row: TextRow) -> bool:
        return 2 * count_nonempty_cells(row) < median_nonempty_count or (
            median_nonempty_count > 1 > count_nonempty_cells(row[1:])
        )

    if not any(value_counts.values()):  # cell types cannot identify the header of an all-text table
        return next(index for index, row in enumerate(rows) if not is_title(row))
    median_value_count = median_low(filter(None, value_counts.values()))
    first_data_index = next(
        index for index, value_count in value_counts.items() if value_count >= median_value_count
    )
    body = [row for index, row in full_width_rows.items() if index > first_data_index]

    def can_name_columns(row: TextRow) -> bool:
        cells = select_cells(row, value_columns) if len(row) == column_count else row
        has_names = any(map(is_text_cell, cells)) or count_value_cells(cells) > 0
        return has_names and not is_title(row) and not is_data_row(row, body)

    def score_header_candidate(index: int) -> tuple[bool, bool, int]:
        """Return a sort key for row `index`, which is larger for a more likely header.

        Its elements are whether the row has the table's width or one cell fewer, whether its first
        cell lacks a trailing colon, and the number of other nonempty cells.
        """
        row = rows[index]
        return (
            column_count - len(row) in (0, 1),  # R omits the header cell above the row labels
            not row[0].endswith(":"),
            count_nonempty_cells(row[1:]),
        )

    candidates: list[int] = []
    for index in reversed(range(first_data_index)):
        has_full_width_candidate = any(
            len(rows[candidate]) == column_count for candidate in candidates
        )
        if has_full_width_candidate and index not in full_width_rows:
            break
        candidates += [index] * can_name_columns(rows[index])
    if not candidates:
        return next(
            index
            for index, value_count in value_counts.items()
            if value_count and not is_title(rows[index])
        )
    # Ties go to the topmost candidate, since the rows below a header hold units. If the candidates
    # are key-value metadata, ties go to the bottom one.
    key_names = {
        rows[candidate][0]
        for candidate in candidates
        if count_nonempty_cells(rows[candidate]) == 2 and not value_counts.get(candidate)
    }
    is_key_value_list = (
        column_count == len(value_columns) == 2 and len(key_names) == len(candidates) > 2
    )
    header_index = max(
        candidates if is_key_value_list else reversed(candidates), key=score_header_candidate
    )
    # A header with too few distinct names may span groups of columns, whose own names (years, for
    # example) are in the row that was taken for the first data row.
    is_spanning = len(set(rows[header_index][1:]) - {""}) < count_nonempty_cells(
        rows[first_data_index][1:]
    )
    is_numeric = not any(map(is_text_cell, select_cells(rows[first_data_index], value_columns)))
    return (
        first_data_index
        if is_spanning and is_numeric and not is_data_row(rows[first_data_index], body)
        else header_index
    )


def _infer_column_count(rows: Sequence[TextRow]) -> int:
    """Return the width of the first run of equally wide rows that contain values.

    Short runs are skipped, as is key-value metadata above a wider table. If no run qualifies,
    return the median width of the nonempty rows.
    """
    runs = groupby(
        filter(count_nonempty_cells, rows),
        lambda row: len(row) * any(map(is_number_or_date, row[:20])),
    )
    blocks = [(column_count, list(run)) for column_count, run in runs if column_count]
    max_column_count = max((column_count for column_count, _ in blocks), default=0)
    for column_count, block in blocks:
        is_key_value_list = column_count == 2 < max_column_count and all(
            is_text_cell(row[0]) for row in block
        )
        if len(block) >= _MIN_BLOCK_ROWS and not (is_key_value_list and block is not blocks[-1][1]):
            return column_count
    return median_high(len(row) for row in rows if count_nonempty_cells(row))


def is_data_row(row: TextRow, body: Sequence[TextRow]) -> bool:
    """Return whether `row` is data rather than a header for the rows of `body`.

    A row of values is a header only if they are years, percentages, dates or consecutive integers
    from 0 or 1, and the cells below them are of a different form.
    """
    if not (value_count := count_value_cells(row)):
        return False
    if value_count <= 2 * sum(map(is_text_cell, select_cells(row, find_value_columns(body)))):
        return False
    value_columns = [index for index, cell in enumerate(row) if is_number_or_date(cell)]
    body_cells = [
        cell.strip() for other_row in body[:20] for cell in select_cells(other_row, value_columns)
    ]
    cells = [row[index].strip() for index in value_columns]
    is_sequence = len(cells) > 1 and cells in (
        [str(i + k) for i in range(len(cells))] for k in (0, 1)
    )
    if is_sequence and (len(cells) > 2 or cells[0] == "0"):
        return all(map(str.isdecimal, body_cells))
    for pattern in (r"(18|19|20)\d\d", r"[\d.]+%", r".*\d[-/]\d.*"):
        if all(re.fullmatch(pattern, cell) for cell in cells):
            return any(re.fullmatch(pattern, cell) for cell in body_cells)
    return True
