"""Every interface rejects the formula parts that its solver does not accept."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pytest
from support import make_regression_data, run_cli

import formulareg as fr
from formulareg.cli.session import Session
from formulareg.formula.terms import TermType
from formulareg.sklearn import FormulaClassifier, FormulaTransformer
from formulareg.solvers import BUILT_IN_SOLVERS

DATA = make_regression_data(60)
FORMULAS = {TermType.RANDOM_EFFECTS: "y ~ x + (1 | g)", TermType.INSTRUMENTS: "y ~ x | w ~ z"}


def build_error_pattern(solver_name):
    return rf"(?s)The {solver_name} solver does not accept.*\^{{5}}"


@pytest.mark.parametrize("formula", FORMULAS.values())
@pytest.mark.parametrize("name", BUILT_IN_SOLVERS)
def test_built_in_solver_rejects_part_by_name(name, formula):
    if name in ("mixed", "gam", "glm") and formula == FORMULAS[TermType.RANDOM_EFFECTS]:
        pytest.skip("this solver fits random effects")
    if name == "ols" and formula == FORMULAS[TermType.INSTRUMENTS]:
        pytest.skip("this solver fits instruments")
    with pytest.raises(fr.FormulaError, match=build_error_pattern(name)):
        fr.fit(formula, DATA, name, **({"family": "poisson"} if name == "glm" else {}))


@pytest.mark.parametrize("formula", FORMULAS.values())
def test_transformer_rejects_part(formula):
    with pytest.raises(fr.FormulaError, match="no columns in a design matrix"):
        FormulaTransformer(formula).fit(DATA)


def test_generalized_models_reject_instruments():
    formula = FORMULAS[TermType.INSTRUMENTS]
    with pytest.raises(fr.FormulaError, match=build_error_pattern("glm")):
        fr.fit(formula, DATA, family="poisson")
    with pytest.raises(fr.FormulaError, match=build_error_pattern("glm")):
        FormulaClassifier(formula).fit(DATA, DATA.y > 3)


@pytest.mark.parametrize(
    "line",
    [
        "Sales ~ TV + (TV || Ethnicity), solver=ols",
        "update . ~ . + (1 | Ethnicity), solver=ols",
    ],
)
def test_repl_rejects_part(line):
    session = Session()
    session.execute_line("use marketing")
    session.execute_line("Sales ~ TV")
    with pytest.raises(fr.FormulaError, match=build_error_pattern("ols")):
        session.execute_line(line)


def test_command_line_rejects_part():
    process = run_cli("fit", "Sales ~ 1 | TV ~ Radio", "marketing", "--solver", "ridge")
    assert process.returncode == 1
    assert "The ridge solver does not accept instrumental variables." in process.stderr


@pytest.mark.parametrize(
    ("term_type", "expected"),
    [(TermType.RANDOM_EFFECTS, "y ~ x + (1 | g)"), (TermType.INSTRUMENTS, "y ~ x | w ~ z")],
)
def test_plugin_reads_only_the_part_that_it_declares(term_type, expected, tmp_path):
    @dataclass(frozen=True)
    class Plugin:
        accepted_terms: ClassVar = frozenset({term_type})

        def solve(self, problem):
            terms = problem.design.model_spec.expanded_terms
            return fr.Linear(0.0, np.zeros(problem.width), attributes={"parsed": str(terms)})

    result = fr.fit(FORMULAS[term_type], DATA, Plugin())
    endogenous_labels = ["w"] if term_type is TermType.INSTRUMENTS else []
    assert list(result.params.index) == ["Intercept", *endogenous_labels, "x"]
    assert result.parsed == result.update(". ~ .").parsed == expected
    result.save(tmp_path / "model.json")
    assert str(fr.load(tmp_path / "model.json")._fit.model_spec.original_terms) == expected
    with pytest.raises(fr.FormulaError, match="solver does not accept"):
        fr.fit("y ~ x + (1 | g) | w ~ z", DATA, Plugin())
