"""Storage of a positive definite matrix with a fixed pattern: dense, or sparse with room for fill.

A layout holds no values. They are in a flat array, `data`, that has the upper triangle.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import override

import numpy as np
from scipy.linalg import blas, lapack
lazy from scipy.sparse import csc_array, csr_array, diags_array
lazy from scipy.sparse.linalg import spilu, spsolve_triangular

from formulareg.linalg import sparse_kernels
from formulareg.runtime.compilation import compile_function
from formulareg.type_aliases import FloatArray, IndexArray

# The compiled loops do about this many times fewer operations per second than LAPACK.
_SPARSE_SLOWDOWN = 30
_MAX_SPARSE_ELEMENTS = 100_000_000
_SOLVE_CHUNK_ELEMENTS = 2**22


@dataclass(frozen=True, eq=False)
class SymmetricLayout(ABC):
    """The positions of the stored elements, as `sparse_kernels` describes them."""

    indptr: IndexArray
    indices: IndexArray

    @property
    def size(self) -> int:
        """The number of rows and of columns."""
        return len(self.indptr) - 1

    @cached_property
    def diagonal(self) -> IndexArray:
        """The position of each diagonal element in `data`."""
        return self.locate_elements(np.arange(self.size), np.arange(self.size))

    def make_identity(self) -> FloatArray:
        """Return the `data` of the identity matrix."""
        data = np.zeros(self.indptr[-1])
        data[self.diagonal] = 1
        return data

    @abstractmethod
    def locate_elements(self, rows: IndexArray, columns: IndexArray) -> IndexArray:
        """Return the position in `data` of each (row, column), which must be in the pattern."""

    @abstractmethod
    def factorize(self, data: FloatArray) -> FloatArray:
        """Return the Cholesky factor, overwriting `data`; its diagonal has NaN if there is none."""

    @abstractmethod
    def solve(self, factor: FloatArray, rhs: FloatArray) -> FloatArray:
        """Return the inverse times `rhs`, of shape (size, k), given the Cholesky `factor`."""

    @abstractmethod
    def invert(self, factor: FloatArray) -> FloatArray:
        """Return the `data` of the inverse: its elements that are in the pattern."""

    def add_row_products(
        self, data: FloatArray, left: FloatArray | csr_array, right: FloatArray | csr_array
    ) -> None:
        """Add the symmetric `left.T @ right` to `data`. Sparse operands share a sorted pattern.

        Only a dense layout takes dense operands.
        """
        if isinstance(left, np.ndarray) or isinstance(right, np.ndarray):
            data += np.asarray(left.T @ right).ravel()
        else:
            compile_function(sparse_kernels.add_row_products)(
                self.indptr, self.indices, data, *_get_pattern(left), left.data, right.data
            )

    def sample_product(self, matrix: FloatArray | csr_array, data: FloatArray) -> FloatArray:
        """Return `matrix` times the symmetric matrix `data`, as the stored values of `matrix`."""
        if isinstance(matrix, np.ndarray):
            return np.asarray(blas.dsymm(1.0, data.reshape(self.size, -1).T, matrix.T, lower=1).T)
        products = np.zeros(len(matrix.data))
        compile_function(sparse_kernels.sample_row_products)(
            self.indptr, self.indices, data, *_get_pattern(matrix), matrix.data, products
        )
        return products

    def compute_quadratic_forms(
        self, matrix: csr_array, factor: FloatArray, inverse: FloatArray
    ) -> FloatArray:
        """Return v' A^-1 v for each row v of `matrix`, given the `factor` and `inverse` of A."""
        row_count = matrix.shape[0]
        forms = np.full(row_count, np.nan)
        if row_count * self.size * int(self.indptr[-1]) > _SOLVE_CHUNK_ELEMENTS * 100:
            matrix.sum_duplicates()
            rows = np.repeat(np.arange(row_count), np.diff(matrix.indptr))
            forms = np.bincount(rows, matrix.data * self.sample_product(matrix, inverse), row_count)
        # Solve for a few rows, and for those that need elements outside the pattern.
        remaining_rows = np.flatnonzero(np.isnan(forms))
        chunk_size = max(_SOLVE_CHUNK_ELEMENTS // self.size, 1)
        for start in range(0, len(remaining_rows), chunk_size):
            rows = remaining_rows[start : start + chunk_size]
            vectors = matrix[rows].toarray()
            forms[rows] = np.vecdot(vectors, self.solve(factor, vectors.T).T)
        return forms


class DenseLayout(SymmetricLayout):
    """A layout that stores every element, and uses LAPACK."""

    @classmethod
    def from_size(cls, size: int) -> DenseLayout:
        """Return the layout of a matrix with `size` rows."""
        return cls(np.arange(size + 1) * size, np.zeros(0, np.intp))

    def _as_lower_triangle(self, data: FloatArray) -> FloatArray:
        return data.reshape(self.size, self.size).T

    @override
    def locate_elements(self, rows: IndexArray, columns: IndexArray) -> IndexArray:
        return np.asarray(np.minimum(rows, columns) * self.size + np.maximum(rows, columns))

    @override
    def factorize(self, data: FloatArray) -> FloatArray:
        factor, info = lapack.dpotrf(self._as_lower_triangle(data), lower=1, clean=0, overwrite_a=1)
        return np.full(len(data), np.nan) if info else factor.T.ravel()

    @override
    def solve(self, factor: FloatArray, rhs: FloatArray) -> FloatArray:
        return np.asarray(lapack.dpotrs(self._as_lower_triangle(factor), rhs, lower=1)[0])

    @override
    def invert(self, factor: FloatArray) -> FloatArray:
        return np.asarray(lapack.dpotri(self._as_lower_triangle(factor), lower=1)[0].T.ravel())


class SparseLayout(SymmetricLayout):
    """A layout with the pattern of the Cholesky factor."""

    @cached_property
    def _element_ids(self) -> IndexArray:
        rows = np.repeat(np.arange(self.size), np.diff(self.indptr))
        return np.asarray(rows * self.size + self.indices)

    @override
    def locate_elements(self, rows: IndexArray, columns: IndexArray) -> IndexArray:
        element_ids = np.minimum(rows, columns) * self.size + np.maximum(rows, columns)
        return np.asarray(np.searchsorted(self._element_ids, element_ids))

    @override
    def factorize(self, data: FloatArray) -> FloatArray:
        compile_function(sparse_kernels.factorize_inplace)(self.indptr, self.indices, data)
        return data

    @override
    def solve(self, factor: FloatArray, rhs: FloatArray) -> FloatArray:
        pattern = self.indices.astype(np.int32), self.indptr.astype(np.int32)
        lower = csc_array((factor, *pattern), (self.size, self.size))
        return np.asarray(spsolve_triangular(lower.T, spsolve_triangular(lower, rhs), lower=False))

    @override
    def invert(self, factor: FloatArray) -> FloatArray:
        inverse = np.zeros(len(factor))
        compile_function(sparse_kernels.invert_on_pattern)(
            self.indptr, self.indices, factor, inverse
        )
        return inverse


def build_sparse_layout(pattern: csr_array) -> tuple[SparseLayout, IndexArray] | None:
    """Return a layout for the symmetric `pattern`, and the row that it gives each of its rows.

    The order is the given one if that has little fill, and otherwise by minimum degree. Return
    None if a dense factorization is expected to be faster.
    """
    size = pattern.shape[0]
    new_rows: IndexArray = np.arange(size)
    counts = _count_factor_rows(pattern, pattern.nnz)
    if counts is None:
        new_rows = _order_by_minimum_degree(pattern)
        order = np.argsort(new_rows)
        pattern = pattern[order][:, order]
        counts = _count_factor_rows(pattern, min(size**2 // 4, _MAX_SPARSE_ELEMENTS))
    if counts is None or _SPARSE_SLOWDOWN * np.square(counts, dtype=float).sum() > size**3 / 3:
        return None
    indptr = np.r_[0, np.cumsum(counts + 1)]
    indices = np.repeat(np.arange(size), counts + 1)
    compile_function(sparse_kernels.trace_fill)(
        *_get_pattern(pattern), indptr[:-1] + 1, indices, len(indices)
    )
    return SparseLayout(indptr, indices), new_rows


def _count_factor_rows(pattern: csr_array, limit: int) -> IndexArray | None:
    """Return the off-diagonal elements in each row of the factor; None if over `limit` in all."""
    counts = np.zeros(pattern.shape[0], np.intp)
    total = compile_function(sparse_kernels.trace_fill)(
        *_get_pattern(pattern), counts, np.zeros(0, np.intp), limit
    )
    return counts if total <= limit else None


def _order_by_minimum_degree(pattern: csr_array) -> IndexArray:
    # SciPy exposes SuperLU's ordering only through a factorization, so drop nearly all of that.
    dominant = pattern.astype(bool) + diags_array(np.full(pattern.shape[0], 1e12))
    factor = spilu(csc_array(dominant), 0.5, 1, permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0)
    return np.asarray(factor.perm_c, np.intp)


def _get_pattern(matrix: csr_array) -> tuple[IndexArray, IndexArray]:
    """Return `indptr` and `indices` with one dtype, so that each loop is compiled once."""
    return matrix.indptr.astype(np.intp, copy=False), matrix.indices.astype(np.intp, copy=False)
