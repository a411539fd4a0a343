"""Selection of the complete rows with positive weight, and passes over them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import accumulate
from typing import Any, override

import numpy as np

from formulareg.advice import format_option_advice
from formulareg.data.columns import Batch, Column, ColumnKind, concatenate_batches
from formulareg.data.sources.base import PartitionTask, Source
from formulareg.design.rows.fingerprints import compute_batch_fingerprint, run_with_fingerprint
from formulareg.design.rows.missing_values import RequiredColumns
from formulareg.errors import DataError
from formulareg.messages import format_count, format_list
from formulareg.runtime.arrays import Array
from formulareg.runtime.merging import merge_all, merge_results
from formulareg.type_aliases import IndexArray, MaskArray

# `_DropCounts` has three types of key: a column or variable name counts its missing values,
# `(reason,)` counts the rows that a predicate dropped, and these integers count rows by outcome.
_INCOMPLETE_KEY, _ZERO_WEIGHT_KEY, _KEPT_KEY = 0, 1, 2
_DropCounts = dict[str | int | tuple[str], int]

LARGE_BATCH_ROWS = 50_000  # above this, managing threads is worth its overhead
MAX_FREQUENCY_WEIGHT = 10**12  # per row, so that sums of frequency weights stay exact
SAMPLE_BATCH_ROWS = 256
_SCALED_WEIGHTS_NOTE = (
    "The weights of the binary response are not integers, so they are not numbers of trials. They "
    "were scaled to sum to the effective sample size."
)
_TYPE_DESCRIPTIONS = {"number": "numbers", "boolean": "booleans", "date": "dates", "factor": "text"}


class IncompleteRowsError(DataError):
    """Raised if no usable row remains, or if a value is missing under `missing="raise"`."""


@dataclass(frozen=True, eq=False)
class RowFilter:
    """A callable that drops the unusable rows of a batch and counts them by reason.

    Attributes
    ----------
    missing : str
        The policy for missing values. Incomplete rows are dropped unless it is "raise".
    weights, freq_weights : str or None
        The names of the columns of prior weights and frequency weights.
    predicates : tuple of (str, callable)
        Further conditions, as `(reason, predicate)`. A predicate returns a boolean mask of the
        rows to keep, and `reason` describes the others in the notes.
    weight_scale : float
        A multiplier for the prior weights.
    """

    required_columns: RequiredColumns
    missing: str = "drop"
    weights: str | None = None
    freq_weights: str | None = None
    predicates: tuple[tuple[str, Callable[[Batch], MaskArray]], ...] = ()
    weight_scale: float = 1.0

    def __add__(self, other: RowFilter) -> RowFilter:
        """Return this filter, extended to require the columns that `other` requires."""
        return replace(self, required_columns=self.required_columns + other.required_columns)

    def __call__(self, batch: Batch) -> tuple[Batch, _DropCounts]:
        """Return the kept rows, with their frequencies and scaled weights, and the drop counts.

        Raise `DataError` for an invalid weight, and `IncompleteRowsError` for a missing value if
        `missing` is "raise".
        """
        drop_counts: _DropCounts = {}
        if len(batch) and (missing_masks := self.required_columns.compute_missing_masks(batch)):
            drop_counts = {
                name: int(np.count_nonzero(mask)) for name, mask in missing_masks.items()
            }
            if self.missing == "raise":
                raise IncompleteRowsError(
                    f"There are missing values in {_format_missing_counts(drop_counts)}."
                )
            complete_rows = np.flatnonzero(~reduce(np.logical_or, missing_masks.values()))
            drop_counts[_INCOMPLETE_KEY] = len(batch) - len(complete_rows)
            batch = batch.take_rows(complete_rows)
        # The batches of a fold already carry their own frequencies.
        if self.freq_weights is not None and batch.frequencies is None and len(batch):
            batch = replace(batch, frequencies=_read_frequency_weights(batch, self.freq_weights))
        if self.weights is not None and len(batch):
            _check_weights(batch, self.weights)
            if self.weight_scale != 1:
                scaled_weights = Column(
                    "number", batch.columns[self.weights].to_float64() * self.weight_scale
                )
                batch = replace(batch, columns=batch.columns | {self.weights: scaled_weights})
        if len(batch) and (weights := batch.compute_weights(self.weights)) is not None:
            nonzero_rows = np.flatnonzero(weights)
            if zero_weight_count := len(batch) - len(nonzero_rows):
                drop_counts[_ZERO_WEIGHT_KEY] = zero_weight_count
                batch = batch.take_rows(nonzero_rows)
        for reason, predicate in self.predicates:
            if len(batch) and len(kept_rows := np.flatnonzero(predicate(batch))) < len(batch):
                drop_counts[reason,] = drop_counts.get((reason,), 0) + len(batch) - len(kept_rows)
                batch = batch.take_rows(kept_rows)
        drop_counts[_KEPT_KEY] = len(batch)
        return batch, drop_counts


class UsedRows:
    """The rows of a `Source` that pass a `RowFilter`, readable in repeated passes.

    A row with a frequency weight represents that many observations. The constructor raises
    `IncompleteRowsError` if no row passes. For a streaming source, the first use of a count takes
    a pass, unless `reduce` has already run.

    Attributes
    ----------
    first_batch : Batch
        All used rows if the source is in memory, and otherwise a sample of its first nonempty
        batch.
    column_types : dict of str to ColumnKind
        The type of each column in `first_batch`, which later batches must match.
    """

    def __init__(self, source: Source, row_filter: RowFilter) -> None:
        self.source, self.row_filter = source, row_filter
        self.columns = list(row_filter.required_columns.columns)
        self.weights = row_filter.weights
        self._part_sizes: dict[int, int] | None = None  # None until the rows have been counted
        self._drop_counts: _DropCounts = {}
        self._fingerprints: dict[int, tuple[int, str]] = {}  # (hash, origin) by partition
        self.first_batch = self._read_first_batch()
        self.column_types = {name: column.kind for name, column in self.first_batch.columns.items()}
        # Unless rows were dropped, in-memory columns may be views of the caller's mutable arrays.
        self._is_view = source.is_in_memory and isinstance(self.first_batch.row_indices, range)
        self._memory_fingerprint = (
            compute_batch_fingerprint(self.first_batch) if self._is_view else None
        )

    def _read_first_batch(self) -> Batch:
        drop_counts: _DropCounts = {}
        for batch, part_drop_counts in self.source.map_partitions(
            self.columns, partial(_find_first_batch, self.row_filter, not self.source.is_in_memory)
        ):
            drop_counts = merge_results(drop_counts, part_drop_counts)
            if batch is not None:
                if self.source.is_in_memory:
                    self._part_sizes, self._drop_counts = {0: batch.observation_count}, drop_counts
                return batch
        reasons = [*self.source.describe_row_filters(), *self._format_drop_counts(drop_counts)]
        raise IncompleteRowsError(" ".join(["There are no rows to fit.", *reasons]))

    def reduce[T](self, task: Callable[[Batch], T], positions: bool = False) -> T:
        """Run `task` on each nonempty batch of used rows, and merge the results in row order.

        If `positions` is True, `batch.start` counts observations from the start of the data, which
        may take an extra pass. Otherwise it counts from the start of the partition.
        """
        if self.source.is_in_memory:
            return task(self.first_batch)
        part_task = partial(
            _reduce_part,
            self.row_filter,
            self.column_types,
            self.part_offsets if positions else {},
            task,
        )
        result: T
        result, self._part_sizes, self._drop_counts = self.run_checked_pass(part_task)
        return result

    def run_checked_pass(self, task: PartitionTask[object]) -> Any:
        """Run `task` on each unfiltered partition of the source, and return the merged result.

        Raise `DataError` if the data or its row order differs from that of the first pass.
        """
        try:
            result, fingerprints = self.source.reduce(
                self.columns, partial(run_with_fingerprint, task)
            )
        except Exception:
            # Changed data can make `task` fail before the check; if so, report the change.
            if self._fingerprints:
                self._check_fingerprints(
                    self.source.reduce(self.columns, partial(run_with_fingerprint, None))[1]
                )
            raise
        self._check_fingerprints(fingerprints)
        return result

    def _check_fingerprints(self, fingerprints: dict[int, tuple[int, str]]) -> None:
        self._fingerprints = self._fingerprints or fingerprints
        for part_index, (fingerprint, origin) in (fingerprints | self._fingerprints).items():
            if (
                not fingerprints.get(part_index, (None,))[0]
                == fingerprint
                == self._fingerprints.get(part_index, (None,))[0]
            ):
                raise DataError(
                    f"The data has changed since it was first read, in {origin}, or the order of "
                    "its rows is not stable. Sort it or load it into memory, and refit the model."
                )

    @property
    def has_float32(self) -> bool:
        """Whether any column has single precision."""
        return any(column.is_float32 for column in self.first_batch.columns.values())

    def check_unchanged(self) -> None:
        """Raise `DataError` if in-memory data was modified after it was first read.

        Streaming data is checked in every pass instead, by `run_checked_pass`.
        """
        if (
            self._is_view
            and compute_batch_fingerprint(self.first_batch) != self._memory_fingerprint
        ):
            raise DataError(
                "The data has changed since the fit: one of its arrays was modified in place. "
                "Refit the model."
            )

    @property
    def part_sizes(self) -> dict[int, int]:
        """The number of observations in each partition, by partition index."""
        if self._part_sizes is None:
            self.reduce(len)
        return self._part_sizes or {}

    @cached_property
    def part_offsets(self) -> dict[int, int]:
        """The number of observations before each partition, by partition index."""
        return dict(
            zip(self.part_sizes, accumulate(self.part_sizes.values(), initial=0), strict=False)
        )

    @property
    def nobs(self) -> int:
        """The number of observations: the rows, each counted by its frequency weight."""
        return sum(self.part_sizes.values())

    @property
    def row_count(self) -> int:
        """The number of rows, ignoring frequency weights."""
        return self._drop_counts[_KEPT_KEY] if self.part_sizes else 0

    @property
    def is_mostly_dropped(self) -> bool:
        """Whether more rows are known to be dropped for missing values than kept."""
        return (
            _INCOMPLETE_KEY in self._drop_counts
            and self._drop_counts[_INCOMPLETE_KEY] > self.row_count
        )

    def build_notes(self) -> list[str]:
        """Return the notes on how the data was read, filtered and weighted."""
        notes = [
            *self.source.get_read_notes(self.columns),
            *self.source.describe_row_filters(),
            *self.describe_dropped_rows(),
        ]
        return notes if self.row_filter.weight_scale == 1 else [*notes, _SCALED_WEIGHTS_NOTE]

    def describe_dropped_rows(self, include_hint: bool = True) -> list[str]:
        """Return a note for each reason that rows were dropped.

        With `include_hint`, suggest imputation if most rows had missing values.
        """
        return self._format_drop_counts(self._drop_counts, include_hint) if self.part_sizes else []

    def _format_drop_counts(self, drop_counts: _DropCounts, include_hint: bool = True) -> list[str]:
        notes, kept_count = [], drop_counts.get(_KEPT_KEY, 0)
        if dropped_count := drop_counts.get(_INCOMPLETE_KEY):
            note = (
                f"Dropped {format_count(dropped_count, 'row')} with missing values in "
                f"{_format_missing_counts(drop_counts)}."
            )
            if include_hint and dropped_count > kept_count and self.row_filter.missing != "impute":
                remaining_text = (
                    f" Fewer than half of the rows remain ({kept_count:,})." if kept_count else ""
                )
                note += (
                    f"{remaining_text} To keep rows with missing predictors, use "
                    f"{format_option_advice(missing='impute')}."
                )
            notes.append(note)
        if dropped_count := drop_counts.get(_ZERO_WEIGHT_KEY):
            notes.append(f"Dropped {format_count(dropped_count, 'row')} with zero weight.")
        for reason in dict(self.row_filter.predicates):
            if dropped_count := drop_counts.get((reason,)):
                notes.append(f"Dropped {format_count(dropped_count, 'row')} {reason}.")
        return notes

    def sample_observations(self, max_size: int) -> Batch:
        """Return up to `max_size` observations, sampled with a fixed seed, in data order.

        Observations are drawn without replacement, so only a row with a frequency weight above 1
        can appear more than once.
        """
        observation_indices = np.random.default_rng(0).choice(
            self.nobs, min(self.nobs, max_size), replace=False
        )
        return concatenate_batches(
            self.reduce(partial(_take_observations, np.sort(observation_indices)), positions=True)
        )

    def filter_rows(self, reason: str, predicate: Callable[[Batch], MaskArray]) -> UsedRows:
        """Return the rows where `predicate` is True. `reason` labels the others in the notes."""
        predicates = (*self.row_filter.predicates, (reason, predicate))
        filtered_rows = UsedRows(self.source, replace(self.row_filter, predicates=predicates))
        filtered_rows._fingerprints = self._fingerprints
        return filtered_rows

    def as_source(self, count_copies: Callable[[Batch], Array] | None) -> Source:
        """Return the used rows as a `Source`, optionally resampled by `count_copies`.

        `count_copies` maps a batch to a count for each row, and rows with count 0 are omitted. The
        counts replace the frequencies of a batch that has them; otherwise a row appears once.
        """
        return _RowSubsetSource(self, count_copies)


class _RowSubsetSource(Source):
    """The `Source` that `UsedRows.as_source` returns."""

    def __init__(self, rows: UsedRows, count_copies: Callable[[Batch], Array] | None) -> None:
        self.rows = rows
        self.names = rows.columns
        self.is_in_memory, self.is_loadable = rows.source.is_in_memory, rows.source.is_loadable
        self._run_subset_task = partial(
            _run_on_subset, rows.row_filter, rows.part_offsets, count_copies
        )

    @override
    def map_partitions[T](self, columns: Sequence[str], task: PartitionTask[T]) -> Iterator[Any]:
        return self.rows.source.map_partitions(
            list(dict.fromkeys([*self.names, *columns])),
            partial(self._run_subset_task, columns, task),
        )

    @override
    def reduce[T](self, columns: Sequence[str], task: PartitionTask[T]) -> Any:
        if self.is_in_memory:
            return super().reduce(columns, task)
        return self.rows.run_checked_pass(partial(self._run_subset_task, columns, task))


def find_empty_columns(source: Source, names: Sequence[str]) -> list[str]:
    """Return the columns among `names` that are missing in every row of `source`."""
    non_missing_counts = source.reduce(names, _count_non_missing) if names else None
    return [name for name, count in (non_missing_counts or {}).items() if not count]


def _count_non_missing(part_index: int, batches: Iterator[Batch]) -> dict[str, int] | None:
    """Return the count of non-missing values by column, or None for an empty partition."""
    counts: dict[str, int] | None = merge_all(
        {
            name: len(column) if column.missing_mask is None else int((~column.missing_mask).sum())
            for name, column in batch.columns.items()
        }
        for batch in batches
        if len(batch)
    )
    return counts


def _take_observations(observation_indices: IndexArray, batch: Batch) -> list[Batch]:
    """Return a row of `batch` for each of the sorted `observation_indices` that falls in it."""
    start, stop = np.searchsorted(
        observation_indices, [batch.start, batch.start + batch.observation_count]
    )
    row_indices = observation_indices[start:stop] - batch.start
    if batch.frequencies is not None:
        row_indices = np.searchsorted(batch.frequencies.cumsum(), row_indices, side="right")
    selected_batch = batch.take_rows(row_indices)
    return [
        Batch(selected_batch.columns, range(len(selected_batch)), selected_batch.get_row_labels())
    ]


def sample_evenly(batch: Batch, min_row_count: int = SAMPLE_BATCH_ROWS) -> Batch:
    """Return evenly spaced rows of `batch`: at least `min_row_count`, or all if it has fewer."""
    step = len(batch) // min_row_count
    return batch.take_rows(np.arange(0, len(batch), step)) if step > 1 else batch


def _check_weights(batch: Batch, name: str) -> None:
    column = batch.columns[name]
    if column.kind not in ("number", "boolean"):
        raise DataError(
            column.parse_error or f"Weights must be numbers, not {_TYPE_DESCRIPTIONS[column.kind]}."
        )
    values = column.to_float64()
    if values.min() < 0 or values.max() == np.inf:
        row_index = int(np.argmax((values < 0) | (values == np.inf)))
        raise DataError(
            "Weights must be finite and nonnegative, but the weight of row "
            f"{batch.get_row_labels()[row_index]} is {values[row_index]:g}."
        )


def _read_frequency_weights(batch: Batch, name: str) -> IndexArray:
    _check_weights(batch, name)
    values = batch.columns[name].to_float64()
    counts = np.rint(values)
    # The relative tolerance accepts integers that carry rounding error from earlier arithmetic.
    is_invalid = (np.abs(values - counts) > 1e-9 * counts) | (counts > MAX_FREQUENCY_WEIGHT)
    if is_invalid.any():
        row_index = int(is_invalid.argmax())
        raise DataError(
            f"freq_weights must be integers up to {MAX_FREQUENCY_WEIGHT:.0e}, but row "
            f"{batch.get_row_labels()[row_index]} has {values[row_index]:g}. For other weights, "
            "use weights=."
        )
    return np.asarray(counts, np.int64)


def _find_first_batch(
    row_filter: RowFilter, should_sample: bool, part_index: int, batches: Iterator[Batch]
) -> tuple[Batch | None, _DropCounts]:
    """Return a partition's first nonempty filtered batch (or None) and the drop counts so far."""
    drop_counts: _DropCounts = {}
    for batch, batch_drop_counts in map(row_filter, batches):
        drop_counts = merge_results(drop_counts, batch_drop_counts)
        if should_sample and len(batch):
            sample_batch = sample_evenly(batch)
            return Batch(
                sample_batch.columns, range(len(sample_batch)), sample_batch.get_row_labels()
            ), drop_counts
        if len(batch):
            return batch, drop_counts
    return None, drop_counts


