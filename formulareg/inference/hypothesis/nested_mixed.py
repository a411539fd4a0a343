"""Likelihood-ratio tests of nested mixed models, of which the smallest may have no random effects.

A negative binomial is a Poisson with a random factor, so its test against a Poisson is one of these.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd
from scipy import optimize, special

from formulareg.advice import format_call_advice
from formulareg.design.random_factors import RandomFactor
from formulareg.errors import DataError, SettingError
from formulareg.estimation.glmm.solution import GeneralizedMixedSolution
from formulareg.estimation.mixed.solution import MixedSolution
from formulareg.families.continuous import Gamma
from formulareg.families.counts import NegativeBinomial, Poisson
from formulareg.formula.terms import RandomEffectsTerm, format_variable_name
from formulareg.inference.hypothesis.anova import compute_nested_sum_sq
from formulareg.inference.variance_components import get_mixed_solution
from formulareg.model.fit import Fit
from formulareg.model.likelihoods import Likelihoods
from formulareg.resampling.refit import get_unpenalized_options
from formulareg.solvers import make_solver
from formulareg.type_aliases import FloatArray, IndexArray

THETA_NOTE = "The negative binomial adds a random factor of variance 1 / theta to the mean."
_PURPOSE = "Comparing fits"
_MAX_ZERO_STATISTIC = 1e-7  # the convergence error of two equal deviances


def build_mixed_anova_table(fits: Sequence[Fit]) -> pd.DataFrame:
    """Return a likelihood-ratio test of each fit against the previous one, sorted by size.

    The likelihoods are restricted if all mixed fits used REML and all fits have the same fixed
    effects. Otherwise the REML fits are refitted by maximum likelihood. Raises `SettingError` for a
    fit that has no likelihood, and `DataError` if the fits are not nested or differ in their data.
    """
    _check_likelihoods(fits)
    fits = sorted(fits, key=_count_parameters)
    added_variance_counts = [
        _count_added_variances(*pair) + _adds_theta(*pair) for pair in pairwise(fits)
    ]
    fixed_fits = list(map(_fit_fixed_effects, fits))
    for pair in pairwise(fixed_fits):
        compute_nested_sum_sq(*pair)  # verifies the rows, the response and the nesting
    uses_reml = [
        fit.solution.is_restricted for fit in fits if isinstance(fit.solution, MixedSolution)
    ]
    if (
        uses_reml
        and all(uses_reml)
        and len({fit.linearized_solution.rank for fit in fixed_fits}) == 1
    ):
        log_det = get_mixed_solution(fits[-1]).basis.log_det
        llfs = np.array([_compute_restricted_llf(fit, log_det) for fit in fits])
        notes = ["The fixed effects are the same, so the test compares the REML likelihoods."]
    else:
        llfs = np.array(list(map(_compute_maximum_llf, fits)))
        notes = ["The REML fits were refitted by maximum likelihood."] * any(uses_reml)
    labels = [fit.model_spec.formula for fit in fits]
    if has_both_count_families(fits):
        labels = [f"{label} ({fit.family.name})" for label, fit in zip(labels, fits, strict=True)]
        notes.insert(0, THETA_NOTE)
    counts = np.array(list(map(_count_parameters, fits)))
    return tabulate_likelihood_ratios(
        labels, counts, llfs, fits[0].nobs, added_variance_counts, notes
    )


def tabulate_likelihood_ratios(
    labels: list[str],
    counts: IndexArray,
    llfs: FloatArray,
    nobs: int,
    added_variance_counts: list[int],
    notes: list[str],
) -> pd.DataFrame:
    """Return the tests of successive models, from their parameter `counts` and their `llfs`.

    `added_variance_counts` has the number of variances that each test sets to zero.
    """
    dfs, statistics = np.diff(counts), 2 * np.diff(llfs)
    statistics[statistics < _MAX_ZERO_STATISTIC] = 0
    pvalues = list(map(_compute_pvalue, statistics, dfs, added_variance_counts, strict=True))
    columns = {
        "parameters": counts,
        "llf": llfs,
        "aic": 2 * counts - 2 * llfs,
        "bic": math.log(nobs) * counts - 2 * llfs,
        "df": np.r_[np.nan, dfs],
        "chi2": np.r_[np.nan, statistics],
        "pvalue": np.r_[np.nan, pvalues],
    }
    if 1 in added_variance_counts:
        notes.append(
            "A variance of zero is on the boundary, so the test of one variance uses an equal "
            "mixture of chi-squared distributions with df - 1 and df degrees of freedom."
        )
    if max(added_variance_counts) > 1:
        notes.append("A test of several variances ignores the boundary, so it is conservative.")
    table = pd.DataFrame(columns, labels)
    table.attrs["notes"] = notes
    return table


def has_both_count_families(fits: Sequence[Fit]) -> bool:
    """Return whether some of `fits` are Poisson, and all the others are negative binomial."""
    return {type(fit.family) for fit in fits} == {Poisson, NegativeBinomial}


def _adds_theta(reduced_fit: Fit, full_fit: Fit) -> bool:
    """Return whether only `full_fit` has theta. Raises `DataError` if only `reduced_fit` has it."""
    if len(reduced_fit.family.auxiliary_parameters) > len(full_fit.family.auxiliary_parameters):
        raise DataError(
            f"The negative binomial fit of {reduced_fit.model_spec.formula!r} is not nested in the "
            f"Poisson fit of {full_fit.model_spec.formula!r}. Give it all the terms of the Poisson fit."
        )
    return type(reduced_fit.family) is not type(full_fit.family)


def _check_likelihoods(fits: Sequence[Fit]) -> None:
    is_mixed = any(isinstance(fit.solution, MixedSolution) for fit in fits)
    for fit in fits:
        if isinstance(fit.solution, MixedSolution):
            continue
        formula = fit.model_spec.formula
        is_unpenalized = fit.is_linearized and not fit.linearized_solution.is_penalized
        if not (is_mixed or is_unpenalized):
            raise SettingError(
                "anova compares a Poisson with a negative binomial for fits of glm or mixed, not for "
                f"the {fit.method} fit of {formula!r}. Compare these by cross-validation."
            )
        if is_mixed and (
            not is_unpenalized or fit.model_spec.smooths or fit.model_spec.absorbed_effects
        ):
            raise SettingError(
                "anova compares a mixed model with fits of mixed, ols or glm that have no absorbed "
                f"fixed effects, not with the {fit.method} fit of {formula!r}. Compare these by "
                "cross-validation."
            )
        check_classical_covariance(fit)
    has_nested_families = len({type(fit.family) for fit in fits}) == 1 or has_both_count_families(
        fits
    )
    if not has_nested_families or len({fit.family.link for fit in fits}) > 1:
        raise SettingError(
            "Nested models must have the same family and link. Compare others by cross-validation."
        )
    solutions = [fit.solution for fit in fits]
    node_counts = {
        item.node_count for item in solutions if isinstance(item, GeneralizedMixedSolution)
    }
    if len(node_counts) > 1:
        raise SettingError(
            f"The fits have different values of quadrature, {sorted(node_counts)}, so their "
            "likelihoods are not comparable. Refit them with the same value."
        )
    check_fit_count(fits)


def check_classical_covariance(fit: Fit) -> None:
    """Raise `SettingError` if `fit` has robust errors, which a likelihood ratio would ignore."""
    if fit.robust_cov_type:
        raise SettingError(
            f"The fit of {fit.model_spec.formula!r} has robust standard errors, which a "
            "likelihood-ratio test does not use. Refit it with classical standard errors."
        )


def check_fit_count(fits: Sequence[Fit]) -> None:
    """Raise `SettingError` unless there are two or more `fits`."""
    if len(fits) < 2:
        raise SettingError(
            "anova compares two or more fits. For one fit, use its method "
            f"{format_call_advice('anova')}."
        )


def _count_parameters(fit: Fit) -> int:
    if isinstance(fit.solution, MixedSolution):
        return fit.solution.parameter_count
    family = fit.family
    rank = int(fit.linearized_solution.parameter_count)
    return rank + family.has_dispersion + len(family.auxiliary_parameters)


def _fit_fixed_effects(fit: Fit) -> Fit:
    """Return the ols or glm fit of the fixed effects of `fit`."""
    options, population_fit = get_unpenalized_options(fit), fit.population_fit
    solver = make_solver(str(options.pop("solver")), options)
    return replace(population_fit, solution=solver.solve(population_fit.build_problem(_PURPOSE)))


def _compute_maximum_llf(fit: Fit) -> float:
    """Return the maximum of the unrestricted log-likelihood of the model of `fit`."""
    if not isinstance(fit.solution, MixedSolution):
        if fit.family.is_gaussian_identity:
            return _compute_least_squares_llf(fit, fit.nobs)
        likelihoods = fit.statistics.likelihoods
        return (
            _maximize_gamma_llf(likelihoods) if isinstance(fit.family, Gamma) else likelihoods.llf
        )
    if fit.solution.is_restricted:
        solver = make_solver(fit.require_training_data(_PURPOSE).solver, {"reml": False})
        fit = replace(fit, solution=solver.solve(fit.build_problem(_PURPOSE)))
    return get_mixed_solution(fit).llf


def _maximize_gamma_llf(likelihoods: Likelihoods) -> float:
    """Return the log-likelihood at the best shape; `likelihoods.llf` is at 1 / mean deviance."""
    mean_deviance = likelihoods.deviance / likelihoods.total_weight

    def compute_mean_loss(shape: float) -> float:
        return float(special.gammaln(shape) - shape * (math.log(shape) - 1 - mean_deviance / 2))

    # The bounds follow from 1 / (2 x) < log(x) - digamma(x) < 1 / x.
    bounds = 1 / mean_deviance, 2 / mean_deviance
    optimum = optimize.minimize_scalar(compute_mean_loss, bounds=bounds)
    increase = max(compute_mean_loss(bounds[0]) - float(optimum.fun), 0.0)
    return likelihoods.llf + likelihoods.total_weight * increase


def _compute_restricted_llf(fit: Fit, log_det: float) -> float:
    """Return the restricted log-likelihood, for a coding in which log |X'WX| is `log_det`."""
    if isinstance(fit.solution, MixedSolution):
        return fit.solution.llf + (fit.solution.basis.log_det - log_det) / 2
    return _compute_least_squares_llf(fit, fit.linearized_solution.df_resid) - log_det / 2


