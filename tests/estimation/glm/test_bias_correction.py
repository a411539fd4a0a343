"""The correction of incidental parameter bias.

The oracle is the formula of Fernández-Val and Weidner (2016), evaluated on statsmodels' fit with
dummy variables.
"""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import special
from support import write_parquet_parts

import formulareg as fr

LINKS = {
    "logit": sm.families.links.Logit(),
    "probit": sm.families.links.Probit(),
    "cloglog": sm.families.links.CLogLog(),
}


def make_panel(level_count=40, slope=1.0):
    rng = np.random.default_rng(0)
    g, t = np.divmod(np.arange(level_count * 12), 12)
    x, z, exposure = rng.normal(size=(3, len(g)))
    probabilities = special.expit(slope * x + rng.normal(size=level_count)[g])
    data = pd.DataFrame({"g": g, "t": t, "x": x, "z": z, "exposure": exposure / 5})
    return data.assign(y=rng.binomial(1, probabilities) * (g > 0), count=rng.integers(1, 4, len(g)))


def compute_dummy_correction(data, factors, link):
    """Return the corrected slopes, their standard errors and the fitted probabilities."""
    x = data[["x", "z"]].to_numpy()
    dummies = pd.get_dummies(data[factors].astype(str), drop_first=True, dtype=float)
    dummies, family = sm.add_constant(dummies.to_numpy()), sm.families.Binomial(link)

    def fit_and_demean(columns, offset):
        fit = sm.GLM(data.y, columns, family, offset=offset).fit(
            np.zeros(columns.shape[1]), tol=1e-13
        )
        eta = link(fit.mu)
        w = link.inverse_deriv(eta) ** 2 / (fit.mu * (1 - fit.mu))
        demeaned = x - dummies @ np.linalg.solve(dummies.T * w @ dummies, dummies.T * w @ x)
        return fit, eta, w, demeaned, np.linalg.inv(demeaned.T * w @ demeaned)

    fit, eta, w, demeaned, covariance = fit_and_demean(np.c_[x, dummies], data.exposure)
    second_derivatives = (link.inverse_deriv(eta + 1e-5) - link.inverse_deriv(eta - 1e-5)) / 2e-5
    terms = pd.DataFrame(demeaned * (w * second_derivatives / link.inverse_deriv(eta))[:, None])
    score = sum(
        terms.groupby(codes).sum().div(pd.Series(w).groupby(codes).sum(), axis=0).sum()
        for codes in data[factors].to_numpy().T
    )
    slopes = fit.params.to_numpy()[:2] + covariance @ score / 2
    fit, *_, covariance = fit_and_demean(dummies, data.exposure + x @ slopes)
    return slopes, np.sqrt(covariance.diagonal()), fit.mu


@pytest.mark.parametrize("factors", [["g"], ["g", "t"]], ids="+".join)
@pytest.mark.parametrize("link", LINKS)
def test_corrected_fit_matches_the_formula_on_dummy_variables(link, factors):
    data = make_panel(slope=0.3).assign(y=lambda rows: rows.y * (rows["count"] > 1))
    formula = f"y ~ x + z + offset(exposure) | {' + '.join(factors)}"
    fit = fr.glm(formula, data, "binomial", link, bias_correction=True)
    varying = data[data.groupby("g").y.transform("std") > 0]
    slopes, standard_errors, probabilities = compute_dummy_correction(varying, factors, LINKS[link])
    assert_allclose(fit.params, slopes, atol=1e-5)
    assert_allclose(fit.bse, standard_errors, rtol=1e-5)
    assert_allclose(fit.predict(varying), probabilities, atol=1e-5)
    effects = sum(varying[name].map(fit.fixed_effects[name]) for name in factors)
    eta = effects + varying[["x", "z"]] @ fit.params + varying.exposure
    assert_allclose(LINKS[link].inverse(eta), probabilities, atol=1e-5)


