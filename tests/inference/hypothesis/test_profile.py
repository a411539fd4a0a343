"""Profile-likelihood intervals, and the test of a Poisson against a negative binomial."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from support import ROOT, assert_close, make_glm_data

import formulareg as fr
from formulareg.inference.hypothesis.profile_limits import find_profile_limits

REFERENCE = json.loads((ROOT / "tests/reference/quasi.json").read_text())
CHI2_QUANTILE = stats.chi2.ppf(0.95, 1)


def test_logistic_intervals_match_r():
    fit = fr.glm("low ~ age + lwt + smoke + ht", "MASS::birthwt", "binomial")
    expected = [  # R's confint
        [-0.2430302, -0.1029931, -0.03078896, 0.02958821, 0.4821583],
        [3.8994996, 0.02836735, -0.004668962, 1.3348457, 3.2286234],
    ]
    assert_close(fit.conf_int(method="profile").T, expected, 1e-3)


def test_negative_binomial_intervals_match_mass():
    fit = fr.glm("ftv ~ age + lwt", "MASS::birthwt", "negative_binomial")
    assert_close(fit.conf_int(method="profile"), REFERENCE["negative_binomial_limits"], 1e-3, 1e-6)


def test_separated_coefficient_has_one_infinite_limit():
    data = pd.DataFrame({"g": list("abc"), "events": [0, 3, 7], "others": [5, 4, 0]})
    limits = fr.glm("cbind(events, others) ~ 0 + g", data, "binomial").conf_int(method="profile")
    # With no events in n trials, the limit solves -2 * n * log(1 - p) = the quantile.
    first, last = special.logit(-np.expm1(-CHI2_QUANTILE / 2 / np.array([5, 7])))
    assert_close(limits.iloc[[0, 2]], [[-np.inf, first], [-last, np.inf]], 1e-5)


def test_difference_of_two_separated_levels_has_two_infinite_limits():
    data = pd.DataFrame({"g": list("abc"), "events": [0, 0, 3], "others": [5, 4, 4]})
    limits = fr.glm("cbind(events, others) ~ g", data, "binomial").conf_int(method="profile")
    assert np.isinf(limits).to_numpy().tolist() == [[True, False], [True, True], [False, True]]


def test_fixed_effects_and_aliased_columns_do_not_change_intervals():
    data = make_glm_data("poisson", level_count=40)
    expected = fr.glm("y ~ x + z | g", data, "poisson").conf_int(0.1, method="profile")
    reduced = fr.glm("y ~ z + offset(b * x) + g", data.assign(b=expected.loc["x", 1]), "poisson")
    fit = fr.glm("y ~ x + z + g", data, "poisson")
    assert_close(reduced.deviance - fit.deviance, stats.chi2.ppf(0.9, 1), 1e-5)
    limits = fr.glm("y ~ x + I(2 * x) + z | g", data, "poisson").conf_int(0.1, method="profile")
    assert_close(limits.dropna(), expected, 1e-5)


@pytest.mark.parametrize("options", [{}, {"family": "gaussian"}], ids=str)
def test_least_squares_intervals_equal_wald_intervals(options):
    fit = fr.fit("mpg ~ wt", "datasets::mtcars", **options)
    assert_close(fit.conf_int(method="profile"), fit.conf_int())


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x", {"family": "poisson", "cov_type": "HC1"}, "robust standard errors"),
        ("y ~ x", {"cluster": "firm"}, "robust standard errors"),
        ("y ~ x", {"solver": "huber"}, "not of huber"),
        ("y ~ s(x)", {}, "not of gam"),
        ("y ~ 1 | x ~ z", {}, "two-stage least squares"),
        ("I(y > 1) ~ x | g", {"family": "binomial", "bias_correction": True}, "bias-corrected"),
    ],
    ids=str,
)
def test_undefined_profile_raises_with_reason(formula, options, message):
    fit = fr.fit(formula, make_glm_data("poisson"), **options)
    with pytest.raises(fr.FormulaRegError, match=message):
        fit.conf_int(method="profile")


def test_loaded_glm_needs_training_data(tmp_path):
    fr.glm("y ~ x", make_glm_data("poisson"), "poisson").save(tmp_path / "fit.json")
    with pytest.raises(fr.FormulaRegError, match="A profile-likelihood interval"):
        fr.load(tmp_path / "fit.json").conf_int(method="profile")


def test_limit_is_infinite_where_profile_levels_off_and_nan_where_fits_fail():
    def compute_deviance(value):
        if value < -1:
            raise fr.ConvergenceError("The value is out of range.")
        return np.tanh(value) ** 2

    assert_close(find_profile_limits(compute_deviance, 0, 3.84, 0, 1), [np.nan, np.inf])


def test_poisson_against_negative_binomial_halves_chi2_pvalue():
    poisson_fit = fr.glm("ftv ~ age + lwt", "MASS::birthwt", "poisson")
    row = fr.anova(poisson_fit.update(family="negative_binomial"), poisson_fit).iloc[1]
    chi2 = REFERENCE["overdispersion_chi2"]
    assert_close(row[["df", "chi2", "pvalue"]], [1, chi2, stats.chi2.sf(chi2, 1) / 2], 1e-6)


def test_added_terms_and_theta_use_mixture_with_fixed_effects():
    data = make_glm_data("poisson", seed=1)
    small, large = (
        fr.glm("y ~ x + z + h | g", data, "poisson"),
        fr.glm("y ~ x + z + h + w | g", data, "negative_binomial"),
    )
    expected = stats.chi2.sf(2 * (large.llf - small.llf), [1, 2]).mean()
    assert_close(fr.anova(small, large)["pvalue"].iloc[1], expected)


@pytest.mark.parametrize("formula", ["y ~ x + z", "y ~ x + z + h", "y ~ z"])
def test_poisson_with_other_terms_is_not_nested_in_negative_binomial(formula):
    data = make_glm_data("negative_binomial")
    with pytest.raises(fr.DataError, match="not nested"):
        fr.anova(fr.glm("y ~ x", data, "negative_binomial"), fr.glm(formula, data, "poisson"))
