"""The interactive prompt, with completion, syntax highlighting and history."""

import asyncio
import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from typing import override

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.lexers import Lexer
from prompt_toolkit.patch_stdout import patch_stdout

from formulareg import __version__
from formulareg.cli.completion import find_completions
from formulareg.cli.output import run_line
from formulareg.cli.session import Session
from formulareg.cli.terminal import print_message
from formulareg.errors import FormulaRegError
from formulareg.messages import escape_control_characters
lazy from formulareg.formula.parser import iter_tokens

_WELCOME_MESSAGE = (
    f"formulareg {__version__}. Type help for the commands, Tab to complete, quit to exit."
)
_GETTING_STARTED_HINT = "Try:\n    use marketing\n    Sales ~ TV * Radio + C(Ethnicity)\n    plot"
_TOKEN_STYLES = {
    "NAME": "",
    "SPACE": "",
    "QUOTED_NAME": "",
    "NUMBER": "ansicyan",
    "STRING": "ansigreen",
}


class _ReplCompleter(Completer):
    """Tab completion, which blocks until the session has been preloaded."""

    def __init__(self, session: Session, wait_until_ready: Callable[[], None]) -> None:
        self._session, self._wait_until_ready = session, wait_until_ready

    @override
    def get_completions(
        self, document: Document, complete_event: CompleteEvent
    ) -> Iterator[Completion]:
        self._wait_until_ready()
        prefix_length, candidates = find_completions(self._session, document.text_before_cursor)
        return (
            Completion(candidate, -prefix_length, escape_control_characters(candidate))
            for candidate in candidates[:500]
        )


class _ReplLexer(Lexer):
    """Syntax highlighting of command names and formulas."""

    def __init__(self, session: Session) -> None:
        self._session = session

    @override
    def lex_document(self, document: Document) -> Callable[[int], StyleAndTextTuples]:
        return lambda line_number: self._tokenize_line(document.lines[line_number])

    def _tokenize_line(self, line: str) -> StyleAndTextTuples:
        """Split `line` into (style, text) fragments."""
        command = self._session.find_command(line)
        position = line.index(command) + len(command) if command else 0
        fragments: StyleAndTextTuples = [("bold", line[:position])]
        if line and (not command or self._session.commands[command].completion_kind == "formula"):
            for token in iter_tokens(line[position:]):
                position += len(token)
                is_call = token.type == "NAME" and line[position : position + 1] == "("
                style = "ansiblue" if is_call else _TOKEN_STYLES.get(token.type, "ansimagenta")
                fragments.append((style, str(token)))
        return [*fragments, ("", line[position:])]


def _open_history() -> History:
    """Open the history file in the XDG state directory, falling back to in-memory history."""
    try:
        state_directory = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
        path = state_directory / "formulareg" / "history"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)
    except OSError, RuntimeError:
        return InMemoryHistory()
    return FileHistory(path)


def _try_run_line(session: Session, line: str) -> None:
    """Execute `line`, and print any error or interrupt without ending the session."""
    try:
        run_line(session, line)
    except FormulaRegError as error:
        print_message(error)
    except KeyboardInterrupt:
        print_message("\nInterrupted.")
    except Exception:
        print_message(traceback.format_exc())


def run_repl(initial_command: str | None) -> None:
    """Run the interactive prompt until `quit` or end of input.

    To show the prompt without delay, a background thread performs the slow imports and then
    executes `initial_command`, if any. Completion and command execution wait for that thread.
    """
    # The parent process may have set SIGINT to be ignored, which is inherited.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    session, ready_event = Session(), threading.Event()

    def initialize_session() -> None:
        try:
            import_module("formulareg.api.regression")
            if initial_command:
                _try_run_line(session, initial_command)
                prompt.app.invalidate()
        finally:
            ready_event.set()

    def start_loader_after_delay() -> None:
        # The delay lets the prompt render before the imports compete with it for the GIL.
        asyncio.get_running_loop().call_later(0.05, start_loader)

    def start_loader() -> None:
        if not loader_thread.ident:
            loader_thread.start()

    def wait_until_ready() -> None:
        start_loader()
        ready_event.wait()

    def format_prompt() -> str:
        name = Path(session.state.location.rpartition("::")[2]).name.partition(".")[0]
        return f"{escape_control_characters(name.strip('*') or 'formulareg')}> "

    loader_thread = threading.Thread(target=initialize_session, daemon=True)
    prompt: PromptSession[str] = PromptSession(
        format_prompt,
        history=_open_history(),
        completer=_ReplCompleter(session, wait_until_ready),
        complete_while_typing=False,
        complete_in_thread=True,
        lexer=_ReplLexer(session),
    )
    print(
        _WELCOME_MESSAGE,
        "Type a formula, such as y ~ x + z, or describe."
        if initial_command
        else _GETTING_STARTED_HINT,
        sep="\n",
    )
    while not session.state.is_finished:
        try:
            with patch_stdout():
                text = prompt.prompt(pre_run=start_loader_after_delay)
            wait_until_ready()
        except KeyboardInterrupt:
            continue
        except EOFError:
            break
        for line in text.splitlines():
            _try_run_line(session, line)
    if loader_thread.ident:
        loader_thread.join(2)  # exiting in the middle of an import can print spurious errors
