"""Moments of the training and held-out rows of one fold, without leakage between them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np

from formulareg.design.blocks import Block
from formulareg.errors import DataError, SettingError
from formulareg.estimation.fixed_effects.projection import AbsorbedEffects
from formulareg.estimation.folds import Folds, list_fold_keys, summarize_folds
from formulareg.estimation.limits import check_moments_memory
from formulareg.estimation.moments import Moments
from formulareg.type_aliases import FoldsLike, MaskArray

if TYPE_CHECKING:
    from formulareg.estimation.problem import Problem


@dataclass(frozen=True, eq=False)
class FoldMoments:
    """The moments of one train/test split.

    Attributes
    ----------
    training : Moments
        The moments of the training rows, with any fixed effects projected out.
    held_out : Moments or None
        The moments of the held-out rows, minus the fixed effects of the training rows. None if
        no held-out row is estimable.
    training_total : Moments or None
        The moments of the training rows before projection. None without fixed effects.
    """

    training: Moments
    held_out: Moments | None
    training_total: Moments | None = None

    @classmethod
    def from_problem(cls, problem: Problem, folds: Folds, fold_index: int) -> FoldMoments:
        """Compute the moments of the split that holds out fold `fold_index`."""
        check_moments_memory(problem, 3 * folds.fold_count)
        keys = list_fold_keys(problem.design)
        reduce = partial(problem.reduce_unprojected, keys=keys, positions=True)

        def reduce_training[T](task: Callable[[Block], T]) -> T:
            return cast("T", reduce(partial(_run_on_folds, folds, folds.trains(fold_index), task)))

        def reduce_held_out(task: Callable[[Block], Moments | None]) -> Moments | None:
            fold_mask = np.arange(folds.fold_count) == fold_index
            return reduce(partial(_run_on_folds, folds, fold_mask, task))

        if not problem.design.model_spec.absorbed_effects:
            return cls(reduce_training(Moments.from_block), reduce_held_out(Moments.from_block))
        absorbed_effects, training = problem.estimate_fixed_effects(reduce_training)
        return cls(
            training,
            reduce_held_out(partial(_compute_held_out_moments, absorbed_effects)),
            absorbed_effects.total_moments,
        )


def compute_moments_by_fold(problem: Problem, folds: FoldsLike, seed: int) -> list[Moments]:
    """Return the moments of each fold, from one pass. See `Problem.fold_moments`."""
    if problem.design.model_spec.absorbed_effects:
        raise SettingError(
            "fold_moments does not support fixed effects, which each fold must estimate "
            "separately. Call problem.split_moments(folds, seed, part) instead."
        )
    fold_split = problem.folds(folds, seed)
    check_moments_memory(problem, fold_split.fold_count)
    moments_by_fold = problem.reduce(
        partial(summarize_folds, Moments.from_block, fold_split),
        keys=list_fold_keys(problem.design),
        positions=True,
        use_sparse=problem.use_sparse,
        min_block_rows=min(1024 * fold_split.fold_count, 2**21 // (problem.width + 1)),
    )
    if len(moments_by_fold) < fold_split.fold_count:
        raise DataError("A cross-validation fold has no rows. Reduce folds.")
    return [moments_by_fold[index] for index in range(fold_split.fold_count)]


def _run_on_folds[T](
    folds: Folds, fold_mask: MaskArray, task: Callable[[Block], T], block: Block
) -> T | None:
    """Run `task` on the rows of `block` in the folds of `fold_mask`; None if there are none."""
    block = folds.select_rows(fold_mask, block)
    return task(block) if len(block) else None


def _compute_held_out_moments(absorbed_effects: AbsorbedEffects, block: Block) -> Moments | None:
    """Return the moments of the estimable rows of `block`, demeaned by the training effects.

    An unseen level gets the average effect. Returns None if no row is estimable.
    """
    block = block.take_rows(np.flatnonzero(~absorbed_effects.is_disconnected(block)))
    return Moments.from_block(absorbed_effects.demean_block(block)) if len(block) else None
