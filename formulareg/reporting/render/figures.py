"""Rendering of charts as matplotlib figures.

A figure is registered with pyplot only if it may be displayed interactively.
"""

import io
import math
import textwrap
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
from matplotlib import colormaps, get_backend
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.container import ErrorbarContainer
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter
from matplotlib.transforms import Bbox
from matplotlib.typing import ColorType
from numpy.typing import NDArray
lazy from matplotlib import pyplot

from formulareg.errors import SettingError
from formulareg.messages import escape_control_characters, truncate_middle, validate_choice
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
from formulareg.runtime.atomic_files import write_atomically
from formulareg.type_aliases import FilePath

# Keyword arguments of a matplotlib artist, whose types depend on the property.
type _Style = dict[str, Any]
type _LegendEntry = tuple[Artist | ErrorbarContainer, str]

_COLORMAP = colormaps["tab10"]
_GRAY = "0.35"
_MAX_TICK_LABEL_LENGTH = 24
_LABEL_BBOX = {"facecolor": "white", "alpha": 0.7, "linewidth": 0, "pad": 1}
_LABEL_HEIGHT, _CHARACTER_WIDTH = 11, 5.5  # of annotations, in points
_LABEL_SHIFTS = 0.6, -0.6, 1.6, -1.6, 2.6, -2.6  # vertical, in label heights, by preference

_is_offscreen = ContextVar("is_offscreen", default=False)


class NotebookFigure(Figure):
    """A figure that a notebook displays exactly once, whether or not it is a cell's last value."""

    def _repr_mimebundle_(self, **_: object) -> dict[str, object]:
        # The inline backend displays every open figure after a cell, which would repeat this one.
        if self.canvas.manager is not None and "inline" in get_backend():
            pyplot.close(self)
        return {}  # Defer to the notebook's configured display formats.

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


@contextmanager
def render_offscreen() -> Iterator[None]:
    """Create figures without a window or pyplot registration while the context is active."""
    token = _is_offscreen.set(True)
    try:
        yield
    finally:
        _is_offscreen.reset(token)


def _create_figure(figsize: tuple[float, float], layout: Literal["constrained"] | None) -> Figure:
    # GUI windows require the main thread, and pyplot is not thread-safe.
    if _is_offscreen.get() or threading.current_thread() is not threading.main_thread():
        return FigureCanvasAgg(NotebookFigure(figsize=figsize, layout=layout)).figure
    return pyplot.figure(FigureClass=NotebookFigure, figsize=figsize, layout=layout)


def draw_figure(
    charts: Sequence[Chart],
    caption: str = "",
    ax: Axes | Sequence[Axes] | NDArray[np.object_] | None = None,
) -> Figure:
    """Draw one panel for each of `charts`, and return the figure.

    By default the panels form a grid in a new figure, titled with `caption`. If `ax` is an Axes or
    an array of them, the charts are drawn there and `caption` is ignored. Raise `SettingError` if
    `ax` has fewer axes than there are charts.
    """
    if ax is not None:
        axes = _flatten_axes(ax, len(charts))
        figure = cast(Figure, axes[0].get_figure(root=True))
    else:
        column_count = min(len(charts), 2 if len(charts) <= 4 else 3)
        row_count = math.ceil(len(charts) / column_count)
        bar_counts = list(map(_count_bars, charts))
        min_height = 2.4 + 0.15 * min(max(bar_counts), 9) if all(bar_counts) else 3.8
        panel_height = max(min_height, 0.8 + 0.17 * max(bar_counts))
        figsize = (
            (5.0 * column_count, panel_height * row_count + 0.3)
            if len(charts) > 1
            else (7.5, _compute_figure_height(charts[0]))
        )
        width = max(figsize[0], 0.16 * column_count * max(len(chart.x_ticks) for chart in charts))
        figsize = width, figsize[1] + row_count * max(map(_compute_tick_label_margin, charts))
        # Constrained layout doubles the drawing time, and a single simple chart does not need it.
        use_fixed_margins = len(charts) == 1 and _can_use_fixed_margins(charts[0])
        figure = _create_figure(
            figsize=figsize, layout=None if use_fixed_margins else "constrained"
        )
        line_count = _add_caption(figure, caption)
        if use_fixed_margins:
            top = 0.85 - 0.04 * max(line_count - 2, 0)
            figure.subplots_adjust(left=0.13, right=0.97, bottom=0.11, top=top)
        axes = [
            figure.add_subplot(row_count, column_count, index + 1) for index in range(len(charts))
        ]
    for chart, panel in zip(charts, axes, strict=False):
        _add_legend(panel, _draw_chart(chart, panel))
    return figure


