"""Rank-revealing Cholesky least squares, with the accuracy of a rank-revealing QR.

The *growth* of column j is `sum_i |c_i| ||x_i|| / ||X c||`, where `X c` is its residual on the
columns kept so far. It measures cancellation, and Cholesky's error is proportional to its square.

Columns with small growth are *safe*, and are kept immediately in their original order. The others
are *pending*: they are replaced by their residuals, recomputed from the rows, and then kept in
order of decreasing pivot. A column whose residual is within its rounding error bound is aliased.
A kept column is never dropped again.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import linalg
from scipy.linalg import lapack

from formulareg.errors import ConvergenceError
from formulareg.runtime.arrays import append_zero_row
from formulareg.runtime.threads import check_canceled
from formulareg.type_aliases import FloatArray, IndexArray, MaskArray

EPS = float(np.finfo(float).eps)
# A residual this small, relative to the norms of the columns that cancel in it, is rounding error.
ROUNDING_RTOL = 16 * EPS
# Limits the relative error of a pivot to about EPS * 500**2, or 6e-11.
MAX_SAFE_GROWTH = 500.0
_MAX_PASSES = 40
_PANEL_SIZE = 128  # columns

# Both callbacks take k column indices and an (n_columns + 1, k) array, which has a linear
# combination of the columns and the response for each index.
# Returns the Gram matrix, computed from the rows, with those columns replaced by the combinations.
RecomputeFunction = Callable[[IndexArray, FloatArray], FloatArray]
# Returns an (n_columns + 1, k) array of null vectors if all k columns are aliased, or else None.
ShortcutFunction = Callable[[IndexArray, FloatArray], FloatArray | None]


@dataclass(frozen=True, eq=False)
class RoundingModel:
    """Bounds on the rounding error in the columns, of which the response is the last.

    The methods take `combinations` of shape (n_columns + 1, k), with one linear combination in
    each column.

    Attributes
    ----------
    uncentered_norms : ndarray of shape (n_columns + 1,)
        The norm of each column before centering.
    float32_error_gram : ndarray of shape (n_columns + 1, n_columns + 1) or None
        The Gram matrix of the errors caused by float32 inputs.
    sparse_mask : ndarray of shape (n_columns + 1,) or None
        True for columns whose products were summed in sparse form and centered afterward.
    """

    uncentered_norms: FloatArray
    float32_error_gram: FloatArray | None = None
    sparse_mask: MaskArray | None = None

    def compute_cancellation(
        self, column_norms: FloatArray, combinations: FloatArray
    ) -> FloatArray:
        """Return `sum_i |c_i| * column_norms[i]` for each combination c, of shape (k,).

        Sparse columns contribute their uncentered norms instead. The levels of a factor have
        disjoint rows, so these contributions add in quadrature.
        """
        if self.sparse_mask is None:
            return np.asarray(column_norms.dot(np.abs(combinations)))
        sparse_squared_norms = np.einsum(
            "i,ij,ij->j", self.sparse_mask * self.uncentered_norms**2, combinations, combinations
        )
        return np.asarray(
            column_norms[~self.sparse_mask] @ np.abs(combinations[~self.sparse_mask])
            + 2 * np.sqrt(sparse_squared_norms)
        )

    def compute_error_bounds(self, combinations: FloatArray) -> FloatArray:
        """Return a bound on the norm of each combination's rounding error, of shape (k,)."""
        error_bounds = ROUNDING_RTOL * self.uncentered_norms.dot(np.abs(combinations))
        if self.float32_error_gram is not None:
            error_bounds += np.sqrt(
                np.abs((self.float32_error_gram @ combinations * combinations).sum(axis=0))
            )
        return np.asarray(error_bounds)

    def compute_column_error_bounds(self) -> FloatArray:
        """Return the error bound of each single column, of shape (n_columns + 1,)."""
        error_bounds = ROUNDING_RTOL * self.uncentered_norms
        if self.float32_error_gram is not None:
            error_bounds += np.sqrt(self.float32_error_gram.diagonal())
        return error_bounds


