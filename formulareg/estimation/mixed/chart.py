"""Local coordinates for the covariance matrices of the random effects.

Around a given point, each block of correlated effects is Lambda = U L, where U holds its
eigenvectors and the lower triangular L starts at the roots of its eigenvalues, largest first. The
coordinates are changes to L. They have no bounds, and a singular covariance is an ordinary
stationary point in them. Choosing U anew at each iterate keeps them well conditioned.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import linalg

from formulareg.type_aliases import FloatArray

type Loadings = Sequence[FloatArray]

# Standard deviations, in units of the standard error of one level's effect, that are the smallest
# for which derivatives are computed, and the largest that is reported as zero.
_MIN_DEVIATION, _MAX_ZERO_DEVIATION = 1e-6, 1e-3


@dataclass(frozen=True)
class FactorStructure:
    """The form of one factor's covariance.

    Attributes
    ----------
    blocks : tuple of slice
        The ranges of correlated effects.
    unit : float
        The typical standard error of one level's effect, relative to the residual deviation.
    level_count : int
        The number of levels that have rows.
    """

    blocks: tuple[slice, ...]
    unit: float
    level_count: int

    def rotate_loading(self, loading: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return U and the diagonal of L for `loading`, of shapes (n, n) and (n,)."""
        basis, deviations = np.eye(len(loading)), np.abs(loading.diagonal())
        for block in self.blocks:
            if block.stop - block.start > 1:
                basis[block, block], deviations[block], _ = np.linalg.svd(loading[block, block])
        return basis, deviations

    def round_to_boundary(self, loading: FloatArray) -> FloatArray:
        """Return `loading`, with zero columns for the directions of negligible variance."""
        basis, deviations = self.rotate_loading(loading)
        return np.asarray(basis * deviations * (deviations > _MAX_ZERO_DEVIATION * self.unit))


@dataclass(frozen=True, eq=False)
class Chart:
    """The coordinates around one point, scaled so that 1 is a large change.

    Attributes
    ----------
    origin : sequence of ndarray of shape (n_effects, n_effects)
        The loadings of each factor at zero, which are invertible.
    directions : sequence of ndarray of shape (n_coordinates, n_effects, n_effects)
        For each factor, the derivative of its loadings in each of its coordinates.
    max_steps : ndarray of shape (n_all_coordinates,)
        The largest change to trust in each coordinate.
    """

    origin: Loadings
    directions: Sequence[FloatArray]
    max_steps: FloatArray

    @classmethod
    def from_loadings(cls, structures: Sequence[FactorStructure], loadings: Loadings) -> Chart:
        """Return the chart around the covariances that `loadings` give."""
        origin, directions, max_steps = [], [], []
        for structure, loading in zip(structures, loadings, strict=True):
            basis, deviations = structure.rotate_loading(loading)
            scales = np.hypot(deviations, structure.unit)
            rows, columns = _list_lower_elements(structure.blocks)
            derivatives = np.zeros((len(rows), *loading.shape))
            derivatives[np.arange(len(rows)), :, columns] = (basis * scales).T[rows]
            origin.append(basis * np.maximum(deviations, _MIN_DEVIATION * structure.unit))
            directions.append(derivatives)
            max_steps.append(scales[columns] / scales[rows])
        return cls(origin, directions, np.concatenate(max_steps))

    def __len__(self) -> int:
        return len(self.max_steps)

    def compute_loadings(self, coordinates: FloatArray) -> Loadings:
        """Return the loadings at `coordinates`, of shape (len(self),)."""
        loadings, start = [], 0
        for origin, directions in zip(self.origin, self.directions, strict=True):
            factor_coordinates = coordinates[start : start + len(directions)]
            loadings.append(origin + np.einsum("k,kij->ij", factor_coordinates, directions))
            start += len(directions)
        return loadings

    def compute_covariance_derivatives(self) -> list[FloatArray]:
        """Return the derivatives of each factor's Psi at the origin, shaped as `directions`."""
        halves = (
            directions @ origin.T
            for origin, directions in zip(self.origin, self.directions, strict=True)
        )
        return [half + half.transpose(0, 2, 1) for half in halves]

    def differentiate_covariances(self, steps: FloatArray) -> list[FloatArray]:
        """Return the derivatives of each factor's Psi along `steps`, of shape (k, len(self))."""
        derivatives = self.compute_covariance_derivatives()
        factor_steps = np.split(steps, np.cumsum(list(map(len, derivatives)))[:-1], axis=1)
        return [np.tensordot(*pair, 1) for pair in zip(factor_steps, derivatives, strict=True)]

    def convert_gradient(self, gradients: Sequence[FloatArray], loadings: Loadings) -> FloatArray:
        """Return the gradient in the coordinates, from `gradients` in each Psi at `loadings`."""
        return np.concatenate(
            [
                2 * np.einsum("kij,ij->k", directions, gradient @ loading)
                for directions, gradient, loading in zip(
                    self.directions, gradients, loadings, strict=True
                )
            ]
        )

    def compute_curvature(self, gradients: Sequence[FloatArray]) -> FloatArray:
        """Return the part of the Hessian that arises because Psi is quadratic in the coordinates."""
        blocks = [
            2 * np.einsum("aij,bij->ab", directions, gradient @ directions)
            for directions, gradient in zip(self.directions, gradients, strict=True)
        ]
        return blocks[0] if len(blocks) == 1 else np.asarray(linalg.block_diag(*blocks))


@cache
def _list_lower_elements(blocks: tuple[slice, ...]) -> tuple[list[int], list[int]]:
    """Return the rows and the columns of the lower triangles of the diagonal `blocks`."""
    elements = [
        (row, column)
        for block in blocks
        for row in range(block.start, block.stop)
        for column in range(block.start, row + 1)
    ]
    return [row for row, _ in elements], [column for _, column in elements]


def is_singular_loading(loading: FloatArray) -> bool:
    """Return whether the covariance factor `loading`, rounded to the boundary, has a zero column."""
    return not loading.any(axis=0).all()
