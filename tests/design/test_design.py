"""Design matrices: contrasts, basis expansions, column types, missing values and `env`.

The oracles are R (reference/mtcars.json), patsy, PyWavelets, NumPy and hand-computed values.
"""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import patsy
import polars as pl
import pyarrow as pa
import pytest
import pywt
from hypothesis import given
from hypothesis import strategies as st
from support import MTCARS, assert_close, make_regression_data

import formulareg as fr


def build_design_matrix(formula, data, **options):
    return fr.design_matrices(formula, data, **options)[1]


@pytest.mark.parametrize("case", MTCARS["fits"], ids=lambda case: case["formula"])
@pytest.mark.filterwarnings("ignore:The prediction extrapolates")
def test_bases_and_contrasts_match_r(mtcars, case):
    fit = fr.ols(case["formula"], mtcars)
    assert_close(fit.params, case["params"], 1e-7)
    if case["new"] and "center" not in case["formula"]:
        assert_close(fit.predict(pd.DataFrame(MTCARS["new"])), case["new"], 1e-7)


@pytest.mark.parametrize(
    "formula",
    [
        "g * h * x",
        "g:h",
        "0 + g:h + x:g",
        "g + g:h:x",
        "g:h:C(w)",
        "x:g + x:h",
        "C(g, Sum) * x",
        "C(g, Helmert) + C(h, Diff)",
        "C(w, Poly)",
        "C(g, Treatment('g002'))",
        "I(x ** 2) + np.log(x) + I(z > 0)",
    ],
)
def test_columns_and_labels_match_patsy(data, formula):
    actual = build_design_matrix(f"~ {formula}", data)
    expected = patsy.dmatrix(formula, data, return_type="dataframe")
    assert sorted(actual) == sorted(expected)
    assert_close(actual, expected[actual.columns], atol=1e-12)


@pytest.mark.parametrize(
    "term",
    ["cr(x, df=5)", "cc(x, df=4)", "cr(x, df=4, constraints='center')", "cr(x, knots=[3, 6])"],
)
def test_cubic_regression_splines_match_patsy(data, term):
    expected, new_data = patsy.dmatrix(f"0 + {term}", data), pd.DataFrame({"x": [-3.0, 5.0, 14.0]})
    assert_close(build_design_matrix(f"~ 0 + {term}", data), expected, atol=1e-10)
    fit = fr.ols(f"y ~ 0 + {term}", data)
    assert_close(
        fit.predict(new_data), patsy.dmatrix(expected.design_info, new_data) @ fit.params.to_numpy()
    )


def test_rbf_matches_gaussian_kernel_and_fits_smooth_surface(data):
    x = data.x.to_numpy()[:, None]
    assert_close(
        build_design_matrix("~ 0 + rbf(x, centers=[2, 5], width=1.5)", data),
        np.exp(-(((x - [2, 5]) / 1.5) ** 2) / 2),
    )
    surface_data = make_regression_data(2000).assign(y=lambda d: np.sin(d.x / 2) * np.tanh(d.z))
    assert fr.ols("y ~ rbf(x, z, centers=40)", surface_data).rsquared > 0.99


def test_wavelets_match_discrete_transform():
    x = np.r_[0, (np.arange(64) + 0.5) / 64, 1]
    y = np.random.default_rng(0).normal(size=66)
    basis = build_design_matrix("~ 0 + wavelet(x, levels=6)", {"x": x}).to_numpy()[1:-1]
    assert_close(y[1:-1] @ basis / 8, np.concatenate(pywt.wavedec(y[1:-1], "haar")[1:]), atol=1e-12)
    grid = {"x": np.linspace(0, 1, 20_001)}
    db3_basis = build_design_matrix("~ wavelet(x, 3, 'db3')", grid).to_numpy()[:, :-1]
    assert_close(db3_basis.T @ db3_basis / len(db3_basis), np.eye(8), atol=2e-3)


def test_arithmetic_is_in_float64(small):
    assert_close(fr.ols("y ~ I(x^2)", small).params.iloc[1], np.polyfit(small.x**2, small.y, 1)[0])
    integer_data = {
        "a": np.array([100, 120], np.int8),
        "b": np.array([3, 4], np.int8),
        "c": [14_000, 14_001],
    }
    assert_close(
        build_design_matrix("~ 0 + I(c**5) + a:b", integer_data),
        [[14_000.0**5, 300], [14_001.0**5, 480]],
    )
    boolean_data = {"b": [True, True, False], "c": [True, False, False]}
    assert build_design_matrix("~ 0 + I(b + c)", boolean_data).iloc[:, 0].tolist() == [2, 1, 0]


