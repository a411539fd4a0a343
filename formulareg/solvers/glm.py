"""The solver for logistic, Poisson and other generalized linear models."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from formulareg.advice import format_call_advice, format_option_advice
from formulareg.design.survey_weights import has_survey_weights
from formulareg.errors import SettingError
from formulareg.estimation.covariance.sandwich import HC1, CovarianceEstimator, get_estimator
from formulareg.estimation.glm.bias_correction import (
    MAX_CORRECTED_FACTORS,
    estimate_bias,
    subtract_bias,
)
from formulareg.estimation.glm.irls import maximize_likelihood
from formulareg.estimation.glm.solution import GLMSolution, build_glm_solution
from formulareg.families.binomial import Binomial
from formulareg.families.categorical import CategoricalFamily
from formulareg.families.counts import NegativeBinomial, Poisson
from formulareg.families.excess_zeros import Hurdle, ZeroInflated
from formulareg.families.family import Family
from formulareg.families.multi_equation import MultiEquationFamily
from formulareg.families.registry import resolve_any_family
from formulareg.formula.terms import TermType
from formulareg.formula.tree import Formula
from formulareg.formula.zero_part import parse_zero_formula
from formulareg.solvers.declarations import DEFAULT_ACCEPTED_TERMS, build_fixed_effects_error
from formulareg.solvers.ols import COV_TYPE_HELP, CovarianceSettings
from formulareg.solvers.settings import FAMILY_HELP, LINK_HELP, POWER_HELP, check_boolean, setting
lazy from formulareg.estimation.glm.firth import FirthLikelihood
lazy from formulareg.estimation.multi_equation.fit import fit_equations
lazy from formulareg.estimation.multi_equation.scores import apply_estimator

if TYPE_CHECKING:
    from formulareg.estimation.multi_equation.solution import MultiEquationSolution
    from formulareg.estimation.problem import Problem

_SURVEY_WEIGHTS_NOTE = (
    "The weights of a {} response are not integers, so they are treated as survey weights, and "
    "the standard errors are robust (HC1)."
)


@dataclass(frozen=True)
class GLM(CovarianceSettings):
    """Generalized linear model, fitted by maximum likelihood.

    The response has the distribution `family`, and its mean mu satisfies link(mu) = b0 + x @ b. The
    estimates are computed by iteratively reweighted least squares. Ordinal, multinomial,
    zero-inflated and hurdle models have several equations, and are fitted by Newton's method.
    """

    cov_type: str | None = setting(None, COV_TYPE_HELP)
    family: str | None = setting(None, f"{FAMILY_HELP}; for categories, ordinal or multinomial")
    link: str | None = setting(None, LINK_HELP)
    bias_correction: bool | str = setting(
        "auto",
        "whether to correct the incidental parameter bias of a binomial model with fixed effects: "
        "true, false, or auto (if it exceeds half a standard error)",
    )
    power: float | None = setting(None, POWER_HELP)
    firth: bool = setting(
        False,
        "whether to maximize Firth's penalized likelihood, which keeps binomial estimates finite",
    )
    zero_inflation: str | None = setting(
        None, "the predictors of the log-odds of a structural zero in a count, as in '~ z' or '~ 1'"
    )
    hurdle: str | None = setting(
        None, "the predictors of the log-odds of a positive count in a hurdle model, as in '~ z'"
    )

    title: ClassVar[str] = "Generalized Linear Model"

    def __post_init__(self) -> None:
        super().__post_init__()
        family = self.resolve_family()
        check_boolean("firth", self.firth)
        if self.firth and not family.supports_firth:
            raise SettingError(
                "firth=True needs the binomial family with the logit, probit or cloglog link, not "
                f"{family.name} with the {family.link} link."
            )
        if isinstance(self.bias_correction, bool | np.bool_):
            object.__setattr__(self, "bias_correction", bool(self.bias_correction))
        elif isinstance(self.bias_correction, str) and self.bias_correction == "auto":
            object.__setattr__(self, "bias_correction", "auto")  # defaults are found by identity
        else:
            raise SettingError(
                f"bias_correction must be true, false or 'auto', not {self.bias_correction!r}."
            )

    def resolve_family(self) -> Family:
        """Return the family that the settings select, with any zero part."""
        family = resolve_any_family(self.family, self.link, self.power)
        if self.zero_inflation is None and self.hurdle is None:
            return family
        if self.zero_inflation is not None and self.hurdle is not None:
            raise SettingError("zero_inflation and hurdle are alternative models. Set only one.")
        name = "zero_inflation" if self.hurdle is None else "hurdle"
        if not isinstance(text := getattr(self, name), str):
            raise SettingError(
                f"{name} must be a formula, not {text!r}. Use {format_option_advice(**{name: '~ 1'})} "
                f"for a constant probability, or {format_option_advice(**{name: '~ .'})} for the "
                "terms of the count part."
            )
        if type(family) not in (Poisson, NegativeBinomial) or family.link != "log":
            raise SettingError(
                f"{name} needs the poisson or negative_binomial family with the log link, not "
                f"{family.name} with the {family.link} link."
            )
        assert isinstance(family, Poisson)
        return (ZeroInflated if self.hurdle is None else Hurdle)(count_family=family)

    @property
    def zero_formula(self) -> Formula | None:
        """The parsed `zero_inflation` or `hurdle`, if either is set."""
        text = self.zero_inflation if self.hurdle is None else self.hurdle
        return None if text is None else parse_zero_formula(text)

    @property
    def accepted_terms(self) -> frozenset[TermType]:
        """Fixed effects, unless the model has several equations."""
        has_equations = isinstance(self.resolve_family(), MultiEquationFamily)
        return frozenset() if has_equations else DEFAULT_ACCEPTED_TERMS

    def solve(self, problem: Problem) -> GLMSolution | MultiEquationSolution:
        """Fit `problem`. A 0/1 or categorical response with non-integer weights gets HC1 errors."""
        family = self.resolve_family()
        has_default_covariance = self.cov_type is None and self.cluster is None
        is_correctable = isinstance(family, Binomial) and self.bias_correction is not False
        factor_count = len(problem.design.model_spec.absorbed_effects) if is_correctable else 0
        if self.bias_correction is True and not 0 < factor_count <= MAX_CORRECTED_FACTORS:
            raise SettingError(
                "bias_correction=True needs a binomial model with one or two fixed effects, such as "
                f"y ~ x | firm. Use {format_option_advice(bias_correction='auto')}."
            )
        is_survey = bool(
            (has_default_covariance or factor_count)
            and (family.has_trials or isinstance(family, CategoricalFamily))
            and has_survey_weights(problem.design)
        )
        estimator, notes = get_estimator(self.resolved_cov_type, self.maxlags), []
        if has_default_covariance and is_survey and not family.has_dispersion:
            response_type = "0/1" if family.has_trials else "categorical"
            estimator, notes = HC1(), [_SURVEY_WEIGHTS_NOTE.format(response_type)]
        if isinstance(family, MultiEquationFamily):
            fitted = apply_estimator(estimator, problem, fit_equations(problem, family))
            return replace(fitted, notes=(*fitted.notes, *notes))
        if self.firth:
            return _fit_firth(problem, family, estimator, notes)
        result = maximize_likelihood(problem, family, not estimator.is_serial)
        is_corrected = False
        if factor_count:
            slope_bias = estimate_bias(problem, result, is_survey)
            if self.bias_correction is True or slope_bias.is_material:
                if is_corrected := factor_count <= MAX_CORRECTED_FACTORS:
                    result = subtract_bias(problem, result, slope_bias.bias)
                notes.append(_describe_correction(is_corrected))
        solution = build_glm_solution(problem, result, estimator)
        if is_corrected:
            facts = {**solution.facts, "Bias Correction": "analytical"}
            solution = replace(solution, facts=facts, tuned={"bias_correction": True})
        return replace(solution, notes=(*solution.notes, *notes)) if notes else solution


def _fit_firth(
    problem: Problem, family: Family, estimator: CovarianceEstimator, notes: list[str]
) -> GLMSolution:
    """Fit `problem` by Firth's method, and add `notes`. Raises `SettingError` for fixed effects."""
    if problem.design.model_spec.absorbed_effects:
        raise build_fixed_effects_error("Firth's method")
    solution = build_glm_solution(problem, FirthLikelihood(problem, family).maximize(), estimator)
    if not estimator.is_robust:
        notes = [
            "The coefficient table has Wald tests, which are unreliable near separation. "
            f"{format_call_advice('anova', type=2)} and {format_call_advice('conf_int', method='profile')} "
            "use the penalized likelihood."
        ]
    facts = {**solution.facts, "Penalty": "Firth"}
    return replace(solution, facts=facts, tuned={"firth": True}, notes=(*solution.notes, *notes))


def _describe_correction(is_corrected: bool) -> str:
    """Return the note for a fit whose bias was removed, or is material but cannot be removed."""
    if is_corrected:
        return (
            "The coefficients are corrected for incidental parameter bias (Fernández-Val and "
            "Weidner, 2016). For the maximum likelihood estimates, use "
            f"{format_option_advice(bias_correction=False)}."
        )
    return (
        "The incidental parameter bias of a coefficient may exceed half its standard error. It can "
        f"be corrected with at most {MAX_CORRECTED_FACTORS} fixed effects. Write those with few "
        "levels as terms."
    )
