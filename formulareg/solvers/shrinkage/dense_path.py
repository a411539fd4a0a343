"""Ridge and elastic net paths for squared error loss, by factorizing dense columns."""

from functools import cached_property

import numpy as np

from formulareg.estimation.solution import CoefficientPath
from formulareg.runtime.threads import check_canceled
from formulareg.solvers.shrinkage.elastic_net import compute_elastic_net_path
from formulareg.solvers.shrinkage.samples import StandardizedProblem
from formulareg.type_aliases import FloatArray, IndexArray, MaskArray

# Smallest (min eigenvalue + alpha) / max eigenvalue at which ridge uses an eigendecomposition
# instead of an SVD. The limit is lower for columns of similar norm, which lose little more accuracy
# in the eigendecomposition than they did in forming the Gram matrix.
_MIN_RCOND = 1e-4
_MIN_RCOND_EQUAL_SCALES = 1e-7


class FactorizedProblem(StandardizedProblem):
    """A `PathProblem` that solves ridge spectrally and the elastic net by an active-set method."""

    def fit_path(self, alphas: FloatArray, l1_ratio: float) -> CoefficientPath:
        """Return the coefficient path at the decreasing `alphas`, in the original units."""
        return self.build_path(
            "alpha", alphas, lambda _: _compute_standardized_path(alphas, l1_ratio, self)
        )

    @cached_property
    def spectrum(self) -> tuple[FloatArray, FloatArray]:
        """The nonzero eigenvalues and eigenvectors of the penalty-scaled columns' Gram matrix."""
        return _compute_gram_spectrum(_scale_by_penalties(self).T)

    def has_accurate_spectrum(self, alpha: float) -> bool:
        """Return whether `spectrum` is accurate enough for ridge at `alpha` or a larger value."""
        eigenvalues = self.spectrum[0].tolist() or [0.0]
        min_eigenvalue = alpha + (eigenvalues[0] if len(eigenvalues) == len(self.x) else 0)
        squared_norms = (self.squared_norms / self.penalties).tolist()
        has_equal_scales = max(squared_norms) < 10 * min(squared_norms)
        min_rcond = _MIN_RCOND_EQUAL_SCALES if has_equal_scales else _MIN_RCOND
        return bool(min_eigenvalue >= min_rcond * eigenvalues[-1])

    def compute_effective_df(
        self, path: CoefficientPath, path_index: int, l1_ratio: float
    ) -> float:
        """Return the effective degrees of freedom at `path_index`, excluding the intercept.

        This is the rank of the unpenalized columns plus `sum(d / (d + alpha * (1 - l1_ratio)))`
        over the eigenvalues d of the active Gram matrix. For the lasso the sum is the number of
        active columns.
        """
        alpha = path.values[path_index]
        is_active = np.zeros(len(self._means), bool)
        is_active[path.column_indices] = path.slopes[path_index] != 0
        is_active = is_active[self.columns]
        # Without a penalty, linearly dependent columns can all be active.
        if alpha == 0 and is_active.any():
            return float(
                self.unpenalized_rank + np.linalg.matrix_rank(self.x[is_active], rtol=1e-7)
            )
        if not (l2_penalty := alpha * (1 - l1_ratio)):
            return float(self.unpenalized_rank + min(int(np.count_nonzero(is_active)), len(self.y)))
        x = _scale_by_penalties(self, is_active)
        if len(x) >= x.shape[1]:
            eigenvalues = _compute_gram_spectrum(x)[0]
        elif not l1_ratio and 0 < len(x) == len(self.x) and self.has_accurate_spectrum(alpha):
            eigenvalues = self.spectrum[0]
        else:
            eigenvalues = np.linalg.svd(x, compute_uv=False) ** 2
        return float(self.unpenalized_rank + (eigenvalues / (eigenvalues + l2_penalty)).sum())


def _compute_standardized_path(
    alphas: FloatArray, l1_ratio: float, problem: FactorizedProblem
) -> tuple[IndexArray, FloatArray]:
    """Compute the path on the standardized columns, in the form that `PathFunction` specifies."""
    if not problem.x.size:
        return np.zeros(0, int), np.zeros((len(alphas), 0))
    if not l1_ratio:
        return np.arange(len(problem.x)), _compute_ridge_path(problem, alphas)
    is_allowed = problem.find_distinct_columns() if l1_ratio == 1 else np.ones(len(problem.x), bool)
    # The active-set solver for the elastic net needs an L2 penalty, so ridge handles alpha = 0.
    ridge_start = len(alphas) - (l1_ratio < 1 and alphas[-1] == 0)
    active_columns, path = compute_elastic_net_path(
        problem.x,
        problem.y,
        problem.penalties,
        is_allowed,
        alphas[:ridge_start],
        l1_ratio,
        problem.has_full_rank,
    )
    if ridge_start == len(alphas):
        return active_columns, path
    full_path = np.zeros((len(alphas), len(problem.x)))
    full_path[:ridge_start, active_columns] = path
    full_path[ridge_start:] = _compute_ridge_path(problem, alphas[ridge_start:])
    return np.arange(len(problem.x)), full_path


def _compute_gram_spectrum(x: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the nonzero eigenvalues of `x.T @ x`, ascending, and their eigenvectors as columns."""
    check_canceled()
    gram = x.T @ x
    check_canceled()
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    check_canceled()
    zero_count = np.count_nonzero(eigenvalues <= 1e-14 * eigenvalues[-1:])
    return eigenvalues[zero_count:], eigenvectors[:, zero_count:]


def _scale_by_penalties(
    problem: StandardizedProblem, column_mask: MaskArray | None = None
) -> FloatArray:
    """Return the selected columns divided by the square roots of their penalty weights.

    The scaled columns all have the same L2 penalty. The result is `problem.x` itself, not a copy,
    if all columns are selected and all weights are 1.
    """
    x, penalties = problem.x, problem.penalties
    if column_mask is not None and np.count_nonzero(column_mask) < len(x):
        x, penalties = x[column_mask], penalties[column_mask]
    return np.asarray(x / np.sqrt(penalties)[:, None]) if np.count_nonzero(penalties != 1) else x


def _compute_ridge_path(problem: FactorizedProblem, alphas: FloatArray) -> FloatArray:
    """Return the standardized ridge slopes at the decreasing `alphas`, of shape (n_alphas, n_columns)."""
    x, sqrt_penalties = _scale_by_penalties(problem), np.sqrt(problem.penalties)
    if len(x) >= x.shape[1]:  # the dual form has the smaller Gram matrix
        eigenvalues, eigenvectors = _compute_gram_spectrum(x)
        return np.asarray(
            (problem.y @ eigenvectors / (eigenvalues + alphas[:, None]))
            @ eigenvectors.T
            @ x.T
            / sqrt_penalties
        )
    if problem.has_accurate_spectrum(alphas[-1]):
        eigenvalues, eigenvectors = problem.spectrum
        return np.asarray(
            (x @ problem.y @ eigenvectors / (eigenvalues + alphas[:, None]))
            @ eigenvectors.T
            / sqrt_penalties
        )
    # An SVD takes three times as long, but stays accurate for columns of very different norms.
    u, singular_values, vt = np.linalg.svd(x, full_matrices=False)
    truncated_values = np.where(singular_values > 1e-15 * singular_values[0], singular_values, 0)
    filter_factors = truncated_values / (singular_values**2 + alphas[:, None] + 1e-300)
    return np.asarray((filter_factors * (vt @ problem.y)) @ u.T / sqrt_penalties)
