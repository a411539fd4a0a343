"""Warm-started fits along a decreasing smoothness path, and cross-validation on that path."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from formulareg.design.blocks import Block
from formulareg.estimation.folds import Folds, compute_cv_errors
from formulareg.estimation.solution import CVCurve
from formulareg.runtime.progress import track_progress
from formulareg.solvers.lattices.calibration import LatticeOptimizer
from formulareg.solvers.lattices.interpolation import KeypointPositions
from formulareg.solvers.lattices.keypoints import LatticeInputs
from formulareg.solvers.lattices.parameterization import LatticeLayout
from formulareg.solvers.lattices.training_rows import LatticeTrainingData, split_into_batches
from formulareg.type_aliases import FloatArray

_SMOOTHNESS_GRID = np.array([100, 10, 1, 0.1, 0.01, 1e-3, 1e-4, 1e-5, 1e-6])
_MIN_COARSE_SMOOTHNESS = 1e-4  # below this, coarse calibrators are effectively unpenalized
_MAX_FINE_SMOOTHNESS = 0.1  # above this, fine calibrators are no more flexible than coarse ones
_MAX_MSE_RATIO = 1.05  # an MSE within this factor of the minimum is competitive
_MIN_SMOOTHNESS_TIMES_NOBS = 0.005  # a smoothness below this / n_rows has a negligible effect
_WARM_START_COUNT = 3  # number of larger smoothness values fitted before the requested one
_MAX_REFINEMENT_STEPS = 40
_MIN_THREADED_ROWS = 15_000  # with fewer rows, contention cancels the gain from threads


@dataclass(frozen=True, eq=False)
class KeypointCandidate:
    """A candidate number of keypoints per term, with the layout that it gives for `inputs`."""

    keypoint_count: int
    layout: LatticeLayout
    inputs: LatticeInputs

    @cached_property
    def positions(self) -> KeypointPositions:
        """The positions of all rows between this candidate's keypoints."""
        return KeypointPositions.from_columns(self.layout, self.inputs.columns)

    def create_optimizer(
        self, y: FloatArray, weights: FloatArray, smoothness: float
    ) -> LatticeOptimizer:
        """Return an optimizer for `y` and `weights`, of shape (n_rows,); weight 0 omits a row."""
        data = LatticeTrainingData(self.layout.basis, self.positions, y, weights)
        return LatticeOptimizer(self.layout, data, smoothness)


def fit_candidate(
    candidate: KeypointCandidate, block: Block, smoothness: float
) -> LatticeOptimizer:
    """Fit `candidate` to all rows at `smoothness`, and return the optimizer at its final iterate.

    The fit is warm-started from larger smoothness values, as in cross-validation, in order to reach
    the local optimum that cross-validation scored.
    """
    path = [*_SMOOTHNESS_GRID[smoothness < _SMOOTHNESS_GRID][-_WARM_START_COUNT:], smoothness]
    with track_progress("Fitting the lattice", len(path) + _MAX_REFINEMENT_STEPS) as advance:
        optimizer = candidate.create_optimizer(block.y, block.w, path[0])
        for path_smoothness in path:
            optimizer.update_at_smoothness(path_smoothness)
            advance(1)
        for _ in range(_MAX_REFINEMENT_STEPS):
            if not optimizer.refine_fit():
                break
            advance(1)
    return optimizer


