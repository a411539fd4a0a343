"""Forecasts and their intervals, against statsmodels and explicit recursions."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats
from statsmodels.tsa.ar_model import AutoReg
from support import assert_close

import formulareg as fr


@pytest.fixture(scope="module")
def air_passengers():
    rows = fr.read("datasets::AirPassengers")
    return rows.assign(date=pd.date_range("1949-01-01", periods=144, freq="MS"), t=range(1, 145))


def test_trend_and_season_forecast_matches_statsmodels(air_passengers):
    fit = fr.ols("value ~ time + factor(round(12 * time) %% 12 + 1)", air_passengers, time="time")
    reference_fit = smf.ols("value ~ t + C(t % 12)", air_passengers).fit()
    expected = reference_fit.get_prediction({"t": np.arange(145, 160)}).summary_frame()
    actual = fit.forecast(15, interval="prediction")
    assert_close(actual, expected[["mean", "obs_ci_lower", "obs_ci_upper"]], 1e-8)
    assert_close(actual.index, 1961 + np.arange(15) / 12)


def test_recursive_forecast_matches_autoreg(air_passengers):
    fit = fr.ols(
        "log(value) ~ t + lag(log(value), c(1, 12))",
        air_passengers.sample(frac=1, random_state=0),
        time="t",
    )
    reference_fit = AutoReg(np.log(air_passengers.value.to_numpy()), [1, 12], "ct").fit()
    expected = reference_fit.get_prediction(144, 163)
    assert_close(fit.forecast(20)["fit"], expected.predicted_mean, 1e-8)

    def predict_path(params):
        return reference_fit.model.predict(params, 144, 163)

    central_differences = [
        predict_path(reference_fit.params + perturbation)
        - predict_path(reference_fit.params - perturbation)
        for perturbation in 1e-6 * np.eye(4)
    ]
    gradient = np.array(central_differences) / 2e-6
    df_correction = 132 / 128  # AutoReg divides the SSR by nobs, not by df_resid
    mean_variance = (
        np.einsum("is,ij,js->s", gradient, reference_fit.cov_params(), gradient) * df_correction
    )
    for interval, noise_variance in (
        ("confidence", 0),
        ("prediction", expected.se_mean**2 * df_correction),
    ):
        table = fit.forecast(20, interval=interval, alpha=0.1)
        assert_close(
            table.upper - table.fit,
            stats.t.ppf(0.95, 128) * np.sqrt(mean_variance + noise_variance),
            1e-6,
        )


def test_original_scale_forecast_uses_smearing_factor_per_horizon(air_passengers):
    log_data = pd.DataFrame(
        {"y": np.log(air_passengers.value), "before": np.log(air_passengers.value).shift()}
    )
    reference_fit = smf.ols("y ~ before", log_data).fit()
    first_forecast = reference_fit.params @ [1, log_data.y.iloc[-1]]
    second_forecast = reference_fit.params @ [1, first_forecast]
    slope = reference_fit.params["before"]
    smearing_factors = [
        np.exp(error_scale * reference_fit.resid).mean() for error_scale in (1, np.hypot(1, slope))
    ]
    fit = fr.ols("log(value) ~ lag(log(value))", air_passengers, time="date")
    table = fit.forecast(2, scale="original")
    assert_close(table["fit"], np.exp([first_forecast, second_forecast]) * smearing_factors)
    history_line, forecast_line = table.plot().axes[0].lines
    assert_close(history_line.get_ydata(), air_passengers.value[1:])
    assert_close(forecast_line.get_ydata(), table["fit"])


@pytest.mark.parametrize("use_subset", [False, True])
def test_forecast_uses_future_predictors_but_not_future_response(data, use_subset):
    data = data.assign(t=data.index)
    data_options = {"data": data, "subset": "t < 290"} if use_subset else {"data": data[:290]}
    fit = fr.ols("y ~ lag(y) + x + lag(z)", time="t", **data_options)
    params = smf.ols("y ~ y.shift() + x + z.shift()", data[:290]).fit().params
    expected = [data.y[289]]
    for t in range(290, 300):
        expected.append(params @ [1, expected[-1], data.x[t], data.z[t - 1]])
    assert_close(fit.forecast(data[290:][::-1])["fit"], expected[1:])
    with pytest.raises(fr.SettingError, match="future rows"):
        fit.forecast(3)
    with pytest.raises(fr.DataError, match="consecutive future time"):
        fit.forecast(data[292:])
    with pytest.raises(fr.DataError, match="a time after 289"):
        fit.forecast(data[280:])


@pytest.mark.parametrize("frequency", ["MS", "ME", "QE", "B", "W", "D", "6h"])
@pytest.mark.parametrize("representation", ["column", "index", "text", "time_zone"])
def test_forecast_dates_continue_at_inferred_frequency(frequency, representation, data):
    time_zone = "Europe/Paris" if representation == "time_zone" else None
    dates = pd.date_range("2024-01-31", periods=43, freq=frequency, tz=time_zone)
    rows = data[:40].assign(day=dates[:40].astype(str) if representation == "text" else dates[:40])
    fit = fr.ols(
        "y ~ lag(y)", rows.set_index("day") if representation == "index" else rows, time="day"
    )
    assert list(fit.forecast(3).index) == list(dates[40:])


def test_glm_forecasts_without_intervals(air_passengers):
    fit = fr.glm("value ~ lag(log(value))", air_passengers, time="t", family="poisson")
    params = smf.poisson("value ~ np.log(value.shift())", air_passengers).fit(disp=0).params
    first_forecast = np.exp(params @ [1, np.log(432)])
    assert_close(
        fit.forecast(2)["fit"], [first_forecast, np.exp(params @ [1, np.log(first_forecast)])], 1e-6
    )
    with pytest.raises(fr.NotAvailableError, match="only for least squares"):
        fit.forecast(2, interval="confidence")


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("value ~ t", {}, "time="),
        ("value ~ t", {"time": "t", "by": "month(date)"}, "single time series"),
        ("diff(value) ~ lag(value)", {"time": "t"}, "offset"),
        ("diff(value) ~ lag(diff(value))", {"time": "t"}, "offset"),
        ("value ~ lead(value)", {"time": "t"}, "lead"),
    ],
)
def test_unsupported_forecast_raises_with_reason(air_passengers, formula, options, message):
    with pytest.raises(fr.NotAvailableError, match=message):
        fr.ols(formula, air_passengers, **options).forecast(2)


def test_monthly_dates_on_the_30th_return_to_that_day_after_february(air_passengers):
    dates = [pd.Timestamp("2020-01-30") + pd.DateOffset(months=n) for n in range(16)]
    fit = fr.ols("value ~ lag(value)", air_passengers[:14].assign(date=dates[:14]), time="date")
    assert list(fit.forecast(2).index) == dates[14:]


@pytest.mark.parametrize("interval", ["confidence", "prediction"])
def test_original_scale_intervals_do_not_depend_on_the_logarithm_base(air_passengers, interval):
    actual, expected = (
        fr.ols(f"log(value, {base}) ~ t", air_passengers, time="t") for base in (0.5, 2)
    )
    options = {"interval": interval, "scale": "original"}
    assert_close(actual.forecast(3, **options), expected.forecast(3, **options))
    rows = air_passengers[:3]
    assert_close(actual.predict(rows, **options), expected.predict(rows, **options))
