"""Tests that every public name has a complete docstring, and that its examples run."""

import dataclasses
import doctest
import inspect
import re
from functools import cached_property

import pytest

import formulareg as fr
from formulareg import sklearn
from formulareg.design.row_options import RowOptions
from formulareg.docstrings import expand_docstring, expand_placeholders
from formulareg.reporting.plots.dispatch import PLOT_KINDS
from formulareg.solvers import BUILT_IN_SOLVERS, load_solver_class

PUBLIC_OBJECTS = {name: getattr(fr, name) for name in fr.__all__}
PUBLIC_OBJECTS |= {name: getattr(fr.charts, name) for name in fr.charts.__all__}
PUBLIC_OBJECTS |= {"datasets.load": fr.datasets.load}
PUBLIC_OBJECTS |= {
    name: getattr(sklearn, name)
    for name in ("FormulaClassifier", "FormulaRegressor", "FormulaTransformer")
}
FUNCTIONS = {name: value for name, value in PUBLIC_OBJECTS.items() if inspect.isfunction(value)}
MEMBERS = {
    f"{ancestor.__name__}.{name}": member
    for public_object in PUBLIC_OBJECTS.values()
    for ancestor in getattr(public_object, "__mro__", ())
    if ancestor.__module__.startswith("formulareg")
    for name, member in vars(ancestor).items()
    if not name.startswith("_") and not name.endswith("_request")  # scikit-learn adds those
    if inspect.isfunction(member) or isinstance(member, property | cached_property | classmethod)
}


def test_every_public_name_has_docstring():
    assert [
        name for name, value in (PUBLIC_OBJECTS | MEMBERS).items() if not inspect.getdoc(value)
    ] == []


@pytest.mark.parametrize(
    "name",
    [
        *FUNCTIONS,
        *(
            member_name
            for member_name in MEMBERS
            if re.search(r"(Result|PlottingMixin|PredictionMixin)\.", member_name)
        ),
    ],
)
def test_docstring_describes_every_parameter(name):
    function = (FUNCTIONS | MEMBERS)[name]
    parameters = inspect.signature(function).parameters if inspect.isfunction(function) else {}
    assert sorted(list_described_parameters(function)) == sorted(set(parameters) - {"self"})


def list_described_parameters(function):
    """List the names in the Parameters section whose entry has an indented description."""
    section = inspect.getdoc(function).partition("Parameters\n----------\n")[2]
    section = re.split(r"^\w[\w ]*\n-+$", section, flags=re.MULTILINE)[0]
    headers = re.findall(r"^(\S.*)\n    \S", section, flags=re.MULTILINE)
    return [name.strip("* ") for header in headers for name in header.split(" :")[0].split(",")]


@pytest.mark.parametrize(
    "pattern", [r"(?m)^\s*\$\w+", r"\bAs for\b|\bas for `"], ids=["placeholder", "cross_reference"]
)
def test_public_docstrings_are_self_contained(pattern):
    objects = PUBLIC_OBJECTS | MEMBERS
    assert [name for name in objects if re.search(pattern, objects[name].__doc__ or "")] == []


def test_nested_placeholders_expand_at_placeholder_indentation():
    lines = expand_placeholders("Summary.\n\n    $row_options\n    other : int").splitlines()
    assert "    subset : str, array or Series, optional" in lines
    assert {len(line) - len(line.lstrip()) for line in lines[2:]} == {4, 8}
    assert lines[-1] == "    other : int"


@pytest.mark.parametrize("docstring", ["Summary.\n\n$unknown_name\n", "The price in $data units."])
def test_unknown_and_inline_placeholders_are_unchanged(docstring):
    assert expand_placeholders(docstring) == docstring


def test_expansion_accepts_missing_docstring():
    # Every docstring is None under `python -OO`.
    assert expand_docstring(lambda: None).__doc__ is None


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_docstring_has_example_and_returns_section(name):
    assert ">>>" in FUNCTIONS[name].__doc__
    assert "Returns\n" in FUNCTIONS[name].__doc__


EXAMPLES = {
    name: value.__doc__
    for name, value in ({"formulareg": fr} | PUBLIC_OBJECTS | MEMBERS).items()
    if ">>>" in (value.__doc__ or "")
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_docstring_example_passes(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(EXAMPLES[name], {"fr": fr}, name, None, 0)
    assert doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(example).failed == 0


@pytest.mark.parametrize("name", ["ols", "ridge", "lasso", "stagewise", "lwlr", "lattice"])
def test_shortcut_keywords_match_solver_fields(name):
    keywords = dict(inspect.signature(getattr(fr, name)).parameters)
    for common_keyword in ("formula", "data", "env", *vars(RowOptions())):
        del keywords[common_keyword]
    solver = load_solver_class(name)()
    fields = {field.name: getattr(solver, field.name) for field in dataclasses.fields(solver)}
    assert {keyword: parameter.default for keyword, parameter in keywords.items()} == fields


def test_plot_docstring_lists_every_plot_kind():
    assert [kind for kind in PLOT_KINDS if kind not in fr.Result.plot.__doc__] == []


def test_fit_docstring_lists_every_solver():
    solver_section = fr.fit.__doc__.partition("solver : ")[2].partition("subset : ")[0]
    assert set(BUILT_IN_SOLVERS) <= set(re.findall(r"\w+", solver_section))
