"""Generalized linear models by iteratively reweighted least squares (IRLS).

Each iteration is one pass over the data, which accumulates the deviance at the current iterate and
the moments of the next weighted least-squares problem.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING, override

import numpy as np

from formulareg.advice import format_option_advice
from formulareg.design.blocks import Block
from formulareg.errors import DataError
from formulareg.estimation.glm.boundary import (
    set_newton_response,
    shorten_step,
)
from formulareg.estimation.glm.iterates import (
    DampedIterate,
    Iterate,
    IterationStats,
    has_coefficients,
    set_working_response,
)
from formulareg.estimation.glm.separation_detection import (
    build_separating_direction,
    find_unbounded_coefficients,
)
from formulareg.estimation.glm.starting_values import (
    build_fallback_iterate,
    compute_starting_iterate,
)
from formulareg.estimation.least_squares.solution import LeastSquaresSolution
from formulareg.estimation.least_squares.solve import solve_least_squares
from formulareg.estimation.level_separation import exclude_separated_rows, find_level_separation
from formulareg.estimation.optimize.newton import (
    MAX_ITERATIONS,
    ConvergenceRecord,
    InvalidStartError,
    NewtonModel,
    NewtonSettings,
    NewtonStep,
    minimize_objective,
)
from formulareg.estimation.separation import (
    SeparatingDirection,
    Separation,
    SeparationRule,
    list_conflicts,
)
from formulareg.estimation.solution import Linear
from formulareg.families.family import Family
from formulareg.messages import format_count, format_list
from formulareg.type_aliases import FloatArray

if TYPE_CHECKING:
    from formulareg.estimation.problem import Problem

# Tolerances on the decrement (the decrease in deviance that the next step predicts), relative to
# Pearson's statistic.
_DECREMENT_RTOL = 1e-13
_NOISE_DECREMENT_RTOL = 1e-9  # the loosest tolerance, however many iterations stall

BATCH_ITERATIONS = 25  # a model that needs more is probably separated
_SEPARATION_CHECK_START = 3  # iterations before the first check for separation
_COMPLETE_SEPARATION_MESSAGE = (
    "There is complete separation: every row is predicted perfectly, so no coefficient has a "
    "finite estimate. A penalty keeps them finite: use {}."
)


@dataclass(frozen=True)
class IRLSResult:
    """The state of IRLS at convergence.

    Attributes
    ----------
    fit : LeastSquaresSolution
        The weighted least-squares fit of the last iteration.
    problem : Problem
        The working problem that `fit` solves.
    family : Family
        The family, with the estimates of any auxiliary parameters.
    deviance : float
        The deviance of `fit`, as the last step predicts it.
    record : ConvergenceRecord
        The counts and the final status of the iteration.
    """

    fit: LeastSquaresSolution
    problem: Problem
    family: Family
    deviance: float
    record: ConvergenceRecord

    @property
    def iteration_count(self) -> int:
        """The number of iterates that were evaluated."""
        return self.record.iteration_count


class CompleteSeparationError(DataError):
    """Every row is separated, so the deviance tends to zero."""


def maximize_likelihood(
    problem: Problem,
    family: Family,
    should_absorb: bool = True,
    is_theta_fixed: bool = False,
    start: Iterate | None = None,
) -> IRLSResult:
    """Fit a GLM by IRLS, excluding separated rows and recording them in `fit.separation`.

    IRLS restarts on the remaining rows each time that it finds a separating direction.

    Parameters
    ----------
    problem : Problem
        If it has a penalty, the penalized deviance is minimized.
    family : Family
    should_absorb : bool
        Whether to keep the largest factor as integer codes instead of dummy columns.
    is_theta_fixed : bool
        Whether to keep the auxiliary parameters of `family` instead of estimating them.
    start : Iterate or None
        The starting values. By default, those of `compute_starting_iterate`.

    Raises
    ------
    CompleteSeparationError
        If every row is separated.
    DataError
        If a response is outside the family's range.
    ConvergenceError
        If IRLS does not converge.
    """
    rules = find_level_separation(
        problem, family, list(map(len, problem.design.model_spec.absorbed_effects))
    )
    while True:
        remaining_problem = exclude_separated_rows(problem, rules)
        if rules and remaining_problem.reduce_unprojected(len) is None:
            advice = format_option_advice(solver="ridge", **family.options)
            if firth_advice := _format_firth_advice(problem, family):
                advice = f"{advice}, or {firth_advice}"
            raise CompleteSeparationError(_COMPLETE_SEPARATION_MESSAGE.format(advice))
        result = run_irls(
            remaining_problem, family, should_absorb and not rules, is_theta_fixed, start=start
        )
        if isinstance(result, IRLSResult):
            break
        rules, start = [*rules, result], None
    if not rules:
        return result
    full_fit = solve_least_squares(problem.with_absorbed_factor() if should_absorb else problem)
    if result.fit.rank == full_fit.rank:
        # Removing separated rows would lower the rank. These only have fitted means near a bound.
        return run_irls_unseparated(problem, family, should_absorb, is_theta_fixed)
    fit = replace(result.fit, family=result.family)
    return replace(result, fit=_add_separation(fit, full_fit, rules, problem))


def _format_firth_advice(problem: Problem, family: Family) -> str | None:
    """Return the option that selects Firth's method, or None if it does not apply to `problem`."""
    has_fixed_effects = bool(problem.design.model_spec.absorbed_effects)
    if problem.solver_name != "glm" or has_fixed_effects or not family.supports_firth:
        return None
    return format_option_advice(firth=True)


