"""Effective degrees of freedom and approximate tests of smooth terms, after Wood (2013)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
import pandas as pd

from formulareg.design.spec.marginal_terms import list_containing_terms
from formulareg.design.spec.smooth_terms import SmoothTerm, list_smooth_terms
from formulareg.design.term_columns import Term
from formulareg.errors import SettingError
from formulareg.estimation.mixed.penalized import PenalizedFit
from formulareg.inference.hypothesis.anova import compute_f_pvalue, compute_type_3_sum_sq
from formulareg.inference.hypothesis.wald_anova import build_wald_anova_table, run_type_3_wald_test
from formulareg.inference.random_terms import RandomEffect, list_random_effects
from formulareg.inference.shared_linear_terms import assign_shared_linear_components
from formulareg.model.fit import Fit
from formulareg.solvers.additive.solution import GAMSolution
from formulareg.type_aliases import FloatArray


class _ChiSquareTest(NamedTuple):
    """A chi-squared statistic, not yet divided by the dispersion, and its degrees of freedom."""

    chi2: float
    df: float


def build_smooth_table(fit: Fit) -> pd.DataFrame:
    """Return the effective and reference df, statistic and p-value of each smooth or random term."""
    tester, smooth_terms = _SmoothTester(fit), list_smooth_terms(fit.model_spec)
    rows = [
        (term.call.span, term.label, tester.compute_edf(term), tester.test_columns(term.columns))
        for term in smooth_terms
    ]
    for effect in list_random_effects(fit.model_spec):
        edf, test = compute_random_edf(fit, effect), _test_random_effect(fit, effect)
        span = effect.term.node.span
        index = next((index for index, row in enumerate(rows) if row[0] > span), len(rows))
        rows.insert(index, (span, effect.label, edf, test))
    tests = _build_test_columns(fit, [row[3] for row in rows])
    columns = {"edf": [row[2] for row in rows], "ref_df": tests.pop("df"), **tests}
    return pd.DataFrame(columns, [row[1] for row in rows], dtype=float)


def _get_penalized_fit(fit: Fit) -> PenalizedFit:
    assert fit.linearized_solution.mixed_fit is not None
    return fit.linearized_solution.mixed_fit.penalized_fit


def compute_random_edf(fit: Fit, effect: RandomEffect) -> float:
    """Return the effective degrees of freedom of the random `effect` in a GAM fit."""
    return float(_get_penalized_fit(fit).effect_dfs[effect.effect_index])


def _test_random_effect(fit: Fit, effect: RandomEffect) -> _ChiSquareTest:
    """Return the test of `_compute_variance_component_test`, without a matrix over the levels."""
    penalized_fit, index = _get_penalized_fit(fit), effect.effect_index
    trace_of_square = penalized_fit.variance_derivatives[1][index, index]
    if not trace_of_square > 0:
        return _ChiSquareTest(np.nan, 0.0)
    trace = compute_random_edf(fit, effect)
    return _scale_quadratic_form(penalized_fit.compute_extra_ssr(index), trace, trace_of_square)


def run_random_effects_test(
    fit: Fit, effects: Sequence[RandomEffect], name: str
) -> pd.Series[float]:
    """Test that the variances of `effects` are zero, and return a Series named `name`."""
    tests = [_test_random_effect(fit, effect) for effect in effects]
    return _build_test_series(fit, _ChiSquareTest(*np.sum(tests, axis=0)), name)


def _build_test_series(fit: Fit, test: _ChiSquareTest, name: str) -> pd.Series[float]:
    columns = _build_test_columns(fit, [test])
    return pd.Series({statistic: values[0] for statistic, values in columns.items()}, name=name)


def compute_smooth_edf(fit: Fit, smooth_term: SmoothTerm) -> float:
    """Return the effective degrees of freedom of `smooth_term` in a GAM fit."""
    return _SmoothTester(fit).compute_edf(smooth_term)


def build_gam_anova_table(fit: Fit, anova_type: int) -> pd.DataFrame:
    """Return a Wald test of each parametric term and an approximate test of each smooth term.

    Raises `SettingError` unless `anova_type` is 2 or 3.
    """
    if anova_type not in (2, 3):
        raise SettingError(
            "type must be 2 or 3 for a model with smooth or random terms, not 1: they are "
            "estimated jointly and have no order."
        )
    terms = fit.model_spec.terms
    tests = [
        compute_joint_smooth_test(fit, [term])
        if fit.model_spec.is_smooth(term)
        else _test_parametric_term(fit, term, anova_type)
        for term in terms
    ]
    effects = list_random_effects(fit.model_spec)
    tests += [_test_random_effect(fit, effect) for effect in effects]
    labels = [*(term.label for term in terms), *(effect.label for effect in effects)]
    table = pd.DataFrame(_build_test_columns(fit, tests), labels)
    if cast(GAMSolution, fit.solution).has_satterthwaite_df:
        _add_satterthwaite_tests(table, fit, anova_type)
    return table


def _add_satterthwaite_tests(table: pd.DataFrame, fit: Fit, anova_type: int) -> None:
    """Add the column "df_resid" to `table`, and test its parametric terms as a mixed model does."""
    model_spec, solution = fit.model_spec, fit.linearized_solution
    assert solution.mixed_fit is not None
    least_squares = solution.mixed_fit.basis.least_squares.build_estimates(model_spec)
    type_2_table = build_wald_anova_table(fit, 2, least_squares) if anova_type == 2 else None
    table.insert(2, "df_resid", solution.scale.df)
    for term in model_spec.terms:
        if model_spec.is_smooth(term) or _has_shared_linear_component(fit, term):
            continue
        # `type_2_table` would test a factor ignoring its by-factor smooths.
        containing_terms = list_containing_terms(model_spec.terms, term)
        if type_2_table is None or any(map(model_spec.is_smooth, containing_terms)):
            table.loc[term.label, "df_resid"] = run_type_3_wald_test(fit, [term]).df_denominator
        else:
            table.loc[term.label] = type_2_table.loc[term.label]
    table["pvalue"] = list(
        map(compute_f_pvalue, table["df"], table["df_resid"], table["F"], strict=True)
    )


def run_smooth_test(fit: Fit, terms: Sequence[Term], name: str) -> pd.Series[float]:
    """Test that all smooths in `terms` are zero, and return the result as a Series named `name`.

    Raises `SettingError` if one of the terms is parametric.
    """
    if not all(map(fit.model_spec.is_smooth, terms)):
        raise SettingError(
            "Smooth terms cannot be tested jointly with other terms. Test them separately, or "
            "compare two fits with anova."
        )
    return _build_test_series(fit, compute_joint_smooth_test(fit, terms), name)


def compute_joint_smooth_test(fit: Fit, terms: Sequence[Term]) -> _ChiSquareTest:
    """Return the sums of the statistics and of the degrees of freedom of the smooths in `terms`."""
    tester, tests = _SmoothTester(fit), []
    for term in terms:
        # The smooths of a factor's levels are independent, so their statistics add, unless they
        # are linked by a shared linear component.
        has_dependencies = fit.linearized_solution.dependency_mask[term.columns].any()
        components = [term] if has_dependencies else list_smooth_terms(fit.model_spec, [term])
        tests += [tester.test_columns(component.columns) for component in components]
    return _ChiSquareTest(*np.sum(tests, axis=0))


def _test_parametric_term(fit: Fit, term: Term, anova_type: int) -> _ChiSquareTest:
    if _has_shared_linear_component(fit, term):
        return _SmoothTester(fit).test_columns(term.columns)
    if anova_type == 3:
        extra_ss = compute_type_3_sum_sq(fit, [term], raise_on_empty_cell=True)
    else:
        # By-factor smooths are centered, so only parametric terms can contain `term`.
        parametric_terms = [
            other for other in fit.model_spec.terms if not fit.model_spec.is_smooth(other)
        ]
        containing_terms = list_containing_terms(parametric_terms, term)
        base_terms = [other for other in fit.model_spec.terms if other not in containing_terms]
        extra_ss = fit.statistics.submodels.compute_extra_ss(base_terms, [term])
    return _ChiSquareTest(extra_ss.sum_sq, extra_ss.df)


def _build_test_columns(fit: Fit, tests: Sequence[_ChiSquareTest]) -> dict[str, FloatArray]:
    """Return the columns "df", "F" and "pvalue"; "chi2" replaces "F" if the dispersion is known."""
    solution = fit.linearized_solution
    chi2, df = np.reshape(tests, (-1, 2)).T
    with np.errstate(all="ignore"):
        statistic = chi2 / df / (np.nan if solution.is_exact else solution.scale.variance)
    pvalues = compute_f_pvalue(df, solution.scale.df, statistic)
    if solution.family.has_dispersion:
        return {"df": df, "F": statistic, "pvalue": pvalues}
    return {"df": df, "chi2": statistic * df, "pvalue": pvalues}


def _has_shared_linear_component(fit: Fit, term: Term) -> bool:
    """Return whether `term` is in a linear dependency that also involves a smooth."""
    dependency_mask = fit.linearized_solution.dependency_mask
    involves_smooth = dependency_mask[fit.model_spec.smooth_column_mask].any(axis=0)
    return bool(dependency_mask[term.columns][:, involves_smooth].any())


class _SmoothTester:
    """Tests and degrees of freedom of a GAM's terms, with shared linear components reassigned."""

    def __init__(self, fit: Fit) -> None:
        self._solution = cast(GAMSolution, fit.solution)
        self._slopes, self._loadings = assign_shared_linear_components(fit)

    def test_columns(self, columns: slice) -> _ChiSquareTest:
        """Test that the function spanned by `columns` is zero.

        A fully penalized term gets a variance-component test, and any other a Wald test.
        """
        solution, slopes, loadings = self._solution, self._slopes[columns], self._loadings[columns]
        if solution.penalty[columns].all():
            return _compute_variance_component_test(
                slopes, loadings @ loadings.T, solution.penalty[columns]
            )
        eigenvalues, eigenvectors = np.linalg.eigh(
            solution.total_moments.total_cross(False)[columns, columns]
        )
        gram_root = (eigenvectors * np.sqrt(eigenvalues.clip(0))).T
        return _compute_fractional_rank_test(
            gram_root @ slopes, gram_root @ loadings, self.count_df(columns, solution.test_dfs)
        )

    def compute_edf(self, smooth_term: SmoothTerm) -> float:
        solution = self._solution
        return max(self.count_df(smooth_term.columns, solution.kept_mask - solution.shrinkage), 0.0)

    def count_df(self, columns: slice, column_dfs: FloatArray) -> float:
        """Sum `column_dfs` over `columns`, counting each independent unpenalized direction as 1."""
        solution = self._solution
        is_unpenalized = solution.penalty[columns] == 0
        if not solution.dependency_mask[columns].any():
            return float(column_dfs[columns].sum())
        # Count only the unpenalized directions that the penalized coefficients do not determine.
        column_norms = np.sqrt(solution.moments.total_cross(False).diagonal()[columns])[:, None]
        loadings = self._loadings[columns] * column_norms
        basis = np.linalg.qr(loadings[~is_unpenalized].T).Q
        unpenalized_loadings = loadings[is_unpenalized] - loadings[is_unpenalized] @ basis @ basis.T
        return float(
            column_dfs[columns][~is_unpenalized].sum()
            + np.linalg.matrix_rank(unpenalized_loadings, 1e-6)
        )


