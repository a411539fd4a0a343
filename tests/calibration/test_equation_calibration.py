"""Ordinal, multinomial, zero-inflated and hurdle models have their nominal error rates."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import formulareg as fr

pytestmark = pytest.mark.slow

ROW_COUNT, CLUSTER_COUNT, REPLICATION_COUNT = 600, 60, 300
MAX_RATE = stats.binom.ppf(0.9995, REPLICATION_COUNT, 0.06) / REPLICATION_COUNT
MODELS = {
    "ordinal": {"family": "ordinal"},
    "multinomial": {"family": "multinomial"},
    "inflated": {"family": "negative_binomial", "zero_inflation": "~ x"},
    "hurdle": {"family": "poisson", "hurdle": "~ x"},
}


def describe_population(name, x):
    """Return P(y <= k) for k = 0, 1, ..., of shape (n_values, n_rows). Each slope of x is 0.5."""
    if name == "ordinal":
        return special.expit(np.array([[-1], [0.5], [np.inf]]) - x / 2)
    if name == "multinomial":
        return special.softmax([0 * x, x / 2, x / 2 - 0.5], axis=0).cumsum(axis=0)
    values, mean, p = np.arange(150)[:, None], np.exp(1 + x / 2), special.expit(x / 2 - 0.3)
    if name == "inflated":
        return p + (1 - p) * stats.nbinom.cdf(values, 4, 4 / (4 + mean))
    return 1 - p * special.pdtrc(values, mean) / -np.expm1(-mean)


@pytest.mark.parametrize("is_clustered", [False, True], ids=["classical", "clustered"])
@pytest.mark.parametrize("name", MODELS)
def test_error_rates_are_near_five_percent(name, is_clustered):
    rng, errors, firm = np.random.default_rng(0), [], np.arange(ROW_COUNT) % CLUSTER_COUNT
    x = rng.uniform(-1.5, 1.5, ROW_COUNT)
    cdf, new_cdf = describe_population(name, x), describe_population(name, np.ones(1))[:, 0]
    true_mean = new_cdf[0] if name in ("ordinal", "multinomial") else (1 - new_cdf).sum()
    for _ in range(REPLICATION_COUNT):
        # A Gaussian copula correlates the rows of a cluster, and keeps each row's distribution.
        latent, noise = rng.normal(size=(2, ROW_COUNT))
        if is_clustered:
            latent, noise = 0.8 * latent + 0.6 * rng.normal(size=CLUSTER_COUNT)[firm], noise[firm]
        y = (special.ndtr(latent) > cdf).sum(axis=0)
        data = pd.DataFrame({"y": y, "x": x, "noise": noise, "firm": firm})
        fit = fr.glm(
            "y ~ x + noise", data, **MODELS[name], cluster="firm" if is_clustered else None
        )
        limits = fit.conf_int().filter(regex="x$", axis=0).iloc[[0, -1]]
        interval = fit.predict({"x": [1], "noise": [0]}, interval="confidence")
        lower, upper = (interval[[key]].iloc[0, 0] for key in ("lower", "upper"))
        is_rejected = fit.anova(2).loc["noise", "pvalue"] < 0.05
        errors.append(
            [*((limits[0] > 0.5) | (limits[1] < 0.5)), not lower < true_mean < upper, is_rejected]
        )
    rates = np.mean(errors, axis=0)
    assert 0.015 < rates.min() <= rates.max() <= MAX_RATE, rates
