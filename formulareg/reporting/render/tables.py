"""The format-independent sections of a report: tables, summary items and notes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from itertools import zip_longest

lazy import pandas as pd

from formulareg.messages import escape_control_characters
from formulareg.number_formats import (
    FormattedFloat,
    NumberFormatter,
    compute_decimal_paddings,
    find_common_formatter,
    format_decimals,
    format_float,
    format_integer,
    format_integer_or_float,
    format_level,
    format_proportion,
    format_pvalue,
    format_statistic,
    is_integer_valued,
)

Cell = str | int | float | None

# Keyed by column name, or by row label in a table with `use_row_formatters`.
_DEFAULT_FORMATTERS: dict[str, NumberFormatter] = {
    "pvalue": format_pvalue,
    **dict.fromkeys(("t", "z", "F", "chi2", "edf", "ref_df", "aic", "bic"), format_statistic),
    **dict.fromkeys(("df", "df_resid", "df_denom", "draws"), format_integer),
    **dict.fromkeys(("share", "r2_lost", "share of R-squared"), format_proportion),
}


def is_nan(cell: object) -> bool:
    """Return whether `cell`, which may have any type, is a float NaN."""
    return isinstance(cell, float) and math.isnan(cell)


def escape_xml_text(text: str) -> str:
    """Replace the characters that XML cannot hold with their Python escape sequences."""
    return escape_control_characters(text).translate({0xFFFE: r"\ufffe", 0xFFFF: r"\uffff"})


def _override_formatter(formatter: NumberFormatter, digits: int | None) -> NumberFormatter:
    """Return a formatter with `digits` decimals, except for p-values and degrees of freedom."""
    if digits is None or formatter in (format_pvalue, format_integer):
        return formatter
    return partial(format_decimals, decimal_count=digits)


def format_cell(cell: Cell, formatter: NumberFormatter = format_float) -> str:
    """Return the display text of `cell`: empty for None, and with control characters escaped.

    `formatter` applies to finite floats, except that a `FormattedFloat` formats itself.
    """
    if isinstance(cell, float):
        if not math.isfinite(cell):
            return str(cell)
        return cell.to_text(formatter) if isinstance(cell, FormattedFloat) else formatter(cell)
    return "" if cell is None else escape_control_characters(str(cell))


@dataclass(frozen=True)
class ReportTable:
    """A table of unformatted cells, with options for formatting and layout.

    Attributes
    ----------
    formatters : mapping of str to callable
        Number formatters by column name. Other columns get one that suits their values.
    left_aligned_columns : sequence of int
        Indices of the text columns.
    rule_indices : sequence of int
        Indices of the rows that have a horizontal rule above them.
    use_row_formatters : bool
        Whether to look up `formatters` by each row's first cell, for a table whose rows hold
        different statistics.
    formula_column : int or None
        Index of a column that is wrapped in plain text even if there is no limit on the width.
    data_header : sequence of str or None
        The column names in CSV and JSON, if they differ from the displayed `header`.
    label_column_count : int
        The number of leading columns that identify a row. A table that is split repeats them.
    digits : int or None
        The number of decimals, which replaces that of the formatters.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    formatters: Mapping[str, NumberFormatter] = field(default_factory=dict)
    left_aligned_columns: Sequence[int] = (0,)
    rule_indices: Sequence[int] = ()
    use_row_formatters: bool = False
    formula_column: int | None = None
    data_header: Sequence[str] | None = None
    label_column_count: int = 1
    digits: int | None = None

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, index_header: str = "") -> ReportTable:
        """Create a table from a DataFrame, with a column for each index level and NaN blank.

        `index_header` is the heading of an unnamed single-level index.
        """
        index = frame.index
        index_names = (
            [index_header] if index.nlevels == 1 and not index.name else list(map(str, index.names))
        )
        rows = [
            [
                *map(_format_index_label, label if index.nlevels > 1 else [label]),
                *map(_to_cell, row),
            ]
            for label, row in zip(index, frame.astype(object).to_numpy().tolist(), strict=True)
        ]
        if (columns_name := frame.columns.name) is not None:
            index_names[-1] = (
                f"{index_names[-1]} \\ {columns_name}" if index_names[-1] else str(columns_name)
            )
        text_columns = [
            len(index_names) + i for i, dtype in enumerate(frame.dtypes) if dtype.kind in "OUb"
        ]
        # A correlation matrix has the same labels on both axes.
        has_matching_labels = set(map(str, frame.columns)) == set(map(str, index))
        return cls(
            [*index_names, *map(_format_column_label, frame.columns)],
            rows,
            dict.fromkeys(map(str, index), format_statistic)
            if has_matching_labels
            else _DEFAULT_FORMATTERS,
            [*range(len(index_names)), *text_columns],
            use_row_formatters=frame.shape[1] == 1
            and (not {"pvalue", "mse", "deviance"}.isdisjoint(map(str, index))),
            formula_column=0 if any("~" in str(row[0]) for row in rows) else None,
            label_column_count=len(index_names),
        )

    def format_rows(self) -> list[list[str]]:
        """Return the display text of every cell, by row, without the header."""
        if self.use_row_formatters:
            row_formatters = (
                _override_formatter(self.formatters.get(str(row[0]), format_float), self.digits)
                for row in self.rows
            )
            return [
                [format_cell(cell, formatter) for cell in row]
                for row, formatter in zip(self.rows, row_formatters, strict=True)
            ]
        column_formatters = [
            _override_formatter(formatter, self.digits)
            for formatter in self._select_column_formatters()
        ]
        return [list(map(format_cell, row, column_formatters, strict=True)) for row in self.rows]

    def _select_column_formatters(self) -> list[NumberFormatter]:
        """Return a formatter for each column.

        Columns in `formatters` and integer-valued columns are assigned first. The others share one
        decimal count if possible, then fall back to one per column, and then to one per cell.
        """
        float_columns = [
            [value for value in cells if isinstance(value, float)]
            for cells in zip_longest(*self.rows)
        ]
        preset_formatters = [
            self.formatters.get(name) or (format_integer if is_integer_valued(column) else None)
            for name, column in zip(self.header, float_columns, strict=False)
        ]
        pairs = list(zip(preset_formatters, float_columns, strict=True))
        common_formatter = find_common_formatter(
            [value for formatter, column in pairs if formatter is None for value in column]
        )
        return [
            formatter
            or common_formatter
            or find_common_formatter(column)
            or format_integer_or_float
            for formatter, column in pairs
        ]

    def compute_paddings(self, texts: Sequence[Sequence[str]]) -> list[tuple[int, ...]]:
        """Return the trailing space counts that align each column's decimal points, by row.

        `texts` holds the formatted rows. Cells of left-aligned columns get 0.
        """
        columns = enumerate(zip_longest(*texts, fillvalue=""))
        return list(
            zip(
                *(
                    [0] * len(column)
                    if i in self.left_aligned_columns
                    else compute_decimal_paddings(column)
                    for i, column in columns
                ),
                strict=True,
            )
        )