def _add_separation(
    fit: LeastSquaresSolution,
    full_fit: LeastSquaresSolution,
    rules: list[SeparationRule],
    problem: Problem,
) -> LeastSquaresSolution:
    """Return `fit`, which excludes the separated rows, extended to all rows by `rules`.

    `full_fit` is least squares on all rows. It distinguishes the columns that are aliased from
    those whose coefficients are infinite.
    """
    dependencies, absorbed_effects = full_fit.dependencies, full_fit.absorbed_effects
    separation = Separation(
        tuple(rules),
        full_fit.moments.observation_count - fit.moments.observation_count,
        full_fit.column_rank - fit.column_rank,
        full_fit.fixed_effects_rank - fit.fixed_effects_rank,
        tuple(sorted(set(problem.reduce_unprojected(partial(list_conflicts, rules)))))
        if rules[1:]
        else (),
        None
        if dependencies is None
        else Linear(
            0.0, full_fit.slopes, dependencies=dependencies, absorbed_effects=absorbed_effects
        ),
    )
    is_unbounded = find_unbounded_coefficients(full_fit, fit)
    note = (
        "Separation: the fitted mean is at a bound of the response in "
        f"{format_count(separation.observation_count, 'row')}."
    )
    if unbounded_names := list(compress(["Intercept", *problem.labels], is_unbounded)):
        verb_phrase = (
            "has no finite estimate, and is"
            if len(unbounded_names) == 1
            else "have no finite estimates, and are"
        )
        note += f" {format_list(unbounded_names)} {verb_phrase} NaN."
        if firth_advice := _format_firth_advice(problem, fit.family):
            note += f" For finite estimates, use {firth_advice}."
    notes = (*full_fit.alias_notes, note)
    return replace(fit, separation=separation, unbounded_mask=is_unbounded, alias_notes=notes)


def run_irls_unseparated(
    problem: Problem,
    family: Family,
    should_absorb: bool = True,
    is_theta_fixed: bool = False,
    start: Iterate | None = None,
) -> IRLSResult:
    """Call `run_irls` without separation detection, for a problem known not to be separated."""
    result = run_irls(
        problem, family, should_absorb, is_theta_fixed, should_detect_separation=False, start=start
    )
    assert isinstance(result, IRLSResult)
    return result


