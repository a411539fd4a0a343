"""The interaction plot of estimated marginal means."""

import warnings
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd

from formulareg.data.columns import Batch, Level
from formulareg.errors import FormulaRegWarning, NotAvailableError
from formulareg.families.categorical import CategoricalFamily
from formulareg.inference.marginal.estimates import (
    find_factor_key,
    is_continuous,
    parse_at_values,
    resolve_variable,
)
from formulareg.inference.marginal.means import compute_marginal_means
from formulareg.inference.marginal.scales import resolve_scale
from formulareg.model.fit import Fit
from formulareg.model.row_mapping import map_new_rows
from formulareg.number_formats import format_level
from formulareg.reporting.plots.axis_labels import format_link_label, format_mean_label
from formulareg.reporting.plots.fitted_curves import build_non_estimable_notes
from formulareg.reporting.plots.outcome_panels import (
    build_outcome_panels,
    has_outcome_level,
    has_part_scales,
)
from formulareg.reporting.plots.scatter_helpers import (
    build_truncation_notes,
    sample_plot_rows,
)
from formulareg.reporting.render.charts import Chart, Layer, Line, Points
from formulareg.type_aliases import FloatArray

_MAX_LEVELS, _MAX_LINES = 60, 10


def build_means_chart(
    fit: Fit,
    name: str | None,
    by: str | None,
    *,
    at: Mapping[str, object] | None = None,
    scale: str | None = None,
) -> Chart | list[Chart]:
    """Plot marginal means and their intervals over `name`, with a line for each level of `by`.

    The observed responses are drawn beside each mean, but the intervals set the range of the axis.
    If both variables are None, the first two-factor interaction is used, or else the first factor
    or variable. A continuous variable with more than 2 values is evaluated at its quartiles unless
    `at` specifies its values. `scale` is as in `compute_marginal_means`. Raise `NotAvailableError`
    if the model has no variables or no mean is estimable. Several outcomes each have a line, or with
    `by` a panel.
    """
    fit = fit.population_fit
    model_spec = fit.model_spec
    variables = model_spec.list_node_columns(*model_spec.expanded_terms.variables.values())
    candidate_names = [*map(model_spec.variable_labels.get, model_spec.factors), *variables]
    if not candidate_names:
        raise NotAvailableError("The means plot needs a predictor, but the model has none.")
    if name is None and by is None:
        name, by = _find_first_interaction(fit)
    name, at = name or str(candidate_names[0]), parse_at_values(fit, at)
    for continuous_name in (
        x for x in (name, by) if x in variables and is_continuous(model_spec, x)
    ):
        column = fit.statistics.plot_sample.columns[continuous_name].drop_missing()
        if len(column.factor.levels) > 2:
            quartiles = np.quantile(column.to_float64(), [0.25, 0.5, 0.75], method="nearest")
            at.setdefault(
                continuous_name, list(column.with_numeric_values(np.unique(quartiles)).to_pandas())
            )
    with warnings.catch_warnings(action="ignore", category=FormulaRegWarning):
        table = compute_marginal_means(fit, name, by, at, None, scale)
    build_chart = partial(_plot_means, fit, name, by, scale)
    if (by or has_part_scales(fit, scale)) and has_outcome_level(fit, scale):
        return build_outcome_panels(fit, table, build_chart)
    return build_chart(table)


def _plot_means(
    fit: Fit, name: str, by: str | None, scale: str | None, table: pd.DataFrame
) -> Chart:
    """Plot a `table` of means, with a line for each value of its first index level if it has two."""
    has_lines = table.index.nlevels > 1
    all_levels = table.index.unique(-1)
    all_by_levels = table.index.unique(0) if has_lines else [None]
    levels, by_levels = list(all_levels[:_MAX_LEVELS]), list(all_by_levels[:_MAX_LINES])
    rows = sample_plot_rows(fit)
    observed, y_label = _compute_observed_responses(fit, rows, scale)
    level_indices = _find_level_indices(fit, rows, name, levels)
    by_indices = _find_level_indices(fit, rows, by, by_levels) if by else np.zeros(len(rows))
    dodge_width = 0.7 / len(by_levels)
    jitter = dodge_width * np.random.default_rng(0).uniform(-0.4, -0.15, len(rows))
    layers: list[Layer] = []
    for by_index, by_level in enumerate(by_levels):
        group_table = (table.xs(by_level, level=0) if has_lines else table)[:_MAX_LEVELS]
        x_offset = (by_index - (len(by_levels) - 1) / 2) * dodge_width
        x, y = np.arange(len(levels)) + x_offset, group_table["mean"].to_numpy()
        error_bars = np.array([y - group_table.get("lower", y), group_table.get("upper", y) - y])
        is_in_group = (by_indices == by_index) & ~np.isnan(level_indices + observed)
        layers += [
            Points(
                (level_indices + x_offset + jitter)[is_in_group],
                observed[is_in_group],
                by_index,
                is_faint=True,
            ),
            Line(x, y, by_index, f"{table.index.names[0]} = {by_level}" if has_lines else ""),
            Points(x, y, by_index, error_bars),
        ]
    notes = [
        *build_non_estimable_notes([table["mean"].to_numpy()]),
        *build_truncation_notes(len(levels), len(all_levels), f"levels of {name}"),
        *build_truncation_notes(
            len(by_levels), len(all_by_levels), f"levels of {by or fit.response_label}"
        ),
    ]
    y_limits = _compute_y_limits(layers)
    if y_limits:
        layers, clipping_notes = _clip_observations(layers, y_limits)
        notes += clipping_notes
    return Chart(
        f"Estimated marginal means{', 95% intervals' if fit.estimates else ''}",
        str(table.index.names[-1]),
        y_label,
        layers,
        x_ticks=list(map(format_level, levels)),
        y_limits=y_limits,
        notes=notes,
        requires_legend=fit.has_equations,
    )


