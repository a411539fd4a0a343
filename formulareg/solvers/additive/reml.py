"""The REML criterion as a function of the log smoothing parameters, and its minimization.

The penalties are diagonal and the unpenalized columns are profiled out, so every matrix here has
the dimension of the penalized columns. Nothing here makes a pass over the data.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol, override

import numpy as np
from scipy.linalg import lapack

from formulareg.errors import ConvergenceError
from formulareg.estimation.least_squares.solution import LeastSquaresSolution
from formulareg.runtime.threads import iter_with_progress
from formulareg.type_aliases import FloatArray

_MAX_STEPS, _MAX_HALVINGS = 200, 20
_MAX_STEP_SIZE = 3.0  # in log(lambda)
_DIFFERENCE_STEP = 0.02  # in log(lambda)
_PRIOR_PRECISION = 0.1  # of log(lambda), in the second-order term of the corrected AIC, as in mgcv
_MIN_CURVATURE = 1e-9  # a smaller eigenvalue of the Hessian may be rounding error
# These bound the smoothing parameters.
_MAX_LOG_PENALTY_RATIO = 16.0  # log(penalty / information), in the least penalized column
MIN_LOG_LAMBDA = -20.0  # log(penalty / information), with both summed over the columns


@dataclass(frozen=True, eq=False)
class ScaledPenalties:
    """Diagonal penalties, scaled so that lambda = 1 balances each penalty against the data.

    Attributes
    ----------
    diagonals : ndarray of shape (n_columns, n_penalties)
        The diagonal of each penalty matrix.
    max_log_lambdas : ndarray of shape (n_penalties,)
        The upper bound of each log(lambda), at which its columns' slopes are effectively zero.
    """

    diagonals: FloatArray
    max_log_lambdas: FloatArray

    @classmethod
    def from_information(cls, diagonals: FloatArray, information: FloatArray) -> ScaledPenalties:
        """Scale each penalty so that its trace equals the total `information` of its columns.

        `information`, of shape (n_columns,), is the weighted sum of squares of each column.
        """
        scaled_diagonals, max_log_lambdas = diagonals.copy(), np.zeros(diagonals.shape[1])
        for index, diagonal in enumerate(scaled_diagonals.T):
            column_information = information[diagonal > 0]
            column_information = (
                np.maximum(column_information, 1e-4 * column_information.max())
                if column_information.any()
                else column_information + 1
            )
            diagonal *= column_information.sum() / diagonal.sum()
            max_log_lambdas[index] = (
                np.log(column_information / diagonal[diagonal > 0]).max() + _MAX_LOG_PENALTY_RATIO
            )
        return cls(scaled_diagonals, max_log_lambdas)

    def compute_diagonal(self, log_lambdas: FloatArray | float = 0.0) -> FloatArray:
        """Return the diagonal of the total penalty at `log_lambdas`, of shape (n_columns,)."""
        return np.asarray((self.diagonals * np.exp(log_lambdas)).sum(axis=1))


class REMLEvaluation(NamedTuple):
    """The REML criterion and the penalized fit at one value of the smoothing parameters.

    Attributes
    ----------
    log_lambdas : ndarray of shape (n_penalties,)
        The log smoothing parameters.
    value : float
        -2 times the restricted log-likelihood, up to a constant.
    penalized_deviance : float
        The deviance plus the penalty.
    slopes : ndarray of shape (n_penalized_columns,)
        The penalized estimates.
    covariance : ndarray of shape (n_penalized_columns, n_penalized_columns)
        The posterior covariance of `slopes` for a dispersion of 1.
    shrinkage : ndarray of shape (n_penalized_columns,)
        One minus the effective degrees of freedom of each column.
    """

    log_lambdas: FloatArray
    value: float
    penalized_deviance: float
    slopes: FloatArray
    covariance: FloatArray
    shrinkage: FloatArray


class FitSensitivity(NamedTuple):
    """How a penalized fit depends on each log(lambda).

    S is the total penalty matrix, S_j is its part from penalty j, and C is the posterior covariance
    for a dispersion of 1.

    Attributes
    ----------
    coefficients, penalty : ndarray of shape (n_coefficients,)
        The estimates b, and the diagonal of S.
    penalty_gradients, jacobian : ndarray of shape (n_coefficients, n_penalties)
        S_j b, and the derivatives of b.
    traces, trace_products : ndarray of shape (n_penalties,) and (n_penalties, n_penalties)
        The traces of C S_j, and of C S_j C S_k.
    ranks, rank_products : ndarray
        The same with the pseudoinverse of S in place of C.
    """

    coefficients: FloatArray
    penalty: FloatArray
    penalty_gradients: FloatArray
    jacobian: FloatArray
    traces: FloatArray
    trace_products: FloatArray
    ranks: FloatArray
    rank_products: FloatArray


class CriterionValue(Protocol):
    """The part of `REMLEvaluation` that every criterion provides."""

    @property
    def log_lambdas(self) -> FloatArray:
        """The log smoothing parameters."""

    @property
    def value(self) -> float:
        """-2 times the restricted log-likelihood, up to a constant."""

    @property
    def penalized_deviance(self) -> float:
        """The deviance plus the penalty."""


class SmoothingCriterion[E: CriterionValue](ABC):
    """A REML criterion, with its derivatives and its minimization; see `REMLCriterion`."""

    penalties: ScaledPenalties
    effective_nobs: float | None
    step_tolerance: ClassVar[float] = 1e-4  # in log(lambda)

    @property
    @abstractmethod
    def unpenalized_rank(self) -> int:
        """The number of coefficients that are neither penalized nor aliased."""

    @abstractmethod
    def evaluate_at(self, log_lambdas: FloatArray) -> E:
        """Return the criterion and the penalized fit at `log_lambdas`, of shape (n_penalties,)."""

    @abstractmethod
    def differentiate_fit(self, evaluation: E) -> FitSensitivity:
        """Return the derivatives of the fit of `evaluation`."""

    @abstractmethod
    def differentiate_weight_term(
        self, evaluation: E, jacobian: FloatArray
    ) -> tuple[FloatArray | float, FloatArray | float]:
        """Return the gradient of a GLM's linear term, and its Hessian minus diag(gradient)."""

    @property
    def df(self) -> float | None:
        """The degrees of freedom for estimating the dispersion, or None if it is known."""
        nobs = self.effective_nobs
        return None if nobs is None else max(nobs - self.unpenalized_rank, 1e-3)

    def estimate_dispersion(self, evaluation: E) -> float:
        """Return the REML estimate of the dispersion, or 1 if it is known."""
        return 1.0 if self.df is None else evaluation.penalized_deviance / self.df

    def compute_derivatives(
        self, evaluation: E, fit: FitSensitivity
    ) -> tuple[FloatArray, FloatArray]:
        """Return the gradient and Hessian of `evaluation.value` with respect to log(lambda).

        Their shapes are (n_penalties,) and (n_penalties, n_penalties).
        """
        scaled_gradients = fit.penalty_gradients / self.estimate_dispersion(evaluation)
        deviance_gradient = fit.coefficients @ scaled_gradients
        weight_gradient, weight_hessian = self.differentiate_weight_term(evaluation, fit.jacobian)
        gradient = deviance_gradient + fit.traces - fit.ranks + weight_gradient
        hessian = np.diag(gradient) + 2 * scaled_gradients.T @ fit.jacobian + weight_hessian
        hessian += fit.rank_products - fit.trace_products
        if self.df is not None:
            hessian -= np.outer(deviance_gradient, deviance_gradient) / self.df
        return gradient, hessian

    def compute_smoothing_df(self, optimum: E) -> float:
        """Return the degrees of freedom that estimating the lambdas adds to the effective ones.

        This is the trace of X'WX times the two corrections to the covariance of Wood, Pya and
        Säfken (2016). The second depends on a choice of square root of the covariance: this is the
        one that changes least with lambda, where mgcv takes the Cholesky factor in its own basis.
        As in mgcv, the total is at most that of `GAMSolution.test_dfs`.
        """
        fit = self.differentiate_fit(optimum)
        curvatures, vectors = np.linalg.eigh(self.compute_derivatives(optimum, fit)[1] / 2)
        jacobian = fit.jacobian
        fitted_products = -jacobian.T @ (fit.penalty_gradients + fit.penalty[:, None] * jacobian)
        # Scaling all lambdas together differentiates tr(C S_j C S_k) to 2 tr(C S_j C S_k C X'WX).
        above, below = (
            self.differentiate_fit(self.evaluate_at(optimum.log_lambdas + step)).trace_products
            for step in (_DIFFERENCE_STEP, -_DIFFERENCE_STEP)
        )
        root_products = (above - below) / (16 * _DIFFERENCE_STEP)
        first_order, second_order = (
            np.vecdot(vectors.T @ products, vectors.T)
            for products in (fitted_products / self.estimate_dispersion(optimum), root_products)
        )
        is_curved = curvatures > _MIN_CURVATURE
        total = (first_order[is_curved] / curvatures[is_curved]).sum()
        total += (second_order / (curvatures.clip(0) + _PRIOR_PRECISION)).sum()
        return float(max(min(total, fit.traces.sum() - fit.trace_products.sum()), 0.0))

    def find_minimum(self, start: FloatArray, max_step: FloatArray | float = np.inf) -> E:
        """Minimize the criterion by projected Newton steps with backtracking.

        Each log(lambda) stays within `max_step` of `start`. The Hessian's eigenvalues are replaced
        by their absolute values, so the step is a descent direction even where the criterion is
        not convex. Raises `ConvergenceError` after `_MAX_STEPS` steps.
        """
        lower_bounds = np.maximum(start - max_step, MIN_LOG_LAMBDA)
        upper_bounds = np.minimum(start + max_step, self.penalties.max_log_lambdas)
        best = self.evaluate_at(start)
        for _ in iter_with_progress(range(_MAX_STEPS), "Estimating smoothing parameters"):
            gradient, hessian = self.compute_derivatives(best, self.differentiate_fit(best))
            is_at_bound = np.where(
                gradient < 0, best.log_lambdas >= upper_bounds, best.log_lambdas <= lower_bounds
            )
            free_indices, step = np.flatnonzero(~is_at_bound), np.zeros(len(start))
            eigenvalues, eigenvectors = np.linalg.eigh(hessian[np.ix_(free_indices, free_indices)])
            step[free_indices] = -eigenvectors @ (
                gradient[free_indices]
                @ eigenvectors
                / np.maximum(np.abs(eigenvalues), _MIN_CURVATURE)
            )
            if not (step_norm := np.abs(step).max(initial=0)) > self.step_tolerance:
                return best
            step *= min(_MAX_STEP_SIZE / step_norm, 1)
            backtracked_points = (best.log_lambdas + step / 2**k for k in range(_MAX_HALVINGS))
            evaluations = (
                self.evaluate_at(log_lambdas.clip(lower_bounds, upper_bounds))
                for log_lambdas in backtracked_points
            )
            improved = next((trial for trial in evaluations if trial.value < best.value), None)
            if improved is None:
                return best
            best = improved
        raise ConvergenceError(
            f"The smoothing parameters did not converge in {_MAX_STEPS} iterations. Reduce k."
        )


