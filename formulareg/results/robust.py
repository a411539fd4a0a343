"""The result of quantile regression or Huber regression."""

from __future__ import annotations

from dataclasses import replace
from typing import cast

import numpy as np

from formulareg.advice import format_call_advice
from formulareg.model.estimability import require_estimates
from formulareg.model.fit import Fit
from formulareg.reporting.glm_summaries import build_table_summary
from formulareg.reporting.render.report import Report
from formulareg.reporting.summaries import (
    build_coefficient_test_tables,
    build_generic_summary,
    build_scale_notes,
    build_standardized_coefficient_table,
)
from formulareg.reporting.table_options import TableOptions
from formulareg.results.wald import WaldResult
from formulareg.solvers.solutions import RobustSolution


class RobustResult(WaldResult, solution=RobustSolution):
    """A quantile (`lad`) or Huber (`huber`) regression, with asymptotic standard errors."""

    @property
    def solution(self) -> RobustSolution:
        """The solver's output, including the covariance of the coefficients."""
        return cast("RobustSolution", self._fit.solution)

    @property
    def _table_fit(self) -> Fit:
        """The fit, with a diagonal covariance if an earlier release saved only standard errors."""
        if (standard_errors := self.solution.standard_errors) is None:
            return self._fit
        loadings, covariance = np.diag(standard_errors), np.eye(len(standard_errors))
        solution = replace(self.solution, loadings=loadings, covariance=covariance)
        return replace(self._fit, solution=solution)

    def _build_summary(self, options: TableOptions) -> Report:
        estimates = require_estimates(self._table_fit, "summary()")
        is_undefined = np.isnan(estimates.compute_standard_errors())
        if not (is_undefined & np.isfinite(estimates.params)).any():
            return super()._build_summary(options)
        note = (
            f"{'The' if is_undefined.all() else 'Some'} standard errors cannot be estimated: too "
            "many rows are tied or fitted exactly, or a level has too few rows. Merge rare levels, "
            f"or use {format_call_advice('bootstrap')}."
        )
        if not is_undefined.all():
            fit = replace(self._fit, data_notes=(*self._fit.data_notes, note))
            tables = build_coefficient_test_tables(
                fit, self._compute_wald_tests(options.alpha), options
            )
            return build_table_summary(fit, tables, options)
        table = build_standardized_coefficient_table(self._fit, options)
        return build_generic_summary(
            self._fit, [table], [*build_scale_notes(self._fit, options), note]
        )
