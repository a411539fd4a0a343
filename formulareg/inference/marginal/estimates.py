"""Helpers shared by marginal effects and marginal means.

They resolve variable names, encode the design at chosen values, and estimate linear combinations of
the coefficients.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from operator import length_hint
from typing import Any

import numpy as np
import pandas as pd
lazy from scipy.sparse import csr_array

from formulareg.data.columns import Batch, Column, Level
from formulareg.data.conversion import from_pandas
from formulareg.design.blocks import Block
from formulareg.design.encoding.apply_spec import apply_to_batch, cast_to_training_schema
from formulareg.design.encoding.encoder import Encoder
from formulareg.design.factors import ObservedLevels
from formulareg.design.spec.model_spec import ModelSpec
from formulareg.design.transforms.indicators import iter_numeric_nodes
from formulareg.errors import SettingError, emit_warning
from formulareg.estimation.covariance.fixed_effect_errors import (
    compute_errors_with_fixed_effects,
)
from formulareg.inference.hypothesis.wald import build_estimate_columns
from formulareg.messages import format_count, validate_choice
from formulareg.model.estimability import find_estimability_violations, warn_not_estimable
from formulareg.model.fit import Fit
from formulareg.type_aliases import FloatArray

MAX_AT_VALUES = 10_000
MAX_CONTRAST_ELEMENTS = 50_000_000  # rows of the output table times columns of the design

_NONESTIMABLE_FIXED_EFFECTS_WARNING = (
    "The {} is not estimable, and is NaN: it involves fixed effects that are infinite "
    "(separation) or not connected. Pairwise comparisons on the link scale do not involve them."
)
_MISSING_ROBUST_SE_NOTE = (
    "A robust standard error is NaN if it involves a level that lies within one cluster or one "
    "row. Comparisons on the link scale do not involve the levels that they average over."
)
_UNDEFINED_COVARIANCE_NOTE = (
    "The covariance matrix of the coefficients is undefined. The summary gives the reason."
)


def resolve_variable(fit: Fit, name: str) -> str:
    """Return the data column for `name`: a predictor, or a one-column expression such as `C(g)`.

    Raises `SettingError` if it is neither.
    """
    model_spec = fit.model_spec
    for key, label in model_spec.variable_labels.items():
        columns = model_spec.list_node_columns(model_spec.expanded_terms.variables[key])
        if name == label and name not in model_spec.predictors and len(columns) == 1:
            return columns[0]
    validate_choice("variable", name, model_spec.predictors)
    return name


def build_typed_columns(
    model_spec: ModelSpec, values: Mapping[str, Sequence[object]]
) -> dict[str, Column]:
    """Return equally long `values` as columns of their training types.

    Raises `SettingError` if a value is missing.
    """
    columns = {name: from_pandas(pd.Series(items, name=name)) for name, items in values.items()}
    batch = Batch(columns, range(max(map(len, columns.values()), default=0)))
    if batch.compute_missing_mask() is not None:
        raise SettingError("at cannot set a variable to a missing value.")
    return cast_to_training_schema(model_spec, batch).columns


def assign_constant_columns(
    model_spec: ModelSpec, batch: Batch, values: Mapping[str, object]
) -> Batch:
    """Return a copy of `batch` in which each column named in `values` is set to that constant.

    The constants are cast to the training types. Raises `SettingError` if one is missing.
    """
    zero_indices = np.zeros(len(batch), np.intp)
    columns = build_typed_columns(model_spec, {name: [value] for name, value in values.items()})
    columns = {name: column.take_rows(zero_indices) for name, column in columns.items()}
    return replace(batch, columns=batch.columns | columns)


def is_continuous(model_spec: ModelSpec, name: str) -> bool:
    """Return whether column `name` enters the model numerically, and not only through factors."""
    nodes = [
        numeric_node
        for key, node in model_spec.expanded_terms.variables.items()
        if key not in model_spec.factors
        for numeric_node in iter_numeric_nodes(node, model_spec.fitted_transforms)
    ]
    offsets = model_spec.expanded_terms.offsets
    is_numeric = model_spec.column_types[name] in ("number", "date")
    return is_numeric and name in model_spec.list_node_columns(*nodes, *offsets)


def list_column_levels(
    model_spec: ModelSpec, name: str, observed_levels: ObservedLevels
) -> list[Level]:
    """Return the distinct values of column `name`.

    They are in the order of a factor of the model that has the same levels, if there is one, so
    that its reference level is first.
    """
    for key, coding in model_spec.factors.items():
        column_names = model_spec.list_node_columns(model_spec.expanded_terms.variables[key])
        if column_names == [name] and set(coding.levels) == set(observed_levels.levels):
            return list(coding.levels)
    return observed_levels.list_ordered_levels()


def find_exclusive_column(model_spec: ModelSpec, key: str) -> str | None:
    """Return the column of variable `key` if it uses exactly one, and None otherwise.

    The result is also None if another variable or an offset uses that column.
    """
    variables = model_spec.expanded_terms.variables
    other_nodes = [node for other_key, node in variables.items() if other_key != key]
    column_names = model_spec.list_node_columns(variables[key])
    is_shared = set(column_names) & set(
        model_spec.list_node_columns(*other_nodes, *model_spec.expanded_terms.offsets)
    )
    return column_names[0] if len(column_names) == 1 and not is_shared else None


def find_factor_key(model_spec: ModelSpec, name: str) -> str | None:
    """Return the key of the factor that `name` identifies, or None.

    `name` is either the factor's label, such as `cut(x, 3)`, or its exclusive column.
    """
    for key in model_spec.factors:
        matches_label = (
            name == model_spec.variable_labels[key] and name not in model_spec.column_types
        )
        if matches_label or name == find_exclusive_column(model_spec, key):
            return key
    return None


def extract_columns_and_offset(block: Block) -> FloatArray:
    """Return the design columns and, last, the offset, of shape (n_columns + 1, n_rows).

    `block` must be encoded without a response, and is modified in place.
    """
    block.values[-1] *= -1  # without a response, the last row holds the negated offset
    return block.values


def encode_design_at(
    encoder: Encoder, batch: Batch, values: Mapping[str, object] | None = None
) -> FloatArray:
    """Encode `batch`, with the columns in `values` set to those constants.

    Returns the dense design columns and, last, the offset, of shape (n_columns + 1, n_rows).
    """
    batch = assign_constant_columns(encoder.model_spec, batch, values) if values else batch
    return apply_to_batch(
        encoder, batch, extract_columns_and_offset, encoder.dense_column_count + 1
    )


def parse_at_values(fit: Fit, at: Mapping[str, object] | None) -> dict[str, list[Level]]:
    """Return `at` as a mapping from column names to non-empty lists of values.

    Raises `SettingError` if `at` is malformed, names an unknown variable, or has more than
    `MAX_AT_VALUES` values for one variable.
    """
    if not isinstance(at, Mapping | None):
        raise SettingError(
            f'at must map variables to values, such as {{"Radio": [0, 20]}}, not {at!r}.'
        )
    requested: Mapping[str, Any] = at or {}  # Each value is a scalar or a sequence.
    if (value_count := max(map(length_hint, requested.values()), default=0)) > MAX_AT_VALUES:
        raise SettingError(
            f"at has {value_count:,} values of a variable; the limit is {MAX_AT_VALUES:,}."
        )
    at_values = {
        resolve_variable(fit, name): list(values) if np.ndim(values) else [values]
        for name, values in requested.items()
    }
    if not all(at_values.values()):
        raise SettingError(f"at must have at least one value for each variable, but is {at!r}.")
    return at_values


def check_not_absorbed(fit: Fit, name: str) -> None:
    """Raise `SettingError` if column `name` is used by an absorbed fixed effect."""
    model_spec = fit.model_spec
    if name in model_spec.list_node_columns(*model_spec.expanded_terms.slope_nodes):
        raise SettingError(
            f"The slopes of {name} are absorbed. See fixed_effects, or write them as terms."
        )
    if name in model_spec.list_node_columns(
        *(node for nodes in model_spec.expanded_terms.absorbed_effects for node in nodes)
    ):
        raise SettingError(
            f"{name} is an absorbed fixed effect. See fixed_effects, or write it as a term."
        )


def as_name_list(names: str | Sequence[str] | None) -> list[str]:
    """Return `names` as a list, which is empty for None and has one element for a string."""
    return [] if names is None else [names] if isinstance(names, str) else list(names)


def resolve_alpha(fit: Fit, alpha: float | None) -> float:
    """Return `alpha` or the default 0.05; raise `SettingError` if it is set with no covariance."""
    if alpha is not None and fit.estimates is None:
        raise SettingError(
            f"alpha={alpha} is the significance level of confidence intervals, which {fit.method} "
            "does not give. Omit alpha."
        )
    return 0.05 if alpha is None else alpha


def estimate_linear_combinations(
    fit: Fit,
    estimate_name: str,
    contrasts: FloatArray | csr_array,
    alpha: float,
    tolerance: float = 1e-12,
    level_weights: Sequence[FloatArray] = (),
) -> dict[str, FloatArray]:
    """Estimate linear combinations of the coefficients, with their tests and intervals.

    A combination that is not estimable is NaN, with a warning.

    Parameters
    ----------
    fit : Fit
        A fit with parameters.
    estimate_name : str
        Key of the estimates in the result, also used in warnings.
    contrasts : ndarray or sparse array of shape (n_estimates, n_parameters + 1)
        Each row holds the weights on the parameters, then an additive constant.
    alpha : float
        The intervals have confidence level 1 - `alpha`.
    tolerance : float
        Relative tolerance of the estimability check.
    level_weights : sequence of ndarray
        If the constant includes a weighted sum of fixed effects, the weights for each factor, as
        in `compute_errors_with_fixed_effects`.

    Returns
    -------
    dict of str to ndarray of shape (n_estimates,)
        The estimates, and if `fit` has a covariance, the columns of `build_estimate_columns`.
    """
    coefficient_weights = contrasts[:, :-1]
    values = contrasts @ np.nan_to_num(np.append(fit.parametric_solution.parameters, 1))
    violations = find_estimability_violations(fit, coefficient_weights, tolerance)
    if (is_nonestimable := violations.any(axis=1)).any():
        row_count_text = format_count(int(is_nonestimable.sum()), "row")
        warn_not_estimable(
            fit,
            f"The {estimate_name} is not estimable in {row_count_text} of the table",
            violations,
        )
    if level_weights and fit.solution.absorbed_effects is not None:
        is_estimable = fit.solution.absorbed_effects.is_estimable(level_weights)
        level_weights = [factor_weights * is_estimable for factor_weights in level_weights]
        if not is_estimable.all():
            emit_warning(_NONESTIMABLE_FIXED_EFFECTS_WARNING.format(estimate_name))
            is_nonestimable |= ~is_estimable
    values[is_nonestimable] = np.nan
    if (estimates := fit.estimates) is None:
        return {estimate_name: values}
    if level_weights:  # fixed effects are not parameters
        solution = fit.linearized_solution
        standard_errors, df = compute_errors_with_fixed_effects(
            fit.build_problem(f"A {estimate_name}"),
            solution,
            solution.coefficient_combinations.combine_rows(coefficient_weights),
            level_weights,
        )
    else:
        standard_errors = estimates.compute_standard_errors(coefficient_weights)
        df = estimates.compute_df(coefficient_weights)
    standard_errors = np.where(is_nonestimable, np.nan, standard_errors)
    return {estimate_name: values} | build_estimate_columns(fit, values, standard_errors, df, alpha)


def explain_missing_standard_errors(fit: Fit, table: pd.DataFrame) -> list[str]:
    """Return a note if an estimate in the first column of `table` has a NaN standard error."""
    if "se" not in table or (fit.has_cov_type and not fit.robust_cov_type):
        return []
    note = _MISSING_ROBUST_SE_NOTE if fit.robust_cov_type else _UNDEFINED_COVARIANCE_NOTE
    return [note] if (table["se"].isna() & table.iloc[:, 0].notna()).any() else []


def build_population_notes(fit: Fit) -> list[str]:
    """Return a note if means at random effects of zero differ from averages over the groups."""
    if not fit.model_spec.random_groups or fit.family.link_functions.is_identity:
        return []
    return ["The random effects are set to zero, so the estimates are for a typical group."]


def build_table_index(keys: Sequence[tuple[Level, ...]], names: Sequence[Hashable]) -> pd.Index:
    """Return a MultiIndex of the tuples in `keys`, or a flat Index if there is only one name."""
    index = pd.MultiIndex.from_tuples(keys, names=list(names))
    return index.get_level_values(0) if len(names) == 1 else index
