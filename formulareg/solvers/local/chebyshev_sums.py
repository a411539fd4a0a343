"""Gaussian kernel sums along one axis in linear time, by Chebyshev interpolation.

Between two boxes at most one bandwidth wide, the kernel equals its Chebyshev interpolant to
rounding error. As in a single-level fast multipole method, the points of each source box are
reduced to moments, which are translated into a Chebyshev series for each target box of queries.
"""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from formulareg.solvers.local.local_polynomial import LocalBasis, MomentKey, TrainingPoints
from formulareg.type_aliases import FloatArray, IndexArray, MaskArray

_NODE_COUNT = 17
_CUTOFF_BOXES = 10  # on each side; the kernel is below 1e-21 beyond them
_CHUNK_SIZE = 8192
_PIVOT_RTOL = 1e-6  # relative to the magnitude of a sum's terms; its error is about 1e-15 of that


def fit_by_boxes(
    points: TrainingPoints,
    basis: LocalBasis,
    queries: FloatArray,
    factor_values: FloatArray,
    full_output: bool,
) -> tuple[FloatArray, MaskArray]:
    """Fit sorted `queries`, of shape (1, n_queries), with a Gaussian kernel.

    Returns the results, of shape (n_outputs, n_queries), and a mask of shape (n_queries,) of the
    accurate ones. The caller must refit the others.
    """
    x = points.coordinates[0]
    box_width = min(1.0, float(x[-1] - x[0])) or 1.0
    sources = _ChebyshevBoxes((x - x[0]) / box_width)
    targets = _ChebyshevBoxes((queries[0] - x[0]) / box_width)
    products = basis.compute_products(points)

    def compute_series(
        weights: FloatArray, moment_keys: list[MomentKey], gamma: float
    ) -> tuple[FloatArray, FloatArray]:
        """Return the series and magnitudes of `_translate_moments`, for exp(-`gamma` d^2)."""
        requested_moments = [(power, product) for (power,), product in moment_keys]
        box_moments = sources.compute_moments(weights * products)
        return _translate_moments(
            box_moments, sources.ids, targets.ids, requested_moments, gamma * box_width**2
        )

    coefficients, magnitudes = compute_series(points.weights, basis.moment_keys, 0.5)
    if full_output:
        variance_coefficients = compute_series(points.variances, basis.variance_moment_keys, 1.0)[0]
        coefficients = np.concatenate([coefficients, variance_coefficients], axis=1)
    min_pivots = _PIVOT_RTOL * magnitudes[2 * np.array(list(map(len, basis.monomials)))]
    results, accurate_masks = [], []
    for query_slice, values, box_indices in targets.evaluate_series(coefficients):
        squared_kernel_sums = values[len(basis.column_pairs) :] if full_output else None
        chunk_results, pivots, _ = basis.solve(
            values[: len(basis.column_pairs)],
            squared_kernel_sums,
            np.zeros((1, len(box_indices))),
            factor_values[:, query_slice],
        )
        chunk_results[3:4] /= box_width  # the slope, if present, was per box width
        results.append(chunk_results)
        accurate_masks.append((pivots > min_pivots.take(box_indices, axis=1)).all(axis=0))
    return np.hstack(results), np.concatenate(accurate_masks)


class _ChebyshevBoxes:
    """Sorted coordinates, grouped into unit boxes. `ids` holds the floor of each non-empty box."""

    def __init__(self, coordinates: FloatArray) -> None:
        box_ids = np.floor(coordinates)
        self._local_coordinates = 2 * (coordinates - box_ids) - 1
        is_first = np.r_[True, box_ids[1:] != box_ids[:-1]]
        self.ids, self._box_indices = box_ids[is_first], np.cumsum(is_first) - 1
        self._starts = [*np.flatnonzero(is_first).tolist(), len(coordinates)]

    def _iter_chunks(self) -> Iterator[tuple[slice, FloatArray, list[tuple[int, slice]]]]:
        """Yield each chunk's slice, its Chebyshev polynomials, and each box's slice within it."""
        for start in range(0, len(self._box_indices), _CHUNK_SIZE):
            row_slice = slice(start, start + _CHUNK_SIZE)
            boxes = range(self._box_indices[row_slice][0], self._box_indices[row_slice][-1] + 1)
            box_slices = [
                (box, slice(max(self._starts[box] - start, 0), self._starts[box + 1] - start))
                for box in boxes
            ]
            yield row_slice, _evaluate_chebyshev(self._local_coordinates[row_slice]), box_slices

    def compute_moments(self, values: FloatArray) -> FloatArray:
        """Return each box's sums of `values` * T_k, of shape (n_boxes, len(values), n_nodes)."""
        moments = np.zeros((len(self.ids), len(values), _NODE_COUNT))
        for row_slice, polynomials, box_slices in self._iter_chunks():
            chunk = values[:, row_slice]
            for box, box_slice in box_slices:
                moments[box] += chunk[:, box_slice] @ polynomials[:, box_slice].T
        return moments

    def evaluate_series(
        self, coefficients: FloatArray
    ) -> Iterator[tuple[slice, FloatArray, IndexArray]]:
        """Evaluate Chebyshev series with `coefficients` of shape (n_boxes, n_series, n_nodes).

        Yields each chunk's slice, its values of shape (n_series, n_chunk), and its box indices.
        """
        for row_slice, polynomials, box_slices in self._iter_chunks():
            yield (
                row_slice,
                np.hstack(
                    [coefficients[box] @ polynomials[:, box_slice] for box, box_slice in box_slices]
                ),
                self._box_indices[row_slice],
            )


