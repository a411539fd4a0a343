"""The scores of a model with several equations, for robust covariance estimators."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Never, Self, Unpack

import numpy as np
from scipy import linalg

from formulareg.design.blocks import Block
from formulareg.errors import NotAvailableError
from formulareg.estimation.covariance.clustered import get_cluster_dimensions
from formulareg.estimation.covariance.linearized_scores import LinearizedScores
from formulareg.estimation.covariance.linearized_solution import add_classical_covariance
from formulareg.estimation.covariance.sandwich import CovarianceEstimator
from formulareg.estimation.covariance.scores import SampleCounts
from formulareg.estimation.covariance_matrix import Covariance, LinearCombinations, RowScores
from formulareg.estimation.multi_equation.solution import MultiEquationSolution
from formulareg.estimation.problem import Problem
from formulareg.type_aliases import FloatArray

if TYPE_CHECKING:
    from formulareg.design.design import Design, PassOptions
    from formulareg.design.rows.group_codes import GroupKey


def apply_estimator(
    estimator: CovarianceEstimator, problem: Problem, solution: MultiEquationSolution
) -> MultiEquationSolution:
    """Return `solution` with its model-based covariance replaced by that of `estimator`."""
    if not estimator.is_robust:
        return solution
    estimate = estimator.estimate(EquationScores(problem, solution))
    directions = sum(
        (direction.slope_covariance for direction in estimate.degenerate_directions),
        np.zeros_like(solution.covariance),
    )
    return replace(
        solution,
        covariance=estimate.covariance.slope_covariance,
        degenerate_directions=linalg.orth(directions, 1e-9),
        cov_type=estimator.name,
        max_lag=estimate.max_lag,
        notes=(*solution.notes, *estimate.notes),
        facts={**solution.facts, **estimate.summary_items},
    )


def wrap_covariance(matrix: FloatArray) -> Covariance:
    """Return `matrix` as the covariance of slopes, beside a mean of variance zero."""
    return Covariance.from_independent_means(np.zeros(1), np.zeros((1, len(matrix))), matrix)


@dataclass(frozen=True, eq=False)
class EquationScores:
    """The `ScoredModel` of `solution`, whose parameters are its coordinates."""

    problem: Problem
    solution: MultiEquationSolution

    @property
    def design(self) -> Design:
        """See `ScoredModel.design`."""
        return self.problem.design

    @property
    def classical_covariance(self) -> Covariance:
        """See `ScoredModel.classical_covariance`."""
        return wrap_covariance(self.solution.covariance)

    @property
    def df_resid(self) -> int:
        """See `ScoredModel.df_resid`."""
        return self.solution.df_resid

    @cached_property
    def counts(self) -> SampleCounts:
        """See `ScoredModel.counts`."""
        cluster_counts = tuple(map(len, get_cluster_dimensions(self.design).values()))
        return SampleCounts(self.solution.observation_count, self.df_resid, cluster_counts)

    def with_clusters(self, key: GroupKey) -> Self:
        """See `ScoredModel.with_clusters`."""
        design = replace(self.design, keys=self.design.keys | {"cluster": key})
        return replace(self, problem=replace(self.problem, design=design))

    def build_bias_reduction(self) -> Never:
        """Raise `NotAvailableError`, since the model has no leverages."""
        raise NotAvailableError(
            "cov_type='HC2', 'HC3' and 'CR2' need leverages, which a model with several equations "
            "lacks. Use 'HC1', or cluster without cov_type."
        )

    def reduce_scores[T](
        self,
        task: Callable[[Block, RowScores], T],
        needs_leverage: bool = False,
        **options: Unpack[PassOptions],
    ) -> tuple[T, list[Covariance]]:
        """See `ScoredModel.reduce_scores`."""
        if needs_leverage:
            self.build_bias_reduction()
        result = self.problem.reduce(partial(_score_block, task, self.solution), **options)
        return result, self._find_degenerate_directions(options)

    def _find_degenerate_directions(self, options: PassOptions) -> list[Covariance]:
        """Return the directions that a single row or cluster identifies, in any equation.

        They depend only on the design, so they are those of least squares on each part.
        """
        basis, part_matrices = self.solution.basis, []
        for part, fit in zip(self.design.model_spec.parts, basis.part_fits, strict=True):
            problem = Problem(replace(self.design, model_spec=part), "glm")
            scores = LinearizedScores(problem, add_classical_covariance(fit))
            # The coordinates are the mean and the whitened slopes, up to their scales.
            scales = np.r_[
                1.0, np.full(fit.inverse_cholesky.shape[1], fit.moments.total_weight**-0.5)
            ]
            combinations = LinearCombinations(np.diag(scales)[:, :1], np.diag(scales)[:, 1:])
            directions = scores.reduce_scores(_ignore_scores, **options)[1]
            matrices = [direction.compute_matrix(combinations) for direction in directions]
            part_matrices.append(sum(matrices, np.diag(0 * scales)))
        if not any(matrix.any() for matrix in part_matrices):
            return []
        return [wrap_covariance(basis.expand_part_matrices(part_matrices))]


def _ignore_scores(block: Block, scores: RowScores) -> int:
    return 0


def _score_block[T](
    task: Callable[[Block, RowScores], T], solution: MultiEquationSolution, block: Block
) -> T:
    scores = solution.covariance @ solution.basis.compute_scores(solution.coordinates, block)
    return task(block, RowScores(np.zeros(len(block)), scores))
