"""Firth's penalized likelihood, against R's logistf and direct optimization."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats
from support import ROOT, assert_close, make_glm_data, write_parquet_parts

import formulareg as fr

REFERENCE = json.loads((ROOT / "tests/reference/quasi.json").read_text())
SEPARATED_DATA = pd.DataFrame({"x": np.arange(10.0), "y": [0] * 4 + [1] * 6})


def fit_firth(formula, data, **options):
    return fr.glm(formula, data, "binomial", firth=True, **options)


@pytest.mark.parametrize("case", REFERENCE["firth"], ids=lambda case: case["formula"])
def test_estimates_intervals_and_tests_match_logistf(case):
    fit = fit_firth(case["formula"], case["data"])
    assert_close(fit.params, case["params"], 1e-6)
    assert_close(fit.conf_int(method="profile"), case["limits"], 1e-5)
    assert_close(fit.anova(type=2)["pvalue"], case["pvalues"][1:], 1e-5)


@pytest.mark.parametrize(
    ("link", "distribution"),
    [("logit", stats.logistic), ("probit", stats.norm), ("cloglog", stats.gumbel_l)],
)
def test_completely_separated_fit_maximizes_penalized_likelihood(link, distribution):
    data = SEPARATED_DATA.assign(w=np.arange(10) % 3 + 1, t=np.cos(np.arange(10)))
    x = np.c_[np.ones(10), data.x]

    def compute_information(eta):
        eta = np.minimum(eta, 6) if link == "cloglog" else eta  # the weight is then below 1e-170
        weights = np.exp(
            2 * distribution.logpdf(eta) - distribution.logcdf(eta) - distribution.logsf(eta)
        )
        return x.T * (data.w.to_numpy() * weights) @ x

    def compute_objective(params):
        eta = x @ params + data.t.to_numpy()
        llf = np.where(data.y, distribution.logcdf(eta), distribution.logsf(eta)) @ data.w
        return -llf - np.linalg.slogdet(compute_information(eta))[1] / 2

    expected = optimize.minimize(compute_objective, [0, 0], method="Nelder-Mead", tol=1e-10).x
    fit = fit_firth("y ~ x + offset(t)", data, link=link, weights="w")
    assert_close(fit.params, expected, 1e-5)
    assert_close(
        fit.cov_params(), np.linalg.inv(compute_information(x @ expected + data.t.to_numpy())), 1e-4
    )


def test_saturated_logit_adds_half_to_each_count():
    data = pd.DataFrame({"g": list("abc"), "events": [0, 3, 7], "others": [5, 4, 0]})
    fit = fit_firth("cbind(events, others) ~ 0 + g", data)
    assert_close(fit.params, np.log((data.events + 0.5) / (data.others + 0.5)), 1e-6)


def test_profile_interval_inverts_penalized_ratio_test():
    fit = fit_firth("y ~ x", SEPARATED_DATA, link="probit")
    # At the p-value of the test, the interval ends at zero.
    limits = fit.conf_int(fit.anova().loc["x", "pvalue"], method="profile")
    assert_close(limits.loc["x", 0], 0, atol=1e-5)


def test_constant_response_has_finite_estimate():
    fit = fit_firth("y ~ 1", pd.DataFrame({"y": [0] * 9}))
    assert_close(special.expit(fit.params), [0.05], 1e-6)
    assert "Firth" in str(fit.summary())


@pytest.mark.slow
def test_aliased_column_streaming_and_saving_change_nothing(tmp_path):
    data = make_glm_data("binomial", row_count=60)
    expected = fit_firth("y ~ x + h", data)
    fit = fit_firth("y ~ x + I(2 * x) + h", write_parquet_parts(data, tmp_path))
    assert_close(fit.coef_table().dropna(), expected.coef_table(), 1e-6)
    limits = fit.conf_int(method="profile").dropna()
    assert_close(limits, expected.conf_int(method="profile"), 1e-5)
    fit.save(tmp_path / "fit.json")
    assert fr.load(tmp_path / "fit.json").firth


def test_type_3_test_equals_test_of_column_under_sum_coding():
    data = make_glm_data("binomial", row_count=60).assign(a=lambda data: data.h == "u")
    table = fit_firth("y ~ x * a", data).anova(type=3)
    data = data.assign(a=data.a - 0.5, xa=data.x * (data.a - 0.5))
    assert_close(table, fit_firth("y ~ x + a + xa", data).anova(type=2), 1e-6)


def test_separation_offers_firth():
    with pytest.raises(fr.DataError, match="firth=True"):
        fr.glm("y ~ x", SEPARATED_DATA, "binomial")
    assert "firth=True" in fr.glm("vs ~ factor(cyl)", "datasets::mtcars", "binomial").notes[0]


def test_undefined_uses_raise():
    data = make_glm_data("binomial")
    with pytest.raises(fr.SettingError, match="not poisson with the log link"):
        fr.glm("y ~ x", data, "poisson", firth=True)
    with pytest.raises(fr.SettingError, match="cannot absorb fixed effects"):
        fit_firth("y ~ x | g", data)
    with pytest.raises(fr.SettingError, match="different penalties"):
        fr.anova(fit_firth("y ~ x", data), fit_firth("y ~ x + z", data))
    with pytest.raises(fr.DataError, match="from 0 to 1"):
        fit_firth("x ~ z", data)
