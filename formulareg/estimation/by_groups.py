"""Solutions of `by=` models, and vectorized least squares for many groups at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import combinations_with_replacement
from typing import TYPE_CHECKING, Any, ClassVar, override

import numpy as np

from formulareg.design.blocks import Block
from formulareg.design.column_blocks import CodedColumns, split_indices_by_code
from formulareg.estimation.covariance.linearized_solution import (
    LinearizedSolution,
    add_classical_covariance,
)
from formulareg.estimation.least_squares.solution import LeastSquaresSolution
from formulareg.estimation.moments import Moments, subtract_group_means
from formulareg.estimation.solution import ErrorScale, Solution
from formulareg.families.continuous import Gaussian
from formulareg.families.family import Family
from formulareg.linalg.cholesky import MAX_SAFE_GROWTH, ROUNDING_RTOL
from formulareg.linalg.mean_merging import merge_means
from formulareg.runtime.arrays import Array
from formulareg.type_aliases import FloatArray, IndexArray, MaskArray

if TYPE_CHECKING:
    from formulareg.design.spec.model_spec import ModelSpec
    from formulareg.estimation.problem import Problem

_MAX_BATCH_ELEMENTS = 50_000_000
# Accumulating this many products by group takes about as long as one separate fit.
_PRODUCTS_PER_FIT = 300_000


@dataclass(frozen=True, eq=False, kw_only=True)
class ByGroupSolution(Solution):
    """A separate solution for each `by=` group.

    Estimates are NaN for a group that could not be fitted.

    Attributes
    ----------
    group_ids : ndarray of shape (n_groups,)
        The sorted ids that the `ModelSpec` assigns to the groups.
    observation_counts, is_fitted, rsquared : ndarray of shape (n_groups,)
        Each group's number of observations, whether it was fitted, and its R-squared.
    solutions : sequence of Solution or None
        None for a group that could not be fitted.
    coefficients, standard_errors : ndarray of shape (n_groups, n_coefficients) or None
        The intercept, if any, comes first. None if the solver does not provide them.
    scales : ndarray of shape (n_groups, 2) or None
        The error variance and its degrees of freedom.
    redacted_count : int
        The number of additional unfitted groups whose labels a saved model omits.
    """

    group_ids: IndexArray
    observation_counts: IndexArray
    solutions: Sequence[Solution | None]
    is_fitted: MaskArray
    rsquared: FloatArray
    coefficients: FloatArray | None
    standard_errors: FloatArray | None
    scales: FloatArray | None
    redacted_count: int = 0

    requires_full_batches: ClassVar[bool] = True

    @property
    @override
    def scale(self) -> ErrorScale | None:
        return None if self.scales is None else ErrorScale(*self.scales.T)

    @property
    @override
    def estimates_mean(self) -> bool:
        return next(solution for solution in self.solutions if solution is not None).estimates_mean

    @override
    def list_coefficient_labels(self, model_spec: ModelSpec) -> list[str]:
        return next(filter(None, self.solutions)).list_coefficient_labels(model_spec)

    def find_group_indices(self, block: Block) -> IndexArray:
        """Return the group index of each row, of shape (n_rows,); -1 for an unknown group."""
        return self.look_up_group_ids(block.keys["by"])

    def look_up_group_ids(self, group_ids: IndexArray) -> IndexArray:
        """Return the index of each of `group_ids` in `self.group_ids`, or -1 if it is absent."""
        indices = np.minimum(np.searchsorted(self.group_ids, group_ids), len(self.group_ids) - 1)
        return np.where(self.group_ids[indices] == group_ids, indices, -1)

    def apply_to_block(self, block: Block, task: Callable[[Any, Block], Array]) -> Array:
        """Run `task` on each group's solution and rows, and return shape (n_outputs, n_rows).

        Rows of an unknown or unfitted group get NaN. If all rows do, `task` never runs and the
        result has shape (1, n_rows).
        """
        group_indices, results = self.find_group_indices(block), None
        for row_indices in split_indices_by_code(group_indices):
            group_index = group_indices[row_indices[0]]
            if group_index >= 0 and (solution := self.solutions[group_index]) is not None:
                group_results = solution.apply_to_block(block.take_rows(row_indices), task)
                results = (
                    np.full((len(group_results), len(block)), np.nan)
                    if results is None
                    else results
                )
                results[:, row_indices] = group_results
        return np.full((1, len(block)), np.nan) if results is None else results

    @override
    def predict(self, block: Block) -> FloatArray:
        results = self.apply_to_block(block, lambda solution, rows: solution.predict(rows)[None])
        return np.asarray(results[0])


@dataclass(frozen=True, eq=False)
class ByGroupMoments:
    """Mergeable weighted moments of the design columns and the response, for each `by=` group.

    Unlike `Moments`, which pools the within-group cross-products, this keeps one matrix per group.

    Attributes
    ----------
    group_weights : ndarray of shape (n_groups,)
        The total weight of each group.
    origin : ndarray of shape (n_columns + 1,)
        A reference point near the data, shared by all groups.
    shift : ndarray of shape (n_columns + 1, n_groups)
        The group means minus `origin`.
    gram : ndarray of shape (n_columns + 1, n_columns + 1, n_groups)
        The cross-products about each group's means.
    """

    group_weights: FloatArray
    origin: FloatArray
    shift: FloatArray
    gram: FloatArray

    @classmethod
    def from_block(cls, group_ids: IndexArray, block: Block) -> ByGroupMoments:
        """Compute the moments of each of the sorted `group_ids`, overwriting `block.values`."""
        return cls.from_indices(cls.find_group_indices(group_ids, block), len(group_ids), block)

    @staticmethod
    def find_group_indices(group_ids: IndexArray, block: Block) -> IndexArray:
        """Return the index of each row's group in the sorted `group_ids`, which must contain it."""
        row_ids = block.keys["by"]
        return row_ids if group_ids[-1] < len(group_ids) else np.searchsorted(group_ids, row_ids)

    @classmethod
    def from_indices(
        cls, group_indices: IndexArray, group_count: int, block: Block
    ) -> ByGroupMoments:
        """Compute the moments as `from_block` does, given the group index of each row."""
        values = block.values
        origin = values.mean(axis=1)
        values -= origin[:, None]
        groups = CodedColumns(group_indices, group_count)
        group_weights, shift = subtract_group_means(values, groups, block.weights)
        if block.weights is not None:
            values *= np.sqrt(block.weights)
        gram = np.empty((len(values), len(values), group_count))
        for i, j in combinations_with_replacement(range(len(values)), 2):
            gram[i, j] = gram[j, i] = groups.sum_rows(values[i] * values[j])
        return cls(group_weights, origin, shift, gram)

    def __add__(self, other: ByGroupMoments) -> ByGroupMoments:
        mean_difference = (other.origin - self.origin)[:, None] + other.shift - self.shift
        mean_update, deviations = merge_means(
            self.group_weights, other.group_weights, mean_difference
        )
        return ByGroupMoments(
            self.group_weights + other.group_weights,
            self.origin,
            self.shift + mean_update,
            self.gram + other.gram + deviations[:, None] * deviations,
        )


