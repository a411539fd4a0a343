"""Benchmarks of additive models fitted by REML, against mgcv's `gam` and `bam`."""

import numpy as np
import pandas as pd
from scipy import special

import formulareg as fr
from benchmarks.harness import is_selected, report_timing, time_call, time_r_call

GAM_FORMULA = "y ~ s(a) + s(b) + s(c) + s(d)"


def make_additive_data(row_count, family):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.uniform(size=(row_count, 4)), columns=list("abcd"))
    eta = np.sin(6 * data.a) + np.exp(data.b) + np.exp(-60 * (data.c - 0.3) ** 2) - 2
    if family == "binomial":
        return data.assign(y=1.0 * (rng.uniform(size=row_count) < special.expit(eta)))
    return data.assign(y=rng.normal(eta))


def compare_with_mgcv(row_count, family, r_function, r_options, target_speedup):
    if not is_selected(name := f"four smooths by REML, {family}, {row_count:,} rows"):
        return
    data, formula = make_additive_data(row_count, family), GAM_FORMULA.replace(")", ", bs = 'cr')")
    fit_code = f"{r_function}({formula}, {family}, d, {r_options})"
    if r_result := time_r_call(
        data, "suppressMessages(library(mgcv))", fit_code, "head(fitted(fit), 1000)"
    ):
        seconds, (fit, _) = time_call(lambda: ((fit := fr.gam(GAM_FORMULA, data, family)), fit.bse))
        # The tolerance is loose because bam discretizes each predictor to 1,000 values.
        np.testing.assert_allclose(fit.predict(data[:1000]), r_result[1], atol=0.02)
        report_timing(name, seconds, f"mgcv {r_function}", r_result[0], target_speedup)


def run():
    for family, target_speedup in (("gaussian", 4), ("binomial", 2)):
        compare_with_mgcv(5000, family, "gam", "method = 'REML'", target_speedup)
        compare_with_mgcv(1_000_000, family, "bam", "discrete = TRUE, nthreads = 2", target_speedup)
