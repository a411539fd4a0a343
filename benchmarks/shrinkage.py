"""Benchmarks of ridge, lasso, stagewise, PCR and PLS against scikit-learn, glmnet and lars."""

import os
import sys
import tempfile

import numpy as np
import pandas as pd
from scipy.signal import lfilter
from sklearn.cross_decomposition import PLSRegression
from sklearn.decomposition import PCA
from sklearn.linear_model import ElasticNetCV, LassoCV, LinearRegression, RidgeCV
from sklearn.model_selection import PredefinedSplit
from sklearn.pipeline import make_pipeline

import formulareg as fr
from benchmarks.harness import (
    is_selected,
    make_linear_data,
    measure_peak_memory,
    report_duration,
    report_memory,
    report_timing,
    run_benchmark,
    run_command,
    time_call,
    time_r_call,
)


def standardize_data(data):
    x = data.drop(columns="y").to_numpy(float)
    return (x - x.mean(axis=0)) / x.std(axis=0), data.y.to_numpy()


def compare_lasso_with_sklearn(name, data, target_speedup, l1_ratio=1.0):
    if not is_selected(name):
        return
    folds = np.arange(len(data)) % 10
    alphas = fr.lasso("y ~ .", data, folds=folds, l1_ratio=l1_ratio).cv.index.to_numpy()
    # The peer gets the same range of alphas, truncated at its default minimum ratio of 1e-3.
    alpha_grid = np.geomspace(alphas[0], max(alphas[-1], 1e-3 * alphas[0]), 100)
    peer = (
        LassoCV(alphas=alpha_grid)
        if l1_ratio == 1
        else ElasticNetCV(alphas=alpha_grid, l1_ratio=l1_ratio)
    )
    run_benchmark(
        name,
        lambda: fr.lasso("y ~ .", data, folds=folds, l1_ratio=l1_ratio).cv["mse"].min(),
        type(peer).__name__,
        lambda: (
            peer.set_params(cv=PredefinedSplit(folds))
            .fit(*standardize_data(data))
            .mse_path_.mean(axis=1)
            .min()
        ),
        target_speedup,
        rtol=0.02,
    )


def compare_components_with_sklearn(data, component_count=10):
    """Time PCR and PLS, and assert that their fitted values equal those of scikit-learn."""
    peers = {
        "pcr": make_pipeline(
            PCA(component_count, svd_solver="covariance_eigh"), LinearRegression()
        ),
        "pls": make_pipeline(PLSRegression(component_count, scale=False)),
    }

    def predict_with_peer(peer):
        x, y = standardize_data(data)
        return peer.fit(x, y).predict(x)

    for solver, peer in peers.items():
        run_benchmark(
            f"{solver}, {component_count} components, {len(data):,} x {data.shape[1] - 1:,}",
            lambda solver=solver: (
                fr.fit("y ~ .", data, solver, components=component_count).fittedvalues
            ),
            type(peer[0]).__name__,
            lambda peer=peer: predict_with_peer(peer),
        )


def make_ar1_data(row_count, column_count):
    """Return regression data whose predictors are AR(1) across columns, with correlation 0.5."""
    rng = np.random.default_rng(0)
    x = lfilter([np.sqrt(0.75)], [1, -0.5], rng.normal(size=(row_count, column_count)))
    y = x[:, :20] @ rng.normal(size=20) + 2 * rng.normal(size=row_count)
    return pd.DataFrame(x).add_prefix("x").assign(y=y)


def compare_with_glmnet(name, data, target_speedup):
    setup_code, folds = "x <- as.matrix(d[names(d) != 'y']);", np.arange(len(data)) % 10
    fit_code = "glmnet::cv.glmnet(x, d$y, foldid = (seq_len(nrow(d)) - 1) %% 10 + 1)"
    if is_selected(name) and (r_result := time_r_call(data, setup_code, fit_code, "min(fit$cvm)")):
        seconds, mse = time_call(lambda: fr.lasso("y ~ .", data, folds=folds).cv["mse"].min(), 4)
        np.testing.assert_allclose(mse, r_result[1], 0.02)
        report_timing(name, seconds, "R cv.glmnet", r_result[0], target_speedup)


def benchmark_wide_stagewise(name, row_count, column_count):
    if is_selected(name):
        data = make_linear_data(row_count, column_count)
        fr.stagewise("y ~ .", data.iloc[:, -5000:], steps=1)  # loads any compiled code
        seconds, _ = time_call(lambda: fr.stagewise("y ~ .", data, folds=data.index % 10).cv)
        report_duration(name, seconds)


