"""Row labels as a way to select rows: in a list, or as the variable `index` of an expression."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from formulareg.data.columns import Batch, Column
from formulareg.data.conversion import from_pandas
from formulareg.data.sources.base import Source
from formulareg.data.sources.views import DerivedColumn, SourceView
from formulareg.errors import DataError
from formulareg.messages import format_count, format_list, format_suggestion

INDEX_VARIABLE = "index"
MAX_SUGGESTION_CANDIDATES = 10_000  # bounds the cost of searching for a similar label


def is_row_label_variable(name: str, source: Source) -> bool:
    """Return whether `name` refers to the row labels of `source`, and not to a column."""
    return name in source.index_names or (name == INDEX_VARIABLE and name not in source.names)


def add_index_variable(source: Source) -> SourceView:
    """Return a view of `source` with its row labels in the hidden column `INDEX_VARIABLE`."""
    # A streamed source needs a column to read, in order to count its rows.
    input_columns = () if source.is_in_memory else tuple(source.names[:1])
    return SourceView.from_source(source).with_columns(
        DerivedColumn(INDEX_VARIABLE, input_columns, _build_index_column)
    )


def list_data_columns(view: SourceView, columns: Sequence[str]) -> list[str]:
    """Return `view.find_input_columns(columns)`, without a column read only to number the rows."""
    other_columns = (column for column in view.derived_columns if column.name != INDEX_VARIABLE)
    names = SourceView(view.base, tuple(other_columns)).find_input_columns(columns)
    return [name for name in names if name != INDEX_VARIABLE or name in view.names]


def _build_index_column(batch: Batch) -> Column:
    labels = batch.get_row_labels()
    if labels.nlevels > 1:
        raise DataError(
            f"{INDEX_VARIABLE} is ambiguous, because the data has a MultiIndex with the levels "
            f"{list(labels.names)}. Refer to one level by its name."
        )
    return from_pandas(pd.Series(labels), INDEX_VARIABLE)


def convert_labels_to_mask(subset: Any, source: Source) -> Any:
    """Return a boolean mask of the rows of `source` if `subset` lists row labels, else `subset`.

    Raise `DataError` if a label is unknown, or is not listed once for each row that has it. The
    latter rejects a 0/1 mask, a resample with replacement, and some of the rows that share a label.
    """
    if not pd.api.types.is_list_like(subset) or getattr(subset, "ndim", 1) != 1:
        return subset
    labels = subset if isinstance(subset, pd.Index) else pd.Index(_to_sequence(subset))
    is_mask = labels.dropna().inferred_type == "boolean" or labels.dropna().empty
    if len(labels) and (is_mask or not pd.api.types.is_hashable(labels[0])):
        return subset  # attaching it validates its shape
    if not source.is_in_memory:
        raise DataError(
            "With streamed data, subset must be a condition, such as "
            f"'{INDEX_VARIABLE} not in [3, 7]', not a list of row labels."
        )
    # A mask is attached to the unfiltered rows.
    index = SourceView.from_source(source).base.load_batch([]).get_row_labels()
    if len(labels) == len(index) > 2 and labels.nlevels == 1 and labels.isin([0, 1]).all():
        raise DataError(
            "subset has a 0 or 1 for each row, but integers are read as row labels. "
            "For a mask, pass booleans, as in subset=mask == 1."
        )
    distinct_labels = index.unique()
    row_codes = distinct_labels.get_indexer(index)
    is_comparable = labels.nlevels == index.nlevels
    label_codes = distinct_labels.get_indexer(labels) if is_comparable else np.full(len(labels), -1)
    if (label_codes < 0).any():
        unknown_labels = labels[label_codes < 0].unique().tolist()
        candidates = distinct_labels[:MAX_SUGGESTION_CANDIDATES].tolist()
        raise DataError(f"In subset, {describe_unknown_labels(unknown_labels, candidates)}")
    row_counts = np.bincount(row_codes)
    listed_counts = np.bincount(label_codes, minlength=len(row_counts))
    for code in np.flatnonzero((listed_counts > 0) & (listed_counts != row_counts)).tolist():
        raise DataError(
            f"subset lists the label {distinct_labels[[code]].tolist()[0]!r} "
            f"{format_count(listed_counts[code], 'time')}, but the data has "
            f"{format_count(row_counts[code], 'row')} with that label. List a label once for each "
            "of its rows, or pass a boolean mask. To repeat rows, use freq_weights."
        )
    return listed_counts[row_codes] > 0


def _to_sequence(values: Any) -> Any:
    """Return `values` in a form that `pandas.Index` accepts, in which tuples form a MultiIndex."""
    if hasattr(values, "__array__") and (values := np.asarray(values)).dtype.kind != "O":
        return values
    return list(values)


def describe_unknown_labels(unknown_labels: list[Any], valid_labels: list[Any]) -> str:
    """Return a clause that names `unknown_labels`, then a hint drawn from `valid_labels`."""
    if all(isinstance(label, str) for label in (unknown_labels[0], *valid_labels)):
        hint = format_suggestion(unknown_labels[0], valid_labels)
    else:
        examples = format_list(map(repr, valid_labels[:3]))
        hint = f"Rows are selected by label, not by position. The first labels are {examples}."
    return f"no row has the label {format_list(map(repr, unknown_labels), 'or')}. {hint}"
