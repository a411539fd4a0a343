"""The reader for JSON and JSON Lines files."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, override

import pandas as pd
import pyarrow as pa

from formulareg.data.readers.base import Opener, Reader, ReadOptions
from formulareg.data.readers.dates import is_date
from formulareg.data.readers.text import detect_encoding
from formulareg.data.readers.type_inference import TEXT_PREFIX
from formulareg.errors import DataError

_WHITESPACE_PATTERN = re.compile(r"[\s\ufeff\x1a]*")
# Version numbers such as "1.2.10" also have the syntax of a date.
_VERSION_PATTERN = re.compile(r"\d+\.\d+\.\d\d")


class JsonReader(Reader):
    """Reader that loads a JSON file into memory and yields its values as strings.

    The file may hold a sequence of objects (JSON Lines), an array of objects, an object that
    contains one such array, an object of columns or of rows, or pandas' "split" layout. Invalid
    JSON, or rows that are not objects, raise `DataError`.
    """

    supported_options = "encoding dayfirst missing text"

    def __init__(self, opener: Opener, name: str, options: ReadOptions) -> None:
        super().__init__(name, options)
        with opener() as stream:
            content = stream.read()
        documents = list(
            self._iter_json_values(
                content.decode(options.encoding or detect_encoding(content, name))
            )
        )
        if len(documents) == 1 and isinstance(top_level_object := documents[0][1], dict):
            record_lists = [
                item
                for item in top_level_object.values()
                if isinstance(item, list) and item and isinstance(item[0], dict)
            ]
            if top_level_object.keys() - {"index"} == {"columns", "data"} and _is_matrix(
                top_level_object["data"]
            ):
                frame = pd.DataFrame(
                    top_level_object["data"], None, top_level_object["columns"], object
                )
                documents = [(1, frame.rename(columns=str).to_dict("records"))]
            elif _is_keyed_by_row(top_level_object):
                documents = [(1, list(top_level_object.values()))]
            elif len(record_lists) == 1:  # the other entries are metadata
                documents = [(1, record_lists[0])]
            elif all(isinstance(column, dict | list) for column in top_level_object.values()):
                documents = [(1, pd.DataFrame(top_level_object, dtype=object).to_dict("records"))]
        numbered_records = [
            (line_number, item)
            for line_number, value in documents
            for item in (value if isinstance(value, list) else [value])
        ]
        if not numbered_records or not all(
            isinstance(record, dict) for _, record in numbered_records
        ):
            raise DataError(f"{name} must contain one JSON object for each row.")
        self._line_numbers, self._records = zip(*numbered_records, strict=True)
        self.names = list(dict.fromkeys(key for record in self._records for key in record))

    def _iter_json_values(self, text: str) -> Iterator[tuple[int, object]]:
        """Yield (starting line number, value) for each top-level JSON value in `text`."""
        decoder, line_number, counted_offset, end = json.JSONDecoder(), 1, 0, 0
        while (whitespace_match := _WHITESPACE_PATTERN.match(text, end)) and (
            start := whitespace_match.end()
        ) < len(text):
            line_number = line_number + text.count("\n", counted_offset, start)
            counted_offset = start
            try:
                value, end = decoder.raw_decode(text, start)
            except (json.JSONDecodeError, RecursionError) as error:
                location = f"line {line_number} of {self.name}"
                raise DataError(
                    f"The JSON record in {location} is invalid or incomplete. The file may be "
                    "truncated."
                ) from error
            yield line_number, value

    @override
    def iter_batches(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        strings_by_column = {
            name: [_format_json_value(record.get(name)) for record in self._records]
            for name in columns or self.names[:1]
        }
        yield pa.table(
            {name: pa.array(strings, pa.string()) for name, strings in strings_by_column.items()}
        ).select(columns)

    @override
    def format_row_location(self, row_index: int) -> str:
        return f"line {self._line_numbers[row_index]} of {self.name}"


def _is_matrix(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(row, list) for row in value)


def _is_keyed_by_row(top_level_object: dict[str, Any]) -> bool:
    """Return whether an object of objects has the rows on the outside, not the columns.

    Row labels are often integers. Otherwise, a column does not mix text with other values.
    """
    items = list(top_level_object.values())
    if not items or not all(isinstance(item, dict) for item in items):
        return False
    inner_keys = {key for item in items for key in item}
    if all(map(str.isdigit, top_level_object)) != all(map(str.isdigit, inner_keys)):
        return all(map(str.isdigit, top_level_object))
    return any(_has_mixed_types(item.values()) for item in items) and not any(
        _has_mixed_types(item.get(key) for item in items) for key in inner_keys
    )


def _has_mixed_types(values: Iterable[object]) -> bool:
    return len({isinstance(value, str) for value in values if value is not None}) > 1


def _format_json_value(value: object) -> str | None:
    """Return `value` as a cell for type inference, or None for null and NaN.

    A string gets `TEXT_PREFIX` so that it remains text, unless it is a date, for which JSON has
    no type.
    """
    if isinstance(value, str):
        return (
            value
            if is_date(value) and not _VERSION_PATTERN.fullmatch(value)
            else TEXT_PREFIX + value.strip()
        )
    return None if value is None or (isinstance(value, float) and math.isnan(value)) else str(value)
