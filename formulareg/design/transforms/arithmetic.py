"""Operators and stateless functions of the formula language.

An operand is a `Column` or a constant. Arithmetic is in float64, with NaN as the missing value.
"""

import operator
from collections.abc import Callable
from datetime import datetime
from functools import partial, reduce
from typing import TypeGuard

import numpy as np
import pandas as pd

from formulareg.data.columns import Column, Level
from formulareg.design.argument_checks import (
    check_mutually_exclusive,
    describe_value,
    require_boolean,
    require_column,
    require_integer,
    require_number,
)
from formulareg.design.transforms.dates import DatePart
from formulareg.errors import DataError, FormulaError
from formulareg.formula.tree import MEMBERSHIP_OPERATORS
from formulareg.type_aliases import FloatArray, IndexArray, MaskArray
lazy from formulareg.data.readers.column_parser import parse_numbers

# An array has shape (n_rows,), and a scalar is a constant.
type _Numeric = FloatArray | np.float64
type _Boolean = MaskArray | np.bool_
type _BinaryFunction = Callable[[_Numeric, _Numeric], _Numeric]

_MAX_SEQUENCE_LENGTH = 100_000


def to_numeric(value: object) -> _Numeric:
    """Convert a `Column` to a float64 array of shape (n_rows,), or a number to a float64 scalar.

    Raise `FormulaError` for any other constant, and `DataError` for a factor or matrix column.
    """
    if isinstance(value, Column):
        return value.to_float64()
    if isinstance(value, (int, float)):
        return np.float64(value)
    description = "a list" if isinstance(value, tuple) else repr(value)
    raise FormulaError(f"A number or a column is required here, not {description}.")


def _wrap_numeric(values: _Numeric) -> Column | float:
    if isinstance(values, np.ndarray) and values.ndim:
        return Column("number", values)
    return float(values)


def _wrap_boolean(boolean_values: _Boolean, *operands: _Numeric) -> Column | bool:
    """Return a bool for a scalar, or else a boolean `Column` that is NaN where any operand is."""
    if not (isinstance(boolean_values, np.ndarray) and boolean_values.ndim):
        return bool(boolean_values)
    is_undefined = reduce(operator.or_, map(np.isnan, operands), np.False_)
    return Column(
        "boolean",
        np.where(is_undefined, np.nan, boolean_values) if is_undefined.any() else boolean_values,
    )


def _compute_power(base: _Numeric, exponent: _Numeric) -> _Numeric:
    if isinstance(exponent, float) and exponent in {2, 3, 4}:  # many times faster than pow
        square = base * base
        return square if exponent == 2 else square * (base if exponent == 3 else square)
    return np.power(base, exponent)


_ARITHMETIC_OPERATORS: dict[str, _BinaryFunction] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "^": _compute_power,
    "%%": np.mod,
    "%": np.mod,
    "%/%": np.floor_divide,
    "//": np.floor_divide,
}
_BOOLEAN_OPERATORS: dict[str, Callable[[_Numeric, _Numeric], _Boolean]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "&": np.logical_and,
    "|": np.logical_or,
}


def apply_unary_operator(symbol: str, value: object) -> Column | float:
    """Apply "!", "-" or "+" to `value`, returning a `Column` or a constant."""
    values = to_numeric(value)
    if symbol == "!":
        return _wrap_boolean(values == 0, values)
    if isinstance(value, int):  # float64 would round a large integer, such as an identifier
        return -value if symbol == "-" else +value
    return _wrap_numeric(-values if symbol == "-" else values)


