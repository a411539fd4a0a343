"""Exact active-set solver for the elastic net, with warm starts along a path of penalties.

The objective is `|y - beta @ x|^2 / 2 + l1_penalties @ |beta| + l2_penalties @ beta^2 / 2`, with
`x` of shape (n_columns, n_dims). For fixed signs of the active coefficients it is quadratic, and
one Cholesky solve minimizes it. A coefficient that would change sign leaves the active set, and a
column that violates the Karush-Kuhn-Tucker (KKT) conditions enters. Each iteration recomputes the
residual from `y`, so rounding errors do not accumulate.

The functions are compiled by numba, so they share their data as plain tuples of arrays:

- `state` is `(beta, signs, residual, gradient, is_candidate)`. `residual` has shape (n_dims,) and
  the others (n_columns,). `gradient` is `x @ residual`, the negative gradient of the loss. It is
  exact only for the candidates, the columns that are active or likely to become so.
- `active_set` is the result of `allocate_active_set`.
- `column_data` is the result of `build_column_data`.
"""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import blas

from formulareg.runtime.arrays import Array
from formulareg.runtime.compilation import (
    compilable,
    dot,
    register_jit_replacement,
    select_implementation,
    vector_range,
)
from formulareg.type_aliases import FloatArray, IndexArray, MaskArray

# A squared Cholesky pivot below this fraction of its diagonal element counts as zero.
PIVOT_RTOL = 1e-13
# Compiled code cannot be interrupted, so it returns after about this many multiplications.
MAX_OPERATIONS_PER_CALL = 100_000_000
SOLVED, CAPACITY_EXCEEDED, NOT_CONVERGED, UNFINISHED, _EXCHANGED = range(5)

_KKT_RTOL = 1e-10  # relative to the L1 penalty
_QUANTIZATION_LEVELS = 2**15 - 1  # int16 levels on each side of zero

type SolverState = tuple[FloatArray, FloatArray, FloatArray, FloatArray, MaskArray]
type ActiveSet = tuple[IndexArray, IndexArray, FloatArray, FloatArray]
type ColumnData = tuple[FloatArray, FloatArray, MaskArray, NDArray[np.int16], FloatArray]


def allocate_active_set(capacity: int, has_ridge: bool) -> ActiveSet:
    """Allocate an empty active set with room for `capacity` columns.

    Returns
    -------
    active_columns : ndarray of shape (capacity,)
        Indices of the active columns, in the order of the Cholesky factor.
    active_count : ndarray of shape (1,)
        Number of active columns, as an array so that it can be updated in place.
    cholesky_factor : ndarray of shape (capacity, capacity)
        Upper Cholesky factor of the active Gram matrix plus the diagonal of L2 penalties.
    gram : ndarray of shape (capacity, capacity)
        Lower triangle of the active Gram matrix, for refactorizing when the L2 penalties change.
        Empty unless `has_ridge`.
    """
    gram = np.zeros((capacity, capacity) if has_ridge else (0, 0))
    return np.zeros(capacity, np.int64), np.zeros(1, np.int64), np.zeros((capacity, capacity)), gram


def build_column_data(x: FloatArray, is_allowed: MaskArray) -> ColumnData:
    """Return `(x, column_norms, is_allowed, quantized, quantization_steps)`.

    `quantized` is an int16 array such that `quantized[j] * quantization_steps[j]` approximates
    `x[j]`. The KKT check of all columns is limited by memory bandwidth, so it first screens them
    with this smaller copy. `is_allowed` is the mask of columns that may enter the active set.
    """
    column_norms = np.sqrt(np.vecdot(x, x)) + 1e-300
    quantized = np.empty(x.shape, np.int16)
    quantization_steps = column_norms / _QUANTIZATION_LEVELS
    select_implementation(_quantize_columns)(x, quantization_steps, quantized)
    return x, column_norms, is_allowed, quantized, quantization_steps


@compilable
def _quantize_columns(
    x: FloatArray, quantization_steps: FloatArray, quantized: NDArray[np.int16]
) -> None:
    for j in range(len(x)):
        scale = 1 / quantization_steps[j]
        for i in vector_range(x.shape[1]):
            quantized[j, i] = np.rint(x[j, i] * scale)