def test_incomplete_rows_are_dropped_before_transforms_are_fitted(small):
    small = small.assign(x=small.x.where(small.x != 3)).set_axis([0, 1, 2, 3] * 2)
    fit = fr.ols("y ~ scale(x)", small)
    assert_close(fit.params, [9.0, 5.3313], atol=5e-5)
    assert fit.notes == ["Dropped 1 row with missing values in x (1)."]
    assert fit.resid.index.tolist() == [0, 1, 3, 0, 1, 2, 3]
    assert fr.ols("y ~ I(x > 4)", small).nobs == 7
    with pytest.raises(fr.DataError, match=r"x \(1\)"):
        fr.ols("y ~ x", small, missing="raise")
    with pytest.raises(fr.DataError, match="no rows"):
        fr.ols("y ~ x", small.assign(x=np.nan))


def test_booleans_are_factors_as_predictors_and_numeric_as_response(small):
    small = small.assign(b=small.z > 3)
    assert list(build_design_matrix("y ~ x:b", small)) == ["Intercept", "x:b[False]", "x:b[True]"]
    assert list(build_design_matrix("y ~ b", small)) == ["Intercept", "b[T.True]"]
    assert_close(fr.ols("b ~ 1", small).params, [0.5])


def test_dot_excludes_response_weight_and_cluster_columns(data):
    fit = fr.ols("scale(y) ~ . - g - h", data, weights="w", cluster="firm")
    assert list(fit.params.index) == ["Intercept", "x", "z"]


def test_special_column_names_give_unique_labels():
    names = [
        "C",
        "scale",
        "class",
        "a.b",
        "a b",
        "a_b",
        "Intercept",
        "x:z",
        "x",
        "z",
        "Sum",
        "T",
        "log(x)",
        "价格",
        "a`b",
    ]
    frame = pd.DataFrame(np.random.default_rng(0).uniform(1, 2, (40, 15)), columns=names)
    x = build_design_matrix(
        "~ . + x:z + log(x) + scale(scale) + I(C * `a b`) + C(T > 1.5, Sum)", frame
    )
    assert x.columns.is_unique
    assert_close(x["`x:z`"], frame["x:z"])
    assert_close(x["x:z"], frame.x * frame.z)
    assert_close(x["`Intercept`"], frame["Intercept"])
    assert_close(x["I(C * `a b`)"], frame["C"] * frame["a b"])


STORAGE_CONVERTERS = {
    "object": lambda d: d.astype({"g": object, "x": object}),
    "nullable": lambda d: d.astype({"g": "string[python]", "x": "Int64"}),
    "arrow-backed": lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
    "category": lambda d: d.astype({"g": "category", "x": "float32"}),
    "decimal": lambda d: d.assign(x=[None if value != value else Decimal(value) for value in d.x]),
    "mapping": lambda d: {name: column.tolist() for name, column in d.items()},
    "arrow": pa.table,
    "arrow-chunks": lambda d: pa.concat_tables([pa.table(d)[:3], pa.table(d)[3:]]),
    "polars-nan": lambda d: pl.from_pandas(d, nan_to_null=False),
    "polars-enum": lambda d: pl.from_pandas(d).cast({"g": pl.Enum(["a", "b", "c"])}),
    "polars-categorical": lambda d: pl.from_pandas(d[::-1]).cast({"g": pl.Categorical}),
}


@pytest.mark.parametrize("convert_storage", STORAGE_CONVERTERS.values(), ids=STORAGE_CONVERTERS)
def test_fit_is_independent_of_storage_type(small, convert_storage):
    small = small.assign(x=small.x.where(small.x != 3))
    complete_rows = small.dropna()
    expected = np.linalg.lstsq(
        np.c_[np.ones(7), complete_rows.x, complete_rows.g == "b", complete_rows.g == "c"],
        complete_rows.y,
    )[0]
    fit = fr.ols("y ~ x + g", convert_storage(small))
    assert list(fit.params.index) == ["Intercept", "x", "g[T.b]", "g[T.c]"]
    assert_close(fit.params, expected)


def test_dates_are_encoded_in_days(small):
    days = pd.date_range("2024-02-27", periods=8)
    for column in (
        days,
        days.tz_localize("Asia/Tokyo"),
        [datetime.date(2024, 1, i + 1) for i in range(8)],
    ):
        assert_close(fr.ols("y ~ d", small.assign(d=column)).params["d"], 2.0238, atol=5e-5)
    assert build_design_matrix("~ 0 + I(1 * (d >= '2024-03-01'))", {"d": days}).sum().item() == 5


