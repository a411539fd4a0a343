"""Cubic regression splines parameterized by their values at the knots, as in mgcv."""

from dataclasses import dataclass
from functools import cached_property
from typing import override

import numpy as np

from formulareg.data.columns import Column
from formulareg.design.transforms.accumulators import Transform
from formulareg.type_aliases import FloatArray


@dataclass(frozen=True, eq=False)
class CardinalSpline(Transform):
    """A basis of natural or cyclic cubic splines, each equal to 1 at one knot and 0 at the others.

    Outside the boundary knots, a natural spline is linear and a cyclic one is periodic. See Wood,
    Generalized Additive Models: An Introduction with R.

    Attributes
    ----------
    knots : ndarray of shape (n_knots,)
        Increasing, and including both boundary knots.
    is_cyclic : bool
        Whether the value and two derivatives match at the boundary knots.
    column_means : ndarray of shape (basis_size,) or None
        The training means of the basis functions. If given, the output is `basis_size` - 1 linear
        combinations of them that have mean zero.
    """

    knots: FloatArray
    is_cyclic: bool
    column_means: FloatArray | None = None

    @override
    def __call__(self, *columns: FloatArray) -> Column:
        values = self._centered_coefficients @ self.compute_interpolation_weights(columns[0])
        return Column("matrix", values, range(1, len(values) + 1))

    @cached_property
    def _centered_coefficients(self) -> FloatArray:
        if self.column_means is None:
            return self.knot_coefficients
        return np.asarray(compute_null_space(self.column_means[None]).T @ self.knot_coefficients)

    @property
    def basis_size(self) -> int:
        """The number of basis functions. In a cyclic spline, the first and last knots share one."""
        return len(self.knots) - self.is_cyclic

    @cached_property
    def _continuity_matrices(self) -> tuple[FloatArray, FloatArray]:
        """The matrices (B, D) such that B @ second_derivatives = D @ values at the knots.

        These equations make the first derivative continuous.
        """
        knot_spacings, basis_size = np.diff(self.knots), self.basis_size
        left_selector = np.eye(len(knot_spacings), basis_size)
        right_selector = np.roll(left_selector, 1, axis=1)
        first_differences = right_selector - left_selector
        curvature_matrix = (
            (2 * left_selector + right_selector).T * knot_spacings @ left_selector
            + (left_selector + 2 * right_selector).T * knot_spacings @ right_selector
        ) / 6
        difference_matrix = -first_differences.T / knot_spacings @ first_differences
        # A natural spline has zero second derivative at the boundary knots.
        return (
            (curvature_matrix, difference_matrix)
            if self.is_cyclic
            else (curvature_matrix[1:-1, 1:-1], difference_matrix[1:-1])
        )

    @cached_property
    def knot_coefficients(self) -> FloatArray:
        """The values, then second derivatives, at the knots: shape (basis_size, 2 * n_knots)."""
        values, curvatures = np.eye(self.basis_size), np.linalg.solve(*self._continuity_matrices)
        if self.is_cyclic:
            return np.vstack([values, values[0], curvatures, curvatures[0]]).T
        return np.vstack([values, np.pad(curvatures, ((1, 1), (0, 0)))]).T

    def compute_penalty_root(self) -> FloatArray:
        """Return R such that ||R @ values||^2 is the integrated squared second derivative.

        `values` holds the spline's values at the knots, with shape (basis_size,).
        """
        curvature_matrix, difference_matrix = self._continuity_matrices
        return np.linalg.solve(np.linalg.cholesky(curvature_matrix), difference_matrix)

    def compute_interpolation_weights(self, x: FloatArray) -> FloatArray:
        """Return W, of shape (2 * n_knots, n_rows), such that the basis is `knot_coefficients @ W`.

        Each column of W has at most four nonzeros, which weight the values and second derivatives
        at the two knots around that element of `x`.
        """
        knots, row_count = self.knots, len(x)
        if self.is_cyclic:
            x = knots[0] + (x - knots[0]) % (knots[-1] - knots[0])
        # With few knots, counting comparisons is several times faster than a binary search.
        interval_indices = (x > knots[1:-1, None]).sum(axis=0, dtype=np.int16).astype(np.intp)
        knot_spacings = np.diff(knots).take(interval_indices)
        relative_positions = (x - knots.take(interval_indices)) / knot_spacings
        linear_weights = np.array([1 - relative_positions, relative_positions])
        clipped_weights = linear_weights.clip(0, 1)
        # This is w**3 - w for a linear weight w in [0, 1], extended linearly outside.
        curvature_weights = (
            clipped_weights * clipped_weights * (3 * linear_weights - 2 * clipped_weights)
            - linear_weights
        ) * (knot_spacings * knot_spacings / 6)
        weights = np.zeros(2 * len(knots) * row_count)
        flat_indices = interval_indices * row_count + np.arange(row_count)
        for knot_offset, component in zip(
            (0, 1, len(knots), len(knots) + 1), (*linear_weights, *curvature_weights), strict=True
        ):
            weights[knot_offset * row_count :][flat_indices] = component
        return weights.reshape(-1, row_count) if row_count else np.zeros((2 * len(knots), 0))


def compute_null_space(constraints: FloatArray) -> FloatArray:
    """Return an orthonormal null-space basis, of shape (n, n - m), by QR decomposition.

    `constraints` has shape (m, n) and is assumed to have full row rank.
    """
    return np.asarray(np.linalg.qr(constraints.T, mode="complete").Q[:, len(constraints) :])
