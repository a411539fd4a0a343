"""Weighted means and centered cross-products, with a numerically stable merge."""

from dataclasses import dataclass

import numpy as np
lazy from scipy.sparse import csr_array

from formulareg.design.blocks import Block
from formulareg.design.column_blocks import CodedColumns, compute_gram
from formulareg.linalg.mean_merging import merge_means
from formulareg.type_aliases import FloatArray, IndexArray


@dataclass(frozen=True, eq=False)
class Moments:
    """Weighted means and centered cross-products of the design columns and the response.

    The response is the last variable. The groups are the levels of the absorbed factor; without
    one there is a single group. `a + b` gives the moments of the combined rows.

    Each mean is stored as `origin + shift`, so that a column whose mean is much larger than its
    spread, such as a timestamp, loses no precision when blocks are merged.

    Attributes
    ----------
    observation_count : int
        The number of rows, counting frequency weights.
    group_weights : ndarray of shape (n_groups,)
        The total weight of each group.
    origin : ndarray of shape (n_columns + 1,)
        A reference point near the means.
    shift : ndarray of shape (n_columns + 1, n_groups)
        The group means minus `origin`.
    cross : ndarray of shape (n_columns + 1, n_columns + 1)
        The weighted cross-products about the group means, summed over the groups.
    """

    observation_count: int
    group_weights: FloatArray
    origin: FloatArray
    shift: FloatArray
    cross: FloatArray

    @classmethod
    def from_block(cls, block: Block, group_count: int = 1) -> Moments:
        """Compute the moments of `block`, overwriting `block.values`.

        `group_count` is the number of levels of the absorbed factor, if `block` has one.
        """
        values, weights = block.values, block.w
        total_weight = float(len(weights) if block.weights is None else weights.sum())
        origin = values @ weights / total_weight
        values -= origin[:, None]
        if block.absorbed_codes is None:
            groups, group_weights = None, np.array([total_weight])
            shift = (values @ weights / total_weight)[:, None]
        else:
            groups = CodedColumns(block.absorbed_codes, group_count)
            group_weights, shift = subtract_group_means(values, groups, block.weights)
        if block.weights is not None:
            values *= np.sqrt(weights)
        gram = compute_gram(values)
        if groups is None:
            # Correct for the rounding error of `origin`, as in the corrected two-pass algorithm.
            gram -= (total_weight * shift) * shift.T
        moments = cls(block.observation_count, group_weights, origin, shift, gram)
        return moments._with_sparse_columns(block, groups) if block.sparse_columns else moments

    def _with_sparse_columns(self, block: Block, groups: CodedColumns | None) -> Moments:
        """Extend these moments of the dense columns of `block` to its sparse columns.

        `block.values` must be centered and multiplied by the square roots of the weights.
        `groups` has the indicator columns of the absorbed factor, if any.
        """
        sparse, weights = block.sparse_columns, block.weights
        assert sparse is not None
        dense_indices, sparse_indices = block.dense_indices, sparse.column_indices
        column_count = len(dense_indices) + len(sparse_indices)
        sqrt_weights = None if weights is None else np.sqrt(weights)
        sparse_dense_products = sparse.left_multiply(block.values, sqrt_weights).T
        sparse_gram = csr_array(sparse.compute_cross_products(sparse, weights).T).toarray()
        if groups is None:
            group_sums = sparse.sum_rows(weights)[:, None]
            sparse_dense_products -= group_sums * self.shift.T
            sparse_gram -= group_sums * group_sums.T / self.group_weights
        else:
            sparse_sums = csr_array(sparse.compute_cross_products(groups, weights))
            sparse_means = sparse_sums * _divide_where_positive(np.ones(1), self.group_weights)
            sparse_gram -= (sparse_means.tocsr() @ sparse_sums.T.tocsr()).toarray()
            group_sums = sparse_sums.toarray()
        origin, shift = np.zeros(column_count), np.empty((column_count, len(self.group_weights)))
        origin[dense_indices] = self.origin
        shift[dense_indices] = self.shift
        shift[sparse_indices] = _divide_where_positive(group_sums, self.group_weights)
        gram = np.block(
            [[self.cross, sparse_dense_products.T], [sparse_dense_products, sparse_gram]]
        )
        order = np.argsort(np.r_[dense_indices, sparse_indices])
        return Moments(
            self.observation_count,
            self.group_weights,
            origin,
            shift,
            gram.take(order, 0).take(order, 1),
        )

    def __add__(self, other: Moments) -> Moments:
        mean_difference = (other.origin - self.origin)[:, None] + other.shift - self.shift
        mean_update, deviations = merge_means(
            self.group_weights, other.group_weights, mean_difference
        )
        gram = deviations @ deviations.T
        gram += self.cross
        gram += other.cross
        return Moments(
            self.observation_count + other.observation_count,
            self.group_weights + other.group_weights,
            self.origin,
            self.shift + mean_update,
            gram,
        )

    def select_columns(self, column_indices: IndexArray) -> Moments:
        """Return the moments of the variables at `column_indices`; n_columns is the response."""
        gram = self.cross[np.ix_(column_indices, column_indices)]
        return Moments(
            self.observation_count,
            self.group_weights,
            self.origin[column_indices],
            self.shift[column_indices],
            gram,
        )

    @property
    def total_weight(self) -> float:
        """The sum of the weights, which is the number of rows if the fit is unweighted."""
        return float(self.group_weights.sum())

    @property
    def group_means(self) -> FloatArray:
        """The weighted mean of each variable in each group, of shape (n_columns + 1, n_groups)."""
        return np.asarray(self.origin[:, None] + self.shift)

    @property
    def means(self) -> FloatArray:
        """The overall weighted means, of shape (n_columns + 1,), with the response last."""
        return np.asarray(self.origin + self.shift.dot(self.group_weights) / self.total_weight)

    def compute_between_deviations(self, is_centered: bool = True) -> FloatArray:
        """Return B, of shape (n_columns + 1, n_groups), with total cross-products `cross` + BB'.

        B holds the group means times the square roots of the group weights. The means are taken
        about the overall means if `is_centered`, and about zero otherwise.
        """
        grand_mean_shift = (self.shift @ self.group_weights / self.total_weight)[:, None]
        return np.asarray(
            (self.shift - grand_mean_shift if is_centered else self.group_means)
            * self.group_weights**0.5
        )

    def total_cross(self, centred: bool = True) -> FloatArray:
        """Return the cross-products about the overall means if `centred`, else about zero.

        The shape is (n_columns + 1, n_columns + 1). The result may be `cross` itself, not a copy.
        """
        if centred and len(self.group_weights) == 1:
            return self.cross
        between_deviations = self.compute_between_deviations(centred)
        return np.asarray(self.cross + between_deviations @ between_deviations.T)

    def compute_column_norms(self) -> FloatArray:
        """Return the uncentered weighted norm of each variable, of shape (n_columns + 1,).

        These set the scale of the rounding errors.
        """
        return np.asarray(
            np.sqrt(
                np.abs(self.cross.diagonal()) + np.square(self.group_means).dot(self.group_weights)
            )
        )


def subtract_group_means(
    values: FloatArray, groups: CodedColumns, weights: FloatArray | None
) -> tuple[FloatArray, FloatArray]:
    """Center `values`, of shape (k, n_rows), within the indicator columns `groups`, in place.

    Returns the total weight of each group, of shape (n_groups,), and the weighted means, of shape
    (k, n_groups). The means of an empty group are zero.
    """
    group_weights = groups.sum_rows(weights)
    group_means = _divide_where_positive(groups.left_multiply(values, weights), group_weights)
    for column, means in zip(values, group_means, strict=True):
        column -= groups.matvec(means)
    return group_weights, group_means


def _divide_where_positive(numerator: FloatArray, denominator: FloatArray) -> FloatArray:
    return np.asarray(numerator / np.where(denominator > 0, denominator, 1.0))
