"""Prediction on new data: unseen levels, fitted transforms, invalid rows and scores.

The reference is statsmodels, scikit-learn's metrics or an explicit average over levels.
"""

import numpy as np
import pandas as pd
import pytest
from support import assert_close, make_regression_data

import formulareg as fr


def test_unseen_level_raises_or_predicts_nan(small):
    fit, new_data = fr.ols("y ~ g", small), {"g": ["b", "d"]}
    with pytest.raises(fr.DataError, match="g has 'd'"):
        fit.predict(new_data)
    assert_close(fit.predict(new_data, unseen="missing"), [29 / 3, np.nan])


@pytest.mark.parametrize(
    ("solver", "rhs", "level_count"),
    [
        ("ols", "x * C(g, Sum) + g:h", 4),
        ("ols", "x * h + g", 40),
        ("ols", "0 + g + h + x", 40),
        ("ridge", "x * g * h", 4),
        ("lad", "x + g + h", 4),
        ("lwlr", "x + g + h", 4),
        ("lattice", "x + g + h", 4),
    ],
)
def test_unseen_level_predicts_weighted_average_of_levels(solver, rhs, level_count, tmp_path):
    data = make_regression_data(level_count=level_count)
    fr.fit(f"y ~ {rhs}", data, solver, weights="w").save(tmp_path / "model.json")
    fit = fr.load(tmp_path / "model.json")
    g_weights, h_weights = (data.groupby(name).w.sum() / data.w.sum() for name in "gh")
    grid = (
        pd.MultiIndex.from_product([g_weights.index, h_weights.index])
        .to_frame(index=False)
        .assign(x=5)
    )
    grid_predictions = fit.predict(grid).to_numpy().reshape(len(g_weights), len(h_weights))
    new_data = {"x": [5] * 4, "g": ["new", "g001", "new", "g001"], "h": ["v", "new", "new", "v"]}
    expected = [
        g_weights @ grid_predictions[:, 1],
        grid_predictions[1] @ h_weights,
        g_weights @ grid_predictions @ h_weights,
        grid_predictions[1, 1],
    ]
    assert_close(fit.predict(new_data, unseen="average"), expected, 1e-8)


@pytest.mark.parametrize("level_count", [4, 40])
@pytest.mark.parametrize("options", [{}, {"cov_type": "HC1"}, {"cluster": "firm"}])
def test_interval_at_level_average_matches_statsmodels(level_count, options):
    data = make_regression_data(level_count=level_count)
    fit = fr.ols("y ~ x + g", data, **options)
    reference_fit, mean_row = fit.to_statsmodels(), fr.design_matrices("y ~ x + g", data)[1].mean()
    actual = fit.predict(
        {"x": [mean_row["x"]], "g": ["new"]}, interval="confidence", unseen="average"
    )
    assert_close(actual[["lower", "upper"]], reference_fit.t_test(mean_row).conf_int(), 1e-8)


def test_levels_match_across_types(small):
    fit = fr.ols("y ~ g", small.assign(g=list("12312312")))
    assert_close(fit.predict({"g": [2, 1]}), [29 / 3, 8])
    assert_close(fit.predict({"g": [2.0, np.nan]}), [29 / 3, np.nan])


def test_predict_returns_one_row_per_input_row(small):
    new_data = pd.DataFrame({"x": [1, np.nan, 3]}, index=[0, 0, 1])
    actual = fr.ols("y ~ x", small).predict(new_data, interval="prediction")
    assert actual.index.tolist() == [0, 0, 1]
    assert actual.isna().sum(axis=1).tolist() == [0, 3, 0]
    assert fr.ols("y ~ x", small).predict(new_data[:0]).empty
    assert_close(fr.ols("y ~ 1", small).predict(new_data), [8.75] * 3)


@pytest.mark.parametrize(
    "term",
    [
        "I(x - mean(x))",
        "I(center(x) * center(x))",
        "scale(log(x / max(x)))",
        "cut(x, 3)",
        "rbf(x, 3)",
        "wavelet(x, 2)",
    ],
)
def test_predict_does_not_refit_transforms(small, term):
    fit = fr.ols(f"y ~ {term}", small)
    assert_close(fit.predict(small[2:4]), fit.fittedvalues[2:4])


@pytest.mark.filterwarnings("ignore:The prediction extrapolates")
def test_row_violating_linear_dependency_predicts_nan(small):
    fit = fr.ols("y ~ x + x2", small.assign(x2=2 * small.x + 1))
    assert np.isfinite(fit.predict({"x": [1e9], "x2": [2e9 + 1]})).all()
    with pytest.warns(fr.FormulaRegWarning, match="not estimable for 1 row"):
        assert fit.predict({"x": [1, 2], "x2": [3, 4]}).isna().tolist() == [False, True]


def test_invalid_new_data_raises_or_warns(small):
    fit = fr.ols("y ~ log(x)", small)
    with pytest.raises(fr.DataError, match=r"lacks 'x'\. Did you mean 'X'"):
        fit.predict({"X": [1]})
    with pytest.raises(fr.DataError, match="'many'"):
        fit.predict({"x": ["many"]})
    with pytest.warns(fr.FormulaRegWarning, match="not finite in 1 row"):
        assert fit.predict({"x": [0, 1]}).isna().tolist() == [True, False]


def test_score_matches_sklearn_metrics(data):
    from sklearn import metrics

    train, test = fr.split(data, test=0.25)
    assert (len(test), len(train.index.union(test.index))) == (75, 300)
    fit = fr.ols("y ~ x + offset(z)", train)
    scorers = [
        metrics.mean_squared_error,
        metrics.root_mean_squared_error,
        metrics.mean_absolute_error,
        metrics.max_error,
        metrics.r2_score,
    ]
    assert_close(fit.score(test), [scorer(test.y, fit.predict(test)) for scorer in scorers])