def benchmark_first_fit(method, fit_code):
    """Time `fit_code` in a new process with an empty numba cache, after an OLS warm-up.

    Assert that its coefficients match those of the compiled code in this process.
    """
    if not is_selected(name := f"the first {method} after installing, Hitters"):
        return
    code = f"""
import time, formulareg as fr
data = fr.read("ISLR::Hitters").dropna()
fr.ols("Salary ~ .", data).params
start = time.perf_counter()
params = {fit_code}.params
print(time.perf_counter() - start, *params)
"""
    with tempfile.TemporaryDirectory() as cache_directory:
        output = run_command(
            sys.executable, "-c", code, env=os.environ | {"NUMBA_CACHE_DIR": cache_directory}
        )
    seconds, *params = map(float, output.split())
    expected = eval(fit_code, {"fr": fr, "data": fr.read("ISLR::Hitters").dropna()}).params
    np.testing.assert_allclose(params, expected, 1e-7)
    report_duration(name, seconds, limit_seconds=2)


def _benchmark_new_processes():
    benchmark_first_fit("lasso", "fr.lasso('Salary ~ .', data)")
    benchmark_first_fit("elastic net", "fr.lasso('Salary ~ .', data, l1_ratio=0.5)")
    benchmark_first_fit("grouped lasso", "fr.lasso('Salary ~ .', data, grouped=True)")
    benchmark_first_fit(
        "logistic lasso", "fr.lasso('I(Salary > 425) ~ .', data, family='binomial')"
    )
    benchmark_first_fit("stepwise search", "fr.stepwise('Salary ~ .', data)")
    benchmark_first_fit("best subset", "fr.best_subset('Salary ~ .', data)")

    def time_process(solver):
        code = f"import formulareg as fr; fr.{solver}('Salary ~ .', 'ISLR::Hitters').params"
        return time_call(lambda: run_command(sys.executable, "-c", code), 3)[0]

    if is_selected(name := "a first lasso in a new process, beyond OLS"):
        report_duration(name, time_process("lasso") - time_process("ols"), limit_seconds=1)
    if is_selected(name := "lasso with CV, 500 x 50,000"):
        data_code = "__import__('benchmarks.harness').harness.make_linear_data(500, 50_000)"
        report_memory(name, measure_peak_memory(f"fr.lasso('y ~ .', {data_code})"), 1.5e9)


def run():
    _benchmark_new_processes()
    tall_data, wide_data = make_linear_data(200_000, 100), make_linear_data(500, 5000)
    compare_lasso_with_sklearn("lasso, 10-fold CV, 200,000 x 100", tall_data, 10)
    compare_lasso_with_sklearn("lasso, 10-fold CV, 500 x 5,000", wide_data, 6)
    compare_lasso_with_sklearn("elastic net, 10-fold CV, 500 x 5,000", wide_data, 1, 0.5)
    y, x = fr.design_matrices("Salary ~ .", "ISLR::Hitters")
    compare_lasso_with_sklearn("lasso, 10-fold CV, Hitters", x.iloc[:, 1:].assign(y=y), 2)
    compare_with_glmnet("lasso, 10-fold CV, 500 x 5,000", wide_data, 1)
    compare_with_glmnet("lasso with CV, 500 x 5,000, AR(1) predictors", make_ar1_data(500, 5000), 2)
    compare_components_with_sklearn(tall_data)
    benchmark_wide_stagewise("stagewise with CV, 500 x 50,000", 500, 50_000)
    run_benchmark(
        "ridge, CV over 100 alphas, 200,000 x 100",
        lambda: fr.ridge("y ~ .", tall_data).cv["mse"].min(),
        "RidgeCV",
        lambda: (
            -RidgeCV(np.geomspace(1e-2, 1e8, 100)).fit(*standardize_data(tall_data)).best_score_
        ),
        target_speedup=30,
        rtol=0.01,
    )
    setup_code = "x <- as.matrix(d[names(d) != 'y']);"
    fit_code = "lars::lars(x, d$y, type = 'forward.stagewise')"
    if is_selected(name := "stagewise path, 200,000 x 100") and (
        r_result := time_r_call(tall_data, setup_code, fit_code, "tail(fit$beta, 1)")
    ):
        seconds, path = time_call(
            lambda: fr.stagewise("y ~ .", tall_data, step=0.001, steps=5000).path
        )
        np.testing.assert_allclose(path.iloc[-1, 1:], r_result[1], atol=0.02)
        report_timing(name, seconds, "R lars", r_result[0], 8)
