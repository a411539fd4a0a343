"""Tests that a table gives the same model from every source type and file format.

The oracle is formulareg's own fit of the in-memory table or of a single CSV file. The remaining
tests use literal expected values, or statsmodels for chunked string encoding. A result must raise
`DataError` if it rereads data that has changed since the fit.
"""

import re
import warnings

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest
import statsmodels.formula.api as smf
from support import RANDOM_MODEL_COUNT, assert_close, make_regression_data

import formulareg as fr
from formulareg.data import conversion, loading
from formulareg.data.readers import columnar, text
from formulareg.data.sources import files, queries

TABLE_COUNT = RANDOM_MODEL_COUNT // 100
WRITERS = {
    "csv": lambda rows, path: rows.to_csv(path, index=False),
    "tsv.gz": lambda rows, path: rows.to_csv(path, index=False, sep="\t"),
    "xlsx": lambda rows, path: rows.to_excel(path, index=False),
    "parquet": lambda rows, path: rows.to_parquet(path, index=False, row_group_size=11),
    "feather": lambda rows, path: rows.reset_index(drop=True).to_feather(path, chunksize=7),
    "jsonl": lambda rows, path: rows.to_json(path, orient="records", lines=True, date_format="iso"),
}


@pytest.fixture
def tiny_blocks(monkeypatch):
    """Reduce the readers' block and batch sizes so that a small table spans several batches."""
    monkeypatch.setattr(text, "TEXT_BLOCK_SIZE", 500)
    monkeypatch.setattr(text, "_TAIL_CHARS", 300)
    monkeypatch.setattr(columnar, "compute_batch_size", lambda columns: 9)


def make_random_table(rng, as_text):
    """Return a random DataFrame of 40 to 69 rows with columns of many types.

    The value that determines the type or format of `x`, `code` and `day` first occurs in the last
    eight rows, so inference from the first batch is insufficient. If `as_text` is true, `x`, `day`
    and `moment` are strings for a text reader to parse, and `x` has non-numeric cells with
    probability 0.25. Otherwise `moment` has a time zone and `g` is categorical.
    """
    row_count = int(rng.integers(40, 70))
    late_row_index = int(rng.integers(row_count - 8, row_count))
    days = pd.Series(
        pd.to_datetime(
            {
                "year": 2024,
                "month": rng.integers(1, 13, row_count),
                "day": rng.integers(1, 13, row_count),
            }
        )
    )
    days[late_row_index] = pd.Timestamp("2024-02-25")
    codes = [f"{code:03d}" for code in rng.integers(1, 5, row_count)]
    table = pd.DataFrame(
        {
            "y": rng.normal(size=row_count).round(4),
            "x": np.where(
                np.arange(row_count) < late_row_index, rng.integers(0, 9, row_count), 2.5
            ),
            "gappy": np.where(
                np.arange(row_count) < rng.integers(15), np.nan, rng.normal(size=row_count).round(2)
            ),
            "code": np.where(
                np.arange(row_count) == late_row_index, rng.choice(["A12", "7"]), codes
            ),
            "day": days,
            "moment": days + pd.to_timedelta(rng.integers(0, 24, row_count), "h"),
            "flag": rng.uniform(size=row_count) < 0.5,
            "empty": None,
            "g": rng.choice(["north, upper", "café", "None"], row_count),
            "store": np.sort(
                rng.choice(*[[["007", "010"], [2, 10, 1], [0.25, 1.5]][rng.integers(3)], row_count])
            ),
        }
    )
    if not as_text:
        return table.assign(
            moment=table.moment.dt.tz_localize("Asia/Tokyo"),
            g=pd.Categorical(table.g, ["north, upper", "None", "café"]),
        )
    table["day"] = days.dt.strftime(["%d/%m/%Y", "%m/%d/%y"][rng.integers(2)])
    table["moment"] = table.moment.dt.strftime("%Y-%m-%d %H:%M+09:00")
    table["x"] = table.x.map("{:g}".format)
    if rng.uniform() < 0.25:
        table.loc[slice(0, 9) if rng.uniform() < 0.5 else late_row_index, "x"] = "unknown"
    return table


