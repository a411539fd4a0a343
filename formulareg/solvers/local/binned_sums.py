"""Approximate Gaussian fits at the training points, accurate enough to compare bandwidths.

The points in a small cell share the kernel weight of their centroid, but keep their own predictor
values. Each fit is therefore still weighted least squares, for which the leave-one-out formula is
exact. In sparse regions every point is alone in its cell, so binning adds no error.
"""

from functools import partial

import numpy as np

from formulareg.runtime.threads import check_canceled
from formulareg.solvers.local.local_polynomial import LocalBasis, TrainingPoints, factorize_columns
from formulareg.solvers.local.tiled_sums import (
    CACHE_BLOCK_ELEMENTS,
    compute_distance_factors,
    find_points_in_radius,
    map_tiles,
)
from formulareg.type_aliases import FloatArray, IndexArray, MaskArray

_CELL_WIDTH = 0.7  # in bandwidths
_CUTOFF_RADIUS = 5.0  # in bandwidths; the kernel is 4e-6 there
_MAX_TILE_WIDTH = 1e4  # in bandwidths; the distances in a wider tile suffer cancellation
_CHUNK_SIZE = 4096
_MAX_TABLE_ELEMENTS = 2**25  # number of cells times number of column pairs
_PIVOT_RTOL = 1e-10  # smallest accurate pivot, relative to its diagonal entry
# For a pivot below this fraction of the mean weight, points beyond the cutoff are not negligible.
_MIN_RELATIVE_WEIGHT = 1e-3


def fit_by_cells(points: TrainingPoints, basis: LocalBasis) -> tuple[FloatArray, MaskArray]:
    """Approximate the fitted value and the unit-weight leverage at each training point.

    Returns the results, of shape (2, n_points), and a mask of shape (n_points,) of the usable
    ones. The mask is all False if the sums by cell would take too much memory.
    """
    cell_ids, centroids = _assign_cells(points)
    results = basis.allocate_results(len(points), full_output=False)
    is_accurate = np.zeros(len(points), bool)
    if centroids.shape[1] * len(basis.column_pairs) > _MAX_TABLE_ELEMENTS:
        return results, is_accurate
    columns = [*basis.evaluate_basis(points.coordinates, points.factor_values), points.y]
    cell_sums = np.column_stack(
        [
            np.bincount(cell_ids, points.weights * columns[a] * columns[b])
            for a, b in basis.column_pairs
        ]
    )
    sums = np.zeros(cell_sums.shape[::-1])
    compute_tile_sums = partial(_compute_kernel_sums, centroids, cell_sums)
    for tile, tile_sums in map_tiles(compute_tile_sums, centroids, len(cell_sums), _MAX_TILE_WIDTH):
        sums[:, tile] = tile_sums
    min_weight = _MIN_RELATIVE_WEIGHT * points.weights.mean()
    for start in range(0, len(points), _CHUNK_SIZE):
        row_slice = slice(start, start + _CHUNK_SIZE)
        results[:, row_slice], pivots, diagonal = basis.solve(
            sums.take(cell_ids[row_slice], axis=1),
            None,
            points.coordinates[:, row_slice],
            points.factor_values[:, row_slice],
        )
        is_accurate[row_slice] = (pivots > _PIVOT_RTOL * diagonal + min_weight).all(axis=0)
    return results, is_accurate


def _assign_cells(points: TrainingPoints) -> tuple[IndexArray, FloatArray]:
    """Return each point's cell index, and the weighted centroids, of shape (n_axes, n_cells).

    The cells are sorted along the first axis.
    """
    cell_ids = factorize_columns(np.floor(points.coordinates / _CELL_WIDTH))
    coordinate_sums = np.array(
        [np.bincount(cell_ids, axis * points.weights) for axis in points.coordinates], float
    )
    centroids = coordinate_sums / np.bincount(cell_ids, points.weights)
    order = np.argsort(centroids[0])
    return np.argsort(order)[cell_ids], centroids.take(order, axis=1)


def _compute_kernel_sums(
    centroids: FloatArray, cell_sums: FloatArray, tile: IndexArray
) -> FloatArray:
    """Return the kernel-weighted totals of `cell_sums` at `tile`, of shape (n_pairs, n_tile)."""
    tile_centroids = centroids[:, tile]
    center = tile_centroids.mean(axis=1, keepdims=True)
    neighbor_indices = find_points_in_radius(centroids, tile_centroids, _CUTOFF_RADIUS)
    query_factor, point_factor = compute_distance_factors(
        tile_centroids - center, centroids.take(neighbor_indices, axis=1) - center
    )
    query_factor *= -0.5
    sums, chunk_size = np.zeros((len(tile), cell_sums.shape[1])), CACHE_BLOCK_ELEMENTS // len(tile)
    for start in range(0, len(neighbor_indices), chunk_size):
        check_canceled()
        weights = query_factor @ point_factor[:, start : start + chunk_size]
        sums += np.exp(weights, out=weights) @ cell_sums.take(
            neighbor_indices[start : start + chunk_size], axis=0
        )
    return sums.T
