"""The base class of selection solvers: information criteria, cross-validation and the final fit."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from formulareg.advice import format_option_advice
from formulareg.design.blocks import Block
from formulareg.errors import DataError, SettingError
from formulareg.estimation.folds import compute_cv_errors
from formulareg.estimation.glm.irls import maximize_likelihood
from formulareg.estimation.least_squares.solution import LeastSquaresSolution
from formulareg.estimation.least_squares.solve import solve_least_squares
from formulareg.estimation.solution import CoefficientPath, CVCurve
from formulareg.families.continuous import Gaussian
from formulareg.families.family import Family
from formulareg.messages import validate_choice
from formulareg.solvers.marginality import MarginalityConstraints
from formulareg.solvers.selection.candidates import (
    CandidateModel,
    LeastSquaresEvaluator,
    ModelEvaluator,
)
from formulareg.solvers.selection.glm_candidates import GLMEvaluator, count_base_parameters
from formulareg.solvers.settings import check_folds, find_nondefault_tuning_settings, setting
from formulareg.solvers.shrinkage.samples import CVSamples, Sample, require_dense
from formulareg.solvers.solutions import SelectedSolution
from formulareg.type_aliases import FoldsLike, IndexArray

if TYPE_CHECKING:
    from formulareg.estimation.problem import Problem

MAX_COLUMNS = 5000
_FITTED_FIELDS = ("intercept", "slopes", "family", "dependencies", "separation", "unbounded_mask")


@dataclass(frozen=True, kw_only=True)
class Selector(ABC):
    """Base class of the solvers that select terms by AIC, BIC or cross-validation."""

    criterion: str = setting(
        "bic", "the selection criterion: bic, aic, or cv for the minimum cross-validated error"
    )
    keep: Sequence[str] | None = setting(None, "the terms to include in every model")
    folds: FoldsLike = setting(
        10, "with criterion cv, the number of folds, or a column of fold labels", column=True
    )
    seed: int = setting(0, "the random seed for assigning rows to folds")

    def __post_init__(self) -> None:
        validate_choice("criterion", self.criterion, ("bic", "aic", "cv"))
        check_folds(self.folds, self.seed)
        if self.criterion != "cv" and (names := find_nondefault_tuning_settings(self)):
            raise SettingError(
                f"{names[0]} applies only to cross-validation, but criterion is "
                f"{self.criterion!r}. Omit it, or use {format_option_advice(criterion='cv')}."
            )

    @property
    def _family(self) -> Family:
        return Gaussian()

    @abstractmethod
    def _validate_problem(self, problem: Problem, rules: MarginalityConstraints) -> None:
        """Raise an error, before any pass over the rows, if the search cannot handle `problem`."""

    @abstractmethod
    def _search_models(
        self,
        evaluator: ModelEvaluator,
        rules: MarginalityConstraints,
        penalty_per_df: float | None,
        max_rank: int,
    ) -> list[CandidateModel]:
        """Return the candidate models that the search visits, limiting their rank to `max_rank`.

        `penalty_per_df` is the criterion's penalty per column. It is None for cross-validation,
        which needs models of every size.
        """

    # Whether the path is a sequence of moves, as opposed to the best model of each size.
    is_sequential: ClassVar[bool] = False

    @staticmethod
    def label_path(ranks: IndexArray) -> IndexArray:
        """Return the label of each model on a path, given their `ranks`: by default, the rank."""
        return ranks

    def solve(self, problem: Problem) -> SelectedSolution:
        """Search the terms of `problem`, and fit the model that minimizes the criterion.

        Excluded terms get zero slopes. Raises `DataError` if there are too many columns.
        """
        if problem.width > MAX_COLUMNS:
            raise DataError(
                f"Model selection supports at most {MAX_COLUMNS:,} columns, not "
                f"{problem.width:,}. Use {format_option_advice(solver='lasso')}."
            )
        keep = [self.keep] if isinstance(self.keep, str) else list(self.keep or ())
        rules = MarginalityConstraints.from_problem(problem, keep)
        self._validate_problem(problem, rules)
        family, row_count = self._family, problem.nobs
        penalties_per_df = {"aic": 2.0, "bic": float(np.log(row_count))}
        base_parameter_count, notes = count_base_parameters(problem, family), []
        max_rank = problem.width
        if max_rank + base_parameter_count >= row_count:
            # A saturated model would minimize any criterion.
            max_rank = (row_count - base_parameter_count) // 2
            notes.append(
                f"The sample is small, so only models with at most {max_rank:,} columns were "
                "eligible."
            )
        evaluator: ModelEvaluator
        if family.is_gaussian_identity:
            folds = self.folds if self.criterion == "cv" else None
            samples = CVSamples(problem, folds, self.seed, penalties=np.zeros(problem.width))
            evaluator = LeastSquaresEvaluator(
                require_dense(samples.full_sample), rules, problem.intercept, row_count
            )
        else:
            evaluator = GLMEvaluator(problem, family, rules, penalties_per_df[self.criterion])
        candidates = self._search_models(
            evaluator, rules, penalties_per_df.get(self.criterion), max_rank
        )
        ranks, losses, neg2_llfs = (
            np.array(values) for values in list(zip(*candidates, strict=True))[1:]
        )
        if family.is_gaussian_identity and problem.design.rows.weights:
            neg2_llfs -= problem.restricted([]).reduce_unprojected(_sum_log_weights)
        criteria = {
            name: neg2_llfs + penalty_per_df * (ranks + base_parameter_count)
            for name, penalty_per_df in penalties_per_df.items()
        }
        if self.criterion == "cv":
            cv_curve = self._compute_cv_curve(problem, samples, rules, np.unique(ranks), max_rank)
            chosen_index = _find_largest_model_within(
                candidates, cv_curve.values[cv_curve.selected_index]
            )
        else:  # among models tied to within rounding error, the last has the fewest terms
            cv_curve, criterion_values = None, criteria[self.criterion]
            chosen_index = int(
                np.flatnonzero(criterion_values <= criterion_values.min() + 1e-7)[-1]
            )
        terms = list(compress(problem.terms, candidates[chosen_index].term_mask))
        fit = _fit_selected_model(problem.restricted(terms), family)
        expanded_fit = fit.expand_columns(problem.find_columns(terms), problem.width)
        summary_items = {
            "Chosen by": self.criterion.upper(),
            "Terms": f"{len(terms)} of {len(problem.terms)}",
        }
        return SelectedSolution(
            **{name: getattr(expanded_fit, name) for name in _FITTED_FIELDS},
            facts=summary_items
            | {name.upper(): float(values[chosen_index]) for name, values in criteria.items()},
            notes=(*notes, *fit.alias_notes),
            cv=cv_curve,
            term_masks=np.array([model.term_mask for model in candidates]),
            ranks=ranks,
            losses=losses,
            selected_index=chosen_index,
            **criteria,
        )

    def _compute_cv_curve(
        self,
        problem: Problem,
        samples: CVSamples,
        rules: MarginalityConstraints,
        ranks: IndexArray,
        max_rank: int,
    ) -> CVCurve:
        """Return the cross-validated error at each of `ranks`, repeating the search in every fold.

        Models are matched across folds by their rank in excess of the forced terms, whose own rank
        is lower in a fold that lacks a factor level.
        """
        full_evaluator = LeastSquaresEvaluator(
            require_dense(samples.full_sample), rules, problem.intercept, problem.nobs
        )
        extra_ranks = ranks - full_evaluator.select_terms(rules.forced_mask).rank

        def fit_sample_path(training: Sample) -> CoefficientPath:
            evaluator = LeastSquaresEvaluator(
                require_dense(training), rules, problem.intercept, problem.nobs
            )
            candidates = self._search_models(evaluator, rules, None, max_rank)
            coefficient_path = []
            for rank in extra_ranks + evaluator.select_terms(rules.forced_mask).rank:
                evaluator.select_terms(
                    candidates[_find_largest_model_within(candidates, rank)].term_mask
                )
                coefficient_path.append(evaluator.compute_coefficients())
            slopes = np.array(coefficient_path)[:, :-1]
            intercepts = np.array(coefficient_path)[:, -1]
            return CoefficientPath("columns", ranks, intercepts, np.arange(problem.width), slopes)

        score_fold = partial(samples.score_fold, fit_sample_path=fit_sample_path)
        mse, se = compute_cv_errors(score_fold, range(len(samples.fold_factories)))
        return CVCurve("columns", ranks, mse, se, int(np.argmin(mse)))


def _find_largest_model_within(candidates: list[CandidateModel], max_rank: int) -> int:
    """Return the index of the candidate with the largest rank that is at most `max_rank`.

    Ties go to the one with the fewest terms. If all ranks are too large, the smallest is used.
    """
    sort_keys = [
        (model.rank > max_rank, abs(model.rank - max_rank), model.term_mask.sum())
        for model in candidates
    ]
    return sort_keys.index(min(sort_keys))


def _sum_log_weights(block: Block) -> float:
    weights = block.observation_weights
    return 0.0 if weights is None else float(block.sum_observations(np.log(weights)))


def _fit_selected_model(problem: Problem, family: Family) -> LeastSquaresSolution:
    if family.is_gaussian_identity:
        return solve_least_squares(problem)
    result = maximize_likelihood(problem, family, should_absorb=False)
    return replace(result.fit, family=result.family)
