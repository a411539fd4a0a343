"""The reference grid over which estimated marginal means are averaged."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from math import prod

import numpy as np

from formulareg.data.columns import Batch, Column, Level
from formulareg.design.encoding.encoder import Encoder
from formulareg.design.factors import ObservedLevels
from formulareg.design.term_columns import Term
from formulareg.errors import DataError, SettingError
from formulareg.estimation.fixed_effects.projection import AbsorbedEffects
from formulareg.inference.marginal.estimates import (
    MAX_CONTRAST_ELEMENTS,
    as_name_list,
    build_typed_columns,
    check_not_absorbed,
    encode_design_at,
    find_exclusive_column,
    find_factor_key,
    is_continuous,
    list_column_levels,
    parse_at_values,
    resolve_variable,
)
from formulareg.inference.marginal.nesting import FactorNesting
from formulareg.messages import format_list
from formulareg.model.fit import Fit
from formulareg.number_formats import format_level
from formulareg.type_aliases import FloatArray


@dataclass(frozen=True)
class GridAxis:
    """One grid dimension: a column's values or, if `factor_key` is set, a factor's levels."""

    name: str
    levels: Sequence[Level]
    factor_key: str | None = None


@dataclass(frozen=True)
class _CovariateAccumulator:
    """Mergeable statistics of one column, from which its grid values are chosen.

    Attributes
    ----------
    total, total_weight : float
        Weighted sum and total weight of the non-missing values; 0 for a categorical column.
    observed_levels : ObservedLevels or None
        The distinct values of a categorical column, or of a numeric one that may be binary.
    """

    total: float
    total_weight: float
    observed_levels: ObservedLevels | None

    @classmethod
    def from_column(
        cls, column: Column, frequencies: FloatArray | None, is_number: bool
    ) -> _CovariateAccumulator:
        if not is_number:
            return cls(0.0, 0.0, ObservedLevels.from_factor(column.factor))
        x = column.to_float64()
        weights = ~np.isnan(x) * (1.0 if frequencies is None else frequencies)
        is_binary = len(np.unique(column.drop_missing().values[:100])) <= 2
        observed_levels = ObservedLevels.from_factor(column.factor) if is_binary else None
        return cls(float(np.nan_to_num(x) @ weights), weights.sum(), observed_levels)

    def __add__(self, other: _CovariateAccumulator) -> _CovariateAccumulator:
        observed_levels = (
            self.observed_levels + other.observed_levels
            if self.observed_levels and other.observed_levels
            else None
        )
        return _CovariateAccumulator(
            self.total + other.total, self.total_weight + other.total_weight, observed_levels
        )


def _accumulate_covariates(
    is_numeric_by_column: Mapping[str, bool], trial_encoder: Encoder | None, batch: Batch
) -> dict[str, _CovariateAccumulator]:
    """Return an accumulator for each column of `batch` that is in `is_numeric_by_column`.

    As in emmeans, a covariate's mean ignores prior weights unless they count binomial trials, in
    which case `trial_encoder` computes them.
    """
    frequencies = (
        batch.frequencies if trial_encoder is None else trial_encoder.compute_weights(batch)
    )
    return {
        name: _CovariateAccumulator.from_column(
            batch.columns[name], frequencies, is_numeric_by_column[name]
        )
        for name in is_numeric_by_column
    }


def _count_mean_weights(fit: Fit) -> int:
    """Return the number of contrast elements for one cell of the grid, over all outcomes."""
    outcome_count = len(fit.family.list_prediction_labels(False)) or 1
    return outcome_count * (len(fit.parametric_solution.parameters) + 1)


class ReferenceGrid:
    """The combinations of predictor values over which a fit's marginal means are averaged.

    The variables in `target_names` index the output table, and all others are averaged over. A
    variable takes its values from `at` if it is listed there. Otherwise a factor takes all of its
    levels, a two-valued covariate both of its values, and any other covariate its mean.

    Attributes
    ----------
    coded_factor_keys : set of str
        Factors whose levels are set directly in the encoder, and not through a column's values.
    template_row : Batch
        One training row, which supplies the columns that are not being varied.
    column_axes : dict of str to GridAxis
        The grid values of every column that is not exclusive to a coded factor.
    target_axes : list of GridAxis
        One axis per target, in the order of `target_names`.
    nested_axes : list of GridAxis
        The factors that take part in nesting and are not targets.
    nesting_weights : ndarray
        Averaging weights, with the dimensions of `target_axes` and then of `nested_axes`.
    """

    def __init__(
        self, fit: Fit, target_names: Sequence[str], at: Mapping[str, object] | None
    ) -> None:
        self.model_spec = model_spec = fit.model_spec
        design = fit.require_training_data("An estimated marginal mean").design
        at_values = parse_at_values(fit, at)
        rows = design.rows
        trial_encoder = design.encoder if fit.family.has_trials else None
        # A factor with an exclusive column is averaged through its coding, without a data pass.
        exclusive_columns = {
            key: find_exclusive_column(model_spec, key) for key in model_spec.factors
        }
        factor_keys_by_name = {name: find_factor_key(model_spec, name) for name in target_names}
        self.coded_factor_keys = {
            factor_key
            for factor_key, column in exclusive_columns.items()
            if column is not None and column not in at_values
        }
        self.coded_factor_keys |= {
            key
            for key in factor_keys_by_name.values()
            if key is not None and exclusive_columns[key] is None
        }
        for name in target_names:
            check_not_absorbed(fit, name)
        used_columns = model_spec.list_node_columns(
            *model_spec.expanded_terms.variables.values(), *model_spec.expanded_terms.offsets
        )
        grid_columns = [
            column_name
            for column_name in used_columns
            if column_name not in map(exclusive_columns.get, self.coded_factor_keys)
        ]
        is_numeric_by_column = {
            column_name: is_continuous(model_spec, column_name)
            for column_name in grid_columns
            if column_name not in at_values
        }
        accumulators = (
            rows.reduce(partial(_accumulate_covariates, is_numeric_by_column, trial_encoder))
            if is_numeric_by_column
            else {}
        )
        self.template_row = rows.first_batch.take_rows(np.zeros(1, int))
        self.column_axes = {
            column_name: GridAxis(
                column_name,
                at_values[column_name]
                if column_name in at_values
                else self._select_grid_values(column_name, accumulators[column_name]),
            )
            for column_name in grid_columns
        }
        self.target_axes = []
        for name, key in factor_keys_by_name.items():
            if key in self.coded_factor_keys:
                self.target_axes.append(
                    GridAxis(exclusive_columns[key] or name, model_spec.factors[key].levels, key)
                )
            else:
                self.target_axes.append(self.column_axes[resolve_variable(fit, name)])
        if len({axis.name for axis in self.target_axes}) < len(target_names):
            raise SettingError(
                f"A variable is repeated among {format_list(target_names)}. Name each only once, "
                "in variable or by."
            )
        if prod(self.shape) * _count_mean_weights(fit) > MAX_CONTRAST_ELEMENTS:
            raise DataError(
                f"A table of {prod(self.shape):,} means is too large. Select fewer levels with at."
            )
        target_keys = [axis.factor_key for axis in self.target_axes]
        self.nesting = FactorNesting.from_fit(fit, self.coded_factor_keys, target_keys)
        self.nested_axes = [
            GridAxis(model_spec.variable_labels[key], model_spec.factors[key].levels, key)
            for key in self.nesting.factor_keys
            if key not in target_keys
        ]
        axis_keys = [axis.factor_key for axis in (*self.target_axes, *self.nested_axes)]
        self.nesting_weights = self.nesting.compute_cell_weights(axis_keys, len(self.target_axes))

    def _select_grid_values(self, name: str, accumulator: _CovariateAccumulator) -> list[Level]:
        """Return the levels of a categorical or two-valued column, or else a list of its mean."""
        if accumulator.observed_levels is not None and (
            not accumulator.total_weight or len(accumulator.observed_levels.levels) <= 2
        ):
            return list_column_levels(self.model_spec, name, accumulator.observed_levels)
        return list(
            self.template_row.columns[name]
            .with_numeric_values(np.array([accumulator.total / accumulator.total_weight]))
            .to_pandas()
        )

    @property
    def shape(self) -> list[int]:
        """Number of levels along each target axis."""
        return [len(axis.levels) for axis in self.target_axes]

    def compute_coefficient_weights(self) -> FloatArray:
        """Return the averaged design row of each target cell, of shape (n_cells, n_columns + 2).

        A row holds the weights on the intercept and the slopes, then the average offset. The cells
        are in C order.
        """
        model_spec = self.model_spec
        weights = np.zeros((*self.shape, model_spec.column_count + 2))
        weights[..., 0] = model_spec.intercept
        for term in model_spec.terms:
            averages = self._average_terms([term], model_spec.list_term_columns(term))
            weights[..., 1:-1][..., term.columns] = averages[..., :-1]
        weights[..., -1:] = self._average_terms(
            [], model_spec.list_node_columns(*model_spec.expanded_terms.offsets)
        )
        return weights.reshape(-1, weights.shape[-1])

    def build_full_design(self) -> tuple[FloatArray, FloatArray]:
        """Return the design at every point of the grid, and the points' averaging weights.

        The shapes are (n_cells, n_points, n_columns + 1), with the offset last, and
        (n_cells, n_points). Raises `DataError` if the grid is too large.
        """
        model_spec, retained_axes = self.model_spec, [*self.target_axes, *self.nested_axes]
        averaged_keys = self.coded_factor_keys - {axis.factor_key for axis in retained_axes}
        averaged_axes = [
            GridAxis(model_spec.variable_labels[key], coding.levels, key)
            for key, coding in model_spec.factors.items()
            if key in averaged_keys
        ]
        averaged_axes += [
            axis
            for axis in self.column_axes.values()
            if len(axis.levels) > 1 and axis not in retained_axes
        ]
        full_grid = copy(self)
        full_grid.target_axes, full_grid.nested_axes = retained_axes + averaged_axes, []
        if (point_count := prod(full_grid.shape)) * model_spec.column_count > MAX_CONTRAST_ELEMENTS:
            raise DataError(
                f"The reference grid of {format_list(axis.name for axis in full_grid.target_axes)} "
                f"has {point_count:,} points, which is too many. Fix some variables with at."
            )
        full_grid.nesting_weights = np.ones([1] * len(full_grid.shape))
        retained_shape, cell_count = full_grid.shape[: len(retained_axes)], prod(self.shape)
        weights = np.broadcast_to(self.nesting_weights, retained_shape).reshape(cell_count, -1)
        weights = weights.repeat(point_count // prod(retained_shape), axis=1)
        design = full_grid.compute_coefficient_weights()[:, 1:].reshape(*weights.shape, -1)
        return design, weights / weights.sum(axis=1, keepdims=True)

    def _average_terms(self, terms: list[Term], column_names: list[str]) -> FloatArray:
        """Average the columns of `terms`, and the offset, over the non-target axes.

        `column_names` lists the data columns to vary. The result broadcasts to
        `(*self.shape, n_term_columns + 1)`, with the offset last.
        """
        model_spec = self.model_spec
        variable_keys = {key for term in terms for key in term.variables}
        retained_axes = [*self.target_axes, *self.nested_axes]
        factor_axes = [axis for axis in retained_axes if axis.factor_key in variable_keys]
        value_axes = [self.column_axes[name] for name in column_names if name in self.column_axes]
        axes = factor_axes + value_axes
        shape = [len(axis.levels) for axis in axes]
        codings = {
            key: model_spec.factors[key] for key in variable_keys & model_spec.factors.keys()
        }
        encoder = Encoder(
            model_spec,
            with_response=False,
            selected_terms=terms,
            fixed_codes={
                key: codings[key].average_code for key in variable_keys & self.coded_factor_keys
            },
            level_proportions={
                key: np.full(len(coding.levels), 1 / len(coding.levels))
                for key, coding in codings.items()
            },
        )
        if prod(shape) * (encoder.dense_column_count + 1) > MAX_CONTRAST_ELEMENTS:
            names = format_list(axis.name for axis in axes)
            raise DataError(
                f"The reference grid of {names} is too large. Select fewer values with at."
            )
        batch, cell_designs = self._build_grid_batch(value_axes), []
        for codes in product(*map(range, shape[: len(factor_axes)])):
            fixed_codes = {
                str(axis.factor_key): code for axis, code in zip(factor_axes, codes, strict=True)
            }
            cell_encoder = replace(encoder, fixed_codes={**encoder.fixed_codes, **fixed_codes})
            cell_designs.append(encode_design_at(cell_encoder, batch).T)
        values = np.reshape(cell_designs, (*shape, -1))
        retained_indices = [axes.index(axis) for axis in retained_axes if axis in axes]
        values = np.moveaxis(values, retained_indices, range(len(retained_indices)))
        values = values.mean(axis=tuple(range(len(retained_indices), len(axes))))
        retained_shape = [len(axis.levels) if axis in axes else 1 for axis in retained_axes]
        values = np.reshape(values, [*retained_shape, -1])
        return self._average_nested_factors(values)

    def _average_nested_factors(self, values: FloatArray) -> FloatArray:
        """Average `values` over `nested_axes`, whose dimensions follow those of the targets."""
        nested_dims = tuple(range(len(self.target_axes), self.nesting_weights.ndim))
        unused_dims = tuple(axis for axis in nested_dims if values.shape[axis] == 1)
        nesting_weights = self.nesting_weights.sum(axis=unused_dims, keepdims=True)
        all_dims, column_dim = list(range(nesting_weights.ndim)), nesting_weights.ndim
        target_dims = all_dims[: len(self.target_axes)]
        return np.asarray(
            np.einsum(
                nesting_weights,
                all_dims,
                values,
                [*all_dims, column_dim],
                [*target_dims, column_dim],
            )
        )

    def _build_grid_batch(self, axes: list[GridAxis]) -> Batch:
        """Return the Cartesian product of `axes`, with the other columns from `template_row`."""
        level_indices = np.indices([len(axis.levels) for axis in axes]).reshape(
            len(axes), -1 if axes else 1
        )
        batch = self.template_row.take_rows(np.zeros(level_indices.shape[1], int))
        for axis, axis_indices in zip(axes, level_indices, strict=True):
            column = build_typed_columns(self.model_spec, {axis.name: axis.levels})[axis.name]
            batch.columns[axis.name] = column.take_rows(axis_indices)
        return batch

    def build_notes(self) -> list[str]:
        """Return notes on what is averaged over and what is held fixed."""
        model_spec, notes = self.model_spec, []
        other_axes = [axis for axis in self.column_axes.values() if axis not in self.target_axes]
        averaged_keys = self.coded_factor_keys.difference(
            axis.factor_key for axis in self.target_axes
        )
        averaged_names = [
            model_spec.variable_labels[key] for key in model_spec.factors if key in averaged_keys
        ]
        averaged_names += [axis.name for axis in other_axes if len(axis.levels) > 1]
        if averaged_names:
            notes.append(
                f"Averaged over {format_list(averaged_names)}, with equal weight on each level."
            )
        notes += self.nesting.build_notes(model_spec)
        if interactions := self._find_averaged_interactions(averaged_names):
            notes.append(
                f"The results average over the interaction {format_list(interactions)}, and may "
                "be misleading. Use by to condition on its other variables."
            )
        fixed_values = [
            f"{axis.name} = {format_level(axis.levels[0])}"
            for axis in other_axes
            if len(axis.levels) == 1
        ]
        if fixed_values:
            notes.append(f"At {format_list(fixed_values)}.")
        return notes

    def _find_averaged_interactions(self, averaged_names: list[str]) -> list[str]:
        """Return the labels of the interactions of a target with a non-nested averaged variable."""
        model_spec, interactions = self.model_spec, []
        target_names = {axis.name for axis in self.target_axes}
        nested_names = {
            model_spec.variable_labels[nested_keys[-1]]
            for nested_keys in self.nesting.occupancy_masks
        }
        for term in model_spec.terms:
            names = {
                *model_spec.list_term_columns(term),
                *map(model_spec.variable_labels.get, term.variables),
            }
            is_interaction = len(term.variables) > 1
            if (
                is_interaction
                and names & target_names
                and names & (set(averaged_names) - nested_names)
            ):
                interactions.append(term.label)
        return interactions


def parse_target_names(fit: Fit, variable: str | Sequence[str]) -> list[str]:
    """Return the names in `variable`: one name, a sequence, or an interaction such as `a:b`."""
    model_spec = fit.model_spec
    if not (names := as_name_list(variable)):
        raise SettingError("variable must name at least one variable of the model.")
    first_name = str(names[0])
    if len(names) == 1 and ":" in first_name and first_name not in model_spec.column_types:
        if (term := model_spec.find_term(first_name)) is not None:
            return [model_spec.variable_labels[key] for key in term.variables]
        if set(first_name.split(":")) <= model_spec.column_types.keys():
            return first_name.split(":")
    return names


def compute_fixed_effect_weights(absorbed_effects: AbsorbedEffects) -> tuple[list[FloatArray], str]:
    """Return each factor's averaging weights, of shape (n_levels, 1), and a note describing them.

    The levels get equal weights. If all effects are finite and that average is not estimable,
    they are weighted by their proportions in the data instead.
    """
    masks = [
        weights[:, None] > 0
        for weights in absorbed_effects.prior_weights or absorbed_effects.level_weights
    ]
    equal_weights = [mask / mask.sum() for mask in masks]
    has_infinite_effects = sum(map(np.sum, masks)) > sum(map(np.sum, absorbed_effects.has_rows))
    if has_infinite_effects or absorbed_effects.is_estimable(equal_weights).all():
        return equal_weights, "Averaged over the fixed effects, with equal weight on each level."
    note = "The fixed effects are nested or not connected, so they are averaged over the rows."
    return [proportions[:, None] for proportions in absorbed_effects.level_proportions], note
