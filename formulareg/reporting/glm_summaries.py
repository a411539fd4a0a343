"""Summary reports of generalized linear, penalized generalized linear and additive models."""

import math
from collections.abc import Sequence

import pandas as pd

from formulareg.design.response.response_types import BinaryResponse
from formulareg.estimation.mixed.solution import MixedSolution
from formulareg.families.quasi import Tweedie
from formulareg.inference.diagnostics.collinearity import build_collinearity_notes
from formulareg.inference.fit_statistics import FitStatistics
from formulareg.inference.hypothesis.wald import build_coefficient_columns
from formulareg.inference.random_terms import list_random_effects
from formulareg.model.fit import Fit
from formulareg.model.information_criteria import compute_information_criterion
from formulareg.reporting.fixed_effects import build_fixed_effect_tables
from formulareg.reporting.render.report import Report
from formulareg.reporting.render.tables import Cell, Notes, ReportTable, Section, SummaryItems
from formulareg.reporting.summaries import (
    build_basic_items,
    build_coefficient_test_tables,
    build_generic_summary,
    build_reference_level_notes,
    build_scale_notes,
    build_standardized_coefficient_table,
    build_summary_report,
    build_vif_tables,
)
from formulareg.reporting.table_options import TableOptions


def build_model_items(fit: Fit) -> dict[str, Cell]:
    """Return `build_basic_items`, the family and the link."""
    items = build_basic_items(fit) | {"Family": fit.family.name, "Link": fit.family.link}
    return items | ({"Variance Power": fit.family.power} if isinstance(fit.family, Tweedie) else {})


def _build_likelihood_items(fit: Fit, **penalties_per_df: float) -> dict[str, Cell]:
    """Return the log-likelihood and the named information criteria, if the family has them."""
    if not fit.family.has_likelihood:
        return {}
    criteria = {
        name: compute_information_criterion(fit, penalty)
        for name, penalty in penalties_per_df.items()
    }
    return {"Log-Likelihood": fit.statistics.likelihoods.llf, **criteria}


def _build_deviance_items(fit: Fit) -> dict[str, Cell]:
    likelihoods = fit.statistics.likelihoods
    return {
        "Deviance": likelihoods.deviance,
        "Null deviance": likelihoods.null_deviance,
        "Pseudo R-squared": fit.statistics.rsquared,
    }


def build_coefficient_notes(fit: Fit, options: TableOptions) -> list[str]:
    """Return the notes on the scale, the stars, the reference levels and a binary response."""
    notes = [
        *build_scale_notes(fit, options),
        *options.build_star_notes(),
        *build_reference_level_notes(fit),
    ]
    if isinstance(response_type := fit.model_spec.response_type, BinaryResponse):
        non_event, event = response_type.outcome_labels
        notes.insert(
            0,
            f"The event is {fit.response_label} = {event}, and the reference outcome is {non_event}.",
        )
    return notes


def build_glm_summary(statistics: FitStatistics, options: TableOptions) -> Report:
    """Build the summary of an unpenalized GLM."""
    fit, solution = statistics.fit, statistics.solution
    model_items = build_model_items(fit) | {
        "Df Residuals": solution.df_resid,
        "Df Model": statistics.df_model,
    }
    model_items |= {"Covariance Type": solution.cov_type, **solution.facts}
    fit_items = _build_deviance_items(fit) | {
        "Pearson chi2": fit.statistics.likelihoods.pearson_chi2,
        **_build_likelihood_items(fit, AIC=2, BIC=math.log(solution.observation_count)),
    }
    fit_items |= build_dispersion_items(fit)
    sections: list[Section] = [
        SummaryItems([model_items, fit_items]),
        *build_coefficient_test_tables(fit, build_coefficient_columns(fit, options.alpha), options),
        *build_fixed_effect_tables(fit),
        *build_vif_tables(fit),
    ]
    return build_summary_report(
        fit,
        sections,
        [
            *build_coefficient_notes(fit, options),
            *build_collinearity_notes(fit.statistics.variance_inflation),
        ],
    )


