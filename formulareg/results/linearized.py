"""The covariance type and degrees of freedom of a model that is linearized at its optimum."""

from __future__ import annotations

from functools import cached_property
from types import SimpleNamespace

from formulareg.estimation.covariance.linearized_solution import LinearizedSolution
from formulareg.inference.fit_statistics import FitStatistics
from formulareg.results.wald import WaldResult


class LinearizedResult(WaldResult):
    """A fitted model whose covariance is that of a weighted least-squares problem."""

    @property
    def solution(self) -> LinearizedSolution:
        """The solver's output, including the covariance of the coefficients."""
        return self._fit.linearized_solution

    @cached_property
    def _statistics(self) -> FitStatistics:
        return FitStatistics(self._fit)

    @property
    def cov_type(self) -> str:
        """The covariance estimator: nonrobust, HC0 to HC3, HAC, DK, cluster or CR2."""
        return self.solution.cov_type

    @property
    def df_model(self) -> int:
        """The model degrees of freedom: the rank, excluding the constant or any fixed effects."""
        return self._statistics.df_model

    @property
    def df_resid(self) -> int:
        """The residual degrees of freedom: the number of observations minus the rank."""
        return self.solution.df_resid

    @property
    def scale(self) -> float:
        """The estimated error variance, or the dispersion of a generalized linear model."""
        return self.solution.scale.variance

    @property
    def model(self) -> SimpleNamespace:
        """The variable names and formula, in the layout that table tools for statsmodels expect."""
        labels = list(self._fit.coefficient_labels)
        data = SimpleNamespace(param_names=labels)
        return SimpleNamespace(
            endog_names=self._fit.response_label, exog_names=labels, formula=self.formula, data=data
        )
