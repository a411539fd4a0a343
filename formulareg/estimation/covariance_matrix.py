"""A compact representation of the classical or robust covariance of a least-squares fit.

The covariance is stored for two sets of parameters: the mean of each group (a level of the
absorbed factor; without one there is a single group), and the whitened slopes R @ slopes, where R
is the Cholesky factor of the within-group Gram matrix. Every coefficient, prediction and contrast
is a linear combination of these, so no dense matrix over all levels is stored. A model without that
structure stores all its parameters as slopes, beside a single mean of variance zero.

In the shapes below, n_slopes is the number of columns that are neither absorbed nor aliased.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np
from scipy import linalg
lazy from scipy.sparse import csr_array, vstack

from formulareg.design.column_blocks import CodedColumns, Matrix, compute_gram
from formulareg.type_aliases import FloatArray, IndexArray

_CHUNK_ROWS = 4096
_MAX_SOLVED_MEANS = 10_000  # limits the size of a dense Cholesky factorization

# The arguments of `Covariance.from_independent_means`.
type OuterProductSums = tuple[FloatArray, FloatArray, FloatArray]


@dataclass(frozen=True, eq=False)
class LinearCombinations:
    """Linear combinations of the group means and the whitened slopes, one per row.

    Attributes
    ----------
    mean_loadings : ndarray or sparse array of shape (n_combinations, n_groups)
        The weights on the group means.
    slope_loadings : ndarray of shape (n_combinations, n_slopes)
        The weights on the whitened slopes.
    """

    mean_loadings: Matrix
    slope_loadings: FloatArray

    def combine_rows(self, weights: FloatArray) -> LinearCombinations:
        """Return the combinations `weights @ self`, for `weights` of shape (k, n_combinations)."""
        return LinearCombinations(weights @ self.mean_loadings, weights @ self.slope_loadings)


@dataclass(frozen=True, eq=False)
class Covariance:
    """The joint covariance of the group means and the whitened slopes.

    Attributes
    ----------
    mean_factor : ndarray or sparse array of shape (k, n_groups)
        A matrix F such that the covariance of the means is F' diag(signs) F. It is sparse if
        there are several groups.
    cross_covariance : ndarray of shape (n_groups, n_slopes)
        The covariance between the means and the whitened slopes.
    slope_covariance : ndarray of shape (n_slopes, n_slopes)
        The covariance of the whitened slopes.
    signs : ndarray of shape (k,) or None
        The sign of each row of `mean_factor`, which allows a difference of covariances. None
        means that all are positive.
    """

    mean_factor: Matrix
    cross_covariance: FloatArray
    slope_covariance: FloatArray
    signs: FloatArray | None = None

    @classmethod
    def from_independent_means(
        cls, mean_variances: FloatArray, cross_covariance: FloatArray, slope_covariance: FloatArray
    ) -> Covariance:
        """Build a covariance with uncorrelated means; `mean_variances` has shape (n_groups,)."""
        if len(mean_variances) == 1:
            return cls(np.sqrt(mean_variances)[:, None], cross_covariance, slope_covariance)
        indices = np.arange(len(mean_variances))
        return cls(
            build_sparse_matrix(np.sqrt(mean_variances), indices, indices, (len(indices),) * 2),
            cross_covariance,
            slope_covariance,
        )

    @cached_property
    def _mean_variances(self) -> FloatArray:
        return np.asarray(self._signs @ self.mean_factor**2)

    @property
    def _signs(self) -> FloatArray:
        return np.ones(self.mean_factor.shape[0]) if self.signs is None else self.signs

    def scale_by(self, multiplier: float) -> Covariance:
        """Return this covariance times the nonnegative `multiplier`."""
        mean_factor = self.mean_factor * multiplier**0.5
        return Covariance(
            mean_factor,
            self.cross_covariance * multiplier,
            self.slope_covariance * multiplier,
            self.signs,
        )

    def add_signed(self, other: Covariance, sign: int) -> Covariance:
        """Return `self + sign * other`, where `sign` is 1 or -1."""
        stacked_factor: Matrix
        if isinstance(self.mean_factor, np.ndarray) and isinstance(other.mean_factor, np.ndarray):
            stacked_factor = np.vstack([self.mean_factor, other.mean_factor])
        else:
            stacked_factor = vstack([self.mean_factor, other.mean_factor], format="csr")
        return Covariance(
            stacked_factor,
            self.cross_covariance + sign * other.cross_covariance,
            self.slope_covariance + sign * other.slope_covariance,
            np.r_[self._signs, sign * other._signs],
        )

    def average_groups(self, proportions: FloatArray) -> Covariance:
        """Return the covariance of a single group whose mean is `proportions @ group_means`."""
        variance = self._signs @ (self.mean_factor @ proportions) ** 2
        mean_factor, sign = np.array([[abs(variance) ** 0.5]]), np.sign([variance])
        return Covariance(
            mean_factor, (proportions @ self.cross_covariance)[None], self.slope_covariance, sign
        )

    def solve_mean_covariance(self, rhs: FloatArray) -> FloatArray:
        """Solve V x = `rhs`, where V is the covariance of the means and `rhs` is (n_groups, k).

        Raises `LinAlgError` if V is not positive definite, or if it is not diagonal and has more
        than `_MAX_SOLVED_MEANS` rows.
        """
        mean_factor = csr_array(self.mean_factor)
        # With at most one nonzero in each row of the factor, V is diagonal.
        if np.diff(mean_factor.indptr).max() <= 1 and self._mean_variances.min() > 0:
            return np.asarray(rhs / self._mean_variances[:, None])
        if mean_factor.shape[1] > _MAX_SOLVED_MEANS:
            raise np.linalg.LinAlgError
        mean_covariance = ((mean_factor.T * self._signs) @ mean_factor).toarray()
        return np.asarray(
            linalg.cho_solve(linalg.cho_factor(mean_covariance, check_finite=False), rhs)
        )

    def compute_matrix(self, combinations: LinearCombinations) -> FloatArray:
        """Return the covariance of `combinations`, of shape (n_combinations, n_combinations)."""
        mean_factor = combinations.mean_loadings @ self.mean_factor.T
        cross_term = (
            combinations.mean_loadings @ self.cross_covariance @ combinations.slope_loadings.T
        )
        slope_term = (
            combinations.slope_loadings @ self.slope_covariance @ combinations.slope_loadings.T
        )
        return np.asarray(
            (mean_factor * self._signs) @ mean_factor.T + (cross_term + cross_term.T + slope_term)
        )

    def compute_variances(self, combinations: LinearCombinations) -> FloatArray:
        """Return the variances of `combinations`, of shape (n_combinations,), clipped at zero."""
        mean_loadings, slope_loadings = combinations.mean_loadings, combinations.slope_loadings
        variances = (
            (2 * (mean_loadings @ self.cross_covariance) + slope_loadings @ self.slope_covariance)
            * slope_loadings
        ).sum(axis=1)
        # Work in chunks if clusters cross the groups, because the product is then dense.
        chunk_size = (
            _CHUNK_ROWS
            if self.mean_factor.size > self.cross_covariance.shape[0]
            else len(variances) or 1
        )
        for start in range(0, len(variances), chunk_size):
            rows = slice(start, start + chunk_size)
            projections = cast("Matrix", mean_loadings[rows] @ self.mean_factor.T)
            variances[rows] += projections**2 @ self._signs
        return np.asarray(np.maximum(variances, 0))

    def compute_fitted_variances(
        self, group_codes: IndexArray | None, whitened: FloatArray
    ) -> FloatArray:
        """Return the variance of each row's fitted value, of shape (n_rows,), clipped at zero.

        `whitened`, of shape (n_slopes, n_rows), holds the centered and whitened columns.
        `group_codes` has shape (n_rows,), or is None if there is a single group.
        """
        group_indices: list[int] | IndexArray = [0] if group_codes is None else group_codes
        slope_terms = (
            (self.slope_covariance @ whitened + 2 * self.cross_covariance[group_indices].T)
            * whitened
        ).sum(axis=0)
        return np.asarray(np.maximum(self._mean_variances[group_indices] + slope_terms, 0))


def build_sparse_matrix(
    values: FloatArray, row_indices: IndexArray, column_indices: IndexArray, shape: tuple[int, int]
) -> csr_array:
    """Return a CSR array from coordinates, summing the `values` of duplicate entries."""
    # int32 indices take a third less memory in total than int64.
    coordinates = row_indices.astype(np.int32), column_indices.astype(np.int32)
    return csr_array((values, coordinates), shape=shape)


@dataclass(frozen=True)
class RowScores:
    """Each row's contribution to the estimation error of its group mean and the whitened slopes.

    Attributes
    ----------
    mean_scores : ndarray of shape (n_rows,)
        The contribution to the mean of the row's own group.
    slope_scores : ndarray of shape (n_slopes, n_rows)
        The contribution to the whitened slopes.
    group_codes : ndarray of shape (n_rows,) or None
        The group of each row. None if there is a single group.
    group_count : int
        The number of groups.
    leverage : ndarray of shape (n_rows,) or None
        The leverage of one observation of each row, if requested: exactly 1 if it is fitted exactly.
    """

    mean_scores: FloatArray
    slope_scores: FloatArray
    group_codes: IndexArray | None = None
    group_count: int = 1
    leverage: FloatArray | None = None

    def scale_rows(self, multipliers: FloatArray) -> None:
        """Multiply the scores in place by `multipliers`, of shape (n_rows,)."""
        self.mean_scores[:] *= multipliers
        self.slope_scores[:] *= multipliers

    def sum_outer_products(self) -> OuterProductSums:
        """Sum the outer products of the scores, which is their covariance for independent rows.

        Returns the arguments of `Covariance.from_independent_means`, of shapes (n_groups,),
        (n_groups, n_slopes) and (n_slopes, n_slopes).
        """
        mean_scores, slope_scores = self.mean_scores, self.slope_scores
        if self.group_codes is None:
            return (
                np.array([mean_scores @ mean_scores]),
                (slope_scores @ mean_scores)[None],
                compute_gram(slope_scores),
            )
        groups = CodedColumns(self.group_codes, self.group_count)
        return (
            groups.sum_rows(mean_scores**2),
            groups.left_multiply(slope_scores, mean_scores).T,
            compute_gram(slope_scores),
        )

    def sum_by_cluster(
        self, cluster_codes: IndexArray, cluster_count: int
    ) -> tuple[Matrix, FloatArray]:
        """Return the mean scores and the slope scores, summed within each cluster.

        The shapes are (n_clusters, n_groups), sparse if there are `group_codes`, and
        (n_slopes, n_clusters).
        """
        clusters = CodedColumns(cluster_codes, cluster_count)
        slope_sums = clusters.left_multiply(self.slope_scores)
        if self.group_codes is None:
            return clusters.sum_rows(self.mean_scores)[:, None], slope_sums
        groups = CodedColumns(self.group_codes, self.group_count)
        return clusters.compute_cross_products(groups, self.mean_scores), slope_sums


def build_cluster_covariance(mean_sums: Matrix, slope_sums: FloatArray) -> Covariance:
    """Return the cluster-robust covariance, without a small-sample correction.

    The arguments are the results of `RowScores.sum_by_cluster`, summed over all blocks.
    """
    mean_factor = (
        np.sqrt(mean_sums.T @ mean_sums) if isinstance(mean_sums, np.ndarray) else mean_sums
    )
    return Covariance(
        mean_factor, np.ascontiguousarray(mean_sums.T @ slope_sums.T), slope_sums @ slope_sums.T
    )