@dataclass(eq=False)
class REMLCriterion(SmoothingCriterion[REMLEvaluation]):
    """The REML criterion of a penalized least-squares problem, to be minimized over log(lambda).

    With penalized deviance D and total penalty matrix S, it is D + log|X'WX + S| - log|S|, up to a
    constant. If the dispersion is unknown it is profiled out, and `df` * log(D) replaces D.

    Attributes
    ----------
    base_fit : LeastSquaresSolution
        The penalized fit with every lambda equal to 1. Other fits are computed as updates of it.
    penalties : ScaledPenalties
        The penalties that the lambdas multiply.
    effective_nobs : float or None
        The sample size for estimating the dispersion, or None if the dispersion is known.
    excess_deviance : float
        In a GLM, the deviance minus the working sum of squares.
    log_det_gradient : ndarray of shape (n_columns,) or None
        In a GLM, the gradient of log|X'WX + S| with respect to the slopes, on which W depends. It
        adds a term to the criterion that is linear in the slopes.
    """

    base_fit: LeastSquaresSolution
    penalties: ScaledPenalties
    effective_nobs: float | None
    excess_deviance: float = 0.0
    log_det_gradient: FloatArray | None = None

    def __post_init__(self) -> None:
        self._penalized_columns = np.flatnonzero(
            self.penalties.diagonals.any(axis=1) & self.base_fit.kept_mask
        )
        self._diagonals = self.penalties.diagonals[self._penalized_columns]
        inverse_cholesky = self.base_fit.inverse_cholesky[self._penalized_columns]
        # The Schur complement of the unpenalized columns in X'WX + S, at the base fit.
        self._precision = _compute_inverse_and_log_determinant(
            inverse_cholesky @ inverse_cholesky.T
        )[0]
        self._profiled_log_det_gradient = np.zeros(len(inverse_cholesky))
        if self.log_det_gradient is not None:
            self._profiled_log_det_gradient = self._precision @ (
                inverse_cholesky @ (self.log_det_gradient @ self.base_fit.inverse_cholesky)
            )

    @property
    @override
    def unpenalized_rank(self) -> int:
        return self.base_fit.rank - len(self._penalized_columns)

    @override
    def evaluate_at(self, log_lambdas: FloatArray) -> REMLEvaluation:
        penalty = self._diagonals @ np.exp(log_lambdas)
        penalty_change = penalty - self._diagonals.sum(axis=1)
        covariance, log_determinant = _compute_inverse_and_log_determinant(
            self._precision + np.diag(penalty_change)
        )
        base_slopes = self.base_fit.slopes[self._penalized_columns]
        slopes = base_slopes - covariance @ (penalty_change * base_slopes)
        # In an almost exact fit, cancellation could otherwise leave a value of 0 or less.
        penalized_deviance = max(
            self.base_fit.ssr
            + self.excess_deviance
            + float((penalty_change * base_slopes) @ slopes),
            1e-12 * self.base_fit.ssr,
        )
        deviance_term = (
            penalized_deviance - self.base_fit.ssr
            if self.df is None
            else self.df * np.log(penalized_deviance / self.base_fit.ssr)
        )
        value = (
            deviance_term
            + log_determinant
            - np.log(penalty).sum()
            + self._profiled_log_det_gradient @ slopes
        )
        return REMLEvaluation(
            log_lambdas,
            value,
            penalized_deviance,
            slopes,
            covariance,
            penalty * covariance.diagonal(),
        )

    @override
    def differentiate_fit(self, evaluation: REMLEvaluation) -> FitSensitivity:
        components = self._diagonals * np.exp(evaluation.log_lambdas)
        covariance, penalty = evaluation.covariance, components.sum(axis=1)
        fractions = components / penalty[:, None]
        penalty_gradients = components * evaluation.slopes[:, None]
        return FitSensitivity(
            evaluation.slopes,
            penalty,
            penalty_gradients,
            -covariance @ penalty_gradients,
            covariance.diagonal() @ components,
            components.T @ covariance**2 @ components,
            fractions.sum(axis=0),
            fractions.T @ fractions,
        )

    @override
    def differentiate_weight_term(
        self, evaluation: REMLEvaluation, jacobian: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        components = self._diagonals * np.exp(evaluation.log_lambdas)
        gradient = self._profiled_log_det_gradient
        half = -(components.T * (evaluation.covariance @ gradient)) @ jacobian
        return gradient @ jacobian, half + half.T


def _compute_inverse_and_log_determinant(matrix: FloatArray) -> tuple[FloatArray, float]:
    """Invert a symmetric `matrix` by Cholesky; return (zeros, inf) unless positive definite."""
    cholesky_factor, has_failed = lapack.dpotrf(matrix)
    if has_failed or not len(matrix):
        return np.zeros_like(matrix), np.inf if has_failed else 0.0
    upper_inverse = lapack.dpotri(cholesky_factor)[0]
    inverse = upper_inverse + np.triu(upper_inverse, 1).T
    return inverse, float(2 * np.log(cholesky_factor.diagonal()).sum())
