"""Smoothing parameter selection for a GAM, by the Laplace approximation to REML.

Each iteration sets up a Newton step in the coefficients, and optimizes the smoothing parameters of
that working least-squares problem. This alone would ignore the dependence of the working weights on
the coefficients, so the same pass computes the resulting gradient of the log determinant. A fixed
point of the iteration is then a stationary point of the full criterion.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, override

import numpy as np
from scipy import special

from formulareg.design.blocks import Block
from formulareg.estimation.glm.boundary import shorten_step
from formulareg.estimation.glm.irls import ReweightedModel
from formulareg.estimation.glm.iterates import (
    DampedIterate,
    EvaluatedIterate,
    Iterate,
    IterationStats,
    rescale_information,
    set_working_response,
)
from formulareg.estimation.glm.starting_values import compute_starting_iterate
from formulareg.estimation.least_squares.solution import LeastSquaresSolution
from formulareg.estimation.optimize.newton import (
    MAX_ITERATIONS,
    NewtonSettings,
    NewtonStep,
    minimize_objective,
)
from formulareg.families.family import Family
from formulareg.solvers.additive.random_effects import multiply_random_columns
from formulareg.solvers.additive.reml import SmoothingCriterion
from formulareg.solvers.additive.selection import SmoothingProblem, center_products
from formulareg.type_aliases import FloatArray

if TYPE_CHECKING:
    from formulareg.estimation.mixed.penalized import RandomPrior
    from formulareg.estimation.problem import Problem

_DECREMENT_TOLERANCE = 1e-6  # in units of the dispersion
_EDF_TOLERANCE = 1e-3  # on the total change in the columns' effective degrees of freedom
_INITIAL_MAX_STEP = 1.5  # in log(lambda)
_MAX_REVERSALS = 5  # of a log(lambda), after which its maximum step no longer grows
# The lower bound on observed / expected information. The observed information is negative where the
# log-likelihood is not concave in eta, and working weights must be positive.
_MIN_INFORMATION_RATIO = 1e-3


class SmoothingSelection(NamedTuple):
    """The result of `select_smoothing_parameters`.

    Attributes
    ----------
    penalty : ndarray of shape (n_columns,)
        The diagonal of the total penalty at the selected smoothing parameters.
    random_prior : RandomPrior or None
        The selected precisions of any random effects.
    smoothing_df : float
        See `SmoothingCriterion.compute_smoothing_df`.
    family : Family
        The family, with the REML estimates of any auxiliary parameters.
    fit : LeastSquaresSolution
        The last working fit, usable as a starting value for IRLS.
    is_diverging : bool
        Whether some linear predictor was still moving toward infinity, as under separation.
    """

    penalty: FloatArray
    random_prior: RandomPrior | None
    smoothing_df: float
    family: Family
    fit: LeastSquaresSolution
    is_diverging: bool


def select_smoothing_parameters(
    problem: Problem, family: Family, penalty_diagonals: FloatArray
) -> SmoothingSelection:
    """Estimate the smoothing parameters, and any auxiliary parameters, by approximate REML.

    `penalty_diagonals` has shape (n_columns + n_random_effects, n_penalties). Raises `DataError`
    if a response is out of range, and `ConvergenceError` if the iteration does not converge.
    """
    initial_penalty = penalty_diagonals[: problem.width].sum(axis=1)
    start = compute_starting_iterate(problem.with_penalty(initial_penalty), family)
    model = _AdditiveModel(problem, family, penalty_diagonals)
    # Each row that reaches the boundary takes two iterations.
    max_iterations = MAX_ITERATIONS * (5 if family.has_boundary else 1)
    settings = NewtonSettings(
        _DECREMENT_TOLERANCE,
        f"The smoothing parameters did not converge in {max_iterations:,} iterations. Reduce k.",
        max_iterations,
        description="Estimating smoothing parameters",
    )
    stats: IterationStats = minimize_objective(model, start, settings).evaluation.accumulator
    assert model.problem.penalty is not None
    return SmoothingSelection(
        model.problem.penalty,
        model.problem.random_prior,
        model.optimizer.compute_smoothing_df(),
        model.family,
        model.fit,
        stats.is_drifting and family.can_separate,
    )


class _AdditiveModel(ReweightedModel):
    """A GLM whose smoothing parameters are updated at each accepted iterate."""

    def __init__(self, problem: Problem, family: Family, penalty_diagonals: FloatArray) -> None:
        super().__init__(problem, family)
        self.optimizer = _SmoothingOptimizer(penalty_diagonals)

    @override
    def build_transform(self, iterate: Iterate) -> Callable[[Block], Block]:
        return _NewtonPass(
            self.family,
            self.previous_family,
            iterate,
            self.previous_iterate,
            self.optimizer.fit,
            self.optimizer.dispersion,
        ).set_working_response

    @override
    def propose_step(self, iterate: Iterate, evaluation: Problem) -> NewtonStep[Iterate]:
        # Weights from the starting values, or from a step that stopped at the boundary, could move
        # a parameter past the nearest local optimum.
        is_provisional = self.previous_iterate is None or (
            self.family.has_boundary and isinstance(iterate, DampedIterate)
        )
        smoothing, fit, edf_change = self.optimizer.update_parameters(
            evaluation, self.family, should_step=not is_provisional
        )
        self.problem = smoothing.apply_penalty(self.problem, self.optimizer.log_lambdas)
        rounding_error = 1e-12 * fit.total_moments.compute_column_norms()[-1] ** 2
        return self.build_step(
            iterate,
            fit,
            _add_reml_auxiliary_scores(evaluation.accumulator, fit),
            self.optimizer.dispersion + rounding_error / _DECREMENT_TOLERANCE,
            can_converge=edf_change < _EDF_TOLERANCE and not is_provisional,
        )

    @override
    def replace_rejected(self, accepted: Iterate | None, rejected: Iterate) -> Iterate:
        if accepted is not None and self.family.has_boundary:
            return shorten_step(self.problem, self.family, accepted, rejected)
        return super().replace_rejected(accepted, rejected)


class _SmoothingOptimizer:
    """The smoothing parameters across iterations, with a trust region for each log(lambda).

    A parameter's maximum step grows while its steps reach it, and is halved when they oscillate.
    The criterion jumps where a row reaches the boundary of a link. Steps oscillate across such a
    jump, so the growth eventually ends, and the search becomes a bisection.
    """

    def __init__(self, penalty_diagonals: FloatArray) -> None:
        self.penalty_diagonals, self.dispersion = penalty_diagonals, 0.0
        self.log_lambdas = self.previous_steps = np.zeros(penalty_diagonals.shape[1])
        self.max_steps = np.full(len(self.log_lambdas), _INITIAL_MAX_STEP)
        self.reversal_counts = np.zeros(len(self.log_lambdas), int)
        self._smoothing: SmoothingProblem | None = None
        self.fit: LeastSquaresSolution | None = None

    def update_parameters(
        self, working_problem: Problem, family: Family, should_step: bool
    ) -> tuple[SmoothingProblem, LeastSquaresSolution, float]:
        """Minimize the REML criterion of `working_problem` within the trust region, if `should_step`.

        Returns that problem with its penalties, its fit at the new `log_lambdas`, and the sum of
        the absolute changes in the columns' effective degrees of freedom.
        """
        self._smoothing = smoothing = (
            SmoothingProblem.from_problem(working_problem, self.penalty_diagonals, family)
            if self._smoothing is None
            else self._smoothing.replace_problem(working_problem)
        )
        criterion = _build_reml_criterion(smoothing)
        current = criterion.evaluate_at(self.log_lambdas)
        updated = current
        if should_step:
            updated = criterion.find_minimum(self.log_lambdas, self.max_steps)
            self._record_step(updated.log_lambdas)
        self.dispersion = criterion.estimate_dispersion(updated)
        self.fit = smoothing.solve(self.log_lambdas)
        return smoothing, self.fit, float(np.abs(updated.shrinkage - current.shrinkage).sum())

    def _record_step(self, log_lambdas: FloatArray) -> None:
        steps = log_lambdas - self.log_lambdas
        has_reversed = steps * self.previous_steps < -0.3 * self.previous_steps**2
        self.reversal_counts += has_reversed
        can_grow = (abs(steps) > 0.99 * self.max_steps) & (self.reversal_counts < _MAX_REVERSALS)
        growth_factors = np.where(self.reversal_counts, 1.2, 2.0)
        self.max_steps *= np.select([has_reversed, can_grow], [0.5, growth_factors], 1)
        self.log_lambdas, self.previous_steps = log_lambdas, steps

    def compute_smoothing_df(self) -> float:
        """Return `SmoothingCriterion.compute_smoothing_df` for the last working problem."""
        assert self._smoothing is not None
        criterion = _build_reml_criterion(self._smoothing)
        return criterion.compute_smoothing_df(criterion.evaluate_at(self.log_lambdas))


def _build_reml_criterion(smoothing: SmoothingProblem) -> SmoothingCriterion[Any]:
    stats: IterationStats = smoothing.problem.accumulator
    products = stats.extra_sums.get("log_det_products")
    effective_nobs = stats.extra_sums.get("effective_nobs")
    return smoothing.build_criterion(
        None if effective_nobs is None else float(effective_nobs),
        stats.deviance - stats.working_ssr,
        None if products is None else products[0],
    )


def _add_reml_auxiliary_scores(stats: IterationStats, fit: LeastSquaresSolution) -> IterationStats:
    """Return `stats` with the gradient of -log|X'WX + S| / 2 added to the auxiliary scores.

    An auxiliary parameter affects W both directly and through the coefficients.
    """
    if stats.auxiliary_sums is None or "log_det_products" not in stats.extra_sums:
        return stats
    products = stats.extra_sums["log_det_products"]
    if fit.mixed_fit is not None:
        indirect_gradient = fit.mixed_fit.penalized_fit.compute_covariance(products)[1:, 0]
    else:
        whitened = center_products(products, fit) @ fit.inverse_cholesky
        indirect_gradient = (
            whitened[1:] @ whitened[0] + products[1:, 0] * products[0, 0] * fit.mean_variances[0]
        )
    gradient = stats.extra_sums["log_det_auxiliary_gradient"] + indirect_gradient
    auxiliary_sums = stats.auxiliary_sums.copy()
    auxiliary_sums[: len(gradient)] -= gradient / 2
    return replace(stats, auxiliary_sums=auxiliary_sums)


@dataclass(frozen=True)
class _NewtonPass:
    """The block transform of one iteration.

    `fit` is the latest working fit, which gives the posterior variance of each row's linear
    predictor. It is None until the first step, which uses the expected information.
    """

    family: Family
    previous_family: Family
    iterate: Iterate
    previous_iterate: Iterate | None
    fit: LeastSquaresSolution | None
    dispersion: float

    def set_working_response(self, block: Block) -> Block:
        """Set the working response and weights of a Newton step, modifying `block` in place.

        `block.accumulator` becomes an `IterationStats`, with those `extra_sums` that apply:

        - "effective_nobs": the sample size for estimating the dispersion.
        - "log_det_products", of shape (1 + n_auxiliary, n_coefficients): the gradient of
          log|X'WX + S| with respect to the intercept, slopes and random effects, and then the
          derivative of their score with respect to each auxiliary parameter.
        - "log_det_auxiliary_gradient", of shape (n_auxiliary,): the partial derivatives of
          log|X'WX + S| with respect to the auxiliary parameters.
        """
        family, linear_predictor, prior_weights = self.family, self.iterate.predict(block), block.w
        sums: dict[str, FloatArray] = {}
        if family.has_dispersion:
            sums["effective_nobs"] = np.array(
                _compute_effective_nobs(family, block, self.dispersion)
            )
        block = set_working_response(
            family,
            EvaluatedIterate(linear_predictor),
            self.previous_iterate,
            block,
            self.previous_family,
        )
        block.accumulator.extra_sums = sums
        if self.fit is None or not block.accumulator.deviance < np.inf:
            return block
        response, eta = block.response, block.add_offset(linear_predictor)
        derivatives = family.compute_score_derivatives(response, eta)
        _, information, information_derivative = derivatives * prior_weights
        mixed_scores, mixed_information, _ = (
            family.compute_mixed_derivatives(response, eta, derivatives) * prior_weights
        )
        is_clipped = information < _MIN_INFORMATION_RATIO * block.w
        ratios = np.where(is_clipped, _MIN_INFORMATION_RATIO, information / block.w)
        rescale_information(block, linear_predictor, ratios)
        if (mixed_fit := self.fit.mixed_fit) is not None:
            variances = mixed_fit.predict_with_variance(block)[1]
        else:
            variances = self.fit.mean_variances[0] + block.compute_quadratic_forms(
                self.fit.unit_covariance, self.fit.group_centers[:-1, 0]
            )
        vectors = np.vstack(
            [np.where(is_clipped, 0, information_derivative) * variances, mixed_scores]
        )
        products = [vectors.sum(axis=1), block.left_multiply(vectors)]
        if mixed_fit is not None:
            products += multiply_random_columns(vectors, block, mixed_fit.products.level_counts)
        sums["log_det_products"] = np.column_stack(products)
        sums["log_det_auxiliary_gradient"] = mixed_information @ variances
        return block


def _compute_effective_nobs(family: Family, block: Block, dispersion: float) -> float:
    """Return the sample size that makes the Gaussian dispersion estimate, D / n, valid for `block`.

    A gamma observation of shape k contributes 2k * (log(k) - digamma(k)), its expected scaled
    deviance, which tends to 1 as `dispersion` tends to 0. Under the extended quasi-likelihood of a
    family without a density, each observation contributes 1.
    """
    if family.weights_are_precisions or not family.has_likelihood or dispersion < 1e-6:
        return block.observation_count
    shapes = np.broadcast_to(
        1.0 if (prior_weights := block.observation_weights) is None else prior_weights, len(block)
    )
    shapes = shapes / dispersion
    return float(block.sum_observations(2 * shapes * (np.log(shapes) - special.digamma(shapes))))
