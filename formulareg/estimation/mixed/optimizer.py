"""Minimization of a criterion over the covariance matrices of the random effects."""

import math
from functools import partial
from typing import NamedTuple, override

import numpy as np

from formulareg.errors import DataError
from formulareg.estimation.mixed.chart import Chart, FactorStructure, Loadings, is_singular_loading
from formulareg.estimation.mixed.criterion import Criterion, Evaluation
from formulareg.estimation.optimize.newton import (
    NewtonModel,
    NewtonSettings,
    NewtonStep,
    minimize_objective,
)
from formulareg.estimation.optimize.restart import select_better_fit
from formulareg.type_aliases import FloatArray

DIFFERENCE_STEP = 1e-4  # in the coordinates of a `Chart`
_MAX_SCORING_STEPS = 30
# With so few rows, a singular fit can be a local minimum beside one with large variances.
MAX_MULTIMODAL_ROWS = 1000
# The residual sum of squares, relative to that of least squares, that is only rounding error.
_EXACT_FIT_RTOL = 1e-13
FAILURE_MESSAGE = (
    "The variances of the random effects did not converge. Remove a random-effects term that the "
    "data cannot support."
)


class _Iterate(NamedTuple):
    """A chart around the point to evaluate, and the step from an earlier chart that led to it."""

    chart: Chart
    previous_chart: Chart
    step: FloatArray


def minimize_criterion(criterion: Criterion, start: Loadings | None = None) -> Evaluation:
    """Return `criterion` at its minimum, where a negligible variance is exactly zero.

    Raises `DataError` if the random effects fit the response exactly, and `ConvergenceError`.
    """
    with np.errstate(all="ignore"), criterion.system.limit_threads():
        best = _run_newton(criterion, start or _find_starting_loadings(criterion))
        is_singular = any(map(is_singular_loading, best.factorization.loadings))
        if start is None and is_singular and criterion.observation_count <= MAX_MULTIMODAL_ROWS:
            large_loadings = [10 * np.eye(len(loading)) for loading in best.factorization.loadings]
            run_restart = partial(_run_newton, criterion, large_loadings)
            best = select_better_fit(best, run_restart, lambda evaluation: evaluation.deviance)
    return best


def _run_newton(criterion: Criterion, start: Loadings) -> Evaluation:
    model = _VarianceModel(criterion)
    chart = Chart.from_loadings(criterion.structures, start)
    settings = NewtonSettings(
        1e-10, FAILURE_MESSAGE, description="Estimating variances", objective_rtol=1e-15
    )
    solver = minimize_objective(model, _Iterate(chart, chart, np.zeros(len(chart))), settings)
    loadings = [
        structure.round_to_boundary(loading)
        for structure, loading in zip(
            criterion.structures, solver.step.end.chart.origin, strict=True
        )
    ]
    del solver
    return criterion.evaluate(loadings)


def _evaluate_inexact_fit(criterion: Criterion, loadings: Loadings) -> Evaluation:
    evaluation = criterion.evaluate(loadings)
    if (
        evaluation.factorization.gram[-1, -1]
        < _EXACT_FIT_RTOL * criterion.system.products.gram[-1, -1]
    ):
        raise build_exact_fit_error()
    return evaluation


def build_exact_fit_error() -> DataError:
    """Return the error for a response that has no residual variance."""
    return DataError(
        "The model fits the response exactly, so the residual variance is zero. If the response is "
        "constant within each group, fit one row per group with ols."
    )


def _find_starting_loadings(criterion: Criterion) -> Loadings:
    """Run Fisher scoring, with the information of a balanced design, until no variance is far off.

    Newton's method would only double a variance in each step.
    """
    loadings: Loadings = [0.7 * np.eye(count) for count in criterion.system.products.effect_counts]
    for _ in range(_MAX_SCORING_STEPS):
        evaluation = _evaluate_inexact_fit(criterion, loadings)
        if math.isnan(evaluation.deviance):
            raise build_exact_fit_error()
        updates = list(
            map(
                _run_scoring_step,
                criterion.structures,
                loadings,
                evaluation.expected_squares,
                evaluation.observed_squares,
                strict=True,
            )
        )
        loadings = [loading for loading, _ in updates]
        if max(growth for _, growth in updates) < 3:
            break
    return loadings


def _run_scoring_step(
    structure: FactorStructure, loading: FloatArray, expected: FloatArray, observed: FloatArray
) -> tuple[FloatArray, float]:
    """Return a factor's next loadings, and the largest ratio of a new variance to the old one."""
    new_loading, growth = np.zeros_like(loading), 0.0
    expected, observed = (loading.T @ squares @ loading for squares in (expected, observed))
    for block in structure.blocks:
        identity = np.eye(block.stop - block.start)
        inverse = np.linalg.inv(expected[block, block] + 1e-12 * identity)
        change = structure.level_count * inverse @ (observed - expected)[block, block] @ inverse
        # A factor that shares its information with others has less of it than a balanced design.
        ratios, vectors = np.linalg.eigh(identity + change)
        limit = (
            2
            * np.trace(inverse @ observed[block, block])
            * structure.level_count
            / max(np.trace(expected[block, block]), 1)
        )
        ratios = ratios.clip(0.02, max(limit, 1))
        new_loading[block, block] = loading[block, block] @ vectors * np.sqrt(ratios)
        growth = max(growth, ratios[-1])
    return new_loading, growth


