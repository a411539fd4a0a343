"""Contrasts between estimated marginal means: all pairs, or each level against the reference."""

from collections.abc import Mapping, Sequence
from itertools import product
from math import prod

import numpy as np
import pandas as pd

from formulareg.advice import format_call_advice
from formulareg.errors import DataError, SettingError
from formulareg.estimation.estimates import Estimates
from formulareg.inference.hypothesis.dunnett import adjust_dunnett
from formulareg.inference.hypothesis.multiple_comparisons import adjust_for_multiplicity
from formulareg.inference.hypothesis.wald import get_statistic_name
from formulareg.inference.marginal.estimates import (
    MAX_CONTRAST_ELEMENTS,
    as_name_list,
    build_population_notes,
    build_table_index,
    estimate_linear_combinations,
    explain_missing_standard_errors,
    find_factor_key,
    resolve_alpha,
)
from formulareg.inference.marginal.outcomes import compute_mean_weights
from formulareg.inference.marginal.reference_grid import (
    GridAxis,
    ReferenceGrid,
    parse_target_names,
)
from formulareg.inference.marginal.scales import (
    apply_back_transform,
    describe_scale,
    resolve_scale,
)
from formulareg.messages import format_list, validate_choice
from formulareg.model.back_transform import BackTransform
from formulareg.model.fit import Fit
from formulareg.number_formats import format_level
from formulareg.type_aliases import ColumnNames, FloatArray, IndexArray

ADJUSTMENTS = ("tukey", "dunnett", "holm", "bonferroni", "none")
MAX_PAIRED_LEVELS = 200
MAX_DUNNETT_LEVELS = 1000
_RATIO_NAMES_BY_LINK = {"log": "ratio", "logit": "odds_ratio"}


def compute_pairwise_contrasts(
    fit: Fit,
    variable: ColumnNames,
    by: ColumnNames | None,
    at: Mapping[str, object] | None,
    adjust: str,
    alpha: float | None,
    scale: str | None = None,
) -> pd.DataFrame:
    """Return the contrasts between the marginal means of `variable`, within each `by` group.

    Each is a later level minus an earlier one, or for "dunnett" a level minus the reference level,
    on the link scale. `adjust` is the multiplicity adjustment, applied within each group. Unless
    `scale` is "link", the log and logit links give ratios and odds ratios. With "original", a log
    response gives ratios. A fit with several equations has differences on `scale`, and each of its
    `Outcomes` is a group.

    Raises `SettingError` if `variable` has only one value in the grid or the contrasts have no
    back-transform, and `DataError` if there are too many of them.
    """
    population_notes, fit = build_population_notes(fit), fit.population_fit
    validate_choice("adjustment", adjust, ADJUSTMENTS)
    ratio_name, ratio_transform = _resolve_ratio(fit, scale)
    by_names, alpha = as_name_list(by), resolve_alpha(fit, alpha)
    grid = ReferenceGrid(fit, [*by_names, *parse_target_names(fit, variable)], at)
    by_axes, compared_axes = grid.target_axes[: len(by_names)], grid.target_axes[len(by_names) :]
    outcome_axes, weights = compute_mean_weights(fit, grid, scale)
    by_axes = outcome_axes + by_axes
    first_indices, second_indices = _select_pairs(fit, compared_axes, by_axes, adjust)
    cell_labels = [
        ":".join(map(format_level, cell))
        for cell in product(*(axis.levels for axis in compared_axes))
    ]
    weights = weights.reshape(-1, len(cell_labels), weights.shape[1])
    contrasts = weights[:, first_indices] - weights[:, second_indices]
    columns = estimate_linear_combinations(
        fit, "difference", contrasts.reshape(-1, weights.shape[2]), alpha
    )
    notes = grid.build_notes()
    if fit.estimates is not None:
        t = columns[get_statistic_name(fit)].reshape(len(weights), -1)
        pvalues, critical_values = _adjust_tests(fit.estimates, contrasts, t, adjust, alpha)
        half_width = critical_values.ravel() * columns["se"]
        columns |= {
            "pvalue": pvalues.ravel(),
            "lower": columns["difference"] - half_width,
            "upper": columns["difference"] + half_width,
        }
        if adjust != "none" and len(cell_labels) > 2:
            notes.append(_format_adjustment_note(adjust, by_axes))
    contrast_labels = [
        f"{cell_labels[i]} {'/' if ratio_transform else '-'} {cell_labels[j]}"
        for i, j in zip(first_indices, second_indices, strict=True)
    ]
    keys = list(product(*(axis.levels for axis in by_axes), contrast_labels))
    index_names = [*(axis.name for axis in by_axes), _join_names(compared_axes)]
    table = pd.DataFrame(columns, build_table_index(keys, index_names))
    tested_scale = describe_scale(fit, scale if fit.has_equations else "link")
    if ratio_transform:
        table = apply_back_transform(table, ratio_transform)
        table = table.rename(columns={"difference": ratio_name})
        notes.append(_format_ratio_note(fit, ratio_name, ratio_transform))
        notes += [f"Tests are on {tested_scale}."] * ("se" in table)
    elif tested_scale:
        notes.append(f"Differences are on {tested_scale}.")
    table.attrs["notes"] = notes + population_notes + explain_missing_standard_errors(fit, table)
    return table


