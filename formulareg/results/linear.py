"""The result of any model that has coefficients."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from formulareg.errors import NotAvailableError
from formulareg.estimation.solution import Linear
from formulareg.inference.diagnostics.collinearity import build_vif_table
from formulareg.reporting.glm_summaries import build_estimates_summary
from formulareg.reporting.render.report import Report
from formulareg.reporting.scales import describe_rsquared
from formulareg.reporting.table_options import TableOptions
from formulareg.results.base import Result
from formulareg.results.display_frames import PandasTable, as_report_table, build_table_report
from formulareg.type_aliases import FloatArray
lazy from formulareg.inference.importance.term_importance import compute_term_importance
lazy from formulareg.inference.marginal.means import compute_marginal_means
lazy from formulareg.inference.marginal.pairs import compute_pairwise_contrasts
lazy from formulareg.inference.marginal.slopes import (
    compute_all_marginal_effects,
    compute_marginal_effects,
)
lazy from formulareg.reporting.fixed_effects import extract_fixed_effects
lazy from formulareg.reporting.marginal_effects import build_marginal_effects_report
lazy from formulareg.reporting.plots.classification import build_calibration_chart, build_roc_chart
lazy from formulareg.reporting.plots.coefficients import (
    build_coefficient_chart,
    build_importance_chart,
    build_vif_chart,
)
lazy from formulareg.reporting.plots.means import build_means_chart
lazy from formulareg.reporting.plots.partial_residuals import build_partial_residual_charts
lazy from formulareg.reporting.plots.paths import build_loss_chart, build_path_chart
lazy from formulareg.reporting.plots.residuals import ResidualCharts
lazy from formulareg.resampling.bootstrap import bootstrap_coefficients

if TYPE_CHECKING:
    from formulareg.reporting.plots.dispatch import ChartBuilder
    from formulareg.reporting.render.charts import Chart


class LinearResult(Result, solution=Linear):
    """A fitted model with a coefficient for each column of the design matrix."""

    @cached_property
    def _coefficient_labels(self) -> pd.Index[str]:
        return self._fit.model_spec.coefficient_index

    def _label_coefficients(self, values: FloatArray) -> pd.Series[float]:
        """Return a copy of `values`, of shape (n_coefficients,), indexed by coefficient label."""
        return pd.Series(values.copy(), self._coefficient_labels.view(), copy=False)

    @property
    def params(self) -> pd.Series[float]:
        """The estimated coefficients, in the units of the data. An aliased coefficient is NaN."""
        return self._label_coefficients(self._fit.coefficients)

    @property
    def standardized_params(self) -> pd.Series[float]:
        """The standardized coefficients: each slope times sd(column) / sd(response)."""
        return pd.Series(self._fit.statistics.standardized_slopes, self._fit.model_spec.labels)

    @property
    def aliased(self) -> list[str]:
        """The labels of the columns whose coefficient is NaN because of exact collinearity."""
        return [
            self._fit.coefficient_labels[index]
            for index in np.flatnonzero(np.isnan(self._fit.coefficients))
        ]

    @property
    def fixed_effects(self) -> dict[str, pd.Series[float]]:
        """The estimated fixed effect of each level, by factor.

        In every factor except the first, the effect of the first level is normalized to 0.
        """
        return extract_fixed_effects(self._fit)

    @property
    def path(self) -> pd.DataFrame:
        """The coefficient path, with one row per penalty value or step."""
        if (path := self._fit.linear_solution.path) is None:
            raise NotAvailableError(f"The {self.method} solver has no coefficient path.")
        values = np.zeros((len(path.values), self._fit.model_spec.column_count + 1))
        values[:, 0], values[:, path.column_indices + 1] = path.intercepts, path.slopes
        index = pd.Index(path.values, name=path.setting, copy=True)
        return pd.DataFrame(
            values[:, 1 - self._fit.model_spec.intercept :],
            index,
            self._coefficient_labels.view(),
            copy=False,
        )

    @property
    def loss(self) -> pd.Series[float]:
        """The training mean squared error at each step of `path`."""
        if (path := self._fit.linear_solution.path) is None or path.losses is None:
            raise NotAvailableError(
                f"The {self.method} solver does not record the loss at each step."
            )
        index = pd.Index(path.values, name=path.setting, copy=True)
        return pd.Series(path.losses, index, name="loss")

    def vif(self) -> pd.DataFrame:
        """Compute the variance inflation factor of each term, a measure of multicollinearity.

        Returns
        -------
        DataFrame
            For each term, the generalized variance inflation factor `vif` of its non-aliased
            columns, their number `df`, and `adjusted`, which is `vif ** (1 / (2 * df))`. The
            terms of a zero part have the prefix `zero:`.
        """
        return as_report_table(build_vif_table(self._fit))

    def importance(self) -> pd.DataFrame:
        """Measure the importance of each term by the decrease in R² when it is dropped.

        Returns
        -------
        DataFrame
            For each term, its `standardized` effect, the decrease `r2_lost` from dropping it and
            all terms that contain it, and that decrease as a proportion of R², `share`. A model
            with several equations has no standardized effects.
        """
        return as_report_table(compute_term_importance(self._fit, self.rsquared))

    def bootstrap(self, draws: int = 1000, seed: int = 0, *, alpha: float = 0.05) -> pd.DataFrame:
        """Estimate standard errors and confidence intervals with the nonparametric bootstrap.

        The model is refitted to rows that are sampled with replacement, repeating any tuning or
        term selection. With `cluster` or `panel`, whole clusters or units are sampled. With HAC
        standard errors, blocks of consecutive rows are sampled.

        Parameters
        ----------
        draws : int
            The number of bootstrap resamples.
        seed : int
            The random seed for resampling.
        $confidence_alpha

        Returns
        -------
        DataFrame
            For each coefficient, its `estimate`, its standard error `se`, the percentile interval
            `lower` to `upper`, and `selected`, the proportion of resamples in which it is nonzero.
        """
        columns, notes = bootstrap_coefficients(self._fit, draws, seed, alpha)
        table = pd.DataFrame(columns, self._coefficient_labels.view())
        table.attrs["notes"] = notes
        return as_report_table(table)

    def slopes(
        self,
        variable: str | None = None,
        at: Mapping[str, object] | None = None,
        *,
        by: str | Sequence[str] | None = None,
        alpha: float | None = None,
        scale: str | None = None,
    ) -> pd.DataFrame:
        """Compute the average marginal effect of a variable, through all terms that contain it.

        Parameters
        ----------
        variable : str, optional
            The effect of a numeric variable is the derivative of the prediction. That of a factor
            is the difference between each level and the reference level. The default is every
            variable in turn.
        at : dict, optional
            Values at which to fix variables, such as {"Radio": [0, 20]}.
        by : str or list of str, optional
            Factors in the model. The effect is averaged separately over the rows of each level.
        $optional_alpha
        scale : "link", optional
            For a generalized linear model, compute effects on the scale of the linear predictor
            instead of the response.

        Returns
        -------
        DataFrame
            The effect `slope`. A model with a covariance matrix, such as `ols` or `glm`, also has
            se, t (or z), pvalue, lower and upper.
        """
        if variable is None:
            return as_report_table(compute_all_marginal_effects(self._fit, at, by, alpha, scale))
        return as_report_table(compute_marginal_effects(self._fit, variable, at, by, alpha, scale))

    def means(
        self,
        variable: str | Sequence[str],
        by: str | Sequence[str] | None = None,
        at: Mapping[str, object] | None = None,
        *,
        alpha: float | None = None,
        scale: str | None = None,
    ) -> pd.DataFrame:
        """Compute the estimated marginal mean at each level of a factor, as in R's emmeans.

        The levels of other factors, and of numeric variables with two values, are weighted
        equally. Other numeric variables are fixed at their means. A nested factor is averaged
        within the levels of the factor that it is nested in.

        Parameters
        ----------
        $reference_grid
        $optional_alpha
        scale : {"original", "link"}, optional
            "original" back-transforms a log or square-root response, as `type="response"` does in
            emmeans. A log response then gives geometric means, whereas `predict` estimates the
            arithmetic mean. "link" keeps a generalized linear model on the scale of its linear
            predictor.

        Returns
        -------
        DataFrame
            The `mean`, which is NaN if it depends on an empty cell. A model with a covariance
            matrix, such as `ols` or `glm`, also has se, lower and upper.
        """
        return as_report_table(compute_marginal_means(self._fit, variable, by, at, alpha, scale))

    def pairs(
        self,
        variable: str | Sequence[str],
        by: str | Sequence[str] | None = None,
        at: Mapping[str, object] | None = None,
        *,
        adjust: str = "tukey",
        alpha: float | None = None,
        scale: str | None = None,
    ) -> pd.DataFrame:
        """Compute pairwise comparisons of estimated marginal means, later minus earlier level.

        Parameters
        ----------
        $reference_grid
        adjust : {"tukey", "dunnett", "holm", "bonferroni", "none"}
            The multiple comparison adjustment of p-values and intervals. It is applied within each
            level of `by`. "dunnett" compares each level only with the reference level, using the
            multivariate t distribution. The reference is the first level unless the formula sets
            it, as in `C(g, ref="control")`.
        $optional_alpha
        scale : {"original", "link"}, optional
            "original" gives ratios of geometric means for a log response. "link" gives differences
            in the linear predictor of a generalized linear model.

        Returns
        -------
        DataFrame
            The `difference`, or the `ratio` with a log link, or the `odds_ratio` with a logit
            link. A model with a covariance matrix, such as `ols` or `glm`, also has se, t (or z),
            pvalue, lower and upper.
        """
        return as_report_table(
            compute_pairwise_contrasts(self._fit, variable, by, at, adjust, alpha, scale)
        )

    def _build_summary(self, options: TableOptions) -> Report:
        return build_estimates_summary(self._fit, options)

    def charts(self) -> Mapping[str, ChartBuilder]:
        """Return the kinds of plot, which include those of coefficients and terms.

        Returns
        -------
        dict
            For each kind, the function that builds its charts.
        """
        builders: dict[str, ChartBuilder] = {
            "partial": partial(build_partial_residual_charts, self._fit),
            "means": partial(build_means_chart, self._fit),
            "coefficients": partial(build_coefficient_chart, self._fit),
            "importance": self._build_importance_chart,
            "vif": partial(build_vif_chart, self._fit),
        }
        if not (self._fit.is_generalized or self._fit.model_spec.random_groups):
            builders["loss"] = partial(build_loss_chart, self._fit)
        if self._fit.linear_solution.path is not None:
            builders["path"] = partial(build_path_chart, self._fit)
        return {**super().charts(), **builders}

    def _build_importance_chart(self) -> Chart:
        label = f"Decrease in {describe_rsquared(self._fit)} when the term is dropped"
        return build_importance_chart(self.importance()["r2_lost"], label)

    def _list_report_builders(self) -> list[Callable[[], Report]]:
        return [
            partial(build_marginal_effects_report, self._fit),
            lambda: build_table_report(self._compute_report_importance(), "Importance"),
        ]

    def _compute_report_importance(self) -> PandasTable:
        """Return the variable importance table that `report` shows."""
        return self.importance()

    def _build_overview_charts(self) -> list[Chart]:
        charts = ResidualCharts(self._fit).build_overview_charts()
        if self._fit.family.has_trials:
            charts[1] = build_calibration_chart(self._fit)
            charts[3] = build_roc_chart(self._fit)
        return charts
