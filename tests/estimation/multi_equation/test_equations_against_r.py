"""Ordinal, multinomial, zero-inflated and hurdle models against R's ordinal, nnet and pscl."""

import json

import numpy as np
import pytest
from support import ROOT, assert_close

import formulareg as fr

CASES = json.loads((ROOT / "tests/reference/equations.json").read_text())


def parametrize_cases(key):
    cases = [case for case in CASES if case.get(key) is not None]
    ids = [" ".join([case["formula"], *case["options"].values()]) for case in cases]
    return pytest.mark.parametrize("case", cases, ids=ids)


def fit_case(case, **options):
    return fr.glm(case["formula"], case["data"], **case["options"], **options)


@parametrize_cases("params")
def test_estimates_and_predictions_equal_r(case):
    fit = fit_case(case)
    table = fit.coef_table()
    assert_close(table["coef"], case["params"], 1e-5, 1e-6)
    # pscl differentiates its gradient numerically.
    assert_close(table["se"], case["bse"], 1e-2 if "pscl" in case["data"] else 1e-5)
    assert_close([fit.llf, fit.aic], [case["llf"], case["aic"]], 1e-9)
    assert_close(fit.predict()[:2], case["predictions"], 1e-5)


@parametrize_cases("thresholds")
def test_thresholds_equal_clm(case):
    assert_close(fit_case(case).thresholds, case["thresholds"], 1e-7)


@parametrize_cases("theta")
def test_theta_equals_pscl(case):
    assert_close(fit_case(case).theta, case["theta"], 1e-5)


@parametrize_cases("type_2_chi2")
def test_likelihood_ratio_tests_equal_r(case):
    assert_close(fit_case(case).anova(type=2)["chi2"], case["type_2_chi2"], 1e-4)


@parametrize_cases("limits")
def test_profile_intervals_equal_clm(case):
    assert_close(fit_case(case).conf_int(method="profile"), case["limits"], 0, 1e-4)


@parametrize_cases("bse_hc0")
def test_robust_errors_equal_sandwich(case):
    assert_close(np.asarray(fit_case(case, cov_type="HC0").bse), case["bse_hc0"], 1e-2)
