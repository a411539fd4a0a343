"""Monte Carlo coverage of the 90% prediction intervals that come from cross-validated residuals.

To print each coverage and its standard error as CSV, in percent:
python tests/calibration/interval_simulations.py
"""

import warnings

import numpy as np
import pandas as pd

import formulareg as fr

NEW_ROW_COUNT = 1000
ERROR_SAMPLERS = {
    "lognormal": lambda rng, size: rng.lognormal(size=size),
    "t(2)": lambda rng, size: rng.standard_t(2, size),
}
# The row count, the column count, the number of samples and the solvers.
DESIGNS = [
    (200, 2, 30, ("ridge", "lasso", "pls", "stepwise", "lad", "huber")),
    (60, 200, 12, ("ridge", "lasso", "pls")),
]


def simulate_coverage(solver, error_name, row_count, column_count, seed):
    """Fit one sample with default settings, and return the proportion of new rows covered."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(row_count + NEW_ROW_COUNT, column_count))).add_prefix("x")
    data["y"] = data.x0 + data.x1 + ERROR_SAMPLERS[error_name](rng, len(data))
    fit, new_data = fr.fit("y ~ .", data[:row_count], solver), data[row_count:]
    intervals = fit.predict(new_data, interval="prediction", alpha=0.1)
    return new_data.y.between(intervals["lower"], intervals["upper"]).mean()


if __name__ == "__main__":
    warnings.simplefilter("ignore", fr.FormulaRegWarning)
    print("rows,columns,solver,errors,coverage,se")
    for row_count, column_count, sample_count, solvers in DESIGNS:
        for solver in solvers:
            for error_name in ERROR_SAMPLERS:
                arguments = solver, error_name, row_count, column_count
                values = 100 * pd.Series(
                    simulate_coverage(*arguments, seed) for seed in range(sample_count)
                )
                statistics = f"{values.mean():.1f},{values.sem():.1f}"
                print(f"{row_count},{column_count},{solver},{error_name},{statistics}", flush=True)
