"""`Column` and `Batch`: the representation of data that is common to all input libraries."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

from formulareg.data.period_labels import convert_period_label
from formulareg.errors import DataError
from formulareg.runtime.arrays import Array, combine_masks
from formulareg.type_aliases import FloatArray, IndexArray, MaskArray

if TYPE_CHECKING:
    import pyarrow as pa

type ArrowArray = pa.Array | pa.ChunkedArray
ColumnKind = Literal["number", "boolean", "date", "factor", "matrix"]
Level = str | int | float | bool

# Cells that are missing in a numeric or date column, ignoring case. In a text column, only an
# empty cell and an unquoted NA are missing.
MISSING_VALUE_TOKENS = (
    "",
    "na",
    "n/a",
    "#n/a",
    "nan",
    "null",
    "?",
    ".",
    "..",
    "...",
    ":",
    "-",
    "\u2013",
    "\u2014",
)

_DAY = np.timedelta64(1, "D")
_EPOCH = np.datetime64(0, "D")


@dataclass(eq=False)
class Column:
    """A column of numbers, booleans, dates or factor codes, or a matrix of several columns.

    Attributes
    ----------
    kind : {"number", "boolean", "date", "factor", "matrix"}
        How `values` is interpreted.
    values : ndarray of shape (n_rows,), or (n_columns, n_rows) for a matrix
        The values, in their original dtype. For a factor, indices into `levels`, or -1 for none.
    levels : sequence
        The levels of a factor, or the column labels of a matrix.
    ordered : bool
        Whether the order of `levels` was specified, and so must be preserved.
    missing_mask : ndarray of shape (n_rows,) or None
        True where the value is missing. None if no value is flagged as missing.
    parse_error : str or None
        The error message for a column that cannot be used as it is, such as numbers mixed with
        text. `C()` can still use such a column as a factor.
    timezone : str or None
        The time zone of a date column. If it is set, `values` are in UTC.
    """

    kind: ColumnKind
    values: Array
    levels: Sequence[Level] = ()
    ordered: bool = False
    missing_mask: MaskArray | None = None
    parse_error: str | None = None
    timezone: str | None = None

    def __len__(self) -> int:
        return int(self.values.shape[-1])

    def take_rows(self, rows: slice | IndexArray | MaskArray) -> Column:
        """Return the rows selected by a slice, an index array or a boolean mask."""
        missing_mask = (
            None if self.missing_mask is None else drop_empty_mask(self.missing_mask[rows])
        )
        values = self.values[..., rows]
        return Column(
            self.kind,
            values,
            self.levels,
            self.ordered,
            missing_mask,
            self.parse_error,
            self.timezone,
        )

    def drop_missing(self) -> Column:
        """Return the rows that are not flagged in `missing_mask`."""
        return self if self.missing_mask is None else self.take_rows(~self.missing_mask)

    def to_float64(self) -> FloatArray:
        """Return float64 values of shape (n_rows,), with NaN for missing ones.

        Dates become days since 1970-01-01. The result may share memory with `values`. Raise
        `DataError` for a factor or a matrix.
        """
        if self.kind == "factor":
            example = f" (one level is {self.levels[0]!r})" if self.levels else ""
            raise DataError(
                self.parse_error
                or f"A numeric variable is required, but this one is categorical{example}."
            )
        if self.kind == "matrix":
            raise DataError(
                f"A single column is required here, but this expression has {len(self.values)}."
            )
        if self.kind == "date":
            return np.asarray((self.values - _EPOCH) / _DAY)
        numbers = self.values.astype(np.float64, copy=False)
        return (
            numbers if self.missing_mask is None else np.where(self.missing_mask, np.nan, numbers)
        )

    @property
    def is_float32(self) -> bool:
        """Whether this is a numeric column stored in single precision."""
        return self.kind == "number" and self.values.dtype.type is np.float32

    @property
    def has_unmatched_values(self) -> bool:
        """Whether some non-missing values have no level, for the reason in `parse_error`."""
        return (
            self.parse_error is not None
            and self.missing_mask is None
            and bool((self.values < 0).any())
        )

    def match_precision[T: float | Array](self, values: T) -> T:
        """Round `values` to float32 precision if this column has it, so that 0.1 compares equal."""
        return np.float64(np.float32(values)) if self.is_float32 else values  # type: ignore[return-value]

    def perturb_float32(self) -> Column:
        """Return a float32 column with each value multiplied by 1 +/- 2 eps, as float64.

        This measures sensitivity to the rounding of the input. A hash of the value chooses the
        sign, so equal values stay equal. Integers up to 2**24 are exact and are left unchanged, as
        are columns of any other type.
        """
        if not self.is_float32:
            return self
        hashes = self.values.view(np.uint32) * np.uint32(0x9E3779B1)
        relative_steps = np.where(hashes >> 31, 2.0, -2.0) * float(np.finfo(np.float32).eps)
        is_exact = (self.values % 1 == 0) & (np.abs(self.values) <= 2**24)
        return Column("number", self.values * np.where(is_exact, 1, 1 + relative_steps))

    def with_timezone(self, timezone: str | None) -> Column:
        """Return these dates in `timezone`. Naive dates are interpreted as its local time.

        An ambiguous local time is taken as daylight saving time, and a nonexistent one is shifted
        forward.
        """
        values = self.values
        if self.timezone is None and timezone is not None:
            local_times = pd.DatetimeIndex(values).tz_localize(
                timezone, np.ones(len(values), bool), "shift_forward"
            )
            values = local_times.tz_convert(None).to_numpy()
        return replace(self, values=values, timezone=timezone)

    def to_local_time(self) -> Array:
        """Return the dates as naive datetime64 values in the local time of `timezone`."""
        if self.timezone is None:
            return self.values
        local_times = pd.DatetimeIndex(self.values, tz="UTC").tz_convert(self.timezone)
        return np.asarray(local_times.tz_localize(None))

    def parse_text_dates(self) -> Column | None:
        """Parse a factor of ISO 8601 strings, or of month or quarter labels, as a date column.

        Return None for any other column.
        """
        if self.kind != "factor":
            return None
        used_codes, codes = np.unique(self.values, return_inverse=True)
        strings = [
            "NaT" if code < 0 else convert_period_label(self.levels[code]) for code in used_codes
        ]
        if not all(
            string == "NaT" or (isinstance(string, str) and string[4:5] == "-")
            for string in strings
        ):
            return None
        try:
            dates = np.array(strings, dtype="datetime64[us]")[codes]
            return Column("date", dates, missing_mask=drop_empty_mask(np.isnat(dates)))
        except ValueError:
            return None

    def with_numeric_values(self, numbers: FloatArray) -> Column:
        """Return `numbers` as a column: dates (days since 1970) if this has dates, else numeric."""
        if self.kind == "date":
            return Column(
                "date",
                (numbers * 86_400e6).round().astype("datetime64[us]"),
                timezone=self.timezone,
            )
        return Column("number", numbers)

    @property
    def factor(self) -> Column:
        """The column as a factor, in which missing values and NaN have the code -1."""
        # Caching `self` would create a reference cycle, which delays freeing the batch's memory.
        return self if self.kind == "factor" else self._factorized

    @cached_property
    def _factorized(self) -> Column:
        if self.kind == "matrix":
            raise DataError(
                f"A factor must be a single column, but this expression has {len(self.values)}."
            )
        if self.missing_mask is None:
            codes, unique_values = pd.factorize(self.values)
        else:
            codes = np.full(len(self), -1)
            codes[~self.missing_mask], unique_values = pd.factorize(self.values[~self.missing_mask])
        if self.kind == "date":
            unique_values = np.datetime_as_string(unique_values, unit="auto")
        if self.is_float32:
            unique_values = unique_values.astype(str).astype(float)  # 0.1, not 0.10000000149
        levels = unique_values.astype(bool) if self.kind == "boolean" else unique_values
        return Column("factor", codes, levels.tolist(), missing_mask=self.missing_mask)

    def to_numpy(self) -> Array:
        """Return a new array of the values, in the form that user-defined functions receive.

        A factor gives an object array of levels, with None where missing. A matrix has shape
        (n_rows, n_columns). Any other column is converted by `to_float64`.
        """
        if self.kind == "factor":
            return np.array([*self.levels, None], dtype=object)[self.values]
        return self.values.T.copy() if self.kind == "matrix" else self.to_float64().copy()

    def to_pandas(self) -> Array | ExtensionArray:
        """Return a pandas or NumPy array that `from_pandas` converts back to this column."""
        if self.kind == "factor" and self.ordered:
            categories: pd.Index = pd.Index(self.levels, tupleize_cols=False)
            return pd.Categorical.from_codes(self.values, categories)
        if self.kind == "factor":
            return self.to_numpy()
        if self.timezone is not None:
            return pd.DatetimeIndex(self.values, tz="UTC").tz_convert(self.timezone).array
        if self.missing_mask is None or self.values.dtype.kind in "fM":
            return self.values
        values = pd.array(self.values)
        values[self.missing_mask] = None  # type: ignore[index]
        return values


@dataclass(eq=False)
class Batch:
    """A set of rows from some columns of a source, with their position in that source.

    Attributes
    ----------
    columns : dict of str to Column
        The columns by name, each of length n_rows.
    row_indices : range or ndarray of shape (n_rows,)
        Positions in `index`, or row numbers in the input if `index` is None.
    index : pandas.Index or None
        The row labels of the table that the rows were taken from.
    origin : str
        The name of the file or partition, for error messages.
    start : int
        The number of observations in use that precede this batch.
    frequencies : ndarray of shape (n_rows,) or None
        The frequency weight of each row. None if all are 1.
    cache : dict
        Per-row arrays computed from the columns. `take_rows` subsets them, and
        `dataclasses.replace` discards them.
    """

    columns: dict[str, Column]
    row_indices: range | IndexArray
    index: pd.Index | None = None
    origin: str = "the data"
    start: int = 0
    frequencies: Array | None = None
    cache: dict[object, Array] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.row_indices)

    def take_rows(self, rows: slice | IndexArray) -> Batch:
        """Return the rows selected by a slice or an index array. Only a slice advances `start`."""
        columns = {name: column.take_rows(rows) for name, column in self.columns.items()}
        source_indices, start = self.row_indices, self.start
        frequencies = None if self.frequencies is None else self.frequencies[rows]
        if isinstance(rows, slice):
            start += (
                (rows.start or 0)
                if frequencies is None
                else int(self._cumulative_frequencies[rows.start or 0])
            )
            row_indices = source_indices[rows]
        else:
            row_indices = (
                rows + source_indices.start
                if isinstance(source_indices, range)
                else source_indices[rows]
            )
        subset = Batch(columns, row_indices, self.index, self.origin, start, frequencies)
        subset.cache = {key: values[rows] for key, values in self.cache.items()}
        return subset

    @cached_property
    def _cumulative_frequencies(self) -> Array:
        """The sum of `frequencies` before each row, then the total, of shape (n_rows + 1,)."""
        return np.asarray(np.r_[0, self.frequencies].cumsum())

    @property
    def observation_count(self) -> int:
        """The number of rows, each counted with its frequency weight."""
        return len(self) if self.frequencies is None else int(self.frequencies.sum())

    def compute_weights(self, column_name: str | None) -> FloatArray | None:
        """Return the column `column_name` times `frequencies`, of shape (n_rows,).

        Either factor may be absent. Return None if both are.
        """
        frequencies = None if self.frequencies is None else self.frequencies.astype(float)
        if column_name is None:
            return frequencies
        weights = self.columns[column_name].to_float64()
        return weights if frequencies is None else weights * frequencies

    def get_row_labels(self) -> pd.Index:
        """Return the rows' labels from `index`, or their row numbers if there is no index."""
        if self.index is None:
            return pd.Index(self.row_indices)
        row_indices = self.row_indices
        return self.index[
            slice(row_indices.start, row_indices.stop)
            if isinstance(row_indices, range)
            else row_indices
        ]

    def to_pandas(self) -> pd.DataFrame:
        """Return the columns as a DataFrame, indexed by the row labels."""
        columns = {name: column.to_pandas() for name, column in self.columns.items()}
        return pd.DataFrame(columns, self.get_row_labels())

    def compute_missing_mask(self) -> MaskArray | None:
        """Return a boolean mask of the rows with a missing value in any column, or None if none."""
        return combine_masks(column.missing_mask for column in self.columns.values())


