"""Tests of two-stage least squares have their nominal size. The oracle is the simulated model."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import formulareg as fr

pytestmark = pytest.mark.slow

ROW_COUNT, CLUSTER_COUNT, REPLICATION_COUNT = 600, 60, 300
MAX_RATE = stats.binom.ppf(0.9995, REPLICATION_COUNT, 0.06) / REPLICATION_COUNT
OPTIONS = [{}, {"cov_type": "HC1"}, {"cluster": "g"}]


def fit_sample(rng, options, strength, endogeneity):
    """Return the fit to a new sample, whose errors have the structure that `options` allow for."""
    g = np.arange(ROW_COUNT) % CLUSTER_COUNT
    values = rng.normal(size=(5, ROW_COUNT))
    if "cluster" in options:
        values += 0.5 * rng.normal(size=(5, CLUSTER_COUNT))[:, g]
    x, z1, z2, u, v = values
    d = strength * (z1 + z2) + x + v
    errors = (u + endogeneity * v) * (1 + np.abs(z1) if options else 1)
    data = pd.DataFrame({"y": d + x + errors, "d": d, "x": x, "z1": z1, "z2": z2, "g": g})
    return fr.ols("y ~ x | d ~ z1 + z2", data, **options)


def is_wald_rejected(fit):
    return fit.test("d = 1").pvalue < 0.05


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_error_rates_are_near_five_percent_with_strong_instruments(options):
    rng, errors = np.random.default_rng(0), []
    for _ in range(REPLICATION_COUNT):
        fit = fit_sample(rng, options, strength=0.5, endogeneity=0)
        errors.append([is_wald_rejected(fit), *(fit.iv_tests.pvalue[1:] < 0.05)])
    rates = np.mean(errors, axis=0)
    assert 0.015 < rates.min() <= rates.max() <= MAX_RATE, rates


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_anderson_rubin_set_covers_with_weak_instruments(options):
    rng, errors = np.random.default_rng(0), []
    for _ in range(REPLICATION_COUNT):
        fit = fit_sample(rng, options, strength=0.02, endogeneity=4)
        intervals = fit.conf_int(method="anderson_rubin").attrs["intervals"]
        is_covered = any(lower <= 1 <= upper for lower, upper in intervals)
        errors.append([not is_covered, is_wald_rejected(fit)])
    miss_rate, wald_rate = np.mean(errors, axis=0)
    assert 0.015 < miss_rate <= MAX_RATE
    assert wald_rate > 0.2
