"""Charts of the partial effects of the smooth terms in an additive model."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from formulareg.data.columns import Batch, Column
from formulareg.design.spec.smooth_terms import (
    SmoothTerm,
    compute_smooth_row_mask,
    list_smooth_terms,
)
from formulareg.design.transforms.smooths import SmoothBasis
from formulareg.inference.hypothesis.smooth_tests import compute_random_edf, compute_smooth_edf
from formulareg.inference.random_terms import RandomEffect, find_random_effects, list_random_effects
from formulareg.inference.shared_linear_terms import assign_shared_linear_components
from formulareg.messages import validate_choice
from formulareg.model.back_transform import format_node_label
from formulareg.model.fit import Fit
from formulareg.model.prediction import compute_t_quantile
from formulareg.reporting.plots.axis_labels import format_link_suffix
from formulareg.reporting.plots.extrapolation import mask_distant_regions
from formulareg.reporting.plots.partial_residuals import MAX_PANELS
from formulareg.reporting.plots.scatter_helpers import build_truncation_notes, sample_plot_rows
from formulareg.reporting.render.charts import Chart, Layer, Line, Points, Rug, Rule, Surface
from formulareg.type_aliases import FloatArray

_CURVE_GRID_SIZE, _SURFACE_GRID_SIZE = 200, 60
_MAX_LABELED_LEVELS = 40


def build_smooth_charts(fit: Fit, name: str | None) -> list[Chart]:
    """Plot the partial effect of each smooth that matches `name`, or of every smooth if None.

    Effects are on the link scale. A univariate smooth is a curve with a pointwise 95% band, a
    multivariate one is a surface, and a random intercept is a point and interval for each level.
    At most `MAX_PANELS` charts are returned.
    """
    smooth_terms, effects = list_smooth_terms(fit.model_spec), list_random_effects(fit.model_spec)
    if name is not None:
        smooth_terms, effects = _find_terms(fit, smooth_terms, effects, name)
    # A loaded model has no training rows, so its curves have no rug.
    rows = None if fit.training is None else sample_plot_rows(fit)
    charts = [
        _build_smooth_chart(fit, smooth_term, rows) for smooth_term in smooth_terms[:MAX_PANELS]
    ]
    charts += (_build_effect_chart(fit, effect) for effect in effects[: MAX_PANELS - len(charts)])
    notes = build_truncation_notes(len(charts), len(smooth_terms) + len(effects), "smooths")
    in_dependencies = fit.linearized_solution.dependency_mask
    if any(in_dependencies[smooth_term.columns].any() for smooth_term in smooth_terms):
        notes.append(
            "A linear component that several terms share is shown in the lowest-order term."
        )
    return [replace(charts[0], notes=[*charts[0].notes, *notes]), *charts[1:]]


def _find_terms(
    fit: Fit, smooth_terms: list[SmoothTerm], effects: list[RandomEffect], name: str
) -> tuple[list[SmoothTerm], list[RandomEffect]]:
    """Return those whose label, term or column is `name`; raise `SettingError` if none is."""
    model_spec, term = fit.model_spec, fit.model_spec.find_term(name)
    names_by_smooth = {
        candidate: [candidate.label, *model_spec.list_node_columns(candidate.call)]
        for candidate in smooth_terms
    }
    matches = [
        candidate
        for candidate in smooth_terms
        if name in names_by_smooth[candidate] or candidate.term is term
    ]
    effect_matches = find_random_effects(model_spec, name) or [
        effect
        for effect in effects
        if name in model_spec.list_node_columns(*effect.term.grouping_variables)
    ]
    if not (matches or effect_matches):
        valid_names = [alias for aliases in names_by_smooth.values() for alias in aliases]
        valid_names += (effect.label for effect in effects)
        validate_choice("smooth", name, list(dict.fromkeys(valid_names)))
    return matches, effect_matches


def _format_effect_label(fit: Fit, slope_label: str | None) -> str:
    label = "Partial effect" if slope_label is None else f"Slope of {slope_label}"
    is_identity = fit.family.link_functions.is_identity
    return label + (f" on {fit.response_label}" if is_identity else format_link_suffix(fit))


def _build_smooth_chart(fit: Fit, smooth_term: SmoothTerm, rows: Batch | None) -> Chart:
    slope_key = smooth_term.by_key if smooth_term.level_code is None else None
    effect_label = _format_effect_label(
        fit, slope_key and fit.model_spec.variable_labels[slope_key]
    )
    names = [format_node_label(node) for node in smooth_term.call.positional_arguments]
    chart = Chart(
        f"{smooth_term.label}, edf {compute_smooth_edf(fit, smooth_term):.2f}",
        names[0],
        effect_label,
        [],
    )
    if smooth_term.smooth is None:
        levels = fit.model_spec.factors[smooth_term.call.key].levels
        return _add_level_layers(
            chart, levels, *_evaluate_smooth(fit, smooth_term, np.eye(len(levels)))
        )
    covariates: list[Column] = []
    if rows is not None:
        rows = rows.take_rows(
            np.flatnonzero(compute_smooth_row_mask(fit.model_spec, smooth_term, rows))
        )
        covariates = fit.model_spec.interpreter.evaluate_columns(
            smooth_term.call.positional_arguments, rows
        )
    covariate_values = [column.to_float64() for column in covariates]
    date_flags = [fit.model_spec.column_types.get(name) == "date" for name in names]
    if len(names) == 1:
        return replace(
            chart,
            layers=_build_curve_layers(fit, smooth_term, smooth_term.smooth, covariate_values),
            x_dates=date_flags[0],
        )
    surface, fixed_values = _build_surface(fit, smooth_term, smooth_term.smooth, effect_label)
    layers: list[Layer] = [surface]
    notes: list[str] = []
    if covariate_values:
        x, y = covariate_values[:2]
        surface, notes = mask_distant_regions(surface, x, y)
        layers = [surface, Points(x, y, -1, is_faint=True)]
    title_suffix = "".join(
        f", {name} = {value:.4g}" for name, value in zip(names[2:], fixed_values, strict=True)
    )
    return Chart(
        chart.title + title_suffix,
        names[0],
        names[1],
        layers,
        notes=notes,
        x_dates=date_flags[0],
        y_dates=date_flags[1],
    )


def _evaluate_smooth(
    fit: Fit, smooth_term: SmoothTerm, design: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the smooth's values and the half-widths of their 95% intervals, each (n_points,).

    `design` is the basis evaluated at the points, of shape (n_basis_functions, n_points).
    """
    if smooth_term.has_mean:
        design = np.vstack([np.ones(design.shape[1]), design])
    slopes, loadings = (
        array[smooth_term.columns] for array in assign_shared_linear_components(fit)
    )
    standard_errors = np.sqrt(
        fit.linearized_solution.scale.variance * ((design.T @ loadings) ** 2).sum(axis=1)
    )
    return slopes @ design, compute_t_quantile(fit, 0.05) * standard_errors


