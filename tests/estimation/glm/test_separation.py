"""Separation and boundary optima in GLMs, against R, statsmodels and SciPy's optimizers.

Separated rows stay in the model, with fitted values at the bound of the response's range.
"""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import optimize, special
from support import assert_close, get_shared_data_path, make_glm_data, write_parquet_parts

import formulareg as fr

# statsmodels, like R, stops at large finite values of the separated coefficients and warns.
pytestmark = pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.ModelWarning")


def make_zero_level_data(family="poisson", level="g002", level_count=6):
    """Return GLM data whose response is 0 in every row where `g` equals `level`."""
    data = make_glm_data(family, level_count=level_count)
    return data.assign(y=data.y * (data.g != level))


def test_likelihood_ratio_tests_include_separated_rows(mtcars):
    reduced_fit, full_fit = (
        fr.glm(formula, mtcars, "binomial") for formula in ("vs ~ 1", "vs ~ factor(cyl)")
    )
    expected = [2, 27.5974, 1.0169e-6]  # R: anova(glm(vs ~ factor(cyl), binomial, mtcars))
    assert_close(full_fit.anova().iloc[0][["df", "deviance", "pvalue"]], expected, 1e-3)
    assert_close(fr.anova(reduced_fit, full_fit).iloc[1][["df", "chi2", "pvalue"]], expected, 1e-3)
    search = fr.stepwise("vs ~ factor(cyl) + drat", mtcars, family="binomial")
    assert search.selected[0] == "factor(cyl)"
    with pytest.raises(fr.NotAvailableError, match="likelihood-ratio"):
        full_fit.test("cyl")
    assert np.isnan(full_fit.update(cov_type="HC0").anova()["pvalue"].iloc[0])


@pytest.mark.parametrize("level", ["g000", "g002"])
@pytest.mark.parametrize("formula", ["y ~ x + g", "y ~ x | g"])
def test_statistics_match_limit_of_diverging_fit(formula, level):
    data = make_zero_level_data("binomial", level)
    fit = fr.glm(formula, data, "binomial")
    expected = smf.glm("y ~ x + g", data, family=sm.families.Binomial()).fit(tol=1e-13)
    statistic_names = ["deviance", "null_deviance", "llf", "aic", "df_resid"]
    assert_close(
        [getattr(fit, name) for name in statistic_names],
        [getattr(expected, name) for name in statistic_names],
        1e-7,
    )
    assert_close(fit.bic, expected.bic_llf, 1e-7)
    assert_close(fit.fittedvalues, expected.fittedvalues, 0, 1e-7)
    assert_close(fit.score(data)["brier"], np.mean(expected.resid_response**2), 1e-7)
    mu = expected.fittedvalues
    assert_close(fit.slopes("x")["slope"], expected.params["x"] * np.mean(mu * (1 - mu)), 1e-6)


def test_hc1_correction_excludes_separated_rows_only_with_fixed_effects():
    data = make_zero_level_data()
    for formula, counted_rows in (("y ~ x + g", data), ("y ~ x | g", data[data.g != "g002"])):
        hc0_fit, hc1_fit = (
            fr.glm(formula, data, "poisson", cov_type=cov_type) for cov_type in ("HC0", "HC1")
        )
        assert hc1_fit.nobs == len(counted_rows)
        correction = len(counted_rows) / (len(counted_rows) - counted_rows.g.nunique() - 1)
        assert_close(hc1_fit.bse["x"], hc0_fit.bse["x"] * correction**0.5)


def find_separated_counts(data, factors):
    """Return a mask of the zero counts whose linear predictor can diverge to minus infinity.

    A linear program finds a direction in the span of the dummies of `factors` that is zero on the
    positive counts, nonpositive on the zero counts, and negative on as many of them as possible.
    """
    x = pd.get_dummies(data[factors].astype(str)).to_numpy(float)
    is_zero, (_, column_count) = (data.y == 0).to_numpy(), x.shape
    slack = np.eye(len(x))[:, is_zero]
    result = optimize.linprog(
        np.r_[np.zeros(column_count), -np.ones(is_zero.sum())],
        *(np.c_[x, slack][is_zero], np.zeros(is_zero.sum())),
        *(np.c_[x, slack][~is_zero], np.zeros((~is_zero).sum())),
        bounds=[(None, None)] * column_count + [(0, 1)] * is_zero.sum(),
    )
    return slack @ result.x[column_count:] > 0.5


