"""Expansion of a path, directory or glob pattern to an ordered list of data files."""

import glob
import os
import re
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

from formulareg.data.named_datasets import NAMES
from formulareg.errors import DataError
from formulareg.messages import find_close_matches, format_suggestion

# Office lock files (~$), documentation, checksums and scripts that are often stored beside data.
_IGNORED_FILE_PATTERN = re.compile(
    r"(?i)(~\$|readme|licen[cs]e).*|.*\.(md|crc|pdf|png|html|py|r|ipynb|docx)"
)


def find_files(location: str) -> dict[Path, dict[str, str | None]]:
    """Return the files at `location`, in natural sort order, each mapped to its partition keys.

    The keys come from Hive-style directories such as `year=2024`. Hidden and non-data files are
    skipped unless `location` names one exactly. Raise `DataError` if no file is found.
    """
    base_directory = path = Path(os.path.expanduser(location))
    if location and os.path.isdir(path):
        candidate_paths = list(path.rglob("*"))
    elif location and os.path.exists(path):
        return {path: {}}
    else:
        base_directory = Path(*takewhile(lambda part: not glob.has_magic(part), path.parts))
        candidate_paths = list(map(Path, glob.glob(str(path), recursive=True)))
        candidate_paths += [
            descendant
            for directory in candidate_paths
            if "=" in directory.name
            for descendant in directory.rglob("*")
        ]
    relative_parts = {
        file: file.relative_to(base_directory).parts for file in candidate_paths if file.is_file()
    }
    if files := [file for file, parts in relative_parts.items() if not _is_ignored_path(parts)]:
        files.sort(key=lambda file: list(map(_build_natural_sort_key, relative_parts[file])))
        return {
            file: dict(
                _parse_partition_key(directory_name)
                for directory_name in relative_parts[file][:-1]
                if "=" in directory_name
            )
            for file in files
        }
    sibling_paths = map(str, path.parent.glob("*")) if os.path.isdir(path.parent) else ()
    valid_names = [*NAMES, *sibling_paths]
    hint = (
        format_suggestion(location, valid_names)
        if find_close_matches(location, valid_names)
        else ""
    )
    qualifier = "that matches " * glob.has_magic(location)
    raise DataError(f"There is no file {qualifier}{location!r}. {hint}".rstrip())


def _is_ignored_path(path_parts: tuple[str, ...]) -> bool:
    is_hidden = any(path_part[0] in "._" and "=" not in path_part for path_part in path_parts)
    return is_hidden or bool(_IGNORED_FILE_PATTERN.fullmatch(path_parts[-1]))


def _build_natural_sort_key(name: str) -> tuple[str, float, str]:
    """Return a key that orders numbers by value: 2 before 10, and dose=0.25 before dose=0.5."""
    if numeric_match := re.fullmatch(r"(.*=)(-?\d+\.?\d*)", name):
        return numeric_match[1], float(numeric_match[2]), name
    return re.sub(r"\d+", lambda digit_match: digit_match[0].zfill(20), name), 0.0, name


def _parse_partition_key(directory_name: str) -> tuple[str, str | None]:
    """Return the URL-decoded (name, value) of `name=value`; the value is None for Hive's null."""
    name, _, value = map(unquote, directory_name.partition("="))
    return name, None if value == "__HIVE_DEFAULT_PARTITION__" else value
