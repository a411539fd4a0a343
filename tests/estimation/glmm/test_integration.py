"""Generalized mixed models against numerical integration and a dense Laplace approximation."""

import numpy as np
import pandas as pd
import pytest
from mixed_designs import draw_generalized_model
from scipy import integrate, special, stats
from statsmodels.tools.numdiff import approx_fprime, approx_hess
from support import assert_close

import formulareg as fr

MEANS = {
    "logit": special.expit,
    "probit": special.ndtr,
    "cloglog": lambda eta: -np.expm1(-np.exp(eta)),
    "log": np.exp,
    "identity": np.positive,
}
# The log density of y, given its mean and the scale parameter of the family.
LOG_DENSITIES = {
    "binomial": lambda y, mean, _: stats.bernoulli.logpmf(y, mean.clip(1e-300, 1 - 1e-16)),
    "poisson": lambda y, mean, _: stats.poisson.logpmf(y, mean),
    "negative_binomial": lambda y, mean, scale: stats.nbinom.logpmf(
        y, 1 / scale, 1 / (1 + scale * mean)
    ),
    "gamma": lambda y, mean, scale: stats.gamma.logpdf(y, 1 / scale, scale=mean * scale),
}
FAMILIES = [
    ("binomial", "logit"),
    ("binomial", "probit"),
    ("binomial", "cloglog"),
    ("poisson", "log"),
    ("negative_binomial", "log"),
    ("gamma", "log"),
]


