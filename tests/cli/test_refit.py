"""Refitting in the REPL with `SETTING=CONSTANT` and `update`. The oracle is statsmodels."""

import runpy

import numpy as np
import pytest
import statsmodels.formula.api as smf
from cli_support import run_session
from support import assert_close

import formulareg as fr


@pytest.fixture
def session(data, tmp_path):
    data.assign(**{"firm id": data.firm}).to_csv(tmp_path / "data.csv", index=False)
    return run_session(f"use {tmp_path}/data.csv", "w ~ x + z")


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("cov_type=HC3", {"cov_type": "HC3"}),
        ('cov_type = "HC3"  # robust', {"cov_type": "HC3"}),
        ("m2 = update cov_type=HC3", {"cov_type": "HC3"}),
        ("update cov-type='hc3'", {"cov_type": "HC3"}),
        ('cov_type="HAC", maxlags=5', {"cov_type": "HAC", "cov_kwds": {"maxlags": 5}}),
        ("maxlags = 5 , cov_type = HAC", {"cov_type": "HAC", "cov_kwds": {"maxlags": 5}}),
        ("cov_type=HAC maxlags=5", {"cov_type": "HAC", "cov_kwds": {"maxlags": 5}}),
    ],
)
def test_setting_refits_and_makes_no_column(session, data, line, options):
    column_names = list(session.state.data.names)
    session.execute_line(line)
    assert list(session.state.data.names) == column_names
    assert session.state.current_name == "m2"
    assert_close(session.state.get_model().bse, smf.ols("w ~ x + z", data).fit(**options).bse)


@pytest.mark.parametrize(
    "lines",
    [
        ["cluster=firm"],
        ['cluster="firm id"'],
        ["cluster = `firm id`"],
        ["cov_type=HAC maxlags=2", "cluster=firm"],
        ["unit = firm + 1", "cluster=unit"],
    ],
)
def test_cluster_setting_names_a_column(session, data, lines):
    for line in lines:
        session.execute_line(line)
    expected = smf.ols("w ~ x + z", data).fit(cov_type="cluster", cov_kwds={"groups": data.firm})
    assert_close(session.state.get_model().bse, expected.bse)


@pytest.mark.parametrize(
    "line", ['solver="glm", family="poisson"', "family=poisson solver=glm", "family=poisson"]
)
def test_solver_setting_changes_the_method(session, data, line):
    session.execute_line(line)
    expected = smf.poisson("w ~ x + z", data).fit(disp=0)
    assert_close(session.state.get_model().params, expected.params, 1e-6)


@pytest.mark.parametrize(
    "line",
    [
        "alpha = log(x)",
        "alpha = x",
        "alpha = x + 1",
        "alpha = -x",
        "alpha = 2 * 3",
        "alpha <- 0.1",
        "`alpha` = 0.1",
        "k = 3",
        "k = x <= 3",
        "k = x >= 3",
        "k = x != 3",
        "time = x",
        'label = "a"',
    ],
)
def test_assignment_that_is_not_a_setting_makes_a_column(session, line):
    session.execute_line("solver=lasso alpha=1")
    session.execute_line(line)
    assert session.state.current_name == "m2"
    assert line.split()[0].strip("`") in session.state.data.names


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('rule="1se"', "no setting 'rule'"),
        ("cov_type=HC9", "HC9"),
        ("cov_type=HC3 lags=2", "lags"),
        ("cluster=frim", "firm"),
        ("solver=glmm", "glm"),
        ("update", "formula or a setting"),
        ("update cov_type=", "needs a value"),
        ("update cov_type=HC3 w ~ x", "formula first"),
    ],
)
def test_invalid_setting_raises_and_leaves_state_unchanged(session, line, message):
    state = session.state
    with pytest.raises(fr.FormulaRegError, match=message):
        session.execute_line(line)
    assert session.state is state


def test_setting_without_a_model_raises():
    with pytest.raises(fr.SettingError, match="no model to refit"):
        run_session("use marketing", 'cov_type="HC3"')


def test_update_keeps_options_and_export_follows_undo(session, data, tmp_path):
    lines = ["weights w", "filter x > 1", "y ~ x", "weights none", "filter", "cov_type=HC0", "undo"]
    for line in [*lines, "update y ~ s(x, k=5) + z, solver=gam", f"export {tmp_path}/a.py"]:
        session.execute_line(line)
    expected = fr.gam("y ~ s(x, k=5) + z", data.query("x > 1"), weights="w")
    namespace = runpy.run_path(f"{tmp_path}/a.py")
    assert list(namespace["models"]) == ["m1", "m2", "m3"]
    for fit in (session.state.get_model(), namespace["fit"]):
        assert_close(fit.fittedvalues, expected.fittedvalues, 1e-7)


def test_settings_after_a_formula_apply_to_that_fit_only(session, data):
    session.execute_line("robust = I(y > 3) ~ x, cov_type=HC1")
    session.execute_line("other = update . ~ z")
    session.execute_line("y ~ x")
    models, data = session.state.models, data.assign(high=1.0 * (data.y > 3))
    assert_close(models["robust"].bse, smf.ols("high ~ x", data).fit(cov_type="HC1").bse)
    assert_close(models["other"].bse, smf.ols("high ~ z", data).fit(cov_type="HC1").bse)
    assert_close(models["m2"].bse, smf.ols("y ~ x", data).fit().bse)


def test_changing_the_solver_reports_discarded_settings(session):
    session.execute_line("cluster=firm")
    assert "without cluster=firm" in session.execute_line("solver=huber").message


def test_refit_summary_can_be_redirected(session, data, tmp_path):
    session.execute_line(f"cov_type=HC3 > {tmp_path}/out.csv")
    expected = smf.ols("w ~ x + z", data).fit(cov_type="HC3").bse
    assert_close(np.loadtxt(tmp_path / "out.csv", delimiter=",", skiprows=1, usecols=2), expected)


def test_comparison_in_parentheses_is_not_a_redirection():
    session = run_session("use datasets::iris", "I(Sepal.Length > 5) ~ Petal.Length")
    assert session.state.get_model().formula == "I(Sepal.Length > 5) ~ Petal.Length"


def test_exported_nested_test_uses_the_model_that_is_replaced(session, tmp_path, capsys):
    text = session.execute_line("m1 = . ~ . + h").text
    session.execute_line(f"export {tmp_path}/a.py")
    runpy.run_path(f"{tmp_path}/a.py")
    assert "Nested F test" in text
    assert text in capsys.readouterr().out


def test_cluster_setting_keeps_the_terms_of_a_dot():
    session = run_session("use marketing", "Sales ~ .", "cluster=Ethnicity")
    first, second = session.state.models.values()
    assert_close(second.params, first.params)


@pytest.mark.parametrize("line", ["y ~ s(x), solver=ols", "update y ~ s(x), solver=ols"])
def test_error_that_recommends_a_solver_gives_a_line_that_runs(session, line):
    with pytest.raises(fr.FormulaError) as error:
        session.execute_line(line)
    session.execute_line(str(error.value).rpartition("Type: ")[2])
    model = session.state.get_model()
    assert (model.method, model.formula) == ("gam", "y ~ s(x)")


def test_python_syntax_for_predictor_values_is_accepted(session):
    session.execute_line("y ~ x * z")
    expected = session.execute_line("slopes x z=1,2").text
    assert session.execute_line('slopes "x" at={"z": [1, 2]}').text == expected
