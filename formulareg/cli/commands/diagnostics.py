"""REPL commands that show the regression diagnostics of a model."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from formulareg.cli.codegen import format_model_code, show_first_rows, show_table
from formulareg.cli.commands.postestimation import (
    call_result_method,
    get_result_member,
    parse_model_and_options,
)
from formulareg.cli.state import CommandOutcome, OutputConfig, SessionState

if TYPE_CHECKING:
    import pandas as pd

    from formulareg import Result

_EXTREME_ROW_COUNT = 10


def _parse_model(state: SessionState, command: str, text: str) -> tuple[Result, str]:
    """Return the model named `text`, or the current model, and its Python expression."""
    model_name, _ = parse_model_and_options(state, command, text)
    return state.get_model(model_name), format_model_code(model_name)


def handle_diagnose(state: SessionState, text: str, output: OutputConfig) -> CommandOutcome:
    """Show the checks of a model's assumptions, with advice."""
    model_name, _ = parse_model_and_options(state, "diagnose", text)
    outcome = call_result_method(state, model_name, "diagnose")
    if model_name in ("", state.current_name):
        return outcome
    return replace(
        outcome, message=f"Advice acts on the current model, so first type: {model_name}"
    )


def handle_residuals(state: SessionState, text: str, output: OutputConfig) -> CommandOutcome:
    """Show a model's fitted values and residuals."""
    model, code = _parse_model(state, "residuals", text)
    residuals = model.resid  # first, since it raises the error for a categorical response
    table = model.fittedvalues.to_frame("fitted").assign(residual=residuals)
    return show_first_rows(
        table, f"{code}.fittedvalues.to_frame('fitted').assign(residual={code}.resid)", output
    )


def handle_outliers(state: SessionState, text: str, output: OutputConfig) -> CommandOutcome:
    """Show the Bonferroni outlier test of a model's most extreme observations."""
    model, code = _parse_model(state, "outliers", text)
    table = get_result_member(model, "test_outliers")()
    return _show_extreme_rows(table, f"{code}.test_outliers()", output)


def handle_influence(state: SessionState, text: str, output: OutputConfig) -> CommandOutcome:
    """Show the influence measures of the observations with the largest Cook's distance."""
    model, code = _parse_model(state, "influence", text)
    table, code = get_result_member(model, "influence")(), f"{code}.influence()"
    if output.file is None:
        table = table.sort_values("cooks_d", ascending=False)
        code += ".sort_values('cooks_d', ascending=False)"
    return _show_extreme_rows(table, code, output)


def handle_dfbetas(state: SessionState, text: str, output: OutputConfig) -> CommandOutcome:
    """Show the DFBETAS of the observations with the largest one in absolute value."""
    model, code = _parse_model(state, "dfbetas", text)
    table, code = get_result_member(model, "dfbetas"), f"{code}.dfbetas"
    if output.file is None:
        table = table.iloc[(-table.abs().max(axis=1)).to_numpy().argsort()]
        code += ".iloc[lambda table: (-table.abs().max(axis=1)).to_numpy().argsort()]"
    return _show_extreme_rows(table, code, output)


def _show_extreme_rows(table: pd.DataFrame, code: str, output: OutputConfig) -> CommandOutcome:
    description = f"{_EXTREME_ROW_COUNT} most extreme"
    return show_first_rows(table, code, output, _EXTREME_ROW_COUNT, description)


def handle_boxcox(state: SessionState, text: str, output: OutputConfig) -> CommandOutcome:
    """Show the estimate of the Box-Cox power, and its confidence interval."""
    model, code = _parse_model(state, "boxcox", text)
    table = get_result_member(model, "estimate_boxcox")().rename("Box-Cox")
    return show_table(table, f"{code}.estimate_boxcox().rename('Box-Cox')")