def _compute_least_squares_llf(fit: Fit, df: float) -> float:
    """Return the Gaussian log-likelihood of `df` residuals, maximized over their variance."""
    sums = fit.statistics.residual_sums
    return (sums.log_weight_sum - df * (1 + math.log(2 * math.pi * sums.ssr / df))) / 2


def _compute_pvalue(statistic: float, df: int, added_variance_count: int) -> float:
    """Return P(T >= `statistic`), by the mixture of Stram and Lee (1994) if one variance is added."""
    if not df or not statistic:
        return 1.0 if df else math.nan
    pvalue = float(special.chdtrc(df, statistic))
    if added_variance_count != 1:
        return pvalue
    return (pvalue + (float(special.chdtrc(df - 1, statistic)) if df > 1 else 0.0)) / 2


def _count_added_variances(reduced_fit: Fit, full_fit: Fit) -> int:
    """Return the number of variances of `full_fit` that `reduced_fit` sets to zero.

    Raises `DataError` unless `full_fit` can give every covariance that `reduced_fit` can.
    """
    reduced_factors, full_factors = (
        fit.model_spec.random_factors for fit in (reduced_fit, full_fit)
    )
    added_count = sum(len(factor.effect_labels) for factor in full_factors)
    for factor in reduced_factors:
        same_factors = [other for other in full_factors if _has_same_groups(factor, other)]
        full_blocks = [block for other in same_factors for block in _iter_label_blocks(other)]
        if all(
            any(block <= other for other in full_blocks) for block in _iter_label_blocks(factor)
        ):
            added_count -= len(factor.effect_labels)
            continue
        for term in factor.terms:
            if not any(
                _is_spanned(term, other_term, other in same_factors, full_fit)
                for other in full_factors
                for other_term in other.terms
            ):
                raise DataError(
                    f"{reduced_fit.model_spec.formula!r} is not nested in "
                    f"{full_fit.model_spec.formula!r}, which lacks the term {term}."
                )
        # Effects of finer groups give a covariance of full rank, which is not on the boundary.
        added_count -= (
            len(factor.effect_labels)
            if same_factors
            else _count_split_effects(factor, full_factors)
        )
    return max(added_count, 0)


