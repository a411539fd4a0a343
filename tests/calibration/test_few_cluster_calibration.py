"""CR2 and the wild bootstrap keep their size with eight unequal clusters, as DK does in a panel."""

import numpy as np
import pandas as pd
import pytest
from scipy import signal

import formulareg as fr

pytestmark = pytest.mark.slow

CLUSTERS = np.repeat(np.arange(8), [6, 8, 10, 14, 20, 30, 45, 70])
REPLICATION_COUNT = 800


def draw_clustered(rng, cluster_sd=1.0):
    """Return a standard normal draw for each row, plus one for its cluster times `cluster_sd`."""
    return rng.normal(size=len(CLUSTERS)) + cluster_sd * rng.normal(size=8)[CLUSTERS]


def compute_rejection_rates(compute_pvalues, replication_count=REPLICATION_COUNT):
    pvalues = [compute_pvalues(np.random.default_rng(seed)) for seed in range(replication_count)]
    return (pd.DataFrame(pvalues) < 0.05).mean()


def compute_linear_pvalues(rng):
    x, z, y = draw_clustered(rng), draw_clustered(rng), draw_clustered(rng, 0.5)
    data = pd.DataFrame({"x": x, "z": z, "y": y, "g": CLUSTERS})
    fit, adjusted = (
        fr.ols("y ~ x + z", data, cluster="g", cov_type=name) for name in ("cluster", "CR2")
    )
    return {
        "ordinary": fit.pvalues["x"],
        "CR2": adjusted.pvalues["x"],
        "HTZ": adjusted.f_pvalue,
        "wild": fit.test("x = 0", method="wild", draws=399)["pvalue"],
        "joint wild": fit.test("x = 0, z = 0", method="wild", draws=399)["pvalue"],
    }


def test_cr2_and_wild_bootstrap_have_about_their_nominal_size():
    rates = compute_rejection_rates(compute_linear_pvalues)
    assert rates.pop("ordinary") > 0.1
    assert rates.between(0.015, 0.085).all(), rates


def test_cr2_of_a_poisson_model_has_about_its_nominal_size():
    def compute_pvalues(rng):
        counts = rng.poisson(np.exp(1 + 0.3 * draw_clustered(rng, 0.5)))
        data = pd.DataFrame({"x": draw_clustered(rng), "y": counts, "g": CLUSTERS})
        return fr.glm("y ~ x", data, family="poisson", cluster="g", cov_type="CR2").pvalues[["x"]]

    rates = compute_rejection_rates(compute_pvalues)
    assert rates.between(0.015, 0.085).all(), rates


def test_driscoll_kraay_has_about_its_nominal_size_with_common_shocks():
    def compute_pvalues(rng):
        shocks = signal.lfilter([1], [1, -0.3], rng.normal(size=(2, 150)))
        period = rng.integers(150, size=900)
        x, y = shocks[:, period] + rng.normal(size=(2, 900))
        data = pd.DataFrame({"x": x, "y": y, "period": period})
        return {
            name: fr.ols("y ~ x", data, cov_type=name, time="period").pvalues["x"]
            for name in ("HC1", "DK")
        }

    rates = compute_rejection_rates(compute_pvalues)
    assert rates["HC1"] > 0.15
    assert 0.025 < rates["DK"] < 0.09
