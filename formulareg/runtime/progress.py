"""Progress bars for long-running tasks.

Tasks only update a counter. A background thread, which runs while any task is active, draws the
bar, so it appears even if a single step takes all the time.
"""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field

lazy from rich import progress as bars
lazy from rich.console import Console

_DISPLAY_DELAY_SECONDS = 1.5
_REFRESH_INTERVAL_SECONDS = 0.1


@dataclass(eq=False)
class _ProgressTask:
    description: str
    total: float | None
    completed: float = 0.0
    start_time: float = field(default_factory=time.monotonic)
    thread_id: int = field(default_factory=threading.get_ident)

    def advance_progress(self, amount: float) -> None:
        self.completed += amount


class _ProgressDisplay:
    """The active tasks, outermost first, and the single bar that they share."""

    def __init__(self) -> None:
        # Reentrant, because garbage collection can close a generator, and so remove its task,
        # while this thread holds the lock.
        self._lock = threading.RLock()
        self._tasks: list[_ProgressTask] = []
        self._refresh_thread: threading.Thread | None = None
        self._bar: bars.Progress | None = None
        self._displayed_task: _ProgressTask | None = None

    def add_task(self, task: _ProgressTask) -> None:
        with self._lock:
            self._tasks.append(task)
            if self._refresh_thread is None or not self._refresh_thread.is_alive():
                self._refresh_thread = threading.Thread(target=self._run_refresh_loop, daemon=True)
                self._refresh_thread.start()

    def remove_task(self, task: _ProgressTask) -> None:
        """Remove `task`, and later tasks of its thread that an abandoned generator left open."""
        with self._lock:
            if task not in self._tasks:
                return
            index = self._tasks.index(task)
            later_tasks = self._tasks[index + 1 :]
            self._tasks[index:] = [
                other for other in later_tasks if other.thread_id != task.thread_id
            ]
            if not self._find_long_running_tasks():
                self._clear_bar()

    def _find_long_running_tasks(self) -> list[_ProgressTask]:
        now = time.monotonic()
        return [task for task in self._tasks if now - task.start_time > _DISPLAY_DELAY_SECONDS]

    def _run_refresh_loop(self) -> None:
        """Redraw the progress bar periodically on the refresh thread, until no task remains."""
        while True:
            time.sleep(_REFRESH_INTERVAL_SECONDS)
            with self._lock:
                if not self._tasks:
                    self._refresh_thread = None
                    return
                if tasks := self._find_long_running_tasks():
                    self._draw_bar(_select_displayed_task(tasks))

    def _draw_bar(self, task: _ProgressTask) -> None:
        if self._bar is None:
            self._bar = _create_progress_bar()
        if task is not self._displayed_task:
            for task_id in self._bar.task_ids:
                self._bar.remove_task(task_id)
            self._bar.add_task(task.description, total=task.total)
            self._displayed_task = task
        self._bar.update(self._bar.task_ids[0], completed=task.completed, refresh=True)

    def _clear_bar(self) -> None:
        if self._bar is not None:
            self._bar.stop()
        self._bar, self._displayed_task = None, None


_display = _ProgressDisplay()
_NO_PROGRESS = nullcontext[Callable[[float], None]](lambda amount: None)


def track_progress(
    description: str | None, total: float | None
) -> AbstractContextManager[Callable[[float], None]]:
    """Return a context that registers a task, and gives a function that adds to its progress.

    `total` is the total amount of work, or None if it is unknown. A bar labeled `description`
    appears on stderr after `_DISPLAY_DELAY_SECONDS`, and only in a terminal or a notebook. There
    is no bar if `description` is None.
    """
    return _register_task(description, total) if description and _is_interactive() else _NO_PROGRESS


@contextmanager
def _register_task(description: str, total: float | None) -> Iterator[Callable[[float], None]]:
    task = _ProgressTask(description, total)
    try:
        _display.add_task(task)
        yield task.advance_progress
    finally:
        _display.remove_task(task)


def _select_displayed_task(tasks: list[_ProgressTask]) -> _ProgressTask:
    """Return the outermost task with a known total, or else the innermost task."""
    return next((task for task in tasks if task.total is not None), tasks[-1])


def _create_progress_bar() -> bars.Progress:
    bar = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),  # may contain a file name
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeRemainingColumn(),
        # Use terminal output in notebooks too, since rich's Jupyter display requires ipywidgets.
        console=Console(stderr=True, force_jupyter=False, force_terminal=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
    )
    bar.start()
    return bar


def _is_interactive() -> bool:
    is_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return is_notebook or (sys.stderr is not None and sys.stderr.isatty())