@pytest.mark.parametrize("seed", range(24))
def test_fixed_effect_separation_matches_linear_program(seed):
    rng, factors = np.random.default_rng(seed), ["a", "b", "c"][: 2 + seed % 2]
    data = pd.DataFrame(rng.integers(0, 9, (26, 3)), columns=list("abc")).loc[np.arange(52) // 2]
    data = data.assign(y=rng.poisson(0.4, len(data))).reset_index(drop=True)
    fit = fr.glm(f"y ~ 1 | {' + '.join(factors)}", data, "poisson")
    assert (fit.fittedvalues == 0).tolist() == find_separated_counts(data, factors).tolist()


@pytest.mark.parametrize("name", ["02", "04", "12", "13"])
def test_two_way_separation_matches_published_cases(name):
    data = pd.read_csv(get_shared_data_path(f"separation/separation_{name}.csv"))
    fitted = fr.glm("y ~ 1 | id1 + id2", data, "poisson").fittedvalues
    assert (fitted == 0).equals(data.separated[fitted.index] == 1)


def test_path_graph_with_zero_count_edges_matches_per_edge_fixed_effects():
    rng, edge_ids = np.random.default_rng(0), np.arange(1200).repeat(4)
    data = pd.DataFrame(
        {"a": edge_ids // 2, "b": (edge_ids + 1) // 2, "x": rng.normal(size=len(edge_ids))}
    )
    data["y"] = (1 + rng.poisson(np.exp(1 + 0.3 * data.x))) * (edge_ids % 50 != 25)
    fit = fr.glm("y ~ x | a + b", data, "poisson")
    expected = fr.glm("y ~ x | link", data.assign(link=edge_ids)[data.y > 0], "poisson")
    assert_close([fit.params, fit.bse], [expected.params, expected.bse], 1e-6)


def test_separated_prediction_is_nan_when_limits_conflict(tmp_path):
    data = make_glm_data("binomial", level_count=4).query("not (g == 'g001' and h == 'u')")
    data["y"] = np.select([data.g == "g001", data.h == "u"], [0, 1], data.y)
    new_data = {"x": [5] * 3, "g": ["g001", "g000", "g001"], "h": ["v", "u", "u"]}
    for formula in ("y ~ x + g + h", "y ~ x | g + h", "y ~ x + h | g"):
        fr.glm(formula, data, "binomial").save(tmp_path / "model.json")
        with pytest.warns(fr.FormulaRegWarning, match="NaN"):
            assert_close(fr.load(tmp_path / "model.json").predict(new_data), [0, 1, np.nan])


@pytest.mark.parametrize("formula", ["y ~ x + h + g", "y ~ x + h | g"])
def test_separated_level_makes_means_nan_but_not_pairwise_contrasts(formula):
    data = make_zero_level_data()
    fit, unseparated_fit = (
        fr.glm(formula, rows, "poisson") for rows in (data, data[data.g != "g002"])
    )
    with pytest.warns(fr.FormulaRegWarning, match="separat"):
        assert fit.means("h")["mean"].isna().all()
    assert_close(fit.pairs("h"), unseparated_fit.pairs("h"), 1e-5)
    new_data = {"x": [1], "h": ["u"], "g": ["new"]}
    assert_close(
        fit.predict(new_data, unseen="average"),
        unseparated_fit.predict(new_data, unseen="average"),
        1e-6,
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::formulareg.FormulaRegWarning")
@pytest.mark.parametrize("family", ["binomial", "poisson"])
@pytest.mark.parametrize("formula", ["y ~ x + z + g", "y ~ x + z + h | g"])
def test_separated_fit_supports_all_plots_and_report(formula, family, tmp_path):
    fit = fr.glm(formula, make_zero_level_data(family), family)
    for plot_kind in [None, *fit.charts().keys() - {"means"}]:
        assert fit.plot(plot_kind).axes[0].has_data()
        if plot_kind != "surface":
            assert fit.plot_text(plot_kind)
    fit.report(tmp_path / "report.html")
    assert np.isfinite(fit.influence()["cooks_d"]).all()
    assert np.isfinite(fit.importance()["r2_lost"]).all()


@pytest.mark.slow
@pytest.mark.parametrize("link", ["identity", "sqrt"])
@pytest.mark.parametrize("seed", range(12))
def test_boundary_optimum_matches_constrained_minimization(seed, link):
    rng, power = np.random.default_rng(seed), 1 + (link == "sqrt")
    data = pd.DataFrame(rng.uniform(size=(60, 2)), columns=["x", "z"]).assign(g=list("abc") * 20)
    data["y"] = rng.poisson(8 * (data.x - 0.3).clip(0) * (data.g != "abcd"[seed % 4]))
    fit = fr.glm("y ~ x + z + g", data, "poisson", link)
    x = fr.design_matrices("~ x + z + g", data)[1]

    def compute_deviance(params):
        return 2 * special.kl_div(data.y, (x @ params).clip(1e-12) ** power).sum()

    constraint = optimize.LinearConstraint(x, 0)
    expected = optimize.minimize(compute_deviance, np.eye(5)[0], constraints=constraint, tol=1e-12)
    assert fit.deviance <= expected.fun + 1e-5
    assert fit.fittedvalues.min() >= 0
    assert ("boundary" in " ".join(fit.notes)) == (fit.fittedvalues.min() == 0)


@pytest.mark.parametrize(
    ("solver", "link"), [("glm", "inverse"), ("glm", "identity"), ("gam", "inverse")]
)
def test_bounded_link_fit_from_sorted_files_matches_in_memory(solver, link, tmp_path):
    data = pd.DataFrame({"x": np.linspace(0, 1, 90), "y": np.random.default_rng(0).gamma(2, 1, 90)})
    formula, options = "y ~ s(x)" if solver == "gam" else "y ~ x", {"family": "gamma", "link": link}
    fits = [
        fr.fit(formula, source, solver, **options)
        for source in (data, write_parquet_parts(data, tmp_path))
    ]
    assert_close(fits[1].fittedvalues, fits[0].fittedvalues, 1e-5)
