"""Ordinal, multinomial, zero-inflated and hurdle models in the REPL and on the command line."""

import json
import re
import runpy

import numpy as np
import pandas as pd
import pytest
from cli_support import run_session, run_shell_command
from support import assert_close

import formulareg as fr
from formulareg.cli.completion import find_completions
from formulareg.cli.state import OutputConfig

RATING = 'factor(rating, levels=["low", "mid", "high"])'
HURDLE = "visits ~ x + g, family=poisson, hurdle=~ z + g"


@pytest.fixture
def data(tmp_path, monkeypatch):
    """Return simulated rows, which are also in data.csv in the working directory."""
    rng, row_count = np.random.default_rng(0), 300
    x, z = rng.normal(size=(2, row_count)).round(3)
    rating_codes = np.digitize(x + rng.logistic(size=row_count), [-1, 1])
    frame = pd.DataFrame(
        {
            "x": x,
            "z": z,
            "g": rng.choice(["a", "b"], row_count),
            "rating": np.array(["low", "mid", "high"])[rating_codes],
            "visits": rng.poisson(np.exp(1 + x / 3)) * (z + rng.logistic(size=row_count) > -1),
        }
    )
    monkeypatch.chdir(tmp_path)
    frame.to_csv("data.csv", index=False)
    return frame


def fit_lines(*lines):
    return run_session("use data.csv", *lines).state.get_model()


@pytest.mark.parametrize(
    "lines",
    [
        ["visits ~ x, family=poisson, hurdle=~ poly(z, 2) + g"],
        ["visits ~ x, hurdle = ~ poly(z, 2) + g, family=poisson"],
        ['visits ~ x family=poisson hurdle="~ poly(z, 2) + g"'],
        ["solver glm hurdle=~ poly(z, 2) + g family=poisson", "visits ~ x"],
        ["visits ~ x, family=poisson", "hurdle=~ poly(z, 2) + g"],
        ["visits ~ x, family=poisson", "two_part = update hurdle=~ poly(z, 2) + g"],
        ["visits ~ x, family=poisson zero_inflation=~1", "hurdle=~ poly(z, 2) + g"],
        ["visits ~ x + g, family=poisson hurdle=~1", "add zero:poly(z, 2) + zero:g", "drop g"],
        ["visits ~ x + z, family=poisson hurdle=~ poly(z, 2) + x + g", "drop zero:x + z"],
    ],
)
def test_each_form_of_zero_part_gives_python_fit(data, lines):
    expected = fr.glm("visits ~ x", data, family="poisson", hurdle="~ poly(z, 2) + g")
    pd.testing.assert_series_equal(fit_lines(*lines).params, expected.params)


def test_one_sided_formula_with_another_name_updates_model(data):
    session = run_session("use data.csv", HURDLE, "larger = ~ . + z")
    assert session.state.get_model("larger").formula == "visits ~ x + g + z"


def test_none_removes_zero_part(data):
    expected = fr.glm("visits ~ x + g", data, family="poisson")
    assert_close(fit_lines(HURDLE, "hurdle=none").params, expected.params)


@pytest.mark.parametrize(
    ("model", "line"),
    [(HURDLE, "drop zero:z"), (HURDLE, "drop x"), ("rating ~ x, family=multinomial", "add z")],
)
def test_change_of_terms_shows_likelihood_ratio_test(data, model, line):
    session = run_session("use data.csv", model)
    nested_test = session.execute_line(line).text.partition("Nested test")[2]
    first, second = session.state.models.values()
    assert f"{2 * abs(first.llf - second.llf):.3f}" in nested_test


def test_step_does_not_discard_zero_part(data):
    with pytest.raises(fr.SettingError, match="no setting 'hurdle'"):
        fit_lines(HURDLE, "step")


