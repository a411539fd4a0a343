"""The sweep operator, which adds and removes least-squares terms, and best subset search with it.

It acts on the correlation matrix with the response last, so `matrix[-1, -1]` is the relative SSR:
the residual sum of squares divided by the total. Each column is `EXCLUDED` from the model, `SWEPT`
into it, or in the model but `ALIASED` with the swept columns. Term t has the columns from
`term_starts[t]` up to `term_starts[t + 1]`.
"""

import numpy as np
from numpy.typing import NDArray

from formulareg.runtime.arrays import Array
from formulareg.runtime.compilation import compilable, dot, outer, vector_range
from formulareg.type_aliases import FloatArray, IndexArray, MaskArray

EXCLUDED, SWEPT, ALIASED = 0, 1, 2
_MIN_PIVOT = 1e-12  # a column is aliased if 1 - R² on the swept columns is at most this
_TIE_TOLERANCE = 1e-13  # a smaller decrease in relative SSR is rounding error


@compilable
def _sweep_column(matrix: FloatArray, k: int, sign: float) -> None:
    """Sweep `matrix` in place on pivot `k`: `sign` 1 adds the column, and -1 removes it."""
    pivot, row = matrix[k, k], matrix[k].copy()
    for i in vector_range(len(row)):
        factor = row[i] / pivot
        for j in vector_range(len(row)):
            matrix[i, j] -= outer(factor, row[j])
    for i in vector_range(len(row)):
        matrix[k, i] = matrix[i, k] = sign * row[i] / pivot
    matrix[k, k] = -1 / pivot


@compilable
def toggle_columns(matrix: FloatArray, states: NDArray[np.int8], start: int, stop: int) -> int:
    """Add or remove the columns from `start` up to `stop`, and return the change in rank.

    Modifies `matrix`, of shape (n_columns + 1, n_columns + 1), and `states`, of shape (n_columns,),
    in place. Aliased columns that a removal makes linearly independent are swept in.
    """
    rank_change = 0
    for k in range(start, stop):
        if states[k] == SWEPT:
            _sweep_column(matrix, k, -1.0)
            rank_change -= 1
        states[k] = ALIASED if states[k] == EXCLUDED else EXCLUDED
    for k in range(len(states)):
        if states[k] == ALIASED and matrix[k, k] > _MIN_PIVOT:
            _sweep_column(matrix, k, 1.0)
            states[k] = SWEPT
            rank_change += 1
    return rank_change


@compilable
def evaluate_moves(
    matrix: FloatArray, states: NDArray[np.int8], term_starts: IndexArray, terms: IndexArray
) -> tuple[FloatArray, IndexArray]:
    """Return the relative SSR and the change in rank if each of `terms` alone were toggled.

    Both results have shape (len(terms),). The arguments are not modified.
    """
    relative_ssr, rank_changes = np.empty(len(terms)), np.empty(len(terms), np.int64)
    needs_full_sweep = np.empty(len(terms), np.bool_)
    aliased_columns = np.nonzero(states == ALIASED)[0]
    # Closed form for a single-column term when no column is aliased.
    for index in vector_range(len(terms)):
        k = term_starts[terms[index]]
        is_swept, pivot = states[k] == SWEPT, matrix[k, k]
        changes_rank = is_swept | (pivot > _MIN_PIVOT)
        relative_ssr[index] = matrix[-1, -1] - changes_rank * matrix[-1, k] ** 2 / (
            pivot + 2 * ~changes_rank
        )
        rank_changes[index] = changes_rank - 2 * is_swept
        needs_full_sweep[index] = (term_starts[terms[index] + 1] != k + 1) | (
            len(aliased_columns) > 0
        )
    # Otherwise sweep a submatrix: the term's columns, the aliased columns and the response.
    for index in np.nonzero(needs_full_sweep)[0]:
        start, stop = term_starts[terms[index]], term_starts[terms[index] + 1]
        column_indices, column_count = (
            np.empty(stop - start + len(aliased_columns) + 1, np.int64),
            stop - start,
        )
        for i in range(column_count):
            column_indices[i] = start + i
        for k in aliased_columns:
            if not start <= k < stop:
                column_indices[column_count] = k
                column_count += 1
        column_indices[column_count] = len(states)
        submatrix, submatrix_states = (
            np.empty((column_count + 1, column_count + 1)),
            np.empty(column_count, np.int8),
        )
        for i in vector_range(column_count + 1):
            for j in range(column_count + 1):
                submatrix[i, j] = matrix[column_indices[i], column_indices[j]]
        for i in vector_range(column_count):
            submatrix_states[i] = states[column_indices[i]]
        rank_changes[index] = toggle_columns(submatrix, submatrix_states, 0, stop - start)
        relative_ssr[index] = submatrix[-1, -1]
    return relative_ssr, rank_changes


