"""Mergeable column statistics, and the protocol for fitting a stateful transform.

A stateful transform is fitted by a generator. It yields a function that maps the float64 argument
columns of one batch to an accumulator, and is sent that accumulator merged over all batches. Each
yield costs one pass over the data, which is shared with the other transforms. The function also
receives `frequencies`: the frequency weight of each row, or None if all are 1.

The generators here take no data argument: they apply to the columns of the calling transform.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from formulareg.data.columns import Column
from formulareg.linalg.mean_merging import merge_means
from formulareg.type_aliases import FloatArray, IndexArray

# The type of the accumulator that is sent differs from one yield to the next.
type StatefulTransform[T] = Generator[Callable[..., object] | RawColumnRequest, Any, T]
type _SortKeys = NDArray[np.uint64]

MAX_DISTINCT_VALUES = 2**20
_MAX_BUCKETS = 2**18
_CHUNK_ROWS = 4096  # keeps the temporary arrays in the CPU cache
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 / golden ratio (Fibonacci hashing)
_SIGN_BIT = np.uint64(2**63)


@dataclass(frozen=True)
class RawColumnRequest:
    """A request to call `accumulate` on `Column` objects instead of float64 arrays.

    Transforms that accept factors yield this. Rows with missing values are not skipped.
    """

    accumulate: Callable[..., object]


class Transform:
    """The immutable fitted state of a formula function, applicable to any rows.

    A numeric transform overrides `__call__`. One that needs more than the float64 values, such as
    factor levels, overrides `apply_to_columns`.
    """

    def __call__(self, *columns: FloatArray) -> Column | float | tuple[float, ...]:
        """Apply the transform to float64 arrays, each of shape (n_rows,)."""
        raise NotImplementedError

    def apply_to_columns(self, *columns: Column) -> Column | float | tuple[float, ...]:
        """Apply the transform to `columns`, by default after converting them to float64."""
        return self(*(column.to_float64() for column in columns))


@dataclass(frozen=True)
class MeanVarianceAccumulator:
    """The count, mean and centered sum of squares of a column.

    Addition uses the pairwise update of Chan, Golub and LeVeque.
    """

    observation_count: int
    mean: float
    sum_sq: float

    @classmethod
    def from_values(
        cls, x: FloatArray, frequencies: IndexArray | None = None
    ) -> MeanVarianceAccumulator:
        """Summarize `x` by the corrected two-pass algorithm, with optional frequency weights."""
        observation_count = len(x) if frequencies is None else int(frequencies.sum())
        initial_mean = np.average(x, weights=frequencies)
        centered = x - initial_mean
        # Nonzero only because of the rounding error in `initial_mean`.
        mean_correction = np.average(centered, weights=frequencies)
        sum_sq = centered @ (centered if frequencies is None else centered * frequencies)
        return cls(
            observation_count,
            float(initial_mean + mean_correction),
            float(sum_sq - observation_count * mean_correction**2),
        )

    def __add__(self, other: MeanVarianceAccumulator) -> MeanVarianceAccumulator:
        update, deviation = merge_means(
            self.observation_count, other.observation_count, other.mean - self.mean
        )
        return MeanVarianceAccumulator(
            self.observation_count + other.observation_count,
            float(self.mean + update),
            float(self.sum_sq + other.sum_sq + deviation**2),
        )

    def compute_sd(self, ddof: int = 1) -> float:
        """Return the standard deviation, with divisor max(`observation_count` - `ddof`, 1)."""
        return float(np.sqrt(max(self.sum_sq, 0) / max(self.observation_count - ddof, 1)))


def compute_means_and_sds(ddof: int = 1) -> StatefulTransform[tuple[FloatArray, FloatArray]]:
    """Compute the means and standard deviations, each of shape (n_variables,), in one pass."""
    accumulators: tuple[MeanVarianceAccumulator, ...] = yield _accumulate_mean_variance
    means = np.array([accumulator.mean for accumulator in accumulators])
    return means, np.array([accumulator.compute_sd(ddof) for accumulator in accumulators])


def _accumulate_mean_variance(
    *columns: FloatArray, frequencies: IndexArray | None
) -> tuple[MeanVarianceAccumulator, ...]:
    return tuple(MeanVarianceAccumulator.from_values(x, frequencies) for x in columns)


def compute_min_max() -> StatefulTransform[tuple[float, float]]:
    """Compute the minimum and maximum of a single column in one pass."""
    accumulator: MinMaxAccumulator = yield MinMaxAccumulator.from_values
    return accumulator.minimum, accumulator.maximum


@dataclass(frozen=True)
class MinMaxAccumulator:
    """The minimum and maximum of a column."""

    minimum: float
    maximum: float

    @classmethod
    def from_values(cls, x: FloatArray, frequencies: IndexArray | None = None) -> MinMaxAccumulator:
        """Summarize the nonempty array `x`. `frequencies` does not affect the result."""
        return cls(float(x.min()), float(x.max()))

    def __add__(self, other: MinMaxAccumulator) -> MinMaxAccumulator:
        return MinMaxAccumulator(min(self.minimum, other.minimum), max(self.maximum, other.maximum))


def compute_basis_means(function: Callable[..., FloatArray]) -> StatefulTransform[FloatArray]:
    """Compute the mean of each basis function, of shape (n_basis,), in one pass.

    `function` maps the argument columns to an array of shape (n_basis, n_rows).
    """
    sums, total_weight = yield partial(_accumulate_basis_sums, function)
    return np.asarray(sums / total_weight)


def _accumulate_basis_sums(
    function: Callable[..., FloatArray], *columns: FloatArray, frequencies: IndexArray | None
) -> tuple[FloatArray | int, float]:
    """Return the weighted sum of each basis function, of shape (n_basis,), and the total weight."""
    weights = np.ones(len(columns[0])) if frequencies is None else frequencies.astype(float)
    chunks = (slice(start, start + _CHUNK_ROWS) for start in range(0, len(weights), _CHUNK_ROWS))
    sums = sum(function(*(x[chunk] for x in columns)) @ weights[chunk] for chunk in chunks)
    return sums, float(weights.sum())


@dataclass(frozen=True)
class DistinctValuesAccumulator:
    """The sorted distinct values of a column, subsampled beyond `MAX_DISTINCT_VALUES`.

    The sample is selected by a hash of each value, so that batches agree on which values to keep.
    It always includes the minimum and the maximum.

    Attributes
    ----------
    values : ndarray of shape (n_values,)
        The retained values, in increasing order.
    sampling_level : int
        A fraction of about 2**-sampling_level of the distinct values is retained.
    """

    values: FloatArray
    sampling_level: int = 0

    @classmethod
    def from_values(
        cls, x: FloatArray, frequencies: IndexArray | None = None
    ) -> DistinctValuesAccumulator:
        """Collect the distinct values of `x`. `frequencies` does not affect the result."""
        # Adding 0.0 turns -0.0 into 0.0, so that equal values have equal hashes.
        return cls._from_subsample(np.unique(x) + 0.0, 0)

    def __add__(self, other: DistinctValuesAccumulator) -> DistinctValuesAccumulator:
        values = np.union1d(self.values, other.values)
        return self._from_subsample(values, max(self.sampling_level, other.sampling_level))

    @classmethod
    def _from_subsample(cls, values: FloatArray, sampling_level: int) -> DistinctValuesAccumulator:
        """Subsample the sorted `values`, increasing `sampling_level` until few enough remain."""
        if not sampling_level and len(values) <= MAX_DISTINCT_VALUES:
            return cls(values)
        mixed_bits = values.view(np.uint64) * _HASH_MULTIPLIER
        hashes = (mixed_bits ^ (mixed_bits >> np.uint64(32))) * _HASH_MULTIPLIER
        hashes[[0, -1]] = 0  # always keep the minimum and the maximum
        while (
            np.count_nonzero(is_kept := hashes <= (2**64 - 1) >> sampling_level)
            > MAX_DISTINCT_VALUES
        ):
            sampling_level += 1
        return cls(values[is_kept], sampling_level)

    def compute_quantiles(self, quantile_count: int) -> FloatArray:
        """Return `quantile_count` quantiles of `values`, at equal steps from 0 to 1 inclusive."""
        fractional_ranks = np.linspace(0, len(self.values) - 1, quantile_count)
        lower_ranks = fractional_ranks.astype(int)
        lower, upper = self.values[lower_ranks], self.values.take(lower_ranks + 1, mode="clip")
        return np.asarray(lower + (upper - lower) * (fractional_ranks - lower_ranks))


def compute_quantiles(
    probabilities: FloatArray,
    bounds: tuple[float, float] = (-np.inf, np.inf),
    column_index: int = 0,
) -> StatefulTransform[FloatArray]:
    """Compute exact quantiles (R's type 7) of argument `column_index`, in bounded memory.

    Only values in the closed interval `bounds` are used. The result has the shape of
    `probabilities`, and is NaN if there are no such values.

    This is a radix selection: each pass counts values by their leading bits, and the next refines
    only the buckets that contain a requested rank. A column with few distinct values needs one
    pass; a continuous one needs two, rarely more.
    """
    min_key, max_key = _to_sort_keys(np.array(bounds)).reshape(2, 1)
    histogram: _RadixHistogram = yield partial(
        _RadixHistogram.from_columns, min_key, max_key, column_index
    )
    if not (observation_count := int(histogram.counts.sum())):
        return np.full(len(probabilities), np.nan)
    fractional_ranks = probabilities * (observation_count - 1)
    # The 1e-9 keeps rounding error from moving an integer rank down by one.
    lower_ranks = np.floor(fractional_ranks + 1e-9).astype(np.int64)
    ranks = np.concatenate([lower_ranks, np.minimum(lower_ranks + 1, observation_count - 1)])
    order_statistics = yield from _select_by_rank(histogram, ranks, min_key, max_key, column_index)
    lower, upper = order_statistics.reshape(2, -1)
    return np.asarray(lower + (upper - lower) * np.maximum(fractional_ranks - lower_ranks, 0))


def compute_order_statistics(ranks: IndexArray) -> StatefulTransform[FloatArray]:
    """Compute the values at the zero-based `ranks` of the sorted first column."""
    min_key, max_key = _to_sort_keys(np.array([-np.inf, np.inf])).reshape(2, 1)
    histogram: _RadixHistogram = yield partial(_RadixHistogram.from_columns, min_key, max_key, 0)
    return (yield from _select_by_rank(histogram, ranks, min_key, max_key, 0))


def _select_by_rank(
    histogram: _RadixHistogram,
    ranks: IndexArray,
    min_key: _SortKeys,
    max_key: _SortKeys,
    column_index: int,
) -> StatefulTransform[FloatArray]:
    """Return the values at `ranks`, refining `histogram` until each bucket is a single key."""
    while True:
        cumulative_counts = np.cumsum(histogram.counts)
        bucket_indices = np.searchsorted(cumulative_counts, ranks, side="right")
        if histogram.shift == 0:
            return _from_sort_keys(histogram.prefixes[bucket_indices])
        selected_buckets, inverse_indices = np.unique(bucket_indices, return_inverse=True)
        # The next histogram counts only the selected buckets, so discount the others.
        ranks = (
            ranks
            + np.cumsum(histogram.counts[selected_buckets])[inverse_indices]
            - cumulative_counts[bucket_indices]
        )
        start_keys = histogram.prefixes[selected_buckets] << np.uint64(histogram.shift)
        stop_keys = start_keys + np.uint64(2**histogram.shift - 1)
        histogram = yield partial(
            _RadixHistogram.from_columns,
            np.maximum(start_keys, min_key),
            np.minimum(stop_keys, max_key),
            column_index,
        )


def _to_sort_keys(x: FloatArray) -> _SortKeys:
    """Map float64 values to uint64 keys with the same order. -0.0 and 0.0 share a key."""
    bits = (x + 0.0).view(np.uint64)
    return np.where(bits >= _SIGN_BIT, ~bits, bits | _SIGN_BIT)


def _from_sort_keys(keys: _SortKeys) -> FloatArray:
    """Invert `_to_sort_keys`."""
    return np.where(keys >= _SIGN_BIT, keys ^ _SIGN_BIT, ~keys).view(np.float64)


@dataclass(frozen=True)
class _RadixHistogram:
    """Counts of sort keys by their leading bits, in at most about `_MAX_BUCKETS` buckets.

    Attributes
    ----------
    prefixes : ndarray of shape (n_buckets,)
        The distinct values of `key >> shift`, in increasing order.
    counts : ndarray of shape (n_buckets,)
        The number of observations in each bucket.
    shift : int
        The number of low bits discarded. If it is 0, the histogram is exact.
    """

    prefixes: _SortKeys
    counts: IndexArray
    shift: int

    @classmethod
    def from_columns(
        cls,
        start_keys: _SortKeys,
        stop_keys: _SortKeys,
        column_index: int,
        *columns: FloatArray,
        frequencies: IndexArray | None,
    ) -> _RadixHistogram:
        """Count the keys that lie in the closed intervals from `start_keys` to `stop_keys`."""
        x = columns[column_index]
        keys = _to_sort_keys(np.sort(x))
        frequencies = (
            np.ones(len(x), np.int64) if frequencies is None else frequencies[np.argsort(x)]
        )
        index_bounds = zip(
            np.searchsorted(keys, start_keys),
            np.searchsorted(keys, stop_keys, "right"),
            strict=True,
        )
        key_slices = [slice(first, last) for first, last in index_bounds]
        keys = np.concatenate([keys[key_slice] for key_slice in key_slices])
        frequencies = np.concatenate([frequencies[key_slice] for key_slice in key_slices])
        return cls._from_sorted_prefixes(keys, frequencies, 0)

    @classmethod
    def _from_sorted_prefixes(
        cls, prefixes: _SortKeys, counts: IndexArray, shift: int
    ) -> _RadixHistogram:
        """Merge equal `prefixes`, first discarding low bits if there would be too many buckets."""
        if not len(prefixes):
            return cls(prefixes, counts, shift)
        changed_bits = prefixes[1:] ^ prefixes[:-1]
        extra_shift = 0
        if len(changed_bits) > _MAX_BUCKETS:
            extra_shift = int(np.partition(changed_bits, -_MAX_BUCKETS)[-_MAX_BUCKETS]).bit_length()
        bucket_starts = np.concatenate(
            [[0], np.flatnonzero(changed_bits >> np.uint64(extra_shift)) + 1]
        )
        merged_prefixes = prefixes[bucket_starts] >> np.uint64(extra_shift)
        return cls(merged_prefixes, np.add.reduceat(counts, bucket_starts), shift + extra_shift)

    def __add__(self, other: _RadixHistogram) -> _RadixHistogram:
        shift = max(self.shift, other.shift)
        prefixes = np.concatenate(
            [operand.prefixes >> np.uint64(shift - operand.shift) for operand in (self, other)]
        )
        order = np.argsort(prefixes, kind="stable")
        counts = np.concatenate([self.counts, other.counts])
        return self._from_sorted_prefixes(prefixes[order], counts[order], shift)