@pytest.mark.parametrize(
    ("lines", "expected_label"),
    [
        (["rating ~ x"], "low:x"),
        (["rating ~ x, solver=lasso family=multinomial"], "low:x"),
        ([HURDLE, "drop z"], "zero:g[T.b]"),
        ([HURDLE, "drop zero:x"], "zero:z"),
    ],
)
def test_suggested_line_can_be_typed(data, lines, expected_label):
    session = run_session("use data.csv", *lines[:-1])
    with pytest.raises(fr.FormulaRegError) as exc_info:
        session.execute_line(lines[-1])
    session.execute_line(str(exc_info.value).rpartition("Type: ")[2])
    assert expected_label in session.state.get_model().coef_table().index


def test_advice_for_pscl_formula_runs_on_command_line(data):
    with pytest.raises(fr.FormulaError) as exc_info:
        run_shell_command("formulareg fit 'visits ~ x | x + z' data.csv --family poisson")
    flag = re.search("--hurdle '.*'", str(exc_info.value))[0]
    command = f"formulareg fit 'visits ~ x' data.csv --family poisson {flag} --save m.json"
    run_shell_command(command)
    expected = fr.glm("visits ~ x", data, family="poisson", hurdle="~ x + z")
    assert_close(fr.load("m.json").params, expected.params)


def test_saved_model_predicts_each_level_on_command_line(data):
    fit_command = f"formulareg fit '{RATING} ~ x' data.csv --family ordinal --save m.json"
    assert json.loads(run_shell_command(f"{fit_command} --format json"))
    run_shell_command("formulareg predict m.json data.csv --interval confidence --beside -o p.csv")
    expected = fr.glm(f"{RATING} ~ x", data, family="ordinal").predict(interval="confidence")
    assert_close(pd.read_csv("p.csv")["upper mid"], expected["upper", "mid"])


@pytest.mark.parametrize(
    "arguments",
    ["'rating ~ x' --family multinomial", "'visits ~ x' --family poisson --hurdle '~ z'"],
)
def test_csv_summary_has_every_equation(data, arguments):
    run_shell_command(f"formulareg fit {arguments} data.csv -o summary.csv --save m.json")
    table, expected = pd.read_csv("summary.csv", index_col=0), fr.load("m.json").coef_table()
    assert list(table.index) == list(expected.index)
    assert_close(table["std err"], expected["se"])


def test_intervals_print_one_row_for_each_level(data):
    session = run_session("use data.csv", f"{RATING} ~ x, family=ordinal")
    text = session.execute_line("predict x=1 interval=confidence").text
    expected = session.state.get_model().predict({"x": [1]}, interval="confidence")
    [row] = [line.split() for line in text.splitlines() if "mid" in line]
    assert_close(list(map(float, row[-3:])), expected.xs("mid", axis=1, level=1).iloc[0], atol=1e-4)


def test_residuals_of_categorical_response_raise_explanation(data):
    with pytest.raises(fr.NotAvailableError, match="no residuals"):
        fit_lines("rating ~ x, family=multinomial", "residuals")


def test_tables_fit_80_columns_and_exported_script_prints_them(data, capsys):
    session, output = run_session("use data.csv"), OutputConfig(width=80)
    lines = [
        *(f"{RATING} ~ x * g, family=ordinal", "thresholds", "predict interval=confidence"),
        *("family=multinomial", "coef", "confusion", "score", HURDLE, "add zero:x", "compare"),
    ]
    texts = [session.execute_line(line, output).text for line in lines]
    assert max(map(len, "\n".join(texts).splitlines())) <= 80
    session.execute_line("export script.py")
    runpy.run_path("script.py")
    script_output = capsys.readouterr().out
    assert all(text in script_output for text in texts)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("rating ~ x, family=ord", "ordinal"),
        ("visits ~ x, family=poisson hur", "hurdle="),
        ("visits ~ x, family=poisson, hurdle=~ z + rat", "rating"),
    ],
)
def test_completion_offers_families_settings_and_columns(data, line, expected):
    assert find_completions(run_session("use data.csv"), line)[1] == [expected]
