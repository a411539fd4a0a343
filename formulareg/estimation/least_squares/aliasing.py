"""Selection of the column that is aliased (has no coefficient) in each linear dependency."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from formulareg.design.spec.model_spec import ModelSpec
from formulareg.design.spec.smooth_terms import get_smooth_order
from formulareg.design.term_columns import CodedSubterm, Term, compute_subterm_shape
from formulareg.type_aliases import FloatArray, IndexArray, MaskArray

# The relative error that a pivot exchange may add to the fit. R's rank tolerance allows as much.
_EXCHANGE_RTOL = 3e-8
# The number of random projections that approximate the row norms of `NullSpace.loadings`.
_SKETCH_SIZE = 8


class AliasPrecedence(IntEnum):
    """The order in which terms are aliased when a factor would otherwise lose only some columns.

    Higher values are aliased first.
    """

    FACTOR = 0
    NESTED_FACTOR = 1  # a factor in the span of the other factors
    FACTOR_INTERACTION = 2  # an interaction without numeric variables
    SLOPE = 3  # a numeric term whose variables interact with a factor in another term
    SLOPES_BY_LEVEL = 4  # an interaction of numeric variables and factors
    NUMERIC = 5
    ALWAYS_ALIASED = 6  # aliased under any factor coding


_FACTOR_PRECEDENCES = (
    AliasPrecedence.FACTOR,
    AliasPrecedence.FACTOR_INTERACTION,
    AliasPrecedence.SLOPES_BY_LEVEL,
)


def compute_term_precedences(model_spec: ModelSpec) -> dict[str, AliasPrecedence]:
    """Return the `AliasPrecedence` of each term in `model_spec`, keyed by its label."""
    factor_terms = [term for term in model_spec.terms if model_spec.list_factor_keys(term)]
    crossed_variable_sets = [set(model_spec.list_numeric_columns(term)) for term in factor_terms]

    def classify_term(term: Term) -> AliasPrecedence:
        numeric_variables = set(model_spec.list_numeric_columns(term))
        if term.kind == "factor":
            return AliasPrecedence.FACTOR
        if model_spec.list_factor_keys(term):
            return (
                AliasPrecedence.SLOPES_BY_LEVEL
                if numeric_variables
                else AliasPrecedence.FACTOR_INTERACTION
            )
        is_crossed = any(
            numeric_variables <= crossed_variables for crossed_variables in crossed_variable_sets
        )
        return AliasPrecedence.SLOPE if is_crossed else AliasPrecedence.NUMERIC

    return {term.label: classify_term(term) for term in model_spec.terms}


def rank_columns(model_spec: ModelSpec, terms: Sequence[Term]) -> IndexArray:
    """Return the position of each column of `terms` in the aliasing order, of shape (n_columns,).

    The last column of a dependency in this order is aliased. The order is R's, with two
    exceptions: a declared reference level comes last in its term, and a smooth comes after the
    terms of lower order, which therefore keep any linear component that they share with it.
    """
    is_reference = np.concatenate(
        [
            [],
            *(
                _is_declared_reference(model_spec, subterm)
                for term in terms
                for subterm in term.subterms
            ),
        ]
    )
    term_indices = np.arange(len(terms)).repeat([term.column_count for term in terms])
    smooth_orders = np.array([get_smooth_order(model_spec, term) for term in terms])
    return np.argsort(np.lexsort([is_reference, term_indices, smooth_orders[term_indices]]))


def _is_declared_reference(model_spec: ModelSpec, subterm: CodedSubterm) -> MaskArray:
    """Return a mask of the columns of `subterm` that belong to a declared reference level."""
    mask = np.zeros(compute_subterm_shape(subterm, model_spec.variable_encodings), bool)
    for axis, (key, is_full_rank) in enumerate(subterm):
        if (
            is_full_rank
            and key in model_spec.factors
            and model_spec.factors[key].is_reference_declared
        ):
            np.moveaxis(mask, axis, 0)[0] = True
    return mask.ravel("F")


@dataclass(frozen=True, eq=False)
class NullSpace:
    """A basis of the linear dependencies among the design columns.

    Attributes
    ----------
    vectors : ndarray of shape (n_columns, n_dependencies)
        The null vectors. Their rows at `pivot_columns` form the identity matrix.
    pivot_columns : ndarray of shape (n_dependencies,)
        The column that the factorization aliased in each dependency.
    error_bounds : ndarray of shape (n_dependencies,)
        The rounding error bound on `||X @ v||` for each null vector v.
    loadings : ndarray of shape (n_columns, k)
        A matrix whose row norms are the coefficients' standard errors for unit error variance.
    column_error_bounds : ndarray of shape (n_columns,)
        A bound on the norm of each column's rounding error.
    exogenous_mask : ndarray of shape (n_columns,)
        False for the columns of an instrument part, which are aliased before all others.
    """

    vectors: FloatArray
    pivot_columns: IndexArray
    error_bounds: FloatArray
    loadings: FloatArray
    column_error_bounds: FloatArray
    exogenous_mask: MaskArray

    def select_aliased_columns(
        self, term_precedences: Sequence[tuple[slice, AliasPrecedence]], column_ranks: IndexArray
    ) -> MaskArray:
        """Return the mask of the columns to alias, of shape (n_columns,).

        As in R, each dependency loses its last column by `column_ranks` (see `rank_columns`). If
        that removes only some columns of a factor, the choice depends on the factor's coding, and
        the other terms in the dependency get meaningless coefficients. The choice then follows
        `term_precedences`, which has the column slice and the precedence of each term.
        """
        relative_ranks = column_ranks / len(column_ranks)
        is_aliased = self._exchange_pivots(relative_ranks)
        # The precedence becomes the integer part of a rank, and the column order breaks ties.
        ranks = relative_ranks.copy()
        has_split_factor = False
        for columns, precedence in term_precedences:
            term_aliased_mask = is_aliased[columns]
            is_splittable = precedence in _FACTOR_PRECEDENCES and not term_aliased_mask.all()
            ranks[columns] += np.where(
                term_aliased_mask & (not is_splittable), AliasPrecedence.ALWAYS_ALIASED, precedence
            )
            has_split_factor |= is_splittable and bool(term_aliased_mask.any())
        if not has_split_factor:
            return is_aliased
        is_aliased = self._exchange_pivots(ranks)
        factor_slices = [
            columns
            for columns, precedence in term_precedences
            if precedence is AliasPrecedence.FACTOR
        ]
        # Alias a whole factor where the others span it, trying the smallest factors first.
        for columns in sorted(factor_slices, key=lambda columns: columns.stop - columns.start):
            exchangeable_count = np.count_nonzero(
                is_aliased & (ranks < AliasPrecedence.NESTED_FACTOR)
            )
            if columns.stop - columns.start <= exchangeable_count:
                trial_ranks = ranks.copy()
                trial_ranks[columns] += AliasPrecedence.NESTED_FACTOR
                if (trial_aliased_mask := self._exchange_pivots(trial_ranks))[columns].all():
                    is_aliased, ranks = trial_aliased_mask, trial_ranks
        return is_aliased

    def _exchange_pivots(self, ranks: FloatArray) -> MaskArray:
        """Return the aliased mask after moving each pivot to its column of highest `ranks`.

        Each exchange is a Gauss-Jordan step on the null vectors. Exchanges that would amplify the
        rounding error beyond the tolerance are excluded.
        """
        ranks = ranks + ~self.exogenous_mask * (ranks.max() + 1)
        vectors = self.vectors.T.copy()
        error_bounds = self.error_bounds.copy()
        loadings = self._sketch_loadings()
        is_aliased = np.bincount(self.pivot_columns, minlength=len(ranks)) > 0
        unit_standard_errors = np.linalg.norm(loadings, axis=1)
        # An ill-conditioned column gets a looser tolerance: its replacement need only be no worse.
        tolerances = np.clip(
            100 * unit_standard_errors * self.column_error_bounds, _EXCHANGE_RTOL, 0.1
        )
        for index, pivot_column in enumerate(self.pivot_columns):
            vector = vectors[index]
            is_safe = np.abs(vector) * tolerances > unit_standard_errors * error_bounds[index]
            candidates = np.flatnonzero(is_safe & ~is_aliased & (ranks > ranks[pivot_column]))
            if not len(candidates):
                continue
            new_pivot = candidates[ranks[candidates].argmax()]
            error_bounds[index] /= abs(vector[new_pivot])
            vector /= vector[new_pivot]
            multipliers = vectors[:, new_pivot] * (np.arange(len(vectors)) != index)
            other_indices = np.flatnonzero(
                np.abs(multipliers) > 1e-3 * unit_standard_errors[new_pivot] * error_bounds
            )
            vectors[other_indices] -= np.outer(multipliers[other_indices], vector)
            error_bounds[other_indices] += np.abs(multipliers[other_indices]) * error_bounds[index]
            loadings -= np.outer(vector, loadings[new_pivot])
            unit_standard_errors = np.linalg.norm(loadings, axis=1)
            is_aliased[pivot_column], is_aliased[new_pivot] = False, True
        return is_aliased

    def _sketch_loadings(self) -> FloatArray:
        """Return a new array of at most `_SKETCH_SIZE` columns with about the same row norms."""
        if (column_count := self.loadings.shape[1]) <= _SKETCH_SIZE:
            return self.loadings.copy()
        projection = np.random.RandomState(0).standard_normal((column_count, _SKETCH_SIZE))
        return np.asarray(self.loadings @ projection / _SKETCH_SIZE**0.5)
