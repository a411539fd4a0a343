"""The summary of a two-stage least-squares fit."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from formulareg.estimation.instruments.instrument_tests import InstrumentTests
from formulareg.formula.terms import Terms
from formulareg.inference.fit_statistics import IVStatistics
from formulareg.inference.hypothesis.instruments import (
    build_instrument_test_table,
    describe_weak_instruments,
    get_overidentification_name,
)
from formulareg.inference.hypothesis.wald import (
    build_coefficient_columns,
    compute_two_sided_pvalues,
)
from formulareg.messages import format_count, format_list
from formulareg.model.fit import Fit
from formulareg.number_formats import PValueFloat, format_pvalue, format_statistic
from formulareg.reporting.fixed_effects import build_fixed_effect_tables
from formulareg.reporting.glm_summaries import build_coefficient_notes
from formulareg.reporting.render.report import Report
from formulareg.reporting.render.tables import Cell, ReportTable, Section, SummaryItems
from formulareg.reporting.summaries import (
    build_basic_items,
    build_coefficient_test_tables,
    build_summary_report,
    build_vif_tables,
    get_rsquared_label,
)
from formulareg.reporting.table_options import TableOptions

_MAX_FIRST_STAGE_ROWS = 30  # A collapsed summary omits a longer table of first-stage coefficients.


def build_iv_summary(statistics: IVStatistics, options: TableOptions) -> Report:
    """Build the summary: fit statistics, coefficient tests, the first stages and their tests."""
    fit, solution = statistics.fit, statistics.solution
    tests = fit.statistics.instrument_tests
    model_items: dict[str, Cell] = {
        **build_basic_items(fit),
        "Df Residuals": solution.df_resid,
        "Df Model": statistics.df_model,
        "Covariance Type": solution.cov_type,
        **solution.facts,
    }
    fit_items: dict[str, Cell] = {
        get_rsquared_label(fit): statistics.rsquared,
        "Adj. R-squared": statistics.rsquared_adj,
        **({"Within R-squared": statistics.rsquared_within} if solution.absorbed_effects else {}),
        "Residual std. error": solution.scale.variance**0.5,
        "F-statistic": statistics.fvalue,
        "Prob (F-statistic)": PValueFloat(statistics.f_pvalue),
    }
    test_table = build_instrument_test_table(fit)
    sections: list[Section] = [
        SummaryItems([model_items, fit_items]),
        *build_coefficient_test_tables(fit, build_coefficient_columns(fit, options.alpha), options),
        *build_fixed_effect_tables(fit),
        *_build_first_stage_tables(tests, options),
        ReportTable(
            ["Test", "statistic", "df", "p-value"],
            list(map(list, test_table.itertuples())),
            {"statistic": format_statistic, "p-value": format_pvalue},
        ),
        *(
            replace(table, header=["Term (second stage)", *table.header[1:]])
            for table in build_vif_tables(fit)
        ),
    ]
    notes = [
        *_iter_test_notes(fit, tests, options.alpha),
        *_describe_dependent_terms(fit.model_spec.expanded_terms),
        *build_coefficient_notes(fit, options),
    ]
    return build_summary_report(fit, sections, notes)


def _build_first_stage_tables(tests: InstrumentTests, options: TableOptions) -> list[ReportTable]:
    """Return a list with the table of the instruments' coefficients, unless it is too long."""
    coefficients, standard_errors, df = tests.first_stage_coefficients
    if options.should_collapse and coefficients.size > _MAX_FIRST_STAGE_ROWS:
        return []
    with np.errstate(all="ignore"):
        t = coefficients / standard_errors
    values = np.stack([coefficients, standard_errors, t, compute_two_sided_pvalues(t, df)], axis=2)
    rows: list[list[Cell]] = [
        [endogenous_label, instrument_label, *row]
        for endogenous_label, stage_rows in zip(
            tests.endogenous_labels, values.tolist(), strict=True
        )
        for instrument_label, row in zip(tests.instrument_labels, stage_rows, strict=True)
    ]
    return [
        ReportTable(
            ["First stage", "Instrument", "coef", "std err", "t", "P>|t|"],
            rows,
            {"t": format_statistic, "P>|t|": format_pvalue},
            left_aligned_columns=(0, 1),
            label_column_count=2,
        )
    ]


def _iter_test_notes(fit: Fit, tests: InstrumentTests, alpha: float) -> Iterator[str]:
    if tests.weak_labels:
        yield describe_weak_instruments(fit, alpha)
    yield (
        f"{format_list(tests.endogenous_labels)} "
        f"{'is' if len(tests.endogenous_labels) == 1 else 'are'} instrumented by "
        f"{format_count(len(tests.instrument_labels), 'excluded instrument')}."
    )
    hypotheses = "The null hypothesis of Wu-Hausman is that least squares is consistent"
    if tests.overidentification_df:
        hypotheses += f", and of {get_overidentification_name(fit)} that all instruments are valid"
    yield f"{hypotheses}."


def _describe_dependent_terms(terms: Terms) -> list[str]:
    """Return a note if an exogenous term or an instrument is computed from an endogenous variable."""
    variables = terms.variables | terms.instrument_variables
    endogenous_keys = {variables[term[0]].key for term in terms.endogenous_terms if not term[1:]}
    labels = [
        terms.format_term(term)
        for term in terms.exogenous_terms + terms.instrument_terms
        if any(node.key in endogenous_keys for key in term for node in variables[key].iter_nodes())
    ]
    if not labels:
        return []
    return [
        f"The model treats {format_list(labels)} as exogenous. A term that contains an endogenous "
        "variable is usually endogenous too, and needs an instrument of its own."
    ]
