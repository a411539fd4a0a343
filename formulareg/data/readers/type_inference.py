"""Inference of a text column's type from all of its cells.

Each cell has a `CellFormat`. A column's `CellFormatCounts` merge across batches and files, so the
`ColumnFormat` inferred from them does not depend on how the rows are partitioned.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import pyarrow as pa

from formulareg.advice import format_option_advice
from formulareg.data.readers.base import ReadOptions
from formulareg.messages import format_count, format_list

# A private-use character, prepended to a cell that the file format declares to be a string.
TEXT_PREFIX = "\ue000"
MAX_DISTINCT_CELLS = 50  # distinct cells stored per kind
# The first four kinds are non-missing. A "missing_token" is a cell such as "N/A".
CELL_KINDS = ("text", "number", "date", "boolean", "missing_token", "blank")
# Numbers and dates are parsed in two ways: first with a decimal point or month before day, second
# with a decimal comma or day before month. The outcomes are, in order: both valid and equal, only
# the first valid, only the second valid, both valid but different, and both invalid.
INTERPRETATIONS = ("same", "first", "second", "either", "neither")


class CellFormat(NamedTuple):
    """The properties of one cell that affect type inference.

    Attributes
    ----------
    kind : str
        One of `CELL_KINDS`.
    interpretation : str
        One of `INTERPRETATIONS`.
    label : str
        A number's currency or percent sign, a date's UTC offset, or a missing-value token's text.
    number_flags : str
        Contains "." and "," if the number does, "e" if it needs a float (it has an exponent, is
        infinite or has over 38 digits), and "l" if it is an integer of over 18 digits.
    is_irregular : bool
        Whether the cell is an integer with a leading zero or a date with a two-digit year.
    """

    kind: str
    interpretation: str = "same"
    label: str = ""
    number_flags: str = ""
    is_irregular: bool = False


class CellExample(NamedTuple):
    """The text and location of a cell, for error messages. Examples sort in reading order."""

    partition_index: int
    row_index: int
    cell: str


class FormatConflict(NamedTuple):
    """The reason that a cell does not fit the inferred format of its column.

    Attributes
    ----------
    reason : str
        The clause that follows the cell and its location in the error message.
    may_be_outside_table : bool
        Whether the cell has a different kind or unit, so its row may be a title or a footer.
    """

    reason: str
    may_be_outside_table: bool = False


@dataclass(frozen=True)
class CellFormatCounts:
    """A summary of the cell formats in a column. `earlier + later` merges two ranges of rows.

    Attributes
    ----------
    counts : Counter of CellFormat
        The number of cells with each format.
    first_examples : dict of CellFormat to CellExample
        The first cell with each format.
    distinct_cells : dict of str to list of str
        Distinct cells of each non-missing kind, truncated to `MAX_DISTINCT_CELLS` on merging.
    """

    counts: Counter[CellFormat] = field(default_factory=Counter)
    first_examples: dict[CellFormat, CellExample] = field(default_factory=dict)
    distinct_cells: dict[str, list[str]] = field(default_factory=dict)

    def __add__(self, other: CellFormatCounts) -> CellFormatCounts:
        distinct_cells = {
            cell_kind: [
                *dict.fromkeys(
                    self.distinct_cells.get(cell_kind, []) + other.distinct_cells.get(cell_kind, [])
                )
            ][:MAX_DISTINCT_CELLS]
            for cell_kind in self.distinct_cells | other.distinct_cells
        }
        return CellFormatCounts(
            self.counts + other.counts, other.first_examples | self.first_examples, distinct_cells
        )

    def count_cells(self, cell_kind: str) -> int:
        """Return the total count over all formats whose kind is `cell_kind`."""
        return sum(
            cell_count
            for cell_format, cell_count in self.counts.items()
            if cell_format.kind == cell_kind
        )

    def infer_kind(self) -> str:
        """Return the column's kind: "number", "date", "boolean", "text" or "code".

        A majority of the non-missing cells suffices for numbers and dates, so that the other cells
        are reported as errors. "code" means plain integers of which some have leading zeros, such
        as postal codes. A column with no values is "number".
        """
        number_formats = [
            cell_format for cell_format in self.counts if cell_format.kind == "number"
        ]
        if any(number_format.is_irregular for number_format in number_formats) and not any(
            number_format.number_flags or number_format.label for number_format in number_formats
        ):
            return "code"
        non_missing_count = sum(map(self.count_cells, CELL_KINDS[:4]))
        distinct_non_numeric_count = sum(
            len(cells) for cell_kind, cells in self.distinct_cells.items() if cell_kind != "number"
        )
        # A column with five times as many distinct numbers as other distinct values is not
        # categorical, however frequent those other values are.
        if (
            2 * self.count_cells("number") > non_missing_count
            or len(self.distinct_cells.get("number", ())) >= 5 * distinct_non_numeric_count
        ):
            return "number"
        if 2 * self.count_cells("date") > non_missing_count:
            return "date"
        return "boolean" if self.count_cells("boolean") == non_missing_count else "text"


@dataclass(frozen=True)
class ColumnFormat:
    """The inferred type of a text column, and the options for converting its cells.

    Equality ignores `timezone`, `notes` and `parse_error`, which `ColumnParser` does not use.

    Attributes
    ----------
    kind : {"text", "number", "date", "boolean"}
        The kind of value in the column.
    use_alternate : bool
        Whether to use the second interpretation: a decimal comma, or day before month.
    arrow_type : pyarrow.DataType or None
        The type of the converted values, or None for text.
    is_percent : bool
        Whether to divide the values by 100.
    timezone : str
        The UTC offset that all dates share, "UTC" if they differ, or "" if they have none.
    notes : sequence of str
        Descriptions of the conversions applied, for the user.
    parse_error : tuple of (CellExample, FormatConflict) or None
        The first cell that does not fit the inferred type, and the reason. If it is set, `kind`
        is "text".
    """

    kind: str = "text"
    use_alternate: bool = False
    arrow_type: pa.DataType | None = None
    is_percent: bool = False
    timezone: str = field(default="", compare=False)
    notes: Sequence[str] = field(default=(), compare=False)
    parse_error: tuple[CellExample, FormatConflict] | None = field(default=None, compare=False)

    @classmethod
    def from_format_counts(
        cls,
        format_counts: CellFormatCounts,
        options: ReadOptions,
        get_default_decimal: Callable[[], str],
    ) -> ColumnFormat:
        """Infer a column's format from `format_counts`, storing any conflict in `parse_error`.

        The decimal mark and the day-month order come from `options`, or else from the majority of
        the unambiguous cells. `get_default_decimal` returns `Reader.default_decimal`, and is called
        only if neither determines the mark of an ambiguous number.
        """
        if (column_kind := format_counts.infer_kind()) == "code":
            note = "kept integers with leading zeros as text; as.numeric() converts them"
            return cls(notes=[note])
        if column_kind == "text":
            return cls()
        matching_formats = sorted(
            (candidate for candidate in format_counts.counts if candidate.kind == column_kind),
            key=format_counts.first_examples.__getitem__,
        )
        parse_errors = {
            cell_format: FormatConflict(
                f"but its other values are {column_kind}s. Correct it, add it to missing=, or use "
                "C() for a factor.",
                may_be_outside_table=True,
            )
            for cell_format in format_counts.counts
            if cell_format.kind not in (column_kind, "missing_token", "blank")
        }
        interpretation_counts = Counter[str]()
        for cell_format in matching_formats:
            interpretation_counts[cell_format.interpretation] += format_counts.counts[cell_format]
        unambiguous = [
            cell_format.interpretation
            for cell_format in matching_formats
            if cell_format.interpretation in ("first", "second")
        ]
        use_alternate = (
            max(unambiguous, key=interpretation_counts.__getitem__) == "second"
            if unambiguous
            else None
        )
        if column_kind == "number":
            column_format = cls._infer_number_format(
                matching_formats, use_alternate, options.decimal, get_default_decimal, parse_errors
            )
        elif column_kind == "date":
            column_format = cls._infer_date_format(
                matching_formats,
                use_alternate if options.dayfirst is None else options.dayfirst,
                parse_errors,
            )
        else:
            column_format = cls(column_kind, arrow_type=pa.bool_())
        if parse_errors:
            first_invalid = min(parse_errors, key=format_counts.first_examples.__getitem__)
            return cls(
                parse_error=(
                    format_counts.first_examples[first_invalid],
                    parse_errors[first_invalid],
                )
            )
        missing_token_counts = sorted(
            (candidate.label, cell_count)
            for candidate, cell_count in format_counts.counts.items()
            if candidate.kind == "missing_token"
        )
        missing_description = format_list(
            f"{token!r} ({format_count(cell_count, 'cell')})"
            for token, cell_count in missing_token_counts
            if token != "NA"
        )
        missing_notes = [f"read {missing_description} as missing"] if missing_description else []
        return replace(column_format, notes=[*column_format.notes, *missing_notes])

    @staticmethod
    def _infer_number_format(
        cell_formats: list[CellFormat],
        is_decimal_comma: bool | None,
        requested_decimal: str | None,
        get_default_decimal: Callable[[], str],
        parse_errors: dict[CellFormat, FormatConflict],
    ) -> ColumnFormat:
        """Return the format of a numeric column, adding conflicts to `parse_errors`.

        `cell_formats` is in order of first appearance.
        """
        decimal_mark = requested_decimal or (
            ".,"[is_decimal_comma] if is_decimal_comma is not None else ""
        )
        for cell_format in [
            cell_format
            for cell_format in cell_formats
            if cell_format.interpretation == "either" and not decimal_mark
        ]:
            if not (decimal_mark := get_default_decimal().strip("?")) and (
                not get_default_decimal() or cell_format.number_flags == ","
            ):
                parse_errors[cell_format] = FormatConflict(
                    f'where "{cell_format.number_flags}" may be a decimal mark or a thousands '
                    f"separator. Pass {format_option_advice(decimal='.')} or "
                    f"{format_option_advice(decimal=',')}."
                )
        decimal_mark = decimal_mark or "."
        unit = next((cell_format.label for cell_format in cell_formats if cell_format.label), "")
        unit = "" if unit == "%" and not cell_formats[0].label else unit
        unit_description = {"%": "percentages", "": "plain numbers"}.get(unit, f"amounts in {unit}")
        for cell_format in cell_formats:
            if cell_format.interpretation == ("first" if decimal_mark == "," else "second"):
                parse_errors[cell_format] = FormatConflict(
                    f'but the decimal mark of its other numbers is "{decimal_mark}".'
                )
            # A cell may omit the column's currency sign, but not its percent sign.
            if cell_format.label != unit and (cell_format.label or unit == "%"):
                parse_errors[cell_format] = FormatConflict(
                    f"but its other values are {unit_description}.", may_be_outside_table=True
                )
        number_flags = "".join(cell_format.number_flags for cell_format in cell_formats)
        thousands_mark = "," if decimal_mark == "." else "."
        is_integer = cell_formats and not {decimal_mark, "e"} & set(number_flags) and unit != "%"
        integer_type = pa.decimal128(38) if "l" in number_flags else pa.int64()
        notes = {
            "read commas as decimal marks": decimal_mark == "," and "," in number_flags,
            f"read {thousands_mark!r} as a thousands separator": thousands_mark in number_flags,
            "removed the currency symbol": unit not in ("", "%"),
            "read 1% as 0.01": unit == "%",
        }
        return ColumnFormat(
            "number",
            use_alternate=decimal_mark == ",",
            arrow_type=integer_type if is_integer else pa.float64(),
            is_percent=unit == "%",
            notes=[note for note, is_applicable in notes.items() if is_applicable],
        )

    @staticmethod
    def _infer_date_format(
        cell_formats: list[CellFormat],
        dayfirst: bool | None,
        parse_errors: dict[CellFormat, FormatConflict],
    ) -> ColumnFormat:
        """Return the format of a date column, adding conflicts to `parse_errors`."""
        for cell_format in cell_formats:
            if cell_format.interpretation == "either" and dayfirst is None:
                parse_errors[cell_format] = FormatConflict(
                    "where the order of day and month is ambiguous. Pass "
                    f"{format_option_advice(dayfirst=True)} or "
                    f"{format_option_advice(dayfirst=False)}."
                )
            elif cell_format.interpretation == ("first" if dayfirst else "second"):
                parse_errors[cell_format] = FormatConflict(
                    "whose day and month are in a different order from its other dates."
                )
        timezones = {cell_format.label for cell_format in cell_formats}
        timezone = timezones.pop() if len(timezones) == 1 else "UTC"
        field_order = "day, month" if dayfirst else "month, day"
        notes = {
            f"read dates as {field_order}, year": any(
                cell_format.interpretation != "same" for cell_format in cell_formats
            ),
            "read two-digit years as 1969 to 2068": any(
                cell_format.is_irregular for cell_format in cell_formats
            ),
            "converted times in several time zones to UTC": timezone == "UTC",
        }
        return ColumnFormat(
            "date",
            use_alternate=bool(dayfirst),
            arrow_type=pa.timestamp("us"),
            timezone=timezone,
            notes=[note for note, is_applicable in notes.items() if is_applicable],
        )
