"""The command line and the REPL: scripts, errors, completion and use in a terminal.

Results are compared with the Python API, and a session's output with that of its exported script.
"""

import io
import json
import os
import runpy
import subprocess
import sys

import pandas as pd
import pexpect
import pytest
from support import README_FORMULA, assert_close, make_regression_data, run_cli

import formulareg as fr
from formulareg.advice import use_advice_syntax
from formulareg.cli.advice_syntax import ReplSyntax
from formulareg.cli.completion import find_completions
from formulareg.cli.session import Session

SCRIPT = """\
# every command once
use my data.csv
describe
head 3
y ~ x + `unit price`
add g
drop `unit price`   # a comment
big = y ~ x * z + g
vif
anova type=2
anova m3 big
test x = z
diagnose
outliers
influence
dfbetas m3
summary digits=3 stars
describe x z by=h
hac = update cov_type=HAC, maxlags=2
big
importance
slopes x z=-1,1
slopes x by=g
means g z=0
pairs g adjust=holm
shapley
plot means g
plot fit x z=1
plot coefficients terms=x,g standardized=true
compare m3 big stars keep=x labels=x:"The x"
plot qq
plot fit x by=g curve.png
predict x=1,2 z=0 g=g001 interval=prediction
weights w
solver lasso rule=1se penalty_weights=x:0
sparse = y ~ (x + z + g)^2
plot path
weights none
solver ols cov_type=HC1
plot ~ x
cv m3 big folds=5
cv y ~ x; y ~ poly(x, 5)
plot scores
compare big sparse
models
big
save big.json
report big.html
load big.json
summary
count h g
corr x z
hist x
plot y log(x) by=h
plot y x > scatter.png
look y h
look y x z
ratio = x / w
filter ratio > 1 & h != "u"
filter x > 9
undo
few = y ~ ratio
far = ifelse(x > 5, "far", "near")
add far > far.md
coef
confint alpha=0.1
residuals
cv few m6
filter
score
predict interval=confidence > predicted.csv
compare big few > table.tex
by h
y ~ x
coef
by none
time `unit price`
missing impute
log(w) ~ z
predict z=1 scale=original
update w ~ z + h, cluster=firm
boxcox
export steps.py
"""


@pytest.fixture
def data_directory(tmp_path):
    data = make_regression_data().assign(
        plot=lambda d: d.y + 1, **{"unit price": lambda d: (d.x**2).mask(d.index < 9)}
    )
    data.to_csv(tmp_path / "my data.csv", index=False)
    return tmp_path


@pytest.mark.slow
def test_exported_script_reproduces_session_output(data_directory, capsys):
    (data_directory / "steps.txt").write_text(SCRIPT)
    process = run_cli("run", "steps.txt", cwd=data_directory)
    assert process.returncode == 0, process.stderr
    assert "Nested F test, on the 291 rows that both models use" in process.stdout
    assert (data_directory / "curve.png").read_bytes()[1:4] == b"PNG"
    file_contents = {
        name: (data_directory / name).read_text()
        for name in ("far.md", "predicted.csv", "table.tex")
    }
    for name in file_contents:
        (data_directory / name).unlink()
    with use_advice_syntax(ReplSyntax()):  # the script itself prints advice as Python
        runpy.run_path(data_directory / "steps.py")
    assert capsys.readouterr().out == process.stdout
    assert {name: (data_directory / name).read_text() for name in file_contents} == file_contents


def test_piped_input_stops_at_first_error():
    process = run_cli(input="use marketing\n\nSales ~ Radoi\nhead\n")
    assert (process.returncode, process.stdout) == (1, "")
    assert "line 3" in process.stderr
    assert "Did you mean 'Radio'?" in process.stderr


@pytest.mark.parametrize(
    "line",
    [
        "use",
        "use nothing.csv",
        "head x",
        "drop Nope",
        "drop Newspaper",
        "solver lasso alpha=x",
        "solver ols 3",
        "plot nope",
        "plot path",
        "predict TV=a",
        "filter TV",
        "filter TV > 999",
        "q = log(Nope)",
        "q =",
        "hist",
        "count",
        "corr Ethnicity",
        "plot Ethnicity Nope",
        "time Nope",
        "missing fill",
        "help nope",
        "vif > table.xyz",
        "solver lasso > table.csv",
        "slopes x z",
        "test",
        "save",
        "save /no/such/directory/m.json",
        "load steps",
        "compare q",
        "cv folds=1",
        "anova type=4",
        "summry",
        "~",
        "weights q",
        "plot fit TV x=TV",
        "plot qq out.gif",
        "predict TV=1 intervall=prediction",
        "predict TV=4,000",
        "save m1",
        "outliers q",
        "boxcox digits=2",
        "summary digit=2",
        "describe group=Ethnicity",
        "report out.html digits=2",
        "look Nope",
        "Sales ~ TV, data=marketing",
        "update . ~ . formula=x",
    ],
)
def test_invalid_command_leaves_state_unchanged(line):
    session = Session()
    session.execute_line("use marketing")
    session.execute_line("Sales ~ TV")
    original_state = session.state
    with pytest.raises(fr.FormulaRegError):
        session.execute_line(line)
    assert session.state is original_state


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("su", ["summary"]),
        ("q = fouri", ["fourier("]),
        ("filter un", ["`unit price`"]),
        ("help l1", ["l1_ratio"]),
        ("missing i", ["impute"]),
        ("predict x=1 sc", ["scale="]),
        ("predict x=1 scale=", ["original", "link"]),
        ("vif > my", ["my data.csv"]),
        ("y ~ x + un", ["`unit price`"]),
        ("y ~ `unit p", ["`unit price`"]),
        ("y ~ pol", ["poly("]),
        ("solver la", ["lasso", "lattice", "lad"]),
        ("solver lasso l1", ["l1_ratio="]),
        ("compare b", ["big"]),
        ("plot le", ["leverage"]),
        ("use my d", ["my data.csv"]),
        ("cov_t", ["cov_type="]),
        ("cov_type=HA", ["HAC"]),
        ("cluster=fi", ["firm"]),
        ("solver=gl", ["glm"]),
        ("solver=glm fam", ["family="]),
        ("update y ~ s(x), sol", ["solver="]),
        ("outl", ["outliers"]),
        ("dfbetas b", ["big"]),
        ("summary dig", ["digits="]),
        ("pairs g adjust=du", ["dunnett"]),
        ("describe x b", ["by="]),
        ("report out.html exp", ["exponentiate="]),
        ("help heterosc", ["heteroscedasticity"]),
    ],
)
def test_completion_returns_expected_candidates(data_directory, monkeypatch, line, expected):
    monkeypatch.chdir(data_directory)
    session = Session()
    session.execute_line("use my data.csv")
    session.execute_line("big = y ~ x")
    assert find_completions(session, line)[1] == expected


