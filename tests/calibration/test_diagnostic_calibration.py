"""Error rates of Dunnett's test, the outlier test, the Box-Cox interval and the Q-Q envelope.

The oracle is the simulated model. Tests and intervals use the 20% level, at which a few hundred
replications detect a rate that is too low as well as one that is too high.
"""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import formulareg as fr

pytestmark = pytest.mark.slow

ALPHA, REPLICATION_COUNT = 0.2, 200


def draw_normal(rng, eta):
    return eta + rng.normal(size=len(eta))


def draw_poisson(rng, eta):
    return rng.poisson(np.exp(3 + eta))


def make_predictors(rng, row_count):
    """Return a skewed `x`, an unbalanced factor `h` of five levels, and six groups `g`."""
    indices = np.arange(row_count)
    h = np.array(list("aabbbcddddee"))[indices % 12]
    return pd.DataFrame(
        {"x": rng.exponential(size=row_count), "h": h, "g": indices * 6 // row_count}
    )


def assert_error_rate(errors, expected_rate=ALPHA):
    min_count, max_count = stats.binom.interval(0.998, len(errors), expected_rate)
    assert min_count <= np.sum(errors) <= max_count, np.mean(errors)


@pytest.mark.parametrize(
    ("formula", "draw_response", "options"),
    [
        ("y ~ h", draw_normal, {}),
        ("y ~ h", draw_poisson, {"solver": "glm", "family": "poisson"}),
        ("y ~ h + (1 | g)", draw_normal, {"solver": "mixed"}),
    ],
    ids=["ols", "poisson", "mixed"],
)
@pytest.mark.filterwarnings("ignore::formulareg.FormulaRegWarning")
def test_dunnett_controls_the_familywise_error_rate(formula, draw_response, options):
    rng, errors = np.random.default_rng(0), []
    data = make_predictors(rng, 72)
    for _ in range(REPLICATION_COUNT):
        eta = ("g" in formula) * rng.normal(size=6)[data.g]
        fit = fr.fit(formula, data.assign(y=draw_response(rng, eta)), **options)
        table = fit.pairs("h", adjust="dunnett", alpha=ALPHA)
        null_value = int("ratio" in table)
        is_covered = (table["lower"] < null_value) & (table["upper"] > null_value)
        assert list(is_covered) == list(table["pvalue"] > ALPHA)
        errors.append(not is_covered.all())
    assert_error_rate(errors)


@pytest.mark.parametrize(
    ("formula", "draw_response", "options"),
    [
        ("y ~ x + h", draw_normal, {}),
        ("y ~ x | g", draw_normal, {}),
        ("y ~ x + h", draw_poisson, {"solver": "glm", "family": "poisson"}),
    ],
    ids=["ols", "absorbed", "poisson"],
)
def test_outlier_test_controls_the_familywise_error_rate(formula, draw_response, options):
    rng, errors, row_count = np.random.default_rng(0), [], 24
    data = make_predictors(rng, row_count)
    for _ in range(REPLICATION_COUNT):
        fit = fr.fit(formula, data.assign(y=draw_response(rng, data.x / 2)), **options)
        errors.append(fit.test_outliers()["pvalue_bonferroni"].iloc[0] < ALPHA)
    # The rate is between that of independent tests, 18%, and Bonferroni's bound of 20%.
    assert_error_rate(errors, 0.19)


@pytest.mark.parametrize(("power", "suffix"), [(0, ""), (0.5, ""), (1, " | g")])
def test_boxcox_interval_has_nominal_coverage(power, suffix):
    rng, errors = np.random.default_rng(0), []
    data = make_predictors(rng, 150)
    for _ in range(REPLICATION_COUNT):
        y = special.inv_boxcox(2 + draw_normal(rng, 3 * data.x) / 3, power)
        estimate = fr.ols(f"y ~ x{suffix}", data.assign(y=y)).estimate_boxcox(alpha=ALPHA)
        errors.append(not estimate["lower"] < power < estimate["upper"])
    assert_error_rate(errors)


@pytest.mark.parametrize(
    ("row_count", "draw_response", "options"),
    [
        (36, draw_normal, {}),
        (36, draw_poisson, {"solver": "glm", "family": "poisson"}),
        # The envelope is a first-order approximation. With 36 rows it misses 10% in the center.
        (120, lambda rng, eta: rng.exponential(np.exp(eta)), {"solver": "glm", "family": "gamma"}),
    ],
    ids=["ols", "poisson", "gamma"],
)
def test_qq_envelope_covers_95_percent_in_each_tail_and_the_center(
    row_count, draw_response, options
):
    rng, misses = np.random.default_rng(0), []
    data = make_predictors(rng, row_count)
    for _ in range(REPLICATION_COUNT):
        fit = fr.fit("y ~ x + h", data.assign(y=draw_response(rng, data.x / 2)), **options)
        points, envelope, _ = fit.charts()["qq"]().layers
        misses.append((points.y < envelope.band[0]) | (points.y > envelope.band[1]))
    rates = np.mean(misses, axis=0).reshape(3, -1).mean(axis=1)
    # The envelope of a very skewed gamma response is conservative, and misses 2% to 4%.
    min_rate = 0.02 if options.get("family") == "gamma" else 0.025
    assert min_rate < rates.min() <= rates.max() < 0.075, rates