def run_irls(
    problem: Problem,
    family: Family,
    should_absorb: bool,
    is_theta_fixed: bool = False,
    should_detect_separation: bool = True,
    start: Iterate | None = None,
) -> IRLSResult | SeparatingDirection:
    """Minimize the (penalized) deviance by Fisher scoring with step halving.

    Returns an `IRLSResult` at convergence or, if `should_detect_separation`, the
    `SeparatingDirection` of the first step that indicates separation. A family with a boundary
    takes Newton steps instead (see the `boundary` module). The other parameters are those of
    `maximize_likelihood`.

    Raises `DataError` if a response is out of range, and `ConvergenceError` if the starting
    deviance is not finite or `MAX_ITERATIONS` is reached.
    """
    problem = problem.with_absorbed_factor() if should_absorb else problem
    model = _IRLSModel(
        problem, family, is_theta_fixed, should_detect_separation and family.can_separate
    )
    settings = build_newton_settings(family)
    solver = minimize_objective(model, start or compute_starting_iterate(problem, family), settings)
    if model.separating_direction is not None:
        return model.separating_direction
    fit, working_problem, family = model.fit, solver.evaluation, model.previous_family
    deviance = max(working_problem.accumulator.deviance - solver.step.decrement, 0.0)
    if family.has_boundary:  # the covariance needs the expected information
        working_problem = model.problem.with_transform(
            partial(set_working_response, family, solver.iterate, None)
        )
        fit = solve_least_squares(working_problem)
    return IRLSResult(fit, working_problem, family, deviance, solver.record)


def build_newton_settings(family: Family) -> NewtonSettings:
    """Return the tolerances and the messages of IRLS for `family`."""
    link_hint = (
        ""
        if family.has_default_link
        else f"{format_option_advice(link=family.supported_links[0])}, or "
    )
    # Each row that reaches the boundary takes two iterations, and every level of a factor may have one.
    max_iterations = MAX_ITERATIONS * (5 if family.has_trials and family.has_boundary else 1)
    return NewtonSettings(
        _DECREMENT_RTOL,
        f"The fit did not converge in {max_iterations:,} iterations. Try {link_hint}fewer terms.",
        max_iterations,
        "Iterating (IRLS)",
        _NOISE_DECREMENT_RTOL,
    )


def get_batch_tolerance(family: Family) -> float:
    """Return the change in the linear predictor whose step leaves an error of about 1e-9.

    Fisher scoring converges quadratically only under the canonical link.
    """
    return 5e-5 if family.has_canonical_link else 1e-8


