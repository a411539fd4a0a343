"""Lags, and all else that follows time, against pandas and statsmodels on rows in order."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import TimeSeriesSplit
from statsmodels.tsa.stattools import acf
from support import assert_close, make_regression_data, write_parquet_parts

import formulareg as fr

PERIOD_COUNT = 40
TIME_INDEXES = {
    "years": np.arange(PERIOD_COUNT) + 1980,
    "every fifth year": np.arange(PERIOD_COUNT) * 5.0 + 1801,
    "twelfths": 1990 + np.arange(PERIOD_COUNT) / 12,
    "rounded twelfths": (1990 + np.arange(PERIOD_COUNT) / 12).round(3),
    "text": pd.date_range("2020-01-01", periods=PERIOD_COUNT, freq="MS").strftime("%Y-%m-%d"),
    **{
        frequency: pd.date_range(
            "2021-03-01", periods=PERIOD_COUNT, freq=frequency, tz="Europe/Paris"
        )
        for frequency in ("D", "B", "W", "4W", "MS", "ME", "BME", "QS", "YE", "h", "15min")
    },
}


def make_panel_data(seed=0, time_index_name="years", sample_fraction=0.85):
    """Shuffled rows with gaps in time, and holes in x."""
    data = make_regression_data(3 * PERIOD_COUNT, seed=seed).assign(
        firm=np.repeat(list("abc"), PERIOD_COUNT)
    )
    data["period"] = np.tile(np.arange(PERIOD_COUNT), 3)
    data["t"] = TIME_INDEXES[time_index_name][data.period]
    data.loc[[7, 50], "x"] = np.nan
    return data.sample(frac=sample_fraction, random_state=seed)


def compute_lag(data, column, lag):
    indexed_values = data.set_index(["firm", "period"])[column]
    return indexed_values.reindex(zip(data.firm, data.period - lag, strict=True)).set_axis(
        data.index
    )


@given(st.integers(0, 999), st.sampled_from(list(TIME_INDEXES)), st.integers(1, 3))
@pytest.mark.slow
def test_lag_lead_and_diff_shift_by_period_within_unit(seed, time_index_name, k):
    data = make_panel_data(seed, time_index_name)
    formula = f"diff(y) ~ lag(x, {k}) + lead(z) + diff(log(x), {k}) + lag(h) + lag(lag(y))"
    fit = fr.ols(formula, data, time="t", panel="firm")
    reference_data = data.assign(
        dy=data.y - compute_lag(data, "y", 1),
        a=compute_lag(data, "x", k),
        b=compute_lag(data, "z", -1),
        c=np.log(data.x / compute_lag(data, "x", k)),
        d=compute_lag(data, "h", 1),
        e=compute_lag(data, "y", 2),
    )
    expected = smf.ols("dy ~ a + b + c + d + e", reference_data).fit()
    assert_close(fit.fittedvalues, expected.fittedvalues, atol=1e-9)
    assert_close(fit.params[f"lag(x, {k})"], expected.params["a"], 1e-7)


def test_lags_are_computed_before_rows_are_dropped():
    data = make_panel_data()
    fit = fr.ols("y ~ lag(x, 1:2)", data, time="t", panel="firm", subset="z > 0")
    reference_data = data.assign(a=compute_lag(data, "x", 1), b=compute_lag(data, "x", 2))[
        data.z > 0
    ]
    assert_close(fit.params, smf.ols("y ~ a + b", reference_data).fit().params)
    assert list(fit.params.index[1:]) == ["lag(x, 1:2)[1]", "lag(x, 1:2)[2]"]


def test_saved_model_lags_new_data_by_fitted_time_step(tmp_path):
    data = make_panel_data(time_index_name="MS", sample_fraction=1)
    options = {"time": "t", "panel": ["firm", "h"], "env": {"k": 2}, "missing": "impute"}
    fit = fr.ols("y ~ lag(scale(x), k) + z", data.assign(h="one"), **options)
    fit.save(tmp_path / "model.json")
    new_data = data[data.period % 2 == 0].assign(h="one").drop(columns="y")
    assert set(fit.predictors) == {"t", "firm", "h", "x", "z"}
    assert_close(
        fr.load(tmp_path / "model.json").predict(new_data), fit.fittedvalues[new_data.index]
    )
    assert fit.update(". ~ . - z").nobs == len(data)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ lag(x)", {}, "requires a time column"),
        ("y ~ lag(x)", {"time": "t"}, "is repeated.*panel="),
        ("y ~ x", {"time": "t", "cov_type": "HAC"}, "is repeated.*panel="),
        ("y ~ lag(x, 0.5)", {"time": "t", "panel": "firm"}, "must be an integer"),
        ("y ~ lag(x)", {"time": "h"}, "numbers or dates"),
        ("y ~ lag(x)", {"time": "z"}, "not multiples of a common step"),
    ],
)
def test_invalid_lag_or_time_index_error_states_cause(formula, options, message):
    with pytest.raises(fr.FormulaRegError, match=message):
        fr.ols(formula, make_panel_data(), **options)


@pytest.mark.parametrize("sort_columns", [None, ["firm", "t"], ["t", "firm"]])
def test_hac_and_durbin_watson_use_time_order_within_unit(sort_columns, tmp_path):
    data = make_panel_data().dropna()
    sorted_data = data.sort_values(["firm", "t"])
    expected = smf.ols("y ~ x + z", sorted_data).fit()
    periods, firms = sorted_data.period.to_numpy(), sorted_data.firm.to_numpy()
    bartlett_weights = (1 - np.abs(periods[:, None] - periods) / 4).clip(0) * (
        firms[:, None] == firms
    )
    influences = np.linalg.pinv(expected.model.exog) * expected.resid.to_numpy()
    standard_errors = np.sqrt(np.diag(influences @ bartlett_weights @ influences.T))
    residual_differences = expected.resid.groupby(sorted_data.firm).diff()
    input_data = data.sort_values(sort_columns) if sort_columns else data
    for source in (input_data, write_parquet_parts(input_data, tmp_path, 7)):
        fit = fr.ols("y ~ x + z", source, time="t", panel="firm", cov_type="HAC", maxlags=3)
        assert_close(fit.bse, standard_errors)
        assert_close(fit.diagnose().checks[4].value, (residual_differences**2).sum() / expected.ssr)


def test_acf_plot_uses_time_order(data, tmp_path):
    expected = acf(smf.ols("y ~ x", data).fit().resid, nlags=24)[1:]
    input_data = data.assign(t=data.index)
    for source in (
        input_data.sample(frac=1, random_state=0),
        write_parquet_parts(input_data, tmp_path, 20),
    ):
        points = fr.ols("y ~ x", source, time="t").plot("acf").axes[0].collections[0]
        assert_close(points.get_offsets()[:, 1], expected)


def test_time_folds_match_time_series_split(data, tmp_path):
    squared_errors = [
        (data.y[test] - smf.ols("y ~ x + z", data.loc[train]).fit().predict(data.loc[test])) ** 2
        for train, test in TimeSeriesSplit(6).split(data)
    ]
    input_data = data.assign(t=data.index**2).sample(frac=1, random_state=0)
    for source in (input_data, write_parquet_parts(input_data, tmp_path)):
        scores = fr.cross_validate("y ~ x + z", source, time="t", folds=6)
        assert_close(
            scores[["mse", "nobs", "left_out"]],
            [[np.mean(squared_errors), np.size(squared_errors), 0]],
        )
        ridge_fit = fr.ridge("y ~ x + z", source, time="t", folds=6, alphas=[0, 1])
        assert_close(ridge_fit.cv["mse"][0], np.mean(squared_errors))


def test_rows_with_equal_time_share_fold():
    data = make_panel_data(sample_fraction=1).query("period < 4").dropna()
    squared_errors = [
        (test.y - data.y[data.period < period].mean()) ** 2
        for period, test in data.groupby("period")
        if period
    ]
    assert_close(
        fr.cross_validate("y ~ 1", data, time="t")["mse"], [pd.concat(squared_errors).mean()]
    )


def test_split_holds_out_latest_rows():
    train, test = fr.split(
        make_panel_data(time_index_name="text", sample_fraction=1), 0.25, time="t"
    )
    assert (train.period.max(), test.period.min(), len(test)) == (29, 30, 30)
