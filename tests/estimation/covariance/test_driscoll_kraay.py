"""Driscoll-Kraay standard errors agree with R and with a sum over all pairs of rows."""

import numpy as np
import pandas as pd
import pytest
from statsmodels.datasets import grunfeld
from support import assert_close, make_glm_data, write_parquet_parts

import formulareg as fr

DK = {"cov_type": "DK", "time": "year", "maxlags": 3}


def make_panel(family="poisson"):
    """Return an unbalanced panel in random order, with gaps shorter and longer than the lags."""
    data = make_glm_data(family)
    years = [*range(1980, 1990), *range(1991, 1996), *range(2003, 2010)]
    return data.assign(year=np.random.default_rng(0).choice(years, len(data)))


def test_errors_match_sandwich_on_grunfeld():
    # From vcovPL in sandwich, with 3 lags and no adjustment.
    fit = fr.ols("invest ~ value + capital", grunfeld.load_pandas().data, **DK)
    assert_close(fit.bse, [10.8892127715671, 0.0125438006810117, 0.0497592237421884])
    assert fit.test("value")["df_resid"] == 19


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize("formula", ["y ~ x + z | g", "y ~ x + z + g"])
def test_lags_count_absent_periods(family, formula, tmp_path):
    data = make_panel()
    options = {"solver": "glm", "family": family} if family == "poisson" else {}
    fit = fr.fit(formula, write_parquet_parts(data, tmp_path), freq_weights="w", **options, **DK)
    design, means = np.c_[data.x, data.z, pd.get_dummies(data.g)], fit.predict(data).to_numpy()
    weights = data.w.to_numpy() * (means if family == "poisson" else 1)
    scores = np.linalg.solve(
        design.T * weights @ design, design.T * np.array(data.w * (data.y - means))
    )
    kernel = (1 - np.abs(np.subtract.outer(*[data.year.to_numpy()] * 2)) / 4).clip(0)
    assert_close(fit.bse[["x", "z"]], np.sqrt(np.diag(scores @ kernel @ scores.T))[:2], 1e-6)


def test_dates_give_the_errors_of_period_numbers():
    data = make_panel()
    dated = data.assign(year=pd.to_datetime(data.year.astype(str), format="%Y"))
    actual, expected = fr.ols("y ~ x", dated, **DK), fr.ols("y ~ x", data, **DK)
    assert_close(actual.bse, expected.bse)
    assert_close(actual.bootstrap(3), expected.bootstrap(3))


def test_effects_of_single_periods_have_no_standard_error():
    errors = fr.ols("y ~ x + C(year)", make_panel(), **DK).bse
    assert errors.dropna().index.tolist() == ["x"]


def test_bootstrap_draws_blocks_of_periods():
    table = fr.ols("y ~ x", make_panel(), **DK).bootstrap(5)
    assert "22 periods in circular blocks of 4" in table.attrs["notes"][0]


@pytest.mark.parametrize(("time", "message"), [(None, "time="), ("year", "but time has one")])
def test_periods_are_required(time, message):
    with pytest.raises(fr.FormulaRegError, match=message):
        fr.ols("y ~ x", make_panel().assign(year=2000), cov_type="DK", time=time)
