"""Stepwise selection: forward, backward, or in both directions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, override

import numpy as np

from formulareg.advice import format_option_advice
from formulareg.errors import DataError, SettingError
from formulareg.families.family import Family
from formulareg.families.registry import require_likelihood, resolve_family_or_gaussian
from formulareg.formula.terms import TermType
from formulareg.messages import validate_choice
from formulareg.runtime.progress import track_progress
from formulareg.solvers.declarations import DEFAULT_ACCEPTED_TERMS
from formulareg.solvers.marginality import MarginalityConstraints
from formulareg.solvers.selection.candidates import CandidateModel, ModelEvaluator
from formulareg.solvers.selection.selector import Selector
from formulareg.solvers.settings import FAMILY_HELP, LINK_HELP, setting
from formulareg.type_aliases import IndexArray

if TYPE_CHECKING:
    from formulareg.estimation.problem import Problem


@dataclass(frozen=True, kw_only=True)
class Stepwise(Selector):
    """Stepwise selection: forward selection, backward elimination, or both.

    Each step adds or removes the term that lowers AIC or BIC the most, until no step lowers it.
    With criterion="cv", the search runs in one direction to its end, and cross-validation chooses
    the model size. An interaction is included only together with its main effects.
    """

    direction: str = setting(
        "both",
        "forward, which starts from keep; or backward or both, which start from the full model",
    )
    family: str | None = setting(None, FAMILY_HELP)
    link: str | None = setting(None, LINK_HELP)

    is_sequential: ClassVar[bool] = True
    treats_weights_as_trials: ClassVar[bool] = True  # in its information criteria

    def __post_init__(self) -> None:
        require_likelihood(
            self.family,
            "Selection by AIC or BIC",
            f"Use {format_option_advice(solver='lasso')}, which selects by cross-validation.",
        )
        super().__post_init__()
        validate_choice("direction", self.direction, ("both", "forward", "backward"))
        if not self._family.is_gaussian_identity and self.criterion == "cv":
            raise SettingError(
                "criterion must be 'aic' or 'bic' for a generalized linear model, not 'cv'."
            )

    @property
    @override
    def _family(self) -> Family:
        return resolve_family_or_gaussian(self.family, self.link)

    @staticmethod
    def label_path(ranks: IndexArray) -> IndexArray:
        """Return the step number of each model on the path, starting at 0."""
        return np.arange(len(ranks))

    @property
    def accepted_terms(self) -> frozenset[TermType]:
        """Fixed effects, but only for least squares."""
        return DEFAULT_ACCEPTED_TERMS if self._family.is_gaussian_identity else frozenset()

    @override
    def _validate_problem(self, problem: Problem, rules: MarginalityConstraints) -> None:
        if self.direction != "forward" and problem.width + problem.intercept >= problem.nobs:
            raise DataError(
                f"With {problem.width:,} columns and {problem.nobs:,} rows, stepwise selection "
                "cannot start from the full model. Use "
                f"{format_option_advice(direction='forward')} or "
                f"{format_option_advice(solver='lasso')}."
            )

    def _search_models(
        self,
        evaluator: ModelEvaluator,
        rules: MarginalityConstraints,
        penalty_per_df: float | None,
        max_rank: int,
    ) -> list[CandidateModel]:
        """Return the starting model, followed by the model after each greedy step.

        If `penalty_per_df` is None, moves are ranked by AIC, and the search continues in one
        direction (backward for "both") until no move remains.
        """
        is_forward = self.direction == "forward"
        can_add = is_forward or (self.direction == "both" and penalty_per_df is not None)
        path = [evaluator.select_terms(rules.forced_mask | (not is_forward))]
        with track_progress("Searching", None) as advance:
            while True:
                term_mask, rank, _, neg2_llf = path[-1]
                is_addable = rules.find_addable_terms(term_mask) & can_add
                is_removable = rules.find_removable_terms(term_mask) & (not is_forward)
                terms = np.flatnonzero(is_addable | is_removable)
                neg2_llfs, ranks = evaluator.evaluate_moves(terms)
                costs = neg2_llfs - neg2_llf + (penalty_per_df or 2.0) * (ranks - rank)
                # As in R, a term that does not change the rank is removed first and never added.
                costs = np.where(ranks == rank, np.where(term_mask[terms], -np.inf, np.inf), costs)
                costs[ranks > max(max_rank, rank)] = np.inf
                min_cost = costs.min(initial=np.inf)
                # A move must lower the criterion by more than rounding error.
                if not min_cost < (-1e-7 if penalty_per_df else np.inf):
                    return path
                # Among ties, prefer earlier terms: remove the last one, or add the first.
                tied_terms = terms[costs <= min_cost + 1e-9]
                term = tied_terms[-1] if term_mask[tied_terms[-1]] else tied_terms[0]
                path.append(evaluator.select_terms(term_mask ^ (np.arange(len(term_mask)) == term)))
                advance(1)