@compilable
def _compute_row_dot(matrix: Array, row: int | IndexArray, vector: Array) -> Any:
    """Return `matrix[row] @ vector`: a scalar if compiled, and one value per row otherwise."""
    total = np.float32(0)  # promoted to the dtype of the products
    for i in vector_range(len(vector)):
        total += dot(matrix[row, i], vector[i])
    return total


def _solve_triangular(
    cholesky_factor: FloatArray, vector: FloatArray, column_count: int, is_backward: bool
) -> None:
    """Solve `R @ z = vector` if `is_backward`, else `R.T @ z = vector`, in place.

    R is the leading `column_count` by `column_count` block of the upper `cholesky_factor`.
    """
    if column_count:
        lower = cholesky_factor[:column_count, :column_count].T
        vector[:column_count] = blas.dtrsv(lower, vector[:column_count], lower=1, trans=is_backward)


@register_jit_replacement(partial(_solve_triangular, is_backward=False))
def _solve_forward(cholesky_factor: FloatArray, vector: FloatArray, column_count: int) -> None:
    for i in range(column_count):
        vector[i] = value = vector[i] / cholesky_factor[i, i]
        tail, row = vector[i + 1 :], cholesky_factor[i, i + 1 :]
        for j in vector_range(column_count - i - 1):
            tail[j] -= value * row[j]


@register_jit_replacement(partial(_solve_triangular, is_backward=True))
def _solve_backward(cholesky_factor: FloatArray, vector: FloatArray, column_count: int) -> None:
    for i in range(column_count - 1, -1, -1):
        remainder, solved_tail, row = vector[i], vector[i + 1 :], cholesky_factor[i, i + 1 :]
        for j in vector_range(column_count - i - 1):
            remainder -= dot(row[j], solved_tail[j])
        vector[i] = remainder / cholesky_factor[i, i]


@compilable
def _stage_column(x: FloatArray, column: int, l2_penalty: float, active_set: ActiveSet) -> bool:
    """Append `column` to the Cholesky factor without incrementing the active count.

    Return False if its pivot is negligible, that is, if the active columns already span it.
    """
    active_columns, active_count, cholesky_factor, gram = active_set
    index = active_count[0]
    active_columns[index], products = column, np.empty(index + 1)
    for i in vector_range(index + 1):
        products[i] = _compute_row_dot(x, active_columns[i], x[column])
        if len(gram):
            gram[index, i] = products[i]
    squared_pivot = diagonal = products[index] + l2_penalty
    _solve_forward(cholesky_factor, products, index)
    for i in vector_range(index):
        cholesky_factor[i, index] = products[i]
        squared_pivot -= dot(products[i], products[i])
    cholesky_factor[index, index] = np.sqrt(max(squared_pivot, PIVOT_RTOL * diagonal))
    return bool(squared_pivot > PIVOT_RTOL * diagonal)


@compilable
def _copy_prefix(source: FloatArray, target: FloatArray, element_count: int) -> None:
    """Copy the first `element_count` elements by a loop, which in numba is faster than a slice."""
    for i in vector_range(element_count):
        target[i] = source[i]


@compilable
def _remove_column(index: int, active_set: ActiveSet) -> None:
    """Remove entry `index` of the active set and retriangularize the factor by Givens rotations."""
    active_columns, active_count, cholesky_factor, gram = active_set
    active_count[0] -= 1
    trailing_count = active_count[0] - index
    for i in vector_range(index):
        for j in vector_range(trailing_count):
            cholesky_factor[:, index:][i, j] = cholesky_factor[:, index + 1 :][i, j]
    removed_row = cholesky_factor[index].copy()
    for i in range(index, active_count[0]):
        active_columns[i] = active_columns[i + 1]
        row, next_row, work_row = (
            cholesky_factor[i, i:],
            cholesky_factor[i + 1, i + 1 :],
            removed_row[i + 1 :],
        )
        norm = np.sqrt(work_row[0] * work_row[0] + next_row[0] * next_row[0])
        cosine, sine = work_row[0] / norm, next_row[0] / norm
        for j in vector_range(active_count[0] - i):
            row[j] = cosine * work_row[j] + sine * next_row[j]
            work_row[j] = cosine * next_row[j] - sine * work_row[j]
        if len(gram):
            _copy_prefix(gram[i + 1], gram[i], index)
            _copy_prefix(gram[i + 1, index + 1 :], gram[i, index:], i + 1 - index)


