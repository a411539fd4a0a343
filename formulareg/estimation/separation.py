"""Rules that describe separation in a GLM.

A row is separated if its likelihood keeps increasing as some coefficients diverge. Such rows stay
in the model, with a linear predictor of plus or minus infinity; only the linear algebra omits
them. A *rule* maps each row to the sign of that limit, or to 0 if it does not separate the row.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import TYPE_CHECKING

import numpy as np

from formulareg.design.blocks import Block
from formulareg.families.family import Family
from formulareg.runtime.arrays import Array, scatter_rows
from formulareg.type_aliases import FloatArray, IndexArray, MaskArray

if TYPE_CHECKING:
    from formulareg.estimation.solution import Linear


@dataclass(frozen=True, eq=False)
class SeparatingDirection:
    """A rule that separates the rows where a linear function exceeds `threshold` in magnitude.

    Attributes
    ----------
    threshold : float
        The largest absolute value of the function in a row that is not separated.
    level_values : tuple of ndarray of shape (n_levels + 1,)
        The contribution of each level of each fixed effect. The last entry is for unseen levels.
        A second axis, if any, has the coefficients of the level's `SlopeVariables`.
    intercept : float
        The constant term of the function.
    slopes : ndarray of shape (n_columns,) or None
        None if the function depends only on the fixed effects.
    """

    threshold: float
    level_values: tuple[FloatArray, ...] = ()
    intercept: float = 0.0
    slopes: FloatArray | None = None

    def evaluate_rows(self, block: Block) -> FloatArray:
        """Return the value of the linear function at each row, of shape (n_rows,)."""
        values = np.full(len(block), self.intercept)
        if self.slopes is not None:
            values += block.matvec(self.slopes)
        factors = zip_longest(self.level_values, block.fixed_effect_codes, block.slope_variables)
        for level_values, codes, variables in factors:
            effects = level_values[codes]
            values += (
                np.vecdot(effects, variables.values.T)
                if variables and effects.ndim > 1
                else effects
            )
        return values

    def compute_signs(self, block: Block) -> Array:
        """Return the sign of each row's limit, or 0 if it is not separated; shape (n_rows,)."""
        values = self.evaluate_rows(block)
        return np.asarray(np.sign(values) * (np.abs(values) > self.threshold))


@dataclass(frozen=True, eq=False)
class SeparatedCells:
    """A rule that separates rows by their levels in two fixed effects.

    The levels are grouped into strongly connected components, and a *cell* is a pair of
    components, one for each factor.

    Attributes
    ----------
    factor_indices : tuple of int
        The positions of the two fixed effects in the formula.
    components : tuple of ndarray of shape (n_levels + 1,)
        The component of each level of each factor. The last entry, -1, is for unseen levels.
    cell_ids : ndarray of shape (n_cells,)
        The sorted ids of the separated cells, from `encode_cells`.
    signs : ndarray of shape (n_cells,)
        The sign of the limit in each separated cell.
    """

    factor_indices: tuple[int, int]
    components: tuple[IndexArray, IndexArray]
    cell_ids: IndexArray
    signs: IndexArray

    def compute_signs(self, block: Block) -> Array:
        """Return the sign of each row's limit, or 0 if it is not separated; shape (n_rows,)."""
        cell_ids = encode_cells(
            self.components, [block.fixed_effect_codes[factor] for factor in self.factor_indices]
        )
        indices = np.minimum(np.searchsorted(self.cell_ids, cell_ids), len(self.cell_ids) - 1)
        return np.asarray(self.signs[indices] * (self.cell_ids[indices] == cell_ids))


def encode_cells(components: Sequence[IndexArray], level_codes: Sequence[IndexArray]) -> IndexArray:
    """Return an int64 id for each row's pair of components, of shape (n_rows,).

    For each of two factors, `components` maps levels to components and `level_codes` has the
    level of each row.
    """
    first_components, second_components = (
        labels[codes] for labels, codes in zip(components, level_codes, strict=True)
    )
    return np.asarray(first_components.astype(np.int64) * 2**32 + second_components)


