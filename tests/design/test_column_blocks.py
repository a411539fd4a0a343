"""Each kind of column block, and each pair of kinds, against dense NumPy products."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array, issparse

from formulareg.design.blocks import Block
from formulareg.design.column_blocks import CodedColumns, DenseColumns, split_indices_by_code
from formulareg.design.sparse_terms import SparseColumns

ROW_COUNT = 40
KINDS = ["dense", "indicators", "slopes", "sparse"]
with_and_without_weights = pytest.mark.parametrize(
    "weights", [None, np.arange(ROW_COUNT) % 7 / 2], ids=["unweighted", "weighted"]
)


def make_columns(kind, column_count):
    """Return a column block and its dense matrix. The last level of a factor has no rows."""
    rng = np.random.default_rng(column_count)
    matrix = rng.normal(size=(ROW_COUNT, column_count))
    if kind == "dense":
        return DenseColumns(matrix.T.copy()), matrix
    if kind == "sparse":
        matrix *= rng.random(matrix.shape) < 0.3
        return SparseColumns(csr_array(matrix), np.arange(column_count)), matrix
    codes = rng.integers(column_count - 1, size=ROW_COUNT)
    indicators = np.eye(column_count)[codes]
    if kind == "indicators":
        return CodedColumns(codes, column_count), indicators
    return CodedColumns(codes, column_count, matrix[:, 0]), indicators * matrix[:, :1]


def build_weight_matrix(weights):
    return np.eye(ROW_COUNT) if weights is None else np.diag(weights)


def assert_matrix_equal(actual, expected):
    actual = actual.toarray() if issparse(actual) else actual
    assert_allclose(actual, expected, rtol=1e-12, atol=1e-13, strict=True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(5,), (5, 3)])
def test_matvec_equals_dense_product(kind, shape):
    columns, matrix = make_columns(kind, 5)
    coefficients = np.random.default_rng(0).normal(size=shape)
    assert_matrix_equal(columns.matvec(coefficients), matrix @ coefficients)


@pytest.mark.parametrize("kind", KINDS)
@with_and_without_weights
def test_transposed_products_equal_dense_products(kind, weights):
    columns, matrix = make_columns(kind, 5)
    weighted_matrix = build_weight_matrix(weights) @ matrix
    vectors = np.random.default_rng(0).normal(size=(3, ROW_COUNT))
    assert_matrix_equal(columns.left_multiply(vectors, weights), vectors @ weighted_matrix)
    assert_matrix_equal(columns.sum_rows(weights), weighted_matrix.sum(axis=0))
    assert_matrix_equal(columns.to_matrix(), matrix)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("row_indices", [[7, 0, 7, 39], []])
def test_take_rows_selects_rows_in_order(kind, row_indices):
    columns, matrix = make_columns(kind, 5)
    selected = columns.take_rows(np.array(row_indices, int))
    assert_matrix_equal(selected.to_matrix(), matrix[row_indices])
    assert_matrix_equal(selected.sum_rows(), matrix[row_indices].sum(axis=0))


@pytest.mark.parametrize(("first_kind", "second_kind"), list(product(KINDS, repeat=2)))
@with_and_without_weights
def test_cross_products_equal_dense_products(first_kind, second_kind, weights):
    first, first_matrix = make_columns(first_kind, 5)
    second, second_matrix = make_columns(second_kind, 4)
    products = first.compute_cross_products(second, weights)
    assert issparse(products) == ("dense" not in (first_kind, second_kind))
    assert_matrix_equal(products, first_matrix.T @ build_weight_matrix(weights) @ second_matrix)


@pytest.mark.parametrize("kind", ["indicators", "slopes"])
@pytest.mark.parametrize("max_dense_elements", [399, 400])
@with_and_without_weights
def test_cross_table_is_sparse_only_above_max_dense_elements(kind, max_dense_elements, weights):
    first, first_matrix = make_columns(kind, 25)
    second, second_matrix = make_columns(kind, 16)
    first = replace(first, codes=first.codes.astype(np.int8))  # too narrow for the 400 cells
    table = first.cross_tabulate(second, weights, max_dense_elements)
    assert issparse(table) == (max_dense_elements < 400)
    assert_matrix_equal(table, first_matrix.T @ build_weight_matrix(weights) @ second_matrix)


@pytest.mark.parametrize(
    "levels", [[0], [-1, 0, 127], [-1, 128, 255], [-129, 127], [-1, 2**62, 2**62 + 1]]
)
def test_split_indices_are_grouped_by_ascending_code(levels):
    codes = np.random.default_rng(0).choice(levels, ROW_COUNT)
    for indices, level in zip(split_indices_by_code(codes), levels, strict=True):
        assert_array_equal(indices, np.flatnonzero(codes == level))


def test_concatenated_blocks_keep_sparse_columns_and_level_proportions():
    dense, dense_matrix = make_columns("dense", 3)
    slopes, sparse_matrix = make_columns("slopes", 5)
    slopes.values[3] = sparse_matrix[3] = 0  # stored explicitly, as for a reference level
    block = Block(
        dense.values,
        level_proportions=np.array([0.25, 0.75]),
        sparse_columns=SparseColumns(slopes.to_matrix(), np.arange(1, 6)),
    )
    parts = [block.take_rows(indices) for indices in np.split(np.arange(ROW_COUNT), [15])]
    concatenated = Block.from_blocks(parts)
    matrix = np.column_stack([dense_matrix[:, 0], sparse_matrix, dense_matrix[:, 1]])
    assert_matrix_equal(concatenated.matvec(np.arange(7.0)), matrix @ np.arange(7.0))
    assert_matrix_equal(concatenated.left_multiply(np.eye(ROW_COUNT)), matrix)
    assert_matrix_equal(
        concatenated.compute_quadratic_forms(np.eye(7), np.zeros(7)), (matrix**2).sum(axis=1)
    )
    assert_array_equal(concatenated.level_proportions, [0.25, 0.75])
