"""Generalized linear models, against R and, on random formulas, statsmodels.

Separation is checked against a linear program.
"""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from hypothesis import assume, given
from hypothesis import strategies as st
from mixed_designs import draw_generalized_model
from scipy import optimize
from support import (
    FAMILIES,
    assert_close,
    load_dataset,
    make_glm_data,
    parametrize_r_cases,
    write_parquet_parts,
)

import formulareg as fr
from formulareg.estimation.glm import irls


@parametrize_r_cases("generalised")
def test_glm_matches_r(case):
    data, expected = load_dataset(case["data"]), case["expect"]
    fit = fr.glm(case["formula"], data, case["family"], case.get("link"))
    theta_rtol = 1e-5 if "theta" in expected else 1e-6
    statistic_names = {"params", "bse", "nobs", "deviance", "null_deviance", "llf", "theta"}
    for name in statistic_names & set(expected):
        assert_close(getattr(fit, name), expected[name], theta_rtol if name == "theta" else 1e-6)
    assert_close(fit.fittedvalues[:5], expected["fitted"], 1e-6)
    assert_close(fit.update(cov_type="HC0").bse, expected["bse_hc0"], 1e-6)


@given(
    st.sampled_from(list(FAMILIES)),
    st.lists(
        st.sampled_from(["x", "z", "h", "g", "x:h", "I(z ** 2)", "x:z"]), min_size=1, unique=True
    ),
    st.integers(0, 999),
    st.booleans(),
)
def test_glm_matches_statsmodels(family_and_link, terms, seed, has_weights_and_offset):
    assume("x" in terms or "x:h" not in terms)
    data, formula = (
        make_glm_data(
            family_and_link[0],
            seed,
            level_count=[4, 40][seed % 5 == 0 and family_and_link[0] != "binomial"],
        ),
        f"y ~ {' + '.join(terms)}",
    )
    statsmodels_options = (
        {"var_weights": data.w, "offset": data.firm / 50} if has_weights_and_offset else {}
    )
    expected = smf.glm(formula, data, family=FAMILIES[family_and_link], **statsmodels_options).fit(
        tol=1e-13, tol_criterion="params", maxiter=300
    )
    formulareg_formula = f"{formula} + offset(firm / 50)" if has_weights_and_offset else formula
    fit = fr.glm(
        formulareg_formula, data, *family_and_link, weights="w" if has_weights_and_offset else None
    )
    assume(set(fit.params.index) == set(expected.params.index))
    assert_close(fit.params[expected.params.index], expected.params, 1e-6, 1e-6)
    assert_close(fit.bse[expected.params.index], expected.bse, 1e-6)
    assert_close([fit.deviance, fit.pearson_chi2], [expected.deviance, expected.pearson_chi2], 1e-6)
    assert_close(fit.null_deviance, expected.null_deviance, 1e-6)
    assert_close(fit.resid_deviance, expected.resid_deviance, 1e-5, 1e-5)
    assert_close(fit.resid_pearson, expected.resid_pearson, 1e-5, 1e-5)


@pytest.mark.filterwarnings("ignore:The .* link function does not respect")
@pytest.mark.parametrize(("family", "link"), [("poisson", "sqrt"), ("gamma", "inverse")])
def test_sqrt_and_inverse_links_match_statsmodels(family, link):
    data, links = make_glm_data(family).assign(y=lambda d: d.y + 3), sm.families.links
    statsmodels_family = (
        sm.families.Poisson(links.Sqrt()) if link == "sqrt" else sm.families.Gamma()
    )
    expected = smf.glm("y ~ x + z", data, family=statsmodels_family).fit(
        tol=1e-13, tol_criterion="params"
    )
    fit = fr.glm("y ~ x + z", data, family, link)
    assert_close([fit.params, fit.bse], [expected.params, expected.bse], 1e-6)


