"""The interfaces, residual plots and `diagnose()` of generalized mixed models."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from support import assert_close, run_cli

import formulareg as fr
from formulareg.inference.diagnostics.checker_factory import make_checker
from formulareg.inference.diagnostics.marginal_cdf import compute_marginal_cdf_bounds
from formulareg.model.row_mapping import map_new_rows
from formulareg.results.base import get_fit
from formulareg.sklearn import FormulaClassifier

RESPONSES = {
    "binary": ("binary", "binomial"),
    "trials": ("cbind(successes, 12 - successes)", "binomial"),
    "count": ("count", "poisson"),
}


def simulate_groups(group_count=40, group_size=6, seed=0, sd=0.8, row_sd=0.0, slope_sd=0.0):
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(group_count), group_size)
    x, noise = rng.normal(size=(2, len(g)))
    intercepts, slopes = rng.normal(size=(2, group_count))
    eta = 0.3 + (0.4 + slope_sd * slopes[g]) * x + sd * intercepts[g] + row_sd * noise
    return pd.DataFrame(
        {
            "g": g,
            "visit": np.tile(np.arange(group_size), group_count),
            "x": x,
            "binary": rng.binomial(1, special.expit(eta)),
            "successes": rng.binomial(12, special.expit(eta)),
            "count": rng.poisson(np.exp(eta)),
        }
    )


def fit_response(name, data, **options):
    response, family = RESPONSES[name]
    return fr.mixed(f"{response} ~ x + (1 | g)", data, family, **options)


def get_findings(fit):
    return {check.name: check for check in fit.diagnose().findings}


def run_advice(fit, advice):
    return eval(f"fit.{advice}", {"fit": fit})


def test_glm_with_a_random_effect_is_the_mixed_fit():
    data, formula = simulate_groups(), "binary ~ x + (1 | g)"
    expected = fit_response("binary", data)
    assert fr.glm(formula, data, "binomial").llf == expected.llf
    plain = fr.glm("binary ~ x", data, "binomial")
    assert plain.update(formula, solver="glm", family="binomial").llf == expected.llf
    with pytest.raises(fr.SettingError, match="mixed solver has no setting 'cluster'"):
        fr.glm(formula, data, "binomial", cluster="g")
    with pytest.raises(fr.SettingError, match="family is required"):
        fr.glm(formula, data)


@pytest.mark.parametrize("solver", [None, "glm"])
def test_classifier_predicts_the_probabilities_of_the_mixed_fit(solver):
    data = simulate_groups()
    classifier = FormulaClassifier("~ x + (1 | g)", solver).fit(data[["x", "g"]], data["binary"])
    assert_close(classifier.predict_proba(data)[:, 1], fit_response("binary", data).predict(data))


def test_command_line_glm_solver_accepts_quadrature(tmp_path):
    simulate_groups().to_csv(path := tmp_path / "data.csv", index=False)
    options = "--solver", "glm", "--family", "poisson", "--quadrature", "9"
    assert "9 nodes" in run_cli("fit", "count ~ x + (1 | g)", path, *options).stdout


def test_short_fixed_effects_error_offers_a_formula_that_fits():
    data = simulate_groups()
    with pytest.raises(fr.DataError, match="rows per level") as error:
        fr.glm("binary ~ x | g", data, "binomial")
    formula = str(error.value).rpartition(": ")[2]
    assert fr.glm(formula, data, "binomial").llf == fit_response("binary", data).llf


def test_marginal_cdf_matches_simulation_with_new_random_effects():
    data = simulate_groups(slope_sd=0.5)
    result = fr.mixed("count ~ x + (x | g)", data, "poisson")
    fit, design = get_fit(result), np.c_[np.ones(len(data)), data["x"]]
    eta, _, lower, upper = map_new_rows(
        fit,
        fit.statistics.plot_sample,
        lambda block: compute_marginal_cdf_bounds(fit.solution, block),
        4,
        with_response=True,
    )
    rng = np.random.default_rng(1)
    coefficients = rng.multivariate_normal(result.params, result.cov_re["g"], 20_000)
    counts = rng.poisson(np.exp(coefficients @ design.T))
    assert_close(eta, design @ result.params)
    assert np.abs(lower - (counts < data["count"].to_numpy()).mean(axis=0)).max() < 0.015
    assert np.abs(upper - (counts <= data["count"].to_numpy()).mean(axis=0)).max() < 0.015


@pytest.mark.parametrize("name", RESPONSES)
def test_plotted_residuals_of_a_correct_model_are_normal_with_no_trend(name):
    points = fit_response(name, simulate_groups(500, 3)).charts()["residuals"](None).layers[0]
    assert stats.kstest(points.y, "norm").statistic < 0.04
    assert abs(np.corrcoef(points.x, points.y)[0, 1]) < 0.06


@pytest.mark.parametrize("name", RESPONSES)
def test_correct_model_has_no_findings(name):
    assert not get_findings(fit_response(name, simulate_groups()))


@pytest.mark.parametrize(
    ("name", "expected"), [("count", "negative_binomial"), ("trials", "(1 | g:visit)")]
)
def test_overdispersion_advice_removes_the_finding(name, expected):
    fit = fit_response(name, simulate_groups(row_sd=0.8))
    advice = get_findings(fit)["overdispersion"].advice[0]
    assert expected in advice
    assert "overdispersion" not in get_findings(run_advice(fit, advice))


def test_excess_zeros_are_detected():
    data = simulate_groups(60, 8)
    data["count"] = 3 * data["count"] * (data["visit"] > 1)
    assert "excess zeros" in get_findings(fit_response("count", data))


def test_random_slope_advice_replaces_quadrature():
    fit = fit_response("binary", simulate_groups(40, 20, slope_sd=1.2), quadrature=9)
    refit = run_advice(fit, get_findings(fit)["random slopes"].advice[0])
    assert refit.cov_re["g"].shape == (2, 2)


def test_small_binary_clusters_with_a_large_variance_need_quadrature():
    fit = fit_response("binary", simulate_groups(300, 2, sd=3))
    refit = run_advice(fit, get_findings(fit)["Laplace error"].advice[0])
    assert refit.settings["quadrature"] == 25
    assert not get_findings(refit)


def test_frequency_weights_give_the_count_checks_of_repeated_rows():
    data = simulate_groups().assign(n=lambda frame: 1 + frame["visit"] % 3)
    weighted = fit_response("count", data, freq_weights="n")
    repeated = fit_response("count", data.loc[data.index.repeat(data["n"])])
    actual, expected = (make_checker(get_fit(fit)).count_statistics for fit in (weighted, repeated))
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["count", "trials"])
def test_overdispersion_test_holds_its_level(name):
    fits = (get_fit(fit_response(name, simulate_groups(30, 4, seed))) for seed in range(300))
    rate = np.mean([make_checker(fit).check_overdispersion().pvalue < 0.05 for fit in fits])
    assert 0.01 < rate < 0.09
