"""Zero-inflated and hurdle models of counts, as in R's pscl package."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self, override

import numpy as np
from scipy import special

from formulareg.design.blocks import Block
from formulareg.design.term_columns import ZERO_PREFIX
from formulareg.errors import DataError
from formulareg.families.binomial import Binomial
from formulareg.families.counts import NegativeBinomial, Poisson
from formulareg.families.multi_equation import Equation, MultiEquationFamily, RowDerivatives
from formulareg.messages import format_count
from formulareg.type_aliases import FloatArray

# Above this multiple of the counts, the exact derivatives by theta cancel to rounding error.
_ASYMPTOTIC_THETA_RATIO = 1e4


@dataclass(frozen=True)
class ExcessZeroFamily(MultiEquationFamily):
    """A count distribution with a log link, and a logistic model of its zeros.

    The equations are the count part and the zero part. A negative binomial has the constant
    log(theta).

    Attributes
    ----------
    count_family : Poisson
        The distribution of the count part. Its own `theta`, if any, is not used.
    title : str
        The words that distinguish the model from `count_family` in a title.
    """

    link: str = "log"
    count_family: Poisson = Poisson()  # noqa: RUF009 - it is immutable

    supported_links, is_count, response_bounds = ("log",), True, (0.0, np.inf)
    range_description = "0 or more"
    title: ClassVar[str]

    @property
    def name(self) -> str:  # type: ignore[override]
        """The name of `count_family`."""
        return self.count_family.name

    @cached_property
    @override
    def equations(self) -> list[Equation]:
        return [Equation("count", "", Poisson()), Equation("zero", ZERO_PREFIX, Binomial(), 1)]

    @property
    @override
    def constant_labels(self) -> list[str]:
        return [f"log({name})" for name in self.count_family.auxiliary_parameters]

    def build_count_family(self, constants: FloatArray) -> Poisson:
        """Return `count_family` with the theta of `constants`, if it has one."""
        family = self.count_family
        is_shaped = isinstance(family, NegativeBinomial)
        return replace(family, theta=float(np.exp(constants[0]))) if is_shaped else family  # type: ignore[call-arg]

    @override
    def sum_responses(self, block: Block) -> FloatArray:
        y, exposures = block.response, np.exp(block.add_offset(np.zeros(len(block))))
        invalid_count = np.count_nonzero((y < 0) | (y % 1 != 0))
        return np.append(np.array([y == 0, y > 0, y, exposures * (y > 0)]) @ block.w, invalid_count)

    @override
    def adapt_to_responses(self, totals: FloatArray) -> tuple[Self, list[str]]:
        zero_weight, positive_weight, _, _, invalid_count = totals
        if invalid_count:
            raise DataError(
                f"The response of a {self.title.lower()} model must be an integer, 0 or more, but is "
                f"not in {format_count(int(invalid_count), 'row')}."
            )
        if not positive_weight:
            raise DataError("The response is 0 in every row.")
        return self, ["No count is zero."] * (not zero_weight)

    @override
    def compute_starting_values(self, totals: FloatArray) -> tuple[FloatArray, FloatArray]:
        _, _, count_total, exposure_total, _ = totals
        intercepts = np.array([np.log(count_total / exposure_total), 0.0])
        return intercepts, np.zeros(len(self.constant_labels))

    @override
    def transform_means(self, means: FloatArray) -> tuple[FloatArray, FloatArray]:
        means = np.maximum(means, 1e-300)
        return np.log(means), 1 / means

    def _differentiate_counts(
        self, response: FloatArray, eta: FloatArray, constants: FloatArray
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the log-probabilities of `response` under the count part, and their derivatives.

        The scores have shape (m, n_rows) and the information (m, m, n_rows), where m counts the
        count part's predictor and the constants.
        """
        family, mean = self.build_count_family(constants), self.link_functions.inverse(eta[0])
        log_probabilities = family.compute_row_log_likelihoods(Block(response[None]), mean, 1.0)
        if not isinstance(family, NegativeBinomial):
            return log_probabilities, (response - mean)[None], mean[None, None]
        theta = family.theta
        scores, information, _ = family.compute_score_derivatives(response, eta[0])
        first, second, overdispersion = family.compute_auxiliary_terms(response, mean)[:3]
        # Near the Poisson limit, the log-likelihood is Poisson's plus overdispersion / (2 theta).
        is_limit = theta > _ASYMPTOTIC_THETA_RATIO * (1 + response + mean)
        theta_scores = np.where(is_limit, -overdispersion / (2 * theta), theta * first)
        theta_information = np.where(is_limit, theta_scores, -(theta**2) * second - theta_scores)
        mixed_information = -scores * mean / (theta + mean)
        return (
            log_probabilities,
            np.array([scores, theta_scores]),
            np.array([[information, mixed_information], [mixed_information, theta_information]]),
        )


