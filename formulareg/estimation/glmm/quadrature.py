"""Adaptive Gauss-Hermite quadrature for one scalar random effect, with its gradient.

The nodes of a level are centered at its conditional mode, and scaled by its conditional standard
deviation. The gradient allows for the movement of both.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple, override

import numpy as np
from scipy import special

from formulareg.design.column_blocks import sum_by_code
from formulareg.estimation.glmm.laplace import (
    Approximation,
    LaplaceApproximator,
    Modes,
    Parameters,
)
from formulareg.estimation.glmm.rows import Rows, RowSource
from formulareg.type_aliases import FloatArray


class _LevelWeights(NamedTuple):
    """The derivatives of the deviance in the sums of each level, as arrays ending in n_levels.

    `nodes` has the posterior probability of each node. `information` and `score` are for Z'WZ and
    Z's at the mode.
    """

    nodes: FloatArray
    information: FloatArray
    score: FloatArray


class QuadratureApproximator(LaplaceApproximator):
    """Refines Laplace's approximation, which is the case of one node, with `node_count` nodes."""

    def __init__(self, source: RowSource, effect_unit: float, node_count: int) -> None:
        super().__init__(source, effect_unit)
        self._nodes, weights = special.roots_hermitenorm(node_count)
        self._log_weights = np.log(weights / weights.sum()) + self._nodes**2 / 2

    @override
    def evaluate(self, parameters: Parameters, initial_modes: Modes) -> Approximation:
        laplace = super().evaluate(parameters, initial_modes)
        modes, psi = laplace.modes[0][0], parameters.loadings[0].item() ** 2
        variances = 1 / (
            1 / psi + laplace.factorization.system.products.get_effect_products(0)[0, 0]
        )
        displacements = np.outer(self._nodes, np.sqrt(variances))
        effects = modes + displacements
        saturated_deviance, (deviances, scores), slope_sums = self.source.reduce(
            partial(_sum_node_terms, parameters, modes, effects)
        )
        log_terms = self._log_weights[:, None] - (deviances + effects**2 / psi) / 2
        log_integrals = special.logsumexp(log_terms, axis=0)
        probabilities = np.exp(log_terms - log_integrals)
        node_gradients = np.where(
            probabilities > 0, 2 * probabilities * (effects / psi - scores), 0
        )
        information_weights = (1 - (node_gradients * displacements).sum(axis=0) / 2) * variances
        score_weights = (node_gradients.sum(axis=0) + information_weights * slope_sums) * variances
        weights = _LevelWeights(probabilities, information_weights, score_weights)
        gradient = self.source.reduce(partial(_sum_gradient, parameters, modes, effects, weights))
        second_moments = (probabilities * effects**2).sum(axis=0)
        psi_gradients = (
            psi - second_moments - information_weights + score_weights * modes
        ) / psi**2
        return replace(
            laplace,
            deviance=float(
                saturated_deviance - (2 * log_integrals + np.log(variances / psi)).sum()
            ),
            fixed_gradient=gradient[:-1],
            covariance_gradients=[np.array([[psi_gradients.sum()]])],
            scale_gradient=float(gradient[-1]),
        )


def _compute_eta(parameters: Parameters, effects: FloatArray, rows: Rows) -> FloatArray:
    return rows.compute_eta(parameters.coefficients, rows.compute_random_part([effects[None]]))


def _sum_node_terms(
    parameters: Parameters, modes: FloatArray, effects: FloatArray, rows: Rows
) -> tuple[float, FloatArray, FloatArray]:
    """Return the saturated deviance, and two sums by level.

    The first, of shape (2, n_nodes, n_levels), has the deviance and Z's at each row of `effects`. The
    second is the derivative of Z'WZ at `modes`.
    """
    (codes, (z,)), block, distribution = rows.random[0], rows.block, parameters.distribution
    node_sums = np.empty((2, *effects.shape))
    for index, node_effects in enumerate(effects):
        terms = distribution.compute_terms(block, _compute_eta(parameters, node_effects, rows))
        node_sums[:, index] = sum_by_code(
            codes, len(modes), np.array([terms.deviances, terms.scores * z])
        )
    terms = distribution.compute_terms(block, _compute_eta(parameters, modes, rows), has_slope=True)
    slope_sums = sum_by_code(codes, len(modes), (terms.information_slope * z**3)[None])[0]
    return float(distribution.compute_saturated_deviances(block).sum()), node_sums, slope_sums


def _sum_gradient(
    parameters: Parameters,
    modes: FloatArray,
    effects: FloatArray,
    weights: _LevelWeights,
    rows: Rows,
) -> FloatArray:
    """Return the derivatives in the fixed effects and, last, in the scale parameter."""
    (codes, (z,)), block, distribution = rows.random[0], rows.block, parameters.distribution
    information_weights, score_weights = weights.information[codes] * z**2, weights.score[codes] * z
    eta = _compute_eta(parameters, modes, rows)
    terms = distribution.compute_terms(block, eta, has_slope=True)
    eta_gradients = (
        information_weights * terms.information_slope - score_weights * terms.information
    )
    scale_gradient = 0.0
    if distribution.has_scale_parameter:
        _, score_slopes, information_slopes = distribution.differentiate_terms(block, eta)
        scale_gradient = information_weights @ information_slopes + score_weights @ score_slopes
    for node_effects, probabilities in zip(effects, weights.nodes, strict=True):
        eta, row_probabilities = _compute_eta(parameters, node_effects, rows), probabilities[codes]
        eta_gradients -= 2 * row_probabilities * distribution.compute_terms(block, eta).scores
        if distribution.has_scale_parameter:
            scale_gradient += row_probabilities @ distribution.differentiate_terms(block, eta)[0]
    return np.append(rows.fixed @ eta_gradients, scale_gradient)
