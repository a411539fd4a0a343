"""Separation, empty categories and vanishing zero parts are named, and never a large coefficient."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize
from support import assert_close

import formulareg as fr


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(1)
    x, z, g = rng.normal(size=300), rng.normal(size=300), rng.choice(list("abc"), 300)
    rating = np.digitize(x + rng.logistic(size=300), [-1, 0, 1.5])
    columns = {"x": x, "z": z, "g": g, "rating": rating, "few_zeros": rng.binomial(3, 0.5, 300)}
    return pd.DataFrame(columns).assign(text=np.array(["low", "mid", "high", "top"])[rating])


def is_separated(design, codes, family):
    """Return whether a linear program finds a direction that lowers no row's likelihood."""
    identity = np.eye(codes.max() + 1)
    if family == "multinomial":
        margins = [
            np.kron((identity[code] - other)[1:], row)
            for row, code in zip(design, codes, strict=True)
            for other in identity
        ]
    else:
        margins = [
            sign * np.r_[-row[1:], identity[threshold, :-1]]
            for row, code in zip(design, codes, strict=True)
            for sign, threshold in ((1, code), (-1, code - 1))
            if 0 <= threshold < codes.max()
        ]
    margins = np.array(margins)
    return (
        optimize.linprog(-margins.sum(axis=0), -margins, 0 * margins[:, 0], bounds=(-1, 1)).fun
        < -1e-7
    )


@pytest.mark.parametrize("family", ["ordinal", "multinomial"])
def test_separation_is_detected_exactly_when_a_linear_program_detects_it(family):
    outcomes = set()
    for seed in range(15):
        rng, row_count = np.random.default_rng(seed), 9 + 2 * seed
        x, flag = rng.normal(size=row_count), rng.permutation(row_count) % 3 == 0
        y = np.unique(
            np.digitize(2 * x + rng.logistic(size=row_count), [-1, 1]), return_inverse=True
        )[1]
        fit = fr.glm("y ~ x * flag", {"y": y, "x": x, "flag": flag}, family)
        expected = is_separated(np.c_[np.ones(row_count), x, flag, x * flag], y, family)
        assert any("Separation" in note for note in fit.notes) == expected, seed
        outcomes.add(expected)
    assert outcomes == {True, False}


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_separated_level_is_infinite_and_leaves_the_fit_of_the_other_rows(data, link):
    data = data.assign(rating=data.rating.mask(data.g == "c", 3))
    fit = fr.glm("rating ~ x + g", data, "ordinal", link)
    expected = fr.glm("rating ~ x + g", data[data.g != "c"], "ordinal", link)
    assert_close(fit.coef_table()[:2], expected.coef_table(), 1e-6)
    assert_close(fit.thresholds, expected.thresholds, 1e-6)
    assert np.isnan(fit.params["g[T.c]"])
    assert "g[T.c] has no finite estimate" in fit.notes[0]
    assert "infinite" in str(fit.summary())
    assert_close(fit.predict(data[data.g == "c"])[3], 1, 1e-7)
    assert np.isposinf(fit.predict(data, scale="link")).equals(data.g == "c")
    assert fit.conf_int(method="profile").loc["g[T.c]", 1] == np.inf
    with pytest.raises(fr.NotAvailableError, match="separation"):
        fit.test("g")


def test_empty_cell_of_a_multinomial_has_the_observed_proportions(data):
    data = data[(data.g != "c") | (data.rating != 2)]
    fit = fr.glm("rating ~ g", data, "multinomial")
    assert fit.aliased == ["2:g[T.c]"]
    expected = pd.crosstab(data.g, data.rating, normalize="index")
    assert_close(fit.predict({"g": list("abc")}), expected, 0, 1e-8)


@pytest.mark.parametrize("family", ["ordinal", "multinomial"])
def test_declared_level_without_rows_is_named_and_omitted(data, family):
    fit = fr.glm("factor(text, levels=['low', 'none', 'mid', 'high', 'top']) ~ x", data, family)
    assert "No row has the response 'none'" in fit.notes[0]
    assert_close(fit.predict(data), fr.glm("rating ~ x", data, family).predict(data))


