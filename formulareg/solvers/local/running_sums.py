"""Tricube kernel sums along one axis in linear time, from cumulative sums.

On each side of a query the tricube is a polynomial, so the kernel sums are linear combinations of
power sums of the points, which are differences of cumulative sums. A group of nearby queries shares
one set of cumulative sums, taken about its center.
"""

from collections.abc import Iterator
from functools import cache
from math import comb

import numpy as np
from numpy.polynomial import Polynomial

from formulareg.runtime.progress import track_progress
from formulareg.solvers.local.local_polynomial import (
    FIRST_SLOPE_ROW,
    LocalBasis,
    LocalKernel,
    MomentKey,
    TrainingPoints,
    compute_error_amplification,
)
from formulareg.type_aliases import FloatArray, IndexArray, MaskArray

_TRICUBE = Polynomial([1, 0, 0, -1]) ** 3
_MAX_RELATIVE_GROUP_WIDTH = 0.5  # in kernel radii; a wider group's power sums suffer cancellation
_MAX_DIRECT_QUERIES = 8  # direct summation is cheaper for a group of at most this size
_PIVOT_RTOL = 1e-6  # relative to the total weight in the sums; their error is about 1e-15 of that
# Smallest accurate kernel weight, relative to the same total. The variance depends on its square.
_MIN_RELATIVE_WEIGHT = 1e-3


def fit_by_running_sums(
    points: TrainingPoints,
    basis: LocalBasis,
    kernel: LocalKernel,
    queries: FloatArray,
    factor_values: FloatArray,
    full_output: bool,
) -> tuple[FloatArray, MaskArray]:
    """Fit sorted `queries`, of shape (1, n_queries), with a tricube kernel.

    Returns the results, of shape (n_outputs, n_queries), and a mask of shape (n_queries,) of those
    that were computed and are accurate. The caller must refit the others.
    """
    x, query_x = points.coordinates[0], queries[0]
    radii = (
        _compute_kth_neighbor_distance(x, query_x, kernel.neighbor_count) * kernel.radius_multiplier
    )
    # The indices in `x` of each window's start, query and stop, of shape (3, n_queries).
    bounds = np.searchsorted(x, [query_x - radii, query_x, query_x + radii])
    products = basis.compute_products(points)
    weighted_products = products * points.weights
    variance_products = products * points.variances if full_output else None
    results = basis.allocate_results(len(query_x), full_output)
    is_accurate = np.zeros(len(query_x), bool)
    with track_progress("Smoothing", len(query_x)) as advance:
        for query_slice in _iter_query_slices(query_x, radii):
            center = (query_x[query_slice][0] + query_x[query_slice][-1]) / 2
            scale = radii[query_slice].max()
            point_slice = slice(bounds[0, query_slice].min(), bounds[2, query_slice].max())
            scaled_queries = (query_x[query_slice] - center) / scale
            windows = _TricubeWindows(
                (x[point_slice] - center) / scale,
                scaled_queries,
                radii[query_slice] / scale,
                bounds[:, query_slice] - point_slice.start,
            )
            sums = windows.compute_kernel_sums(
                weighted_products[:, point_slice], basis.moment_keys, 1
            )
            squared_kernel_sums = None
            if variance_products is not None:
                squared_kernel_sums = windows.compute_kernel_sums(
                    variance_products[:, point_slice], basis.variance_moment_keys, 2
                )
            slice_results, pivots, diagonal = basis.solve(
                sums, squared_kernel_sums, scaled_queries[None], factor_values[:, query_slice]
            )
            slice_results[FIRST_SLOPE_ROW : FIRST_SLOPE_ROW + 1] /= scale
            results[:, query_slice] = slice_results
            total_weight = points.weights[point_slice].sum()
            amplification = compute_error_amplification(slice_results, diagonal)
            is_well_conditioned = pivots > _PIVOT_RTOL * total_weight * amplification
            is_accurate[query_slice] = is_well_conditioned.all(axis=0) & (
                diagonal[0] > _MIN_RELATIVE_WEIGHT * total_weight
            )
            advance(len(scaled_queries))
    return results, is_accurate


def _compute_kth_neighbor_distance(x: FloatArray, queries: FloatArray, k: int) -> FloatArray:
    """Return the distance from each query to its `k`-th nearest point in the sorted array `x`.

    The `k` nearest points are contiguous. Their window advances from start i to i + 1 when the
    query passes the midpoint of x[i] and x[i + k].
    """
    window_starts = np.searchsorted((x[:-k] + x[k:]) / 2, queries)
    return np.asarray(np.maximum(queries - x[window_starts], x[window_starts + k - 1] - queries))


