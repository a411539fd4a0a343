"""Robust covariances of designs with many dummy variables, against statsmodels' dense ones."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from support import assert_close

import formulareg as fr

ROW_COUNT = 6000


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    g, h, firm = rng.integers(0, [[80], [70], [150]], (3, ROW_COUNT))
    x = rng.normal(size=ROW_COUNT)
    columns = {"g": g, "h": h, "firm": firm, "x": 1e4 + x, "z": rng.normal(size=ROW_COUNT)}
    return pd.DataFrame(columns).assign(
        y=rng.poisson(np.exp(1 + x / 4 + np.sin(h) / 3)), w=rng.uniform(1, 2, ROW_COUNT)
    )


def assert_errors_equal(actual, expected):
    assert_close(actual, expected[actual.index], 1e-6)


@pytest.mark.parametrize("cov_type", ["HC1", "HC3", "cluster"])
@pytest.mark.parametrize("formula", ["y ~ x + C(g) + C(h)", "y ~ 0 + z + z:C(h)"])
def test_weighted_errors_equal_statsmodels(data, formula, cov_type):
    is_clustered = cov_type == "cluster"
    cluster = "firm" if is_clustered else None
    fit = fr.ols(formula, data, weights="w", cov_type=cov_type, cluster=cluster)
    x = fr.design_matrices(formula, data)[1].loc[:, fit.params.notna()]
    expected = sm.WLS(data.y, x, data.w).fit(
        cov_type=cov_type, cov_kwds={"groups": data.firm} if is_clustered else None
    )
    assert_errors_equal(fit.bse.dropna(), expected.bse)


def test_clustered_poisson_errors_equal_statsmodels(data):
    formula = "y ~ z + C(g) + C(h)"
    expected = smf.glm(formula, data, family=sm.families.Poisson()).fit(
        cov_type="cluster", cov_kwds={"groups": data.firm}, tol=1e-12
    )
    assert_errors_equal(fr.glm(formula, data, "poisson", cluster="firm").bse, expected.bse)


def test_directions_within_one_cluster_or_row_have_no_error(data):
    data = data.assign(
        treated=1.0 * (data.firm == 7), h=data.h.mask(data.index == 0, 70), outlier=data.index == 5
    )
    formula = "y ~ x + treated + outlier + C(g) + C(h)"
    errors = fr.ols(formula, data, cluster="firm").bse
    assert set(errors.index[errors.isna()]) == {"treated", "outlier[T.True]", "C(h)[T.70]"}
    expected = smf.ols(formula, data).fit(cov_type="cluster", cov_kwds={"groups": data.firm})
    assert_errors_equal(errors.dropna(), expected.bse)
