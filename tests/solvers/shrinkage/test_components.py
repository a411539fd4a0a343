"""Principal components regression and partial least squares, against R, scikit-learn and OLS."""

import json
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from scipy.linalg import hadamard
from sklearn.cross_decomposition import PLSRegression
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import ROOT, assert_close, make_regression_data, write_parquet_parts

import formulareg as fr

R_RESULTS = json.loads((ROOT / "tests/reference/components.json").read_text())
parametrize_solvers = pytest.mark.parametrize("solver", ["pcr", "pls"])


def make_correlated_data(row_count, column_count, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, 3)) @ rng.normal(size=(3, column_count))
    x += rng.normal(size=x.shape)
    y = x @ rng.normal(size=column_count) + rng.normal(size=row_count)
    x = (x + 5) * 10 ** rng.uniform(-3, 3, column_count)
    return pd.DataFrame(x).add_prefix("x").assign(y=y)


def make_orthogonal_data():
    """Return four orthogonal columns, whose correlation matrix has four tied eigenvalues."""
    x = pd.DataFrame(hadamard(16)[:, 1:5] * 1.0).add_prefix("x")
    return x.assign(y=np.random.default_rng(0).normal(size=16))


def predict_with_sklearn(solver, component_count, training_data, new_data):
    steps = (
        [PCA(component_count, svd_solver="full"), LinearRegression()]
        if solver == "pcr"
        else [PLSRegression(component_count)]
    )
    model = make_pipeline(StandardScaler(), *steps)
    model.fit(training_data.drop(columns="y"), training_data.y)
    return model.predict(new_data.drop(columns="y"))


@parametrize_solvers
def test_fit_and_variance_explained_equal_r(solver):
    fit, expected = fr.fit("Salary ~ .", "ISLR::Hitters", solver, components=5), R_RESULTS[solver]
    assert fit.components == 5
    assert fit.path.index.tolist() == [0, 1, 2, 3, 4, 5]
    assert_close(fit.fittedvalues[:5], expected["fitted"])
    assert_close(fit.params[1:], expected["slopes"])
    assert_close(fit.solution.facts["X variance explained"], expected["explained_x"])
    assert_close(fit.solution.facts["y variance explained"], expected["explained_y"])


@parametrize_solvers
def test_cv_curve_and_selection_equal_r(solver):
    data, expected = fr.read("ISLR::Hitters").dropna(), R_RESULTS[solver]["cv_mse"]
    fit = fr.fit("Salary ~ .", data, solver, folds=np.arange(len(data)) % 10)
    assert_close(fit.cv["mse"][1:], expected)
    assert fit.components == np.argmin(expected) + 1
    threshold = min(expected) + fit.cv["se"][fit.components]
    assert fit.update(rule="1se").components == np.argmax(np.array(expected) <= threshold) + 1


@parametrize_solvers
@pytest.mark.parametrize("shape", [(60, 8), (20, 50), (25, 300), (12, 12_000)], ids=str)
@pytest.mark.filterwarnings("ignore:The prediction extrapolates")
def test_predictions_equal_sklearn(solver, shape):
    data = make_correlated_data(shape[0] + 5, shape[1])
    training_data, new_data = data[5:], data[:5]
    assert_close(
        fr.fit("y ~ .", training_data, solver, components=4).predict(new_data),
        predict_with_sklearn(solver, 4, training_data, new_data),
    )


@parametrize_solvers
@pytest.mark.parametrize("column_count", [30, 300])
def test_fold_of_lower_rank_uses_all_its_components(solver, column_count):
    data, folds = make_correlated_data(12, column_count), np.arange(12) % 3
    cv_mse = fr.fit("y ~ .", data, solver, folds=folds).cv["mse"]
    assert cv_mse.index[-1] == 11
    for count in (2, 7, 11):
        residuals = [
            data.y[folds == fold]
            - predict_with_sklearn(solver, min(count, 7), data[folds != fold], data[folds == fold])
            for fold in range(3)
        ]
        assert_close(cv_mse[count], np.mean(np.square(residuals)))


@parametrize_solvers
def test_refits_of_lower_rank_equal_ols(solver):
    data = make_regression_data(60).assign(rare=np.arange(60) == 7)
    fit = fr.fit("y ~ x + z + rare", data, solver, components=3)
    ols_fit = fr.ols("y ~ x + z + rare", data)
    assert_close(fit.importance()["r2_lost"], ols_fit.importance()["r2_lost"], 1e-7)
    assert_close(fit.bootstrap(20)["se"][:3], ols_fit.bootstrap(20)["se"][:3])
    assert np.isfinite(fit.predict(data, interval="prediction")).all(axis=None)
    assert fr.cross_validate(fit, data)["nobs"].iloc[0] >= 59


@parametrize_solvers
@pytest.mark.parametrize("suffix", ["", " - 1", " + offset(firm / 9)", " | g", " | g + firm"])
def test_all_components_equal_ols(solver, suffix):
    data, formula = make_regression_data(), f"y ~ x * z + I(x^2){suffix}"
    assert_close(
        fr.fit(formula, data, solver, components=4, weights="w").params,
        fr.ols(formula, data, weights="w").params,
    )