def draw_matrix_figure(
    matrix: ChartMatrix, ax: Axes | Sequence[Axes] | NDArray[np.object_] | None = None
) -> Figure:
    """Draw `matrix` as a square grid with labels on its outer axes. `ax` is as in `draw_figure`."""
    size = len(matrix.panels)
    is_new_figure = ax is None
    if ax is None:
        width = min(1.2 + 2.0 * size, 13)
        figure = _create_figure((width, width), "constrained")
        _add_caption(figure, " ".join(matrix.notes))
        ax = figure.subplots(size, size)
    axes = _flatten_axes(ax, size * size)
    for (row, column), panel in zip(np.ndindex(size, size), axes, strict=False):
        chart, column_chart, row_chart = (
            matrix.panels[i][j] for i, j in ((row, column), (column, column), (row, row))
        )
        legend_entries = _draw_chart(chart, panel)
        if (row, column) == (0, 1) and is_new_figure:
            _add_legend(figure, legend_entries, loc="outside lower center", ncols=4)
        elif (row, column) == (0, 1):
            _add_legend(panel, legend_entries)
        if row:
            panel.sharex(axes[column])
        elif not (column_chart.x_ticks or column_chart.x_dates):
            panel.locator_params(axis="x", nbins=3)
        if row == column:
            panel.set_yticks([])  # The counts are not on the scale of the row's variable.
        elif row_chart.x_ticks:
            panel.set_yticks(range(len(row_chart.x_ticks)), _format_tick_labels(row_chart))
        # The first row starts with a histogram, so its scale is on the second panel.
        is_bottom = row == size - 1
        panel.tick_params(
            labelsize="small", labelbottom=is_bottom, labelleft=column == (0 if row else 1)
        )
        panel.set_xlabel(_escape_mathtext(truncate_middle(column_chart.x_label, 24)) * is_bottom)
        panel.set_ylabel(_escape_mathtext(truncate_middle(row_chart.x_label, 24)) * (column == 0))
    return cast(Figure, axes[0].get_figure(root=True))


def _flatten_axes(ax: Axes | Sequence[Axes] | NDArray[np.object_], panel_count: int) -> list[Axes]:
    """Return `ax` as a list; raise `SettingError` if it has fewer than `panel_count` axes."""
    axes = list(np.asarray(ax, object).flat)
    if len(axes) < panel_count:
        raise SettingError(
            f"This plot has {panel_count} panels, but ax has {len(axes)}. "
            f"Pass {panel_count} axes, or select a single panel."
        )
    return axes


def _add_caption(figure: Figure, caption: str) -> int:
    """Write `caption` above the panels, and return its number of lines."""
    lines = textwrap.wrap(caption, int(figure.get_figwidth() * 11), max_lines=4, placeholder=" ...")
    figure.suptitle("\n".join(map(_escape_mathtext, lines)), fontsize="medium", color=_GRAY)
    return len(lines)


def save_figure(figure: Figure, path: FilePath) -> None:
    """Write `figure` to `path` atomically, in the image format that its extension specifies.

    Raise `SettingError` if the extension is not supported.
    """
    image_format = Path(path).suffix[1:].lower()
    validate_choice(
        "image file extension",
        image_format,
        ("png", "pdf", "svg", "jpg", "jpeg", "eps", "webp", "tiff"),
    )
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format=image_format)


def _can_use_fixed_margins(chart: Chart) -> bool:
    has_side_labels = any(isinstance(layer, Bars | Surface | Heatmap) for layer in chart.layers)
    return not (has_side_labels or chart.x_ticks or chart.labels_at_ends)


def _compute_figure_height(chart: Chart) -> float:
    """Return the height, in inches, of a figure whose only panel is `chart`."""
    if any(isinstance(layer, Heatmap) for layer in chart.layers):
        return 6.8
    return max(3.0, 1.4 + 0.27 * bar_count) if (bar_count := _count_bars(chart)) else 5.0


def _count_bars(chart: Chart) -> int:
    return sum(len(layer.names) for layer in chart.layers if isinstance(layer, Bars))


