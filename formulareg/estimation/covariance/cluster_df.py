"""The degrees of freedom of the CR2 covariance, for any contrasts, from a summary of the clusters.

Under the working model, the adjusted scores of the parameters in clusters g and h have a covariance
P_gh. For g != h it is Y_g' J Y_h, where J is a diagonal matrix of signs. The variance of the CR2
estimate is a sum of products of these over all pairs of clusters. That depends only on the second
moments of the P_gg and of the Y_g, so many clusters are replaced by fewer with the same moments.
"""

from dataclasses import dataclass, replace

import numpy as np

from formulareg.estimation.covariance.cluster_basis import compute_coordinates
from formulareg.estimation.covariance_matrix import LinearCombinations
from formulareg.type_aliases import FloatArray

_CHUNK_ELEMENTS = 2**21


@dataclass(frozen=True, eq=False)
class ClusterDegreesOfFreedom:
    """What the degrees of freedom of CR2 depend on, for p parameters.

    Attributes
    ----------
    mean_map : ndarray
        As in `ClusterBasis`.
    expected_covariance : ndarray of shape (p, p)
        The sum of the P_gg, which is the expectation of the estimate.
    diagonal_blocks : ndarray of shape (n_blocks, p, p)
        The P_gg.
    couplings : ndarray of shape (n_couplings, n_signs, p)
        The Y_g, with the dominant clusters first.
    signs : ndarray of shape (n_signs,)
        The diagonal of J.
    dominant_count : int
        The number of clusters whose leverage is nearly 1. Their Y_g' J Y_g is so large that it is
        omitted from sums over pairs, because subtracting it would lose the other terms.
    excess_blocks : ndarray of shape (n_excess, p, p)
        The Y_g' J Y_g of the other clusters, to subtract from sums over pairs.
    """

    mean_map: FloatArray
    expected_covariance: FloatArray
    diagonal_blocks: FloatArray
    couplings: FloatArray
    signs: FloatArray
    dominant_count: int
    excess_blocks: FloatArray

    def average_groups(self, proportions: FloatArray) -> ClusterDegreesOfFreedom:
        """Return the summary for a single group whose mean is `proportions @ group_means`."""
        return replace(self, mean_map=(proportions @ self.mean_map)[None])

    def compute_df(self, combinations: LinearCombinations) -> FloatArray:
        """Return the degrees of freedom of Bell and McCaffrey (2002) for each of `combinations`.

        They are (sum_g c'P_gg c) ** 2 / sum_gh (c'P_gh c) ** 2 for a contrast c, or NaN if that is
        0 / 0. The shape is (n_combinations,).
        """
        contrasts = compute_coordinates(combinations, self.mean_map)
        contrast_elements = len(self.couplings) * max(len(self.signs), self.dominant_count)
        chunk_count = len(contrasts) * contrast_elements // _CHUNK_ELEMENTS + 1
        with np.errstate(invalid="ignore", divide="ignore"):
            contrasts /= np.abs(contrasts).max(axis=1, keepdims=True, initial=0)
            chunks = np.array_split(contrasts, min(chunk_count, len(contrasts) or 1))
            return np.concatenate([self._compute_chunk_df(chunk) for chunk in chunks])

    def _compute_chunk_df(self, contrasts: FloatArray) -> FloatArray:
        diagonal, excess = (
            np.vecdot(np.tensordot(contrasts, blocks, (1, 2)), contrasts[:, None])
            for blocks in (self.diagonal_blocks, self.excess_blocks)
        )
        couplings = np.tensordot(contrasts, self.couplings, (1, 2))
        dominant, others = np.split(couplings, [self.dominant_count], axis=1)
        # Above the diagonal are the pairs that have a dominant cluster, each once.
        dominant_pairs = np.triu(dominant * self.signs @ couplings.mT, 1)
        if others.shape[1] > len(self.signs):
            pair_sum = (others.mT @ others) ** 2 @ self.signs @ self.signs
        else:
            pair_sum = ((others * self.signs @ others.mT) ** 2).sum(axis=(1, 2))
        pair_sum += 2 * (dominant_pairs**2).sum(axis=(1, 2)) - np.vecdot(excess, excess)
        expectations = np.vecdot(contrasts @ self.expected_covariance, contrasts)
        return np.asarray(expectations**2 / (np.vecdot(diagonal, diagonal) + pair_sum))

    def compute_wishart_df(self, combinations: LinearCombinations) -> float:
        """Return the degrees of freedom eta of the covariance of q independent `combinations`.

        A Wishart distribution with eta degrees of freedom has the mean and the total variance of
        the standardized estimate, as in the HTZ test of Pustejovsky and Tipton (2018). The result
        is NaN if the expectation is singular.
        """
        contrasts = np.linalg.qr(compute_coordinates(combinations, self.mean_map).T).Q
        variances, vectors = np.linalg.eigh(contrasts.T @ self.expected_covariance @ contrasts)
        if not variances.min() > 0:
            return np.nan
        contrasts = contrasts @ vectors / np.sqrt(variances)
        total_variance = _sum_variances(contrasts.T @ self.diagonal_blocks @ contrasts)
        total_variance -= _sum_variances(contrasts.T @ self.excess_blocks @ contrasts)
        dominant, others = np.split(self.couplings @ contrasts, [self.dominant_count])
        accumulator = MomentStack(len(others), others.shape[1:])
        accumulator.append(others)
        couplings = np.concatenate([dominant, accumulator.to_array()])
        signed_columns = couplings.mT.reshape(-1, len(self.signs)) * self.signs
        restriction_count = len(variances)
        for index, coupling in enumerate(couplings):
            blocks = (signed_columns[index * restriction_count :] @ coupling).reshape(
                -1, restriction_count, restriction_count
            )
            total_variance += 2 * _sum_variances(blocks[1:])
            if index >= self.dominant_count:
                total_variance += _sum_variances(blocks[:1])
        return restriction_count * (restriction_count + 1) / total_variance


def _sum_variances(blocks: FloatArray) -> float:
    """Return the sum of trace(P) ** 2 + trace(P @ P) over the matrices P in `blocks`."""
    traces = np.linalg.trace(blocks)
    return float(traces @ traces + np.einsum("gij,gji->", blocks, blocks))


class MomentStack:
    """Collects up to `count` arrays of one `shape`, keeping only their second moments if smaller."""

    def __init__(self, count: int, shape: tuple[int, ...]) -> None:
        self._shape, self._size = shape, int(np.prod(shape))
        self._batches = [np.zeros((0, *shape))]
        self._gram = np.zeros((self._size, self._size)) if count > self._size else None

    def append(self, batch: FloatArray) -> None:
        """Add `batch`, of shape (k, *`shape`)."""
        if self._gram is None:
            self._batches.append(batch)
        else:
            rows = batch.reshape(len(batch), self._size)
            self._gram += rows.T @ rows

    def to_array(self) -> FloatArray:
        """Return arrays, of shape (k, *`shape`), with the same sum of outer products."""
        if self._gram is None:
            return np.concatenate(self._batches)
        eigenvalues, eigenvectors = np.linalg.eigh(self._gram)
        roots = (eigenvectors * np.sqrt(eigenvalues.clip(0))).T[eigenvalues > 0]
        return np.asarray(roots.reshape(len(roots), *self._shape))
