"""Plain text within a width: every line fits, and no word or number is lost or split."""

import re

import pandas as pd
import pytest
from wcwidth import wcswidth

import formulareg as fr


@pytest.fixture(scope="module")
def reports():
    duncan = fr.ols("prestige ~ income * type + education", "carData::Duncan")
    wage = fr.ols("wage ~ poly(age, 2) + education + jobclass", "ISLR::Wage")
    wide_characters = pd.DataFrame(
        {"値 段": [1.5, 2.25], "b": ["字字 " * 20, "x"]}, ["行 一", "二"]
    )
    return {
        "summary": duncan.summary(),
        "long labels": wage.summary(),
        "diagnose": duncan.diagnose(),
        "compare": fr.compare([duncan] * 7, stars=True),
        "describe": fr.table(fr.describe("ISLR::Wage")),
        "pairs": fr.table(wage.pairs("education", by="jobclass")),
        "wide characters": fr.table(wide_characters),
    }


def extract_words(text):
    return set(re.sub(r"[:,]", " ", re.sub(r"(?m)^[-=]+$", "", text)).split())


@pytest.mark.parametrize("width", [40, 47, 60, 80, 100])
def test_lines_fit_the_width_and_keep_every_word_and_number(reports, width):
    for name, report in reports.items():
        text = report.as_text(width)
        assert max(map(wcswidth, text.splitlines())) <= width, name
        assert extract_words(report.as_text(1000)) <= extract_words(text), name


def test_column_blocks_repeat_the_row_labels():
    frame = pd.DataFrame([range(1000, 1012), range(2000, 2012)], ["a", "b"], list("ABCDEFGHIJKL"))
    blocks = [block.splitlines() for block in fr.table(frame).as_text(40).split("\n\n")]
    cells = {
        (label, heading): int(value)
        for header, _, *lines in blocks
        for label, *values in map(str.split, lines)
        for heading, value in zip(header.split(), values, strict=True)
    }
    assert len(blocks) == 2
    assert cells == frame.stack().to_dict()


def test_label_that_leaves_no_room_for_a_column_gives_records():
    frame = pd.DataFrame({"low": [1000], "high": [2000]}, ["x" * 38])
    assert fr.table(frame).as_text(40).splitlines() == ["x" * 38, "  low: 1000", "  high: 2000"]


def test_word_longer_than_the_width_continues_on_the_next_line():
    text = fr.table(pd.DataFrame({"n": [7]}, ["x" * 100])).as_text(40)
    assert max(map(len, text.splitlines())) == 40
    assert text.count("x") == 100


def test_column_spacing_narrows_by_default_if_the_table_then_fits_80_columns():
    frame = pd.DataFrame([range(100_000, 100_011)], ["a"], list("ABCDEFGHIJK"))
    assert [len(line) for line in str(fr.table(frame)).splitlines()] == [78] * 3


@pytest.mark.parametrize("width", [0, 19, 80.5, "80"])
def test_invalid_width_raises_setting_error(reports, width):
    with pytest.raises(fr.SettingError, match="width"):
        reports["summary"].as_text(width)