class ReweightedModel(NewtonModel[Iterate, "Problem"]):
    """A penalized deviance whose evaluation is the working least-squares problem at an iterate.

    Attributes
    ----------
    family, previous_family : Family
        The family with the current auxiliary parameters, and with those of `previous_iterate`.
    previous_iterate : Iterate or None
        The last accepted iterate.
    fit : LeastSquaresSolution
        The working fit at `previous_iterate`.
    """

    fit: LeastSquaresSolution

    def __init__(self, problem: Problem, family: Family, is_theta_fixed: bool = False) -> None:
        self.problem, self.family, self.previous_family = problem, family, family
        self.previous_iterate: Iterate | None = None
        self._is_theta_fixed = is_theta_fixed

    @abstractmethod
    def build_transform(self, iterate: Iterate) -> Callable[[Block], Block]:
        """Return the function that sets a block's working response and weights at `iterate`."""

    def _compute_penalty(self, iterate: Iterate) -> float:
        random_prior = self.problem.random_prior
        random_penalty = random_prior.compute_penalty(iterate) if random_prior else 0.0
        return self.problem.compute_penalty(iterate.slopes) + random_penalty

    @override
    def evaluate_iterate(self, iterate: Iterate) -> tuple[float, Problem]:
        working_problem = self.problem.with_transform(self.build_transform(iterate))
        working_problem.moments()  # this pass also sets the accumulator
        stats: IterationStats = working_problem.accumulator
        check_response_range(self.family, stats.out_of_range_count)
        penalty_value = self._compute_penalty(iterate)
        return stats.previous_family_deviance + penalty_value, working_problem

    @override
    def halve_step(self, start: Iterate, end: Iterate) -> Iterate:
        return DampedIterate.from_shortened_step(start, end)

    @override
    def replace_rejected(self, accepted: Iterate | None, rejected: Iterate) -> Iterate:
        if accepted is None:
            return build_fallback_iterate(self.problem, self.family, rejected)
        return self.halve_step(accepted, rejected)

    def build_step(
        self,
        iterate: Iterate,
        fit: LeastSquaresSolution,
        stats: IterationStats,
        scale: float,
        can_converge: bool,
    ) -> NewtonStep[Iterate]:
        """Return the step from `iterate` to its working `fit`, and update any auxiliary parameters.

        `stats` are those at `iterate`. See `NewtonStep` for `scale` and `can_converge`.
        """
        self.previous_iterate, self.previous_family, self.fit = iterate, self.family, fit
        penalty_value = self._compute_penalty(iterate)
        decrement = abs(stats.working_ssr + penalty_value - fit.ssr)
        if stats.auxiliary_sums is not None and not self._is_theta_fixed:
            self.family, decrease = self.family.update_auxiliary_parameters(stats.auxiliary_sums)
            decrement += decrease
        objective = stats.deviance + penalty_value if has_coefficients(iterate) else np.inf
        return NewtonStep(fit, decrement, scale, objective, can_converge)


class _IRLSModel(ReweightedModel):
    """A GLM with a fixed penalty. It stops when it sets `separating_direction`."""

    def __init__(
        self, problem: Problem, family: Family, is_theta_fixed: bool, should_detect_separation: bool
    ) -> None:
        super().__init__(problem, family, is_theta_fixed)
        self.separating_direction: SeparatingDirection | None = None
        self._should_detect_separation, self._pass_count = should_detect_separation, 0
        self._separation_baseline: Iterate | None = None

    @override
    def build_transform(self, iterate: Iterate) -> Callable[[Block], Block]:
        family, previous_family = self.family, self.previous_family
        self._pass_count += 1
        if (
            self._should_detect_separation
            and self._pass_count > _SEPARATION_CHECK_START
            and self.previous_iterate is not None
            and has_coefficients(self.previous_iterate)
        ):
            self._separation_baseline = self.previous_iterate
        baseline = self._separation_baseline
        set_response = set_newton_response if family.has_boundary else set_working_response
        return partial(set_response, family, iterate, baseline, previous_family=previous_family)

    @override
    def propose_step(self, iterate: Iterate, evaluation: Problem) -> NewtonStep[Iterate]:
        fit = solve_least_squares(evaluation)
        stats: IterationStats = evaluation.accumulator
        if evaluation.absorbed_term is not None and not fit.has_absorbed_factor:
            # The solver fell back to dummy columns, so evaluate `iterate` again with them.
            self.problem = replace(self.problem, absorbed_term=None)
            return NewtonStep(iterate, np.inf, objective=np.inf)
        squared_norm = float(fit.total_moments.compute_column_norms()[-1] ** 2)
        scale = _compute_convergence_scale(self.family, stats.working_ssr, squared_norm)
        if (baseline := self._separation_baseline) is not None:
            decrement = stats.working_ssr + self._compute_penalty(iterate) - fit.ssr
            if stats.indicates_separation(decrement < _NOISE_DECREMENT_RTOL * scale):
                self.separating_direction = build_separating_direction(
                    self.problem, baseline, iterate, stats
                )
                return NewtonStep(fit, decrement, should_stop=True)
        can_converge = has_coefficients(iterate) and not stats.is_drifting
        return self.build_step(iterate, fit, stats, scale, can_converge)

    @override
    def replace_rejected(self, accepted: Iterate | None, rejected: Iterate) -> Iterate:
        if accepted is not None and self.family.has_boundary:
            return shorten_step(self.problem, self.family, accepted, rejected)
        return super().replace_rejected(accepted, rejected)