type SeparationRule = SeparatingDirection | SeparatedCells


def compute_signs(rules: Sequence[SeparationRule], block: Block) -> IndexArray:
    """Return each rule's sign for each row, of shape (n_rules, n_rows)."""
    return np.array([rule.compute_signs(block) for rule in rules], int)


def is_not_separated(rules: Sequence[SeparationRule], block: Block) -> MaskArray:
    """Return a mask of shape (n_rows,) of the rows that none of `rules` separates."""
    return np.asarray(~compute_signs(rules, block).any(axis=0))


def list_conflicts(rules: Sequence[SeparationRule], block: Block) -> list[tuple[int, ...]]:
    """Return the distinct sign patterns, one sign per rule, of the rows with both -1 and 1."""
    signs = compute_signs(rules, block)
    return list(set(map(tuple, signs[:, np.ptp(signs, axis=0) == 2].T.tolist())))


@dataclass(frozen=True, eq=False)
class Separation:
    """The separation found in a fit, and what omitting the separated rows removed from it.

    Attributes
    ----------
    rules : tuple of SeparationRule
        The rules in order of detection. Each was found among the rows that the earlier ones left.
    observation_count : int
        The number of separated observations.
    column_rank, fixed_effects_rank : int
        The rank that the separated rows add to the columns and to the fixed effects.
    conflicts : tuple of tuple of int
        The result of `list_conflicts` on the training rows.
    dependency_fit : Linear or None
        Holds the linear dependencies over all training rows, including the separated ones. None
        if there are no dependencies.
    """

    rules: tuple[SeparationRule, ...]
    observation_count: int
    column_rank: int
    fixed_effects_rank: int
    conflicts: tuple[tuple[int, ...], ...]
    dependency_fit: Linear | None

    def expand_columns(self, column_indices: IndexArray, column_count: int) -> Separation:
        """Re-index from the columns at `column_indices` to a design of `column_count` columns."""
        rules = tuple(
            replace(rule, slopes=scatter_rows(rule.slopes, column_indices, column_count))
            if isinstance(rule, SeparatingDirection) and rule.slopes is not None
            else rule
            for rule in self.rules
        )
        dependency_fit = self.dependency_fit and self.dependency_fit.expand_columns(
            column_indices, column_count
        )
        return replace(self, rules=rules, dependency_fit=dependency_fit)

    def find_limit_signs(self, solution: Linear, block: Block) -> IndexArray:
        """Return -1 or 1 where a row's mean is at its lower or upper bound, and 0 elsewhere.

        The shape is (n_rows,). A row takes the sign of the first rule that separates it. The sign
        is 0 if the finite coefficients of `solution` determine the row, or if the row violates a
        linear dependency that holds in all training rows.
        """
        patterns = compute_signs(self.rules, block)
        signs = patterns[(patterns != 0).argmax(axis=0), np.arange(len(block))]
        # If rules disagree, the first takes precedence only for a pattern seen in training.
        for row in np.flatnonzero(np.ptp(patterns, axis=0) == 2):
            signs[row] *= tuple(patterns[:, row]) in self.conflicts
        if np.isinf(solution.family.separation_bounds[1]):
            signs = np.minimum(signs, 0)
        row_indices = np.flatnonzero(signs)
        if len(row_indices):
            candidates = block.take_rows(row_indices)
            signs[row_indices] *= ~solution.is_estimable(candidates)
            if self.dependency_fit is not None:
                violations = self.dependency_fit.find_row_violations(candidates)
                signs[row_indices] *= ~violations.any(axis=1)
        return np.asarray(signs)


def compute_bound_signs(family: Family, response: FloatArray) -> FloatArray:
    """Return 1 where `response` is at the upper bound of `family`, -1 at the lower, else 0."""
    lower, upper = family.separation_bounds
    return np.asarray((response >= upper).astype(float) - (response <= lower))
