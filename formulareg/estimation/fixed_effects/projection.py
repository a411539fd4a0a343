"""Projection of the design columns and the response onto the fixed effects.

By the Frisch-Waugh-Lovell theorem, least squares on the residuals of this projection (the *within*
transformation) gives the same slopes as a model with a dummy variable for every level.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import combinations, repeat
from typing import Protocol

import numpy as np
lazy from scipy import sparse

from formulareg.design.blocks import Block
from formulareg.design.column_blocks import CodedColumns, Matrix
from formulareg.errors import NotAvailableError
from formulareg.estimation.fixed_effects.level_basis import LevelBasis
from formulareg.estimation.fixed_effects.normal_equations import (
    MAX_INVERTED_LEVELS,
    CrossTables,
    EffectColumns,
    square_entries,
)
from formulareg.estimation.moments import Moments
from formulareg.formula.varying_slopes import VaryingSlopes
from formulareg.runtime.merging import TieredMerger
from formulareg.type_aliases import FloatArray, IndexArray, MaskArray

# The accuracy of a demeaned column, relative to its spread before the projection.
PROJECTION_RTOL = 1e-8
_MAX_DENSE_ELEMENTS = 2**22
# Below this ratio of within to total variance, subtracting the explained cross-products loses too
# many digits, so the within moments are computed in a second pass.
_MIN_WITHIN_VARIANCE_RATIO = 1e-4
# A random null vector changes an estimable sum of effects by less than this.
_ESTIMABILITY_TOLERANCE = 1e-5

type _FactorSums = tuple[FloatArray, ...]


class ReduceFunction(Protocol):
    """A pass over a fixed set of rows."""

    def __call__[T](self, task: Callable[[Block], T], /) -> T:
        """Run `task` on every block, and return the results merged in row order."""


@dataclass(frozen=True, eq=False)
class AbsorbedEffects:
    """The fixed effects of every design column and of the response.

    A variable's projection at a row is the sum of its effects at the row's levels. Per-factor
    sequences are in formula order, except inside `cross_tables`. An unseen level has code -1,
    which selects the extra last entry of the arrays of length n_levels + 1. A factor with varying
    slopes has n_effects adjacent entries for each level in `cross_tables`, `level_values` and the
    arguments and results of `solve_level_sums` and `is_estimable`.

    Attributes
    ----------
    factor_order : tuple of int
        The formula position of each factor of `cross_tables`, from most levels to fewest.
    cross_tables : CrossTables
        The normal equations of the effects.
    level_values : tuple of ndarray of shape (n_columns + 1, n_levels + 1)
        The effects of each factor, followed by their weighted average over the levels.
    total_moments : Moments
        The moments before the projection.
    prior_weights : tuple of ndarray of shape (n_levels,)
        The prior weight of each level if `cross_tables` holds IRLS working weights, else empty.
    non_singleton_level_masks : tuple of ndarray of shape (n_levels,)
        Masks that exclude the levels of singletons. Empty if there are no singletons.
    has_tabulated_rank : bool
        Whether `rank` comes from `cross_tables`. If False, the only redundancy that it accounts
        for is the constant that the factors share.
    level_bases : tuple of LevelBasis or None
        The columns of each factor with varying slopes, and None for the others. Empty if none has.
    """

    factor_order: tuple[int, ...]
    cross_tables: CrossTables
    level_values: tuple[FloatArray, ...]
    total_moments: Moments
    prior_weights: tuple[FloatArray, ...] = ()
    non_singleton_level_masks: tuple[MaskArray, ...] = ()
    has_tabulated_rank: bool = False
    level_bases: tuple[LevelBasis | None, ...] = ()

    @classmethod
    def from_blocks(
        cls,
        reduce: ReduceFunction,
        level_counts: Sequence[int],
        origin: FloatArray,
        row_count: int,
        varying_slopes: Sequence[VaryingSlopes] = (),
    ) -> tuple[AbsorbedEffects, Moments]:
        """Estimate the effects, and return them with the moments of the demeaned variables.

        This takes one pass over the data, or two if the effects explain nearly all the variance of
        some combination of the variables. Each factor with varying slopes adds at least two.

        Parameters
        ----------
        reduce : callable
            Runs a task on every block and sums the results.
        level_counts : sequence of int
            The number of levels of each factor.
        origin : ndarray of shape (n_columns + 1,)
            A point near the means, which is subtracted to limit cancellation.
        row_count : int
            The number of rows, which limits the size of a dense cross-tabulation.
        varying_slopes : sequence of VaryingSlopes
            The slopes of each factor, or empty if there are none.
        """
        bases = [
            LevelBasis.from_blocks(reduce, k, level_counts[k])
            if varying_slopes and varying_slopes[k].variables
            else None
            for k in range(len(level_counts))
        ]
        slope_masks = list(map(_build_slope_mask, level_counts, bases, strict=True))
        factor_order = tuple(
            np.argsort([-len(mask) for mask in slope_masks], kind="stable").tolist()
        )
        task = partial(
            _accumulate_level_sums,
            factor_order,
            level_counts,
            bases,
            origin,
            min(2 * row_count, _MAX_DENSE_ELEMENTS),
        )
        column_weights, column_sums, raw_level_sums, mergers, moments = reduce(task)
        cross_tables = CrossTables(
            column_weights,
            tuple(merger.merge_tiers() for merger in mergers),
            tuple(slope_masks[k] for k in factor_order) if varying_slopes else (),
        )
        shift = moments.means
        level_sums = [
            (factor_sums - np.outer(shift, sums)).T
            for factor_sums, sums in zip(raw_level_sums, column_sums or column_weights, strict=True)
        ]
        column_norms = np.sqrt(np.abs(moments.cross.diagonal()))
        solutions, explained_gram = cross_tables.solve(
            list(map(np.ascontiguousarray, level_sums)), column_norms
        )
        # The first factor with intercepts takes back the constant that was subtracted.
        index, k = next((i, k) for i, k in enumerate(factor_order) if not slope_masks[k][0])
        solutions[index][:: len(slope_masks[k]) // level_counts[k]] += origin + shift
        level_values = [
            _append_average_level(
                solutions[index], basis.level_weights if basis else column_weights[index], basis
            )
            for index, basis in zip(np.argsort(factor_order), bases, strict=True)
        ]
        absorbed_effects = cls(
            factor_order,
            cross_tables,
            tuple(level_values),
            replace(moments, origin=moments.origin + origin),
            has_tabulated_rank=True,
            level_bases=tuple(bases) if varying_slopes else (),
        )
        within_gram = moments.cross - explained_gram
        column_scales = np.where(column_norms > 0, column_norms, 1.0)
        min_eigenvalue = np.linalg.eigvalsh(within_gram / np.outer(column_scales, column_scales))[0]
        if min_eigenvalue < _MIN_WITHIN_VARIANCE_RATIO:
            return absorbed_effects, reduce(partial(_compute_within_moments, absorbed_effects))
        zeros = np.zeros(len(origin))
        return absorbed_effects, replace(
            moments, origin=zeros, shift=zeros[:, None], cross=within_gram
        )

    @property
    def level_weights(self) -> list[FloatArray]:
        """The total least-squares weight of each level, (n_levels,) for each factor."""
        pairs = zip(self.column_weights, self.bases, strict=True)
        return [basis.level_weights if basis else weights for weights, basis in pairs]

    @property
    def column_weights(self) -> list[FloatArray]:
        """The diagonal of D'WD, (n_levels * n_effects,) for each factor."""
        return self._to_formula_order(self.cross_tables.level_weights)

    @property
    def bases(self) -> tuple[LevelBasis | None, ...]:
        """`level_bases`, with an entry for every factor."""
        return self.level_bases or (None,) * len(self.factor_order)

    def _to_formula_order(self, size_ordered_arrays: Sequence[FloatArray]) -> list[FloatArray]:
        return [
            size_ordered_arrays[self.factor_order.index(factor)]
            for factor in range(len(self.factor_order))
        ]

    @cached_property
    def has_rows(self) -> list[MaskArray]:
        """Masks of the levels with training rows, (n_levels + 1,) for each factor.

        The last entry, for unseen levels, is False.
        """
        return [np.append(weights > 0, False) for weights in self.level_weights]

    @cached_property
    def is_reported(self) -> list[MaskArray]:
        """The masks of `has_rows`, with the levels of singletons also False."""
        if not self.non_singleton_level_masks:
            return self.has_rows
        pairs = zip(self.has_rows, self.non_singleton_level_masks, strict=True)
        return [has_rows & np.append(is_counted, False) for has_rows, is_counted in pairs]

    @cached_property
    def level_counts(self) -> list[int]:
        """The number of levels of each factor, excluding empty levels and those of singletons."""
        return [int(np.count_nonzero(mask)) for mask in self.is_reported]

    @property
    def rank(self) -> int:
        """The degrees of freedom that the effects absorb, including the constant."""
        if self.has_tabulated_rank:
            return self.cross_tables.rank
        return 1 + sum(level_count - 1 for level_count in self.level_counts)

    @cached_property
    def level_proportions(self) -> list[FloatArray]:
        """The weights that define each factor's average effect; each (n_levels,), summing to 1."""
        pairs = zip(self.prior_weights or self.level_weights, self.has_rows, strict=True)
        weights = [prior * has_rows[:-1] for prior, has_rows in pairs]
        return [level_weights / level_weights.sum() for level_weights in weights]

    def with_prior_weights(self, prior_weights: tuple[FloatArray, ...]) -> AbsorbedEffects:
        """Return these effects with each factor's average weighted by `prior_weights`."""
        reweighted = replace(self, prior_weights=prior_weights)
        factors = zip(self.level_values, reweighted.level_proportions, self.bases, strict=True)
        level_values = tuple(
            _append_average_level(
                values[:, : -basis.effect_count if basis else -1].T, proportions, basis
            )
            for values, proportions, basis in factors
        )
        return replace(reweighted, level_values=level_values)

    def mask_singletons(self, block: Block) -> Block:
        """Return `block` with the levels of singletons recoded as unseen."""
        if not self.non_singleton_level_masks:
            return block
        pairs = zip(self.non_singleton_level_masks, block.fixed_effect_codes, strict=True)
        return replace(
            block,
            fixed_effect_codes=tuple(np.where(mask[codes], codes, -1) for mask, codes in pairs),
        )

    def solve_level_sums(
        self, level_sums: Sequence[FloatArray]
    ) -> tuple[list[FloatArray], FloatArray]:
        """Solve D'WD a = c for the dummy variables D, and return a and the (k, k) matrix c'a.

        `level_sums` is c split by factor, with an array of shape (n_levels, k) for each. The
        solution a is split in the same way.
        """
        ordered_sums = [level_sums[factor] for factor in self.factor_order]
        pairs = zip(ordered_sums, self.cross_tables.inverse_weights, strict=True)
        rhs_norms = np.sqrt(
            sum((c**2 * inverse_weights).sum(axis=0) for c, inverse_weights in pairs)
        )
        solutions, products = self.cross_tables.solve(ordered_sums, rhs_norms)
        return self._to_formula_order(solutions), products

    def is_estimable(self, loadings: Sequence[FloatArray]) -> MaskArray:
        """Return a mask of shape (k,) of the linear combinations of effects that are estimable.

        `loadings` has an array of shape (n_levels, k) for each factor. A combination must put no
        weight on an empty level, and be orthogonal to the null space of the dummy variables.
        """
        has_empty_levels = [
            weights.reshape(len(mask) - 1, -1, weights.shape[1])[~mask[:-1]].any(axis=(0, 1))
            for weights, mask in zip(loadings, self.has_rows, strict=True)
        ]
        is_estimable = ~np.any(has_empty_levels, 0)
        if len(loadings) > 1:
            pairs = zip(loadings, self._null_space_samples, strict=True)
            changes = np.abs(sum(weights.T @ vectors[: len(weights)] for weights, vectors in pairs))
            tolerances = _ESTIMABILITY_TOLERANCE * np.abs(loadings[0]).sum(axis=0)
            is_estimable &= changes.max(axis=1) <= tolerances
        return np.asarray(is_estimable)

    def build_columns(self, block: Block) -> list[EffectColumns]:
        """Return the columns of each factor at the rows of `block`; none if it is demeaned."""
        return _build_columns(list(map(len, self.level_weights)), self.bases, block)

    def sum_factor_variances(
        self, block: Block, score_covariances: Sequence[Matrix] = ()
    ) -> FloatArray:
        """Return the sum over the factors of the variance of each training row's effect.

        Each variance treats the other factors as known. It is a sandwich if `score_covariances` has
        the covariance of each factor's scores. The shape is (n_rows,).
        """
        variances = np.zeros(len(block))
        inverse_weights = self._to_formula_order(self.cross_tables.inverse_weights)
        for factor, columns in enumerate(self.build_columns(block)):
            if score_covariances:
                loadings = columns.to_matrix() * inverse_weights[factor].T
                variances += (loadings * (loadings @ score_covariances[factor])).sum(axis=1)
            else:
                variances += square_entries(columns).matvec(inverse_weights[factor][:, 0])
        return variances

    def demean_block(self, block: Block) -> Block:
        """Subtract the effects from `block.values` in place, and return `block`.

        This clears `block.fixed_effect_codes`, so a second call has no effect.
        """
        for level_values, factor in zip(self.level_values, self.build_columns(block), strict=False):
            for column, column_effects in zip(block.values, level_values, strict=True):
                column -= factor.matvec(column_effects)
        block.fixed_effect_codes = ()
        return block

    def compute_contribution(self, block: Block, coefficients: FloatArray) -> FloatArray | int:
        """Return the projection of [X, y] @ `coefficients` onto the effects, at each row.

        `coefficients` has shape (n_columns + 1,) or (n_columns + 1, k), and the result (n_rows,) or
        (n_rows, k). The result is the scalar 0 if `block` is already demeaned.
        """
        pairs = zip(self.level_values, self.build_columns(block), strict=False)
        # Multiply per row or per level, whichever are fewer.
        if len(block) < sum(self.level_counts) and not self.level_bases:
            return sum(
                values.take(factor.codes, axis=1).T @ coefficients for values, factor in pairs
            )
        return sum(factor.matvec(values.T @ coefficients) for values, factor in pairs)

    def has_unseen_level(self, block: Block) -> MaskArray:
        """Return a mask of shape (n_rows,) of the rows with a level that has no training rows."""
        seen_masks = [
            has_rows[codes]
            for has_rows, codes in zip(self.has_rows, block.fixed_effect_codes, strict=True)
        ]
        return np.asarray(~np.all(seen_masks, axis=0))

    def is_disconnected(self, block: Block) -> MaskArray:
        """Return a mask of shape (n_rows,) of the rows whose sum of effects is not estimable.

        With two factors, these are the rows whose levels are in different connected components of
        the training data. So is a row that needs a slope that its level's rows do not determine. An
        unseen level is treated as the average of its factor's levels.
        """
        mask = np.zeros(len(block), bool)
        for basis, codes, variables in zip(
            self.level_bases, block.fixed_effect_codes, block.slope_variables, strict=False
        ):
            if basis and variables:
                mask |= basis.needs_missing_slope(codes, variables.values)
        if len(block.fixed_effect_codes) > 1:
            pairs = zip(self._null_space_samples, self.build_columns(block), strict=True)
            changes = sum(factor.matvec(null_vectors) for null_vectors, factor in pairs)
            mask |= (np.abs(changes) > _ESTIMABILITY_TOLERANCE).any(axis=1)
        return mask

    @cached_property
    def _null_space_samples(self) -> list[FloatArray]:
        """Two random vectors in the null space of the dummies, (n_levels + 1, 2) for each factor.

        Adding one to the effects changes no training row, but almost surely changes any
        non-estimable combination.
        """
        rng, cross_tables = np.random.default_rng(0), self.cross_tables
        shifts = [rng.normal(size=(len(weights), 2)) for weights in cross_tables.level_weights]
        projections, _ = cross_tables.solve(
            cross_tables.matvec(shifts), np.full(2, cross_tables.level_weights[0].sum() ** 0.5)
        )
        null_vectors = self._to_formula_order(
            list(map(operator.sub, shifts, projections, strict=True))
        )
        return [
            np.ascontiguousarray(_append_average_level(*arguments).T)
            for arguments in zip(null_vectors, self.level_proportions, self.bases, strict=True)
        ]

    @property
    def has_leverages(self) -> bool:
        """Whether there are few enough levels for `compute_leverages` to be exact."""
        return self.cross_tables.reduced_size <= MAX_INVERTED_LEVELS

    def require_leverages(self, purpose: str) -> None:
        """Raise `NotAvailableError` unless `has_leverages`. `purpose` begins the message."""
        if not self.has_leverages:
            raise NotAvailableError(
                f"{purpose} requires leverages. They are computed for at most "
                f"{MAX_INVERTED_LEVELS:,} fixed-effect levels outside the largest factor, and "
                f"this model has {self.cross_tables.reduced_size:,}."
            )

    def compute_leverages(self, block: Block) -> FloatArray:
        """Return the leverage due to the effects, of shape (n_rows,), for rows of unit weight.

        Unless `has_leverages`, only the largest factor is counted, which gives a lower bound.
        """
        factors = [
            replace(factor, codes=np.where(has_rows[factor.codes], factor.codes, -1))
            for has_rows, factor in zip(self.has_rows, self.build_columns(block), strict=True)
        ]
        factor_order = self.factor_order[: None if self.has_leverages else 1]
        return self.cross_tables.compute_leverages(
            [factors[k] for k in factor_order], [self._averaging_matrices[k] for k in factor_order]
        )

    @cached_property
    def _averaging_matrices(self) -> list[FloatArray]:
        """The weights that give the effects of an unseen level, (n_levels, n_effects) by factor."""
        return [
            basis.build_averaging_matrix(proportions) if basis else proportions[:, None]
            for proportions, basis in zip(self.level_proportions, self.bases, strict=True)
        ]

    def solve_leverages(self, block: Block) -> FloatArray:
        """Return exact unit-weight leverages, of shape (n_rows,), for any number of levels.

        This solves the normal equations once per row, so `block` should be small.
        """
        indicators = [factor.to_matrix().T.toarray("C") for factor in self.build_columns(block)]
        return np.asarray(self.solve_level_sums(indicators)[1].diagonal())

    def select_columns(self, column_indices: IndexArray) -> AbsorbedEffects:
        """Return the effects of the variables at `column_indices`, ending with the response."""
        level_values = tuple(factor_values[column_indices] for factor_values in self.level_values)
        return replace(
            self,
            level_values=level_values,
            total_moments=self.total_moments.select_columns(column_indices),
        )


