"""Varying slopes. The oracles are the model with the slopes as terms, NumPy, and fixest 0.14."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special
from support import write_parquet_parts

import formulareg as fr

pytestmark = pytest.mark.filterwarnings("ignore::formulareg.FormulaRegWarning")

TERMS_BY_EFFECTS = {
    "g[t]": "C(g) + C(g):t",
    "g[t, u]": "C(g) + C(g):t + C(g):u",
    "g[[t]]": "C(g):t",
    "h + g[[t]]": "C(h) + C(g):t",
    "g[t] + t": "C(g) + C(g):t + C(t)",
    "g + h[scale(u)]": "C(g) + C(h) + C(h):u",
    "g[t] + h[t]": "C(g) + C(g):t + C(h) + C(h):t",
    "h^b[u] + g": "C(h):C(b) + C(h):C(b):u + C(g)",
}


def make_panel(level_count=8, period_count=20):
    rng = np.random.default_rng(1)
    g, t = np.divmod(np.arange(level_count * period_count), period_count)
    x, z, u, noise = rng.normal(size=(4, len(g)))
    eta = 0.5 * x + rng.normal(size=level_count)[g] * (t / period_count - 0.5)
    h, b, count, firm = rng.integers([0, 0, 1, 0], [3, 2, 4, 12], (len(g), 4)).T
    columns = {"g": g, "t": t, "x": x, "z": z, "u": u, "h": h, "b": b, "count": count, "firm": firm}
    return pd.DataFrame(columns).assign(
        y=eta + noise,
        poisson=rng.poisson(np.exp(eta + 1)),
        binomial=rng.binomial(1, special.expit(eta)),
    )


def fit_both_forms(effects, data, response="y", **options):
    return (
        fr.fit(f"{response} ~ x + z | {effects}", data, **options),
        fr.fit(f"{response} ~ x + z + {TERMS_BY_EFFECTS[effects]}", data, **options),
    )


def assert_same_inference(fit, expected):
    assert_allclose(fit.params, expected.params[["x", "z"]], rtol=1e-6)
    assert_allclose(fit.bse, expected.bse[["x", "z"]], rtol=1e-5)
    assert fit.df_resid == expected.df_resid


@pytest.mark.parametrize("effects", TERMS_BY_EFFECTS)
def test_least_squares_equals_the_model_with_terms(effects):
    data = make_panel()
    fit, expected = fit_both_forms(effects, data, weights="count")
    assert_same_inference(fit, expected)
    new_data = data.assign(u=data.u + 1, t=data.t[::-1].to_numpy())
    assert_allclose(
        fit.predict(new_data, interval="confidence"),
        expected.predict(new_data, interval="confidence"),
        atol=1e-8,
    )
    assert_same_inference(*fit_both_forms(effects, data, cov_type="HC3"))


@pytest.mark.parametrize(
    "options",
    [
        {"cov_type": "HC1", "freq_weights": "count"},
        {"cluster": "firm"},
        {"cov_type": "HAC", "maxlags": 2, "time": "t", "panel": "g"},
        {"cov_type": "DK", "maxlags": 2, "time": "t", "panel": "g"},
    ],
    ids=str,
)
def test_robust_errors_equal_those_of_the_model_with_terms(options):
    assert_same_inference(*fit_both_forms("g[t] + t", make_panel(), **options))


@pytest.mark.parametrize("effects", ["g[t] + t", "h + g[[t]]", "g + h[scale(u)]"])
@pytest.mark.parametrize("weights", [None, "count"])
def test_cr2_equals_that_of_the_model_with_terms(effects, weights):
    fit, expected = fit_both_forms(
        effects, make_panel(), cov_type="CR2", cluster="g", weights=weights
    )
    assert_same_inference(fit, expected)
    assert_allclose(fit.pvalues, expected.pvalues[["x", "z"]], rtol=1e-5)


@pytest.mark.parametrize("family", ["poisson", "binomial"])
@pytest.mark.parametrize("effects", ["g[t]", "h + g[[t]]"])
def test_glm_and_its_average_slopes_equal_the_model_with_terms(family, effects):
    data = make_panel()
    # The slope alone separates one level, and the intercept another.
    data.loc[data.g == 0, family] = 1 * (data.t > (9 if family == "binomial" else 18))
    data.loc[data.g == 1, family] = 0
    options = {"family": family, "bias_correction": False}
    fit, expected = fit_both_forms(effects, data, family, **options)
    assert_same_inference(fit, expected)
    assert_allclose(fit.predict(data), expected.predict(data), atol=1e-6)
    assert_allclose(fit.slopes("x")[["slope", "se"]], expected.slopes("x")[["slope", "se"]], 1e-5)


@pytest.mark.parametrize("effects", ["g[t] + t", "g[[t]]"])
def test_two_stage_least_squares_equals_the_model_with_terms(effects):
    data = make_panel().assign(z=lambda rows: rows.z + rows.u)
    fit = fr.ols(f"y ~ x | {effects} | z ~ u", data, cov_type="HC1")
    expected = fr.ols(f"y ~ x + {TERMS_BY_EFFECTS[effects]} | z ~ u", data, cov_type="HC1")
    assert_allclose(fit.params, expected.params[["z", "x"]])
    assert_allclose(fit.bse, expected.bse[["z", "x"]])
    assert_allclose(fit.predict(data), expected.predict(data))
    assert_allclose(fit.first_stage["z"].params["u"], expected.first_stage["z"].params["u"])


def test_levels_that_cannot_have_a_slope_reduce_the_rank():
    data = make_panel()
    data.loc[data.g == 0, "t"] = 7
    data = data[(data.g != 1) | (data.t < 1)]
    data = data[(data.g != 2) | (data.t < 2)]
    for effects in ("g[t]", "g[t, u]", "g[t] + t", "g[[t]]"):
        assert_same_inference(*fit_both_forms(effects, data))
    fit = fr.ols("y ~ x | g[t]", data)
    assert fit.fixed_effects["g[[t]]"].isna().tolist() == [True] + [False] * 6
    predictions = fit.predict(pd.DataFrame({"g": 0, "x": 0.0, "t": [7, 8]}))
    assert predictions.isna().tolist() == [False, True]


@pytest.mark.parametrize("effects", ["g[t] + h", "h + g[t]", "g[[t]] + h"])
def test_fixed_effects_reproduce_the_fitted_values(effects):
    data = make_panel()
    fit = fr.ols(f"y ~ x | {effects}", data)
    total = fit.params["x"] * data.x
    for name, values in fit.fixed_effects.items():
        total += data[name[0]].map(values) * (data.t if "[" in name else 1)
    assert_allclose(total, fit.fittedvalues, atol=1e-10)


def test_unseen_level_gets_the_average_line():
    fit = fr.ols("y ~ 1 | g[t]", make_panel())
    prediction = fit.predict(pd.DataFrame({"g": [99], "t": [30]}), unseen="average")
    effects = fit.fixed_effects
    assert_allclose(prediction, effects["g"].mean() + 30 * effects["g[[t]]"].mean())


@pytest.mark.parametrize(
    ("slopes", "origin"), [("t", 1.7e9), ("t", 1.7e12), ("t, I(t^2), I(t^3)", 2000)]
)
def test_origin_of_the_slope_variable_does_not_matter(slopes, origin):
    data = make_panel().assign(w=lambda rows: rows["count"] / 7)
    data.loc[data.g == 0, "t"] = 3
    fits = [
        fr.ols(f"y ~ x + z | g[{slopes}] + h", rows, weights="w")
        for rows in (data.assign(t=data.t + origin), data)
    ]
    assert_same_inference(*fits)


def test_resampling_equals_that_of_the_model_with_terms():
    data = make_panel()
    fit, expected = fit_both_forms("g[t] + h[t]", data)
    assert_allclose(fit.bootstrap(5)["se"], expected.bootstrap(5)["se"][["x", "z"]])
    scores = fr.cross_validate([fit, expected], data, folds=3).iloc[:, 0]
    assert_allclose(scores.iloc[0], scores.iloc[1])


@pytest.mark.parametrize("effects", ["g[t] + t", "g[[t]]"])
def test_streamed_and_saved_fit_equals_the_model_with_terms(effects, tmp_path):
    data = make_panel()
    fr.ols(f"y ~ x + z | {effects}", write_parquet_parts(data, tmp_path)).save(tmp_path / "m.json")
    fit, expected = fr.load(tmp_path / "m.json"), fit_both_forms(effects, data)[1]
    assert_same_inference(fit, expected)
    assert_allclose(fit.predict(data), expected.fittedvalues, atol=1e-9)


def test_update_keeps_and_merges_slopes():
    fit = fr.ols("y ~ x | g[t]", make_panel()).update(". ~ . + z | . + g[[u]] + h")
    assert fit.formula == "y ~ x + z | g[t, u] + h"


@pytest.mark.slow
def test_many_levels_equal_detrending_each_level():
    data = make_panel(100_000, 5)
    fit = fr.ols("y ~ x | g[t] + t", data.assign(t=data.t + 2000))
    trend = np.vander(np.arange(5), 2)
    x, y = (
        (values - values.mean(axis=0)) @ (np.eye(5) - trend @ np.linalg.pinv(trend))
        for values in data[["x", "y"]].to_numpy().T.reshape(2, -1, 5)
    )
    assert_allclose(fit.params["x"], (x * y).sum() / (x * x).sum())
    assert fit.df_resid == 500_000 - 200_000 - 3 - 1


def test_state_trends_match_fixest():
    formula = "I(1e4 * fatal / pop) ~ beertax + unemp | state[year] + year"
    fit = fr.ols(formula, "AER::Fatalities")
    assert_allclose(fit.params, [0.452602479454342, -0.0432588055007412], rtol=1e-6)
    assert_allclose(fit.ssr, 4.09005066223578, rtol=1e-6)
    assert_allclose(fit.update(cluster="state").bse, [0.2734784855385, 0.0179713280389], rtol=1e-6)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ g[t]", "give a fixed effect its slopes"),
        ("y ~ x | g[t][u]", "give a fixed effect its slopes"),
        ("y ~ x | g[h[t]]", "give a fixed effect its slopes"),
        ("y ~ x | g[t]:h[u]", "only one list of slopes"),
        ("y ~ x | g[y]", "response"),
        ("y ~ x | g[factor(h)]", "numeric"),
        ("y ~ x | g[log(t)]", "log"),
        ("y ~ 0 + x | g[[t]]", "intercept"),
    ],
)
def test_invalid_slopes_raise(formula, message):
    with pytest.raises(fr.FormulaError, match=message):
        fr.ols(formula, make_panel())


def test_operations_that_need_the_slopes_as_terms_raise():
    fit = fr.ols("y ~ x + C(h) | g[t]", make_panel())
    with pytest.raises(fr.NotAvailableError, match="absorbed slopes"):
        fit.means("h")
    with pytest.raises(fr.SettingError, match="slopes of t are absorbed"):
        fit.slopes("t")


def test_infinite_slope_variable_predicts_nan_with_a_warning():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"y": rng.normal(size=20), "z": rng.random(20), "g": [*"ab"] * 10})
    result = fr.ols("y ~ 1 | g[log(z)]", frame)
    with pytest.warns(fr.FormulaRegWarning, match="not finite in 1 row"):
        predictions = result.predict({"g": ["a", "b"], "z": [0, 0.5]})
    assert np.isnan(predictions).tolist() == [True, False]
