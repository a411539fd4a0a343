"""Robust errors of estimates that involve fixed effects equal those with dummy variables."""

import numpy as np
import pandas as pd
import pytest
from support import assert_close

import formulareg as fr


@pytest.mark.parametrize(
    "options", [{"cov_type": "HAC"}, {"cov_type": "HC0"}, {"cov_type": "HC3"}], ids=str
)
@pytest.mark.parametrize(("singleton_response", "is_finite"), [(1e-5, True), (1.0, False)])
def test_slope_error_is_nan_only_if_a_singleton_contributes_variance(
    options, singleton_response, is_finite
):
    # Under the log link, a row's weight in the average slope is proportional to its mean.
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=120), "g": rng.choice(list("abcd"), 120)})
    data["y"] = rng.gamma(5, np.exp(0.3 * data["x"]) / 5)
    data.loc[60, ["g", "y"]] = "singleton", singleton_response
    absorbed, dummies = (
        fr.glm(formula, data, family="gamma", link="log", **options).slopes("x")["se"]
        for formula in ("y ~ x | g", "y ~ x + g")
    )
    assert np.isfinite(dummies.item()) == is_finite
    assert_close(absorbed, dummies, rtol=1e-6)
