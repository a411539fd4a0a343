"""Charts of the predictions and coefficients of a model with several equations."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from formulareg.errors import NotAvailableError
from formulareg.families.categorical import CategoricalFamily, Multinomial
from formulareg.families.excess_zeros import ExcessZeroFamily
from formulareg.families.multi_equation import Equation
from formulareg.inference.marginal.estimates import as_name_list, parse_at_values
from formulareg.inference.marginal.outcomes import Outcomes
from formulareg.model.fit import Fit
from formulareg.reporting.plots.axis_labels import format_link_label, format_part_label
from formulareg.reporting.plots.classification import build_outcome_calibration_chart
from formulareg.reporting.plots.coefficients import (
    build_coefficient_chart,
    build_column_mask,
    build_correlation_chart,
    build_vif_chart,
    resolve_bootstrap_table,
)
from formulareg.reporting.plots.dispatch import ChartBuilder
from formulareg.reporting.plots.fitted_curves import (
    build_fit_chart,
    build_level_notes,
    build_non_estimable_notes,
    build_prediction_layer,
    format_assignments,
    predict_over_grid,
    resolve_curve_variables,
    resolve_fixed_values,
    transform_chart_scale,
)
from formulareg.reporting.plots.marginal_effects import build_slopes_chart
from formulareg.reporting.plots.means import build_means_chart
from formulareg.reporting.plots.observed_vs_predicted import build_observed_chart
from formulareg.reporting.plots.outcome_panels import PART_TITLES, has_part_scales, label_part_chart
from formulareg.reporting.plots.prediction_grid import (
    MAX_CURVES,
    compute_dodge,
    is_discrete,
    list_conditions,
)
from formulareg.reporting.plots.rootogram import build_rootogram_chart
from formulareg.reporting.plots.scatter_helpers import (
    build_truncation_notes,
    compute_axis_positions,
    sample_plot_rows,
)
from formulareg.reporting.render.charts import Chart, Layer, Rug
from formulareg.reporting.scales import describe_zero_event
from formulareg.type_aliases import ColumnNames

_MAX_PANELS = 9


def list_equation_chart_builders(fit: Fit) -> dict[str, ChartBuilder]:
    """Return the builder of each kind of plot that `fit`, which `has_equations`, supports."""
    builders: dict[str, ChartBuilder] = {
        "fit": build_outcome_charts,
        "coefficients": build_equation_coefficient_charts,
        "slopes": build_slopes_chart,
        "means": build_means_chart,
        "vif": build_vif_chart,
        "correlation": build_correlation_chart,
    }
    if isinstance(fit.family, CategoricalFamily):
        builders["calibration"] = build_outcome_calibration_chart
    else:
        builders |= {"rootogram": build_rootogram_chart, "observed": build_observed_chart}
    return {kind: partial(build_chart, fit) for kind, build_chart in builders.items()}


def build_outcome_charts(
    fit: Fit,
    name: str | None,
    by: str | None,
    *,
    at: Mapping[str, object] | None = None,
    scale: str | None = None,
) -> list[Chart]:
    """Plot each outcome's prediction over `name`, with 95% intervals.

    Probabilities have a panel for each value of `by`. Linear predictors have a curve for each, in a
    panel per equation, so that the values of `by` share an axis.
    The parameters are those of `build_fit_chart`, which plots a fit with a single mean.
    """
    is_categorical = isinstance(fit.family, CategoricalFamily)
    if not (is_categorical or (fit.has_equations and scale == "link")):
        return [build_fit_chart(fit, name, by, at=at, scale=scale)]
    name, by = resolve_curve_variables(fit, name, by, at)
    rows, at_values = sample_plot_rows(fit), parse_at_values(fit, at)
    fixed_values, has_levels = resolve_fixed_values(fit, at, [by]), is_discrete(fit, name)
    conditions = [item | fixed_values for item in list_conditions(fit, rows, by, at_values)]
    curves = [predict_over_grid(fit, rows, name, condition, scale) for condition in conditions]
    for _, predictions in curves:
        predictions[np.isinf(predictions)] = np.nan  # a separated linear predictor
    axes = Outcomes.from_fit(fit, scale).axes
    all_labels = [f"{axis.name} = {level}" for axis in axes for level in axis.levels] or [""]
    is_panel_per_equation = scale == "link" and (by is not None or has_part_scales(fit, scale))
    labels = all_labels[: _MAX_PANELS if is_panel_per_equation else MAX_CURVES]
    notes = [
        *build_non_estimable_notes([predictions[0] for _, predictions in curves]),
        *build_level_notes(fit, name, None if by in at_values else by),
        *build_truncation_notes(len(labels), len(all_labels), "outcomes"),
    ]
    if fixed_values:
        notes.append(f"At {format_assignments(fixed_values)}.")
    if len(fit.model_spec.predictors) > len(conditions[0]) + 1:
        notes.append("The other predictors are at their medians or modes.")
    x, ticks = compute_axis_positions(fit, name, rows.columns[name], has_levels)

    # The axes are: condition, outcome, the estimate or its half-width, and grid point.
    grid = curves[0][0]
    values = np.array([item.reshape(len(item), -1, len(grid)) for _, item in curves]).swapaxes(1, 2)
    titles = [format_assignments({by: item[by]} if by else {}) for item in conditions]
    # A level keeps its color on the link scale, which omits the reference level.
    first_color = int(scale == "link" and isinstance(fit.family, Multinomial))
    if is_panel_per_equation:
        values, titles, labels, first_color = values.swapaxes(0, 1), labels, titles, 0
    default_title = f"{'Linear predictor' if scale == 'link' else 'Probabilities'} by {name}"
    charts = []
    for panel_index, title in enumerate(titles):
        layers: list[Layer] = [
            build_prediction_layer(
                grid,
                values[panel_index, index],
                label,
                first_color + index,
                compute_dodge(index, len(labels)) if has_levels else None,
            )
            for index, label in enumerate(labels)
        ]
        chart = Chart(
            title or default_title,
            name,
            "",
            layers if has_levels else [*layers, Rug(np.unique(x))],
            x_ticks=ticks,
            y_limits=None if scale == "link" else (-0.02, 1.02),
            notes=[*notes, "The intervals are 95% confidence intervals."],
            x_dates=rows.columns[name].kind == "date" and not has_levels,
            requires_legend=True,
        )
        chart = transform_chart_scale(fit, chart, scale)
        charts.append(chart if is_categorical else label_part_chart(fit, chart, panel_index))
    return charts


def build_equation_coefficient_charts(
    fit: Fit,
    *,
    terms: ColumnNames | None = None,
    standardized: bool = False,
    bootstrap: int | pd.DataFrame | None = None,
    exponentiate: bool = False,
) -> list[Chart]:
    """Return `build_coefficient_chart` for each equation that has a slope to show.

    A name in `terms` applies to every equation, unless it has an equation's prefix.
    """
    pairs = list(zip(fit.equation_solution.family.equations, fit.equation_fits, strict=True))
    names = as_name_list(terms)
    for name in names:
        if not any(_select_terms(*pair, [name]) for pair in pairs):
            build_column_mask(fit, [name])  # raises, with a suggestion
    table = None
    if bootstrap is not None:
        table = pd.DataFrame(resolve_bootstrap_table(fit, bootstrap), fit.coefficient_labels)
    charts = []
    for equation, equation_fit in pairs:
        selected_names = None if terms is None else _select_terms(equation, equation_fit, names)
        is_shown = np.isfinite(equation_fit.coefficients[equation_fit.model_spec.intercept :])
        if selected_names is not None:
            is_shown &= build_column_mask(equation_fit, selected_names)
        if not is_shown.any():
            continue
        labels, equation_table = equation_fit.coefficient_labels, None
        if table is not None:
            equation_table = table.reindex([equation.prefix + item for item in labels]).set_axis(
                labels
            )
        chart = build_coefficient_chart(
            equation_fit,
            terms=selected_names,
            standardized=standardized,
            bootstrap=equation_table,
            exponentiate=exponentiate,
        )
        if not exponentiate:
            unit = ", per SD of the predictor" if standardized else ""
            chart = replace(chart, x_label=f"Effect on {_describe_equation(fit, equation)}{unit}")
        if len(pairs) > 1:  # The title names the equation, so the caption describes the intervals.
            title = _format_equation_title(fit, equation)
            chart = replace(chart, title=title, notes=[f"{chart.title}.", *chart.notes])
        charts.append(chart)
    if not charts:
        raise NotAvailableError("This plot needs an estimable term, but the model has none.")
    notes = build_truncation_notes(_MAX_PANELS, len(charts), "equations")
    return [replace(charts[0], notes=[*charts[0].notes, *notes]), *charts[1:_MAX_PANELS]]


def _select_terms(equation: Equation, equation_fit: Fit, names: list[str]) -> list[str]:
    """Return the `names` that are terms or coefficients of `equation`, without its prefix."""
    model_spec = equation_fit.model_spec
    bare_names = (name.removeprefix(equation.prefix) for name in names)
    return [name for name in bare_names if name in model_spec.labels or model_spec.find_term(name)]


def _format_equation_title(fit: Fit, equation: Equation) -> str:
    if isinstance(family := fit.family, Multinomial):
        return f"{fit.response_label} = {equation.name} against {family.levels[0]}"
    assert isinstance(family, ExcessZeroFamily)
    suffix = f": {describe_zero_event(family)}" if equation.part_index else ""
    return PART_TITLES[equation.part_index] + suffix


def _describe_equation(fit: Fit, equation: Equation) -> str:
    """Return the label of the linear predictor of `equation`."""
    if isinstance(fit.family, ExcessZeroFamily):
        return format_part_label(fit, equation.part_index)
    return "log-odds" if isinstance(fit.family, Multinomial) else format_link_label(fit)
