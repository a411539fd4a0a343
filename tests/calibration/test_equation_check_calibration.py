"""`diagnose()` rarely warns of a correct model with several equations. The oracle is the simulation."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import formulareg as fr

pytestmark = pytest.mark.slow

ROW_COUNT, CLUSTER_COUNT, REPLICATION_COUNT = 500, 50, 100
MAX_WARNING_COUNT = stats.binom.ppf(0.999, REPLICATION_COUNT, 0.005)
ERROR_DISTRIBUTIONS = {"logit": stats.logistic, "probit": stats.norm, "cloglog": stats.gumbel_l}
CASES = [
    *({"family": "ordinal", "link": link} for link in ERROR_DISTRIBUTIONS),
    {"family": "ordinal", "link": "logit", "cluster": "g"},
    {"family": "ordinal", "link": "logit", "weights": "w"},
    {"family": "multinomial"},
    {"family": "multinomial", "cluster": "g"},
    {"family": "poisson", "zero_inflation": "~ z"},
    {"family": "poisson", "zero_inflation": "~ z", "weights": "w", "cov_type": "HC1"},
    {"family": "poisson", "hurdle": "~ z"},
    {"family": "poisson", "hurdle": "~ z", "cluster": "g"},
    {"family": "negative_binomial", "zero_inflation": "~ z"},
    {"family": "negative_binomial", "hurdle": "~ z"},
]


def draw_sample(rng, options):
    """Return a sample whose margins follow the model. Clusters correlate by a Gaussian copula."""
    g = np.arange(ROW_COUNT) % CLUSTER_COUNT
    values = rng.normal(size=(4, ROW_COUNT))
    if "cluster" in options:
        values = (values + rng.normal(size=(4, CLUSTER_COUNT))[:, g]) / np.sqrt(2)
    x, z, (u, v) = values[0], values[1], special.ndtr(values[2:])
    h = rng.integers(0, 3, ROW_COUNT)
    eta = 0.6 * x + 0.3 * (h == 1)
    if options["family"] == "ordinal":
        y = np.digitize(eta + ERROR_DISTRIBUTIONS[options["link"]].ppf(u), [-1.5, -0.3, 0.3, 1.2])
    elif options["family"] == "multinomial":
        y = (special.softmax([0 * x, eta, z - eta - 1], axis=0).cumsum(axis=0) < u).sum(axis=0)
    else:
        mean = np.exp(1 + eta)
        is_poisson = options["family"] == "poisson"
        counts = stats.poisson(mean) if is_poisson else stats.nbinom(3, 3 / (3 + mean))
        lower_bound = counts.cdf(0) * ("hurdle" in options)
        y = counts.ppf(lower_bound + u * (1 - lower_bound)) * (v < special.expit(0.5 + z))
    w = rng.uniform(100, 400, ROW_COUNT)
    return pd.DataFrame({"y": y, "x": x, "z": z, "h": h, "g": g, "w": w})


@pytest.mark.parametrize("options", CASES, ids=lambda options: " ".join(options.values()))
def test_correct_model_rarely_gets_a_warning(options):
    rng, warning_counts, rejection_counts = np.random.default_rng(0), Counter(), Counter()
    for _ in range(REPLICATION_COUNT):
        diagnosis = fr.glm("y ~ x + z + C(h)", draw_sample(rng, options), **options).diagnose()
        warning_counts.update(check.name for check in diagnosis.findings)
        rejection_counts.update(
            check.name
            for check in diagnosis.checks
            if check.pvalue is not None and check.pvalue < 0.05 and "in use" not in check.reason
        )
    assert warning_counts.total() <= MAX_WARNING_COUNT, warning_counts
    max_rejection_count = stats.binom.ppf(0.9995, REPLICATION_COUNT, 0.06)
    assert max(rejection_counts.values()) <= max_rejection_count, rejection_counts


@pytest.mark.parametrize("cov_type", [None, "HC1"])
@pytest.mark.parametrize(
    ("terms", "thresholds"),
    [
        ("x + exp(z)", [-4.5, 0, 0.05, 1, 5]),
        ("x + exp(z)", np.linspace(-4, 4, 30)),
        ("x + C(g)", [-2, 0, 1, 3]),
    ],
    ids=["rare levels", "many levels", "wide factor"],
)
def test_sparse_table_rarely_fails_proportional_odds(terms, thresholds, cov_type):
    rng, warning_count = np.random.default_rng(0), 0
    for _ in range(REPLICATION_COUNT):
        x, z = rng.normal(size=(2, 300))
        y = np.digitize(x + rng.logistic(size=300), thresholds)
        data = pd.DataFrame({"y": y, "x": x, "z": z, "g": rng.integers(0, 20, 300)})
        findings = fr.glm(f"y ~ {terms}", data, "ordinal", cov_type=cov_type).diagnose().findings
        warning_count += any(check.name == "proportional odds" for check in findings)
    assert warning_count <= MAX_WARNING_COUNT
