"""Random effects in additive models. R's answers are from mgcv (REML), lmerTest and emmeans."""

import numpy as np
import pandas as pd
import pytest
from scipy import special
from support import assert_close, load_dataset, make_regression_data

import formulareg as fr

SLEEP = "lme4::sleepstudy"
CBPP_FORMULA = "cbind(incidence, size - incidence) ~ factor(period) + (1 | herd)"


def make_grouped_data(level_count=25, rows_per_level=8, seed=0):
    rng, row_count = np.random.default_rng(seed), level_count * rows_per_level
    g, h = np.arange(row_count) % level_count, rng.integers(6, size=row_count)
    x, z = rng.uniform(size=(2, row_count))
    intercepts, slopes = rng.normal(size=(2, level_count))
    eta = np.sin(5 * x) + 0.7 * intercepts[g] + slopes[g] * z + rng.normal(size=6)[h] / 2
    return pd.DataFrame(
        {
            "g": g,
            "h": h,
            "x": x,
            "z": z,
            "f": rng.choice(["a", "b"], row_count),
            "w": rng.integers(1, 4, row_count),
            "y": eta + rng.normal(size=row_count) / 2,
            "count": rng.poisson(np.exp(eta / 2)),
        }
    )


@pytest.mark.parametrize(("response", "family"), [("y", "gaussian"), ("count", "poisson")])
@pytest.mark.parametrize(
    ("lme4_terms", "mgcv_terms"),
    [
        ("(1 | g)", 's(g, bs="re")'),
        ("(1 | h/f)", 's(h, bs="re") + s(interaction(h, f), bs="re")'),
        ("(0 + z | g)", 's(g, bs="re", by=z)'),
        ("(z || g)", 's(g, bs="re") + s(g, bs="re"):z'),
        ("(0 + f || g)", 's(g, bs="re", by=f)'),
    ],
)
def test_lme4_and_mgcv_syntax_give_the_same_fit(lme4_terms, mgcv_terms, response, family):
    first, second = (
        fr.gam(f"{response} ~ s(x) + {terms}", make_grouped_data(), family)
        for terms in (lme4_terms, mgcv_terms)
    )
    assert_close(first.fittedvalues, second.fittedvalues, 1e-6, 1e-6)
    assert_close(first.smooths, second.smooths, 1e-3, 1e-6)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ f * x + (1 | g)", {}),
        ("y ~ f + x + (z || g) + (1 | h)", {"weights": "w"}),
        ("y ~ 0 + f + x + offset(z) + (1 | g)", {"freq_weights": "w"}),
        ("y ~ f + x + I(2 * x) + (1 | g)", {}),
        ("x ~ f + z + (1 | h) + (1 | g)", {}),  # a variance is zero
    ],
)
def test_gam_without_smooths_equals_mixed_model(formula, options):
    data = make_grouped_data()
    fit, expected = (fr.fit(formula, data, solver, **options) for solver in ("gam", "mixed"))
    assert_close(fit.coef_table(), expected.coef_table(), 1e-3, 1e-6)
    assert_close(fit.means("f"), expected.means("f"), 1e-4)
    assert_close(fit.test("f"), expected.test("f"), 1e-3)
    for anova_type in (2, 3):
        table = expected.anova(anova_type).dropna()
        assert_close(fit.anova(anova_type).loc[table.index], table, 1e-3, 1e-8)
    for label, covariance in expected.cov_re.items():
        assert_close(fit.cov_re[label], covariance, 1e-4)
        assert_close(fit.random_effects[label], expected.random_effects[label], 1e-4, 1e-6)
    new_data = data[:6].assign(g=[0, 1, 2, 99, 99, 99])
    for options in ({"interval": "prediction"}, {"interval": "confidence", "random": False}):
        assert_close(
            fit.predict(new_data, **options), expected.predict(new_data, **options), 1e-4, 1e-5
        )


