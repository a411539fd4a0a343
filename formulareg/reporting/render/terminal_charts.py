"""Rendering of charts as Unicode text for a terminal."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import uniplot

from formulareg.formula.tree import measure_display_width
from formulareg.messages import escape_control_characters, truncate_middle
from formulareg.number_formats import format_float
from formulareg.reporting.render.charts import (
    Bars,
    Boxes,
    Chart,
    ChartMatrix,
    Heatmap,
    Histogram,
    Layer,
    Line,
    Points,
    Rug,
    Rule,
    Surface,
    is_integer_axis,
)
from formulareg.runtime.arrays import Array

_SHADE_CHARACTERS = ".:-=+*#%@"
_ANSI_COLORS = {"blue": 34, "yellow": 33, "green": 32, "red": 31, "magenta": 35, "cyan": 36}
_PLOT_HEIGHT = 14
_MATRIX_PANEL_HEIGHT = 5


def render_charts_as_text(charts: Sequence[Chart], width: int = 80, use_color: bool = False) -> str:
    """Render `charts` one below another, for a terminal of `width` characters (at least 40).

    `use_color` enables ANSI color codes.
    """
    width = max(width, 40)
    return "\n\n".join(
        f"{escape_control_characters(chart.title)}\n{_render_chart(chart, width, use_color)}"
        for chart in charts
    )


def render_matrix_as_text(matrix: ChartMatrix, width: int = 80, use_color: bool = False) -> str:
    """Render the lower triangle of `matrix`, with each variable's name on the diagonal.

    `width` and `use_color` are as in `render_charts_as_text`.
    """
    panel_width = min(max(width, 40) // len(matrix.panels), 26)
    lines = ["Scatterplot matrix"]
    for index, row in enumerate(matrix.panels):
        panels = [_render_matrix_panel(chart, panel_width, use_color) for chart in row[:index]]
        name = truncate_middle(escape_control_characters(row[index].x_label), panel_width - 1)
        row_lines = list(map("".join, zip(*panels, strict=True))) or [""]
        row_lines[-1] += f" {name}"
        lines += row_lines
    return "\n".join([*lines, *_wrap_lines(matrix.notes, max(width, 40))])


def _render_matrix_panel(chart: Chart, width: int, use_color: bool) -> list[str]:
    """Return the lines of a framed plot of the points of `chart`, without axis labels."""
    point_layers = [layer for layer in chart.layers if isinstance(layer, Points)]
    text = uniplot.plot_to_string(
        [layer.y * 1.0 for layer in point_layers],
        [layer.x * 1.0 for layer in point_layers],
        width=width - 2,
        height=_MATRIX_PANEL_HEIGHT,
        color=list(_ANSI_COLORS) if use_color else False,
        x_gridlines=[],
        y_gridlines=[],
        character_set="braille",
    )
    top, *body, bottom = text.splitlines()[: _MATRIX_PANEL_HEIGHT + 2]
    return [top, *(line[: line.rindex("│") + 1] for line in body), bottom]


def _render_chart(chart: Chart, width: int, use_color: bool) -> str:
    """Render one chart and its captions. The first layer determines the type of plot."""
    first_layer = chart.layers[0] if chart.layers else None
    labels = {"x": chart.x_label, "y": chart.y_label}
    captions = [f"{axis}: {label}" for axis, label in labels.items() if label]
    if isinstance(first_layer, Bars):
        lines = _render_bars(first_layer, width, chart.log_x)
    elif isinstance(first_layer, Boxes):
        return "\n".join(_render_boxes(chart, width))
    elif isinstance(first_layer, Heatmap):
        lines = _render_heatmap(first_layer)
    elif isinstance(first_layer, Surface):
        lines = _render_surface(chart, first_layer, width)
    else:
        lines = _render_xy_plot(chart, width, use_color)
        captions += [
            layer.label for layer in chart.layers if isinstance(layer, Rule) and layer.label
        ]
    tick_legend = [f"  {index} = {name}" for index, name in enumerate(chart.x_ticks)]
    caption = "   ".join(captions)
    captions = [caption] if len(caption) <= width else captions
    return "\n".join([*lines, *_wrap_lines([*captions, *tick_legend, *chart.notes], width)])


def _wrap_lines(texts: Sequence[str], width: int) -> list[str]:
    """Escape each of `texts`, and break it into lines of at most `width` characters."""
    return [
        line for text in texts for line in textwrap.wrap(escape_control_characters(text), width)
    ]


def _extract_series(layer: Layer) -> tuple[Array, Array, bool, str] | None:
    """Return (x, y, is_line, label) for uniplot, or None if `layer` has no series to draw.

    A histogram becomes the outline of its bars, and a hanging bar becomes a vertical line.
    """
    if isinstance(layer, Histogram) and np.any(layer.bottoms):
        ends = np.c_[layer.bottoms + layer.heights, layer.bottoms, np.nan * layer.heights]
        return np.repeat(layer.edges[:-1] + np.diff(layer.edges) / 2, 3), ends.ravel(), True, ""
    if isinstance(layer, Histogram):
        heights = np.r_[np.outer(layer.heights, [0, 1, 1]).ravel(), 0]
        return np.repeat(layer.edges, 3)[1:-1], heights, True, ""
    if not isinstance(layer, Points | Line):
        return None
    if isinstance(layer, Line) and layer.dashed and layer.band:
        return None  # An envelope is drawn without its center, which would hide the points.
    is_finite = np.isfinite(layer.x + layer.y)
    if not is_finite.any():
        return None
    is_line = isinstance(layer, Line) and not layer.is_faint  # which is drawn as its vertices
    keep_mask = is_finite | is_line  # Lines keep their NaN values, which mark breaks.
    return (
        layer.x[keep_mask] * 1.0,
        layer.y[keep_mask] * 1.0,
        is_line,
        escape_control_characters(layer.label),
    )


def _extract_bands(chart: Chart) -> list[tuple[Array, Array, bool, str]]:
    """Return the bounds of the bands of `chart` as series, where they are legible.

    The bounds of a confidence band would be lost in a scatter, unlike those of an envelope.
    """
    has_scatter = any(isinstance(layer, Points) for layer in chart.layers)
    return [
        (layer.x * 1.0, bound, layer.dashed, "")
        for layer in chart.layers
        if isinstance(layer, Line) and (layer.dashed or not has_scatter)
        for bound in layer.band or ()
        if np.isfinite(bound).any()
    ]


def _convert_error_bars_to_line(layer: Layer, half_width: float) -> Layer:
    """Return points with error bars as a line of crosses, and any other `layer` unchanged."""
    if not isinstance(layer, Points) or layer.errors is None:
        return layer
    lower, upper = layer.y + np.array([[-1], [1]]) * layer.errors
    x = layer.x[:, None] + np.array([0, 0, np.nan, -half_width, half_width, np.nan])
    y = np.c_[lower, upper, np.nan * upper, layer.y, layer.y, np.nan * upper]
    return Line(x.ravel(), y.ravel(), label=layer.label)


def _list_xy_layers(chart: Chart) -> Sequence[Layer]:
    """Return the layers of `chart`, with crosses for points if any has an error bar."""
    point_layers = [layer for layer in chart.layers if isinstance(layer, Points)]
    if chart.x_ticks:
        half_width = 0.05
    elif any(layer.errors is not None and layer.errors.any() for layer in point_layers):
        half_width = 0.02 * np.ptp(np.concatenate([layer.x for layer in point_layers]))
    else:
        return chart.layers
    return [_convert_error_bars_to_line(layer, half_width) for layer in chart.layers]


def _compute_numeric_ticks(low: float, high: float, max_ticks: int) -> tuple[Array, list[str]]:
    """Return tick positions in [`low`, `high`] and their labels.

    The step is 1, 2 or 5 times a power of 10, and at least (`high` - `low`) / `max_ticks`.
    """
    magnitude = 10.0 ** np.floor(np.log10((high - low) / max_ticks))
    step = next(magnitude * k for k in (1, 2, 5, 10) if (high - low) / (magnitude * k) <= max_ticks)
    values = np.arange(np.ceil(low / step), np.floor(high / step) + 1) * step + 0.0
    decimal_count = max(-int(np.floor(np.log10(step * 1.001))), 0)
    use_fixed_point = decimal_count < 8 and max(-low, high) < 1e10
    # Four-digit values may be years, which take no thousands separator.
    thousands_separator = "," if max(-low, high) >= 10_000 else ""
    return values, [
        f"{x:{thousands_separator}.{decimal_count}f}" if use_fixed_point else f"{x:.6g}"
        for x in values
    ]


def _compute_date_ticks(low: float, high: float, max_ticks: int) -> tuple[Array, list[str]]:
    """Return date ticks in [`low`, `high`], in days since 1970-01-01, and their labels.

    The ticks fall on boundaries of the coarsest unit, from years to seconds, that has at least 3
    boundaries in the range.
    """
    bounds = (np.array([low, high]) * 86_400).astype("datetime64[s]")
    for unit in "YMDhms":
        first, last = bounds.astype(f"datetime64[{unit}]")
        step: Any = np.array(1, f"timedelta64[{unit}]")
        if len(timestamps := np.arange(first + step, last + step, step)) >= 3:
            break
    tick_count = max_ticks if unit == "Y" else max_ticks // 2
    timestamps = timestamps[:: -(-len(timestamps) // max(tick_count, 1)) or 1]
    label_timestamps = timestamps.astype("datetime64[m]") if unit == "h" else timestamps
    days = timestamps.astype("datetime64[s]").astype(float) / 86_400
    return days, [str(timestamp).replace("T", " ") for timestamp in label_timestamps]


def _render_x_axis(chart: Chart, low: float, high: float, width: int) -> str:
    """Return the line of x tick labels, omitting any that would overlap the previous one."""
    if chart.x_ticks:
        values, labels = np.arange(len(chart.x_ticks)), list(map(str, range(len(chart.x_ticks))))
    else:
        max_ticks = max(width // 10, 5)
        if is_integer_axis(chart, "x") and not chart.x_dates:
            max_ticks = min(max_ticks, max(int(high - low), 1))
        values, labels = (_compute_date_ticks if chart.x_dates else _compute_numeric_ticks)(
            low, high, max_ticks
        )
    line = ""
    for value, label in zip(values, labels, strict=True):
        start = max(round(1 + (value - low) / (high - low) * width - len(label) / 2), 0)
        if start > len(line) or not line:
            line = line.ljust(start) + label
    return line


def _compute_axis_limits(values: Sequence[Array]) -> tuple[float, float]:
    """Return the range of `values`, ignoring NaN, with a margin that keeps its length positive."""
    low, high = np.nanmin(np.concatenate(values)), np.nanmax(np.concatenate(values))
    margin = max(0.01 * (high - low), 1e-9 * abs(high)) or 1.0
    return low - margin, high + margin


def _render_xy_plot(chart: Chart, width: int, use_color: bool) -> list[str]:
    """Return the text lines of a Braille plot of points, curves and histograms, with its legend."""
    layers = _list_xy_layers(chart)
    # A later series overwrites the characters of an earlier one.
    series = [*_extract_bands(chart), *filter(None, map(_extract_series, layers))]
    if chart.labels_at_ends:
        # Keep one series per available color; the largest are last.
        series = series[-len(_ANSI_COLORS) :]
    if not series:
        return ["(no data to plot)"]
    xs, ys, line_flags, labels = map(list, zip(*series, strict=True))
    rules = {
        axis: [item.at for item in chart.layers if isinstance(item, Rule) and item.axis == axis]
        for axis in "xy"
    }
    low, high = chart.y_limits or _compute_axis_limits([*ys, np.array(rules["y"])])
    x_range = (-0.5, len(chart.x_ticks) - 0.5) if chart.x_ticks else _compute_axis_limits(xs)
    x_limits = {} if chart.log_x else dict(zip(("x_min", "x_max"), x_range, strict=True))
    colors = [list(_ANSI_COLORS)[index % len(_ANSI_COLORS)] for index in range(len(series))]
    plot_width = min(width - 14, 100)  # 14 characters are reserved for the frame and y labels.
    text = uniplot.plot_to_string(
        ys,
        xs,
        lines=line_flags,
        width=plot_width,
        height=_PLOT_HEIGHT,
        color=colors if use_color else False,
        x_as_log=chart.log_x,
        x_gridlines=rules["x"],
        y_gridlines=rules["y"],
        character_set="braille",
        y_min=low,
        y_max=high,
        **x_limits,
    )
    # Replace uniplot's tick labels, which round small values to 0.0 and show dates as day counts.
    top, *body, bottom, x_axis = text.splitlines()
    body = [line[: line.rindex("│") + 1] for line in body]
    for value, label in zip(*_compute_numeric_ticks(low, high, 5), strict=True):
        row_index = min(int((high - value) / (high - low) * _PLOT_HEIGHT), _PLOT_HEIGHT - 1)
        body[row_index] += f" {label}"
    if not chart.log_x:
        x_axis = _render_x_axis(chart, x_limits["x_min"], x_limits["x_max"], plot_width)
    legend = [
        f"\x1b[{_ANSI_COLORS[color]}m── {label}\x1b[0m"
        if use_color
        else f"{label} ends at {format_float(y[np.isfinite(y)][-1])}"
        for label, color, y in zip(labels, colors, ys, strict=True)
        if label and (use_color or chart.labels_at_ends or chart.requires_legend)
    ]
    point_names = [
        item for layer in chart.layers if isinstance(layer, Points) for item in layer.names
    ]
    if point_names:
        legend += _wrap_lines([f"Labeled points: {', '.join(point_names)}"], width)
    rugs = [layer.x for layer in chart.layers if isinstance(layer, Rug)]
    for rug_values in () if chart.log_x else rugs:
        rug_counts = np.histogram(rug_values, plot_width, (x_limits["x_min"], x_limits["x_max"]))[0]
        bottom = f"└{''.join(np.where(rug_counts, '┴', '─'))}┘"
    return [top, *body, bottom, x_axis, *legend]


def _render_heatmap(heatmap: Heatmap) -> list[str]:
    """Return the text lines of the strict lower triangle, with correlations multiplied by 100."""
    names = [escape_control_characters(truncate_middle(name, 24)) for name in heatmap.names]
    label_width = max(map(measure_display_width, names))
    lines = [
        f"{index + 1:>2} {name}{' ' * (label_width - measure_display_width(name))}"
        + "".join(f"{np.rint(100 * value) + 0.0:4.0f}" for value in heatmap.values[index, :index])
        for index, name in enumerate(names)
    ]
    column_numbers = "".join(f"{index:4}" for index in range(1, len(names)))
    return [*lines, " " * (label_width + 3) + column_numbers, "Correlations are multiplied by 100."]


def _render_boxes(chart: Chart, width: int) -> list[str]:
    """Return a horizontal box plot for each box of `chart`, with its median, and the caption."""
    boxes = sorted(
        (x, (chart.x_ticks[round(x)], layer.label.rpartition(" = ")[2]), tuple(values))
        for layer in chart.layers
        if isinstance(layer, Boxes)
        for x, values in zip(layer.x, layer.statistics, strict=True)
    )
    positions, labels, statistics = zip(*boxes, strict=True)
    max_length = width // (5 if labels[0][1] else 3)
    names = [
        escape_control_characters(", ".join(truncate_middle(x, max_length) for x in parts if x))
        for parts in labels
    ]
    label_width = max(map(measure_display_width, names))
    box_width = max(min(width, 100) - label_width - 14, 12)
    points = [layer for layer in chart.layers if isinstance(layer, Points)]
    x, y = (np.concatenate([getattr(layer, axis) for layer in points]) for axis in "xy")
    box_indices = np.abs(x[:, None] - positions).argmin(axis=1)
    low, high = _compute_axis_limits([y, np.ravel(statistics)])

    def find_columns(values: Array) -> Array:
        return np.asarray(np.rint((values - low) / (high - low) * (box_width - 1)), int)

    lines = []
    for index, (name, values) in enumerate(zip(names, statistics, strict=True)):
        lower, first_quartile, median, third_quartile, upper = find_columns(np.array(values))
        row = np.full(box_width, " ")
        row[find_columns(y[box_indices == index])] = "∘"
        row[lower : upper + 1], row[first_quartile : third_quartile + 1] = "─", "▒"
        row[median] = "█"
        padding = " " * (label_width - measure_display_width(name))
        lines.append(f"{name}{padding} {''.join(row)} {format_float(values[2]):>12}")
    axis = _render_x_axis(Chart("", "", "", []), low, high, box_width - 1)
    caption = f"x: {chart.y_label}   y: {chart.x_label}   The numbers are medians."
    return [
        *lines,
        " " * label_width + axis,
        *_wrap_lines([caption, *chart.notes], width),
    ]


def _render_bars(bars: Bars, width: int, is_log: bool) -> list[str]:
    """Return a text line for each bar or interval, on a common scale that includes zero.

    With `is_log`, the scale is logarithmic and includes 1.
    """
    names = list(map(escape_control_characters, bars.names))
    label_width = max(map(measure_display_width, names))
    low, high = bars.limits or (np.minimum(bars.values, 0), np.maximum(bars.values, 0))
    coordinates = np.array([low, high, bars.values])
    coordinates = np.log(coordinates) if is_log else coordinates
    coordinates = np.nan_to_num(np.vstack([coordinates, np.zeros(len(low))]), posinf=0, neginf=0)
    bar_width = max(min(width, 100) - label_width - 16, 12)
    character_indices = (
        np.rint((coordinates - coordinates.min()) / (np.ptp(coordinates) or 1) * (bar_width - 1))
        .astype(int)
        .T
    )
    lines = []
    for name, value, (start, stop, point, zero) in zip(
        names, bars.values, character_indices, strict=True
    ):
        row = np.full(bar_width, " ")
        row[start : stop + 1], row[zero] = "─" if bars.limits else "█", "│"
        row[point] = "●" if bars.limits else row[point]
        padding = " " * (label_width - measure_display_width(name))
        lines.append(f"{name}{padding} {''.join(row)} {format_float(value):>12}")
    return lines


def _render_surface(chart: Chart, surface: Surface, width: int) -> list[str]:
    """Return the text lines of a surface, with denser characters for greater heights."""

    def format_tick(value: float, is_date: bool) -> str:
        return str(np.datetime64(int(value), "D")) if is_date else f"{value:.4g}"

    heights = surface.heights
    low, high = np.nanmin(heights), np.nanmax(heights)
    row_indices = np.linspace(len(heights) - 1, 0, _PLOT_HEIGHT).round().astype(int)
    column_indices = np.linspace(0, heights.shape[1] - 1, min(width - 14, 70)).round().astype(int)
    fractions = (heights[np.ix_(row_indices, column_indices)] - low) / ((high - low) or 1)
    shade_levels = np.nan_to_num(fractions * (len(_SHADE_CHARACTERS) - 1), nan=-1)
    characters = f"{_SHADE_CHARACTERS} "  # Level -1 is a blank, for a masked height.
    lines = [
        f"│{''.join(characters[round(level)] for level in row_levels)}│ "
        f"{format_tick(surface.y[row], chart.y_dates)}"
        for row_levels, row in zip(shade_levels, row_indices, strict=True)
    ]
    left_label = format_tick(surface.x[0], chart.x_dates)
    right_label = format_tick(surface.x[-1], chart.x_dates)
    legend = (
        f"{escape_control_characters(surface.label)}: "
        f"from {low:.4g} ({_SHADE_CHARACTERS[0]}) to {high:.4g} ({_SHADE_CHARACTERS[-1]})"
    )
    return [
        *lines,
        left_label + right_label.rjust(len(column_indices) + 2 - len(left_label)),
        legend,
    ]
