"""Conversion of month and quarter labels, such as "2002 Jan" and "2002 Q1", to ISO 8601."""

import re

_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
# The first month of each period, by its lowercase name.
_FIRST_MONTHS = {f"q{quarter}": 3 * quarter - 2 for quarter in range(1, 5)} | {
    name[:length]: month
    for month, name in enumerate(_MONTH_NAMES.split(), start=1)
    for length in (3, len(name))
}
_LABEL_PATTERNS = (
    re.compile(r"(?P<year>[0-9]{4})[- ]?(?P<period>\w+)"),
    re.compile(r"(?P<period>\w+?)[- ]?(?P<year>[0-9]{4})"),
)


def convert_period_label[T](label: T) -> T | str:
    """Return the first month of the period `label` as "YYYY-MM", or `label` if it is no period."""
    if isinstance(label, str):
        for pattern in _LABEL_PATTERNS:
            match = pattern.fullmatch(label)
            if match and (month := _FIRST_MONTHS.get(match["period"].lower())):
                return f"{match['year']}-{month:02}"
    return label
