"""Tests of reading files: CSV dialects, text layouts, file formats, options and error messages.

The oracle is the table that was written, or its least-squares coefficients: from
`np.linalg.lstsq` for `CLEAN_DATA`, and as constants for the other tables and the ISLR Auto data.
A fuzz test checks that corrupted text is either read or raises `DataError`.
"""

import bz2
import datetime
import gzip
import zipfile
from contextlib import suppress

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import RANDOM_MODEL_COUNT, assert_close, get_shared_data_path, run_cli

import formulareg as fr
from formulareg.data.readers import text

CLEAN_DATA = pd.DataFrame(
    {
        "y": [1234.5, -20.25, 3000.0, 14.75, 5.5, 6100.125],
        "x": [1, 2, 3, 5, 8, 13],
        "g": ["café", "None", "café", "thé", "None", "thé"],
    }
)
CLEAN_CSV = CLEAN_DATA.to_csv(index=False)
# The fuzz test inserts these tokens into a file; an empty token deletes one character.
FUZZ_TOKENS = [
    *'\n\r\t ,;|"#.-%$e09é\0',
    "",
    "",
    "NA",
    "Total",
    "1/2/24",
    "9" * 45,
    "1e999",
    "true",
]


def make_formatted_csv(format_value, **options):
    """Return `CLEAN_DATA` as CSV text, with `format_value` applied to each value of `y`."""
    return CLEAN_DATA.assign(y=CLEAN_DATA.y.map(format_value)).to_csv(index=False, **options)


CSV_VARIANTS = {
    "semicolons": CLEAN_DATA.to_csv(index=False, sep=";", decimal=","),
    "tabs": CLEAN_DATA.to_csv(index=False, sep="\t"),
    "bom": CLEAN_CSV.encode("utf-8-sig"),
    "utf-16": CLEAN_CSV.encode("utf-16"),
    "windows": CLEAN_CSV.replace("\n", "\r\n").encode("cp1252"),
    "two spellings of é": CLEAN_CSV.replace("é", "e\u0301", 1),
    "old mac": CLEAN_CSV.replace("\n", "\r"),
    "title": "Sales, by region\n\n" + CLEAN_CSV,
    "padded title": "Sales,,\n,,\n" + CLEAN_CSV,
    "sep line": "sep=;\n" + CLEAN_DATA.to_csv(index=False, sep=";"),
    "empty rows": CLEAN_CSV.replace("\n", "\n\n,,\n", 2) + "  \n",
    "spaces": CLEAN_CSV.replace(",", " , "),
    "index": CLEAN_DATA.to_csv(),
    "trailing commas": CLEAN_CSV.replace("\n", ",\n"),
    "totals and a rule": CLEAN_CSV + "Total,32,\n,,\n-,,\n",
    "totals": CLEAN_CSV + "Total,32,\n",
    "thousands": make_formatted_csv("{:,.3f}".format),
    "dollars": make_formatted_csv(lambda y: f"${y:,}" if y > 0 else f"(${-y})"),
    "euros": make_formatted_csv(lambda y: f"{y:_} €".replace(".", ",").replace("_", "."), sep=";"),
    "thin spaces": make_formatted_csv(
        lambda y: f"{y:_}".replace("_", "\u202f").replace("-", "\u2212")
    ),
    "percent": make_formatted_csv(lambda y: f"{100 * y}%"),
}


@pytest.mark.parametrize("content", CSV_VARIANTS.values(), ids=CSV_VARIANTS)
def test_csv_variant_gives_same_fit_as_clean_data(write, content):
    fit = fr.ols("y ~ .", write(content))
    assert list(fit.params.index) == ["Intercept", "x", "g[T.café]", "g[T.thé]"]
    x = np.c_[np.ones(6), CLEAN_DATA.x, CLEAN_DATA.g == "café", CLEAN_DATA.g == "thé"]
    assert_close(fit.params, np.linalg.lstsq(x, CLEAN_DATA.y)[0])


