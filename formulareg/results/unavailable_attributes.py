"""Error messages for attributes that a result does not have, but other results do."""

from collections.abc import Iterable

from formulareg.advice import format_call_advice, format_option_advice
from formulareg.messages import format_list
from formulareg.migration_hints import ATTRIBUTE_HINTS, INSTRUMENTS_HINT
from formulareg.model.fit import Fit

_INFERENCE_ATTRIBUTES = (
    *("bse", "tvalues", "pvalues", "conf_int", "cov_params", "cov_type", "coef_table"),
    *("df_model", "df_resid", "rsquared_adj", "fvalue", "f_pvalue", "llf", "aic", "bic", "scale"),
    *("anova", "test", "influence", "test_outliers", "dfbetas", "to_statsmodels"),
    *("get_prediction", "get_influence", "test_pretrends"),
)
_COEFFICIENT_ATTRIBUTES = (
    "params",
    "aliased",
    "importance",
    "vif",
    "slopes",
    "means",
    "pairs",
    "bootstrap",
)
_INSTRUMENT_EXPLANATIONS = {
    name: explanation
    for names, explanation in {
        "llf aic bic estimate_boxcox": "Two-stage least squares maximizes no likelihood.",
        "ess shapley": "The sum of squares of two-stage least squares has no decomposition.",
        "influence get_influence test_outliers dfbetas": (
            "The deletion formulas of least squares do not hold for two-stage least squares. They "
            "do hold for each fit in first_stage."
        ),
        "to_statsmodels": "statsmodels has two-stage least squares only in its unsupported sandbox.",
    }.items()
    for name in names.split()
}


def explain_missing_attribute(name: str, fit: Fit, result_classes: Iterable[type]) -> str | None:
    """Return why the result of `fit` has no attribute `name`, or None if there is no hint.

    There is an explanation if one of `result_classes` has the attribute, or if it is a known
    attribute of the results of another package.
    """
    owner_classes = {cls for cls in result_classes if hasattr(cls, name)}
    if not owner_classes:
        return ATTRIBUTE_HINTS.get(name)
    if fit.model_spec.by_groups:
        return f"Select one group's model first: fit[key].{name}"
    if name == "thresholds":
        return f"Only an ordinal model has them: {format_option_advice(family='ordinal')}."
    if fit.has_equations:
        return _explain_for_equations(name)
    if name in _COEFFICIENT_ATTRIBUTES:
        return "It has no coefficients."
    if fit.model_spec.has_instruments and name in _INSTRUMENT_EXPLANATIONS:
        return _INSTRUMENT_EXPLANATIONS[name]
    if name in ("first_stage", "iv_tests"):
        return INSTRUMENTS_HINT
    is_mixed = fit.model_spec.random_factors and not fit.is_linearized
    if is_mixed and name == "to_statsmodels":
        if fit.is_generalized:
            return "The generalized mixed models of statsmodels are Bayesian approximations."
        return (
            "The mixed models of statsmodels have no Satterthwaite tests, weights or crossed random "
            "slopes, so they cannot represent the fit."
        )
    if name in _INFERENCE_ATTRIBUTES and not fit.is_linearized and not is_mixed:
        return (
            "Classical standard errors and tests are valid only for an unpenalized model whose "
            "terms were chosen in advance. Use cross_validate for prediction error, bootstrap for "
            "confidence intervals, or ols for tests."
        )
    owner_names = sorted(
        cls.__name__ for cls in owner_classes if owner_classes.isdisjoint(cls.__mro__[1:])
    )
    return f"It is an attribute of {format_list(owner_names)}."


def _explain_for_equations(name: str) -> str:
    """Return why an ordinal, multinomial, zero-inflated or hurdle fit has no attribute `name`."""
    model = "an ordinal, multinomial, zero-inflated or hurdle model"
    if name in ("influence", "get_influence", "test_outliers", "dfbetas") or "resid" in name:
        return (
            f"Leverages and scaled residuals are not computed for {model}. To check the fit, use "
            f"{format_call_advice('diagnose')}."
        )
    if name == "to_statsmodels":
        return "Only least-squares fits and GLMs with one equation can be exported."
    if name == "get_prediction":
        return f"Use {format_call_advice('predict', interval='confidence')}."
    return f"It does not apply to {model}."
