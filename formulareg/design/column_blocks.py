"""Products and cross-products of columns, however the columns are stored.

`SparseColumns` is defined in `sparse_terms`, and the other kinds here.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Self, override

import numpy as np
lazy from scipy.sparse import csc_array, csr_array

from formulareg.runtime.arrays import Array
from formulareg.type_aliases import FloatArray, IndexArray

type Matrix = FloatArray | csr_array | csc_array


class ColumnBlock(ABC):
    """A matrix X of shape (n_rows, n_columns).

    In every method, `weights` has shape (n_rows,) and W = diag(weights); None means the identity.
    The default products use `to_matrix`, and a subclass overrides those that it can compute faster.
    """

    @abstractmethod
    def to_matrix(self) -> Matrix:
        """Return X, as an ndarray for `DenseColumns` and as a CSR array otherwise."""

    @abstractmethod
    def take_rows(self, row_indices: IndexArray) -> Self:
        """Return a copy of the rows at `row_indices`."""

    def matvec(self, coefficients: FloatArray) -> FloatArray:
        """Return `X @ coefficients`, for `coefficients` of shape (n_columns,) or (n_columns, k)."""
        return np.asarray(self.to_matrix() @ coefficients)

    def left_multiply(self, vectors: FloatArray, weights: FloatArray | None = None) -> FloatArray:
        """Return `vectors @ W @ X`, of shape (k, n_columns), for `vectors` of shape (k, n_rows)."""
        return np.asarray(self._transpose_weighted(weights) @ vectors.T).T

    def sum_rows(self, weights: FloatArray | None = None) -> FloatArray:
        """Return the weighted sum of the rows, 1'WX, of shape (n_columns,)."""
        return np.asarray(self._transpose_weighted(weights).sum(axis=1))

    def compute_cross_products(
        self, other: ColumnBlock, weights: FloatArray | None = None
    ) -> Matrix:
        """Return X'WZ for the columns Z of `other`, of shape (n_columns, n_other_columns).

        The result is an ndarray if either block is `DenseColumns`, and a sparse array otherwise.
        """
        if isinstance(other, DenseColumns):
            return self.left_multiply(other.values, weights).T
        return self._transpose_weighted(weights) @ other.to_matrix()

    def _transpose_weighted(self, weights: FloatArray | None) -> Matrix:
        """Return X'W, of shape (n_columns, n_rows)."""
        matrix = self.to_matrix()
        if weights is None:
            return matrix.T
        if isinstance(matrix, np.ndarray):
            return matrix.T * weights
        # Scaling the stored entries avoids SciPy's conversion to COO format and back.
        entries = matrix.data * np.repeat(weights, np.diff(matrix.indptr))
        return csr_array((entries, matrix.indices, matrix.indptr), matrix.shape).T


@dataclass(frozen=True, eq=False)
class DenseColumns(ColumnBlock):
    """Columns that are stored as the rows of `values`, of shape (n_columns, n_rows)."""

    values: FloatArray

    @override
    def to_matrix(self) -> FloatArray:
        return self.values.T

    @override
    def take_rows(self, row_indices: IndexArray) -> DenseColumns:
        return DenseColumns(self.values.take(row_indices, axis=1))

    @override
    def compute_cross_products(
        self, other: ColumnBlock, weights: FloatArray | None = None
    ) -> Matrix:
        if isinstance(other, DenseColumns):
            return super().compute_cross_products(other, weights)
        return other.left_multiply(self.values, weights)