def make_data(family, link, has_slope=False):
    rng = np.random.default_rng(2)
    data = pd.DataFrame(
        {"g": np.arange(150) // 6, "x": rng.normal(size=150), "o": rng.uniform(size=150) / 2}
    )
    effects = rng.normal(size=25)[data.g] * (data.x if has_slope else 1)
    if link == "identity":  # The means must be positive.
        data["o"] += 3.5
    mean = MEANS[link](data.x / 2 + data.o + effects)
    samplers = {
        "binomial": lambda: rng.binomial(1, mean),
        "poisson": lambda: rng.poisson(mean),
        "negative_binomial": lambda: rng.poisson(mean * rng.gamma(1.5, 1 / 1.5, 150)),
        "gamma": lambda: mean * rng.gamma(3, 1 / 3, 150),
    }
    return data.assign(y=samplers[family]())


def get_estimates(fit, family):
    """Return the coefficients, the log standard deviation and any log scale parameter."""
    scales = {
        "gamma": lambda: [fit.solution.dispersion],
        "negative_binomial": lambda: [1 / fit.solution.family.theta],
    }
    return np.r_[
        fit.params, np.log(fit.cov_re["g"].iloc[0, 0]) / 2, np.log(scales.get(family, list)())
    ]


def compute_log_integrands(data, family, link, parameters, effects, z=1):
    """Return log p(y, b) of each group at `effects`, of shape (n_points, n_groups)."""
    eta = parameters[0] + parameters[1] * data.x.to_numpy() + data.o.to_numpy()
    means = MEANS[link](eta + effects[:, data.g] * np.asarray(z))
    densities = LOG_DENSITIES[family](data.y.to_numpy(), means, np.exp(parameters[-1]))
    return densities.reshape(-1, 25, 6).sum(axis=2) + stats.norm.logpdf(
        effects, scale=np.exp(parameters[2])
    )


def assert_is_maximum(fit, family, compute_llf, step):
    estimates = get_estimates(fit, family)
    assert fit.llf == pytest.approx(compute_llf(estimates), abs=2e-5)
    assert np.abs(approx_fprime(estimates, compute_llf, step, centered=True)).max() < 2e-3
    covariance = np.linalg.inv(-approx_hess(estimates, compute_llf, np.full(len(estimates), step)))
    assert_close(fit.bse, np.sqrt(covariance.diagonal()[:2]), 3e-3)


@pytest.mark.slow
@pytest.mark.parametrize("has_slope", [False, True])
@pytest.mark.parametrize(("family", "link"), FAMILIES)
def test_quadrature_maximizes_the_integrated_likelihood(family, link, has_slope):
    data = make_data(family, link, has_slope)
    formula = f"y ~ x + offset(o) + ({'0 + x' if has_slope else 1} | g)"
    fit, grid = fr.mixed(formula, data, family, link, quadrature=40), np.linspace(-9, 9, 361)

    def compute_llf(parameters):
        effects = np.tile(grid[:, None], 25)
        terms = compute_log_integrands(
            data, family, link, parameters, effects, data.x if has_slope else 1
        )
        return np.log(integrate.trapezoid(np.exp(terms), grid, axis=0)).sum()

    assert_is_maximum(fit, family, compute_llf, 2e-3)


@pytest.mark.parametrize("node_count", [1, 3])
@pytest.mark.parametrize(("family", "link"), [*FAMILIES, ("gamma", "identity")])
def test_few_nodes_maximize_the_same_approximation_by_differences(family, link, node_count):
    data = make_data(family, link)
    fit = fr.mixed("y ~ x + offset(o) + (1 | g)", data, family, link, quadrature=node_count)
    nodes, weights = special.roots_hermitenorm(node_count)

    def compute_llf(parameters):
        modes = fit.random_effects["g"]["Intercept"].to_numpy()
        for _ in range(3):  # Newton's method with five-point differences
            offsets = 0.01 * np.arange(-2, 3)[:, None]
            terms = compute_log_integrands(data, family, link, parameters, modes + offsets)
            curvatures = np.array([1, -16, 30, -16, 1]) @ terms / 12e-4
            modes = modes + np.array([1, -8, 0, 8, -1]) @ terms / 0.12 / curvatures
        terms = compute_log_integrands(
            data, family, link, parameters, modes + np.outer(nodes, curvatures**-0.5)
        )
        return np.log((weights * np.exp(nodes**2 / 2)) @ np.exp(terms) / np.sqrt(curvatures)).sum()

    assert_is_maximum(fit, family, compute_llf, 5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(28))
def test_random_design_converges_and_is_no_worse_than_its_glm(seed):
    formula, data, family, link = draw_generalized_model(seed, max_group_count=10)
    fit = fr.mixed(formula, data, family, link)
    assert fit.llf > fr.glm(formula.partition("+ (")[0], data, family, link).llf - 1e-4


def test_negative_binomial_without_overdispersion_is_poisson():
    data = make_data("poisson", "log")
    data["y"] = np.random.default_rng(0).binomial(data.groupby("g").y.transform("max"), 0.8)
    fit, expected = (
        fr.mixed("y ~ x + (1 | g)", data, family) for family in ("negative_binomial", "poisson")
    )
    assert fit.llf == pytest.approx(expected.llf, abs=1e-5)
    assert_close(fit.coef_table(), expected.coef_table(), 1e-3)
    assert "not overdispersed" in " ".join(fit.notes)


def test_zero_variance_is_the_glm():
    data = make_data("poisson", "log").assign(
        g=np.arange(150) // 50, y=[0, 1, 2, 5, 1] * 30, x=[0, 1] * 75
    )
    fit, expected = fr.mixed("y ~ x + (1 | g)", data, "poisson"), fr.glm("y ~ x", data, "poisson")
    assert fit.is_singular
    assert fit.llf == pytest.approx(expected.llf, abs=1e-8)
    np.testing.assert_allclose(fit.coef_table(), expected.coef_table(), 1e-4, 1e-6)


def test_observation_level_effect_needs_counts():
    data = make_data("negative_binomial", "log").assign(row=range(150))
    assert not fr.mixed("y ~ x + (1 | row)", data, "poisson").is_singular
    with pytest.raises(fr.FormulaError, match="not identified"):
        fr.mixed("I(y > 0) ~ x + (1 | row)", data, "binomial")


def test_quadrature_requires_one_scalar_effect():
    with pytest.raises(fr.SettingError, match="one scalar random effect"):
        fr.mixed("y ~ x + (x | g)", make_data("poisson", "log"), "poisson", quadrature=5)


def test_random_effects_that_separate_two_events_are_noted():
    fit = fr.mixed(*draw_generalized_model(49, max_group_count=25))
    assert "nearly separate" in " ".join(fit.notes)


@pytest.mark.parametrize(
    ("family", "link"),
    [("gamma", "inverse"), ("gamma", "identity"), ("gaussian", "log"), ("poisson", "sqrt")],
)
def test_other_links_do_not_depend_on_units(family, link):
    data = make_data("gamma", "log")
    data["y"] = np.random.default_rng(0).poisson(40 + 3 * data.x + 8 * np.sin(data.g))
    unit = 1 if family == "poisson" else 1e4
    fit, rescaled_fit = (
        fr.mixed("y ~ x + (1 | g)", rows, family, link)
        for rows in (data, data.assign(y=data.y * unit, x=data.x / 1e3))
    )
    assert fit.llf > fr.glm("y ~ x", data, family, link).llf + 5
    assert fit.llf == pytest.approx(rescaled_fit.llf + 150 * np.log(unit), abs=1e-4)
    assert_close(fit.tvalues["x"], rescaled_fit.tvalues["x"], 1e-3)


def test_level_with_negative_information_has_its_exact_curvature():
    # Under the identity link, a gamma row has negative information if y is below half its mean.
    data = make_data("gamma", "identity")
    data["y"] += 6
    data = pd.concat([data, pd.DataFrame({"g": [25], "x": [0.0], "y": [3.0]})], ignore_index=True)
    fit = fr.mixed("y ~ x + (1 | g)", data, "gamma", "identity")
    means, dispersion = fit.fittedvalues.to_numpy(), fit.solution.dispersion
    modes, variance = fit.random_effects["g"]["Intercept"], fit.cov_re["g"].iloc[0, 0]
    information = np.bincount(data.g, (2 * data.y - means) / means**3) / dispersion
    assert information[-1] < 0
    scores = np.bincount(data.g, (data.y - means) / means**2) / dispersion
    assert_close(scores, modes / variance, 1e-4)
    expected = (
        LOG_DENSITIES["gamma"](data.y, means, dispersion).sum()
        - (modes**2 / variance + np.log1p(variance * information)).sum() / 2
    )
    assert fit.llf == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("node_count", [1, 15])
@pytest.mark.parametrize("link", ["logit", "probit"])
@pytest.mark.parametrize("group_size", [2, 6])
def test_response_constant_within_every_group_is_an_error(group_size, link, node_count):
    data = make_data("binomial", link).assign(g=np.arange(150) // group_size)
    data["y"] = data.g % 3 == 0
    with pytest.raises(fr.FormulaError, match="constant within every level of g"):
        fr.mixed("y ~ x + (1 | g)", data, "binomial", link, quadrature=node_count)
