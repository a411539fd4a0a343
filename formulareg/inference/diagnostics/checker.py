"""`AssumptionChecker`, with the checks that need only the residuals of a fit."""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
from scipy import special

from formulareg.errors import NotAvailableError
from formulareg.estimation.moments import Moments
from formulareg.inference.diagnostics.checks import (
    EXPLAINED_FRACTION_THRESHOLD,
    NOT_SIGNIFICANT_REASON,
    SIGNIFICANCE_LEVEL,
    AuxiliaryTest,
    Check,
    compute_explained_sum_sq,
)
from formulareg.inference.diagnostics.clustering import Grouping, find_groupings
from formulareg.inference.diagnostics.residual_sample import is_mixed_fit
from formulareg.model.fit import Fit
from formulareg.model.residual_sums import ResidualSums, compute_chi2_sf_2df

if TYPE_CHECKING:
    from formulareg.inference.diagnostics.linear_checks import LinearChecker

SKEW_THRESHOLD = 0.5
EXCESS_KURTOSIS_THRESHOLD = 1.0
AUTOCORRELATION_THRESHOLD = 0.1
INTRACLASS_CORRELATION_THRESHOLD = 0.05


class AssumptionChecker(ABC):
    """The assumption checks of one fit, which share cached passes over its training data.

    Attributes
    ----------
    explained_fraction_threshold : float
        Fraction of the residual sum of squares that a nonlinearity must explain to be reported.
    """

    explained_fraction_threshold = EXPLAINED_FRACTION_THRESHOLD

    def __init__(self, fit: Fit) -> None:
        self.fit = fit

    @property
    @abstractmethod
    def formula_checker(self) -> LinearChecker | None:
        """The checker of the formula's unpenalized fit, which tests its terms; None if it has none."""

    @property
    @abstractmethod
    def variance_moments(self) -> Moments:
        """The moments of the regressors of the Breusch-Pagan test and the squared residuals."""

    @property
    @abstractmethod
    def fitted_df(self) -> float:
        """An upper bound on the degrees of freedom that the fit has used."""

    @property
    def has_standard_errors(self) -> bool:
        """Whether the fit has standard errors that assume a constant error variance."""
        return self.fit.has_cov_type or is_mixed_fit(self.fit)

    @property
    def durbin_watson(self) -> float:
        """The Durbin-Watson statistic of the residuals; NaN if a time is repeated."""
        return self.fit.statistics.residual_sums.durbin_watson

    @abstractmethod
    def check_nonlinearity(self) -> Check:
        """Check whether the residuals have a nonlinear pattern."""

    @abstractmethod
    def check_outliers(self) -> Check:
        """Check for single rows that distort the fit."""

    def check_heteroscedasticity(self) -> Check:
        """Check for heteroscedasticity with Koenker's studentized Breusch-Pagan test.

        This form does not assume normal errors. A fit with a robust covariance always passes.
        """
        moments = self.variance_moments
        total_ss, row_count = moments.total_cross()[-1, -1], moments.observation_count
        sum_sq, df = compute_explained_sum_sq(
            moments.cross, np.arange(len(moments.origin) - 1), 1e-20
        )
        rsquared = (sum_sq + total_ss - moments.cross[-1, -1]) / total_ss if total_ss > 0 else 0.0
        df += len(moments.group_weights) - 1
        statistic = float(row_count * rsquared)
        pvalue = float(special.chdtrc(df, statistic)) if df else 1.0
        test = AuxiliaryTest(statistic, pvalue, (statistic - df) / row_count)
        check_args = "heteroscedasticity", "Breusch-Pagan"
        if test.is_failed() and self.fit.robust_cov_type:
            return Check(
                *check_args, statistic, pvalue, f"{self.fit.robust_cov_type} errors in use"
            )
        consequence = "standard errors" if self.has_standard_errors else "prediction intervals"
        finding = (
            "The residuals are heteroscedastic: their variance changes with the predictors, so "
            f"the {consequence} are unreliable."
        )
        return test.build_check(*check_args, finding)

    def check_normality(self) -> Check:
        """Check the skewness and kurtosis of the residuals with the Doornik-Hansen test."""
        consequence = (
            "prediction intervals are unreliable"
            if self.fit.has_cov_type
            else "least squares is inefficient"
        )
        return check_residual_normality(self.fit.statistics.residual_sums, consequence)

    def check_autocorrelation(self) -> Check:
        """Check the lag-1 autocorrelation that the Durbin-Watson statistic implies.

        The p-value is a normal approximation. A fit with HAC or clustered errors always passes.
        """
        statistic, row_count = self.durbin_watson, self.fit.nobs
        unit_count = self.fit.require_training_data("diagnose()").design.panel_unit_count
        if np.isnan(statistic) or unit_count == row_count:
            reason = "a time is repeated" if unit_count < row_count else "one row per unit"
            return Check("autocorrelation", "Durbin-Watson", statistic, None, reason)
        correlation = 1 - statistic / 2 * (row_count - 1) / (row_count - unit_count)
        # Fitting biases the residual autocorrelation downward by up to about df / row_count.
        excess_correlation = max(
            abs(correlation) - self.fitted_df / row_count * (correlation < 0), 0
        )
        pvalue = float(special.erfc(excess_correlation * (row_count / 2) ** 0.5))
        make_check = partial(Check, "autocorrelation", "Durbin-Watson", statistic, pvalue)
        if pvalue >= SIGNIFICANCE_LEVEL:
            return make_check(NOT_SIGNIFICANT_REASON)
        if excess_correlation < AUTOCORRELATION_THRESHOLD:
            return make_check(f"r is only {correlation:.2f}")
        if self.fit.robust_cov_type in ("HAC", "DK", "cluster", "CR2"):
            return make_check(f"{self.fit.robust_cov_type} errors in use")
        finding = f"The residuals of consecutive rows are autocorrelated (r = {correlation:.2f})."
        return make_check(f"r = {correlation:.2f}", excess_correlation, finding)

    @cached_property
    def groupings(self) -> list[Grouping]:
        """The columns of the data that look like the units of repeated measures."""
        return find_groupings(self.fit)

    @cached_property
    def correlated_grouping(self) -> Grouping | None:
        """The grouping outside the model whose residuals are most correlated; None if there is none.

        Groupings that fail the check come first.
        """
        return max(
            (grouping for grouping in self.groupings if not grouping.is_in_model),
            key=lambda grouping: (
                _is_correlated(grouping) and not grouping.is_within_clusters,
                round(grouping.intraclass_correlation, 9),
            ),
            default=None,
        )

    def check_clustering(self) -> Check:
        """Check the intraclass correlation (ICC) of the residuals in `correlated_grouping`."""
        if (grouping := self.correlated_grouping) is None:
            return Check("clustering", "ICC", np.nan, None, "no grouping column")
        correlation, name = grouping.intraclass_correlation, grouping.name
        make_check = partial(Check, "clustering", "ICC", correlation, grouping.pvalue)
        if grouping.pvalue >= SIGNIFICANCE_LEVEL:
            return make_check(NOT_SIGNIFICANT_REASON)
        if not _is_correlated(grouping):
            return make_check(f"below {INTRACLASS_CORRELATION_THRESHOLD:g}")
        if grouping.is_within_clusters:
            return make_check("cluster errors in use")
        finding = (
            f"The residuals are correlated within each {name} (intraclass correlation "
            f"{correlation:.2f}), so the rows are not independent."
        )
        return make_check(f"within {name}", correlation, finding)


