"""Coverage and size for the quasi families, Firth's method and profile intervals, by simulation."""

import numpy as np
import pandas as pd
import pytest
from scipy import special

import formulareg as fr

pytestmark = pytest.mark.slow

SLOPE, REPLICATION_COUNT = 0.5, 300


def draw_tweedie(rng, x):
    """Draw a Poisson sum of exponentials, with mean exp(SLOPE * x) and variance 2 * mean^1.5."""
    root_mean = np.exp(SLOPE * x / 2)
    return rng.gamma(rng.poisson(root_mean), root_mean)


def draw_beta(rng, x):
    mean = special.expit(SLOPE * x)
    return rng.beta(3 * mean, 3 * (1 - mean))


# Each has the options, the row count, and a sampler of the response given x.
SCENARIOS = {
    "quasipoisson": (
        {"family": "quasipoisson"},
        200,
        lambda rng, x: rng.negative_binomial(np.exp(1 + SLOPE * x), 0.3),
    ),
    "quasibinomial": ({"family": "quasibinomial"}, 200, draw_beta),
    "tweedie": ({"family": "tweedie", "power": 1.5}, 200, draw_tweedie),
    "log-binomial": (
        {"family": "binomial", "link": "log"},
        200,
        lambda rng, x: rng.binomial(1, np.exp(SLOPE * x - 1.2)),
    ),
    "firth": (
        {"family": "binomial", "firth": True},
        40,
        lambda rng, x: rng.binomial(1, special.expit(SLOPE * x - 1.5)),
    ),
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_intervals_cover_and_term_tests_keep_their_size(name):
    (options, row_count, draw_response), rng, results = (
        SCENARIOS[name],
        np.random.default_rng(0),
        [],
    )
    replication_count = 100 if name == "log-binomial" else REPLICATION_COUNT  # its fits are slower
    for _ in range(replication_count):
        x, z = rng.uniform(-2, 2, (2, row_count))
        fit = fr.glm(
            "y ~ x + z", pd.DataFrame({"x": x, "z": z, "y": draw_response(rng, x)}), **options
        )
        limits = [fit.conf_int(method=method).loc["x"] for method in ("wald", "profile")]
        is_covered = [lower <= SLOPE <= upper for lower, upper in limits]
        results.append([*is_covered, fit.anova().loc["z", "pvalue"] > 0.05])
    rates = np.mean(results, axis=0)
    assert (np.abs(rates - 0.95) < 3 * np.sqrt(0.95 * 0.05 / replication_count)).all()


def test_poisson_against_negative_binomial_keeps_its_size():
    rng, pvalues = np.random.default_rng(0), []
    for _ in range(REPLICATION_COUNT):
        x = rng.normal(size=400)
        fit = fr.glm(
            "y ~ x", pd.DataFrame({"x": x, "y": rng.poisson(np.exp(1 + SLOPE * x))}), "poisson"
        )
        pvalues.append(fr.anova(fit, fit.update(family="negative_binomial"))["pvalue"].iloc[1])
    # At the 20% level, a test that ignored the boundary would reject 10% of the time.
    assert 0.13 < np.mean(np.less(pvalues, 0.2)) < 0.27
