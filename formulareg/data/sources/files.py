"""A source that reads one or more files as a single table.

The first pass over a set of columns infers their types. It parses and caches each block with the
formats inferred so far, so a file is read again only if those change or the cache is full.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import override

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from formulareg.advice import format_option_advice
from formulareg.data.columns import ArrowArray, Batch, normalize_unicode
from formulareg.data.readers.base import Note, Reader, ReadOptions
from formulareg.data.readers.column_parser import FLOAT_FORMAT, ColumnParser, parse_numbers
from formulareg.data.readers.registry import create_reader, wrap_read_errors
from formulareg.data.readers.type_inference import CellFormatCounts, ColumnFormat
from formulareg.data.sources.base import MAX_CACHE_BYTES, PartitionTask, Source
from formulareg.data.sources.in_memory import (
    READ_METADATA_KEY,
    ArrowTableSource,
    ReadMetadata,
    build_row_index,
    collect_read_notes,
    get_pandas_column_metadata,
    is_named_column,
    to_pandas,
)
from formulareg.errors import DataError
from formulareg.messages import format_count, format_list, validate_choice
from formulareg.runtime.merging import merge_all
from formulareg.runtime.progress import track_progress

# A partition index, and the type that a column has in that partition.
type _PartitionType = tuple[int, pa.DataType]
# The mergeable result of `FileSource._scan_partition`, which describes the items.
type _PartitionScan = tuple[
    list[int],
    dict[str, CellFormatCounts],
    dict[str, list[_PartitionType]],
    Counter[Note],
    dict[str, None],
]


@dataclass(frozen=True)
class FilePartition:
    """One file of a `FileSource`.

    Attributes
    ----------
    path : Path
        The location of the file.
    options : ReadOptions
        The user's options for its reader.
    partition_keys : mapping of str to str or None
        The values of Hive-style directories in the path, such as `year=2024`. They become columns.
    fingerprint : tuple of int or None
        The size and modification time when the file was first seen. None disables the check.
    existing_reader : Reader or None
        A reader to use instead of opening `path`, for example for standard input.
    """

    path: Path
    options: ReadOptions
    partition_keys: Mapping[str, str | None] = field(default_factory=dict)
    fingerprint: tuple[int, int] | None = None
    existing_reader: Reader | None = None

    def read_fingerprint(self) -> tuple[int, int]:
        """Return the file's current size in bytes and modification time in nanoseconds."""
        with wrap_read_errors(self.path):
            stat_result = self.path.stat()
            return stat_result.st_size, stat_result.st_mtime_ns

    def check_unchanged(self) -> None:
        """Raise `DataError` if the file no longer matches `fingerprint`."""
        if self.fingerprint is not None and self.fingerprint != self.read_fingerprint():
            raise DataError(f"{self.path} has changed since it was first read. Refit the model.")

    def open_reader(self) -> Reader:
        """Return a reader for the file. Raise `DataError` if the file has changed."""
        self.check_unchanged()
        return self.existing_reader or create_reader(self.path, self.options)

    def iter_blocks(
        self, reader: Reader, columns: Sequence[str], float_columns: Sequence[str] = ()
    ) -> Iterator[tuple[pa.Table, dict[str, ColumnParser]]]:
        """Yield each nonempty block as an Arrow table, with parsers for its untyped columns.

        The untyped columns are the partition keys and, if `reader` has no schema, all the others.
        The reader may convert those in `float_columns` itself, which is faster.
        """
        stored_columns = [name for name in columns if name in reader.names]
        float_columns = () if self.options.missing else float_columns
        with (
            wrap_read_errors(self.path),
            track_progress(f"Reading {self.path.name}", None) as advance,
        ):
            batches = reader.iter_converted_batches(stored_columns, float_columns)
            for table in filter(len, _iter_prefetched(batches)):
                advance(len(table))
                raw_columns = {
                    name: table[name] for name in stored_columns if reader.schema is None
                }
                yield (
                    pa.table(table),
                    self.build_column_parsers(raw_columns, columns, reader, len(table)),
                )

    def build_column_parsers(
        self,
        raw_columns: dict[str, ArrowArray],
        columns: Sequence[str],
        reader: Reader,
        row_count: int,
    ) -> dict[str, ColumnParser]:
        """Return a parser for each of `raw_columns`, and for each partition key in `columns`.

        The partition keys are added to `raw_columns` in place, as constant columns.
        """
        for name in self.partition_keys.keys() & set(columns).difference(reader.names):
            partition_value = self.partition_keys[name]
            codes = pa.array(
                np.zeros(row_count, np.int8), mask=np.full(row_count, partition_value is None)
            )
            raw_columns[name] = pa.DictionaryArray.from_arrays(
                codes, pa.array([partition_value or ""])
            )
        return {
            name: ColumnParser(raw_column, self.options.missing)
            for name, raw_column in raw_columns.items()
        }