@parametrize_solvers
def test_ill_conditioned_columns_equal_ols_at_full_rank(solver):
    rng = np.random.default_rng(0)
    rotation = np.linalg.qr(rng.normal(size=(40, 40))).Q
    scores = rng.normal(size=(200, 40))
    data = pd.DataFrame(scores * np.geomspace(1, 1e-5, 40) @ rotation).add_prefix("x")
    data["y"] = scores.sum(axis=1) + rng.normal(size=200)
    fit = fr.fit("y ~ .", data, solver, components=40)
    # Cross-products lose eps * condition^2, which is about 1e-6 here.
    assert_close(fit.fittedvalues, fr.ols("y ~ .", data).fittedvalues, 0, 1e-5 * data.y.std())


def test_pls_path_equals_conjugate_gradients_in_exact_arithmetic():
    x = np.linspace(1, 2, 30)[:, None] ** np.arange(1, 7)
    data = pd.DataFrame(x).add_prefix("x").assign(y=np.sin(9 * x[:, 0]))
    path = fr.fit("y ~ .", data, "pls", components=5).path
    convert_to_fractions = np.vectorize(Fraction, otypes=[object])
    columns = convert_to_fractions((x - x.mean(axis=0)) / x.std(axis=0))
    gram, slopes = columns.T @ columns, 0
    direction = gradient = convert_to_fractions(data.y - data.y.mean()) @ columns
    for count in range(1, 6):
        step_size = gradient @ gradient / (direction @ gram @ direction)
        slopes = slopes + step_size * direction
        previous_gradient, gradient = gradient, gradient - step_size * (gram @ direction)
        ratio = gradient @ gradient / (previous_gradient @ previous_gradient)
        direction = gradient + ratio * direction
        assert_close(path.loc[count][1:], slopes.astype(float) / x.std(axis=0), 1e-5)


@parametrize_solvers
def test_constant_column_gets_zero_and_duplicates_share_a_slope(solver):
    data = make_regression_data().assign(constant=0.1, copy=lambda data: data.x + 1e6)
    fit = fr.fit("y ~ x + copy + z + constant", data, solver)
    slopes = fr.ols("y ~ x + z", data).params
    assert fit.path.index[-1] == 2
    assert_close(fit.path.iloc[-1, 1:], [slopes.x / 2, slopes.x / 2, slopes.z, 0], 1e-7)


@parametrize_solvers
@pytest.mark.parametrize("formula", ["y ~ 1", "y ~ constant", "constant ~ x + z"])
def test_no_variation_gives_the_mean(solver, formula):
    data = make_regression_data().assign(constant=0.1)
    fit = fr.fit(formula, data, solver)
    assert fit.components == 0
    assert_close(fit.fittedvalues, data[formula.split()[0]].mean())


def test_exhausted_pls_residual_gives_ols_and_a_note():
    data = make_orthogonal_data()
    fit = fr.fit("y ~ .", data, "pls", components=3)
    assert_close(fit.path.loc[1:], np.tile(fr.ols("y ~ .", data).params, (3, 1)))
    assert "equals least squares with 1 component," in fit.solution.notes[0]


@pytest.mark.parametrize("formula", ["y ~ x0 + x1 + x2 + x3", "y ~ x3 + x1 + x0 + x2"])
def test_tied_principal_components_enter_together(formula):
    data = make_orthogonal_data()
    fit = fr.fit(formula, data, "pcr", components=2)
    assert_close(fit.params, fr.ols(formula, data).params)
    assert_close(fit.solution.facts["X variance explained"], 0.5)


@parametrize_solvers
def test_fixed_effects_equal_unpenalized_dummies(solver):
    data = make_regression_data()
    absorbed_fit = fr.fit("y ~ x * z + h | g", data, solver)
    dummy_fit = fr.fit("y ~ x * z + h + g", data, solver, penalty_weights={"g": 0})
    assert_close(absorbed_fit.cv, dummy_fit.cv, 1e-7)
    assert_close(absorbed_fit.fittedvalues, dummy_fit.fittedvalues, 1e-7)


@parametrize_solvers
def test_streamed_fit_equals_in_memory_fit(solver, tmp_path):
    data = make_correlated_data(90, 6)
    streamed_fit = fr.fit("y ~ .", write_parquet_parts(data, tmp_path), solver)
    expected = fr.fit("y ~ .", data, solver)
    assert_close(streamed_fit.cv, expected.cv)
    assert_close(streamed_fit.path, expected.path)


@parametrize_solvers
def test_components_above_the_rank_raise(solver):
    with pytest.raises(fr.SettingError, match="components=3 exceeds the rank of the columns, 2"):
        fr.fit("y ~ x + z + I(x + z)", make_regression_data(), solver, components=3)


@pytest.mark.parametrize("solver_class", [fr.PCR, fr.PLS])
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"components": -1}, "components must be an integer"),
        ({"components": 0.9}, "components must be an integer"),
        ({"components": 2, "rule": "1se"}, "only one of the two"),
        ({"penalty_weights": {"x": 2}}, "For p.., each of penalty_weights must be 0"),
    ],
)
def test_invalid_settings_raise(solver_class, settings, message):
    with pytest.raises(fr.SettingError, match=message):
        solver_class(**settings)
