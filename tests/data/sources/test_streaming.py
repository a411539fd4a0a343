"""Tests of fitting and predicting from streaming sources: files, PyArrow, Polars and Dask.

The oracle is formulareg's own result for the same rows in one in-memory DataFrame. The tests also
cover recovery from a worker failure, errors for invalid or modified files, and the release of
batches by reference counting.
"""

import gc
import os
import time

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow.dataset
import pytest
from distributed import Client, LocalCluster
from support import assert_close, make_regression_data, run_cli

import formulareg as fr
from formulareg.data.columns import Column
from formulareg.data.readers import columnar, text
from formulareg.data.sources import queries
from formulareg.design.transforms import accumulators

FORMULA = "y ~ x * z + poly(x, 3) + g + ns(scale(log(x + 1)), df=3):h + I(z > median(z))"
SOLVERS = [
    ("ols", {}),
    ("ols", {"cov_type": "HC3"}),
    ("ols", {"cluster": "firm"}),
    ("ols", {"cov_type": "HAC", "maxlags": 150}),
    ("ridge", {}),
    ("lasso", {}),
    ("lasso", {"folds": "firm"}),
    ("stagewise", {}),
    ("gd", {}),
]


@pytest.fixture(scope="module")
def full_data():
    """Return 1,200 rows sorted by `x`, with missing `z` and a `g` level only in the last 10 rows."""
    data = make_regression_data(1200, level_count=40).sort_values("x", ignore_index=True)
    data.loc[1190:, "g"] = "a late level"
    data.loc[::17, "z"] = np.nan
    return data


@pytest.fixture(scope="module")
def partitions(full_data):
    """Split `full_data` into five consecutive partitions; the first and third are empty."""
    return [full_data[:0], full_data[:100], full_data[100:100], full_data[100:777], full_data[777:]]


@pytest.fixture(scope="module")
def data_directory(partitions, tmp_path_factory):
    """Return a directory with one file per partition in its `parquet` and `csv` subdirectories.

    Files are numbered from 8, so their numeric order differs from their lexicographic order.
    """
    data_directory = tmp_path_factory.mktemp("parts")
    for file_format in ("parquet", "csv"):
        (data_directory / file_format).mkdir()
        for index, partition in enumerate(partitions):
            getattr(partition, f"to_{file_format}")(
                data_directory / file_format / f"{index + 8}.{file_format}", index=False
            )
    return data_directory


@pytest.fixture(scope="module")
def client():
    """Yield a client of a local two-worker Dask cluster, without making it the default client."""
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with LocalCluster(**options) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


def make_dask_frame(partitions):
    return dd.from_map(lambda partition: partition, partitions, meta=partitions[0])


@pytest.fixture(params=["parquet", "csv", "dataset", "polars", "dask", "cluster"])
def streaming_source(request, data_directory, partitions, monkeypatch):
    """Yield `full_data` as each type of streaming source, with reduced batch and bucket limits."""
    for module in (columnar, queries):
        monkeypatch.setattr(module, "compute_batch_size", lambda columns: 130)
    monkeypatch.setattr(text, "TEXT_BLOCK_SIZE", 9000)
    monkeypatch.setattr(accumulators, "_MAX_BUCKETS", 64)
    paths = [
        str(data_directory / "parquet" / f"{index + 8}.parquet") for index in range(len(partitions))
    ]
    if request.param == "cluster":
        with request.getfixturevalue("client").as_current():
            yield make_dask_frame(partitions)
        return
    yield {
        "parquet": str(data_directory / "parquet/*.parquet"),
        "csv": data_directory / "csv",
        "dataset": pyarrow.dataset.dataset(paths),
        "polars": pl.scan_parquet(paths),
        "dask": make_dask_frame(partitions),
    }[request.param]


@pytest.mark.slow
def test_streaming_fit_matches_in_memory_fit(streaming_source, full_data):
    for solver, settings in SOLVERS:
        actual, expected = (
            fr.fit(FORMULA, data, solver, weights="w", **settings)
            for data in (streaming_source, full_data)
        )
        assert actual.notes == expected.notes
        assert_close(actual.params, expected.params, 1e-9, 1e-9)
        if solver == "ols":
            assert_close(actual.bse, expected.bse, 1e-9)


@pytest.mark.slow
def test_streaming_result_methods_match_in_memory_result(streaming_source, full_data):
    actual, expected = (fr.ols("y ~ x * z + g + h", data) for data in (streaming_source, full_data))
    assert str(actual.summary()) == str(expected.summary())
    assert str(actual.diagnose()) == str(expected.diagnose())
    for method in (
        lambda fit: fit.anova(3),
        lambda fit: fit.influence(),
        lambda fit: fit.slopes("x"),
        lambda fit: fit.resid,
    ):
        assert_close(method(actual), method(expected), 1e-8, 1e-10)
    predictions = actual.predict(streaming_source, interval="confidence")
    assert_close(
        predictions.compute() if isinstance(streaming_source, dd.DataFrame) else predictions,
        expected.predict(full_data, interval="confidence"),
    )
    assert_close(actual.score(streaming_source), expected.score(full_data))
    assert_close(
        *(
            fr.cross_validate(["y ~ x", "y ~ z + g"], data, folds=3)
            for data in (streaming_source, full_data)
        )
    )
    assert actual.plot("fit", "x", by="h").axes[0].has_data()


