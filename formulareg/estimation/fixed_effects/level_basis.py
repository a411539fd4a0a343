"""An orthogonal basis for the intercept and slopes of each level of a fixed effect.

In this basis a factor's block of the normal equations is diagonal, as it is for dummy variables, so
the same solver applies. Centering within levels also keeps a year or a timestamp accurate.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from formulareg.design.blocks import Block, SlopeVariables
from formulareg.design.column_blocks import SlopeColumns, sum_by_code
from formulareg.linalg.cholesky import ROUNDING_RTOL
from formulareg.type_aliases import FloatArray, IndexArray, MaskArray

if TYPE_CHECKING:
    from formulareg.estimation.fixed_effects.projection import ReduceFunction

# If elimination leaves less of a column's sum of squares, the rest is recomputed from the rows.
_MIN_PIVOT_RATIO = 1e-4
_MAX_PASSES = 10
_ESTIMABILITY_RTOL = 1e-12


@dataclass(frozen=True, eq=False)
class LevelBasis:
    """The columns `transforms[level] @ (v - origins[level])` for a row's n_effects variables v.

    They are orthogonal within each level, and have a weighted mean square of 1. The last entry of
    the first three arrays is for unseen levels. It has the identity transform, as empty levels do.

    Attributes
    ----------
    origins : ndarray of shape (n_levels + 1, n_effects)
        The means of the slope variables if there is an intercept, and otherwise zero.
    transforms : ndarray of shape (n_levels + 1, n_effects, n_effects)
        Lower triangular matrices.
    is_kept : ndarray of shape (n_levels + 1, n_effects)
        False for a column that is zero in all training rows of its level, so has no effect.
    level_weights : ndarray of shape (n_levels,)
        The total weight of each level.
    has_intercept : bool
        Whether the first variable is the constant.
    """

    origins: FloatArray
    transforms: FloatArray
    is_kept: MaskArray
    level_weights: FloatArray
    has_intercept: bool

    @classmethod
    def from_blocks(cls, reduce: ReduceFunction, factor: int, level_count: int) -> LevelBasis:
        """Orthogonalize the variables of fixed effect number `factor`, in two or more passes."""
        weights, sums, squares, intercept_count = reduce(
            partial(_sum_variables, factor, level_count)
        )
        has_rows, effect_count = np.append(weights > 0, False), len(sums)
        origins = np.tile(sums.sum(axis=1) / weights.sum(), (level_count + 1, 1))
        origins[has_rows] = (sums[:, weights > 0] / weights[weights > 0]).T
        origins[:, : 1 if intercept_count else None] = 0
        transforms = np.tile(np.eye(effect_count), (level_count + 1, 1, 1))
        basis = cls(origins, transforms, np.ones(origins.shape, bool), weights, intercept_count > 0)
        norms = np.sqrt(squares.T)
        for _ in range(_MAX_PASSES):
            grams = reduce(partial(_sum_grams, factor, basis))
            error_bounds = ROUNDING_RTOL * np.matvec(np.abs(transforms[:-1]), norms)
            pivots, is_resolved = _orthogonalize(grams, transforms[:-1], error_bounds**2)
            if is_resolved:
                break
        is_kept = pivots > 0
        mean_squares = np.divide(pivots, weights[:, None], out=np.ones_like(pivots), where=is_kept)
        transforms[:-1] /= np.sqrt(mean_squares)[:, :, None]
        return replace(basis, is_kept=np.pad(is_kept, ((0, 1), (0, 0))) | ~has_rows[:, None])

    @property
    def effect_count(self) -> int:
        """The number of columns of each level."""
        return int(self.origins.shape[1])

    def evaluate_rows(self, codes: IndexArray, variables: FloatArray) -> FloatArray:
        """Return all columns, kept or not. The shape is (n_effects, n_rows), as for `variables`."""
        deviations = variables - self.origins.take(codes, axis=0).T
        transforms = self.transforms.take(codes, axis=0)
        return np.asarray(np.einsum("nij,jn->in", transforms, deviations, order="C"))

    def build_columns(self, codes: IndexArray, variables: FloatArray) -> SlopeColumns:
        """Return the columns of rows with `codes`, with zero for those that are not kept."""
        values = self.evaluate_rows(codes, variables)
        values *= self.is_kept.take(codes, axis=0).T
        return SlopeColumns(codes, len(self.level_weights), values)

    def needs_missing_slope(self, codes: IndexArray, variables: FloatArray) -> MaskArray:
        """Return a mask of shape (n_rows,) of the rows that are nonzero in a column not kept."""
        mask = ~self.is_kept.all(axis=1)[codes]
        codes, variables = codes[mask], variables[:, mask]
        magnitudes = np.matvec(
            np.abs(self.transforms[codes]), np.abs(variables.T) + np.abs(self.origins[codes])
        )
        is_nonzero = (
            np.abs(self.evaluate_rows(codes, variables).T) > _ESTIMABILITY_RTOL * magnitudes
        )
        mask[mask] = (is_nonzero & ~self.is_kept[codes]).any(axis=1)
        return np.asarray(mask)

    def compute_coefficients(self, effects: FloatArray) -> FloatArray:
        """Convert `effects` on the columns to coefficients of the original variables.

        `effects` has shape ((n_levels + 1) * n_effects,), and the result (n_levels + 1, n_effects).
        """
        conversions = self._build_conversions(np.zeros(self.effect_count))
        return np.asarray(np.vecmat(effects.reshape(self.origins.shape), conversions))

    def build_averaging_matrix(self, weights: FloatArray) -> FloatArray:
        """Return the map from all effects to those of an unseen level, (n_columns, n_effects).

        That level has the average coefficients, weighted by `weights`, of the levels where all are
        estimable, if there are any.
        """
        complete_weights = weights * self.is_kept[:-1].all(axis=1)
        weights = complete_weights if complete_weights.any() else weights
        conversions = self._build_conversions(self.origins[-1])[:-1]
        matrices = conversions * (weights / weights.sum())[:, None, None]
        return np.asarray(matrices.reshape(-1, self.effect_count))

    def _build_conversions(self, origin: FloatArray) -> FloatArray:
        """Return the kept `transforms`, re-expressed for variables measured from `origin`."""
        conversions = self.transforms * self.is_kept[:, :, None]
        conversions[:, :, 0] += np.matvec(conversions, origin - self.origins)
        return conversions


def _orthogonalize(
    grams: FloatArray, transforms: FloatArray, noise_levels: FloatArray
) -> tuple[FloatArray, bool]:
    """Eliminate each column from the later ones, overwriting `grams` and updating `transforms`.

    Returns the remaining sums of squares, of shape (n_levels, n_effects), and whether all are
    resolved. A sum is zero if it is within `noise_levels`, or unresolved because it lost too many
    digits.
    """
    diagonals = grams.diagonal(axis1=1, axis2=2).copy()
    is_nonzero, pivots = diagonals > noise_levels, np.zeros_like(diagonals)
    for k in range(pivots.shape[1]):
        is_pivot = is_nonzero[:, k] & (grams[:, k, k] > _MIN_PIVOT_RATIO * diagonals[:, k])
        pivots[:, k] = grams[:, k, k] * is_pivot
        multipliers = grams[:, k + 1 :, k] / np.where(is_pivot, pivots[:, k], np.inf)[:, None]
        for matrices in (grams, transforms):
            matrices[:, k + 1 :] -= multipliers[:, :, None] * matrices[:, None, k]
    return pivots, bool(((pivots > 0) == is_nonzero).all())


def _get_variables(block: Block, factor: int) -> SlopeVariables:
    variables = block.slope_variables[factor]
    assert variables is not None
    return variables


def _sum_variables(
    factor: int, level_count: int, block: Block
) -> tuple[FloatArray, FloatArray, FloatArray, int]:
    """Return each level's weight, sums and sums of squares, and 1 if there is an intercept."""
    codes, (values, has_intercept) = block.fixed_effect_codes[factor], _get_variables(block, factor)
    return (
        np.bincount(codes, block.w, level_count),
        sum_by_code(codes, level_count, values, block.weights),
        sum_by_code(codes, level_count, values**2, block.weights),
        int(has_intercept),
    )


def _sum_grams(factor: int, basis: LevelBasis, block: Block) -> FloatArray:
    """Return the Gram matrix of each level's columns, of shape (n_levels, n_effects, n_effects)."""
    codes, level_count = block.fixed_effect_codes[factor], len(basis.level_weights)
    columns = basis.evaluate_rows(codes, _get_variables(block, factor).values)
    grams = np.empty((level_count, len(columns), len(columns)))
    for k, column in enumerate(columns):
        sums = sum_by_code(codes, level_count, columns[k:], column * block.w).T
        grams[:, k, k:] = grams[:, k:, k] = sums
    return grams
