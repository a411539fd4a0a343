"""The plotting methods of `Result`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, cast

from formulareg.advice import format_call_advice
from formulareg.decorators import wrap_public_members
from formulareg.errors import SettingError
from formulareg.model.fit import Fit
from formulareg.solvers.solutions import SelectedSolution
from formulareg.type_aliases import DataLike
lazy from formulareg.inference.diagnostics.residual_sample import is_mixed_fit
lazy from formulareg.inference.event_studies import list_event_studies
lazy from formulareg.reporting.plots.boxcox import build_boxcox_chart
lazy from formulareg.reporting.plots.classification import build_calibration_chart, build_roc_chart
lazy from formulareg.reporting.plots.coefficients import build_correlation_chart
lazy from formulareg.reporting.plots.dispatch import ChartBuilder, build_charts, format_caption
lazy from formulareg.reporting.plots.event_studies import build_event_study_chart
lazy from formulareg.reporting.plots.fitted_curves import (
    build_fit_chart,
    build_fit_or_surface_chart,
    build_surface_chart,
)
lazy from formulareg.reporting.plots.influence import build_added_variable_charts, build_cooks_chart
lazy from formulareg.reporting.plots.marginal_effects import build_slopes_chart
lazy from formulareg.reporting.plots.observed_vs_predicted import build_observed_chart
lazy from formulareg.reporting.plots.paths import build_cv_chart
lazy from formulareg.reporting.plots.random_effects import (
    build_caterpillar_charts,
    build_random_effect_qq_charts,
)
lazy from formulareg.reporting.plots.residuals import ResidualCharts
lazy from formulareg.reporting.plots.rootogram import build_rootogram_chart, has_count_distribution
lazy from formulareg.reporting.render.figures import draw_figure
lazy from formulareg.reporting.render.terminal_charts import render_charts_as_text

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from formulareg.reporting.render.charts import Chart
    from formulareg.results.selection import SelectionResult


def _collect_options(**options: object) -> dict[str, object]:
    """Return the plot options that are set, which are those other than None and False."""
    return {
        name: value for name, value in options.items() if value is not None and value is not False
    }


def _list_influence_builders(get_fit: Callable[[], Fit], fit: Fit) -> dict[str, ChartBuilder]:
    """Return the kinds of plot that need the hat matrix of `get_fit()`, which represents `fit`."""
    builders: dict[str, ChartBuilder] = {
        "leverage": lambda: ResidualCharts(get_fit()).build_leverage_chart(),
        "cooks": lambda: build_cooks_chart(get_fit()),
    }
    if not (fit.is_linearized and fit.linearized_solution.is_penalized):
        builders["added_variable"] = lambda name, *, terms=None: build_added_variable_charts(
            get_fit(), name, terms=terms
        )
        if fit.family.is_gaussian_identity:
            builders["boxcox"] = lambda: build_boxcox_chart(get_fit())
    return builders


@wrap_public_members
class PlottingMixin:
    """Mixin that provides the plotting methods of `Result`."""

    _fit: Fit

    def charts(self) -> Mapping[str, ChartBuilder]:
        """Return the kinds of plot that this result supports. Override it to add more.

        Returns
        -------
        dict
            For each kind, a function that takes up to two variable names and returns a `Chart`
            or a list of charts.
        """
        residuals = ResidualCharts(self._fit)
        builders: dict[str, ChartBuilder] = {
            "residuals": residuals.build_residual_chart,
            "histogram": residuals.build_histogram_chart,
            "qq": residuals.build_qq_chart,
            "scale_location": residuals.build_scale_location_chart,
            "acf": residuals.build_acf_chart,
            "correlation": partial(build_correlation_chart, self._fit),
            "fit": partial(build_fit_chart, self._fit),
            "surface": partial(build_surface_chart, self._fit),
        }
        if self._fit.solution.cv is not None:
            builders["cv"] = partial(build_cv_chart, self._fit)
        if self._fit.family.has_trials:
            builders["calibration"] = partial(build_calibration_chart, self._fit)
            builders["roc"] = partial(build_roc_chart, self._fit)
        else:
            builders["observed"] = partial(build_observed_chart, self._fit)
        if has_count_distribution(self._fit):
            builders["rootogram"] = partial(build_rootogram_chart, self._fit)
        if self._fit.has_coefficients:
            builders["slopes"] = partial(build_slopes_chart, self._fit)
            if list_event_studies(self._fit):
                builders["event_study"] = partial(build_event_study_chart, self._fit)
        if is_mixed_fit(self._fit):
            builders["random_effects"] = partial(build_caterpillar_charts, self._fit)
            builders["random_effects_qq"] = partial(build_random_effect_qq_charts, self._fit)
        if self._fit.is_linearized:
            builders |= _list_influence_builders(lambda: self._fit, self._fit)
        elif isinstance(self._fit.solution, SelectedSolution):
            search = cast("SelectionResult", self)
            builders |= _list_influence_builders(lambda: search.refit()._fit, self._fit)
        return builders

    def _build_overview_charts(self) -> list[Chart]:
        """Return the panels that `plot` shows without a `kind`."""
        return [
            build_fit_or_surface_chart(self._fit),
            *ResidualCharts(self._fit).build_overview_charts()[:3],
        ]

    def _build_charts(
        self, plot_kind: str | None, x: str | None, y: str | None, by: str | None, **options: object
    ) -> list[Chart]:
        """Return the charts of `plot_kind`, or the overview if it is None.

        Without a kind, the only valid option is `scale`, which selects the "fit" and "residuals"
        charts; any other raises `SettingError`.
        """
        if y is not None and by is not None:
            raise SettingError(
                f"y and by both name the second variable, but y={y!r} and by={by!r}. Pass only one."
            )
        variable_names = [x, by if y is None else y]
        if plot_kind is not None:
            return build_charts(self.charts(), plot_kind, variable_names, options, self._fit)
        if variable_names == [None, None] and list(options) == ["scale"]:
            chart_lists = (
                self._build_charts(default_kind, None, None, None, **options)
                for default_kind in ("fit", "residuals")
                if default_kind in self.charts()
            )
            return [chart for charts in chart_lists for chart in charts]
        if variable_names != [None, None] or options:
            raise SettingError(
                "The overview takes no variables or options. Specify kind, as in "
                f"{format_call_advice('plot', 'fit', 'x', by='g')}."
            )
        return self._build_overview_charts()

    def plot(
        self,
        kind: str | None = None,
        x: str | None = None,
        y: str | None = None,
        *,
        by: str | None = None,
        at: Mapping[str, object] | None = None,
        scale: str | None = None,
        terms: str | Sequence[str] | None = None,
        standardized: bool = False,
        exponentiate: bool = False,
        bootstrap: bool | int | pd.DataFrame | None = None,
        new: DataLike | None = None,
        ax: Axes | Sequence[Axes] | None = None,
    ) -> Figure:
        """Draw an overview of the fit, or one kind of plot, with Matplotlib.

        Parameters
        ----------
        $plot_options
        $ax

        Returns
        -------
        matplotlib.figure.Figure
            The figure that contains the plot.
        """
        options = _collect_options(
            at=at,
            scale=scale,
            terms=terms,
            standardized=standardized,
            exponentiate=exponentiate,
            bootstrap=bootstrap,
            new=new,
        )
        charts = self._build_charts(kind, x, y, by, **options)
        return draw_figure(charts, format_caption(self._fit, charts), ax)

    def plot_text(
        self,
        kind: str | None = None,
        x: str | None = None,
        y: str | None = None,
        *,
        by: str | None = None,
        at: Mapping[str, object] | None = None,
        scale: str | None = None,
        terms: str | Sequence[str] | None = None,
        standardized: bool = False,
        exponentiate: bool = False,
        bootstrap: bool | int | pd.DataFrame | None = None,
        new: DataLike | None = None,
        width: int = 80,
        colour: bool = False,
    ) -> str:
        """Render an overview of the fit, or one kind of plot, as text for a terminal.

        Parameters
        ----------
        $plot_options
        $text_plot_options

        Returns
        -------
        str
            The rendered plot.
        """
        options = _collect_options(
            at=at,
            scale=scale,
            terms=terms,
            standardized=standardized,
            exponentiate=exponentiate,
            bootstrap=bootstrap,
            new=new,
        )
        return render_charts_as_text(self._build_charts(kind, x, y, by, **options), width, colour)
