"""Generalized additive models, against mgcv and a brute-force REML fit."""

import json

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats
from scipy.interpolate import CubicSpline
from support import (
    ROOT,
    assert_close,
    load_dataset,
    make_glm_data,
    make_regression_data,
    parametrize_r_cases,
    run_cli,
    write_parquet_parts,
)

import formulareg as fr
from formulareg.design.transforms import accumulators

MGCV_REFERENCE = json.loads((ROOT / "tests/reference/smooths.json").read_text())
MGCV_DATA = pd.DataFrame(MGCV_REFERENCE["rows"])
ALL_SMOOTH_TYPES_FORMULA = (
    'y ~ g + s(x, by=g) + te(hour, z, bs=c("cc", "cr"), period=24) + s(id, bs="re")'
)


def predict_eta_with_se(fit, new_data):
    """Return the linear predictor and its standard error, recovered from two intervals.

    The ratio of their widths gives each row's degrees of freedom.
    """
    wide, narrow = (
        fit.predict(new_data, interval="confidence", scale="link", alpha=alpha)
        for alpha in (0.05, 0.5)
    )
    inverse_dfs = np.linspace(1e-9, 0.3, 1000)
    wide_quantiles, narrow_quantiles = stats.t.ppf([[0.975], [0.75]], 1 / inverse_dfs)
    ratios = (wide.upper - wide.fit) / (narrow.upper - narrow.fit)
    quantiles = np.interp(ratios, wide_quantiles / narrow_quantiles, wide_quantiles)
    return wide.fit, (wide.upper - wide.fit) / quantiles


@parametrize_r_cases("additive")
def test_gam_matches_mgcv_on_real_data(case):
    data, expected = load_dataset(case["data"]), case["expect"]
    fit = fr.gam(case["formula"], data, case.get("family", "gaussian"))
    assert_close(fit.smooths["edf"], expected["edf"], 0, 0.02)
    assert_close(predict_eta_with_se(fit, data[:5]), [expected["link"], expected["link_se"]], 1e-3)
    assert_close(
        [fit.nobs, fit.scale, fit.deviance],
        [expected[key] for key in ("nobs", "scale", "deviance")],
        1e-4,
    )


@pytest.mark.parametrize(
    "case", MGCV_REFERENCE["cases"], ids=lambda x: f"{x['formula']}, {x['link']}"
)
def test_all_smooth_types_match_mgcv(case):
    fit = fr.gam(case["formula"], MGCV_DATA, case["family"], case["link"], weights=case["weights"])
    # Extrapolate in x, and shift hour by whole periods.
    new_data = MGCV_DATA[:12].assign(x=[-0.2, 1.3, *MGCV_DATA.x[2:12]])
    new_data["hour"] += 24 * (np.arange(1, 13) % 3 - 1)
    eta, eta_se = predict_eta_with_se(fit, new_data)
    assert_close(fit.smooths["edf"], case["edf"], 0, 0.002)
    assert_close(eta, case["at"], 1e-4, 1e-4)
    assert_close(eta_se, case["at_se"], 2e-4)
    assert_close(
        fit.params.filter(regex="^[^(]*$")[: len(case["params"])], case["params"], 1e-4, 1e-4
    )
    assert_close([fit.scale, fit.deviance], [case["scale"], case["deviance"]], 1e-4)
    # Both p-values are approximate, and mgcv does not resolve values below about 1e-6.
    assert_close(*np.log10(np.maximum([fit.smooths["pvalue"], case["pvalue"]], 1e-4)), 0, 0.25)
    if case["theta"]:
        assert_close(fit.theta, case["theta"], 1e-4)


