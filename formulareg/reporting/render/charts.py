"""Backend-independent descriptions of charts and their layers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from formulareg.runtime.arrays import Array


@dataclass(frozen=True)
class Points:
    """A scatter layer, optionally with vertical error bars.

    Attributes
    ----------
    x, y : ndarray of shape (n_points,)
        The coordinates.
    colour : int
        Index into a cycle of 10 colors. A negative index is black.
    errors : ndarray of shape (n_points,) or (2, n_points), optional
        Half-lengths of symmetric error bars, or their lengths below and above each point.
    names : sequence of str
        An annotation for each point.
    label : str
        The legend entry.
    is_faint : bool
        Whether to draw smaller, more transparent markers.
    """

    x: Array
    y: Array
    colour: int = 0
    errors: Array | None = None
    names: Sequence[str] = ()
    label: str = ""
    is_faint: bool = False


@dataclass(frozen=True)
class Line:
    """A curve, which is interrupted at NaN values.

    Attributes
    ----------
    x, y : ndarray of shape (n_points,)
        The coordinates.
    colour : int
        Index into a cycle of 10 colors. A negative index is black.
    label : str
        The legend entry.
    band : tuple of two ndarrays of shape (n_points,), optional
        The lower and upper bounds of a shaded band.
    is_faint : bool
        Whether to draw a thin, transparent line behind the other layers.
    """

    x: Array
    y: Array
    colour: int = 1
    label: str = ""
    band: tuple[Array, Array] | None = None
    dashed: bool = False
    is_faint: bool = False


@dataclass(frozen=True)
class Rule:
    """A dashed reference line across the chart, where coordinate `axis` equals `at`."""

    axis: Literal["x", "y"]
    at: float
    label: str = ""


@dataclass(frozen=True)
class Rug:
    """A rug plot: a tick mark on the x axis at each value of `x`."""

    x: Array


@dataclass(frozen=True)
class Histogram:
    """A histogram, with `edges` of shape (n_bins + 1,) and `heights` of shape (n_bins,).

    The bars start at `bottoms`, which broadcasts against `heights`.
    """

    edges: Array
    heights: Array
    bottoms: Array | float = 0.0


@dataclass(frozen=True)
class Bars:
    """A horizontal bar for each of `values`, labeled by `names`.

    If `limits` holds lower and upper bounds, each value is drawn as a point with an interval.
    """

    names: Sequence[str]
    values: Array
    limits: tuple[Array, Array] | None = None


@dataclass(frozen=True)
class Boxes:
    """A vertical box plot, of the given `width`, at each position in `x`.

    `statistics` has shape (n_boxes, 5): the lower whisker, the three quartiles and the upper
    whisker. `color` and `label` are as in `Points`.
    """

    x: Array
    statistics: Array
    width: float
    color: int = 0
    label: str = ""


@dataclass(frozen=True)
class Surface:
    """Filled contours of `heights`, of shape (len(y), len(x)). `label` names the color bar.

    A NaN height is not drawn.
    """

    x: Array
    y: Array
    heights: Array
    label: str


@dataclass(frozen=True)
class Heatmap:
    """A correlation matrix `values`, whose rows and columns are labeled by `names`."""

    names: Sequence[str]
    values: Array


Layer = Points | Line | Rule | Rug | Histogram | Bars | Boxes | Surface | Heatmap


@dataclass(frozen=True)
class Chart:
    """One panel of a plot: its title, axis labels and layers.

    Attributes
    ----------
    log_x : bool
        Whether the x axis is logarithmic.
    x_ticks : sequence of str
        Category labels for the x positions 0, 1, 2, ...
    y_limits : tuple of float, optional
        The range of the y axis. By default it is determined from the data.
    labels_at_ends : bool
        Whether to label lines at their last point instead of in a legend.
    is_reversed : bool
        Whether x decreases from left to right. Terminal output ignores this.
    notes : sequence of str
        Sentences for the caption, such as what the chart omits.
    x_dates, y_dates : bool
        Whether the coordinates on that axis are dates, in days since 1970-01-01.
    requires_legend : bool
        Whether terminal output without color identifies each labeled series by its last value.
    """

    title: str
    x_label: str
    y_label: str
    layers: Sequence[Layer]
    log_x: bool = False
    x_ticks: Sequence[str] = field(default=())
    y_limits: tuple[float, float] | None = None
    labels_at_ends: bool = False
    is_reversed: bool = False
    notes: Sequence[str] = ()
    x_dates: bool = False
    y_dates: bool = False
    requires_legend: bool = False


@dataclass(frozen=True)
class ChartMatrix:
    """A scatterplot matrix of k variables.

    `panels[i][j]` plots variable i against variable j, and `panels[i][i]` is the distribution of
    variable i, which is named by its `x_label`. `notes` are sentences for the caption.
    """

    panels: Sequence[Sequence[Chart]]
    notes: Sequence[str] = ()


def is_integer_axis(chart: Chart, axis: Literal["x", "y"]) -> bool:
    """Return whether `chart` has points or lines, and all are at integer positions on `axis`.

    Such an axis, of steps or years for example, needs no fractional ticks.
    """
    coordinates = [
        getattr(layer, axis) for layer in chart.layers if isinstance(layer, Points | Line)
    ]
    return bool(coordinates) and all(
        np.array_equal(values, np.round(values)) for values in coordinates
    )
