"""The Poisson and negative binomial families."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self, override

import numpy as np
from scipy import special
lazy from scipy import stats

from formulareg.advice import format_option_advice
from formulareg.design.blocks import Block
from formulareg.families.family import (
    Family,
    IRLSTerms,
    compute_x_log_ratio,
    get_prior_weights,
    is_on_boundary,
)
from formulareg.type_aliases import FloatArray

_POISSON_LIMIT_THETA = 1e8  # the upper bound of theta, in units of max(mean count, 1)
_MAX_LOG_THETA_STEP = 1.0


@dataclass(frozen=True)
class Poisson(Family):
    """The Poisson distribution, with V(mu) = mu."""

    link: str = "log"

    name, supported_links, response_bounds = "poisson", ("log", "identity", "sqrt"), (0.0, np.inf)
    range_description = "0 or more"
    canonical_link: ClassVar[str | None] = "log"
    is_count = True

    @override
    def compute_variance(self, mean: FloatArray) -> FloatArray:
        return mean

    @override
    def compute_unit_deviance(self, response: FloatArray, mean: FloatArray) -> FloatArray:
        return np.asarray(2 * (compute_x_log_ratio(response, mean) - (response - mean)))

    @override
    def compute_initial_eta(self, response: FloatArray, response_mean: float) -> FloatArray:
        return super().compute_initial_eta(response, max(min(response_mean, 1.0), 1e-6))

    @override
    def compute_mean(self, eta: FloatArray) -> FloatArray:
        mean = super().compute_mean(eta)
        return mean if self.can_separate else np.where(is_on_boundary(eta), 0.0, mean)

    @override
    def compute_irls_terms(self, response: FloatArray, eta: FloatArray) -> IRLSTerms:
        if self.has_boundary:
            return self.compute_constrained_terms(super().compute_irls_terms, response, eta)
        return super().compute_irls_terms(response, eta)

    @override
    def compute_row_log_likelihoods(
        self, block: Block, mean: FloatArray, dispersion: float
    ) -> FloatArray:
        y = block.response
        return np.asarray(
            get_prior_weights(block) * (special.xlogy(y, mean) - mean - special.gammaln(y + 1))
        )

    @override
    def compute_cdf_bounds(
        self, block: Block, mean: FloatArray, dispersion: float
    ) -> tuple[FloatArray, FloatArray]:
        y = block.response
        return np.where(y > 0, special.gammaincc(y, mean), 0), special.gammaincc(y + 1, mean)

    @override
    def compute_quantiles(
        self, probabilities: FloatArray, mean: FloatArray, weights: FloatArray, dispersion: float
    ) -> FloatArray:
        return np.asarray(stats.poisson.ppf(probabilities, weights * mean) / weights)


@dataclass(frozen=True)
class NegativeBinomial(Poisson):
    """The negative binomial distribution (NB2), with V(mu) = mu + mu^2 / `theta`."""

    theta: float = 1.0

    name = "negative_binomial"
    canonical_link, auxiliary_parameters = None, ("theta",)

    @override
    def compute_variance(self, mean: FloatArray) -> FloatArray:
        return np.asarray(mean + mean**2 / self.theta)

    @override
    def compute_unit_deviance(self, response: FloatArray, mean: FloatArray) -> FloatArray:
        theta_term = (response + self.theta) * np.log1p((response - mean) / (mean + self.theta))
        return np.asarray(2 * (compute_x_log_ratio(response, mean) - theta_term))

    @override
    def compute_row_log_likelihoods(
        self, block: Block, mean: FloatArray, dispersion: float
    ) -> FloatArray:
        y, theta = block.response, self.theta
        log_density = (
            _compute_log_rising_factorial(theta, y)
            - special.gammaln(y + 1)
            - theta * np.log1p(mean / theta)
            + special.xlogy(y, mean / (theta + mean))
        )
        return np.asarray(get_prior_weights(block) * log_density)

    @override
    def compute_cdf_bounds(
        self, block: Block, mean: FloatArray, dispersion: float
    ) -> tuple[FloatArray, FloatArray]:
        y, probability = block.response, self.theta / (self.theta + mean)
        lower_cdf, upper_cdf = (special.betainc(self.theta, k, probability) for k in (y, y + 1))
        return np.where(y > 0, lower_cdf, 0), upper_cdf

    @override
    def compute_quantiles(
        self, probabilities: FloatArray, mean: FloatArray, weights: FloatArray, dispersion: float
    ) -> FloatArray:
        self._reject_simulation_weights(weights)
        if (theta := self.theta) >= _POISSON_LIMIT_THETA:  # SciPy's quantiles lose precision
            return super().compute_quantiles(probabilities, mean, weights, dispersion)
        return np.asarray(stats.nbinom.ppf(probabilities, theta, theta / (theta + mean)))

    @override
    def compute_score_derivatives(self, response: FloatArray, eta: FloatArray) -> FloatArray:
        if not self.link_functions.is_log:
            return super().compute_score_derivatives(response, eta)
        mean = self.link_functions.inverse(eta)
        shrinkage = self.theta / (self.theta + mean)
        information = mean * shrinkage**2 * (1 + response / self.theta)
        return np.array(
            [(response - mean) * shrinkage, information, information * (2 * shrinkage - 1)]
        )

    @override
    def compute_auxiliary_terms(self, response: FloatArray, mean: FloatArray) -> FloatArray:
        """Return the per-row terms needed to estimate `theta`, of shape (5, n_rows).

        Terms 0 and 1 are the first and second derivatives of the log-likelihood with respect to
        `theta`. Term 2 is (y - mu)^2 - y, twice the score for 1 / `theta` at the Poisson limit; a
        positive sum indicates overdispersion. Terms 3 and 4 are y and 1.
        """
        y, theta, theta_plus_mean = response, self.theta, self.theta + mean
        first_derivative = (
            special.digamma(y + theta) - special.digamma(theta) - np.log1p(mean / theta)
        )
        second_derivative = (
            special.zeta(2, y + theta) - special.zeta(2, theta) + mean / (theta * theta_plus_mean)
        )
        scaled_differences = (mean - y) / theta_plus_mean
        return np.array(
            [
                first_derivative + scaled_differences,
                second_derivative - scaled_differences / theta_plus_mean,
                (y - mean) ** 2 - y,
                y,
                np.ones(len(y)),
            ]
        )

    @override
    def update_auxiliary_parameters(self, sums: FloatArray) -> tuple[Self, float]:
        """Take one safeguarded Newton step in log(`theta`).

        If theta is large and the data show no overdispersion, it is set to its upper bound (the
        Poisson limit). The decrease is then 0 if it was already there, and otherwise infinite, to
        force an iteration.
        """
        score, second_derivative, overdispersion_score, response_total, total_weight = sums
        theta = self.theta
        max_theta = _POISSON_LIMIT_THETA * max(response_total / total_weight, 1)
        if theta >= 1e-6 * max_theta and overdispersion_score <= 0:
            return replace(self, theta=max_theta), 0.0 if theta >= 0.99 * max_theta else np.inf
        gradient = theta * score
        curvature = max(
            -(theta**2) * second_derivative - gradient, abs(gradient) / _MAX_LOG_THETA_STEP, 1e-300
        )
        new_theta = float(min(theta, 1e-3 * max_theta) * np.exp(gradient / curvature))
        return replace(self, theta=new_theta), gradient**2 / curvature

    @override
    def describe_auxiliary_limits(self) -> list[str]:
        if self.theta < _POISSON_LIMIT_THETA:
            return []
        advice = format_option_advice(family="poisson")
        return [f"The counts are not overdispersed, so theta is at its upper bound. Use {advice}."]


def _compute_log_rising_factorial(x: float, count: FloatArray) -> FloatArray:
    """Return log(Gamma(x + count) / Gamma(x)), by Stirling's series where the two would cancel."""
    if x < 1000:
        return np.asarray(special.gammaln(x + count) - special.gammaln(x))
    correction = (1 / (x + count) - 1 / x) / 12
    return np.asarray(
        (x - 0.5) * np.log1p(count / x) + count * (np.log(x + count) - 1) + correction
    )