@compilable
def _take_step(
    direction: FloatArray, max_step: float, state: SolverState, active_set: ActiveSet
) -> tuple[float, int]:
    """Move the active coefficients along `direction` until one reaches zero, or by `max_step`.

    Return the step length and the active-set index of the coefficient that reached zero, or -1 if
    none did. That coefficient is removed from the active set.
    """
    beta, signs, active_columns, active_count = state[0], state[1], active_set[0], active_set[1][0]
    step, blocking_index = max_step, -1
    for i in range(active_count):
        j = active_columns[i]
        if direction[i] * signs[j] < 0 and abs(beta[j]) <= step * abs(direction[i]):
            step, blocking_index = abs(beta[j] / direction[i]), i
    if step < np.inf:
        for i in vector_range(active_count):
            beta[active_columns[i]] += step * direction[i]
    if blocking_index >= 0:
        beta[active_columns[blocking_index]] = signs[active_columns[blocking_index]] = 0.0
        _remove_column(blocking_index, active_set)
    return step, blocking_index


@compilable
def _minimize_active_set(
    kkt_residuals: FloatArray, state: SolverState, active_set: ActiveSet
) -> None:
    """Minimize over the active coefficients by Newton steps, dropping those that reach zero.

    `kkt_residuals`, of shape (n_columns,), is the negative gradient of the penalized objective at
    the current signs. A partial step only rescales it, so it is not recomputed.
    """
    active_columns, active_count, cholesky_factor, _ = active_set
    direction, remaining_fraction, blocking_index = np.empty(len(active_columns)), 1.0, 0
    while blocking_index >= 0:
        for i in vector_range(active_count[0]):
            direction[i] = remaining_fraction * kkt_residuals[active_columns[i]]
        _solve_forward(cholesky_factor, direction, active_count[0])
        _solve_backward(cholesky_factor, direction, active_count[0])
        step, blocking_index = _take_step(direction, 1.0, state, active_set)
        remaining_fraction *= 1 - step


@compilable
def _exchange_column(
    x: FloatArray, column: int, sign: float, state: SolverState, active_set: ActiveSet
) -> None:
    """Swap a staged `column` that the active columns span for one of them.

    The step is in the null space of the columns, so it keeps the fit and lowers the L1 penalty.
    """
    beta, signs, active_count, cholesky_factor = state[0], state[1], active_set[1], active_set[2]
    direction = np.empty(active_count[0])
    for i in vector_range(active_count[0]):
        direction[i] = -sign * cholesky_factor[i, active_count[0]]
    _solve_backward(cholesky_factor, direction, active_count[0])
    step, blocking_index = _take_step(direction, np.inf, state, active_set)
    if blocking_index >= 0:
        beta[column] = sign * step
        _stage_column(x, column, 0.0, active_set)
    signs[column] = sign
    active_count[0] += 1


@compilable
def _refresh_gradients(x: FloatArray, column_indices: IndexArray, state: SolverState) -> None:
    """Compute the exact gradients of `column_indices` and make those columns candidates."""
    _, _, residual, gradient, is_candidate = state
    for i in vector_range(len(column_indices)):
        gradient[column_indices[i]] = _compute_row_dot(x, column_indices[i], residual)
        is_candidate[column_indices[i]] = True


