"""Ordinary and weighted least squares, against R, statsmodels, NIST and published values."""

import json
import pickle
import re
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from statsmodels.stats.stattools import durbin_watson, jarque_bera, omni_normtest
from support import (
    README_FORMULA,
    assert_close,
    get_shared_data_path,
    load_dataset,
    make_regression_data,
    parametrize_r_cases,
)

import formulareg as fr


@parametrize_r_cases("ols")
def test_ols_matches_r(case):
    data, expected = load_dataset(case["data"]), case["expect"]
    options = {"weights": case.get("weights")}
    fit = fr.ols(case["formula"], data, **options)
    for name in ("params", "bse", "nobs", "df_resid", "ssr", "llf", "rsquared"):
        if name in expected:
            assert_close(getattr(fit, name), expected[name], 1e-8)
    if "gvif" in expected:
        assert_close(fit.vif()["vif"], expected["gvif"], 1e-8)
    assert_close(
        fr.ols(case["formula"], data, cov_type="HC3", **options).bse, expected["bse_hc3"], 1e-8
    )
    if "cluster" in case:
        clustered_fit = fr.ols(case["formula"], data, cluster=case["cluster"], **options)
        assert_close(clustered_fit.bse, expected["bse_cluster"], 1e-8)
    assert_close(
        fit.anova()["sum_sq"].iloc[: len(expected["anova_sum_sq"])], expected["anova_sum_sq"], 1e-8
    )
    for name in ("leverage", "cooks_d", "studentized"):
        assert_close(fit.influence()[name][:5], expected[name], 1e-8)
    intervals = fit.predict(data.loc[fit.resid.index[:5]], interval="confidence")
    assert_close(intervals, pd.DataFrame(expected["confidence"])[intervals.columns], 1e-8)


def test_coefficients_match_published_values():
    fit = fr.ols("sales ~ .", get_shared_data_path("Advertising.csv"))
    assert_close(fit.params, [2.9389, 0.0458, 0.1885, -0.0010], atol=5e-5)
    assert_close(
        fr.ols('Balance ~ C(Gender, ref="Male")', get_shared_data_path("Credit.csv")).params,
        [509.803109, 19.733123],
        atol=1e-6,
    )
    prostate = fr.read(get_shared_data_path("prostate.csv"))
    standardized_data = (
        prostate.iloc[:, :8]
        .pipe(lambda predictors: (predictors - predictors.mean()) / predictors.std())
        .assign(lpsa=prostate.lpsa)
    )
    expected = [2.465, 0.680, 0.263, -0.141, 0.210, 0.305, -0.288, -0.021, 0.267]
    assert_close(
        fr.ols("lpsa ~ .", standardized_data[prostate.train == "T"]).params, expected, atol=5e-4
    )


# The number of correct significant digits required of the coefficients, by dataset.
NIST_DIGITS = {
    "Norris": 12.5,
    "Pontius": 12.5,
    "NoInt1": 14,
    "NoInt2": 14,
    "Filip": 7,
    "Longley": 13,
} | {f"Wampler{i}": 12.5 if i == 2 else 13 for i in range(1, 6)}


@pytest.mark.parametrize("copy_count", [1, 1000])
@pytest.mark.parametrize("name", NIST_DIGITS)
def test_ols_matches_nist_certified_values(name, copy_count):
    certified = json.loads(get_shared_data_path("nist/certified.json").read_text())[name]
    degree = len(certified["coef"]) - 1
    rhs = "." if name == "Longley" else f"poly(x, {degree}, raw=True)" if degree else "0 + x"
    fit = fr.ols(
        f"y ~ {rhs}", pd.concat([fr.read(get_shared_data_path(f"nist/{name}.csv"))] * copy_count)
    )
    assert_close(
        fit.params,
        certified["coef"],
        10.0 ** -min(NIST_DIGITS[name], 15 if copy_count == 1 else 10),
    )
    if copy_count == 1:
        assert_close(
            fit.bse,
            certified["se"],
            1e-7 if name == "Filip" else 1e-10,
            atol=1e-13 * (name < "Wampler3") * (name > "W"),
        )