@dataclass(frozen=True, eq=False)
class Factorization:
    """A least-squares solution with the rank and null space of its design matrix X.

    Attributes
    ----------
    kept_mask : ndarray of shape (n_columns,)
        True for the columns that are not aliased.
    inverse_cholesky : ndarray of shape (n_columns, rank)
        `X @ inverse_cholesky` has orthonormal columns. The rows of aliased columns are zero. The
        others are upper triangular if `is_in_order`, and after `with_kept_columns`.
    null_vectors : ndarray of shape (n_columns, n_aliased)
        `X @ null_vectors` is zero up to rounding error.
    slopes : ndarray of shape (n_columns,)
        The coefficients; zero for aliased columns.
    ssr : float
        The residual sum of squares.
    is_exact : bool
        Whether the residual of the response is within its rounding error bound.
    column_norms : ndarray of shape (n_columns + 1,)
        The square roots of the Gram matrix's diagonal, with the response last.
    is_in_order : bool
        Whether every column was safe, and so was kept in its original order.
    """

    kept_mask: MaskArray
    inverse_cholesky: FloatArray
    null_vectors: FloatArray
    slopes: FloatArray
    ssr: float
    is_exact: bool
    column_norms: FloatArray
    rounding_model: RoundingModel
    is_in_order: bool

    @property
    def has_aliased_columns(self) -> bool:
        """Whether the rank is below the number of columns."""
        return int(self.inverse_cholesky.shape[1]) < len(self.kept_mask)

    @property
    def growth_factor(self) -> float:
        """The largest growth among the kept columns and the response; inf for an exact fit."""
        if self.is_exact:
            return np.inf
        inverse_factor = np.zeros((len(self.column_norms), self.inverse_cholesky.shape[1] + 1))
        inverse_factor[:-1, :-1] = self.inverse_cholesky
        inverse_factor[-1, -1] = inverse_norm = 1 / np.sqrt(self.ssr)
        inverse_factor[:-1, -1] = self.slopes * inverse_norm
        return float(
            self.rounding_model.compute_cancellation(self.column_norms, inverse_factor).max()
        )

    @property
    def null_vector_error_bounds(self) -> FloatArray:
        """The rounding error bound on `||X @ v||` for each null vector v, of shape (n_aliased,)."""
        return self.rounding_model.compute_error_bounds(append_zero_row(self.null_vectors))

    def with_kept_columns(self, kept_mask: MaskArray) -> Factorization:
        """Return the same fit expressed in the columns of `kept_mask`.

        Those columns must be a basis of the column space. Their rows of the new `inverse_cholesky`
        form an upper triangular matrix with a positive diagonal.
        """
        if self.is_in_order:
            return self
        inverse_cholesky = self.inverse_cholesky
        slopes, null_vectors = self.slopes, self.null_vectors
        if (kept_mask != self.kept_mask).any():
            null_vectors = repivot_dependencies(
                null_vectors, self.null_vector_error_bounds, ~kept_mask
            )
            inverse_cholesky = (
                inverse_cholesky - null_vectors @ inverse_cholesky[~kept_mask]
            ) * kept_mask[:, None]
            slopes = (slopes - null_vectors @ slopes[~kept_mask]) * kept_mask
        if len(inverse_cholesky[kept_mask]) and linalg.bandwidth(inverse_cholesky[kept_mask])[0]:
            triangular_factor = linalg.rq(inverse_cholesky[kept_mask], mode="r", check_finite=False)
            inverse_cholesky = np.zeros_like(inverse_cholesky)
            inverse_cholesky[kept_mask] = triangular_factor * np.sign(triangular_factor.diagonal())
        return replace(
            self,
            kept_mask=kept_mask,
            inverse_cholesky=inverse_cholesky,
            slopes=slopes,
            null_vectors=null_vectors,
        )


def repivot_dependencies(
    null_vectors: FloatArray, error_bounds: FloatArray, aliased_mask: MaskArray
) -> FloatArray:
    """Return the basis of the same null space whose rows in `aliased_mask` are the identity.

    `null_vectors` and the result have shape (n_columns, n_aliased). `error_bounds` has the
    rounding error bound of each null vector.
    """
    # Scaling makes the LU pivoting independent of the columns' units.
    scaled_vectors = null_vectors / np.where(error_bounds > 0, error_bounds, 1.0)
    repivoted_vectors = np.linalg.solve(scaled_vectors[aliased_mask].T, scaled_vectors.T).T
    repivoted_vectors[aliased_mask] = np.eye(len(error_bounds))
    return np.ascontiguousarray(repivoted_vectors)


