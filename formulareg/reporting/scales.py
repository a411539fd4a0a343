"""The names of the scales on which a model's coefficients and effects are reported."""

import math

from formulareg.errors import SettingError
from formulareg.families.categorical import Multinomial, Ordinal
from formulareg.families.excess_zeros import ExcessZeroFamily, Hurdle
from formulareg.messages import truncate_middle
from formulareg.model.back_transform import BackTransform
from formulareg.model.fit import Fit
lazy from formulareg.inference.marginal.scales import LINK_SCALE_NAMES

_LINK_RATIOS = {"logit": "odds ratio", "cloglog": "hazard ratio"}


def get_link_scale_name(fit: Fit) -> str | None:
    """Return the scale of the linear predictor, such as "log-odds"; None for the identity link."""
    link = fit.family.link
    return None if link == "identity" else LINK_SCALE_NAMES.get(link, link)


def get_ratio_name(fit: Fit, model_name: str = "this model") -> str:
    """Return what an exponentiated coefficient of `fit` is, such as "odds ratio".

    Raise `SettingError`, citing `model_name`, unless the linear predictor is a natural logarithm.
    """
    family = fit.family
    if family.link in _LINK_RATIOS:
        return _LINK_RATIOS[family.link]
    if family.link == "log":
        if family.has_trials:
            return "risk ratio"
        return "rate ratio" if family.is_count else "mean ratio"
    back_transform = BackTransform.from_model_spec(fit.model_spec)
    if family.link == "identity" and back_transform and back_transform.base == math.e:
        return "ratio"
    raise SettingError(
        "exponentiate needs a logit, log or cloglog link, or a response that is a natural "
        f"logarithm, but {model_name} has the {family.link} link and the response "
        f"{fit.response_label}. Omit exponentiate."
    )


def describe_exponentiated_estimates(fit: Fit) -> str:
    """Return a note that says what the exponentiated coefficients of `fit` are."""
    ratio_name = get_ratio_name(fit)
    meaning = f"{ratio_name}s"
    if fit.family.link == "identity":
        location = "geometric means" if fit.solution.estimates_mean else "fitted values"
        meaning = f"ratios of {location}"
    baseline = " The intercept is the baseline, not a ratio." if fit.model_spec.intercept else ""
    return f"The estimates are exponentiated coefficients, which are {meaning}.{baseline}"


def describe_rsquared(fit: Fit) -> str:
    """Return a noun phrase for what the R² of `fit` is."""
    if fit.has_equations:
        return "McFadden's pseudo R-squared"
    return "the proportion of deviance explained" if fit.is_generalized else "R-squared"


def describe_zero_event(family: ExcessZeroFamily) -> str:
    """Return the event whose log-odds the zero part of `family` models."""
    return "a positive count" if isinstance(family, Hurdle) else "a structural zero"


def describe_equation_estimates(fit: Fit, exponentiate: bool) -> str:
    """Return the note that says what the coefficients of a model with several equations measure."""
    family, response = fit.family, fit.response_label
    if isinstance(family, ExcessZeroFamily):
        event = describe_zero_event(family)
        if exponentiate:
            return (
                f"The count part has rate ratios, and the zero part has odds ratios of {event}. "
                "An intercept is the baseline, not a ratio."
            )
        return f"The count part is on the log scale. The zero part is the log-odds of {event}."
    if isinstance(family, Multinomial):
        scale = "odds ratios" if exponentiate else "log-odds"
        return f"The estimates are {scale} of each level against {response} = {family.levels[0]}."
    assert isinstance(family, Ordinal)
    order = truncate_middle(" < ".join(map(str, family.levels)), 120)
    if exponentiate:
        return f"The estimates are {get_ratio_name(fit)}s; those above 1 favor later levels of {order}."
    return (
        f"The levels are in the order {order}, and a positive coefficient favors later levels: "
        f"{family.link}(P(response <= level)) = threshold - linear predictor."
    )