class BatchedFits:
    """OLS with classical standard errors for all groups, by one batched Cholesky factorization.

    The results are valid only where `is_safe` is True. Other groups need a separate fit.

    Attributes
    ----------
    is_safe : ndarray of shape (n_groups,)
        True where neither a column nor the response is nearly aliased, so that Cholesky is
        accurate without refinement.
    intercepts, ssr, rsquared : ndarray of shape (n_groups,)
        Each group's intercept, residual sum of squares and R-squared.
    slopes : ndarray of shape (n_groups, n_columns)
        Each group's slopes.
    inverse_choleskys : ndarray of shape (n_groups, n_columns, n_columns)
        The inverse upper Cholesky factor of each group's centered Gram matrix.
    """

    family: Family = Gaussian()

    def __init__(self, moments: ByGroupMoments, observation_counts: IndexArray) -> None:
        self.moments, self.observation_counts = moments, observation_counts
        means = (moments.origin[:, None] + moments.shift).T
        self.gram = gram = moments.gram.transpose(2, 0, 1)
        uncentered_gram = (
            gram + moments.group_weights[:, None, None] * means[:, None] * means[..., None]
        )
        with np.errstate(all="ignore"):
            inverse_factor = _compute_batched_inverse_cholesky(gram)
            # Growth is the factor by which cancellation amplifies a column's rounding error.
            growth, uncentered_growth = (
                np.einsum("gi,gij->gj", np.sqrt(matrices.diagonal(0, 1, 2)), np.abs(inverse_factor))
                for matrices in (gram, uncentered_gram)
            )
            self.is_safe = (
                (growth < MAX_SAFE_GROWTH) & (uncentered_growth * ROUNDING_RTOL < 1e-6)
            ).all(axis=1)
            self.inverse_choleskys = inverse_factor[:, :-1, :-1]
            self.slopes = -inverse_factor[:, :-1, -1] / inverse_factor[:, -1:, -1]
            self.ssr = inverse_factor[:, -1, -1] ** -2
            self.rsquared = 1 - self.ssr / gram[:, -1, -1]
            self.intercepts = means[:, -1] - (means[:, :-1] * self.slopes).sum(axis=1)
            self._means = means[:, :-1]

    @staticmethod
    def from_problem(
        problem: Problem, group_ids: IndexArray, observation_counts: IndexArray
    ) -> BatchedFits:
        """Fit the groups `group_ids` of `problem` by least squares, in one pass."""
        task = partial(ByGroupMoments.from_block, group_ids)
        return BatchedFits(problem.reduce(task, min_block_rows=2**15), observation_counts)

    @staticmethod
    def is_applicable(problem: Problem, group_count: int) -> bool:
        """Return whether batching supports `problem`, fits in memory and beats separate fits."""
        design, product_count = problem.design, (problem.width + 1) ** 2
        is_faster = design.rows.row_count * product_count / 2 < group_count * _PRODUCTS_PER_FIT
        is_supported = problem.intercept and not design.rows.has_float32
        # Separate fits absorb such a term, whereas the batch would need its dummy columns.
        is_supported &= design.model_spec.absorbable_term is None
        return is_supported and is_faster and group_count * product_count <= _MAX_BATCH_ELEMENTS

    @cached_property
    def scales(self) -> FloatArray:
        """The error variance and the residual degrees of freedom, of shape (n_groups, 2)."""
        if not self.family.has_dispersion:
            return np.tile([1.0, np.inf], (len(self.ssr), 1))
        df = self.observation_counts - self.slopes.shape[1] - 1
        return np.column_stack([self.ssr / np.where(df > 0, df, np.nan), df])

    @property
    def coefficients(self) -> FloatArray:
        """The intercept followed by the slopes, of shape (n_groups, n_columns + 1)."""
        return np.column_stack([self.intercepts, self.slopes])

    @property
    @np.errstate(all="ignore")
    def standard_errors(self) -> FloatArray:
        """The classical standard errors of `coefficients`, with the same shape."""
        whitened_means = np.einsum("gi,gij->gj", self._means, self.inverse_choleskys)
        variances = np.c_[
            1 / self.moments.group_weights + (whitened_means**2).sum(axis=1),
            (self.inverse_choleskys**2).sum(axis=2),
        ]
        return np.asarray(np.sqrt(variances * self.scales[:, :1]))

    def compute_prediction_norms(self, indices: IndexArray, coefficients: FloatArray) -> FloatArray:
        """Return the weighted root mean square of each group's predictions from `coefficients`.

        `coefficients` has a row, with the intercept first, for each of the groups `indices`.
        """
        slopes = coefficients[:, 1:]
        means = coefficients[:, 0] + np.vecdot(slopes, self._means[indices])
        sums_of_squares = np.vecdot(slopes, np.matvec(self.gram[indices, :-1, :-1], slopes))
        return np.asarray(np.sqrt(means**2 + sums_of_squares / self.moments.group_weights[indices]))

    def build_solution(self, group_index: int) -> LinearizedSolution:
        """Return the solution of one group, for which `is_safe` must be True."""
        return add_classical_covariance(self.build_least_squares(group_index))

    def build_least_squares(self, group_index: int) -> LeastSquaresSolution:
        """Return the least-squares fit of one group, without a covariance."""
        moments, group_slice = self.moments, slice(group_index, group_index + 1)
        observation_count = int(self.observation_counts[group_index])
        gram = self.gram[group_index].copy()
        return LeastSquaresSolution(
            float(self.intercepts[group_index]),
            self.slopes[group_index].copy(),
            moments=Moments(
                observation_count,
                moments.group_weights[group_slice],
                moments.origin,
                moments.shift[:, group_slice],
                gram,
            ),
            inverse_cholesky=self.inverse_choleskys[group_index].copy(),
            is_centered=True,
            absorbed_factor=None,
            ssr=float(self.ssr[group_index]),
            is_exact=False,
            alias_notes=(),
        )


