"""Standard errors of estimates that involve the fixed effects, such as adjusted means.

With dummy variables D and weights W, a combination c'alpha of the effects is the weighted inner
product of the response with the column D (D'WD)^- c, minus a combination of the slopes. That column
is orthogonal to the demeaned regressors, so it enters the covariance as an additional regressor.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from formulareg.estimation.covariance.clustered import find_nested_levels
from formulareg.estimation.covariance.linearized_scores import LinearizedScores
from formulareg.estimation.covariance.linearized_solution import LinearizedSolution
from formulareg.estimation.covariance.sandwich import get_estimator
from formulareg.estimation.covariance_matrix import LinearCombinations
from formulareg.type_aliases import FloatArray

if TYPE_CHECKING:
    from formulareg.design.design import Design
    from formulareg.estimation.fixed_effects.projection import AbsorbedEffects
    from formulareg.estimation.problem import Problem


def compute_errors_with_fixed_effects(
    problem: Problem,
    fit: LinearizedSolution,
    combinations: LinearCombinations,
    level_weights: Sequence[FloatArray],
) -> tuple[FloatArray, FloatArray | float]:
    """Return the standard error of each of k `combinations` plus a weighted sum of fixed effects.

    `combinations` applies to the demeaned columns. `level_weights` has an array for each factor,
    of shape (n_levels, k), or (n_levels, 1) if all estimates have the same weights. The result has
    shape (k,), with NaN for a robust standard error that the residuals cannot estimate. Their
    degrees of freedom follow, as in `LinearizedSolution.compute_df`.
    """
    assert fit.absorbed_effects is not None
    level_values, products = fit.absorbed_effects.solve_level_sums(level_weights)
    unit_variances = fit.compute_unit_variances(combinations) + products.diagonal()
    if not fit.is_robust:
        return np.asarray(np.sqrt(fit.scale.variance * unit_variances)), fit.scale.df
    level_variances = _compute_degenerate_level_variances(
        problem.design, fit.absorbed_effects, level_weights
    )
    is_degenerate = np.isnan(fit.compute_standard_errors(combinations)) | fit.is_degenerate(
        np.full_like(unit_variances, np.inf), level_variances, unit_variances
    )
    if is_degenerate.all():
        return np.full(len(is_degenerate), np.nan), fit.scale.df
    model = LinearizedScores(problem, fit, level_values=level_values)
    estimate = get_estimator(fit.cov_type, fit.max_lag).estimate_uncorrected(model)
    loadings = np.eye(len(products)) if len(products) > 1 else np.ones((len(unit_variances), 1))
    extended_combinations = LinearCombinations(
        combinations.mean_loadings, np.c_[combinations.slope_loadings, loadings]
    )
    variances = estimate.covariance.compute_variances(extended_combinations)
    variances *= fit.small_sample_correction
    degenerate_variances = sum(
        direction.compute_variances(extended_combinations)
        for direction in estimate.degenerate_directions
    )
    is_degenerate |= fit.is_degenerate(variances, degenerate_variances, unit_variances)
    standard_errors = np.where(is_degenerate, np.nan, np.sqrt(variances))
    if estimate.cluster_df is None:
        return standard_errors, fit.scale.df
    df = estimate.cluster_df.compute_df(extended_combinations)
    return standard_errors, np.where(is_degenerate, np.nan, df)


def _compute_degenerate_level_variances(
    design: Design, absorbed_effects: AbsorbedEffects, level_weights: Sequence[FloatArray]
) -> FloatArray:
    """Return each sum's variance due to singletons and to levels nested in a cluster.

    For unit error variance, a weight c on a level whose rows have total weight W contributes
    c ** 2 / W. The shape is (k,), or (1,) if all estimates have the same weights.
    """
    factors = zip(
        level_weights,
        absorbed_effects.column_weights,
        design.singletons.non_singleton_level_masks,
        design.model_spec.fixed_effect_keys,
        strict=True,
    )
    variances = np.zeros(level_weights[0].shape[1])
    for weights, total_weights, is_counted, key in factors:
        level_mask = ~is_counted | find_nested_levels(design, key)
        mask = level_mask.repeat(len(weights) // len(level_mask)) & (total_weights > 0)
        variances += (1 / total_weights[mask]) @ weights[mask] ** 2
    return variances
