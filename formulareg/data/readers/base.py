"""The `Reader` base class and the options for reading a file."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import IO, ClassVar, NamedTuple, TypedDict

import pyarrow as pa

from formulareg.errors import SettingError
from formulareg.messages import validate_choice

# Each call opens a new stream of the file's decompressed bytes, positioned at the start.
Opener = Callable[[], IO[bytes]]
type ArrowBatch = pa.Table | pa.RecordBatch
type Note = str | RowCountNote

# The name that pyarrow gives to an unnamed pandas index.
ROW_INDEX_COLUMN = "__index_level_0__"


class RowCountNote(NamedTuple):
    """A note whose `template` has a "{}" field for a number of rows, summed over all files."""

    template: str


class ReadKeywords(TypedDict, total=False):
    """The keyword arguments of `read` and `scan`, which `ReadOptions` validates and describes."""

    delimiter: str | None
    decimal: str | None
    encoding: str | None
    skip: int | None
    header: bool | None
    names: Iterable[str]
    rows: int | None
    dayfirst: bool | None
    sheet: str | int | None
    missing: float | Iterable[str | float]
    text: Iterable[str]


@dataclass(frozen=True)
class ReadOptions:
    """User options that override what a reader would infer. Invalid values raise `SettingError`.

    Attributes
    ----------
    delimiter : str or None
        The field separator, one ASCII character. A space matches any run of spaces and tabs.
    decimal : {".", ","} or None
        The decimal mark.
    encoding : str or None
        The name of the text codec.
    skip : int or None
        The number of lines above the table.
    header : bool or None
        Whether the first row of the table holds the column names.
    names : sequence of str
        Column names that replace the header's.
    rows : int or None
        The maximum number of data rows to read.
    dayfirst : bool or None
        Whether the day precedes the month in numeric dates.
    sheet : str, int or None
        The name or zero-based index of a worksheet, or of a data frame in an R file.
    missing : sequence of str
        Additional cell values to read as missing.
    text : sequence of str
        The columns to keep as text, without type inference.
    """

    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    skip: int | None = None
    header: bool | None = None
    names: Sequence[str] = ()
    rows: int | None = None
    dayfirst: bool | None = None
    sheet: str | int | None = None
    missing: Sequence[str] = ()
    text: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name in ("names", "missing", "text"):
            value = getattr(self, name)
            items = value if hasattr(value, "__iter__") and not isinstance(value, str) else [value]
            object.__setattr__(self, name, tuple(str(item).strip() for item in items))
        if self.decimal is not None:
            validate_choice("decimal mark", self.decimal, (".", ","))
        if self.delimiter not in (None, *map(chr, range(1, 128))) or self.delimiter in [*'"\r\n']:
            raise SettingError(
                "delimiter must be one ASCII character other than a double quote or a line break, "
                f"not {self.delimiter!r}."
            )
        for name, count in (("skip", self.skip), ("rows", self.rows)):
            if count is not None and (type(count) is not int or count < (name == "rows")):
                raise SettingError(
                    f"{name} must be an integer of at least {int(name == 'rows')}, not {count!r}."
                )
        for name, flag in (("header", self.header), ("dayfirst", self.dayfirst)):
            if not isinstance(flag, bool | None):
                raise SettingError(f"{name} must be true or false, not {flag!r}.")


class Reader(ABC):
    """Base class for reading selected columns of one file as Arrow batches.

    The constructor raises `SettingError` if `options` sets an option that the format does not
    support.

    Attributes
    ----------
    supported_options : str
        The space-separated fields of `ReadOptions` that apply to the format.
    name : str
        The file name, for messages.
    names : list of str
        The column names.
    index_columns : sequence of str
        The members of `names` that hold row labels.
    schema : pyarrow.Schema or None
        The column types, or None if the cells are strings whose types must be inferred.
    row_count : int
        The number of rows. It is set only if there is a `schema`.
    notes : Counter of str or RowCountNote
        Messages for the user. The count of a `RowCountNote` is the number of rows that it reports.
    options : ReadOptions
        The user's options.
    """

    supported_options: ClassVar[str] = "missing text"
    names: list[str]
    index_columns: Sequence[str] = ()
    schema: pa.Schema | None = None
    row_count = 0

    def __init__(self, name: str, options: ReadOptions) -> None:
        self.name, self.options = name, options
        self.notes: Counter[Note] = Counter()
        for option, value in vars(options).items():
            if value not in (None, ()) and option not in self.supported_options.split():
                raise SettingError(
                    f"The option {option}={value!r} does not apply to the file format of {name}. "
                    "Remove it."
                )

    @abstractmethod
    def iter_batches(self, columns: Sequence[str]) -> Iterator[ArrowBatch]:
        """Yield Arrow tables or record batches that contain `columns`, in row order.

        Each call reads from the first row. If `columns` is empty, the batches still have the
        correct lengths.
        """

    def iter_converted_batches(
        self, columns: Sequence[str], float_columns: Sequence[str]
    ) -> Iterator[ArrowBatch]:
        """Do `iter_batches`, but let a batch have any of `float_columns` as floats, not strings.

        A reader does so only for cells that are all plain numbers or missing.
        """
        return self.iter_batches(columns)

    @cached_property
    def default_decimal(self) -> str:
        """The decimal mark to assume for ambiguous numbers such as 1,234 and 1.234.

        Besides "." and ",", it can be "" (assume neither, so both examples are errors) or "?"
        (accept 1.234 as a decimal, but report 1,234 as ambiguous).
        """
        return "."

    def format_row_location(self, row_index: int) -> str:
        """Return the location of the zero-based data row `row_index`, for error messages."""
        return f"row {row_index + 1} of {self.name}"
