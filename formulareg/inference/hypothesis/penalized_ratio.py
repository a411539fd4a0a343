"""Penalized likelihood-ratio tests of the terms of a fit by Firth's method, as in R's logistf."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import pandas as pd
from scipy import linalg, special

from formulareg.advice import format_call_advice
from formulareg.design.term_columns import Term
from formulareg.errors import NotAvailableError
from formulareg.estimation.glm.firth import FirthLikelihood
from formulareg.estimation.submodels import is_margin_of_other_terms
from formulareg.inference.hypothesis.anova import (
    build_anova_table,
    build_type_3_restrictions,
    list_dropped_terms,
)
from formulareg.model.fit import Fit


def build_penalized_deviance_table(fit: Fit, anova_type: int) -> pd.DataFrame:
    """Return the "df", "deviance", "chi2" and "pvalue" of each term, for `anova_type` 1, 2 or 3.

    A submodel sets coefficients to zero, and keeps the penalty of the full model.
    """
    dfs, terms = build_anova_table(fit, anova_type)["df"][:-1], fit.model_spec.terms
    problem = fit.build_problem("A likelihood-ratio test")
    likelihood, identity = FirthLikelihood(problem, fit.family), np.eye(problem.width + 1)

    @cache
    def minimize_without(dropped_terms: Sequence[Term]) -> tuple[float, int]:
        indices = problem.find_columns(dropped_terms) + 1
        return likelihood.minimize_on_subspace(np.delete(identity, indices, axis=1))

    statistics = np.full(len(terms), np.nan)
    for index in np.flatnonzero(dfs).tolist():
        term = terms[index]
        dropped_terms, other_terms = list_dropped_terms(terms, index, anova_type)
        if anova_type == 3 and is_margin_of_other_terms(fit.model_spec, [term]):
            null_space = linalg.null_space(build_type_3_restrictions(fit, [term]))
            reduced_deviance, reduced_rank = likelihood.minimize_on_subspace(null_space)
        else:
            reduced_deviance, reduced_rank = minimize_without(dropped_terms)
        deviance, rank = minimize_without(other_terms)
        if rank - reduced_rank != dfs.iloc[index]:
            raise NotAvailableError(
                f"Removing {term.label} changes the coding of another term, so it has no penalized "
                f"likelihood-ratio test. Add an intercept, or use {format_call_advice('test', term.label)}."
            )
        statistics[index] = max(reduced_deviance - deviance, 0)
    pvalues = special.chdtrc(dfs, statistics)
    table = pd.DataFrame({"df": dfs, "deviance": statistics, "chi2": statistics, "pvalue": pvalues})
    table.attrs["notes"] = ["These are penalized likelihood-ratio tests."]
    return table