def _compute_tick_label_margin(chart: Chart) -> float:
    """Return the extra height, in inches, that long rotated x tick labels need."""
    max_length = min(max(map(len, chart.x_ticks), default=0), _MAX_TICK_LABEL_LENGTH)
    return 0.07 * max(max_length - 8, 0) if len(chart.x_ticks) > 4 else 0.0


def _escape_mathtext(text: str) -> str:
    """Escape control characters, and the dollar signs that matplotlib would parse as mathtext."""
    return escape_control_characters(text).replace("$", r"\$")


def _format_tick_labels(chart: Chart) -> list[str]:
    return [
        _escape_mathtext(truncate_middle(name, _MAX_TICK_LABEL_LENGTH)) for name in chart.x_ticks
    ]


def _draw_chart(chart: Chart, ax: Axes) -> list[_LegendEntry]:
    """Draw `chart` on `ax` without its legend, and return the entries of the legend."""
    if chart.log_x:
        ax.set_xscale("log")
    legend_entries = [
        (_draw_layer(layer, ax), getattr(layer, "label", "")) for layer in chart.layers
    ]
    y_label_lines = textwrap.wrap(chart.y_label, max(int(15 * ax.bbox.height / ax.figure.dpi), 30))
    ax.set_xlabel(_escape_mathtext(chart.x_label))
    ax.set_ylabel("\n".join(map(_escape_mathtext, y_label_lines)))
    # An explicit y skips automatic title placement, which measures the tick labels.
    # The names of bars narrow the axes, so a long title can reach the edge of the figure.
    ax.set_title(_escape_mathtext(chart.title), y=1.0, wrap=bool(_count_bars(chart)))
    ax.spines[["top", "right"]].set_visible(False)
    if not chart.log_x and not any(isinstance(layer, Heatmap) for layer in chart.layers):
        ax.locator_params(axis="x", nbins=6)  # With more ticks, long labels overlap.
    if chart.log_x and any(isinstance(layer, Bars) for layer in chart.layers):
        _set_ratio_ticks(ax.xaxis)
    axis_name: Literal["x", "y"]
    for axis_name, axis, has_dates in (
        ("x", ax.xaxis, chart.x_dates),
        ("y", ax.yaxis, chart.y_dates),
    ):
        locator = axis.get_major_locator()
        if has_dates:
            _set_date_ticks(axis)
        elif isinstance(locator, MaxNLocator) and is_integer_axis(chart, axis_name):
            locator.set_params(integer=True)
    if chart.y_limits:
        ax.set_ylim(*chart.y_limits)
    if chart.x_ticks:
        tick_labels = _format_tick_labels(chart)
        ax.set_xticks(range(len(tick_labels)), tick_labels, **_select_tick_style(tick_labels, ax))
        ax.set_xlim(-0.5, len(chart.x_ticks) - 0.5)
    if chart.is_reversed:
        ax.invert_xaxis()
    for layer in chart.layers:
        if isinstance(layer, Points) and layer.names:
            _annotate_points(layer, ax)
    if chart.labels_at_ends:
        labeled_lines = [layer for layer in chart.layers if isinstance(layer, Line) and layer.label]
        _label_line_ends(labeled_lines, ax)
        legend_entries = [
            entry
            for entry, layer in zip(legend_entries, chart.layers, strict=True)
            if isinstance(layer, Rule)
        ]
    return [
        (handle, _escape_mathtext(label)) for handle, label in legend_entries if label and handle
    ]


def _add_legend(parent: Axes | Figure, entries: list[_LegendEntry], **options: Any) -> None:
    if entries:
        style: _Style = {"fontsize": "small", "framealpha": 0.8, "edgecolor": "none"}
        parent.legend(*zip(*entries, strict=True), **style, **options)


def _set_date_ticks(axis: Axis) -> None:
    dates: Any = import_module("matplotlib.dates")
    # matplotlib's default epoch is also 1970-01-01, so the coordinates need no conversion.
    axis.set_major_locator(locator := dates.AutoDateLocator(minticks=3, maxticks=8))
    axis.set_major_formatter(dates.ConciseDateFormatter(locator))


def _set_ratio_ticks(axis: Axis) -> None:
    """Label a logarithmic axis with decimals, more densely if it spans few powers of 10."""
    decade_count = np.ptp(np.log10(axis.get_view_interval()))
    if decade_count < 0.8:
        axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    elif decade_count < 3:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())


