"""Dense linear programs by Mehrotra's predictor-corrector method, with Ye's finite termination.

An iteration costs one matrix product and about 15 suffice, whereas the simplex method takes
thousands of pivots. Once the duality gap is small, the variables near a bound are fixed at it and
the others are solved for. That solution is returned only if it satisfies the KKT conditions.
"""

from enum import Enum, auto

import numpy as np
from scipy.linalg import lapack

from formulareg.runtime.merging import merge_all
from formulareg.runtime.threads import iter_with_progress, limit_blas_threads, map_parallel
from formulareg.type_aliases import FloatArray

RANK_RTOL = 1e-7  # singular values below this fraction of the largest are treated as zero
_OPTIMALITY_TOLERANCE = 1e-10  # absolute, on each KKT condition
# Fractions of the initial duality gap below which to try finite termination, and to give up.
_TERMINATION_GAP_RTOL, _MIN_RELATIVE_GAP = 1e-8, 1e-20
_MAX_STEPS = 80
_FRACTION_TO_BOUNDARY = 0.9995
_BLOCK_SIZE = 1024  # variables per block, so that a scaled block stays in the CPU cache
_CHUNK_COUNT, _MIN_THREADED_FLOPS = 4, 10**8


class InteriorPointFailure(Enum):
    """Why no optimum was returned: proven infeasibility, or failure to converge."""

    INFEASIBLE = auto()
    UNDECIDED = auto()


@np.errstate(all="ignore")  # overflow leads to UNDECIDED
@limit_blas_threads()  # the BLAS thread pools of NumPy and SciPy would contend for cores
def solve_interior_point(
    costs: FloatArray, matrix: FloatArray, rhs: FloatArray, upper_bounds: FloatArray
) -> tuple[FloatArray, FloatArray] | InteriorPointFailure:
    """Minimize `costs @ v` subject to `matrix @ v == rhs` and `0 <= v <= upper_bounds`.

    `matrix` has shape (n_equations, n_variables), and `upper_bounds` must be finite and positive.
    Returns v, of shape (n_variables,), and the Lagrange multipliers, of shape (n_equations,), or
    else an `InteriorPointFailure`. If the optimum is not unique, v is in the relative interior of
    the optimal face, not at a vertex.
    """
    iterate = _PrimalDualIterate(costs, matrix, rhs, upper_bounds)
    initial_gap, max_cost = iterate.duality_gap, costs.clip(0) @ upper_bounds
    for _ in iter_with_progress(range(_MAX_STEPS), "Solving"):
        if not iterate.take_step() or not iterate.duality_gap > _MIN_RELATIVE_GAP * initial_gap:
            break
        # By weak duality, the dual objective of a feasible program cannot exceed `max_cost`.
        if iterate.lower_bound > 2 * max_cost + initial_gap:
            return InteriorPointFailure.INFEASIBLE
        if iterate.duality_gap < _TERMINATION_GAP_RTOL * initial_gap and (
            optimum := iterate.find_exact_optimum()
        ):
            return optimum
    return InteriorPointFailure.UNDECIDED


