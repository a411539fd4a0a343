"""Summary reports of OLS and generic fits, and the sections that all summaries share."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import compress

import numpy as np

from formulareg.design.row_options import format_hidden_name
from formulareg.estimation.least_squares.vif import compute_condition_number
from formulareg.families.categorical import CategoricalFamily
from formulareg.families.excess_zeros import ExcessZeroFamily
from formulareg.families.family import Family
from formulareg.inference.diagnostics.collinearity import build_collinearity_notes
from formulareg.inference.fit_statistics import FitStatistics
from formulareg.inference.hypothesis.wald import build_coefficient_columns, get_statistic_name
from formulareg.messages import format_count, format_list, truncate_middle
from formulareg.model.fit import Fit
from formulareg.model.residual_sums import compute_chi2_sf_2df
from formulareg.number_formats import (
    LowPrecisionFloat,
    PValueFloat,
    format_integer,
    format_pvalue,
    format_statistic,
)
from formulareg.reporting.fixed_effects import build_fixed_effect_tables
from formulareg.reporting.render.report import Report
from formulareg.reporting.render.tables import (
    Cell,
    Notes,
    ReportTable,
    Section,
    SummaryItems,
    is_nan,
)
from formulareg.reporting.scales import (
    describe_equation_estimates,
    describe_exponentiated_estimates,
    get_link_scale_name,
    get_ratio_name,
)
from formulareg.reporting.table_options import TableOptions
from formulareg.runtime.arrays import Array
from formulareg.solvers import BUILT_IN_SOLVERS, list_solver_names, load_solver_class
from formulareg.solvers.solutions import PSEUDO_RSQUARED_LABEL
from formulareg.type_aliases import FloatArray

MAX_UNCOLLAPSED_COLUMNS = 100  # A term with more columns is collapsed to one row.
_CONSTANT_RESPONSE_NOTE = "R-squared is undefined, because the response is constant."

_WEIGHTED_TITLES = {"ols": "WLS"}
_BINOMIAL_TITLES = {
    "logit": "Logistic",
    "probit": "Probit",
    "cloglog": "Complementary Log-Log",
    "log": "Log-Binomial",
}


def build_summary_report(
    fit: Fit, sections: Sequence[Section], notes: Sequence[str], family: Family | None = None
) -> Report:
    """Assemble `sections` into a report with the title, formula and JSON metadata of `fit`.

    A final section lists the notes on the data, the solver's notes, and then `notes`. The title
    names `family`, which is by default that of `fit`.
    """
    method = _format_method_title(fit, family or fit.family)
    params = {}
    if fit.has_parameters:
        params = dict(zip(fit.coefficient_labels, fit.coefficients.tolist(), strict=True))
    data = {
        "formula": fit.model_spec.formula,
        "solver": fit.method,
        "nobs": fit.nobs,
        "params": params,
    }
    all_notes = Notes([*fit.data_notes, *fit.solution.notes, *notes])
    title, formula = f"{method} Regression Results", " ".join(fit.model_spec.formula.split())
    return Report(title, formula, [*sections, all_notes], data | fit.solution.tuned)


def _format_method_title(fit: Fit, family: Family) -> str:
    """Return the words before "Regression" in the title, such as "OLS" or "Lasso Logistic"."""
    if fit.model_spec.has_instruments:
        return "Instrumental Variables (2SLS)"
    solver_title = _get_solver_title(fit)
    if family.name == "gaussian":
        is_weighted = fit.options.weights and fit.method in _WEIGHTED_TITLES
        return _WEIGHTED_TITLES[fit.method] if is_weighted else solver_title
    family_title = family.name.replace("_", " ").title()
    if isinstance(family, ExcessZeroFamily):
        family_title = f"{family.title} {family_title}"
    elif isinstance(family, CategoricalFamily):
        family_title = f"{family_title} {_BINOMIAL_TITLES[family.link]}"
    elif family.name.startswith("quasi"):
        family_title = f"Quasi-{family.name.removeprefix('quasi').title()}"
    elif family.has_trials:
        family_title = _BINOMIAL_TITLES.get(family.link, family_title)
    return family_title if fit.method == "glm" else f"{solver_title} {family_title}"


def _get_solver_title(fit: Fit) -> str:
    """Return the solver's optional `title`, or else its name in title case."""
    solver: object = fit.training and fit.training.solver
    if solver is None and (fit.method in BUILT_IN_SOLVERS or fit.method in list_solver_names()):
        solver = load_solver_class(fit.method)
    title = getattr(solver, "title", None)
    return title if isinstance(title, str) else fit.method.title()


