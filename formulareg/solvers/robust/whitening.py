"""The orthonormalized problem that the robust solvers share, and their linear program solver."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import linalg
lazy import highspy

from formulareg.errors import ConvergenceError, DataError
from formulareg.estimation.least_squares.solve import solve_least_squares
from formulareg.estimation.limits import check_rows_loadable
from formulareg.estimation.optimize.interior_point import (
    RANK_RTOL,
    InteriorPointFailure,
    solve_interior_point,
)
from formulareg.estimation.optimize.polyhedral_projection import project_onto_polyhedron
from formulareg.estimation.solution import Linear
from formulareg.messages import format_count
from formulareg.runtime.threads import check_canceled
from formulareg.type_aliases import FloatArray, MaskArray

if TYPE_CHECKING:
    from formulareg.estimation.problem import Problem

_ROWS_PER_COLUMN = 30  # the approximate size of the row subset in a linear program
_MAX_PROGRAM_ELEMENTS = 50_000_000  # HiGHS uses about 80 bytes per matrix element: 4 GB
_ELEMENTS_PER_CHUNK = 200_000_000  # iterations times matrix elements: about half a second
_MIN_CHUNK_ITERATIONS = 30  # restarting HiGHS costs about this many iterations
_MAX_PIVOTS_PER_VARIABLE = 1000
# Tried in order. Nearly collinear columns have too much rounding error for the first.
_FEASIBILITY_TOLERANCES = (1e-9, 1e-7)
_HIGHS_OPTIONS: dict[str, bool | int | str] = {
    "output_flag": False,
    "solver": "simplex",
    "presolve": "off",
    # The columns are already orthonormal, and scaling would amplify their rounding error.
    "simplex_scale_strategy": 0,
}


class WhitenedProblem:
    """A regression of the least-squares residuals on an orthonormal basis of the design.

    The least-squares fit determines which columns are aliased. A solver then finds a *correction*
    of shape (rank,), the coefficients on `x` to add to that fit, and passes it to `build_solution`.
    All rows are loaded into memory. The constructor raises `SettingError` for absorbed fixed
    effects, and `DataError` if the data cannot be loaded or the linear program would be too large.

    Attributes
    ----------
    x : ndarray of shape (rank, n_rows)
        The basis, with any intercept first. `(x * weights) @ x.T / n_rows` is the identity.
    y : ndarray of shape (n_rows,)
        The response minus any offset.
    residuals : ndarray of shape (n_rows,)
        The least-squares residuals.
    weights : ndarray of shape (n_rows,)
        The prior weights times the frequency weights, scaled to a mean of 1.
    frequencies : ndarray of shape (n_rows,)
        The integer frequency weights, or ones.
    df_resid : int
        The number of observations minus the rank.
    """

    def __init__(self, problem: Problem, is_linear_program: bool = True) -> None:
        check_rows_loadable(problem, repeated=False)
        if is_linear_program:
            _check_program_size(problem)
        self._ols_fit = fit = solve_least_squares(problem)
        block = problem.rows(repeated=False)
        x, fitted = fit.center_block(block)
        self._inverse_cholesky = fit.inverse_cholesky * fit.moments.total_weight**0.5
        self.x = np.vstack(
            [np.ones((int(fit.is_centered), len(block))), self._inverse_cholesky.T @ x]
        )
        self.y, self.df_resid = block.y, problem.nobs - fit.rank
        self.frequencies = np.ones(len(block), int) if block.counts is None else block.counts
        self.residuals, self.weights = block.y - fitted, block.w / block.w.mean()

    @cached_property
    def row_norms(self) -> FloatArray:
        """The norm of each observation in `x`, of shape (n_rows,), with 0 replaced by 1."""
        norms = np.sqrt(np.einsum("ij,ij->j", self.x, self.x))
        return np.where(norms > 0, norms, 1.0)

    def break_tie(
        self,
        optimum: FloatArray,
        equality_mask: MaskArray,
        lower_bounds: FloatArray,
        upper_bounds: FloatArray,
    ) -> FloatArray:
        """Return the optimal correction with the smallest residual sum of squares.

        The optimal corrections are those whose residuals equal the residuals of `optimum` in the
        rows of `equality_mask`, and lie from `lower_bounds` to `upper_bounds` in the others. Those
        three arrays have shape (n_rows,). Unlike the optimum that a linear program returns, the
        result does not depend on the coding of the columns or the order of the rows.
        """
        q, r, _ = linalg.qr(self.x[:, equality_mask] / self.row_norms[equality_mask], pivoting=True)
        null_basis = q[:, np.count_nonzero(np.abs(r.diagonal()) > RANK_RTOL) :]
        if not null_basis.size:
            return optimum
        residuals, null_space_x = self.residuals - optimum @ self.x, null_basis.T @ self.x
        has_lower_bound, has_upper_bound = (
            np.isfinite([lower_bounds, upper_bounds]) & ~equality_mask
        )
        normals = np.c_[null_space_x[:, has_lower_bound], -null_space_x[:, has_upper_bound]]
        slacks = np.r_[
            (residuals - lower_bounds)[has_lower_bound], (upper_bounds - residuals)[has_upper_bound]
        ]
        norms = np.r_[self.row_norms[has_lower_bound], self.row_norms[has_upper_bound]]
        # In an orthonormal basis, a correction increases the mean squared error by its squared
        # norm, so the result is the projection of zero onto the optimal set.
        step = project_onto_polyhedron(
            -optimum @ null_basis, normals / norms, np.maximum(slacks, 0) / norms
        )
        return np.asarray(optimum + null_basis @ step)

    def compute_loadings(self) -> FloatArray:
        """Return the map from coefficients on `x` to the intercept and slopes.

        The shape is (n_columns + 1, rank).
        """
        fit = self._ols_fit
        slope_loadings = np.c_[
            np.zeros((len(fit.slopes), int(fit.is_centered))), self._inverse_cholesky
        ]
        constant_loadings = np.eye(1, len(self.x))[0] * fit.is_centered
        return np.vstack(
            [constant_loadings - fit.group_centers[:-1, 0] @ slope_loadings, slope_loadings]
        )

    def build_solution[S: Linear](
        self, correction: FloatArray, solution_class: type[S], **kwargs: Any
    ) -> S:
        """Return the least-squares fit plus `correction`, in terms of the original columns.

        `kwargs` are further fields of `solution_class`.
        """
        fit = self._ols_fit
        slope_change = self._inverse_cholesky @ correction[int(fit.is_centered) :]
        intercept_change = (
            correction[0] - fit.group_centers[:-1, 0] @ slope_change if fit.is_centered else 0.0
        )
        return solution_class(
            float(fit.intercept + intercept_change),
            fit.slopes + slope_change,
            dependencies=fit.dependencies,
            notes=fit.alias_notes,
            **kwargs,
        )


def _check_program_size(problem: Problem) -> None:
    row_count = min(problem.nobs, _ROWS_PER_COLUMN * problem.width)
    if row_count * problem.width > _MAX_PROGRAM_ELEMENTS:
        widest_term = max(problem.terms, key=lambda term: term.column_count)
        raise DataError(
            f"A linear program of {problem.width:,} columns would not fit in memory. "
            f"The widest term is {widest_term.label}, "
            f"with {format_count(widest_term.column_count, 'column')}."
        )


def solve_linear_program(
    costs: FloatArray,
    matrix: FloatArray,
    rhs: FloatArray,
    lower_bounds: FloatArray,
    upper_bounds: FloatArray,
) -> tuple[FloatArray, FloatArray] | None:
    """Minimize `costs @ v` subject to `matrix @ v == rhs` and finite bounds on v.

    Returns v, of shape (n_variables,), and the Lagrange multipliers, of shape (n_equations,), or
    None if the program is infeasible. The simplex method is the fallback if the interior-point
    method is undecided. Raises `ConvergenceError` if both fail.
    """
    result = solve_interior_point(
        costs, matrix, rhs - matrix @ lower_bounds, upper_bounds - lower_bounds
    )
    if result is InteriorPointFailure.UNDECIDED:
        return _solve_simplex(costs, matrix, rhs, lower_bounds, upper_bounds)
    return (
        None if result is InteriorPointFailure.INFEASIBLE else (result[0] + lower_bounds, result[1])
    )


def _solve_simplex(
    costs: FloatArray,
    matrix: FloatArray,
    rhs: FloatArray,
    lower_bounds: FloatArray,
    upper_bounds: FloatArray,
) -> tuple[FloatArray, FloatArray] | None:
    """Solve the program with HiGHS, which is slower on many columns but tolerates bad scaling."""
    highs, statuses = highspy.Highs(), highspy.HighsModelStatus
    for name, value in _HIGHS_OPTIONS.items():
        highs.setOptionValue(name, value)
    row_count, column_count = matrix.shape
    column_starts = np.arange(column_count, dtype=np.int32) * row_count
    row_indices = np.tile(np.arange(row_count, dtype=np.int32), column_count)
    empty = np.zeros(0, np.int32)
    highs.addRows(row_count, rhs, rhs, 0, empty, empty, np.zeros(0))
    highs.addCols(
        column_count,
        costs,
        lower_bounds,
        upper_bounds,
        matrix.size,
        column_starts,
        row_indices,
        matrix.ravel("F"),
    )
    for tolerance in _FEASIBILITY_TOLERANCES:
        highs.setOptionValue("primal_feasibility_tolerance", tolerance)
        highs.setOptionValue("dual_feasibility_tolerance", tolerance)
        status = _run_in_chunks(highs, row_count, column_count)
        if status != statuses.kUnknown:
            break
        highs.clearSolver()
    if status == statuses.kInfeasible:
        return None
    if status != statuses.kOptimal:
        raise ConvergenceError(f"The linear program failed: {highs.modelStatusToString(status)}.")
    solution = highs.getSolution()
    return np.array(solution.col_value), np.array(solution.row_dual)


def _run_in_chunks(
    highs: highspy.Highs, row_count: int, column_count: int
) -> highspy.HighsModelStatus:
    """Run `highs` in chunks of iterations, resuming from its basis, and return the model status.

    HiGHS does not respond to Ctrl-C, so cancellation is checked between chunks. A chunk is limited
    by iterations, not by time, so that the result does not depend on the machine's speed.
    """
    iteration_limit = max(_ELEMENTS_PER_CHUNK // (row_count * column_count), _MIN_CHUNK_ITERATIONS)
    highs.setOptionValue("simplex_iteration_limit", iteration_limit)
    for _ in range(0, _MAX_PIVOTS_PER_VARIABLE * (row_count + column_count), iteration_limit):
        check_canceled()
        highs.run()
        if highs.getModelStatus() != highspy.HighsModelStatus.kIterationLimit:
            break
    status: highspy.HighsModelStatus = highs.getModelStatus()
    return status
