"""Views of a source with derived columns or filtered rows, both evaluated batch by batch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, override

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from formulareg.data.columns import Batch, Column
from formulareg.data.sources.base import PartitionTask, RowResults, Source
from formulareg.data.sources.in_memory import PandasTableSource

_ROW_MASK_COLUMN = "(kept)"


class DerivedColumn(NamedTuple):
    """The definition of a computed column, which shadows any earlier column with its name.

    Attributes
    ----------
    name : str
        The name of the computed column.
    input_columns : tuple of str
        The columns that `compute_column` reads from its batch.
    compute_column : callable
        Maps a `Batch` to the `Column` of its rows.
    is_listed : bool
        Whether the column appears in the view's `names`. If not, it is hidden.
    """

    name: str
    input_columns: tuple[str, ...]
    compute_column: Callable[[Batch], Column]
    is_listed: bool = False


@dataclass(eq=False, repr=False)
class SourceView(Source):
    """A source that adds derived columns and row filters to `base`.

    Derived columns are computed before filtering, so that a lag can refer to an excluded row.

    Attributes
    ----------
    base : Source
        The source of the input columns.
    derived_columns : tuple of DerivedColumn
        In evaluation order.
    filter_descriptions : tuple of str
        A phrase for each filter. If there are any, the last derived column named
        `_ROW_MASK_COLUMN` is the mask of the rows to keep.
    label_conditions : tuple of str
        The conditions of the filters that name row labels, which a saved model must omit.
    """

    base: Source
    derived_columns: tuple[DerivedColumn, ...] = ()
    filter_descriptions: tuple[str, ...] = ()
    label_conditions: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        listed_names = (column.name for column in self.derived_columns if column.is_listed)
        self.names = list(dict.fromkeys([*self.base.names, *listed_names]))
        self.index_names = self.base.index_names
        self.is_in_memory, self.is_loadable = self.base.is_in_memory, self.base.is_loadable

    @classmethod
    def from_source(cls, source: Source) -> SourceView:
        """Return `source` if it is already a view, and otherwise an unfiltered view of it."""
        return source if isinstance(source, SourceView) else cls(source)

    def with_columns(self, *derived_columns: DerivedColumn) -> SourceView:
        """Return a view with `derived_columns` evaluated after the existing ones."""
        return replace(self, derived_columns=self.derived_columns + derived_columns)

    def filter_rows(self, predicate: DerivedColumn, description: str) -> SourceView:
        """Return a view of the rows that pass the existing filters and where `predicate` is true.

        `description` completes the phrase "Only the rows ..." in the notes.
        """
        input_columns = (
            (*predicate.input_columns, _ROW_MASK_COLUMN)
            if self.filter_descriptions
            else predicate.input_columns
        )
        mask_column = DerivedColumn(
            _ROW_MASK_COLUMN,
            input_columns,
            partial(_compute_row_mask, predicate.compute_column, bool(self.filter_descriptions)),
        )
        return replace(
            self.with_columns(mask_column),
            filter_descriptions=(*self.filter_descriptions, description),
        )

    def without_filters(self) -> SourceView:
        """Return a view of all rows of `base`, with the same derived columns."""
        return replace(self, filter_descriptions=(), label_conditions=())

    def load_into_memory(self) -> SourceView:
        """Return an equivalent view whose `base` is in memory."""
        return (
            self if self.is_in_memory else replace(self, base=PandasTableSource(self.base.frame()))
        )

    def find_input_columns(self, columns: Sequence[str]) -> list[str]:
        """Return the base or listed columns that `columns` depend on, expanding hidden ones."""
        unlisted_columns = tuple(column for column in self.derived_columns if not column.is_listed)
        return SourceView(self.base, unlisted_columns)._build_read_plan(columns)[0]

    def _build_read_plan(
        self, columns: Sequence[str]
    ) -> tuple[list[str], Callable[[Batch], Batch]]:
        """Return the columns to read from `base`, and a function that converts each batch of them.

        The function computes the required derived columns, selects `columns` and filters the rows.
        """
        required_columns = dict.fromkeys(
            [*columns, _ROW_MASK_COLUMN] if self.filter_descriptions else columns
        )
        derived_columns: list[DerivedColumn] = []
        for derived_column in reversed(self.derived_columns):
            if derived_column.name in required_columns:
                del required_columns[derived_column.name]
                required_columns |= dict.fromkeys(derived_column.input_columns)
                derived_columns.insert(0, derived_column)
        is_filtered = bool(self.filter_descriptions)
        return list(required_columns), partial(_apply_view, derived_columns, is_filtered, columns)

    @override
    def map_partitions[T](self, columns: Sequence[str], task: PartitionTask[T]) -> Iterator[T]:
        base_columns, convert_batch = self._build_read_plan(columns)
        return self.base.map_partitions(
            base_columns, partial(_run_on_converted_partition, convert_batch, task)
        )

    @override
    def reduce[T](self, columns: Sequence[str], task: PartitionTask[T]) -> T:
        base_columns, convert_batch = self._build_read_plan(columns)
        return self.base.reduce(
            base_columns, partial(_run_on_converted_partition, convert_batch, task)
        )

    @override
    def iter_results[T](self, columns: Sequence[str], task: Callable[[Batch], T]) -> Iterator[T]:
        base_columns, convert_batch = self._build_read_plan(columns)
        return self.base.iter_results(base_columns, lambda batch: task(convert_batch(batch)))

    @override
    def map_rows[T: RowResults](self, columns: Sequence[str], task: Callable[[Batch], T]) -> T:
        base_columns, convert_batch = self._build_read_plan(columns)
        return self.base.map_rows(base_columns, lambda batch: task(convert_batch(batch)))

    @override
    def frame(self) -> pd.DataFrame:
        names = [name for name in self.names if name not in self.index_names]
        return self.map_rows(names, Batch.to_pandas)

    @override
    def get_read_notes(self, columns: Sequence[str]) -> list[str]:
        return self.base.get_read_notes(self._build_read_plan(columns)[0])

    @override
    def describe_row_filters(self) -> list[str]:
        return (
            [f"Only the rows {', and '.join(self.filter_descriptions)}."]
            if self.filter_descriptions
            else []
        )

    @override
    def copy(self) -> SourceView:
        return replace(self, base=self.base.copy())

    @override
    def has_attached_column(self, name: str) -> bool:
        return any(
            column.name == name for column in self.derived_columns
        ) or self.base.has_attached_column(name)

    @override
    def attach_column(self, name: str, values: ArrayLike) -> None:
        self.base.attach_column(name, values)


class BatchSource(Source):
    """An in-memory source that wraps a single `Batch` taken from another source."""

    is_in_memory = is_loadable = True

    def __init__(self, batch: Batch) -> None:
        self._batch, self.names = batch, list(batch.columns)

    @override
    def map_partitions[T](self, columns: Sequence[str], task: PartitionTask[T]) -> Iterator[T]:
        selected_columns = {name: self._batch.columns[name] for name in columns}
        yield task(0, iter([replace(self._batch, columns=selected_columns, start=0)]))


def _compute_row_mask(
    predicate: Callable[[Batch], Column], is_filtered: bool, batch: Batch
) -> Column:
    """Evaluate `predicate`, treating missing as false, and intersect it with any earlier mask."""
    is_true = predicate(batch).to_float64() == 1
    return Column(
        "boolean", is_true & batch.columns[_ROW_MASK_COLUMN].values if is_filtered else is_true
    )


def _apply_view(
    derived_columns: list[DerivedColumn], is_filtered: bool, names: Sequence[str], batch: Batch
) -> Batch:
    """Compute `derived_columns`, select `names`, and apply the row mask if `is_filtered`."""
    if not len(batch):
        empty_column = Column("number", np.zeros(0))
        return replace(
            batch, columns={name: batch.columns.get(name, empty_column) for name in names}
        )
    batch = replace(batch, columns=dict(batch.columns))
    for derived_column in derived_columns:
        batch.columns[derived_column.name] = derived_column.compute_column(batch)
    selected_batch = replace(batch, columns={name: batch.columns[name] for name in names})
    return (
        selected_batch.take_rows(np.flatnonzero(batch.columns[_ROW_MASK_COLUMN].values))
        if is_filtered
        else selected_batch
    )


def _run_on_converted_partition[T](
    convert_batch: Callable[[Batch], Batch],
    task: PartitionTask[T],
    partition_index: int,
    batches: Iterator[Batch],
) -> T:
    """Return the result of `task` for one partition, after `convert_batch` on each batch."""
    return task(partition_index, map(convert_batch, batches))
