"""Monte Carlo estimates of test size and interval coverage for generalized mixed models.

To print the error rates of all families as CSV, in percent:
python tests/calibration/glmm_simulations.py [REPLICATIONS]
"""

import sys
import warnings

import numpy as np
import pandas as pd
from scipy import special

import formulareg as fr

CLUSTER_COUNT, CLUSTER_SIZE, INTERCEPT_SD, SLOPE = 40, 12, 0.7, 0.4
# For each family, the function that draws a response at a linear predictor.
GLMM_FAMILIES = {
    "binomial": lambda rng, eta: rng.binomial(1, special.expit(eta)),
    "poisson": lambda rng, eta: rng.poisson(np.exp(eta)),
    "negative_binomial": lambda rng, eta: rng.poisson(rng.gamma(2, np.exp(eta) / 2)),
    "gamma": lambda rng, eta: rng.gamma(3, np.exp(eta) / 3),
}


def run_replication(rng, family):
    """Return whether each 5% test rejects a true null, and each 95% interval misses its target."""
    clusters = np.arange(CLUSTER_COUNT).repeat(CLUSTER_SIZE)
    x = rng.normal(size=len(clusters))
    eta = SLOPE * x + rng.normal(0, INTERCEPT_SD, CLUSTER_COUNT)[clusters]
    data = pd.DataFrame({"g": clusters, "x": x, "treated": clusters % 2})
    data = data.assign(y=GLMM_FAMILIES[family](rng, eta), z=GLMM_FAMILIES[family](rng, SLOPE * x))
    fit = fr.mixed("y ~ x + treated + (1 | g)", data, family)
    confidence = fit.predict(data[:1], interval="confidence", scale="link")
    boundary_test = fr.anova(
        fr.glm("z ~ x", data, family), fr.mixed("z ~ x + (1 | g)", data, family)
    )

    def is_missed(bounds, true_value):
        return not bounds["lower"] <= true_value <= bounds["upper"]

    return {
        "between clusters": fit.pvalues["treated"] < 0.05,
        "within clusters": is_missed(fit.coef_table().loc["x"], SLOPE),
        "known group mean": is_missed(confidence.iloc[0], eta[0]),
        "standard deviation": is_missed(fit.variance_components.iloc[0], INTERCEPT_SD),
        "boundary test": boundary_test["pvalue"].iloc[1] < 0.05,
    }


def simulate_glmm_scenario(family, replication_count):
    """Return a Series with the error rate of each test and interval for `family`."""
    rng = np.random.default_rng(list(family.encode()))
    with warnings.catch_warnings(action="ignore", category=fr.FormulaRegWarning):
        outcomes = [run_replication(rng, family) for _ in range(replication_count)]
    return pd.DataFrame(outcomes).mean()


if __name__ == "__main__":
    replication_count = int(sys.argv[1]) if sys.argv[1:] else 1000
    rates = {name: simulate_glmm_scenario(name, replication_count) for name in GLMM_FAMILIES}
    print((100 * pd.DataFrame(rates).T).round(1).to_csv())
