"""Printing of command outcomes: results to standard output, and messages to standard error."""

import os
import sys
from collections.abc import Iterable

from formulareg.cli.terminal import get_output_width, print_message
from formulareg.errors import FormulaRegError
lazy from formulareg.cli.session import Session
lazy from formulareg.cli.state import CommandOutcome, OutputConfig


def get_output_config(file: str | None = None) -> OutputConfig:
    """Return the width of standard output, with color on a terminal unless NO_COLOR is set."""
    use_color = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    return OutputConfig(get_output_width(sys.stdout), use_color, file)


def print_outcome(outcome: CommandOutcome) -> None:
    """Print the text of `outcome` to standard output, and its message to standard error."""
    if outcome.text:
        print(outcome.text)
    if outcome.message:
        print_message(outcome.message)


def run_line(session: Session, line: str) -> None:
    """Execute `line` in `session` and print its outcome."""
    print_outcome(session.execute_line(line, get_output_config()))


def run_lines(session: Session, lines: Iterable[str], script_name: str) -> None:
    """Execute the `lines` of a script in `session`, until `quit` or the first error.

    A `FormulaRegError` is raised again with `script_name` and the line number in its message.
    """
    for line_number, line in enumerate(lines, 1):
        try:
            run_line(session, line)
        except FormulaRegError as error:
            raise FormulaRegError(
                f"In line {line_number} of {script_name}: {line.strip()[:200]}\n{error}"
            ) from error
        if session.state.is_finished:
            break
