"""Warm-started quadratic programs that share a set of homogeneous inequality constraints."""

import numpy as np
from scipy.linalg import LinAlgError, lapack
lazy from scipy.optimize import nnls

from formulareg.type_aliases import FloatArray, IndexArray

_MAX_ADDED_CONSTRAINTS = 40  # per iteration
_MIN_SLACK = -1e-12  # a smaller violation is attributed to rounding error


class QuadraticProgram:
    """A solver for strictly convex quadratic programs subject to `constraints @ x >= 0`.

    `constraints` has shape (n_constraints, n_variables). The dual is solved by nonnegative least
    squares (NNLS) on a growing working set. Few constraints are active at an optimum, so each call
    of `solve` starts from the active set of the previous call.
    """

    def __init__(self, constraints: FloatArray) -> None:
        self._constraints = constraints
        self._active_set: IndexArray = np.zeros(0, np.intp)

    def solve(self, matrix: FloatArray, rhs: FloatArray) -> FloatArray:
        """Return the feasible x that minimizes `x @ matrix @ x / 2 - rhs @ x`.

        `rhs` and x have shape (n_variables,). Raises `LinAlgError` if `matrix` is not positive
        definite.
        """
        if not len(rhs):
            return rhs
        cholesky_factor, has_failed = lapack.dpotrf(matrix, lower=True)
        if has_failed:
            raise LinAlgError("The matrix is not positive definite.")
        unconstrained_optimum = lapack.dtrtrs(cholesky_factor, rhs, lower=True)[0]
        working_set = self._active_set
        while True:
            whitened_solution = unconstrained_optimum + self._compute_projection_step(
                cholesky_factor, unconstrained_optimum, working_set
            )
            solution = lapack.dtrtrs(cholesky_factor, whitened_solution, lower=True, trans=1)[0]
            slack = self._constraints @ solution
            slack[working_set] = 0
            if not len(violated_indices := np.flatnonzero(slack < _MIN_SLACK)):
                return np.asarray(solution)
            working_set = np.r_[
                working_set,
                violated_indices[np.argsort(slack[violated_indices])[:_MAX_ADDED_CONSTRAINTS]],
            ]

    def _compute_projection_step(
        self,
        cholesky_factor: FloatArray,
        unconstrained_optimum: FloatArray,
        working_set: IndexArray,
    ) -> FloatArray:
        """Return the shortest step from `unconstrained_optimum` that satisfies `working_set`.

        Both vectors are in the whitened coordinates `cholesky_factor.T @ x`. Updates `_active_set`.
        """
        if not len(working_set):
            return np.zeros_like(unconstrained_optimum)
        normals = lapack.dtrtrs(cholesky_factor, self._constraints[working_set].T, lower=True)[0]
        # With unit normals, NNLS adds the most violated constraint first.
        normals /= np.linalg.norm(normals, axis=0)
        multipliers = nnls(
            normals,
            -unconstrained_optimum,
            maxiter=50 * len(unconstrained_optimum) + 10 * len(working_set),
        )[0]
        self._active_set = working_set[multipliers > 0]
        return np.asarray(normals @ multipliers)
