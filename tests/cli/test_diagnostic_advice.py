"""Each piece of advice that `diagnose` prints runs when it is typed back, and has its effect.

The oracle is the Python API's refit with the remedy that the advice describes.
"""

import html
import json
import shlex
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from cli_support import run_session, run_shell_command
from scipy import signal
from support import assert_close

import formulareg as fr
from formulareg.cli.arguments import format_flag, format_settings


class Case(NamedTuple):
    """A model that fails the check `check_name`."""

    check_name: str
    formula: str
    options: dict


CASES = [
    Case("multicollinearity", "linear ~ `unit price` + duplicate", {}),
    Case("nonlinearity", "quadratic ~ `unit price`", {"weights": "w"}),
    Case("nonlinearity", "saturating ~ `unit price` + z", {"cov_type": "HC1"}),
    Case("nonlinearity", "quadratic ~ `unit price` + z", {"solver": "stepwise"}),
    Case("nonlinearity", "periodic ~ `unit price`", {"solver": "lwlr", "span": 0.9}),
    Case("basis dimension", "periodic ~ s(`unit price`, k=4)", {"solver": "gam"}),
    Case("heteroscedasticity", "`net sales` ~ `unit price`", {}),
    Case("normality", "skewed ~ `unit price`", {}),
    Case("autocorrelation", "serial ~ `unit price`", {"time": "period"}),
    Case("clustering", "clustered ~ `unit price`", {"cov_type": "HC3"}),
    Case("response type", "binary ~ `unit price`", {}),
    Case("overdispersion", "dispersed ~ `unit price`", {"solver": "glm", "family": "poisson"}),
    Case("excess zeros", "inflated ~ `unit price`", {"solver": "glm", "family": "poisson"}),
    Case("too few zeros", "deflated ~ `unit price`", {"solver": "glm", "family": "poisson"}),
    Case(
        "proportional odds", "rating ~ z", {"solver": "glm", "family": "ordinal", "link": "probit"}
    ),
    Case("separation", "grade ~ binary", {"solver": "glm", "family": "multinomial"}),
    Case("few events", "grade ~ `firm name`", {"solver": "glm", "family": "multinomial"}),
    Case(
        "zero part",
        "count ~ `unit price`",
        {"solver": "glm", "family": "poisson", "zero_inflation": "z"},
    ),
    Case("influence", "contaminated ~ `unit price`", {}),
    Case("outliers", "contaminated ~ `unit price`", {"solver": "ridge"}),
]
parametrize_cases = pytest.mark.parametrize(
    "case", CASES, ids=[f"{case.check_name}: {case.formula}" for case in CASES]
)


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng, row_count = np.random.default_rng(0), 400
    x, (z, noise) = rng.uniform(1, 10, row_count), rng.normal(size=(2, row_count))
    firm = rng.integers(0, 25, row_count)
    columns = {
        "unit price": x,
        "z": z,
        "w": rng.uniform(1, 2, row_count),
        "period": np.arange(row_count),
        "firm name": [f"firm {code}" for code in firm],
        "duplicate": x + 0.05 * z,
        "linear": x + noise,
        "quadratic": (x - 5) ** 2 + x + noise,
        "saturating": 5 * np.tanh(2 * (x - 3)) + noise,
        "periodic": x + 3 * np.sin(2 * x) + 0.5 * noise,
        "net sales": np.exp(0.2 * x + 0.4 * noise),
        "skewed": x - rng.exponential(3, row_count),
        "serial": x + signal.lfilter([1], [1, -0.7], noise),
        "clustered": x + 2 * rng.normal(size=25)[firm] + noise,
        "binary": 1 * (x + 2 * noise > 5),
        "dispersed": rng.poisson(np.exp(0.2 * x) * rng.gamma(2, size=row_count)),
        "inflated": rng.poisson(np.exp(2 + 0.1 * x)) * (rng.uniform(size=row_count) > 0.3),
        "contaminated": x + noise + 60 * (x == x.max()),
    }
    columns["count"] = rng.poisson(np.exp(0.1 * x))
    columns["deflated"] = (1 + rng.poisson(0.1 * x)) * (rng.uniform(size=row_count) > 0.05)
    columns["rating"] = np.digitize(noise * np.exp(z), [-0.7, 0, 0.7])
    columns["grade"] = np.digitize(x + 2 * noise, [5, 8])
    pd.DataFrame(columns).to_csv("my data.csv", index=False)
    return fr.read("my data.csv")


