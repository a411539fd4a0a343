"""Monte Carlo estimates of test size and interval coverage when the model's assumptions hold.

To print the error rates of all scenarios as CSV, in percent:
python tests/calibration/simulations.py [REPLICATIONS]
"""

import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import signal, special

import formulareg as fr

UNIT_COUNT, PERIOD_COUNT, CLUSTER_COUNT = 20, 30, 60
SLOPE, INTERCEPT = 0.5, 0.3
# Formula suffix for each way to model the unit effects. With "none", the true effects are zero.
UNIT_EFFECT_SUFFIXES = {"none": "", "terms": " + C(unit)", "absorbed": " | unit"}
FAMILIES = ("gaussian", "binomial", "poisson", "negative_binomial", "gamma")
COVARIANCES = {
    "nonrobust": {},
    **{name: {"cov_type": name} for name in ("HC0", "HC1", "HC2", "HC3")},
    "HAC": {"cov_type": "HAC", "maxlags": 4, "time": "period", "panel": "unit"},
    "cluster": {"cluster": "cluster"},
    "two-way": {"cluster": ["cluster", "period"]},
}


class Scenario(NamedTuple):
    """A data-generating process and the model that is fitted to it.

    Its string form seeds the replications, so renaming a value changes the simulated data.

    Attributes
    ----------
    covariance : str
        Key of `COVARIANCES`.
    unit_effects : str
        Key of `UNIT_EFFECT_SUFFIXES`.
    feature : str
        Name of a special case, or "". "gaps" drops 40% of the rows, which leaves gaps in time.
        "shared line" fits two smooths whose unpenalized linear parts are collinear.
        "delta method" adds tests of nonlinear hypotheses.
    """

    solver: str
    family: str = "gaussian"
    covariance: str = "nonrobust"
    unit_effects: str = "none"
    feature: str = ""

    def __str__(self):
        return " ".join(filter(None, self))


SCENARIOS = [
    *(
        Scenario("ols" if family == "gaussian" else "glm", family, covariance, unit_effects)
        for family in FAMILIES
        for covariance in COVARIANCES
        for unit_effects in UNIT_EFFECT_SUFFIXES
    ),
    Scenario("glm", "gaussian", feature="12 rows"),
    Scenario("glm", "gamma", feature="12 rows"),
    Scenario("glm", "binomial", feature="survey weights"),
    Scenario("glm", "poisson", unit_effects="absorbed", feature="separation"),
    Scenario("glm", "poisson", unit_effects="terms", feature="separation"),
    Scenario("ols", covariance="HAC", feature="gaps"),
    *(Scenario("gam", family) for family in FAMILIES),
    Scenario("gam", unit_effects="absorbed"),
    Scenario("gam", "binomial", feature="survey weights"),
    Scenario("gam", feature="shared line"),
    Scenario("lad"),
    Scenario("huber"),
    Scenario("ols", covariance="HC3", feature="delta method"),
    Scenario("glm", "poisson", feature="delta method"),
    Scenario("huber", feature="delta method"),
]


def make_predictors(scenario):
    """Return the predictors, fixed over the replications, and the true linear predictor `eta`."""
    rng, row_count = np.random.default_rng(0), UNIT_COUNT * PERIOD_COUNT
    data = pd.DataFrame({"unit": np.arange(UNIT_COUNT).repeat(PERIOD_COUNT)})
    data["period"] = np.tile(np.arange(PERIOD_COUNT), UNIT_COUNT)
    data["cluster"] = rng.permutation(row_count) % CLUSTER_COUNT
    data["x"], data["noise"] = rng.normal(size=(2, row_count))
    data["h"] = np.array(list("uvw"))[np.arange(row_count) % 3]
    data["w"] = rng.uniform(15, 45, row_count)
    unit_effects = rng.normal(size=UNIT_COUNT) / 2 * (scenario.unit_effects != "none")
    if scenario.feature == "separation":
        unit_effects[:3] = -np.inf
    data["eta"] = INTERCEPT + SLOPE * data.x + unit_effects[data.unit]
    data.attrs["mean_effect"] = unit_effects.mean()
    return data[:12] if scenario.feature == "12 rows" else data


def compute_mean(family, linear_predictor):
    if family == "gaussian":
        return linear_predictor
    return special.expit(linear_predictor) if family == "binomial" else np.exp(linear_predictor)


def draw_errors(rng, scenario, data):
    """Return Gaussian errors with the heteroscedasticity or dependence of `scenario.covariance`."""
    noise = rng.normal(size=len(data))
    if scenario.covariance.startswith("HC"):
        return noise * (0.5 + np.abs(data.x) / 2)
    if scenario.covariance == "HAC":
        return signal.lfilter([1, 0.3], [1], noise.reshape(UNIT_COUNT, -1)).ravel()
    if scenario.covariance in ("cluster", "two-way"):
        noise += rng.normal(size=CLUSTER_COUNT)[data.cluster] * (1 + data.x) / 2
    if scenario.covariance == "two-way":
        noise += rng.normal(size=PERIOD_COUNT)[data.period] * (1 + data.x) / 2
    return noise


