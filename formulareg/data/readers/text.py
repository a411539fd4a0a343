"""The reader for delimited and whitespace-aligned text, and encoding detection."""

import codecs
import io
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import override

import numpy as np
import pyarrow as pa
lazy import chardet

from formulareg.advice import format_option_advice
from formulareg.data.readers.base import ROW_INDEX_COLUMN, Opener, Reader, ReadOptions, RowCountNote
from formulareg.data.readers.cell_parsing import infer_decimal_mark
from formulareg.data.readers.column_parser import is_float_sample, parse_numbers
from formulareg.data.readers.delimiters import MAX_FIELD_LENGTH, FieldSplitter, find_row_end
from formulareg.data.readers.footers import count_table_rows, find_totals_row
from formulareg.data.readers.header import TextRow, count_nonempty_cells, find_value_columns
from formulareg.data.readers.table_layout import TableLayout
from formulareg.data.readers.text_blocks import TextBlock
from formulareg.errors import DataError, SettingError
from formulareg.messages import format_count
from formulareg.type_aliases import FloatArray

TEXT_BLOCK_SIZE = 2**23  # approximate number of bytes per batch
_READ_CHUNK_BYTES = 2**20
_HEAD_CHARS = 2**19  # read from the start of the file to infer the layout
_TAIL_CHARS = 2**14  # reserved for the last block, which is searched for a footer
_SAMPLE_ROWS = 100
# Text with only a few accented letters fits several code pages, and chardet scores it below this.
_MIN_CONFIDENCE = 0.045


def detect_encoding(content: bytes, name: str) -> str:
    """Return the codec name that chardet detects for `content`, or "cp1252" at low confidence.

    Only the distinct non-ASCII words are analyzed, since numeric data would dilute the character
    statistics. Content with NUL bytes, such as UTF-16, is analyzed whole. Raises `DataError`,
    naming the file `name`, if `content` is binary.
    """
    if b"\0" not in content:
        tokens = dict.fromkeys(re.findall(rb"[@-~\x80-\xff]+", content))
        content = b" ".join(token for token in tokens if not token.isascii())
    detection = chardet.detect(
        content, encoding_era=chardet.EncodingEra.MODERN_WEB, prefer_superset=True
    )
    if detection["encoding"] is None:
        raise DataError(
            f"{name} is a binary file in an unsupported format. If it is a text file, specify its "
            "encoding with encoding=."
        )
    is_confident = detection["confidence"] >= _MIN_CONFIDENCE
    return codecs.lookup(detection["encoding"] if is_confident else "cp1252").name


