"""A separate weighted least-squares fit for each query, by Gram-Schmidt orthogonalization.

This serves small neighborhoods, and any query whose normal equations are too ill-conditioned.
"""

import numpy as np

from formulareg.runtime.progress import track_progress
from formulareg.solvers.local.local_polynomial import (
    MIN_LEVEL_WEIGHT_FRACTION,
    LocalBasis,
    LocalKernel,
    TrainingPoints,
    apply_tricube,
)
from formulareg.type_aliases import FloatArray, IndexArray

# A column is singular if its residual norm is at most this times its norm, centered at the query.
_SINGULARITY_RTOL = 1e-10
# The Gaussian kernel is truncated where the squared distance, in bandwidths, exceeds that of the
# nearest point by this much. The relative weight there is 4e-31.
_SQUARED_CUTOFF = 140.0
# With factors, the range of the weights is restricted. Rows of smaller weight would make a column
# singular under one contrast coding but not under another.
_SQUARED_CUTOFF_WITH_FACTORS = 55.0  # a relative weight of 1e-12
# Lower bound relative to the largest weight, for outliers with tiny robustness weights.
_MIN_RELATIVE_WEIGHT_WITH_FACTORS = 1e-15
_MAX_CHUNK_ELEMENTS = 2**18
_KD_TREE_COST = 20  # cost of finding one neighbor, relative to computing one distance
_TIE_FACTOR = 1 + 1e-12  # squared distances within this ratio are tied


def fit_pointwise(
    points: TrainingPoints,
    basis: LocalBasis,
    kernel: LocalKernel,
    queries: FloatArray,
    factor_values: FloatArray,
    left_out_indices: IndexArray | None = None,
) -> FloatArray:
    """Fit each query separately, and return the full results, of shape (n_outputs, n_queries).

    `queries` has shape (n_axes, n_queries) and `factor_values` (n_factor_columns, n_queries).
    `left_out_indices`, of shape (n_queries,), gives a training point to exclude from each fit.
    A query whose candidate neighbors may not cover the kernel's support is retried with more.
    """
    results = basis.allocate_results(queries.shape[1], full_output=True)
    low = points.coordinates.min(axis=1, keepdims=True)
    high = points.coordinates.max(axis=1, keepdims=True)
    # At a very distant query, rounding error would make all distances equal.
    margin = 1e6 * float((high - low).max())
    clipped_queries = np.clip(queries, low - margin, high + margin)
    squared_cutoff = _SQUARED_CUTOFF + 2 * np.log(points.weights.max() / points.weights.min())
    if basis.factor_column_count:
        squared_cutoff = _SQUARED_CUTOFF_WITH_FACTORS
    pending_indices = np.arange(queries.shape[1])
    candidate_count = kernel.neighbor_count + 2 if kernel.neighbor_count else 24
    with track_progress("Smoothing", len(pending_indices)) as advance:
        while len(pending_indices):
            chunk_size = max(
                _MAX_CHUNK_ELEMENTS // (min(candidate_count, len(points)) * len(basis)), 1
            )
            retry_indices = []
            for query_indices in np.split(
                pending_indices, range(chunk_size, len(pending_indices), chunk_size)
            ):
                neighbor_indices, squared_distances, excluded_bounds = _find_neighbors(
                    points, clipped_queries[:, query_indices], candidate_count
                )
                if left_out_indices is not None:
                    is_left_out = neighbor_indices == left_out_indices[query_indices, None]
                    squared_distances[is_left_out] = np.inf
                squared_radii = (
                    kernel.compute_squared_radii(squared_distances)
                    if kernel.neighbor_count
                    else squared_distances.min(axis=1, keepdims=True) + squared_cutoff
                )
                is_complete = (squared_radii[:, 0] * _TIE_FACTOR < excluded_bounds) | (
                    excluded_bounds == np.inf
                )
                retry_indices.append(query_indices[~is_complete])
                if len(query_indices := query_indices[is_complete]):
                    neighbor_indices, weights = _drop_zero_weights(
                        neighbor_indices[is_complete],
                        _compute_kernel_weights(
                            kernel, squared_distances[is_complete], squared_radii[is_complete]
                        ),
                    )
                    results[:, query_indices] = _fit_gram_schmidt(
                        points,
                        basis,
                        neighbor_indices,
                        weights,
                        queries[:, query_indices],
                        factor_values[:, query_indices],
                    )
                advance(len(query_indices))
            pending_indices, candidate_count = np.concatenate(retry_indices), 4 * candidate_count
            if len(queries) > 1 and _KD_TREE_COST * candidate_count > len(points):
                candidate_count = len(points)
    return results


