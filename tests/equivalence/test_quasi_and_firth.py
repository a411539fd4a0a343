"""Equivalent forms of the quasi, Tweedie, log-binomial and Firth models give the same results."""

import numpy as np
import pytest
from operations import ModelVariant, compare_variants
from support import assert_close, make_glm_data, write_parquet_parts

import formulareg as fr

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::formulareg.FormulaRegWarning")]

FORMULA = "y ~ x + z + h"
FIRTH_OPTIONS = {"family": "binomial", "firth": True}
METHODS = [
    {"family": "quasipoisson"},
    {"family": "quasibinomial", "link": "probit"},
    {"family": "tweedie", "power": 1.6},
    {"family": "binomial", "link": "log"},
    FIRTH_OPTIONS,
]
RESAMPLING_OPERATIONS = {"bootstrap", "random_folds"}
for_each_method = pytest.mark.parametrize("options", METHODS, ids=str)
with_and_without_separation = pytest.mark.parametrize("is_separated", [False, True])


def make_data(options, is_separated=False):
    family = "binomial" if "binomial" in options["family"] else "negative_binomial"
    data = make_glm_data(family, row_count=200)
    y = data.y * ~(is_separated & (data.g == "g002"))
    return data.assign(y=y, fold=np.arange(len(data)) % 3, count=data.w.astype(int))


def build_variant(formula, data, new_data, **options):
    return ModelVariant(fr.glm(formula, data, **options), data, new_data[:25])


def assert_variants_agree(first, second, excluded=()):
    assert not compare_variants(first, second, excluded, 1e-4)
    limits = (variant.fit.conf_int(method="profile").loc[["x", "z"]] for variant in (first, second))
    assert_close(*limits, 1e-4, 1e-6)


@pytest.mark.parametrize("options", METHODS[:-1], ids=str)
@with_and_without_separation
def test_fixed_effects_equal_terms(options, is_separated):
    data = make_data(options, is_separated)
    # With |, RESET uses the regressors alone, and the outlier test counts no separated row.
    excluded = {"residual_tests"} | ({"test_outliers"} if is_separated else set())
    first = build_variant(f"{FORMULA} | g", data, data, bias_correction=False, **options)
    assert_variants_agree(first, build_variant(f"{FORMULA} + g", data, data, **options), excluded)


@for_each_method
@with_and_without_separation
def test_frequency_weights_equal_repeated_rows(options, is_separated):
    data, formula = make_data(options, is_separated), f"{FORMULA} + g"
    first = build_variant(formula, data, data.assign(count=1), freq_weights="count", **options)
    second = build_variant(formula, data.loc[data.index.repeat(data["count"])], data, **options)
    assert_variants_agree(first, second, RESAMPLING_OPERATIONS)


@for_each_method
def test_files_equal_frame(options, tmp_path):
    data = make_data(options)
    first = build_variant(FORMULA, write_parquet_parts(data, tmp_path), data, **options)
    assert_variants_agree(first, build_variant(FORMULA, data, data, **options))


@for_each_method
def test_loaded_exported_and_grouped_fits_equal_original(options, tmp_path):
    data = make_data(options)
    original = build_variant(FORMULA, data, data, **options)
    original.fit.save(tmp_path / "fit.json")
    assert not compare_variants(
        ModelVariant(fr.load(tmp_path / "fit.json"), data, data[:25]), original
    )
    if options.get("link") != "log":  # statsmodels has no boundary
        assert_close(original.fit.to_statsmodels().bse, original.fit.bse, 1e-5)
    grouped = fr.glm(FORMULA, data, by="g", **options)
    assert_close(
        grouped.params.loc["g001"], fr.glm(FORMULA, data[data.g == "g001"], **options).params, 1e-6
    )


def test_firth_counts_equal_expanded_rows():
    data = make_data(FIRTH_OPTIONS, is_separated=True)
    counts = data.groupby(["g", "h"], as_index=False).y.agg(["sum", "size"])
    fit = fr.glm("cbind(sum, size - sum) ~ g + h", counts, **FIRTH_OPTIONS)
    expected = fr.glm("y ~ g + h", data, **FIRTH_OPTIONS)
    assert_close(fit.coef_table(), expected.coef_table(), 1e-5)
    assert_close(fit.anova(), expected.anova(), 1e-6)


@pytest.mark.parametrize(("power", "family"), [(1, "quasipoisson"), (2, "gamma")])
def test_tweedie_of_integer_power_equals_named_family(power, family):
    data = make_data({"family": family}).assign(y=lambda data: data.y + 0.5)
    first = build_variant(FORMULA, data, data, family="tweedie", power=power)
    assert_variants_agree(first, build_variant(FORMULA, data, data, family=family))
