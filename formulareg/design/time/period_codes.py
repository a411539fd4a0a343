"""Integers that encode a calendar period, such as 202312 or 20231201."""

from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np
import pandas as pd

from formulareg.runtime.arrays import Array

_MIN_YEAR, _MAX_YEAR = 1700, 2200


class TimeCode(NamedTuple):
    """An integer date format: the digits of a year, followed by those of a period within it.

    Attributes
    ----------
    period_name : str
        The plural name of the period, for messages.
    year_multiplier : int
        The power of 10 such that `code // year_multiplier` is the year.
    decode : callable
        Maps integers to the first day of their periods, or to NaT if they do not parse.
    encode : callable
        Maps dates to the integers of their periods.
    """

    period_name: str
    year_multiplier: int
    decode: Callable[[Array], pd.DatetimeIndex]
    encode: Callable[[pd.DatetimeIndex], pd.Index[int]]


def _parse_digits(date_format: str, codes: Array) -> pd.DatetimeIndex:
    return pd.to_datetime(codes.astype(str), format=date_format, errors="coerce")


# In order of precedence: six digits are months unless a period exceeds 12.
TIME_CODES = {
    "YYYYQ": TimeCode(
        "quarters",
        10,
        # Quarter q starts on the MMDD date 300 q - 199: 0101, 0401, 0701 or 1001.
        lambda codes: _parse_digits("%Y%m%d", codes // 10 * 10_000 + codes % 10 * 300 - 199),
        lambda dates: dates.year * 10 + dates.quarter,
    ),
    "YYYYMM": TimeCode(
        "months",
        100,
        lambda codes: _parse_digits("%Y%m%d", codes * 100 + 1),
        lambda dates: dates.year * 100 + dates.month,
    ),
    "YYYYWW": TimeCode(
        "ISO weeks",
        100,
        lambda codes: _parse_digits("%G%V%u", codes * 10 + 1),
        lambda dates: dates.strftime("%G%V").astype(int),
    ),
    "YYYYMMDD": TimeCode(
        "days",
        10_000,
        lambda codes: _parse_digits("%Y%m%d", codes),
        lambda dates: dates.strftime("%Y%m%d").astype(int),
    ),
}


def decode_times(code_name: str, values: Array) -> Array:
    """Return the first day of the period that each of `values` encodes, or NaT if it is invalid.

    `code_name` is a key of `TIME_CODES`. The result has the shape of `values`.
    """
    time_code = TIME_CODES[code_name]
    distinct_values, inverse = np.unique(values.astype(np.int64), return_inverse=True)
    dates = time_code.decode(distinct_values)
    filled_dates = cast("pd.DatetimeIndex", dates.fillna(pd.Timestamp(0)))
    # The round trip rejects integers that parse, but as a date in another period.
    is_valid = np.asarray(time_code.encode(filled_dates) == distinct_values)
    return np.asarray(dates.where(is_valid).to_numpy()[inverse])


def detect_time_code(values: Array) -> str | None:
    """Return the first key of `TIME_CODES` under which all `values` are valid periods, or None.

    The years must be between `_MIN_YEAR` and `_MAX_YEAR`.
    """
    for name, time_code in TIME_CODES.items():
        first_year, last_year = np.array([values.min(), values.max()]) // time_code.year_multiplier
        is_plausible = first_year >= _MIN_YEAR and last_year <= _MAX_YEAR
        if is_plausible and not np.isnat(decode_times(name, values)).any():
            return name
    return None
