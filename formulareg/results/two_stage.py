"""The result of two-stage least squares."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING

import pandas as pd

from formulareg.errors import NotAvailableError
from formulareg.estimation.instruments.two_stage import IVSolution
from formulareg.inference.fit_statistics import IVStatistics
from formulareg.inference.hypothesis.instruments import (
    build_instrument_test_table,
)
from formulareg.reporting.render.report import Report
from formulareg.reporting.render.tables import Cell
from formulareg.reporting.table_options import TableOptions
from formulareg.results.base import Result, wrap_fit
from formulareg.results.display_frames import as_report_table
from formulareg.results.least_squares import LeastSquaresResult
lazy from formulareg.reporting.iv_summary import build_iv_summary
lazy from formulareg.resampling.first_stages import get_first_stages

if TYPE_CHECKING:
    from formulareg.reporting.plots.dispatch import ChartBuilder


class IVResult(LeastSquaresResult, solution=IVSolution):
    """A linear model fitted by two-stage least squares.

    The residuals, fitted values and predictions use the observed endogenous regressors, not their
    first-stage fits. R² can therefore be negative.
    """

    @cached_property
    def _statistics(self) -> IVStatistics:
        return IVStatistics(self._fit)

    @property
    def first_stage(self) -> dict[str, Result]:
        """The least-squares fit of each endogenous column on all exogenous ones, by label."""
        return {label: wrap_fit(fit) for label, fit in get_first_stages(self._fit).items()}

    @property
    def iv_tests(self) -> pd.DataFrame:
        """The `statistic`, `df` and `pvalue` of the tests of the instruments, under `cov_type`.

        The rows are each first-stage F test, the Wu-Hausman F test of endogeneity and, with more
        instruments than endogenous regressors, Sargan's chi-squared test or its robust form,
        Hansen's J.
        """
        return as_report_table(build_instrument_test_table(self._fit))

    def anova(self, type: int = 2) -> pd.DataFrame:
        """Test each term with a Wald test, by default adjusted for the terms that do not contain it.

        Parameters
        ----------
        $anova_type

        Returns
        -------
        DataFrame
            The columns are df, F, df_resid and pvalue.
        """
        return super().anova(type)

    def charts(self) -> Mapping[str, ChartBuilder]:
        """Return the kinds of plot, without those that assume a least-squares fit.

        Returns
        -------
        dict
            For each kind, the function that builds its charts.
        """
        charts = super().charts().items()
        return {kind: builder for kind, builder in charts if kind not in ("importance", "loss")}

    def importance(self) -> pd.DataFrame:
        """Raise `NotAvailableError`: R² does not measure the importance of a term here.

        Returns
        -------
        DataFrame
            Nothing is returned.
        """
        raise NotAvailableError(
            "Two-stage least squares does not maximize R-squared, so dropping a term can raise it. "
            "Use standardized_params to compare the sizes of effects."
        )

    def _build_summary(self, options: TableOptions) -> Report:
        return build_iv_summary(self._statistics, options)

    def _get_comparison_statistics(self) -> dict[str, Cell]:
        tests = self._fit.statistics.instrument_tests
        pairs = zip(tests.endogenous_labels, tests.first_stage_tests[:, 0].tolist(), strict=True)
        return super()._get_comparison_statistics() | {
            f"First-stage F: {label}": statistic for label, statistic in pairs
        }
