"""The model file: versioned, checksummed JSON that contains only data and no executable code."""

import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path

from formulareg.errors import DataError, SettingError
from formulareg.model.fit import Fit
from formulareg.serialization.fit_codec import decode_fit, encode_fit
from formulareg.serialization.format_1_migration import migrate_format_1
from formulareg.type_aliases import FilePath
lazy from formulareg.serialization.mixed_shapes import check_mixed_solutions

FORMAT_NAME, FORMAT_VERSION = "formulareg-model", 3


def serialize_fit(fit: Fit) -> str:
    """Return the contents of a model file for `fit`, as one line of JSON."""
    body = encode_fit(fit)
    header = {"format": FORMAT_NAME, "version": FORMAT_VERSION, "formula": fit.model_spec.formula}
    content = {"sha256": _compute_checksum(body, FORMAT_VERSION), "model": body}
    return json.dumps(header | content, allow_nan=False) + "\n"


def load_fit(path: FilePath, env: Mapping[str, Callable[..., object]]) -> Fit:
    """Return the fit saved at `path`, migrating an older format if necessary.

    `env` supplies the user-defined functions that the formula calls. Raises `DataError` if the file
    is unreadable, corrupt, not a model or in a newer format, and `SettingError` if a function or a
    plug-in solver that it requires is unavailable.
    """
    quoted_path = repr(str(path))
    try:
        document = json.loads(Path(path).expanduser().read_bytes())
    except OSError as error:
        raise DataError(f"Cannot read {quoted_path}: {error.strerror}.") from error
    except ValueError, RecursionError:
        raise DataError(
            f"{quoted_path} is damaged, or is not a saved model: it is not JSON."
        ) from None
    if not isinstance(document, dict) or document.get("format") != FORMAT_NAME:
        raise DataError(f"{quoted_path} is not a model saved by formulareg.")
    if isinstance(version := document.get("version"), int) and version > FORMAT_VERSION:
        raise DataError(
            f"{quoted_path} has format version {version}, from a newer formulareg. This release "
            f"reads up to version {FORMAT_VERSION}. Upgrade formulareg."
        )
    try:
        body = document["model"]
        if version not in range(1, FORMAT_VERSION + 1) or document["sha256"] != _compute_checksum(
            body, document["version"]
        ):
            raise ValueError("its contents do not match their checksum")
        fit = decode_fit(migrate_format_1(body) if version == 1 else body, env)
        if fit.model_spec.expanded_terms.random_effects or hasattr(fit.solution, "modes"):
            check_mixed_solutions(fit)
    except SettingError:
        raise
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        ArithmeticError,
        RecursionError,
    ) as error:
        raise DataError(f"{quoted_path} is damaged: {error}.") from error
    return fit


def _compute_checksum(body: object, version: int) -> str:
    """Return the SHA-256 hex digest of `body` as JSON.

    From `version` 3 on, neither the checksum nor the model depends on the order of the keys.
    """
    return hashlib.sha256(json.dumps(body, sort_keys=version >= 3).encode()).hexdigest()
