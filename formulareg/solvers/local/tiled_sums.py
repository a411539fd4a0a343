"""Direct kernel sums for tiles of nearby queries, which share neighbors and matrix products."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from formulareg.runtime.threads import check_canceled, map_parallel
from formulareg.solvers.local.local_polynomial import (
    LocalBasis,
    LocalKernel,
    TrainingPoints,
    apply_tricube,
    compute_error_amplification,
)
from formulareg.type_aliases import FloatArray, IndexArray, MaskArray

_MAX_TILE_QUERIES = 256
CACHE_BLOCK_ELEMENTS = 2**16
_GAUSSIAN_CUTOFF_RADIUS = 9.5  # in bandwidths; the kernel is 3e-20 there
_MAX_TILE_WIDTH = 40.0  # in bandwidths; the sums of a wider tile suffer cancellation
_PIVOT_RTOL = 1e-5  # smallest accurate pivot, relative to its diagonal entry
_MIN_THREADED_PAIRS = 5_000_000  # number of queries times number of points


def fit_by_tiles(
    points: TrainingPoints,
    basis: LocalBasis,
    kernel: LocalKernel,
    queries: FloatArray,
    factor_values: FloatArray,
    full_output: bool,
) -> tuple[FloatArray, MaskArray]:
    """Fit `queries` by direct summation, for a Gaussian or tricube kernel.

    Returns the results, of shape (n_outputs, n_queries), and a mask of shape (n_queries,) of the
    accurate ones. The caller must refit the others.
    """
    fit = partial(_fit_tile, points, basis, kernel, queries, factor_values, full_output)
    max_width = _MAX_TILE_WIDTH if kernel.name == "gaussian" else np.inf
    results = basis.allocate_results(queries.shape[1], full_output)
    is_accurate = np.zeros(queries.shape[1], bool)
    for tile, tile_results in map_tiles(fit, queries, len(points), max_width):
        results[:, tile], is_accurate[tile] = tile_results
    return results, is_accurate


def map_tiles[T](
    task: Callable[[IndexArray], T], queries: FloatArray, point_count: int, max_width: float
) -> Iterator[tuple[IndexArray, T]]:
    """Return an iterator of `(tile, task(tile))` over the tiles that `iter_tiles` yields.

    The tasks run in parallel if the number of queries times `point_count` is large.
    """
    tiles = list(iter_tiles(queries, np.arange(queries.shape[1]), max_width))
    should_parallelize = queries.shape[1] * point_count > _MIN_THREADED_PAIRS
    tile_results = (
        map_parallel(task, tiles, "Smoothing") if should_parallelize else map(task, tiles)
    )
    return zip(tiles, tile_results, strict=True)


def iter_tiles(
    queries: FloatArray, query_indices: IndexArray, max_width: float = np.inf
) -> Iterator[IndexArray]:
    """Yield tiles: subsets of `query_indices` that span at most `max_width` along every axis.

    `queries`, of shape (n_axes, n_queries), is split recursively at the median of the widest axis.
    A group of at most 16 queries that is still too wide shares too little work, and is omitted.
    """
    tile_queries = queries[:, query_indices]
    extents = np.ptp(tile_queries, axis=1)
    if len(query_indices) <= _MAX_TILE_QUERIES and extents.max() <= max_width:
        yield query_indices
    elif len(query_indices) > 16:
        order = np.argpartition(tile_queries[extents.argmax()], len(query_indices) // 2)
        for half_indices in np.array_split(query_indices[order], 2):
            yield from iter_tiles(queries, half_indices, max_width)


def _find_tile_neighbors(
    points: TrainingPoints, kernel: LocalKernel, queries: FloatArray, center: FloatArray
) -> tuple[IndexArray, int]:
    """Return the indices of the points that may have weight in a tile, and an inner count.

    The inner points come first, and are among the nearest neighbors of every query by the triangle
    inequality. The count is 0 for a Gaussian kernel.
    """
    if kernel.name != "gaussian":
        distances = np.linalg.norm(points.coordinates - center, axis=0)
        tile_radius = np.linalg.norm(queries - center, axis=0).max()
        kth = kernel.neighbor_count - 1
        kernel_radius = np.partition(distances, kth)[kth]
        is_inner = distances < kernel_radius - 2 * tile_radius
        is_outer = ~is_inner & (
            distances <= (kernel_radius + tile_radius) * kernel.radius_multiplier + tile_radius
        )
        return np.r_[np.flatnonzero(is_inner), np.flatnonzero(is_outer)], int(is_inner.sum())
    return find_points_in_radius(points.coordinates, queries, _GAUSSIAN_CUTOFF_RADIUS), 0


def find_points_in_radius(
    coordinates: FloatArray, queries: FloatArray, radius: float
) -> IndexArray:
    """Return the indices of the points within `radius` of the bounding box of `queries`.

    `coordinates` has shape (n_axes, n_points), and must be sorted along the first axis.
    """
    low, high = queries.min(axis=1, keepdims=True), queries.max(axis=1, keepdims=True)
    start, stop = np.searchsorted(coordinates[0], [low[0, 0] - radius, high[0, 0] + radius])
    offsets = coordinates[:, start:stop] - np.clip(coordinates[:, start:stop], low, high)
    return np.asarray(start + np.flatnonzero(np.einsum("ij,ij->j", offsets, offsets) < radius**2))


def compute_distance_factors(
    queries: FloatArray, points: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return two matrices whose product is the squared distances, as |q|^2 - 2 q.x + |x|^2.

    `queries` and `points` have one row per axis. The factors have shapes (n_queries, n_axes + 2)
    and (n_axes + 2, n_points).
    """
    query_factor = [
        np.einsum("ij,ij->j", queries, queries),
        -2 * queries,
        np.ones(queries.shape[1]),
    ]
    point_factor = [np.ones(points.shape[1]), points, np.einsum("ij,ij->j", points, points)]
    return np.vstack(query_factor).T.copy(), np.vstack(point_factor)


