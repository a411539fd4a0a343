"""Score tests of columns that a model with several equations omits. They need no refit."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Unpack, override

import numpy as np
from scipy import linalg, special

from formulareg.design.blocks import Block
from formulareg.estimation.covariance.sandwich import HC1, get_estimator
from formulareg.estimation.covariance_matrix import Covariance, RowScores
from formulareg.estimation.multi_equation.scores import EquationScores, wrap_covariance
from formulareg.estimation.multi_equation.solution import MultiEquationSolution
from formulareg.estimation.problem import Problem
from formulareg.families.categorical import Ordinal
from formulareg.inference.diagnostics.checks import AuxiliaryTest
from formulareg.runtime.merging import merge_all
from formulareg.type_aliases import FloatArray

if TYPE_CHECKING:
    from formulareg.design.design import PassOptions

# Below this information per unit weight, a standardized added column is aliased or separated.
_MIN_INFORMATION = 1e-7
_SINGULAR_RTOL = 1e-9
_MIN_PROBABILITY = 1e-12
MAX_LEVELS = 10  # of an ordinal response, for the expected information


class AddedColumns(NamedTuple):
    """Columns whose coefficients, which are zero in the fit, enter one predictor of each row.

    Attributes
    ----------
    predictor_index : int
        The index of that predictor in `RowDerivatives`.
    coefficients : slice
        The range of their coefficients among all the added ones.
    values : ndarray of shape (n_columns, n_rows)
        The columns, standardized to a mean square of about 1.
    """

    predictor_index: int
    coefficients: slice
    values: FloatArray


type ColumnBuilder = Callable[[Block], list[AddedColumns]]


@dataclass(frozen=True, eq=False)
class ScoreTester:
    """Rao's score tests of added coefficients, with the covariance estimator of the fit.

    Attributes
    ----------
    gradient : ndarray of shape (n_added,)
        The derivatives of the log-likelihood by the added coefficients.
    information : ndarray of shape (n_added, n_added)
        Their information, given that the fitted parameters are estimated.
    robust_variance : ndarray of shape (n_added, n_added) or None
        The sandwich estimate of the variance of `gradient`.
    """

    solution: MultiEquationSolution
    gradient: FloatArray
    information: FloatArray
    robust_variance: FloatArray | None

    @classmethod
    def from_solution(
        cls,
        problem: Problem,
        solution: MultiEquationSolution,
        build_columns: ColumnBuilder,
        added_count: int,
    ) -> ScoreTester:
        """Sum the scores of the `added_count` coefficients of `build_columns` over `problem`.

        `solution` must be consistent but need not maximize the likelihood, as in Neyman's C(alpha).
        """
        task = partial(_sum_derivatives, solution, build_columns, added_count)
        gradients, added_rows, fitted_information = problem.reduce(task)
        fitted_gradient, added_gradient = np.split(gradients, [len(fitted_information)])
        cross_information, added_information = np.hsplit(added_rows, [len(fitted_information)])
        total_weight = solution.part_fits[0].moments.total_weight
        covariance = linalg.pinvh(fitted_information, atol=_SINGULAR_RTOL * total_weight)
        projection = cross_information @ covariance
        robust_variance = None
        # The information of a count model is too small under overdispersion, and may be indefinite.
        if solution.is_robust or solution.family.is_count:
            estimator = (
                get_estimator(solution.cov_type, solution.max_lag) if solution.is_robust else HC1()
            )
            scores = _EfficientScores(problem, solution, build_columns, projection)
            robust_variance = estimator.estimate(scores).covariance.slope_covariance
        information = added_information - projection @ cross_information.T
        gradient = added_gradient - projection @ fitted_gradient
        return cls(solution, gradient, information, robust_variance)

    def compute_statistics(self, directions: FloatArray) -> FloatArray:
        """Return the chi-squared statistic, its df and the model-based statistic, of shape (3,).

        They test the span of the orthonormal columns of `directions`, of shape (n_added, k).
        """
        eigenvalues, eigenvectors = np.linalg.eigh(directions.T @ self.information @ directions)
        total_weight = self.solution.part_fits[0].moments.total_weight
        is_identified = np.abs(eigenvalues) > _MIN_INFORMATION * total_weight
        whitening = (
            directions @ eigenvectors[:, is_identified] / np.abs(eigenvalues[is_identified]) ** 0.5
        )
        scores = self.gradient @ whitening
        statistic = model_statistic = float(scores @ scores)
        if self.robust_variance is not None:
            variances, axes = np.linalg.eigh(whitening.T @ self.robust_variance @ whitening)
            is_positive = variances > _SINGULAR_RTOL * variances.max(initial=0)
            statistic = ((scores @ axes[:, is_positive]) ** 2 / variances[is_positive]).sum()
            if not self.solution.is_robust:  # skewed scores make the sandwich too small
                statistic = min(statistic, model_statistic)
        return np.array([statistic, len(scores), model_statistic])

    def build_test(self, statistics: FloatArray) -> AuxiliaryTest:
        """Return the test of `compute_statistics`, or of the difference of two nested ones.

        The explained fraction is the share of the deviance, in excess of its null expectation.
        """
        statistic, df, model_statistic = map(float, statistics)
        if df < 1 or statistic <= 0:
            return AuxiliaryTest(0.0, 1.0, 0.0)
        excess_fraction = model_statistic * (1 - df / statistic) / (-2 * self.solution.llf)
        return AuxiliaryTest(
            statistic, float(special.chdtrc(df, statistic)), min(excess_fraction, 1.0)
        )


def _apply_chain_rule(
    solution: MultiEquationSolution,
    block: Block,
    columns: list[FloatArray],
    added_columns: list[AddedColumns],
    added_count: int,
    derivatives: FloatArray,
) -> FloatArray:
    """Convert `derivatives` by the predictors, of shape (m, n_rows), to weighted ones by coefficient.

    The result has a row for each coordinate, then for each added coefficient. `columns` is
    `EquationBasis.whiten_block`.
    """
    added_rows = np.zeros((added_count, len(block)))
    for predictor_index, coefficients, values in added_columns:
        added_rows[coefficients] += values * (derivatives[predictor_index] * block.w)
    return np.vstack([solution.basis.apply_chain_rule(block, columns, derivatives), added_rows])


def _sum_derivatives(
    solution: MultiEquationSolution, build_columns: ColumnBuilder, added_count: int, block: Block
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the gradient, and the information's added rows and its block of the coordinates."""
    gradient = _compute_scores(solution, build_columns, added_count, block).sum(axis=1)
    is_expected = isinstance(solution.family, Ordinal) and len(solution.constants) < MAX_LEVELS
    blocks = _iter_outcomes(solution, block) if is_expected else [block]
    task = partial(_sum_information, solution, build_columns, added_count)
    return gradient, *merge_all(map(task, blocks))


