"""The division of a table of means or marginal effects into a panel for each outcome."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from formulareg.families.excess_zeros import ExcessZeroFamily
from formulareg.inference.marginal.outcomes import Outcomes
from formulareg.model.fit import Fit
from formulareg.reporting.plots.axis_labels import format_part_label
from formulareg.reporting.plots.fitted_curves import build_non_estimable_notes
from formulareg.reporting.plots.scatter_helpers import build_truncation_notes
from formulareg.reporting.render.charts import Chart

PART_TITLES = "Count part", "Zero part"
_MAX_PANELS = 9


def has_outcome_level(fit: Fit, scale: str | None) -> bool:
    """Return whether the tables of `fit` on `scale` have the outcome as their first index level."""
    return fit.has_equations and bool(Outcomes.from_fit(fit, scale).axes)


def has_part_scales(fit: Fit, scale: str | None) -> bool:
    """Return whether the outcomes are the linear predictors of a count part and a zero part.

    Their units differ, so they cannot share an axis.
    """
    return scale == "link" and isinstance(fit.family, ExcessZeroFamily)


def label_part_chart(fit: Fit, chart: Chart, part_index: int, prefix: str = "") -> Chart:
    """Return `chart` with the title of a count or zero part, and its y label after `prefix`."""
    y_label = prefix + format_part_label(fit, part_index)
    return replace(chart, title=PART_TITLES[part_index], y_label=y_label)


def build_outcome_panels(
    fit: Fit,
    table: pd.DataFrame,
    build_chart: Callable[[pd.DataFrame], Chart],
    y_label_prefix: str = "",
) -> list[Chart]:
    """Apply `build_chart` to the rows of each estimable outcome, and title each chart by outcome.

    `y_label_prefix` is for `label_part_chart`.
    """
    notes = build_non_estimable_notes([table.iloc[:, 0].to_numpy(np.float64)])
    groups = table.dropna(how="all").index.unique(0)
    notes += build_truncation_notes(_MAX_PANELS, len(groups), "outcomes")
    charts = []
    for outcome in groups[:_MAX_PANELS]:
        chart = build_chart(pd.DataFrame(table.xs(outcome, level=0)))
        title = f"{table.index.names[0]} = {outcome}"
        chart = replace(chart, title=title, notes=[f"{chart.title}.", *chart.notes, *notes])
        if isinstance(fit.family, ExcessZeroFamily):
            chart = label_part_chart(fit, chart, int(outcome == "zero"), y_label_prefix)
        charts.append(chart)
    return charts
