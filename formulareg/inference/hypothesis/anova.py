"""Analysis of variance for the terms of one fit, and for a sequence of nested fits."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from scipy import special
lazy from scipy import sparse

from formulareg.advice import format_call_advice
from formulareg.data.columns import Batch
from formulareg.design.rows.row_filter import RowFilter, UsedRows
from formulareg.design.spec.marginal_terms import build_type3_hypothesis, list_containing_terms
from formulareg.design.term_columns import Term
from formulareg.errors import DataError, FormulaRegError, SettingError
from formulareg.estimation.covariance.linearized_solution import LinearizedSolution
from formulareg.estimation.estimates import WaldTest
from formulareg.estimation.submodels import (
    MAX_WALD_DF,
    ExtraSumOfSquares,
    Submodels,
    is_margin_of_other_terms,
)
from formulareg.families.family import Family
from formulareg.inference.occupancy import build_occupancy_masks
from formulareg.messages import format_count, format_list
from formulareg.model.estimability import (
    describe_violations,
    find_estimability_violations,
    warn_not_estimable,
)
from formulareg.model.fit import Fit
from formulareg.model.likelihoods import clip_separated, compute_clipped_deviances
from formulareg.model.prediction import Predictor
from formulareg.runtime.arrays import Array
from formulareg.type_aliases import FloatArray

type _Numbers = float | FloatArray | pd.Series[float]

UNBOUNDED_TERM_NOTE = (
    "A term has no Wald test if it, or an interaction that contains it, has an infinite "
    "coefficient (separation)."
)


def compute_f_pvalue(df: _Numbers, df_denom: _Numbers, statistic: _Numbers) -> Any:
    """Return the upper-tail probability of `statistic` under F(`df`, `df_denom`), elementwise.

    An infinite `df_denom` means a known dispersion: `df * statistic` is then chi-squared.
    """
    if np.isinf(df_denom).all():
        return special.chdtrc(df, df * statistic)
    return special.fdtrc(df, df_denom, statistic)


def compute_classical_f(solution: LinearizedSolution, sum_sq: float, df: int) -> float:
    """Return `sum_sq / df` over the residual variance; NaN if `df` is 0 or the fit is exact."""
    with np.errstate(all="ignore"):
        return (
            float(np.float64(sum_sq) / df / solution.scale.variance)
            if df and not solution.is_exact
            else np.nan
        )


def has_unbounded_coefficient(fit: Fit, terms: Sequence[Term]) -> bool:
    """Return whether separation makes a coefficient of `terms` infinite, precluding a Wald test.

    The interactions that contain `terms` count too: which of their margins have an infinite
    coefficient depends on the contrasts.
    """
    is_unbounded = fit.linear_solution.unbounded_mask
    return is_unbounded is not None and any(
        is_unbounded[1:][containing_term.columns].any()
        for term in terms
        for containing_term in list_containing_terms(fit.model_spec.terms, term)
    )


def run_f_test(submodels: Submodels, extra_ss: ExtraSumOfSquares) -> WaldTest:
    """Return the F test of `extra_ss`, in Wald form if the covariance is robust."""
    solution = submodels.solution
    if not solution.is_robust:
        statistic = compute_classical_f(solution, extra_ss.sum_sq, extra_ss.df)
        return solution.build_wald_test(statistic, extra_ss.df)
    return submodels.run_wald_test(extra_ss.directions)._replace(df=extra_ss.df)


def check_anova_type(anova_type: int) -> None:
    """Raise `SettingError` unless `anova_type` is 1, 2 or 3."""
    if anova_type not in (1, 2, 3):
        raise SettingError(f"type must be 1, 2 or 3, not {anova_type!r}.")


def list_dropped_terms(
    terms: Sequence[Term], index: int, anova_type: int
) -> tuple[tuple[Term, ...], tuple[Term, ...]]:
    """Return the terms that the reduced and the full model omit in the test of `terms[index]`."""
    term = terms[index]
    dropped_terms = [terms[index:], list_containing_terms(terms, term), [term]][anova_type - 1]
    return tuple(dropped_terms), tuple(other for other in dropped_terms if other is not term)


def build_anova_table(fit: Fit, anova_type: int) -> pd.DataFrame:
    """Return the ANOVA table, with one row per term and a final "Residual" row.

    `anova_type` 1 adjusts each term for the preceding terms, 2 for all terms that do not contain
    it, and 3 for all other terms; any other value raises `SettingError`. With a robust covariance,
    the F statistics are Wald statistics. With CR2, the column "df_denom" has the denominator degrees
    of freedom of each.
    """
    check_anova_type(anova_type)
    terms, submodels = fit.model_spec.terms, fit.statistics.submodels
    if anova_type == 1:
        extra_sums = submodels.compute_sequential_ss()
    elif anova_type == 2:
        extra_sums = [_compute_type_2_sum_sq(submodels, terms, term) for term in terms]
    else:
        extra_sums = [
            compute_type_3_sum_sq(fit, [term], raise_on_empty_cell=True) for term in terms
        ]
    solution = fit.linearized_solution
    df = np.array([*(extra_ss.df for extra_ss in extra_sums), solution.df_resid])
    sum_sq = np.array(
        [*(extra_ss.sum_sq if extra_ss.df else np.nan for extra_ss in extra_sums), solution.ssr]
    )
    tests = [run_f_test(submodels, extra_ss) for extra_ss in extra_sums]
    f_values, _, df_denom = np.transpose([*tests, solution.build_wald_test(np.nan, 0)])
    # A difference of two statistics has no HTZ test, so CR2 tests the sum of squares' hypothesis.
    if anova_type == 2 and solution.is_robust and solution.cluster_df is None:
        for index, term in enumerate(terms):
            supersets = [other for other in terms if set(term.variables) < set(other.variables)]
            if df[index] and supersets:
                chi2 = _compute_robust_type_2_chi2(submodels, terms, term, supersets)
                f_values[index] = chi2 / df[index]
    columns = {
        "df": df,
        "sum_sq": sum_sq,
        "mean_sq": sum_sq / np.where(df, df, np.nan),
        "F": f_values,
        **({"df_denom": df_denom} if solution.cluster_df else {}),
        "pvalue": compute_f_pvalue(df, df_denom, f_values),
    }
    return pd.DataFrame(columns, [*(term.label for term in terms), "Residual"])


def _compute_type_2_sum_sq(
    submodels: Submodels, terms: Sequence[Term], term: Term
) -> ExtraSumOfSquares:
    """Return the sum of squares of `term`, adjusted for all terms that do not contain it."""
    if len(containing_terms := list_containing_terms(terms, term)) == 1:
        return submodels.compute_partial_ss([term])
    base_terms = [other for other in terms if other not in containing_terms]
    return submodels.compute_extra_ss(base_terms, [term])


def _compute_robust_type_2_chi2(
    submodels: Submodels, terms: Sequence[Term], term: Term, containing_terms: list[Term]
) -> float:
    """Return the type 2 Wald chi-squared statistic of `term`, as in R's car package.

    It is the joint statistic of `term` and the terms that contain it, minus that of the containing
    terms alone.
    """
    base_terms = [other for other in terms if other is not term and other not in containing_terms]
    extra_sums = (
        submodels.compute_extra_ss(base_terms, [term, *containing_terms]),
        submodels.compute_extra_ss([*base_terms, term], containing_terms),
    )
    joint_chi2, containing_chi2 = (
        extra_ss.df * submodels.run_wald_test(extra_ss.directions).statistic if extra_ss.df else 0.0
        for extra_ss in extra_sums
    )
    return joint_chi2 - containing_chi2


def compute_type_3_sum_sq(
    fit: Fit, terms: Sequence[Term], raise_on_empty_cell: bool = False
) -> ExtraSumOfSquares:
    """Return the sum of squares of `terms` adjusted for all others, weighting levels equally.

    A hypothesis that is not estimable has a NaN sum with 0 degrees of freedom; see
    `build_estimable_type_3_restrictions` for its warning and for `raise_on_empty_cell`.
    """
    if not is_margin_of_other_terms(fit.model_spec, terms):
        return fit.statistics.submodels.compute_partial_ss(terms)
    restrictions = build_estimable_type_3_restrictions(fit, terms, raise_on_empty_cell)
    if restrictions is None:
        return ExtraSumOfSquares(0, np.nan, None)
    return fit.statistics.submodels.compute_hypothesis_ss(
        fit.linearized_solution.coefficient_combinations.combine_rows(restrictions)
    )


def build_estimable_type_3_restrictions(
    fit: Fit, terms: Sequence[Term], raise_on_empty_cell: bool
) -> FloatArray | None:
    """Return `build_type_3_restrictions`, or warn and return None if they are not estimable.

    With `raise_on_empty_cell`, raises `DataError` instead if an interaction has an empty cell.
    """
    restrictions = build_type_3_restrictions(fit, terms)
    if not (violations := find_estimability_violations(fit, restrictions)).any():
        return restrictions
    term_labels = format_list(term.label for term in terms)
    if raise_on_empty_cell and (empty_cell_message := _describe_empty_cell(fit, violations)):
        raise DataError(
            f"A type III test of {term_labels} averages over all cells, but {empty_cell_message}. "
            f"Use {format_call_advice('anova', type=2)}."
        )
    warn_not_estimable(fit, f"The type III test of {term_labels} is not estimable", violations)
    return None


def build_type_3_restrictions(fit: Fit, terms: Sequence[Term]) -> FloatArray:
    """Return the type 3 restriction matrix of `terms`, of shape (n_term_columns, n_columns + 1).

    Each row holds the weights on the intercept and the slopes. Raises `DataError` if the terms
    have more than `MAX_WALD_DF` columns.
    """
    if sum(term.column_count for term in terms) > MAX_WALD_DF:
        raise DataError(
            f"A type III test supports at most {MAX_WALD_DF:,} columns for a term in an "
            f"interaction. Use {format_call_advice('anova', type=2)}."
        )
    matrix = np.vstack([build_type3_hypothesis(fit.model_spec, term) for term in terms])
    return np.pad(matrix, ((0, 0), (1, 0)))


def find_term_violations(fit: Fit, terms: Sequence[Term]) -> Array:
    """Return a mask of the dependencies that make each coefficient of `terms` non-estimable.

    The shape is (n_term_columns, n_dependencies).
    """
    identity = sparse.eye_array(fit.model_spec.column_count + 1, format="csr")
    column_indices = np.r_[tuple(term.columns for term in terms)]
    return find_estimability_violations(fit, identity[column_indices + 1])


def _describe_empty_cell(fit: Fit, violations: Array) -> str | None:
    """Describe an empty cell of an interaction involved in `violations`, or return None.

    Without the training data, describes the violated linear dependencies instead.
    """
    model_spec = fit.model_spec
    is_violated = violations.any(axis=0)
    for term in model_spec.terms:
        factor_keys = tuple(model_spec.list_factor_keys(term))
        if len(factor_keys) < 2 or not (find_term_violations(fit, [term]) & is_violated).any():
            continue
        if fit.training is None:
            return f"it depends on {describe_violations(fit, violations)}"
        is_occupied = build_occupancy_masks(fit, [factor_keys])[factor_keys]
        if len(empty_cells := np.argwhere(~is_occupied)):
            level_labels = (
                f"{model_spec.variable_labels[key]} = {model_spec.factors[key].levels[code]}"
                for key, code in zip(factor_keys, empty_cells[0], strict=True)
            )
            return f"the cell {', '.join(level_labels)} is empty"
    return None


def build_nested_anova_table(fits: Sequence[Fit]) -> pd.DataFrame:
    """Return a test of each fit against the previous one, after sorting `fits` by rank.

    All tests use the dispersion, or the robust covariance, of the largest fit. Generalized fits
    are compared by deviance. Raises `SettingError` unless there are at least two fits that are
    linearized and share a family and link, and `DataError` if they are not nested or differ in
    their rows, response or weights.
    """
    if any(fit.model_spec.has_instruments for fit in fits):
        raise SettingError(
            "Fits by two-stage least squares cannot be compared by their sums of squares. Use "
            f"{format_call_advice('test', 'x1, x2')} on the larger model."
        )
    if len(fits) < 2 or not all(fit.is_linearized for fit in fits):
        hint = f"For one fit, use its method {format_call_advice('anova')}."
        if len(fits) > 1:
            hint = "For other solvers, use a Wald test on the larger fit, or cross-validation."
        raise SettingError(f"anova compares two or more fits of ols, glm, gam or mixed. {hint}")
    if len({(fit.is_generalized, type(fit.family), fit.family.link) for fit in fits}) > 1:
        raise SettingError(
            "Nested models must have the same family and link. Compare others by cross-validation."
        )
    fits = sorted(fits, key=lambda fit: fit.linearized_solution.test_rank)
    largest_solution = fits[-1].linearized_solution
    is_bias_corrected = any(fit.solution.is_bias_corrected for fit in fits)
    uses_wald_tests = largest_solution.is_robust or is_bias_corrected
    rows = [[np.nan] * 3 + [largest_solution.build_wald_test(np.nan, 0).df_denominator]]
    for reduced_fit, full_fit in pairwise(fits):
        sum_sq = compute_nested_sum_sq(reduced_fit, full_fit)
        df = full_fit.linearized_solution.test_rank - reduced_fit.linearized_solution.test_rank
        statistic = compute_classical_f(largest_solution, sum_sq, _clip_fractional_df(df))
        df_denom = largest_solution.scale.df
        if uses_wald_tests and all(fit.statistics.has_submodels for fit in fits):
            statistic, _, df_denom = _run_robust_nested_test(reduced_fit, full_fit, fits[-1])
        rows.append([df, sum_sq, statistic, df_denom])
    dfs, sum_sqs, f_values, df_denoms = np.transpose(rows)
    columns = {
        "df_resid": [fit.linearized_solution.df_resid for fit in fits],
        "ssr": [fit.statistics.least_squares_solution.ssr for fit in fits],
        "df": dfs,
        "sum_sq": sum_sqs,
        "F": f_values,
        **({"df_denom": df_denoms} if largest_solution.cluster_df else {}),
        "pvalue": compute_f_pvalue(_clip_fractional_df(dfs), df_denoms, f_values),
    }
    table = pd.DataFrame(columns, [fit.model_spec.formula for fit in fits])
    if not all(fit.statistics.has_submodels for fit in fits):
        table.attrs["notes"] = [
            "The tests are approximate, because each fit estimated its own smoothing parameters."
        ]
    if is_bias_corrected:
        table.attrs["notes"] = ["These are Wald tests, because a fit is corrected for bias."]
    if not fits[0].is_generalized:
        return table
    deviances = [fit.statistics.likelihoods.deviance for fit in fits]
    table = table.assign(ssr=deviances).rename(columns={"ssr": "deviance"})
    return add_chi2_column(table.drop(columns="sum_sq"), fits[-1].family)


def _clip_fractional_df(df: Any) -> Any:
    """Round `df` in (0, 1) up to 1, elementwise.

    Two GAMs can differ by a tiny fraction of a degree of freedom, against which any improvement
    would appear significant.
    """
    return np.where(df > 0, np.maximum(df, 1), df)[()]


def add_chi2_column(table: pd.DataFrame, family: Family) -> pd.DataFrame:
    """Return a copy of `table` with "chi2" = F * df, and without "F" if the dispersion is known.

    A table with "df_denom" has small-sample F tests, and is returned as it is.
    """
    if "df_denom" in table:
        return table
    table = table.copy()
    table.insert(list(table).index("F"), "chi2", table["F"] * _clip_fractional_df(table["df"]))
    return table if family.has_dispersion else table.drop(columns="F")


def compute_nested_sum_sq(reduced_fit: Fit, full_fit: Fit) -> float:
    """Return the decrease in residual sum of squares or deviance from `reduced_fit` to `full_fit`.

    One pass over the training data verifies that the fits share their rows, response and weights
    and that they are nested; otherwise raises `DataError`. If either fit is penalized, the nesting
    check compares only the sets of predictors.
    """
    reduced_nobs, full_nobs = (
        fit.linearized_solution.observation_count for fit in (reduced_fit, full_fit)
    )
    if reduced_nobs != full_nobs:
        raise DataError(
            f"The fits use different rows: {format_count(reduced_nobs, 'row')} and {full_nobs:,}. "
            "Drop the incomplete rows first, and fit both to the rest."
        )
    rows = full_fit.require_training_data("Comparing fits").design.rows
    not_nested_error = DataError(
        f"{reduced_fit.model_spec.formula!r} is not nested in {full_fit.model_spec.formula!r}."
    )
    both_have_submodels = reduced_fit.statistics.has_submodels and full_fit.statistics.has_submodels
    if not both_have_submodels and not set(reduced_fit.model_spec.predictors) <= set(
        full_fit.model_spec.predictors
    ):
        raise not_nested_error
    mismatch_error = DataError(
        "The fits must have the same rows, response and weights, but they differ."
    )
    extra_columns = [
        name for name in reduced_fit.model_spec.column_types if name not in rows.columns
    ]
    if extra_columns:
        if not set(extra_columns) <= set(rows.source.names):
            raise not_nested_error
        rows = UsedRows(
            rows.source, rows.row_filter + RowFilter(reduced_fit.model_spec.required_columns)
        )
    try:
        predictors = [
            fit.predictor_class(
                fit, with_response=True, should_warn=False, should_mask_singletons=False
            )
            for fit in (reduced_fit, full_fit)
        ]
        task = _sum_score_comparison if full_fit.is_generalized else _sum_residual_comparison
        sums = rows.reduce(partial(task, predictors, rows.weights))
    except FormulaRegError as error:
        raise mismatch_error from error
    if full_fit.is_generalized:
        reduced, full = reduced_fit.statistics.likelihoods, full_fit.statistics.likelihoods
        deviance, mismatch, inner_product, score_norm_sq, difference_norm_sq = sums
        if mismatch or not np.isclose(deviance, reduced.deviance, 1e-7, 1e-9):
            raise mismatch_error
        # Orthogonality up to a cosine of 1e-5; the 1e-6 terms allow for norms near zero.
        orthogonality_tolerance = 1e-10 * (score_norm_sq + 1e-6) * (difference_norm_sq + 1e-6)
        is_at_optimum = both_have_submodels and not full_fit.solution.is_bias_corrected
        if is_at_optimum and inner_product**2 > orthogonality_tolerance:
            raise not_nested_error
        # Each fit has its own theta, so compare log-likelihoods instead of deviances, as in MASS.
        if full_fit.family.auxiliary_parameters:
            return max(2 * (full.llf - reduced.llf), 0.0)
        return max(reduced.deviance - full.deviance, 0.0)
    ssr, between_ss, mismatch = sums
    reduced_ssr = reduced_fit.statistics.least_squares_solution.ssr
    full_solution = full_fit.statistics.least_squares_solution
    tolerance = 1e-7 * ssr + (1e-12 * full_solution.total_moments.compute_column_norms()[-1]) ** 2
    if not (mismatch <= tolerance and abs(ssr - reduced_ssr) <= tolerance):
        raise mismatch_error
    if not both_have_submodels:
        return max(float(ssr) - full_solution.ssr, 0.0)
    # For nested least-squares fits, the sums of squares satisfy the Pythagorean identity.
    if abs(ssr - full_solution.ssr - between_ss) > tolerance:
        raise not_nested_error
    return float(between_ss)


def _sum_residual_comparison(
    predictors: list[Predictor], weight_column: str | None, batch: Batch
) -> FloatArray:
    """Return three weighted sums of squares that compare the reduced and the full fit on `batch`.

    They are those of the reduced fit's residuals, of the difference between the fitted values, and
    of the difference between the responses.
    """
    reduced_values, full_values = (predictor(batch)[:2] for predictor in predictors)
    squares = (
        np.array([reduced_values[1] - reduced_values[0], *(reduced_values - full_values)]) ** 2
    )
    w = batch.compute_weights(weight_column)
    return np.asarray(squares.sum(axis=1) if w is None else squares @ w)


def _sum_score_comparison(
    predictors: list[Predictor], weight_column: str | None, batch: Batch
) -> FloatArray:
    """Return five weighted sums that compare the reduced and the full GLM on `batch`.

    They are the reduced fit's deviance, the weight of the rows whose responses differ, the inner
    product of the full fit's scores with the difference in linear predictors, and the squared
    norms of those two vectors in the Fisher metric. The inner product is zero for nested fits.
    """
    (reduced_eta, y, trials), (full_eta, full_y, _) = (
        predictor.predict_on_model_scale(batch) for predictor in predictors
    )
    deviances = compute_clipped_deviances(predictors[0].fit.family, y, reduced_eta)
    reduced_eta, full_eta = (
        clip_separated(predictors[0].fit.family, eta) for eta in (reduced_eta, full_eta)
    )
    row_weights = batch.compute_weights(weight_column)
    w = trials if row_weights is None else trials * row_weights
    irls_terms = predictors[1].fit.family.compute_irls_terms(y, full_eta)
    eta_differences = reduced_eta - full_eta
    information = np.maximum(irls_terms.information, 1e-12)
    summands = [
        deviances,
        y != full_y,
        irls_terms.scores * eta_differences,
        irls_terms.scores**2 / information,
        information * eta_differences**2,
    ]
    return np.asarray(np.array(summands) @ w)


def _run_robust_nested_test(reduced_fit: Fit, full_fit: Fit, largest_fit: Fit) -> WaldTest:
    """Return the Wald test of the terms that `full_fit` adds to `reduced_fit`.

    It uses the covariance of `largest_fit`, and is NaN if an added term has an infinite
    coefficient. Raises `SettingError` unless each fit's columns are a subset of the next one's,
    with the same intercept, offsets and fixed effects.
    """

    def index_terms_by_columns(fit: Fit) -> dict[frozenset[object], Term]:
        """Key the terms by their coded subterms, as a factor's coding depends on other terms."""
        return {frozenset(map(frozenset, term.subterms)): term for term in fit.model_spec.terms}

    reduced_keys = index_terms_by_columns(reduced_fit).keys()
    full_keys = index_terms_by_columns(full_fit).keys()
    largest_terms = index_terms_by_columns(largest_fit)
    has_same_base_model = all(
        (fit.model_spec.intercept, fit.model_spec.expanded_terms.offsets)
        == (largest_fit.model_spec.intercept, largest_fit.model_spec.expanded_terms.offsets)
        for fit in (reduced_fit, full_fit)
    )
    distinct_fixed_effects = {
        fit.model_spec.expanded_terms.format_absorbed_effects()
        for fit in (reduced_fit, full_fit, largest_fit)
    }
    has_same_base_model &= len(distinct_fixed_effects) == 1
    if not (has_same_base_model and reduced_keys <= full_keys <= largest_terms.keys()):
        raise SettingError(
            "With robust standard errors or a bias correction, the smaller model's columns must be "
            "a subset of the larger model's. Test the restriction on the larger model instead."
        )
    if has_unbounded_coefficient(
        largest_fit, [largest_terms[key] for key in full_keys - reduced_keys]
    ):
        return largest_fit.linearized_solution.build_wald_test(np.nan, 0)
    submodels = largest_fit.statistics.submodels
    extra_ss = submodels.compute_extra_ss(
        [largest_terms[key] for key in reduced_keys],
        [largest_terms[key] for key in full_keys - reduced_keys],
    )
    return submodels.run_wald_test(extra_ss.directions)
