"""Likelihood-ratio, F and multiple-comparison tests of mixed models, against R and brute force."""

import json

import numpy as np
import pytest
from scipy import stats
from support import ROOT, assert_close

import formulareg as fr

REFERENCE = json.loads((ROOT / "tests/reference/mixed_inference.json").read_text())
SLOPES, INTERCEPTS = "Reaction ~ Days + (Days | Subject)", "Reaction ~ Days + (1 | Subject)"
MACHINES = "score ~ Machine + (0 + Machine | Worker)"


@pytest.fixture(scope="module")
def sleep():
    return fr.read("lme4::sleepstudy").assign(w=1 + np.arange(1, 181) % 3)


@pytest.fixture(scope="module")
def unbalanced_oats():
    row_numbers = np.arange(1, 73)
    return fr.read("MASS::oats")[(row_numbers % 7 != 0) & (row_numbers > 3)]


def assert_matches_lme4(table, name, is_mixture):
    expected = REFERENCE["likelihood_ratio"][name]
    for column in ("llf", "aic", "bic"):
        assert_close(table[column], expected[column], 1e-7)
    df, pvalue = expected["df"], expected["pvalue"]
    if is_mixture:
        pvalue = (pvalue + stats.chi2.sf(expected["chi2"], df - 1)) / 2
    assert_close(table.iloc[1][["df", "chi2", "pvalue"]], [df, expected["chi2"], pvalue], 1e-4, 0)


@pytest.mark.parametrize(
    ("name", "reduced_formula", "is_mixture"),
    [
        ("fixed", "Reaction ~ 1 + (Days | Subject)", False),
        ("slope", INTERCEPTS, True),
        ("correlation", "Reaction ~ Days + (Days || Subject)", False),
    ],
)
def test_likelihood_ratio_matches_lme4(name, reduced_formula, is_mixture, sleep):
    table = fr.anova(fr.mixed(SLOPES, sleep), fr.mixed(reduced_formula, sleep))
    assert list(table.index) == [reduced_formula, SLOPES]
    assert_matches_lme4(table, name, is_mixture)
    assert ("refitted by maximum likelihood" in str(table)) == (name == "fixed")


@pytest.mark.parametrize(
    ("name", "term"),
    [("compound_symmetry", "(1 | Worker/Machine)"), ("several_variances", "(1 | Worker)")],
)
def test_restricted_covariance_is_nested_in_unstructured_covariance(name, term):
    fits = (fr.mixed(text, "nlme::Machines") for text in (f"score ~ Machine + {term}", MACHINES))
    table = fr.anova(*fits)
    assert_matches_lme4(table, name, is_mixture=False)
    assert ("conservative" in str(table)) == (name == "several_variances")


def test_weighted_ols_against_mixed_model_matches_lme4(sleep):
    fits = fr.ols("Reaction ~ 1", sleep, weights="w"), fr.mixed(INTERCEPTS, sleep, weights="w")
    assert_matches_lme4(fr.anova(*fits), "ols", is_mixture=True)


def test_ols_with_same_fixed_effects_matches_ranova(sleep):
    expected = REFERENCE["likelihood_ratio"]["ols_reml"]
    table = fr.anova(fr.ols("Reaction ~ Days", sleep), fr.mixed(INTERCEPTS, sleep))
    assert_close(table["llf"], expected["llf"], 1e-8)
    assert_close(table["pvalue"].iloc[1], stats.chi2.sf(expected["chi2"], 1) / 2, 1e-5, 0)


def test_reml_test_does_not_depend_on_units_of_fixed_effects(sleep):
    reduced = fr.mixed("Reaction ~ I(24 * Days) + (1 | Subject)", sleep)
    statistic = fr.anova(reduced, fr.mixed(SLOPES, sleep))["chi2"].iloc[1]
    assert_close(statistic, REFERENCE["likelihood_ratio"]["slope"]["chi2"], 1e-6)


def test_zero_variance_has_pvalue_of_one():
    fits = (
        fr.ols("Yield ~ 1", "lme4::Dyestuff2"),
        fr.mixed("Yield ~ (1 | Batch)", "lme4::Dyestuff2"),
    )
    assert fr.anova(*fits).iloc[1][["chi2", "pvalue"]].tolist() == [0, 1]


def test_group_with_unique_labels_is_nested_in_hierarchy():
    data = fr.read("MASS::oats").assign(plot=lambda data: data.B + data.V)
    formulas = "Y ~ N + (1 | plot)", "Y ~ N + (1 | B/plot)"
    reduced, full = (fr.mixed(formula, data) for formula in formulas)
    expected = stats.chi2.sf(2 * (full.llf - reduced.llf), 1) / 2
    assert_close(fr.anova(reduced, full)["pvalue"].iloc[1], expected)


