"""The ordinal and multinomial families, whose response is the code of a level."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress, pairwise
from typing import Never, Self, override

import numpy as np
from scipy import special

from formulareg.advice import format_call_advice, format_option_advice
from formulareg.data.columns import Level
from formulareg.design.blocks import Block
from formulareg.design.response.response_types import NominalResponse
from formulareg.design.spec.model_spec import ModelSpec
from formulareg.errors import DataError, NotAvailableError
from formulareg.families.binomial import Binomial
from formulareg.families.multi_equation import Equation, MultiEquationFamily, RowDerivatives
from formulareg.linalg.cholesky import EPS
from formulareg.messages import format_list
from formulareg.type_aliases import FloatArray, IndexArray, MaskArray

_MAX_FRACTIONAL_LEVELS = 20
_INFINITE_THRESHOLD = 300.0  # each link's distribution function is 0 or 1 this far out


@dataclass(frozen=True)
class CategoricalFamily(MultiEquationFamily):
    """A distribution over `levels`, whose means are their probabilities.

    Attributes
    ----------
    levels : tuple
        The levels of the response, in the order of their codes.
    """

    levels: tuple[Level, ...] = ()

    @override
    def bind_model(self, model_spec: ModelSpec) -> Self:
        assert isinstance(model_spec.response_type, NominalResponse)
        return replace(self, levels=tuple(model_spec.response_type.coding.levels))

    @override
    def list_prediction_labels(self, is_link_scale: bool) -> list[Level]:
        return super().list_prediction_labels(True) if is_link_scale else list(self.levels)

    @override
    def sum_responses(self, block: Block) -> FloatArray:
        return np.bincount(block.response.astype(int), block.weights, len(self.levels)).astype(
            float
        )

    @override
    def adapt_to_responses(self, totals: FloatArray) -> tuple[Self, list[str]]:
        if np.count_nonzero(totals) < 2:
            raise DataError(f"The response is {self.levels[totals.argmax()]!r} in every row.")
        empty_levels = list(map(repr, compress(self.levels, totals == 0)))
        return self, [f"No row has the response {format_list(empty_levels)}."] * bool(empty_levels)

    @override
    def compute_log_probabilities(
        self, response: FloatArray, eta: FloatArray, constants: FloatArray
    ) -> FloatArray:
        probabilities = self.compute_means(eta, constants)
        with np.errstate(divide="ignore"):
            return np.asarray(np.log(probabilities[response.astype(int), np.arange(len(response))]))

    @override
    def transform_means(self, means: FloatArray) -> tuple[FloatArray, FloatArray]:
        probabilities = means.clip(1e-300, 1 - EPS)
        return special.logit(probabilities), 1 / (probabilities * (1 - probabilities))

    @override
    def compute_mean(self, eta: FloatArray) -> FloatArray:
        return np.asarray(special.expit(eta))

    @override
    def compute_residuals(self, block: Block, linear_predictor: FloatArray) -> Never:
        raise NotAvailableError(
            f"The response of this {self.name} fit is categorical, so it has no residuals. Use "
            f"{format_call_advice('confusion')} or {format_call_advice('plot', 'fit')}."
        )


@dataclass(frozen=True)
class Multinomial(CategoricalFamily):
    """Multinomial logistic regression: each equation is the log-odds of a level against the first."""

    link: str = "logit"

    name, supported_links = "multinomial", ("logit",)

    @override
    def bind_model(self, model_spec: ModelSpec) -> Self:
        terms = model_spec.expanded_terms
        for node in terms.offsets:
            raise terms.formula.build_error("A multinomial model cannot have an offset.", node)
        family = super().bind_model(model_spec)
        if (
            sum(isinstance(level, float) and level % 1 != 0 for level in family.levels)
            > _MAX_FRACTIONAL_LEVELS
        ):
            raise DataError(
                f"The response has {len(family.levels)} distinct numbers, so it appears to be "
                f"continuous. Group it with cut(), or use {format_option_advice(family='ordinal')}."
            )
        return family

    @cached_property
    @override
    def equations(self) -> list[Equation]:
        return [Equation(str(level), f"{level}:", Binomial()) for level in self.levels[1:]]

    @override
    def compute_starting_values(self, totals: FloatArray) -> tuple[FloatArray, FloatArray]:
        logarithms = np.log(np.maximum(totals, EPS * totals.sum()))
        return logarithms[1:] - logarithms[0], np.zeros(0)

    @override
    def compute_means(self, eta: FloatArray, constants: FloatArray) -> FloatArray:
        odds = np.vstack([np.zeros(eta.shape[1]), eta])
        odds -= odds.max(axis=0)
        np.exp(odds, out=odds)
        odds /= odds.sum(axis=0)
        return odds

    @override
    def compute_derivatives(
        self, response: FloatArray, eta: FloatArray, constants: FloatArray
    ) -> RowDerivatives:
        probabilities, codes = self.compute_means(eta, constants), response.astype(int)
        log_likelihoods = np.log(probabilities[codes, np.arange(len(codes))])
        p = probabilities[1:]

        def compute_information_row(j: int) -> FloatArray:
            row = p[: j + 1] * -p[j]
            row[-1] += p[j]
            return np.asarray(row)

        scores = (np.arange(1, len(p) + 1)[:, None] == codes) - p
        return RowDerivatives(log_likelihoods, scores, map(compute_information_row, range(len(p))))

    @override
    def linearize_means(
        self, eta: FloatArray, constants: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        p = self.compute_means(eta, constants)
        return p, p[:, None] * (np.eye(len(p))[:, 1:, None] - p[1:])


@dataclass(frozen=True)
class Ordinal(CategoricalFamily):
    """The cumulative link model: link(P(Y <= level j)) = threshold j - eta.

    Attributes
    ----------
    empty_codes : tuple of int
        The levels that no row has, as in one `by=` group. They have no threshold, and probability 0.
    """

    link: str = "logit"
    empty_codes: tuple[int, ...] = ()

    name, supported_links = "ordinal", ("logit", "probit", "cloglog")

    @override
    def bind_model(self, model_spec: ModelSpec) -> Self:
        if not model_spec.intercept:
            formula = model_spec.expanded_terms.formula
            raise formula.build_error(
                "The thresholds of an ordinal model are its intercepts, and cannot be removed.",
                formula.predictors,
                "Omit the 0 or -1.",
            )
        return super().bind_model(model_spec)

    @cached_property
    def _observed_mask(self) -> MaskArray:
        return ~np.isin(np.arange(len(self.levels)), self.empty_codes)

    @cached_property
    @override
    def equations(self) -> list[Equation]:
        return [Equation("fit", "", Binomial(self.link), has_intercept=False)]

    @cached_property
    @override
    def constant_labels(self) -> list[str]:
        levels = compress(self.levels, self._observed_mask)
        return [f"{lower}|{upper}" for lower, upper in pairwise(levels)]

    @override
    def adapt_to_responses(self, totals: FloatArray) -> tuple[Self, list[str]]:
        notes = super().adapt_to_responses(totals)[1]
        return replace(self, empty_codes=tuple(np.flatnonzero(totals == 0).tolist())), notes

    @override
    def compute_starting_values(self, totals: FloatArray) -> tuple[FloatArray, FloatArray]:
        cumulative_proportions = totals[self._observed_mask].cumsum()[:-1] / totals.sum()
        return np.zeros(1), self.link_functions.link(cumulative_proportions)

    def _rank_responses(self, response: FloatArray) -> IndexArray:
        """Return the position of each row's level among the observed levels."""
        return np.asarray((self._observed_mask.cumsum() - 1).take(response.astype(int)))

    @override
    def select_constants(self, response: FloatArray) -> IndexArray:
        # A row of the first or last level lacks one threshold, whose derivatives are then zero.
        ranks = self._rank_responses(response)
        return np.array([ranks - 1, ranks]).clip(0, len(self.constant_labels) - 1)

    def _compute_probabilities(self, lower: FloatArray, upper: FloatArray) -> FloatArray:
        """Return F(`upper`) - F(`lower`), from the tail in which it does not cancel."""
        compute_tails = self.link_functions.inverse_with_complement
        assert compute_tails is not None
        (below_lower, above_lower), (below_upper, above_upper) = map(compute_tails, (lower, upper))
        return np.where(lower > 0, above_lower - above_upper, below_upper - below_lower)

    def _differentiate_cdf(self, limits: FloatArray) -> FloatArray:
        """Return the density and its slope at `limits`, of shape (2, n_rows)."""
        link = self.link_functions
        densities = link.inverse_derivative(limits)
        # A link keeps its density above zero, which would give the cloglog's tail a slope.
        return np.array([densities, link.inverse_second_derivative(limits) * (densities > 1e-100)])

    @override
    def compute_derivatives(
        self, response: FloatArray, eta: FloatArray, constants: FloatArray
    ) -> RowDerivatives:
        ranks = self._rank_responses(response)
        limits = np.r_[-np.inf, constants, np.inf]
        lower, upper = (
            (limits.take(indices) - eta[0]).clip(-_INFINITE_THRESHOLD, _INFINITE_THRESHOLD)
            for indices in (ranks, ranks + 1)
        )
        # Thresholds out of order give a negative probability, which rejects the iterate.
        probabilities = self._compute_probabilities(lower, upper)
        lower_scores, lower_slopes = self._differentiate_cdf(lower) / -probabilities
        upper_scores, upper_slopes = self._differentiate_cdf(upper) / probabilities
        lower_lower, upper_upper = lower_scores**2 - lower_slopes, upper_scores**2 - upper_slopes
        lower_upper = lower_scores * upper_scores
        eta_lower, eta_upper = -(lower_lower + lower_upper), -(lower_upper + upper_upper)
        return RowDerivatives(
            np.log(probabilities),
            [-(lower_scores + upper_scores), lower_scores, upper_scores],
            [
                [-(eta_lower + eta_upper)],
                [eta_lower, lower_lower],
                [eta_upper, lower_upper, upper_upper],
            ],
        )

    def _compute_limits(self, eta: FloatArray, constants: FloatArray) -> FloatArray:
        """Return each level's limits on the latent scale, of shape (n_levels + 1, n_rows)."""
        limits = np.r_[-np.inf, constants, np.inf].take(np.r_[0, self._observed_mask.cumsum()])
        return np.asarray((limits[:, None] - eta).clip(-_INFINITE_THRESHOLD, _INFINITE_THRESHOLD))

    @override
    def compute_means(self, eta: FloatArray, constants: FloatArray) -> FloatArray:
        limits = self._compute_limits(eta, constants)
        return self._compute_probabilities(limits[:-1], limits[1:])

    @override
    def linearize_means(
        self, eta: FloatArray, constants: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        densities = self.link_functions.inverse_derivative(constants[:, None] - eta)
        signs = np.zeros((len(self.levels), len(constants)))
        signs[self._observed_mask] = -np.diff(np.eye(len(constants) + 1), axis=1)
        derivatives = np.concatenate(
            [-(signs @ densities)[:, None], signs[..., None] * densities], axis=1
        )
        return self.compute_means(eta, constants), derivatives
