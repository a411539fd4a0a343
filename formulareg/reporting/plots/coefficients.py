"""Charts of coefficients, variable importance, predictor correlations and VIFs."""

from __future__ import annotations

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from formulareg.advice import format_call_advice
from formulareg.design.term_columns import ZERO_PREFIX
from formulareg.errors import NotAvailableError, SettingError
from formulareg.estimation.least_squares.vif import HIGH_VIF_THRESHOLD
from formulareg.inference.hypothesis.wald import build_coefficient_columns
from formulareg.inference.marginal.estimates import as_name_list
from formulareg.model.fit import Fit
from formulareg.reporting.plots.axis_labels import format_link_label
from formulareg.reporting.plots.scatter_helpers import build_truncation_notes
from formulareg.reporting.render.charts import (
    Bars,
    Chart,
    Heatmap,
    Layer,
    Rule,
)
from formulareg.reporting.scales import get_ratio_name
from formulareg.resampling.bootstrap import bootstrap_coefficients
from formulareg.solvers.settings import check_boolean
from formulareg.type_aliases import ColumnNames, FloatArray, IndexArray, MaskArray

_MAX_ROWS = 40
_MAX_HEATMAP_COLUMNS = 25
_MAX_LOG_RATIO = 50 * np.log(10)


def _select_largest(magnitudes: NDArray[np.floating], title: str) -> tuple[IndexArray, str]:
    """Return the sorted indices of the `_MAX_ROWS` largest `magnitudes`, and the chart title.

    `title` gets a suffix if values are omitted. NaN values are ignored; raise `NotAvailableError`
    if there are no others.
    """
    valid_indices = np.flatnonzero(~np.isnan(magnitudes))
    if not len(valid_indices):
        raise NotAvailableError("This plot needs an estimable term, but the model has none.")
    shown_indices = np.sort(valid_indices[np.argsort(-magnitudes[valid_indices])[:_MAX_ROWS]])
    if len(shown_indices) < len(valid_indices):
        title += f" (largest {_MAX_ROWS} of {len(valid_indices):,})"
    return shown_indices, title


def build_coefficient_chart(
    fit: Fit,
    *,
    terms: ColumnNames | None = None,
    standardized: bool = False,
    bootstrap: int | pd.DataFrame | None = None,
    exponentiate: bool = False,
) -> Chart:
    """Plot the slopes of largest standardized magnitude, with intervals where available.

    Parameters
    ----------
    fit : Fit
        A model with coefficients. Wald intervals are at the 95% level, and need its covariance.
    terms : str or list of str, optional
        The terms or coefficients to show. By default, smooths are omitted if other terms exist.
    standardized : bool
        Whether to multiply each slope by sd(x) / sd(y).
    bootstrap : True, int or DataFrame, optional
        Use bootstrap intervals, from 1000 draws, this many draws, or a `bootstrap()` table.
    exponentiate : bool
        Whether to show ratios, such as odds ratios, on a logarithmic axis.
    """
    check_boolean("standardized", standardized)
    check_boolean("exponentiate", exponentiate)
    label = format_coefficient_label(fit, exponentiate)
    model_spec, magnitudes = fit.model_spec, np.abs(fit.statistics.standardized_slopes)
    if terms is not None:
        magnitudes = np.where(build_column_mask(fit, as_name_list(terms)), magnitudes, np.nan)
    elif (is_parametric := ~model_spec.smooth_column_mask).any():
        magnitudes = np.where(is_parametric, magnitudes, np.nan)
    title = "Standardized coefficients" if standardized else "Coefficients"
    table = build_coefficient_columns(fit, 0.05) if fit.estimates else None
    if bootstrap is not None:
        title += ", bootstrap intervals"
        table = resolve_bootstrap_table(fit, bootstrap)
    elif table is not None:
        title += ", 95% intervals"
    shown_indices, title = _select_largest(magnitudes, title)
    names = [model_spec.labels[index] for index in shown_indices]
    scale_factors: FloatArray | float = 1.0
    if standardized:
        # A ratio is per standard deviation of the predictor only.
        is_response_scaled = fit.family.is_gaussian_identity and not exponentiate
        sds = fit.statistics.sds
        scale_factors = sds[shown_indices] / ((sds[-1] or np.nan) if is_response_scaled else 1.0)
        label += ", in SDs per SD" if is_response_scaled else ", per SD of the predictor"
    intervals = None
    if table is not None:
        table_indices = shown_indices + model_spec.intercept
        if "selected" in table and (selection_rates := table["selected"][table_indices]).min() < 1:
            names = [
                f"{name} ({selection_rate:.0%})"
                for name, selection_rate in zip(names, selection_rates, strict=True)
            ]
            title += " and selection frequencies"
        intervals = (
            table["lower"][table_indices] * scale_factors,
            table["upper"][table_indices] * scale_factors,
        )
    bars = Bars(names, fit.linear_solution.slopes[shown_indices] * scale_factors, intervals)
    return build_estimate_chart(title, label, bars, exponentiate)


