"""The least-squares driver, which absorbs one factor and drops aliased columns."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from formulareg.advice import format_option_advice
from formulareg.design.blocks import Block
from formulareg.errors import DataError
from formulareg.estimation.fixed_effects.projection import PROJECTION_RTOL
from formulareg.estimation.least_squares.aliasing import (
    NullSpace,
    compute_term_precedences,
    rank_columns,
)
from formulareg.estimation.least_squares.refinement import refine_solution
from formulareg.estimation.least_squares.solution import (
    AbsorbedFactor,
    LeastSquaresSolution,
    find_dense_columns,
)
from formulareg.estimation.moments import Moments
from formulareg.estimation.solution import LinearDependencies
from formulareg.linalg.cholesky import (
    MAX_SAFE_GROWTH,
    ROUNDING_RTOL,
    Factorization,
    RoundingModel,
    factorize_gram,
    repivot_dependencies,
)
from formulareg.messages import format_count, format_list
from formulareg.runtime.arrays import append_zero_row
from formulareg.type_aliases import FloatArray, IndexArray, MaskArray

if TYPE_CHECKING:
    from formulareg.estimation.problem import Problem

# Below this many design elements a pass is cheap, so refinement starts at a lower growth factor.
_SMALL_PROBLEM_ELEMENTS = 100_000
_SMALL_PROBLEM_MAX_GROWTH = 64.0
# The most dense columns that an unpenalized fit may have when they outnumber the rows.
_MAX_SATURATED_COLUMNS = 1000
_MAX_ALIAS_NOTES = 10
# A column whose relative contribution to a dependency is below this is not part of it.
_DEPENDENCY_RTOL = 1e-7
# Below this growth, float32 rounding error cannot be mistaken for an independent column.
_MAX_FLOAT32_GROWTH = 1e4
_RESPONSE_COEFFICIENT = np.ones(1)
_EXACT_FIT_NOTE = "The fit is exact up to rounding error, so test statistics are undefined."


def solve_least_squares(problem: Problem) -> LeastSquaresSolution:
    """Fit `problem` by weighted least squares, with any diagonal penalty and `random_prior`.

    Aliased columns get NaN slopes and an explanatory note. `problem.absorbed_term` is fitted by
    centering within its levels; if absent or aliased levels prevent that, the problem is solved
    again with dummy columns. An ill-conditioned fit is refined in extended precision unless it has
    a penalty or an absorbed factor.

    Raises
    ------
    DataError
        If there is no penalty and the dense columns outnumber both the observations and
        `_MAX_SATURATED_COLUMNS`.
    ConvergenceError
        If the columns are too nearly collinear to determine the rank.
    """
    absorbed_term, absorbed_factor = problem.absorbed_term, None
    if absorbed_term is not None:
        level_groups = np.arange(absorbed_term.column_count + problem.intercept)
        absorbed_factor = AbsorbedFactor(
            absorbed_term.columns.start, absorbed_term.columns.stop, level_groups
        )
    dense_columns = find_dense_columns(problem.width, absorbed_factor)
    is_unpenalized = problem.penalty is None
    if is_unpenalized and len(dense_columns) > max(_MAX_SATURATED_COLUMNS, problem.nobs):
        raise DataError(
            f"With {len(dense_columns):,} columns and {format_count(problem.nobs, 'row')}, least "
            f"squares has no unique solution. Use {format_option_advice(solver='ridge')} or "
            f"{format_option_advice(solver='lasso')}."
        )
    is_centered = problem.intercept or absorbed_factor is not None
    moments = problem.moments()
    kept_mask, dependencies = np.ones(problem.width, bool), None
    notes: tuple[str, ...] = ()
    has_rows = moments.group_weights > 0
    if has_all_levels := np.count_nonzero(has_rows) == len(has_rows):
        factorization = _factorize_moments(problem, moments, is_centered)
    elif absorbed_factor is not None and problem.intercept:
        # Some levels have no rows, as in one group of `by=` or in a bootstrap sample.
        absorbed_factor, kept_mask, dependencies = _merge_absent_levels(
            absorbed_factor, has_rows, problem.width
        )
        moments, factorization = _factorize_regrouped(problem, absorbed_factor.level_groups)
        if factorization.has_aliased_columns:
            return solve_least_squares(replace(problem, absorbed_term=None))
        involved_mask = (dependencies.vectors != 0) & kept_mask[:, None]
        notes = _describe_aliasing(
            problem, np.flatnonzero(~kept_mask), involved_mask, dependencies.constants
        )
    else:
        return solve_least_squares(replace(problem, absorbed_term=None))
    if factorization.has_aliased_columns:
        kept_mask, dependencies, notes = _resolve_aliasing(
            problem, moments, factorization, absorbed_factor
        )
    if (
        absorbed_factor is not None
        and has_all_levels
        and (is_merged := absorbed_factor.expand_to_levels(~kept_mask)).any()
    ):
        if not problem.intercept:
            return solve_least_squares(replace(problem, absorbed_term=None))
        # Aliased levels have no coefficient, so they join the reference group.
        absorbed_factor = replace(
            absorbed_factor, level_groups=(np.cumsum(~is_merged) - 1) * ~is_merged
        )
        moments, factorization = _factorize_regrouped(problem, absorbed_factor.level_groups)
        if factorization.kept_mask.sum() != kept_mask[dense_columns].sum():
            return solve_least_squares(replace(problem, absorbed_term=None))
    factorization = factorization.with_kept_columns(kept_mask[dense_columns])
    constant, slopes = _expand_coefficients(
        np.concatenate([-factorization.slopes, _RESPONSE_COEFFICIENT]),
        moments,
        absorbed_factor,
        dense_columns,
    )
    ssr, intercept = factorization.ssr, float(constant) if problem.intercept else 0.0
    if (
        is_unpenalized
        and absorbed_factor is None
        and _should_refine(factorization, moments, intercept)
    ):
        means = moments.means[:-1] if is_centered else None
        intercept, slopes, ssr = refine_solution(
            factorization, intercept, means, moments.total_weight, problem.reduce
        )
    fit = LeastSquaresSolution(
        intercept,
        slopes if dependencies is None else np.where(kept_mask, slopes, np.nan),
        dependencies=dependencies,
        absorbed_effects=problem.compute_absorbed_effects(),
        notes=(*notes, _EXACT_FIT_NOTE) if factorization.is_exact else notes,
        moments=moments,
        inverse_cholesky=factorization.inverse_cholesky,
        is_centered=is_centered,
        absorbed_factor=absorbed_factor,
        ssr=ssr,
        is_exact=factorization.is_exact,
        alias_notes=notes,
    )
    random_prior = problem.random_prior
    return fit if random_prior is None else random_prior.add_random_effects(problem, fit)


def _merge_absent_levels(
    absorbed_factor: AbsorbedFactor, has_rows: MaskArray, column_count: int
) -> tuple[AbsorbedFactor, MaskArray, LinearDependencies]:
    """Alias the levels where `has_rows` is False, and merge them into the reference group.

    An absent level has a column of zeros. If the reference level is absent, the other dummy
    columns sum to the intercept, so the last level with rows is aliased too.

    Returns the regrouped factor, the mask of kept columns, of shape (column_count,), and one
    dependency for each aliased column.
    """
    has_separate_group = has_rows.copy()
    has_separate_group[0 if has_rows[0] else np.flatnonzero(has_rows)[-1]] = False
    factor_columns = slice(absorbed_factor.start, absorbed_factor.stop)
    kept_mask = np.ones(column_count, bool)
    kept_mask[factor_columns] = has_separate_group[1:]
    aliased_columns = np.flatnonzero(~kept_mask)
    vectors = np.zeros((column_count, len(aliased_columns)))
    vectors[aliased_columns, np.arange(len(aliased_columns))] = 1
    is_sum_constraint = has_rows[aliased_columns - absorbed_factor.start + 1]
    vectors[factor_columns, is_sum_constraint] = has_rows[1:, None]
    dependencies = LinearDependencies(
        0.0 - is_sum_constraint, vectors, np.full(len(aliased_columns), _DEPENDENCY_RTOL)
    )
    return (
        replace(absorbed_factor, level_groups=np.cumsum(has_separate_group) * has_separate_group),
        kept_mask,
        dependencies,
    )


def _factorize_regrouped(
    problem: Problem, level_groups: IndexArray
) -> tuple[Moments, Factorization]:
    """Return the moments within `level_groups`, from a new pass, and their factorization."""
    task = partial(_compute_regrouped_moments, level_groups, None)
    moments = problem.reduce(task, use_sparse=problem.use_sparse)
    return moments, _factorize_moments(problem, moments, True, level_groups)


def _factorize_moments(
    problem: Problem, moments: Moments, is_centered: bool, level_groups: IndexArray | None = None
) -> Factorization:
    """Factorize the Gram matrix of `moments`, reading the rows of `problem` again if necessary.

    The matrix is taken about the group means if `is_centered`, and about zero otherwise.
    `level_groups` maps each level of the absorbed factor to its group in `moments`; by default
    each level is a separate group.
    """

    def recompute_gram(columns: IndexArray, combinations: FloatArray) -> FloatArray:
        groups = np.arange(len(moments.group_weights)) if level_groups is None else level_groups
        origin = moments.origin * is_centered
        task = partial(_compute_regrouped_moments, groups, (origin, columns, combinations))
        recomputed_moments: Moments = problem.reduce(
            task, use_sparse=problem.use_sparse and 2 * len(columns) < len(origin)
        )
        gram = (
            recomputed_moments.cross
            if is_centered
            else recomputed_moments.total_cross(centred=False)
        )
        return _add_penalty(gram, problem.penalty, columns, combinations)

    def find_local_dependencies(columns: IndexArray, combinations: FloatArray) -> FloatArray | None:
        """Confirm that `columns` are aliased by factorizing only the terms that they depend on.

        Returns their null vectors, or None if this does not apply or one of them is kept.
        """
        if (
            problem.absorbed_term
            or problem.selected_terms
            or problem.compute_absorbed_effects()
            or _is_small_problem(moments)
        ):
            return None
        if problem.penalty is not None or problem.block_transform is not None:
            return None
        contributions = np.abs(combinations) * np.sqrt(np.abs(gram.diagonal()))[:, None]
        is_involved = (contributions > _DEPENDENCY_RTOL * contributions.max(axis=0)).any(axis=1)
        terms = [term for term in problem.terms if is_involved[term.columns].any()]
        if not terms or len(terms) == len(problem.terms):
            return None
        subproblem, column_indices = problem.restricted(terms), problem.find_columns(terms)
        subfactorization = _factorize_moments(subproblem, subproblem.moments(), is_centered)
        if np.isin(columns, column_indices[subfactorization.kept_mask]).any():
            return None
        null_vectors = np.zeros_like(combinations)
        null_vectors[column_indices] = subfactorization.null_vectors[
            :, np.isin(column_indices[~subfactorization.kept_mask], columns)
        ]
        return null_vectors

    gram = moments.cross if is_centered else moments.total_cross(centred=False)
    gram = _add_penalty(gram, problem.penalty)
    rounding_model, design = RoundingModel(moments.compute_column_norms()), problem.design
    if (absorbed_effects := problem.compute_absorbed_effects()) is not None:
        # Demeaned columns have the original columns' rounding error plus the projection's error.
        total_moments = absorbed_effects.total_moments
        rounding_model = RoundingModel(
            total_moments.compute_column_norms()
            + PROJECTION_RTOL / ROUNDING_RTOL * np.sqrt(np.abs(total_moments.cross.diagonal()))
        )
    if problem.use_sparse:
        rounding_model = replace(rounding_model, sparse_mask=np.append(problem.sparse_mask, False))
    factorization = factorize_gram(gram, rounding_model, recompute_gram, find_local_dependencies)
    # The float32 errors are computed only when the growth is large enough for them to matter.
    if (
        design.rows.has_float32
        and (
            (
                absorbed_effects.total_moments if absorbed_effects else moments
            ).compute_column_norms()[:-1]
            @ np.abs(factorization.inverse_cholesky)
            > _MAX_FLOAT32_GROWTH
        ).any()
    ):
        factorization = factorize_gram(
            gram,
            replace(
                rounding_model,
                float32_error_gram=design.compute_float32_error_gram(
                    absorbed=problem.absorbed_term, selected_terms=problem.selected_terms
                ),
            ),
            recompute_gram,
        )
    return factorization


def _add_penalty(
    gram: FloatArray,
    penalty: FloatArray | None,
    columns: IndexArray | None = None,
    combinations: FloatArray | None = None,
) -> FloatArray:
    """Return `gram` plus `diag(penalty)`, which amounts to one extra row for each column.

    If `gram` has `columns` replaced by `combinations`, the penalty is transformed to match.
    """
    if penalty is None:
        return gram
    penalty_matrix = np.diag(np.append(penalty, 0))
    if combinations is not None:
        penalty_matrix[:, columns] = penalty_matrix @ combinations
        penalty_matrix[columns] = combinations.T @ penalty_matrix
    return np.asarray(gram + penalty_matrix)


def _compute_regrouped_moments(
    level_groups: IndexArray,
    basis_change: tuple[FloatArray, IndexArray, FloatArray] | None,
    block: Block,
) -> Moments:
    """Return the moments of `block` within `level_groups`, overwriting `block`.

    `basis_change`, if given, has the arguments of `Block.replace_with_combinations`.
    """
    if basis_change is not None:
        block = block.replace_with_combinations(*basis_change)
    if block.absorbed_codes is not None:
        block.absorbed_codes = level_groups.take(block.absorbed_codes)
    return Moments.from_block(block, int(level_groups.max()) + 1)


def _expand_coefficients(
    residual_coefficients: FloatArray,
    moments: Moments,
    absorbed_factor: AbsorbedFactor | None,
    dense_columns: IndexArray,
) -> tuple[FloatArray, FloatArray]:
    """Recover the intercept and all slopes, including the absorbed factor's, from a within fit.

    `residual_coefficients` combines the dense columns and the response into the within-group
    residual, and has shape (n_dense + 1,) or (n_dense + 1, k). The intercept has shape () or (k,),
    and the slopes (n_columns,) or (n_columns, k).
    """
    group_offsets = moments.shift.T.dot(residual_coefficients)
    origin_offset = moments.origin.dot(residual_coefficients)
    if absorbed_factor is None:
        return origin_offset + group_offsets[0], 0.0 - residual_coefficients[:-1]
    slopes = np.empty(
        (
            len(dense_columns) + absorbed_factor.stop - absorbed_factor.start,
            *residual_coefficients.shape[1:],
        )
    )
    slopes[dense_columns] = 0.0 - residual_coefficients[:-1]
    level_coefficients = (
        group_offsets[absorbed_factor.level_groups[1:]] - group_offsets[0]
        if absorbed_factor.has_reference
        else origin_offset + group_offsets
    )
    slopes[absorbed_factor.start : absorbed_factor.stop] = level_coefficients
    return origin_offset + group_offsets[0], slopes


def _is_small_problem(moments: Moments) -> bool:
    return moments.observation_count * len(moments.origin) < _SMALL_PROBLEM_ELEMENTS


def _should_refine(factorization: Factorization, moments: Moments, intercept: float) -> bool:
    """Return whether cancellation may have cost the slopes or `intercept` significant digits."""
    max_growth = _SMALL_PROBLEM_MAX_GROWTH if _is_small_problem(moments) else MAX_SAFE_GROWTH
    growth = factorization.growth_factor
    if growth > max_growth:
        return True
    # An intercept much smaller than the means that cancel in it also loses significant digits.
    magnitudes = np.abs(moments.origin)
    cancellation = np.abs(factorization.slopes).dot(magnitudes[:-1]) + magnitudes[-1]
    return bool(intercept and cancellation / abs(intercept) * growth > max_growth**2)


def _resolve_aliasing(
    problem: Problem,
    moments: Moments,
    factorization: Factorization,
    absorbed_factor: AbsorbedFactor | None,
) -> tuple[MaskArray, LinearDependencies, tuple[str, ...]]:
    """Select the columns to alias in a rank-deficient `factorization`.

    Returns the mask of kept columns, of shape (n_columns,), one dependency for each aliased
    column, and the notes that describe them.
    """
    dense_columns = find_dense_columns(problem.width, absorbed_factor)

    def expand_combinations(combinations: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the constants and all-column coefficients of combinations of the dense columns.

        `combinations` has shape (n_dense, k), and the results (k,) and (n_columns, k).
        """
        return _expand_coefficients(
            append_zero_row(-combinations), moments, absorbed_factor, dense_columns
        )

    constants, vectors = expand_combinations(factorization.null_vectors)
    loadings = append_zero_row(expand_combinations(factorization.inverse_cholesky)[1].T).T
    if absorbed_factor is not None:  # the last column has the standard error of each level's mean
        loadings[absorbed_factor.start : absorbed_factor.stop, -1] = (
            moments.group_weights[problem.intercept :] ** -0.5
        )
    column_error_bounds = np.zeros(problem.width)
    rounding_model = factorization.rounding_model
    column_error_bounds[dense_columns] = rounding_model.compute_column_error_bounds()[:-1]
    error_bounds = factorization.null_vector_error_bounds
    is_exogenous = list(map(problem.design.model_spec.is_exogenous, problem.terms))
    null_space = NullSpace(
        vectors,
        dense_columns[~factorization.kept_mask],
        error_bounds,
        loadings,
        column_error_bounds,
        np.repeat(is_exogenous, [term.column_count for term in problem.terms]),
    )
    term_precedences = compute_term_precedences(problem.design.model_spec)
    column_ranks = rank_columns(problem.design.model_spec, problem.terms)
    aliased_mask = null_space.select_aliased_columns(
        [(term.columns, term_precedences[term.label]) for term in problem.terms], column_ranks
    )

    repivoted_vectors = repivot_dependencies(
        np.vstack([vectors, constants]), error_bounds, np.append(aliased_mask, False)
    )
    constants, vectors = repivoted_vectors[-1] * problem.intercept, repivoted_vectors[:-1]
    # Each new null vector combines the original ones, weighted by its entries at their pivots.
    error_bounds = error_bounds @ np.abs(vectors[null_space.pivot_columns])
    unit_standard_errors = (
        np.linalg.norm(loadings - vectors @ loadings[aliased_mask], axis=1) + loadings[:, -1]
    )
    # The residual norm that each dependency would have if a kept column were removed from it.
    contributions = np.abs(vectors) / np.where(aliased_mask, np.inf, unit_standard_errors)[:, None]
    thresholds = _DEPENDENCY_RTOL * contributions.max(axis=0) + 300 * error_bounds
    notes = _describe_aliasing(
        problem, np.flatnonzero(aliased_mask), contributions > thresholds, constants
    )
    dependencies = LinearDependencies(constants, vectors, thresholds / moments.total_weight**0.5)
    return ~aliased_mask, dependencies, notes


