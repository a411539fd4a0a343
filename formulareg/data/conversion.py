"""Conversion of pandas Series and Arrow arrays to `Column`."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from formulareg.data.columns import ArrowArray, Column, Level, drop_empty_mask, normalize_unicode
from formulareg.errors import DataError
from formulareg.runtime.arrays import Array
from formulareg.runtime.threads import map_parallel
from formulareg.type_aliases import IndexArray

_STRING_TYPE_IDS = (pa.string().id, pa.large_string().id, pa.string_view().id)
_ENCODING_CHUNK_SIZE = 500_000  # strings per parallel dictionary-encoding task


def from_pandas(series: pd.Series, name: object = None) -> Column:
    """Convert `series` to a `Column`, or raise `DataError` if its type is unsupported.

    Text becomes a factor, and a categorical keeps its level order. Periods become their start
    dates, and time deltas become days. Error messages use `name`, by default that of `series`.
    """
    dtype, name = series.dtype, series.name if name is None else name
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        values = np.asarray(series.array)
        return _from_numpy(values if dtype.isnative else values.astype(dtype.newbyteorder()), name)
    array: Any = series.array  # its members depend on `dtype`
    if isinstance(dtype, pd.CategoricalDtype):
        return _build_factor(array.codes, list_labels(dtype.categories), ordered=True)
    if isinstance(dtype, pd.PeriodDtype):
        return from_pandas(series.dt.to_timestamp(), name)
    if hasattr(array, "__arrow_array__") and not isinstance(dtype, pd.IntervalDtype):
        return from_arrow(array.__arrow_array__(), name)
    try:
        return from_arrow(pa.array(series, from_pandas=True), name)
    except pa.ArrowException, OverflowError, TypeError, UnicodeError:
        return _from_objects(series, name)


def list_labels(index: pd.Index) -> list[Hashable]:
    """Return `index.tolist()`. For strings, Arrow's own conversion is five times as fast."""
    if isinstance(dtype := index.dtype, pd.StringDtype) and dtype.storage == "pyarrow":
        array: Any = index.array
        if not (strings := array.__arrow_array__()).null_count:
            return list(strings.to_pylist())
    return index.tolist()


def from_arrow(array: ArrowArray, name: object) -> Column:
    """Convert an Arrow array or chunked array to a `Column`. `name` is used in error messages."""
    arrow_type, types = array.type, pa.types
    if isinstance(array, pa.ChunkedArray) and array.num_chunks == 1:
        array = array.chunk(0)
    elif not len(array):  # Arrow cannot combine the chunks of an empty dictionary of string views
        array = pa.nulls(0, arrow_type)
    if arrow_type.id in _STRING_TYPE_IDS:
        return from_arrow(_encode_as_dictionary(array), name)
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    if types.is_dictionary(arrow_type):
        if array.dictionary.null_count:
            return from_arrow(_encode_nulls(array), name)
        is_signed = types.is_signed_integer(arrow_type.index_type) and not array.null_count
        codes = array.indices if is_signed else array.indices.cast(pa.int32()).fill_null(-1)
        return _build_factor(codes.to_numpy(), array.dictionary.to_pylist(), arrow_type.ordered)
    if types.is_decimal(arrow_type):
        return _from_objects(pd.Series(array.to_pylist(), dtype=object), str(name))
    if types.is_null(arrow_type):
        array = array.cast(pa.float64())
    elif array.null_count and (types.is_integer(arrow_type) or types.is_boolean(arrow_type)):
        filled_values = array.fill_null(pa.scalar(0).cast(arrow_type)).to_numpy(
            zero_copy_only=False
        )
        column = _from_numpy(filled_values, name)
        column.missing_mask = array.is_null().to_numpy(zero_copy_only=False)
        return column
    column = _from_numpy(array.to_numpy(zero_copy_only=False), name)
    column.timezone = getattr(arrow_type, "tz", None)
    return column