def _evaluate_chebyshev(x: FloatArray) -> FloatArray:
    """Return the Chebyshev polynomials T_k(x), of shape (n_nodes, len(x))."""
    polynomials, two_x = np.empty((_NODE_COUNT, len(x))), 2 * x
    polynomials[0], polynomials[1] = 1, x
    for k in range(2, _NODE_COUNT):
        np.multiply(two_x, polynomials[k - 1], out=polynomials[k])
        polynomials[k] -= polynomials[k - 2]
    return polynomials


@lru_cache(maxsize=4)
def _build_translation_operators(gamma: float) -> tuple[FloatArray, FloatArray]:
    """Build the maps from source moments to target series for the kernel d^p exp(-gamma d^2).

    Returns the operators, of shape (5, n_box_offsets, n_nodes, n_nodes) for p = 0, ..., 4, and the
    kernel's magnitudes for the error estimate, of shape (5, n_box_offsets).
    """
    nodes = np.cos(np.pi * (np.arange(_NODE_COUNT) + 0.5) / _NODE_COUNT)
    box_offsets = np.arange(-_CUTOFF_BOXES, _CUTOFF_BOXES + 1)
    offsets = box_offsets[:, None, None] + (nodes[:, None] - nodes) / 2
    powers = np.array([offsets**power for power in range(5)])
    chebyshev_transform = _evaluate_chebyshev(nodes) * (2 / _NODE_COUNT)
    chebyshev_transform[0] /= 2
    # The interpolant's relative error grows in the tails, so the magnitudes use a wider Gaussian.
    magnitudes = (np.abs(powers) * np.exp(-0.7 * gamma * offsets**2)).max(axis=(2, 3))
    kernel_values = powers * np.exp(-gamma * offsets**2)
    return chebyshev_transform @ kernel_values @ chebyshev_transform.T, magnitudes


def _translate_moments(
    moments: FloatArray,
    source_ids: FloatArray,
    target_ids: FloatArray,
    requested_moments: list[tuple[int, int]],
    gamma: float,
) -> tuple[FloatArray, FloatArray]:
    """Convert the `moments` of the source boxes into a Chebyshev series for each target box.

    `requested_moments` lists (power, product index) pairs. Returns the coefficients, of shape
    (n_targets, n_requested, n_nodes), and the magnitude of the sums of each power, of shape
    (5, n_targets), which scales their error.
    """
    operators, magnitudes = _build_translation_operators(gamma)
    neighbor_ids = target_ids[:, None] + np.arange(-_CUTOFF_BOXES, _CUTOFF_BOXES + 1)
    neighbor_indices = np.minimum(np.searchsorted(source_ids, neighbor_ids), len(source_ids) - 1)
    # Empty boxes refer to an appended box of zero moments.
    neighbor_indices[source_ids[neighbor_indices] != neighbor_ids] = len(source_ids)
    padded_moments = np.concatenate([moments, np.zeros_like(moments[:1])])
    coefficients = np.empty((len(target_ids), len(requested_moments), _NODE_COUNT))
    for product_index in range(moments.shape[1]):
        neighbor_moments = (
            padded_moments[:, product_index]
            .take(neighbor_indices, axis=0)
            .reshape(len(target_ids), -1)
        )
        for index, (power, moment_product) in enumerate(requested_moments):
            if moment_product == product_index:
                operator = operators[power].reshape(-1, _NODE_COUNT)
                coefficients[:, index] = neighbor_moments @ operator
    weights = padded_moments[:, 0, 0]
    # Allow for the points beyond the cutoff. Reject targets more than two boxes outside the data,
    # where the cutoff is too short if the boxes are narrower than one bandwidth.
    truncation_bounds = np.where(
        (target_ids < source_ids[0] - 2) | (target_ids > source_ids[-1] + 2),
        np.inf,
        1e-3 * weights.sum(),
    )
    return coefficients, magnitudes @ weights[neighbor_indices].T + truncation_bounds
