"""Formatting of the calls and options that messages recommend, for the interface in use."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager


class AdviceSyntax:
    """The Python syntax of advice. The command line and the REPL each have a subclass."""

    def format_call(
        self, method: str, args: Sequence[object], options: Mapping[str, object]
    ) -> str:
        """Return a call of a result's `method`."""
        arguments = [*map(format_literal, args), *_format_keywords(options)]
        return f"{method}({', '.join(arguments)})"

    def format_options(self, options: Mapping[str, object]) -> str:
        """Return `options` of a fit."""
        return ", ".join(_format_keywords(options))

    def format_refit(self, formula: str | None, options: Mapping[str, object]) -> str:
        """Return what refits the current model with `options`, and `formula` unless it is None."""
        return self.format_call("update", [] if formula is None else [formula], options)


# A process has one interface at a time. A context variable would not reach worker threads.
_syntax_stack = [AdviceSyntax()]


@contextmanager
def use_advice_syntax(syntax: AdviceSyntax) -> Iterator[None]:
    """Format advice with `syntax` inside the `with` block, in every thread."""
    _syntax_stack.append(syntax)
    try:
        yield
    finally:
        _syntax_stack.pop()


def format_call_advice(method: str, /, *args: object, **options: object) -> str:
    """Return a call of a result's `method`: `plot("qq")` in Python, and `plot qq` in the REPL."""
    if method == "update":
        return format_refit_advice(*map(str, args), **options)
    return _syntax_stack[-1].format_call(method, args, options)


def format_option_advice(**options: object) -> str:
    """Return options of a fit: `cov_type="HC3"` in Python, `--cov-type HC3` on the command line."""
    return _syntax_stack[-1].format_options(options)


def format_refit_advice(formula: str | None = None, /, **options: object) -> str:
    """Return what refits the current model, such as `update("log(y) ~ x")` in Python."""
    return _syntax_stack[-1].format_refit(formula, options)


def format_literal(value: object) -> str:
    """Return `value` as a Python literal, with double quotes around strings where possible."""
    match value:
        case str() if '"' not in value:
            return f'"{repr(value)[1:-1]}"'
        case list():
            return f"[{', '.join(map(format_literal, value))}]"
        case dict():
            items = (
                f"{format_literal(key)}: {format_literal(item)}" for key, item in value.items()
            )
            return f"{{{', '.join(items)}}}"
    return repr(value)


def _format_keywords(options: Mapping[str, object]) -> list[str]:
    return [f"{name}={format_literal(value)}" for name, value in options.items()]