def apply_binary_operator(
    symbol: str, left: object, right: object
) -> Column | float | tuple[int, ...]:
    """Apply an arithmetic, comparison, logical, ":" or membership operator, with R's semantics.

    Return a `Column` if an operand is one, and a constant otherwise (a tuple for ":").
    """
    if symbol in _ARITHMETIC_OPERATORS:
        return _wrap_numeric(_ARITHMETIC_OPERATORS[symbol](to_numeric(left), to_numeric(right)))
    if symbol == ":":
        return _build_integer_range(left, right)
    if symbol in MEMBERSHIP_OPERATORS:
        if symbol != "%in%" and isinstance(right, Column):
            raise FormulaError(f"The right side of {symbol!r} must be a list, not a column.")
        is_member = _test_membership(left, right if isinstance(right, tuple) else (right,))
        return _wrap_boolean(~is_member if symbol == "not in" else is_member)
    if symbol in ("==", "!="):
        for operand, other in ((left, right), (right, left)):
            if _is_factor(operand):
                is_equal = _compare_levels(operand, other)
                return is_equal if symbol == "==" else apply_unary_operator("!", is_equal)
    if symbol in "&|":
        return _apply_three_valued_logic(symbol, to_numeric(left), to_numeric(right))
    a, b = _to_comparable(left, right), _to_comparable(right, left)
    return _wrap_boolean(_BOOLEAN_OPERATORS[symbol](a, b), a, b)


def _test_membership(value: object, options: tuple[object, ...]) -> _Boolean:
    """Return whether `value` equals one of `options`. As in R, a missing value equals none."""
    is_member: _Boolean = np.zeros(len(value), bool) if isinstance(value, Column) else np.False_
    if _is_factor(value) and not isinstance(value, DatePart):
        # A set lookup keeps a long list linear. One comparison per type still validates the types.
        constants = set(options)
        is_listed = np.array([*(level in constants for level in value.levels), False])
        is_member = is_listed[value.values]
        options = tuple({type(option): option for option in options}.values())
    for option in options:
        is_member = is_member | (to_numeric(apply_binary_operator("==", value, option)) == 1)
    return is_member


def _apply_three_valued_logic(symbol: str, a: _Numeric, b: _Numeric) -> Column | bool:
    """Apply "&" or "|" in Kleene logic: `TRUE | NA` is true and `FALSE & NA` is false."""
    boolean_values = _BOOLEAN_OPERATORS[symbol](a, b)
    is_decisive = [(operand == 0) if symbol == "&" else (np.abs(operand) > 0) for operand in (a, b)]
    return _wrap_boolean(
        boolean_values, np.where(is_decisive[0] | is_decisive[1], 0, np.abs(a) + np.abs(b))
    )


def _is_factor(value: object) -> TypeGuard[Column]:
    return isinstance(value, Column) and value.kind == "factor"


def _compare_levels(factor: Column, other: object) -> Column | bool:
    """Test `factor` for equality with a constant or another factor; NaN where either is missing."""
    if factor.has_unmatched_values:
        raise DataError(str(factor.parse_error))
    if _is_factor(other):
        is_missing = (factor.values < 0) | (other.values < 0)
        is_equal = factor.to_numpy() == other.to_numpy()
        return _wrap_boolean(is_equal, np.where(is_missing, np.nan, 0))
    if not isinstance(other, str | int | float):
        raise FormulaError("A factor can be compared only with a constant or another factor.")
    if isinstance(factor, DatePart):
        other = factor.resolve_level(other)
    if factor.levels and isinstance(other, str) != isinstance(factor.levels[0], str):
        example = factor.levels[0]
        raise DataError(
            factor.parse_error
            or f"{other!r} cannot be compared with levels such as {example!r}, which have a different "
            "type."
        )
    level_matches = np.array([*(level == other for level in factor.levels), np.nan])
    return Column("boolean", level_matches[factor.values])


def _to_comparable(value: object, other: object) -> _Numeric:
    """Convert `value` to numbers that can be compared with `other`.

    Numbers are rounded to the precision of `other`. If `other` is a date column, a string is parsed
    as an ISO 8601 date, which is in the time zone of `other` unless it has a UTC offset.
    """
    if not (isinstance(value, str) and isinstance(other, Column) and other.kind == "date"):
        return (
            other.match_precision(to_numeric(value))
            if isinstance(other, Column)
            else to_numeric(value)
        )
    try:
        timestamp = pd.Timestamp(
            datetime.fromisoformat(value) if len(value) > 10 else np.datetime64(value)
        )
    except ValueError:
        raise FormulaError(f"{value!r} is not an ISO 8601 date, such as '2024-01-31'.") from None
    date_column = Column(
        "date", np.array([timestamp.to_datetime64()]), timezone="UTC" if timestamp.tz else None
    )
    days: np.float64 = date_column.with_timezone(other.timezone).to_float64()[0]
    return days


