"""The quasi and Tweedie families and the log-binomial model, against R and brute force."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special
from support import ROOT, assert_close, make_glm_data

import formulareg as fr

REFERENCE = json.loads((ROOT / "tests/reference/quasi.json").read_text())
QUASI_OPTIONS = [
    {"family": "quasipoisson"},
    {"family": "quasibinomial"},
    {"family": "tweedie", "power": 1.9},
]
for_each_quasi_family = pytest.mark.parametrize("options", QUASI_OPTIONS, ids=str)


def make_data(options):
    return make_glm_data("binomial" if "binomial" in options["family"] else "negative_binomial")


@pytest.mark.parametrize("case", REFERENCE["glms"], ids=lambda case: str(case["options"]))
def test_fit_tests_and_profile_intervals_match_r(case):
    fit = fr.glm(case["formula"], case["data"], **case["options"])
    for name in ("params", "bse", "scale", "deviance", "null_deviance"):
        assert_close(getattr(fit, name), case[name], 1e-5)
    assert_close(fit.pvalues, case["pvalues"], 1e-4)
    assert_close(fit.anova()["pvalue"], np.atleast_1d(case["anova"]), 1e-4)
    if case["limits"]:
        assert_close(fit.conf_int(method="profile"), case["limits"], 1e-4)


def test_quasipoisson_gam_matches_mgcv():
    (case,) = REFERENCE["gams"]
    fit = fr.gam('npreg ~ s(age, bs="cr") + bmi', "MASS::Pima.tr", **case["options"])
    assert_close(fit.fittedvalues[:10], case["fitted"], 1e-3)
    assert_close([fit.scale, fit.bse["bmi"]], [case["scale"], case["se"]], 1e-3)


@for_each_quasi_family
def test_likelihood_is_nan_and_absent_from_summary(options, tmp_path):
    fit = fr.glm("y ~ x + h", make_data(options), **options)
    assert np.isnan([fit.llf, fit.aic, fit.bic]).all()
    assert "Dispersion" in (summary := str(fit.summary()))
    assert "AIC" not in summary
    fit.save(tmp_path / "fit.json")
    assert str(fr.load(tmp_path / "fit.json").summary()) == summary


@for_each_quasi_family
def test_level_of_zeros_is_separated(options):
    data = make_data(options)
    data["y"] *= data.h != "w"
    fit = fr.glm("y ~ x + h", data, **options)
    expected = fr.glm("y ~ x + h", data[data.h != "w"], **options)
    assert np.isnan(fit.params["h[T.w]"])
    assert (fit.fittedvalues[data.h == "w"] == 0).all()
    assert_close(fit.params.dropna(), expected.params, 1e-6)
    assert_close([fit.deviance, fit.pearson_chi2], [expected.deviance, expected.pearson_chi2], 1e-6)
    assert_close(fit.score(data)["deviance"], fit.deviance / len(data))
    table = fr.anova(fr.glm("y ~ h", data, **options), fit)
    assert_close(table["F"].iloc[1], fit.anova(type=2).loc["x", "F"], 1e-6)


@pytest.mark.parametrize("factor", [1e-6, 1e6])
def test_tweedie_slopes_do_not_depend_on_response_units(factor):
    data = make_glm_data("negative_binomial")
    fit = fr.glm("y ~ x + h", data, "tweedie", power=1.3)
    scaled_fit = fit.update(data=data.assign(y=data.y * factor))
    assert_close(scaled_fit.coef_table()[1:], fit.coef_table()[1:], 1e-4)


def test_tweedie_ridge_minimizes_penalized_deviance():
    data = make_glm_data("negative_binomial")
    fit = fr.ridge("y ~ x + z", data, family="tweedie", power=1.4, alpha=0.3, standardize=False)
    mean = fit.fittedvalues
    scores = ((data.y - mean) * mean**-0.4) @ np.c_[np.ones(len(data)), data.x, data.z] / len(data)
    assert_close(scores, 0.3 * fit.params * [0, 1, 1], 1e-5, 1e-7)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": "tweedie"}, "requires power"),
        ({"family": "tweedie", "power": 0.5}, "1 or more, not 0.5"),
        ({"family": "poisson", "power": 1.5}, "only to the tweedie family"),
        ({"family": "tweedie", "power": 2}, "zeros need the log link and a power below 2"),
        ({"family": "tweedie", "power": 1.5, "link": "sqrt"}, "zeros need the log link"),
        ({"family": "quasipoisson", "solver": "stepwise"}, "AIC or BIC requires a likelihood"),
        ({"family": "tweedie", "solver": "mixed"}, "mixed model requires a likelihood"),
        ({"family": "binomial", "link": "log", "solver": "mixed"}, "probabilities above 1"),
    ],
    ids=str,
)
def test_undefined_model_raises_with_reason(options, message):
    with pytest.raises(fr.FormulaRegError, match=message):
        fr.fit("y ~ x", make_glm_data("poisson"), **options)


def test_power_belongs_to_tweedie_fits_in_update_and_anova():
    fit = fr.glm("y ~ x", make_glm_data("poisson"), "tweedie", power=1.5)
    assert fit.update(family="poisson").family == "poisson"
    with pytest.raises(fr.SettingError, match="different values of power"):
        fr.anova(fit, fit.update("y ~ x + z", power=1.2))


def test_residual_plot_of_quasi_family_shows_deviance_residuals():
    fit = fr.glm("y ~ x", make_glm_data("negative_binomial"), "quasipoisson")
    axes = fit.plot("residuals").axes[0]
    assert axes.get_ylabel() == "Scaled deviance residual"
    assert_close(axes.collections[0].get_offsets()[:, 1], fit.resid_deviance / fit.scale**0.5, 1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_log_binomial_optimum_on_boundary_satisfies_kkt_conditions(seed):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(200, 2)), columns=["x", "z"])
    data["y"] = rng.binomial(1, special.expit(1 + 2 * data.x))
    fit = fr.glm("y ~ x + z", data, "binomial", "log")
    x, mean = np.c_[np.ones(200), data.x, data.z], fit.fittedvalues.to_numpy()
    is_active = mean == 1
    assert mean.max() == 1
    assert "the fitted mean is 1 in" in fit.notes[0]
    # The score is a nonnegative combination of the active constraints.
    scores = np.where(data.y, 1, -mean / np.where(is_active, 1, 1 - mean))
    assert optimize.nnls(x[is_active].T, scores @ x)[1] < 1e-3
    assert fit.predict({"x": [data.x.max() + 0.5], "z": [0]}).item() == 1


def test_log_binomial_of_factor_gives_observed_risks_at_both_bounds():
    data = pd.DataFrame(
        {"g": np.repeat(list("abcd"), 4), "y": [1, 0, 0, 0, 1, 1, 0, 0, *[1] * 4, *[0] * 4]}
    )
    fit = fr.glm("y ~ g", data, "binomial", "log")
    assert_close(fit.fittedvalues[::4], [0.25, 0.5, 1, 0], 1e-6)
    assert_close(np.exp(fit.params), [0.25, 2, 4, np.nan], 1e-6)
    assert "risk ratio" in str(fit.summary(exponentiate=True)).lower()