@compilable
def run_branch_and_bound(
    matrices: FloatArray,
    states: NDArray[np.int8],
    term_masks: MaskArray,
    free_terms: IndexArray,
    counters: IndexArray,
    term_starts: IndexArray,
    margin_matrix: MaskArray,
    best_ssr: FloatArray,
    best_masks: MaskArray,
    depth: int,
    node_budget: int,
) -> int:
    """Advance a depth-first search of the tree of dropped terms by at most `node_budget` nodes.

    The arrays hold the search state and are modified in place. Returns the `depth` at which to
    resume, or -1 when the search is complete.

    Parameters
    ----------
    matrices, states, term_masks : ndarray
        Stacks, indexed by depth, of the swept matrix, the column states and the included terms.
    free_terms : ndarray of shape (n_depths, n_free_terms)
        The terms that can still be dropped at each depth, by decreasing SSR without them. The child
        that drops one of them keeps all that precede it.
    counters : ndarray of shape (n_depths, 3)
        At each depth: the number of free terms, the number of unvisited children (-1 until the
        terms are sorted), and the rank.
    margin_matrix : ndarray of shape (n_terms, n_terms)
        Element (i, j) is True if term i requires term j.
    best_ssr : ndarray of shape (n_ranks,)
        The lowest relative SSR found for each rank; -inf for a rank that is not searched.
    best_masks : ndarray of shape (n_ranks, n_terms)
        The terms of the models that attain `best_ssr`.
    """
    while depth >= 0 and node_budget > 0:
        terms = free_terms[depth, : counters[depth, 0]]
        if counters[depth, 1] < 0:
            node_budget -= 1
            relative_ssr, _ = evaluate_moves(matrices[depth], states[depth], term_starts, terms)
            _sort_terms(terms, relative_ssr)
            counters[depth, 1] = len(terms)
        counters[depth, 1] -= 1
        index, child = counters[depth, 1], depth + 1
        if index < 0:
            depth -= 1
        elif not _is_required_margin(margin_matrix, terms[:index], terms[index]):
            _copy_from_parent(matrices, child)
            _copy_from_parent(states, child)
            _copy_from_parent(term_masks, child)
            # `free_column_count` is the number of columns that the child's subtree can still drop.
            rank, free_term_count, free_column_count = counters[depth, 2], 0, 0
            for term in terms[index:]:
                if term == terms[index] or margin_matrix[term, terms[index]]:
                    rank += toggle_columns(
                        matrices[child], states[child], term_starts[term], term_starts[term + 1]
                    )
                    term_masks[child, term] = False
                elif not _is_required_margin(margin_matrix, terms[:index], term):
                    free_terms[child, free_term_count] = term
                    free_term_count += 1
                    free_column_count += term_starts[term + 1] - term_starts[term]
            child_ssr = matrices[child, -1, -1] + _TIE_TOLERANCE
            if child_ssr < best_ssr[rank]:
                best_ssr[rank] = child_ssr - _TIE_TOLERANCE
                for term in vector_range(len(margin_matrix)):
                    best_masks[rank, term] = term_masks[child, term]
            # Dropping terms cannot lower the SSR, so `child_ssr` bounds the whole subtree.
            if (
                free_term_count
                and child_ssr < best_ssr[max(rank - free_column_count, 0) : rank + 1].max()
            ):
                counters[child, 0], counters[child, 1], counters[child, 2] = (
                    free_term_count,
                    -1,
                    rank,
                )
                depth = child
    return depth


@compilable
def _is_required_margin(margin_matrix: MaskArray, kept_terms: IndexArray, term: int) -> bool:
    """Return whether any of `kept_terms` requires `term`."""
    dependent_count = 0
    for i in vector_range(len(kept_terms)):
        dependent_count += dot(
            margin_matrix[kept_terms[i], term], margin_matrix[kept_terms[i], term]
        )
    return dependent_count > 0


@compilable
def _sort_terms(terms: IndexArray, relative_ssr: FloatArray) -> None:
    """Sort both arrays in place by decreasing `relative_ssr`.

    Insertion sort is used because the order inherited from the parent node is nearly sorted.
    """
    for i in range(1, len(terms)):
        while i and relative_ssr[i - 1] < relative_ssr[i]:
            relative_ssr[i - 1], relative_ssr[i] = relative_ssr[i], relative_ssr[i - 1]
            terms[i - 1], terms[i] = terms[i], terms[i - 1]
            i -= 1


@compilable
def _copy_from_parent(stack: Array, depth: int) -> None:
    """Copy `stack[depth - 1]` to `stack[depth]`. In numba, a loop beats slice assignment."""
    parent, child = stack[depth - 1].ravel(), stack[depth].ravel()
    for index in vector_range(len(parent)):
        child[index] = parent[index]
