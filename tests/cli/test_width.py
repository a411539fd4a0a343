"""Every table fits the terminal, on wide data with long names."""

import re

import numpy as np
import pytest
from cli_support import run_session, run_shell_command
from support import make_regression_data

from formulareg.cli.commands.registry import COMMANDS
from formulareg.cli.session import Session
from formulareg.cli.state import OutputConfig

Y, X, Z = (
    "annual_household_expenditure",
    "years_of_completed_education",
    "`distance to the nearest city`",
)
G, H, EVENT = (
    "region_of_residence_at_birth",
    "highest_qualification_obtained",
    "owns_the_primary_residence",
)
FORMULA = f"{Y} ~ {X} * {G} + {Z}"
LINES = [
    *(
        "describe",
        f"describe {Y} {X} by={G}",
        "head",
        "corr",
        f"count {G} {H}",
    ),
    *(FORMULA, f"add {H}", f"drop {H}", "cov_type=HC3", "update cov_type=nonrobust", "step"),
    *(
        "summary m1 stars",
        "coef m1",
        "confint m1",
        "anova m1",
        "anova m1 m2",
        "m1",
        f"test {X} = {Z}",
    ),
    *("bootstrap draws=50", "slopes", f"slopes {X} by={G}", f"means {G}", f"pairs {G} {X}=1,5"),
    *("importance", "shapley", "diagnose", "residuals", "vif", "outliers", "influence", "dfbetas"),
    *("boxcox", "predict interval=prediction"),
    *("score", "cv m1 m2 folds=3", "models", "compare", "help", "help plot"),
    *(f"update {Y} ~ s({X}, by={G}) + {G}, solver=gam", "smooths"),
    *(f"{Y} ~ {X} + ({X} | {G})", "random_effects", "variance_components", "diagnose"),
    *(f"{Y} ~ i(factor(period %% 4), {X}, ref=2)", "pretrends"),
    *(f"{Y} ~ {G} | {X} ~ {Z}", "first_stage", "iv_tests"),
    *(f"{EVENT} ~ {X} + {G}, family=binomial", "summary exponentiate", "confusion", "diagnose"),
    *(f"round({X}) ~ {G}, family=ordinal", "thresholds"),
    *(f"{G} ~ {X} + {H}, family=multinomial", "confusion", "predict interval=confidence", "slopes"),
    *(f"{FORMULA}, solver=lasso", f"{Y} ~ {X} + {Z}, by={G}", "coef"),
    *(
        f"{Y} ~ lag({Y}), time=period",
        "forecast 3 interval=prediction",
        "save m.json",
        "load m.json",
    ),
]
COMMANDS_WITHOUT_TABLES = {
    *("use", "filter", "split", "solver", "weights", "freq_weights", "time", "panel", "by"),
    *("missing", "report", "export", "undo", "quit", "exit", "hist", "look", "plot"),
}


@pytest.fixture
def wide_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data, rng = make_regression_data(120, 3), np.random.default_rng(0)
    data = data.assign(
        y=np.exp(data.y / 4) * 1e4,
        g="Northern metropolitan " + data.g,
        h="Postgraduate diploma " + data.h,
        period=range(120),
        **{EVENT: data.y > 4},
        **{f"supplementary_measurement_{index}": rng.normal(size=120) for index in range(12)},
    ).rename(columns={"y": Y, "x": X, "z": Z.strip("`"), "g": G, "h": H})
    data.to_csv("wide.csv", index=False)
    return data


def find_long_lines(text, width):
    """Return the lines wider than `width`, except advice, which stays on one line to be copied."""
    return [
        line
        for line in text.splitlines()
        if len(line) > width and not re.match(r"[- ]+(update|formulareg fit) ", line)
    ]


def test_lines_cover_every_command_with_a_table():
    assert set(COMMANDS) - set(map(Session().find_command, LINES)) == COMMANDS_WITHOUT_TABLES


@pytest.mark.usefixtures("wide_data")
@pytest.mark.parametrize("width", [80, 100])
def test_every_table_fits_the_width_without_splitting_words(width):
    session = run_session("use wide.csv")
    for line in LINES:
        outcome = session.execute_line(line, OutputConfig(width))
        text = outcome.message if line == "models" else outcome.text
        assert not find_long_lines(text, width), line
        if outcome.table is not None:
            words = set(re.findall(r"[A-Za-z_]{2,}", str(outcome.table.report)))
            assert words <= set(re.findall(r"[A-Za-z_]{2,}", text)), line


@pytest.mark.usefixtures("wide_data")
@pytest.mark.parametrize("options", ["", "--diagnose", "--show describe --show corr"])
def test_command_line_fits_80_columns_without_a_terminal(options):
    output = run_shell_command(f"formulareg fit '{FORMULA}' wide.csv {options}")
    assert X in output
    assert not find_long_lines(output, 80)


def test_file_output_is_not_narrowed(wide_data, tmp_path):
    run_session("use wide.csv", "head > repl.txt")
    run_shell_command(f"formulareg fit '{FORMULA}' wide.csv --show head -o shell.txt")
    for name in ("repl.txt", "shell.txt"):
        header = (tmp_path / name).read_text().splitlines()[0]
        assert all(column in header for column in wide_data.columns)
