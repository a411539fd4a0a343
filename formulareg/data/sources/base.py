"""The abstract base class of data sources."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import chain

import pandas as pd
from numpy.typing import ArrayLike

from formulareg.data.columns import Batch
from formulareg.errors import DataError
from formulareg.messages import format_list
from formulareg.runtime.merging import merge_all

# Called once per partition, with the partition's index and an iterator over its batches.
type PartitionTask[T] = Callable[[int, Iterator[Batch]], T]
# The result of a task that computes one or more values for each row of a batch.
type RowResults = pd.Series | pd.DataFrame

# Limit on the parsed rows or query results that a source keeps for later passes.
MAX_CACHE_BYTES = 160 * 2**20


class Source(ABC):
    """A table that can be read repeatedly, as a sequence of partitions made of batches.

    Tasks may run on other threads or on Dask workers, so they must have no side effects.

    Attributes
    ----------
    names : sequence of str
        The column names, in Unicode normal form NFC.
    index_names : sequence of str
        The subset of `names` that label the rows. A formula's `.` excludes them.
    is_in_memory : bool
        Whether all rows are in memory, as a single batch.
    is_loadable : bool
        Whether a solver may load all rows at once.
    """

    names: Sequence[str]
    index_names: Sequence[str] = ()
    is_in_memory = False
    is_loadable = False

    def __repr__(self) -> str:
        storage_description = "in-memory" if self.is_in_memory else "streamed"
        return " ".join(
            [
                f"<{storage_description} data: {format_list(self.names, limit=12)}>",
                *self.describe_row_filters(),
            ]
        )

    @abstractmethod
    def map_partitions[T](self, columns: Sequence[str], task: PartitionTask[T]) -> Iterator[T]:
        """Yield the result of `task` for each partition in order, reading only `columns`."""

    def reduce[T](self, columns: Sequence[str], task: PartitionTask[T]) -> T:
        """Run `task` on every partition, and merge the results in order with `merge_all`."""
        merged_result: T = merge_all(self.map_partitions(columns, task))
        return merged_result

    def iter_results[T](self, columns: Sequence[str], task: Callable[[Batch], T]) -> Iterator[T]:
        """Yield the result of `task` for each batch in row order, holding few in memory at once."""
        return chain.from_iterable(
            self.map_partitions(columns, lambda _, batches: map(task, batches))
        )

    def map_rows[T: RowResults](self, columns: Sequence[str], task: Callable[[Batch], T]) -> T:
        """Concatenate the Series or DataFrames that `task` returns for each batch.

        If there are no batches, `task` is called on an empty one. For a Dask frame, the result is a
        lazy Dask collection.
        """
        results = self.reduce(columns, lambda _, batches: list(map(task, batches)))
        results = results or [task(Batch({}, range(0)))]
        return results[0] if len(results) == 1 else pd.concat(results)  # type: ignore[return-value]

    def frame(self) -> pd.DataFrame:
        """Return all rows and columns as a DataFrame. Every source that `scan` returns has this."""
        raise NotImplementedError

    def get_read_notes(self, columns: Sequence[str]) -> list[str]:
        """Return notes on the format details that were inferred in order to read `columns`."""
        return []

    def describe_row_filters(self) -> list[str]:
        """Return sentences that describe the row filters applied to this source, if any."""
        return []

    def load_batch(self, columns: Sequence[str]) -> Batch:
        """Return all rows of `columns` as one batch. Valid only if `is_in_memory` is True."""
        return next(self.map_partitions(columns, lambda _, batches: next(batches)))

    def copy(self) -> Source:
        """Return a source on which `attach_column` does not affect this one."""
        return self

    def has_column(self, name: str) -> bool:
        """Return whether there is a listed or hidden column called `name`."""
        return name in self.names or self.has_attached_column(name)

    def has_attached_column(self, name: str) -> bool:
        """Return whether the hidden column `name`, such as "(weights)", has been added."""
        return False

    def attach_column(self, name: str, values: ArrayLike) -> None:
        """Add an array or Series in place, as a hidden column that is not listed in `names`.

        A Series is aligned by its index. Raise `DataError` if `values` does not match the rows, or
        if the source is not in memory.
        """
        raise DataError(
            f"With streamed data, {name.strip('()')} must be a column name or an expression, not "
            "an array."
        )