def _find_neighbors(
    points: TrainingPoints, queries: FloatArray, neighbor_count: int
) -> tuple[IndexArray, FloatArray, FloatArray]:
    """Find candidate neighbors that include the `neighbor_count` nearest points of each query.

    Returns their indices and squared distances, each of shape (n_queries, n_candidates), and a
    lower bound on the squared distance of any other point, of shape (n_queries,); inf if none.
    """
    point_count, excluded_bounds = len(points), np.full(queries.shape[1], np.inf)
    if 4 * neighbor_count >= point_count:
        neighbor_indices = np.broadcast_to(np.arange(point_count), (queries.shape[1], point_count))
        neighbor_coordinates = points.coordinates[:, None]
    elif len(queries) == 1:
        x = points.coordinates[0]
        starts = np.clip(
            np.searchsorted(x, queries[0]) - neighbor_count, 0, point_count - 2 * neighbor_count
        )
        neighbor_indices = starts[:, None] + np.arange(2 * neighbor_count)
        neighbor_coordinates = points.coordinates[:, neighbor_indices]
        for adjacent_indices in (starts - 1, starts + 2 * neighbor_count):
            is_in_range = (adjacent_indices >= 0) & (adjacent_indices < point_count)
            excluded_bounds = np.minimum(
                excluded_bounds,
                np.where(
                    is_in_range, (x.take(adjacent_indices, mode="clip") - queries[0]) ** 2, np.inf
                ),
            )
    else:
        distances, neighbor_indices = points.kd_tree.query(
            queries.T, neighbor_count, workers=-1 if queries.shape[1] > 1000 else 1
        )
        return neighbor_indices, distances**2, distances[:, -1] ** 2
    offsets = neighbor_coordinates - queries[:, :, None]
    return neighbor_indices, np.einsum("ijk,ijk->jk", offsets, offsets), excluded_bounds


def _compute_kernel_weights(
    kernel: LocalKernel, squared_distances: FloatArray, squared_radii: FloatArray
) -> FloatArray:
    """Return the kernel weight of each candidate, of shape (n_queries, n_candidates).

    Gaussian weights are relative to the nearest point, to avoid underflow. If no point is strictly
    inside the tricube radius, the points on the boundary get equal weights.
    """
    min_squared_distances = squared_distances.min(axis=1, keepdims=True)
    if kernel.name == "gaussian":
        return np.asarray(
            np.exp((min_squared_distances - squared_distances) / 2)
            * (squared_distances <= squared_radii)
        )
    is_inside = squared_distances * _TIE_FACTOR < squared_radii
    is_tied = (squared_distances <= squared_radii * _TIE_FACTOR) & (
        squared_distances * _TIE_FACTOR >= squared_radii
    )
    if kernel.name == "uniform":
        # Points tied at the radius share the remaining weight equally.
        remaining_counts = kernel.neighbor_count - is_inside.sum(axis=1, keepdims=True)
        return np.asarray(
            is_inside + is_tied * (remaining_counts / is_tied.sum(axis=1, keepdims=True))
        )
    return np.where(
        is_inside.any(axis=1, keepdims=True),
        apply_tricube(squared_distances / squared_radii) * is_inside,
        is_tied,
    )


def _drop_zero_weights(
    neighbor_indices: IndexArray, weights: FloatArray
) -> tuple[IndexArray, FloatArray]:
    """Remove zero-weight candidates from both arrays, if that at least halves their width."""
    max_nonzero_count = max(int(np.count_nonzero(weights, axis=1).max()), 1)
    if 2 * max_nonzero_count > weights.shape[1]:
        return neighbor_indices, weights
    kept_indices = np.argsort(weights == 0, axis=1, kind="stable")[:, :max_nonzero_count]
    return (
        np.take_along_axis(neighbor_indices, kept_indices, axis=1),
        np.take_along_axis(weights, kept_indices, axis=1),
    )


