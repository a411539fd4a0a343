"""Wald tests and confidence intervals of coefficients, contrasts and hypotheses."""

from __future__ import annotations

from itertools import starmap

import numpy as np
import pandas as pd
from scipy import special

from formulareg.advice import format_call_advice
from formulareg.design.term_columns import Term
from formulareg.errors import FormulaError, NotAvailableError, SettingError
from formulareg.estimation.estimates import Estimates, WaldTest
from formulareg.estimation.submodels import is_margin_of_other_terms
from formulareg.formula.parser import parse_hypotheses
from formulareg.inference.hypothesis.anova import (
    build_type_3_restrictions,
    compute_f_pvalue,
    compute_type_3_sum_sq,
    find_term_violations,
    has_unbounded_coefficient,
    run_f_test,
)
from formulareg.inference.hypothesis.restrictions import parse_restrictions
from formulareg.inference.hypothesis.wald_anova import run_type_3_wald_test
from formulareg.linalg.extended_precision import round_up_to_power_of_two
from formulareg.model.estimability import (
    find_estimability_violations,
    require_estimates,
    warn_not_estimable,
)
from formulareg.model.fit import Fit
from formulareg.model.prediction import compute_critical_values
from formulareg.runtime.arrays import Array
from formulareg.type_aliases import FloatArray
lazy from formulareg.inference.hypothesis.equation_tests import build_term_restrictions, split_terms


def compute_two_sided_pvalues(t: Array, df: Array | float) -> Array:
    """Return P(|T| > |t|) elementwise, for Student's T with `df` degrees of freedom."""
    return np.asarray(2 * special.stdtr(df, -np.abs(t)))


def _compute_t_values(
    estimates: Estimates, values: FloatArray, standard_errors: FloatArray
) -> FloatArray:
    """Return `values / standard_errors`, or NaN for an exact fit, where it is rounding noise."""
    with np.errstate(all="ignore"):
        return np.asarray(values / (np.nan if estimates.is_exact else standard_errors))


def get_statistic_name(fit: Fit) -> str:
    """Return "t" if the family's dispersion is estimated or errors are CR2, and otherwise "z"."""
    if fit.has_cov_type and fit.linearized_solution.cluster_df is not None:
        return "t"
    is_asymptotic = (scale := fit.solution.scale) is not None and np.isinf(scale.df)
    return "t" if fit.family.has_dispersion and not is_asymptotic else "z"


def build_estimate_columns(
    fit: Fit, values: Array, standard_errors: Array, df: Array | float, alpha: float
) -> dict[str, FloatArray]:
    """Return the columns "se", "t" or "z", "pvalue", "lower" and "upper" of a table of `values`.

    Each has the shape of `values`. The tests are two-sided against zero with `df` degrees of
    freedom, and the intervals have confidence level 1 - `alpha`.
    """
    half_width = compute_critical_values(df, alpha) * standard_errors
    t = _compute_t_values(require_estimates(fit, "A Wald test"), values, standard_errors)
    return {
        "se": standard_errors,
        get_statistic_name(fit): t,
        "pvalue": compute_two_sided_pvalues(t, df),
        "lower": values - half_width,
        "upper": values + half_width,
    }


def build_coefficient_columns(fit: Fit, alpha: float) -> dict[str, FloatArray]:
    """Return "coef" and the `build_estimate_columns`, each of shape (n_coefficients,).

    "df" is included if each coefficient has its own degrees of freedom.
    """
    df = require_estimates(fit, "A Wald test").compute_df()
    if isinstance(df, np.ndarray):
        df = np.where(np.isnan(fit.coefficients), np.nan, df[1 - fit.model_spec.intercept :])
    columns = build_estimate_columns(fit, fit.coefficients, fit.standard_errors, df, alpha)
    df_column = {"df": df} if isinstance(df, np.ndarray) else {}
    return {"coef": fit.coefficients, "se": columns["se"], **df_column, **columns}


def join_hypotheses(hypothesis: str | list[str]) -> str:
    """Join one or more hypotheses with commas; raise `SettingError` if one is not a string."""
    hypotheses = hypothesis if isinstance(hypothesis, list | tuple) else [hypothesis]
    if not all(isinstance(text, str) for text in hypotheses):
        raise SettingError(f'hypothesis must be text, such as "TV = Radio", not {hypothesis!r}.')
    return ", ".join(hypotheses)


