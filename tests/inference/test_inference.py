"""Robust covariances, ANOVA, linear hypotheses and slopes of least-squares fits.

The reference is statsmodels, R's car and sandwich packages, or an analytic derivative.
"""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from statsmodels.stats.anova import anova_lm
from support import MTCARS, README_FORMULA, assert_close, make_regression_data

import formulareg as fr

INTERACTION_FORMULA = "mpg ~ factor(cyl) * factor(am) + wt * factor(am) + hp"


@pytest.mark.parametrize("level_count", [4, 50])
@pytest.mark.parametrize("cov_type", ["HC0", "HC1", "HC2", "HC3", "HAC", "cluster"])
def test_robust_covariance_with_weights_and_missing_rows_matches_statsmodels(cov_type, level_count):
    data = make_regression_data(40_000 if cov_type == "HAC" else 600, level_count).assign(
        firm=lambda d: d.index % 97
    )
    data.loc[::11, "x"] = np.nan
    complete_rows = data.dropna()
    options = {"HAC": {"maxlags": 5}, "cluster": {"cluster": "firm"}}.get(cov_type, {})
    fit = fr.ols("y ~ x + g + z", data, weights="w", cov_type=cov_type, **options)
    cov_kwds = {"groups": complete_rows.firm} if cov_type == "cluster" else options
    # statsmodels omits the weights from its leverages, so scale the rows and use its OLS.
    y, x = (
        matrix.mul(np.sqrt(complete_rows.w), axis=0)
        for matrix in fr.design_matrices("y ~ x + g + z", data)
    )
    reference_fit = sm.OLS(y, x).fit(cov_type=cov_type, cov_kwds=cov_kwds, use_t=True)
    assert_close(fit.cov_params(), reference_fit.cov_params(), 1e-7, 1e-13)
    assert_close(fit.bse, reference_fit.bse, 1e-8)
    assert_close(fit.pvalues, reference_fit.pvalues, 1e-6)
    assert_close(fit.fvalue, reference_fit.f_test(np.eye(x.shape[1])[1:]).fvalue, 1e-7)
    level_restrictions = np.eye(x.shape[1])[2:-1]
    assert_close(fit.test("g")["F"], reference_fit.f_test(level_restrictions).fvalue, 1e-7)
    assert_close(
        fit.anova(2)["F"][:3],
        [reference_fit.tvalues["x"] ** 2, fit.test("g")["F"], reference_fit.tvalues["z"] ** 2],
        1e-7,
    )
    row = x.iloc[0].to_numpy() / np.sqrt(complete_rows.w.iloc[0])
    assert_close(
        fit.get_prediction(complete_rows[:1]).se_mean,
        [np.sqrt(row @ reference_fit.cov_params() @ row)],
        1e-8,
    )


def test_weighted_hac_and_hc2_match_r_sandwich(mtcars):
    assert_close(
        fr.ols("mpg ~ wt + hp", mtcars, weights="carb", cov_type="HAC", maxlags=3).bse,
        MTCARS["hac"],
    )
    assert_close(fr.ols("mpg ~ wt + hp", mtcars, weights="carb", cov_type="HC2").bse, MTCARS["hc2"])


@pytest.mark.parametrize("anova_type", [2, 3])
def test_anova_matches_car(mtcars, anova_type):
    table = fr.ols(INTERACTION_FORMULA, mtcars, weights="carb").anova(type=anova_type)
    for name, expected in MTCARS[f"type{anova_type}"].items():
        assert_close(table[name][:-1], expected, 1e-8)


@pytest.mark.parametrize("anova_type", [1, 2, 3])
def test_anova_with_absorbed_factor_matches_statsmodels(anova_type):
    data = make_regression_data(level_count=50)
    actual = fr.ols("y ~ h + g + x + x:h", data).anova(anova_type)
    expected = anova_lm(smf.ols("y ~ C(h, Sum) + g + x + x:C(h, Sum)", data).fit(), typ=anova_type)
    assert_close(actual[["df", "sum_sq", "F"]], expected[["df", "sum_sq", "F"]][-5:], 1e-8)


