"""Starting values for IRLS, from an in-memory fit to a subsample of the rows."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from formulareg.design.blocks import Block
from formulareg.errors import ConvergenceError
from formulareg.estimation.glm.dense import DenseGLM
from formulareg.estimation.glm.iterates import ConstantIterate, InitialIterate, Iterate
from formulareg.estimation.solution import Linear
from formulareg.families.family import Family
from formulareg.messages import format_list

if TYPE_CHECKING:
    from formulareg.estimation.problem import Problem

_MIN_SAMPLE_ROWS = 5000
_SAMPLE_DIVISOR = 24
_MAX_SAMPLE_COLUMNS = 200
# The tolerances are on the largest change in the linear predictor. A proper subsample has sampling
# error, so a tight one would gain nothing.
_ALL_ROWS_TOLERANCE, _SUBSAMPLE_TOLERANCE = 1e-4, 0.3
_MAX_SAMPLE_ITERATIONS = 11


def _fit_sample(family: Family, sample: Block, has_intercept: bool, tolerance: float) -> Iterate:
    """Return the fit to `sample`, which it overwrites, or an `InitialIterate` if that fails."""
    response, weights = sample.response.copy(), sample.w
    initial_iterate = InitialIterate(family, float(response.dot(weights) / weights.sum()))
    linear_predictor = initial_iterate.predict(sample)
    terms = family.compute_irls_terms(response, sample.add_offset(linear_predictor))
    # Center and normalize the columns in place. The response's row becomes the intercept column.
    x = sample.values
    column_means = x[:-1].sum(axis=1) * (has_intercept / x.shape[1])
    x[:-1] -= column_means[:, None]
    x[-1] = has_intercept
    column_norms = np.sqrt(np.vecdot(x, x))
    column_norms[column_norms == 0] = np.inf
    x *= 1 / column_norms[:, None]
    model = DenseGLM(family, x, response, sample.offset)
    right_side = x.dot((terms.scores + terms.information * linear_predictor) * weights)
    start = model.solve_systems((terms.information * weights)[None], right_side[None])[0]
    slopes = model.fit_batch(weights[None], start, tolerance, _MAX_SAMPLE_ITERATIONS)[0]
    if math.isnan(slopes[-1]):  # IRLS on all rows finds the cause, such as separation
        return initial_iterate
    slopes /= column_norms
    return Linear(slopes[-1] - column_means @ slopes[:-1], slopes[:-1])


@np.errstate(all="ignore")
def compute_starting_iterate(problem: Problem, family: Family) -> Iterate:
    """Return starting values for IRLS from an in-memory fit to a subsample of the rows.

    This saves passes over the full data. The result is an `InitialIterate` instead if the problem
    is wide, penalized or transformed, if it has absorbed factors, or if the subsample fit does not
    converge.
    """
    design = problem.design
    has_few_columns = (
        problem.width <= _MAX_SAMPLE_COLUMNS and not design.model_spec.absorbed_effects
    )
    is_standard_problem = (
        problem.absorbed_term is None
        and problem.block_transform is None
        and problem.penalty is None
    )
    if not (has_few_columns and is_standard_problem) or _needs_constant_start(problem, family):
        return _build_initial_iterate(problem, family)
    sample = design.sample_block(
        max(_MIN_SAMPLE_ROWS, len(design.rows.first_batch) // _SAMPLE_DIVISOR),
        selected_terms=problem.selected_terms,
    )
    is_complete = len(sample) == design.rows.row_count
    tolerance = _ALL_ROWS_TOLERANCE if is_complete else _SUBSAMPLE_TOLERANCE
    return _fit_sample(family, sample, problem.intercept, tolerance)


def _needs_constant_start(problem: Problem, family: Family) -> bool:
    """Return whether `problem` is a log-binomial model that can fit a constant.

    The first step from an `InitialIterate` often gives probabilities above 1, and recovery is slow.
    """
    model_spec = problem.design.model_spec
    varying_slopes = model_spec.expanded_terms.varying_slopes
    has_level_constants = (
        any(item.has_intercept for item in varying_slopes)
        if varying_slopes
        else bool(model_spec.absorbed_effects)
    )
    return family.has_trials and family.has_boundary and (problem.intercept or has_level_constants)


def _build_initial_iterate(problem: Problem, family: Family) -> Iterate:
    response_mean = float(np.mean(problem.design.sample_block(selected_terms=[]).response))
    if _needs_constant_start(problem, family):
        max_offset = max(problem.reduce_unprojected(_find_max_offset))
        return ConstantIterate(math.log(min(max(response_mean, 1e-3), 0.5)) - max_offset)
    return InitialIterate(family, response_mean)


def _find_max_offset(block: Block) -> list[float]:
    """Return the largest offset in a list, because the results of blocks are concatenated."""
    return [0.0 if block.offset is None else float(block.offset.max(initial=-np.inf))]


def build_fallback_iterate(problem: Problem, family: Family, invalid_start: Iterate) -> Iterate:
    """Return the default starting values, to replace `invalid_start`, whose deviance is not finite.

    A subsample fit can give other rows a mean outside the family's domain. Raises
    `ConvergenceError` if `invalid_start` is already an `InitialIterate`.
    """
    if isinstance(invalid_start, InitialIterate):
        raise ConvergenceError(
            f"The deviance is not finite at the starting values for family={family.name!r}, "
            f"link={family.link!r}. Check the range of the response, or set link to one of "
            f"{format_list(family.supported_links, 'or')}."
        )
    return _build_initial_iterate(problem, family)
