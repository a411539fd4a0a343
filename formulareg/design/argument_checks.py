"""Validation of the arguments of formula functions.

Each check raises `FormulaError`. `name` is how the message refers to the argument.
"""

import reprlib
from typing import TypeGuard

import numpy as np

from formulareg.data.columns import Column
from formulareg.errors import FormulaError
from formulareg.type_aliases import FloatArray

MAX_BASIS_COLUMNS = 10_000


def describe_value(value: object) -> str:
    """Return a short description of an argument's `value`, for an error message."""
    if isinstance(value, Column):
        return "a column"
    return reprlib.repr(list(value) if isinstance(value, tuple) else value)


def require_column(value: object) -> Column:
    """Return `value`, which must be a `Column` and not a constant."""
    if not isinstance(value, Column):
        raise FormulaError(f"A column is required here, not the constant {value!r}.")
    return value


def require_integer(
    name: str, value: object, minimum: int, maximum: int = MAX_BASIS_COLUMNS
) -> int:
    """Return `value` as an int. It must be integer-valued and in [`minimum`, `maximum`]."""
    if not _is_number(value) or not minimum <= value <= maximum or value != int(value):
        raise FormulaError(
            f"{name} must be an integer from {minimum} to {maximum:,}, not {describe_value(value)}."
        )
    return int(value)


def require_number(name: str, value: object) -> float:
    """Return `value` as a float. It must be a finite number and not a boolean."""
    if not _is_number(value) or not np.isfinite(float(value)):
        raise FormulaError(f"{name} must be a finite number, not {describe_value(value)}.")
    return float(value)


def require_boolean(name: str, value: object) -> bool:
    """Return `value`, which must be a bool; 0 and 1 are not accepted."""
    if not isinstance(value, bool):
        raise FormulaError(f"{name} must be TRUE or FALSE, not {describe_value(value)}.")
    return value


def check_mutually_exclusive(**options: object) -> None:
    """Raise `FormulaError` if more than one of `options` is not None."""
    specified_names = [name for name, value in options.items() if value is not None]
    if len(specified_names) > 1:
        raise FormulaError(f"Specify only one of {' and '.join(specified_names)}.")


def require_sorted_numbers(name: str, value: object) -> FloatArray:
    """Return a number or a tuple of numbers as a sorted 1-D float64 array.

    Infinite values are accepted; NaN is not.
    """
    values = value if isinstance(value, tuple) else (value,)
    if not all(_is_number(item) and item == item for item in values):
        raise FormulaError(
            f"{name} must be numbers, such as c(10, 20), not {describe_value(value)}."
        )
    return np.sort(np.array(values, dtype=np.float64))


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)
