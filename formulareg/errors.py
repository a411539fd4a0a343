"""The public exception and warning classes."""

import contextlib
import functools
import os
import warnings

# The frames between the user's call and a warning. A prefix must be shorter than the path.
_INTERNAL_PREFIXES = (
    os.path.dirname(__file__) + os.sep,
    *(str(module.__file__).removesuffix(".py") for module in (contextlib, functools)),
)


class FormulaRegError(ValueError):
    """Base class of all errors that user input can cause."""


class FormulaError(FormulaRegError):
    """A formula cannot be parsed, or is incompatible with the data."""


class DataError(FormulaRegError):
    """The data is invalid, or a file cannot be read or written."""


class SettingError(FormulaRegError):
    """An option has an unknown name or an invalid value."""


class UnknownKeyError(SettingError, KeyError):
    """A key, such as the label of a group, is not in a mapping."""

    __str__ = SettingError.__str__  # that of KeyError would put the message in quotes


class ConvergenceError(FormulaRegError):
    """A solver failed to converge."""


class NotAvailableError(FormulaRegError, AttributeError):
    """A statistic is not valid for this model, or requires training data that is unavailable."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        # Stops the traceback from appending Python's "Did you mean" to the hint in the message.
        self.name = None


class MissingExtraError(FormulaRegError, ImportError):
    """An optional dependency is not installed."""

    @classmethod
    def from_extra(cls, purpose: str, extra: str) -> MissingExtraError:
        """Create an error stating that `purpose` requires `extra`, with the install command."""
        return cls(
            f"{purpose} requires the {extra!r} extra. In the formulareg checkout, run: pip install "
            f'".[{extra}]"'
        )


class FormulaRegWarning(UserWarning):
    """A result was computed, but the data supports it poorly or the input may be a mistake."""


def emit_warning(message: str) -> None:
    """Issue a `FormulaRegWarning` that points at the user's call."""
    warnings.warn(message, FormulaRegWarning, skip_file_prefixes=_INTERNAL_PREFIXES)
