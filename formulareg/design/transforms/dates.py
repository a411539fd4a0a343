"""Calendar components of dates, and Fourier terms for seasonality."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import override

import numpy as np
from scipy import special

from formulareg.data.columns import Column, Level
from formulareg.design.argument_checks import require_column, require_integer, require_number
from formulareg.errors import DataError, FormulaError
from formulareg.messages import format_suggestion
from formulareg.type_aliases import FloatArray, IndexArray, MaskArray

MAX_FOURIER_ORDER = 1000

_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
_EPOCH_WEEKDAY = 3  # 1970-01-01 was a Thursday


@dataclass(eq=False)
class DatePart(Column):
    """A factor with levels in calendar order that may also be used as a number: "Jun" is 6.

    Attributes
    ----------
    first_level_number : int or None
        The numeric value of the first level. None for weekdays, which have no standard numbering.
    """

    first_level_number: int | None = None

    @override
    def to_float64(self) -> FloatArray:
        if self.first_level_number is None:
            return super().to_float64()
        return np.where(self.values < 0, np.nan, self.values + self.first_level_number)

    def resolve_level(self, constant: Level) -> Level:
        """Return the level that has the name or number `constant`, or raise `FormulaError`."""
        if self.first_level_number is not None and constant in range(
            self.first_level_number, self.first_level_number + len(self.levels)
        ):
            return self.levels[int(constant) - self.first_level_number]
        if constant not in self.levels:
            hint = format_suggestion(str(constant), map(str, self.levels))
            raise FormulaError(f"There is no level {constant!r}. {hint}")
        return constant


def as_date(x: object) -> Column:
    """Return `x` as a date column, parsing text if needed. Raise `DataError` for other columns."""
    column = require_column(x)
    if column.kind == "date":
        return column
    if (dates := column.parse_text_dates()) is None:
        example = next(iter(column.factor.levels), None)
        message = f"Dates or ISO 8601 text such as '2024-01-31' are required here, not {example!r}."
        if isinstance(example, float):
            message += " For the month of a decimal year, use factor(round(12 * x) %% 12 + 1)."
        raise DataError(message)
    return dates


def _compute_epoch_offsets(x: object, unit: str) -> tuple[IndexArray, MaskArray]:
    """Return the integer count of `unit` since 1970 in local time, and the missing-value mask."""
    local_times = as_date(x).to_local_time()
    return local_times.astype(f"datetime64[{unit}]").astype(np.int64), np.isnat(local_times)


def _extract_year(x: object) -> Column:
    years, is_missing = _compute_epoch_offsets(x, "Y")
    if is_missing.any():
        return Column("number", np.where(is_missing, 0, years + 1970), missing_mask=is_missing)
    return Column("number", years + 1970)


def _extract_date_part(
    unit: str,
    units_per_level: int,
    levels: Sequence[Level],
    first_number: int | None,
    epoch_code: int,
    x: object,
) -> Column:
    """Return a cyclic calendar component of `x` as a `DatePart`.

    Each level lasts `units_per_level` of the datetime64 `unit`. `first_number` is the numeric value
    of the first level, and `epoch_code` is the code of the level at 1970-01-01 00:00.
    """
    epoch_offsets, is_missing = _compute_epoch_offsets(x, unit)
    codes = np.where(is_missing, -1, (epoch_offsets // units_per_level + epoch_code) % len(levels))
    return DatePart("factor", codes, tuple(levels), ordered=True, first_level_number=first_number)


def _build_fourier_basis(x: object, period: object, order: object = 1) -> Column:
    """Return the sine and cosine of 2 pi k `x` / `period` for k = 1, ..., `order`, interleaved."""
    if (period := require_number("period", period)) <= 0:
        raise FormulaError(f"period must be positive, not {period:g}. For dates, its unit is days.")
    harmonics = np.arange(1, require_integer("order", order, 1, MAX_FOURIER_ORDER) + 1)
    phases = np.outer(harmonics, require_column(x).to_float64() % period) % period
    # sindg(180) is exactly 0, unlike sin(pi), so a column that should vanish is detected as zero.
    degrees = phases * 360 / period
    basis = np.stack([special.sindg(degrees), special.cosdg(degrees)], axis=1)
    labels = [f"{name}{harmonic}" for harmonic in harmonics for name in ("sin", "cos")]
    return Column("matrix", basis.reshape(len(labels), -1), labels)


FUNCTIONS: dict[str, Callable[..., Column]] = {
    "as.Date": as_date,
    "year": _extract_year,
    "quarter": partial(_extract_date_part, "M", 3, range(1, 5), 1, 0),
    "month": partial(_extract_date_part, "M", 1, _MONTHS, 1, 0),
    "weekday": partial(_extract_date_part, "D", 1, _WEEKDAYS, None, _EPOCH_WEEKDAY),
    "hour": partial(_extract_date_part, "h", 1, range(24), 0, 0),
    "fourier": _build_fourier_basis,
}
