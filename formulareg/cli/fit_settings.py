"""The `NAME=VALUE` settings of a fit in the REPL, and how they differ from column definitions."""

import re
from collections.abc import Mapping, Sequence

import formulareg as fr
from formulareg.cli.arguments import (
    ROW_OPTIONS,
    Keywords,
    parse_columns,
    parse_setting_value,
    parse_value,
)
from formulareg.cli.line_parser import ParsedLine, split_arguments, split_items, strip_quotes
from formulareg.cli.state import SessionState
from formulareg.errors import SettingError
from formulareg.solvers import BUILT_IN_SOLVERS, get_setting_fields, load_solver_class, make_solver

COVARIANCE_SETTINGS = ("cov_type", "cluster", "maxlags")
ZERO_PART_SETTINGS = ("zero_inflation", "hurdle")

# A number, a word or quoted text; several of them joined by commas or colons; or a Python literal.
_ITEM_PATTERN = r"""(?:-?[\d.]+[eE][-+]\d+|[\w.]+|-[\d.]+|-inf|`[^`]*`|"[^"]*"|'[^']*')"""
_CONSTANT_PATTERN = re.compile(rf"{_ITEM_PATTERN}(?:\s*[,:]\s*{_ITEM_PATTERN})*|\[.*\]|\{{.*\}}")


def parse_fit_settings(
    raw_settings: Mapping[str, str], solver_name: str, column_names: Sequence[str]
) -> Keywords:
    """Parse `raw_settings` as keywords of `fr.fit`: `solver`, its settings, and row options.

    `solver_name` is the solver if the settings name none. With ols, `family` selects glm.
    """
    texts = {name.replace("-", "_"): text for name, text in raw_settings.items()}
    settings: Keywords = {}
    if "solver" in texts or (solver_name == "ols" and "family" in texts):
        solver_name = settings["solver"] = strip_quotes(texts.pop("solver", "glm"))
    for name, text in texts.items():
        if name in ("formula", "data", "env"):
            raise SettingError(f"{name} is not a setting. Load data with use, then type a formula.")
        if not text:
            raise SettingError(f"{name}= needs a value. Type: help {name}")
        if name not in ROW_OPTIONS:
            settings[name] = parse_setting_value(load_solver_class(solver_name), name, text)
        elif text.lower() == "none" and text not in column_names:
            settings[name] = None
        else:
            is_list = name in ("panel", "by")
            settings[name] = parse_columns(text, column_names) if is_list else strip_quotes(text)
    return settings


def reset_conflicting_settings(model: fr.Result, settings: Keywords) -> Keywords:
    """Return `settings`, with defaults for the settings of `model` that they replace.

    For example, `cov_type=HC3` after HAC standard errors also resets `maxlags`, and `hurdle`
    resets `zero_inflation`.
    """
    if "solver" not in settings and any(map(settings.get, ZERO_PART_SETTINGS)):
        settings = {
            name: None
            for name in ZERO_PART_SETTINGS
            if model.settings.get(name) and name not in settings
        } | settings
    if "solver" in settings or not settings.keys() & {"cov_type", "cluster"}:
        return settings
    if _are_valid_settings(model.method, model.settings | settings):
        return settings
    defaults = _get_default_settings(model.method)
    return {
        name: defaults[name]
        for name in COVARIANCE_SETTINGS
        if model.settings.get(name) != defaults.get(name)
    } | settings


def find_nondefault_settings(model: fr.Result) -> Keywords:
    """Return the settings of `model` that differ from the defaults of its solver."""
    defaults = _get_default_settings(model.method)
    return {
        name: value
        for name, value in model.settings.items()
        if value not in (None, defaults.get(name))
    }


def find_discarded_settings(model: fr.Result, settings: Keywords, refit: fr.Result) -> Keywords:
    """Return the nondefault settings of `model` that `refit` lost by a change of solver."""
    kept_settings = settings if "solver" in settings else refit.settings
    old_settings = find_nondefault_settings(model)
    return {name: value for name, value in old_settings.items() if name not in kept_settings}


def is_settings_line(state: SessionState, line: ParsedLine) -> bool:
    """Return whether the arguments of `line` are settings, and not the definition of a column.

    They are settings if every value is a constant or a zero part, and one of these holds:

    - There are several, which no column definition has.
    - The value is a zero part, as in `hurdle=~ z`.
    - The name is `solver` or a setting of the current model's solver. If the value is a column,
      the solver must accept it, as `cluster=firm` does and `degree=education` does not.
    - The name is a row option or another solver's setting, and the value is text. A constant
      column called `cov_type` would hide the error.
    """
    positional_args, settings = split_arguments(line.argument_text)
    column_names = state.data.names if state.data else ()
    is_comparison = line.output_path in column_names
    other_values = [
        text
        for name, text in settings.items()
        if not (name in ZERO_PART_SETTINGS and text.startswith("~"))
    ]
    if positional_args or is_comparison or not all(map(_CONSTANT_PATTERN.fullmatch, other_values)):
        return False
    if len(settings) != 1:
        # `NAME = update cov_type=HC3` names a model.
        return bool(settings) and next(iter(settings.values())) != "update"
    if not other_values:
        return True
    [(name, text)] = settings.items()
    is_column = text[0] not in "\"'" and strip_quotes(text) in column_names
    if state.models and name in _get_default_settings((model := state.get_model()).method):
        if not is_column:
            return True
        value = parse_fit_settings(settings, model.method, column_names)
        return _are_valid_settings(
            model.method, model.settings | reset_conflicting_settings(model, value)
        )
    is_text = len(split_items(text)) > 1 or isinstance(parse_value(text), str)
    return is_text and not is_column and is_fit_keyword(name)


def is_fit_keyword(name: str) -> bool:
    """Return whether `name` is `solver`, a row option, or a setting of any built-in solver."""
    return name in ("solver", *ROW_OPTIONS) or any(
        name in _get_default_settings(solver_name) for solver_name in BUILT_IN_SOLVERS
    )


def _get_default_settings(solver_name: str) -> Keywords:
    """Return the default of each setting, or an empty dict if the solver is not installed."""
    try:
        fields = get_setting_fields(load_solver_class(solver_name))
    except SettingError:
        return {}
    return {name: field.default for name, field in fields.items()}


def _are_valid_settings(solver_name: str, settings: Keywords) -> bool:
    try:
        make_solver(
            solver_name, {name: settings[name] for name in settings if name not in ROW_OPTIONS}
        )
    except SettingError:
        return False
    return True
