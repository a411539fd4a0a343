"""The families that specify only a mean and a variance, and are fitted by quasi-likelihood."""

from dataclasses import dataclass
from typing import ClassVar, override

import numpy as np
from scipy import special

from formulareg.design.blocks import Block
from formulareg.families.binomial import Binomial
from formulareg.families.counts import Poisson
from formulareg.families.family import Family, IRLSTerms
from formulareg.type_aliases import FloatArray, MaskArray


@dataclass(frozen=True)
class QuasiFamily(Family):
    """A family with Var(y) = dispersion * V(mu) and no density, so its likelihood is NaN."""

    has_dispersion: ClassVar[bool] = True
    has_likelihood: ClassVar[bool] = False

    @override
    def compute_row_log_likelihoods(
        self, block: Block, mean: FloatArray, dispersion: float
    ) -> FloatArray:
        return np.full(len(block), np.nan)

    @override
    def compute_cdf_bounds(
        self, block: Block, mean: FloatArray, dispersion: float
    ) -> tuple[FloatArray, FloatArray]:
        return np.full_like(mean, np.nan), np.full_like(mean, np.nan)


@dataclass(frozen=True)
class QuasiPoisson(QuasiFamily, Poisson):
    """The Poisson family with an estimated dispersion."""

    link: str = "log"

    name = "quasipoisson"

    @override
    def compute_variance_derivative(self, mean: FloatArray) -> FloatArray:
        return np.ones_like(mean)


@dataclass(frozen=True)
class QuasiBinomial(QuasiFamily, Binomial):
    """The binomial family with an estimated dispersion."""

    link: str = "logit"

    name = "quasibinomial"

    @override
    def compute_variance_derivative(self, mean: FloatArray) -> FloatArray:
        return 1 - 2 * mean


@dataclass(frozen=True)
class Tweedie(QuasiFamily):
    """The variance function V(mu) = mu^`power`, for a `power` of 1 or more.

    A `power` below 2 allows exact zeros. They require the log link, because the deviance of a zero
    has an infinite derivative at a mean of 0, which the other links can reach.
    """

    link: str = "log"
    power: float = 1.5

    name, supported_links = "tweedie", ("log", "identity", "sqrt", "inverse")

    @property
    @override
    def response_bounds(self) -> tuple[float, float]:  # type: ignore[override]
        return 0.0 if self.power < 2 and self.link_functions.is_log else -np.inf, np.inf

    @property
    @override
    def range_description(self) -> str:  # type: ignore[override]
        if self.has_response_bound:
            return "0 or more"
        return "positive (zeros need the log link and a power below 2)"

    @property
    @override
    def options(self) -> dict[str, object]:
        return super().options | {"power": self.power}

    @override
    def is_out_of_range(self, response: FloatArray) -> MaskArray:
        return np.asarray(response < 0 if self.has_response_bound else response <= 0)

    @override
    def compute_variance(self, mean: FloatArray) -> FloatArray:
        return np.asarray(mean**self.power)

    @override
    def compute_variance_derivative(self, mean: FloatArray) -> FloatArray:
        return np.asarray(self.power * mean ** (self.power - 1))

    @override
    def compute_unit_deviance(self, response: FloatArray, mean: FloatArray) -> FloatArray:
        # The Box-Cox transform keeps this continuous, and accurate, at the powers 1 and 2.
        ratios = response / mean
        scaled_deviances = ratios * special.boxcox(np.where(ratios, ratios, 1), 1 - self.power)
        scaled_deviances -= special.boxcox(ratios, 2 - self.power)
        return np.asarray(2 * mean ** (2 - self.power) * scaled_deviances)

    @override
    def compute_initial_eta(self, response: FloatArray, response_mean: float) -> FloatArray:
        return super().compute_initial_eta(response, response_mean or 1.0)

    @override
    def compute_irls_terms(self, response: FloatArray, eta: FloatArray) -> IRLSTerms:
        terms = super().compute_irls_terms(response, eta)
        # The clipped mean of a separated row is not negligible in mu^(2 - power) for a power near 2.
        is_separated = (eta == -np.inf) & (response == 0)
        terms.residuals[is_separated] = terms.deviances[is_separated] = 0
        return terms

    @override
    def compute_score_derivatives(self, response: FloatArray, eta: FloatArray) -> FloatArray:
        if not self.link_functions.is_log:
            return super().compute_score_derivatives(response, eta)
        # The score is y * mu^(1 - power) - mu^(2 - power), and each term is exponential in eta.
        mean, exponents = self.link_functions.inverse(eta), np.array([1, 2]) - self.power
        factors = np.array([[1, 1], -exponents, -(exponents**2)])
        return np.asarray(factors @ (np.array([response, -mean]) * mean ** exponents[0]))
