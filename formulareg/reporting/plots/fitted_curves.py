"""Charts of the fitted function over one or two variables, with the others at typical values."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from formulareg.data.columns import Batch, Level
from formulareg.errors import NotAvailableError, SettingError
from formulareg.inference.diagnostics.residual_sample import is_mixed_fit
from formulareg.inference.marginal.estimates import (
    is_continuous,
    parse_at_values,
    resolve_variable,
)
from formulareg.messages import validate_choice
from formulareg.model.fit import Fit
from formulareg.model.row_mapping import compute_fitted_and_residuals, map_new_rows
from formulareg.reporting.plots.axis_labels import format_link_label, format_mean_label
from formulareg.reporting.plots.extrapolation import mask_distant_regions
from formulareg.reporting.plots.group_lines import GroupLines
from formulareg.reporting.plots.prediction_grid import (
    MAX_CURVES,
    MAX_LEVELS,
    build_grid,
    build_prediction_grid,
    build_typical_batch,
    check_axes_not_fixed,
    compute_dodge,
    is_discrete,
    list_conditions,
    list_levels,
    predict_batch,
    replace_column,
)
from formulareg.reporting.plots.scatter_helpers import (
    build_truncation_notes,
    compute_axis_positions,
    format_sampled_title,
    list_random_group_columns,
    sample_plot_rows,
)
from formulareg.reporting.render.charts import Chart, Layer, Line, Points, Surface
from formulareg.type_aliases import FloatArray

type _Transform = Callable[[FloatArray], FloatArray]

_SURFACE_GRID_SIZE = 60


def list_continuous_predictors(fit: Fit) -> list[str]:
    """Return the names of the data columns that the model uses as continuous predictors."""
    return [name for name in fit.model_spec.predictors if is_continuous(fit.model_spec, name)]


def _compute_adjusted_response(
    fit: Fit, rows: Batch, plotted_variables: list[str], fixed_values: Mapping[str, object]
) -> FloatArray:
    """Return the responses, of shape (n_rows,), adjusted to typical values of unplotted variables.

    The adjustment is additive for the identity link and multiplicative for the log link. With any
    other link, the observed responses are returned.
    """
    task = partial(compute_fitted_and_residuals, fit.solution)
    fitted, residuals = map_new_rows(fit, rows, task, 2, with_response=True)
    if not _can_adjust_response(fit):  # Binary outcomes cannot be adjusted.
        return np.asarray(fitted + residuals)
    columns = build_typical_batch(fit, rows, len(rows), fixed_values).columns | {
        name: rows.columns[name] for name in plotted_variables
    }
    typical_mean = fit.family.compute_mean(
        predict_batch(fit, replace(rows, columns=columns), False)[0]
    )
    if fit.family.link_functions.is_log:  # A separated row has fitted mean 0, and stays at 0.
        return np.asarray(typical_mean * (fitted + residuals) / np.where(fitted == 0, 1, fitted))
    return np.asarray(typical_mean + residuals)


def resolve_fixed_values(
    fit: Fit, at: Mapping[str, object] | None, plotted_variables: Sequence[str | None]
) -> dict[str, Level]:
    """Return the single value of each variable in `at` that is not in `plotted_variables`.

    Raise `SettingError` if such a variable has several values.
    """
    at_values = {
        name: values
        for name, values in parse_at_values(fit, at).items()
        if name not in plotted_variables
    }
    for name in (name for name, values in at_values.items() if len(values) > 1):
        raise SettingError(
            f"at has {len(at_values[name])} values of {name}, which is not plotted. Give it one value."
        )
    return {name: values[0] for name, values in at_values.items()}


def format_assignments(values: Mapping[str, object]) -> str:
    """Return `values` as text, such as "g = a, x = 1.5"."""
    return ", ".join(
        f"{name} = {f'{value:.4g}' if isinstance(value, float) else value}"
        for name, value in values.items()
    )


def build_fit_chart(
    fit: Fit,
    name: str | None,
    by: str | None,
    *,
    at: Mapping[str, object] | None = None,
    scale: str | None = None,
) -> Chart:
    """Plot predictions over one variable, with the adjusted responses and any 95% intervals.

    For a mixed model they are those of the population, beside a line for each group, unless a
    grouping factor is among the named variables.

    Parameters
    ----------
    fit : Fit
        A fitted model with training data.
    name : str or None
        The x variable. The default is the first continuous predictor, or else the first predictor.
    by : str or None
        A variable with one curve per level or, if continuous, at its 10th, 50th and 90th
        percentiles. The default is the variable with several values in `at`, if any.
    at : mapping, optional
        Values for `by`, and a fixed value for any other variable. The rest take typical values.
    scale : str, optional
        The scale of the y axis, as in `Predictor`.

    Raises
    ------
    NotAvailableError
        If the model has no predictors, or no plotted prediction is estimable.
    SettingError
        If `at` includes `name`, or has several values for a variable other than `by`.
    """
    full_fit, fit = fit, _select_plotted_fit(fit, [name, by, *parse_at_values(fit, at)])
    name, by = resolve_curve_variables(fit, name, by, at)
    rows, at_values = sample_plot_rows(full_fit), parse_at_values(fit, at)
    group_names = list_random_group_columns(fit) if is_mixed_fit(fit) else []
    if by is None and group_names and {name, *at_values}.isdisjoint(group_names):
        by = group_names[0]  # `name` has only a random slope, which differs by group
    fixed_values = resolve_fixed_values(fit, at, [by])
    observed = _compute_adjusted_response(
        fit, rows, [name] if by is None else [name, by], fixed_values
    )
    x, ticks = compute_axis_positions(fit, name, rows.columns[name], is_discrete(fit, name))
    layers: list[Layer] = []
    conditions = list_conditions(fit, rows, by, at_values)
    if by is not None and is_discrete(fit, by):
        levels = rows.columns[by].factor.to_numpy()
        layers += [
            Points(x[levels == condition[by]], observed[levels == condition[by]], i)
            for i, condition in enumerate(conditions)
        ]
    else:
        layers.append(Points(x, observed, 0 if by is None else 7))
    group_notes: list[str] = []
    if fit is not full_fit and is_mixed_fit(full_fit) and (by is None or is_discrete(fit, by)):
        group_lines = GroupLines(full_fit, rows, name)
        for index, condition in enumerate(conditions):
            grid, batch = build_prediction_grid(fit, rows, name, condition | fixed_values, 50)
            predictions = predict_batch(fit, batch, False)[0]
            layers.append(group_lines.build_line(grid, batch, predictions, condition, index))
        group_notes = group_lines.notes
    for index, condition in enumerate(conditions):
        grid, predictions = predict_over_grid(fit, rows, name, condition | fixed_values)
        x_offset = compute_dodge(index, len(conditions)) if is_discrete(fit, name) else None
        color, label = index if condition else 1, format_assignments(condition)
        layers.append(build_prediction_layer(grid, predictions, label, color, x_offset))
    plotted_count = 1 if by is None else 2
    has_other_predictors = len(fit.model_spec.predictors) > len(fixed_values) + plotted_count
    title_suffix = f" at {format_assignments(fixed_values)}" if fixed_values else ""
    title_suffix += ", others at typical values" if has_other_predictors else ""
    notes = build_non_estimable_notes(
        [layer.y for layer in layers[-len(conditions) :] if isinstance(layer, Line | Points)]
    )
    notes += group_notes
    if has_other_predictors and _can_adjust_response(fit) and scale != "link":
        notes.append("The points are adjusted for the other predictors.")
    notes += build_level_notes(fit, name, None if by in at_values else by)
    title = format_sampled_title(f"Fitted values by {name}{title_suffix}", fit)
    is_date = rows.columns[name].kind == "date" and not is_discrete(fit, name)
    chart = Chart(
        title, name, fit.response_label, layers, x_ticks=ticks, notes=notes, x_dates=is_date
    )
    return transform_chart_scale(fit, chart, scale)


def resolve_curve_variables(
    fit: Fit, name: str | None, by: str | None, at: Mapping[str, object] | None
) -> tuple[str, str | None]:
    """Return the columns for `name` and `by`, with the defaults and errors of `build_fit_chart`."""
    if not fit.model_spec.predictors:
        raise NotAvailableError("The fit plot needs a predictor, but the model has none.")
    name = resolve_variable(
        fit, name or [*list_continuous_predictors(fit), *fit.model_spec.predictors][0]
    )
    at_values = parse_at_values(fit, at)
    check_axes_not_fixed([name], at_values)
    multivalued_names = (other_name for other_name, values in at_values.items() if len(values) > 1)
    return name, next(multivalued_names, None) if by is None else resolve_variable(fit, by)


def build_level_notes(fit: Fit, name: str, by: str | None) -> list[str]:
    """Return a note for each of `by` and `name` that has more levels than are shown."""
    return [
        note
        for column, limit in ((by, MAX_CURVES), (name, MAX_LEVELS))
        if column is not None and is_discrete(fit, column)
        for note in build_truncation_notes(
            limit, len(list_levels(fit, column)), f"levels of {column}"
        )
    ]


def _select_plotted_fit(fit: Fit, names: Sequence[str | None]) -> Fit:
    """Return the population's fit, unless it lacks a predictor or one of `names`."""
    population_fit = fit.population_fit
    predictors = population_fit.model_spec.predictors
    is_complete = all(resolve_variable(fit, name) in predictors for name in filter(None, names))
    return population_fit if predictors and is_complete else fit