def _count_split_effects(factor: RandomFactor, full_factors: Sequence[RandomFactor]) -> int:
    """Return the number of effects of those `full_factors` whose groups `factor` subdivides."""
    names = _get_group_names(factor.terms[0])
    return sum(
        len(other.effect_labels)
        for other in full_factors
        if _get_group_names(other.terms[0]) < names
    )


def _iter_label_blocks(factor: RandomFactor) -> Iterator[set[str]]:
    return (set(factor.effect_labels[block]) for block in factor.blocks)


def _get_group_names(term: RandomEffectsTerm) -> set[str]:
    return set(map(format_variable_name, term.grouping_variables))


def _has_same_groups(first: RandomFactor, second: RandomFactor) -> bool:
    """Return whether the factors group the rows alike, as "class" and "class:school" may."""
    names, other_names = (_get_group_names(factor.terms[0]) for factor in (first, second))
    return (names <= other_names or names >= other_names) and len(first.key) == len(second.key)


def _is_spanned(
    term: RandomEffectsTerm, full_term: RandomEffectsTerm, has_same_groups: bool, full_fit: Fit
) -> bool:
    """Return whether `term` restricts the covariance of `full_term`, as (1 | g:f) does (f | g)."""
    names, full_names = _get_group_names(term), _get_group_names(full_term)
    if not full_term.is_correlated or not (has_same_groups or full_names < names):
        return False
    model_spec = full_fit.model_spec
    factor_keys = {model_spec.unwrap_factor(key).text.strip("`"): key for key in model_spec.factors}
    split_names = set() if has_same_groups else names - full_names
    if not split_names <= factor_keys.keys():
        return False
    split_keys = {factor_keys[name] for name in split_names}
    products, full_products = (
        [set(keys) for keys in (*[()] * item.intercept, *item.term_keys)]
        for item in (term, full_term)
    )
    # A product spans the margins that omit some of its factors.
    return all(
        any(
            product | split_keys <= other and other - product <= model_spec.factors.keys()
            for other in full_products
        )
        for product in products
    )
