"""Benchmarks of generalized linear models against scikit-learn, statsmodels, fixest and glmnet."""

import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import formulareg as fr
from benchmarks.harness import (
    is_selected,
    make_linear_data,
    report_duration,
    report_timing,
    run_benchmark,
    time_call,
    time_r_call,
)


def make_binary_data(row_count, column_count):
    data = make_linear_data(row_count, column_count)
    return data.assign(
        y=1.0 * (np.random.default_rng(1).uniform(size=row_count) < expit(data.y / 3))
    )


def make_binary_data_with_factor(row_count, column_count, level_count):
    codes = np.random.default_rng(2).integers(0, level_count, row_count)
    return make_binary_data(row_count, column_count).assign(g=pd.Categorical(codes))


def compare_with_sklearn(name, data):
    x = pd.get_dummies(data.drop(columns="y"), drop_first=True).to_numpy(float)

    def fit_formulareg():
        fit = fr.glm("y ~ .", data, "binomial")
        return np.r_[fit.params.iloc[1:], fit.bse]

    def fit_sklearn():
        return LogisticRegression(alpha=0, solver="newton-cholesky", tol=1e-8).fit(x, data.y).coef_

    run_benchmark(
        name,
        fit_formulareg,
        "scikit-learn, newton-cholesky, on a ready matrix",
        fit_sklearn,
        target_speedup=2,
        rtol=1e-4,
    )


def compare_with_statsmodels(name, data):
    def get_estimates(fit):
        return fit.params["x0"], fit.bse["x0"]

    formula, family = "y ~ x0 + x1 + x2 + g", sm.families.Binomial()
    run_benchmark(
        name,
        lambda: get_estimates(fr.glm(formula, data, "binomial")),
        "statsmodels",
        lambda: get_estimates(smf.glm(formula, data, family=family).fit()),
        target_speedup=8,
        rtol=1e-5,
    )


def compare_with_fixest(name, row_count, firm_count):
    rng = np.random.default_rng(3)
    data = make_linear_data(row_count, 4).assign(
        firm=rng.integers(0, firm_count, row_count), year=np.arange(row_count) % 10
    )
    fixed_effects = rng.normal(size=firm_count)[data.firm] / 2 + data.year / 20
    data = data.assign(
        x0=data.x0 + fixed_effects, y=rng.poisson(np.exp(data.y / 8 + fixed_effects))
    )
    formula = "y ~ x0 + x1 + x2 + x3 | firm + year"
    setup_code = "library(fixest); setFixest_nthreads(2); d[6:7] <- lapply(d[6:7], as.integer)"

    def fit_formulareg():
        fit = fr.glm(formula, data, "poisson", cluster="firm")
        return np.r_[fit.params, fit.bse]

    if r_result := time_r_call(
        data, setup_code, f"fepois({formula}, d, cluster = ~firm)", "coef(fit), se(fit)"
    ):
        seconds, estimates = time_call(fit_formulareg)
        np.testing.assert_allclose(estimates, r_result[1], 1e-4)
        report_timing(name, seconds, "fixest, 2 threads", r_result[0], 2)


def compare_with_glmnet(name, data, target_speedup):
    """Time the logistic lasso on the same folds, and assert that the minimum CV deviances agree."""
    folds = np.arange(len(data)) % 10
    setup_code = (
        "library(glmnet); x <- as.matrix(d[-ncol(d)]); folds <- (seq_len(nrow(d)) - 1) %% 10 + 1"
    )
    fit_code = "cv.glmnet(x, d$y, family = 'binomial', foldid = folds)"
    if r_result := time_r_call(data, setup_code, fit_code, "min(fit$cvm)"):
        seconds, fit = time_call(lambda: fr.lasso("y ~ .", data, family="binomial", folds=folds))
        np.testing.assert_allclose(fit.cv["deviance"].min(), r_result[1], 1e-3)
        report_timing(name, seconds, "cv.glmnet", r_result[0], target_speedup)


def compare_bootstrap_with_r(name, data, draw_count=1000, timed_draw_count=100):
    """Time the bootstrap beside a loop of `glm.fit`, and assert that the errors are similar."""
    setup_code = "x <- cbind(1, as.matrix(d[-ncol(d)])); set.seed(1)"
    fit_code = (
        f"replicate({timed_draw_count}, {{i <- sample(nrow(x), replace = TRUE); "
        "glm.fit(x[i, ], d$y[i], family = binomial())$coefficients})"
    )
    if r_result := time_r_call(data, setup_code, fit_code, "apply(fit, 1, sd)"):
        seconds, table = time_call(lambda: fr.glm("y ~ .", data, "binomial").bootstrap(draw_count))
        assert 0.9 < np.mean(table["se"] / r_result[1]) < 1.1
        peer_seconds = r_result[0] * draw_count / timed_draw_count
        report_timing(name, seconds, f"R glm.fit, scaled from {timed_draw_count}", peer_seconds, 8)


def compare_groups_with_r(name, data, group_count):
    data = data.assign(g=np.arange(len(data)) % group_count)
    formula = "y ~ x0 + x1 + x2 + x3"
    fit_code = f"sapply(split(d, d$g), \\(s) coef(summary(glm({formula}, binomial, s)))[, 1:2])"

    def fit_formulareg():
        fit = fr.glm(formula, data, "binomial", by="g")
        return np.c_[fit.params, fit.bse]

    if r_result := time_r_call(data, "", fit_code, "fit"):
        seconds, estimates = time_call(fit_formulareg)
        np.testing.assert_allclose(estimates.ravel(), r_result[1], 1e-3, 1e-6)
        report_timing(name, seconds, "a loop of R glm", r_result[0], 8)


def benchmark_leave_one_out(name, data, **options):
    if is_selected(name):
        seconds, _ = time_call(lambda: fr.cross_validate("y ~ .", data, folds="loo", **options))
        report_duration(name, seconds)


def run():
    if is_selected(name := "logistic, 1M rows, 20 columns and 10 levels"):
        compare_with_sklearn(name, make_binary_data_with_factor(1_000_000, 20, 10))
    compare_with_statsmodels("logistic, 500 rows", make_binary_data_with_factor(500, 3, 3))
    if is_selected(name := "Poisson, 1M rows, 5,000 firms + 10 years, clustered"):
        compare_with_fixest(name, 1_000_000, 5000)
    if is_selected(name := "logistic lasso with CV, 40,000 x 90"):
        compare_with_glmnet(name, make_binary_data(40_000, 90), 3)
    if is_selected(name := "logistic lasso with CV, 300 x 12"):
        compare_with_glmnet(name, make_binary_data(300, 12), 1)
    if is_selected(name := "1,000 bootstrap draws of a logistic fit, 3,000 x 8"):
        compare_bootstrap_with_r(name, make_binary_data(3000, 8))
    if is_selected(name := "a logistic fit for each of 500 groups, 100,000 rows"):
        compare_groups_with_r(name, make_binary_data(100_000, 4), 500)
    benchmark_leave_one_out("leave-one-out of OLS, 5,000 x 8", make_linear_data(5000, 8))
    benchmark_leave_one_out(
        "leave-one-out of a logistic fit, 5,000 x 8",
        make_binary_data(5000, 8),
        solver="glm",
        family="binomial",
    )
    if is_selected(name := "logistic stepwise, 20,000 x 100"):
        data = make_binary_data(20_000, 100)
        report_duration(
            name, time_call(lambda: fr.stepwise("y ~ .", data, family="binomial"))[0], 4
        )
