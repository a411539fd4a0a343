"""Filtering rows and deriving columns with formula expressions. Streamed data stays streamed."""

import reprlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

import pandas as pd

from formulareg.data.columns import normalize_unicode
from formulareg.data.loading import as_source
from formulareg.data.sources.base import Source
from formulareg.data.sources.in_memory import PolarsTableSource
from formulareg.data.sources.views import SourceView
from formulareg.decorators import wrap_public_call
from formulareg.design.bound_formula import validate_env
from formulareg.design.expressions import prepare_expression
from formulareg.design.row_options import RowOptions
from formulareg.errors import SettingError
from formulareg.formula.parser import parse_expression
from formulareg.type_aliases import (
    ColumnNames,
    DataLike,
    Environment,
    RowValues,
)

if TYPE_CHECKING:
    import polars as pl


@wrap_public_call
def subset(
    data: DataLike,
    condition: str | None,
    *,
    time: RowValues | None = None,
    panel: ColumnNames | RowValues | None = None,
    env: Environment | None = None,
) -> Source:
    """Select the rows that satisfy a condition.

    Parameters
    ----------
    $data
    condition : str or None
        A boolean expression, such as "Year >= 2010". In it, `index` refers to the row labels unless
        a column has that name, as in "index not in [3, 7]". None removes all earlier conditions.
    $time_and_panel
    $env

    Returns
    -------
    Source
        A view of the selected rows, which any `data` argument accepts. Its `frame()` method
        returns a DataFrame. Lags are still computed from all rows.

    Examples
    --------
    >>> fr.ols("Sales ~ TV", fr.subset("marketing", "TV > median(TV)")).nobs
    100
    """
    source = as_source(data)
    if condition is None:
        return SourceView.from_source(source).without_filters()
    if not isinstance(condition, str):
        raise SettingError(
            f'condition must be a string, such as "x > 0", not {type(condition).__name__}. '
            "Pass a boolean mask or row labels to the subset option of a fit."
        )
    options = RowOptions(condition, time=time, panel=panel).with_column_names(source)
    return options.apply_to_source(source, validate_env(env or {}))


@wrap_public_call
def transform(
    data: DataLike,
    columns: Mapping[str, str],
    *,
    time: RowValues | None = None,
    panel: ColumnNames | RowValues | None = None,
    env: Environment | None = None,
) -> Any:
    """Add or replace columns by evaluating expressions in order.

    Statistics in an expression, such as a mean, are estimated once from these rows. To have them
    estimated in each cross-validation fold and saved with a model, put the expression in the
    model formula instead.

    Parameters
    ----------
    $data
    columns : dict
        A mapping from column names to expressions. An expression can use the preceding columns.
    $time_and_panel
    $env

    Returns
    -------
    DataFrame or Source
        A data frame of the same type if `data` is a pandas or Polars frame. Otherwise a view that
        any `data` argument accepts, and whose `frame()` method returns a DataFrame.

    Examples
    --------
    >>> fr.transform("marketing", {"spent": "TV + Radio"}).names[-1]
    'spent'
    """
    if not isinstance(columns, Mapping) or not all(
        isinstance(value, str) for value in columns.values()
    ):
        raise SettingError(
            'columns must map names to expression strings, such as {"spent": "TV + Radio"}, '
            f"not {reprlib.repr(columns)}."
        )
    source, env = as_source(data), validate_env(env or {})
    is_frame = isinstance(data, pd.DataFrame) or isinstance(source, PolarsTableSource)
    options = RowOptions(time=time, panel=panel).with_column_names(source)
    for name, expression in columns.items():
        indexed_source = options.add_time_and_panel_columns(source, env)
        view, step = prepare_expression(
            parse_expression(expression), indexed_source, env, options.panel or ()
        )
        source = view.with_columns(step._replace(name=normalize_unicode(str(name)), is_listed=True))
    if not is_frame:
        return source
    new_columns = source.load_batch([normalize_unicode(str(name)) for name in columns]).to_pandas()
    if isinstance(data, pd.DataFrame):
        frame = data.copy(deep=False)
        for name in new_columns.columns:
            frame[name] = new_columns[name].array
        return frame
    polars_frame = cast("pl.DataFrame", data)
    return polars_frame.with_columns(type(polars_frame)(new_columns.reset_index(drop=True)))
