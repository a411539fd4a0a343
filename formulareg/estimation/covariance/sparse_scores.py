"""Whitened columns and scores of a design with many dummy variables, which stay factored.

Whitening makes sparse columns dense. The whitened columns are therefore kept as a product Z T,
where the sparse Z has the design columns and then an indicator for each group.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, override

import numpy as np
from scipy.sparse import csr_array

from formulareg.design.blocks import Block
from formulareg.design.column_blocks import CodedColumns, Matrix
from formulareg.design.sparse_terms import SparseColumns
from formulareg.estimation.covariance_matrix import OuterProductSums, RowScores
from formulareg.estimation.least_squares.solution import LeastSquaresSolution
from formulareg.type_aliases import FloatArray, IndexArray, MaskArray

if TYPE_CHECKING:
    from formulareg.estimation.problem import Problem

_MAX_VIF = 1e5  # products of unwhitened columns lose about this factor of precision


@dataclass(frozen=True, eq=False)
class SparseWhitening:
    """The factors Z and T of the whitened columns of `fit`.

    `sparse_mask`, of shape (n_dense,), marks the columns that blocks store in sparse form. Z has
    the other columns already centered.
    """

    fit: LeastSquaresSolution
    sparse_mask: MaskArray

    @classmethod
    def from_problem(cls, problem: Problem, fit: LeastSquaresSolution) -> SparseWhitening | None:
        """Return the factors for `problem`, which `fit` solves, or None if dense ones are needed."""
        if fit.absorbed_effects or fit.mixed_fit or fit.separation:
            return None
        gram_diagonal = fit.moments.cross.diagonal()[:-1]
        uncentered_diagonal = fit.moments.compute_column_norms()[:-1] ** 2
        is_centered = fit.is_centered & ~problem.sparse_mask
        squared_norms = np.where(is_centered, gram_diagonal, uncentered_diagonal)
        is_accurate = (squared_norms * fit.unit_covariance.diagonal()).max() < _MAX_VIF
        return cls(fit, problem.sparse_mask) if is_accurate else None

    @cached_property
    def transform(self) -> FloatArray:
        """T, of shape (n_dense + n_groups, n_whitened)."""
        centers, factor = self.fit.group_centers[:-1], self.fit.inverse_cholesky
        return np.vstack([factor, -centers[self.sparse_mask].T @ factor[self.sparse_mask]])

    @cached_property
    def _group_products(self) -> FloatArray:
        """The part of T T' that pairs a column with a group, of shape (n_dense, n_groups)."""
        factor = self.fit.inverse_cholesky
        return np.asarray(factor @ self.transform[len(factor) :].T)

    def build_columns(self, block: Block) -> SparseColumns:
        """Return Z for the rows of `block`. The last stored entry of each row is its group's."""
        sparse, row_count = block.sparse_columns, len(block)
        assert sparse is not None
        groups = self.fit.get_group_codes(block)
        groups = np.zeros(row_count, int) if groups is None else groups
        dense_indices, centers = block.dense_indices[:-1], self.fit.group_centers
        indices = np.column_stack(
            [
                np.broadcast_to(dense_indices, block.x.shape),
                sparse.column_indices[sparse.matrix.indices].reshape(row_count, -1),
                len(self.sparse_mask) + groups,
            ]
        )
        values = np.column_stack(
            [
                block.x - centers[dense_indices].T[groups],
                sparse.matrix.data.reshape(row_count, -1),
                np.ones(row_count),
            ]
        )
        row_starts = np.arange(row_count + 1) * values.shape[1]
        shape = row_count, len(self.transform)
        matrix = csr_array((values.ravel(), indices.ravel(), row_starts), shape)
        return SparseColumns(matrix, np.arange(shape[1]))

    def compute_squared_norms(self, columns: SparseColumns) -> FloatArray:
        """Return the squared norm of each row of Z T, given Z from `build_columns`."""
        matrix, column_count = columns.matrix, len(self.sparse_mask)
        indices, values = (x.reshape(matrix.shape[0], -1).T for x in (matrix.indices, matrix.data))
        groups, group_rows = indices[-1] - column_count, self.transform[column_count:]
        norms = np.vecdot(group_rows, group_rows)[groups]
        for entry_indices, entry_values in zip(indices[:-1], values[:-1], strict=True):
            products = self.fit.unit_covariance[entry_indices, indices[:-1]] * values[:-1]
            norms += entry_values * (
                products.sum(axis=0) + 2 * self._group_products[entry_indices, groups]
            )
        return np.asarray(np.maximum(norms, 0))


@dataclass(frozen=True, kw_only=True)
class SparseRowScores(RowScores):
    """Scores whose slope part is `multipliers` times the rows of `columns` @ `transform`.

    `slope_scores` has no rows.
    """

    columns: SparseColumns
    transform: FloatArray
    multipliers: FloatArray

    @override
    def scale_rows(self, multipliers: FloatArray) -> None:
        super().scale_rows(multipliers)
        self.multipliers[:] *= multipliers

    @override
    def sum_outer_products(self) -> OuterProductSums:
        codes = (
            np.zeros(len(self.multipliers), int) if self.group_codes is None else self.group_codes
        )
        groups = CodedColumns(codes, self.group_count)
        gram = self.columns.compute_cross_products(self.columns, self.multipliers**2)
        return (
            groups.sum_rows(self.mean_scores**2),
            self._sum_slope_scores(groups, self.mean_scores * self.multipliers),
            self.transform.T @ (gram @ self.transform),
        )

    @override
    def sum_by_cluster(
        self, cluster_codes: IndexArray, cluster_count: int
    ) -> tuple[Matrix, FloatArray]:
        clusters = CodedColumns(cluster_codes, cluster_count)
        mean_sums = super().sum_by_cluster(cluster_codes, cluster_count)[0]
        return mean_sums, self._sum_slope_scores(clusters, self.multipliers).T

    def _sum_slope_scores(self, levels: CodedColumns, weights: FloatArray) -> FloatArray:
        return np.asarray(levels.compute_cross_products(self.columns, weights) @ self.transform)
