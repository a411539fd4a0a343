"""Minimax (Chebyshev) regression by linear programming with constraint generation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from formulareg.estimation.solution import Linear
from formulareg.formula.terms import TermType
from formulareg.solvers.robust.whitening import WhitenedProblem, solve_linear_program
from formulareg.type_aliases import FloatArray

if TYPE_CHECKING:
    from formulareg.estimation.problem import Problem

_DUAL_TOLERANCE = 1e-9  # the dual variables sum to 1; a smaller one is rounding error


@dataclass(frozen=True)
class Minimax:
    """Minimax (Chebyshev) regression, which minimizes the largest absolute residual.

    Minimizes max(|y - b0 - x @ b|) exactly, by linear programming. If the minimizer is not unique,
    the one with the smallest residual sum of squares is returned. Weights affect only that choice.
    """

    accepted_terms: ClassVar[frozenset[TermType]] = frozenset()

    def solve(self, problem: Problem) -> Linear:
        """Return the minimax fit of `problem`, which has no standard errors."""
        whitened = WhitenedProblem(problem)
        correction = (
            _solve_correction(whitened) if whitened.residuals.any() else np.zeros(len(whitened.x))
        )
        objective = "max(|r|), over the residuals r."
        return whitened.build_solution(correction, Linear, objective=objective, loss="largest")


def _solve_correction(whitened: WhitenedProblem) -> FloatArray:
    """Return the minimax correction to the least-squares fit, of shape (rank,)."""
    scale = float(np.abs(whitened.residuals).max())
    x, target = whitened.x, whitened.residuals / scale
    batch_size = min(100 + 10 * len(x), len(target))
    subset_mask, violations = np.zeros(len(target), bool), np.abs(target)
    duals = np.zeros(len(target))
    # Few constraints are active at the optimum, so add the most violated rows in batches.
    while violations.max() > 1e-12:
        subset_mask[np.argpartition(violations, -batch_size)[-batch_size:]] = True
        coefficients, bound, duals[subset_mask] = _solve_minimax_dual(
            x[:, subset_mask], target[subset_mask]
        )
        violations = np.where(subset_mask, -np.inf, np.abs(target - coefficients @ x) - bound)
    # A row with a positive dual variable attains the bound in every optimal fit. By the dual
    # constraints those rows are linearly dependent, so one of the equalities is redundant.
    equality_mask = duals > _DUAL_TOLERANCE
    equality_mask[duals.argmax()] = False
    residual_bounds = np.full(len(target), scale * bound)
    return whitened.break_tie(
        scale * coefficients, equality_mask, -residual_bounds, residual_bounds
    )


def _solve_minimax_dual(x: FloatArray, target: FloatArray) -> tuple[FloatArray, float, FloatArray]:
    """Minimize max(|`target` - b @ `x`|) over b, for `x` of shape (rank, n_rows).

    Returns b, the largest absolute residual, and u + v, of shape (n_rows,). Here u and v solve the
    dual, whose basis is much smaller: maximize target @ (u - v) subject to x @ (u - v) = 0,
    sum(u + v) = 1 and u, v >= 0.
    """
    variable_count = 2 * len(target)
    lp_solution = solve_linear_program(
        np.r_[-target, target],
        np.vstack([np.c_[x, -x], np.ones(variable_count)]),
        np.r_[np.zeros(len(x)), 1],
        np.zeros(variable_count),
        # This bound is never active, but with boxed variables the simplex method needs no phase 1.
        np.full(variable_count, 2.0),
    )
    assert lp_solution is not None  # u = v is feasible
    duals, multipliers = lp_solution
    return -multipliers[:-1], -multipliers[-1], duals.reshape(2, -1).sum(axis=0)
