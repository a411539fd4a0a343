"""The kernel, training points and basis of a local regression, and its normal equations.

All fitting algorithms return results of shape (n_outputs, n_queries), with these rows:

- `FIT_ROW`: the fitted value.
- `LEVERAGE_ROW`: the leverage that an observation of unit weight would have at the query.
- `VARIANCE_ROW`: the variance of the fitted value, for an error variance of 1.
- From `FIRST_SLOPE_ROW`: the slope along each axis, then that of each factor column.

Only the first two are present without `full_output`. All are NaN if no neighbor has the query's
factor level, and a slope is NaN if it is not estimable from the neighbors.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement

import numpy as np
import pandas as pd
lazy from scipy.spatial import KDTree

from formulareg.type_aliases import FloatArray, IndexArray, MaskArray

FIT_ROW, LEVERAGE_ROW, VARIANCE_ROW, FIRST_SLOPE_ROW = 0, 1, 2, 3
# A factor level with a smaller fraction of the local weight has no estimable slope.
MIN_LEVEL_WEIGHT_FRACTION = 1e-11

# Identifies a kernel sum: the power of the offset along each axis, and the index of the row of
# `LocalBasis.compute_products` that it multiplies.
MomentKey = tuple[tuple[int, ...], int]


@dataclass(frozen=True)
class LocalKernel:
    """The weight function of a local regression.

    Attributes
    ----------
    name : {"gaussian", "tricube", "uniform"}
        The Gaussian kernel has bandwidth 1. The others have a radius that depends on the query.
    neighbor_count : int
        The k for which the distance to the k-th nearest point sets the radius; 0 if Gaussian.
    radius_multiplier : float
        The ratio of the radius to that distance.
    """

    name: str = "gaussian"
    neighbor_count: int = 0
    radius_multiplier: float = 1.0

    def compute_squared_radii(self, squared_distances: FloatArray) -> FloatArray:
        """Return the squared kernel radius of each query, of shape (n_queries, 1).

        `squared_distances` has shape (n_queries, n_points).
        """
        return np.asarray(
            np.partition(squared_distances, self.neighbor_count - 1, axis=1)[
                :, self.neighbor_count - 1 : self.neighbor_count
            ]
            * self.radius_multiplier**2
        )


def apply_tricube(squared_distances: FloatArray) -> FloatArray:
    """Overwrite `squared_distances` d^2 with the weights max(1 - d^3, 0)^3, and return it.

    The distances d are in units of the kernel radius.
    """
    np.clip(squared_distances, 0, 1, out=squared_distances)
    cubes = np.sqrt(squared_distances)
    cubes *= squared_distances
    np.subtract(1, cubes, out=cubes)
    np.multiply(cubes, cubes, out=squared_distances)
    squared_distances *= cubes
    return squared_distances


def compute_error_amplification(results: FloatArray, diagonal: FloatArray) -> FloatArray:
    """Return the factor by which each fit amplifies errors in its sums, of shape (n_queries,).

    It is sqrt(leverage * total weight): 1 at the weighted centroid of the neighbors, and larger
    under extrapolation. `results` and `diagonal` come from `LocalBasis.solve`.
    """
    return np.asarray(np.sqrt(results[LEVERAGE_ROW] * diagonal[0]))


def factorize_columns(values: FloatArray) -> IndexArray:
    """Return an integer code from 0 for each column of `values`; equal columns share a code."""
    codes = np.zeros(values.shape[1], np.int64)
    for row in values:
        codes = pd.factorize(codes * len(row) + pd.factorize(row)[0])[0]
    return codes


@dataclass(frozen=True, eq=False)
class TrainingPoints:
    """The training rows in the kernel's units, sorted along the first axis.

    Attributes
    ----------
    coordinates : ndarray of shape (n_axes, n_points)
        The centered and scaled numeric predictors.
    factor_values : ndarray of shape (n_factor_columns, n_points)
        The design columns of the factors.
    y : ndarray of shape (n_points,)
        The response, minus a constant.
    weights : ndarray of shape (n_points,)
        The prior weights times any robustness weights.
    variances : ndarray of shape (n_points,)
        The variance of `weights * y`, for an error variance of 1.
    """

    coordinates: FloatArray
    factor_values: FloatArray
    y: FloatArray
    weights: FloatArray
    variances: FloatArray

    def __len__(self) -> int:
        return len(self.y)

    @cached_property
    def kd_tree(self) -> KDTree:
        """A k-d tree of the coordinates, for nearest-neighbor queries."""
        return KDTree(self.coordinates.T, balanced_tree=False)


@dataclass(frozen=True)
class LocalBasis:
    """The columns of the local model: the constant, the factor columns, then monomials by degree.

    The monomials are in the offsets from a center along the `dimension_count` axes.
    """

    dimension_count: int
    factor_column_count: int
    degree: int

    @cached_property
    def monomials(self) -> list[tuple[int, ...]]:
        """The axes multiplied in each column: (0, 0) for x0^2, () for the constant and factors."""
        degrees = range(1, self.degree + 1)
        powers = [
            axes
            for k in degrees
            for axes in combinations_with_replacement(range(self.dimension_count), k)
        ]
        return [()] * (1 + self.factor_column_count) + powers

    def __len__(self) -> int:
        return len(self.monomials)

    def evaluate_basis(self, offsets: FloatArray, factor_values: FloatArray) -> FloatArray:
        """Return the columns, of shape (n_basis, ...), at `offsets` of shape (n_axes, ...).

        `factor_values` has shape (n_factor_columns, ...).
        """
        columns = np.ones((len(self), *offsets.shape[1:]))
        columns[1 : 1 + self.factor_column_count] = factor_values
        for column, axes in zip(columns, self.monomials, strict=True):
            for axis in axes:
                column *= offsets[axis]
        return columns

    def compute_slopes(self, coefficients: FloatArray, offsets: FloatArray) -> FloatArray:
        """Return the gradient of each local polynomial at `offsets`, then its factor coefficients.

        `coefficients` has shape (n_basis, n_queries), and the result
        (n_axes + n_factor_columns, n_queries).
        """
        slopes = np.zeros((self.dimension_count + self.factor_column_count, coefficients.shape[1]))
        slopes[self.dimension_count :] = coefficients[1 : 1 + self.factor_column_count]
        for coefficient, axes in zip(coefficients, self.monomials, strict=True):
            for position, axis in enumerate(axes):
                slopes[axis] += coefficient * (offsets[axes[1 - position]] if len(axes) == 2 else 1)
        return slopes

    @cached_property
    def column_pairs(self) -> list[tuple[int, int]]:
        """The index pairs of the upper triangle of [X'WX, X'Wy], row by row; y is `len(self)`."""
        return [(a, b) for a in range(len(self)) for b in range(a, len(self) + 1)]

    @cached_property
    def _multiplier_pairs(self) -> list[tuple[int, int]]:
        """The two non-monomial multipliers of each column pair, indexing [1, *factors, y]."""
        multiplier_indices = [
            *range(1 + self.factor_column_count),
            *[0] * (len(self) - 1 - self.factor_column_count),
            1 + self.factor_column_count,
        ]
        return [
            (
                min(multiplier_indices[a], multiplier_indices[b]),
                max(multiplier_indices[a], multiplier_indices[b]),
            )
            for a, b in self.column_pairs
        ]

    def compute_products(self, points: TrainingPoints) -> FloatArray:
        """Return the distinct products of 1, the factor columns and y that the kernel sums need.

        The shape is (n_products, n_points), and row 0 is all ones.
        """
        multipliers = [np.ones(len(points)), *points.factor_values, points.y]
        return np.array(
            [multipliers[a] * multipliers[b] for a, b in sorted(set(self._multiplier_pairs))]
        )

    @cached_property
    def moment_keys(self) -> list[MomentKey]:
        """The `MomentKey` of each entry of `column_pairs`."""
        monomials, products = [*self.monomials, ()], sorted(set(self._multiplier_pairs))
        axes = range(self.dimension_count)
        powers = [
            tuple(map((monomials[a] + monomials[b]).count, axes)) for a, b in self.column_pairs
        ]
        return list(zip(powers, map(products.index, self._multiplier_pairs), strict=True))

    @cached_property
    def variance_moment_keys(self) -> list[MomentKey]:
        """The `moment_keys` without y, which the variance needs summed under the squared kernel."""
        return [
            moment_key
            for moment_key, (_, b) in zip(self.moment_keys, self.column_pairs, strict=True)
            if b < len(self)
        ]

    def allocate_results(self, query_count: int, full_output: bool) -> FloatArray:
        """Return zeros of shape (n_outputs, `query_count`), in this module's result layout."""
        full_count = FIRST_SLOPE_ROW + self.dimension_count + self.factor_column_count
        return np.zeros((full_count if full_output else VARIANCE_ROW, query_count))

    def solve(
        self,
        sums: FloatArray,
        squared_kernel_sums: FloatArray | None,
        offsets: FloatArray,
        factor_values: FloatArray,
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Solve the normal equations of all queries by LDL' elimination, overwriting `sums`.

        Parameters
        ----------
        sums : ndarray of shape (n_pairs, n_queries)
            The kernel-weighted sums for `column_pairs`.
        squared_kernel_sums : ndarray of shape (n_variance_moments, n_queries) or None
            The sums for `variance_moment_keys`. If None, variances and slopes are omitted.
        offsets : ndarray of shape (n_axes, n_queries)
            The position of each query relative to the center of its sums.
        factor_values : ndarray of shape (n_factor_columns, n_queries)
            The factor columns at the queries.

        Returns
        -------
        results : ndarray of shape (n_outputs, n_queries)
            The fits. The caller must check `pivots` to determine which are accurate.
        pivots : ndarray of shape (n_basis, n_queries)
            The diagonal D; inf for a factor column that has a negligible effect on the fit.
        diagonal : ndarray of shape (n_basis, n_queries)
            The diagonal of X'WX before elimination. Row 0 is the total weight.
        """
        column_count, query_basis = len(self), self.evaluate_basis(offsets, factor_values)
        rows = np.split(sums, np.cumsum(np.arange(column_count + 1, 2, -1)))
        diagonal = np.array([row[0] for row in rows])
        is_negligible = np.zeros(diagonal.shape, bool)
        for a, row in enumerate(rows):
            if 0 < a <= self.factor_column_count:
                # A locally rare level affects the fit at other levels only in proportion to its
                # weight. An infinite pivot drops its column.
                weight_fraction = row[0] / diagonal[0]
                is_negligible[a] = np.abs(query_basis[a]) <= 1e3 * np.abs(weight_fraction) + 1e-13
                row[0, is_negligible[a] & (weight_fraction < MIN_LEVEL_WEIGHT_FRACTION)] = np.inf
            for b in range(a + 1, column_count):
                ratio = row[b - a] / row[0]
                rows[b] -= ratio * row[b - a :]
                query_basis[b] -= ratio * query_basis[a]
        pivots = np.array([row[0] for row in rows])
        coefficients = np.array([row[-1] for row in rows])
        smoother_coefficients = query_basis / pivots
        results = [
            np.einsum("ij,ij->j", smoother_coefficients, coefficients),
            np.einsum("ij,ij->j", smoother_coefficients, query_basis),
        ]
        checked_pivots = (
            np.where(is_negligible, np.inf, pivots) if self.factor_column_count else pivots
        )
        if squared_kernel_sums is None:
            return np.array(results), checked_pivots, diagonal
        coefficients /= pivots
        for a in reversed(range(column_count - 1)):
            for vector in (smoother_coefficients, coefficients):
                vector[a] -= np.einsum("ij,ij->j", rows[a][1:-1], vector[a + 1 :]) / pivots[a]
        terms = zip(
            combinations_with_replacement(range(column_count), 2), squared_kernel_sums, strict=True
        )
        variance = sum(
            (1 + (a != b)) * smoother_coefficients[a] * smoother_coefficients[b] * total
            for (a, b), total in terms
        )
        slopes = self.compute_slopes(coefficients, offsets)
        is_nonestimable = self._find_nonestimable_factor_columns(rows, pivots)
        slopes[self.dimension_count :][is_nonestimable] = np.nan
        return np.vstack([*results, variance, slopes]), checked_pivots, diagonal

    def _find_nonestimable_factor_columns(
        self, rows: list[FloatArray], pivots: FloatArray
    ) -> MaskArray:
        """Return a mask of the factor columns that are dropped or collinear with a dropped one.

        The shape is (n_factor_columns, n_queries).
        """
        stop = 1 + self.factor_column_count
        # Combine all null vectors with irrational weights, which do not cancel. The result is
        # nonzero in every column that is part of a linear dependency.
        null_vector = np.isinf(pivots[:stop]) * np.exp(np.cos(np.arange(stop)))[:, None]
        if null_vector.any():
            for a in reversed(range(1, self.factor_column_count)):
                partial_sum = np.einsum("ij,ij->j", rows[a][1 : stop - a], null_vector[a + 1 :])
                null_vector[a] -= partial_sum / pivots[a]
        return np.asarray(np.abs(null_vector[1:]) > 1e-6)
