"""Lookup of help topics, and their layout at a given width."""

import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence

from formulareg.cli.arguments import format_settings
from formulareg.cli.help.commands import COMMAND_HELP
from formulareg.cli.help.entries import HelpEntry
from formulareg.cli.help.functions import FUNCTION_HELP
from formulareg.cli.help.glossary import GLOSSARY
from formulareg.cli.help.options import OPTION_HELP, PLOT_HELP, list_choices
from formulareg.cli.state import Command
from formulareg.errors import SettingError
from formulareg.messages import find_close_matches, format_list, format_suggestion
from formulareg.solvers import (
    BUILT_IN_SOLVERS,
    get_setting_fields,
    list_solver_names,
    load_solver_class,
)

_SYNTAX_HELP = {
    "y ~ x + z": "fit a formula, and show its summary",
    "NAME = y ~ x": "fit, and store the model under a name",
    ". ~ . + w": "update the current model, with a nested test",
    "cov_type=HC3": "refit the current model with a setting",
    "NAME": "make that model the current one",
    "NAME = log(x)": "define a column",
    "COMMAND > FILE": "write its table: docx, xlsx, csv, tex, ...",
}
_USAGE_WIDTH, _MAX_WIDTH = 34, 100

# A topic's heading, and its explanation.
type _Section = tuple[str, HelpEntry]


def format_overview(groups: Mapping[str, Sequence[Command]], width: int) -> str:
    """Return the syntax of a line and the commands of each of `groups`, in `width` columns."""
    summaries_by_group = {"Syntax": _SYNTAX_HELP} | {
        title: {command.usage: command.summary for command in commands}
        for title, commands in groups.items()
    }
    lines = []
    for title, summaries in summaries_by_group.items():
        lines.append(title)
        for usage, summary in summaries.items():
            if width >= 2 * _USAGE_WIDTH:
                lines += _wrap_text(summary, width, f"  {usage}".ljust(_USAGE_WIDTH))
            else:
                lines += [*_wrap_text(usage, width, "  "), *_wrap_text(summary, width, " " * 6)]
    footer = "For details, type help and a topic: help plot, help HC3, help odds ratio"
    return "\n".join([*lines, "", *_wrap_text(footer, width)])


def format_topic(text: str, commands: Mapping[str, Command], width: int) -> str:
    """Return every meaning of the topic `text`, in `width` columns.

    Without an exact match, it returns the glossary entries that contain the words of `text`.
    Raises `SettingError`, with a suggestion, if there are none.
    """
    topic = text.strip("\"'`").removesuffix("()").partition("=")[0].rstrip("( ")
    key = _normalize_topic(topic)
    sections = list(_iter_sections(key, commands))
    if not sections and key.startswith("plot "):
        sections = list(_iter_plot_sections(key.removeprefix("plot ")))
    if not (sections := sections or list(_search_glossary(key))):
        topics = [*commands, *list_topics()]
        hint = (
            format_suggestion(topic, topics) if find_close_matches(topic, topics) else "Type: help"
        )
        raise SettingError(f"There is no help on {topic!r}. {hint}")
    return "\n\n".join(_format_section(*section, min(width, _MAX_WIDTH)) for section in sections)


def list_topics() -> list[str]:
    """List the unique help topics, other than the command names."""
    choices = (choice for values in list_choices().values() for choice in values)
    terms = (term for terms in GLOSSARY for term in terms.split(", "))
    names = [*FUNCTION_HELP, *list_solver_names(), *_list_setting_names(), *OPTION_HELP, *PLOT_HELP]
    return list(dict.fromkeys([*names, *choices, *terms]))


def _normalize_topic(topic: str) -> str:
    """Return `topic` in lowercase, with spaces for hyphens and underscores."""
    return " ".join(re.sub(r"[-_]", " ", topic.lower().replace("'", "")).split())


def _find_matches(key: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if _normalize_topic(name) == key]