def _iter_query_slices(queries: FloatArray, radii: FloatArray) -> Iterator[slice]:
    """Yield slices of queries that are close relative to their `radii`, omitting small groups."""
    start = 0
    while start < len(queries):
        stop = int(
            queries.searchsorted(queries[start] + _MAX_RELATIVE_GROUP_WIDTH * radii[start], "right")
        )
        if stop - start > _MAX_DIRECT_QUERIES:
            yield slice(start, stop)
        start = stop


class _TricubeWindows:
    """The left and right kernel windows of a group of queries, centered and scaled.

    `bounds`, of shape (3, n_queries), holds the indices in `x` of each start, query and stop.
    """

    def __init__(
        self, x: FloatArray, queries: FloatArray, radii: FloatArray, bounds: IndexArray
    ) -> None:
        self._x, self._queries, self._radii = x, queries, radii
        # Cumulative sums are needed only at `bounds`, so each segment between two is summed first.
        is_segment_start = np.zeros(len(x) + 1, bool)
        is_segment_start[0] = is_segment_start[bounds] = True
        self._segment_starts = np.flatnonzero(is_segment_start[:-1])
        self._bound_indices = (is_segment_start.cumsum() - 1)[bounds]

    def compute_kernel_sums(
        self, values: FloatArray, moment_keys: list[MomentKey], exponent: int
    ) -> FloatArray:
        """Return the sums about the group's center, weighted by the tricube to the `exponent`.

        `values` has shape (n_products, n_points), and the result (n_moments, n_queries).
        """
        expansions = _expand_tricube(exponent)
        term_count = expansions.shape[1]
        # The kernel's coefficients as a polynomial in x, of shape (2, n_terms, n_queries).
        polynomials = expansions @ _compute_powers(-self._queries / self._radii, term_count)
        polynomials *= _compute_powers(1 / self._radii, term_count)
        moment_sums = {}
        for product_index in {product_index for _, product_index in moment_keys}:
            powers = {
                power for (power,), moment_product in moment_keys if moment_product == product_index
            }
            power_sums = self._compute_power_sums(values[product_index], term_count + max(powers))
            for power in powers:
                shifted_sums = power_sums[:, power : power + term_count]
                moment_sums[power, product_index] = np.einsum(
                    "sjq,sjq->q", polynomials, shifted_sums
                )
        return np.array(
            [moment_sums[power, product_index] for (power,), product_index in moment_keys]
        )

    def _compute_power_sums(self, values: FloatArray, power_count: int) -> FloatArray:
        """Return each window's sums of `values` * x^k, of shape (2, `power_count`, n_queries)."""
        power_sums = np.empty((2, power_count, len(self._queries)))
        cumulative_sums, terms = np.zeros(len(self._segment_starts) + 1), values.copy()
        for power in range(power_count):
            np.add.reduceat(terms, self._segment_starts).cumsum(out=cumulative_sums[1:])
            sums_at_bounds = cumulative_sums.take(self._bound_indices)
            np.subtract(sums_at_bounds[1:], sums_at_bounds[:-1], out=power_sums[:, power])
            terms *= self._x
        return power_sums


def _compute_powers(x: FloatArray, power_count: int) -> FloatArray:
    """Return x^k for k = 0, 1, ..., of shape (`power_count`, len(x))."""
    powers = np.ones((power_count, len(x)))
    for power in range(1, power_count):
        np.multiply(powers[power - 1], x, out=powers[power])
    return powers


@cache
def _expand_tricube(exponent: int) -> FloatArray:
    """Return the coefficients of u^j v^k in tricube(u + v)^`exponent`, indexed by [side, j, k].

    Side 0 is the left, where u + v < 0.
    """
    right_coefficients = np.asarray((_TRICUBE**exponent).coef, float)
    term_count = len(right_coefficients)
    left_coefficients = right_coefficients * (-1) ** np.arange(term_count)
    expansions = np.zeros((2, term_count, term_count))
    for j in range(term_count):
        for k in range(term_count - j):
            expansions[:, j, k] = comb(j + k, j) * np.array(
                [left_coefficients[j + k], right_coefficients[j + k]]
            )
    return expansions
