"""Post-estimation for GLMs, against statsmodels and scikit-learn.

Covers likelihood-ratio tests, marginal effects, diagnostics, charts, the CLI and the classifier.
"""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from click.testing import CliRunner
from scipy import special, stats
from sklearn import metrics
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import FAMILIES, assert_close, make_glm_data

import formulareg as fr
from formulareg.cli.main import cli
from formulareg.sklearn import FormulaClassifier

LOGIT, POISSON = FAMILIES["binomial", "logit"], FAMILIES["poisson", "log"]


def fit_reference_glm(formula, data, family):
    return smf.glm(formula, data, family=family).fit(tol=1e-13)


def test_likelihood_ratio_tests_match_refits():
    data = make_glm_data("poisson")
    right_hand_sides = ["1", "x", "h", "x + h", "x * h"]
    null_deviance, x_deviance, h_deviance, additive_deviance, full_deviance = (
        fit_reference_glm(f"y ~ {rhs}", data, POISSON).deviance for rhs in right_hand_sides
    )
    fit = fr.glm("y ~ x * h", data, "poisson")
    assert_close(
        fit.anova()["chi2"],
        [
            null_deviance - x_deviance,
            x_deviance - additive_deviance,
            additive_deviance - full_deviance,
        ],
        1e-6,
    )
    assert_close(
        fit.anova(2)["chi2"],
        [
            h_deviance - additive_deviance,
            x_deviance - additive_deviance,
            additive_deviance - full_deviance,
        ],
        1e-6,
    )
    nested_anova = fr.anova(fit.update("y ~ x"), fit)
    assert_close(
        nested_anova["pvalue"].iloc[-1], stats.chi2.sf(x_deviance - full_deviance, 4), 1e-6
    )


def test_marginal_effects_and_intervals_match_statsmodels():
    data = make_glm_data("binomial")
    fit = fr.glm("y ~ x + z + h", data, "binomial")
    expected = fit_reference_glm("y ~ x + z + h", data, LOGIT)
    margins = smf.logit("y ~ x + z + h", data).fit(disp=0).get_margeff().summary_frame()
    assert_close(fit.slopes("x")[["slope", "se"]].iloc[0], margins.loc["x"].iloc[:2], 1e-5)
    expected_intervals = expected.get_prediction(data[:5]).summary_frame()
    assert_close(
        fit.predict(data[:5], interval="confidence"),
        expected_intervals.drop(columns="mean_se"),
        1e-6,
    )
    grid = pd.DataFrame({"h": list("uvw"), "x": data.x.mean(), "z": data.z.mean()})
    assert_close(fit.means("h")["mean"], expected.predict(grid), 1e-6)
    assert_close(fit.pairs("h")["odds_ratio"].iloc[0], np.exp(expected.params["h[T.v]"]), 1e-6)
    assert_close(fit.test("x = z").pvalue, expected.t_test("x = z").pvalue, 1e-5)
    influence = expected.get_influence()
    assert_close(fit.influence()["leverage"], influence.hat_matrix_diag, 1e-5)
    assert_close(fit.influence()["cooks_d"], influence.cooks_distance[0], 1e-5)
    assert_close(fit.to_statsmodels().bse[fit.params.index], fit.bse, 1e-6)


def test_cross_validation_scores_match_sklearn():
    data = make_glm_data("binomial").assign(fold=lambda d: d.index % 3)
    fold_predictions = (
        fit_reference_glm("y ~ x + z", data[data.fold != k], LOGIT).predict(data[data.fold == k])
        for k in range(3)
    )
    probabilities = pd.concat(fold_predictions).sort_index()
    scores = fr.cross_validate("y ~ x + z", data, "glm", family="binomial", folds="fold").iloc[0]
    scorers = metrics.log_loss, metrics.brier_score_loss, metrics.roc_auc_score
    folds = [rows for _, rows in data.assign(p=probabilities).groupby("fold")]
    expected = [
        sum(len(fold) * scorer(fold.y, fold.p) for fold in folds) / len(data) for scorer in scorers
    ]
    assert_close(scores[["log_loss", "brier", "auc"]], expected, 1e-6)


@pytest.mark.parametrize("family", ["binomial", "negative_binomial", "gamma"])
def test_glm_supports_by_groups_saving_and_dask(family, tmp_path):
    data = make_glm_data(family)
    fit = fr.glm("y ~ x + g", data, family)
    assert_close(fr.glm("y ~ x + g", dd.from_pandas(data, 3), family).bse, fit.bse, 1e-6)
    grouped_fit = fr.glm("y ~ x", data, family, by="h")
    subset_fit = fr.glm("y ~ x", rows := data[data.h == "v"], family)
    assert_close(grouped_fit.predict(rows), subset_fit.fittedvalues, 1e-6)
    for model in (fit, grouped_fit):
        model.save(tmp_path / "model.json")
        loaded = fr.load(tmp_path / "model.json")
        assert_close(loaded.predict(data), model.predict(data), 1e-12)
        assert str(loaded.summary()) == str(model.summary())