def format_coefficient_label(fit: Fit, exponentiate: bool) -> str:
    """Return the axis label of slopes; raise `SettingError` if they cannot be exponentiated."""
    if exponentiate:
        return f"{get_ratio_name(fit).capitalize()} (log scale)"
    return f"Effect on {format_link_label(fit)}"


def build_estimate_chart(title: str, x_label: str, bars: Bars, exponentiate: bool) -> Chart:
    """Plot `bars` with a line at no effect: 0, or with `exponentiate`, 1 on a logarithmic axis."""
    if not exponentiate:
        return Chart(title, x_label, "", [bars, Rule("x", 0)])
    # A bar has no origin on a logarithmic axis, so an estimate without an interval is a point.
    logs = np.array([bars.values, *(bars.limits or (bars.values, bars.values))])
    ratios, lower, upper = np.exp(logs.clip(-_MAX_LOG_RATIO, _MAX_LOG_RATIO))
    notes = []
    if (np.abs(logs) > _MAX_LOG_RATIO).any():
        notes.append("Ratios below 1e-50 or above 1e+50 are shown at those limits.")
    layers: list[Layer] = [Bars(bars.names, ratios, (lower, upper)), Rule("x", 1)]
    return Chart(title, x_label, "", layers, log_x=True, notes=notes)


def resolve_bootstrap_table(fit: Fit, draws_or_table: int | pd.DataFrame) -> dict[str, FloatArray]:
    """Return the columns of a bootstrap table by name, each of shape (n_coefficients,).

    `draws_or_table` is a number of draws (True means 1000) or an existing table. Raises
    `SettingError` if that table has other labels than `fit`, or lacks "lower" or "upper".
    """
    if not isinstance(draws_or_table, pd.DataFrame):
        return bootstrap_coefficients(
            fit, 1000 if draws_or_table is True else draws_or_table, 0, 0.05
        )[0]
    if list(draws_or_table.index) != fit.coefficient_labels or not {"lower", "upper"} <= set(
        draws_or_table
    ):
        raise SettingError(
            "bootstrap got a table whose rows or columns do not match this fit. Pass a number of "
            f"resamples, or the result of {format_call_advice('bootstrap')} for this fit."
        )
    return {str(name): column.to_numpy() for name, column in draws_or_table.items()}


def build_column_mask(fit: Fit, names: list[str]) -> MaskArray:
    """Return a mask, of shape (n_columns,), of the columns that `names` select by term or label."""
    model_spec = fit.model_spec
    column_mask = np.isin(model_spec.labels, names)
    for name in set(names).difference(model_spec.labels):
        column_mask[model_spec.require_term(name, "terms").columns] = True
    return column_mask


