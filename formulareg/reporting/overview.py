"""The prose of the HTML report: its opening sentences, and definitions of table columns."""

from collections.abc import Iterator, Sequence

from formulareg.messages import format_count, format_list
from formulareg.model.fit import Fit
from formulareg.model.grouped_fit import GroupedFit
from formulareg.reporting.diagnosis import Diagnosis
from formulareg.reporting.fixed_effects import list_fixed_effect_names
from formulareg.reporting.marginal_effects import EffectsReport
from formulareg.reporting.render.report import Report
from formulareg.reporting.render.tables import ReportTable
from formulareg.reporting.scales import describe_rsquared, get_link_scale_name


def iter_overview_sentences(fit: Fit, reports: Sequence[Report]) -> Iterator[str]:
    """Yield sentences on the model, on how well it fits, and on what `reports` found."""
    variables = fit.model_spec.expanded_terms.variables.values()
    names = list(fit.model_spec.list_node_columns(*variables))
    names += [f"fixed effects of {name}" for name in list_fixed_effect_names(fit)]
    names += [f"random effects of {factor.label}" for factor in fit.model_spec.random_factors]
    predictors = format_list(names) or "a constant"
    yield (
        f"The model relates {fit.response_label} to {predictors}, and is fitted to "
        f"{format_count(fit.nobs, 'observation')}."
    )
    if isinstance(fit, GroupedFit):
        group_count = int(fit.solution.is_fitted.sum())
        yield f"There is a separate fit for each of {format_count(group_count, 'group')}."
    elif fit.has_equations:
        yield f"On those observations, {describe_rsquared(fit)} is {fit.statistics.rsquared:.3f}."
    elif fit.solution.estimates_mean and (rsquared := fit.statistics.rsquared) >= 0:
        percentage = "more than 99.9%" if rsquared > 0.999 else f"{rsquared:.1%}"
        yield f"On those observations, it explains {percentage} of {_describe_variation(fit)}."
    for report in reports:
        if isinstance(report, EffectsReport) and report.finding:
            yield report.finding
        elif isinstance(report, Diagnosis):
            yield (
                f"The diagnostic checks give {format_count(len(report.findings), 'warning')}:"
                if report.findings
                else "The diagnostic checks give no warnings."
            )


def _describe_variation(fit: Fit) -> str:
    if fit.is_generalized:
        return "the null deviance"
    if fit.model_spec.random_groups:
        return f"the variance of {fit.response_label}, with the estimated random effects"
    variation = "variance" if fit.statistics.spans_constant else "uncentered sum of squares"
    return f"the {variation} of {fit.response_label}"


def list_findings(reports: Sequence[Report]) -> list[str]:
    """Return the name and the finding of each diagnostic check in `reports` that failed."""
    return [
        f"{check.name[:1].upper()}{check.name[1:]}: {check.finding}"
        for report in reports
        if isinstance(report, Diagnosis)
        for check in report.findings
    ]


def list_definitions(fit: Fit, report: Report) -> list[str]:
    """Return a sentence for each column or statistic of `report` that its name does not define."""
    unit = f"standard deviations of {fit.response_label}"
    if not fit.family.is_gaussian_identity:
        unit = f"units of the {get_link_scale_name(fit) or 'response'} scale"
    definitions = {
        "standardized": f"A standardized effect is per standard deviation of the term, in {unit}.",
        "r2_lost": f"r2_lost is the decrease in {describe_rsquared(fit)} when the term is dropped, "
        "and share is that decrease as a proportion of the total.",
        "share of R-squared": "A variable's share is its Shapley value: its increase in R-squared, "
        "averaged over all orders of entry.",
        "VIF": "VIF is the generalized variance inflation factor of a term, given all other terms.",
        "numeric VIF": "The numeric VIF counts only the correlation between different numeric "
        "variables, within the levels of any factors. It can be lower than the generalized VIF.",
    }
    names = {
        heading
        for section in report.sections
        if isinstance(section, ReportTable)
        for heading in section.header
    }
    if isinstance(report, Diagnosis):
        names |= {check.statistic for check in report.checks}
    return [definition for name, definition in definitions.items() if name in names]