def find_parametric_coefficients(fit: Fit) -> Array:
    """Return a boolean mask of the coefficients outside smooth terms, of shape (n_coefficients,).

    Only these can be interpreted individually.
    """
    if not fit.model_spec.smooths:
        return np.ones(len(fit.coefficient_labels), bool)
    return np.append(True, ~fit.model_spec.smooth_column_mask)[1 - fit.model_spec.intercept :]


def build_basic_items(fit: Fit) -> dict[str, Cell]:
    """Return the summary items for the response, `nobs`, and any weight, time or panel options."""
    options = fit.options
    option_values = {
        "Weights": options.weights,
        "Frequency weights": options.freq_weights,
        "Time": options.time,
        "Panel": options.panel and ", ".join(options.panel),
    }
    hidden_names = set(map(format_hidden_name, options.array_valued_options))
    option_items = {
        label: "given" if value in hidden_names else value
        for label, value in option_values.items()
        if value
    }
    return {"Dep. Variable": fit.response_label, "No. Observations": fit.nobs, **option_items}


def get_rsquared_label(fit: Fit) -> str:
    """Return the label of R², which says if it is uncentered."""
    return "R-squared" if fit.statistics.spans_constant else "R-squared (uncentered)"


def build_generic_summary(
    fit: Fit, tables: Sequence[ReportTable], notes: Sequence[str] = ()
) -> Report:
    """Build a summary of solver details and training errors, followed by `tables` and `notes`.

    It requires no covariance estimate, so it applies to any solver.
    """
    solver_items = fit.solution.build_summary_items()
    error_metrics = fit.statistics.residual_sums.compute_error_metrics()
    objective = Notes([fit.solution.objective] if fit.solution.objective else [], "Objective")
    fit_items: dict[str, Cell] = {
        get_rsquared_label(fit): fit.statistics.residual_sums.compute_rsquared(
            fit.statistics.spans_constant
        ),
        "Training MSE": error_metrics["mse"],
        "Training MAE": error_metrics["mae"],
        "Largest error": error_metrics["max_error"],
    }
    if PSEUDO_RSQUARED_LABEL in solver_items:
        # The solver's pseudo R-squared replaces the squared-error metrics.
        solver_items = dict(solver_items)
        fit_items = {
            PSEUDO_RSQUARED_LABEL: solver_items.pop(PSEUDO_RSQUARED_LABEL),
            "Training MAE": error_metrics["mae"],
        }
    elif is_nan(fit_items[get_rsquared_label(fit)]):
        notes = [*notes, _CONSTANT_RESPONSE_NOTE]
    if (cv_curve := fit.solution.cv) is not None:
        fit_items["Cross-validated MSE"] = float(cv_curve.mse[cv_curve.selected_index])
        fit_items["Its standard error"] = float(cv_curve.se[cv_curve.selected_index])
    if fit.has_coefficients:
        notes = [*notes, *build_reference_level_notes(fit)]
    return build_summary_report(
        fit,
        [
            SummaryItems([build_basic_items(fit) | solver_items, fit_items]),
            *tables,
            *build_fixed_effect_tables(fit),
            objective,
        ],
        notes,
    )