def test_plot_title_reports_sampling(data_directory, monkeypatch):
    monkeypatch.setattr("formulareg.model.training_statistics.PLOT_SAMPLE_SIZE", 500)
    figure = fr.ols("y ~ x", data_directory / "parquet").plot()
    assert "sample of 500 of 1,200 rows" in figure.get_suptitle()


@pytest.mark.slow
def test_fit_recovers_from_worker_failure(client, partitions, full_data, tmp_path):
    def load_partition(partition):
        # The marker file makes the worker exit only once, so the retried task succeeds.
        if len(partition) > 600 and not (tmp_path / "ended").exists():
            (tmp_path / "ended").touch()
            os._exit(1)
        return partition

    with client.as_current():
        fit = fr.ols(FORMULA, dd.from_map(load_partition, partitions, meta=partitions[0]))
    assert (tmp_path / "ended").exists()
    assert_close(fit.params, fr.ols(FORMULA, full_data).params, 1e-9, 1e-9)


@pytest.mark.slow
def test_cli_scheduler_option_matches_in_memory_fit(client, data_directory, full_data):
    for file_format in ("parquet", "csv"):
        process = run_cli(
            "fit",
            "y ~ x + h",
            data_directory / file_format,
            "--scheduler",
            client.scheduler.address,
        )
        assert process.stdout.strip() == str(fr.ols("y ~ x + h", full_data).summary())


def test_in_memory_solver_rejects_streaming_source(data_directory):
    with pytest.raises(fr.DataError, match=r"requires all rows.*fr\.read"):
        fr.lwlr("y ~ x", data_directory / "parquet")


@pytest.mark.parametrize(
    ("write_invalid_file", "message"),
    [
        (lambda data, path: data.drop(columns="z").to_parquet(path), "different columns"),
        (lambda data, path: data.astype({"x": str}).to_parquet(path), "has text"),
        (lambda data, path: path.write_bytes(data.to_parquet()[:-50]), "damaged"),
    ],
)
def test_invalid_file_is_named_in_error_and_no_output_is_written(
    data, tmp_path, write_invalid_file, message
):
    data.to_parquet(tmp_path / "a.parquet")
    write_invalid_file(data, tmp_path / "b.parquet")
    with pytest.raises(fr.DataError, match=message) as exc_info:
        fr.ols("y ~ x", tmp_path / "*.parquet")
    assert "b.parquet" in str(exc_info.value)
    fr.ols("y ~ x", data).save(tmp_path / "model.json")
    if message != "has text":
        process = run_cli("predict", "model.json", "*.parquet", "-o", "out.csv", cwd=tmp_path)
        assert process.returncode == 1
        assert {path.name for path in tmp_path.iterdir()} == {
            "a.parquet",
            "b.parquet",
            "model.json",
        }


def test_file_modified_after_fit_raises(data, tmp_path):
    data.to_parquet(tmp_path / "a.parquet")
    fit = fr.ols("y ~ x", tmp_path)
    time.sleep(0.02)  # Exceed the resolution of file modification times.
    data.assign(y=-data.y).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(fr.DataError, match=r"a\.parquet has changed"):
        fit.summary()


def test_hive_partition_keys_become_columns(data, tmp_path):
    data.to_parquet(tmp_path, partition_cols=["h"])
    assert_close(fr.ols("y ~ x + h", tmp_path).params, fr.ols("y ~ x + h", data).params)


def test_predictions_stream_to_files(data_directory, full_data, tmp_path):
    (fit := fr.ols("y ~ x + z", full_data)).save(tmp_path / "model.json")
    for name, read in (("out.parquet", pd.read_parquet), ("out.csv", pd.read_csv)):
        run_cli(
            "predict", tmp_path / "model.json", data_directory / "parquet", "-o", tmp_path / name
        )
        assert_close(read(tmp_path / name)["fit"], fit.predict(full_data), 1e-12)


def test_batches_are_freed_without_garbage_collection(tmp_path):
    def count_live_columns():
        return sum(issubclass(type(instance), Column) for instance in gc.get_objects())

    make_regression_data().to_parquet(path := tmp_path / "a.parquet")
    gc.collect()
    gc.disable()
    try:
        initial_count = count_live_columns()
        fr.ols("y ~ x + C(g)", fr.scan(path))
        assert count_live_columns() == initial_count
    finally:
        gc.enable()
