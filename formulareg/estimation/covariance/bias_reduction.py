"""The bias-reduced cluster-robust covariance, CR2 (Bell and McCaffrey, 2002).

Cluster g's residuals are multiplied by A_g, the inverse square root of their covariance B_g under a
working model. For a basis U with U'WU = I and V = WU, the hat matrix is H = UV', and B_g is a
diagonal block of (I - H)(I - H)'. That has the form I + F_g J F_g' for a few columns F and signs J.
Rotating a cluster's rows changes no result, so they are first compressed to one for each column.

The working model of least squares has errors of equal variance whatever the weights, as in R's
estimatr. That of another family has the family's variance, so the rows are scaled and U = V.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from scipy import linalg
lazy from scipy.sparse import csr_array

from formulareg.advice import format_option_advice
from formulareg.design.blocks import Block
from formulareg.errors import NotAvailableError
from formulareg.estimation.covariance.cluster_basis import (
    MAX_DUMMY_COLUMNS,
    ClusterBasis,
    iter_chunks,
)
from formulareg.estimation.covariance.cluster_df import ClusterDegreesOfFreedom, MomentStack
from formulareg.estimation.covariance.cluster_rows import ClusterRows
from formulareg.estimation.covariance_matrix import Covariance, build_cluster_covariance
from formulareg.estimation.limits import MAX_ELEMENTS
from formulareg.runtime.merging import TieredMerger, merge_all
from formulareg.runtime.progress import track_progress
from formulareg.type_aliases import FloatArray, MaskArray

if TYPE_CHECKING:
    from formulareg.design.design import Design

# Eigenvalues of B_g below this are zero, and A_g is a pseudoinverse there.
_NULL_EIGENVALUE_TOLERANCE = 1e-11
# A cluster with a nonzero eigenvalue below this is dominant: see `ClusterDegreesOfFreedom`.
_DOMINANT_EIGENVALUE = 0.01
_MAX_STORED_ELEMENTS = 2**26


@dataclass(frozen=True, eq=False)
class BiasReduction:
    """Computes CR2: merge `compress_block` over the working blocks, and pass it to `estimate`.

    Attributes
    ----------
    design : Design
        The rows.
    basis : ClusterBasis
        The basis U.
    level_values : sequence of ndarray of shape (n_levels, k)
        As in `LinearizedScores`.
    """

    design: Design
    basis: ClusterBasis
    level_values: Sequence[FloatArray] = ()

    def __post_init__(self) -> None:
        advice = f"Use {format_option_advice(cov_type='cluster')}"
        if self._local_count > MAX_DUMMY_COLUMNS // 2:
            raise NotAvailableError(
                "With weights that vary within the levels of a factor, CR2 supports at most "
                f"{MAX_DUMMY_COLUMNS // 2:,} levels in a cluster, and this model has "
                f"{self._local_count:,}. {advice}."
            )
        basis, width = self.basis, self._width
        coupling_size = (1 + self._is_weighted) * basis.column_count * basis.parameter_count
        if (
            min(basis.cluster_count, coupling_size) * coupling_size > _MAX_STORED_ELEMENTS
            or min(self.design.rows.row_count, basis.cluster_count * width) * width > MAX_ELEMENTS
        ):
            raise NotAvailableError(
                f"CR2 needs too much memory for {basis.column_count:,} columns in "
                f"{basis.cluster_count:,} clusters. {advice}, or write large factors after a |."
            )

    @property
    def _is_weighted(self) -> bool:
        """Whether V differs from U."""
        return self.design.rows.weights is not None and self.basis.fit.family.is_gaussian_identity

    @cached_property
    def _local_count(self) -> int:
        """The number of columns for the nested factors.

        They affect A_g V_g only if their projection is oblique, so otherwise they need none.
        """
        factors = self.basis.nested_factors
        if not self._is_weighted or all(factor.has_constant_weights for factor in factors):
            return 0
        return sum(
            (int(factor.local_indices.max()) + 1) * factor.effect_count for factor in factors
        )

    @property
    def _extra_count(self) -> int:
        return int(self.level_values[0].shape[1]) if self.level_values else 0

    @property
    def _width(self) -> int:
        column_count = self.basis.column_count + self._extra_count + self._local_count
        return (1 + self._is_weighted) * column_count + 1

    def compress_block(self, block: Block) -> TieredMerger[ClusterRows]:
        """Return the rows of a working `block` by cluster.

        Their columns are U, the regressors of `level_values` and the nested dummy variables; the
        same times the weights, if V differs from U; and the residuals.
        """
        return merge_all(map(self._compress_chunk, iter_chunks(block, self._width)))

    def _compress_chunk(self, block: Block) -> TieredMerger[ClusterRows]:
        basis_columns, residuals = self.basis.build_columns(block)
        columns = [basis_columns]
        if self.level_values and (effects := self.basis.fit.absorbed_effects):
            pairs = zip(self.level_values, effects.build_columns(block), strict=True)
            columns.append(np.transpose(sum(factor.matvec(values) for values, factor in pairs)))
        if self._local_count:
            columns += self.basis.build_local_dummies(block)
        if self._is_weighted and (weights := block.observation_weights) is not None:
            columns += [part * weights for part in columns]
        values = np.vstack([*columns, residuals])
        if (multipliers := block.counts if self._is_weighted else block.weights) is not None:
            values *= np.sqrt(multipliers)
        rows = ClusterRows(block.keys["cluster"], np.ascontiguousarray(values.T))
        return TieredMerger(ClusterRows.merge, (rows.compress(),))

    def _split_columns(self, values: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the unweighted and the weighted columns of the last axis of `values`."""
        if not self._is_weighted:
            return values[..., :-1], values[..., :-1]
        return values[..., : self._width // 2], values[..., self._width // 2 : -1]

    def estimate(
        self, merger: TieredMerger[ClusterRows]
    ) -> tuple[Covariance, ClusterDegreesOfFreedom]:
        """Return the covariance and its degrees of freedom from the merged `compress_block`."""
        basis, rows = self.basis, merger.merge_tiers().compress(row_ratio=1)
        factor_map, signs, target_map = self._build_column_maps(rows)
        target_count = target_map.shape[1]
        scores = np.zeros((basis.cluster_count, target_count))
        expected_covariance = np.zeros((target_count, target_count))
        diagonal_blocks = MomentStack(basis.cluster_count, expected_covariance.shape)
        excess_blocks = MomentStack(basis.cluster_count, expected_covariance.shape)
        couplings = MomentStack(basis.cluster_count, (len(signs), target_count))
        dominant_couplings = []
        with track_progress("Adjusting clusters", basis.cluster_count) as advance:
            for clusters, batch in rows.iter_batches(min_row_count=target_count):
                factors = batch @ factor_map
                adjusted, diagonal, is_dominant = self._adjust_targets(
                    batch, factors * signs @ factors.mT, batch @ target_map
                )
                scores[clusters] = np.vecmat(batch[..., -1], adjusted)
                expected_covariance += diagonal.sum(axis=0)
                diagonal_blocks.append(diagonal)
                coupling = factors.mT @ adjusted
                dominant_couplings.append(coupling[is_dominant])
                couplings.append(coupling := coupling[~is_dominant])
                excess_blocks.append(coupling.mT * signs @ coupling)
                advance(len(clusters))
        return self._build_covariance(scores), ClusterDegreesOfFreedom(
            basis.mean_map,
            expected_covariance,
            diagonal_blocks.to_array(),
            np.concatenate([*dominant_couplings, couplings.to_array()]),
            signs,
            sum(map(len, dominant_couplings)),
            excess_blocks.to_array(),
        )

    def _build_column_maps(self, rows: ClusterRows) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the map from the columns of `rows` to F, the signs J, and the map to the targets.

        The targets are the columns whose products with the errors are the errors of the parameters.
        """
        count = self.basis.column_count
        plain, weighted = self._split_columns(np.eye(self._width))
        targets = np.hstack(
            [weighted[:, : self.basis.parameter_count], weighted[:, count:][:, : self._extra_count]]
        )
        if not self._is_weighted:
            return plain[:, :count], -np.ones(count), targets
        # With V'V = R'R, UV'VU' - UV' - VU' is (UR' - Q)(UR' - Q)' - QQ' for Q = V / R.
        root = np.linalg.qr(self._split_columns(rows.values)[1][:, :count], mode="r")
        orthonormal = weighted[:, :count] @ linalg.solve_triangular(root, np.eye(count))
        factor_map = np.hstack([plain[:, :count] @ root.T - orthonormal, orthonormal])
        return factor_map, np.repeat([1.0, -1.0], count), targets

    def _adjust_targets(
        self, batch: FloatArray, low_rank_part: FloatArray, targets: FloatArray
    ) -> tuple[FloatArray, FloatArray, MaskArray]:
        """Return A_g times the `targets`, P_gg and whether it is dominant, for each cluster g.

        `batch` is from `ClusterRows.iter_batches`, and `low_rank_part` has each F_g J F_g'.
        """
        identity = np.eye(batch.shape[1])
        covariances, annihilator = identity + low_rank_part, None
        if self._local_count:
            plain, weighted = (
                part[..., -self._local_count :] for part in self._split_columns(batch)
            )
            inverse = np.linalg.pinv(weighted.mT @ plain, rtol=1e-10, hermitian=True)
            annihilator = identity - plain @ inverse @ weighted.mT
            covariances = annihilator @ covariances @ annihilator.mT
        eigenvalues, eigenvectors = np.linalg.eigh(covariances)
        is_kept = eigenvalues > _NULL_EIGENVALUE_TOLERANCE * eigenvalues[:, -1:].clip(1)
        rotated = eigenvectors.mT @ targets * is_kept[..., None]
        adjusted = eigenvectors @ (rotated / np.sqrt(np.where(is_kept, eigenvalues, 1))[..., None])
        return (
            adjusted if annihilator is None else annihilator.mT @ adjusted,
            rotated.mT @ rotated,
            (is_kept & (eigenvalues < _DOMINANT_EIGENVALUE)).any(axis=1),
        )

    def _build_covariance(self, scores: FloatArray) -> Covariance:
        """Return the sum of the outer products of `scores`, of shape (n_clusters, n_targets)."""
        mean_map = self.basis.mean_map
        mean_scores, slope_scores = np.split(scores, [self.basis.group_count], axis=1)
        if len(mean_map) == 1:
            return build_cluster_covariance(mean_scores @ mean_map.T, slope_scores.T)
        mean_sums = csr_array(mean_scores) @ csr_array(mean_map.T)
        return build_cluster_covariance(mean_sums, slope_scores.T)
