"""Mergeable sums of lagged products, in time order within panel units, for rows in any order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from formulareg.design.blocks import Block
from formulareg.estimation.covariance.scores import KeyedReduceFunction
from formulareg.estimation.covariance_matrix import Covariance
from formulareg.runtime.arrays import Array
from formulareg.runtime.merging import merge_all
from formulareg.type_aliases import FloatArray, IndexArray, MaskArray

if TYPE_CHECKING:
    from formulareg.design.design import Design


_CHUNK_ELEMENTS = 2**22  # limits a zero-padded array to about 32 MiB


def reduce_in_time_order[T](
    design: Design,
    reduce: KeyedReduceFunction,
    compute_values: Callable[[Block], FloatArray],
    summarize: Callable[[FloatArray], T],
    max_lag: int,
    should_pad_periods: bool = True,
) -> T | None:
    """Summarize the values of all rows, in time order within each panel unit.

    Units are separated by `max_lag` zeros, so that no lagged product spans two of them. Sorted
    rows need one pass. Otherwise a second pass collects the values in memory to sort them.

    Parameters
    ----------
    design : Design
        Provides the "panel" and "time" keys and the time frequency.
    reduce : callable
        Applies a function to every block and merges the results in order.
    compute_values : callable
        Maps a block to an array of shape (n_series, n_rows).
    summarize : callable
        Maps an array of shape (n_series, n_periods) to a summary that merges with `+`.
    max_lag : int
        The largest lag that `summarize` uses.
    should_pad_periods : bool
        Whether to fill missing periods with zeros, at most `max_lag` in succession. If False, or
        if the times are irregular, consecutive rows count as consecutive periods.

    Returns
    -------
    The merged summary, or None if two rows of a unit have the same time.
    """
    keys = [name for name in ("panel", "time") if design.has_key(name)]
    time_frequency = design.time_frequency if should_pad_periods else None
    series_padding = _SeriesPadding(summarize, max_lag, time_frequency is not None)
    build_series = partial(_build_series_block, compute_values)
    segment: _SeriesSegment[T] = reduce(
        partial(_summarize_block, build_series, series_padding),
        keys=keys,
        time_frequency=time_frequency,
    )
    if not segment.is_increasing or segment.unit_count != design.panel_unit_count:
        block = Block.from_blocks(
            reduce(partial(_collect_block, build_series), keys=keys, time_frequency=time_frequency)
        )
        block = block.take_rows(np.lexsort([block.keys[name] for name in reversed(keys)]))
        segment = _SeriesSegment.from_block(series_padding, block)
    return segment.summary if segment.is_increasing else None


def summarize_periods[T](
    values: FloatArray, periods: Array, summarize: Callable[[FloatArray], T], max_lag: int
) -> T:
    """Summarize one series whose `values`, of shape (n_series, n_periods), are at `periods`.

    `periods` has distinct integers in any order, and the missing ones are filled with zeros.
    `summarize` and `max_lag` are as in `reduce_in_time_order`.
    """
    block = Block(values, keys={"time": periods}).take_rows(np.argsort(periods))
    return _SeriesSegment.from_block(_SeriesPadding(summarize, max_lag, True), block).summary


def _build_series_block(compute_values: Callable[[Block], FloatArray], block: Block) -> Block:
    block = block.expand_counts()
    return Block(compute_values(block), keys=block.keys)


def _summarize_block[T](
    build_series: Callable[[Block], Block], series_padding: _SeriesPadding[T], block: Block
) -> _SeriesSegment[T]:
    return _SeriesSegment.from_block(series_padding, build_series(block))


def _collect_block(build_series: Callable[[Block], Block], block: Block) -> list[Block]:
    return [build_series(block)]


@dataclass(frozen=True)
class _SeriesPadding[T]:
    """The rule for inserting zeros between rows, and the function that summarizes the result.

    The fields are described in `reduce_in_time_order`.
    """

    summarize: Callable[[FloatArray], T]
    max_lag: int
    should_pad_periods: bool

    def count_zeros(
        self, is_new_unit: MaskArray | bool, time_difference: Array | float
    ) -> IndexArray:
        """Return the number of zeros to insert between two consecutive rows."""
        missing_periods = (
            np.clip(time_difference - 1, 0, self.max_lag) if self.should_pad_periods else 0
        )
        return np.where(is_new_unit, self.max_lag, missing_periods)


@dataclass(frozen=True)
class _SeriesSegment[T]:
    """The summary of consecutive rows, with the boundary state needed to append the next segment.

    Attributes
    ----------
    summary : T
        The result of `series_padding.summarize` on the padded rows.
    series_padding : _SeriesPadding
        The rule for inserting zeros.
    series_count : int
        The number of series.
    first_key, last_key : tuple
        The unit code and the time of the first row and of the last row.
    unit_count : int
        The number of runs of rows with the same unit. It exceeds the number of distinct units if
        a unit's rows are not contiguous.
    is_increasing : bool
        Whether time is strictly increasing within every run.
    """

    summary: T
    series_padding: _SeriesPadding[T]
    series_count: int
    first_key: tuple[int, float]
    last_key: tuple[int, float]
    unit_count: int
    is_increasing: bool

    @classmethod
    def from_block(cls, series_padding: _SeriesPadding[T], block: Block) -> _SeriesSegment[T]:
        unit_codes = block.keys.get("panel", np.zeros(len(block), int))
        times = block.keys.get("time", np.full(len(block), np.nan))
        is_new_unit, time_differences = np.diff(unit_codes) != 0, np.diff(times)
        indices = np.r_[0, np.cumsum(1 + series_padding.count_zeros(is_new_unit, time_differences))]
        chunk_size = max(_CHUNK_ELEMENTS // len(block.values), series_padding.max_lag)

        def summarize_chunk(start: int) -> T:
            padded = np.zeros((len(block.values), min(chunk_size, indices[-1] + 1 - start)))
            chunk = slice(*np.searchsorted(indices, [start, start + chunk_size]))
            padded[:, indices[chunk] - start] = block.values[:, chunk]
            return series_padding.summarize(padded)

        return cls(
            merge_all(map(summarize_chunk, range(0, indices[-1] + 1, chunk_size))),
            series_padding,
            len(block.values),
            (unit_codes[0], times[0]),
            (unit_codes[-1], times[-1]),
            1 + int(np.count_nonzero(is_new_unit)),
            not (time_differences <= 0)[~is_new_unit].any(),
        )

    def __add__(self, other: _SeriesSegment[T]) -> _SeriesSegment[T]:
        is_same_unit = self.last_key[0] == other.first_key[0]
        time_difference = other.first_key[1] - self.last_key[1]
        zero_count = int(self.series_padding.count_zeros(not is_same_unit, time_difference))
        padding = np.zeros((self.series_count, zero_count))
        padding_summary = self.series_padding.summarize(padding) if zero_count else None
        summaries = self.summary, padding_summary, other.summary
        return replace(
            self,
            summary=merge_all(summary for summary in summaries if summary is not None),
            last_key=other.last_key,
            unit_count=self.unit_count + other.unit_count - is_same_unit,
            is_increasing=self.is_increasing
            and other.is_increasing
            and not (is_same_unit and time_difference <= 0),
        )


@dataclass(frozen=True)
class _SeriesEnds:
    """The first and last periods of a segment, for the products that span two segments.

    `head` and `tail` have shape (n_series, min(max_lag, n_periods)).
    """

    head: FloatArray
    tail: FloatArray
    max_lag: int

    @classmethod
    def from_series(cls, max_lag: int, x: FloatArray) -> _SeriesEnds:
        return cls(x[:, :max_lag].copy(), x[:, max(x.shape[1] - max_lag, 0) :].copy(), max_lag)

    def __add__(self, other: _SeriesEnds) -> _SeriesEnds:
        heads = self.from_series(self.max_lag, np.hstack([self.head, other.head]))
        tails = self.from_series(self.max_lag, np.hstack([self.tail, other.tail]))
        return _SeriesEnds(heads.head, tails.tail, self.max_lag)


@dataclass(frozen=True)
class BartlettAutocovariances:
    """The Newey-West sum of score autocovariances. Consecutive segments merge with `+`.

    Attributes
    ----------
    weighted_sum : ndarray of shape (n_slopes + 1, n_slopes + 1)
        The sum of s_i s_j' over all pairs of rows, with the Bartlett weight
        max(1 - |i - j| / (max_lag + 1), 0).
    ends : _SeriesEnds
        The scores that the next merge needs.
    """

    weighted_sum: FloatArray
    ends: _SeriesEnds

    @classmethod
    def from_scores(cls, max_lag: int, scores: FloatArray) -> BartlettAutocovariances:
        """Accumulate `scores` of shape (n_slopes + 1, n_rows), with the mean's scores first."""
        # Rows i and j share max_lag + 1 - |i - j| windows of length max_lag + 1, so the Gram matrix
        # of the window sums applies the Bartlett weights without a loop over lags.
        cumulative_sums = np.pad(scores, ((0, 0), (max_lag + 1, max_lag))).cumsum(axis=1)
        window_sums = cumulative_sums[:, max_lag + 1 :] - cumulative_sums[:, : -max_lag - 1]
        weighted_sum = window_sums @ window_sums.T / (max_lag + 1)
        return cls(weighted_sum, _SeriesEnds.from_series(max_lag, scores))

    def __add__(self, other: BartlettAutocovariances) -> BartlettAutocovariances:
        tail, head = self.ends.tail, other.ends.head
        lags = np.arange(tail.shape[1], 0, -1)[:, None] + np.arange(head.shape[1])
        boundary_products = tail @ np.maximum(1 - lags / (self.ends.max_lag + 1), 0) @ head.T
        return BartlettAutocovariances(
            self.weighted_sum + other.weighted_sum + boundary_products + boundary_products.T,
            self.ends + other.ends,
        )

    def to_covariance(self) -> Covariance:
        """Return the HAC covariance of a single-group fit, without a small-sample correction."""
        weighted_sum = self.weighted_sum
        return Covariance.from_independent_means(
            weighted_sum[0, :1], weighted_sum[:1, 1:].copy(), weighted_sum[1:, 1:].copy()
        )


