"""The base class of the GLM families, and the per-row terms that they share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np

from formulareg.data.columns import Level
from formulareg.design.blocks import Block
from formulareg.errors import NotAvailableError
from formulareg.families.links import LINKS, Link
from formulareg.type_aliases import FloatArray, MaskArray

_TINY = 1e-150  # replaces 0 inside a logarithm
# The reciprocal of the weight of the quadratic penalty on a linear predictor beyond the boundary. A
# score of 1 moves the linear predictor this far past 0.
BOUNDARY_COMPLIANCE = 1e-9
# Absolute in eta, but relative under a bounded link and in an auxiliary parameter.
_FINITE_DIFFERENCE_STEP = 1e-3


def is_on_boundary(linear_predictor: FloatArray) -> MaskArray:
    """Return a boolean mask of the rows that are constrained to eta = 0; see `has_boundary`."""
    return np.asarray(np.abs(linear_predictor) < 1000 * BOUNDARY_COMPLIANCE)


class IRLSTerms(NamedTuple):
    """The per-row quantities of an IRLS iteration, for unit prior weights and dispersion.

    Attributes
    ----------
    residuals : ndarray of shape (n_rows,)
        y - mu.
    score_factors : ndarray of shape (n_rows,) or float
        (d mu / d eta) / V(mu), where V is the variance function.
    information : ndarray of shape (n_rows,)
        The expected (Fisher) information for eta, (d mu / d eta)^2 / V(mu).
    deviances : ndarray of shape (n_rows,)
        The unit deviances.
    """

    residuals: FloatArray
    score_factors: FloatArray | float
    information: FloatArray
    deviances: FloatArray

    @property
    def scores(self) -> FloatArray:
        """The derivative of each row's log-likelihood with respect to eta."""
        return self.residuals * self.score_factors


