"""Fold assignment, `cross_validate`, `compare` and the best-subset path.

The oracles are scikit-learn, explicit loops over the folds, and published results of R's leaps.
"""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import PredefinedSplit, cross_val_score
from support import assert_close, make_regression_data

import formulareg as fr
from formulareg.estimation.folds import Folds


def test_folds_are_balanced_and_independent_of_batching():
    def assign_folds(start, row_count, fold_count, seed):
        return Folds(fold_count, seed, 103).assign_rows(start, row_count, {})

    fold_ids = assign_folds(0, 103, 10, seed=4)
    assert np.bincount(fold_ids).tolist() == [11] * 3 + [10] * 7
    assert np.array_equal(np.r_[assign_folds(0, 37, 10, 4), assign_folds(37, 66, 10, 4)], fold_ids)
    assert not np.array_equal(assign_folds(0, 103, 10, 5), fold_ids)


def test_cross_validate_uses_common_rows_and_folds(data):
    data.loc[:19, "z"] = np.nan
    folds, complete_rows = np.arange(300) % 4, data.dropna()
    scores = fr.cross_validate(["y ~ x", "y ~ x + z"], data, folds=folds)
    for (_, row), predictors in zip(scores.iterrows(), (["x"], ["x", "z"]), strict=True):
        fold_mses = -cross_val_score(
            LinearRegression(),
            complete_rows[predictors],
            complete_rows.y,
            cv=PredefinedSplit(folds[20:]),
            scoring="neg_mean_squared_error",
        )
        reference_fit = LinearRegression().fit(complete_rows[predictors], complete_rows.y)
        residuals = complete_rows.y - reference_fit.predict(complete_rows[predictors])
        training_mse = np.mean(residuals**2)
        assert_close(row, [fold_mses.mean(), fold_mses.std(ddof=1) / 2, training_mse, 280, 0, 0])
    assert "Dropped 20 rows" in str(scores) and "complete for every model" in str(fr.table(scores))
    assert len(scores.plot().axes[0].get_xticklabels()) == 2


def test_transforms_and_tuning_are_refitted_in_each_fold(data):
    formula, folds = "y ~ ns(x, df=5) + z", np.arange(300) % 3
    fold_mses = [
        fr.lasso(formula, data[folds != k]).score(data[folds == k])["mse"] for k in range(3)
    ]
    scores = fr.cross_validate(formula, data, ["ols", "lasso"], folds=folds)
    assert_close(scores.loc[f"lasso: {formula}", "mse"], np.mean(fold_mses))


def test_cv_score_is_independent_of_other_models(data):
    data["rare"] = np.where(data.index == 7, "c", np.where(data.z > 0, "a", "b"))
    data["lone"] = 1.0 * (data.index == 9)
    formulas = ["y ~ x", "y ~ x + C(rare, ref='c')", "y ~ x + lone", "y ~ cut(x, 3)"]
    scores = fr.cross_validate(formulas, data)
    for formula in formulas:
        assert_close(scores.loc[formula], fr.cross_validate(formula, data).iloc[0])
    assert scores["unseen"].tolist() == [0, 1, 0, 0]
    assert scores["left_out"].tolist()[:3] == [0, 0, 1]
    assert (scores["nobs"] + scores["left_out"] == 300).all()


def test_cross_validate_rejects_different_responses(data):
    with pytest.raises(fr.SettingError, match="different responses"):
        fr.cross_validate(["y ~ x", "log(w) ~ x"], data)


def test_compare_tabulates_fits_and_notes_incomparable_statistics(data):
    ols_fit, lasso_fit = fr.ols("y ~ x", data), fr.lasso("y ~ x + z", data[1:], alpha=0.1)
    report = fr.compare(ols_fit, lasso_fit, names=["small", "big"])
    rows = {row[0]: row[1:] for row in report.sections[0].rows}
    assert rows["z"] == [None, lasso_fit.params["z"]]
    assert rows["AIC"] == [ols_fit.aic, None]
    assert "not comparable" in " ".join(str(report).split())


def test_settings_apply_to_every_solver_that_accepts_them(data):
    scores = fr.cross_validate([("y ~ x", "lasso"), "y ~ 1"], data, alpha=1e6)
    assert_close(scores["mse"].iloc[0], scores["mse"].iloc[1])


