"""The outer loop of Newton-type methods: step halving, the convergence test and the iteration limit.

A model evaluates an iterate in one pass over the data, and proposes the next with its own inner
solver. Iterates are opaque here, so one may hold several linear predictors and auxiliary parameters.
`minimize_batch` takes the full steps of many small models together.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple, Protocol

import numpy as np

from formulareg.errors import ConvergenceError
from formulareg.runtime.progress import track_progress
from formulareg.runtime.threads import check_canceled
from formulareg.type_aliases import FloatArray, IndexArray, MaskArray

MAX_ITERATIONS = 200
_OBJECTIVE_TOLERANCE = 1e-9
_STALL_RTOL = 1e-4  # a larger relative decrement never counts as a stall


class InvalidStartError(ConvergenceError):
    """The objective is not finite at the first iterate, and the model has no other."""


class NewtonSettings(NamedTuple):
    """The tolerances and limits of a Newton iteration.

    Attributes
    ----------
    rtol : float
        The iteration has converged when `decrement <= rtol * scale`; see `NewtonStep`.
    failure_message : str
        The message of the `ConvergenceError` at `max_iterations`.
    max_iterations : int
        The maximum number of evaluations, including those of rejected iterates.
    description : str or None
        The label of the progress bar. None shows no bar.
    noise_rtol : float or None
        For a method that may converge only linearly, such as Fisher scoring: the loosest tolerance
        to which stalls relax `rtol`. None keeps `rtol` constant.
    objective_rtol, objective_atol : float
        The increase in the objective that counts as rounding error, and is accepted.
    """

    rtol: float
    failure_message: str = "The fit did not converge."
    max_iterations: int = MAX_ITERATIONS
    description: str | None = None
    noise_rtol: float | None = None
    objective_rtol: float = _OBJECTIVE_TOLERANCE
    objective_atol: float = _OBJECTIVE_TOLERANCE


class NewtonStep[Iterate](NamedTuple):
    """A model's proposal from an accepted iterate.

    Attributes
    ----------
    end : Iterate
        The iterate after a full step.
    decrement : float
        The size of the step: usually the decrease in the objective that it predicts.
    scale : float
        The denominator of the relative convergence test.
    objective : float or None
        The value that `end` must improve on, if it is not the evaluated objective, as when the
        model has changed its penalty. Infinity accepts any finite value.
    can_converge : bool
        False forces another iteration, however small `decrement` is.
    should_stop : bool
        True ends the iteration, with the status `STOPPED`.
    """

    end: Iterate
    decrement: float
    scale: float = 1.0
    objective: float | None = None
    can_converge: bool = True
    should_stop: bool = False


class NewtonStatus(Enum):
    """The state of an iteration. One that reaches its limit raises, and so has no status."""

    RUNNING = auto()
    CONVERGED = auto()
    STOPPED = auto()  # by the model


class ConvergenceRecord(NamedTuple):
    """The number of evaluations and of rejected steps, the last decrement, and the status."""

    iteration_count: int
    halving_count: int
    decrement: float
    status: NewtonStatus


class StepModel[Iterate, Evaluation](Protocol):
    """The steps of an optimization problem. An `Evaluation` holds the derivatives at an iterate."""

    @abstractmethod
    def propose_step(self, iterate: Iterate, evaluation: Evaluation) -> NewtonStep[Iterate]:
        """Solve the quadratic approximation at `iterate`, which has been accepted."""

    @abstractmethod
    def halve_step(self, start: Iterate, end: Iterate) -> Iterate:
        """Return the midpoint of `start` and `end`."""

    def replace_rejected(self, accepted: Iterate | None, rejected: Iterate) -> Iterate:
        """Return the iterate to try after `rejected`. `accepted` is None if that was the start."""
        if accepted is None:
            raise InvalidStartError("The objective is not finite at the starting values.")
        return self.halve_step(accepted, rejected)


class NewtonModel[Iterate, Evaluation](StepModel[Iterate, Evaluation], Protocol):
    """A `StepModel` that makes its own passes over the data."""

    @abstractmethod
    def evaluate_iterate(self, iterate: Iterate) -> tuple[float, Evaluation]:
        """Return the objective, which is not finite if `iterate` is invalid, and the evaluation."""


class NewtonSolver[Iterate, Evaluation]:
    """The state of one model's iteration.

    `accepted`, if given, is a point with the objective `accepted_objective`, from which the model
    stepped to `start`.

    Attributes
    ----------
    iterate : Iterate
        The point to evaluate next or, once finished, the last that was accepted.
    evaluation : Evaluation
        That of the last accepted iterate.
    step : NewtonStep
        The proposal from that iterate. At convergence, its `end` is the best estimate.
    """

    evaluation: Evaluation
    step: NewtonStep[Iterate]

    def __init__(
        self,
        model: StepModel[Iterate, Evaluation],
        start: Iterate,
        settings: NewtonSettings,
        accepted: Iterate | None = None,
        accepted_objective: float = math.inf,
    ) -> None:
        self.iterate, self.status = start, NewtonStatus.RUNNING
        self._model, self._settings = model, settings
        self._accepted, self._objective, self._decrement = accepted, accepted_objective, math.inf
        self._iteration_count = self._halving_count = self._stall_count = 0

    @property
    def record(self) -> ConvergenceRecord:
        """The convergence record so far."""
        return ConvergenceRecord(
            self._iteration_count, self._halving_count, self._decrement, self.status
        )

    def run_iteration(self, objective: float, evaluation: Evaluation) -> None:
        """Accept or reject `iterate`, given its `objective` and `evaluation`, and choose the next.

        Raises `ConvergenceError` if the iteration is unfinished after `max_iterations`.
        """
        settings = self._settings
        self._iteration_count += 1
        allowance = settings.objective_rtol * abs(self._objective) + settings.objective_atol
        if -math.inf < objective < self._objective + allowance:
            self._accept_iterate(objective, evaluation)
        else:
            self._halving_count += 1
            self.iterate = self._model.replace_rejected(self._accepted, self.iterate)
        if self.status is NewtonStatus.RUNNING and self._iteration_count >= settings.max_iterations:
            raise ConvergenceError(settings.failure_message)

    def _accept_iterate(self, objective: float, evaluation: Evaluation) -> None:
        self.step = step = self._model.propose_step(self.iterate, evaluation)
        rtol, noise_rtol = self._settings.rtol, self._settings.noise_rtol
        is_oscillating = False
        if noise_rtol is not None:
            # Where the expected information is half of the observed, full steps overshoot by as
            # much as they correct, and one half step ends that.
            is_oscillating = 0.9 < step.decrement / (self._decrement or math.inf) < 1.1
            # A small decrement that has barely decreased indicates oscillation or rounding error.
            # From then on the step size is 0.5, and each stall relaxes the tolerance 30-fold.
            if 0.8 * self._decrement <= step.decrement <= _STALL_RTOL * step.scale:
                self._stall_count += 1
            if not step.decrement < 1e-5 * self._decrement:
                rtol *= 1e-3  # slow convergence leaves more error after the last step
            rtol = min(rtol * 30.0**self._stall_count, noise_rtol)
        self._accepted, self.evaluation, self._decrement = self.iterate, evaluation, step.decrement
        self._objective = objective if step.objective is None else step.objective
        if step.should_stop:
            self.status = NewtonStatus.STOPPED
        elif step.can_converge and step.decrement <= rtol * step.scale:
            self.status = NewtonStatus.CONVERGED
        elif self._stall_count or (is_oscillating and self._iteration_count > 5):
            self.iterate = self._model.halve_step(self.iterate, step.end)
        else:
            self.iterate = step.end


def iter_running_indices[Iterate, Evaluation](
    solvers: Sequence[NewtonSolver[Iterate, Evaluation]],
) -> Iterator[list[int]]:
    """Yield the indices of the unfinished `solvers` until there are none.

    This lets several models share each pass over the data: the caller evaluates their iterates
    together, and calls each solver's `run_iteration`.
    """
    while indices := [i for i, each in enumerate(solvers) if each.status is NewtonStatus.RUNNING]:
        check_canceled()
        yield indices


def minimize_objective[Iterate, Evaluation](
    model: NewtonModel[Iterate, Evaluation], start: Iterate, settings: NewtonSettings
) -> NewtonSolver[Iterate, Evaluation]:
    """Iterate from `start` until convergence or until `model` stops, and return the final state.

    Raises `ConvergenceError` at `settings.max_iterations`.
    """
    solver = NewtonSolver(model, start, settings)
    with track_progress(settings.description, None) as advance:
        while solver.status is NewtonStatus.RUNNING:
            check_canceled()
            solver.run_iteration(*model.evaluate_iterate(solver.iterate))
            advance(1)
    return solver


class BatchSteps(NamedTuple):
    """Each model's objective, its iterate after a full step, and whether that step is the last."""

    objectives: FloatArray
    ends: FloatArray
    is_converged: MaskArray