def _describe_aliasing(
    problem: Problem, aliased_columns: IndexArray, involved_mask: MaskArray, constants: FloatArray
) -> tuple[str, ...]:
    """Return a note for each of the first `_MAX_ALIAS_NOTES` aliased columns, and a total if more.

    `involved_mask`, of shape (n_columns, n_aliased), is True for the kept columns in each
    dependency. `constants`, of shape (n_aliased,), has the dependencies' constant terms.
    """
    notes = [
        _format_alias_note(problem, column, involved_mask[:, index], constants[index])
        for index, column in enumerate(aliased_columns[:_MAX_ALIAS_NOTES])
    ]
    if len(aliased_columns) > _MAX_ALIAS_NOTES:
        notes.append(
            f"In total, {len(aliased_columns):,} columns are aliased. Their coefficients are NaN."
        )
    return tuple(notes)


def _format_alias_note(
    problem: Problem, column: int, involved_mask: MaskArray, constant: float
) -> str:
    involved_terms = [term for term in problem.terms if involved_mask[term.columns].any()]
    is_outside_terms = not any(
        term.columns.start <= column < term.columns.stop for term in involved_terms
    )
    if not involved_terms:
        reason = "is constant" if constant else "is all zero"
        if problem.compute_absorbed_effects() is not None:
            reason = "is collinear with the fixed effects"
    elif is_outside_terms and all(term.kind == "factor" for term in involved_terms):
        names = format_list(
            problem.design.model_spec.unwrap_factor(term.variables[0]).text
            for term in involved_terms
        )
        reason = (
            f"is constant within {names}"
            if len(involved_terms) == 1
            else f"is collinear with {names}"
        )
    else:
        reason = (
            "is collinear with "
            f"{format_list(problem.labels[i] for i in np.flatnonzero(involved_mask))}"
        )
    return f"{problem.labels[column]} is aliased: it {reason}, so it has no coefficient."
