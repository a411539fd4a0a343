"""The distribution of a generalized mixed model's response in a new group, for quantile residuals."""

from dataclasses import replace

import numpy as np

from formulareg.design.blocks import Block
from formulareg.estimation.mixed.solution import MixedSolution
from formulareg.estimation.mixed.uncertainty import compute_quadratic_forms
from formulareg.type_aliases import FloatArray

_GRID, _GRID_STEP = np.linspace(-5, 5, 41, retstep=True)  # in standard deviations
_SEED = 0x2545F491


def compute_marginal_cdf_bounds(solution: MixedSolution, block: Block) -> FloatArray:
    """Return the population's linear predictor, y, P(Y < y) and P(Y <= y), of shape (4, n_rows).

    The probabilities are averaged over new random effects, which is the limit of DHARMa's
    simulations. The effects of a row sum to one normal variable, so the integral is over a grid.
    """
    family = solution.family
    eta = block.add_offset(solution.predict(replace(block, random_columns=())))
    variances = sum(
        compute_quadratic_forms(covariance, columns.values)
        for covariance, columns in zip(
            solution.random_covariances, block.random_columns, strict=True
        )
    )
    deviations = np.sqrt(np.maximum(variances, 0))
    # A large count has a nearly discontinuous integrand, so a shared grid would leave steps.
    shifts = np.random.default_rng(_SEED).uniform(-0.5, 0.5, len(block)) * _GRID_STEP
    min_eta = 1e-12 if family.link_functions.is_bounded else -np.inf
    sums, total_weights = np.zeros((2, len(block))), np.zeros(len(block))
    for node in _GRID:
        weights = np.exp(-((node + shifts) ** 2) / 2)
        mean = family.compute_mean(np.maximum(eta + deviations * (node + shifts), min_eta))
        sums += weights * np.array(family.compute_cdf_bounds(block, mean, solution.scale.variance))
        total_weights += weights
    return np.array([eta, block.response, *sums / total_weights])