def check_response_range(family: Family, out_of_range_count: int) -> None:
    """Raise `DataError`, stating the valid range for `family`, if `out_of_range_count` > 0."""
    if out_of_range_count:
        hint = ""
        if family.has_trials:
            hint = " For counts of events, write cbind(successes, failures)."
        raise DataError(
            f"A {family.name} response must be {family.range_description}, but is not in "
            f"{format_count(out_of_range_count, 'row')}.{hint}"
        )


def _compute_convergence_scale(family: Family, residual_sum: float, squared_norm: float) -> float:
    """Return the denominator of the relative convergence test.

    It is `residual_sum` (Pearson's statistic or the deviance), plus terms that keep it positive
    when the fit is almost exact. `squared_norm` is that of the weighted working response.
    """
    return residual_sum + 1e-12 * squared_norm + (0.01 if family.has_response_bound else 0.0)


def compute_response_totals(block: Block) -> FloatArray:
    """Return [sum(w * response), sum(w * offset), sum(w)] over the rows of `block`."""
    vectors = block.response, block.add_offset(np.zeros(len(block))), np.ones(len(block))
    return np.asarray(np.array(vectors) @ block.w)


class _NullModel(NewtonModel[float, FloatArray]):
    """Fisher scoring for an intercept alone.

    An evaluation has the weighted sums of the deviance, score, information and information * eta^2.
    """

    def __init__(self, problem: Problem, family: Family) -> None:
        self._problem, self._family = problem, family

    @override
    def evaluate_iterate(self, iterate: float) -> tuple[float, FloatArray]:
        sums = self._problem.reduce_unprojected(partial(_compute_null_sums, self._family, iterate))
        return float(sums[0]), sums

    @override
    def propose_step(self, iterate: float, evaluation: FloatArray) -> NewtonStep[float]:
        deviance, score, information, squared_norm = evaluation
        step = score / information
        max_step = np.inf if self._family.link_functions.is_bounded else 5
        scale = _compute_convergence_scale(self._family, abs(deviance), squared_norm)
        return NewtonStep(iterate + min(max(step, -max_step), max_step), score * step, scale)

    @override
    def halve_step(self, start: float, end: float) -> float:
        return (start + end) / 2


@np.errstate(all="ignore")
def _compute_null_sums(family: Family, intercept: float, block: Block) -> FloatArray:
    """Return the contribution of `block` to an evaluation of `_NullModel`, of shape (4,)."""
    eta = block.add_offset(np.full(len(block), intercept))
    terms = family.compute_irls_terms(block.response, eta)
    vectors = terms.deviances, terms.scores, terms.information, terms.information * eta**2
    return np.asarray(np.array(vectors) @ block.w)


def compute_null_deviance(problem: Problem, family: Family, has_constant: bool) -> float:
    """Return the deviance of the model with only the offset and, if `has_constant`, an intercept.

    The intercept is fitted by Fisher scoring. Its starting value is exact if there is no offset.
    The result is NaN if that value gives a mean outside the family's domain. Raises
    `ConvergenceError` at the iteration limit.
    """
    problem = problem.restricted([])
    model = _NullModel(problem, family)
    if not has_constant:
        return model.evaluate_iterate(0.0)[0]
    response_total, offset_total, total_weight = problem.reduce_unprojected(compute_response_totals)
    start = float(family.link_functions.link(np.array(response_total / total_weight)))
    settings = NewtonSettings(
        _DECREMENT_RTOL,
        f"The null model did not converge in {MAX_ITERATIONS} iterations for "
        f"link={family.link!r}. Check the scale of the offset, or try another link.",
        noise_rtol=_NOISE_DECREMENT_RTOL,
    )
    try:
        solver = minimize_objective(model, start - offset_total / total_weight, settings)
    except InvalidStartError:
        return np.nan
    return float(solver.evaluation[0])
