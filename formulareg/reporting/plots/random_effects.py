"""Charts of the random effects of a mixed model, with a panel for each factor and effect."""

from collections.abc import Iterator
from typing import NamedTuple, cast

import numpy as np
import pandas as pd
from scipy import special

from formulareg.errors import NotAvailableError
from formulareg.estimation.mixed.solution import MixedSolution
from formulareg.inference.diagnostics.envelope import ResidualModel
from formulareg.inference.diagnostics.mixed_checks import standardize_modes
from formulareg.messages import validate_choice
from formulareg.model.fit import Fit
from formulareg.number_formats import format_level
from formulareg.reporting.plots.axis_labels import format_link_suffix
from formulareg.reporting.plots.scatter_helpers import (
    LABELED_POINT_COUNT,
    build_truncation_notes,
    label_points,
)
from formulareg.reporting.render.charts import Bars, Chart, Layer, Line, Points, Rule
from formulareg.type_aliases import FloatArray, IndexArray

_MAX_PANELS = 12
_MAX_NAMED_LEVELS = 40
_MAX_INTERVALS = 200
_MAX_QQ_POINTS = 2000
_MIN_QQ_LEVELS = 3


class _EffectPanel(NamedTuple):
    """One effect of one grouping factor. Its arrays have shape (n_levels,)."""

    factor_label: str
    effect_label: str
    levels: pd.Index
    modes: FloatArray
    standard_errors: FloatArray
    standardized_modes: FloatArray

    def format_levels(self, indices: IndexArray) -> list[str]:
        """Return the labels of the levels at `indices`."""
        return [
            ":".join(map(format_level, level if isinstance(level, tuple) else [level]))
            for level in self.levels[indices]
        ]

    def label_extreme_points(self, x: FloatArray, y: FloatArray, order: IndexArray) -> Points:
        """Return the labeled points of largest |y|, where point i is level `order[i]`."""
        indices = np.argsort(-np.abs(y))[: min(LABELED_POINT_COUNT, len(y))]
        names = pd.Index(self.format_levels(order[indices]))
        return label_points(x[indices], y[indices], names, np.arange(len(indices)))


def _iter_panels(fit: Fit, factor_label: str | None) -> Iterator[_EffectPanel]:
    """Yield the effects of the factor `factor_label`, or of every factor if it is None."""
    factors, solution = fit.model_spec.random_factors, cast(MixedSolution, fit.solution)
    indices = [
        index
        for index, factor in enumerate(factors)
        if factor_label is None or set(factor.label.split(":")) == set(factor_label.split(":"))
    ]
    if not indices:
        validate_choice("grouping factor", factor_label, [factor.label for factor in factors])
    for index in indices:
        factor, errors = factors[index], solution.compute_mode_errors(index)
        arrays = solution.modes[index], errors, standardize_modes(solution, index, errors)
        frames = [factor.label_levels(array, solution.level_masks[index]) for array in arrays]
        levels = frames[0].index
        if isinstance(levels, pd.MultiIndex) and factor.label != ":".join(map(str, levels.names)):
            levels = levels.reorder_levels(range(levels.nlevels)[::-1])  # a/b is labeled "b:a"
        for column, effect_label in enumerate(factor.effect_labels):
            modes, standard_errors, standardized = (frame.to_numpy()[:, column] for frame in frames)
            yield _EffectPanel(
                factor.label,
                effect_label + format_link_suffix(fit),
                levels,
                modes,
                standard_errors,
                standardized,
            )


def _select_ranks(level_count: int, max_count: int) -> IndexArray:
    """Return all ranks, or at most `max_count` that are evenly spaced in their normal quantiles."""
    if level_count <= max_count:
        return np.arange(level_count)
    bound = special.ndtri(0.5 / level_count)
    probabilities = special.ndtr(np.linspace(bound, -bound, max_count))
    return np.unique((probabilities * level_count).astype(int))