def _compute_fractional_rank_test(
    values: FloatArray, loadings: FloatArray, df: float
) -> _ChiSquareTest:
    """Return the Wald test of `values`, whose covariance is `loadings @ loadings.T`, at rank `df`.

    The statistic sums the squared scores of the leading floor(df) principal directions, plus the
    next one weighted by the fractional part of `df`. `df` is first clipped to [1, rank].
    """
    singular_vectors, singular_values, _ = np.linalg.svd(loadings, full_matrices=False)
    if not (rank := int(np.count_nonzero(singular_values > 1e-7 * singular_values[0]))):
        return _ChiSquareTest(np.nan, 0.0)
    squared_scores = (values @ singular_vectors[:, :rank] / singular_values[:rank]) ** 2
    df = min(max(df, 1), rank)
    integer_df = math.floor(df)
    return _ChiSquareTest(
        squared_scores[:integer_df].sum()
        + (df - integer_df) * squared_scores[integer_df : integer_df + 1].sum(),
        df,
    )


def _compute_variance_component_test(
    slopes: FloatArray, covariance: FloatArray, penalty: FloatArray
) -> _ChiSquareTest:
    """Test a fully penalized smooth, which can shrink to zero.

    Satterthwaite's approximation scales the quadratic form to a chi-squared statistic. `penalty`
    is the diagonal of the penalty matrix.
    """
    scaled_covariance = covariance * np.sqrt(np.outer(penalty, penalty))
    # The null distribution is a sum of chi-squared variables weighted by this matrix's eigenvalues.
    weights = np.eye(len(slopes)) - scaled_covariance
    trace, trace_of_square = np.trace(weights), np.vdot(weights, weights)
    if not trace > 1e-12 * len(slopes):
        return _ChiSquareTest(np.nan, 0.0)
    scaled_slopes = slopes * np.sqrt(penalty)
    quadratic_form = scaled_slopes @ np.linalg.solve(scaled_covariance, scaled_slopes)
    return _scale_quadratic_form(float(quadratic_form), trace, float(trace_of_square))


def _scale_quadratic_form(value: float, trace: float, trace_of_square: float) -> _ChiSquareTest:
    """Match a weighted sum of chi-squared variables, given the sums of the weights and squares."""
    return _ChiSquareTest(value * trace / trace_of_square, trace**2 / trace_of_square)
