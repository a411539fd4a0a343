"""Rank, aliasing and sums of squares on random formulas and nearly dependent columns.

The reference is a projection by SVD, NumPy's `lstsq` or a known value.
"""

import numpy as np
import pandas as pd
import pytest
from random_models import make_random_model
from support import RANDOM_MODEL_COUNT, assert_close

import formulareg as fr


def iter_unambiguous_rank_fits(seeds):
    """Yield (model, fit) for each random model whose numerical rank is unambiguous by SVD."""
    for model in map(make_random_model, seeds):
        if model.compute_projection() is not None:
            yield model, fr.ols(model.formula, model.data, weights=model.weights)


@pytest.mark.slow
@pytest.mark.parametrize("first_seed", range(0, RANDOM_MODEL_COUNT, 100))
def test_rank_and_fitted_values_match_svd(first_seed):
    for model, fit in iter_unambiguous_rank_fits(range(first_seed, first_seed + 100)):
        rank, fitted = model.compute_projection()
        x = fr.design_matrices(model.formula, model.data)[1]
        # Cancellation among raw powers of a year limits the accuracy of any float64 coefficients.
        tolerance = 1e-7 + 1e-15 * (x.abs() @ fit.params.fillna(0).abs()).max()
        assert fit.params.notna().sum() == fit.nobs - fit.df_resid == rank, model.formula
        assert_close(fit.predict(model.data), fitted, 0, tolerance)
        assert_close(x @ fit.params.fillna(0), fitted, 0, tolerance)
        weights = model.data.w if model.weights else 1
        assert_close(fit.ssr, (weights * fit.resid**2).sum(), tolerance, tolerance)