def _fit_tile(
    points: TrainingPoints,
    basis: LocalBasis,
    kernel: LocalKernel,
    queries: FloatArray,
    factor_values: FloatArray,
    full_output: bool,
    tile: IndexArray,
) -> tuple[FloatArray, MaskArray]:
    """Return the results and accuracy mask of the queries at `tile`, from sums about their mean."""
    tile_queries = queries[:, tile]
    center = tile_queries.mean(axis=1, keepdims=True)
    neighbor_indices, inner_count = _find_tile_neighbors(points, kernel, tile_queries, center)
    offsets = points.coordinates.take(neighbor_indices, axis=1) - center
    query_offsets = tile_queries - center
    columns = np.vstack(
        [
            basis.evaluate_basis(offsets, points.factor_values[:, neighbor_indices]),
            points.y[neighbor_indices],
        ]
    )
    query_factor, point_factor = compute_distance_factors(query_offsets, offsets)
    with np.errstate(all="ignore"):
        squared_radii = None
        if kernel.name != "gaussian":
            squared_radii = _compute_squared_radii(
                replace(kernel, neighbor_count=kernel.neighbor_count - inner_count),
                query_factor,
                point_factor[:, inner_count:],
            )
        scaled_query_factor = (
            -0.5 * query_factor if squared_radii is None else query_factor / squared_radii
        )
        first_indices, second_indices = np.transpose(basis.column_pairs)
        is_predictor_pair = second_indices < len(basis)
        sums = np.zeros((len(tile), len(first_indices)))
        squared_kernel_sums = np.zeros((len(tile), is_predictor_pair.sum()))
        chunk_size = max(CACHE_BLOCK_ELEMENTS // len(tile), 256)
        for start in range(0, len(neighbor_indices), chunk_size):
            check_canceled()
            chunk = slice(start, start + chunk_size)
            products = columns[first_indices, chunk] * columns[second_indices, chunk]
            weights = scaled_query_factor @ point_factor[:, chunk]
            weights = (
                np.exp(weights, out=weights) if squared_radii is None else apply_tricube(weights)
            )
            sums += weights @ (products * points.weights[neighbor_indices[chunk]]).T
            if full_output:
                np.square(weights, out=weights)
                squared_kernel_sums += (
                    weights
                    @ (products[is_predictor_pair] * points.variances[neighbor_indices[chunk]]).T
                )
        tile_results, pivots, diagonal = basis.solve(
            sums.T.copy(),
            squared_kernel_sums.T if full_output else None,
            query_offsets,
            factor_values[:, tile],
        )
        error_amplification = compute_error_amplification(tile_results, diagonal)
    is_accurate = (pivots > _PIVOT_RTOL * diagonal * error_amplification).all(axis=0)
    if squared_radii is not None:
        # Rounding error in the distances must be small relative to the radius, and some points
        # must lie well inside it.
        has_accurate_distances = squared_radii[:, 0] > 1e-4 * query_factor[:, 0]
        has_weight = diagonal[0] > 1e-6 * points.weights[neighbor_indices].max()
        return tile_results, is_accurate & has_accurate_distances & has_weight
    # The pivots must be large enough for the points beyond the cutoff to be negligible.
    truncation_bound = 1e-6 * points.weights.mean() * (len(points) - len(neighbor_indices)) ** 0.5
    # Leave fits that depend on such small relative weights to `fit_pointwise`.
    truncation_bound += 1e-18 * diagonal[0]
    has_large_pivots = (pivots > truncation_bound).all(axis=0)
    return tile_results, is_accurate & has_large_pivots & (diagonal[0] > 1e-100)


def _compute_squared_radii(
    kernel: LocalKernel, query_factor: FloatArray, point_factor: FloatArray
) -> FloatArray:
    """Return the squared kernel radii, of shape (n_queries, 1), from `compute_distance_factors`."""
    chunk_size = max(CACHE_BLOCK_ELEMENTS // point_factor.shape[1], 1)
    return np.vstack(
        [
            kernel.compute_squared_radii(query_factor[i : i + chunk_size] @ point_factor)
            for i in range(0, len(query_factor), chunk_size)
        ]
    )
