"""Commands and functions that filter, transform, explore and write data.

The oracles are pandas, NumPy, statsmodels and the Python API.
"""

import io
import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from cli_support import run_session
from support import assert_close, run_cli, write_parquet_parts

import formulareg as fr
from formulareg.cli.help.functions import FUNCTION_HELP
from formulareg.cli.session import Session
from formulareg.design.formula_functions import FUNCTIONS, STATEFUL_TRANSFORMS


def test_model_update_keeps_training_rows_and_uses_new_columns(marketing):
    commands = ["use marketing", "filter TV > 50", "filter Radio < 40", "Sales ~ TV", "filter"]
    session = run_session(*commands, "TV = 0", "half = Radio / 2", "add half")
    expected = smf.ols("Sales ~ TV + I(Radio / 2)", marketing.query("TV > 50 & Radio < 40")).fit()
    assert_close(session.state.get_model().params, expected.params)


def test_undo_reverts_changes_in_reverse_order():
    session = run_session("use marketing", "a = TV", "filter a > 50", "Sales ~ a", "head", "undo")
    assert (session.state.models, len(session.state.script)) == ({}, 3)
    session.execute_line("undo")
    assert len(session.state.data.frame()) == 200
    session.execute_line("undo")
    assert "a" not in session.state.data.names


def test_greater_than_comparison_is_not_parsed_as_redirection(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    session = run_session("use marketing", "a.csv = Radio", "b = TV > a.csv", "filter TV > a.csv")
    assert session.state.data.frame().b.all()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_prediction_output_includes_input_columns(suffix, data, tmp_path):
    data = data.assign(fit="=1+1", day=pd.date_range("2024-01-01", periods=300))
    data.loc[3, ["x", "h"]] = np.nan
    data.to_parquet(source := tmp_path / "new.parquet")
    session = run_session(f"use {source}", "y ~ x", f"predict {source} > {tmp_path}/out{suffix}")
    output_data = fr.read(tmp_path / f"out{suffix}")
    assert_close(output_data.fit, smf.ols("y ~ x", data).fit().predict(data))
    assert output_data.h.fillna("").tolist() == data.h.fillna("").tolist()
    assert (output_data.day == data.day).all()
    assert output_data["input fit"][0] == ("'=1+1" if suffix == ".csv" else "=1+1")
    with pytest.raises(fr.SettingError, match="is an input"):
        session.execute_line(f"predict > {source}")


def test_every_function_has_help():
    assert {*FUNCTIONS, *STATEFUL_TRANSFORMS} - set(FUNCTION_HELP) == {"(named)"}
    assert "Orthogonal" in Session().execute_line("help poly").text
    assert "lwlr" in Session().execute_line("help span").text


def test_correlations_and_counts_match_pandas(data, tmp_path):
    data.loc[:20, "x"], data.loc[10:40, ["z", "h"]] = np.nan, np.nan
    data["w"] += 1e9
    for source in (data, write_parquet_parts(data, tmp_path)):
        assert_close(fr.corr(source), data.assign(w=data.w - 1e9).corr(numeric_only=True))
        assert_close(fr.count(source, "g", "h"), pd.crosstab(data.g, data.h.fillna("z")))
        bars = fr.look(source, "x").plot().axes[0].patches
        assert_close(
            [bar.get_height() for bar in bars], np.histogram(data.x.dropna(), len(bars))[0]
        )


def test_scatter_plot_has_one_collection_per_group(data):
    ax = fr.look(data, "y", "log(x)", by="h").plot().axes[0]
    for points, (_, rows) in zip(ax.collections, data.groupby("h"), strict=True):
        assert_close(points.get_offsets(), np.c_[np.log(rows.x), rows.y])


def test_derived_column_supports_lags(data):
    panel_data = data.assign(t=data.groupby("h").cumcount())
    transformed_data = fr.transform(panel_data[::-1], {"change": "diff(x)"}, time="t", panel="h")
    assert_close(transformed_data.change[::-1], panel_data.groupby("h").x.diff())
    assert fr.ols("y ~ 1", panel_data, time="t", panel="h", subset="lag(x) >= 0").nobs == 297


@pytest.mark.slow
def test_cli_accepts_row_options(data, tmp_path):
    data = data.assign(t=data.groupby(["g", "h"]).cumcount())
    data.to_csv(path := tmp_path / "data.csv", index=False)
    options = {"subset": "z > -1", "time": "t", "panel": "g", "by": "h"}
    flags = [argument for name, value in options.items() for argument in (f"--{name}", value)]
    model_path, formula = tmp_path / "model.json", "log(w) ~ lag(x)"
    process = run_cli("fit", formula, path, *flags, "--save", model_path, "--format", "json")
    fit = fr.ols(formula, data, **options)
    assert_close([row[3:] for row in json.loads(process.stdout)["tables"][0]["rows"]], fit.params)
    predictions_csv = run_cli("predict", model_path, path, "--scale", "original", "--beside").stdout
    assert_close(pd.read_csv(io.StringIO(predictions_csv)).fit, fit.predict(data, scale="original"))
    assert (
        "The predictions are on the scale of log(w)." in run_cli("predict", model_path, path).stderr
    )


def test_shell_gam_output_matches_python_api():
    session = run_session("use marketing", "solver gam", "Sales ~ s(TV) + Radio")
    fit = fr.gam("Sales ~ s(TV) + Radio", "marketing")
    assert session.execute_line("smooths").text == str(fr.table(fit.smooths))
    assert session.execute_line("anova").text == str(fr.table(fit.anova(type=2)))
