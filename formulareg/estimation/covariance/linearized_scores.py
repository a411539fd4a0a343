"""The scores of least squares and GLMs, from their linearization at the optimum."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Unpack

import numpy as np

from formulareg.design.blocks import Block
from formulareg.design.design import PassOptions
from formulareg.design.rows.group_codes import GroupKey
from formulareg.estimation.covariance.bias_reduction import BiasReduction
from formulareg.estimation.covariance.cluster_basis import ClusterBasis
from formulareg.estimation.covariance.clustered import get_cluster_dimensions
from formulareg.estimation.covariance.degenerate_directions import (
    LeverageSums,
    WithinClusterDetector,
    compute_mean_scores,
    sum_unit_leverage_rows,
)
from formulareg.estimation.covariance.linearized_solution import LinearizedSolution
from formulareg.estimation.covariance.sample_size import SampleSize
from formulareg.estimation.covariance.sandwich import CovarianceEstimator
from formulareg.estimation.covariance.scores import SampleCounts
from formulareg.estimation.covariance_matrix import Covariance, OuterProductSums, RowScores
from formulareg.estimation.problem import PassCache, Problem
from formulareg.type_aliases import FloatArray
lazy from formulareg.estimation.covariance.sparse_scores import SparseRowScores, SparseWhitening

if TYPE_CHECKING:
    from formulareg.design.design import Design

# Only rows above this leverage, excluding the fixed effects, are tested for a total leverage of 1.
_HIGH_LEVERAGE = 0.1
_MIN_SLOPE_LEVERAGE = 1e-9


def apply_estimator[T: LinearizedSolution](
    estimator: CovarianceEstimator, problem: Problem, fit: T, working_problem: Problem | None = None
) -> T:
    """Return `fit` with its classical covariance replaced by that of `estimator`.

    `problem` and `working_problem` are as in `LinearizedScores`.
    """
    if not estimator.is_robust:
        return fit
    # `working_problem` omits separated rows, which are needed to keep the lags aligned.
    if estimator.is_serial and fit.separation is not None:
        working_problem = None
    estimate = estimator.estimate(LinearizedScores(problem, fit, working_problem))
    return replace(
        fit,
        covariance=estimate.covariance,
        df_inference=estimate.df,
        cluster_df=estimate.cluster_df,
        degenerate_directions=estimate.degenerate_directions,
        small_sample_correction=estimate.correction,
        max_lag=estimate.max_lag,
        notes=(*fit.notes, *estimate.notes),
        facts={**fit.facts, **estimate.summary_items},
    )


@dataclass(frozen=True, eq=False)
class LinearizedScores:
    """The `ScoredModel` of a linearized fit: g_i = w_i * residual_i * x_i, and B = inverse(X'WX).

    The parameters are the group means and the whitened slopes, for which B is diagonal.

    Attributes
    ----------
    problem : Problem
        The problem that `fit` solves, with all its rows.
    fit : LinearizedSolution
        The fit. `classical_covariance` is its `covariance`.
    working_problem : Problem or None
        The last least-squares problem of an iterative fit, whose weights define the bread. If None,
        `problem` is linearized at `fit`.
    level_values : sequence of ndarray of shape (n_levels, k)
        One array for each fixed effect. Summed at each row's levels, they give k additional
        regressors, which follow the whitened columns. With them, only the degenerate directions of
        rows of leverage 1 are detected.
    """

    problem: Problem
    fit: LinearizedSolution
    working_problem: Problem | None = None
    level_values: Sequence[FloatArray] = ()

    @property
    def design(self) -> Design:
        """The design of `problem`."""
        return self.problem.design

    @property
    def classical_covariance(self) -> Covariance:
        """The covariance of `fit`, before an estimator is applied."""
        return self.fit.covariance

    @property
    def df_resid(self) -> int:
        """The residual degrees of freedom of `fit`."""
        return self.fit.df_resid

    @cached_property
    def counts(self) -> SampleCounts:
        """The counts of `SampleSize`."""
        return SampleSize(self.problem, self.fit).compute_counts()

    @property
    def _linearized_problem(self) -> Problem:
        return self.working_problem or self.fit.linearize_problem(self.problem)

    def with_clusters(self, key: GroupKey) -> LinearizedScores:
        """See `ScoredModel.with_clusters`."""
        design = replace(self.design, keys=self.design.keys | {"cluster": key})
        return replace(
            self,
            problem=replace(self.problem, design=design),
            working_problem=replace(
                self._linearized_problem,
                design=design,
                initial_cache=PassCache(absorbed_effects=self.fit.absorbed_effects),
            ),
        )

    def build_bias_reduction(self) -> BiasReduction:
        """See `ScoredModel.build_bias_reduction`."""
        basis = ClusterBasis.from_problem(self._linearized_problem, self.fit, "CR2")
        return BiasReduction(self.design, basis, self.level_values)

    def reduce_scores[T](
        self,
        task: Callable[[Block, RowScores], T],
        needs_leverage: bool = False,
        **options: Unpack[PassOptions],
    ) -> tuple[T, list[Covariance]]:
        """Run `task` on every block and its scores. See `ScoredModel.reduce_scores`."""
        fit, problem = self.fit, self._linearized_problem
        if needs_leverage and fit.absorbed_effects is not None:
            fit.absorbed_effects.require_leverages(fit.cov_type)
        whitening = None
        if options.pop("use_sparse", True) and problem.use_sparse:
            whitening = SparseWhitening.from_problem(problem, fit)
        options["use_sparse"] = whitening is not None
        detectors = [
            WithinClusterDetector(fit, name, len(key), whitening)
            for name, key in get_cluster_dimensions(self.design).items()
            if name in options.get("keys", ()) and not self.level_values
        ]
        compute_scores = (
            partial(_compute_dense_scores, fit, needs_leverage, self.level_values)
            if whitening is None
            else partial(_compute_sparse_scores, whitening)
        )
        result, unit_leverage_sums, detector_sums = problem.reduce_unprojected(
            partial(_score_block, task, compute_scores, fit, needs_leverage, detectors), **options
        )
        directions = [
            direction
            for detector, sums in zip(detectors, detector_sums, strict=True)
            for direction in detector.find_directions(problem, *sums)
        ]
        if unit_leverage_sums is not None:
            directions.append(Covariance.from_independent_means(*unit_leverage_sums))
        return result, directions


# The scores of a block, its leverages, and the result of `sum_unit_leverage_rows`.
type _BlockScores = tuple[RowScores, FloatArray, OuterProductSums | None]


def _score_block[T](
    task: Callable[[Block, RowScores], T],
    compute_scores: Callable[[Block], _BlockScores],
    fit: LinearizedSolution,
    needs_leverage: bool,
    detectors: Sequence[WithinClusterDetector],
    block: Block,
) -> tuple[T, OuterProductSums | None, tuple[LeverageSums, ...]]:
    """Run `task` on the scores of `block`, from which the fixed effects are not projected out.

    Also returns `sum_unit_leverage_rows`, and `accumulate_leverages` of each of `detectors`.
    """
    scores, leverage, unit_leverage_sums = compute_scores(block)
    detector_sums = tuple(detector.accumulate_leverages(block, leverage) for detector in detectors)
    if needs_leverage:
        is_inexact = leverage < fit.unit_leverage_threshold
        scores = replace(scores, leverage=np.where(is_inexact, leverage, 1.0))
    return task(block, scores), unit_leverage_sums, detector_sums


def _compute_dense_scores(
    fit: LinearizedSolution, needs_leverage: bool, level_values: Sequence[FloatArray], block: Block
) -> _BlockScores:
    x, fitted = fit.center_block(block)
    whitened = fit.inverse_cholesky.T @ x
    leverage = fit.compute_leverage(replace(block, fixed_effect_codes=()), whitened)
    # A row that the fixed effects alone fit exactly, such as a singleton, does not affect slopes.
    is_relevant = (
        np.True_ if level_values or fit.absorbed_effects is None else leverage > _MIN_SLOPE_LEVERAGE
    )
    if fit.absorbed_effects is not None and (needs_leverage or level_values):
        leverage = fit.compute_leverage(block, whitened)
    elif fit.absorbed_effects is not None and len(
        row_indices := np.flatnonzero(leverage > _HIGH_LEVERAGE)
    ):
        candidates = block.take_rows(row_indices)
        weights = 1.0 if candidates.observation_weights is None else candidates.observation_weights
        leverage[row_indices] += fit.absorbed_effects.solve_leverages(candidates) * weights
    if level_values:
        assert fit.absorbed_effects is not None
        pairs = zip(level_values, fit.absorbed_effects.build_columns(block), strict=True)
        whitened = np.vstack(
            [whitened, np.transpose(sum(factor.matvec(values) for values, factor in pairs))]
        )
    unit_leverage_sums = sum_unit_leverage_rows(
        fit, block, leverage * is_relevant, lambda row_indices: whitened[:, row_indices]
    )
    residuals = _weight_residuals(block, fitted)
    whitened *= residuals
    group_codes = fit.get_group_codes(block)
    mean_scores = compute_mean_scores(fit, group_codes, residuals)
    scores = RowScores(mean_scores, whitened, group_codes, len(fit.mean_variances))
    return scores, leverage, unit_leverage_sums


def _compute_sparse_scores(whitening: SparseWhitening, block: Block) -> _BlockScores:
    fit, columns, transform = whitening.fit, whitening.build_columns(block), whitening.transform
    leverage = fit.compute_leverage(block, np.sqrt(whitening.compute_squared_norms(columns))[None])
    unit_leverage_sums = sum_unit_leverage_rows(
        fit, block, leverage, lambda row_indices: columns.take_rows(row_indices).matvec(transform).T
    )
    residuals = _weight_residuals(block, fit.predict_finite(block))
    group_codes = fit.get_group_codes(block)
    scores = SparseRowScores(
        compute_mean_scores(fit, group_codes, residuals),
        np.empty((0, len(block))),
        group_codes,
        len(fit.mean_variances),
        columns=columns,
        transform=transform,
        multipliers=residuals,
    )
    return scores, leverage, unit_leverage_sums


def _weight_residuals(block: Block, fitted: FloatArray) -> FloatArray:
    residuals = block.y - fitted
    if block.weights is not None:
        residuals *= block.weights
    return residuals
