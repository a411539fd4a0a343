"""The result of least squares, with the attribute names of statsmodels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import pandas as pd

from formulareg.estimation.covariance.linearized_solution import OLSSolution
from formulareg.estimation.least_squares.vif import compute_condition_number
from formulareg.inference.hypothesis.anova import build_anova_table
from formulareg.reporting.render.report import Report
from formulareg.reporting.render.tables import Cell
from formulareg.reporting.summaries import build_ols_summary
from formulareg.reporting.table_options import TableOptions
from formulareg.results.display_frames import as_report_table
from formulareg.results.inferential import InferentialResult
from formulareg.results.least_squares import LeastSquaresResult
from formulareg.solvers.settings import check_integer
lazy from formulareg.compat.statsmodels_adapters import Influence
lazy from formulareg.inference.importance.shapley import compute_shapley_values
lazy from formulareg.reporting.plots.coefficients import build_importance_chart

if TYPE_CHECKING:
    from formulareg.reporting.plots.dispatch import ChartBuilder


class OLSResult(InferentialResult, LeastSquaresResult, solution=OLSSolution):
    """A linear model fitted by least squares, with standard errors, tests and diagnostics."""

    @property
    def ess(self) -> float:
        """The explained sum of squares."""
        return self._statistics.ess

    @property
    def llf(self) -> float:
        """The Gaussian log-likelihood."""
        return self._statistics.llf

    @property
    def aic(self) -> float:
        """The Akaike information criterion.

        As in statsmodels, the parameter count excludes the error variance.
        """
        return self._statistics.aic

    @property
    def bic(self) -> float:
        """The Bayesian information criterion.

        As in statsmodels, the parameter count excludes the error variance.
        """
        return self._statistics.bic

    @property
    def condition_number(self) -> float:
        """The condition number of the weighted, unscaled design matrix without aliased columns."""
        return compute_condition_number(self.solution, self._fit.model_spec.intercept)

    def anova(self, type: int = 1) -> pd.DataFrame:
        """Compute an analysis of variance table, with an F test of each term.

        Parameters
        ----------
        $anova_type

        Returns
        -------
        DataFrame
            The columns are df, sum_sq, mean_sq, F and pvalue. The last row is for the residuals.
        """
        return as_report_table(build_anova_table(self._fit, type))

    def shapley(self, *, seed: int = 0) -> pd.Series[float]:
        """Decompose R² into the Shapley value of each variable.

        A variable's value is its increase in R², averaged over all orders of entry. The model for
        a set of variables has every term that contains only those variables. This is the LMG
        measure of R's relaimpo.

        Parameters
        ----------
        seed : int
            The random seed for sampling orders, which is done if there are more than 15 variables.

        Returns
        -------
        Series
            The values, which sum to `rsquared`, or with fixed effects to `rsquared_within`.
        """
        check_integer("seed", seed, 0)
        total_rsquared = self.rsquared_within if self.solution.absorbed_effects else self.rsquared
        return as_report_table(compute_shapley_values(self._fit, total_rsquared, seed))

    def _build_summary(self, options: TableOptions) -> Report:
        return build_ols_summary(self._statistics, options)

    def charts(self) -> Mapping[str, ChartBuilder]:
        """Return the kinds of plot, which show Shapley values for "importance".

        Returns
        -------
        dict
            For each kind, the function that builds its charts.
        """
        return {
            **super().charts(),
            "importance": lambda: build_importance_chart(
                self.shapley(), "Shapley share of R-squared"
            ),
        }

    def _compute_report_importance(self) -> pd.Series[float]:
        return self.shapley().sort_values(ascending=False)

    def _get_comparison_statistics(self) -> dict[str, Cell]:
        return super()._get_comparison_statistics() | {"AIC": self.aic, "BIC": self.bic}

    def get_influence(self) -> Influence:
        """Compute the diagnostics of `influence`, with the interface of statsmodels.

        Returns
        -------
        Influence
            An object with members such as hat_matrix_diag, cooks_distance and summary_frame().
        """
        return Influence(self.influence(), self.resid, self.solution.rank, self.nobs)
