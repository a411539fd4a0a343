"""Link functions, with their inverses and the derivatives of the inverses."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from formulareg.type_aliases import FloatArray

type _ArrayFunction = Callable[[FloatArray], FloatArray]


class Link(NamedTuple):
    """A link function eta = g(mu) and related functions, all elementwise.

    Attributes
    ----------
    link : callable
        The linear predictor eta as a function of the mean mu.
    inverse : callable
        mu as a function of eta.
    inverse_derivative, inverse_second_derivative : callable
        The first and second derivatives of mu with respect to eta, as functions of eta.
    inverse_with_complement : callable or None
        mu and 1 - mu as functions of eta, without cancellation near mu = 1. Binomial links only.
    is_identity : bool
        Whether eta = mu, so that effects are additive.
    is_log : bool
        Whether eta = log(mu), so that effects are multiplicative.
    is_bounded : bool
        Whether a positive mean requires a positive eta.
    has_pole : bool
        Whether the mean is infinite at eta = 0, and changes sign there.
    """

    link: _ArrayFunction
    inverse: _ArrayFunction
    inverse_derivative: _ArrayFunction
    inverse_second_derivative: _ArrayFunction
    inverse_with_complement: Callable[[FloatArray], tuple[FloatArray, FloatArray]] | None = None
    is_identity: bool = False
    is_log: bool = False
    is_bounded: bool = False
    has_pole: bool = False


def _compute_clipped_exp(eta: FloatArray) -> FloatArray:
    # exp(300) is about 2e130, so the result can be squared without overflow or underflow.
    values: FloatArray = np.exp(np.minimum(np.maximum(eta, -300.0), 300.0))
    return values


def _compute_logistic(eta: FloatArray) -> FloatArray:
    return np.asarray(1 / (1 + _compute_clipped_exp(-eta)))


def _compute_logistic_with_complement(eta: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return p = 1 / (1 + exp(-eta)) and 1 - p, the latter computed without cancellation."""
    odds = _compute_clipped_exp(eta)
    total = odds + 1.0
    return odds / total, np.reciprocal(total)


def _compute_logistic_pdf(eta: FloatArray) -> FloatArray:
    return np.multiply(*_compute_logistic_with_complement(eta))


def _compute_logistic_pdf_slope(eta: FloatArray) -> FloatArray:
    p, q = _compute_logistic_with_complement(eta)
    return p * q * (q - p)


def _compute_gumbel_cdf(eta: FloatArray) -> FloatArray:
    return np.asarray(-np.expm1(-_compute_clipped_exp(eta)))


def _compute_normal_pdf(eta: FloatArray) -> FloatArray:
    return np.asarray(_compute_clipped_exp(-(eta**2) / 2) / np.sqrt(2 * np.pi))


def _compute_gumbel_pdf(eta: FloatArray) -> FloatArray:
    return _compute_clipped_exp(np.minimum(eta, 300) - _compute_clipped_exp(eta))


def _compute_normal_cdf(eta: FloatArray) -> FloatArray:
    # ndtr(-24) is about 1e-127, close to the lower bound of `_compute_clipped_exp`.
    return np.asarray(special.ndtr(np.maximum(eta, -24)))


LINKS = {
    "identity": Link(
        np.asarray, np.asarray, np.ones_like, np.zeros_like, is_identity=True, is_bounded=True
    ),
    "log": Link(
        np.log,
        _compute_clipped_exp,
        _compute_clipped_exp,
        _compute_clipped_exp,
        lambda x: (_compute_clipped_exp(x), -np.expm1(np.minimum(x, 300))),
        is_log=True,
    ),
    "inverse": Link(
        np.reciprocal,
        np.reciprocal,
        lambda x: -1 / x**2,
        lambda x: 2 / x**3,
        is_bounded=True,
        has_pole=True,
    ),
    "sqrt": Link(
        np.sqrt,
        lambda x: x * np.abs(x),
        lambda x: 2 * np.abs(x),
        lambda x: 2 * np.sign(x),
        is_bounded=True,
    ),
    "logit": Link(
        special.logit,
        _compute_logistic,
        _compute_logistic_pdf,
        _compute_logistic_pdf_slope,
        _compute_logistic_with_complement,
    ),
    "probit": Link(
        special.ndtri,
        _compute_normal_cdf,
        _compute_normal_pdf,
        lambda x: -x * _compute_normal_pdf(x),
        lambda x: (_compute_normal_cdf(x), _compute_normal_cdf(-x)),
    ),
    "cloglog": Link(
        lambda mean: np.log(-np.log1p(-mean)),
        _compute_gumbel_cdf,
        _compute_gumbel_pdf,
        lambda x: _compute_gumbel_pdf(x) * -np.expm1(np.minimum(x, 300)),
        lambda x: (_compute_gumbel_cdf(x), _compute_clipped_exp(-_compute_clipped_exp(x))),
    ),
}
