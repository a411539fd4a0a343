"""Where no solver is named, every interface chooses it from the formula."""

import re

import pytest
from sklearn.base import clone
from support import assert_close, load_dataset, run_cli

import formulareg as fr
from formulareg.cli.completion import find_completions
from formulareg.cli.session import Session
from formulareg.sklearn import FormulaRegressor

FORMULA = "Reaction ~ Days + (Days | Subject)"
# The standard errors of lme4's lmer for FORMULA, by REML.
LME4_STANDARD_ERRORS = [6.8246, 1.5458]


@pytest.fixture
def sleep():
    return load_dataset("lme4::sleepstudy")


@pytest.fixture
def session():
    session = Session()
    session.execute_line("use lme4::sleepstudy")
    return session


@pytest.mark.parametrize(
    ("formula", "options", "expected"),
    [
        (FORMULA, {}, "mixed"),
        ("Reaction ~ Days + (Days || Subject)", {"family": "gaussian", "reml": False}, "mixed"),
        ("Reaction ~ s(Days, k=4)", {}, "gam"),
        ("Reaction ~ s(Days)", {"env": {"s": lambda x: x**2}}, "ols"),
        ("Reaction ~ I(Days < 2 | Days > 7) | Subject", {}, "ols"),
        ("Reaction ~ Days", {"family": "gamma"}, "glm"),
    ],
)
def test_fit_chooses_solver_from_formula(sleep, formula, options, expected):
    assert fr.fit(formula, sleep, **options).method == expected


def test_update_changes_solver_and_changes_it_back(sleep):
    fit = fr.ols("Reaction ~ Days", sleep).update(". ~ . + (Days | Subject)")
    assert_close(fit.bse, LME4_STANDARD_ERRORS, rtol=1e-3)
    assert fit.update(reml=False).update(". ~ . + I(Days^2)").settings["reml"] is False
    assert fit.update(reml=False).update(". ~ . - (Days | Subject)").method == "ols"


def test_update_keeps_the_family_when_the_solver_changes(sleep):
    fit = fr.glm("Reaction ~ Days", sleep, "gamma", "log").update(". ~ s(Days, k=4)")
    reduced = fit.update(". ~ Days")
    assert (fit.method, reduced.method) == ("gam", "gam")
    assert reduced.settings["family"] == "gamma"
    assert reduced.settings["link"] == "log"


def test_named_solver_is_kept_and_its_advice_runs(sleep, session):
    with pytest.raises(fr.FormulaError, match='solver="mixed"'):
        fr.ridge("Reaction ~ Days", sleep).update(FORMULA)
    session.execute_line("solver ols")
    with pytest.raises(fr.FormulaError) as exc_info:
        session.execute_line(FORMULA)
    session.execute_line(re.search("Type: (.*)", str(exc_info.value))[1])
    assert session.state.get_model().method == "mixed"
    session.execute_line("solver none")
    session.execute_line(FORMULA)
    assert_close(session.state.get_model().bse, LME4_STANDARD_ERRORS, rtol=1e-3)


def test_repl_fits_a_mixed_model_and_exports_it(session, tmp_path, capsys):
    session.execute_line("Reaction ~ Days")
    session.execute_line("add (Days | Subject)")
    assert "5.922" in session.execute_line("variance_components").text  # as in lme4
    assert "-40.39" in session.execute_line("random_effects").text
    assert "251.4" in session.execute_line("predict Days=0 random=false").text
    session.execute_line("reml=false")
    assert_close(session.state.get_model().llf, -875.9697, rtol=1e-6)
    with pytest.raises(fr.SettingError, match="not a term"):
        session.execute_line("drop (1 | Subject)")
    session.execute_line("drop (Days | Subject)")
    session.execute_line(f"export {tmp_path / 'script.py'}")
    exec((tmp_path / "script.py").read_text(), namespace := {})
    assert [fit.method for fit in namespace["models"].values()] == ["ols", "mixed", "mixed", "ols"]
    assert "-40.39" in capsys.readouterr().out


def test_repl_completes_mixed_model_options(session):
    session.execute_line(FORMULA)
    assert "random=" in find_completions(session, "predict ran")[1]
    assert "random_effects" in find_completions(session, "plot ran")[1]


@pytest.mark.slow
def test_command_line_fits_and_predicts_a_mixed_model(tmp_path):
    path = str(tmp_path / "model.json")
    process = run_cli("fit", "--no-reml", FORMULA, "lme4::sleepstudy", "--save", path)
    assert "-875.97" in process.stdout, process.stderr  # lme4's log-likelihood
    process = run_cli("predict", path, "lme4::sleepstudy", "--no-random")
    assert process.stdout.splitlines()[1].startswith("251.405"), process.stderr


def test_regressor_predicts_the_population_for_a_new_group(sleep):
    model = clone(FormulaRegressor("~ Days + (Days | Subject)")).fit(sleep, sleep.Reaction)
    new = sleep.head(2).assign(Days=0, Subject=[308, 999])
    assert_close(model.predict(new), [253.6637, 251.4051], rtol=1e-5)  # lme4


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda fit: fr.lmer, "use mixed"),
        (lambda fit: fr.VarCorr, "variance_components"),
        (lambda fit: fit.isSingular, "is_singular"),
        (lambda fit: fit.update(REML=False), "reml="),
        (lambda fit: fr.mixed(FORMULA, fit.data, groups="Subject"), r"\(x \| g\)"),
        (lambda fit: fit.predict(**{"re.form": None}), "random=False"),
    ],
)
def test_foreign_name_gets_our_equivalent(sleep, call, expected):
    with pytest.raises(fr.FormulaRegError, match=expected):
        call(fr.mixed(FORMULA, sleep))