class TextReader(Reader):
    """Reader that yields the cells of a delimited or whitespace-aligned text file as strings.

    The constructor infers the delimiter and the header from the first rows. `iter_batches` streams
    the rest of the file through Arrow's CSV parser.

    Attributes
    ----------
    line_noun : str
        The word for a line in error messages.
    delimiter : str or None
        A delimiter fixed by a subclass. If None, it comes from the options or is inferred.
    """

    supported_options = "delimiter decimal encoding skip header names rows dayfirst missing text"
    line_noun = "line"
    delimiter: str | None = None

    def __init__(self, opener: Opener, name: str, options: ReadOptions) -> None:
        super().__init__(name, options)
        self._opener = opener
        lines = self._read_head_lines()
        comments = _find_leading_comments(lines)
        lines = lines[len(comments) :]
        splitter = FieldSplitter(name, has_comments=bool(comments))
        self._splitter = splitter = splitter.with_inferred_delimiter(
            lines[:_SAMPLE_ROWS], self.delimiter or options.delimiter
        )
        # With the dummy first record, end_line_numbers[i] counts the lines before sample row i.
        end_line_numbers, rows = zip(
            (0, ()), *islice(splitter.iter_records(lines), _SAMPLE_ROWS), strict=True
        )
        # Strip the comment marker, except from a column name such as "# of items".
        comment_texts = [
            re.sub(r"^#+(?! of\b) *", "", comment_line)
            for comment_line in comments
            if comment_line.strip("#-= \t")
        ]
        header_comment = _select_header_comment(
            [row for _, row in splitter.iter_records(comment_texts[-2:])]
        )
        is_r_style = splitter.is_aligned or "".join(lines[1:2]).startswith('"')
        layout = TableLayout.from_rows(rows[1:], header_comment, options, name, is_r_style)
        # The number of lines before the first data row.
        self._data_start_line = (
            (options.skip or 0) + len(comments) + end_line_numbers[layout.first_data_index]
        )
        self._field_names, self._sample_rows = layout.names, rows[layout.first_data_index + 1 :]
        self.names = list(filter(None, layout.names))
        self.index_columns = [ROW_INDEX_COLUMN] if ROW_INDEX_COLUMN in self.names else []
        if splitter.description and len(self._field_names) > 1:
            self.notes[f"Read the fields as separated by {splitter.description}."] = 1
        self.notes.update(layout.notes)

    def _iter_chunks(self) -> Iterator[bytes]:
        """Yield the text in chunks of UTF-8, with line endings normalized to LF.

        Unless the options give an encoding, it is detected from the first chunk that is not ASCII
        text.
        """
        newline_decoder, encoding = io.IncrementalNewlineDecoder(None, True), self.options.encoding
        with self._opener() as stream:
            text_decoder = _create_decoder(encoding) if encoding else None
            while chunk := stream.read(_READ_CHUNK_BYTES):
                if text_decoder is None and (not chunk.isascii() or b"\0" in chunk[:1024]):
                    # Complete the line, so that detection sees no truncated multibyte character.
                    chunk += b"" if b"\0" in chunk else stream.readline(_READ_CHUNK_BYTES)
                    text_decoder = _create_decoder(encoding := detect_encoding(chunk, self.name))
                    if not encoding.startswith("utf-8"):
                        self.notes[f"Read the text as {encoding.upper()}."] = 1
                if (
                    text_decoder is None
                    and b"\r" not in chunk
                    and not newline_decoder.getstate()[1]
                ):
                    yield chunk
                    continue
                try:
                    text = text_decoder.decode(chunk) if text_decoder else chunk.decode()
                except UnicodeError as error:
                    raise DataError(
                        f"Cannot read {self.name}: {error}. Specify its encoding with encoding=."
                    ) from error
                yield newline_decoder.decode(text.removeprefix("\ufeff")).encode()
        yield newline_decoder.decode("", final=True).encode()

    def _iter_chunks_after(self, skip_count: int) -> Iterator[bytes]:
        """Yield the text that follows the first `skip_count` lines."""
        for chunk in self._iter_chunks():
            *skipped_lines, remainder = chunk.split(b"\n", skip_count)
            if not (skip_count := skip_count - len(skipped_lines)):
                yield remainder

    def _read_head_lines(self) -> list[str]:
        """Return up to 10,000 lines from the start of the file, after `options.skip` lines."""
        text = ""
        for chunk in self._iter_chunks_after(self.options.skip or 0):
            if len(text := text + chunk.decode()) > _HEAD_CHARS and (
                b"\n" in chunk or len(text) > 4 * MAX_FIELD_LENGTH
            ):
                return text.split("\n", 10_000)[:-1] or [text]
        return text.split("\n", 10_000)[:10_000]

    def _iter_text_blocks(self) -> Iterator[tuple[bytes, bool]]:
        """Yield (text, is_last) for blocks of complete data rows."""
        pending_chunks, pending_length = [], 0
        for chunk in self._iter_chunks_after(self._data_start_line):
            pending_chunks.append(chunk)
            if (pending_length := pending_length + len(chunk)) > TEXT_BLOCK_SIZE + _TAIL_CHARS:
                text, start = b"".join(pending_chunks), 0
                while stop := find_row_end(text, start, TEXT_BLOCK_SIZE, len(text) - _TAIL_CHARS):
                    yield text[start:stop], False
                    start = stop
                pending_chunks, pending_length = [text[start:]], len(text) - start if start else 0
        yield b"".join(pending_chunks), True

    def _iter_rows(self) -> Iterator[tuple[int, TextRow]]:
        """Yield (end line number, cells) for the data rows.

        It is much slower than `iter_batches`, which does not track line numbers.
        """
        is_single_column = len(self._field_names) == 1  # then an empty line is a missing value
        line_offset = self._data_start_line
        for text, _ in self._iter_text_blocks():
            for record in self._splitter.iter_records(_split_lines(text), line_offset):
                if is_single_column or count_nonempty_cells(record[1]):
                    yield record
            line_offset += text.count(b"\n")

    @override
    def format_row_location(self, row_index: int) -> str:
        line_number, _ = next(
            islice(self._iter_rows(), row_index, None), (self._data_start_line + row_index + 1, ())
        )
        return f"{self.line_noun} {line_number} of {self.name}"

    @cached_property
    def default_decimal(self) -> str:
        """The decimal mark that the sample rows imply, or else a default for the delimiter.

        See `Reader.default_decimal` for the values "" and "?".
        """
        inferred_decimal = infer_decimal_mark(
            cell for row in self._sample_rows for cell in row[:200]
        )
        return inferred_decimal or {",": ".", ";": ""}.get(self._splitter.delimiter, "?")

    @cached_property
    def _last_line(self) -> float:
        """The line number at which data row `options.rows` ends, or infinity if there is none."""
        rows = islice(self._iter_rows(), (self.options.rows or 1) - 1, None)
        return next(rows, (np.inf,))[0] if self.options.rows else np.inf

    @override
    def iter_converted_batches(
        self, columns: Sequence[str], float_columns: Sequence[str]
    ) -> Iterator[pa.Table]:
        return self.iter_batches(columns, float_columns=float_columns)

    def _find_float_columns(self, candidates: Sequence[str]) -> list[str]:
        """Return the `candidates` whose sample cells are plain numbers, some clearly fractional."""
        rows = [row for row in self._sample_rows if len(row) == len(self._field_names)]
        cells_by_name = dict(zip(self._field_names, zip(*rows, strict=True), strict=False))
        return [name for name in candidates if is_float_sample(cells_by_name.get(name, ()))]

    def iter_batches(
        self,
        columns: Sequence[str],
        include_totals: bool = False,
        float_columns: Sequence[str] = (),
    ) -> Iterator[pa.Table]:
        """Yield Arrow tables of `columns` as strings, and record any skipped rows in `notes`.

        Footnotes are omitted, as is a final totals row unless `include_totals` is true. So are
        empty rows, unless the table has a single column. Raises `DataError` for a row with the
        wrong number of cells or an unclosed quote. For `float_columns`, see
        `iter_converted_batches`; the first batch has only strings.
        """
        line_offset, row_count, empty_row_count = self._data_start_line, 0, 0
        converted_columns: list[str] | None = None
        for text, is_last in self._iter_text_blocks():
            line_limit = self._last_line - line_offset
            if is_truncated := line_limit < np.inf and text.count(b"\n") + is_last > line_limit:
                text = b"\n".join([*text.split(b"\n")[: int(line_limit)], b""])
            elif is_last:
                text = self._strip_footer(text, include_totals)
            if text:
                block = TextBlock(text, self._splitter, self._field_names)
                parsed = (
                    block.parse_floats(columns, converted_columns) if converted_columns else None
                )
                if parsed is None:
                    parsed = self._parse_strings(block, columns, line_offset, row_count)
                    is_first = converted_columns is None and not is_last
                    converted_columns = self._find_float_columns(float_columns) if is_first else []
                yield parsed
                line_offset += block.line_count
                row_count, empty_row_count = (
                    row_count + len(parsed),
                    empty_row_count + block.skipped_count,
                )
            if is_truncated:
                break
        self.notes[RowCountNote("Skipped {} with no values.")] = empty_row_count

    def _parse_strings(
        self, block: TextBlock, columns: Sequence[str], line_offset: int, row_offset: int
    ) -> pa.Table:
        """Return the table of `columns` in `block`, without empty rows and comment lines.

        `line_offset` and `row_offset` count the lines and data rows before it, for error messages.
        """
        try:
            table = block.parse_strings(columns)
        except pa.ArrowInvalid:
            self._check_rows(line_offset, block.text, row_offset)
            raise
        if block.may_have_stray_quote(table):
            self._check_rows(line_offset, block.text, row_offset)
        return block.drop_empty_rows(table).select(columns)

    def _check_rows(self, line_offset: int, text: bytes, row_offset: int) -> None:
        """Raise `DataError` at the first row of `text` with invalid quoting or the wrong width."""
        records = (
            record
            for record in self._splitter.iter_records(text.decode().split("\n"), line_offset, True)
            if count_nonempty_cells(record[1])
        )
        for row_index, (line_number, row) in enumerate(records, row_offset):
            if len(row) != len(self._field_names) and row[0][:2] != "# ":
                row_preview = (self._splitter.separator.strip() or " ").join(row)[:60]
                raise DataError(
                    f"In {self.line_noun} {line_number} of {self.name} there "
                    f"{'is' if len(row) == 1 else 'are'} {format_count(len(row), 'field')}, but "
                    f"the table has {len(self._field_names)}: {row_preview!r}. The line may be "
                    "truncated, or contain an unquoted delimiter. "
                    + (
                        f"If the table ends above it, pass {format_option_advice(rows=row_index)}. "
                        "If"
                        if row_index
                        else "If"
                    )
                    + " the header or the delimiter was detected incorrectly, pass skip= or "
                    "delimiter=."
                )

    def _strip_footer(self, text: bytes, include_totals: bool) -> bytes:
        """Return the last block, `text`, without trailing blank lines and footnotes.

        A totals row is removed too, unless `include_totals` is true.
        """
        start = 0
        if (body_length := len(text) - _TAIL_CHARS) > 0:
            start = find_row_end(text, 0, body_length, len(text) - 1)
        lines = _split_lines(text[start:].rstrip(b"\x1a"))  # the DOS end-of-file marker
        end_line_numbers, rows = zip(*self._splitter.iter_records(lines), strict=True)
        row_count = count_table_rows(
            rows, len(self._field_names), find_value_columns(self._sample_rows)
        )
        if footer_lines := [
            " ".join(row).strip() for row in rows[row_count:] if count_nonempty_cells(row)
        ]:
            amount = format_count(len(footer_lines), "line")
            self.notes[f"Skipped {amount} below the table, starting {footer_lines[0][:40]!r}."] = 1
        if (
            not include_totals
            and (totals_index := self._find_totals_row(rows[:row_count])) is not None
        ):
            self.notes["Skipped a row of totals, whose values are the sums of the rows above."] = 1
            row_count = count_table_rows(rows[:totals_index], len(self._field_names), [])
        return (
            text[:start]
            + "".join(line + "\n" for line in lines[: (0, *end_line_numbers)[row_count]]).encode()
        )

    def _find_totals_row(self, rows: Sequence[TextRow]) -> int | None:
        def parse_cells(cells: Sequence[str] | pa.Array) -> FloatArray:
            """Return `cells` as floats of shape (n_cells,), with NaN for a non-numeric cell."""
            return parse_numbers(cells, self.options.decimal or self.default_decimal)

        def iter_column_blocks(names: list[str]) -> Iterator[list[pa.Array]]:
            for table in self.iter_batches(names, include_totals=True):
                yield [column.combine_chunks() for column in table.columns]

        return find_totals_row(rows, self._field_names, parse_cells, iter_column_blocks)