def _as_numeric(x: object) -> Column | float:
    """Implement `as.numeric`. A factor's levels are parsed as numbers, whereas R returns codes."""
    if not _is_factor(x) or isinstance(x, DatePart):
        return _wrap_numeric(to_numeric(x))
    numbers = np.append(parse_numbers(list(map(str, x.levels))), np.nan)[x.values]
    if len(unparsed_codes := x.values[np.isnan(numbers) & (x.values >= 0)]):
        raise DataError(
            f"{x.levels[unparsed_codes[0]]!r} is not a number. If it denotes a missing value, read "
            "the data with missing=."
        )
    return Column("number", numbers)


def _build_integer_range(first: object, last: object) -> tuple[int, ...]:
    """Implement R's `first:last`, which includes both bounds and may be decreasing."""
    if (
        not (isinstance(first, int) and isinstance(last, int))
        or abs(last - first) > _MAX_SEQUENCE_LENGTH
    ):
        raise FormulaError(
            f"Inside a function call, : builds a sequence of at most {_MAX_SEQUENCE_LENGTH:,} "
            "steps between two integers, such as 1:5. For a product, use *."
        )
    step = 1 if last >= first else -1
    return tuple(range(first, last + step, step))


def _build_sequence(
    start: object, to: object, by: object = None, *, length_out: object = None
) -> tuple[float, ...]:
    """Implement R's `seq`. The tolerance of 1e-10 steps keeps rounding from dropping `to`."""
    first, last = require_number("The start of the sequence", start), require_number("to", to)
    check_mutually_exclusive(by=by, length_out=length_out)
    if length_out is not None:
        return tuple(
            np.linspace(first, last, require_integer("length.out", length_out, 1)).tolist()
        )
    step = require_number("by", 1 if by is None else by)
    if not step or not 0 <= (step_count := (last - first) / step + 1e-10) <= _MAX_SEQUENCE_LENGTH:
        raise FormulaError(
            f"by={step:g} must go from {first:g} to {last:g} in at most {_MAX_SEQUENCE_LENGTH:,} "
            "steps."
        )
    return tuple(first + step * k for k in range(int(step_count) + 1))


def _bind_columns(*items: object) -> Column:
    if not items:
        raise FormulaError("cbind requires at least one column.")
    values = np.array([require_column(item).to_float64() for item in items])
    return Column("matrix", values, range(1, len(items) + 1))


def _bind_named_columns(**columns: object) -> Column:
    """Stack `columns` into a matrix labeled by keyword, for a call that gives several lags."""
    return Column("matrix", _bind_columns(*columns.values()).values, list(columns))


def _wrap_unary_function(
    function: Callable[[_Numeric], _Numeric],
) -> Callable[[object], Column | float]:
    return lambda x: _wrap_numeric(function(to_numeric(x)))


def _wrap_binary_function(function: _BinaryFunction) -> Callable[[object, object], Column | float]:
    return lambda x, y: _wrap_numeric(function(to_numeric(x), to_numeric(y)))


def _compute_log(x: object, base: object = None) -> Column | float:
    logarithm = np.log(to_numeric(x))
    return _wrap_numeric(logarithm if base is None else logarithm / np.log(to_numeric(base)))


def _round_values(x: object, digits: object = 0) -> Column | float:
    if not isinstance(digits, int) or abs(digits) > 300:
        raise FormulaError(
            f"digits must be an integer from -300 to 300, not {describe_value(digits)}."
        )
    return _wrap_numeric(np.round(to_numeric(x), digits))


def _clip_values(x: object, low: object, high: object) -> Column | float:
    return _wrap_numeric(np.clip(to_numeric(x), to_numeric(low), to_numeric(high)))


