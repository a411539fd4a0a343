"""Text helpers for error messages, notes and reports."""

import difflib
import re
from collections.abc import Iterable, Sequence

from formulareg.errors import SettingError

# C0 and C1 controls, line and paragraph separators, bidirectional controls and surrogates.
_CONTROL_CHARACTERS = re.compile(
    "[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)


def escape_control_characters(text: str) -> str:
    """Replace the control characters in `text` with their Python escape sequences.

    This keeps user-supplied text from sending commands to a terminal or inserting line breaks.
    """
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match.group())[1:-1], text)


def truncate_middle(text: str, max_length: int) -> str:
    """Shorten `text` to at most `max_length` characters by replacing its middle with an ellipsis.

    The end is kept because similar names often differ only in their suffix.
    """
    tail_length = (max_length - 1) // 2
    head_length = max_length - 1 - tail_length
    return text if len(text) <= max_length else f"{text[:head_length]}…{text[-tail_length:]}"


def escape_spreadsheet_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula.

    Control characters are escaped too.
    """
    return ("'" if re.match(r"\s*[=+\-@]", text) else "") + escape_control_characters(text)


def find_close_matches(name: str, valid_names: Iterable[str]) -> list[str]:
    """Return up to three of `valid_names` that resemble `name`, ignoring case, best first.

    A name that differs from `name` only in case is returned alone.
    """
    names_by_lowercase = {candidate.lower(): candidate for candidate in valid_names}
    query = name.lower()[:100]  # bounds the cost of matching a very long name
    matches = difflib.get_close_matches(query, names_by_lowercase, n=3)
    return [names_by_lowercase[match] for match in ([query] if query in matches else matches)]


def format_suggestion(name: str, valid_names: Iterable[str], limit: int = 12) -> str:
    """Return a sentence that suggests the closest matches to `name` in `valid_names`.

    Without a close match the sentence lists the valid names, abbreviated after `limit`. It is empty
    if there are none.
    """
    valid_names = list(valid_names)
    if close_matches := find_close_matches(name, valid_names):
        return f"Did you mean {format_list(map(repr, close_matches), 'or')}?"
    return (
        f"Choose from {format_list(map(repr, valid_names), 'or', limit=limit)}."
        if valid_names
        else ""
    )


def validate_choice(description: str, value: object, valid_names: Sequence[str]) -> None:
    """Raise `SettingError`, with a suggestion, unless `value` is one of `valid_names`.

    `description` is the noun phrase in the message: "Unknown <description> <value>."
    """
    if not isinstance(value, str) or value not in valid_names:
        suggestion = format_suggestion(str(value), valid_names)
        raise SettingError(f"Unknown {description} {value!r}. {suggestion}".rstrip())


def format_list(items: Iterable[object], conjunction: str = "and", limit: int = 8) -> str:
    """Join `items` as in "a, b and c".

    If two or more items follow the first `limit`, they are replaced by a count, as in "5 more".
    """
    texts = [str(item) for item in items]
    if len(texts) > limit + 1:
        texts = [*texts[:limit], f"{len(texts) - limit:,} more"]
    return (
        f"{', '.join(texts[:-1])} {conjunction} {texts[-1]}" if len(texts) > 1 else "".join(texts)
    )


def format_count(count: int, noun: str) -> str:
    """Return `count` and `noun`, pluralized with "s", as in "1 row" and "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
