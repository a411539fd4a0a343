"""Benchmarks of CR2 standard errors against estimatr, and of the wild cluster bootstrap."""

from functools import partial

import numpy as np

import formulareg as fr
from benchmarks.harness import (
    is_selected,
    make_linear_data,
    report_duration,
    report_timing,
    run_scaling_benchmark,
    time_call,
    time_r_call,
)

FORMULA = "y ~ x0 + x1 + x2 + x3 + x4"


def make_clustered_data(row_count, cluster_count):
    """Return rows of `FORMULA` in random clusters `g`."""
    clusters = np.random.default_rng(1).integers(cluster_count, size=row_count)
    return make_linear_data(row_count, 5).assign(g=clusters)


def fit_cr2(data):
    """Return the CR2 standard errors, and then their degrees of freedom."""
    table = fr.ols(FORMULA, data, cluster="g", cov_type="CR2").coef_table()
    return np.r_[table["se"], table["df"]]


def compare_with_estimatr(row_count, cluster_count):
    """Time CR2 beside estimatr, whose time grows with the cube of a cluster's rows."""
    if not is_selected(name := f"CR2, {row_count:,} rows in {cluster_count} clusters"):
        return
    data, fit_code = (
        make_clustered_data(row_count, cluster_count),
        f"lm_robust({FORMULA}, d, clusters = g)",
    )
    if r_result := time_r_call(data, "library(estimatr)", fit_code, "fit$std.error, fit$df"):
        seconds, result = time_call(partial(fit_cr2, data))
        np.testing.assert_allclose(result, r_result[1], 1e-6, err_msg=name)
        report_timing(name, seconds, "estimatr", r_result[0], 10)


def run():
    compare_with_estimatr(20_000, 50)
    for cluster_count in (50, 100_000):
        if is_selected(name := f"CR2, 1M rows in {cluster_count:,} clusters"):
            data = make_clustered_data(1_000_000, cluster_count)
            report_duration(name, time_call(partial(fit_cr2, data))[0])
    run_scaling_benchmark(
        "CR2, 4 times the rows in 50 clusters",
        partial(fit_cr2, data := make_clustered_data(1_000_000, 50)),
        partial(fit_cr2, data[:250_000]),
        6,
    )
    if is_selected(name := "wild bootstrap, 9,999 draws, 1M rows in 50 clusters"):
        fit = fr.ols(FORMULA, data, cluster="g")
        report_duration(name, time_call(partial(fit.test, "x0 = x1", method="wild"))[0])
