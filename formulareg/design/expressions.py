"""Expressions as derived columns of a source: row conditions, weights and new variables."""

from dataclasses import dataclass, replace

import numpy as np

from formulareg.data.columns import Batch, Column, drop_empty_mask, normalize_unicode
from formulareg.data.sources.base import Source
from formulareg.data.sources.views import DerivedColumn, SourceView
from formulareg.design.comparisons import check_compared_values, find_comparisons
from formulareg.design.factors import Categorical, FactorCoding, ObservedLevels
from formulareg.design.interpreter import Interpreter
from formulareg.design.rows.missing_values import RequiredColumns
from formulareg.design.rows.row_filter import RowFilter, UsedRows, sample_evenly
from formulareg.design.rows.row_labels import (
    INDEX_VARIABLE,
    add_index_variable,
    is_row_label_variable,
)
from formulareg.design.spec.fit_spec import fit_transforms
from formulareg.design.time.lags import TIME_COLUMN, build_shift_rewriter
from formulareg.design.time_columns import fit_time_columns
from formulareg.design.transforms.levels import RelabelTransform
from formulareg.errors import DataError, FormulaError
from formulareg.formula.parser import parse_expression
from formulareg.formula.shifts import TIME_FUNCTIONS, has_call
from formulareg.formula.tree import Formula, Name, collect_names
from formulareg.messages import format_suggestion
from formulareg.type_aliases import Environment


@dataclass(frozen=True, eq=False)
class FittedExpression:
    """An expression with fitted transforms, callable on a batch to compute its column.

    NaN results are marked as missing.

    Attributes
    ----------
    interpreter : Interpreter
        Holds the parsed expression, as `formula.predictors`, and its fitted transforms.
    level_order : RelabelTransform or None
        Puts the levels in the order that the expression specifies, as `relevel()` does.
    """

    interpreter: Interpreter
    level_order: RelabelTransform | None = None

    @classmethod
    def fit_column(cls, formula: Formula, source: Source, env: Environment) -> DerivedColumn:
        """Fit the expression on `source`, and return a derived column named by its text.

        Raise `FormulaError` if it does not give one value per row, or if it specifies a contrast
        other than treatment coding.
        """
        node, interpreter = formula.predictors, Interpreter(formula, env, {})
        available_columns = _AvailableColumns(source)
        columns = tuple(dict.fromkeys(interpreter.iter_columns(node, available_columns)))
        rows = UsedRows(
            source, RowFilter(RequiredColumns(columns or (source.names[0],), frozenset(columns)))
        )
        fit_transforms([node], rows, interpreter)
        expression = cls(interpreter)
        with np.errstate(all="ignore"):
            sample_value = interpreter.evaluate_node(node, sample_evenly(rows.first_batch))
        if isinstance(sample_value, Categorical):
            levels = rows.reduce(expression._collect_levels).list_ordered_levels()
            coding = interpreter.call_at_node(node, FactorCoding.from_levels, levels, sample_value)
            if coding.scheme != "treatment":
                raise formula.build_error(
                    "A derived column cannot store contrasts. Specify them in the model formula.",
                    node,
                )
            expression = cls(interpreter, RelabelTransform(coding, coding.levels))
        expression(sample_evenly(rows.first_batch))  # raise now if the result is not a column
        return DerivedColumn(formula.source, columns, expression)

    def _collect_levels(self, batch: Batch) -> ObservedLevels:
        return ObservedLevels.from_factor(self(batch))

    def __call__(self, batch: Batch) -> Column:
        """Evaluate the expression on `batch`. A constant result is repeated for every row."""
        formula = self.interpreter.formula
        with np.errstate(all="ignore"):
            value = self.interpreter.evaluate_node(formula.predictors, batch)
        if isinstance(value, str | int | float):
            value = _build_constant_column(value, len(batch))
        if not isinstance(value, Column) or value.kind == "matrix":
            raise formula.build_error(
                "The expression must have one value for each row.", formula.predictors
            )
        if value.kind == "factor" and value.has_unmatched_values:
            raise formula.build_error(str(value.parse_error), formula.predictors)
        return _add_missing_mask(
            value if self.level_order is None else self.level_order.apply_to_columns(value)
        )


class _AvailableColumns(dict[str, None]):
    """The column names of a source.

    Hidden columns pass the `in` test but are not iterated, so error messages never suggest them.
    """

    def __init__(self, source: Source) -> None:
        super().__init__(dict.fromkeys(source.names))
        self._source = source

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or self._source.has_attached_column(str(name))


def _build_constant_column(value: str | float, row_count: int) -> Column:
    if isinstance(value, str):
        return Column("factor", np.zeros(row_count, np.intp), [value])
    return Column("boolean" if isinstance(value, bool) else "number", np.full(row_count, value))


