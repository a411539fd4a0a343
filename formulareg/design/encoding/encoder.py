"""`Encoder`, which evaluates a `ModelSpec` on a batch of rows to produce design blocks."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypedDict

import numpy as np

from formulareg.data.columns import Batch
from formulareg.design.blocks import Block, RandomColumns, SlopeVariables
from formulareg.design.factors import UNDEFINED_CODE
from formulareg.design.random_factors import RandomFactor
from formulareg.design.response.response_types import (
    NumericResponse,
    TrialsResponse,
)
from formulareg.design.rows.group_codes import GroupKey
from formulareg.design.sparse_terms import SparseColumns, build_sparse_matrix
from formulareg.design.spec.model_spec import ModelSpec
from formulareg.design.term_columns import CodedSubterm, Term
from formulareg.design.time.time_frequency import TimeFrequency
from formulareg.formula.varying_slopes import VaryingSlopes
from formulareg.runtime.arrays import Array
from formulareg.type_aliases import FloatArray, IndexArray

_CACHE_BLOCK_ELEMENTS = 2**17  # 1 MiB of float64, to fit in the CPU cache
_MAX_BLOCK_ELEMENTS = 2**23  # 64 MiB of float64

# By factor key, `(batch_codes, code_map)`. `batch_codes`, of shape (n_rows,), indexes the levels
# of the batch, and `code_map.take(batch_codes)` gives the codes of the `ModelSpec`.
FactorCodes = dict[str, tuple[Array, Array]]


class BlockOptions(TypedDict, total=False):
    """The fields of `Encoder` that set the size of the blocks and how they are stored."""

    min_block_rows: int | None
    use_sparse: bool
    time_frequency: TimeFrequency | None


class EncoderOptions(BlockOptions, total=False):
    """The fields of `Encoder` that the caller of a pass may set, including the choice of terms."""

    absorbed: Term | None
    selected_terms: Sequence[Term] | None


@dataclass(slots=True)
class _EncodedColumns:
    """The division of the encoded design columns into a dense and a sparse part.

    `sparse_indices` are the indices of the sparse columns among all encoded columns.
    """

    dense_subterms: list[CodedSubterm]
    sparse_terms: list[Term]
    sparse_indices: list[int]
    dense_count: int


@dataclass(frozen=True)
class Encoder:
    """Converts batches of complete rows to blocks of the design matrix.

    Attributes
    ----------
    absorbed : Term or None
        A factor term to store as `Block.absorbed_codes` in place of dummy columns.
    with_response : bool
        Whether to evaluate the response. If False, it is taken to be zero.
    weights : str or None
        The name of the column of prior weights.
    keys : mapping of str to GroupKey
        Groupings, such as clusters and folds, whose codes go in `Block.keys`.
    min_block_rows : int or None
        A lower bound on the block size, subject to `_MAX_BLOCK_ELEMENTS`. None disables splitting.
    selected_terms : sequence of Term or None
        The terms to encode, or None for all.
    fixed_codes : mapping of str to int
        By factor key, a level code to use for every row in place of the data.
    use_sparse : bool
        Whether wide factor terms may be stored in `Block.sparse_columns`.
    time : str or None
        The name of the column to store as `Block.keys["time"]`.
    time_frequency : TimeFrequency or None
        If given, the time is stored as a count of these periods.
    level_proportions : mapping of str to ndarray of shape (n_levels,), or None
        By factor key, the weights of the levels for rows that are averaged over them.
    random_modes : sequence of ndarray of shape (n_effects, n_levels)
        If given, the random effects of each factor, which then enter as part of the offset.
    """

    model_spec: ModelSpec
    absorbed: Term | None = None
    with_response: bool = True
    weights: str | None = None
    keys: Mapping[str, GroupKey] = field(default_factory=dict)
    min_block_rows: int | None = 0
    selected_terms: Sequence[Term] | None = None
    fixed_codes: Mapping[str, int] = field(default_factory=dict)
    use_sparse: bool = False
    time: str | None = None
    time_frequency: TimeFrequency | None = None
    level_proportions: Mapping[str, FloatArray] | None = None
    random_modes: Sequence[FloatArray] = ()

    @cached_property
    def _columns(self) -> _EncodedColumns:
        model_spec = self.model_spec
        columns = _EncodedColumns([], [], [], 0)
        for term in model_spec.terms if self.selected_terms is None else self.selected_terms:
            if term is self.absorbed:
                continue
            if self.use_sparse and model_spec.is_sparse(term):
                start = columns.dense_count + len(columns.sparse_indices)
                columns.sparse_terms.append(term)
                columns.sparse_indices += range(start, start + term.column_count)
            else:
                columns.dense_subterms += term.subterms
                columns.dense_count += term.column_count
        return columns

    @cached_property
    def _sparse_indices(self) -> IndexArray:
        return np.array(self._columns.sparse_indices, np.intp)

    @property
    def column_count(self) -> int:
        """The number of encoded design columns, dense and sparse."""
        return self._columns.dense_count + len(self._columns.sparse_indices)

    @property
    def dense_column_count(self) -> int:
        """The number of design columns in `Block.values`, not counting the response."""
        return self._columns.dense_count

    def encode_factors(self, batch: Batch, use_average: bool = False) -> FactorCodes:
        """Return the codes of the factors in `batch`, and cache its group codes in `batch.cache`.

        Encoding the whole batch looks up each level once, instead of once per block. Reserved
        levels that training lacked get the factor's `average_code` if `use_average` is True or
        `level_proportions` is set.
        """
        model_spec, factor_codes = self.model_spec, {}
        selected_keys = (
            None
            if self.selected_terms is None
            else {key for term in self.selected_terms for key in term.variables}
            | model_spec.random_slope_keys
        )
        for key, coding in model_spec.factors.items():
            if selected_keys is not None and key not in selected_keys:
                continue
            if key in self.fixed_codes:
                factor_codes[key] = (
                    np.zeros(len(batch), np.intp),
                    np.array([self.fixed_codes[key], UNDEFINED_CODE]),
                )
                continue
            factor = model_spec.interpreter.evaluate_column(
                model_spec.expanded_terms.variables[key], batch
            ).factor
            factor_codes[key] = (
                factor.values,
                coding.build_code_map(factor, use_average or bool(self.level_proportions)),
            )
        for group_key in (*self.keys.values(), *model_spec.fixed_effect_keys):
            group_key.encode_batch(batch)  # fills `batch.cache`, which slices of the batch inherit
        for random_factor in model_spec.random_factors:
            self._encode_groups(random_factor, batch)
        return factor_codes

    def _encode_groups(self, factor: RandomFactor, batch: Batch) -> IndexArray:
        if self.model_spec.ignores_groups:
            return np.full(len(batch), -1)
        return factor.key.encode_batch(batch)

    def iter_blocks(
        self, batch: Batch, codes: FactorCodes, row_range: range | None = None
    ) -> Iterator[tuple[Block, Batch]]:
        """Yield `(block, block_batch)`: each encoded block, and the rows of `batch` that it holds.

        `codes` is the result of `encode_factors(batch)`, and `row_range` defaults to all rows.
        Iterate under `np.errstate(all="ignore")`: non-finite values are for the caller to detect.
        """
        all_rows = slice(0, len(batch))
        row_range = range(all_rows.stop) if row_range is None else row_range
        block_rows = self._compute_block_rows()
        for start in range(row_range.start, row_range.stop, block_rows):
            row_slice = slice(start, min(start + block_rows, row_range.stop))
            block_batch = batch if row_slice == all_rows else batch.take_rows(row_slice)
            level_codes = {
                key: code_map.take(batch_codes[row_slice])
                for key, (batch_codes, code_map) in codes.items()
            }
            yield self._build_block(block_batch, level_codes), block_batch

    def _compute_block_rows(self) -> int:
        """Return the number of rows per block.

        A block is sized for the CPU cache, with at least 4096 rows. It grows to amortize costs
        that are paid once per block, up to `_MAX_BLOCK_ELEMENTS`, and never has under 16 rows.
        """
        if self.min_block_rows is None:
            return sys.maxsize
        model_spec, columns = self.model_spec, self._columns
        column_count = columns.dense_count + 1  # including the response
        block_rows = max(
            _CACHE_BLOCK_ELEMENTS // column_count,
            4096,
            self.min_block_rows,
            len(columns.sparse_indices) ** 2,
            4 * self.absorbed.column_count if self.absorbed else 0,
        )
        # Sums by level cost O(n_levels) per block, so many levels call for long blocks.
        level_counts = [*map(len, self.keys.values()), *map(len, model_spec.absorbed_effects)]
        level_counts += [len(coding.levels) for coding in model_spec.by_groups]
        block_rows = max(block_rows, 4 * max(level_counts, default=0))
        return max(min(block_rows, _MAX_BLOCK_ELEMENTS // column_count), 16)

    def _build_block(self, batch: Batch, codes: dict[str, IndexArray]) -> Block:
        model_spec, columns, row_count = self.model_spec, self._columns, len(batch)
        interpreter, variables = model_spec.interpreter, model_spec.expanded_terms.variables
        values, column_index = np.empty((columns.dense_count + 1, row_count)), 0
        numeric_cache: dict[str, Array] = {}

        def encode_variable(key: str, is_full_rank: bool) -> Array:
            if key in codes:
                level_proportions = self.level_proportions[key] if self.level_proportions else None
                return model_spec.factors[key].encode_columns(
                    codes[key], is_full_rank, level_proportions
                )
            if key not in numeric_cache:
                column = interpreter.evaluate_column(node := variables[key], batch)
                numeric_cache[key] = (
                    column.values
                    if column.kind == "matrix"
                    else interpreter.to_float64(node, column)[None]
                )
            return numeric_cache[key]

        def encode_subterm(subterm: CodedSubterm) -> Array:
            product = encode_variable(*subterm[0]) if subterm else np.ones((1, row_count))
            # Multiply all pairs of columns, with the earlier variables varying fastest.
            for variable in subterm[1:]:
                product = (encode_variable(*variable)[:, None] * product).reshape(-1, row_count)
            return product

        for subterm in columns.dense_subterms:
            product = encode_subterm(subterm)
            values[column_index : column_index + len(product)] = product
            column_index += len(product)
        sparse_part = None
        if columns.sparse_terms:
            evaluate_numeric = partial(encode_variable, is_full_rank=True)
            matrix = build_sparse_matrix(
                columns.sparse_terms,
                model_spec.variable_encodings,
                codes,
                evaluate_numeric,
                row_count,
            )
            sparse_part = SparseColumns(matrix, self._sparse_indices)
        response, trials = self._encode_response(batch)
        values[-1] = response
        random_columns = tuple(
            RandomColumns(
                self._encode_groups(factor, batch),
                np.concatenate(list(map(encode_subterm, factor.subterms)), dtype=float),
            )
            for factor in model_spec.random_factors
        )
        offsets = [
            interpreter.to_float64(node, interpreter.evaluate_column(node, batch))
            for node in model_spec.expanded_terms.offsets
        ]
        if self.random_modes:
            offsets += map(RandomColumns.matvec, random_columns, self.random_modes, strict=True)
            random_columns = ()
        offset: Any = None
        if offsets:
            offset = sum(offsets)
            values[-1] -= offset
        weights = batch.compute_weights(self.weights)
        if trials is not None:
            weights = trials if weights is None else weights * trials
        keys: dict[str, Array] = {name: key.encode_batch(batch) for name, key in self.keys.items()}
        if self.time is not None:
            times = batch.columns[self.time]
            keys["time"] = (
                self.time_frequency.count_periods(times)
                if self.time_frequency
                else times.to_float64()
            )
        if model_spec.by_groups:
            keys["by"] = model_spec.compute_group_ids(batch)
        return Block(
            values,
            weights,
            codes[self.absorbed.variables[0]] if self.absorbed else None,
            offset,
            batch.start,
            keys,
            self.level_proportions[self.absorbed.variables[0]]
            if self.level_proportions and self.absorbed
            else None,
            batch.frequencies,
            tuple([key.encode_batch(batch) for key in model_spec.fixed_effect_keys]),
            sparse_part,
            None if offset is None else response,
            trials,
            random_columns=random_columns,
            slope_variables=tuple(
                [
                    self._encode_slopes(item, batch)
                    for item in model_spec.expanded_terms.varying_slopes
                ]
            ),
        )

    def _encode_slopes(self, slopes: VaryingSlopes, batch: Batch) -> SlopeVariables | None:
        if not slopes.variables:
            return None
        interpreter = self.model_spec.interpreter
        rows = [np.ones(len(batch))] * slopes.has_intercept + [
            interpreter.to_float64(node, interpreter.evaluate_column(node, batch))
            for node in slopes.variables
        ]
        return SlopeVariables(np.array(rows), slopes.has_intercept)

    def compute_weights(self, batch: Batch) -> Array:
        """Return each row's prior weight, times its frequency weight and its binomial trials."""
        prior_weights = batch.compute_weights(self.weights)
        weights = np.ones(len(batch)) if prior_weights is None else prior_weights
        if not isinstance(self.model_spec.response_type, TrialsResponse):
            return weights
        assert self.model_spec.response is not None
        outcome_counts = self.model_spec.interpreter.evaluate_column(
            self.model_spec.response, batch
        )
        return np.asarray(weights * outcome_counts.values.sum(axis=0))

    def _encode_response(self, batch: Batch) -> tuple[Array, Array | None]:
        """Return the response and the binomial trials, each of shape (n_rows,).

        The trials are None unless the response has columns of successes and failures, in which
        case the response is the proportion of successes.
        """
        model_spec, node = self.model_spec, self.model_spec.response
        if node is None or not self.with_response:
            return np.zeros(len(batch)), None
        interpreter, response_type = model_spec.interpreter, model_spec.response_type
        column = interpreter.evaluate_column(node, batch)
        if isinstance(response_type, NumericResponse):  # its errors point at the formula
            return interpreter.call_at_node(node, response_type.encode_column, column)
        return response_type.encode_column(column)
