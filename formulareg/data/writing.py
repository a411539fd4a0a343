"""Streaming output of per-row results, such as predictions, to CSV, TSV or Parquet."""

import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from csv import writer
from dataclasses import replace
from functools import partial
from pathlib import Path

import pyarrow as pa
from pyarrow import csv, parquet

from formulareg.data.columns import Batch, Column
from formulareg.data.readers.registry import DECOMPRESSORS, detect_format
from formulareg.data.sources.base import RowResults, Source
from formulareg.errors import SettingError
from formulareg.messages import escape_spreadsheet_formula
from formulareg.runtime.atomic_files import write_atomically


def write_rows(
    source: Source,
    columns: Sequence[str],
    task: Callable[[Batch], RowResults],
    result_names: list[str],
    output: str | None,
    copied_columns: Sequence[str] = (),
) -> None:
    """Write the results of `task` for every row of `source`, in row order.

    If an error occurs, no partial output is written.

    Parameters
    ----------
    source : Source
    columns : sequence of str
        The columns that `task` reads.
    task : callable
        Maps a `Batch` to a Series or DataFrame with one row for each input row.
    result_names : list of str
        The header for the columns that `task` returns.
    output : str or None
        The output path, whose suffix selects the format; an unsupported one raises `SettingError`.
        None or "-" writes CSV to standard output.
    copied_columns : sequence of str
        Input columns to write before the results. A name that is also in `result_names` gets the
        prefix "input ".
    """
    header = [f"input {x}" if x in result_names else x for x in copied_columns] + result_names

    def iter_tables(convert_column: Callable[[Column], pa.Array]) -> Iterator[pa.Table]:
        # Tasks may run on any thread or worker, so they only build tables. This thread writes them.
        build_table = partial(_build_table, task, convert_column, copied_columns, header)
        tables = source.iter_results(list(dict.fromkeys([*copied_columns, *columns])), build_table)
        return filter(None, tables)

    if output is None or output == "-":
        with tempfile.TemporaryDirectory() as directory:
            temporary_path = Path(directory, "rows.csv")
            _write_csv(temporary_path, header, iter_tables(_to_csv_array))
            with temporary_path.open(encoding="utf-8", newline="") as text_file:
                shutil.copyfileobj(text_file, sys.stdout)
        return
    suffix, file_format = Path(output).suffix.lower(), detect_format(Path(output))
    if suffix in DECOMPRESSORS or file_format not in ("columnar:ParquetReader", "text:TextReader"):
        raise SettingError(f"The output file must end in .csv, .tsv or .parquet, not {suffix!r}.")
    with write_atomically(output) as temporary_path:
        if file_format == "columnar:ParquetReader":
            _write_parquet(temporary_path, header, iter_tables(_to_arrow_array))
        else:
            delimiter = "\t" if suffix in (".tsv", ".tab") else ","
            _write_csv(temporary_path, header, iter_tables(_to_csv_array), delimiter)


def _build_table(
    task: Callable[[Batch], RowResults],
    convert_column: Callable[[Column], pa.Array],
    copied_columns: Sequence[str],
    header: list[str],
    batch: Batch,
) -> pa.Table | None:
    """Return `copied_columns` followed by the results of `task`, or None if `batch` is empty."""
    if not len(batch):
        return None
    results = task(batch).to_numpy().reshape(len(batch), -1)
    return pa.table(
        [*(convert_column(batch.columns[name]) for name in copied_columns), *results.T], header
    )


def _write_csv(
    path: Path, header: list[str], tables: Iterator[pa.Table], delimiter: str = ","
) -> None:
    with path.open("w", newline="", encoding="utf-8") as text_file:
        writer(text_file, delimiter=delimiter, lineterminator="\n").writerow(
            map(escape_spreadsheet_formula, header)
        )
    options = csv.WriteOptions(include_header=False, delimiter=delimiter)
    with pa.OSFile(str(path), "ab") as stream:
        for table in tables:
            csv.write_csv(table, stream, options)


def _write_parquet(path: Path, header: list[str], tables: Iterator[pa.Table]) -> None:
    first_table = next(tables, None) or pa.table([pa.array([], pa.float64())] * len(header), header)
    with parquet.ParquetWriter(path, first_table.schema, use_dictionary=False) as parquet_writer:
        parquet_writer.write_table(first_table)
        for table in tables:
            parquet_writer.write_table(table.cast(first_table.schema))


def _to_arrow_array(column: Column) -> pa.Array:
    if column.kind == "factor":
        return pa.array([*map(str, column.levels), None], pa.string()).take(
            column.values.astype(int) % (len(column.levels) + 1)
        )
    return pa.array(column.to_pandas(), from_pandas=True)


def _to_csv_array(column: Column) -> pa.Array:
    """Convert `column` to Arrow for CSV output.

    Text that a spreadsheet would evaluate is escaped. Naive dates that are all at midnight are
    written without a time.
    """
    if column.kind == "factor":
        column = replace(
            column, levels=[escape_spreadsheet_formula(str(level)) for level in column.levels]
        )
    array = _to_arrow_array(column)
    if (
        column.kind == "date"
        and column.timezone is None
        and not (column.drop_missing().to_float64() % 1).any()
    ):
        return array.cast(pa.date32())
    return array
