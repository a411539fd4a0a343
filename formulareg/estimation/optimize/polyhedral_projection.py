"""Euclidean projection onto a polyhedron, by the dual active-set method of Goldfarb and Idnani.

The method starts at the unconstrained optimum and repeatedly adds the most violated constraint,
dropping any whose multiplier falls to zero. Unlike a primal method, it does not stall at a
degenerate vertex.
"""

import numpy as np
from scipy import linalg

from formulareg.errors import ConvergenceError
from formulareg.runtime.threads import check_canceled
from formulareg.type_aliases import FloatArray

_FEASIBILITY_RTOL = 1e-12  # on a constraint violation, relative to the norm of the target
_ZERO_TOLERANCE = 1e-9  # a smaller component of a constraint normal is treated as zero
_MAX_STEPS_PER_DIMENSION = 200


def project_onto_polyhedron(
    target: FloatArray, normals: FloatArray, upper_bounds: FloatArray
) -> FloatArray:
    """Return the point nearest to `target` that satisfies `point @ normals <= upper_bounds`.

    `target` and the result have shape (n_dimensions,). `normals` has shape
    (n_dimensions, n_constraints), with columns of norm at most 1. `upper_bounds` must be
    nonnegative, so that the origin is feasible. Raises `ConvergenceError` at the iteration limit.
    """
    point, upper_bounds = target.copy(), upper_bounds.copy()
    tolerance = _FEASIBILITY_RTOL * np.linalg.norm(target)
    active_set = _ActiveConstraints(len(target))
    for _ in range(_MAX_STEPS_PER_DIMENSION * (len(target) + 1)):
        check_canceled()
        violations = point @ normals - upper_bounds
        if violations.max(initial=0) <= tolerance:
            return point
        worst_index = violations.argmax()
        if not active_set.add_constraint(normals[:, worst_index], upper_bounds[worst_index], point):
            # The origin is feasible, so the conflict is rounding error: relax the constraint.
            upper_bounds[worst_index] += violations[worst_index]
    raise ConvergenceError(
        "The optimum is not unique, and the selection of one solution did not converge."
    )


class _ActiveConstraints:
    """The active set: a QR factorization of its normals, and its Lagrange multipliers."""

    def __init__(self, dimension_count: int) -> None:
        self._q, self._r = np.eye(dimension_count), np.zeros((dimension_count, 0))
        self._multipliers = np.zeros(0)

    def add_constraint(self, normal: FloatArray, upper_bound: float, point: FloatArray) -> bool:
        """Activate a constraint, moving `point` in place until `point @ normal == upper_bound`.

        Returns False if the constraint is inconsistent with the active ones.
        """
        multiplier = 0.0
        while True:
            active_count = len(self._multipliers)
            range_component, null_component = np.split(normal @ self._q, [active_count])
            # The decrease in each active multiplier per unit increase in the new one.
            dual_direction = linalg.solve_triangular(self._r[:active_count], range_component)
            is_decreasing = dual_direction > _ZERO_TOLERANCE
            dual_step_limits = np.divide(
                self._multipliers,
                dual_direction,
                out=np.full(active_count, np.inf),
                where=is_decreasing,
            )
            is_independent = np.linalg.norm(null_component) > _ZERO_TOLERANCE
            full_step = (
                float((point @ normal - upper_bound) / (null_component @ null_component))
                if is_independent
                else np.inf
            )
            step = min(full_step, dual_step_limits.min(initial=np.inf))
            if step == np.inf:
                return False
            if is_independent:
                point -= step * (self._q[:, active_count:] @ null_component)
            self._multipliers = np.maximum(self._multipliers - step * dual_direction, 0)
            multiplier += step
            if step == full_step:
                self._q, self._r = linalg.qr_insert(self._q, self._r, normal, active_count, "col")
                self._multipliers = np.append(self._multipliers, multiplier)
                return True
            dropped_index = int(dual_step_limits.argmin())
            self._q, self._r = linalg.qr_delete(self._q, self._r, dropped_index, which="col")
            self._multipliers = np.delete(self._multipliers, dropped_index)
