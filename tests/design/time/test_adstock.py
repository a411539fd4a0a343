"""`adstock`, against its recursion written as a loop."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from support import assert_close, write_parquet_parts

import formulareg as fr

PERIOD_COUNT = 30
PANEL = {"time": "t", "panel": "firm"}


def make_panel_data(units="abc"):
    rng = np.random.default_rng(0)
    index = pd.MultiIndex.from_product([list(units), range(PERIOD_COUNT)], names=["firm", "t"])
    data = index.to_frame(index=False).assign(x=rng.gamma(2, size=len(index)))
    data["y"] = compute_adstock(data, data.x, 0.6) + rng.normal(size=len(data))
    return data.sample(frac=1, random_state=0)


def compute_adstock(data, values, decay):
    adstock = pd.Series(np.nan, data.index)
    for _, rows in data.assign(value=values).sort_values("t").groupby("firm"):
        stock, previous_time = 0, rows.t.iloc[0]
        for label, time, value in zip(rows.index, rows.t, rows.value, strict=True):
            stock = adstock[label] = value + decay ** (time - previous_time) * stock
            previous_time = time
    return adstock


def add_adstock(data):
    return data.assign(a=compute_adstock(data, data.x, 0.6))


def compute_lag(data, values):
    return values.loc[data.sort_values("t").index].groupby(data.firm).shift()


@pytest.mark.filterwarnings("ignore:The prediction extrapolates")
def test_adstock_nests_inside_and_around_other_functions(tmp_path):
    data, env = make_panel_data(), {"saturate": np.tanh, "d": 0.3}
    formula = (
        "y ~ scale(log1p(adstock(x, 0.6))) + adstock(saturate(x), decay=d) + lag(adstock(x, 0.9))"
        " + adstock(lag(x^2), 0.5) + adstock(adstock(x > 2, 0.2), 1)"
    )
    columns = add_adstock(data).assign(
        b=compute_adstock(data, np.tanh(data.x), 0.3),
        c=compute_lag(data, compute_adstock(data, data.x, 0.9)),
        d=compute_lag(data, compute_adstock(data, data.x**2, 0.5)),
        e=compute_adstock(data, compute_adstock(data, data.x > 2, 0.2), 1),
    )
    expected = fr.ols("y ~ scale(log1p(a)) + b + c + d + e", columns)
    fit = fr.ols(formula, data, env=env, **PANEL)
    assert_close(fit.params, expected.params)
    fit.save(tmp_path / "model.json")
    loaded_fit = fr.load(tmp_path / "model.json", env={"saturate": np.tanh})
    assert_close(loaded_fit.predict(data), expected.predict(columns))
    fr.ols(formula, data.query("t <= 20"), env=env, **PANEL).save(tmp_path / "model.json")
    loaded_fit = fr.load(tmp_path / "model.json", env={"saturate": np.tanh})
    expected = fr.ols("y ~ scale(log1p(a)) + b + c + d + e", columns.query("t <= 20"))
    predictions = loaded_fit.predict(data[data.t >= 20])[data.t > 20]
    assert_close(predictions, expected.predict(columns[data.t > 20]))


def test_rows_that_subset_or_a_missing_response_drops_still_carry_over():
    data = make_panel_data()
    data.loc[data.t == 12, "y"] = np.nan
    fit = fr.ols("y ~ adstock(x, 0.6)", data, subset="t > 4 & t != 20", **PANEL)
    expected = fr.ols("y ~ a", add_adstock(data), subset="t > 4 & t != 20")
    assert_close(fit.params, expected.params)


def test_absent_periods_decay_and_are_noted():
    data = make_panel_data().query("t not in (7, 8)")
    fit = fr.ols("y ~ adstock(x, 0.6)", data, **PANEL)
    assert_close(fit.params, fr.ols("y ~ a", add_adstock(data)).params)
    assert any("6 periods without a row" in note for note in fit.notes)


def test_missing_input_drops_the_rest_of_its_unit_unless_it_is_filled():
    data = make_panel_data()
    data.loc[(data.firm == "b") & (data.t == 20), "x"] = np.nan
    fit = fr.ols("y ~ adstock(x, 0.6)", data, **PANEL)
    assert_close(fit.params, fr.ols("y ~ a", add_adstock(data)).params)
    assert any("unknown in 9 rows" in note for note in fit.notes)
    filled_fit = fr.ols("y ~ adstock(ifelse(is.na(x), 0, x), 0.6)", data, **PANEL)
    assert_close(filled_fit.params, fr.ols("y ~ a", add_adstock(data.fillna(0))).params)


@pytest.mark.parametrize("source_type", ["files", "dask"])
def test_streamed_rows_in_any_order_equal_a_frame(source_type, tmp_path):
    data = make_panel_data().reset_index(drop=True)
    source = (
        write_parquet_parts(data, tmp_path)
        if source_type == "files"
        else dd.from_pandas(data, npartitions=3)
    )
    fit = fr.ols("y ~ adstock(x, 0.6)", source, **PANEL)
    expected = fr.ols("y ~ a", add_adstock(data))
    assert_close(fit.params, expected.params)
    assert_close(np.asarray(fit.predict(source)), expected.fittedvalues)
    fit.save(tmp_path / "model.json")
    assert_close(fr.load(tmp_path / "model.json").predict(data), expected.fittedvalues)


def test_by_groups_and_subset_conditions_have_separate_adstocks():
    data = make_panel_data()
    fit = fr.ols("y ~ adstock(x, 0.6)", data, time="t", by="firm")
    assert_close(fit.params, fr.ols("y ~ a", add_adstock(data), by="firm").params)
    subset_fit = fr.ols("y ~ x", data, subset="adstock(x, 0.6) > 4", **PANEL)
    assert subset_fit.nobs == (add_adstock(data).a > 4).sum()


def test_folds_and_bootstrap_draws_use_the_full_history():
    data = make_panel_data()
    fit = fr.ols("y ~ adstock(x, 0.6)", data, **PANEL)
    expected = fr.ols("y ~ a", add_adstock(data), **PANEL)
    assert_close(fit.bootstrap(5), expected.bootstrap(5))
    for folds in (3, "firm"):
        actual_scores = fr.cross_validate(fit, data, folds=folds)
        assert_close(actual_scores, fr.cross_validate(expected, add_adstock(data), folds=folds))


def test_compared_fits_keep_separate_constants():
    data = make_panel_data()
    fits = {
        power: fr.ols("y ~ adstock(x^p, d)", data, env={"p": power, "d": 0.6}, **PANEL)
        for power in (1, 2)
    }
    expected = [fr.cross_validate(fit, data, folds=3).mse.iloc[0] for fit in fits.values()]
    assert_close(fr.cross_validate(fits, data, folds=3).mse, expected)


@pytest.mark.filterwarnings("ignore:The prediction extrapolates")
@pytest.mark.parametrize("is_saved", [False, True])
def test_predictions_continue_the_training_history(is_saved, tmp_path):
    data = make_panel_data()
    fit = fr.ols("y ~ adstock(x, 0.6)", data.query("t < 25"), subset="t < 20", **PANEL)
    expected = fr.ols("y ~ a", add_adstock(data), subset="t < 20")
    if is_saved:
        fit.save(tmp_path / "model.json")
        fit = fr.load(tmp_path / "model.json")
    for condition in ("t >= 25", "t >= 20", "t >= 0" if is_saved else "t in (3, 17)"):
        expected_values = expected.predict(add_adstock(data).query(condition))
        assert_close(fit.predict(data.query(condition)), expected_values)
    scenario = data.assign(x=data.x * np.where(data.t >= 10, 0.5, 1))
    is_given = scenario.t >= (0 if is_saved else 10)
    assert_close(fit.predict(scenario[is_given]), expected.predict(add_adstock(scenario)[is_given]))
    new_unit = data.query("firm == 'a' and t >= 25").assign(firm="new")
    assert_close(fit.predict(new_unit), expected.predict(add_adstock(new_unit)))
    with pytest.warns(fr.FormulaRegWarning, match="6 periods without a row"):
        fit.predict(data.query("t >= 27"))
    assert fit.predict(data[:0]).empty


@pytest.mark.parametrize("formula", ["y ~ adstock(x, 0.6)", "y ~ 1 | z ~ adstock(x, 0.6)"])
@pytest.mark.parametrize("options", [PANEL, {"time": "t", "by": "firm"}])
def test_saved_model_holds_no_training_value(formula, options, tmp_path):
    data = make_panel_data().assign(z=lambda data: data.y + np.sin(data.t))
    fr.ols(formula, data, **options).save(tmp_path / "model.json")
    text = (tmp_path / "model.json").read_text()
    assert not [value for value in data.x[data.t > 0] if repr(value) in text]


@pytest.mark.filterwarnings("ignore:The prediction extrapolates")
def test_saved_model_warns_of_rows_that_start_within_the_training_period(tmp_path):
    data = make_panel_data("abcde")
    data.loc[(data.firm == "b") & (data.t == 10), "x"] = np.nan  # unknown from then on
    data = data.query("(firm != 'c' or t >= 25) and (firm != 'd' or t < 15 or t >= 25)")
    unobserved_rows = make_panel_data("c").query("t < 25").assign(x=np.nan)
    training_rows = pd.concat([data.query("t < 25"), unobserved_rows], ignore_index=True)
    fr.ols("y ~ adstock(x, 0.6)", training_rows, **PANEL).save(tmp_path / "model.json")
    is_given = (data.t >= 22) | (data.firm == "e")
    with pytest.warns(fr.FormulaRegWarning) as records:
        predictions = fr.load(tmp_path / "model.json").predict(data[is_given])
    assert "NaN in 6 rows within the training period" in str(records[0].message)
    columns = add_adstock(data)
    expected = fr.ols("y ~ a", columns.query("t < 25")).predict(columns[is_given])
    assert_close(predictions, expected.where((data.t >= 25) | (data.firm == "e")))


def test_new_row_with_a_missing_input_is_nan():
    data = make_panel_data("a").sort_values("t")
    fit = fr.ols("y ~ adstock(x, 0.6)", data[:25], time="t")
    predictions = fit.predict(data.assign(x=data.x.mask(data.t.isin([3, 27]))))
    assert data.t[predictions.isna()].tolist() == [3, 27, 28, 29]


def test_forecast_continues_the_adstock_also_from_a_saved_model(tmp_path):
    data = add_adstock(make_panel_data("a")).sort_values("t")
    data["date"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(7 * data.t, "D")
    fit = fr.ols("y ~ adstock(x, 0.6)", data[:25], time="date")
    expected = fr.ols("y ~ a", data[:25]).predict(data[25:], interval="prediction")
    fit.save(tmp_path / "model.json")
    for model in (fit, fr.load(tmp_path / "model.json")):
        forecast = model.forecast(data[25:][["date", "x"]][::-1], interval="prediction")
        assert_close(forecast, expected)
        assert "Forecast" in forecast.plot_text()
        with pytest.raises(fr.SettingError, match="give the future rows"):
            model.forecast(3)
    recursive_fit = fr.ols("y ~ adstock(x, 0.6) + lag(y)", data[:25], time="t")
    expected_fit = fr.ols("y ~ a + lag(y)", data[:25], time="t")
    assert_close(recursive_fit.forecast(data[25:]), expected_fit.forecast(data[25:]))
    with pytest.raises(fr.NotAvailableError, match="reads the response"):
        fr.ols("y ~ adstock(lag(y), 0.6)", data, time="t").forecast(2)


@pytest.mark.parametrize(
    ("term", "options", "message"),
    [
        ("adstock(x, 0.5)", {}, "requires a time column"),
        ("adstock(x, 0.5)", {"time": "t"}, "one row for each time, but \\d+ is repeated"),
        ("adstock(x)", PANEL, "a column and a decay"),
        ("adstock(x, 1.5)", PANEL, "from 0 to 1, not 1.5"),
        ("adstock(x, c(0.1, 0.2))", PANEL, "from 0 to 1"),
        ("adstock(x, y)", PANEL, "must be a constant"),
        ("adstock(2, 0.5)", PANEL, "must be a column"),
        ("adstock(tv, 0.5)", PANEL, "Unknown column 'tv'"),
        ("adstock(firm, 0.5)", PANEL, "categorical"),
        ("adstock(log(t), 0.5)", PANEL, "not finite"),
        ("adstock(scale(x), 0.5)", PANEL, "cannot be inside adstock"),
        ("adstock(f(x), 0.5)", PANEL | {"env": {"f": np.cumsum}}, "must be elementwise"),
    ],
)
def test_invalid_adstock_raises_with_the_reason(term, options, message):
    with pytest.raises(fr.FormulaRegError, match=message):
        fr.ols(f"y ~ {term}", make_panel_data(), **options)


@pytest.mark.parametrize("term", ["lag(adstock(x, 0.5))", "adstock(k * x, 0.5)"])
def test_saved_model_keeps_the_indicator_of_an_imputed_adstock(term, tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).random((30, 2)), columns=["y", "x"])
    frame = frame.assign(t=range(30), x=frame.x[3:])
    result = fr.ols(f"y ~ {term}", frame, time="t", missing="impute", env={"k": 2})
    result.save(tmp_path / "model.json")
    assert_close(fr.load(tmp_path / "model.json").predict(frame), result.fittedvalues)