def _compute_observed_responses(fit: Fit, rows: Batch, scale: str | None) -> tuple[FloatArray, str]:
    """Return the responses of `rows` on `scale`, which are NaN on a link scale, and their label."""
    if isinstance(fit.family, CategoricalFamily) and scale != "link":
        return np.full(len(rows), np.nan), format_mean_label(fit)
    observed = map_new_rows(fit, rows, lambda block: block.response, with_response=True)[0]
    if back_transform := resolve_scale(fit, scale):
        label = f"{back_transform.response_name} (back-transformed)"
        return back_transform.invert_values(observed), label
    if scale == "link" and not fit.family.link_functions.is_identity:
        return np.nan * observed, format_link_label(fit)
    return observed, format_mean_label(fit)


def _clip_observations(
    layers: list[Layer], y_limits: tuple[float, float]
) -> tuple[list[Layer], list[str]]:
    """Return `layers` and a note on the observations outside `y_limits`.

    If those are more than a quarter, the rest would be misleading, so none is kept.
    """
    observations = [layer for layer in layers if isinstance(layer, Points) and layer.is_faint]
    y = np.concatenate([points.y for points in observations])
    hidden_count = np.count_nonzero(y.clip(*y_limits) != y)
    if hidden_count > len(y) / 4:
        kept_layers = [item for item in layers if not (isinstance(item, Points) and item.is_faint)]
        return kept_layers, ["The observations are omitted, to keep the intervals visible."]
    note = f"The axis range excludes {hidden_count:,} of {len(y):,} observations."
    return layers, [note] if hidden_count else []


def _compute_y_limits(layers: Sequence[Layer]) -> tuple[float, float] | None:
    """Return the range of the error bars with a margin, or None to show all of the observations.

    They are all shown if the error bars still span half of the axis.
    """
    points = [layer for layer in layers if isinstance(layer, Points)]
    bounds = np.concatenate(
        [layer.y + layer.errors * [[-1], [1]] for layer in points if layer.errors is not None],
        axis=None,
    )
    values = np.concatenate([bounds, *(layer.y for layer in points)])
    bounds, values = bounds[np.isfinite(bounds)], values[np.isfinite(values)]
    if not len(bounds) or not 1e-9 * np.ptp(values) < np.ptp(bounds) < np.ptp(values) / 2:
        return None
    margin = 0.3 * np.ptp(bounds)
    return (
        max(bounds.min() - margin, values.min() - margin / 5),
        min(bounds.max() + margin, values.max() + margin / 5),
    )


def _find_first_interaction(fit: Fit) -> tuple[str, str] | tuple[None, None]:
    """Return the labels of the first two-factor interaction, or (None, None) if there is none.

    The factor with more levels comes first, for the x axis.
    """
    model_spec = fit.model_spec
    for term in model_spec.terms:
        if len(term.variables) == 2 and all(_count_levels(fit, key) for key in term.variables):
            x_key, by_key = sorted(term.variables, key=lambda key: -_count_levels(fit, key))
            return model_spec.variable_labels[x_key], model_spec.variable_labels[by_key]
    return None, None


def _count_levels(fit: Fit, key: str) -> int:
    """Return the level count of a factor, 2 for a two-valued numeric column, and 0 otherwise."""
    model_spec = fit.model_spec
    if key in model_spec.factors:
        return len(model_spec.factors[key].levels)
    column = fit.statistics.plot_sample.columns.get(model_spec.variable_labels[key])
    return 2 if column is not None and len(column.drop_missing().factor.levels) == 2 else 0


def _find_level_indices(
    fit: Fit, rows: Batch, name: str, levels: Sequence[Level | None]
) -> FloatArray:
    """Return each row's index in `levels`, of shape (n_rows,), with NaN for any other value."""
    model_spec = fit.model_spec
    key = find_factor_key(model_spec, name)
    index_by_level = {level: i for i, level in enumerate(levels)}
    if key is not None and set(levels) <= set(model_spec.factors[key].levels):
        factor = model_spec.interpreter.evaluate_column(
            model_spec.expanded_terms.variables[key], rows
        ).factor
    else:
        factor = rows.columns[resolve_variable(fit, name)].factor
    return np.array(
        [*(index_by_level.get(level, np.nan) for level in factor.levels), np.nan], float
    )[factor.values]
