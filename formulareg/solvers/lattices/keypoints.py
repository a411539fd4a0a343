"""Keypoint placement for numeric terms, and the ordering of factor levels."""

from collections.abc import Sequence

import numpy as np

from formulareg.design.blocks import Block
from formulareg.design.term_columns import Term
from formulareg.runtime.arrays import Array
from formulareg.type_aliases import FloatArray, IndexArray

_MAX_KEYPOINTS, _MIN_KEYPOINTS = 40, 5  # bounds on the default number per term
_MAX_TOTAL_KEYPOINTS = 240
_ROWS_PER_KEYPOINT = 15
_COARSENING_FACTOR = 4
_TIE_DECIMALS = 9  # level statistics that agree to this many decimals are tied


def choose_keypoint_counts(term_count: int, row_count: int) -> tuple[int, int]:
    """Return the default coarse and fine numbers of keypoints per term."""
    fine_count = min(
        _MAX_KEYPOINTS, _MAX_TOTAL_KEYPOINTS // term_count, row_count // _ROWS_PER_KEYPOINT
    )
    return max(fine_count // _COARSENING_FACTOR, _MIN_KEYPOINTS), max(fine_count, _MIN_KEYPOINTS)


def compute_quantile_keypoints(
    x: FloatArray, weights: FloatArray | None, keypoint_count: int
) -> FloatArray:
    """Return at most `keypoint_count` increasing keypoints at weighted quantiles of `x`.

    If `x` has no more distinct values than that, they are the keypoints.
    """
    if len(unique_values := np.unique(x)) <= keypoint_count:
        return unique_values
    probabilities = np.linspace(0, 1, keypoint_count)
    keypoints = np.unique(np.quantile(x, probabilities, method="inverted_cdf", weights=weights))
    # If ties make at least half of the quantiles duplicates, use quantiles of the distinct values.
    return (
        keypoints
        if 2 * len(keypoints) > keypoint_count
        else np.unique(np.quantile(unique_values, probabilities))
    )


def decode_levels(block: Block, column_start: int, level_rows: FloatArray) -> IndexArray:
    """Return the level index of a factor in each row of `block`, of shape (n_rows,).

    The factor's columns begin at `column_start`. Each row is matched to the nearest of
    `level_rows`, of shape (n_levels, n_term_columns), so any contrast coding works.
    """
    columns = block.values[column_start : column_start + level_rows.shape[1]]
    similarities = columns.T @ level_rows.T - (level_rows**2).sum(axis=1) / 2
    return np.asarray(similarities.argmax(axis=1))


class LatticeInputs:
    """The terms of a model as one calibrator input each.

    Attributes
    ----------
    columns : list of ndarray of shape (n_rows,)
        The values of a numeric term, or the rank of each row's level for a factor.
    is_factor : list of bool
        Whether each term is a factor.
    """

    def __init__(self, terms: Sequence[Term], directions: IndexArray, block: Block) -> None:
        self._weights = block.weights
        self._level_rows = {
            axis: np.ascontiguousarray(term.encode_levels())
            for axis, term in enumerate(terms)
            if term.kind == "factor"
        }
        self.is_factor = [term.kind == "factor" for term in terms]
        self.columns: list[Array] = [
            decode_levels(block, term.columns.start, self._level_rows[axis])
            if axis in self._level_rows
            else block.values[term.columns.start]
            for axis, term in enumerate(terms)
        ]
        self._level_ranks = self._rank_levels(directions, block)
        for axis, ranks in self._level_ranks.items():
            self.columns[axis] = ranks[self.columns[axis]]

    def compute_keypoints(self, keypoint_count: int) -> list[Array]:
        """Return each term's keypoints: at most `keypoint_count` quantiles, or all level ranks."""
        return [
            np.arange(len(self._level_rows[axis]))
            if axis in self._level_rows
            else compute_quantile_keypoints(column, self._weights, keypoint_count)
            for axis, column in enumerate(self.columns)
        ]

    def to_design_keypoints(self, keypoints: Sequence[Array]) -> tuple[FloatArray, ...]:
        """Return `keypoints` with each factor's ranks replaced by the design rows of its levels."""
        return tuple(self._level_rows.get(axis, points) for axis, points in enumerate(keypoints))

    def to_level_order(self, calibrators: Sequence[FloatArray]) -> tuple[FloatArray, ...]:
        """Return `calibrators` with each factor's values permuted from rank to level order."""
        return tuple(
            values[self._level_ranks[axis]] if axis in self._level_ranks else values
            for axis, values in enumerate(calibrators)
        )

    def _rank_levels(self, directions: IndexArray, block: Block) -> dict[int, IndexArray]:
        """Rank the levels of each unconstrained factor by mean response; return the ranks by axis.

        The optimizer starts from calibrators that are linear in the ranks, and the starting point
        determines the local optimum. The order must therefore depend on the data, not the labels.
        """
        numeric_columns = list(self.columns)
        ranks: dict[int, IndexArray] = {}
        for axis, level_rows in self._level_rows.items():
            codes = self.columns[axis]
            level_means = _compute_level_means(block.y, codes, block.w, len(level_rows))
            numeric_columns[axis] = level_means[codes]
        for axis, level_rows in self._level_rows.items():
            if directions[axis]:  # a monotone factor keeps the order of its levels
                continue
            codes, level_count = self.columns[axis], len(level_rows)
            # Break ties by total weight, then by the level means of each term and of term * y.
            sort_keys = [_compute_level_means(block.y, codes, block.w, level_count)]
            sort_keys.append(
                np.round(np.bincount(codes, block.w, level_count) / block.w.sum(), _TIE_DECIMALS)
            )
            for column in numeric_columns:
                sort_keys += [
                    _compute_level_means(values, codes, block.w, level_count)
                    for values in (column, column * block.y)
                ]
            ranks[axis] = np.lexsort(sort_keys[::-1]).argsort()
        return ranks


def _compute_level_means(
    values: FloatArray, codes: IndexArray, weights: FloatArray, level_count: int
) -> FloatArray:
    """Return the weighted level means of centered, scaled `values`, of shape (n_levels,).

    They are rounded so that the order of summation cannot break a tie.
    """
    centered = values - np.average(values, weights=weights)
    scaled = centered / (np.abs(centered).max() or 1.0)
    level_weights = np.bincount(codes, weights, level_count)
    means = np.bincount(codes, weights * scaled, level_count) / np.where(
        level_weights > 0, level_weights, 1
    )
    return np.asarray(np.round(means, _TIE_DECIMALS))