def run_hypothesis_test(fit: Fit, text: str) -> pd.Series[float]:
    """Return the joint Wald test of `text`, a list of terms or of restrictions.

    Terms are tested by their type 3 hypothesis, and nonlinear restrictions by the delta method.
    The result has "F", "df", "df_resid" and "pvalue",
    or "chi2", "df" and "pvalue" if the denominator degrees of freedom are infinite. A single
    restriction, or a single numeric column, also has "estimate", "se" and "t" or "z".

    A non-estimable hypothesis gives NaN with a warning. Raises `FormulaError` if `text` is invalid
    or tests only aliased terms, and `NotAvailableError` if a term has an infinite coefficient.
    """
    estimates = require_estimates(fit, "test()")
    tested_terms, single_test, is_estimable = parse_term_list(fit, text), {}, True
    if tested_terms:
        _check_terms_testable(fit, tested_terms, text)
    if (
        tested_terms
        and not fit.has_equations
        and (
            len(tested_terms) > 1
            or tested_terms[0].column_count > 1
            or fit.model_spec.list_factor_keys(tested_terms[0])
        )
    ):
        test = _test_terms(fit, tested_terms, text)
    else:
        if tested_terms:
            build_restrictions = (
                build_term_restrictions if fit.has_equations else build_type_3_restrictions
            )
            contrasts = build_restrictions(fit, tested_terms)
            values = contrasts @ np.nan_to_num(estimates.params)
            violations = find_estimability_violations(fit, contrasts)
        else:
            contrasts, values, violations, _ = parse_restrictions(fit, estimates, text)
        is_estimable = not violations.any()
        if not is_estimable:
            warn_not_estimable(fit, f"The test of {text} is not estimable", violations)
            test = WaldTest(np.nan, len(values), float(np.min(estimates.compute_df(contrasts))))
            fields = np.full((3, 1), np.nan)
        else:
            # An exact power of two keeps the square of an extreme gradient in range.
            scales = round_up_to_power_of_two(np.abs(contrasts).max(axis=1))
            contrasts = contrasts / scales[:, None]
            test = estimates.run_wald_test(contrasts, values / scales)
            standard_errors = estimates.compute_standard_errors(contrasts) * scales
            t = _compute_t_values(estimates, values, standard_errors)
            fields = np.array([values, standard_errors, t])
        if test.df == 1:
            field_names = "estimate", "se", get_statistic_name(fit)
            single_test = dict(zip(field_names, fields[:, 0], strict=True))
    statistic, df, df_denominator = test
    joint_test = (
        {"chi2": df * statistic, "df": df}
        if np.isinf(df_denominator)
        else {"F": statistic, "df": df, "df_resid": df_denominator}
    )
    joint_test["pvalue"] = compute_f_pvalue(df, df_denominator, statistic)
    result = pd.Series(joint_test | single_test, name=text, dtype=float)
    if (
        np.isnan(statistic)
        and df
        and fit.robust_cov_type
        and is_estimable
        and not estimates.is_exact
    ):
        result.attrs["notes"] = [
            "The test is undefined, because the robust covariance matrix of its restrictions is "
            "singular or nearly so. They depend on too few clusters, periods or rows."
        ]
    return result


def _check_terms_testable(fit: Fit, terms: list[Term], text: str) -> None:
    """Raise an error if `terms`, written as `text`, are aliased or have an infinite coefficient."""
    terms_by_fit = split_terms(fit, terms) if fit.has_equations else [(fit, terms)]
    if any(starmap(has_unbounded_coefficient, terms_by_fit)):
        raise NotAvailableError(
            f"{text} has no Wald test, because it, or an interaction that contains it, has an "
            f"infinite coefficient (separation). Use {format_call_advice('anova')}, with "
            "classical standard errors, for its likelihood-ratio test."
        )
    if all(
        np.isnan(equation_fit.linear_solution.slopes[term.columns]).all()
        for equation_fit, equation_terms in terms_by_fit
        for term in equation_terms
    ):
        raise FormulaError(f"{text} is aliased, so it cannot be tested.")


def _test_terms(fit: Fit, terms: list[Term], text: str) -> WaldTest:
    """Return the type 3 test of `terms`, and warn if none of it is estimable."""
    if fit.is_linearized:  # sums of squares need no restriction for each level of a factor
        test = run_f_test(fit.statistics.submodels, compute_type_3_sum_sq(fit, terms))
    else:
        test = run_type_3_wald_test(fit, terms)
    if not test.df and not is_margin_of_other_terms(fit.model_spec, terms):
        violations = find_term_violations(fit, terms)
        warn_not_estimable(fit, f"The test of {text} is not estimable", violations)
    return test


def parse_term_list(fit: Fit, text: str) -> list[Term]:
    """Return the model terms that `text` lists, or an empty list if it contains anything else."""
    if (single_term := fit.model_spec.find_term(text)) is not None:
        return [single_term]
    try:
        equations = parse_hypotheses(text)
    except FormulaError:
        return []
    terms = [fit.model_spec.find_term(lhs.text) if rhs is None else None for lhs, rhs in equations]
    return [] if None in terms else list(dict.fromkeys(filter(None, terms)))