def test_best_subset_path_supports_refit_repr_and_plot():
    """The seven-term model is the one that leaps finds in James et al., ISLR, chapter 6."""
    expected_terms = ["Hits", "Walks", "CAtBat", "CHits", "CHmRun", "Division", "PutOuts"]
    search = fr.best_subset("Salary ~ .", "ISLR::Hitters")
    assert search.path.loc[7, "terms"] == expected_terms
    assert search.refit(7).params["CHmRun"] == pytest.approx(1.4420538)
    assert "+ CAtBat + CHits + CHmRun - AtBat - CRBI" in repr(search.path)
    assert max(map(len, repr(search.path).splitlines())) < 90
    criterion_axes, term_axes = search.plot("path").axes
    assert all(tick % 1 == 0 for tick in [*criterion_axes.get_xticks(), *term_axes.get_yticks()])
    with pytest.raises(fr.SettingError, match="index label of path"):
        search.refit(20)


@pytest.mark.parametrize("is_repeated", [False, True], ids=["frequencies", "sorted rows"])
def test_random_folds_of_a_table_have_the_error_of_independent_folds(is_repeated):
    cell_count, cell_size = 100, 20
    events = np.random.default_rng(0).binomial(cell_size, 0.5, cell_count)
    table = pd.DataFrame({"g": np.arange(cell_count).repeat(2), "y": [0, 1] * cell_count})
    table["n"] = np.c_[cell_size - events, events].ravel()
    data, options = (
        (table.loc[table.index.repeat(table.n)], {})
        if is_repeated
        else (table, {"freq_weights": "n"})
    )
    scores = fr.cross_validate("y ~ C(g)", data, **options).iloc[0]
    # A cell's mean is estimated from about 18 observations, and fitted to all 20.
    assert scores["mse"] / scores["train_mse"] == pytest.approx(
        (1 + 1 / 18) / (1 - 1 / 20), abs=0.02
    )


def test_huge_frequencies_are_divided_evenly_among_random_folds():
    folds, frequencies = Folds(5, 0, 10**12), np.array([3, 10**11, 10**6])
    counts = np.array(
        [folds.count_selected_observations(np.arange(5) == k, 7, frequencies, {}) for k in range(5)]
    )
    assert np.array_equal(counts.sum(axis=0), frequencies)
    assert np.abs(counts[:, 1:] / frequencies[1:] - 0.2).max() < 1e-3


@pytest.mark.parametrize(
    "formula, options",
    [
        ("y ~ x * g + I(2 * x) + offset(z)", {}),
        ("y ~ 0 + x + log(w)", {"weights": "w", "cov_type": "HC1"}),
        ("y ~ x + g", {"freq_weights": "w"}),
        ("y ~ x + C(level)", {}),
        ("y ~ x + is_first", {}),
        ("y ~ ns(x, df=3)", {}),
        ("y ~ poly(x, 3) + scale(z)", {}),
        ("y ~ scale(x) + abs(scale(x))", {}),
        ("y ~ 0 + poly(x, 2)", {}),
    ],
)
def test_leave_one_out_equals_a_labeled_fold_for_each_observation(formula, options):
    data = make_regression_data(36 if "freq_weights" in options else 72, level_count=2)
    data = data.assign(
        level=data.index // 2, w=1 + data.index % 2, is_first=1.0 * (data.index == 0)
    )
    actual = fr.cross_validate(formula, data, folds="loo", **options)
    if "freq_weights" in options:
        data, options = data.loc[data.index.repeat(data.w)], {}
    expected = fr.cross_validate(formula, data, folds=np.arange(len(data)), **options)
    assert_close(actual, expected, 1e-8)


def test_prediction_interval_of_a_short_panel_excludes_the_variance_between_levels():
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"unit": rng.permutation(400) // 2, "x": rng.normal(size=400)})
    data["y"] = 30 * rng.normal(size=200)[data.unit] + data.x + rng.normal(size=400)
    intervals = fr.ridge("y ~ x | unit", data, alpha=0.01).predict(data, interval="prediction")
    # A held-out row is predicted from the one other row of its unit, with an error variance of 2.
    assert (intervals.upper - intervals.lower).mean() == pytest.approx(2 * 1.96 * 2**0.5, rel=0.2)