def _iter_sections(key: str, commands: Mapping[str, Command]) -> Iterator[_Section]:
    """Yield a section for each exact meaning of the normalized topic `key`."""
    for name in _find_matches(key, commands):
        description, example = COMMAND_HELP[name]
        if options := commands[name].options:
            description += f"\nOptions: {', '.join(options)}."
        if name == "plot":
            description += f"\nKinds: {', '.join(PLOT_HELP)}."
        yield commands[name].usage, HelpEntry(description, example)
    for name in _find_matches(key, FUNCTION_HELP):
        usage, description = FUNCTION_HELP[name]
        yield usage, HelpEntry(description)
    for name in _find_matches(key, list_solver_names()):
        yield f"solver {name}", HelpEntry(_describe_solver(name))
    yield from _iter_plot_sections(key)
    chosen_names = [name for name, values in list_choices().items() if _find_matches(key, values)]
    for name in [*_find_matches(key, {*_list_setting_names(), *OPTION_HELP}), *chosen_names]:
        yield from _iter_option_sections(name, key, commands)
    for terms, entry in GLOSSARY.items():
        for term in _find_matches(key, terms.split(", ")):
            yield term, entry


def _iter_plot_sections(key: str) -> Iterator[_Section]:
    for kind in _find_matches(key, PLOT_HELP):
        yield f"plot {kind}", HelpEntry(PLOT_HELP[kind])


def _iter_option_sections(
    name: str, key: str, commands: Mapping[str, Command]
) -> Iterator[_Section]:
    """Yield the meanings of `name` as a command option and a solver setting.

    If the topic `key` is one of its choices, the heading shows that choice.
    """
    choices = list_choices().get(name, ())
    value = "".join(_find_matches(key, choices)) or "VALUE"
    heading = f"{name}=TERM:{value}" if name == "monotone" else f"{name}={value}"
    choices_text = f"\nChoices: {', '.join(choices)}." if choices else ""
    if name == "missing":
        yield f"missing {value}", COMMAND_HELP[name]
    if name in OPTION_HELP:
        owners = [command for command in commands if name in commands[command].options]
        owners_text = f"\nAn option of {format_list(owners, limit=20)}." if owners else ""
        yield heading, HelpEntry(f"{OPTION_HELP[name]}{choices_text}{owners_text}")
    solvers_by_description: dict[str, list[str]] = {}
    for solver_name in BUILT_IN_SOLVERS:
        if field := get_setting_fields(load_solver_class(solver_name)).get(name):
            solvers_by_description.setdefault(field.metadata["help"], []).append(solver_name)
    for description, solver_names in solvers_by_description.items():
        owners_text = f"A setting of {format_list(solver_names, limit=20)}"
        usage_text = (
            "\nType it alone to refit the current model, or after solver NAME for later fits."
        )
        yield heading, HelpEntry(f"{owners_text}: {description}.{choices_text}{usage_text}")


def _search_glossary(key: str) -> Iterator[_Section]:
    """Yield the entries with a term that contains the words of `key`, ignoring a plural s."""
    pattern = re.compile(rf"\b{re.escape(key.removesuffix('s'))}s?\b")
    for terms, entry in GLOSSARY.items() if len(key) > 1 else ():
        if matches := [
            term for term in terms.split(", ") if pattern.search(_normalize_topic(term))
        ]:
            yield matches[0], entry


def _list_setting_names() -> list[str]:
    return [
        name
        for solver in BUILT_IN_SOLVERS
        for name in get_setting_fields(load_solver_class(solver))
    ]


def _describe_solver(name: str) -> str:
    """Return the first paragraph of the solver's docstring, and a line for each setting."""
    solver = load_solver_class(name)
    summary = " ".join((inspect.getdoc(solver) or "").partition("\n\n")[0].split())
    return "\n".join([summary, *list_setting_lines(solver)])


def list_setting_lines(solver: object) -> list[str]:
    """Describe each setting of a solver class or instance, with its default or current value."""
    return [
        f"{format_settings({name: getattr(solver, name, None)})}: {field.metadata.get('help', '')}"
        for name, field in get_setting_fields(solver).items()
    ]


def _format_section(heading: str, entry: HelpEntry, width: int) -> str:
    lines = _wrap_text(heading, width)
    for paragraph in entry.description.splitlines():
        lines += _wrap_text(paragraph, width, "  ")
    if entry.example:
        lines += ["  Example:", *(f"    {line}" for line in entry.example)]
    return "\n".join(lines)


def _wrap_text(text: str, width: int, prefix: str = "") -> list[str]:
    """Wrap `text` after `prefix`, indenting the later lines by the length of `prefix`."""
    return textwrap.wrap(
        text,
        width,
        initial_indent=prefix,
        subsequent_indent=" " * len(prefix),
        break_long_words=False,
        break_on_hyphens=False,
    )
