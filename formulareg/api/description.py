"""Previews and summary statistics of a data set, and conversion of data frames to reports."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator

import numpy as np
import pandas as pd

from formulareg.data.columns import Batch, Column, normalize_unicode
from formulareg.data.loading import as_source
from formulareg.decorators import wrap_public_call
from formulareg.design.expressions import ensure_column
from formulareg.errors import SettingError
from formulareg.inference.column_summaries import summarize_columns
from formulareg.messages import validate_choice
from formulareg.reporting.render.report import Report
from formulareg.results.display_frames import PandasTable, as_report_table, build_table_report
from formulareg.runtime.arrays import Array
from formulareg.solvers.settings import check_integer
from formulareg.type_aliases import ColumnNames, DataLike


@wrap_public_call
def table(frame: PandasTable) -> Report:
    """Convert a table to a report, which prints without truncation and exports to every format.

    Parameters
    ----------
    frame : DataFrame or Series
        The table to convert.

    Returns
    -------
    Report
        The table, followed by any notes in `frame.attrs`.

    Examples
    --------
    >>> fr.table(fr.ols("Sales ~ TV", "marketing").anova()).as_csv().splitlines()[0]
    ',df,sum_sq,mean_sq,F,pvalue'
    """
    return build_table_report(frame)


@wrap_public_call
def head(data: DataLike, rows: int = 6) -> pd.DataFrame:
    """Return the first rows of a data set, with the values that a formula would read.

    Parameters
    ----------
    $data
    rows : int
        The maximum number of rows.

    Returns
    -------
    DataFrame
        The first rows, with their index labels.

    Examples
    --------
    >>> fr.head("marketing", 3).shape
    (3, 5)
    """
    check_integer("rows", rows, 0)
    source = as_source(data)
    names = [name for name in source.names if name not in source.index_names]

    def take_first_rows(partition_index: int, batches: Iterator[Batch]) -> Batch | None:
        return next((batch.take_rows(slice(0, rows)) for batch in batches if len(batch)), None)

    batch = next(filter(None, source.map_partitions(names, take_first_rows)), Batch({}, range(0)))
    return pd.DataFrame(
        {name: _to_display_values(column) for name, column in batch.columns.items()},
        batch.get_row_labels(),
    )


def _to_display_values(column: Column) -> Array:
    """Return the values of `column`, or its levels for a factor, with NaN where missing."""
    values = column.factor.to_numpy()
    if column.missing_mask is not None:
        values[column.missing_mask] = np.nan
    return values


@wrap_public_call
def describe(
    data: DataLike, columns: ColumnNames | None = None, *, by: ColumnNames | None = None
) -> pd.DataFrame:
    """Summarize each column: its type, missing values, and summary statistics or levels.

    Parameters
    ----------
    $data
    columns : str or list of str, optional
        The columns to summarize. The default is all columns that are not in `by`.
    by : str or list of str, optional
        Grouping columns or expressions. Each observed combination of their levels is summarized
        separately. Missing values form the last level, "(missing)".

    Returns
    -------
    DataFrame
        One row per column, or per group and column, with its type (`kind`) and the numbers of
        nonmissing (`count`) and `missing` values. A numeric column has `mean`, `sd`, `min` and
        `max`. The column `levels` shows the levels of a factor, or the range of a date column.

    Examples
    --------
    >>> fr.describe("marketing").loc["Ethnicity", "kind"]
    'factor'
    >>> fr.describe("marketing", "Sales", by="Ethnicity").index[1]
    ('Asian', 'Sales')
    """
    source, by_names = as_source(data), _list_names("by", by)
    for text in by_names:
        source = ensure_column(source, text, "by", {})
    for name in (names := _list_names("columns", columns)):
        validate_choice("column", name, source.names)
    names = names or [name for name in source.names if name not in by_names]
    description = summarize_columns(source, names, by_names)
    description.attrs["headings"] = {"kind": "type", "missing": "missing values"}
    return as_report_table(description)


def _list_names(parameter: str, value: ColumnNames | None) -> list[str]:
    """Return the distinct names in `value`, the argument of `parameter`."""
    if value is None:
        return []
    names = list(value) if pd.api.types.is_list_like(value) else [value]
    if isinstance(value, pd.Series) or not all(isinstance(name, str) for name in names):
        raise SettingError(
            f"{parameter} must be a column name or a list of names, not {reprlib.repr(value)}."
        )
    return list(dict.fromkeys(normalize_unicode(str(name)) for name in names))
