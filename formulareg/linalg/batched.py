"""Linear algebra on many small matrices, stored with the matrix index last.

An array of shape (size, size, n_matrices) makes each step one vectorized operation on long rows,
which is several times faster than the stacks of `np.linalg`.
"""

import numpy as np

from formulareg.type_aliases import FloatArray

_ZERO_PIVOT_RTOL = 1e-13


def factorize_batch(matrices: FloatArray) -> FloatArray:
    """Return the lower Cholesky factors of positive semidefinite `matrices`, in the same shape.

    Where a pivot is only rounding error, its column of the factor is zero.
    """
    factors = np.zeros_like(matrices)
    for index in range(len(matrices)):
        column = matrices[index:, index]
        if index:
            column = column - np.einsum(
                "ikm,km->im", factors[index:, :index], factors[index, :index]
            )
        is_positive = column[0] > _ZERO_PIVOT_RTOL * matrices[index, index]
        factors[index:, index] = column / np.sqrt(np.where(is_positive, column[0], np.inf))
    return factors


def solve_lower_batch(factors: FloatArray, vectors: FloatArray) -> FloatArray:
    """Solve L x = b for each lower triangular L in `factors`, of shape (size, size, n_matrices).

    `vectors` and the result have shape (..., size, n_matrices). An unknown with a zero pivot is 0.
    """
    solutions = np.empty(vectors.shape)
    for index, row in enumerate(factors):
        remainder = vectors[..., index, :]
        if index:
            remainder = remainder - np.einsum(
                "km,...km->...m", row[:index], solutions[..., :index, :]
            )
        pivots = np.where(row[index], row[index], np.inf)
        np.divide(remainder, pivots, out=solutions[..., index, :])
    return solutions


def solve_upper_batch(factors: FloatArray, vectors: FloatArray) -> FloatArray:
    """Solve L' x = b, with the arguments of `solve_lower_batch`."""
    reversed_transposes = factors.transpose(1, 0, 2)[::-1, ::-1]
    return solve_lower_batch(reversed_transposes, vectors[..., ::-1, :])[..., ::-1, :]


def sum_outer_batch(vectors: FloatArray) -> FloatArray:
    """Return the sum of v v' over `vectors` of shape (k, size, n_matrices), as (size, size)."""
    return np.asarray((vectors @ vectors.transpose(0, 2, 1)).sum(axis=0))


def combine_batch(weights: FloatArray, vectors: FloatArray) -> FloatArray:
    """Return the combinations `weights`, (n_combinations, k), of `vectors` of shape (k, ...)."""
    return np.asarray(weights @ vectors.reshape(len(vectors), -1)).reshape(-1, *vectors.shape[1:])
