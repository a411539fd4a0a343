"""The scales on which marginal effects and means are reported: validation, names and transforms."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from formulareg.families.categorical import CategoricalFamily, Multinomial, Ordinal
from formulareg.families.family import Family
from formulareg.families.multi_equation import MultiEquationFamily
from formulareg.model.back_transform import (
    BackTransform,
    is_response_transformed,
    resolve_back_transform,
)
from formulareg.model.fit import Fit
from formulareg.type_aliases import FloatArray

LINK_SCALE_NAMES = {"logit": "log-odds", "cloglog": "complementary log-log", "sqrt": "square-root"}


def resolve_scale(fit: Fit, scale: str | None) -> BackTransform | None:
    """Validate `scale`, and return the back-transform of the response that it needs, if any.

    Raises `SettingError` for an unknown scale, for "link" without a family, and for "original" if
    the response cannot be back-transformed.
    """
    if scale == "link":
        fit.check_link_scale()
        return None
    if scale == "original" and (fit.family.has_trials or fit.has_equations):
        return None  # the means are already probabilities or counts
    return resolve_back_transform(fit.model_spec, scale)


def describe_scale(fit: Fit, scale: str | None) -> str | None:
    """Return a phrase such as "the log-odds scale" for `scale`, which is None or "link".

    The result is None if the model has only one scale, that of a data column.
    """
    family = fit.family
    if fit.has_equations:
        return _describe_equation_scale(fit, scale)
    if family.link_functions.is_identity and not is_response_transformed(fit.model_spec):
        return None
    if scale == "link" and not family.link_functions.is_identity:
        return f"the {LINK_SCALE_NAMES.get(family.link, family.link)} scale"
    return "the probability scale" if family.has_trials else f"the scale of {fit.response_label}"


def _describe_equation_scale(fit: Fit, scale: str | None) -> str:
    family = fit.family
    if scale != "link":
        if isinstance(family, CategoricalFamily):
            return "the probability scale"
        return f"the scale of the expected count of {fit.response_label}"
    if isinstance(family, Multinomial):
        return f"the scale of log-odds against {fit.response_label} = {family.levels[0]}"
    if isinstance(family, Ordinal):
        return f"the latent {LINK_SCALE_NAMES.get(family.link, family.link)} scale"
    return "the log scale in the count part, and the log-odds scale in the zero part"


def bound_intervals(table: pd.DataFrame, family: MultiEquationFamily) -> pd.DataFrame:
    """Return a `table` of means whose intervals are symmetric on the logit or log scale instead."""
    centers, derivatives = family.transform_means(table["mean"].to_numpy())
    half_widths = (table["upper"] - table["mean"]).to_numpy() * derivatives
    with np.errstate(over="ignore"):
        lower, upper = family.compute_mean(centers + np.outer([-1, 1], half_widths))
    return table.assign(lower=lower, upper=upper)


def apply_inverse_link(table: pd.DataFrame, family: Family) -> pd.DataFrame:
    """Return `table` with its estimates, standard errors and intervals on the response scale."""
    return _transform_table(
        table,
        family.compute_mean,
        family.link_functions.inverse_derivative,
        family.transform_interval,
    )


def apply_back_transform(table: pd.DataFrame, back_transform: BackTransform) -> pd.DataFrame:
    """Return `table` with its estimates, standard errors and intervals on the original scale."""
    return _transform_table(
        table,
        back_transform.invert_values,
        back_transform.differentiate_inverse,
        lambda _, bounds: np.sort(back_transform.invert_values(bounds), axis=0),
    )


def _transform_table(
    table: pd.DataFrame,
    transform: Callable[[FloatArray], FloatArray],
    differentiate: Callable[[FloatArray], FloatArray],
    transform_interval: Callable[[FloatArray, FloatArray], FloatArray],
) -> pd.DataFrame:
    """Transform the first column and the intervals, and the standard errors by the delta method."""
    values = table.iloc[:, 0].to_numpy()
    table = table.assign(**{table.columns[0]: transform(values)})
    if "se" in table:
        table["se"] *= np.abs(differentiate(values))
        bounds = table[["lower", "upper"]].to_numpy().T
        table[["lower", "upper"]] = transform_interval(values, bounds).T
    return table
