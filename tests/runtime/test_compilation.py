"""Interpreted `@compilable` functions, against their numba-compiled versions.

The rest of the suite runs the compiled versions, because conftest.py sets the JIT threshold to 0.
"""

import numpy as np
import pandas as pd
import pytest
from support import assert_close, make_regression_data

import formulareg as fr
from formulareg.runtime import compilation


def assert_interpreted_matches_compiled(monkeypatch, *args, **settings):
    """Assert that `fr.fit` gives the same coefficients with and without JIT compilation."""
    compiled_fit = fr.fit(*args, **settings)
    monkeypatch.setattr(compilation, "JIT_THRESHOLD_STEPS", np.inf)
    assert_close(fr.fit(*args, **settings).params, compiled_fit.params, atol=1e-8)


@pytest.mark.parametrize("shape", [(60, 12), (15, 40), (10, 200)])
@pytest.mark.parametrize("settings", [{}, {"l1_ratio": 0.1}, {"grouped": True}])
def test_interpreted_lasso_matches_compiled(monkeypatch, shape, settings):
    rng = np.random.default_rng(shape)
    x = rng.normal(size=shape) + rng.normal(size=(shape[0], 1))
    data = pd.DataFrame(x).add_prefix("x")
    assert_interpreted_matches_compiled(
        monkeypatch, "x0 ~ .", data, "lasso", alpha=0.01, **settings
    )


@pytest.mark.parametrize("solver", ["stepwise", "best_subset"])
@pytest.mark.parametrize("rhs", ["x * z * w", "x * g + z * h", "x + z + I(x + z) + g"])
def test_interpreted_subset_selection_matches_compiled(monkeypatch, solver, rhs):
    assert_interpreted_matches_compiled(
        monkeypatch, f"y ~ {rhs}", make_regression_data(), solver, criterion="aic"
    )


def test_compiling_during_search_preserves_results(monkeypatch):
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 15))).add_prefix("x")
    compiled_fit = fr.best_subset("x0 ~ .", data)
    monkeypatch.setattr(compilation, "_step_counts", type(compilation._step_counts)())
    monkeypatch.setattr(compilation, "JIT_THRESHOLD_STEPS", 5000)
    assert_close(fr.best_subset("x0 ~ .", data).solution.losses, compiled_fit.solution.losses)
