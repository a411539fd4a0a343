"""Exact elastic net path, by an active-set method or, for many active columns, dual Newton."""

from contextlib import suppress

import numpy as np
from scipy.linalg import lapack

from formulareg.errors import ConvergenceError
from formulareg.runtime.compilation import record_expected_steps, select_implementation
from formulareg.runtime.threads import check_canceled
from formulareg.solvers.shrinkage import active_set
from formulareg.solvers.shrinkage.active_set import (
    CAPACITY_EXCEEDED,
    NOT_CONVERGED,
    SOLVED,
    UNFINISHED,
    ActiveSet,
    ColumnData,
    SolverState,
)
from formulareg.type_aliases import FloatArray, IndexArray, MaskArray

_MAX_ITERATIONS = 20_000
_ITERATIONS_PER_POINT = 200  # a generous estimate, which sets the path points of a compiled call
_MAX_NEWTON_STEPS = 200
# Capacity of the active set beyond n_dims. Only a strong L2 penalty activates more columns.
_EXTRA_ACTIVE_CAPACITY = 100
# Smallest ratio of consecutive alphas. A larger decrease passes through intermediate alphas.
_MIN_ALPHA_RATIO = 0.7
_MAX_DIRECT_COLUMNS = 50  # with full rank, a single alpha then needs no intermediate ones
_MIN_START_PIVOT = 1e-8  # the squared Cholesky pivot of a warm start, relative to its diagonal


def record_expected_path_work(point_count: int, x: FloatArray, l1_ratio: float) -> None:
    """Record the estimated cost of `point_count` path points on a matrix of the shape of `x`.

    The accumulated cost determines whether the active-set solver is compiled.
    """
    column_count, row_count = x.shape
    active_count = min(column_count, row_count / l1_ratio)
    record_expected_steps(
        active_set.run_active_set,
        point_count * (170 + 1.2 * active_count + column_count * row_count / 500),
    )


