"""`subset` selects rows by label, and a comparison with an unknown label or level is reported.

The expected values are fits to the same rows, selected with pandas.
"""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from support import assert_close, run_cli

import formulareg as fr
from formulareg.cli.session import Session

FORMULA = "prestige ~ income + education"
OUTLIERS = ["minister", "conductor"]
CONDITION = 'index not in ["minister", "conductor"]'


@pytest.fixture
def duncan():
    return fr.read("carData::Duncan")


@pytest.fixture
def expected(duncan):
    return fr.ols(FORMULA, duncan.drop(OUTLIERS))


@pytest.mark.parametrize("convert", [pd.Index, list, tuple, set, np.array, pd.Series])
def test_labels_select_rows_in_data_order(duncan, expected, convert):
    fit = fr.ols(FORMULA, duncan, subset=convert(list(duncan.index.drop(OUTLIERS)[::-1])))
    assert_close(fit.params, expected.params)
    assert list(fit.resid.index) == list(duncan.index.drop(OUTLIERS))


@pytest.mark.parametrize(
    "condition",
    [
        CONDITION,
        'index not  in c("minister", "conductor")',
        '!(index %in% c("minister", "conductor"))',
        '!index in ["minister"] & "conductor" != index',
        "index not in outliers",
    ],
)
def test_condition_refers_to_row_labels_as_index(duncan, expected, condition):
    for data in (duncan, duncan.rename_axis("occupation")):
        fit = fr.ols(FORMULA, data, subset=condition, env={"outliers": OUTLIERS})
        assert_close(fit.params, expected.params)


def test_condition_on_labels_applies_to_streamed_data(duncan, expected, tmp_path):
    duncan[:10].to_parquet(tmp_path / "a.parquet")
    duncan[10:].to_parquet(tmp_path / "b.parquet")
    for data in (tmp_path, dd.from_pandas(duncan, npartitions=3, sort=False)):
        assert_close(fr.ols(FORMULA, data, subset=CONDITION).params, expected.params)
        with pytest.raises(fr.FormulaError, match="no row has the label 'bishop'"):
            fr.ols(FORMULA, data, subset='index not in ["bishop", "waiter"]')
        with pytest.raises(fr.DataError, match="must be a condition"):
            fr.ols(FORMULA, data, subset=OUTLIERS)


def test_streamed_rows_without_labels_are_numbered_from_zero(duncan, expected, tmp_path):
    duncan[:10].to_csv(tmp_path / "a.csv", index=False)
    duncan[10:].to_csv(tmp_path / "b.csv", index=False)
    assert_close(fr.ols(FORMULA, tmp_path, subset="index not in [5, 15]").params, expected.params)


def test_column_takes_precedence_over_row_labels_and_keywords(duncan):
    data = duncan.assign(index=range(45)).rename(columns={"income": "in", "education": "not"})
    assert fr.ols("prestige ~ in + not", data, subset="index in [1, 2, 3, 4, 99]").nobs == 4


def test_unknown_labels_are_named(duncan):
    for subset in (["pilot", "minster", "x"], 'index not in ["pilot", "minster", "x"]'):
        with pytest.raises(fr.FormulaRegError, match=r"'minster' or 'x'\. Did you mean 'minister'"):
            fr.ols(FORMULA, duncan, subset=subset)
    with pytest.raises(fr.FormulaError, match="no row has the label 'minster'"):
        fr.ols(FORMULA, duncan.rename_axis("job"), subset='job != "minster"')
    with pytest.raises(fr.DataError, match="by label, not by position"):
        fr.ols(FORMULA, duncan, subset=range(10))


def test_integers_are_labels_and_never_a_mask(duncan):
    data = duncan.set_axis(range(44, -1, -1))
    assert_close(fr.ols(FORMULA, data, subset=range(9)).params, fr.ols(FORMULA, data[-9:]).params)
    with pytest.raises(fr.DataError, match="pass booleans"):
        fr.ols(FORMULA, data, subset=np.arange(45) % 2)
    with pytest.raises(fr.FormulaError, match="no row has the label 45"):
        fr.ols(FORMULA, data, subset="index != 45")


def test_nested_list_is_rejected_by_shape(duncan):
    with pytest.raises(fr.DataError, match=r"has shape \(45, 1\)"):
        fr.ols(FORMULA, duncan, subset=[[True]] * 45)


def test_date_labels_match_iso_text(duncan):
    data = duncan.set_axis(pd.date_range("2020-01-01", periods=45))
    assert fr.ols(FORMULA, data, subset=data.index[3:]).nobs == 42
    assert fr.ols(FORMULA, data, subset='index != "2020-01-05"').nobs == 44
    with pytest.raises(fr.FormulaError, match="no row has the label '2021-01-05'"):
        fr.ols(FORMULA, data, subset='index != "2021-01-05"')


