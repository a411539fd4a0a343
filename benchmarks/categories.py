"""Benchmarks of multinomial, ordinal and zero-inflated models against scikit-learn and R."""

import numpy as np
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import formulareg as fr
from benchmarks.harness import (
    is_selected,
    make_linear_data,
    report_timing,
    run_benchmark,
    time_call,
    time_r_call,
)


def make_choice_data(row_count, column_count, class_count):
    predictors, rng = (
        make_linear_data(row_count, column_count).drop(columns="y"),
        np.random.default_rng(1),
    )
    utilities = predictors.to_numpy() @ rng.normal(0, 0.3, (column_count, class_count))
    return predictors.assign(y=(utilities + rng.gumbel(size=utilities.shape)).argmax(axis=1))


def make_rating_data(row_count, column_count):
    data = make_linear_data(row_count, column_count)
    return data.assign(y=np.digitize(data.y, data.y.quantile([0.1, 0.35, 0.6, 0.85])))


def make_inflated_data(row_count, column_count):
    data, rng = make_linear_data(row_count, column_count), np.random.default_rng(1)
    is_sampled = rng.random(row_count) > expit(data.x0 / 2 - data.x1 / 2 - 1)
    return data.assign(y=rng.poisson(np.exp(0.7 + data.y / 12)) * is_sampled)


def compare_with_sklearn(name, data):
    x = data.drop(columns="y").to_numpy()

    def fit_formulareg():
        fit = fr.glm("y ~ .", data, "multinomial")
        return np.r_[fit.params.loc["x0"], fit.bse.loc["x0"]]

    def fit_sklearn():
        slopes = LogisticRegression(alpha=0).fit(x, data.y).coef_[:, 0]
        return slopes[1:] - slopes[0]

    peer_name = "scikit-learn, lbfgs, without errors"
    # At its default tolerance, scikit-learn stops about 1e-3 short of the optimum.
    run_benchmark(
        name,
        fit_formulareg,
        peer_name,
        fit_sklearn,
        target_speedup=2,
        results_match=lambda actual, expected: np.allclose(
            actual[: len(expected)], expected, 0, 5e-3
        ),
    )


def compare_with_r(name, data, options, package, fit_code, label, target_speedup):
    """Time a fit and its errors beside R's `fit_code`, whose name for the slope of x0 is `label`."""
    result_code = f"coef(fit)['{label}'], sqrt(vcov(fit)['{label}', '{label}'])"
    if is_selected(name) and (
        r_result := time_r_call(data, f"library({package})", fit_code, result_code)
    ):
        seconds, row = time_call(lambda: fr.glm("y ~ .", data, **options).coef_table().loc["x0"])
        np.testing.assert_allclose(row[["coef", "se"]], r_result[1], 1e-2, err_msg=name)
        report_timing(name, seconds, f"R, {package}", r_result[0], target_speedup)


def run():
    for row_count in (2000, 500_000):
        name = f"multinomial, {row_count:,} x 20, 5 classes"
        compare_with_sklearn(name, make_choice_data(row_count, 20, 5))
    compare_with_r(
        "ordinal, 500,000 x 20, 5 levels",
        make_rating_data(500_000, 20),
        {"family": "ordinal"},
        "ordinal",
        "clm(factor(y) ~ ., data = d)",
        "x0",
        target_speedup=15,
    )
    compare_with_r(
        "zero-inflated Poisson, 100,000 x 20 in both parts",
        make_inflated_data(100_000, 20),
        {"family": "poisson", "zero_inflation": "~ ."},
        "pscl",
        "zeroinfl(y ~ ., d)",
        "count_x0",
        target_speedup=30,
    )
