"""Centering, scaling and binning, and summary statistics such as `mean` in a formula.

The statistics accept `na_rm` for compatibility with R and ignore it: missing values are always
skipped.
"""

from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import override

import numpy as np

from formulareg.data.columns import Column
from formulareg.design.argument_checks import (
    describe_value,
    require_boolean,
    require_integer,
    require_number,
    require_sorted_numbers,
)
from formulareg.design.transforms.accumulators import (
    MeanVarianceAccumulator,
    StatefulTransform,
    Transform,
    compute_means_and_sds,
    compute_min_max,
    compute_quantiles,
)
from formulareg.errors import DataError, FormulaError
from formulareg.type_aliases import FloatArray, MaskArray

_QUARTILES = (0, 0.25, 0.5, 0.75, 1)


@dataclass(frozen=True)
class StatisticTransform(Transform):
    """A statistic of the training data, which is returned unchanged for any input."""

    value: float | tuple[float, ...]

    @override
    def __call__(self, *columns: FloatArray) -> float | tuple[float, ...]:
        return self.value


@dataclass(frozen=True)
class ScaleTransform(Transform):
    """The affine map (x - center) / scale."""

    center: float
    scale: float

    @override
    def __call__(self, *columns: FloatArray) -> Column:
        return Column("number", (columns[0] - self.center) / self.scale)


@dataclass(frozen=True, eq=False)
class CutTransform(Transform):
    """Binning of a numeric column into intervals, as by R's `cut`.

    A value outside all intervals gets the code -1 and sets `parse_error` on the resulting factor,
    or becomes NaN if `returns_codes` is set.

    Attributes
    ----------
    breaks : ndarray of shape (n_intervals + 1,)
        The increasing interval edges.
    labels : tuple of str
        The level name of each interval.
    is_right_closed : bool
        Whether the intervals are (a, b] instead of [a, b).
    include_lowest : bool
        Whether the outermost open edge is closed too.
    returns_codes : bool
        Whether the result is the one-based interval number instead of a factor.
    """

    breaks: FloatArray
    labels: tuple[str, ...]
    is_right_closed: bool
    include_lowest: bool
    returns_codes: bool = False

    def is_at_open_boundary(self, x: Column) -> MaskArray:
        """Return a boolean mask of the values equal to the edge that `include_lowest` closes."""
        return np.asarray(
            x.to_float64() == x.match_precision(self.breaks[0 if self.is_right_closed else -1])
        )

    @override
    def apply_to_columns(self, *columns: Column) -> Column:
        rounded_cut = replace(self, breaks=columns[0].match_precision(self.breaks))
        return rounded_cut(columns[0].to_float64())

    @override
    def __call__(self, *columns: FloatArray) -> Column:
        x, breaks = columns[0], self.breaks
        codes = np.searchsorted(breaks, x, "left" if self.is_right_closed else "right") - 1
        if self.include_lowest:
            codes[x == breaks[0]] = 0
            codes[x == breaks[-1]] = len(self.labels) - 1
        is_undefined, error_message = np.isnan(x), None
        if (is_out_of_range := ((codes < 0) | (codes >= len(self.labels))) & ~is_undefined).any():
            error_message = (
                f"The value {x[is_out_of_range][0]:g} is outside the intervals of breaks, which "
                f"run from {self.breaks[0]:g} to {self.breaks[-1]:g}. Extend breaks, for example "
                "with -Inf and Inf."
            )
        codes[is_undefined | is_out_of_range] = -1
        if self.returns_codes:
            return Column("number", np.where(codes < 0, np.nan, codes + 1))
        return Column("factor", codes, self.labels, ordered=True, parse_error=error_message)


def fit_mean(x: Column, *, na_rm: object = False) -> StatefulTransform[Transform]:
    """Fit `mean`, a constant equal to the training mean of `x`."""
    means, _ = yield from compute_means_and_sds()
    return StatisticTransform(float(means[0]))


def fit_sd(x: Column, *, ddof: object = 1, na_rm: object = False) -> StatefulTransform[Transform]:
    """Fit `sd`, the training standard deviation of `x` with divisor n - `ddof`."""
    _, sds = yield from compute_means_and_sds(require_integer("ddof", ddof, 0, 1))
    return StatisticTransform(float(sds[0]))


def fit_variance(
    x: Column, *, ddof: object = 1, na_rm: object = False
) -> StatefulTransform[Transform]:
    """Fit `var`, the training variance of `x` with divisor n - `ddof`."""
    _, sds = yield from compute_means_and_sds(require_integer("ddof", ddof, 0, 1))
    return StatisticTransform(float(sds[0]) ** 2)


def fit_minimum(x: Column, *, na_rm: object = False) -> StatefulTransform[Transform]:
    """Fit `min`, the smallest training value of `x`."""
    return StatisticTransform((yield from compute_min_max())[0])


def fit_maximum(x: Column, *, na_rm: object = False) -> StatefulTransform[Transform]:
    """Fit `max`, the largest training value of `x`."""
    return StatisticTransform((yield from compute_min_max())[1])