def test_levels_follow_declared_order_and_omit_unused_categories(small):
    unused_level_data = small.assign(g=pd.Categorical(small.g, ["none", "a", "b", "c"]))
    assert_close(fr.ols("y ~ g", unused_level_data).params, [8, 5 / 3, 0.5])
    reordered_data = small.assign(g=pd.Categorical(small.g, ["c", "a", "b"]))
    assert list(build_design_matrix("~ g", reordered_data))[1:] == ["g[T.a]", "g[T.b]"]
    design = build_design_matrix("~ C(g, levels=['b', 'c', 'a'])", small)
    assert [label[-5:] for label in design][1:] == ["[T.c]", "[T.a]"]
    with pytest.raises(fr.FormulaRegError, match="g has one level"):
        fr.ols("y ~ g", small.assign(g="a"))


def test_large_integer_ids_remain_distinct(small):
    ids = pd.array([2**62 + i % 2 for i in range(7)] + [None], dtype="Int64")
    assert list(build_design_matrix("~ C(id)", small.assign(id=ids)))[1] == f"C(id)[T.{2**62 + 1}]"


def test_numeric_text_with_missing_marker_is_rejected_as_factor(data):
    corrupted_data = data.assign(x=data.x.round(1).astype(str).mask(data.index == 3, "?"))
    with pytest.raises(fr.FormulaRegError, match="numbers stored as text"):
        fr.ols("y ~ x", corrupted_data)


def test_env_supplies_constants_and_functions_but_not_columns(small):
    x = build_design_matrix(
        "~ 0 + I(x * k) + hinge(x, at=4)",
        small,
        env={"k": 2, "hinge": lambda x, at: np.maximum(x - at, 0)},
    )
    assert_close(x, np.c_[2 * small.x, np.maximum(small.x - 4, 0)])
    with pytest.raises(fr.FormulaRegError, match="w is a constant"):
        fr.ols("y ~ w", small, env={"w": np.arange(8)})


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x - x.mean()) / x.std(),
        lambda x: x.argsort().argsort(),
        np.cumsum,
        lambda x: np.roll(x, 1),
    ],
)
def test_non_elementwise_env_function_raises(data, function):
    with pytest.raises(fr.FormulaRegError, match="f must be elementwise"):
        fr.ols("y ~ f(x)", data, env={"f": function})


def test_quantiles_are_exact_on_many_distinct_values():
    x = np.random.default_rng(0).standard_cauchy(600_001)
    actual = build_design_matrix(
        "~ 0 + I(0 * x + median(x)) + I(0 * x + quantile(x, 0.123456))", {"x": x}
    )
    assert_close(actual.iloc[0], np.quantile(x, [0.5, 0.123456]), 1e-13)


def test_poly_is_orthonormal_on_many_skewed_rows():
    x = np.sort(np.random.default_rng(0).lognormal(size=100_000)) + 1e6
    basis = (
        build_design_matrix("~ poly(x, 8)", {"x": x}).to_numpy() / np.r_[100_000**0.5, np.ones(8)]
    )
    assert_close(basis.T @ basis, np.eye(9), atol=1e-8)


@given(
    st.floats(-100, 100),
    st.floats(-8, 8),
    st.sampled_from(["poly(x, 3)", "x + I(x^2) + I(x^3)", "poly(x, 3, scaled=True)"]),
)
def test_polynomial_fit_is_invariant_to_shift_and_scale(shift, exponent, terms):
    data = make_regression_data(60)
    expected = np.polynomial.Polynomial.fit(data.x, data.y, 3)(data.x.to_numpy())
    rescaled_data = data.assign(x=(data.x + shift) * 10**exponent)
    assert_close(fr.ols(f"y ~ {terms}", rescaled_data).fittedvalues, expected, atol=1e-7)


def test_rbf_and_wavelet_bases_fit_trend_in_skewed_predictor():
    rng = np.random.default_rng(0)
    x = rng.lognormal(size=500)
    data = {"x": x, "y": np.log(x) + 0.3 * rng.normal(size=500)}
    assert fr.cross_validate("y ~ rbf(x)", data)["mse"].item() < 0.2
    assert_close(
        fr.ols("y ~ wavelet(x, 2, 'db4')", {"x": x, "y": 2 * x}).fittedvalues, 2 * x, atol=1e-8
    )
