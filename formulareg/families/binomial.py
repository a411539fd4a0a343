"""The binomial family."""

from dataclasses import dataclass
from typing import override

import numpy as np
from scipy import special
lazy from scipy import stats

from formulareg.design.blocks import Block
from formulareg.errors import NotAvailableError
from formulareg.families.family import (
    BOUNDARY_COMPLIANCE,
    Family,
    IRLSTerms,
    compute_x_log_ratio,
    get_prior_weights,
    is_on_boundary,
)
from formulareg.families.links import LINKS
from formulareg.type_aliases import FloatArray


@dataclass(frozen=True)
class Binomial(Family):
    """The binomial distribution, with V(mu) = mu * (1 - mu).

    The response is the proportion of successes. The number of trials is `block.trials` if that is
    set, and otherwise the prior weight. The log link has the constraint eta <= 0.
    """

    link: str = "logit"

    name, supported_links = "binomial", ("logit", "probit", "cloglog", "log")
    response_bounds, boundary_response, boundary_sign = (0.0, 1.0), 1.0, -1.0
    range_description = "from 0 to 1"
    canonical_link, has_trials = "logit", True

    @property
    @override
    def has_boundary(self) -> bool:
        return self.link_functions.is_log

    @property
    @override
    def supports_firth(self) -> bool:
        return self.has_likelihood and not self.has_boundary

    @property
    @override
    def separation_bounds(self) -> tuple[float, float]:
        return 0.0, np.inf if self.has_boundary else 1.0

    @override
    def compute_mean(self, eta: FloatArray) -> FloatArray:
        mean = super().compute_mean(eta)
        return np.where((eta > 0) | is_on_boundary(eta), 1.0, mean) if self.has_boundary else mean

    @override
    def compute_variance(self, mean: FloatArray) -> FloatArray:
        return np.asarray(mean * (1 - mean))

    @override
    def compute_unit_deviance(self, response: FloatArray, mean: FloatArray) -> FloatArray:
        return self._compute_deviances(response, 1 - response, mean, 1 - mean)

    @override
    def compute_initial_eta(self, response: FloatArray, response_mean: float) -> FloatArray:
        return super().compute_initial_eta(response, min(max(response_mean, 1e-6), 1 - 1e-6))

    @override
    def compute_irls_terms(self, response: FloatArray, eta: FloatArray) -> IRLSTerms:
        if self.has_boundary:
            return self.compute_constrained_terms(self._compute_terms, response, eta)
        return self._compute_terms(response, eta)

    @override
    def compute_score_derivatives(self, response: FloatArray, eta: FloatArray) -> FloatArray:
        if not self.has_boundary:
            return super().compute_score_derivatives(response, eta)
        # Finite differences would cross the boundary.
        terms = self.compute_irls_terms(response, eta)
        distances = np.maximum(-eta, BOUNDARY_COMPLIANCE)
        mean, complement = self.link_functions.inverse(-distances), -np.expm1(-distances)
        information = (1 - response) * mean / complement**2
        is_constrained = (response == 1) & (-eta < BOUNDARY_COMPLIANCE)
        return np.array(
            [
                terms.scores,
                np.where(is_constrained, terms.information, information),
                information * (1 + mean) / complement,
            ]
        )

    def _compute_terms(self, response: FloatArray, eta: FloatArray) -> IRLSTerms:
        link = LINKS[self.link]
        assert link.inverse_with_complement is not None
        mean, complement = link.inverse_with_complement(eta)
        failure_rate = 1.0 - response
        # This form of y - mu avoids cancellation when both are near 1.
        residuals = response * complement - failure_rate * mean
        variance = mean * complement
        deviances = self._compute_deviances(response, failure_rate, mean, complement)
        if self.has_canonical_link:
            return IRLSTerms(residuals, 1.0, variance, deviances)
        derivative = link.inverse_derivative(eta)
        score_factors = derivative / variance
        return IRLSTerms(residuals, score_factors, score_factors * derivative, deviances)

    def _compute_deviances(
        self,
        response: FloatArray,
        failure_rate: FloatArray,
        mean: FloatArray,
        complement: FloatArray,
    ) -> FloatArray:
        if not np.count_nonzero(response * failure_rate != 0):  # 0/1 needs only one logarithm
            return np.asarray(-2.0 * np.log(response * mean + failure_rate * complement))
        success_term = compute_x_log_ratio(response, mean)
        return np.asarray(2 * (success_term + compute_x_log_ratio(failure_rate, complement)))

    @override
    def compute_row_log_likelihoods(
        self, block: Block, mean: FloatArray, dispersion: float
    ) -> FloatArray:
        trials = get_prior_weights(block) if block.trials is None else block.trials
        successes, failures = trials * block.response, trials * (1 - block.response)
        log_binomial_coefficient = (
            special.gammaln(trials + 1)
            - special.gammaln(successes + 1)
            - special.gammaln(failures + 1)
        )
        log_density = (
            log_binomial_coefficient
            + special.xlogy(successes, mean)
            + special.xlog1py(failures, -mean)
        )
        return np.asarray(log_density * get_prior_weights(block) / trials)

    @override
    def compute_cdf_bounds(
        self, block: Block, mean: FloatArray, dispersion: float
    ) -> tuple[FloatArray, FloatArray]:
        weights = get_prior_weights(block) if block.trials is None else block.trials
        trials = np.where(weights % 1 == 0, weights, 1)
        successes = trials * block.response
        lower_cdf, upper_cdf = (
            special.betainc(trials - k, k + 1, 1 - mean) for k in (successes - 1, successes)
        )
        return (
            np.where(successes > 0, np.nan_to_num(lower_cdf), 0),
            np.where(successes < trials, upper_cdf, 1),
        )

    @override
    def compute_quantiles(
        self, probabilities: FloatArray, mean: FloatArray, weights: FloatArray, dispersion: float
    ) -> FloatArray:
        if not np.allclose(weights, trials := weights.round(), rtol=1e-9, atol=0):
            raise NotAvailableError(
                "The bootstrap simulates binomial responses, so weights must be integer numbers of "
                "trials. Use the Wald intervals."
            )
        return np.asarray(stats.binom.ppf(probabilities, trials, mean) / trials)
