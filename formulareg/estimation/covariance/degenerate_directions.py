"""Directions in coefficient space along which the scores are zero by construction.

A sandwich covariance estimates the errors by the residuals. It therefore misses the variance due to
a row of leverage 1 and, with clustering, to any combination of columns that is nonzero in only one
cluster. Each set of such directions is stored as the `Covariance` that it contributes for unit
error variance.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
from scipy import linalg

from formulareg.design.blocks import Block
from formulareg.design.column_blocks import Matrix, compute_gram
from formulareg.estimation.covariance.cluster_directions import find_cluster_directions
from formulareg.estimation.covariance_matrix import Covariance, OuterProductSums, RowScores
from formulareg.estimation.least_squares.solution import LeastSquaresSolution
from formulareg.type_aliases import FloatArray, IndexArray

if TYPE_CHECKING:
    from formulareg.estimation.covariance.sparse_scores import SparseWhitening
    from formulareg.estimation.problem import Problem

# The result of `WithinClusterDetector.accumulate_leverages`.
type LeverageSums = tuple[FloatArray, ClusterRange | None]

# A direction lies within one cluster if the variance of its cluster tags is below this.
_WITHIN_CLUSTER_TOLERANCE = 1e-10


def compute_mean_scores(
    fit: LeastSquaresSolution, group_codes: IndexArray | None, residuals: FloatArray
) -> FloatArray:
    """Return each row's contribution to its group's mean, given its weighted residual."""
    variances = fit.mean_variances
    return residuals * (variances if group_codes is None else variances.take(group_codes))


def sum_unit_leverage_rows(
    fit: LeastSquaresSolution,
    block: Block,
    leverage: FloatArray,
    whiten_rows: Callable[[IndexArray], FloatArray],
) -> OuterProductSums | None:
    """Sum the score outer products of the rows of leverage 1, for unit error variance.

    `leverage` has shape (n_rows,), and `whiten_rows(indices)` has shape (n_whitened, n_indices).
    Returns the arguments of `Covariance.from_independent_means`, or None if there is no such row.
    """
    if not len(row_indices := np.flatnonzero(leverage >= fit.unit_leverage_threshold)):
        return None
    unit_leverage_rows = block.take_rows(row_indices)
    sqrt_weights = np.sqrt(unit_leverage_rows.w)
    group_codes = fit.get_group_codes(unit_leverage_rows)
    mean_scores = compute_mean_scores(fit, group_codes, sqrt_weights)
    return RowScores(
        mean_scores, whiten_rows(row_indices) * sqrt_weights, group_codes, len(fit.mean_variances)
    ).sum_outer_products()


@dataclass(frozen=True)
class ClusterRange:
    """The smallest and largest cluster code in each group. Ranges of blocks merge with `+`.

    Both arrays have shape (n_groups,). A group without rows has `min_cluster > max_cluster`.
    """

    min_cluster: IndexArray
    max_cluster: IndexArray

    @classmethod
    def from_codes(
        cls, group_codes: IndexArray, group_count: int, cluster_codes: IndexArray
    ) -> ClusterRange:
        """Compute the ranges from `group_codes` and `cluster_codes`, each of shape (n_rows,)."""
        min_cluster = np.full(group_count, np.iinfo(np.intp).max)
        max_cluster = np.full(group_count, -1)
        np.minimum.at(min_cluster, group_codes, cluster_codes)
        np.maximum.at(max_cluster, group_codes, cluster_codes)
        return cls(min_cluster, max_cluster)

    @property
    def is_nested(self) -> bool:
        """Whether no group has rows in more than one cluster."""
        return bool((self.min_cluster >= self.max_cluster).all())

    def __add__(self, other: ClusterRange) -> ClusterRange:
        return ClusterRange(
            np.minimum(self.min_cluster, other.min_cluster),
            np.maximum(self.max_cluster, other.max_cluster),
        )


@dataclass(frozen=True)
class WithinClusterDetector:
    """Finds the absorbed levels and the combinations of dense columns confined to one cluster.

    It handles the clustering dimension `Block.keys[cluster_key]`. Merge `accumulate_leverages`
    over all blocks, and pass the result to `find_directions`. With `whitening`, passes are sparse.
    """

    fit: LeastSquaresSolution
    cluster_key: str
    cluster_count: int
    whitening: SparseWhitening | None = None

    @cached_property
    def _between_basis(self) -> FloatArray:
        """A basis of the constant and the dense columns' group means, of shape (n_groups, k).

        It is orthonormal under the group weights.
        """
        moments = self.fit.moments
        sqrt_weights = np.sqrt(moments.group_weights)[:, None]
        if not self.fit.has_absorbed_factor:
            return np.ones((1, int(self.fit.is_centered))) / sqrt_weights
        columns = np.c_[sqrt_weights, moments.compute_between_deviations()[:-1].T]
        left_vectors, singular_values, _ = linalg.svd(
            columns / (np.r_[sqrt_weights.max(), moments.compute_column_norms()[:-1]] + 1e-300),
            False,
        )
        return np.asarray(left_vectors[:, singular_values > 1e-13] / sqrt_weights)

    def accumulate_leverages(self, block: Block, leverage: FloatArray) -> LeverageSums:
        """Return the sum of `leverage` in each cluster, and the cluster range of each group.

        `leverage` has shape (n_rows,), and the sums (n_clusters,). The absorbed factor contributes
        only its leverage along `_between_basis`. The range is None without an absorbed factor.
        """
        cluster_codes, group_codes = block.keys[self.cluster_key], self.fit.get_group_codes(block)
        if block.counts is not None:
            leverage = leverage * block.counts
        if group_codes is None:
            return np.bincount(cluster_codes, leverage, self.cluster_count), None
        dense_leverage = leverage + block.w * self._leverage_adjustments.take(group_codes)
        cluster_range = ClusterRange.from_codes(
            group_codes, len(self._between_basis), cluster_codes
        )
        return np.bincount(cluster_codes, dense_leverage, self.cluster_count), cluster_range

    @cached_property
    def _leverage_adjustments(self) -> FloatArray:
        """The leverage along `_between_basis` minus that of the group mean, per unit weight."""
        return np.asarray((self._between_basis**2).sum(axis=1) - self.fit.mean_variances)

    def find_directions(
        self, problem: Problem, cluster_leverages: FloatArray, cluster_range: ClusterRange | None
    ) -> list[Covariance]:
        """Return the unit-variance covariances of the directions that lie within one cluster.

        `problem` is linearized at `fit`. `cluster_leverages` and `cluster_range` are the merged
        results of `accumulate_leverages`.
        """
        if self.fit.absorbed_effects is not None:
            return find_cluster_directions(problem, self.fit, self.cluster_key, cluster_leverages)
        directions = []
        if (
            cluster_range is not None
            and (is_nested := cluster_range.min_cluster == cluster_range.max_cluster).any()
        ):
            rank = self.fit.inverse_cholesky.shape[1]
            cross_covariance = np.zeros((len(is_nested), rank))
            slope_covariance = np.zeros((rank, rank))
            directions.append(
                Covariance.from_independent_means(
                    self.fit.mean_variances * is_nested, cross_covariance, slope_covariance
                )
            )
        # A direction that lies within a cluster contributes 1 to that cluster's leverage.
        if len(candidate_clusters := np.flatnonzero(cluster_leverages > 0.999)):
            directions += self._find_column_combinations(problem, candidate_clusters)
        return directions

    def _find_column_combinations(
        self, problem: Problem, candidate_clusters: IndexArray
    ) -> list[Covariance]:
        """Find the combinations of columns that lie within one of `candidate_clusters`.

        Each candidate gets a distinct tag in [1, 2), and every other cluster gets 0. A combination
        within one candidate is a generalized eigenvector of X'W diag(tags) X and X'WX, with the
        tag as its eigenvalue. The tags have zero variance when weighted by its squared values.
        One pass therefore tests all candidates.
        """
        cluster_tags = np.zeros(self.cluster_count)
        jitter = np.random.RandomState(0).uniform(size=len(candidate_clusters))
        cluster_tags[candidate_clusters] = 1 + (
            np.arange(len(candidate_clusters)) + jitter / 2
        ) / len(candidate_clusters)
        gram, first_moment, second_moment = self._compute_tag_moments(problem, cluster_tags)
        tag_means, eigenvectors = linalg.eigh(first_moment, gram)
        tag_variances = (second_moment @ eigenvectors * eigenvectors).sum(axis=0) - tag_means**2
        is_within_cluster = (tag_means > 0.5) & (tag_variances < _WITHIN_CLUSTER_TOLERANCE)
        if not is_within_cluster.any():
            return []
        mean_loadings, slope_loadings = np.split(
            eigenvectors[:, is_within_cluster], [self._between_basis.shape[1]]
        )
        mean_factor = (self._between_basis @ mean_loadings).T
        return [
            Covariance(
                mean_factor, mean_factor.T @ slope_loadings.T, slope_loadings @ slope_loadings.T
            )
        ]

    def _compute_tag_moments(self, problem: Problem, tags: FloatArray) -> Sequence[FloatArray]:
        """Return X'W diag(tags ** k) X for k = 0, 1, 2.

        X has the `_between_basis` of each row's group, followed by the whitened columns.
        """
        if self.whitening is None:
            return problem.reduce(partial(self._sum_dense_moments, tags), keys=[self.cluster_key])
        task = partial(self._sum_sparse_moments, self.whitening, tags)
        moments = problem.reduce(task, keys=[self.cluster_key], use_sparse=True)
        basis = np.pad(self._between_basis, [(len(self.whitening.sparse_mask), 0), (0, 0)])
        transform = np.hstack([basis, self.whitening.transform])
        return [transform.T @ (moment @ transform) for moment in moments]

    def _sum_sparse_moments(
        self, whitening: SparseWhitening, cluster_tags: FloatArray, block: Block
    ) -> tuple[Matrix, ...]:
        columns = whitening.build_columns(block)
        row_tags = cluster_tags.take(block.keys[self.cluster_key])
        return tuple(
            columns.compute_cross_products(columns, block.w * row_tags**k) for k in range(3)
        )

    def _sum_dense_moments(self, cluster_tags: FloatArray, block: Block) -> tuple[FloatArray, ...]:
        group_codes = self.fit.get_group_codes(block)
        between_rows = self._between_basis[
            np.zeros(len(block), int) if group_codes is None else group_codes
        ]
        columns = np.vstack(
            [between_rows.T, self.fit.inverse_cholesky.T @ self.fit.center_block(block)[0]]
        )
        row_tags = cluster_tags.take(block.keys[self.cluster_key])
        return tuple(compute_gram(columns * np.sqrt(block.w * row_tags**k)) for k in range(3))
