"""Integer codes for clusters, folds and fixed effects, vectorized for millions of levels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from math import prod
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from formulareg.data.columns import Batch, Column, Level
from formulareg.design.factors import FactorCoding
from formulareg.errors import DataError
from formulareg.runtime.arrays import Array
from formulareg.runtime.merging import TieredMerger
from formulareg.type_aliases import IndexArray, MaskArray

if TYPE_CHECKING:
    from formulareg.design.rows.row_filter import UsedRows

# Integers are looked up in a table, without hashing, if their range per value is below about this.
_MAX_RANGE_PER_LEVEL = 8

# The distinct values of a column: an array if they are integers, and otherwise a tuple.
type GroupLevels = IndexArray | tuple[Level, ...]


@dataclass(frozen=True, eq=False)
class GroupCodes:
    """A mapping from the values of one or more columns to the codes `0, ..., len(self) - 1`.

    Each distinct value of a single column, or each observed combination of several, is a group.

    Attributes
    ----------
    levels : tuple
        The distinct values of each column, as an integer array or a tuple.
    combination_ids : ndarray or None
        The id of each observed combination, in code order: its flat C-order index in the grid of
        `levels`. None for a single column.
    is_labeled : ndarray of shape (n_groups,) or None
        After `remove_labels`, a boolean mask of the codes that `levels` and `combination_ids`
        still describe.
    """

    levels: tuple[GroupLevels, ...]
    combination_ids: IndexArray | None = None
    is_labeled: MaskArray | None = None

    def __len__(self) -> int:
        if self.is_labeled is not None:
            return len(self.is_labeled)
        return len(self.levels[0] if self.combination_ids is None else self.combination_ids)

    def encode_columns(self, columns: Sequence[Column]) -> IndexArray:
        """Return each row's group code, of shape (n_rows,), or -1 for an unknown group."""
        column = (
            columns[0]
            if self.combination_ids is None
            else Column("number", self.compute_combination_ids(columns))
        )
        codes = self._lookups[-1].encode_column(column)
        if self.is_labeled is None:
            return codes
        return np.append(np.flatnonzero(self.is_labeled), -1)[codes]

    def remove_labels(self, is_labeled: MaskArray) -> GroupCodes:
        """Return a mapping with the same codes that keeps only the labels where `is_labeled`.

        `is_labeled` is a boolean mask of shape (n_groups,). The other groups then encode as -1.
        A mapping that is already redacted is returned unchanged.
        """
        if self.is_labeled is not None or is_labeled.all():
            return self
        if self.combination_ids is None:
            return GroupCodes(
                (_take_levels(self.levels[0], np.flatnonzero(is_labeled)),), None, is_labeled
            )
        levels, combination_ids = drop_unused_levels(self.levels, self.combination_ids[is_labeled])
        return GroupCodes(levels, combination_ids, is_labeled)

    def compute_combination_ids(self, columns: Sequence[Column]) -> IndexArray:
        """Return each row's flat index in the grid of `levels`, or -1 if a value is unknown."""
        codes = [
            lookup.encode_column(column)
            for lookup, column in zip(self._lookups, columns, strict=False)
        ]
        combination_ids = np.ravel_multi_index(codes, list(map(len, self.levels)), mode="wrap")
        return np.where(np.min(codes, axis=0) < 0, -1, combination_ids)

    @cached_property
    def _lookups(self) -> list[_LevelLookup]:
        """A lookup for each column, followed by one for `combination_ids` if there are any."""
        return [
            _LevelLookup(levels)
            for levels in (*self.levels, self.combination_ids)
            if levels is not None
        ]

    def build_index(self, names: Sequence[str], is_selected: MaskArray) -> pd.Index:
        """Return the labels of the groups where `is_selected`, omitting redacted ones.

        `is_selected` has shape (n_groups,), and `names` has a name per column. Several columns
        give a `MultiIndex`.
        """
        is_selected = is_selected if self.is_labeled is None else is_selected[self.is_labeled]
        if self.combination_ids is None:
            return pd.Index(self.levels[0], name=names[0])[is_selected]
        codes = np.unravel_index(self.combination_ids[is_selected], list(map(len, self.levels)))
        arrays = [
            pd.Index(levels)[level_codes]
            for levels, level_codes in zip(self.levels, codes, strict=True)
        ]
        return pd.MultiIndex.from_arrays(arrays, names=list(names))


