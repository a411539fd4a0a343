"""Parsing and validation of argument values, shared by the command line and the REPL."""

import ast
import re
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

from formulareg.cli.line_parser import split_arguments, split_items, strip_quotes
from formulareg.errors import DataError, SettingError
from formulareg.messages import validate_choice
from formulareg.solvers import get_setting_fields
lazy from formulareg.data.paths import find_files

# The user's text determines the type of a value, and the function that receives it validates it.
type ParsedValue = Any
type Keywords = dict[str, ParsedValue]

_NUMBER_PATTERN = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
ROW_OPTIONS = ("subset", "weights", "freq_weights", "time", "panel", "by", "missing")
# The boolean options that may be written without `=true`.
FLAG_OPTIONS = frozenset({"exponentiate", "stars"})
_CONSTANTS = {"true": True, "false": False, "none": None}
_BOUND_PATTERN = rf"(?:{_NUMBER_PATTERN}|-?inf|None)"


def parse_value(text: str) -> ParsedValue:
    """Convert `text` to a boolean, None, a number, a list, a literal or an unquoted string.

    Comma-separated items, such as `1,2`, give a list. Text that starts with `[` or `{` is
    evaluated as a Python literal if possible. Raises `SettingError` if a comma appears to be a
    thousands separator, as in `1,000`.
    """
    text = text.strip()
    if text.lower() in _CONSTANTS:
        return _CONSTANTS[text.lower()]
    if re.fullmatch(_NUMBER_PATTERN, text):
        return int(text) if text.lstrip("+-").isdigit() and len(text) < 100 else float(text)
    if text[:1] in "[{" and text:
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.literal_eval(text)
        except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
            text = text[1:-1]
    if re.search(r"\d,0\d\d", text):
        raise SettingError(f"The comma in {text} separates two values. Omit thousands separators.")
    item_texts = split_items(text)
    return list(map(parse_value, item_texts)) if len(item_texts) > 1 else strip_quotes(text)


def format_value(value: object) -> str:
    """Return the text that `parse_value`, or `parse_mapping` for a mapping, converts to `value`."""
    match value:
        case None | bool():
            return str(value).lower()
        case str():
            is_word = re.fullmatch(r"[\w.]+", value) and parse_value(value) == value
            return value if is_word else quote_text(value)
        case Mapping():
            return ",".join(f"{format_value(key)}:{_format_bounds(value[key])}" for key in value)
        case list() | tuple():
            return ",".join(map(format_value, value))
    return str(value)


def _format_bounds(value: object) -> str:
    return ":".join(map(str, value)) if isinstance(value, list | tuple) else format_value(value)


def quote_text(text: str) -> str:
    """Enclose `text` in the first type of quotation mark that it does not contain."""
    quote = next((quote for quote in "\"'`" if quote not in text), '"')
    return f"{quote}{text}{quote}"


def format_settings(settings: Mapping[str, object]) -> str:
    """Return `settings` as the `name=value` arguments of a REPL command."""
    return " ".join(
        f"{format_value(name)}={format_value(value)}" for name, value in settings.items()
    )


def format_flag(name: str) -> str:
    """Return the command-line flag of the option `name`, such as `--cov-type` for `cov_type`."""
    return f"--{name.replace('_', '-')}"


def parse_mapping(text: str) -> dict[str, ParsedValue]:
    """Parse a dict literal, or pairs such as `TV:0,Radio:1` or `TV=0,Radio=1`, into a dict.

    A value of the form `lower:upper`, as in `TV:0:1`, gives a list of two bounds. Raises
    `SettingError` for an item that is not a pair.
    """
    if isinstance(literal := parse_value(text), dict):
        return literal
    mapping = {}
    for item in split_items(strip_quotes(text).removeprefix("{").removesuffix("}")):
        pair_match = re.fullmatch(
            rf"(.+?)\s*[:=]\s*({_BOUND_PATTERN}:{_BOUND_PATTERN}|[^:=]+)", item.strip()
        )
        if pair_match is None:
            raise SettingError(f"Expected NAME:VALUE, such as TV:1, not {item!r}.")
        mapping[strip_quotes(pair_match[1])] = parse_value(pair_match[2].replace(":", ","))
    return mapping


