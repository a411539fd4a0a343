"""Decorators that add progress reporting, keyword hints and shared docs to the public API."""

import inspect
from collections.abc import Callable, Collection
from functools import wraps

from formulareg.docstrings import expand_docstring
from formulareg.errors import SettingError
from formulareg.migration_hints import format_keyword_hint
from formulareg.runtime.progress import track_progress


def wrap_public_call[Function: Callable[..., object]](function: Function) -> Function:
    """Wrap a public function or method, and expand the placeholders in its docstring.

    The wrapper shows a progress indicator during a long call. For an unknown keyword argument
    it raises `SettingError` with a suggestion, instead of `TypeError`.
    """

    @expand_docstring
    @wraps(function)
    def call_with_progress(*args: object, **kwargs: object) -> object:
        try:
            with track_progress("Working", None):
                return function(*args, **kwargs)
        except TypeError:
            _reject_unknown_keywords(function, kwargs)
            raise

    return call_with_progress  # type: ignore[return-value]


def wrap_public_members[Class: type](cls: Class) -> Class:
    """Apply `wrap_public_call` in place to the public methods and properties that `cls` defines."""
    for name, member in list(vars(cls).items()):
        if name.startswith("_"):
            continue
        if inspect.isfunction(member):
            setattr(cls, name, wrap_public_call(member))
        elif isinstance(member, property) and member.fget is not None:
            setattr(cls, name, member.getter(wrap_public_call(member.fget)))
    return cls


def _reject_unknown_keywords(function: Callable[..., object], keywords: Collection[str]) -> None:
    """Raise `SettingError` for the first of `keywords` that `function` does not accept."""
    parameters = inspect.signature(function).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return
    valid_names = [
        parameter.name
        for parameter in parameters
        if parameter.name != "self" and parameter.kind is not parameter.VAR_POSITIONAL
    ]
    for name in keywords:
        if name not in valid_names:
            hint = format_keyword_hint(name, valid_names)
            raise SettingError(f"{function.__name__}() has no option {name!r}. {hint}") from None
