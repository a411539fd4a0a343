"""JIT compilation with numba, deferred until the expected work justifies its cost.

Until then the same functions run as Python. A loop over `vector_range(length)` then has a single
iteration whose index is a slice, so NumPy vectorizes the loop body.
"""

import operator
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache, partial
from types import FunctionType
from typing import Any, cast

import numpy as np

from formulareg.runtime.progress import track_progress
from formulareg.runtime.threads import check_canceled, preserve_interrupts

# A loop index or product: a slice or an array when interpreted, and a scalar when compiled.
type _LoopValue = Any
type _Function = Callable[..., object]

# An interpreted step takes about 2 microseconds. Compiling takes about five times as long as this
# many steps, but its result is cached on disk.
JIT_THRESHOLD_STEPS = 900_000

_compilable_functions: set[_Function] = set()
_step_counts: Counter[str] = Counter()  # by module
_lock = threading.Lock()


def vector_range(length: int) -> Iterable[_LoopValue]:
    """Return the indices of a loop with independent iterations: one slice that covers `length`.

    In compiled code it is replaced by `range`.
    """
    return (slice(length),)


# Products for `vector_range` loops: `dot` sums over a shared loop index, and `outer` pairs two
# different ones. In compiled code the operands are scalars, so both become multiplication.
dot: Callable[..., _LoopValue] = np.dot
outer: Callable[..., _LoopValue] = np.multiply.outer
_JIT_REPLACEMENTS = {"vector_range": range, "dot": operator.mul, "outer": operator.mul}


def compilable[F: _Function](function: F) -> F:
    """Register `function` for compilation with numba, and return it unchanged.

    The only project functions that it may call are the registered ones of its own module, and
    `vector_range`, `dot` and `outer`.
    """
    _compilable_functions.add(function)
    return function


def register_jit_replacement[F: _Function](
    routine: _Function,
) -> Callable[[F], F]:
    """Return a decorator that registers a function as the compiled equivalent of `routine`.

    The decorated name is bound to `routine`, typically a library call that numba cannot compile.
    Only compiled code runs the decorated body.
    """

    def register_function(function: F) -> F:
        _compilable_functions.add(function)
        return cast(F, routine)

    return register_function


def record_expected_steps(function: _Function, step_count: float) -> None:
    """Add `step_count` upcoming interpreted steps to the total for the module of `function`.

    Steps are counted rather than timed: compiled code rounds differently, and the last digits of a
    result must not depend on the speed of the machine.
    """
    _step_counts[function.__module__] += int(step_count)


def should_compile(function: _Function) -> bool:
    """Return whether the module of `function` has reached `JIT_THRESHOLD_STEPS`."""
    return _step_counts[function.__module__] >= JIT_THRESHOLD_STEPS


def select_implementation[F: _Function](function: F) -> F:
    """Return the compiled `function` if `should_compile` is true for it, else `function` itself."""
    return compile_function(function) if should_compile(function) else function


def compile_function[F: _Function](function: F) -> F:
    """Return the numba version of the registered `function`, regardless of the step count.

    Compilation, or loading from numba's cache, happens on the first call of the result.
    """
    with _lock:
        dispatcher = _build_jit_namespace(function.__module__)[function.__name__]
    return cast(
        F, dispatcher if dispatcher.overloads else partial(_call_with_compile_progress, dispatcher)
    )


@cache
def _build_jit_namespace(module_name: str) -> dict[str, Any]:
    """Return a copy of a module's globals with its registered functions as numba dispatchers.

    The functions are rebound to the copy, so that they call each other's compiled versions while
    the module itself is unchanged.
    """
    with preserve_interrupts():
        import numba

    fastmath = {"reassoc", "contract"}  # vectorizes sums, but keeps NaN and inf semantics
    jit = partial(numba.njit, nogil=True, fastmath=fastmath, error_model="numpy")
    namespace = vars(sys.modules[module_name]) | _JIT_REPLACEMENTS
    for function in [
        candidate for candidate in _compilable_functions if candidate.__module__ == module_name
    ]:
        function_copy = FunctionType(function.__code__, namespace)
        try:
            namespace[function.__name__] = jit(cache=True)(function_copy)
        except RuntimeError:  # no writable cache directory, so each process compiles
            namespace[function.__name__] = jit()(function_copy)
    return namespace


def _call_with_compile_progress(function: _Function, *args: object) -> object:
    """Call a dispatcher that has not been compiled yet, with a progress bar and cancellation."""
    from numba.core import event

    class CompilerPassListener(event.Listener):  # type: ignore[misc]
        def on_start(self, _: object) -> None:
            check_canceled()

        def on_end(self, _: object) -> None:
            advance(1)

    with (
        preserve_interrupts(),
        track_progress("Compiling (first use only)", None) as advance,
        event.install_listener("numba:run_pass", CompilerPassListener()),
    ):
        return function(*args)
