"""Iterative refinement, with residuals and gradients in about twice the working precision."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from formulareg.design.blocks import Block
from formulareg.linalg.cholesky import EPS, MAX_SAFE_GROWTH, Factorization
from formulareg.linalg.extended_precision import (
    multiply_compensated,
    round_up_to_power_of_two,
    split_mantissas,
)
from formulareg.type_aliases import FloatArray

_MAX_ITERATIONS = 5

# The residual sum of squares and the addends of the gradient; see `_compute_residual_sums`.
type _ResidualSums = tuple[float, list[FloatArray]]


def refine_solution(
    factorization: Factorization,
    intercept: float,
    means: FloatArray | None,
    total_weight: float,
    reduce: Callable[[Callable[[Block], _ResidualSums]], _ResidualSums],
) -> tuple[float, FloatArray, float]:
    """Return the intercept, slopes and residual sum of squares after iterative refinement.

    Each iteration makes one pass over the rows and solves for a correction with `factorization`.

    Parameters
    ----------
    factorization : Factorization
        Provides the initial slopes, of shape (n_columns,), and the inverse Cholesky factor.
    intercept : float
        The initial intercept.
    means : ndarray of shape (n_columns,) or None
        The weighted column means, or None if the model has no intercept.
    total_weight : float
        The sum of the weights.
    reduce : callable
        Applies a function to every block and merges the results.
    """
    slopes, inverse_cholesky = factorization.slopes, factorization.inverse_cholesky
    # An upper bound on the factor by which each iteration multiplies the error.
    contraction = min(1e-3, 10 * EPS * max(factorization.growth_factor, MAX_SAFE_GROWTH**2))
    for _ in range(_MAX_ITERATIONS):
        ssr, partial_sums = reduce(
            partial(_compute_residual_sums, np.concatenate([-slopes, [1, -intercept]]))
        )
        sums = np.array([math.fsum(column) for column in np.transpose(partial_sums).tolist()])
        gradient, mean_residual = sums[:-2], 0.0 if means is None else sums[-1] / total_weight
        whitened_gradient = (
            gradient if means is None else gradient - means * sums[-1]
        ) @ inverse_cholesky
        step = inverse_cholesky @ whitened_gradient
        slopes = slopes + step
        intercept += 0.0 if means is None else mean_residual - float(means @ step)
        ssr -= mean_residual * sums[-1] + whitened_gradient @ whitened_gradient
        if (np.abs(step) * contraction <= EPS * np.abs(slopes)).all():
            break
    return intercept, slopes, max(float(ssr), 0.0)


def _compute_residual_sums(coefficients: FloatArray, block: Block) -> _ResidualSums:
    """Return the weighted residual sum of squares of `block`, and three addends of A'Wr.

    A has the design columns, the response and a constant, and r is `A @ coefficients`. The
    addends, each of shape (n_columns + 2,), stay separate so that the caller can sum them exactly.
    """
    values = np.vstack([block.values, np.ones(len(block))])
    # Leaves enough bits to sum products of slices exactly along either axis.
    bit_count = (52 - max(values.shape).bit_length()) // 2
    scales = round_up_to_power_of_two(np.maximum(values.max(axis=1), -values.min(axis=1)))
    values *= 1 / scales[:, None]
    slices = split_mantissas(values, bit_count)
    high, low = multiply_compensated(coefficients * scales, slices, bit_count)
    weighted_residuals = high if block.weights is None else high * block.weights
    gradient_high, gradient_low = multiply_compensated(
        weighted_residuals, [mantissa_slice.T for mantissa_slice in slices], bit_count
    )
    gradient_correction = values @ (low if block.weights is None else low * block.weights)
    return float(weighted_residuals @ high), [
        gradient_high * scales,
        gradient_low * scales,
        gradient_correction * scales,
    ]
