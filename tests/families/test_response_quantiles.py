"""The quantile functions from which mixed models simulate responses."""

import numpy as np
import pytest
from support import assert_close

from formulareg.families.binomial import Binomial
from formulareg.families.continuous import Gamma, Gaussian
from formulareg.families.counts import NegativeBinomial, Poisson


@pytest.mark.parametrize(
    "family, weight, variance",
    [
        (Gaussian(), 2, 0.5 / 2),
        (Gamma(), 1, 0.5 * 0.4**2),
        (Binomial(), 5, 0.4 * 0.6 / 5),
        (Poisson(), 3, 0.4 / 3),
        (NegativeBinomial(theta=2.0), 1, 0.4 + 0.4**2 / 2),
        (NegativeBinomial(theta=1e12), 1, 0.4),
    ],
)
def test_quantiles_have_the_mean_and_variance_of_the_family(family, weight, variance):
    probabilities = (np.arange(4000) + 0.5) / 4000
    ones = np.ones_like(probabilities)
    quantiles = family.compute_quantiles(probabilities, 0.4 * ones, weight * ones, 0.5)
    assert_close([quantiles.mean(), quantiles.var()], [0.4, variance], 1e-2)
