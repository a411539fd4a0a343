"""The summary of an ordinal, multinomial, zero-inflated or hurdle model."""

import math
from dataclasses import replace

import numpy as np
from scipy import special

from formulareg.families.categorical import Multinomial, Ordinal
from formulareg.families.excess_zeros import ExcessZeroFamily
from formulareg.inference.diagnostics.collinearity import build_collinearity_notes
from formulareg.inference.hypothesis.wald import build_coefficient_columns
from formulareg.model.fit import Fit
from formulareg.model.information_criteria import compute_information_criterion
from formulareg.number_formats import PValueFloat
from formulareg.reporting.glm_summaries import build_model_items
from formulareg.reporting.render.report import Report
from formulareg.reporting.render.tables import Cell, ReportTable, SummaryItems
from formulareg.reporting.summaries import (
    build_coefficient_test_tables,
    build_reference_level_notes,
    build_scale_notes,
    build_summary_report,
    build_vif_tables,
)
from formulareg.reporting.table_options import TableOptions


def build_equation_summary(fit: Fit, options: TableOptions) -> Report:
    """Build a summary with a coefficient table for each equation, and the VIFs of each design."""
    solution = fit.equation_solution
    model_items: dict[str, Cell] = {
        **build_model_items(fit),
        "Df Residuals": solution.df_resid,
        "Df Model": solution.df_model,
        "Covariance Type": solution.cov_type,
        **solution.facts,
    }
    tables_by_prefix = _build_coefficient_tables(fit, options)
    tables, notes = list(tables_by_prefix.values()), []
    if isinstance(solution.family, Ordinal):
        tables.append(_build_threshold_table(fit))
    for part_index, part_fit in enumerate(fit.part_fits):
        heading = "Term of the zero part" if part_index else "Term"
        tables += (_set_first_heading(table, heading) for table in build_vif_tables(part_fit))
        notes += build_collinearity_notes(part_fit.statistics.variance_inflation)
    notes = [
        *build_scale_notes(fit, options),
        *options.build_star_notes(),
        *build_reference_level_notes(fit),
        *dict.fromkeys(notes),
    ]
    report = build_summary_report(
        fit, [SummaryItems([model_items, _build_fit_items(fit)]), *tables], notes
    )
    return replace(report, csv_table=_concatenate_tables(tables_by_prefix))


def _concatenate_tables(tables_by_prefix: dict[str, ReportTable]) -> ReportTable | None:
    """Return one table with the rows of all equations, whose labels get their prefixes."""
    rows: list[list[Cell]] = [
        [f"{prefix}{label}", *cells]
        for prefix, table in tables_by_prefix.items()
        for label, *cells in table.rows
    ]
    if not rows:
        return None
    return _set_first_heading(replace(next(iter(tables_by_prefix.values())), rows=rows), "")


def _set_first_heading(table: ReportTable, heading: str) -> ReportTable:
    return replace(table, header=[heading, *table.header[1:]])


def _build_fit_items(fit: Fit) -> dict[str, Cell]:
    solution, likelihoods = fit.equation_solution, fit.statistics.likelihoods
    items: dict[str, Cell] = {
        "Log-Likelihood": solution.llf,
        "Null log-likelihood": -likelihoods.null_deviance / 2,
        "McFadden R-squared": fit.statistics.rsquared,
        "AIC": compute_information_criterion(fit, 2),
        "BIC": compute_information_criterion(fit, math.log(solution.observation_count)),
    }
    if solution.df_model and not solution.is_robust:
        chi2 = max(likelihoods.null_deviance - likelihoods.deviance, 0)
        items["Prob (LR chi2)"] = PValueFloat(special.chdtrc(solution.df_model, chi2))
    if isinstance(solution.family, ExcessZeroFamily) and len(solution.constants):
        items["Theta"] = solution.theta
    return items


def _build_coefficient_tables(fit: Fit, options: TableOptions) -> dict[str, ReportTable]:
    """Return the table of each equation that has coefficients, by the prefix of its labels."""
    family, tables = fit.equation_solution.family, {}
    for equation, equation_fit in zip(family.equations, fit.equation_fits, strict=True):
        heading = ""
        if isinstance(family, Multinomial):
            heading = f"{fit.response_label} = {equation.name}"
        elif isinstance(family, ExcessZeroFamily):
            heading = f"{equation.name.title()} part"
        columns = build_coefficient_columns(equation_fit, options.alpha)
        for table in build_coefficient_test_tables(equation_fit, columns, options):
            if rows := table.rows[not equation.has_intercept :]:
                tables[equation.prefix] = _set_first_heading(replace(table, rows=rows), heading)
    return tables


def _build_threshold_table(fit: Fit) -> ReportTable:
    solution = fit.equation_solution
    rows: list[list[Cell]] = [
        [label, "infinite", None] if np.isnan(value) else [label, value, standard_error]
        for label, value, standard_error in zip(
            solution.family.constant_labels, *solution.estimate_constants().tolist(), strict=True
        )
    ]
    return ReportTable(["Threshold", "estimate", "std err"], rows)
