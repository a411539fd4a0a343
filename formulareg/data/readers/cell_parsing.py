"""Recognition and normalization of numbers in text, with a decimal point or a decimal comma."""

import datetime
import re
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from formulareg.data.readers.dates import is_date
from formulareg.type_aliases import MaskArray

_CURRENCY_PATTERN = r"(?:\p{Sc}|US\$|R\$|USD|EUR|GBP|CHF)"
_DIGIT_SEPARATOR_PATTERN = "[ \u00a0\u202f\u2009'\u2019]"
# Keyed by decimal mark. Commas may also group digits in twos, as in the Indian 1,00,000.
_DIGIT_PATTERNS = {
    ".": r"(?:\d+|[1-9]\d{0,2}(?:,\d\d\d?)*,\d{3})(?:\.\d*)?|\.\d+",
    ",": r"(?:\d+|[1-9]\d{0,2}(?:\.\d{3})+)(?:,\d*)?|,\d+",
}
_NUMBER_PATTERN = re.compile(
    r"[-+(\u2212]?[$€£]? ?[-+]?[.,]?\d(?:[\d.,']|\s(?=\d{3}\b))*(?:[eE][-+]?\d+)?\s?[%$€£]?\)?"
)


def is_number(cell: str) -> bool:
    """Return whether `cell` looks like a number.

    This is a fast approximation for layout detection; `normalize_numbers` is the exact test.
    """
    return bool(_NUMBER_PATTERN.fullmatch(cell.strip()))


def is_number_or_date(cell: str) -> bool:
    """Return whether `cell` looks like a number or a date, without validating it."""
    return is_number(cell) or is_date(cell)


def match_pattern(strings: pa.Array, pattern: str) -> MaskArray:
    """Return a mask of shape (n_strings,) of the Arrow `strings` that contain regex `pattern`."""
    return np.asarray(pc.match_substring_regex(strings, pattern))


def normalize_numbers(strings: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Rewrite the Arrow `strings` as plain numeric literals, under each decimal mark.

    Returns two string arrays of the same length as `strings`. The first assumes a decimal point and
    the second a decimal comma, and each is null where a string is not a number under that
    assumption. Currency signs, percent signs and thousands separators are removed, and the
    accounting notations "(5)" and "5-" become "-5".
    """
    # The tuple is multiplied by False, skipping the replacements, if no string needs them.
    for pattern, replacement in (
        ("^[\u2212\u2013]", "-"),
        (
            rf"^([-+(]?){_CURRENCY_PATTERN}{_DIGIT_SEPARATOR_PATTERN}?"
            rf"|{_DIGIT_SEPARATOR_PATTERN}?(?:{_CURRENCY_PATTERN}|%)(\)?)$",
            r"\1\2",
        ),
        (r"^\((.*)\)$|^([\d.,]+)-$", r"-\1\2"),
        (rf"{_DIGIT_SEPARATOR_PATTERN}(\d{{3}})\b|^\+", r"\1"),
    ) * bool(match_pattern(strings, r"[^\d.,-]|\d-").any()):
        strings = pc.replace_substring_regex(strings, pattern, replacement)

    def normalize_with_separators(decimal_mark: str, thousands_separator: str) -> pa.Array:
        is_valid = match_pattern(
            strings,
            rf"^-?(?:(?:{_DIGIT_PATTERNS[decimal_mark]})(?:[eE][+-]?\d+)?|(?i:inf|infinity))$",
        )
        normalized_strings = pc.replace_substring(
            pc.replace_substring(strings, thousands_separator, ""), decimal_mark, "."
        )
        return pc.if_else(is_valid, normalized_strings, None)

    return normalize_with_separators(".", ","), normalize_with_separators(",", ".")


def infer_decimal_mark(cells: Iterable[str]) -> str | None:
    """Return "." or "," if some of `cells` require that mark and none the other, else None."""
    interpretations = normalize_numbers(pa.array([cell.strip() for cell in cells], pa.string()))
    is_valid_with_point, is_valid_with_comma = (
        np.asarray(interpretation.is_valid()) for interpretation in interpretations
    )
    requires_point = (is_valid_with_point & ~is_valid_with_comma).any()
    requires_comma = (is_valid_with_comma & ~is_valid_with_point).any()
    return None if requires_point == requires_comma else "." if requires_point else ","


def extract_units(strings: pa.Array) -> pa.Array:
    """Return an Arrow array of the currency or percent sign in each of `strings`, or "" if none."""
    return pc.extract_regex(strings, f"(?P<unit>{_CURRENCY_PATTERN}|%)").flatten()[0].fill_null("")


def format_spreadsheet_cell(value: object, decimal: str | None) -> str:
    """Return a typed spreadsheet `value` as one line of text.

    Floats use the mark `decimal`, by default ".". Times of day and durations become numbers of
    days.
    """
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date.min, value) - datetime.datetime.min
    if isinstance(value, datetime.timedelta):
        value /= datetime.timedelta(days=1)
    if not isinstance(value, float):
        return " ".join(str(value).splitlines())
    if value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    # Pad three decimals to four, so that the mark cannot be read as a thousands separator.
    return re.sub(r"\.\d{3}$", r"\g<0>0", repr(value)).replace(".", decimal or ".")
