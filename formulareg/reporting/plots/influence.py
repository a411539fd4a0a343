"""Charts of the influence of single rows: Cook's distance and added-variable plots."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from formulareg.design.blocks import Block
from formulareg.errors import NotAvailableError
from formulareg.estimation.covariance.linearized_solution import LinearizedSolution
from formulareg.inference.diagnostics.added_variable import compute_partial_regression_residuals
from formulareg.inference.diagnostics.influence import INFLUENCE_COLUMNS, compute_influence
from formulareg.inference.marginal.estimates import as_name_list
from formulareg.messages import format_list
from formulareg.model.fit import Fit
from formulareg.model.row_mapping import map_new_rows, map_training_rows
from formulareg.reporting.plots.axis_labels import format_link_label
from formulareg.reporting.plots.coefficients import build_column_mask
from formulareg.reporting.plots.partial_residuals import MAX_PANELS
from formulareg.reporting.plots.scatter_helpers import (
    LABELED_POINT_COUNT,
    build_truncation_notes,
    find_largest_indices,
    format_sampled_title,
    label_points,
    sample_scatter_points,
)
from formulareg.reporting.render.charts import Chart, Layer, Line, Rule
from formulareg.type_aliases import ColumnNames, FloatArray

_MAX_STEMS = 2000
_COOKS_D_REFERENCES = 0.5, 1.0


def build_cooks_chart(fit: Fit) -> Chart:
    """Plot Cook's distance against the position of each training row, and label the largest.

    Beyond `_MAX_STEMS` rows, each stem is the largest of a run of consecutive rows, which would
    overlap in the figure. Raise `NotAvailableError` if no distance is defined.
    """
    solution = fit.linearized_solution
    if solution.absorbed_effects is not None:
        solution.absorbed_effects.require_leverages("The cooks plot")
    distances, row_labels = map_training_rows(
        fit, "This plot", partial(_compute_cooks_distances, solution)
    )
    is_undefined = np.isnan(distances)
    if solution.is_exact or is_undefined.all():
        raise NotAvailableError("Cook's distance is not defined, because the fit is exact.")
    notes = []
    if is_undefined.any():
        undefined_labels = format_list(row_labels[is_undefined], limit=3)
        notes.append(f"Cook's distance is not defined at leverage 1: {undefined_labels}.")
    distances, positions = np.nan_to_num(distances), np.arange(len(distances))
    stem_indices = pd.Series(distances).groupby(positions * _MAX_STEMS // len(positions)).idxmax()
    stem_heights = np.outer(distances[stem_indices], [0, 1, np.nan]).ravel()
    largest_indices = find_largest_indices(distances, row_labels, LABELED_POINT_COUNT)
    layers: list[Layer] = [
        Line(np.repeat(positions[stem_indices], 3), stem_heights, 0),
        label_points(positions, distances, row_labels, largest_indices),
        *(
            Rule("y", level, f"Cook's D = {level:g}")
            for level in _COOKS_D_REFERENCES
            if distances.max() > 0.8 * level
        ),
    ]
    return Chart("Cook's distance", "Observation index", "Cook's distance", layers, notes=notes)


def _compute_cooks_distances(solution: LinearizedSolution, block: Block) -> FloatArray:
    return np.asarray(compute_influence(solution, block)[INFLUENCE_COLUMNS.index("cooks_d")])


def build_added_variable_charts(
    fit: Fit, name: str | None, *, terms: ColumnNames | None = None
) -> list[Chart]:
    """Plot the response against each design column, both adjusted for all other columns.

    The least-squares slope of each panel is the column's coefficient. The two rows with the
    largest residuals and the two with the highest partial leverage are labeled. `name` and `terms`
    select terms or coefficients; by default the first `MAX_PANELS` slopes are shown. Raise
    `NotAvailableError` if none of them is estimable.
    """
    solution, model_spec = fit.linearized_solution, fit.model_spec
    names = [*as_name_list(name), *as_name_list(terms)]
    is_selected = build_column_mask(fit, names) if names else np.ones(model_spec.column_count, bool)
    slopes = fit.coefficients[model_spec.intercept :]
    column_indices = np.flatnonzero(is_selected & np.isfinite(slopes))
    if not len(column_indices):
        raise NotAvailableError(
            "The added_variable plot needs an estimable coefficient other than the intercept, "
            f"but {format_list(names) or 'the model'} has none."
        )
    notes = build_truncation_notes(MAX_PANELS, len(column_indices), "coefficients")
    if omitted_labels := np.compress(
        is_selected & ~np.isfinite(slopes), model_spec.labels
    ).tolist():
        notes.append(f"Not estimable, and omitted: {format_list(omitted_labels, limit=3)}.")
    column_indices = column_indices[:MAX_PANELS]
    selection = np.zeros((len(column_indices), model_spec.column_count + 1))
    selection[np.arange(len(column_indices)), column_indices + 1] = 1
    coefficients = solution.coefficient_combinations.combine_rows(selection)
    rows = fit.statistics.plot_sample
    *column_residuals, residuals = map_new_rows(
        fit,
        rows,
        partial(compute_partial_regression_residuals, solution, coefficients),
        len(column_indices) + 1,
        with_response=True,
        weights=fit.options.weights,
    )
    row_labels = rows.get_row_labels()
    outlier_indices = find_largest_indices(np.abs(residuals), row_labels, 2)
    is_weighted = fit.is_generalized or fit.options.weights is not None
    suffix = " | others, weighted" if is_weighted else " | others"
    charts = []
    for column_index, x in zip(column_indices, column_residuals, strict=True):
        slope, label = slopes[column_index], model_spec.labels[column_index]
        y, x_limits = residuals + slope * x, np.array([x.min(), x.max()])
        labeled_indices = np.r_[outlier_indices, find_largest_indices(np.abs(x), row_labels, 2)]
        layers: list[Layer] = [
            sample_scatter_points(x, y),
            Line(x_limits, slope * x_limits),
            label_points(x, y, row_labels, np.unique(labeled_indices)),
        ]
        title = format_sampled_title(f"Added-variable plot, slope {slope:.4g}", fit)
        charts.append(Chart(title, label + suffix, format_link_label(fit) + suffix, layers))
    return [replace(charts[0], notes=notes), *charts[1:]]
