"""Error-free transformations for matrix products in about twice the working precision."""

import numpy as np

from formulareg.type_aliases import FloatArray


def round_up_to_power_of_two(magnitude: FloatArray | float) -> FloatArray:
    """Return the smallest power of two above `magnitude`, elementwise (1 for zero).

    Scaling by a power of two introduces no rounding error.
    """
    return np.ldexp(1.0, np.frexp(magnitude)[1])


def split_mantissas(values: FloatArray, bit_count: int) -> list[FloatArray]:
    """Split `values`, of magnitude below 1, into three arrays that sum to it exactly.

    The first two hold successive groups of `bit_count` bits, and the third holds the remainder.
    A dot product of n elements from the first two has no rounding error if
    `2 * bit_count + log2(n) <= 52` (Ozaki, Ogita, Oishi and Rump, 2012).
    """
    slices = []
    for depth in (1, 2):
        # Adding and subtracting `shift` rounds to a multiple of 2 ** -(bit_count * depth).
        shift = 1.5 * 2.0 ** (52 - bit_count * depth)
        mantissa_slice = values + shift
        mantissa_slice -= shift
        slices.append(mantissa_slice)
        values = values - mantissa_slice
    return [*slices, values]


def multiply_compensated(
    vector: FloatArray, slices: list[FloatArray], bit_count: int
) -> tuple[FloatArray, FloatArray]:
    """Compute `vector @ sum(slices)` in about twice the working precision.

    `vector` has shape (n,), and `slices` is an (n, m) matrix split by `split_mantissas` with the
    same `bit_count`. Returns the rounded product and its rounding error, each of shape (m,).
    """
    scale = round_up_to_power_of_two(np.abs(vector).max())
    vector_slices = np.array(split_mantissas(vector / scale, bit_count))
    high_products, middle_products, low_products = (
        vector_slices @ mantissa_slice for mantissa_slice in slices
    )
    high, low = _compute_two_sum(high_products[0], high_products[1] + middle_products[0])
    high, low = _compute_two_sum(
        high,
        low
        + (high_products[2] + middle_products[1] + middle_products[2] + low_products.sum(axis=0)),
    )
    return high * scale, low * scale


def _compute_two_sum(a: FloatArray, b: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return `a + b` and the exact rounding error of that addition (Knuth's TwoSum)."""
    total = a + b
    b_virtual = total - a
    return total, (a - (total - b_virtual)) + (b - b_virtual)
