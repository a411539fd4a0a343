"""With parallel trends, the test of pre-trends has its nominal size and the intervals cover."""

import numpy as np
import pandas as pd
import pytest
from scipy import signal, stats

import formulareg as fr

pytestmark = pytest.mark.slow

UNIT_COUNT, PERIOD_COUNT, REPLICATION_COUNT, EFFECT = 100, 7, 400, 0.5


@pytest.mark.parametrize(("correlation", "options"), [(0, {}), (0.8, {"cluster": "unit"})], ids=str)
def test_event_study_error_rates_are_near_five_percent(correlation, options):
    rng = np.random.default_rng(0)
    units, periods = np.indices((UNIT_COUNT, PERIOD_COUNT)).reshape(2, -1)
    data = pd.DataFrame({"unit": units, "t": periods, "treat": units % 2})
    mean, errors = np.sin(units) + 0.3 * periods + EFFECT * data.treat * (periods > 3), []
    for _ in range(REPLICATION_COUNT):
        noise = signal.lfilter([1], [1, -correlation], rng.normal(size=(UNIT_COUNT, PERIOD_COUNT)))
        sample = data.assign(y=mean + noise.ravel())
        fit = fr.ols("y ~ i(t, treat, ref=3) | unit + t", sample, **options)
        lower, upper = fit.conf_int().iloc[-1]
        errors.append([fit.test_pretrends().pvalue < 0.05, not lower < EFFECT < upper])
    rates = np.mean(errors, axis=0)
    assert rates.max() <= stats.binom.ppf(0.9995, REPLICATION_COUNT, 0.055) / REPLICATION_COUNT
    assert rates.min() > 0.015
