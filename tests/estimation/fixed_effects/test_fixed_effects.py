"""Least squares with fixed effects, against fixest and regressions on dummy variables."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import assume, given
from hypothesis import strategies as st
from support import (
    assert_close,
    load_dataset,
    make_regression_data,
    parametrize_r_cases,
    write_parquet_parts,
)

import formulareg as fr
from formulareg.estimation.fixed_effects import normal_equations


@parametrize_r_cases("panel")
def test_estimates_match_fixest(case):
    data, expected = load_dataset(case["data"]), case["expect"]
    options = {name: case.get(name) for name in ("weights", "time", "panel")}
    fit = fr.ols(case["formula"], data, **options)
    clustered_fit = fit.update(cluster=case["cluster"])
    assert (fit.nobs, len(fit.aliased)) == (expected["nobs"], np.size(expected["aliased"] or []))
    assert_close(fit.params.dropna(), expected["params"], 1e-6)
    assert_close(fit.bse.dropna(), expected["bse"], 1e-6)
    assert_close(clustered_fit.bse.dropna(), expected["bse_cluster"], 1e-6)
    assert_close(clustered_fit.pvalues.dropna(), expected["pvalues_cluster"], 1e-6)
    assert_close(
        [fit.rsquared, fit.rsquared_within],
        [expected["rsquared"], expected["rsquared_within"]],
        1e-6,
    )


def make_worker_panel(seed, worker_count=60, firm_count=12, max_firm_step=None, period_count=5):
    """Return an unbalanced panel of workers who move between firms.

    `max_firm_step` bounds the change in firm index per period. A small value makes the
    worker-firm graph weakly connected, which slows conjugate gradients.
    """
    rng = np.random.default_rng(seed)
    steps = rng.integers(
        -(max_firm_step or firm_count),
        (max_firm_step or firm_count) + 1,
        (worker_count, period_count),
    )
    firm_offsets = (steps * (rng.uniform(size=steps.shape) < 0.4)).cumsum(axis=1)
    data = pd.DataFrame(
        {
            "worker": np.repeat(np.arange(worker_count) * 7, period_count),
            "firm": (rng.integers(0, firm_count, (worker_count, 1)) + firm_offsets)
            .clip(0, firm_count - 1)
            .ravel(),
            "year": np.tile(np.arange(period_count) + 2001, worker_count),
        }
    ).sample(frac=0.7, random_state=seed)
    row_count = len(data)
    x = rng.normal(size=row_count) + np.sin(data.firm)
    return data.assign(
        x=x,
        z=rng.normal(size=row_count) + 1e6,
        age=data.year - data.worker % 40,
        region=(data.firm // 4).map("r{}".format),
        island=data.worker % 2,
        h=rng.choice(list("uvw"), row_count),
        w=rng.uniform(0.2, 5, row_count),
        y=x + np.cos(data.worker) + data.firm / firm_count + rng.normal(size=row_count),
    )


def drop_singletons(data, fixed_effects):
    """Drop rows that are alone in a level of any of `fixed_effects`, until none remain."""
    while True:
        singleton_masks = [
            data.groupby(term.split(":")).y.transform("size") == 1 for term in fixed_effects
        ]
        if not np.any(singleton_masks):
            return data
        data = data[~np.any(singleton_masks, axis=0)]


def fit_by_svd(data, fixed_effects, columns, weights):
    """Return the slopes of `columns` and the fitted values, projecting out dummies by SVD."""
    sqrt_weights = np.sqrt(data[weights].to_numpy())[:, None] if weights else 1.0
    dummies = [
        pd.get_dummies(data.groupby(term.split(":")).ngroup()).to_numpy(float)
        for term in fixed_effects
    ]
    basis, singular_values, _ = np.linalg.svd(
        np.hstack(dummies) * sqrt_weights, full_matrices=False
    )
    basis, values = basis[:, singular_values > 1e-9], data[[*columns, "y"]]
    values = (values - values.mean()).to_numpy() * sqrt_weights
    values -= basis @ (basis.T @ values)
    slopes = np.linalg.lstsq(values[:, :-1], values[:, -1])[0]
    return slopes, data.y - (values @ np.append(-slopes, 1)[:, None] / sqrt_weights)[:, 0]


FIXED_EFFECTS = ["worker", "firm", "year", "region", "region:year", "island:firm"]


@given(
    st.integers(0, 999),
    st.lists(st.sampled_from(FIXED_EFFECTS), min_size=1, max_size=4, unique=True),
    st.booleans(),
)
def test_fit_matches_dummy_regression(seed, fixed_effects, is_weighted):
    data, weights = (
        make_worker_panel(seed, max_firm_step=1 + seed % 12),
        "w" if is_weighted else None,
    )
    rows = drop_singletons(data, fixed_effects)
    assume(len(rows) > 150)
    fit = fr.ols(f"y ~ x + z | {' + '.join(fixed_effects)}", data, weights=weights)
    slopes, fitted = fit_by_svd(rows, fixed_effects, ["x", "z"], weights)
    assert_close(fit.params, slopes, 1e-8, 1e-10)
    assert_close(fit.fittedvalues, fitted, 0, 1e-8)
    assert_close(fit.predict(rows), fitted, 0, 1e-8)
    reconstructed = rows[["x", "z"]] @ fit.params
    for name, level_effects in fit.fixed_effects.items():
        reconstructed += level_effects.reindex(rows.set_index(name.split(":")).index).to_numpy()
    assert_close(reconstructed, fitted, 0, 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("max_firm_step", [None, 2])
@pytest.mark.parametrize("max_fill", [0, 1e8])
def test_iterative_and_direct_solvers_match_svd(max_firm_step, max_fill, monkeypatch):
    monkeypatch.setattr(normal_equations, "_MAX_FILL", max_fill)
    fixed_effects = ["worker", "firm", "year"]
    data = drop_singletons(make_worker_panel(1, 600, 260, max_firm_step, 6), fixed_effects)
    fit = fr.ols("y ~ x + age | worker + firm + year", data, weights="w")
    slopes, fitted = fit_by_svd(data, fixed_effects, ["x"], "w")
    assert_close(fit.params, [*slopes, np.nan], 1e-8)
    assert_close(fit.predict(data), fitted, 0, 1e-8)
    assert "age is aliased: it is collinear with the fixed effects" in " ".join(fit.notes)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 5))
def test_solve_converges_when_strict_tolerance_is_unreachable(seed, monkeypatch):
    monkeypatch.setattr(normal_equations, "_STRICT_TOLERANCE", 0)
    monkeypatch.setattr(normal_equations, "_MAX_ITERATIONS", 5)
    fixed_effects = ["worker", "firm", "year"]
    data = drop_singletons(make_worker_panel(seed, 600, 260, 2, 6), fixed_effects)
    fit = fr.ols("y ~ x | worker + firm + year", data, weights="w")
    slopes, fitted = fit_by_svd(data, fixed_effects, ["x"], "w")
    assert_close(fit.params, slopes, 1e-8)
    assert_close(fit.predict(data), fitted, 0, 1e-8)


def test_nonconvergence_raises_convergence_error(monkeypatch):
    monkeypatch.setattr(normal_equations, "_MAX_FILL", 0)
    monkeypatch.setattr(normal_equations, "_MAX_ITERATIONS", 5)
    with pytest.raises(fr.ConvergenceError, match="weakly connected"):
        fr.ols("y ~ x | worker + firm", make_worker_panel(1, 600, 260, 2, 6))


@pytest.fixture
def panel():
    return drop_singletons(make_worker_panel(3), ["worker", "year"])


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC0", "HC1", "HC2", "HC3"])
def test_inference_matches_dummy_regression(cov_type, panel):
    fit = fr.ols("y ~ x * h | worker + year", panel, weights="w", cov_type=cov_type)
    dummy_fit = fr.ols("y ~ x * h + C(worker) + C(year)", panel, weights="w", cov_type=cov_type)
    expected = smf.wls(dummy_fit.formula, panel, weights=panel.w).fit(cov_type=cov_type)
    assert_close(fit.bse, expected.bse[fit.bse.index], 1e-8)
    assert_close([fit.rsquared_adj, fit.aic], [expected.rsquared_adj, expected.aic])
    assert_close(
        fit.fvalue, expected.f_test([f"{label} = 0" for label in fit.params.index]).fvalue, 1e-8
    )
    assert_close(fit.influence(), dummy_fit.influence(), 1e-7)
    assert_close(fit.slopes("x"), dummy_fit.slopes("x"), 1e-6)
    assert_close(fit.pairs("h"), dummy_fit.pairs("h"), 1e-6)
    assert_close(fit.anova(3).loc[["x", "h"]], dummy_fit.anova(3).loc[["x", "h"]], 1e-7)
    assert_close(fit.vif()["vif"]["x:h"], _compute_within_vif(panel), 1e-7)


def _compute_within_vif(panel):
    """Return the generalized VIF of x:h after projecting out the worker and year effects."""
    x = fr.design_matrices("~ x * h", panel)[1].iloc[:, 1:]
    within_residuals = [
        smf.wls("v ~ C(worker) + C(year)", panel.assign(v=x[column]), weights=panel.w).fit().wresid
        for column in x
    ]
    gram = np.inner(within_residuals, within_residuals)
    return np.linalg.det(gram[:3, :3]) * np.linalg.det(gram[3:, 3:]) / np.linalg.det(gram)


def test_new_row_predictions_match_dummy_regression(panel, tmp_path):
    fit = fr.ols("y ~ x | worker + year", panel)
    dummy_fit = fr.ols("y ~ x + C(worker) + C(year)", panel)
    new_data = panel[:20].assign(x=2.0, year=2003, worker=[-1, *panel.worker[1:20]])
    fit.save(tmp_path / "model.json")
    for model in (fit, fr.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(fit))):
        for unseen in ("average", "missing"):
            options = {"interval": "prediction", "unseen": unseen}
            assert_close(
                model.predict(new_data, **options), dummy_fit.predict(new_data, **options), 1e-8
            )
        assert str(model.summary()) == str(fit.summary())
    with pytest.raises(fr.DataError, match="worker has the level '-1'"):
        fit.predict(new_data)


def test_non_estimable_predictions_are_nan():
    data = make_worker_panel(3).assign(firm=lambda d: d.firm + 100 * d.island)
    fit = fr.ols("y ~ x + age | worker + firm + year", data)
    rows = data.loc[fit.resid.index]
    with pytest.warns(fr.FormulaRegWarning, match="levels are not connected"):
        predictions = fit.predict(rows.assign(firm=rows.firm[rows.island == 1].iloc[0]))
        assert predictions.isna().eq(rows.island == 0).all()
    with pytest.warns(fr.FormulaRegWarning, match="age, which is aliased"):
        assert fit.predict(rows.assign(age=rows.age + 1)).isna().all()
    with pytest.warns(fr.FormulaRegWarning, match="level that the fit dropped"):
        assert fit.predict(data).count() == fit.nobs < len(data)
    assert f"Dropped {len(data) - fit.nobs} rows in singleton" in fit.notes[0]


@pytest.mark.parametrize("rhs", ["x + h", "x + g"])
def test_two_way_clustering_without_fixed_effects_matches_inclusion_exclusion(rhs):
    data = make_regression_data(2000, level_count=40)
    reference_fit = smf.ols(f"y ~ {rhs}", data).fit()
    data["year"] = data.index % 17

    def compute_one_way_covariance(*names):
        options = {"groups": data.groupby(list(names)).ngroup(), "use_correction": False}
        return reference_fit.model.fit(cov_type="cluster", cov_kwds=options).cov_params()

    uncorrected_covariance = (
        compute_one_way_covariance("firm")
        + compute_one_way_covariance("year")
        - compute_one_way_covariance("firm", "year")
    )
    # The correction is G / (G - 1) * (n - 1) / (n - k), with G the smaller cluster count.
    expected = uncorrected_covariance * 17 / 16 * 1999 / reference_fit.df_resid
    fit = fr.ols(f"y ~ {rhs}", data, cluster=["firm", "year"])
    assert_close(fit.cov_params(), expected.loc[fit.params.index, fit.params.index], 1e-7, 1e-12)
    assert_close(fr.ols(f"y ~ {rhs}", data, cluster="firm,year").bse, fit.bse)


def test_streamed_and_dask_fits_match_in_memory(tmp_path):
    import dask.dataframe as dd

    data = make_worker_panel(5, 600, 260)
    formula = "y ~ x + poly(z, 2) | worker + firm + region:year"
    expected = fr.ols(formula, data, cluster=["firm", "h"])
    for source in (write_parquet_parts(data, tmp_path, 5), dd.from_pandas(data.reset_index(), 3)):
        fit = fr.ols(formula, source, cluster=["firm", "h"])
        assert_close(fit.coef_table(), expected.coef_table(), 1e-7)
        assert_close(fit.resid, expected.resid, 0, 1e-8)


@pytest.mark.parametrize("solver", ["ridge", "lasso"])
def test_fixed_effects_are_unpenalized(solver, panel):
    fit = fr.fit("y ~ x + h + age | worker + year", panel, solver, alpha=0.03, weights="w")
    penalty_weights = {"C(worker)": 0, "C(year)": 0}
    dummy_fit = fr.fit(
        "y ~ x + h + C(worker) + C(year)",
        panel,
        solver,
        alpha=0.03,
        weights="w",
        penalty_weights=penalty_weights,
    )
    assert_close(fit.params, [*dummy_fit.params[1:4], 0], 1e-7)
    assert_close(fit.predict(panel), dummy_fit.fittedvalues, 0, 1e-8)
    assert "Fixed effect" in str(fr.fit("y ~ x + h | worker", panel, solver).summary())
    assert fit.importance()["r2_lost"].idxmax() == "x"


@pytest.mark.parametrize("solver", ["lad", "minimax", "lwlr", "lattice"])
def test_unsupported_solvers_reject_fixed_effects(solver, panel):
    with pytest.raises(fr.SettingError, match="Write them as terms"):
        fr.fit("y ~ x | year", panel, solver)


def test_fixed_effects_support_freq_weights_by_groups_and_cross_validation(panel):
    weighted_data = panel.assign(n=1 + panel.firm % 3)
    repeated_data = weighted_data.loc[weighted_data.index.repeat(weighted_data.n)]
    formula = "y ~ x | worker + year"
    assert_close(
        fr.ols(formula, weighted_data, freq_weights="n", cluster="firm").bse,
        fr.ols(formula, repeated_data, cluster="firm").bse,
    )
    grouped_fit = fr.ols(formula, panel, by="h")
    for key, rows in panel.groupby("h"):
        assert_close(grouped_fit.params.loc[key], fr.ols(formula, rows).params)
        assert grouped_fit.nobs[key] == fr.ols(formula, rows).nobs
    assert_close(
        fr.cross_validate("y ~ x | h + year", panel),
        fr.cross_validate("y ~ x + h + C(year)", panel),
    )


def test_update_preserves_and_edits_fixed_effects(panel):
    fit = fr.ols("y ~ . | worker + year", panel[["y", "x", "worker", "year", "h"]])
    assert list(fit.params.index) == ["x", "h[T.v]", "h[T.w]"]
    assert fit.update(". ~ . - h").formula == "y ~ x | worker + year"
    assert fit.update(". ~ x | . - year + h^year").formula == "y ~ x | worker + h:year"
    assert fit.update(". ~ x | 0").formula == "y ~ x"
    assert_close(fr.anova(fit.update(". ~ x"), fit)["F"].iloc[1], fit.test("h")["F"])
    null_fit = fit.update(". ~ 1")
    assert_close(null_fit.rsquared, smf.ols("y ~ C(worker) + C(year)", panel).fit().rsquared)
    assert "Within" in str(fr.compare(null_fit, fit)) + str(null_fit.summary())


def test_diagnostics_and_plots_support_fixed_effects(panel, tmp_path):
    fit = fr.ols("I(y + x^2) ~ x + z | worker + year", panel, cluster="worker")
    assert "I(x^2) | worker + year" in fit.diagnose().checks[1].advice[0]
    # The response has negative values, and the model has no interaction.
    for plot_kind in [None, *sorted(fit.charts().keys() - {"boxcox", "slopes"})]:
        assert fit.plot(plot_kind).axes[0].has_data()
    fit.report(tmp_path / "report.html")
    with pytest.raises(fr.SettingError, match="absorbed"):
        fit.slopes("year")
