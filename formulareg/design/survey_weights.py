"""Survey weights: non-integer weights of a 0/1 response, which cannot be numbers of trials."""

from dataclasses import replace

import numpy as np

from formulareg.design.blocks import Block
from formulareg.design.design import Design
from formulareg.design.response.response_types import TrialsResponse
from formulareg.design.rows.row_filter import UsedRows
from formulareg.runtime.arrays import Array


def has_survey_weights(design: Design) -> bool:
    """Return whether every response is 0, 1 or a level, and some weight is not an integer.

    Always False for a two-column response of successes and failures.
    """
    if design.rows.weights is None or isinstance(design.model_spec.response_type, TrialsResponse):
        return False
    proportion_count, fractional_count = design.reduce_without_columns(_count_fractions)
    return bool(fractional_count and not proportion_count)


def scale_to_effective_size(design: Design) -> Design:
    """Return `design` with weights that sum to Kish's effective sample size.

    That size is sum(w)**2 / sum(w**2), with sums over the observations.
    """
    weight_sum, squared_weight_sum = design.reduce_without_columns(_sum_weights)
    scale = design.rows.row_filter.weight_scale * weight_sum / squared_weight_sum
    row_filter = replace(design.rows.row_filter, weight_scale=float(scale))
    return replace(design, rows=UsedRows(design.rows.source, row_filter))


def _count_fractions(block: Block) -> Array:
    """Return the numbers of non-integer responses and of non-integer weights, of shape (2,)."""
    weights = block.observation_weights
    assert weights is not None
    is_fractional = np.abs(weights - np.rint(weights)) > 1e-9 * weights
    return np.array([np.count_nonzero(block.response % 1), np.count_nonzero(is_fractional)])


def _sum_weights(block: Block) -> Array:
    """Return sum(w) and sum(w**2) over the observations, of shape (2,)."""
    weights = block.observation_weights
    assert weights is not None
    return np.array([block.w.sum(), block.w @ weights])
