"""Firth's (1993) penalized likelihood for a binomial response.

The estimates minimize the deviance minus log|X'WX|, where W is the expected information. They are
finite under separation (Kosmidis and Firth, 2021). The parameters here are the coefficients of an
orthonormal basis of the design, so aliased columns drop out, and a hypothesis is a subspace.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, override

import numpy as np

from formulareg.design.blocks import Block
from formulareg.errors import ConvergenceError
from formulareg.estimation.glm.irls import IRLSResult, check_response_range
from formulareg.estimation.glm.iterates import EvaluatedIterate, set_working_response
from formulareg.estimation.least_squares.solution import LeastSquaresSolution
from formulareg.estimation.least_squares.solve import solve_least_squares
from formulareg.estimation.optimize.newton import (
    InvalidStartError,
    NewtonModel,
    NewtonSettings,
    NewtonSolver,
    NewtonStep,
    minimize_objective,
)
from formulareg.families.family import Family
from formulareg.type_aliases import FloatArray

if TYPE_CHECKING:
    from formulareg.estimation.problem import Problem

# The curvature of the penalty is approximate, so convergence is linear. The decrement is absolute.
_SETTINGS = NewtonSettings(
    1e-15, "Firth's penalized likelihood did not converge. Try fewer terms.", 2000, "Iterating"
)
_STEP = 1e-4  # of a central difference in eta
# The largest root mean square change in the linear predictor, relative to its own if that exceeds 1.
_MAX_STEP = 5.0


@dataclass(frozen=True, eq=False)
class _Rows:
    """The per-block computations. `basis` is least squares on the design, with the prior weights."""

    basis: LeastSquaresSolution
    family: Family

    def _compute_log_information_slopes(self, eta: FloatArray) -> FloatArray:
        """Return d log(W) / d eta, for W = mu'^2 / (mu * (1 - mu))."""
        link = self.family.link_functions
        assert link.inverse_with_complement is not None
        mean, complement = link.inverse_with_complement(eta)
        if self.family.has_canonical_link:
            return complement - mean
        derivative = link.inverse_derivative(eta)
        variance_slopes = derivative / mean - derivative / complement
        return np.asarray(2 * link.inverse_second_derivative(eta) / derivative - variance_slopes)

    @np.errstate(all="ignore")
    def sum_information(self, theta: FloatArray, block: Block) -> tuple[float, FloatArray, int]:
        """Return the deviance, the information matrix and the number of invalid responses."""
        columns, response = self.basis.compute_orthonormal_columns(block), block.response
        terms = self.family.compute_irls_terms(response, block.add_offset(theta @ columns))
        return (
            float(terms.deviances @ block.w),
            columns * (block.w * terms.information) @ columns.T,
            int(self.family.is_out_of_range(response).sum()),
        )

    def sum_derivatives(
        self, theta: FloatArray, inverse_factor: FloatArray, block: Block
    ) -> tuple[FloatArray, FloatArray]:
        """Return the penalized score, and the approximate negative Hessian.

        `inverse_factor` is the inverse of the Cholesky factor of the information. The Hessian
        holds the leverages constant, which is exact for a saturated model and otherwise an upper bound.
        """
        columns = self.basis.compute_orthonormal_columns(block)
        eta = block.add_offset(theta @ columns)
        terms = self.family.compute_irls_terms(block.response, eta)
        leverages = block.w * terms.information * np.square(inverse_factor @ columns).sum(axis=0)
        scores = block.w * terms.scores + leverages * self._compute_log_information_slopes(eta) / 2
        if self.family.has_canonical_link:
            curvatures = (block.w + leverages) * terms.information
        else:
            observed_information = self.family.compute_score_derivatives(block.response, eta)[1]
            lower, upper = (self._compute_log_information_slopes(eta + k * _STEP) for k in (-1, 1))
            curvatures = block.w * observed_information + leverages * (lower - upper) / (4 * _STEP)
        return columns @ scores, columns * np.maximum(curvatures, 0) @ columns.T

    def set_penalized_response(
        self, theta: FloatArray, inverse_factor: FloatArray, block: Block
    ) -> Block:
        """Set the working response whose least-squares fit solves the penalized score equations."""
        columns = self.basis.compute_orthonormal_columns(block)
        linear_predictor = theta @ columns
        eta = block.add_offset(linear_predictor)
        terms = self.family.compute_irls_terms(block.response, eta)
        leverages = block.w * terms.information * np.square(inverse_factor @ columns).sum(axis=0)
        block = set_working_response(self.family, EvaluatedIterate(linear_predictor), None, block)
        block.values[-1] += leverages * self._compute_log_information_slopes(eta) / (2 * block.w)
        return block


