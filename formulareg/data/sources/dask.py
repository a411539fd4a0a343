"""Sources that run on Dask. Tasks are sent to the partitions, and only their results return."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import batched
from typing import Any, override

import dask.dataframe as dd
import pandas as pd
from dask import compute, delayed
from dask.dataframe.utils import make_meta
from dask.delayed import Delayed

from formulareg.data.columns import Batch, normalize_unicode
from formulareg.data.sources.base import PartitionTask, RowResults, Source
from formulareg.data.sources.files import FileSource
from formulareg.data.sources.in_memory import PandasTableSource
from formulareg.runtime.merging import merge_all
from formulareg.runtime.progress import track_progress

# The number of results merged by a node of the reduction tree, or held by `iter_results`.
_FAN_IN = 8


class DaskFrameSource(Source):
    """A Dask DataFrame, with one batch for each partition."""

    def __init__(self, frame: dd.DataFrame) -> None:
        self._frame = frame
        self._column_keys = {normalize_unicode(str(key)): key for key in frame.columns}
        self.names = PandasTableSource(make_meta(frame)).names
        self.index_names = self.names[len(self._column_keys) :]

    def _select_columns(self, columns: Sequence[str]) -> dd.DataFrame:
        """Select `columns`, or the first column if there are none, so that rows can be counted."""
        return self._frame[
            [
                self._column_keys[name]
                for name in columns or self.names[:1]
                if name in self._column_keys
            ]
        ]

    def _build_leaf_tasks(
        self, columns: Sequence[str], task: PartitionTask[object]
    ) -> list[Delayed]:
        """Return a delayed call of `task` for each partition, in order."""
        delayed_task = delayed(
            partial(_run_on_partition, columns, task), name=None, pure=False, traverse=False
        )
        return [
            delayed_task(partition_index, partition)
            for partition_index, partition in enumerate(self._select_columns(columns).to_delayed())
        ]

    @override
    def map_partitions[T](self, columns: Sequence[str], task: PartitionTask[T]) -> Iterator[T]:
        return (leaf.compute() for leaf in self._build_leaf_tasks(columns, task))

    @override
    def reduce[T](self, columns: Sequence[str], task: PartitionTask[T]) -> T:
        merged_result: T = _compute_tree_reduction(self._build_leaf_tasks(columns, task))
        return merged_result

    @override
    def iter_results[T](self, columns: Sequence[str], task: Callable[[Batch], T]) -> Iterator[T]:
        leaves = self._build_leaf_tasks(columns, lambda _, batches: task(next(batches)))
        for window in batched(leaves, _FAN_IN, strict=False):
            yield from compute(*window)

    @override
    def map_rows[T: RowResults](self, columns: Sequence[str], task: Callable[[Batch], T]) -> T:
        selected_frame = self._select_columns(columns)
        empty_result = task(Batch({}, range(0), make_meta(selected_frame).index))
        lazy_results: T = selected_frame.map_partitions(
            lambda partition: task(PandasTableSource(partition).load_batch(columns)),
            meta=empty_result,
        )
        return lazy_results


class DaskFileSource(FileSource):
    """A `FileSource` whose schema inference and reductions run as one Dask task per file."""

    @override
    def _reduce_partitions[T](self, function: Callable[[int], T]) -> T:
        delayed_task = delayed(function, name=None, pure=False, traverse=False)
        merged_result: T = _compute_tree_reduction(
            [delayed_task(partition_index) for partition_index in range(len(self.partitions))]
        )
        return merged_result

    @override
    def reduce[T](self, columns: Sequence[str], task: PartitionTask[T]) -> T:
        self._infer_schema(columns)
        return self._reduce_partitions(partial(self._run_partition_task, columns, task))


def _compute_tree_reduction(leaves: list[Delayed]) -> Any:
    """Compute the delayed `leaves`, and merge their results in order by a tree reduction."""
    tree_level = leaves
    while len(tree_level) > 1:
        tree_level = [
            delayed(merge_all)(tree_level[i : i + _FAN_IN])
            for i in range(0, len(tree_level), _FAN_IN)
        ]
    with track_progress("Computing", len(leaves)) as advance:
        return _compute_with_progress(tree_level[0], leaves, advance)


def _run_on_partition[T](
    columns: Sequence[str], task: PartitionTask[T], partition_index: int, partition: pd.DataFrame
) -> T:
    """Return the result of `task` for `columns` of `partition`, passed as a single batch."""
    batch = PandasTableSource(partition).load_batch(columns)
    batch.origin = f"partition {partition_index}"
    return task(partition_index, iter([batch]))


def _compute_with_progress(
    root_task: Delayed, leaves: list[Delayed], advance: Callable[[float], None]
) -> object:
    """Compute `root_task` on the current scheduler, calling `advance(1)` as each leaf finishes."""
    from dask.base import get_scheduler

    client = getattr(get_scheduler(), "__self__", None)
    if client is not None and "distributed" in sys.modules:
        from distributed import as_completed

        root_future, *leaf_futures = client.compute([root_task, *leaves])
        try:
            completed_futures = as_completed(leaf_futures, loop=client.loop)
            del leaf_futures  # lets the cluster free each leaf's result once it is merged
            for _ in completed_futures:
                advance(1)
            return root_future.result()
        finally:
            with suppress(OSError):
                root_future.cancel()
    leaf_keys = {leaf.key for leaf in leaves}
    # The schedulers take a callback as the tuple (start, start_state, pretask, posttask, finish).
    callback = None, None, None, lambda key, *_: advance(key in leaf_keys), None
    return root_task.compute(callbacks=[callback])
