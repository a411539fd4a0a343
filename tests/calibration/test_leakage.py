"""Held-out responses do not leak into the fit that predicts them.

The oracle is analytic. Without leakage, shifting one held-out response by t makes the total squared
error (residual + t)² plus a constant, so its second derivative in t is exactly 2.
"""

import numpy as np
import pytest
from support import assert_close, make_regression_data

import formulareg as fr

FIXED_GRID = {"alphas": [1, 0.1, 0.01]}


def make_three_period_data():
    """Return 240 rows in three periods `t`. Forward-chaining folds never train on the last one."""
    data = make_regression_data(240, level_count=30).assign(t=np.arange(240) // 80)
    data.loc[::9, "z"] = np.nan
    return data


def compute_curvature(compute_squared_error, data):
    """Return the second derivative of `compute_squared_error` in the last row's response.

    The central difference is exact for a quadratic.
    """
    is_last = data.index == data.index[-1]
    low, middle, high = (
        compute_squared_error(data.assign(y=data.y + t * is_last)) for t in (-5, 0, 5)
    )
    return (low - 2 * middle + high) / 25


@pytest.mark.parametrize("formula_suffix", ["", " | g", " | g + h", " + g"])
@pytest.mark.parametrize(
    ("solver", "settings"),
    [
        ("ridge", FIXED_GRID),
        ("lasso", FIXED_GRID),
        ("lasso", FIXED_GRID | {"grouped": True}),
        ("ridge", FIXED_GRID | {"bounds": {"x": (0, 0.4)}}),
        ("pcr", {}),
        ("pls", {}),
        ("best_subset", {"criterion": "cv"}),
        ("stepwise", {"criterion": "cv", "direction": "forward", "keep": ["x", "z", "w"]}),
    ],
)
def test_inner_folds_do_not_leak_held_out_responses(solver, settings, formula_suffix):
    def compute_squared_error(data):
        options = {"time": "t", "folds": 2, "missing": "impute"}
        fit = fr.fit(f"y ~ x + z + w{formula_suffix}", data, solver, **options, **settings)
        return 160 * fit.cv["mse"].to_numpy()[[0, -1]]  # two held-out periods of 80 rows

    assert_close(compute_curvature(compute_squared_error, make_three_period_data()), 2, 1e-6)


@pytest.mark.parametrize(
    ("formula", "solver"),
    [
        *((f"y ~ x + z{formula_suffix}", "ols") for formula_suffix in ("", " | g", " + g")),
        *(("y ~ x + z | g", solver) for solver in ("ridge", "lasso", "stagewise", "stepwise")),
        *(("y ~ x + z + h | g", solver) for solver in ("pcr", "pls")),
        *(("y ~ x + z + h", solver) for solver in ("lad", "huber", "lwlr", "lattice", "gd")),
        ("y ~ s(x) + z + s(g, bs='re')", "gam"),
    ],
)
def test_outer_folds_do_not_leak_held_out_responses(formula, solver):
    def compute_squared_error(data):
        data = data.assign(t=data.index // 10)  # so that each fold can be split again
        scores = fr.cross_validate(formula, data, solver, time="t", folds=2, missing="impute")
        return (scores["mse"] * scores["nobs"]).iloc[0]

    assert_close(compute_curvature(compute_squared_error, make_three_period_data()), 2, 1e-6)


def test_term_selection_does_not_leak_held_out_responses():
    def compute_squared_error(data):
        scores = fr.cross_validate(refit, data, time="t", folds=2)
        return (scores["mse"] * scores["nobs"]).iloc[0]

    data = make_three_period_data().dropna()
    refit = fr.stepwise("y ~ x + z + w + h", data).refit()
    assert_close(compute_curvature(compute_squared_error, data), 2, 1e-6)
