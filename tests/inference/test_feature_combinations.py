"""Combinations of families, weights, groups, time indices and smooths.

The reference is R, statsmodels, a closed form or an equivalent fit.
"""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from support import assert_close, make_glm_data, make_regression_data

import formulareg as fr


def test_anova_uses_f_test_with_estimated_dispersion(mtcars):
    reduced_fit, full_fit = (
        fr.glm(formula, mtcars, "gamma") for formula in ("mpg ~ wt", "mpg ~ wt + hp")
    )
    expected = 0.0005826  # R 4.5: anova(glm(mpg ~ wt + hp, Gamma("log"), mtcars))
    assert_close(
        [full_fit.anova().loc["hp", "pvalue"], fr.anova(reduced_fit, full_fit)["pvalue"].iloc[1]],
        expected,
        1e-3,
    )


def test_interval_is_clipped_to_link_domain():
    data = pd.DataFrame({"x": range(8), "y": [1.2, 0.6, 2.1, 0.9, 3.5, 1.4, 2.2, 14.0]})
    fit = fr.glm("y ~ x", data, "gamma", "inverse")
    link_interval = fit.predict({"x": [7]}, interval="confidence", scale="link").iloc[0]
    assert link_interval["lower"] < 0
    expected = [1 / link_interval["upper"], np.inf]
    assert_close(fit.predict({"x": [7]}, interval="confidence").iloc[0, 1:], expected)
    assert_close(fit.means("x", at={"x": [7]})[["lower", "upper"]].iloc[0], expected)
    poisson_fit = fr.glm("y ~ x", {"x": [0, 0, 1, 1], "y": [0, 1, 5, 6]}, "poisson", "identity")
    assert poisson_fit.predict({"x": [0]}, interval="confidence")["lower"].iloc[0] == 0


def test_fractional_weights_of_a_binary_response_are_not_trials():
    data = make_glm_data("binomial").assign(v=lambda d: 20 + np.sqrt(d.x))
    reference_model = smf.glm("y ~ z", data, family=sm.families.Binomial(), var_weights=data.v)
    fit = fr.glm("y ~ z", data, "binomial", weights="v")
    assert_close(
        fit.bse, reference_model.fit(cov_type="HC0", tol=1e-12).bse * (400 / 398) ** 0.5, 1e-6
    )
    assert "HC1" in " ".join(fit.notes)
    assert_close(fit.update(cov_type="nonrobust").bse, reference_model.fit(tol=1e-12).bse, 1e-6)
    assert fit.update(weights="w").cov_type == "nonrobust"


@pytest.mark.parametrize(
    ("solver", "formula"), [("stepwise", "y ~ z + w + g"), ("gam", "y ~ s(z) + g")]
)
def test_fit_is_invariant_to_survey_weight_scale(solver, formula):
    data = make_glm_data("binomial")
    weighted_fit = fr.fit(formula, data.assign(v=30.5), solver, family="binomial", weights="v")
    assert_close(
        weighted_fit.params, fr.fit(formula, data, solver, family="binomial").params, 1e-6, 1e-9
    )


def test_a_saturated_table_has_woolfs_standard_error():
    data = {"arm": ["a", "b"], "ill": [12, 25], "well": [88, 75]}
    binomial_fit = fr.glm("cbind(ill, well) ~ arm", data, "binomial")
    expected = [np.log(25 / 75 / (12 / 88)), np.sqrt(1 / 12 + 1 / 88 + 1 / 25 + 1 / 75)]
    assert_close([binomial_fit.params.iloc[1], binomial_fit.bse.iloc[1]], expected, 1e-7)
    poisson_fit = fr.glm("ill ~ arm + offset(log(well))", data, "poisson")
    assert_close(poisson_fit.bse.iloc[1], np.sqrt(1 / 12 + 1 / 25), 1e-7)
    assert "arm[T.b]" in str(binomial_fit.summary()) + str(poisson_fit.summary())


@pytest.mark.parametrize(
    ("solver", "settings"),
    [
        ("lad", {"quantile": 0.9}),
        ("lad", {"by": "h"}),
        ("huber", {}),
        ("minimax", {}),
        ("lwlr", {"robust": True}),
    ],
)
def test_smearing_is_skipped_for_non_mean_estimators(solver, settings, data):
    fit = fr.fit("log(y + 9) ~ x", data, solver, **settings)
    assert_close(fit.predict(data, scale="original"), np.exp(fit.predict(data)) - 9)


