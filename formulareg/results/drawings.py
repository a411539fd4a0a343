"""Objects with a single chart that can be rendered as a Matplotlib figure or as text."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from formulareg.decorators import wrap_public_members
from formulareg.reporting.render.charts import Chart, ChartMatrix
lazy from formulareg.reporting.render.figures import (
    draw_figure,
    draw_matrix_figure,
    render_offscreen,
)
lazy from formulareg.reporting.render.terminal_charts import (
    render_charts_as_text,
    render_matrix_as_text,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@wrap_public_members
class Drawable:
    """Mixin that provides `plot` and `plot_text` to a class that implements `_build_chart`."""

    def _build_chart(self) -> Chart | ChartMatrix:
        """Return the chart that `plot` and `plot_text` render."""
        raise NotImplementedError

    def plot(self, *, ax: Axes | Sequence[Axes] | None = None) -> Figure:
        """Draw the chart with Matplotlib.

        Parameters
        ----------
        $ax

        Returns
        -------
        matplotlib.figure.Figure
            The figure that contains the chart.
        """
        chart = self._build_chart()
        if isinstance(chart, ChartMatrix):
            return draw_matrix_figure(chart, ax)
        return draw_figure([chart], " ".join(chart.notes), ax)

    def plot_text(self, *, width: int = 80, colour: bool = False) -> str:
        """Render the chart as text, for a terminal.

        Parameters
        ----------
        $text_plot_options

        Returns
        -------
        str
            The rendered chart.
        """
        chart = self._build_chart()
        if isinstance(chart, ChartMatrix):
            return render_matrix_as_text(chart, width, colour)
        return render_charts_as_text([chart], width, colour)


class Drawing(Drawable):
    """A chart that prints as text, and is displayed as an image in a notebook."""

    def __init__(self, chart: Chart | ChartMatrix) -> None:
        self._prebuilt_chart = chart

    def _build_chart(self) -> Chart | ChartMatrix:
        return self._prebuilt_chart

    def __repr__(self) -> str:
        return self.plot_text()

    def _repr_png_(self) -> bytes:
        with render_offscreen():
            png: bytes = self.plot()._repr_png_()  # type: ignore[attr-defined]
        return png