def test_formats_round_trip_and_truncated_files_raise(tmp_path):
    writers = {
        "a.parquet": CLEAN_DATA.to_parquet,
        "a.feather": CLEAN_DATA.to_feather,
        "a.dta": lambda path: CLEAN_DATA.to_stata(path, write_index=False, version=118),
        "a.jsonl": lambda path: CLEAN_DATA.to_json(path, orient="records", lines=True),
        "a.xlsx": lambda path: CLEAN_DATA.to_excel(path, index=False, startrow=2, startcol=1),
        "a.csv.gz": lambda path: path.write_bytes(gzip.compress(CLEAN_CSV.encode())),
        "a.tsv.bz2": lambda path: path.write_bytes(
            bz2.compress(CLEAN_CSV.replace(",", "\t").encode())
        ),
        "a.csv.zip": lambda path: zipfile.ZipFile(path, "w").writestr("a.csv", CLEAN_CSV),
    }
    for name, writer in writers.items():
        writer(tmp_path / name)
        pd.testing.assert_frame_equal(fr.read(tmp_path / name), CLEAN_DATA, check_dtype=False)
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-30])
        # The last 30 bytes of a Stata file are closing tags, so no data is lost.
        if name != "a.dta":
            with pytest.raises(fr.DataError, match=name):
                fr.read(tmp_path / name)


def test_sheet_is_selected_by_name_and_defaults_to_first(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "book.xlsx") as workbook:
        CLEAN_DATA.to_excel(workbook, sheet_name="first", index=False)
        CLEAN_DATA[:2].to_excel(workbook, sheet_name="second", index=False)
    assert len(fr.read(path, sheet="second")) == 2
    assert "Read the sheet 'first'" in fr.ols("y ~ x", path).notes[0]
    with pytest.raises(fr.DataError, match="Did you mean 'second'"):
        fr.read(path, sheet="secnd")


def test_missing_value_markers_are_reported_in_notes(write):
    markers = ["?", "NA", "N/A", "#N/A", ".", "-", ""]
    fit = fr.ols("y ~ x", write(CLEAN_CSV + "".join(f"1,{marker},None\n" for marker in markers)))
    assert fit.nobs == 6
    assert "'#N/A' (1 cell)" in fit.notes[0]


def test_non_numeric_cell_raises_only_if_column_is_used(write):
    path = write(CLEAN_CSV.replace("\n", "\n\n", 1).replace(",5,", ",5 or 6,"))
    assert fr.ols("y ~ g", path).nobs == 6
    for data in (path, fr.read(path)):
        with pytest.raises(fr.FormulaRegError, match="Column 'x' has '5 or 6' in line 6"):
            fr.ols("y ~ log(x)", data)


def test_non_numeric_cell_in_later_batch_reports_line_number(write, monkeypatch):
    monkeypatch.setattr(text, "TEXT_BLOCK_SIZE", 200)
    monkeypatch.setattr(text, "_TAIL_CHARS", 100)
    with pytest.raises(fr.FormulaRegError, match="'oops' in line 202"):
        fr.ols("y ~ x", write("y,x\n" + "1.5,2\n2.5,4\n" * 100 + "3,oops\n"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN_CSV.replace(",5,", ",5,7,"), "line 5 .* 4 fields"),
        (CLEAN_CSV[:-8], "line 7 .* 1 field"),
        (CLEAN_CSV.replace("5,thé", '5,"thé'), "quoted field in line 5"),
        (CLEAN_CSV.replace("y,x,g", "y,x,x"), "header repeats 'x'"),
        (CLEAN_CSV.partition("\n")[2], "no header"),
        ("y;x\n1;1.234\n2;2.500\n3;7\n", "decimal mark or a thousands"),
        ("y,x\n1,01/02/2024\n2,03/02/2024\n3,04/05/2024\n", "day and month"),
        ("y,x\n1,13/02/2024\n2,02/13/2024\n3,14/02/2024\n", "day and month"),
        ("y,x\n1,$1\n2,€2\n3,$4\n", "amounts in"),
        ('y,x,g\n1,2,"Al\n2,3,ok\n4,4,"Bo\n5,7,ok\n6,1,ok\n', "quoted field in line 2"),
        ("a,1,2\nb,2,3\n", "no header.* names="),
        (CLEAN_CSV + "\nu,v\n1,2\n3,4\n", "rows=6"),
        (CLEAN_CSV + "\nu,v,w\n1,2,a\n3,4,b\n", "rows=6"),
        ("y,x\n" + "".join(f"1,{i}\n2,n.d.\n3,n.d.\n" for i in range(9)), "'n.d.' in line 3"),
        ("", "empty"),
    ],
)
def test_ambiguous_or_malformed_file_error_states_cause(write, content, message):
    with pytest.raises(fr.FormulaRegError, match=message):
        fr.ols("y ~ x", write(content))


