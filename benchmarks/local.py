"""Benchmarks of local regression against statsmodels, scikit-learn and R's loess."""

import numpy as np
import pandas as pd
from sklearn.neighbors import KNeighborsRegressor
from statsmodels.nonparametric.kernel_regression import KernelReg

import formulareg as fr
from benchmarks.harness import (
    is_selected,
    report_duration,
    report_timing,
    run_benchmark,
    run_scaling_benchmark,
    time_call,
    time_r_call,
)

DISTRIBUTIONS = {
    "normal": lambda rng, size: rng.normal(size=size),
    "uniform": lambda rng, size: rng.uniform(-2, 2, size),
    "skewed": lambda rng, size: rng.lognormal(0, 0.7, size),
    "correlated": lambda rng, size: rng.normal(size=(size[0], 1)) + rng.normal(0, 0.3, size),
    "clustered": lambda rng, size: rng.choice([0, 2, 9], size) + rng.normal(0, 0.3, size),
    "tied": lambda rng, size: rng.integers(0, 200, size) / 40,
}


def make_local_data(row_count, dimension_count, seed=0, distribution="normal"):
    rng = np.random.default_rng(seed)
    x = DISTRIBUTIONS[distribution](rng, (row_count, dimension_count))
    return (
        pd.DataFrame(x)
        .add_prefix("x")
        .assign(y=np.sin(2 * x).sum(axis=1) + rng.normal(size=row_count) / 3)
    )


def make_fit_workload(row_count, dimension_count, distribution="normal", **options):
    """Return a function that fits simulated data with `options` and computes the fitted values."""
    data = make_local_data(row_count, dimension_count, distribution=distribution)
    return lambda: fr.lwlr("y ~ .", data, **options).fittedvalues


def benchmark_fit(name, *args, **options):
    if is_selected(name):
        report_duration(name, time_call(make_fit_workload(*args, **options))[0])


def benchmark_scaling(name, row_count, dimension_count, **options):
    """Check that `row_count` rows take at most 15 times as long as a tenth of them."""
    run_scaling_benchmark(
        name,
        make_fit_workload(row_count, dimension_count, **options),
        make_fit_workload(row_count // 10, dimension_count, **options),
        max_ratio=15,
    )


def benchmark_defaults():
    for distribution in DISTRIBUTIONS:
        name = f"LWLR by default, 2 {distribution} predictors, 10,000 rows"
        benchmark_fit(name, 10_000, 2, distribution)
    benchmark_fit("LWLR by default, 3 normal predictors, 10,000 rows", 10_000, 3)
    benchmark_scaling("LWLR by default, 2 predictors, 100,000 rows", 100_000, 2)
    for distribution in ("normal", "skewed"):
        name = f"LWLR with span 0.75, 1 {distribution} predictor, 50,000 rows"
        benchmark_fit(name, 50_000, 1, distribution, span=0.75)
    benchmark_scaling("LWLR with span 0.75, 1 predictor, 500,000 rows", 500_000, 1, span=0.75)


def make_gaussian_workload(row_count, dimension_count, bandwidth):
    """Return training data, new data, and a function that fits and predicts at `bandwidth`."""
    data = make_local_data(row_count, dimension_count)
    new_data = make_local_data(row_count, dimension_count, 1)
    return data, new_data, lambda: fr.lwlr("y ~ .", data, bandwidth=bandwidth).predict(new_data)


def run():
    benchmark_defaults()
    for row_count, dimension_count, bandwidth, target_speedup in [
        (100_000, 1, 0.1, 2000),
        (20_000, 2, 0.3, 10),
        (20_000, 3, 0.5, 10),
    ]:
        data, new_data, workload = make_gaussian_workload(row_count, dimension_count, bandwidth)
        peer = KernelReg(
            data.y, data.iloc[:, :-1], "c" * dimension_count, bw=[bandwidth] * dimension_count
        )
        name = f"LWLR, {dimension_count} predictors, {row_count:,} rows and queries".replace(
            "1 predictors", "1 predictor"
        )
        run_benchmark(
            name,
            workload,
            "KernelReg, scaled from 200",
            lambda peer=peer, new_data=new_data: peer.fit(new_data.iloc[:200, :-1])[0],
            target_speedup,
            rtol=1e-8,
            peer_time_multiplier=row_count / 200,
        )
    data, new_data, workload = make_gaussian_workload(100_000, 1, 0.1)
    run_scaling_benchmark(
        "LWLR, 1,000,000 rows and queries",
        make_gaussian_workload(1_000_000, 1, 0.1)[2],
        workload,
        max_ratio=17,
    )
    run_benchmark(
        "LWLR, choosing the bandwidth, 100,000 rows",
        lambda: fr.lwlr("y ~ .", data),
        "30 of our fits",
        workload,
        target_speedup=1,
        rtol=None,
        peer_time_multiplier=30,
    )
    for dimension_count in (1, 2):
        data = make_local_data(10_000, dimension_count)
        name = f"LWLR with span 0.75, {dimension_count} of x, 10,000 rows"
        fit_code = "loess(y ~ ., d, degree = 1, surface = 'direct', statistics = 'none')"
        if is_selected(name) and (r_result := time_r_call(data, "", fit_code, "fitted(fit)")):
            seconds, fitted_values = time_call(
                lambda data=data: fr.lwlr("y ~ .", data, span=0.75).fittedvalues
            )
            np.testing.assert_allclose(fitted_values, r_result[1], atol=1e-8)
            report_timing(name, seconds, "R loess, direct", r_result[0], 2)
    data, new_data = make_local_data(100_000, 3), make_local_data(100_000, 3, 1)
    run_benchmark(
        "10 nearest neighbors, 100,000 rows and queries",
        lambda: fr.lwlr("y ~ .", data, neighbors=10, kernel="uniform", degree=0).predict(new_data),
        "scikit-learn",
        lambda: (
            KNeighborsRegressor(10).fit(data.iloc[:, :-1], data.y).predict(new_data.iloc[:, :-1])
        ),
    )