def test_level_that_a_group_lacks_has_probability_zero(data):
    data = data[(data.g != "c") | (data.rating != 1)]
    group_data = data[data.g == "c"]
    probabilities = fr.glm("rating ~ x", data, "ordinal", by="g").predict(group_data)
    assert_close(probabilities[1], 0, 0, 1e-12)
    assert_close(probabilities[[0, 2, 3]], fr.glm("rating ~ x", group_data, "ordinal").predict())


def test_thresholds_stay_ordered_with_a_level_for_each_row(data):
    assert (fr.glm("x ~ z", data[:80], "ordinal").thresholds.diff()[1:] > 0).all()


@pytest.mark.parametrize("zero_formula", ["~ 1", "~ z"])
def test_vanishing_zero_part_gives_the_poisson_fit(data, zero_formula):
    fit = fr.glm("few_zeros ~ x", data, "poisson", zero_inflation=zero_formula)
    assert_close(fit.coef_table()[:2], fr.glm("few_zeros ~ x", data, "poisson").coef_table(), 1e-6)
    assert fit.params[2:].isna().all()
    assert "structural zero goes to 0" in fit.notes[0]


def test_underdispersed_counts_have_an_infinite_theta(data):
    fit = fr.glm("few_zeros ~ x", data, "negative_binomial", hurdle="~ z")
    assert fit.theta == np.inf
    assert_close(fit.coef_table(), fit.update(family="poisson").coef_table(), 1e-5)
    assert "theta is infinite" in fit.notes[0]


@pytest.mark.parametrize("family", ["ordinal", "multinomial"])
def test_aliased_column_changes_nothing_else(data, family):
    data = data.assign(twice=2 * data.x + 1)
    fit, expected = (fr.glm(f"rating ~ {rhs}", data, family) for rhs in ("x + twice + z", "x + z"))
    assert_close(fit.coef_table().dropna(), expected.coef_table(), 1e-7)
    assert fit.anova().loc["twice", "df"] == 0
    with pytest.warns(fr.FormulaRegWarning, match="twice"):
        assert fit.predict(data[:2].assign(twice=0)).isna().all(axis=None)


@pytest.mark.parametrize(
    "formula, options, message",
    [
        ("text ~ x", {"family": "ordinal"}, r"needs an order(.|\n)*factor\(text, levels=\["),
        ("rating ~ 0 + x", {"family": "ordinal"}, "thresholds"),
        ("rating ~ x + offset(z)", {"family": "multinomial"}, "cannot have an offset"),
        ("x ~ z", {"family": "multinomial"}, "appears to be continuous"),
        ("rating ~ x | g", {"family": "ordinal"}, "cannot absorb fixed effects"),
        ("rating ~ s(x)", {"family": "ordinal"}, "cannot have random effects, smooth"),
        ("rating ~ x", {"family": "ordinal", "cov_type": "HC3"}, "need leverages"),
        ("x ~ z", {"family": "poisson", "hurdle": "~ 1"}, "must be an integer"),
        ("rating ~ z", {"family": "gamma", "hurdle": "~ 1"}, "needs the poisson"),
        ("rating ~ z", {"family": "poisson", "hurdle": True}, "must be a formula"),
        ("rating ~ z", {"family": "poisson", "hurdle": "~ typo"}, "The zero part is '~ typo'"),
        ("rating ~ z", {"family": "poisson", "hurdle": "~ rating"}, "cannot also be a predictor"),
        ("rating ~ z", {"family": "poisson", "hurdle": "1", "zero_inflation": "1"}, "only one"),
    ],
)
def test_invalid_model_raises_with_the_cause(data, formula, options, message):
    with pytest.raises(fr.FormulaRegError, match=message):
        fr.glm(formula, data, **options)


def test_ols_of_several_categories_offers_both_families(data):
    with pytest.raises(fr.FormulaError, match=r'family="multinomial".*family="ordinal"'):
        fr.ols("text ~ x", data)