@pytest.mark.parametrize("first_seed", range(0, RANDOM_MODEL_COUNT // 2, 100))
@pytest.mark.slow
def test_sums_of_squares_match_submodel_fits(first_seed):
    for model, fit in iter_unambiguous_rank_fits(range(first_seed, first_seed + 100)):
        if any("^" in variable for term in model.terms for variable in term):
            continue  # without its lower powers, the centered basis spans a different space
        terms, weights = sorted(model.terms, key=len), model.data.w if model.weights else 1
        table, r2_lost = fit.anova(), fit.importance()["r2_lost"]
        total_sum_sq = fit.ess + fit.ssr
        for term_index, term in enumerate(terms):
            nested_projections = (
                model.compute_projection(terms[:term_index]),
                model.compute_projection(terms[: term_index + 1]),
            )
            if None not in nested_projections:
                (small_rank, small_fitted), (large_rank, large_fitted) = nested_projections
                if model.intercept or not {"year", "built", "stamp"} & set(sum(terms, ())):
                    assert table["df"].iloc[term_index] == large_rank - small_rank, model.formula
                    extra_sum_sq = np.sum(weights * (large_fitted - small_fitted) ** 2)
                    assert_close(
                        np.nan_to_num(table["sum_sq"].iloc[term_index]), extra_sum_sq, 1e-6, 1e-6
                    )
            reduced_projection = model.compute_projection(
                [other_term for other_term in terms if not set(term) <= set(other_term)]
            )
            if reduced_projection and (
                model.intercept or not {"year", "built", "stamp"} & set(sum(terms, ()))
            ):
                ssr_increase = np.sum(weights * (reduced_projection[1] - fit.fittedvalues) ** 2)
                assert_close(r2_lost.iloc[term_index], ssr_increase / total_sum_sq, 1e-6, 1e-7)


@pytest.mark.parametrize("aliased_fraction", [0.01, 0.3, 0.8])
def test_aliased_columns_are_detected_among_hundreds(aliased_fraction):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(900, 600))
    is_aliased = (rng.random(600) < aliased_fraction) & (np.arange(600) > 2)
    for column in np.flatnonzero(is_aliased):
        x[:, column] = x[:, rng.choice(np.flatnonzero(~is_aliased[:column]), 2)] @ [1, 0.5]
    data = pd.DataFrame(x).add_prefix("x").assign(y=rng.normal(size=900))
    kept_columns = np.c_[np.ones(900), x[:, ~is_aliased]]

    fit = fr.ols("y ~ .", data)

    assert list(fit.params.isna()[1:]) == list(is_aliased)
    assert_close(fit.params.dropna(), np.linalg.lstsq(kept_columns, data["y"])[0])
    assert_close(fit.condition_number, np.linalg.cond(kept_columns))


def test_year_and_its_square_are_aliased_with_year_factor():
    i = np.arange(12)
    data = {"year": 2015 + i % 6, "built": 1995 + 7 * i % 13, "y": i**2 % 11}
    fit = fr.ols("y ~ year + I(year^2) + factor(year) + built + I(built^2)", data)
    assert_close(
        [fit.ssr, (fit.resid**2).sum(), fit.fittedvalues[0]], [38.619, 38.619, 0.2806], atol=5e-4
    )
    assert fit.aliased == ["year", "I(year^2)"]


def test_column_constant_within_levels_is_aliased():
    data = {
        "id": [1, 1, 2, 2, 3, 3, 4, 4],
        "size": [1, 1, 4, 4, 2, 2, 7, 7],
        "x": [1, 2, 2, 5, 3, 4, 1, 5],
        "y": [2, 3, 7, 9, 5, 8, 10, 15],
    }
    fit = fr.ols("y ~ size + x + C(id)", data)
    assert fit.notes == ["size is aliased: it is constant within id, so it has no coefficient."]
    assert_close(fit.params["x"], 10 / 9)
    assert fit.anova()["df"].tolist() == [1, 1, 2, 3]


@pytest.fixture
def float32_data():
    u = np.float32([0.1, 0.7, 0.3, 0.9, 0.2, 0.6, 0.4, 0.8])
    v = np.float32([0.3, 0.1, 0.4, 0.1, 0.5, 0.9, 0.2, 0.6])
    return pd.DataFrame({"u": u, "v": v, "s": u + v, "y": [2, 3, 7, 6, 11, 10, 16, 15]})


def test_float32_aliasing_uses_float32_precision(float32_data):
    fit = fr.ols("y ~ u + v + s", float32_data)
    assert_close(fit.params, [4.4089, 2.8362, 7.5432, np.nan], atol=5e-5)
    assert fit.predict(float32_data).notna().all()
    float64_data = float32_data.astype(float).assign(s=lambda d: d.u + d.v)
    formula = "y ~ poly(u, 2) + scale(v) + s + s:u + v:u"
    assert (
        fr.ols(formula, float32_data).aliased
        == fr.ols(formula, float64_data).aliased
        == ["s", "v:u"]
    )


def test_float32_powers_are_not_aliased():
    rng = np.random.default_rng(0)
    lat, lon = np.float32([40.7, -74.0])[:, None] + np.float32(rng.normal(0, 0.05, (2, 500)))
    data = pd.DataFrame({"lat": lat, "lon": lon, "y": rng.normal(size=500)})
    data["year"] = np.float32(2000 + np.arange(500) % 9)
    formula = "y ~ lat * lon + I(lat^2) + I(lat^3) + poly(year, 3, raw=True)"
    assert_close(fr.ols(formula, data).params, fr.ols(formula, data.astype(float)).params)


@pytest.mark.parametrize(
    "term", ["I(u <= 0.1)", "I(u %in% c(0.1, 5))", "I(u == min(u))", "cut(u, c(0, 0.1, 1))"]
)
def test_float32_compares_equal_to_its_decimal_literal(float32_data, term):
    assert_close(fr.ols(f"y ~ {term}", float32_data).fittedvalues[:2], [2, 68 / 7])


def test_float32_levels_match_decimal_literals(float32_data):
    fit = fr.ols("y ~ C(v, ref=0.3)", float32_data)
    assert fit.params.index[1] == "C(v, ref=0.3)[T.0.1]"
    assert_close(fit.predict({"v": [0.1]}), [4.5])


def test_exact_fit_has_nan_pvalues(small):
    fit = fr.ols("y ~ x + z", small.assign(y=small.x / 3))
    assert fit.pvalues.isna().all()
    assert fit.anova()["pvalue"].isna().all()
    assert np.isnan([fit.f_pvalue, fit.test("z")["pvalue"]]).all()