@pytest.mark.parametrize("solver", ["ols", "ridge", "lasso", "stepwise", "huber", "gd"])
def test_group_without_reference_level_has_nan_params_but_predicts(solver):
    data = pd.DataFrame({"site": list("AAABB") * 40, "g": list("pqrqr") * 40})
    data["y"] = data.g.map({"p": 0, "q": 5, "r": 10}) + np.sin(data.index) / 10
    fit = fr.fit("y ~ g", data, solver, by="site")
    assert fit.params.isna().to_numpy().tolist() == [[False] * 3, [True] * 3]
    with pytest.warns(fr.FormulaRegWarning, match="not estimable"):
        assert_close(fit.predict({"site": ["B"] * 3, "g": list("pqr")}), [np.nan, 5, 10], 0, 0.1)
    with pytest.warns(fr.FormulaRegWarning, match="not estimable"):
        assert_close(fit["B"].means("g")["mean"], [np.nan, 5, 10], 0, 0.1)


@pytest.mark.parametrize(
    ("frequency", "date_format", "next_time"),
    [
        ("MS", "%Y%m", 202401),
        ("MS", "%Y%m%d", 20240101),
        ("D", "%Y%m%d", 20231202),
        ("W-FRI", "%G%V", 202349),
    ],
)
def test_integer_times_are_parsed_as_dates(frequency, date_format, next_time):
    dates = pd.date_range(end="2023-12-01", periods=70, freq=frequency)
    data = make_regression_data(70).assign(date=dates, t=dates.strftime(date_format).astype(int))
    fit, expected = (
        fr.ols("y ~ lag(y)", data, time=time_column, cov_type="HAC")
        for time_column in ("t", "date")
    )
    assert_close(fit.coef_table(), expected.coef_table())
    assert fit.forecast(1).index[0] == next_time
    assert "Read the integers" in " ".join(fit.notes)


def test_integer_times_distinguish_quarters_from_regular_steps():
    data = make_regression_data(40).assign(
        t=[10 * year + quarter for year in range(2010, 2020) for quarter in range(1, 5)]
    )
    quarterly_fit = fr.ols("y ~ lag(y)", data, time="t")
    assert (quarterly_fit.nobs, quarterly_fit.forecast(1).index[0]) == (39, 20201)
    regular_step_fit = fr.ols("y ~ lag(y)", data.assign(t=200_001 + np.arange(40) * 5), time="t")
    assert (regular_step_fit.nobs, regular_step_fit.forecast(1).index[0]) == (39, 200_201)


def test_hac_treats_irregular_times_as_consecutive(data):
    times = np.cumsum(np.random.default_rng(0).integers(1, 5000, len(data)))
    fit = fr.ols("y ~ x", data.assign(t=times), time="t", cov_type="HAC", maxlags=3)
    expected = smf.ols("y ~ x", data).fit(cov_type="HAC", cov_kwds={"maxlags": 3})
    assert_close(fit.bse, expected.bse)


def test_polynomial_contrasts_of_strings_require_level_order():
    with pytest.raises(fr.FormulaError, match="levels="):
        fr.ols("breaks ~ C(tension, Poly)", "datasets::warpbreaks")
    fit = fr.ols("breaks ~ C(tension, Poly, levels=['L', 'M', 'H'])", "datasets::warpbreaks")
    assert_close(fit.params.iloc[1], -10.410, 1e-4)  # R: lm(breaks ~ ordered(tension), warpbreaks)


def test_monotone_lattice_supports_imputation(data):
    data = data.assign(x=data.x.mask(data.index % 7 == 0))
    fit = fr.lattice("y ~ x", data, monotone={"x": "increasing"}, missing="impute")
    assert fit.nobs == len(data)
    assert fit.predict({"x": np.linspace(0, 10, 50)}).diff().min() >= -1e-12


@pytest.mark.parametrize(
    "formula",
    ["y ~ s(x) + s(z) + te(x, z)", "y ~ te(x, z) + s(z) + s(x)", "y ~ h + s(x) + s(x, by=h)"],
)
def test_shared_linear_component_is_assigned_to_lowest_order_smooth(formula, data):
    data = data.assign(y=data.x / 2 + np.random.default_rng(1).normal(size=len(data)))
    fit = fr.gam(formula, data)
    pvalues = fit.anova()["pvalue"]
    assert pvalues["s(x)"] < 1e-10
    assert pvalues.drop("s(x)").min() > 0.01
    relabeled_fit = fr.gam(formula, data.assign(h=data.h.map({"u": "c", "v": "a", "w": "b"})))
    assert_close(relabeled_fit.anova(), fit.anova(), 1e-2, 1e-9)
    x, smooth_values = fit.plot("smooths", "s(x)").axes[0].lines[0].get_data()
    assert_close(np.polyfit(x, smooth_values, 1)[0], smf.ols("y ~ x", data).fit().params["x"], 0.05)


def test_parametric_term_keeps_linear_component_shared_with_smooth(data):
    data = data.assign(y=data.x / 2 + np.random.default_rng(1).normal(size=len(data)))
    pvalues = fr.gam("y ~ x + s(x)", data).anova()["pvalue"]
    assert pvalues["x"] < 1e-10 < 0.01 < pvalues["s(x)"]
