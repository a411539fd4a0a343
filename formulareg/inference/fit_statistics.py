"""Goodness-of-fit statistics, the overall F test and information criteria for least squares."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import cast, override

from formulareg.estimation.covariance.linearized_solution import LinearizedSolution
from formulareg.estimation.estimates import WaldTest
from formulareg.estimation.instruments.two_stage import IVSolution
from formulareg.estimation.submodels import Submodels
from formulareg.inference.hypothesis.anova import compute_classical_f, compute_f_pvalue
from formulareg.model.fit import Fit
from formulareg.model.residual_sums import divide_or_nan


@dataclass(eq=False)
class FitStatistics:
    """Summary statistics of a least-squares `Fit`, named as in statsmodels."""

    fit: Fit

    @property
    def solution(self) -> LinearizedSolution:
        """The least-squares solution, with its covariance."""
        return self.fit.linearized_solution

    @property
    def df_model(self) -> int:
        """Model degrees of freedom: the rank, excluding the constant or the fixed effects."""
        return self.solution.rank - (
            self.solution.fixed_effects_rank or self.fit.statistics.spans_constant
        )

    def compute_tss(self, centered: bool) -> float:
        """Return the response's total sum of squares, about its mean if `centered`, else zero."""
        return float(self.fit.statistics.response_moments.total_cross(centered)[-1, -1])

    @property
    def _within_tss(self) -> float:
        """Total sum of squares of the response after projecting out the fixed effects."""
        return float(self.solution.moments.total_cross(centred=False)[-1, -1])

    @property
    def rsquared_within(self) -> float:
        """R² after projecting out the fixed effects; 0 if `df_model` is 0."""
        return (
            max(1 - divide_or_nan(self.solution.ssr, self._within_tss), 0.0)
            if self.df_model
            else 0.0
        )

    @property
    def ess(self) -> float:
        """Explained sum of squares, centered if the design spans the constant."""
        explained = self.compute_tss(self.fit.statistics.spans_constant) - self.solution.ssr
        return (
            max(explained, 0.0) if self.solution.rank > self.fit.statistics.spans_constant else 0.0
        )

    @property
    def rsquared(self) -> float:
        """Coefficient of determination; NaN if the response is constant up to rounding error."""
        tss = self.ess + self.solution.ssr
        is_constant = tss <= (1e-15 * self.solution.total_moments.compute_column_norms()[-1]) ** 2
        return math.nan if is_constant else self.ess / tss

    @property
    def rsquared_adj(self) -> float:
        """R² adjusted for degrees of freedom: 1 - (1 - R²) * df_total / df_resid."""
        df_total = self.fit.nobs - self.fit.statistics.spans_constant
        return 1 - (1 - self.rsquared) * divide_or_nan(df_total, self.solution.df_resid)

    @cached_property
    def _overall_test(self) -> WaldTest:
        if self.solution.is_robust:
            return self.fit.statistics.submodels.run_overall_wald_test()
        explained = (
            self._within_tss - self.solution.ssr if self.solution.absorbed_effects else self.ess
        )
        statistic = compute_classical_f(self.solution, explained, self.df_model)
        return self.solution.build_wald_test(statistic, self.df_model)

    @property
    def fvalue(self) -> float:
        """F statistic for all slopes being zero; a Wald statistic if the covariance is robust."""
        return self._overall_test.statistic

    @property
    def f_pvalue(self) -> float:
        """P-value of `fvalue`."""
        return float(
            compute_f_pvalue(self.df_model, self._overall_test.df_denominator, self.fvalue)
        )

    @property
    def llf(self) -> float:
        """Gaussian log-likelihood at the maximum-likelihood variance, ssr / nobs."""
        row_count, ssr = self.fit.nobs, self.solution.ssr
        log_weights = (
            self.fit.statistics.residual_sums.log_weight_sum if self.fit.options.weights else 0.0
        )
        log_variance = math.log(2 * math.pi * ssr / row_count) if ssr else -math.inf
        return (log_weights - row_count * (log_variance + 1)) / 2

    @property
    def _parameter_count(self) -> int:
        """The rank, excluding the fixed effects of singletons, whose rows `llf` omits."""
        return self.fit.nobs - self.solution.df_resid

    @property
    def aic(self) -> float:
        """Akaike information criterion; the error variance does not count as a parameter."""
        return 2 * self._parameter_count - 2 * self.llf

    @property
    def bic(self) -> float:
        """Bayesian information criterion; the error variance does not count as a parameter."""
        return math.log(self.fit.nobs) * self._parameter_count - 2 * self.llf


class IVStatistics(FitStatistics):
    """The statistics of two-stage least squares, whose residuals may exceed those of a constant."""

    @property
    @override
    def rsquared_within(self) -> float:
        return 1 - divide_or_nan(self.solution.ssr, cast("IVSolution", self.solution).within_tss)

    @property
    @override
    def rsquared(self) -> float:
        return self.fit.statistics.rsquared

    @cached_property
    @override
    def _overall_test(self) -> WaldTest:
        if self.solution.is_robust:
            return Submodels(self.solution, self.fit.model_spec).run_overall_wald_test()
        # The Wald statistic is the F statistic of the second stage, with structural residuals.
        is_centered = self.fit.statistics.spans_constant and not self.solution.absorbed_effects
        explained = self.solution.moments.total_cross(is_centered)[-1, -1] - self.solution.ssr
        statistic = compute_classical_f(self.solution, max(explained, 0.0), self.df_model)
        return self.solution.build_wald_test(statistic, self.df_model)
