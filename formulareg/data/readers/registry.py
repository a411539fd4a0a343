"""Format detection, decompression and translation of read errors."""

import bz2
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import IO, Any

import pyarrow as pa

from formulareg.data.readers.base import Opener, Reader, ReadOptions
from formulareg.errors import DataError, FormulaRegError

# Maps "module:factory" to its file extensions and 4-byte magic numbers. Readers are referenced by
# name so that only the module in use is imported.
_READER_SIGNATURES = {
    "columnar:ParquetReader": (".parquet", ".pq", ".parq", b"PAR1"),
    "columnar:FeatherReader": (
        ".feather",
        ".arrow",
        ".arrows",
        ".ipc",
        b"ARRO",
        b"\xff\xff\xff\xff",
    ),
    "statistical_packages:read_stata": (".dta", b"<sta"),
    "statistical_packages:read_sav": (".sav", ".zsav", b"$FL2", b"$FL3"),
    "statistical_packages:read_por": (".por",),
    "statistical_packages:read_sas7bdat": (".sas7bdat",),
    "statistical_packages:read_xport": (".xpt", ".xport"),
    "statistical_packages:RDataReader": (".rds", ".rda", ".rdata"),
    "excel:ExcelReader": (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"),
    "json_records:JsonReader": (".jsonl", ".ndjson", ".json"),
}
_READ_ERRORS = (
    OSError,
    ValueError,
    EOFError,
    pa.ArrowException,
    lzma.LZMAError,
    zlib.error,
    zipfile.BadZipFile,
)


def _open_single_zip_member(path: Path) -> IO[bytes]:
    archive = zipfile.ZipFile(path)
    members = [
        member_name
        for member_name in archive.namelist()
        if member_name[-1] != "/" and not member_name.startswith("__MACOSX")
    ]
    if len(members) != 1:
        raise DataError(
            f"The archive {path} contains {len(members)} files, but exactly one is required. "
            "Extract it first."
        )
    return archive.open(members[0])


def _open_uncompressed(path: Path) -> IO[bytes]:
    return path.open("rb")


def _open_zstandard(path: Path) -> IO[bytes]:
    return io.BufferedReader(pa.input_stream(path, "zstd"))


DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".gzip": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_single_zip_member,
    ".zst": _open_zstandard,
}


def detect_format(path: Path, magic_bytes: bytes = b"") -> str:
    """Return the "module:factory" name of the reader for `path`, by default `TextReader`'s.

    The first reader that matches either the extension (ignoring a compression suffix) or
    `magic_bytes`, the first four bytes of the file, is selected. The file is not opened.
    """
    suffix = (path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path).suffix.lower()
    return next(
        (
            reader_name
            for reader_name, signatures in _READER_SIGNATURES.items()
            if suffix in signatures or magic_bytes in signatures
        ),
        "text:TextReader",
    )


def create_reader(path: Path, options: ReadOptions) -> Reader:
    """Return a reader for `path` that decompresses the file if its extension requires it.

    Raises `DataError` if the file cannot be read, and `SettingError` if one of `options` does not
    apply to its format.
    """
    with wrap_read_errors(path):
        opener: Opener = partial(_open_uncompressed, path)
        if not path.is_file():  # a pipe can be read only once, so buffer its contents
            opener = partial(io.BytesIO, path.read_bytes())
        with opener() as stream:
            magic_bytes = stream.read(4)
        # In a name such as df.parquet.gzip, the suffix refers to Parquet's internal compression.
        if path.suffix.lower() in DECOMPRESSORS and magic_bytes != b"PAR1":
            opener = partial(DECOMPRESSORS[path.suffix.lower()], path)
        reader_factory = resolve_name(f"{__package__}.{detect_format(path, magic_bytes)}")
        return reader_factory(opener, str(path), options)  # type: ignore[no-any-return]


@contextmanager
def wrap_read_errors(name: object, *extra_error_classes: type[Exception]) -> Iterator[None]:
    """Convert I/O and parsing exceptions to a `DataError` that names the file `name`.

    `extra_error_classes` are converted too. A `FormulaRegError` propagates unchanged.
    """
    try:
        yield
    except FormulaRegError:
        raise
    except (*_READ_ERRORS, *extra_error_classes) as error:
        fallback_message = (
            f"{str(error).strip().rstrip('.')}. The file may be damaged, or its extension may not "
            "match its format"
        )
        raise DataError(
            f"Cannot read {name}: {getattr(error, 'strerror', None) or fallback_message}."
        ) from error
