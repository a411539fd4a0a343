"""Fits of a generalized mixed model to responses that are simulated from its estimates."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Unpack, override

import numpy as np

from formulareg.design.blocks import Block
from formulareg.design.design import PassOptions
from formulareg.errors import ConvergenceError
from formulareg.estimation.glmm.fit import build_generalized_solution, set_up_fit
from formulareg.estimation.glmm.optimizer import minimize_deviance
from formulareg.estimation.glmm.rows import RowSource
from formulareg.estimation.glmm.solution import GeneralizedMixedSolution
from formulareg.estimation.mixed.chart import is_singular_loading
from formulareg.estimation.mixed.simulation import DrawBatch, list_levels_by_first_row
from formulareg.estimation.problem import Problem
from formulareg.runtime.merging import merge_all
from formulareg.runtime.threads import limit_numpy_blas_threads
from formulareg.type_aliases import FloatArray

# Under separation the optimizer stops where the information is negligible. A standard error of
# this multiple of the original fit's marks the coefficient as infinite.
_MAX_ERROR_RATIO = 30.0


def iter_generalized_fits(
    problem: Problem, solution: GeneralizedMixedSolution, draw_count: int, seed: int
) -> Iterator[GeneralizedMixedSolution | ConvergenceError]:
    """Yield the fit to each of `draw_count` simulated responses, or the error that it raises.

    Only the estimated parameters and `unbounded_mask` of each fit are valid.
    """
    fitter, level_orders = _DrawFitter(problem, solution), list_levels_by_first_row(problem.design)
    for draw_index in range(draw_count):
        yield fitter.fit_draw(
            DrawBatch.from_solution(solution, level_orders, 1, (seed, draw_index))
        )


class _DrawFitter:
    """Refits `solution` to simulated responses for the rows of `problem`, from its estimates."""

    def __init__(self, problem: Problem, solution: GeneralizedMixedSolution) -> None:
        self._problem, self._solution = problem, solution
        family = type(solution.family)(solution.family.link)
        _, self._objective, start = set_up_fit(problem, family, solution.node_count)
        self._modes = list(map(np.zeros_like, solution.modes))
        with np.errstate(all="ignore"):
            point = minimize_deviance(self._objective, start, self._modes).point
        # A variance of zero is a stationary point, so it is a poor starting value.
        loadings = [
            initial if is_singular_loading(structure.round_to_boundary(fitted)) else fitted
            for structure, fitted, initial in zip(
                self._objective.structures, point.loadings, start.loadings, strict=True
            )
        ]
        self._start = point._replace(loadings=loadings)

    def fit_draw(self, batch: DrawBatch) -> GeneralizedMixedSolution | ConvergenceError:
        """Return the fit to the one draw of `batch`, or the error that it raises."""
        solution, design = self._solution, self._problem.design
        problem = _SimulatedProblem(
            design, self._problem.solver_name, solution=solution, batch=batch
        )
        approximator = copy(self._objective.approximator)
        try:
            with np.errstate(all="ignore"), limit_numpy_blas_threads(design.nobs > 1000):
                approximator.source = RowSource(problem, approximator.source.basis)
                objective = replace(self._objective, approximator=approximator)
                optimum = minimize_deviance(
                    objective, self._start, self._modes, needs_hessian=False
                )
                refit = build_generalized_solution(
                    objective, optimum, design.model_spec, solution.node_count
                )
        except ConvergenceError as error:
            return error
        if not solution.family.can_separate:
            return refit
        is_unbounded = _compute_errors(refit) > _MAX_ERROR_RATIO * _compute_errors(solution)
        return replace(refit, unbounded_mask=is_unbounded)


def _compute_errors(solution: GeneralizedMixedSolution) -> FloatArray:
    """Return the standard errors of the intercept and the slopes."""
    return np.asarray(np.linalg.norm(solution.basis.loadings @ solution.covariance_root, axis=1))


@dataclass(frozen=True, eq=False, kw_only=True)
class _SimulatedProblem(Problem):
    """A problem whose `reduce` sees the response of `batch`, and no rows that are separated."""

    solution: GeneralizedMixedSolution
    batch: DrawBatch

    @override
    def reduce[T](self, task: Callable[[Block], T], **options: Unpack[PassOptions]) -> T:
        options["positions"] = True
        return super().reduce(
            partial(_run_on_simulated, self.solution, self.batch, task), **options
        )


def _run_on_simulated[T](
    solution: GeneralizedMixedSolution, batch: DrawBatch, task: Callable[[Block], T], block: Block
) -> T:
    return merge_all(
        task(_simulate_chunk(solution, chunk, random_parts[0], uniforms[0]))
        for chunk, random_parts, uniforms in batch.iter_chunks(block)
    )


def _simulate_chunk(
    solution: GeneralizedMixedSolution, chunk: Block, random_part: FloatArray, uniforms: FloatArray
) -> Block:
    linear_predictor = solution.predict(replace(chunk, random_columns=())) + random_part
    row_indices = np.flatnonzero(np.isfinite(linear_predictor))
    chunk = chunk.take_rows(row_indices)
    mean = solution.family.compute_fitted_values(chunk, linear_predictor[row_indices])
    response = solution.family.compute_quantiles(
        uniforms[row_indices], mean, chunk.w, solution.dispersion
    )
    if not np.isfinite(response).all():
        raise ConvergenceError(
            f"A simulated mean is outside the range of the {solution.family.name} family under "
            f"link={solution.family.link!r}."
        )
    chunk.values[-1] = response if chunk.offset is None else response - chunk.offset
    return replace(chunk, raw_response=response)
