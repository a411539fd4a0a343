"""Chart and layer classes, for a result class that defines its own plots."""

from formulareg.reporting.render.charts import (
    Bars,
    Chart,
    Histogram,
    Line,
    Points,
    Rug,
    Rule,
    Surface,
)

__all__ = ["Bars", "Chart", "Histogram", "Line", "Points", "Rug", "Rule", "Surface"]
