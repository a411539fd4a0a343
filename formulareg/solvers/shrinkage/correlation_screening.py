"""Search for the column most correlated with the residual, for forward stagewise regression.

Each step changes the residual along one column. Cached rows of the Gram matrix make a step cheap
if its column has been selected before. With far more columns than rows, most steps select a new
column, and it is cheaper to screen the columns with upper bounds. Both methods are exact.
"""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import blas

from formulareg.runtime.compilation import compilable, compile_function
from formulareg.runtime.threads import check_canceled
from formulareg.type_aliases import FloatArray, MaskArray

# Screening is used only if the matrix reaches both of these limits.
_MIN_SCREENING_ELEMENTS = 2_000_000
_MIN_SCREENING_COLUMNS_PER_ROW = 10
_PREFETCH_COUNT = 7  # extra Gram rows computed on each cache miss
_RESIDUAL_BUFFER_SIZE = 64  # recent residuals kept in the ring buffer
_QUANTIZATION_LEVELS = 127  # int8 levels on each side of zero


class CorrelationTracker(Protocol):
    """A residual that can be updated and searched for its most correlated column."""

    def find_most_correlated(self) -> tuple[int, float]:
        """Return the index j that maximizes `|x[j] @ residual|`, and that signed product.

        Ties go to the lowest index.
        """

    def update_residual(self, column: int, step: float) -> None:
        """Subtract `step * x[column]` from the residual."""


def build_correlation_tracker(
    x: FloatArray, y: FloatArray, is_allowed: MaskArray
) -> CorrelationTracker:
    """Return the tracker that suits the shape of `x`, with `y` as the initial residual.

    `x` has shape (n_columns, n_dims) and `y` has shape (n_dims,). Only the columns in the mask
    `is_allowed` are searched.
    """
    if x.size >= _MIN_SCREENING_ELEMENTS and len(x) >= _MIN_SCREENING_COLUMNS_PER_ROW * len(y):
        return _ScreeningCorrelationTracker(x, y, is_allowed)
    return _GramCorrelationTracker(x, y, is_allowed)


class _GramCorrelationTracker:
    """Tracker that updates all of `x @ residual` from cached rows of the Gram matrix."""

    def __init__(self, x: FloatArray, y: FloatArray, is_allowed: MaskArray) -> None:
        self._x, self._is_allowed = x, is_allowed
        self._gradient = x @ y * is_allowed
        self._cached_gram_rows: dict[int, FloatArray] = {}

    def find_most_correlated(self) -> tuple[int, float]:
        """Return the index j that maximizes `|x[j] @ residual|`, and that signed product."""
        column = blas.idamax(self._gradient)
        return column, self._gradient[column]

    def update_residual(self, column: int, step: float) -> None:
        if column not in self._cached_gram_rows:
            check_canceled()
            # One pass over x computes several Gram rows for about the cost of one.
            new_columns = [column, *self._select_prefetch_columns(column)]
            self._cached_gram_rows.update(
                zip(new_columns, self._x[new_columns] @ self._x.T * self._is_allowed, strict=True)
            )
        blas.daxpy(self._cached_gram_rows[column], self._gradient, a=-step)

    def _select_prefetch_columns(self, column: int) -> list[int]:
        """Return the uncached columns, other than `column`, with the largest correlations."""
        magnitudes = np.abs(self._gradient)
        magnitudes[[column, *self._cached_gram_rows]] = -1
        top_count = min(len(magnitudes), _PREFETCH_COUNT)
        top_columns = np.argpartition(magnitudes, -top_count)[-_PREFETCH_COUNT:]
        return list(top_columns[magnitudes[top_columns] > 0].tolist())


