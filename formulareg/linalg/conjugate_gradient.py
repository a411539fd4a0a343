"""Preconditioned conjugate gradients for one or several right-hand sides."""

from collections.abc import Callable

import numpy as np

from formulareg.runtime.progress import track_progress
from formulareg.runtime.threads import check_canceled
from formulareg.type_aliases import FloatArray

_MAX_CG_ITERATIONS = 200
_REFINEMENT_STEPS = 2
# Convergence is slow if an iteration leaves more than this fraction of the residual norm.
_SLOW_CONVERGENCE_RATE = 0.5

MatvecFunction = Callable[[FloatArray], FloatArray]


def solve_conjugate_gradient(
    matvec: MatvecFunction,
    rhs: FloatArray,
    preconditioner: FloatArray,
    rtol: float,
) -> FloatArray:
    """Solve A x = `rhs` approximately, for a symmetric positive semidefinite A.

    Iteration stops at convergence, at a direction of zero curvature, or after
    `_MAX_CG_ITERATIONS`. The last iterate, of shape (n,), is returned in every case.

    Parameters
    ----------
    matvec : callable
        Returns A @ v for a vector v of shape (n,).
    rhs : ndarray of shape (n,)
        The right-hand side.
    preconditioner : ndarray of shape (n,)
        A diagonal approximation to the inverse of A. Where it is zero, x stays zero.
    rtol : float
        The tolerance on the preconditioned residual norm, relative to its initial value.
    """
    solution, residual = np.zeros(len(rhs)), rhs.copy()
    direction = preconditioner * residual
    rho = initial_rho = direction @ residual
    for _ in range(_MAX_CG_ITERATIONS):
        product = matvec(direction)
        # Linearly dependent columns give zero curvature. The lower bound then yields a long but
        # finite step, which the caller truncates where a coefficient changes sign.
        min_curvature = 1e-12 * (direction @ direction)
        curvature = max(direction @ product, min_curvature)
        solution += rho / curvature * direction
        residual -= rho / curvature * product
        preconditioned_residual = preconditioner * residual
        rho, previous_rho = preconditioned_residual @ residual, rho
        if rho <= rtol**2 * initial_rho or curvature == min_curvature:
            break
        direction = preconditioned_residual + rho / previous_rho * direction
    return solution


class BlockConjugateGradient:
    """Preconditioned conjugate gradients for A X = `rhs`, with all columns advanced together.

    Each column has its own step sizes. The state persists between calls, so a solve can resume
    with another preconditioner.

    Parameters
    ----------
    rhs : ndarray of shape (n, n_rhs)
        The right-hand sides.
    column_scales : ndarray of shape (n, 1)
        The scale of each unknown, which multiplies the residual in the convergence test.
    column_norms : ndarray of shape (n_rhs,)
        The norms to which the scaled residual norms are relative. A zero is replaced by 1.

    Attributes
    ----------
    solution, residual : ndarray of shape (n, n_rhs)
        The current iterate X, and `rhs` - A X.
    """

    def __init__(
        self, rhs: FloatArray, column_scales: FloatArray, column_norms: FloatArray
    ) -> None:
        self.solution, self.residual = np.zeros_like(rhs), rhs.copy()
        self._column_scales = column_scales
        self._column_norms = np.where(column_norms > 0, column_norms, 1.0)

    def _compute_relative_residuals(self) -> FloatArray:
        return np.asarray(
            np.linalg.norm(self.residual * self._column_scales, axis=0) / self._column_norms
        )

    def run(
        self,
        matvec: MatvecFunction,
        preconditioner: MatvecFunction,
        tolerance: float,
        max_iterations: int,
        should_stop_if_slow: bool = False,
    ) -> bool:
        """Iterate from the current `solution`, and return whether every column converged.

        A column has converged when its relative residual is at most `tolerance`. `matvec` applies
        A, and `preconditioner` an approximate inverse, to an (n, n_rhs) array. With
        `should_stop_if_slow`, stop as soon as the rate over the last three iterations is worse
        than `_SLOW_CONVERGENCE_RATE`.
        """
        direction, residual_history = np.zeros_like(self.residual), []
        previous_rho: FloatArray | float = np.inf
        with track_progress("Solving for the fixed effects", None) as advance:
            for _ in range(max_iterations):
                check_canceled()
                relative_residuals = self._compute_relative_residuals()
                residual_history.append(relative_residuals.max())
                is_slow = (
                    len(residual_history) > 4
                    and residual_history[-1] > _SLOW_CONVERGENCE_RATE**3 * residual_history[-4]
                )
                if residual_history[-1] <= tolerance or (should_stop_if_slow and is_slow):
                    break
                is_active = relative_residuals > tolerance
                preconditioned_residual = preconditioner(self.residual) * is_active
                rho = (preconditioned_residual * self.residual).sum(axis=0)
                direction = (
                    preconditioned_residual + _divide_where_positive(rho, previous_rho) * direction
                )
                product, previous_rho = matvec(direction), rho
                step_size = _divide_where_positive(rho, (direction * product).sum(axis=0))
                self.solution += step_size * direction
                self.residual -= step_size * product
                advance(1)
        return bool(self._compute_relative_residuals().max() <= tolerance)

    def refine_solution(self, matvec: MatvecFunction, direct_solve: MatvecFunction) -> None:
        """Update `solution` and `residual` by iterative refinement with `direct_solve`.

        This reaches the rounding level of the right-hand side, at which a conjugate-gradient step
        size would be dominated by rounding error.
        """
        for _ in range(_REFINEMENT_STEPS):
            step = direct_solve(self.residual)
            self.solution += step
            self.residual -= matvec(step)


def _divide_where_positive(numerator: FloatArray, denominator: FloatArray | float) -> FloatArray:
    """Return `numerator / denominator`, or zero where `denominator` is not positive."""
    return np.asarray(
        np.divide(
            numerator, denominator, out=np.zeros_like(numerator), where=np.greater(denominator, 0)
        )
    )