def minimize_batch(
    evaluate_batch: Callable[[IndexArray, FloatArray], BatchSteps],
    starts: FloatArray,
    model_count: int,
    max_iterations: int,
) -> FloatArray:
    """Return the minimizers of `model_count` models, of shape (model_count, n_parameters).

    `evaluate_batch(indices, iterates)` evaluates the unfinished models. `starts` has a row for each
    model, or one for all. A model whose objective increases or is not finite, or that is unfinished
    after `max_iterations`, gets NaN: it needs the safeguards of `minimize_objective`.
    """
    solutions = np.full((model_count, starts.shape[1]), np.nan)
    indices, iterates, limits = np.arange(model_count), starts, np.full(model_count, np.inf)
    for _ in range(max_iterations):
        check_canceled()
        objectives, iterates, is_converged = evaluate_batch(indices, iterates)
        is_accepted = objectives < limits
        limits = objectives + _OBJECTIVE_TOLERANCE * (np.abs(objectives) + 1)
        if not (is_running := is_accepted & ~is_converged).all():
            is_converged &= is_accepted
            solutions[indices[is_converged]] = iterates[is_converged]
            indices, iterates, limits = (
                indices[is_running],
                iterates[is_running],
                limits[is_running],
            )
            if not len(indices):
                break
    return solutions
