"""Dates, missing values, levels and R's idioms, against R and against plain pandas."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from reference.idioms import make_idiom_data
from support import ROOT, assert_close, write_parquet_parts

import formulareg as fr

IDIOMS = json.loads((ROOT / "tests/reference/idioms.json").read_text())


@pytest.fixture
def incomplete_data():
    return make_idiom_data()


@pytest.fixture
def datetime_data():
    rng = np.random.default_rng(0)
    timestamps = pd.Timestamp("1965-01-01", tz="UTC") + pd.to_timedelta(
        rng.integers(0, 500_000, 900), "h"
    )
    dates = pd.Series(timestamps).dt.tz_convert("Asia/Tokyo").mask(np.arange(900) % 50 == 0)
    return pd.DataFrame({"t": dates, "y": rng.normal(size=900)})


@pytest.mark.parametrize("case", IDIOMS, ids=lambda case: case["formula"])
def test_r_idiom_matches_r(case, incomplete_data, tmp_path):
    fit = fr.ols(case["formula"], incomplete_data)
    assert fit.nobs == case["nobs"]
    assert_close(fit.params, case["params"], 1e-8)
    assert_close(
        fr.ols(case["formula"], write_parquet_parts(incomplete_data, tmp_path)).params,
        case["params"],
        1e-8,
    )
    fit.save(tmp_path / "model.json")
    expected = fit.fittedvalues.iloc[::7]
    assert_close(
        fr.load(tmp_path / "model.json").predict(incomplete_data.loc[expected.index]), expected
    )


@pytest.mark.parametrize("component", ["quarter", "month", "weekday", "hour"])
def test_date_component_is_factor_in_calendar_order(component, datetime_data):
    reference_data = datetime_data.dropna().assign(
        part=lambda d: getattr(d.t.dt, component.replace("weekday", "day_of_week")),
        year=lambda d: d.t.dt.year,
    )
    expected = smf.ols("y ~ C(part) + year", reference_data).fit()
    assert_close(
        fr.ols(f"y ~ {component}(t) + year(t)", datetime_data).params, expected.params, 1e-7
    )


def test_month_compares_by_name_or_number(datetime_data):
    for condition in ("month(t) == 6", "month(t) == 'Jun'"):
        assert (
            fr.ols("y ~ 1", datetime_data, subset=condition).nobs
            == (datetime_data.t.dt.month == 6).sum()
        )
    with pytest.raises(fr.FormulaError, match="Did you mean 'Jun'"):
        fr.ols("y ~ I(month(t) == 'June')", datetime_data)


def test_fourier_period_of_date_is_in_days(datetime_data):
    days = (datetime_data.t.dropna() - pd.Timestamp("1970-01-01", tz="UTC")) / pd.Timedelta(days=1)
    angles = [2 * np.pi * k * days / 365.25 for k in (1, 2)]
    expected = [trig_function(angle) for angle in angles for trig_function in (np.sin, np.cos)]
    _, x = fr.design_matrices("~ 0 + fourier(t, 365.25, 2)", datetime_data)
    assert_close(x.T, expected, atol=1e-10)


def _impute_from_training(train, data):
    return data.assign(
        flag_x=data.x.isna(),
        flag_z=data.z.isna(),
        x=data.x.fillna(train.x.median()),
        z=data.z.fillna(train.z.median()),
        g=data.g.fillna("missing"),
    )


def test_imputation_uses_training_statistics(incomplete_data, tmp_path):
    incomplete_data.loc[4, "y"] = np.nan
    train, test = incomplete_data[:90], incomplete_data[90:]
    training_rows = train.dropna(subset="y")
    reference_fit = smf.ols(
        "y ~ x * h + np.sqrt(z) + g + flag_x + flag_z",
        _impute_from_training(training_rows, training_rows),
    ).fit()
    for source in (train, write_parquet_parts(train, tmp_path)):
        fit = fr.ols("y ~ x * h + sqrt(z) + g", source, missing="impute")
        assert fit.nobs == 89
        fit.save(tmp_path / "model.json")
        for model in (fit, fr.load(tmp_path / "model.json")):
            assert_close(
                model.predict(test),
                reference_fit.predict(_impute_from_training(training_rows, test)),
            )


def test_imputation_is_refitted_in_each_fold(incomplete_data):
    fold_mses = []
    for _, test in incomplete_data.groupby(incomplete_data.index % 3):
        train = incomplete_data.drop(test.index)
        reference_fit = smf.ols(
            "y ~ x + flag_x + z + flag_z + g", _impute_from_training(train, train)
        ).fit()
        fold_mses.append(
            ((test.y - reference_fit.predict(_impute_from_training(train, test))) ** 2).mean()
        )
    scores = fr.cross_validate(
        "y ~ x + z + g", incomplete_data, folds=incomplete_data.index % 3, missing="impute"
    )
    assert_close(scores["mse"], [np.mean(fold_mses)])


def test_impute_uses_most_frequent_level(incomplete_data):
    imputed_data = incomplete_data.assign(g=incomplete_data.g.fillna(incomplete_data.g.mode()[0]))
    assert_close(
        fr.ols("y ~ impute(g)", incomplete_data).params, smf.ols("y ~ g", imputed_data).fit().params
    )


def test_imputed_fit_supports_slopes_update_and_plots(incomplete_data):
    fit = fr.ols("y ~ x + z + g", incomplete_data, missing="impute")
    assert_close(fit.slopes("x")["slope"], [fit.params["x"]], 1e-7)
    assert_close(
        fit.update(". ~ . - z").params,
        fr.ols("y ~ x + g", incomplete_data, missing="impute").params,
    )
    for kind in fit.charts().keys() - {"boxcox"}:  # the response is not positive
        assert "nan" not in fit.plot_text(kind)
    assert fit.plot("fit", "x", by="z").axes[0].has_data()


def test_dropping_most_rows_suggests_imputation(incomplete_data):
    incomplete_data.loc[10:, "x"] = np.nan
    assert 'missing="impute"' in fr.ols("y ~ x", incomplete_data).notes[0]
    incomplete_data.loc[:10, "z"] = np.nan
    with pytest.raises(fr.DataError, match=r'x \(\d+\) and z .*missing="impute"'):
        fr.ols("y ~ x + z", incomplete_data)


@pytest.mark.parametrize("solver", ["ols", "lasso"])
def test_lump_merges_rare_and_unseen_levels(solver, data):
    data.loc[:3, "g"], data.loc[4:8, "g"] = "rare", "scarce"
    reference_data = data.assign(g=data.g.replace({"rare": "other", "scarce": "other"}))
    fit, expected = fr.fit("y ~ lump(g)", data, solver), fr.fit("y ~ g", reference_data, solver)
    assert_close(fit.fittedvalues, expected.fittedvalues)
    assert_close(fit.predict({"g": ["new"]}), expected.predict({"g": ["other"]}))


def test_lump_without_rare_levels_predicts_mean_for_unseen_level(data):
    assert_close(fr.ols("y ~ lump(g)", data).predict({"g": ["new"]}), [data.y.mean()])


def test_numpy_variance_has_divisor_n(data):
    _, design = fr.design_matrices("y ~ 0 + I(x / np.var(x))", data)
    assert_close(design.iloc[:, 0], data.x / np.var(data.x.to_numpy()))


def test_cut_at_quantiles_accepts_the_default_of_include_lowest(data):
    fit = fr.ols("y ~ cut(x, quantile(x), include.lowest=FALSE)", data)
    assert fit.nobs == len(data) - 1
    assert_close(fit.params, fr.ols("y ~ cut(x, quantile(x))", data).params)
