"""Display and cleanup of progress bars, against the output captured by a fake terminal."""

import io
import sys
import time
from types import ModuleType

import pandas as pd
import pytest

import formulareg as fr
from formulareg.runtime import progress
from formulareg.runtime.progress import track_progress

SHOW_CURSOR = "\x1b[?25h"


class FakeTerminal(io.StringIO):
    """An in-memory text stream that reports itself as a TTY."""

    def isatty(self):
        return True

    def wait_for_text(self, text):
        """Poll until `text` has been written, and fail the test after a timeout of about 60 s."""
        for _ in range(6000):
            if text in self.getvalue():
                return
            time.sleep(0.01)
        pytest.fail(f"Timed out waiting for {text!r} in the terminal output")


@pytest.fixture
def terminal_factory(monkeypatch):
    """Return a function that replaces stderr with a `FakeTerminal` and sets no display delay."""

    def attach_terminal():
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setattr(progress, "_DISPLAY_DELAY_SECONDS", 0)
        monkeypatch.setattr(sys, "stderr", terminal := FakeTerminal())
        return terminal

    return attach_terminal


def test_call_without_progress_updates_shows_progress_bar(terminal_factory, data):
    class SlowDataFrame(pd.DataFrame):
        @property
        def columns(self):
            terminal.wait_for_text("Working")
            return data.columns

    terminal = terminal_factory()
    fr.ols("y ~ x", SlowDataFrame(data))
    assert "Working" in terminal.getvalue()
    assert SHOW_CURSOR in terminal.getvalue()


def test_task_with_known_total_is_shown_with_markup_escaped(terminal_factory):
    terminal = terminal_factory()
    with track_progress("Working", None), track_progress("Reading [/b].csv", 4) as advance:
        advance(1)
        with track_progress("Reweighting", None):
            terminal.wait_for_text("25%")
    assert "Reading [/b].csv" in terminal.getvalue()


def test_unfinished_generator_leaves_no_progress_bar(terminal_factory):
    def iter_batches():
        with track_progress("Reading", None):
            yield from range(3)

    terminal = terminal_factory()
    with track_progress("Working", None):
        next(generator := iter_batches())
        terminal.wait_for_text("Reading")
    assert SHOW_CURSOR in terminal.getvalue()
    generator.close()


def test_importing_ipykernel_shows_no_progress_bar_outside_terminal(monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", ModuleType("ipykernel"))
    monkeypatch.setattr(progress, "_DISPLAY_DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "_REFRESH_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    with track_progress("Working", None):
        time.sleep(0.5)  # many refresh intervals, in which a bar would be drawn
    assert stream.getvalue() == ""
