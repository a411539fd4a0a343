"""`diagnose()` advises random effects, and passes correct mixed models."""

import numpy as np
import pandas as pd
import pytest
from support import assert_close

import formulareg as fr
from formulareg.inference.diagnostics.checker_factory import make_checker
from formulareg.results.base import get_fit


def simulate_groups(group_count, group_size, seed=0, slope_sd=0.0):
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(group_count), group_size)
    t = np.tile(np.arange(group_size), group_count)
    x, w = rng.normal(size=len(g)), rng.uniform(0.3, 3, len(g))
    intercepts, slopes = rng.normal(size=(2, group_count))
    y = 0.3 * x + t + intercepts[g] + slope_sd * slopes[g] * t
    error = rng.normal(size=len(g))
    return pd.DataFrame(
        {"g": g, "t": t, "x": x, "w": w, "y": y + error, "weighted_y": y + error / np.sqrt(w)}
    )


def get_findings(fit):
    return {check.name: check for check in fit.diagnose().findings}


def run_advice(fit, advice):
    return eval(f"fit.{advice}", {"fit": fit})


@pytest.mark.parametrize(
    ("formula", "shape", "slope_sd", "options"),
    [
        ("y ~ x + t + (1 | g)", (500, 2), 0, {}),
        ("y ~ x + t + (1 | g)", (6, 30), 0, {}),
        ("y ~ x + t + (t | g)", (400, 4), 1, {}),
        ("weighted_y ~ x + t + (1 | g)", (100, 6), 0, {"weights": "w"}),
    ],
)
def test_correct_models_pass(formula, shape, slope_sd, options):
    fits = (
        fr.mixed(formula, simulate_groups(*shape, seed, slope_sd), **options) for seed in range(15)
    )
    assert sum(bool(get_findings(fit)) for fit in fits) <= 1


def test_standardized_residuals_match_the_dense_projection():
    data = simulate_groups(8, 4).iloc[3:]
    fit = fr.mixed("weighted_y ~ x + (1 | g)", data, weights="w")
    z, x = pd.get_dummies(data.g).to_numpy(float), np.c_[np.ones(len(data)), data.x]
    inverse = np.linalg.inv(fit.cov_re["g"].iloc[0, 0] * z @ z.T + np.diag(fit.scale / data.w))
    projection = inverse - inverse @ x @ np.linalg.solve(x.T @ inverse @ x, x.T @ inverse)
    expected = projection @ data.weighted_y / np.sqrt(projection.diagonal())
    assert_close(make_checker(get_fit(fit)).scaled_residuals, expected, rtol=1e-6)


@pytest.mark.parametrize(("group_count", "index"), [(8, 0), (20, 0), (60, 1)])
def test_random_intercept_is_advised_first_with_few_levels(group_count, index):
    fit = fr.ols("y ~ x + t", simulate_groups(group_count, 12))
    refit = run_advice(fit, get_findings(fit)["clustering"].advice[index])
    assert (refit.method, list(refit.random_effects)) == ("mixed", ["g"])
    assert not get_findings(refit)


def test_random_slope_is_advised_in_a_long_formula():
    data = simulate_groups(40, 6, slope_sd=1).rename(columns={"x": "x" * 50})
    fit = fr.mixed(f"y ~ {'x' * 50} + t + (1 | g)", data)
    refit = run_advice(fit, get_findings(fit)["random slopes"].advice[0])
    assert list(refit.cov_re["g"]) == ["Intercept", "t"]


def test_random_interaction_is_advised_for_a_factor():
    fit = fr.mixed("score ~ Machine + (1 | Worker)", "nlme::Machines")
    refit = run_advice(fit, get_findings(fit)["random slopes"].advice[0])
    assert set(refit.random_effects) == {"Worker", "Worker:Machine"}


def test_skewed_random_effects_are_reported():
    data = simulate_groups(200, 5)
    data["y"] += 4 * np.random.default_rng(1).exponential(size=200)[data.g]
    assert list(get_findings(fr.mixed("y ~ x + t + (1 | g)", data))) == ["normality of effects"]


def test_curvature_gets_a_squared_term():
    fit = fr.mixed("y ~ x + t + (1 | g)", simulate_groups(60, 6).eval("y = y + x**2"))
    assert "I(x^2)" in run_advice(fit, get_findings(fit)["nonlinearity"].advice[0]).params