@compilable
def _initialize_candidates(
    threshold: float, penalties: FloatArray, column_data: ColumnData, state: SolverState
) -> None:
    """Reset the candidates and the signs in `state` for a new value of the penalty.

    The candidates are the columns with a nonzero coefficient and the allowed columns with
    `|gradient| >= threshold * penalties`.
    """
    beta, signs, _, gradient, is_candidate = state
    is_new = np.empty(len(beta), np.bool_)
    for j in vector_range(len(beta)):
        is_above_threshold = (np.abs(gradient[j]) >= threshold * penalties[j]) & column_data[2][j]
        is_new[j] = is_above_threshold & ~is_candidate[j]
        signs[j] = np.sign(beta[j])
        is_candidate[j] = is_above_threshold | (beta[j] != 0)
    _refresh_gradients(column_data[0], np.nonzero(is_new)[0], state)


@compilable
def _expand_candidates(
    l1_penalties: FloatArray, column_data: ColumnData, state: SolverState
) -> bool:
    """Make a candidate of each allowed column that may violate its KKT condition.

    The check uses the quantized columns and a bound on their error, so it misses no violator.
    Return whether any column was added.
    """
    x, column_norms, is_allowed, quantized, quantization_steps = column_data
    _, _, residual, gradient, is_candidate = state
    unchecked_columns = np.nonzero(is_allowed > is_candidate)[0]
    if not len(unchecked_columns):
        return False
    direction, sum_of_squares = np.empty(len(residual), np.float32), 1e-300
    for i in vector_range(len(residual)):
        sum_of_squares += dot(residual[i], residual[i])
    norm = np.sqrt(sum_of_squares)
    for i in vector_range(len(residual)):
        direction[i] = residual[i] / norm
    # Bound on the quantization error plus the float32 summation error, per unit of column norm.
    error_bound = norm * (
        np.sqrt(len(residual)) / (2 * _QUANTIZATION_LEVELS) + 2e-7 * (len(residual) + 2)
    )
    is_possible_violator = np.zeros(len(x), np.bool_)
    for i in vector_range(len(unchecked_columns)):
        j = unchecked_columns[i]
        gradient[j] = norm * quantization_steps[j] * _compute_row_dot(quantized, j, direction)
        is_possible_violator[j] = (
            np.abs(gradient[j]) + error_bound * column_norms[j] > l1_penalties[j]
        )
    possible_violators = np.nonzero(is_possible_violator)[0]
    _refresh_gradients(x, possible_violators, state)
    return len(possible_violators) > 0


@compilable
def follow_path(
    max_iterations: int,
    alphas: FloatArray,
    slopes: FloatArray,
    y: FloatArray,
    l1_weights: FloatArray,
    l2_weights: FloatArray,
    column_data: ColumnData,
    state: SolverState,
    active_set: ActiveSet,
) -> tuple[int, int]:
    """Solve at each of `alphas[1:]` in turn, starting from the solution at `alphas[0]` in `state`.

    The penalties are alpha times the weights, and the solution at `alphas[i + 1]` is written to
    `slopes[i]`. Stop after the first point that `run_active_set` does not solve in
    `max_iterations`. Return the number of points attempted, and the status of the last.
    """
    point_count, status = 0, SOLVED
    while status == SOLVED and point_count + 1 < len(alphas):
        alpha = alphas[point_count + 1]
        # Sequential strong rule (Tibshirani et al., 2012): columns below this threshold are checked
        # only after the candidates have converged.
        _initialize_candidates(2 * alpha - alphas[point_count], l1_weights, column_data, state)
        l1_penalties, l2_penalties = np.empty(len(l1_weights)), np.empty(len(l2_weights))
        for j in vector_range(len(l1_weights)):
            l1_penalties[j], l2_penalties[j] = alpha * l1_weights[j], alpha * l2_weights[j]
        status = run_active_set(
            max_iterations, y, l1_penalties, l2_penalties, column_data, state, active_set
        )
        _copy_prefix(state[0], slopes[point_count], len(l1_weights))
        point_count += 1
    return point_count, status