def _compute_normal_quantiles(ranks: IndexArray, count: int) -> FloatArray:
    """Return the normal quantiles of Blom's plotting positions, for 0-based `ranks`."""
    return np.asarray(special.ndtri((ranks + 0.625) / (count + 0.25)))


def build_caterpillar_charts(fit: Fit, factor_label: str | None) -> list[Chart]:
    """Plot the sorted conditional modes of each effect, with 95% conditional intervals."""
    panels = list(_iter_panels(fit, factor_label))
    notes = [
        "The intervals are 95%, conditional on the estimates of the other parameters.",
        *build_truncation_notes(_MAX_PANELS, len(panels), "random effects"),
    ]
    return [_build_caterpillar_chart(panel, notes) for panel in panels[:_MAX_PANELS]]


def _build_caterpillar_chart(panel: _EffectPanel, notes: list[str]) -> Chart:
    title, level_count = f"Random effects of {panel.factor_label}", len(panel.levels)
    ranks = _select_ranks(level_count, _MAX_INTERVALS)
    order = np.argsort(panel.modes, kind="stable")[ranks]
    if level_count <= _MAX_NAMED_LEVELS:
        order = order[::-1]
    modes, half_widths = panel.modes[order], special.ndtri(0.975) * panel.standard_errors[order]
    if level_count <= _MAX_NAMED_LEVELS:
        bars = Bars(panel.format_levels(order), modes, (modes - half_widths, modes + half_widths))
        return Chart(title, panel.effect_label, "", [bars, Rule("x", 0)], notes=notes)
    x = _compute_normal_quantiles(ranks, level_count)
    intervals = np.c_[modes - half_widths, modes + half_widths, np.full(len(x), np.nan)]
    layers: list[Layer] = [
        Points(x, modes),
        Line(np.repeat(x, 3), intervals.ravel(), 0, is_faint=True),
        Rule("y", 0),
        panel.label_extreme_points(x, modes, order),
    ]
    if len(ranks) < level_count:
        title += f" ({len(ranks)} of {level_count:,} levels)"
    return Chart(title, "Normal quantile of the rank", panel.effect_label, layers, notes=notes)


def build_random_effect_qq_charts(fit: Fit, factor_label: str | None) -> list[Chart]:
    """Plot each effect's standardized conditional modes against normal quantiles.

    Raise `NotAvailableError` if no effect has a positive variance and `_MIN_QQ_LEVELS` levels.
    """
    all_panels = list(_iter_panels(fit, factor_label))
    panels = [
        panel
        for panel in all_panels
        if np.isfinite(panel.standardized_modes).sum() >= _MIN_QQ_LEVELS
    ]
    requirement = f"a positive variance and at least {_MIN_QQ_LEVELS} levels"
    if not panels:
        raise NotAvailableError(f"The Q-Q plot needs a random effect with {requirement}.")
    notes = build_truncation_notes(_MAX_PANELS, len(panels), "random effects")
    if len(panels) < len(all_panels):
        notes.append(f"Only the effects with {requirement} are shown.")
    return [_build_qq_chart(panel, notes) for panel in panels[:_MAX_PANELS]]


def _build_qq_chart(panel: _EffectPanel, notes: list[str]) -> Chart:
    level_count = int(np.isfinite(panel.standardized_modes).sum())
    ranks = _select_ranks(level_count, _MAX_QQ_POINTS)
    order = np.argsort(panel.standardized_modes)[ranks]
    x, y = _compute_normal_quantiles(ranks, level_count), panel.standardized_modes[order]
    lower, upper = ResidualModel(1.0, True).approximate_envelope(ranks, level_count)
    layers: list[Layer] = [
        Points(x, y),
        Line(x, x, 7, band=(lower, upper), dashed=True),
        panel.label_extreme_points(x, y, order),
    ]
    title = f"Normal Q-Q of {panel.factor_label}, 95% pointwise envelope"
    y_label = f"Standardized effect: {panel.effect_label}"
    return Chart(title, "Normal quantile", y_label, layers, notes=notes)
