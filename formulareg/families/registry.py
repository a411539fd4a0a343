"""The families by name, and the validation of `family=` and `link=`."""

import math
from numbers import Real

from formulareg.advice import format_option_advice
from formulareg.errors import SettingError
from formulareg.families.binomial import Binomial
from formulareg.families.categorical import Multinomial, Ordinal
from formulareg.families.continuous import Gamma, Gaussian
from formulareg.families.counts import NegativeBinomial, Poisson
from formulareg.families.family import Family
from formulareg.families.multi_equation import MultiEquationFamily
from formulareg.families.quasi import QuasiBinomial, QuasiPoisson, Tweedie
from formulareg.messages import format_suggestion

FAMILIES: dict[str, type[Family]] = {
    family.name: family
    for family in (
        Binomial,
        Poisson,
        NegativeBinomial,
        Gamma,
        Gaussian,
        QuasiBinomial,
        QuasiPoisson,
        Tweedie,
        Ordinal,
        Multinomial,
    )
}
# The options that fit a family that other software names differently.
_OPTIONS_BY_FAMILY_ALIAS: dict[str, dict[str, object]] = {
    **{name: {"family": "binomial"} for name in ("logit", "logistic", "bernoulli")},
    **{name: {"family": "negative_binomial"} for name in ("negbin", "nb", "negativebinomial")},
    "probit": {"family": "binomial", "link": "probit"},
    **{name: {"family": "ordinal"} for name in ("ordered", "cumulative", "ologit", "polr")},
    "oprobit": {"family": "ordinal", "link": "probit"},
    **{name: {"family": "multinomial"} for name in ("categorical", "nominal", "mlogit")},
    **{
        name: {"family": "poisson", "zero_inflation": "~ 1"}
        for name in ("zip", "zero_inflated", "zero_inflated_poisson")
    },
    "zinb": {"family": "negative_binomial", "zero_inflation": "~ 1"},
    **{name: {"family": "poisson", "hurdle": "~ ."} for name in ("hurdle", "hurdle_poisson")},
    **{
        name: {"family": "tweedie", "power": 3}
        for name in ("inverse.gaussian", "inverse_gaussian", "inversegaussian")
    },
}


def resolve_family(name: object, link_name: str | None, power: object = None) -> Family:
    """Call `resolve_any_family`, for a solver that fits only one linear predictor."""
    family = resolve_any_family(name, link_name, power)
    if isinstance(family, MultiEquationFamily):
        raise SettingError(
            f"The {family.name} family cannot have a penalty, term selection, smooth terms or "
            f"random effects. Without them, use {format_option_advice(solver='glm', family=family.name)}."
        )
    return family


def resolve_any_family(name: object, link_name: str | None, power: object = None) -> Family:
    """Return the family `name` (case-insensitive) with the link `link_name`.

    A `link_name` of None selects the default link. Raises `SettingError` if the family is missing
    or unknown, or does not support the link or the variance `power`.
    """
    if (family_class := FAMILIES.get(name.lower() if isinstance(name, str) else "")) is None:
        display_name = name if isinstance(name, str) else type(name).__name__
        if options := _OPTIONS_BY_FAMILY_ALIAS.get(display_name.lower()):
            hint = f"Use {format_option_advice(**options)}."
        else:
            hint = format_suggestion("" if name is None else display_name, FAMILIES)
        problem = "family is required" if name is None else f"Unknown family {display_name!r}"
        raise SettingError(f"{problem}. {hint}")
    if link_name is not None and link_name not in family_class.supported_links:
        raise SettingError(
            f"The {family_class.name} family has no link {link_name!r}. "
            f"{format_suggestion(str(link_name), family_class.supported_links)}"
        )
    link_name = link_name or family_class.supported_links[0]
    if family_class is Tweedie:
        return Tweedie(link_name, _validate_power(power))
    if power is not None:
        raise SettingError(
            f"power={power!r} applies only to the tweedie family, not to {family_class.name}. "
            f"Omit it, or use {format_option_advice(family='tweedie')}."
        )
    return family_class(link_name)


def _validate_power(power: object) -> float:
    if isinstance(power, Real) and not isinstance(power, bool) and 1 <= float(power) < math.inf:
        return float(power)
    problem = (
        "The tweedie family requires power"
        if power is None
        else f"power must be a number, 1 or more, not {power!r}"
    )
    raise SettingError(
        f"{problem}. The variance is proportional to the mean to that power. For a positive "
        f"response with exact zeros, use a value between 1 and 2, such as {format_option_advice(power=1.5)}."
    )


def require_likelihood(name: object, purpose: str, hint: str) -> None:
    """Raise `SettingError`, ending in `hint`, if `name` is a family that has no likelihood."""
    if (family_class := FAMILIES.get(str(name).lower())) and not family_class.has_likelihood:
        raise SettingError(
            f"{purpose} requires a likelihood, but family={family_class.name!r} is fitted by "
            f"quasi-likelihood. {hint}"
        )


def resolve_family_or_gaussian(name: object, link_name: str | None, power: object = None) -> Family:
    """Call `resolve_family`, but return `Gaussian()` if all arguments are None."""
    is_unset = name is None and link_name is None and power is None
    return Gaussian() if is_unset else resolve_family(name, link_name, power)
