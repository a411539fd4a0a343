"""A sample stored as sparse cross-products, for designs whose factors have many levels."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
lazy from scipy.sparse import csr_array

from formulareg.design.blocks import Block
from formulareg.design.column_blocks import DenseColumns
from formulareg.estimation.folds import Folds, list_fold_keys, summarize_folds
from formulareg.estimation.limits import check_sparse_memory_limit
from formulareg.estimation.solution import CoefficientPath
from formulareg.type_aliases import FloatArray, IndexArray

if TYPE_CHECKING:
    from formulareg.estimation.problem import Problem


@dataclass(frozen=True, eq=False)
class SparseSample:
    """A set of rows, represented by weighted cross-products that can be merged with `+`.

    The cross-products are not centered, which keeps them sparse; the means are subtracted in each
    product. The n_dense dense variables are the dense columns and the response, each minus its
    origin, followed by a constant 1. Per-column arrays follow the order of `column_indices`.

    Attributes
    ----------
    sparse_gram : sparse array of shape (n_sparse, n_sparse)
        Cross-products of the sparse columns.
    sparse_dense_gram : ndarray of shape (n_sparse, n_dense)
        Cross-products of the sparse columns with the dense variables.
    dense_gram : ndarray of shape (n_dense, n_dense)
        Cross-products of the dense variables.
    column_indices : ndarray of shape (n_columns + 1,)
        Design indices of the sparse columns, then of the dense columns and the response.
    origin : ndarray of shape (n_columns + 1,)
        The shift subtracted from each column to limit cancellation; zero for the sparse columns.
    """

    sparse_gram: csr_array
    sparse_dense_gram: FloatArray
    dense_gram: FloatArray
    column_indices: IndexArray
    origin: FloatArray

    @classmethod
    def build_fold_samples(cls, problem: Problem, fold_split: Folds | None) -> list[SparseSample]:
        """Return the sample of each fold from one pass, or just one if `fold_split` is None."""
        check_sparse_memory_limit(problem)
        origin = np.median(problem.sample_block(use_sparse=True).values, axis=1)
        task = partial(summarize_folds, partial(cls.from_block, origin), fold_split)
        samples_by_fold = problem.reduce(
            task, use_sparse=True, positions=True, keys=list_fold_keys(problem.design)
        )
        return [samples_by_fold[fold_index] for fold_index in sorted(samples_by_fold)]

    @classmethod
    def from_block(cls, origin: FloatArray, block: Block) -> SparseSample:
        """Build the sample of `block`, subtracting `origin` from its dense columns and response."""
        sparse = block.sparse_columns
        assert sparse is not None
        dense = DenseColumns(np.vstack([block.values - origin[:, None], np.ones(len(block))]))
        return cls(
            csr_array(sparse.compute_cross_products(sparse, block.weights)),
            np.asarray(sparse.compute_cross_products(dense, block.weights)),
            np.asarray(dense.compute_cross_products(dense, block.weights)),
            np.r_[sparse.column_indices, block.dense_indices],
            np.r_[np.zeros(len(sparse.column_indices)), origin],
        )

    def __add__(self, other: SparseSample) -> SparseSample:
        sums = (
            self.sparse_gram + other.sparse_gram,
            self.sparse_dense_gram + other.sparse_dense_gram,
            self.dense_gram + other.dense_gram,
        )
        return SparseSample(*sums, self.column_indices, self.origin)

    @property
    def total_weight(self) -> float:
        """The sum of the row weights."""
        return float(self.dense_gram[-1, -1])

    @cached_property
    def mean_offsets(self) -> FloatArray:
        """The weighted means minus `origin`, of shape (n_columns + 1,)."""
        return np.asarray(
            np.r_[self.sparse_dense_gram[:, -1], self.dense_gram[:-1, -1]] / self.total_weight
        )

    @cached_property
    def means(self) -> FloatArray:
        """The weighted means of the columns and response, of shape (n_columns + 1,)."""
        return np.asarray(self.origin + self.mean_offsets)

    def compute_sds(self) -> FloatArray:
        """Return the standard deviations, of shape (n_columns + 1,); 0 if within rounding error."""
        mean_squares = (
            np.r_[self.sparse_gram.diagonal(), self.dense_gram.diagonal()[:-1]] / self.total_weight
        )
        variances = mean_squares - self.mean_offsets**2
        return np.asarray(np.sqrt(np.where(variances > 1e-13 * mean_squares, variances, 0)))

    def multiply_covariance(self, coefficients: FloatArray) -> FloatArray:
        """Return the covariance matrix times `coefficients`, which has n_columns + 1 rows."""
        sparse_coefficients = coefficients[: len(self.sparse_dense_gram)]
        dense_coefficients = coefficients[len(self.sparse_dense_gram) :]
        # The coefficient of the constant centers the linear combination.
        dense_coefficients = np.concatenate(
            [dense_coefficients, [-self.mean_offsets @ coefficients]]
        )
        products = (
            self.sparse_gram @ sparse_coefficients + self.sparse_dense_gram @ dense_coefficients,
            (sparse_coefficients.T @ self.sparse_dense_gram).T
            + self.dense_gram @ dense_coefficients,
        )
        return np.asarray(np.concatenate(products)[:-1] / self.total_weight)

    def compute_path_mse(self, path: CoefficientPath) -> FloatArray:
        """Return the weighted mean squared error of `path` on this sample, of shape (n_points,)."""
        coefficients = np.zeros((len(self.column_indices), len(path.values)))
        coefficients[path.column_indices], coefficients[-1] = -path.slopes.T, 1
        coefficients = coefficients[self.column_indices]
        bias = self.means @ coefficients - path.intercepts
        return np.asarray(
            (coefficients * self.multiply_covariance(coefficients)).sum(axis=0) + bias**2
        )
