"""Ridge and lasso GLMs, against glmnet, scikit-learn and the KKT conditions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression, PoissonRegressor
from sklearn.metrics import log_loss
from support import (
    FAMILIES,
    R_CASES,
    assert_close,
    load_dataset,
    make_glm_data,
    write_parquet_parts,
)

import formulareg as fr
from formulareg.solvers.shrinkage import glm_path, samples


def test_logistic_lasso_matches_glmnet():
    (case,) = (
        r_case
        for r_case in R_CASES
        if r_case["kind"] == "generalised" and "lasso" in r_case["expect"]
    )
    for alpha, expected in zip(case["alphas"], case["expect"]["lasso"], strict=True):
        fit = fr.lasso(case["formula"], load_dataset(case["data"]), family="binomial", alpha=alpha)
        assert_close(fit.params, expected, 1e-5, 1e-10)


def assert_kkt_conditions(fit, rhs, data, family_and_link, l1_ratio, weights, offset=0):
    """Assert that `fit` satisfies the KKT conditions of the elastic net on standardized columns.

    The gradient of the log-likelihood is computed from the statsmodels family.
    """
    x = fr.design_matrices(f"~ {rhs}", data)[1].to_numpy()
    slopes, family = fit.params.to_numpy(), FAMILIES[family_and_link]
    mean = family.link.inverse(eta := x @ slopes + offset)
    scores = (data.y - mean) * family.link.inverse_deriv(eta) / family.variance(mean)
    column_stds = np.sqrt(np.cov(x.T, aweights=weights, ddof=0).diagonal().round(20))
    negative_gradient = (
        scores * weights @ x / weights.sum() - fit.alpha * (1 - l1_ratio) * column_stds**2 * slopes
    )
    l1_penalties = fit.alpha * l1_ratio * column_stds
    assert_close(
        negative_gradient,
        np.where(
            slopes != 0,
            l1_penalties * np.sign(slopes),
            negative_gradient.clip(-l1_penalties, l1_penalties),
        ),
        0,
        1e-6,
    )


@given(
    st.sampled_from(list(FAMILIES)),
    st.sampled_from(["x + z + h", "x * h + g", "0 + x + z", "x + I(2 * x) + g:z"]),
    st.sampled_from([0, 0.3, 1]),
    st.sampled_from([0.1, 0.01, 0.001]),
    st.integers(0, 999),
)
def test_penalized_glm_satisfies_kkt_conditions(family_and_link, rhs, l1_ratio, alpha, seed):
    data = make_glm_data(family_and_link[0], seed, row_count=40 + seed % 200)
    settings = {
        "family": family_and_link[0],
        "link": family_and_link[1],
        "l1_ratio": l1_ratio,
        "alpha": alpha,
    }
    fit = fr.lasso(f"y ~ {rhs} + offset(z / 9)", data, weights="w", **settings)
    assert_kkt_conditions(
        fit, rhs, data, family_and_link, l1_ratio, data.w.to_numpy(), data.z.to_numpy() / 9
    )


@pytest.mark.parametrize("l1_ratio", [0, 1])
@pytest.mark.parametrize(
    ("row_count", "level_count", "rhs"), [(60, 50, "g * (x + z + w + h)"), (900, 200, "g + x")]
)
def test_wide_and_sparse_designs_satisfy_kkt_conditions(
    row_count, level_count, rhs, l1_ratio, monkeypatch
):
    monkeypatch.setattr(samples, "_MIN_SPARSE_COLUMNS", 100 if row_count > 100 else 10**6)
    data = make_glm_data("poisson", row_count=row_count, level_count=level_count)
    fit = fr.lasso(
        f"y ~ {rhs}", data, family="poisson", l1_ratio=l1_ratio, folds=3, alphas=[0.3, 0.05]
    )
    assert_kkt_conditions(fit, rhs, data, ("poisson", "log"), l1_ratio, np.ones(row_count))


@pytest.mark.parametrize("bounds", [None, {"x": (0.02, 0.05)}])
@pytest.mark.parametrize("l1_ratio", [0, 0.7])
def test_extrapolated_path_matches_single_alpha_fit(l1_ratio, bounds):
    data = make_glm_data("poisson", row_count=50, level_count=20)
    settings = {"family": "poisson", "folds": 2, "l1_ratio": l1_ratio, "bounds": bounds}
    fit = fr.lasso("y ~ g * (x + z)", data, alphas=np.geomspace(1, 0.1, 9), **settings)
    single_alpha_fit = fr.lasso("y ~ g * (x + z)", data, alphas=[0.1], **settings)
    assert_close(
        fit.path.iloc[-1][single_alpha_fit.path.columns], single_alpha_fit.path.iloc[-1], atol=1e-7
    )
    assert_close(fit.cv.iloc[-1], single_alpha_fit.cv.iloc[-1], 1e-6)


def test_cv_curve_matches_per_fold_refits(tmp_path, monkeypatch):
    data = make_glm_data("binomial", row_count=200).assign(fold=lambda d: d.index % 4)
    fit = fr.ridge("y ~ x + z + w", data, family="binomial", folds="fold")
    x = data[["x", "z", "w"]]
    for alpha in fit.cv.index[10::15]:
        probabilities = np.zeros(len(data))
        for fold in range(4):
            training_x = x[is_training := data.fold != fold]
            scaled_x = (x - training_x.mean()) / training_x.std(ddof=0)
            model = LogisticRegression(alpha=alpha * len(training_x), tol=1e-10).fit(
                scaled_x[is_training], data.y[is_training]
            )
            probabilities[~is_training] = model.predict_proba(scaled_x[~is_training])[:, 1]
        assert_close(fit.cv["deviance"][alpha], 2 * log_loss(data.y, probabilities), 1e-5)
    monkeypatch.setattr(glm_path, "_MAX_CACHED_ELEMENTS", 0)
    streamed_fit = fr.ridge(
        "y ~ x + z + w",
        write_parquet_parts(data, tmp_path),
        family="binomial",
        folds="fold",
        alphas=[fit.alpha],
    )
    assert_close(streamed_fit.params, fit.params, 1e-7)


def test_poisson_ridge_matches_sklearn_and_effective_df_formula():
    data = make_glm_data("poisson")
    fit = fr.ridge("y ~ x + z", data, family="poisson", alpha=0.5, standardize=False)
    x = data[["x", "z"]]
    model = PoissonRegressor(alpha=0.5, solver="newton-cholesky", tol=1e-12).fit(x, data.y)
    assert_close(fit.params, [model.intercept_, *model.coef_], 1e-7)
    assert_close(fit.predict(data), mean := model.predict(x), 1e-7)
    information = np.cov(x.T, aweights=mean, ddof=0) * mean.mean()
    assert_close(
        fit.effective_df, np.trace(np.linalg.solve(information + np.eye(2) / 2, information)), 1e-6
    )


def test_penalty_gives_finite_estimates_under_separation():
    data = make_glm_data("binomial").assign(y=lambda d: d.x > 5)
    for solver in ("ridge", "lasso"):
        fit = fr.fit("y ~ x + z", data, solver, family="binomial")
        assert fit.score(data)["auc"] > 0.999
        assert "deviance" in str(fit.summary())
    with pytest.raises(fr.DataError, match="separation"):
        fr.ridge("y ~ x + z", data, family="binomial", penalty_weights={"x": 0})


@pytest.mark.parametrize(
    ("formula", "settings", "message"),
    [
        ("y ~ x", {"family": "binomial"}, "from 0 to 1"),
        ("I(0 * y) ~ x", {"family": "poisson"}, "0 in every row"),
        ("y ~ x | g", {"family": "poisson"}, "cannot absorb"),
        ("y ~ x", {"family": "poisson", "alpha": 0}, 'solver="glm"'),
        ("y ~ x", {"family": "negative_binomial"}, "theta"),
        ("y ~ x", {"link": "log"}, "family is required"),
    ],
)
def test_invalid_response_or_settings_raise_error(formula, settings, message):
    with pytest.raises(fr.FormulaRegError, match=message):
        fr.lasso(formula, make_glm_data("poisson"), **settings)
