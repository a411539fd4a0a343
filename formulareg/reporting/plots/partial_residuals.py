"""Partial residual (component-plus-residual) charts."""

from dataclasses import replace
from functools import partial

import numpy as np

from formulareg.data.columns import Batch
from formulareg.design.blocks import Block
from formulareg.design.encoding.encoder import Encoder
from formulareg.design.term_columns import Term
from formulareg.errors import NotAvailableError
from formulareg.inference.marginal.estimates import (
    encode_design_at,
    is_continuous,
    resolve_variable,
)
from formulareg.messages import format_list, validate_choice
from formulareg.model.fit import Fit
from formulareg.model.prediction import compute_critical_values
from formulareg.model.row_mapping import map_new_rows, select_level_proportions
from formulareg.reporting.plots.axis_labels import format_link_suffix
from formulareg.reporting.plots.classification import assign_equal_weight_bins
from formulareg.reporting.plots.scatter_helpers import (
    build_truncation_notes,
    compute_axis_positions,
    fit_loess_line,
    format_sampled_title,
    sample_plot_rows,
)
from formulareg.reporting.render.charts import Chart, Layer, Line, Points
from formulareg.type_aliases import FloatArray, IndexArray

MAX_PANELS = 24
_MAX_BAND_COLUMNS, _MAX_BAND_POINTS, _MAX_DISCRETE_VALUES = 200, 300, 60
_BIN_COUNT = 40


def build_partial_residual_charts(fit: Fit, name: str | None) -> list[Chart]:
    """Plot partial residuals for variable `name`, or for each variable with a main effect if None.

    A partial residual is the working residual plus the variable's centered contribution to the
    linear predictor, averaged over the factors that it interacts with. At most `MAX_PANELS` charts
    are returned. Raise `NotAvailableError` if no variable has an estimable contribution.
    """
    model_spec = fit.model_spec
    term_columns = (model_spec.list_term_columns(term) for term in model_spec.terms)
    variables = list(dict.fromkeys(columns[0] for columns in term_columns if len(columns) == 1))
    if not variables:
        raise NotAvailableError("The partial plot needs a main effect, but the model has none.")
    if name is not None:
        name = resolve_variable(fit, name)
        validate_choice("main effect", name, variables)
        variables = [name]
    rows = sample_plot_rows(fit)
    chart_by_variable = {
        name: _build_partial_residual_chart(fit, rows, name) for name in variables[:MAX_PANELS]
    }
    notes = build_truncation_notes(len(chart_by_variable), len(variables), "variables")
    if non_estimable_names := [name for name, chart in chart_by_variable.items() if chart is None]:
        notes.append(
            f"The effect of {format_list(non_estimable_names)} is not estimable, "
            "because of aliased columns."
        )
    if not (charts := [chart for chart in chart_by_variable.values() if chart is not None]):
        raise NotAvailableError(notes[-1])
    return [replace(charts[0], notes=notes), *charts[1:]]


def _find_variable_terms(fit: Fit, name: str) -> tuple[list[Term], dict[str, int]]:
    """Return the terms in `name` that have no other numeric variable, and their averaging codes.

    The codes map each other factor in those terms to its `average_code`.
    """
    model_spec = fit.model_spec
    terms = [
        term
        for term in model_spec.terms
        if name in model_spec.list_term_columns(term)
        and set(model_spec.list_numeric_columns(term)) <= {name}
    ]
    average_codes = {
        key: model_spec.factors[key].average_code
        for term in terms
        for key in model_spec.list_factor_keys(term)
        if name not in model_spec.list_node_columns(model_spec.expanded_terms.variables[key])
    }
    return terms, average_codes


def _compute_contribution(fit: Fit, rows: Batch, name: str) -> FloatArray | None:
    """Return the centered contribution of `name`, of shape (n_rows,), or None if not estimable."""
    solution = fit.linear_solution
    terms, average_codes = _find_variable_terms(fit, name)
    dependencies = solution.dependencies
    column_indices = np.r_[tuple(term.columns for term in terms)]
    # The slopes, then the null-space vectors for the estimability test, restricted to `terms`.
    vectors = np.c_[
        np.nan_to_num(solution.slopes), *([dependencies.vectors] if dependencies else [])
    ]
    vectors = vectors * np.isin(np.arange(len(vectors)), column_indices)[:, None]

    def project_block(block: Block) -> FloatArray:
        return solution.apply_to_block(
            block, lambda _, rows: solution.multiply_columns(rows, vectors).T
        )

    projections = map_new_rows(
        fit,
        rows,
        project_block,
        vectors.shape[1],
        "average" if average_codes else "raise",
        fixed_codes=average_codes,
    )
    magnitudes = np.abs(projections[1:]).max(axis=1)
    projections -= projections.mean(axis=1, keepdims=True)
    if (
        dependencies
        and dependencies.find_violations(projections[1:].T, error_bounds=1e-12 * magnitudes).any()
    ):
        return None
    return np.asarray(projections[0])


