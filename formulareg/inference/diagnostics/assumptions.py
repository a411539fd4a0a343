"""The assumption checks that apply to a fit, each with the remedies to try."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from operator import methodcaller

from formulareg.advice import format_call_advice
from formulareg.design.spec.smooth_terms import list_smooth_terms
from formulareg.estimation.covariance.linearized_solution import OLSSolution
from formulareg.estimation.covariance.sandwich import compute_default_max_lag
from formulareg.families.categorical import Ordinal
from formulareg.formula import editing
from formulareg.inference.diagnostics.basis_dimension import check_basis_dimension
from formulareg.inference.diagnostics.checker import AssumptionChecker
from formulareg.inference.diagnostics.checker_factory import make_checker
from formulareg.inference.diagnostics.checks import Check, Remedy
from formulareg.inference.diagnostics.clustering import (
    MIN_RELIABLE_CLUSTERS,
    Grouping,
    check_cluster_count,
    check_single_cluster,
    has_clustered_errors,
)
from formulareg.inference.diagnostics.collinearity import check_multicollinearity
from formulareg.inference.diagnostics.equation_checks import EquationChecker
from formulareg.inference.diagnostics.glm_checks import CountChecker, suggest_family
from formulareg.inference.diagnostics.glmm_checks import (
    REFERENCE_NODE_COUNT,
    GeneralizedMixedChecker,
)
from formulareg.inference.diagnostics.instrument_checks import InstrumentChecker
from formulareg.inference.diagnostics.linear_checks import LinearChecker
from formulareg.inference.diagnostics.mixed_checks import MixedChecker
from formulareg.inference.diagnostics.proportional_odds import check_proportional_odds
from formulareg.inference.diagnostics.remedies import RemedyAdvisor
from formulareg.inference.diagnostics.residual_sample import is_mixed_fit
from formulareg.inference.diagnostics.zero_models import (
    check_count_overdispersion,
    check_zero_part,
    find_zero_models,
)
from formulareg.model.fit import Fit

# For each family that `suggest_family` returns: the response, and what least squares can predict.
_RESPONSE_DESCRIPTIONS = {
    "binomial": ("binary", "probabilities outside 0 to 1"),
    "poisson": ("a count", "negative counts"),
}


def run_assumption_checks(fit: Fit, base_options: Mapping[str, object]) -> tuple[Check, ...]:
    """Run the checks that apply to `fit`, and attach remedies to those that fail.

    This requires the training data, and each failed check may refit the model several times. See
    `RemedyAdvisor` for `base_options`.
    """
    advisor = RemedyAdvisor(make_checker(fit), base_options)
    is_gaussian = fit.family.is_gaussian_identity
    if isinstance(checker := advisor.checker, InstrumentChecker):
        return (
            checker.check_instrument_strength(),
            checker.check_overidentification(),
            *_iter_error_checks(advisor),
            *_iter_clustering_checks(advisor),
            *_iter_cluster_count_checks(advisor),
        )
    if isinstance(checker, EquationChecker):
        return (
            *_iter_equation_checks(advisor),
            *_iter_clustering_checks(advisor),
            *_iter_cluster_count_checks(advisor),
        )
    return (
        *_iter_formula_checks(advisor),
        *(_iter_error_checks(advisor) if is_gaussian else _iter_count_checks(advisor)),
        *_iter_clustering_checks(advisor),
        *_iter_cluster_count_checks(advisor),
        *_iter_random_effect_checks(advisor),
        *_iter_response_checks(advisor),
        *_iter_outlier_checks(advisor),
    )


def _advise_plots(*plot_kinds: str) -> list[str]:
    return [format_call_advice("plot", plot_kind) for plot_kind in plot_kinds]


def _is_robust_regression(fit: Fit) -> bool:
    """Return whether `fit` has standard errors that do not come from least squares."""
    return fit.estimates is not None and not (fit.has_cov_type or is_mixed_fit(fit))


def _check_multicollinearity(checker: AssumptionChecker) -> Check:
    return check_multicollinearity(checker.fit.statistics.variance_inflation)


def _iter_formula_checks(advisor: RemedyAdvisor) -> Iterator[Check]:
    fit = advisor.fit
    if fit.estimates is not None:  # without standard errors there is no variance to inflate
        yield advisor.run_check(
            _check_multicollinearity, [format_call_advice("vif")], advisor.suggest_term_removals()
        )
    yield advisor.run_check(
        methodcaller("check_nonlinearity"),
        _advise_plots("partial" if fit.has_coefficients else "residuals"),
        advisor.suggest_powers(),
        advisor.suggest_smooths(),
        advisor.suggest_larger_bases(),
        advisor.suggest_interactions(),
        () if advisor.checker.formula_checker else advisor.suggest_default_settings(),
        advisor.suggest_response_transforms(),
    )
    if any(smooth_term.smooth for smooth_term in list_smooth_terms(fit.model_spec)):
        yield advisor.run_check(
            check_basis_dimension, _advise_plots("smooths"), advisor.suggest_more_knots()
        )


def _iter_equation_checks(advisor: RemedyAdvisor) -> Iterator[Check]:
    family = advisor.fit.family
    yield advisor.run_check(methodcaller("check_multicollinearity"), [format_call_advice("vif")])
    # A robust fit has only Wald tests.
    test_advice = [] if advisor.fit.robust_cov_type else [format_call_advice("anova", type=2)]
    yield advisor.run_check(methodcaller("check_separation"), test_advice)
    yield advisor.run_check(methodcaller("check_event_counts"), test_advice)
    yield advisor.run_check(
        methodcaller("check_nonlinearity"), _advise_plots("fit"), advisor.suggest_equation_powers()
    )
    if isinstance(family, Ordinal):
        link_options = {} if family.link == "logit" else {"link": None}
        yield advisor.run_check(
            lambda checker: check_proportional_odds(checker.fit),
            (),
            advisor.suggest_options(family="multinomial", **link_options),
        )
    elif family.is_count:
        yield check_count_overdispersion(advisor)
        yield check_zero_part(advisor)


def _iter_error_checks(advisor: RemedyAdvisor) -> Iterator[Check]:
    fit = advisor.fit
    yield advisor.run_check(
        methodcaller("check_heteroscedasticity"),
        _advise_plots("scale_location"),
        advisor.suggest_robust_errors("HC3"),
        advisor.suggest_response_transforms(),
    )
    if not _is_robust_regression(fit):
        yield advisor.run_check(
            methodcaller("check_normality"),
            _advise_plots("qq"),
            advisor.suggest_response_transforms(),
        )
    check = advisor.run_check(
        methodcaller("check_autocorrelation"),
        _advise_plots("acf"),
        *_list_autocorrelation_remedies(advisor),
        advisor.suggest_random_slopes() if is_mixed_fit(fit) else (),
    )
    if fit.options.time is None and any("maxlags" in remedy.options for remedy in check.remedies):
        check = replace(check, finding=f"{check.finding} HAC errors need rows in time order.")
    yield check


def _list_autocorrelation_remedies(advisor: RemedyAdvisor) -> list[Iterator[Remedy]]:
    """Return clusters for repeated measures, HAC errors for a time series, and both for a panel."""
    fit, checker = advisor.fit, advisor.checker
    if not checker.check_autocorrelation().finding:
        return []
    unit_count = fit.require_training_data("diagnose()").design.panel_unit_count
    max_lag = compute_default_max_lag(fit.nobs // unit_count)
    hac_remedies = advisor.suggest_options(cov_type="HAC", maxlags=max_lag)
    units = [
        grouping
        for grouping in checker.groupings
        if grouping.name in (fit.options.panel or ())
        or (grouping.is_contiguous and grouping.is_in_model)
    ]
    if checker.check_clustering().finding:
        units = [*filter(None, [checker.correlated_grouping])]
    unit = max(units, key=lambda grouping: grouping.level_count, default=None)
    if not (unit_remedies := [*chain(*_list_clustering_remedies(advisor, unit))]):
        return [hac_remedies]
    return [iter(unit_remedies), *([hac_remedies] if fit.options.time else [])]


def _iter_count_checks(advisor: RemedyAdvisor) -> Iterator[Check]:
    family = advisor.fit.family
    if not isinstance(advisor.checker.formula_checker or advisor.checker, CountChecker):
        return
    has_fixed_variance = not (family.has_dispersion or family.auxiliary_parameters)
    family_remedies: list[Remedy] = []
    if family.is_count and has_fixed_variance:  # not every solver has the negative binomial
        family_remedies += advisor.suggest_options(family="negative_binomial")
        family_remedies += advisor.suggest_options(solver="glm", family="negative_binomial")
    if has_fixed_variance:
        is_mixed = is_mixed_fit(advisor.fit)
        check = advisor.run_check(
            lambda checker: _get_count_checker(checker).check_overdispersion(),
            _advise_plots("qq"),
            family_remedies,
            advisor.suggest_observation_effect()
            if is_mixed
            else advisor.suggest_robust_errors("HC1"),
            [] if is_mixed else advisor.suggest_options(family=f"quasi{family.name}"),
        )
        if is_mixed and check.finding and not check.remedies:
            hint = "Add a column that numbers the rows, and a random intercept for it."
            check = replace(check, finding=f"{check.finding} {hint}")
        yield check
    if family.is_count and family.has_likelihood:
        yield _check_zero_count(advisor, family_remedies)


def _check_zero_count(advisor: RemedyAdvisor, family_remedies: list[Remedy]) -> Check:
    """Return the check of excess zeros, or that of too few zeros if a hurdle is a remedy for it."""
    deficit_check = _get_count_checker(advisor.checker).check_zero_deficit()
    if deficit_check.finding and (remedies := find_zero_models(advisor, ["hurdle"])):
        return advisor.attach_advice(deficit_check, remedies)
    check = advisor.run_check(
        lambda checker: _get_count_checker(checker).check_excess_zeros(), (), family_remedies
    )
    if not check.finding:
        return check
    if remedies := find_zero_models(advisor, ["zero_inflation", "hurdle"], check.remedies):
        return advisor.attach_advice(check, remedies)
    if check.remedies:
        return check
    terms = advisor.formula_terms
    formula = editing.replace_response(terms, f"I({terms.formula.response_text} > 0)")
    remedies = advisor.select_fittable([Remedy(formula, {"family": "binomial"})])
    check = replace(check, finding=f"{check.finding} Model the zeros separately.")
    return advisor.attach_advice(check, remedies, _advise_plots("histogram"))


def _get_count_checker(checker: AssumptionChecker) -> CountChecker:
    count_checker = checker.formula_checker or checker
    assert isinstance(count_checker, CountChecker)
    return count_checker


def _iter_clustering_checks(advisor: RemedyAdvisor) -> Iterator[Check]:
    if (grouping := advisor.checker.correlated_grouping) is not None:
        yield advisor.run_check(
            partial(_check_clustering, grouping),
            [format_call_advice("plot", "residuals", grouping.name)],
            *_list_clustering_remedies(advisor, grouping),
        )


def _iter_cluster_count_checks(advisor: RemedyAdvisor) -> Iterator[Check]:
    fit = advisor.fit
    if check := check_single_cluster(fit):
        yield check
    cluster_names = fit.require_training_data("diagnose()").bound_formula.get_key_columns("cluster")
    if has_clustered_errors(fit) and len(cluster_names) == 1:
        yield advisor.run_check(
            lambda checker: check_cluster_count(checker.fit),
            (),
            () if fit.has_equations else advisor.suggest_options(cov_type="CR2"),
        )


def _check_clustering(grouping: Grouping, checker: AssumptionChecker) -> Check:
    """Run the clustering check, which passes if `grouping` has gained a random effect.

    That effect can make the correlation within a crossed factor larger, which is another finding.
    """
    check, groupings = checker.check_clustering(), checker.groupings
    is_modeled = any(other.name == grouping.name and other.is_in_model for other in groupings)
    is_random = is_modeled and not grouping.is_in_model and is_mixed_fit(checker.fit)
    return replace(check, finding="") if is_random else check


def _list_clustering_remedies(
    advisor: RemedyAdvisor, grouping: Grouping | None
) -> list[Iterator[Remedy]]:
    """Return clustered errors and a random intercept, which is first with few levels."""
    remedies = [advisor.suggest_factor(grouping), advisor.suggest_clusters(grouping)]
    has_many_levels = grouping is not None and grouping.level_count >= MIN_RELIABLE_CLUSTERS
    remedies.insert(len(remedies) * has_many_levels, advisor.suggest_random_intercept(grouping))
    return remedies


def _iter_random_effect_checks(advisor: RemedyAdvisor) -> Iterator[Check]:
    if isinstance(advisor.checker, MixedChecker):
        yield advisor.run_check(
            methodcaller("check_random_slopes"),
            _advise_plots("fit"),
            advisor.suggest_random_slopes(),
        )
    if isinstance(checker := advisor.checker, GeneralizedMixedChecker):
        # Its modes are not normal even if the effects are, so their normality is not checked.
        if checker.can_use_quadrature:
            check = checker.check_laplace_approximation()
            remedies = advisor.suggest_options(quadrature=REFERENCE_NODE_COUNT)
            yield advisor.attach_advice(check, remedies if check.finding else ())
    elif isinstance(checker, MixedChecker):
        yield advisor.run_check(
            methodcaller("check_random_effect_normality"),
            _advise_plots("random_effects_qq"),
            advisor.suggest_response_transforms(),
        )


def _iter_response_checks(advisor: RemedyAdvisor) -> Iterator[Check]:
    """Yield a failed check if least squares has a binary or count response that a GLM can fit."""
    fit = advisor.fit
    if not fit.family.is_gaussian_identity or not (family := suggest_family(advisor.checker)):
        return
    solver_options = {} if "family" in (fit.settings or {}) else {"solver": "glm"}
    if remedies := advisor.select_fittable(
        advisor.suggest_options(**solver_options, family=family)
    ):
        response, predictions = _RESPONSE_DESCRIPTIONS[family]
        finding = f"The response is {response}, and least squares can predict {predictions}."
        mean = float(fit.statistics.response_moments.means[-1])
        check = Check("response type", "mean", mean, None, response, 1.0, finding)
        yield advisor.attach_advice(check, remedies)


def _iter_outlier_checks(advisor: RemedyAdvisor) -> Iterator[Check]:
    fit, checker = advisor.fit, advisor.checker
    if not isinstance(checker, LinearChecker):
        if fit.family.is_gaussian_identity and not _is_robust_regression(fit):
            yield advisor.run_check(methodcaller("check_outliers"), _advise_plots("residuals"))
        return
    if (check := checker.check_outliers()).finding:
        # Huber regression is robust to outliers in the response, but not to high-leverage rows.
        needs_huber = checker.has_influential_outlier and isinstance(fit.solution, OLSSolution)
        candidates = advisor.suggest_options(solver="huber") if needs_huber else ()
        plot_advice = _advise_plots("leverage") if not advisor.base_options else []
        check = advisor.attach_advice(check, advisor.select_fittable(candidates), plot_advice)
    yield check
