"""Benchmarks of common operations, on small and large inputs that were not used for tuning."""

import io
import pickle
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyfixest as pf
import statsmodels.formula.api as smf
from matplotlib.figure import Figure
from patsy import dmatrices
from sklearn import linear_model
from sklearn.model_selection import PredefinedSplit, cross_val_score
from statsmodels.nonparametric.kernel_regression import KernelReg
from statsmodels.nonparametric.smoothers_lowess import lowess
from statsmodels.stats.anova import anova_lm
from statsmodels.stats.outliers_influence import variance_inflation_factor

import formulareg as fr
from benchmarks.harness import (
    is_selected,
    make_linear_data,
    report_duration,
    run_benchmark,
    time_call,
)
from formulareg.results.base import get_fit

FORMULA = "price ~ np.log(area) * kind + bs(age, df=5) + kind:town + rooms"
ADDITIVE_FORMULA = "price ~ area + age + rooms"


def make_housing_data(row_count):
    """Return simulated house prices with two factors, weights `w` and 2% of `area` missing."""
    rng = np.random.default_rng(row_count)
    data = pd.DataFrame(
        {
            "area": rng.lognormal(4, 0.5, row_count),
            "age": rng.gamma(2, 15, row_count),
            "rooms": rng.integers(1, 8, row_count),
            "kind": rng.choice(["flat", "house", "villa"], row_count),
            "town": pd.Categorical(rng.choice(list("ABCDE"), row_count)),
            "w": rng.uniform(0.5, 2, row_count),
        }
    )
    price = 3 * np.log(data.area) - np.sqrt(data.age) + data.rooms + rng.normal(size=row_count)
    return data.assign(price=price, area=data.area.mask(rng.random(row_count) < 0.02))


def _benchmark_fits(data, size_label):
    complete_data = data.dropna()
    frames = {"pandas": data, "Polars": pl.from_pandas(data), "Arrow": pa.table(data)}
    if len(data) < 10_000:
        peer = (
            "statsmodels",
            lambda: smf.wls(FORMULA, complete_data, weights=complete_data.w).fit().bse["rooms"],
        )
    else:
        peer = (
            "pyfixest",
            lambda: pf.feols(FORMULA, complete_data, weights="w").se()["rooms"],
        )
    for frame_library, frame in frames.items():
        run_benchmark(
            f"weighted fit with splines and gaps, {frame_library}, {size_label}",
            lambda f=frame: fr.ols(FORMULA, f, weights="w").bse["rooms"],
            *peer,
        )
    run_benchmark(
        f"design matrix, {size_label}",
        lambda: fr.design_matrices(FORMULA, data)[0],
        "patsy",
        lambda: dmatrices(FORMULA, data)[0],
    )


