"""The Newton steps of a model with several equations, with or without linear restrictions.

Under separation, the likelihood rises without limit in some directions, and its curvature there
falls by a constant factor at each step. The iteration follows them until that curvature is
negligible. The predictions are then those of the limit, and the flat directions identify the
parameters that have no finite estimate.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, override

import numpy as np

from formulareg.design.blocks import Block
from formulareg.estimation.fixed_effects.projection import ReduceFunction
from formulareg.estimation.multi_equation.basis import EquationBasis, LikelihoodSums
from formulareg.estimation.optimize.newton import (
    MAX_ITERATIONS,
    NewtonModel,
    NewtonSettings,
    NewtonStep,
    minimize_objective,
)
from formulareg.type_aliases import FloatArray

if TYPE_CHECKING:
    from formulareg.estimation.problem import Problem

# A curvature is negligible below these fractions of the total weight or of the largest curvature.
_FLAT_WEIGHT_RTOL, _FLAT_CURVATURE_RTOL = 1e-11, 1e-14
_MAX_STEP = 5.0  # in units of the linear predictor, unless the coordinates are already larger
_SETTINGS = NewtonSettings(
    1e-14,
    f"The fit did not converge in {MAX_ITERATIONS} iterations. Try fewer terms.",
    description="Iterating (Newton)",
)
_SAMPLE_SETTINGS = _SETTINGS._replace(rtol=1e-4, description=None)
_CHORD_SETTINGS = _SETTINGS._replace(rtol=1e-12)  # its last step gains the rest
_MIN_SAMPLE_ROWS, _SAMPLE_DIVISOR = 5000, 24


class Optimum(NamedTuple):
    """A maximum of the likelihood, or its limit under separation.

    Attributes
    ----------
    coordinates : ndarray of shape (n_coordinates,)
    llf : float
    covariance : ndarray of shape (n_coordinates, n_coordinates)
        The inverse of the observed information, outside the flat and the restricted directions.
    flat_directions : ndarray of shape (n_coordinates, n_flat)
        An orthonormal basis of the directions in which the likelihood has no curvature.
    iteration_count : int
    """

    coordinates: FloatArray
    llf: float
    covariance: FloatArray
    flat_directions: FloatArray
    iteration_count: int


@dataclass(eq=False)
class _LikelihoodModel(NewtonModel[FloatArray, LikelihoodSums]):
    """Minus twice the log-likelihood over the rows of `reduce`, whose weights sum to `total_weight`.

    Attributes
    ----------
    directions : ndarray of shape (n_coordinates, n_free) or None
        An orthonormal basis of the permitted steps. None permits all.
    fallback : ndarray of shape (n_coordinates,)
        Valid coordinates, which replace an invalid start.
    prior_precision : float
        The weight of a quadratic penalty on the distance from `fallback`.
    """

    basis: EquationBasis
    reduce: ReduceFunction
    total_weight: float
    fallback: FloatArray
    directions: FloatArray | None = None
    prior_precision: float = 0.0

    @override
    def evaluate_iterate(self, iterate: FloatArray) -> tuple[float, LikelihoodSums]:
        llf, gradient, information = self.reduce(partial(self.basis.sum_derivatives, iterate))
        assert information is not None
        deviations, precision = iterate - self.fallback, self.prior_precision
        information[np.diag_indices_from(information)] += precision
        objective = float(precision * deviations @ deviations) - 2 * llf
        sums = LikelihoodSums(llf, gradient - precision * deviations, information)
        return objective if np.isfinite(information).all() else np.nan, sums

    def decompose_information(
        self, information: FloatArray
    ) -> tuple[FloatArray, FloatArray, float]:
        """Return the absolute curvatures, their directions, and the largest negligible curvature.

        Absolute values make every step ascend, also where a mixture's likelihood is not concave.
        """
        if (directions := self.directions) is not None:
            information = directions.T @ information @ directions
        eigenvalues, eigenvectors = np.linalg.eigh(information)
        curvatures = np.abs(eigenvalues)
        threshold = max(
            _FLAT_WEIGHT_RTOL * self.total_weight, _FLAT_CURVATURE_RTOL * curvatures.max(initial=0)
        )
        return (
            curvatures,
            eigenvectors if directions is None else directions @ eigenvectors,
            threshold,
        )

    @override
    def propose_step(
        self, iterate: FloatArray, evaluation: LikelihoodSums
    ) -> NewtonStep[FloatArray]:
        curvatures, directions, threshold = self.decompose_information(evaluation.information)
        slopes = evaluation.gradient @ directions
        # A flat direction with a slope is a tail on the wrong side of an observation.
        slopes[(curvatures <= threshold) & (np.abs(slopes) <= 100 * threshold)] = 0
        max_length = max(_MAX_STEP, np.abs(iterate).max(initial=0))
        lengths = (slopes / np.maximum(curvatures, threshold)).clip(-max_length, max_length)
        return NewtonStep(
            iterate + directions @ lengths, float(slopes @ lengths), self.total_weight
        )

    @override
    def halve_step(self, start: FloatArray, end: FloatArray) -> FloatArray:
        return np.asarray((start + end) / 2)

    @override
    def replace_rejected(self, accepted: FloatArray | None, rejected: FloatArray) -> FloatArray:
        if accepted is None and rejected is not self.fallback:
            return self.fallback
        return super().replace_rejected(accepted, rejected)


@dataclass(eq=False)
class _ChordModel(_LikelihoodModel):
    """Steps with a fixed, approximate `information`, for as long as they converge quickly."""

    information: FloatArray = field(kw_only=True)
    _last_decrement: float = field(default=np.inf, init=False)

    @override
    def evaluate_iterate(self, iterate: FloatArray) -> tuple[float, LikelihoodSums]:
        task = partial(self.basis.sum_derivatives, iterate, with_information=False)
        llf, gradient, _ = self.reduce(task)
        return -2 * llf, LikelihoodSums(llf, gradient, self.information)

    @override
    def propose_step(
        self, iterate: FloatArray, evaluation: LikelihoodSums
    ) -> NewtonStep[FloatArray]:
        step = super().propose_step(iterate, evaluation)
        is_slow, self._last_decrement = step.decrement > self._last_decrement / 10, step.decrement
        return step._replace(should_stop=is_slow)


def maximize_likelihood(
    problem: Problem,
    basis: EquationBasis,
    start: FloatArray,
    directions: FloatArray | None = None,
    guess: FloatArray | None = None,
) -> Optimum:
    """Maximize the likelihood of `problem` over `start` plus the span of `directions`.

    `start` must have a finite likelihood. `directions` has orthonormal columns; None is all of
    them. `guess` is a feasible point to begin at, unless it is invalid. Raises `ConvergenceError`
    at the iteration limit.
    """
    total_weight = basis.part_fits[0].moments.total_weight
    model = _LikelihoodModel(basis, problem.reduce, total_weight, start, directions)
    first_iterate = _fit_sample(problem, model) if guess is None else guess
    solver = minimize_objective(model, first_iterate, _SETTINGS)
    curvatures, vectors, threshold = model.decompose_information(solver.evaluation.information)
    is_flat = curvatures <= threshold
    root = vectors[:, ~is_flat] / np.sqrt(curvatures[~is_flat])
    llf, iteration_count = solver.evaluation.llf, solver.record.iteration_count
    return Optimum(solver.step.end, llf, root @ root.T, vectors[:, is_flat], iteration_count)


def _fit_sample(problem: Problem, model: _LikelihoodModel) -> FloatArray:
    """Return a start for `model` from a sample of a large problem, which saves several passes."""
    sample_size = problem.design.rows.row_count // _SAMPLE_DIVISOR
    if sample_size < _MIN_SAMPLE_ROWS or problem.is_resampled:
        return model.fallback
    block = problem.design.sample_block(sample_size)

    @np.errstate(all="ignore")
    def reduce[T](task: Callable[[Block], T]) -> T:
        return task(block)

    # The weak prior keeps the estimates finite where only the sample is separated.
    sample_model = _LikelihoodModel(
        model.basis, reduce, block.w.sum(), model.fallback, model.directions, block.w.mean()
    )
    solver = minimize_objective(sample_model, model.fallback, _SAMPLE_SETTINGS)
    # With many equations, the information costs several times as much as the rest of a pass.
    if len(model.basis.family.equations) < 3 or not problem.design.rows.source.is_in_memory:
        return solver.step.end
    information = solver.evaluation.information * (model.total_weight / sample_model.total_weight)
    chord_model = _ChordModel(**vars(model), information=information)
    return minimize_objective(chord_model, solver.step.end, _CHORD_SETTINGS).step.end