def test_binomial_response_formats_give_same_fit():
    data = make_glm_data("binomial")
    expected = smf.glm("y ~ h + g", data, family=sm.families.Binomial()).fit()
    aggregated_data = data.groupby(["h", "g"], as_index=False).y.agg(["sum", "size"])
    aggregated_data.loc[len(aggregated_data)] = ["u", "g000", 0, 0]
    fits = [
        fr.glm("y ~ h + g", data.assign(y=data.y == 1), "binomial"),
        fr.glm("y ~ h + g", data.assign(y=data.y.map({0: "no", 1: "yes"})), "binomial"),
        fr.glm("cbind(sum, size - sum) ~ h + g", aggregated_data, "binomial"),
        fr.glm("I(sum / size) ~ h + g", aggregated_data[:-1], "binomial", weights="size"),
    ]
    for fit in fits:
        assert_close(fit.coef_table()[["coef", "se"]], np.c_[expected.params, expected.bse], 1e-6)
    assert "The event is y = yes" in str(fits[1].summary())
    assert_close([fits[2].llf, fits[2].nobs], [fits[3].llf, 12])


@pytest.mark.parametrize(
    "options",
    [{"cov_type": "HC0"}, {"cluster": "firm"}, {"cov_type": "HAC", "maxlags": 3}],
    ids=str,
)
@pytest.mark.parametrize("level_count", [4, 40])
def test_robust_standard_errors_match_statsmodels_for_canonical_link(
    options, level_count, tmp_path
):
    data = make_glm_data("poisson", level_count=level_count)
    hac_options = {"maxlags": 3, "use_correction": False} if "maxlags" in options else {}
    cov_kwds = {"groups": data.firm} if "cluster" in options else hac_options
    model = smf.glm("y ~ g + x", data, family=sm.families.Poisson())
    expected = model.fit(cov_type=options.get("cov_type", "cluster"), cov_kwds=cov_kwds, tol=1e-12)
    for source in (data, write_parquet_parts(data, tmp_path)):
        assert_close(fr.glm("y ~ g + x", source, "poisson", **options).bse, expected.bse, 1e-6)


def test_theta_is_maximum_likelihood_estimate():
    data = make_glm_data("negative_binomial")
    fit = fr.glm("y ~ x + z", data, "negative_binomial")
    expected = smf.negativebinomial("y ~ x + z", data).fit(method="newton", disp=0, tol=1e-12)
    assert_close([*fit.params, 1 / fit.theta], expected.params, 1e-6)
    assert_close([fit.llf, fit.aic], [expected.llf, expected.aic])
    underdispersed_fit = fr.glm("y ~ x", data.assign(y=2 + data.index % 3), "negative_binomial")
    assert "theta is at its upper bound" in underdispersed_fit.notes[0]
    assert_close(underdispersed_fit.bse, underdispersed_fit.update(family="poisson").bse, 1e-6)


def test_ill_conditioned_designs_and_large_offsets_fit_accurately():
    rng, year = np.random.default_rng(0), np.arange(3000) % 40 + 1980
    data = pd.DataFrame(
        {"year": year, "t": (year - 2000) / 10, "n": 10 ** rng.uniform(6, 12, 3000)}
    )
    data["many"] = rng.poisson(data.n * np.exp(data.t / 5 - 5))
    data["rare"] = rng.uniform(size=3000) < 0.003 * np.exp(data.t / 2)
    for formula_prefix, family in [
        ("many ~ offset(log(n)) + ", "poisson"),
        ("rare ~ ", "binomial"),
    ]:
        raw_fit, scaled_fit = (
            fr.glm(
                f"{formula_prefix}{predictor} + I({predictor}^2) + I({predictor}^3)", data, family
            )
            for predictor in ("year", "t")
        )
        assert_close(raw_fit.fittedvalues, scaled_fit.fittedvalues, 1e-6)
        assert_close(raw_fit.bse.iloc[-1] * 1000, scaled_fit.bse.iloc[-1], 1e-5)
    shifted_fit = fr.glm("many ~ t + offset(log(n) + 500)", data, "poisson")
    assert_close(shifted_fit.params, [-505, 0.2], 1e-5)
    assert_close(
        shifted_fit.null_deviance, fr.glm("many ~ offset(log(n))", data, "poisson").deviance, 1e-7
    )


