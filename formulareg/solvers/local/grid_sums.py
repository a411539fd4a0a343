"""Gaussian kernel sums along two or three axes in linear time, by convolution on a grid.

exp(-(x - q)^2 / 2) is proportional to the integral over g of exp(-(x - g)^2) exp(-(g - q)^2), which
a sum over evenly spaced nodes g gives to rounding error. Each point x is therefore spread onto the
grid once, and each query q gathers from it. Including the Hermite polynomial He_k(2 (g - q)) in the
gathering weights multiplies the kernel by (x - q)^k.

The grid is stored in boxes, which are allocated only near queries. The patch of a box is the block
of 3^n_axes boxes centered on it.
"""

from collections.abc import Iterator
from functools import partial, reduce
from itertools import product

import numpy as np

from formulareg.runtime.progress import track_progress
from formulareg.runtime.threads import check_canceled, map_parallel
from formulareg.solvers.local.local_polynomial import (
    LocalBasis,
    MomentKey,
    TrainingPoints,
    factorize_columns,
)
from formulareg.solvers.local.tiled_sums import iter_tiles
from formulareg.type_aliases import FloatArray, IndexArray, MaskArray

BoxIndex = tuple[int, ...]
PatchSlices = tuple[slice, ...]

_NODE_SPACING = 0.375  # in bandwidths; the sum is then within 2e-15 of the integral
_NODES_PER_BOX = 16  # per axis; a point's weight is at most 2e-16 outside the patch of its box
_BOX_WIDTH = _NODES_PER_BOX * _NODE_SPACING
# The node coordinates of a patch along one axis, relative to the lower corner of its central box.
_PATCH_NODES = (np.arange(-_NODES_PER_BOX, 2 * _NODES_PER_BOX) + 0.5) * _NODE_SPACING
_MAX_BATCH_ELEMENTS = 2**23
_MAX_BOX_INDEX = 1e6  # farther from the origin, offsets from the nodes lose too much precision
_MAX_GRID_ELEMENTS = 2**25
_PIVOT_RTOL = 1e-7  # relative to the magnitude of a sum's terms; its error is about 1e-16 of that
# The cost of a query and of a box by number of axes, in direct kernel evaluations.
_QUERY_COST = {2: 1000, 3: 7000}
_BOX_COST = {2: 100_000, 3: 400_000}


def fit_by_grid(
    points: TrainingPoints,
    basis: LocalBasis,
    queries: FloatArray,
    factor_values: FloatArray,
    full_output: bool,
) -> tuple[FloatArray, MaskArray]:
    """Fit the queries for which the grid is cheaper than direct summation.

    Returns the results, of shape (n_outputs, n_queries), and a mask of shape (n_queries,) of those
    that were computed and are accurate. The caller must refit the others.
    """
    results = basis.allocate_results(queries.shape[1], full_output)
    is_accurate = np.zeros(queries.shape[1], bool)
    query_indices, neighborhood_weights = _select_grid_queries(points, basis, queries)
    if not len(query_indices):
        return results, is_accurate
    grid_queries, products = queries[:, query_indices], basis.compute_products(points)
    sums = _compute_kernel_sums(
        points.coordinates, products * points.weights, grid_queries, basis.moment_keys
    )
    squared_kernel_sums = None
    if full_output:  # the squared kernel is a Gaussian of bandwidth 1 / sqrt(2)
        sqrt_two, moment_keys = 2**0.5, basis.variance_moment_keys
        squared_kernel_sums = _compute_kernel_sums(
            points.coordinates * sqrt_two,
            products * points.variances,
            grid_queries * sqrt_two,
            moment_keys,
        )
        squared_kernel_sums /= [[sqrt_two ** sum(powers)] for powers, _ in moment_keys]
    # The grid's error in a sum grows about eightfold with each power of the offset.
    error_growth = np.array([[64.0 ** len(axes)] for axes in basis.monomials])
    magnitudes = neighborhood_weights + 10 * error_growth * sums[0]
    results[:, query_indices], pivots, _ = basis.solve(
        sums, squared_kernel_sums, np.zeros_like(grid_queries), factor_values[:, query_indices]
    )
    is_accurate[query_indices] = (pivots > _PIVOT_RTOL * magnitudes).all(axis=0)
    return results, is_accurate


def _group_by_box(coordinates: FloatArray) -> dict[BoxIndex, IndexArray]:
    """Map each non-empty box to the indices of the `coordinates` inside it."""
    corners = np.floor(coordinates / _BOX_WIDTH)
    box_ids = factorize_columns(corners)
    index_groups = np.split(
        np.argsort(box_ids, kind="stable"), np.cumsum(np.bincount(box_ids))[:-1]
    )
    return {tuple(map(int, corners[:, indices[0]])): indices for indices in index_groups}


def _iter_neighbor_boxes(box: BoxIndex, radius: int = 1) -> Iterator[BoxIndex]:
    return product(*(range(corner - radius, corner + radius + 1) for corner in box))