def build_gam_summary(
    statistics: FitStatistics, smooth_table: pd.DataFrame, options: TableOptions
) -> Report:
    """Build the summary of an additive model.

    `smooth_table` has the effective df and approximate test of each smooth, one per row.
    """
    fit, solution, family = statistics.fit, statistics.solution, statistics.fit.family
    model_items = build_model_items(fit) | {
        "Effective df": solution.rank,
        "Df Residuals": solution.df_resid,
    }
    fit_items: dict[str, Cell]
    if family.is_gaussian_identity:
        fit_items = {
            "R-squared": statistics.rsquared,
            "Adj. R-squared": statistics.rsquared_adj,
            "Residual std. error": solution.scale.variance**0.5,
            "Log-Likelihood": statistics.llf,
            "AIC": statistics.aic + 2 * (solution.parameter_count - solution.rank),
        }
    else:
        fit_items = _build_deviance_items(fit) | _build_likelihood_items(fit, AIC=2)
        fit_items |= build_dispersion_items(fit)
    tables = build_coefficient_test_tables(
        fit, build_coefficient_columns(fit, options.alpha), options
    )
    notes = build_coefficient_notes(fit, options)
    if len(smooth_table):
        tables.append(ReportTable.from_frame(smooth_table, "Smooth"))
    if solution.mixed_fit is not None:
        tables.append(_build_random_effects_table(fit, solution.mixed_fit))
        if solution.mixed_fit.has_satterthwaite_df:
            notes.append("The t tests use Satterthwaite's degrees of freedom.")
    if len(smooth_table):
        notes.append(
            "The smoothing parameters are estimated by REML, and the tests of smooth terms are "
            "approximate. A smooth with 1 effective degree of freedom (edf) is linear."
        )
    sections: list[Section] = [
        SummaryItems([model_items, fit_items]),
        *(table for table in tables if table.rows),
        *build_fixed_effect_tables(fit),
    ]
    return build_summary_report(fit, sections, notes)


def _build_random_effects_table(fit: Fit, mixed_fit: MixedSolution) -> ReportTable:
    rows: list[list[Cell]] = []
    for label, _, index, row, _ in list_random_effects(fit.model_spec):
        variance = float(mixed_fit.random_covariances[index][row, row])
        rows.append([label, int(mixed_fit.level_masks[index].sum()), variance, variance**0.5])
    return ReportTable(["Random effect", "Levels", "Variance", "Std. dev."], rows)


def build_dispersion_items(fit: Fit) -> dict[str, Cell]:
    """Return theta or the dispersion by label, if the family has one."""
    if names := fit.family.auxiliary_parameters:
        return {name.capitalize(): getattr(fit.family, name) for name in names}
    scale = fit.solution.scale
    return {"Dispersion": scale.variance} if scale and fit.family.has_dispersion else {}


def build_estimates_summary(fit: Fit, options: TableOptions) -> Report:
    """Build the summary of a fit of any family that has coefficients but no standard errors."""
    options.check_no_tests(fit)
    return build_table_summary(fit, [build_standardized_coefficient_table(fit, options)], options)


def build_table_summary(fit: Fit, tables: Sequence[ReportTable], options: TableOptions) -> Report:
    """Build a summary of the fit statistics that any solver has, then the coefficient `tables`."""
    if fit.is_generalized:
        return _build_deviance_summary(fit, tables, options)
    notes = [*build_scale_notes(fit, options), *options.build_star_notes()]
    return build_generic_summary(fit, tables, notes)


def _build_deviance_summary(
    fit: Fit, tables: Sequence[ReportTable], options: TableOptions
) -> Report:
    """Build a summary of the deviances and solver details, followed by `tables`."""
    fit_items = _build_deviance_items(fit)
    if (cv_curve := fit.solution.cv) is not None:
        fit_items["CV mean deviance"] = float(cv_curve.mse[cv_curve.selected_index])
        fit_items["Its standard error"] = float(cv_curve.se[cv_curve.selected_index])
    summary_items = SummaryItems(
        [build_model_items(fit) | fit.solution.build_summary_items(), fit_items]
    )
    return build_summary_report(
        fit,
        [summary_items, *tables, Notes([fit.solution.objective], "Objective")],
        build_coefficient_notes(fit, options),
    )
