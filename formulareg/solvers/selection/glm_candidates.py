"""Evaluation of candidate GLMs in a stepwise search, pruned with lower bounds on the deviance.

Each candidate needs its own IRLS fit. For logistic and Poisson models, two passes over the rows
bound the deviance after every possible move, so that few candidates have to be fitted.

The bound comes from the dual of the likelihood. Let one IRLS step for a move change the linear
predictor by d, and the working sum of squares by D. Under a canonical link the residuals after that
step are dual feasible if max |d| <= 1, and the deviance then changes by at least
D - sum(w * |d|^3) * (1 + 2 * max |d|) / 3, for the working weights w. The last term bounds the
error of the quadratic, because these variance functions change by at most a factor 1 - |d|.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING

import numpy as np

from formulareg.design.blocks import Block
from formulareg.estimation.glm.irls import (
    CompleteSeparationError,
    IRLSResult,
    maximize_likelihood,
)
from formulareg.estimation.glm.iterates import set_working_response
from formulareg.estimation.least_squares.solve import solve_least_squares
from formulareg.estimation.solution import Linear
from formulareg.families.family import Family
from formulareg.solvers.marginality import MarginalityConstraints
from formulareg.solvers.selection.candidates import CandidateModel, LeastSquaresEvaluator
from formulareg.solvers.shrinkage.samples import DenseSample
from formulareg.type_aliases import FloatArray, IndexArray, MaskArray

if TYPE_CHECKING:
    from formulareg.estimation.problem import Problem

_STEP_FRACTIONS = 0.7 ** np.arange(20)
_BOUND_ATOL, _BOUND_RTOL = 1e-3, 1e-8  # allowance for rounding error in a lower bound


class GLMEvaluator:
    """A `ModelEvaluator` for GLMs that fits only the moves that could be the best.

    The cost of a move is its change in -2 log-likelihood plus `penalty_per_df` times its change in
    rank. The search must take the move of minimum cost.
    """

    def __init__(
        self, problem: Problem, family: Family, rules: MarginalityConstraints, penalty_per_df: float
    ) -> None:
        self._problem = problem
        self._family = family
        self._rules = rules
        self._penalty_per_df = penalty_per_df
        self._cached_fits: dict[bytes, tuple[CandidateModel, Linear | None]] = {}
        # By term mask: the slopes and intercept after one IRLS step from the current model.
        self._warm_starts: dict[bytes, FloatArray] = {}
        self._saturated_neg2_llf: float | None = None
        self._column_counts = np.diff(rules.column_starts)
        # Pruning is unsafe for wide data, where the best move may exceed the search's rank limit.
        is_tall = problem.width + problem.intercept < problem.nobs
        self._has_lower_bounds = is_tall and family.has_canonical_link and not family.has_dispersion

    def select_terms(self, term_mask: MaskArray) -> CandidateModel:
        """Make the model with the terms in `term_mask` current, fitting it unless it is cached."""
        self._current_model, self._current_fit = self._fit_model_cached(term_mask)
        return self._current_model

    def evaluate_moves(self, terms: IndexArray) -> tuple[FloatArray, IndexArray]:
        """Return -2 log-likelihood and the rank after toggling each of `terms`.

        Moves are fitted in order of the lower bound on their cost. Those whose bound exceeds the
        best cost so far are skipped, and get an infinite -2 log-likelihood.
        """
        current_model = self._current_model
        column_counts = self._column_counts
        rank_changes = np.where(current_model.term_mask, -column_counts, column_counts)[terms]
        min_costs = (
            self._compute_min_deviance_changes(terms, rank_changes)
            + self._penalty_per_df * rank_changes
        )
        neg2_llfs, ranks = np.full(len(terms), np.inf), current_model.rank + rank_changes
        best_cost = 0.0  # the cost of keeping the current model
        for index in np.argsort(min_costs):
            if min_costs[index] > best_cost + _BOUND_ATOL + _BOUND_RTOL * current_model.loss:
                break
            model = self._fit_model_cached(self._toggle_term(terms[index]))[0]
            neg2_llfs[index], ranks[index] = model.neg2_llf, model.rank
            if rank_change := model.rank - current_model.rank:
                best_cost = min(
                    best_cost,
                    model.neg2_llf - current_model.neg2_llf + self._penalty_per_df * rank_change,
                )
        return neg2_llfs, ranks

    def _toggle_term(self, term: int) -> MaskArray:
        term_mask = self._current_model.term_mask.copy()
        term_mask[term] = not term_mask[term]
        return term_mask

    def _fit_model_cached(self, term_mask: MaskArray) -> tuple[CandidateModel, Linear | None]:
        """Return the (candidate, coefficients) of `_fit_model`, cached by `term_mask`."""
        if (key := term_mask.tobytes()) not in self._cached_fits:
            self._cached_fits[key] = self._fit_model(term_mask)
        return self._cached_fits[key]

    def _fit_model(self, term_mask: MaskArray) -> tuple[CandidateModel, Linear | None]:
        """Return the candidate, and its coefficients on all columns (None under separation)."""
        terms = list(compress(self._problem.terms, term_mask))
        problem, columns = self._problem.restricted(terms), self._problem.find_columns(terms)
        step = self._warm_starts.get(term_mask.tobytes())
        start = None if step is None else Linear(step[-1], step[columns])
        try:
            result = maximize_likelihood(problem, self._family, start=start)
        except CompleteSeparationError:
            rank = int(solve_least_squares(problem).kept_mask.sum())
            return CandidateModel(term_mask, rank, 0.0, 0.0), None
        fit = result.fit
        neg2_llf = self._compute_neg2_llf(problem, result)
        model = CandidateModel(
            term_mask, fit.column_rank - fit.is_centered, result.deviance, neg2_llf
        )
        if fit.separation is not None:
            return model, None
        finite_fit = Linear(fit.intercept, np.nan_to_num(fit.slopes))
        return model, finite_fit.expand_columns(columns, self._problem.width)

    def _compute_neg2_llf(self, problem: Problem, result: IRLSResult) -> float:
        """Return -2 log-likelihood, which differs from the deviance by a constant in some families."""
        if self._saturated_neg2_llf is not None:
            return self._saturated_neg2_llf + result.deviance
        family = result.family
        total_weight = (
            problem.nobs
            if family.weights_are_precisions
            else result.problem.accumulator.total_weight
        )
        fit, dispersion = replace(result.fit, family=family), result.deviance / total_weight
        llf = float(problem.reduce_unprojected(partial(_compute_log_likelihood, fit, dispersion)))
        if not (family.has_dispersion or family.auxiliary_parameters or family.has_boundary):
            self._saturated_neg2_llf = -2 * llf - result.deviance
        return -2 * llf

    def _compute_min_deviance_changes(
        self, terms: IndexArray, rank_changes: IndexArray
    ) -> FloatArray:
        """Return a lower bound on the change in deviance from toggling each of `terms`.

        `rank_changes` are the expected changes in rank. The result has shape (len(terms),), and is
        -inf where no reliable bound is available.
        """
        trivial_bounds = np.full(len(terms), -np.inf)
        if not self._has_lower_bounds or len(terms) < 2 or self._current_fit is None:
            return trivial_bounds
        problem, current_model = self._problem, self._current_model
        working_problem = problem.with_transform(
            partial(set_working_response, self._family, self._current_fit, None)
        )
        evaluator = LeastSquaresEvaluator(
            DenseSample.from_moments(working_problem.moments()), self._rules, problem.intercept, 1
        )
        base_model = evaluator.select_terms(current_model.term_mask)
        if base_model.rank != current_model.rank or evaluator.is_ill_conditioned:
            return trivial_bounds
        base_coefficients, steps, loss_changes = evaluator.compute_coefficients(), [], []
        term_masks = list(map(self._toggle_term, terms))
        for term_mask, rank_change in zip(term_masks, rank_changes, strict=True):
            trial_model = evaluator.select_terms(term_mask)
            is_reliable = trial_model.rank - base_model.rank == rank_change
            is_reliable &= not evaluator.is_ill_conditioned
            steps.append(evaluator.compute_coefficients() - base_coefficients)
            loss_changes.append(trial_model.loss - base_model.loss if is_reliable else np.nan)
        task = partial(_summarize_steps, self._family, self._current_fit, np.array(steps))
        cubic_sums, block_maxima = problem.reduce(task)
        max_changes = np.max(block_maxima, axis=0)
        self._warm_starts = {
            term_mask.tobytes(): base_coefficients + step
            for term_mask, step, max_change in zip(term_masks, steps, max_changes, strict=True)
            if max_change <= 1
        }
        # A fraction t of the step that removes a term is dual feasible too, and gives (2t - t^2) D.
        fractions = _STEP_FRACTIONS[:, None]
        bounds = (2 - fractions) * fractions * loss_changes - fractions**3 * cubic_sums * (
            1 + 2 * fractions * max_changes
        ) / 3
        is_feasible = (fractions * max_changes <= 1) & ((fractions == 1) | (rank_changes < 0))
        return np.asarray(np.where(is_feasible & np.isfinite(bounds), bounds, -np.inf).max(axis=0))


def count_base_parameters(problem: Problem, family: Family) -> int:
    """Count the parameters of every candidate: intercept or fixed effects, and auxiliary ones."""
    absorbed_effects = problem.compute_absorbed_effects()
    constant_rank = problem.intercept if absorbed_effects is None else absorbed_effects.rank
    return int(constant_rank + len(family.auxiliary_parameters))


def _compute_log_likelihood(fit: Linear, dispersion: float, block: Block) -> float:
    return fit.family.compute_log_likelihood(block, fit.predict(block), dispersion)


def _summarize_steps(
    family: Family, fit: Linear, steps: FloatArray, block: Block
) -> tuple[FloatArray, list[FloatArray]]:
    """Return sum(w * |d|^3) and max |d| on `block`, for the change d in eta of each of `steps`.

    Each row of `steps`, of shape (n_moves, n_columns + 1), has the slopes and then the intercept.
    """
    weights = set_working_response(family, fit, None, block).w
    block.values[-1] = 1
    changes = steps @ block.values
    np.abs(changes, out=changes)
    return np.einsum("ij,ij,ij->i", changes * weights, changes, changes), [changes.max(axis=1)]
