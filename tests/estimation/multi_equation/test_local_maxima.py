"""Small samples whose zero-inflated likelihood has several maxima."""

import numpy as np
import pandas as pd
import pytest

import formulareg as fr


def make_zero_inflated_data(seed):
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(2, 25)).round(1)
    counts = rng.poisson(np.exp(rng.uniform(0, 1.2) + 0.5 * x))
    is_sampled = rng.random(25) > 1 / (1 + np.exp(0.8 - 0.7 * z))
    return pd.DataFrame({"y": counts * is_sampled, "x": x, "z": z})


# The log-likelihoods are those of R's pscl::zeroinfl(y ~ x + z | x + z).
@pytest.mark.parametrize("seed, pscl_llf", [(271, -25.94), (309, -25.46), (280, -26.64)])
def test_zero_inflated_likelihood_is_at_least_that_of_pscl(seed, pscl_llf):
    data = make_zero_inflated_data(seed)
    fit = fr.glm("y ~ x + z", data, family="poisson", zero_inflation="x + z")
    assert fit.llf > pscl_llf - 0.01
