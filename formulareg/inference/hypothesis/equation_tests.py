"""Tests and importance of whole terms, and profile intervals, for a model with several equations."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pandas as pd
from scipy import linalg, special

from formulareg.design.spec.marginal_terms import list_containing_terms
from formulareg.design.term_columns import Term
from formulareg.estimation.multi_equation.fit import maximize_restricted
from formulareg.estimation.submodels import is_margin_of_other_terms
from formulareg.inference.hypothesis.anova import (
    UNBOUNDED_TERM_NOTE,
    build_type_3_restrictions,
    check_anova_type,
    list_dropped_terms,
)
from formulareg.inference.hypothesis.glm_profile import check_profile_covariance
from formulareg.inference.hypothesis.profile_limits import find_profile_limits
from formulareg.inference.hypothesis.wald_anova import build_dropping_restrictions
from formulareg.model.estimability import require_estimates, warn_not_estimable
from formulareg.model.fit import Fit
from formulareg.runtime.progress import track_progress
from formulareg.solvers.settings import check_number
from formulareg.type_aliases import FloatArray


def split_terms(fit: Fit, terms: Sequence[Term]) -> list[tuple[Fit, list[Term]]]:
    """Return each of `fit.equation_fits` with its own terms that match `terms`.

    A term with a prefix matches only in the zero part, and any other term in every equation.
    """
    pairs = []
    for equation, equation_fit in zip(
        fit.equation_solution.family.equations, fit.equation_fits, strict=True
    ):
        keys = {
            frozenset(term.variables) for term in terms if equation.part_index or not term.prefix
        }
        pairs.append(
            (
                equation_fit,
                [
                    term
                    for term in equation_fit.model_spec.terms
                    if frozenset(term.variables) in keys
                ],
            )
        )
    return pairs


def _stack_restrictions(
    fit: Fit, terms: Sequence[Term], build_restrictions: Callable[[Fit, Sequence[Term]], FloatArray]
) -> FloatArray:
    """Return the restrictions on `terms` in all equations, of shape (k, n_parameters)."""
    blocks = [build_restrictions(*pair) for pair in split_terms(fit, terms)]
    return np.asarray(
        linalg.block_diag(*blocks, np.zeros((0, len(fit.equation_solution.constants))))
    )


def _build_equation_restrictions(fit: Fit, terms: Sequence[Term]) -> FloatArray:
    is_margin = terms and is_margin_of_other_terms(fit.model_spec, terms)
    return (build_type_3_restrictions if is_margin else build_dropping_restrictions)(fit, terms)


def build_term_restrictions(fit: Fit, terms: Sequence[Term]) -> FloatArray:
    """Return the type 3 hypothesis of `terms` in all their equations: shape (k, n_parameters)."""
    return _stack_restrictions(fit, terms, _build_equation_restrictions)


def list_distinct_terms(fit: Fit) -> list[Term]:
    """Return the terms of all equations, each once and without a prefix, main effects first."""
    terms: dict[frozenset[str], Term] = {}
    for term in fit.model_spec.terms:
        label = term.label.removeprefix(term.prefix)
        terms.setdefault(frozenset(term.variables), replace(term, label=label, prefix=""))
    return sorted(terms.values(), key=lambda term: len(term.variables))


def compute_likelihood_ratio(fit: Fit, restrictions: FloatArray) -> float:
    """Return the likelihood-ratio statistic of `restrictions` @ parameters = 0."""
    if not len(restrictions):
        return 0.0
    solution, problem = fit.equation_solution, fit.build_problem("A likelihood-ratio test")
    return 2 * (solution.llf - maximize_restricted(problem, solution, restrictions))


def _compute_wald_chi2(fit: Fit, restrictions: FloatArray) -> float:
    if not len(restrictions):
        return 0.0
    estimates = require_estimates(fit, "A Wald test")
    values = restrictions @ np.nan_to_num(estimates.params)
    return len(values) * estimates.run_wald_test(restrictions, values).statistic


def build_equation_anova_table(fit: Fit, anova_type: int) -> pd.DataFrame:
    """Return "df", "chi2" and "pvalue" for each term, which is tested in all its equations at once.

    The tests are likelihood-ratio tests, or Wald tests if the covariance is robust. `anova_type` is
    as in `build_anova_table`.
    """
    check_anova_type(anova_type)
    solution, terms, rows = fit.equation_solution, list_distinct_terms(fit), []
    compute_chi2 = partial(
        _compute_wald_chi2 if solution.is_robust else compute_likelihood_ratio, fit
    )

    @cache
    def test_dropped_terms(*dropped_terms: Term) -> FloatArray:
        restrictions = _stack_restrictions(fit, dropped_terms, build_dropping_restrictions)
        return np.array([len(restrictions), compute_chi2(restrictions)])

    with track_progress("Refitting", len(terms)) as advance:
        for index, term in enumerate(terms):
            if anova_type == 3:
                rows.append(_test_type_3(fit, term, compute_chi2))
            else:
                dropped_terms, other_terms = list_dropped_terms(terms, index, anova_type)
                rows.append(test_dropped_terms(*dropped_terms) - test_dropped_terms(*other_terms))
            advance(1)
    df, chi2 = np.reshape(rows, (-1, 2)).T
    chi2 = np.where(df > 0, chi2.clip(0), np.nan)
    columns = {"df": df.astype(int), "chi2": chi2, "pvalue": special.chdtrc(df, chi2)}
    table = pd.DataFrame(columns, [term.label for term in terms])
    notes = [
        "Wald tests, using the robust covariance matrix."
        if solution.is_robust
        else "Likelihood-ratio tests."
    ]
    if len(solution.family.equations) > 1:
        notes.append("Each term is tested in all the equations that have it.")
    if solution.is_robust and solution.unbounded_mask.any() and np.isnan(chi2).any():
        notes.append(UNBOUNDED_TERM_NOTE)
    table.attrs["notes"] = notes
    return table


def _test_type_3(fit: Fit, term: Term, compute_chi2: Callable[[FloatArray], float]) -> FloatArray:
    """Return the df and the statistic; 0 and NaN, with a warning, if `term` is not estimable."""
    restrictions, estimates = (
        build_term_restrictions(fit, [term]),
        fit.equation_solution.build_estimates(fit.model_spec),
    )
    if (violations := estimates.find_aliasing_violations(restrictions, 1e-12)).any():
        warn_not_estimable(fit, f"The type III test of {term.label} is not estimable", violations)
        return np.array([0, np.nan])
    return np.array([len(restrictions), compute_chi2(restrictions)])


def compute_equation_importance(fit: Fit) -> pd.DataFrame:
    """Return "r2_lost" and "share" of `compute_term_importance`, for McFadden's pseudo R²."""
    terms, likelihoods = list_distinct_terms(fit), fit.statistics.likelihoods
    restrictions = (
        _stack_restrictions(fit, list_containing_terms(terms, term), build_dropping_restrictions)
        for term in terms
    )
    increases = np.array([compute_likelihood_ratio(fit, rows) for rows in restrictions]).clip(0)
    losses = increases / (likelihoods.null_deviance or np.nan)
    columns = {"r2_lost": losses, "share": losses / (fit.statistics.rsquared or np.nan)}
    return pd.DataFrame(columns, [term.label for term in terms])


def compute_equation_profile_limits(fit: Fit, alpha: float) -> FloatArray:
    """Return the profile-likelihood limits of each coefficient, of shape (n_coefficients, 2)."""
    check_number("alpha", alpha, 0, 1)
    check_profile_covariance(fit)
    solution = fit.equation_solution
    problem, indices = fit.build_problem("A profile-likelihood interval"), fit.coefficient_indices
    unit_scales = np.linalg.norm(solution.basis.loadings[indices], axis=1)
    scales = np.where(np.isnan(fit.standard_errors), unit_scales, fit.standard_errors)

    def compute_deviance(index: int, value: float) -> float:
        restriction = np.eye(1, len(solution.parameters), index)
        return -2 * maximize_restricted(problem, solution, restriction, np.array([value]))

    limits, max_increase = np.full((len(indices), 2), np.nan), float(special.chdtri(1, alpha))
    with track_progress("Profiling", len(indices)) as advance:
        for row in np.flatnonzero(~solution.aliased_mask[indices]):
            limits[row] = find_profile_limits(
                partial(compute_deviance, indices[row]),
                -2 * solution.llf,
                max_increase,
                fit.coefficients[row],
                scales[row],
            )
            advance(1)
    return limits
