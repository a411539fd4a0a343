"""The summary report of a `by=` fit."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from formulareg.advice import format_option_advice
from formulareg.errors import SettingError
from formulareg.estimation.instruments.instrument_tests import WEAK_INSTRUMENT_F
from formulareg.estimation.solution import Solution
from formulareg.inference.hypothesis.wald import build_coefficient_columns
from formulareg.messages import format_list
from formulareg.model.by_groups import format_group_label
from formulareg.model.fit import Fit
from formulareg.model.grouped_fit import GroupedFit
from formulareg.reporting.render.report import Report
from formulareg.reporting.render.tables import Cell, ReportTable, SummaryItems, is_nan
from formulareg.reporting.scales import describe_rsquared
from formulareg.reporting.summaries import (
    build_basic_items,
    build_reference_level_notes,
    build_scale_notes,
    build_summary_report,
    find_parametric_coefficients,
)
from formulareg.reporting.table_options import TableOptions
from formulareg.type_aliases import FloatArray, MaskArray

_MAX_LISTED_GROUPS = 60  # With more groups, the summary shows quartiles across them.


def build_grouped_summary(fit: GroupedFit, index: pd.Index, options: TableOptions) -> Report:
    """Build the summary of a `by=` fit, with one row for each group key in `index`.

    A collapsed summary reduces more than `_MAX_LISTED_GROUPS` groups to quartiles. It transposes a
    coefficient table with fewer rows than columns, and then shows any standard errors.
    """
    by_groups, should_collapse = fit.solution, options.should_collapse
    first_fit = _wrap_group_solution(fit, next(filter(None, by_groups.solutions)))
    table = pd.DataFrame(
        {"rows": by_groups.observation_counts, "R-squared": by_groups.rsquared}, index
    )
    is_shown = find_parametric_coefficients(fit) | (not should_collapse)
    options.check_no_intervals(fit)
    notes = []
    if by_groups.coefficients is None:
        options.check_no_coefficients(fit)
    else:
        notes = [*build_scale_notes(first_fit, options), *build_reference_level_notes(fit)]
        with np.errstate(over="ignore"):
            estimates = (np.exp if options.exponentiate else np.asarray)(by_groups.coefficients)
        coefficients = pd.DataFrame(estimates, index, fit.coefficient_labels)
        table = pd.concat([table, coefficients.loc[:, is_shown]], axis=1)
        if first_fit.estimates is None:
            options.check_no_tests(fit)
    if should_collapse and len(table) > _MAX_LISTED_GROUPS:
        if options.star_thresholds:
            raise SettingError(
                f"stars needs a row for each group, but a summary of {len(table):,} groups shows "
                "quartiles. Set fold to false, or omit stars."
            )
        quartiles = table.quantile([0, 0.25, 0.5, 0.75, 1])
        quartiles.index = ["min", "25%", "median", "75%", "max"]
        report_table = ReportTable.from_frame(quartiles, "Across groups")
        notes.append(
            "The table shows quartiles across groups. Each group's estimates are in params."
        )
    elif should_collapse and len(table) < len(table.columns) and by_groups.coefficients is not None:
        rows = list(_iter_transposed_rows(fit, is_shown, options))
        rows += [[label, *table.iloc[:, i].tolist()] for i, label in enumerate(table.columns[:2])]
        header = [", ".join(map(str, index.names)), *map(format_group_name, index)]
        report_table = ReportTable(
            header, rows, options.build_formatters(fit.coefficient_labels), use_row_formatters=True
        )
        has_errors = first_fit.estimates is not None
        notes += options.build_error_notes() if has_errors else options.build_star_notes()
    else:
        report_table = ReportTable.from_frame(table)
        if options.star_thresholds:
            cell_rows = _build_estimate_cells(fit, is_shown, options)
            rows = [
                [*row[: index.nlevels + 2], *cells]
                for row, cells in zip(report_table.rows, cell_rows, strict=True)
            ]
            report_table = replace(report_table, rows=rows)
            notes += options.build_star_notes()
    summary_items: dict[str, Cell] = {
        "By": ", ".join(map(str, index.names)),
        "No. Groups": len(index),
    }
    sections = (SummaryItems([build_basic_items(fit), summary_items]), report_table)
    if first_fit.is_generalized:
        notes.append(f"R-squared is {describe_rsquared(first_fit)}.")
    notes += _iter_group_caveats(fit, first_fit)
    return build_summary_report(fit, sections, notes, first_fit.family)


def _iter_group_caveats(fit: GroupedFit, first_fit: Fit) -> Iterator[str]:
    """Yield the notes that name the groups with a bias correction or with weak instruments."""
    solution, indices = fit.solution, np.flatnonzero(fit.solution.is_fitted)

    def format_groups(mask: list[bool]) -> str:
        group_ids = solution.group_ids[indices[mask]]
        return format_list(format_group_label(fit.model_spec, group_id) for group_id in group_ids)

    if first_fit.is_generalized:
        is_corrected = [item.is_bias_corrected for item in filter(None, solution.solutions)]
        if any(is_corrected):
            yield (
                "The coefficients are corrected for incidental parameter bias for "
                f"{format_groups(is_corrected)}. For the maximum likelihood estimates, use "
                f"{format_option_advice(bias_correction=False)}."
            )
    if fit.model_spec.has_instruments:
        group_fits = filter(None, fit.iter_groups(indices))
        is_weak = [bool(item.statistics.instrument_tests.weak_labels) for item in group_fits]
        if any(is_weak):
            yield (
                f"The instruments are weak (first-stage F below {WEAK_INSTRUMENT_F:g}) for "
                f"{format_groups(is_weak)}, so the standard errors there are unreliable."
            )


def format_group_name(key: object) -> str:
    """Return `key` as text, with commas between the levels of several `by=` variables."""
    return ", ".join(map(str, key)) if isinstance(key, tuple) else str(key)


def _wrap_group_solution(fit: GroupedFit, solution: Solution) -> Fit:
    """Return a fit with one group's family and covariance, without reading the group's rows."""
    return Fit(fit.model_spec, solution, fit.method, fit.nobs, (), fit.options, None)


def compute_group_tests(fit: GroupedFit, alpha: float, names: list[str]) -> FloatArray | None:
    """Return the columns `names` of each group's coefficient table, or None without a covariance.

    The shape is (n_names, n_groups, n_coefficients), with NaN for a group that has no fit.
    """
    values = np.full((len(names), len(fit.solution.group_ids), len(fit.coefficient_labels)), np.nan)
    for group_index, solution in enumerate(fit.solution.solutions):
        if solution is not None:
            if (group_fit := _wrap_group_solution(fit, solution)).estimates is None:
                return None
            columns = build_coefficient_columns(group_fit, alpha)
            values[:, group_index] = [columns[name] for name in names]
    return values


def _build_estimate_cells(
    fit: GroupedFit, is_shown: MaskArray, options: TableOptions
) -> list[list[Cell]]:
    """Return the cells of the estimates that `is_shown` selects, with a row for each group."""
    coefficients = np.asarray(fit.solution.coefficients)
    tests = compute_group_tests(fit, options.alpha, ["pvalue"]) if options.star_thresholds else None
    pvalues = np.full_like(coefficients, np.nan) if tests is None else tests[0]
    return [
        [
            None if is_nan(value) else options.build_estimate_cell(value, pvalue)
            for value, pvalue in row
        ]
        for row in np.dstack([coefficients, pvalues])[:, is_shown].tolist()
    ]


def _iter_transposed_rows(
    fit: GroupedFit, is_shown: MaskArray, options: TableOptions
) -> Iterator[list[Cell]]:
    """Yield a row of estimates for each coefficient, followed by any standard errors."""
    coefficients, errors = (
        np.asarray(fit.solution.coefficients),
        fit.compute_group_standard_errors(),
    )
    cell_rows = zip(*_build_estimate_cells(fit, is_shown, options), strict=True)
    for index, cells in zip(np.flatnonzero(is_shown), cell_rows, strict=True):
        yield [fit.coefficient_labels[index], *cells]
        if errors is not None:
            pairs = np.c_[coefficients[:, index], errors[:, index]].tolist()
            yield ["", *(options.build_error_cell(*pair) for pair in pairs)]