def _encode_nulls(array: pa.DictionaryArray) -> pa.DictionaryArray:
    """Return an equivalent dictionary array with its nulls in the indices, not the dictionary."""
    is_valid = np.asarray(array.dictionary.is_valid())
    recoding = pa.array(is_valid.cumsum() - 1, mask=~is_valid)
    return pa.DictionaryArray.from_arrays(
        recoding.take(array.indices), array.dictionary.drop_null(), ordered=array.type.ordered
    )


def _encode_as_dictionary(strings: ArrowArray) -> ArrowArray:
    if len(strings) <= _ENCODING_CHUNK_SIZE or isinstance(strings, pa.ChunkedArray):
        return pc.dictionary_encode(strings)
    chunks = [
        strings.slice(start, _ENCODING_CHUNK_SIZE)
        for start in range(0, len(strings), _ENCODING_CHUNK_SIZE)
    ]
    return pa.concat_arrays(map_parallel(pc.dictionary_encode, chunks, "Reading"))


def _from_numpy(values: Array, name: object) -> Column:
    match values.dtype.kind:
        case "f":
            return Column("number", values, missing_mask=drop_empty_mask(np.isnan(values)))
        case "i" | "u":
            return Column("number", values)
        case "b":
            return Column("boolean", values)
        case "M":
            return Column("date", values, missing_mask=drop_empty_mask(np.isnat(values)))
        case "m":
            return _from_numpy(values / np.timedelta64(1, "D"), name)
    type_name = type(values[0]).__name__ if len(values) else values.dtype
    raise DataError(
        f"Column {name!r} has values of type {type_name}. Convert them to numbers, text, booleans "
        "or dates."
    )


def _from_objects(series: pd.Series, name: object) -> Column:
    """Convert a Series of arbitrary Python objects.

    If any value is a string the result is a factor, with `parse_error` set unless all are.
    Otherwise it is float64, except that integers beyond 2**53 are kept exact in an object array.
    """
    non_missing = series.dropna()
    is_text = np.array([isinstance(value, str) for value in non_missing])
    if is_text.any():
        codes, levels = pd.factorize(series.astype(str).where(series.notna()))
        column = _build_factor(codes, levels.tolist(), ordered=False)
        if not is_text.all():
            column.parse_error = (
                f"Column {name!r} mixes text, such as {non_missing[is_text].iloc[0]!r}, with "
                f"values such as {non_missing[~is_text].iloc[0]!r}. Convert it to one type, or "
                "wrap it in C() to use it as a factor."
            )
        return column
    try:
        numbers = series.where(series.notna(), np.nan).to_numpy(dtype=np.float64)
    except TypeError, ValueError, OverflowError:
        return _from_numpy(non_missing.to_numpy(dtype=object), name)
    if np.nanmax(np.abs(numbers), initial=0) > 2**53 and all(
        value % 1 == 0 for value in non_missing
    ):
        exact_integers = np.array(
            [int(value) for value in series.where(series.notna(), 0)],
            object,
        )
        return Column("number", exact_integers, missing_mask=drop_empty_mask(np.isnan(numbers)))
    return _from_numpy(numbers, name)


def _build_factor(codes: IndexArray, levels: list[Any], ordered: bool) -> Column:
    """Build a factor, converting unsupported levels to text and merging Unicode-equivalent ones."""
    if not set(map(type, levels)) <= {str, int, float, bool}:
        levels = [level if isinstance(level, Level) else str(level) for level in levels]
    if levels and isinstance(levels[0], str) and not "".join(map(str, levels)).isascii():
        recoding, unique_levels = pd.factorize(
            np.array(
                [normalize_unicode(level) if isinstance(level, str) else level for level in levels],
                object,
            )
        )
        codes, levels = np.append(recoding, -1)[codes], unique_levels.tolist()
    return Column("factor", codes, levels, ordered, drop_empty_mask(codes < 0))