@dataclass(frozen=True, eq=False)
class _FirthModel(NewtonModel[FloatArray, tuple[float, FloatArray]]):
    """The penalized deviance, with steps in the span of the columns of `directions`.

    An evaluation is the objective and the inverse Cholesky factor of the information.
    """

    problem: Problem
    rows: _Rows
    directions: FloatArray

    @override
    def evaluate_iterate(self, iterate: FloatArray) -> tuple[float, tuple[float, FloatArray]]:
        deviance, information, out_of_range_count = self.problem.reduce_unprojected(
            partial(self.rows.sum_information, iterate)
        )
        check_response_range(self.rows.family, out_of_range_count)
        try:
            factor = np.linalg.cholesky(information)
        except np.linalg.LinAlgError:
            return math.inf, (math.inf, information)
        objective = deviance - 2 * float(np.log(factor.diagonal()).sum())
        return objective, (objective, np.linalg.inv(factor))

    @override
    def propose_step(
        self, iterate: FloatArray, evaluation: tuple[float, FloatArray]
    ) -> NewtonStep[FloatArray]:
        score, hessian = self.problem.reduce_unprojected(
            partial(self.rows.sum_derivatives, iterate, evaluation[1])
        )
        directions = self.directions
        try:
            step = directions @ np.linalg.solve(
                directions.T @ hessian @ directions, score @ directions
            )
        except np.linalg.LinAlgError as error:
            raise ConvergenceError(_SETTINGS.failure_message) from error
        unit_norm = self.rows.basis.moments.total_weight**0.5
        max_norm = _MAX_STEP * max(unit_norm, float(np.linalg.norm(iterate)))
        step_size = max_norm / max(max_norm, float(np.linalg.norm(step)))
        return NewtonStep(iterate + step_size * step, float(score @ step))

    @override
    def halve_step(self, start: FloatArray, end: FloatArray) -> FloatArray:
        return (start + end) / 2


class FirthLikelihood:
    """The penalized likelihood of `problem`, which must have no fixed effects."""

    def __init__(self, problem: Problem, family: Family) -> None:
        self._problem = problem = replace(problem, is_dense=True)
        self._rows = _Rows(solve_least_squares(problem), family)

    def _minimize(
        self, start: FloatArray, directions: FloatArray
    ) -> NewtonSolver[FloatArray, tuple[float, FloatArray]]:
        return minimize_objective(
            _FirthModel(self._problem, self._rows, directions), start, _SETTINGS
        )

    @cached_property
    def _start(self) -> FloatArray:
        """The parameters whose linear predictor, with the offset, is closest to 0."""
        return -np.asarray(self._problem.reduce_unprojected(partial(_project_offset, self._rows)))

    @cached_property
    def _optimum(self) -> NewtonSolver[FloatArray, tuple[float, FloatArray]]:
        return self._minimize(self._start, np.eye(len(self._start)))

    @property
    def min_deviance(self) -> float:
        """The minimum of the penalized deviance, which is defined up to a constant."""
        return self._optimum.evaluation[0]

    def maximize(self) -> IRLSResult:
        """Return the estimates as a working least-squares fit, whose weights are the information."""
        optimum = self._optimum
        working_problem = self._problem.with_transform(
            partial(self._rows.set_penalized_response, optimum.iterate, optimum.evaluation[1])
        )
        fit = solve_least_squares(working_problem)
        deviance = working_problem.accumulator.deviance
        return IRLSResult(fit, working_problem, self._rows.family, deviance, optimum.record)

    @cached_property
    def _column_coordinates(self) -> FloatArray:
        """The intercept and the design columns in the basis, of shape (rank, n_columns + 1)."""
        coordinates = self._problem.reduce_unprojected(partial(_project_columns, self._rows))
        coordinates[:, 0] *= self._problem.intercept
        return np.asarray(coordinates)

    def minimize_on_subspace(self, spanning_vectors: FloatArray) -> tuple[float, int]:
        """Return the minimum penalized deviance of a submodel, and its rank.

        The coefficients, with the intercept first, are in the span of `spanning_vectors`, of shape
        (n_columns + 1, k). The penalty remains that of the full model (Heinze and Schemper, 2002).
        """
        directions = _orthonormalize(self._column_coordinates @ spanning_vectors)
        solver = self._minimize(directions @ (self._start @ directions), directions)
        return solver.evaluation[0], directions.shape[1]

    def minimize_at_value(self, index: int, value: float) -> float:
        """Return the minimum penalized deviance where coefficient `index` (0: intercept) is `value`."""
        is_free = np.r_[self._problem.intercept, self._rows.basis.kept_mask]
        is_free[index] = False
        directions = np.linalg.qr(self._column_coordinates[:, is_free])[0]
        fixed_part = value * self._column_coordinates[:, index]
        # The feasible point nearest to the optimum, in the metric of the information.
        factor = np.linalg.inv(self._optimum.evaluation[1]).T
        residuals = factor @ (self._optimum.iterate - fixed_part)
        start = fixed_part + directions @ np.linalg.lstsq(factor @ directions, residuals)[0]
        try:
            return self._minimize(start, directions).evaluation[0]
        except InvalidStartError:  # the extrapolation made the information singular
            start = fixed_part + directions @ ((self._start - fixed_part) @ directions)
            return self._minimize(start, directions).evaluation[0]


def _project_offset(rows: _Rows, block: Block) -> FloatArray:
    return rows.basis.compute_orthonormal_columns(block) @ (
        block.w * block.add_offset(np.zeros(len(block)))
    )


def _project_columns(rows: _Rows, block: Block) -> FloatArray:
    weighted_columns = rows.basis.compute_orthonormal_columns(block) * block.w
    return np.column_stack([weighted_columns.sum(axis=1), block.left_multiply(weighted_columns)])


def _orthonormalize(vectors: FloatArray) -> FloatArray:
    """Return an orthonormal basis of the span of the columns of `vectors`."""
    norms = np.linalg.norm(vectors, axis=0)
    basis, singular_values, _ = np.linalg.svd(vectors[:, norms > 0] / norms[norms > 0], False)
    return np.asarray(basis[:, singular_values > 1e-11])
