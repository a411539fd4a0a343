"""Dunnett's comparisons, against emmeans with mvtnorm, SciPy, closed forms and simulation."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, linalg, special, stats
from support import ROOT, assert_close, make_regression_data

import formulareg as fr
from formulareg.inference.hypothesis.dunnett import MaxAbsoluteT

CASES = json.loads((ROOT / "tests/reference/comparisons.json").read_text())["dunnett"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["formula"])
def test_dunnett_comparisons_match_emmeans(case):
    options = {"family": case["family"]} if case["family"] else {"cov_type": case["cov_type"]}
    fit = (fr.glm if case["family"] else fr.ols)(case["formula"], case["data"], **options)
    scale = "link" if case["family"] else None
    table = fit.pairs(case["of"], case["by"], adjust="dunnett", scale=scale)
    assert_close(table[["difference", "se"]].T, [case["difference"], case["se"]], 1e-6)
    assert_close(table["pvalue"], case["pvalue"], 1e-4, 1e-5)
    assert_close((table["upper"] - table["difference"]) / table["se"], case["critical_value"], 5e-5)


def test_unbalanced_one_way_comparisons_match_scipy():
    data = fr.read("datasets::chickwts")
    samples = {feed: rows.weight for feed, rows in data.groupby("feed")}
    control = samples.pop("soybean")
    expected = stats.dunnett(*samples.values(), control=control, rng=0)
    table = fr.ols('weight ~ C(feed, ref="soybean")', data).pairs("feed", adjust="dunnett")
    assert list(table.index) == [f"{feed} - soybean" for feed in samples]
    assert_close(table["t"], expected.statistic)
    assert_close(table["pvalue"], expected.pvalue, 0, 1e-3)
    assert_close(table[["lower", "upper"]].T, expected.confidence_interval(), 0, 0.2)


@pytest.mark.parametrize("term", ['relevel(h, "v")', 'C(h, Treatment("v"))', "C(h, base=2)"])
def test_declared_reference_is_the_control_even_if_at_lists_it_last(data, term):
    fit = fr.ols(f"y ~ {term} + x", data)
    assert list(fit.pairs("h", adjust="dunnett").index) == ["u - v", "w - v"]
    assert list(fit.pairs("h", at={"h": ["w", "v"]}, adjust="dunnett").index) == ["w - v"]


def test_non_estimable_comparison_is_not_part_of_its_family(data):
    data = data[(data.g != "g002") | (data.h != "u")]
    fit = fr.ols("y ~ g * h", data)
    with pytest.warns(fr.FormulaRegWarning, match="not estimable"):
        table = fit.pairs("g", by="h", adjust="dunnett").loc["u"]
    assert table.loc["g002 - g000"].isna().all()
    at = {"g": ["g000", "g001", "g003"], "h": "u"}
    assert_close(table.dropna(), fit.pairs("g", at=at, adjust="dunnett"))


def test_perfectly_correlated_comparisons_need_no_adjustment(data):
    fit = fr.ols("y ~ w + x", data)
    table = fit.pairs("w", at={"w": [1, 2, 3, 0]}, adjust="dunnett")
    assert_close(table["pvalue"], fit.pvalues["w"], 1e-8)


def test_result_is_deterministic_and_independent_of_the_order_of_levels():
    data = make_regression_data(level_count=8)
    renamed = data.assign(g=data.g.replace({"g001": "last"}))
    expected, actual = (
        fr.ols("y ~ g + x + h", rows, cluster="firm").pairs("g", adjust="dunnett")
        for rows in (data, renamed)
    )
    assert_close(np.roll(actual, 1, axis=0), expected, 1e-7)


@pytest.mark.parametrize(("t", "df"), [(2, 1), (3, 10), (50, 10), (1e4, 4), (25, 100), (30, 5000)])
def test_tail_of_uncorrelated_statistics_matches_direct_integration(t, df):
    def compute_integrand(log_sd):
        tail = 2 * special.ndtr(-t * np.exp(log_sd))
        log_density = stats.chi.logpdf(np.exp(log_sd), df, scale=df**-0.5) + log_sd
        return -np.expm1(20 * np.log1p(-tail)) * np.exp(log_density)

    log_sds = np.linspace(-30, 3, 200_001)
    expected = integrate.trapezoid(compute_integrand(log_sds), log_sds)
    assert_close(MaxAbsoluteT.from_correlation(np.eye(20)).compute_sf(t, df), expected, 1e-6)


@pytest.mark.parametrize("block_size", [3, 100])
def test_sampled_tail_matches_that_of_two_independent_blocks(block_size):
    """Each block has one factor and can be integrated directly, but the pair has two."""
    q, factor = np.array([1, 2, 3, 4, 6, 12.0]), np.linspace(-25, 25, 5001)[:, None]
    means, sd = np.sqrt(0.5) * factor, np.sqrt(0.5)
    tails = (special.ndtr((means - q) / sd) + special.ndtr((-means - q) / sd)).clip(max=1 - 1e-16)
    integrand = -np.expm1(block_size * np.log1p(-tails)) * stats.norm.pdf(factor)
    block_sf = integrate.trapezoid(integrand, factor, axis=0)
    block = (np.eye(block_size) + 1) / 2
    distribution = MaxAbsoluteT.from_correlation(linalg.block_diag(block, block))
    rtol = 1e-3 if block_size == 3 else 2e-2
    assert_close(distribution.compute_sf(q, np.inf), block_sf * (2 - block_sf), rtol)


@pytest.mark.parametrize("level_count", [6, 200])
def test_familywise_error_rate_is_alpha_in_an_unbalanced_analysis_of_covariance(level_count):
    rng, draw_count = np.random.default_rng(0), 40_000
    codes = np.repeat(np.arange(level_count), rng.integers(2, 6, level_count))
    x = rng.normal(size=len(codes)) + 8 * codes / level_count
    data = pd.DataFrame({"y": rng.normal(size=len(codes)), "g": codes, "x": x})
    table = fr.ols("y ~ C(g) + x", data).pairs("g", adjust="dunnett")
    critical_value = ((table["upper"] - table["difference"]) / table["se"]).iloc[0]
    # The critical value depends only on the design, so the null t statistics are simulated directly.
    design = np.c_[np.ones(len(codes)), np.eye(level_count)[codes, 1:], x]
    covariance = np.linalg.inv(design.T @ design)[1:-1, 1:-1]
    differences = rng.multivariate_normal(np.zeros(level_count - 1), covariance, draw_count)
    df = len(codes) - design.shape[1]
    max_t = np.abs(differences / np.sqrt(np.diag(covariance))).max(axis=1)
    max_t /= np.sqrt(rng.chisquare(df, draw_count) / df)
    assert_close(np.mean(max_t > critical_value), 0.05, 0, 0.004)
    assert_close(table["pvalue"], (max_t > table["t"].abs().to_numpy()[:, None]).mean(1), 0, 0.012)


def test_too_many_comparisons_within_by_report_their_number():
    fit = fr.ols("y ~ g + C(firm)", make_regression_data(1000, level_count=200))
    with pytest.raises(fr.DataError, match="19,900 comparisons of g at each of 25 levels of firm"):
        fit.pairs("g", by="firm")
    assert len(fit.pairs("g", by="firm", adjust="dunnett")) == 199 * 25