def _append_average_level(
    level_effects: FloatArray, weights: FloatArray, basis: LevelBasis | None
) -> FloatArray:
    """Transpose `level_effects` to shape (k, n_levels + 1), appending the weighted average.

    Levels of zero weight also get the average. With a `basis`, each level has several effects.
    """
    if basis is not None:
        average = basis.build_averaging_matrix(weights).T @ level_effects
        effects = np.vstack([level_effects, average])
        effects.reshape(-1, *average.shape)[np.flatnonzero(weights <= 0)] = average
        return np.ascontiguousarray(effects.T)
    values = np.empty((level_effects.shape[1], len(weights) + 1))
    values[:, :-1], values[:, -1] = level_effects.T, weights @ level_effects / weights.sum()
    values[:, np.flatnonzero(weights <= 0)] = values[:, -1:]
    return values


def _build_slope_mask(level_count: int, basis: LevelBasis | None) -> MaskArray:
    """Return a mask of shape (n_levels * n_effects,) of a factor's columns that are slopes."""
    if basis is None:
        return np.zeros(level_count, bool)
    return np.tile(np.arange(basis.effect_count) >= basis.has_intercept, level_count)


def _build_columns(
    level_counts: Sequence[int], bases: Sequence[LevelBasis | None], block: Block
) -> list[EffectColumns]:
    return [
        basis.build_columns(codes, variables.values)
        if basis and variables
        else CodedColumns(codes, level_count)
        for codes, level_count, basis, variables in zip(
            block.fixed_effect_codes,
            level_counts,
            bases,
            block.slope_variables or repeat(None),
            strict=False,
        )
    ]


