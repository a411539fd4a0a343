"""The group lasso (Yuan and Lin, 2006), with one group for each term of the formula.

The columns of each term are orthonormalized and made orthogonal to its marginal terms, so that the
penalty does not depend on how the term is coded.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse

from formulareg.errors import ConvergenceError
from formulareg.estimation.solution import CoefficientPath
from formulareg.runtime.compilation import (
    compilable,
    dot,
    record_expected_steps,
    select_implementation,
    vector_range,
)
from formulareg.runtime.threads import check_canceled
from formulareg.solvers.shrinkage.samples import DenseSample, StandardizedProblem
from formulareg.type_aliases import FloatArray, IndexArray

if TYPE_CHECKING:
    from formulareg.solvers.marginality import MarginalityConstraints

_KKT_RTOL = 1e-9  # relative to the group penalty
_FOLD_KKT_RTOL = 1e-4  # a fold's path is used only for its held-out error
_MAX_SWEEPS = 20  # per iteration
_MAX_ITERATIONS = 5000
_MAX_NEWTON_COLUMNS = 1500
_SMALL_PROBLEM_COLUMNS = 40  # up to this size, a Newton step costs little more than a sweep


class GroupLassoProblem:
    """A `PathProblem` for the group lasso on a dense sample.

    A term's penalty is the square root of its degrees of freedom times the Euclidean norm of its
    slopes in the orthonormal basis. `is_fold` selects a looser convergence tolerance.

    Attributes
    ----------
    penalties : ndarray of shape (n_penalized_terms,)
        Each term's penalty weight times the square root of its degrees of freedom.
    column_norms : ndarray of shape (n_penalized_terms,)
        All ones, since the basis is orthonormal.
    gradient : ndarray of shape (n_penalized_terms,)
        The norm of each term's loss gradient when all penalized slopes are zero.
    """

    def __init__(
        self,
        sample: DenseSample,
        intercept: bool,
        penalties: FloatArray,
        marginality: MarginalityConstraints,
        is_fold: bool,
    ) -> None:
        self._tolerance = _FOLD_KKT_RTOL if is_fold else _KKT_RTOL
        # Scale terms before projecting out fixed effects, to match a fit with dummy variables.
        unprojected_sample = (
            sample
            if sample.unprojected_moments is None
            else DenseSample.from_moments(sample.unprojected_moments)
        )
        self._basis, term_indices = _build_orthonormal_basis(unprojected_sample, marginality)
        penalty_weights = penalties[marginality.column_starts[term_indices]]
        transform = sparse.block_diag([self._basis, [[1]]], "csr").T
        vectors = sample.vectors * (sample.compute_sds() > sample.sd_tolerances)[:, None]
        orthonormal_sample = DenseSample(
            transform @ sample.means, transform @ vectors, sample.total_weight
        )
        self._standardized = standardized = StandardizedProblem(
            orthonormal_sample, intercept, False, penalty_weights
        )
        self._term_starts = np.flatnonzero(
            np.diff(term_indices[standardized.columns], prepend=-1, append=-1)
        )
        term_sizes = np.diff(self._term_starts)
        self._penalty_weights = standardized.penalties[self._term_starts[:-1]]
        self.penalties = self._penalty_weights * np.sqrt(term_sizes)
        self.column_norms = np.ones(len(term_sizes))
        # A term's Gram matrix has eigenvalues of at most 1, plus |means|^2 without an intercept.
        means = (
            np.zeros(len(standardized.x))
            if intercept
            else orthonormal_sample.means[standardized.columns]
        )
        self._lipschitz_constants = 1 + self._compute_term_norms(means) ** 2
        self.gradient = self._compute_term_norms(standardized.gradient)
        self._coefficient_path = np.zeros((0, len(standardized.x)))

    def _compute_term_norms(self, values: FloatArray) -> FloatArray:
        """Return the Euclidean norm of each term's `values`, of shape (n_penalized_terms,)."""
        return np.sqrt(np.add.reduceat(np.append(values**2, 0), self._term_starts)[:-1])

    def fit_path(self, alphas: FloatArray, l1_ratio: float) -> CoefficientPath:
        """Return the coefficient path at the decreasing `alphas`, for the original columns."""
        path = self._standardized.build_path(
            "alpha", alphas, partial(self._compute_standardized_path, alphas, l1_ratio)
        )
        slopes = path.slopes @ self._basis[:, path.column_indices].T
        active_columns = np.flatnonzero(slopes.any(axis=0))
        return replace(path, column_indices=active_columns, slopes=slopes[:, active_columns])

    def _compute_standardized_path(
        self, alphas: FloatArray, l1_ratio: float, standardized: StandardizedProblem
    ) -> tuple[IndexArray, FloatArray]:
        """Compute the path in the orthonormal basis, and store it for `compute_effective_df`."""
        self._coefficient_path = coefficient_path = np.zeros((len(alphas), len(standardized.x)))
        for path_index, alpha in enumerate(alphas):
            beta = coefficient_path[path_index]
            beta[:] = coefficient_path[path_index - 1] if path_index else 0
            if path_index > 1:
                ratio = (alpha - alphas[path_index - 1]) / (
                    alphas[path_index - 1] - alphas[path_index - 2]
                )
                beta += min(ratio, 1) * (beta - coefficient_path[path_index - 2]) * (beta != 0)
            l1_penalties = alpha * l1_ratio * self.penalties
            l2_penalties = alpha * (1 - l1_ratio) * self._penalty_weights
            tolerances = self._tolerance * l1_penalties + 1e-13 * standardized.response_sd
            self._minimize_objective(beta, l1_penalties, l2_penalties, tolerances)
        return np.arange(len(standardized.x)), coefficient_path

    def _minimize_objective(
        self,
        beta: FloatArray,
        l1_penalties: FloatArray,
        l2_penalties: FloatArray,
        tolerances: FloatArray,
    ) -> None:
        """Minimize over `beta` in place, or raise `ConvergenceError`.

        Block coordinate descent identifies the active terms but can converge slowly, so it
        alternates with Newton steps on those terms. The other arguments have one entry per term.
        """
        x = self._standardized.x
        for iteration in range(_MAX_ITERATIONS):
            check_canceled()
            max_newton_columns = min(_MAX_NEWTON_COLUMNS, _SMALL_PROBLEM_COLUMNS + 100 * iteration)
            if 0 < np.count_nonzero(beta) <= max_newton_columns:
                self._take_newton_step(
                    beta, self._compute_residuals(beta), l1_penalties, l2_penalties
                )
            sweep_count = (
                min(2 << iteration, _MAX_SWEEPS)
                if len(x) <= _SMALL_PROBLEM_COLUMNS
                else _MAX_SWEEPS
            )
            record_expected_steps(
                _run_block_coordinate_descent, sweep_count * (3 * len(l1_penalties) + 4 * len(x))
            )
            term_arrays = (
                self._term_starts,
                self._lipschitz_constants,
                l1_penalties,
                l2_penalties,
                tolerances,
            )
            if select_implementation(_run_block_coordinate_descent)(
                sweep_count, x, self._compute_residuals(beta), beta, *term_arrays
            ):
                return
        raise ConvergenceError("The group lasso did not converge. Try a larger alpha.")

    def _compute_residuals(self, beta: FloatArray) -> FloatArray:
        x, is_active = self._standardized.x, beta != 0
        # With few active rows, copying them is faster than multiplying by all of `x`.
        is_sparse = 3 * np.count_nonzero(is_active) < len(x)
        return np.asarray(
            self._standardized.y - (beta[is_active] @ x[is_active] if is_sparse else beta @ x)
        )

    def _compute_penalty_derivatives(
        self, beta: FloatArray, l1_penalties: FloatArray, l2_penalties: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the gradient and Hessian of the penalty with respect to the nonzero slopes."""
        norms = self._compute_term_norms(beta)
        term_indices = np.repeat(np.arange(len(norms)), np.diff(self._term_starts))
        term_indices, slopes = term_indices[beta != 0], beta[beta != 0]
        l1_scales = l1_penalties[term_indices] / norms[term_indices]
        unit_slopes = slopes / norms[term_indices]
        radial_hessian = np.outer(l1_scales * unit_slopes, unit_slopes) * (
            term_indices[:, None] == term_indices
        )
        gradient = (l1_scales + l2_penalties[term_indices]) * slopes
        hessian = np.diag(l1_scales + l2_penalties[term_indices]) - radial_hessian
        return gradient, hessian

    def _take_newton_step(
        self,
        beta: FloatArray,
        residuals: FloatArray,
        l1_penalties: FloatArray,
        l2_penalties: FloatArray,
    ) -> None:
        """Update the nonzero slopes of `beta` in place by a Newton step with step halving."""

        def compute_objective(trial: FloatArray) -> float:
            trial_residuals = residuals - (trial - beta)[is_active] @ x
            norms = self._compute_term_norms(trial)
            return float(
                trial_residuals @ trial_residuals / 2
                + l1_penalties @ norms
                + l2_penalties @ norms**2 / 2
            )

        is_active = beta != 0
        x, step = self._standardized.x[is_active], np.zeros(len(beta))
        penalty_gradient, penalty_hessian = self._compute_penalty_derivatives(
            beta, l1_penalties, l2_penalties
        )
        step[is_active] = np.linalg.solve(
            x @ x.T + penalty_hessian + 1e-12 * np.eye(len(x)), x @ residuals - penalty_gradient
        )
        trials = (beta + step * step_size for step_size in 0.5 ** np.arange(20))
        max_objective = compute_objective(beta) * (1 + 1e-15)
        beta[:] = next(
            (trial for trial in trials if compute_objective(trial) <= max_objective), beta
        )

    def compute_effective_df(
        self, path: CoefficientPath, path_index: int, l1_ratio: float
    ) -> float:
        """Return the effective degrees of freedom at `path_index`, excluding the intercept.

        This is the divergence of the fitted values with respect to the response. `path` must be
        the result of the latest call of `fit_path`.
        """
        beta, alpha = self._coefficient_path[path_index], path.values[path_index]
        penalties = (
            alpha * l1_ratio * self.penalties,
            alpha * (1 - l1_ratio) * self._penalty_weights,
        )
        x = self._standardized.x[beta != 0]
        penalty_hessian = self._compute_penalty_derivatives(beta, *penalties)[1]
        smoother_matrix = np.linalg.solve(
            x @ x.T + penalty_hessian + 1e-12 * np.eye(len(x)), x @ x.T
        )
        return float(self._standardized.unpenalized_rank + np.trace(smoother_matrix))


def _build_orthonormal_basis(
    sample: DenseSample, marginality: MarginalityConstraints
) -> tuple[sparse.csc_array, IndexArray]:
    """Orthonormalize the columns of each term, after regressing out its marginal terms.

    Return the basis, of shape (n_columns, n_basis), whose columns are combinations of the original
    columns, and the term index of each basis column, of shape (n_basis,). Directions with
    negligible variance are dropped.
    """
    sds = sample.compute_sds()[:-1]
    inverse_sds = np.divide(1, sds, out=np.zeros(len(sds)), where=sds > sample.sd_tolerances[:-1])
    term_count = len(marginality.forced_mask)
    term_indices = np.repeat(np.arange(term_count), np.diff(marginality.column_starts))
    term_bases = []
    for term, margin_mask in enumerate(marginality.requires_mask):
        term_columns = np.arange(
            marginality.column_starts[term], marginality.column_starts[term + 1]
        )
        if len(term_columns) == 1 and inverse_sds[term_columns[0]] and not margin_mask.any():
            term_bases.append((term_columns, inverse_sds[term_columns, None]))
            continue
        margin_columns = np.flatnonzero(margin_mask[term_indices])
        term_vectors = sample.vectors[term_columns] * inverse_sds[term_columns, None]
        term_basis = np.eye(len(term_columns))
        if len(margin_columns):
            margin_vectors = sample.vectors[margin_columns] * inverse_sds[margin_columns, None]
            loadings = np.linalg.lstsq(margin_vectors.T, term_vectors.T, rcond=1e-7)[0]
            term_vectors = term_vectors - loadings.T @ margin_vectors
            term_basis = np.vstack([term_basis, -loadings])
        eigenvalues, eigenvectors = np.linalg.eigh(term_vectors @ term_vectors.T)
        term_basis = (
            term_basis
            @ eigenvectors[:, eigenvalues > 1e-12]
            / np.sqrt(eigenvalues[eigenvalues > 1e-12])
        )
        column_indices = np.r_[term_columns, margin_columns]
        term_bases.append((column_indices, term_basis * inverse_sds[column_indices, None]))
    column_counts = [term_basis.shape[1] for _, term_basis in term_bases]
    nonzero_counts = np.repeat(
        [len(column_indices) for column_indices, _ in term_bases], column_counts
    ).astype(int)
    values = np.concatenate([[], *(term_basis.T.ravel() for _, term_basis in term_bases)])
    indices = np.concatenate(
        [[], *(column_indices for column_indices, term_basis in term_bases for _ in term_basis.T)]
    )
    shape = len(sds), sum(column_counts)
    basis = sparse.csc_array(
        (values, indices.astype(int), np.r_[0, nonzero_counts.cumsum()]), shape
    )
    return basis, np.repeat(np.arange(len(term_bases)), column_counts)


@compilable
def _run_block_coordinate_descent(
    max_sweeps: int,
    x: FloatArray,
    residuals: FloatArray,
    beta: FloatArray,
    term_starts: IndexArray,
    lipschitz_constants: FloatArray,
    l1_penalties: FloatArray,
    l2_penalties: FloatArray,
    tolerances: FloatArray,
) -> bool:
    """Apply group soft thresholding to each term in turn, updating `beta` and `residuals` in place.

    After a sweep over all terms, only the active ones are swept until they converge. Return True
    once a sweep over all terms changes none by more than its tolerance, or False after
    `max_sweeps` sweeps.
    """
    targets, is_full_sweep = np.empty(len(beta)), True
    for _ in range(max_sweeps):
        is_converged = True
        for term in range(len(l1_penalties)):
            if not is_full_sweep and beta[term_starts[term]] == 0:
                continue
            squared_norm, squared_change = 0.0, 0.0
            for j in range(term_starts[term], term_starts[term + 1]):
                target = lipschitz_constants[term] * beta[j]
                for i in vector_range(len(residuals)):
                    target += dot(x[j, i], residuals[i])
                targets[j] = target
                squared_norm += target**2
            shrinkage_factor = (
                1 - l1_penalties[term] / squared_norm**0.5
                if squared_norm > (l1_penalties[term] * (1 + 1e-12)) ** 2
                else 0.0
            )
            for j in range(term_starts[term], term_starts[term + 1]):
                new_slope = (
                    shrinkage_factor * targets[j] / (lipschitz_constants[term] + l2_penalties[term])
                )
                change, beta[j] = new_slope - beta[j], new_slope
                squared_change += change**2
                if change:
                    for i in vector_range(len(residuals)):
                        residuals[i] -= change * x[j, i]
            is_converged &= lipschitz_constants[term] * squared_change**0.5 <= tolerances[term]
        if is_converged and is_full_sweep:
            return True
        is_full_sweep = is_converged
    return False
