"""The compiled loops of `symmetric_layout`.

A symmetric matrix is stored by its upper triangle, in CSR form with the diagonal first in each row.
If `indices` is empty the storage is dense: element (i, j) is `data[indptr[i] + j]`.
"""

import numpy as np

from formulareg.runtime.compilation import compilable
from formulareg.type_aliases import FloatArray, IndexArray


@compilable
def add_outer_product(
    indptr: IndexArray,
    indices: IndexArray,
    data: FloatArray,
    columns: IndexArray,
    left: FloatArray,
    right: FloatArray,
    multiplier: float,
) -> None:
    """Add `multiplier * left[a] * right[b]` at (columns[a], columns[b]), for a <= b."""
    for a in range(len(columns)):
        position, value = indptr[columns[a]], multiplier * left[a]
        if len(indices):
            for b in range(a, len(columns)):
                while indices[position] != columns[b]:
                    position += 1
                data[position] += value * right[b]
        else:
            for b in range(a, len(columns)):
                data[np.uint64(position + columns[b])] += value * right[b]


@compilable
def multiply_submatrix(
    indptr: IndexArray,
    indices: IndexArray,
    data: FloatArray,
    columns: IndexArray,
    vector: FloatArray,
    product: FloatArray,
) -> None:
    """Add the submatrix at `columns` times `vector` to `product`; NaN if it is not all stored."""
    for a in range(len(columns)):
        position, stop = indptr[columns[a]], indptr[columns[a] + 1]
        total = vector[a] * data[position if len(indices) else position + columns[a]]
        for b in range(a + 1, len(columns)):
            if len(indices):
                while position < stop - 1 and indices[position] < columns[b]:
                    position += 1
                value = data[position] if indices[position] == columns[b] else np.nan
            else:
                value = data[np.uint64(position + columns[b])]
            total += value * vector[b]
            product[b] += value * vector[a]
        product[a] += total


@compilable
def add_row_products(
    indptr: IndexArray,
    indices: IndexArray,
    data: FloatArray,
    row_starts: IndexArray,
    columns: IndexArray,
    left: FloatArray,
    right: FloatArray,
) -> None:
    """Add A'B, where the CSR matrices A and B have the values `left` and `right` on one pattern."""
    for row in range(len(row_starts) - 1):
        start, stop = row_starts[row], row_starts[row + 1]
        add_outer_product(
            indptr, indices, data, columns[start:stop], left[start:stop], right[start:stop], 1.0
        )


@compilable
def sample_row_products(
    indptr: IndexArray,
    indices: IndexArray,
    data: FloatArray,
    row_starts: IndexArray,
    columns: IndexArray,
    values: FloatArray,
    products: FloatArray,
) -> None:
    """Add to `products` the CSR matrix of `values` times the symmetric one, on its own pattern."""
    for row in range(len(row_starts) - 1):
        start, stop = row_starts[row], row_starts[row + 1]
        multiply_submatrix(
            indptr, indices, data, columns[start:stop], values[start:stop], products[start:stop]
        )


@compilable
def trace_fill(
    row_starts: IndexArray,
    columns: IndexArray,
    cursors: IndexArray,
    indices: IndexArray,
    limit: int,
) -> int:
    """Walk the elimination tree of the symmetric CSR pattern (`row_starts`, `columns`).

    For each element (i, j > i) of the upper Cholesky factor, increment `cursors[i]`, first storing
    j there if `indices` is not empty. Return their number, or stop soon after it exceeds `limit`.
    """
    size, element_count = len(row_starts) - 1, 0
    parents, last_visits = np.full(size, -1), np.full(size, -1)
    for j in range(size):
        for i in columns[row_starts[j] : row_starts[j + 1]]:
            node = np.int64(i)
            while node < j and last_visits[node] != j:
                if len(indices):
                    indices[cursors[node]] = j
                cursors[node] += 1
                element_count += 1
                last_visits[node] = j
                if parents[node] < 0:
                    parents[node] = j
                node = parents[node]
        if element_count > limit:
            break
    return element_count


@compilable
def factorize_inplace(indptr: IndexArray, indices: IndexArray, data: FloatArray) -> None:
    """Overwrite `data` with its upper Cholesky factor, whose pattern it must have."""
    for row in range(len(indptr) - 1):
        start, stop = indptr[row], indptr[row + 1]
        data[start:stop] /= np.sqrt(data[start])
        values = data[start + 1 : stop]
        add_outer_product(indptr, indices, data, indices[start + 1 : stop], values, values, -1.0)


@compilable
def invert_on_pattern(
    indptr: IndexArray, indices: IndexArray, factor: FloatArray, inverse: FloatArray
) -> None:
    """Fill the zeros `inverse` with the inverse on the pattern of `factor` (Takahashi's recursion)."""
    for row in range(len(indptr) - 2, -1, -1):
        start, stop = indptr[row], indptr[row + 1]
        weights, products = -factor[start + 1 : stop] / factor[start], inverse[start + 1 : stop]
        multiply_submatrix(indptr, indices, inverse, indices[start + 1 : stop], weights, products)
        inverse[start] = 1 / factor[start] ** 2 + (weights * products).sum()
