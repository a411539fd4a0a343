"""`time="index"` gives the results of an explicit column of row labels, in every interface."""

import numpy as np
import pandas as pd
import pytest
from support import assert_close

import formulareg as fr
from formulareg.cli.main import cli
from formulareg.cli.session import Session

FORMULA = "y ~ lag(x) + adstock(x, 0.5)"


@pytest.fixture
def series():
    return pd.DataFrame(np.random.default_rng(0).normal(size=(40, 2)), columns=["y", "x"])


def fit_numbered_rows(formula, frame, **options):
    return fr.ols(formula, frame.assign(t=frame.index), time="t", **options)


def test_repl_and_command_line_use_row_numbers(series, tmp_path):
    series.to_csv(path := tmp_path / "series.csv", index=False)
    session, model_path = Session(), str(tmp_path / "model.json")
    for line in (f"use {path}", "time index", "filter x > -1", f"{FORMULA}, cov_type=HAC"):
        session.execute_line(line)
    options = ["--time", "index", "--subset", "x > -1", "--cov-type", "HAC", "--save", model_path]
    cli.main(["fit", FORMULA, str(path), *options], standalone_mode=False)
    expected = fit_numbered_rows(FORMULA, series, subset="x > -1", cov_type="HAC")
    for result in (session.state.get_model(), fr.load(model_path)):
        assert_close(result.params, expected.params)
        assert_close(result.bse, expected.bse)


@pytest.mark.parametrize(
    "labels", [range(40), range(100, 180, 2), pd.date_range("2020", periods=40)]
)
def test_forecast_follows_the_last_row_label(series, labels):
    series.index = labels
    for formula, steps in {"y ~ lag(y)": 3, FORMULA: series[37:].reset_index(drop=True)}.items():
        future = steps if isinstance(steps, int) else steps.assign(t=series.index[37:])
        expected = fit_numbered_rows(formula, series[:37]).forecast(future)
        forecast = fr.ols(formula, series[:37], time="index").forecast(steps)
        assert list(forecast.index) == list(series.index[37:])
        assert_close(forecast.to_numpy(), expected.to_numpy())


def test_renumbered_rows_restart_an_adstock_with_a_warning(series):
    formula, new_rows = "y ~ adstock(x, 0.5)", series[37:].reset_index(drop=True)
    result = fr.ols(formula, series[:37], time="index")
    with pytest.warns(fr.FormulaRegWarning, match="does not continue from the last training row"):
        result.predict(new_rows)
    expected = fit_numbered_rows(formula, series[:37]).predict(new_rows.assign(t=[37, 38, 39]))
    assert_close(result.predict(new_rows.assign(index=[37, 38, 39])), expected)


def test_streamed_fit_predicts_from_its_predictors_alone(series, tmp_path):
    formula = "y ~ adstock(x, 0.5)"
    for index, part in enumerate((series[:20], series[20:])):
        part.to_csv(tmp_path / f"{index}.csv", index=False)
    result = fr.ols(formula, fr.scan(tmp_path / "*.csv"), time="index")
    expected = fit_numbered_rows(formula, series).fittedvalues
    assert_close(result.predict(series[["x"]]), expected)