def fit_reml_by_brute_force(data, k):
    """Return the REML criterion, the fitted values and the effective df at the optimum.

    The model has a natural cubic spline in `x` with `k` knots, a linear term in `z` and random
    intercepts for `firm`. Nelder-Mead optimizes the two log smoothing parameters.
    """
    knots = np.quantile(np.unique(data.x), np.linspace(0, 1, k))
    spline = CubicSpline(knots, np.eye(k), bc_type="natural")
    nodes, quadrature_weights = np.polynomial.legendre.leggauss(2)
    knot_spacings = np.diff(knots)[:, None]
    second_derivatives = spline((knots[:-1, None] + knot_spacings * (nodes + 1) / 2).ravel(), 2)
    roughness_penalty = (
        second_derivatives.T * (knot_spacings * quadrature_weights / 2).ravel() @ second_derivatives
    )
    dummies = pd.get_dummies(data.firm).to_numpy(float)
    x, sqrt_weights = np.c_[spline(data.x), data.z, dummies], np.sqrt(data.w.to_numpy())
    weighted_x, y = x * sqrt_weights[:, None], data.y.to_numpy() * sqrt_weights

    def evaluate_reml(log_lambdas):
        penalty = np.diag(np.r_[np.zeros(k + 1), np.full(dummies.shape[1], np.exp(log_lambdas[1]))])
        penalty[:k, :k] = np.exp(log_lambdas[0]) * roughness_penalty
        penalized_gram = weighted_x.T @ weighted_x + penalty
        slopes = np.linalg.solve(penalized_gram, weighted_x.T @ y)
        penalized_ssr = ((y - weighted_x @ slopes) ** 2).sum() + slopes @ penalty @ slopes
        criterion = (len(y) - 3) * np.log(penalized_ssr) + np.linalg.slogdet(penalized_gram)[1]
        edf = np.trace(np.linalg.solve(penalized_gram, weighted_x.T @ weighted_x))
        return (
            criterion - (k - 2) * log_lambdas[0] - dummies.shape[1] * log_lambdas[1],
            x @ slopes,
            edf,
        )

    options = {"xatol": 1e-5, "fatol": 1e-9}
    optimum = optimize.minimize(
        lambda x: evaluate_reml(x)[0], [0, 0], method="Nelder-Mead", options=options
    )
    return evaluate_reml(optimum.x)


