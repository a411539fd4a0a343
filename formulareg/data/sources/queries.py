"""Arrow datasets and Polars lazy queries, which their own libraries read in batches."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import override

lazy import polars as pl
lazy import pyarrow as pa
lazy from pyarrow.dataset import Dataset, get_partition_keys

from formulareg.data.columns import Batch, compute_batch_size, find_index_columns, normalize_unicode
from formulareg.data.readers.registry import wrap_read_errors
from formulareg.data.sources.base import MAX_CACHE_BYTES, PartitionTask, Source
from formulareg.data.sources.in_memory import (
    ArrowTableSource,
    PolarsTableSource,
    TableSource,
    is_named_column,
)
from formulareg.errors import DataError
from formulareg.messages import format_list
from formulareg.runtime.progress import track_progress


class QuerySource(Source):
    """A source with a single partition, whose batches come from another library's scanner."""

    def __init__(self, names: Sequence[str]) -> None:
        self._original_names = {
            normalize_unicode(name): name for name in names if is_named_column(name)
        }
        self.names = list(self._original_names)

    @abstractmethod
    def _iter_tables(self, columns: list[str]) -> Iterator[TableSource]:
        """Yield consecutive batches of `columns`, which are named as in the underlying data."""

    @override
    def map_partitions[T](self, columns: Sequence[str], task: PartitionTask[T]) -> Iterator[T]:
        def iter_batches(start: int) -> Iterator[Batch]:
            for table in self._iter_tables(
                [self._original_names[name] for name in columns or self.names[:1]]
            ):
                row_indices = range(start, start := start + table.row_count)
                yield Batch(
                    table.load_batch(columns).columns, row_indices, None, "the query result"
                )
                advance(table.row_count)

        with track_progress("Reading", None) as advance:
            yield task(0, iter_batches(0))


class ArrowDatasetSource(QuerySource):
    """A `pyarrow.dataset.Dataset`, scanned again on every pass."""

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset.schema.names)
        self.dataset, self.index_names = dataset, find_index_columns(dataset.schema)

    @override
    def _iter_tables(self, columns: list[str]) -> Iterator[TableSource]:
        options = {
            "batch_size": compute_batch_size(columns),
            "batch_readahead": 2,
            "fragment_readahead": 1,
        }
        with wrap_read_errors("the data"):
            for batch, fragment in self.dataset.scanner(columns=columns, **options).scan_batches():
                # Arrow silently fills a column that a file lacks with nulls, and casts numbers to
                # booleans. Check the file's own schema for both.
                physical_types = dict(
                    zip(fragment.physical_schema.names, fragment.physical_schema.types, strict=True)
                )
                available_names = {
                    *physical_types,
                    *get_partition_keys(fragment.partition_expression),
                }
                columns_cast_to_bool = [
                    name
                    for name in columns
                    if batch[name].type == pa.bool_() != physical_types.get(name, pa.bool_())
                ]
                if invalid_columns := [
                    *(name for name in columns if name not in available_names),
                    *columns_cast_to_bool,
                ]:
                    path = getattr(fragment, "path", "A fragment")
                    formatted_names = format_list(map(repr, invalid_columns))
                    raise DataError(
                        f"In {path}, the column {formatted_names} is absent or has a different "
                        "type than in the first file."
                    )
                yield ArrowTableSource(
                    pa.table(batch).replace_schema_metadata(self.dataset.schema.metadata), ()
                )


class PolarsQuerySource(QuerySource):
    """A Polars LazyFrame.

    The latest result is cached if it is smaller than `MAX_CACHE_BYTES`, because a query such as
    `group_by` may return its rows in a different order on each run.
    """

    def __init__(self, query: pl.LazyFrame) -> None:
        self.query = query
        self._cache: dict[str, list[pl.DataFrame]] = {}
        with wrap_read_errors("the data", pl.exceptions.PolarsError):
            self._all_names = query.collect_schema().names()
        super().__init__(self._all_names)

    @override
    def _iter_tables(self, columns: list[str]) -> Iterator[TableSource]:
        cache_key, total_bytes = repr(columns), 0
        cached_frames: list[pl.DataFrame] = []
        with wrap_read_errors("the data", pl.exceptions.PolarsError):
            # Select by index, because Polars treats a name such as ^a$ as a regular expression.
            selection = pl.nth(list(map(self._all_names.index, columns)))
            collect_batches = self.query.select(selection).collect_batches
            for frame in self._cache.get(cache_key) or collect_batches(
                chunk_size=compute_batch_size(columns)
            ):
                total_bytes += frame.estimated_size()
                cached_frames = [*cached_frames, frame] if total_bytes < MAX_CACHE_BYTES else []
                yield PolarsTableSource(frame)
        self._cache = {cache_key: cached_frames}
