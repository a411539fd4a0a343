"""The separating direction of a diverging IRLS step, and the coefficients that it affects."""

from __future__ import annotations

import operator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from formulareg.design.blocks import Block
from formulareg.estimation.glm.iterates import DampedIterate, Iterate, IterationStats
from formulareg.estimation.least_squares.solution import LeastSquaresSolution
from formulareg.estimation.separation import SeparatingDirection
from formulareg.estimation.solution import Linear
from formulareg.type_aliases import FloatArray, MaskArray

if TYPE_CHECKING:
    from formulareg.estimation.problem import Problem


def build_separating_direction(
    problem: Problem,
    previous_iterate: Iterate,
    current_iterate: Iterate,
    stats: IterationStats,
) -> SeparatingDirection:
    """Return the step from `previous_iterate` to `current_iterate` as a separation rule.

    `stats` describes that step, and must satisfy `IterationStats.indicates_separation`. The rule's
    threshold lies between the numerical noise of the step and the smallest change in the linear
    predictor of a separated row. Finding it takes one pass over the data.
    """
    intercept, slopes, *level_values = map(
        operator.sub,
        _list_parameters(current_iterate),
        _list_parameters(previous_iterate),
        strict=True,
    )
    noise_threshold = min(
        max(1000 * stats.max_other_step, 1e-6 * min(stats.max_step_toward_bound, 1e3)),
        stats.max_step_toward_bound / 2,
    )
    direction = SeparatingDirection(noise_threshold, tuple(level_values), float(intercept), slopes)
    # A new row counts as separated only if it moves at least half as far as some separated
    # training row. For smaller changes, the data do not determine which limit applies.
    min_changes = replace(problem, absorbed_term=None).reduce_unprojected(
        partial(_find_min_change, direction)
    )
    return replace(direction, threshold=max(noise_threshold, min(min_changes) / 2))


def _list_parameters(iterate: Iterate) -> list[FloatArray | float]:
    """Return the intercept, the slopes, and the level values of each fixed effect."""
    if isinstance(iterate, DampedIterate):
        pairs = zip(_list_parameters(iterate.start), _list_parameters(iterate.end), strict=True)
        return [(1 - iterate.step_size) * start + iterate.step_size * end for start, end in pairs]
    assert isinstance(iterate, Linear)
    slopes = np.nan_to_num(iterate.slopes)
    parameters: list[FloatArray | float] = [iterate.intercept, slopes]
    if (effects := iterate.absorbed_effects) is not None:
        for table, basis in zip(effects.level_values, effects.bases, strict=True):
            values = np.append(-slopes, 1) @ table
            # A basis depends on the working weights, so it differs between iterates.
            parameters.append(basis.compute_coefficients(values) if basis else values)
    return parameters


def _find_min_change(direction: SeparatingDirection, block: Block) -> list[float]:
    """Return the smallest absolute change in `block` above the threshold, as a one-element list."""
    changes = np.abs(direction.evaluate_rows(block))
    return [float(changes[changes > direction.threshold].min(initial=np.inf))]


def find_unbounded_coefficients(
    full_fit: LeastSquaresSolution, remaining_fit: LeastSquaresSolution
) -> MaskArray:
    """Return a boolean mask of the coefficients that only the separated rows identify.

    `full_fit` is fitted to all rows, and `remaining_fit` to those that are not separated. The mask
    has shape (n_columns + 1,), with the intercept first.
    """
    mask = np.zeros(len(full_fit.slopes) + 1, bool)
    if (dependencies := remaining_fit.dependencies) is not None:
        is_new = full_fit.kept_mask[dependencies.find_pivot_columns(~remaining_fit.kept_mask)]
        mask = remaining_fit.find_involved_coefficients(is_new)
    return mask