def drop_unused_levels(
    levels: Sequence[GroupLevels], combination_ids: IndexArray
) -> tuple[tuple[GroupLevels, ...], Array]:
    """Return the `levels` that occur in `combination_ids`, and the ids in that smaller grid."""
    codes = np.unravel_index(combination_ids, list(map(len, levels)))
    used_codes, new_codes = zip(
        *(np.unique(factor_codes, return_inverse=True) for factor_codes in codes), strict=True
    )
    kept_levels = tuple(map(_take_levels, levels, used_codes, strict=True))
    return kept_levels, np.asarray(np.ravel_multi_index(new_codes, list(map(len, kept_levels))))


def _take_levels(levels: GroupLevels, codes: IndexArray) -> GroupLevels:
    return (
        levels[codes] if isinstance(levels, np.ndarray) else tuple(levels[code] for code in codes)
    )


class _LevelLookup:
    """Maps values to their indices in `levels`, by table for dense integers, else by hashing."""

    def __init__(self, levels: GroupLevels) -> None:
        self._levels, self._table = levels, None
        if isinstance(levels, np.ndarray) and _is_dense_range(
            minimum := levels.min(), levels.max(), len(levels)
        ):
            # Pad each end with -1, so that clipped out-of-range values are unknown.
            self._table_offset = int(minimum) - 1
            self._table = np.full(levels.max() - minimum + 3, -1)
            self._table[levels - self._table_offset] = np.arange(len(levels))

    @cached_property
    def _index(self) -> pd.Index:
        return pd.Index(self._levels)

    def encode_column(self, column: Column) -> IndexArray:
        """Return the index of each row's value among the levels, or -1 if it is not one of them."""
        if _is_integer_column(column) and self._table is not None:
            return self._table.take(
                np.subtract(column.values, self._table_offset, dtype=np.int64), mode="clip"
            )
        if _is_integer_column(column) and isinstance(self._levels, np.ndarray):
            return np.asarray(self._index.get_indexer(column.values))  # type: ignore[arg-type]
        factor = column.factor
        code_map = self._index.get_indexer(pd.Index(factor.levels))
        if len(code_map) and isinstance(factor.levels[0], str) != isinstance(self._levels[0], str):
            # One side is text and the other is not: match by normalized text, as 2 with "02".
            code_map = (
                FactorCoding(tuple(self._index.tolist())).build_code_map(factor)[:-1].clip(-1)
            )
        return np.asarray(np.append(code_map, -1).take(factor.values))


def _is_integer_column(column: Column) -> bool:
    return (
        column.kind == "number" and column.values.dtype.kind == "i" and column.missing_mask is None
    )


def _is_dense_range(minimum: np.integer, maximum: np.integer, value_count: int) -> bool:
    """Return whether a table over `minimum..maximum` is small, and safe from int64 overflow."""
    return (
        int(maximum) - int(minimum) < _MAX_RANGE_PER_LEVEL * value_count + 1000
        and abs(int(minimum)) < 2**62
    )


