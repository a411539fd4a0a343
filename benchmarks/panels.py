"""Benchmarks of per-group fits and fixed effects against polars-ols, fixest and pyfixest."""

import tempfile
import time
from functools import partial

import numpy as np
import polars as pl
import polars_ols  # noqa: F401 - registers the least_squares namespace with Polars
import pyfixest as pf

import formulareg as fr
from benchmarks.harness import (
    get_pyfixest_estimates,
    is_selected,
    make_linear_data,
    measure_peak_memory,
    report_duration,
    report_memory,
    report_timing,
    run_benchmark,
    time_call,
    time_r_call,
)

PREDICTORS = ["x0", "x1", "x2", "x3"]
FIXEST_SETUP = "library(fixest); setFixest_nthreads(2); d[6:8] <- lapply(d[6:8], as.integer)"


def benchmark_by_group_ols(row_count, group_count):
    data = make_linear_data(row_count, 4).assign(
        g=np.random.default_rng(1).integers(0, group_count, row_count)
    )
    frame = pl.from_pandas(data)

    def fit_formulareg():
        fit = fr.ols("y ~ x0 + x1 + x2 + x3", data, by="g")
        return fit.params[PREDICTORS], fit.bse[PREDICTORS]

    def fit_polars_ols():
        ols_expression = pl.col("y").least_squares.ols(
            *PREDICTORS, add_intercept=True, mode="statistics"
        )
        table = frame.group_by("g").agg(ols_expression.alias("fit")).sort("g").unnest("fit")
        return [
            np.array(table[field].to_list())[:, :4] for field in ("coefficients", "standard_errors")
        ]

    run_benchmark(
        f"OLS in each of {group_count:,} groups, {row_count:,} rows",
        fit_formulareg,
        "polars-ols",
        fit_polars_ols,
        4,
    )


def make_employment_data(worker_count, firm_count, has_local_moves=False, year_count=10):
    """Return a balanced worker-by-year panel with worker and firm effects.

    Firms are drawn independently for each row. With `has_local_moves`, about a tenth of the
    workers instead move to a nearby firm each year, so the worker-firm graph is weakly connected.
    """
    rng, row_count = np.random.default_rng(2), worker_count * year_count
    firm = rng.integers(0, firm_count, (worker_count, year_count))
    if has_local_moves:
        firm_offsets = rng.integers(-3, 4, firm.shape) * (rng.uniform(size=firm.shape) < 0.1)
        firm = (firm[:, :1] + firm_offsets.cumsum(axis=1)) % firm_count
    data = make_linear_data(row_count, 4).assign(
        worker=np.arange(row_count) // year_count,
        year=np.arange(row_count) % year_count,
        firm=firm.ravel(),
    )
    fixed_effects = (
        rng.normal(size=worker_count)[data.worker] + rng.normal(size=firm_count)[data.firm]
    )
    return data.assign(x0=data.x0 + fixed_effects / 2, y=data.y + fixed_effects)


def fit_fixed_effects(absorbed_effects, data):
    fit = fr.ols(f"y ~ x0 + x1 + x2 + x3 | {absorbed_effects}", data, cluster="worker")
    return np.r_[fit.params, fit.bse]


def compare_with_fixest(name, absorbed_effects, data):
    fit_code = f"feols(y ~ x0 + x1 + x2 + x3 | {absorbed_effects}, d, cluster = ~worker)"
    if is_selected(name) and (
        r_result := time_r_call(data, FIXEST_SETUP, fit_code, "coef(fit), se(fit)")
    ):
        seconds, estimates = time_call(lambda: fit_fixed_effects(absorbed_effects, data))
        np.testing.assert_allclose(estimates, r_result[1], 1e-5)
        report_timing(name, seconds, "fixest, 2 threads", r_result[0], 2)


def benchmark_instruments(name, data):
    rng = np.random.default_rng(3)
    data = data.assign(z=data.x0 + rng.normal(size=len(data)))
    formula = "y ~ x1 + x2 + x3 | worker + year | x0 ~ z"

    def fit_formulareg():
        fit = fr.ols(formula, data, cluster="worker")
        return np.r_[fit.params, fit.bse]

    fit_code = f"feols({formula}, d, cluster = ~worker)"
    if is_selected(name) and (
        r_result := time_r_call(data, FIXEST_SETUP, fit_code, "coef(fit), se(fit)")
    ):
        seconds, estimates = time_call(fit_formulareg)
        np.testing.assert_allclose(estimates, r_result[1], 1e-5)
        report_timing(name, seconds, "fixest, 2 threads", r_result[0], 3)


def compare_with_pyfixest(name, absorbed_effects, data):
    def peer():
        formula = f"y ~ x0 + x1 + x2 + x3 | {absorbed_effects}"
        return get_pyfixest_estimates(
            pf.feols(formula, data, vcov={"CRV1": "worker"}, demeaner=pf.LsmrDemeaner())
        )

    run_benchmark(
        name, lambda: fit_fixed_effects(absorbed_effects, data), "pyfixest with LSMR", peer, 4, 1e-4
    )


def benchmark_scaling():
    """Check that the duration grows about linearly with the number of rows and of levels."""
    absorbed_effects = "worker + year + firm"
    cases = {"rows": (100_000, 5000, False, 100), "levels": (1_000_000, 50_000)}
    for scaled_dimension, case in cases.items():
        name = f"fixed effects on 10,000,000 rows: ten times the {scaled_dimension}"
        if is_selected(name):
            small_seconds, large_seconds = (
                time_call(
                    partial(fit_fixed_effects, absorbed_effects, make_employment_data(*args))
                )[0]
                for args in ((100_000, 5000), case)
            )
            report_duration(name, large_seconds, limit_seconds=20 * small_seconds)


def benchmark_parquet_memory(name="fixed effects of 1,000,000 workers, 50,000,000 rows of Parquet"):
    if is_selected(name):
        with tempfile.TemporaryDirectory() as directory:
            for file_index in range(10):
                data = make_employment_data(100_000, 5000, year_count=50)
                data.assign(worker=data.worker + file_index * 100_000).to_parquet(
                    f"{directory}/{file_index}.parquet"
                )
            formula, start = "y ~ x0 + x1 + x2 + x3 | worker + year", time.perf_counter()
            peak_bytes = measure_peak_memory(
                f"fr.ols({formula!r}, {directory!r}, cluster='worker')"
            )
            report_memory(f"{name}, {time.perf_counter() - start:.0f} s", peak_bytes, 2e9)


def run():
    benchmark_by_group_ols(1_000_000, 5000)
    random_move_data = make_employment_data(100_000, 5000)
    three_way_effects = "worker + year + firm"
    compare_with_fixest(
        "1,000,000 rows, 100,000 workers + 10 years, clustered", "worker + year", random_move_data
    )
    compare_with_fixest("the same + 5,000 firms at random", three_way_effects, random_move_data)
    benchmark_instruments("2SLS, 1,000,000 rows, 100,000 workers + 10 years", random_move_data)
    local_move_data = make_employment_data(100_000, 5000, has_local_moves=True)
    compare_with_pyfixest(
        "the same + 5,000 firms, with few and local moves", three_way_effects, local_move_data
    )
    benchmark_scaling()
    benchmark_parquet_memory()