def factorize_gram(
    gram: FloatArray,
    rounding_model: RoundingModel,
    recompute_gram: RecomputeFunction,
    try_shortcut: ShortcutFunction | None = None,
) -> Factorization:
    """Solve a least-squares problem from its Gram matrix, and detect aliased columns.

    Parameters
    ----------
    gram : ndarray of shape (n_columns + 1, n_columns + 1)
        The cross-products of the columns and, last, the response.
    rounding_model : RoundingModel
        The error bounds below which a residual counts as zero.
    recompute_gram : RecomputeFunction
        Makes a pass over the rows. It is called only if `gram` is not accurate enough.
    try_shortcut : ShortcutFunction, optional
        A cheaper test that all pending columns are aliased, tried before the first pass.

    Raises
    ------
    ConvergenceError
        If the rank is still unresolved after `_MAX_PASSES` passes.
    """
    column_norms = np.sqrt(np.abs(gram.diagonal()))
    candidates = (column_norms > rounding_model.compute_column_error_bounds()).nonzero()[0]
    kept_mask, inverse_factor = _select_safe_columns(
        gram, candidates, partial(_is_safe_combination, column_norms, rounding_model)
    )
    null_vectors = np.zeros((len(gram), 0))
    if is_in_order := inverse_factor.shape[1] == len(gram):
        residual_norm = 1 / inverse_factor[-1, -1]
        inverse_cholesky = inverse_factor[:, :-1]
        residual_coefficients = inverse_factor[:, -1] * residual_norm
        ssr, is_exact = residual_norm**2, False
    else:
        resolver = _PivotResolver(gram, rounding_model, kept_mask[:-1], inverse_factor)
        residual_coefficients, ssr, is_exact = resolver.run(recompute_gram, try_shortcut)
        kept_mask = np.bincount(resolver.kept_columns, minlength=len(gram)) > 0
        inverse_cholesky = resolver.inverse_cholesky
        null_vectors = resolver.basis[:, np.flatnonzero(~kept_mask[:-1])]
    return Factorization(
        kept_mask[:-1],
        np.ascontiguousarray(inverse_cholesky[:-1]),
        null_vectors[:-1],
        0.0 - residual_coefficients[:-1],  # unlike negation, this gives no negative zeros
        float(ssr),
        is_exact,
        column_norms,
        rounding_model,
        is_in_order,
    )


def _select_safe_columns(
    gram: FloatArray, pending_columns: IndexArray, is_safe: Callable[[FloatArray], MaskArray]
) -> tuple[MaskArray, FloatArray]:
    """Factorize `pending_columns` in order, skipping those that are unsafe given the earlier ones.

    `is_safe` maps columns of the inverse Cholesky factor to a boolean mask. Returns the mask of
    kept columns and their inverse Cholesky factor, of shape (len(gram), rank).

    LAPACK factorizes a batch of columns at a time, and the batch shrinks after a skipped column.
    In a large matrix, a panel of columns is then resolved recursively from its Schur complement,
    so that the rest of the matrix is not read again for each skipped column.
    """
    column_count = len(gram)
    kept_mask = np.zeros(column_count, bool)
    inverse_factor = np.zeros((column_count, column_count), order="F")
    rank, batch_size = 0, column_count
    while len(pending_columns):
        check_canceled()
        is_panel = batch_size < _PANEL_SIZE and column_count > 2 * _PANEL_SIZE
        batch_columns = pending_columns[: _PANEL_SIZE if is_panel else batch_size]
        stop = batch_columns[-1] + 1  # later rows of `inverse_factor` are zero
        schur = (
            gram
            if len(batch_columns) == column_count
            else gram[np.ix_(batch_columns, batch_columns)]
        )
        previous_factor = inverse_factor[:stop, :rank]
        projections = (
            previous_factor.T @ gram[:stop, batch_columns]
            if rank
            else np.zeros((0, len(batch_columns)))
        )
        if rank:
            schur = schur - projections.T @ projections
        if is_panel:
            residuals = _combine_residuals(
                previous_factor, projections, batch_columns, np.eye(len(batch_columns))
            )
            is_safe_in_panel = partial(_is_safe_in_panel, residuals, is_safe)
            kept_mask[batch_columns], coefficients = _select_safe_columns(
                schur, np.arange(len(batch_columns)), is_safe_in_panel
            )
            new_columns, resolved_count = residuals @ coefficients, len(batch_columns)
            batch_size = 2 * _PANEL_SIZE if kept_mask[batch_columns].all() else 0
        else:
            new_columns = _combine_residuals(
                previous_factor, projections, batch_columns, _compute_inverse_cholesky(schur)
            )
            is_safe_column = is_safe(new_columns)
            if (safe_count := _count_leading_true(is_safe_column)) == column_count:
                return is_safe_column, new_columns
            new_columns = new_columns[:, :safe_count]
            resolved_count = min(safe_count + 1, len(batch_columns))  # skips the first unsafe one
            batch_size = 2 * safe_count + 8
            kept_mask[batch_columns[:safe_count]] = True
        inverse_factor[:stop, rank : rank + new_columns.shape[1]] = new_columns
        rank, pending_columns = rank + new_columns.shape[1], pending_columns[resolved_count:]
    return kept_mask, inverse_factor[:, :rank]


