"""The training design: a model spec with its rows, and the passes that run over them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import pairwise, starmap
from typing import Any, Unpack

import numpy as np

from formulareg.data.columns import Batch, concatenate_batches
from formulareg.design.blocks import Block
from formulareg.design.column_blocks import compute_gram
from formulareg.design.encoding.encoder import BlockOptions, Encoder, EncoderOptions
from formulareg.design.factors import UNDEFINED_CODE
from formulareg.design.rows.group_codes import GroupKey
from formulareg.design.rows.row_filter import (
    LARGE_BATCH_ROWS,
    SAMPLE_BATCH_ROWS,
    UsedRows,
    sample_evenly,
)
from formulareg.design.rows.singletons import SINGLETON_REASON, Singletons, find_singletons
from formulareg.design.spec.fit_spec import NotFiniteError, explain_not_finite
from formulareg.design.spec.model_spec import ModelSpec
from formulareg.design.spec.smooth_terms import iter_reduced_knot_notes
from formulareg.design.time.time_frequency import TimeFrequency
from formulareg.design.transforms.accumulators import compute_order_statistics
from formulareg.messages import format_count
from formulareg.runtime.arrays import Array
from formulareg.runtime.merging import merge_all, merge_results
from formulareg.runtime.threads import limit_blas_threads, map_parallel
from formulareg.type_aliases import FloatArray, MaskArray

_THREAD_CHUNK_COUNT = 4  # fixed, so that rounding does not depend on the number of cores
_THREAD_BLOCK_ELEMENTS = 2**19  # on smaller blocks, threads contend for the GIL
_MIN_BLOCKS_FOR_THREADS = 8
_MIN_BLOCKS_PER_BATCH = 32


class PassOptions(BlockOptions, total=False):
    """The keyword arguments of `Design.reduce`, except those that choose the terms."""

    keys: Sequence[str]
    positions: bool


@dataclass(eq=False)
class Design:
    """A fitted model spec bound to its training rows.

    The design matrix is not stored: `reduce` encodes it block by block on each pass.

    Attributes
    ----------
    model_spec : ModelSpec
        The fitted encoding state of the formula.
    rows : UsedRows
        The training rows that remain after filtering.
    keys : dict of str to GroupKey
        The groupings that blocks can carry as codes: clusters, folds and panel units.
    excluded_columns : mapping of str to str
        The reason for each column that was excluded from the expansion of `.`.
    time : str or None
        The name of the column that orders the rows.
    """

    model_spec: ModelSpec
    rows: UsedRows
    keys: dict[str, GroupKey] = field(default_factory=dict)
    excluded_columns: Mapping[str, str] = field(default_factory=dict)
    time: str | None = None
    _is_verified_finite: bool = False  # set by a pass over all terms; later passes skip the check

    def build_notes(self) -> list[str]:
        """Return the notes for the user on how the data was read, filtered and encoded."""
        excluded_columns = self.excluded_columns.items()
        lag_spec = self.model_spec.lag_spec
        notes = [
            *self.rows.build_notes(),
            *self._describe_singletons(),
            *(lag_spec.build_notes() if lag_spec else ()),
            *(
                f'Excluded {name} from the "." in the formula, because it {reason}.'
                for name, reason in excluded_columns
            ),
            *iter_reduced_knot_notes(self.model_spec),
        ]
        for key, coding in self.model_spec.factors.items():
            if similar_levels := coding.similar_levels:
                name = self.model_spec.variable_labels[key]
                notes.append(
                    f"In {name}, {similar_levels[0]!r} and {similar_levels[1]!r} are separate "
                    "levels, though their labels are nearly identical."
                )
        return notes

    def _describe_singletons(self) -> list[str]:
        singleton_count = self.singletons.singleton_count
        return (
            [f"Dropped {format_count(singleton_count, 'row')} {SINGLETON_REASON}."]
            if singleton_count
            else []
        )

    def reduce[T](
        self,
        task: Callable[[Block, Batch], T | None],
        *,
        keys: Sequence[str] = (),
        positions: bool = False,
        **encoder_options: Unpack[EncoderOptions],
    ) -> T:
        """Run `task` on every block, and return the results merged in row order.

        Parameters
        ----------
        task : callable
            Takes a block and the batch of rows that it encodes, and returns a value that
            `merge_results` accepts, or None to skip the block. It may run on several threads
            at once.
        keys : sequence of str
            The entries to put in `Block.keys`: names in `self.keys`, or "time".
        positions : bool
            Whether `Block.start` must be correct, which may cost a pass to count the rows.
        **encoder_options
            Further fields of `Encoder`.

        Raises
        ------
        FormulaError
            If an encoded value is not finite.
        """
        encoder = Encoder(
            self.model_spec,
            weights=self.rows.weights,
            keys={name: self.keys[name] for name in keys if name != "time"},
            time=self.time if "time" in keys else None,
            **encoder_options,
        )
        try:
            batch_task = partial(
                _reduce_batch,
                encoder,
                task,
                self._is_verified_finite,
                self.rows.source.is_in_memory,
            )
            result: T = self.rows.reduce(batch_task, positions)
        except NotFiniteError:
            nodes = self.model_spec.expanded_terms.nodes
            raise explain_not_finite(self.model_spec.interpreter, nodes, self.rows) from None
        self._is_verified_finite |= encoder.selected_terms is None
        return result

    def sample_block(
        self, min_row_count: int = SAMPLE_BATCH_ROWS, **encoder_options: Unpack[EncoderOptions]
    ) -> Block:
        """Return one block of evenly spaced rows from the first batch.

        It has from `min_row_count` to twice that many rows, or all the rows of a smaller batch.
        """
        encoder_options["min_block_rows"] = None
        encoder = Encoder(self.model_spec, weights=self.rows.weights, **encoder_options)
        sample_batch = sample_evenly(self.rows.first_batch, min_row_count)
        with np.errstate(all="ignore"):
            return next(encoder.iter_blocks(sample_batch, encoder.encode_factors(sample_batch)))[0]

    def reduce_without_columns[T](
        self, task: Callable[[Block], T], **options: Unpack[PassOptions]
    ) -> T:
        """Reduce `task` over blocks with the response, weights and codes, but no design columns."""
        return self.reduce(partial(_run_on_block, task), selected_terms=[], **options)

    @property
    def nobs(self) -> int:
        """The number of observations, singletons included."""
        return self.rows.nobs

    @property
    def position_count(self) -> int:
        """The number of units that random folds divide, which are the observations."""
        return self.rows.nobs

    @cached_property
    def singletons(self) -> Singletons:
        """The fixed-effect singletons; empty if the model has no fixed effects."""
        if not self.model_spec.absorbed_effects:
            return Singletons((), 0, self.nobs)
        return find_singletons(
            self.reduce_without_columns,
            list(map(len, self.model_spec.absorbed_effects)),
            self.model_spec.expanded_terms.varying_slopes,
        )

    @property
    def without_singletons(self) -> Design:
        """The design without singletons: the rows that get fitted values and residuals."""
        return self._filtered_design if self.singletons.singleton_count else self

    @cached_property
    def _filtered_design(self) -> Design:
        predicate = partial(_is_non_singleton, self.singletons, self.model_spec.fixed_effect_keys)
        return replace(self, rows=self.rows.filter_rows(SINGLETON_REASON, predicate))

    @cached_property
    def time_frequency(self) -> TimeFrequency | None:
        """The frequency of the `time` column; None if there is none or it cannot be inferred."""
        if self.time is None:
            return None
        if self.model_spec.lag_spec is not None:
            return self.model_spec.lag_spec.time_frequency
        time_batches = self.rows.reduce(partial(_select_distinct_times, self.time))
        return TimeFrequency.from_regular_times(
            concatenate_batches(time_batches).columns[self.time]
        )

    def has_key(self, name: str) -> bool:
        """Return whether `reduce` accepts `name` in its `keys`."""
        return name in self.keys or (name == "time" and self.time is not None)

    @property
    def panel_unit_count(self) -> int:
        """The number of panel units; 1 if the data is not a panel."""
        return len(self.keys["panel"]) if "panel" in self.keys else 1

    def find_times_at_ranks(self, ranks: Array) -> FloatArray:
        """Return the order statistics of the observation times at the 0-based `ranks`.

        The result has the shape of `ranks`; dates are days since 1970-01-01. The search may take
        several passes.
        """
        rank_search, accumulator = compute_order_statistics(ranks), None
        try:
            while True:
                accumulator = self.rows.reduce(
                    partial(_accumulate_times, rank_search.send(accumulator), str(self.time))
                )
        except StopIteration as stop:
            return np.asarray(stop.value)

    def compute_level_proportions(self) -> dict[str, FloatArray]:
        """Return each level's proportion of the total prior weight.

        The result maps each factor's key to an array of shape (n_levels,).
        """
        totals = self.rows.reduce(partial(sum_level_weights, self.encoder))
        return {key: weights / weights.sum() for key, weights in totals.items()}

    @property
    def encoder(self) -> Encoder:
        """An encoder for all terms, with the training weights and default options."""
        return Encoder(self.model_spec, weights=self.rows.weights)

    def compute_float32_error_gram(self, **encoder_options: Unpack[EncoderOptions]) -> FloatArray:
        """Return D' W D, which measures the effect of float32 input rounding on the design.

        D is the change in the encoded columns and the response when each float32 input is
        perturbed by a few ulps, and W holds the weights. The result has shape
        (n_columns + 1, n_columns + 1).
        """
        encoder = Encoder(self.model_spec, weights=self.rows.weights, **encoder_options)
        return np.asarray(self.rows.reduce(partial(_compute_float32_error_gram, encoder)))


def _run_on_block[T](task: Callable[[Block], T], block: Block, batch: Batch) -> T:
    return task(block)


def _is_non_singleton(
    singletons: Singletons, fixed_effect_keys: Sequence[GroupKey], batch: Batch
) -> MaskArray:
    return singletons.is_non_singleton([key.encode_batch(batch) for key in fixed_effect_keys])


def _select_distinct_times(time_column: str, batch: Batch) -> list[Batch]:
    row_indices = np.unique(batch.columns[time_column].values, return_index=True)[1]
    return [
        Batch(
            {time_column: batch.columns[time_column].take_rows(row_indices)},
            range(len(row_indices)),
        )
    ]


def _accumulate_times(request: Any, time_column: str, batch: Batch) -> object:
    """Return the accumulator that `request`, from a stateful transform, computes from the times."""
    return request(batch.columns[time_column].to_float64(), frequencies=batch.frequencies)


def sum_level_weights(encoder: Encoder, batch: Batch) -> dict[str, FloatArray]:
    """Return the total prior weight of each level in `batch`.

    The result maps each factor's key to an array of shape (n_levels,).
    """
    with np.errstate(all="ignore"):
        factor_codes, weights = encoder.encode_factors(batch), encoder.compute_weights(batch)
    factors = encoder.model_spec.factors
    return {
        key: np.bincount(code_map.take(codes), weights, len(factors[key].levels))
        for key, (codes, code_map) in factor_codes.items()
    }


def _compute_float32_error_gram(encoder: Encoder, batch: Batch) -> FloatArray:
    """Return the share of `batch` in `Design.compute_float32_error_gram`."""

    def compute_error_gram(block: Block, perturbed_block: Block) -> FloatArray:
        differences = perturbed_block.values - block.values
        # A change of 1% of the column's maximum is a discontinuity, as in floor(), not rounding.
        is_small = np.abs(differences) < 0.01 * np.abs(block.values).max(axis=1, keepdims=True)
        return compute_gram(np.where(is_small, differences, 0) * np.sqrt(block.w))

    perturbed_batch = replace(
        batch, columns={name: column.perturb_float32() for name, column in batch.columns.items()}
    )
    with np.errstate(all="ignore"):
        codes = encoder.encode_factors(batch)
        block_pairs = zip(
            encoder.iter_blocks(batch, codes),
            encoder.iter_blocks(perturbed_batch, codes),
            strict=True,
        )
        error_gram: FloatArray = merge_all(
            compute_error_gram(block, perturbed_block)
            for (block, _), (perturbed_block, _) in block_pairs
        )
    return error_gram


def _reduce_batch[T](
    encoder: Encoder,
    task: Callable[[Block, Batch], T | None],
    is_verified_finite: bool,
    use_threads: bool,
    batch: Batch,
) -> Any:
    """Encode `batch` block by block, and return the merged results of `task`.

    With `use_threads`, a large batch is split into chunks that run in parallel. Unless
    `is_verified_finite`, raise `NotFiniteError` on a non-finite value or a missing factor code.
    """

    def reduce_rows(row_range: range) -> T | None:
        total: T | None = None
        with np.errstate(all="ignore"):
            for block, block_batch in encoder.iter_blocks(batch, codes, row_range):
                if not is_verified_finite and not block.is_finite:
                    raise NotFiniteError
                total = merge_results(total, task(block, block_batch))
                del block, block_batch  # frees them before the next block is encoded
        return total

    with np.errstate(all="ignore"):
        codes = encoder.encode_factors(batch)
    if not is_verified_finite and any(
        batch_codes.min() == UNDEFINED_CODE for batch_codes, _ in codes.values()
    ):
        raise NotFiniteError
    row_count = len(batch)
    # Wide blocks are left to multithreaded BLAS.
    if (
        row_count <= LARGE_BATCH_ROWS
        or encoder.min_block_rows is None
        or encoder.column_count >= 500
    ):
        return reduce_rows(range(row_count))
    thread_block_rows = _THREAD_BLOCK_ELEMENTS // (encoder.dense_column_count + 1)
    use_threads &= not encoder.model_spec.functions  # a user's function may not be thread-safe
    use_threads &= row_count >= _MIN_BLOCKS_FOR_THREADS * thread_block_rows
    if use_threads:
        # Keep the blocks in memory a small fraction of the batch. Fixed effects are exempt,
        # because sums by level need long blocks.
        if not encoder.model_spec.absorbed_effects:
            thread_block_rows = min(thread_block_rows, row_count // _MIN_BLOCKS_PER_BATCH)
        encoder = replace(encoder, min_block_rows=max(encoder.min_block_rows, thread_block_rows))
    chunk_count = _THREAD_CHUNK_COUNT if use_threads else 1
    bounds = (index * row_count // chunk_count for index in range(chunk_count + 1))
    with limit_blas_threads():
        return merge_all(
            map_parallel(reduce_rows, list(starmap(range, pairwise(bounds))), "Computing")
        )
