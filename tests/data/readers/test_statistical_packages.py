"""Files of other statistics packages, and of other Arrow writers."""

import csv
import datetime
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyreadstat
import pytest
from pyarrow import parquet
from support import ROOT, assert_close

import formulareg as fr

SURVEY = pd.DataFrame(
    {
        "rating": [3.0, 1, 2, 9, 1],
        "age": [30.0, 41, 99, 25, 60],
        "town": ["Zürich", "", "Bern", "Bern", "Chur"],
        "day": [datetime.date(2024, 1, day) for day in range(1, 6)],
    }
)
R_DATA_DIRECTORY = ROOT / "tests/data/readers/r"


def test_spss_labels_are_levels_and_user_missing_values_are_missing(tmp_path):
    labels = {"rating": {1: "poor", 2: "fair", 3: "good", 9: "refused"}, "age": {60: "or older"}}
    missing_ranges = {"rating": [9], "age": [{"lo": 97, "hi": 99}]}
    path = tmp_path / "a.sav"
    pyreadstat.write_sav(SURVEY, path, variable_value_labels=labels, missing_ranges=missing_ranges)
    frame = fr.read(path)
    assert list(frame.rating.cat.categories) == ["poor", "fair", "good"]
    assert frame.rating.cat.codes.tolist() == [2, 0, 1, -1, 0]
    assert_close(frame.age, [30, 41, np.nan, 25, 60])
    assert frame.town.isna().tolist() == [False, True, False, False, False]
    assert frame.day[4] == pd.Timestamp("2024-01-05")
    assert list(fr.ols("age ~ rating", path).params.index) == ["Intercept", "rating[T.good]"]


@pytest.mark.parametrize(
    ("name", "writer"), [("a.por", "write_por"), ("a.XPT", "write_xport"), ("a.sav", "write_sav")]
)
def test_spss_and_sas_files_round_trip_and_raise_if_truncated(tmp_path, name, writer):
    getattr(pyreadstat, writer)(SURVEY[["rating", "age"]], path := tmp_path / name)
    assert_close(fr.read(path), SURVEY[["rating", "age"]])
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(fr.DataError, match=name):
        fr.read(path)


def test_r_data_frame_preserves_column_types():
    """The files are written by record.R."""
    frame = fr.read(R_DATA_DIRECTORY / "trial.rds")
    assert list(frame.index) == ["ann", "bo", "cy"]
    assert list(frame.dose.cat.categories) == ["low", "NA", "high"]
    assert frame.dose.cat.codes.tolist() == [2, 0, 1]
    assert frame.town.tolist()[:2] == ["Zürich", "None"]
    assert frame.day[:2].tolist() == [pd.Timestamp("2024-01-31"), pd.Timestamp("1960-02-01")]
    assert frame.time.iloc[0] == pd.Timestamp("2024-01-31 12:00", tz="Europe/Oslo")
    assert frame.iloc[2].isna().tolist() == [False, *[True] * 6]


def test_rdata_with_multiple_frames_requires_sheet():
    with pytest.raises(fr.DataError, match=r"'trial' and 'line'.*sheet="):
        fr.read(R_DATA_DIRECTORY / "workspace.RData")
    assert_close(
        fr.ols("y ~ x", fr.scan(R_DATA_DIRECTORY / "workspace.RData", sheet="line")).params, [1, 2]
    )
    with pytest.raises(fr.DataError, match="Did you mean 'line'"):
        fr.read(R_DATA_DIRECTORY / "workspace.RData", sheet="lines")


@pytest.mark.parametrize(("module", "name"), [("pyreadstat", "a.sav"), ("rdata", "a.rds")])
def test_missing_reader_dependency_error_names_extra(tmp_path, monkeypatch, module, name):
    monkeypatch.setitem(sys.modules, module, None)
    (tmp_path / name).touch()
    with pytest.raises(fr.FormulaRegError, match="'formats' extra"):
        fr.read(tmp_path / name)


def test_unknown_binary_format_raises_data_error(write):
    with pytest.raises(fr.DataError, match="binary file"):
        fr.read(write(b"MATLAB 5.0" + bytes(range(256)) * 4, "a.mat"))


def test_polars_arrow_file_preserves_strings_and_categories(tmp_path):
    levels = ["low", "high", None, "mid"]
    schema = {
        "text": pl.String,
        "category": pl.Categorical,
        "enum": pl.Enum(["low", "mid", "high"]),
    }
    pl.DataFrame(dict.fromkeys(schema, levels), schema).write_ipc(path := tmp_path / "a.arrow")
    assert fr.read(path, missing=["low"]).isna().sum().tolist() == [2, 2, 2]
    assert list(fr.read(path).enum.cat.categories) == ["low", "mid", "high"]
    assert fr.read(path).category.dropna().tolist() == ["low", "high", "mid"]


def test_int96_timestamps_do_not_overflow(tmp_path):
    table = pa.table({"t": [datetime.datetime(9999, 12, 31)]})
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    parquet.write_table(table, path := tmp_path / "a.parquet", **options)
    assert fr.read(path).t[0] == pd.Timestamp("9999-12-31")


def test_null_dictionary_entries_and_masked_values_are_missing():
    g = pa.array(["a", None, "b", "a", "b", "b"]).dictionary_encode(null_encoding="encode")
    y = [1, 100, 5, 3, 7, 100]
    weights = np.ma.array(np.ones(6), mask=[0, 0, 0, 0, 0, 1])
    assert_close(fr.ols("y ~ g", pa.table({"y": y, "g": g}), weights=weights).params, [2, 4])
    assert_close(fr.ols("y ~ 1", {"y": np.ma.masked_equal(y, 100)}).params, [4])


def test_polars_column_name_is_not_treated_as_regex():
    query = pl.LazyFrame({"y": [1, 3, 5], "^a$": [0, 1, 2], "a": [5, 5, 4]})
    assert_close(fr.ols("y ~ `^a$`", query).params, [1, 2])


def test_read_preserves_csv_field_size_limit(write):
    original_limit = csv.field_size_limit(1000)
    try:
        assert len(fr.read(write("a,b\n1," + "x" * 200_000 + "\n")).b[0]) == 200_000
        assert csv.field_size_limit() == 1000
    finally:
        csv.field_size_limit(original_limit)


@pytest.mark.parametrize("frame_class", [pd.DataFrame, pl.DataFrame])
def test_transform_returns_input_frame_class(frame_class):
    frame = frame_class({"x": [1, 2, 4], "g": ["a", "b", "a"]})
    result = fr.transform(frame, {"z": "x * 2", "x": "z + 1"})
    assert type(result) is frame_class
    assert [list(result[name]) for name in result.columns] == [[3, 5, 9], list("aba"), [2, 4, 8]]
    assert list(frame["x"]) == [1, 2, 4]


def test_transform_accepts_column_named_self():
    assert fr.transform(pd.DataFrame({"x": [1, 2]}), {"self": "x * 2"})["self"].tolist() == [2, 4]