def check_residual_normality(
    sums: ResidualSums, consequence: str, subject: str = "residuals", test_count: int = 1
) -> Check:
    """Run the Doornik-Hansen test on `sums`, with Bonferroni's adjustment for `test_count` tests.

    The finding says that `subject` are not normal, with `consequence`.
    """
    if np.isnan(statistic := sums.compute_doornik_hansen()):
        return Check("normality", "Doornik-Hansen", statistic, None, "too few rows")
    skew, kurtosis = sums.compute_skew_and_kurtosis()
    pvalue = min(compute_chi2_sf_2df(statistic) * test_count, 1.0)
    make_check = partial(Check, "normality", "Doornik-Hansen", statistic, pvalue)
    if pvalue >= SIGNIFICANCE_LEVEL:
        return make_check(NOT_SIGNIFICANT_REASON)
    if abs(skew) < SKEW_THRESHOLD and abs(kurtosis - 3) < EXCESS_KURTOSIS_THRESHOLD:
        return make_check(f"skew only {skew:.2f}")
    finding = (
        f"The {subject} are not normal (skewness {skew:.2f}, kurtosis {kurtosis:.2f}), so "
        f"{consequence}."
    )
    is_skewed = abs(skew) >= SKEW_THRESHOLD
    reason = f"skewness {skew:.2f}" if is_skewed else f"kurtosis {kurtosis:.2f}"
    return make_check(reason, statistic, finding)


def _is_correlated(grouping: Grouping) -> bool:
    return (
        grouping.pvalue < SIGNIFICANCE_LEVEL
        and grouping.intraclass_correlation >= INTRACLASS_CORRELATION_THRESHOLD
    )


def build_saturation_error() -> NotAvailableError:
    """Return the error for a fit whose residuals are too few or too small to check."""
    return NotAvailableError(
        "The fit is exact or nearly saturated, so its residuals cannot be checked."
    )