@given(seed=st.integers(0, 10**6), k=st.integers(5, 14))
@pytest.mark.slow
def test_gam_matches_brute_force_reml_on_random_data(seed, k):
    data = make_regression_data(150, seed=seed)
    data["y"] += 2 * np.sin(data.x) + np.cos(data.firm**2)
    fit = fr.gam(f'y ~ s(x, k={k}) + z + s(firm, bs="re")', data, weights="w")
    _, expected_fitted, expected_edf = fit_reml_by_brute_force(data, k)
    assert_close(fit.fittedvalues, expected_fitted, atol=1e-3)
    assert_close(fit.effective_df, expected_edf, atol=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_confidence_bands_have_nominal_coverage(family):
    rng, x = np.random.default_rng(0), np.linspace(0, 1, 300)
    true_eta, coverages = np.sin(6 * x) + x, []
    for _ in range(100):
        y = rng.poisson(np.exp(true_eta)) if family == "poisson" else rng.normal(true_eta)
        eta, eta_se = predict_eta_with_se(fr.gam("y ~ s(x)", {"x": x, "y": y}, family), {"x": x})
        coverages.append(np.mean(abs(eta - true_eta) < 1.96 * eta_se))
    assert 0.93 < np.mean(coverages) < 0.98


@pytest.mark.slow
def test_smooth_pvalues_control_type_1_error():
    formula = 'y ~ s(x) + s(z, bs="cc", period=1) + s(firm, bs="re")'
    noise = np.random.default_rng(0).normal(size=(200, 200))
    data = make_regression_data(200)
    pvalues = np.array([fr.gam(formula, data.assign(y=y)).smooths["pvalue"] for y in noise])
    assert ((pvalues < 0.05).mean(axis=0) < 0.1).all()


@pytest.mark.parametrize("noise_amplitude", [0, 1e-7, 1])
def test_linear_response_gives_edf_of_one(noise_amplitude):
    x = np.linspace(0, 1, 200)
    data = {"x": x, "y": 3 * x + noise_amplitude * (-1) ** np.arange(200)}
    fit = fr.gam("y ~ s(x)", data)
    assert_close(fit.smooths["edf"], [1], 1e-4)
    assert_close(fit.fittedvalues, fr.ols("y ~ x", data).fittedvalues, atol=1e-6)


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
def test_gam_without_smooths_equals_glm(family):
    data = make_glm_data(family)
    gam_fit, glm_fit = (
        fr.fit("y ~ x + h", data, solver, family=family) for solver in ("gam", "glm")
    )
    assert_close([gam_fit.params, gam_fit.bse], [glm_fit.params, glm_fit.bse], 1e-6)


def test_k_is_capped_at_distinct_value_count(data):
    fit = fr.gam("y ~ s(w) + s(I(z > 0))", data)
    assert "In s(w), k is reduced from 10 to 3, because w has 3 distinct values." in fit.notes
    assert fit.fittedvalues.equals(fr.gam("y ~ s(w, k=3) + s(I(z > 0), k=3)", data).fittedvalues)
    assert_close(fit.smooths["edf"].iloc[1], 1)


def test_cyclic_smooth_is_invariant_to_period_shift():
    shifted_fit = fr.gam('y ~ s(I(hour + 6), bs="cc", period=c(6, 30))', MGCV_DATA)
    assert_close(
        shifted_fit.fittedvalues,
        fr.gam('y ~ s(hour, bs="cc", period=24)', MGCV_DATA).fittedvalues,
        1e-6,
    )


def test_gam_is_invariant_to_level_names_row_order_and_units():
    formula = ALL_SMOOTH_TYPES_FORMULA + " + s(x)"
    recoded_data = MGCV_DATA.assign(
        g=MGCV_DATA.g.map({"a": "r", "b": "q", "c": "p"}), x=1e9 + 1e6 * MGCV_DATA.x
    )
    fit, recoded_fit = fr.gam(formula, MGCV_DATA), fr.gam(formula, recoded_data[::-1])
    assert_close(recoded_fit.fittedvalues[::-1], fit.fittedvalues, atol=1e-5)
    assert_close(recoded_fit.smooths["pvalue"].iloc[3:0:-1], fit.smooths["pvalue"].iloc[1:4], 1e-2)


@pytest.mark.slow
@pytest.mark.parametrize(("response", "family"), [("y", "gaussian"), ("yes", "binomial")])
def test_streamed_dask_and_loaded_fits_match_in_memory_fit(response, family, tmp_path):
    formula = ALL_SMOOTH_TYPES_FORMULA.replace("y ~", f"{response} ~")
    fit = fr.gam(formula, MGCV_DATA, family)
    for source in (
        write_parquet_parts(MGCV_DATA, tmp_path),
        dd.from_pandas(MGCV_DATA, npartitions=3),
    ):
        assert_close(
            fr.gam(formula, source, family).predict(MGCV_DATA), fit.fittedvalues, atol=1e-6
        )
    fit.save(tmp_path / "model.json")
    loaded = fr.load(tmp_path / "model.json")
    assert loaded.predict(MGCV_DATA, interval="confidence").equals(
        fit.predict(MGCV_DATA, interval="confidence")
    )
    assert str(loaded.summary()) == str(fit.summary())
    assert loaded.aic == fit.aic
    assert len(loaded.plot().axes) == len(fit.plot().axes)


def test_distinct_value_sampling_is_independent_of_source_and_order(monkeypatch, tmp_path):
    exact_fit = fr.gam("y ~ s(x)", data := make_regression_data(3000))
    monkeypatch.setattr(accumulators, "MAX_DISTINCT_VALUES", 500)
    fit = fr.gam("y ~ s(x)", data)
    assert_close(
        fr.gam("y ~ s(x)", write_parquet_parts(data[::-1], tmp_path, 7)).predict(data),
        fit.fittedvalues,
        1e-7,
    )
    assert 0 < abs(fit.fittedvalues - exact_fit.fittedvalues).max() < 0.1


def test_sparse_encoding_matches_dense_dummies(monkeypatch):
    data = make_glm_data("poisson", row_count=3000, level_count=100)
    formula = "y ~ s(x) + g"
    data["y"] += data.g.str[-1].astype(int) // 4
    fit = fr.gam(formula, data, "poisson")
    monkeypatch.setattr(fr.Problem, "use_sparse", False)
    assert_close(fr.gam(formula, data, "poisson").params, fit.params, 1e-7, 1e-9)


def test_fixed_effects_equal_factor_term(data):
    absorbed_fit, dummy_fit = fr.gam("y ~ s(x) | firm", data), fr.gam("y ~ s(x) + C(firm)", data)
    assert_close(absorbed_fit.fittedvalues, dummy_fit.fittedvalues, atol=1e-6)
    assert_close(absorbed_fit.smooths["edf"], dummy_fit.smooths["edf"], 1e-5)


def test_separated_rows_do_not_affect_fit():
    data = MGCV_DATA.assign(count=MGCV_DATA["count"] * (MGCV_DATA.g != "c"))
    fit = fr.gam("count ~ g + s(w)", data, "poisson")
    assert fit.aliased == ["g[T.c]"]
    subset_fit = fr.gam("count ~ g + s(w)", data[data.g != "c"], "poisson")
    assert_close(fit.fittedvalues, subset_fit.fittedvalues.reindex(data.index, fill_value=0), 1e-3)
    with pytest.raises(fr.DataError, match="complete separation"):
        fr.gam("I(x > 0.5) ~ s(x)", data, "binomial")


def test_postestimation_results_are_consistent_with_fit():
    fit = fr.gam("yes ~ g + s(x, by=g) + s(z)", MGCV_DATA, "binomial")
    central_differences = fit.predict(MGCV_DATA.assign(x=MGCV_DATA.x + 1e-6)) - fit.predict(
        MGCV_DATA.assign(x=MGCV_DATA.x - 1e-6)
    )
    assert_close(fit.slopes("x")["slope"], [central_differences.mean() / 2e-6], 1e-5)
    grid = {"g": list("abc"), "x": [MGCV_DATA.x.mean()] * 3, "z": [MGCV_DATA.z.mean()] * 3}
    assert_close(
        fit.means("g")[["mean", "lower", "upper"]], fit.predict(grid, interval="confidence")
    )
    assert fit.test("s(x, by=g)")["pvalue"] == fit.anova().loc["s(x):g", "pvalue"] < 1e-6
    assert_close(fit.anova().loc["g", "pvalue"], fit.test("g[T.b] = 0, g[T.c] = 0")["pvalue"])
    assert_close(fit.influence()["leverage"].sum(), fit.effective_df, 1e-6)


def test_compare_and_anova_use_edf_of_smooths():
    linear_fit, smooth_fit = fr.ols("y ~ x + u", MGCV_DATA), fr.gam("y ~ s(x) + u", MGCV_DATA)
    table = str(fr.compare(linear_fit, smooth_fit))
    assert "edf of s(x)" in table
    assert "s(x)[1]" not in table + str(smooth_fit.summary())
    df = smooth_fit.smooths["ref_df"].sum() - 1 + smooth_fit.solution.smoothing_df  # as in mgcv
    assert_close(
        fr.anova(linear_fit, smooth_fit)["F"].iloc[1],
        (linear_fit.ssr - smooth_fit.ssr) / df / smooth_fit.scale,
    )


def test_smooth_chart_has_curve_confidence_band_and_rug():
    fit = fr.gam("y ~ g + s(x, by=g)", MGCV_DATA)
    line, _, rug = (charts := fit.charts()["smooths"](None))[1].layers
    assert [chart.title[:9] for chart in charts] == ["s(x):g[a]", "s(x):g[b]", "s(x):g[c]"]
    level_intercept = fit.params["Intercept"] + fit.params["g[T.b]"]
    assert_close(
        line.y + level_intercept, fit.predict({"x": line.x, "g": ["b"] * len(line.x)}), atol=1e-9
    )
    assert (line.band[0] < line.y).all()
    assert_close(rug.x, np.unique(MGCV_DATA.x[MGCV_DATA.g == "b"]))


def test_diagnose_reports_too_small_k():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.uniform(size=(1000, 2)), columns=["x", "z"])
    data["y"] = np.sin(50 * data.x) + data.z**2 + rng.normal(size=1000) / 2
    finding = fr.gam("y ~ s(x) + s(z)", data).diagnose().findings[0]
    assert "k is too small for s(x)" in finding.finding
    assert not fr.gam(finding.remedies[0].formula, data).diagnose().findings


