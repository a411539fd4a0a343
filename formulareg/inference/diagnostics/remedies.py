"""The search for remedies of failed assumption checks, each verified by refitting the model."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations, islice
from numbers import Real

import numpy as np

from formulareg.advice import format_refit_advice
from formulareg.design.spec.marginal_terms import list_containing_terms
from formulareg.design.term_columns import Term
from formulareg.errors import FormulaRegError
from formulareg.formula import editing
from formulareg.formula.editing import update_formula
from formulareg.formula.expansion import expand_formula
from formulareg.formula.tree import Name, quote_name
from formulareg.inference.diagnostics.basis_dimension import (
    check_basis_dimension,
    find_worst_smooth,
)
from formulareg.inference.diagnostics.checker import AssumptionChecker
from formulareg.inference.diagnostics.checker_factory import make_checker
from formulareg.inference.diagnostics.checks import Check, Remedy
from formulareg.inference.diagnostics.clustering import (
    MIN_RELIABLE_CLUSTERS,
    Grouping,
    list_single_cluster_coefficients,
)
from formulareg.inference.diagnostics.equation_checks import EquationChecker
from formulareg.inference.diagnostics.glmm_checks import GeneralizedMixedChecker
from formulareg.inference.diagnostics.linear_checks import LinearChecker
from formulareg.inference.diagnostics.mixed_checks import MixedChecker
from formulareg.messages import format_list
from formulareg.model.fit import Fit
from formulareg.resampling.refit import get_unpenalized_options, refit_model
from formulareg.solvers import get_setting_fields

# A remedy that leaves a check failing must reduce its effect size below this fraction.
_MAX_REMAINING_EFFECT_RATIO = 0.75
_MAX_REMEDIES = 2  # Reported per check.
_MAX_CANDIDATES = 4  # Evaluated per type of remedy.
_MAX_INTERACTION_COLUMNS = 30
_MAX_FORMULA_LENGTH = 50  # A longer one is shown as an update, so that it fits on a line.
_MIN_CLUSTERS = 10  # With fewer, a factor is preferred to clustered errors.

type CheckFunction = Callable[[AssumptionChecker], Check]


class RemedyAdvisor:
    """Runner of assumption checks that searches for remedies by refitting, and caches the refits.

    Each `suggest_*` method returns an iterator of candidates of one type, simplest first.

    Attributes
    ----------
    base_options : mapping
        Options that every reported remedy includes. They are needed if the user's result is not
        the checked fit, and turn the former into the latter.
    """

    def __init__(self, checker: AssumptionChecker, base_options: Mapping[str, object]) -> None:
        self.checker, self.fit, self.base_options = checker, checker.fit, base_options
        self.formula = self.fit.model_spec.formula
        self.formula_terms = self.fit.model_spec.original_terms
        self._cached_checkers: dict[str, AssumptionChecker | None] = {}

    def run_check(
        self,
        check_function: CheckFunction,
        fallback_advice: Sequence[str],
        *candidate_lists: Iterable[Remedy],
    ) -> Check:
        """Run `check_function` on the fit and, if the check fails, attach remedies and advice.

        Each of `candidate_lists` contributes its first effective remedy, up to `_MAX_REMEDIES` in
        total. `fallback_advice` is used if none is effective.
        """
        if not (check := check_function(self.checker)).finding:
            return check
        effective_remedies = (
            self._find_effective_remedy(check, check_function, candidates)
            for candidates in candidate_lists
        )
        remedies = list(islice(filter(None, effective_remedies), _MAX_REMEDIES))
        check, remedies = self._filter_cluster_remedies(check, remedies)
        return self.attach_advice(check, remedies, () if remedies else fallback_advice)

    def _filter_cluster_remedies(
        self, check: Check, remedies: list[Remedy]
    ) -> tuple[Check, list[Remedy]]:
        """Name in the finding any slopes that clustered `remedies` leave without a standard error.

        A remedy that leaves every slope without one is dropped.
        """
        kept_remedies, undefined_labels = [], list[str]()
        for remedy in remedies:
            is_clustered = "cluster" in remedy.options or remedy.options.get("cov_type") == "CR2"
            refit = self.fit_remedy(remedy) if is_clustered else None
            if refit is not None and (labels := list_single_cluster_coefficients(refit)):
                undefined_labels = labels
                if np.isnan(refit.standard_errors[refit.model_spec.intercept :]).all():
                    continue
            kept_remedies.append(remedy)
        if undefined_labels:
            caveat = (
                "Neither ordinary clustered errors nor CR2 can test "
                f"{format_list(undefined_labels, limit=3)}, which only one cluster determines."
            )
            check = replace(check, finding=f"{check.finding} {caveat}")
        return check, kept_remedies

    def attach_advice(
        self, check: Check, remedies: Iterable[Remedy], further_advice: Sequence[str] = ()
    ) -> Check:
        """Return `check` with `remedies`, and as its advice their refits and `further_advice`."""
        remedies = [
            Remedy(remedy.formula, {**self.base_options, **remedy.options}) for remedy in remedies
        ]
        advice = (*map(self._format_remedy, remedies), *further_advice)
        return replace(check, advice=advice, remedies=tuple(remedies))

    def _format_remedy(self, remedy: Remedy) -> str:
        formula: str | None = remedy.formula
        if not self.base_options and remedy.formula == self.formula:
            formula = None
        elif not self.base_options and len(remedy.formula) > _MAX_FORMULA_LENGTH:
            dot_columns = self.fit.model_spec.dot_columns
            update = editing.format_update(self.formula_terms, remedy.formula, dot_columns)
            new_terms = expand_formula(remedy.formula, dot_columns, allow_unencoded_terms=True)
            old_effects, new_effects = (
                list(map(str, terms.random_effects)) for terms in (self.formula_terms, new_terms)
            )
            update += "".join(f" - {effect}" for effect in old_effects if effect not in new_effects)
            update += "".join(f" + {effect}" for effect in new_effects if effect not in old_effects)
            formula = min(remedy.formula, update, key=len)
        return format_refit_advice(formula, **remedy.options)

    def select_fittable(self, candidates: Iterable[Remedy]) -> list[Remedy]:
        """Return the `candidates` that can be fitted, whatever their effect on a check."""
        return [remedy for remedy in candidates if self._refit_with_remedy(remedy) is not None]

    def fit_remedy(self, remedy: Remedy) -> Fit | None:
        """Return the model refitted with `remedy`, or None if the refit fails."""
        checker = self._refit_with_remedy(remedy)
        return None if checker is None else checker.fit

    def _find_effective_remedy(
        self, check: Check, check_function: CheckFunction, candidates: Iterable[Remedy]
    ) -> Remedy | None:
        """Return the first candidate whose refit passes `check` or clearly improves it, or None."""
        for remedy in islice(candidates, _MAX_CANDIDATES):
            if (checker := self._refit_with_remedy(remedy)) is not None:
                refitted_check = check_function(checker)
                is_smaller = (
                    refitted_check.size < _MAX_REMAINING_EFFECT_RATIO * check.size
                    and refitted_check.value < check.value
                )
                if is_smaller or not refitted_check.finding:
                    return remedy
        return None

    def _refit_with_remedy(self, remedy: Remedy) -> AssumptionChecker | None:
        """Return a checker for the model refitted with `remedy`, or None if the refit fails."""
        if (key := repr(remedy)) not in self._cached_checkers:
            try:
                self._cached_checkers[key] = make_checker(
                    refit_model(self.fit, {"formula": remedy.formula, **remedy.options})
                )
            except FormulaRegError:  # For example, log(y) where y has zeros.
                self._cached_checkers[key] = None
        return self._cached_checkers[key]

    def suggest_options(self, **options: object) -> Iterator[Remedy]:
        """Yield the model with `options`."""
        yield Remedy(self.formula, options)

    def suggest_default_settings(self) -> Iterator[Remedy]:
        """Yield models that leave one numeric setting, such as a span, to the solver's tuning."""
        solver = self.fit.require_training_data("diagnose()").solver
        for name, field in get_setting_fields(solver).items():
            if field.default is None and isinstance(getattr(solver, name), Real):
                yield from self.suggest_options(**{name: None})

    def suggest_clusters(self, grouping: Grouping | None) -> Iterator[Remedy]:
        """Yield the model with errors clustered by `grouping`, beside any current clusters.

        The errors are CR2 if `grouping` gives the only clusters, and they are few or very unequal.
        """
        if grouping is None:
            return
        bound_formula = self.fit.require_training_data("diagnose()").bound_formula
        names = [*bound_formula.get_key_columns("cluster"), grouping.name]
        options: dict[str, object] = {"cluster": names if names[1:] else names[0]}
        has_few_clusters = round(grouping.effective_level_count) < MIN_RELIABLE_CLUSTERS
        if not names[1:] and has_few_clusters and not self.fit.has_equations:
            options["cov_type"] = "CR2"
        elif grouping.level_count < _MIN_CLUSTERS:
            return
        elif self.fit.robust_cov_type not in (None, "HC1", "cluster"):
            options["cov_type"] = "cluster"
        if (self.fit.settings or {}).get("maxlags") is not None:
            options["maxlags"] = None
        if grouping.name in self.fit.model_spec.dot_columns:  # `.` omits the cluster columns
            yield Remedy(
                editing.add_terms(self.formula_terms, [quote_name(grouping.name)]), options
            )
        else:
            yield from self.suggest_options(**options)

    def suggest_robust_errors(self, cov_type: str) -> Iterator[Remedy]:
        """Yield the model with clustered errors if its rows are clustered, then with `cov_type`."""
        if self.checker.check_clustering().finding:
            yield from self.suggest_clusters(self.checker.correlated_grouping)
        yield from self.suggest_options(cov_type=cov_type)

    def suggest_factor(self, grouping: Grouping | None) -> Iterator[Remedy]:
        """Yield the formula with `grouping` as a factor, if it has too few levels for clusters."""
        if grouping is not None and grouping.level_count < _MIN_CLUSTERS:
            if grouping.is_in_model and isinstance(self.checker, MixedChecker):
                return
            term = f"factor({quote_name(grouping.name)})"
            yield Remedy(editing.add_terms(self.formula_terms, [term]))

    def suggest_random_intercept(self, grouping: Grouping | None) -> Iterator[Remedy]:
        """Yield the model with a random intercept for `grouping`, if it is not in the model."""
        method = self.fit.method
        is_supported = method in ("ols", "glm", "gam", "mixed") and not self.fit.has_equations
        if grouping is None or grouping.is_in_model or not is_supported:
            return
        # A mixed fit can take minutes if its means approach a boundary of the link.
        if self.fit.family.has_boundary and method != "mixed":
            return
        formula = editing.add_terms(self.formula_terms, [f"(1 | {quote_name(grouping.name)})"])
        options = get_unpenalized_options(self.fit) | {"solver": "mixed"}
        yield Remedy(formula, options if method in ("ols", "glm") else self._laplace_options)

    def suggest_observation_effect(self) -> Iterator[Remedy]:
        """Yield the model with a random intercept for each row, if some columns identify the rows."""
        assert isinstance(self.checker, GeneralizedMixedChecker)
        if names := self.checker.find_row_identifier():
            term = f"(1 | {':'.join(map(quote_name, names))})"
            yield Remedy(editing.add_terms(self.formula_terms, [term]), self._laplace_options)

    @property
    def _laplace_options(self) -> dict[str, object]:
        """The options that let the fit take a second random effect, which quadrature cannot."""
        return {} if (self.fit.settings or {}).get("quadrature", 1) == 1 else {"quadrature": 1}

    def suggest_random_slopes(self) -> Iterator[Remedy]:
        """Yield formulas with a random slope, or for a factor a random interaction, worst first."""
        assert isinstance(self.checker, MixedChecker)
        variables = self.fit.model_spec.expanded_terms.variables
        for factor_index, term, test in self.checker.slope_tests:
            if not test.is_failed():
                continue
            effect = self.formula_terms.group_random_effects()[factor_index][0]
            node = variables[term.variables[0]]
            if term.kind == "numeric":
                change = f"- {effect} + {replace(effect, terms=(*effect.terms, (node,)))}"
            else:
                groups = ":".join(group.text for group in (*effect.grouping_variables, node))
                change = f"+ (1 | {groups})"
            yield Remedy(
                update_formula(self.formula_terms, f". ~ . {change}"), self._laplace_options
            )

    def suggest_larger_bases(self) -> Iterator[Remedy]:
        """Yield formulas in which a polynomial or a spline has more degrees of freedom."""
        return map(Remedy, editing.iter_larger_bases(self.fit.model_spec.expanded_terms))

    def suggest_response_transforms(self) -> Iterator[Remedy]:
        """Yield log and square-root transforms of an untransformed Gaussian response.

        Models with an offset are excluded, because the offset is on the original scale.
        """
        response = self.formula_terms.formula.response
        if (
            isinstance(response, Name)
            and not self.formula_terms.offsets
            and self.fit.family.is_gaussian_identity
        ):
            for function in ("log", "sqrt"):
                yield Remedy(
                    editing.replace_response(self.formula_terms, f"{function}({response.text})")
                )

    def suggest_powers(self) -> Iterator[Remedy]:
        """Yield formulas that add higher powers of the variables with detected nonlinearity."""
        if isinstance(self.checker, MixedChecker):
            for name in self.checker.sample.select_numeric_predictors(self.fit.model_spec):
                powers = editing.list_next_powers(self.formula_terms, quote_name(name), 1)
                yield Remedy(editing.add_terms(self.formula_terms, powers))
        checker = self.checker.formula_checker
        if checker is None or not checker.fit.statistics.has_submodels:
            return
        if base_variables := list(checker.failed_curvature_tests):
            candidates = [(base_variables[:count], k) for count in (1, 4) for k in (1, 2)]
        else:
            # Tests of squared terms miss an S-shaped effect, so try the most important term.
            top_terms = _sort_by_importance(checker, checker.numeric_terms)[-1:]
            candidates = [
                ([checker.get_base_variable(term)], k) for term in top_terms for k in (2, 3)
            ]
        for selected_variables, power_count in candidates:
            added_terms = [
                power_term
                for base_variable in selected_variables
                for power_term in editing.list_next_powers(
                    self.formula_terms, base_variable, power_count
                )
            ]
            yield Remedy(editing.add_terms(self.formula_terms, added_terms))

    def suggest_equation_powers(self) -> Iterator[Remedy]:
        """Yield models that add one or two higher powers of the nonlinear variables of each part."""
        assert isinstance(self.checker, EquationChecker)
        settings = self.fit.settings or {}
        for power_count in (1, 2):
            added_terms, *zero_parts = (
                [
                    power_term
                    for name in self.checker.list_nonlinear_variables(index)
                    for power_term in editing.list_next_powers(terms, name, power_count)
                ]
                for index, terms in enumerate(self.fit.model_spec.expanded_terms.parts)
            )
            options = {
                name: " + ".join([str(settings[name]), *zero_parts[0]])
                for name in ("zero_inflation", "hurdle")
                if settings.get(name) and zero_parts[0]
            }
            formula = editing.add_terms(self.formula_terms, added_terms)
            yield Remedy(formula if added_terms else self.formula, options)

    def suggest_smooths(self) -> Iterator[Remedy]:
        """Yield additive models that smooth the nonlinear variables, then the most important ones.

        The latter cover S-shaped effects, which tests of squared terms do not detect.
        """
        if not isinstance(checker := self.checker, LinearChecker):
            return
        nonlinear_variables = list(checker.failed_curvature_tests)
        options = get_unpenalized_options(self.fit) | {"solver": "gam"}
        options = {} if self.fit.method == options["solver"] else options
        ranked_variables = [
            checker.get_base_variable(term)
            for term in _sort_by_importance(checker, checker.numeric_terms)[::-1]
        ]
        base_variables = list(
            dict.fromkeys(
                [
                    *nonlinear_variables,
                    *editing.list_basis_arguments(self.formula_terms),
                    *ranked_variables,
                ]
            )
        )
        for selected_variables in (nonlinear_variables[:4], base_variables[:1], base_variables[:4]):
            if selected_variables:
                yield Remedy(
                    editing.replace_with_smooths(self.formula_terms, selected_variables), options
                )

    def suggest_more_knots(self) -> Iterator[Remedy]:
        """Yield formulas that multiply `k` by 2, 4 or 8 in the smooth with the worst basis test."""
        worst = find_worst_smooth(self.checker)
        assert worst is not None
        smooth_term = worst[0]
        assert smooth_term.smooth is not None
        formulas = [
            editing.replace_knot_counts(
                self.formula_terms,
                smooth_term.call,
                [multiplier * margin.requested_k for margin in smooth_term.smooth.margins],
            )
            for multiplier in (2, 4, 8)
        ]
        # Prefer a basis that passes the check to a smaller one that only improves it.
        for remedy in map(Remedy, formulas):
            checker = self._refit_with_remedy(remedy)
            if checker is not None and not check_basis_dimension(checker).finding:
                yield remedy
        yield from map(Remedy, formulas)

    def suggest_interactions(self) -> Iterator[Remedy]:
        """Yield formulas that add an interaction of two of the 4 most important main effects."""
        if (checker := self.checker.formula_checker) is None:
            return
        model_spec = checker.fit.model_spec
        existing_terms = {frozenset(term.variables) for term in model_spec.terms}
        main_effects = [
            term
            for term in model_spec.terms
            if term.variables in self.formula_terms.terms and not term.variables[1:]
        ]
        for first, second in combinations(_sort_by_importance(checker, main_effects)[::-1][:4], 2):
            variable_keys = (*first.variables, *second.variables)
            are_disjoint = set(model_spec.list_term_columns(first)).isdisjoint(
                model_spec.list_term_columns(second)
            )
            is_small = first.column_count * second.column_count <= _MAX_INTERACTION_COLUMNS
            if are_disjoint and is_small and frozenset(variable_keys) not in existing_terms:
                yield Remedy(
                    editing.add_terms(
                        self.formula_terms, [self.formula_terms.format_term(variable_keys)]
                    )
                )

    def suggest_term_removals(self) -> Iterator[Remedy]:
        """Yield formulas that cumulatively drop the least important term of each collinear set.

        The most collinear set comes first. Interactions that contain a term are dropped with it.
        """
        if (checker := self.checker.formula_checker) is None:
            return
        model_spec, dropped_terms = checker.fit.model_spec, list[Term]()
        for collinearity in checker.fit.statistics.variance_inflation.find_collinear_terms():
            collinear_terms = [collinearity.term, *collinearity.collinear_terms]
            if not set(collinear_terms) & set(dropped_terms):
                dropped_terms += list_containing_terms(
                    model_spec.terms, _sort_by_importance(checker, collinear_terms)[0]
                )
                term_keys = [term.variables for term in dict.fromkeys(dropped_terms)]
                yield Remedy(
                    editing.drop_terms(self.formula_terms, term_keys, model_spec.dot_columns)
                )


def _sort_by_importance(checker: LinearChecker, terms: Sequence[Term]) -> list[Term]:
    """Sort `terms` in ascending order of the SSR increase from dropping each one.

    The interactions that contain a term are dropped with it.
    """

    def compute_ssr_increase(term: Term) -> float:
        dropped_terms = list_containing_terms(checker.fit.model_spec.terms, term)
        sum_sq = checker.fit.statistics.submodels.compute_partial_ss(dropped_terms).sum_sq
        # Rounded so that floating-point error does not break ties.
        return round(sum_sq / checker.solution.ssr, 6)

    return sorted(terms, key=compute_ssr_increase)