def build_importance_chart(importances: pd.Series[float], label: str) -> Chart:
    """Plot the largest `importances` as bars in descending order, with `label` on the x axis."""
    sorted_importances = importances.sort_values(ascending=False)
    shown_indices, title = _select_largest(sorted_importances.to_numpy(), "Variable importance")
    bars = Bars(
        list(sorted_importances.index[shown_indices]), sorted_importances.to_numpy()[shown_indices]
    )
    return Chart(title, label, "", [bars], notes=importances.attrs.get("notes", []))


def build_correlation_chart(fit: Fit, *, terms: ColumnNames | None = None) -> Chart:
    """Plot a heatmap of correlations between the columns of `terms`, by default the main effects.

    Beyond `_MAX_HEATMAP_COLUMNS` columns, it keeps those most correlated with a column of another
    term. Raise `NotAvailableError` if there are fewer than 2 columns.
    """
    model_spec = fit.model_spec
    if terms is None:
        # A term of a zero part is omitted if the count part has it too.
        labels = {term.label for term in model_spec.terms}
        selected_terms = [
            term
            for term in model_spec.terms
            if term.kind != "interaction"
            and term.column_count <= _MAX_HEATMAP_COLUMNS
            and not (
                fit.has_equations
                and term.label.startswith(ZERO_PREFIX)
                and term.label.removeprefix(ZERO_PREFIX) in labels
            )
        ]
    else:
        selected_terms = [model_spec.require_term(name, "terms") for name in as_name_list(terms)]
    problem = fit.build_problem("This plot").restricted(selected_terms)
    if problem.width < 2:
        raise NotAvailableError(
            f"The correlation plot needs at least 2 columns, but has {problem.width}. By default it "
            f"omits interactions, and terms with over {_MAX_HEATMAP_COLUMNS} columns; name them in terms."
        )
    gram = problem.moments().cross[:-1, :-1]
    column_norms = np.sqrt(np.abs(gram.diagonal()))
    correlations = gram / np.where(
        np.outer(column_norms, column_norms) > 0, np.outer(column_norms, column_norms), np.nan
    )
    term_indices = np.repeat(
        np.arange(len(selected_terms)), [term.column_count for term in selected_terms]
    )
    is_other_term = term_indices[:, None] != term_indices
    priorities = np.nan_to_num(np.abs(correlations) * is_other_term).max(axis=1)
    # Adding 1 ranks numeric columns above all factor columns.
    priorities += np.array([term.kind != "factor" for term in selected_terms])[term_indices]
    shown_indices = np.sort(np.argsort(-priorities.round(9), kind="stable")[:_MAX_HEATMAP_COLUMNS])
    heatmap = Heatmap(
        [problem.labels[index] for index in shown_indices],
        correlations[np.ix_(shown_indices, shown_indices)],
    )
    notes = build_truncation_notes(len(shown_indices), problem.width, "columns", "most correlated")
    title = "Correlations of the predictors"
    title += ", within the fixed effects" if fit.solution.absorbed_effects else ""
    return Chart(title, "", "", [heatmap], notes=notes)


def build_vif_chart(fit: Fit) -> Chart:
    """Plot GVIF^(1/df) for each term, with a reference line at `HIGH_VIF_THRESHOLD`.

    This is the VIF of a term with one column. If a term has more, the labels name the definition.
    """
    parts = [part_fit.statistics.variance_inflation for part_fit in fit.part_fits]
    vifs = np.concatenate([part.compute_per_column_vifs() for part in parts])
    dfs = np.concatenate([part.log_gvifs_and_dfs[1] for part in parts])
    shown_indices, title = _select_largest(vifs, "Variance inflation factors")
    names = [
        fit.model_spec.terms[index].label + (f" ({dfs[index]} df)" if dfs[index] > 1 else "")
        for index in shown_indices
    ]
    label = "VIF" if dfs[shown_indices].max() == 1 else "GVIF^(1/df), which is the VIF at 1 df"
    return Chart(
        title, label, "", [Bars(names, vifs[shown_indices]), Rule("x", HIGH_VIF_THRESHOLD)]
    )
