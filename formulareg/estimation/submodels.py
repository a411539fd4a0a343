"""Sums of squares and Wald tests of submodels, computed from the full fit's Cholesky factor."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import starmap

import numpy as np

from formulareg.design.spec.marginal_terms import iter_marginal_columns
from formulareg.design.spec.model_spec import ModelSpec
from formulareg.design.term_columns import Term
from formulareg.estimation.covariance.linearized_solution import LinearizedSolution
from formulareg.estimation.covariance_matrix import LinearCombinations
from formulareg.estimation.estimates import WaldTest
from formulareg.linalg.cholesky import ROUNDING_RTOL, compute_orthonormal_basis
from formulareg.type_aliases import FloatArray, IndexArray, MaskArray

MAX_WALD_DF = 2000


@dataclass(frozen=True)
class ExtraSumOfSquares:
    """The degrees of freedom and the explained sum of squares that some columns add to a model.

    Attributes
    ----------
    directions : ndarray of shape (n_compressed_rows, df) or None
        An orthonormal basis of the added subspace, in the rows of `Submodels.compressed_design`.
        If the added terms include the absorbed factor, it is None unless the covariance is robust
        and `df <= MAX_WALD_DF`.
    """

    df: int
    sum_sq: float
    directions: FloatArray | None


@dataclass(eq=False)
class Submodels:
    """Comparisons between submodels of a least-squares fit, without a pass over the data.

    The data is replaced by *compressed rows* with the same cross-products: one row for each group
    mean, followed by one for each whitened slope.
    """

    solution: LinearizedSolution
    model_spec: ModelSpec

    @cached_property
    def _column_indices(self) -> IndexArray:
        """Each column's index in `compressed_design`; -1 for a non-aliased absorbed column."""
        is_included = ~self.solution.kept_mask
        is_included[self.solution.dense_columns] = True
        return np.where(is_included, np.cumsum(is_included) - 1, -1)

    @property
    def _group_count(self) -> int:
        return len(self.solution.moments.group_weights)

    @cached_property
    def compressed_design(self) -> FloatArray:
        """The dense and aliased columns, followed by the fitted values, in the compressed rows.

        The shape is (n_compressed_rows, n_included_columns + 1). The non-aliased columns of the
        absorbed factor are omitted.
        """
        solution, column_indices = self.solution, self._column_indices
        cholesky_factor = solution.cholesky_factor
        is_kept = self.solution.kept_mask[solution.dense_columns]
        kept_columns = solution.dense_columns[is_kept]
        compressed_design = np.zeros(
            (self._group_count + len(kept_columns), column_indices.max(initial=-1) + 2)
        )
        between_rows = compressed_design[: self._group_count]
        within_rows = compressed_design[self._group_count :]
        within_rows[:, column_indices[kept_columns]] = cholesky_factor
        within_rows[:, -1] = cholesky_factor @ solution.slopes[kept_columns]
        if (absorbed_factor := solution.absorbed_factor) is not None:
            between_deviations = solution.moments.compute_between_deviations(
                absorbed_factor.has_reference
            )
            between_rows[:, np.r_[column_indices[kept_columns], -1]] = between_deviations[
                np.append(is_kept, True)
            ].T
        if solution.dependencies is not None:
            aliased_indices = column_indices[~self.solution.kept_mask]
            compressed_design[:, aliased_indices] = (
                compressed_design[:, column_indices[kept_columns]]
                @ self._alias_coefficients[kept_columns]
            )
            if absorbed_factor is not None:
                group_weights = solution.moments.group_weights
                level_effects = np.zeros((self._group_count, len(aliased_indices)))
                level_effects[absorbed_factor.level_groups] = absorbed_factor.expand_to_levels(
                    self._alias_coefficients
                )
                level_effects -= (
                    group_weights
                    @ level_effects
                    / group_weights.sum()
                    * absorbed_factor.has_reference
                )
                between_rows[:, aliased_indices] += level_effects * np.sqrt(group_weights)[:, None]
        return compressed_design

    @cached_property
    def _alias_coefficients(self) -> FloatArray:
        """Each aliased column as a combination of the kept ones; shape (n_columns, n_aliased)."""
        assert self.solution.dependencies is not None
        vectors = self.solution.dependencies.vectors
        return np.asarray(
            np.linalg.solve(vectors[~self.solution.kept_mask].T, -vectors.T).T
            * self.solution.kept_mask[:, None]
        )

    @cached_property
    def _error_bounds(self) -> FloatArray:
        """A bound on the rounding error norm of each design column in `compressed_design`."""
        solution = self.solution
        norms = np.zeros(len(self.solution.kept_mask))
        if (absorbed_factor := solution.absorbed_factor) is not None:
            weights = solution.moments.group_weights[
                absorbed_factor.level_groups[absorbed_factor.has_reference :]
            ]
            norms[absorbed_factor.start : absorbed_factor.stop] = np.sqrt(weights)
        norms[solution.dense_columns] = solution.moments.compute_column_norms()[:-1]
        if solution.dependencies is not None:
            norms[~self.solution.kept_mask] += norms @ np.abs(self._alias_coefficients)
        return np.asarray(4 * ROUNDING_RTOL * norms[self._column_indices >= 0])

    def _is_absorbed(self, term: Term) -> bool:
        return self.solution.has_absorbed_factor and term is self.model_spec.absorbable_term

    def _compute_basis(self, terms: Sequence[Term]) -> FloatArray:
        """Return an orthonormal basis of the model with only `terms`: (n_compressed_rows, rank).

        The basis includes the margins that the coding of `terms` leaves to other terms. If `terms`
        includes the absorbed factor, the basis covers only the within-group part.
        """
        column_indices = np.concatenate(
            [np.zeros(0, int), *(self._column_indices[term.columns] for term in terms)]
        )
        column_indices = column_indices[column_indices >= 0]
        columns = [self.compressed_design[:, column_indices]]
        error_bounds = [self._error_bounds[column_indices]]
        dropped_terms = list_other_terms(self.model_spec, terms)
        for term, summed_columns in iter_marginal_columns(self.model_spec, terms, dropped_terms):
            if self._is_absorbed(term):
                columns.append(self.build_constant_column()[:, None])
                error_bounds.append(ROUNDING_RTOL * np.linalg.norm(columns[-1], axis=0))
            else:
                columns.append(
                    self.compressed_design[:, self._column_indices[summed_columns]].sum(axis=2)
                )
                error_bounds.append(
                    self._error_bounds[self._column_indices[summed_columns]].sum(axis=1)
                )
        first_row = self._group_count if any(map(self._is_absorbed, terms)) else 0
        matrix = np.hstack(columns)[first_row:]
        if self.solution.dependencies is None and len(columns) == 1:
            basis = np.linalg.qr(matrix).Q
        else:
            basis = compute_orthonormal_basis(matrix, np.concatenate(error_bounds))
        return np.vstack([np.zeros((first_row, basis.shape[1])), basis])

    def compute_extra_ss(
        self, base_terms: Sequence[Term], added_terms: Sequence[Term]
    ) -> ExtraSumOfSquares:
        """Return the sum of squares that `added_terms` explain beyond `base_terms`.

        The result depends neither on the coding nor on which columns the full fit made aliased.
        """
        reduced_basis = self._compute_basis(base_terms)
        full_basis = self._compute_basis([*base_terms, *added_terms])
        fitted = self.compressed_design[:, -1]
        if not any(map(self._is_absorbed, added_terms)):
            return self._project_fitted(
                full_basis @ _compute_orthogonal_complement(full_basis.T @ reduced_basis)
            )
        has_reference = self.model_spec.intercept
        df = self._group_count - has_reference + full_basis.shape[1] - reduced_basis.shape[1]
        difference = full_basis @ (full_basis.T @ fitted) - reduced_basis @ (
            reduced_basis.T @ fitted
        )
        difference[: self._group_count] += fitted[: self._group_count]
        directions = None
        if df <= MAX_WALD_DF and self.solution.is_robust:
            extended_basis = np.hstack([np.eye(len(fitted), self._group_count), full_basis])
            reduced_basis = (
                np.c_[self.build_constant_column(), reduced_basis]
                if has_reference
                else reduced_basis
            )
            directions = extended_basis @ _compute_orthogonal_complement(
                extended_basis.T @ reduced_basis
            )
        return ExtraSumOfSquares(df, float(difference @ difference), directions)

    def _project_fitted(self, directions: FloatArray) -> ExtraSumOfSquares:
        projections = self.compressed_design[:, -1] @ directions
        return ExtraSumOfSquares(directions.shape[1], float(projections @ projections), directions)

    def compute_sequential_ss(self) -> list[ExtraSumOfSquares]:
        """Return the sequential (type I) sum of squares of each term, in model order."""
        terms = self.model_spec.terms
        # With an absorbed factor the identity is unused and could be huge, so leave it empty.
        identity = np.eye(len(self.compressed_design) * (not self.solution.has_absorbed_factor))
        ranks = np.r_[0, np.cumsum(self.solution.kept_mask)] + self._group_count

        def compute_term_ss(index: int, term: Term) -> ExtraSumOfSquares:
            start, stop = term.columns.start, term.columns.stop
            if self.solution.has_absorbed_factor or self._is_inside_dependency[[start, stop]].any():
                return self.compute_extra_ss(terms[:index], [term])
            return self._project_fitted(identity[:, ranks[start] : ranks[stop]])

        return list(starmap(compute_term_ss, enumerate(terms)))

    @cached_property
    def _is_inside_dependency(self) -> MaskArray:
        """A mask of the column boundaries that split a dependency, of shape (n_columns + 1,).

        Entry k is True if an aliased column before index k depends on a column at or after k.
        """
        is_inside = np.zeros(len(self.solution.kept_mask) + 1, bool)
        for involved_mask in self.solution.dependency_mask.T:
            columns = np.flatnonzero(involved_mask)
            is_inside[columns[~self.solution.kept_mask[columns]].min() + 1 : columns[-1] + 1] = True
        return is_inside

    def compute_partial_ss(self, terms: Sequence[Term]) -> ExtraSumOfSquares:
        """Return the sum of squares that `terms` explain beyond all other terms."""
        columns = np.r_[tuple(term.columns for term in terms)]
        other_terms = list_other_terms(self.model_spec, terms)
        is_in_dependency = self.solution.dependency_mask[columns].any()
        is_coupled = is_in_dependency or is_margin_of_other_terms(self.model_spec, terms)
        if is_coupled or any(map(self._is_absorbed, terms)):
            return self.compute_extra_ss(other_terms, terms)
        dense_indices = np.searchsorted(self.solution.dense_columns, columns)
        within_basis = np.linalg.qr(self.solution.inverse_cholesky[dense_indices].T).Q
        return self._project_fitted(
            np.vstack([np.zeros((self._group_count, len(columns))), within_basis])
        )

    def compute_hypothesis_ss(self, combinations: LinearCombinations) -> ExtraSumOfSquares:
        """Return the sum of squares for the hypothesis that all `combinations` are zero.

        The combinations must be linearly independent.
        """
        loadings = np.c_[
            combinations.mean_loadings * np.sqrt(self.solution.mean_variances),
            combinations.slope_loadings,
        ]
        return self._project_fitted(np.linalg.qr(loadings.T).Q)

    def build_constant_column(self) -> FloatArray:
        """Return a column of ones in the compressed rows, of shape (n_compressed_rows,).

        For an uncentered fit, this is its projection onto the span of the design columns.
        """
        solution = self.solution
        if solution.is_centered:
            return np.asarray(
                np.r_[
                    np.sqrt(solution.moments.group_weights), np.zeros(len(solution.cholesky_factor))
                ]
            )
        return np.asarray(np.r_[0.0, solution.whitened_constant])

    def run_wald_test(self, directions: FloatArray | None) -> WaldTest:
        """Return the Wald test of the hypothesis that the fit is zero along `directions`.

        `directions` has shape (n_compressed_rows, df). The test uses the fit's own covariance, and
        gives NaN if that is singular along `directions`, or if `directions` is None.
        """
        if directions is None:
            return self.solution.build_wald_test(np.nan, 0)
        return self.solution.run_wald_test(*self.build_restrictions(directions))

    def build_restrictions(self, directions: FloatArray) -> tuple[LinearCombinations, FloatArray]:
        """Return the fit's components along `directions`, as combinations and their estimates."""
        group_weights = self.solution.moments.group_weights
        mean_loadings = directions[: self._group_count].T * np.sqrt(group_weights)
        combinations = LinearCombinations(mean_loadings, directions[self._group_count :].T)
        return combinations, self.compressed_design[:, -1] @ directions

    def run_overall_wald_test(self) -> WaldTest:
        """Return the Wald test of the whole regression, with a NaN statistic if it is undefined.

        The null model is the constant if the design spans one, and zero otherwise. The statistic
        is undefined if the covariance is singular, as it is with too few clusters.
        """
        solution = self.solution
        df = (
            len(self.compressed_design)
            - (not solution.is_centered)
            - solution.has_constant_in_span()
        )
        is_singular = solution.is_clustered and df > solution.df_inference
        if is_singular or (solution.has_absorbed_factor and solution.degenerate_directions):
            return solution.build_wald_test(np.nan, df)
        if solution.has_absorbed_factor and solution.cluster_df is None:
            return solution.build_wald_test(self._compute_absorbed_overall_wald(), df)
        directions = np.eye(len(self.compressed_design))[:, 1 - solution.is_centered :]
        if solution.has_constant_in_span():
            directions = directions @ _compute_orthogonal_complement(
                (self.build_constant_column() @ directions)[:, None]
            )
        return self.run_wald_test(directions)

    def _compute_absorbed_overall_wald(self) -> float:
        """Return the overall Wald F statistic of a fit with an absorbed factor.

        This is the squared Mahalanobis distance from the fit to the nearest constant fit, divided
        by its degrees of freedom. The group means are eliminated first, by a Schur complement.
        """
        solution, group_count = self.solution, self._group_count
        covariance, sqrt_weights = solution.covariance, np.sqrt(solution.moments.group_weights)
        rhs = np.c_[
            self.compressed_design[:group_count, -1] / sqrt_weights,
            np.ones(group_count),
            covariance.cross_covariance,
        ]
        try:
            products = rhs.T @ covariance.solve_mean_covariance(rhs)
            reduced_rhs = (
                np.c_[
                    self.compressed_design[group_count:, -1],
                    np.zeros(len(covariance.slope_covariance)),
                ]
                - products[2:, :2]
            )
            whitened = np.linalg.solve(
                np.linalg.cholesky(covariance.slope_covariance - products[2:, 2:]), reduced_rhs
            )
        except np.linalg.LinAlgError:
            return np.nan
        (fitted_term, cross_term), (_, constant_term) = products[:2, :2] + whitened.T @ whitened
        return (
            np.nan
            if solution.is_exact
            else float(
                (fitted_term - cross_term**2 / constant_term) / (len(self.compressed_design) - 1)
            )
        )


def list_other_terms(model_spec: ModelSpec, terms: Sequence[Term]) -> list[Term]:
    """Return the terms of `model_spec` that are not in `terms`."""
    excluded_terms = set(terms)
    return [term for term in model_spec.terms if term not in excluded_terms]


def is_margin_of_other_terms(model_spec: ModelSpec, terms: Sequence[Term]) -> bool:
    """Return whether the coding of another term relies on `terms` to span its margins."""
    if not model_spec.factors:
        return False
    margins = iter_marginal_columns(model_spec, list_other_terms(model_spec, terms), terms)
    return next(margins, None) is not None


def _compute_orthogonal_complement(columns: FloatArray) -> FloatArray:
    """Return an orthonormal basis of the complement of `columns`, which must have full rank."""
    return np.asarray(np.linalg.qr(columns, mode="complete").Q[:, columns.shape[1] :])
