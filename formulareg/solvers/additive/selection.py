"""The criterion and the fit of one least-squares problem, with or without random effects."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from formulareg.estimation.least_squares.solution import LeastSquaresSolution
from formulareg.estimation.least_squares.solve import solve_least_squares
from formulareg.estimation.mixed.penalized import PenalizedSystem, RandomPrior
from formulareg.estimation.problem import Problem
from formulareg.families.family import Family
from formulareg.solvers.additive.random_effects import MixedREMLCriterion, build_checked_system
from formulareg.solvers.additive.reml import REMLCriterion, ScaledPenalties, SmoothingCriterion
from formulareg.type_aliases import FloatArray


@dataclass(frozen=True, eq=False)
class SmoothingProblem:
    """A least-squares problem whose smoothing parameters are to be selected.

    Attributes
    ----------
    penalties : ScaledPenalties
        With a row for each column, and then one for each random effect.
    base_fit : LeastSquaresSolution
        A penalized fit without the random effects, from which the criterion is computed.
    system : PenalizedSystem or None
        The cross-products with the random effects, if there are any.
    """

    problem: Problem
    penalties: ScaledPenalties
    base_fit: LeastSquaresSolution
    system: PenalizedSystem | None = None

    @classmethod
    def from_problem(
        cls, problem: Problem, diagonals: FloatArray, family: Family
    ) -> SmoothingProblem:
        """Scale the penalty `diagonals` to the information in `problem`."""
        absorbed_effects = problem.compute_absorbed_effects()
        moments = absorbed_effects.total_moments if absorbed_effects else problem.moments()
        information = np.ones(len(diagonals))
        information[: problem.width] = moments.cross.diagonal()[:-1]
        penalties = ScaledPenalties.from_information(diagonals, information)
        base_fit = _solve_base_fit(problem, penalties)
        if len(diagonals) == problem.width:
            return cls(problem, penalties, base_fit)
        system = build_checked_system(problem, base_fit, family)
        information[problem.width :] = system.information
        penalties = ScaledPenalties.from_information(diagonals, information)
        return cls(problem, penalties, base_fit, system)

    def replace_problem(self, problem: Problem) -> SmoothingProblem:
        """Return the same penalties for `problem`, which has another response and weights."""
        base_fit = _solve_base_fit(problem, self.penalties)
        system = self.system and PenalizedSystem.from_problem(
            problem, base_fit, self.system.basis.random_transforms
        )
        return SmoothingProblem(problem, self.penalties, base_fit, system)

    def build_criterion(
        self,
        effective_nobs: float | None,
        excess_deviance: float = 0.0,
        log_det_products: FloatArray | None = None,
    ) -> SmoothingCriterion[Any]:
        """Return the REML criterion; see `REMLCriterion` for the first two parameters.

        `log_det_products` is the gradient of the log determinant with respect to the intercept,
        the slopes and the random effects.
        """
        arguments, gradient = (self.penalties, effective_nobs, excess_deviance), log_det_products
        if self.system is not None:
            return MixedREMLCriterion(self.system, *arguments, gradient)
        if gradient is not None:
            gradient = center_products(gradient, self.base_fit)
        return REMLCriterion(self.base_fit, *arguments, gradient)

    def apply_penalty(self, problem: Problem, log_lambdas: FloatArray) -> Problem:
        """Return `problem` with the penalty and the random effects' prior at `log_lambdas`."""
        penalty, precisions = np.split(
            self.penalties.compute_diagonal(log_lambdas), [problem.width]
        )
        if self.system is None:
            return problem.with_penalty(penalty)
        prior = RandomPrior(self.system.basis.random_transforms, precisions)
        return problem.with_penalty(penalty, prior)

    def solve(self, log_lambdas: FloatArray) -> LeastSquaresSolution:
        """Return the penalized fit at `log_lambdas`."""
        if self.system is None:
            return solve_least_squares(self.apply_penalty(self.problem, log_lambdas))
        return self.system.solve(self.penalties.compute_diagonal(log_lambdas)).build_solution()


def _solve_base_fit(problem: Problem, penalties: ScaledPenalties) -> LeastSquaresSolution:
    """Return the fit at the lambdas that `REMLCriterion` or `PenalizedSystem` requires."""
    has_random_effects = len(penalties.diagonals) > problem.width
    penalty = penalties.compute_diagonal(penalties.max_log_lambdas * has_random_effects)
    return solve_least_squares(problem.with_penalty(penalty[: problem.width]))


def center_products(products: FloatArray, fit: LeastSquaresSolution) -> FloatArray:
    """Convert products with the intercept and the columns to products with the centered columns.

    `products` has shape (..., n_columns + 1), and the result (..., n_columns).
    """
    return np.asarray(products[..., 1:] - products[..., :1] * fit.group_centers[:-1, 0])
