"""The parametric bootstrap of mixed models, against lme4, exact distributions and equivalent data."""

import json

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import ROOT, assert_close, write_parquet_parts

import formulareg as fr
from formulareg.estimation.mixed import simulation

SLOPES = "Reaction ~ Days + (Days | Subject)"


def test_bootstrap_matches_bootmer_within_simulation_error():
    expected = json.loads((ROOT / "tests/reference/mixed_inference.json").read_text())["bootstrap"]
    table = fr.mixed(SLOPES, "lme4::sleepstudy").bootstrap(600, alpha=0.5)
    assert list(table.index) == [
        *("Intercept", "Days", "sd(Intercept | Subject)", "sd(Days | Subject)"),
        *("cor(Intercept, Days | Subject)", "sd(Residual)"),
    ]
    assert_close(table["se"], expected["se"], 0.1)
    errors = table[["lower", "upper"]].to_numpy().T - expected["quartiles"]
    assert np.abs(errors / expected["se"]).max() < 0.25


def test_weighted_crossed_draws_have_model_variances():
    data = fr.read("lme4::Penicillin").assign(w=np.tile([1, 4, 16, 2], 36), x=np.sin(range(144)))
    fit = fr.mixed("diameter ~ x + (1 | plate) + (1 | sample)", data, weights="w")
    table = fit.bootstrap(300)
    assert_close(table["se"][:2], fit.bse, 0.13)
    # The residual variance is nearly a multiple of chi-squared on the within-group df.
    bounds = np.sqrt(fit.scale * stats.chi2.ppf([0.025, 0.975], 114) / 114)
    assert_close(table.loc["sd(Residual)", ["lower", "upper"]], bounds, 0.04)


def test_draws_leave_boundary_at_exact_rate():
    table = fr.mixed("Yield ~ (1 | Batch)", "lme4::Dyestuff2").bootstrap(400)
    assert table.loc["sd(Intercept | Batch)", ["estimate", "lower"]].tolist() == [0, 0]
    # In a balanced one-way design, the estimate is positive if the F ratio exceeds 1.
    assert_close(table.loc["sd(Intercept | Batch)", "selected"], stats.f.sf(1, 5, 24), 0, 0.08)


def test_draws_depend_only_on_seed_and_observations(tmp_path, monkeypatch):
    data = fr.read("lme4::sleepstudy").sample(frac=1, random_state=0)
    data = data.assign(Subject=data.Subject.astype(str), count=1 + np.arange(180) % 3)
    repeated_fit = fr.mixed(SLOPES, data.loc[data.index.repeat(data["count"])])
    expected = repeated_fit.bootstrap(5, seed=3)
    assert not np.allclose(repeated_fit.bootstrap(5, seed=4)["se"], expected["se"])
    monkeypatch.setattr(simulation, "_MAX_CHUNK_ELEMENTS", 85)
    for source in (data, write_parquet_parts(data, tmp_path), dd.from_pandas(data, 2, sort=False)):
        actual = fr.mixed(SLOPES, source, freq_weights="count").bootstrap(5, seed=3)
        assert_close(actual, expected, 1e-5)


def test_aliased_coefficient_has_no_standard_error():
    fit = fr.mixed("Reaction ~ Days + I(2 * Days) + (1 | Subject)", "lme4::sleepstudy")
    assert pd.isna(fit.bootstrap(5)["se"]).tolist() == [False, False, True, False, False]


def test_invalid_draw_count_is_rejected():
    with pytest.raises(fr.SettingError, match="draws"):
        fr.mixed(SLOPES, "lme4::sleepstudy").bootstrap(1)
