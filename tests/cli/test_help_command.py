"""The REPL's `help`: its coverage, its examples and its width."""

import re

import pytest
from cli_support import run_session

import formulareg as fr
from formulareg.cli.commands.registry import COMMANDS
from formulareg.cli.help.glossary import GLOSSARY
from formulareg.cli.help.lookup import list_topics
from formulareg.cli.help.options import list_choices
from formulareg.cli.session import Session
from formulareg.cli.state import OutputConfig
from formulareg.reporting.plots.dispatch import PLOT_KINDS
from formulareg.solvers import BUILT_IN_SOLVERS, get_setting_fields, load_solver_class, make_solver


def get_help(topic, width=80):
    return Session().execute_line(f"help {topic}", OutputConfig(width)).text


def extract_examples(text):
    """Return the lines of each example in the help `text`."""
    blocks = re.findall(r"^  Example:((?:\n    .*)+)", text, re.MULTILINE)
    return [[line.strip() for line in block.strip().splitlines()] for block in blocks]


@pytest.mark.parametrize("command", COMMANDS)
def test_example_of_command_uses_it_and_runs(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = extract_examples(get_help(command))[0]
    assert command in map(Session().find_command, example)
    run_session(*example)


@pytest.mark.parametrize("term", [terms.split(", ")[0] for terms in GLOSSARY])
def test_example_of_statistical_term_runs(term, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_session(*extract_examples(get_help(term))[-1])


@pytest.mark.parametrize(
    ("topic", "expected"),
    [
        ("HC3", "cov_type=HC3"),
        ("hc3", "cov_type=HC3"),
        ("cov_type=HC3", "A setting of ols and glm"),
        ("cov-type", "HAC"),
        ("negative binomial", "family=negative_binomial"),
        ("dunnett", "adjust=dunnett"),
        ("logistic", "family=binomial"),
        ("heteroscedasticity", "cov_type=HC3"),
        ("heteroskedasticity", "cov_type=HC3"),
        ("odds ratio", "exponentiate=true"),
        ("Odds ratios", "exponentiate=true"),
        ("Cook's distance", "influence"),
        ("marginal effects", "slopes"),
        ("plot qq", "Q-Q"),
        ("poly()", "Orthogonal"),
    ],
)
def test_help_finds_topic(topic, expected):
    assert expected in get_help(topic)


def test_help_covers_every_plot_kind_and_option():
    for kind in PLOT_KINDS:
        assert f"plot {kind}\n" in get_help(kind)
    for option in {option for command in COMMANDS.values() for option in command.options}:
        assert get_help(option)


@pytest.mark.parametrize("solver", BUILT_IN_SOLVERS)
def test_help_finds_every_choice_that_a_solver_offers(solver):
    fields = get_setting_fields(load_solver_class(solver))
    family = {"family": "binomial"} if "family" in fields else {}
    for name in fields:
        assert solver in get_help(name)
        try:
            make_solver(solver, family | {name: {"x": "?"} if name == "monotone" else "?"})
        except fr.SettingError as error:
            choices = re.findall(r"'(\w+)'", str(error).partition("Choose from")[2])
            assert set(choices) <= set(list_choices().get(name, ()))
    for name, choices in list_choices().items():
        if name in fields:
            assert all(
                re.search(rf"{name}=(TERM:)?{choice}\n", get_help(choice)) for choice in choices
            )


def test_misspelled_topic_gets_a_suggestion():
    with pytest.raises(fr.SettingError, match="multicollinearity"):
        get_help("multicolinearity")


@pytest.mark.slow
def test_every_topic_fits_80_columns():
    for topic in ["", *COMMANDS, *list_topics()]:
        assert max(map(len, get_help(topic).splitlines())) <= 80, topic


def test_overview_fits_a_narrow_terminal():
    assert max(map(len, get_help("", 40).splitlines())) <= 40
