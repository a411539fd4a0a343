"""Which rows a fit uses, and how much each one counts."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from support import SOLVERS, assert_close, make_regression_data, write_parquet_parts

import formulareg as fr


def test_subset_is_applied_before_transforms_are_fitted(data, tmp_path):
    data.loc[5, "z"] = np.nan
    mask = (data.z > -1) & (data.h != "u")
    expected = fr.ols("y ~ poly(x, 2) + h", data[mask]).params
    for subset in ("z > -1 & h != 'u'", mask, mask[::-1], mask.to_numpy()):
        assert_close(fr.ols("y ~ poly(x, 2) + h", data, subset=subset).params, expected)
    source = write_parquet_parts(data, tmp_path)
    assert_close(fr.ols("y ~ poly(x, 2) + h", source, subset="z > -1 & h != 'u'").params, expected)


def test_dot_includes_columns_used_in_subset(data):
    fit = fr.ols("y ~ .", data[["y", "x", "z"]], subset="x > mean(x)")
    assert_close(fit.params, smf.ols("y ~ x + z", data[data.x > data.x.mean()]).fit().params)
    assert fit.notes == ["Only the rows where x > mean(x)."]
    assert fit.update(subset=None).nobs == 300


@pytest.mark.parametrize(
    ("subset", "message"),
    [("x", "true or false"), ("x > 99", "no rows.*x > 99"), ("X > 1", "Did you mean 'x'")],
)
def test_invalid_subset_error_states_cause(subset, message, data):
    with pytest.raises(fr.FormulaRegError, match=f"(?s){message}"):
        fr.ols("y ~ x", data, subset=subset)


def test_weights_column_name_takes_precedence_over_expression(data):
    assert_close(
        fr.ols("y ~ x", data, weights="1 / w").bse,
        smf.wls("y ~ x", data, weights=1 / data.w).fit().bse,
    )
    data_with_column = data.assign(**{"1 / w": data.x})
    assert_close(
        fr.ols("y ~ x", data_with_column, weights="1 / w").bse,
        smf.wls("y ~ x", data, weights=data.x).fit().bse,
    )


def test_cross_validate_applies_subset(data):
    expected = fr.cross_validate(["y ~ x", "y ~ z"], data[data.x > 2], weights=1 / data.w)
    scores = fr.cross_validate(["y ~ x", "y ~ z"], data, subset="x > 2", weights="1 / w")
    pd.testing.assert_frame_equal(scores, expected)


@pytest.fixture
def frequency_data():
    data = make_regression_data(120, level_count=40)
    return data.assign(n=np.random.default_rng(1).integers(0, 5, 120) + data.index.isin(range(90)))


def _select_numeric_values(statistics):
    return [value for value in statistics.values() if not isinstance(value, str)]


def _repeat_rows(data):
    return data.loc[data.index.repeat(data.n)]


@pytest.mark.parametrize("formula", ["y ~ poly(x, 2) + ns(z, 3) + h", "y ~ scale(x) + g"])
@pytest.mark.parametrize(
    "options",
    [{}, {"weights": "w"}, {"cluster": "firm", "weights": "w"}]
    + [{"cov_type": cov_type, "weights": "w"} for cov_type in ("HC1", "HC3", "HAC")],
    ids=str,
)
def test_freq_weights_statistics_match_repeated_rows(formula, options, frequency_data, tmp_path):
    expected = fr.ols(formula, _repeat_rows(frequency_data), **options)
    for source in (write_parquet_parts(frequency_data, tmp_path), frequency_data):
        fit = fr.ols(formula, source, freq_weights="n", **options)
        assert_close(fit.coef_table(), expected.coef_table(), 1e-7)
        actual_statistics, expected_statistics = (
            json.loads(result.summary().as_json())["statistics"] for result in (fit, expected)
        )
        assert actual_statistics.pop("Frequency weights") == "n"
        assert_close(
            _select_numeric_values(actual_statistics),
            _select_numeric_values(expected_statistics),
            1e-4,
        )
    assert_close(fit.anova(2), expected.anova(2), 1e-7)
    assert_close(fit.influence().loc[expected.resid.index], expected.influence(), 1e-7)
    assert_close(fit.slopes("x"), expected.slopes("x"), 1e-5)
    assert_close(
        *([check.value for check in result.diagnose().checks] for result in (fit, expected)), 1e-6
    )
    assert fit.plot_text("qq") == expected.plot_text("qq")
    assert_close(fit.to_statsmodels().params, expected.params, 1e-7)


@pytest.mark.parametrize("solver", SOLVERS)
def test_freq_weights_tuning_matches_repeated_rows(solver, frequency_data):
    formula = "y ~ x + z" + " + (1 | g)" * (solver == "mixed")
    fit = fr.fit(formula, frequency_data, solver, freq_weights="n")
    expected = fr.fit(formula, _repeat_rows(frequency_data), solver)
    assert fit.nobs == frequency_data.n.sum()
    assert_close(fit.predict(frequency_data), expected.predict(frequency_data), 1e-6, 1e-6)


def test_freq_weights_cross_validation_matches_repeated_rows(frequency_data):
    formulas = ["y ~ ns(x, 3)", ("y ~ x + n", "ridge")]
    scores = fr.cross_validate(formulas, frequency_data, folds=4, weights="w", freq_weights="n")
    assert_close(
        scores, fr.cross_validate(formulas, _repeat_rows(frequency_data), folds=4, weights="w")
    )


def test_large_freq_weights_do_not_materialize_rows(data):
    fit = fr.ridge("y ~ bs(x, df=5)", data, freq_weights="w * 1e9")
    assert fit.nobs == data.w.sum() * 10**9
    assert "No. Observations" in str(fr.ols("y ~ x", data, freq_weights="w * 1e9").summary())


def test_non_integer_freq_weights_raise(data):
    with pytest.raises(fr.DataError, match=r"integers.*use weights="):
        fr.ols("y ~ z", data, freq_weights="x")