@dataclass(frozen=True, eq=False)
class CodedColumns(ColumnBlock):
    """One column for each level of a factor: X[i, codes[i]] = values[i], and zero elsewhere.

    Attributes
    ----------
    codes : ndarray of shape (n_rows,)
        The level of each row, in `range(level_count)`.
    level_count : int
        The number of columns.
    values : ndarray of shape (n_rows,) or None
        A variable that has a slope for each level. None means ones, which gives indicator columns.
    """

    codes: IndexArray
    level_count: int
    values: FloatArray | None = None

    @override
    def to_matrix(self) -> csr_array:
        row_count = len(self.codes)
        entries = np.ones(row_count) if self.values is None else self.values
        return csr_array(
            (entries, self.codes, np.arange(row_count + 1)), (row_count, self.level_count)
        )

    @override
    def take_rows(self, row_indices: IndexArray) -> CodedColumns:
        values = None if self.values is None else self.values.take(row_indices)
        return CodedColumns(self.codes.take(row_indices), self.level_count, values)

    @override
    def matvec(self, coefficients: FloatArray) -> FloatArray:
        products = coefficients.take(self.codes, axis=0)
        return products if self.values is None else np.asarray((products.T * self.values).T)

    @override
    def left_multiply(self, vectors: FloatArray, weights: FloatArray | None = None) -> FloatArray:
        return sum_by_code(self.codes, self.level_count, vectors, self._multiply_values(weights))

    @override
    def sum_rows(self, weights: FloatArray | None = None) -> FloatArray:
        sums = np.bincount(self.codes, self._multiply_values(weights), self.level_count)
        return sums.astype(float, copy=False)

    @override
    def compute_cross_products(
        self, other: ColumnBlock, weights: FloatArray | None = None
    ) -> Matrix:
        if isinstance(other, CodedColumns):
            return self.cross_tabulate(other, weights, max_dense_elements=0)
        return super().compute_cross_products(other, weights)

    def cross_tabulate(
        self, other: CodedColumns, weights: FloatArray | None, max_dense_elements: int
    ) -> Matrix:
        """Return X'WZ for the columns Z of `other`, of shape (level_count, other.level_count).

        The table is a CSR array if it has more than `max_dense_elements` elements, else an ndarray.
        """
        entries = self._multiply_values(other._multiply_values(weights))
        shape, cell_count = (
            (self.level_count, other.level_count),
            self.level_count * other.level_count,
        )
        if cell_count <= max_dense_elements:
            cell_codes = self.codes.astype(np.intp, copy=False) * other.level_count + other.codes
            return CodedColumns(cell_codes, cell_count).sum_rows(entries).reshape(shape)
        # int32 indices take a third less memory in total than int64.
        coordinates = self.codes.astype(np.int32), other.codes.astype(np.int32)
        entries = np.ones(len(self.codes)) if entries is None else entries
        return csr_array((entries, coordinates), shape)

    def _multiply_values(self, weights: FloatArray | None) -> FloatArray | None:
        """Return `values * weights`, where None represents ones."""
        if self.values is None or weights is None:
            return weights if self.values is None else self.values
        return np.asarray(self.values * weights)


@dataclass(frozen=True, eq=False)
class SlopeColumns(ColumnBlock):
    """Several adjacent columns for each level: X[i, codes[i] * n_effects + k] = values[k, i].

    Attributes
    ----------
    codes : ndarray of shape (n_rows,)
        The level of each row. In `matvec`, -1 selects the last n_effects coefficients.
    level_count : int
        The number of levels.
    values : ndarray of shape (n_effects, n_rows)
        The variables that have a coefficient for each level.
    """

    codes: IndexArray
    level_count: int
    values: FloatArray

    @cached_property
    def _column_indices(self) -> IndexArray:
        """The column of each entry of `values`."""
        effect_count = len(self.values)
        return np.asarray(self.codes.astype(np.intp) * effect_count + np.c_[:effect_count])

    @override
    def to_matrix(self) -> csr_array:
        effect_count, row_count = self.values.shape
        row_starts = np.arange(row_count + 1) * effect_count
        return csr_array(
            (self.values.T.flatten(), self._column_indices.T.flatten(), row_starts),
            (row_count, self.level_count * effect_count),
        )

    @override
    def take_rows(self, row_indices: IndexArray) -> SlopeColumns:
        values = self.values.take(row_indices, axis=1)
        return SlopeColumns(self.codes.take(row_indices), self.level_count, values)

    @override
    def matvec(self, coefficients: FloatArray) -> FloatArray:
        row_coefficients = coefficients.take(self._column_indices, axis=0)
        return np.asarray(np.einsum("kn...,kn->n...", row_coefficients, self.values))


def compute_gram(rows: FloatArray) -> FloatArray:
    """Return `rows @ rows.T`, of shape (k, k), for `rows` of shape (k, n)."""
    if not 1 < len(rows) <= 20 or rows.shape[1] < 4096:
        return np.asarray(rows @ rows.T)
    # For a few long rows, BLAS gemm is twice as fast as syrk, which NumPy uses for `a @ a.T`.
    # Omitting row 0 from the left operand selects gemm; that row is filled in by symmetry.
    gram = np.zeros((len(rows), len(rows)))
    for start in range(0, rows.shape[1], 2048):
        gram[1:] += rows[1:, start : start + 2048] @ rows[:, start : start + 2048].T
    gram[0] = np.einsum("i,i", rows[0], rows[0]), *gram[1:, 0]
    return gram


def sum_by_code(
    codes: IndexArray, level_count: int, rows: FloatArray, weights: FloatArray | None = None
) -> FloatArray:
    """Return the weighted sums of `rows` by level, of shape (k, level_count).

    `rows` has shape (k, n); `codes` and `weights` have shape (n,).
    """
    sums = np.empty((len(rows), level_count))
    for level_sums, row in zip(sums, rows, strict=True):
        level_sums[:] = np.bincount(codes, row if weights is None else row * weights, level_count)
    return sums


def split_indices_by_code(codes: Array) -> list[IndexArray]:
    """Return the indices at which each of the integer-valued `codes` occurs, by ascending code."""
    # NumPy's stable sort is a radix sort for small integer types.
    signed_type = np.min_scalar_type(min(int(codes.min(initial=0)), ~int(codes.max(initial=0))))
    order = np.argsort(codes.astype(signed_type, copy=False), kind="stable")
    return np.split(order, np.flatnonzero(np.diff(codes[order])) + 1)
