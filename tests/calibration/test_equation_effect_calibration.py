"""Coverage of the intervals for marginal effects and means of models with several equations."""

import numpy as np
import pandas as pd
import pytest
from scipy import special

import formulareg as fr

pytestmark = pytest.mark.slow

REPLICATION_COUNT = 300
X = np.linspace(-2, 2, 300)


def draw_level(rng):
    return np.digitize(X + rng.logistic(size=len(X)), [-0.5, 1])


def draw_count(rng):
    return rng.poisson(np.exp(1 + 0.3 * X)) * (rng.random(len(X)) < special.expit(0.5 + X))


# Each has the options, a sampler of the response, and the last outcome's mean given x.
SCENARIOS = {
    "ordinal": ({"family": "ordinal"}, draw_level, lambda x: special.expit(x - 1)),
    "zero_inflated": (
        {"family": "poisson", "zero_inflation": "~ x"},
        draw_count,
        lambda x: np.exp(1 + 0.3 * x) * special.expit(0.5 + x),
    ),
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_95_percent_intervals_cover_the_true_slope_and_mean(name):
    options, draw_response, compute_mean = SCENARIOS[name]
    slope = np.mean(compute_mean(X + 1e-5) - compute_mean(X - 1e-5)) / 2e-5
    rng, covered = np.random.default_rng(0), []
    for _ in range(REPLICATION_COUNT):
        fit = fr.glm("y ~ x", pd.DataFrame({"x": X, "y": draw_response(rng)}), **options)
        pairs = (fit.slopes("x"), slope), (fit.means("x", at={"x": 1}), compute_mean(1))
        covered.append(
            [table.lower.iloc[-1] < true < table.upper.iloc[-1] for table, true in pairs]
        )
    assert np.mean(covered, axis=0) == pytest.approx(0.95, abs=0.04)
