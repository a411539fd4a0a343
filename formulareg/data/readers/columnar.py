"""Readers for formats with typed columns: Parquet, Arrow IPC and pandas data frames."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import IO, override

import numpy as np
import pandas as pd
import pyarrow as pa
lazy from pyarrow import parquet

from formulareg.data.columns import compute_batch_size, find_index_columns
from formulareg.data.readers.base import ROW_INDEX_COLUMN, ArrowBatch, Opener, Reader, ReadOptions


class _TypedReader(Reader):
    """Base class for formats that have an Arrow schema.

    pandas stores a `RangeIndex` as metadata only. Unless it is the default index, this class
    generates it as an additional column.
    """

    schema: pa.Schema

    def _set_schema(self, schema: pa.Schema, row_count: int) -> None:
        self.schema, self.row_count = schema, row_count
        self.names = list(schema.names)
        self.index_columns = find_index_columns(schema)
        self._index_range = None
        match (schema.pandas_metadata or {}).get("index_columns"):
            case [{"start": start, "stop": stop, "step": step, "name": name}]:  # a RangeIndex
                name = None if str(name) in self.names else name  # a stored column keeps its name
                if len(index_range := range(start, stop, step)) == row_count and (
                    name or index_range != range(row_count)
                ):
                    self._index_range = index_range
                    self.index_columns = [str(name or ROW_INDEX_COLUMN)]
                    self.names += self.index_columns
                    self.schema = schema.append(pa.field(self.index_columns[0], pa.int64()))

    @abstractmethod
    def _iter_stored_batches(self, columns: list[str]) -> Iterator[ArrowBatch]:
        """Yield batches of `columns` in row order, without the generated index column."""

    @override
    def iter_batches(self, columns: Sequence[str]) -> Iterator[ArrowBatch]:
        generated_columns, start = [] if self._index_range is None else self.index_columns, 0
        for batch in self._iter_stored_batches(
            [name for name in columns if name not in generated_columns]
        ):
            if self._index_range is not None:
                batch_range = self._index_range[start : (start := start + len(batch))]
                batch = batch.append_column(
                    generated_columns[0],
                    pa.array(np.arange(batch_range.start, batch_range.stop, batch_range.step)),
                )
            yield batch


class ParquetReader(_TypedReader):
    """Streaming reader for a Parquet file."""

    def __init__(self, opener: Opener, name: str, options: ReadOptions) -> None:
        super().__init__(name, options)
        self._opener = opener
        with opener() as stream:
            parquet_file = _open_parquet(stream)
            self._set_schema(parquet_file.schema_arrow, parquet_file.metadata.num_rows)

    @override
    def _iter_stored_batches(self, columns: list[str]) -> Iterator[ArrowBatch]:
        # Parquet usually stores strings dictionary-encoded; reading them so avoids re-encoding.
        string_columns = [
            name
            for name in columns
            if self.schema.field(name).type in (pa.string(), pa.large_string())
        ]
        with self._opener() as stream:
            parquet_file = _open_parquet(
                stream, read_dictionary=string_columns, buffer_size=2**20, pre_buffer=False
            )
            yield from parquet_file.iter_batches(compute_batch_size(columns), columns=columns)


def _open_parquet(stream: IO[bytes], **options: object) -> parquet.ParquetFile:
    # In nanoseconds, Spark's INT96 timestamps would overflow after the year 2262.
    return parquet.ParquetFile(stream, coerce_int96_timestamp_unit="us", **options)


class FeatherReader(_TypedReader):
    """Streaming reader for the Arrow IPC file (Feather) and stream formats."""

    def __init__(self, opener: Opener, name: str, options: ReadOptions) -> None:
        super().__init__(name, options)
        self._opener = opener
        with opener() as stream:
            schema = self._open_ipc_reader(stream).schema
        self._set_schema(_normalize_schema(schema), sum(map(len, self._iter_stored_batches([]))))

    @staticmethod
    def _open_ipc_reader(
        stream: IO[bytes],
    ) -> pa.RecordBatchFileReader | pa.RecordBatchStreamReader:
        is_file = stream.read(6) == b"ARROW1"
        stream.seek(0)
        return pa.ipc.open_file(stream) if is_file else pa.ipc.open_stream(stream)

    @override
    def _iter_stored_batches(self, columns: list[str]) -> Iterator[ArrowBatch]:
        with self._opener() as stream:
            reader = self._open_ipc_reader(stream)
            is_file = hasattr(reader, "get_batch")
            for batch in (
                map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
            ):
                selected_batch = batch.select(columns)
                yield (
                    selected_batch.cast(_normalize_schema(selected_batch.schema))
                    if columns
                    else selected_batch
                )


def _normalize_schema(schema: pa.Schema) -> pa.Schema:
    """Return `schema` with string views replaced by large strings, and int32 dictionary indices.

    Polars writes string views, which many Arrow compute kernels do not support.
    """

    def convert_type(arrow_type: pa.DataType) -> pa.DataType:
        if pa.types.is_dictionary(arrow_type):
            return pa.dictionary(
                pa.int32(), convert_type(arrow_type.value_type), arrow_type.ordered
            )
        return pa.large_string() if pa.types.is_string_view(arrow_type) else arrow_type

    return pa.schema(
        [field.with_type(convert_type(field.type)) for field in schema], schema.metadata
    )


class DataFrameReader(_TypedReader):
    """Reader that yields an in-memory pandas `frame` as a single batch."""

    def __init__(self, frame: pd.DataFrame, name: str, options: ReadOptions) -> None:
        super().__init__(name, options)
        self._table = pa.Table.from_pandas(frame)
        self._set_schema(self._table.schema, len(frame))

    @override
    def _iter_stored_batches(self, columns: list[str]) -> Iterator[ArrowBatch]:
        yield self._table.select(columns)
