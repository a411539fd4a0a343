"""The parametric bootstrap of the fixed effects and variance components of a mixed model."""

from dataclasses import replace

import numpy as np
import pandas as pd

from formulareg.errors import FormulaRegError
from formulareg.estimation.glmm.solution import GeneralizedMixedSolution
from formulareg.estimation.mixed.bootstrap import iter_simulated_fits
from formulareg.inference.variance_components import (
    get_mixed_solution,
    iter_variance_components,
)
from formulareg.messages import format_count
from formulareg.model.fit import Fit
from formulareg.resampling.bootstrap import (
    check_bootstrap_settings,
    collect_replicates,
    mask_unbounded_columns,
    summarize_draws,
)
from formulareg.runtime.progress import track_progress
from formulareg.type_aliases import FloatArray
lazy from formulareg.estimation.glmm.bootstrap import iter_generalized_fits


def build_parametric_bootstrap_table(
    fit: Fit, draw_count: int, seed: int, alpha: float
) -> pd.DataFrame:
    """Return the columns of `bootstrap_coefficients` for each coefficient and variance component."""
    labels = [*fit.coefficient_labels, *(item.label for item in iter_variance_components(fit))]
    check_bootstrap_settings(draw_count, seed, alpha, len(labels))
    problem = fit.build_problem("The bootstrap")
    solution = get_mixed_solution(fit)
    refits = (
        iter_generalized_fits(problem, solution, draw_count, seed)
        if isinstance(solution, GeneralizedMixedSolution)
        else iter_simulated_fits(problem, solution, draw_count, seed)
    )
    results: list[FloatArray | FormulaRegError] = []
    with track_progress("Bootstrapping", draw_count) as advance:
        for result in refits:
            results.append(
                result
                if isinstance(result, FormulaRegError)
                else _list_estimates(replace(fit, solution=result), np.inf)
            )
            advance(1)
    replicates, failure_notes = collect_replicates(results)
    estimates = _list_estimates(fit, np.nan)
    is_reported = ~np.isnan(estimates)
    notes = [
        f"{format_count(len(replicates), 'parametric bootstrap sample')}, each with new random "
        f"effects and responses, with {100 * (1 - alpha):g}% percentile intervals.",
        *failure_notes,
    ]
    if np.isnan(replicates[:, is_reported]).any():
        notes.append(
            "A correlation's results exclude the samples in which one of its variances is zero."
        )
    if np.isinf(replicates[:, is_reported]).any():
        notes.append("A coefficient's results exclude the samples in which it is infinite.")
    notes += mask_unbounded_columns(replicates, is_reported)
    table = pd.DataFrame(summarize_draws(estimates, replicates, alpha), labels)
    table.attrs["notes"] = notes
    return table


def _list_estimates(fit: Fit, unbounded_value: float) -> FloatArray:
    """Return the coefficients, with `unbounded_value` for separated ones, then the components."""
    coefficients = fit.coefficients
    if (mask := fit.linear_solution.unbounded_mask) is not None:
        coefficients = np.where(mask[1 - fit.model_spec.intercept :], unbounded_value, coefficients)
    components = [component.estimate for component in iter_variance_components(fit)]
    return np.append(coefficients, components)
