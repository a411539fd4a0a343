"""Benchmarks of ordinary least squares against R, statsmodels and pyfixest."""

import itertools
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow.compute
import pyfixest as pf
import statsmodels.formula.api as smf

import formulareg as fr
from benchmarks.harness import (
    MARKETING_FORMULA,
    get_pyfixest_estimates,
    is_selected,
    make_linear_data,
    make_marketing_data,
    report_memory,
    report_timing,
    run_benchmark,
    run_scaling_benchmark,
    time_call,
    time_r_call,
)

POLYNOMIAL_FORMULA = "Sales ~ TV * Radio + poly(TV, 3) + C(Ethnicity)"


def make_ols_workload(formula, data, **options):
    def fit_ols():
        fit = fr.ols(formula, data, **options)
        return fit.params, fit.bse

    return fit_ols


def make_pyfixest_runner(formula, data, **options):
    return lambda: get_pyfixest_estimates(pf.feols(formula, data, **options))


def are_estimates_close(actual, expected):
    return all(
        np.allclose(a[["TV", "Radio"]], b[["TV", "Radio"]], 1e-4, 0)
        for a, b in zip(actual, expected, strict=True)
    )


def fit_statsmodels(data):
    fit = smf.ols(MARKETING_FORMULA, data).fit()
    return fit.params, fit.bse


def compare_with_r(name, data):
    setup_code = "d$Ethnicity <- as.character(d$Ethnicity)"
    fit_code = "summary(lm(Sales ~ TV*Radio + I(TV^2) + I(TV^3) + Ethnicity, d))"
    numeric_data = data.assign(Ethnicity=pd.factorize(data.Ethnicity, sort=True)[0])
    if is_selected(name) and (
        r_result := time_r_call(numeric_data, setup_code, fit_code, "coef(fit)['TV', 1:2]")
    ):
        seconds, estimates = time_call(make_ols_workload(MARKETING_FORMULA, data))
        np.testing.assert_allclose([series["TV"] for series in estimates], r_result[1], 1e-6)
        report_timing(name, seconds, "R summary(lm())", r_result[0], 2)


def run():
    compare_with_r("OLS, 330 rows", make_marketing_data(330))
    small_data = make_marketing_data(200)
    tall_data = make_marketing_data(2_000_000)
    formula_counter = itertools.count()
    run_benchmark(
        "OLS, 200 rows",
        make_ols_workload(MARKETING_FORMULA, small_data),
        "statsmodels",
        lambda: fit_statsmodels(small_data),
        6,
        results_match=are_estimates_close,
    )

    def fit_uncached_formula():
        # A negligible constant makes the text unique, so that the parse cache misses.
        unique_formula = MARKETING_FORMULA.replace("**3", f"**3 + {next(formula_counter)}e-99")
        return make_ols_workload(unique_formula, small_data)()

    run_benchmark(
        "OLS, 200 rows, a formula not seen before",
        fit_uncached_formula,
        "statsmodels",
        lambda: fit_statsmodels(small_data),
        2,
        results_match=are_estimates_close,
    )
    run_benchmark(
        "OLS, 2,000,000 rows",
        make_ols_workload(MARKETING_FORMULA, tall_data),
        "pyfixest",
        make_pyfixest_runner(MARKETING_FORMULA, tall_data),
        6,
        results_match=are_estimates_close,
    )
    run_benchmark(
        "the headline formula, 2,000,000 rows",
        make_ols_workload(POLYNOMIAL_FORMULA, tall_data),
        "our plain fit",
        make_ols_workload(MARKETING_FORMULA, tall_data),
        0.5,
        results_match=lambda a, b: np.isclose(a[0]["Radio"], b[0]["Radio"]),
    )
    wide_data = pd.concat(
        [make_marketing_data(200_000), make_linear_data(200_000, 100).drop(columns="y")], axis=1
    )
    formula = f"{MARKETING_FORMULA} + {' + '.join(wide_data.columns[4:])}"
    run_benchmark(
        "OLS, 100 more columns, 200,000 rows",
        make_ols_workload(formula, wide_data),
        "pyfixest",
        make_pyfixest_runner(formula, wide_data),
        5,
        results_match=are_estimates_close,
    )
    wide_data = make_linear_data(250_000, 88)
    formula = f"y ~ {' + '.join(wide_data.columns[:-1])}"
    run_benchmark(
        "OLS, 250,000 x 88",
        make_ols_workload(formula, wide_data),
        "pyfixest",
        make_pyfixest_runner(formula, wide_data),
        5,
    )
    many_level_data = make_marketing_data(200_000, 300)
    absorbed_formula = MARKETING_FORMULA.replace("+ C(Ethnicity)", "| Ethnicity")
    run_benchmark(
        "OLS, 300 levels, 200,000 rows",
        make_ols_workload(MARKETING_FORMULA, many_level_data),
        "pyfixest absorbing",
        make_pyfixest_runner(absorbed_formula, many_level_data),
        3,
        results_match=are_estimates_close,
    )
    run_benchmark(
        "HC1 errors, 2,000,000 rows",
        make_ols_workload(MARKETING_FORMULA, tall_data, cov_type="HC1"),
        "pyfixest",
        make_pyfixest_runner(MARKETING_FORMULA, tall_data, vcov="HC1"),
        3,
        results_match=are_estimates_close,
    )
    clustered_data = tall_data.assign(
        firm=np.random.default_rng(0).integers(0, 5000, len(tall_data))
    )
    run_benchmark(
        "clustered errors, 2,000,000 rows",
        make_ols_workload(MARKETING_FORMULA, clustered_data, cluster="firm"),
        "pyfixest",
        make_pyfixest_runner(MARKETING_FORMULA, clustered_data, vcov={"CRV1": "firm"}),
        3,
        results_match=are_estimates_close,
    )
    ill_conditioned_data = tall_data.assign(TV=tall_data.TV / 10 + 2000)
    run_benchmark(
        "ill-conditioned OLS, 2,000,000 rows",
        make_ols_workload(MARKETING_FORMULA, ill_conditioned_data),
        "pyfixest",
        make_pyfixest_runner(MARKETING_FORMULA, ill_conditioned_data),
        rtol=None,
    )
    medium_data = make_marketing_data(2000)
    run_benchmark(
        "influence table, 2,000 rows",
        lambda: fr.ols(MARKETING_FORMULA, medium_data).influence()["studentized"],
        "statsmodels",
        lambda: (
            smf.ols(MARKETING_FORMULA, medium_data)
            .fit()
            .get_influence()
            .summary_frame()["student_resid"]
        ),
        100,
    )
    tall_subset = tall_data[:200_000]
    run_scaling_benchmark(
        "influence table, 2,000,000 rows",
        lambda: fr.ols(MARKETING_FORMULA, tall_data).influence(),
        lambda: fr.ols(MARKETING_FORMULA, tall_subset).influence(),
        max_ratio=17,
    )
    if is_selected("memory"):
        tracemalloc.start()
        design_bytes = len(fr.ols(MARKETING_FORMULA, tall_data).bse) * len(tall_data) * 8
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()

        # tracemalloc does not see Arrow's allocations, so add the size of the encoded factor.
        arrow_bytes = pyarrow.compute.dictionary_encode(pyarrow.array(tall_data.Ethnicity)).nbytes
        report_memory("the 2,000,000-row fit", peak_bytes + arrow_bytes, design_bytes / 2)
