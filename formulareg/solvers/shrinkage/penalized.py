"""The base class of the ridge and lasso solvers: settings, the grid of alphas, and tuning."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from operator import length_hint
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from formulareg.advice import format_option_advice
from formulareg.errors import SettingError
from formulareg.estimation.folds import compute_cv_errors
from formulareg.estimation.lazy_path import LazyCoefficientPath
from formulareg.estimation.least_squares.solve import solve_least_squares
from formulareg.estimation.solution import CoefficientPath, CVCurve
from formulareg.families.counts import NegativeBinomial
from formulareg.families.family import Family
from formulareg.families.registry import resolve_family_or_gaussian
from formulareg.formula.terms import TermType
from formulareg.solvers.declarations import DEFAULT_ACCEPTED_TERMS
from formulareg.solvers.settings import (
    FAMILY_HELP,
    LINK_HELP,
    POWER_HELP,
    check_boolean,
    check_no_tuning_settings,
    check_number,
    setting,
)
from formulareg.solvers.shrinkage.bounds import build_bounds_array, validate_bounds
from formulareg.solvers.shrinkage.dense_path import FactorizedProblem
from formulareg.solvers.shrinkage.elastic_net import record_expected_path_work
from formulareg.solvers.shrinkage.iterative_path import PenalizedQuadratic
from formulareg.solvers.shrinkage.samples import CVSamples, Sample, require_dense
from formulareg.solvers.shrinkage.tuning import ShrinkageSolver, get_selected_index
from formulareg.solvers.solutions import PenalizedSolution
from formulareg.type_aliases import FloatArray, FoldsLike
lazy from formulareg.solvers.shrinkage.glm_path import (
    LOOSE_RTOL,
    TIGHT_RTOL,
    GLMPathSolver,
    check_no_unpenalized_separation,
)

if TYPE_CHECKING:
    from formulareg.estimation.problem import Problem

GRID_SIZE = 100
_GRID_EXPONENTS = np.linspace(0, 1, GRID_SIZE)  # `np.geomspace` takes as long as a small ridge path
MAX_ALPHAS = 10_000
# Ratios of the smallest to the largest alpha in the default lasso grid.
_TALL_MIN_ALPHA_RATIO = 1e-5
ITERATIVE_MIN_ALPHA_RATIO = 1e-4  # for GLMs and the group lasso
# With at least as many columns as rows, small alphas are expensive and seldom best, so the second
# ratio is tried only if the cross-validation error is lowest at the end of the first grid.
WIDE_MIN_ALPHA_RATIOS = (1e-2, 1e-4)
_MAX_LAZY_PATH_ELEMENTS = 10_000  # of the standardized columns, which each lazy path keeps alive
_COLUMNS_PER_PATH_POINT = 10  # activating this many columns costs about as much as a path point


class PathProblem(Protocol):
    """A penalized least squares problem on one sample, which can be solved along a path.

    Its arrays have one entry for each penalized column, or for the group lasso each penalized term.
    """

    @property
    def penalties(self) -> FloatArray:
        """The penalty weights, all positive."""

    @property
    def column_norms(self) -> FloatArray:
        """The standard deviations on the scale to which the penalty applies."""

    @property
    def gradient(self) -> FloatArray:
        """The negative loss gradient of the standardized penalized slopes when they are all 0."""

    def fit_path(self, alphas: FloatArray, l1_ratio: float) -> CoefficientPath:
        """Return the coefficient path at the decreasing `alphas`, in the original units."""

    def compute_effective_df(
        self, path: CoefficientPath, path_index: int, l1_ratio: float
    ) -> float:
        """Return the effective degrees of freedom at `path_index`, excluding the intercept."""


type PathProblemFactory = Callable[[Sample], PathProblem]


class _TuningResult(NamedTuple):
    """A path, its cross-validation curve, and the effective df at the selected alpha.

    If `path` has only the requested alpha, `lazy_path` is the whole path that ends there.
    """

    path: CoefficientPath
    cv_curve: CVCurve | None
    df: float
    lazy_path: LazyCoefficientPath | None = None


@dataclass(frozen=True)
class PenalizedSolver(ShrinkageSolver):
    """Base class of the solvers with an elastic net penalty.

    Minimizes, by default on standardized columns and with an unpenalized intercept b0,

        sum(w * (y - b0 - x @ b)^2) / (2 * sum(w))
            + alpha * (l1_ratio * |b|_1 + (1 - l1_ratio) / 2 * |b|_2^2)

    With `family`, the first term is half the weighted mean deviance.
    """

    alpha: float | None = setting(
        None, "the penalty strength; by default selected by cross-validation"
    )
    alphas: Sequence[float] | None = setting(None, "the candidate values of alpha")
    standardize: bool = setting(
        True, "whether to penalize the coefficients of standardized columns"
    )
    _: KW_ONLY
    bounds: Mapping[str, object] | None = setting(
        None, "lower and upper bounds on each term's coefficients, as term:0:inf"
    )
    family: str | None = setting(None, FAMILY_HELP)
    link: str | None = setting(None, LINK_HELP)
    power: float | None = setting(None, POWER_HELP)

    path_end_hint = "a smaller alpha"

    @property
    def _family(self) -> Family:
        return resolve_family_or_gaussian(self.family, self.link, self.power)

    @property
    def _l1_ratio(self) -> float:
        """The elastic net mixing parameter: 0 for ridge and 1 for the lasso."""
        return 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_boolean("standardize", self.standardize)
        validate_bounds(self.bounds)
        if self.alpha is not None:
            check_number("alpha", self.alpha, inclusive=True)
            check_no_tuning_settings(self, "alpha")
        if self.alphas is not None:
            if (alpha_count := length_hint(self.alphas)) > MAX_ALPHAS:
                raise SettingError(
                    f"alphas has {alpha_count:,} values; the limit is {MAX_ALPHAS:,}."
                )
            if np.ndim(self.alphas) > 1 or not np.size(self.alphas):
                raise SettingError(f"alphas must be a list of numbers, not {self.alphas!r}.")
            for alpha in np.ravel(self.alphas).tolist():
                check_number("Each value of alphas", alpha, inclusive=True)
        if isinstance(family := self._family, NegativeBinomial):
            raise SettingError(
                "A penalized fit cannot estimate the negative binomial's theta. Use "
                f"{format_option_advice(family='poisson')}."
            )
        if not family.is_gaussian_identity and 0 in [self.alpha, *np.array(self.alphas).flat]:
            raise SettingError(
                "alpha must be positive when family is set. For an unpenalized fit, use "
                f"{format_option_advice(solver='glm')}."
            )

    @property
    def accepted_terms(self) -> frozenset[TermType]:
        """Fixed effects, but only for least squares."""
        return DEFAULT_ACCEPTED_TERMS if self._family.is_gaussian_identity else frozenset()

    def solve(self, problem: Problem) -> PenalizedSolution:
        """Fit the path and return the solution at `alpha`, or at the cross-validated alpha."""
        family = self._family
        if not family.is_gaussian_identity:
            check_no_unpenalized_separation(problem, family, self._build_penalty_weights(problem))
        samples = self._build_samples(problem, self.folds if self.alpha is None else None)
        tune_alpha = self._tune_least_squares if family.is_gaussian_identity else self._tune_glm
        path, cv_curve, df, lazy_path = tune_alpha(
            problem, samples, self._build_path_problem_factory(problem, samples)
        )
        solution_fields = self._build_solution_fields(
            problem.width, samples, path, cv_curve, "alpha", df
        )
        solution_fields["path"] = lazy_path or path
        solution = PenalizedSolution(
            objective=self._format_objective(),
            family=family,
            alpha=solution_fields["tuned"]["alpha"],
            effective_df=df,
            **solution_fields,
        )
        if self.alpha == 0 and problem.width < problem.nobs and not self.bounds:
            # The unpenalized problem can be too ill-conditioned to solve from the moments alone.
            ols_fit = solve_least_squares(problem.with_absorbed_factor())
            if not np.isnan(ols_fit.slopes).any() and len(path.column_indices) == problem.width:
                return replace(solution, intercept=ols_fit.intercept, slopes=ols_fit.slopes)
            return replace(solution, dependencies=ols_fit.dependencies)
        return solution

    def _build_samples(self, problem: Problem, folds: FoldsLike | None) -> CVSamples:
        """Build the full sample and, unless `folds` is None, the cross-validation folds."""
        return CVSamples(
            problem, folds, self.seed, self._build_penalty_weights(problem), allow_sparse=True
        )

    def _build_path_problem_factory(
        self, problem: Problem, samples: CVSamples
    ) -> PathProblemFactory:
        """Return a function that builds the `PathProblem` of a sample."""
        intercept, penalties = problem.intercept, self._build_penalty_weights(problem)
        if samples.is_sparse or self.bounds or not self._family.is_gaussian_identity:
            return partial(
                PenalizedQuadratic,
                intercept=intercept,
                standardize=self.standardize,
                penalties=penalties,
                bounds=build_bounds_array(problem, self.bounds),
            )
        return lambda sample: FactorizedProblem(
            require_dense(sample), intercept, self.standardize, penalties
        )

    def _select_min_alpha_ratios(self, problem: Problem) -> Sequence[float]:
        """Return the ratios of the smallest to the largest alpha of the grids to try, in order."""
        if problem.width >= problem.nobs:
            return WIDE_MIN_ALPHA_RATIOS
        return [
            _TALL_MIN_ALPHA_RATIO
            if self._family.is_gaussian_identity
            else ITERATIVE_MIN_ALPHA_RATIO
        ]

    def _tune_least_squares(
        self, problem: Problem, samples: CVSamples, build_path_problem: PathProblemFactory
    ) -> _TuningResult:
        """Fit the path for squared error loss, with cross-validation unless `alpha` is set."""
        full_problem = build_path_problem(samples.full_sample)
        min_alpha_ratios = self._select_min_alpha_ratios(problem)
        if self.alpha is not None:
            return self._fit_at_alpha(full_problem, problem.nobs, min_alpha_ratios[0])
        self._record_path_work(full_problem, GRID_SIZE * (1 + len(samples.fold_factories)))

        def fit_sample_path(alphas: FloatArray, sample: Sample) -> CoefficientPath:
            path_problem = (
                full_problem if sample is samples.full_sample else build_path_problem(sample)
            )
            return path_problem.fit_path(alphas, self._l1_ratio)

        for min_alpha_ratio in min_alpha_ratios:
            alphas = self._build_alpha_grid(
                full_problem, full_problem.gradient, problem.nobs, min_alpha_ratio
            )
            path, cv_curve = self._cross_validate_path(samples, partial(fit_sample_path, alphas))
            if (
                self.alphas is not None
                or not self._l1_ratio
                or cv_curve.mse.argmin() < len(alphas) - 1
            ):
                break
        df = full_problem.compute_effective_df(path, cv_curve.selected_index, self._l1_ratio)
        return _TuningResult(path, cv_curve, df)

    def _fit_at_alpha(
        self, full_problem: PathProblem, row_count: int, min_alpha_ratio: float
    ) -> _TuningResult:
        """Solve at `alpha`, if possible leaving the path to be computed on first use.

        With linearly dependent columns the lasso can have many solutions, and the path selects one.
        """
        fit_path = partial(self._fit_path_to_alpha, full_problem, row_count, min_alpha_ratio)
        if (
            isinstance(full_problem, FactorizedProblem)
            and full_problem.x.size <= _MAX_LAZY_PATH_ELEMENTS
            and (self._l1_ratio < 1 or full_problem.has_full_rank)
        ):
            self._record_path_work(full_problem, 1 + len(full_problem.x) // _COLUMNS_PER_PATH_POINT)
            path = full_problem.fit_path(np.array([self.alpha], float), self._l1_ratio)
            lazy_path = LazyCoefficientPath(fit_path)
        else:
            path, lazy_path = fit_path(), None
        df = full_problem.compute_effective_df(path, -1, self._l1_ratio)
        return _TuningResult(path, None, df, lazy_path)

    def _record_path_work(self, full_problem: PathProblem, point_count: int) -> None:
        """Count `point_count` path points toward the compilation of the active-set solver."""
        if self._l1_ratio and isinstance(full_problem, FactorizedProblem):
            record_expected_path_work(point_count, full_problem.x, self._l1_ratio)

    def _fit_path_to_alpha(
        self, full_problem: PathProblem, row_count: int, min_alpha_ratio: float
    ) -> CoefficientPath:
        """Return the path along the default grid, down to `alpha`."""
        self._record_path_work(full_problem, GRID_SIZE)
        alphas = self._build_alpha_grid(
            full_problem, full_problem.gradient, row_count, min_alpha_ratio
        )
        return full_problem.fit_path(self._truncate_alpha_grid(alphas), self._l1_ratio)

    def _tune_glm(
        self, problem: Problem, samples: CVSamples, build_path_problem: PathProblemFactory
    ) -> _TuningResult:
        """Fit the path for a GLM, with cross-validation unless `alpha` is set."""
        assert isinstance(build_path_problem, partial)  # of `PenalizedQuadratic`
        path_solver = GLMPathSolver(
            problem, self._family, samples, build_path_problem, self._l1_ratio
        )
        min_alpha_ratio = self._select_min_alpha_ratios(problem)[0]
        alphas = self._build_alpha_grid(
            path_solver.initial_quadratic, path_solver.gradient, problem.nobs, min_alpha_ratio
        )
        cv_curve = None
        if self.alphas is None and not self._l1_ratio:
            # The ridge grid is relative to the Hessian, which scales with the Fisher information.
            alphas *= path_solver.full_model.information
        if self.alpha is not None:
            alphas = self._truncate_alpha_grid(alphas)
        tolerance = LOOSE_RTOL if self.alphas is None else TIGHT_RTOL
        path, fold_scores = path_solver.fit_paths(
            alphas, tolerance, self.alpha is None and self.alphas is None
        )
        if fold_scores:
            cv_curve = self._build_cv_curve(
                path,
                *compute_cv_errors(
                    lambda i: (fold_scores[i][0], fold_scores[i][1]), range(len(fold_scores))
                ),
            )
        path, df = path_solver.refine_path_point(path, get_selected_index(cv_curve))
        return _TuningResult(path, cv_curve, df)

    def _build_alpha_grid(
        self,
        full_problem: PathProblem,
        gradient: FloatArray,
        row_count: int,
        min_alpha_ratio: float,
    ) -> FloatArray:
        """Return the distinct `alphas`, or else a geometric grid, in decreasing order.

        With an L1 penalty the grid starts at the smallest alpha that sets all penalized slopes to
        zero. The ridge grid depends only on the column norms, the penalty weights and `row_count`.
        """
        if self.alphas is not None:
            return np.unique(np.asarray(self.alphas, float))[::-1].copy()
        squared_norms = (
            (full_problem.column_norms / full_problem.penalties) ** 2
            if self._l1_ratio
            else full_problem.column_norms**2 / full_problem.penalties
        )
        squared_norms = squared_norms if len(squared_norms) else np.ones(1)
        if self._l1_ratio:
            max_gradient = (np.abs(gradient) / full_problem.penalties).max(initial=0)
            max_alpha = max_gradient / self._l1_ratio or 1.0
            # Extend the grid so that the column with the smallest norm can also enter.
            norm_ratio = np.sqrt(squared_norms.min() / squared_norms.max())
            min_ratio = min_alpha_ratio * norm_ratio * min(10 * self._l1_ratio, 1)
            return np.asarray(max_alpha * min_ratio**_GRID_EXPONENTS)
        max_alpha = 1e3 * max(squared_norms.max(), squared_norms.sum() / row_count)
        min_alpha = squared_norms.min() * min(1e-5, 1e-2 / row_count)
        return np.asarray(max_alpha ** (1 - _GRID_EXPONENTS) * min_alpha**_GRID_EXPONENTS)

    def _truncate_alpha_grid(self, alphas: FloatArray) -> FloatArray:
        """Return the values of `alphas` above `self.alpha`, followed by `self.alpha`."""
        assert self.alpha is not None
        return np.append(alphas[alphas > self.alpha], self.alpha)

    def _format_objective(self) -> str:
        """Return the description of the objective function that the summary shows."""
        penalty = {0.0: "|b|_2^2 / 2", 1.0: "|b|_1"}.get(self._l1_ratio) or (
            f"({self._l1_ratio:g} * |b|_1 + {1 - self._l1_ratio:g} / 2 * |b|_2^2)"
        )
        column_description = (
            "standardized columns" if self.standardize else "unstandardized columns"
        )
        loss = "sum(w * (y - b0 - x b)^2)" if self._family.is_gaussian_identity else "deviance"
        column_description += "".join(
            f", {lower:g} <= {name} <= {upper:g}"
            for name, (lower, upper) in validate_bounds(self.bounds).items()
        )
        return f"{loss} / (2 sum(w)) + alpha * {penalty}, on {column_description}."
