"""Tests of linear hypotheses by the restricted wild cluster bootstrap."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd

from formulareg.advice import format_option_advice, format_refit_advice
from formulareg.errors import NotAvailableError
from formulareg.estimation.covariance.linearized_scores import apply_estimator
from formulareg.estimation.covariance.sandwich import Clustered
from formulareg.estimation.covariance.wild_bootstrap import WildBootstrap, WildWeights
from formulareg.estimation.covariance_matrix import LinearCombinations
from formulareg.estimation.glm.solution import GLMSolution
from formulareg.inference.hypothesis.anova import compute_type_3_sum_sq
from formulareg.inference.hypothesis.restrictions import parse_restrictions
from formulareg.inference.hypothesis.wald import parse_term_list, run_hypothesis_test
from formulareg.model.estimability import require_estimates
from formulareg.model.fit import Fit
from formulareg.solvers.settings import check_integer
from formulareg.type_aliases import FloatArray

_MAX_DRAWS = 10_000_000
_PURPOSE = "The wild bootstrap"


def run_wild_test(fit: Fit, text: str, max_draws: int, seed: int) -> pd.Series[float]:
    """Return `run_hypothesis_test` with a bootstrap "pvalue", and "draws" in place of "df_resid".

    The statistic has the ordinary clustered covariance, also for a CR2 fit. Raises
    `NotAvailableError` unless `fit` is least squares with one-way clusters and `text` is linear.
    """
    check_integer("draws", max_draws, 1, _MAX_DRAWS)
    check_integer("seed", seed, 0)
    _check_model(fit)
    problem, solution = fit.build_problem(_PURPOSE), fit.linearized_solution
    if solution.cluster_df is not None:
        solution = apply_estimator(Clustered(), problem, replace(solution, cov_type="cluster"))
        fit = replace(fit, solution=solution)
    test = run_hypothesis_test(fit, text).rename({"df_resid": "draws"})
    if np.isnan(test["F"]):
        test["draws"] = test["pvalue"] = np.nan
        return test
    bootstrap = WildBootstrap.from_problem(problem, solution, *_build_restrictions(fit, text))
    weights = WildWeights(len(bootstrap.scores), max_draws)
    test["draws"], test["pvalue"] = weights.draw_count, bootstrap.compute_pvalue(weights, seed)
    test.attrs["notes"] = [
        f"The p-value is from a restricted wild bootstrap of {weights.cluster_count:,} clusters, "
        f"with {'every combination of ' * weights.is_enumerated}{weights.name} weights."
    ]
    return test


def _check_model(fit: Fit) -> None:
    if not (fit.has_cov_type and fit.linearized_solution.is_clustered):
        raise NotAvailableError(
            "method='wild' requires a least-squares fit with clustered standard errors, as from "
            f"ols with {format_option_advice(cluster='firm')}."
        )
    solution = fit.linearized_solution
    is_gaussian_glm = isinstance(solution, GLMSolution) and fit.family.is_gaussian_identity
    if not (solution.is_least_squares or is_gaussian_glm):
        raise NotAvailableError(
            "method='wild' rebuilds the response from its residuals, which is valid only for "
            "ordinary or weighted least squares. With few clusters, refit with "
            f"{format_refit_advice(cov_type='CR2')}."
        )


def _build_restrictions(fit: Fit, text: str) -> tuple[LinearCombinations, FloatArray]:
    """Return the combinations that `text` tests, and their estimates minus their null values."""
    if terms := parse_term_list(fit, text):
        directions = compute_type_3_sum_sq(fit, terms).directions
        assert directions is not None
        return fit.statistics.submodels.build_restrictions(directions)
    restrictions = parse_restrictions(fit, require_estimates(fit, _PURPOSE), text)
    if not restrictions.is_linear:
        raise NotAvailableError(
            f"method='wild' requires a linear hypothesis, not {text!r}. Write it as a linear "
            "equation in the coefficients, or omit method."
        )
    combinations = fit.linearized_solution.coefficient_combinations
    return combinations.combine_rows(restrictions.contrasts), restrictions.values
