"""The warning about predictions far outside the training range. Any other warning is an error."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import assert_close, write_parquet_parts

import formulareg as fr
from formulareg.sklearn import FormulaRegressor


@pytest.fixture
def rows():
    """Return rows in which `x` rises from 0 to 10 and `z` lies between -1 and 1."""
    x = np.linspace(0, 10, 900)
    return pd.DataFrame(
        {"y": x + np.sin(7 * x), "x": x, "z": np.cos(9 * x), "g": np.arange(900) % 3}
    )


@pytest.mark.parametrize("options", [{}, {"solver": "ridge"}, {"solver": "huber"}, {"by": "g"}])
@pytest.mark.parametrize("value", [15.1, -5.1])
def test_warning_names_the_variable_beyond_half_its_range(rows, options, value):
    fit = fr.fit("y ~ poly(x, 2) + z", rows, **options)
    fit.predict({"x": [-4.9, 14.9, np.nan], "z": [0, 0, 0], "g": [0, 0, 0]})
    with pytest.warns(fr.FormulaRegWarning) as record:
        fit.predict({"x": [1, value, np.nan], "z": [0, 0, 0], "g": [0, 0, 0]})
    (warning,) = record
    assert str(warning.message).endswith(f"at x = {value} (training range 0 to 10).")
    assert warning.filename == __file__


def test_streamed_rows_warn_once_against_the_range_of_all_training_files(rows, tmp_path):
    fit = fr.ols("y ~ x + z", write_parquet_parts(rows, tmp_path))
    fit.predict({"x": [14.9], "z": [0]})
    (new_directory := tmp_path / "new").mkdir()
    new_files = write_parquet_parts(rows.assign(x=rows.x + 20, z=5), new_directory)
    with pytest.warns(fr.FormulaRegWarning, match="x = 30 .* and z = 5 ") as record:
        fit.write_predictions(new_files, tmp_path / "predictions.csv")
    assert len(record) == 1


def test_prediction_does_not_require_the_training_files(rows, tmp_path):
    fit = fr.ols("I(2 * x) ~ x", write_parquet_parts(rows, tmp_path))
    for path in Path(tmp_path).iterdir():
        path.unlink()
    assert_close(fit.predict({"x": [14.0]}), [28])


def test_dates_are_reported_as_dates(rows):
    fit = fr.ols("y ~ day", rows[:10].assign(day=pd.date_range("2024-01-01", periods=10)))
    with pytest.warns(fr.FormulaRegWarning, match=r"2025-03-01 \(training range 2024-01-01 to"):
        fit.predict({"day": ["2025-03-01"]})


def test_offsets_and_numbers_used_only_as_factors_do_not_warn(rows):
    fit = fr.ols("y ~ I(x > 5) + offset(z)", rows)
    assert fit.predict({"x": [100], "z": [100]}).notna().all()


@pytest.mark.parametrize("term", ["fourier(x, 10, 2)", "I(1 + sin(x))", 's(x, bs="cc", period=10)'])
def test_periodic_terms_do_not_warn(rows, term):
    fit = fr.gam(f"y ~ {term} + s(z)", rows)
    with pytest.warns(fr.FormulaRegWarning, match="at z = 9 "):
        fit.predict({"x": [100], "z": [9]})


def test_resampling_forecasts_and_estimators_do_not_warn(rows):
    skewed = rows[:40].assign(x=np.r_[np.arange(39), 1000])
    fr.cross_validate("y ~ x", skewed)
    fr.ols("y ~ x", skewed).bootstrap(20)
    FormulaRegressor("~ x").fit(skewed[:39], skewed.y[:39]).predict(skewed)
    assert len(fr.ols("value ~ time", "datasets::Nile", time="time").forecast(200)) == 200


def test_too_many_forecast_steps_are_reported_as_given():
    fit = fr.ols("value ~ time", "datasets::Nile", time="time")
    with pytest.raises(fr.SettingError, match=r"steps must be .* 1 to 2,000, .* 1000000000"):
        fit.forecast(10**9)


def test_loaded_model_warns_with_the_training_range(rows, tmp_path):
    fr.ols("y ~ x", rows).save(tmp_path / "model.json")
    with pytest.warns(fr.FormulaRegWarning, match=r"x = 16 \(training range 0 to 10\)"):
        fr.load(tmp_path / "model.json").predict({"x": [16]})


def test_warning_about_a_non_estimable_row_points_at_the_caller(small):
    fit = fr.ols("y ~ x + z", small.assign(z=2 * small.x))
    with pytest.warns(fr.FormulaRegWarning) as records:
        fit.predict({"x": [2], "z": [9]})
    assert {record.filename for record in records} == {__file__}
