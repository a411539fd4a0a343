"""The pandas `RangeIndex` that Parquet and Feather files store as metadata."""

import pandas as pd
import pytest

import formulareg as fr


@pytest.mark.parametrize("file_format", ["parquet", "feather"])
@pytest.mark.parametrize("start", [0, 100])
def test_column_takes_precedence_over_range_index_of_same_name(tmp_path, file_format, start):
    index = pd.RangeIndex(start, start + 4, name="id")
    frame = pd.DataFrame({"id": [3, 1, 4, 2], "y": [2.0, 7.0, 1.0, 8.0]}, index)
    getattr(frame, f"to_{file_format}")(path := tmp_path / f"data.{file_format}")
    actual = fr.read(path)
    assert actual.to_dict("list") == frame.to_dict("list")
    assert list(actual.index) == list(index)
    assert fr.ols("y ~ id", path).params["id"] == pytest.approx(-2.4)