def test_split_plot_matches_lmer():
    fit = fr.gam("Y ~ N * V + (1 | B/V)", "MASS::oats")
    assert_close(fit.pairs("V")["pvalue"], [0.7419, 0.6104, 0.2458], 0, 1e-4)
    assert_close(fit.anova(3).loc["V"], [2, 1.48534, 10, 0.27239], 1e-4)
    assert all(deviation in str(fit.summary()) for deviation in ("14.645", "10.299"))


@pytest.mark.parametrize(
    ("formula", "data", "family", "edf", "corrected_edf", "tolerance"),
    [
        ("Y ~ N * V + (1 | B/V)", "MASS::oats", "gaussian", 23.776275, 24.814466, 0.15),
        ("Reaction ~ s(Days, k=5) + (Days || Subject)", SLEEP, "gaussian", 29.641, 32.386, 0.25),
        ("accel ~ s(times, k=20)", "MASS::mcycle", "gaussian", 12.784904, 13.069814, 0.1),
        (CBPP_FORMULA, "lme4::cbpp", "binomial", 13.659979, 14.330583, 0.1),
        ("type ~ s(age) + s(bmi)", "MASS::Pima.tr", "binomial", 4.835655, 5.8141472, 1e-3),
    ],
)
def test_aic_counts_the_corrected_edf_of_mgcv(formula, data, family, edf, corrected_edf, tolerance):
    fit = fr.gam(formula, data, family)
    assert_close(fit.effective_df, edf, 1e-4)
    # The second-order term of mgcv depends on its basis.
    assert_close(fit.aic / 2 + fit.llf, corrected_edf, 0, tolerance)


def make_noise_data():
    rng = np.random.default_rng(2)
    return {"id": np.arange(200) % 40, "x": rng.uniform(size=200), "y": rng.normal(size=200)}


def test_aic_does_not_prefer_a_useless_random_intercept():
    reduced, full = (fr.gam(f"y ~ x {term}", make_noise_data()) for term in ("", "+ (1 | id)"))
    assert_close(full.aic - reduced.aic, 1.77, 0, 0.02)


def test_anova_does_not_reject_a_useless_random_intercept():
    fits = (fr.gam(f"y ~ x {term}", make_noise_data()) for term in ("", "+ (1 | id)"))
    assert_close(fr.anova(*fits)["pvalue"].iloc[1], 0.265, 0, 0.005)


@pytest.mark.parametrize(("response", "family"), [("y", "gaussian"), ("count", "poisson")])
def test_importance_keeps_the_random_effects(response, family):
    full, reduced = (
        fr.gam(f"{response} ~ {term} + (1 | g)", make_grouped_data(), family)
        for term in ("s(x)", "1")
    )
    expected = (reduced.deviance - full.deviance) / full.null_deviance
    assert_close(full.importance()["r2_lost"], [expected], 1e-5)


def test_binomial_fit_matches_mgcv():
    fit = fr.gam(CBPP_FORMULA, "lme4::cbpp", "binomial")
    assert_close(fit.params, [-1.3670152, -0.9693483, -1.1044541, -1.5518863], 1e-4)
    assert_close(fit.bse, [0.23575183, 0.30397042, 0.32412940, 0.42505811], 1e-4)
    assert_close(fit.cov_re["herd"] ** 0.5, [[0.68186729]], 1e-4)
    means = fit.means("period")
    assert_close(means["mean"].iloc[0], special.expit(-1.3670152), 1e-4)
    assert "random effects are set to zero" in str(means)
    new_rows = {"period": [1], "herd": [99]}
    assert_close(fit.predict(new_rows), [special.expit(-1.3670152)], 1e-4)


def test_negative_binomial_fit_matches_mgcv():
    fit = fr.gam("y ~ trt + lbase + (1 | subject)", "MASS::epil", "negative_binomial")
    assert_close([fit.theta, fit.cov_re["subject"].iloc[0, 0] ** 0.5], [7.181792, 0.507550], 1e-4)


