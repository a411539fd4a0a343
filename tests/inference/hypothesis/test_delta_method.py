"""Nonlinear hypotheses, against car::deltaMethod (tests/reference/wald.R) and brute force."""

import json

import numpy as np
import pandas as pd
import pytest
from statsmodels.tools.numdiff import approx_fprime_cs
from support import ROOT, assert_close

import formulareg as fr

REFERENCE = json.loads((ROOT / "tests/reference/wald.json").read_text())
DATA = pd.DataFrame(REFERENCE["data"])


@pytest.fixture(scope="module")
def fit():
    return fr.ols("y ~ x + z", DATA)


@pytest.mark.parametrize("expression", REFERENCE["delta_ols"])
def test_estimate_and_standard_error_match_car(fit, expression):
    assert_close(fit.test(expression)[["estimate", "se"]], REFERENCE["delta_ols"][expression])
    poisson_test = fr.glm("count ~ x + z", DATA, family="poisson").test(f"{expression} = 0")
    assert_close(poisson_test[["estimate", "se"]], REFERENCE["delta_poisson"][expression], 1e-6)


@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        ("", {"cov_type": "HC3"}),
        (" | g", {}),
        ("", {"solver": "lad"}),
        (" + s(count, k=4)", {"solver": "gam"}),
    ],
)
def test_joint_test_matches_complex_step_derivatives(suffix, options):
    def compute_differences(params):
        x, z = params
        return np.array([x / z + 0.6, np.exp(x) * z**2 - 1])

    fit, labels = fr.fit(f"y ~ x + z{suffix}", DATA, **options), ["x", "z"]
    params, covariance = fit.params[labels].to_numpy(), fit.cov_params().loc[labels, labels]
    values, jacobian = compute_differences(params), approx_fprime_cs(params, compute_differences)
    expected = values @ np.linalg.solve(jacobian @ covariance @ jacobian.T, values) / 2
    assert_close(fit.test("x / z = -0.6, exp(x) * z**2 = 1")[["F", "df"]], [expected, 2])


def test_labels_take_precedence_over_functions():
    fit = fr.ols("y ~ x + log(x) + I(x^2)", DATA)
    _, linear, logarithmic, quadratic = fit.params
    assert_close(fit.test("log(x) / I(x ^ 2)")["estimate"], logarithmic / quadratic)
    assert_close(fit.test("exp(log(x)) = 1")["estimate"], np.exp(logarithmic) - 1)
    assert_close(fit.test("log((x^2))")["estimate"], np.log(linear**2))
    with pytest.raises(fr.FormulaError, match=r"Unknown coefficient 'log\(xx\)'"):
        fit.test("log(xx) = 0")


@pytest.mark.parametrize(
    ("hypothesis", "message"),
    [
        ("log(z) = 0", "undefined"),
        ("z^0.5 = 0", "undefined"),
        ("x / 0 = 1", "undefined"),
        ("x / (z - z) = 1", "undefined"),
        ("exp(1e4 * x) = 1", "undefined"),
        ("x / x = 1", "gradient of this hypothesis is zero"),
        ("log(exp(x)) = x", "gradient of this hypothesis is zero"),
        ("exp(1) = 2", "does not involve any coefficient"),
        ("exp(x) = 1, x = 0", "cannot test them jointly"),
        ("x = 1, 2 * x = 3", "contradicts"),
        ("sin(x) = 0", "Unknown coefficient"),
        ("log(x, 2) = 0", "Unknown coefficient"),
    ],
)
def test_untestable_hypothesis_raises_formula_error(fit, hypothesis, message):
    with pytest.raises(fr.FormulaError, match=message):
        fit.test(hypothesis)


def test_function_of_aliased_coefficients_needs_estimable_operands(fit):
    aliased_fit = fr.ols("y ~ x + twice + z", DATA.assign(twice=2 * DATA.x))
    assert_close(aliased_fit.test("(x + 2 * twice) / z = 0"), fit.test("x / z = 0"))
    for hypothesis in ("twice^2 + z = 0", "z / twice = 0", "twice^2 = 0"):
        with pytest.raises(fr.FormulaError, match="twice is aliased"):
            aliased_fit.test(hypothesis)
    with pytest.warns(fr.FormulaRegWarning, match="not estimable"):
        assert np.isnan(aliased_fit.test("x / z = 0")["estimate"])


def test_joint_test_is_invariant_to_units(fit):
    rescaled_fit = fr.ols("y ~ x + z", DATA.assign(x=DATA.x * 1e8, z=DATA.z / 1e8))
    expected = fit.test("x * z = 2, x / z = 2")
    assert_close(rescaled_fit.test("x * z = 2, x / z = 2e-16"), expected, 1e-7)


@pytest.mark.parametrize("exponent", [-400, 400])
def test_extreme_gradient_has_a_finite_standard_error(fit, exponent):
    """For exp(k b), the delta method gives t = 1 / (|k| se(b))."""
    multiplier = exponent / fit.params["x"]
    actual = fit.test(f"exp({multiplier:.17g} * x) = 0")
    assert_close(actual["t"], 1 / (abs(multiplier) * fit.bse["x"]))


def test_label_of_a_reference_level_is_an_unknown_coefficient(data):
    with pytest.raises(fr.FormulaError, match=r"Unknown coefficient 'h\[T.u]'"):
        fr.ols("y ~ x + h", data).test("h[T.u] / x = 0")