class _PrimalDualIterate:
    """The primal and dual variables of the interior-point method, updated in place.

    `_slacks` and `_bound_duals` have shape (2, n_variables). Row 0 is for the lower bounds, so
    `_slacks[0]` is v, and row 1 is for the upper bounds.
    """

    def __init__(
        self, costs: FloatArray, matrix: FloatArray, rhs: FloatArray, upper_bounds: FloatArray
    ) -> None:
        self._costs, self._matrix, self._rhs, self._upper_bounds = costs, matrix, rhs, upper_bounds
        # Start at the interior multiple of `upper_bounds` with the smallest primal residual.
        rhs_at_upper_bounds = matrix @ upper_bounds
        clipped_fraction = np.clip(
            rhs_at_upper_bounds @ rhs / (rhs_at_upper_bounds @ rhs_at_upper_bounds),
            0.1 / len(upper_bounds),
            1 - 0.1 / len(upper_bounds),
        )
        fraction = float(clipped_fraction) if np.isfinite(clipped_fraction) else 0.5
        self._slacks = np.outer([fraction, 1 - fraction], upper_bounds)
        self._bound_duals = np.array([costs, -costs]).clip(0) + (np.abs(costs).mean() / 2 or 1.0)
        self._multipliers = np.zeros(len(matrix))

    @property
    def duality_gap(self) -> float:
        return float(np.vdot(self._slacks, self._bound_duals))

    @property
    def lower_bound(self) -> float:
        """The dual objective, a lower bound on the cost of every feasible v."""
        return float(self._rhs @ self._multipliers - self._upper_bounds @ self._bound_duals[1])

    def take_step(self) -> bool:
        """Take a predictor-corrector step. Return False if the normal equations are singular."""
        slacks, bound_duals, matrix = self._slacks, self._bound_duals, self._matrix
        scaling = 1 / (bound_duals / slacks).sum(axis=0)
        cholesky_factor, has_failed = lapack.dpotrf(
            _compute_weighted_gram(matrix, scaling), lower=1
        )
        if has_failed:
            return False

        def solve_newton_system(
            complementarity: FloatArray,
        ) -> tuple[FloatArray, FloatArray, FloatArray]:
            """Return the Newton directions of the slacks, the bound duals and the multipliers.

            `complementarity` is the target for the products of the slacks and their duals.
            """
            scaled_residuals = complementarity / slacks - bound_duals
            partial_direction = scaling * (scaled_residuals[0] - scaled_residuals[1])
            primal_residual = self._rhs - matrix @ (slacks[0] + partial_direction)
            multipliers = lapack.dpotrs(cholesky_factor, primal_residual, lower=1)[0]
            primal_direction = partial_direction + scaling * (multipliers @ matrix)
            slack_directions = np.array([primal_direction, -primal_direction])
            return (
                slack_directions,
                scaled_residuals - bound_duals / slacks * slack_directions,
                multipliers,
            )

        slack_directions, dual_directions, _ = solve_newton_system(np.zeros_like(slacks))
        predicted_gap = np.vdot(
            slacks + _compute_step_length(slacks, slack_directions) * slack_directions,
            bound_duals + _compute_step_length(bound_duals, dual_directions) * dual_directions,
        )
        centering_target = (predicted_gap / self.duality_gap) ** 3 * self.duality_gap / slacks.size
        slack_directions, dual_directions, multipliers = solve_newton_system(
            centering_target - slack_directions * dual_directions
        )
        slacks += _compute_step_length(slacks, slack_directions) * slack_directions
        dual_step = _compute_step_length(bound_duals, dual_directions)
        bound_duals += dual_step * dual_directions
        self._multipliers += dual_step * multipliers
        return True

    def find_exact_optimum(self) -> tuple[FloatArray, FloatArray] | None:
        """Fix the variables near a bound at that bound, and solve for the others.

        Returns v and the multipliers, or None if they violate the KKT conditions.
        """
        costs, matrix, upper_bounds = self._costs, self._matrix, self._upper_bounds
        is_at_lower, is_at_upper = self._slacks / upper_bounds < self._bound_duals
        is_free = ~is_at_lower & ~is_at_upper
        values = np.where(is_free, self._slacks[0], upper_bounds * is_at_upper)
        pseudoinverse = np.linalg.pinv(matrix[:, is_free], RANK_RTOL)
        values[is_free] += pseudoinverse @ (self._rhs - matrix @ values)
        multipliers = (
            self._multipliers + (costs - self._multipliers @ matrix)[is_free] @ pseudoinverse
        )
        reduced_costs = costs - multipliers @ matrix
        violations = (
            np.abs(self._rhs - matrix @ values),
            -values,
            values - upper_bounds,
            reduced_costs[values > 0],
            -reduced_costs[values < upper_bounds],
        )
        is_optimal = all(
            violation.max(initial=0) <= _OPTIMALITY_TOLERANCE for violation in violations
        )
        return (values, multipliers) if is_optimal else None


def _compute_weighted_gram(matrix: FloatArray, weights: FloatArray) -> FloatArray:
    """Return `matrix @ diag(weights) @ matrix.T`, with a slightly inflated diagonal."""

    def compute_block_gram(start: int) -> FloatArray:
        column_slice = slice(start, start + _BLOCK_SIZE)
        block = matrix[:, column_slice] * np.sqrt(weights[column_slice])
        return np.asarray(block @ block.T)

    def compute_chunk_gram(starts: range) -> FloatArray:
        with np.errstate(all="ignore"):
            return np.asarray(
                sum(map(compute_block_gram, starts), np.zeros((len(matrix), len(matrix))))
            )

    starts = range(0, len(weights), _BLOCK_SIZE)
    chunk_count = _CHUNK_COUNT if matrix.size * len(matrix) > _MIN_THREADED_FLOPS else 1
    chunk_grams = map_parallel(
        compute_chunk_gram, [starts[k::chunk_count] for k in range(chunk_count)], "Solving"
    )
    gram: FloatArray = merge_all(chunk_grams)
    # In a degenerate program the matrix tends to singularity, and rounding can make it indefinite.
    gram.flat[:: len(gram) + 1] *= 1 + 1e-14
    return gram


def _compute_step_length(values: FloatArray, directions: FloatArray) -> float:
    """Return a step length of at most 1 that keeps `values + step * directions` positive."""
    return float(_FRACTION_TO_BOUNDARY / max(-(directions / values).min(), _FRACTION_TO_BOUNDARY))
