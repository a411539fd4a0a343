"""The display options that `summary` and `compare` share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from formulareg.errors import SettingError
from formulareg.model.fit import Fit
from formulareg.number_formats import (
    NumberFormatter,
    StandardErrorFloat,
    StarredFloat,
    format_ratio,
)
from formulareg.reporting.render.report import Report
from formulareg.reporting.render.tables import Notes, is_nan
from formulareg.solvers.settings import check_boolean, check_integer, check_number

DEFAULT_ALPHA = 0.05
_DEFAULT_STAR_THRESHOLDS = (0.1, 0.05, 0.01)
_MAX_DIGITS = 15


@dataclass(frozen=True)
class TableOptions:
    """How a table shows coefficients. An invalid value raises `SettingError`.

    Attributes
    ----------
    exponentiate : bool
        Whether to show exp(coefficient).
    digits : int or None
        The number of decimal places, or None to choose it from the values.
    star_thresholds : sequence of float
        P-value thresholds in descending order. A p-value gets a star for each that it is below.
    should_collapse : bool
        The `fold` option: whether to abbreviate long tables.
    alpha : float
        Confidence intervals have level 1 - `alpha`.
    """

    exponentiate: bool = False
    digits: int | None = None
    star_thresholds: Sequence[float] = ()
    should_collapse: bool = True
    alpha: float = DEFAULT_ALPHA

    def __post_init__(self) -> None:
        check_boolean("exponentiate", self.exponentiate)
        check_number("alpha", self.alpha, 0, 1)
        if self.digits is not None:
            check_integer("digits", self.digits, 0, _MAX_DIGITS)

    def check_no_intervals(self, fit: Fit) -> None:
        """Raise `SettingError` if `alpha` is set, for a summary that has no intervals."""
        if self.alpha != DEFAULT_ALPHA:
            raise SettingError(
                f"alpha={self.alpha} sets the level of confidence intervals, but the summary of "
                f"this {fit.method} fit has none. Omit alpha."
            )

    def check_no_tests(self, fit: Fit) -> None:
        """Raise `SettingError` if `alpha` or `stars` is set, for a fit without standard errors."""
        self.check_no_intervals(fit)
        if self.star_thresholds:
            raise SettingError(
                f"stars needs p-values, but this {fit.method} fit has none. Omit stars."
            )

    def check_no_coefficients(self, fit: Fit) -> None:
        """Raise `SettingError` for an option that needs coefficients, which `fit` does not have."""
        self.check_no_tests(fit)
        if self.exponentiate:
            raise SettingError(
                f"exponentiate needs coefficients, but this {fit.method} fit has none. "
                "Omit exponentiate."
            )

    def transform_estimate(self, value: float) -> float:
        """Return a coefficient or a confidence limit on the scale of the table."""
        if not self.exponentiate:
            return value
        with np.errstate(over="ignore"):
            return float(np.exp(value))

    def build_estimate_cell(self, coefficient: float, pvalue: float) -> float:
        """Return `coefficient` on the scale of the table, with the stars that `pvalue` earns."""
        star_count = sum(pvalue < threshold for threshold in self.star_thresholds)
        return StarredFloat.from_value(self.transform_estimate(coefficient), star_count)

    def build_error_cell(self, coefficient: float, standard_error: float) -> float | None:
        """Return the standard error in parentheses, by the delta method if exponentiated."""
        if self.exponentiate:
            standard_error *= self.transform_estimate(coefficient)
        return None if is_nan(standard_error) else StandardErrorFloat(standard_error)

    def build_formatters(self, labels: Iterable[str]) -> dict[str, NumberFormatter]:
        """Return the `ReportTable.formatters` of the estimates in the rows or columns `labels`."""
        return dict.fromkeys(labels, format_ratio) if self.exponentiate else {}

    def build_star_notes(self) -> list[str]:
        """Return the legend of the significance stars, if there are any."""
        legend = ", ".join(
            f"{'*' * star_count} p < {threshold:g}"
            for star_count, threshold in enumerate(self.star_thresholds, 1)
        )
        return [f"Significance: {legend}."] if legend else []

    def build_error_notes(self) -> list[str]:
        """Return the notes for a table of `build_estimate_cell` and `build_error_cell` cells."""
        method = ", by the delta method," if self.exponentiate else ""
        return [f"Standard errors{method} are in parentheses.", *self.build_star_notes()]

    def apply_digits(self, report: Report) -> Report:
        """Return `report` with `digits` set in each of its tables and summary items."""
        if self.digits is None:
            return report
        sections = [
            section if isinstance(section, Notes) else replace(section, digits=self.digits)
            for section in report.sections
        ]
        return replace(report, sections=sections)


def parse_star_thresholds(stars: ArrayLike) -> list[float]:
    """Return the p-value thresholds of `stars`, a boolean or thresholds, in descending order."""
    if isinstance(stars, bool | np.bool_):
        return list(_DEFAULT_STAR_THRESHOLDS) if stars else []
    thresholds = np.ravel(stars).tolist()
    for threshold in thresholds:
        check_number("Each threshold in stars", threshold, 0, 1)
    return sorted(thresholds, reverse=True)
