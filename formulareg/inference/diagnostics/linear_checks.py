"""Checks of the assumptions of least squares, which use its leverages and degrees of freedom."""

from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple, override

import numpy as np
from scipy import special

from formulareg.data.columns import Batch
from formulareg.design.blocks import Block
from formulareg.design.term_columns import Term
from formulareg.estimation.covariance.linearized_solution import LinearizedSolution
from formulareg.estimation.moments import Moments
from formulareg.formula.editing import split_base_and_power
from formulareg.inference.diagnostics.checker import AssumptionChecker, build_saturation_error
from formulareg.inference.diagnostics.checks import (
    SIGNIFICANCE_LEVEL,
    AuxiliaryTest,
    Check,
    compute_explained_sum_sq,
)
from formulareg.inference.diagnostics.influence import compute_influence, compute_outlier_pvalues
from formulareg.inference.diagnostics.residual_sample import ResidualSample, check_binned_residuals
from formulareg.messages import format_list
from formulareg.model.fit import Fit
from formulareg.model.row_mapping import reduce_training_rows
from formulareg.type_aliases import FloatArray, IndexArray, MaskArray

_MAX_SQUARED_TERMS = 200
_MAX_INFLUENTIAL_ROWS = 5
_MIN_INFLUENTIAL_DISTANCE = 0.05  # the lowest of the thresholds of Cook's distance


class _InfluentialRow(NamedTuple):
    """A row's influence measures; `cooks_d` is infinite if the row alone determines a slope."""

    cooks_d: float
    studentized: float
    label: object
    is_influential: bool