def test_generalized_slopes_average_over_the_fitted_groups():
    data = make_grouped_data()
    fit = fr.gam("count ~ f + z + s(x) + (z || g)", data, "poisson")
    above, below = (fit.predict(data.assign(z=data.z + step)) for step in (1e-6, -1e-6))
    contrast = (fit.predict(data.assign(f="b")) - fit.predict(data.assign(f="a"))).mean()
    slopes = fit.slopes()
    assert_close(slopes["slope"][:2], [contrast, (above - below).mean() / 2e-6], 1e-5)
    assert "over the fitted groups" in " ".join(slopes.attrs["notes"])
    assert_close(fit.slopes("z", scale="link")["slope"], [fit.params["z"]], 1e-6)


def test_random_intercept_test_equals_f_test_in_balanced_design():
    data = load_dataset("lme4::Dyestuff")
    fit = fr.gam("Yield ~ 1 + (1 | Batch)", data)
    expected = fr.ols("Yield ~ Batch", data).anova().loc["Batch", ["df", "F"]]
    for text in ("(1 | Batch)", 's(Batch, bs="re")'):
        assert_close(fit.test(text)[["df", "F"]], expected, 1e-3)


@pytest.mark.parametrize(("response", "family"), [("y", "gaussian"), ("count", "poisson")])
def test_leverages_sum_to_effective_df(response, family):
    fit = fr.gam(f"{response} ~ s(x) + (1 | g) + (1 | h)", make_grouped_data(), family, weights="w")
    assert_close(fit.influence()["leverage"].sum(), fit.effective_df, 1e-5)


@pytest.mark.parametrize(("response", "family"), [("y", "gaussian"), ("count", "poisson")])
def test_levels_do_not_count_as_columns_and_save_compactly(response, family, tmp_path):
    data = make_grouped_data(4000, 4)
    fit = fr.gam(f"{response} ~ s(x) + (1 | g)", data, family)
    fit.save(path := tmp_path / "model.json")
    assert path.stat().st_size < 3e6
    assert_close(fr.load(path).predict(data[:50]), fit.fittedvalues[:50])


def test_separated_level_does_not_affect_fit():
    data = make_grouped_data().assign(kind=lambda rows: np.where(rows.index < 12, "b", "a"))
    data["count"] *= data.kind == "a"
    fit = fr.gam("count ~ kind + s(x) + (1 | g)", data, "poisson")
    expected = fr.gam("count ~ s(x) + (1 | g)", data[12:], "poisson")
    assert fit.aliased == ["kind[T.b]"]
    assert_close(fit.fittedvalues[12:], expected.fittedvalues, 1e-2)


def test_by_groups_equal_separate_fits():
    data, formula = make_grouped_data(), "y ~ s(x) + (1 | g)"
    rows = data[data.f == "b"]
    assert_close(
        fr.gam(formula, data, by="f").predict(rows), fr.gam(formula, rows).fittedvalues, 1e-2, 1e-2
    )


def test_chart_shows_the_sorted_modes():
    fit = fr.gam("Reaction ~ Days + (Days || Subject)", SLEEP)
    charts = fit.charts()["smooths"]("Subject")
    assert [chart.title.split(",")[0] for chart in charts] == [
        "(1 | Subject)",
        "(0 + Days | Subject)",
    ]
    assert_close(charts[1].layers[0].y, np.sort(fit.random_effects["Subject"]["Days"]))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ s(x) + (x | firm)", "does not estimate correlations"),
        ("y ~ s(x) + (1 | firm) | g", "cannot absorb fixed effects"),
        ("y ~ s(x) + C(firm) + (1 | firm)", "not identified"),
        ("sin(firm) ~ s(x) + (1 | firm)", "fits the response exactly"),
        ('y ~ s(firm, bs="re", k=3)', "k and period do not apply"),
    ],
)
def test_unsupported_random_effects_raise_with_the_reason(formula, message):
    with pytest.raises(fr.FormulaRegError, match=message):
        fr.gam(formula, make_regression_data(200))
