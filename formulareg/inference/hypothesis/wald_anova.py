"""Wald tests of whole terms, for a fit that has `Estimates` but no sums of squares.

Let W(S) be the Wald chi-squared statistic of the hypothesis that the terms S can be dropped. The
statistic of a term that is tested ignoring the terms S is W(S + term) - W(S), as in R's car
package. Under the classical covariance of least squares, that is its extra sum of squares over the
error variance.
"""

from collections.abc import Sequence
from functools import cache, partial

import numpy as np
import pandas as pd
from scipy import linalg

from formulareg.design.spec.marginal_terms import iter_marginal_columns
from formulareg.design.term_columns import Term
from formulareg.estimation.estimates import Estimates, WaldTest
from formulareg.estimation.submodels import is_margin_of_other_terms, list_other_terms
from formulareg.inference.hypothesis.anova import (
    UNBOUNDED_TERM_NOTE,
    build_estimable_type_3_restrictions,
    check_anova_type,
    compute_f_pvalue,
    has_unbounded_coefficient,
    list_dropped_terms,
)
from formulareg.linalg.cholesky import EPS
from formulareg.model.estimability import find_estimability_violations, require_estimates
from formulareg.model.fit import Fit
from formulareg.type_aliases import FloatArray

_CANCELLATION_RTOL = 1e-12


def build_wald_anova_table(
    fit: Fit, anova_type: int, least_squares: Estimates | None = None
) -> pd.DataFrame:
    """Return the columns "df", "F", "df_resid" and "pvalue", with one row per term.

    `anova_type` is as in `build_anova_table`. An aliased term has 0 degrees of freedom and no test.
    Given the `least_squares` estimates of the same columns, types 1 and 2 test the hypotheses of
    that fit, as lmerTest does, so that the hypotheses do not depend on estimated variances.
    """
    check_anova_type(anova_type)
    terms, rows = fit.model_spec.terms, []
    build_restrictions = cache(partial(build_dropping_restrictions, fit))
    for index, term in enumerate(terms):
        if anova_type == 3:
            test = run_type_3_wald_test(fit, [term], raise_on_empty_cell=True)
        else:
            joint, ignored = map(build_restrictions, list_dropped_terms(terms, index, anova_type))
            test = (
                _test_added_restrictions(fit, joint, ignored)
                if least_squares is None
                else _test_restrictions(fit, _build_sequential_rows(least_squares, joint, ignored))
            )
        pvalue = compute_f_pvalue(test.df, test.df_denominator, test.statistic)
        rows.append((test.df, test.statistic, test.df_denominator, pvalue))
    return pd.DataFrame(rows, [term.label for term in terms], ["df", "F", "df_resid", "pvalue"])


def build_chi2_anova_table(fit: Fit, anova_type: int) -> pd.DataFrame:
    """Return the asymptotic form of `build_wald_anova_table`: "df", "chi2" and "pvalue"."""
    table = build_wald_anova_table(fit, anova_type)
    table = table.assign(chi2=table["F"] * table["df"])[["df", "chi2", "pvalue"]]
    table.attrs["notes"] = [f"Type {'I' * anova_type} Wald chi-squared tests."]
    is_unbounded = [has_unbounded_coefficient(fit, [term]) for term in fit.model_spec.terms]
    if any(is_unbounded):
        table = table.mask(np.c_[is_unbounded].repeat(table.shape[1], axis=1))
        table.attrs["notes"].append(
            f"{UNBOUNDED_TERM_NOTE} Compare the models with and without it by a likelihood-ratio "
            "test."
        )
    return table


def run_type_3_wald_test(
    fit: Fit, terms: Sequence[Term], raise_on_empty_cell: bool = False
) -> WaldTest:
    """Return the test of `terms` adjusted for all others, weighting levels equally.

    A hypothesis that is not estimable has 0 degrees of freedom; see
    `build_estimable_type_3_restrictions` for its warning and for `raise_on_empty_cell`.
    """
    if not is_margin_of_other_terms(fit.model_spec, terms):
        return _test_dropped_terms(fit, terms)
    restrictions = build_estimable_type_3_restrictions(fit, terms, raise_on_empty_cell)
    if restrictions is None:
        return _test_dropped_terms(fit, [])
    return _test_restrictions(fit, restrictions)