@dataclass(frozen=True, eq=False)
class GroupKey:
    """A grouping of rows: a `GroupCodes`, and a function that gets its columns from a batch."""

    get_columns: Callable[[Batch], list[Column]]
    group_codes: GroupCodes

    def __len__(self) -> int:
        return len(self.group_codes)

    def encode_batch(self, batch: Batch) -> IndexArray:
        """Return each row's group code (-1 if unknown), and cache the codes in `batch.cache`."""
        if self.group_codes not in batch.cache:
            with np.errstate(all="ignore"):
                batch.cache[self.group_codes] = self.group_codes.encode_columns(
                    self.get_columns(batch)
                )
        return batch.cache[self.group_codes]

    def rank_by_first_row(self, rows: UsedRows) -> IndexArray:
        """Return the rank of each group by its first row in `rows`, of shape (n_groups,).

        Unlike the codes, the ranks do not depend on the group labels or on the batching.
        """
        order = pd.unique(np.concatenate(rows.reduce(partial(_list_distinct_codes, self))))
        return np.argsort(order)

    @classmethod
    def from_rows(cls, rows: UsedRows, get_columns: Callable[[Batch], list[Column]]) -> GroupKey:
        """Find the groups in `rows`, in one pass for a single column and two for several.

        Raise `DataError` if a value is not finite, or if the grid of levels is too large to index
        with int64.
        """
        levels = tuple(
            _as_levels(merger.merge_tiers())
            for merger in rows.reduce(partial(_collect_distinct_values, get_columns))
        )
        group_codes = GroupCodes(levels)
        if len(levels) == 1:
            return cls(get_columns, group_codes)
        if prod(map(len, levels)) > 2**62:
            raise DataError(
                "The interaction of these factors has more than 2^62 combinations of levels. Use "
                "fewer factors."
            )
        combination_ids = rows.reduce(
            partial(_collect_distinct_combinations, get_columns, group_codes)
        ).merge_tiers()
        return cls(get_columns, GroupCodes(levels, combination_ids))

    @classmethod
    def from_column_names(cls, rows: UsedRows, names: Sequence[str]) -> GroupKey:
        """Find the groups that the data columns `names` form in `rows`."""
        return cls.from_rows(rows, partial(_get_columns, names))


def _list_distinct_codes(key: GroupKey, batch: Batch) -> list[IndexArray]:
    return [pd.unique(key.encode_batch(batch))]


def _get_columns(names: Sequence[str], batch: Batch) -> list[Column]:
    return [batch.columns[name] for name in names]


def _collect_distinct_values(
    get_columns: Callable[[Batch], list[Column]], batch: Batch
) -> tuple[TieredMerger[Array], ...]:
    with np.errstate(all="ignore"):
        return tuple(
            TieredMerger(_merge_distinct_values, (_find_distinct_values(column),))
            for column in get_columns(batch)
        )


def _collect_distinct_combinations(
    get_columns: Callable[[Batch], list[Column]], group_codes: GroupCodes, batch: Batch
) -> TieredMerger[Array]:
    return TieredMerger(
        _merge_distinct_values,
        (
            _find_distinct_values(
                Column("number", group_codes.compute_combination_ids(get_columns(batch)))
            ),
        ),
    )


def _find_distinct_values(column: Column) -> Array:
    """Return the values that occur in `column`, of shape (n_distinct,), not necessarily sorted.

    The dtype is int64 for an integer column, and object otherwise. Raises `DataError` if a row of a
    non-integer column has no level.
    """
    if not _is_integer_column(column):
        factor = column.factor
        if factor.values.min() < 0:
            raise DataError(
                factor.parse_error
                or "A fixed-effect or cluster variable is not finite in some rows."
            )
        is_present = np.bincount(factor.values, minlength=len(factor.levels)) > 0
        return np.array(factor.levels, object)[is_present]
    values = column.values.astype(np.int64, copy=False)
    if not _is_dense_range(minimum := values.min(), maximum := values.max(), len(values)):
        return np.asarray(pd.unique(values))
    is_present = np.zeros(maximum - minimum + 1, bool)
    is_present[values - minimum] = True
    return np.asarray(np.flatnonzero(is_present) + minimum)


def _merge_distinct_values(first: Array, second: Array) -> Array:
    return np.asarray(pd.unique(np.concatenate([first, second])))


def _as_levels(values: Array) -> GroupLevels:
    return tuple(values.tolist()) if values.dtype == object else values
