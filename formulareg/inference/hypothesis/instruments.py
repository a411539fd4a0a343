"""The tables of a two-stage least-squares fit: specification tests and the Anderson-Rubin set."""

import numpy as np
import pandas as pd

from formulareg.errors import NotAvailableError
from formulareg.estimation.instruments.instrument_tests import WEAK_INSTRUMENT_F
from formulareg.inference.hypothesis.anova import compute_f_pvalue
from formulareg.messages import format_list
from formulareg.migration_hints import INSTRUMENTS_HINT
from formulareg.model.fit import Fit
from formulareg.number_formats import format_float
from formulareg.solvers.settings import check_number


def get_overidentification_name(fit: Fit) -> str:
    """Return the name of the test of overidentifying restrictions under the fit's covariance."""
    return "Hansen's J" if fit.linearized_solution.is_robust else "Sargan"


def build_instrument_test_table(fit: Fit) -> pd.DataFrame:
    """Return "statistic", "df" and "pvalue" of each first stage and the specification tests."""
    tests = fit.statistics.instrument_tests
    labels = [*(f"First-stage F: {label}" for label in tests.endogenous_labels), "Wu-Hausman"]
    rows = [
        (statistic, df, compute_f_pvalue(df, df_denominator, statistic))
        for statistic, df, df_denominator in (*tests.first_stage_tests, tests.endogeneity_test)
    ]
    if df := tests.overidentification_df:
        labels.append(get_overidentification_name(fit))
        rows.append((tests.overidentification_statistic, df, tests.overidentification_pvalue))
    return pd.DataFrame(rows, labels, ["statistic", "df", "pvalue"]).astype({"df": int})


def build_anderson_rubin_table(fit: Fit, alpha: float) -> pd.DataFrame:
    """Return the limits of the Anderson-Rubin set, in the layout of `conf_int`.

    They are those of the smallest interval that contains the set, or NaN if it is empty.
    `attrs["intervals"]` lists its disjoint parts.
    """
    check_number("alpha", alpha, 0, 1)
    if not fit.model_spec.has_instruments:
        raise NotAvailableError(f"method='anderson_rubin' requires instruments. {INSTRUMENTS_HINT}")
    tests = fit.statistics.instrument_tests
    if len(tests.endogenous_labels) > 1:
        raise NotAvailableError(
            "method='anderson_rubin' requires one endogenous regressor, but this model has "
            f"{len(tests.endogenous_labels):,}: {format_list(tests.endogenous_labels)}."
        )
    if tests.anderson_rubin is None:
        raise NotAvailableError(
            "The Anderson-Rubin test is undefined, because the covariance matrix of the "
            "instruments' coefficients is singular. The fit is exact, or has too few clusters."
        )
    intervals = tests.anderson_rubin.find_intervals(alpha)
    limits = [intervals[0][0], intervals[-1][1]] if intervals else [np.nan, np.nan]
    table = pd.DataFrame([limits], list(tests.endogenous_labels))
    table.attrs = {"intervals": intervals, "notes": [describe_anderson_rubin_set(fit, alpha)]}
    return table


def describe_anderson_rubin_set(fit: Fit, alpha: float) -> str:
    """Return a sentence that gives the confidence set of a fit that has an Anderson-Rubin test."""
    tests = fit.statistics.instrument_tests
    assert tests.anderson_rubin is not None
    parts = [
        f"[{format_float(lower)}, {format_float(upper)}]".replace("[-inf", "(-inf").replace(
            "inf]", "inf)"
        )
        for lower, upper in tests.anderson_rubin.find_intervals(alpha)
    ]
    return (
        f"The {100 * (1 - alpha):g}% Anderson-Rubin confidence set for "
        f"{tests.endogenous_labels[0]} is "
        f"{' and '.join(parts) or 'empty, which is evidence that an instrument is invalid'}."
    )


def describe_weak_instruments(fit: Fit, alpha: float) -> str:
    """Return the consequence of weak instruments, with the Anderson-Rubin set if there is one."""
    tests = fit.statistics.instrument_tests
    kind = "first-stage" if len(tests.endogenous_labels) == 1 else "conditional first-stage"
    text = (
        f"The instruments are weak for {format_list(tests.weak_labels)} ({kind} F = "
        f"{np.nanmin(tests.conditional_statistics):.3g}, below {WEAK_INSTRUMENT_F:g}), so the "
        "t tests and confidence intervals are unreliable."
    )
    return f"{text} {describe_anderson_rubin_set(fit, alpha)}" if tests.anderson_rubin else text