def fit_quantile(
    x: Column, probs: object = _QUARTILES, *, na_rm: object = False
) -> StatefulTransform[Transform]:
    """Fit `quantile`: a number for a scalar `probs`, or a tuple in increasing order for a tuple."""
    probabilities = require_sorted_numbers("probs", probs)
    if not len(probabilities) or probabilities[0] < 0 or probabilities[-1] > 1:
        raise FormulaError(f"probs must be from 0 to 1, not {describe_value(probs)}.")
    quantile_values = (yield from compute_quantiles(probabilities)).tolist()
    return StatisticTransform(
        tuple(quantile_values) if isinstance(probs, tuple) else quantile_values[0]
    )


def fit_median(x: Column, *, na_rm: object = False) -> StatefulTransform[Transform]:
    """Fit `median`, the exact 0.5 quantile of the training values of `x`."""
    return fit_quantile(x, 0.5)


def fit_center(x: Column) -> StatefulTransform[Transform]:
    """Fit `center`, which subtracts the training mean from `x`."""
    return fit_scale(x, scale=False)


def fit_scale(
    x: Column, center: object = True, scale: object = True, *, ddof: object = 1
) -> StatefulTransform[Transform]:
    """Fit R's `scale`. `center` and `scale` are each a boolean or the number to use.

    If `scale` is True, raise `DataError` when the estimated scale is zero to within rounding.
    """
    ddof = require_integer("ddof", ddof, 0, 1)
    means, sds = yield from compute_means_and_sds(ddof)
    mean, standard_deviation = float(means[0]), float(sds[0])
    center_value = mean * center if isinstance(center, bool) else require_number("center", center)
    if scale is not True:
        return ScaleTransform(
            center_value, 1.0 if scale is False else require_number("scale", scale)
        )
    if center is not True:  # as in R, use the root mean square about `center_value`
        accumulator: MeanVarianceAccumulator = yield MeanVarianceAccumulator.from_values
        sum_sq = (
            accumulator.sum_sq
            + accumulator.observation_count * (accumulator.mean - center_value) ** 2
        )
        standard_deviation = replace(accumulator, sum_sq=sum_sq).compute_sd(ddof)
    if standard_deviation <= 1e-15 * abs(mean):
        raise DataError(
            "A constant variable cannot be scaled, because its standard deviation is zero."
        )
    return ScaleTransform(center_value, standard_deviation)


def fit_cut(
    x: Column,
    breaks: object,
    labels: object = None,
    *,
    include_lowest: object = False,
    right: object = True,
) -> StatefulTransform[Transform]:
    """Fit R's `cut`. `breaks` is a tuple of edges or a number of equal-width intervals.

    As in R, equal-width intervals are extended by 0.1% of the range at both ends, and
    `labels=False` gives interval numbers instead of a factor.
    """
    right = require_boolean("right", right)
    include_lowest = require_boolean("include.lowest", include_lowest)
    if isinstance(breaks, tuple):
        edges = require_sorted_numbers("breaks", breaks)
    else:
        interval_count = require_integer("breaks", breaks, 2)
        low, high = yield from compute_min_max()
        edges = np.linspace(low, high, interval_count + 1)
        edges[[0, -1]] += np.array([-1, 1]) * (high - low) / 1000
    if len(edges) < 2 or (edges[1:] == edges[:-1]).any():
        raise FormulaError(
            "breaks must be two or more distinct numbers, not "
            f"{describe_value(tuple(edges.tolist()))}."
        )
    if (returns_codes := labels is False) or labels is None:
        labels = _format_interval_labels(edges, right, include_lowest)
    if not isinstance(labels, tuple) or not len(labels) == len(set(labels)) == len(edges) - 1:
        raise FormulaError(
            f"labels must be {len(edges) - 1} distinct names, one for each interval, not "
            f"{describe_value(labels)}."
        )
    return CutTransform(edges, tuple(map(str, labels)), right, include_lowest, returns_codes)


def _format_interval_labels(
    edges: FloatArray, is_right_closed: bool, include_lowest: bool
) -> tuple[str, ...]:
    """Return labels such as "(1,2.5]", with enough digits (at least 3) to distinguish `edges`."""
    for digits in range(3, 18):
        edge_labels = [f"{edge:.{digits}g}".replace("inf", "Inf") for edge in edges]
        if len(set(edge_labels)) == len(edge_labels):
            break
    labels = [
        f"({low},{high}]" if is_right_closed else f"[{low},{high})"
        for low, high in pairwise(edge_labels)
    ]
    if include_lowest:
        open_interval_index = 0 if is_right_closed else -1
        labels[open_interval_index] = f"[{labels[open_interval_index][1:-1]}]"
    return tuple(labels)


STATEFUL_TRANSFORMS = {
    "scale": fit_scale,
    "standardize": fit_scale,
    "center": fit_center,
    "cut": fit_cut,
    "mean": fit_mean,
    "sd": fit_sd,
    "var": fit_variance,
    "np.std": partial(fit_sd, ddof=0),
    "np.var": partial(fit_variance, ddof=0),
    "median": fit_median,
    "quantile": fit_quantile,
    "min": fit_minimum,
    "max": fit_maximum,
}
