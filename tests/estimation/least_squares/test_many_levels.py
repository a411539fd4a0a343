"""Sparse encoding and absorption of factors with many levels, against dense columns.

The dense columns are fitted by statsmodels or passed to formulareg as numeric predictors.
"""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, make_glm_data, write_parquet_parts

import formulareg as fr
from formulareg.estimation import problem
from formulareg.solvers.shrinkage import iterative_path, samples

TERMS = ["a", "b", "x", "a:x", "b:year", "c:d", "nest", "a:poly(z, 2)", "C(b, Sum)", "size", "c"]


@pytest.fixture(autouse=True, scope="module")
def _forced_sparse_encoding():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(problem, "_MIN_SPARSE_FLOPS", 0)
        patch.setattr(samples, "_MIN_SPARSE_COLUMNS", 0)
        yield


def make_crossed_data(seed, row_count=700):
    """Return data with crossed factors `a` and `b`; `nest` depends on `a`, and `size` on `b`."""
    rng = np.random.default_rng(seed)
    a, b = rng.integers(0, 50, row_count), rng.integers(0, 30, row_count)
    x, z = rng.normal(size=(2, row_count))
    return pd.DataFrame(
        {
            "a": [f"a{code}" for code in a],
            "b": [f"b{code}" for code in b],
            "nest": [f"n{code // 2}" for code in a],
            "c": rng.choice(list("pqrstu"), row_count),
            "d": rng.choice(list("ijklmn"), row_count, p=[0.02, 0.08, 0.2, 0.2, 0.2, 0.3]),
            "size": np.cos(b),
            "x": x,
            "z": z,
            "year": rng.integers(2000, 2020, row_count),
            "w": rng.uniform(0.3, 3, row_count),
            "y": np.sin(a) + np.cos(b) + x + rng.normal(size=row_count),
        }
    )


formula_strategy = st.builds(
    lambda constant, terms: f"y ~ {constant} + {' + '.join(terms)}",
    st.sampled_from([1, 1, 0]),
    st.lists(st.sampled_from(TERMS), min_size=2, max_size=4, unique=True),
)


def expand_to_numeric_columns(formula, data):
    """Return an equivalent formula, its data as numeric columns, and the design matrix."""
    x = fr.design_matrices(formula, data)[1]
    columns = x.drop(columns="Intercept", errors="ignore")
    numeric_data = columns.set_axis([f"v{index}" for index in range(columns.shape[1])], axis=1)
    return f"y ~ {int('Intercept' in x)} + .", numeric_data.assign(y=data.y, w=data.w), x


@settings(max_examples=40)
@given(formula_strategy, st.integers(0, 99))
def test_sparse_least_squares_matches_statsmodels(formula, seed):
    data = make_crossed_data(seed)
    fit, x = fr.ols(formula, data, weights="w"), expand_to_numeric_columns(formula, data)[2]
    normalized_x = x / np.linalg.norm(x, axis=0).clip(1e-9)
    assert fit.nobs - fit.df_resid == np.linalg.matrix_rank(normalized_x, 1e-9)
    expected = sm.WLS(data.y, x.loc[:, fit.params.notna()], data.w).fit("qr")
    assert_close(fit.params.dropna(), expected.params, 1e-6, 1e-7)
    assert_close(fit.bse.dropna(), expected.bse, 1e-7)
    assert_close(fit.fittedvalues, expected.fittedvalues, 0, 1e-8)


