"""`LocalSmoother`, which fits each query by the fastest algorithm that is accurate for it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from formulareg.runtime.threads import limit_blas_threads
from formulareg.solvers.local.binned_sums import fit_by_cells
from formulareg.solvers.local.chebyshev_sums import fit_by_boxes
from formulareg.solvers.local.grid_sums import fit_by_grid
from formulareg.solvers.local.local_polynomial import (
    FIT_ROW,
    LEVERAGE_ROW,
    VARIANCE_ROW,
    LocalBasis,
    LocalKernel,
    TrainingPoints,
)
from formulareg.solvers.local.pointwise import fit_pointwise
from formulareg.solvers.local.running_sums import fit_by_running_sums
from formulareg.solvers.local.tiled_sums import fit_by_tiles
from formulareg.type_aliases import FloatArray, IndexArray, MaskArray

# Break-even problem sizes of the faster algorithms. A pair is one query and one training point.
_MIN_BOX_METHOD_PAIRS = 100_000
_MIN_POINTS_PER_BOX = 3
_MIN_TILE_NEIGHBORS = 60
_MIN_RUNNING_SUM_NEIGHBORS = 200

_MAX_THREADED_BLAS_PAIRS = 500_000  # above this, BLAS threads only cause contention
_MAX_LINEAR_TIME_COLUMNS = 16  # bounds the memory of the per-point column products
_MAX_RELATIVE_LEVERAGE = 1e3  # with factors, a query of higher leverage is refitted pointwise


@dataclass(frozen=True, eq=False)
class LocalSmoother:
    """The linear smoother defined by training points, a local basis and a kernel.

    Results have one column per query, and the rows that `local_polynomial` defines.
    """

    points: TrainingPoints
    basis: LocalBasis
    kernel: LocalKernel
    # At most one (queries, results) pair. Fitted values, summaries and plots all query the
    # training points.
    _cached_results: list[tuple[FloatArray, FloatArray]] = field(
        default_factory=list, init=False, repr=False
    )

    def fit_queries(
        self, queries: FloatArray, factor_values: FloatArray, full_output: bool = False
    ) -> FloatArray:
        """Return the local fit at each query, of shape (n_outputs, n_queries).

        `queries` has shape (n_axes, n_queries) and `factor_values` (n_factor_columns, n_queries).
        The rows are `FIT_ROW` and `LEVERAGE_ROW`, and with `full_output` also the variance and
        the slopes. Duplicate queries are fitted once.
        """
        stacked = np.vstack([queries, factor_values])
        order = (
            None
            if len(stacked) == 1 and (stacked[0, 1:] >= stacked[0, :-1]).all()
            else argsort_points(stacked)
        )
        stacked = stacked if order is None else stacked.take(order, axis=1)
        is_first = np.r_[True, (stacked[:, 1:] != stacked[:, :-1]).any(axis=0)]
        unique_queries = stacked if is_first.all() else stacked.compress(is_first, axis=1)
        results = self._get_cached_results(unique_queries, full_output)
        if results is None:
            is_large = unique_queries.shape[1] * len(self.points) > _MAX_THREADED_BLAS_PAIRS
            with np.errstate(all="ignore"), limit_blas_threads(is_large):
                results = self._fit_unique_queries(
                    unique_queries[: len(queries)], unique_queries[len(queries) :], full_output
                )
            if queries.shape[1] == len(self.points):
                self._cached_results[:] = [(unique_queries, results)]
        inverse_indices = np.cumsum(is_first) - 1
        if order is not None:
            inverse_indices[order] = inverse_indices.copy()
        return np.asarray(results.take(inverse_indices, axis=1))

    def _get_cached_results(self, queries: FloatArray, full_output: bool) -> FloatArray | None:
        """Return the cached results if they are for `queries` and have enough rows, else None."""
        for cached_queries, results in self._cached_results:
            if (len(results) > VARIANCE_ROW or not full_output) and np.array_equal(
                cached_queries, queries
            ):
                return results if full_output else results[:VARIANCE_ROW]
        return None

    def _fit_unique_queries(
        self, queries: FloatArray, factor_values: FloatArray, full_output: bool
    ) -> FloatArray:
        """Fit sorted, distinct queries by a linear-time method, then by tiles, then pointwise.

        Each stage that applies receives only the queries that no earlier one fitted accurately.
        """
        points, basis, kernel = self.points, self.basis, self.kernel
        results = basis.allocate_results(queries.shape[1], full_output)
        pending_indices = np.arange(queries.shape[1])
        if linear_time_method := self._select_linear_time_method(queries):
            results, is_accurate = linear_time_method(queries, factor_values, full_output)
            pending_indices = pending_indices[~is_accurate]
        if len(pending_indices) and (
            kernel.name == "gaussian"
            or (kernel.name == "tricube" and kernel.neighbor_count > _MIN_TILE_NEIGHBORS)
        ):
            results[:, pending_indices], is_accurate = fit_by_tiles(
                points,
                basis,
                kernel,
                queries[:, pending_indices],
                factor_values[:, pending_indices],
                full_output,
            )
            pending_indices = pending_indices[~is_accurate]
        if basis.factor_column_count:
            # High leverage means that the fit depends on rows of tiny weight, which the pointwise
            # fit truncates. Defer to it, so that the result does not depend on the algorithm.
            has_high_leverage = (
                results[LEVERAGE_ROW] * points.weights.mean() > _MAX_RELATIVE_LEVERAGE
            )
            pending_indices = np.union1d(pending_indices, np.flatnonzero(has_high_leverage))
        if len(pending_indices):
            results[:, pending_indices] = fit_pointwise(
                points,
                basis,
                kernel,
                queries[:, pending_indices],
                factor_values[:, pending_indices],
            )[: len(results)]
        return results

    def _select_linear_time_method(
        self, queries: FloatArray
    ) -> Callable[[FloatArray, FloatArray, bool], tuple[FloatArray, MaskArray]] | None:
        """Return a function of (queries, factor_values, full_output), or None if none applies.

        The function returns the results, and a mask of the accurate ones.
        """
        points, basis, kernel = self.points, self.basis, self.kernel
        if self._should_use_boxes(queries):
            return partial(fit_by_boxes, points, basis)
        if len(basis) > _MAX_LINEAR_TIME_COLUMNS:
            return None
        if kernel.name == "gaussian" and basis.dimension_count in (2, 3):
            return partial(fit_by_grid, points, basis)
        if (
            kernel.name == "tricube"
            and basis.dimension_count == 1
            and kernel.neighbor_count > _MIN_RUNNING_SUM_NEIGHBORS
        ):
            return partial(fit_by_running_sums, points, basis, kernel)
        return None

    def _should_use_boxes(self, queries: FloatArray) -> bool:
        x = self.points.coordinates[0]
        if self.kernel.name != "gaussian" or len(queries) > 1 or queries.shape[1] < 32:
            return False
        occupied_box_count = int(np.count_nonzero(np.diff(np.floor(x))))
        return (
            queries.size * len(x) > _MIN_BOX_METHOD_PAIRS
            and occupied_box_count * _MIN_POINTS_PER_BOX < len(x)
            and x[-1] - x[0] < 1e12
        )

    def fit_training_points(self, full_output: bool = False) -> FloatArray:
        """Return the results at the training points, of shape (n_outputs, n_points).

        `LEVERAGE_ROW` includes each point's weight, so it is the diagonal of the smoother matrix.
        """
        results = self.fit_queries(self.points.coordinates, self.points.factor_values, full_output)
        results[LEVERAGE_ROW] *= self.points.weights
        return results

    def approximate_training_fits(self) -> FloatArray:
        """Approximate `fit_training_points()` for a Gaussian kernel, by binning the weights."""
        points = self.points
        with np.errstate(all="ignore"), limit_blas_threads():
            results, is_accurate = fit_by_cells(points, self.basis)
        if len(inaccurate_indices := np.flatnonzero(~is_accurate)):
            results[:, inaccurate_indices] = self.fit_queries(
                points.coordinates[:, inaccurate_indices],
                points.factor_values[:, inaccurate_indices],
            )
        results[LEVERAGE_ROW] *= points.weights
        return results

    def compute_loo_residuals(self, results: FloatArray) -> FloatArray:
        """Return the leave-one-out residuals, of shape (n_points,).

        They are (y - fitted) / (1 - leverage), from the `results` of `fit_training_points`.
        A nearest-neighbor kernel ignores `results`, as it needs a fit with one more neighbor.
        """
        points, kernel = self.points, self.kernel
        if kernel.neighbor_count:
            # Leaving a point out brings the next nearest point into the neighborhood.
            wider_kernel = replace(
                kernel, neighbor_count=min(kernel.neighbor_count + 1, len(points))
            )
            results = replace(self, kernel=wider_kernel).fit_training_points()
            kernel = replace(kernel, neighbor_count=wider_kernel.neighbor_count - 1)
        one_minus_leverage = 1 - results[LEVERAGE_ROW]
        # At a leverage near 1 the formula approaches 0 / 0, so refit without the point.
        high_leverage_indices = np.flatnonzero(one_minus_leverage < 1e-4)
        one_minus_leverage[high_leverage_indices] = 1
        residuals = (points.y - results[FIT_ROW]) / one_minus_leverage
        if len(high_leverage_indices):
            fitted = replace(self, kernel=kernel)._fit_leave_one_out(high_leverage_indices)
            residuals[high_leverage_indices] = points.y[high_leverage_indices] - fitted
        return np.asarray(residuals)

    def _fit_leave_one_out(self, point_indices: IndexArray) -> FloatArray:
        """Return the fitted value at each of `point_indices`, from a fit without that point."""
        points = self.points
        with np.errstate(all="ignore"):
            fitted = fit_pointwise(
                points,
                self.basis,
                self.kernel,
                points.coordinates[:, point_indices],
                points.factor_values[:, point_indices],
                point_indices,
            )[FIT_ROW]
        # Predict a point with no neighbor of the same level from a fit without the factors.
        # Dropping it would bias the error in favor of narrow kernels, which have more such points.
        if self.basis.factor_column_count and (is_level_missing := np.isnan(fitted)).any():
            pooled_smoother = replace(
                self,
                points=replace(points, factor_values=points.factor_values[:0]),
                basis=replace(self.basis, factor_column_count=0),
            )
            fitted[is_level_missing] = pooled_smoother._fit_leave_one_out(
                point_indices[is_level_missing]
            )
        return np.asarray(fitted)


def argsort_points(columns: FloatArray) -> IndexArray:
    """Return the indices that sort points lexicographically, given `columns` (n_axes, n_points)."""
    return np.argsort(columns[0]) if len(columns) == 1 else np.lexsort(columns[::-1])
