"""In-memory sources for pandas, Arrow and Polars tables, and Arrow-to-pandas conversion."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypedDict, override

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import ArrayLike
from pandas.api.extensions import ExtensionArray

from formulareg.data.columns import Batch, Column, find_index_columns, normalize_unicode
from formulareg.data.conversion import from_arrow, from_pandas, list_labels
from formulareg.data.sources.base import PartitionTask, Source
from formulareg.errors import DataError
from formulareg.messages import format_count

if TYPE_CHECKING:
    import polars as pl

# The key in `DataFrame.attrs` for metadata from reading a file. Its value maps each column name
# to its `ReadMetadata`. The name "" has the notes on the whole table.
READ_METADATA_KEY = "formulareg.reading"

# The decoded JSON with which pandas describes one column in an Arrow schema.
type PandasColumnMetadata = dict[str, Any]


class ReadMetadata(TypedDict, total=False):
    """The properties of a column that were inferred while reading it.

    Attributes
    ----------
    notes : list of str
        Descriptions of the conversions applied, for the user. Always present.
    timezone : str or None
        The time zone of a date column.
    unparsed_cell : str
        The first cell that does not fit the inferred type, if there is one.
    parse_error : str
        The error message for `unparsed_cell`.
    """

    notes: list[str]
    timezone: str | None
    unparsed_cell: str
    parse_error: str


class TableSource(Source):
    """An in-memory table. Each column is converted to a `Column` on first use, and cached."""

    is_in_memory = is_loadable = True
    index: pd.Index | None = None

    def __init__(self, names: Iterable[object], row_count: int) -> None:
        self.names = [normalize_unicode(str(name)) for name in names]
        self.row_count = row_count
        self._column_indices = {name: column_index for column_index, name in enumerate(self.names)}
        self._columns: dict[str, Column] = {}

    @abstractmethod
    def _convert_column(self, column_index: int) -> Column:
        """Convert all rows of the column at `column_index` to a `Column`."""

    def get_column(self, name: str) -> Column:
        """Return the converted column. Raise `DataError` if several columns are called `name`."""
        if name not in self._columns:
            if len(self._column_indices) < len(self.names) and Counter(self.names)[name] > 1:
                raise DataError(
                    f"The data has more than one column named {name!r}. Rename or drop the "
                    "duplicates."
                )
            self._columns[name] = self._convert_column(self._column_indices[name])
        return self._columns[name]

    @override
    def map_partitions[T](self, columns: Sequence[str], task: PartitionTask[T]) -> Iterator[T]:
        yield task(0, iter([self.load_batch(columns)]))

    @override
    def load_batch(self, columns: Sequence[str]) -> Batch:
        return Batch(
            {name: self.get_column(name) for name in columns}, range(self.row_count), self.index
        )

    @override
    def copy(self) -> TableSource:
        source_copy = copy(self)
        source_copy._columns = dict(self._columns)
        return source_copy

    @override
    def has_attached_column(self, name: str) -> bool:
        return name in self._columns

    @override
    def attach_column(self, name: str, values: ArrayLike) -> None:
        display_name = name.strip("()")
        if isinstance(values, pd.Series):
            series = self._align_series(values, display_name)
        elif (value_count := _count_vector_values(values)) != self.row_count:
            actual_size = (
                f"shape {np.shape(values)}"
                if value_count is None
                else format_count(value_count, "value")
            )
            expected_size = format_count(self.row_count, "row")
            raise DataError(
                f"{display_name} must have one value for each of the {expected_size}, but has "
                f"{actual_size}."
            )
        else:
            series = pd.Series(values if isinstance(values, list) else np.asanyarray(values))
        self._columns[name] = from_pandas(series.rename(display_name).copy())

    def _align_series(self, values: pd.Series, display_name: str) -> pd.Series:
        index = self.load_batch([]).get_row_labels()
        if values.index.equals(index):
            return values
        if not values.index.is_unique or not index.isin(values.index).all():
            raise DataError(
                f"The index of {display_name} does not match the index of the data one to one. To "
                "match by position, pass an array."
            )
        return values.reindex(index)


class PandasTableSource(TableSource):
    """A snapshot of a pandas DataFrame. Named index levels are available as columns."""

    def __init__(self, frame: pd.DataFrame) -> None:
        # With copy-on-write, a shallow copy is unaffected by the caller's later modifications.
        self._frame = frame.copy(deep=False)
        self.index, self._column_labels = self._frame.index, self._frame.columns
        self._read_metadata: dict[str, ReadMetadata] = frame.attrs.get(READ_METADATA_KEY, {})
        if frame.attrs:
            self._frame.attrs = {}  # pandas would deep-copy `attrs` on every column access
        index_level_names = [
            name for name in self.index.names if name is not None and name not in frame
        ]
        self._column_keys = list_labels(frame.columns)
        self._column_count = len(self._column_keys)
        self._column_keys += index_level_names
        super().__init__(self._column_keys, len(self.index))
        self.index_names = self.names[self._column_count :]
        # pandas selects a column much faster from a range than from an index of strings.
        self._frame.columns = _get_range_index(self._column_count)

    @override
    def _convert_column(self, column_index: int) -> Column:
        key = self._column_keys[column_index]
        if column_index < self._column_count:
            column = from_pandas(self._frame[column_index], key)
        else:
            column = from_pandas(pd.Series(self._frame.index.get_level_values(key)))  # type: ignore[arg-type]
        column_metadata = self._read_metadata.get(self.names[column_index])
        if column_metadata and column.kind == "date":
            column.timezone = column.timezone or column_metadata.get("timezone")
        elif (
            column_metadata
            and not column.ordered
            and column_metadata.get("unparsed_cell") in column.levels
        ):
            # The unparsable cell is still present, so the error still applies.
            column.parse_error = column_metadata["parse_error"]
        return column

    @override
    def frame(self) -> pd.DataFrame:
        frame = self._frame.set_axis(self._column_labels.view(), axis="columns")
        frame.attrs = {READ_METADATA_KEY: self._read_metadata} if self._read_metadata else {}
        return frame

    @override
    def get_read_notes(self, columns: Sequence[str]) -> list[str]:
        return collect_read_notes(self._read_metadata, columns)


class ArrowTableSource(TableSource):
    """An Arrow table. `index_columns` label the rows, and default to the stored pandas index."""

    def __init__(self, table: pa.Table, index_columns: Sequence[str] | None = None) -> None:
        self.table = table
        index_names = find_index_columns(table.schema) if index_columns is None else index_columns
        self._pandas_metadata = get_pandas_column_metadata(table.schema)
        super().__init__(table.schema.names, table.num_rows)
        self.index_names = [name for name in index_names if is_named_column(name)]
        self.index = build_row_index(table, index_names)
        self.names = [name for name in self.names if is_named_column(name)]

    @override
    def _convert_column(self, column_index: int) -> Column:
        name, array = self.table.field(column_index).name, self.table.column(column_index)
        if _is_pandas_only_type(pandas_metadata := self._pandas_metadata.get(name, {})):
            return from_pandas(pd.Series(to_pandas(array, pandas_metadata), name=name))
        return from_arrow(array, name)


class PolarsTableSource(TableSource):
    """A snapshot of a Polars DataFrame, whose columns are converted through Arrow."""

    def __init__(self, frame: pl.DataFrame) -> None:
        self._frame = frame.clone()
        super().__init__(frame.columns, frame.height)

    @override
    def _convert_column(self, column_index: int) -> Column:
        import polars

        series = self._frame.to_series(column_index)
        if str(series.dtype).endswith("Int128"):  # Arrow has no 128-bit integer type
            series = series.cast(polars.Decimal(38, 0))
        return from_arrow(series.to_arrow(), series.name)


def _count_vector_values(values: ArrayLike) -> int | None:
    """Return the length of `values`, or None if it is not one-dimensional."""
    return len(values) if np.ndim(values) == 1 else None  # type: ignore[arg-type]


@lru_cache(64)
def _get_range_index(length: int) -> pd.RangeIndex:
    return pd.RangeIndex(length)


def collect_read_notes(read_metadata: dict[str, ReadMetadata], columns: Sequence[str]) -> list[str]:
    """Return the notes in `read_metadata` on the whole table, followed by those on `columns`."""
    return [
        note
        for name in ("", *columns)
        if name in read_metadata
        for note in read_metadata[name]["notes"]
    ]


def is_named_column(name: str) -> bool:
    """Return False for the placeholder name under which pandas stores an unnamed index level."""
    return not name.startswith("__index_level_")


def get_pandas_column_metadata(schema: pa.Schema) -> dict[str, PandasColumnMetadata]:
    """Return the column metadata that pandas stored in the Arrow `schema`, by field name."""
    columns = (schema.pandas_metadata or {}).get("columns", [])
    return {column.get("field_name"): column for column in columns}


def _is_pandas_only_type(pandas_metadata: PandasColumnMetadata) -> bool:
    """Return whether the column is a period or a categorical, which need pandas to convert.

    Arrow has no period type, and ignores the category order of an unordered dictionary.
    """
    is_period = pandas_metadata.get("numpy_type", "").startswith("period")
    return is_period or pandas_metadata.get("pandas_type") == "categorical"


def to_pandas(array: pa.ChunkedArray, pandas_metadata: PandasColumnMetadata) -> ExtensionArray:
    """Convert an Arrow chunked array to a pandas array.

    Periods and categoricals are restored from `pandas_metadata`. Other dictionaries are decoded
    unless they are ordered. Integers and booleans with nulls get a nullable dtype.
    """
    if pandas_metadata.get("numpy_type", "").startswith("period"):
        return _convert_to_dtype(array, pd.api.types.pandas_dtype(pandas_metadata["numpy_type"]))
    if _is_pandas_only_type(pandas_metadata) or getattr(array.type, "ordered", False):
        if not pa.types.is_dictionary(array.type):  # Parquet preserves only string categories
            return pd.Categorical(
                to_pandas(array, {}), ordered=pandas_metadata["metadata"]["ordered"]
            )
        values: pd.Categorical = array.to_pandas().array
        # Chunks are unified in order of appearance. If there are several and each has sorted
        # categories, sort the union too.
        chunk_categories = [
            chunk.dictionary.to_pylist()
            for chunk in array.chunks[: array.num_chunks * (array.num_chunks > 1)]
        ]
        is_sorted = chunk_categories and all(
            categories == sorted(categories) for categories in chunk_categories
        )
        return values.reorder_categories(sorted(values.categories)) if is_sorted else values
    if pa.types.is_dictionary(array.type):
        array = array.cast(array.type.value_type)
    if array.null_count and (pa.types.is_integer(array.type) or pa.types.is_boolean(array.type)):
        return _convert_to_dtype(array, pd.array(np.zeros(0, array.type.to_pandas_dtype())).dtype)
    converted: ExtensionArray = array.to_pandas(date_as_object=False).array
    return converted


def _convert_to_dtype(array: pa.ChunkedArray, dtype: Any) -> ExtensionArray:
    """Convert `array` to the pandas extension `dtype`. pandas-stubs omits `__from_arrow__`."""
    values: ExtensionArray = dtype.__from_arrow__(array)
    return values


def build_row_index(table: pa.Table, index_columns: Sequence[str]) -> pd.Index | None:
    """Build a pandas index from the `index_columns` that `table` has, or None if it has none."""
    pandas_metadata = get_pandas_column_metadata(table.schema) if index_columns else {}
    arrays = [
        to_pandas(table[name], pandas_metadata.get(name, {}))
        for name in index_columns
        if name in table.schema.names
    ]
    level_names = [name if is_named_column(name) else None for name in index_columns]
    if len(arrays) > 1:
        return pd.MultiIndex.from_arrays(arrays, names=level_names)
    return pd.Index(arrays[0], name=level_names[0]) if arrays else None
