"""The `Sample` protocol, dense samples, their standardization, and cross-validation folds.

A sample summarizes a set of rows by the weighted means and covariances of the columns and the
response. In array shapes, n_dims is the length of the vectors that represent a `DenseSample`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import TYPE_CHECKING, Protocol

import numpy as np
from scipy.linalg import lapack

from formulareg.design.blocks import Block
from formulareg.errors import DataError
from formulareg.estimation.fixed_effects.projection import PROJECTION_RTOL
from formulareg.estimation.fold_moments import FoldMoments
from formulareg.estimation.folds import Folds, compute_cv_errors
from formulareg.estimation.moments import Moments
from formulareg.estimation.solution import CoefficientPath
from formulareg.linalg.cholesky import ROUNDING_RTOL
from formulareg.runtime.arrays import Array
from formulareg.runtime.merging import merge_all, merge_results
from formulareg.runtime.threads import MAX_THREADS
from formulareg.solvers.shrinkage.sparse_sample import SparseSample
from formulareg.solvers.shrinkage.unseen_levels import UnpenalizedFactor
from formulareg.type_aliases import FloatArray, FoldsLike, IndexArray, MaskArray

if TYPE_CHECKING:
    from formulareg.estimation.problem import Problem

# Samples are built from moments up to the first column count and from rows above the second.
# Between the two, the smaller representation is used.
_MIN_WIDE_COLUMNS = 200
_MAX_MOMENT_COLUMNS = 5000
_MIN_SPARSE_COLUMNS = 400  # with more sparse-encoded columns than this, `SparseSample` is used
_MIN_THREADED_COLUMNS = 50
_CACHE_BLOCK_ELEMENTS = 60_000
_MOMENT_RANK_RTOL = 1e-7  # cross-products cannot resolve a smaller relative singular value

# Computes a path on the standardized columns. Returns indices into `x`, of shape (n_active,), and
# the slopes of those columns, of shape (n_points, n_active).
type PathFunction = Callable[[StandardizedProblem], tuple[IndexArray, FloatArray]]
type SamplePathFunction = Callable[[Sample], CoefficientPath]
# Builds the (training, held-out) samples of one fold.
type _FoldFactory = Callable[[], tuple[Sample, Sample]]


class Sample(Protocol):
    """The weighted means and covariances of a set of rows: a `DenseSample` or a `SparseSample`.

    Per-column arrays have shape (n_columns + 1,) and follow the order of `column_indices`, with the
    response last.
    """

    @property
    def column_indices(self) -> IndexArray:
        """The design column of each entry."""

    @property
    def means(self) -> FloatArray:
        """The weighted means."""

    @property
    def total_weight(self) -> float:
        """The sum of the row weights."""

    def compute_sds(self) -> FloatArray:
        """Return the weighted standard deviations."""

    def multiply_covariance(self, coefficients: FloatArray) -> FloatArray:
        """Return the covariance matrix times `coefficients`, which has n_columns + 1 rows."""

    def compute_path_mse(self, path: CoefficientPath) -> FloatArray:
        """Return the weighted mean squared error of `path` on this sample, of shape (n_points,)."""


@dataclass(frozen=True, eq=False)
class DenseSample:
    """A set of rows, represented by vectors whose inner products are the weighted covariances.

    Attributes
    ----------
    means : ndarray of shape (n_columns + 1,)
        Weighted means of the columns, with the response last.
    vectors : ndarray of shape (n_columns + 1, n_dims)
        A square root of the covariance matrix, which equals `vectors @ vectors.T`. n_dims is one
        more than its rank if built from moments, or than the row count if built from rows. The
        last entry of each vector is zero; a model without an intercept stores the mean there.
    total_weight : float
        Sum of the row weights.
    unprojected_moments : Moments or None
        The moments before fixed effects were projected out, if there are any.
    """

    means: FloatArray
    vectors: FloatArray
    total_weight: float
    unprojected_moments: Moments | None = None

    @classmethod
    def from_moments(
        cls, moments: Moments, unprojected_moments: Moments | None = None
    ) -> DenseSample:
        """Build a sample from the pivoted Cholesky factor of the correlations in `moments`."""
        sds = np.sqrt(np.abs(moments.cross.diagonal()))
        scales = sds + (sds == 0)
        cholesky_factor, pivots, rank, _ = lapack.dpstrf(
            moments.cross / (scales[:, None] * scales), tol=1e-14
        )
        vectors = np.zeros((len(sds), rank + 1))
        indices = np.arange(len(sds))
        vectors[pivots - 1, :-1] = cholesky_factor[:rank].T * (indices[:, None] >= indices[:rank])
        total_weight = moments.total_weight
        vectors *= (sds / total_weight**0.5)[:, None]
        return cls(moments.means, vectors, total_weight, unprojected_moments)

    @classmethod
    def from_rows(cls, rows: Block, row_mask: MaskArray) -> DenseSample:
        """Build a sample by centering and weighting a copy of the rows that `row_mask` selects."""
        row_indices, weights = np.r_[np.flatnonzero(row_mask), 0], np.r_[rows.w[row_mask], 0]
        normalized_weights, values = weights / weights.sum(), rows.values
        means, vectors = np.empty(len(values)), np.empty((len(values), len(row_indices)))
        sqrt_weights = np.sqrt(normalized_weights)
        chunk_size = max(_CACHE_BLOCK_ELEMENTS // len(row_indices), 1)
        for start in range(0, len(values), chunk_size):
            column_slice = slice(start, start + chunk_size)
            chunk = values[column_slice].take(
                row_indices, axis=1, out=vectors[column_slice], mode="clip"
            )
            origin = chunk[:, 0].copy()
            chunk -= origin[:, None]  # so that a constant column becomes exactly zero
            shift = chunk @ normalized_weights
            chunk -= shift[:, None]
            chunk *= sqrt_weights
            means[column_slice] = origin + shift
        return cls(means, vectors, float(weights.sum()))

    @cached_property
    def column_indices(self) -> IndexArray:
        """The design column of each vector: the identity order, unlike in `SparseSample`."""
        return np.arange(len(self.means))

    @cached_property
    def unprojected_sds(self) -> FloatArray | None:
        """The standard deviations before fixed effects were projected out, or None without any.

        The shape is (n_columns + 1,), and the value for a constant column is infinite.
        """
        if self.unprojected_moments is None:
            return None
        sds = np.sqrt(
            np.abs(self.unprojected_moments.cross.diagonal())
            / self.unprojected_moments.total_weight
        )
        return np.where(sds > ROUNDING_RTOL * np.abs(self.unprojected_moments.means), sds, np.inf)

    def compute_sds(self) -> FloatArray:
        """Return the standard deviations of the columns and response, of shape (n_columns + 1,)."""
        return np.asarray(np.sqrt(np.vecdot(self.vectors, self.vectors)))

    @property
    def sd_tolerances(self) -> FloatArray:
        """The standard deviation up to which each column counts as constant.

        It is the error that rounding, or the projection of fixed effects, can leave.
        """
        if self.unprojected_sds is None:
            return np.asarray(ROUNDING_RTOL * np.abs(self.means))
        return np.asarray(10 * PROJECTION_RTOL * self.unprojected_sds)

    def multiply_covariance(self, coefficients: FloatArray) -> FloatArray:
        """Return the covariance matrix times `coefficients`, which has n_columns + 1 rows."""
        return np.asarray(self.vectors @ (self.vectors.T @ coefficients))

    def compute_path_mse(self, path: CoefficientPath) -> FloatArray:
        """Return the weighted mean squared error of `path` on this sample, of shape (n_points,)."""
        residuals = self.vectors[-1] - path.slopes @ self.vectors[path.column_indices]
        bias = self.means[-1] - path.intercepts - path.slopes @ self.means[path.column_indices]
        return np.asarray(np.vecdot(residuals, residuals) + bias**2)


def require_dense(sample: Sample) -> DenseSample:
    """Return `sample`, which must come from a `CVSamples` whose `is_sparse` is False."""
    assert isinstance(sample, DenseSample)
    return sample


class StandardizedProblem:
    """A sample's penalized columns, with the intercept and unpenalized columns projected out.

    The constructor overwrites `sample.vectors`, because a copy of wide data may not fit in memory.
    Constant columns are dropped, and the others are scaled only if `standardize` is True.

    Attributes
    ----------
    x : ndarray of shape (n_penalized, n_dims)
        The scaled and projected columns, as a view of `sample.vectors`.
    y : ndarray of shape (n_dims,)
        The projected response, in its original units.
    columns : ndarray of shape (n_penalized,)
        The design column of each row of `x`.
    penalties : ndarray of shape (n_penalized,)
        The penalty weights, all positive.
    column_norms : ndarray of shape (n_penalized,)
        Standard deviations of the scaled columns before the unpenalized ones are projected out.
    response_sd : float
        Standard deviation of the response before any projection, including of fixed effects.
    unpenalized_rank : int
        Rank of the unpenalized columns, excluding the intercept.
    has_full_rank : bool
        Whether the sample has a dimension for each column and the response. If it was built from
        moments, they are then linearly independent.
    """

    def __init__(
        self, sample: DenseSample, intercept: bool, standardize: bool, penalties: FloatArray
    ) -> None:
        means, vectors, sds = sample.means, sample.vectors, sample.compute_sds()
        rounding_errors = ROUNDING_RTOL * np.abs(means[:-1])
        is_varying, norms = sds[:-1] > rounding_errors, sds
        if not intercept:
            vectors[:, -1], norms = means, np.hypot(sds, means)
            # Keep an unpenalized constant column, which acts as the intercept.
            is_varying |= (penalties == 0) & (means[:-1] != 0)
        if sample.unprojected_sds is not None:
            is_varying = sds[:-1] > sample.sd_tolerances[:-1]
        reference_sds = sds if sample.unprojected_sds is None else sample.unprojected_sds
        self._means, self.has_full_rank = means * intercept, len(vectors) < vectors.shape[1]
        self.response_sd = float(reference_sds[-1] if reference_sds[-1] < np.inf else 0)
        is_penalized = penalties > 0
        self.columns = (is_varying & is_penalized).nonzero()[0]
        self._unpenalized_columns = (is_varying & ~is_penalized).nonzero()[0]
        self.penalties = penalties[self.columns]
        self._scales = reference_sds[self.columns] if standardize else np.ones(len(self.columns))
        self.column_norms = sds[self.columns] / self._scales
        self._rounding_errors = rounding_errors[self.columns] / self._scales
        unpenalized_vectors, self.y = vectors[self._unpenalized_columns], vectors[-1].copy()
        for index, column in enumerate(self.columns.tolist()):
            if index != column:
                vectors[index] = vectors[column]
        self.x = vectors[: len(self.columns)]
        if standardize:
            self.x *= (1 / self._scales)[:, None]
        self.unpenalized_rank = 0
        if len(self._unpenalized_columns):
            self._project_out_unpenalized(unpenalized_vectors, norms[self._unpenalized_columns])

    def _project_out_unpenalized(self, unpenalized_vectors: FloatArray, norms: FloatArray) -> None:
        """Replace `x` and `y` by their residuals on the unpenalized columns, in place.

        The projections are stored so that `build_path` can recover the unpenalized slopes.
        """
        left_vectors, singular_values, basis = np.linalg.svd(
            unpenalized_vectors / norms[:, None], full_matrices=False
        )
        rank = int((singular_values > _MOMENT_RANK_RTOL * singular_values[0]).sum())
        self.unpenalized_rank = rank
        self._unpenalized_from_basis = (left_vectors[:, :rank] / singular_values[:rank]).T / norms
        self._basis_projections = self.x @ basis[:rank].T, basis[:rank] @ self.y
        for start in range(0, len(self.x), 1024):
            self.x[start : start + 1024] -= (
                self._basis_projections[0][start : start + 1024] @ basis[:rank]
            )
        self.y -= self._basis_projections[1] @ basis[:rank]

    @property
    def gradient(self) -> FloatArray:
        """The negative gradient of the loss at zero slopes, of shape (n_penalized,)."""
        return np.asarray(self.x @ self.y)

    @cached_property
    def squared_norms(self) -> FloatArray:
        """The squared Euclidean norm of each row of `x`, of shape (n_penalized,)."""
        return np.asarray(np.vecdot(self.x, self.x))

    def compute_svd(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the singular value decomposition of `x`, truncated to its numerical rank.

        A singular value is dropped if the errors of the columns in its direction can explain it.
        The shapes are (n_penalized, rank), (rank,) and (rank, n_dims).
        """
        left_vectors, singular_values, basis = np.linalg.svd(self.x, full_matrices=False)
        column_errors = _MOMENT_RANK_RTOL * self.column_norms + self._rounding_errors
        is_nonzero = singular_values > column_errors @ np.abs(left_vectors)
        return left_vectors[:, is_nonzero], singular_values[is_nonzero], basis[is_nonzero]

    def find_distinct_columns(self) -> MaskArray:
        """Return a mask, of shape (n_penalized,), that is False for duplicate columns.

        A duplicate equals an earlier column up to sign and rounding error, and has the same penalty
        weight. Only columns with similar projections on a fixed pseudorandom vector are compared.
        """
        keys = np.abs(self.x @ np.cos(np.arange(1.0, len(self.y) + 1) ** 2))
        tolerances = 1e-11 * np.sqrt(self.squared_norms) + self._rounding_errors
        order = keys.argsort()
        sorted_keys, sorted_tolerances = keys[order], 8 * tolerances[order]
        is_close = (
            sorted_keys[1:] - sorted_keys[:-1] <= sorted_tolerances[1:] + sorted_tolerances[:-1]
        )
        is_distinct = np.ones(len(keys), bool)
        if not np.count_nonzero(is_close):
            return is_distinct
        run_bounds = np.flatnonzero(np.diff(is_close, prepend=False, append=False)).reshape(-1, 2)
        for start, stop in run_bounds:
            run = np.sort(order[start : stop + 1])
            while len(run) > 1:
                first, run = run[0], run[1:]
                distances = np.minimum(
                    *(
                        np.linalg.norm(self.x[run] - sign * self.x[first], axis=1)
                        for sign in (1, -1)
                    )
                )
                is_duplicate = (distances <= tolerances[run] + tolerances[first]) & (
                    self.penalties[run] == self.penalties[first]
                )
                is_distinct[run[is_duplicate]], run = False, run[~is_duplicate]
        return is_distinct

    def build_path(
        self, setting: str, values: Array, compute_path: PathFunction
    ) -> CoefficientPath:
        """Call `compute_path(self)` and convert its result to a path in the original units.

        The intercepts and the unpenalized slopes are recovered by least squares. `setting` names
        the tuning parameter, and `values` holds its value at each point.
        """
        active_columns, scaled_slopes = compute_path(self)
        columns, slopes = self.columns[active_columns], scaled_slopes / self._scales[active_columns]
        if len(self._unpenalized_columns):
            unpenalized_slopes = (
                self._basis_projections[1]
                - scaled_slopes @ self._basis_projections[0][active_columns]
            ) @ self._unpenalized_from_basis
            columns = np.r_[columns, self._unpenalized_columns]
            slopes = np.c_[slopes, unpenalized_slopes]
        return CoefficientPath(
            setting, values, self._means[-1] - slopes @ self._means[columns], columns, slopes
        )


