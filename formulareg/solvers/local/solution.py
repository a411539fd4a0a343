"""`LocalSolution`: predictions, local coefficients and error estimates of a local regression."""

from dataclasses import dataclass
from functools import cached_property
from typing import override

import numpy as np

from formulareg.design.blocks import Block
from formulareg.errors import emit_warning
from formulareg.estimation.solution import ErrorScale, Solution
from formulareg.messages import format_count
from formulareg.solvers.local.local_polynomial import (
    FIRST_SLOPE_ROW,
    FIT_ROW,
    LEVERAGE_ROW,
    VARIANCE_ROW,
    LocalBasis,
    LocalKernel,
    TrainingPoints,
)
from formulareg.solvers.local.smoother import LocalSmoother, argsort_points
from formulareg.type_aliases import FloatArray, IndexArray

_MAX_EXTRAPOLATION_BANDWIDTHS = 4


@dataclass(frozen=True, eq=False, kw_only=True)
class LocalSolution(Solution):
    """A fitted local regression, which stores its training rows and fits each query on demand.

    Attributes
    ----------
    values : ndarray of shape (n_columns + 1, n_rows)
        The design columns, then the response. The observations are sorted by the distance columns.
    weights : ndarray of shape (n_rows,)
        The prior weights.
    robustness_weights : ndarray of shape (n_rows,) or None
        The bisquare weights of a robust fit.
    distance_columns : ndarray of shape (n_axes,)
        The indices of the design columns that define the distance.
    labels : tuple of str
        The term label of each distance column.
    scales : ndarray of shape (n_axes,)
        The unit of distance along each axis.
    degree : int
        The degree of the local polynomial.
    kernel_name, neighbor_count, radius_multiplier
        The fields of the `LocalKernel`.
    bandwidths : ndarray of shape (n_axes,) or None
        The reported bandwidths of a Gaussian kernel. They equal `scales` unless they are extreme.
    """

    values: FloatArray
    weights: FloatArray
    robustness_weights: FloatArray | None
    distance_columns: IndexArray
    labels: tuple[str, ...]
    scales: FloatArray
    degree: int
    kernel_name: str
    neighbor_count: int
    radius_multiplier: float
    bandwidths: FloatArray | None = None

    requires_full_batches = True
    is_linear_in_factors = True

    @cached_property
    def factor_columns(self) -> IndexArray:
        """The indices of the design columns that encode factors, of shape (n_factor_columns,)."""
        return np.setdiff1d(np.arange(len(self.values) - 1), self.distance_columns)

    @cached_property
    def _reference_row(self) -> FloatArray:
        """The middle observation, used as the origin to avoid cancellation in the kernel sums."""
        return self.values[:, self.values.shape[1] // 2, None]

    def _transform_columns(self, values: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Split design columns into centered, scaled coordinates and factor values."""
        coordinates = (
            values[self.distance_columns] - self._reference_row[self.distance_columns]
        ) / self.scales[:, None]
        # Clipping keeps squared distances finite.
        return np.clip(coordinates, -1e140, 1e140, out=coordinates), values[self.factor_columns]

    @cached_property
    def smoother(self) -> LocalSmoother:
        """The smoother of the training rows, which are centered and divided by `scales`."""
        weights = (
            self.weights
            if self.robustness_weights is None
            else self.weights * self.robustness_weights
        )
        points = TrainingPoints(
            *self._transform_columns(self.values),
            self.values[-1] - self._reference_row[-1],
            weights,
            weights**2 / self.weights,
        )
        basis = LocalBasis(len(self.distance_columns), len(self.factor_columns), self.degree)
        return LocalSmoother(
            points,
            basis,
            LocalKernel(self.kernel_name, self.neighbor_count, self.radius_multiplier),
        )

    def _fit_block(self, block: Block, full_output: bool) -> FloatArray:
        """Return the smoother's results for `block`, warning of distant or non-estimable rows."""
        queries, factor_values = self._transform_columns(block.values)
        self._warn_if_extrapolating(queries)
        results = self.smoother.fit_queries(queries, factor_values, full_output)
        if nonestimable_count := int(np.isnan(results[FIT_ROW]).sum()):
            message_prefix = (
                f"The prediction is not estimable for {format_count(nonestimable_count, 'row')}"
            )
            emit_warning(
                f"{message_prefix}, and is NaN: no training row of the same level is within the "
                "kernel. Increase bandwidth, span or neighbors."
            )
        results[FIT_ROW] += self._reference_row[-1]
        return results

    def _warn_if_extrapolating(self, queries: FloatArray) -> None:
        coordinates = self.smoother.points.coordinates
        low, high = coordinates.min(axis=1, keepdims=True), coordinates.max(axis=1, keepdims=True)
        margin = np.minimum(
            high - low, _MAX_EXTRAPOLATION_BANDWIDTHS if self.kernel_name == "gaussian" else np.inf
        )
        is_outside = ((queries < low - margin) | (queries > high + margin)).any(axis=0)
        if outside_count := np.count_nonzero(is_outside):
            emit_warning(
                "The local fit extrapolates from the nearest rows at "
                f"{format_count(int(outside_count), 'point')} far outside the data."
            )

    @property
    @override
    def estimates_mean(self) -> bool:
        return self.robustness_weights is None

    @override
    def predict(self, block: Block) -> FloatArray:
        return np.asarray(self._fit_block(block, full_output=False)[FIT_ROW])

    @override
    def predict_with_variance(self, block: Block) -> tuple[FloatArray, FloatArray]:
        results = self._fit_block(block, full_output=True)
        return results[FIT_ROW], np.maximum(results[VARIANCE_ROW], 0) * self.scale.variance

    def compute_local_coefficients(self, block: Block) -> FloatArray:
        """Return the intercept and slopes of the tangent plane of each row's local fit.

        The result has shape (1 + n_columns, n_rows), in the units of the data. Non-estimable
        slopes are NaN, with a `FormulaRegWarning`.
        """
        results = self._fit_block(block, full_output=True)
        slopes = self._extract_slopes(results)
        is_fitted = ~np.isnan(results[FIT_ROW])
        if nonestimable_count := int((np.isnan(slopes).any(axis=0) & is_fitted).sum()):
            emit_warning(_format_nonestimable_slopes_note(nonestimable_count))
        x = block.values[:-1]
        # Where a column is 0, its slope must not propagate NaN to the intercept.
        contributions = np.where(x == 0, 0, slopes * x)
        return np.vstack([results[FIT_ROW] - contributions.sum(axis=0), slopes])

    def _extract_slopes(self, results: FloatArray) -> FloatArray:
        """Return the slopes in `results`, in design column order and in the units of the data."""
        slopes = np.empty_like(results[FIRST_SLOPE_ROW:])
        factor_start = FIRST_SLOPE_ROW + len(self.distance_columns)
        slopes[self.distance_columns] = results[FIRST_SLOPE_ROW:factor_start] / self.scales[:, None]
        slopes[self.factor_columns] = results[factor_start:]
        return slopes

    @cached_property
    def _training_results(self) -> FloatArray:
        """The full results at the sorted training rows, of shape (n_outputs, n_rows)."""
        return self.smoother.fit_training_points(full_output=True)

    @property
    def training_slopes(self) -> FloatArray:
        """The local slopes at the sorted training rows, of shape (n_columns, n_rows)."""
        return self._extract_slopes(self._training_results)

    @property
    def slope_notes(self) -> list[str]:
        """A note on the training rows that have non-estimable slopes; empty if there are none."""
        nonestimable_count = int(
            np.isnan(self._training_results[FIRST_SLOPE_ROW:]).any(axis=0).sum()
        )
        return [_format_nonestimable_slopes_note(nonestimable_count)] if nonestimable_count else []

    @property
    def effective_df(self) -> float:
        """The effective degrees of freedom: the trace of the smoother matrix."""
        return float(self._training_results[LEVERAGE_ROW].sum())

    def compute_training_residuals(self) -> FloatArray:
        """Return the residuals of the sorted training rows, of shape (n_rows,)."""
        return np.asarray(self.smoother.points.y - self.smoother.fit_training_points()[FIT_ROW])

    def compute_loo_error(self, results: FloatArray | None = None) -> tuple[float, float]:
        """Return the weighted leave-one-out mean squared error and its standard error.

        `results` are the smoother's results at the training points; by default, the exact ones.
        """
        squared_errors = (
            self.smoother.compute_loo_residuals(
                self._training_results if results is None else results
            )
            ** 2
        )
        mse = np.average(squared_errors, weights=self.weights)
        variance = np.average((squared_errors - mse) ** 2, weights=self.weights)
        return float(mse), float(np.sqrt(variance / (len(squared_errors) - 1)))

    @cached_property
    def scale(self) -> ErrorScale:
        """The error variance, on n - 2 tr(L) + tr(L'L) degrees of freedom for smoother matrix L.

        A robust fit estimates it from the median squared residual. Both values are NaN if the fit
        interpolates the data.
        """
        squared_residuals = (
            self.smoother.points.y - self._training_results[FIT_ROW]
        ) ** 2 * self.weights
        df = (
            len(squared_residuals)
            - 2 * self.effective_df
            + float(self._training_results[VARIANCE_ROW] @ self.weights)
        )
        # 0.454936 is the median of the chi-squared distribution with one degree of freedom.
        ssr = (
            squared_residuals.sum()
            if self.robustness_weights is None
            else np.median(squared_residuals) / 0.454936 * len(squared_residuals)
        )
        return ErrorScale(float(ssr / df), df) if df > 1e-6 else ErrorScale(np.nan, np.nan)

    @override
    def build_summary_items(self) -> dict[str, object]:
        return self.facts | {
            "Effective df": self.effective_df,
            "Leave-one-out MSE": self.compute_loo_error()[0],
        }


def _format_nonestimable_slopes_note(row_count: int) -> str:
    return (
        f"Some local slopes are not estimable for {format_count(row_count, 'row')}, and are NaN: "
        "within the neighborhood, a level is absent, or a predictor is constant or collinear."
    )


def fit_loess(x: FloatArray, y: FloatArray, span: float) -> LocalSolution:
    """Return the local linear tricube regression of `y` on `x`, both of shape (n_rows,).

    `span` is the proportion of the rows in each neighborhood.
    """
    return LocalSolution(
        values=np.array([x, y])[:, argsort_points(x[None])],
        weights=np.ones(len(x)),
        robustness_weights=None,
        distance_columns=np.array([0]),
        labels=("x",),
        scales=np.array([x.std() or 1.0]),
        degree=1,
        kernel_name="tricube",
        neighbor_count=int(span * len(x)),
        radius_multiplier=1.0,
    )
