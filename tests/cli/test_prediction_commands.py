"""REPL commands that split data, score models and forecast, with their hints and text layout.

The oracles are statsmodels' `logit` and `AutoReg`, and scikit-learn's metrics.
"""

import runpy

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from cli_support import run_session
from sklearn.metrics import confusion_matrix, roc_auc_score
from statsmodels.tsa.ar_model import AutoReg
from support import assert_close

import formulareg as fr
from formulareg.cli.session import Session
from formulareg.cli.state import OutputConfig
from formulareg.cli.terminal import wrap_message


def extract_table_values(outcome):
    """Return the numbers in the first table section of `outcome`, without the row labels."""
    return np.array([row[1:] for row in outcome.table[0].sections[0].rows], float)


def test_logistic_fit_is_evaluated_on_held_out_rows(marketing, tmp_path, capsys):
    commands = ["use marketing", "split 0.3 seed=2", "high = 1 * (Sales > 14)"]
    session = run_session(*commands, "solver glm family=binomial", "high ~ TV")
    full_data = marketing.assign(high=1 * (marketing.Sales > 14))
    held_out = session.state.split.test_data
    assert len(held_out) == 60
    reference_fit = smf.logit("high ~ TV", full_data.drop(held_out.index)).fit(disp=0)
    test_data = full_data.loc[held_out.index]
    probabilities = reference_fit.predict(test_data)
    assert_close(
        extract_table_values(session.execute_line("coef exponentiate=true"))[:, 0],
        np.exp(reference_fit.params),
        1e-6,
    )
    assert_close(
        extract_table_values(session.execute_line("slopes"))[:, 0],
        reference_fit.get_margeff().margeff,
        1e-6,
    )
    confusion = session.execute_line("confusion test threshold=0.3")
    assert_close(
        extract_table_values(confusion), confusion_matrix(test_data.high, probabilities > 0.3)
    )
    assert not confusion.message
    auc = roc_auc_score(test_data.high, probabilities)
    assert_close(extract_table_values(session.execute_line("score test"))[-1], auc)
    assert "new data" in session.execute_line("plot roc new=test").text
    assert "training rows" in session.execute_line("score").message
    session.execute_line(f"export {tmp_path}/steps.py")
    assert_close(runpy.run_path(f"{tmp_path}/steps.py")["fit"].params, reference_fit.params, 1e-6)
    assert confusion.text in capsys.readouterr().out


@pytest.mark.parametrize("line", ["score test", "plot observed new=test"])
@pytest.mark.parametrize(
    "commands",
    [
        ["Sales ~ TV", "split"],
        ["Sales ~ TV", "split", "add Radio"],
        ["split", "Sales ~ TV", "split seed=1"],
    ],
)
def test_model_trained_on_held_out_rows_is_flagged(commands, line):
    assert "before this split" in run_session("use marketing", *commands).execute_line(line).message


def test_split_is_reversible_and_preserves_level_order(data, tmp_path):
    levels = sorted(set(data.g), reverse=True)
    data.assign(g=pd.Categorical(data.g, levels)).to_parquet(path := tmp_path / "rows.parquet")
    session = run_session(f"use {path}", "split 0.5", "split 0.1", "y ~ g")
    assert session.state.get_model().nobs == 270
    assert list(session.state.get_model().means("g").index) == levels
    with pytest.raises(fr.SettingError, match="split none"):
        session.execute_line("filter x > 0")
    session.execute_line("split none")
    assert len(session.state.data.frame()) == 300
    with pytest.raises(fr.SettingError, match="no test set"):
        session.execute_line("score test")


@pytest.mark.parametrize("horizon", ["test", "10"])
def test_the_latest_rows_are_held_out_and_forecast(horizon):
    session = run_session("use datasets::Nile", "time time", "split 0.1", "value ~ lag(value)")
    reference_fit = AutoReg(fr.read("datasets::Nile").value.to_numpy(float)[:90], 1).fit()
    assert_close(
        extract_table_values(session.execute_line(f"forecast {horizon}"))[:, 0],
        reference_fit.forecast(10),
    )
    assert "1900" in session.execute_line("plot forecast").text


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("load marketing", "use marketing"),
        ("data marketing", "use FILE"),
        ("d <- read.csv('a.csv')", "use FILE"),
        ("glm(y ~ x, family=binomial)", "solver glm"),
        ("tukey g", "pairs"),
    ],
)
def test_unsupported_command_suggests_equivalent(line, hint):
    with pytest.raises(fr.SettingError, match=hint):
        Session().execute_line(line)


def test_smooth_basis_coefficients_are_not_listed():
    session = run_session("use marketing", "solver gam", "Sales ~ s(TV) + Radio")
    for command in ("coef", "confint"):
        assert len(extract_table_values(session.execute_line(command))) == 2


def test_model_list_fits_screen_width():
    formula = "Sales ~ TV * Radio + poly(Newspaper, 3) + C(Ethnicity) + I(TV^2) + I(Radio^2)"
    session = run_session("use marketing", f"a_long_name = {formula}")
    assert max(map(len, session.execute_line("models").message.splitlines())) <= 80
    assert formula in session.execute_line("models", OutputConfig(160)).message


def test_help_and_messages_fit_screen_width():
    assert max(map(len, Session().execute_line("help").text.splitlines())) <= 80
    assert wrap_message("Type: score test\n  a  b", 12) == "Type: score\ntest\n  a  b"
