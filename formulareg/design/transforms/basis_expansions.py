"""Gaussian radial basis functions (`rbf`) and wavelet bases (`wavelet`)."""

from dataclasses import dataclass
from functools import cached_property
from typing import override

import numpy as np
lazy import pywt

from formulareg.data.columns import Column
from formulareg.design.argument_checks import (
    check_mutually_exclusive,
    describe_value,
    require_column,
    require_integer,
    require_number,
    require_sorted_numbers,
)
from formulareg.design.transforms.accumulators import (
    StatefulTransform,
    Transform,
    compute_means_and_sds,
    compute_min_max,
    compute_quantiles,
)
from formulareg.errors import DataError, FormulaError
from formulareg.type_aliases import FloatArray

MAX_CENTERS = 2000
MAX_WAVELET_LEVELS = 12
_MAX_SCALED_DISTANCE = 25  # in widths; a basis function is 2e-136 at this distance
_WAVELET_FAMILIES = ("haar", *(f"db{order}" for order in range(1, 11)))
_WAVELET_RESOLUTION = 12  # the mother wavelet is tabulated at steps of 2 ** -12


@dataclass(frozen=True, eq=False)
class RadialBasis(Transform):
    """Gaussian basis functions exp(-||(x - center) / width||^2 / 2), one for each center.

    Attributes
    ----------
    centers : ndarray of shape (n_variables, n_centers)
        The mean of each Gaussian.
    widths : ndarray of shape (n_variables, n_centers)
        The standard deviation of each Gaussian along each variable.
    """

    centers: FloatArray
    widths: FloatArray

    @override
    def __call__(self, *columns: FloatArray) -> Column:
        squared_distances = np.zeros((self.centers.shape[1], len(columns[0])))
        for x, centers, width in zip(columns, self.centers, self.widths, strict=True):
            distances = x - centers[:, None]
            distances /= width[:, None]
            squared_distances += np.square(distances, out=distances)
        # Flush tiny values to zero, because subnormal products are very slow. The negated
        # comparison lets NaN propagate.
        is_within_cutoff = ~(squared_distances > _MAX_SCALED_DISTANCE**2)
        values = np.zeros_like(squared_distances)
        values[is_within_cutoff] = np.exp(squared_distances[is_within_cutoff] / -2)
        return Column("matrix", values, range(1, len(values) + 1))


def fit_radial_basis(
    *args: object, centers: object = None, df: object = None, width: object = None
) -> StatefulTransform[Transform]:
    """Fit `rbf` to the columns in `args`.

    `centers` (or `df`, or a trailing constant in `args`) is the number of centers, by default 10
    for each variable, which are placed at quantiles. For one variable it may be a tuple of
    coordinates. `width` is in the units of the data, and defaults to the local spacing of the
    centers.
    """
    if centers is None and len(args) > 1 and not isinstance(args[-1], Column):
        args, centers = args[:-1], args[-1]
    dimension_count = len([require_column(x) for x in args])
    check_mutually_exclusive(centers=centers, df=df)
    centers = df if centers is None else centers
    _, sds = yield from compute_means_and_sds()
    if not sds.all():
        raise DataError("A radial basis requires variables that are not constant.")
    if isinstance(centers, tuple):
        if dimension_count > 1 or not centers:
            raise FormulaError(
                "centers can be a nonempty list of locations only with one variable. Otherwise, "
                "specify the number of centers."
            )
        coordinates = [
            np.array([require_number("Each center", coordinate) for coordinate in centers])
        ]
    else:
        center_count = 10 * dimension_count if centers is None else centers
        coordinates = []
        for column_index, probabilities in enumerate(
            _generate_low_discrepancy_points(center_count, dimension_count)
        ):
            coordinates.append(
                (yield from compute_quantiles(probabilities, column_index=column_index))
            )
    unique_centers = np.unique(np.array(coordinates), axis=1)
    if width is None:
        neighbor_distances = _compute_neighbor_distances(unique_centers / sds[:, None])
        return RadialBasis(unique_centers, np.outer(sds, neighbor_distances))
    widths = require_sorted_numbers("width", width)
    if len(widths) not in (1, dimension_count) or not 0 < widths[0] <= widths[-1] < np.inf:
        raise FormulaError(
            "width must be one positive number, or one for each variable, not "
            f"{describe_value(width)}."
        )
    return RadialBasis(
        unique_centers, np.ones_like(unique_centers) * np.array(width).reshape(-1, 1)
    )


def _generate_low_discrepancy_points(point_count: object, dimension_count: int) -> FloatArray:
    """Return evenly spread points in the unit cube, of shape (dimension_count, point_count).

    The first coordinate is equally spaced. The others follow Roberts' additive recurrence.
    """
    point_count = require_integer("centers", point_count, 2, MAX_CENTERS)
    # Fixed-point iteration for the generalized golden ratio, the positive root of x**d = x + 1.
    golden_ratio = 2.0
    for _ in range(60):
        golden_ratio = (1 + golden_ratio) ** (1 / max(dimension_count, 2))
    other_coordinates = (
        0.5 + np.outer(golden_ratio ** -np.arange(1.0, dimension_count), np.arange(point_count))
    ) % 1
    return np.vstack([np.linspace(0, 1, point_count), other_coordinates])