def _build_coefficient_rows(
    fit: Fit, columns: Sequence[FloatArray], should_collapse: bool
) -> list[list[Cell]]:
    """Return table rows of a label and one value from each of `columns`.

    Each column has shape (n_coefficients,), and the first holds the estimates. If
    `should_collapse`, smooths are hidden, a NaN estimate is replaced by its reason, and a term
    with more than `MAX_UNCOLLAPSED_COLUMNS` nonzero coefficients takes a single row.
    """
    intercept_offset = int(fit.model_spec.intercept)
    is_shown = find_parametric_coefficients(fit) | (not should_collapse)
    collapsed_labels = {}
    for term in fit.model_spec.terms:
        if (
            should_collapse
            and term.column_count > MAX_UNCOLLAPSED_COLUMNS
            and np.count_nonzero(fit.linear_solution.slopes[term.columns]) > MAX_UNCOLLAPSED_COLUMNS
        ):
            start = intercept_offset + term.columns.start
            is_shown[start + 1 : intercept_offset + term.columns.stop] = False
            collapsed_labels[start] = f"{term.label} ({term.column_count:,} coefficients)"
    shown_indices, blanks = np.flatnonzero(is_shown), [None] * (len(columns) - 1)
    rows: list[list[Cell]] = []
    for index, values in zip(
        shown_indices.tolist(), np.transpose(columns)[shown_indices].tolist(), strict=True
    ):
        if index in collapsed_labels:
            rows.append([collapsed_labels[index], "see params", *blanks])
        elif is_nan(values[0]):
            rows.append(
                [
                    fit.coefficient_labels[index],
                    explain_missing_coefficient(fit, index) if should_collapse else None,
                    *blanks,
                ]
            )
        else:
            rows.append([fit.coefficient_labels[index], *values])
    return rows


def explain_missing_coefficient(fit: Fit, index: int) -> str:
    """Return why `fit.coefficients[index]` is NaN: "infinite" under separation, else "aliased"."""
    is_unbounded = fit.parametric_solution.unbounded_mask
    return (
        "infinite"
        if is_unbounded is not None and is_unbounded[fit.coefficient_indices[index]]
        else "aliased"
    )


def build_standardized_coefficient_table(fit: Fit, options: TableOptions) -> ReportTable:
    """Tabulate the raw and standardized coefficients, flagging those that are exactly zero.

    A collapsed table merges two or more zero coefficients into one row. An exponentiated table
    has no standardized coefficients.
    """
    should_collapse = options.should_collapse
    standardized = np.append(np.nan, fit.statistics.standardized_slopes)[
        1 - fit.model_spec.intercept :
    ]
    rows: list[list[Cell]] = [
        [
            label,
            value,
            None if is_nan(standardized_value) else standardized_value,
            "zeroed" if value == 0 else None,
        ]
        for label, value, standardized_value in _build_coefficient_rows(
            fit, [fit.coefficients, standardized], should_collapse
        )
    ]
    zeroed_labels = [str(row[0]) for row in rows if row[1] == 0]
    if should_collapse and len(zeroed_labels) > 1:
        rows = [row for row in rows if row[1] != 0]
        zeroed_text = truncate_middle(format_list(zeroed_labels, limit=2), 44)
        rows.append([format_count(len(zeroed_labels), "other"), 0.0, 0.0, f"zeroed: {zeroed_text}"])
    header = ["", _get_estimate_heading(fit, options), "standardized", ""]
    for row in rows:
        if isinstance(row[1], float):
            row[1] = options.transform_estimate(row[1])
    is_shown = [True, True, not options.exponentiate, bool(zeroed_labels)]
    return ReportTable(
        list(compress(header, is_shown)),
        [list(compress(row, is_shown)) for row in rows],
        options.build_formatters(header[1:2]),
        left_aligned_columns=(0, sum(is_shown[:3])),
    )


def _get_estimate_heading(fit: Fit, options: TableOptions) -> str:
    return get_ratio_name(fit) if options.exponentiate else "coef"