def _select_grid_queries(
    points: TrainingPoints, basis: LocalBasis, queries: FloatArray
) -> tuple[IndexArray, FloatArray]:
    """Return the indices of the queries worth fitting on the grid, and the weight near each.

    That weight is the total within two boxes of the query's box. Both arrays are empty if the
    saving does not cover the cost of spreading the points, or if the grid would be too large.
    """
    empty_result = np.zeros(0, int), np.zeros(0)
    query_cost, box_cost = _QUERY_COST[len(queries)], _BOX_COST[len(queries)]
    spreading_cost = len(points) * query_cost / 2
    if queries.shape[1] * (len(points) - query_cost) < spreading_cost:
        return empty_result
    max_box_point_count = np.bincount(
        factorize_columns(np.floor(points.coordinates / _BOX_WIDTH))
    ).max()
    if max_box_point_count * 3 ** len(queries) < query_cost:
        return empty_result
    sources = _group_by_box(points.coordinates)
    box_weights = {box: points.weights[indices].sum() for box, indices in sources.items()}
    required_boxes: set[BoxIndex] = set()
    selected_indices, neighborhood_weights, total_saving = [], [], 0.0
    for box, indices in _group_by_box(queries).items():
        if len(indices) * len(points) < box_cost or max(map(abs, box)) > _MAX_BOX_INDEX:
            continue
        neighbor_count = sum(
            len(sources.get(neighbor, ())) for neighbor in _iter_neighbor_boxes(box)
        )
        if (box_saving := len(indices) * (neighbor_count - query_cost) - box_cost) > 0:
            total_saving += box_saving
            selected_indices.append(indices)
            required_boxes.update(_iter_neighbor_boxes(box))
            weight = sum(box_weights.get(neighbor, 0) for neighbor in _iter_neighbor_boxes(box, 2))
            neighborhood_weights.append(np.full(len(indices), weight))
    element_count = (
        len(required_boxes)
        * _NODES_PER_BOX ** len(queries)
        * len({row for _, row in basis.moment_keys})
    )
    if total_saving <= spreading_cost or element_count > _MAX_GRID_ELEMENTS:
        return empty_result
    return np.concatenate(selected_indices), np.concatenate(neighborhood_weights)


def _compute_kernel_sums(
    coordinates: FloatArray, values: FloatArray, queries: FloatArray, moment_keys: list[MomentKey]
) -> FloatArray:
    """Return the Gaussian kernel sums, of shape (n_moments, n_queries).

    For the key (powers, row) and query q, this is the sum over the points x of
    values[row] * exp(-|x - q|^2 / 2) * prod((x - q)^powers).
    """
    used_rows = sorted({row for _, row in moment_keys})
    moment_keys = [(powers, used_rows.index(row)) for powers, row in moment_keys]
    targets = _group_by_box(queries)
    grid = _spread_to_grid(
        coordinates,
        values[used_rows],
        {neighbor for box in targets for neighbor in _iter_neighbor_boxes(box)},
    )
    gather = partial(_gather_from_grid, grid, queries, moment_keys)
    sums = np.empty((len(moment_keys), queries.shape[1]))
    sums_by_box = map_parallel(gather, list(targets.items()), "Smoothing")
    for query_indices, box_sums in zip(targets.values(), sums_by_box, strict=True):
        sums[:, query_indices] = box_sums
    sums *= (_NODE_SPACING * np.sqrt(2 / np.pi)) ** len(coordinates)
    return sums


def _iter_patch_slices(box: BoxIndex) -> Iterator[tuple[BoxIndex, PatchSlices]]:
    """Yield each box in the patch of `box`, with the slices that select it from a patch array."""
    axis_slices = [slice(step * _NODES_PER_BOX, (step + 1) * _NODES_PER_BOX) for step in range(3)]
    return zip(
        _iter_neighbor_boxes(box), product([slice(None)], *[axis_slices] * len(box)), strict=True
    )


def _iter_windows(
    box: BoxIndex, coordinates: FloatArray
) -> Iterator[tuple[IndexArray, PatchSlices, list[FloatArray]]]:
    """Split the `coordinates` inside `box` into tiles, and yield the grid window of each.

    Each item holds the tile's indices, the patch slices within one box width of it, and for each
    axis the offsets from its points to those nodes, of shape (n_tile_points, n_nodes).
    """
    coordinates = coordinates - np.array(box, float)[:, None] * _BOX_WIDTH
    for tile in iter_tiles(coordinates, np.arange(coordinates.shape[1])):
        check_canceled()
        tile_coordinates = coordinates[:, tile]
        starts = _PATCH_NODES.searchsorted(tile_coordinates.min(axis=1) - _BOX_WIDTH)
        stops = _PATCH_NODES.searchsorted(tile_coordinates.max(axis=1) + _BOX_WIDTH)
        axis_slices = list(map(slice, starts, stops, strict=True))
        offsets = [
            _PATCH_NODES[axis_slice] - axis[:, None]
            for axis_slice, axis in zip(axis_slices, tile_coordinates, strict=True)
        ]
        yield tile, (slice(None), *axis_slices), offsets


