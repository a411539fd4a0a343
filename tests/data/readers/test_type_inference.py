"""Tests of column type inference and of parsing numbers, dates, labels and missing values.

The oracle is the data that was written to the file, or a literal expected value for each cell.
"""

import numpy as np
import pandas as pd
import pytest
from support import assert_close

import formulareg as fr


@pytest.mark.parametrize(
    "date_format",
    [
        "%Y-%m-%d",
        "%Y/%m/%d %H:%M",
        "%d/%m/%Y",
        "%m/%d/%y",
        "%d.%m.%Y",
        "%d %b %Y",
        "%B %d, %Y",
        "%d-%b-%y",
    ],
)
def test_date_formats_are_detected(write, date_format):
    dates = pd.to_datetime(["2024-01-02", "2024-02-13", "2023-12-01"])
    path = write(pd.DataFrame({"y": 1, "d": dates.strftime(date_format)}).to_csv(index=False))
    assert fr.read(path).d.tolist() == dates.tolist()


@pytest.mark.parametrize("first_id", [2**62, 10**19, 10**24])
def test_large_integer_ids_remain_distinct(write, first_id):
    path = write("y,id\n" + "".join(f"{i},{first_id + i % 2}\n" for i in range(6)) + "9,\n")
    fit = fr.ols("y ~ C(id)", path)
    assert fit.params.index[1] == f"C(id)[T.{first_id + 1}]"


def test_quoted_na_and_json_strings_are_text(write):
    assert fr.read(write('g,y\n"NA",1\nNA,2\nEU,"NA"\n')).isna().sum().tolist() == [1, 1]
    path = write(
        '{"v": "1.10", "y": 1.10}\n{"v": "1.1", "y": null}\n{"v": "NA", "y": 2}', "a.jsonl"
    )
    assert fr.read(path).v.tolist() == ["1.10", "1.1", "NA"]
    assert_close(fr.read(path).y, [1.1, np.nan, 2])


@pytest.mark.parametrize("cell", ["-99", "-99.0", '"-99,0"', " -99"])
def test_missing_values_match_by_value(write, cell):
    frame = fr.read(write(f"x,y\n1.5,1\n{cell},2\n"), missing=[-99])
    assert frame.x.isna().tolist() == [False, True]


def test_missing_option_applies_to_typed_formats(tmp_path):
    frame = pd.DataFrame(
        {"x": [1, -99], "u": np.float32([-9.9, 1]), "g": ["a", "none"], "k": [1, -99]}
    )
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_stata(tmp_path / "a.dta", write_index=False, value_labels={"k": {1: "yes"}})
    for name in ("a.parquet", "a.dta"):
        actual = fr.read(tmp_path / name, missing=[-99, -9.9, "none"])
        assert actual.isna().sum().tolist() == [1] * 4
    with pytest.raises(fr.SettingError, match="delimiter=';' does not apply"):
        fr.read(tmp_path / "a.parquet", delimiter=";")


def test_stata_value_labels_apply_per_column(tmp_path):
    labels = {"g": {1: "low", 2: "high"}, "other": {1: "same", 2: "same"}}
    pd.DataFrame({"g": [2, 1], "other": [1, 2]}).to_stata(tmp_path / "a.dta", value_labels=labels)
    frame = fr.read(tmp_path / "a.dta")
    assert frame.g.cat.categories.tolist() == ["low", "high"]
    assert frame.other.tolist() == ["same (1)", "same (2)"]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("2024-01-31 12:00 GMT+0200", "2024-01-31 10:00"),
        ("Wed Jan 31 2024 12:00:00 GMT-0330 (Newfoundland)", "2024-01-31 15:30"),
        ("2024-01-31T12:00:01.5Z", "2024-01-31 12:00:01.5"),
        ("1/31/2024 12:05 AM", "2024-01-31 00:05"),
        ("Jan 5, 70", "1970-01-05"),
        ("5-Jan-70", "1970-01-05"),
        ("05JAN2068", "2068-01-05"),
        ("March 2nd, 1999", "1999-03-02"),
        ("2024-01-31 24:00", "2024-02-01"),
        ("Sept. 3rd, 2024", "2024-09-03"),
        ("21st August 2024", "2024-08-21"),
        ("Monday, January 1, 2024 1:05:03 pm", "2024-01-01 13:05:03"),
        ("31. 1. 2024", "2024-01-31"),
        ("1500/1/3", "1500-01-03"),
    ],
)
def test_timestamp_formats_are_parsed(write, cell, expected):
    assert fr.read(write(f'y,t\n1,"{cell}"\n')).t[0] == pd.Timestamp(expected)


def test_decimal_separator_is_inferred_from_workbook_text_cells(tmp_path):
    frame = pd.DataFrame({"y": [1.5, 2.25], "x": ["2,5", "3,25"], "n": ["1.234", "2.000"]})
    frame.to_excel(tmp_path / "a.xlsx", index=False)
    assert_close(fr.read(tmp_path / "a.xlsx"), [[1.5, 2.5, 1234], [2.25, 3.25, 2000]])


def test_integers_and_booleans_with_missing_values_use_nullable_dtypes(write):
    frame = fr.read(write("y,k,b\n1.5,1,true\n2.5,,\n"))
    assert list(map(str, frame.dtypes)) == ["float64", "Int64", "boolean"]
