"""No argument is silently ignored, and arguments borrowed from R have R's meaning.

Expected values are literal messages, R's results, or equivalent calls of the public API.
"""

import numpy as np
import pytest
from support import assert_close

import formulareg as fr
from formulareg.cli.session import Session


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit, d: fit.anova(typ=2), "Use type="),
        (lambda fit, d: fit.conf_int(level=0.9), "alpha=, which is 1 minus"),
        (lambda fit, d: fit.predict(newdata=d), "Use new="),
        (lambda fit, d: fit.summary(alhpa=0.1), "'alpha'"),
        (lambda fit, d: fit.predict(d, alpha=0.1), "interval is not set"),
        (lambda fit, d: fit.predict(d, weights="w"), 'interval="prediction"'),
        (lambda fit, d: fit.score(d, unseen="skip"), "Unknown value of unseen"),
        (lambda fit, d: fit.plot(x="x"), "Specify kind"),
        (lambda fit, d: fit.plot("fit", "x", "g", by="h"), "Pass only one"),
        (lambda fit, d: fr.lasso("y ~ x", d).predict(d, alpha=0.2), r"refit with .*alpha=0\.2"),
        (lambda fit, d: fr.lasso("y ~ x", d).slopes("x", alpha=0.2), "does not give"),
        (lambda fit, d: fr.lasso("y ~ x", d, alpha=1, rule="1se"), "only one"),
        (lambda fit, d: fr.lasso("y ~ x", d, random_state=1), "Use seed="),
        (lambda fit, d: fr.lasso("y ~ x", d, folds="firm", seed=1), "seed=1 has no effect"),
        (lambda fit, d: fr.stagewise("y ~ x", d, steps=9, folds=3), "only one"),
        (lambda fit, d: fr.lattice("y ~ x", d, smoothness=1, seed=3), "only one"),
        (lambda fit, d: fr.ols("y ~ x", d, solver="lasso"), "Use fit"),
        (lambda fit, d: fr.cross_validate(fit, d, "lasso"), "solver applies only to formulas"),
        (lambda fit, d: fr.split(d, test_size=0.3), "Use test="),
    ],
)
def test_unused_argument_raises_setting_error(data, call, message):
    with pytest.raises(fr.SettingError, match=message):
        call(fr.ols("y ~ x + g", data), data)


@pytest.mark.parametrize(
    "term",
    [
        "bs(x, df=6, knots=5)",
        "cr(x, df=6, knots=5)",
        "bs(x, Boundary.knots=c(0, 10), lower_bound=0)",
        "rbf(x, centers=3, df=4)",
        "wavelet(x, 2, levels=3)",
        "C(g, Sum('g001', omit='g002'))",
        "C(g, contr.sum(3))",
        "relevel(factor(firm), ref=0)",
    ],
)
def test_unused_formula_function_argument_raises_formula_error(data, term):
    with pytest.raises(fr.FormulaError):
        fr.ols(f"y ~ {term}", data)


def test_importance_keeps_alpha_selected_by_rule(data):
    fit = fr.lasso("y ~ x * z", data, rule="1se", folds="firm")
    rsquared_decrease = fit.rsquared - fr.lasso("y ~ z", data, alpha=fit.alpha).rsquared
    assert_close(fit.importance().loc["x", "r2_lost"], rsquared_decrease, 1e-6)


@pytest.mark.parametrize(
    ("term", "expected_levels"),
    [
        ("relevel(factor(k), ref=2)", "245"),
        ("relevel(factor(k), ref='4')", "235"),
        ("C(k, ref=4)", "235"),
        ("C(k, contr.sum(4))", "234"),
        ("C(k, contr.helmert(4))", "345"),
        ("C(k, contr.treatment(4, 2))", "245"),
    ],
)
def test_numeric_reference_and_contrast_arguments_match_r(small, term, expected_levels):
    _, x = fr.design_matrices(f"y ~ {term}", small.assign(k=[2, 3, 4, 5] * 2))
    assert "".join(label[-2] for label in x.columns[1:]) == expected_levels


@pytest.mark.parametrize("sign", [1, -1])
def test_bspline_fits_when_interior_knots_equal_boundary_knot(sign):
    data = {"x": sign * np.r_[np.zeros(20), 1:11], "y": np.sin(np.arange(30))}
    assert_close(fr.ols("y ~ bs(x, df=4)", data).ssr, 14.3749, atol=5e-5)


def test_compare_labels_each_covariance_type(data):
    options = [{}, {"cov_type": "HC1"}, {"cluster": "firm"}, {"cov_type": "HAC", "maxlags": 2}]
    fits = [fr.ols("y ~ x", data, **fit_options) for fit_options in options]
    table = fr.compare(fits).sections[0]
    assert [
        "Standard errors",
        "classical",
        "HC1",
        "clustered by firm (25)",
        "HAC (2 lags)",
    ] in table.rows


def test_repl_add_and_drop_preserve_solver_settings_weights_and_data(data, tmp_path):
    data.to_csv(path := tmp_path / "data.csv", index=False)
    session = Session()
    lines = [f"use {path}", "weights w", "solver ols cluster=firm", "a = y ~ x", "solver lasso"]
    for line in [*lines, "use marketing", "a", "add z + h", "drop h", f"export {tmp_path}/a.py"]:
        session.execute_line(line)
    expected, namespace = fr.ols("y ~ x + z", data, weights="w", cluster="firm"), {}
    exec((tmp_path / "a.py").read_text(), namespace)
    assert_close(session.state.get_model().bse, expected.bse)
    assert_close(namespace["fit"].bse, expected.bse)


@pytest.mark.parametrize(
    ("variable_count", "caption"), [(13, "ols"), (30, "The first 24 of 30 variables")]
)
def test_partial_plot_shows_all_variables_or_reports_truncation(variable_count, caption):
    columns = np.random.default_rng(0).normal(size=(variable_count + 1, 60))
    figure = fr.ols("x0 ~ .", {f"x{i}": column for i, column in enumerate(columns)}).plot("partial")
    assert len(figure.axes) == min(variable_count, 24)
    assert figure.get_suptitle().startswith(caption)


@pytest.mark.parametrize("level_count", [4, 40])
def test_partial_plot_averages_over_interacting_factors(data, level_count):
    data["g"] = (data.index % level_count).astype(str)
    fit = fr.ols("y ~ x * g", data)
    x, y = fit.plot("partial", "x").axes[0].lines[0].get_data()
    assert_close(np.polyfit(x, y, 1)[0], fit.slopes("x")["slope"].item(), 1e-6)


@pytest.mark.parametrize("option", ["quadrature", "nAGQ"])
def test_quadrature_in_glm_points_to_mixed(option):
    with pytest.raises(fr.SettingError, match=r"use fr\.mixed\(formula, data, quadrature="):
        fr.glm("incidence ~ (1 | herd)", "lme4::cbpp", family="poisson", **{option: 5})


@pytest.mark.parametrize("rows", [-1, 2.5, "a"])
def test_head_rejects_an_invalid_row_count(rows):
    with pytest.raises(fr.SettingError, match="rows"):
        fr.head("marketing", rows)