def _add_missing_mask(column: Column) -> Column:
    """Return `column` with its NaN values and negative factor codes marked as missing."""
    is_missing = column.values < 0 if column.kind == "factor" else np.isnan(column.to_float64())
    values = column.values == 1 if column.kind == "boolean" else column.values
    missing_mask = drop_empty_mask(is_missing)
    return Column(
        column.kind, values, column.levels, column.ordered, missing_mask, timezone=column.timezone
    )


def ensure_column(
    source: Source,
    text: str,
    option_name: str,
    env: Environment,
    unit_columns: tuple[str, ...] = (),
) -> Source:
    """Return `source` with a column named `text`, derived from that expression if necessary.

    Lags are taken within the panel units that `unit_columns` identify. Raise `DataError`, naming
    `option_name`, if `text` is an unknown name or does not parse as an expression.
    """
    if source.has_column(text := normalize_unicode(text)):
        return source
    unknown_message = (
        f"Unknown column {text!r} for {option_name}. {format_suggestion(text, source.names)}"
    )
    try:
        formula = parse_expression(text)
    except FormulaError as error:
        raise DataError(
            f"{unknown_message}\nIt is not a valid expression either. {error}"
        ) from None
    if option_name == "time" and text == INDEX_VARIABLE:
        return add_index_variable(source)
    if isinstance(node := formula.predictors, Name) and node.name not in source.names:
        raise DataError(unknown_message)
    view, derived_column = prepare_expression(formula, source, env, unit_columns)
    return view.with_columns(derived_column)


def prepare_expression(
    formula: Formula,
    source: Source,
    env: Environment,
    unit_columns: tuple[str, ...],
    is_filter: bool = False,
) -> tuple[SourceView, DerivedColumn]:
    """Fit the expression in `formula`, and return `(view, derived_column)`.

    `view` is `source` plus any shifted columns that the expression needs, taken within the panel
    units that `unit_columns` identify. `derived_column` computes the expression from `view`, and
    has not been added to it. The name `index` is the row labels, unless a column or `env` has it.
    """
    if INDEX_VARIABLE in collect_names([formula.predictors]) - {*source.names, *env}:
        source = add_index_variable(source)
    if has_call(TIME_FUNCTIONS, formula.predictors) and source.has_attached_column(TIME_COLUMN):
        rewriter = build_shift_rewriter(formula, source.names, env)
        formula = replace(formula, predictors=rewriter.rewrite_node(formula.predictors))
        source = fit_time_columns(source, rewriter, unit_columns, env)[1]
    derived_column, node = FittedExpression.fit_column(formula, source, env), formula.predictors
    check_compared_values(
        find_comparisons([node]), Interpreter(formula, env, {}), source, node if is_filter else None
    )
    return SourceView.from_source(source), derived_column


def filter_rows(
    source: Source, condition: str, env: Environment, unit_columns: tuple[str, ...] = ()
) -> SourceView:
    """Return a view of the rows where `condition`, a column name or an expression, is true.

    Rows where it is missing are dropped. Reading the view raises `DataError` if the condition is
    not boolean.
    """
    if source.has_column(condition := normalize_unicode(condition)):
        predicate = DerivedColumn(condition, (condition,), _ColumnGetter(condition))
    else:
        formula = parse_expression(condition)
        source, predicate = prepare_expression(formula, source, env, unit_columns, is_filter=True)
        if has_label_comparison(condition, source):
            source = replace(source, label_conditions=(*source.label_conditions, condition))
    description = "selected by subset" if condition == "(subset)" else describe_condition(condition)
    return SourceView.from_source(source).filter_rows(
        predicate._replace(compute_column=_BooleanCondition(predicate)), description
    )


def has_label_comparison(condition: str, source: Source) -> bool:
    """Return whether `condition` tests the row labels of `source` for equality or membership."""
    return not source.has_column(condition) and any(
        is_row_label_variable(comparison.variable.name, source)
        for comparison in find_comparisons([parse_expression(condition).predictors])
    )


def describe_condition(condition: str) -> str:
    """Return the phrase for `condition` in the note on row filters."""
    return f"where {condition.strip()}"


@dataclass(frozen=True)
class _ColumnGetter:
    name: str

    def __call__(self, batch: Batch) -> Column:
        return batch.columns[self.name]


@dataclass(frozen=True)
class _BooleanCondition:
    """Computes `predicate`, and checks that the result is boolean or entirely missing."""

    predicate: DerivedColumn

    def __call__(self, batch: Batch) -> Column:
        column = self.predicate.compute_column(batch)
        is_all_missing = column.missing_mask is not None and column.missing_mask.all()
        if column.kind != "boolean" and not is_all_missing:
            subject = "subset" if self.predicate.name == "(subset)" else repr(self.predicate.name)
            raise DataError(
                f"{subject} must be true or false for each row, but has type {column.kind}. Use a "
                "condition such as x > 0."
            )
        return replace(column, kind="boolean")
