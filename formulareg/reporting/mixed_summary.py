"""The summary of a mixed model."""

import math

from formulareg.inference.diagnostics.collinearity import build_collinearity_notes
from formulareg.inference.hypothesis.wald import build_coefficient_columns
from formulareg.inference.variance_components import (
    VariancePartition,
    get_mixed_solution,
    iter_variance_components,
)
from formulareg.model.fit import Fit
from formulareg.model.information_criteria import compute_information_criterion
from formulareg.number_formats import format_statistic
from formulareg.reporting.glm_summaries import (
    build_coefficient_notes,
    build_dispersion_items,
    build_model_items,
)
from formulareg.reporting.render.report import Report
from formulareg.reporting.render.tables import Cell, ReportTable, Section, SummaryItems
from formulareg.reporting.summaries import (
    build_basic_items,
    build_coefficient_test_tables,
    build_summary_report,
    build_vif_tables,
)
from formulareg.reporting.table_options import TableOptions

_UNIDENTIFIED_NOTE = (
    "The variance components are not separately identified: other values fit equally well, and "
    "give the same fixed effects. Remove a random effect that repeats another."
)
_SATTERTHWAITE_NOTE = "The t tests use Satterthwaite's degrees of freedom."


def build_mixed_summary(fit: Fit, options: TableOptions) -> Report:
    """Build the fit statistics, the fixed effects, the variance components and the VIFs."""
    solution, partition = get_mixed_solution(fit), VariancePartition.from_fit(fit)
    model_items: dict[str, Cell] = {
        **(build_model_items if fit.is_generalized else build_basic_items)(fit),
        "Method": solution.method_name,
        "ICC": partition.icc,
    }
    fit_items: dict[str, Cell] = {
        "Marginal R-squared": partition.rsquared_marginal,
        "Conditional R-squared": partition.rsquared_conditional,
        "Log-Likelihood": solution.llf,
        "AIC": compute_information_criterion(fit, 2),
        "BIC": compute_information_criterion(fit, math.log(fit.nobs)),
    }
    if fit.is_generalized:
        fit_items |= build_dispersion_items(fit)
    sections: list[Section] = [
        SummaryItems([model_items, fit_items]),
        *build_coefficient_test_tables(fit, build_coefficient_columns(fit, options.alpha), options),
        _build_component_table(fit),
        *build_vif_tables(fit),
    ]
    notes = [
        *([] if solution.uncertainty.is_identified else [_UNIDENTIFIED_NOTE]),
        _describe_scale(fit) if fit.is_generalized else _SATTERTHWAITE_NOTE,
        *build_coefficient_notes(fit, options),
        *build_collinearity_notes(fit.statistics.variance_inflation),
    ]
    return build_summary_report(fit, sections, notes)


def _describe_scale(fit: Fit) -> str:
    scale = "the latent scale of one trial" if fit.family.has_trials else "the link scale"
    return (
        "The coefficients are conditional on the random effects. The ICC and R-squared are on "
        f"{scale}."
    )


def tabulate_random_effects(fit: Fit) -> dict[str, Cell]:
    """Return the number of groups of each factor and the variance components, by label."""
    factors, level_masks = fit.model_spec.random_factors, get_mixed_solution(fit).level_masks
    group_counts: dict[str, Cell] = {
        f"No. Groups ({factor.label})": int(has_rows.sum())
        for factor, has_rows in zip(factors, level_masks, strict=True)
    }
    return group_counts | {item.label: item.estimate for item in iter_variance_components(fit)}


def _build_component_table(fit: Fit) -> ReportTable:
    """Return a row for each standard deviation, with its correlations with the earlier effects."""
    components, level_masks = (
        list(iter_variance_components(fit)),
        get_mixed_solution(fit).level_masks,
    )
    rows: dict[tuple[int | None, int], list[Cell]] = {}
    for group, effect, statistic, estimate, index, effect_rows in components:
        row_index = effect_rows[-1] if effect_rows else 0
        if statistic == "correlation":
            rows[index, row_index].append(estimate)
        else:
            level_count = None if index is None or row_index else int(level_masks[index].sum())
            rows[index, row_index] = [
                "" if row_index else group,
                effect,
                level_count,
                estimate**2,
                estimate,
            ]
    header = ["Group", "Random effect", "Levels", "Variance", "Std. dev."]
    correlation_count = max(map(len, rows.values())) - len(header)
    correlation_headings = [f"Corr. {index + 1}" for index in range(correlation_count)]
    header += ["Corr."] if correlation_count == 1 else correlation_headings
    return ReportTable(
        header,
        [row + [None] * (len(header) - len(row)) for row in rows.values()],
        dict.fromkeys(header[5:], format_statistic),
        left_aligned_columns=(0, 1),
        label_column_count=2,
    )
