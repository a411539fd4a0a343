"""Atomic file writes, through a temporary file and a rename."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from formulareg.errors import DataError
from formulareg.type_aliases import FilePath


@contextmanager
def write_atomically(path: FilePath) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only if the `with` block succeeds.

    Symbolic links are followed, and an existing file's permissions are preserved. A pipe or device
    is yielded itself, to be written directly. Any `OSError` is converted to `DataError`.
    """
    target = Path(path).expanduser()
    try:
        if target.exists() and not target.is_file() and not target.is_dir():
            yield target  # a pipe or a device, which must not be replaced
            return
        target = target.resolve()
        temporary_path = target.with_name(f".{os.urandom(6).hex()}{target.suffix}")
        try:
            temporary_path.touch(exist_ok=False)
            if target.is_file():
                shutil.copymode(target, temporary_path)
            yield temporary_path
            temporary_path.replace(target)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise DataError(f"Cannot write {str(path)!r}: {error.strerror or error}.") from error


def write_text(path: FilePath, text: str) -> None:
    """Write `text` to `path` atomically as UTF-8, raising `DataError` on failure."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")
