"""Projected Newton method for a quadratic with an elastic net penalty and box constraints."""

from collections.abc import Callable

import numpy as np
from scipy import linalg

from formulareg.errors import ConvergenceError
from formulareg.linalg.conjugate_gradient import solve_conjugate_gradient
from formulareg.runtime.threads import check_canceled
from formulareg.type_aliases import FloatArray, MaskArray

_KKT_RTOL = 1e-10  # relative to the L1 penalty
_MAX_ITERATIONS = 2000
# The line search tries these powers of the step length at which the first bound is reached.
_BACKTRACKING_EXPONENTS = np.linspace(0, 1, 8)


def minimize_penalized_quadratic(
    matvec: Callable[[FloatArray], FloatArray],
    linear_term: FloatArray,
    beta: FloatArray,
    l1_penalties: FloatArray,
    l2_penalties: FloatArray,
    bounds: FloatArray,
    atol: float,
    matrix: FloatArray | None = None,
) -> FloatArray:
    """Return the minimizer b of a penalized quadratic within `bounds`, of shape (n_columns,).

    The objective is
    `b @ A @ b / 2 - linear_term @ b + l1_penalties @ |b| + l2_penalties @ b^2 / 2`.
    Each iteration takes a Newton step within the current orthant, so a warm start needs few.
    Raises `ConvergenceError` if the iteration limit is reached.

    Parameters
    ----------
    matvec : callable
        Multiplies a vector by the positive semidefinite matrix A.
    linear_term, l1_penalties, l2_penalties : ndarray of shape (n_columns,)
        Coefficients of the objective.
    beta : ndarray of shape (n_columns,)
        Starting point, which is not modified.
    bounds : ndarray of shape (2, n_columns)
        Lower and upper bounds.
    atol : float
        Absolute tolerance on the KKT residuals.
    matrix : ndarray of shape (n_columns, n_columns), optional
        A itself. If given, the Newton systems are solved by Cholesky factorization instead of
        conjugate gradients.
    """

    def apply_hessian(slopes: FloatArray) -> FloatArray:
        return np.asarray(matvec(slopes) + l2_penalties * slopes)

    beta, (lower, upper) = beta.clip(*bounds), bounds
    gradient, has_l1_penalty = linear_term - apply_hessian(beta), l1_penalties > 0
    base_tolerance = _KKT_RTOL * l1_penalties + atol
    for _ in range(_MAX_ITERATIONS):
        check_canceled()
        should_increase = (gradient > np.where(beta < 0, -l1_penalties, l1_penalties)) & (
            beta < upper
        )
        should_decrease = (gradient < np.where(beta > 0, l1_penalties, -l1_penalties)) & (
            beta > lower
        )
        is_at_breakpoint = (has_l1_penalty & (beta == 0)) | (beta == lower) | (beta == upper)
        is_free = should_increase | should_decrease | ~is_at_breakpoint
        signs = np.where(beta != 0, np.sign(beta), 2.0 * should_increase - 1) * has_l1_penalty
        kkt_residuals = (gradient - signs * l1_penalties) * is_free
        tolerance = base_tolerance + 1e-14 * np.abs(beta).max(initial=0)
        if (np.abs(kkt_residuals) <= tolerance).all():
            return beta
        newton_direction = (
            None
            if matrix is None
            else _solve_newton_system(matrix, l2_penalties, kkt_residuals, is_free)
        )
        if newton_direction is None:
            newton_direction = solve_conjugate_gradient(
                apply_hessian, kkt_residuals, is_free / (1 + l2_penalties), 1e-4
            )
        orthant_bounds = (
            np.where(signs > 0, np.maximum(lower, 0), lower),
            np.where(signs < 0, np.minimum(upper, 0), upper),
        )
        beta, gradient_change = _run_projected_line_search(
            apply_hessian, beta, kkt_residuals, orthant_bounds, newton_direction
        )
        gradient -= gradient_change
    raise ConvergenceError("The penalized fit did not converge. Try a larger alpha.")


def _solve_newton_system(
    matrix: FloatArray, l2_penalties: FloatArray, rhs: FloatArray, is_free: MaskArray
) -> FloatArray | None:
    """Solve for the Newton direction of the `is_free` coefficients; None if Cholesky fails."""
    submatrix = matrix.copy() if is_free.all() else matrix[is_free].compress(is_free, axis=1)
    solution = np.zeros(len(rhs))
    submatrix.flat[:: len(submatrix) + 1] += l2_penalties[is_free] + 1e-12
    _, solution[is_free], has_failed = linalg.lapack.dposv(
        submatrix.T, rhs[is_free], lower=1, overwrite_a=1
    )
    return None if has_failed else solution


def _run_projected_line_search(
    matvec: Callable[[FloatArray], FloatArray],
    beta: FloatArray,
    kkt_residuals: FloatArray,
    orthant_bounds: tuple[FloatArray, FloatArray],
    newton_direction: FloatArray,
) -> tuple[FloatArray, FloatArray]:
    """Return a point within `orthant_bounds` that lowers the objective, and `matvec(point - beta)`.

    Backtracks along the projection of `newton_direction`, and falls back to a steepest descent
    step if no trial lowers the objective.
    """

    def compute_max_step(direction: FloatArray) -> float:
        with np.errstate(all="ignore"):
            steps = (np.where(direction < 0, *orthant_bounds) - beta) / direction
        return float(np.where(steps > 0, steps, np.inf).min()) * (1 + 1e-12)

    max_step = compute_max_step(newton_direction)
    for step in max_step**_BACKTRACKING_EXPONENTS if max_step < 1 else [1.0]:
        trial = (beta + step * newton_direction).clip(*orthant_bounds)
        gradient_change = matvec(trial - beta)
        if (trial - beta) @ (kkt_residuals - gradient_change / 2) > 0:
            return trial, gradient_change
    step = float(
        kkt_residuals
        @ kkt_residuals
        / max(kkt_residuals @ matvec(kkt_residuals), 1e-12 * (kkt_residuals @ kkt_residuals))
    )
    trial = (beta + min(step, compute_max_step(kkt_residuals)) * kkt_residuals).clip(
        *orthant_bounds
    )
    return trial, matvec(trial - beta)
