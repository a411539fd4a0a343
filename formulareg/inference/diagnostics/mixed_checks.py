"""Assumption checks of a mixed model, from its conditional residuals and conditional modes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple, cast, override

import numpy as np
import pandas as pd
from scipy import special

from formulareg.design.blocks import Block
from formulareg.design.term_columns import Term
from formulareg.estimation.mixed.solution import MixedSolution
from formulareg.inference.diagnostics.checker import check_residual_normality
from formulareg.inference.diagnostics.checks import AuxiliaryTest, Check, find_worst_test
from formulareg.inference.diagnostics.residual_checks import ResidualChecker
from formulareg.inference.diagnostics.residual_sample import ResidualSample, check_binned_residuals
from formulareg.model.fit import Fit
from formulareg.model.residual_sums import ResidualSums
from formulareg.model.row_mapping import map_new_rows
from formulareg.type_aliases import FloatArray, IndexArray

_MAX_SLOPE_TERMS = 10
# A value with less than this fraction of its prior variance is determined by the fit.
_MIN_VARIANCE_FRACTION = 1e-8


class SlopeTest(NamedTuple):
    """A test of whether the effect of `term` varies among the levels of a grouping factor."""

    factor_index: int
    term: Term
    test: AuxiliaryTest


def standardize_residuals(solution: MixedSolution, block: Block) -> FloatArray:
    """Return each conditional residual over its standard deviation, or NaN if that is zero.

    Its variance is the error variance minus the variance of the prediction error.
    """
    fitted, prediction_variances = solution.predict_with_variance(block)
    error_variances = solution.error_variance / block.w
    return _divide_by_sd(block.y - fitted, error_variances, prediction_variances)


def standardize_modes(solution: MixedSolution, factor_index: int, errors: FloatArray) -> FloatArray:
    """Return a factor's conditional modes over their standard deviations, or NaN if those are zero.

    `errors` are the conditional standard deviations. A level with few rows is shrunk more, so the
    modes themselves are not identically distributed (Lange and Ryan, 1989).
    """
    variances = solution.random_covariances[factor_index].diagonal()[:, None]
    return _divide_by_sd(solution.modes[factor_index], variances, errors**2)


def _divide_by_sd(values: FloatArray, total: FloatArray, removed: FloatArray) -> FloatArray:
    variances = total - removed
    is_positive = variances > _MIN_VARIANCE_FRACTION * total
    return np.asarray(values / np.sqrt(np.where(is_positive, variances, np.nan)))


def _summarize_values(values: FloatArray) -> ResidualSums:
    return ResidualSums.from_residuals(values, Block(values[None]))


class MixedChecker(ResidualChecker):
    """Assumption checks of a mixed model.

    The conditional fitted values are correlated with the conditional residuals, so the checks use
    the fitted values of the population in their place.
    """

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self.solution = cast(MixedSolution, fit.solution)
        population = ResidualSample.from_rows(fit.population_fit, self.sample.rows)
        self.sample = replace(self.sample, linear_predictor=population.linear_predictor)

    @cached_property
    @override
    def formula_checker(self) -> None:
        return None

    @cached_property
    @override
    def scaled_residuals(self) -> FloatArray:
        if not self.fit.family.is_gaussian_identity:
            return self.sample.pearson_residuals
        task, weights = partial(standardize_residuals, self.solution), self.fit.options.weights
        return np.asarray(
            map_new_rows(self.fit, self.sample.rows, task, with_response=True, weights=weights)[0]
        )

    @property
    @override
    def fitted_df(self) -> float:
        return self.solution.rank + sum(modes.size for modes in self.solution.modes)

    @override
    def check_nonlinearity(self) -> Check:
        """Compare the mean conditional residuals in bins of each predictor."""
        variables = self.sample.select_numeric_predictors(self.fit.model_spec)
        if len(variables) != 1 or len(self.fit.model_spec.terms) > 1:
            variables["the fitted values"] = self.sample.linear_predictor
        return check_binned_residuals(self.sample, variables, self.explained_fraction_threshold)

    @override
    def check_normality(self) -> Check:
        """Check the skewness and kurtosis of the standardized conditional residuals."""
        residual_sums = _summarize_values(self.scaled_residuals[np.isfinite(self.scaled_residuals)])
        return check_residual_normality(residual_sums, "prediction intervals are unreliable")

    def check_random_effect_normality(self) -> Check:
        """Check the standardized conditional modes of each effect, and return the worst check."""
        name, effects = "normality of effects", []
        for index, factor in enumerate(self.fit.model_spec.random_factors):
            errors = self.solution.compute_mode_errors(index)
            modes = standardize_modes(self.solution, index, errors)
            effects += [
                (f"random effects of {factor.label} ({label})", values[np.isfinite(values)])
                for label, values in zip(factor.effect_labels, modes, strict=True)
            ]
        if not (effects := [(subject, values) for subject, values in effects if len(values) >= 8]):
            return Check(name, "Doornik-Hansen", np.nan, None, "too few to test")
        consequence = "the intervals of the variances and of new groups are unreliable"
        checks = [
            check_residual_normality(_summarize_values(values), consequence, subject, len(effects))
            for subject, values in effects
        ]
        return replace(max(checks, key=lambda check: (check.size, check.value)), name=name)

    @cached_property
    def slope_tests(self) -> list[SlopeTest]:
        """The Bonferroni-adjusted tests of each main effect within each factor, worst first."""
        tests = list(self._iter_slope_tests())
        tests.sort(key=lambda item: (round(item.test.pvalue, 12), -item.test.statistic))
        return [item._replace(test=item.test.adjust_pvalue(len(tests))) for item in tests]

    def _iter_slope_tests(self) -> Iterator[SlopeTest]:
        model_spec, sample = self.fit.model_spec, self.sample
        terms = [
            term
            for term in model_spec.terms
            if len(term.variables) == len(model_spec.list_term_columns(term)) == 1
            and (term.kind == "numeric" or term.coding)
        ][:_MAX_SLOPE_TERMS]
        factor_count = len(model_spec.random_factors)
        numeric_indices = [term.columns.start for term in terms if term.kind == "numeric"]
        outputs = map_new_rows(
            self.fit,
            sample.rows,
            lambda block: np.array(
                [*(codes for codes, _ in block.random_columns), *block.values[numeric_indices]]
            ),
            factor_count + len(numeric_indices),
        )
        numeric_values = iter(outputs[factor_count:])
        for term in terms:
            if term.kind == "numeric":
                compute_sum_sq = partial(_compute_slope_sum_sq, sample, next(numeric_values))
            else:
                column = sample.rows.columns[model_spec.list_term_columns(term)[0]]
                levels = pd.factorize(column.values, use_na_sentinel=False)[0]
                compute_sum_sq = partial(_compute_interaction_sum_sq, sample, levels)
            for index, codes in enumerate(outputs[:factor_count]):
                sum_sq, df, leverages = compute_sum_sq(pd.factorize(codes)[0])
                if df > 1:
                    # Conditional residuals vary less than the errors, so this is conservative.
                    variance, excess_kurtosis = self.error_moments
                    chi2 = sum_sq / variance
                    # Satterthwaite's approximation: kurtosis adds to the variance 2 df of chi2.
                    scale = 1 + np.sum(leverages**2 * excess_kurtosis) / (2 * df)
                    pvalue = float(special.chdtrc(df / scale, chi2 / scale))
                    test = AuxiliaryTest(chi2 / df, pvalue, (chi2 - df) / len(sample.rows))
                    yield SlopeTest(index, term, test)

    @cached_property
    def error_moments(self) -> tuple[float, FloatArray | float]:
        """The variance of the weighted errors of `sample`, and their excess kurtosis."""
        return self.solution.error_variance, 0.0

    def check_random_slopes(self) -> Check:
        """Check whether an effect varies among groups by more than the random effects allow."""
        if not (tests := self.slope_tests):
            return Check("random slopes", "chi2 / df", np.nan, None, "none within groups")
        factor_index, term, test = tests[find_worst_test([item.test for item in tests])]
        finding = (
            f"The effect of {term.label} varies among the levels of "
            f"{self.fit.model_spec.random_factors[factor_index].label}, so its standard error is "
            "too small."
        )
        return test.build_check("random slopes", "chi2 / df", finding)


def _compute_slope_sum_sq(
    sample: ResidualSample, x: FloatArray, codes: IndexArray
) -> tuple[float, int, FloatArray]:
    """Return the sum of squares, df and leverages of a slope on `x` in each group of `codes`."""
    weights, x = sample.weights, x - x.mean()
    centered = x - (np.bincount(codes, weights * x) / np.bincount(codes, weights))[codes]
    sums_sq = np.bincount(codes, weights * centered**2)
    has_slope = sums_sq > 1e-20 * np.bincount(codes, weights * x**2)
    products = np.bincount(codes, weights * centered * sample.residuals)
    sums_sq[~has_slope] = np.inf
    leverages = weights * centered**2 / sums_sq[codes]
    return float(np.sum(products**2 / sums_sq)), int(has_slope.sum()), leverages


def _compute_interaction_sum_sq(
    sample: ResidualSample, levels: IndexArray, codes: IndexArray
) -> tuple[float, int, FloatArray]:
    """Return the sum of squares, df and leverages of `levels` within the groups of `codes`."""
    cell_codes = pd.factorize(codes * (levels.max() + 1) + levels)[0]
    cell_sum_sq, group_sum_sq = (
        np.bincount(indices, sample.weights * sample.residuals) ** 2
        @ (1 / np.bincount(indices, sample.weights))
        for indices in (cell_codes, codes)
    )
    cell_leverages, group_leverages = (
        sample.weights / np.bincount(indices, sample.weights)[indices]
        for indices in (cell_codes, codes)
    )
    df = int(cell_codes.max() - codes.max())
    return float(cell_sum_sq - group_sum_sq), df, cell_leverages - group_leverages
