"""Multicollinearity measures: variance inflation factors (VIF) and the condition number."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
lazy from scipy import sparse
lazy from scipy.sparse.linalg import svds

from formulareg.design.column_blocks import Matrix
from formulareg.design.spec.model_spec import ModelSpec
from formulareg.design.term_columns import Term
from formulareg.estimation.least_squares.solution import LeastSquaresSolution
from formulareg.type_aliases import FloatArray, IndexArray

HIGH_VIF_THRESHOLD = 10.0
_MAX_EXAMINED_TERMS = 20
# For a larger matrix, only the largest singular value is computed, iteratively.
_MAX_FULL_SVD_SIZE = 500


def _compute_gram_log_det(vectors: FloatArray) -> float:
    """Return the log determinant of `vectors.T @ vectors`, by QR to avoid forming the product."""
    if vectors.shape[1] == 1:
        return float(np.log(vectors[:, 0] @ vectors[:, 0]))
    return float(2 * np.log(np.abs(np.diagonal(np.linalg.qr(vectors, mode="r")))).sum())


class TermCollinearity(NamedTuple):
    """The collinearity of one numeric term with the numeric terms of other variables.

    Attributes
    ----------
    term : Term
        The numeric term.
    vif : float
        The generalized VIF to the power 1 / df.
    collinear_terms : list of Term
        Up to four terms that contribute most to `vif`, largest first.
    """

    term: Term
    vif: float
    collinear_terms: list[Term]


@dataclass(eq=False)
class VarianceInflation:
    """The variance inflation factors of the terms of a least-squares fit.

    A term with several columns has the generalized VIF (GVIF) of Fox and Monette (1992). Aliased
    columns are excluded.
    """

    solution: LeastSquaresSolution
    model_spec: ModelSpec

    @cached_property
    def _dense_indices(self) -> IndexArray:
        """The index of each column among the kept dense columns, or -1 if it is not one."""
        solution = self.solution
        dense_indices = np.full(len(solution.kept_mask), -1)
        kept_columns = solution.dense_columns[solution.kept_mask[solution.dense_columns]]
        dense_indices[kept_columns] = np.arange(len(kept_columns))
        return dense_indices

    @cached_property
    def _within_factor(self) -> FloatArray:
        return self.solution.cholesky_factor

    @cached_property
    def _total_factor(self) -> FloatArray:
        """The triangular factor of the kept dense columns, including between-group variation."""
        solution = self.solution
        if not solution.has_absorbed_factor or not len(self._within_factor):
            return self._within_factor
        deviations = solution.moments.compute_between_deviations(self.model_spec.intercept)[:-1]
        is_kept = solution.kept_mask[solution.dense_columns]
        stacked = np.vstack([self._within_factor, deviations[is_kept].T])
        return np.asarray(np.linalg.qr(stacked, mode="r"))

    def _get_term_indices(self, term: Term) -> IndexArray:
        dense_indices = self._dense_indices[term.columns]
        return np.asarray(dense_indices[dense_indices >= 0])

    def _is_absorbed(self, term: Term) -> bool:
        return self.solution.has_absorbed_factor and term is self.model_spec.absorbable_term

    @cached_property
    def log_gvifs_and_dfs(self) -> tuple[FloatArray, IndexArray]:
        """The log GVIF and the number of kept columns of each term, both of shape (n_terms,).

        The log GVIF is NaN for a term whose dense columns are all aliased.
        """
        solution, terms = self.solution, self.model_spec.terms
        inverse_cholesky = solution.inverse_cholesky[solution.kept_mask[solution.dense_columns]]
        log_vifs, dfs = np.full(len(terms), np.nan), np.zeros(len(terms), int)
        for index, term in enumerate(terms):
            dfs[index] = np.count_nonzero(self.solution.kept_mask[term.columns])
            if self._is_absorbed(term):
                # The GVIF is the ratio of the total to the within-group Gram determinant.
                pivot_ratios = self._total_factor.diagonal() / self._within_factor.diagonal()
                log_vifs[index] = 2 * np.log(np.abs(pivot_ratios)).sum()
            elif len(term_indices := self._get_term_indices(term)):
                log_vifs[index] = _compute_gram_log_det(
                    self._total_factor[:, term_indices]
                ) + _compute_gram_log_det(inverse_cholesky[term_indices].T)
        return np.maximum(log_vifs, 0), dfs

    def compute_per_column_vifs(self) -> FloatArray:
        """Return GVIF ** (1 / df), of shape (n_terms,), which is comparable to a column's VIF."""
        log_vifs, dfs = self.log_gvifs_and_dfs
        return np.asarray(np.exp(log_vifs / np.maximum(dfs, 1)))

    @cached_property
    def numeric_collinearities(self) -> list[TermCollinearity]:
        """The collinearity of each numeric term with the others, after adjusting for the factors.

        Terms that share a variable are not compared, because `x` and `x:z` are correlated by
        construction and harmlessly. Factors do not count as causes either: adjusting for the
        variation between their levels is their purpose. Only the `_MAX_EXAMINED_TERMS` terms with
        the highest VIF are reported, in formula order.
        """
        model_spec = self.model_spec
        terms = [
            candidate
            for candidate in model_spec.terms
            if len(self._get_term_indices(candidate)) and not model_spec.list_factor_keys(candidate)
        ]
        if not terms:
            return []
        factor_indices = [
            self._get_term_indices(term)
            for term in model_spec.terms
            if not model_spec.list_numeric_columns(term)
        ]
        column_order = np.concatenate([*factor_indices, *map(self._get_term_indices, terms)])
        split_offsets = np.cumsum([len(self._get_term_indices(term)) for term in terms])
        # The trailing submatrix of R represents the numeric columns with the factors projected out.
        triangular_factor = np.linalg.qr(self._within_factor[:, column_order]).R[
            -split_offsets[-1] :, -split_offsets[-1] :
        ]
        term_columns = dict(
            zip(terms, np.split(triangular_factor, split_offsets[:-1], axis=1), strict=True)
        )
        if len(terms) > _MAX_EXAMINED_TERMS:
            inverse_blocks = np.split(
                np.linalg.inv(triangular_factor).T, split_offsets[:-1], axis=1
            )
            log_vifs = [
                (_compute_gram_log_det(term_columns[term]) + _compute_gram_log_det(inverse_block))
                / inverse_block.shape[1]
                for term, inverse_block in zip(terms, inverse_blocks, strict=True)
            ]
            terms = [terms[index] for index in np.sort(np.argsort(log_vifs)[-_MAX_EXAMINED_TERMS:])]
        return [self._compute_collinearity(term, term_columns) for term in terms]

    @cached_property
    def _term_variables(self) -> dict[Term, set[str]]:
        model_spec = self.model_spec
        return {term: set(model_spec.list_term_columns(term)) for term in model_spec.terms}

    def _compute_collinearity(
        self, term: Term, term_columns: dict[Term, FloatArray]
    ) -> TermCollinearity:
        """Regress the columns of `term` on those of the terms that share no variable with it."""
        unrelated_columns = {
            other: submatrix / np.linalg.norm(submatrix, axis=0)
            for other, submatrix in term_columns.items()
            if self._term_variables[other].isdisjoint(self._term_variables[term])
        }
        if not unrelated_columns:
            return TermCollinearity(term, 1.0, [])
        target = np.linalg.qr(term_columns[term]).Q
        predictors = np.hstack(list(unrelated_columns.values()))
        q, r = np.linalg.qr(predictors)
        vif = float(np.exp(-_compute_gram_log_det(target - q @ (q.T @ target)) / target.shape[1]))
        split_offsets = np.cumsum([submatrix.shape[1] for submatrix in unrelated_columns.values()])
        coefficient_blocks = np.split(np.linalg.solve(r, q.T @ target), split_offsets[:-1])
        # Rounding keeps tied terms in formula order.
        contributions = {
            other: round(float(np.linalg.norm(submatrix @ coefficients)), 6)
            for (other, submatrix), coefficients in zip(
                unrelated_columns.items(), coefficient_blocks, strict=True
            )
        }
        ranked_terms = sorted(contributions, key=lambda other: -contributions[other])
        collinear_terms = [
            other
            for other in ranked_terms[:4]
            if contributions[other] > 0.3 * contributions[ranked_terms[0]]
        ]
        return TermCollinearity(term, vif, collinear_terms)

    def find_collinear_terms(self) -> list[TermCollinearity]:
        """Return the `numeric_collinearities` above `HIGH_VIF_THRESHOLD`, highest VIF first."""
        if not (np.nan_to_num(self.compute_per_column_vifs()) > HIGH_VIF_THRESHOLD).any():
            return []
        high_collinearities = [
            collinearity
            for collinearity in self.numeric_collinearities
            if collinearity.vif > HIGH_VIF_THRESHOLD
        ]
        # Comparing in float32 keeps tied terms in formula order.
        return sorted(high_collinearities, key=lambda collinearity: -np.float32(collinearity.vif))