def _compute_neighbor_distances(centers: FloatArray) -> FloatArray:
    """Return the local spacing at each center, so that bases overlap at any density of centers.

    `centers` has shape (d, n_centers). The spacing is the larger adjacent interval if d is 1, and
    otherwise the distance to the (2 d)-th nearest neighbor.
    """
    dimension_count, center_count = centers.shape
    if dimension_count == 1:
        spacings = np.diff(centers[0]) if center_count > 1 else np.ones(1)
        return np.asarray(
            np.maximum(np.r_[spacings[0], spacings], np.r_[spacings, spacings[-1]])[:center_count]
        )
    squared_distances = np.sum([(row - row[:, None]) ** 2 for row in centers], axis=0)
    distances = np.sqrt(np.sort(squared_distances)[:, min(2 * dimension_count, center_count - 1)])
    return np.where(distances > 0, distances, 1.0)


@dataclass(frozen=True)
class WaveletBasis(Transform):
    """Periodized wavelets on the training range, to which new values are clipped.

    Column "j.k" is translation k at level j, which gives 2**level_count - 1 columns. A periodic
    continuous basis has equal values at both bounds, so every family but Haar adds a linear column.
    """

    family: str
    level_count: int
    lower_bound: float
    upper_bound: float

    @override
    def __call__(self, *columns: FloatArray) -> Column:
        x = columns[0]
        # Map to [0, 1): exactly 1 would wrap around to 0.
        normalized_x = np.clip(
            np.nan_to_num((x - self.lower_bound) / (self.upper_bound - self.lower_bound)),
            0,
            1 - 1e-12,
        )
        values = np.zeros((2**self.level_count - 1, len(x)))
        row_indices = np.arange(len(x))
        grid, wavelet_values = self._mother_wavelet
        for level in range(self.level_count):
            interval_count = 2**level
            interval_indices, relative_positions = np.divmod(normalized_x * interval_count, 1)
            for translation in range(round(grid[-1])):
                if len(grid) == 2:  # Haar
                    amplitudes = np.where(relative_positions < 0.5, 1.0, -1.0)
                else:
                    amplitudes = np.interp(relative_positions + translation, grid, wavelet_values)
                values[
                    interval_count
                    - 1
                    + (interval_indices.astype(int) - translation) % interval_count,
                    row_indices,
                ] += amplitudes * interval_count**0.5
        if len(grid) > 2:
            values = np.vstack([values, (2 * normalized_x - 1) * 3**0.5])
        values[:, ~np.isfinite(x)] = np.nan
        return Column("matrix", values, self._labels)

    @cached_property
    def _mother_wavelet(self) -> tuple[FloatArray, FloatArray]:
        """A grid on the support of the mother wavelet, and its values. Haar's grid has 2 points."""
        if self.family in ("haar", "db1"):  # interpolation would smooth the discontinuity
            return np.array([0.0, 1.0]), np.array([1.0, -1.0])
        _, wavelet_values, grid = pywt.Wavelet(self.family).wavefun(level=_WAVELET_RESOLUTION)
        return grid, wavelet_values

    @cached_property
    def _labels(self) -> list[str]:
        labels = [f"{level}.{k}" for level in range(self.level_count) for k in range(2**level)]
        return [*labels, "line"] if len(self._mother_wavelet[0]) > 2 else labels


def fit_wavelet_basis(
    x: Column, *args: object, levels: object = None, family: object = None
) -> StatefulTransform[Transform]:
    """Fit `wavelet` to the range of `x`, by default with 5 levels of the Haar family.

    In `args`, a string is the family and a number is the level count, in either order.
    """
    options = [value for value in (*args, levels, family) if value is not None]
    families = [value for value in options if isinstance(value, str)] or ["haar"]
    level_counts = [value for value in options if not isinstance(value, str)] or [5]
    if len(families) > 1 or len(level_counts) > 1:
        raise FormulaError("wavelet takes at most one number of levels and one family.")
    levels = require_integer("levels", level_counts[0], 1, MAX_WAVELET_LEVELS)
    family = families[0]
    if family not in _WAVELET_FAMILIES:
        raise FormulaError(f'family must be "haar" or one of "db1" to "db10", not {family!r}.')
    low, high = yield from compute_min_max()
    if low == high:
        raise DataError("A wavelet basis requires a variable that is not constant.")
    return WaveletBasis(family, levels, low, high)


STATEFUL_TRANSFORMS = {"rbf": fit_radial_basis, "wavelet": fit_wavelet_basis}
