"""The choice between count models with and without a zero part, by refitting them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import special

from formulareg.design.blocks import Block
from formulareg.design.survey_weights import scale_to_effective_size
from formulareg.estimation.multi_equation.solution import MultiEquationSolution
from formulareg.families.excess_zeros import Hurdle
from formulareg.inference.diagnostics.checks import (
    NOT_SIGNIFICANT_REASON,
    SIGNIFICANCE_LEVEL,
    Check,
    Remedy,
)
from formulareg.inference.diagnostics.glm_checks import DISPERSION_THRESHOLD
from formulareg.inference.diagnostics.remedies import RemedyAdvisor
from formulareg.model.fit import Fit
from formulareg.model.information_criteria import compute_information_criterion
from formulareg.resampling.refit import refit_on_common_rows
from formulareg.type_aliases import FloatArray

# The closest estimators that need no leverages, which a model with a zero part lacks.
_COV_TYPES_WITHOUT_LEVERAGE = {"HC2": "HC1", "HC3": "HC1", "CR2": "cluster"}


def get_zero_option(fit: Fit) -> str:
    """Return the name of the setting that holds the zero part of `fit`."""
    return "hurdle" if isinstance(fit.family, Hurdle) else "zero_inflation"


def find_zero_models(
    advisor: RemedyAdvisor, option_names: Sequence[str], rivals: Sequence[Remedy] = ()
) -> list[Remedy]:
    """Return the model with the lowest BIC for each of `option_names`, best first.

    The candidates have a constant zero part or the count part's terms, and may switch to the
    negative binomial. Each must have a lower AIC than the fit and the other remedies, `rivals`.
    """
    fit = advisor.fit
    if fit.method != "glm":
        return []
    compute_criterion = partial(
        compute_information_criterion, likelihood_scale=_compute_likelihood_scale(fit)
    )
    rival_fits = [fit, *filter(None, map(advisor.fit_remedy, rivals))]
    max_aic = min(compute_criterion(rival_fit, 2) for rival_fit in rival_fits)
    cov_type = _COV_TYPES_WITHOUT_LEVERAGE.get(fit.linearized_solution.cov_type)
    covariance_options = {"cov_type": cov_type} if cov_type else {}
    families = [{}] if fit.family.auxiliary_parameters else [{}, {"family": "negative_binomial"}]
    best_models = []
    for name in option_names:
        candidates = [
            Remedy(advisor.formula, {**family_options, name: zero_formula, **covariance_options})
            for family_options in families
            for zero_formula in ("~ 1", "~ .")
        ]
        models = [
            (compute_criterion(refit, math.log(fit.nobs)), remedy)
            for remedy in candidates
            if (refit := advisor.fit_remedy(remedy)) and compute_criterion(refit, 2) < max_aic
        ]
        best_models += sorted(models, key=_round_criterion)[:1]
    return [remedy for _, remedy in sorted(best_models, key=_round_criterion)]


def _round_criterion(model: tuple[float, Remedy]) -> float:
    """Return a sort key with which rounding error does not reorder equivalent models."""
    return round(model[0], 3)


def check_zero_part(advisor: RemedyAdvisor) -> Check:
    """Check that the fit has a lower AIC than the same model without its zero part."""
    make_check = partial(Check, "zero part", "AIC decrease")
    remedy = Remedy(advisor.formula, {get_zero_option(advisor.fit): None})
    if (plain_fit := advisor.fit_remedy(remedy)) is None:
        return make_check(np.nan, None, "no fit without it")
    if plain_fit.nobs != advisor.fit.nobs:  # a predictor of the zero part has missing values
        plain_fit = refit_on_common_rows([plain_fit, advisor.fit])[0]
    compute_criterion = partial(
        compute_information_criterion, likelihood_scale=_compute_likelihood_scale(advisor.fit)
    )
    if (decrease := compute_criterion(plain_fit, 2) - compute_criterion(advisor.fit, 2)) >= 0:
        return make_check(decrease, None, "it lowers AIC")
    finding = f"The zero part is not needed: without it, AIC is lower by {-decrease:,.1f}."
    check, remedies = make_check(decrease, None, "it raises AIC", -decrease, finding), [remedy]
    if zero_formula := (advisor.fit.settings or {}).get("zero_inflation"):
        # Zero inflation cannot fit too few zeros, but a hurdle can.
        hurdle = Remedy(advisor.formula, {"zero_inflation": None, "hurdle": zero_formula})
        penalty = math.log(plain_fit.nobs)
        hurdle_fit = advisor.fit_remedy(hurdle)
        if hurdle_fit and compute_criterion(hurdle_fit, penalty) < compute_criterion(
            plain_fit, penalty
        ):
            remedies.insert(0, hurdle)
    return advisor.attach_advice(check, remedies)


def check_count_overdispersion(advisor: RemedyAdvisor) -> Check:
    """Test a Poisson count part against the negative binomial, with the same zero part.

    The one-sided test is of the likelihood ratio, or for a robust fit a Wald test of 1 / theta.
    Robust errors are no remedy, because overdispersion biases the coefficients of these models.
    """
    fit, make_check = advisor.fit, partial(Check, "overdispersion", "variance ratio")
    if fit.equation_solution.family.constant_labels:
        return make_check(_compute_variance_ratio(fit), None, "theta is fitted")
    remedy = Remedy(advisor.formula, {"family": "negative_binomial"})
    if (refit := advisor.fit_remedy(remedy)) is None:
        return make_check(np.nan, None, "not estimable")
    solution, ratio = refit.equation_solution, _compute_variance_ratio(refit)
    z = math.sqrt(
        max(2 * (solution.llf - fit.equation_solution.llf), 0) * _compute_likelihood_scale(fit)
    )
    if solution.is_robust:
        # Where theta goes to 0 it has no standard error, and the likelihood ratio decides.
        z = float(np.fmin(z, 1 / solution.estimate_constants()[1, 0]))
    check = make_check(ratio, float(special.ndtr(-z)), NOT_SIGNIFICANT_REASON)
    if special.ndtr(-z) >= SIGNIFICANCE_LEVEL:
        return check
    if ratio < DISPERSION_THRESHOLD:
        return replace(check, reason=f"below {DISPERSION_THRESHOLD:g}")
    finding = (
        f"The count part is overdispersed: its variance is {ratio:.3g} times that of the poisson "
        "distribution, so the coefficients of both parts may be biased."
    )
    if isinstance(fit.family, Hurdle):
        finding = finding.replace("the coefficients of both parts", "its coefficients")
    check = replace(
        check, reason=f"above {DISPERSION_THRESHOLD:g}", size=ratio - 1, finding=finding
    )
    return advisor.attach_advice(check, [remedy])


def _compute_variance_ratio(fit: Fit) -> float:
    """Return the mean of 1 + mu / theta in a negative binomial count part, over positive counts."""
    task = partial(_sum_variance_ratios, fit.equation_solution)
    total, weight = fit.build_problem("diagnose()").reduce(task)
    return float(total / weight)


def _sum_variance_ratios(solution: MultiEquationSolution, block: Block) -> FloatArray:
    is_positive = block.response > 0
    ratios = 1 + np.exp(solution.evaluate_equations(block)[0, is_positive] - solution.constants[0])
    return np.array([ratios @ block.w[is_positive], block.w[is_positive].sum()])


def _compute_likelihood_scale(fit: Fit) -> float:
    """Return the factor that scales a robust fit's weights to their effective sample size, else 1."""
    design = fit.require_training_data("diagnose()").design
    if design.rows.weights is None or not fit.robust_cov_type:
        return 1.0
    scaled_rows = scale_to_effective_size(design).rows
    return scaled_rows.row_filter.weight_scale / design.rows.row_filter.weight_scale
