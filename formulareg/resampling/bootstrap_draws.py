"""Bootstrap samples of a design, represented as frequency weights on its rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from itertools import starmap
from typing import Unpack, cast, override

import numpy as np

from formulareg.data.columns import Batch
from formulareg.design.blocks import Block
from formulareg.design.design import Design
from formulareg.design.encoding.encoder import EncoderOptions
from formulareg.design.rows.group_codes import GroupKey
from formulareg.errors import NotAvailableError
from formulareg.estimation.covariance.clustered import get_cluster_keys
from formulareg.messages import format_count
from formulareg.runtime.arrays import Array
from formulareg.runtime.merging import merge_all
from formulareg.type_aliases import FloatArray, IndexArray

_MAX_CACHED_ELEMENTS = 20_000_000  # rows times columns of the cached design: 160 MB

type _BlockCache = dict[tuple[object, ...], list[tuple[Block, Batch]]]


class BootstrapSampler:
    """A generator of bootstrap samples of `design`.

    The sampling units are the clusters or panel units, if there are any. Otherwise they are the
    observations, drawn in circular blocks of `block_length` in time order. With `draws_periods`,
    they are the distinct times, with all their rows, in such blocks. Raises
    `NotAvailableError` for multiway clustering.
    """

    def __init__(self, design: Design, block_length: int = 1, draws_periods: bool = False) -> None:
        if len(get_cluster_keys(design)) > 1:
            raise NotAvailableError(
                "The bootstrap does not support multiway clustering. Give one column in cluster."
            )
        self._cluster_key = design.keys.get("cluster", design.keys.get("panel"))
        self.block_length = block_length if self._cluster_key is None else 1
        self._unit_name = "row" if self._cluster_key is None else "cluster"
        if draws_periods:
            self._cluster_key = GroupKey.from_column_names(design.rows, (str(design.time),))
            self.block_length, self._unit_name = block_length, "period"
        # Draws index the units by rank: clusters by value or first appearance, rows by time.
        self._ranks: IndexArray | None = None
        if self._cluster_key is not None:
            design = replace(design, keys=design.keys | {"cluster": self._cluster_key})
            levels = self._cluster_key.group_codes.levels[0]
            if draws_periods:
                task = partial(_sum_times, self._cluster_key, str(design.time))
                levels = np.divide(*design.rows.reduce(task))
            self._ranks = (
                levels.argsort().argsort()
                if isinstance(levels, np.ndarray)
                else self._cluster_key.rank_by_first_row(design.rows)
            )
            self._cluster_sizes = design.rows.reduce(
                partial(_count_observations, self._cluster_key)
            )
        elif self.block_length > 1 and design.time is not None:
            times = np.concatenate(design.rows.reduce(partial(_list_times, design.time)))
            self._ranks = np.argsort(np.argsort(times, kind="stable"))
        self.design = design
        self._unit_count = design.nobs if self._cluster_key is None else len(self._cluster_key)
        is_small = design.nobs * design.model_spec.column_count <= _MAX_CACHED_ELEMENTS
        self._cache: _BlockCache | None = (
            {} if design.rows.source.is_in_memory and is_small else None
        )

    @property
    def draws_single_rows(self) -> bool:
        """Whether observations are drawn independently, instead of in clusters or blocks."""
        return self._cluster_key is None and self.block_length == 1

    def describe_units(self) -> str:
        """Return the number and type of the sampling units as text, such as "50 clusters"."""
        units_text = format_count(self._unit_count, self._unit_name)
        return (
            units_text
            if self.block_length == 1
            else f"{units_text} in circular blocks of {self.block_length}"
        )

    def draw_multiplicities(self, rng: np.random.Generator) -> IndexArray:
        """Draw as many units as the design has, with replacement, and count each unit's draws."""
        unit_count = self._unit_count
        drawn_indices = rng.integers(0, unit_count, -(-unit_count // self.block_length))
        if self.block_length > 1:
            drawn_indices = drawn_indices[:, None] + np.arange(self.block_length)
            drawn_indices = drawn_indices.ravel()[:unit_count] % unit_count
        multiplicities = np.bincount(drawn_indices, minlength=unit_count)
        return multiplicities if self._ranks is None else multiplicities[self._ranks]

    def draw_frequencies(self, rng: np.random.Generator, block: Block) -> IndexArray:
        """Return the frequency of each row in a draw. `block` has all rows of `design`."""
        is_clustered = self._cluster_key is not None
        return _count_drawn_rows(self.draw_multiplicities(rng), is_clustered, block)

    def draw_sample(self, rng: np.random.Generator) -> ResampledDesign:
        """Return the design of a draw."""
        multiplicities = self.draw_multiplicities(rng)
        is_clustered = self._cluster_key is not None
        return ResampledDesign(
            **{
                design_field.name: getattr(self.design, design_field.name)
                for design_field in fields(self.design)
            },
            multiplicities=multiplicities,
            distinct_offsets=None if is_clustered else np.r_[0, np.cumsum(multiplicities > 0)],
            observation_count=int(multiplicities @ self._cluster_sizes)
            if is_clustered
            else self._unit_count,
            cache=self._cache,
        )


def _count_observations(cluster_key: GroupKey, batch: Batch) -> Array:
    return np.bincount(cluster_key.encode_batch(batch), batch.frequencies, len(cluster_key))


def _sum_times(period_key: GroupKey, time_column: str, batch: Batch) -> tuple[Array, Array]:
    """Return the sum of the times and the number of rows in each period."""
    codes, times = period_key.encode_batch(batch), batch.columns[time_column].to_float64()
    return np.bincount(codes, times, len(period_key)), np.bincount(codes, minlength=len(period_key))


def _list_times(time_column: str, batch: Batch) -> list[FloatArray]:
    times = batch.columns[time_column].to_float64()
    return [times if batch.frequencies is None else times.repeat(batch.frequencies)]


@dataclass(eq=False)
class ResampledDesign(Design):
    """A bootstrap sample: a design whose rows are weighted by how often they were drawn.

    Its blocks have the key "position", which keeps the copies of a row in the same fold if the
    solver cross-validates.

    Attributes
    ----------
    multiplicities : ndarray of shape (n_units,)
        The number of times that each cluster, or else each observation, was drawn.
    distinct_offsets : ndarray of shape (n_units + 1,) or None
        The number of distinct drawn observations before each one. None if clusters are drawn.
    observation_count : int
        The size of the sample, including repeats.
    cache : dict or None
        The encoded blocks by encoding options, shared by all draws. None disables caching.
    """

    multiplicities: IndexArray = field(kw_only=True)
    distinct_offsets: IndexArray | None = field(kw_only=True)
    observation_count: int = field(kw_only=True)
    cache: _BlockCache | None = field(kw_only=True)

    @property
    @override
    def nobs(self) -> int:
        return self.observation_count

    @property
    @override
    def position_count(self) -> int:
        offsets = self.distinct_offsets
        return super().position_count if offsets is None else int(offsets[-1])

    @override
    def reduce[T](
        self,
        task: Callable[[Block, Batch], T | None],
        *,
        keys: Sequence[str] = (),
        positions: bool = False,
        **options: Unpack[EncoderOptions],
    ) -> T:
        run_task = partial(_run_on_drawn_rows, task, self.multiplicities, self.distinct_offsets)
        keys = [*keys, *(["cluster"] if self.distinct_offsets is None else [])]
        if self.cache is None or options.get("selected_terms") is not None:
            return super().reduce(run_task, keys=keys, positions=True, **options)
        # The parts of a model share the cache, as copies of this design.
        subterms = self.model_spec.intercept, *self.model_spec.subterms
        if (cache_key := (subterms, *keys, *options.items())) not in self.cache:
            self.cache[cache_key] = super().reduce(
                lambda block, batch: [(block, batch)], keys=keys, positions=True, **options
            )
        with np.errstate(all="ignore"):
            result = merge_all(starmap(run_task, self.cache[cache_key]))
        return cast(T, result)  # None only if `task` skips every block


def _count_drawn_rows(multiplicities: IndexArray, is_clustered: bool, block: Block) -> IndexArray:
    """Return the frequency of each row of `block`, given the number of draws of each unit."""
    if is_clustered:
        return multiplicities[block.keys["cluster"]] * (1 if block.counts is None else block.counts)
    frequencies = multiplicities[block.start : block.start + block.observation_count]
    if block.counts is None:
        return frequencies
    return np.add.reduceat(frequencies, block.counts.cumsum() - block.counts)


def _run_on_drawn_rows[T](
    task: Callable[[Block, Batch], T],
    multiplicities: IndexArray,
    distinct_offsets: IndexArray | None,
    block: Block,
    batch: Batch,
) -> T | None:
    """Apply `task` to the drawn rows of `block`, with frequency weights; None if there are none."""
    frequencies = _count_drawn_rows(multiplicities, distinct_offsets is None, block)
    start = block.start if distinct_offsets is None else int(distinct_offsets[block.start])
    if not len(resampled_block := block.with_counts(frequencies)):
        return None
    resampled_block.keys["position"] = start + np.arange(len(resampled_block))
    return task(resampled_block, batch)