class _ScreeningCorrelationTracker:
    """Tracker that keeps an upper bound on each column's product with a recent residual.

    By the Cauchy-Schwarz inequality, the product has since grown by at most the column's norm
    times the distance between that residual and the current one. A column is read only if this
    does not exclude it, and first from an int8 copy. `_slots[j]` is the index in the ring buffer
    `_recent_residuals` of the residual that `_upper_bounds[j]` refers to.
    """

    def __init__(self, x: FloatArray, y: FloatArray, is_allowed: MaskArray) -> None:
        quantized = np.empty(x.shape, np.int8)
        quantization_steps, column_norms, error_bounds = np.empty((3, len(x)))
        compile_function(_quantize_columns)(
            x, quantized, quantization_steps, column_norms, error_bounds
        )
        self._x = x
        self._column_data = is_allowed, quantized, quantization_steps, column_norms, error_bounds
        self._upper_bounds, self._slots = np.full(len(x), np.inf), np.zeros(len(x), np.uint8)
        self._residual, self._recent_residuals = y.copy(), np.zeros((_RESIDUAL_BUFFER_SIZE, len(y)))
        self._current_slot, self._best_column = 0, int(is_allowed.argmax())

    def find_most_correlated(self) -> tuple[int, float]:
        """Return the index j that maximizes `|x[j] @ residual|`, and that signed product."""
        check_canceled()
        residual = self._residual
        self._current_slot = (self._current_slot + 1) % _RESIDUAL_BUFFER_SIZE
        distances = np.linalg.norm(self._recent_residuals - residual, axis=1)
        distances[self._current_slot] = np.inf  # invalidate the bounds of the overwritten slot
        self._recent_residuals[self._current_slot] = residual
        screening_state = self._upper_bounds, self._slots, distances
        self._best_column = compile_function(_scan_columns)(
            self._x,
            residual,
            self._column_data,
            screening_state,
            self._current_slot,
            self._best_column,
        )
        return self._best_column, self._x[self._best_column] @ residual

    def update_residual(self, column: int, step: float) -> None:
        self._residual -= step * self._x[column]


@compilable
def _quantize_columns(
    x: FloatArray,
    quantized: NDArray[np.int8],
    quantization_steps: FloatArray,
    column_norms: FloatArray,
    error_bounds: FloatArray,
) -> None:
    """Quantize each column of `x` to int8, filling the other four arrays in place.

    `error_bounds[j]` bounds the error of the quantized column's product with a unit vector.
    """
    for j in range(len(x)):
        max_magnitude, sum_of_squares, squared_error = np.float32(1e-30), 0.0, 0.0
        for i in range(x.shape[1]):
            max_magnitude = max(max_magnitude, np.float32(abs(x[j, i])))
        quantization_step = max_magnitude / _QUANTIZATION_LEVELS
        for i in range(x.shape[1]):
            level = np.rint(x[j, i] * (1 / quantization_step))
            quantized[j, i] = np.int32(level)
            sum_of_squares += x[j, i] ** 2
            squared_error += (x[j, i] - level * quantization_step) ** 2
        quantization_steps[j], column_norms[j] = quantization_step, np.sqrt(sum_of_squares)
        # The second term bounds the rounding error of a float32 dot product.
        error_bounds[j] = np.sqrt(squared_error) + 2e-7 * (x.shape[1] + 2) * column_norms[j]


@compilable
def _scan_columns(
    x: FloatArray,
    residual: FloatArray,
    column_data: tuple[MaskArray, NDArray[np.int8], FloatArray, FloatArray, FloatArray],
    screening_state: tuple[FloatArray, NDArray[np.uint8], FloatArray],
    slot: int,
    best_column: int,
) -> int:
    """Return the index of the allowed column with the largest `|x[j] @ residual|`.

    `best_column` is any allowed column, whose product is the initial threshold. For each column
    that is read, the upper bound in `screening_state` is updated in place and assigned to `slot`.
    """
    is_allowed, quantized, quantization_steps, column_norms, error_bounds = column_data
    upper_bounds, slots, distances = screening_state
    sum_of_squares, direction = 1e-300, np.empty(len(residual), np.float32)
    for i in range(len(residual)):
        sum_of_squares += residual[i] ** 2
    norm = np.sqrt(sum_of_squares)
    for i in range(len(residual)):
        direction[i] = residual[i] / norm
    best_magnitude = 0.0
    for i in range(len(residual)):
        best_magnitude += x[best_column, i] * residual[i]
    # Lower the threshold slightly, so that ties go to the lowest index.
    best_magnitude = abs(best_magnitude) * (1 - 1e-9)
    for j in range(len(x)):
        if (
            not is_allowed[j]
            or upper_bounds[j] + distances[slots[j]] * column_norms[j] < best_magnitude
        ):
            continue
        approximate_product, exact_product = np.float32(0), 0.0
        for i in range(len(residual)):
            approximate_product += np.float32(quantized[j, i]) * direction[i]
        upper_bounds[j], slots[j] = (
            norm * (quantization_steps[j] * abs(approximate_product) + error_bounds[j]),
            slot,
        )
        if upper_bounds[j] > best_magnitude:
            for i in range(len(residual)):
                exact_product += x[j, i] * residual[i]
            if abs(exact_product) > best_magnitude:
                best_column, best_magnitude = j, abs(exact_product)
    return best_column
