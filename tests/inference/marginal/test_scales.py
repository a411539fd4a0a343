"""The scales of marginal means, comparisons and effects, against emmeans and equivalent models."""

import json

import numpy as np
import pytest
from scipy import stats
from support import ROOT, assert_close, make_glm_data

import formulareg as fr

CASES = json.loads((ROOT / "tests/reference/comparisons.json").read_text())["scales"]
WARPBREAKS = "datasets::warpbreaks"


def _fit_case(case):
    # R orders the levels of tension as L, M, H.
    formula = case["formula"].replace("tension", 'factor(tension, levels=["L", "M", "H"])')
    if case["family"] is None:
        return fr.ols(formula, case["data"])
    return fr.glm(formula, case["data"], family=case["family"])


def _get_notes(table):
    return " ".join(table.attrs.get("notes", []))


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['formula']}, {case['scale']}")
def test_means_and_pairs_on_each_scale_match_emmeans(case):
    fit = _fit_case(case)
    assert_close(fit.means(case["of"], scale=case["scale"]), case["means"], 1e-6)
    if case["formula"].startswith(("log1p", "log(breaks +", "sqrt")):
        # emmeans leaves these differences on the transformed scale.
        with pytest.raises(fr.SettingError, match="neither a difference nor a ratio of breaks"):
            fit.pairs(case["of"], scale="original")
        pairs = fit.pairs(case["of"])
    else:
        pairs = fit.pairs(case["of"], scale=case["scale"])
    assert_close(
        pairs.iloc[:, :2].join(pairs[["lower", "upper", "pvalue"]]), case["pairs"], 1e-5, 1e-12
    )


@pytest.mark.parametrize("response", ["log(breaks)", "log(breaks, 3)", "log(breaks, 0.5)"])
def test_log_response_gives_geometric_means_and_their_ratios_in_any_base(response):
    data = fr.read(WARPBREAKS)
    fit = fr.ols(f"{response} ~ wool", data)
    means, pairs = fit.means("wool", scale="original"), fit.pairs("wool", scale="original")
    samples = [data.breaks[data.wool == level] for level in "AB"]
    assert_close(means["mean"], list(map(stats.gmean, samples)))
    assert (means["lower"] < means["upper"]).all() and (means["se"] > 0).all()
    interval = stats.ttest_ind(*np.log(samples[::-1])).confidence_interval()
    assert_close(pairs.loc["B / A", ["lower", "upper"]], np.exp(interval))
    assert_close(pairs["ratio"], means["mean"]["B"] / means["mean"]["A"])
    assert "geometric means" in _get_notes(means) and "geometric means" in _get_notes(pairs)


def test_back_transformed_medians_are_not_called_geometric_means():
    data = fr.read(WARPBREAKS)
    fit = fr.fit("log(breaks) ~ wool", data, "lad")
    means = fit.means("wool", scale="original")
    assert_close(means["mean"], data.groupby("wool").breaks.median())
    assert "geometric" not in _get_notes(means) + _get_notes(fit.pairs("wool", scale="original"))


def test_original_scale_inverts_both_the_link_and_the_response_transform():
    data = fr.read(WARPBREAKS)
    fit = fr.glm("sqrt(breaks) ~ wool", data, family="gamma")
    expected = np.sqrt(data.breaks).groupby(data.wool).mean() ** 2
    assert_close(fit.means("wool", scale="original")["mean"], expected, 1e-7)


def test_original_scale_works_with_fixed_effects_and_without_a_covariance():
    expected = fr.ols("log(breaks) ~ wool + tension", WARPBREAKS).means("wool", scale="original")
    absorbed_fit = fr.ols("log(breaks) ~ wool | tension", WARPBREAKS)
    assert_close(absorbed_fit.means("wool", scale="original"), expected)
    ridge_fit = fr.ridge("log(breaks) ~ wool + tension", WARPBREAKS, alpha=1e-12)
    assert_close(ridge_fit.means("wool", scale="original"), expected[["mean"]], 1e-7)


@pytest.mark.parametrize(
    ("response", "scale", "message"),
    [
        ("breaks", "link", "requires a generalized linear model"),
        ("breaks", "response", "'response'"),
        ("I(1 / breaks)", "original", "1 / breaks"),
    ],
)
def test_undefined_scale_raises_with_the_reason(response, scale, message):
    fit = fr.ols(f"{response} ~ wool", WARPBREAKS)
    for method in (fit.means, fit.pairs):
        with pytest.raises(fr.SettingError, match=message):
            method("wool", scale=scale)


def test_tables_name_their_scale_unless_the_model_has_only_one():
    data = make_glm_data("binomial").assign(size=lambda frame: frame.x + 1)
    logistic_fit = fr.glm("y ~ z + h", data, family="binomial")
    assert "the probability scale" in _get_notes(logistic_fit.slopes())
    assert "the probability scale" in _get_notes(logistic_fit.means("h"))
    log_fit, plain_fit = fr.ols("log(size) ~ z + h", data), fr.ols("size ~ z + h", data)
    for method in ("slopes", "means", "pairs"):
        assert "on the log-odds" in _get_notes(getattr(logistic_fit, method)("h", scale="link"))
        assert "the scale of log(size)" in _get_notes(getattr(log_fit, method)("h"))
        assert "scale" not in _get_notes(getattr(plain_fit, method)("h"))
