"""The width of the terminal, and the printing of messages and warnings to standard error."""

import re
import shutil
import sys
import textwrap
import warnings
from itertools import pairwise
from typing import TextIO

from formulareg.messages import escape_control_characters

DEFAULT_WIDTH, _MIN_WIDTH = 80, 20


def get_output_width(stream: TextIO) -> int:
    """Return the number of columns of `stream`, or `DEFAULT_WIDTH` if it is not a terminal."""
    return max(shutil.get_terminal_size().columns, _MIN_WIDTH) if stream.isatty() else DEFAULT_WIDTH


def wrap_message(message: str, width: int) -> str:
    """Wrap the lines of `message` that exceed `width`, breaking only at whitespace.

    A line with carets below it stays intact, so that they still mark the same characters.
    """
    wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
    return "\n".join(
        line if len(line) <= width or re.fullmatch(r" *\^+", next_line) else wrapper.fill(line)
        for line, next_line in pairwise([*message.split("\n"), ""])
    )


def print_message(message: object) -> None:
    """Print `message` to standard error, escaping control characters other than newlines.

    On a terminal it is wrapped. Standard output is flushed first to keep the two streams in order.
    """
    text = "\n".join(map(escape_control_characters, str(message).split("\n")))
    if sys.stderr.isatty():
        text = wrap_message(text, get_output_width(sys.stderr))
    sys.stdout.flush()
    print(text, file=sys.stderr, flush=True)


def register_warning_handler() -> None:
    """Print warnings without their source location, and repeat formulareg's at each occurrence."""

    def show_warning(message: Warning | str, *_: object, **__: object) -> None:
        print_message(f"Warning: {message}")

    warnings.showwarning = show_warning
    warnings.filterwarnings("always", category=UserWarning, module="formulareg")
