"""REPL commands that configure, fit, update and compare models."""

import re
from typing import TYPE_CHECKING, cast

lazy import numpy as np

import formulareg as fr
from formulareg.cli.arguments import (
    FLAG_OPTIONS,
    Keywords,
    extract_flags,
    format_settings,
    parse_columns,
    parse_mapping,
    parse_setting_value,
    parse_value,
    reject_unused_arguments,
)
from formulareg.cli.codegen import (
    DATA_VARIABLE,
    PythonCode,
    format_call,
    format_model_lookup,
    show_table,
)
from formulareg.cli.commands.data import get_lag_options
from formulareg.cli.commands.fitting import collect_fit_options
from formulareg.cli.fit_settings import find_nondefault_settings
from formulareg.cli.line_parser import split_arguments, split_items, strip_quotes
from formulareg.cli.state import (
    CommandOutcome,
    OutputConfig,
    OutputTable,
    SessionState,
    StateChanges,
)
from formulareg.errors import SettingError
from formulareg.messages import format_list, validate_choice
from formulareg.solvers import list_solver_names, load_solver_class, make_solver
lazy from formulareg.cli.help.lookup import list_setting_lines
lazy from formulareg.reporting.render.tables import Cell, ReportTable

if TYPE_CHECKING:
    from formulareg.data.sources.base import Source


COMPARE_OPTIONS = ("keep", "drop", "labels", "stars", "digits", "exponentiate")
CV_OPTIONS = ("folds", "seed", "scale")


def select_model(state: SessionState, name: str) -> CommandOutcome:
    """Make `name` the current model and show its summary."""
    return show_table(
        state.get_model(name).summary(),
        "fit.summary()",
        f"fit = {format_model_lookup(name)}",
        changes={"current_name": name},
        message=f"The current model is {name}.",
    )


def handle_solver(state: SessionState, text: str, output: OutputConfig) -> CommandOutcome:
    """Set the solver and its settings for subsequent fits, or show them if `text` is empty.

    Naming a solver discards the previous settings. Otherwise the new ones are merged into them.
    The name "none" restores the choice of a solver from each formula.
    """
    names, raw_options = split_arguments(text)
    if len(names) > 1:
        raise SettingError(
            f"Expected a setting as NAME=VALUE, not {format_list(map(repr, names[1:]))}."
        )
    named_solver = names[0] if names else state.solver
    named_solver = None if named_solver == "none" else named_solver
    name = named_solver or "ols"
    raw_options = {key.replace("-", "_"): raw_value for key, raw_value in raw_options.items()}
    settings = ({} if names else state.settings) | {
        key: parse_setting_value(load_solver_class(name), key, raw_setting)
        for key, raw_setting in raw_options.items()
    }
    solver = make_solver(name, settings)
    lines = [f"Solver: {name} {format_settings(settings)}".rstrip()]
    if named_solver is None:
        lines.append("A formula with a smooth uses gam, and one with random effects uses mixed.")
    if not text:
        lines += [f"  {line}" for line in list_setting_lines(solver)]
        lines.append(f"Solvers: {', '.join(list_solver_names())}")
    changes = StateChanges(solver=named_solver, settings=settings)
    return CommandOutcome(changes=changes, message="\n".join(lines))


def handle_fit_option(
    name: str, state: SessionState, text: str, output: OutputConfig
) -> CommandOutcome:
    """Set the column-valued option `name` of `fr.fit`, or clear it if `text` is empty or "none"."""
    other_options = {key: value for key, value in state.options.items() if key != name}
    column_names = state.require_data().names
    if not text or (text.lower() == "none" and text not in column_names):
        return CommandOutcome(
            changes={"options": other_options}, message=f"Later fits do not use {name}."
        )
    value = parse_columns(text, column_names) if name in ("panel", "by") else strip_quotes(text)
    if isinstance(value, str) and value not in column_names:
        # The result is discarded: this raises for an invalid expression now, not at the next fit.
        fr.transform(state.require_data(), {name: value}, **get_lag_options(state))
    message = f"Later fits use {format_settings({name: value})}."
    return CommandOutcome(changes={"options": other_options | {name: value}}, message=message)


def handle_missing(state: SessionState, text: str, output: OutputConfig) -> CommandOutcome:
    """Set how subsequent fits treat rows with missing values."""
    validate_choice("value of missing", text, ("drop", "raise", "impute"))
    changes = StateChanges(options=state.options | {"missing": text})
    return CommandOutcome(changes=changes, message=f"Later fits use missing={text}.")