def test_anova_keeps_the_order_of_terms(small):
    assert_close(fr.ols("y ~ x + g", small).anova().loc["g", "sum_sq"], 0.3651, atol=5e-5)


def test_nested_anova_matches_statsmodels_and_rejects_incomparable_fits(data):
    formulas = ["y ~ x", "y ~ x + g", "y ~ poly(x, 3) + g + z"]
    expected = anova_lm(
        *(
            smf.ols(formula.replace("poly(x, 3)", "x + I(x**2) + I(x**3)"), data).fit()
            for formula in formulas
        )
    )
    assert_close(
        fr.anova(*(fr.ols(formula, data) for formula in formulas))["sum_sq"], expected["ss_diff"]
    )
    reduced_fit, full_fit = fr.ols("y ~ x", data), fr.ols("y ~ x + g", data, cov_type="HC1")
    assert_close(fr.anova(reduced_fit, full_fit)["F"].iloc[1], full_fit.test("g")["F"])
    mismatched_data_by_message = {
        "different rows": data[1:],
        "must have the same rows": data.assign(y=data.y[::-1].to_numpy()),
    }
    for message, mismatched_data in mismatched_data_by_message.items():
        with pytest.raises(fr.DataError, match=message):
            fr.anova(reduced_fit, fr.ols("y ~ x + z", mismatched_data))
    with pytest.raises(fr.DataError, match="must have the same rows"):
        fr.anova(fr.ols("y ~ x", data[1:]), fr.ols("y ~ x + z", data[:-1]))
    with pytest.raises(fr.DataError, match="not nested"):
        fr.anova(reduced_fit, fr.ols("y ~ z + g", data))


def test_nested_anova_on_common_rows_matches_statsmodels(data):
    data.loc[:20, "z"] = np.nan
    actual = fr.anova(fr.ols("y ~ x", data), fr.ols("y ~ x + z", data), common_rows=True)
    expected = anova_lm(
        *(smf.ols(formula, data.dropna()).fit() for formula in ("y ~ x", "y ~ x + z"))
    )
    assert_close(actual[["F", "pvalue"]], expected[["F", "Pr(>F)"]])


@pytest.mark.parametrize(
    "hypothesis",
    ["x = z", "x = 0.5, 2 * z + x:z = -1", "g[T.g001] - g[T.g002] = 0", "Intercept + x / 2 = 1"],
)
def test_linear_hypotheses_match_statsmodels(data, hypothesis):
    actual = fr.ols("y ~ x * z + g", data).test(hypothesis)
    expected = smf.ols("y ~ x * z + g", data).fit().f_test(hypothesis)
    assert_close(
        actual[["F", "pvalue", "df"]], [expected.fvalue, expected.pvalue, expected.df_num], 1e-8
    )


@pytest.mark.parametrize(
    ("hypothesis", "message"),
    [
        ("Radio / 0 = 1", "undefined"),
        ("Radoi = 0", "Radio"),
        ("poly(TV,3)[1] = 0", "aliased"),
        ("TV = 0, TV = 1", "contradicts"),
    ],
)
def test_invalid_hypotheses_raise_formula_error(marketing, hypothesis, message):
    with pytest.raises(fr.FormulaError, match=message):
        fr.ols(README_FORMULA, marketing).test(hypothesis)


def test_slopes_match_analytic_derivatives(data):
    formula = "y ~ x * z + I(x ** 2) + np.log(x) + g * z"
    fit, reference_fit = fr.ols(formula, data), smf.ols(formula, data).fit()
    for z, actual in fit.slopes("x", at={"z": [-1, 2]}).iterrows():
        contrast = pd.Series(
            {"x": 1, "x:z": z, "I(x ** 2)": 2 * data.x.mean(), "np.log(x)": (1 / data.x).mean()}
        )
        expected = reference_fit.t_test(contrast.reindex(reference_fit.params.index, fill_value=0))
        assert_close(actual[["slope", "se"]], [expected.effect.item(), expected.sd.item()], 1e-8)
    difference = reference_fit.predict(data.assign(g="g002")) - reference_fit.predict(
        data.assign(g="g000")
    )
    assert_close(fit.slopes("g").loc["g002 - g000", "slope"], difference.mean())
    assert_close(
        fr.ols("y ~ poly(x, 1) + offset(2 * x)", data).slopes("x")["slope"],
        [np.polyfit(data.x, data.y, 1)[0]],
        1e-8,
    )


