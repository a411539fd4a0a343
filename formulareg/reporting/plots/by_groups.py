"""Charts of models that are fitted separately to each `by=` group."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from formulareg.families.multi_equation import MultiEquationFamily
from formulareg.messages import validate_choice
from formulareg.model.by_groups import format_group_label
from formulareg.model.fit import Fit
from formulareg.model.grouped_fit import GroupedFit
from formulareg.reporting.grouped_summary import compute_group_tests, format_group_name
from formulareg.reporting.plots.axis_labels import format_link_label
from formulareg.reporting.plots.coefficients import build_estimate_chart, format_coefficient_label
from formulareg.reporting.plots.equations import build_outcome_charts
from formulareg.reporting.plots.residuals import ResidualCharts
from formulareg.reporting.plots.scatter_helpers import build_truncation_notes
from formulareg.reporting.render.charts import Bars, Chart, Histogram
from formulareg.solvers.settings import check_boolean
from formulareg.type_aliases import FloatArray

_MAX_PANELS, _MAX_ROWS = 9, 30


def build_group_coefficient_charts(
    fit: GroupedFit, group_keys: pd.Index, name: str | None, *, exponentiate: bool = False
) -> list[Chart]:
    """Plot the per-group estimates of coefficient `name`, or of the first `_MAX_PANELS` if None.

    Each panel has a row for each of `group_keys`, with a 95% interval if there are standard
    errors. More than `_MAX_ROWS` groups are shown as a histogram instead. `exponentiate` shows
    ratios, such as odds ratios, on a logarithmic axis.
    """
    check_boolean("exponentiate", exponentiate)
    slope_label = format_coefficient_label(fit, exponentiate)
    solution, labels = fit.solution, fit.coefficient_labels
    assert solution.coefficients is not None
    if name is not None:
        validate_choice("coefficient", name, labels)
    group_names = [format_group_name(key) for key in group_keys]
    is_histogram = len(group_keys) > _MAX_ROWS
    limits = None if is_histogram else compute_group_tests(fit, 0.05, ["lower", "upper"])
    charts, has_equations = [], isinstance(fit.family, MultiEquationFamily)
    for coefficient_index in (
        range(len(labels))[:_MAX_PANELS] if name is None else [labels.index(name)]
    ):
        values = solution.coefficients[:, coefficient_index]
        title, x_label = labels[coefficient_index], slope_label
        is_intercept = fit.model_spec.intercept and not coefficient_index and not has_equations
        if has_equations:  # The title names the equation, whose scale may differ from the others'.
            x_label = "exp(coefficient) (log scale)" if exponentiate else "Coefficient"
        elif is_intercept:
            x_label = "exp(intercept) (log scale)" if exponentiate else format_link_label(fit)
        if is_histogram:
            charts.append(_build_coefficient_histogram(title, x_label, values, exponentiate))
            continue
        lower, upper = (values, values) if limits is None else limits[..., coefficient_index]
        bars = Bars(group_names, values, (lower, upper))
        x_label += "" if limits is None else ", 95% interval"
        chart = build_estimate_chart(title, x_label, bars, exponentiate)
        charts.append(replace(chart, layers=chart.layers[:1]) if is_intercept else chart)
    notes = build_truncation_notes(len(charts), len(labels), "coefficients") if name is None else []
    return [replace(charts[0], notes=[*charts[0].notes, *notes]), *charts[1:]]


def _build_coefficient_histogram(
    title: str, x_label: str, values: FloatArray, exponentiate: bool
) -> Chart:
    bin_counts, edges = np.histogram(values[np.isfinite(values)], 30)
    histogram = Histogram(np.exp(edges.clip(-100, 100)) if exponentiate else edges, bin_counts)
    return Chart(title, x_label, "Number of groups", [histogram], log_x=exponentiate)


def build_group_fit_charts(
    fit: GroupedFit, name: str | None, *, scale: str | None = None
) -> list[Chart]:
    """Plot the fitted curve over variable `name` for the first `_MAX_PANELS` fitted groups."""
    return _build_group_panels(
        fit, lambda group_fit: build_outcome_charts(group_fit, name, None, scale=scale)
    )


def build_group_residual_charts(
    fit: GroupedFit, name: str | None, *, scale: str | None = None
) -> list[Chart]:
    """Plot residuals against `name` or the fitted values, for the first `_MAX_PANELS` groups."""
    return _build_group_panels(
        fit, lambda group_fit: [ResidualCharts(group_fit).build_residual_chart(name, scale=scale)]
    )


def _build_group_panels(fit: GroupedFit, build_charts: Callable[[Fit], list[Chart]]) -> list[Chart]:
    """Apply `build_charts` to the first `_MAX_PANELS` group fits, and title each chart by group."""
    solution = fit.solution
    fitted_indices = np.flatnonzero(solution.is_fitted)
    shown_indices, charts = fitted_indices[:_MAX_PANELS], list[Chart]()
    for group_index, group_fit in zip(shown_indices, fit.iter_groups(shown_indices), strict=True):
        assert group_fit is not None
        label = format_group_label(fit.model_spec, solution.group_ids[group_index])
        group_charts = build_charts(group_fit)
        charts += (
            replace(chart, title=f"{label}: {chart.title}" if group_charts[1:] else label)
            for chart in group_charts
        )
    notes = build_truncation_notes(len(shown_indices), len(fitted_indices), "groups")
    return [replace(charts[0], notes=[*charts[0].notes, *notes]), *charts[1:]]