def test_read_options_override_detection(write):
    assert fr.read(write("y;x\n1;1.234\n2;2.500\n"), decimal=",").x.tolist() == [1234, 2500]
    assert fr.read(write("y,x\n1,01/02/2024\n"), dayfirst=True).x[0] == pd.Timestamp("2024-02-01")
    assert fr.read(write("y,x\n1,-99\n2,3\n"), missing=[-99]).x.isna().tolist() == [True, False]


def test_published_csv_files_give_expected_coefficients():
    fit = fr.ols("mpg ~ horsepower", get_shared_data_path("Auto.csv"))
    assert fit.nobs == 392
    assert_close(fit.params, [39.9359, -0.1578], atol=5e-5)
    clean_params, padded_params = (
        fr.ols("Balance ~ Income + Gender", get_shared_data_path(name)).params
        for name in ("Credit.csv", "Credit_padded.csv")
    )
    pd.testing.assert_series_equal(clean_params, padded_params)


def test_misspelled_file_or_dataset_name_suggests_closest_match(write):
    with pytest.raises(fr.DataError, match=r"Did you mean .*data\.csv"):
        fr.read(write(CLEAN_CSV).with_name("dta.csv"))
    with pytest.raises(fr.DataError, match="ISLR::Credit"):
        fr.read("ISLR::Credt")


@pytest.mark.parametrize(
    ("first_cell", "second_cell", "message"),
    [
        ("$1", "€2", "amounts in"),
        ("10%", "10", "percentages"),
        ("13/01/2024", "01/13/2024", "order"),
        ("1", "oops", "oops"),
    ],
)
def test_inconsistent_column_format_across_files_raises(tmp_path, first_cell, second_cell, message):
    for name, cell in (("a", first_cell), ("b", second_cell)):
        (tmp_path / f"{name}.csv").write_text(f"y,x\n1,{first_cell}\n2,{cell}\n")
    (tmp_path / "README.md").write_text("About these files")
    for data in (tmp_path, fr.read(tmp_path)):
        with pytest.raises(fr.FormulaRegError, match=rf"(?=.*b\.csv).*{message}"):
            fr.ols("y ~ x", data)


def test_predict_keeps_empty_rows_and_rejects_ambiguous_numbers(write):
    fit = fr.ols("y ~ x", {"x": [1000, 2000, 4000], "y": [1, 2, 4]})
    for content in ("x\n1000\n\n3000\n", "x,z\n1000,1\nNA,NA\n3000,1\n"):
        assert_close(fit.predict(write(content)), [1, np.nan, 3])
    with pytest.raises(fr.DataError, match="decimal mark or a thousands"):
        fit.predict(write("x;z\n1.000;1\n2.000;1\n"))


def test_text_columns_keep_leading_zeros_and_allow_long_cells(write):
    path = write(f"y,g,note\n1,007,{'a' * 200_000}\n2,07,b\n3,007,c\n")
    assert fr.read(path, text=["g"]).g.tolist() == ["007", "07", "007"]
    fit = fr.ols("y ~ g", {"y": [1, 2, 3], "g": ["01", "A", "01"]})
    assert_close(fit.predict(write("g\n01\n")), [2])


def test_typed_formats_preserve_numeric_values(tmp_path):
    frame = pd.DataFrame(
        {"y": [1.234, 2.345], "x": ["2,5", "3,5"], "age": [40, 99], "g": ["", "a"]}
    )
    frame.to_excel(tmp_path / "a.xlsx", index=False)
    assert_close(
        fr.read(tmp_path / "a.xlsx", decimal=",")[["y", "x"]], [[1.234, 2.5], [2.345, 3.5]]
    )
    frame.to_stata(tmp_path / "a.dta", value_labels={"age": {99: "refused"}})
    assert fr.read(tmp_path / "a.dta").age.tolist() == [40, 99]
    assert fr.read(tmp_path / "a.dta").g.isna().tolist() == [True, False]
    frame.to_json(tmp_path / "a.json")
    assert_close(fr.read(tmp_path / "a.json").y, frame.y)


def make_table_text(template, header, separator="\n"):
    """Return `header` followed by six rows, each `template` formatted with `x` and `y`.

    The least-squares fit of `y` on `x` has intercept 0.2 and slope 1.8.
    """
    pairs = enumerate([2, 3, 7, 6, 11, 10], 1)
    return header + separator.join(template.format(x=x, y=y) for x, y in pairs) + "\n"


