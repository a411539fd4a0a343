"""`i()` and `adstock` give the same results as the factors and the columns that they represent."""

import numpy as np
import pytest
from operations import ModelVariant, compare_variants
from scipy import signal
from support import make_glm_data

import formulareg as fr

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::formulareg.FormulaRegWarning")]

METHODS = [
    {"solver": "ols"},
    {"solver": "ols", "cluster": "g"},
    {"solver": "glm", "family": "poisson"},
    {"solver": "lasso", "alpha": 0.02},
    {"solver": "huber"},
]


def build_variant(formula, data, options):
    return ModelVariant(fr.fit(formula, data, **options), data, data[:25])


def make_data():
    data = make_glm_data("poisson", level_count=20)
    return data.assign(t=np.arange(len(data)), fold=np.arange(len(data)) % 3)


@pytest.mark.parametrize("options", METHODS, ids=str)
@pytest.mark.parametrize("suffix", ["", " | g"])
def test_indicators_equal_factor_coding(options, suffix):
    if suffix and options["solver"] not in ("ols", "glm"):
        pytest.skip("the solver has no fixed effects")
    data = make_data().assign(k=lambda data: data.t % 4)
    first = build_variant(f"y ~ x + h + i(k, ref=2) + i(k, z){suffix}", data, options)
    second = build_variant(f"y ~ x + h + C(k, ref=2) + z:C(k, ref=2){suffix}", data, options)
    # Only the second form has labels that start with z, which these operations select.
    excluded = {"params", "bse", "anova", "bootstrap", "dfbetas"}
    # The collinearity check counts the columns of i() as numeric.
    excluded |= {"diagnose", "residual_tests"}
    assert not compare_variants(first, second, excluded)


@pytest.mark.parametrize("options", METHODS, ids=str)
def test_adstock_equals_a_filtered_column(options):
    data, options = make_data(), options | {"time": "t"}
    data["d"] = signal.lfilter([1], [1, -0.6], data.z)
    data = data.sample(frac=1, random_state=0)
    first = build_variant("y ~ x + h + adstock(z, 0.6)", data, options)
    assert not compare_variants(first, build_variant("y ~ x + h + d", data, options))
