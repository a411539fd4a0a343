"""The Gaussian and gamma families."""

from dataclasses import dataclass
from typing import override

import numpy as np
from scipy import special

from formulareg.design.blocks import Block
from formulareg.families.family import Family, get_prior_weights
from formulareg.families.links import LINKS
from formulareg.type_aliases import FloatArray, MaskArray


@dataclass(frozen=True)
class Gaussian(Family):
    """The normal distribution, with V(mu) = 1."""

    link: str = "identity"

    name, supported_links, has_dispersion = "gaussian", ("identity", "log", "inverse"), True
    canonical_link, has_positive_mean, weights_are_precisions = "identity", False, True

    @property
    @override
    def is_gaussian_identity(self) -> bool:
        return LINKS[self.link].is_identity

    @override
    def compute_variance(self, mean: FloatArray) -> FloatArray:
        return np.ones_like(mean)

    @override
    def compute_unit_deviance(self, response: FloatArray, mean: FloatArray) -> FloatArray:
        return np.asarray((response - mean) ** 2)

    @override
    def compute_initial_eta(self, response: FloatArray, response_mean: float) -> FloatArray:
        return super().compute_initial_eta(
            response if self.is_gaussian_identity else np.abs(response), abs(response_mean)
        )

    @override
    def compute_row_log_likelihoods(
        self, block: Block, mean: FloatArray, dispersion: float
    ) -> FloatArray:
        variances = dispersion / get_prior_weights(block)
        return np.asarray(
            -(np.log(2 * np.pi * variances) + (block.response - mean) ** 2 / variances) / 2
        )

    @override
    def compute_cdf_bounds(
        self, block: Block, mean: FloatArray, dispersion: float
    ) -> tuple[FloatArray, FloatArray]:
        probability = special.ndtr(
            (block.response - mean) * np.sqrt(get_prior_weights(block) / dispersion)
        )
        return probability, probability

    @override
    def compute_quantiles(
        self, probabilities: FloatArray, mean: FloatArray, weights: FloatArray, dispersion: float
    ) -> FloatArray:
        return np.asarray(mean + special.ndtri(probabilities) * np.sqrt(dispersion / weights))


@dataclass(frozen=True)
class Gamma(Family):
    """The gamma distribution, with V(mu) = mu^2 and shape 1 / dispersion."""

    link: str = "log"

    name, supported_links, has_dispersion = "gamma", ("log", "inverse", "identity"), True
    canonical_link, range_description = "inverse", "positive"

    @override
    def compute_variance(self, mean: FloatArray) -> FloatArray:
        return np.asarray(mean**2)

    @override
    def compute_variance_derivative(self, mean: FloatArray) -> FloatArray:
        return 2 * mean

    @override
    def compute_unit_deviance(self, response: FloatArray, mean: FloatArray) -> FloatArray:
        return np.asarray(2 * ((response - mean) / mean - np.log(response / mean)))

    @override
    def compute_score_derivatives(self, response: FloatArray, eta: FloatArray) -> FloatArray:
        if self.has_canonical_link:
            return super().compute_score_derivatives(response, eta)
        mean = self.link_functions.inverse(eta)
        ratios = response / mean
        if not self.link_functions.is_log:  # the identity link
            return np.array(
                [(ratios - 1) / mean, (2 * ratios - 1) / mean**2, (2 - 6 * ratios) / mean**3]
            )
        return np.array([ratios - 1, ratios, -ratios])

    @override
    def is_out_of_range(self, response: FloatArray) -> MaskArray:
        return np.asarray(response <= 0)

    @override
    def compute_row_log_likelihoods(
        self, block: Block, mean: FloatArray, dispersion: float
    ) -> FloatArray:
        shape, ratio = 1 / dispersion, block.response / mean
        log_density = (
            shape * (np.log(shape * ratio) - ratio)
            - np.log(block.response)
            - special.gammaln(shape)
        )
        return np.asarray(get_prior_weights(block) * log_density)

    @override
    def compute_cdf_bounds(
        self, block: Block, mean: FloatArray, dispersion: float
    ) -> tuple[FloatArray, FloatArray]:
        shape = get_prior_weights(block) / dispersion
        probability = special.gammainc(shape, shape * block.response / mean)
        return probability, probability

    @override
    def compute_quantiles(
        self, probabilities: FloatArray, mean: FloatArray, weights: FloatArray, dispersion: float
    ) -> FloatArray:
        self._reject_simulation_weights(weights)
        return np.asarray(special.gammaincinv(1 / dispersion, probabilities) * mean * dispersion)