def test_default_corrects_only_a_material_bias_and_says_so():
    biased_fit = fr.glm("y ~ x | g", make_panel(), "binomial")
    assert biased_fit.params["x"] < 0.95 * biased_fit.update(bias_correction=False).params["x"]
    assert "corrected for incidental" in str(biased_fit.summary())
    null_fit = fr.glm("y ~ x | g", make_panel(slope=0), "binomial")
    assert null_fit.params.equals(null_fit.update(bias_correction=False).params)
    assert "corrected" not in str(null_fit.summary())


def test_tests_and_bootstrap_use_the_corrected_coefficients():
    data = make_panel()
    fit = fr.glm("y ~ x + z | g", data, "binomial")
    assert_allclose(fit.anova(type=2)["chi2"], fit.tvalues**2)
    nested_table = fr.anova(fit.update(". ~ . - x"), fit)
    assert_allclose(nested_table["chi2"].iloc[1], fit.tvalues["x"] ** 2)
    bounds = fit.bootstrap(20).loc["x", ["lower", "upper"]]
    assert abs(bounds.mean() - fit.params["x"]) < 0.5 * fit.bse["x"]


def test_average_marginal_effects_equal_those_of_dummy_variables():
    data = make_panel()
    fit = fr.glm("y ~ x + z | g", data, "binomial", bias_correction=True)
    expected = fr.glm("y ~ x + z + C(g)", data, "binomial").slopes("x")
    assert_allclose(fit.slopes("x"), expected, rtol=1e-5)
    assert_allclose(fit.slopes("x", scale="link")["slope"], fit.params["x"])


def test_diagnose_does_not_mistake_the_correction_for_nonlinearity():
    fit = fr.glm("y ~ x + z | g", make_panel(1000), "binomial")
    assert "warning  " not in str(fit.diagnose())
    assert (fit.importance()["r2_lost"] >= 0).all()


def test_weighted_streamed_and_saved_fits_equal_the_repeated_rows(tmp_path):
    data = make_panel()
    options = {"family": "binomial", "bias_correction": True}
    expected = fr.glm("y ~ x | g", data.loc[data.index.repeat(data["count"])], **options)
    fits = [
        fr.glm("y ~ x + I(2 * x) | g", data, freq_weights="count", **options),
        fr.glm("cbind(y * count, (1 - y) * count) ~ x | g", data, **options),
        fr.glm("y ~ x | g", write_parquet_parts(data, tmp_path), weights="count", **options),
    ]
    fits[0].save(tmp_path / "model.json")
    for fit in [*fits, fr.load(tmp_path / "model.json")]:
        assert fit.bias_correction
        assert_allclose(fit.coef_table().loc["x"][:2], expected.coef_table().loc["x"][:2], 1e-5)


@pytest.mark.parametrize("link", LINKS)
def test_constant_survey_weights_do_not_change_the_correction(link):
    data = make_panel().assign(w=100.5)
    fit = fr.glm("y ~ x | g", data, "binomial", link)
    assert_allclose(fit.update(weights="w").params, fit.params, rtol=1e-5)


def test_three_fixed_effects_get_a_note_instead_of_the_correction():
    fit = fr.glm("y ~ x | g + t + count", make_panel(), "binomial")
    assert "at most 2 fixed effects" in " ".join(fit.notes)


@pytest.mark.parametrize(
    ("formula", "family", "value"),
    [
        ("y ~ x", "binomial", True),
        ("y ~ x | g", "poisson", True),
        ("y ~ x | g + t + count", "binomial", True),
        ("y ~ x | g", "binomial", "yes"),
        ("y ~ x + (1 | g)", "binomial", True),
    ],
)
def test_undefined_correction_raises(formula, family, value):
    with pytest.raises(fr.SettingError, match="bias_correction"):
        fr.glm(formula, make_panel(), family, bias_correction=value)


def test_summary_by_group_names_the_corrected_groups():
    data = pd.concat([make_panel(slope=0).assign(part="a"), make_panel(200).assign(part="b")])
    summary = fr.glm("y ~ x | g", data, family="binomial", by="part").summary()
    assert "parameter bias for part = b." in " ".join(str(summary).split())
