"""The chart of a marginal effect against a moderator."""

import warnings
from collections.abc import Mapping
from functools import partial

import numpy as np
import pandas as pd

from formulareg.advice import format_call_advice
from formulareg.errors import FormulaRegWarning, NotAvailableError, SettingError
from formulareg.inference.marginal.estimates import (
    explain_missing_standard_errors,
    find_exclusive_column,
    find_factor_key,
    is_continuous,
    parse_at_values,
    resolve_variable,
)
from formulareg.inference.marginal.slopes import compute_marginal_effects
from formulareg.model.fit import Fit
from formulareg.number_formats import format_level
from formulareg.reporting.plots.axis_labels import format_link_label, format_mean_label
from formulareg.reporting.plots.fitted_curves import (
    build_non_estimable_notes,
    format_assignments,
    resolve_fixed_values,
)
from formulareg.reporting.plots.outcome_panels import (
    build_outcome_panels,
    has_outcome_level,
    has_part_scales,
)
from formulareg.reporting.plots.prediction_grid import compute_dodge
from formulareg.reporting.plots.scatter_helpers import (
    MAX_POINTS,
    build_truncation_notes,
    sample_plot_rows,
)
from formulareg.reporting.render.charts import Chart, Layer, Line, Points, Rug, Rule
from formulareg.type_aliases import FloatArray

_MAX_LEVELS, _MAX_CONTRASTS = 60, 10
# Each grid point is an average over all rows, so a large fit gets fewer.
_GRID_SIZE, _LARGE_FIT_GRID_SIZE = 61, 21


def build_slopes_chart(
    fit: Fit,
    name: str | None,
    moderator: str | None,
    *,
    at: Mapping[str, object] | None = None,
    scale: str | None = None,
) -> Chart | list[Chart]:
    """Plot the average marginal effect of `name` against `moderator`, with 95% intervals.

    The values are those of `slopes(name, at=)` over the range of a continuous moderator, and of
    `slopes(name, by=)` for a factor. A factor `name` has a series for each contrast with its
    reference level. Variables that are None come from the first interaction. `at` fixes other
    variables, or lists the moderator's values. Several outcomes each have a series, or for a factor
    `name` a panel.
    """
    fit = fit.population_fit
    if not fit.model_spec.predictors:
        raise NotAvailableError("The slopes plot needs a predictor, but the model has none.")
    name, moderator = _resolve_variables(fit, name, moderator)
    is_factor = _is_factor(fit, moderator)
    if not is_factor:
        moderator = resolve_variable(fit, moderator)
    if is_factor and name == moderator:
        raise SettingError(f"The factor {name} cannot be its own moderator. Name another variable.")
    fixed_values = resolve_fixed_values(fit, at, [moderator])
    at_values: dict[str, object] = {**parse_at_values(fit, at)}
    curve_grid = None
    if not is_factor and moderator not in at_values:
        column = fit.statistics.plot_sample.columns[moderator].drop_missing()
        grid = np.unique(column.to_float64())
        if len(grid) > 2:
            point_count = _GRID_SIZE if fit.nobs <= MAX_POINTS else _LARGE_FIT_GRID_SIZE
            grid = curve_grid = np.linspace(grid[0], grid[-1], point_count)
        at_values[moderator] = list(column.with_numeric_values(grid).to_pandas())
    with warnings.catch_warnings(action="ignore", category=FormulaRegWarning):
        table = compute_marginal_effects(fit, name, at_values, moderator, None, scale)
    title = f"Marginal effect of {name}"
    title += f" at {format_assignments(fixed_values)}" if fixed_values else ""
    build_chart = partial(_plot_slopes, fit, title, moderator, curve_grid, scale)
    has_contrasts = _is_factor(fit, name)

    def plot_contrasts(rows: pd.DataFrame) -> Chart:
        return build_chart(rows, _split_contrasts(rows) if has_contrasts else {"": rows})

    if not has_outcome_level(fit, scale):
        return plot_contrasts(table)
    if has_contrasts or has_part_scales(fit, scale):
        return build_outcome_panels(fit, table, plot_contrasts, "Effect on ")
    groups = table.groupby(level=0, sort=False)
    return build_chart(table, {f"{table.index.names[0]} = {key}": rows for key, rows in groups})