class LinearChecker(AssumptionChecker):
    """Assumption checks of a least-squares fit, which share cached passes over the training data.

    The constructor raises `NotAvailableError` if the fit is exact or has fewer than 3 residual
    degrees of freedom.

    Attributes
    ----------
    numeric_terms : list of Term
        The non-aliased numeric terms whose squares are tested for nonlinearity.
    """

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self.solution = solution = fit.linearized_solution
        if solution.df_resid < 3 or solution.is_exact:
            raise build_saturation_error()
        self.numeric_terms = [
            term
            for term in fit.model_spec.terms
            if term.kind == "numeric" and np.isfinite(solution.slopes[term.columns.start])
        ][:_MAX_SQUARED_TERMS]

    @cached_property
    def _auxiliary_results(self) -> tuple[Moments, Moments, list[_InfluentialRow]]:
        """Moments of the curvature and variance regressions, and each block's influential rows."""
        solution = self.solution
        squared_indices = np.searchsorted(
            solution.dense_columns, [term.columns.start for term in self.numeric_terms]
        )
        sds = self.fit.statistics.sds[np.r_[solution.dense_columns[squared_indices], -1]]
        curvature_moments, variance_moments, influential_rows = reduce_training_rows(
            self.fit,
            "diagnose()",
            partial(_compute_auxiliary_results, solution, self.fit.nobs, squared_indices, sds),
        )
        # With fixed effects, only the within variation of the added columns counts.
        if solution.absorbed_effects is not None:
            build_block = partial(_build_auxiliary_block, solution, squared_indices, sds)
            curvature_moments = (
                self.fit.build_problem("diagnose()").with_transform(build_block).moments()
            )
        return curvature_moments, variance_moments, influential_rows

    @property
    @override
    def formula_checker(self) -> LinearChecker:
        return self

    @cached_property
    def _partial_gram(self) -> tuple[FloatArray, FloatArray]:
        """Gram matrix of the added columns and the residuals, and tolerances for its diagonal.

        The design is partialled out of the added columns, whose order is that of
        `_build_auxiliary_block`. A diagonal entry within its tolerance indicates aliasing.
        """
        moments, rank = self._auxiliary_results[0], self.solution.inverse_cholesky.shape[1]
        full_gram = moments.cross if self.solution.is_centered else moments.total_cross(False)
        projections = full_gram[:rank, rank:].copy()
        # Do not project the residuals again: in a penalized fit they are not orthogonal to the
        # design, and that component is not evidence for the added columns.
        # After a bias correction or Firth's it is projected out, to test at the maximum likelihood.
        projections[:, -1] *= self.solution.is_bias_corrected or self.solution.is_firth
        gram = full_gram[rank:, rank:] - projections.T @ projections
        return gram, 1e-9 * full_gram.diagonal()[rank:] + 1e-20 * moments.total_weight

    def _test_added_columns(self, *column_indices: int) -> AuxiliaryTest:
        """Run the F test for adding the columns at `column_indices` of `_partial_gram`."""
        gram, tolerances = self._partial_gram
        solution = self.solution
        sum_sq, df = compute_explained_sum_sq(
            gram, np.array(column_indices), tolerances[list(column_indices)]
        )
        residual_variance = max(solution.ssr - sum_sq, 1e-300) / (solution.df_resid - df)
        statistic = sum_sq / df / residual_variance if df else 0.0
        pvalue = float(special.fdtrc(max(df, 1), solution.df_resid - df, statistic))
        return AuxiliaryTest(statistic, pvalue, sum_sq / solution.ssr)

    @cached_property
    def failed_curvature_tests(self) -> dict[str, AuxiliaryTest]:
        """Failed tests of squared terms, by base variable, in decreasing order of effect size.

        The p-values are Bonferroni-adjusted for the number of numeric terms.
        """
        tests = [
            (self._test_added_columns(2 + index).adjust_pvalue(len(self.numeric_terms)), term)
            for index, term in enumerate(self.numeric_terms)
        ]
        failed_tests: dict[str, AuxiliaryTest] = {}
        for test, term in sorted(tests, key=lambda pair: -round(pair[0].explained_fraction, 9)):
            if test.is_failed(self.explained_fraction_threshold):
                failed_tests.setdefault(self.get_base_variable(term), test)
        return failed_tests

    def get_base_variable(self, term: Term) -> str:
        """Return the expression that a numeric `term` is a power of, such as x for `I(x^2)`."""
        return split_base_and_power(
            self.fit.model_spec.expanded_terms.variables[term.variables[0]]
        )[0]

    @override
    def check_nonlinearity(self) -> Check:
        """Check for nonlinearity with Ramsey's RESET test and the square of each numeric term.

        If both pass, binned residuals can still show a pattern that no low power captures.
        """
        reset_test, threshold = self._test_added_columns(0, 1), self.explained_fraction_threshold
        if not (curvature_tests := self.failed_curvature_tests):
            finding = "The residuals show nonlinearity in the fitted values."
            check = reset_test.build_check("nonlinearity", "RESET F", finding, threshold)
            if check.finding or self.fit.model_spec.smooths:  # smooths have their own binned test
                return check
            sample = ResidualSample.from_fit(self.fit)
            predictors = sample.select_numeric_predictors(self.fit.model_spec)
            binned_check = check_binned_residuals(sample, predictors, threshold)
            return binned_check if binned_check.finding else check
        worst_test = next(iter(curvature_tests.values()))
        is_reset_significant = reset_test.pvalue < SIGNIFICANCE_LEVEL
        reported_test = reset_test if is_reset_significant else worst_test
        return Check(
            "nonlinearity",
            "RESET F" if is_reset_significant else "quadratic F",
            reported_test.statistic,
            reported_test.pvalue,
            f"explains {worst_test.explained_fraction:.1%}",
            sum(test.explained_fraction for test in (reset_test, *curvature_tests.values())),
            f"The residuals show nonlinearity in {format_list(curvature_tests, limit=4)}.",
        )

    @property
    @override
    def variance_moments(self) -> Moments:
        return self._auxiliary_results[1]

    @property
    @override
    def fitted_df(self) -> float:
        return self.solution.rank

    @override
    def check_outliers(self) -> Check:
        """Check each row's Cook's distance against the rule in `_find_influential_rows`.

        The finding also lists those above 4 / nobs, which an influential row can mask.
        """
        top_rows = sorted(
            self._auxiliary_results[2],
            key=lambda row: (not row.is_influential, -_round_for_ties(row.cooks_d)),
        )[:_MAX_INFLUENTIAL_ROWS]
        top_row, influential_rows = top_rows[0], [row for row in top_rows if row.is_influential]
        make_check = partial(Check, "influence", "Cook's D", float(top_row.cooks_d), None)
        if not influential_rows:
            return make_check(f"at row {top_row.label}")
        reason = "above 1" if top_row.cooks_d > 1 else "at an outlier"
        if top_row.cooks_d == np.inf:
            make_check = partial(Check, "influence", "leverage", 1.0, None)
            reason = "determines a slope"
        template = (
            "Row {} is influential." if len(influential_rows) == 1 else "Rows {} are influential."
        )
        finding = template.format(_format_rows(influential_rows))
        if other_rows := [
            row
            for row in top_rows
            if row not in influential_rows and row.cooks_d > max(4 / self.fit.nobs, 0.05)
        ]:
            finding += f" Next in Cook's distance: {_format_rows(other_rows)}."
        return make_check(reason, float(top_row.cooks_d), finding)

    @property
    def has_influential_outlier(self) -> bool:
        """Whether an influential row has a studentized residual above 3 in absolute value."""
        return any(
            row.is_influential and abs(row.studentized) > 3 for row in self._auxiliary_results[2]
        )


