"""Marginal effects and means of ordinal, multinomial, zero-inflated and hurdle models."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from statsmodels.tools.numdiff import approx_fprime, approx_hess
from support import assert_close, write_parquet_parts

import formulareg as fr

REFERENCE = json.loads((Path(__file__).parents[2] / "reference/equation_effects.json").read_text())
DATA = pd.DataFrame(REFERENCE["data"])
MODELS = {
    "ordinal": ("y ~ x * g + z + b", {"family": "ordinal", "weights": "w"}),
    "probit": ("y ~ ns(x, 3) + g + z + b", {"family": "ordinal", "link": "probit"}),
    "multinomial": ("y ~ x * g + z + b", {"family": "multinomial", "weights": "w"}),
    "zero_inflated": (
        "k ~ x * g + b + offset(log(t))",
        {"family": "poisson", "zero_inflation": "~ z + x", "weights": "w"},
    ),
    "hurdle": ("k ~ x * g + b", {"family": "negative_binomial", "hurdle": "~ z + g"}),
}
CATEGORICAL_FAMILIES = ["ordinal", "multinomial"]


@cache
def fit_model(name):
    formula, options = MODELS[name]
    return fr.glm(formula, DATA, **options)


def assert_matches_r(table, expected, name=None):
    """R's standard errors rest on numerical derivatives, and treat a hurdle's theta as known."""
    estimates, standard_errors = np.transpose(expected)
    assert_close(table.iloc[:, 0], estimates, rtol=1e-4, atol=1e-6)
    if name != "hurdle":
        assert_close(table["se"], standard_errors, rtol=1e-3)


@pytest.mark.parametrize("name", MODELS)
def test_slopes_match_marginaleffects(name):
    fit, expected = fit_model(name), REFERENCE[name]
    for variable in "xzg":
        assert_matches_r(fit.slopes(variable), expected[variable], name)
    assert_matches_r(fit.slopes("x", by="g"), expected["x_by_g"], name)
    assert_matches_r(fit.slopes("g", {"z": 1}), expected["g_at_z"], name)


@pytest.mark.parametrize("name", MODELS)
def test_means_and_pairs_match_emmeans(name):
    fit, at = fit_model(name), {"t": 1} if name == "zero_inflated" else None
    assert_matches_r(fit.means("g", at=at), REFERENCE[name]["means"], name)
    assert_matches_r(fit.pairs("g", at=at), REFERENCE[name]["pairs"], name)


def test_hurdle_standard_errors_include_the_uncertainty_of_theta():
    def evaluate_parts(parameters, x):
        """Return the count distribution and the probability of a positive count."""
        count_intercept, count_slope, zero_intercept, zero_slope, theta = parameters
        mean = np.exp(count_intercept + count_slope * x)
        counts = stats.nbinom(theta, theta / (theta + mean))
        return counts, special.expit(zero_intercept + zero_slope * x)

    def compute_llf(parameters):
        counts, probability = evaluate_parts(parameters, DATA.x.to_numpy())
        positive = probability * counts.pmf(DATA.k) / counts.sf(0)
        return np.log(np.where(DATA.k == 0, 1 - probability, positive)).sum()

    def compute_mean(parameters, x):
        counts, probability = evaluate_parts(parameters, x)
        return np.mean(probability * counts.mean() / counts.sf(0))

    def compute_slope(parameters):
        lower, upper = (compute_mean(parameters, DATA.x + step) for step in (-1e-4, 1e-4))
        return (upper - lower) / 2e-4

    fit = fr.glm("k ~ x", DATA, family="negative_binomial", hurdle="~ x")
    parameters = np.append(fit.params, fit.theta)
    covariance = np.linalg.inv(-approx_hess(parameters, compute_llf))
    for table, function in [
        (fit.slopes("x"), compute_slope),
        (fit.means("x", at={"x": 1}), lambda parameters: compute_mean(parameters, 1)),
    ]:
        gradient = approx_fprime(parameters, function, 1e-4, centered=True)
        assert_close(table["se"], [np.sqrt(gradient @ covariance @ gradient)], rtol=1e-4)


@pytest.mark.parametrize("name", ["ordinal", "probit"])
def test_ordinal_link_scale_means_are_the_latent_means_of_emmeans(name):
    assert_matches_r(fit_model(name).means("g", scale="link"), REFERENCE[name]["latent"])


def test_outcome_is_the_first_index_level_after_the_variable():
    fit = fit_model("multinomial")
    assert fit.slopes("x").index.equals(pd.Index([0, 1, 2], name="y"))
    assert fit.slopes("g", {"z": [0, 1]}).index.names == ["y", "z", "g"]
    assert fit.means("g", "b").index.names == ["y", "b", "g"]
    assert fit.pairs("g").index[0] == (0, "b - a")
    assert fit.slopes().index[3:6].tolist() == [("g: b - a", level) for level in range(3)]
    assert_close(fit.slopes().loc["z"], fit.slopes("z"))
    assert_close(fit.slopes().loc["g: c - a"], fit.slopes("g").xs("c - a", level="g"))


@pytest.mark.parametrize(
    ("name", "labels"),
    [("ordinal", ["z"]), ("multinomial", ["1:z", "2:z"]), ("zero_inflated", ["x", "zero:x"])],
)
def test_link_scale_slopes_are_the_coefficients(name, labels):
    fit = fit_model(name)
    table = fit.slopes(labels[0][-1], {"g": "a"}, scale="link")
    assert_close(table, fit.coef_table().loc[labels], rtol=1e-6)


@pytest.mark.parametrize("family", CATEGORICAL_FAMILIES)
@pytest.mark.parametrize("options", [{}, {"cov_type": "HC0"}, {"cluster": "id"}])
def test_two_levels_give_the_binomial_effects(family, options):
    fit, binomial = (
        fr.glm("b ~ poly(x, 2) + x:z + g", DATA, family=name, **options)
        for name in (family, "binomial")
    )
    for variable in "xg":
        assert_close(fit.slopes(variable).loc[[1]], binomial.slopes(variable), rtol=1e-5)
    assert_close(fit.means("g").loc[1], binomial.means("g"), rtol=1e-5)
    assert_close(fit.pairs("g", scale="link"), binomial.pairs("g", scale="link"), rtol=1e-5)


def test_slopes_do_not_depend_on_the_units():
    formula, options = MODELS["hurdle"]
    table = fr.glm(formula, DATA.assign(x=1e12 * DATA.x + 1e13), **options).slopes("x")
    assert_close(
        table[["slope", "se"]] * 1e12, fit_model("hurdle").slopes("x")[["slope", "se"]], 1e-5
    )


def test_slope_of_an_exposure_is_the_mean_rate():
    fit = fit_model("zero_inflated")
    assert_close(
        fit.slopes("t")["slope"], [np.average(fit.predict() / DATA.t, weights=DATA.w)], 1e-6
    )


@pytest.mark.parametrize("name", ["multinomial", "zero_inflated"])
def test_streamed_files_and_frequency_weights_give_the_effects_of_repeated_rows(name, tmp_path):
    formula, options = MODELS[name]
    options = options | {"weights": None}
    repeated = fr.glm(formula, DATA.loc[DATA.index.repeat(DATA.w)], **options)
    streamed = fr.glm(formula, write_parquet_parts(DATA, tmp_path), freq_weights="w", **options)
    assert_close(streamed.slopes(), repeated.slopes(), rtol=1e-5)
    assert_close(streamed.means("g"), repeated.means("g"), rtol=1e-5)


@pytest.mark.parametrize("family", CATEGORICAL_FAMILIES)
def test_effect_of_an_aliased_variable_is_nan(family):
    fit = fr.glm("y ~ x + z + twice", DATA.assign(twice=2 * DATA.z + 1), family=family)
    assert_close(fit.slopes("x"), fr.glm("y ~ x + z", DATA, family=family).slopes("x"), rtol=1e-5)
    with pytest.warns(fr.FormulaRegWarning, match="not estimable.*twice"):
        assert fit.slopes("z").isna().all(axis=None)


@pytest.mark.parametrize("family", CATEGORICAL_FAMILIES)
def test_means_average_a_nested_factor_over_its_observed_cells(family):
    data = DATA.assign(cell=DATA.g + DATA.b.astype(str))
    nested, crossed = (
        fr.glm(f"y ~ x + {rhs}", data, family=family) for rhs in ("g + cell", "g * b")
    )
    assert_close(nested.means("g"), crossed.means("g"), rtol=1e-5)


def test_separated_probability_is_nan_and_the_other_outcomes_are_estimated():
    data = DATA[(DATA.g != "c") | (DATA.y != 2)]
    with pytest.warns(fr.FormulaRegWarning):
        table = fr.glm("y ~ g", data, family="multinomial").means("g")
    proportions = pd.crosstab(data.y, data.g, normalize="columns").stack()
    assert_close(table["mean"].drop((2, "c")), proportions.drop((2, "c")), rtol=1e-6)
    assert table.loc[2, "c"].isna().all()


def test_reference_grid_that_is_too_large_is_an_error():
    columns = {f"v{i}": np.random.default_rng(i).integers(0, 2, len(DATA)) for i in range(30)}
    fit = fr.glm(f"y ~ g + {' + '.join(columns)}", DATA.assign(**columns), family="ordinal")
    with pytest.raises(fr.DataError, match="3,221,225,472 points"):
        fit.means("g")
    assert fit.means("g", scale="link").notna().all(axis=None)


def test_loaded_model_has_no_marginal_effects(tmp_path):
    fit_model("ordinal").save(tmp_path / "model.json")
    with pytest.raises(fr.NotAvailableError, match="requires the training rows"):
        fr.load(tmp_path / "model.json").slopes("x")
