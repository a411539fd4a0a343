"""Conversion of a `data` argument to a `Source`, and the public functions `read` and `scan`."""

import io
import os
import sys
from collections.abc import Mapping
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import ArrayLike

from formulareg.data.named_datasets import is_dataset_name, load
from formulareg.data.sources.base import Source
from formulareg.data.sources.in_memory import ArrowTableSource, PandasTableSource, PolarsTableSource
from formulareg.docstrings import expand_docstring
from formulareg.errors import DataError, SettingError
from formulareg.migration_hints import format_keyword_hint
from formulareg.runtime.arrays import Array
from formulareg.type_aliases import DataLike, FilePath
lazy from formulareg.data.paths import find_files
lazy from formulareg.data.readers.base import ReadKeywords, ReadOptions
lazy from formulareg.data.readers.columnar import DataFrameReader
lazy from formulareg.data.readers.registry import DECOMPRESSORS
lazy from formulareg.data.readers.text import TextReader
lazy from formulareg.data.sources.dask import DaskFileSource, DaskFrameSource
lazy from formulareg.data.sources.files import FilePartition, FileSource
lazy from formulareg.data.sources.queries import ArrowDatasetSource, PolarsQuerySource

# A single file up to this size is read into memory. A larger file is streamed.
MAX_IN_MEMORY_BYTES = 32 * 2**20


def as_source(data: DataLike) -> Source:
    """Return a `Source` for any supported `data` argument, or raise `DataError`.

    An existing `Source` is shallow-copied, so that the caller can attach columns to the result.
    """
    if isinstance(data, pd.DataFrame):
        return PandasTableSource(data)
    if isinstance(data, Source):
        return data.copy()
    if isinstance(data, str | os.PathLike):
        return scan(data)
    if isinstance(data, Mapping | pd.Series) or (isinstance(data, np.ndarray) and data.dtype.names):
        return PandasTableSource(_from_mapping(data))
    # Inspect module names and attributes, to avoid importing the optional packages.
    package_names = {cls.__module__.partition(".")[0] for cls in type(data).__mro__}
    if "dask" in package_names and hasattr(data, "columns"):
        return DaskFrameSource(data)
    if hasattr(data, "collect_schema") and hasattr(data, "collect"):
        return PolarsQuerySource(data)
    if "polars" in package_names and hasattr(data, "columns"):
        return PolarsTableSource(data)
    if "pyarrow" in package_names and hasattr(data, "get_fragments"):
        return ArrowDatasetSource(data)
    if hasattr(data, "__arrow_c_stream__") and hasattr(data, "schema"):
        return ArrowTableSource(pa.table(data))
    raise DataError(
        "data must be a pandas, Polars, Arrow or Dask frame, a mapping of names to arrays, or a "
        f"path, not {type(data).__name__}."
    )


def _from_mapping(data: Mapping[str, ArrayLike] | pd.Series | Array) -> pd.DataFrame:
    """Convert a mapping, Series or structured array to a DataFrame. Scalars become one row."""
    columns = data if isinstance(data, np.ndarray) else dict(data.items())
    try:
        if isinstance(columns, dict) and not any(map(np.ndim, columns.values())):
            return pd.DataFrame(columns, index=[0])
        return pd.DataFrame(columns, copy=True)
    except (ValueError, TypeError) as error:
        raise DataError(
            f"The columns of data must be one-dimensional arrays of equal length: {error}."
        ) from error


def open_source(location: str, read_options: Mapping[str, Any], use_dask: bool = False) -> Source:
    """Open a file, directory, glob pattern, data set name, or "-" for standard input.

    Named data sets, standard input and small single files are read into memory. Other files are
    streamed from disk; with `use_dask`, all files are read through Dask. Raise `SettingError` if
    a key of `read_options` is not a field of `ReadOptions`.
    """
    if not read_options and not os.path.exists(location) and is_dataset_name(location):
        return PandasTableSource(load(location))
    for name in read_options:
        if name not in (valid_names := [field.name for field in fields(ReadOptions)]):
            raise SettingError(
                f"Unknown read option {name!r}. {format_keyword_hint(name, valid_names)}"
            )
    path = Path(os.path.expanduser(location))
    options = ReadOptions(**read_options)
    part = FilePartition(path, options)
    if location == "-":
        opener = partial(io.BytesIO, sys.stdin.buffer.read())
        part = replace(part, existing_reader=TextReader(opener, "the input", options))
        return PandasTableSource(FileSource([part]).frame())
    if not os.path.exists(location) and is_dataset_name(location):
        table = PandasTableSource(frame := load(location))
        reader = DataFrameReader(frame, location, options)
        reader.notes.update(table.get_read_notes(table.names))
        return PandasTableSource(FileSource([replace(part, existing_reader=reader)]).frame())
    files = find_files(location)
    if is_single_file := list(files) == [part.path]:
        # Assume a compression ratio of 5 for a compressed file.
        estimated_bytes = part.read_fingerprint()[0] * (
            5 if part.path.suffix.lower() in DECOMPRESSORS else 1
        )
        if estimated_bytes <= MAX_IN_MEMORY_BYTES and not use_dask:
            return PandasTableSource(FileSource([part]).frame())
    parts = [
        FilePartition(file_path.absolute(), options, partition_keys)
        for file_path, partition_keys in files.items()
    ]
    parts = [replace(part, fingerprint=part.read_fingerprint()) for part in parts]
    if use_dask:
        return DaskFileSource(parts)
    return FileSource(parts, is_loadable=is_single_file)


@expand_docstring
def scan(data: FilePath, /, **options: Unpack[ReadKeywords]) -> Source:
    """Open a data set, streaming it from disk if it is a large file, a directory or a glob pattern.

    Parameters
    ----------
    data : str or Path
        A file, a directory, a glob pattern, "marketing", or an R data set as "package::name".
    $read_options

    Returns
    -------
    Source
        A data source that any `data` argument accepts.

    Examples
    --------
    >>> fr.datasets.load("marketing").to_csv("sales.csv", sep=";", index=False)
    >>> fr.ols("Sales ~ TV", fr.scan("sales*.csv", delimiter=";")).nobs
    200
    """
    return open_source(os.fspath(data), options)


@expand_docstring
def read(path: FilePath, /, **options: Unpack[ReadKeywords]) -> pd.DataFrame:
    """Read a data set into a DataFrame.

    Format details that had to be inferred are reported in the `notes` of any fit to the result.

    Parameters
    ----------
    path : str or Path
        A file, a directory, a glob pattern, "marketing", or an R data set as "package::name".
    $read_options

    Returns
    -------
    DataFrame
        All rows, in memory.

    Examples
    --------
    >>> fr.read("datasets::cars").shape
    (50, 2)
    """
    return scan(path, **options).frame()
