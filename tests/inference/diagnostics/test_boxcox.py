"""The Box-Cox estimate and its interval, against R and equivalent models."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats
from support import assert_close, make_glm_data, write_parquet_parts

import formulareg as fr
from formulareg.inference.diagnostics.boxcox import compute_boxcox_profile, estimate_boxcox


def estimate_lambda(formula, data, **options):
    return estimate_boxcox(fr.ols(formula, data, **options)._fit)


# From car::powerTransform, by the minimum and the 5% points of the statistic of testTransform.
# MASS::boxcox agrees on the Wool data. With weights or no intercept, car centers the residuals, so
# those cases maximize logLik(lm(...)) plus the log Jacobian instead.
@pytest.mark.parametrize(
    ("formula", "dataset", "weights", "expected"),
    [
        ("prestige ~ income + education", "Duncan", None, [0.6549875, 0.3753830, 0.9572980]),
        ("prestige ~ income + type", "Duncan", "education", [0.6914524, 0.3980162, 0.9924534]),
        ("prestige ~ 0 + income + education", "Duncan", None, [0.7459889, 0.5995713, 0.9217580]),
        ("cycles ~ len + amp + load", "Wool", None, [-0.0591487, -0.1825029, 0.0646358]),
    ],
)
def test_estimate_and_interval_match_r(formula, dataset, weights, expected):
    actual = estimate_lambda(formula, f"carData::{dataset}", weights=weights)
    assert list(actual.index) == ["lambda", "lower", "upper"]
    assert_close(actual, expected, atol=1e-5)


def test_intercept_only_model_matches_scipy_at_another_level():
    data = make_glm_data("gamma")
    _, expected, limits = stats.boxcox(data.y, alpha=0.2)
    actual = estimate_boxcox(fr.ols("y ~ 1", data)._fit, 0.2)
    assert_close(actual, [expected, *limits], atol=1e-5)


def test_profile_is_the_likelihood_of_the_transformed_response_plus_the_jacobian():
    data = make_glm_data("gamma")
    profile = compute_boxcox_profile(fr.ols("y ~ x + h", data, weights="w")._fit)
    power = profile.estimate
    transformed = data.assign(y=stats.boxcox(data.y, power))
    expected = smf.wls("y ~ x + h", transformed, weights=data.w).fit().llf
    assert_close(profile.log_likelihood(power), expected + (power - 1) * np.log(data.y).sum(), 1e-7)


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ x + h | g",
        "y ~ x | g + h",
        "y ~ 0 + g + h + x",
        "y ~ x + I(2 * x) + h + g + I(1 * (g == 'g003'))",
        "I(y * 1e-100) ~ x + h + g",
        "I(y * 1e100) ~ I(x + 1e7) + h + g",
    ],
)
def test_equivalent_models_have_the_same_estimate(formula):
    data = make_glm_data("gamma", level_count=80)
    data.loc[0, "g"] = "singleton"
    dummies = pd.get_dummies(data[["y", "x", "w", "g", "h"]], drop_first=True, dtype=float)
    expected = estimate_lambda("y ~ . - w", dummies, weights="w")
    assert_close(estimate_lambda(formula, data, weights="w"), expected, atol=1e-5)


def test_frequency_weights_and_streamed_files_match_repeated_rows(tmp_path):
    data = make_glm_data("gamma")
    expected = estimate_lambda("y ~ x + h", data.loc[data.index.repeat(data.w)])
    source = write_parquet_parts(data, tmp_path)
    assert_close(estimate_lambda("y ~ x + h", source, freq_weights="w"), expected, atol=1e-6)


@pytest.mark.parametrize("power", [-7.0, 30.0, 1e4])
def test_estimate_scales_with_a_power_of_the_response(power):
    data = make_glm_data("gamma").eval("y = y + 1")
    expected = np.sort(estimate_lambda("y ~ x", data) * power)
    actual = np.sort(estimate_lambda("y ~ x", data.assign(y=data.y ** (1 / power))))
    assert_close(actual, expected, 1e-4)


def test_exact_power_is_recovered():
    data = make_glm_data("gamma").eval("y = (1 + x) ** (1 / 9)")
    assert_close(estimate_lambda("y ~ x", data), 9, 1e-4)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("z ~ x", {}, "positive response, but z is zero or negative in"),
        ("y ~ x + offset(z)", {}, "offset"),
        ("I(0 * y + 2) ~ x", {}, "is constant"),
        ("y ~ x", {"solver": "glm", "family": "gamma"}, "family='gamma'"),
        ("y ~ x", {"solver": "ridge"}, "solver='ridge'"),
        ("y ~ x", {"by": "h"}, "by="),
    ],
)
def test_undefined_cases_raise_with_the_reason(formula, options, message):
    fit = fr.fit(formula, make_glm_data("gamma"), **options)
    with pytest.raises(fr.FormulaRegError, match=message):
        estimate_boxcox(fit._fit)
