"""The results of local regression and lattice models, which have no global coefficients.

The classes are registered by the name of their solution, so that the solvers are imported lazily.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np
import pandas as pd

from formulareg.data.columns import Batch
from formulareg.errors import NotAvailableError
from formulareg.model.evaluation import build_prediction_source
from formulareg.model.fit import Fit
from formulareg.model.row_mapping import map_new_rows
from formulareg.reporting.render.report import Report
from formulareg.reporting.render.tables import Cell, ReportTable
from formulareg.reporting.summaries import build_generic_summary
from formulareg.reporting.table_options import TableOptions
from formulareg.results.base import Result
from formulareg.type_aliases import DataLike, FloatArray
lazy from formulareg.reporting.plots.fitted_curves import build_calibrator_charts

if TYPE_CHECKING:
    from formulareg.reporting.plots.dispatch import ChartBuilder
    from formulareg.reporting.render.charts import Chart
    from formulareg.solvers.lattices.lattice import LatticeSolution
    from formulareg.solvers.local.solution import LocalSolution


class LocalResult(Result, solution="formulareg.solvers.local.solution.LocalSolution"):
    """A fitted locally weighted regression."""

    @property
    def solution(self) -> LocalSolution:
        """The solver's output, including the training rows that prediction requires."""
        return cast("LocalSolution", self._fit.solution)

    @property
    def bandwidth(self) -> dict[str, float]:
        """The bandwidth of the Gaussian kernel for each numeric term, in the units of that term."""
        if (bandwidths := self.solution.bandwidths) is None:
            raise NotAvailableError(
                "This fit has no fixed bandwidth, because it uses span or neighbors."
            )
        return dict(zip(self.solution.labels, bandwidths.tolist(), strict=True))

    @property
    def effective_df(self) -> float:
        """The effective degrees of freedom: the trace of the smoother matrix."""
        return self.solution.effective_df

    @property
    def loo_mse(self) -> float:
        """The leave-one-out cross-validated mean squared error."""
        return self.solution.compute_loo_error()[0]

    def local_coefficients(
        self, new: DataLike | None = None, *, unseen: str = "raise"
    ) -> pd.DataFrame:
        """Compute the intercept and slopes of the local fit at each row.

        Parameters
        ----------
        $new
        $unseen

        Returns
        -------
        DataFrame
            One row per input row. A coefficient is NaN where it is not estimable from the
            neighboring training rows.
        """
        columns = self._fit.model_spec.predictors
        source = build_prediction_source(self._fit, new, columns, unseen)
        fit = self._fit.predictor_class(self._fit, unseen).fit
        return source.map_rows(
            columns, partial(_compute_local_coefficients, fit, self.solution, unseen)
        )

    def _build_summary(self, options: TableOptions) -> Report:
        options.check_no_coefficients(self._fit)
        labels, slopes = self._fit.model_spec.labels, self.solution.training_slopes
        quartiles = pd.DataFrame(slopes.T).quantile([0, 0.25, 0.5, 0.75, 1])  # ignores NaN
        rows = [[label, *quartiles[index].tolist()] for index, label in enumerate(labels)]
        table = ReportTable(["Local slope", "min", "25%", "median", "75%", "max"], rows)
        return build_generic_summary(self._fit, [table], self.solution.slope_notes)

    def _get_comparison_statistics(self) -> dict[str, Cell]:
        return super()._get_comparison_statistics() | {"Effective df": self.effective_df}


def _compute_local_coefficients(
    fit: Fit, solution: LocalSolution, unseen: str, batch: Batch
) -> pd.DataFrame:
    values = map_new_rows(
        fit, batch, solution.compute_local_coefficients, len(fit.coefficient_labels), unseen
    )
    return pd.DataFrame(values.T, batch.get_row_labels(), fit.coefficient_labels)


class LatticeResult(Result, solution="formulareg.solvers.lattices.lattice.LatticeSolution"):
    """A fitted calibrated lattice model."""

    @property
    def solution(self) -> LatticeSolution:
        """The solver's output, including the keypoints and the calibrators."""
        return cast("LatticeSolution", self._fit.solution)

    @property
    def smoothness(self) -> float:
        """The strength of the penalty on curvature and torsion."""
        return self.solution.smoothness

    @property
    def table(self) -> FloatArray:
        """The fitted value at each vertex of the lattice, as an array with one axis per term."""
        return np.tensordot(self.solution.coefficients, self.solution.basis.vertex_values, 1)

    def charts(self) -> Mapping[str, ChartBuilder]:
        """Return the kinds of plot, which include "calibrators".

        Returns
        -------
        dict
            For each kind, the function that builds its charts.
        """
        return {**super().charts(), "calibrators": self._build_calibrator_charts}

    def _build_calibrator_charts(self, name: str | None) -> list[Chart]:
        return build_calibrator_charts(
            self._fit, self.solution.keypoints, self.solution.calibrators, name
        )

    def _build_overview_charts(self) -> list[Chart]:
        return [*self._build_calibrator_charts(None), *super()._build_overview_charts()[:2]]