TEXT_LAYOUTS = {
    "aligned": make_table_text("{x:4} {y:6}", "   x      y\n"),
    "pasted from a page": make_table_text("{x:4} {y:6}", "   x      y\n").replace(" ", "\u00a0"),
    "spaces and tabs": make_table_text("{x}  {y}\t0.5", 'x y\t"the rest"\n'),
    "a comma in a name": make_table_text("{x}  {y}   4", "x  y  weight,kg\n"),
    "names of two words": make_table_text("New York  {x}  {y}", "home town  x  y\n"),
    "quoted cells": make_table_text('{x}   {y}\t"a car"', "x y name\n"),
    "decimal commas": make_table_text("{x},0 {y},0", "x y\n"),
    "write.table": make_table_text('"r{x}" {x} {y}', '"x" "y"\n'),
    "write.table with numbers": make_table_text('"1{x}" {x} {y}', '"x" "y"\n'),
    "savetxt": make_table_text("{x:.18e} {y:.18e}", "# x y\n"),
    "comments": make_table_text("{x},{y}", "# Station 5, 12, 7\n#\n# x,y\n"),
    "comments with units": make_table_text("{x} {y} 5 MM", "#x y z t\n#m m m s\n")
    .replace("MM", "1")
    .replace("5 1", "5 MM", 1),
    "comments above a header": make_table_text("{x};{y}", "# Made by, us\n#2024\nx;y\n"),
    "a comment among the rows": make_table_text("{x} {y}", "x y\n").replace(
        "3 7", "# new day\n3 7"
    ),
    "facts above": make_table_text(
        "{x},{y},a", "Station,Oslo\nLatitude,59.9\nHeight,94\n\nx,y,g\n"
    ),
    "a source": make_table_text("{x},{y}", "x,y\n") + "Source: survey\n",
    "a source with a year": make_table_text("a,{x},{y}", "g,x,y\n") + "Source: survey, 2024,\n",
    "footnotes": make_table_text("{x} {y}", "x y\n") + "\n1 Provisional figures\n* Estimated\n",
    "padded footnotes": make_table_text("a;{x};{y}", "g;x;y\n")
    + ";;\nAll figures are rounded to units;;\n",
    "units": make_table_text("{x},{y}", "x,y\nm,kg\n"),
    "a repeated name": make_table_text("{x},{y},1,2", "x,y,note,note\n"),
    "a total": make_table_text("f{x},{x},{y}", "firm,x,y\n") + "Total,21,39\nSource: us\n",
    "a total in German": make_table_text("f{x},{x},{y}", "firm,x,y\n") + "Gesamt,21,39\n",
    "a firm named Total": make_table_text("f{x},{x},{y}", "firm,x,y\n").replace("f6", "Total"),
    "a charset in a cell": make_table_text("{x},{y},é", "x,y,charset=windows-1252\n"),
    "inches": make_table_text('{x},{y},5"', "x,y,size\n").replace('5"', "6", 1),
}


@pytest.mark.parametrize("content", TEXT_LAYOUTS.values(), ids=TEXT_LAYOUTS)
def test_text_layout_is_detected(write, content):
    fit = fr.ols("y ~ x", path := write(content))
    assert_close([*fit.params, fit.nobs], [0.2, 1.8, 6])
    assert "Ã" not in fr.read(path).to_csv()


@pytest.mark.parametrize("template", ["{x},{y}", "{x} {y}", " {x}\t{y}"])
def test_headerless_table_gets_default_column_names(write, template):
    fit = fr.ols("V2 ~ V1", path := write(make_table_text(template, "")))
    assert_close(fit.params, [0.2, 1.8])
    assert "no header" in " ".join(fit.notes)
    assert_close(fr.ols("y ~ x", fr.scan(path, names=["x", "y"])).params, [0.2, 1.8])
    assert fr.read(path, header=True).shape == (5, 2)
    assert fr.read(write("a,b\nc,d\n"), header=False).shape == (2, 2)


@pytest.mark.slow
def test_rows_header_and_names_options_work_in_api_cli_and_repl(write):
    path = write(make_table_text("{x},{y}", "") + "\nAnnual\na,b,c\n" + "1,2,3\n" * 20)
    assert_close(fr.ols("y ~ x", fr.scan(path, rows=6, names=["x", "y"])).params, [0.2, 1.8])
    options = ["--rows", 6, "--names", "x,y", "--header", "false"]
    assert "1.8000" in run_cli("fit", "y ~ x", path, *options).stdout
    assert "1.8000" in run_cli(input=f"use {path} rows=6 names=x,y header=false\ny ~ x").stdout


