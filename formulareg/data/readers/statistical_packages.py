"""Readers for Stata, SPSS, SAS and R data files, which are loaded into memory whole."""

import io
import struct
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from pandas.api.extensions import ExtensionArray

from formulareg.data.readers.base import Opener, Reader, ReadOptions
from formulareg.data.readers.column_parser import parse_numbers
from formulareg.data.readers.columnar import DataFrameReader
from formulareg.errors import DataError, MissingExtraError
from formulareg.messages import format_list, format_suggestion


def read_stata(opener: Opener, name: str, options: ReadOptions) -> Reader:
    """Return a reader for a Stata .dta file, with fully labeled columns as ordered factors.

    Raises `ValueError` if the file is truncated or malformed.
    """
    try:
        with (
            opener() as stream,
            pd.read_stata(stream, convert_categoricals=False, iterator=True) as stata_reader,
        ):
            frame, labels_by_set = stata_reader.read(), stata_reader.value_labels()  # type: ignore[attr-defined]
            # pandas has no public API for the name of each column's label set.
            label_set_names = stata_reader._lbllist  # type: ignore[attr-defined]
    except (struct.error, LookupError) as error:
        raise ValueError("it is not a complete Stata file") from error
    value_labels = dict(zip(frame.columns, map(labels_by_set.get, label_set_names), strict=True))
    return DataFrameReader(_apply_value_labels(frame, value_labels, options), name, options)


class ReadStatReader(DataFrameReader):
    """Reader for an SPSS or SAS file, through the pyreadstat function `function_name`.

    User-defined missing values are read as missing. Raises `MissingExtraError` if pyreadstat is not
    installed.
    """

    supported_options = "encoding missing text"

    def __init__(self, function_name: str, opener: Opener, name: str, options: ReadOptions) -> None:
        with _require_extra(name):
            import pyreadstat
        encoding_kwargs = {"encoding": options.encoding} if options.encoding else {}
        try:
            with opener() as stream:
                read_file = partial(getattr(pyreadstat, function_name), io.BytesIO(stream.read()))
            frame, metadata = read_file(dates_as_pandas_datetime=True, **encoding_kwargs)
        except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, TypeError) as error:
            raise ValueError(error) from error
        frame = _apply_value_labels(frame, metadata.variable_value_labels, options)
        super().__init__(frame, name, options)


read_sav = partial(ReadStatReader, "read_sav")
read_por = partial(ReadStatReader, "read_por")
read_sas7bdat = partial(ReadStatReader, "read_sas7bdat")
read_xport = partial(ReadStatReader, "read_xport")


def _apply_value_labels(
    frame: pd.DataFrame, value_labels: Mapping[str, dict[Any, Any] | None], options: ReadOptions
) -> pd.DataFrame:
    """Return `frame` with each fully labeled column converted to an ordered categorical.

    `value_labels` maps a column name to its {code: label} mapping, or to None. A column in which
    only some values have labels, such as 99 for "refused", keeps its values. Duplicate labels get
    their codes appended.
    """
    frame = frame.replace("", None)  # these formats store a missing string as ""
    for column, labels in value_labels.items():
        codes = frame[column].mask(frame[column].isin(parse_numbers(options.missing)))
        if labels and set(used_codes := np.sort(codes.dropna().unique())) <= labels.keys():
            level_names: pd.Index = pd.Index([labels[code] for code in used_codes])
            labels_with_codes = [
                f"{labels[raw_code]} ({raw_code if isinstance(raw_code, str) else f'{raw_code:g}'})"
                for raw_code in used_codes
            ]
            level_names = level_names.where(~level_names.duplicated(keep=False), labels_with_codes)
            frame[column] = pd.Categorical(codes, used_codes, ordered=True).rename_categories(
                level_names  # type: ignore[arg-type]
            )
    return frame


class RDataReader(DataFrameReader):
    """Reader for a data frame in an .rds or .rda file.

    `options.sheet` selects one of several data frames. Raises `MissingExtraError` if rdata is not
    installed.
    """

    supported_options = "encoding sheet missing text"

    def __init__(self, opener: Opener, name: str, options: ReadOptions) -> None:
        with _require_extra(name):
            import rdata
        converters = {
            **rdata.conversion.DEFAULT_CLASS_MAP,
            "Date": partial(_convert_times, "D"),
            "POSIXct": partial(_convert_times, "s"),
        }
        # rdata warns about each class, such as a tibble, that it converts as its base class.
        with opener() as stream, warnings.catch_warnings(action="ignore"):
            try:
                parsed_data = rdata.parser.parse_data(stream.read())
                content = rdata.conversion.convert(
                    parsed_data, converters, default_encoding=options.encoding or "utf-8"
                )
            except (NotImplementedError, LookupError, AssertionError, struct.error) as error:
                raise ValueError(error) from error
        frame = _select_frame(content, name, options.sheet)
        has_integer_index = frame.index.dtype.kind in "iu"
        super().__init__(
            frame.reset_index(drop=True) if has_integer_index else frame, name, options
        )


def _convert_times(
    unit: str, values: ArrayLike, attributes: Mapping[str, Iterable[str]]
) -> ExtensionArray:
    """Convert an R Date (`unit` "D") or POSIXct (`unit` "s") vector to a pandas datetime array."""
    numbers = np.ma.filled(np.ma.asarray(values, float), np.nan)
    microseconds = np.timedelta64(1, unit) / np.timedelta64(1, "us")  # type: ignore[call-overload]
    times = pd.DatetimeIndex((numbers * microseconds).round().astype("datetime64[us]"))
    if unit == "D":
        return times.array
    return (
        times.tz_localize("UTC")
        .tz_convert(next(iter(attributes.get("tzone", ())), "") or "UTC")
        .array
    )


def _select_frame(content: object, name: str, sheet: str | int | None) -> pd.DataFrame:
    """Return the data frame in `content` that has the name or index `sheet`, or the only one."""
    objects = content if isinstance(content, dict) else {"": content}
    frames = {str(key): value for key, value in objects.items() if isinstance(value, pd.DataFrame)}
    if not frames:
        raise DataError(
            f"{name} contains no data frame. In R, convert the object with as.data.frame() and "
            "save it again."
        )
    if sheet is None and len(frames) > 1:
        formatted_names = format_list(map(repr, frames), limit=20)
        raise DataError(
            f"{name} contains the data frames {formatted_names}. Select one with sheet=."
        )
    frames_by_key: dict[str | int, pd.DataFrame] = dict(enumerate(frames.values())) | frames
    if (frame := frames_by_key.get(sheet or 0)) is None:
        raise DataError(
            f"{name} has no data frame {sheet!r}. {format_suggestion(str(sheet), frames)}"
        )
    return frame.rename(columns=str)


@contextmanager
def _require_extra(name: str) -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise MissingExtraError.from_extra(f"Reading {name}", "formats") from None
