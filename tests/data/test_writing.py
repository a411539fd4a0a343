"""Predictions are written in row order under every Dask scheduler, and writes are atomic.

The model is the exact line y = 1 + 2x, so the expected predictions are known.
"""

import contextlib
import io
import subprocess
import sys
import time
from pathlib import Path

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client
from support import assert_close

import formulareg as fr

NEW_DATA = pd.DataFrame({"x": np.arange(200.0), "label": [f"row {i}" for i in range(200)]})
READERS = {".csv": pd.read_csv, ".TSV": pd.read_table, ".parquet": pd.read_parquet}


@pytest.fixture(scope="module")
def fit():
    return fr.ols("y ~ x", {"x": [0, 1, 2], "y": [1, 3, 5]})


@pytest.fixture(params=["sync", "threads", "distributed"])
def scheduler(request):
    if request.param == "distributed":
        options = {"processes": False, "dashboard_address": None, "protocol": "inproc://"}
        with Client(n_workers=1, threads_per_worker=4, **options):
            yield
    else:
        with dask.config.set(scheduler=request.param):
            yield


def wait_on_early_rows(partition):
    """Delay every fourth partition, so that partitions finish out of order."""
    time.sleep(0.02 * (partition.x.iloc[0] % 40 == 0))
    return partition


def raise_at_row_150(error, partition):
    if (partition.x == 150).any():
        raise error
    return partition


@pytest.mark.usefixtures("scheduler")
@pytest.mark.filterwarnings("ignore:The prediction extrapolates")
def test_predictions_are_written_in_row_order(fit, tmp_path):
    frame = dd.from_pandas(NEW_DATA, 20)
    source = fr.subset(frame.map_partitions(wait_on_early_rows, meta=frame), "x >= 30")
    for suffix, read in READERS.items():
        fit.write_predictions(source, path := tmp_path / f"out{suffix}", beside=True)
        assert read(path).label.tolist() == NEW_DATA.label[30:].tolist()
        assert_close(read(path).fit, 1 + 2 * NEW_DATA.x[30:])


@pytest.mark.usefixtures("scheduler")
@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_failed_write_preserves_existing_file(fit, tmp_path, suffix):
    (path := tmp_path / f"out{suffix}").write_text("previous")
    frame = dd.from_pandas(NEW_DATA, 20)
    failing_frame = frame.map_partitions(
        lambda partition: raise_at_row_150(RuntimeError("lost"), partition), meta=frame
    )
    with pytest.raises(RuntimeError, match="lost"):
        fit.write_predictions(failing_frame, path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["previous"]


def test_interrupted_write_produces_no_output(fit, tmp_path, capsys):
    frame = dd.from_pandas(NEW_DATA, 20)
    failing_frame = frame.map_partitions(
        lambda partition: raise_at_row_150(KeyboardInterrupt(), partition), meta=frame
    )
    for path in (tmp_path / "out.csv", None):
        with dask.config.set(scheduler="sync"), pytest.raises(KeyboardInterrupt):
            fit.write_predictions(failing_frame, path)
    assert not list(tmp_path.iterdir())
    assert not capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:The prediction extrapolates")
def test_predictions_are_written_to_text_only_stdout(fit):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        fit.write_predictions(NEW_DATA)
    assert_close(pd.read_csv(io.StringIO(output.getvalue())).fit, 1 + 2 * NEW_DATA.x)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_full_disk_prints_error_and_exits_with_status_1():
    command = [sys.executable, "-m", "formulareg", "fit", "Sales ~ TV", "marketing"]
    with Path("/dev/full").open("w") as full_device:
        result = subprocess.run(
            command, stdout=full_device, stderr=subprocess.PIPE, text=True, check=False
        )
    assert result.returncode == 1
    assert result.stderr == "Cannot write the output: No space left on device.\n"
