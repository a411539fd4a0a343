"""Delimiter inference, and splitting of text into rows and cells."""

import csv
import re
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from formulareg.data.readers.cell_parsing import is_number_or_date
from formulareg.data.readers.dates import is_date
from formulareg.data.readers.header import TextRow
from formulareg.errors import DataError

MAX_FIELD_LENGTH = 2**22
_ANY_WHITESPACE_PATTERN = r"[ \t]+"
_WIDE_WHITESPACE_PATTERN = r"[ \t]{2,}|\t"  # allows single spaces inside cells
_DELIMITER_NAMES = {
    "\t": "tabs",
    ";": "semicolons",
    "|": "vertical bars",
    _WIDE_WHITESPACE_PATTERN: "spaces",
    _ANY_WHITESPACE_PATTERN: "spaces",
}
_FIELD_LIMIT_LOCK = threading.RLock()


@dataclass(frozen=True)
class FieldSplitter:
    """Splits lines of text into cells, following CSV quoting rules.

    Attributes
    ----------
    file_name : str
        The file name, for error messages.
    delimiter : str
        One character, or a regular expression for the whitespace between aligned columns.
    has_comments : bool
        Whether lines that start with "# " are comments. In aligned text they always are.
    """

    file_name: str
    delimiter: str = ","
    has_comments: bool = False

    def with_inferred_delimiter(self, lines: list[str], requested: str | None) -> FieldSplitter:
        """Return a splitter for the delimiter that splits `lines` most regularly.

        A `requested` delimiter overrides the inference, with " " meaning any run of whitespace. If
        no candidate has a regularity above the minimum, the current delimiter is kept.
        """
        if requested is not None:
            return replace(
                self,
                delimiter=_ANY_WHITESPACE_PATTERN if requested == " " else requested,
            )
        lines = [line[:10_000] for line in lines if line.strip() and line[:2] != "# "]
        text, best_splitter = "".join(lines), self
        regularity, value_proportion = 0.2, 0.0  # the score that a candidate must beat
        for candidate in (
            replace(self, delimiter=delimiter) for delimiter in "\t;|," if delimiter in text
        ):
            if (score := candidate._score_delimiter(lines))[0] > regularity:
                best_splitter, (regularity, value_proportion) = candidate, score
        # Do not split a single column of dates at the spaces within them.
        if len(text.split()) < 2 or (len(lines[0].split()) == 1 and is_date(lines[-1])):
            return best_splitter
        # Spaces also occur inside cells, so whitespace must yield numbers or dates as well: at
        # least the same proportion if it is more regular, and 1.5 times that if equally regular.
        for candidate in (
            replace(self, delimiter=delimiter)
            for delimiter in (_ANY_WHITESPACE_PATTERN, _WIDE_WHITESPACE_PATTERN)
        ):
            score = candidate._score_delimiter(lines)
            is_more_regular = score[0] > regularity and score[1] >= max(value_proportion, 1e-9)
            if is_more_regular or (score[0] >= regularity and score[1] > 1.5 * value_proportion):
                best_splitter, (regularity, value_proportion) = candidate, score
        return best_splitter

    def _score_delimiter(self, lines: list[str]) -> tuple[float, float]:
        """Return (regularity, value proportion) for `lines` split at this delimiter.

        Regularity is the proportion of rows that have several cells and the same cell count as an
        adjacent row. The value proportion is that of numbers and dates in a sample of the cells.
        """
        rows = [row for _, row in self.iter_records(lines)]
        field_counts = [0, *map(len, rows), 0]
        triples = zip(field_counts, field_counts[1:], field_counts[2:], strict=False)
        consistent_row_count = sum(
            current_count > 1 and current_count in (previous_count, next_count)
            for previous_count, current_count, next_count in triples
        )
        cells = [cell for row in rows[len(rows) // 2 :][:10] for cell in row[:10]]
        # With fewer than three rows, splitting the first one is enough to beat the minimum of 0.2.
        regularity = max(
            consistent_row_count / len(rows), 0.21 * (len(rows) < 3 and field_counts[1] > 1)
        )
        return regularity, sum(map(is_number_or_date, cells)) / max(len(cells), 1)

    @property
    def is_aligned(self) -> bool:
        """Whether cells are separated by runs of whitespace rather than by one character."""
        return len(self.delimiter) > 1

    @property
    def separator(self) -> str:
        """The character between cells in the output of `normalize_text`."""
        return "\t" if self.is_aligned else self.delimiter

    @property
    def description(self) -> str | None:
        """The delimiter's name for use in notes, or None for a comma or an unusual character."""
        return _DELIMITER_NAMES.get(self.delimiter)

    def normalize_block(self, text: bytes) -> bytes:
        """Do `normalize_text` on UTF-8, without decoding it unless it may change."""
        may_change = self.has_comments or self.is_aligned
        return self.normalize_text(text.decode()).encode() if may_change else text

    def normalize_text(self, text: str) -> str:
        """Return `text` with comment lines emptied and with cells separated by `separator`.

        The number of lines is unchanged, and spaces and tabs within quotes are preserved.
        """
        if (self.has_comments or self.is_aligned) and "#" in text:
            text = re.sub(r"(?m)^# .*", "", text)
        if not self.is_aligned:
            return text
        # Text pasted from a web page has no-break spaces. Keep those that separate thousands.
        if "\u00a0" in text:
            text = re.sub(r"(?<!\d)\u00a0|\u00a0(?!\d{3}\b)", " ", text)
        text = "\n".join(line.strip(" \t") for line in text.split("\n"))
        if '"' not in text:
            return re.sub(self.delimiter, "\t", text)
        return re.sub(rf'("[^"\n]*")|{self.delimiter}', lambda match: match[1] or "\t", text)

    def iter_records(
        self, lines: Iterable[str], line_offset: int = 0, strict: bool = False
    ) -> Iterator[tuple[int, TextRow]]:
        """Yield (line number, cells) for each row of `lines`.

        The line number is that of the row's last line, counted from `line_offset + 1`. Raises
        `DataError` if `csv.reader` fails, which with `strict` includes any unclosed quote.
        """
        normalized_lines = (self.normalize_text(line) + "\n" for line in lines)
        reader, line = csv.reader(normalized_lines, delimiter=self.separator, strict=strict), 0
        try:
            while (row := _read_row(reader)) is not None:
                yield line_offset + (line := reader.line_num), row
        except csv.Error as error:
            location = f"line {line_offset + line + 1} of {self.file_name}"
            raise DataError(
                f"A quoted field in {location} is not closed properly: {error}."
            ) from error


def _read_row(reader: Iterator[TextRow]) -> TextRow | None:
    """Return the next row of a `csv.reader`, or None at the end.

    `csv.field_size_limit` is process-wide, so it is increased only for the duration of this call.
    """
    with _FIELD_LIMIT_LOCK:
        previous_limit = csv.field_size_limit(MAX_FIELD_LENGTH)
        try:
            return next(reader, None)
        finally:
            csv.field_size_limit(previous_limit)


def find_row_end(text: bytes, start: int, min_length: int, limit: int) -> int:
    """Return the offset just after a newline of `text` that ends a row, or 0 if there is none.

    The newline is the first one outside quotes that gives `text[start:offset]` at least
    `min_length` bytes, with `offset <= limit`. `start` must be the start of a row.
    """
    first_line_end = stop = text.find(b"\n", start + min_length - 1, limit) + 1
    quote_count = text.count(b'"', start, stop) if text.find(b'"', start, stop) >= 0 else 0
    while stop and quote_count % 2:
        closing_quote_end = text.find(b'"', stop, min(limit, first_line_end + MAX_FIELD_LENGTH)) + 1
        if not closing_quote_end:
            # A quote that is not closed within MAX_FIELD_LENGTH is literal, as in 5" for inches.
            return first_line_end if limit > first_line_end + MAX_FIELD_LENGTH else 0
        stop = text.find(b"\n", closing_quote_end, limit) + 1
        quote_count += 1 + text.count(b'"', closing_quote_end, stop)
    return stop
