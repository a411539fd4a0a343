"""The training data of a lattice, and the batched passes that the optimizer makes over it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from formulareg.design.column_blocks import compute_gram
from formulareg.runtime.threads import check_canceled
from formulareg.solvers.lattices.interpolation import KeypointPositions
from formulareg.solvers.lattices.table_basis import TableBasis
from formulareg.type_aliases import FloatArray, IndexArray

_BATCH_ROWS = 16_384  # small enough for a batch's columns to stay in the CPU cache


@dataclass(frozen=True, eq=False)
class LatticeLinearization:
    """The first-order expansion of the fit at one batch of rows.

    Both arrays are multiplied by the square roots of the normalized row weights.

    Attributes
    ----------
    gradient : ndarray of shape (n_terms, n_rows)
        The derivative of the fit along each axis of the table.
    residuals : ndarray of shape (n_rows,)
        The residuals of the standardized response.
    """

    gradient: FloatArray
    residuals: FloatArray


@dataclass(frozen=True, eq=False)
class _LatticeBatch:
    """A batch of rows. `y` is the standardized response times `sqrt_weights`."""

    positions: KeypointPositions
    sqrt_weights: FloatArray
    y: FloatArray


class LatticeTrainingData:
    """The rows of nonzero weight, in batches, with weights normalized to sum to 1.

    The response is standardized by its weighted `mean` and standard deviation `sd`.
    """

    def __init__(
        self, basis: TableBasis, positions: KeypointPositions, y: FloatArray, weights: FloatArray
    ) -> None:
        normalized_weights = weights / weights.sum()
        self.mean = float(y @ normalized_weights)
        self.sd = float(np.sqrt((y - self.mean) ** 2 @ normalized_weights)) or 1.0
        sqrt_weights = np.sqrt(normalized_weights)
        y = (y - self.mean) / self.sd * sqrt_weights
        self.total_sum_sq = float(y @ y)  # 1, unless the response is constant
        self._basis = basis
        self._batches = [
            _LatticeBatch(
                positions.take_rows(row_indices), sqrt_weights[row_indices], y[row_indices]
            )
            for row_indices in split_into_batches(np.flatnonzero(weights))
        ]

    def __iter__(self) -> Iterator[_LatticeBatch]:
        for batch in self._batches:
            check_canceled()
            yield batch

    def compute_coordinates(self, keypoint_values: FloatArray) -> list[FloatArray]:
        """Return the calibrated inputs of each batch, as arrays of shape (n_terms, n_rows)."""
        return [batch.positions.interpolate_values(keypoint_values) for batch in self]

    def compute_table_normal_equations(
        self, coordinates: Sequence[FloatArray]
    ) -> tuple[FloatArray, FloatArray]:
        """Return X'WX and X'Wy, where X is the table basis at each batch's `coordinates`.

        The shapes are (n_coefficients, n_coefficients) and (n_coefficients,).
        """
        coefficient_count = len(self._basis.degrees)
        gram, rhs = np.zeros((coefficient_count, coefficient_count)), np.zeros(coefficient_count)
        for batch, batch_coordinates in zip(self, coordinates, strict=True):
            columns = self._basis.evaluate_basis(batch_coordinates, batch.sqrt_weights)
            gram += compute_gram(columns)
            rhs += columns @ batch.y
        return gram, rhs

    def compute_linearizations(
        self, coordinates: Sequence[FloatArray], table: FloatArray
    ) -> list[LatticeLinearization]:
        """Return each batch's gradient and residuals for the coefficients `table`."""
        linearizations = []
        for batch, batch_coordinates in zip(self, coordinates, strict=True):
            columns = self._basis.evaluate_basis(batch_coordinates, batch.sqrt_weights)
            gradient = self._basis.compute_gradient(table, batch_coordinates, columns)
            linearizations.append(LatticeLinearization(gradient, batch.y - table @ columns))
        return linearizations

    def compute_additive_linearizations(self) -> list[LatticeLinearization]:
        """Return each batch's linearization for a table that sums its axes, at zero calibrators."""
        dimension_count = self._basis.dimension_count
        return [
            LatticeLinearization(np.tile(batch.sqrt_weights, (dimension_count, 1)), batch.y)
            for batch in self
        ]

    def compute_hat_moments(
        self, linearizations: Sequence[LatticeLinearization]
    ) -> tuple[FloatArray, FloatArray]:
        """Return the weighted means and covariance matrix of the Jacobian's columns.

        The Jacobian of the fit with respect to the keypoint values is the hat functions times the
        gradient. The shapes are (n_keypoints,) and (n_keypoints, n_keypoints).
        """
        means, gram = np.zeros(1), np.zeros(1)
        for batch, linearization in zip(self, linearizations, strict=True):
            means = means + batch.positions.compute_hat_sums(
                linearization.gradient * batch.sqrt_weights
            )
            gram = gram + batch.positions.compute_hat_gram(linearization.gradient)
        return means, gram - np.outer(means, means)

    def compute_hat_scores(self, linearizations: Sequence[LatticeLinearization]) -> FloatArray:
        """Return J'Wr, of shape (n_keypoints,), for the keypoint Jacobian J and residuals r."""
        pairs = zip(self, linearizations, strict=True)
        batch_scores = [
            batch.positions.compute_hat_sums(linearization.gradient * linearization.residuals)
            for batch, linearization in pairs
        ]
        return np.asarray(np.sum(batch_scores, axis=0))


def split_into_batches(row_indices: IndexArray) -> list[IndexArray]:
    """Split `row_indices` into nearly equal batches of at most `_BATCH_ROWS` rows."""
    return np.array_split(row_indices, len(row_indices) // _BATCH_ROWS + 1)