@dataclass(frozen=True)
class Family(ABC):
    """A response distribution together with a link function.

    In the methods, `eta` includes any offset and `linear_predictor` excludes it. Array arguments
    and results have shape (n_rows,) unless stated otherwise.

    Attributes
    ----------
    link : str
        The name of the link function, a key of `LINKS`.
    name : str
        The value of `family=` that selects it.
    supported_links : tuple of str
        The valid values of `link`. The first is the default.
    canonical_link : str or None
        The link whose score factors are constant, if it is supported.
    has_positive_mean : bool
        Whether the mean cannot be negative.
    response_bounds : tuple of float
        The inclusive lower and upper bounds of the response, used to detect separation. A family
        whose range is open overrides `is_out_of_range` instead.
    has_dispersion : bool
        Whether the dispersion is estimated. Otherwise it is 1.
    has_likelihood : bool
        Whether the response has a density, which information criteria and random effects need.
    boundary_response, boundary_sign : float
        If `has_boundary`: the bound that the mean reaches at eta = 0, and the sign of a valid eta.
    range_description : str
        The valid range of the response, as worded in error messages.
    has_trials : bool
        Whether the response is a proportion of events, and a weight is its number of trials.
    is_count : bool
        Whether the response is a count with no upper bound.
    weights_are_precisions : bool
        Whether a weight divides one observation's variance, as opposed to repeating its likelihood.
    auxiliary_parameters : tuple of str
        The fields that are estimated by maximum likelihood together with the coefficients.
    """

    link: str

    name: ClassVar[str]
    supported_links: ClassVar[tuple[str, ...]]
    canonical_link: ClassVar[str | None] = None
    has_positive_mean: ClassVar[bool] = True
    response_bounds: ClassVar[tuple[float, float]] = -np.inf, np.inf
    has_dispersion: ClassVar[bool] = False
    has_likelihood: ClassVar[bool] = True
    boundary_response: ClassVar[float] = 0.0
    boundary_sign: ClassVar[float] = 1.0
    range_description: ClassVar[str] = "finite"
    has_trials: ClassVar[bool] = False
    is_count: ClassVar[bool] = False
    weights_are_precisions: ClassVar[bool] = False
    auxiliary_parameters: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def compute_variance(self, mean: FloatArray) -> FloatArray:
        """Return the variance function V(`mean`), where Var(y) = dispersion * V(mean)."""

    @abstractmethod
    def compute_unit_deviance(self, response: FloatArray, mean: FloatArray) -> FloatArray:
        """Return each row's unweighted deviance, or NaN where `mean` is outside its domain."""

    @abstractmethod
    def compute_row_log_likelihoods(
        self, block: Block, mean: FloatArray, dispersion: float
    ) -> FloatArray:
        """Return the log-likelihood of one observation in each row of `block`.

        Prior weights are applied; frequency weights are not.
        """

    @abstractmethod
    def compute_cdf_bounds(
        self, block: Block, mean: FloatArray, dispersion: float
    ) -> tuple[FloatArray, FloatArray]:
        """Return P(Y < y) and P(Y <= y) for y = `block.response`, given `mean` and `dispersion`."""

    def compute_quantiles(
        self, probabilities: FloatArray, mean: FloatArray, weights: FloatArray, dispersion: float
    ) -> FloatArray:
        """Return quantiles of the response. A weight is a precision, an exposure or a trial count.

        Raises `NotAvailableError` for weights under which the likelihood is not a distribution's.
        """
        raise NotImplementedError

    def _reject_simulation_weights(self, weights: FloatArray) -> None:
        if (weights != 1).any():
            raise NotAvailableError(
                f"The bootstrap cannot simulate a {self.name} response with weights. If they count "
                "repeated observations, pass them as freq_weights."
            )

    @property
    def link_functions(self) -> Link:
        """The `Link` that `link` names."""
        return LINKS[self.link]

    @property
    def has_default_link(self) -> bool:
        """Whether `link` is the first of `supported_links`."""
        return self.link == self.supported_links[0]

    @property
    def options(self) -> dict[str, object]:
        """The solver settings that select this family."""
        return {"family": self.name} | ({} if self.has_default_link else {"link": self.link})

    @property
    def has_canonical_link(self) -> bool:
        """Whether the observed information equals the expected information."""
        return self.link == self.canonical_link

    @property
    def is_gaussian_identity(self) -> bool:
        """Whether maximum likelihood reduces to linear least squares."""
        return False

    @property
    def supports_firth(self) -> bool:
        """Whether `firth=True` applies."""
        return False

    @property
    def has_response_bound(self) -> bool:
        """Whether a response can equal a bound of its range, as a count of 0 does."""
        return self.response_bounds[0] > -np.inf

    @property
    def separation_bounds(self) -> tuple[float, float]:
        """The `response_bounds`, with infinity for an upper bound that is reached at finite eta."""
        return self.response_bounds

    @property
    def can_separate(self) -> bool:
        """Whether the response has a bound that the mean reaches only at infinite eta."""
        return self.has_response_bound and not LINKS[self.link].is_bounded

    @property
    def has_boundary(self) -> bool:
        """Whether the response has a bound that the mean reaches at finite eta."""
        return self.has_response_bound and LINKS[self.link].is_bounded

    @property
    def is_unconstrained(self) -> bool:
        """Whether every linear predictor is valid, and the coefficients are the only parameters."""
        is_bounded = self.has_boundary or self.link_functions.is_bounded
        return self.is_gaussian_identity or not (is_bounded or self.auxiliary_parameters)

    def list_prediction_labels(self, is_link_scale: bool) -> list[Level]:
        """Return the label of each column of predictions; empty if a row has a single prediction."""
        return []

    def compute_mean(self, eta: FloatArray) -> FloatArray:
        """Apply the inverse link. Under separation, infinite `eta` maps to a response bound."""
        mean = self.link_functions.inverse(eta)
        if self.can_separate and np.isinf(eta).any():
            return np.select([eta == -np.inf, eta == np.inf], list(self.response_bounds), mean)
        return mean

    def transform_interval(self, center: FloatArray, bounds: FloatArray) -> FloatArray:
        """Map intervals from the link scale to the response scale.

        `bounds` has shape (2, n) and encloses `center`, of shape (n,). The result has shape
        (2, n), with the lower bounds first. A bound outside the domain of the inverse link maps
        to the limit of the mean on that side.
        """
        if self.link_functions.has_pole:
            bounds = np.where(bounds * center < 0, np.copysign(0.0, center), bounds)
        elif self.link_functions.is_bounded and self.has_positive_mean:
            bounds = np.maximum(bounds, np.minimum(center, 0))
        with np.errstate(divide="ignore"):
            return np.sort(self.compute_mean(bounds), axis=0)

    def is_out_of_range(self, response: FloatArray) -> MaskArray:
        """Return a boolean mask of the values of `response` outside the family's range."""
        lower, upper = self.response_bounds
        return np.asarray((response < lower) | (response > upper))

    def compute_initial_eta(self, response: FloatArray, response_mean: float) -> FloatArray:
        """Return starting values for IRLS: the link of (`response` + `response_mean`) / 2."""
        return self.link_functions.link((response + response_mean) / 2)

    def compute_irls_terms(self, response: FloatArray, eta: FloatArray) -> IRLSTerms:
        """Return the residuals, score factors, information and unit deviances at `eta`."""
        link = LINKS[self.link]
        mean = link.inverse(eta)
        derivative = mean if link.is_log else link.inverse_derivative(eta)
        score_factors = derivative / self.compute_variance(mean)
        return IRLSTerms(
            response - mean,
            score_factors,
            score_factors * derivative,
            self.compute_unit_deviance(response, mean),
        )

    @np.errstate(all="ignore")
    def compute_constrained_terms(
        self,
        compute_terms: Callable[[FloatArray, FloatArray], IRLSTerms],
        response: FloatArray,
        eta: FloatArray,
    ) -> IRLSTerms:
        """Return `compute_terms(response, eta)`, with a constraint at the boundary eta = 0.

        A row whose response is `boundary_response`, and whose `eta` is within `BOUNDARY_COMPLIANCE`
        of the boundary or beyond it, gets the terms of a quadratic penalty of weight
        1 / `BOUNDARY_COMPLIANCE`, which keeps its mean at that response.
        """
        sign = self.boundary_sign
        distances = sign * eta
        is_constrained = (response == self.boundary_response) & (distances < BOUNDARY_COMPLIANCE)
        if not is_constrained.any():
            return compute_terms(response, eta)
        terms = compute_terms(response, np.where(is_constrained, sign * BOUNDARY_COMPLIANCE, eta))
        violations = np.minimum(distances, 0) / BOUNDARY_COMPLIANCE
        # The derivative of half the unit deviance with respect to the distance, at the boundary.
        gradient = self.link_functions.inverse_derivative(np.zeros(1))
        penalty_terms = IRLSTerms(
            -sign * BOUNDARY_COMPLIANCE * (gradient + violations),
            1 / BOUNDARY_COMPLIANCE,
            np.array(1 / BOUNDARY_COMPLIANCE),
            distances * (2 * gradient + violations),
        )
        pairs = zip(penalty_terms, terms, strict=True)
        return IRLSTerms(*(np.where(is_constrained, *pair) for pair in pairs))

    def compute_variance_derivative(self, mean: FloatArray) -> FloatArray:
        """Return V'(`mean`). A family with a dispersion implements this, unless V is constant."""
        raise NotImplementedError

    def compute_score_derivatives(self, response: FloatArray, eta: FloatArray) -> FloatArray:
        """Return the score, the observed information and its derivative with respect to `eta`.

        The result has shape (3, n_rows). Under a link that is not canonical, the last two are
        central differences of the score, unless the family has closed forms.
        """
        if self.has_canonical_link:
            terms = self.compute_irls_terms(response, eta)
            slopes = terms.score_factors * self.link_functions.inverse_second_derivative(eta)
            return np.array([terms.scores, terms.information, slopes])
        step = _FINITE_DIFFERENCE_STEP * (np.abs(eta) if self.link_functions.is_bounded else 1)
        backward_scores, scores, forward_scores = (
            self.compute_irls_terms(response, eta + k * step).scores for k in (-1, 0, 1)
        )
        return np.array(
            [
                scores,
                (backward_scores - forward_scores) / (2 * step),
                (2 * scores - backward_scores - forward_scores) / step**2,
            ]
        )

    def compute_mixed_derivatives(
        self, response: FloatArray, eta: FloatArray, derivatives: FloatArray
    ) -> FloatArray:
        """Differentiate `derivatives` with respect to each auxiliary parameter.

        `derivatives` is the result of `compute_score_derivatives(response, eta)`. The result, by
        forward differences, has shape (3, n_auxiliary, n_rows).
        """
        differences = np.empty((3, len(self.auxiliary_parameters), len(eta)))
        for index, name in enumerate(self.auxiliary_parameters):
            value = getattr(self, name)
            perturbed = replace(self, **{name: value * (1 + _FINITE_DIFFERENCE_STEP)})
            differences[:, index] = perturbed.compute_score_derivatives(response, eta) - derivatives
            differences[:, index] /= value * _FINITE_DIFFERENCE_STEP
        return differences

    def compute_auxiliary_terms(self, response: FloatArray, mean: FloatArray) -> FloatArray:
        """Return the per-row terms whose weighted sums `update_auxiliary_parameters` takes.

        The shape is (n_terms, n_rows). The first n_auxiliary terms are the derivatives of the
        log-likelihood with respect to `auxiliary_parameters`; the others depend on the family.
        """
        raise NotImplementedError

    def update_auxiliary_parameters(self, sums: FloatArray) -> tuple[Self, float]:
        """Take one step in `auxiliary_parameters`, given the sums of `compute_auxiliary_terms`.

        Returns the updated family and the predicted decrease in -2 * log-likelihood. Only a family
        that has auxiliary parameters implements these two methods.
        """
        raise NotImplementedError

    def describe_auxiliary_limits(self) -> list[str]:
        """Return a note for each of `auxiliary_parameters` that is at the limit of its range."""
        return []

    def compute_fitted_values(self, block: Block, linear_predictor: FloatArray) -> FloatArray:
        """Return the mean at `linear_predictor` plus the offset of `block`."""
        return self.compute_mean(block.add_offset(linear_predictor))

    def compute_log_likelihood(
        self, block: Block, linear_predictor: FloatArray, dispersion: float
    ) -> float:
        """Return the total log-likelihood of `block`, with prior and frequency weights."""
        mean = self.compute_fitted_values(block, linear_predictor)
        return float(
            block.sum_observations(self.compute_row_log_likelihoods(block, mean, dispersion))
        )

    def compute_residuals(self, block: Block, linear_predictor: FloatArray) -> FloatArray:
        """Return the response residuals y - mu of `block`."""
        if LINKS[self.link].is_identity:
            # Both terms exclude the offset, which would add rounding error if it were large.
            return np.asarray(block.y - linear_predictor)
        return np.asarray(block.response - self.compute_fitted_values(block, linear_predictor))


def get_prior_weights(block: Block) -> FloatArray:
    """Return the prior weight of each row of `block`, which is 1 if it has none."""
    return np.ones(len(block)) if (weights := block.observation_weights) is None else weights


def compute_x_log_ratio(x: FloatArray, mean: FloatArray) -> FloatArray:
    """Return x * log(x / mean), with 0 * log(0) = 0. It is NaN wherever `mean` is negative."""
    return np.asarray(x * np.log(np.maximum(x, _TINY) / mean))
