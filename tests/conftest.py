"""Suite-wide configuration and the shared data fixtures."""

import gc
import os
import sys

import pandas as pd
import pytest
from hypothesis import settings
from support import ROOT, make_regression_data

import formulareg as fr
from formulareg.runtime import compilation

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
os.environ["PYTHONPATH"] = str(ROOT)  # subprocesses import this checkout
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of them would compile it again
# Always use compiled code, so that rounding does not depend on the order of the tests.
compilation.JIT_THRESHOLD_STEPS = 0


def pytest_configure():
    # There is already one worker per core, and idle BLAS threads would busy-wait on those cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


@pytest.fixture
def small():
    """Return 8 rows with integer columns `y`, `x` and `z`, and a three-level factor `g`."""
    return pd.DataFrame(
        {
            "y": [2, 3, 7, 6, 11, 10, 16, 15],
            "x": range(1, 9),
            "z": [3, 1, 4, 1, 5, 9, 2, 6],
            "g": list("abcabcab"),
        }
    )


@pytest.fixture
def data():
    """Return the default 300 rows of `make_regression_data`."""
    return make_regression_data()


@pytest.fixture
def marketing():
    return fr.datasets.load("marketing")


@pytest.fixture(scope="session")
def mtcars():
    return fr.read("datasets::mtcars")


def pytest_collection_finish():
    # Otherwise each full collection traverses every imported module and collected test.
    gc.freeze()
    gc.set_threshold(50_000)
