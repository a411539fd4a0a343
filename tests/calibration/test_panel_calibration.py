"""Coverage of 95% intervals in short panels. The oracle is the true model of each simulation."""

import numpy as np
import pandas as pd
import pytest
from scipy import special

import formulareg as fr

pytestmark = pytest.mark.slow

LEVEL_COUNT, PERIOD_COUNT = 500, 10


def make_panel(rng):
    g, t = np.divmod(np.arange(LEVEL_COUNT * PERIOD_COUNT), PERIOD_COUNT)
    return pd.DataFrame({"g": g, "t": t, "x": rng.normal(size=len(g))})


def is_slope_covered(fit):
    lower, upper = fit.conf_int().loc["x"]
    return lower <= 1 <= upper


@pytest.mark.parametrize("effects", ["g", "g + t"])
def test_default_logit_with_fixed_effects_covers_at_least_ninety_percent(effects):
    rng, results = np.random.default_rng(0), []
    for _ in range(200):
        data = make_panel(rng)
        probabilities = special.expit(data.x + rng.normal(size=LEVEL_COUNT)[data.g])
        data["y"] = rng.binomial(1, probabilities)
        fit = fr.glm(f"y ~ x | {effects}", data, "binomial")
        lower, upper = fit.slopes("x").loc["x", ["lower", "upper"]]
        is_effect_covered = lower <= np.mean(probabilities * (1 - probabilities)) <= upper
        uncorrected_fit = fit.update(bias_correction=False)
        results.append([*map(is_slope_covered, (fit, uncorrected_fit)), is_effect_covered])
    coverage, uncorrected_coverage, effect_coverage = np.mean(results, axis=0)
    assert effect_coverage >= 0.9
    assert coverage >= 0.9
    assert uncorrected_coverage < 0.5


@pytest.mark.parametrize("options", [{}, {"cov_type": "HC1"}, {"cluster": "firm"}], ids=str)
def test_intervals_with_varying_slopes_cover_about_ninety_five_percent(options):
    rng, results = np.random.default_rng(0), []
    for _ in range(300):
        data = make_panel(rng)
        trends = rng.normal(size=LEVEL_COUNT)[data.g] * data.t
        data = data.assign(x=data.x + trends, firm=rng.integers(100, size=len(data)))
        data["y"] = data.x + trends + rng.normal(size=len(data))
        results.append(is_slope_covered(fr.ols("y ~ x | g[t] + t", data, **options)))
    assert 0.91 < np.mean(results) < 0.99
