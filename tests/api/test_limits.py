"""A request that exceeds a size limit raises, stating the limit, before memory is allocated.

A large request within the limits must still work, and is checked against the fit's coefficients.
"""

import numpy as np
import pandas as pd
import pytest
from support import assert_close

import formulareg as fr

NESTED_DIFFERENCES = "y ~ " + "diff(" * 30 + "x" + ")" * 30
OVERSIZED_CALLS = {
    "lags": lambda data: fr.ols("y ~ lag(x, 1:100000)", data, time="t"),
    "nested differences": lambda data: fr.ols(NESTED_DIFFERENCES, data, time="t"),
    "bootstrap draws": lambda data: fr.ols("y ~ x + C(g)", data).bootstrap(10**6),
    "at values": lambda data: fr.ols("y ~ x + t", data).means("t", at={"x": range(10**9)}),
    "at combinations": lambda data: fr.ols("y ~ x + t", data).slopes(
        "x", at={"x": range(5000), "t": range(5000)}
    ),
    "alphas": lambda data: fr.ridge("y ~ x + t", data, alphas=range(1, 10**9)),
    "GLM slopes": lambda data: fr.glm("count ~ x | g", data, family="poisson").slopes("x", by="g"),
}


@pytest.fixture(scope="module")
def high_cardinality_data():
    rng, row_count = np.random.default_rng(0), 60_000
    data = pd.DataFrame({"t": range(row_count), "x": rng.normal(size=row_count)})
    noise = rng.normal(size=row_count)
    return data.assign(g=data.t % 20_000, y=data.x + noise, count=1 + rng.poisson(2, row_count))


@pytest.mark.parametrize("oversized_call", OVERSIZED_CALLS.values(), ids=OVERSIZED_CALLS)
def test_oversized_call_error_states_limit(high_cardinality_data, oversized_call):
    with pytest.raises(fr.FormulaRegError, match=r"limit (is|of) [\d,]+"):
        oversized_call(high_cardinality_data)


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC1"])
def test_slopes_by_high_cardinality_factor_match_coefficient(high_cardinality_data, cov_type):
    fit = fr.ols("y ~ x + C(g)", high_cardinality_data, cov_type=cov_type)
    table = fit.slopes("x", by="g")
    assert_close(
        table[["slope", "se"]], np.tile([fit.params["x"], fit.bse["x"]], (20_000, 1)), 1e-6
    )
