"""Estimated marginal means, as emmeans defines them.

With one linear predictor, the full reference grid is never materialized: each term is averaged over
its own variables only.
"""

from collections.abc import Mapping
from itertools import product

import numpy as np
import pandas as pd

from formulareg.advice import format_call_advice
from formulareg.errors import NotAvailableError
from formulareg.families.categorical import Ordinal
from formulareg.inference.marginal.estimates import (
    as_name_list,
    build_population_notes,
    build_table_index,
    estimate_linear_combinations,
    explain_missing_standard_errors,
    resolve_alpha,
)
from formulareg.inference.marginal.outcomes import compute_mean_weights
from formulareg.inference.marginal.reference_grid import (
    ReferenceGrid,
    compute_fixed_effect_weights,
    parse_target_names,
)
from formulareg.inference.marginal.scales import (
    apply_back_transform,
    apply_inverse_link,
    bound_intervals,
    describe_scale,
    resolve_scale,
)
from formulareg.model.back_transform import BackTransform
from formulareg.model.fit import Fit
from formulareg.type_aliases import ColumnNames, FloatArray


def compute_marginal_means(
    fit: Fit,
    variable: ColumnNames,
    by: ColumnNames | None,
    at: Mapping[str, object] | None,
    alpha: float | None,
    scale: str | None = None,
) -> pd.DataFrame:
    """Return the estimated marginal mean at each combination of the levels of `by` and `variable`.

    `at` sets values of the reference grid. The average is taken on the link scale and then, unless
    `scale` is "link", transformed to the response scale. "original" also inverts a transform of the
    response. If `fit` has a covariance, the table includes standard errors and intervals at level
    1 - `alpha`. A fit with several equations averages each of its `Outcomes` on `scale` itself.
    """
    if fit.model_spec.expanded_terms.varying_slopes:
        raise NotAvailableError(
            "Adjusted means are not available with absorbed slopes. Use "
            f"{format_call_advice('pairs')}, or write the slopes as terms."
        )
    population_notes, fit = build_population_notes(fit), fit.population_fit
    back_transform = resolve_scale(fit, scale)
    grid = ReferenceGrid(fit, [*as_name_list(by), *parse_target_names(fit, variable)], at)
    outcome_axes, weights = compute_mean_weights(fit, grid, scale)
    axes, notes = outcome_axes + grid.target_axes, grid.build_notes()
    level_weights: list[FloatArray] = []
    if fit.solution.absorbed_effects is not None:
        level_weights, note = compute_fixed_effect_weights(fit.solution.absorbed_effects)
        values_and_weights = zip(
            fit.solution.absorbed_effects.level_values, level_weights, strict=True
        )
        center = np.sum(
            [
                values[:, :-1] @ factor_weights[:, 0]
                for values, factor_weights in values_and_weights
            ],
            axis=0,
        )
        # The average fixed effect is that of the response minus the slopes times the columns'.
        weights[:, 1:] += np.append(-center[:-1], center[-1])
        notes.append(note)
    columns = estimate_linear_combinations(
        fit, "mean", weights, resolve_alpha(fit, alpha), level_weights=level_weights
    )
    keys = list(product(*(axis.levels for axis in axes)))
    table = pd.DataFrame(columns, build_table_index(keys, [axis.name for axis in axes]))
    table = table.drop(columns=["t", "z", "pvalue"], errors="ignore")
    if scale != "link" and fit.has_equations:
        table = bound_intervals(table, fit.equation_solution.family)
        table.columns.name = "probability" if outcome_axes else "response"
        notes.append(f"Means are averaged on {describe_scale(fit, None)}.")
    elif scale != "link" and not fit.family.link_functions.is_identity:
        table = apply_inverse_link(table, fit.family)
        table.columns.name = "probability" if fit.family.has_trials else "response"
        notes.append(
            f"Means are averaged on {describe_scale(fit, 'link')}, "
            f"and back-transformed to {describe_scale(fit, None)}."
        )
    elif back_transform is None and (scale_name := describe_scale(fit, "link")):
        notes.append(f"Means are on {scale_name}.")
        notes += ["Its origin is the mean of the thresholds."] * isinstance(fit.family, Ordinal)
    if back_transform is not None:
        table = apply_back_transform(table, back_transform)
        notes.append(_format_back_transform_note(fit, back_transform))
    table.attrs["notes"] = notes + population_notes + explain_missing_standard_errors(fit, table)
    return table


def _format_back_transform_note(fit: Fit, back_transform: BackTransform) -> str:
    name = back_transform.response_name
    note = f"Means are back-transformed from {fit.response_label} to the scale of {name}"
    if not fit.solution.estimates_mean:
        return f"{note}."
    if back_transform.base is None or back_transform.shift:
        return f"{note}. They are not arithmetic means."
    return f"{note}. They are geometric means."