def transform_chart_scale(fit: Fit, chart: Chart, scale: str | None) -> Chart:
    """Return `chart` with its predictions and observations converted to `scale`.

    On input, predictions are on the link scale, and observations are on the scale of the formula's
    left-hand side.
    """
    back_transform, layers = (
        fit.predictor_class(fit, scale=scale).back_transform,
        list(chart.layers),
    )
    transform_mean: _Transform = fit.family.compute_mean
    transform_interval = (
        fit.family.transform_interval if back_transform is None and scale != "link" else None
    )
    transform_observed: _Transform = np.asarray
    response_label = fit.response_label
    if back_transform is not None:
        assert fit.statistics.smearing_factors is not None
        transform_mean = partial(
            back_transform.compute_smeared_mean,
            smearing_factors=fit.statistics.smearing_factors[:, 0],
        )
        transform_observed = back_transform.invert_values
        response_label = back_transform.response_name
    elif fit.family.link_functions.is_identity:
        return chart
    elif scale == "link":
        transform_mean, response_label = np.asarray, format_link_label(fit)
    else:
        response_label = format_mean_label(fit)
    if isinstance(layers[0], Surface):
        layers[0] = replace(
            layers[0], heights=transform_mean(layers[0].heights), label=response_label
        )
        return replace(chart, layers=layers)
    if scale == "link":
        # Drop the observations, because the link of a response such as 0 may be infinite.
        layers = [
            layer for layer in layers if not isinstance(layer, Points) or layer.errors is not None
        ]
    return replace(
        chart,
        y_label=response_label,
        layers=[
            _transform_layer(transform_mean, transform_interval, transform_observed, layer)
            for layer in layers
        ],
    )