def _iter_filtered_batches(
    row_filter: RowFilter, start: int, batches: Iterator[Batch]
) -> Iterator[tuple[Batch, _DropCounts]]:
    for batch, drop_counts in map(row_filter, batches):
        offset_batch = replace(batch, start=start)
        offset_batch.cache = batch.cache  # `replace` does not copy it
        yield offset_batch, drop_counts
        start += batch.observation_count


def _reduce_part[T](
    row_filter: RowFilter,
    column_types: dict[str, ColumnKind],
    part_offsets: dict[int, int],
    task: Callable[[Batch], T],
    part_index: int,
    batches: Iterator[Batch],
) -> tuple[T | None, dict[int, int], _DropCounts]:
    """Run `task` on the used rows of one partition.

    Return `(result, {part_index: observation_count}, drop_counts)`. Raise `DataError` if the type
    of a column differs from `column_types`.
    """

    def run_checked_task(batch: Batch) -> T:
        for name, column in batch.columns.items():
            if column.kind != column_types[name] and not column.parse_error:
                raise DataError(
                    f"Column {name!r} has {_TYPE_DESCRIPTIONS[column.kind]} in {batch.origin}, but "
                    f"{_TYPE_DESCRIPTIONS[column_types[name]]} in earlier rows."
                )
        return task(batch)

    results = merge_all(
        (
            run_checked_task(batch) if len(batch) else None,
            {part_index: batch.observation_count},
            drop_counts,
        )
        for batch, drop_counts in _iter_filtered_batches(
            row_filter, part_offsets.get(part_index, 0), batches
        )
    )
    empty_drop_counts: _DropCounts = {_KEPT_KEY: 0}
    return results or (None, {part_index: 0}, empty_drop_counts)


