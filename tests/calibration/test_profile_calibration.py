"""Profile intervals of models with several equations cover the slopes of the simulation."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from test_equation_calibration import MODELS, describe_population

import formulareg as fr

pytestmark = pytest.mark.slow

ROW_COUNT, REPLICATION_COUNT, SLOPE = 250, 60, 0.5
# A 95% interval would miss too rarely to show, in so few replications, that it is too wide.
ALPHA = 0.3


@pytest.mark.parametrize("name", MODELS)
def test_profile_intervals_have_nominal_coverage(name):
    rng, misses = np.random.default_rng(0), []
    x = rng.uniform(-1.5, 1.5, ROW_COUNT)
    cdf = describe_population(name, x)
    for _ in range(REPLICATION_COUNT):
        data = pd.DataFrame({"x": x, "y": (rng.random(ROW_COUNT) > cdf).sum(axis=0)})
        limits = fr.glm("y ~ x", data, **MODELS[name]).conf_int(ALPHA, method="profile")
        lower, upper = limits.filter(regex="x$", axis=0).to_numpy().T
        misses.append(~((lower < SLOPE) & (upper > SLOPE)))
    miss_counts = np.sum(misses, axis=0)
    min_count, max_count = stats.binom.interval(0.998, REPLICATION_COUNT, ALPHA)
    assert min_count <= miss_counts.min() <= miss_counts.max() <= max_count, miss_counts
