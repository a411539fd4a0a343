"""`diagnose()` for ordinal, multinomial, zero-inflated and hurdle models, against brute force."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from statsmodels.discrete.count_model import ZeroInflatedNegativeBinomialP, ZeroInflatedPoisson
from statsmodels.tools.numdiff import approx_fprime

import formulareg as fr

ROW_COUNT = 600
DISTRIBUTIONS = {"logit": stats.logistic, "probit": stats.norm, "cloglog": stats.gumbel_l}


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    x, z, noise = rng.normal(size=(3, ROW_COUNT))
    errors, g = rng.logistic(size=ROW_COUNT), rng.permutation(ROW_COUNT) % 50
    mean, is_sampled = np.exp(1 + 0.4 * x), rng.random(ROW_COUNT) < special.expit(0.5 + 1.5 * z)
    thresholds = [-1, 0, 1.5]
    columns = {
        "x": x,
        "z": z,
        "proxy": z + noise,
        "h": rng.choice(list("abc"), ROW_COUNT),
        "w": rng.integers(1, 4, ROW_COUNT),
        "rating": np.digitize(x + errors, thresholds),
        "nonparallel": np.digitize(x + errors * np.exp(0.7 * z), thresholds),
        "curved": np.digitize(x**2 - 1 + errors, thresholds),
        "clustered": np.digitize(x + 2 * rng.normal(size=50)[g] + errors, thresholds),
        "unit": [f"unit {code}" for code in g],
        "count": rng.poisson(mean),
        "inflated": rng.poisson(mean) * is_sampled,
        "dispersed": rng.poisson(mean * rng.gamma(2, 0.5, ROW_COUNT)) * is_sampled,
        "deflated": (1 + rng.poisson(mean / 3)) * (rng.random(ROW_COUNT) < 0.95),
        "curved_zeros": rng.poisson(3 * mean) * (z**2 + errors / 2 > 1),
    }
    return pd.DataFrame(columns)


def get_check(fit, name):
    return next(check for check in fit.diagnose().checks if check.name == name)


def compute_score_statistic(compute_probabilities, y, parameters, added_count, weights, clusters):
    """Return the score statistic of the last parameters, from numerical derivatives.

    `compute_probabilities` maps the parameters to an array of shape (n_rows, n_levels).
    """
    point = np.append(parameters, np.zeros(added_count))
    probabilities = compute_probabilities(point)
    jacobian = approx_fprime(point, lambda p: compute_probabilities(p).ravel(), centered=True)
    jacobian = jacobian.reshape(*probabilities.shape, -1)
    level_scores = jacobian / np.maximum(probabilities, 1e-12)[..., None]
    scores = level_scores[np.arange(ROW_COUNT), y] * weights[:, None]
    covariance = np.linalg.inv(np.einsum("n,nlj,nlk->jk", weights, jacobian, level_scores))
    step = (covariance @ scores.sum(axis=0))[-added_count:]
    if clusters is not None:
        sums = pd.DataFrame(scores @ covariance).groupby(clusters).sum().to_numpy()
        correction = len(sums) / (len(sums) - 1) * (ROW_COUNT - 1) / (ROW_COUNT - len(parameters))
        covariance = correction * sums.T @ sums
    return step @ np.linalg.solve(covariance[-added_count:, -added_count:], step)


@pytest.mark.parametrize(
    ("link", "options"),
    [
        ("logit", {}),
        ("probit", {"weights": "w"}),
        ("cloglog", {"freq_weights": "w"}),
        ("logit", {"cluster": "unit", "weights": "w"}),
    ],
)
def test_proportional_odds_statistic_matches_numerical_derivatives(data, link, options):
    fit = fr.glm("rating ~ x + z + offset(proxy / 4)", data, "ordinal", link=link, **options)
    x, y = data[["x", "z"]].to_numpy(), data.rating.to_numpy()

    def compute_probabilities(p):
        slopes = p[:2] + np.vstack([np.zeros(2), p[5:].reshape(2, 2)])
        limits = p[2:5] - x @ slopes.T - data.proxy.to_numpy()[:, None] / 4
        cdf = DISTRIBUTIONS[link].cdf(limits)
        return np.diff(cdf, prepend=0, append=1)

    weights = data.w.to_numpy() if options else np.ones(ROW_COUNT)
    clusters = data.unit if "cluster" in options else None
    parameters = [*fit.params, *fit.thresholds]
    expected = compute_score_statistic(compute_probabilities, y, parameters, 4, weights, clusters)
    check = get_check(fit, "proportional odds")
    assert (check.value, check.pvalue) == pytest.approx(
        (expected, stats.chi2.sf(expected, 4)), 1e-3
    )


def test_multinomial_nonlinearity_statistic_matches_numerical_derivatives(data):
    fit, x, y = fr.glm("rating ~ x", data, "multinomial"), data.x.to_numpy(), data.rating

    def compute_probabilities(p):
        eta = np.vstack([0 * x, p.reshape(3, 3).T @ [x**0, x, x**2]])
        return special.softmax(eta, axis=0).T

    parameters = fit.params.to_numpy().ravel()
    expected = compute_score_statistic(compute_probabilities, y, parameters, 3, x**0, None)
    assert get_check(fit, "nonlinearity").value == pytest.approx(expected, 1e-3)


@pytest.mark.parametrize("link", DISTRIBUTIONS)
def test_only_the_nonparallel_term_is_named_and_multinomial_is_offered(data, link):
    latent = data.x + DISTRIBUTIONS[link].rvs(size=ROW_COUNT, random_state=1)
    rows = data.assign(y=1 * (latent > -1 - 0.4 * data.z) + (latent > 1 + 0.4 * data.z))
    fit = fr.glm("y ~ x + proxy + z + h", rows, "ordinal", link=link)
    check = get_check(fit, "proportional odds")
    assert "the effect of z differs" in check.finding
    assert fit.update(**check.remedies[0].options).family == "multinomial"


def test_proportional_odds_is_tested_when_a_cumulative_split_is_separated(data):
    separated = data.assign(rating=data.rating.mask((data.h == "a") & (data.rating == 3), 2))
    check = get_check(fr.glm("rating ~ x + h", separated, "ordinal"), "proportional odds")
    assert "the effect of h differs" in check.finding


@pytest.mark.parametrize(
    ("response", "options"),
    [
        ("nonparallel", {"family": "ordinal"}),
        ("rating", {"family": "multinomial"}),
        ("dispersed", {"family": "poisson", "hurdle": "~ z"}),
    ],
)
def test_checks_do_not_depend_on_coding_frequency_weights_or_source(data, response, options):
    rows = data[[response, "x", "z", "h", "w"]].iloc[:200]
    repeated_rows = rows.loc[rows.index.repeat(rows.w)].drop(columns="w").reset_index(drop=True)
    recoded_rows = rows.assign(x=1e4 + rows.x / 7, h=rows.h.replace("a", "d"))
    fits = [
        fr.glm(f"{response} ~ x + z + h", dd.from_pandas(repeated_rows, 2), **options),
        fr.glm(f"{response} ~ x + z + h", recoded_rows, freq_weights="w", **options),
    ]
    expected, actual = (fit.diagnose().checks for fit in fits)
    assert [check.value for check in actual] == pytest.approx([c.value for c in expected], 1e-5)
    assert [check.finding for check in actual] == [check.finding for check in expected]


@pytest.mark.parametrize("family", ["ordinal", "multinomial"])
def test_separation_and_few_events_are_reported(data, family):
    rows = data.iloc[:24].assign(rating=lambda d: d.rating.mask(d.h == "a", 0))
    fit = fr.glm("rating ~ x + z + h", rows, family)
    counts = rows.rating.value_counts()
    event_count = counts.min() if family == "multinomial" else len(rows) - counts.max()
    findings = {check.name: check for check in fit.diagnose().findings}
    assert "h[T.b]" in findings["separation"].finding
    assert findings["few events"].value == event_count / 4


def test_collinearity_is_detected_in_the_zero_part(data):
    rows = data.assign(copy=data.z + data.proxy / 100)
    check = get_check(
        fr.glm("inflated ~ x", rows, "poisson", hurdle="~ z + copy"), "multicollinearity"
    )
    assert check.value == pytest.approx(1 / (1 - rows.z.corr(rows["copy"]) ** 2))
    assert check.finding


@pytest.mark.parametrize("family", ["ordinal", "multinomial"])
def test_nonlinearity_and_clustering_have_remedies(data, family):
    check = get_check(fr.glm("curved ~ x + z", data, family), "nonlinearity")
    assert check.advice == ('update("curved ~ x + z + I(x^2)")',)
    check = get_check(fr.glm("clustered ~ x", data, family), "clustering")
    assert check.advice == ('update(cluster="unit")',)


def test_nonlinear_zero_part_gets_a_square(data):
    check = get_check(fr.glm("curved_zeros ~ x", data, "poisson", hurdle="~ z"), "nonlinearity")
    assert check.advice == ('update(hurdle="~ z + I(z^2)")',)


def test_overdispersion_of_the_count_part_matches_statsmodels(data):
    check = get_check(
        fr.glm("dispersed ~ x", data, "poisson", zero_inflation="~ z"), "overdispersion"
    )
    arrays = data.dispersed, data[["x"]].assign(one=1.0), data[["z"]].assign(one=1.0)
    poisson_llf, negative_binomial_llf = (
        model(*arrays).fit(disp=0, maxiter=200).llf
        for model in (ZeroInflatedPoisson, ZeroInflatedNegativeBinomialP)
    )
    expected = stats.chi2.logsf(2 * (negative_binomial_llf - poisson_llf), 1) - np.log(2)
    assert np.log(check.pvalue) == pytest.approx(expected, 1e-4)
    assert check.advice == ('update(family="negative_binomial")',)


@pytest.mark.parametrize("option", ["zero_inflation", "hurdle"])
def test_unneeded_zero_part_is_compared_on_the_same_rows(data, option):
    rows = data.assign(z=data.z.mask(data.index < 100))
    fit = fr.glm("count ~ x", rows, "poisson", **{option: "~ z"})
    (check,) = fit.diagnose().findings
    assert check.value == pytest.approx(fr.glm("count ~ x", rows.dropna(), "poisson").aic - fit.aic)
    assert check.advice == (f"update({option}=None)",)


def test_excess_zeros_get_the_zero_models_that_lower_aic(data):
    fit = fr.glm("inflated ~ x + z", data, "poisson", cov_type="HC3")
    remedies = get_check(fit, "excess zeros").remedies
    assert [remedy.options for remedy in remedies] == [
        {"zero_inflation": "~ .", "cov_type": "HC1"},
        {"hurdle": "~ .", "cov_type": "HC1"},
    ]


def test_too_few_zeros_get_only_a_hurdle(data):
    check = get_check(fr.glm("deflated ~ x", data, "poisson"), "too few zeros")
    assert check.value == (data.deflated == 0).sum()
    assert check.advice == ('update(hurdle="~ 1")',)
    check = get_check(fr.glm("deflated ~ x", data, "poisson", zero_inflation="~ 1"), "zero part")
    assert check.advice[0] == 'update(zero_inflation=None, hurdle="~ 1")'


def test_hurdle_without_zeros_is_not_reported_as_separation(data):
    fit = fr.glm("count ~ x", data[data["count"] > 0], "poisson", hurdle="~ 1")
    assert fit.diagnose().findings == []


@pytest.mark.parametrize("terms", ["x | h", "s(x)", "x + (1 | h)"])
def test_zero_models_are_not_offered_where_they_cannot_be_fitted(data, terms):
    solver = "gam" if terms == "s(x)" else "glm"
    check = get_check(fr.fit(f"inflated ~ {terms}", data, solver, family="poisson"), "excess zeros")
    assert check.finding
    assert not any({"hurdle", "zero_inflation"} & set(remedy.options) for remedy in check.remedies)
