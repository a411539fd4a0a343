"""Every family's and link's derivatives, against finite differences and SciPy's distributions."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

from formulareg.design.blocks import Block
from formulareg.families.counts import NegativeBinomial
from formulareg.families.links import LINKS
from formulareg.families.multi_equation import MultiEquationFamily
from formulareg.families.registry import FAMILIES

MEANS = np.array([0.15, 0.3, 0.55, 0.7, 0.9])
RESPONSES = {
    "binomial": np.array([0.0, 1.0, 0.25, 0.0, 1.0]),
    "poisson": np.array([0.0, 1.0, 4.0, 0.0, 2.0]),
    "negative_binomial": np.array([0.0, 1.0, 4.0, 0.0, 2.0]),
    "gamma": np.array([0.1, 0.9, 0.5, 2.0, 0.6]),
    "gaussian": np.array([-0.4, 0.9, 0.5, 2.0, 0.6]),
}
RESPONSES |= {
    "quasibinomial": RESPONSES["binomial"],
    "quasipoisson": RESPONSES["poisson"],
    "tweedie": RESPONSES["gamma"],
}
THETA = 2.5
# The distribution of a response with the given mean, at a dispersion of 1.
DISTRIBUTIONS = {
    "binomial": stats.bernoulli,
    "poisson": stats.poisson,
    "negative_binomial": lambda mean: stats.nbinom(THETA, THETA / (THETA + mean)),
    "gamma": lambda mean: stats.gamma(1, scale=mean),
    "gaussian": stats.norm,
    "quasibinomial": stats.bernoulli,
    "quasipoisson": stats.poisson,
    "tweedie": lambda mean: stats.norm(mean, mean**0.75),  # any with the variance mean^1.5
}
ALL_FAMILIES = [
    replace(family_class(link), **dict.fromkeys(family_class.auxiliary_parameters, THETA))
    for family_class in FAMILIES.values()
    for link in family_class.supported_links
    if not issubclass(family_class, MultiEquationFamily)  # see tests/estimation/multi_equation
]


def parametrize_families(families):
    return pytest.mark.parametrize("family", families, ids=lambda f: f"{f.name}-{f.link}")


for_each_family = parametrize_families(ALL_FAMILIES)
for_each_auxiliary_family = parametrize_families(
    [family for family in ALL_FAMILIES if family.auxiliary_parameters]
)


def build_derivative(function, step=1e-3):
    """Return the derivative of an elementwise `function`, by a five-point stencil."""

    def compute_derivative(x):
        near, far = (function(x + k * step) - function(x - k * step) for k in (1, 2))
        return (8 * near - far) / (12 * step)

    return compute_derivative


def compute_log_likelihoods(family, eta):
    block = Block(RESPONSES[family.name][None].copy())
    return family.compute_row_log_likelihoods(block, family.compute_mean(eta), 1.0)


def compute_scores(family, eta):
    return family.compute_irls_terms(RESPONSES[family.name], eta).scores


@pytest.mark.parametrize("name", LINKS)
def test_link_inverse_and_its_derivatives_are_consistent(name):
    link = LINKS[name]
    eta = link.link(MEANS)
    assert_allclose(link.inverse(eta), MEANS, rtol=1e-13)
    assert_allclose(link.inverse_derivative(eta), build_derivative(link.inverse)(eta), rtol=1e-9)
    expected = build_derivative(link.inverse_derivative)(eta)
    assert_allclose(link.inverse_second_derivative(eta), expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(
    ("name", "distribution"),
    [("logit", stats.logistic), ("probit", stats.norm), ("cloglog", stats.gumbel_l)],
)
def test_binomial_link_is_accurate_in_both_tails(name, distribution):
    eta = np.array([-20.0, -3, 0, 1, 5]) if name == "cloglog" else np.linspace(-20, 20, 9)
    expected = distribution.cdf(eta), distribution.sf(eta)
    assert_allclose(LINKS[name].inverse_with_complement(eta), expected, rtol=1e-12)


@pytest.mark.parametrize("name", LINKS)
def test_link_traits_describe_its_inverse(name):
    link, eta = LINKS[name], np.array([-0.7, -1e-9, 0.4])
    assert link.is_identity == np.allclose(link.inverse(eta), eta)
    assert link.is_log == np.allclose(link.inverse(eta), np.exp(eta))
    assert link.is_bounded == (link.inverse(eta)[0] < 0)
    assert link.has_pole == (abs(link.inverse(eta)[1]) > 1e6)


@parametrize_families([family for family in ALL_FAMILIES if family.has_likelihood])
def test_score_is_derivative_of_log_likelihood(family):
    eta = family.link_functions.link(MEANS)
    expected = build_derivative(partial(compute_log_likelihoods, family), 1e-4)(eta)
    assert_allclose(compute_scores(family, eta), expected, rtol=1e-8)


@for_each_family
def test_score_is_derivative_of_negative_half_deviance(family):
    response, eta = RESPONSES[family.name], family.link_functions.link(MEANS)
    for compute_deviances in (
        lambda x: family.compute_irls_terms(response, x).deviances,
        lambda x: family.compute_unit_deviance(response, family.compute_mean(x)),
    ):
        expected = -build_derivative(compute_deviances, 1e-4)(eta) / 2
        assert_allclose(compute_scores(family, eta), expected, rtol=1e-8)


@for_each_family
def test_expected_information_is_variance_of_score(family):
    eta, variances = family.link_functions.link(MEANS), DISTRIBUTIONS[family.name](MEANS).var()
    # The score is linear in the response.
    terms, shifted_terms = (family.compute_irls_terms(np.full(5, y), eta) for y in (0.25, 0.75))
    slopes = (shifted_terms.scores - terms.scores) / 0.5
    assert_allclose(family.compute_variance(MEANS), variances, rtol=1e-12)
    assert_allclose(terms.information, slopes**2 * variances, rtol=1e-12)


@for_each_family
def test_observed_information_and_its_derivative_match_score(family):
    eta, score = family.link_functions.link(MEANS), partial(compute_scores, family)
    second_derivative = build_derivative(score)
    expected = score(eta), -second_derivative(eta), -build_derivative(second_derivative)(eta)
    actual = family.compute_score_derivatives(RESPONSES[family.name], eta)
    assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)


@for_each_family
def test_observed_information_equals_expected_only_under_canonical_link(family):
    eta = family.link_functions.link(MEANS)
    observed = -build_derivative(partial(compute_scores, family))(eta)
    expected = family.compute_irls_terms(RESPONSES[family.name], eta).information
    assert np.allclose(observed, expected) == family.has_canonical_link


@parametrize_families(
    [family for family in ALL_FAMILIES if family.has_dispersion and family.has_positive_mean]
)
def test_variance_derivative_matches_variance(family):
    expected = build_derivative(family.compute_variance)(MEANS)
    assert_allclose(family.compute_variance_derivative(MEANS), expected, rtol=1e-8)


@for_each_auxiliary_family
def test_theta_derivatives_match_log_likelihood(family):
    eta = family.link_functions.link(MEANS)
    first = build_derivative(
        lambda theta: compute_log_likelihoods(replace(family, theta=theta), eta)
    )
    actual = family.compute_auxiliary_terms(RESPONSES[family.name], MEANS)
    assert_allclose(actual[0], first(THETA), rtol=1e-8)
    assert_allclose(actual[1], build_derivative(first)(THETA), rtol=1e-5)


@for_each_auxiliary_family
def test_mixed_derivatives_match_score_and_information(family):
    response, eta = RESPONSES[family.name], family.link_functions.link(MEANS)

    def compute_score_and_information(theta):
        score = partial(compute_scores, replace(family, theta=theta))
        return np.array([score(eta), -build_derivative(score)(eta)])

    derivatives = family.compute_score_derivatives(response, eta)
    actual = family.compute_mixed_derivatives(response, eta, derivatives)[:2, 0]
    # Forward differences have an error of the order of their step.
    assert_allclose(actual, build_derivative(compute_score_and_information)(THETA), atol=1e-3)


def test_theta_steps_converge_to_maximum_likelihood():
    response = np.random.default_rng(0).negative_binomial(3, 0.4, 300).astype(float)
    mean, family = np.full(300, 4.5), NegativeBinomial()
    for _ in range(10):
        sums = family.compute_auxiliary_terms(response, mean).sum(axis=1)
        family, decrement = family.update_auxiliary_parameters(sums)
    expected = optimize.minimize_scalar(
        lambda theta: -stats.nbinom.logpmf(response, theta, theta / (theta + 4.5)).sum(),
        bounds=(0.5, 20),
        options={"xatol": 1e-9},
    )
    assert_allclose(family.theta, expected.x, rtol=1e-6)
    assert decrement < 1e-15