def _transform_layer(
    transform_mean: _Transform,
    transform_interval: Callable[[FloatArray, FloatArray], FloatArray] | None,
    transform_observed: _Transform,
    layer: Layer,
) -> Layer:
    """Return `layer` with its y values and intervals transformed.

    Points without error bars are observations, and use `transform_observed`. Predictions use
    `transform_mean`, as do their bounds if `transform_interval` is None.
    """

    def transform_bounds(center: FloatArray, bounds: FloatArray) -> FloatArray:
        bounds = (
            transform_mean(bounds)
            if transform_interval is None
            else transform_interval(center, bounds)
        )
        return np.where(np.isinf(bounds), np.nan, bounds)  # Infinite bounds are not drawn.

    match layer:
        case Line():
            band = layer.band and tuple(transform_bounds(layer.y, np.array(layer.band)))
            return replace(layer, y=transform_mean(layer.y), band=band)
        case Points(errors=None):
            return replace(layer, y=transform_observed(layer.y))
        case Points():
            bounds = transform_bounds(
                layer.y, layer.y + np.outer([-1, 1], np.asarray(layer.errors))
            )
            return replace(
                layer, y=transform_mean(layer.y), errors=np.abs(bounds - transform_mean(layer.y))
            )
    return layer


def build_non_estimable_notes(predictions: list[FloatArray]) -> list[str]:
    """Return a note if any of `predictions` is NaN, and raise `NotAvailableError` if all are."""
    is_estimable = ~np.isnan(np.concatenate(predictions, axis=None))
    if not is_estimable.any():
        raise NotAvailableError(
            "The model is not estimable at any plotted value, because of aliased columns."
        )
    return [] if is_estimable.all() else ["Non-estimable values are omitted."]


def predict_over_grid(
    fit: Fit, rows: Batch, name: str, condition: dict[str, Level], scale: str | None = None
) -> tuple[FloatArray, FloatArray]:
    """Return the axis positions of `name`, and `predict_batch` there, with a band if there is one."""
    has_band = fit.statistics.has_confidence_intervals and fit.solution.absorbed_effects is None
    grid, batch = build_prediction_grid(fit, rows, name, condition, 300)
    return grid, predict_batch(fit, batch, has_band, scale)


