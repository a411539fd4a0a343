"""Parsing of REPL lines and command arguments, with the grammar in `grammar/shell.lark`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from formulareg.errors import SettingError
lazy from formulareg.formula.parser import build_parser

if TYPE_CHECKING:
    from lark import Lark, ParseTree


# A quoted string, a parenthesis, or the `NAME=` that starts a setting.
_SETTING_START_PATTERN = re.compile(
    r"""`[^`]*`|"[^"]*"|'[^']*'|[()]|(?P<setting>(?<![^\s,])[A-Za-z][\w-]*\s*=(?!=))"""
)
# The lookahead rejects a path in the home directory.
_FORMULA_SETTING_PATTERN = re.compile(r"([\w-]+)\s*=\s*(~(?!/).*?)[,\s]*")


class ParsedLine(NamedTuple):
    """The parts of a REPL line.

    Attributes
    ----------
    target : str or None
        The name on the left of `=` or `<-`, if the line is an assignment.
    command_word : str
        The first word if it is syntactically a possible command name, and otherwise empty.
    text : str
        The statement, without the assignment target, the redirection and any comment.
    output_path : str or None
        The path in a trailing `> FILE` redirection.
    is_setting_syntax : bool
        Whether the line starts with an unquoted name and `=`, as a setting does. With `<-` or
        backticks, the target is always a column or a model.
    """

    target: str | None
    command_word: str
    text: str
    output_path: str | None = None
    is_setting_syntax: bool = False

    @property
    def argument_text(self) -> str:
        """The part of `text` after `command_word`."""
        return self.text[len(self.command_word) :].strip()


@cache
def _build_parser(start_rule: str) -> Lark:
    return build_parser("shell", [start_rule])


def _parse_subtrees(start_rule: str, text: str) -> list[ParseTree]:
    return [
        child
        for child in _build_parser(start_rule).parse(text).children
        if not isinstance(child, str)
    ]


def parse_line(text: str) -> ParsedLine:
    """Split `text` into its assignment target, statement and redirection.

    Any text is accepted, so an incomplete line can be parsed while it is being typed.
    """
    target, command_word, *tokens = _build_parser("line").parse(text).children
    statement = "".join(map(str, [command_word or "", *tokens])).strip()
    output_path = None
    redirections = [str(token) for token in tokens if getattr(token, "type", "") == "OUTPUT"]
    # In an expression, `x > Lot.Area` is a comparison, although it looks like a redirection.
    is_expression = command_word == "filter" or (target and "~" not in statement)
    if redirections and not is_expression:
        statement = statement.removesuffix(redirections[0]).strip()
        output_path = strip_quotes(redirections[0][1:].strip())
    if target:
        name = strip_quotes(str(target).rstrip("=<- \t"))
        is_setting_syntax = re.fullmatch(r"\w+\s*=\s*", str(target)) is not None
        return ParsedLine(name, "", statement, output_path, is_setting_syntax)
    return ParsedLine(None, str(command_word or ""), statement, output_path)


def split_arguments(text: str) -> tuple[list[str], dict[str, str]]:
    """Split `text` into a list of positional arguments and a dict of `name=value` arguments.

    Spaces inside quotes or brackets do not separate arguments. Positional arguments and names are
    unquoted, whereas values keep their quotes for later parsing. A value that is a one-sided
    formula, as in `hurdle=~ x + z`, extends to the next `name=`.
    """
    positional_args, settings = [], {}
    text, formula_settings = _extract_formula_settings(text)
    for tree in _parse_subtrees("words", text):
        tokens = list(map(str, tree.children))
        if tree.data == "setting":
            settings[strip_quotes(tokens[0].rstrip("= \t"))] = "".join(tokens[1:])
        else:
            positional_args.append(strip_quotes("".join(tokens).rstrip(", ")))
    return positional_args, settings | formula_settings


def _iter_setting_starts(text: str) -> Iterator[int]:
    """Yield the index of each `name=` in `text` that is outside quotes and parentheses."""
    depth = 0
    for match in _SETTING_START_PATTERN.finditer(text):
        depth += (match[0] == "(") - (match[0] == ")")
        if match["setting"] and not depth:
            yield match.start()


def _extract_formula_settings(text: str) -> tuple[str, dict[str, str]]:
    """Return `text` without its settings whose values are unquoted formulas, and those settings."""
    other_segments, settings = [], {}
    for start, end in pairwise([0, *_iter_setting_starts(text), len(text)]):
        if match := _FORMULA_SETTING_PATTERN.fullmatch(text[start:end]):
            settings[match[1]] = match[2]
        else:
            other_segments.append(text[start:end])
    return "".join(other_segments).rstrip(", ") if settings else text, settings


def split_formula(text: str) -> tuple[str, dict[str, str]]:
    """Split `text` into a formula, which may be empty, and the `name=value` settings after it.

    A formula has `=` only inside parentheses or quotes, so any other starts the settings. Raises
    `SettingError` for a positional argument among the settings.
    """
    if (start := next(_iter_setting_starts(text), None)) is None:
        return text, {}
    positional_args, settings = split_arguments(text[start:])
    if positional_args:
        raise SettingError(
            f"Expected NAME=VALUE, not {positional_args[0]!r}. "
            "Write the formula first, and quote a value that contains spaces."
        )
    return text[:start].rstrip(", \t"), settings


def split_items(text: str) -> list[str]:
    """Split `text` at the commas that are outside quotes and brackets."""
    if "," not in text:
        return [text] if text else []
    return ["".join(map(str, tree.children)) for tree in _parse_subtrees("items", text)]


def strip_quotes(text: str) -> str:
    """Remove the enclosing quotes or backticks, unless the same character occurs between them."""
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "`\"'"
    return text[1:-1] if is_quoted and text[0] not in text[1:-1] else text
