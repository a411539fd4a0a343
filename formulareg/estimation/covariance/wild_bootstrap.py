"""The restricted wild cluster bootstrap of a Wald statistic, from sums over each cluster.

A draw multiplies the residuals of the restricted fit in cluster g by a random weight v_g. In an
orthonormal basis, if s_g is the cluster's score, the draw's coefficients differ from the restricted
ones by b = sum_g v_g s_g. Its own scores are v_g s_g - K_g b, for the cluster's Gram matrix K_g. So
no draw needs the rows (Roodman, MacKinnon, Nielsen and Webb, 2019).
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from formulareg.design.blocks import Block
from formulareg.design.column_blocks import sum_by_code
from formulareg.estimation.covariance.cluster_basis import (
    ClusterBasis,
    compute_coordinates,
    iter_chunks,
)
from formulareg.estimation.covariance.linearized_solution import LinearizedSolution
from formulareg.estimation.covariance_matrix import LinearCombinations
from formulareg.estimation.limits import MAX_ELEMENTS, check_memory
from formulareg.runtime.merging import merge_all
from formulareg.runtime.progress import track_progress
from formulareg.type_aliases import FloatArray

if TYPE_CHECKING:
    from formulareg.estimation.problem import Problem

_WEIGHT_VALUES = {
    "Rademacher": np.array([-1.0, 1.0]),
    "Webb": np.outer([-1, 1], np.sqrt([0.5, 1, 1.5])).ravel(),
}
# With fewer clusters, two weights give too few distinct draws.
_MIN_RADEMACHER_CLUSTERS = 10
_CHUNK_ELEMENTS = 2**21
# A draw with equal weights reproduces the observed statistic, up to this relative error.
_TIE_RTOL = 1e-9
# A cluster whose scores and Gram matrix are below this is fitted exactly by the fixed effects.
_EMPTY_CLUSTER_TOLERANCE = 1e-12


@dataclass(frozen=True)
class WildWeights:
    """The draws of the clusters' weights: all combinations if there are at most `max_draws`."""

    cluster_count: int
    max_draws: int

    @property
    def name(self) -> str:
        """The name of the weights' distribution."""
        return "Webb" if self.cluster_count < _MIN_RADEMACHER_CLUSTERS else "Rademacher"

    @property
    def _combination_count(self) -> int:
        return int(len(_WEIGHT_VALUES[self.name]) ** self.cluster_count)

    @property
    def is_enumerated(self) -> bool:
        """Whether every combination of weights is drawn once."""
        return self._combination_count <= self.max_draws

    @property
    def draw_count(self) -> int:
        """The number of draws."""
        return min(self._combination_count, self.max_draws)

    def iter_draws(self, seed: int, chunk_size: int) -> Iterator[FloatArray]:
        """Yield the weights in arrays of shape (at most `chunk_size`, n_clusters)."""
        values, rng = _WEIGHT_VALUES[self.name], np.random.default_rng(seed)
        for start in range(0, self.draw_count, chunk_size):
            draws = np.arange(start, min(start + chunk_size, self.draw_count))
            if self.is_enumerated:
                indices = draws[:, None] // len(values) ** np.arange(self.cluster_count)
                yield values[indices % len(values)]
            else:
                yield values[rng.integers(len(values), size=(len(draws), self.cluster_count))]


@dataclass(frozen=True, eq=False)
class WildBootstrap:
    """The cluster sums for a test of q restrictions, in a basis of m columns.

    Attributes
    ----------
    directions : ndarray of shape (m, q)
        An orthonormal basis Q of the restricted combinations.
    scores : ndarray of shape (n_clusters, m)
        The s_g of the restricted fit.
    gram_products : ndarray of shape (n_clusters, m, q)
        Each K_g Q.
    """

    directions: FloatArray
    scores: FloatArray
    gram_products: FloatArray

    @classmethod
    def from_problem(
        cls,
        problem: Problem,
        fit: LinearizedSolution,
        combinations: LinearCombinations,
        values: FloatArray,
    ) -> WildBootstrap:
        """Sum the clusters of `problem`, for `combinations` that exceed their null by `values`."""
        problem = fit.linearize_problem(problem)
        basis = ClusterBasis.from_problem(problem, fit, "The wild bootstrap")
        check_memory(
            problem,
            4 * basis.cluster_count * basis.column_count * (len(values) + 1) <= MAX_ELEMENTS,
            f"{len(values):,} restrictions in {basis.cluster_count:,} clusters for each of",
        )
        directions, triangle = np.linalg.qr(compute_coordinates(combinations, basis.mean_map).T)
        directions = np.pad(directions, ((0, basis.column_count - len(directions)), (0, 0)))
        sums = problem.reduce_unprojected(partial(_sum_block, basis, directions), keys=["cluster"])
        gram_products = sums[..., :-1]
        scores = sums[..., -1] + gram_products @ np.linalg.solve(triangle.T, values)
        # Order the clusters by their data, so that a seed's draws do not depend on their labels.
        sizes = np.linalg.norm(scores, axis=1)
        is_used = np.linalg.norm(gram_products, axis=(1, 2)) > _EMPTY_CLUSTER_TOLERANCE
        is_used |= sizes > _EMPTY_CLUSTER_TOLERANCE * sizes.max()
        order = np.flatnonzero(is_used)[np.argsort(sizes[is_used], kind="stable")]
        return cls(directions, scores[order], gram_products[order])

    def compute_statistics(self, weights: FloatArray) -> FloatArray:
        """Return the Wald chi-squared statistic, without a small-sample factor, of each draw.

        `weights` has shape (n_draws, n_clusters). Weights of 1 give the observed statistic.
        """
        shifts = weights @ self.scores
        draw_scores = weights[..., None] * (self.scores @ self.directions)
        draw_scores -= np.tensordot(shifts, self.gram_products, (1, 1))
        variances, vectors = np.linalg.eigh(draw_scores.mT @ draw_scores)
        with np.errstate(all="ignore"):
            squares = np.vecmat(shifts @ self.directions, vectors) ** 2 / np.abs(variances)
        return np.asarray(squares.sum(axis=1))

    def compute_pvalue(self, weights: WildWeights, seed: int) -> float:
        """Return the proportion of draws whose statistic is at least the observed one.

        The observed sample counts as one more draw, unless it is among the enumerated ones.
        """
        observed = self.compute_statistics(np.ones((1, len(self.scores))))[0]
        draw_elements = max(self.scores.shape) * self.directions.shape[1]
        extreme_count = added_count = int(not weights.is_enumerated)
        with track_progress("Bootstrapping", weights.draw_count) as advance:
            for draws in weights.iter_draws(seed, _CHUNK_ELEMENTS // draw_elements + 1):
                is_extreme = self.compute_statistics(draws) >= observed * (1 - _TIE_RTOL)
                extreme_count += int(is_extreme.sum())
                advance(len(draws))
        return extreme_count / (weights.draw_count + added_count)


def _sum_block(basis: ClusterBasis, directions: FloatArray, block: Block) -> FloatArray:
    """Return each cluster's K_g Q and then its unrestricted score: (n_clusters, m, q + 1)."""

    def sum_chunk(chunk: Block) -> FloatArray:
        columns, residuals = basis.build_columns(chunk)
        sum_clusters = partial(sum_by_code, chunk.keys["cluster"], basis.cluster_count, columns)
        multipliers = np.vstack([directions.T @ columns, residuals]) * chunk.w
        return np.array(list(map(sum_clusters, multipliers))).T

    return merge_all(map(sum_chunk, iter_chunks(block, basis.column_count)))
