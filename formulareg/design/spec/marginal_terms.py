"""Marginality and type 3 hypotheses, which do not depend on how the terms are coded.

The column space of a term is a direct sum of *effects*: products of its numeric variables with
the contrasts of a subset of its factors. Full-rank coding assigns each effect to the first term
that spans it, so the columns of a later term depend on which terms precede it.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import combinations

import numpy as np

from formulareg.design.factors import FactorCoding
from formulareg.design.spec.model_spec import ModelSpec
from formulareg.design.term_columns import CodedSubterm, Term, compute_subterm_shape
from formulareg.runtime.arrays import Array
from formulareg.type_aliases import FloatArray


def list_containing_terms(terms: Sequence[Term], term: Term) -> list[Term]:
    """Return the `terms` that have every variable of `term`, including `term` itself."""
    variable_keys = set(term.variables)
    return [other for other in terms if variable_keys.issubset(other.variables)]


def iter_marginal_columns(
    model_spec: ModelSpec, kept_terms: Sequence[Term], dropped_terms: Sequence[Term]
) -> Iterator[tuple[Term, Array]]:
    """Yield the effects that `kept_terms` span but that are coded in `dropped_terms`.

    Each item is a dropped term and an integer array of shape (n_sums, n_summed_columns). Each row
    lists design columns whose sum is one column of the effect: summing the indicators of a
    factor over its levels removes that factor from the product.
    """
    required_margins = {
        frozenset(term.variables).difference(summed_factors)
        for term in kept_terms
        if (factors := model_spec.list_factor_keys(term))
        for summed_factors in _iter_subsets(factors)
    }
    for term in dropped_terms if required_margins else ():
        for subterm, column_indices in _iter_subterm_columns(model_spec, term):
            keys = [key for key, _ in subterm]
            full_rank_factors = [
                key for key, is_full_rank in subterm if is_full_rank and key in model_spec.factors
            ]
            for summed_factors in _iter_subsets(full_rank_factors):
                if frozenset(keys).difference(summed_factors) in required_margins:
                    axes = [keys.index(key) for key in summed_factors]
                    reordered_indices = np.moveaxis(column_indices, axes, range(-len(axes), 0))
                    summed_column_count = int(
                        np.prod([column_indices.shape[axis] for axis in axes])
                    )
                    if column_indices.size:
                        yield term, reordered_indices.reshape(-1, summed_column_count)


def build_type3_hypothesis(model_spec: ModelSpec, term: Term) -> FloatArray:
    """Build the matrix L of the type 3 hypothesis `L @ slopes = 0` for `term`.

    The hypothesis is that `term` has no effect when the levels of the other factors are weighted
    equally. Under sum-to-zero contrasts, it tests the coefficients of `term` alone. L has shape
    (term.column_count, model_spec.column_count), with no column for the intercept.
    """
    matrix, start = np.zeros((term.column_count, model_spec.column_count)), 0
    all_subterms = [
        subterm_columns
        for other in model_spec.terms
        for subterm_columns in _iter_subterm_columns(model_spec, other)
    ]
    for subterm, tested_columns in _iter_subterm_columns(model_spec, term):
        for other, other_columns in all_subterms:
            if (loadings := _compute_loadings(model_spec, subterm, other)) is not None:
                matrix[start : start + tested_columns.size, other_columns.ravel("F")] = loadings
        start += tested_columns.size
    return matrix


def _compute_loadings(
    model_spec: ModelSpec, tested_subterm: CodedSubterm, other_subterm: CodedSubterm
) -> Array | None:
    """Return the block of the type 3 matrix for two subterms, or None if the block is zero.

    The block has a row per column of `tested_subterm` and a column per column of `other_subterm`.
    It is a Kronecker product with one matrix per variable: the identity for a numeric variable,
    the coded levels for a fully coded tested factor (their differences from the first level for
    one coded by contrasts), and the mean over the levels for any other factor.
    """
    tested_coding, other_coding = dict(tested_subterm), dict(other_subterm)
    if not (tested_coding.keys() ^ other_coding.keys()) <= model_spec.factors.keys():
        return None
    if any(not is_full_rank and key not in other_coding for key, is_full_rank in tested_subterm):
        return None
    kronecker_factors: list[Array] = []
    for key in sorted(
        tested_coding | other_coding, key=list(model_spec.variable_encodings).index, reverse=True
    ):
        if not isinstance(encoding := model_spec.variable_encodings[key], FactorCoding):
            kronecker_factors.append(np.eye(len(encoding)))
        elif key in tested_coding:
            level_codes = np.arange(len(encoding.levels))
            level_rows = np.ones((len(level_codes), 1))
            if key in other_coding:
                level_rows = encoding.encode_columns(level_codes, other_coding[key]).T.astype(float)
            kronecker_factors.append(
                level_rows if tested_coding[key] else level_rows[1:] - level_rows[0]
            )
        else:
            equal_proportions = np.full(len(encoding.levels), 1 / len(encoding.levels))
            kronecker_factors.append(
                encoding.compute_column_means(equal_proportions, other_coding[key])[None]
            )
    return np.asarray(reduce(np.kron, kronecker_factors))


def _iter_subterm_columns(
    model_spec: ModelSpec, term: Term
) -> Iterator[tuple[CodedSubterm, Array]]:
    """Yield each subterm of `term` and its design column indices, with one axis per variable."""
    start = term.columns.start
    for subterm in term.subterms:
        shape = compute_subterm_shape(subterm, model_spec.variable_encodings)
        column_count = int(np.prod(shape))
        yield subterm, np.arange(start, start + column_count).reshape(shape, order="F")
        start += column_count


def _iter_subsets(keys: Sequence[str]) -> Iterator[tuple[str, ...]]:
    return (subset for size in range(len(keys) + 1) for subset in combinations(keys, size))
