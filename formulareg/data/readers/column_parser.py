"""Classification and conversion of the text cells of one column."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from formulareg.data.columns import MISSING_VALUE_TOKENS, ArrowArray
from formulareg.data.readers.cell_parsing import extract_units, match_pattern, normalize_numbers
from formulareg.data.readers.dates import ParsedDates
from formulareg.data.readers.type_inference import (
    CELL_KINDS,
    INTERPRETATIONS,
    MAX_DISTINCT_CELLS,
    TEXT_PREFIX,
    CellExample,
    CellFormat,
    CellFormatCounts,
    ColumnFormat,
)
from formulareg.runtime.arrays import Array
from formulareg.type_aliases import FloatArray, IndexArray

FLOAT_FORMAT = ColumnFormat("number", arrow_type=pa.float64())
_SAMPLE_SIZE = 1024
_FLOAT_CELL_FORMAT = CellFormat("number", "first", number_flags=".")
_FRACTION_PATTERN = r"^-?0?\.|\.(?:\d\d?|\d{4,})$"  # a point that cannot separate thousands


class ColumnParser:
    """Classifies and converts the strings in one batch of one column.

    `cells` is an Arrow array of strings, possibly dictionary-encoded, in which null is a missing
    value. `missing_values` lists further strings to treat as missing. Columns of plain numbers or
    ISO 8601 dates are cast by Arrow; otherwise each distinct string is parsed once. If the reader
    has already converted the cells to floats, `fixed_format` is the only format that they can take.
    """

    def __init__(self, cells: ArrowArray, missing_values: Sequence[str] = ()) -> None:
        self.fixed_format = FLOAT_FORMAT if cells.type == pa.float64() else None
        should_combine = isinstance(cells, pa.ChunkedArray) and not self.fixed_format
        self._cells = cells.combine_chunks() if should_combine else cells
        self._missing_values = missing_values

    @cached_property
    def _fast_path_result(self) -> tuple[CellFormat, pa.Array] | None:
        """The (format, values) from a direct Arrow cast, or None if the general parser is needed.

        The cast is many times faster. It is used only where it agrees with the general parser,
        which excludes integers with leading zeros, NaN tokens and ambiguous decimal marks.
        """
        cells = self._cells
        if self.fixed_format:
            return _FLOAT_CELL_FORMAT, cells
        if pa.types.is_dictionary(cells.type) or self._missing_values:
            return None
        if pc.min(pc.binary_length(cells)).as_py() == 0:
            cells = pc.if_else(pc.equal(cells, ""), None, cells)
        if not len(sample := cells[:_SAMPLE_SIZE].drop_null()):
            return None
        for cell_format, arrow_type, confirming_pattern in _FAST_PATH_FORMATS:
            try:
                sample[:8].cast(arrow_type)  # a failed cast is far cheaper on a few cells
                sample.cast(arrow_type)
                values = cells.cast(arrow_type)
            except pa.ArrowInvalid:
                continue
            if arrow_type == pa.int64():
                is_irregular = pc.not_equal(cells.filter(pc.starts_with(cells, "0")), "0")
            else:
                is_irregular = (
                    pc.is_nan(values) if arrow_type == pa.float64() else pa.array([False])
                )
            is_confirmed = (
                match_pattern(sample, confirming_pattern).any() and not pc.any(is_irregular).as_py()
            )
            return (cell_format, values) if is_confirmed else None
        return None

    @cached_property
    def _dictionary_array(self) -> pa.DictionaryArray:
        return pc.dictionary_encode(self._cells)

    @cached_property
    def _distinct_strings(self) -> pa.Array:
        """The trimmed distinct cells, with `missing_values` and a padded "NA" made empty."""
        strings = pc.utf8_trim_whitespace(
            pc.replace_substring(self._dictionary_array.dictionary, "\u00a0", " ")
        )
        is_padded_na = pc.and_(
            pc.equal(strings, "NA"), pc.not_equal(self._dictionary_array.dictionary, "NA")
        )
        is_missing = np.asarray(
            pc.is_in(pc.utf8_ltrim(strings, TEXT_PREFIX), pa.array(["", *self._missing_values]))
        )
        if self._missing_values:
            # Compare numerically too, so that "-99" matches "-99.0".
            is_missing = is_missing | np.isin(
                parse_numbers(strings), parse_numbers(self._missing_values)
            )
        return pc.if_else(is_missing | np.asarray(is_padded_na), "", strings)

    @cached_property
    def _number_interpretations(self) -> tuple[pa.Array, pa.Array]:
        """The distinct cells as numeric literals, with a decimal point and a decimal comma."""
        return normalize_numbers(self._distinct_strings)

    @cached_property
    def _parsed_dates(self) -> ParsedDates:
        return ParsedDates(self._distinct_strings)

    def count_formats(self, partition_index: int, row_offset: int) -> CellFormatCounts:
        """Return the count and the first example of each format among the cells.

        Examples are located by `partition_index`, and by `row_offset` plus their index in the
        batch.
        """
        if self._fast_path_result is not None:
            return self._count_uniform_cells(*self._fast_path_result, partition_index, row_offset)
        strings = self._distinct_strings
        codes = self._dictionary_array.indices
        format_counts = CellFormatCounts()
        counts_by_string = np.bincount(np.asarray(codes.drop_null()), minlength=len(strings))
        for cell_format, indices in self._classify_cells().items():
            row_index = row_offset + pc.index(codes, int(indices[0])).as_py()
            example_cells = pc.utf8_ltrim(
                strings.take(indices[:MAX_DISTINCT_CELLS]), TEXT_PREFIX
            ).to_pylist()
            counts = Counter({cell_format: int(counts_by_string[indices].sum())})
            distinct_cells = (
                {cell_format.kind: example_cells} if cell_format.kind in CELL_KINDS[:4] else {}
            )
            format_counts += CellFormatCounts(
                counts,
                {cell_format: CellExample(partition_index, row_index, example_cells[0])},
                distinct_cells,
            )
        return format_counts

    def _count_uniform_cells(
        self, cell_format: CellFormat, values: ArrowArray, partition_index: int, row_offset: int
    ) -> CellFormatCounts:
        """Do `count_formats` for cells that all have `cell_format`, or are null in `values`."""
        if not (cell_count := len(values) - values.null_count):
            return CellFormatCounts()
        cells = values if values.type == pa.int64() else self._cells  # integers hash faster
        if len(unique_cells := pc.unique(cells[:_SAMPLE_SIZE])) <= MAX_DISTINCT_CELLS + 2:
            unique_cells = pc.unique(cells)
        examples = unique_cells[: MAX_DISTINCT_CELLS + 2].cast(pa.string()).to_pylist()
        examples = list(filter(None, examples))
        first_index = pc.index(values.is_valid(), True).as_py() if values.null_count else 0
        return CellFormatCounts(
            Counter({cell_format: cell_count}),
            {cell_format: CellExample(partition_index, row_offset + first_index, examples[0])},
            {cell_format.kind: examples},
        )

    def _classify_cells(self) -> dict[CellFormat, IndexArray]:
        """Return a mapping from each format to the indices of its cells in `_distinct_strings`."""
        strings = self._distinct_strings
        unprefixed_strings = pc.utf8_ltrim(strings, TEXT_PREFIX)
        is_missing_token = np.asarray(
            pc.is_in(pc.utf8_lower(unprefixed_strings), pa.array(MISSING_VALUE_TOKENS))
        )
        empty_strings = np.full(len(strings), "", object)
        cell_kinds = np.where(
            match_pattern(strings, "(?i)^(true|false)$"), "boolean", empty_strings + "text"
        )
        interpretations = empty_strings + "same"
        labels = empty_strings.copy()
        number_flags = empty_strings.copy()
        is_irregular = empty_strings == "?"  # all False
        cell_kinds[is_missing_token] = "missing_token"
        labels[is_missing_token] = unprefixed_strings.filter(is_missing_token).to_pylist()
        cell_kinds[np.asarray(pc.equal(unprefixed_strings, ""))] = "blank"
        if match_pattern(strings, r"\d|(?i)inf").any():
            by_point, by_comma = self._number_interpretations
            normalized = pc.coalesce(by_point, by_comma).fill_null("")
            if (is_number := match_pattern(normalized, ".")).any():
                cell_kinds[is_number] = "number"
                interpretations[is_number] = _compare_parses(by_point, by_comma)[is_number]
                labels[is_number] = extract_units(strings).filter(is_number).to_pylist()
                for flag, pattern in _NUMBER_FLAG_PATTERNS.items():
                    has_flag = match_pattern(strings if flag in ".," else normalized, pattern)
                    number_flags[is_number & has_flag] += flag
                is_irregular |= match_pattern(strings, r"^0\d+$")
            if (cell_kinds == "text").any() and (
                is_date := self._parsed_dates.is_valid & ~is_number
            ).any():
                dates = self._parsed_dates
                cell_kinds[is_date] = "date"
                interpretations[is_date] = _compare_parses(*dates.interpretations)[is_date]
                labels[is_date & dates.has_timezone] = list(
                    map(_format_utc_offset, dates.utc_offsets[is_date & dates.has_timezone])
                )
                is_irregular |= is_date & dates.has_two_digit_year
        fields = cell_kinds, interpretations, labels, number_flags, is_irregular
        return {
            CellFormat(*(field.item(indices[0]) for field in fields)): indices
            for indices in _group_equal_indices(fields)
        }

    def parse_values(self, column_format: ColumnFormat) -> pa.Array:
        """Return the cells converted to `column_format`, as an Arrow array of length n_rows.

        Missing values are null, and text is dictionary-encoded.
        """
        if column_format.kind == "text":
            strings = pc.utf8_ltrim(self._distinct_strings, TEXT_PREFIX)
            levels = pc.dictionary_encode(pc.if_else(pc.equal(strings, ""), None, strings))
            return pa.DictionaryArray.from_arrays(
                levels.indices.take(self._dictionary_array.indices), levels.dictionary
            )
        if (
            self._fast_path_result
            and self._fast_path_result[0].kind == column_format.kind
            and not column_format.use_alternate
        ):
            return self._fast_path_result[1].cast(column_format.arrow_type, safe=False)
        if column_format.kind == "number":
            values = self._number_interpretations[column_format.use_alternate].cast(
                column_format.arrow_type
            )
            values = pc.divide(values, 100) if column_format.is_percent else values
        elif column_format.kind == "date":
            values = self._parsed_dates.interpretations[column_format.use_alternate]
        else:
            values = pc.index_in(
                pc.utf8_lower(self._distinct_strings), pa.array(["false", "true"])
            ).cast(pa.bool_())
        return values.take(self._dictionary_array.indices)


# See `CellFormat.number_flags`. An int64 holds any 18 digits, and a decimal128 any 38.
_NUMBER_FLAG_PATTERNS = {".": r"\.", ",": ",", "e": r"[a-zA-Z]|\d{39}", "l": r"^-?0*[1-9]\d{18,}$"}
# Each entry is (format, Arrow type, pattern that some sampled cell must match).
_FAST_PATH_FORMATS = (
    (CellFormat("number"), pa.int64(), "."),
    (_FLOAT_CELL_FORMAT, pa.float64(), _FRACTION_PATTERN),
    (CellFormat("date"), pa.timestamp("us"), "."),
)


def is_float_sample(cells: Sequence[str]) -> bool:
    """Return whether `cells` are plain numbers or missing, and one of them must be a fraction."""
    is_plain = re.fullmatch(r"(?:[-+.\deE]*,|NA,)*", ",".join([*cells, ""]))
    return bool(is_plain) and any(re.search(_FRACTION_PATTERN, cell) for cell in cells)


def parse_numbers(strings: Sequence[str] | pa.Array, decimal: str = ".") -> FloatArray:
    """Return `strings` as floats of shape (n_strings,), with NaN where a string is not a number.

    `decimal` is the decimal mark for ambiguous strings such as "1,234". Percentages are divided
    by 100.
    """
    cells = pc.utf8_trim_whitespace(pa.array(strings, pa.string()).fill_null(""))
    interpretations = normalize_numbers(cells)[:: 1 if decimal != "," else -1]
    numbers = pc.coalesce(*interpretations).cast(pa.float64()).to_numpy(False)
    return np.asarray(numbers / np.where(match_pattern(cells, "%"), 100, 1))


def _compare_parses(primary: pa.Array, alternate: pa.Array) -> Array:
    """Return the member of `INTERPRETATIONS` for each cell, given its two nullable parses."""
    has_primary, has_alternate = np.asarray(primary.is_valid()), np.asarray(alternate.is_valid())
    is_equal = np.asarray(pc.equal(primary, alternate).fill_null(False))
    conditions = [is_equal, has_primary & ~has_alternate, has_alternate & ~has_primary, has_primary]
    return np.take(np.array(INTERPRETATIONS, object), np.select(conditions, range(4), 4))


def _format_utc_offset(minutes: int) -> str:
    return f"{'-' if minutes < 0 else '+'}{abs(minutes) // 60:02d}:{abs(minutes) % 60:02d}"


def _group_equal_indices(fields: Sequence[Array]) -> Sequence[IndexArray]:
    """Group indices by their combination of values in `fields`, in order of first appearance."""
    codes = np.zeros(len(fields[0]), int)
    for values in fields:
        field_codes, unique_values = pd.factorize(values)
        codes = pd.factorize(codes * len(unique_values) + field_codes)[0]
    group_stops = np.cumsum(np.bincount(codes))
    return np.split(np.argsort(codes, kind="stable"), group_stops)[:-1]
