"""IRLS where a fitted mean can reach a bound of the response at the boundary eta = 0.

That is a mean count of 0 under the identity or square-root link, or a probability of 1 under the log
link. `Family.compute_constrained_terms` keeps such a row at the boundary with a quadratic penalty.
Together with it, these functions form an active-set method: Newton steps, where a rejected step is
truncated at the point at which it first reaches the boundary.
"""

from functools import partial

import numpy as np

from formulareg.design.blocks import Block
from formulareg.estimation.glm.iterates import (
    DampedIterate,
    Iterate,
    rescale_information,
    set_working_response,
)
from formulareg.estimation.problem import Problem
from formulareg.estimation.solution import Solution
from formulareg.families.family import BOUNDARY_COMPLIANCE, Family, is_on_boundary
from formulareg.type_aliases import FloatArray

# A zero count under the identity link, and an event under the log link, have an observed information
# of 0. They get at most this fraction of their expected information, so that their weight is positive.
_LINEAR_ROW_CURVATURE = 0.05


def set_newton_response(
    family: Family,
    iterate: Iterate,
    previous_iterate: Iterate | None,
    block: Block,
    previous_family: Family | None = None,
) -> Block:
    """Call `set_working_response`, then rescale `block` in place to the observed information.

    The expected information is unbounded as the mean tends to its bound, so Fisher scoring would stall on
    any row near the boundary. Returns `block`.
    """
    linear_predictor = iterate.predict(block)
    block = set_working_response(family, iterate, previous_iterate, block, previous_family)
    eta = block.add_offset(linear_predictor)
    if block.accumulator.deviance < np.inf:
        ratios = _compute_information_ratios(family, block.response, eta)
        rescale_information(block, linear_predictor, ratios)
    return block


def _compute_information_ratios(
    family: Family, response: FloatArray, eta: FloatArray
) -> FloatArray:
    """Return each row's observed information divided by `IRLSTerms.information`."""
    distances = np.maximum(family.boundary_sign * eta, BOUNDARY_COMPLIANCE)
    mean = family.link_functions.inverse(distances)
    if family.has_trials:
        complement = -np.expm1(-distances)
        ratios = np.where(
            response < 1, (1 - response) / complement, _LINEAR_ROW_CURVATURE * complement
        )
    elif family.link_functions.is_identity:
        ratios = np.where(
            response > 0, response / mean, _LINEAR_ROW_CURVATURE * np.minimum(mean, 1)
        )
    else:  # the square root
        is_near_boundary = (response == 0) & (eta < BOUNDARY_COMPLIANCE)
        ratios = np.where(is_near_boundary, 2 * BOUNDARY_COMPLIANCE, (1 + response / mean) / 2)
    return np.where(family.boundary_sign * eta > 0, ratios, 1)


def _find_max_step(family: Family, start: Iterate, end: Iterate, block: Block) -> list[float]:
    """Return the fraction of the step at which the first row at the bound reaches the boundary.

    The fraction is 1 if none does. It is in a list because the results of blocks are concatenated.
    """
    start_eta, end_eta = (
        family.boundary_sign * block.add_offset(iterate.predict(block)) for iterate in (start, end)
    )
    # Stop just past the boundary, where the penalty is active.
    end_eta = end_eta + BOUNDARY_COMPLIANCE
    is_crossing = (block.response == family.boundary_response) & (start_eta > 0) & (end_eta < 0)
    distances = start_eta[is_crossing] + BOUNDARY_COMPLIANCE
    return [float((distances / (distances - end_eta[is_crossing])).min(initial=1))]


def shorten_step(problem: Problem, family: Family, start: Iterate, end: Iterate) -> Iterate:
    """Return the iterate at which a rejected step first reaches the boundary, else its midpoint."""
    step_size = min(problem.reduce_unprojected(partial(_find_max_step, family, start, end)))
    return DampedIterate.from_shortened_step(start, end, step_size if step_size < 1 else 0.5)


def count_boundary_rows(family: Family, solution: Solution, block: Block) -> int:
    """Count the observations in `block` whose response and fitted mean are at the boundary."""
    distances = family.boundary_sign * block.add_offset(solution.predict(block))
    is_at_boundary = is_on_boundary(np.maximum(distances, 0))
    return int(
        block.sum_observations(is_at_boundary & (block.response == family.boundary_response))
    )
