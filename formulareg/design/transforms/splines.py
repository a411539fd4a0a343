"""Spline bases: R's `bs` and `ns`, and the cubic regression splines `cr` and `cc`."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal, override

import numpy as np
lazy from scipy.interpolate import BSpline

from formulareg.data.columns import Column
from formulareg.design.argument_checks import (
    check_mutually_exclusive,
    describe_value,
    require_boolean,
    require_integer,
    require_number,
    require_sorted_numbers,
)
from formulareg.design.transforms.accumulators import (
    DistinctValuesAccumulator,
    StatefulTransform,
    Transform,
    compute_basis_means,
    compute_min_max,
    compute_quantiles,
)
from formulareg.design.transforms.cardinal_splines import CardinalSpline, compute_null_space
from formulareg.errors import DataError, FormulaError
from formulareg.type_aliases import FloatArray

MAX_KNOTS = 1000
_TOO_FEW_VALUES_MESSAGE = "The variable has too few distinct values for the knots."


@dataclass(frozen=True, eq=False)
class BSplineBasis(Transform):
    """A basis in which each column is a linear combination of B-splines.

    Attributes
    ----------
    knots : ndarray of shape (n_splines + degree + 1,)
        The full knot vector, including repeated boundary knots.
    degree : int
        The degree of the polynomial pieces.
    coefficients : ndarray of shape (n_splines, n_columns)
        The weight of each B-spline in each column.
    extrapolation : {"polynomial", "linear", "periodic"}
        How the basis is extended outside the boundary knots.
    """

    knots: FloatArray
    degree: int
    coefficients: FloatArray
    extrapolation: Literal["polynomial", "linear", "periodic"]

    @override
    def __call__(self, *columns: FloatArray) -> Column:
        x = columns[0]
        low, high = self.knots[self.degree], self.knots[-self.degree - 1]
        clipped_x = np.clip(x, low, high) if self.extrapolation == "linear" else x
        values = self.bspline(clipped_x)
        if len(extrapolated_indices := np.flatnonzero(clipped_x != x)):
            values[extrapolated_indices] += (
                self.bspline(clipped_x[extrapolated_indices], 1)
                * (x - clipped_x)[extrapolated_indices, None]
            )
        return Column("matrix", values.T, range(1, values.shape[1] + 1))

    @cached_property
    def bspline(self) -> BSpline:
        """The basis as a SciPy spline, without linear extrapolation."""
        extrapolate: Literal["periodic", True] = (
            "periodic" if self.extrapolation == "periodic" else True
        )
        # A B-spline whose knots all equal a boundary knot is zero, and must be omitted for SciPy.
        nonzero_indices = np.flatnonzero(
            self.knots[: -self.degree - 1] < self.knots[self.degree + 1 :]
        )
        start, stop = nonzero_indices[0], nonzero_indices[-1] + 1
        knots = self.knots[start : stop + self.degree + 1]
        return BSpline(knots, self.coefficients[start:stop], self.degree, extrapolate)


def fit_b_spline(
    x: Column,
    df: object = None,
    knots: object = None,
    degree: object = 3,
    intercept: object = False,
    boundary_knots: object = None,
    *,
    include_intercept: object = False,
    lower_bound: object = None,
    upper_bound: object = None,
) -> StatefulTransform[Transform]:
    """Fit R's `bs`, a B-spline basis with polynomial extrapolation.

    The keyword-only parameters are patsy's alternatives to `intercept` and `boundary_knots`.
    """
    degree = require_integer("degree", degree, 1, 10)
    has_intercept = require_boolean("intercept", intercept) | require_boolean(
        "intercept", include_intercept
    )
    bounds = _parse_boundary_knots(boundary_knots, lower_bound, upper_bound)
    knot_vector = yield from _fit_knot_vector(df, knots, degree + has_intercept, bounds, degree)
    coefficients = np.eye(len(knot_vector) - degree - 1)[:, 1 - has_intercept :].copy()
    return BSplineBasis(knot_vector, degree, coefficients, "polynomial")


def fit_natural_spline(
    x: Column,
    df: object = None,
    knots: object = None,
    intercept: object = False,
    boundary_knots: object = None,
) -> StatefulTransform[Transform]:
    """Fit R's `ns`: cubic B-splines constrained to zero second derivative at the boundary knots."""
    has_intercept = require_boolean("intercept", intercept)
    knot_vector = yield from _fit_knot_vector(
        df, knots, 1 + has_intercept, _parse_boundary_knots(boundary_knots, None, None), 3
    )
    if knot_vector[4] == knot_vector[0] or knot_vector[-5] == knot_vector[-1]:
        raise DataError(f"{_TOO_FEW_VALUES_MESSAGE} Reduce df.")
    cubic_basis = BSplineBasis(
        knot_vector, 3, np.eye(len(knot_vector) - 4)[:, 1 - has_intercept :], "linear"
    )
    curvatures = cubic_basis.bspline(knot_vector[[0, -1]], 2)
    return replace(
        cubic_basis, coefficients=cubic_basis.coefficients @ compute_null_space(curvatures)
    )