class CVSamples:
    """The full sample of a problem and, unless `folds` is None, its cross-validation folds.

    The constructor raises `DataError` if fixed effects leave fewer than two folds with held-out
    rows that can be predicted.

    Attributes
    ----------
    full_sample : Sample
        The sample of all rows.
    fold_factories : list of callable
        For each held-out fold, a function that builds its (training, held-out) samples.
    fold_split : Folds or None
        The assignment of rows to folds.
    is_sparse : bool
        Whether the samples are of type `SparseSample`, which requires `allow_sparse`.
    is_wide : bool
        Whether the samples are built from rows instead of moments.
    """

    def __init__(
        self,
        problem: Problem,
        folds: FoldsLike | None,
        seed: int,
        penalties: FloatArray,
        allow_sparse: bool = False,
    ) -> None:
        factors = (term for term in problem.terms if term.kind == "factor")
        self._factors = [
            UnpenalizedFactor(term) for term in factors if not penalties[term.columns].any()
        ]
        column_count = problem.width
        fold_split = None if folds is None else problem.folds(folds, seed)
        self.full_sample: Sample
        self.fold_factories: list[_FoldFactory] = []
        absorbed_effects = problem.compute_absorbed_effects()
        self.is_sparse = bool(
            allow_sparse and problem.use_sparse and problem.sparse_mask.sum() > _MIN_SPARSE_COLUMNS
        )
        is_wide = column_count > _MAX_MOMENT_COLUMNS or (
            column_count > _MIN_WIDE_COLUMNS and column_count >= problem.nobs
        )
        self.fold_split = fold_split
        self.is_wide = is_wide and not self.is_sparse and absorbed_effects is None
        if self.is_sparse:
            fold_sums = SparseSample.build_fold_samples(problem, fold_split)
            self.full_sample = merge_all(fold_sums)
            self.fold_factories = _build_fold_factories(fold_split, fold_sums, lambda sums: sums)
        elif self.is_wide:
            rows = problem.rows()
            if fold_split is not None:
                fold_labels = fold_split.assign_rows(rows.start, len(rows), rows.keys)
                row_masks = (
                    (fold_split.trains(fold_index)[fold_labels], fold_labels == fold_index)
                    for fold_index in fold_split.tested
                )
                self.fold_factories = [partial(_split_rows, rows, *pair) for pair in row_masks]
            self.full_sample = DenseSample.from_rows(rows, np.ones(len(rows), bool))
        elif absorbed_effects is not None:
            if folds is not None:
                self.fold_factories = _build_projected_fold_factories(problem, folds, seed)
            self.full_sample = DenseSample.from_moments(
                problem.moments(), absorbed_effects.total_moments
            )
        else:
            fold_moments = [] if folds is None else problem.fold_moments(folds, seed)
            self.fold_factories = _build_fold_factories(
                fold_split, fold_moments, DenseSample.from_moments
            )
            self.full_sample = DenseSample.from_moments(problem.moments())

    def score_fold(
        self, index: int, fit_sample_path: SamplePathFunction
    ) -> tuple[FloatArray, float]:
        """Fit a path to the training sample of fold `index`, and score it on the held-out sample.

        Return the mean squared errors, of shape (n_points,), and the total held-out weight.
        """
        training, held_out = self.fold_factories[index]()
        path = fit_sample_path(training)
        for factor in self._factors:
            means = training.means[np.argsort(training.column_indices)]
            raw_means = means
            if isinstance(training, DenseSample) and training.unprojected_moments is not None:
                raw_means = training.unprojected_moments.means
            path = factor.average_unseen_levels(path, raw_means, means)
        return held_out.compute_path_mse(path), held_out.total_weight

    def cross_validate_path(
        self, fit_sample_path: SamplePathFunction, max_elements: int
    ) -> tuple[CoefficientPath, FloatArray, FloatArray]:
        """Return the full sample's path, its cross-validated MSE, and the standard error of that.

        Both arrays have shape (n_points,). Folds are fitted in parallel as long as their samples
        hold at most `max_elements` elements in total.
        """
        score_fold = partial(self.score_fold, fit_sample_path=fit_sample_path)
        # Threads do not repay their overhead on small folds, and memory limits them on large ones.
        sample, thread_count = self.full_sample, 1
        if isinstance(sample, DenseSample) and len(sample.means) > _MIN_THREADED_COLUMNS:
            thread_count = min(max_elements // sample.vectors.size, MAX_THREADS)
        return fit_sample_path(sample), *compute_cv_errors(
            score_fold, range(len(self.fold_factories)), max(thread_count, 1)
        )


def _split_rows(
    rows: Block, training_mask: MaskArray, held_out_mask: MaskArray
) -> tuple[DenseSample, DenseSample]:
    """Return the (training, held-out) samples of the `rows` that the two masks select."""
    return DenseSample.from_rows(rows, training_mask), DenseSample.from_rows(rows, held_out_mask)


def _build_projected_fold_factories(
    problem: Problem, folds: FoldsLike, seed: int
) -> list[_FoldFactory]:
    """Return the factories of the folds whose held-out rows the fixed effects can predict."""
    split_moments = (
        problem.split_moments(folds, seed, index) for index in problem.folds(folds, seed).tested
    )
    factories: list[_FoldFactory] = [
        partial(_build_split_samples, fold) for fold in split_moments if fold.held_out is not None
    ]
    if len(factories) < 2:
        raise DataError(
            "No held-out row can be predicted: its fixed-effect levels are absent from the "
            "training fold."
        )
    return factories


def _build_split_samples(fold: FoldMoments) -> tuple[DenseSample, DenseSample]:
    """Return the (training, held-out) samples of a fold with fixed effects projected out."""
    assert fold.held_out is not None
    training = DenseSample.from_moments(fold.training, fold.training_total)
    return training, DenseSample.from_moments(fold.held_out)


def _build_fold_factories[Sums: Moments | SparseSample](
    fold_split: Folds | None, fold_sums: list[Sums], build_sample: Callable[[Sums], Sample]
) -> list[_FoldFactory]:
    """Return, for each held-out fold, a function that builds its (training, held-out) samples.

    `fold_sums` holds the additive statistics of each fold. A training sample merges those of the
    earlier folds and, unless the folds are time periods, those of the later ones.
    """
    if fold_split is None:
        return []
    prefix_sums = [None, *accumulate(fold_sums[:-1])]
    suffix_sums = [*reversed(list(accumulate(fold_sums[:0:-1]))), None]

    def build_fold_samples(fold_index: int) -> tuple[Sample, Sample]:
        """Return the training sample and the held-out sample of fold `fold_index`."""
        training = merge_results(
            prefix_sums[fold_index],
            suffix_sums[fold_index] if fold_split.period_starts is None else None,
        )
        assert training is not None
        return build_sample(training), build_sample(fold_sums[fold_index])

    return [partial(build_fold_samples, fold_index) for fold_index in fold_split.tested]