def _find_influential_rows(distances: FloatArray, pvalues: FloatArray, nobs: int) -> MaskArray:
    """Return where Cook's distance exceeds a threshold that is lower for a clearer outlier.

    With p the p-value of the row's outlier test, the threshold is:

    - 0.05 if the Bonferroni-adjusted p-value, `nobs * p`, is below `SIGNIFICANCE_LEVEL`;
    - otherwise 0.5 if p < 0.01;
    - otherwise 1, the conventional cutoff, plus a tolerance for rounding error.
    """
    conditions = [pvalues * nobs < SIGNIFICANCE_LEVEL, pvalues < 0.01]
    return distances > np.select(conditions, [_MIN_INFLUENTIAL_DISTANCE, 0.5], 1 + 1e-6)


def _format_rows(rows: list[_InfluentialRow]) -> str:
    return format_list(
        f"{row.label} ({f'D = {row.cooks_d:.3g}' if row.cooks_d < np.inf else 'leverage 1'})"
        for row in rows
    )


def _round_for_ties(distances: float | FloatArray) -> Any:
    """Round to float32, so that rounding error does not reorder tied rows in a stable sort."""
    return np.float32(distances)


def _build_auxiliary_block(
    solution: LinearizedSolution, squared_indices: IndexArray, sds: FloatArray, block: Block
) -> Block:
    """Return the block of the auxiliary regression that tests for nonlinearity.

    Its columns are the whitened design, the square and cube of the standardized fitted values, the
    squares of the standardized dense columns at `squared_indices`, and the residuals. `sds` holds
    the standard deviations of those columns and, last, of the response.
    """
    block = solution.to_working_block(block)
    x, fitted = solution.center_block(block)
    means = solution.total_moments.means
    # Exclude the fixed effects: their estimates contain each row's error, as would their powers.
    standardized_fitted = (
        solution.dense_slopes @ (block.values[:-1] - means[:-1, None])
        if block.fixed_effect_codes
        else fitted - means[-1]
    ) / sds[-1]
    squares = (
        (block.values[squared_indices] - means[squared_indices, None])
        / np.maximum(sds[:-1, None], 1e-300)
    ) ** 2
    rows = [
        solution.inverse_cholesky.T @ x,
        standardized_fitted**2,
        standardized_fitted**2 * standardized_fitted,
        squares,
        block.y - fitted,
    ]
    return replace(block, values=np.vstack(rows))


def _compute_auxiliary_results(
    solution: LinearizedSolution,
    nobs: int,
    squared_indices: IndexArray,
    sds: FloatArray,
    block: Block,
    batch: Batch,
) -> tuple[Moments, Moments, list[_InfluentialRow]]:
    """Return one block's curvature moments, Breusch-Pagan moments and most influential rows."""
    auxiliary_block = _build_auxiliary_block(solution, squared_indices, sds, block)
    augmented = auxiliary_block.values
    rank, absorbed_codes = solution.inverse_cholesky.shape[1], solution.get_group_codes(block)
    whitened, squares, residuals = augmented[:rank], augmented[rank + 2 : -1], augmented[-1]
    moments, level_count = solution.moments, len(solution.moments.group_weights)
    _, _, studentized, distances, _ = compute_influence(solution, block)
    # Cook's distance is undefined at leverage 1. Such a row counts as influential if it accounts
    # for over 40% of a numeric column's sum of squares, since it then determines that slope.
    determines_slope = np.isnan(distances) & (
        squares * auxiliary_block.w > 0.4 * moments.total_weight
    ).any(axis=0)
    distances = np.where(determines_slope, np.inf, np.nan_to_num(distances))
    # An outlier can be influential at a smaller distance than other rows that are not.
    is_influential = distances > _MIN_INFLUENTIAL_DISTANCE
    pvalues = compute_outlier_pvalues(solution, np.nan_to_num(studentized[is_influential]))
    is_influential[is_influential] = _find_influential_rows(
        distances[is_influential], pvalues, nobs
    )
    top_indices = np.lexsort((-_round_for_ties(distances), ~is_influential))[:_MAX_INFLUENTIAL_ROWS]
    labels = batch.take_rows(top_indices).get_row_labels()
    frequencies = None if block.counts is None else block.counts.astype(float)
    variance_columns = np.vstack(
        [whitened, residuals**2 * block.w / (1 if frequencies is None else frequencies)]
    )
    return (
        Moments.from_block(
            Block(augmented, auxiliary_block.weights, absorbed_codes, counts=block.counts),
            level_count,
        ),
        Moments.from_block(
            Block(variance_columns, frequencies, absorbed_codes, counts=block.counts), level_count
        ),
        list(
            map(
                _InfluentialRow,
                distances[top_indices],
                np.nan_to_num(studentized[top_indices]),
                labels,
                is_influential[top_indices],
                strict=True,
            )
        ),
    )
