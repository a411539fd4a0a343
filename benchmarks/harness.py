"""Timing, result comparison, reporting and simulated data shared by the benchmarks."""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

MARKETING_FORMULA = "Sales ~ TV*Radio + I(TV**2) + I(TV**3) + C(Ethnicity)"
NAME_FILTER = ""
FAILED_BENCHMARKS = []


def make_marketing_data(row_count, level_count=3, seed=0):
    """Return simulated data for `MARKETING_FORMULA`, with `level_count` levels of `Ethnicity`."""
    rng = np.random.default_rng(seed)
    tv = rng.uniform(0, 300, row_count)
    radio = rng.uniform(0, 50, row_count)
    codes = rng.integers(0, level_count, row_count)
    sales = (
        3
        + 0.05 * tv
        - 1e-4 * tv**2
        + 1e-3 * tv * radio
        + np.sin(codes)
        + rng.normal(size=row_count)
    )
    level_names = pd.Series([f"level {code:06d}" for code in range(level_count)])
    return pd.DataFrame(
        {"Sales": sales, "TV": tv, "Radio": radio, "Ethnicity": level_names.take(codes).array}
    )


def make_linear_data(row_count, column_count, seed=0):
    """Return equicorrelated predictors `x0`, `x1`, ... and a `y` that is linear in the first 20."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, column_count)) + 0.5 * rng.normal(size=(row_count, 1))
    y = x[:, :20] @ rng.normal(size=min(column_count, 20)) + 2 * rng.normal(size=row_count)
    return pd.DataFrame(x).add_prefix("x").assign(y=y)


def time_call(function, budget_seconds=1.5):
    """Return the minimum duration of `function()` in seconds, and its last result.

    Calls repeat until they total `budget_seconds`. There are at least two, unless the first takes
    6 seconds or more.
    """
    durations = []
    while (
        not durations
        or sum(durations) < budget_seconds
        or (len(durations) < 2 and durations[0] < 6)
    ):
        start = time.perf_counter()
        result = function()
        durations.append(time.perf_counter() - start)
    return min(durations), result


def is_selected(name):
    """Return whether the benchmark `name` contains the text of the `--only` option."""
    return NAME_FILTER in name


def get_pyfixest_estimates(fit):
    """Return the coefficients and standard errors of a pyfixest `fit`."""
    return fit.coef(), fit.se()


def run_benchmark(
    name,
    subject,
    peer_name,
    peer,
    target_speedup=1.0,
    rtol=1e-6,
    peer_time_multiplier=1.0,
    results_match=None,
):
    """Time `subject` and `peer`, assert that their results agree, and print a table row.

    Do nothing if `name` is not selected.

    Parameters
    ----------
    name, peer_name : str
        Labels of the workload and of the peer.
    subject : callable
        The formulareg workload.
    peer : callable
        The peer's workload.
    target_speedup : float
        Minimum ratio of the peer's duration to that of `subject`.
    rtol : float or None
        Relative tolerance between the flattened results, or None to skip the comparison.
        Values of `subject` beyond the length of the peer's result are ignored.
    peer_time_multiplier : float
        Factor that extrapolates the peer's duration when it runs a smaller workload.
    results_match : callable, optional
        Predicate of (actual, expected) that replaces the comparison by `rtol`.
    """
    if not is_selected(name):
        return
    formulareg_seconds, formulareg_result = time_call(subject)
    peer_seconds, peer_result = time_call(peer)
    if results_match is not None:
        assert results_match(formulareg_result, peer_result), name
    elif rtol is not None:
        actual, expected = (
            np.asarray(result, float).ravel() for result in (formulareg_result, peer_result)
        )
        atol = rtol * 1e-3 * np.abs(expected).max()
        np.testing.assert_allclose(actual[: len(expected)], expected, rtol, atol, err_msg=name)
    report_timing(
        name, formulareg_seconds, peer_name, peer_seconds * peer_time_multiplier, target_speedup
    )


def run_scaling_benchmark(name, large_workload, small_workload, max_ratio):
    """Time `large_workload`, which may take up to `max_ratio` times as long as `small_workload`."""
    if is_selected(name):
        report_duration(
            name, time_call(large_workload)[0], max_ratio * time_call(small_workload)[0]
        )


def report_timing(name, formulareg_seconds, peer_name, peer_seconds, target_speedup):
    """Print a table row, and add `name` to `FAILED_BENCHMARKS` below `target_speedup`."""
    speedup = peer_seconds / formulareg_seconds
    if speedup < target_speedup:
        FAILED_BENCHMARKS.append(name)
    print_row(
        name,
        _format_duration(formulareg_seconds),
        peer_name,
        _format_duration(peer_seconds),
        f"{speedup:,.{2 if speedup < 2 else 1 if speedup < 100 else 0}f}x",
    )


def report_duration(name, seconds, limit_seconds=np.inf):
    """Print a row without a peer, and add `name` to `FAILED_BENCHMARKS` above `limit_seconds`."""
    if seconds > limit_seconds:
        FAILED_BENCHMARKS.append(name)
    print_row(name, _format_duration(seconds))


def report_memory(name, peak_bytes, limit_bytes):
    """Print a row without a peer, and add `name` to `FAILED_BENCHMARKS` above `limit_bytes`."""
    if peak_bytes > limit_bytes:
        FAILED_BENCHMARKS.append(name)
    print_row(f"peak memory of {name}", f"{peak_bytes / 1e6:,.0f} MB")


def print_row(name, value, peer_name="", peer_value="", ratio=""):
    """Print one row of the Markdown table."""
    print(f"| {name} | {value} | {peer_name} | {peer_value} | {ratio} |", flush=True)


def _format_duration(seconds):
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def run_command(*command, **options):
    """Run `command` and return its standard output. Raise `CalledProcessError` if it fails."""
    return subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=True, **options
    ).stdout


def measure_peak_memory(fit_code):
    """Return the peak resident bytes of a new process that runs `fit_code` and its summary.

    Linux only: the value is `VmHWM` in /proc/self/status.
    """
    code = (
        f"import formulareg as fr; str({fit_code}.summary()); "
        "print(open('/proc/self/status').read())"
    )
    return 1024 * int(run_command(sys.executable, "-c", code).split("VmHWM:")[1].split()[0])


def time_r_call(data, setup_code, fit_code, result_code):
    """Return (minimum seconds, result array) of an R call, or None if Rscript is not installed.

    `data` must be numeric, and becomes the data frame `d`. `setup_code` runs once, untimed.
    `fit_code` is timed and assigned to `fit`, from which `result_code` extracts the numbers.
    """
    if not shutil.which("Rscript"):
        return None
    with tempfile.TemporaryDirectory() as directory:
        data.to_numpy(float).T.tofile(path := Path(directory, "data.bin"))
        script = f"""
        d <- as.data.frame(matrix(readBin('{path}', 'double', {data.size}), {len(data)}))
        names(d) <- strsplit(readLines('stdin'), ' ')[[1]]; {setup_code}
        times <- c()
        while (length(times) < 2 || sum(times) < 1.5) {{
            start <- Sys.time(); fit <- {fit_code}
            times <- c(times, as.numeric(Sys.time()) - as.numeric(start))
        }}
        cat(format(c(min(times), {result_code}), digits = 17))
        """
        process = subprocess.run(
            ["Rscript", "-e", script],
            input=" ".join(data) + "\n",
            capture_output=True,
            text=True,
            check=True,
        )
    seconds, *values = map(float, process.stdout.split())
    return seconds, np.array(values)
