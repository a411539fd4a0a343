"""Benchmarks of time and peak memory on large data: Parquet files, 100,000 levels and Dask."""

import pickle
import tempfile
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyfixest as pf
from distributed import Client, LocalCluster

import formulareg as fr
from benchmarks.harness import (
    MARKETING_FORMULA,
    is_selected,
    make_marketing_data,
    measure_peak_memory,
    print_row,
    report_duration,
    report_memory,
    run_benchmark,
    time_call,
)


def run():
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        for file_index in range(50):
            make_marketing_data(1_000_000, seed=file_index).to_parquet(
                directory / f"{file_index:02d}.parquet"
            )
        for million_rows, pattern in (("5", "0[0-4]"), ("50", "*")):
            if is_selected(name := f"{million_rows} million rows of Parquet"):
                fit_code = f"fr.ols({MARKETING_FORMULA!r}, '{directory}/{pattern}.parquet')"
                report_memory(name, measure_peak_memory(fit_code), limit_bytes=600e6)
        first_ten_paths = sorted(map(str, directory.glob("0*.parquet")))
        run_benchmark(
            "10 million rows of Parquet",
            lambda: fr.ols(MARKETING_FORMULA, directory / "0*.parquet").bse["TV"],
            "read_parquet with pyfixest",
            lambda: pf.feols(MARKETING_FORMULA, pd.read_parquet(first_ten_paths)).se()["TV"],
            target_speedup=3,
        )
        many_level_data = make_marketing_data(1_000_000, 100_000)
        absorbed_formula = MARKETING_FORMULA.replace("+ C(Ethnicity)", "| Ethnicity")
        run_benchmark(
            "1,000,000 rows, 100,000 levels",
            lambda: fr.ols(MARKETING_FORMULA, many_level_data).bse["TV"],
            "pyfixest absorbing",
            lambda: pf.feols(absorbed_formula, many_level_data).se()["TV"],
            target_speedup=1,
            rtol=1e-4,
        )
        if is_selected(name := "1,000,000 rows, 100,000 levels"):
            many_level_data.to_parquet(directory / "many.pq")
            fit_code = f"fr.ols({MARKETING_FORMULA!r}, fr.read('{directory}/many.pq'))"
            report_memory(name, measure_peak_memory(fit_code), limit_bytes=1e9)
        for worker_count in (1, 2) * is_selected("Dask"):
            _benchmark_dask(
                worker_count,
                sorted(map(str, directory.glob("*.parquet"))),
                fr.ols(MARKETING_FORMULA, directory / "*.parquet"),
            )


def _benchmark_dask(worker_count, paths, expected):
    options = {
        "n_workers": worker_count,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with LocalCluster(**options) as cluster, Client(cluster):
        seconds, fit = time_call(lambda: fr.ols(MARKETING_FORMULA, dd.read_parquet(paths)))
    np.testing.assert_allclose(fit.params, expected.params, 1e-9)
    pickled_bytes = len(pickle.dumps(fit.solution.moments))
    name = f"Dask, 50 million rows, workers: {worker_count}"
    report_duration(name, seconds)
    print_row("the moments that each partition sends", f"{pickled_bytes:,} bytes")
