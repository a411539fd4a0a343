"""Combinations of slopes that, given the fixed effects, are identified by a single cluster.

An example is a treatment applied in one state only. Outside that cluster the combination is
collinear with the fixed effects, so its cluster scores are zero and cannot estimate its variance.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from formulareg.design.blocks import Block
from formulareg.design.column_blocks import compute_gram
from formulareg.estimation.covariance_matrix import Covariance
from formulareg.estimation.fixed_effects.projection import AbsorbedEffects
from formulareg.estimation.least_squares.solution import LeastSquaresSolution
from formulareg.type_aliases import FloatArray, IndexArray, MaskArray

if TYPE_CHECKING:
    from formulareg.estimation.problem import Problem

# A candidate cluster must exceed this leverage along some combination of the whitened columns.
_MIN_LEVERAGE = 0.05
# Above this fraction of the total weight, a candidate's leverage need not be disproportionate.
_LARGE_CLUSTER_FRACTION = 0.2
_NULL_EIGENVALUE_TOLERANCE = 1e-10


def find_cluster_directions(
    problem: Problem, fit: LeastSquaresSolution, cluster_key: str, cluster_leverages: FloatArray
) -> list[Covariance]:
    """Return a unit-variance covariance for each cluster that alone identifies some combination.

    Each covariance is the projection onto those combinations of the whitened slopes. `problem` is
    linearized at `fit`, and `cluster_key` names the cluster codes in `Block.keys`.
    `cluster_leverages`, of shape (n_clusters,), has each cluster's sum of leverages after the
    fixed effects are projected out.
    """
    if not len(candidates := np.flatnonzero(cluster_leverages > _MIN_LEVERAGE)):
        return []
    cluster_sums = problem.reduce_unprojected(
        partial(_sum_by_cluster, fit, cluster_key, candidates), keys=[cluster_key]
    )
    candidates = np.array(
        [
            cluster
            for cluster, (gram, weight) in sorted(cluster_sums.items())
            if _is_concentrated(np.linalg.eigvalsh(gram)[-1], weight / fit.moments.total_weight)
        ],
        int,
    )
    return [
        Covariance.from_independent_means(np.zeros(1), np.zeros((1, len(basis))), basis @ basis.T)
        for basis in _bisect_clusters(
            partial(_find_null_space, problem, fit, cluster_key), candidates
        )
    ]


def _is_concentrated(max_leverage: float, weight_fraction: float) -> bool:
    is_unusual = max_leverage > 2 * weight_fraction or weight_fraction > _LARGE_CLUSTER_FRACTION
    return is_unusual and max_leverage > _MIN_LEVERAGE


def _bisect_clusters(
    find_null_space: Callable[[IndexArray], FloatArray], clusters: IndexArray
) -> Iterator[FloatArray]:
    """Yield each nonempty null space that results from omitting one of `clusters`.

    Omitting more rows can only enlarge the null space, so one test can rule out many clusters.
    """
    if not len(clusters) or not (basis := find_null_space(clusters)).size:
        return
    if len(clusters) == 1:
        yield basis
        return
    for half in np.array_split(clusters, 2):
        yield from _bisect_clusters(find_null_space, half)


def _find_null_space(
    problem: Problem, fit: LeastSquaresSolution, cluster_key: str, clusters: IndexArray
) -> FloatArray:
    """Return the whitened combinations that the fixed effects span once `clusters` are omitted.

    The result is an orthonormal basis, of shape (n_kept_dense, nullity).
    """
    assert fit.absorbed_effects is not None
    rank = fit.inverse_cholesky.shape[1]
    remaining_problem = problem.filter_rows(partial(_is_outside_clusters, cluster_key, clusters))
    reduce = partial(
        remaining_problem.with_transform(partial(_whiten_block, fit)).reduce_unprojected,
        keys=[cluster_key],
    )
    if remaining_problem.reduce_unprojected(len, keys=[cluster_key]) is None:  # no rows remain
        return np.eye(rank)
    level_counts = list(map(len, fit.absorbed_effects.level_weights))
    _, moments = AbsorbedEffects.from_blocks(
        reduce,
        level_counts,
        np.zeros(rank + 1),
        fit.moments.observation_count,
        problem.design.model_spec.expanded_terms.varying_slopes,
    )
    eigenvalues, eigenvectors = np.linalg.eigh(moments.total_cross(centred=False)[:-1, :-1])
    return np.asarray(eigenvectors[:, eigenvalues < _NULL_EIGENVALUE_TOLERANCE])


def _is_outside_clusters(cluster_key: str, clusters: IndexArray, block: Block) -> MaskArray:
    return ~np.isin(block.keys[cluster_key], clusters)


def _whiten_block(fit: LeastSquaresSolution, block: Block) -> Block:
    return replace(
        block, values=np.vstack([fit.inverse_cholesky.T @ fit.center_block(block)[0], block.y])
    )


def _sum_by_cluster(
    fit: LeastSquaresSolution, cluster_key: str, clusters: IndexArray, block: Block
) -> dict[int, tuple[FloatArray, float]]:
    """Map each of `clusters` in `block` to its whitened Gram matrix and its total weight."""
    block = block.take_rows(np.flatnonzero(~_is_outside_clusters(cluster_key, clusters, block)))
    whitened = fit.inverse_cholesky.T @ fit.center_block(block)[0] * np.sqrt(block.w)
    codes = block.keys[cluster_key]
    masks = {cluster: codes == cluster for cluster in np.unique(codes).tolist()}
    return {
        cluster: (compute_gram(whitened[:, mask]), float(block.w @ mask))
        for cluster, mask in masks.items()
    }