def parse_setting_value(solver: type, name: str, text: str) -> ParsedValue:
    """Parse `text` as the setting `name` of the class `solver`, guided by the field's type.

    A mapping setting accepts pairs, a sequence setting wraps a single value in a list, and a
    column setting is a name or a list of names unless its default is an integer. An unknown `name`
    is not an error here: its value is parsed by `parse_value`.
    """
    field = get_setting_fields(solver).get(name)
    if field is None:
        return parse_value(text)
    if text.startswith("~"):  # a formula, whose commas do not separate values
        return text
    type_hint = get_type_hints(solver)[name]
    origin_types = [get_origin(annotation) for annotation in (type_hint, *get_args(type_hint))]
    if Mapping in origin_types and re.search("[:=]", text):
        return parse_mapping(text)
    if field.metadata.get("column") and not isinstance(field.default, int):
        if text.startswith("[") or text.lower() == "none":
            return parse_value(text)
        columns = [strip_quotes(item.strip()) for item in split_items(text)]
        return columns if len(columns) > 1 else strip_quotes(text)
    value = parse_value(text)
    is_single_item = Sequence in origin_types and not isinstance(value, list | None)
    return [value] if is_single_item else value


def parse_read_options(raw_options: dict[str, str]) -> Keywords:
    """Convert the text of read options to keyword arguments of `fr.scan`."""
    options: Keywords = {name: strip_quotes(text) for name, text in raw_options.items()}
    for name, text in raw_options.items():
        if name in ("skip", "rows", "header", "dayfirst") or (name == "sheet" and text.isdecimal()):
            options[name] = parse_value(text)
        elif name in ("missing", "text", "names"):
            options[name] = [strip_quotes(item.strip()) for item in split_items(text)]
    if options.get("delimiter") in ("tab", r"\t"):
        options["delimiter"] = "\t"
    return options


def reject_unused_arguments(command: str, unused_args: str | Collection[str]) -> None:
    """Raise `SettingError` if `unused_args` is not empty, so that no argument is silently ignored.

    The message names `unused_args` if it is a string, and otherwise its first item.
    """
    if unused_args:
        first_unused = unused_args if isinstance(unused_args, str) else next(iter(unused_args))
        raise SettingError(f"{command} does not accept {first_unused!r}. Type: help {command}")


def parse_columns(text: str, column_names: Sequence[str]) -> str | list[str]:
    """Parse `text` as a list of columns, or else as a single column name or expression.

    The result is a list only if `text` is not itself a column name, and splits at commas or
    spaces into two or more of `column_names`.
    """
    if (unquoted := strip_quotes(text)) not in column_names:
        for names in (
            [strip_quotes(item.strip()) for item in split_items(text)],
            split_arguments(text)[0],
        ):
            if len(names) > 1 and set(names) <= set(column_names):
                return names
    return unquoted


def parse_options(
    command: str, raw_options: Mapping[str, str], valid_names: Sequence[str]
) -> Keywords:
    """Parse the values of `raw_options`, raising `SettingError` for a key not in `valid_names`."""
    reject_unused_arguments(command, () if valid_names else raw_options)
    for name in raw_options:
        validate_choice(f"option of {command}", name, valid_names)
    return {name: parse_value(text) for name, text in raw_options.items()}


def extract_flags(names: list[str], flags: Collection[str]) -> dict[str, str]:
    """Remove `flags` from the positional arguments `names`, and return each as `flag=true`."""
    raw_options = {name: "true" for name in names if name in flags}
    names[:] = [name for name in names if name not in flags]
    return raw_options


def check_output_not_input(output_path: str | None, input_locations: Iterable[str | None]) -> None:
    """Raise `SettingError` if writing `output_path` would overwrite a file in `input_locations`.

    A location that is empty or matches no file is ignored.
    """
    if output_path is None or not (target := Path(output_path).expanduser()).exists():
        return
    for location in filter(None, input_locations):
        with suppress(OSError, DataError):
            files = find_files(location)
            if any(map(target.samefile, files)):
                raise SettingError(
                    f"{output_path!r} is an input file. Choose another name for the output."
                )
