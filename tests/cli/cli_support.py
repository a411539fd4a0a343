"""Helpers that run the REPL and the command line in the test's process."""

import io
import shlex
from contextlib import redirect_stdout

from formulareg.cli.main import cli
from formulareg.cli.session import Session


def run_session(*lines):
    """Return a new session that has executed `lines`."""
    session = Session()
    for line in lines:
        session.execute_line(line)
    return session


def run_shell_command(command):
    """Run the shell `command`, which starts with `formulareg`, and return its standard output."""
    program, *arguments = shlex.split(command)
    assert program == "formulareg"
    with redirect_stdout(io.StringIO()) as stdout:
        cli.main(arguments, program, standalone_mode=False)
    return stdout.getvalue()
