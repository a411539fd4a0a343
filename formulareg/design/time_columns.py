"""Views of a source with the columns that `lag`, `lead`, `diff` and `adstock` are rewritten to."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from formulareg.data.columns import Batch, Column, Level, drop_empty_mask, factorize_columns
from formulareg.data.sources.base import Source
from formulareg.data.sources.views import DerivedColumn, SourceView
from formulareg.design.factors import normalize_level
from formulareg.design.interpreter import Interpreter, compute_missing_mask
from formulareg.design.plan import list_calls
from formulareg.design.rows.missing_values import RequiredColumns
from formulareg.design.rows.row_filter import RowFilter, UsedRows
from formulareg.design.rows.row_labels import INDEX_VARIABLE
from formulareg.design.spec.fit_spec import fit_transforms
from formulareg.design.time.adstock import Adstock, PanelSeries
from formulareg.design.time.lags import (
    TIME_COLUMN,
    LagSpec,
    build_duplicate_time_error,
    build_shift_rewriter,
    load_into_memory,
)
from formulareg.design.time.time_frequency import TimeFrequency
from formulareg.errors import emit_warning
from formulareg.formula.parser import parse_expression
from formulareg.formula.shifts import ShiftRewriter
from formulareg.formula.tree import Node
from formulareg.type_aliases import Environment, FloatArray, IndexArray, MaskArray


def fit_time_columns(
    source: Source, rewriter: ShiftRewriter, unit_columns: tuple[str, ...], env: Environment
) -> tuple[LagSpec, SourceView]:
    """Return the definition of the columns that `rewriter` recorded, and `source` with them.

    They are computed from all rows, whatever the row filters of `source`. Raise `FormulaError` if
    the argument of `adstock` is invalid, and `DataError` if a unit has a repeated time.
    """
    view = SourceView.from_source(load_into_memory(source) if rewriter.shifts else source)
    lag_spec = LagSpec.from_source(view, unit_columns, rewriter.shifts)
    interpreter, adstocks = Interpreter(rewriter.formula, env, {}), dict[str, Adstock]()
    available_columns = dict.fromkeys([*rewriter.columns, *rewriter.shifts, *rewriter.adstocks])
    for name, (node, decay) in rewriter.adstocks.items():
        columns = tuple(dict.fromkeys(interpreter.iter_columns(node, available_columns)))
        view = lag_spec.add_shifted_columns(view, columns)
        _check_argument(interpreter, node, columns, view.without_filters())
        reader = _SeriesReader(lag_spec.time_frequency, unit_columns)
        history = reader.read_series(view.without_filters(), interpreter, node, columns)
        input_types = _find_input_types(view, replace(lag_spec, adstocks=adstocks), columns)
        adstocks[name] = Adstock(node.text, decay, input_types, history)
        view = reader.add_column(view, name, history, history.compute_adstock(decay))
    return replace(lag_spec, adstocks=adstocks), lag_spec.add_shifted_columns(view, lag_spec.shifts)


def add_time_columns(
    source: Source, lag_spec: LagSpec, names: Collection[str], env: Environment
) -> SourceView:
    """Return a view of the new rows in `source` with those columns of `lag_spec` in `names`.

    Lags come from the new rows alone. An adstock continues its training history.
    """
    view = SourceView.from_source(source)
    for name in names:
        if name in lag_spec.shifts:
            view = add_time_columns(view, lag_spec, [lag_spec.shifts[name][0]], env)
        elif name in lag_spec.adstocks:
            view = _add_adstock_column(view, lag_spec, name, env)
    if lag_spec.shifts.keys().isdisjoint(names):
        return view
    return lag_spec.add_shifted_columns(load_into_memory(view), names)


def _add_adstock_column(
    view: SourceView, lag_spec: LagSpec, name: str, env: Environment
) -> SourceView:
    adstock = lag_spec.adstocks[name]
    formula = parse_expression(adstock.expression)
    node = build_shift_rewriter(formula, adstock.input_types, env).rewrite_node(formula.predictors)
    interpreter = Interpreter(formula, env, {})
    available_columns = {*adstock.input_types, *lag_spec.shifts, *lag_spec.adstocks}
    columns = tuple(dict.fromkeys(interpreter.iter_columns(node, available_columns)))
    view = add_time_columns(view, lag_spec, columns, env)
    reader = _SeriesReader(lag_spec.time_frequency, lag_spec.unit_columns)
    new_rows = reader.read_series(view.without_filters(), interpreter, node, columns)
    if INDEX_VARIABLE not in view.names and view.has_attached_column(INDEX_VARIABLE):
        _warn_if_restarted(adstock, new_rows.periods)
    return reader.add_column(view, name, new_rows, adstock.extend_series(new_rows))


def _warn_if_restarted(adstock: Adstock, periods: IndexArray) -> None:
    """Warn if the times are row numbers from 0, and those of other data than the training rows."""
    if len(periods) and periods.min() == 0 and periods.max() != adstock.history.periods.max():
        message = (
            f"The times of the new rows are their row numbers, which start at 0, so the adstock of "
            f"{adstock.expression} does not continue from the last training row. To continue it, "
            f"give the new rows a column {INDEX_VARIABLE!r} with later times."
        )
        emit_warning(message)


def _check_argument(
    interpreter: Interpreter, node: Node, columns: tuple[str, ...], source: Source
) -> None:
    """Raise `FormulaError` unless `node` is an elementwise function of `columns`."""
    if not columns:
        message = f"The first argument of adstock must be a column, but {node.text} is a constant."
        raise interpreter.formula.build_error(message, node)
    calls = list_calls([node])
    for call in filter(interpreter.get_stateful_transform, calls):
        raise interpreter.formula.build_error(
            f"{call.function} cannot be inside adstock, because it depends on the training rows.",
            call,
            f"Apply it to the result, as in {call.function}(adstock(x, 0.5)), or use a constant.",
        )
    if any(callable(interpreter.env.get(call.function)) for call in calls):
        row_filter = RowFilter(RequiredColumns(columns, frozenset(columns)))
        fit_transforms([node], UsedRows(source, row_filter), interpreter)


def _find_input_types(
    source: SourceView, lag_spec: LagSpec, columns: tuple[str, ...]
) -> dict[str, str]:
    """Return the type of each data column from which `columns` are computed."""
    names = list(lag_spec.find_input_types(dict.fromkeys(columns, "")))
    batch_types = source.without_filters().iter_results(names, _get_column_types)
    return next(filter(None, batch_types), {})


def _get_column_types(batch: Batch) -> dict[str, str]:
    return {name: column.kind for name, column in batch.columns.items() if len(batch)}


@dataclass(frozen=True)
class _SeriesReader:
    """Converts between the rows of a source and a `PanelSeries`, one batch at a time."""

    time_frequency: TimeFrequency
    unit_columns: tuple[str, ...]

    def read_series(
        self, source: Source, interpreter: Interpreter, node: Node, columns: tuple[str, ...]
    ) -> PanelSeries:
        """Return the sorted values of `node`, which reads `columns`, in one pass over `source`."""
        names = list(dict.fromkeys([TIME_COLUMN, *self.unit_columns, *columns]))
        task = partial(self._read_batch, interpreter, node)
        no_rows = np.zeros(0, np.int64)
        empty_series = PanelSeries((), no_rows, no_rows, np.zeros(0))
        parts = filter(None, source.iter_results(names, task))
        series = PanelSeries.from_parts([empty_series, *parts])
        if (is_repeated := series.elapsed_periods == 0).any():
            find_rows = partial(self._select_rows, series.take_rows(is_repeated))
            batch = next(filter(len, source.iter_results(names, find_rows)))
            raise build_duplicate_time_error(
                "adstock requires", batch, self.unit_columns, int(is_repeated.sum())
            )
        return series

    def _select_rows(self, series: PanelSeries, batch: Batch) -> Batch:
        if not len(batch):
            return batch
        rows, is_located = self._locate_rows(batch)
        return batch.take_rows(np.flatnonzero(is_located)[series.find_rows(rows) >= 0])

    @np.errstate(all="ignore")
    def _read_batch(self, interpreter: Interpreter, node: Node, batch: Batch) -> PanelSeries | None:
        if not len(batch):
            return None
        rows, is_located = self._locate_rows(batch)
        column = interpreter.evaluate_column(node, batch)
        missing_mask = compute_missing_mask(interpreter, node, batch)
        if missing_mask is not None and missing_mask.all():  # its inferred type is arbitrary
            return replace(rows, values=np.full(len(rows.values), np.nan))
        is_missing = False if missing_mask is None else missing_mask
        values = np.where(is_missing, np.nan, interpreter.to_float64(node, column))
        if not (np.isfinite(values) | is_missing)[is_located].all():
            raise interpreter.formula.build_error(
                f"{node.text} is not finite in every row, so its adstock is undefined.",
                node,
                "Check for division by zero, and for a logarithm or root outside its domain.",
            )
        return replace(rows, values=values[is_located])

    def _locate_rows(self, batch: Batch) -> tuple[PanelSeries, MaskArray]:
        """Return the units and periods of the rows that have both, and a mask of those rows."""
        times, unit_codes = batch.columns[TIME_COLUMN], np.zeros(len(batch), int)
        unit_levels: list[tuple[Level, ...]] = [()]
        if self.unit_columns:
            unit_codes, unit_levels = factorize_columns(
                [batch.columns[name] for name in self.unit_columns]
            )
        is_located = unit_codes >= 0
        if times.missing_mask is not None:
            is_located &= ~times.missing_mask
        periods = (
            self.time_frequency.count_periods(times.take_rows(is_located))
            if is_located.any()
            else np.zeros(0, np.int64)
        )
        labels = tuple(repr(tuple(map(_format_unit_level, levels))) for levels in unit_levels)
        rows = PanelSeries(labels, unit_codes[is_located], periods, np.zeros(len(periods)))
        return rows, is_located

    def add_column(
        self, view: SourceView, name: str, series: PanelSeries, values: FloatArray
    ) -> SourceView:
        """Return `view` with a hidden column `name` that has `values` at the rows of `series`."""
        look_up = partial(self._look_up_values, series, np.append(values, np.nan))
        return view.with_columns(DerivedColumn(name, (TIME_COLUMN, *self.unit_columns), look_up))

    def _look_up_values(self, series: PanelSeries, values: FloatArray, batch: Batch) -> Column:
        rows, is_located = self._locate_rows(batch)
        result = np.full(len(batch), np.nan)
        result[is_located] = values[series.find_rows(rows)]
        return Column("number", result, missing_mask=drop_empty_mask(np.isnan(result)))


def _format_unit_level(level: Level) -> str:
    """Return the text of `level`, which is the same for 2, 2.0 and "2", but not for "02"."""
    return level if isinstance(level, str) else normalize_level(level)