def _split_lines(text: bytes) -> list[str]:
    return text.decode().removesuffix("\n").split("\n")


def _create_decoder(encoding: str) -> codecs.IncrementalDecoder:
    try:
        b" ".decode(encoding, "ignore")  # also rejects non-text codecs, such as "hex"
    except LookupError:
        raise SettingError(
            f"Unknown encoding {encoding!r}. Use a Python codec name, such as 'utf-8' or 'cp1252'."
        ) from None
    return codecs.getincrementaldecoder(encoding)()


def _select_header_comment(comments: list[TextRow]) -> TextRow:
    """Return the comment row that may hold the column names, or an empty row if there are none.

    This is the last one, unless it has duplicate cells and the width of the one before it, which
    suggests a row of units below the names.
    """
    if len(comments) == 2 and len(comments[0]) == len(comments[1]) > len(set(comments[1])):
        return comments[0]
    return comments[-1] if comments else []


def _find_leading_comments(lines: list[str]) -> list[str]:
    """Return the initial run of "#" comments and blank lines, or [] if it has no comment.

    A "#" directly before a delimiter is a column name, not a comment marker.
    """
    comment_count = next(
        (i for i, line in enumerate(lines) if not re.match(r"#(?![,;|])|\s*$", line)), 0
    )
    return lines[:comment_count] if any(line.strip() for line in lines[:comment_count]) else []
