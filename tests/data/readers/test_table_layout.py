"""Tests of detecting the header, preamble, footer and encoding of text files and workbooks.

Each test embeds a known table in a file. That table is the oracle: `fr.read` must recover its
rows and omit the surrounding metadata. Invalid dates must remain text.
"""

import openpyxl
import pandas as pd
import pytest

import formulareg as fr

COLUMN_NAMES = ["site", "kind", "depth", "flow"]
ROWS = [[f"s{i}", "ab"[i % 2], 3 + i, i * i % 7] for i in range(10)]
PREAMBLES = {
    "nothing": [],
    "a title": [["Rivers of the north"], []],
    "notes in several cells": [["Made", "by", None, "the office"], ["do", "not", None, "edit"]],
    "settings": [["Extract"], ["Updated:", "last week"], [], ["Measure", None, "Litres"], []],
    "settings with numbers": [["Station", "Oslo"], ["Latitude", 59.9], ["Height", 94], ["Id", 7]],
    "a spanning header": [[None, None, "Measured", None]],
    "a dated line": [["Exported", "by", "2024-01-31"], []],
}
FOOTERS = {
    "nothing": [],
    "a source": [["Source: survey"]],
    "a legend": [[], [], ["Legend"], ["DEPTH", None, "Metres below the surface"]],
    "a heading and a sentence": [[], ["Remarks"], ["All figures are rounded to units"]],
}
UNIT_ROWS = {
    "none": [],
    "units": [[None, None, "m", "l/s"]],
    "labels": [["Site", "Kind?", "m", "l/s"]],
}


def write_workbook(path, rows):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    workbook.save(path)
    return path


@pytest.mark.parametrize("preamble", PREAMBLES.values(), ids=PREAMBLES)
@pytest.mark.parametrize("suffix", [".xlsx", ".csv"])
def test_table_is_detected_between_preamble_and_footer(tmp_path, preamble, suffix):
    for footer in FOOTERS.values():
        for unit_rows in UNIT_ROWS.values():
            rows = [*preamble, COLUMN_NAMES, *unit_rows, *ROWS, *footer]
            path = tmp_path / f"a{suffix}"
            if suffix == ".xlsx":
                write_workbook(path, rows)
            else:
                lines = (
                    ",".join("" if cell is None else str(cell) for cell in row) for row in rows
                )
                path.write_text("\n".join(lines))
            frame = fr.read(path)
            assert [list(frame), *frame.to_numpy().tolist()] == [COLUMN_NAMES, *ROWS]


def test_header_of_years_is_detected_below_metadata(tmp_path):
    rows = [["Frequency", None, "Yearly"], [], ["TIME", *map(str, range(2001, 2011))]]
    rows += [[name, *range(base, base + 10)] for name, base in zip("abc", (5, 70, 9), strict=True)]
    frame = fr.read(write_workbook(tmp_path / "a.xlsx", rows))
    assert frame["2002"].tolist() == [6, 71, 10]


@pytest.mark.parametrize("name", ["North Coast and Far Islands", "Mission: Impossible", "#1 Auto"])
def test_well_formed_rows_with_empty_values_are_kept(write, name):
    rows = "".join(f"r{i},{i * 3}\n" for i in range(12))
    frame = fr.read(write(f"region,sales\n{name},\n{rows}{name},\nSouth,\n"))
    assert frame.region.tolist() == [name, *(f"r{i}" for i in range(12)), name, "South"]


def test_leading_text_in_numeric_column_is_not_preamble(write):
    rows = [f"s{i},{'' if i == 2 else 'a'},{'<5' if i < 6 else i}\n" for i in range(30)]
    assert len(fr.read(write("site,kind,level\n" + "".join(rows)))) == 30


def test_aligned_text_skips_preamble_and_partial_units_row(write):
    rows = "".join(
        f"   2001  {month:2}   {month + 3.5:4}   {month * 7.5:4}\n" for month in range(1, 13)
    )
    preamble = "Station (by the sea)\nMissing data is marked with a dash.\n"
    frame = fr.read(
        write(f"{preamble}   year  mo   high   rain\n              degC     mm\n{rows}")
    )
    assert list(frame) == ["year", "mo", "high", "rain"]
    assert frame.mo.tolist() == list(range(1, 13))


def test_hidden_sheet_is_not_default(tmp_path):
    workbook = openpyxl.Workbook()
    for sheet, start in ((workbook.active, 1), (workbook.create_sheet("data"), 7)):
        for value in ("a", start, start + 1):
            sheet.append([value])
    workbook.worksheets[0].sheet_state, workbook.active = "hidden", 1
    workbook.save(path := tmp_path / "a.xlsx")
    assert fr.read(path).a.tolist() == [7, 8]
    assert fr.read(path, sheet=0).a.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("encoding", "levels"),
    [
        ("cp1251", ["Москва", "Омск", "Новосибирск"]),
        ("cp1250", ["Plzeň", "České Budějovice", "Přerov", "Ústí nad Labem"]),
        ("gbk", ["北京", "上海", "广州"]),
        ("shift_jis", ["東京", "大阪", "さいたま"]),
        ("cp1252", ["Tromsø", "Ålesund", "Bodø"]),
        ("cp1252", ["café", "thé", "crème"]),
        ("cp1252", ["5 °C", "µg", "£"]),
        ("utf-8", ["é", "a"]),
        ("utf-16-le", ["Zürich", "Bern"]),
    ],
)
def test_encoding_is_detected(write, encoding, levels):
    frame = pd.DataFrame({"g": levels * 200}).assign(y=lambda table: table.index / 7)
    assert fr.read(write(frame.to_csv(index=False).encode(encoding))).g.tolist() == levels * 200


@pytest.mark.parametrize(
    "cell", ["Marketing 12 2020", "2024-01-01 24:30", "2024-01-01 10:30:99", "2023-02-29", "1.2.3"]
)
def test_invalid_date_is_read_as_text(write, cell):
    assert fr.read(write(f"a,y\n{cell},1\n{cell},2\n")).a.tolist() == [cell, cell]


def test_trailing_delimiter_in_header_is_ignored(write):
    frame = fr.read(write("Series: a\n\nid,year,value,\n" + "a,1959,5.8\n" * 4))
    assert frame.to_dict("list") == {"id": ["a"] * 4, "year": [1959] * 4, "value": [5.8] * 4}


def test_adjacent_pivot_table_does_not_affect_header_detection(tmp_path):
    pivot = [["Labels", "Sum of depth", "Sum of flow"], ["a", 35, 9], ["b", 40, 14], *[[]] * 7]
    rows = [
        COLUMN_NAMES,
        *([*row, None, *pivot_cells] for row, pivot_cells in zip(ROWS, pivot, strict=True)),
    ]
    frame = fr.read(write_workbook(tmp_path / "a.xlsx", rows))
    assert frame[COLUMN_NAMES].to_numpy().tolist() == ROWS


@pytest.mark.parametrize(
    "rows",
    [
        ["<5,8.5", "<5,<5", *["7,7"] * 6, "<5,7"],
        [",<5", "64,7", "1,8.5", "2,<5", "33,8.5", "3,7", ",<5"],
    ],
)
def test_rows_with_recurring_text_value_are_kept(write, rows):
    frame = fr.read(write("\n".join(["a,b", *rows])))
    assert (list(frame), len(frame)) == (["a", "b"], len(rows))
