"""Degrees of freedom, means and standard errors with fixed effects.

The reference is statsmodels on explicit dummy variables, or a closed form.
"""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import linalg
from support import assert_close, make_glm_data, make_regression_data

import formulareg as fr


def make_nested_panel(unit_count=100):
    """Return a balanced four-year panel with two units nested in each state."""
    rng, row_count = np.random.default_rng(0), 4 * unit_count
    data = pd.DataFrame({"unit": np.arange(row_count) // 4, "year": np.arange(row_count) % 4})
    x, noise = rng.normal(size=(2, row_count))
    return data.assign(state=data.unit // 2, cohort=data.unit % 7 + data.year, x=x, y=x + noise)


@pytest.mark.parametrize(
    "fixed_effects",
    [
        "unit + state:year",
        "unit + state",
        "unit + state + year",
        "unit + year + cohort + state:year",
    ],
)
def test_degrees_of_freedom_use_rank_of_fixed_effects(fixed_effects):
    data = make_nested_panel()
    level_codes = (data.groupby(term.split(":")).ngroup() for term in fixed_effects.split(" + "))
    x = np.column_stack([data.x, *map(pd.get_dummies, level_codes)]).astype(float)
    x = np.c_[data.x, linalg.orth(x[:, 1:], 1e-9)]
    fit, expected = fr.ols(f"y ~ x | {fixed_effects}", data), sm.OLS(data.y, x).fit()
    assert_close([fit.df_resid, fit.bse["x"]], [expected.df_resid, expected.bse.iloc[0]])


def test_large_three_way_fixed_effects_use_rank_upper_bound_with_note():
    data = make_nested_panel(2000)
    fit = fr.ols("y ~ x | state:year + unit + state", data)
    # Each state contributes (2 - 1) * (4 - 1) degrees of freedom, and the slope uses one.
    assert fit.df_resid == 1000 * 3 - 1
    assert "upper bound" not in " ".join(fit.notes)
    larger_fit = fr.ols("y ~ x | state:year + unit + state", make_nested_panel(2100))
    assert larger_fit.df_resid == 1050 * 3 - 1
    assert "upper bound" in " ".join(larger_fit.notes)


@pytest.mark.parametrize("formula", ["y ~ h + g", "y ~ h | g"])
def test_averages_over_levels_use_prior_weights(formula):
    data = make_glm_data("poisson", row_count=2000, level_count=40)
    data["y"] *= 1 + data.g.factorize()[0]
    expected = smf.glm(
        "y ~ 0 + g + h", data, family=sm.families.Poisson(), var_weights=data.w
    ).fit()
    fit, level_effects = fr.glm(formula, data, "poisson", weights="w"), expected.params[:40]
    assert_close(fit.means("h")["mean"].iloc[0], np.exp(level_effects.mean()), 1e-7)
    mean_effect = np.average(level_effects, weights=data.groupby("g").w.sum())
    assert_close(
        fit.predict({"h": ["u"], "g": ["new"]}, unseen="average"), np.exp(mean_effect), 1e-7
    )


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC0"])
def test_marginal_effect_standard_error_includes_fixed_effects(cov_type):
    data = make_glm_data("poisson", level_count=10)
    expected = smf.glm("y ~ g + z", data, family=sm.families.Poisson()).fit(
        cov_type=cov_type, tol=1e-12
    )
    margins = expected.get_margeff()
    actual = fr.glm("y ~ z | g", data, "poisson", cov_type=cov_type).slopes("z")
    assert_close(
        actual[["slope", "se"]].iloc[0], [margins.margeff[-1], margins.margeff_se[-1]], 1e-6
    )


@pytest.mark.parametrize("fixed_effects", ["unit + year", "unit + state:year"])
@pytest.mark.parametrize("treated_count", [1, 3])
def test_single_treated_cluster_has_nan_clustered_standard_error(treated_count, fixed_effects):
    data = make_nested_panel(30)
    data["treated"] = data.unit.isin([0, 2, 4][:treated_count]) & (data.year > 1)
    standard_errors = fr.ols(f"y ~ treated + x | {fixed_effects}", data, cluster="unit").bse
    assert standard_errors.isna().tolist() == [treated_count == 1, False]


def test_single_treated_row_has_nan_robust_standard_error():
    data = make_nested_panel(30).assign(treated=lambda d: d.index == 5)
    standard_errors = fr.ols("y ~ treated + x | unit + year", data, cov_type="HC1").bse
    assert standard_errors.isna().tolist() == [True, False]


def test_two_way_clustered_standard_errors_are_scale_invariant():
    data = make_regression_data(120, seed=1).assign(
        a=lambda d: d.index % 5, b=lambda d: d.index // 30
    )
    fits = [
        fr.ols("y ~ x + z + w + h | g", data.assign(z=data.z * scale), cluster=["a", "b"])
        for scale in (1, 1e4)
    ]
    assert "not positive semidefinite" in " ".join(fits[0].notes)
    assert_close(fits[1].bse.drop("z"), fits[0].bse.drop("z"))


def test_negative_binomial_rejects_too_few_rows_per_level():
    with pytest.raises(fr.DataError, match=r'2\.0 rows per level.*theta.*poisson.*cluster="g"'):
        fr.glm(
            "y ~ x | g", make_glm_data("negative_binomial", level_count=200), "negative_binomial"
        )


def test_declared_reference_level_is_aliased():
    data = make_nested_panel().assign(treat=lambda d: d.unit % 2)
    dummies = " + ".join(f"I(treat * (year == {year}))" for year in (0, 2, 3))
    expected = smf.ols(f"y ~ C(unit) + C(year) + {dummies}", data).fit().params[-3:]
    for formula_suffix in ("| unit + year", "+ C(unit) + factor(year)"):
        fit = fr.ols(f"y ~ treat:C(year, ref=1) {formula_suffix}", data)
        assert_close(fit.params.filter(like="treat"), [np.nan, *expected])


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ w + h | firm + h", {}, "not instruments"),
        ("y ~ w | z", {}, "must be discrete"),
        ("y ~ x + h | 1", {"solver": "glm", "family": "poisson"}, "excess zeros"),
        ("y ~ x + h | h", {"solver": "glm", "family": "negative_binomial"}, "excess zeros"),
    ],
)
def test_iv_and_zero_inflated_formulas_raise_formula_error(formula, options, message):
    with pytest.raises(fr.FormulaError, match=message):
        fr.fit(formula, make_glm_data("poisson"), **options)


def test_factor_allows_non_integer_fixed_effect_levels(data):
    assert_close(fr.ols("y ~ x | factor(w / 2)", data).params, fr.ols("y ~ x | w", data).params)