def _fit_gram_schmidt(
    points: TrainingPoints,
    basis: LocalBasis,
    neighbor_indices: IndexArray,
    kernel_weights: FloatArray,
    queries: FloatArray,
    factor_values: FloatArray,
) -> FloatArray:
    """Solve each query's weighted least squares by Gram-Schmidt with reorthogonalization.

    `neighbor_indices` and `kernel_weights` have shape (n_queries, n_candidates). The columns are
    centered at the query, so the fitted value is the intercept. If it is not estimable because of a
    monomial, that query's degree is reduced; if because of a factor column, its results are NaN.
    Returns the full results, of shape (n_outputs, n_queries).
    """
    prior_weights, max_kernel_weights = points.weights[neighbor_indices], kernel_weights.max(axis=1)
    if basis.factor_column_count:
        max_weights = (kernel_weights * prior_weights).max(axis=1, keepdims=True)
        min_weights = _MIN_RELATIVE_WEIGHT_WITH_FACTORS * max_weights
        kernel_weights = np.where(
            kernel_weights > 0, np.maximum(kernel_weights, min_weights / prior_weights), 0
        )
    weights = kernel_weights * prior_weights
    total_weights = weights.sum(axis=1)
    weights /= total_weights[:, None]
    offsets = np.clip(points.coordinates[:, neighbor_indices] - queries[:, :, None], -1e50, 1e50)
    columns = basis.evaluate_basis(
        offsets, points.factor_values[:, neighbor_indices] - factor_values[:, :, None]
    )
    squared_norms = np.einsum("ijk,ijk,jk->ij", columns, columns, weights)
    # `transform[a]` expresses orthonormal column a as a combination of the original columns.
    transform = np.repeat(np.eye(len(basis))[:, :, None], len(neighbor_indices), axis=2)
    degrees = np.array(list(map(len, basis.monomials)))
    effective_degrees = np.full(len(neighbor_indices), basis.degree)
    is_level_missing = np.zeros(len(neighbor_indices), bool)
    # `dependency_masks[d]`: the columns in a linear dependency whose last column has degree d.
    dependency_masks = np.zeros((2, *squared_norms.shape), bool)
    for a in range(1, len(basis)):
        for _ in range(2):
            projections = np.einsum("ijk,jk->ij", columns[:a], columns[a] * weights)
            columns[a] -= np.einsum("ijk,ij->jk", columns[:a], projections)
            transform[a] -= np.einsum("ikj,ij->kj", transform[:a], projections)
        residual_squared_norms = np.einsum("jk,jk,jk->j", columns[a], columns[a], weights)
        is_singular = residual_squared_norms <= _SINGULARITY_RTOL**2 * squared_norms[a]
        # The fitted value remains estimable if the query satisfies the same linear dependency.
        is_nonestimable = is_singular & (
            transform[a, 0] ** 2 > _SINGULARITY_RTOL * squared_norms[a]
        )
        if degrees[a]:
            effective_degrees = np.where(
                is_nonestimable, np.minimum(effective_degrees, degrees[a] - 1), effective_degrees
            )
        else:
            is_level_missing |= is_nonestimable
        # No column in a dependency has an estimable slope. A singular quadratic column is only
        # dropped, so that the linear columns keep their slopes.
        if degrees[a] < 2 and is_singular.any():
            is_involved = transform[a] ** 2 * squared_norms > _SINGULARITY_RTOL * squared_norms[a]
            is_involved[a] = True
            dependency_masks[degrees[a]] |= is_singular & is_involved
        scale = np.where(
            is_singular, 0.0, np.where(is_singular, 1.0, residual_squared_norms) ** -0.5
        )
        columns[a] *= scale[:, None]
        transform[a] *= scale
    transform *= (degrees[:, None] <= effective_degrees)[:, None]
    y = points.y[neighbor_indices]
    mean = np.einsum("jk,jk->j", y, weights)
    orthogonal_coefficients = np.einsum("ijk,jk->ij", columns, (y - mean[:, None]) * weights)
    orthogonal_coefficients[0] = mean
    coefficients = np.einsum("ikj,ij->kj", transform, orthogonal_coefficients)
    smoother_weights = np.einsum("ijk,ij->jk", columns, transform[:, 0]) * (
        kernel_weights / total_weights[:, None]
    )
    variance = np.einsum(
        "jk,jk,jk->j", smoother_weights, smoother_weights, points.variances[neighbor_indices]
    )
    leverage = (transform[:, 0] ** 2).sum(axis=0) / total_weights * max_kernel_weights
    is_degree_zero = degrees == 0
    coefficients[dependency_masks[0] | (dependency_masks[1] & (effective_degrees > 0))] = np.nan
    coefficients[(degrees[:, None] == 1) & (effective_degrees == 0)] = np.nan
    is_rare_level = (transform[is_degree_zero] ** 2).sum(axis=0) > 1 / MIN_LEVEL_WEIGHT_FRACTION
    coefficients[is_degree_zero[:, None] & is_rare_level] = np.nan
    coefficients[degrees == 2] = 0  # quadratic terms have zero derivative at the query
    fitted = np.einsum("ij,ij->j", transform[:, 0], orthogonal_coefficients)
    results = np.vstack(
        [fitted, leverage, variance, basis.compute_slopes(coefficients, 0 * queries)]
    )
    results[:, is_level_missing] = np.nan
    return results
