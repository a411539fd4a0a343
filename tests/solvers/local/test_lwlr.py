"""Locally weighted regression, against R, scikit-learn and a direct fit at each query."""

import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from invariance import assert_invariant_to_coding
from scipy.stats import t
from sklearn.model_selection import cross_val_predict
from sklearn.neighbors import KNeighborsRegressor
from support import MTCARS, assert_close, load_dataset, make_regression_data, parametrize_r_cases

import formulareg as fr


def compute_smoother_row(x, query, bandwidth, degree, weights=1.0, extra_columns=None):
    """Return the smoother matrix row at `query`, and the local design's condition number.

    The row, of shape (n_rows,), maps the response to the prediction of a weighted polynomial fit
    with a Gaussian kernel. `extra_columns` enter the design but not the distances.
    """
    offsets = (x - query) / bandwidth
    squared_distances = (offsets**2).sum(axis=1)
    sqrt_weights = np.sqrt(np.exp((squared_distances.min() - squared_distances) / 2) * weights)
    axes = range(x.shape[1])
    columns = [
        np.ones(len(x)),
        *(offsets.T if degree else []),
        *(() if extra_columns is None else extra_columns),
    ]
    columns += [offsets[:, i] * offsets[:, j] for i in axes for j in axes if i <= j and degree == 2]
    design = np.transpose(columns) * sqrt_weights[:, None]
    column_norms = np.linalg.norm(design, axis=0) + 1e-300
    smoother_row = np.linalg.pinv(design / column_norms, 1e-6)[0] / column_norms[0] * sqrt_weights
    return smoother_row, np.linalg.cond(design / column_norms)


@parametrize_r_cases("local")
def test_lwlr_matches_r(case):
    data, expected = load_dataset(case["data"]), case["expect"]
    bandwidth = dict(zip(expected["at"], case["bandwidth"], strict=True))
    assert_close(
        fr.lwlr(case["formula"], data, bandwidth=bandwidth).predict(expected["at"]),
        expected["gaussian"],
        1e-8,
    )
    for loess in expected["loess"]:
        fit = fr.lwlr(case["formula"], data, span=loess["span"], degree=loess["degree"])
        assert_close(fit.predict(expected["at"]), loess["fit"], 1e-8)


@pytest.mark.parametrize(
    ("case_name", "options"),
    [
        ("wide", {"span": 2}),
        ("robust", {"span": 0.8, "robust": True}),
        ("weighted", {"span": 0.75, "degree": 2, "weights": "carb"}),
    ],
)
def test_large_span_robust_and_weighted_fits_match_r_loess(mtcars, case_name, options):
    assert_close(
        fr.lwlr("mpg ~ hp + wt", mtcars, **options).predict(pd.DataFrame(MTCARS["new"])[1:3]),
        MTCARS[f"loess_{case_name}"],
        1e-7,
    )


@pytest.mark.parametrize("predictors", [["x"], ["x", "z"]])
def test_uniform_kernel_matches_sklearn_nearest_neighbors(data, predictors):
    fit = fr.lwlr(f"y ~ {' + '.join(predictors)}", data, neighbors=7, kernel="uniform", degree=0)
    new_data = make_regression_data(50, seed=1)
    assert_close(
        fit.predict(new_data),
        KNeighborsRegressor(7).fit(data[predictors], data.y).predict(new_data[predictors]),
    )


DISTRIBUTIONS = {
    "uniform": lambda rng, size: rng.uniform(0, 10, size),
    "heavy_tailed": lambda rng, size: rng.standard_cauchy(size),
    "clustered": lambda rng, size: rng.choice([0, 1, 30], size) + rng.normal(size=size) / 20,
    "offset": lambda rng, size: 1.7e9 + rng.integers(0, 40, size) / 4,
}


@settings(max_examples=80)
@given(
    st.sampled_from(list(DISTRIBUTIONS)),
    st.integers(1, 3),
    st.integers(0, 2),
    st.floats(-1.5, 2),
    st.integers(0, 99),
)
def test_fast_summation_matches_direct_fit(
    distribution, dimension_count, degree, log10_bandwidth, seed
):
    rng = np.random.default_rng(seed)
    x, w = DISTRIBUTIONS[distribution](rng, (1500, dimension_count)), rng.uniform(0.5, 2, 1500)
    data = pd.DataFrame(x).add_prefix("x").assign(y=np.sin(x).sum(axis=1) + rng.normal(size=1500))
    queries = x[:400] + rng.normal(size=(400, dimension_count)) / 10
    with warnings.catch_warnings(action="ignore"):
        predictions = fr.lwlr(
            "y ~ .", data, bandwidth=10**log10_bandwidth, degree=degree, weights=w
        ).predict(pd.DataFrame(queries).add_prefix("x"))
    assert np.isfinite(predictions).all()
    for query, prediction in zip(queries[::10], predictions[::10], strict=True):
        smoother_row, condition_number = compute_smoother_row(
            x, query, 10**log10_bandwidth, degree, w
        )
        if condition_number < 3e3:  # above this, the reference's own error reaches 1e-8
            assert_close(prediction, smoother_row @ data.y, 1e-8, 1e-8)


