"""Fisher scoring on rows in memory, for a batch of models that differ only in their weights."""

from functools import cached_property

import numpy as np
from scipy.linalg import lapack

from formulareg.design.column_blocks import compute_gram
from formulareg.estimation.optimize.newton import BatchSteps, minimize_batch
from formulareg.families.family import Family
from formulareg.runtime.merging import merge_all
from formulareg.type_aliases import FloatArray, IndexArray

_CHUNK_ROWS = 512  # keeps the arrays of a batch in the cache
_MIN_SHARED_MODELS = 8  # from this many models, sharing the products of the columns is faster
_MAX_CACHED_PRODUCTS = 20_000_000


class DenseGLM:
    """The models eta = `offset` + coefficients @ `x`, fitted with any number of weight vectors.

    Parameters
    ----------
    family : Family
    x : ndarray of shape (n_columns, n_rows)
        The columns, including any intercept, on a common scale.
    response : ndarray of shape (n_rows,)
    offset : ndarray of shape (n_rows,) or None
    min_rcond : float
        A model fails if the reciprocal condition number of its information is smaller. With 0,
        aliased columns get arbitrary coefficients.
    """

    def __init__(
        self,
        family: Family,
        x: FloatArray,
        response: FloatArray,
        offset: FloatArray | None,
        min_rcond: float = 0.0,
    ) -> None:
        self._family, self._x, self._response, self._offset = family, x, response, offset
        self._min_rcond = min_rcond

    @np.errstate(all="ignore")
    def fit_batch(
        self, weights: FloatArray, start: FloatArray, tolerance: float, max_iterations: int
    ) -> FloatArray:
        """Return the coefficients for each row of `weights`, of shape (n_models, n_columns).

        All models begin at `start`, and converge when no linear predictor changes by more than
        `tolerance`. The row of a model that fails is NaN; see `minimize_batch`.
        """

        def evaluate_batch(indices: IndexArray, coefficients: FloatArray) -> BatchSteps:
            running_weights = weights if len(indices) == len(weights) else weights[indices]
            deviances, steps = self._compute_steps(running_weights, coefficients)
            if self._family.is_gaussian_identity:  # the first step is exact
                return BatchSteps(deviances, coefficients + steps, np.isfinite(steps).all(axis=1))
            is_converged = np.abs(steps.dot(self._x)).max(axis=1) <= tolerance
            return BatchSteps(deviances, coefficients + steps, is_converged)

        return minimize_batch(evaluate_batch, start[None], len(weights), max_iterations)

    def _compute_steps(
        self, weights: FloatArray, coefficients: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return each model's deviance and step. A single row of `coefficients` applies to all."""
        if len(weights) < _MIN_SHARED_MODELS:
            deviances, scores, information = self._evaluate_rows(weights, coefficients, slice(None))
            return deviances, self.solve_systems(information, scores)
        deviances, scores, packed_hessians = merge_all(
            self._sum_chunk(weights, coefficients, slice(start, start + _CHUNK_ROWS))
            for start in range(0, weights.shape[1], _CHUNK_ROWS)
        )
        hessians = packed_hessians[:, self._packed_indices]
        return deviances, np.array(list(map(self._solve_system, hessians, scores, strict=True)))

    def _evaluate_rows(
        self, weights: FloatArray, coefficients: FloatArray, rows: slice
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the models' deviances and scores on `rows`, and each row's weighted information."""
        x, weights = self._x[:, rows], weights[:, rows]
        eta = coefficients.dot(x)
        if self._offset is not None:
            eta += self._offset[rows]
        terms = self._family.compute_irls_terms(self._response[rows], eta)
        scores = (terms.scores * weights).dot(x.T)
        return np.vecdot(terms.deviances, weights), scores, terms.information * weights

    def _sum_chunk(
        self, weights: FloatArray, coefficients: FloatArray, rows: slice
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        deviances, scores, information = self._evaluate_rows(weights, coefficients, rows)
        cached = self._cached_products
        products = _multiply_columns(self._x[:, rows]) if cached is None else cached[:, rows]
        return deviances, scores, information @ products.T

    @cached_property
    def _cached_products(self) -> FloatArray | None:
        is_small = self._x.size * len(self._x) / 2 <= _MAX_CACHED_PRODUCTS
        return _multiply_columns(self._x) if is_small else None

    @cached_property
    def _packed_indices(self) -> IndexArray:
        """The row of `_multiply_columns` for each pair of columns."""
        indices = np.arange(len(self._x))
        larger = np.maximum.outer(indices, indices)
        return np.asarray(larger * (larger + 1) // 2 + np.minimum.outer(indices, indices))

    def solve_systems(self, weights: FloatArray, right_sides: FloatArray) -> FloatArray:
        """Solve (X' W X) b = r for each row of `weights` and of `right_sides`; NaN if singular."""
        return np.array(
            [
                self._solve_system(compute_gram(self._x * root_weights), right_side)
                for root_weights, right_side in zip(np.sqrt(weights), right_sides, strict=True)
            ]
        )

    def _solve_system(self, hessian: FloatArray, scores: FloatArray) -> FloatArray:
        # A small ridge term keeps the Hessian positive definite with aliased or zero columns.
        hessian.flat[:: len(hessian) + 1] = hessian.diagonal() * (1 + 1e-12) + 1e-300
        factor, step, has_failed = lapack.dposv(hessian, scores)
        if self._min_rcond and not has_failed:
            has_failed = not lapack.dpocon(factor, hessian.trace())[0] >= self._min_rcond
        return np.asarray(step * np.nan if has_failed else step)


def _multiply_columns(x: FloatArray) -> FloatArray:
    """Return x[i] * x[j] for each j <= i, of shape (n_columns * (n_columns + 1) / 2, n_rows)."""
    products = np.empty((len(x) * (len(x) + 1) // 2, x.shape[1]))
    for index, column in enumerate(x):
        start = index * (index + 1) // 2
        np.multiply(x[: index + 1], column, out=products[start : start + index + 1])
    return products