def test_saturated_model_has_standard_errors():
    table = {"y": [10, 20, 30, 15], "a": list("ppqq"), "b": list("uvuv")}
    assert_close(
        fr.glm("y ~ a * b", table, "poisson").bse.iloc[-1],
        np.sqrt(np.sum(1 / np.array(table["y"]))),
        1e-7,
    )


def test_step_halving_keeps_mean_in_valid_range():
    data = pd.DataFrame({"x": np.arange(1.0, 9), "y": [1, 1, 2, 1, 3, 9, 20, 45]})
    fit = fr.glm("y ~ x", data, "poisson", "identity")
    mean = fit.fittedvalues
    assert_close([(data.y / mean - 1).sum(), (data.y / mean - 1) @ data.x], 0, 0, 1e-5)


def test_irls_converges_when_steps_reach_rounding_error():
    data = make_glm_data("gamma", 85, row_count=80)
    expected = smf.glm("y ~ x + z + h", data, family=FAMILIES["gamma", "log"]).fit()
    assert_close(fr.glm("y ~ x + z + h", data, "gamma").deviance, expected.deviance)


def test_iteration_limit_raises_convergence_error(monkeypatch):
    monkeypatch.setattr(irls, "MAX_ITERATIONS", 2)
    with pytest.raises(fr.ConvergenceError, match="did not converge"):
        fr.glm("y ~ x | g", make_glm_data("poisson"), "poisson")


@pytest.mark.parametrize(
    ("lhs", "family", "message"),
    [
        ("I(y - 1)", "poisson", r"0 or more, but is not in \d+ rows"),
        ("y", "gamma", r"positive, but is not in \d+ rows"),
        ("y", "binomial", r"from 0 to 1, but is not in \d+ rows"),
        ("h", "binomial", "two levels"),
        ("y", None, "family is required"),
        ("y", "logit", 'family="binomial"'),
    ],
)
def test_invalid_response_or_family_raises_error(lhs, family, message):
    with pytest.raises(fr.FormulaRegError, match=message):
        fr.glm(f"{lhs} ~ x", make_glm_data("poisson"), family)


def _find_separated_rows(x, y):
    """Return a mask of the separated rows of a binary response, by linear programming.

    Row i is separated if, for some b, (2 y - 1) * (x @ b) is >= 0 in all rows and > 0 in row i.
    """
    signed_x, row_count = x * (2 * y - 1)[:, None], len(y)
    bounds = [(None, None)] * x.shape[1] + [(0, 1)] * row_count
    costs = np.r_[np.zeros(x.shape[1]), -np.ones(row_count)]
    constraint_matrix = np.c_[-signed_x, np.eye(row_count)]
    optimum = optimize.linprog(costs, constraint_matrix, np.zeros(row_count), bounds=bounds)
    return optimum.x[-row_count:] > 0.5


@given(
    st.integers(0, 9999),
    st.sampled_from(["x + h", "x * h + z", "g + h", "g * z"]),
    st.sampled_from(["logit", "probit", "cloglog"]),
)
def test_separated_rows_match_linear_program(seed, rhs, link):
    data = make_glm_data("binomial", seed, row_count=16 + seed % 25)
    assume(data.h.nunique() > 1)
    x = fr.design_matrices(f"~ {rhs}", data)[1]
    is_separated = _find_separated_rows(x.to_numpy(), data.y.to_numpy())
    if is_separated.all():
        with pytest.raises(fr.DataError, match=r"complete separation.*ridge"):
            fr.glm(f"y ~ {rhs}", data, "binomial", link)
        return
    fit, unseparated_x = fr.glm(f"y ~ {rhs}", data, "binomial", link), x[~is_separated]
    assert np.isinf(fit.predict(scale="link")).tolist() == is_separated.tolist()
    assert_close(fit.resid[is_separated], 0)
    assume(np.linalg.matrix_rank(x) == x.shape[1])
    is_estimable = np.abs(np.diag(np.linalg.pinv(unseparated_x) @ unseparated_x) - 1) < 1e-8
    assert fit.params.notna().tolist() == is_estimable.tolist()
    eta = fit.predict(scale="link")[unseparated_x.index].to_numpy()
    mean = FAMILIES["binomial", link].link.inverse(eta).clip(1e-12, 1 - 1e-12)
    scores = (
        (data.y[unseparated_x.index] - mean)
        * FAMILIES["binomial", link].link.inverse_deriv(eta)
        / (mean * (1 - mean))
    )
    assert_close(scores @ unseparated_x, 0, 0, 1e-4)