def _format_column_label(label: object) -> str:
    """Return `label` as text. The levels of a `MultiIndex` are joined by spaces."""
    return " ".join(map(str, label)) if isinstance(label, tuple) else str(label)


def _format_index_label(label: object) -> str:
    if isinstance(label, datetime):
        return str(label).removesuffix(" 00:00:00")
    return format_level(label)


def _to_cell(value: object) -> Cell:
    if isinstance(value, int | float | str):
        return None if is_nan(value) else value
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return None if str(value) in ("<NA>", "NaT", "None") else str(value)


@dataclass(frozen=True)
class SummaryItems:
    """Labeled values, displayed in one or two columns. NaN values appear only in JSON and CSV."""

    columns: Sequence[dict[str, Cell]]
    digits: int | None = None

    def format_items(self) -> list[list[tuple[str, str]]]:
        """Return the (label, formatted value) pairs of each column, omitting NaN values."""
        formatter = _override_formatter(format_integer_or_float, self.digits)
        return [
            [
                (escape_control_characters(label), format_cell(value, formatter))
                for label, value in column.items()
                if not is_nan(value)
            ]
            for column in self.columns
        ]


@dataclass(frozen=True)
class Notes:
    """A titled list of remarks, which is not displayed if it has no lines.

    With `is_code`, each line is a command to copy, so it has no bullet and is never wrapped.
    """

    lines: Sequence[str]
    title: str = "Notes"
    is_code: bool = False


Section = ReportTable | SummaryItems | Notes
