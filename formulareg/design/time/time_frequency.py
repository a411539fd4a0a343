"""The frequency of a time index, inferred from the training times."""

from dataclasses import dataclass

import numpy as np

from formulareg.data.columns import Column
from formulareg.design.time.period_codes import TIME_CODES, decode_times, detect_time_code
from formulareg.errors import DataError
from formulareg.runtime.arrays import Array

# Fractional times are rounded to a tenth of a period, because a file may have rounded them too.
_TICKS_PER_STEP = 10
# Times are regular if at least this proportion of consecutive times are one period apart.
_MIN_ADJACENT_PROPORTION = 0.1
# A candidate step is the smallest time difference divided by an integer below this limit.
_MAX_STEP_DIVISOR = 400


@dataclass(frozen=True)
class TimeFrequency:
    """A mapping from times to integer ticks, of which `step` make one period.

    Attributes
    ----------
    unit : str
        The type of tick. For numbers, "whole" (integers) or "fraction". For dates, "month",
        "weekday" (Monday to Friday), "day" or "instant" (microseconds).
    step : int
        The number of ticks per period.
    origin, tick_size : float
        The time of tick 0 and the length of a tick, for the unit "fraction".
    time_code : str or None
        A key of `TIME_CODES`, such as "YYYYMM", if the times are integers that encode dates.
    """

    unit: str
    step: int
    origin: float = 0.0
    tick_size: float = 1.0
    time_code: str | None = None

    @classmethod
    def from_times(cls, times: Column) -> TimeFrequency:
        """Infer the frequency of the non-missing `times`.

        The step is the greatest common divisor of the differences between distinct times. Raise
        `DataError` if the times are fractional and have no common step.
        """
        times, time_code = times.drop_missing(), None
        if times.kind == "date":
            unit = _infer_date_unit(np.unique(times.to_local_time()))
        elif not (times.values % 1 == 0).all():
            return cls._from_fractional_times(np.unique(times.to_float64()))
        elif time_code := detect_time_code(times.values):
            unit = _infer_date_unit(np.unique(decode_times(time_code, times.values)))
        else:
            unit = "whole"
        differences = np.diff(np.unique(cls(unit, 1, time_code=time_code).to_ticks(times)))
        return cls(unit, int(np.gcd.reduce(differences)) or 1, time_code=time_code)

    @classmethod
    def from_regular_times(cls, times: Column) -> TimeFrequency | None:
        """Infer the frequency of `times`, or return None if they are irregular.

        They are irregular if they have no common step, or if few are one period apart.
        """
        try:
            time_frequency = cls.from_times(times)
        except DataError:
            return None
        distances = np.diff(np.unique(time_frequency.count_periods(times)))
        is_regular = np.sum(distances == 1) >= _MIN_ADJACENT_PROPORTION * len(distances)
        return time_frequency if is_regular else None

    def count_periods(self, times: Column) -> Array:
        """Return the number of periods from a fixed origin to each time, of shape (n_rows,)."""
        ticks = self.to_ticks(times)
        # Round to the nearest period: a rounded fractional time can be one tick too early.
        ticks = ticks + self.step // 2 if self.unit == "fraction" else ticks
        return np.asarray(ticks // self.step)

    def decode_dates(self, times: Column) -> Column:
        """Return `times` as dates if they are integers under `time_code`, otherwise unchanged.

        Raise `DataError` if an integer is not a valid period.
        """
        if self.time_code is None or times.kind == "date":
            return times
        dates = decode_times(self.time_code, times.values)
        is_invalid = np.isnat(dates)
        if is_invalid.any():
            value = int(times.values[is_invalid][0])
            raise DataError(
                f"The time column had the format {self.time_code} in the training data, but "
                f"{value} is not a valid date in that format."
            )
        return Column("date", dates)

    def describe_time_code(self) -> list[str]:
        """Return a list with the note on how integer times were read as dates; empty if not."""
        if self.time_code is None:
            return []
        period_name = TIME_CODES[self.time_code].period_name
        return [f"Read the integers of the time column as {period_name} ({self.time_code})."]

    @classmethod
    def _from_fractional_times(cls, distinct_times: Array) -> TimeFrequency:
        """Find the largest step on whose grid all the sorted `distinct_times` approximately lie.

        Each candidate is about the smallest difference divided by an integer, adjusted so that it
        divides the total span. Raise `DataError` if no candidate fits.
        """
        elapsed_times = distinct_times - distinct_times[0]
        differences = np.diff(elapsed_times)
        # Ignore differences that are only floating-point error.
        differences = differences[differences > 1e-12 * np.abs(distinct_times).max()]
        for divisor in range(1, _MAX_STEP_DIVISOR if len(differences) else 0):
            step = elapsed_times[-1] / np.rint(differences / differences.min() * divisor).sum()
            # The first candidate tolerates rounded times, such as 1990.08 for February. Finer
            # grids must match closely, or they would fit by accident.
            tolerance = 0.045 if divisor == 1 else 1e-6
            if (np.abs(elapsed_times / step - np.rint(elapsed_times / step)) < tolerance).all():
                return cls(
                    "fraction", _TICKS_PER_STEP, float(distinct_times[0]), step / _TICKS_PER_STEP
                )
        raise DataError(
            "The times are not multiples of a common step, so lags are undefined. Use a time "
            "column that numbers the periods 1, 2, 3 and so on."
        )

    def to_ticks(self, times: Column) -> Array:
        """Return `times`, which must have no missing values, as int64 ticks of shape (n_rows,).

        Raise `DataError` if they are dates and the training times were numbers, or vice versa.
        """
        times = self.decode_dates(times)
        if (times.kind == "date") != (self.unit not in ("whole", "fraction")):
            training_type = "numbers" if times.kind == "date" else "dates"
            raise DataError(
                f"The time column must have {training_type}, as it had in the training data."
            )
        if self.unit == "whole" and times.values.dtype.kind in "iu":
            return times.values.astype(np.int64)
        if times.kind != "date":
            return np.asarray(
                np.rint((times.to_float64() - self.origin) / self.tick_size), np.int64
            )
        if self.unit == "instant":
            return times.values.astype("datetime64[us]").astype(np.int64)
        if self.unit == "month":
            return times.to_local_time().astype("datetime64[M]").astype(np.int64)
        days = times.to_local_time().astype("datetime64[D]")
        if self.unit == "weekday":
            return np.asarray(np.busday_count(np.datetime64(0, "D"), days), np.int64)
        return days.astype(np.int64)


def _infer_date_unit(distinct_times: Array) -> str:
    """Return the tick unit for sorted, distinct dates: "month", "weekday", "day" or "instant"."""
    days, months = distinct_times.astype("datetime64[D]"), distinct_times.astype("datetime64[M]")
    differences = np.diff(days).astype(np.int64)
    if not len(differences):
        return "day"
    if len(np.unique(months)) == len(months):
        has_same_day_of_month = not np.ptp((days - months).astype(np.int64))
        is_month_end = ((days + np.timedelta64(1, "D")).astype("datetime64[M]") > months).all()
        # For example, the first Monday of each month. The gcd test excludes a fixed 28-day step.
        is_roughly_monthly = differences.min() >= 25 and np.gcd.reduce(differences) <= 7
        if has_same_day_of_month or is_month_end or is_roughly_monthly:
            return "month"
    if differences.min() == 0:
        return "instant"
    # Only a span of more than a week is evidence that weekends are skipped.
    is_business_daily = np.is_busday(days).all() and np.gcd.reduce(differences) == 1
    return "weekday" if is_business_daily and differences.sum() > 7 else "day"
