"""Advice in the syntax of Python, the REPL and the command line."""

import ast
from concurrent.futures import ThreadPoolExecutor

import pytest

from formulareg.advice import (
    format_call_advice,
    format_literal,
    format_option_advice,
    format_refit_advice,
    use_advice_syntax,
)
from formulareg.cli.advice_syntax import CommandLineSyntax, FitInvocation, ReplSyntax
from formulareg.cli.arguments import format_value, parse_value


@pytest.mark.parametrize(
    "value", ["HC3", "it's", 'a "b"', "back\\slash", 3, 0.5, True, None, {"x": [1, "a"]}]
)
def test_literals_evaluate_to_their_value(value):
    assert ast.literal_eval(format_literal(value)) == value


def test_python_advice_is_a_method_call():
    assert format_call_advice("plot", "qq") == 'plot("qq")'
    assert format_refit_advice("y ~ s(x)", solver="gam") == 'update("y ~ s(x)", solver="gam")'


def format_examples():
    return [
        format_call_advice("plot", "qq"),
        format_call_advice("slopes", "unit price", at={"z": [1, 2], "g": "a b"}),
        format_call_advice("test_outliers"),
        format_call_advice("diagnose"),
        format_option_advice(cov_type="HAC", maxlags=5),
        format_option_advice(time="year"),
        format_refit_advice(subset="x > 1"),
        format_refit_advice("y ~ s(x)", solver="gam"),
    ]


def test_repl_advice_is_a_line_of_input():
    with use_advice_syntax(ReplSyntax()):
        assert format_examples() == [
            "plot qq",
            'slopes "unit price" z=1,2 g="a b"',
            "outliers",
            "diagnose",
            "cov_type=HAC maxlags=5",
            "time year",
            'update subset="x > 1"',
            "update y ~ s(x), solver=gam",
        ]


def test_command_line_advice_without_an_invocation_is_options():
    with use_advice_syntax(CommandLineSyntax()):
        assert format_examples() == [
            "--show 'plot qq'",
            """--show 'slopes "unit price" z=1,2 g="a b"'""",
            "--show outliers",
            "--diagnose",
            "--cov-type HAC --maxlags 5",
            "--time year",
            "--subset 'x > 1'",
            "formulareg fit 'y ~ s(x)' DATA --solver gam",
        ]


def test_command_line_advice_keeps_options_as_update_does():
    invocation = FitInvocation("y ~ x", "my data.csv", {"weights": "w"}, {"cov_type": "HC1"})
    command = "formulareg fit 'y ~ x' 'my data.csv' --weights w"
    with use_advice_syntax(CommandLineSyntax(invocation)):
        assert format_refit_advice(cov_type="HC3") == f"{command} --cov-type HC3"
        assert format_refit_advice(solver="huber") == f"{command} --solver huber"
        assert format_call_advice("vif") == f"{command} --cov-type HC1 --show vif"


@pytest.mark.parametrize(
    "value", ["HC3", "a b", "007", "true", "it's", 'a "b"', "a,b", 3, -0.5, True, None, [1, "a b"]]
)
def test_repl_values_parse_to_their_value(value):
    assert parse_value(format_value(value)) == value


def test_syntax_applies_in_worker_threads_and_ends_with_the_block():
    with ThreadPoolExecutor(1) as pool:
        with use_advice_syntax(ReplSyntax()):
            assert pool.submit(format_call_advice, "vif").result() == "vif"
        assert pool.submit(format_call_advice, "vif").result() == "vif()"
