"""Least absolute deviations and quantile regression."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from scipy import special

from formulareg.errors import ConvergenceError
from formulareg.estimation.solution import Linear
from formulareg.formula.terms import TermType
from formulareg.runtime.arrays import LazyArray
from formulareg.solvers.robust.whitening import WhitenedProblem, solve_linear_program
from formulareg.solvers.settings import check_number, setting
from formulareg.solvers.solutions import PSEUDO_RSQUARED_LABEL, RobustSolution
from formulareg.type_aliases import FloatArray

if TYPE_CHECKING:
    from formulareg.estimation.problem import Problem

_MAX_NEWTON_STEPS = 20
_MIN_INFORMATION_SHARE = 1e-12  # of a direction's sum of squares, in the rows that have a density
_DUAL_BOUND_RTOL = 1e-7  # a dual variable within this relative distance of a bound is at the bound


@dataclass(frozen=True)
class LAD:
    """Quantile regression, by default least absolute deviations (median regression).

    Minimizes the check loss sum(w * r * (quantile - (r < 0))) of the residuals r exactly, by linear
    programming. If the minimizer is not unique, the one with the smallest residual sum of squares
    is returned.
    """

    quantile: float = setting(0.5, "the quantile of the response to fit")

    accepted_terms: ClassVar[frozenset[TermType]] = frozenset()
    title: ClassVar[str] = "Quantile"

    def __post_init__(self) -> None:
        check_number("quantile", self.quantile, 0, 1)

    def solve(self, problem: Problem) -> Linear:
        """Fit `problem`. The covariance takes two more fits, so it is computed on demand."""
        whitened = WhitenedProblem(problem)
        correction = self.solve_correction(whitened) if len(whitened.x) else np.zeros(0)
        objective = (
            "sum(w * |r|)"
            if self.quantile == 0.5
            else f"sum(w * r * ({self.quantile:g} - (r < 0)))"
        )
        pseudo_rsquared = self._compute_pseudo_rsquared(
            whitened, whitened.residuals - correction @ whitened.x
        )
        return whitened.build_solution(
            correction,
            RobustSolution,
            loadings=whitened.compute_loadings(),
            covariance=LazyArray(lambda: self._compute_covariance(whitened)),
            df_resid=whitened.df_resid,
            facts={"Quantile": self.quantile, PSEUDO_RSQUARED_LABEL: pseudo_rsquared},
            attributes={"prsquared": pseudo_rsquared},
            objective=f"{objective}, over the residuals r.",
            loss=float(self.quantile),
        )

    def _compute_covariance(self, whitened: WhitenedProblem) -> FloatArray:
        """Return the Hendricks-Koenker sandwich covariance of the correction ("nid" in quantreg).

        The conditional density of each row is a difference quotient of the fits at `quantile` plus
        and minus the Hall-Sheather bandwidth. The result has shape (rank, rank), and is NaN if the
        densities cannot be estimated. It is zero in any direction that only rows without a density
        determine, such as the only row of a level; see `RobustEstimates`.
        """
        tau, nan_covariance = self.quantile, np.full((len(whitened.x), len(whitened.x)), np.nan)
        is_exact = np.abs(whitened.residuals).mean() <= 1e-14 * np.abs(whitened.y).mean()
        if is_exact or not whitened.df_resid or not len(whitened.x):
            return nan_covariance
        z_tau, z_alpha = special.ndtri([tau, 0.975])
        density_factor = 1.5 * np.exp(-(z_tau**2)) / (2 * np.pi) / (2 * z_tau**2 + 1)
        bandwidth = (z_alpha**2 * density_factor / whitened.frequencies.sum()) ** (1 / 3)
        while bandwidth >= min(tau, 1 - tau):
            bandwidth /= 2
        lower_correction, upper_correction = (
            LAD(tau + sign * bandwidth).solve_correction(whitened) for sign in (-1, 1)
        )
        # As in quantreg's rq, each row is multiplied by its weight.
        x = whitened.x * whitened.weights / whitened.frequencies
        tolerance = 1e-9 * np.abs(whitened.residuals).mean()
        quantile_differences = (upper_correction - lower_correction) @ x - tolerance
        densities = np.divide(
            2 * bandwidth,
            quantile_differences,
            out=np.zeros(len(quantile_differences)),
            where=quantile_differences > 0,
        )
        if not densities.any():
            return nan_covariance
        informative_weights = whitened.weights * (densities > 0) / len(densities)
        shares, vectors = np.linalg.eigh(whitened.x * informative_weights @ whitened.x.T)
        basis = vectors[:, shares > _MIN_INFORMATION_SHARE]
        x = basis.T @ x
        bread = x * densities * whitened.frequencies @ x.T
        if np.linalg.cond(bread) > 1e14:
            return nan_covariance
        covariance_factor = basis @ np.linalg.solve(bread, x * np.sqrt(whitened.frequencies))
        return np.asarray(tau * (1 - tau) * covariance_factor @ covariance_factor.T)

    def _compute_pseudo_rsquared(self, whitened: WhitenedProblem, residuals: FloatArray) -> float:
        """Return Koenker and Machado's R1: 1 - loss / (loss of the best constant)."""
        constant = np.quantile(
            whitened.y, self.quantile, weights=whitened.weights, method="inverted_cdf"
        )
        loss, null_loss = (
            self._compute_subgradient(model_residuals, whitened.weights) @ model_residuals
            for model_residuals in (residuals, whitened.y - constant)
        )
        return float(1 - loss / null_loss) if null_loss > 0 else np.nan

    def solve_correction(self, whitened: WhitenedProblem) -> FloatArray:
        """Return the optimal correction to the least-squares fit, of shape (rank,)."""
        subset_size = 500 + 30 * len(whitened.x)
        if len(whitened.weights) > 2 * subset_size:
            start = self._compute_warm_start(whitened, subset_size)
        else:
            start, subset_size = np.zeros(len(whitened.x)), len(whitened.weights)
        step, duals = self._solve_reduced_program(
            whitened, whitened.residuals - start @ whitened.x, subset_size
        )
        # Complementary slackness: in every optimal fit, a residual can be positive only if its dual
        # variable is at the upper bound, and negative only if it is at the lower bound.
        normalized_duals = duals / whitened.weights
        can_be_positive = normalized_duals >= (1 - _DUAL_BOUND_RTOL) * self.quantile
        can_be_negative = normalized_duals <= (1 - _DUAL_BOUND_RTOL) * (self.quantile - 1)
        return whitened.break_tie(
            start + step,
            equality_mask=~can_be_positive & ~can_be_negative,
            lower_bounds=np.where(can_be_negative, -np.inf, 0),
            upper_bounds=np.where(can_be_positive, np.inf, 0),
        )

    def _compute_subgradient(self, residuals: FloatArray, weights: FloatArray) -> FloatArray:
        return np.asarray(weights * (self.quantile - (residuals < 0)))

    def _compute_warm_start(self, whitened: WhitenedProblem, subset_size: int) -> FloatArray:
        """Return an approximate correction, from damped Newton steps on the check loss.

        The Hessian is a uniform-kernel estimate from the rows with the smallest absolute residuals.
        Their number is halved at each iteration, down to `subset_size`.
        """
        x, weights, residuals = whitened.x, whitened.weights, whitened.residuals
        correction, gradient = np.zeros(len(x)), self._compute_subgradient(residuals, weights)
        for iteration in range(_MAX_NEWTON_STEPS):
            band_size = max(len(weights) >> (iteration + 1), subset_size)
            band_indices = np.argpartition(np.abs(residuals), band_size)[:band_size]
            bandwidth, band_x = 2 * np.abs(residuals[band_indices]).max(), x[:, band_indices]
            ridge = 1e-2 * band_size  # the rows in the band may not have full rank
            hessian = (band_x * weights[band_indices]) @ band_x.T + ridge * np.eye(len(x))
            step = bandwidth * np.linalg.solve(hessian, x @ gradient)
            fitted_change = step @ x
            for step_size in (1, 0.3, 0.1, 0.03):
                new_residuals = residuals - step_size * fitted_change
                new_gradient = self._compute_subgradient(new_residuals, weights)
                # The check loss equals subgradient @ residuals.
                if new_gradient @ new_residuals < gradient @ residuals:
                    correction = correction + step_size * step
                    residuals, gradient = new_residuals, new_gradient
                    break
            if (
                band_size == subset_size
                and step_size * np.abs(fitted_change).mean() < 0.02 * bandwidth
            ):
                break
        return correction

    def _solve_reduced_program(
        self, whitened: WhitenedProblem, residuals: FloatArray, subset_size: int
    ) -> tuple[FloatArray, FloatArray]:
        """Solve the dual linear program with the preprocessing of Portnoy and Koenker (1997).

        At first, only about `subset_size` rows with the smallest scaled `residuals` enter the
        program. The other residuals are assumed to keep their signs, and the subset grows until
        they do. Returns the step to an optimal correction, of shape (rank,), and the dual
        variables, of shape (n_rows,).
        """
        x, weights = whitened.x, whitened.weights
        distances = np.abs(residuals) / whitened.row_norms
        gradient = self._compute_subgradient(residuals, weights)
        subset_mask = np.zeros(len(weights), bool)
        while True:
            kth = min(subset_size, len(weights) - 1)
            subset_mask |= distances <= np.partition(distances, kth)[kth]
            abs_residuals = np.abs(residuals[subset_mask])
            # If most rows are fitted exactly, the median is rounding error and too small a scale.
            scale = max(np.median(abs_residuals), 1e-6 * abs_residuals.mean()) or 1.0
            lp_solution = solve_linear_program(
                -residuals[subset_mask] / scale,
                x if subset_mask.all() else x.compress(subset_mask, axis=1),
                -x @ np.where(subset_mask, 0, gradient),
                weights[subset_mask] * (self.quantile - 1),
                weights[subset_mask] * self.quantile,
            )
            if lp_solution is None and subset_mask.all():
                raise ConvergenceError("The linear program failed.")
            if lp_solution is not None:
                duals, multipliers = lp_solution
                step = -scale * multipliers
                has_changed_sign = ~subset_mask & (np.sign(gradient) * (residuals - step @ x) < 0)
                if not has_changed_sign.any():
                    gradient[subset_mask] = duals
                    return step, gradient
                if np.count_nonzero(has_changed_sign) < subset_size:
                    subset_mask |= has_changed_sign
                    continue
            subset_size *= 3
