"""Detection of singletons: observations that are alone in a level of a fixed effect.

The fixed effect fits them exactly. They take part in estimation, as they would with dummy
variables. As in fixest, they are not counted in `nobs` or in small-sample corrections, and their
levels get no reported effect.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from formulareg.design.blocks import Block
from formulareg.formula.varying_slopes import VaryingSlopes
from formulareg.runtime.arrays import Array
from formulareg.type_aliases import IndexArray, MaskArray

SINGLETON_REASON = "in singleton levels of a fixed effect"

# For each fixed effect, an array whose first axis is its levels.
type _LevelSums = tuple[Array, ...]


@dataclass(frozen=True, eq=False)
class Singletons:
    """The singletons of a model, identified by their fixed-effect levels.

    Attributes
    ----------
    non_singleton_level_masks : tuple of ndarray of shape (n_levels,)
        For each fixed effect, a boolean mask of the levels that still have observations after the
        singletons are removed.
    singleton_count, non_singleton_count : int
        Numbers of observations, counting frequency weights.
    """

    non_singleton_level_masks: tuple[MaskArray, ...]
    singleton_count: int
    non_singleton_count: int

    def is_non_singleton(self, level_codes: Sequence[IndexArray]) -> MaskArray:
        """Return a mask of the rows that are not singletons, given their codes in each factor."""
        masks_and_codes = zip(self.non_singleton_level_masks, level_codes, strict=True)
        return np.asarray(np.all([mask[codes] for mask, codes in masks_and_codes], axis=0))


def find_singletons(
    reduce: Callable[[Callable[[Block], _LevelSums]], _LevelSums],
    level_counts: Sequence[int],
    varying_slopes: Sequence[VaryingSlopes] = (),
) -> Singletons:
    """Find the singletons iteratively, since removing one can create another.

    `reduce` runs a task on every block and merges the results, and is called at most twice.
    `level_counts` is the number of levels of each fixed effect. As in fixest, one that has slopes
    and no intercept, according to `varying_slopes`, makes no singletons.
    """
    row_counts = reduce(partial(_count_rows, level_counts))
    total_count = int(row_counts[0].sum())
    has_intercepts = [slopes.has_intercept for slopes in varying_slopes] or [True] * len(row_counts)
    pending_levels = [
        np.flatnonzero((counts == 1) & has_intercept)
        for counts, has_intercept in zip(row_counts, has_intercepts, strict=True)
    ]
    # When a level has one row left, its sums of codes are that row's codes in every factor, so
    # the row can be removed from all factors without another pass.
    code_sums = reduce(partial(_sum_codes, level_counts)) if any(map(len, pending_levels)) else ()
    while any(map(len, pending_levels)):
        factor_index = int(np.argmax(list(map(len, pending_levels))))
        candidates = pending_levels[factor_index]
        levels = np.unique(candidates[row_counts[factor_index][candidates] == 1])
        pending_levels[factor_index], removed_codes = levels[:0], code_sums[factor_index][levels]
        for other_index, codes in enumerate(removed_codes.T):
            np.subtract.at(row_counts[other_index], codes, 1)
            np.subtract.at(code_sums[other_index], codes, removed_codes)
            is_single = (row_counts[other_index][codes] == 1) & has_intercepts[other_index]
            pending_levels[other_index] = np.r_[pending_levels[other_index], codes[is_single]]
    remaining_count = int(row_counts[0].sum())
    return Singletons(
        tuple(counts > 0 for counts in row_counts), total_count - remaining_count, remaining_count
    )


def _count_rows(level_counts: Sequence[int], block: Block) -> _LevelSums:
    """Return, for each fixed effect, the number of observations in each level."""
    codes_and_counts = zip(block.fixed_effect_codes, level_counts, strict=True)
    return tuple(
        np.bincount(codes, block.counts, level_count) for codes, level_count in codes_and_counts
    )


def _sum_codes(level_counts: Sequence[int], block: Block) -> _LevelSums:
    """Return, for each fixed effect, the sums by level of the rows' codes in every fixed effect.

    Each array has shape (n_levels, n_fixed_effects).
    """
    code_sums = tuple(
        np.zeros((level_count, len(level_counts)), np.int64) for level_count in level_counts
    )
    for factor_sums, codes in zip(code_sums, block.fixed_effect_codes, strict=True):
        for other_index, other_codes in enumerate(block.fixed_effect_codes):
            np.add.at(factor_sums[:, other_index], codes, other_codes)
    return code_sums
