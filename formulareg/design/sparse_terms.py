"""Sparse encoding of factor terms with many columns.

In each subterm, a row stores one entry per numeric column that the indicators multiply, or one
entry if there is none. All rows therefore have the same number of stored entries.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import override

import numpy as np
lazy from scipy.sparse import csr_array, vstack

from formulareg.design.column_blocks import ColumnBlock
from formulareg.design.factors import FactorCoding
from formulareg.design.term_columns import (
    CodedSubterm,
    Term,
    VariableEncoding,
    compute_subterm_shape,
)
from formulareg.type_aliases import FloatArray, IndexArray

_MIN_COLUMNS_PER_NONZERO = 24  # below this ratio, dense dummy columns are faster


@dataclass(frozen=True, eq=False)
class SparseColumns(ColumnBlock):
    """The design columns of a block that are stored as a sparse matrix.

    Attributes
    ----------
    matrix : csr_array of shape (n_rows, n_sparse_columns)
        The values of the columns.
    column_indices : ndarray of shape (n_sparse_columns,)
        The index of each column among all of the block's design columns.
    """

    matrix: csr_array
    column_indices: IndexArray

    @classmethod
    def from_parts(cls, parts: Sequence[SparseColumns]) -> SparseColumns:
        """Concatenate the rows of `parts`, which all have the same `column_indices`."""
        return cls(vstack([part.matrix for part in parts], format="csr"), parts[0].column_indices)

    @override
    def to_matrix(self) -> csr_array:
        return self.matrix

    @override
    def take_rows(self, row_indices: IndexArray) -> SparseColumns:
        return SparseColumns(self.matrix[row_indices], self.column_indices)

    def compute_quadratic_forms(self, matrix: FloatArray) -> FloatArray:
        """Return `x_i @ matrix @ x_i` for each row x_i of `self.matrix`, of shape (n_rows,).

        `matrix` has shape (n_sparse_columns, n_sparse_columns). All rows must have the same number
        of stored entries.
        """
        row_count = self.matrix.shape[0]
        column_indices, values = (
            x.reshape(row_count, -1).T for x in (self.matrix.indices, self.matrix.data)
        )
        partial_forms = (
            x * (matrix[i, column_indices] * values).sum(axis=0)
            for i, x in zip(column_indices, values, strict=True)
        )
        return np.asarray(sum(partial_forms))


def is_sparse_term(term: Term, variable_encodings: Mapping[str, VariableEncoding]) -> bool:
    """Return whether `term` should use the sparse encoding.

    All its factors must be coded as indicators, and it must have at least
    `_MIN_COLUMNS_PER_NONZERO` columns per stored entry in a row.
    """
    nonzeros_per_row = 0
    for subterm in term.subterms:
        codings = [
            (encoding, is_full_rank)
            for key, is_full_rank in subterm
            if isinstance(encoding := variable_encodings[key], FactorCoding)
        ]
        if not all(
            is_full_rank or coding.scheme == "treatment" for coding, is_full_rank in codings
        ):
            return False
        nonzeros_per_row += prod(
            len(numeric_encoding)
            for key, _ in subterm
            if not isinstance(numeric_encoding := variable_encodings[key], FactorCoding)
        )
    return bool(term.column_count >= _MIN_COLUMNS_PER_NONZERO * nonzeros_per_row > 0)


def build_sparse_matrix(
    terms: Sequence[Term],
    variable_encodings: Mapping[str, VariableEncoding],
    codes: Mapping[str, IndexArray],
    evaluate_numeric: Callable[[str], FloatArray],
    row_count: int,
) -> csr_array:
    """Return the columns of `terms` as a CSR array of shape (row_count, n_columns).

    `codes` maps each factor's key to its level codes, of shape (row_count,). `evaluate_numeric`
    takes the key of a numeric variable and returns its k columns, of shape (k, row_count).
    """
    column_indices, values, column_offset = [], [], 0
    for subterm in (subterm for term in terms for subterm in term.subterms):
        subterm_indices, subterm_values = _compute_sparse_entries(
            subterm, variable_encodings, codes, evaluate_numeric, row_count
        )
        column_indices.append(subterm_indices + column_offset)
        values.append(subterm_values)
        column_offset += prod(compute_subterm_shape(subterm, variable_encodings))
    entries = np.vstack(values).T.ravel(), np.vstack(column_indices).T.ravel()
    return csr_array(
        (*entries, np.arange(row_count + 1) * sum(map(len, values))),
        shape=(row_count, column_offset),
    )


def _compute_sparse_entries(
    subterm: CodedSubterm,
    variable_encodings: Mapping[str, VariableEncoding],
    codes: Mapping[str, IndexArray],
    evaluate_numeric: Callable[[str], FloatArray],
    row_count: int,
) -> tuple[IndexArray, FloatArray]:
    """Return the column indices and the values of the stored entries of `subterm`.

    Each has shape (entries_per_row, row_count). The indices are relative to the subterm's first
    column, and its first variable varies fastest.
    """
    column_indices, values, stride = np.zeros((1, row_count), np.intp), np.ones((1, row_count)), 1
    for (key, is_full_rank), column_count in zip(
        subterm, compute_subterm_shape(subterm, variable_encodings), strict=True
    ):
        if key in codes:
            # The reference level has no column, so its rows store an explicit zero.
            level_indices = codes[key] - (not is_full_rank)
            column_indices = column_indices + stride * np.maximum(level_indices, 0)
            values = values * (level_indices >= 0)
        else:
            column_indices = (
                stride * np.arange(column_count)[:, None, None] + column_indices
            ).reshape(-1, row_count)
            values = (evaluate_numeric(key)[:, None] * values).reshape(-1, row_count)
        stride *= column_count
    return column_indices, values
