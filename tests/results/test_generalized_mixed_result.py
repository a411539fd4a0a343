"""Inference from generalized mixed models, against glmmTMB, emmeans and performance."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from support import ROOT, assert_close, write_parquet_parts

import formulareg as fr

EXPECTED = json.loads((ROOT / "tests/reference/glmm_inference.json").read_text())
# For each family, the data, the formula without random effects, and the grouping factor.
MODELS = {
    "binomial": ("lme4::cbpp", "cbind(incidence, size - incidence) ~ factor(period)", "herd"),
    "gamma": ("lme4::sleepstudy", "Reaction ~ Days", "Subject"),
    "negative_binomial": ("lme4::grouseticks", "TICKS ~ factor(YEAR)", "BROOD"),
}


@pytest.fixture(scope="module")
def fits():
    return {
        family: fr.mixed(f"{formula} + (1 | {group})", data, family)
        for family, (data, formula, group) in MODELS.items()
    }


@pytest.fixture
def herds():
    return fr.read("lme4::cbpp")


def test_summary_names_family_and_has_no_t_tests(fits):
    text = str(fits["negative_binomial"].summary())
    assert all(
        word in text for word in ("negative_binomial", "Link:", "Laplace", "Theta:", "P>|z|")
    )
    assert "Satterthwaite" not in text
    assert "Dispersion:" in str(fits["gamma"].summary())
    assert "odds ratio" in str(fits["binomial"].summary(exponentiate=True))


def test_theta_and_dispersion_match_glmmtmb(fits):
    assert_close(fits["negative_binomial"].theta, EXPECTED["negative_binomial"]["theta"], 1e-4)
    assert_close(fits["gamma"].scale, EXPECTED["gamma"]["scale"], 1e-4)


# For counts, performance takes the mean from a refitted null model instead of the sample.
@pytest.mark.parametrize(
    ("family", "atol"), [("binomial", 1e-4), ("gamma", 1e-4), ("negative_binomial", 0.01)]
)
def test_icc_and_rsquared_match_performance(fits, family, atol):
    fit = fits[family]
    actual = [fit.icc, fit.rsquared_marginal, fit.rsquared_conditional]
    assert_close(actual, EXPECTED[family]["partition"], atol=atol)


def test_anova_matches_wald_statistic_of_glmmtmb(fits):
    table, chi2 = fits["binomial"].anova(), EXPECTED["binomial"]["wald_chi2"]
    assert list(table) == ["df", "chi2", "pvalue"]
    assert_close(table.iloc[0], [3, chi2, stats.chi2.sf(chi2, 3)], 1e-3)


@pytest.mark.parametrize("family", MODELS)
def test_likelihood_ratio_against_glm_matches_glmmtmb(fits, family):
    data, formula, _ = MODELS[family]
    table, expected = (
        fr.anova(fr.glm(formula, data, family), fits[family]),
        EXPECTED[family]["test"],
    )
    assert_close(table["llf"], expected["llf"], atol=1e-5)
    assert_close(table["pvalue"].iloc[1], stats.chi2.sf(expected["chi2"], 1) / 2, 1e-3)


def test_likelihood_ratio_rejects_different_quadrature(fits):
    reduced = fr.mixed(
        "cbind(incidence, size - incidence) ~ (1 | herd)", "lme4::cbpp", "binomial", quadrature=9
    )
    with pytest.raises(fr.SettingError, match=r"quadrature, \[1, 9\]"):
        fr.anova(reduced, fits["binomial"])


def test_means_match_emmeans(fits):
    expected = pd.DataFrame(EXPECTED["binomial"]["means"]).drop(columns="df")
    assert_close(fits["binomial"].means("period"), expected, 1e-3)


# glmmTMB differentiates the modes in the variances too, which widens a known group's interval.
@pytest.mark.parametrize(("key", "rtol"), [("population", 1e-3), ("known", 0.08)])
def test_confidence_intervals_match_glmmtmb(fits, herds, key, rtol):
    expected, options = (
        EXPECTED["binomial"][key],
        {"interval": "confidence", "random": key == "known"},
    )
    table = fits["binomial"].predict(herds[:6], scale="link", **options)
    assert_close(table["fit"], expected["fit"], 1e-4)
    assert_close((table["upper"] - table["fit"]) / stats.norm.ppf(0.975), expected["se.fit"], rtol)
    assert_close(fits["binomial"].predict(herds[:6], **options), special.expit(table))


def test_slopes_average_predictions_over_fitted_groups(fits):
    fit, data = fits["gamma"], fr.read("lme4::sleepstudy")
    assert_close(fit.slopes("Days")["slope"], [fit.params["Days"] * fit.predict(data).mean()], 1e-6)


def test_separated_level_has_likelihood_ratio_test_but_no_wald_test(herds):
    herds["incidence"] *= herds.period.astype(int) != 4
    formula = "cbind(incidence, size - incidence) ~ factor(period) + (1 | herd)"
    fit = fr.mixed(formula, herds, "binomial")
    is_separated = herds.period.astype(int) == 4
    subset_fit, reduced = (
        fr.mixed(formula, herds[~is_separated], "binomial"),
        fit.update(". ~ . - factor(period)"),
    )
    assert_close(fit.params, [*subset_fit.params, np.nan], 1e-4)
    assert (fit.fittedvalues[is_separated] == 0).all()
    assert np.isnan([fit.anova()["pvalue"].item(), fit.rsquared_marginal]).all()
    test = fr.anova(reduced, fit).iloc[1]
    assert_close(test[["df", "chi2"]], [3, 2 * (subset_fit.llf - reduced.llf)], 1e-6)


@pytest.mark.slow
def test_bootstrap_quartiles_match_r(fits):
    table = fits["binomial"].bootstrap(150, alpha=0.5)
    expected = np.array(EXPECTED["binomial"]["quartiles"])
    # The Monte Carlo error of a quartile is 0.09 interquartile ranges.
    errors = (table[["lower", "upper"]].to_numpy().T - expected) / np.diff(expected, axis=0)
    assert np.abs(errors).max() < 0.3


@pytest.mark.parametrize("family", ["gamma", "negative_binomial"])
def test_bootstrap_errors_are_near_wald_errors(fits, family):
    assert_close(fits[family].bootstrap(40)["se"][:-1], fits[family].bse, 0.35)


@pytest.mark.slow
def test_bootstrap_of_files_equals_that_of_frame(herds, tmp_path):
    formula = "incidence ~ factor(period) + offset(log(size)) + (1 | herd)"
    streamed, in_memory = (
        fr.mixed(formula, data, "poisson").bootstrap(2)
        for data in (write_parquet_parts(herds, tmp_path), herds)
    )
    assert_close(streamed, in_memory, 1e-4, 1e-6)


def test_bootstrap_omits_error_of_often_separated_coefficient(herds):
    herds["incidence"] = herds.incidence.where(herds.period.astype(int) != 4, herds.index == 3)
    herds["incidence"] = herds.incidence.astype(int)
    fit = fr.mixed("incidence ~ factor(period) + (1 | herd)", herds, "poisson")
    table = fit.bootstrap(20)
    assert table["se"].isna().tolist() == [False, False, False, True, False]
    assert "separation" in str(table)


def test_bootstrap_rejects_weights_that_define_no_distribution():
    fit = fr.mixed(
        "Reaction ~ (1 | Subject)",
        fr.read("lme4::sleepstudy").eval("w = Days + 1"),
        "gamma",
        weights="w",
    )
    with pytest.raises(fr.FormulaRegError, match="freq_weights"):
        fit.bootstrap(5)


def test_gam_with_random_effects_rejects_row_bootstrap():
    fit = fr.gam("Reaction ~ s(Days, k=4) + (1 | Subject)", "lme4::sleepstudy")
    with pytest.raises(fr.FormulaRegError, match="understates the standard errors"):
        fit.bootstrap(5)