@compilable
def run_active_set(
    remaining_iterations: int,
    y: FloatArray,
    l1_penalties: FloatArray,
    l2_penalties: FloatArray,
    column_data: ColumnData,
    state: SolverState,
    active_set: ActiveSet,
) -> int:
    """Iterate until the KKT conditions hold, modifying `state` and `active_set` in place.

    Each iteration minimizes over the active set, after adding violators if the active columns are
    already optimal. Return `SOLVED`, `UNFINISHED` if `remaining_iterations` did not suffice, or
    `CAPACITY_EXCEEDED` if a violator does not fit in `active_set`.
    """
    x, column_norms, active_columns, active_count = (
        column_data[0],
        column_data[1],
        active_set[0],
        active_set[1],
    )
    beta, signs, residual, gradient, is_candidate = state
    kkt_residuals, sum_of_squares = np.empty(len(x)), 0.0
    for i in vector_range(len(y)):
        sum_of_squares += dot(y[i], y[i])
    candidates, has_checked_all = np.nonzero(is_candidate)[0], False
    while remaining_iterations > 0:
        rounding_scale = np.sqrt(sum_of_squares)
        for i in vector_range(active_count[0]):
            rounding_scale += dot(np.abs(beta[active_columns[i]]), column_norms[active_columns[i]])
        violations, unconverged_count, violator_count = np.empty(len(candidates)), 0.0, 0.0
        for i in vector_range(len(candidates)):
            j = candidates[i]
            is_inactive = signs[j] == 0
            sign = signs[j] + is_inactive * np.sign(gradient[j])
            kkt_residuals[j] = gradient[j] - sign * l1_penalties[j] - l2_penalties[j] * beta[j]
            tolerance = _KKT_RTOL * l1_penalties[j] + 2e-15 * rounding_scale * column_norms[j]
            unconverged_count += dot(np.abs(signs[j]), np.abs(kkt_residuals[j]) > tolerance)
            violations[i] = (
                (is_inactive & (sign * kkt_residuals[j] > tolerance))
                * np.abs(kkt_residuals[j])
                / column_norms[j]
            )
            violator_count += dot(violations[i], violations[i] > 0)
        if not unconverged_count and not violator_count:
            if has_checked_all or not _expand_candidates(l1_penalties, column_data, state):
                return SOLVED
            candidates, has_checked_all = np.nonzero(is_candidate)[0], True
            continue
        status = SOLVED
        if not unconverged_count:
            status = _activate_violators(
                x, candidates, violations, l2_penalties, kkt_residuals, state, active_set
            )
        if status == SOLVED:
            _minimize_active_set(kkt_residuals, state, active_set)
        _copy_prefix(y, residual, len(y))
        for i in vector_range(active_count[0]):
            slope, column = beta[active_columns[i]], active_columns[i]
            for k in vector_range(len(y)):
                residual[k] -= dot(slope, x[column, k])
        if status == CAPACITY_EXCEEDED:
            return CAPACITY_EXCEEDED
        _refresh_gradients(x, candidates, state)
        has_checked_all = False
        remaining_iterations -= 1
    return UNFINISHED


@compilable
def _activate_violators(
    x: FloatArray,
    candidates: IndexArray,
    violations: FloatArray,
    l2_penalties: FloatArray,
    kkt_residuals: FloatArray,
    state: SolverState,
    active_set: ActiveSet,
) -> int:
    """Activate, in column order, the candidates whose violation is at least 10% of the largest.

    Return `CAPACITY_EXCEEDED` if there is no room for the first, `_EXCHANGED` if the first was
    linearly dependent on the active columns and replaced one of them, and otherwise `SOLVED`.
    """
    signs, active_columns, active_count = state[1], active_set[0], active_set[1]
    old_count = active_count[0]
    for index in np.nonzero(violations >= 0.1 * violations.max())[0]:
        j = candidates[index]
        if active_count[0] == len(active_columns):
            return SOLVED if active_count[0] > old_count else CAPACITY_EXCEEDED
        if (active_count[0] - old_count) * active_count[0] * x.shape[1] > MAX_OPERATIONS_PER_CALL:
            return SOLVED  # defer the remaining violators to the next iteration
        if _stage_column(x, j, l2_penalties[j], active_set) and (
            active_count[0] < x.shape[1] or l2_penalties[j] > 0
        ):
            signs[j] = np.sign(kkt_residuals[j])
            active_count[0] += 1
        elif active_count[0] == old_count:
            _exchange_column(x, j, np.sign(kkt_residuals[j]), state, active_set)
            return _EXCHANGED
    return SOLVED
