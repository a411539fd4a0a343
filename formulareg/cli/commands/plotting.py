"""REPL commands that plot the data or a model."""

from dataclasses import replace

import formulareg as fr
from formulareg.cli.arguments import (
    Keywords,
    ParsedValue,
    extract_flags,
    parse_value,
    reject_unused_arguments,
)
from formulareg.cli.codegen import (
    DATA_VARIABLE,
    TEST_VARIABLE,
    draw_plot,
    format_call,
    format_model_code,
    pop_image_path,
)
from formulareg.cli.commands.data import format_leakage_warning, resolve_new_data
from formulareg.cli.commands.postestimation import parse_predictor_values
from formulareg.cli.line_parser import split_arguments, split_items, strip_quotes
from formulareg.cli.state import CommandOutcome, OutputConfig, SessionState
from formulareg.errors import SettingError
from formulareg.messages import validate_choice
lazy from formulareg.formula.tree import quote_name
lazy from formulareg.reporting.plots.dispatch import PLOT_KINDS

# The order matters: completion omits the first two, and the first four are not parsed as values.
PLOT_OPTIONS = (
    "x",
    "y",
    "by",
    "new",
    "scale",
    "terms",
    "standardized",
    "bootstrap",
    "exponentiate",
)
# The fields of `SessionState` that `plot` can draw, each with its error message if it is None.
_MISSING_TABLE_MESSAGES = {
    "scores": "There are no cross-validation scores to plot. Type: cv",
    "forecast": "There is no forecast to plot. Type: forecast 12",
}


def handle_hist(state: SessionState, text: str, output: OutputConfig) -> CommandOutcome:
    """Plot the distribution of one column, in the terminal or to an image file."""
    names, settings = split_arguments(text)
    path = pop_image_path(names, output)
    reject_unused_arguments("hist", [*names[1:], *settings])
    if not names:
        raise SettingError("hist needs a column, as in: hist X")
    return _plot_data(state, names, {}, path, output)


def handle_look(state: SessionState, text: str, output: OutputConfig) -> CommandOutcome:
    """Plot the named columns, by default the numeric ones, in the terminal or to an image file."""
    names, raw_options = split_arguments(text)
    path = pop_image_path(names, output)
    return _plot_data(state, names, raw_options, path, output)


def _plot_data(
    state: SessionState,
    names: list[str],
    raw_options: dict[str, str],
    path: str | None,
    output: OutputConfig,
) -> CommandOutcome:
    """Plot the columns or expressions in `names` with `fr.look`: three or more as a matrix.

    `raw_options` may contain only "by". The plot is saved to `path`, or rendered as text if `path`
    is None.
    """
    for name in raw_options:
        validate_choice("option", name, ["by"])
    options = {name: strip_quotes(text) for name, text in raw_options.items()}
    data = state.require_data()
    if any("~" in name for name in names if name not in data.names):  # a formula, split at spaces
        names = [" ".join(quote_name(name) if name in data.names else name for name in names)]
    else:
        names = [
            item for name in names for item in ([name] if name in data.names else split_items(name))
        ]
    args: list[ParsedValue] = [names] if len(names) > 2 else [*names]
    code = format_call("fr.look", DATA_VARIABLE, *args, **options)
    return draw_plot(fr.look(data, *args, **options), code, path, output)


def handle_plot(state: SessionState, text: str, output: OutputConfig) -> CommandOutcome:
    """Plot data columns, the last cross-validation scores, the last forecast, or a model.

    For a model, the positional arguments are the plot kind, up to two variables, the model's name
    and an image path, all optional.
    """
    names, raw_options = split_arguments(text)
    path = pop_image_path(names, output)
    if _is_data_plot(state, names):
        return _plot_data(state, names, raw_options, path, output)
    if names[:1] == ["coefficients"]:
        raw_options |= extract_flags(names, ["exponentiate"])
    options = _parse_plot_options(state, raw_options)
    if len(names) == 1 and names[0] in _MISSING_TABLE_MESSAGES:
        if (table := getattr(state, names[0])) is None:
            raise SettingError(_MISSING_TABLE_MESSAGES[names[0]])
        reject_unused_arguments("plot", raw_options)
        return draw_plot(table, names[0], path, output)
    model_name = None
    if names and names[-1] in state.models and names[-1] not in state.get_model().predictors:
        model_name = names.pop()
    if len(names) > 3 or set(options) & set("xy"[: len(names[1:])]):
        raise SettingError("plot takes a kind and at most two variables. Type: help plot")
    if "new" not in options:
        model, model_code = state.get_model(model_name), format_model_code(model_name)
        return draw_plot(model, model_code, path, output, *names, **options)
    new_data, options["new"] = resolve_new_data(state, [options["new"]], {})
    model, model_code = state.get_model(model_name), format_model_code(model_name)
    outcome = draw_plot(model, model_code, path, output, *names, new_data=new_data, **options)
    warning = format_leakage_warning(state, model_name) if options["new"] is TEST_VARIABLE else ""
    return replace(outcome, message=f"{outcome.message}\n{warning}".strip())


def _parse_plot_options(state: SessionState, raw_options: dict[str, str]) -> Keywords:
    """Parse the options of a model plot, collecting the values of predictors under "at".

    A name that is both an option and a predictor is treated as the option, except for `x` or `y`
    with a value that is not a string.
    """
    options: Keywords = {}
    for name, text in raw_options.items():
        is_value = name in ("x", "y") and not isinstance(parse_value(text), str)
        if name in state.get_model().predictors and (is_value or name not in PLOT_OPTIONS):
            options.setdefault("at", {})[name] = parse_predictor_values(state, name, text)
            continue
        validate_choice("option or variable", name, [*PLOT_OPTIONS, *state.get_model().predictors])
        options[name] = parse_value(text) if name in PLOT_OPTIONS[4:] else strip_quotes(text)
    return options


def _is_data_plot(state: SessionState, names: list[str]) -> bool:
    """Return whether the first of `names` is a column or expression, and not a model plot."""
    if not names or state.data is None:
        return False
    if state.models and names[0] in (*state.get_model().charts(), *state.models, "scores"):
        return False
    if names == ["forecast"] and state.forecast is not None:
        return False
    is_unknown_kind = not state.models and names[0] not in (*PLOT_KINDS, *_MISSING_TABLE_MESSAGES)
    return names[0] in state.data.names or "(" in names[0] or is_unknown_kind