def draw_response(rng, scenario, data):
    mean, row_count = compute_mean(scenario.family, data.eta), len(data)
    samplers = {
        "gaussian": lambda: mean + draw_errors(rng, scenario, data),
        "binomial": lambda: rng.binomial(1, mean),
        "poisson": lambda: rng.poisson(mean),
        "negative_binomial": lambda: rng.poisson(mean * rng.gamma(2, 0.5, row_count)),
        "gamma": lambda: mean * rng.gamma(10, 0.1, row_count),
    }
    return samplers[scenario.family]()


def fit_scenario(scenario, data):
    terms = "s(x) + s(noise, k=5) + h" if scenario.solver == "gam" else "x + noise + h"
    if scenario.feature == "shared line":
        terms = "s(x) + s(x, by=h) + h"
    options = dict(COVARIANCES[scenario.covariance])
    options |= {"family": scenario.family} if scenario.solver in ("glm", "gam") else {}
    options |= {"weights": "w"} if scenario.feature == "survey weights" else {}
    formula = f"y ~ {terms}{UNIT_EFFECT_SUFFIXES[scenario.unit_effects]}"
    return fr.fit(formula, data, scenario.solver, **options)


def run_replication(scenario, predictors, seed):
    """Simulate and fit one data set, and return an error indicator for each test and interval.

    The value is 1 if a test rejects a true null at 5% or a 95% interval misses the true value, 0
    if not, and NaN if the result is unavailable.
    """
    rng = np.random.default_rng([seed, *str(scenario).encode()])
    data = predictors.assign(y=draw_response(rng, scenario, predictors))
    if scenario.feature == "gaps":
        data = data.sample(frac=0.6, random_state=rng)
    fit, inverse_link = fit_scenario(scenario, data), partial(compute_mean, scenario.family)
    new_data = data[np.isfinite(data.eta)][:1]
    outcomes = {}

    def add_test(name, get_pvalue):
        # Unlike a comparison, np.sign propagates NaN.
        outcomes[name] = call_or_nan(lambda: np.sign(0.05 - get_pvalue()) / 2 + 0.5)

    def add_interval(name, get_table, true_value):
        def is_missed():
            lower, upper = get_table()[["lower", "upper"]].iloc[0]
            return np.sign((lower - true_value) * (upper - true_value)) / 2 + 0.5

        outcomes[name] = call_or_nan(is_missed)

    add_test("t or z", lambda: fit.pvalues["h[T.v]"])
    add_test("anova", lambda: fit.anova(2).loc["h", "pvalue"])
    add_test("test", lambda: fit.test("h")["pvalue"])
    if scenario.solver == "gam":
        null_term = "s(x):h" if scenario.feature == "shared line" else "s(noise, k=5)"
        add_test("smooth", lambda: fit.anova().loc[null_term, "pvalue"])
    else:
        add_interval("coefficient", lambda: fit.coef_table().loc[["x"]], SLOPE)
    if scenario.feature == "delta method":
        hypothesis = f"-Intercept / (2 * x) = {-INTERCEPT / (2 * SLOPE)}"
        add_test("ratio", lambda: fit.test(hypothesis)["pvalue"])
        hypotheses = [f"log(x) = log({SLOPE})", "x * exp(noise) + noise * Intercept^2 = x"]
        add_test("joint nonlinear", lambda: fit.test(hypotheses)["pvalue"])
    add_test("pairs", lambda: fit.pairs("h")["pvalue"].min(skipna=False))
    weights = data.w if scenario.feature == "survey weights" else None
    slopes = (inverse_link(data.eta + 1e-6) - inverse_link(data.eta - 1e-6)) / 2e-6 * SLOPE
    add_interval("slope", lambda: fit.slopes("x"), np.average(slopes, weights=weights))
    mean_eta = INTERCEPT + SLOPE * np.average(data.x, weights=weights) + data.attrs["mean_effect"]
    add_interval("mean", lambda: fit.means("h"), inverse_link(mean_eta))
    add_interval(
        "confidence",
        lambda: fit.predict(new_data, interval="confidence"),
        inverse_link(new_data.eta.iloc[0]),
    )
    if scenario.covariance == "nonrobust":
        new_response = draw_response(rng, scenario, new_data)
        add_interval(
            "prediction",
            lambda: fit.predict(new_data, interval="prediction"),
            np.ravel(new_response)[0],
        )
    return outcomes


def call_or_nan(function):
    """Return `function()` as a float, or NaN if it raises `NotAvailableError`."""
    try:
        return float(function())
    except fr.NotAvailableError:
        return np.nan


def simulate_scenario(scenario, replication_count):
    """Return a Series with the error rate of each test and interval available in `scenario`."""
    predictors = make_predictors(scenario)
    with warnings.catch_warnings(action="ignore", category=fr.FormulaRegWarning):
        outcomes = [
            run_replication(scenario, predictors, seed) for seed in range(replication_count)
        ]
    return pd.DataFrame(outcomes).mean().dropna()


if __name__ == "__main__":
    replication_count = int(sys.argv[1]) if sys.argv[1:] else 1000
    with ProcessPoolExecutor() as pool:
        rates = pool.map(partial(simulate_scenario, replication_count=replication_count), SCENARIOS)
        table = pd.DataFrame(list(rates), list(map(str, SCENARIOS)))
    print((100 * table).round(1).to_csv())
