"""Helpers shared by scatter plots: row sampling, jitter, loess lines and axis positions."""

import numpy as np
import pandas as pd

from formulareg.data.columns import Batch, Column, Level
from formulareg.design.blocks import Block
from formulareg.design.factors import ObservedLevels
from formulareg.inference.marginal.estimates import list_column_levels
from formulareg.model.fit import Fit
from formulareg.model.training_statistics import PLOT_SAMPLE_SIZE
from formulareg.reporting.render.charts import Line, Points
from formulareg.runtime.arrays import Array
from formulareg.solvers.local.solution import fit_loess
from formulareg.type_aliases import FloatArray, IndexArray

MAX_POINTS = 5000
LABELED_POINT_COUNT = 3
_MAX_TICKS = 60
# An unusual seed, so that randomized residuals do not reuse the stream that simulated the data.
PLOT_SEED = 0x9E3779B9


def sample_row_indices(row_count: int) -> IndexArray:
    """Return the sorted indices of all rows, or of a reproducible sample of `MAX_POINTS` rows."""
    if row_count <= MAX_POINTS:
        return np.arange(row_count)
    return np.sort(np.random.default_rng(0).choice(row_count, MAX_POINTS, replace=False))


def sample_plot_rows(fit: Fit) -> Batch:
    """Return at most `MAX_POINTS` training rows of `fit`, sampled reproducibly."""
    rows = fit.statistics.plot_sample
    return rows.take_rows(sample_row_indices(len(rows)))


def sample_scatter_points(x: Array, y: Array) -> Points:
    """Return a sample of the points that includes the 5 smallest and 5 largest on each axis.

    Keeping the extremes ensures that sampling does not hide outliers.
    """
    row_indices = sample_row_indices(len(x))
    if len(row_indices) < len(x):
        extreme_indices = [
            np.argpartition(np.nan_to_num(values), [5, -5])[np.r_[:5, -5:0]] for values in (x, y)
        ]
        row_indices = np.unique(np.concatenate([row_indices, *extreme_indices]))
    return Points(x[row_indices], y[row_indices])


def find_largest_indices(magnitudes: FloatArray, row_labels: pd.Index, count: int) -> IndexArray:
    """Return the indices of the `count` largest `magnitudes`, largest first; NaN counts as 0.

    A row that frequency weights repeat, with the same label and magnitude, counts once.
    """
    # Only a sample repeats rows, so no more than its size is needed.
    order = pd.Series(np.nan_to_num(magnitudes)).nlargest(PLOT_SAMPLE_SIZE).index.to_numpy()
    candidates = pd.DataFrame({0: row_labels[order].to_flat_index(), 1: magnitudes[order]})
    return np.asarray(order[~candidates.duplicated().to_numpy()][:count])


def label_points(x: Array, y: Array, row_labels: pd.Index, indices: IndexArray) -> Points:
    """Return the points at `indices`, highlighted and annotated with their `row_labels`."""
    names = list(map(str, row_labels[indices].to_flat_index()))
    return Points(x[indices], y[indices], 3, names=names)


def format_sampled_title(title: str, fit: Fit) -> str:
    """Append the sample size to `title` if `fit` has more than `MAX_POINTS` observations."""
    return title if fit.nobs <= MAX_POINTS else f"{title} (sample of {MAX_POINTS:,} rows)"


def list_random_group_columns(fit: Fit) -> list[str]:
    """Return the columns that group the random effects and are not in any other term."""
    model_spec, terms = fit.model_spec, fit.model_spec.expanded_terms
    nodes = (node for effect in terms.random_effects for node in effect.grouping_variables)
    other_names = model_spec.list_node_columns(*terms.variables.values())
    return [name for name in model_spec.list_node_columns(*nodes) if name not in other_names]


def build_truncation_notes(
    shown_count: int, total_count: int, noun: str, qualifier: str = "first"
) -> list[str]:
    """Return a note such as "The first 9 of 20 groups are shown.", or none if all are shown."""
    return (
        [f"The {qualifier} {shown_count} of {total_count:,} {noun} are shown."]
        if shown_count < total_count
        else []
    )


def fit_loess_line(x: FloatArray, y: FloatArray, color: int = 3) -> Line:
    """Return a loess curve (local linear, span 0.5, tricube weights) through a sample of points.

    The curve is evaluated at up to 60 quantiles of `x`, and is empty for under 10 finite points.
    """
    row_indices = sample_row_indices(len(x))
    row_indices = row_indices[np.isfinite(x[row_indices] + y[row_indices])]
    x, y = x[row_indices], y[row_indices]
    if len(x) < 10:
        return Line(x[:0], y[:0], color)
    grid = np.unique(np.quantile(x, np.linspace(0, 1, 60), method="nearest"))
    return Line(grid, fit_loess(x, y, span=0.5).predict(Block(np.array([grid, grid]))), color)


def compute_axis_positions(
    fit: Fit, name: str, column: Column, is_categorical: bool
) -> tuple[FloatArray, list[str]]:
    """Return the axis coordinates of `column`, of shape (n_rows,), and the tick labels.

    A categorical column is jittered around its level indices; any other has no tick labels.
    """
    if not is_categorical:
        return column.to_float64(), []
    return compute_jittered_positions(
        column, list_column_levels(fit.model_spec, name, ObservedLevels.from_factor(column.factor))
    )


def compute_jittered_positions(column: Column, levels: list[Level]) -> tuple[FloatArray, list[str]]:
    """Return each row's index in `levels` plus uniform jitter, and the tick labels.

    The positions have shape (n_rows,), with NaN for a value that is missing or not in `levels`.
    There are no tick labels for more than `_MAX_TICKS` levels.
    """
    factor = column.factor
    index_by_level: dict[Level | None, float] = {level: index for index, level in enumerate(levels)}
    codes = np.array(
        [index_by_level.get(level, np.nan) for level in [*factor.levels, None]], np.float64
    )[factor.values]
    jitter = np.random.default_rng(0).uniform(-0.18, 0.18, len(codes))
    return codes + jitter, list(map(str, levels)) if len(levels) <= _MAX_TICKS else []