@pytest.mark.parametrize("row_count", [120, 900])
def test_fitted_values_df_and_intervals_match_smoother_matrix(row_count):
    data = make_regression_data(row_count)
    x = data[["x"]].to_numpy()
    y = data.y.to_numpy()
    w = data.w.to_numpy()
    dummies = pd.get_dummies(data.h).to_numpy(float)[:, 1:]
    smoother = np.array(
        [
            compute_smoother_row(x, x[i], 0.8, 1, w, (dummies - dummies[i]).T)[0]
            for i in range(row_count)
        ]
    )
    fit = fr.lwlr("y ~ x + h", data, bandwidth=0.8, weights="w")
    assert_close(fit.fittedvalues, smoother @ y, atol=1e-9)
    assert_close(fit.effective_df, np.trace(smoother))
    variances = smoother**2 @ (1 / w)
    df = row_count - 2 * np.trace(smoother) + variances @ w

    half_width = t.ppf(0.975, df) * np.sqrt((y - smoother @ y) ** 2 @ w / df * (variances + 1))
    assert_close(fit.predict(data, interval="prediction")["upper"], smoother @ y + half_width, 1e-8)


def test_bandwidth_minimizes_leave_one_out_mse():
    data = make_regression_data(60)
    data.loc[0, "x"] = 30.0
    fit = fr.lwlr("y ~ x", data)
    bandwidth = fit.bandwidth["x"]
    assert fit.cv["mse"].idxmin() == bandwidth
    with warnings.catch_warnings(action="ignore"):
        loo_residuals = [
            data.y[i]
            - fr.lwlr("y ~ x", data.drop(index=i), bandwidth=bandwidth)
            .predict(data[i : i + 1])
            .item()
            for i in range(60)
        ]
    assert_close(fit.cv["mse"].min(), np.mean(np.square(loo_residuals)), 1e-7)


def test_bandwidth_search_recovers_high_frequency_signal():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, 5000)
    fit = fr.lwlr("y ~ x", {"x": x, "y": np.sin(150 * x) + rng.normal(size=5000) / 3})
    assert np.std(fit.fittedvalues - np.sin(150 * x)) < 0.1


@pytest.mark.parametrize("bandwidth", [1e9, 1e300])
def test_very_large_bandwidth_equals_ols(data, bandwidth):
    for formula in ("y ~ x + h", "y ~ x + z + h"):
        coefficients = fr.lwlr(formula, data, bandwidth=bandwidth).local_coefficients(data)
        assert_close(coefficients, np.tile(fr.ols(formula, data).params, (300, 1)), 1e-7)


@pytest.mark.parametrize("bandwidth", [0.05, 1e-9, 1e-300])
def test_tiny_bandwidth_predicts_mean_of_nearest_tied_rows(bandwidth):
    data = {"x": np.repeat([1, 2, 3], 4), "y": [1, 2, 3, 10, 4, 5, 6, 13, 7, 8, 9, 16]}
    fit = fr.lwlr("y ~ x", data, bandwidth=bandwidth)
    assert_close(fit.predict({"x": [1, 2, 3]}), [4, 7, 10])
    with pytest.warns(fr.FormulaRegWarning, match="far outside"):
        assert_close(fit.predict({"x": [-50, 1e3, 1e200]}), [4, 10, 10])


def test_robust_fits_ignore_outliers():
    x = np.linspace(0, 6, 400)
    y = (
        np.sin(x)
        + np.random.default_rng(0).normal(size=400) / 20
        + 30 * (np.arange(400) % 40 == 20)
    )
    fit = fr.lwlr("y ~ x", {"x": x, "y": y}, bandwidth=0.2, robust=True)
    assert np.abs(fit.fittedvalues - np.sin(x)).max() < 0.1


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ g", {}, "numeric predictor"),
        ("y ~ x * z", {}, "does not accept x:z"),
        ("y ~ x", {"bandwidth": 0}, "positive"),
        ("y ~ x", {"bandwidth": 1, "span": 0.5}, "mutually exclusive"),
        ("y ~ x + z", {"bandwidth": {"x": 1}}, "each of x and z"),
    ],
)
def test_invalid_formula_or_options_raise_setting_error(data, formula, options, message):
    with pytest.raises(fr.SettingError, match=message):
        fr.lwlr(formula, data, **options)


