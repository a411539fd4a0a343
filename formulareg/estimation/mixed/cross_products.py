"""The weighted cross-products of [Z X y], which merge over blocks of rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import NamedTuple

import numpy as np

from formulareg.design.blocks import Block, RandomColumns
from formulareg.design.column_blocks import CodedColumns, compute_gram
from formulareg.estimation.problem import Problem
from formulareg.runtime.merging import TieredMerger
from formulareg.type_aliases import FloatArray, IndexArray

# Ids are counted in a table, without sorting, if there are at most this many possible per row.
_MAX_IDS_PER_ROW = 8


@dataclass(frozen=True, eq=False)
class CellSums:
    """Sums over the rows of each cell that has any: a level, or a pair of levels of two factors.

    Attributes
    ----------
    cell_ids : ndarray of shape (n_cells,)
        Increasing. The id of the levels (g, h) is `g * n_second_levels + h`.
    sums : ndarray of shape (n_columns, n_effects, n_cells)
        The products of some columns with the random-effects columns of a factor.
    """

    cell_ids: IndexArray
    sums: FloatArray

    @property
    def size(self) -> int:
        """The number of cells."""
        return len(self.cell_ids)

    @classmethod
    def from_rows(
        cls, ids: IndexArray, id_count: int, columns: Sequence[FloatArray], effects: FloatArray
    ) -> CellSums:
        """Sum the products of `columns` and of `effects`, of shape (n_effects, n_rows), by id."""
        codes: IndexArray
        if id_count > _MAX_IDS_PER_ROW * len(ids):
            cell_ids, codes = np.unique(ids, return_inverse=True)
        else:
            is_present = np.bincount(ids, minlength=id_count) > 0
            cell_ids = np.flatnonzero(is_present)
            codes = ids if len(cell_ids) == id_count else (is_present.cumsum() - 1).take(ids)
        sums = np.empty((len(columns), len(effects), len(cell_ids)))
        for index, values in enumerate(effects):
            cells = CodedColumns(codes, len(cell_ids), values)
            for column_sums, column in zip(sums, columns, strict=True):
                column_sums[index] = cells.sum_rows(column)
        return cls(cell_ids, sums)

    def expand_cells(self, cell_ids: IndexArray) -> FloatArray:
        """Return `sums` for the increasing `cell_ids`, which include its own; zero for the others."""
        if len(cell_ids) == self.size:
            return self.sums
        sums = np.zeros((*self.sums.shape[:2], len(cell_ids)))
        sums[..., np.searchsorted(cell_ids, self.cell_ids)] = self.sums
        return sums

    def __add__(self, other: CellSums) -> CellSums:
        if np.array_equal(self.cell_ids, other.cell_ids):
            return CellSums(self.cell_ids, self.sums + other.sums)
        cell_ids = np.sort(np.r_[self.cell_ids, other.cell_ids], kind="stable")
        cell_ids = cell_ids[np.diff(cell_ids, prepend=-1) > 0]
        sums = np.zeros((*self.sums.shape[:2], len(cell_ids)))
        for part in (self, other):
            indices = np.searchsorted(cell_ids, part.cell_ids)
            if indices[-1] - indices[0] < part.size:  # a range, as in data sorted by level
                sums[..., indices[0] : indices[-1] + 1] += part.sums
                continue
            for index in np.ndindex(sums.shape[:2]):
                sums[index][indices] += part.sums[index]
        return CellSums(cell_ids, sums)


class WeightedColumns(NamedTuple):
    """The columns of some rows: random, dense of shape (n_dense, n_rows), and their weights."""

    random: Sequence[RandomColumns]
    dense: FloatArray
    weights: FloatArray | None


type PartialProducts = tuple[FloatArray, tuple[TieredMerger[CellSums], ...]]


@dataclass(frozen=True, eq=False)
class CrossProducts:
    """The blocks of [Z X y]' W [Z X y].

    Attributes
    ----------
    gram : ndarray of shape (n_dense, n_dense)
        The products of the dense columns.
    level_sums : tuple of ndarray of shape (n_effects + n_dense, n_effects, n_levels)
        For each factor, the products of its own and the dense columns with its columns, by level.
    pair_sums : tuple of CellSums
        For each pair of factors, in the order of `itertools.combinations`, the products of the
        second one's columns with the first one's.
    """

    gram: FloatArray
    level_sums: tuple[FloatArray, ...]
    pair_sums: tuple[CellSums, ...]

    @classmethod
    def from_partial_products(
        cls, products: PartialProducts, level_counts: Sequence[int]
    ) -> CrossProducts:
        """Finish merging the results of `sum_products` on all blocks."""
        gram, mergers = products
        level_sums = tuple(
            merger.merge_tiers().expand_cells(np.arange(level_count))
            for merger, level_count in zip(mergers, level_counts, strict=False)
        )
        pair_sums = tuple(merger.merge_tiers() for merger in mergers[len(level_counts) :])
        return cls(gram, level_sums, pair_sums)

    @classmethod
    def from_problem(
        cls, problem: Problem, build_columns: Callable[[Block], WeightedColumns]
    ) -> CrossProducts:
        """Sum the products of `build_columns(block)` in one pass over `problem`."""
        level_counts = [len(factor.key) for factor in problem.design.model_spec.random_factors]
        task = partial(_sum_block_products, build_columns, level_counts)
        # Sums by level cost O(n_levels) per block, so many levels call for long blocks.
        products = problem.reduce(task, min_block_rows=4 * level_counts[0])
        return cls.from_partial_products(products, level_counts)

    @property
    def effect_counts(self) -> list[int]:
        """The number of effects per level of each factor."""
        return [sums.shape[1] for sums in self.level_sums]

    @property
    def level_counts(self) -> list[int]:
        """The number of levels of each factor, including any that have no rows."""
        return [sums.shape[2] for sums in self.level_sums]

    def get_effect_products(self, factor_index: int) -> FloatArray:
        """Return Z'WZ of each level of a factor, of shape (n_effects, n_effects, n_levels)."""
        return self.level_sums[factor_index][: -len(self.gram)]

    def get_dense_products(self, factor_index: int) -> FloatArray:
        """Return [X y]'WZ of each level of a factor, of shape (n_dense, n_effects, n_levels)."""
        return self.level_sums[factor_index][-len(self.gram) :]

    def select_dense_columns(self, columns: Sequence[int]) -> CrossProducts:
        """Return the products with only the dense `columns`."""
        level_sums = tuple(
            np.concatenate(
                [self.get_effect_products(index), self.get_dense_products(index)[list(columns)]]
            )
            for index in range(len(self.level_sums))
        )
        return CrossProducts(self.gram[np.ix_(columns, columns)], level_sums, self.pair_sums)

    def list_pairs(self) -> list[tuple[int, int, IndexArray, IndexArray, FloatArray]]:
        """Return the two factor indices, the two levels of each cell and the sums, for each pair."""
        pairs = combinations(range(len(self.level_sums)), 2)
        return [
            (first, second, *np.divmod(cells.cell_ids, self.level_counts[second]), cells.sums)
            for (first, second), cells in zip(pairs, self.pair_sums, strict=True)
        ]


def sum_products(columns: WeightedColumns, level_counts: Sequence[int]) -> PartialProducts:
    """Return the products of one block's `columns`, in a form that `merge_results` accepts."""
    random, dense, weights = columns
    weighted = [values if weights is None else values * weights for _, values in random]
    cell_sums = [
        CellSums.from_rows(codes, level_count, [*values, *dense], effects)
        for (codes, values), effects, level_count in zip(
            random, weighted, level_counts, strict=True
        )
    ]
    for first, second in combinations(range(len(random)), 2):
        ids = random[first].codes.astype(np.int64) * level_counts[second] + random[second].codes
        id_count = level_counts[first] * level_counts[second]
        cell_sums.append(
            CellSums.from_rows(ids, id_count, [*random[second].values], weighted[first])
        )
    gram = compute_gram(dense) if weights is None else (dense * weights) @ dense.T
    return gram, tuple(TieredMerger(CellSums.__add__, (sums,)) for sums in cell_sums)


def _sum_block_products(
    build_columns: Callable[[Block], WeightedColumns], level_counts: Sequence[int], block: Block
) -> PartialProducts:
    return sum_products(build_columns(block), level_counts)