@settings(max_examples=25)
@given(formula_strategy, st.integers(0, 99), st.sampled_from([0, 0.5, 1]), st.booleans())
@pytest.mark.slow
def test_sparse_penalized_fit_matches_dense(formula, seed, l1_ratio, standardize):
    data = make_crossed_data(seed)
    options = {"weights": "w", "l1_ratio": l1_ratio, "standardize": standardize, "folds": 3}
    fit = fr.lasso(formula, data, alphas=[0.1, 0.02, 0.004], **options)
    expected = fr.lasso(
        *expand_to_numeric_columns(formula, data)[:2], alphas=[0.1, 0.02, 0.004], **options
    )
    assert_close(fit.fittedvalues, expected.fittedvalues, 0, 1e-6)
    if l1_ratio < 1:  # the lasso solution is not unique if columns coincide within a fold
        assert_close(fit.cv, expected.cv, 1e-6)
        assert_close(fit.params, expected.params, 1e-5, 1e-7)
        assert_close(fit.effective_df, expected.effective_df, 1e-6)


def test_sparse_lasso_with_unpenalized_term_matches_dense_when_streamed(tmp_path):
    data = make_crossed_data(0)
    formula, numeric_data, _ = expand_to_numeric_columns("y ~ x + a + b", data)
    expected = fr.lasso(formula, numeric_data, weights="w", penalty_weights={"v0": 0})
    for source in (data, write_parquet_parts(data, tmp_path)):
        fit = fr.lasso("y ~ x + a + b", source, weights="w", penalty_weights={"x": 0})
        assert_close(fit.cv.reset_index(), expected.cv.reset_index(), 1e-6)
        assert_close(fit.standardized_params, expected.standardized_params, 1e-6, 1e-9)


def test_stochastic_trace_estimate_approximates_effective_df(monkeypatch):
    exact_df = fr.ridge("y ~ a + b", make_crossed_data(0), alpha=1).effective_df
    monkeypatch.setattr(iterative_path, "_MAX_EXACT_TRACE_COLUMNS", 0)
    assert_close(fr.ridge("y ~ a + b", make_crossed_data(0), alpha=1).effective_df, exact_df, 0.01)


@pytest.mark.parametrize("options", [{"cov_type": "HC1"}, {"cluster": "firm"}], ids=str)
def test_robust_fvalue_with_absorbed_factor_matches_dense(options):
    data = make_crossed_data(1, 3000).assign(firm=np.arange(3000) % 400)
    formula, numeric_data, _ = expand_to_numeric_columns("y ~ a + x + c", data)
    expected = fr.ols(
        f"{formula} - firm", numeric_data.assign(firm=data.firm), weights="w", **options
    )
    assert_close(
        fr.ols("y ~ a + x + c", data, weights="w", **options).fvalue, expected.fvalue, 1e-8
    )


POSTESTIMATION_METHODS = {
    "slope": lambda fit: fit.slopes("x", by="h"),
    "differences": lambda fit: fit.slopes("h"),
    "all slopes": lambda fit: fit.slopes(),
    "means": lambda fit: fit.means("g"),
    "pairs": lambda fit: fit.pairs("h"),
    "anova": lambda fit: fit.anova(),
    "importance": lambda fit: fit.importance(),
    "vif": lambda fit: fit.vif(),
    "influence": lambda fit: fit.influence()[["leverage", "cooks_d"]],
    "intervals": lambda fit: fit.predict(fit.data, interval="confidence"),
}


@pytest.mark.parametrize("method_name", POSTESTIMATION_METHODS)
@pytest.mark.parametrize(
    ("solver", "family"), [("glm", "poisson"), ("gam", "poisson"), ("gam", "gaussian")]
)
def test_absorbing_a_factor_preserves_postestimation_results(solver, family, method_name):
    data = make_glm_data(family, row_count=800, level_count=40)
    x_term = "s(x, k=5)" if solver == "gam" else "x"
    # A factor with sum contrasts is never absorbed, so C(g, Sum) gives the reference.
    results = [
        POSTESTIMATION_METHODS[method_name](
            fr.fit(f"y ~ {x_term} + h * z + {g_term}", data, solver, family=family)
        )
        for g_term in ("g", "C(g, Sum)")
    ]
    assert_close(*(pd.DataFrame(result).select_dtypes("number") for result in results), 1e-4, 1e-7)