def _resolve_ratio(fit: Fit, scale: str | None) -> tuple[str, BackTransform | None]:
    """Return the name of the ratios and the transform of differences to them, or None for none."""
    if (back_transform := resolve_scale(fit, scale)) is None:
        has_ratios = scale != "link" and not fit.has_equations
        if has_ratios and (ratio_name := _RATIO_NAMES_BY_LINK.get(fit.family.link)):
            return ratio_name, BackTransform(fit.response_label, np.e, 0.0)
        return "difference", None
    is_pure_log = back_transform.base is not None and not back_transform.shift
    if not (is_pure_log and fit.family.link_functions.is_identity):
        raise SettingError(
            f"scale='original' is not defined for these comparisons: a difference on "
            f"{describe_scale(fit, 'link')} is neither a difference nor a ratio of "
            f"{back_transform.response_name}. Omit scale, or back-transform the means instead."
        )
    return "ratio", back_transform


def _select_pairs(
    fit: Fit, compared_axes: Sequence[GridAxis], by_axes: Sequence[GridAxis], adjust: str
) -> tuple[IndexArray, IndexArray]:
    """Return the indices of the two cells of each contrast, among the cells of `compared_axes`."""
    name, shape = _join_names(compared_axes), [len(axis.levels) for axis in compared_axes]
    if (level_count := prod(shape)) < 2:
        axis = compared_axes[0]
        example = ""
        if isinstance(value := axis.levels[0], float):
            values = [round(value), round(value) + 1]
            example = f", as in {format_call_advice('pairs', axis.name, at={axis.name: values})}"
        raise SettingError(
            f"{name} has one value in the reference grid. Give two or more in at{example}."
        )
    is_dunnett = adjust == "dunnett"
    if level_count > (max_levels := MAX_DUNNETT_LEVELS if is_dunnett else MAX_PAIRED_LEVELS):
        raise DataError(
            f"{name} has {level_count:,} levels, and the limit with adjust={adjust!r} is "
            f"{max_levels:,}. Select fewer levels with at."
        )
    pair_count = level_count - 1 if is_dunnett else level_count * (level_count - 1) // 2
    group_count = prod(len(axis.levels) for axis in by_axes)
    column_count = len(fit.parametric_solution.parameters) - 1
    if group_count * pair_count * column_count > MAX_CONTRAST_ELEMENTS:
        groups = f" at each of {group_count:,} levels of {_join_names(by_axes)}" if by_axes else ""
        raise DataError(
            f"{pair_count:,} comparisons of {name}{groups} are too many: the limit for a model "
            f"with {column_count:,} columns is {MAX_CONTRAST_ELEMENTS // column_count:,} in total. "
            "Select fewer levels with at."
        )
    if not is_dunnett:
        return np.tril_indices(level_count, -1)
    reference_index = np.ravel_multi_index(
        [_find_reference_index(fit, axis) for axis in compared_axes], shape
    )
    return np.delete(np.arange(level_count), reference_index), np.full(pair_count, reference_index)


def _find_reference_index(fit: Fit, axis: GridAxis) -> int:
    """Return the index in `axis` of its factor's reference level, or 0 if it is not on the axis."""
    key = axis.factor_key or find_factor_key(fit.model_spec, axis.name)
    reference_level = None if key is None else fit.model_spec.factors[key].levels[0]
    return axis.levels.index(reference_level) if reference_level in axis.levels else 0


def _adjust_tests(
    estimates: Estimates, contrasts: FloatArray, t: FloatArray, adjust: str, alpha: float
) -> tuple[FloatArray, FloatArray]:
    """Return the adjusted p-values and critical values, with the shape (n_groups, n_pairs) of `t`.

    `contrasts` has shape (n_groups, n_pairs, n_columns + 2).
    """
    coefficient_weights = contrasts[..., :-1]
    df = estimates.compute_df(coefficient_weights.reshape(t.size, -1))
    df = df.reshape(t.shape) if isinstance(df, np.ndarray) else df
    if adjust != "dunnett":
        return adjust_for_multiplicity(adjust, t, df, alpha)
    return adjust_dunnett(t, map(estimates.compute_covariance, coefficient_weights), df, alpha)


def _join_names(axes: Sequence[GridAxis]) -> str:
    return ":".join(axis.name for axis in axes)


def _format_adjustment_note(adjust: str, by_axes: Sequence[GridAxis]) -> str:
    by_suffix = f", within {format_list(axis.name for axis in by_axes)}" if by_axes else ""
    if adjust == "holm":
        return f"P-values are adjusted by Holm's method, and intervals by Bonferroni's{by_suffix}."
    return f"P-values and intervals are adjusted by {adjust.title()}'s method{by_suffix}."


def _format_ratio_note(fit: Fit, ratio_name: str, transform: BackTransform) -> str:
    if ratio_name == "odds_ratio":
        return "Odds ratios are back-transformed from the log-odds scale."
    is_geometric = fit.family.link_functions.is_identity and fit.solution.estimates_mean
    quantity = "geometric means" if is_geometric else "means"
    if not fit.solution.estimates_mean:
        quantity = "fitted values"
    return f"Ratios are of the {quantity} of {transform.response_name}."
