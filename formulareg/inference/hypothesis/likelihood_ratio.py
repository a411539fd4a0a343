"""Analysis of deviance: likelihood-ratio tests of the terms of a generalized linear model."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pandas as pd

from formulareg.design.blocks import Block
from formulareg.design.term_columns import Term
from formulareg.estimation.covariance.linearized_solution import add_classical_covariance
from formulareg.estimation.glm.irls import maximize_likelihood
from formulareg.estimation.least_squares.solve import solve_least_squares
from formulareg.estimation.problem import Problem
from formulareg.estimation.submodels import is_margin_of_other_terms
from formulareg.families.family import Family
from formulareg.inference.hypothesis.anova import (
    UNBOUNDED_TERM_NOTE,
    add_chi2_column,
    build_anova_table,
    build_type_3_restrictions,
    compute_f_pvalue,
    has_unbounded_coefficient,
    list_dropped_terms,
)
from formulareg.model.fit import Fit
from formulareg.runtime.progress import track_progress


def build_deviance_table(fit: Fit, anova_type: int) -> pd.DataFrame:
    """Return the analysis-of-deviance table of type `anova_type` (1, 2 or 3), one row per term.

    Each test refits the reduced models. A fit with a robust covariance gets Wald tests instead,
    because its likelihood is not assumed to be correctly specified. So does a bias-corrected fit,
    because the likelihood ratio has the bias too.
    """
    if fit.linearized_solution.is_robust or fit.solution.is_bias_corrected:
        return _build_wald_table(fit, anova_type)
    dfs = build_anova_table(_fit_all_rows(fit), anova_type)["df"][:-1]
    terms = fit.model_spec.terms
    compute_deviance_without = cache(partial(compute_reduced_deviance, fit))
    deviance_increases = np.full(len(terms), np.nan)
    with track_progress("Refitting", len(terms)) as advance:
        for index in np.flatnonzero(dfs).tolist():
            term = terms[index]
            if anova_type == 3 and is_margin_of_other_terms(fit.model_spec, [term]):
                reduced_deviance = _compute_type_3_deviance(fit, term)
                deviance_increases[index] = reduced_deviance - compute_deviance_without(())
            else:
                dropped_terms, other_terms = list_dropped_terms(terms, index, anova_type)
                reduced_deviance = compute_deviance_without(dropped_terms)
                deviance_increases[index] = reduced_deviance - compute_deviance_without(other_terms)
            advance(1)
    scale, deviance_increases = fit.linearized_solution.scale, deviance_increases.clip(0)
    with np.errstate(all="ignore"):
        f_values = deviance_increases / dfs / scale.variance
    pvalues = compute_f_pvalue(dfs, scale.df, f_values)
    columns = {"df": dfs, "deviance": deviance_increases, "F": f_values, "pvalue": pvalues}
    return add_chi2_column(pd.DataFrame(columns), fit.family)


def _fit_all_rows(fit: Fit) -> Fit:
    """Return a fit whose aliasing is that of all rows, separated ones included.

    Under separation this is a least-squares refit, of which only the degrees of freedom are valid.
    """
    if fit.linear_solution.separation is None:
        return fit
    solution = add_classical_covariance(
        solve_least_squares(fit.build_problem("A likelihood-ratio test").with_absorbed_factor())
    )
    return replace(fit, solution=solution)


def _build_wald_table(fit: Fit, anova_type: int) -> pd.DataFrame:
    """Return a Wald test of each term, which is NaN if a coefficient is infinite."""
    notes, terms = ["Wald tests, using the robust covariance matrix."], fit.model_spec.terms
    if not fit.linearized_solution.is_robust:
        notes = ["Wald tests of the bias-corrected coefficients."]
    is_unbounded = [has_unbounded_coefficient(fit, [term]) for term in terms]
    table = build_anova_table(fit, anova_type).drop(columns=["sum_sq", "mean_sq"])[:-1]
    if any(is_unbounded):
        table.loc[is_unbounded, ["F", "pvalue"]] = np.nan
        table["df"] = build_anova_table(_fit_all_rows(fit), anova_type)["df"]
        notes.append(UNBOUNDED_TERM_NOTE)
    table = add_chi2_column(table, fit.family)
    table.attrs["notes"] = notes
    return table


def compute_reduced_deviance(fit: Fit, dropped_terms: Sequence[Term]) -> float:
    """Return the deviance of a refit without `dropped_terms`, with any theta held fixed."""
    if not dropped_terms and not fit.solution.is_bias_corrected:
        return fit.statistics.likelihoods.deviance
    problem = fit.build_problem("A likelihood-ratio test").without(dropped_terms)
    return _minimize_deviance(problem, fit.family)


def _minimize_deviance(problem: Problem, family: Family, should_absorb: bool = True) -> float:
    return maximize_likelihood(problem, family, should_absorb, is_theta_fixed=True).deviance


def _compute_type_3_deviance(fit: Fit, term: Term) -> float:
    """Return the deviance of a refit under the type 3 hypothesis for `term`.

    The hypothesis makes the term's coefficients a linear function of the others, and is imposed
    by substitution into the design columns.
    """
    hypothesis = build_type_3_restrictions(fit, [term])[:, 1:]
    substitution = np.linalg.solve(hypothesis[:, term.columns], hypothesis)

    def apply_constraint(block: Block) -> Block:
        block.values[:-1] -= substitution.T @ block.values[term.columns]
        block.values[term.columns] = 0
        return block

    problem = fit.build_problem("A likelihood-ratio test").with_transform(
        apply_constraint, is_dense=True
    )
    return _minimize_deviance(problem, fit.family, should_absorb=False)
