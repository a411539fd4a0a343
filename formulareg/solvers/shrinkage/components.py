"""The base class of the solvers that regress on a few linear combinations of the columns."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from formulareg.errors import SettingError
from formulareg.estimation.problem import Problem
from formulareg.estimation.solution import CoefficientPath, Linear
from formulareg.messages import format_count
from formulareg.runtime.threads import check_canceled
from formulareg.solvers.settings import check_integer, check_no_tuning_settings, setting
from formulareg.solvers.shrinkage.samples import (
    CVSamples,
    Sample,
    StandardizedProblem,
    require_dense,
)
from formulareg.solvers.shrinkage.tuning import ShrinkageSolver, get_selected_index
from formulareg.type_aliases import FloatArray

# Cross-validation tries as many components as keep the path within the first limit, but no fewer
# than the second.
_MAX_PATH_ELEMENTS = 5_000_000
_MIN_SEARCH_LIMIT = 100


@dataclass(frozen=True, eq=False)
class _ComponentPath:
    """The fits to one sample with 0, 1, 2, ... components.

    Attributes
    ----------
    coefficients : CoefficientPath
        The coefficients, which stay constant once the sample has no further component.
    rank : int
        The rank of the standardized columns.
    explained_x, explained_y : ndarray of shape (n_components + 1,)
        The cumulative proportions of variance explained, for the components that exist.
    """

    coefficients: CoefficientPath
    rank: int
    explained_x: FloatArray
    explained_y: FloatArray


@dataclass(frozen=True)
class ComponentSolver(ShrinkageSolver, ABC):
    """Base class of the solvers that regress the response on orthogonal components.

    Let X = U diag(s) V' be the singular value decomposition of the standardized columns. A subclass
    defines its components by their orthonormal scores U T. The slopes are then V diag(1/s) T T'U'y,
    which is least squares once T is square.
    """

    components: int | None = setting(
        None, "the number of components; by default selected by cross-validation"
    )

    # The description of the method in the summary.
    objective: ClassVar[str]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_binary_penalty_weights()
        if self.components is not None:
            check_integer("components", self.components, 0)
            check_no_tuning_settings(self, "components")

    @abstractmethod
    def _compute_scores(
        self, singular_values: FloatArray, response: FloatArray, max_count: int
    ) -> FloatArray:
        """Return T', the orthonormal scores of the first components in the basis U.

        Parameters
        ----------
        singular_values : ndarray of shape (rank,)
            The positive singular values s, in decreasing order.
        response : ndarray of shape (rank,)
            U'y / |y|.
        max_count : int
            The number of components requested, at most the rank.

        Returns
        -------
        ndarray of shape (n_components, rank)
            Fewer than `max_count` rows only if they already give the least-squares fit.
        """

    def solve(self, problem: Problem) -> Linear:
        """Fit the path and return the solution at `components`, or at the cross-validated count."""
        penalties = self._build_penalty_weights(problem)
        samples = CVSamples(
            problem, self.folds if self.components is None else None, self.seed, penalties
        )
        standardize_sample = partial(
            StandardizedProblem, intercept=problem.intercept, standardize=True, penalties=penalties
        )
        search_limit = max(_MAX_PATH_ELEMENTS // max(problem.width, 1), _MIN_SEARCH_LIMIT)
        full_path = self._fit_path(
            standardize_sample(require_dense(samples.full_sample)),
            search_limit if self.components is None else self.components,
        )
        is_refit = problem.is_resampled or problem.selected_terms is not None
        if (self.components or 0) > full_path.rank and not is_refit:
            raise SettingError(
                f"components={self.components} exceeds the rank of the columns, {full_path.rank}. "
                "Reduce components, or omit it to select it by cross-validation."
            )
        path, cv_curve = full_path.coefficients, None
        max_count = len(path.values) - 1

        def fit_sample_path(sample: Sample) -> CoefficientPath:
            if sample is samples.full_sample:
                return path
            fold_problem = standardize_sample(require_dense(sample))
            return self._fit_path(fold_problem, max_count, is_fold=True).coefficients

        if self.components is None:
            _, cv_curve = self._cross_validate_path(samples, fit_sample_path)
        edge_hints = (
            "no component improves prediction",
            "with all components, the fit is least squares"
            if max_count == full_path.rank
            else f"more than {max_count:,} components may predict better",
        )
        fields = self._select_path_point(
            problem.width, samples, path, cv_curve, "components", edge_hints
        )
        count = int(path.values[get_selected_index(cv_curve)])
        distinct_count = min(count, len(full_path.explained_x) - 1)
        fields["facts"] |= {
            "X variance explained": float(full_path.explained_x[distinct_count]),
            "y variance explained": float(full_path.explained_y[distinct_count]),
        }
        if distinct_count < count:
            fields["notes"] += (
                f"The fit equals least squares with {format_count(distinct_count, 'component')}, "
                "so further components add nothing.",
            )
        return Linear(objective=self.objective, **fields)

    def _fit_path(
        self, problem: StandardizedProblem, max_count: int, is_fold: bool = False
    ) -> _ComponentPath:
        """Fit 0 to `max_count` components, stopping at the rank unless `is_fold`."""
        check_canceled()
        loadings, singular_values, basis = problem.compute_svd()
        rank, response_norm = len(singular_values), np.linalg.norm(problem.y) or 1.0
        response = basis @ problem.y / response_norm
        scores = self._compute_scores(singular_values, response, min(max_count, rank))
        scores = np.vstack([np.zeros(rank), scores])  # the fit with no component
        score_slopes = scores @ response
        fitted = np.cumsum(score_slopes[:, None] * scores, axis=0) * response_norm
        counts = np.arange(1 + (max_count if is_fold else min(max_count, rank)))
        slopes = fitted[np.minimum(counts, len(fitted) - 1)] / singular_values @ loadings.T
        return _ComponentPath(
            problem.build_path("components", counts, lambda _: (np.arange(len(loadings)), slopes)),
            rank,
            np.cumsum(scores**2 @ singular_values**2) / (singular_values @ singular_values or 1.0),
            np.cumsum(score_slopes**2),
        )