def test_duplicate_label_must_be_listed_once_for_each_row(duncan):
    data = duncan.set_index("type")
    assert fr.ols(FORMULA, data, subset=data.index.drop("wc")).nobs == 39
    with pytest.raises(fr.DataError, match="'wc' 1 time, but the data has 6 rows"):
        fr.ols(FORMULA, data, subset=["wc"])
    with pytest.raises(fr.DataError, match="'pilot' 2 times, but the data has 1 row"):
        fr.ols(FORMULA, duncan, subset=["pilot", "pilot", "author"])


def test_multiindex_takes_tuples_or_a_named_level(duncan, expected):
    data = duncan.rename_axis("job").set_index("type", append=True)
    labels = data.index.drop(OUTLIERS, level="job")
    for subset in (labels, list(labels), labels.to_numpy(), CONDITION.replace("index", "job")):
        assert_close(fr.ols(FORMULA, data, subset=subset).params, expected.params)
    with pytest.raises(fr.DataError, match="MultiIndex"):
        fr.ols(FORMULA, data, subset=CONDITION)
    with pytest.raises(fr.DataError, match=r"\('accountant', 'prof'\)"):
        fr.ols(FORMULA, data, subset=OUTLIERS)


def test_refits_keep_the_selected_rows(duncan, expected):
    for subset in (CONDITION, duncan.index.drop(OUTLIERS)):
        fit = fr.ols("prestige ~ income", duncan).update(subset=subset).update(". ~ . + education")
        assert_close(fit.params, expected.params)
        assert_close(
            fr.cross_validate(FORMULA, duncan, subset=subset, folds="loo")["mse"],
            fr.cross_validate(FORMULA, duncan.drop(OUTLIERS), folds="loo")["mse"],
        )
        assert fit.update(subset=None).nobs == 45


def test_saved_model_has_no_row_label(duncan, tmp_path):
    duncan["t"] = range(45)
    options = {"time": "t", "env": {"outliers": OUTLIERS}}
    fits = [
        fr.ols(FORMULA, fr.subset(duncan, CONDITION)),
        fr.ols(FORMULA, duncan, subset=duncan.index.drop("pilot")),
        fr.ols(FORMULA, duncan.rename_axis("job"), subset='job != "minister"', by="type"),
        fr.stepwise(FORMULA, duncan, subset=CONDITION),
        fr.stepwise(FORMULA, duncan, subset=CONDITION).refit(),
        fr.ols("prestige ~ lag(income)", duncan, subset="index not in outliers", **options),
        fr.ols(FORMULA, duncan, subset=CONDITION),
    ]
    for fit in fits:
        fit.save(path := tmp_path / "model.json")
        assert "minister" not in path.read_text()
    assert CONDITION in fits[-1].notes[0]
    with pytest.raises(fr.SettingError, match="subset"):
        fr.load(path).update(data=duncan)


def test_repl_filter_keeps_row_labels(duncan):
    session = Session()
    for line in ("use carData::Duncan", 'filter type != "bc"', f"filter {CONDITION}"):
        session.execute_line(line)
    rows = duncan.query(f'type != "bc" and {CONDITION}')
    assert list(fr.ols(FORMULA, session.state.data).resid.index) == list(rows.index)


def test_command_line_subset_names_row_labels(expected, tmp_path):
    path = tmp_path / "model.json"
    run_cli("fit", FORMULA, "carData::Duncan", "--subset", CONDITION, "--save", path)
    assert_close(fr.load(path).params, expected.params)


@pytest.mark.parametrize("condition", ['type == "prof"', 'type != "Prof"', 'type %in% c("prof")'])
def test_level_that_differs_in_spaces_or_case_is_suggested(duncan, condition):
    data = duncan.assign(type=" " + duncan["type"])
    for run in (
        lambda: fr.subset(data, condition),
        lambda: fr.transform(data, {"is_professional": condition}),
        lambda: fr.ols(f"prestige ~ I({condition})", data),
    ):
        with pytest.raises(fr.FormulaError, match=r"(?s)type has no level .*mean ' prof'\?"):
            run()


def test_absent_level_warns_unless_it_leaves_no_rows(duncan):
    with pytest.warns(fr.FormulaRegWarning, match="no level 'porf'. Did you mean 'prof'"):
        assert fr.ols(FORMULA, duncan, subset='type != "porf"').nobs == 45
    with pytest.raises(fr.FormulaError, match="Did you mean 'prof'"):
        fr.subset(duncan, 'type == "porf"')