def build_prediction_layer(
    grid: FloatArray, predictions: FloatArray, label: str, color: int, x_offset: float | None
) -> Layer:
    """Return `predict_over_grid` as points shifted by `x_offset`, or as a line if that is None."""
    values, *half_widths = predictions
    if x_offset is not None:
        errors = half_widths[0] if half_widths else 0 * values
        return Points(grid + x_offset, values, color, errors, label=label)
    band = (values - half_widths[0], values + half_widths[0]) if half_widths else None
    return Line(grid, values, color, label, band)


def build_surface_chart(
    fit: Fit,
    x: str | None,
    y: str | None,
    *,
    at: Mapping[str, object] | None = None,
    scale: str | None = None,
) -> Chart:
    """Plot prediction contours over continuous predictors `x` and `y`, by default the first two.

    The default skips variables in `at`. Other variables take their value in `at`, or else a typical
    value. Raise `NotAvailableError` if the model has fewer than 2 continuous predictors.
    """
    fit = _select_plotted_fit(fit, [x, y, *parse_at_values(fit, at)])
    requested_names = [resolve_variable(fit, name) for name in (x, y) if name is not None]
    if len(continuous_names := list_continuous_predictors(fit)) < 2:
        raise NotAvailableError(
            "The surface plot needs 2 numeric predictors, "
            f"but the model has {len(continuous_names)}."
        )
    for name in requested_names:
        validate_choice("numeric variable", name, continuous_names)
    at_values = parse_at_values(fit, at)
    free_names = [name for name in continuous_names if name not in at_values]
    x, y, *_ = dict.fromkeys([*requested_names, *free_names, *continuous_names])
    check_axes_not_fixed([x, y], at_values)
    rows = sample_plot_rows(fit)
    x_grid, y_grid = (build_grid(fit, name, _SURFACE_GRID_SIZE) for name in (x, y))
    x_mesh, y_mesh = np.meshgrid(x_grid, y_grid)
    batch = build_typical_batch(fit, rows, x_mesh.size, resolve_fixed_values(fit, at, [x, y]))
    batch = replace_column(replace_column(batch, x, x_mesh.ravel()), y, y_mesh.ravel())
    predictions = predict_batch(fit, batch, False).reshape(x_mesh.shape)
    surface, mask_notes = mask_distant_regions(
        Surface(x_grid, y_grid, predictions, fit.response_label),
        *(fit.statistics.plot_sample.columns[name].to_float64() for name in (x, y)),
    )
    layers: list[Layer] = [
        surface,
        Points(rows.columns[x].to_float64(), rows.columns[y].to_float64(), -1),
    ]
    chart = Chart(
        format_sampled_title("Fitted surface", fit),
        x,
        y,
        layers,
        notes=build_non_estimable_notes([predictions]) + mask_notes,
        x_dates=rows.columns[x].kind == "date",
        y_dates=rows.columns[y].kind == "date",
    )
    return transform_chart_scale(fit, chart, scale)


def build_fit_or_surface_chart(fit: Fit) -> Chart:
    """Plot the fitted surface if there are 2 or more continuous predictors, and otherwise a curve.

    This is the overview of a model that has no coefficients to plot.
    """
    return (
        build_surface_chart(fit, None, None)
        if len(list_continuous_predictors(fit)) > 1
        else build_fit_chart(fit, None, None)
    )


def build_calibrator_charts(
    fit: Fit,
    keypoints: Sequence[FloatArray],
    calibrator_values: Sequence[FloatArray],
    name: str | None,
) -> list[Chart]:
    """Plot the calibrator of a lattice model's term `name`, or of every term if it is None.

    `keypoints` and `calibrator_values` hold the inputs and outputs of each term's calibrator.
    """
    requested_term = None if name is None else fit.model_spec.require_term(name, "The plot")
    charts = []
    for term, term_keypoints, values in zip(
        fit.model_spec.terms, keypoints, calibrator_values, strict=True
    ):
        ticks = list(map(str, term.coding.levels)) if term.coding else []
        layers: list[Layer] = [
            Points(np.arange(len(values)) if ticks else term_keypoints, values, 1)
        ]
        layers += [] if ticks else [Line(term_keypoints, values)]
        if requested_term in (None, term):
            ticks = ticks if len(ticks) <= 30 else []
            charts.append(
                Chart("Calibrator", term.label, "Calibrated value", layers, x_ticks=ticks)
            )
    return charts


def _can_adjust_response(fit: Fit) -> bool:
    """Return whether effects are additive or multiplicative, so they can be removed from y."""
    return fit.family.link_functions.is_identity or fit.family.link_functions.is_log
