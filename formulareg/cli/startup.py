"""Process-wide performance settings for the command line.

They change global state, so the library must not apply them on behalf of its callers.
"""

import atexit
import gc
import os
import sys
from importlib.util import LazyLoader, find_spec, module_from_spec

lazy import numpy as np

_UNUSED_NUMPY_MODULES = ("f2py", "testing")


def tune_garbage_collector() -> None:
    """Make garbage collection infrequent, and exempt existing objects from it at exit.

    Imports allocate many objects but create little garbage, so collecting during them wastes time.
    """
    gc.set_threshold(500_000)
    atexit.register(gc.freeze)


def set_blas_thread_timeout() -> None:
    """Shorten the time that idle OpenBLAS threads spin before they sleep.

    OpenBLAS reads the setting when it loads, so call this before importing NumPy.
    """
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "18")  # 2**18 CPU cycles


def register_lazy_numpy_modules() -> None:
    """Register `numpy.f2py` and `numpy.testing` as lazily loaded modules.

    SciPy copies every name in NumPy's namespace, which would otherwise import both. Call this
    before importing SciPy.
    """
    for name in _UNUSED_NUMPY_MODULES:
        spec = find_spec(f"numpy.{name}")
        if spec and spec.loader and spec.name not in sys.modules:
            spec.loader = LazyLoader(spec.loader)
            sys.modules[spec.name] = module = module_from_spec(spec)
            spec.loader.exec_module(module)
            setattr(np, name, module)
