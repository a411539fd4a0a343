"""Alternating optimization of the lookup table and the calibrators of a lattice."""

from dataclasses import dataclass

import numpy as np

from formulareg.estimation.optimize.quadratic_program import QuadraticProgram
from formulareg.solvers.lattices.interpolation import KeypointPositions
from formulareg.solvers.lattices.parameterization import LatticeLayout
from formulareg.solvers.lattices.training_rows import LatticeLinearization, LatticeTrainingData
from formulareg.type_aliases import FloatArray

_RIDGE = 1e-10  # keeps every quadratic program strictly convex
# The smallest change along a monotone edge, in standard deviations of the response, so that
# rounding error cannot reverse its sign.
_MONOTONICITY_MARGIN = 1e-7
_LOSS_RTOL = 1e-3  # convergence tolerance on the relative decrease of the loss
_HESSIAN_REFRESH_RATIO = 0.85  # a Hessian is reused until the MSE falls by this factor
_STEP_LENGTHS = (1.0, 0.3)  # of the backtracking line search


@dataclass(frozen=True, eq=False)
class _CalibrationState:
    """An iterate: calibrators normalized to [0, 1], and the optimal table for them.

    Attributes
    ----------
    increments : ndarray of shape (n_ramps,)
        The differences between the calibrator values at consecutive keypoints.
    keypoint_values : ndarray of shape (n_keypoints,)
        The calibrator values at the keypoints.
    table : ndarray of shape (n_coefficients,)
        The table's coefficients, for the standardized response.
    linearizations : list of LatticeLinearization
        The gradient and residuals of each batch.
    sensitivities : ndarray of shape (n_ramps,)
        The root mean square derivative of the fit with respect to each ramp's calibrator.
    mse, roughness : float
        The mean squared error, and the penalty that the smoothness multiplies.
    """

    increments: FloatArray
    keypoint_values: FloatArray
    table: FloatArray
    linearizations: list[LatticeLinearization]
    sensitivities: FloatArray
    mse: float
    roughness: float

    def compute_loss(self, smoothness: float) -> float:
        return self.mse + smoothness * self.roughness