def test_workbook_with_cover_sheet_merged_cells_and_durations_is_read(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Collected in May, by survey"])
    sheet = workbook.create_sheet("Data")
    sheet.append(["g", "x", "y"])
    for x, y in enumerate([2, 3, 7, 6, 11, 10], 1):
        sheet.append([{1: "a", 4: "b"}.get(x), datetime.timedelta(days=x), y])
    sheet.merge_cells("A2:A4")
    sheet.merge_cells("A5:A7")
    workbook.save(path := tmp_path / "book.xlsx")
    assert_close(fr.ols("y ~ x", path).params, [0.2, 1.8])
    assert "".join(fr.read(path).g) == "aaabbb"


def test_dot_excludes_empty_constant_and_identifier_columns(write):
    path = write(make_table_text("{x},{y},,north,id{x}", "x,y,empty,region,id\n"))
    fit = fr.ols("y ~ .", path)
    assert_close(fit.params, [0.2, 1.8])
    assert [note.split()[1] for note in fit.notes] == ["empty", "id", "region"]
    assert_close(fr.cross_validate(["y ~ .", "y ~ x"], path, folds=3).diff().iloc[1], 0)
    for name in ("empty", "region", "id"):
        with pytest.raises(fr.FormulaRegError, match=name):
            fr.ols(f"y ~ . + {name}", path)


def test_codes_with_leading_zeros_are_text_until_as_numeric(write):
    path = write(make_table_text("00{x},{y},{x}", "x,y,k\n").replace("006", "6"))
    fit = fr.ols("y ~ as.numeric(x)", path)
    assert_close(fit.params, [0.2, 1.8])
    assert "leading zeros" in fit.notes[0]
    assert fr.read(write("k\n007\n7\n")).k.tolist() == ["007", "7"]
    with pytest.raises(fr.FormulaError, match="'café' is not a number"):
        fr.ols("y ~ as.numeric(g)", CLEAN_DATA)


def test_datasets_load_by_name_and_column_names_are_unicode_normalized():
    assert fr.read("ggplot2::economics").date.dtype.kind == "M"
    assert len(fr.datasets.load("ISLR::Hitters")) == 322
    for formula_name, column_name in (("caf\u00e9", "cafe\u0301"), ("cafe\u0301", "caf\u00e9")):
        fit = fr.ols(f"y ~ {formula_name}", {"y": [1, 3, 5], column_name: [0, 1, 2]})
        assert_close(fit.params, [1, 2])


@settings(max_examples=RANDOM_MODEL_COUNT)
@given(
    st.sampled_from([*TEXT_LAYOUTS.values(), CLEAN_CSV]),
    st.lists(st.tuples(st.integers(0, 120), st.sampled_from(FUZZ_TOKENS))),
)
@pytest.mark.slow
def test_arbitrary_text_is_read_or_raises_data_error(tmp_path_factory, content, edits):
    for index, token in edits:
        content = content[:index] + token + content[index + (not token) :]
    (path := tmp_path_factory.getbasetemp() / "noise.csv").write_text(content)
    with suppress(fr.DataError):
        assert isinstance(fr.read(path), pd.DataFrame)


@pytest.mark.parametrize(
    "late_row",
    [
        "7,,b",
        ",,",
        "NA,NA,NA",
        " 7.25 ,1e3,",
        "nan,inf,b",
        "n/a,2.5,b",
        '"1,234.5",2.5,"b\nc"',
        '"1,5",2.5,b',
        "oops,2.5,b",
        "50%,2.5,b",
        "",
    ],
)
def test_late_irregular_row_gives_the_result_of_a_single_batch(write, monkeypatch, late_row):
    rows = [f"{index}.50,{index / 7},a" for index in range(400)]
    path = write("\n".join(["x,y,g", *rows[:300], late_row, *rows[300:], ""]))
    expected = fr.read(path)
    monkeypatch.setattr(text, "TEXT_BLOCK_SIZE", 500)
    monkeypatch.setattr(text, "_TAIL_CHARS", 100)
    pd.testing.assert_frame_equal(actual := fr.read(path), expected, check_exact=True)
    assert actual.attrs == expected.attrs


@pytest.mark.parametrize("index", [None, ["u", "v", "w"]])
@pytest.mark.parametrize("orient", ["records", "columns", "index", "split"])
def test_json_in_each_pandas_layout_gives_the_same_table(tmp_path, orient, index):
    data = pd.DataFrame({"y": [1.5, 2.5, None], "x": [3, 4, 5], "g": ["a", "b", "a"]}, index)
    data.to_json(path := tmp_path / "data.json", orient=orient)
    pd.testing.assert_frame_equal(fr.read(path), data.reset_index(drop=True))
