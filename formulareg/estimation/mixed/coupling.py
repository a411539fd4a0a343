"""The sparsity pattern that links the first grouping factor to the effects of the others."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
lazy from scipy.sparse import csr_array

from formulareg.errors import DataError
from formulareg.estimation.limits import MAX_ELEMENTS
from formulareg.estimation.mixed.cross_products import CrossProducts
from formulareg.linalg.symmetric_layout import DenseLayout, SymmetricLayout, build_sparse_layout
from formulareg.type_aliases import FloatArray, IndexArray, MaskArray

# Below this many operations, dense products cost less than loading the compiled loops.
_MAX_SMALL_FLOPS = 2e8
# Above these fractions of nonzero elements, the coupling and the Schur complement are dense.
_MIN_DENSE_COUPLING, _MIN_DENSE_COMPLEMENT = 0.15, 0.2


@dataclass(frozen=True, eq=False)
class Coupling:
    """The pattern of Z_0'WZ_r, and of the Schur complement that eliminating Z_0 leaves.

    Z_0 has the columns of the first factor, and Z_r those of the *remaining* factors. An *entry* is
    a level of the first factor with an effect of a remaining level that shares rows with it.

    Attributes
    ----------
    layout : SymmetricLayout
        The storage of the Schur complement.
    effect_rows : list of ndarray of shape (n_effects, n_levels)
        For each remaining factor, the row of each effect in the Schur complement.
    entry_levels, entry_columns : ndarray of shape (n_entries,)
        The level and that row of each entry, sorted.
    entry_order : ndarray of shape (n_entries,)
        The permutation that sorts the entries from the order of factor, effect and cell.
    level_count : int
        The number of levels of the first factor.
    is_dense : bool
        Whether `build_matrix` returns an ndarray.
    """

    layout: SymmetricLayout
    effect_rows: list[IndexArray]
    entry_levels: IndexArray
    entry_columns: IndexArray
    entry_order: IndexArray
    level_count: int
    is_dense: bool

    @classmethod
    def from_products(cls, products: CrossProducts) -> Coupling:
        """Choose the storage for `products`; raise `DataError` if none would fit in memory."""
        shapes = list(zip(products.effect_counts, products.level_counts, strict=True))
        *starts, size = accumulate((rows * columns for rows, columns in shapes[1:]), initial=0)
        effect_rows: list[IndexArray] = [
            start + np.arange(effect_count * level_count).reshape(level_count, effect_count).T
            for start, (effect_count, level_count) in zip(starts, shapes[1:], strict=True)
        ]
        levels, columns = _list_entries(products, effect_rows)
        effect_count, level_count = shapes[0]
        layout: SymmetricLayout = DenseLayout.from_size(size)
        is_dense = (
            effect_count * level_count * size**2 <= _MAX_SMALL_FLOPS
            or len(levels) >= _MIN_DENSE_COUPLING * level_count * size
        )
        is_filled = np.square(np.bincount(levels), dtype=float).sum() > size**2
        if not is_dense and not (is_filled and size < 2000):
            pattern = _build_complement_pattern(effect_rows, levels, columns, (level_count, size))
            is_filled = pattern.nnz > _MIN_DENSE_COMPLEMENT * size**2
            if not is_filled and (sparse_layout := build_sparse_layout(pattern)):
                layout, new_rows = sparse_layout
                effect_rows, columns = [new_rows[rows] for rows in effect_rows], new_rows[columns]
        if layout.indptr[-1] > MAX_ELEMENTS:
            raise DataError(
                f"The {size:,} random effects outside the largest grouping factor are too densely "
                f"crossed to fit in memory; the limit is {int(MAX_ELEMENTS**0.5):,}. Remove a "
                "random-effects term, or fit a subset of the levels."
            )
        order = np.argsort(levels * size + columns, kind="stable")
        return cls(layout, effect_rows, levels[order], columns[order], order, level_count, is_dense)

    @cached_property
    def _entry_starts(self) -> IndexArray:
        return np.searchsorted(self.entry_levels, np.arange(self.level_count))

    def find_entries(self, levels: IndexArray, columns: IndexArray) -> tuple[IndexArray, MaskArray]:
        """Return the index of the entry at each of `levels` and `columns`, and whether there is one."""
        entry_ids = self.entry_levels * self.layout.size + self.entry_columns
        ids = levels * self.layout.size + columns
        indices = np.searchsorted(entry_ids, ids).clip(max=len(entry_ids) - 1)
        return indices, entry_ids.take(indices) == ids

    def build_matrix(self, values: FloatArray) -> FloatArray | csr_array:
        """Return the matrix of `values`, (n_effects, n_entries), with a row per effect and level."""
        effect_count, entry_count = values.shape
        shape = effect_count * self.level_count, self.layout.size
        if self.is_dense:
            matrix = np.zeros((effect_count, self.level_count, self.layout.size))
            matrix[:, self.entry_levels, self.entry_columns] = values
            return matrix.reshape(shape)
        row_starts = np.add.outer(np.arange(effect_count) * entry_count, self._entry_starts)
        columns = np.tile(self.entry_columns, effect_count)
        return csr_array((values.ravel(), columns, np.append(row_starts, values.size)), shape)

    def sample_product(self, matrix: FloatArray | csr_array, data: FloatArray) -> FloatArray:
        """Return the entries of a result of `build_matrix` times the symmetric matrix `data`."""
        product = self.layout.sample_product(matrix, data)
        if not self.is_dense:
            return product.reshape(-1, len(self.entry_levels))
        product = product.reshape(-1, self.level_count, self.layout.size)
        return product[:, self.entry_levels, self.entry_columns]

    def stack_effects(self, arrays: list[FloatArray]) -> FloatArray:
        """Arrange an array (k, n_effects, n_levels) of each remaining factor as (size, k)."""
        stacked = np.empty((self.layout.size, len(arrays[0])))
        for rows, array in zip(self.effect_rows, arrays, strict=True):
            stacked[rows] = array.transpose(1, 2, 0)
        return stacked

    def split_effects(self, stacked: FloatArray) -> list[FloatArray]:
        """Invert `stack_effects`."""
        return [stacked[rows].transpose(2, 0, 1) for rows in self.effect_rows]


def _list_entries(
    products: CrossProducts, effect_rows: list[IndexArray]
) -> tuple[IndexArray, IndexArray]:
    """Return the level and the column of each entry, in the order of factor, effect and cell."""
    levels, columns = [], []
    for rows, (_, _, first_levels, second_levels, _) in zip(
        effect_rows, products.list_pairs(), strict=False
    ):
        levels.append(np.tile(first_levels, len(rows)))
        columns.append(rows[:, second_levels].ravel())
    return np.concatenate(levels), np.concatenate(columns)


def _build_complement_pattern(
    effect_rows: list[IndexArray], levels: IndexArray, columns: IndexArray, shape: tuple[int, int]
) -> csr_array:
    """Return the pattern of the Schur complement, for entries in a matrix of `shape`.

    Every row of the data is in a level of the first factor, so the products of the remaining
    factors with each other add no element to those of the elimination.
    """
    size = shape[1]
    incidence = csr_array((np.ones(len(levels), bool), (levels, columns)), shape)
    # A level with no rows still has its block on the diagonal.
    first_effect_rows, effect_columns = np.hstack(
        [np.reshape(np.broadcast_arrays(rows[:, None], rows), (2, -1)) for rows in effect_rows]
    )
    diagonal_blocks = csr_array(
        (np.ones(len(first_effect_rows), bool), (first_effect_rows, effect_columns)), (size, size)
    )
    return csr_array(incidence.T @ incidence + diagonal_blocks)
