"""Histograms, box plots and scatter plots of raw data, which need no fitted model."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd

from formulareg.data.columns import Batch, Column, Level
from formulareg.data.sources.base import Source
from formulareg.design.factors import ObservedLevels
from formulareg.design.rows.missing_values import RequiredColumns
from formulareg.design.rows.row_filter import RowFilter, UsedRows
from formulareg.design.transforms.accumulators import MinMaxAccumulator
from formulareg.errors import DataError, SettingError
from formulareg.inference.descriptive import build_frequency_table
from formulareg.reporting.plots.scatter_helpers import (
    MAX_POINTS,
    build_truncation_notes,
    compute_jittered_positions,
    fit_loess_line,
    sample_scatter_points,
)
from formulareg.reporting.render.charts import (
    Bars,
    Boxes,
    Chart,
    ChartMatrix,
    Histogram,
    Layer,
    Points,
)
from formulareg.runtime.arrays import Array
from formulareg.type_aliases import FloatArray, MaskArray

_MAX_GROUPS, _MAX_BARS, _MAX_MATRIX_VARIABLES = 10, 40, 8
_MAX_BOX_ROWS = 1_000_000  # the quartiles of more rows are estimated from a sample
_MAX_JITTERED_ROWS = 500  # with more rows, a box plot shows only the points beyond its whiskers
_MAX_MATRIX_ROWS = 2000


def _has_levels(column: Column) -> bool:
    return column.kind in ("factor", "boolean")


def _check_finite(name: str, values: FloatArray) -> None:
    if not np.isfinite(values).all():
        raise DataError(f"{name} has infinite values, which cannot be plotted. Filter those rows.")


def build_histogram_chart(source: Source, name: str) -> Chart:
    """Plot a histogram of column `name`, or the level counts of a factor or boolean column.

    Missing values are dropped. Raise `DataError` if the column has infinite values.
    """
    rows = _select_complete_rows(source, [name])
    if _has_levels(column := rows.first_batch.columns[name]):
        level_counts = build_frequency_table(source, [name])["count"]
        shown_counts = (
            level_counts if len(level_counts) <= _MAX_BARS else level_counts.nlargest(_MAX_BARS)
        )
        bars = Bars(list(map(str, shown_counts.index)), shown_counts.to_numpy())
        notes = build_truncation_notes(
            len(shown_counts), len(level_counts), "levels", "most frequent"
        )
        return Chart(f"Counts of {name}", "Count", "", [bars], notes=notes)
    limits, fractional_count = rows.reduce(partial(_scan_range, name))
    _check_finite(name, np.array([limits.minimum, limits.maximum]))
    edges = _compute_bin_edges(limits, rows.nobs, bool(fractional_count))
    bin_counts = rows.reduce(lambda batch: np.histogram(batch.columns[name].to_float64(), edges)[0])
    layers, notes = [Histogram(edges, bin_counts)], rows.describe_dropped_rows(include_hint=False)
    is_date = column.kind == "date"
    return Chart(f"Histogram of {name}", name, "Count", layers, notes=notes, x_dates=is_date)


def _scan_range(name: str, batch: Batch) -> tuple[MinMaxAccumulator, int]:
    """Return the range of column `name` in `batch`, and its number of non-integer values."""
    x = batch.columns[name].to_float64()
    with np.errstate(invalid="ignore"):
        return MinMaxAccumulator.from_values(x), int(np.count_nonzero(x % 1))


def _compute_bin_edges(limits: MinMaxAccumulator, row_count: int, is_fractional: bool) -> Array:
    bin_count = int(np.clip(2 * row_count ** (1 / 3), 5, 60))
    if is_fractional:
        return np.histogram_bin_edges([limits.minimum, limits.maximum], bin_count)
    # Every bin must cover the same number of integers, or the histogram has spurious peaks.
    bin_width = np.ceil((limits.maximum - limits.minimum + 1) / bin_count)
    return np.arange(limits.minimum - 0.5, limits.maximum + bin_width, bin_width)


def build_bivariate_chart(source: Source, y: str, x: str, by: str | None) -> Chart:
    """Plot column `y` against `x` for the complete rows, colored by the groups of `by`.

    A numeric `y` and a categorical `x` give box plots, and other columns a scatter plot. A factor
    `y` is plotted as the indicator of its last level; raise `SettingError` if it has over 2 levels.
    """
    rows = _select_complete_rows(source, [y, x, by])
    is_box_plot = rows.first_batch.columns[y].kind == "number" and _has_levels(
        rows.first_batch.columns[x]
    )
    columns, notes = _sample_columns(rows, _MAX_BOX_ROWS if is_box_plot else MAX_POINTS)
    if _has_levels(columns[y]) and (level_count := len(columns[y].factor.levels)) > 2:
        raise SettingError(
            f"y must be numeric or binary, but {y} is a factor with {level_count} levels. "
            "Pass a numeric variable as y, or tabulate two factors with count."
        )
    y_values, y_label = _compute_y_values(columns[y], y)
    group_masks = _build_group_masks(columns, by, notes)
    if is_box_plot:
        _check_finite(y, y_values)
        levels = _list_column_levels(columns[x])
        notes += build_truncation_notes(_MAX_BARS, len(levels), f"levels of {x}")
        level_indices, ticks = compute_jittered_positions(columns[x], levels[:_MAX_BARS])
        layers = _build_box_layers(level_indices.round(), y_values, group_masks)
    else:
        x_positions, ticks = _compute_x_positions(columns[x])
        layers = _build_scatter_layers(
            x_positions, y_values, group_masks, not _has_levels(columns[x])
        )
    is_date = columns[x].kind == "date"
    return Chart(f"{y} by {x}", x, y_label, layers, x_ticks=ticks, notes=notes, x_dates=is_date)


def build_scatterplot_matrix(source: Source, names: Sequence[str], by: str | None) -> ChartMatrix:
    """Plot each pair of the columns `names` for the complete rows, with histograms on the diagonal.

    The points are colored by the groups of `by`, and the levels of a factor are jittered.
    """
    shown_names = names[:_MAX_MATRIX_VARIABLES]
    rows = _select_complete_rows(source, [*shown_names, by])
    columns, notes = _sample_columns(rows, _MAX_MATRIX_ROWS)
    notes += build_truncation_notes(len(shown_names), len(names), "variables")
    group_masks = _build_group_masks(columns, by, notes)
    positions = {name: _compute_x_positions(columns[name]) for name in shown_names}
    for name, (values, _) in positions.items():
        _check_finite(name, values)

    def build_panel(y_name: str, x_name: str) -> Chart:
        (x, ticks), y = positions[x_name], positions[y_name][0]
        is_factor = [_has_levels(columns[name]) for name in (x_name, y_name)]
        if x_name == y_name:
            edges = np.arange(-0.5, x.max() + 0.5) if is_factor[0] else 12
            bin_counts, edges = np.histogram(x, edges)
            layers: list[Layer] = [Histogram(edges, bin_counts)]
        else:
            layers = _build_scatter_layers(x, y, group_masks, not any(is_factor))
        x_dates, y_dates = (columns[name].kind == "date" for name in (x_name, y_name))
        y_dates &= x_name != y_name  # The y axis of a histogram has counts.
        return Chart("", x_name, y_name, layers, x_ticks=ticks, x_dates=x_dates, y_dates=y_dates)

    return ChartMatrix([[build_panel(y, x) for x in shown_names] for y in shown_names], notes)


def _select_complete_rows(source: Source, names: Sequence[str | None]) -> UsedRows:
    return UsedRows(source, RowFilter(RequiredColumns(tuple(dict.fromkeys(filter(None, names))))))


def _sample_columns(rows: UsedRows, max_row_count: int) -> tuple[dict[str, Column], list[str]]:
    """Return the columns of at most `max_row_count` of `rows`, and notes on the omitted rows."""
    notes = list(rows.describe_dropped_rows(include_hint=False))
    if rows.nobs > max_row_count:
        notes.append(f"A random sample of {max_row_count:,} of {rows.nobs:,} rows.")
    return rows.sample_observations(max_row_count).columns, notes


def _build_scatter_layers(
    x: FloatArray, y: FloatArray, group_masks: dict[str, MaskArray], has_loess: bool
) -> list[Layer]:
    """Return the points of each group, followed by their loess curves if `has_loess`."""
    points = [
        Points(x[mask], y[mask], color, label=label)
        for color, (label, mask) in enumerate(group_masks.items())
    ]
    curves = (fit_loess_line(item.x, item.y, item.colour if item.label else 3) for item in points)
    return [*points, *(curves if has_loess else ())]


def _build_box_layers(
    level_indices: FloatArray, y: FloatArray, group_masks: dict[str, MaskArray]
) -> list[Layer]:
    """Return Tukey's box plot of `y` for each level and group, followed by the points.

    The whiskers end at the last values within 1.5 interquartile ranges of the box.
    """
    slot_width, rng = 0.8 / len(group_masks), np.random.default_rng(0)
    boxes: list[Layer] = []
    points: list[Layer] = []
    for color, (label, mask) in enumerate(group_masks.items()):
        if not (mask := mask & ~np.isnan(level_indices)).any():
            continue
        x = level_indices[mask] + (color - (len(group_masks) - 1) / 2) * slot_width
        values = pd.Series(y[mask], x)
        quartiles = values.groupby(level=0).quantile(np.array([0.25, 0.5, 0.75])).unstack()
        lower, _, upper = quartiles.reindex(x).to_numpy().T
        is_inside = values.between(lower - 1.5 * (upper - lower), upper + 1.5 * (upper - lower))
        whiskers = values[is_inside].groupby(level=0)
        statistics = np.c_[whiskers.min(), quartiles, whiskers.max()]
        boxes.append(Boxes(quartiles.index.to_numpy(), statistics, 0.75 * slot_width, color, label))
        is_shown = ~is_inside.to_numpy() | (len(y) <= _MAX_JITTERED_ROWS)
        x = x + slot_width * rng.uniform(-0.2, 0.2, len(x))
        sample = sample_scatter_points(x[is_shown], y[mask][is_shown])
        points.append(Points(sample.x, sample.y, color))
    return boxes + points


def _list_column_levels(column: Column) -> list[Level]:
    return ObservedLevels.from_factor(column.factor).list_ordered_levels()


def _compute_x_positions(column: Column) -> tuple[FloatArray, list[str]]:
    """Return the x coordinates, of shape (n_rows,), and the tick labels of any levels."""
    return (
        compute_jittered_positions(column, _list_column_levels(column))
        if _has_levels(column)
        else (column.to_float64(), [])
    )


def _compute_y_values(column: Column, name: str) -> tuple[FloatArray, str]:
    """Return the y coordinates, of shape (n_rows,), and the axis label.

    A factor becomes the 0/1 indicator of its last level.
    """
    if column.kind != "factor":
        return column.to_float64(), name
    last_level = _list_column_levels(column)[-1]
    return np.asarray(column.to_numpy() == last_level, float), f"{name} = {last_level}"


def _build_group_masks(
    columns: dict[str, Column], by: str | None, notes: list[str]
) -> dict[str, MaskArray]:
    """Return row masks by legend label: one per level of `by`, or per tercile of a number.

    Without `by` there is one group with an empty label. Appends to `notes` if levels are omitted.
    """
    if by is None:
        return {"": np.ones(len(next(iter(columns.values()))), bool)}
    if _has_levels(column := columns[by]) or len(column.factor.levels) <= _MAX_GROUPS:
        values, levels = column.factor.to_numpy(), _list_column_levels(column)
        notes += build_truncation_notes(_MAX_GROUPS, len(levels), "groups")
        return {f"{by} = {level}": values == level for level in levels[:_MAX_GROUPS]}
    x = column.to_float64()
    terciles = np.searchsorted(np.quantile(x, [1 / 3, 2 / 3]), x)
    tercile_labels = ("lower", "middle", "upper")
    return {
        f"{by}: {tercile_labels[tercile]} tercile": terciles == tercile
        for tercile in np.unique(terciles)
    }