SCALAR_ATTRIBUTES = (
    "nobs df_model df_resid ssr ess rsquared rsquared_adj fvalue f_pvalue llf aic bic scale"
)


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("level_count", [4, 50])
@pytest.mark.parametrize(
    "formula", ["y ~ x * z + g + h", "y ~ 0 + g + x", "y ~ 0 + x + z", "y ~ g"]
)
def test_result_attributes_match_statsmodels(formula, level_count, weights):
    data = make_regression_data(level_count=level_count)
    fit = fr.ols(formula, data, weights=weights)
    expected = smf.wls(formula, data, weights=data[weights] if weights else 1.0).fit()
    labels = fit.params.index
    for name in [
        *SCALAR_ATTRIBUTES.split(),
        "condition_number",
        "uncentered_tss",
        "centered_tss",
        "mse_resid",
    ]:
        assert_close(getattr(fit, name), getattr(expected, name), 1e-6)
    for name in ("params", "bse", "tvalues", "pvalues"):
        assert_close(getattr(fit, name), getattr(expected, name)[labels], 1e-8)
    assert_close(fit.conf_int(0.1), expected.conf_int(0.1).loc[labels], 1e-8)
    assert_close(fit.cov_params(), expected.cov_params().loc[labels, labels], 1e-8, 1e-14)
    assert_close(fit.resid, expected.resid, atol=1e-10)
    statistics = json.loads(fit.summary().as_json())["statistics"]
    assert_close(
        [statistics["Omnibus"], statistics["Prob(Omnibus)"]], omni_normtest(expected.wresid), 1e-7
    )
    assert_close(
        [statistics[name] for name in ("Jarque-Bera (JB)", "Prob(JB)", "Skew", "Kurtosis")],
        jarque_bera(expected.wresid),
        1e-7,
    )
    assert_close(statistics["Durbin-Watson"], durbin_watson(expected.wresid))


def test_later_collinear_column_is_aliased_and_reported(small, marketing):
    fit = fr.ols("y ~ x + x2", small.assign(x2=2 * small.x))
    assert_close(fit.params["x"], 2.0238, atol=5e-5)
    assert fit.aliased == ["x2"]
    assert "x2 is aliased: it is collinear with x" in fit.notes[0]
    for table, column in ((fit.vif(), "vif"), (fit.anova(), "sum_sq")):
        assert table.loc["x2", "df"] == 0
        assert np.isnan(table.loc["x2", column])
    assert_close(fr.ols("y ~ x*z + poly(x, 3)", small).params["x"], 3.349, atol=5e-4)
    assert fr.ols(README_FORMULA, marketing).aliased == ["poly(TV, 3)[1]"]


@pytest.mark.parametrize("row_count", [50, 60_000])
def test_aliasing_tolerance_follows_data_rounding_error(row_count):
    data = make_regression_data(row_count)
    data = data.assign(
        late=data.z + 1.7e9, mix=data.x / 3 - data.z / 7, one=0.1, nearly=data.x + 1e-9 * data.w
    )
    fit = fr.ols("y ~ z + late + x + mix + one + nearly + I(0 * x)", data)
    assert fit.aliased == ["late", "mix", "one", "I(0 * x)"]
    assert_close(fit.ssr, fr.ols("y ~ z + x + w", data).ssr, 1e-5)


def test_large_offsets_preserve_precision(small):
    assert_close(
        fr.ols("y ~ t", small.assign(t=1.7e9 + 60 * small.x)).rsquared,
        np.corrcoef(small.x, small.y)[0, 1] ** 2,
    )
    assert_close(
        fr.ols("y ~ poly(t, 3, raw=True)", small.assign(t=2000 + small.x)).rsquared,
        0.91961,
        atol=5e-6,
    )
    assert "uncentered" in str(fr.ols("y ~ 0 + t", small.assign(t=1.7e9 + 60 * small.x)).summary())


@pytest.mark.parametrize("level_count", [12, 45])
@pytest.mark.parametrize(
    ("rhs", "aliased_pattern"),
    [
        ("size + g + x", "size"),
        ("g + size + x", "size"),
        ("region + x + g", "region"),
        ("g + region", "region"),
        ("0 + size + g + x", "size"),
        ("x + size + I(2 * x) + g + I(size^2) + z", r"size|I\("),
        ("x + rest + g", "rest"),
        ("g + twin", "twin"),
        ("C(twin, Sum) + g", "g"),
        ("side + g", "g.T.g0{last}"),
        ("male + sex + g", "sex"),
    ],
)
def test_aliasing_drops_later_column_unless_it_splits_a_factor(rhs, aliased_pattern, level_count):
    data = make_regression_data(level_count=level_count)
    level_codes = data.g.str[1:].astype(int)
    data = data.assign(size=np.sqrt(level_codes), region=(level_codes % 4).astype(str), twin=data.g)
    data = data.assign(rest=data["size"] - data.x, male=1.0 * (data.z > 0), sex=data.z > 0)
    data["side"] = np.where(level_codes >= level_count - 2, "c", np.where(data.h == "u", "a", "b"))
    y, x = fr.design_matrices(f"y ~ {rhs}", data)
    kept_labels = [
        name for name in x if not re.match(aliased_pattern.format(last=level_count - 1), name)
    ]
    fit = fr.ols(f"y ~ {rhs}", data, cov_type="HC1")

    expected = sm.OLS(y, x[kept_labels]).fit(cov_type="HC1")
    assert fit.aliased == [name for name in x if name not in kept_labels]
    assert_close(fit.params[kept_labels], expected.params, 1e-7)
    assert_close(fit.bse[kept_labels], expected.bse, 1e-7)
    assert_close(fit.predict(data), expected.fittedvalues, 1e-8)
    assert fit.anova()["df"].sum() == len(data) - ("0" not in rhs)
    assert "Cond. No." in str(fit.summary())