def _iter_outcomes(solution: MultiEquationSolution, block: Block) -> Iterator[Block]:
    """Yield `block` with each level as the response, weighted by its probability.

    Their sum gives the expected information. The observed one is too small in sparse tables.
    """
    means = solution.family.compute_means(solution.evaluate_equations(block), solution.constants)
    for code, probabilities in enumerate(means):
        is_possible = probabilities > _MIN_PROBABILITY
        response = np.where(is_possible, code, block.response)
        yield replace(block, raw_response=response, weights=block.w * probabilities * is_possible)


def _sum_information(
    solution: MultiEquationSolution, build_columns: ColumnBuilder, added_count: int, block: Block
) -> tuple[FloatArray, FloatArray]:
    basis, coordinates = solution.basis, solution.coordinates
    columns, derivatives = basis.differentiate_rows(coordinates, block)
    information, added_columns = list(derivatives.information), build_columns(block)
    expand = partial(_apply_chain_rule, solution, block, columns, added_columns, added_count)
    added_rows = np.zeros((added_count, len(coordinates) + added_count))
    for j, coefficients, values in added_columns:
        row = np.array([information[max(j, k)][min(j, k)] for k in range(len(information))])
        added_rows[coefficients] += values @ expand(row).T
    return added_rows, np.asarray(basis.sum_derivatives(coordinates, block)[2])


def _compute_scores(
    solution: MultiEquationSolution, build_columns: ColumnBuilder, added_count: int, block: Block
) -> FloatArray:
    """Return each row's weighted scores, of shape (n_coordinates + added_count, n_rows)."""
    columns, derivatives = solution.basis.differentiate_rows(solution.coordinates, block)
    scores = np.array(derivatives.scores)
    return _apply_chain_rule(solution, block, columns, build_columns(block), added_count, scores)


@dataclass(frozen=True, eq=False)
class _EfficientScores(EquationScores):
    """A `ScoredModel` of the added coefficients' scores, less their `projection` on the fit's."""

    build_columns: ColumnBuilder
    projection: FloatArray

    @property
    @override
    def classical_covariance(self) -> Covariance:
        return wrap_covariance(np.zeros((len(self.projection),) * 2))

    @override
    def reduce_scores[T](
        self,
        task: Callable[[Block, RowScores], T],
        needs_leverage: bool = False,
        **options: Unpack[PassOptions],
    ) -> tuple[T, list[Covariance]]:
        block_task = partial(_score_block, task, self.solution, self.build_columns, self.projection)
        return self.problem.reduce(block_task, **options), []


def _score_block[T](
    task: Callable[[Block, RowScores], T],
    solution: MultiEquationSolution,
    build_columns: ColumnBuilder,
    projection: FloatArray,
    block: Block,
) -> T:
    scores = _compute_scores(solution, build_columns, len(projection), block)
    fitted_scores, added_scores = np.vsplit(scores, [projection.shape[1]])
    return task(block, RowScores(np.zeros(len(block)), added_scores - projection @ fitted_scores))