def concatenate_batches(batches: Sequence[Batch]) -> Batch:
    """Concatenate `batches` by row, preserving their row labels and frequencies.

    If there are several batches, factor levels are recoded in order of first appearance.
    """

    def concatenate_columns(chunks: list[Column]) -> Column:
        chunk_masks = [
            np.zeros(len(chunk), bool) if chunk.missing_mask is None else chunk.missing_mask
            for chunk in chunks
        ]
        missing_mask = drop_empty_mask(np.concatenate(chunk_masks))
        if all(chunk.kind != "factor" for chunk in chunks):
            return replace(
                chunks[0],
                values=np.concatenate([chunk.values for chunk in chunks]),
                missing_mask=missing_mask,
            )
        codes, levels = pd.factorize(np.concatenate([chunk.factor.to_numpy() for chunk in chunks]))
        return Column("factor", codes, levels.tolist(), missing_mask=missing_mask)

    first_batch, *other_batches = batches
    if not other_batches:
        return first_batch
    columns = {
        name: concatenate_columns([batch.columns[name] for batch in batches])
        for name in first_batch.columns
    }
    index = first_batch.get_row_labels().append([batch.get_row_labels() for batch in other_batches])
    frequencies = (
        None
        if first_batch.frequencies is None
        else np.r_[tuple(batch.frequencies for batch in batches)]
    )
    return Batch(columns, range(len(index)), index, frequencies=frequencies)