def _compute_batched_inverse_cholesky(gram: FloatArray) -> FloatArray:
    """Return inv(R), where R is upper triangular and R'R = `gram[g]`, for each group g.

    Unlike LAPACK, this does not raise for a singular matrix: the result is non-finite from the
    first column whose pivot is not positive.
    """
    inverse_factor = np.zeros_like(gram)
    for column in range(gram.shape[1]):
        previous_factor = inverse_factor[:, :column, :column]
        projections = np.einsum("gij,gi->gj", previous_factor, gram[:, :column, column])
        residual_norm = np.sqrt(gram[:, column, column] - (projections**2).sum(axis=1))
        inverse_factor[:, :column, column] = -np.einsum("gij,gj->gi", previous_factor, projections)
        inverse_factor[:, column, column] = 1
        inverse_factor[:, :, column] /= residual_norm[:, None]
    return inverse_factor


class LazyGroupSolutions(Sequence["Solution | None"]):
    """The sequence of per-group solutions, in which batched fits are built on first access.

    The caller stores the solutions of separately fitted groups in `cached_solutions`.
    """

    def __init__(self, group_count: int, batched_fits: BatchedFits | None) -> None:
        self._group_count, self._batched_fits = group_count, batched_fits
        self.cached_solutions: dict[int, Solution | None] = {}

    def __len__(self) -> int:
        return self._group_count

    def __getitem__(self, group_index: int) -> Solution | None:  # type: ignore[override]  # no slices
        # Normalize a negative index, and raise the IndexError that ends iteration.
        group_index = range(self._group_count)[group_index]
        if group_index not in self.cached_solutions and self._batched_fits is not None:
            self.cached_solutions[group_index] = self._batched_fits.build_solution(group_index)
        return self.cached_solutions[group_index]