def build_scale_notes(fit: Fit, options: TableOptions) -> list[str]:
    """Return a note that names the scale of the estimates, unless it is that of the response."""
    if fit.has_equations:
        return [describe_equation_estimates(fit, options.exponentiate)]
    if options.exponentiate:
        return [describe_exponentiated_estimates(fit)]
    scale_name = get_link_scale_name(fit)
    return [f"The coefficients are on the {scale_name} scale."] if scale_name else []


def build_reference_level_notes(fit: Fit) -> list[str]:
    """Return a note that lists the reference levels of any treatment-coded factors."""
    model_spec = fit.model_spec
    references = [
        f"{model_spec.variable_labels[key]} = {coding.levels[0]}"
        for key, coding in model_spec.factors.items()
        if coding.scheme == "treatment" and key in model_spec.contrast_coded_factors
    ]
    return [f"Reference levels: {format_list(references, limit=40)}."] if references else []


def build_ols_summary(statistics: FitStatistics, options: TableOptions) -> Report:
    """Build the summary of a least-squares fit.

    It has fit statistics, coefficient tests, fixed effects, VIFs and residual diagnostics. An
    exact fit omits the diagnostics and, if collapsed, the tests and likelihood statistics.
    """
    fit, solution = statistics.fit, statistics.solution
    model_items = build_basic_items(fit) | {
        "Df Residuals": solution.df_resid,
        "Df Model": statistics.df_model,
        "Residual std. error": solution.scale.variance**0.5,
        "Covariance Type": solution.cov_type,
        **solution.facts,
    }
    fit_items: dict[str, Cell] = {
        get_rsquared_label(fit): statistics.rsquared,
        "Adj. R-squared": statistics.rsquared_adj,
        **(
            {"Within R-squared": statistics.rsquared_within}
            if fit.solution.absorbed_effects
            else {}
        ),
        "F-statistic": statistics.fvalue,
        "Prob (F-statistic)": PValueFloat(statistics.f_pvalue),
        "Log-Likelihood": statistics.llf,
        "AIC": statistics.aic,
        "BIC": statistics.bic,
    }
    has_residuals = solution.df_resid > 0 and not solution.is_exact
    if options.should_collapse and not has_residuals:
        fit_items |= dict.fromkeys(("Log-Likelihood", "AIC", "BIC"), np.nan)
    sections: list[Section] = [
        SummaryItems([model_items, fit_items]),
        *build_coefficient_test_tables(
            fit,
            build_coefficient_columns(fit, options.alpha),
            options,
            has_residuals or not options.should_collapse,
        ),
        *build_fixed_effect_tables(fit),
        *build_vif_tables(fit),
    ]
    if has_residuals:
        sections.append(
            _build_residual_items(fit, compute_condition_number(solution, fit.model_spec.intercept))
        )
    notes = [
        *build_scale_notes(fit, options),
        *options.build_star_notes(),
        *build_reference_level_notes(fit),
        *build_collinearity_notes(fit.statistics.variance_inflation),
        *_explain_missing_statistics(statistics),
    ]
    return build_summary_report(fit, sections, notes)


def build_coefficient_test_tables(
    fit: Fit, columns: Mapping[str, FloatArray], options: TableOptions, has_tests: bool = True
) -> list[ReportTable]:
    """Return a list with the coefficient table, or an empty list if there are no coefficients.

    `columns` is the result of `build_coefficient_columns`. Without `has_tests`, only the estimates
    are shown. An exponentiated table omits the standard errors, which are on the log scale.
    """
    if not fit.coefficient_labels:
        return []
    statistic_name = get_statistic_name(fit)
    header = [
        "",
        _get_estimate_heading(fit, options),
        "std err",
        statistic_name,
        f"P>|{statistic_name}|",
        f"[{options.alpha / 2:g}",
        f"{1 - options.alpha / 2:g}]",
    ]
    keys = ["coef", "se", statistic_name, "pvalue", "lower", "upper"]
    rows = _build_coefficient_rows(
        fit, [columns.get(key, columns["coef"]) for key in (*keys, "df")], options.should_collapse
    )
    for row in rows:
        match row:
            case [_, float(coefficient), _, _, float(pvalue), float(lower), float(upper), _]:
                row[1] = options.build_estimate_cell(coefficient, pvalue)
                row[5:7] = map(options.transform_estimate, (lower, upper))
        row.insert(3, row.pop())
    formatters = options.build_formatters([header[1], *header[5:]])
    formatters |= {statistic_name: format_statistic, header[4]: format_pvalue, "df": format_integer}
    header.insert(3, "df")
    is_shown = [True, True, has_tests and not options.exponentiate, has_tests and "df" in columns]
    is_shown += [has_tests] * 4
    return [
        ReportTable(
            list(compress(header, is_shown)),
            [list(compress(row, is_shown)) for row in rows],
            formatters,
        )
    ]