class _VarianceModel(NewtonModel[_Iterate, Evaluation]):
    """Newton's method with the average information, or the exact Hessian where that is slow."""

    def __init__(self, criterion: Criterion) -> None:
        self._criterion = criterion
        self._decrements: list[float] = []
        self._is_exact = False

    @override
    def evaluate_iterate(self, iterate: _Iterate) -> tuple[float, Evaluation]:
        evaluation = _evaluate_inexact_fit(self._criterion, iterate.chart.origin)
        return evaluation.deviance, evaluation

    @override
    def propose_step(self, iterate: _Iterate, evaluation: Evaluation) -> NewtonStep[_Iterate]:
        chart, criterion, history = iterate.chart, self._criterion, self._decrements
        gradient = chart.convert_gradient(evaluation.gradients, chart.origin)
        if not self._is_exact:
            step, decrement = compute_newton_step(
                gradient, evaluation.approximate_hessian(chart), chart.max_steps
            )
            self._is_exact = len(history) > 8 or (
                len(history) > 1 and 1 > decrement > 0.05 * history[-1]
            )
        if self._is_exact:
            hessian, _ = differentiate_criterion(criterion, chart)
            step, decrement = compute_newton_step(gradient, hessian, chart.max_steps)
        # After the step, about this fraction of the decrement remains.
        contraction = min(decrement / history[-1], 1) if history and history[-1] < 10 else 1
        history.append(decrement)
        # Rounding error in the deviance grows as the random effects explain more of the response.
        cancellation = criterion.system.products.gram[-1, -1] / evaluation.fixed_fit.ssr
        noise = 1e-15 * criterion.observation_count * (cancellation + 10)
        level_count = sum(structure.level_count for structure in criterion.structures)
        return NewtonStep(
            self._take_step(chart, step),
            decrement * max(contraction, 1e-3),
            scale=1 + level_count / 10 + noise * 1e9,
            objective=evaluation.deviance + noise,
        )

    def _take_step(self, chart: Chart, step: FloatArray) -> _Iterate:
        end = Chart.from_loadings(self._criterion.structures, chart.compute_loadings(step))
        return _Iterate(end, chart, step)

    @override
    def halve_step(self, start: _Iterate, end: _Iterate) -> _Iterate:
        return self._take_step(end.previous_chart, end.step / 2)


def compute_newton_step(
    gradient: FloatArray, hessian: FloatArray, max_steps: FloatArray
) -> tuple[FloatArray, float]:
    """Return a descent step within `max_steps`, and the decrease that it predicts.

    The step follows any direction of negative curvature, so it does not stop at a saddle point,
    such as a variance of zero that should be positive.
    """
    curvatures, vectors = np.linalg.eigh(hessian)
    slopes, tolerance = gradient @ vectors, 1e-7 * max(curvatures[-1], 1)
    lengths = -slopes / np.maximum(np.abs(curvatures), tolerance)
    is_concave = curvatures < -100 * tolerance
    lengths[is_concave] = np.copysign(np.maximum(np.abs(lengths), 0.1), lengths)[is_concave]
    decrement = float(-slopes @ lengths - (curvatures * lengths**2)[is_concave].sum())
    step = vectors @ lengths
    return step / max(np.abs(step / max_steps).max(), 1), decrement


def differentiate_criterion(criterion: Criterion, chart: Chart) -> tuple[FloatArray, FloatArray]:
    """Return two derivatives at the origin of `chart`, by central differences.

    The first is the Hessian. The second, of shape (n_coordinates, n_dense, n_dense), is the
    derivative of the block-diagonal matrix of the fixed effects' covariance and the error variance.
    """
    gradients, covariances = [], []
    for step in np.kron(np.eye(len(chart)), [[DIFFERENCE_STEP], [-DIFFERENCE_STEP]]):
        loadings = chart.compute_loadings(step)
        evaluation = criterion.evaluate(loadings)
        gradients.append(chart.convert_gradient(evaluation.gradients, loadings))
        root = evaluation.combinations.copy()
        root[:-1, -1] = 0
        covariances.append(evaluation.error_variance * root @ root.T)
    hessian, derivatives = (
        np.subtract(values[::2], values[1::2]) / (2 * DIFFERENCE_STEP)
        for values in (gradients, covariances)
    )
    return (hessian + hessian.T) / 2, derivatives
