"""Profile-likelihood intervals for the coefficients of a generalized linear model."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from typing import override

import numpy as np
from scipy import special

from formulareg.advice import format_call_advice
from formulareg.design.blocks import Block
from formulareg.errors import ConvergenceError, NotAvailableError, emit_warning
from formulareg.estimation.glm.firth import FirthLikelihood
from formulareg.estimation.glm.irls import maximize_likelihood, run_irls_unseparated
from formulareg.estimation.least_squares.solve import solve_least_squares
from formulareg.estimation.problem import Problem
from formulareg.estimation.solution import Linear
from formulareg.inference.hypothesis.profile_limits import find_profile_limits
from formulareg.messages import format_list
from formulareg.model.fit import Fit
from formulareg.runtime.progress import track_progress
from formulareg.solvers.settings import check_number
from formulareg.type_aliases import FloatArray, MaskArray


def check_profile_covariance(fit: Fit) -> None:
    """Raise `NotAvailableError` if the covariance of `fit` is robust."""
    if fit.robust_cov_type:
        raise NotAvailableError(
            "method='profile' assumes that the likelihood is correct, but this fit has robust "
            f"standard errors ({fit.robust_cov_type}). Use {format_call_advice('conf_int')}, or "
            "refit with classical standard errors."
        )


def compute_profile_limits(fit: Fit, alpha: float) -> FloatArray:
    """Return the limits of each coefficient of the GLM `fit`, of shape (n_coefficients, 2).

    As in R, aliased columns are left out, any theta is fixed, and the deviance is divided by the
    estimated dispersion and compared with a chi-squared quantile. Raises `NotAvailableError` for a
    robust or bias-corrected fit, and without the training data.
    """
    check_number("alpha", alpha, 0, 1)
    check_profile_covariance(fit)
    if fit.solution.is_bias_corrected:
        raise NotAvailableError(
            "method='profile' does not apply to a bias-corrected fit, because the likelihood has "
            f"the bias too. Use {format_call_advice('conf_int')}."
        )
    problem, solution = fit.build_problem("A profile-likelihood interval"), fit.linearized_solution
    all_rows_fit = (
        solve_least_squares(problem.with_absorbed_factor()) if solution.separation else solution
    )
    is_kept = np.r_[problem.intercept, all_rows_fit.kept_mask]
    compute_deviance: Callable[[int, float], float]
    if solution.is_firth:
        likelihood = FirthLikelihood(problem, fit.family)
        compute_deviance, min_deviance = likelihood.minimize_at_value, likelihood.min_deviance
    else:
        compute_deviance = partial(_minimize_at_value, fit, problem, is_kept)
        min_deviance = fit.statistics.likelihoods.deviance
    estimates = solution.mask_undefined(np.r_[solution.intercept, solution.slopes])
    # A coefficient without a standard error is scaled by the spread of its column.
    unit_variances = all_rows_fit.compute_unit_variances(all_rows_fit.coefficient_combinations)
    scales = np.where(
        np.isnan(estimates),
        np.sqrt(unit_variances * all_rows_fit.moments.total_weight),
        solution.coefficient_standard_errors,
    )
    if solution.unidentified_mask is not None:
        is_kept = is_kept & ~solution.unidentified_mask
    max_increase = solution.scale.variance * float(special.chdtri(1, alpha))
    limits = np.full((len(estimates), 2), np.nan)
    indices = np.flatnonzero(is_kept & (scales > 0) & (not solution.is_exact)).tolist()
    with track_progress("Profiling", len(indices)) as advance:
        for index in indices:
            limits[index] = find_profile_limits(
                partial(compute_deviance, index),
                min_deviance,
                max_increase,
                estimates[index],
                scales[index],
            )
            advance(1)
    labels = ["Intercept", *problem.labels]
    if failed_labels := [labels[index] for index in indices if np.isnan(limits[index]).any()]:
        emit_warning(
            f"A profile limit of {format_list(failed_labels)} is NaN, because the fits near it did "
            "not converge."
        )
    return limits[1 - problem.intercept :]


@dataclass(frozen=True, eq=False)
class _ProblemWithoutIntercept(Problem):
    """A problem that keeps the coding of its factors, but fits no intercept."""

    @property
    @override
    def intercept(self) -> bool:
        return False


def _minimize_at_value(
    fit: Fit, problem: Problem, is_kept: MaskArray, index: int, value: float
) -> float:
    """Return the minimum deviance where coefficient `index` (0: intercept) is `value`."""
    is_free = is_kept.copy()
    is_free[index] = False
    problem = problem.with_transform(
        partial(_fix_coefficient, is_free, index, value), is_dense=True
    )
    if index == 0:
        arguments = {
            item.name: getattr(problem, item.name) for item in fields(problem) if item.init
        }
        problem = _ProblemWithoutIntercept(**arguments)
    start = _extrapolate_estimates(fit, is_free, index, value)
    # Only the deviance is needed. It usually converges long before separation would be detected.
    try:
        return run_irls_unseparated(
            problem, fit.family, False, is_theta_fixed=True, start=start
        ).deviance
    except ConvergenceError:
        return maximize_likelihood(problem, fit.family, False, is_theta_fixed=True).deviance


def _fix_coefficient(is_free: MaskArray, index: int, value: float, block: Block) -> Block:
    """Move `value` times column `index` to the offset, and zero the columns that are not free."""
    contribution = value * (block.values[index - 1] if index else np.ones(len(block)))
    block.raw_response, block.offset = block.response.copy(), block.add_offset(contribution)
    block.values[-1] -= contribution
    block.values[:-1][~is_free[1:]] = 0
    return block


def _extrapolate_estimates(fit: Fit, is_free: MaskArray, index: int, value: float) -> Linear | None:
    """Return the constrained optimum of the quadratic approximation, or None if it is unreliable."""
    solution = fit.linearized_solution
    if solution.separation or solution.absorbed_effects:
        return None
    estimates = np.nan_to_num(np.r_[solution.intercept, solution.slopes])
    combinations = solution.coefficient_combinations
    covariances = solution.covariance.compute_matrix(combinations)[index]
    start = is_free * (estimates + covariances / covariances[index] * (value - estimates[index]))
    return Linear(start[0], start[1:])
