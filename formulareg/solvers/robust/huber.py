"""Huber's M-estimator by iteratively reweighted least squares, matching R's `MASS::rlm`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from formulareg.advice import format_option_advice
from formulareg.errors import ConvergenceError
from formulareg.formula.terms import TermType
from formulareg.messages import format_count
from formulareg.runtime.threads import iter_with_progress
from formulareg.solvers.robust.whitening import WhitenedProblem
from formulareg.solvers.settings import check_number, setting
from formulareg.solvers.solutions import RobustSolution
from formulareg.type_aliases import FloatArray, IndexArray

if TYPE_CHECKING:
    from formulareg.estimation.problem import Problem

# With tied responses the scale can tend to zero by a factor of k / 0.6745 / 2 = 0.997 in each step.
_MAX_STEPS, _TOLERANCE = 50_000, 1e-10
_NORMAL_MAD = 0.6745  # the median absolute value of a standard normal variable
# The relative inflation of the Gram matrix's diagonal, which keeps it nonsingular despite rounding.
# It changes the steps but not their fixed point.
_DIAGONAL_JITTER = 1e-14


@dataclass(frozen=True)
class Huber:
    """Robust regression by Huber's M-estimator.

    The loss is quadratic for residuals within `k` times the scale, and linear beyond that. The
    scale is the median absolute residual divided by 0.6745, re-estimated at each iteration.
    """

    k: float = setting(
        1.345,
        "Huber's tuning constant: the standardized residual above which a row is downweighted",
    )

    accepted_terms: ClassVar[frozenset[TermType]] = frozenset()

    def __post_init__(self) -> None:
        check_number("k", self.k)

    def solve(self, problem: Problem) -> RobustSolution:
        """Fit `problem` by IRLS from the least-squares fit, or raise `ConvergenceError`."""
        whitened = WhitenedProblem(problem, is_linear_program=False)
        sqrt_weights = np.sqrt(whitened.weights / whitened.frequencies)
        x = whitened.x * sqrt_weights
        ols_residuals = whitened.residuals * sqrt_weights
        frequencies = whitened.frequencies
        correction, residuals = np.zeros(len(x)), ols_residuals
        # If most rows are fitted exactly, the median absolute residual is only rounding error.
        min_scale = (
            1e-12 * np.abs(ols_residuals).mean() + 1e-15 * np.abs(whitened.y).mean() + 1e-300
        )
        gram = x * frequencies @ x.T
        regularized_gram = gram + _DIAGONAL_JITTER * np.diag(gram.diagonal())
        for _ in iter_with_progress(range(_MAX_STEPS), "Iterating (IRLS)"):
            scale = max(
                np.median(np.repeat(np.abs(residuals), frequencies)) / _NORMAL_MAD, min_scale
            )
            weights = 1 / np.maximum(np.abs(residuals) / (self.k * scale), 1)
            # Most weights are 1, so downdating the Gram matrix is faster than recomputing it.
            downweighted_rows = (
                x.compress(weights < 1, axis=1) * np.sqrt(frequencies * (1 - weights))[weights < 1]
            )
            step = np.linalg.solve(
                regularized_gram - downweighted_rows @ downweighted_rows.T,
                x @ (frequencies * weights * residuals),
            )
            correction += step
            residuals = ols_residuals - correction @ x
            if np.linalg.norm(step) <= _TOLERANCE * scale + min_scale:
                break
        else:
            raise ConvergenceError(
                f"Huber regression did not converge. Try {format_option_advice(solver='lad')}."
            )
        downweighted_count = int(frequencies @ (np.abs(residuals) > self.k * scale))
        # A scale that tends to zero stops somewhat above `min_scale`, once the steps are negligible.
        zero_scale = 1e-9 * np.abs(ols_residuals).mean() + 10 * min_scale
        variance = (
            self._estimate_variance(residuals, scale, frequencies, whitened.df_resid)
            if scale > zero_scale
            else np.nan
        )
        return whitened.build_solution(
            correction,
            RobustSolution,
            loadings=whitened.compute_loadings(),
            covariance=variance * np.linalg.inv(gram),
            df_resid=whitened.df_resid,
            facts={"k": self.k, "Downweighted": format_count(downweighted_count, "row")},
            objective="Huber's loss of the residuals, scaled by their median absolute value.",
        )

    def _estimate_variance(
        self, residuals: FloatArray, scale: float, frequencies: IndexArray, df: int
    ) -> float:
        """Return the factor that multiplies inverse(X'X) in the covariance, or NaN if undefined.

        It is K^2 * sum(psi(r)^2) / `df` / mean(psi'(r))^2, where psi clips the residuals r at
        `k` * `scale` and K is Huber's small-sample correction.
        """
        observation_count, threshold = frequencies.sum(), self.k * scale
        if not df or not (
            inlier_fraction := frequencies @ (np.abs(residuals) <= threshold) / observation_count
        ):
            return np.nan
        correction = 1 + (observation_count - df) * (1 - inlier_fraction) / (
            (observation_count - 1) * inlier_fraction
        )
        return float(
            frequencies
            @ residuals.clip(-threshold, threshold) ** 2
            / df
            * (correction / inlier_fraction) ** 2
        )
