"""Additive models under a link whose mean reaches a bound at a finite linear predictor."""

import numpy as np
import pandas as pd
import pytest
from scipy import special
from support import assert_close

import formulareg as fr


def make_risk_data(seed, row_count, max_risk):
    rng = np.random.default_rng(seed)
    x, z = rng.random((2, row_count))
    eta = 0.6 * np.sin(5 * x) + 0.5 * z
    y = rng.random(row_count) < max_risk * np.exp(eta - eta.max())
    return pd.DataFrame({"x": x, "z": z, "y": 1 * y})


def test_an_interior_log_binomial_fit_matches_mgcv():
    # mgcv's gam(y ~ s(x, bs = "cr") + z, binomial("log"), method = "REML")
    fit = fr.gam("y ~ s(x) + z", make_risk_data(7, 400, 0.9), family="binomial", link="log")
    actual = [fit.deviance, fit.df_model + 1, fit.params["z"], fit.bse["z"]]
    assert_close(actual, [483.2468, 6.2172, 0.6051, 0.1635], 1e-3)


@pytest.mark.parametrize("family, link", [("binomial", "log"), ("poisson", "sqrt")])
@pytest.mark.parametrize(
    "seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 6))]
)
def test_a_boundary_fit_converges_and_improves_on_the_linear_model(family, link, seed):
    # mgcv stops with an error on a boundary. Straight lines have no penalty, so they bound the deviance.
    rng = np.random.default_rng(seed)
    x, z = rng.random((2, 200))
    eta = 4 * np.sin(5 * x) + 2 * z
    y = rng.binomial(1, special.expit(eta)) if link == "log" else rng.poisson(eta.clip(0))
    data = pd.DataFrame({"x": x, "z": z, "y": y})
    fit = fr.gam("y ~ s(x) + s(z)", data, family=family, link=link)
    assert fit.deviance < fr.glm("y ~ x + z", data, family=family, link=link).deviance - 10
    assert fit.fittedvalues.between(0, 1 if link == "log" else np.inf).all()
    assert any("on the boundary" in note for note in fit.notes)
