"""Wald inference of quantile and Huber fits, against tests/reference/wald.R and least squares."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from support import ROOT, assert_close, make_regression_data

import formulareg as fr
from formulareg.cli.session import Session

REFERENCE = json.loads((ROOT / "tests/reference/wald.json").read_text())
DATA = pd.DataFrame(REFERENCE["data"])
FORMULA = "y ~ x + z + g + h + z:g + g:h"
SETTINGS = {"lad": {"quantile": 0.37}, "huber": {}}


@pytest.fixture(scope="module", params=SETTINGS)
def fit(request):
    return fr.fit(FORMULA, DATA, request.param, **SETTINGS[request.param])


def test_covariance_and_tests_match_r(fit):
    expected = REFERENCE[fit.method]
    assert_close(fit.params, expected["params"], 1e-6)
    assert_close(fit.cov_params(), expected["covariance"], 1e-5)
    assert_close(fit.test("x = 0.5, z + g[T.b] = 0")[["F", "pvalue"]], expected["joint_test"], 1e-5)
    assert_close(fit.test("x / z")[["estimate", "se"]], expected["ratio"], 1e-5)


@pytest.mark.parametrize("anova_type", [2, 3])
def test_anova_matches_car(fit, anova_type):
    expected = np.array(REFERENCE[fit.method][f"anova_{anova_type}"])
    assert_close(fit.anova(anova_type)[["df", "F", "pvalue"]], expected, 1e-5, 1e-12)


def test_means_pairs_and_slopes_match_emmeans(fit):
    expected = REFERENCE[fit.method]
    assert_close(fit.means("g"), expected["means"], 1e-5)
    assert_close(fit.pairs("g").drop(columns="t"), expected["pairs"], 1e-5, 1e-8)
    assert_close(fit.slopes("z").drop(columns=["t", "pvalue"]).iloc[0], expected["slope"], 1e-5)


def test_confidence_intervals_match_quantreg():
    fit = fr.fit(FORMULA, DATA, "lad", quantile=0.37)
    assert_close(fit.predict(DATA[:4], interval="confidence"), REFERENCE["lad"]["confidence"], 1e-5)


@pytest.mark.filterwarnings("ignore::formulareg.FormulaRegWarning")
@pytest.mark.parametrize(
    "rhs",
    [
        "x * g + h",
        "0 + g + h + x",
        "0 + x + z",
        "g / x + h:z",
        "g:h + x",
        "g * h * z",
        "x + I(2 * x) + z + I(x + z + 1) + h",
        "C(g, Sum) * h + x",
        "I(g == 'g001') + g + z",
        "I(1e9 + x) * g + I(z / 1e9) * h",
    ],
)
@pytest.mark.parametrize("has_empty_cell", [False, True])
def test_huber_without_outliers_equals_least_squares(rhs, has_empty_cell):
    data = make_regression_data(120, level_count=3)
    training_data = data.query("g != 'g000' or h != 'v'") if has_empty_cell else data
    fit = fr.fit(f"y ~ {rhs}", training_data, "huber", k=1e6, weights="w")
    ols_fit = fr.ols(f"y ~ {rhs}", training_data, weights="w")
    columns = ["df", "F", "pvalue"]
    for anova_type in (1, 2, 3):
        try:
            expected = ols_fit.anova(anova_type)[columns][:-1]
        except fr.DataError:
            with pytest.raises(fr.DataError, match="is empty"):
                fit.anova(anova_type)
        else:
            assert_close(fit.anova(anova_type)[columns], expected, 1e-5, 1e-8)
    assert_close(
        *(result.predict(data, interval="confidence") for result in (fit, ols_fit)), 1e-5, 1e-6
    )
    if "g" in ols_fit.anova().index:
        assert_close(fit.test("g"), ols_fit.test("g"), 1e-5, 1e-8)


@pytest.mark.parametrize("solver", ["ols", "lad"])
def test_covariance_of_contrasts_is_the_quadratic_form(solver):
    fit = fr.fit("y ~ x + g", DATA, solver)
    contrasts = np.random.default_rng(0).normal(size=(3, 4))
    actual = fit.solution.build_estimates(None).compute_covariance(contrasts)
    assert_close(actual, contrasts @ fit.cov_params().to_numpy() @ contrasts.T)


@pytest.mark.parametrize("solver", SETTINGS)
def test_loaded_and_unpickled_fits_keep_their_inference(solver, tmp_path):
    fit = fr.fit("y ~ x + I(2 * x) + g * h", DATA, solver)
    fit.save(tmp_path / "model.json")
    for copy in (fr.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(fit))):
        assert_close(copy.cov_params(), fit.cov_params())
        assert_close(copy.anova(3), fit.anova(3))
        assert_close(copy.test("x + 2 * I(2 * x) = 1"), fit.test("x + 2 * I(2 * x) = 1"))
        assert_close(*(result.predict(DATA, interval="confidence") for result in (copy, fit)))
        with pytest.warns(fr.FormulaRegWarning, match="not estimable"):
            assert np.isnan(copy.test("x = 0")["F"])


@pytest.mark.parametrize("name", ["huber", "log_response_lad"])
def test_file_without_covariance_keeps_its_standard_errors(name, tmp_path):
    path = ROOT / f"tests/saved/v3/features/{name}.json"
    fr.load(path).save(tmp_path / "model.json")
    expected = json.loads(path.read_text())["model"]["solution"]["fields"]["errors"]["values"]
    for fit in (fr.load(path), fr.load(tmp_path / "model.json")):
        assert_close(fit.bse, expected)
        assert_close(fit.coef_table()["se"], expected)
        assert "std err" in fit.summary().as_text()
        for operation in (fit.anova, fit.cov_params, lambda fit=fit: fit.test("x")):
            with pytest.raises(fr.NotAvailableError, match="was saved without"):
                operation()
        with pytest.raises(fr.NotAvailableError, match="gives no standard errors"):
            fit.predict(DATA, interval="confidence")


@pytest.mark.parametrize("solver", SETTINGS)
def test_grouped_fit_equals_a_loop_over_groups(solver):
    fit = fr.fit("y ~ x + z", DATA, solver, by="h")
    intervals = fit.predict(DATA, interval="confidence")
    for key, rows in DATA.groupby("h"):
        expected = fr.fit("y ~ x + z", rows, solver)
        assert_close(fit.bse.loc[key], expected.bse)
        assert_close(fit[key].anova(), expected.anova())
        assert_close(intervals.loc[rows.index], expected.predict(rows, interval="confidence"))


def test_undefined_covariance_gives_nan_with_a_reason():
    data = DATA.assign(y=(DATA.index % 20 == 0).astype(float))
    fit = fr.fit("y ~ x + g", data, "lad")
    assert fit.anova()["F"].isna().all()
    assert "covariance" in fit.means("g").attrs["notes"][-1]
    with pytest.warns(fr.FormulaRegWarning, match="covariance of the coefficients is undefined"):
        assert fit.predict(data, interval="confidence")["lower"].isna().all()
    for kind in ("fit", "partial", "means", "coefficients"):
        assert fit.plot_text(kind)


@pytest.mark.slow
def test_plots_and_report_show_intervals(fit, tmp_path):
    assert "95% intervals" in fit.plot_text("coefficients")
    assert "95% intervals" in fit.plot_text("means")
    assert fit.plot("fit", "x").axes[0].findobj(lambda artist: "Fill" in type(artist).__name__)
    fit.report(tmp_path / "report.html")
    assert "pvalue" in (tmp_path / "report.html").read_text()


def test_repl_tests_a_huber_fit(tmp_path):
    DATA.to_csv(path := tmp_path / "data.csv", index=False)
    session = Session()
    for line in (f"use `{path}`", "solver huber", FORMULA):
        session.execute_line(line)
    assert "Wald tests" in str(session.execute_line("anova 2"))
    assert f"{REFERENCE['huber']['ratio'][0]:.4f}" in str(session.execute_line("test x / z = 0"))


def test_huber_has_no_standard_errors_when_most_responses_tie():
    response = [5] * 14 + [6] * 5 + [4] + [5] * 14 + [4] * 5 + [6]
    fit = fr.fit("y ~ g", {"y": response, "g": ["a"] * 20 + ["b"] * 20}, "huber")
    assert fit.pvalues.isna().all()


def test_exact_quantile_fit_has_no_tests():
    x = np.arange(20.0)
    fit = fr.fit("y ~ x + z", {"x": x, "z": np.sin(x), "y": 0.1 + 0.3 * x}, "lad")
    assert fit.pvalues.isna().all()


def test_huber_standard_errors_ignore_a_large_constant_in_the_response(data):
    data = data.assign(y=data.y / 1000)
    expected = fr.fit("y ~ x", data, "huber").bse
    assert_close(fr.fit("y ~ x", data.assign(y=data.y + 1.7e9), "huber").bse, expected, 1e-2)


def test_huber_converges_when_its_scale_tends_to_zero_slowly():
    # Five of the eight rows satisfy y = 1 - (g == "b") exactly, so the median residual tends to zero.
    data = pd.DataFrame(
        {"x": [3, 3, 2, 0, 0, 0, 1, 3], "g": list("acaabaca"), "y": [2, 1, 1, 0, 0, 1, 1, 0]}
    )
    fit = fr.fit("y ~ x + g", data, solver="huber")
    np.testing.assert_allclose(fit.params, [1, 0, -1, 0], atol=1e-8)
    assert "standard errors cannot be estimated" in str(fit.summary())
