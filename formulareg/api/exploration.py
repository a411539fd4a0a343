"""Exploratory plots and tables of columns, or of expressions such as "log(price)"."""

from collections.abc import Sequence

import pandas as pd

from formulareg.data.columns import normalize_unicode
from formulareg.data.loading import as_source
from formulareg.data.sources.base import Source
from formulareg.decorators import wrap_public_call
from formulareg.design.expressions import ensure_column
from formulareg.design.formula_functions import iter_names
from formulareg.design.plan import expand_for_schema
from formulareg.errors import DataError, FormulaError, SettingError
from formulareg.formula.tree import Ones
from formulareg.inference.descriptive import (
    build_frequency_table,
    compute_correlation_matrix,
    read_first_batch,
)
from formulareg.messages import format_list
from formulareg.model.back_transform import format_node_label
from formulareg.results.display_frames import as_report_table
from formulareg.results.drawings import Drawing
from formulareg.type_aliases import (
    ColumnNames,
    DataLike,
)
lazy from formulareg.reporting.plots.exploratory import (
    build_bivariate_chart,
    build_histogram_chart,
    build_scatterplot_matrix,
)


def _add_expression_columns(
    data: DataLike, expressions: Sequence[str | None], purpose: str
) -> tuple[Source, list[str]]:
    """Return a source with a column for each expression that is not None, and their names.

    `purpose` names the caller in error messages.
    """
    source = as_source(data)
    names = [normalize_unicode(str(text)) for text in expressions if text is not None]
    for name in names:
        source = ensure_column(source, name, purpose, {})
    return source, names


def _list_numeric_columns(source: Source) -> list[str]:
    """Return the names of the numeric data columns; raise `DataError` if there are none."""
    data_columns = [name for name in source.names if name not in source.index_names]
    columns = read_first_batch(source, data_columns).columns
    if not (names := [name for name in data_columns if columns[name].kind == "number"]):
        raise DataError(f"data has no numeric column. Its columns are {format_list(data_columns)}.")
    return names


def _list_formula_variables(source: Source, formula: str) -> list[str]:
    """Return the response and the predictors of `formula`, as columns or expressions.

    A basis with several columns, such as `poly(x, 2)`, is replaced by the columns that it reads.
    """
    terms, _ = expand_for_schema(formula, tuple(source.names), tuple(source.index_names), (), False)
    names = []
    for node in filter(None, [terms.formula.response, *terms.variables.values()]):
        name = format_node_label(node)
        try:
            read_first_batch(ensure_column(source, name, "the plot", {}), [name])
            names.append(name)
        except FormulaError:
            columns = [reference.name for reference in iter_names(node)]
            if not columns or not all(map(source.has_column, columns)):
                raise
            names += columns
    names += map(format_node_label, terms.slope_nodes)
    factors = (node for node in terms.grouping_nodes if node not in terms.slope_nodes)
    return [*names, *(f"factor({node.text})" for node in factors if not isinstance(node, Ones))]


@wrap_public_call
def look(
    data: DataLike, y: ColumnNames | None = None, x: str | None = None, *, by: str | None = None
) -> Drawing:
    """Plot the data: a histogram, a scatter plot, box plots or a scatterplot matrix.

    One variable gives a histogram, or the counts of a factor. Two give a scatter plot, or box
    plots for a numeric `y` and a factor `x`. Three or more give a scatterplot matrix.

    Parameters
    ----------
    $data
    y : str or list of str, optional
        The column or expression to plot, a list of them, or a formula such as "y ~ x + z". The
        default is all numeric columns.
    x : str, optional
        The column or expression on the horizontal axis, if `y` is a single variable.
    by : str, optional
        The column or expression that determines the colors. It needs at least two variables.

    Returns
    -------
    Drawing
        The chart, with the methods `plot()` and `plot_text()`.

    Examples
    --------
    >>> fr.look("marketing", "Sales", "TV", by="Ethnicity").plot().savefig("sales.png")
    """
    source = as_source(data)
    if y is None:
        expressions = _list_numeric_columns(source)
    elif isinstance(y, str) and "~" in y and not source.has_column(y):
        expressions = _list_formula_variables(source, y)
    else:
        expressions = list(y) if pd.api.types.is_list_like(y) else [str(y)]
    expressions = list(dict.fromkeys(expressions))
    if not expressions or (x is not None and len(expressions) > 1):
        raise SettingError(
            f"y has {len(expressions)} variables, and x={x!r}. Pass one variable as y with x, "
            "or one or more without x."
        )
    source, names = _add_expression_columns(source, [*expressions, x, by], "the plot")
    by = None if by is None else names.pop()
    if len(names) > 2:
        return Drawing(build_scatterplot_matrix(source, names, by))
    if len(names) == 2:
        return Drawing(build_bivariate_chart(source, names[0], names[1], by))
    if by is not None:
        raise SettingError(f"by={by!r} needs two variables. To compare groups, pass {by} as x.")
    return Drawing(build_histogram_chart(source, names[0]))


@wrap_public_call
def corr(data: DataLike, columns: ColumnNames | None = None) -> pd.DataFrame:
    """Compute the Pearson correlation matrix from pairwise complete observations.

    Parameters
    ----------
    $data
    columns : str or list of str, optional
        The columns or expressions to correlate. The default is all numeric columns.

    Returns
    -------
    DataFrame
        The symmetric matrix of correlations.

    Examples
    --------
    >>> fr.corr("marketing").shape
    (4, 4)
    """
    source, names = _add_expression_columns(
        data, [columns] if isinstance(columns, str) else columns or (), "corr"
    )
    names = names or _list_numeric_columns(source)
    return as_report_table(compute_correlation_matrix(source, list(dict.fromkeys(names))))


@wrap_public_call
def count(data: DataLike, column: str, by: str | None = None) -> pd.DataFrame:
    """Build a frequency table of one variable, or a contingency table of two.

    Parameters
    ----------
    $data
    column : str
        The column or expression whose levels are the rows of the table.
    by : str, optional
        The column or expression whose levels are the columns of the table.

    Returns
    -------
    DataFrame
        The counts. Missing values are counted as a separate level.

    Examples
    --------
    >>> fr.count("datasets::ToothGrowth", "supp", "dose").to_numpy().tolist()
    [[10, 10, 10], [10, 10, 10]]
    """
    return as_report_table(
        build_frequency_table(*_add_expression_columns(data, [column, by], "count"))
    )
