"""The chart of an event study: the coefficient of each period against time."""

import numpy as np

from formulareg.inference.event_studies import EventStudy, run_pretrend_test
from formulareg.inference.hypothesis.wald import build_coefficient_columns
from formulareg.messages import format_list
from formulareg.model.fit import Fit
from formulareg.number_formats import format_pvalue
from formulareg.reporting.plots.axis_labels import format_link_label
from formulareg.reporting.render.charts import Chart, Layer, Points, Rule


def build_event_study_chart(fit: Fit, term: str | None) -> Chart:
    """Plot the coefficients of `term` against time, with 95% intervals and the reference at zero.

    `term` defaults to the only term like `i(year, treat, ref=2004)`. The notes give the test of
    pre-trends, if the fit has a covariance.
    """
    study = EventStudy.from_fit(fit, term)
    (times, time_type), levels = study.times, study.factor.coding.levels
    codes, columns = study.column_codes, study.term.columns
    estimates = fit.coefficients[fit.model_spec.intercept :][columns]
    is_shown, errors, notes = np.isfinite(estimates), None, []
    if fit.estimates is not None:
        table = build_coefficient_columns(fit, 0.05)
        half_widths = (table["upper"] - table["coef"])[fit.model_spec.intercept :]
        errors = half_widths[columns][is_shown]
        notes += _describe_pretrend_test(study)
    if not is_shown.all():
        omitted_levels = format_list(levels[code] for code in codes[~is_shown])
        notes.append(
            f"No finite estimate for {study.time_label} = {omitted_levels}. An aliased period acts "
            "as a further reference."
        )
    # A reference far from the estimated periods is a placeholder, such as -1000 for never treated.
    shown_times = np.sort(np.append(times[codes], times[study.base_code]))
    step = np.diff(shown_times).max()
    is_near = (times >= shown_times[0] - step) & (times <= shown_times[-1] + step)
    reference_times = times[study.reference_mask & is_near]
    zeros = np.zeros(len(reference_times))
    layers: list[Layer] = [
        Points(times[codes][is_shown], estimates[is_shown], 0, errors, label="estimate"),
        Points(reference_times, zeros, -1, None if errors is None else zeros, label="reference"),
        Rule("y", 0),
        Rule("x", times[study.base_code]),
    ]
    return Chart(
        "Event study" + ", 95% intervals" * (errors is not None),
        study.time_label,
        f"Effect on {format_link_label(fit)}",
        layers,
        x_ticks=list(map(str, levels)) if time_type == "label" else (),
        notes=notes,
        x_dates=time_type == "date",
    )


def _describe_pretrend_test(study: EventStudy) -> list[str]:
    if not study.list_earlier_labels(study.base_code):
        return []
    test = run_pretrend_test(study)
    subject = f"Joint test of the periods before {study.factor.coding.levels[study.base_code]}"
    if np.isnan(test["pvalue"]):
        return [f"{subject}: undefined for this fit and covariance."]
    statistic = (
        f"F({test['df']:g}, {test['df_resid']:.6g}) = {test['F']:.3g}"
        if "F" in test
        else f"chi2({test['df']:g}) = {test['chi2']:.3g}"
    )
    return [f"{subject}: {statistic}, p = {format_pvalue(test['pvalue'])}."]
