"""Benchmarks of high-cardinality factors that are written as terms rather than absorbed."""

import numpy as np

import formulareg as fr
from benchmarks.harness import (
    is_selected,
    make_linear_data,
    report_duration,
    report_timing,
    time_call,
    time_r_call,
)


def make_two_factor_data(row_count, level_count):
    rng = np.random.default_rng(3)
    g, h = rng.integers(0, level_count, (2, row_count))
    data = make_linear_data(row_count, 2).assign(g=g, h=h)
    return data.assign(y=data.y + rng.normal(size=level_count)[g] + np.sin(h))


def benchmark_ols(name, formula, row_count, level_count, **options):
    if is_selected(name):
        data = make_two_factor_data(row_count, level_count)
        report_duration(name, time_call(lambda: fr.ols(formula, data, **options).bse["x0"])[0])


def compare_with_glmnet(name, solver, l1_ratio, data):
    """Time `solver` and glmnet on the same folds, and assert that the minimum CV errors agree."""
    data = data.assign(fold=np.arange(len(data)) % 10 + 1)
    matrix_code = "Matrix::sparse.model.matrix(~ x0 + x1 + factor(g), d)[, -1]"
    fit_code = f"cv.glmnet({matrix_code}, d$y, alpha = {l1_ratio}, foldid = d$fold)"
    if is_selected(name) and (
        r_result := time_r_call(data, "library(glmnet)", fit_code, "min(fit$cvm)")
    ):
        seconds, fit = time_call(lambda: fr.fit("y ~ x0 + x1 + C(g)", data, solver, folds="fold"))
        assert 0.98 < fit.cv["mse"].min() / r_result[1][0] < 1.001
        report_timing(name, seconds, "cv.glmnet, sparse", r_result[0], 2)


def run():
    two_factor_formula = "y ~ x0 + x1 + C(g) + C(h)"
    benchmark_ols(
        "two factors of 2,000 levels as terms, 100,000 rows", two_factor_formula, 100_000, 2000
    )
    benchmark_ols(
        "two factors of 500 levels as terms, clustered, 50,000 rows",
        two_factor_formula,
        50_000,
        500,
        cluster="g",
    )
    benchmark_ols("x * g, 1,000 levels, 100,000 rows", "y ~ x0 * C(g)", 100_000, 1000)
    data = make_two_factor_data(200_000, 2000)
    compare_with_glmnet("lasso with CV, 2,000 levels, 200,000 rows", "lasso", 1, data)
    compare_with_glmnet("ridge with CV, 2,000 levels, 200,000 rows", "ridge", 0, data)
