"""Grouped fits with `by=`, against a separate formulareg or statsmodels fit of each group."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st
from support import SOLVERS, assert_close, make_regression_data, write_parquet_parts

import formulareg as fr


@pytest.mark.slow
@pytest.mark.parametrize("solver", SOLVERS)
def test_grouped_fit_matches_separate_fits_for_every_solver(solver, data, tmp_path):
    formula = "y ~ x + z" + " + (1 | g)" * (solver == "mixed")
    fit = fr.fit(formula, data, solver, by="h", weights="w")
    fit.save(tmp_path / "model.json")
    models = fit, fr.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(fit))
    for key, rows in data.groupby("h"):
        subset_fit = fr.fit(formula, rows, solver, weights="w")
        for model in models:
            assert_close(model.predict(data)[rows.index], subset_fit.fittedvalues, 1e-7)
            assert_close(
                [model.nobs[key], model.rsquared[key]], [subset_fit.nobs, subset_fit.rsquared]
            )
            assert str(model[key].summary()) == str(fit[key].summary())
        assert_close(fit[key].resid, subset_fit.resid, 1e-6, 1e-9)
        if solver not in ("lwlr", "lattice"):
            assert_close(fit.params.loc[key], subset_fit.params, 1e-7)
    assert "No. Groups" in str(fit.summary())
    for plot_kind in [None, *fit.charts()]:
        assert fit.plot(plot_kind).axes[0].has_data()


@settings(max_examples=25)
@given(
    st.integers(0, 999),
    st.sampled_from(["y ~ x * z", "y ~ 0 + x + z", "y ~ I(x + 1e4) + I((x + 1e4)**2)", "y ~ 1"]),
    st.sampled_from(["nonrobust", "HC3"]),
)
@pytest.mark.slow
def test_grouped_ols_matches_statsmodels(seed, formula, cov_type):
    data = make_regression_data(400, level_count=5, seed=seed)
    fit = fr.ols(formula, data, by=["g", "h"], weights="w", cov_type=cov_type)
    intervals = fit.predict(data, interval="prediction")
    for key, rows in data.groupby(["g", "h"]):
        expected = smf.wls(formula.replace("x + 1e4", "x"), rows, weights=rows.w).fit(
            "qr", cov_type, use_t=True
        )
        assert_close(fit.params.loc[key].iloc[-1], expected.params.iloc[-1], 1e-5)
        assert_close(fit.bse.loc[key].iloc[-1], expected.bse.iloc[-1], 1e-5)
        expected_bounds = expected.get_prediction(rows, weights=np.ones(len(rows))).conf_int(
            obs=True
        )
        assert_close(intervals.loc[rows.index, ["lower", "upper"]], expected_bounds, 1e-5, 1e-5)


@pytest.mark.parametrize("options", [{}, {"cluster": "firm"}, {"freq_weights": "w"}], ids=str)
def test_streamed_grouped_fit_matches_separate_fits(options, data, tmp_path):
    fit = fr.ols("y ~ x + h", write_parquet_parts(data, tmp_path), by="g", **options)
    for key, rows in data.groupby("g"):
        subset_fit = fr.ols("y ~ x + h", rows, **options)
        assert_close(fit.bse.loc[key], subset_fit.bse)
        assert_close(fit[key].anova(), subset_fit.anova())


def test_groups_share_fitted_transform_state(data):
    fit = fr.ols("y ~ scale(x)", data, by="z > median(z)")
    rows = data.assign(x=(data.x - data.x.mean()) / data.x.std())[data.z > data.z.median()]
    assert_close(fit.params.loc[True], smf.ols("y ~ x", rows).fit().params)
    assert_close(fit.predict(rows[:5].assign(x=data.x)), fit.fittedvalues[rows.index[:5]])
    assert_close(fit[True].update("y ~ w").params, smf.ols("y ~ w", rows).fit().params)


def test_failed_group_is_nan_and_reported(data):
    data.loc[:1, "h"] = "tiny"
    fit = fr.ols("y ~ x + z", data, by="h")
    assert fit.params.isna().all(axis=1).to_dict() == {"tiny": True} | dict.fromkeys("uvw", False)
    assert "No fit for h = tiny" in fit.notes[0]
    with pytest.warns(fr.FormulaRegWarning, match="2 rows of a group with no fit"):
        assert fit.predict(data).isna().sum() == 2
    with pytest.raises(fr.DataError, match="no group h = new"):
        fit.predict(data.assign(h="new"))
    assert fit.predict(data.assign(h="new"), unseen="missing").isna().all()
    assert "(" in str(fr.compare(dict(fit)))


def test_lags_and_smearing_are_computed_per_group(data):
    data = data.assign(t=data.groupby("h").cumcount(), y=np.exp(data.y / 4))
    fit = fr.ols("log(y) ~ lag(x)", data, by="h", time="t")
    expected = pd.concat(
        fr.ols("log(y) ~ lag(x)", rows, time="t").predict(rows, scale="original")
        for _, rows in data.groupby("h")
    )
    assert_close(fit.predict(data, scale="original"), expected.sort_index())


def test_grouped_cross_validation_matches_interaction_model(data):
    scores = fr.cross_validate("y ~ x", data, by="h")
    assert_close(scores, fr.cross_validate("y ~ x * h", data))
