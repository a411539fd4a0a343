"""The solver for generalized additive models."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from scipy import linalg

from formulareg.design.blocks import Block
from formulareg.design.spec.smooth_terms import list_smooth_terms
from formulareg.errors import DataError
from formulareg.estimation.covariance.linearized_solution import add_classical_covariance
from formulareg.estimation.glm.irls import maximize_likelihood
from formulareg.estimation.glm.solution import extend_solution, fit_glm
from formulareg.estimation.level_separation import exclude_separated_rows
from formulareg.estimation.mixed.optimizer import build_exact_fit_error
from formulareg.families.family import Family
from formulareg.families.registry import resolve_family
from formulareg.formula.terms import TermType
from formulareg.messages import format_count
from formulareg.runtime.threads import limit_blas_threads
from formulareg.solvers.additive.laplace import select_smoothing_parameters
from formulareg.solvers.additive.random_effects import count_random_effects
from formulareg.solvers.additive.reml import MIN_LOG_LAMBDA
from formulareg.solvers.additive.selection import SmoothingProblem
from formulareg.solvers.additive.solution import GAMSolution
from formulareg.solvers.declarations import DEFAULT_ACCEPTED_TERMS
from formulareg.solvers.settings import FAMILY_HELP, LINK_HELP, POWER_HELP, setting
from formulareg.type_aliases import FloatArray

if TYPE_CHECKING:
    from formulareg.estimation.problem import Problem

MAX_COLUMNS = 3000
_MIN_THREADED_BLAS_COLUMNS = 1200  # with fewer columns, BLAS threads cost more than they save


@dataclass(frozen=True)
class GAM:
    """Generalized additive model with penalized splines and smoothing parameters chosen by REML.

    Minimizes the deviance plus a quadratic roughness penalty for each smooth term. Unless the model
    is Gaussian with the identity link, the restricted likelihood is computed by the Laplace
    approximation. Standard errors come from the Bayesian posterior covariance.
    """

    family: str = setting("gaussian", FAMILY_HELP)
    link: str | None = setting(None, LINK_HELP)
    power: float | None = setting(None, POWER_HELP)

    # Unlike `GLM`, this solver cannot switch to robust standard errors for survey weights.
    treats_weights_as_trials: ClassVar[bool] = True
    title: ClassVar[str] = "Additive"

    def __post_init__(self) -> None:
        resolve_family(self.family, self.link, self.power)

    @property
    def accepted_terms(self) -> frozenset[TermType]:
        """Smooths, random effects and, for least squares, fixed effects."""
        is_least_squares = resolve_family(self.family, self.link, self.power).is_gaussian_identity
        absorbed_terms = DEFAULT_ACCEPTED_TERMS if is_least_squares else ()
        return frozenset({TermType.SMOOTH, TermType.RANDOM_EFFECTS, *absorbed_terms})

    def solve(self, problem: Problem) -> GAMSolution:
        """Select the smoothing parameters for `problem`, and return the penalized fit."""
        family = resolve_family(self.family, self.link, self.power)
        penalty_diagonals = _build_penalty_diagonals(problem)
        with limit_blas_threads(problem.width < _MIN_THREADED_BLAS_COLUMNS):
            fit_model = _fit_gaussian if family.is_gaussian_identity else _fit_generalized
            solution = fit_model(problem, family, penalty_diagonals)
        should_correct_dispersion = (
            family.has_dispersion and not family.weights_are_precisions and solution.is_penalized
        )
        return solution.with_bayesian_covariance(
            _compute_fletcher_correction(problem, solution) if should_correct_dispersion else 1.0
        )


def _compute_fletcher_correction(problem: Problem, fit: GAMSolution) -> float:
    """Return the divisor of the Pearson estimate of the dispersion (Fletcher, 2012).

    It is 1 + mean((y - mu) * V'(mu) / V(mu)), with a lower bound of 0.1 as in mgcv.
    """
    return 1 + max(
        float(problem.reduce(partial(_sum_relative_residuals, fit))) / problem.nobs, -0.9
    )


def _sum_relative_residuals(fit: GAMSolution, block: Block) -> float:
    family = fit.family
    means = family.compute_fitted_values(block, fit.predict(block))
    products = (block.response - means) * family.compute_variance_derivative(means)
    variances = family.compute_variance(means)
    return float(block.sum_observations(products / np.where(variances > 0, variances, np.inf)))


def _build_penalty_diagonals(problem: Problem) -> FloatArray:
    """Return the diagonal of each penalty matrix, as the columns of an array.

    It has a row for each design column, and then one for each random effect.
    Raises `DataError` if `problem` has more than `MAX_COLUMNS` columns.
    """
    if problem.width > MAX_COLUMNS:
        widest_term = max(problem.terms, key=lambda term: term.column_count)
        raise DataError(
            f"gam supports at most {MAX_COLUMNS:,} columns, and the widest term, "
            f"{widest_term.label}, has {format_count(widest_term.column_count, 'column')}. Reduce "
            "k, or absorb a factor as a fixed effect: y ~ s(x) | firm."
        )
    penalty_blocks = [np.zeros((0, problem.width))]
    for smooth_term in list_smooth_terms(problem.design.model_spec, problem.terms):
        left_padding = smooth_term.columns.start
        right_padding = problem.width - smooth_term.columns.stop
        penalty_blocks.append(
            np.pad(smooth_term.penalties, ((0, 0), (left_padding, right_padding)))
        )
    random_penalties = np.eye(count_random_effects(problem))
    return np.asarray(linalg.block_diag(np.vstack(penalty_blocks).T, random_penalties))


def _fit_gaussian(problem: Problem, family: Family, penalty_diagonals: FloatArray) -> GAMSolution:
    """Return the REML fit of a Gaussian additive model."""
    smoothing = SmoothingProblem.from_problem(problem, penalty_diagonals, family)
    # A penalized fit is exact only if the unpenalized columns suffice: then smooth maximally.
    log_lambdas, smoothing_df = smoothing.penalties.max_log_lambdas, 0.0
    if len(log_lambdas) and not smoothing.base_fit.is_exact:
        criterion = smoothing.build_criterion(problem.nobs)
        optimum = criterion.find_minimum(0 * log_lambdas)
        log_lambdas, smoothing_df = optimum.log_lambdas, criterion.compute_smoothing_df(optimum)
        is_random = penalty_diagonals[problem.width :].any(axis=0)
        if (log_lambdas[is_random] <= MIN_LOG_LAMBDA).any():
            raise build_exact_fit_error()
    fit = add_classical_covariance(smoothing.solve(log_lambdas))
    return extend_solution(
        GAMSolution,
        fit,
        deviance=fit.ssr,
        iteration_count=1,
        penalty=smoothing.apply_penalty(problem, log_lambdas).penalty,
        smoothing_df=smoothing_df,
    )


def _fit_generalized(
    problem: Problem, family: Family, penalty_diagonals: FloatArray
) -> GAMSolution:
    """Return the fit by Laplace-approximate REML."""
    if not penalty_diagonals.size:  # without penalties, the model is a GLM
        penalty = np.zeros(problem.width)
        fit = fit_glm(problem.with_penalty(penalty), family)
        return extend_solution(GAMSolution, fit, penalty=penalty)
    if problem.design.model_spec.random_factors:
        problem = replace(problem, is_dense=True)  # the basis of a mixed model is dense
    smoothing = select_smoothing_parameters(problem, family, penalty_diagonals)
    initial_iterate = None if smoothing.is_diverging else smoothing.fit
    if smoothing.is_diverging:  # select the smoothing parameters again, without separated rows
        pilot_result = maximize_likelihood(
            problem.with_penalty(smoothing.penalty, smoothing.random_prior),
            smoothing.family,
            is_theta_fixed=True,
        )
        if (separation := pilot_result.fit.separation) is not None:
            smoothing = select_smoothing_parameters(
                exclude_separated_rows(problem, separation.rules), family, penalty_diagonals
            )
    penalized_problem = problem.with_penalty(smoothing.penalty, smoothing.random_prior)
    fit = fit_glm(penalized_problem, smoothing.family, is_theta_fixed=True, start=initial_iterate)
    return extend_solution(
        GAMSolution, fit, penalty=smoothing.penalty, smoothing_df=smoothing.smoothing_df
    )