class FileSource(Source):
    """Files with the same column names, read as one table with a partition for each file."""

    def __init__(self, partitions: Sequence[FilePartition], is_loadable: bool = False) -> None:
        self.partitions = list(partitions)
        self.is_loadable = is_loadable
        self._options = partitions[0].options
        self._first_reader = first_reader = partitions[0].open_reader()
        self._original_names = {
            normalize_unicode(name): name
            for name in [*first_reader.names, *partitions[0].partition_keys]
            if is_named_column(name)
        }
        self.names = list(self._original_names)
        self._index_columns = list(first_reader.index_columns)
        self.index_names = [
            normalize_unicode(name) for name in first_reader.index_columns if is_named_column(name)
        ]
        for name in self._options.text:
            validate_choice("column in text=", name, self.names)
        self._column_formats: dict[str, ColumnFormat] = {}
        self._column_types: dict[str, pa.DataType] = {}
        # The number of rows before each partition, followed by the total.
        self._row_offsets: list[int] = []
        self._read_metadata: dict[str, ReadMetadata] = {
            "": {"notes": _format_notes(first_reader.notes)}
        }
        # By partition index: each parsed block, with the provisional formats used to parse it.
        self._cache: dict[int, list[tuple[pa.Table, dict[str, ColumnFormat]]]] = {}
        self._cache_bytes_remaining = float(MAX_CACHE_BYTES)

    def __getstate__(self) -> dict[str, object]:
        """Omit and disable the cache in a pickled copy, such as one sent to a Dask worker."""
        return vars(self) | {"_cache": {}, "_cache_bytes_remaining": 0}

    def _iter_partition_results[T](self, function: Callable[[int], T]) -> Iterator[T]:
        with track_progress("Reading", len(self.partitions)) as advance:
            for partition_index in range(len(self.partitions)):
                yield function(partition_index)
                advance(1)

    def _reduce_partitions[T](self, function: Callable[[int], T]) -> T:
        """Call `function` with each partition index, and merge the results in order."""
        merged_result: T = merge_all(self._iter_partition_results(function))
        return merged_result

    @override
    def map_partitions[T](self, columns: Sequence[str], task: PartitionTask[T]) -> Iterator[T]:
        self._infer_schema(columns)
        return self._iter_partition_results(partial(self._run_partition_task, columns, task))

    def _run_partition_task[T](
        self, columns: Sequence[str], task: PartitionTask[T], partition_index: int
    ) -> T:
        """Return the result of `task` for the batches of `columns` in one file."""

        def iter_batches(start: int) -> Iterator[Batch]:
            for table in self._iter_tables(partition_index, columns):
                batch = ArrowTableSource(table, self._index_columns).load_batch(columns)
                for name, column in batch.columns.items():
                    if column_metadata := self._read_metadata.get(name):
                        column.timezone = column_metadata.get("timezone")
                        column.parse_error = column_metadata.get("parse_error")
                if batch.index is None:
                    batch.row_indices = range(start, start := start + len(table))
                yield replace(batch, origin=str(self.partitions[partition_index].path))

        return task(partition_index, iter_batches(self._row_offsets[partition_index]))

    def frame(self) -> pd.DataFrame:
        """Read all rows into a DataFrame, with the read metadata in `attrs[READ_METADATA_KEY]`."""
        self._cache_bytes_remaining = np.inf
        self._infer_schema(self.names)
        tables = self._reduce_partitions(
            lambda partition_index: list(self._iter_tables(partition_index, self.names))
        )
        stored_columns = self._list_stored_columns(self.names)
        columns = {
            name: _concatenate_columns([table[name] for table in tables], self._column_types[name])
            for name in stored_columns
        }
        full_table = pa.table(columns, metadata=tables[0].schema.metadata if tables else None)
        pandas_metadata = get_pandas_column_metadata(full_table.schema)
        values = {
            name: to_pandas(full_table[original_name], pandas_metadata.get(original_name, {}))
            for name, original_name in self._original_names.items()
            if original_name not in self._index_columns
        }
        frame = pd.DataFrame(values, build_row_index(full_table, self._index_columns), copy=False)
        frame.attrs[READ_METADATA_KEY] = {
            name: column_metadata
            for name, column_metadata in self._read_metadata.items()
            if any(column_metadata.values())
        }
        return frame

    @override
    def get_read_notes(self, columns: Sequence[str]) -> list[str]:
        return collect_read_notes(self._read_metadata, columns)

    def _list_stored_columns(self, columns: Sequence[str]) -> list[str]:
        """Return the names that `columns` have in the files, followed by the index columns."""
        return list(
            dict.fromkeys([*map(self._original_names.__getitem__, columns), *self._index_columns])
        )

    def _infer_schema(self, columns: Sequence[str]) -> None:
        """Scan all partitions for the row offsets and the types of `columns`, unless known."""
        if self._row_offsets and self._column_types.keys() >= set(
            self._list_stored_columns(columns)
        ):
            return
        self._cache.clear()
        row_counts, format_counts, types_by_column, notes, index_columns = self._reduce_partitions(
            partial(self._scan_partition, self._list_stored_columns(columns))
        )
        self._row_offsets = np.cumsum([0, *row_counts]).tolist()
        self._read_metadata[""] = {"notes": _format_notes(notes)}
        for name in self._list_stored_columns(columns):
            partition_types = types_by_column.get(name, [])
            if name in format_counts:
                column_format = self._column_formats[name] = self._infer_column_format(
                    name, format_counts[name], self._first_reader
                )
                self._read_metadata[normalize_unicode(name)] = self._build_column_metadata(
                    name, column_format
                )
                partition_types = [(0, column_format.arrow_type or pa.string()), *partition_types]
            self._column_types[name] = self._resolve_common_type(name, partition_types)
        if not self._index_columns and index_columns:
            # The first file has no stored index but a later one does, so scan that too.
            self._index_columns = list(index_columns)
            self._infer_schema(columns)

    def _scan_partition(self, columns: list[str], partition_index: int) -> _PartitionScan:
        """Scan one file for schema inference, caching its parsed blocks while the budget lasts.

        A file that has its own schema needs only its metadata read. Return a mergeable tuple of:

        - a list that holds the row count;
        - the `CellFormatCounts` of each untyped column;
        - a list that holds (`partition_index`, Arrow type), for each typed column;
        - the reader's notes;
        - a dict whose keys are the index columns.
        """
        partition = self.partitions[partition_index]
        reader = self._open_validated_reader(partition)
        if reader.schema is not None:
            types_by_column = {
                name: [(partition_index, reader.schema.field(name).type)]
                for name in columns
                if name in reader.names and reader.row_count
            }
            column_parsers = (
                partition.build_column_parsers({}, columns, reader, reader.row_count)
                if reader.row_count
                else {}
            )
            format_counts = {
                name: parser.count_formats(partition_index, 0)
                for name, parser in column_parsers.items()
            }
            return (
                [reader.row_count],
                format_counts,
                types_by_column,
                reader.notes,
                dict.fromkeys(reader.index_columns),
            )
        row_count = 0
        format_counts = {name: CellFormatCounts() for name in columns if name in reader.names}
        cached_tables = []
        float_columns = [
            name for name in columns if normalize_unicode(name) not in self._options.text
        ]
        for table, column_parsers in partition.iter_blocks(reader, columns, float_columns):
            for name, parser in column_parsers.items():
                earlier_counts = format_counts.get(name, CellFormatCounts())
                block_counts = parser.count_formats(partition_index, row_count)
                format_counts[name] = earlier_counts + block_counts
            if self._cache_bytes_remaining > 0:
                provisional_formats = {
                    name: parser.fixed_format
                    or self._infer_column_format(name, format_counts[name], reader)
                    for name, parser in column_parsers.items()
                }
                cached_tables.append(
                    (
                        self._parse_table(table, column_parsers, provisional_formats),
                        provisional_formats,
                    )
                )
                self._cache_bytes_remaining -= cached_tables[-1][0].nbytes
            row_count += len(table)
        if self._cache_bytes_remaining > 0:
            self._cache[partition_index] = cached_tables
        return [row_count], format_counts, {}, reader.notes, dict.fromkeys(reader.index_columns)

    def _open_validated_reader(self, partition: FilePartition) -> Reader:
        """Return a reader for `partition`. Raise `DataError` if its columns are not the first's."""
        reader = (
            self._first_reader
            if partition is self.partitions[0] and not partition.fingerprint
            else partition.open_reader()
        )
        names = set(filter(is_named_column, [*reader.names, *partition.partition_keys]))
        if mismatched_columns := names ^ {*self._original_names.values()}:
            raise DataError(
                f"{partition.path} and {self.partitions[0].path} have different columns: "
                f"only one has {format_list(map(repr, sorted(mismatched_columns)))}."
            )
        return reader

    def _infer_column_format(
        self, name: str, format_counts: CellFormatCounts, reader: Reader
    ) -> ColumnFormat:
        is_text = normalize_unicode(name) in self._options.text
        return (
            ColumnFormat()
            if is_text
            else ColumnFormat.from_format_counts(
                format_counts, self._options, lambda: reader.default_decimal
            )
        )

    def _build_column_metadata(self, name: str, column_format: ColumnFormat) -> ReadMetadata:
        """Return the notes, time zone and any parse error of column `name`."""
        notes = [f"In {name}, {format_list(column_format.notes)}."] if column_format.notes else []
        column_metadata: ReadMetadata = {"notes": notes, "timezone": column_format.timezone or None}
        if column_format.parse_error:
            (partition_index, row_index, cell), conflict = column_format.parse_error
            location = self._open_validated_reader(
                self.partitions[partition_index]
            ).format_row_location(row_index)
            message = f"Column {name!r} has {cell!r} in {location}, {conflict.reason}"
            if conflict.may_be_outside_table and row_index:
                message += (
                    f" If the table ends above it, pass {format_option_advice(rows=row_index)}."
                )
            if conflict.may_be_outside_table and row_index < 20:
                message += " If the table starts below it, pass skip=."
            column_metadata |= {"unparsed_cell": normalize_unicode(cell), "parse_error": message}
        return column_metadata

    def _resolve_common_type(self, name: str, partition_types: list[_PartitionType]) -> pa.DataType:
        """Return an Arrow type for column `name` that holds the values of every partition.

        `partition_types` lists (partition index, type). Numeric types are promoted. If the types
        conflict, partitions in which the column is entirely null are ignored, and `DataError` is
        raised if the conflict remains.
        """
        type_categories = {
            partition_index: _classify_arrow_type(arrow_type)
            for partition_index, arrow_type in partition_types
        }
        if len(set(type_categories.values())) > 1:
            partition_types = [
                (index, arrow_type)
                for index, arrow_type in partition_types
                if _has_values(self.partitions[index], name)
            ] or partition_types[:1]
        for partition_index, arrow_type in partition_types:
            first_index = partition_types[0][0]
            if type_categories[partition_index] != type_categories[first_index]:
                raise DataError(
                    f"Column {name!r} has {_classify_arrow_type(arrow_type)} in "
                    f"{self.partitions[partition_index].path}, but {type_categories[first_index]} "
                    f"in {self.partitions[first_index].path}. Its type must be the same in every "
                    "file."
                )
        if not partition_types or _classify_arrow_type(partition_types[0][1]) == "text":
            return pa.string()
        schemas = [pa.schema({name: arrow_type}) for _, arrow_type in partition_types]
        with wrap_read_errors(f"the column {name!r}"):
            return pa.unify_schemas(schemas, promote_options="permissive").field(0).type

    def _iter_tables(self, partition_index: int, columns: Sequence[str]) -> Iterator[pa.Table]:
        """Yield the blocks of one partition as Arrow tables with the final column types.

        Cached blocks are used only if all of them were parsed with the final formats.
        """
        partition = self.partitions[partition_index]
        stored_columns = self._list_stored_columns(columns)
        start = self._row_offsets[partition_index]
        cached_tables = self._cache.get(partition_index)
        if cached_tables is not None and all(
            self._has_final_formats(provisional_formats, stored_columns)
            for _, provisional_formats in cached_tables
        ):
            partition.check_unchanged()
            tables: Iterable[pa.Table] = (table for table, _ in cached_tables)
        else:
            float_columns = [
                name for name in stored_columns if self._column_formats.get(name) == FLOAT_FORMAT
            ]
            reader = self._open_validated_reader(partition)
            blocks = partition.iter_blocks(reader, stored_columns, float_columns)
            tables = (
                self._parse_table(table, column_parsers, self._column_formats)
                for table, column_parsers in blocks
            )
        for table in tables:
            for name in stored_columns:
                if name not in table.schema.names:
                    # This file lacks an index column that others have, so use row numbers.
                    table = table.append_column(
                        name, pa.array(np.arange(start, start + len(table)))
                    )
                elif (column := _cast_column(table[name], self._column_types[name])) is not None:
                    table = table.set_column(table.schema.get_field_index(name), name, column)
            start += len(table)
            yield table

    def _has_final_formats(
        self, provisional_formats: Mapping[str, ColumnFormat], columns: list[str]
    ) -> bool:
        return all(
            self._column_formats.get(name) == provisional_formats.get(name) for name in columns
        )

    def _parse_table(
        self,
        table: pa.Table,
        column_parsers: Mapping[str, ColumnParser],
        column_formats: Mapping[str, ColumnFormat],
    ) -> pa.Table:
        """Parse the untyped columns of `table`, and apply the `missing` and `text` options."""
        if not column_parsers and not self._options.missing and not self._options.text:
            return table
        columns = {name: table[name] for name in table.schema.names if name not in column_parsers}
        columns |= {
            name: parser.parse_values(column_formats[name])
            for name, parser in column_parsers.items()
        }
        for name in columns:
            columns[name] = _mask_missing_values(columns[name], self._options.missing)
            if (
                normalize_unicode(name) in self._options.text
                and _classify_arrow_type(columns[name].type) != "text"
            ):
                columns[name] = columns[name].cast(pa.string())
        return pa.table(columns, metadata=table.schema.metadata) if columns else table


