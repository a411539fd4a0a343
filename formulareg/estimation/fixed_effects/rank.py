"""The rank of the dummy variables of several factors, computed from their cross-tabulations."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.linalg import lapack
lazy from scipy import sparse
lazy from scipy.sparse.csgraph import connected_components

from formulareg.design.column_blocks import Matrix
from formulareg.type_aliases import FloatArray, MaskArray

_PIVOT_TOLERANCE = 1e-10  # for the Gram matrix of columns scaled to unit norm
_SAMPLED_ROWS_PER_COLUMN = 8


def compute_gram_rank(gram: FloatArray) -> int:
    """Return the numerical rank of `gram`, by pivoted Cholesky factorization.

    The tolerance is absolute, so `gram` must be the Gram matrix of unit-norm columns or of their
    residuals.
    """
    if gram.diagonal().max() <= _PIVOT_TOLERANCE:  # LAPACK accepts any positive first pivot
        return 0
    return int(lapack.dpstrf(gram, tol=_PIVOT_TOLERANCE)[2])


def compute_rank_upper_bound(
    level_weights: Sequence[FloatArray],
    tables: Mapping[tuple[int, int], Matrix],
    slope_masks: Sequence[MaskArray] = (),
) -> int:
    """Return an upper bound on the rank of all dummy variables, exact for one or two factors.

    `level_weights` has an array of shape (n_levels,) for each factor, and `tables[i, j]` is the
    cross-tabulation of factors i < j. Each factor contributes its number of non-empty levels,
    minus the largest number of connected components that it forms with any earlier factor. The
    columns in `slope_masks` are all counted, so with slopes the bound is exact for one factor only.
    """
    rank = 0
    if slope_masks:
        pairs = list(zip(level_weights, slope_masks, strict=True))
        rank = sum(int(np.count_nonzero(weights[mask])) for weights, mask in pairs)
        level_weights = [weights[~mask] for weights, mask in pairs]
        tables = {
            (i, j): table[~slope_masks[i]][:, ~slope_masks[j]] for (i, j), table in tables.items()
        }
    for factor, weights in enumerate(level_weights):
        is_used = weights > 0
        component_counts = (
            _count_components(tables[other, factor], is_used)
            for other in range(factor)
            if len(level_weights[other])
        )
        rank += int(is_used.sum()) - max(component_counts, default=0)
    return rank


def _count_components(table: Matrix, is_used_column: MaskArray) -> int:
    """Count the components of the bipartite graph whose edges are the nonzero cells of `table`."""
    # Try the first rows alone: if they connect all columns, the whole table does.
    for rows in (slice(_SAMPLED_ROWS_PER_COLUMN * table.shape[1]), slice(None)):
        edges = sparse.csr_array(table[rows])
        row_count, node_count = edges.shape[0], sum(edges.shape)
        indptr = np.pad(edges.indptr, (0, edges.shape[1]), mode="edge")
        graph = sparse.csr_array((edges.data, edges.indices + row_count, indptr), [node_count] * 2)
        labels = connected_components(graph, directed=False)[1]
        if (component_count := len(np.unique(labels[row_count:][is_used_column]))) == 1:
            break
    return component_count