def collect_remedies(fit):
    """Return the suggested next step of each diagnostic finding, by check name."""
    return {check.name: "; ".join(check.advice) for check in fit.diagnose().findings}


@pytest.mark.parametrize("family", ["binomial", "poisson", "negative_binomial", "gamma"])
def test_a_correct_model_has_no_findings_and_normal_residuals(family):
    fit = fr.glm("y ~ x + z + h", make_glm_data(family, row_count=2000), family)
    assert collect_remedies(fit) == {}
    assert stats.kstest(fit.charts()["qq"]().layers[0].y, "norm").pvalue > 0.01
    for plot_kind in sorted(fit.charts().keys() - {"slopes"}):  # that needs an interaction
        assert "nan" not in fit.plot_text(plot_kind)


def test_diagnose_detects_each_violation_and_suggests_remedy():
    data = make_glm_data("negative_binomial", row_count=2000)
    remedy = collect_remedies(fr.glm("y ~ x + z + h", data, "poisson"))["overdispersion"]
    assert remedy == 'update(family="negative_binomial"); update(cov_type="HC1")'
    data, rng = make_glm_data("poisson", row_count=2000), np.random.default_rng(1)
    zero_inflated_data = data.assign(y=(data.y + 5) * (data.index % 5 > 0))
    remedies = collect_remedies(fr.glm("y ~ x + z + h", zero_inflated_data, "poisson"))
    assert "excess zeros" in remedies
    nonlinear_data = data.assign(y=rng.uniform(size=2000) < special.expit(data.z**2 / 2 - 1))
    remedies = collect_remedies(fr.glm("y ~ x + z", nonlinear_data, "binomial"))
    assert "I(z^2)" in remedies["nonlinearity"]
    remedies = collect_remedies(fr.ols("y ~ x", nonlinear_data))
    assert 'family="binomial"' in remedies["response type"]
    assert 'family="poisson"' in collect_remedies(fr.ols("y ~ x", data))["response type"]
    data.loc[7, ["z", "y"]] = 6, 40
    assert "influence" in collect_remedies(fr.glm("y ~ x + z + h", data, "poisson"))


def test_charts_use_response_scale():
    data = make_glm_data("binomial")
    charts = fr.glm("y ~ z", data, "binomial").charts()
    expected = fit_reference_glm("y ~ z", data, LOGIT)
    line = charts["fit"]("z", None).layers[-1]
    expected_intervals = expected.get_prediction(pd.DataFrame({"z": line.x})).summary_frame()
    assert_close([line.y, *line.band], expected_intervals.drop(columns="mean_se").T, 1e-6)
    assert_close(charts["fit"]("z", None, scale="link").layers[-1].y, special.logit(line.y), 1e-6)
    auc = metrics.roc_auc_score(data.y, expected.fittedvalues)
    assert charts["roc"]().layers[0].label == f"AUC = {auc:.3f}"
    calibration_points = fr.glm("y ~ h", data, "binomial").charts()["calibration"]().layers[-1]
    assert_close(
        [calibration_points.x, calibration_points.y], [sorted(data.groupby("h").y.mean())] * 2, 1e-6
    )


def test_cli_family_option_implies_glm(tmp_path):
    data, path = make_glm_data("poisson"), tmp_path / "counts.csv"
    data.to_csv(path)
    args = ["fit", "y ~ x", str(path), "--family", "poisson"]
    expected_deviance = fit_reference_glm("y ~ x", data, POISSON).deviance
    assert f"{expected_deviance:.2f}" in CliRunner().invoke(cli, args).output
    assert "Lasso" in CliRunner().invoke(cli, [*args, "--solver", "lasso"]).output


@parametrize_with_checks(
    [FormulaClassifier(solver="ridge", alpha=0.01)],
    expected_failed_checks=lambda _: {"check_no_attributes_set_in_init": "settings are attributes"},
)
def test_classifier_passes_sklearn_estimator_checks(estimator, check):
    check(estimator)


def test_classifier_probabilities_match_statsmodels():
    data = make_glm_data("binomial")
    probabilities = fit_reference_glm("y ~ x + h", data, LOGIT).fittedvalues
    labeled_data = data.assign(y=np.where(data.y, "p", "q"))
    for model in (
        FormulaClassifier("y ~ x + h").fit(labeled_data),
        FormulaClassifier("~ x + h").fit(data, labeled_data.y),
    ):
        assert_close(model.predict_proba(data)[:, 0], probabilities, 1e-6)
        assert list(model.predict(data)) == list(np.where(probabilities > 0.5, "p", "q"))