def test_get_prediction_and_get_influence_match_statsmodels(data):
    fit, reference_fit = fr.ols("y ~ x + g", data), smf.ols("y ~ x + g", data).fit()
    assert_close(
        fit.get_prediction(data[:5]).summary_frame(0.1),
        reference_fit.get_prediction(data[:5]).summary_frame(0.1),
    )
    table = fit.get_influence().summary_frame()
    assert_close(table, reference_fit.get_influence().summary_frame()[table.columns], 1e-8)
    assert_close(
        fit.get_influence().cooks_distance, reference_fit.get_influence().cooks_distance, 1e-8
    )


def test_to_statsmodels_preserves_pvalues(marketing):
    fit = fr.ols(
        README_FORMULA, marketing.assign(c=marketing.index % 20), weights="Newspaper", cluster="c"
    )
    assert_close(fit.to_statsmodels().pvalues, fit.pvalues.dropna(), 1e-6)


@pytest.mark.parametrize("solver", ["ols", fr.Lasso(alpha=0.01), "lad"])
def test_importance_equals_rsquared_decrease_on_refit(data, solver):
    fit = fr.fit("y ~ x + z + g", data, solver)
    expected = [
        fit.rsquared - fr.fit(f"y ~ x + z + g - {term}", data, solver).rsquared for term in "xzg"
    ]
    table = fit.importance()
    assert_close(table["r2_lost"], expected, 1e-6)
    assert_close(table.loc["x", "standardized"], fit.params["x"] * data.x.std() / data.y.std())


def test_robust_type_2_and_type_3_without_an_intercept_match_car(mtcars):
    assert_close(
        fr.ols("mpg ~ wt * factor(cyl)", mtcars, cov_type="HC3").anova(2)["F"][:3],
        MTCARS["robust2"],
    )
    assert_close(
        fr.ols("mpg ~ 0 + factor(cyl) + factor(am)", mtcars).anova(3)["sum_sq"],
        MTCARS["type3_cells"],
    )


def test_robust_nested_anova_requires_column_subset(data):
    with pytest.raises(fr.SettingError, match="must be a subset"):
        fr.anova(fr.ols("y ~ x:h", data), fr.ols("y ~ x * h", data, cov_type="HC1"))


def test_clustering_by_model_factor_gives_nan_tests(data):
    assert np.isnan(fr.ols("y ~ g + x", data, cluster="g").fvalue)
    assert fr.ols("y ~ g", data, cluster="g").pvalues.isna().all()


def test_joint_tests_support_ill_conditioned_columns_and_multiple_terms(data):
    fit = fr.ols("y ~ t + I(t^2) + I(t^3)", data.assign(t=2000 + data.x))
    assert_close(
        fit.test("t = 0, I(t^2) = 0, I(t^3) = 0")["F"],
        smf.ols("y ~ x + I(x**2) + I(x**3)", data).fit().fvalue,
        1e-5,
    )
    expected = anova_lm(*(smf.ols(formula, data).fit() for formula in ("y ~ g", "y ~ g * h")))
    assert_close(fr.ols("y ~ g * h", data).test(["h", "h:g"])["F"], expected["F"][1])


def test_slopes_handle_skewed_variables_zeros_and_discontinuities(small):
    small = small.assign(x=[0, 1, 10, 100, 1e3, 1e4, 1e5, 1e6])
    fit = fr.ols("y ~ log(x + 1)", small)
    assert_close(fit.slopes("x")["slope"], [fit.params.iloc[1] * (1 / (small.x + 1)).mean()], 1e-7)
    with pytest.raises(fr.DataError, match="no finite derivative at x = 0"):
        fr.ols("y ~ sqrt(x)", small).slopes("x")
    discontinuous_fit = fr.ols("y ~ I(z * (z > 4))", small)
    assert_close(
        discontinuous_fit.slopes("z", at={"z": [4, 5]})["slope"],
        [0, discontinuous_fit.params.iloc[1]],
        1e-7,
    )