class LatticeOptimizer:
    """A minimizer of the penalized mean squared error, starting from linear calibrators.

    Each iteration proposes calibrators, by a constrained Gauss-Newton step or from an additive
    model, and solves a quadratic program for the table. A proposal is accepted only if it lowers
    the loss. All losses are those of the standardized response.
    """

    def __init__(self, layout: LatticeLayout, data: LatticeTrainingData, smoothness: float) -> None:
        self._layout, self._data, self._smoothness = layout, data, smoothness
        self._table_program = QuadraticProgram(layout.constraint_matrix)
        self._increment_program = QuadraticProgram(
            np.eye(len(layout.ramp_terms))[layout.is_constrained]
        )
        linearizations = data.compute_additive_linearizations()
        means, gram = data.compute_hat_moments(linearizations)
        # Center the ramps, so that a change of increments preserves each calibrator's mean.
        is_same_term = layout.keypoint_terms[:, None] == layout.ramp_terms
        self._centered_ramps = layout.ramps - is_same_term * (means @ layout.ramps)
        signed_ramps = (
            self._centered_ramps * np.where(layout.directions < 0, -1, 1)[layout.ramp_terms]
        )
        self._additive_normal_equations = (
            signed_ramps.T @ gram @ signed_ramps,
            data.compute_hat_scores(linearizations) @ signed_ramps,
        )
        keypoint_values = layout.compute_keypoint_values(layout.linear_increments)
        coordinates = data.compute_coordinates(keypoint_values)
        self._state = self._build_state(
            layout.linear_increments,
            keypoint_values,
            coordinates,
            self._solve_table(coordinates)[0],
        )
        # The most recent proposals. A new one that barely differs from them is skipped.
        self._last_additive_increments = self._last_newton_increments = np.zeros(
            len(layout.ramp_terms)
        )
        self._hessian, self._mse_at_hessian = np.zeros(0), np.inf

    def compute_additive_mse(self, smoothness: float) -> float:
        """Return the training MSE of the penalized additive model, relative to the variance of y.

        This uses stored normal equations, and needs no pass over the rows.
        """
        gram, rhs = self._additive_normal_equations
        increments = self._solve_increments(gram, rhs, smoothness)
        return float(self._data.total_sum_sq - increments @ (2 * rhs - gram @ increments))

    def update_at_smoothness(self, smoothness: float) -> None:
        """Set `smoothness`, then try the additive model's calibrators and one Gauss-Newton step."""
        self._smoothness = smoothness
        additive_increments = self._solve_increments(*self._additive_normal_equations, smoothness)
        if self._is_large_change(
            additive_increments - self._last_additive_increments, self._additive_normal_equations[0]
        ):
            self._last_additive_increments = additive_increments
            self._try_increments(additive_increments)
        if self._state.mse < _HESSIAN_REFRESH_RATIO * self._mse_at_hessian:
            self._update_hessian()
        newton_increments = self._solve_gauss_newton()
        if self._is_large_change(
            (newton_increments - self._last_newton_increments) * self._state.sensitivities,
            self._hessian,
        ):
            self._last_newton_increments = newton_increments
            self._try_increments(newton_increments)

    def _is_large_change(self, change: FloatArray, gram: FloatArray) -> bool:
        """Return whether `change` alters the fit enough to justify a pass over the rows."""
        return bool(change @ gram @ change > _LOSS_RTOL * self._state.mse)

    def refine_fit(self) -> bool:
        """Take a Gauss-Newton step with backtracking; return False if the loss has converged."""
        previous_loss, start_increments = self._compute_loss(), self._state.increments
        self._update_hessian()
        step = self._solve_gauss_newton() - start_increments
        for step_length in _STEP_LENGTHS:
            if self._try_increments(start_increments + step_length * step):
                break
        return previous_loss - self._compute_loss() > _LOSS_RTOL * previous_loss

    def _compute_loss(self) -> float:
        return self._state.compute_loss(self._smoothness)

    def _try_increments(self, increments: FloatArray) -> bool:
        """Adopt the calibrators with `increments` and return True if they lower the loss."""
        increments, keypoint_values = self._normalize_calibrators(increments)
        coordinates = self._data.compute_coordinates(keypoint_values)
        table, loss_lower_bound = self._solve_table(coordinates)
        if loss_lower_bound > self._compute_loss() + _RIDGE:  # reject without a second pass
            return False
        trial_state = self._build_state(increments, keypoint_values, coordinates, table)
        if is_better := trial_state.compute_loss(self._smoothness) < self._compute_loss():
            self._state = trial_state
        return is_better

    def _solve_table(self, coordinates: list[FloatArray]) -> tuple[FloatArray, float]:
        """Return the optimal table at `coordinates`, and its loss before the calibrator penalty."""
        gram, rhs = self._data.compute_table_normal_equations(coordinates)
        gram += np.diag(self._smoothness * self._layout.torsion_penalties)
        ridge = np.diag(_RIDGE * (self._layout.basis.degrees > 0))
        table = self._table_program.solve(gram + ridge, rhs)
        return table, float(self._data.total_sum_sq - table @ (2 * rhs - gram @ table))

    def _build_state(
        self,
        increments: FloatArray,
        keypoint_values: FloatArray,
        coordinates: list[FloatArray],
        table: FloatArray,
    ) -> _CalibrationState:
        layout = self._layout
        linearizations = self._data.compute_linearizations(coordinates, table)
        gradient_sum_sq = sum(
            np.einsum("ar,ar->a", linearization.gradient, linearization.gradient)
            for linearization in linearizations
        )
        sensitivities = np.sqrt(gradient_sum_sq)[layout.ramp_terms] + 1e-12
        # Scaling expresses the calibrators' roughness in units of the standardized response.
        scaled_increments = increments * sensitivities
        mse = sum(
            linearization.residuals @ linearization.residuals for linearization in linearizations
        )
        roughness = (
            layout.torsion_penalties @ table**2
            + scaled_increments @ layout.roughness_matrix @ scaled_increments
        )
        return _CalibrationState(
            increments,
            keypoint_values,
            table,
            linearizations,
            sensitivities,
            float(mse),
            float(roughness),
        )

    def _update_hessian(self) -> None:
        """Recompute the Gauss-Newton Hessian with respect to `increments * sensitivities`.

        This costs as much as the rest of an iteration.
        """
        ramps = self._centered_ramps / self._state.sensitivities
        self._hessian = (
            ramps.T @ self._data.compute_hat_moments(self._state.linearizations)[1] @ ramps
        )
        self._mse_at_hessian = self._state.mse

    def _solve_gauss_newton(self) -> FloatArray:
        """Return the increments that minimize the loss of the linearized fit, at a fixed table."""
        state = self._state
        scores = (
            self._data.compute_hat_scores(state.linearizations)
            @ self._centered_ramps
            / state.sensitivities
        )
        rhs = scores + self._hessian @ (state.increments * state.sensitivities)
        scaled_increments = self._solve_increments(self._hessian, rhs, self._smoothness)
        return np.asarray(scaled_increments / state.sensitivities)

    def _solve_increments(self, gram: FloatArray, rhs: FloatArray, smoothness: float) -> FloatArray:
        """Solve penalized normal equations for the increments, nonnegative in monotone terms."""
        penalty = (smoothness + _RIDGE) * self._layout.roughness_matrix + _RIDGE * np.eye(len(rhs))
        return self._increment_program.solve(gram + penalty, rhs)

    def _normalize_calibrators(self, increments: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Rescale each calibrator to the range [0, 1]; return the increments and keypoint values.

        Negligible or negative increments of monotone terms become zero. A calibrator that would be
        constant keeps its current values.
        """
        layout = self._layout
        min_increments = (
            1e-5 * np.bincount(layout.ramp_terms, np.abs(increments))[layout.ramp_terms]
        )
        increments = np.where(
            layout.is_constrained & (increments < min_increments), 0.0, increments
        )
        keypoint_values = layout.compute_keypoint_values(increments)
        minima = np.minimum.reduceat(keypoint_values, layout.keypoint_starts[:-1])
        ranges = np.maximum.reduceat(keypoint_values, layout.keypoint_starts[:-1]) - minima
        is_constant, ranges = ranges < 1e-8, np.maximum(ranges, 1e-8)
        state, ramp_terms, keypoint_terms = self._state, layout.ramp_terms, layout.keypoint_terms
        keypoint_values = (keypoint_values - minima[keypoint_terms]) / ranges[keypoint_terms]
        return (
            np.where(is_constant[ramp_terms], state.increments, increments / ranges[ramp_terms]),
            np.where(is_constant[keypoint_terms], state.keypoint_values, keypoint_values),
        )

    def predict(self, positions: KeypointPositions) -> FloatArray:
        """Return the predictions at `positions`, of shape (n_rows,), in the response's units."""
        columns = self._layout.basis.evaluate_basis(
            positions.interpolate_values(self._state.keypoint_values)
        )
        return np.asarray(self._data.mean + self._data.sd * (self._state.table @ columns))

    def compute_calibrators(self) -> list[FloatArray]:
        """Return one array per term: its calibrator's values in [0, 1] at its keypoints."""
        return np.split(
            np.clip(self._state.keypoint_values, 0, 1), self._layout.keypoint_starts[1:-1]
        )

    def compute_table_coefficients(self) -> FloatArray:
        """Return the table's coefficients, of shape (n_coefficients,), in the response's units.

        The linear coefficient of each monotone axis is adjusted, if necessary, so that its edges
        satisfy their constraints by `_MONOTONICITY_MARGIN`.
        """
        table = self._state.table.copy()
        for axis, constraints in self._layout.monotonicity_constraints:
            slope_index = self._layout.basis.get_slope_index(axis)
            table[slope_index] += (
                max(_MONOTONICITY_MARGIN - (constraints @ table).min(), 0)
                / constraints[0, slope_index]
            )
        table *= self._data.sd
        table[0] += self._data.mean
        return table
