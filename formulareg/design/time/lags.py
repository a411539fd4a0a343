"""Lagged and leading columns, matched by time within each panel unit rather than by row order."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pandas as pd

from formulareg.advice import format_option_advice
from formulareg.data.columns import (
    Batch,
    Column,
    concatenate_batches,
    drop_empty_mask,
    factorize_columns,
)
from formulareg.data.sources.base import Source
from formulareg.data.sources.views import DerivedColumn, SourceView
from formulareg.design.interpreter import Interpreter
from formulareg.design.rows.row_labels import list_data_columns
from formulareg.design.time.adstock import Adstock
from formulareg.design.time.time_frequency import TimeFrequency
from formulareg.errors import DataError
from formulareg.formula.shifts import ShiftRewriter
from formulareg.formula.tree import Formula, Node
from formulareg.messages import format_count
from formulareg.type_aliases import Environment, IndexArray

MAX_SHIFTED_ELEMENTS = 200_000_000
TIME_COLUMN = "(time)"  # the hidden column that holds the `time` option as numbers or dates


def build_shift_rewriter(
    formula: Formula, columns: Collection[str], env: Environment
) -> ShiftRewriter:
    """Return a rewriter for the `lag`, `lead`, `diff` and `adstock` calls of `formula`.

    It evaluates their constants in `env`, and raises `FormulaError` if those use any of `columns`.
    """

    def evaluate_constant(node: Node) -> object:
        interpreter = Interpreter(formula, env, {})
        if any(interpreter.iter_columns(node, columns)):
            raise formula.build_error(
                "A lag order or a decay must be a constant, not a column.", node
            )
        return interpreter.evaluate_node(node, Batch({}, range(0)))

    return ShiftRewriter(formula, columns, evaluate_constant, env)


@dataclass(frozen=True, eq=False)
class LagSpec:
    """The fitted definition of the shifted columns and the adstocks of a formula.

    Attributes
    ----------
    time_frequency : TimeFrequency
        The length of one period.
    unit_columns : tuple of str
        The columns that identify the units within which rows are shifted.
    shifts : dict of str to (str, int)
        For each shifted column, its input column and its lag in periods (negative for a lead).
    input_types : dict of str to str
        The training type of each source column from which the times and units are computed.
    adstocks : dict of str to Adstock
        The state of each adstock column.
    """

    time_frequency: TimeFrequency
    unit_columns: tuple[str, ...]
    shifts: dict[str, tuple[str, int]]
    input_types: dict[str, str]
    adstocks: dict[str, Adstock] = field(default_factory=dict)

    @classmethod
    def from_source(
        cls, source: Source, unit_columns: tuple[str, ...], shifts: dict[str, tuple[str, int]]
    ) -> LagSpec:
        """Infer the time frequency from all rows of `source`, ignoring its row filters.

        Raise `DataError` if the shifted columns would exceed `MAX_SHIFTED_ELEMENTS` values, or if
        the times have no common step.
        """
        unfiltered_view = SourceView.from_source(source).without_filters()
        input_columns = list_data_columns(unfiltered_view, [TIME_COLUMN, *unit_columns])
        batches = list(unfiltered_view.iter_results([TIME_COLUMN, *input_columns], _get_batch))
        columns = concatenate_batches(list(filter(len, batches)) or batches).columns
        row_count = len(columns[TIME_COLUMN])
        if row_count * len(shifts) > MAX_SHIFTED_ELEMENTS:
            raise DataError(
                f"{len(shifts):,} lags of {row_count:,} rows exceed the limit of "
                f"{MAX_SHIFTED_ELEMENTS:,} values. Use fewer lags."
            )
        input_types: dict[str, str] = {name: columns[name].kind for name in input_columns}
        return cls(
            TimeFrequency.from_times(columns[TIME_COLUMN]), unit_columns, shifts, input_types
        )

    def has_column(self, name: str) -> bool:
        """Return whether `name` is a shifted column or an adstock."""
        return name in self.shifts or name in self.adstocks

    def find_input_types(self, column_types: Mapping[str, str]) -> dict[str, str]:
        """Return `column_types` with each derived column replaced by the data that it reads."""
        input_types: dict[str, str] = {}
        for name, column_type in column_types.items():
            name = self.shifts.get(name, (name,))[0]
            adstock = self.adstocks.get(name)
            input_types |= adstock.input_types if adstock else {name: column_type}
        return input_types

    def build_notes(self) -> list[str]:
        """Return the notes on how the times were read, and on the history of each adstock."""
        notes = (note for adstock in self.adstocks.values() for note in adstock.build_notes())
        return [*self.time_frequency.describe_time_code(), *dict.fromkeys(notes)]

    def add_shifted_columns(self, source: Source, requested_names: Collection[str]) -> SourceView:
        """Return a view of `source` with the shifted columns that are in `requested_names`.

        Rows are matched within a batch, so `source` must be in memory. Columns with the same lag
        share one hidden column of row indices.
        """
        shifts = {name: shift for name, shift in self.shifts.items() if name in requested_names}
        index_columns = (
            DerivedColumn(
                f"(back {lag})",
                (TIME_COLUMN, *self.unit_columns),
                partial(self._find_lagged_rows, lag),
            )
            for lag in {lag for _, lag in shifts.values()}
        )
        shifted_columns = (
            DerivedColumn(
                name,
                (column, f"(back {lag})"),
                partial(_take_shifted_column, column, f"(back {lag})"),
            )
            for name, (column, lag) in shifts.items()
        )
        return SourceView.from_source(source).with_columns(*index_columns, *shifted_columns)

    def _find_lagged_rows(self, lag: int, batch: Batch) -> Column:
        """Return the index of the row `lag` periods earlier in each row's unit, or -1 if none.

        Raise `DataError` if a unit has several rows with the same time.
        """
        times = batch.columns[TIME_COLUMN]
        unit_codes: IndexArray = np.zeros(len(batch), np.int64)
        if self.unit_columns:
            unit_codes = factorize_columns([batch.columns[name] for name in self.unit_columns])[0]
        valid_rows = np.flatnonzero(
            (unit_codes >= 0) & (True if times.missing_mask is None else ~times.missing_mask)
        )
        time_codes, distinct_ticks = pd.factorize(
            self.time_frequency.to_ticks(times.take_rows(valid_rows))
        )
        lagged_time_codes = pd.Index(distinct_ticks).get_indexer(
            distinct_ticks - lag * self.time_frequency.step
        )[time_codes]
        # Combine unit and time in one integer key, so that a single hash lookup finds each row.
        unit_offsets = unit_codes[valid_rows] * len(distinct_ticks)
        unit_time_index = pd.Index(unit_offsets + time_codes)
        if not unit_time_index.is_unique:
            duplicate_rows = batch.take_rows(valid_rows[unit_time_index.duplicated()])
            raise build_duplicate_time_error(
                "Lags require", duplicate_rows, self.unit_columns, len(duplicate_rows)
            )
        matches = np.where(
            lagged_time_codes < 0, -1, unit_time_index.get_indexer(unit_offsets + lagged_time_codes)
        )
        lagged_rows = np.full(len(batch), -1)
        lagged_rows[valid_rows] = np.append(valid_rows, -1)[matches]
        return Column("number", lagged_rows)


def build_duplicate_time_error(
    subject: str, duplicate_rows: Batch, unit_columns: tuple[str, ...], duplicate_count: int
) -> DataError:
    """Return the error for a repeated time, with the first of `duplicate_rows` as its example."""
    first_duplicate = duplicate_rows.take_rows(slice(0, 1)).columns
    time = first_duplicate[TIME_COLUMN].factor.levels[0]
    unit_description = "".join(
        f" for {name} = {first_duplicate[name].factor.to_numpy()[0]}" for name in unit_columns
    )
    return DataError(
        f"{subject} one row for each time, but {time} is repeated{unit_description} "
        f"({format_count(duplicate_count, 'duplicate')} in total). For panel data, name "
        f"the unit column, as in {format_option_advice(panel='firm')}."
    )


def load_into_memory(source: Source) -> Source:
    """Return `source` with all its rows in memory, as lags require.

    Raise `DataError` if it can only be streamed.
    """
    if not source.is_loadable:
        raise DataError(
            "Lags require data in memory, but this data is streamed. Load it first with "
            "fr.read(path), .collect(), .to_table() or .compute()."
        )
    return source if source.is_in_memory else SourceView.from_source(source).load_into_memory()


def _get_batch(batch: Batch) -> Batch:
    return batch


def _take_shifted_column(name: str, index_column: str, batch: Batch) -> Column:
    """Return column `name` at the row indices in `index_column`; missing where an index is -1."""
    row_indices = batch.columns[index_column].values
    column = batch.columns[name].take_rows(row_indices)
    missing_mask = row_indices < 0
    if column.missing_mask is not None:
        missing_mask |= column.missing_mask
    values = column.values
    if column.kind == "factor":
        values = np.where(missing_mask, -1, values)
    elif values.dtype.kind in "fM":
        values[missing_mask] = None  # NaN for floats, NaT for dates
    return replace(column, values=values, missing_mask=drop_empty_mask(missing_mask))
