"""Average marginal effects: the effect of a variable through all of the terms that contain it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from math import prod

import numpy as np
import pandas as pd
lazy from scipy import sparse

from formulareg.data.columns import Batch, Level, factorize_columns
from formulareg.data.conversion import from_pandas
from formulareg.design.column_blocks import split_indices_by_code
from formulareg.design.encoding.apply_spec import cast_to_training_schema
from formulareg.design.encoding.encoder import Encoder
from formulareg.design.factors import FactorCoding, ObservedLevels
from formulareg.design.rows.row_filter import UsedRows
from formulareg.design.spec.model_spec import ModelSpec
from formulareg.design.term_columns import Term
from formulareg.errors import DataError, SettingError
from formulareg.estimation.fixed_effects.projection import AbsorbedEffects
from formulareg.estimation.mixed.solution import MixedSolution
from formulareg.formula.tree import Name, Node
from formulareg.inference.marginal.design_derivatives import DERIVATIVE_RTOL, differentiate_design
from formulareg.inference.marginal.estimates import (
    MAX_AT_VALUES,
    MAX_CONTRAST_ELEMENTS,
    as_name_list,
    assign_constant_columns,
    build_table_index,
    check_not_absorbed,
    encode_design_at,
    estimate_linear_combinations,
    explain_missing_standard_errors,
    find_exclusive_column,
    find_factor_key,
    is_continuous,
    list_column_levels,
    parse_at_values,
    resolve_alpha,
    resolve_variable,
)
from formulareg.inference.marginal.inverse_link import linearize_mean, linearize_mean_slope
from formulareg.inference.marginal.outcomes import Outcomes
from formulareg.inference.marginal.scales import describe_scale
from formulareg.model.fit import Fit
from formulareg.resampling.refit import get_uncorrected_fit
from formulareg.runtime.merging import merge_all
from formulareg.type_aliases import ColumnNames, FloatArray, IndexArray

MAX_LEVELS = 200


def compute_marginal_effects(
    fit: Fit,
    name: str,
    at: Mapping[str, object] | None,
    by: ColumnNames | None,
    alpha: float | None,
    scale: str | None = None,
) -> pd.DataFrame:
    """Return the marginal effect of variable `name`, averaged over the training rows.

    For a continuous variable the effect is a derivative. For a categorical one it is the
    difference between each level and the first. The table has one row per `by` group, combination
    of `at` values and contrast, with delta-method standard errors if `fit` has a covariance. A
    generalized fit's effects are on the response scale unless `scale` is "link". A fit with
    several `Outcomes` has those rows for each, as the first level of the index.

    Raises `SettingError` for an invalid argument, and `DataError` if the derivative is zero
    everywhere or does not exist, or if the table would be too large.
    """
    if is_uncorrected := scale is None and fit.solution.is_bias_corrected:
        fit = get_uncorrected_fit(fit)
    grouped_fit, fit = fit, fit.population_fit
    model_spec, rows = fit.model_spec, fit.require_training_data("slopes()").design.rows
    alpha, at_values = resolve_alpha(fit, alpha), parse_at_values(fit, at)
    _check_scale(fit, scale)
    factor_key = find_factor_key(model_spec, name)
    variable = (
        name if factor_key and name not in model_spec.column_types else resolve_variable(fit, name)
    )
    check_not_absorbed(fit, variable)
    terms = [
        term
        for term in model_spec.terms
        if (
            factor_key in term.variables
            if factor_key
            else variable in model_spec.list_term_columns(term)
        )
    ]
    applies_inverse_link = scale is None and not fit.family.link_functions.is_identity
    outcomes = Outcomes.from_fit(fit, scale) if fit.has_equations else None
    uses_delta_method = applies_inverse_link or outcomes is not None
    encoder = Encoder(
        model_spec, with_response=False, selected_terms=None if uses_delta_method else terms
    )
    if averages_groups := applies_inverse_link and bool(grouped_fit.model_spec.random_groups):
        encoder = Encoder(
            grouped_fit.model_spec, with_response=False, random_modes=_get_random_modes(fit)
        )
    if (combination_count := prod(map(len, at_values.values()))) > MAX_AT_VALUES:
        raise SettingError(
            f"at has {combination_count:,} combinations of values; the limit is {MAX_AT_VALUES:,}."
        )
    at_combinations = [
        dict(zip(at_values, values, strict=True)) for values in product(*at_values.values())
    ]
    by_names = [by_name for by_name in as_name_list(by) if by_name not in at_values]
    by_groups = _AveragingGroups.from_names(fit, rows, by_names)
    # On the response scale, the fixed effects enter the estimate and hence its standard error.
    effects = fit.solution.absorbed_effects if applies_inverse_link else None
    output_count = outcomes.width if outcomes else encoder.dense_column_count + 1
    compute_averages = partial(
        _compute_group_averages, rows, encoder, output_count, at_combinations, by_groups, effects
    )
    index_names = [*by_groups.names, *at_values]
    contrast_labels: list[tuple[str, ...]] = [()]
    if factor_key is None and is_continuous(model_spec, variable):
        x = rows.first_batch.columns[variable].drop_missing().to_float64()
        variable_scale = float(x.std() or np.abs(x).max()) if len(x) else 0.0
        task = partial(differentiate_design, encoder, variable, variable_scale or 1.0)
        if outcomes:
            task = partial(outcomes.linearize_mean_slope, encoder, task)
        elif applies_inverse_link:
            task = partial(linearize_mean_slope, fit, encoder, task)
        group_levels, gradients = compute_averages([task], variable)
        if not at_values and not gradients.any():
            raise DataError(
                f"The fit is a step function of {variable}, so its derivative is zero. Compare "
                "predictions instead."
            )
    else:
        if factor_key is not None:
            variable = find_exclusive_column(model_spec, factor_key) or variable
        if variable in at_values:
            raise SettingError(
                f"The marginal effect of {variable} compares its levels, so at cannot fix it."
            )
        design_function: Callable[..., FloatArray] = encode_design_at
        if uses_delta_method:
            design_function = outcomes.linearize_mean if outcomes else partial(linearize_mean, fit)
        levels, tasks = _build_level_tasks(encoder, rows, factor_key or variable, design_function)
        group_levels, means = compute_averages(tasks)
        gradients = means[:, :, 1:] - means[:, :, :1]
        contrast_labels = [(f"{level} - {levels[0]}",) for level in levels[1:]]
        index_names.append(variable)
    index_keys = [
        (*group_key, *at_combination.values(), *contrast_label)
        for group_key, at_combination, contrast_label in product(
            group_levels, at_combinations, contrast_labels
        )
    ]
    gradients = gradients.reshape(len(index_keys), -1)
    if outcomes:
        gradients = outcomes.move_outcomes_first(gradients)
        for axis in outcomes.axes:
            index_keys = [(level, *key) for level, key in product(axis.levels, index_keys)]
            index_names.insert(0, axis.name)
    # The weights on the levels of each fixed effect follow those on the coefficients.
    effect_counts = list(map(len, effects.column_weights)) if effects else []
    split_indices = gradients.shape[1] - np.cumsum(effect_counts[::-1], dtype=int)[::-1]
    coefficient_gradients, *level_weights = np.split(gradients.T, split_indices)
    weights = (
        coefficient_gradients.T
        if uses_delta_method
        else _expand_gradients(model_spec, terms, gradients)
    )
    index = build_table_index(index_keys, index_names) if index_names else [variable]
    table = pd.DataFrame(
        estimate_linear_combinations(fit, "slope", weights, alpha, DERIVATIVE_RTOL, level_weights),
        index,
    )
    scale_name = describe_scale(fit, scale)
    notes = [f"Average marginal effects are on {scale_name}."] if scale_name else []
    if averages_groups:
        notes.append("They are averaged over the fitted groups, at their estimated random effects.")
    if is_uncorrected:
        notes.append(
            "They use the maximum likelihood estimates, whose incidental parameter bias nearly "
            "cancels that of the fixed effects in an average marginal effect."
        )
    if notes := notes + explain_missing_standard_errors(fit, table):
        table.attrs["notes"] = notes
    return table


def _get_random_modes(fit: Fit) -> tuple[FloatArray, ...]:
    solution = fit.linearized_solution.mixed_fit if fit.is_linearized else fit.solution
    assert isinstance(solution, MixedSolution)
    return solution.modes


def _check_scale(fit: Fit, scale: str | None) -> None:
    if scale == "link":
        fit.check_link_scale()
    elif scale is not None:
        raise SettingError(
            f"scale must be 'link' or omitted for marginal effects, but it is {scale!r}."
        )


def _expand_gradients(
    model_spec: ModelSpec, terms: list[Term], gradients: FloatArray
) -> sparse.csr_array:
    """Scatter `gradients` on the columns of `terms` and the offset into a sparse contrast matrix.

    The result has shape (n_estimates, n_columns + 2), as `estimate_linear_combinations` expects.
    """
    column_indices = np.r_[(*(term.columns for term in terms), model_spec.column_count)] + 1
    sparse_gradients = sparse.coo_array(gradients)
    shape = len(gradients), model_spec.column_count + 2
    return sparse.csr_array(
        (sparse_gradients.data, (sparse_gradients.row, column_indices[sparse_gradients.col])), shape
    )


def compute_all_marginal_effects(
    fit: Fit,
    at: Mapping[str, object] | None,
    by: ColumnNames | None,
    alpha: float | None,
    scale: str | None,
) -> pd.DataFrame:
    """Return the concatenated `compute_marginal_effects` tables of all variables.

    Categorical variables in `at` or `by` are skipped. A variable that raises `DataError` or
    `SettingError` is omitted with a note; if none succeeds, the last error is raised.
    """
    grouped_fit, fit = fit, fit.population_fit
    model_spec, at_values = fit.model_spec, parse_at_values(fit, at)
    fit.require_training_data("slopes()")
    conditioning_variables = {
        *at_values,
        *(resolve_variable(fit, name) for name in as_name_list(by)),
    }
    tables, notes = [], []
    for name in model_spec.list_node_columns(*model_spec.expanded_terms.variables.values()):
        if name in conditioning_variables and not is_continuous(model_spec, name):
            continue
        try:
            table = compute_marginal_effects(grouped_fit, name, at, by, alpha, scale)
        except (DataError, SettingError) as error:
            notes.append(f"Omitted {name}. {error}")
            last_error = error
            continue
        notes += [note for note in table.attrs.get("notes", []) if note not in notes]
        tables.append(_prepend_variable_level(table, name, is_continuous(model_spec, name)))
    if not tables:
        raise (
            last_error
            if notes
            else SettingError("The model has no variable with a marginal effect.")
        )
    full_table = pd.concat(tables)
    if fit.has_equations:  # Each contrast's outcomes are kept together.
        codes = pd.factorize(full_table.index.get_level_values(0))[0]
        full_table = full_table.take(np.argsort(codes, kind="stable"))
    full_table.attrs["notes"] = notes
    return full_table


def _prepend_variable_level(table: pd.DataFrame, name: str, is_number: bool) -> pd.DataFrame:
    """Return `table` with a first index level "variable" that holds `name` and any contrast."""
    keys, index_names = table.index.to_frame().to_numpy(object).tolist(), list(table.index.names)
    if not is_number:
        labeled_keys = [(f"{name}: {contrast}", *other_levels) for *other_levels, contrast in keys]
        return table.set_axis(build_table_index(labeled_keys, ["variable", *index_names[:-1]]))
    if index_names == [None]:
        return table.rename_axis("variable")
    return table.set_axis(
        build_table_index([(name, *key) for key in keys], ["variable", *index_names])
    )


@dataclass(frozen=True)
class _AveragingGroups:
    """The `by` groups within which marginal effects are averaged.

    Attributes
    ----------
    names, nodes, codings : list
        The name, expression and levels of each grouping variable.
    """

    model_spec: ModelSpec
    names: list[str]
    nodes: list[Node]
    codings: list[FactorCoding]

    @classmethod
    def from_names(cls, fit: Fit, rows: UsedRows, names: list[str]) -> _AveragingGroups:
        """Resolve `names`; raise `SettingError` for a continuous variable with too many values."""
        model_spec, nodes, codings = fit.model_spec, [], []
        for name in names:
            if factor_key := find_factor_key(model_spec, name):
                nodes.append(model_spec.expanded_terms.variables[factor_key])
                codings.append(model_spec.factors[factor_key])
                continue
            column = resolve_variable(fit, name)
            nodes.append(Name(column, (0, 0), (), column))
            levels = list_column_levels(model_spec, column, _collect_observed_levels(rows, column))
            codings.append(FactorCoding(tuple(levels)))
            if is_continuous(model_spec, column) and len(codings[-1].levels) > MAX_LEVELS // 10:
                raise SettingError(
                    f"by={name!r} is continuous, with {len(codings[-1].levels):,} distinct "
                    "values. Select some of them with at instead."
                )
        return cls(model_spec, names, nodes, codings)

    def split_rows(self, batch: Batch) -> dict[tuple[int, ...], IndexArray | slice]:
        """Return the row indices of each group in `batch`, keyed by its tuple of level codes."""
        if not self.nodes:
            return {(): slice(None)}
        codes, group_levels = factorize_columns(
            [self.model_spec.interpreter.evaluate_column(node, batch) for node in self.nodes]
        )
        return {
            tuple(
                map(FactorCoding.find_code, self.codings, group_levels[code], strict=True)
            ): row_indices
            for row_indices in split_indices_by_code(codes)
            if (code := codes[row_indices[0]]) >= 0
        }


def _collect_observed_levels(rows: UsedRows, name: str) -> ObservedLevels:
    observed_levels: ObservedLevels = rows.reduce(
        lambda batch: ObservedLevels.from_factor(batch.columns[name].factor)
    )
    return observed_levels


def _build_level_tasks(
    encoder: Encoder, rows: UsedRows, variable: str, design_function: Callable[..., FloatArray]
) -> tuple[list[Level], list[Callable[[Batch], FloatArray]]]:
    """Return the levels of `variable`, a factor key or column name, and one task per level.

    A task applies `design_function` to a batch with every row set to that level. Raises
    `DataError` for more than `MAX_LEVELS` levels.
    """
    model_spec = encoder.model_spec
    if coding := model_spec.factors.get(variable):
        levels = list(coding.levels)
        encoders = (replace(encoder, fixed_codes={variable: code}) for code in range(len(levels)))
        tasks = (partial(design_function, level_encoder) for level_encoder in encoders)
    else:
        representative_values = _find_representative_values(encoder, rows, variable)
        levels = list(representative_values)
        tasks = (
            partial(design_function, encoder, values={variable: value})
            for value in representative_values.values()
        )
    if len(levels) > MAX_LEVELS:
        name = model_spec.variable_labels.get(variable, variable)
        raise DataError(
            f"{name} has {len(levels):,} levels; the limit for marginal effects is {MAX_LEVELS}. "
            "Use the coefficients instead."
        )
    return levels, list(tasks)


def _find_representative_values(encoder: Encoder, rows: UsedRows, name: str) -> dict[Level, Level]:
    """Return a mapping from level labels to the values of column `name` that represent them.

    If the factors that use the column depend on no other column, values that give the same
    combination of factor levels collapse to one entry. Otherwise each value maps to itself.
    """
    model_spec = encoder.model_spec
    levels = list_column_levels(model_spec, name, _collect_observed_levels(rows, name))
    nodes = {key: model_spec.expanded_terms.variables[key] for key in model_spec.factors}
    factor_nodes = {
        key: node for key, node in nodes.items() if name in model_spec.list_node_columns(node)
    }
    if model_spec.list_node_columns(*factor_nodes.values()) != [name]:
        return dict(zip(levels, levels, strict=True))
    batch = cast_to_training_schema(
        model_spec, Batch({name: from_pandas(pd.Series(levels))}, range(len(levels)))
    )
    factors = [
        model_spec.interpreter.evaluate_column(node, batch).factor.to_numpy()
        for node in factor_nodes.values()
    ]
    representative_values: dict[Level, Level] = {}
    for level, *cell in zip(levels, *factors, strict=True):
        representative_values.setdefault(" & ".join(map(str, cell)), level)
    return (
        dict(zip(levels, levels, strict=True))
        if len(representative_values) == len(levels)
        else representative_values
    )


def _compute_group_averages(
    rows: UsedRows,
    encoder: Encoder,
    output_count: int,
    at_combinations: list[dict[str, Level]],
    by_groups: _AveragingGroups,
    effects: AbsorbedEffects | None,
    tasks: Sequence[Callable[[Batch], FloatArray]],
    required_column: str | None = None,
) -> tuple[list[tuple[Level, ...]], FloatArray]:
    """Average each task's outputs over the rows of each group, at each combination of `at` values.

    A task maps a batch to an array of shape (n_outputs, n_rows), where the size limits take
    n_outputs to be `output_count`. The averages are weighted, and exclude the rows where
    `required_column` is missing.

    Returns
    -------
    group_levels : list of tuple
        The levels of each non-empty group.
    means : ndarray of shape (n_groups, n_combinations, n_tasks, n_outputs + n_effect_levels)
        The mean outputs, followed by each level's additive contribution to the mean of the first
        output, for each factor of `effects`.
    """
    model_spec, weight_encoder = encoder.model_spec, replace(encoder, weights=rows.weights)
    group_count = min(prod(len(coding.levels) for coding in by_groups.codings), rows.row_count)
    column_count = output_count + (sum(map(len, effects.column_weights)) if effects else 0)
    effects_encoder = replace(encoder, selected_terms=[], min_block_rows=None)
    average_count = group_count * len(at_combinations) * len(tasks)
    if average_count * column_count > MAX_CONTRAST_ELEMENTS:
        raise DataError(
            f"{average_count:,} averages over {column_count:,} coefficients exceed the limit of "
            f"{MAX_CONTRAST_ELEMENTS:,} elements. Use fewer levels in by or values in at."
        )
    chunk_size = max(2**21 // (output_count * len(at_combinations) * len(tasks)), 16)

    def sum_chunk(chunk: Batch) -> dict[tuple[int, ...], tuple[FloatArray, float]]:
        batches = (assign_constant_columns(model_spec, chunk, values) for values in at_combinations)
        weights = weight_encoder.compute_weights(chunk)
        values = np.array([task(batch) for batch in batches for task in tasks])
        factors = []
        if effects is not None:
            block, _ = next(
                effects_encoder.iter_blocks(chunk, effects_encoder.encode_factors(chunk))
            )
            factors = effects.build_columns(block)
        totals = {}
        for group, indices in by_groups.split_rows(chunk).items():
            outputs, w = values[..., indices], weights[indices]
            row_indices = np.arange(len(chunk))[indices]
            level_sums = (
                factor.take_rows(row_indices).left_multiply(outputs[:, 0], w) for factor in factors
            )
            totals[group] = np.hstack([outputs @ w, *level_sums]), w.sum()
        return totals

    def sum_batch(batch: Batch) -> dict[tuple[int, ...], tuple[FloatArray, float]]:
        if (
            required_column is not None
            and (missing_mask := batch.columns[required_column].missing_mask) is not None
        ):
            batch = batch.take_rows(np.flatnonzero(~missing_mask))
        return merge_all(
            sum_chunk(batch.take_rows(slice(i, i + chunk_size)))
            for i in range(0, len(batch), chunk_size)
        )

    totals = dict(sorted(rows.reduce(sum_batch).items()))
    group_levels = [
        tuple(coding.levels[i] for coding, i in zip(by_groups.codings, key, strict=True))
        for key in totals
    ]
    means = np.array([total / weight for total, weight in totals.values()])
    return group_levels, means.reshape(len(group_levels), len(at_combinations), len(tasks), -1)