def _select_tick_style(tick_labels: list[str], ax: Axes) -> _Style:
    """Return text properties for horizontal, slanted or vertical labels, by the width per tick."""
    figure_width = ax.figure.bbox.width / ax.figure.dpi  # A SubFigure has no `get_figwidth`.
    points_per_tick = 72 * figure_width * ax.get_position().width / len(tick_labels)
    if 6 * max(map(len, tick_labels)) < points_per_tick:
        return {}
    if points_per_tick > 24:
        return {"rotation": 35, "ha": "right", "rotation_mode": "anchor", "fontsize": "small"}
    return {"rotation": 90, "fontsize": min(9, 0.95 * points_per_tick)}


def _draw_layer(layer: Layer, ax: Axes) -> Artist | ErrorbarContainer | None:
    """Draw `layer` on `ax`, and return its legend handle, or None if it has none."""
    match layer:
        case Points():
            return _draw_points(layer, ax)
        case Line():
            color = _get_color(layer.colour)
            if layer.band:
                ax.fill_between(layer.x, *layer.band, color=color, alpha=0.22, linewidth=0)
            line_style: _Style = (
                {"linestyle": "--", "linewidth": 1} if layer.dashed else {"linewidth": 1.8}
            )
            if layer.is_faint:
                line_style = {"linewidth": 0.8, "alpha": 0.5}
            zorder = 1 if layer.is_faint else 3
            return ax.plot(layer.x, layer.y, color=color, zorder=zorder, **line_style)[0]
        case Rule():
            # Labeled rules after the first are dotted, to distinguish them in the legend.
            linestyle = ":" if layer.label and any(line.get_gid() for line in ax.lines) else "--"
            draw_axis_line = ax.axvline if layer.axis == "x" else ax.axhline
            return draw_axis_line(
                layer.at, color=_GRAY, linestyle=linestyle, linewidth=1, gid=layer.label and "rule"
            )
        case Rug():
            rug_style: _Style = {
                "color": "black",
                "alpha": 0.35,
                "markersize": 7,
                "markeredgewidth": 0.6,
            }
            ax.plot(
                layer.x, 0 * layer.x + 0.015, "|", transform=ax.get_xaxis_transform(), **rug_style
            )
        case Histogram():
            widths, is_hanging = np.diff(layer.edges), np.any(layer.bottoms)
            if is_hanging:
                ax.use_sticky_edges = False  # or else the lowest bar touches the axis
            ax.bar(
                layer.edges[:-1] + widths / 2,
                layer.heights,
                widths * (0.85 if is_hanging else 1),
                layer.bottoms,
                alpha=0.6,
                color=_COLORMAP(0),
            )
        case Bars():
            y_positions = np.arange(len(layer.names))[::-1]
            ax.set_ylim(-0.6, len(layer.names) - 0.4)
            if layer.limits:
                ax.hlines(y_positions, *layer.limits, color=_COLORMAP(0))
                ax.plot(layer.values, y_positions, "o", color=_COLORMAP(0), markersize=5)
            else:
                ax.barh(y_positions, layer.values, color=_COLORMAP(0), alpha=0.8)
            ax.set_yticks(
                y_positions, [_escape_mathtext(truncate_middle(name, 48)) for name in layer.names]
            )
        case Boxes():
            return _draw_boxes(layer, ax)
        case Heatmap():
            _draw_heatmap(layer, ax)
        case Surface():
            contours = ax.contourf(
                layer.x, layer.y, layer.heights, levels=16, cmap="viridis", alpha=0.85
            )
            ax.figure.colorbar(contours, ax=ax, label=_escape_mathtext(layer.label))
    return None


def _get_color(index: int) -> ColorType:
    return _COLORMAP(index % 10) if index >= 0 else "black"


def _draw_boxes(boxes: Boxes, ax: Axes) -> Artist:
    keys = "whislo", "q1", "med", "q3", "whishi"
    artists = ax.bxp(
        [dict(zip(keys, statistics, strict=True)) for statistics in boxes.statistics],
        boxes.x,
        widths=boxes.width,
        patch_artist=True,
        showfliers=False,
        manage_ticks=False,
        boxprops={"facecolor": (_get_color(boxes.color), 0.3)},
        medianprops={"color": "black", "linewidth": 1.8},
    )
    return cast(Artist, artists["boxes"][0])


