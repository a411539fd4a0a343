"""The lasso, elastic net and group lasso solver."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, override

from formulareg.errors import SettingError
from formulareg.runtime.compilation import should_compile
from formulareg.solvers.marginality import MarginalityConstraints
from formulareg.solvers.settings import check_boolean, check_number, setting
from formulareg.solvers.shrinkage import active_set
from formulareg.solvers.shrinkage.penalized import (
    ITERATIVE_MIN_ALPHA_RATIO,
    WIDE_MIN_ALPHA_RATIOS,
    PathProblemFactory,
    PenalizedSolver,
)
from formulareg.solvers.shrinkage.samples import CVSamples, require_dense
from formulareg.type_aliases import FoldsLike
lazy from formulareg.solvers.shrinkage.group_lasso import GroupLassoProblem

if TYPE_CHECKING:
    from formulareg.estimation.problem import Problem

_GROUPED_OBJECTIVE = (
    "sum(w * (y - b0 - x b)^2) / (2 sum(w)) + alpha * the sum over the terms of {}, where s is "
    "the SD of a term's contribution, adjusted for its lower-order terms."
)


@dataclass(frozen=True)
class Lasso(PenalizedSolver):
    """Lasso and elastic net: least squares with an L1 penalty that sets some slopes to zero.

    Minimizes

        sum(w * (y - b0 - x @ b)^2) / (2 * sum(w))
            + alpha * (l1_ratio * |b|_1 + (1 - l1_ratio) / 2 * |b|_2^2)

    where w are the observation weights and the intercept b0 is not penalized. `l1_ratio=1` is the
    lasso, and a value between 0 and 1 is the elastic net. By default the columns of x are
    standardized and `alpha` is selected by cross-validation. Coefficients are reported in the
    original units. With `family`, the deviance replaces the sum of squares. `grouped=True` fits
    the group lasso, which selects all the columns of a term together.
    """

    l1_ratio: float = setting(
        1.0, "the L1 proportion of the penalty; below 1 it is the elastic net"
    )

    _: KW_ONLY
    grouped: bool = setting(
        False, "whether to select all columns of a term together (the group lasso)"
    )

    @property
    @override
    def _l1_ratio(self) -> float:
        return float(self.l1_ratio)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("l1_ratio", self.l1_ratio, 0, 1, inclusive=True)
        check_boolean("grouped", self.grouped)
        if self.grouped and (
            self.bounds or not self.standardize or not self._family.is_gaussian_identity
        ):
            raise SettingError(
                "grouped=True cannot be combined with bounds, family or standardize=False."
            )
        if self.grouped and (not self._l1_ratio or self.alpha == 0):
            raise SettingError("grouped=True requires alpha and l1_ratio to be positive.")

    @override
    def _build_samples(self, problem: Problem, folds: FoldsLike | None) -> CVSamples:
        return CVSamples(
            problem,
            folds,
            self.seed,
            self._build_penalty_weights(problem),
            allow_sparse=not self.grouped,
        )

    @override
    def _build_path_problem_factory(
        self, problem: Problem, samples: CVSamples
    ) -> PathProblemFactory:
        if not self.grouped:
            return super()._build_path_problem_factory(problem, samples)
        penalties = self._build_penalty_weights(problem)
        marginality = MarginalityConstraints.from_problem(problem, [])
        return lambda sample: GroupLassoProblem(
            require_dense(sample),
            problem.intercept,
            penalties,
            marginality,
            is_fold=sample is not samples.full_sample,
        )

    @override
    def _get_max_parallel_elements(self) -> int:
        # The uncompiled active-set solver holds the GIL, so threads would not speed it up.
        is_interpreted = (
            self._l1_ratio and not self.grouped and not should_compile(active_set.run_active_set)
        )
        return 0 if is_interpreted else super()._get_max_parallel_elements()

    @override
    def _select_min_alpha_ratios(self, problem: Problem) -> Sequence[float]:
        if not self.grouped:
            return super()._select_min_alpha_ratios(problem)
        return [
            WIDE_MIN_ALPHA_RATIOS[0] if problem.width >= problem.nobs else ITERATIVE_MIN_ALPHA_RATIO
        ]

    @override
    def _format_objective(self) -> str:
        if not self.grouped:
            return super()._format_objective()
        elastic_net_penalty = (
            f"({self._l1_ratio:g} * sqrt(df) * s + {1 - self._l1_ratio:g} / 2 * s^2)"
        )
        return _GROUPED_OBJECTIVE.format(
            "sqrt(df) * s" if self._l1_ratio == 1 else elastic_net_penalty
        )
