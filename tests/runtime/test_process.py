"""Process-level effects of a fit: BLAS thread limits, imports, figures, memory and SIGINT.

They are observed through threadpoolctl, pyplot, tracemalloc and subprocesses.
"""

import os
import queue
import re
import shutil
import signal
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import scipy.linalg  # noqa: F401 - its BLAS must be loaded before any limits are read
from matplotlib import pyplot
from support import ROOT, assert_close, make_regression_data, run_cli
from threadpoolctl import threadpool_info, threadpool_limits

import formulareg as fr
from formulareg.runtime.threads import limit_blas_threads, map_parallel, preserve_interrupts


def run_python(code, **options):
    """Run `code` in a new interpreter, assert that it succeeds, and return its stripped stdout."""
    process = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=False, **options
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


def get_blas_limits():
    return {
        library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"
    }


class BlasLimitThread:
    """A thread that stays inside `limit_blas_threads` until `release_limit` is called."""

    def __init__(self):
        self._entered, self._release_requested = threading.Event(), threading.Event()
        # threadpoolctl's behavior depends on whether the thread that set a limit is still alive.
        # A pool keeps it alive after its task.
        self._pool = ThreadPoolExecutor(1)
        self._future = self._pool.submit(self._wait_under_limit)
        self._entered.wait()

    def _wait_under_limit(self):
        with limit_blas_threads():
            self._entered.set()
            self._release_requested.wait()

    def release_limit(self):
        self._release_requested.set()
        self._future.result()


@pytest.fixture
def three_blas_threads():
    """Set the BLAS thread count to 3, as on a three-core machine, with no thread owning a limit."""
    original = threadpool_limits(3, "blas")
    with threadpool_limits(None):
        pass  # exiting a context releases this thread's ownership of the limit
    yield
    with original:
        pass


@pytest.mark.usefixtures("three_blas_threads")
@pytest.mark.parametrize("caller_limit", [None, 1, 2])
@pytest.mark.parametrize("release_order", [(0, 1), (1, 0)])
def test_overlapping_threads_restore_blas_limits(caller_limit, release_order):
    with threadpool_limits(caller_limit, "blas") if caller_limit else nullcontext():
        threads = BlasLimitThread(), BlasLimitThread()
        for index in release_order:
            threads[index].release_limit()
        assert get_blas_limits() == {caller_limit or 3}
    assert get_blas_limits() == {3}


@pytest.mark.usefixtures("three_blas_threads")
def test_expired_caller_blas_limit_is_not_restored():
    with threadpool_limits(2, "blas"):
        thread = BlasLimitThread()
    thread.release_limit()
    assert get_blas_limits() == {3}


@pytest.mark.usefixtures("three_blas_threads")
def test_blas_limit_persists_until_outermost_context_exits():
    with limit_blas_threads():
        with limit_blas_threads():
            assert get_blas_limits() == {1}
        assert get_blas_limits() == {1}
    assert get_blas_limits() == {3}


FAKE_BACKEND_SOURCE = """
from matplotlib.backend_bases import FigureManagerBase
from matplotlib.backends.backend_agg import FigureCanvasAgg

class FigureManager(FigureManagerBase):
    def show(self):
        print(self.canvas.figure.axes[0].get_title())

class FigureCanvas(FigureCanvasAgg):
    manager_class = FigureManager
"""


@pytest.mark.slow
def test_show_opens_a_window(tmp_path):
    (tmp_path / "fake_backend.py").write_text(FAKE_BACKEND_SOURCE)
    code = """
import formulareg as fr, matplotlib.pyplot as plt
scores = fr.cross_validate(["Sales ~ TV"], "marketing")
scores.plot().show()
plt.close()
fr.ols("Sales ~ TV", "marketing").plot("qq").axes[0].set_title("Mine")
plt.show()
"""
    env = os.environ | {"MPLBACKEND": "module://fake_backend"}
    stdout = run_python(code, cwd=tmp_path, env=env)
    assert stdout.splitlines() == ["Cross-validation", "Mine"]


def test_only_the_main_thread_uses_pyplot(data, tmp_path):
    fit = fr.ols("y ~ x", data)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(fit.plot, "qq").result().savefig(tmp_path / "qq.png")
    assert not pyplot.get_fignums()
    assert fit.plot("qq") is pyplot.gcf()


@pytest.mark.parametrize(
    ("args", "stdin_text"),
    [
        (["fit", "Sales ~ TV", "marketing", "--plot", "out.png", "--report", "out.html"], ""),
        ([], "use marketing\nSales ~ TV\nplot qq out.png\n"),
    ],
)
@pytest.mark.slow
def test_saving_figure_to_file_does_not_import_pyplot(tmp_path, args, stdin_text):
    env = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    process = run_cli(*args, input=stdin_text, cwd=tmp_path, env=env)
    assert (tmp_path / "out.png").exists()
    assert "matplotlib.figure" in process.stderr
    assert "matplotlib.pyplot" not in process.stderr


