"""The rows at which charts evaluate a fit: a grid of one variable, and the others at typical values."""

import warnings
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from formulareg.data.columns import Batch, Column, Level, concatenate_batches
from formulareg.design.factors import ObservedLevels
from formulareg.errors import FormulaRegWarning, SettingError
from formulareg.inference.marginal.estimates import (
    assign_constant_columns,
    is_continuous,
    list_column_levels,
)
from formulareg.model.fit import Fit
from formulareg.reporting.plots.scatter_helpers import (
    list_random_group_columns,
)
from formulareg.runtime.arrays import Array
from formulareg.type_aliases import FloatArray

MAX_CURVES = 10
MAX_LEVELS = 100


def build_typical_batch(
    fit: Fit, rows: Batch, row_count: int, fixed_values: Mapping[str, object]
) -> Batch:
    """Return `row_count` copies of a typical row, overridden by `fixed_values`.

    The row has the median of each numeric column of `rows` and the mode of each factor. If its
    prediction is not finite, the nearest observed row with a finite prediction is used instead.
    """

    def find_typical_index(column: Column) -> int:
        """Return the index of a row with the modal level of a factor, or else the median value.

        Missing values are ignored, unless all values are missing.
        """
        present_indices = np.arange(len(column))
        if column.missing_mask is not None and not column.missing_mask.all():
            present_indices = present_indices[~column.missing_mask]
        values = column.values[present_indices]
        if column.kind == "factor":
            return int(present_indices[np.argmax(np.bincount(values + 1)[values + 1])])
        return int(present_indices[np.argsort(values)[len(values) // 2]])

    def repeat_row(row_indices: dict[str, int], row_count: int) -> Batch:
        columns = {
            name: source_column.take_rows(np.full(row_count, row_indices[name]))
            for name, source_column in rows.columns.items()
        }
        return assign_constant_columns(
            fit.model_spec, Batch(columns, range(row_count)), fixed_values
        )

    def compute_distances(column: Column, index: int) -> Array:
        if column.kind == "factor":
            return np.asarray(column.values != column.values[index])
        differences = np.nan_to_num(np.abs(column.to_float64() - column.to_float64()[index]))
        return np.asarray(differences / (differences.max() or 1.0))

    row_indices = {name: find_typical_index(column) for name, column in rows.columns.items()}
    if not np.isfinite(predict_batch(fit, repeat_row(row_indices, 1), False)).all():
        # This combination of levels is unobserved or separated.
        total_distances = sum(
            compute_distances(rows.columns[name], row_indices[name])
            for name in fit.model_spec.predictors
        )
        is_finite = np.isfinite(predict_batch(fit, rows, False)).reshape(-1, len(rows)).all(axis=0)
        row_indices = dict.fromkeys(
            row_indices, int(np.argmin(np.where(is_finite, total_distances, np.inf)))
        )
    return repeat_row(row_indices, row_count)


def replace_column(batch: Batch, name: str, values: FloatArray) -> Batch:
    """Return `batch` with numeric `values` in column `name`, which keeps its type."""
    return replace(
        batch, columns=batch.columns | {name: batch.columns[name].with_numeric_values(values)}
    )


def build_grid(fit: Fit, name: str, point_count: int) -> FloatArray:
    """Return `point_count` equally spaced values over the range of column `name`."""
    values = fit.statistics.plot_sample.columns[name].to_float64()
    return np.linspace(np.nanmin(values), np.nanmax(values), point_count)


def predict_batch(fit: Fit, batch: Batch, with_band: bool, scale: str | None = None) -> FloatArray:
    """Return model-scale predictions, of shape (1, n_rows).

    With `with_band`, a second row has the half-widths of their 95% confidence intervals. A
    model with several outcomes has an axis for them before that of the rows. Its model
    scale is the logit or log of each mean, and `scale="link"` selects its equations instead.
    """
    with warnings.catch_warnings():
        # Grids cover combinations that are absent from the data, so warnings are expected.
        warnings.simplefilter("ignore", FormulaRegWarning)
        outputs = fit.predictor_class(
            fit, "missing", 0.05 if with_band else None, scale=scale
        ).predict_on_model_scale(batch)
    return (
        np.array([outputs[0], outputs[2] * np.sqrt(np.abs(outputs[1]))]) if with_band else outputs
    )


def is_discrete(fit: Fit, name: str) -> bool:
    """Return whether column `name` is plotted by level, and not on a numeric axis."""
    column = fit.statistics.plot_sample.columns[name]
    if column.kind in ("factor", "boolean") or name in list_random_group_columns(fit):
        return True
    return not is_continuous(fit.model_spec, name) and len(column.factor.levels) <= 15


def list_levels(fit: Fit, name: str) -> list[Level]:
    """Return the levels of column `name` in the plot sample."""
    return list_column_levels(
        fit.model_spec,
        name,
        ObservedLevels.from_factor(fit.statistics.plot_sample.columns[name].factor),
    )


def check_axes_not_fixed(axis_names: list[str], at_values: Mapping[str, object]) -> None:
    """Raise `SettingError` if one of `axis_names` is in `at_values`."""
    for name in axis_names:
        if name in at_values:
            raise SettingError(
                f"{name} is on an axis of the plot, so at cannot fix it. Remove it from at."
            )


def build_prediction_grid(
    fit: Fit, rows: Batch, name: str, condition: dict[str, Level], point_count: int
) -> tuple[FloatArray, Batch]:
    """Return the axis positions of the levels or `point_count` values of `name`, and their rows."""
    if is_discrete(fit, name):
        typical_row = build_typical_batch(fit, rows, 1, {})
        batches = [
            assign_constant_columns(fit.model_spec, typical_row, condition | {name: level})
            for level in list_levels(fit, name)[:MAX_LEVELS]
        ]
        return np.arange(float(len(batches))), concatenate_batches(batches)
    grid = build_grid(fit, name, point_count)
    batch = build_typical_batch(fit, rows, len(grid), {})
    batch = assign_constant_columns(fit.model_spec, batch, condition)
    return grid, replace_column(batch, name, grid)


def list_conditions(
    fit: Fit, rows: Batch, by: str | None, at_values: Mapping[str, list[Level]]
) -> list[dict[str, Level]]:
    """Return the value of `by` for each curve: those in `at_values`, its levels or 3 percentiles."""
    if by is None:
        return [{}]
    if is_discrete(fit, by):
        return [{by: level} for level in at_values.get(by, list_levels(fit, by))[:MAX_CURVES]]
    values = np.sort(rows.columns[by].drop_missing().values)
    quantile_indices = np.round(np.array([0.1, 0.5, 0.9]) * (len(values) - 1)).astype(int)
    return [{by: value} for value in at_values.get(by, np.unique(values[quantile_indices]))]


def compute_dodge(index: int, series_count: int) -> float:
    """Return the x offset of series `index`, so that the points at one level do not overlap."""
    return (index - (series_count - 1) / 2) * 0.5 / series_count