def _parse_boundary_knots(boundary_knots: object, lower: object, upper: object) -> FloatArray:
    """Return [lower, upper], with -inf or inf for a bound that is to be taken from the data."""
    if boundary_knots is not None:
        check_mutually_exclusive(
            boundary_knots=boundary_knots, lower_bound=lower, upper_bound=upper
        )
        if not isinstance(boundary_knots, tuple) or len(boundary_knots) != 2:
            raise FormulaError(
                f"Boundary.knots must be two numbers, not {describe_value(boundary_knots)}."
            )
        return np.sort([require_number("Each boundary knot", knot) for knot in boundary_knots])
    lower = -np.inf if lower is None else require_number("lower_bound", lower)
    return np.array([lower, np.inf if upper is None else require_number("upper_bound", upper)])


def _validate_interior_knots(knots: object, low: float, high: float) -> FloatArray:
    """Return `knots` sorted. Raise `DataError` unless all are strictly between `low` and `high`."""
    interior_knots = require_sorted_numbers("knots", () if knots is None else knots)
    if len(interior_knots) > MAX_KNOTS:
        raise FormulaError(
            f"A spline can have at most {MAX_KNOTS:,} knots, not {len(interior_knots):,}."
        )
    out_of_range_knots = interior_knots[(interior_knots <= low) | (interior_knots >= high)]
    if len(out_of_range_knots):
        raise DataError(
            f"The knot {out_of_range_knots[0]:g} is not strictly between the boundary knots, "
            f"{low:g} and {high:g}."
        )
    return interior_knots


def _check_df(df: object, column_count: int) -> None:
    if df not in (None, column_count):
        raise FormulaError(f"These knots give df={column_count}, not {df}. Omit df.")


def _fit_knot_vector(
    df: object, knots: object, min_df: int, bounds: FloatArray, degree: int
) -> StatefulTransform[FloatArray]:
    """Return the full knot vector, with each boundary knot repeated `degree` + 1 times.

    `min_df` is the column count with no interior knots. If `df` is given without `knots`, then
    `df` - `min_df` interior knots are placed at equally spaced quantiles of the data in `bounds`.
    """
    if df is not None and knots is None:
        interior_knot_count = require_integer("df", df, min_df, MAX_KNOTS) - min_df
        data_quantiles = yield from compute_quantiles(
            np.linspace(0, 1, interior_knot_count + 2), (bounds[0], bounds[1])
        )
    else:
        data_quantiles = np.array((yield from compute_min_max()))
    low, high = np.where(np.isfinite(bounds), bounds, data_quantiles[[0, -1]])
    interior_knots = (
        data_quantiles[1:-1] if knots is None else _validate_interior_knots(knots, low, high)
    )
    _check_df(df, len(interior_knots) + min_df)
    if not low < high:
        raise DataError(_TOO_FEW_VALUES_MESSAGE)
    # As in R, move interior knots that equal a boundary knot 1/8 of the way to the next interior
    # knot, if there is one.
    if (interior_knots > low).any():
        interior_knots = np.where(
            interior_knots == low,
            low + (interior_knots[interior_knots > low][0] - low) / 8,
            interior_knots,
        )
    if (interior_knots < high).any():
        interior_knots = np.where(
            interior_knots == high,
            high - (high - interior_knots[interior_knots < high][-1]) / 8,
            interior_knots,
        )
    return np.concatenate([[low] * (degree + 1), interior_knots, [high] * (degree + 1)])


def fit_cardinal_spline(
    cyclic: bool,
    x: Column,
    df: object = None,
    knots: object = None,
    lower_bound: object = None,
    upper_bound: object = None,
    constraints: object = None,
) -> StatefulTransform[Transform]:
    """Fit the unpenalized cubic regression spline `cr`, or `cc` if `cyclic`.

    With `df`, knots are placed at equally spaced quantiles of the distinct values of `x`.
    `constraints="center"` gives every column mean zero on the training data.
    """
    if constraints not in (None, "center"):
        raise FormulaError(
            f'constraints must be "center" or omitted, not {describe_value(constraints)}.'
        )
    if df is None and knots is None:
        raise FormulaError("Specify df or knots.")
    bounds = _parse_boundary_knots(None, lower_bound, upper_bound)
    is_centered = constraints is not None
    distinct_values = (yield DistinctValuesAccumulator.from_values).values
    low, high = np.where(np.isfinite(bounds), bounds, distinct_values[[0, -1]])
    distinct_values = distinct_values[(distinct_values >= low) & (distinct_values <= high)]
    if len(distinct_values) < 2:
        raise DataError(_TOO_FEW_VALUES_MESSAGE)
    if knots is None:
        knot_count = require_integer("df", df, 2 - is_centered, MAX_KNOTS) + cyclic + is_centered
        quantiles = DistinctValuesAccumulator(distinct_values).compute_quantiles(knot_count)
        interior_knots = quantiles[1:-1]
    else:
        interior_knots = _validate_interior_knots(knots, low, high)
        _check_df(df, len(interior_knots) + 2 - cyclic - is_centered)
    spline = CardinalSpline(np.unique([low, *interior_knots, high]), cyclic)
    if not is_centered:
        return spline
    mean_weights = yield from compute_basis_means(spline.compute_interpolation_weights)
    return replace(spline, column_means=spline.knot_coefficients @ mean_weights)


STATEFUL_TRANSFORMS = {
    "bs": fit_b_spline,
    "ns": fit_natural_spline,
    "cr": partial(fit_cardinal_spline, False),
    "cc": partial(fit_cardinal_spline, True),
}