def test_a_report_leaves_no_figure_open(data, tmp_path):
    fr.ols("y ~ x", data).report(tmp_path / "out.html")
    assert not pyplot.get_fignums()


def test_a_small_first_fit_compiles_nothing():
    code = """
import formulareg as fr, sys
for solver in (fr.lasso, fr.stepwise, fr.best_subset):
    solver("Sales ~ .", "marketing")
fr.lasso("Sales ~ .", "marketing", grouped=True, alpha=0.1)
print("numba" in sys.modules)
"""
    assert run_python(code) == "False"


@pytest.mark.slow
def test_lasso_runs_without_writable_cache_directory(tmp_path):
    for directory in ("formulareg", "grammar"):
        shutil.copytree(
            ROOT / directory, tmp_path / directory, ignore=shutil.ignore_patterns("__pyc*")
        )
    # Root bypasses permissions, so a regular file at the path prevents creating the directory.
    (blocking_file := tmp_path / "formulareg/solvers/shrinkage/__pycache__").touch()
    cache_env = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocking_file))
    code = """
import formulareg as fr
from formulareg.runtime import compilation
compilation.JIT_THRESHOLD_STEPS = 0
print(fr.lasso("y ~ x", {"x": [-1, 1], "y": [-3, 3]}, alpha=1, grouped=True).params["x"])
"""
    slope = run_python(
        code, cwd=tmp_path, env=os.environ | cache_env | {"PYTHONPATH": str(tmp_path)}
    )
    assert_close(float(slope), 3 - 1)


@pytest.mark.parametrize(
    ("solver", "row_count", "message"),
    [
        ("lattice", 20_000, "more than 200 levels"),
        ("lwlr", 20_000, "the limit is 120"),
        ("grid", 20_000, "the limit is 3"),
        ("lad", 20_000, "would not fit in memory"),
        ("minimax", 20_000, "would not fit in memory"),
        ("lad", 3001, "no unique solution"),
    ],
)
def test_too_many_levels_raise_before_matrix_allocation(solver, row_count, message):
    data = make_regression_data(row_count, level_count=3000)
    tracemalloc.start()
    try:
        with pytest.raises(fr.FormulaRegError, match=message):
            fr.fit("y ~ x + z + w + g", data, solver)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 8 * row_count * 3000 / 4


def test_error_message_names_oversized_factor():
    row_indices = np.arange(30_000)
    data = {"y": np.sin(row_indices), "g": row_indices % 20_000, "h": row_indices % 3500}
    with pytest.raises(fr.DataError, match=r"19,999 columns of C\(g\).*as fixed effects"):
        fr.ols("y ~ C(g) + C(h)", data)


def test_sigint_terminates_workers_and_process():
    code = """
import signal
from formulareg.runtime.threads import check_canceled, map_parallel

def loop_forever(item):
    print(flush=True)
    while True:
        check_canceled()

signal.signal(signal.SIGINT, signal.default_int_handler)
map_parallel(lambda _: map_parallel(loop_forever, range(2), ""), range(3), "")
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as process:
        try:
            process.stdout.readline()
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == -signal.SIGINT
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("solver", "settings"), [("ridge", {}), ("stagewise", {}), ("lasso", {"l1_ratio": 0.5})]
)
def test_canceled_worker_aborts_fit(solver, settings):
    wide_data = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 30))).add_prefix("x")
    started, canceled, outcomes = threading.Event(), threading.Event(), queue.Queue()

    def run_task(should_fail):
        if should_fail:
            started.wait(60)
            raise ValueError
        started.set()
        canceled.wait()
        try:
            outcomes.put(fr.fit("x0 ~ .", wide_data, solver, **settings))
        except KeyboardInterrupt:
            outcomes.put("canceled")

    with pytest.raises(ValueError), patch("os.cpu_count", return_value=2):
        map_parallel(run_task, [True, False], "")
    canceled.set()
    assert outcomes.get(timeout=120) == "canceled"


def test_suppressed_keyboard_interrupt_is_reraised():
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), preserve_interrupts(), suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.usefixtures("three_blas_threads")
def test_scipy_blas_limit_does_not_affect_numpy():
    with limit_blas_threads(only_scipy=True):
        libraries = [library for library in threadpool_info() if library["user_api"] == "blas"]
    for library in libraries:
        expected_thread_count = 1 if re.search(r"\bscipy[./\\]", library["filepath"]) else 3
        assert library["num_threads"] == expected_thread_count
    assert get_blas_limits() == {3}