@pytest.mark.parametrize(
    ("first_formula", "second_formula"),
    [
        ("Reaction ~ w + (1 | Subject)", SLOPES),
        ("Reaction ~ Days + (1 | w)", SLOPES),
        ("Reaction ~ Days + (0 + w | Subject)", SLOPES),
        (SLOPES, "Reaction ~ Days + w + I(Days^2) + (Days || Subject)"),
        ("Reaction ~ Days + w + (1 | Subject)", SLOPES),
    ],
)
def test_models_that_are_not_nested_are_rejected(first_formula, second_formula, sleep):
    with pytest.raises(fr.DataError, match="is not nested in"):
        fr.anova(fr.mixed(first_formula, sleep), fr.mixed(second_formula, sleep))


def test_fits_without_common_likelihood_are_rejected(sleep):
    fit = fr.mixed(SLOPES, sleep)
    for other, message in [
        (fr.mixed(INTERCEPTS, sleep[1:]), "different rows"),
        (fr.mixed(INTERCEPTS, sleep, weights="w"), "same rows, response and weights"),
        (fr.ols("log(Reaction) ~ Days", sleep), "same rows, response and weights"),
        (fr.ols("Reaction ~ Days", sleep, cluster="Subject"), "robust standard errors"),
        (fr.fit("Reaction ~ Days", sleep, "lad"), "not with the lad fit"),
        (fr.glm("Reaction ~ Days", sleep, family="gamma"), "same family"),
    ]:
        with pytest.raises(fr.FormulaRegError, match=message):
            fr.anova(other, fit)


def test_common_rows_equals_test_on_complete_rows(sleep):
    data = sleep.assign(z=sleep.w.mask(sleep.index % 9 == 0))
    formulas = INTERCEPTS, f"{INTERCEPTS} + z"
    actual = fr.anova(*(fr.mixed(formula, data) for formula in formulas), common_rows=True)
    assert_close(actual, fr.anova(*(fr.mixed(formula, data.dropna()) for formula in formulas)))


@pytest.mark.parametrize("anova_type", [1, 2, 3])
def test_unbalanced_anova_matches_lmertest(anova_type, unbalanced_oats):
    table = fr.mixed("Y ~ N * V + (1 | B/V)", unbalanced_oats).anova(anova_type)
    for column, expected in REFERENCE["anova"][anova_type - 1].items():
        assert_close(table[column], expected, 1e-3 if column == "pvalue" else 1e-4, 1e-12)


def test_tukey_pairs_match_emmeans(unbalanced_oats):
    table = fr.mixed("Y ~ N + V + (1 | B/V)", unbalanced_oats).pairs("V")
    for column in ("se", "pvalue", "lower"):
        assert_close(table[column], REFERENCE["tukey"][column], 1e-4)


def test_dunnett_pairs_use_df_of_each_contrast(unbalanced_oats):
    # emmeans truncates the df to integers, so only its df are the reference.
    fit = fr.mixed("Y ~ N + V + (1 | B/V)", unbalanced_oats)
    table = fit.pairs("V", adjust="dunnett")
    correlations = (fit.cov_params() / np.outer(fit.bse, fit.bse)).iloc[-2:, -2:]
    critical_values = (table["upper"] - table["difference"]) / table["se"]
    for index, df in enumerate(REFERENCE["dunnett"]["df"]):
        distribution = stats.multivariate_t(shape=correlations.to_numpy().copy("C"), df=df, seed=0)
        for t, expected in [
            table[["t", "pvalue"]].iloc[index],
            (critical_values.iloc[index], 0.05),
        ]:
            bounds = np.full(2, abs(t))
            coverage = distribution.cdf(bounds, lower_limit=-bounds, maxpts=200_000)
            assert_close(1 - coverage, expected, 0, 3e-5)


def test_nonlinear_test_uses_df_of_its_gradient(unbalanced_oats):
    fit = fr.mixed("Y ~ N + V + (1 | B/V)", unbalanced_oats)
    ratio = fit.params["V[T.Victory]"] / fit.params["Intercept"]
    actual = fit.test("`V[T.Victory]` / Intercept = 0")["df_resid"]
    assert_close(actual, fit.test(f"`V[T.Victory]` - ({ratio}) * Intercept = 0")["df_resid"], 1e-6)


@pytest.mark.parametrize("name", ["sleepstudy", "oats"])
def test_variance_shares_and_intervals_match_performance_and_nlme(name, sleep, unbalanced_oats):
    arguments = {"sleepstudy": (SLOPES, sleep), "oats": ("Y ~ N * V + (1 | B/V)", unbalanced_oats)}
    fit = fr.mixed(*arguments[name])
    for attribute, expected in REFERENCE["shares"][name].items():
        assert_close(getattr(fit, attribute), expected, 1e-5)
    intervals = fit.variance_components[["lower", "estimate", "upper"]]
    assert_close(intervals, REFERENCE["intervals"][name], 1e-3, 1e-3)
