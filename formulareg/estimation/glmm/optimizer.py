"""Minimization of a generalized mixed model's deviance over all of its parameters."""

import math
from typing import NamedTuple, override

import numpy as np

from formulareg.errors import ConvergenceError
from formulareg.estimation.glmm.laplace import Modes
from formulareg.estimation.glmm.objective import Frame, Objective, Point, PointEvaluation
from formulareg.estimation.mixed.optimizer import FAILURE_MESSAGE, compute_newton_step
from formulareg.estimation.optimize.newton import (
    NewtonModel,
    NewtonSettings,
    NewtonStep,
    minimize_objective,
)
from formulareg.type_aliases import FloatArray

_SETTINGS = NewtonSettings(
    1e-6,
    FAILURE_MESSAGE,
    description="Estimating variances",
    objective_rtol=1e-13,
    objective_atol=1e-8,
)
# BFGS updates start below the first decrement, and the exact Hessian is used below the second.
_LOCAL_DECREMENT, _FINAL_DECREMENT = 3.0, 1e-7
_MAX_APPROXIMATE_STEPS = 25
# After this many evaluations for exact Hessians, a search that shows no sign of success is ended.
_MAX_UNPROMISING_EVALUATIONS = 150
_MIN_COSTLY_VARIANCES = 10  # variances and covariances; with fewer, diverging ones are followed
_NEAR_DECREMENT = 1e-3  # below this, a few more steps converge
_DIVERGENCE_MESSAGE = (
    "The variances of the random effects did not converge. Their standard deviation reached {:.3g} "
    "on the link scale, so they nearly separate the responses. Remove random slopes, or make them "
    "uncorrelated with ||."
)


class Optimum(NamedTuple):
    """The minimum, with the modes and the Hessian in `frame` at a point negligibly far from it."""

    point: Point
    modes: Modes
    frame: Frame
    hessian: FloatArray


class _Iterate(NamedTuple):
    """A point. Unless it is the start, it is at the coordinates `start + step` of `frame`."""

    point: Point
    frame: Frame | None = None
    start: FloatArray = np.zeros(0)
    step: FloatArray = np.zeros(0)


def minimize_deviance(
    objective: Objective,
    start: Point,
    modes: Modes,
    best_deviance: float = math.inf,
    needs_hessian: bool = True,
) -> Optimum:
    """Return the minimum of `objective` from `start`, or raise `ConvergenceError`.

    A slow search also raises if it is still above `best_deviance`, that of an earlier search.
    Unless `needs_hessian`, a quick search returns the average information in place of the Hessian,
    which takes an evaluation for each parameter.
    """
    model = _DevianceModel(objective, modes, best_deviance, needs_hessian)
    end = minimize_objective(model, _Iterate(start), _SETTINGS).step.end
    assert end.frame is not None
    return Optimum(end.point, model.modes, end.frame, model.hessian)


class _DevianceModel(NewtonModel[_Iterate, PointEvaluation | None]):
    """Newton's method: by the average information, then its BFGS updates, then the exact Hessian.

    Attributes
    ----------
    modes : sequence of ndarray
        The conditional modes at the last accepted point.
    hessian : ndarray
        The matrix of the last step.
    """

    def __init__(
        self, objective: Objective, modes: Modes, best_deviance: float, needs_hessian: bool
    ) -> None:
        self._needs_hessian = needs_hessian
        self._objective, self.modes, self._best_deviance = objective, modes, best_deviance
        self.hessian, self._gradient = np.zeros((0, 0)), np.zeros(0)
        self._decrement, self._step_count, self._difference_count = math.inf, 0, 0

    @override
    def evaluate_iterate(self, iterate: _Iterate) -> tuple[float, PointEvaluation | None]:
        try:
            evaluation = self._objective.evaluate(iterate.point, self.modes)
        except ConvergenceError:
            return math.nan, None
        return evaluation.approximation.deviance, evaluation

    @override
    def propose_step(
        self, iterate: _Iterate, evaluation: PointEvaluation | None
    ) -> NewtonStep[_Iterate]:
        assert evaluation is not None
        approximation, frame = evaluation.approximation, iterate.frame
        self.modes, self._step_count = approximation.modes, self._step_count + 1
        coordinates = iterate.start + iterate.step
        is_local = (
            frame is not None
            and self._decrement < _LOCAL_DECREMENT
            and np.abs(coordinates[len(frame.origin) :]).max() < 0.5
        )
        if is_exact := self._step_count > _MAX_APPROXIMATE_STEPS:
            self._check_progress(evaluation)
        if frame is not None and is_local:
            is_exact |= not self._update_hessian(
                iterate.step, frame.convert_gradient(approximation, coordinates)
            )
        else:
            frame, coordinates = self._reset_frame(evaluation)
            self.hessian = frame.approximate_hessian(approximation)
        step, decrement = compute_newton_step(self._gradient, self.hessian, frame.max_steps)
        if is_final := is_exact or decrement < _FINAL_DECREMENT:
            frame, coordinates = self._reset_frame(evaluation)
            if is_exact or self._needs_hessian:
                self.hessian = frame.compute_hessian(self._objective, approximation)
                self._difference_count += len(self.hessian)
            else:
                self.hessian = frame.approximate_hessian(approximation)
            step, decrement = compute_newton_step(self._gradient, self.hessian, frame.max_steps)
        self._decrement = decrement
        return NewtonStep(_take_step(frame, coordinates, step), decrement, can_converge=is_final)

    def _check_progress(self, evaluation: PointEvaluation) -> None:
        """Raise `ConvergenceError` if more exact Hessians are unlikely to give a useful optimum."""
        if self._difference_count + len(self.hessian) <= _MAX_UNPROMISING_EVALUATIONS:
            return
        if evaluation.approximation.deviance > self._best_deviance:
            raise ConvergenceError(FAILURE_MESSAGE)
        if len(evaluation.chart) < _MIN_COSTLY_VARIANCES:
            return
        deviation = self._objective.find_extreme_deviation(
            evaluation.point.loadings[: len(self.modes)]
        )
        if deviation is not None and self._decrement > _NEAR_DECREMENT:
            raise ConvergenceError(_DIVERGENCE_MESSAGE.format(deviation))

    def _reset_frame(self, evaluation: PointEvaluation) -> tuple[Frame, FloatArray]:
        frame = Frame.from_evaluation(self._objective, evaluation)
        coordinates = np.zeros(len(frame.max_steps))
        self._gradient = frame.convert_gradient(evaluation.approximation, coordinates)
        return frame, coordinates

    def _update_hessian(self, step: FloatArray, gradient: FloatArray) -> bool:
        """Apply the BFGS update, and return False if the curvature along `step` is not positive."""
        change, predicted_change, self._gradient = (
            gradient - self._gradient,
            self.hessian @ step,
            gradient,
        )
        if min(change @ step, predicted_change @ step) <= 0:
            return False
        self.hessian = (
            self.hessian
            + np.outer(change, change) / (change @ step)
            - np.outer(predicted_change, predicted_change) / (predicted_change @ step)
        )
        return True

    @override
    def halve_step(self, start: _Iterate, end: _Iterate) -> _Iterate:
        assert end.frame is not None
        return _take_step(end.frame, end.start, end.step / 2)


def _take_step(frame: Frame, start: FloatArray, step: FloatArray) -> _Iterate:
    return _Iterate(frame.compute_point(start + step), frame, start, step)
