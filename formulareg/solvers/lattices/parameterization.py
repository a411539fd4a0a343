"""The parameters, monotonicity constraints and penalties of a calibrated lattice.

A calibrator is a weighted sum of ramp functions, each of which increases from 0 to 1 between two
consecutive keypoints. The weights are its increments, and it is nondecreasing if none is negative.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg

from formulareg.runtime.arrays import Array
from formulareg.solvers.lattices.table_basis import TableBasis
from formulareg.type_aliases import FloatArray, IndexArray, MaskArray

_TORSION_WEIGHT = 0.01  # weight of the table's penalty, relative to the calibrators' curvature


@dataclass(frozen=True, eq=False)
class LatticeLayout:
    """The structure of a lattice, with the keypoints and ramps of all terms concatenated.

    Attributes
    ----------
    basis : TableBasis
        The basis of the lookup table, which has one axis per term.
    keypoints : list of ndarray
        The increasing keypoints of each term; for a factor, 0, ..., n_levels - 1.
    is_factor : list of bool
        Whether each term is a factor.
    directions : ndarray of shape (n_terms,)
        1 for increasing, -1 for decreasing, and 0 for unconstrained.
    """

    basis: TableBasis
    keypoints: list[Array]
    is_factor: list[bool]
    directions: IndexArray

    @cached_property
    def ramp_terms(self) -> IndexArray:
        """The term index of each ramp, of shape (n_ramps,)."""
        return np.repeat(
            np.arange(len(self.keypoints)), [len(keypoints) - 1 for keypoints in self.keypoints]
        )

    @cached_property
    def is_constrained(self) -> MaskArray:
        """A mask of the ramps whose increments must be nonnegative, of shape (n_ramps,)."""
        return np.asarray(self.directions[self.ramp_terms] != 0)

    @cached_property
    def keypoint_starts(self) -> IndexArray:
        """The index of each term's first keypoint, then the total count; shape (n_terms + 1,)."""
        return np.cumsum([0, *map(len, self.keypoints)])

    @cached_property
    def keypoint_terms(self) -> IndexArray:
        """The term index of each keypoint, of shape (n_keypoints,)."""
        return np.repeat(np.arange(len(self.keypoints)), np.diff(self.keypoint_starts))

    @cached_property
    def ramps(self) -> FloatArray:
        """The block-diagonal map from increments to values, of shape (n_keypoints, n_ramps)."""
        ramp_blocks = (
            np.tri(len(keypoints), len(keypoints) - 1, -1) for keypoints in self.keypoints
        )
        return np.asarray(linalg.block_diag(*ramp_blocks))

    def compute_keypoint_values(self, increments: FloatArray) -> FloatArray:
        """Return the calibrator values, of shape (n_keypoints,), starting at 0 in each term.

        This is `ramps @ increments`, but a cumulative sum stays monotone under rounding error.
        """
        padded_increments = np.insert(
            increments, self.keypoint_starts[:-1] - np.arange(len(self.keypoints)), 0
        )
        return np.concatenate(
            [
                term_increments.cumsum()
                for term_increments in np.split(padded_increments, self.keypoint_starts[1:-1])
            ]
        )

    @cached_property
    def linear_increments(self) -> FloatArray:
        """The increments of calibrators that are linear from 0 to 1, of shape (n_ramps,)."""
        return np.concatenate(
            [np.diff(keypoints) / (np.ptp(keypoints) or 1) for keypoints in self.keypoints]
        )

    @cached_property
    def roughness_matrix(self) -> FloatArray:
        """The calibrator penalty as a quadratic form in the increments; shape (n_ramps, n_ramps).

        A numeric term is penalized by the squared differences of consecutive slopes, scaled by the
        keypoint spacings. A factor is penalized by the variance of its levels' values.
        """
        blocks = []
        for keypoints, is_factor in zip(self.keypoints, self.is_factor, strict=True):
            spacings = np.diff(keypoints)
            if is_factor:
                ramps = np.tri(len(keypoints), len(spacings), -1)
                penalty_factor = (
                    (ramps - ramps.mean(axis=0)) * _TORSION_WEIGHT**0.5 / len(keypoints) ** 0.5
                )
            else:
                penalty_factor = (
                    np.diff(np.diag(1 / spacings), axis=0)
                    * np.sqrt(spacings[1:] * spacings[:-1])[:, None]
                    * (len(spacings) / 10) ** 1.5
                )
            blocks.append(penalty_factor.T @ penalty_factor)
        return np.asarray(linalg.block_diag(*blocks))

    @cached_property
    def torsion_penalties(self) -> FloatArray:
        """The weight of each squared table coefficient in the penalty; 0 up to degree 1."""
        return np.asarray(_TORSION_WEIGHT * np.maximum(self.basis.degrees - 1, 0) ** 2)

    @cached_property
    def monotonicity_constraints(self) -> list[tuple[int, FloatArray]]:
        """A pair (axis, A) for each monotone term, where the table must satisfy `A @ table >= 0`.

        A has shape (n_edges, n_coefficients).
        """
        return [
            (axis, sign * self.basis.compute_edge_differences(axis))
            for axis, sign in enumerate(self.directions)
            if sign
        ]

    @cached_property
    def constraint_matrix(self) -> FloatArray:
        """The stacked `monotonicity_constraints`, of shape (n_constraints, n_coefficients)."""
        return np.vstack(
            [
                np.zeros((0, len(self.basis.degrees))),
                *(constraints for _, constraints in self.monotonicity_constraints),
            ]
        )
