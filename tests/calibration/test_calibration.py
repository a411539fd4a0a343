"""Tests at the 5% level reject about 5% of true nulls, and 95% intervals cover about 95%.

The oracle is the true model of each simulation. This subset, with few replications, detects only
large errors; run `simulations.py` for all scenarios.
"""

import pytest
from glmm_simulations import GLMM_FAMILIES, simulate_glmm_scenario
from mixed_simulations import MIXED_SCENARIOS, simulate_mixed_scenario
from scipy import stats
from simulations import COVARIANCES, FAMILIES, SCENARIOS, UNIT_EFFECT_SUFFIXES, simulate_scenario

pytestmark = pytest.mark.slow

REPLICATION_COUNT = 80
MAX_TRUE_RATE = 0.07  # asymptotic tests are a little liberal on 600 rows


def is_in_short_form(scenario):
    """Return whether `scenario` runs in the test suite.

    The subset has the special cases, and each family, covariance type and form of unit effects at
    least once.
    """
    if scenario.solver not in ("ols", "glm") or scenario.feature:
        return scenario.solver != "gam" or scenario.family in ("gaussian", "binomial")
    family_index = FAMILIES.index(scenario.family)
    covariance_index = list(COVARIANCES).index(scenario.covariance)
    if covariance_index == 0:
        return scenario.unit_effects == "absorbed"
    return (
        family_index == covariance_index % 5
        and list(UNIT_EFFECT_SUFFIXES).index(scenario.unit_effects) == covariance_index % 3
    )


@pytest.mark.parametrize("scenario", list(filter(is_in_short_form, SCENARIOS)), ids=str)
def test_error_rates_are_near_five_percent(scenario):
    rates = simulate_scenario(scenario, REPLICATION_COUNT)
    max_rate = stats.binom.ppf(0.9995, REPLICATION_COUNT, MAX_TRUE_RATE) / REPLICATION_COUNT
    assert len(rates) >= 2
    assert rates.max() <= max_rate, rates
    assert rates.mean() > 0.005, rates


@pytest.mark.parametrize("scenario", MIXED_SCENARIOS)
def test_mixed_error_rates_are_near_five_percent_with_few_clusters(scenario):
    # With fewer replications, the rate of 12% that z tests have here would pass.
    replication_count = 400
    rates = simulate_mixed_scenario(scenario, replication_count)
    # This interval omits the effect of the estimated variances on the shrinkage, so with few
    # clusters it misses 6% to 9% of the time.
    assert 0.005 < rates.pop("known group mean") < 0.13
    assert rates.max() <= stats.binom.ppf(0.9995, replication_count, 0.06) / replication_count, (
        rates
    )
    assert rates.min() > 0.005, rates


@pytest.mark.parametrize("family", GLMM_FAMILIES)
def test_generalized_mixed_error_rates_are_near_five_percent(family):
    replication_count = 300
    rates = simulate_glmm_scenario(family, replication_count)
    assert rates.max() <= stats.binom.ppf(0.9995, replication_count, 0.06) / replication_count, (
        rates
    )
    assert rates.min() > 0.005, rates
