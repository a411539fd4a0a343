"""Cross-validation folds that do not depend on batching, and the aggregation of fold errors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, cast

import numpy as np
from numpy.typing import ArrayLike

from formulareg.design.blocks import Block
from formulareg.design.column_blocks import split_indices_by_code
from formulareg.errors import SettingError
from formulareg.runtime.arrays import Array
from formulareg.runtime.threads import map_parallel
from formulareg.type_aliases import FloatArray, FoldsLike, IndexArray, MaskArray

if TYPE_CHECKING:
    from formulareg.design.design import Design


# Random folds repeat after this many positions, so that their memory does not grow with the data.
_MAX_CYCLE_LENGTH = 2**18


@dataclass(frozen=True, eq=False)
class Folds:
    """A partition of the rows into folds: at random by position, by label, or by time period.

    Each fold is held out in turn. With time periods, the first is never held out, and only the
    periods before the held-out one are used for training.

    Attributes
    ----------
    fold_count : int
        The number of folds, including a first period that is never held out.
    seed : int or None
        The seed of the random assignment. None for folds by label or by period.
    position_count : int
        The number of observations or clusters that are assigned at random.
    period_starts : ndarray of shape (fold_count - 1,) or None
        The first time of each period after the first. None unless the folds are periods.
    """

    fold_count: int
    seed: int | None = None
    position_count: int = 0
    period_starts: Array | None = None

    @classmethod
    def from_setting(
        cls, setting: FoldsLike, seed: int, design: Design, key: str = "folds"
    ) -> Folds:
        """Build the folds that the user's `folds=` value, `setting`, specifies for `design`.

        If `design.keys` contains `key`, its labels are the folds. Otherwise `setting` is the number
        of held-out folds, which are time periods if `design` has a time column, or a string for
        leave-one-out. Raises `SettingError` if the data cannot be split in that way.
        """
        rows = design.rows
        if key in design.keys:
            if (fold_count := len(design.keys[key])) < 2:
                raise SettingError(
                    "folds must have at least two distinct labels, but has only one."
                )
            return cls(fold_count)
        setting = cast("int | str", setting)  # labels are in `design.keys`
        if design.time is not None:
            return cls._from_time_periods(setting, seed, design)
        fold_count = rows.nobs if isinstance(setting, str) else int(setting)
        if not 2 <= fold_count <= rows.nobs:
            raise SettingError(
                f"There are more folds ({max(fold_count, 2):,}) than rows ({rows.nobs:,}). Reduce "
                "folds."
            )
        return cls(fold_count, seed, max(design.position_count, fold_count))

    @classmethod
    def _from_time_periods(cls, setting: int | str, seed: int, design: Design) -> Folds:
        """Split like scikit-learn's `TimeSeriesSplit`, but keep rows with equal times together."""
        if isinstance(setting, str) or seed:
            raise SettingError(
                "When time is set, cross-validation uses forward-chaining folds, so folds must "
                "be an integer and seed must be omitted. For other folds, give a fold label for "
                "each row."
            )
        row_count = design.rows.nobs
        period_size = max(row_count // (int(setting) + 1), 1)
        ranks = row_count - period_size * np.arange(int(setting), 0, -1)
        period_starts = np.unique(design.find_times_at_ranks(np.r_[0, ranks[ranks > 0]]))[1:]
        if len(period_starts) < 2:
            raise SettingError(
                "Forward-chaining cross-validation requires at least three distinct times."
            )
        return cls(len(period_starts) + 1, period_starts=period_starts)

    @property
    def tested(self) -> range:
        """The indices of the folds that are held out in turn."""
        return range(int(self.period_starts is not None), self.fold_count)

    def trains(self, held_out: int) -> MaskArray:
        """Return a mask of shape (fold_count,) of the training folds when `held_out` is tested."""
        fold_indices = np.arange(self.fold_count)
        return np.asarray(
            fold_indices != held_out if self.period_starts is None else fold_indices < held_out
        )

    @cached_property
    def _cycle(self) -> IndexArray:
        """The random fold of each position. The folds are balanced, and unrelated to the order."""
        max_length = -(-_MAX_CYCLE_LENGTH // self.fold_count) * self.fold_count
        length = min(self.position_count, max_length)
        return np.random.default_rng(self.seed).permutation(length) % self.fold_count

    def assign_rows(self, start: int, row_count: int, keys: Mapping[str, Array]) -> IndexArray:
        """Return the fold of `row_count` rows from position `start`, of shape (n_rows,).

        Folds by period read `keys["time"]`, and folds by label `keys["folds"]`. Random folds use
        `keys["position"]` if present, so that rows with the same position (a cluster, or the
        copies of a resampled row) share a fold.
        """
        if self.period_starts is not None:
            return np.searchsorted(self.period_starts, keys["time"], side="right")
        if self.seed is None:
            return keys["folds"]
        positions = keys["position"] if "position" in keys else np.arange(start, start + row_count)
        return np.asarray(self._cycle[positions % len(self._cycle)])

    def count_selected_observations(
        self, fold_mask: MaskArray, start: int, frequencies: IndexArray, keys: Mapping[str, Array]
    ) -> IndexArray:
        """Count each row's observations in the folds of `fold_mask`; the shape is (n_rows,).

        Row i represents `frequencies[i]` observations. Random folds assign these individually, as
        if the row were repeated, unless `keys` has a "position". `start` and `keys` are as in
        `assign_rows`.
        """
        if self.seed is None or "position" in keys:
            return np.asarray(
                frequencies * fold_mask[self.assign_rows(start, len(frequencies), keys)]
            )
        # Difference the cumulative count of selected observations at the row boundaries.
        boundaries, cycle_length = np.r_[0, frequencies.cumsum()], len(self._cycle)
        fold_indices = self.assign_rows(start, min(boundaries[-1], cycle_length), {})
        cumulative_counts = np.r_[0, fold_mask[fold_indices].cumsum()]
        cycle_counts, offsets = np.divmod(boundaries, cycle_length)
        return np.asarray(
            np.diff(cycle_counts * cumulative_counts[-1] + cumulative_counts[offsets])
        )

    def select_rows(self, fold_mask: MaskArray, block: Block) -> Block:
        """Return a new block with the observations of `block` in the folds of `fold_mask`."""
        if block.counts is not None:
            return block.with_counts(
                self.count_selected_observations(fold_mask, block.start, block.counts, block.keys)
            )
        return block.take_rows(
            np.flatnonzero(fold_mask[self.assign_rows(block.start, len(block), block.keys)])
        )


def iter_fold_blocks(folds: Folds | None, block: Block) -> Iterator[tuple[int, Block]]:
    """Yield `(fold_index, fold_block)` for each fold that has observations in `block`.

    If `folds` is None, `block` itself is fold 0.
    """
    if folds is None:
        yield 0, block
        return
    if block.counts is not None and folds.seed is not None and "position" not in block.keys:
        for fold_index in range(folds.fold_count):
            frequencies = folds.count_selected_observations(
                np.arange(folds.fold_count) == fold_index, block.start, block.counts, {}
            )
            if frequencies.any():
                yield fold_index, block.with_counts(frequencies)
        return
    row_folds = folds.assign_rows(block.start, len(block), block.keys)
    for row_indices in split_indices_by_code(row_folds):
        yield int(row_folds[row_indices[0]]), block.take_rows(row_indices)


def summarize_folds[T](
    summarize: Callable[[Block], T], folds: Folds | None, block: Block
) -> dict[int, T]:
    """Apply `summarize` to the rows of each fold in `block`. Without `folds`, all are in fold 0."""
    return {index: summarize(fold_block) for index, fold_block in iter_fold_blocks(folds, block)}


def compute_cv_errors(
    evaluate_fold: Callable[[int], tuple[ArrayLike, ArrayLike]],
    fold_indices: Sequence[int],
    threads: int | None = 1,
) -> tuple[FloatArray, FloatArray]:
    """Return the weighted mean held-out error of each model, and its standard error.

    `evaluate_fold(fold_index)` refits without that fold, and returns each model's mean error on it
    and the total weight of the scored rows. The two are broadcast together, and both results have
    that shape. Folds of zero weight are ignored. The standard error is defined as glmnet's `cvsd`.
    """
    results = map_parallel(evaluate_fold, fold_indices, "Cross-validating", threads)
    stacked_results = np.array([np.broadcast_arrays(*result) for result in results])
    return aggregate_fold_errors(*stacked_results.swapaxes(0, 1))


def aggregate_fold_errors(
    fold_errors: FloatArray, weights: FloatArray, counts: FloatArray | int = 1
) -> tuple[FloatArray, FloatArray]:
    """Return the result of `compute_cv_errors` from arrays whose first axis is the fold.

    Each fold represents `counts` identical ones.
    """
    weights, fold_count = weights * counts, ((weights > 0) * counts).sum(axis=0)
    fold_errors, total_weight = np.where(weights > 0, fold_errors, 0), weights.sum(axis=0)
    with np.errstate(all="ignore"):
        mean = (fold_errors * weights).sum(axis=0) / total_weight
        variance = ((fold_errors - mean) ** 2 * weights).sum(axis=0) / total_weight
        return mean, np.sqrt(variance / (fold_count - 1))


def list_fold_keys(design: Design) -> list[str]:
    """Return the `keys` to pass to `reduce` so that rows can be assigned to folds."""
    return [name for name in ("folds", "time") if design.has_key(name)]
