"""Thread-parallel mapping, cancellation, and limits on BLAS threads."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
lazy from concurrent.futures import ThreadPoolExecutor, wait

lazy from threadpoolctl import ThreadpoolController

from formulareg.runtime.progress import track_progress

MAX_THREADS = 4  # bounds memory use, since each thread holds a copy of its chunk of the data
_POLL_INTERVAL_SECONDS = 0.1

_lock = threading.Lock()
# In a worker thread, one event per enclosing `map_parallel` call, set when that call exits.
_cancel_events: ContextVar[tuple[threading.Event, ...]] = ContextVar("cancel_events", default=())


def map_parallel[Item, T](
    function: Callable[[Item], T],
    items: Sequence[Item],
    description: str | None,
    max_threads: int | None = None,
) -> list[T]:
    """Return `function(item)` for each of `items`, in order, computed in a thread pool.

    `function` should release the GIL. The pool has one thread per core, up to `max_threads` (by
    default `MAX_THREADS`), and BLAS is limited to one thread while it runs. `description` labels
    the progress bar. Ctrl-C or an exception cancels the pending items, and stops the running ones
    at their next `check_canceled` call.
    """
    if len(items) < 2:
        return list(map(function, items))
    if max_threads == 1:
        return _map_sequential(function, items, description)
    cancel_event = threading.Event()
    cancel_events = (*_cancel_events.get(), cancel_event)

    def run_item(item: Item) -> T:
        _cancel_events.set(cancel_events)
        with limit_blas_threads():  # in some BLAS libraries the limit is thread-local
            return function(item)

    results, pool = [], ThreadPoolExecutor(min(os.cpu_count() or 1, max_threads or MAX_THREADS))
    try:
        with track_progress(description, len(items)) as advance, limit_blas_threads():
            for future in [pool.submit(run_item, item) for item in items]:
                # Poll, since a wait with no timeout misses a signal that arrives just before it.
                while not future.done():
                    wait([future], _POLL_INTERVAL_SECONDS)
                results.append(future.result())
                advance(1)
    finally:
        cancel_event.set()
        pool.shutdown(wait=False, cancel_futures=True)
    return results


def _map_sequential[Item, T](
    function: Callable[[Item], T], items: Sequence[Item], description: str | None
) -> list[T]:
    results = []
    with track_progress(description, len(items)) as advance:
        for item in items:
            results.append(function(item))
            advance(1)
    return results


def iter_with_progress[T](steps: Iterable[T], description: str) -> Iterator[T]:
    """Yield `steps` under a progress bar with no total, calling `check_canceled` before each."""
    with track_progress(description, None) as advance:
        for step in steps:
            check_canceled()
            yield step
            advance(1)


def check_canceled() -> None:
    """Raise `KeyboardInterrupt` in a worker if an enclosing `map_parallel` call has exited.

    Only the main thread receives Ctrl-C, so long loops must call this to be interruptible in
    workers.
    """
    for cancel_event in _cancel_events.get():
        if cancel_event.is_set():
            raise KeyboardInterrupt


@contextmanager
def preserve_interrupts() -> Iterator[None]:
    """Ensure that Ctrl-C within the `with` block propagates as `KeyboardInterrupt`.

    In callbacks from C code, the exception can be swallowed or converted to another one. This has
    no effect outside the main thread, or if a custom SIGINT handler is installed.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    was_interrupted = False

    def handle_interrupt(*_: object) -> None:
        nonlocal was_interrupted
        was_interrupted = True
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, handle_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if was_interrupted:
            raise KeyboardInterrupt from None


@contextmanager
def limit_blas_threads(enabled: bool = True, only_scipy: bool = False) -> Iterator[None]:
    """Limit BLAS to one thread within the `with` block, if `enabled`.

    This speeds up sequences of small products, where synchronizing threads costs more than it
    saves. With `only_scipy`, only the BLAS bundled with SciPy is limited.

    A library's limit may be thread-local or process-wide, and threadpoolctl lets only the thread
    that set a limit restore it. Each caller therefore restores only what it changed: if fits
    overlap, the later one leaves a process-wide limit as it is.
    """
    if not enabled:
        yield
        return
    libraries = _find_scipy_blas_libraries() if only_scipy else _find_blas_libraries().values()
    with ExitStack() as exit_stack:
        for library in libraries:
            exit_stack.enter_context(_limit_library_threads(library))
        yield


@contextmanager
def limit_numpy_blas_threads(enabled: bool) -> Iterator[None]:
    """Limit NumPy's BLAS to one thread, so that its idle threads leave the cores to SciPy's."""
    with ExitStack() as exit_stack:
        if enabled and (scipy_libraries := _find_scipy_blas_libraries()):
            for library in _find_blas_libraries().values():
                if library not in scipy_libraries:
                    exit_stack.enter_context(_limit_library_threads(library))
        yield


def _limit_library_threads(library: ThreadpoolController) -> ExitStack:
    """Limit `library` to one thread, and return a context whose exit undoes any change made."""
    exit_stack = ExitStack()
    with _lock:
        if _get_thread_count(library) > 1:
            exit_stack.enter_context(library.limit(limits=1))
            # If that had no effect, another thread owns the limit and may still change it.
            if _get_thread_count(library) > 1:
                exit_stack.close()
    return exit_stack


def _get_thread_count(library: ThreadpoolController) -> int:
    return int(library.lib_controllers[0].num_threads or 1)


@cache
def _find_blas_libraries() -> dict[str, ThreadpoolController]:
    """Return a threadpoolctl controller for each loaded BLAS library, keyed by file path."""
    import scipy.linalg  # noqa: F401 - loads SciPy's own BLAS, so that it is detected too

    blas = ThreadpoolController().select(user_api="blas")
    return {
        library_info["filepath"]: blas.select(filepath=library_info["filepath"])
        for library_info in blas.info()
    }


@cache
def _find_scipy_blas_libraries() -> list[ThreadpoolController]:
    """Return the controllers of the BLAS in SciPy's wheel, or [] if SciPy shares NumPy's."""
    directory_names = {"scipy", "scipy.libs"}
    return [
        library
        for path, library in _find_blas_libraries().items()
        if directory_names & set(Path(path).parts)
    ]
