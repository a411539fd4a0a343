"""Covariances, tests and scores of models with several equations, against brute force."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn import metrics
from statsmodels.tools.numdiff import approx_fprime, approx_hess
from support import assert_close, write_parquet_parts

import formulareg as fr

MODELS = {
    "ordinal": ("rating", {"family": "ordinal"}),
    "multinomial": ("rating", {"family": "multinomial"}),
    "inflated": ("count", {"family": "negative_binomial", "zero_inflation": "~ z"}),
    "hurdle": ("count", {"family": "negative_binomial", "hurdle": "~ z"}),
}


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    x, z, u = rng.normal(size=(3, 400))
    count = rng.poisson(np.exp(1 + x / 3) * rng.gamma(3, 1 / 3, 400)) * (
        rng.logistic(size=400) > z - 1
    )
    rating = np.digitize(x + rng.logistic(size=400), [-1, 1])
    columns = {"x": x, "z": z, "u": u, "rating": rating, "count": count}
    return pd.DataFrame(columns).assign(g=rng.choice(list("abc"), 400), firm=np.arange(400) % 25)


def fit_model(name, rhs, data, **options):
    response, settings = MODELS[name]
    return fr.glm(f"{response} ~ {rhs}", data, **settings | options)


def compute_log_likelihoods(name, data, parameters):
    """Return each row's log-likelihood under the model `name` of x, from scipy's distributions."""
    x, rows = data.x.to_numpy(), np.arange(len(data))
    if name == "ordinal":
        cdf = special.expit(np.r_[-np.inf, parameters[1:], np.inf][:, None] - parameters[0] * x)
        return np.log(np.diff(cdf, axis=0)[data.rating, rows])
    first, second = (
        parameters[i] + parameters[i + 1] * v
        for i, v in ((0, x), (2, x if name == "multinomial" else data.z.to_numpy()))
    )
    if name == "multinomial":
        return special.log_softmax([0 * x, first, second], axis=0)[data.rating, rows]
    theta, y, p = np.exp(parameters[4]), data["count"].to_numpy(), special.expit(second)
    counts = stats.nbinom(theta, theta / (theta + np.exp(first)))
    if name == "inflated":
        return np.log(p * (y == 0) + (1 - p) * counts.pmf(y))
    return np.log(np.where(y == 0, 1 - p, p * counts.pmf(y) / counts.sf(0)))


@pytest.mark.parametrize("name", MODELS)
def test_covariances_equal_those_of_numerical_derivatives(data, name):
    fit = fit_model(name, "x", data)
    coefficients = fit.coef_table()["coef"]
    constants = (
        fit.thresholds
        if name == "ordinal"
        else []
        if name == "multinomial"
        else [np.log(fit.theta)]
    )
    parameters, submatrix = (
        np.r_[coefficients, constants],
        np.s_[: len(coefficients), : len(coefficients)],
    )
    scores = approx_fprime(
        parameters, lambda b: compute_log_likelihoods(name, data, b), centered=True
    )
    bread = np.linalg.inv(
        -approx_hess(parameters, lambda b: compute_log_likelihoods(name, data, b).sum())
    )
    assert_close(fit.llf, compute_log_likelihoods(name, data, parameters).sum())
    assert_close(scores.sum(axis=0), 0, 0, 1e-5)
    assert_close(fit.cov_params(), bread[submatrix], 1e-4, 1e-7)
    expected = bread @ scores.T @ scores @ bread
    assert_close(fit.update(cov_type="HC0").cov_params(), expected[submatrix], 1e-4, 1e-7)
    sums = pd.DataFrame(scores).groupby(data.firm).sum().to_numpy()
    expected = bread @ sums.T @ sums @ bread * 25 / 24 * 399 / (400 - len(parameters))
    assert_close(fit.update(cluster="firm").cov_params(), expected[submatrix], 1e-4, 1e-7)
    assert_close(fit.score(data)["log_loss"], -fit.llf / 400)


@pytest.mark.parametrize("name", MODELS)
def test_anova_equals_likelihood_ratios_of_refits(data, name):
    def compute_llf(rhs, zero_rhs):
        zero_options = {key: zero_rhs for key in MODELS[name][1] if key != "family"}
        return fit_model(name, rhs, data, **zero_options).llf

    zero_options = {key: "~ x" for key in MODELS[name][1] if key != "family"}
    fit = fit_model(name, "x * g", data, **zero_options)
    llfs = [compute_llf(*pair) for pair in (("1", "1"), ("x", "x"), ("x + g", "x"), ("x * g", "x"))]
    assert_close(fit.anova()["chi2"], 2 * np.diff(llfs), 1e-6)
    assert_close(fit.llnull, llfs[0])
    assert_close(fit.anova(2).loc["x", "chi2"], 2 * (llfs[2] - compute_llf("g", "1")), 1e-6)
    nested = fr.anova(fit, fit.update(". ~ x + g")).iloc[1]
    assert_close(nested[["df", "chi2", "pvalue"]], fit.anova().loc["x:g"], 1e-6)
    coded = data.assign(
        a=1 * (data.g == "a") - (data.g == "c"), b=1 * (data.g == "b") - (data.g == "c")
    )
    reduced = fit_model(name, "x + x:a + x:b", coded, **zero_options)
    assert_close(fit.anova(3).loc["g", "chi2"], 2 * (fit.llf - reduced.llf), 1e-6)


@pytest.mark.parametrize(
    "name, labels", [("multinomial", ["1:x", "2:x"]), ("hurdle", ["x", "zero:x"])]
)
def test_wald_test_of_a_term_spans_its_equations(data, name, labels):
    fit = fit_model(
        name, "x + u", data, **({"hurdle": "~ ."} if name == "hurdle" else {}), cluster="firm"
    )
    estimates = fit.coef_table().loc[labels, "coef"]
    expected = estimates @ np.linalg.solve(fit.cov_params().loc[labels, labels], estimates)
    assert_close(fit.test("x")[["chi2", "df"]], [expected, 2])
    assert_close(fit.anova(2).loc["x", "chi2"], expected)
    assert_close(fit.test(labels[1] + " = 0")["z"], fit.coef_table().loc[labels[1], "z"])


def test_poisson_part_against_negative_binomial_halves_the_pvalue(data):
    fit = fit_model("inflated", "x", data[:60])
    reduced = fit.update(family="poisson")
    expected = stats.chi2.sf(2 * (fit.llf - reduced.llf), 1) / 2
    assert_close(fr.anova(reduced, fit)["pvalue"].iloc[1], expected)


def test_models_that_are_not_nested_are_rejected(data):
    fit = fit_model("hurdle", "x", data)
    with pytest.raises(fr.DataError, match="not nested"):
        fr.anova(fit, fit.update(hurdle="~ u + g"))
    with pytest.raises(fr.SettingError, match="different types"):
        fr.anova(fit, fr.glm("count ~ x", data, "negative_binomial"))


@pytest.mark.parametrize("name", ["ordinal", "multinomial"])
def test_scores_and_confusion_equal_scikit_learn(data, name):
    fit, test = fit_model(name, "x + g", data[:300]), data[300:]
    probabilities = fit.predict(test).to_numpy()
    expected = [
        metrics.log_loss(test.rating, probabilities),
        metrics.brier_score_loss(test.rating, probabilities),
        metrics.accuracy_score(test.rating, probabilities.argmax(axis=1)),
    ]
    assert_close(fit.score(test)[["log_loss", "brier", "accuracy"]], expected)
    assert_close(
        fit.confusion(test), metrics.confusion_matrix(test.rating, probabilities.argmax(axis=1))
    )
    assert_close(fit.confusion(), fit.confusion(data[:300]))
    with pytest.raises(fr.DataError, match="not in the training data"):
        fit.score(test.assign(rating=7))


@pytest.mark.parametrize("name", MODELS)
def test_cross_validated_log_loss_is_that_of_the_folds(data, name):
    data = data.assign(fold=data.index % 2)
    losses = [
        fit_model(name, "x + g", data[data.fold != fold]).score(data[data.fold == fold])["log_loss"]
        for fold in (0, 1)
    ]
    table = fr.cross_validate(fit_model(name, "x + g", data), data, folds="fold")
    assert_close(table["log_loss"].iloc[0], np.mean(losses))


def test_log_loss_of_a_poisson_fit_is_its_mean_log_probability(data):
    fit = fr.glm("count ~ x + offset(u / 9)", data, "poisson")
    assert_close(
        fit.score(data)["log_loss"], -stats.poisson.logpmf(data["count"], fit.predict()).mean()
    )


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_large_and_streamed_fits_equal_the_weighted_fit(data, name, tmp_path):
    expected = fit_model(name, "x + g", data.assign(n=320), freq_weights="n").coef_table()
    repeated = pd.concat([data] * 320)  # enough rows to start from a sample
    source = (
        repeated if name in ("ordinal", "inflated") else write_parquet_parts(repeated, tmp_path)
    )
    assert_close(
        fit_model(name, "x + g", source).coef_table()[["coef", "se"]],
        expected[["coef", "se"]],
        1e-6,
    )


def test_compare_has_a_row_for_each_coefficient_of_a_kept_term(data):
    fits = [fit_model(name, "x + u", data) for name in ("ordinal", "multinomial")]
    text = str(fr.compare(*fits, keep=["x"], digits=3))
    assert [
        line.split()[0] for line in text.splitlines() if "x " in line[:6] and "~" not in line
    ] == ["x", "1:x", "2:x"]
    assert f"{fits[1].params.loc['x', 2]:.3f}" in text


@pytest.mark.slow
def test_large_multinomial_with_a_level_that_its_sample_lacks_equals_the_weighted_fit(data):
    data = data.assign(rating=data.rating + (data.u > 0), n=320)
    data.loc[:5, ["g", "n"]] = "rare", 1
    expected = fit_model("multinomial", "x + g", data, freq_weights="n")
    fit = fit_model(
        "multinomial", "x + g", data.loc[data.index.repeat(data.n)].sample(frac=1, random_state=0)
    )
    assert_close(fit.coef_table()[["coef", "se"]], expected.coef_table()[["coef", "se"]], 1e-4)
