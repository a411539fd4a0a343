"""REPL commands that save and load models, and write reports and scripts."""

import re
from pathlib import Path

import formulareg as fr
from formulareg.cli.arguments import check_output_not_input, parse_options, reject_unused_arguments
from formulareg.cli.codegen import format_call, format_model_lookup, make_absolute_path, show_table
from formulareg.cli.commands.fitting import build_model_changes, generate_model_name
from formulareg.cli.line_parser import strip_quotes
from formulareg.cli.state import CommandOutcome, OutputConfig, SessionState
from formulareg.errors import SettingError
lazy from formulareg.runtime.atomic_files import write_text

REPORT_OPTIONS = ("exponentiate",)
_SCRIPT_HEADER = ("import formulareg as fr", "", "models = {}")


def _parse_output_path(state: SessionState, text: str, example: str) -> str:
    if not (path := strip_quotes(text)):
        raise SettingError(f"A file name is required, as in: {example}")
    check_output_not_input(path, [state.location])
    return path


def handle_save(state: SessionState, text: str, output: OutputConfig) -> CommandOutcome:
    """Write a model as JSON."""
    return _write_model(state, text, "save", "model.json")


def handle_report(state: SessionState, text: str, output: OutputConfig) -> CommandOutcome:
    """Write the HTML report of a model."""
    # The path may contain spaces without quotes, so options are extracted by name.
    pattern = rf"(?:^|\s)({'|'.join(REPORT_OPTIONS)})(?:\s*=\s*(\S+))?(?!\S)"
    raw_options = {name: value or "true" for name, value in re.findall(pattern, text)}
    options = parse_options("report", raw_options, REPORT_OPTIONS)
    return _write_model(
        state, re.sub(pattern, "", text).strip(), "report", "report.html", **options
    )


def _write_model(
    state: SessionState, text: str, method: str, example_path: str, **options: object
) -> CommandOutcome:
    """Call `method` of a model with a path. `text` is the path, after the model's name if any."""
    model_name, _, path_text = text.partition(" ")
    if model_name not in state.models:
        model_name, path_text = state.current_name, text
    write_file = getattr(state.get_model(model_name), method)
    path = _parse_output_path(state, path_text.strip(), f"{method} {model_name} {example_path}")
    if unknown_option := re.search(r"\s(\w+)=\S*$", path_text):
        reject_unused_arguments(method, unknown_option[1])
    write_file(path, **options)
    function = f"{format_model_lookup(model_name)}.{method}"
    code = format_call(function, make_absolute_path(path), **options)
    return CommandOutcome(code=(code,), message=f"Wrote {path}.")


def _is_json_like(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(100).lstrip().startswith(b"{")


def handle_load(state: SessionState, text: str, output: OutputConfig) -> CommandOutcome:
    """Load a saved model, named after the file's stem if that is an unused identifier."""
    if not (path := strip_quotes(text)):
        raise SettingError("A file name is required, as in: load model.json")
    if Path(path).suffix.lower() != ".json" and not _is_json_like(Path(path).expanduser()):
        raise SettingError(f"load opens a saved model. For data, type: use {text}")
    result, stem = fr.load(path), Path(path).stem
    name = stem if stem.isidentifier() and stem not in state.models else generate_model_name(state)
    load_code = (
        f"fit = {format_model_lookup(name)} = {format_call('fr.load', make_absolute_path(path))}"
    )
    changes, message = build_model_changes(state, name, result), f"Stored as {name}."
    return show_table(
        result.summary(), "fit.summary()", load_code, changes=changes, message=message
    )


def handle_export(state: SessionState, text: str, output: OutputConfig) -> CommandOutcome:
    """Write the session as a Python script."""
    path = _parse_output_path(state, text, "export analysis.py")
    write_text(path, "\n".join([*_SCRIPT_HEADER, *state.script, ""]))
    return CommandOutcome(message=f"Wrote {path}.")
