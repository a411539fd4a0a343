"""Formatting of numbers, individually and in decimal-aligned table columns."""

import math
import re
from collections.abc import Callable, Sequence
from typing import override

NumberFormatter = Callable[[float], str]

# Magnitudes outside this range use scientific notation.
_MIN_FIXED_POINT, _MAX_FIXED_POINT = 1e-7, 1e11
# The most digits that a shared decimal count may give the largest value of a column.
_MAX_DIGITS = 8
# Group 1 ends with the integer part; group 2 is the rest, such as ".25e-03" or ".5**".
_NUMBER_PATTERN = re.compile(r"([(<]?-?\d+)((?:\.\d+)?(?:e[-+]\d+)?[)*]*)")


def _count_integer_digits(value: float) -> int:
    """Return floor(log10(|value|)) + 1, after rounding `value` to 4 significant digits."""
    return int(f"{value:.3e}".partition("e")[2]) + 1


def _is_in_fixed_point_range(value: float) -> bool:
    return _MIN_FIXED_POINT <= abs(value) < _MAX_FIXED_POINT


def _compute_decimal_count(min_value: float, max_value: float) -> int:
    """Return the number of decimals for magnitudes from `min_value` to `max_value`.

    `min_value` gets at least 4 significant digits. `max_value` gets 6, as far as 4 decimals allow.
    """
    return max(
        4 - _count_integer_digits(min_value), min(4, 6 - _count_integer_digits(max_value)), 0
    )


def format_float(value: float) -> str:
    """Format a finite `value` with at least 4 significant digits.

    Nonzero magnitudes outside [1e-7, 1e11) use scientific notation.
    """
    if not _is_in_fixed_point_range(value):
        return f"{value:.4e}" if value else "0"
    return f"{value:.{_compute_decimal_count(value, value)}f}"


def is_integer_valued(values: Sequence[float]) -> bool:
    """Return whether all finite `values` are integers small enough for fixed-point notation."""
    return all(
        value % 1 == 0 and abs(value) < _MAX_FIXED_POINT for value in values if math.isfinite(value)
    )


def find_common_formatter(values: Sequence[float]) -> NumberFormatter | None:
    """Return a formatter with one decimal count for all `values` in the fixed-point range.

    Return None if no value is in that range, or if the largest would exceed `_MAX_DIGITS` digits.
    """
    if not (magnitudes := [abs(value) for value in values if _is_in_fixed_point_range(value)]):
        return None
    decimal_count = _compute_decimal_count(min(magnitudes), max(magnitudes))
    if max(_count_integer_digits(max(magnitudes)), 1) + decimal_count > _MAX_DIGITS:
        return None
    return lambda value: (
        f"{value:.{decimal_count}f}" if _is_in_fixed_point_range(value) else format_float(value)
    )


def format_integer_or_float(value: float) -> str:
    """Format `value` without decimals if it is an integer, and with `format_float` otherwise."""
    return format_integer(value) if is_integer_valued([value]) else format_float(value)


def format_decimals(value: float, decimal_count: int) -> str:
    """Format `value` with `decimal_count` decimals.

    A nonzero value that would round to zero, or a very large one, uses scientific notation.
    """
    if value and not 0 < abs(round(value, decimal_count)) < _MAX_FIXED_POINT:
        return f"{value:.{max(decimal_count - 1, 1)}e}"
    return f"{value + 0.0:.{decimal_count}f}"


def format_ratio(value: float) -> str:
    """Format a ratio as `format_float` does, but with 2 significant digits of its distance from 1."""
    if 1e-10 < (distance := abs(value - 1)) < 1e-3:
        return f"{value:.{2 - _count_integer_digits(distance)}f}"
    return format_float(value)


def format_proportion(value: float) -> str:
    """Format `value` with 4 decimals, and without a sign if it rounds to zero."""
    return f"{round(value, 4) + 0.0:.4f}"


def format_integer(value: float) -> str:
    """Format `value` as an integer, or with 2 decimals if it is fractional, as effective df are."""
    is_integer = abs(value - round(value)) < 1e-4
    return f"{value + 0.0:.0f}" if is_integer or value >= 1000 else f"{value:.2f}"


def format_statistic(value: float) -> str:
    """Format a test statistic with 3 decimals, or with `format_float` from magnitude 1000."""
    return f"{value:.3f}" if abs(value) < 1000 else format_float(value)


def format_level(level: object) -> str:
    """Return a factor level or a grid value as text, with six significant digits for a float."""
    return f"{level:.6g}" if isinstance(level, float) else str(level)


def format_pvalue(value: float) -> str:
    """Format a p-value with 3 decimals, in scientific notation below 0.001, or as "<1e-300"."""
    return f"{value:.3f}" if value >= 1e-3 else f"{value:.1e}" if value > 1e-300 else "<1e-300"


class FormattedFloat(float):
    """A float that overrides the formatter of the table column that contains it."""

    def to_text(self, formatter: NumberFormatter) -> str:
        """Return the text of the table cell, given the `formatter` of its column."""
        raise NotImplementedError


class PValueFloat(FormattedFloat):
    """A float that is displayed as a p-value."""

    @override
    def to_text(self, formatter: NumberFormatter) -> str:
        return format_pvalue(self)


class LowPrecisionFloat(FormattedFloat):
    """A float that is displayed with 3 significant digits, such as a condition number."""

    @override
    def to_text(self, formatter: NumberFormatter) -> str:
        return f"{self:.3g}"


class StarredFloat(FormattedFloat):
    """An estimate that is displayed with `star_count` significance stars."""

    star_count = 0

    @classmethod
    def from_value(cls, value: float, star_count: int) -> StarredFloat:
        """Create a float equal to `value` that has `star_count` stars."""
        number = cls(value)
        number.star_count = star_count
        return number

    @override
    def to_text(self, formatter: NumberFormatter) -> str:
        return formatter(self) + "*" * self.star_count


class StandardErrorFloat(FormattedFloat):
    """A standard error that is displayed in parentheses, below its estimate."""

    @override
    def to_text(self, formatter: NumberFormatter) -> str:
        return f"({formatter(self)})"


def is_number(text: str) -> bool:
    """Return whether `text` is a formatted number, allowing for parentheses, stars and "<"."""
    return _NUMBER_PATTERN.fullmatch(text) is not None


def get_decimal_suffix(text: str) -> str | None:
    """Return what follows the integer part of a formatted number, or None for other text."""
    match = _NUMBER_PATTERN.fullmatch(text)
    return match[2] if match else None


def compute_decimal_paddings(texts: Sequence[str]) -> list[int]:
    """Return the trailing space counts that align the decimal points of right-aligned `texts`.

    Texts that are not numbers get 0.
    """
    suffix_lengths = [
        None if suffix is None else len(suffix) for suffix in map(get_decimal_suffix, texts)
    ]
    max_length = max(filter(None, suffix_lengths), default=0)
    return [0 if length is None else max_length - length for length in suffix_lengths]
