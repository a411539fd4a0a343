"""Gradient descent on the mean squared error."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from scipy import linalg

from formulareg.errors import ConvergenceError
from formulareg.estimation.least_squares.solve import solve_least_squares
from formulareg.estimation.solution import CoefficientPath
from formulareg.solvers.settings import check_integer, check_number, setting
from formulareg.solvers.solutions import DescentSolution
from formulareg.type_aliases import IndexArray

if TYPE_CHECKING:
    from formulareg.estimation.problem import Problem

_CONVERGENCE_RTOL = 1e-12  # the fraction of the initial error that remains at convergence
# The path records each of the first steps, and then a log-spaced selection.
_MAX_CONSECUTIVE_RECORDED_STEPS = 10_000
_LOG_SPACED_STEP_COUNT = 500
_MAX_STEPS = 2**62


@dataclass(frozen=True)
class GD:
    """Batch gradient descent on the mean squared error.

    Starting from zero, each step is b -= learning_rate * gradient. The columns are standardized, so
    the learning rate does not depend on their units. The loss is quadratic, so each step multiplies
    the error along each eigenvector of the Hessian by a constant, and the coefficients after any
    number of steps are computed in closed form.
    """

    learning_rate: float | None = setting(
        None, "the learning rate; by default half of the largest that converges"
    )
    steps: int | None = setting(None, "the number of iterations; by default enough to converge")

    title: ClassVar[str] = "Gradient Descent"

    def __post_init__(self) -> None:
        if self.learning_rate is not None:
            check_number("learning_rate", self.learning_rate)
        if self.steps is not None:
            check_integer("steps", self.steps, 0, _MAX_STEPS)

    def solve(self, problem: Problem) -> DescentSolution:
        """Return the last iterate and the path. Raises `ConvergenceError` if the rate diverges."""
        ols_fit = solve_least_squares(problem)
        kept_columns = np.flatnonzero(~np.isnan(ols_fit.slopes))
        total_weight = ols_fit.moments.total_weight
        scales = np.sqrt(
            ols_fit.moments.total_cross(problem.intercept).diagonal()[kept_columns] / total_weight
        )
        principal_axes, singular_values, _ = linalg.svd(
            ols_fit.inverse_cholesky[kept_columns] * scales[:, None] * total_weight**0.5
        )
        # With centered columns, the intercept is a separate eigenvector, with eigenvalue 1.
        eigenvalues = np.r_[singular_values**-2.0, [1.0] * problem.intercept]
        optimum = np.r_[
            (ols_fit.slopes[kept_columns] * scales) @ principal_axes,
            [ols_fit.group_centers[-1, 0]] * problem.intercept,
        ]
        learning_rate = self._resolve_learning_rate(float(eigenvalues.max(initial=1e-300)))
        step_fractions = 2 * learning_rate * eigenvalues
        # Each step multiplies the error by 1 - step_fractions. The logarithm of its magnitude is
        # bounded by -700, near underflow, so that a factor of 0 does not give 0 * inf at step 0.
        with np.errstate(divide="ignore"):
            log_contractions = np.maximum(
                np.where(
                    step_fractions < 1,
                    np.log1p(-np.minimum(step_fractions, 1)),
                    np.log(np.abs(step_fractions - 1)),
                ),
                -700,
            )
        required_steps = int(
            min(np.ceil(np.log(_CONVERGENCE_RTOL) / log_contractions.max(initial=-700)), _MAX_STEPS)
        )
        steps = _select_recorded_steps(required_steps if self.steps is None else int(self.steps))
        remaining_error = (
            np.exp(np.outer(steps, log_contractions))
            * np.where(np.outer(steps % 2, step_fractions > 1), -1, 1)
            * optimum
        )
        iterates = optimum - remaining_error
        slopes = iterates[:, : len(kept_columns)] @ principal_axes.T / scales
        intercepts = (
            iterates[:, len(kept_columns) :].sum(axis=1)
            - slopes @ ols_fit.group_centers[kept_columns, 0]
        )
        final_slopes = ols_fit.slopes.copy()
        final_slopes[kept_columns] = slopes[-1]
        notes = ols_fit.alias_notes
        if np.abs(remaining_error[-1]).max(initial=0) > 1e-6 * np.abs(optimum).max(initial=0):
            notes += (
                "Gradient descent has not converged. At this learning rate it requires at least "
                f"{required_steps // 2:,} steps.",
            )
        tuned = {"learning_rate": learning_rate, "steps": int(steps[-1])}
        return DescentSolution(
            float(intercepts[-1]),
            final_slopes,
            dependencies=ols_fit.dependencies,
            path=CoefficientPath(
                "step",
                steps,
                intercepts,
                kept_columns,
                slopes,
                ols_fit.ssr / total_weight + remaining_error**2 @ eigenvalues,
            ),
            tuned=tuned,
            facts=tuned,
            objective="The mean squared error, on standardized columns.",
            learning_rate=learning_rate,
            steps=int(steps[-1]),
            notes=notes,
        )

    def _resolve_learning_rate(self, max_eigenvalue: float) -> float:
        if self.learning_rate is None:
            return 0.5 / max_eigenvalue
        if self.learning_rate * max_eigenvalue >= 1:
            raise ConvergenceError(
                f"Gradient descent diverges with learning_rate={self.learning_rate:g}. "
                f"For these columns it must be below {1 / max_eigenvalue:.4g}."
            )
        return float(self.learning_rate)


def _select_recorded_steps(step_count: int) -> IndexArray:
    """Return the sorted step numbers to record in the path, from 0 to `step_count` inclusive."""
    log_spaced_steps = (
        np.geomspace(_MAX_CONSECUTIVE_RECORDED_STEPS, step_count, _LOG_SPACED_STEP_COUNT)[:-1]
        if step_count > _MAX_CONSECUTIVE_RECORDED_STEPS
        else np.zeros(0)
    )
    return np.unique(
        np.r_[
            : min(step_count, _MAX_CONSECUTIVE_RECORDED_STEPS),
            log_spaced_steps.astype(np.int64),
            step_count,
        ]
    )
