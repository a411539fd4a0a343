"""Monte Carlo estimates of test size and interval coverage for mixed models with few clusters.

To print the error rates of all scenarios as CSV, in percent:
python tests/calibration/mixed_simulations.py [REPLICATIONS]
"""

import sys
import warnings

import numpy as np
import pandas as pd

import formulareg as fr

# The cluster sizes and the standard deviation of the random slopes. Those of the random intercepts
# and of the errors are 1.
MIXED_SCENARIOS = {
    "six equal clusters": ([10] * 6, 0),
    "six unequal clusters": ([4, 7, 20, 5, 10, 14], 0),
    "twelve clusters with slopes": ([8, 12, 16] * 4, 0.5),
}


def run_replication(rng, cluster_sizes, slope_sd):
    """Return whether each 5% test rejects a true null, and each 95% interval misses its target."""
    cluster_count = len(cluster_sizes)
    # The last two rows are held out: one of the first cluster, and one of a new cluster.
    clusters = np.r_[np.arange(cluster_count).repeat(cluster_sizes), 0, cluster_count]
    x, errors = rng.normal(size=(2, len(clusters)))
    intercepts, slopes = rng.normal(size=(2, cluster_count + 1))[:, clusters]
    means = intercepts + (0.5 + slope_sd * slopes) * x
    data = pd.DataFrame({"g": clusters, "x": x, "treated": clusters % 2, "y": means + errors})
    data, new_data = data[:-2], data[-2:]
    fit = fr.mixed(f"y ~ x + treated + ({'x' if slope_sd else 1} | g)", data)
    confidence, prediction = (
        fit.predict(new_data, interval=interval) for interval in ("confidence", "prediction")
    )
    if slope_sd:
        full = fit.update(data=data.assign(y=(intercepts + errors)[:-2]))
        reduced = fr.mixed("y ~ x + treated + (1 | g)", full.data)
    else:
        full = fit.update(data=data.assign(y=errors[:-2]))
        reduced = fr.ols("y ~ x + treated", full.data)

    def is_missed(bounds, true_value):
        return not bounds["lower"] <= true_value <= bounds["upper"]

    return {
        "between clusters": fit.pvalues["treated"] < 0.05,
        "within clusters": is_missed(fit.coef_table().loc["x"], 0.5),
        "known group mean": is_missed(confidence.iloc[0], means[-2]),
        "known group prediction": is_missed(prediction.iloc[0], new_data.y.iloc[0]),
        "new group prediction": is_missed(prediction.iloc[1], new_data.y.iloc[1]),
        "boundary test": fr.anova(reduced, full)["pvalue"].iloc[1] < 0.05,
    }


def simulate_mixed_scenario(scenario, replication_count):
    """Return a Series with the error rate of each test and interval in `scenario`."""
    rng = np.random.default_rng(list(scenario.encode()))
    with warnings.catch_warnings(action="ignore", category=fr.FormulaRegWarning):
        outcomes = [
            run_replication(rng, *MIXED_SCENARIOS[scenario]) for _ in range(replication_count)
        ]
    return pd.DataFrame(outcomes).mean()


if __name__ == "__main__":
    replication_count = int(sys.argv[1]) if sys.argv[1:] else 1000
    rates = {name: simulate_mixed_scenario(name, replication_count) for name in MIXED_SCENARIOS}
    print((100 * pd.DataFrame(rates).T).round(1).to_csv())
