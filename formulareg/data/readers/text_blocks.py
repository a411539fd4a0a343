"""Parsing of one block of delimited text by Arrow's CSV reader."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from formulareg.data.readers.delimiters import MAX_FIELD_LENGTH, FieldSplitter
from formulareg.type_aliases import MaskArray


class TextBlock:
    """Complete rows of UTF-8 `text`, with the fields `field_names`, in which "" is an unnamed field.

    Attributes
    ----------
    skipped_count : int
        The number of empty rows and comment lines that the last parse omitted.
    """

    def __init__(self, text: bytes, splitter: FieldSplitter, field_names: Sequence[str]) -> None:
        self.text, self.skipped_count, self._separator = text, 0, splitter.separator
        self._names = [name or f"\0{index}" for index, name in enumerate(field_names)]
        self._content, self._has_quotes = splitter.normalize_block(text), b'"' in text

    @cached_property
    def line_count(self) -> int:
        """The number of line breaks."""
        return self._count_character("\n")

    def _count_character(self, character: str) -> int:
        """Count an ASCII `character`, several times as fast as `bytes.count`."""
        return int(np.count_nonzero(np.frombuffer(self._content, np.uint8) == ord(character)))

    def parse_strings(self, columns: Sequence[str]) -> pa.Table:
        """Return `columns`, or else the first field, as strings. Raises `ArrowInvalid`."""
        return self._parse_columns(dict.fromkeys(columns or self._names[:1], pa.string()), ["NA"])

    def parse_floats(self, columns: Sequence[str], float_columns: Sequence[str]) -> pa.Table | None:
        """Return `columns`, with `float_columns` as floats and empty cells as nulls.

        Return None if the block needs `parse_strings`: it has other text in those columns, a NaN
        token, a row that may be empty, or invalid syntax.
        """
        types = dict.fromkeys(columns, pa.string()) | dict.fromkeys(float_columns, pa.float64())
        try:
            table = self._parse_columns(types, ["NA", ""])
        except pa.ArrowInvalid:
            return None
        is_irregular = (
            any(pc.any(pc.is_nan(table[name])).as_py() for name in float_columns)
            or self.may_have_stray_quote(table)
            or _find_empty_rows(table, is_null_empty=True).any()
        )
        return None if is_irregular else table

    def may_have_stray_quote(self, table: pa.Table) -> bool:
        """Return whether a quote may have merged rows of `table`, which Arrow does not report."""
        return self._has_quotes and bool(
            self._count_character('"') % 2 or len(table) + self.skipped_count < self.line_count
        )

    def drop_empty_rows(self, table: pa.Table) -> pa.Table:
        """Return `table`, from `parse_strings`, without the rows in which every field is blank."""
        if len(self._names) == 1 or not _find_empty_rows(table).any():
            return table
        has_all_fields = table.num_columns == len(self._names)
        is_empty = _find_empty_rows(table if has_all_fields else self.parse_strings(self._names))
        self.skipped_count += int(is_empty.sum())
        return table.filter(~is_empty)

    def _parse_columns(self, types: dict[str, pa.DataType], null_values: list[str]) -> pa.Table:
        invalid_rows = []

        def handle_invalid_row(row: arrow_csv.InvalidRow) -> str:
            invalid_rows.append(text := row.text.strip(f'{self._separator} \t"\x1a'))
            return "skip" if text[:2] in ("", "# ") else "error"

        table = arrow_csv.read_csv(
            pa.BufferReader(self._content),
            arrow_csv.ReadOptions(column_names=self._names, block_size=MAX_FIELD_LENGTH),
            arrow_csv.ParseOptions(
                delimiter=self._separator,
                newlines_in_values=self._has_quotes,
                ignore_empty_lines=False,
                invalid_row_handler=handle_invalid_row,
            ),
            arrow_csv.ConvertOptions(
                check_utf8=False,
                column_types=types,
                include_columns=list(types),
                null_values=null_values,
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )
        self.skipped_count = len(invalid_rows)
        return table


def _find_empty_rows(table: pa.Table, is_null_empty: bool = False) -> MaskArray:
    """Return a mask of shape (n_rows,) of the rows whose cells are all empty or whitespace."""
    is_empty = np.ones(len(table), bool)
    for column in table.columns:
        if not is_empty.any():
            break
        if column.type == pa.string():
            is_blank = pc.or_(pc.equal(column, ""), pc.ascii_is_space(column))
            is_empty &= np.asarray(is_blank.fill_null(is_null_empty))
        else:
            is_empty &= np.asarray(column.is_null())
    return is_empty
