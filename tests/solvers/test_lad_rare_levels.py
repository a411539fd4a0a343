"""Quantile regression when the only row of a level has no density estimate."""

import numpy as np
import pandas as pd
import pytest
from support import assert_close

import formulareg as fr

# quantreg's summary(rq(y ~ x + g), se = "nid") without the last row; with it, the call fails. The
# extra row changes only the bandwidth, which is proportional to n^(-1/3).
QUANTREG_ERRORS = np.array([0.291222790, 0.202525864, 0.368230268]) * (60 / 61) ** (-1 / 3)


@pytest.fixture(scope="module")
def data():
    x, errors = np.random.default_rng(0).normal(size=(2, 61))
    return pd.DataFrame({"x": x, "g": [*"ab" * 30, "c"], "y": x + errors})


def test_a_single_row_level_loses_no_other_standard_error(data, tmp_path):
    fit = fr.fit("y ~ x + g", data, "lad")
    fit.save(tmp_path / "model.json")
    for result in (fit, fr.load(tmp_path / "model.json")):
        assert_close(result.bse.iloc[:3], QUANTREG_ERRORS, 1e-6)
        assert np.isnan(result.bse["g[T.c]"])
    assert "Some standard errors cannot be estimated" in str(fit.summary())
    assert fit.cov_params().isna().sum().tolist() == [1, 1, 1, 4]
    assert fit.means("g")["se"].isna().tolist() == [False, False, True]
    assert fit.anova(type=2)["F"].isna().tolist() == [False, True]


def test_a_single_row_reference_level_leaves_the_slope_and_other_differences(data):
    fit = fr.fit("y ~ x + g", data.replace({"g": {"c": "A"}}), "lad")
    assert fit.bse.isna().tolist() == [True, False, True, True]
    assert_close([fit.bse["x"], fit.pairs("g")["se"].iloc[-1]], QUANTREG_ERRORS[1:], 1e-6)
