"""Importance of the fixed terms of a mixed model, by Nakagawa's marginal R²."""

from dataclasses import replace

import numpy as np
import pandas as pd

from formulareg.design.spec.marginal_terms import list_containing_terms
from formulareg.errors import NotAvailableError
from formulareg.estimation.mixed.solution import MixedSolution
from formulareg.inference.importance.term_importance import build_importance_table
from formulareg.inference.variance_components import VariancePartition
from formulareg.model.fit import Fit
from formulareg.runtime.progress import track_progress


def compute_mixed_importance(fit: Fit) -> pd.DataFrame:
    """Return the table of `compute_term_importance`, with the marginal R² as R².

    The R² of the fitted values would not do, because the random effects replace a dropped term.
    """
    if fit.linear_solution.separation is not None:
        raise NotAvailableError(
            "importance() requires the marginal R-squared, which is undefined when a coefficient "
            "is infinite (separation). Compare nested models by a likelihood-ratio test."
        )
    problem = replace(fit.build_problem("importance()"), needs_covariance=False)
    terms = fit.model_spec.terms
    solver = fit.require_training_data("importance()").solver
    reduced_rsquared = np.zeros(len(terms))
    with track_progress("Refitting", len(terms)) as advance:
        for index, term in enumerate(terms):
            reduced_problem = problem.without(list_containing_terms(terms, term))
            if reduced_problem.width:
                solution = solver.solve(reduced_problem)
                assert isinstance(solution, MixedSolution)
                partition = VariancePartition.from_fit(fit, solution)
                reduced_rsquared[index] = partition.rsquared_marginal
            advance(1)
    rsquared = VariancePartition.from_fit(fit).rsquared_marginal
    table = build_importance_table(fit, rsquared - reduced_rsquared, rsquared)
    table.attrs["notes"] = ["r2_lost is the decrease in the marginal R-squared."]
    return table