@pytest.mark.parametrize("level_count", [4, 50])
def test_vif_is_the_ratio_of_determinants(level_count):
    data = make_regression_data(level_count=level_count)
    x = fr.design_matrices("y ~ x + g + poly(z, 2) + x:z", data)[1].iloc[:, 1:]
    correlations, expected = x.corr(), []
    for term in ("x", "g[", "poly", "x:z"):
        term_mask = x.columns == term if "x" in term else x.columns.str.startswith(term)
        expected.append(
            np.linalg.det(correlations.loc[term_mask, term_mask])
            * np.linalg.det(correlations.loc[~term_mask, ~term_mask])
            / np.linalg.det(correlations)
        )
    assert_close(fr.ols("y ~ x + g + poly(z, 2) + x:z", data).vif()["vif"], expected)


def test_weights_are_aligned_validated_and_drop_zero_rows(small):
    fit = fr.ols("y ~ x", small, weights=[1, 1, 1, 1, 1, 1, 0, 0])
    assert fit.nobs == 6
    assert_close(fit.bse["x"], 0.3546, atol=5e-5)
    assert_close(
        fr.ols("y ~ x", small, weights=small.z[::-1]).params["Intercept"], 0.563, atol=5e-4
    )
    assert_close(fr.ols("y ~ x", small, weights="z").influence()["cooks_d"][5], 0.733, atol=5e-4)
    for weights, message in (
        (small.x - 2, "nonnegative"),
        ([1, 2], "8 rows"),
        ("g", "numbers"),
        (small.z[:4], "index of weights"),
    ):
        with pytest.raises(fr.DataError, match=message):
            fr.ols("y ~ x", small, weights=weights)


def test_result_is_immutable_and_unaffected_by_input_mutation(data):
    weights = data.w.to_numpy(copy=True)
    fit = fr.ols("y ~ x + g", data, weights=weights)
    expected = smf.wls("y ~ x + g", data, weights=data.w.copy()).fit()
    data.loc[:, "x"], weights[:], params = 0.0, 1.0, fit.params
    params[:] = 0
    assert_close(pickle.loads(pickle.dumps(fit)).resid, expected.resid, atol=1e-10)
    assert_close(fit.llf, expected.llf)
    assert fit.params.all()
    with pytest.raises(AttributeError):
        fit.nobs = 3


def test_summary_reports_saturated_and_constant_fits(small):
    assert "as many coefficients as rows" in str(fr.ols("y ~ poly(x, 7)", small).summary())
    assert "exact" in str(fr.ols("y ~ x", small.assign(y=3.0)).summary())
    assert "Intercept" in str(fr.ols("y ~ 1", small).summary())


@pytest.mark.parametrize("row_count", [500_000, 1_000_000])  # single-threaded and multithreaded
def test_design_matrix_is_not_materialized(row_count):
    data = make_regression_data(1000).sample(row_count, replace=True, random_state=0)
    tracemalloc.start()
    fit = fr.ols("y ~ x * z + I(x**2) + I(x**3) + h", data)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < len(data) * len(fit.params) * 8 / 4


def test_large_factor_is_summarized_in_one_line_and_oversized_design_raises():
    data = make_regression_data(40_000, level_count=20_000)
    fit = fr.ols("y ~ x + g", data, cluster="firm")
    demeaned = data[["x", "y"]] - data.groupby("g")[["x", "y"]].transform("mean")
    assert_close(fit.params["x"], demeaned.x @ demeaned.y / (demeaned.x @ demeaned.x))
    is_single_firm = data.groupby("g").firm.nunique() == 1
    assert fit.bse.filter(like="g[").isna().tolist() == is_single_firm.tolist()[1:]
    assert "g (19,999 coefficients)" in str(fit.summary())
    with pytest.raises(fr.DataError, match="widest term is g:x"):
        fr.ols("y ~ z + g:x", data)


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC3", "HAC"])
def test_multithreaded_tall_fit_matches_statsmodels(cov_type, monkeypatch):
    monkeypatch.setattr("formulareg.design.design._THREAD_BLOCK_ELEMENTS", 15_000)
    data = make_regression_data(60_000)
    lag_options = {"maxlags": 3} if cov_type == "HAC" else {}
    fit = fr.ols("y ~ x + z", data, cov_type=cov_type, **lag_options)
    expected = smf.ols("y ~ x + z", data).fit(cov_type=cov_type, cov_kwds=lag_options or None)
    assert_close([fit.params, fit.bse], [expected.params, expected.bse], 1e-7)
    assert_close(fit.resid, expected.resid, 0, 1e-9)
