"""Forward stagewise regression."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, override

import numpy as np

from formulareg.estimation.solution import CoefficientPath
from formulareg.runtime.threads import check_canceled
from formulareg.solvers.settings import (
    check_integer,
    check_no_tuning_settings,
    check_number,
    setting,
)
from formulareg.solvers.shrinkage.correlation_screening import build_correlation_tracker
from formulareg.solvers.shrinkage.samples import (
    CVSamples,
    Sample,
    StandardizedProblem,
    require_dense,
)
from formulareg.solvers.shrinkage.tuning import ShrinkageSolver, get_selected_index
from formulareg.solvers.solutions import StagewiseSolution
from formulareg.type_aliases import FloatArray, IndexArray

if TYPE_CHECKING:
    from formulareg.estimation.problem import Problem

MAX_STEPS = 2_000_000
# L1 arc length, in standard deviations, at which cross-validation ends an unconverged path.
_MAX_ARC_LENGTH = 50.0
_MAX_PATH_ELEMENTS = 5_000_000  # a larger path is recorded only at evenly spaced steps


@dataclass(frozen=True)
class Stagewise(ShrinkageSolver):
    """Incremental forward stagewise regression, which builds up the slopes in small steps.

    The columns and the response are standardized, and all slopes start at zero. Each iteration
    finds the column most correlated with the residual and changes its slope by `step`, in the
    direction of that correlation. Stopping after `steps` iterations shrinks the slopes much as the
    lasso does. By default `steps` is selected by cross-validation. Coefficients are reported in
    the original units.
    """

    step: float = setting(0.01, "the step size, on standardized columns and response")
    steps: int | None = setting(
        None, "the number of steps; by default selected by cross-validation"
    )

    path_end_hint = "a smaller step, or more steps,"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("step", self.step)
        if self.steps is not None:
            check_integer("steps", self.steps, 0, MAX_STEPS)
            check_no_tuning_settings(self, "steps")
        self._check_binary_penalty_weights()

    def solve(self, problem: Problem) -> StagewiseSolution:
        """Fit the path and return the solution at `steps`, or at the cross-validated step count."""
        penalties = self._build_penalty_weights(problem)
        samples = CVSamples(
            problem, self.folds if self.steps is None else None, self.seed, penalties
        )
        standardize_sample = partial(
            StandardizedProblem, intercept=problem.intercept, standardize=True, penalties=penalties
        )
        full_problem = standardize_sample(require_dense(samples.full_sample))
        # Without an intercept, the path must also cover the response's mean.
        response_norm = max(np.linalg.norm(full_problem.y) / (full_problem.response_sd or 1.0), 1.0)
        max_steps = math.ceil(min(_MAX_ARC_LENGTH * response_norm / self.step, MAX_STEPS))
        moves = self._compute_moves(
            full_problem, max_steps if self.steps is None else self.steps, self.steps is None
        )
        step_count = len(moves) if self.steps is None else self.steps
        stride = max(math.ceil(step_count * len(np.unique(np.abs(moves))) / _MAX_PATH_ELEMENTS), 1)
        recorded_steps = np.unique(np.r_[0:step_count:stride, step_count])

        def fit_sample_path(sample: Sample) -> CoefficientPath:
            sample_problem, sample_moves = full_problem, moves
            if sample is not samples.full_sample:
                sample_problem = standardize_sample(require_dense(sample))
                sample_moves = self._compute_moves(sample_problem, step_count)
            compute_slopes = partial(self._accumulate_moves, sample_moves, recorded_steps)
            return sample_problem.build_path("step", recorded_steps, compute_slopes)

        path, cv_curve = (
            self._cross_validate_path(samples, fit_sample_path)
            if samples.fold_factories
            else (fit_sample_path(samples.full_sample), None)
        )
        df = float(np.count_nonzero(path.slopes[get_selected_index(cv_curve)]))
        objective = (
            "Each step changes the coefficient most correlated with the residual by "
            f"{self.step:g} standard deviations."
        )
        solution_fields = self._build_solution_fields(
            problem.width, samples, path, cv_curve, "steps", df
        )
        return StagewiseSolution(
            objective=objective,
            steps=int(solution_fields["tuned"]["steps"]),
            effective_df=df,
            **solution_fields,
        )

    @override
    def _get_max_parallel_elements(self) -> int:
        return 60_000_000  # a fold needs less working memory than it does for the lasso

    def _compute_moves(
        self, problem: StandardizedProblem, max_steps: int, can_stop_early: bool = False
    ) -> IndexArray:
        """Run up to `max_steps` iterations and return their moves, of shape (n_steps,).

        A move is encoded as `sign * (column + 1)`, where `column` indexes `problem.x`. If
        `can_stop_early`, the iterations end once a move would not reduce the squared error.
        """
        step_size = self.step * problem.response_sd
        if not problem.x.size or not step_size or not max_steps:
            return np.zeros(0, int)
        tracker = build_correlation_tracker(problem.x, problem.y, problem.find_distinct_columns())
        thresholds, moves = (problem.squared_norms * step_size / 2 * can_stop_early).tolist(), []
        for iteration in range(max_steps):
            if iteration % 1024 == 0:
                check_canceled()
            column, correlation = tracker.find_most_correlated()
            if abs(correlation) <= thresholds[column]:  # the move would not reduce the error
                break
            tracker.update_residual(column, step_size if correlation > 0 else -step_size)
            moves.append(column + 1 if correlation > 0 else -column - 1)
        return np.array(moves, int)

    def _accumulate_moves(
        self, moves: IndexArray, recorded_steps: IndexArray, problem: StandardizedProblem
    ) -> tuple[IndexArray, FloatArray]:
        """Sum `moves` into the slopes at `recorded_steps`, as `PathFunction` specifies."""
        active_columns, column_indices = np.unique(np.abs(moves) - 1, return_inverse=True)
        net_moves = np.zeros((len(recorded_steps), len(active_columns)))
        np.add.at(
            net_moves,
            (np.searchsorted(recorded_steps, np.arange(1, len(moves) + 1)), column_indices),
            np.sign(moves),
        )
        return active_columns, net_moves.cumsum(axis=0) * (self.step * problem.response_sd)
