"""Benchmarks of mixed models, against lme4, lmerTest, glmmTMB and mixedlm-rs."""

import tempfile
from functools import partial
from pathlib import Path

import mixedlm_rs
import numpy as np
import pandas as pd

import formulareg as fr
from benchmarks.harness import (
    is_selected,
    measure_peak_memory,
    report_memory,
    report_timing,
    run_benchmark,
    run_scaling_benchmark,
    time_call,
    time_r_call,
)

FIXED_FORMULA = "y ~ t + x0 + x1 + x2 + x3 + x4"
GROWTH_FORMULA = f"{FIXED_FORMULA} + (t | g)"
RATINGS_FORMULA = "y ~ service + (1 | s) + (1 | d) + (1 | dept)"


def make_growth_data(row_count, group_count, seed=0):
    """Return rows of `GROWTH_FORMULA` in random groups, whose effects do not depend on `seed`."""
    rng, effects = (
        np.random.default_rng([1, seed]),
        np.random.default_rng(0).normal(size=(2, group_count)),
    )
    data = pd.DataFrame(rng.normal(size=(row_count, 5))).add_prefix("x")
    g, t = rng.integers(group_count, size=row_count), rng.uniform(0, 10, row_count)
    y = data.x0 + effects[0, g] + t * (0.5 + 0.3 * effects[1, g]) + rng.normal(size=row_count)
    return data.assign(g=g, t=t, y=y)


def fit_model(formula, data, has_summary=False, **options):
    """Return the fixed effects and their standard errors, after printing any summary to text."""
    fit = fr.mixed(formula, data, **options)
    if has_summary:
        str(fit.summary())
    return np.r_[fit.params, fit.bse]


def compare_with_r(name, subject, data, package, fit_code, table_code, target_speedup, rtol=1e-3):
    """Time `subject` beside the R call `fit_code`, whose coefficient table is `table_code`."""
    setup_code, result_code = f"suppressMessages(library({package}))", f"{table_code}[, 1:2]"
    if is_selected(name) and (r_result := time_r_call(data, setup_code, fit_code, result_code)):
        subject()  # loads the compiled loops
        seconds, result = time_call(subject)
        np.testing.assert_allclose(result, r_result[1], rtol, rtol / 10, err_msg=name)
        report_timing(name, seconds, package, r_result[0], target_speedup)


def run_linear_benchmarks():
    sleep, formula = fr.read("lme4::sleepstudy"), "Reaction ~ Days + (Days | Subject)"
    compare_with_r(
        "sleepstudy, with its summary",
        partial(fit_model, formula, sleep, True),
        sleep,
        "lmerTest",
        f"summary(lmer({formula}, d))",
        "coef(fit)",
        4,
    )
    ratings = fr.read("lme4::InstEval")[["y", "service", "s", "d", "dept"]]
    fit_ratings, fit_code = partial(fit_model, RATINGS_FORMULA), f"lmer({RATINGS_FORMULA}, d)"
    name = "InstEval, three crossed intercepts"
    compare_with_r(
        name, partial(fit_ratings, ratings), ratings, "lme4", fit_code, "coef(summary(fit))", 10
    )
    compare_with_r(
        f"{name}, with its summary",
        partial(fit_ratings, ratings, True),
        ratings,
        "lmerTest",
        f"summary({fit_code})",
        "coef(fit)",
        10,
    )
    copies = [
        ratings.assign(**{name: ratings[name] + 10_000 * index for name in ("s", "d", "dept")})
        for index in range(10)
    ]
    run_scaling_benchmark(
        "ten copies of InstEval, with new levels",
        partial(fit_ratings, pd.concat(copies)),
        partial(fit_ratings, ratings),
        100,
    )
    growth = make_growth_data(1_000_000, 100_000)
    for has_summary in (False, True):
        run_benchmark(
            "random slopes, 1M rows, 100,000 groups" + ", with its summary" * has_summary,
            partial(fit_model, GROWTH_FORMULA, growth, has_summary),
            "mixedlm-rs",
            lambda: np.r_[
                (
                    fit := mixedlm_rs.mixedlm(
                        FIXED_FORMULA, growth, groups="g", re_formula="~t"
                    ).fit()
                ).fe_params,
                fit.bse_fe,
            ],
            target_speedup=1 if has_summary else 2,
            rtol=1e-2,
        )
    if is_selected(name := "random slopes, 10M rows, 1M groups"):
        large_growth = make_growth_data(10_000_000, 1_000_000)
        run_scaling_benchmark(
            name,
            partial(fit_model, GROWTH_FORMULA, large_growth),
            partial(fit_model, GROWTH_FORMULA, growth),
            20,
        )
    if is_selected(name := "random slopes, 20M rows of Parquet, 1M groups"):
        with tempfile.TemporaryDirectory() as directory:
            for index in range(20):
                make_growth_data(1_000_000, 1_000_000, index).to_parquet(
                    Path(directory, f"{index}.parquet")
                )
            report_memory(
                name, measure_peak_memory(f"fr.mixed({GROWTH_FORMULA!r}, {directory!r})"), 2e9
            )


def make_binary_data(row_count):
    """Return binary responses of subjects, with 50 rows each, to 500 items."""
    rng = np.random.default_rng(0)
    subjects, items = np.arange(row_count) // 50, rng.integers(500, size=row_count)
    data = pd.DataFrame(rng.normal(size=(row_count, 4))).add_prefix("x")
    eta = data.x0 / 2 + rng.normal(size=row_count // 50)[subjects] + rng.normal(size=500)[items] / 2
    return data.assign(subject=subjects, item=items, y=1.0 * (rng.logistic(size=row_count) < eta))


def run_generalized_benchmarks():
    aggression = fr.read("lme4::VerbAgg")[["r2", "Anger", "Gender", "btype", "situ", "id", "item"]]
    # R receives the factors as codes.
    codes = aggression.assign(
        **{
            name: pd.factorize(aggression[name], sort=True)[0]
            for name in ("r2", "Gender", "btype", "situ", "item")
        }
    )
    formula = "y ~ x0 + x1 + x2 + x3 + (1 | subject) + (1 | item)"
    crossed = make_binary_data(200_000)
    for name, model, data, r_data in (
        (
            "VerbAgg, logistic, two crossed intercepts",
            "r2 ~ Anger + Gender + factor(btype) + situ + (1 | id) + (1 | item)",
            aggression,
            codes,
        ),
        ("logistic, 200,000 rows, 4,000 subjects by 500 items", formula, crossed, crossed),
    ):
        subject = partial(fit_model, model, data, family="binomial")
        compare_with_r(
            name,
            subject,
            r_data,
            "glmmTMB",
            f"glmmTMB({model}, d, binomial)",
            "coef(summary(fit))$cond",
            5,
            5e-3,
        )
    if is_selected(name := "logistic, 1M rows, 20,000 subjects by 500 items"):
        fit_binary = partial(fit_model, formula, family="binomial")
        run_scaling_benchmark(
            name, partial(fit_binary, make_binary_data(1_000_000)), partial(fit_binary, crossed), 7
        )


def run():
    run_linear_benchmarks()
    run_generalized_benchmarks()