def _cross_tabulate(
    first: EffectColumns, second: EffectColumns, weights: FloatArray | None, max_dense_elements: int
) -> Matrix:
    """Return the cross-products of two factors, as a CSR array above `max_dense_elements`."""
    if isinstance(first, CodedColumns) and isinstance(second, CodedColumns):
        return first.cross_tabulate(second, weights, max_dense_elements)
    table = sparse.csr_array(second.compute_cross_products(first, weights).T)
    return table.toarray() if math.prod(table.shape) <= max_dense_elements else table


def _accumulate_level_sums(
    factor_order: Sequence[int],
    level_counts: Sequence[int],
    bases: Sequence[LevelBasis | None],
    origin: FloatArray,
    max_dense_elements: int,
    block: Block,
) -> tuple[_FactorSums, _FactorSums, _FactorSums, tuple[TieredMerger[Matrix], ...], Moments]:
    """Return the diagonal of D'WD, D'W1, [X y]'WD, the cross-tables and the moments of `block`.

    Without slopes, D'W1 equals the diagonal and is omitted. The factors are in `factor_order`, and
    the values are relative to `origin`. Overwrites `block.values`.
    """
    columns = _build_columns(level_counts, bases, block)
    factors = [columns[k] for k in factor_order]
    block.values -= origin[:, None]
    weighted_values = block.values if block.weights is None else block.values * block.weights
    tables = (
        _cross_tabulate(first_factor, second_factor, block.weights, max_dense_elements)
        for first_factor, second_factor in combinations(factors, 2)
    )
    return (
        tuple(square_entries(factor).sum_rows(block.weights) for factor in factors),
        tuple(factor.sum_rows(block.weights) for factor in factors if any(bases)),
        tuple(factor.left_multiply(weighted_values) for factor in factors),
        tuple(TieredMerger(operator.add, (table,)) for table in tables),
        Moments.from_block(block),
    )


def _compute_within_moments(absorbed_effects: AbsorbedEffects, block: Block) -> Moments:
    return Moments.from_block(absorbed_effects.demean_block(block))