def _run_on_subset(
    row_filter: RowFilter,
    part_offsets: dict[int, int],
    count_copies: Callable[[Batch], Array] | None,
    columns: Sequence[str],
    task: PartitionTask[object],
    part_index: int,
    batches: Iterator[Batch],
) -> object:
    """Run `task` on the used rows of one partition, as `UsedRows.as_source` selects them."""

    def select_rows(batch: Batch) -> Batch:
        projected_batch = replace(
            batch, columns={name: batch.columns[name] for name in columns}, start=0
        )
        if count_copies is None:
            return projected_batch
        copy_counts = count_copies(batch)
        if batch.frequencies is not None:
            projected_batch.frequencies = copy_counts
        return projected_batch.take_rows(np.flatnonzero(copy_counts))

    nonempty_batches = (
        batch
        for batch, _ in _iter_filtered_batches(row_filter, part_offsets[part_index], batches)
        if len(batch)
    )
    return task(part_index, map(select_rows, nonempty_batches))


def _format_missing_counts(drop_counts: _DropCounts) -> str:
    """List the columns by decreasing count of missing values, since a long list is truncated."""
    names = sorted(
        (key for key in drop_counts if isinstance(key, str)), key=lambda name: -drop_counts[name]
    )
    return format_list(f"{format_option_name(name)} ({drop_counts[name]:,})" for name in names)


def format_option_name(column: str) -> str:
    """Return `weights` for a hidden column such as `(weights)`, and other names unchanged."""
    return column[1:-1] if column[:1] + column[-1:] == "()" else column
