"""Benchmarks of quantile regression, minimax regression and gradient descent."""

import numpy as np
import statsmodels.api as sm
from scipy.optimize import linprog
from sklearn.linear_model import SGDRegressor

import formulareg as fr
from benchmarks.harness import (
    is_selected,
    make_linear_data,
    report_timing,
    run_benchmark,
    time_call,
    time_r_call,
)


def compare_with_rq(name, data):
    fit_code = "quantreg::rq(y ~ ., data = d, method = 'fn')"
    if is_selected(name) and (r_result := time_r_call(data, "", fit_code, "coef(fit)")):
        seconds, params = time_call(lambda: fr.fit("y ~ .", data, "lad").params)
        np.testing.assert_allclose(params, r_result[1], atol=1e-5)
        report_timing(name, seconds, "R rq, fn", r_result[0], 2)


def run():
    compare_with_rq("LAD, 10,000 x 300", make_linear_data(10_000, 300))
    data = make_linear_data(100_000, 10)
    x = sm.add_constant(data.drop(columns="y"))
    for quantile in (0.5, 0.9):
        run_benchmark(
            f"quantile {quantile}, 100,000 x 10",
            lambda q=quantile: fr.fit("y ~ .", data, "lad", quantile=q).params,
            "QuantReg",
            lambda q=quantile: sm.QuantReg(data.y, x).fit(q).params,
            results_match=lambda actual, expected: np.allclose(actual, expected, atol=2e-3),
        )
    constraint_matrix = np.vstack([x[:20_000], -x[:20_000]])
    y = np.r_[data.y[:20_000], -data.y[:20_000]]
    run_benchmark(
        "minimax, 20,000 x 10",
        lambda: fr.fit("y ~ .", data[:20_000], "minimax").params,
        "SciPy linprog",
        lambda: linprog(
            np.eye(12)[-1], np.c_[constraint_matrix, -np.ones(len(y))], y, bounds=(None, None)
        ).x[:-1],
    )
    run_benchmark(
        "gradient descent, 100,000 x 10",
        lambda: fr.fit("y ~ .", data, "gd").params[1:],
        "SGDRegressor",
        lambda: SGDRegressor(random_state=0).fit(x.iloc[:, 1:], data.y).coef_,
        results_match=lambda actual, expected: np.allclose(actual, expected, atol=0.2),
    )
