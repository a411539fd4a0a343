"""Tab completion for the REPL, independent of the terminal library."""

import re
from collections.abc import Iterable
from pathlib import Path

from formulareg.cli.arguments import FLAG_OPTIONS, ROW_OPTIONS
from formulareg.cli.help.functions import FUNCTION_HELP
from formulareg.cli.help.lookup import list_topics
from formulareg.cli.help.options import list_choices
from formulareg.cli.line_parser import parse_line
from formulareg.cli.session import Session
from formulareg.errors import FormulaRegError
from formulareg.formula.tree import quote_name
from formulareg.solvers import get_setting_fields, list_solver_names, load_solver_class

# Captures the partial name at the end of a line, which may start with an unclosed backtick.
_TRAILING_NAME_PATTERN = re.compile(r"(?:`[^`]*`|[^`])*?(`[^`]*|[\w.]*)")


def find_completions(session: Session, line: str) -> tuple[int, list[str]]:
    """Find the completions of `line`, the text before the cursor, without modifying `session`.

    Returns the number of trailing characters to replace, and the candidate replacements.
    """
    state, command = session.state, session.find_command(line)
    argument_text = line.lstrip()[len(command or "") :]
    completion_kind = "formula" if "~" in line or parse_line(line).target else "start"
    if command and argument_text:
        completion_kind = session.commands[command].completion_kind
    if completion_kind == "paths":
        prefix_length, paths = _complete_path(argument_text.lstrip())
        if paths or " " not in argument_text.lstrip():  # otherwise an option follows the path
            return prefix_length, paths
    if completion_kind != "formula" and ">" in argument_text:
        return _complete_path(argument_text.rpartition(">")[2].lstrip())
    name_match = _TRAILING_NAME_PATTERN.fullmatch(line[-2000:])  # the limit bounds backtracking
    partial_word = name_match[1] if name_match else ""
    previous_words = argument_text[: len(argument_text) - len(partial_word)].split()
    columns = list(map(quote_name, state.data.names)) if state.data else []
    candidates: Iterable[str] = columns
    if value_candidates := _complete_value(line[: len(line) - len(partial_word)]):
        candidates = value_candidates
    elif completion_kind == "formula" or (command == "cv" and "~" in line):
        candidates = [*columns, *_complete_function_name(partial_word)]
    elif completion_kind == "start":
        candidates = [*(() if previous_words else [*session.commands, *state.models]), *columns]
    elif completion_kind == "solvers":
        candidates = (
            _complete_solver_settings(previous_words[0]) if previous_words else list_solver_names()
        )
    elif completion_kind == "plots" and not previous_words and state.models:
        table_names = [name for name in ("scores", "forecast") if getattr(state, name) is not None]
        candidates = [*state.get_model().charts(), *table_names, *columns]
    elif completion_kind == "topics":
        candidates = [*session.commands, *list_topics()]
    elif completion_kind not in ("columns", "plots"):
        candidates_by_kind = {"models": list(state.models), "missing": list_choices()["missing"]}
        candidates = candidates_by_kind.get(completion_kind, [])
    if partial_word and not line.removesuffix(partial_word).rstrip().endswith("="):
        candidates = [*candidates, *_complete_option_name(session, command, line)]
    prefix = partial_word.lstrip("`").lower()
    return len(partial_word), [
        candidate
        for candidate in dict.fromkeys(candidates)
        if candidate.lstrip("`").lower().startswith(prefix)
    ]


def _complete_value(text: str) -> list[str]:
    """Return the choices of the option whose `name=` ends `text`, if it has any."""
    if not (match := re.search(r"(\w+)=$", text[-100:])):
        return []
    if match[1] in FLAG_OPTIONS:
        return ["true", "false"]
    return list_solver_names() if match[1] == "solver" else list(list_choices().get(match[1], ()))


def _complete_option_name(session: Session, command: str | None, line: str) -> list[str]:
    """Return the options of `command`, or the settings with which `line` can refit the model."""
    if command not in (None, "update"):
        return [f"{name}=" for name in session.commands[command].options]
    is_inside_formula = "~" in line and not re.search(r"~.*[,=][^()]*$", line)
    state = session.state
    if is_inside_formula or not (state.models or "~" in line):
        return []
    solver = state.get_model().method if state.models else state.solver or "ols"
    if solver_match := re.search(r"solver\s*=\s*\W?(\w+)", line):
        solver = solver_match[1]
    elif solver == "ols" and re.search(r"\bfamily\s*=", line):
        solver = "glm"
    row_options = [f"{name}=" for name in ROW_OPTIONS] if command else []
    solver_option = ["solver="] if command or " " in line.strip() else []
    return [*_complete_solver_settings(solver), *solver_option, *row_options]


def _complete_function_name(prefix: str) -> list[str]:
    return [f"{name}(" for name in sorted(FUNCTION_HELP) if prefix and name.startswith(prefix)]


def _complete_solver_settings(solver: str) -> list[str]:
    try:
        return [f"{name}=" for name in get_setting_fields(load_solver_class(solver))]
    except FormulaRegError:
        return []


def _complete_path(partial_path: str) -> tuple[int, list[str]]:
    """Return the length of the last component of `partial_path`, and its completions.

    Hidden files are listed only if that component starts with a dot. A path without a directory
    also completes to the built-in dataset's name.
    """
    directory, _, prefix = partial_path.lstrip("\"'").rpartition("/")
    try:
        entries = sorted(
            Path(directory or ("/" if "/" in partial_path else ".")).expanduser().iterdir()
        )
    except OSError, RuntimeError, ValueError:
        return 0, []
    names = [
        f"{entry.name}/" if entry.is_dir() else entry.name
        for entry in entries
        if entry.name[0] != "." or prefix[:1] == "."
    ]
    return len(prefix), [
        name
        for name in [*names, *([] if "/" in partial_path else ["marketing"])]
        if name.startswith(prefix)
    ]