def _spread_to_grid(
    coordinates: FloatArray, values: FloatArray, boxes: set[BoxIndex]
) -> dict[BoxIndex, FloatArray]:
    """Return the sums of `values` * exp(-|x - g|^2) over the points x, at each node g of `boxes`.

    Each box has an array of shape (len(values), n_nodes, ..., n_nodes).
    """
    grid = {box: np.zeros((len(values), *[_NODES_PER_BOX] * len(coordinates))) for box in boxes}
    sources = [
        source
        for source in _group_by_box(coordinates).items()
        if not boxes.isdisjoint(_iter_neighbor_boxes(source[0]))
    ]
    batch_size = max(
        _MAX_BATCH_ELEMENTS // (len(values) * len(_PATCH_NODES) ** len(coordinates)), 2
    )
    with track_progress("Smoothing", len(sources)) as advance:
        for start in range(0, len(sources), batch_size):
            batch = sources[start : start + batch_size]
            patches = map_parallel(partial(_compute_patch, coordinates, values), batch, "Smoothing")
            for (box, _), patch in zip(batch, patches, strict=True):
                for neighbor_box, patch_slices in _iter_patch_slices(box):
                    if neighbor_box in grid:
                        grid[neighbor_box] += patch[patch_slices]
            advance(len(batch))
    return grid


def _compute_patch(
    coordinates: FloatArray, values: FloatArray, source: tuple[BoxIndex, IndexArray]
) -> FloatArray:
    """Return the contribution of the points in the box `source` to the nodes of its patch."""
    box, point_indices = source
    patch = np.zeros((len(values), *[len(_PATCH_NODES)] * len(coordinates)))
    for tile, window, offsets in _iter_windows(box, coordinates[:, point_indices]):
        first_axis_weights, *other_axis_weights = (
            np.exp(-np.square(axis_offsets)) for axis_offsets in offsets
        )
        contribution = _compute_rowwise_outer(
            values[:, point_indices[tile]].T, first_axis_weights
        ).T @ reduce(_compute_rowwise_outer, other_axis_weights)
        patch[window] += contribution.reshape(patch[window].shape)
    return patch


def _compute_rowwise_outer(left: FloatArray, right: FloatArray) -> FloatArray:
    """Return the flattened outer product of each row of `left` with the same row of `right`."""
    return (left[:, :, None] * right[:, None, :]).reshape(len(left), -1)


def _gather_from_grid(
    grid: dict[BoxIndex, FloatArray],
    queries: FloatArray,
    moment_keys: list[MomentKey],
    target: tuple[BoxIndex, IndexArray],
) -> FloatArray:
    """Return unnormalized kernel sums for the box `target`, of shape (n_moments, n_queries)."""
    box, query_indices = target
    patch = np.empty((len(grid[box]), *[len(_PATCH_NODES)] * len(box)))
    for neighbor_box, patch_slices in _iter_patch_slices(box):
        patch[patch_slices] = grid[neighbor_box]
    max_power = max(max(powers) for powers, _ in moment_keys)
    sums = np.empty((len(moment_keys), len(query_indices)))
    for tile, window, offsets in _iter_windows(box, queries[:, query_indices]):
        first_axis_weights, *other_axis_weights = (
            _compute_hermite_weights(axis_offsets, max_power) for axis_offsets in offsets
        )
        node_values = patch[window].reshape(len(patch), first_axis_weights.shape[2], -1)
        contracted_sums = {
            (row, power): _contract_axes(
                first_axis_weights[:, power] @ node_values[row], other_axis_weights
            )
            for row, power in {(row, powers[0]) for powers, row in moment_keys}
        }
        sums[:, tile] = [contracted_sums[row, powers[0]][powers[1:]] for powers, row in moment_keys]
    return sums


def _contract_axes(values: FloatArray, weights: list[FloatArray]) -> FloatArray:
    """Contract each query's node `values` with the Hermite `weights` of each remaining axis.

    `values` has one row per query. The result has shape (n_powers, ..., n_powers, n_queries).
    """
    query_count, power_count, _ = weights[0].shape
    for axis, axis_weights in enumerate(weights):
        values = axis_weights[:, None] @ values.reshape(
            query_count, power_count**axis, axis_weights.shape[2], -1
        )
    return values.reshape(query_count, -1).T.reshape(*[power_count] * len(weights), query_count)


def _compute_hermite_weights(offsets: FloatArray, max_power: int) -> FloatArray:
    """Return exp(-offsets^2) He_k(2 offsets), of shape (n_queries, `max_power` + 1, n_nodes)."""
    weights, doubled_offsets = np.empty((max_power + 1, *offsets.shape)), 2 * offsets
    np.exp(-np.square(offsets), out=weights[0])
    for k in range(max_power):
        np.multiply(doubled_offsets, weights[k], out=weights[k + 1])
        if k:
            weights[k + 1] -= k * weights[k - 1]
    return weights.swapaxes(0, 1)
