"""The report of `diagnose()`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from formulareg.inference.diagnostics.checks import SIGNIFICANCE_LEVEL, Check
from formulareg.number_formats import format_pvalue, format_statistic
from formulareg.reporting.render.report import Report
from formulareg.reporting.render.tables import Cell, Notes, ReportTable, Section

_RULE_NOTE = f"A test gives a warning if p < {SIGNIFICANCE_LEVEL} and the effect is not negligible."


@dataclass(frozen=True, repr=False)
class Diagnosis(Report):
    """The report of `diagnose()`, with the outcome of every assumption check in `checks`."""

    checks: tuple[Check, ...] = ()

    @property
    def findings(self) -> list[Check]:
        """The checks that failed."""
        return [check for check in self.checks if check.finding]


def build_diagnosis(formula: str, checks: tuple[Check, ...], notes: Sequence[str]) -> Diagnosis:
    """Tabulate `checks`, followed by their findings, the advice for each, and `notes`."""
    rows: list[list[Cell]] = [
        [
            check.name,
            check.statistic,
            None if math.isnan(check.value) else check.value,
            check.pvalue,
            "warning" if check.finding else "ok",
            check.reason,
        ]
        for check in checks
    ]
    table = ReportTable(
        ["Check", "Statistic", "Value", "p", "Verdict", "Reason"],
        rows,
        {"Value": format_statistic, "p": format_pvalue},
        left_aligned_columns=(0, 1, 4, 5),
    )
    failed_checks = [check for check in checks if check.finding]
    sections: list[Section] = [
        table,
        Notes([check.finding for check in failed_checks] or ["None."], "Findings"),
        *(Notes(check.advice, f"For {check.name}, try", is_code=True) for check in failed_checks),
        Notes([_RULE_NOTE, *notes]),
    ]
    return Diagnosis("Regression diagnostics", formula, sections, checks=checks)