def compute_condition_number(solution: LeastSquaresSolution, has_intercept: bool) -> float:
    """Return the 2-norm condition number of the weighted design matrix, or NaN if it is empty.

    The matrix includes the intercept if `has_intercept`, and excludes aliased columns. The result
    is the spectral norm of a square root of X'WX times that of a square root of its inverse.
    """
    kept_mask = np.r_[has_intercept, solution.kept_mask]
    combinations, cholesky_factor = solution.coefficient_combinations, solution.cholesky_factor
    sqrt_weights = np.sqrt(solution.moments.group_weights)[:, None] * solution.is_centered
    weighted_means = (
        sqrt_weights * solution.group_centers[:-1][kept_mask[1:][solution.dense_columns]].T
    )
    mean_loadings = combinations.mean_loadings[np.flatnonzero(kept_mask)] * np.sqrt(
        solution.mean_variances
    )
    if not kept_mask.any():
        return np.nan
    dense_part = np.block(
        [
            [sqrt_weights * has_intercept, weighted_means],
            [np.zeros((len(cholesky_factor), 1)), cholesky_factor],
        ]
    )
    if not solution.has_absorbed_factor:
        return _compute_spectral_norm(dense_part) * _compute_spectral_norm(
            np.c_[mean_loadings, combinations.slope_loadings[kept_mask]]
        )
    level_columns = sparse.diags_array(
        sqrt_weights[:, 0], shape=(len(dense_part), len(sqrt_weights))
    ).tocsc()[:, int(has_intercept) :]
    gram_factor = sparse.hstack([sparse.csr_array(dense_part), level_columns])
    return _compute_spectral_norm(gram_factor) * _compute_spectral_norm(
        sparse.hstack([mean_loadings, sparse.csr_array(combinations.slope_loadings[kept_mask])])
    )


def _compute_spectral_norm(matrix: Matrix | sparse.coo_array) -> float:
    if isinstance(matrix, np.ndarray) and len(matrix) <= _MAX_FULL_SVD_SIZE:
        return float(np.linalg.norm(matrix, 2))
    initial_vector = np.cos(np.arange(min(matrix.shape)))  # fixed, for reproducible results
    return float(svds(matrix, k=1, tol=1e-4, v0=initial_vector, return_singular_vectors=False)[0])
