"""Warm-started elastic net solver that needs only products with the covariance matrix.

It is used for bounded slopes, for factors with too many levels to factorize their Gram matrix, and
for the Newton steps of a penalized GLM.
"""

from functools import cached_property, partial

import numpy as np
from scipy import linalg

from formulareg.estimation.solution import CoefficientPath
from formulareg.linalg.cholesky import ROUNDING_RTOL
from formulareg.linalg.conjugate_gradient import solve_conjugate_gradient
from formulareg.runtime.threads import check_canceled
from formulareg.solvers.shrinkage.newton import minimize_penalized_quadratic
from formulareg.solvers.shrinkage.samples import DenseSample, Sample, require_dense
from formulareg.type_aliases import FloatArray, IndexArray, MaskArray

# With more active columns, the effective degrees of freedom are estimated from random probes.
_MAX_EXACT_TRACE_COLUMNS = 3000
_TRACE_PROBE_COUNT = 16
_MAX_CHOLESKY_COLUMNS = 1000  # a larger working set is solved by conjugate gradients
# Below this ratio of alpha to the largest eigenvalue, the Woodbury solver is too inaccurate.
_MIN_RELATIVE_RIDGE = 1e-9


class PenalizedQuadratic:
    """A `PathProblem` for a sample's penalized least squares objective, solved iteratively.

    Internally the columns are scaled to unit norm and follow the order of `sample.column_indices`,
    with the response last. Unlike in `StandardizedProblem`, unpenalized columns are not projected
    out, and the sample is not modified.

    Parameters
    ----------
    sample : Sample
        The means and covariances of the columns and the response.
    intercept : bool
        Whether the model has an intercept.
    standardize : bool
        Whether the penalty applies to the slopes of standardized columns.
    penalties : ndarray of shape (n_columns,)
        Penalty weights, 0 for an unpenalized column.
    reference_sds : ndarray of shape (n_columns + 1,), optional
        Standard deviations to standardize by, instead of those of `sample`.
    bounds : ndarray of shape (2, n_columns), optional
        Lower and upper bounds of the slopes, in the original units.

    Attributes
    ----------
    columns, penalties, column_norms, unpenalized_rank
        As in `StandardizedProblem`, except that `unpenalized_rank` counts the unpenalized columns
        without checking them for linear dependence.
    """

    def __init__(
        self,
        sample: Sample,
        intercept: bool,
        standardize: bool,
        penalties: FloatArray,
        reference_sds: FloatArray | None = None,
        bounds: FloatArray | None = None,
    ) -> None:
        self._sample, self._has_intercept = sample, intercept
        sds, column_penalties = sample.compute_sds(), np.append(penalties, 0)[sample.column_indices]
        norms = sds if intercept else np.hypot(sds, sample.means)
        is_used = np.where(column_penalties > 0, sds, norms) > ROUNDING_RTOL * np.abs(sample.means)
        if isinstance(sample, DenseSample) and sample.unprojected_sds is not None:
            is_used = sds > sample.sd_tolerances
            reference_sds = np.where(is_used, sample.unprojected_sds, 0)
        is_used[-1] = False  # the response
        self._inverse_norms = np.divide(1, norms, out=np.zeros(len(sds)), where=is_used)
        self._is_unpenalized = is_used & (column_penalties == 0)
        self._is_penalized = is_used & (column_penalties > 0)
        scales = (
            (sds if reference_sds is None else reference_sds) if standardize else np.ones(len(sds))
        )
        self._l1_weights = column_penalties * scales * self._inverse_norms
        self._l2_weights = column_penalties * (scales * self._inverse_norms) ** 2
        self._linear_term = (
            self._multiply_gram(np.eye(1, len(sds), len(sds) - 1)[0]) * self._inverse_norms
        )
        self._atol = 1e-13 * norms[-1]
        self.columns = sample.column_indices[self._is_penalized]
        self.penalties = column_penalties[self._is_penalized]
        self._scales = scales[self._is_penalized]
        self.column_norms = sds[self._is_penalized] / self._scales
        self.unpenalized_rank = int(self._is_unpenalized.sum())
        self._is_dense, self._is_bounded = isinstance(sample, DenseSample), bounds is not None
        self._cached_submatrix = np.zeros(0, int), np.zeros((0, 0))
        infinite_bounds = np.outer([-np.inf, np.inf], np.ones(len(sds) - 1))
        slope_bounds = infinite_bounds if bounds is None else bounds
        self._bounds = np.c_[slope_bounds, [0, 0]][:, sample.column_indices]
        self._scaled_bounds = np.where(is_used, self._bounds, 0) * norms

    def _multiply_gram(self, coefficients: FloatArray) -> FloatArray:
        """Multiply by the covariance matrix, or by the uncentered moments without an intercept."""
        products, means = self._sample.multiply_covariance(coefficients), self._sample.means
        return np.asarray(
            products
            if self._has_intercept
            else products + np.multiply.outer(means, means @ coefficients)
        )

    def _multiply_scaled_gram(self, slopes: FloatArray) -> FloatArray:
        """Multiply `slopes` by the Gram matrix of the columns scaled to unit norm."""
        return np.asarray(self._multiply_gram(slopes * self._inverse_norms) * self._inverse_norms)

    @cached_property
    def _unpenalized_fit(self) -> FloatArray:
        """The scaled slopes at infinite alpha, where only the unpenalized columns are fitted."""
        infinite_penalties = np.where(self._is_penalized, 1e300, 0.0)
        return self._minimize_objective(
            0 * infinite_penalties, infinite_penalties, 0 * infinite_penalties
        )

    def _minimize_objective(
        self, initial_beta: FloatArray, l1_penalties: FloatArray, l2_penalties: FloatArray
    ) -> FloatArray:
        """Return the optimal scaled slopes, growing a working set until it has every candidate."""
        beta = initial_beta.clip(*self._scaled_bounds)
        is_in_working_set = np.zeros(len(initial_beta), bool)
        while not is_in_working_set.all():
            gradient = self._linear_term - self._multiply_scaled_gram(beta)
            is_new = self._find_candidates(beta, gradient, l1_penalties) & ~is_in_working_set
            if not is_new.any():
                break
            is_in_working_set |= is_new | (not self._is_dense)
            beta = self._minimize_working_set(
                np.flatnonzero(is_in_working_set), beta, gradient, l1_penalties, l2_penalties
            )
        return np.asarray(beta)

    def _find_candidates(
        self, beta: FloatArray, gradient: FloatArray, l1_penalties: FloatArray
    ) -> MaskArray:
        """Return the mask of slopes that are nonzero or whose gradient exceeds their L1 penalty."""
        return np.asarray(
            (beta.clip(*self._scaled_bounds) != 0) | (np.abs(gradient) > l1_penalties)
        )

    def _minimize_working_set(
        self,
        working_set: IndexArray,
        beta: FloatArray,
        gradient: FloatArray,
        l1_penalties: FloatArray,
        l2_penalties: FloatArray,
    ) -> FloatArray:
        """Return a copy of `beta` that is optimal over the column indices in `working_set`.

        All columns are optimized instead if the sample is sparse or the working set is too large
        to factorize. `gradient` is the negative gradient of the loss at `beta`.
        """
        matrix = self._extract_gram_submatrix(working_set)
        columns = slice(None) if matrix is None else working_set
        matvec = self._multiply_scaled_gram if matrix is None else matrix.dot
        solution = beta.copy()
        solution[columns] = minimize_penalized_quadratic(
            matvec,
            gradient[columns] + matvec(beta[columns]),
            beta[columns],
            l1_penalties[columns],
            l2_penalties[columns],
            self._scaled_bounds[:, columns],
            self._atol,
            matrix,
        )
        return solution

    def _unscale_slopes(self, scaled_slopes: FloatArray) -> FloatArray:
        """Convert slopes to the original units, so that a slope at a bound equals it exactly."""
        if not self._is_bounded:
            return np.asarray(scaled_slopes * self._inverse_norms)
        lower, upper = self._scaled_bounds
        slopes = np.clip(scaled_slopes * self._inverse_norms, *self._bounds)
        slopes = np.where((scaled_slopes <= lower) & (lower < upper), self._bounds[0], slopes)
        return np.asarray(
            np.where((scaled_slopes >= upper) & (lower < upper), self._bounds[1], slopes)
        )

    @property
    def gradient(self) -> FloatArray:
        """The negative loss gradient of the standardized penalized slopes at infinite alpha."""
        full_gradient = self._linear_term - self._multiply_scaled_gram(self._unpenalized_fit)
        scaled_gradient = full_gradient[self._is_penalized]
        return np.asarray(scaled_gradient / self._inverse_norms[self._is_penalized] / self._scales)

    def standardize_scores(self, scores: FloatArray) -> FloatArray:
        """Select the penalized columns from `scores`, in original units, and standardize them."""
        return np.asarray(scores[self.columns] / self._scales)

    def compute_penalty(self, slopes: FloatArray, l1_ratio: float) -> float:
        """Return the elastic net penalty at alpha = 1 of `slopes`, given in the original units."""
        scaled = np.abs(slopes[self.columns] * self._scales)
        return float(self.penalties * scaled @ (l1_ratio + (1 - l1_ratio) / 2 * scaled))

    def compute_newton_step(
        self, start: FloatArray, scores: FloatArray, alpha: float, l1_ratio: float
    ) -> tuple[FloatArray, float]:
        """Take a proximal Newton step from `start`, using the sample's Gram matrix as the Hessian.

        `scores` is the negative gradient of the loss at `start`. Both have shape (n_columns + 1,),
        in the original units with the intercept last. Return the new coefficients, in the same
        layout, and the squared norm of the step in the metric of the penalized Hessian.
        """
        column_indices = self._sample.column_indices
        means = self._sample.means * self._has_intercept
        inverse_norms, intercept_score = self._inverse_norms, scores[-1] * self._has_intercept
        beta = np.divide(
            start[column_indices],
            inverse_norms,
            out=np.zeros(len(inverse_norms)),
            where=inverse_norms > 0,
        )
        scaled_scores = (scores[column_indices] - means * intercept_score) * inverse_norms
        l1_penalties = alpha * l1_ratio * self._l1_weights
        l2_penalties = alpha * (1 - l1_ratio) * self._l2_weights
        if (
            not l1_ratio
            and self._woodbury_solver
            and alpha > _MIN_RELATIVE_RIDGE * self._woodbury_solver.max_eigenvalue
        ):
            negative_gradient = scaled_scores - l2_penalties * beta
            direction = self._woodbury_solver.solve(negative_gradient, alpha)
            new_beta, squared_step_norm = beta + direction, direction @ negative_gradient
        else:
            # One working set suffices: a violator outside it enters at the next Newton step.
            working_set = np.flatnonzero(self._find_candidates(beta, scaled_scores, l1_penalties))
            new_beta = self._minimize_working_set(
                working_set, beta, scaled_scores, l1_penalties, l2_penalties
            )
            squared_step_norm = (
                self._compute_variance(new_beta - beta) + l2_penalties @ (new_beta - beta) ** 2
            )
        coefficients = np.empty(len(start))
        coefficients[column_indices] = self._unscale_slopes(new_beta)
        coefficients[-1] = start[-1]
        coefficients[-1] += intercept_score - means @ (coefficients - start)[column_indices]
        return coefficients, float(squared_step_norm + intercept_score**2)

    def extrapolate_path(self, previous: FloatArray, current: FloatArray) -> FloatArray:
        """Return `2 * current - previous`, with each slope clipped at zero and at its bounds.

        All three arrays have shape (n_columns + 1,), with the intercept last.
        """
        extrapolated: FloatArray = 2 * current - previous
        slopes, column_indices = extrapolated[:-1], self._sample.column_indices[:-1]
        slopes *= slopes * current[:-1] > 0
        if self._is_bounded:
            slopes[column_indices] = slopes[column_indices].clip(*self._bounds[:, :-1])
        # Adjust the intercept so that clipping does not change the prediction at the column means.
        clipped_amounts = (2 * current - previous - extrapolated)[column_indices]
        extrapolated[-1] += self._has_intercept * (clipped_amounts @ self._sample.means[:-1])
        return extrapolated

    def _compute_variance(self, slopes: FloatArray) -> float:
        """Return `slopes @ G @ slopes`, where G is the Gram matrix of the scaled columns."""
        if not self._is_dense:
            return float(slopes @ self._multiply_scaled_gram(slopes))
        nonzero_indices = np.flatnonzero(slopes)
        combination = slopes[nonzero_indices] @ self._scaled_vectors[nonzero_indices]
        return float(combination @ combination)

    @cached_property
    def _scaled_vectors(self) -> FloatArray:
        """A square root V of a dense sample's scaled Gram matrix, which equals `V @ V.T`."""
        vectors: FloatArray = require_dense(self._sample).vectors * self._inverse_norms[:, None]
        return (
            vectors
            if self._has_intercept
            else np.c_[vectors, self._sample.means * self._inverse_norms]
        )

    @cached_property
    def _woodbury_solver(self) -> _WoodburySolver | None:
        """The direct ridge solver; None with a sparse sample, bounds or unpenalized columns."""
        if self._is_dense and not self._is_bounded and not self.unpenalized_rank:
            return _WoodburySolver(self._scaled_vectors, self._l2_weights)
        return None

    @cached_property
    def _gram(self) -> FloatArray:
        """The scaled Gram matrix of a dense sample, of shape (n_columns + 1, n_columns + 1)."""
        return np.asarray(self._scaled_vectors @ self._scaled_vectors.T)

    def _extract_gram_submatrix(self, working_set: IndexArray) -> FloatArray | None:
        """Return the scaled Gram matrix of `working_set`; None if too large or a sparse sample."""
        if not self._is_dense or len(working_set) > _MAX_CHOLESKY_COLUMNS:
            return None
        if not np.array_equal(working_set, self._cached_submatrix[0]):
            if len(self._scaled_vectors) <= 2 * self._scaled_vectors.shape[1]:
                submatrix = self._gram[working_set].take(working_set, axis=1)
            else:
                vectors = self._scaled_vectors[working_set]
                submatrix = vectors @ vectors.T
            self._cached_submatrix = working_set, submatrix
        return self._cached_submatrix[1]

    def fit_path(self, alphas: FloatArray, l1_ratio: float) -> CoefficientPath:
        """Return the coefficient path at the decreasing `alphas`, in the original units."""
        coefficient_path = [self._unpenalized_fit]
        for path_index, alpha in enumerate(alphas):
            initial_beta = coefficient_path[-1]
            # Extrapolate the warm start: the lasso path is linear between changes of sign.
            if path_index > 1 and l1_ratio:
                ratio = (alpha - alphas[path_index - 1]) / (
                    alphas[path_index - 1] - alphas[path_index - 2]
                )
                initial_beta = initial_beta + ratio * (initial_beta - coefficient_path[-2])
                initial_beta = np.where(initial_beta * coefficient_path[-1] > 0, initial_beta, 0)
            penalties = (
                alpha * l1_ratio * self._l1_weights,
                alpha * (1 - l1_ratio) * self._l2_weights,
            )
            coefficient_path.append(self._minimize_objective(initial_beta, *penalties))
        slopes, sample = self._unscale_slopes(np.array(coefficient_path[1:])), self._sample
        active_columns = np.flatnonzero(slopes.any(axis=0))
        intercepts = (sample.means[-1] - slopes @ sample.means) * self._has_intercept
        return CoefficientPath(
            "alpha",
            alphas,
            intercepts,
            sample.column_indices[active_columns],
            slopes[:, active_columns],
        )

    def compute_effective_df(
        self, path: CoefficientPath, path_index: int, l1_ratio: float
    ) -> float:
        """Return the effective degrees of freedom at `path_index`, excluding the intercept.

        This is the trace of the ridge hat matrix of the active columns that are not at a bound.
        Above `_MAX_EXACT_TRACE_COLUMNS` of them, Hutchinson's stochastic estimator is used.
        """
        slopes, alpha = np.zeros(len(self._inverse_norms)), path.values[path_index]
        slopes[path.column_indices] = path.slopes[path_index]
        slopes = slopes[self._sample.column_indices]
        is_active = (slopes != 0) & self._is_penalized | self._is_unpenalized
        is_active &= (slopes != self._bounds).all(axis=0)
        l2_penalties = alpha * (1 - l1_ratio) * self._l2_weights * is_active
        active_count = int(is_active.sum())
        if not l2_penalties.any():
            return float(active_count)
        if active_count <= _MAX_EXACT_TRACE_COLUMNS:
            selection_matrix = np.zeros((len(is_active), active_count))
            selection_matrix[is_active, np.arange(active_count)] = self._inverse_norms[is_active]
            row_scales = self._inverse_norms[is_active, None]
            matrix = self._multiply_gram(selection_matrix)[is_active] * row_scales + np.diag(
                l2_penalties[is_active] + 1e-12
            )
            return float(active_count - l2_penalties[is_active] @ linalg.inv(matrix).diagonal())
        probes = np.random.default_rng(0).choice(
            [-1, 1], (_TRACE_PROBE_COUNT, len(l2_penalties))
        ) * np.sqrt(l2_penalties)
        solve = partial(
            solve_conjugate_gradient,
            lambda vector: self._multiply_scaled_gram(vector) + l2_penalties * vector,
        )
        return float(
            active_count
            - np.mean(
                [vector @ solve(vector, is_active / (1 + l2_penalties), 1e-8) for vector in probes]
            )
        )


class _WoodburySolver:
    """Solver of `(x @ x.T + alpha * diag(l2_penalties)) @ b = rhs` by the Woodbury identity.

    `x` has shape (n_columns, n_dims). One eigendecomposition of order n_dims serves every alpha.
    """

    def __init__(self, x: FloatArray, l2_penalties: FloatArray) -> None:
        self._inverse_penalties = np.divide(
            1, l2_penalties, out=np.zeros(len(l2_penalties)), where=l2_penalties > 0
        )
        scaled = x * self._inverse_penalties[:, None]
        check_canceled()
        self._eigenvalues, eigenvectors = np.linalg.eigh(x.T @ scaled)
        self._scaled_eigenvectors = scaled @ eigenvectors
        self.max_eigenvalue = self._eigenvalues[-1]

    def solve(self, rhs: FloatArray, alpha: float) -> FloatArray:
        """Return the solution b, of shape (n_columns,)."""
        correction = self._scaled_eigenvectors @ (
            rhs @ self._scaled_eigenvectors / (self._eigenvalues + alpha)
        )
        return np.asarray((rhs * self._inverse_penalties - correction) / alpha)
