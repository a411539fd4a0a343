"""The options of a fit that select, weight, order and group its rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeGuard, cast

import numpy as np
from numpy.typing import ArrayLike

from formulareg.advice import format_option_advice
from formulareg.data.columns import (
    Batch,
    Column,
    drop_empty_mask,
    factorize_columns,
    normalize_unicode,
)
from formulareg.data.sources.base import Source
from formulareg.data.sources.views import DerivedColumn, SourceView
from formulareg.design.expressions import ensure_column, filter_rows
from formulareg.design.rows.row_labels import convert_labels_to_mask
from formulareg.design.time.lags import TIME_COLUMN
from formulareg.errors import DataError
from formulareg.messages import validate_choice
from formulareg.type_aliases import Environment

MISSING_POLICIES = ("drop", "raise", "impute")
_SINGLE_COLUMN_OPTIONS = ("subset", "weights", "freq_weights", "time")
_MULTI_COLUMN_OPTIONS = ("panel", "by")
_UNIT_COLUMN = "(unit)"


@dataclass(frozen=True, eq=False)
class RowOptions:
    """The row-related arguments of a fit, as the public functions accept them.

    Every option but `missing` is None, a column name, an expression or one value per row; `panel`
    and `by` also accept a list of names, and `subset` a list of row labels. `with_column_names`
    normalizes them to strings (tuples of strings for `panel` and `by`), which is the form that the
    other members expect.
    """

    subset: Any = None
    weights: Any = None
    missing: str = "drop"
    freq_weights: Any = None
    time: Any = None
    panel: Any = None
    by: Any = None

    def __post_init__(self) -> None:
        validate_choice("value of missing", self.missing, MISSING_POLICIES)

    def with_column_names(self, source: Source) -> RowOptions:
        """Return the options with per-row values replaced by the names of hidden columns.

        Attaches those values to `source` in place.
        """
        column_names: dict[str, Any] = {}
        for name in _SINGLE_COLUMN_OPTIONS + _MULTI_COLUMN_OPTIONS:
            if (value := getattr(self, name)) is None:
                continue
            if name == "subset":
                value = convert_labels_to_mask(value, source)
            if name in _SINGLE_COLUMN_OPTIONS:
                column_names[name] = attach_option_column(source, name, value)
            elif is_column_name_list(value, source):
                column_names[name] = tuple(dict.fromkeys(map(normalize_unicode, value))) or None
            else:
                column_names[name] = (attach_option_column(source, name, value),)
        return replace(self, **column_names) if column_names else self

    @property
    def array_valued_options(self) -> list[str]:
        """The names of the options given as per-row values, which apply to no other source."""
        return [
            name
            for name in _SINGLE_COLUMN_OPTIONS + _MULTI_COLUMN_OPTIONS
            if isinstance(value := getattr(self, name), str | tuple)
            and value in (format_hidden_name(name), (format_hidden_name(name),))
        ]

    @property
    def has_time_or_panel(self) -> bool:
        """Whether `time` or `panel` is set."""
        return self.time is not None or self.panel is not None

    @property
    def unit_column(self) -> str | None:
        """The column that identifies the panel units: a hidden one if `panel` names several."""
        return self.panel and (self.panel[0] if len(self.panel) == 1 else _UNIT_COLUMN)

    @property
    def required_columns(self) -> list[str]:
        """The weight, time and unit columns, which must be non-missing in every used row."""
        names = (self.weights, self.freq_weights, self.time and TIME_COLUMN, self.unit_column)
        return [name for name in names if name is not None]

    @property
    def reserved_columns(self) -> list[str | None]:
        """The columns to exclude from the expansion of `.`. Unset options may appear as None."""
        return [self.weights, self.freq_weights, self.time, *(self.panel or ()), *(self.by or ())]

    def apply_to_source(self, source: Source, env: Environment) -> Source:
        """Return `source` filtered by `subset`, with every column in `required_columns`."""
        source = self.add_time_and_panel_columns(source, env)
        unit_columns = self.panel or ()
        if self.subset is not None:
            source = filter_rows(source, self.subset, env, unit_columns)
        for name in ("weights", "freq_weights"):
            if (text := getattr(self, name)) is not None:
                source = ensure_column(source, text, name, env, unit_columns)
        return source

    def add_time_and_panel_columns(self, source: Source, env: Environment) -> Source:
        """Return `source` with `TIME_COLUMN` and the panel columns, if those options are set."""
        if self.time is not None:
            source = ensure_column(source, self.time, "time", env)
            source = SourceView.from_source(source).with_columns(
                DerivedColumn(TIME_COLUMN, (self.time,), partial(parse_time_column, self.time))
            )
        for text in self.panel or ():
            source = ensure_column(source, text, "panel", env)
        if self.unit_column == _UNIT_COLUMN:
            source = SourceView.from_source(source).with_columns(
                DerivedColumn(_UNIT_COLUMN, self.panel, partial(_build_unit_column, self.panel))
            )
        return source


def format_hidden_name(option: str) -> str:
    """Return the name of the hidden column for the values of `option`, such as "(weights)"."""
    return f"({option})"


def attach_option_column(source: Source, option_name: str, value: object) -> str:
    """Return the column name or expression for an option's `value`.

    A string is returned with its Unicode normalized. Anything else is one value per row, and is
    attached to `source` in place as a hidden column.
    """
    if isinstance(value, str):
        return normalize_unicode(value)
    source.attach_column(format_hidden_name(option_name), cast("ArrayLike", value))
    return format_hidden_name(option_name)


def is_column_name_list(value: object, source: Source) -> TypeGuard[Sequence[str]]:
    """Return whether `value` is a list of column names, as opposed to one value per row.

    A list or tuple of strings counts as names, unless it has one item per row of `source` and some
    item is not a column name.
    """
    if not isinstance(value, list | tuple) or not all(isinstance(item, str) for item in value):
        return False
    return len(value) != getattr(source, "row_count", -1) or set(value) <= set(source.names)


def parse_time_column(name: str, batch: Batch) -> Column:
    """Return column `name` of `batch` as numbers or dates.

    ISO date strings, month and quarter labels, and factors with numeric levels are converted.
    Raise `DataError` otherwise.
    """
    column = batch.columns[name]
    if column.kind in ("number", "date"):
        return column
    if (dates := column.parse_text_dates()) is not None:
        return dates
    levels = column.factor.levels
    if not all(type(level) in (int, float) for level in levels):
        raise DataError(
            column.parse_error
            or f"time must be numbers or dates, but {name} has {levels[0]!r}. It can be an "
            f"expression, as in {format_option_advice(time='4 * year + quarter')}."
        )
    return Column(
        "number", np.array([*levels, np.nan])[column.values], missing_mask=column.missing_mask
    )


def _build_unit_column(names: tuple[str, ...], batch: Batch) -> Column:
    """Return a factor with one level per observed combination of the columns in `names`."""
    codes, combinations = factorize_columns([batch.columns[name] for name in names])
    missing_mask = codes < 0
    levels = [repr(tuple(map(str, combination))) for combination in combinations]
    return Column("factor", codes, levels, missing_mask=drop_empty_mask(missing_mask))
