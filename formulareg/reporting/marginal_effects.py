"""The report of average marginal effects for all variables of a model."""

import warnings
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from formulareg.data.columns import Batch
from formulareg.design.encoding.encoder import Encoder
from formulareg.errors import DataError, FormulaRegWarning, NotAvailableError, SettingError
from formulareg.families.categorical import CategoricalFamily
from formulareg.inference.marginal.estimates import is_continuous
from formulareg.inference.marginal.scales import describe_scale
from formulareg.inference.marginal.slopes import compute_marginal_effects
from formulareg.messages import format_list
from formulareg.model.fit import Fit
from formulareg.number_formats import format_float
from formulareg.reporting.render.report import Report
from formulareg.reporting.render.tables import Notes, ReportTable
from formulareg.type_aliases import FloatArray

_MAX_VARIABLES, _MAX_LEVELS = 100, 30
_SCALED_COLUMNS = ("slope", "se", "lower", "upper")


@dataclass(frozen=True, repr=False)
class EffectsReport(Report):
    """A table of effects. `finding` is a sentence on the largest, or empty if there is none."""

    finding: str = ""


def build_marginal_effects_report(fit: Fit) -> EffectsReport:
    """Tabulate the average marginal effect of each variable, up to `_MAX_VARIABLES` of them.

    A numeric variable has a row per unit and a row per standard deviation. Factors with more than
    `_MAX_LEVELS` levels, and variables whose effect cannot be computed, are omitted and listed in
    a note. Raise `NotAvailableError` if no variable remains.
    """
    model_spec, tables = fit.model_spec, {}
    names = model_spec.list_node_columns(*model_spec.expanded_terms.variables.values())
    wide_factor_keys = (
        key for key, coding in model_spec.factors.items() if len(coding.levels) > _MAX_LEVELS
    )
    excluded_columns = model_spec.list_node_columns(
        *(model_spec.expanded_terms.variables[key] for key in wide_factor_keys)
    )
    for name in [name for name in names if name not in excluded_columns][:_MAX_VARIABLES]:
        try:
            with warnings.catch_warnings(action="ignore", category=FormulaRegWarning):
                tables[name] = compute_marginal_effects(fit, name, None, None, None)
        except DataError, SettingError:  # For example, the slope is infinite at some row.
            continue
    if not tables:
        raise NotAvailableError("The model has no variable whose marginal effect is defined.")
    sds = _compute_sds(fit, [name for name in tables if is_continuous(model_spec, name)])
    has_outcomes = isinstance(fit.family, CategoricalFamily)
    effects = {
        name + (f", for {fit.response_label} = {outcome}," if has_outcomes else ""): slope * sd
        for name, sd in sds.items()
        for outcome, slope in tables[name]["slope"].items()
    }
    for name, table in tables.items():
        if name in sds:
            table = _add_rows_per_sd(table, sds[name])
            tables[name] = table if has_outcomes else table.droplevel(1)
        elif has_outcomes:  # Each contrast's outcomes are kept together.
            by_contrast = table.groupby(level=1, sort=False)
            tables[name] = pd.concat({key: rows.droplevel(1) for key, rows in by_contrast})
    index_names = ["Variable", "Change", *[fit.response_label] * has_outcomes]
    full_table = pd.concat(tables, names=index_names).rename(columns={"slope": "effect"})
    scale_name = describe_scale(fit, None) or f"the scale of {fit.response_label}"
    notes = [f"The effects are on {scale_name}, averaged over the observations."]
    if sds:
        notes.append(
            "An effect per SD is the effect per unit times the variable's standard deviation, "
            "which is in parentheses. It is comparable across variables."
        )
    if "lower" in full_table:
        notes.append("The columns lower and upper are a 95% confidence interval.")
    if full_table["effect"].isna().any():
        cause = "aliased or separated" if fit.has_equations else "aliased"
        notes.append(f"A blank effect is not estimable, because some columns are {cause}.")
    if omitted_names := [name for name in names if name not in tables]:
        notes.append(f"Not shown: {format_list(omitted_names)}.")
    finding = _describe_largest_effect(pd.Series(effects, dtype=float).dropna(), scale_name)
    return EffectsReport(
        "Average marginal effects",
        "",
        [ReportTable.from_frame(full_table), Notes(notes)],
        finding=finding if len(sds) > 1 else "",
    )


def _add_rows_per_sd(table: pd.DataFrame, sd: float) -> pd.DataFrame:
    scaled = table.assign(**{name: table[name] * sd for name in _SCALED_COLUMNS if name in table})
    return pd.concat({"per unit": table, f"per SD ({format_float(sd)})": scaled})


def _describe_largest_effect(effects_per_sd: pd.Series[float], scale_name: str) -> str:
    if len(effects_per_sd) < 2 or not effects_per_sd.any():
        return ""
    name = str(effects_per_sd.abs().idxmax())
    return (
        f"Of the numeric predictors, {name} has the largest average marginal effect per standard "
        f"deviation: {format_float(effects_per_sd[name])} on {scale_name}."
    )


def _compute_sds(fit: Fit, names: list[str]) -> dict[str, float]:
    """Return the standard deviation (ddof=0) of each column, weighted as the average effects are."""
    if not names:
        return {}
    rows = fit.require_training_data("report()").design.rows
    encoder = Encoder(fit.model_spec, with_response=False, weights=rows.weights)
    # Subtracting the first value avoids cancellation in the sums of squares.
    origins = {
        name: float(rows.first_batch.columns[name].drop_missing().to_float64()[:1].sum())
        for name in names
    }
    total_weights, sums, square_sums = rows.reduce(partial(_sum_powers, encoder, origins)).T
    variances = square_sums / total_weights - (sums / total_weights) ** 2
    return dict(zip(names, np.sqrt(np.maximum(variances, 0)).tolist(), strict=True))


def _sum_powers(encoder: Encoder, origins: dict[str, float], batch: Batch) -> FloatArray:
    """Return the weighted sums of (x - origin)**k for k = 0, 1, 2, of shape (n_columns, 3)."""
    weights, sums = encoder.compute_weights(batch), []
    for name, origin in origins.items():
        deviations = batch.columns[name].to_float64() - origin
        is_observed = ~np.isnan(deviations)
        sums.append(weights[is_observed] @ np.vander(deviations[is_observed], 3, increasing=True))
    return np.array(sums)
