"""Text labels of months and quarters are dates, in `time` and in the date functions."""

import numpy as np
import pandas as pd
import pytest
from support import assert_close

import formulareg as fr


def test_distributed_lag_by_month_label_matches_r():
    fit = fr.ols("Quotes ~ TVadverts + lag(TVadverts)", "fpp3::insurance", time="Month")
    # R: lm(Quotes ~ TVadverts + c(NA, head(TVadverts, -1)), fpp3::insurance)
    np.testing.assert_allclose(fit.params, [-0.9783111, 1.6457345, 0.1352422], atol=1e-7)


@pytest.mark.parametrize(
    ("frequency", "label_format"),
    [
        ("M", "%Y %b"),
        ("M", "%B %Y"),
        ("M", "%b-%Y"),
        ("Q", "%Y Q%q"),
        ("Q", "%YQ%q"),
        ("Q", "Q%q%Y"),
    ],
)
def test_period_labels_give_the_same_fit_as_dates(frequency, label_format):
    periods = pd.period_range("2001-01", periods=40, freq=frequency)
    dated = pd.DataFrame(
        {"date": periods.to_timestamp(), "y": np.random.default_rng(0).normal(size=40)}
    )
    labeled = dated.assign(date=periods.strftime(label_format)).sample(frac=1, random_state=0)
    formula = "y ~ lag(y) + month(date)"
    actual, expected = (fr.ols(formula, frame, time="date") for frame in (labeled, dated))
    assert list(actual.params.index) == list(expected.params.index)
    assert_close(actual.params, expected.params)
    assert_close(actual.forecast(3), expected.forecast(3))


@pytest.mark.parametrize("label", ["2002 Q5", "2002 Spring", "Jan 02"])
def test_unrecognized_period_label_raises(label):
    frame = pd.DataFrame({"date": [label, "2003 Q1", "2003 Q2"], "y": [1.0, 3.0, 2.0]})
    with pytest.raises(fr.DataError, match="time must be numbers or dates"):
        fr.ols("y ~ lag(y)", frame, time="date")
