"""Cache-sized row blocks of the design matrix, and linear algebra on them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from formulareg.design.column_blocks import CodedColumns
from formulareg.design.sparse_terms import SparseColumns
from formulareg.runtime.arrays import Array
from formulareg.type_aliases import FloatArray, IndexArray


class RandomColumns(NamedTuple):
    """The rows of the random-effects design of one grouping factor.

    Attributes
    ----------
    codes : ndarray of shape (n_rows,)
        The level of each row, or -1 for a level that the training data lacks.
    values : ndarray of shape (n_effects, n_rows)
        The variables that the level's effects multiply: ones for an intercept.
    """

    codes: IndexArray
    values: FloatArray

    def matvec(self, effects: FloatArray) -> FloatArray:
        """Return Z b, of shape (..., n_rows), for `effects` b of shape (..., n_effects, n_levels).

        An unknown level has effects of zero.
        """
        products = np.einsum("...qn,qn->...n", effects.take(self.codes, axis=-1), self.values)
        return np.asarray(products * (self.codes >= 0))


class SlopeVariables(NamedTuple):
    """The variables that have a coefficient for each level of a fixed effect.

    `values` has shape (n_effects, n_rows). Its first row is ones if `has_intercept`.
    """

    values: FloatArray
    has_intercept: bool


@dataclass(eq=False)
class Block:
    """A block of rows of the encoded design matrix, with their response and weights.

    The task that receives a block owns it and may overwrite `values`. In the shapes below,
    n_columns counts the dense and sparse design columns and excludes the intercept. Without
    `sparse_columns`, n_dense_columns equals n_columns.

    Attributes
    ----------
    values : ndarray of shape (n_dense_columns + 1, n_rows)
        The dense design columns, stored as rows, followed by `y`.
    weights : ndarray of shape (n_rows,) or None
        The weight of each row, including the factors `counts` and `trials`. None if unweighted.
    absorbed_codes : ndarray of shape (n_rows,) or None
        The level codes of the absorbed factor, which has no dummy columns in `values`.
    offset : ndarray of shape (n_rows,) or None
        The sum of the model's offsets. None if it has none.
    start : int
        The number of used observations before this block, in a pass with `positions=True`.
    keys : dict of str to ndarray of shape (n_rows,)
        The codes of the settings that name a column, such as clusters and folds.
    level_proportions : ndarray of shape (n_levels,) or None
        The proportions of the absorbed factor's levels, for rows that average over them.
    counts : ndarray of shape (n_rows,) or None
        Frequency weights: the number of observations that each row represents.
    fixed_effect_codes : tuple of ndarray of shape (n_rows,)
        The level codes of each fixed effect, until the fixed effects are projected out.
    sparse_columns : SparseColumns or None
        The design columns that `values` omits, in a pass with `use_sparse=True`.
    raw_response : ndarray of shape (n_rows,) or None
        The observed response, when `y` holds something else, such as a working response.
    trials : ndarray of shape (n_rows,) or None
        The number of trials of a binomial response.
    accumulator : object
        Mergeable statistics of the rows, recorded by the step that transformed `values`.
    random_columns : tuple of RandomColumns
        The design of each of `ModelSpec.random_factors`.
    slope_variables : tuple of SlopeVariables or None
        An entry for each fixed effect, None for a plain one. Empty if all are plain.
    """

    values: FloatArray
    weights: FloatArray | None = None
    absorbed_codes: IndexArray | None = None
    offset: FloatArray | None = None
    start: int = 0
    keys: dict[str, Array] = field(default_factory=dict)
    level_proportions: FloatArray | None = None
    counts: IndexArray | None = None
    fixed_effect_codes: tuple[IndexArray, ...] = ()
    sparse_columns: SparseColumns | None = None
    raw_response: FloatArray | None = None
    trials: FloatArray | None = None
    accumulator: Any = None
    random_columns: tuple[RandomColumns, ...] = ()
    slope_variables: tuple[SlopeVariables | None, ...] = ()

    def __len__(self) -> int:
        return int(self.values.shape[1])

    @property
    def observation_count(self) -> int:
        """The sum of the frequency weights, or the number of rows if there are none."""
        return self.values.shape[1] if self.counts is None else int(self.counts.sum())

    @property
    def observation_weights(self) -> FloatArray | None:
        """The weight per observation, `weights / counts`, of shape (n_rows,), or None."""
        if self.weights is None or self.counts is None:
            return self.weights
        return np.asarray(self.weights / self.counts)

    @property
    def x(self) -> FloatArray:
        """A view of the dense design columns, of shape (n_rows, n_dense_columns); no intercept."""
        return self.values[:-1].T

    @property
    def y(self) -> FloatArray:
        """A view of the regression target, of shape (n_rows,): the response minus any offset."""
        return np.asarray(self.values[-1])

    @property
    def response(self) -> FloatArray:
        """The observed response, with no offset subtracted, of shape (n_rows,)."""
        return self.add_offset(self.y) if self.raw_response is None else self.raw_response

    @property
    def dense_indices(self) -> IndexArray:
        """The index of each row of `values` among all design columns followed by the response."""
        sparse = self.sparse_columns
        sparse_indices = np.zeros(0, int) if sparse is None else sparse.column_indices
        return np.delete(np.arange(len(self.values) + len(sparse_indices)), sparse_indices)

    @property
    def is_finite(self) -> bool:
        """Whether the sum of squares of all dense and sparse values is finite."""
        flat_values = self.values.ravel()
        sparse = self.sparse_columns
        sparse_sum_sq = 0.0 if sparse is None else sparse.matrix.data @ sparse.matrix.data
        random_sum = sum(columns.values.sum() for columns in self.random_columns)
        slope_sum_sq = sum((item.values**2).sum() for item in self.slope_variables if item)
        return math.isfinite(
            flat_values.dot(flat_values) + sparse_sum_sq + random_sum + slope_sum_sq
        )

    def find_finite_rows(self) -> IndexArray:
        """Return the indices of the rows in which every value that `is_finite` sums is finite."""
        arrays = [self.values, *(columns.values for columns in self.random_columns)]
        arrays += [item.values for item in self.slope_variables if item]
        if self.sparse_columns is not None:
            arrays.append(self.sparse_columns.matrix.sum(axis=1)[None])
        return np.flatnonzero(np.isfinite(np.vstack(arrays)).all(axis=0))

    def build_fixed_effect_columns(self, level_counts: Sequence[int]) -> list[CodedColumns]:
        """Return the indicator columns of each fixed effect, given its number of levels."""
        return list(map(CodedColumns, self.fixed_effect_codes, level_counts, strict=True))

    def matvec(self, coefficients: FloatArray) -> FloatArray:
        """Return `X @ coefficients`, of shape (n_rows,), where X includes any sparse columns."""
        if (sparse := self.sparse_columns) is None:
            return np.asarray(self.x @ coefficients)
        dense_product = self.x @ coefficients[self.dense_indices[:-1]]
        return np.asarray(dense_product + sparse.matvec(coefficients[sparse.column_indices]))

    def left_multiply(self, vectors: FloatArray) -> FloatArray:
        """Return `vectors @ X`, where X includes any sparse columns.

        `vectors` has shape (n_vectors, n_rows), and the result (n_vectors, n_columns).
        """
        if (sparse := self.sparse_columns) is None:
            return np.asarray(vectors @ self.x)
        products = np.empty((len(vectors), len(self.values) - 1 + len(sparse.column_indices)))
        products[:, self.dense_indices[:-1]] = vectors @ self.x
        products[:, sparse.column_indices] = sparse.left_multiply(vectors)
        return products

    def compute_quadratic_forms(self, matrix: FloatArray, center: FloatArray) -> FloatArray:
        """Return `(x_i - center) @ matrix @ (x_i - center)` for each design row x_i.

        `matrix` is symmetric, of shape (n_columns, n_columns), and `center` has shape
        (n_columns,). The result has shape (n_rows,).
        """
        dense_indices = self.dense_indices[:-1]
        x = self.x - center[dense_indices]
        quadratic_forms = np.einsum("ij,ij->i", x @ matrix[np.ix_(dense_indices, dense_indices)], x)
        if (sparse := self.sparse_columns) is not None:
            # The form is expanded, because centering the sparse columns would make them dense.
            mixed_submatrix = matrix[np.ix_(sparse.column_indices, dense_indices)]
            sparse_submatrix = matrix[np.ix_(sparse.column_indices, sparse.column_indices)]
            sparse_center = center[sparse.column_indices]
            quadratic_forms += 2 * np.einsum(
                "ij,ij->i", sparse.matvec(mixed_submatrix) - sparse_center @ mixed_submatrix, x
            )
            quadratic_forms += (
                sparse.compute_quadratic_forms(sparse_submatrix)
                - 2 * sparse.matvec(sparse_submatrix @ sparse_center)
                + sparse_center @ sparse_submatrix @ sparse_center
            )
        return np.asarray(quadratic_forms)

    def replace_with_combinations(
        self, origin: FloatArray, column_indices: IndexArray, combinations: FloatArray
    ) -> Block:
        """Replace the columns at `column_indices` with `([X, y] - origin) @ combinations`.

        `origin` has shape (n_columns + 1,), and `combinations` has shape
        (n_columns + 1, len(column_indices)). The other dense columns and `y` are also shifted by
        `origin`; columns that stay sparse are not. A replaced sparse column becomes dense.

        Modifies `values` in place, so use only the returned block afterward.
        """
        dense_indices = self.dense_indices
        self.values -= origin[dense_indices, None]
        combined_values = combinations[dense_indices].T @ self.values
        if (sparse := self.sparse_columns) is None:
            self.values[column_indices] = combined_values
            return self
        sparse_combinations = combinations[sparse.column_indices]
        combined_values += (
            sparse.matvec(sparse_combinations) - origin[sparse.column_indices] @ sparse_combinations
        ).T
        new_dense_indices = np.union1d(dense_indices, column_indices)
        is_still_sparse = ~np.isin(sparse.column_indices, column_indices)
        values = np.empty((len(new_dense_indices), len(self)))
        values[np.searchsorted(new_dense_indices, dense_indices)] = self.values
        values[np.searchsorted(new_dense_indices, column_indices)] = combined_values
        return replace(
            self,
            values=values,
            sparse_columns=SparseColumns(
                sparse.matrix[:, is_still_sparse], sparse.column_indices[is_still_sparse]
            ),
        )

    def sum_observations(self, values: Array) -> Any:
        """Sum `values`, of shape (..., n_rows), over its last axis with the frequency weights.

        The result is a scalar if `values` is a vector, and otherwise an array.
        """
        return values.sum(axis=-1) if self.counts is None else values @ self.counts

    def add_offset(self, values: FloatArray) -> FloatArray:
        """Return `values + offset`, of shape (n_rows,), or `values` itself without an offset."""
        return values if self.offset is None else values + self.offset

    @property
    def w(self) -> FloatArray:
        """The weights, of shape (n_rows,); ones if the fit is unweighted."""
        return np.ones(self.values.shape[1]) if self.weights is None else self.weights

    def take_rows(self, row_indices: IndexArray) -> Block:
        """Return a copy of the rows at `row_indices`, with `start` and `accumulator` reset."""

        def take_optional(array: Array | None) -> Array | None:
            return None if array is None else array.take(row_indices)

        return Block(
            self.values.take(row_indices, axis=1),
            take_optional(self.weights),
            take_optional(self.absorbed_codes),
            take_optional(self.offset),
            keys={name: codes.take(row_indices) for name, codes in self.keys.items()},
            level_proportions=self.level_proportions,
            counts=take_optional(self.counts),
            fixed_effect_codes=tuple(codes.take(row_indices) for codes in self.fixed_effect_codes),
            sparse_columns=self.sparse_columns and self.sparse_columns.take_rows(row_indices),
            raw_response=take_optional(self.raw_response),
            trials=take_optional(self.trials),
            random_columns=tuple(
                RandomColumns(codes.take(row_indices), values.take(row_indices, axis=1))
                for codes, values in self.random_columns
            ),
            slope_variables=tuple(
                item and item._replace(values=item.values.take(row_indices, axis=1))
                for item in self.slope_variables
            ),
        )

    @classmethod
    def from_blocks(cls, blocks: Sequence[Block]) -> Block:
        """Concatenate the rows of `blocks`, which must come from one pass over the data.

        A single block is returned as is. Otherwise `start` and `accumulator` take their defaults.
        """
        if len(blocks) == 1:
            return blocks[0]

        def concatenate_field(name: str) -> Any:
            arrays = [getattr(block, name) for block in blocks]
            return None if arrays[0] is None else np.concatenate(arrays, axis=-1)

        keys = {
            key: np.concatenate([block.keys[key] for block in blocks]) for key in blocks[0].keys
        }
        field_names = (
            "values",
            "weights",
            "absorbed_codes",
            "offset",
            "counts",
            "raw_response",
            "trials",
        )
        fixed_effect_codes = tuple(
            map(np.concatenate, zip(*(block.fixed_effect_codes for block in blocks), strict=True))
        )
        sparse_parts = [block.sparse_columns for block in blocks if block.sparse_columns]
        random_columns = tuple(
            RandomColumns(*(np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True)))
            for parts in zip(*(block.random_columns for block in blocks), strict=True)
        )
        slope_variables = tuple(
            parts[0] and parts[0]._replace(values=np.hstack([part.values for part in parts]))
            for parts in zip(*(block.slope_variables for block in blocks), strict=True)
        )
        return cls(
            keys=keys,
            slope_variables=slope_variables,
            random_columns=random_columns,
            level_proportions=blocks[0].level_proportions,
            sparse_columns=SparseColumns.from_parts(sparse_parts) if sparse_parts else None,
            fixed_effect_codes=fixed_effect_codes,
            **{name: concatenate_field(name) for name in field_names},
        )

    def with_counts(self, counts: IndexArray) -> Block:
        """Return a copy with the frequency weights `counts`, without the rows where they are 0.

        `counts` has shape (n_rows,). The weight per observation does not change.
        """
        row_indices = np.flatnonzero(counts)
        block = self.take_rows(row_indices)
        observation_weights = block.observation_weights
        weights = counts[row_indices].astype(float)
        if observation_weights is not None:
            weights *= observation_weights
        return replace(block, weights=weights, counts=counts[row_indices])

    def expand_counts(self) -> Block:
        """Return a block with one row per observation, by repeating each row `counts` times."""
        if self.counts is None:
            return self
        uncounted_block = replace(self, weights=self.observation_weights, counts=None)
        return replace(
            uncounted_block.take_rows(np.repeat(np.arange(len(self)), self.counts)),
            start=self.start,
        )
