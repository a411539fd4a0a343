"""Distribution-free prediction intervals, the bootstrap, and quantile and Huber standard errors.

The reference is R, statsmodels, explicit refits or the nominal coverage.
"""

import os

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from support import (
    assert_close,
    load_dataset,
    make_glm_data,
    make_regression_data,
    parametrize_r_cases,
    write_parquet_parts,
)

import formulareg as fr


@parametrize_r_cases("quantiles")
def test_quantile_standard_errors_match_r(case):
    fit = fr.fit(case["formula"], load_dataset(case["data"]), "lad", quantile=case["quantile"])
    assert_close(
        fit.coef_table()[["coef", "se"]].T, [case["expect"]["params"], case["expect"]["bse"]], 1e-6
    )


def test_huber_matches_statsmodels(data):
    data.loc[:9, "y"] += 30
    fit = fr.fit("y ~ x + z + h", data, "huber")
    expected = smf.rlm("y ~ x + z + h", data).fit(tol=1e-14)
    assert_close(fit.params[expected.params.index], expected.params, 1e-4)
    assert_close(fit.bse[expected.params.index], expected.bse, 1e-3)


def test_diagnose_suggests_huber_for_outlier():
    data = make_regression_data(60, 3, 0)
    data.loc[data.x.idxmax(), "y"] += 40
    advice = [check.advice for check in fr.ols("y ~ x + z", data).diagnose().findings]
    assert advice[-1][0] == 'update(solver="huber")'


@pytest.mark.parametrize(
    ("solver", "row_count", "column_count"),
    [("ridge", 300, 4), ("lad", 300, 4), ("lasso", 80, 120)],
)
@pytest.mark.filterwarnings("ignore:The prediction extrapolates")
def test_prediction_intervals_have_nominal_coverage_with_skewed_errors(
    solver, row_count, column_count
):
    coverages = []
    for seed in range(6):
        rng = np.random.default_rng(seed)
        data = pd.DataFrame(rng.normal(size=(row_count + 1000, column_count))).add_prefix("x")
        data["y"] = data.x0 + data.x1 + rng.lognormal(size=len(data))
        fit = fr.fit("y ~ .", data[:row_count], solver)
        intervals = fit.predict(data[row_count:], interval="prediction", alpha=0.1)
        coverages.append(data.y[row_count:].between(intervals["lower"], intervals["upper"]).mean())
    assert 0.87 < np.mean(coverages) < 0.93


def test_prediction_intervals_are_saved_and_scale_with_weights(data, tmp_path):
    fit = fr.lasso("y ~ x + z", write_parquet_parts(data, tmp_path), weights="w")
    fit.save(tmp_path / "model.json")
    intervals = fr.load(tmp_path / "model.json").predict(data, interval="prediction")
    assert_close(intervals, fit.predict(data, interval="prediction"))
    weighted_intervals = fit.predict(data, interval="prediction", weights=4)
    assert_close(
        2 * (weighted_intervals["upper"] - weighted_intervals["fit"]),
        intervals["upper"] - intervals["fit"],
    )
    with pytest.raises(fr.NotAvailableError, match="alpha must be at least"):
        fit.predict(data, interval="prediction", alpha=0.001)


@pytest.mark.parametrize("cluster", [None, "firm"])
def test_bootstrap_matches_explicit_refits(cluster, data, tmp_path):
    codes = (
        np.arange(len(data)) if cluster is None else np.unique(data.firm, return_inverse=True)[1]
    )
    cluster_count, replicate_params = codes.max() + 1, []
    for replicate_index in range(20):
        rng = np.random.default_rng([3, replicate_index])
        sampled_codes = rng.integers(0, cluster_count, cluster_count)
        rows = data.iloc[np.concatenate([np.flatnonzero(codes == code) for code in sampled_codes])]
        replicate_params.append(smf.wls("y ~ h + x", rows, weights=rows.w).fit().params)
    expected = np.c_[
        np.std(replicate_params, axis=0, ddof=1),
        np.quantile(replicate_params, [0.025, 0.975], axis=0).T,
    ]
    for source in (data, write_parquet_parts(data, tmp_path)):
        table = fr.ols("y ~ h + x", source, weights="w", cluster=cluster).bootstrap(20, 3)
        assert_close(table[["se", "lower", "upper"]], expected, 1e-8)


@pytest.mark.parametrize(
    "solver", ["ridge", "lasso", "stagewise", "stepwise", "best_subset", "lad", "huber", "gd"]
)
def test_bootstrap_is_independent_of_thread_count(solver, data, monkeypatch):
    fit = fr.fit("y ~ x + z + w", data, solver)
    table = fit.bootstrap(30)
    assert_close(table["se"]["x"], fr.ols(fit.formula, data).bse["x"], 0.6)
    assert table["selected"]["x"] == 1
    assert "x" in fit.plot_text("coefficients", bootstrap=table)
    monkeypatch.setattr(os, "cpu_count", lambda: 1)
    assert table.equals(fit.bootstrap(30))


def test_bootstrap_supports_fixed_effects_families_and_freq_weights():
    data = make_glm_data("poisson", level_count=30).assign(n=lambda d: 1 + d.index % 9)
    for fit in (
        fr.ols("y ~ x | g", data, cluster="g"),
        fr.glm("y ~ x", data, "poisson", cov_type="HC0"),
        fr.ols("y ~ x", data, freq_weights="n", cov_type="HC0"),
    ):
        assert_close(fit.bootstrap(200)["se"], fit.bse, 0.2)


def test_bootstrap_excludes_replicates_without_reference_level(data):
    data["k"] = np.where(data.index < 2, "a", data.h)
    table = fr.ols("y ~ k", data.assign(y=data.y + 100 * (data.k == "a"))).bootstrap(100)
    assert (table["upper"][1:] < -80).all()
    assert "rare level" in table.attrs["notes"][1]
