"""`exponentiate`, `digits` and `stars` in summaries and comparisons, against statsmodels."""

from dataclasses import dataclass

import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from support import assert_close

import formulareg as fr
from formulareg.reporting.render.tables import ReportTable


@pytest.fixture
def data(data):
    counts = np.random.default_rng(0).poisson(np.exp(0.3 * data.z))
    return data.assign(event=(counts > 0).astype(int), n=counts, size=np.exp(data.y / 10))


def get_first_table(report):
    return next(section for section in report.sections if isinstance(section, ReportTable))


def extract_column(report, heading):
    table = get_first_table(report)
    return [row[table.header.index(heading)] for row in table.rows]


@pytest.mark.parametrize(
    ("response", "family", "title", "heading"),
    [
        ("event", "binomial", "Logistic Regression", "odds ratio"),
        ("n", "poisson", "Poisson Regression", "rate ratio"),
    ],
)
def test_exponentiated_summary_has_ratios_and_intervals(data, response, family, title, heading):
    formula = f"{response} ~ x + z"
    expected = smf.glm(formula, data, family=getattr(sm.families, family.title())()).fit(tol=1e-13)
    summary = fr.glm(formula, data, family=family).summary(exponentiate=True, alpha=0.1)
    assert summary.title.startswith(title)
    assert "std err" not in str(summary)
    assert_close(extract_column(summary, heading), np.exp(expected.params), 1e-6)
    assert_close(extract_column(summary, "[0.05"), np.exp(expected.conf_int(0.1)[0]), 1e-6)
    assert_close(extract_column(summary, "0.95]"), np.exp(expected.conf_int(0.1)[1]), 1e-6)
    assert_close(extract_column(summary, "P>|z|"), expected.pvalues, 1e-5)


def test_exponentiated_comparison_has_delta_method_errors(data):
    expected = smf.logit("event ~ z", data).fit(disp=False)
    report = fr.compare(fr.glm("event ~ z", data, family="binomial"), exponentiate=True)
    cells, ratios = extract_column(report, "(1)"), np.exp(expected.params)
    assert_close(cells[0:4:2], ratios, 1e-6)
    assert_close(cells[1:4:2], ratios * expected.bse, 1e-6)
    assert "odds ratio" in cells


@pytest.mark.parametrize("solver", ["ols", "huber", "lad", "lasso", "gam", "stepwise"])
def test_every_linear_solver_exponentiates_a_log_response(data, solver):
    fit = fr.fit("log(size) ~ x + z", data, solver)
    assert_close(extract_column(fit.summary(exponentiate=True), "ratio"), np.exp(fit.params))


def test_meaningless_options_raise_setting_error(data):
    logistic = fr.glm("event ~ z", data, family="binomial")
    for fit, options, message in [
        (fr.ols("y ~ x", data), {"exponentiate": True}, "identity link"),
        (fr.ols("log10(size) ~ x", data), {"exponentiate": True}, "natural logarithm"),
        (fr.ols("y ~ x", data, by="h"), {"exponentiate": True}, "identity link"),
        (logistic.update(link="probit"), {"exponentiate": True}, "probit link"),
        (fr.fit("log(size) ~ x", data, "lwlr"), {"exponentiate": True}, "needs coefficients"),
        (fr.lasso("y ~ x + z", data), {"stars": True}, "needs p-values"),
        (fr.lasso("y ~ x + z", data), {"alpha": 0.1}, "confidence intervals"),
        (logistic, {"digits": -1}, "digits"),
        (logistic, {"stars": [5]}, "stars"),
    ]:
        with pytest.raises(fr.SettingError, match=message):
            fit.summary(**options)
    with pytest.raises(fr.SettingError, match="model linear has the identity link"):
        fr.compare({"logistic": logistic, "linear": fr.ols("event ~ z", data)}, exponentiate=True)


def test_digits_and_stars_format_the_estimates(data):
    fit, expected = fr.ols("y ~ x + z", data), smf.ols("y ~ x + z", data).fit()
    thresholds = [0.5, 1e-8]
    estimates = [
        f"{value:.2f}" + "*" * sum(pvalue < threshold for threshold in thresholds)
        for value, pvalue in zip(expected.params, expected.pvalues, strict=True)
    ]
    summary = fit.summary(digits=2, stars=thresholds)
    assert [row[1] for row in get_first_table(summary).format_rows()] == estimates
    assert f" {expected.aic:.2f}\n" in str(summary)
    rows = get_first_table(fr.compare(fit, digits=2, stars=thresholds)).format_rows()
    assert [row[1] for row in rows[0:6:2]] == estimates
    assert [row[1] for row in rows[1:6:2]] == [f"({error:.2f})" for error in expected.bse]


def test_digits_never_round_a_nonzero_estimate_to_zero(data):
    summary = fr.ols("y ~ I(x * 1e6)", data).summary(digits=2)
    expected = np.polyfit(data.x * 1e6, data.y, 1)[0]
    assert get_first_table(summary).format_rows()[1][1] == f"{expected:.1e}"


@pytest.mark.parametrize("fold", [True, False])
def test_grouped_summary_has_each_groups_odds_ratios_and_stars(data, fold):
    fit = fr.glm("event ~ z", data, family="binomial", by="h")
    text = str(fit.summary(exponentiate=True, digits=3, stars=[0.5, 0.05], fold=fold))
    assert text.startswith("Logistic")
    for _, rows in data.groupby("h"):
        expected = smf.logit("event ~ z", rows).fit(disp=False)
        for value, pvalue in zip(np.exp(expected.params), expected.pvalues, strict=True):
            assert f"{value:.3f}{'*' * ((pvalue < 0.5) + (pvalue < 0.05))}" in text.split()


def test_plugin_that_overrides_summary_still_writes_a_report(data, tmp_path):
    @dataclass(frozen=True, eq=False, kw_only=True)
    class ZeroSolution(fr.Linear):
        pass

    class ZeroResult(fr.LinearResult, solution=ZeroSolution):
        def summary(self, *, fold=True):
            return fr.Report("Custom title", "", super().summary(fold=fold).sections)

    class Zero:
        def solve(self, problem):
            return ZeroSolution(0.0, np.zeros(problem.width))

    fr.fit("y ~ x", data, Zero()).report(tmp_path / "report.html")
    assert "Custom title" in (tmp_path / "report.html").read_text()


def test_odds_ratio_near_one_shows_its_distance_from_one(data):
    expected = smf.logit("event ~ z", data).fit(disp=False).params["z"] / 1e5
    fit = fr.glm("event ~ I(z * 1e5)", data, family="binomial")
    text = get_first_table(fit.summary(exponentiate=True)).format_rows()[1][1]
    assert_close(np.log(float(text)), expected, 0.05)