def cross_validate_candidates(
    candidates: Sequence[KeypointCandidate], block: Block, folds: Folds
) -> tuple[KeypointCandidate, CVCurve]:
    """Return the candidate with the lowest cross-validated error, and the curve over smoothness.

    `candidates` holds either one candidate, or a coarse and then a fine one. At each smoothness,
    the curve has the error of the better candidate that was evaluated there.
    """
    min_smoothness = min(_MIN_SMOOTHNESS_TIMES_NOBS / len(block), _MIN_COARSE_SMOOTHNESS)
    path = _SMOOTHNESS_GRID[min_smoothness <= _SMOOTHNESS_GRID]
    coarse, fine = candidates[0], candidates[-1]
    path = _trim_path(path, coarse, block)
    if all(map(np.array_equal, coarse.layout.keypoints, fine.layout.keypoints, strict=True)):
        return fine, _build_cv_curve(path, *_compute_cv_errors(fine, path, block, folds))
    mse, se = np.full((2, 2, len(path)), np.inf)  # by candidate and smoothness
    is_coarse = path >= _MIN_COARSE_SMOOTHNESS
    mse[0, is_coarse], se[0, is_coarse] = _compute_cv_errors(coarse, path[is_coarse], block, folds)
    if path[mse[0].argmin()] > _MAX_FINE_SMOOTHNESS:  # too smooth to benefit from more keypoints
        return coarse, _build_cv_curve(path[is_coarse], mse[0, is_coarse], se[0, is_coarse])
    is_competitive = np.logical_or.accumulate(mse[0] <= _MAX_MSE_RATIO * mse[0].min())
    is_fine = is_competitive & (path <= _MAX_FINE_SMOOTHNESS)
    mse[1, is_fine], se[1, is_fine] = _compute_cv_errors(fine, path[is_fine], block, folds)
    best_indices = mse.argmin(axis=0)
    cv_curve = _build_cv_curve(path, np.choose(best_indices, mse), np.choose(best_indices, se))
    return candidates[best_indices[cv_curve.selected_index]], cv_curve


def _trim_path(path: FloatArray, candidate: KeypointCandidate, block: Block) -> FloatArray:
    """Drop the leading values of `path` that oversmooth, except the smallest of them.

    A value oversmooths if the training error of the additive model exceeds that of the weakly
    penalized one by far more than overfitting could explain.
    """
    optimizer = candidate.create_optimizer(block.y, block.w, path[0])
    additive_mse = np.array(
        [
            optimizer.compute_additive_mse(smoothness)
            for smoothness in path[path >= _MIN_COARSE_SMOOTHNESS]
        ]
    )
    parameters_per_row = len(candidate.layout.ramp_terms) / len(block)
    is_oversmoothed = additive_mse > max(additive_mse[-1], 1e-9) * (
        _MAX_MSE_RATIO + 10 * parameters_per_row
    )
    return path[max(is_oversmoothed.sum() - 1, 0) :]


def _build_cv_curve(path: FloatArray, mse: FloatArray, se: FloatArray) -> CVCurve:
    return CVCurve("smoothness", path, mse, se, int(mse.argmin()))


def _compute_cv_errors(
    candidate: KeypointCandidate, path: FloatArray, block: Block, folds: Folds
) -> tuple[FloatArray, FloatArray]:
    """Return the cross-validated MSE and its standard error, each of shape (len(path),)."""
    fold_ids = folds.assign_rows(block.start, len(block), block.keys)
    positions = candidate.positions

    def evaluate_fold(fold: int) -> tuple[list[float], float]:
        """Return the held-out MSE at each smoothness in `path`, and the total held-out weight."""
        optimizer = candidate.create_optimizer(
            block.y, block.w * folds.trains(fold)[fold_ids], path[0]
        )
        test_indices = np.flatnonzero(fold_ids == fold)
        test_batches = [
            positions.take_rows(row_indices) for row_indices in split_into_batches(test_indices)
        ]
        y, weights, mse_values = block.y[test_indices], block.w[test_indices], []
        for smoothness in path:
            optimizer.update_at_smoothness(smoothness)
            predicted = np.concatenate([optimizer.predict(batch) for batch in test_batches])
            mse_values.append(np.average((y - predicted) ** 2, weights=weights))
        return mse_values, weights.sum()

    return compute_cv_errors(
        evaluate_fold, folds.tested, 1 if len(block) < _MIN_THREADED_ROWS else None
    )
