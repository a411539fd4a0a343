"""Charts of the models on the path of a stepwise or best-subset search."""

from typing import cast

import numpy as np

from formulareg.model.fit import Fit
from formulareg.reporting.plots.scatter_helpers import build_truncation_notes
from formulareg.reporting.render.charts import Chart, Layer, Line, Points, Rule
from formulareg.solvers.solutions import SelectedSolution, is_sequential_search

_MAX_TERMS = 30


def build_search_path_charts(fit: Fit) -> list[Chart]:
    """Return a chart of the selection criterion and a chart of the terms in each model.

    Models are indexed by step for a stepwise search, and by rank otherwise.
    """
    solution, is_stepwise = (
        cast(SelectedSolution, fit.solution),
        is_sequential_search(fit.method),
    )
    x = np.arange(len(solution.ranks)) if is_stepwise else solution.ranks
    axis_label = "Step" if is_stepwise else "Number of columns"
    selected_rule = Rule("x", x[solution.selected_index], "Selected model")
    if solution.cv is not None:
        criterion_name = f"Cross-validated {fit.loss_labels.mean_label.lower()}"
        values = solution.cv.mse[np.searchsorted(solution.cv.values, solution.ranks)]
    else:
        criterion_name = solution.facts["Chosen by"]
        values = solution.aic if criterion_name == "AIC" else solution.bic
    criterion_chart = Chart(
        "Selection criterion",
        axis_label,
        criterion_name,
        [Line(x, values, 0), Points(x, values), selected_rule],
    )
    # Selected terms come first, then terms in descending order of the models that contain them.
    order = np.lexsort(
        [-solution.term_masks.sum(axis=0), ~solution.term_masks[solution.selected_index]]
    )[:_MAX_TERMS]
    step_indices, term_positions = np.nonzero(solution.term_masks[:, order])
    layers: list[Layer] = [Points(term_positions, x[step_indices], 0), Rule("y", selected_rule.at)]
    labels = [fit.model_spec.terms[term_index].label for term_index in order]
    notes = build_truncation_notes(
        len(order), solution.term_masks.shape[1], "terms", "most frequent"
    )
    return [
        criterion_chart,
        Chart("Terms in each model", "", axis_label, layers, x_ticks=labels, notes=notes),
    ]