def _compute_half_widths(
    fit: Fit, rows: Batch, name: str, row_indices: IndexArray
) -> FloatArray | None:
    """Return the half-widths of 95% intervals for the contribution of `name` at `row_indices`.

    Return None if `fit` has no covariance, or the terms have over `_MAX_BAND_COLUMNS` columns.
    """
    terms, average_codes = _find_variable_terms(fit, name)
    column_indices = np.r_[tuple(term.columns for term in terms)]
    if (estimates := fit.estimates) is None or len(column_indices) > _MAX_BAND_COLUMNS:
        return None
    level_proportions = select_level_proportions(fit, "average" if average_codes else "raise")
    encoder = Encoder(
        fit.model_spec,
        with_response=False,
        selected_terms=terms,
        fixed_codes=average_codes,
        level_proportions=level_proportions,
    )
    design = encode_design_at(encoder, rows)[:-1]
    contrasts = np.zeros((len(row_indices), fit.model_spec.column_count + 1))
    contrasts[:, column_indices + 1] = design[:, row_indices].T - design.mean(axis=1)
    critical_values = compute_critical_values(estimates.compute_df(contrasts), 0.05)
    return np.asarray(critical_values * estimates.compute_standard_errors(contrasts))


def _build_partial_residual_chart(fit: Fit, rows: Batch, name: str) -> Chart | None:
    if (contribution := _compute_contribution(fit, rows, name)) is None:
        return None
    task = partial(_compute_working_residuals, fit)
    residuals, weights = map_new_rows(
        fit, rows, task, 2, with_response=True, weights=fit.options.weights
    )
    partial_residuals = contribution + residuals
    column = rows.columns[name]
    has_levels = column.kind in ("factor", "boolean") or (
        not is_continuous(fit.model_spec, name)
        and len(column.factor.levels) <= _MAX_DISCRETE_VALUES
    )
    x, ticks = compute_axis_positions(fit, name, column, has_levels)
    present_indices = np.flatnonzero(np.isfinite(x))  # Imputed rows have no x coordinate.
    values, first_indices = np.unique(
        x[present_indices].round() if has_levels else x[present_indices], return_index=True
    )
    row_indices = present_indices[first_indices[_select_spaced_indices(values)]]
    half_widths = _compute_half_widths(fit, rows, name, row_indices)
    fitted = contribution[row_indices]
    points = Points(x[present_indices], partial_residuals[present_indices])
    is_binned = not fit.family.has_dispersion
    if is_binned:
        points = _average_points_in_bins(points, weights[present_indices], has_levels)
    layers: list[Layer] = [points]
    if has_levels:
        layers.append(
            Points(
                x[row_indices].round(),
                fitted,
                1,
                0 * fitted if half_widths is None else half_widths,
            )
        )
    else:
        band = None if half_widths is None else (fitted - half_widths, fitted + half_widths)
        layers.append(Line(x[row_indices], fitted, 1, "Fitted effect", band))
        loess_line = (
            fit_loess_line(points.x, points.y, -1)
            if is_binned
            else fit_loess_line(x, partial_residuals, -1)
        )
        layers.append(replace(loess_line, label="Loess", dashed=True))
    title = format_sampled_title(
        "Binned partial residuals" if is_binned else "Partial residuals", fit
    )
    label = f"Component + residual{format_link_suffix(fit)}"
    return Chart(
        title, name, label, layers, x_ticks=ticks, x_dates=column.kind == "date" and not ticks
    )


def _compute_working_residuals(fit: Fit, block: Block) -> FloatArray:
    """Return the IRLS working residuals (on the link scale) and weights, of shape (2, n_rows)."""
    irls_terms = fit.family.compute_irls_terms(
        block.response, block.add_offset(fit.solution.predict(block))
    )
    return np.array([irls_terms.scores / irls_terms.information, irls_terms.information * block.w])


def _average_points_in_bins(points: Points, weights: FloatArray, has_levels: bool) -> Points:
    """Return the weighted means of `points` in bins of equal weight, split by level if needed.

    The working residual of a single count or binary outcome is noisy and can be very large.
    """
    bins = assign_equal_weight_bins(points.x, weights, _BIN_COUNT)
    if has_levels:
        bins = np.unique(bins + (_BIN_COUNT + 1) * points.x.round(), return_inverse=True)[1]
    bin_weights = np.bincount(bins, weights)
    x, y = (np.bincount(bins, values * weights) / bin_weights for values in (points.x, points.y))
    return Points(x, y)


def _select_spaced_indices(values: FloatArray) -> IndexArray:
    """Return indices of at most `_MAX_BAND_POINTS` sorted `values`, spread over their range."""
    if len(values) <= _MAX_BAND_POINTS:
        return np.arange(len(values))
    return np.unique(np.searchsorted(values, np.linspace(values[0], values[-1], _MAX_BAND_POINTS)))