def compute_elastic_net_path(
    x: FloatArray,
    y: FloatArray,
    penalties: FloatArray,
    is_allowed: MaskArray,
    alphas: FloatArray,
    l1_ratio: float,
    has_full_rank: bool = False,
) -> tuple[IndexArray, FloatArray]:
    """Compute the elastic net slopes at each alpha, with warm starts.

    Minimizes `|y - b @ x|^2 / 2 + alpha * penalties @ (l1_ratio * |b| + (1 - l1_ratio) / 2 * b^2)`
    and raises `ConvergenceError` if an iteration limit is reached.

    Parameters
    ----------
    x : ndarray of shape (n_columns, n_dims)
        The predictors, one per row.
    y : ndarray of shape (n_dims,)
        The response.
    penalties : ndarray of shape (n_columns,)
        Positive penalty weights.
    is_allowed : ndarray of shape (n_columns,)
        Mask of the columns that may enter the active set.
    alphas : ndarray of shape (n_alphas,)
        Penalty strengths, in decreasing order.
    l1_ratio : float
        Mixing parameter, in (0, 1].
    has_full_rank : bool
        Whether the predictors are known to be linearly independent.

    Returns
    -------
    active_columns : ndarray of shape (n_active,)
        Indices of the columns whose slope is nonzero at any alpha.
    slopes : ndarray of shape (n_alphas, n_active)
        The slopes of those columns.
    """
    follow_path = select_implementation(active_set.follow_path)
    capacity = min(len(x), len(y) + (1 if l1_ratio == 1 else _EXTRA_ACTIVE_CAPACITY))
    beta, signs, residual, gradient = np.zeros(len(x)), np.zeros(len(x)), y.copy(), x @ y
    state = beta, signs, residual, gradient, np.zeros(len(x), bool)
    active_state = active_set.allocate_active_set(capacity, l1_ratio < 1)
    solver_args = active_set.build_column_data(x, is_allowed), state, active_state
    iterations_per_call = min(max(active_set.MAX_OPERATIONS_PER_CALL // x.size, 1), _MAX_ITERATIONS)
    # An L2 penalty changes the Cholesky factor at every alpha.
    points_per_call = max(iterations_per_call // _ITERATIONS_PER_POINT, 1) if l1_ratio == 1 else 1
    max_alpha = float((np.abs(gradient) / penalties).max()) / l1_ratio
    is_direct = has_full_rank and len(alphas) == 1 and len(x) <= _MAX_DIRECT_COLUMNS
    schedule, requested_indices = _build_alpha_schedule(
        max_alpha, alphas, 0.0 if is_direct else _MIN_ALPHA_RATIO
    )
    l1_weights, l2_weights = l1_ratio * penalties, (1 - l1_ratio) * penalties
    if is_direct and len(schedule) > 1 and is_allowed.all():
        _start_from_ridge(
            x, schedule[1] * l1_weights, schedule[1] * l2_weights, state, active_state
        )
    segments, is_ever_active, index, status = [], np.zeros(len(x), bool), 0, SOLVED
    while index + 1 < len(schedule):
        check_canceled()
        slopes, point_count = np.empty((min(points_per_call, len(schedule)), len(x))), 1
        if status == SOLVED:
            if l1_ratio < 1:
                _update_cholesky(schedule[index + 1] * l2_weights, active_state)
            point_count, status = follow_path(
                iterations_per_call,
                schedule[index : index + 1 + points_per_call],
                slopes,
                y,
                l1_weights,
                l2_weights,
                *solver_args,
            )
        index += point_count
        alpha = schedule[index]
        if status == UNFINISHED:
            status = _resume_active_set(
                iterations_per_call, y, alpha * l1_weights, alpha * l2_weights, *solver_args
            )
        if status == CAPACITY_EXCEEDED:
            status = _solve_dual_newton(
                x, y, alpha * l1_weights, alpha * l2_weights, beta, residual
            )
        if status == NOT_CONVERGED:
            raise ConvergenceError(
                f"The lasso did not converge at alpha={alpha:.4g}. Try a larger alpha."
            )
        slopes[point_count - 1] = beta
        is_ever_active = is_ever_active | slopes[:point_count].any(axis=0)
        rows = slice(index + 1 - point_count, index + 1)
        segments.append((rows, is_ever_active, slopes[:point_count, is_ever_active]))
    path = np.zeros((len(schedule), np.count_nonzero(is_ever_active)))
    for rows, was_ever_active, slopes in segments:
        path[rows, was_ever_active[is_ever_active]] = slopes
    path = path[requested_indices]
    is_nonzero = path.any(axis=0)
    return is_ever_active.nonzero()[0][is_nonzero], path.compress(is_nonzero, axis=1)


def _build_alpha_schedule(
    max_alpha: float, alphas: FloatArray, min_ratio: float
) -> tuple[FloatArray, list[int]]:
    """Return the decreasing alphas to solve at, and the index among them of each of `alphas`.

    The schedule starts at `max_alpha`, where all slopes are zero. That point also represents any
    larger alpha. Consecutive alphas have a ratio of at least `min_ratio`.
    """
    schedule, requested_indices, current_alpha = [max_alpha], [], max_alpha
    for alpha in alphas.tolist():
        while current_alpha > alpha * (1 + 1e-12):
            current_alpha = (
                max(alpha, min_ratio * current_alpha)
                if current_alpha > 1e-12 * max_alpha
                else alpha
            )
            schedule.append(current_alpha)
        requested_indices.append(len(schedule) - 1)
    return np.array(schedule), requested_indices


def _start_from_ridge(
    x: FloatArray,
    l1_penalties: FloatArray,
    l2_penalties: FloatArray,
    state: SolverState,
    active_state: ActiveSet,
) -> None:
    """Replace the zero slopes in `state` by a warm start, unless `x` is ill-conditioned.

    The start is optimal for the signs of the soft-thresholded slopes without an L1 penalty. Those
    are usually the final signs, so the active-set solver has only to check the KKT conditions.
    """
    beta, _, residual, gradient, is_candidate = state
    active_columns, active_count, cholesky_factor, active_gram = active_state
    gram = x @ x.T
    hessian = gram.copy()
    diagonal = hessian.ravel()[:: len(x) + 1]
    diagonal += l2_penalties
    factor, ridge_slopes, has_failed = lapack.dposv(hessian, gradient)
    squared_pivots = factor.diagonal() ** 2
    columns = (np.abs(ridge_slopes) * diagonal > l1_penalties).nonzero()[0]
    count = len(columns)
    if has_failed or not count or np.count_nonzero(squared_pivots < _MIN_START_PIVOT * diagonal):
        return
    rhs = gradient - np.copysign(l1_penalties, ridge_slopes)
    factor, slopes, _ = lapack.dposv(hessian.take(columns, 0).take(columns, 1), rhs[columns])
    if np.count_nonzero(slopes) < count:  # an active column must have a sign
        return
    beta[columns], active_columns[:count], active_count[0] = slopes, columns, count
    cholesky_factor[:count, :count] = factor
    if len(active_gram):
        active_gram[:count, :count] = gram.take(columns, 0).take(columns, 1)
    residual -= beta.dot(x)
    gradient[:], is_candidate[:] = x.dot(residual), True


def _update_cholesky(l2_penalties: FloatArray, active_state: ActiveSet) -> None:
    """Refactorize the active Gram matrix in place for new `l2_penalties`."""
    active_columns, (active_count,), cholesky_factor, gram = active_state
    matrix = gram[:active_count, :active_count].copy()
    min_l2_penalties = active_set.PIVOT_RTOL * matrix.diagonal()
    matrix.flat[:: active_count + 1] += np.maximum(
        l2_penalties[active_columns[:active_count]], min_l2_penalties
    )
    with suppress(np.linalg.LinAlgError):  # the previous factor still gives a descent direction
        cholesky_factor[:active_count, :active_count] = np.linalg.cholesky(matrix).T


def _resume_active_set(
    iterations_per_call: int,
    *args: *tuple[FloatArray, FloatArray, FloatArray, ColumnData, SolverState, ActiveSet],
) -> int:
    """Call `run_active_set` again until it finishes, checking for cancellation between calls."""
    run_active_set = select_implementation(active_set.run_active_set)
    for _ in range(iterations_per_call, _MAX_ITERATIONS, iterations_per_call):
        check_canceled()
        if (status := run_active_set(iterations_per_call, *args)) != UNFINISHED:
            return status
    return NOT_CONVERGED


def _solve_dual_newton(
    x: FloatArray,
    y: FloatArray,
    l1_penalties: FloatArray,
    l2_penalties: FloatArray,
    beta: FloatArray,
    residual: FloatArray,
) -> int:
    """Solve the elastic net by Newton's method on the dual, updating `beta` and `residual`.

    The dual variable is the residual, from which `beta` follows by soft thresholding. The Newton
    system has n_dims unknowns, which suits active sets larger than that. `l2_penalties` must be
    positive. Return `NOT_CONVERGED` on failure and `CAPACITY_EXCEEDED` on success, so that the
    caller uses this method for the remaining alphas too.
    """

    def evaluate_dual(dual_point: FloatArray) -> tuple[FloatArray, float]:
        """Return the slopes at `dual_point`, of shape (n_columns,), and the dual objective."""
        gradient = x @ dual_point
        slopes = np.sign(gradient) * np.maximum(np.abs(gradient) - l1_penalties, 0) / l2_penalties
        return slopes, (dual_point / 2 - y) @ dual_point + l2_penalties @ slopes**2 / 2

    beta[:], loss = evaluate_dual(residual)
    for _ in range(_MAX_NEWTON_STEPS):
        check_canceled()
        signs = np.sign(beta)
        scaled_columns = x[signs != 0] / np.sqrt(l2_penalties[signs != 0, None])
        hessian = scaled_columns.T @ scaled_columns + np.eye(len(y))
        check_canceled()
        direction = np.linalg.solve(hessian, y - residual - beta @ x)
        for step_size in 0.5 ** np.arange(60):
            beta[:], new_loss = evaluate_dual(residual + step_size * direction)
            has_same_signs = np.array_equal(np.sign(beta), signs)
            if new_loss < loss or has_same_signs:
                break
        residual += step_size * direction
        loss = new_loss
        # The dual objective is quadratic for fixed signs, so such a full step is exact.
        if has_same_signs and step_size == 1:
            return CAPACITY_EXCEEDED
    return NOT_CONVERGED
