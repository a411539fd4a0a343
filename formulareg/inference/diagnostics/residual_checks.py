"""Assumption checks of a fit that has no leverages, such as a penalized, robust or local fit."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import override

import numpy as np
from scipy import special

from formulareg.design.blocks import Block
from formulareg.errors import FormulaRegError
from formulareg.estimation.moments import Moments
from formulareg.inference.diagnostics.checker import AssumptionChecker, build_saturation_error
from formulareg.inference.diagnostics.checks import (
    NOT_SIGNIFICANT_REASON,
    SIGNIFICANCE_LEVEL,
    Check,
)
from formulareg.inference.diagnostics.glm_checks import GLMChecker
from formulareg.inference.diagnostics.linear_checks import LinearChecker
from formulareg.inference.diagnostics.residual_sample import ResidualSample, check_binned_residuals
from formulareg.model.fit import Fit
from formulareg.resampling.refit import get_unpenalized_options, refit_model
from formulareg.type_aliases import FloatArray

_MIN_OBSERVATIONS = 8
_MAX_UNPENALIZED_COLUMNS = 2000
_OUTLIER_SHARE_THRESHOLD = 0.05  # of the residual sum of squares


def make_linear_checker(fit: Fit) -> LinearChecker:
    """Return the checker of a linearized `fit`, for its family."""
    return LinearChecker(fit) if fit.family.is_gaussian_identity else GLMChecker(fit)


class ResidualChecker(AssumptionChecker):
    """Assumption checks from the residuals and fitted values alone.

    The constructor raises `NotAvailableError` if the fit is exact or has very few rows.
    """

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        fit.require_training_data("diagnose()")
        if fit.nobs < _MIN_OBSERVATIONS or fit.statistics.rsquared > 1 - 1e-12:
            raise build_saturation_error()
        self.sample = ResidualSample.from_rows(fit, fit.statistics.plot_sample)

    @cached_property
    @override
    def formula_checker(self) -> LinearChecker | None:
        # Shrinkage leaves part of each term in the residuals, which would pass for nonlinearity.
        fit = self.fit
        max_column_count = min(fit.nobs / 2, _MAX_UNPENALIZED_COLUMNS)
        if fit.has_coefficients and fit.model_spec.column_count <= max_column_count:
            with suppress(FormulaRegError):
                return make_linear_checker(refit_model(fit, get_unpenalized_options(fit)))
        return None

    @cached_property
    def scaled_residuals(self) -> FloatArray:
        """The residuals of `sample` scaled to equal variance; NaN where that variance is zero."""
        return self.sample.pearson_residuals

    @property
    @override
    def variance_moments(self) -> Moments:
        is_defined = np.isfinite(self.scaled_residuals)
        fitted = self.sample.linear_predictor[is_defined]
        residuals = self.scaled_residuals[is_defined]
        standardized = (fitted - fitted.mean()) / (fitted.std() or 1.0)
        return Moments.from_block(Block(np.array([standardized, standardized**2, residuals**2])))

    @property
    @override
    def fitted_df(self) -> float:
        fit = self.fit
        if not fit.has_coefficients:
            return fit.nobs
        absorbed_count = sum(map(len, fit.model_spec.absorbed_effects))
        return int(np.count_nonzero(fit.coefficients)) + absorbed_count

    @property
    @override
    def durbin_watson(self) -> float:
        # Center the residuals, since those of a quantile do not sum to zero.
        sums = self.fit.statistics.residual_sums
        centered_ssr = sums.ssr - sums.power_sums[0] ** 2 / self.fit.nobs
        return float(sums.squared_difference_sum / centered_ssr)

    @override
    def check_nonlinearity(self) -> Check:
        """Use `formula_checker`, or else compare the mean residuals in bins of each predictor."""
        if self.formula_checker is not None:
            return self.formula_checker.check_nonlinearity()
        sample = self.sample
        variables = {"the fitted values": sample.linear_predictor}
        if self.fit.has_coefficients:
            sample = replace(sample, residuals=sample.remove_linear_trend())
        else:
            variables |= sample.select_numeric_predictors(self.fit.model_spec)
        return check_binned_residuals(sample, variables, self.explained_fraction_threshold)

    @override
    def check_outliers(self) -> Check:
        """Check the largest residual, scaled by the others, with a Bonferroni-adjusted t test."""
        squares = np.nan_to_num(self.scaled_residuals) ** 2
        index, df = int(squares.argmax()), len(squares) - 2
        share = float(squares[index] / squares.sum())
        statistic = float(np.sqrt(df * share / max(1 - share, 1e-300)))
        pvalue = min(float(2 * special.stdtr(df, -statistic)) * len(squares), 1.0)
        make_check = partial(Check, "outliers", "largest t", statistic, pvalue)
        if pvalue >= SIGNIFICANCE_LEVEL:
            return make_check(NOT_SIGNIFICANT_REASON)
        if share < _OUTLIER_SHARE_THRESHOLD:
            return make_check(f"explains only {share:.2%}")
        label = self.sample.rows.get_row_labels()[index]
        finding = f"Row {label} is an outlier, with {share:.0%} of the residual sum of squares."
        return make_check(f"row {label}", share, finding)
