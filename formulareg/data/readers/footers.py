"""Detection of the blank lines, footnotes and totals row at the end of a table."""

import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from formulareg.data.readers.cell_parsing import is_number, is_number_or_date
from formulareg.data.readers.header import (
    TextRow,
    count_nonempty_cells,
    count_value_cells,
    has_unexpected_text,
    is_text_cell,
    select_cells,
)
from formulareg.type_aliases import FloatArray

_FOOTNOTE_PATTERN = re.compile(
    r"(?i)[*†‡©`]|#(?!\d)|[-=_]{3}|(data )?(source|(foot)?note|legend|quelle)s? ?:"
)
_TOTALS_LABEL_PATTERN = re.compile(r"(?i)(grand )?(totals?|sum)\b")


def count_table_rows(rows: Sequence[TextRow], column_count: int, value_columns: list[int]) -> int:
    """Return how many of `rows`, the last rows of a file, precede the footer.

    A row with `column_count` cells and mostly numbers or dates in `value_columns` is data, unless
    it starts with a footnote label such as "Source:". The footer starts at the first footnote after
    the last such row, and includes any blank rows before it.
    """

    def is_record(row: TextRow) -> bool:
        cells = select_cells(row, value_columns)
        has_expected_types = len(row) == column_count and count_value_cells(cells) > sum(
            map(is_text_cell, cells)
        )
        return has_expected_types and not (_FOOTNOTE_PATTERN.match(row[0]) and ":" in row[0])

    def is_footnote(index: int) -> bool:
        row, is_after_blank_row = rows[index], index > first_blank_index
        text = " ".join(row).strip()
        if count_value_cells(row) > 1 or len(row) == column_count == 1:
            return False
        if len(row) != column_count:
            return (
                is_after_blank_row
                or bool(_FOOTNOTE_PATTERN.match(text))
                or (" " in text and not is_number_or_date(row[-1]))
            )
        if not value_columns:
            return count_nonempty_cells(row) == 1 and bool(_FOOTNOTE_PATTERN.match(text))
        has_type_mismatch = has_unexpected_text(row, value_columns, rows[: last_record_index + 1])
        is_sentence = count_nonempty_cells(row) == 1 and (text.count(" ") > 3 or ": " in text)
        is_sparse = count_nonempty_cells(row) <= max(column_count / 3, 1)
        is_note = (
            (has_type_mismatch or is_sentence)
            if is_after_blank_row
            else has_type_mismatch and is_sparse
        )
        return is_note or bool(_FOOTNOTE_PATTERN.match(text))

    last_record_index = next(
        (index for index in reversed(range(len(rows))) if is_record(rows[index])), -1
    )
    trailing_indices = range(last_record_index + 1, len(rows))
    blank_indices = [index for index in trailing_indices if not count_nonempty_cells(rows[index])]
    first_blank_index = blank_indices[0] if blank_indices and value_columns else len(rows)
    nonempty_indices = [index for index in trailing_indices if count_nonempty_cells(rows[index])]
    stop = next(filter(is_footnote, nonempty_indices), len(rows))
    if any(count_value_cells(row) > max(count_nonempty_cells(row) / 2, 1) for row in rows[stop:]):
        stop = len(rows)  # a second table: keep it, so that parsing reports it
    elif first_blank_index < stop < len(rows):
        stop = first_blank_index  # also drop any heading above the footnotes
    return max([last_record_index, *(index for index in nonempty_indices if index < stop)]) + 1


def find_totals_row(
    rows: Sequence[TextRow],
    names: Sequence[str],
    parse_cells: Callable[[Sequence[str]], FloatArray],
    iter_column_blocks: Callable[[list[str]], Iterable[Sequence[Sequence[str]]]],
) -> int | None:
    """Return the index of the last row with numbers if they are the column sums, else None.

    If the row has a label such as "Total", at least half of its nonzero numbers must match the
    sums. Otherwise all of its numbers must.

    Parameters
    ----------
    rows : sequence of TextRow
        The last rows of the table.
    names : sequence of str
        The name of each field, or "" for one that is not read.
    parse_cells : callable
        Converts n strings to floats of shape (n,), with NaN for those that are not numbers.
    iter_column_blocks : callable
        Given column names, yields those columns of the whole table in batches, including the
        candidate row. It rereads the file, so it is called only if the cheaper checks pass.
    """
    row_indices = [i for i, row in enumerate(rows) if len(row) == len(names)]
    while row_indices and not any(map(is_number, rows[row_indices[-1]])):
        row_indices.pop()
    if len(row_indices) < 3:
        return None
    row, preceding_rows = rows[row_indices[-1]], [rows[index] for index in row_indices[:-1]]
    label = next((cell.strip() for cell in row if is_text_cell(cell)), "")
    numeric_columns = [index for index, cell in enumerate(row) if names[index] and is_number(cell)]
    has_totals_label = bool(_TOTALS_LABEL_PATTERN.match(label))
    if not has_totals_label and not 1 < len(numeric_columns) < sum(map(bool, names)):
        return None
    reported_totals = parse_cells([row[index] for index in numeric_columns])
    if not np.isfinite(reported_totals).all():
        return None
    is_largest = (
        reported_totals > parse_cells([preceding_rows[-1][index] for index in numeric_columns])
    ).all()
    if not has_totals_label and (
        not is_largest or any(label in other_row for other_row in preceding_rows if label)
    ):
        return None
    sums, row_count = -reported_totals, 0  # cancels the candidate row, which the batches include
    for columns in iter_column_blocks([names[index] for index in numeric_columns]):
        with np.errstate(all="ignore"):  # a non-finite sum simply matches no total
            sums += [np.nansum(parse_cells(cells)) for cells in columns]
        row_count += len(columns[0])
    decimal_digit_counts = np.array(
        [len(re.sub(r"^[^.,]*$|.*[.,]|\D", "", row[index])) for index in numeric_columns]
    )
    # Allow for rounding of the printed cells: half a unit in the last decimal place each, which
    # accumulates as sqrt(row_count). Integers are assumed to be exact.
    tolerances = np.where(
        decimal_digit_counts, 0.5 * row_count**0.5 * 10.0**-decimal_digit_counts, 0
    ) + 1e-9 * np.abs(reported_totals)
    is_match = (np.abs(sums - reported_totals) <= tolerances)[reported_totals != 0]
    # A labeled totals row may report means rather than sums in some columns.
    min_match_count = max(len(is_match) / 2, 1) if has_totals_label else len(numeric_columns)
    return row_indices[-1] if is_match.sum() >= min_match_count else None
