"""Importance of each term: its standardized effect, and the loss of R² when it is dropped."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

from formulareg.design.blocks import Block
from formulareg.design.spec.marginal_terms import list_containing_terms
from formulareg.design.term_columns import Term
from formulareg.estimation.problem import Problem
from formulareg.estimation.solution import Linear, Solution
from formulareg.inference.hypothesis.likelihood_ratio import compute_reduced_deviance
from formulareg.model.fit import Fit
from formulareg.resampling.refit import FitConfig
from formulareg.runtime.progress import track_progress
from formulareg.type_aliases import FloatArray
lazy from formulareg.inference.hypothesis.equation_tests import compute_equation_importance

# The moment matrix takes memory quadratic in the column count, so wider refits use the rows.
_MAX_MOMENT_COLUMNS = 2000


def compute_term_importance(fit: Fit, rsquared: float) -> pd.DataFrame:
    """Return a table with one row per term and the columns "standardized", "r2_lost" and "share".

    "r2_lost" is the decrease in R² when the term is dropped along with all terms that contain it,
    and "share" is that decrease divided by `rsquared`. For a generalized fit, the proportion of
    deviance explained replaces R², and `rsquared` is ignored.
    """
    terms = fit.model_spec.terms
    if fit.has_equations:
        return compute_equation_importance(fit)
    if fit.is_generalized:
        return _compute_deviance_importance(fit)
    if fit.statistics.has_submodels:
        extra_sums = (
            fit.statistics.submodels.compute_partial_ss(list_containing_terms(terms, term))
            for term in terms
        )
        ssr_increases = np.array([extra_ss.sum_sq for extra_ss in extra_sums])
        moments = fit.statistics.response_moments
    else:
        reduced_ssrs = _compute_drop_term_losses(
            fit, fit.statistics.residual_sums.ssr, _compute_ssr
        )
        ssr_increases = reduced_ssrs - fit.statistics.residual_sums.ssr
        moments = fit.statistics.residual_sums.response_moments
    rsquared_losses = ssr_increases / (
        moments.total_cross(fit.statistics.spans_constant)[-1, -1] or np.nan
    )
    return build_importance_table(fit, rsquared_losses, rsquared)


def _compute_deviance_importance(fit: Fit) -> pd.DataFrame:
    """Return the importance table with R² defined as 1 - deviance / null deviance."""
    terms, likelihoods = fit.model_spec.terms, fit.statistics.likelihoods
    deviance = likelihoods.deviance
    if fit.statistics.has_submodels and not fit.solution.is_firth:
        deviance = compute_reduced_deviance(fit, ())
        deviances = np.array(
            [compute_reduced_deviance(fit, list_containing_terms(terms, term)) for term in terms]
        )
    else:
        deviances = _compute_drop_term_losses(
            fit, likelihoods.deviance, partial(_compute_deviance, fit)
        )
    null_deviance = likelihoods.null_deviance or np.nan
    return build_importance_table(
        fit,
        (deviances - deviance) / null_deviance,
        1 - deviance / null_deviance,
    )


def _compute_deviance(fit: Fit, problem: Problem, solution: Solution | None) -> float:
    """Return the deviance of `solution` on `problem`, or the null deviance if it is None."""
    if solution is None:
        return fit.statistics.likelihoods.null_deviance
    return float(
        problem.reduce(
            lambda block: (
                solution.family.compute_irls_terms(
                    block.response, block.add_offset(solution.predict(block))
                ).deviances
                @ block.w
            )
        )
    )


def build_importance_table(fit: Fit, rsquared_losses: FloatArray, rsquared: float) -> pd.DataFrame:
    """Return the table of `compute_term_importance`, given `rsquared_losses` of shape (n_terms,)."""
    terms, standardized_slopes = fit.model_spec.terms, fit.statistics.standardized_slopes
    standardized_effects = [
        standardized_slopes[term.columns.start]
        if term.column_count == 1
        else _compute_standardized_term_effect(fit, term)
        for term in terms
    ]
    columns = {
        "standardized": standardized_effects,
        "r2_lost": rsquared_losses,
        "share": rsquared_losses / (rsquared or np.nan),
    }
    return pd.DataFrame(columns, [term.label for term in terms], dtype=float)


def _compute_standardized_term_effect(fit: Fit, term: Term) -> float:
    """Return the standard deviation of a term's contribution, relative to that of the response.

    The divisor is 1 unless the family is Gaussian with the identity link. The result is NaN if all
    of the term's columns are aliased.
    """
    slopes = fit.linear_solution.slopes[term.columns]
    if np.isnan(slopes).all():
        return np.nan
    if fit.is_linearized and not fit.is_generalized:
        variance = fit.linearized_solution.compute_contribution_variance(term)
    else:
        term_problem = fit.build_problem("importance()").restricted([term])
        slopes = np.nan_to_num(slopes)
        absorbed_effects = term_problem.compute_absorbed_effects()
        moments = absorbed_effects.total_moments if absorbed_effects else term_problem.moments()
        variance = float(slopes @ moments.cross[:-1, :-1] @ slopes / moments.total_weight)
    return float(np.sqrt(max(variance, 0)) / (fit.statistics.sds[-1] or np.nan))


def _compute_drop_term_losses(
    fit: Fit, full_loss: float, loss_function: Callable[[Problem, Solution | None], float]
) -> FloatArray:
    """Return the loss after refitting without each term and those containing it, shape (n_terms,).

    The refits keep the tuned hyperparameters. Dropping only zero slopes gives `full_loss` without
    a refit. `loss_function` receives None as the solution if no column remains.
    """
    problem, terms = fit.build_problem("importance()"), fit.model_spec.terms
    solver = FitConfig.from_fit(fit).with_tuned_settings(fit.solution.tuned).solver
    if problem.width <= _MAX_MOMENT_COLUMNS:
        problem.moments()  # cached, so that the reduced problems take submatrices of it
    losses = np.full(len(terms), full_loss)
    with track_progress("Refitting", len(terms)) as advance:
        for index, term in enumerate(terms):
            dropped_terms = list_containing_terms(terms, term)
            if any(
                np.nan_to_num(fit.linear_solution.slopes[dropped_term.columns]).any()
                for dropped_term in dropped_terms
            ):
                reduced_problem = problem.without(dropped_terms)
                losses[index] = loss_function(
                    reduced_problem,
                    solver.solve(reduced_problem)
                    if reduced_problem.width or fit.model_spec.random_groups
                    else None,
                )
            advance(1)
    return losses


def _compute_ssr(problem: Problem, solution: Solution | None) -> float:
    """Return the residual sum of squares of `solution`, or of the null model if it is None."""
    if solution is None:
        return float(problem.moments().total_cross(problem.intercept)[0, 0])
    has_random_effects = bool(problem.design.model_spec.random_groups)
    if (
        has_random_effects
        or not isinstance(solution, Linear)
        or problem.width >= _MAX_MOMENT_COLUMNS
    ):
        return float(problem.reduce(partial(_compute_block_ssr, solution)))
    moments, residual_weights = problem.moments(), np.append(-np.nan_to_num(solution.slopes), 1)
    bias = moments.means @ residual_weights - solution.intercept
    return float(
        residual_weights @ moments.cross @ residual_weights + moments.total_weight * bias**2
    )


def _compute_block_ssr(solution: Solution, block: Block) -> float:
    return float((solution.compute_residuals(block)) ** 2 @ block.w)
