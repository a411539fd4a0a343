"""Linear interpolation between keypoints, and sums of hat functions over the rows.

The hat function of a keypoint is 1 there, and decreases linearly to 0 at the adjacent keypoints. At
most two hats per term are nonzero in a row, so the cost per row of their cross-products does not
depend on the number of keypoints.
"""

from dataclasses import dataclass
from itertools import pairwise, product
from typing import Self

import numpy as np

from formulareg.runtime.arrays import Array
from formulareg.solvers.lattices.parameterization import LatticeLayout
from formulareg.type_aliases import FloatArray, IndexArray


@dataclass(frozen=True, eq=False)
class KeypointPositions:
    """The position of each row between the keypoints of each term.

    Attributes
    ----------
    keypoint_starts : ndarray of shape (n_terms + 1,)
        The offsets of `LatticeLayout.keypoint_starts`.
    lower_indices : ndarray of shape (n_terms, n_rows)
        The last keypoint that does not exceed the value, as an index into all terms' keypoints.
    fractions : ndarray of shape (n_terms, n_rows)
        The relative distance from that keypoint to the next, in [0, 1).
    """

    keypoint_starts: IndexArray
    lower_indices: IndexArray
    fractions: FloatArray

    @classmethod
    def from_columns(cls, layout: LatticeLayout, columns: list[Array]) -> Self:
        """Locate `columns`, one per term, among the keypoints, clamping values to their range."""
        pairs = zip(columns, layout.keypoints, strict=True)
        fractional_indices = np.array(
            [np.interp(x, keypoints, np.arange(len(keypoints))) for x, keypoints in pairs]
        )
        lower_indices = fractional_indices.astype(np.intp)
        return cls(
            layout.keypoint_starts,
            lower_indices + layout.keypoint_starts[:-1, None],
            fractional_indices - lower_indices,
        )

    def take_rows(self, row_indices: IndexArray) -> Self:
        """Return a copy restricted to the data rows at `row_indices`."""
        return type(self)(
            self.keypoint_starts,
            self.lower_indices.take(row_indices, 1),
            self.fractions.take(row_indices, 1),
        )

    def interpolate_values(self, keypoint_values: FloatArray) -> FloatArray:
        """Interpolate `keypoint_values`, of shape (n_keypoints,), to shape (n_terms, n_rows)."""
        values = np.diff(keypoint_values, append=0).take(self.lower_indices)
        values *= self.fractions
        values += keypoint_values.take(self.lower_indices)
        return np.asarray(values)

    def compute_hat_gram(self, scales: FloatArray) -> FloatArray:
        """Return the Gram matrix of the scaled hat functions, of shape (n_keypoints, n_keypoints).

        `scales`, of shape (n_terms, n_rows), multiplies the hats of each term in each row.
        """
        keypoint_count, hats = self.keypoint_starts[-1], self._evaluate_hats(scales)
        # At the last keypoint the upper hat is zero but out of range, hence one row and column of
        # padding.
        gram = np.zeros((keypoint_count + 1, keypoint_count + 1))
        for term, (start, stop) in enumerate(pairwise(self.keypoint_starts)):
            flat_indices = (
                (self.lower_indices[term] - start) * keypoint_count + self.lower_indices[term:]
            ).ravel()
            for row_shift, column_shift in product((0, 1), repeat=2):
                weights = (hats[row_shift][term] * hats[column_shift][term:]).ravel()
                sums = np.bincount(flat_indices, weights, (stop - start) * keypoint_count)
                gram[
                    start + row_shift : stop + row_shift,
                    column_shift : keypoint_count + column_shift,
                ] += sums.reshape(-1, keypoint_count)
        gram = gram[:keypoint_count, :keypoint_count]
        return np.asarray(np.triu(gram) + np.triu(gram, 1).T)

    def compute_hat_sums(self, scales: FloatArray) -> FloatArray:
        """Return the sum over rows of each hat function times `scales`, of shape (n_keypoints,).

        `scales` has shape (n_terms, n_rows).
        """
        keypoint_count, lower_indices = self.keypoint_starts[-1], self.lower_indices.ravel()
        lower_sums, upper_sums = (
            np.bincount(lower_indices, hat.ravel(), keypoint_count)
            for hat in self._evaluate_hats(scales)
        )
        lower_sums[1:] += upper_sums[:-1]
        return lower_sums

    def _evaluate_hats(self, scales: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return `scales` times the lower and the upper hat, each of shape (n_terms, n_rows)."""
        upper_hats = scales * self.fractions
        return scales - upper_hats, upper_hats
