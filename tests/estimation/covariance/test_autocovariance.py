"""Lagged products that are merged from segments equal those of the whole series."""

import numpy as np
import pytest
from support import assert_close

from formulareg.estimation.covariance.autocovariance import BartlettAutocovariances, LagProducts
from formulareg.runtime.merging import merge_all

SERIES = np.random.default_rng(0).normal(size=(2, 30))
SEGMENTS = np.split(SERIES, [1, 3, 15, 16], axis=1)
LAGS = np.arange(30) - np.arange(30)[:, None]


@pytest.mark.parametrize("max_lag", [0, 1, 4, 40])
def test_merged_lag_products_equal_brute_force(max_lag):
    merged = merge_all(LagProducts.from_series(max_lag, segment) for segment in SEGMENTS)
    expected = [SERIES @ np.equal(LAGS, lag) @ SERIES.T for lag in range(max_lag + 1)]
    assert_close(merged.products, expected, atol=1e-12)
    assert merged.ends.tail.shape == (2, min(max_lag, 30))


@pytest.mark.parametrize("max_lag", [0, 1, 4, 40])
def test_merged_bartlett_sums_equal_brute_force(max_lag):
    merged = merge_all(BartlettAutocovariances.from_scores(max_lag, part) for part in SEGMENTS)
    weights = np.maximum(1 - np.abs(LAGS) / (max_lag + 1), 0)
    assert_close(merged.weighted_sum, SERIES @ weights @ SERIES.T)
