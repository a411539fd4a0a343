"""The path of a ridge or lasso fit at one alpha, which is computed on first use."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn import linear_model
from support import assert_close, make_regression_data

import formulareg as fr

FORMULA = "y ~ x + z + w + I(x * z)"


@pytest.mark.parametrize("l1_ratio", [1.0, 0.5])
def test_coefficients_and_path_match_scikit_learn(l1_ratio):
    data = make_regression_data()
    x = np.c_[data[["x", "z", "w"]], data.x * data.z]
    fit = fr.lasso(FORMULA, data, alpha=0.05, l1_ratio=l1_ratio, standardize=False)

    def fit_reference(alpha):
        model = linear_model.ElasticNet(alpha, l1_ratio=l1_ratio, tol=1e-14, max_iter=100_000)
        model.fit(x, data.y)
        return np.r_[model.intercept_, model.coef_]

    assert_close(fit.params, fit_reference(0.05))
    assert len(fit.path) > 20
    assert fit.path.index[-1] == 0.05
    for alpha, coefficients in fit.path.iloc[::-10].iterrows():
        assert_close(coefficients, fit_reference(alpha))


@pytest.mark.parametrize("fit_model", [fr.ridge, fr.lasso])
def test_unread_path_survives_pickling_and_saving(fit_model, tmp_path):
    data = make_regression_data()
    expected = fit_model(FORMULA, data, alpha=0.05).path
    unpickled = pickle.loads(pickle.dumps(fit_model(FORMULA, data, alpha=0.05)))
    fit_model(FORMULA, data, alpha=0.05).save(tmp_path / "model.json")
    for restored in unpickled, fr.load(tmp_path / "model.json"):
        pd.testing.assert_frame_equal(restored.path, expected, rtol=1e-10)


@pytest.mark.parametrize("seed", range(20))
def test_fit_at_one_alpha_equals_the_end_of_its_path_on_correlated_columns(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(40, 12)) * 10.0 ** -(seed % 5) + rng.normal(size=(40, 1))
    data = pd.DataFrame(x).add_prefix("x").assign(y=x @ rng.normal(size=12) + rng.normal(size=40))
    fit = fr.lasso("y ~ .", data, alpha=10.0 ** -(seed % 4 + 1))
    assert_close(fit.params, fit.path.iloc[-1])