def _evaluate_ifelse(test: object, yes: object, no: object) -> Column | float:
    """Implement `ifelse`: a factor if a branch is text, and missing where `test` is missing."""
    condition = to_numeric(test)
    if np.ndim(condition) and any(
        isinstance(branch, str) or _is_factor(branch) for branch in (yes, no)
    ):
        level_indices: dict[Level, int] = {}
        codes = np.where(
            condition,
            _encode_branch_levels(level_indices, yes),
            _encode_branch_levels(level_indices, no),
        )
        return Column("factor", np.where(np.isnan(condition), -1, codes), list(level_indices))
    selected_values = np.where(condition, to_numeric(yes), to_numeric(no))
    return _wrap_numeric(np.where(np.isnan(condition), np.nan, selected_values))


def _encode_branch_levels(level_indices: dict[Level, int], branch: object) -> IndexArray | int:
    """Return the codes of a text branch of `ifelse`, adding its levels to `level_indices`."""
    if isinstance(branch, str):
        return level_indices.setdefault(branch, len(level_indices))
    if isinstance(branch, float) and np.isnan(branch):
        return -1
    if not _is_factor(branch):
        raise FormulaError(
            "One branch of ifelse is text and the other is numeric. Give both the same type."
        )
    if branch.has_unmatched_values:
        raise DataError(str(branch.parse_error))
    recoding = [level_indices.setdefault(str(level), len(level_indices)) for level in branch.levels]
    return np.array([*recoding, -1])[branch.values]


def _reduce_elementwise(
    nan_propagating: _BinaryFunction,
    nan_ignoring: _BinaryFunction,
    x: object,
    *args: object,
    na_rm: object = False,
) -> Column | float:
    """Implement `pmin` or `pmax`, with `nan_ignoring` if `na_rm` and else `nan_propagating`."""
    function = nan_ignoring if require_boolean("na.rm", na_rm) else nan_propagating
    return _wrap_numeric(reduce(function, map(to_numeric, (x, *args))))


def _build_vector(*items: object) -> tuple[object, ...]:
    """Implement R's `c`: concatenate constants and tuples of constants."""
    elements = tuple(
        element for item in items for element in (item if isinstance(item, tuple) else (item,))
    )
    if not all(isinstance(item, str | int | float) for item in elements):
        raise FormulaError("A list can contain only numbers or strings, not columns.")
    return elements


_UNARY_UFUNC_NAMES = (
    "log2 log10 log1p exp expm1 sqrt cbrt square abs sign floor ceil trunc "
    "sin cos tan sinh cosh tanh"
)
_TRIGONOMETRIC_NAMES = "sin cos tan sinh cosh tanh"

FUNCTIONS: dict[str, Callable[..., object]] = {
    **{name: _wrap_unary_function(getattr(np, name)) for name in _UNARY_UFUNC_NAMES.split()},
    **{
        prefix + name: _wrap_unary_function(getattr(np, f"arc{name}"))
        for name in _TRIGONOMETRIC_NAMES.split()
        for prefix in ("a", "arc")
    },
    **dict.fromkeys(("pmin", "minimum"), partial(_reduce_elementwise, np.minimum, np.fmin)),
    **dict.fromkeys(("pmax", "maximum"), partial(_reduce_elementwise, np.maximum, np.fmax)),
    **dict.fromkeys(("atan2", "arctan2"), _wrap_binary_function(np.arctan2)),
    **dict.fromkeys(("ifelse", "where"), _evaluate_ifelse),
    "as.numeric": _as_numeric,
    "offset": _wrap_unary_function(lambda x: x),
    "ceiling": _wrap_unary_function(np.ceil),
    "power": _wrap_binary_function(_compute_power),
    "log": _compute_log,
    "round": _round_values,
    "clip": _clip_values,
    "I": lambda x: x,
    "c": _build_vector,
    "seq": _build_sequence,
    "cbind": _bind_columns,
    "(named)": _bind_named_columns,
}
