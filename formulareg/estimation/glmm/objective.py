"""The approximate deviance as a function of all parameters, and local coordinates for them.

A scale parameter is treated as one more variance, so that the Poisson limit of a negative binomial
is an ordinary stationary point, like a variance of zero.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import linalg

from formulareg.estimation.glmm.laplace import (
    Approximation,
    LaplaceApproximator,
    Modes,
    Parameters,
)
from formulareg.estimation.glmm.rows import Distribution
from formulareg.estimation.mixed.chart import Chart, FactorStructure, Loadings
from formulareg.estimation.mixed.optimizer import DIFFERENCE_STEP
from formulareg.type_aliases import FloatArray

# Below this multiple of its standard error, the deviance is taken to be linear in a scale parameter.
_MIN_SCALE_PARAMETER = 1e-4
_MAX_PLAUSIBLE_DEVIATION = 10.0  # of the random effects, on a log or logit scale
_MAX_FIXED_STEP = 2.0  # the root mean square change in the linear predictor


class Point(NamedTuple):
    """The fixed effects, and the loadings of each factor followed by that of any scale parameter."""

    coefficients: FloatArray
    loadings: Loadings


class PointEvaluation(NamedTuple):
    """The approximation at a point, whose `covariance_gradients` include the scale parameter."""

    point: Point
    chart: Chart
    approximation: Approximation


@dataclass(frozen=True, eq=False)
class Objective:
    """The deviance by `approximator`.

    Attributes
    ----------
    structures : sequence of FactorStructure
        The structure of each of `Point.loadings`.
    fixed_unit : float
        The size of an internal fixed effect that moves a typical linear predictor by 1.
    """

    approximator: LaplaceApproximator
    distribution: Distribution
    structures: Sequence[FactorStructure]
    fixed_unit: float

    def find_extreme_deviation(self, loadings: Loadings) -> float | None:
        """Return the random effects' standard deviation on the link scale, if it is implausible.

        `loadings` has those of the factors only.
        """
        variance = sum(np.square(loading).sum() for loading in loadings)
        deviation = float(variance**0.5 / self.approximator.effect_unit)
        has_natural_unit = not self.distribution.family.link_functions.is_bounded
        return deviation if has_natural_unit and deviation > _MAX_PLAUSIBLE_DEVIATION else None

    def evaluate(self, point: Point, initial_modes: Modes) -> PointEvaluation:
        """Return the evaluation at `point`; raise `ConvergenceError` if it has no modes."""
        chart, factor_count = (
            Chart.from_loadings(self.structures, point.loadings),
            len(initial_modes),
        )
        distribution, excess = self.distribution, 0.0
        if distribution.has_scale_parameter:
            value = point.loadings[-1].item() ** 2
            floored_value = max(value, _MIN_SCALE_PARAMETER * self.structures[-1].unit ** 2)
            distribution, excess = (
                distribution.with_scale_parameter(floored_value),
                value - floored_value,
            )
        parameters = Parameters(point.coefficients, chart.origin[:factor_count], distribution)
        result = self.approximator.evaluate(parameters, initial_modes)
        if distribution.has_scale_parameter:
            result = replace(
                result,
                deviance=result.deviance + excess * result.scale_gradient,
                covariance_gradients=[
                    *result.covariance_gradients,
                    np.array([[result.scale_gradient]]),
                ],
            )
        return PointEvaluation(point, chart, result)


@dataclass(frozen=True, eq=False)
class Frame:
    """Coordinates around an evaluated point: the fixed effects in standard errors, then a `Chart`.

    Attributes
    ----------
    fixed_directions : ndarray of shape (rank, rank)
        The change in the fixed effects per unit of each of their coordinates.
    max_steps : ndarray of shape (n_coordinates,)
        The largest change to trust in each coordinate.
    """

    origin: FloatArray
    fixed_directions: FloatArray
    chart: Chart
    max_steps: FloatArray

    @classmethod
    def from_evaluation(cls, objective: Objective, evaluation: PointEvaluation) -> Frame:
        """Return the frame whose origin is the point of `evaluation`."""
        coefficients, chart = evaluation.point.coefficients, evaluation.chart
        rank = len(coefficients)
        eigenvalues, eigenvectors = np.linalg.eigh(
            evaluation.approximation.factorization.gram[:rank, :rank]
        )
        roots = np.sqrt(np.maximum(eigenvalues, 1e-14 * eigenvalues.max(initial=0)))
        max_steps = np.r_[_MAX_FIXED_STEP * objective.fixed_unit * roots, chart.max_steps]
        return cls(coefficients, eigenvectors / roots, chart, max_steps)

    def compute_point(self, coordinates: FloatArray) -> Point:
        """Return the point at `coordinates`."""
        fixed, random = np.split(coordinates, [len(self.origin)])
        return Point(
            self.origin + self.fixed_directions @ fixed, self.chart.compute_loadings(random)
        )

    def convert_gradient(self, approximation: Approximation, coordinates: FloatArray) -> FloatArray:
        """Return the gradient of `approximation`, which was evaluated at `coordinates`."""
        loadings = self.compute_point(coordinates).loadings
        return np.concatenate(
            [
                approximation.fixed_gradient @ self.fixed_directions,
                self.chart.convert_gradient(approximation.covariance_gradients, loadings),
            ]
        )

    def approximate_hessian(self, approximation: Approximation) -> FloatArray:
        """Return the Hessian at the origin by the average information of the working model."""
        rank, scores = len(self.origin), approximation.scores
        derivatives = self.chart.compute_covariance_derivatives()
        effects = [
            derivative @ factor_scores[rank]
            for derivative, factor_scores in zip(derivatives, scores, strict=False)
        ]
        products = (
            np.vstack(
                [
                    np.tensordot(factor_effects, factor_scores[:rank], ((1, 2), (1, 2)))
                    for factor_effects, factor_scores in zip(effects, scores, strict=True)
                ]
            )
            @ self.fixed_directions
        )
        information = (
            approximation.factorization.compute_effect_gram(effects) + products @ products.T
        )
        scale_blocks = (
            approximation.scale_information * derivative[0] ** 2
            for derivative in derivatives[len(scores) :]
        )
        hessian = linalg.block_diag(
            np.block([[2 * np.eye(rank), 2 * products.T], [2 * products, information]]),
            *scale_blocks,
        )
        hessian[rank:, rank:] += self.chart.compute_curvature(approximation.covariance_gradients)
        return np.asarray(hessian)

    def compute_hessian(self, objective: Objective, approximation: Approximation) -> FloatArray:
        """Return the Hessian at the origin, by forward differences of the analytic gradient."""
        steps = DIFFERENCE_STEP * np.eye(len(self.max_steps))
        gradients = [
            self.convert_gradient(
                objective.evaluate(self.compute_point(step), approximation.modes).approximation,
                step,
            )
            for step in steps
        ]
        hessian = (gradients - self.convert_gradient(approximation, 0 * steps[0])) / DIFFERENCE_STEP
        return np.asarray((hessian + hessian.T) / 2)