def _draw_heatmap(heatmap: Heatmap, ax: Axes) -> None:
    image = ax.imshow(heatmap.values, cmap="RdBu_r", vmin=-1, vmax=1)
    ax.figure.colorbar(image, ax=ax, shrink=0.7)
    names = [_escape_mathtext(truncate_middle(name, 28)) for name in heatmap.names]
    rotated_style: _Style = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    ax.set_xticks(range(len(names)), names, fontsize="small", **rotated_style)
    ax.set_yticks(range(len(names)), names, fontsize="small")
    for (row, column), value in np.ndenumerate(heatmap.values) if len(names) <= 12 else ():
        color = "white" if abs(value) > 0.6 else "black"
        ax.text(column, row, f"{value:z.2f}", ha="center", va="center", color=color, size="small")


def _draw_points(points: Points, ax: Axes) -> Artist | ErrorbarContainer:
    """Draw error bars, or markers whose size and opacity decrease with their number."""
    color = _get_color(points.colour)
    if points.errors is not None:
        bold_style: _Style = {
            "markersize": 8,
            "markeredgecolor": "black",
            "ecolor": "black",
            "capsize": 4,
        }
        style: _Style = (
            bold_style if len(points.x) <= 12 else {"markersize": 3.5, "elinewidth": 0.8}
        )
        return ax.errorbar(
            points.x, points.y, points.errors, fmt="o", color=color, zorder=4, **style
        )
    point_count = len(points.x)
    size, alpha = (
        (18.0, 0.65) if point_count <= 500 else (8, 0.4) if point_count <= 3000 else (5, 0.25)
    )
    if points.is_faint:
        size, alpha = 0.7 * size, 0.6 * alpha
    if points.names:
        size, alpha = 30, 1.0
    return ax.scatter(points.x, points.y, size, color=color, alpha=alpha, linewidths=0)


def _annotate_points(points: Points, ax: Axes) -> None:
    """Write each name on the inner side of its point, shifted to avoid points and other names."""
    ax.autoscale_view()
    points_per_pixel = 72 / ax.figure.dpi
    positions = ax.transData.transform(np.c_[points.x, points.y]) * points_per_pixel
    center = ax.bbox.intervalx.mean() * points_per_pixel
    occupied = [Bbox.from_bounds(x - 1, y - 1, 2, 2) for x, y in positions]
    for name, x, y, (left, bottom) in zip(
        points.names, points.x, points.y, positions, strict=False
    ):
        name = truncate_middle(name, _MAX_TICK_LABEL_LENGTH)
        direction = 1 if left < center else -1
        size = direction * _CHARACTER_WIDTH * len(name), _LABEL_HEIGHT - 1
        boxes = {
            shift: Bbox.from_bounds(
                left + 5 * direction, bottom + (shift - 0.5) * _LABEL_HEIGHT, *size
            )
            for shift in _LABEL_SHIFTS
        }
        shift = min(boxes, key=lambda shift: sum(map(boxes[shift].overlaps, occupied)))
        occupied.append(boxes[shift])
        ax.annotate(
            _escape_mathtext(name),
            (x, y),
            (5 * direction, shift * _LABEL_HEIGHT),
            ha="left" if direction > 0 else "right",
            va="center",
            textcoords="offset points",
            fontsize="small",
            bbox=_LABEL_BBOX,
            in_layout=False,
        )


def _label_line_ends(lines: list[Line], ax: Axes) -> None:
    """Label each line to the right of the axes, near its last y value and without overlap."""
    low, high = ax.get_ylim()
    lines = sorted(lines, key=lambda line: line.y[-1])
    # Labels must be 0.042 axes heights apart. After subtracting these offsets, that holds for any
    # nondecreasing positions, such as the mean of the upper and lower monotone envelopes.
    min_offsets = 0.042 * np.arange(len(lines))
    target_positions = np.array([(line.y[-1] - low) / (high - low) for line in lines]) - min_offsets
    monotone_positions = (
        np.maximum.accumulate(target_positions)
        + np.minimum.accumulate(target_positions[::-1])[::-1]
    ) / 2
    label_positions = np.clip(monotone_positions, 0, 1 - min_offsets.max(initial=0)) + min_offsets
    for line, label_y in zip(lines, label_positions, strict=True):
        color = _get_color(line.colour)
        ax.annotate(
            _escape_mathtext(line.label),
            (line.x[-1], line.y[-1]),
            (1.02, label_y),
            textcoords="axes fraction",
            va="center",
            fontsize="small",
            color=color,
            arrowprops={"arrowstyle": "-", "color": color, "linewidth": 0.4, "relpos": (0, 0.5)},
        )
