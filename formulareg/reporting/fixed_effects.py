"""Estimates, names and summary tables of absorbed fixed effects."""

from __future__ import annotations

from itertools import zip_longest

import numpy as np
import pandas as pd

from formulareg.errors import NotAvailableError
from formulareg.formula.tree import Ones
from formulareg.formula.varying_slopes import VaryingSlopes
from formulareg.model.back_transform import format_node_label
from formulareg.model.fit import Fit
from formulareg.reporting.render.tables import Cell, ReportTable


def extract_fixed_effects(fit: Fit) -> dict[str, pd.Series[float]]:
    """Return the estimated effect of each reported level, as a Series for each absorbed factor.

    In every factor after the first, the first level is normalized to 0, and the first factor takes
    up the shift. Each varying slope has its own Series, with NaN where it is not estimable.
    Raise `NotAvailableError` if the model has no fixed effects.
    """
    if (absorbed_effects := fit.solution.absorbed_effects) is None:
        raise NotAvailableError(
            "fixed_effects needs a model with fixed effects, such as y ~ x | firm."
        )
    model_spec = fit.model_spec
    # The projection is linear, so the effects of y - X @ slopes combine those of y and of X.
    residual_weights = np.append(-np.nan_to_num(fit.linear_solution.slopes), 1)
    estimates: list[pd.Series[float]] = []
    first_intercepts = None
    for factor_index, names in enumerate(_list_effect_names(fit)):
        # [:-1] drops the entry for unseen levels.
        is_reported = absorbed_effects.is_reported[factor_index][:-1]
        nodes = model_spec.expanded_terms.absorbed_effects[factor_index]
        index = model_spec.absorbed_effects[factor_index].build_index(
            list(map(format_node_label, nodes)), is_reported
        )
        values = residual_weights @ absorbed_effects.level_values[factor_index]
        if basis := absorbed_effects.bases[factor_index]:
            values = np.where(basis.is_kept, basis.compute_coefficients(values), np.nan)
        columns = values.reshape(-1, len(names))[:-1][is_reported].T
        series = [
            pd.Series(column, index, name=name).sort_index()
            for column, name in zip(columns, names, strict=True)
        ]
        if basis is None or basis.has_intercept:
            if first_intercepts is None:
                first_intercepts = series[0]
            else:
                first_intercepts += series[0].iloc[0]
                series[0] -= series[0].iloc[0]
        estimates += series
    return {str(values.name): values for values in estimates}


def _list_effect_names(fit: Fit) -> list[list[str]]:
    """Return the labels of the intercepts and of each slope, in a list for each absorbed factor."""
    terms, names = fit.model_spec.expanded_terms, []
    for nodes, slopes in zip_longest(terms.absorbed_effects, terms.varying_slopes):
        name = (
            "Intercept" if isinstance(nodes[0], Ones) else ":".join(map(format_node_label, nodes))
        )
        variables, has_intercept = slopes or VaryingSlopes()
        slope_names = [f"{name}[[{format_node_label(node)}]]" for node in variables]
        names.append([name] * has_intercept + slope_names)
    return names


def list_fixed_effect_names(fit: Fit) -> list[str]:
    """Return the labels of the fixed effects, such as "firm", "state:year" or "state[[year]]"."""
    return [name for names in _list_effect_names(fit) for name in names]


def build_fixed_effect_tables(fit: Fit) -> list[ReportTable]:
    """Return a list with a table of level counts, or an empty list without fixed effects."""
    if fit.solution.absorbed_effects is None:
        return []
    pairs = zip(_list_effect_names(fit), fit.solution.absorbed_effects.level_counts, strict=True)
    rows: list[list[Cell]] = [[name, level_count] for names, level_count in pairs for name in names]
    return [ReportTable(["Fixed effect", "levels"], rows)]
