"""Exact detection of separation among the levels of fixed effects."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial
from itertools import combinations
from typing import TYPE_CHECKING

import numpy as np
lazy from scipy import sparse
lazy from scipy.sparse.csgraph import connected_components

from formulareg.design.blocks import Block
from formulareg.design.column_blocks import Matrix
from formulareg.estimation.fixed_effects.projection import ReduceFunction
from formulareg.estimation.separation import (
    SeparatedCells,
    SeparatingDirection,
    SeparationRule,
    compute_bound_signs,
    encode_cells,
    is_not_separated,
)
from formulareg.families.family import Family
from formulareg.runtime.merging import TieredMerger
from formulareg.type_aliases import FloatArray

if TYPE_CHECKING:
    from formulareg.estimation.problem import Problem

_MAX_DENSE_ELEMENTS = 2**18


def exclude_separated_rows(problem: Problem, rules: Sequence[SeparationRule]) -> Problem:
    """Return `problem` without the rows that any of `rules` marks as separated."""
    return problem.filter_rows(partial(is_not_separated, tuple(rules))) if rules else problem


def find_level_separation(
    problem: Problem, family: Family, level_counts: Sequence[int]
) -> list[SeparationRule]:
    """Return rules that cover all separation by one fixed effect or by a pair of them.

    `level_counts` has the number of levels of each fixed effect. Removing separated rows can expose
    further separation, so the search repeats on the remaining rows until it finds none.
    """
    rules: list[SeparationRule] = []
    varying_slopes = problem.design.model_spec.expanded_terms.varying_slopes
    has_intercepts = [item.has_intercept for item in varying_slopes] or [True] * len(level_counts)
    while level_counts and family.can_separate:
        reduce = exclude_separated_rows(problem.with_response_only(), rules).reduce_unprojected
        if (sign_sums := reduce(partial(_sum_signs, family, level_counts))) is None:
            break
        # A level is separated if all of its responses are at the same bound.
        level_signs = [
            np.sign(signs) * (np.abs(signs) == row_counts) * has_intercept
            for (row_counts, signs), has_intercept in zip(sign_sums, has_intercepts, strict=True)
        ]
        if any(map(np.any, level_signs)):
            rules.append(
                SeparatingDirection(0.5, tuple(np.append(signs, 0) for signs in level_signs))
            )
            continue
        pairs = combinations(np.flatnonzero(has_intercepts).tolist(), 2)
        candidates = (_find_separated_cells(reduce, family, level_counts, pair) for pair in pairs)
        if (separated_cells := next(filter(None, candidates), None)) is None:
            break
        rules.append(separated_cells)
    return rules


def _sum_signs(family: Family, level_counts: Sequence[int], block: Block) -> tuple[FloatArray, ...]:
    """Return the row count and the sum of bound signs by level: (2, n_levels) for each factor."""
    signs = compute_bound_signs(family, block.response)
    return tuple(
        np.array([factor.sum_rows(), factor.sum_rows(signs)])
        for factor in block.build_fixed_effect_columns(level_counts)
    )


def _find_separated_cells(
    reduce: ReduceFunction,
    family: Family,
    level_counts: Sequence[int],
    factor_indices: tuple[int, int],
) -> SeparatedCells | None:
    """Find the cells that two factors separate, or None, from a directed graph on their levels.

    A separating direction a[i] - b[j] must be >= 0 in a cell with a response above the lower
    bound, and <= 0 in a cell with a response below the upper bound. Each inequality is an edge.
    A cycle forces equality, so the separated cells are exactly the edges between different
    strongly connected components.
    """
    mergers = reduce(partial(_tabulate_edges, family, level_counts, factor_indices))
    forward_edges, backward_edges = (sparse.csr_array(merger.merge_tiers()) for merger in mergers)
    for table in (forward_edges, backward_edges):
        table.eliminate_zeros()
    graph = sparse.block_array([[None, forward_edges], [backward_edges.T, None]], format="csr")
    labels = np.split(connected_components(graph, connection="strong")[1], forward_edges.shape[:1])
    components = np.append(labels[0], -1), np.append(labels[1], -1)
    cell_ids, signs = [], []
    for sign, table in ((1, forward_edges), (-1, backward_edges)):
        first_levels, second_levels = table.nonzero()
        is_separated = components[0][first_levels] != components[1][second_levels]
        separated_levels = [first_levels[is_separated], second_levels[is_separated]]
        cell_ids.append(np.unique(encode_cells(components, separated_levels)))
        signs.append(np.full(len(cell_ids[-1]), sign))
    all_cell_ids = np.concatenate(cell_ids)
    order = np.argsort(all_cell_ids)
    if not len(order):
        return None
    return SeparatedCells(
        factor_indices, components, all_cell_ids[order], np.concatenate(signs)[order]
    )


def _tabulate_edges(
    family: Family, level_counts: Sequence[int], factor_indices: tuple[int, int], block: Block
) -> tuple[TieredMerger[Matrix], ...]:
    """Cross-tabulate the rows above the lower bound, and the rows below the upper bound."""
    factors = block.build_fixed_effect_columns(level_counts)
    first_factor, second_factor = (factors[index] for index in factor_indices)
    signs = compute_bound_signs(family, block.response)
    masks = signs >= 0, signs <= 0
    tables = (
        first_factor.cross_tabulate(second_factor, mask.astype(float), _MAX_DENSE_ELEMENTS)
        for mask in masks
    )
    return tuple(TieredMerger(operator.add, (table,)) for table in tables)