def compute_fit_outcome(formula, data):
    """Fit OLS and return `(labels, notes, values)`, for comparison across sources.

    `labels` are the coefficient names, `notes` omits the delimiter note, and `values` is the
    coefficients followed by the predictions for `data`. On `FormulaRegError`, return
    `(message, [], [])`, with the source-specific location and layout hint removed from `message`.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            fit = fr.ols(formula, data)
            notes = [note for note in fit.notes if "separated by" not in note]
            return list(fit.params.index), notes, np.r_[fit.params, fit.predict(data)]
    except fr.FormulaRegError as error:
        pattern = r" in (line|row) \d+ of \S+| If (the table ends|it starts).*"
        return re.sub(pattern, "", str(error)), [], []


def iter_source_groups(table, directory, file_format):
    """Write `table` under `directory` in `file_format`, and yield two tuples of data sources.

    The first tuple reads a single file and a directory of 25-row files. The second reads a
    directory that is Hive-partitioned by `store`. Each has in-memory and streaming sources.
    """
    write = WRITERS[file_format]
    single_file = directory / f"whole.{file_format}"
    parts_directory = directory / f"parts-{file_format}"
    hive_directory = directory / f"keyed-{file_format}"
    write(table, single_file)
    parts_directory.mkdir()
    # Numbering from 9 makes the numeric order of the file names differ from lexicographic order.
    for file_number, start in enumerate(range(0, len(table), 25), 9):
        write(table[start : start + 25], parts_directory / f"{file_number}.{file_format}")
    for store, rows in table.groupby("store"):
        (hive_directory / f"store={store}").mkdir(parents=True)
        write(rows.drop(columns="store"), hive_directory / f"store={store}" / f"0.{file_format}")
    yield (
        fr.read(single_file),
        fr.read(parts_directory),
        parts_directory,
        files.FileSource([files.FilePartition(single_file, fr.scan(parts_directory)._options)]),
    )
    yield (
        fr.read(hive_directory),
        hive_directory,
        f"{hive_directory}/*/*.{file_format}",
        loading.open_source(str(hive_directory), {}, use_dask=True),
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(TABLE_COUNT))
def test_every_source_type_gives_same_fit_or_error(seed, tmp_path, tiny_blocks, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(files, "MAX_CACHE_BYTES", rng.choice([0, 1500, 10**6]))
    table = make_random_table(rng, as_text := seed % 2 == 0)
    formula = "y ~ . - moment + I(moment >= '2024-06-01') + C(store)"
    if as_text:
        WRITERS["csv"](table, tmp_path / "clean.csv")
    expected = compute_fit_outcome(formula, tmp_path / "clean.csv" if as_text else table)
    for file_format in ("csv", "tsv.gz", "xlsx") if as_text else ("parquet", "feather"):
        for is_partitioned, sources in enumerate(iter_source_groups(table, tmp_path, file_format)):
            for data in sources:
                labels, notes, values = compute_fit_outcome(formula, data)
                assert labels == expected[0]
                assert [
                    note
                    for note in notes
                    if as_text or not is_partitioned or "In store" not in note
                ] == expected[1]
                assert_close(values, expected[2], 1e-7, 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(TABLE_COUNT))
def test_every_file_format_matches_in_memory_fit(seed, tmp_path, tiny_blocks):
    table = make_random_table(np.random.default_rng(seed), False).astype({"g": str})
    table["moment"] = table.moment.dt.tz_localize(None)
    expected = compute_fit_outcome("y ~ .", table)
    for file_format in WRITERS:
        for data in (
            data for sources in iter_source_groups(table, tmp_path, file_format) for data in sources
        ):
            labels, _, values = compute_fit_outcome("y ~ .", data)
            assert labels == expected[0]
            assert_close(values, expected[2], 1e-6, 1e-6)


@pytest.mark.filterwarnings("ignore:The prediction extrapolates")
def test_empty_rows_are_skipped_for_file_directory_and_glob(tmp_path, tiny_blocks):
    rows = "1,2\n,\n2,\n\n , \nNA,NA\n4,5\n" * 30
    (tmp_path / "a.csv").write_text("x,y\n" + rows)
    fit = fr.ols("y ~ x", {"x": [0, 1], "y": [0, 1]})
    for data in (tmp_path / "a.csv", tmp_path, tmp_path / "*.csv"):
        assert_close(fit.predict(data), [1, 2, np.nan, 4] * 30, atol=1e-12)
        assert fr.ols("y ~ x", data).notes[0] == "Skipped 90 rows with no values."


@pytest.mark.parametrize(
    "first_values", [[1, 2], [None, None], pd.array([None, None], "str"), [True, False]]
)
def test_column_types_are_promoted_across_files(tmp_path, first_values):
    pd.DataFrame({"x": first_values, "y": [1.0, 3]}).to_parquet(tmp_path / "a.parquet")
    pd.DataFrame({"x": [2.5, 4.5, 5], "y": [2.0, 7, 5]}).to_parquet(tmp_path / "b.parquet")
    (tmp_path / "README.txt").write_text("About these files")
    for load in (fr.read, fr.scan):
        if first_values[0] is True:
            with pytest.raises(fr.DataError, match=r"numbers in .*b\.parquet"):
                fr.ols("y ~ x", load(tmp_path))
        else:
            combined_data = {
                "x": [*map(float, pd.Series(first_values).fillna(np.nan)), 2.5, 4.5, 5],
                "y": [1, 3, 2, 7, 5],
            }
            assert_close(
                fr.ols("y ~ x", load(tmp_path)).params, fr.ols("y ~ x", combined_data).params
            )
    if first_values[0] is True:
        with pytest.raises(fr.DataError, match=r"b\.parquet"):
            fr.ols("y ~ x", pyarrow.dataset.dataset(sorted(tmp_path.glob("*.parquet"))))


def test_parquet_arrow_and_json_variants_match_in_memory_fit(data, tmp_path):
    data = data[["y", "x", "h"]].sort_values("h", ignore_index=True)
    pl.from_pandas(data).write_parquet(tmp_path / "polars", partition_by="h")
    data.to_parquet(tmp_path / "df.parquet.gzip", compression="gzip")
    with pa.ipc.new_stream(tmp_path / "stream.arrow", (table := pa.table(data)).schema) as stream:
        stream.write(table)
    data.to_json(tmp_path / "records.json", orient="records", indent=2, double_precision=15)
    data.to_json(tmp_path / "columns.json", indent=2, double_precision=15)
    for path in tmp_path.iterdir():
        assert_close(fr.ols("y ~ .", path).params, fr.ols("y ~ .", data).params)


@pytest.mark.parametrize("index_type", ["none", "named", "text", "shifted", "two"])
def test_parquet_preserves_pandas_index_and_dtypes(tmp_path, tiny_blocks, index_type):
    frame = make_regression_data(40)[["y", "x", "firm"]].assign(
        k=pd.Categorical(np.arange(40) % 3), month=pd.period_range("2020-01", periods=40, freq="M")
    )
    frame = {
        "none": frame,
        "named": frame.set_index("firm"),
        "text": frame.set_axis([f"r{row}" for row in range(40)]),
        "shifted": frame.set_axis(pd.RangeIndex(100, 180, 2)),
        "two": frame.set_index(["firm", "k"]),
    }[index_type]
    frame.to_parquet(path := tmp_path / "a.parquet")
    for formula in ("y ~ .", "y ~ x + firm"):
        for data in (path, tmp_path, fr.read(tmp_path)):
            pd.testing.assert_series_equal(
                fr.ols(formula, data).params, fr.ols(formula, frame).params
            )
            pd.testing.assert_series_equal(
                fr.ols(formula, data).resid, fr.ols(formula, frame).resid, check_index_type=False
            )


def test_polars_dtypes_give_same_levels_for_every_source_type(tmp_path):
    frame = pl.DataFrame({"y": [1.0, 2, 4, 3, 7], "g": list("cabca")})
    frame = frame.with_columns(
        pl.col("g").cast(pl.Categorical), e=pl.col("g").cast(pl.Enum(list("bca")))
    )
    frame.write_parquet(path := tmp_path / "a.parquet")
    int128_frame = frame.with_columns(id=pl.lit(5, pl.Int128))
    for data in (int128_frame, int128_frame.lazy(), path, tmp_path, pl.scan_parquet(path)):
        assert list(fr.ols("y ~ g", data).params.index[1:]) == ["g[T.b]", "g[T.c]"]
        assert list(fr.ols("y ~ e", data).params.index[1:]) == ["e[T.c]", "e[T.a]"]
    with pytest.raises(fr.DataError, match=r"absent\.parquet"):
        fr.ols("y ~ g", pl.scan_parquet(tmp_path / "absent.parquet"))


def test_big_endian_columns_match_native_byte_order(small):
    big_endian_data = small.astype({"x": ">i4", "y": ">f8", "z": ">i8"})
    assert_close(
        fr.ols("y ~ x + C(z > 2)", big_endian_data, cluster="z").bse,
        fr.ols("y ~ x + C(z > 2)", small, cluster="z").bse,
    )


def test_date_literal_uses_column_time_zone(tmp_path):
    timestamps = pd.to_datetime(["2024-01-30 23:00", "2024-01-31 01:00", "2024-01-31 12:00"])
    frame = pd.DataFrame({"t": timestamps.tz_localize("Asia/Tokyo"), "y": [1, 4, 6]})
    frame.to_csv(tmp_path / "a.csv", index=False)
    for data in (frame, tmp_path, fr.read(tmp_path)):
        fit = fr.ols('y ~ I(t >= "2024-01-31")', data)
        for new_data in (frame, frame.assign(t=frame.t.dt.tz_convert("UTC")), {"t": timestamps}):
            assert_close(fit.predict(new_data), [1, 5, 5])


@pytest.mark.parametrize("reader", [pl.scan_parquet, dd.read_parquet, pyarrow.dataset.dataset, str])
@pytest.mark.parametrize(
    "modify_data", [lambda d: d.assign(y=-d.y), lambda d: d[::-1], lambda d: d.assign(g=d.h)]
)
def test_file_rewritten_after_fit_raises(data, tmp_path, reader, modify_data, monkeypatch):
    monkeypatch.setattr(queries, "MAX_CACHE_BYTES", 0)
    data.to_parquet(path := tmp_path / "a.parquet", index=False)
    fit = fr.ols("y ~ x + g", reader(f"{tmp_path}/*.parquet" if reader is str else str(path)))
    modify_data(data).to_parquet(path, index=False)
    for operation in (lambda: fit.resid, fit.summary, fit.predict, fit.plot):
        with pytest.raises(fr.DataError):
            operation()


def test_query_with_unstable_row_order_raises_unless_cached(monkeypatch):
    query = (
        pl.from_pandas(make_regression_data(3000, 500))
        .lazy()
        .group_by("g")
        .agg(pl.col("x", "y").mean())
    )
    fit = fr.ols("y ~ x", query)
    assert_close(fit.predict(), fit.fittedvalues)
    monkeypatch.setattr(queries, "MAX_CACHE_BYTES", 0)
    shuffled = query.select(pl.all().gather(pl.int_range(pl.len()).shuffle()))
    with pytest.raises(fr.DataError, match="order of its rows is not stable"):
        fr.ols("y ~ x", shuffled).summary()


@pytest.mark.parametrize(
    "make_frame", [lambda x: pd.DataFrame(x, copy=False), pl.DataFrame, pa.table]
)
def test_array_mutated_after_fit_raises(make_frame):
    columns = {"x": np.arange(9.0), "y": np.cos(np.arange(9.0))}
    fit = fr.ols("y ~ x", make_frame(columns))
    columns["x"][[2, 5]] = 5, 2
    for operation in (lambda: fit.resid, fit.predict, fit.plot, lambda: fit.slopes("x")):
        with pytest.raises(fr.DataError, match="has changed"):
            operation()


@pytest.mark.parametrize("string_type", [pa.string(), pa.large_string(), pa.string_view()])
def test_chunked_string_encoding_gives_same_levels(data, monkeypatch, string_type):
    data = data.sort_values("g").assign(g=lambda rows: rows.g.mask(np.arange(300) < 50))
    expected = smf.ols("y ~ x + g", data).fit().params
    monkeypatch.setattr(conversion, "_ENCODING_CHUNK_SIZE", 40)
    table = pa.table({"y": data.y, "x": data.x, "g": pa.array(data.g).cast(string_type)})
    assert_close(fr.ols("y ~ x + g", table).params[expected.index], expected)