def _test_added_restrictions(fit: Fit, joint: FloatArray, ignored: FloatArray) -> WaldTest:
    """Return the test of what the restrictions `joint` add to `ignored`, which they imply."""
    joint_test = _test_restrictions(fit, joint)
    if not len(ignored):
        return joint_test
    df = len(joint) - len(ignored)
    chi2 = (
        len(joint) * joint_test.statistic
        - len(ignored) * _test_restrictions(fit, ignored).statistic
    )
    estimates = require_estimates(fit, "A Wald test")
    if df and np.isfinite(chi2) and np.ndim(estimates.compute_df(joint)):
        # The denominator degrees of freedom depend on the restrictions.
        joint_test = _test_restrictions(fit, _remove_correlated_part(estimates, joint, ignored))
    return WaldTest(np.maximum(chi2, 0) / df if df else np.nan, df, joint_test.df_denominator)


def _build_sequential_rows(
    estimates: Estimates, joint: FloatArray, ignored: FloatArray
) -> FloatArray:
    """Return what `joint` adds to `ignored`, with each row also uncorrelated with the later rows.

    Satterthwaite's degrees of freedom depend on the basis, and this is that of lmerTest.
    """
    if len(joint) == len(ignored):
        return joint[:0]
    rows = _remove_correlated_part(estimates, joint, ignored)[::-1]
    scales = estimates.compute_standard_errors(rows)
    # Unlike a Cholesky factorization, this also works if the rows are nearly dependent.
    variances, vectors = np.linalg.eigh(estimates.compute_covariance(rows / scales[:, None]))
    lower = np.linalg.qr((vectors * np.sqrt(variances.clip(EPS))).T * scales, mode="r").T
    return np.asarray(linalg.solve_triangular(lower / lower.diagonal(), rows, lower=True))


def _remove_correlated_part(
    estimates: Estimates, joint: FloatArray, ignored: FloatArray
) -> FloatArray:
    """Return independent rows of `joint`, each minus its regression on `ignored`, a subspace."""
    restrictions, count = np.vstack([joint, ignored]), len(joint)
    scales = estimates.compute_standard_errors(restrictions)[:, None]
    correlations = estimates.compute_covariance(restrictions / scales)
    weights = np.linalg.lstsq(correlations[count:, count:], correlations[count:, :count])[0].T
    remainder = correlations[:count, :count] - weights @ correlations[count:, :count]
    rows = np.sort(linalg.qr(remainder, mode="r", pivoting=True)[1][: count - len(ignored)])
    return np.asarray((joint - scales[:count] * weights @ (ignored / scales[count:]))[rows])


def _test_restrictions(fit: Fit, restrictions: FloatArray) -> WaldTest:
    estimates = require_estimates(fit, "A Wald test")
    return estimates.run_wald_test(restrictions, restrictions @ np.nan_to_num(estimates.params))


def _test_dropped_terms(fit: Fit, dropped_terms: Sequence[Term]) -> WaldTest:
    return _test_restrictions(fit, build_dropping_restrictions(fit, dropped_terms))


def build_dropping_restrictions(fit: Fit, dropped_terms: Sequence[Term]) -> FloatArray:
    """Return the restrictions that put the fit in the span of the terms not in `dropped_terms`.

    They are the combinations of the dropped coefficients that are estimable, and that
    are zero on the margins that the other terms span but do not code. The test therefore depends
    neither on the coding nor on which columns are aliased.
    """
    model_spec = fit.model_spec
    is_dropped = np.zeros(model_spec.column_count + 1, bool)
    for term in dropped_terms:
        is_dropped[1:][term.columns] = True
    restrictions = np.zeros((is_dropped.sum(), len(is_dropped)))
    restrictions[:, is_dropped] = np.eye(len(restrictions))
    kept_terms = list_other_terms(model_spec, dropped_terms)
    for _, summed_columns in iter_marginal_columns(model_spec, kept_terms, dropped_terms):
        for column_indices in summed_columns:
            sums = restrictions[:, column_indices + 1].sum(axis=1)
            restrictions = _eliminate_row(restrictions, sums * (np.abs(sums) > _CANCELLATION_RTOL))
    if fit.solution.dependencies is not None:
        for index, vector in enumerate(fit.solution.dependencies.parameter_vectors.T):
            is_violated = find_estimability_violations(fit, restrictions)[:, index]
            restrictions = _eliminate_row(restrictions, restrictions @ vector * is_violated)
    return restrictions


def _eliminate_row(rows: FloatArray, deviations: FloatArray) -> FloatArray:
    """Return a basis of the combinations w @ `rows` for which w @ `deviations` is zero.

    This is one step of Gaussian elimination, so it does not mix the rows whose deviation is zero.
    """
    if not deviations.any():
        return rows
    pivot = int(np.argmax(np.abs(deviations)))
    reduced_rows = rows - np.outer(deviations / deviations[pivot], rows[pivot])
    reduced_rows[np.abs(reduced_rows) < _CANCELLATION_RTOL * np.abs(rows)] = 0
    return np.asarray(np.delete(reduced_rows, pivot, axis=0))