def _insert_zero_part(
    log_likelihoods: FloatArray,
    count_derivatives: tuple[FloatArray, FloatArray],
    zero_derivatives: tuple[FloatArray, FloatArray],
    mixed_information: FloatArray,
) -> RowDerivatives:
    """Return the derivatives in the order of the predictors: count part, zero part, log(theta)."""
    (scores, information), (zero_scores, zero_information) = count_derivatives, zero_derivatives
    rows = [[information[0, 0]], [mixed_information[0], zero_information]]
    if len(scores) > 1:
        rows.append([information[1, 0], mixed_information[1], information[1, 1]])
    return RowDerivatives(log_likelihoods, [scores[0], zero_scores, *scores[1:]], rows)


@dataclass(frozen=True)
class ZeroInflated(ExcessZeroFamily):
    """A mixture of the count distribution and a structural zero, whose log-odds are the zero part."""

    title = "Zero-Inflated"

    @override
    def compute_derivatives(
        self, response: FloatArray, eta: FloatArray, constants: FloatArray
    ) -> RowDerivatives:
        log_counts, scores, information = self._differentiate_counts(response, eta, constants)
        log_odds = np.where(response == 0, eta[1], -np.inf)  # of a structural zero, in this row
        log_totals = np.logaddexp(log_odds, log_counts)
        # The posterior probabilities that the row is a structural zero, and that it is not.
        structural, sampled = np.exp(log_odds - log_totals), np.exp(log_counts - log_totals)
        variance, prior = structural * sampled, special.expit(eta[1])
        return _insert_zero_part(
            log_totals + special.log_expit(-eta[1]),
            (sampled * scores, sampled * information - variance * scores * scores[:, None]),
            (structural - prior, prior * special.expit(-eta[1]) - variance),
            variance * scores,
        )

    @override
    def linearize_means(
        self, eta: FloatArray, constants: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        mean = self.link_functions.inverse(eta[0]) * special.expit(-eta[1])
        derivatives = [mean, -mean * special.expit(eta[1]), *[0 * mean] * len(constants)]
        return mean[None], np.array([derivatives])


@dataclass(frozen=True)
class Hurdle(ExcessZeroFamily):
    """A zero-truncated count distribution. The zero part is the log-odds of a positive count."""

    title = "Hurdle"

    def _differentiate_truncation(
        self, eta: FloatArray, constants: FloatArray
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return `_differentiate_counts` for -log(1 - P(0)), which truncation adds to a row."""
        zeros = np.zeros(eta.shape[1])
        log_zero, scores, information = self._differentiate_counts(zeros, eta, constants)
        positive_probability = -np.expm1(log_zero)
        odds = np.exp(log_zero) / positive_probability
        information = odds * (information - scores * scores[:, None] / positive_probability)
        return -np.log(positive_probability), odds * scores, information

    @override
    def compute_derivatives(
        self, response: FloatArray, eta: FloatArray, constants: FloatArray
    ) -> RowDerivatives:
        is_positive = response > 0
        log_counts, scores, information = (
            np.where(is_positive, count_term + truncation_term, 0)
            for count_term, truncation_term in zip(
                self._differentiate_counts(response, eta, constants),
                self._differentiate_truncation(eta, constants),
                strict=True,
            )
        )
        probability, complement = special.expit(eta[1]), special.expit(-eta[1])
        return _insert_zero_part(
            log_counts + special.log_expit(np.where(is_positive, eta[1], -eta[1])),
            (scores, information),
            (np.where(is_positive, complement, -probability), probability * complement),
            np.zeros_like(scores),
        )

    @override
    def linearize_means(
        self, eta: FloatArray, constants: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        log_multiplier, scores, _ = self._differentiate_truncation(eta, constants)
        mean = self.link_functions.inverse(eta[0] + log_multiplier) * special.expit(eta[1])
        return mean[None], mean * np.array([[1 + scores[0], special.expit(-eta[1]), *scores[1:]]])
