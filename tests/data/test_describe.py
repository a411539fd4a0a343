"""`describe` agrees with pandas, overall and by group, for every type of source."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from support import assert_close, make_regression_data, write_parquet_parts

import formulareg as fr


@pytest.mark.parametrize("by", [["g"], ["g", "h"]])
@pytest.mark.parametrize("source_type", ["frame", "files", "dask"])
def test_group_statistics_match_pandas(by, source_type, tmp_path):
    data = make_regression_data()
    data["z"] += 1e6
    data.loc[::7, "x"] = np.nan
    data["g"] = data["g"].mask(data.index % 11 == 0)
    source = {
        "frame": lambda: data,
        "files": lambda: write_parquet_parts(data, tmp_path),
        "dask": lambda: dd.from_pandas(data, npartitions=4),
    }[source_type]()
    description = fr.describe(source, ["x", "z"], by=by)
    assert description.index.names == [*by, "column"]
    for name in ("x", "z"):
        groups = data.groupby(by, dropna=False)[name]
        expected, actual = groups.describe(), description.xs(name, level="column")
        labels = expected.index.to_frame().astype(object).fillna("(missing)")
        assert actual.index.to_frame().to_numpy().tolist() == labels.to_numpy().tolist()
        assert_close(
            actual[["count", "mean", "sd", "min", "max"]].to_numpy(),
            expected[["count", "mean", "std", "min", "max"]].to_numpy(),
        )
        assert list(actual["missing"]) == list(groups.size() - groups.count())


def test_groups_and_levels_follow_the_declared_order():
    data = pd.DataFrame(
        {
            "dose": pd.Categorical(["high", "low", "low", "low"], ["low", "mid", "high"]),
            "size": pd.Categorical(["S", "L", "S", None], ["S", "L"]),
            "day": pd.to_datetime(["2020-01-01", "2020-01-03", "2020-01-02", None]),
            "x": [1.0, np.nan, np.nan, np.nan],
        }
    )
    description = fr.describe(data, by="dose")
    assert list(description.index) == [
        (dose, name) for dose in ("low", "high") for name in ("size", "day", "x")
    ]
    assert list(description["levels"].dropna()) == [
        "2: S and L",
        "2020-01-02 to 2020-01-03",
        "1: S",
        "2020-01-01 to 2020-01-01",
    ]
    assert list(description["missing"]) == [1, 1, 3, 0, 0, 0]


def test_standard_deviation_of_one_value_is_missing():
    description = fr.describe({"x": [1.0, 3.0, 5.0]}, by="x > 4")
    assert_close(description["sd"].iloc[0], np.sqrt(2))
    assert np.isnan(description["sd"].iloc[1])


def test_invalid_by_raises(small):
    with pytest.raises(fr.DataError, match="Unknown column 'gg' for by"):
        fr.describe(small, by="gg")
    with pytest.raises(fr.SettingError, match="by must be a column name"):
        fr.describe(small, by=small["g"])
