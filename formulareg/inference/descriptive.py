"""Correlation matrices and frequency tables, computed by streaming over a `Source`."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from formulareg.data.columns import Batch, Column, Level, factorize_columns
from formulareg.data.sources.base import Source
from formulareg.design.factors import ObservedLevels
from formulareg.errors import DataError
from formulareg.messages import format_list
from formulareg.runtime.merging import merge_all
from formulareg.type_aliases import FloatArray, IndexArray

MAX_CORRELATION_COLUMNS = 2000
MAX_COUNT_CELLS = 1_000_000
MISSING_LABEL = "(missing)"

# A level of each grouping column, or None where the value is missing.
type GroupLabels = tuple[Level | None, ...]


def read_first_batch(source: Source, column_names: Sequence[str]) -> Batch:
    """Return the first non-empty batch of `source`; raise `DataError` if it has no rows."""
    first_batches = source.map_partitions(
        column_names, lambda _, batches: next(filter(len, batches), None)
    )
    if (batch := next(filter(None, first_batches), None)) is None:
        raise DataError(" ".join(["There are no rows.", *source.describe_row_filters()]))
    return batch


def compute_correlation_matrix(source: Source, column_names: Sequence[str]) -> pd.DataFrame:
    """Return the Pearson correlations of the columns, each on its pairwise-complete rows.

    An entry is NaN if either column is constant on those rows. Raises `DataError` for a
    categorical column, or for more than `MAX_CORRELATION_COLUMNS` columns.
    """
    if len(column_names) > MAX_CORRELATION_COLUMNS:
        raise DataError(
            f"A correlation matrix can have at most {MAX_CORRELATION_COLUMNS:,} columns, not "
            f"{len(column_names):,}. Select fewer with columns."
        )
    first_columns = read_first_batch(source, column_names).columns
    for name in (name for name in column_names if first_columns[name].kind == "factor"):
        raise DataError(
            first_columns[name].parse_error
            or f"{name} is categorical, but a correlation requires numeric columns."
        )
    centers = np.array([_estimate_center(first_columns[name]) for name in column_names])
    pair_counts, sums, square_sums, gram = source.reduce(
        column_names, partial(_sum_pairwise_moments, column_names, centers)
    )
    with np.errstate(all="ignore"):
        centered_squares = square_sums - sums**2 / pair_counts
        # A sum of squares at the level of rounding error means that the column is constant.
        centered_squares[centered_squares <= 1e-13 * square_sums] = np.nan
        correlations = (gram - sums * sums.T / pair_counts) / np.sqrt(
            centered_squares * centered_squares.T
        )
    table = pd.DataFrame(correlations.clip(-1, 1), list(column_names), list(column_names))
    if np.ptp(pair_counts):
        table.attrs["notes"] = [
            "Each correlation uses the rows where both variables are observed (pairwise deletion)."
        ]
    return table


def _estimate_center(column: Column) -> float:
    """Return the median of the first values; subtracting it avoids catastrophic cancellation."""
    values = column.drop_missing().to_float64()[:10_000]
    return float(np.median(values)) if len(values) else 0.0


def _sum_pairwise_moments(
    column_names: Sequence[str], centers: FloatArray, partition_index: int, batches: Iterator[Batch]
) -> FloatArray:
    """Return a partition's pairwise-complete sums, of shape (4, n_columns, n_columns).

    Entry [:, i, j] holds the count and the sums of x_i, x_i**2 and x_i * x_j over the rows where
    both columns are finite, after subtracting `centers`. Returns None if there are no rows.
    """

    def sum_chunk(batch: Batch) -> FloatArray:
        x = np.array([batch.columns[name].to_float64() for name in column_names]) - centers[:, None]
        is_present = np.isfinite(x)
        x, indicators = np.where(is_present, x, 0), is_present.astype(float)
        return np.array([indicators @ indicators.T, x @ indicators.T, x**2 @ indicators.T, x @ x.T])

    chunk_size = 2**18 // len(column_names)
    chunks = (
        batch.take_rows(slice(start, start + chunk_size))
        for batch in batches
        for start in range(0, len(batch), chunk_size)
    )
    return merge_all(map(sum_chunk, chunks))


def build_frequency_table(source: Source, column_names: Sequence[str]) -> pd.DataFrame:
    """Return the count and proportion of each level of one column, or the cross-tabulation of two.

    Missing values form a final level. Raises `DataError` if there are no rows, or if the table
    would exceed `MAX_COUNT_CELLS` cells.
    """
    read_first_batch(source, column_names)
    observed_levels, cell_counts = source.reduce(column_names, partial(_count_cells, column_names))
    axis_levels = [
        [
            *column_levels.list_ordered_levels(),
            *([None] if any(cell[axis] is None for cell in cell_counts) else []),
        ]
        for axis, column_levels in enumerate(observed_levels)
    ]
    if np.prod(list(map(len, axis_levels))) > MAX_COUNT_CELLS:
        raise DataError(
            f"The table of {format_list(column_names)} would have more than {MAX_COUNT_CELLS:,} "
            "cells. Bin a numeric variable, as in cut(x, 5)."
        )
    axis_labels = [
        pd.Index([MISSING_LABEL if level is None else level for level in levels], name=name)
        for name, levels in zip(column_names, axis_levels, strict=True)
    ]
    if len(column_names) == 2:
        return pd.DataFrame(
            [
                [cell_counts.get((row_level, column_level), 0) for column_level in axis_levels[1]]
                for row_level in axis_levels[0]
            ],
            axis_labels[0],
            axis_labels[1],
        )
    level_counts = np.array([cell_counts[level,] for level in axis_levels[0]])
    return pd.DataFrame(
        {"count": level_counts, "share": level_counts / level_counts.sum()}, axis_labels[0]
    )


type _CellCounts = tuple[tuple[ObservedLevels, ...], dict[GroupLabels, int]]


def _count_cells(
    column_names: Sequence[str], partition_index: int, batches: Iterator[Batch]
) -> _CellCounts:
    """Return each column's observed levels in a partition, and the row count by tuple of levels."""

    def count_batch(batch: Batch) -> _CellCounts:
        factors = [batch.columns[name].factor for name in column_names]
        cell_codes, cells = factorize_with_missing(factors)
        observed_levels = tuple(map(ObservedLevels.from_factor, factors))
        return observed_levels, dict(zip(cells, np.bincount(cell_codes).tolist(), strict=True))

    return merge_all(map(count_batch, filter(len, batches)))


def factorize_with_missing(factors: Sequence[Column]) -> tuple[IndexArray, Sequence[GroupLabels]]:
    """Return the result of `factorize_columns`, but with missing values as the level None."""
    padded_levels: list[list[Any]] = [[*factor.levels, None] for factor in factors]
    # The modulo maps the missing-value code, -1, to the appended level.
    return factorize_columns(
        [
            Column("factor", factor.values.astype(int) % len(levels), levels)
            for factor, levels in zip(factors, padded_levels, strict=True)
        ]
    )