@pytest.mark.parametrize("options", [{}, {"solver": "glm", "family": "poisson"}])
def test_diagnose_suggests_smooth_for_nonlinearity(options):
    fit = fr.fit(f"{'count' if options else 'y'} ~ x + u", MGCV_DATA, **options)
    remedy = fit.diagnose().findings[0].remedies[1]
    assert remedy.formula.endswith("~ s(x) + u")
    assert fit.update(remedy.formula, **remedy.options).aic < fit.aic


@pytest.mark.parametrize(
    ("formula", "solver", "message"),
    [
        ("y ~ s(x)", "lasso", "requires the gam solver"),
        ("y ~ s(x, z)", "gam", r"use te\(x, z\)"),
        ("y ~ s(g)", "gam", "requires a numeric variable"),
        ("y ~ s(x, 4)", "gam", "k=20"),
        ('y ~ s(x, bs="tp")', "gam", "not 'tp'"),
        ('y ~ s(x, bs="cc")', "gam", "must be specified together"),
        ("y ~ I(s(x))", "gam", "a separate term"),
        ("y ~ s(x):s(z)", "gam", "only one factor or numeric variable"),
        ("y ~ s(I(0 * x))", "gam", "not constant"),
        ("y ~ te(x, z, k=50)", "gam", "the limit is 2,000"),
    ],
)
def test_invalid_smooth_terms_raise_formula_error(formula, solver, message):
    with pytest.raises(fr.FormulaError, match=message):
        fr.fit(formula, MGCV_DATA, solver)


def test_user_function_named_s_overrides_smooth(data):
    assert_close(
        fr.ols("y ~ s(x)", data, env={"s": np.sin}).params, fr.ols("y ~ sin(x)", data).params
    )


@pytest.mark.slow
def test_cli_and_repl_fit_gam():
    output = run_cli("fit", "Sales ~ s(TV) + Radio", "marketing", "--solver", "gam").stdout
    assert output.strip() == str(fr.gam("Sales ~ s(TV) + Radio", "marketing").summary())
    script = "use marketing\nsolver gam\nSales ~ s(TV)\nadd s(Radio, k=5)\nplot smooths Radio\n"
    assert "s(Radio, k=5), edf" in run_cli(input=script).stdout
