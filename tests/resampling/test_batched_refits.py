"""Draws, deleted rows and groups that are fitted in batches, against one fit at a time."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import special
from support import assert_close

import formulareg as fr

FORMULA = "y ~ x + z + g"
FAMILIES = {
    "logit": ({"family": "binomial"}, sm.families.Binomial()),
    "probit": (
        {"family": "binomial", "link": "probit"},
        sm.families.Binomial(sm.families.links.Probit()),
    ),
    "poisson": ({"family": "poisson"}, sm.families.Poisson()),
    "gamma": ({"family": "gamma"}, sm.families.Gamma(sm.families.links.Log())),
    "gaussian": ({"family": "gaussian"}, sm.families.Gaussian()),
}


def make_data(name, row_count, seed=0):
    rng = np.random.default_rng(seed)
    x, z, shift = rng.normal(size=(3, row_count))
    eta = 0.5 * x - 0.3 * z + shift / 4
    y = {
        "poisson": rng.poisson(np.exp(eta)),
        "gamma": rng.gamma(4, np.exp(eta)),
        "gaussian": eta + rng.normal(size=row_count),
    }.get(name, 1 * (rng.random(row_count) < special.expit(eta)))
    return pd.DataFrame(
        {
            "y": y,
            "x": 1000 + x,
            "z": z / 1000,
            "shift": shift / 4,
            "g": rng.choice(list("abc"), row_count),
            "count": rng.integers(1, 4, row_count),
        }
    )


def fit_statsmodels(name, data):
    model = smf.glm(FORMULA, data, family=FAMILIES[name][1], offset=data["shift"])
    return model.fit(tol=1e-13, tol_criterion="params", atol=0, rtol=1e-11, maxiter=60)


@pytest.mark.parametrize("name", FAMILIES)
def test_bootstrap_equals_statsmodels_on_the_drawn_rows(name):
    data = make_data(name, 600)
    draws = (np.random.default_rng([5, index]).integers(0, 600, 600) for index in range(10))
    expected = pd.DataFrame(fit_statsmodels(name, data.iloc[rows]).params for rows in draws)
    fit = fr.glm(f"{FORMULA} + offset(shift)", data, **FAMILIES[name][0])
    table = fit.bootstrap(10, seed=5)
    assert_close(table["se"], expected.std()[table.index], 1e-6)
    assert_close(table["upper"], expected.quantile(0.975)[table.index], 1e-6)


@pytest.mark.parametrize("options", [{}, {"cluster": "firm"}, {"freq_weights": "count"}])
@pytest.mark.parametrize("formula", ["y ~ x + g + I(2 * x)", "y ~ 0 + z + g"])
def test_bootstrap_with_absent_and_separated_levels_equals_the_streamed_one(
    tmp_path, formula, options
):
    data = make_data("logit", 120).assign(firm=np.arange(120) % 30)
    data.loc[:6, ["g", "y"]] = [["rare", 1]] * 4 + [["rare", 0]] * 3
    data.to_parquet(path := tmp_path / "data.parquet")
    actual, expected = (
        fr.glm(formula, source, "binomial", **options).bootstrap(70)
        for source in (data, fr.scan(path))
    )
    assert_close(actual, expected, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["logit", "probit", "poisson", "gamma"])
def test_leave_one_out_equals_a_fold_label_for_each_row(name):
    data = make_data(name, 45, seed=2)
    data.loc[0, "g"] = "single"  # needs the solver, as do the rows that prevent separation
    actual, expected = (
        fr.cross_validate(
            [f"{FORMULA} + offset(shift)", "y ~ bs(x, df=3)"],
            data,
            solver="glm",
            folds=folds,
            **FAMILIES[name][0],
        )
        for folds in ("loo", np.arange(45))
    )
    assert_close(actual, expected, 1e-6)


@pytest.mark.parametrize("options", [{}, {"solver": "glm", "family": "poisson"}])
def test_leave_one_out_with_frequencies_equals_the_repeated_rows(options):
    data = make_data("poisson", 25, seed=3)
    data.loc[0, ["g", "count"]] = "single", 1
    repeated = data.loc[data.index.repeat(data["count"])]
    actual = fr.cross_validate(FORMULA, data, folds="loo", freq_weights="count", **options)
    expected = fr.cross_validate(FORMULA, repeated, folds=np.arange(len(repeated)), **options)
    assert_close(actual, expected, 1e-6)


@pytest.mark.parametrize("name", ["logit", "probit", "poisson", "gamma"])
def test_groups_equal_statsmodels_on_each_group(name):
    data = make_data(name, 900).assign(site=np.arange(900) % 6)
    fit = fr.glm(f"{FORMULA} + offset(shift)", data, by="site", **FAMILIES[name][0])
    for site, rows in data.groupby("site"):
        expected = fit_statsmodels(name, rows)
        assert_close(fit.params.loc[site], expected.params[fit.params.columns], 1e-6)
        assert_close(fit.bse.loc[site], expected.bse[fit.bse.columns], 1e-6)
        assert_close(fit.rsquared[site], 1 - expected.deviance / expected.null_deviance, 1e-5)
        assert_close(fit.predict(rows), expected.fittedvalues, 1e-6)
        assert_close(fit[site].llf, fr.glm(fit.formula, rows, **FAMILIES[name][0]).llf, 1e-8)


def test_irregular_groups_equal_separate_fits():
    data = make_data("logit", 500).assign(site=np.arange(500) % 5)
    data.loc[(data.site == 0) & (data.g == "b"), "y"] = 0  # a separated level
    data.loc[(data.site == 1) & (data.g == "c"), "g"] = "b"  # an absent level
    data.loc[data.site == 2, "y"] = 1
    fit = fr.glm(FORMULA, data, "binomial", by="site")
    assert fit.params.loc[2].isna().all()
    for site in (0, 1, 3, 4):
        expected = fr.glm(FORMULA, data[data.site == site], "binomial")
        assert_close(fit.params.loc[site], expected.params.reindex(fit.params.columns), 1e-6)
        assert_close(fit.bse.loc[site], expected.bse.reindex(fit.params.columns), 1e-6)