def _benchmark_result_methods(data, size_label):
    data = data.dropna()
    result, peer_result = fr.ols(FORMULA, data), smf.ols(FORMULA, data).fit()
    # Both libraries cache statistics on the result, so each timed call starts with an empty cache.
    fit, unwrapped_peer_result = get_fit(result), peer_result._results

    def copy_uncached_result():
        return type(result)(replace(fit))

    def reset_peer_result():
        unwrapped_peer_result._cache.clear()
        return peer_result

    run_benchmark(
        f"summary, {size_label}",
        lambda: str(copy_uncached_result().summary()),
        "statsmodels",
        lambda: str(reset_peer_result().summary()),
        rtol=None,
    )
    run_benchmark(
        f"fit and summary, {size_label}",
        lambda: str(fr.ols(FORMULA, data).summary()),
        "statsmodels",
        lambda: str(smf.ols(FORMULA, data).fit().summary()),
        rtol=None,
    )
    run_benchmark(
        f"ANOVA type 2, {size_label}",
        lambda: copy_uncached_result().anova(2).loc["rooms", "F"],
        "statsmodels",
        lambda: anova_lm(reset_peer_result(), typ=2).loc["rooms", "F"],
    )
    run_benchmark(
        f"hypothesis test, {size_label}",
        lambda: copy_uncached_result().test("rooms = 1")["F"],
        "statsmodels",
        lambda: reset_peer_result().f_test("rooms = 1").fvalue,
    )
    run_benchmark(
        f"predict, {size_label}",
        lambda: result.predict(data),
        "statsmodels",
        lambda: peer_result.predict(data),
    )
    run_benchmark(
        f"prediction intervals, {size_label}",
        lambda: result.predict(data, interval="prediction")["upper"],
        "statsmodels",
        lambda: peer_result.get_prediction(data).conf_int(obs=True)[:, 1],
    )
    x = smf.ols(ADDITIVE_FORMULA, data).exog

    def compute_peer_vif():
        columns = dmatrices(ADDITIVE_FORMULA, data)[1]
        return [variance_inflation_factor(columns, column_index) for column_index in (1, 2, 3)]

    run_benchmark(
        f"fit and VIF, {size_label}",
        lambda: fr.ols(ADDITIVE_FORMULA, data).vif()["vif"],
        "statsmodels",
        compute_peer_vif,
    )
    folds = np.arange(len(data)) % 10
    run_benchmark(
        f"cross-validation, {size_label}",
        lambda: fr.cross_validate(ADDITIVE_FORMULA, data, folds=folds)["mse"],
        "scikit-learn",
        lambda: (
            -cross_val_score(
                linear_model.LinearRegression(),
                x[:, 1:],
                data.price,
                cv=PredefinedSplit(folds),
                scoring="neg_mean_squared_error",
            ).mean()
        ),
        rtol=1e-2,
    )
    if len(data) < 10_000:
        run_benchmark(
            "predict one row",
            lambda: result.predict(data[:1]),
            "statsmodels",
            lambda: peer_result.predict(data[:1]),
        )
        additive_results = fr.ols(ADDITIVE_FORMULA, data), smf.ols(ADDITIVE_FORMULA, data).fit()
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "model")
            run_benchmark(
                "save and load",
                lambda: (additive_results[0].save(path), fr.load(path).params)[1],
                "statsmodels",
                lambda: (additive_results[1].save(path), pickle.loads(path.read_bytes()).params)[1],
            )

    def plot_peer_residuals():
        figure = Figure()
        ax = figure.subplots()
        ax.scatter(peer_result.fittedvalues, peer_result.resid)
        curve = lowess(peer_result.resid[:5000], peer_result.fittedvalues[:5000], delta=0.1)
        ax.plot(*curve.T)
        figure.savefig(io.BytesIO())

    run_benchmark(
        f"residual plot, {size_label}",
        lambda: copy_uncached_result().plot("residuals").savefig(io.BytesIO()),
        "statsmodels with matplotlib",
        plot_peer_residuals,
        target_speedup=1,
        rtol=None,
    )
    if len(data) > 10_000 and is_selected(name := f"the slowest plot, {size_label}"):
        plot_kinds = [
            None,
            "leverage",
            "partial",
            "coefficients",
            "importance",
            "vif",
            "fit",
            "surface",
            "loss",
        ]
        timings = (
            time_call(lambda kind=kind: copy_uncached_result().plot(kind).savefig(io.BytesIO()), 0)
            for kind in plot_kinds
        )
        report_duration(name, max(seconds for seconds, _ in timings), limit_seconds=2)


def _benchmark_solvers(row_count):
    data, size_label = make_linear_data(row_count, 8), f"{row_count:,} x 8"
    x, y = data.drop(columns="y"), data.y
    options = {"alpha": 0.05, "standardize": False}
    target_speedup = 1.5 if row_count < 10_000 else 1
    run_benchmark(
        f"lasso at one alpha, {size_label}",
        lambda: fr.lasso("y ~ .", data, **options).params[1:],
        "scikit-learn",
        lambda: linear_model.Lasso(0.05, tol=1e-8).fit(x, y).coef_,
        target_speedup=target_speedup,
        rtol=1e-4,
    )
    run_benchmark(
        f"ridge at one alpha, {size_label}",
        lambda: fr.ridge("y ~ .", data, **options).params[1:],
        "scikit-learn",
        lambda: linear_model.Ridge(0.05 * row_count).fit(x, y).coef_,
        target_speedup=target_speedup,
    )
    if row_count < 10_000:
        run_benchmark(
            f"LAD, {size_label}",
            lambda: fr.fit("y ~ .", data, "lad").resid.abs().sum(),
            "QuantReg",
            lambda: smf.quantreg(f"y ~ {' + '.join(x)}", data).fit().resid.abs().sum(),
            rtol=1e-4,
        )
        run_benchmark(
            f"LWLR, {row_count} rows",
            lambda: fr.lwlr("y ~ x0", data, bandwidth=0.5).fittedvalues,
            "KernelReg",
            lambda: KernelReg(y, x.x0, "c", bw=[0.5]).fit()[0],
        )


def _benchmark_csv_reading(data, size_label):
    with tempfile.TemporaryDirectory() as directory:
        data.to_csv(path := Path(directory, "data.csv"), index=False)
        run_benchmark(
            f"read a CSV, {size_label}",
            lambda: fr.read(path).price,
            "pandas",
            lambda: pd.read_csv(path).price,
            target_speedup=0.8 if len(data) > 10_000 else 0,
        )


def run():
    for row_count in (500, 1_000_000):
        data, size_label = make_housing_data(row_count), f"{row_count:,} rows"
        for benchmark in (_benchmark_fits, _benchmark_result_methods, _benchmark_csv_reading):
            benchmark(data, size_label)
        _benchmark_solvers(row_count)
    grouped_data = make_housing_data(60_000).groupby(np.arange(60_000) % 1000)
    run_benchmark(
        "1,000 small fits in a group-by",
        lambda: grouped_data.apply(lambda group: fr.ols(ADDITIVE_FORMULA, group).params),
        "statsmodels",
        lambda: grouped_data.apply(lambda group: smf.ols(ADDITIVE_FORMULA, group).fit().params),
    )