def iter_advice(checks, printed_text, python_checks):
    """Yield each piece of advice with its remedy, or None if the advice is a plot or a table."""
    for check, python_check in zip(checks, python_checks, strict=True):
        for advice, remedy, python_advice in zip_longest(
            check.advice, check.remedies, python_check.advice
        ):
            assert " ".join(advice.split()) in " ".join(printed_text.split())
            yield advice, remedy, python_advice


def format_expected_text(fit, python_advice):
    """Return what the Python call `python_advice` shows, as text."""
    value = eval(f"fit.{python_advice.replace('plot(', 'plot_text(')}", {"fit": fit})
    return value if isinstance(value, str) else fr.table(value).as_text(80)


def diagnose_in_python(case, data):
    fit = fr.fit(case.formula, data, **case.options)
    checks = fit.diagnose().checks
    assert any(check.name == case.check_name and check.advice for check in checks)
    return fit, checks


@parametrize_cases
def test_repl_advice_runs_and_has_its_effect(case, data):
    fit, python_checks = diagnose_in_python(case, data)
    assert {check.name for check in python_checks} <= {case.check_name for case in CASES}
    session = run_session("use my data.csv", f"{case.formula} {format_settings(case.options)}")
    outcome, state = session.execute_line("diagnose"), session.state
    for advice, remedy, python_advice in iter_advice(
        outcome.table.report.checks, outcome.text, python_checks
    ):
        session.state = state
        text = session.execute_line(advice).text
        assert session.state.data is state.data
        if remedy is None:
            assert text == format_expected_text(fit, python_advice)
            continue
        actual, expected = session.state.get_model(), fit.update(remedy.formula, **remedy.options)
        assert session.state.current_name == "m2"
        assert (actual.method, actual.settings) == (expected.method, expected.settings)
        assert_close(actual.fittedvalues, expected.fittedvalues, 1e-7)


@pytest.mark.slow
@parametrize_cases
def test_command_line_advice_runs_and_has_its_effect(case, data):
    fit, python_checks = diagnose_in_python(case, data)
    flags = [f"{format_flag(name)}={value}" for name, value in case.options.items()]
    command = shlex.join(["formulareg", "fit", case.formula, "my data.csv", *flags])
    notes = json.loads(run_shell_command(f"{command} --diagnose --format json"))["notes"]
    commands = [note for note in notes if note.startswith("formulareg ")]
    python_advice = [
        pair for check in python_checks for pair in zip_longest(check.advice, check.remedies)
    ]
    for advice, (python_call, remedy) in zip(commands, python_advice, strict=True):
        if remedy is None:
            assert run_shell_command(advice) == f"{format_expected_text(fit, python_call)}\n"
            continue
        run_shell_command(f"{advice} --save refit.json")
        actual, expected = fr.load("refit.json"), fit.update(remedy.formula, **remedy.options)
        assert (actual.method, actual.settings) == (expected.method, expected.settings)
        assert_close(actual.predict(data), expected.predict(data), 1e-7)


@pytest.mark.slow
@pytest.mark.usefixtures("data")
def test_html_report_has_the_syntax_of_its_interface(tmp_path):
    formula = "`net sales` ~ `unit price`"
    run_session("use my data.csv", formula, "report repl.html")
    run_shell_command(f"formulareg fit '{formula}' 'my data.csv' --report shell.html")
    repl_page, shell_page = (
        html.unescape((tmp_path / name).read_text()) for name in ("repl.html", "shell.html")
    )
    assert "cov_type=HC3" in repl_page
    assert "'my data.csv' --cov-type HC3" in shell_page
    assert "update(" not in repl_page + shell_page


def test_command_line_advice_expands_the_dots_of_an_update():
    formula = "price ~ area + Year.Built + Lot.Area + Overall.Qual + Garage.Area + Central.Air"
    command = f"formulareg fit '{formula}' openintro::ames"
    notes = json.loads(run_shell_command(f"{command} --diagnose --format json"))["notes"]
    assert command.replace("price", "log(price)") in notes