@pytest.mark.slow
def test_terminal_repl_supports_completion_interrupts_and_history(tmp_path):
    make_regression_data(60_000).to_parquet(tmp_path / "big.parquet")
    env = os.environ | {
        "XDG_STATE_HOME": str(tmp_path),
        "TERM": "xterm",
        "PROMPT_TOOLKIT_NO_CPR": "1",
    }
    child = pexpect.spawn(
        sys.executable, ["-m", "formulareg"], env=env, cwd=tmp_path, encoding="utf-8", timeout=60
    )

    def run_command(text, expected):
        child.expect_exact("\x1b[?2004h")  # each new prompt enables bracketed paste
        child.send(text + "\r")
        child.expect_exact(expected)

    run_command("use marketing", "200 rows")
    child.expect_exact("\x1b[?2004h")
    child.send("Sales ~ New\t")
    child.expect_exact("spaper")
    child.send("\r")
    child.expect_exact("Stored as m1")
    run_command("Sales ~ Radoi", "Did you mean")
    run_command("use big.parquet", "60,000 rows")
    run_command("solver lwlr", "Solver: lwlr")
    run_command("y ~ x + z + w + firm", "bandwidth")
    child.sendintr()
    child.expect_exact("Interrupted.")
    run_command("half a line\x03models", "Sales ~ Newspaper")
    run_command("quit", pexpect.EOF)
    assert child.wait() == 0
    assert "+Sales ~ Newspaper" in (tmp_path / "formulareg/history").read_text()


def test_cli_fit_save_and_predict_match_python_api(data_directory):
    data = fr.read(data_directory / "my data.csv")
    expected = fr.lasso("y ~ x + g", data, alpha=0.1, l1_ratio=0.5, standardize=False, weights="w")
    options = "--solver lasso --alpha 0.1 --l1-ratio 0.5 --no-standardize --weights w"
    options += " --format json --save m.json"
    process = run_cli(
        "fit",
        "y ~ x + g",
        "-",
        *options.split(),
        input=data.to_csv(index=False),
        cwd=data_directory,
    )
    assert_close(pd.Series(json.loads(process.stdout)["params"]), expected.params)
    predictions_csv = run_cli("predict", "m.json", "my data.csv", cwd=data_directory).stdout
    assert_close(pd.read_csv(io.StringIO(predictions_csv))["fit"], expected.predict(data))


def test_cli_fit_writes_json_and_plot(tmp_path):
    process = run_cli(
        "fit", README_FORMULA, "marketing", "--plot", tmp_path / "r.png", "--format", "json"
    )
    actual = json.loads(process.stdout)
    assert (actual["nobs"], actual["params"]["poly(TV, 3)[1]"]) == (200, None)
    assert (tmp_path / "r.png").stat().st_size > 10_000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--solver lasso --alpah 1", "--alpha"),
        ("--solver rigde", "'ridge'"),
        ("--solver ridge --alpha -1", "0 or more"),
        ("--save data.csv", "is an input"),
    ],
)
def test_user_error_exits_1_without_traceback(tmp_path, options, message):
    make_regression_data().to_csv(tmp_path / "data.csv")
    process = run_cli("fit", "y ~ x", "data.csv", *options.split(), cwd=tmp_path)
    assert (process.returncode, process.stdout) == (1, "")
    assert message in process.stderr
    assert "Traceback" not in process.stderr


def test_cli_and_repl_startup_do_not_import_numpy():
    code = "import sys, formulareg.cli.main, formulareg.cli.repl as repl; repl.Session()"
    code += "; print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_predict_does_not_overwrite_input_matched_by_glob(data_directory):
    original_bytes = (data_directory / "my data.csv").read_bytes()
    fr.ols("y ~ x", data_directory / "my data.csv").save(data_directory / "m.json")
    process = run_cli("predict", "m.json", "*.csv", "-o", "my data.csv", cwd=data_directory)
    assert process.returncode == 1
    assert (data_directory / "my data.csv").read_bytes() == original_bytes