def _plot_slopes(
    fit: Fit,
    title: str,
    moderator: str,
    grid: FloatArray | None,
    scale: str | None,
    table: pd.DataFrame,
    series: dict[str, pd.DataFrame],
) -> Chart:
    """Plot the `series` of `table` as curves over `grid`, or by level of `moderator` if it is None."""
    levels, is_curve = table.index.unique(moderator), grid is not None
    layers: list[Layer] = []
    series_count = min(len(series), _MAX_CONTRASTS)
    for color, (label, rows) in enumerate(list(series.items())[:series_count]):
        slopes = rows["slope"].to_numpy()
        lower, upper = np.array([rows.get("lower", slopes), rows.get("upper", slopes)])
        if grid is not None:
            layers.append(Line(grid, slopes, color, label, (lower, upper)))
            continue
        x = np.arange(len(slopes)) + compute_dodge(color, series_count)
        values = np.array([x, slopes, slopes - lower, upper - slopes])[:, :_MAX_LEVELS]
        layers.append(Points(values[0], values[1], color, values[2:], label=label))
    layers.append(Rule("y", 0))
    notes = [
        *build_non_estimable_notes([table["slope"].to_numpy()]),
        *build_truncation_notes(
            series_count, len(series), "series" if fit.has_equations else "contrasts"
        ),
        *explain_missing_standard_errors(fit, table),
    ]
    if is_curve:
        layers.append(Rug(np.unique(sample_plot_rows(fit).columns[moderator].to_float64())))
    else:
        notes += build_truncation_notes(_MAX_LEVELS, len(levels), f"levels of {moderator}")
    response_label = (
        format_link_label(fit) if scale == "link" else format_mean_label(fit, "probability")
    )
    return Chart(
        title + (", 95% intervals" if "lower" in table else ""),
        moderator,
        f"Effect on {response_label}",
        layers,
        x_ticks=[] if is_curve else list(map(format_level, levels[:_MAX_LEVELS])),
        notes=notes,
        x_dates=is_curve and fit.model_spec.column_types[moderator] == "date",
        requires_legend=fit.has_equations,
    )


def _is_factor(fit: Fit, name: str) -> bool:
    if find_factor_key(fit.model_spec, name) is not None:
        return True
    return not is_continuous(fit.model_spec, resolve_variable(fit, name))


def _split_contrasts(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Return the rows of each contrast, which is the last level of the index."""
    return {str(label): rows for label, rows in table.groupby(level=-1, sort=False)}


def _resolve_variables(fit: Fit, name: str | None, moderator: str | None) -> tuple[str, str]:
    """Complete `name` and `moderator` from the first interaction that contains the given one.

    A continuous variable is preferred for `name`. Without an interaction, the given or the first
    continuous variable is its own moderator. Raise `SettingError` if there is no default.
    """
    if name is not None and moderator is not None:
        return name, moderator
    model_spec, given_name = fit.model_spec, name or moderator
    given_column = given_name and resolve_variable(fit, given_name)
    for term in model_spec.terms:
        columns = model_spec.list_term_columns(term)
        if len(columns) < 2 or given_column not in (None, *columns):
            continue
        # A factor such as cut(x, 3) has fewer levels than its column has values.
        factor_labels = {
            find_exclusive_column(model_spec, key): model_spec.variable_labels[key]
            for key in model_spec.list_factor_keys(term)
        }
        columns = sorted(columns, key=lambda column: not is_continuous(model_spec, column))
        names = [factor_labels.get(item, item) for item in columns if item != given_column]
        return name or names.pop(0), moderator or names[0]
    for candidate in [given_name] if given_name else model_spec.predictors:
        if not _is_factor(fit, candidate):
            return candidate, candidate
    subject = f"{given_name} is in no interaction" if given_name else "The model has no interaction"
    examples = list(dict.fromkeys([*filter(None, [name]), *model_spec.predictors, "x", "z"]))[:2]
    raise SettingError(
        f"{subject}, so the slopes plot needs a variable and a moderator: "
        f"{format_call_advice('plot', 'slopes', *examples)}."
    )