@pytest.mark.parametrize("level_count", [4, 40])
def test_all_zero_level_has_no_finite_estimate(level_count, tmp_path):
    data = make_glm_data("poisson", level_count=level_count).assign(
        y=lambda d: d.y * (d.g != "g002")
    )
    expected = smf.glm("y ~ g + x", data[data.g != "g002"], family=sm.families.Poisson()).fit(
        tol=1e-12
    )
    for source in (data, write_parquet_parts(data, tmp_path)):
        fit = fr.glm("y ~ g + x", source, "poisson")
        assert_close(
            fit.coef_table()[["coef", "se"]].dropna(), np.c_[expected.params, expected.bse], 1e-6
        )
    assert "g[T.g002] has no finite estimate" in " ".join(fit.notes)
    assert "infinite" in str(fit.summary())
    assert fit.predict(data).eq(0).eq(data.g == "g002").all()


def test_large_coefficient_is_not_reported_as_separation():
    x = np.r_[np.linspace(-50, 50, 400), -0.01, 0.01, 1e9]
    data = pd.DataFrame({"x": x, "y": np.r_[x[:400] > 0, 1, 0, 1]})
    fit = fr.glm("y ~ x", data, "binomial")
    assert (fit.nobs, fit.notes) == (403, [])
    assert_close((data.y - fit.fittedvalues)[:-1] @ x[:-1], 0, 0, 1e-8)


@pytest.mark.parametrize("family", ["binomial", "poisson", "negative_binomial", "gamma"])
def test_fixed_effects_equal_dummies(family, tmp_path):
    data = make_glm_data(family, row_count=900, level_count=30)
    if family != "gamma":
        data.loc[data.g == "g003", "y"] = 0
    dummy_fit = fr.glm("y ~ x + z + g + C(firm)", data, family, cov_type="HC0")
    for source in (data, write_parquet_parts(data, tmp_path)):
        fit = fr.glm("y ~ x + z | g + firm", source, family, cov_type="HC0")
        assert_close(
            [fit.params, fit.bse], [dummy_fit.params[["x", "z"]], dummy_fit.bse[["x", "z"]]], 1e-5
        )
        assert_close(fit.fittedvalues, dummy_fit.fittedvalues, 1e-5)
    assert_close(
        [fit.deviance, fit.llf, fit.aic], [dummy_fit.deviance, dummy_fit.llf, dummy_fit.aic], 1e-6
    )
    assert (fit.nobs, dummy_fit.nobs) == (900 if family == "gamma" else 870, 900)
    assert_close(fit.slopes("x")["slope"], dummy_fit.slopes("x")["slope"], 1e-5)


def test_separation_by_regressor_is_detected_with_fixed_effects():
    data = make_glm_data("poisson").assign(d=lambda d: (d.y == 0) & (d.z > 1))
    fit = fr.glm("y ~ x + d | g + h", data, "poisson")
    assert_close(
        fit.params, [fr.glm("y ~ x + g + h", data[~data.d], "poisson").params["x"], np.nan], 1e-6
    )


def test_binomial_fixed_effects_with_few_rows_per_level_raise_data_error():
    with pytest.raises(fr.DataError, match=r"4\.0 rows per level.*bias.*random intercepts"):
        fr.glm("y ~ x | g", make_glm_data("binomial", level_count=100), "binomial")


def test_negative_binomial_converges_where_fisher_scoring_oscillates():
    data = draw_generalized_model(86, max_group_count=25)[1]
    fit = fr.glm("y ~ x + z + u", data, "negative_binomial")
    design = np.c_[np.ones(len(data)), data[["x", "z", "u"]]]
    scores = (data.y - fit.fittedvalues) / (1 + fit.fittedvalues / fit.theta)
    assert np.abs(scores @ np.linalg.qr(design).Q).max() < 1e-4