def _format_notes(note_counts: Counter[Note]) -> list[str]:
    """Return the text of at most 20 notes, omitting those whose count is zero."""
    return [
        note if isinstance(note, str) else note.template.format(format_count(row_count, "row"))
        for note, row_count in note_counts.items()
        if row_count
    ][:20]


def _classify_arrow_type(arrow_type: pa.DataType) -> str:
    """Return "text", "numbers", "booleans", "dates", or else the name of `arrow_type`."""
    types = pa.types
    if (
        types.is_dictionary(arrow_type)
        or types.is_string(arrow_type)
        or types.is_large_string(arrow_type)
        or types.is_string_view(arrow_type)
    ):
        return "text"
    if (
        types.is_integer(arrow_type)
        or types.is_floating(arrow_type)
        or types.is_decimal(arrow_type)
    ):
        return "numbers"
    return (
        "booleans"
        if types.is_boolean(arrow_type)
        else "dates"
        if types.is_timestamp(arrow_type)
        else str(arrow_type)
    )


def _has_values(partition: FilePartition, name: str) -> bool:
    """Return whether column `name` has a non-null value. An untyped column is assumed to."""
    blocks = partition.iter_blocks(partition.open_reader(), [name])
    return any(
        column_parsers or table[name].null_count < len(table) for table, column_parsers in blocks
    )