def handle_undo(state: SessionState, text: str, output: OutputConfig) -> CommandOutcome:
    """Restore the state from before the last line that changed it, including the script."""
    reject_unused_arguments("undo", text)
    if state.undo_entry is None:
        raise SettingError("There is no change to undo.")
    line, previous_state = state.undo_entry
    changes = cast(StateChanges, dict(vars(previous_state)))
    return CommandOutcome(changes=changes, message=f"Undid: {line}")


def handle_compare(state: SessionState, text: str, output: OutputConfig) -> CommandOutcome:
    """Show the named models side by side, or all models if none is named."""
    positional_args, settings = split_arguments(text)
    names = " ".join(positional_args).replace(",", " ").split()
    settings |= extract_flags(names, FLAG_OPTIONS - state.models.keys())
    options: Keywords = {}
    for name, raw_value in settings.items():
        validate_choice("option of compare", name, COMPARE_OPTIONS)
        if name in ("keep", "drop"):
            options[name] = [strip_quotes(item.strip()) for item in split_items(raw_value)]
        else:
            options[name] = parse_mapping(raw_value) if name == "labels" else parse_value(raw_value)
    names = names or list(state.models) or [""]  # with no models, "" makes `get_model` raise
    report = fr.compare({name: state.get_model(name) for name in names}, **options)
    return show_table(
        report,
        format_call("fr.compare", {name: format_model_lookup(name) for name in names}, **options),
    )


def handle_cv(state: SessionState, text: str, output: OutputConfig) -> CommandOutcome:
    """Cross-validate semicolon-separated formulas, the named models, or the current model.

    Formulas use the session's data, solver and options. The scores are stored for `plot scores`.
    """
    pattern = rf"(?:^|\s)({'|'.join(CV_OPTIONS)})\s*=\s*(\S+)"
    options = {name: parse_value(raw_value) for name, raw_value in re.findall(pattern, text)}
    candidates: list[str] | dict[str, fr.Result]
    candidates_code: list[str] | dict[str, PythonCode]
    data, data_code = state.require_data(), DATA_VARIABLE
    if "~" in (text := re.sub(pattern, "", text)):
        candidates = candidates_code = [
            formula.strip() for formula in text.split(";") if formula.strip()
        ]
        options = collect_fit_options(state) | options
    else:
        names = text.replace(",", " ").split() or [state.current_name]
        candidates = {name: state.get_model(name) for name in names}
        candidates_code = {name: format_model_lookup(name) for name in names}
        # Prefer the models' training data, since the session's data may have changed.
        if state.get_model(names[0]).has_rows:
            data, data_code = _select_widest_data(candidates)
    scores = fr.cross_validate(candidates, data, **options)
    scores_code = (
        f"scores = {format_call('fr.cross_validate', candidates_code, data_code, **options)}"
    )
    message = "To plot this, type: plot scores"
    return show_table(scores, "scores", scores_code, changes={"scores": scores}, message=message)


def _select_widest_data(models: dict[str, fr.Result]) -> tuple[Source, PythonCode]:
    """Return the training data with the most columns among `models`, and its code.

    Raises `SettingError` if the models were fitted under different row filters.
    """
    sources = {name: model.data for name, model in models.items() if model.has_rows}
    if len({tuple(source.describe_row_filters()) for source in sources.values()}) > 1:
        raise SettingError(
            "The models were fitted under different filters. Pass their formulas to cv instead."
        )
    name = max(sources, key=lambda name: len(sources[name].names))
    return sources[name], PythonCode(f"{format_model_lookup(name)}.data")


def handle_models(state: SessionState, text: str, output: OutputConfig) -> CommandOutcome:
    """List the stored models, with an asterisk on the current one."""
    reject_unused_arguments("models", text)
    state.get_model()  # raises if there are no models
    rows: list[list[Cell]] = [
        [
            ("* " if name == state.current_name else "  ") + name,
            f"{fit.method} {format_settings(find_nondefault_settings(fit))}".rstrip(),
            int(np.sum(fit.nobs)),
            None if isinstance(fit, fr.GroupedResult) else fit.rsquared,
            fit.formula,
        ]
        for name, fit in state.models.items()
    ]
    header = ["", "solver", "rows", "R-squared", "formula"]
    table = ReportTable(header, rows, left_aligned_columns=(0, 1, 4), formula_column=4)
    report = fr.Report("", "", [table])
    return CommandOutcome(
        message="" if output.file else report.as_text(output.width), table=OutputTable(report, "")
    )