@dataclass(frozen=True)
class LagProducts:
    """Lagged cross-products of a multivariate series x. Consecutive segments merge with `+`.

    Attributes
    ----------
    products : ndarray of shape (max_lag + 1, n_series, n_series)
        `products[lag]` is the sum over t of `outer(x[:, t - lag], x[:, t])`.
    ends : _SeriesEnds
        The periods that the next merge needs.
    """

    products: FloatArray
    ends: _SeriesEnds

    @classmethod
    def from_series(cls, max_lag: int, x: FloatArray) -> LagProducts:
        """Compute the products of `x`, of shape (n_series, n_periods), for lags 0 to `max_lag`."""
        return cls(_compute_lag_products(x, max_lag), _SeriesEnds.from_series(max_lag, x))

    def __add__(self, other: LagProducts) -> LagProducts:
        tail, head, max_lag = self.ends.tail, other.ends.head, self.ends.max_lag
        boundary_products = (
            _compute_lag_products(np.hstack([tail, head]), max_lag)
            - _compute_lag_products(tail, max_lag)
            - _compute_lag_products(head, max_lag)
        )
        return LagProducts(
            self.products + other.products + boundary_products, self.ends + other.ends
        )


def _compute_lag_products(x: FloatArray, max_lag: int) -> FloatArray:
    return np.array([x[:, : max(x.shape[1] - lag, 0)] @ x[:, lag:].T for lag in range(max_lag + 1)])
