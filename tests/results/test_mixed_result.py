"""The shared operations on a mixed model, each against an equivalent fit."""

import inspect
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from support import assert_close

import formulareg as fr

SLOPES, INTERCEPTS = "Reaction ~ Days + (Days | Subject)", "Reaction ~ Days + (1 | Subject)"


@pytest.fixture(scope="module")
def sleep():
    return fr.read("lme4::sleepstudy").assign(f=list("pqr") * 60, site=["A"] * 80 + ["B"] * 100)


def test_compare_shows_random_effects_beside_other_models(sleep):
    fits = fr.ols("Reaction ~ Days", sleep), fr.mixed(INTERCEPTS, sleep), fr.mixed(SLOPES, sleep)
    lines = str(fr.compare(*fits, digits=2)).splitlines()
    start = next(index for index, line in enumerate(lines) if line.startswith("Method"))
    assert [" ".join(line.split()) for line in lines[start : start + 6]] == [  # from lme4
        "Method REML REML",
        "No. Groups (Subject) 18 18",
        "sd(Intercept | Subject) 37.12 24.74",
        "sd(Days | Subject) 5.92",
        "cor(Intercept, Days | Subject) 0.07",
        "sd(Residual) 30.99 25.59",
    ]


def test_compare_says_when_reml_criteria_are_not_comparable(sleep):
    def has_note(*fits):
        return "reml=False" in str(fr.compare(*fits))

    fit, ols_fit = fr.mixed(SLOPES, sleep), fr.ols("Reaction ~ Days", sleep)
    assert has_note(fit, ols_fit)
    assert has_note(fit, fit.update(". ~ . + f"))
    assert not has_note(fit, fr.mixed(INTERCEPTS, sleep))
    assert not has_note(fit.update(reml=False), ols_fit)


def test_importance_is_decrease_in_marginal_rsquared():
    def compute_rsquared(terms):
        return fr.mixed(f"Y ~ {terms} + (1 | B/V)", "MASS::oats").rsquared_marginal

    expected = compute_rsquared("N * V") - np.array([*map(compute_rsquared, ["V", "N", "N + V"])])
    table = fr.mixed("Y ~ N * V + (1 | B/V)", "MASS::oats").importance()
    assert_close(table["r2_lost"], expected, 1e-6)
    assert_close(fr.mixed(SLOPES, "lme4::sleepstudy").importance()["share"], [1])


def test_folds_of_entire_groups_predict_for_population(sleep):
    errors = [
        test.Reaction - fr.mixed(SLOPES, sleep.drop(test.index)).predict(test, random=False)
        for _, test in sleep.groupby("Subject")
    ]
    scores = fr.cross_validate(SLOPES, sleep, folds="Subject").iloc[0]
    assert_close(scores[["mse", "nobs"]], [np.mean(np.square(errors)), 180], 1e-6)


def test_level_without_rows_in_by_group_counts_as_new(sleep):
    new_data = sleep[75:85].assign(site="A")
    actual = fr.mixed(SLOPES, sleep, by="site").predict(new_data, interval="prediction")
    expected = fr.mixed(SLOPES, sleep[:80]).predict(new_data, interval="prediction")
    assert_close(actual, expected, 1e-5)


def test_second_factor_with_zero_variance_does_not_change_intervals(sleep):
    fit = fr.mixed(f"{INTERCEPTS} + (1 | f)", sleep)
    assert fit.is_singular
    expected = fr.mixed(INTERCEPTS, sleep).predict(interval="confidence")
    assert_close(fit.predict(interval="confidence"), expected, 1e-5)


def test_written_population_predictions_need_no_group_column(sleep, tmp_path):
    fit = fr.mixed(SLOPES, sleep)
    fit.write_predictions(sleep[["Days"]], tmp_path / "out.csv", random=False)
    assert_close(pd.read_csv(tmp_path / "out.csv")["fit"], fit.params @ [np.ones(180), sleep.Days])


def test_forecast_equals_prediction_of_future_rows(sleep):
    data = sleep.assign(t=np.arange(180))
    future = pd.DataFrame({"t": [180, 181], "Days": [1, 2], "Subject": [372, 999]})
    fit = fr.mixed(INTERCEPTS, data, time="t")
    expected = fit.predict(future, interval="prediction")
    assert_close(fit.forecast(future, interval="prediction"), expected)
    lagged_fit = fit.update(". ~ . + lag(Reaction)")
    intercept, slope, lag_slope = lagged_fit.params
    effect = lagged_fit.random_effects["Subject"].loc[372, "Intercept"]
    first = intercept + slope + lag_slope * data.Reaction.iloc[-1] + effect
    expected = [first, intercept + 2 * slope + lag_slope * first]
    assert_close(lagged_fit.forecast(future)["fit"], expected)
    with pytest.raises(fr.NotAvailableError, match="only for least squares"):
        lagged_fit.forecast(future, interval="prediction")


@pytest.mark.parametrize("is_loaded", [False, True])
def test_every_member_works_or_raises_formulareg_error(is_loaded, sleep, tmp_path):
    fit = fr.mixed(f"{SLOPES} + f", sleep)
    if is_loaded:
        fit.save(tmp_path / "model.json")
        fit = fr.load(tmp_path / "model.json")
    arguments = {
        **dict.fromkeys(["test", "term", "means", "pairs"], ("f",)),
        **dict.fromkeys(["bootstrap", "forecast"], (2,)),
        "save": (tmp_path / "copy.json",),
        "score": (sleep,),
        "write_predictions": (sleep, tmp_path / "out.csv"),
    }
    for name in {name for name in dir(fit) if name[0] != "_"} - {"plot", "report"}:
        with suppress(fr.FormulaRegError):
            if inspect.ismethod(member := getattr(fit, name)):
                member(*arguments.get(name, ()))
    with pytest.raises(fr.NotAvailableError, match="mixed models of statsmodels"):
        fit.to_statsmodels()