def factorize_columns(columns: Sequence[Column]) -> tuple[IndexArray, list[tuple[Level, ...]]]:
    """Encode each row's combination of levels in `columns` as an integer.

    Return the codes, of shape (n_rows,) and -1 where any value is missing, and the tuple of levels
    for each code, in order of first appearance.
    """
    factors = [column.factor for column in columns]
    complete_rows = np.flatnonzero(np.all([factor.values >= 0 for factor in factors], axis=0))
    group_ids = np.zeros(len(complete_rows), np.int64)
    for factor in factors:
        group_ids = pd.factorize(group_ids * len(factor.levels) + factor.values[complete_rows])[0]
    codes = np.full(len(factors[0]), -1)
    representative_rows = np.zeros(group_ids.max(initial=-1) + 1, np.intp)
    codes[complete_rows], representative_rows[group_ids] = group_ids, complete_rows
    return codes, list(
        zip(*(factor.take_rows(representative_rows).to_numpy() for factor in factors), strict=True)
    )


def normalize_unicode(text: str) -> str:
    """Return `text` in normal form NFC, so that composed and decomposed accents compare equal."""
    return unicodedata.normalize("NFC", text)


def compute_batch_size(columns: Sequence[str]) -> int:
    """Return the number of rows per batch: about 2**22 values, but from 1024 to 2**17 rows."""
    return max(min(2**17, 2**22 // max(len(columns), 1)), 1024)


def find_index_columns(schema: pa.Schema) -> list[str]:
    """Return the names of the columns of the Arrow `schema` that store a pandas index."""
    index_columns = (schema.pandas_metadata or {}).get("index_columns", [])
    return [
        name for name in schema.names if name in index_columns or name.startswith("__index_level_")
    ]


def drop_empty_mask(mask: MaskArray) -> MaskArray | None:
    """Return `mask`, or None if it is all False."""
    return mask if np.count_nonzero(mask) else None
