"""Shapley (LMG) decomposition of R² by variable.

It uses the fit's Cholesky factor, and makes no pass over the data.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import linalg, special

from formulareg.design.term_columns import Term
from formulareg.errors import DataError
from formulareg.model.fit import Fit
from formulareg.runtime.progress import track_progress
from formulareg.runtime.threads import limit_blas_threads
from formulareg.type_aliases import FloatArray, IndexArray, MaskArray

MAX_EXACT_VARIABLES = 15
MAX_COLUMNS = 3000
# Added to the diagonal of the unit-scale Gram matrices, so that an aliased column explains nothing.
# It must exceed their rounding error, but a larger value shrinks nearly aliased columns too.
_RIDGE_PER_COLUMN = 4e-15
_MAX_BATCH_ELEMENTS = 100_000
_MAX_PERMUTATIONS = 4000
_MIN_PERMUTATIONS = 40
_PERMUTATION_FLOP_BUDGET = 1e11


@dataclass(frozen=True)
class _ShapleyGame:
    """Cooperative game whose players are variables and whose payoff is the variance explained.

    Attributes
    ----------
    gram : ndarray of shape (n_columns + 1, n_columns + 1)
        Gram matrix of the basis columns and, last, the fitted values scaled to unit norm.
    variable_mask : ndarray of shape (n_columns, n_variables)
        Boolean mask of the variables that must all be in the model for a column to enter.
    absorbed_index : int or None
        Index of the absorbed factor, whose main effect has no columns in `gram`.
    within_gram : ndarray of shape (n_columns + 1, n_columns + 1)
        `gram` after projecting out the absorbed factor.
    """

    gram: FloatArray
    variable_mask: MaskArray
    absorbed_index: int | None
    within_gram: FloatArray

    @cached_property
    def variable_count(self) -> int:
        return int(self.variable_mask.shape[1])


def compute_shapley_values(fit: Fit, rsquared: float, seed: int) -> pd.Series[float]:
    """Return each variable's Shapley value, scaled so that the values sum to `rsquared`.

    The values are exact for up to `MAX_EXACT_VARIABLES` variables, and otherwise estimated from
    random permutations drawn with `seed`. Raises `DataError` if the fit has more than
    `MAX_COLUMNS` dense columns.
    """
    model_spec = fit.model_spec
    variable_names = model_spec.list_node_columns(*model_spec.expanded_terms.variables.values())
    if len(fit.statistics.least_squares_solution.dense_columns) > MAX_COLUMNS:
        raise DataError(
            f"Shapley values support at most {MAX_COLUMNS:,} columns, not counting one absorbed "
            "factor."
        )
    shapley_values, notes = np.zeros(len(variable_names)), []
    if variable_names and rsquared > 0:
        game = _build_shapley_game(fit, variable_names)
        with limit_blas_threads():
            if len(variable_names) <= MAX_EXACT_VARIABLES:
                shapley_values = _compute_exact_values(game)
            else:
                shapley_values, max_standard_error = _estimate_values_by_sampling(game, seed)
                notes = [
                    "Estimated from random permutations. The largest Monte Carlo standard error "
                    f"is {max_standard_error * rsquared:.1g}."
                ]
    shapley_values = np.maximum(shapley_values, 0)
    table = pd.Series(
        shapley_values / (shapley_values.sum() or 1) * rsquared,
        variable_names,
        name="share of R-squared",
    )
    table.attrs["notes"] = notes
    return table


def _build_shapley_game(fit: Fit, variable_names: list[str]) -> _ShapleyGame:
    """Build the game from one orthonormal basis per distinct set of variables in a term.

    Each basis spans what the terms of that set add to the terms of its proper subsets.
    """
    model_spec, submodels = fit.model_spec, fit.statistics.submodels
    variables_by_term = {
        term: frozenset(model_spec.list_term_columns(term)) for term in model_spec.terms
    }
    absorbed_term: Term | None = (
        model_spec.absorbable_term
        if fit.statistics.least_squares_solution.has_absorbed_factor
        else None
    )
    bases, variable_mask = [], []
    for variables in dict.fromkeys(variables_by_term.values()):
        contained_terms = [
            term
            for term, term_variables in variables_by_term.items()
            if term_variables <= variables
        ]
        added_terms = [
            term
            for term in contained_terms
            if variables_by_term[term] == variables and term is not absorbed_term
        ]
        if added_terms:
            base_terms = [term for term in contained_terms if term not in added_terms]
            basis = submodels.compute_extra_ss(base_terms, added_terms).directions
            assert basis is not None
            bases.append(basis)
            variable_mask += [[name in variables for name in variable_names]] * basis.shape[1]
    columns = np.column_stack([*bases, submodels.compressed_design[:, -1]])
    if fit.statistics.least_squares_solution.has_constant_in_span() and not model_spec.intercept:
        constant = submodels.build_constant_column() / np.linalg.norm(
            submodels.build_constant_column()
        )
        columns -= np.outer(constant, constant @ columns)
    columns[:, -1] /= np.linalg.norm(columns[:, -1])
    within_columns = columns[len(fit.statistics.least_squares_solution.moments.group_weights) :]
    ridge = _RIDGE_PER_COLUMN * columns.shape[1] * np.eye(columns.shape[1])
    return _ShapleyGame(
        columns.T @ columns + ridge,
        np.array(variable_mask, bool).reshape(-1, len(variable_names)),
        None
        if absorbed_term is None
        else variable_names.index(min(variables_by_term[absorbed_term])),
        within_columns.T @ within_columns + ridge,
    )


def _compute_exact_values(game: _ShapleyGame) -> FloatArray:
    """Return the Shapley values, of shape (n_variables,), by enumerating all variable subsets."""
    # Variables with the most columns are swept first, so the Gram matrices are small by the time
    # they are numerous. The absorbed factor takes bit 0, which selects `within_gram`.
    column_counts = np.where(
        np.arange(game.variable_count) == game.absorbed_index,
        np.inf,
        game.variable_mask.sum(axis=0),
    )
    variable_order = np.argsort(-column_counts, kind="stable")
    column_bitmasks = game.variable_mask[:, variable_order] @ 2 ** np.arange(game.variable_count)
    column_order = np.r_[np.argsort(column_bitmasks, kind="stable"), -1]
    initial_grams = [game.gram, game.within_gram if game.absorbed_index is not None else game.gram]
    grams = np.array([gram[np.ix_(column_order, column_order)] for gram in initial_grams])
    unexplained = np.empty(2**game.variable_count)
    _sweep_subsets(grams, np.arange(2), column_bitmasks[column_order[:-1]], 0, unexplained)
    subsets = np.arange(len(unexplained))
    subset_sizes = np.bitwise_count(subsets).astype(float)
    # The probability that exactly this subset precedes a variable in a random permutation.
    weights = special.beta(subset_sizes + 1, game.variable_count - subset_sizes)
    shapley_values = np.empty(game.variable_count)
    for bit_index, variable_index in enumerate(variable_order):
        subsets_without = subsets[subsets >> bit_index & 1 == 0]
        shapley_values[variable_index] = weights[subsets_without] @ (
            unexplained[subsets_without] - unexplained[subsets_without | 1 << bit_index]
        )
    return shapley_values


def _sweep_subsets(
    grams: FloatArray,
    subsets: IndexArray,
    column_bitmasks: IndexArray,
    bit_index: int,
    unexplained: FloatArray,
) -> None:
    """Recursively fill `unexplained` with each subset's residual sum of squares, by bitmask.

    `subsets` holds bitmasks that are fixed up to and including bit `bit_index`, and `grams` holds
    one Gram matrix per subset, with the columns of the earlier variables already eliminated.
    `column_bitmasks` is sorted, and gives the variables that each remaining column requires. Each
    call eliminates the columns whose highest bit is `bit_index`, then branches on the next bit.
    """
    pivot_count = int(np.searchsorted(column_bitmasks, 2 << bit_index))
    schur_complements = grams[:, pivot_count:, pivot_count:].copy()
    if pivot_count:
        active_indices = np.flatnonzero(subsets >> bit_index & 1)
        pivot_bitmasks = column_bitmasks[:pivot_count]
        is_included = (subsets[active_indices, None] & pivot_bitmasks) == pivot_bitmasks
        panel = grams[active_indices, :pivot_count] * is_included[:, :, None]
        pivots = np.where(
            is_included[:, :, None] & is_included[:, None],
            panel[:, :, :pivot_count],
            np.eye(pivot_count),
        )
        projections = np.linalg.solve(np.linalg.cholesky(pivots), panel[:, :, pivot_count:])
        schur_complements[active_indices] -= projections.transpose(0, 2, 1) @ projections
    if 2 << bit_index == len(unexplained):
        unexplained[subsets] = schur_complements[:, -1, -1]
        return
    batch_size = max(_MAX_BATCH_ELEMENTS // schur_complements[0].size, 1)
    for start in range(0, len(schur_complements), batch_size):
        batch_grams = schur_complements[start : start + batch_size]
        batch_subsets = subsets[start : start + batch_size]
        extended_subsets = np.r_[batch_subsets, batch_subsets | 2 << bit_index]
        _sweep_subsets(
            np.concatenate([batch_grams, batch_grams]),
            extended_subsets,
            column_bitmasks[pivot_count:],
            bit_index + 1,
            unexplained,
        )


def _estimate_values_by_sampling(game: _ShapleyGame, seed: int) -> tuple[FloatArray, float]:
    """Return Monte Carlo Shapley values, of shape (n_variables,), and their largest standard error.

    Each random permutation is paired with its reverse (antithetic sampling).
    """
    rng = np.random.default_rng(seed)
    permutation_budget = _PERMUTATION_FLOP_BUDGET / len(game.gram) ** 3
    pair_count = int(np.clip(permutation_budget, _MIN_PERMUTATIONS, _MAX_PERMUTATIONS)) // 2
    contributions = np.empty((pair_count, game.variable_count))
    with track_progress("Sampling permutations", pair_count) as advance:
        for contribution in contributions:
            variable_ranks = rng.permutation(game.variable_count)
            contribution[:] = (
                _compute_marginal_contributions(game, variable_ranks)
                + _compute_marginal_contributions(game, game.variable_count - 1 - variable_ranks)
            ) / 2
            advance(1)
    shapley_values = contributions.mean(axis=0)
    return shapley_values, float(contributions.std(axis=0, ddof=1).max() / np.sqrt(pair_count))


def _compute_marginal_contributions(game: _ShapleyGame, variable_ranks: IndexArray) -> FloatArray:
    """Return each variable's sequential sum of squares, of shape (n_variables,).

    Variable i enters the model at position `variable_ranks[i]`.
    """
    column_ranks = (game.variable_mask * variable_ranks).max(axis=1, initial=0)
    column_order = np.r_[np.argsort(column_ranks, kind="stable"), -1]

    def compute_unexplained(gram: FloatArray) -> FloatArray:
        cholesky_factor = linalg.cholesky(gram[column_order][:, column_order], check_finite=False)
        explained = np.bincount(
            column_ranks[column_order[:-1]], cholesky_factor[:-1, -1] ** 2, game.variable_count
        )
        return np.asarray(gram[-1, -1] - explained.cumsum())

    unexplained = compute_unexplained(game.gram)
    if game.absorbed_index is not None:
        absorbed_rank = variable_ranks[game.absorbed_index]
        unexplained[absorbed_rank:] = compute_unexplained(game.within_gram)[absorbed_rank:]
    return np.asarray(-np.diff(unexplained, prepend=game.gram[-1, -1])[variable_ranks])