def _cast_column(column: pa.ChunkedArray, arrow_type: pa.DataType) -> ArrowArray | None:
    """Cast `column` to `arrow_type`, or return None if no cast is needed.

    Text is not cast unless it is entirely null, so it may remain dictionary-encoded.
    """
    is_empty = column.null_count == len(column)
    if column.type == arrow_type or (_classify_arrow_type(column.type) == "text" and not is_empty):
        return None
    return pa.nulls(len(column), arrow_type) if is_empty else column.cast(arrow_type, safe=False)


def _concatenate_columns(
    columns: list[pa.ChunkedArray], arrow_type: pa.DataType
) -> pa.ChunkedArray:
    """Concatenate chunked arrays, casting to `arrow_type` only if their non-null chunks differ.

    If all of those chunks are dictionary-encoded, so is the result.
    """
    chunks = [
        chunk for column in columns for chunk in column.chunks if chunk.null_count < len(chunk)
    ]
    chunk_types = {chunk.type for chunk in chunks}
    if all(map(pa.types.is_dictionary, chunk_types)) and chunks:
        arrow_type = pa.dictionary(pa.int32(), chunks[0].type.value_type, chunks[0].type.ordered)
    elif len(chunk_types) == 1:
        arrow_type = chunk_types.pop()
    all_chunks = (chunk for column in columns for chunk in column.chunks)
    return pa.chunked_array(
        [
            chunk.cast(arrow_type)
            if chunk.null_count < len(chunk)
            else pa.nulls(len(chunk), arrow_type)
            for chunk in all_chunks
        ],
        arrow_type,
    )


def _mask_missing_values(column: ArrowArray, missing_values: Sequence[str]) -> ArrowArray:
    """Replace `missing_values` with null in a text or numeric column. Other types are unchanged."""
    if not missing_values:
        return column
    type_category = _classify_arrow_type(column.type)
    if type_category not in ("numbers", "text"):
        return column
    if type_category == "text":
        return pc.if_else(
            pc.is_in(column.cast(pa.string()), pa.array(missing_values)), None, column
        )
    is_float32 = column.type == pa.float32()
    missing_numbers = pa.array(
        parse_numbers(missing_values), pa.float32() if is_float32 else pa.float64()
    )
    return pc.if_else(
        pc.is_in(column.cast(missing_numbers.type, safe=False), missing_numbers), None, column
    )


def _iter_prefetched[T](items: Iterator[T]) -> Iterator[T]:
    """Yield `items`, fetching one ahead on a background thread. Arrow's readers release the GIL."""
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(next, items, None)
        while (item := future.result()) is not None:
            future = executor.submit(next, items, None)
            yield item
