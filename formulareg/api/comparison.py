"""Model comparison: tests of nested models, and side-by-side regression tables."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import pandas as pd

from formulareg.advice import format_call_advice
from formulareg.decorators import wrap_public_call
from formulareg.errors import SettingError
from formulareg.families.quasi import Tweedie
from formulareg.inference.hypothesis.anova import build_nested_anova_table
from formulareg.messages import format_count
from formulareg.model.fit import Fit
from formulareg.reporting.comparison import ComparisonOptions, build_comparison_report
from formulareg.reporting.render.report import Report
from formulareg.reporting.table_options import TableOptions, parse_star_thresholds
from formulareg.resampling.refit import refit_on_common_rows
from formulareg.results.base import Result, compute_comparison_statistics, get_fit
from formulareg.results.by_groups import GroupedResult
from formulareg.results.display_frames import as_report_table
from formulareg.results.wald import compute_wald_columns
lazy from formulareg.inference.hypothesis.nested_equations import build_nested_equation_table
lazy from formulareg.inference.hypothesis.nested_mixed import (
    build_mixed_anova_table,
    has_both_count_families,
)


def _validate_results(results: Sequence[object]) -> Sequence[Result]:
    """Return `results`; raise `SettingError` unless all are ungrouped results."""
    if not results:
        raise SettingError("results is empty. Pass fitted models, such as those of formulareg.ols.")
    for result in results:
        if not isinstance(result, Result):
            raise SettingError(
                "Each of results must be a fitted model, such as one from formulareg.ols, not "
                f"{type(result).__name__}."
            )
    if any(isinstance(result, GroupedResult) for result in results):
        raise SettingError(
            "A fit with by= has a model for each group. Pass those models, as in "
            "compare(dict(fit)) or fit[key]."
        )
    return cast("Sequence[Result]", results)


@wrap_public_call
def anova(*results: Result, common_rows: bool = False) -> pd.DataFrame:
    """Compare nested models with F tests, or with likelihood-ratio tests if one is a mixed model.

    Mixed models that were fitted by REML are refitted by maximum likelihood if their fixed effects
    differ. The test of one variance, with its covariances, allows for the boundary at zero, and
    so does that of a Poisson against a negative binomial fit.

    Parameters
    ----------
    *results : Result
        Two or more nested models that were fitted to the same rows, in any order.
    common_rows : bool
        Whether to first refit the models on the rows that all of them use. They must have been
        fitted to the same data set.

    Returns
    -------
    DataFrame
        One row per model, from smallest to largest, with its test against the preceding model.

    Examples
    --------
    >>> small, big = fr.ols("Sales ~ TV", "marketing"), fr.ols("Sales ~ TV * Radio", "marketing")
    >>> fr.anova(small, big)["df"].tolist()
    [nan, 2.0]
    """
    fits: Sequence[Fit] = list(map(get_fit, _validate_results(results)))
    if common_rows:
        fits = refit_on_common_rows(fits)
    if any(fit.solution.is_firth for fit in fits):
        raise SettingError(
            "Fits with firth=True have different penalties, so their likelihoods are not comparable. "
            f"Use {format_call_advice('anova', type=2)} on the larger model."
        )
    if len(powers := {fit.family.power for fit in fits if isinstance(fit.family, Tweedie)}) > 1:
        raise SettingError(
            f"The fits have different values of power, {sorted(powers)}, so their deviances are "
            "not comparable. Refit them with the same value."
        )
    is_mixed = any(fit.model_spec.random_factors and not fit.is_linearized for fit in fits)
    if any(fit.has_equations for fit in fits):
        table = build_nested_equation_table(fits)
    elif is_mixed or has_both_count_families(fits):
        table = build_mixed_anova_table(fits)
    else:
        table = build_nested_anova_table(fits)
    table.attrs["nobs"] = fits[0].nobs
    return as_report_table(table)


@wrap_public_call
def compare(
    *results: Result | Sequence[Result] | Mapping[Any, Result],
    names: Sequence[str] | None = None,
    keep: str | Sequence[str] | None = None,
    drop: str | Sequence[str] | None = None,
    labels: Mapping[str, str] | None = None,
    stars: bool | Sequence[float] = False,
    digits: int | None = None,
    exponentiate: bool = False,
) -> Report:
    """Tabulate the coefficients and fit statistics of several models side by side.

    Parameters
    ----------
    *results : Result
        The fitted models, or one list of them, or one mapping from names to them.
    names : list of str, optional
        The column headings. The default is the keys of a mapping, or else (1), (2) and so on.
    keep, drop : list of str, optional
        The terms or coefficients to show, in that order, or to omit. An omitted factor is
        reported in a Yes/No row. If neither is given, a long table omits factors with many levels.
    labels : dict, optional
        Display names for coefficients, variables and responses.
    stars : bool or list of float
        Whether to add significance stars for p-values below 0.1, 0.05 and 0.01, or a list of
        other thresholds.
    digits : int, optional
        The number of decimal places. The default shows at least four significant digits.
    exponentiate : bool
        Whether to show exponentiated coefficients, such as odds ratios or rate ratios, with
        standard errors by the delta method. Every model needs a logit, log or cloglog link, or a
        response that is a natural logarithm.

    Returns
    -------
    Report
        The regression table, with one column per model.

    Examples
    --------
    >>> plain, sparse = fr.ols("Sales ~ .", "marketing"), fr.lasso("Sales ~ .", "marketing")
    >>> fr.compare({"plain": plain, "sparse": sparse}).as_csv().splitlines()[0]
    ',plain,sparse'
    """
    if len(results) == 1 and isinstance(results[0], Mapping):
        names, results = names or list(results[0]), tuple(results[0].values())
    elif len(results) == 1 and isinstance(results[0], list | tuple):
        results = tuple(results[0])
    models = _validate_results(results)
    fits = list(map(get_fit, models))
    if names is not None and len(names) != len(results):
        raise SettingError(
            f"names has {format_count(len(names), 'name')} for "
            f"{format_count(len(results), 'model')}. Pass one name for each model."
        )
    headings = list(map(str, names or (f"({i + 1})" for i in range(len(results)))))
    table_options = TableOptions(exponentiate, digits, parse_star_thresholds(stars))
    options = ComparisonOptions.from_arguments(keep, drop, labels, table_options)
    statistics = list(map(compute_comparison_statistics, models))
    wald_tests = list(map(compute_wald_columns, models))
    return build_comparison_report(fits, statistics, wald_tests, headings, options)
