"""Likelihood-ratio tests of nested ordinal, multinomial, zero-inflated or hurdle models."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd

from formulareg.errors import DataError, SettingError
from formulareg.inference.hypothesis.anova import compute_nested_sum_sq
from formulareg.inference.hypothesis.nested_mixed import (
    THETA_NOTE,
    check_classical_covariance,
    check_fit_count,
    tabulate_likelihood_ratios,
)
from formulareg.model.fit import Fit


def build_nested_equation_table(fits: Sequence[Fit]) -> pd.DataFrame:
    """Return a likelihood-ratio test of each fit against the previous one, sorted by size.

    Raises `SettingError` if the fits are of different types or have robust errors, and `DataError`
    if they are not nested or differ in their data.
    """
    check_fit_count(fits)
    if len({(type(fit.family), fit.family.link) for fit in fits}) > 1:
        raise SettingError(
            "These fits are different types of model, so their likelihood ratio has no chi-squared "
            "distribution. Compare them by AIC, or by cross-validation."
        )
    for fit in fits:
        check_classical_covariance(fit)
    fits = sorted(fits, key=lambda fit: len(fit.equation_solution.coordinates))
    added_variance_counts = []
    for reduced_fit, full_fit in pairwise(fits):
        for pair in zip(_list_part_fits(reduced_fit), _list_part_fits(full_fit), strict=True):
            compute_nested_sum_sq(*pair)  # verifies the rows, the response and the nesting
        if (reduced_fit.family.name, full_fit.family.name) == ("negative_binomial", "poisson"):
            raise DataError(
                "A negative binomial fit is not nested in a Poisson fit. Give it all the terms of that fit."
            )
        added_variance_counts.append(int(reduced_fit.family.name != full_fit.family.name))
    has_theta_test = any(added_variance_counts)
    return tabulate_likelihood_ratios(
        [_format_label(fit, has_theta_test) for fit in fits],
        np.array([len(fit.equation_solution.coordinates) for fit in fits]),
        np.array([fit.equation_solution.llf for fit in fits]),
        fits[0].nobs,
        added_variance_counts,
        [THETA_NOTE] * has_theta_test,
    )


def _list_part_fits(fit: Fit) -> list[Fit]:
    """Return the least-squares fit of each design of `fit`."""
    pairs = zip(fit.equation_fits, fit.equation_solution.part_fits, strict=False)
    return [replace(equation_fit, solution=solution) for equation_fit, solution in pairs]


def _format_label(fit: Fit, has_family: bool) -> str:
    """Return the formula of `fit`, then any zero part after a bar, as in R's pscl package."""
    label = fit.model_spec.formula
    for part in fit.model_spec.parts[1:]:
        label += f" | {' + '.join(term.label for term in part.terms) or '1'}"
    return f"{label} ({fit.family.name})" if has_family else label
