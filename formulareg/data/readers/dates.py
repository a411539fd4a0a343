"""Parsing of dates and times in text.

A regular expression extracts the day, time and time zone, and `pandas.to_datetime` validates and
converts the day and the time.
"""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from formulareg.runtime.arrays import Array
from formulareg.type_aliases import IndexArray

_MONTH_PATTERN = r"(?:jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)[a-z]*"
_DAY_PATTERN = r"\d\d?(?:[a-z]{2})?"
_DATETIME_PATTERN = re.compile(
    r"(?i)^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?P<day>\d{1,4}(?:[-/.] ?\d{1,4}){2}"
    rf"|(?:{_DAY_PATTERN}[-. ]*{_MONTH_PATTERN}|{_MONTH_PATTERN}[-. ]+{_DAY_PATTERN}[-, ])"
    r"[-., ]*\d{2,4})"
    r"(?:,?[ T](?P<time>\d\d?:[\d:.]+(?: ?[ap]m)?) ?"
    r"(?P<zone>(?:z|utc|gmt)?(?:(?P<hours>[+-]\d\d?):?(?P<minutes>\d\d)?)?)(?: \(.*\))?)?$"
)
# Normalize a lowercase date: drop ordinal suffixes, shorten "sept", end each field with one space.
_DAY_REPLACEMENTS = (r"(\d)(st|nd|rd|th)", r"\1"), (r"sept\b", "sep"), (r"([a-z]+|\d+)\W*", r"\1 ")
_MONTH_NAME_FORMATS = ["%d %b", "%d %B", "%b %d", "%B %d"]
_TIME_FORMATS = [
    hour_format + minute_format + meridiem_format
    for hour_format, meridiem_format in (("%H", ""), ("%I", "%p"), ("%H", "%p"))
    for minute_format in (":%M", ":%M:%S", ":%M:%S.%f")
]


def is_date(cell: str) -> bool:
    """Return whether `cell` has the syntax of a date, without checking that the date exists."""
    return bool(_DATETIME_PATTERN.match(cell.strip()))


class ParsedDates:
    """The result of parsing an Arrow array of `strings` as dates with optional times.

    Attributes
    ----------
    interpretations : list of two Arrow arrays of length n_strings
        The timestamps with month before day, and with day before month; null where invalid. Times
        that have a time zone are converted to UTC.
    is_valid : ndarray of bool, shape (n_strings,)
        Whether at least one interpretation is valid.
    has_timezone : ndarray of bool, shape (n_strings,)
        Whether the string specifies a time zone.
    utc_offsets : ndarray of int, shape (n_strings,)
        The offset from UTC in minutes, or 0 if there is no time zone.
    has_two_digit_year : ndarray of bool, shape (n_strings,)
        Whether the year has two digits. It is meaningful only where `is_valid`.
    """

    def __init__(self, strings: pa.Array) -> None:
        captures = pc.extract_regex(strings, _DATETIME_PATTERN.pattern).flatten()
        days, times, timezones, hours, minutes = (
            pc.utf8_lower(capture.fill_null("")) for capture in captures
        )
        signs = np.where(pc.starts_with(hours, "-"), -1, 1)
        self.utc_offsets = signs * (60 * _parse_integers(hours) + _parse_integers(minutes))
        self.has_timezone = np.asarray(pc.not_equal(timezones, ""))
        times = _parse_times(times) - self.utc_offsets.astype("timedelta64[m]")
        days = pc.dictionary_encode(days)
        date_strings, codes = days.dictionary, np.asarray(days.indices)
        for pattern, replacement in _DAY_REPLACEMENTS:
            date_strings = pc.replace_substring_regex(date_strings, pattern, replacement)
        has_four_digit_year = np.asarray(pc.match_substring_regex(date_strings, r"\d{4}"))
        self.has_two_digit_year = ~has_four_digit_year[codes]
        self.interpretations = [
            pa.array(_parse_days(date_strings, day_month_format)[codes] + times, from_pandas=True)
            for day_month_format in ("%m %d", "%d %m")
        ]
        self.is_valid = np.asarray(pc.coalesce(*self.interpretations).is_valid())


def _parse_integers(strings: pa.Array) -> IndexArray:
    """Return the absolute value of each integer in `strings`, or 0 for an empty string."""
    digits = pc.utf8_lpad(pc.utf8_ltrim(strings, "+-"), 1, "0")
    return np.asarray(digits.cast(pa.int64()))


def _parse_days(date_strings: pa.Array, day_month_format: str) -> Array:
    """Return normalized `date_strings` as datetime64 values, with NaT for an invalid date."""
    formats = [
        f"{prefix} {year_format} "
        for prefix in (day_month_format, *_MONTH_NAME_FORMATS)
        for year_format in ("%Y", "%y")
    ]
    return _parse_by_formats(date_strings, ["%Y %m %d ", *formats])


def _parse_times(strings: pa.Array) -> Array:
    """Return each string's time since midnight: 0 if it is empty, 24 hours for "24:00"."""
    encoded = pc.dictionary_encode(pc.replace_substring(strings, " ", ""))
    # A time without a date is parsed as falling on 1900-01-01.
    times = _parse_by_formats(encoded.dictionary, _TIME_FORMATS) - np.datetime64("1900-01-01")
    for pattern, hours in (("^$", 0), ("^24(:00)+$", 24)):
        is_match = np.asarray(pc.match_substring_regex(encoded.dictionary, pattern))
        times[is_match] = np.timedelta64(hours, "h")
    return np.asarray(times[np.asarray(encoded.indices)])


def _parse_by_formats(strings: pa.Array, formats: Sequence[str]) -> Array:
    """Parse each of `strings` with the first of `formats` that matches, or as NaT if none does."""
    values = strings.to_numpy(zero_copy_only=False)
    timestamps = np.full(len(values), "NaT", "datetime64[us]")
    pending_indices = np.flatnonzero(values != "")
    for date_format in formats:
        if len(pending_indices):
            timestamps[pending_indices] = pd.to_datetime(
                values[pending_indices], format=date_format, errors="coerce"
            )
            pending_indices = pending_indices[np.isnat(timestamps[pending_indices])]
    return timestamps
