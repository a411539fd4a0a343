"""Exact best subset selection by branch and bound."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, override

import numpy as np

from formulareg.advice import format_option_advice
from formulareg.errors import DataError
from formulareg.runtime.compilation import record_expected_steps, select_implementation
from formulareg.runtime.progress import track_progress
from formulareg.runtime.threads import check_canceled
from formulareg.solvers.marginality import MarginalityConstraints
from formulareg.solvers.selection.candidates import (
    CandidateModel,
    LeastSquaresEvaluator,
    ModelEvaluator,
)
from formulareg.solvers.selection.selector import Selector
from formulareg.solvers.selection.sweep_operator import ALIASED, run_branch_and_bound
from formulareg.type_aliases import MaskArray

if TYPE_CHECKING:
    from formulareg.estimation.problem import Problem

MAX_TERMS, MAX_COLUMNS = 40, 300  # on pure noise, 40 terms take seconds and 48 far longer
_MAX_TERMS_IF_WIDE = 20  # large models fit wide data exactly, so the bounds prune nothing
_MAX_ELEMENTS_PER_CALL = 5_000_000  # matrix elements swept between checks for Ctrl-C
_STEPS_PER_COLUMN = 15  # the cost of one uncompiled node, for `record_expected_steps`


@dataclass(frozen=True, kw_only=True)
class BestSubset(Selector):
    """Best subset selection for least squares, by branch and bound.

    Finds the terms with the smallest residual sum of squares for each number of columns, and
    chooses among these models by BIC, AIC or cross-validation. An interaction is included only
    together with its main effects.
    """

    title: ClassVar[str] = "Best Subset"

    @override
    def _validate_problem(self, problem: Problem, rules: MarginalityConstraints) -> None:
        max_terms = MAX_TERMS if problem.width < problem.nobs else _MAX_TERMS_IF_WIDE
        term_count = int((~rules.forced_mask).sum())
        if term_count > max_terms or problem.width > MAX_COLUMNS:
            raise DataError(
                f"On these rows, best subset selection supports at most {max_terms} terms and "
                f"{MAX_COLUMNS} columns, not {term_count:,} and {problem.width:,}. Use "
                f"{format_option_advice(solver='stepwise')}."
            )

    def _search_models(
        self,
        evaluator: ModelEvaluator,
        rules: MarginalityConstraints,
        penalty_per_df: float | None,
        max_rank: int,
    ) -> list[CandidateModel]:
        """Return the model with the lowest SSR at each feasible rank up to `max_rank`."""
        assert isinstance(evaluator, LeastSquaresEvaluator)
        free_terms = np.flatnonzero(~rules.forced_mask)
        all_terms_mask = np.ones(len(rules.forced_mask), bool)
        rank = evaluator.select_terms(all_terms_mask).rank
        matrices, states, term_masks, term_orders = [
            np.array([array] * (len(free_terms) + 1))
            for array in (
                evaluator.swept_matrix,
                evaluator.column_states,
                all_terms_mask,
                free_terms,
            )
        ]
        counters = np.tile([len(free_terms), -1, rank], (len(free_terms) + 1, 1))
        # An infeasible rank gets -inf, or it would prevent pruning. With aliased columns, any
        # rank may be feasible.
        best_ssr = np.where(
            _find_feasible_sizes(rules) | (ALIASED in evaluator.column_states), np.inf, -np.inf
        )[: rank + 1]
        best_ssr[rank], best_ssr[max_rank + 1 :] = evaluator.swept_matrix[-1, -1], -np.inf
        best_masks, depth = np.tile(all_terms_mask, (rank + 1, 1)), 0
        # The number of nodes is unknown, so the budget starts small and grows geometrically. A
        # short search then finishes without triggering compilation.
        node_budget, max_node_budget = 16, _MAX_ELEMENTS_PER_CALL // evaluator.swept_matrix.size + 1
        with track_progress("Searching", None) as advance:
            while depth >= 0:
                check_canceled()
                advance(1)
                record_expected_steps(
                    run_branch_and_bound,
                    node_budget * _STEPS_PER_COLUMN * len(evaluator.swept_matrix),
                )
                depth = select_implementation(run_branch_and_bound)(
                    matrices,
                    states,
                    term_masks,
                    term_orders,
                    counters,
                    rules.column_starts,
                    rules.requires_mask,
                    best_ssr,
                    best_masks,
                    depth,
                    node_budget,
                )
                node_budget = min(node_budget + node_budget // 2, max_node_budget)
        best_models = [
            _drop_redundant_terms(evaluator, rules, term_mask)
            for term_mask in best_masks[np.isfinite(best_ssr)]
        ]
        return best_models or [evaluator.select_terms(rules.forced_mask)]


def _find_feasible_sizes(rules: MarginalityConstraints) -> MaskArray:
    """Return a boolean mask, of shape (n_columns + 1,), of the attainable column counts.

    This solves the subset-sum problem over the free terms, ignoring marginality.
    """
    column_counts = np.diff(rules.column_starts)
    is_feasible = np.arange(column_counts.sum() + 1) == column_counts[rules.forced_mask].sum()
    for column_count in column_counts[~rules.forced_mask]:
        is_feasible = is_feasible | np.roll(is_feasible, column_count)
    return np.asarray(is_feasible)


def _drop_redundant_terms(
    evaluator: LeastSquaresEvaluator, rules: MarginalityConstraints, term_mask: MaskArray
) -> CandidateModel:
    """Return the model of `term_mask` without the removable terms that add nothing to its rank."""
    model = evaluator.select_terms(term_mask)
    removable_terms = np.flatnonzero(rules.find_removable_terms(term_mask))
    redundant_terms = removable_terms[evaluator.evaluate_moves(removable_terms)[1] == model.rank]
    if not len(redundant_terms):
        return model
    return _drop_redundant_terms(
        evaluator, rules, term_mask & (np.arange(len(term_mask)) != redundant_terms[-1])
    )
