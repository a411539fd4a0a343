"""Cross-validation and the bootstrap with clusters, time order, rare levels and selection.

The reference is an explicit loop of refits, an equivalent model or an analytic standard error.
"""

import numpy as np
import pandas as pd
import pytest
from scipy import signal
from support import assert_close, make_glm_data, make_regression_data

import formulareg as fr


def make_noise_data(row_count=120, column_count=30, seed=0):
    """Return independent standard normal predictors and response."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(row_count, column_count))).add_prefix("x")
    return data.assign(y=rng.normal(size=row_count))


def test_fixed_effects_lasso_selects_few_noise_columns_in_short_panel():
    def count_selected_columns(seed):
        data = make_noise_data(seed=seed).assign(unit=np.arange(120) // 2)
        return np.count_nonzero(fr.lasso("y ~ . | unit", data).params)

    assert np.mean(list(map(count_selected_columns, range(10)))) < 8


def test_folds_keep_singleton_levels():
    data = make_regression_data(120, level_count=60)
    absorbed_scores, dummy_scores = fr.cross_validate(["y ~ x | g", "y ~ x + g"], data).to_numpy()
    assert_close(absorbed_scores, dummy_scores)


@pytest.mark.parametrize("folds", ["loo", 25, 100])
def test_folds_do_not_split_clusters_shared_by_all_models(folds, data):
    expected = fr.cross_validate("y ~ x + z", data, folds="firm")
    assert_close(
        fr.cross_validate(fr.ols("y ~ x + z", data, cluster="firm"), data, folds=folds), expected
    )


@pytest.mark.parametrize("formulas", [["y ~ x | firm"], ["y ~ x + C(firm)"]])
def test_folds_split_a_cluster_that_is_in_the_formula(formulas, data):
    assert_close(
        fr.cross_validate(formulas, data, cluster="firm"), fr.cross_validate(formulas, data)
    )


def test_folds_split_a_cluster_that_some_model_lacks(data):
    fits = [fr.ols("y ~ x", data, cluster="firm"), fr.ols("y ~ z", data)]
    assert_close(fr.cross_validate(fits, data), fr.cross_validate(["y ~ x", "y ~ z"], data))


def test_hac_fit_uses_block_bootstrap_in_time_order():
    rng = np.random.default_rng(0)
    x, y = signal.lfilter([1], [1, -0.8], rng.normal(size=(2, 1500)))
    data = pd.DataFrame({"t": range(1500), "x": x, "y": y}).sample(frac=1, random_state=0)
    fit = fr.ols("y ~ x", data, time="t", cov_type="HAC", maxlags=20)
    assert_close(fit.bootstrap(400)["se"], fit.bse, 0.12)
    assert fit.bse["x"] > 1.7 * fr.ols("y ~ x", data).bse["x"]


def test_bootstrap_skips_absent_levels_of_absorbed_factor():
    data = make_regression_data(120, level_count=40)
    fit = fr.ols("y ~ x + g", data)
    resamples = [data.iloc[np.random.default_rng([0, k]).integers(0, 120, 120)] for k in range(20)]
    replicate_params = [
        fr.ols(fit.formula, rows).params for rows in resamples if (rows.g == "g000").any()
    ]
    expected = pd.DataFrame(replicate_params).std().filter(like="g[")
    assert_close(fit.bootstrap(20)["se"][expected.index], expected)


def test_frequently_separated_coefficient_has_nan_bootstrap_standard_error():
    data = make_glm_data("binomial")
    data.loc[data.g == "g002", "y"] = np.eye(100)[0]
    table = fr.glm("y ~ z + g", data, "binomial").bootstrap(40)
    assert table.index[table["se"].isna()].tolist() == ["g[T.g002]"]


def test_refit_keeps_only_selected_missing_indicators():
    data = make_noise_data(200, 3).assign(y=lambda d: d.y + d.x0 + 3 * (d.index < 40))
    data.loc[:39, "x1"] = data.loc[100:110, "x0"] = np.nan
    search = fr.stepwise("y ~ .", data, missing="impute")
    assert search.selected == ["x0", "is.na(x1)"]
    refit = search.refit()
    assert list(refit.params.index) == ["Intercept", "x0", "is.na(x1)[T.True]"]
    assert_close(refit.rsquared, search.rsquared)
    assert "is.na(x0)[T.True]" not in refit.update(". ~ . + x2").params


def test_cross_validation_of_refit_repeats_variable_selection(tmp_path):
    data = make_noise_data(80)
    search = fr.stepwise("y ~ .", data, criterion="aic", direction="forward")
    refit, expected = search.refit(), fr.cross_validate(search, data)
    refit.save(tmp_path / "model.json")
    for fit in (refit, refit.update(cov_type="HC1"), fr.load(tmp_path / "model.json")):
        assert_close(fr.cross_validate(fit, data), expected)
        assert "chosen by stepwise" in " ".join(fit.notes)
        assert "chosen by stepwise" in str(fr.compare(fit))
    unselected_term = next(name for name in data if name not in search.selected)
    forced_search = fr.stepwise(
        "y ~ .", data, criterion="aic", direction="forward", keep=unselected_term
    )
    extended_fit = refit.update(f". ~ . + {unselected_term}")
    assert_close(fr.cross_validate(extended_fit, data), fr.cross_validate(forced_search, data))


def test_cross_validation_of_fixed_size_refit_repeats_search_at_that_size():
    data = make_noise_data(40, 6).assign(fold=np.arange(40) % 4)
    refit = fr.best_subset("y ~ . - fold", data).refit(at=2)
    squared_error_sum = 0
    for _, held_out in data.groupby("fold"):
        fit = fr.best_subset("y ~ . - fold", data.drop(held_out.index)).refit(at=2)
        squared_error_sum += ((held_out.y - fit.predict(held_out)) ** 2).sum()
    assert_close(fr.cross_validate(refit, data, folds="fold")["mse"], squared_error_sum / 40)


def test_a_refit_keeps_the_subset_of_its_search(data):
    search = fr.stepwise("y ~ x + z + w", data, subset="h != 'u'")
    assert_close(fr.cross_validate(search.refit(), data), fr.cross_validate(search, data))


def test_refit_with_lags_keeps_rows_on_bootstrap_and_update():
    data = make_regression_data().assign(t=range(300), y=lambda d: d.y + d.x.shift().fillna(0))
    search = fr.stepwise("y ~ x + lag(x) + lag(z, 2)", data, time="t")
    refit = search.refit()
    assert_close(refit.bootstrap(5), search.bootstrap(5).loc[refit.params.index])
    assert_close(refit.update(cov_type="HC1").params, refit.params)


@pytest.mark.parametrize("rare_level", ["a", "z"])
def test_inner_folds_with_fixed_effects_keep_an_unpenalized_factor(rare_level):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=90), "h": rng.choice(list("uvw"), 90)})
    data = data.assign(g=rng.integers(0, 5, 90), fold=np.arange(90) % 3)
    data.loc[[0, 3], "h"] = rare_level  # the reference level or the last level, only in fold 0
    data["y"] = data.x + 2 * (data.h == "v") + data.g + rng.normal(size=90)
    search = fr.stepwise("y ~ x + h | g", data, criterion="cv", folds="fold")
    expected = fr.cross_validate("y ~ x + h + C(g)", data, folds="fold")["mse"].iloc[0]
    assert search.solution.cv.mse[-1] == pytest.approx(expected)


def test_fold_missing_a_level_of_forced_term_scores_same_models():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=60), "g": rng.choice(list("abc"), 60)})
    data = data.assign(y=data.x + rng.normal(size=60), fold=np.arange(60) % 3)
    data.loc[0, "g"] = "rare"
    search = fr.stepwise("y ~ x + g", data, criterion="cv", folds="fold", keep=["g"])
    expected = fr.cross_validate(["y ~ g", "y ~ x + g"], data, folds="fold")["mse"]
    assert search.solution.cv.mse == pytest.approx(expected[["y ~ g", "y ~ x + g"]].to_numpy())