def _build_margin_grid(smooth: SmoothBasis, axis: int, point_count: int) -> FloatArray:
    knots = smooth.margins[axis].spline.knots
    return np.linspace(knots[0], knots[-1], point_count)


def _build_curve_layers(
    fit: Fit, smooth_term: SmoothTerm, smooth: SmoothBasis, covariate_values: list[FloatArray]
) -> list[Layer]:
    knots = smooth.margins[0].spline.knots
    # Add grid points where the knots are dense, to resolve the curvature for a skewed covariate.
    knot_spaced_grid = np.interp(
        np.linspace(0, 1, _CURVE_GRID_SIZE), np.linspace(0, 1, len(knots)), knots
    )
    grid = np.union1d(_build_margin_grid(smooth, 0, _CURVE_GRID_SIZE), knot_spaced_grid)
    estimates, half_widths = _evaluate_smooth(fit, smooth_term, smooth(grid).values)
    line = Line(grid, estimates, 0, band=(estimates - half_widths, estimates + half_widths))
    rug = covariate_values[0] if covariate_values else grid[:0]
    if smooth.margins[0].spline.is_cyclic:
        rug = knots[0] + (rug - knots[0]) % np.ptp(knots)
    return [line, Rule("y", 0), Rug(np.unique(rug))]


def _build_surface(
    fit: Fit, smooth_term: SmoothTerm, smooth: SmoothBasis, effect_label: str
) -> tuple[Surface, list[float]]:
    """Return the surface over the first two covariates, and the fixed values of the others.

    Each further covariate is held at the median of its knots.
    """
    x_grid, y_grid = (_build_margin_grid(smooth, axis, _SURFACE_GRID_SIZE) for axis in (0, 1))
    fixed_values = [float(np.median(margin.spline.knots)) for margin in smooth.margins[2:]]
    grids = [grid.ravel() for grid in np.meshgrid(x_grid, y_grid, *fixed_values)]
    estimates = _evaluate_smooth(fit, smooth_term, smooth(*grids).values)[0].reshape(
        len(y_grid), len(x_grid)
    )
    return Surface(x_grid, y_grid, estimates, effect_label), fixed_values


def _build_effect_chart(fit: Fit, effect: RandomEffect) -> Chart:
    """Plot the conditional modes of `effect`, with intervals from their conditional variances."""
    solution, index = fit.linearized_solution.mixed_fit, effect.factor_index
    assert solution is not None
    factor = fit.model_spec.random_factors[index]
    modes, errors = (
        factor.label_levels(values, solution.level_masks[index]).iloc[:, effect.row]
        for values in (solution.modes[index], solution.compute_mode_errors(index))
    )
    slope_label = None if modes.name == "Intercept" else str(modes.name)
    title = f"{effect.label}, edf {compute_random_edf(fit, effect):.2f}"
    chart = Chart(title, factor.label, _format_effect_label(fit, slope_label), [])
    levels = [":".join(map(str, key)) if isinstance(key, tuple) else key for key in modes.index]
    half_widths = compute_t_quantile(fit, 0.05) * errors.to_numpy()
    return _add_level_layers(chart, levels, modes.to_numpy(), half_widths)


def _add_level_layers(
    chart: Chart, levels: Sequence[object], estimates: FloatArray, half_widths: FloatArray
) -> Chart:
    order = np.argsort(estimates)
    layers: list[Layer] = [Points(np.arange(len(levels)), estimates[order], 0, half_widths[order])]
    if len(levels) > _MAX_LABELED_LEVELS:
        chart = replace(chart, x_label=f"{chart.x_label}, sorted by effect")
    else:
        chart = replace(chart, x_ticks=[str(levels[index]) for index in order])
    return replace(chart, layers=[*layers, Rule("y", 0)])
