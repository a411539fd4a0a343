"""The result of an ordinal, multinomial, zero-inflated or hurdle model."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import pandas as pd

from formulareg.errors import NotAvailableError
from formulareg.estimation.multi_equation.solution import MultiEquationSolution
from formulareg.families.categorical import CategoricalFamily, Multinomial, Ordinal
from formulareg.model.information_criteria import compute_information_criterion
from formulareg.reporting.render.report import Report
from formulareg.reporting.render.tables import Cell
from formulareg.reporting.table_options import TableOptions
from formulareg.results.display_frames import as_report_table
from formulareg.results.generalized import FamilyResult
from formulareg.type_aliases import FloatArray
lazy from formulareg.inference.hypothesis.equation_tests import (
    build_equation_anova_table,
    compute_equation_profile_limits,
)
lazy from formulareg.reporting.equation_summary import build_equation_summary
lazy from formulareg.reporting.plots.dispatch import ChartBuilder
lazy from formulareg.reporting.plots.equations import list_equation_chart_builders
lazy from formulareg.reporting.render.charts import Chart


class MultiEquationResult(FamilyResult, solution=MultiEquationSolution):
    """A fitted ordinal, multinomial, zero-inflated or hurdle model.

    For a multinomial model, `params`, `bse`, `tvalues` and `pvalues` are frames with a column for
    each level except the reference. Other tables and hypotheses label those coefficients
    `level:term`. The coefficients of a zero part have the prefix `zero:`. `family`, `link` and
    `theta` are those of the count part, and `theta` is inf without overdispersion.
    """

    @property
    def solution(self) -> MultiEquationSolution:
        """The solver's output, including the covariance of the parameters."""
        return self._fit.equation_solution

    @cached_property
    def _coefficient_labels(self) -> pd.Index[str]:
        return pd.Index(self._fit.coefficient_labels)

    def _label_coefficients(self, values: FloatArray) -> Any:
        if not isinstance(family := self._fit.family, Multinomial):
            return super()._label_coefficients(values)
        columns = values.reshape(len(family.equations), -1).T
        return pd.DataFrame(
            columns, self._fit.model_spec.coefficient_index, family.levels[1:], copy=True
        )

    @property
    def cov_type(self) -> str:
        """The covariance estimator: nonrobust, HC0, HC1, HAC, DK or cluster."""
        return self.solution.cov_type

    @property
    def thresholds(self) -> pd.Series[float]:
        """The cut points of an ordinal model: link(P(y <= level)) = threshold - x @ params."""
        if not isinstance(family := self._fit.family, Ordinal):
            raise NotAvailableError(
                f"Only an ordinal model has thresholds, but family is {family.name!r}."
            )
        return pd.Series(self.solution.estimate_constants()[0], family.constant_labels)

    def _get_theta(self) -> float:
        return self.solution.theta

    @property
    def llf(self) -> float:
        """The log-likelihood."""
        return self.solution.llf

    @property
    def llnull(self) -> float:
        """The log-likelihood without slopes. `rsquared` is McFadden's, `1 - llf / llnull`."""
        return -self._fit.statistics.likelihoods.null_deviance / 2

    @property
    def deviance(self) -> float:
        """The value `-2 * llf`, which for a categorical response is the residual deviance."""
        return -2 * self.llf

    @property
    def aic(self) -> float:
        """The Akaike information criterion, which counts any thresholds and `theta`."""
        return compute_information_criterion(self._fit, 2)

    @property
    def bic(self) -> float:
        """The Bayesian information criterion."""
        return compute_information_criterion(self._fit, math.log(self.solution.observation_count))

    @property
    def df_model(self) -> int:
        """The number of slopes in all equations, excluding aliased ones."""
        return self.solution.df_model

    @property
    def df_resid(self) -> int:
        """The number of observations minus the number of parameters."""
        return self.solution.df_resid

    @property
    def fittedvalues(self) -> Any:
        """The expected counts, or a frame with the fitted probability of each level."""
        return (
            self.predict()
            if isinstance(self._fit.family, CategoricalFamily)
            else super().fittedvalues
        )

    @property
    def standardized_params(self) -> pd.Series[float]:
        """The slopes of each equation, each times the standard deviation of its column."""
        equations, fits = self.solution.family.equations, self._fit.equation_fits
        return pd.concat(
            pd.Series(fit.statistics.standardized_slopes, fit.model_spec.labels).add_prefix(
                equation.prefix
            )
            for equation, fit in zip(equations, fits, strict=True)
        )

    def anova(self, type: int = 1) -> pd.DataFrame:
        """Test each term, in all its equations at once, with a likelihood-ratio test.

        A fit with robust standard errors uses Wald tests instead.

        Parameters
        ----------
        $anova_type

        Returns
        -------
        DataFrame
            The columns are df, chi2 and pvalue.
        """
        return as_report_table(build_equation_anova_table(self._fit, type))

    def charts(self) -> Mapping[str, ChartBuilder]:
        """Return the kinds of plot. Those of residuals and influence are not among them.

        Returns
        -------
        dict
            For each kind, the function that builds its charts.
        """
        return list_equation_chart_builders(self._fit) | {
            "importance": self._build_importance_chart
        }

    def _build_overview_charts(self) -> list[Chart]:
        kind = "rootogram" if "rootogram" in self.charts() else "calibration"
        charts = self._build_charts(kind, None, None, None)
        with suppress(NotAvailableError):  # There is no predictor, or no estimable curve.
            charts = self._build_charts("fit", None, None, None) + charts
        return charts

    def _compute_profile_limits(self, alpha: float) -> FloatArray:
        return compute_equation_profile_limits(self._fit, alpha)

    def _build_summary(self, options: TableOptions) -> Report:
        return build_equation_summary(self._fit, options)

    def _get_comparison_statistics(self) -> dict[str, Cell]:
        return {
            "McFadden R-squared": self.rsquared,
            "Log-Likelihood": self.llf,
            "AIC": self.aic,
            "BIC": self.bic,
        }
