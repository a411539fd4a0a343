"""Word and Excel files, read back with python-docx and openpyxl."""

import subprocess
import sys

import docx
import numpy as np
import openpyxl
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from support import assert_close

import formulareg as fr

SPECIAL_TEXTS = ["=1+1", "http://example.com", "007", "-5", "<r><t>a</t></r>", "<r>&</r>", "é 字"]
ILLEGAL_TEXTS = {"a\x00b": r"a\x00b", "a\uffff": r"a\uffff", "a\x0bb": r"a\x0bb"}


def read_word_tables(path):
    return [
        [[cell.text for cell in row.cells] for row in table.rows]
        for table in docx.Document(path).tables
    ]


def read_excel_rows(path):
    return list(openpyxl.load_workbook(path).active.iter_rows())


def test_excel_has_numbers_at_full_precision_with_display_formats(data, tmp_path):
    expected = smf.ols("y ~ x + z", data).fit()
    fr.compare(fr.ols("y ~ x + z", data), stars=[0.999], digits=2).save(tmp_path / "a.xlsx")
    cells = [row[1] for row in read_excel_rows(tmp_path / "a.xlsx")[3:9]]
    assert_close([cell.value for cell in cells[::2]], expected.params, 1e-12)
    assert_close([cell.value for cell in cells[1::2]], expected.bse, 1e-12)
    formats = [cell.number_format.split("_")[0] for cell in cells[:2]]
    assert formats == ['0.00"*"', '"("0.00")"']


def test_word_table_has_three_rules_a_repeated_header_and_notes(data, tmp_path):
    expected = smf.ols("y ~ x + h", data).fit()
    fr.ols("y ~ x + h", data).summary(digits=2).save(tmp_path / "a.docx")
    document = docx.Document(tmp_path / "a.docx")
    table = document.tables[1]
    estimates = {row.cells[0].text: row.cells[1].text for row in table.rows[1:]}
    assert estimates == {
        label: f"{value:.2f}".replace("-", "\N{MINUS SIGN}")
        for label, value in expected.params.items()
    }
    assert len(table._tbl.xpath("w:tr/w:tc[1]/w:tcPr/w:tcBorders/*")) == 3
    assert table._tbl.xpath("w:tr[1]/w:trPr/w:tblHeader")
    assert document.paragraphs[-1].text == "Notes: Reference levels: h = u."


def test_wide_word_table_is_split_into_blocks_that_fit_the_page(tmp_path):
    frame = pd.DataFrame(np.arange(1000, 1160).reshape(2, 80), ["a", "b"]).add_prefix("c")
    fr.table(frame).save(tmp_path / "a.docx")
    document = docx.Document(tmp_path / "a.docx")
    page = document.sections[0]
    for table in document.tables:
        width = sum(column.width for column in table.columns)
        assert width <= page.page_width - page.left_margin - page.right_margin
    cells = {
        (label, heading): int(value)
        for header, *rows in read_word_tables(tmp_path / "a.docx")
        for label, *values in rows
        for heading, value in zip(header[1:], values, strict=True)
    }
    assert cells == frame.stack().to_dict()


def test_text_stays_text_and_illegal_characters_are_escaped(tmp_path):
    texts = [*SPECIAL_TEXTS, *ILLEGAL_TEXTS]
    expected = [*SPECIAL_TEXTS, *ILLEGAL_TEXTS.values()]
    frame = pd.DataFrame({"=A1\x01": texts}, texts)
    frame.attrs["notes"] = texts
    for name in ("a.xlsx", "a.docx"):
        fr.table(frame).save(tmp_path / name)
    rows = read_excel_rows(tmp_path / "a.xlsx")
    assert [row[1].value for row in rows[: len(texts) + 1]] == [r"=A1\x01", *expected]
    assert [row[0].value for row in rows[-len(texts) :]] == expected
    assert {cell.data_type for row in rows for cell in row if cell.value} == {"s"}
    assert not any(cell.hyperlink for row in rows for cell in row)
    assert read_word_tables(tmp_path / "a.docx")[0][1:] == [[text, text] for text in expected]


def test_printed_frames_and_series_save_in_both_formats(data, tmp_path):
    fit = fr.ols("y ~ x + g", data)
    tables = [fit.anova(), fit.pairs("g"), fit.test("g"), fr.cross_validate(["y ~ x"], data)]
    for table in [*tables, fr.describe(data)]:
        table.save(tmp_path / "a.xlsx")
        table.save(tmp_path / "a.docx")
        labels = list(table.index)
        assert [row[0].value for row in read_excel_rows(tmp_path / "a.xlsx")][1:][
            : len(labels)
        ] == labels
        assert [row[0] for row in read_word_tables(tmp_path / "a.docx")[0][1:]] == labels


def test_excel_keeps_values_that_it_cannot_hold_as_numbers_as_text(tmp_path):
    frame = pd.DataFrame({"a": [np.inf], "b": [np.nan], "c": [2**62 + 1], "d": [True]})
    fr.table(frame).save(tmp_path / "a.xlsx")
    row = read_excel_rows(tmp_path / "a.xlsx")[1]
    assert [cell.value for cell in row[1:5]] == ["inf", None, str(2**62 + 1), True]


def test_text_too_long_for_excel_raises_and_keeps_the_existing_file(tmp_path):
    (path := tmp_path / "a.xlsx").write_text("previous")
    with pytest.raises(fr.DataError, match="32,767"):
        fr.table(pd.Series(["x" * 40_000])).save(path)
    assert path.read_text() == "previous"


@pytest.mark.slow
@pytest.mark.parametrize(("package", "name"), [("docx", "a.docx"), ("xlsxwriter", "a.xlsx")])
def test_missing_package_raises_missing_extra_error(package, name, tmp_path):
    code = f"""
import sys
sys.modules[{package!r}] = None
import formulareg as fr
try:
    fr.describe("marketing").save({str(tmp_path / name)!r})
except fr.MissingExtraError as error:
    print(error)
"""
    assert "'formats' extra" in subprocess.check_output([sys.executable, "-c", code], text=True)
