"""The `Array` type alias, lazily computed arrays and small array helpers."""

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from formulareg.type_aliases import FloatArray, IndexArray, MaskArray

Array = NDArray[Any]


class LazyArray:
    """An array that is computed by `compute` on the first `np.asarray` call, and then cached.

    Pickling evaluates it, and unpickling gives a plain ndarray.
    """

    def __init__(self, compute: Callable[[], Array]) -> None:
        self._values: Array | Callable[[], Array] = compute

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if callable(values := self._values):
            self._values = values = values()  # releases the callable and the data it holds
        return np.array(values, dtype, copy=copy)

    def __reduce__(self) -> tuple[Callable[[Array], Array], tuple[Array]]:
        return np.asarray, (np.asarray(self),)


def scatter_rows(values: Array, indices: IndexArray, row_count: int) -> Array:
    """Return an array of `row_count` rows, with `values` at `indices` and zeros elsewhere."""
    scattered = np.zeros((row_count, *values.shape[1:]), values.dtype)
    scattered[indices] = values
    return scattered


def append_zero_row(matrix: FloatArray) -> FloatArray:
    """Return `matrix`, of shape (m, n), above a row of zeros. `np.pad` takes 20 times as long."""
    return np.concatenate([matrix, np.zeros((1, matrix.shape[1]))])


def combine_masks(masks: Iterable[MaskArray | None]) -> MaskArray | None:
    """Return the elementwise OR of the `masks` that are not None, or None if there are none."""
    non_null_masks = [mask for mask in masks if mask is not None]
    return reduce(np.logical_or, non_null_masks) if non_null_masks else None