def _combine_residuals(
    previous_factor: FloatArray,
    projections: FloatArray,
    batch_columns: IndexArray,
    coefficients: FloatArray,
) -> FloatArray:
    """Express combinations of a batch's residuals as combinations of the original columns.

    `coefficients`, of shape (k, k), combines the residuals of the first k `batch_columns` on the
    columns kept so far. The result has shape (len(previous_factor), k).
    """
    if len(coefficients) == len(previous_factor):  # the batch includes every column
        return coefficients
    combinations = np.zeros((len(previous_factor), len(coefficients)), order="F")
    combinations[batch_columns[: len(coefficients)]] = coefficients
    if len(projections):
        combinations -= previous_factor @ (projections[:, : len(coefficients)] @ coefficients)
    return combinations


def _is_safe_combination(
    column_norms: FloatArray, rounding_model: RoundingModel, combinations: FloatArray
) -> MaskArray:
    """Return a mask of the unit-norm `combinations` with small growth and an error bound below 1.

    Trailing rows that `combinations` omits are taken as zero.
    """
    if missing_row_count := len(column_norms) - len(combinations):
        combinations = np.vstack(
            [combinations, np.zeros((missing_row_count, combinations.shape[1]))]
        )
    has_small_growth = (
        rounding_model.compute_cancellation(column_norms, combinations) < MAX_SAFE_GROWTH
    )
    return np.asarray(has_small_growth & (rounding_model.compute_error_bounds(combinations) < 1))


def _is_safe_in_panel(
    panel_residuals: FloatArray,
    is_safe: Callable[[FloatArray], MaskArray],
    coefficients: FloatArray,
) -> MaskArray:
    """Apply `is_safe` to the combinations of `panel_residuals` that `coefficients` give."""
    return is_safe(panel_residuals[:, : len(coefficients)] @ coefficients)


def _compute_inverse_cholesky(gram: FloatArray) -> FloatArray:
    """Invert the upper Cholesky factor of the largest positive definite leading submatrix."""
    cholesky_factor, info = lapack.dpotrf(gram)
    rank = info - 1 if info else len(gram)
    return np.asarray(lapack.dtrtri(cholesky_factor[:rank, :rank])[0]) if rank else np.zeros((0, 0))


def _count_leading_true(mask: MaskArray) -> int:
    return len(mask) if np.count_nonzero(mask) == len(mask) else int(mask.argmin())


@dataclass(frozen=True)
class _ColumnResiduals:
    """The residuals of k columns after projection onto the kept columns.

    Attributes
    ----------
    working_coefficients, original_coefficients : ndarray of shape (n_columns + 1, k)
        The residuals as combinations of the working columns and of the original columns.
    gram : ndarray of shape (k, k)
        The Gram matrix of the residuals.
    cancellation : ndarray of shape (k,)
        `RoundingModel.compute_cancellation` of `working_coefficients`.
    error_bounds : ndarray of shape (k,)
        `RoundingModel.compute_error_bounds` of `original_coefficients`.
    """

    working_coefficients: FloatArray
    original_coefficients: FloatArray
    gram: FloatArray
    cancellation: FloatArray
    error_bounds: FloatArray

    @property
    def is_negligible(self) -> MaskArray:
        """Mask of the residuals within `error_bounds`, even allowing for the error in `gram`."""
        upper_bounds = np.maximum(self.gram.diagonal(), 0) + 64 * EPS * self.cancellation**2
        return np.asarray(upper_bounds <= self.error_bounds**2)

    @property
    def is_safe(self) -> MaskArray:
        """Mask of the residuals whose growth is below `MAX_SAFE_GROWTH`."""
        return np.asarray(self.cancellation**2 < MAX_SAFE_GROWTH**2 * self.gram.diagonal())