def _explain_missing_statistics(statistics: FitStatistics) -> Iterator[str]:
    """Yield a note for each statistic of the OLS summary that is undefined for this fit."""
    fit, solution = statistics.fit, statistics.solution
    if np.isnan(statistics.rsquared):
        yield _CONSTANT_RESPONSE_NOTE
    if solution.df_resid == 0:
        yield "There are as many coefficients as rows, so the standard errors are undefined."
    if solution.df_resid == 0 or solution.is_exact:
        return
    if not statistics.df_model:
        yield "The F-statistic is omitted, because there is no term to test."
    elif np.isnan(statistics.fvalue):
        yield "The F-statistic is undefined, because the robust covariance matrix is singular."
    if fit.nobs < 8:
        yield "The omnibus normality test is omitted, because it needs 8 rows."
    if np.isnan(fit.statistics.residual_sums.squared_difference_sum):
        yield (
            "The Durbin-Watson statistic is omitted, because the time column has repeated values. "
            "For panel data, set the panel option to the column of units."
        )
    is_se_missing = np.isnan(fit.standard_errors) & ~np.isnan(fit.coefficients)
    if is_se_missing.any() and not solution.degenerate_directions:
        yield "A robust standard error is NaN where the estimated variance is zero."


def build_vif_tables(fit: Fit) -> list[ReportTable]:
    """Return a list with the table of generalized VIFs, or an empty list for fewer than 2 terms.

    GVIF^(1/(2 df)) is comparable across terms with different df (Fox and Monette, 1992).
    """
    log_vifs, dfs = fit.statistics.variance_inflation.log_gvifs_and_dfs
    with np.errstate(over="ignore"):
        columns = (
            np.exp(log_vifs).tolist(),
            dfs.tolist(),
            np.sqrt(fit.statistics.variance_inflation.compute_per_column_vifs()).tolist(),
        )
    rows = [
        [term.label, vif, df, adjusted_vif] if df else [term.label, "aliased", 0, None]
        for term, vif, df, adjusted_vif in zip(fit.model_spec.terms, *columns, strict=True)
    ]
    header = [
        "Term (within fixed effects)" if fit.solution.absorbed_effects else "Term",
        "VIF",
        "df",
        "VIF^(1/(2 df))",
    ]
    return (
        [ReportTable(header, rows, dict.fromkeys(header, format_statistic))]
        if len(rows) > 1
        else []
    )


def _build_residual_items(fit: Fit, condition_number: float) -> SummaryItems:
    residual_sums = fit.statistics.residual_sums
    skew, kurtosis = residual_sums.compute_skew_and_kurtosis()
    omnibus = residual_sums.compute_omnibus()
    jarque_bera = residual_sums.compute_jarque_bera()
    return SummaryItems(
        [
            {
                "Omnibus": omnibus,
                "Prob(Omnibus)": PValueFloat(compute_chi2_sf_2df(omnibus)),
                "Skew": skew,
                "Kurtosis": kurtosis,
            },
            {
                "Durbin-Watson": residual_sums.durbin_watson,
                "Jarque-Bera (JB)": jarque_bera,
                "Prob(JB)": PValueFloat(compute_chi2_sf_2df(jarque_bera)),
                "Cond. No.": LowPrecisionFloat(condition_number),
            },
        ]
    )
