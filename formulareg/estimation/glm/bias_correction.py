"""The analytical correction of the incidental parameter bias in a binomial model.

Each fixed effect is estimated from few rows, which biases the slopes by a term of order one over
that number. Fernández-Val and Weidner (2016) estimate the term from the maximum likelihood fit and
subtract it. The regressors must be strictly exogenous.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, override

import numpy as np

from formulareg.design.blocks import Block
from formulareg.design.column_blocks import Matrix
from formulareg.estimation.glm.irls import IRLSResult, ReweightedModel, build_newton_settings
from formulareg.estimation.glm.iterates import Iterate, set_working_response
from formulareg.estimation.least_squares.solution import LeastSquaresSolution
from formulareg.estimation.least_squares.solve import solve_least_squares
from formulareg.estimation.level_separation import exclude_separated_rows
from formulareg.estimation.optimize.newton import NewtonStep, minimize_objective
from formulareg.families.family import Family
from formulareg.type_aliases import FloatArray

if TYPE_CHECKING:
    from formulareg.estimation.problem import Problem

MAX_CORRECTED_FACTORS = 2
_MAX_BIAS_RATIO = 0.5  # of a standard error, at which a 95% interval covers 92%


@dataclass(frozen=True)
class SlopeBias:
    """The estimated bias of the slopes and their model-based standard errors.

    Both have shape (n_columns,), and are zero for an aliased column.
    """

    bias: FloatArray
    standard_errors: FloatArray

    @property
    def is_material(self) -> bool:
        """Whether the bias of any slope exceeds half its standard error."""
        return bool((np.abs(self.bias) > _MAX_BIAS_RATIO * self.standard_errors).any())


def estimate_bias(problem: Problem, result: IRLSResult, has_survey_weights: bool) -> SlopeBias:
    """Estimate the bias of `result`, the maximum likelihood fit of `problem`.

    The bias is -inverse(X'WX) X'W (v * F''/F') / 2, where X is demeaned, F is the inverse link, and
    v is the variance of a row's effect, summed over the factors. With `has_survey_weights`, a
    weight is not a number of trials, so v is a sandwich variance and the bias has a second term.
    """
    fit, family = result.fit, result.family
    problem = _exclude_separated(problem, fit)
    score_covariances: Sequence[Matrix] = ()
    variance_ratio = 1.0
    if has_survey_weights:
        score_covariances, weight_sums = problem.reduce_unprojected(
            partial(_sum_score_covariances, fit, family)
        )
        variance_ratio = weight_sums[1] / weight_sums[0]
    score_bias = problem.reduce_unprojected(
        partial(_sum_score_bias, fit, family, score_covariances)
    )
    if family.has_dispersion and not has_survey_weights:
        variance_ratio = fit.ssr / max(fit.observation_count - fit.rank, 1)
        score_bias *= variance_ratio
    return SlopeBias(
        fit.unit_covariance @ score_bias, np.sqrt(variance_ratio * fit.unit_covariance.diagonal())
    )


def subtract_bias(problem: Problem, result: IRLSResult, bias: FloatArray) -> IRLSResult:
    """Return `result` with `bias` subtracted from its slopes, and the fixed effects refitted.

    The working problem, and hence the covariance, is evaluated at the corrected estimates.
    """
    start = replace(result.fit, slopes=result.fit.slopes - bias, separation=None)
    model = _FixedSlopesModel(_exclude_separated(problem, result.fit), result.family, start.slopes)
    solver = minimize_objective(model, start, build_newton_settings(result.family))
    fit = replace(
        result.fit,
        slopes=start.slopes,
        absorbed_effects=model.fit.absorbed_effects,
        moments=model.fit.moments,
        inverse_cholesky=model.fit.inverse_cholesky,
        ssr=model.fit.ssr,
    )
    deviance = solver.evaluation.accumulator.deviance - solver.step.decrement
    return replace(result, fit=fit, problem=solver.evaluation, deviance=deviance)


class _FixedSlopesModel(ReweightedModel):
    """The deviance as a function of the fixed effects alone, at the given slopes."""

    def __init__(self, problem: Problem, family: Family, slopes: FloatArray) -> None:
        super().__init__(problem, family)
        self._slopes = slopes

    @override
    def build_transform(self, iterate: Iterate) -> Callable[[Block], Block]:
        return partial(set_working_response, self.family, iterate, None)

    @override
    def propose_step(self, iterate: Iterate, evaluation: Problem) -> NewtonStep[Iterate]:
        # A fit derives its effects from its slopes, so replacing the slopes gives the step.
        fit = solve_least_squares(evaluation)
        differences = fit.cholesky_factor @ (self._slopes - fit.slopes)[fit.kept_mask]
        fit = replace(fit, slopes=self._slopes, ssr=fit.ssr + float(differences @ differences))
        stats = evaluation.accumulator
        return self.build_step(iterate, fit, stats, stats.working_ssr, can_converge=True)


def _exclude_separated(problem: Problem, fit: LeastSquaresSolution) -> Problem:
    return exclude_separated_rows(problem, fit.separation.rules if fit.separation else ())


def _sum_score_covariances(
    fit: LeastSquaresSolution, family: Family, block: Block
) -> tuple[tuple[Matrix, ...], FloatArray]:
    """Return the covariance of each factor's survey-weighted scores, and two sums.

    The sums are the total information and the total variance of the scores.
    """
    assert fit.absorbed_effects is not None
    eta = block.add_offset(fit.predict_finite(block))
    information = block.w * family.compute_irls_terms(block.response, eta).information
    survey_weights = block.observation_weights
    assert survey_weights is not None
    variances = information * survey_weights
    factors = fit.absorbed_effects.build_columns(block)
    return (
        tuple(factor.compute_cross_products(factor, variances) for factor in factors),
        np.array([information.sum(), variances.sum()]),
    )


def _sum_score_bias(
    fit: LeastSquaresSolution, family: Family, score_covariances: Sequence[Matrix], block: Block
) -> FloatArray:
    """Return the share of `block` in the expected profile score, of shape (n_columns,).

    `score_covariances` is from `_sum_score_covariances`, and empty without survey weights.
    """
    assert fit.absorbed_effects is not None
    eta, link = block.add_offset(fit.predict_finite(block)), family.link_functions
    terms = family.compute_irls_terms(block.response, eta)
    curvatures = terms.score_factors * link.inverse_second_derivative(eta)
    variances = model_variances = fit.absorbed_effects.sum_factor_variances(block)
    row_biases = np.zeros(len(block))
    if score_covariances and (survey_weights := block.observation_weights) is not None:
        variances = fit.absorbed_effects.sum_factor_variances(block, score_covariances)
        # The covariance of a row's first and second derivatives, which is zero for a logit.
        covariances = curvatures - terms.score_factors * terms.information * (
            1 - 2 * link.inverse(eta)
        )
        row_biases = covariances * (model_variances * survey_weights - variances)
    row_biases -= curvatures * variances / 2
    return np.asarray(fit.center_block(block)[0] @ (block.w * row_biases))
