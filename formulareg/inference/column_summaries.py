"""Summary statistics of columns, overall or by group, computed in one pass over a `Source`."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from formulareg.data.columns import Batch, Column, ColumnKind, Level
from formulareg.data.sources.base import Source
from formulareg.design.factors import ObservedLevels
from formulareg.design.transforms.accumulators import MeanVarianceAccumulator, MinMaxAccumulator
from formulareg.inference.descriptive import MISSING_LABEL, GroupLabels, factorize_with_missing
from formulareg.messages import format_list
from formulareg.runtime.merging import merge_all
from formulareg.type_aliases import FloatArray, IndexArray

_STATISTIC_NAMES = ["kind", "count", "missing", "mean", "sd", "min", "max", "levels"]

type _Moments = tuple[MeanVarianceAccumulator, MinMaxAccumulator]
type _LevelCounts = dict[Level, int]


class _ColumnStatistics(NamedTuple):
    """The statistics of one column. `merge_all` merges them by field, into a plain tuple.

    `moments` and `level_counts` omit the groups that have no value of that type.
    """

    type_counts: dict[ColumnKind, int]
    parse_errors: list[str]
    observed_levels: ObservedLevels | None
    moments: dict[GroupLabels, _Moments]
    level_counts: dict[GroupLabels, _LevelCounts]


# The levels of each grouping column, the row count of each group, and each column's statistics.
type _Statistics = tuple[
    tuple[ObservedLevels, ...], dict[GroupLabels, int], dict[str, _ColumnStatistics]
]


def summarize_columns(source: Source, names: Sequence[str], by: Sequence[str]) -> pd.DataFrame:
    """Return the statistics of the columns `names`, with a row for each group and column.

    The groups are the observed combinations of the columns `by`, in level order, with missing
    values as the last level. Without `by`, the index holds only the column names.
    """
    statistics = source.reduce(
        list(dict.fromkeys([*names, *by])), partial(_accumulate_partition, names, by)
    )
    by_levels, row_counts, statistics_by_name = statistics or ((), {}, {})
    by_ranks = list(map(_rank_levels, by_levels))
    keys = sorted(
        row_counts,
        key=lambda key: [
            ranks.get(level, len(ranks)) for ranks, level in zip(by_ranks, key, strict=True)
        ],
    )
    rows_by_name = {
        name: _build_rows(_ColumnStatistics(*column_statistics), row_counts)
        for name, column_statistics in statistics_by_name.items()
    }
    labels = [
        (*(MISSING_LABEL if level is None else level for level in key), name)
        for key in keys
        for name in rows_by_name
    ]
    index = pd.MultiIndex.from_tuples(labels, names=[*by, "column" if by else None])
    table = pd.DataFrame(
        [rows[key] for key in keys for rows in rows_by_name.values()],
        index if by else index.get_level_values(0),
        _STATISTIC_NAMES,
    )
    return table.dropna(axis=1, how="all")


def _accumulate_partition(
    names: Sequence[str], by: Sequence[str], partition_index: int, batches: Iterator[Batch]
) -> _Statistics | None:
    """Return the merged statistics of `batches`, or None if there are none."""

    def accumulate_batch(batch: Batch) -> _Statistics:
        factors = [batch.columns[name].factor for name in by]
        codes, keys = factorize_with_missing(factors) if by else (np.zeros(len(batch), int), [()])
        return (
            tuple(map(ObservedLevels.from_factor, factors)),
            dict(zip(keys, np.bincount(codes, minlength=len(keys)).tolist(), strict=True)),
            {name: _accumulate_column(batch.columns[name], codes, keys) for name in names},
        )

    return merge_all(map(accumulate_batch, batches))


def _accumulate_column(
    column: Column, codes: IndexArray, keys: Sequence[GroupLabels]
) -> _ColumnStatistics:
    """Return the statistics of `column`, whose row i is in the group `keys[codes[i]]`."""
    if (missing_mask := column.missing_mask) is not None:
        column, codes = column.drop_missing(), codes[~missing_mask]
    parse_errors = [column.parse_error] if column.parse_error else []
    statistics = _ColumnStatistics({column.kind: len(column)}, parse_errors, None, {}, {})
    if not len(column):
        return statistics
    if column.kind != "factor":
        return statistics._replace(moments=_compute_moments(column.to_float64(), codes, keys))
    level_count = len(column.levels)
    cell_codes, cells = pd.factorize(codes * level_count + column.values)
    for cell, count in zip(cells.tolist(), np.bincount(cell_codes).tolist(), strict=True):
        group_counts = statistics.level_counts.setdefault(keys[cell // level_count], {})
        group_counts[column.levels[cell % level_count]] = count
    return statistics._replace(observed_levels=ObservedLevels.from_factor(column))


@np.errstate(all="ignore")
def _compute_moments(
    x: FloatArray, codes: IndexArray, keys: Sequence[GroupLabels]
) -> dict[GroupLabels, _Moments]:
    """Return the moments and range of `x` in each group."""
    if len(keys) == 1:
        return {keys[0]: (MeanVarianceAccumulator.from_values(x), MinMaxAccumulator.from_values(x))}
    groups = pd.Series(x).groupby(codes, sort=False)
    table = groups.agg(["count", "mean", "min", "max"])
    table["sum_sq"] = groups.var(ddof=0) * table["count"]
    return {
        keys[code]: (MeanVarianceAccumulator(count, mean, sum_sq), MinMaxAccumulator(low, high))
        for code, count, mean, low, high, sum_sq in table.itertuples()
    }


def _rank_levels(observed_levels: ObservedLevels | None) -> dict[Level | None, int]:
    levels = observed_levels.list_ordered_levels() if observed_levels else []
    return {level: rank for rank, level in enumerate(levels)}


def _build_rows(
    statistics: _ColumnStatistics, row_counts: Mapping[GroupLabels, int]
) -> dict[GroupLabels, dict[str, str | float]]:
    """Return the table row of one column for each group in `row_counts`."""
    column_type = max(statistics.type_counts, key=statistics.type_counts.__getitem__)
    ranks = _rank_levels(statistics.observed_levels)
    rows = {}
    for key, row_count in row_counts.items():
        level_counts, moments = statistics.level_counts.get(key, {}), statistics.moments.get(key)
        count = sum(level_counts.values()) + (moments[0].observation_count if moments else 0)
        row: dict[str, str | float] = {
            "kind": column_type,
            "count": count,
            "missing": row_count - count,
        }
        if level_counts:
            levels = sorted(level_counts, key=lambda level: ranks.get(level, len(ranks)))
            level_summary = f"{len(levels):,}: {format_list(levels, limit=2)}"
            row["levels"] = next(iter(statistics.parse_errors), level_summary)
        elif moments:
            row |= _summarize_moments(*moments, is_date=column_type == "date")
        rows[key] = row
    return rows


def _summarize_moments(
    moments: MeanVarianceAccumulator, value_range: MinMaxAccumulator, is_date: bool
) -> dict[str, str | float]:
    if is_date:
        days = (value_range.minimum, value_range.maximum)
        return {"levels": " to ".join(str(np.datetime64(int(day), "D")) for day in days)}
    return {
        "mean": moments.mean,
        "sd": moments.compute_sd() if moments.observation_count > 1 else np.nan,
        "min": value_range.minimum,
        "max": value_range.maximum,
    }
