"""Ridge, lasso and forward stagewise, against R, scikit-learn and the KKT conditions."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import linear_model
from support import MTCARS, assert_close, load_dataset, parametrize_r_cases

import formulareg as fr


def make_frame(x, y):
    return pd.DataFrame(x).add_prefix("x").assign(y=y)


def make_random_problem(row_count, column_count, seed=0):
    """Return correlated columns `x` of unequal scale, and a `y` that depends on the first three."""
    rng = np.random.default_rng(seed)
    unscaled_x = rng.normal(size=(row_count, column_count)) + rng.normal(size=(row_count, 1))
    x = unscaled_x * rng.uniform(0.1, 9, column_count) + 3
    return x, x[:, :3].sum(axis=1) + 3 * rng.normal(size=row_count)


def assert_kkt_conditions(fit, x, y, l1_ratio=1.0):
    """Assert that `fit` satisfies the KKT conditions of the elastic net on standardized `x`."""
    column_stds = x.std(axis=0)
    is_nonconstant, alpha = column_stds > 1e-12, fit.alpha
    beta = (fit.params.to_numpy()[1:] * column_stds)[is_nonconstant]
    residuals = y - fit.params.iloc[0] - x @ fit.params.to_numpy()[1:]
    covariances = ((x - x.mean(axis=0)).T @ residuals / len(y))[is_nonconstant]
    negative_gradient = covariances / column_stds[is_nonconstant] - alpha * (1 - l1_ratio) * beta
    violations = np.where(
        beta == 0,
        np.abs(negative_gradient) - alpha * l1_ratio,
        np.abs(negative_gradient - alpha * l1_ratio * np.sign(beta)),
    )
    assert violations.max(initial=0) <= 1e-8 * alpha
    assert abs(residuals.mean()) <= 1e-9 * np.abs(y).max()


@pytest.mark.parametrize("l1_ratio", [1, 0.5])
def test_lasso_reaches_optimum_with_one_operation_per_call(monkeypatch, l1_ratio):
    monkeypatch.setattr("formulareg.solvers.shrinkage.active_set.MAX_OPERATIONS_PER_CALL", 1)
    x, y = make_random_problem(40, 90)
    assert_kkt_conditions(
        fr.lasso("y ~ .", make_frame(x, y), alpha=0.01, l1_ratio=l1_ratio), x, y, l1_ratio
    )


@parametrize_r_cases("shrinkage")
def test_lasso_ridge_and_stagewise_match_r(case):
    data, expected = load_dataset(case["data"]).dropna(), case["expect"]
    for alpha, expected_lasso, expected_ridge in zip(
        case["alphas"], expected["lasso"], expected["ridge"], strict=True
    ):
        assert_close(fr.lasso(case["formula"], data, alpha=alpha).params, expected_lasso, 1e-6)
        assert_close(fr.ridge(case["formula"], data, alpha=alpha).params, expected_ridge, 1e-6)
    expected_cv, folds = expected["lasso_cv"], np.arange(len(data)) % 5
    for rule, key in (("min", "min"), ("1se", "one_se")):
        fit = fr.lasso(case["formula"], data, alphas=expected_cv["alphas"], folds=folds, rule=rule)
        assert_close(fit.alpha, expected_cv[key])
    assert_close(fit.cv, np.c_[expected_cv["mse"], expected_cv["se"]], 1e-4)
    y, x = fr.design_matrices(case["formula"], data)
    for arc_length, expected_stagewise in zip(
        expected["stagewise_arc_lengths"], expected["stagewise"], strict=True
    ):
        fit = fr.stagewise(case["formula"], data, step=1e-4, steps=round(arc_length / 1e-4))
        assert_close((fit.params - expected_stagewise) * x.std() / y.std(), 0, atol=3e-3)


@pytest.mark.parametrize("shape", [(200, 8), (30, 80), (40, 400)])
def test_ridge_and_elastic_net_match_sklearn(shape):
    x, y = make_random_problem(*shape)
    w = np.random.default_rng(1).uniform(0.5, 2, len(y))
    options = {"weights": w, "standardize": False, "alpha": 0.7}
    sklearn_models = {
        "ridge": (linear_model.Ridge(0.7 * w.sum()), {}),
        "lasso": (
            linear_model.ElasticNet(0.7, l1_ratio=0.3, tol=1e-13, max_iter=10**6),
            {"l1_ratio": 0.3},
        ),
    }
    for solver, (model, settings) in sklearn_models.items():
        for formula, has_intercept in (("y ~ .", True), ("y ~ 0 + .", False)):
            model.set_params(fit_intercept=has_intercept).fit(x, y, w)
            params = fr.fit(formula, make_frame(x, y), solver, **options, **settings).params
            assert_close(params, np.r_[[model.intercept_] * has_intercept, model.coef_], atol=1e-6)


def test_elastic_net_matches_glmnet(mtcars):
    assert_close(
        fr.lasso("mpg ~ .", mtcars, alpha=0.4, l1_ratio=0.5).params, MTCARS["elastic_net"], 1e-6
    )


@pytest.mark.parametrize(
    ("intercept", "expected"),
    [
        (1, [24.28707835, -4.358114216, 0.2770823543, 0.006517912219, 0.6386559903]),
        (0, [-2.734505284, 0.6778875615, 0.004203852785, 4.108541529]),
    ],
)
def test_penalty_weights_match_glmnet(mtcars, intercept, expected):
    """Compare with glmnet 5.0, where x is the model matrix without its intercept column.

    s <- sqrt(weighted.mean((mpg - intercept * weighted.mean(mpg, carb))^2, carb))
    k <- 0.5 + 0.5 * s; factors <- c(0, 3, 3, 0.5)
    glmnet(x, mpg, weights = carb, intercept = intercept, penalty.factor = factors,
           lambda = 0.4 * k * mean(factors), alpha = 0.5 / k, control = list(thresh = 1e-26))
    """
    fit = fr.lasso(
        f"mpg ~ {intercept} + wt + poly(qsec, 2, raw=True) + drat",
        mtcars,
        weights="carb",
        alpha=0.4,
        l1_ratio=0.5,
        penalty_weights={"wt": 0, "poly(qsec, 2, raw=True)": 3, "drat": 0.5},
    )
    assert_close(fit.params, expected, 1e-7)


@given(
    st.integers(3, 40),
    st.integers(1, 60),
    st.floats(-4, 0),
    st.sampled_from([1, 1, 0.5, 0.99]),
    st.integers(0, 99),
)
def test_kkt_conditions_hold_with_ties(row_count, column_count, log10_alpha, l1_ratio, seed):
    rng = np.random.default_rng(seed)
    x, y = rng.integers(0, 2, (row_count, column_count)) * 1.0, rng.integers(0, 4, row_count) + 0.5
    assert_kkt_conditions(
        fr.lasso("y ~ .", make_frame(x, y), alpha=10**log10_alpha, l1_ratio=l1_ratio),
        x,
        y,
        l1_ratio,
    )


@pytest.mark.parametrize(("l1_ratio", "alpha"), [(1, 0.01), (0.5, 0.05), (0.001, 3)])
def test_kkt_conditions_hold_on_wide_data(l1_ratio, alpha):
    x, y = make_random_problem(50, 1500)
    assert_kkt_conditions(
        fr.lasso("y ~ .", make_frame(x, y), alpha=alpha, l1_ratio=l1_ratio), x, y, l1_ratio
    )


def test_kkt_conditions_hold_on_collinear_credit_data():
    credit = fr.read("ISLR::Credit")
    y, x = fr.design_matrices("Balance ~ . - ID", credit)
    for alpha in (30, 1, 0.01):
        assert_kkt_conditions(
            fr.lasso("Balance ~ . - ID", credit, alpha=alpha), x.to_numpy()[:, 1:], y.to_numpy()
        )


def test_tied_columns_get_equal_slopes_and_shift_changes_only_intercept(small):
    orthogonal_data = {"a": [1, 0, -1, 0], "b": [0, 1, 0, -1], "y": [1, 1, -1, -1]}
    assert_close(
        fr.lasso("y ~ a + b", orthogonal_data, alpha=0.1, standardize=False).params,
        [0, 0.8, 0.8],
        atol=1e-12,
    )
    params, shifted_params = (
        fr.lasso(f"{response} ~ x + z", small, alpha=0.1).params for response in ("y", "I(y + 100)")
    )
    assert_close(shifted_params - params, [100, 0, 0], atol=1e-10)


def test_duplicate_and_constant_columns_get_expected_coefficients(data):
    data = data.assign(again=3 - 2 * data.x, one=0.1)
    for solver, settings in (("lasso", {"alpha": 0.01}), ("stagewise", {"steps": 150})):
        params = fr.fit("y ~ x + again + one + z", data, solver, **settings).params
        assert_close(params[["again", "one"]], 0)
        assert_close(params[["x", "z"]], fr.fit("y ~ x + z", data, solver, **settings).params[1:])
    params = fr.ridge("y ~ x + again + one", data, alpha=0.1).params
    assert_close(params[["again", "one"]], [-params["x"] / 2, 0])


@pytest.mark.parametrize("solver", ["lasso", "ridge"])
def test_zero_penalty_weight_leaves_term_unpenalized(data, solver):
    fit = fr.fit("y ~ x + g + z", data, solver, alpha=1e12, penalty_weights={"g": 0})
    assert_close(fit.fittedvalues, data.groupby("g").y.transform("mean"), 1e-9)
    with pytest.raises(fr.SettingError, match="not a term"):
        fr.fit("y ~ x", data, solver, penalty_weights={"q": 0})


@pytest.mark.parametrize("shape", [(60, 5), (30, 400), (8, 300)])
def test_stagewise_matches_reference_iteration(monkeypatch, shape):
    monkeypatch.setattr(
        "formulareg.solvers.shrinkage.correlation_screening._MIN_SCREENING_ELEMENTS", 0
    )
    x, y = make_random_problem(*shape)
    z, beta = (x - x.mean(axis=0)) / x.std(axis=0), np.zeros(shape[1])
    for _ in range(200):
        gradient = z.T @ ((y - y.mean()) / y.std() - z @ beta)
        beta[np.abs(gradient).argmax()] += 0.02 * np.sign(gradient[np.abs(gradient).argmax()])
    fit = fr.stagewise("y ~ .", make_frame(np.c_[x, -x[:, :3]], y), step=0.02, steps=200)
    assert_close(fit.params[1:], np.r_[beta * y.std() / x.std(axis=0), 0, 0, 0], atol=1e-12)
    assert len(fit.path) == 201


@pytest.mark.parametrize("shape", [(90, 6), (30, 250)])
@pytest.mark.parametrize(
    ("solver", "setting"), [("ridge", "alpha"), ("lasso", "alpha"), ("stagewise", "steps")]
)
def test_cv_error_matches_per_fold_refits(shape, solver, setting):
    data = make_frame(*make_random_problem(*shape)).assign(fold=np.arange(shape[0]) % 3)
    fit = fr.fit("y ~ .", data, solver, folds="fold")
    tuned_value, fold_mses = getattr(fit, setting), []
    for _, held_out in data.drop(columns="fold").groupby(data.fold):
        training = data.drop(index=held_out.index, columns="fold")
        fold_mses.append(
            fr.fit("y ~ .", training, solver, **{setting: tuned_value}).score(held_out)["mse"]
        )
    assert_close(fit.cv.loc[tuned_value], [np.mean(fold_mses), np.std(fold_mses) / 2**0.5], 1e-7)
    assert fit.cv["mse"].idxmin() == tuned_value
    assert_close(fit.path.loc[tuned_value], fit.params)


def test_ridge_effective_df_equals_hat_matrix_trace():
    x, y = make_random_problem(50, 6)
    z = (x - x.mean(axis=0)) / x.std(axis=0)
    assert_close(
        fr.ridge("y ~ .", make_frame(x, y), alpha=0.3).effective_df,
        np.trace(z @ np.linalg.solve(z.T @ z + 15 * np.eye(6), z.T)),
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"solver": "laso"}, "Did you mean 'lasso'"),
        ({"solver": "lasso", "alpah": 1}, "Did you mean 'alpha'"),
        ({"solver": "ridge", "alpha": -1}, "0 or more"),
        ({"solver": "ridge"}, r"more folds \(10\) than rows \(8\)"),
    ],
)
def test_invalid_settings_raise_setting_error(small, options, message):
    with pytest.raises(fr.SettingError, match=message):
        fr.fit("y ~ x", small, **options)


def test_lasso_pvalues_raise_attribute_error(small):
    with pytest.raises(AttributeError, match="has no pvalues"):
        fr.lasso("y ~ x", small, alpha=1).pvalues  # noqa: B018


def test_alpha_grid_covers_columns_of_different_scales():
    credit, formula = fr.read("ISLR::Credit"), "Balance ~ Income + I(Limit^2) + Limit + Student"
    for options in ({"standardize": False}, {"penalty_weights": {"Limit": 1e-6}}):
        assert_close(
            fr.lasso(formula, credit, **options).rsquared, fr.ols(formula, credit).rsquared, 1e-3
        )


def test_zero_penalty_reduces_to_least_squares():
    x, y = make_random_problem(60, 260)
    assert_close(
        fr.lasso("y ~ .", make_frame(x, y), alpha=0, l1_ratio=0.1).fittedvalues, y, atol=1e-8
    )
    assert fr.ridge("y ~ x0 + I(2 * x0) + x1", make_frame(x, y), alpha=0).effective_df == 2
    explicit_intercept_fit = fr.ridge(
        "y ~ 0 + one + x0", make_frame(x, y).assign(one=1), alpha=1, penalty_weights={"one": 0}
    )
    assert_close(
        explicit_intercept_fit.params, fr.ridge("y ~ x0", make_frame(x, y), alpha=1).params
    )


def test_ridge_is_accurate_on_nearly_collinear_columns():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 5)) @ rng.normal(size=(5, 30))
    x += 1e-5 * rng.normal(size=x.shape)
    data = pd.DataFrame(x).add_prefix("x").assign(y=x[:, 0] + rng.normal(size=400))
    scaled_x, alpha = (x - x.mean(axis=0)) / x.std(axis=0), 5e-6
    augmented_x = np.vstack([scaled_x / 400**0.5, alpha**0.5 * np.eye(30)])
    augmented_y = np.r_[(data.y - data.y.mean()) / 400**0.5, np.zeros(30)]
    expected = np.linalg.lstsq(augmented_x, augmented_y)[0]
    actual = fr.ridge("y ~ .", data, alpha=alpha).params.iloc[1:] * x.std(axis=0)
    assert_close(actual, expected, 0, 2e-9 * np.abs(expected).max())
