"""Benchmarks of subset selection, the grouped lasso and the bootstrap."""

import numpy as np
import statsmodels.api as sm
from skglm import GroupLasso

import formulareg as fr
from benchmarks.harness import (
    is_selected,
    make_linear_data,
    report_timing,
    run_benchmark,
    time_call,
    time_r_call,
)


def compare_with_leaps(name, data, method, workload):
    """Time a search, and assert that its residual sum of squares equals leaps' at the same size."""
    if not is_selected(name):
        return
    seconds, fit = time_call(workload)
    fit_code = f"regsubsets(y ~ ., d, nvmax = ncol(d), method = '{method}')"
    if r_result := time_r_call(data, "library(leaps)", fit_code, "summary(fit)$rss"):
        np.testing.assert_allclose(fit.ssr, r_result[1][len(fit.selected) - 1], 1e-8)
        report_timing(name, seconds, "leaps", r_result[0], 2)


def compare_with_skglm(name, row_count, term_count):
    """Time a grouped lasso path down to one alpha. skglm gets orthonormalized columns, untimed."""
    data = make_linear_data(row_count, term_count)
    formula = "y ~ " + " + ".join(f"poly(x{j}, 3)" for j in range(term_count))
    x = fr.design_matrices(formula, data)[1].to_numpy()[:, 1:]
    blocks = np.split(x - x.mean(axis=0), term_count, axis=1)
    x = np.asfortranarray(
        np.hstack([np.linalg.qr(block).Q for block in blocks]) * np.sqrt(row_count)
    )
    y, alphas = data.y.to_numpy(), np.geomspace(1, 0.02, 30)

    def fit_skglm():
        model = GroupLasso(3, weights=np.full(term_count, np.sqrt(3)), tol=1e-8, warm_start=True)
        for alpha in alphas:
            model.set_params(alpha=alpha).fit(x, y)
        return x @ model.coef_ + model.intercept_

    def fit_formulareg():
        return fr.lasso(formula, data, grouped=True, alpha=alphas[-1]).fittedvalues

    run_benchmark(name, fit_formulareg, "skglm, on a ready matrix", fit_skglm, 1, 1e-4)


def compare_with_bootstrap_loop(name, data, draw_count=1000, timed_draw_count=20):
    x, y = sm.add_constant(data.drop(columns="y")).to_numpy(), data.y.to_numpy()

    def bootstrap_with_statsmodels():
        resamples = np.random.default_rng(0).integers(0, len(y), (timed_draw_count, len(y)))
        return np.std(
            [sm.OLS(y[row_indices], x[row_indices]).fit().params for row_indices in resamples],
            axis=0,
            ddof=1,
        )

    run_benchmark(
        name,
        lambda: fr.ols("y ~ .", data).bootstrap(draw_count)["se"],
        f"statsmodels, scaled from {timed_draw_count}",
        bootstrap_with_statsmodels,
        10,
        peer_time_multiplier=draw_count / timed_draw_count,
        results_match=lambda actual, expected: 0.85 < np.mean(actual / expected) < 1.2,
    )


def run():
    tall_data, small_data = make_linear_data(20_000, 60), make_linear_data(2000, 36)
    compare_with_leaps(
        "backward search, 20,000 x 60",
        tall_data,
        "backward",
        lambda: fr.stepwise("y ~ .", tall_data, direction="backward"),
    )
    compare_with_leaps(
        "best subset, 2,000 x 36",
        small_data,
        "exhaustive",
        lambda: fr.best_subset("y ~ .", small_data),
    )
    compare_with_skglm("grouped lasso, 20,000 rows, 50 cubics", 20_000, 50)
    compare_with_skglm("grouped lasso, 300 rows, 400 cubics", 300, 400)
    compare_with_bootstrap_loop(
        "1,000 bootstrap draws of OLS, 100,000 x 20", make_linear_data(100_000, 20)
    )
