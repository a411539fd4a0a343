"""A fitted GLM: the maximum likelihood estimates with their covariance."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from functools import partial
from typing import TYPE_CHECKING, ClassVar, override

import numpy as np

from formulareg.design.blocks import Block
from formulareg.estimation.covariance.linearized_scores import apply_estimator
from formulareg.estimation.covariance.linearized_solution import (
    LinearizedSolution,
    build_classical_fields,
)
from formulareg.estimation.covariance.sandwich import Classical, CovarianceEstimator
from formulareg.estimation.glm.boundary import (
    count_boundary_rows,
)
from formulareg.estimation.glm.irls import IRLSResult, maximize_likelihood
from formulareg.estimation.glm.iterates import (
    EvaluatedIterate,
    Iterate,
    set_working_response,
)
from formulareg.estimation.solution import Linear
from formulareg.families.family import Family
from formulareg.messages import format_count

if TYPE_CHECKING:
    from formulareg.estimation.problem import Problem

_CLASSICAL = Classical()
_SEPARATED_WEIGHT = 1e-100  # negligible, but a block of separated rows still has weighted means
_BOUNDARY_NOTE = (
    "The optimum is on the boundary: the fitted mean is {:g} in {}. The standard errors treat those "
    "means as known."
)


@dataclass(frozen=True, eq=False, kw_only=True)
class GLMSolution(LinearizedSolution):
    """A fitted GLM, stored as the weighted least-squares fit of the last IRLS iteration.

    The inherited moments and `ssr` are those of the working response and weights.
    """

    deviance: float
    iteration_count: int

    reports_deviance: ClassVar[bool] = True

    @property
    @override
    def is_least_squares(self) -> bool:
        return False

    @override
    def to_working_block(self, block: Block) -> Block:
        return linearize_block(self, block)


def extend_solution[T: LinearizedSolution](
    solution_class: type[T], fit: LinearizedSolution, **added_fields: object
) -> T:
    """Return a `solution_class` with the fields of `fit` and `added_fields`."""
    values = {field.name: getattr(fit, field.name) for field in fields(fit)}
    values.update(added_fields)
    return solution_class(**values)


def linearize_block(solution: Linear, block: Block) -> Block:
    """Return a copy of `block` with the IRLS working response and weights at `solution`."""
    linear_predictor = solution.predict(block)
    is_separated = np.isinf(linear_predictor)
    if has_separated := is_separated.any():
        linear_predictor = solution.predict_finite(block)
    block = replace(block, values=block.values.copy())
    block = set_working_response(solution.family, EvaluatedIterate(linear_predictor), None, block)
    if has_separated:
        block.values[-1, is_separated] = linear_predictor[is_separated]
        block.weights = np.where(is_separated, _SEPARATED_WEIGHT, block.w)
    return block


def fit_glm(
    problem: Problem,
    family: Family,
    estimator: CovarianceEstimator = _CLASSICAL,
    *,
    is_theta_fixed: bool = False,
    start: Iterate | None = None,
) -> GLMSolution:
    """Fit a GLM by maximum likelihood and estimate its covariance with `estimator`.

    See `maximize_likelihood` for the other parameters and the exceptions.
    """
    result = maximize_likelihood(problem, family, not estimator.is_serial, is_theta_fixed, start)
    return build_glm_solution(problem, result, estimator)


def build_glm_solution(
    problem: Problem, result: IRLSResult, estimator: CovarianceEstimator
) -> GLMSolution:
    """Return `result`, a fit of `problem`, with its notes and the covariance of `estimator`."""
    family, fit = result.family, result.fit
    notes = [*fit.alias_notes, *family.describe_auxiliary_limits()]
    if family.has_boundary and (
        boundary_row_count := problem.reduce_for_solution(
            fit, partial(count_boundary_rows, family, fit)
        )
    ):
        notes.append(
            _BOUNDARY_NOTE.format(family.boundary_response, format_count(boundary_row_count, "row"))
        )
    is_exact = fit.is_exact and family.has_dispersion
    values = build_classical_fields(fit, estimator.name, None if family.has_dispersion else 1.0)
    values.update(family=family, is_exact=is_exact, notes=fit.notes if is_exact else tuple(notes))
    solution = GLMSolution(
        **values, deviance=result.deviance, iteration_count=result.iteration_count
    )
    return apply_estimator(estimator, problem, solution, result.problem)
