"""Inference of the first data row and the column names from the first rows of a text file."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from formulareg.data.readers.base import ROW_INDEX_COLUMN, ReadOptions
from formulareg.data.readers.cell_parsing import is_number
from formulareg.data.readers.header import (
    TextRow,
    count_nonempty_cells,
    count_value_cells,
    find_header,
    find_value_columns,
    has_unexpected_text,
    is_data_row,
    select_cells,
)
from formulareg.errors import DataError
from formulareg.messages import format_count, format_list

_MAX_UNIT_ROWS = 2


@dataclass(frozen=True)
class TableLayout:
    """The position and column names of a table within a text file.

    Attributes
    ----------
    first_data_index : int
        The index of the first data row, after any title, header and units rows.
    names : list of str
        One name per field. It is "" for a field with no name and no values, which is not read.
    notes : list of str
        Messages for the user about skipped rows and generated names.
    """

    first_data_index: int
    names: list[str]
    notes: list[str]

    @classmethod
    def from_rows(
        cls,
        rows: Sequence[TextRow],
        header_comment: TextRow,
        options: ReadOptions,
        file_name: str,
        is_r_style: bool,
    ) -> TableLayout:
        """Infer the layout from the first `rows` of a file.

        Parameters
        ----------
        rows : sequence of TextRow
            The rows that follow `options.skip` and any leading comments.
        header_comment : TextRow
            The cells of a leading comment, used as names if the table has no header of its own.
        options : ReadOptions
            Its `skip`, `header` and `names` override the inference.
        file_name : str
            The file name, for error messages.
        is_r_style : bool
            Whether the file may have been written by R, whose row labels can be numbers and have no
            header cell.

        Raises
        ------
        DataError
            If all rows are empty, or if `options.names` has the wrong length.
        """
        nonempty_indices = [index for index, row in enumerate(rows) if count_nonempty_cells(row)]
        if not nonempty_indices:
            raise DataError(f"{file_name} is empty{' after skip=' * bool(options.skip)}.")
        header_index = nonempty_indices[0] if options.skip is not None else find_header(rows)
        body = [rows[index] for index in nonempty_indices if index > header_index]
        notes = []
        if title_rows := [rows[index] for index in nonempty_indices if index < header_index]:
            title_preview = next(cell for cell in title_rows[0] if cell.strip())[:40]
            notes.append(
                f"Skipped {format_count(header_index, 'line')} above the table, "
                f"starting {title_preview!r}."
            )
        if options.header is False or (
            options.header is None and is_data_row(rows[header_index], body)
        ):
            has_comment_header = (
                options.header is None
                and len(header_comment) == len(rows[header_index])
                and not title_rows
            )
            names = (
                header_comment
                if has_comment_header
                else [f"V{index + 1}" for index in range(len(rows[header_index]))]
            )
            if not has_comment_header and not options.names:
                notes.append(
                    "There is no header row, so the columns are named "
                    f"{format_list(names, limit=2)}. Rename them with names=."
                )
            return cls(
                header_index,
                _build_column_names(names, [rows[header_index], *body], options, notes),
                notes,
            )
        names = _pad_header(rows[header_index], body, is_r_style)
        value_columns = find_value_columns(body)
        candidate_rows = rows[
            header_index + 1 : header_index + 1 + min(_MAX_UNIT_ROWS, len(body) // 2)
        ]
        unit_rows = list(
            takewhile(
                lambda row: _is_units_row(row, len(names), value_columns, body), candidate_rows
            )
        )
        notes += [
            f"Skipped the row {', '.join(row)[:40]!r} below the header, which appears to contain "
            "units."
            for row in unit_rows
        ]
        return cls(
            header_index + 1 + len(unit_rows),
            _build_column_names(names, body[len(unit_rows) :], options, notes),
            notes,
        )


def _is_units_row(
    row: TextRow, column_count: int, value_columns: list[int], body: Sequence[TextRow]
) -> bool:
    """Return whether `row`, just below the header, holds units of measurement rather than data.

    Aligned text cannot represent empty cells, so the row may have fewer than `column_count` cells.
    """
    if len(row) > column_count or count_value_cells(row) or not value_columns:
        return False
    columns = value_columns if len(row) == column_count else range(len(row))
    is_bracketed = "".join(select_cells(row, columns)).lstrip().startswith(("(", "["))
    is_unambiguous = (
        len(value_columns) > 1 or count_nonempty_cells(row) < column_count or is_bracketed
    )
    return is_unambiguous and has_unexpected_text(
        row, columns, [body_row for body_row in body if body_row is not row]
    )


def _pad_header(header: TextRow, body: Sequence[TextRow], is_r_style: bool) -> TextRow:
    """Return `header` adjusted for a difference of one cell from the rows of `body`.

    An empty name is prepended for R's row labels, or appended if the data rows end in a delimiter.
    A trailing delimiter that only the header has is dropped.
    """
    if body and not header[-1].strip() and all(len(row) == len(header) - 1 for row in body[:3]):
        return header[:-1]
    longer_rows = list(takewhile(lambda row: len(row) == len(header) + 1, body))
    if 2 * len(longer_rows) <= len(body):
        return header
    if not any(row[-1].strip() for row in longer_rows):
        return [*header, ""]
    first_cells = [row[0] for row in longer_rows]
    has_row_labels = len(set(first_cells)) == len(first_cells) > 1 and (
        is_r_style or not any(map(is_number, first_cells))
    )
    return ["", *header] if has_row_labels else header


def _build_column_names(
    header: TextRow, body: Sequence[TextRow], options: ReadOptions, notes: list[str]
) -> list[str]:
    """Return a name for each cell of `header`, and append any messages to `notes`.

    An unnamed first column becomes the row index, other unnamed columns are named by position, and
    duplicates get numeric suffixes. A column with no name and no values in `body` gets "".
    """
    names = [" ".join(cell.splitlines()).strip() for cell in header]
    if (
        len(names) > 1
        and names[0] in ("", "Unnamed: 0")
        and names[1]
        and len(options.names) != len(names)
    ):
        names[0] = ROW_INDEX_COLUMN
    for index, name in enumerate(names):
        if name in ("", ROW_INDEX_COLUMN):
            has_values = any(count_nonempty_cells(row[index : index + 1]) for row in body)
            names[index] = (name or f"(column {index + 1})") * has_values
    if options.names:
        named_indices = [
            index for index, name in enumerate(names) if name not in ("", ROW_INDEX_COLUMN)
        ]
        if len(named_indices) != len(options.names):
            raise DataError(
                f"names= has {format_count(len(options.names), 'name')}, "
                f"but the table has {format_count(len(named_indices), 'column')}."
            )
        for index, name in zip(named_indices, options.names, strict=True):
            names[index] = name
    if names[0] == ROW_INDEX_COLUMN:
        notes.append("The first column has no name, so it was read as the row labels.")
    # Repeat, because a suffixed name can collide with another column's name.
    while duplicate_names := [
        name for name, count in Counter(filter(None, names)).items() if count > 1
    ]:
        occurrence_counts = Counter[str]()
        for index, name in enumerate(names):
            occurrence_counts[name] += 1
            names[index] = f"{name}.{occurrence_counts[name]}" if name in duplicate_names else name
        notes.append(
            f"The header repeats {format_list(map(repr, duplicate_names))}, so the duplicates were "
            f"renamed {duplicate_names[0]}.1 and so on."
        )
    return names