@pytest.mark.parametrize("contrast", ["treatment", "sum"])
@pytest.mark.parametrize("options", [{"bandwidth": 0.3}, {"neighbors": 20}, {"span": 0.4}])
def test_locally_absent_level_predicts_nan_for_any_batch(contrast, options):
    x = np.linspace(0, 10, 200)
    data = {"x": x, "y": 2 * x + 10 * (x >= 5), "g": x >= 5}
    fit = fr.lwlr(f"y ~ x + C(g, {contrast})", data, **options)
    for queries in ([1], [1, 9], [1, *np.linspace(5, 10, 900)]):
        with pytest.warns(
            fr.FormulaRegWarning, match="1 row, and is NaN: no training row of the same"
        ):
            predictions = fit.predict({"x": queries, "g": True}, interval="confidence")
        assert predictions.iloc[0].isna().all()
        assert_close(predictions["fit"][1:], 2 * np.array(queries[1:]) + 10, 1e-7)


@pytest.mark.parametrize("row_count", [90, 3000])
@pytest.mark.parametrize("options", [{"bandwidth": 0.3}, {"span": 0.2}])
def test_locally_absent_level_has_nan_coefficient(row_count, options):
    x = np.linspace(0, 30, row_count)
    parity = np.arange(row_count) % 2
    g = np.where(x < 15, np.array(["a", "b"])[parity], np.array(["b", "c"])[parity])
    data = pd.DataFrame({"x": x, "g": g, "y": 1 + 2 * x + 3 * (g == "b") + 7 * (g == "c")})
    fit = fr.lwlr("y ~ x + g", data, **options)
    with pytest.warns(fr.FormulaRegWarning, match="slopes are not estimable"):
        coefficients = fit.local_coefficients(data)
    assert_close(
        coefficients[x < 5], np.tile([1, 2, 3, np.nan], (np.count_nonzero(x < 5), 1)), 1e-6
    )
    # The reference level is absent there, so only the slope of x is estimable.
    assert coefficients[x > 25].drop(columns="x").isna().all(axis=None)
    assert_close(coefficients["x"], 2, 1e-6)
    summary = " ".join(str(fit.summary()).split())
    assert "slopes are not estimable" in summary
    assert "nan" not in summary.replace("are NaN", "").lower()


def test_slope_is_nan_when_all_neighbors_are_tied():
    data = {"x": np.repeat([1, 2, 3], 4), "y": np.arange(12)}
    fit = fr.lwlr("y ~ x", data, neighbors=4)
    with pytest.warns(fr.FormulaRegWarning, match="slopes are not estimable for 1 row"):
        assert fit.local_coefficients({"x": [2]}).isna().all(axis=None)
    assert_close(fit.predict({"x": [2]}), [5.5])
    assert_close(
        fr.lwlr("y ~ x", data, neighbors=4, degree=0).local_coefficients({"x": [2]}), [[5.5, 0]]
    )


def test_leave_one_out_ignores_factors_for_singleton_level():
    x = np.arange(20.0)
    data = {"x": x, "y": x + 6 * (x == 7), "g": x == 7}
    assert_close(fr.lwlr("y ~ x + g", data, bandwidth=2).loo_mse, 6**2 / 20)


@pytest.mark.parametrize("neighbors", [1, 2, 5])
def test_leave_one_out_mse_matches_sklearn_nearest_neighbors(neighbors):
    data = make_regression_data(60)
    predicted = cross_val_predict(KNeighborsRegressor(neighbors), data[["x"]], data.y, cv=60)
    fit = fr.lwlr("y ~ x", data, neighbors=neighbors, kernel="uniform", degree=0)
    assert_close(fit.loo_mse, np.mean((data.y - predicted) ** 2))


def test_robust_fit_keeps_noisy_rows_when_most_residuals_are_zero():
    x = np.linspace(0, 10, 200)
    y = np.where(x > 7, 2 * (x - 7) + np.random.default_rng(0).normal(size=200), 0)
    assert_close(
        fr.lwlr("y ~ x", {"x": x, "y": y}, span=0.3, robust=True).predict({"x": [8.5]}),
        [3],
        atol=0.6,
    )


@pytest.mark.parametrize("predictors", [["x"], ["x", "z"]])
def test_levels_confined_to_a_region_match_direct_fit(predictors):
    data = make_regression_data(1500).assign(
        h=lambda d: d.h.where(d.x > 3, "a").where(d.x < 8, "z")
    )
    x, dummies = data[predictors].to_numpy(), pd.get_dummies(data.h).to_numpy(float)[:, 1:]
    fitted_values = fr.lwlr(f"y ~ {' + '.join(predictors)} + h", data, bandwidth=0.4).fittedvalues
    for i in range(0, 1500, 15):
        dummy_offsets = (dummies - dummies[i]).T
        assert_close(
            fitted_values[i],
            compute_smoother_row(x, x[i], 0.4, 1, extra_columns=dummy_offsets)[0] @ data.y,
            atol=1e-8,
        )


def test_default_bandwidth_ignores_row_order_when_the_error_curve_is_flat():
    """With this seed x is rounded, so that all narrow bandwidths have the same error."""
    assert_invariant_to_coding(796, "treatment", "lwlr", "x + {g}")