class _PivotResolver:
    """Decides whether each pending column is kept or aliased.

    Each pass replaces the pending columns and the response by their residuals on the kept
    columns. `gram` is the Gram matrix of these *working* columns, and `basis[:, j]` expresses
    working column j in the original columns. For an aliased column, that is its null vector.
    """

    def __init__(
        self,
        gram: FloatArray,
        rounding_model: RoundingModel,
        kept_mask: MaskArray,
        inverse_factor: FloatArray,
    ) -> None:
        self.gram, self.rounding_model, self.basis = gram, rounding_model, np.eye(len(gram))
        self.kept_columns = np.flatnonzero(kept_mask)
        self.pending_columns = np.flatnonzero(~kept_mask)
        self._inverse_factor = inverse_factor[:, : len(self.kept_columns)]  # in the working basis
        self._replaced_columns = np.zeros(0, int)

    @property
    def inverse_cholesky(self) -> FloatArray:
        return self._to_original_basis(self._inverse_factor)

    def run(
        self, recompute_gram: RecomputeFunction, try_shortcut: ShortcutFunction | None
    ) -> tuple[FloatArray, float, bool]:
        """Resolve all pending columns, and return the residual of the response.

        Returns its coefficients in the original columns, of shape (n_columns + 1,), its sum of
        squares, and whether it is negligible.
        """
        response_index = np.array([len(self.gram) - 1])
        for pass_index in range(_MAX_PASSES):
            pending_residuals = self._drop_aliased_columns()
            if pass_index and len(self.pending_columns):
                self._keep_largest_pivots(pending_residuals)
                pending_residuals = self._drop_aliased_columns()
            response_residual = self._compute_residuals(response_index)
            is_resolved = response_residual.is_negligible[0] or response_residual.is_safe[0]
            if is_resolved and len(self.pending_columns) and try_shortcut and not pass_index:
                self._apply_shortcut(try_shortcut, pending_residuals)
            if is_resolved and not len(self.pending_columns):
                return (
                    response_residual.original_coefficients[:, 0],
                    max(response_residual.gram[0, 0], 0),
                    bool(response_residual.is_negligible[0]),
                )
            changed_columns = np.concatenate([self.pending_columns, response_index])
            self.basis[:, self.pending_columns] = pending_residuals.original_coefficients
            self.basis[:, response_index] = response_residual.original_coefficients
            self._replaced_columns = np.concatenate(
                [
                    np.intersect1d(self._replaced_columns, self.kept_columns, assume_unique=True),
                    changed_columns,
                ]
            )
            self._set_gram(
                recompute_gram(self._replaced_columns, self.basis[:, self._replaced_columns])
            )
        raise ConvergenceError(
            "The columns are too ill-conditioned to determine which are aliased. Drop or rescale "
            "nearly collinear terms."
        )

    def _set_gram(self, gram: FloatArray) -> None:
        self.gram = gram
        if len(self.kept_columns):
            self._inverse_factor = np.zeros((len(gram), len(self.kept_columns)))
            self._inverse_factor[self.kept_columns] = _compute_inverse_cholesky(
                gram[np.ix_(self.kept_columns, self.kept_columns)]
            )

    def _to_original_basis(self, coefficients: FloatArray) -> FloatArray:
        original_coefficients = coefficients.copy()
        original_coefficients[self._replaced_columns] = 0
        return np.asarray(
            original_coefficients
            + self.basis[:, self._replaced_columns] @ coefficients[self._replaced_columns]
        )

    def _compute_cancellation(self, coefficients: FloatArray) -> FloatArray:
        rounding_model = self.rounding_model
        if rounding_model.sparse_mask is not None:  # replaced columns are dense
            is_replaced = np.isin(np.arange(len(coefficients)), self._replaced_columns)
            rounding_model = replace(
                rounding_model, sparse_mask=rounding_model.sparse_mask & ~is_replaced
            )
        return rounding_model.compute_cancellation(
            np.sqrt(np.abs(self.gram.diagonal())), coefficients
        )

    def _compute_residuals(self, columns: IndexArray) -> _ColumnResiduals:
        projections = self._inverse_factor.T @ self.gram[:, columns]
        coefficients = -self._inverse_factor @ projections
        coefficients[columns, np.arange(len(columns))] = 1
        original_coefficients = self._to_original_basis(coefficients)
        gram = self.gram[np.ix_(columns, columns)] - projections.T @ projections
        return _ColumnResiduals(
            coefficients,
            original_coefficients,
            gram,
            self._compute_cancellation(coefficients),
            self.rounding_model.compute_error_bounds(original_coefficients),
        )

    def _drop_aliased_columns(self) -> _ColumnResiduals:
        """Remove the aliased columns from `pending_columns`, and return the others' residuals.

        The null vector of each aliased column is stored in `basis`.
        """
        residuals = self._compute_residuals(self.pending_columns)
        if not (is_negligible := residuals.is_negligible).any():
            return residuals
        aliased_columns = self.pending_columns[is_negligible]
        self.basis[:, aliased_columns] = residuals.original_coefficients[:, is_negligible]
        self.pending_columns = self.pending_columns[~is_negligible]
        return self._compute_residuals(self.pending_columns)

    def _keep_largest_pivots(self, residuals: _ColumnResiduals) -> None:
        """Keep pending columns by pivoted Cholesky, up to the first unsafe pivot.

        Pivots are ordered by the norm of the residual relative to its error bound.
        """
        scaled_gram = residuals.gram / np.outer(residuals.error_bounds, residuals.error_bounds)
        pivot_order = lapack.dpstrf(scaled_gram, tol=0.0)[1] - 1
        inverse_cholesky = _compute_inverse_cholesky(
            residuals.gram[np.ix_(pivot_order, pivot_order)]
        )
        new_columns = (
            residuals.working_coefficients[:, pivot_order[: len(inverse_cholesky)]]
            @ inverse_cholesky
        )
        is_above_rounding = (
            self.rounding_model.compute_error_bounds(self._to_original_basis(new_columns)) < 1
        )
        safe_count = _count_leading_true(
            is_above_rounding & (self._compute_cancellation(new_columns) < MAX_SAFE_GROWTH)
        )
        self._inverse_factor = np.c_[self._inverse_factor, new_columns[:, :safe_count]]
        self.kept_columns = np.r_[self.kept_columns, self.pending_columns[pivot_order[:safe_count]]]
        self.pending_columns = np.sort(self.pending_columns[pivot_order[safe_count:]])

    def _apply_shortcut(
        self, try_shortcut: ShortcutFunction, pending_residuals: _ColumnResiduals
    ) -> None:
        null_vectors = try_shortcut(self.pending_columns, pending_residuals.original_coefficients)
        if null_vectors is not None:
            self.basis[:, self.pending_columns] = null_vectors
            self.pending_columns = self.pending_columns[:0]


def compute_orthonormal_basis(columns: FloatArray, error_bounds: FloatArray) -> FloatArray:
    """Return an orthonormal basis, of shape (n, rank), of the span of `columns`, of shape (n, k).

    `error_bounds`, of shape (k,), bounds the norm of each column's rounding error, and so
    determines the numerical rank.
    """
    matrix = np.c_[columns, np.zeros(len(columns))]  # `factorize_gram` expects a response

    def recompute_gram(replaced_columns: IndexArray, combinations: FloatArray) -> FloatArray:
        updated_matrix = matrix.copy()
        updated_matrix[:, replaced_columns] = matrix @ combinations
        return np.asarray(updated_matrix.T @ updated_matrix)

    factorization = factorize_gram(
        matrix.T @ matrix, RoundingModel(np.r_[error_bounds / ROUNDING_RTOL, 0]), recompute_gram
    )
    return np.asarray(np.linalg.qr(columns @ factorization.inverse_cholesky).Q)
