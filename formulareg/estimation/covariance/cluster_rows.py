"""Rows grouped by cluster, and compressed without changing any cluster's cross-products."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from formulareg.type_aliases import FloatArray, IndexArray

_BATCH_ELEMENTS = 2**21


@dataclass(frozen=True, eq=False)
class ClusterRows:
    """The rows of a matrix with their clusters. A large cluster's are replaced by their R factor.

    Attributes
    ----------
    codes : ndarray of shape (n_rows,)
        The cluster of each row.
    values : ndarray of shape (n_rows, n_columns)
        The rows, in any order.
    """

    codes: IndexArray
    values: FloatArray

    @property
    def size(self) -> int:
        """The number of rows."""
        return len(self.codes)

    def merge(self, other: ClusterRows) -> ClusterRows:
        """Return the rows of both, compressed."""
        codes = np.concatenate([self.codes, other.codes])
        return ClusterRows(codes, np.vstack([self.values, other.values])).compress()

    def compress(self, row_ratio: int = 2) -> ClusterRows:
        """Compress the clusters that have more than `row_ratio` times as many rows as columns."""
        column_count = self.values.shape[1]
        is_large = (np.bincount(self.codes) > row_ratio * column_count)[self.codes]
        if not is_large.any():
            return self
        codes, values = [self.codes[~is_large]], [self.values[~is_large]]
        large_rows = (
            self if is_large.all() else ClusterRows(self.codes[is_large], self.values[is_large])
        )
        for clusters, batch in large_rows.iter_batches():
            codes.append(clusters.repeat(column_count))
            values.append(np.linalg.qr(batch, mode="r").reshape(-1, column_count))
        return ClusterRows(np.concatenate(codes), np.vstack(values))

    def iter_batches(self, min_row_count: int = 1) -> Iterator[tuple[IndexArray, FloatArray]]:
        """Yield clusters of similar size: their codes, and their rows padded with zeros.

        The shapes are (k,) and (k, n_padded_rows, n_columns). To limit the caller's memory, a
        cluster counts as at least `min_row_count` rows toward the size of a batch.
        """
        order, counts = np.argsort(self.codes, kind="stable"), np.bincount(self.codes)
        starts = counts.cumsum() - counts
        clusters = np.flatnonzero(counts)
        size_classes = np.ceil(4 * np.log2(counts[clusters]))
        for size_class in np.unique(size_classes):
            members = clusters[size_classes == size_class]
            offsets = np.arange(counts[members].max())
            cluster_elements = max(len(offsets), min_row_count) * self.values.shape[1]
            batch_size = max(_BATCH_ELEMENTS // cluster_elements, 1)
            for start in range(0, len(members), batch_size):
                batch_clusters = members[start : start + batch_size]
                row_indices = order.take(starts[batch_clusters, None] + offsets, mode="clip")
                batch = self.values.take(row_indices, axis=0)
                batch[offsets >= counts[batch_clusters, None]] = 0
                yield batch_clusters, batch
