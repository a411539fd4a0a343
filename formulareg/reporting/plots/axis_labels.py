"""Axis labels that name the scale of a model's predictions and effects."""

from formulareg.families.categorical import CategoricalFamily, Multinomial, Ordinal
from formulareg.families.excess_zeros import ExcessZeroFamily
from formulareg.model.fit import Fit
from formulareg.reporting.scales import describe_zero_event, get_link_scale_name


def format_mean_label(fit: Fit, noun: str = "Predicted probability") -> str:
    """Return the label of the mean response, such as "Predicted probability of default = Yes"."""
    if isinstance(fit.family, CategoricalFamily):  # The legend or the title names the level.
        return noun
    return f"{noun} of {_describe_event(fit)}" if fit.family.has_trials else fit.response_label


def format_link_label(fit: Fit) -> str:
    """Return the label of the linear predictor, such as "log-odds of default = Yes"."""
    if fit.family.link_functions.is_identity:
        return fit.response_label
    if isinstance(fit.family, Ordinal):
        return f"latent {fit.response_label}{format_link_suffix(fit)}"
    if isinstance(fit.family, Multinomial):
        return f"log-odds against {fit.response_label} = {fit.family.levels[0]}"
    if fit.family.link == "logit":
        return f"log-odds of {_describe_event(fit)}"
    return f"{_describe_event(fit)}{format_link_suffix(fit)}"


def format_part_label(fit: Fit, part_index: int) -> str:
    """Return the label of the linear predictor of the count part (index 0) or the zero part."""
    assert isinstance(fit.family, ExcessZeroFamily)
    if part_index:
        return f"log-odds of {describe_zero_event(fit.family)}"
    return f"{fit.response_label}{format_link_suffix(fit)}"


def format_link_suffix(fit: Fit) -> str:
    """Return a suffix such as " (log-odds scale)", which is empty for the identity link."""
    scale_name = get_link_scale_name(fit)
    return f" ({scale_name} scale)" if scale_name else ""


def _describe_event(fit: Fit) -> str:
    return fit.model_spec.response_type.describe_event(fit.response_label)
