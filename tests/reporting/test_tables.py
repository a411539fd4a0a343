"""Comparison tables, summaries and number formatting, against expected text and statsmodels."""

import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close

import formulareg as fr


@pytest.fixture(scope="module")
def panel_fits():
    right_hand_sides = ["beertax", "beertax + state", "beertax * unemp + state + factor(year)"]
    return [
        fr.ols(f"I(1e4 * fatal / pop) ~ {rhs}", "AER::Fatalities", cluster="state")
        for rhs in right_hand_sides
    ]


def extract_table_rows(report):
    """Return the formatted cells of the first table in `report`, by row label."""
    table = report.sections[0]
    return {row[0]: row[1:] for row in table.format_rows()}


def test_comparison_of_three_panel_models_has_at_most_thirty_lines(panel_fits):
    report = fr.compare(panel_fits, stars=True)
    assert len(str(report).splitlines()) <= 30
    assert extract_table_rows(report)["state"] == ["No", "Yes", "Yes"]
    assert extract_table_rows(report)["year"] == ["No", "No", "Yes"]
    assert "state[T.az]" in extract_table_rows(fr.compare(panel_fits, drop=[]))


def test_compare_applies_keep_drop_and_labels(panel_fits):
    labels = {"beertax": "Beer tax", "year": "Year effects"}
    rows_after_keep = extract_table_rows(
        fr.compare(panel_fits, keep=["unemp:beertax", "beertax"], labels=labels)
    )
    assert list(filter(None, rows_after_keep))[:4] == [
        "Beer tax:unemp",
        "Beer tax",
        "state",
        "Year effects",
    ]
    rows_after_drop = extract_table_rows(fr.compare(panel_fits, drop=["state", "Intercept"]))
    assert "factor(year)[T.1988]" in rows_after_drop
    assert not {"Intercept", "year"} & set(rows_after_drop)
    for option in ({"keep": "beer_tax"}, {"labels": {"beer_tax": "Tax"}}):
        with pytest.raises(fr.SettingError, match="Did you mean 'beertax'"):
            fr.compare(panel_fits, **option)


def test_significance_stars_match_pvalues(data):
    expected = smf.ols("y ~ x + g + h", data).fit()
    rows = extract_table_rows(fr.compare(fr.ols("y ~ x + g + h", data), stars=[0.5, 0.01]))
    for label, pvalue in expected.pvalues.items():
        assert rows[label][0].count("*") == int(pvalue < 0.5) + int(pvalue < 0.01)


@given(
    st.lists(st.floats(1e-7, 1e10).map(lambda x: x * (-1) ** int(x * 7)), min_size=2, max_size=6)
)
def test_column_is_decimal_aligned_with_four_significant_digits(values):
    lines = str(fr.table(pd.Series(values, list("abcdef")[: len(values)]))).splitlines()[2:]
    assert len({re.match(r"\w +-?\d+", line).end() for line in lines}) == 1
    assert_close([float(line[1:]) for line in lines], values, 5.1e-4)
    assert not any("e" in line[1:] for line in lines)


def test_printed_tables_have_no_excess_exponents_or_digits():
    fit = fr.ols("price ~ area + Street + Year.Built", "openintro::ames")
    tables = [
        fr.describe("openintro::ames"),
        fit.test("Street"),
        fit.anova(),
        fit.score("openintro::ames"),
    ]
    for text in map(str, [*tables, fit.means("Street"), fit.summary()]):
        assert not re.search(r"\d{6}\.\d{4}|\d\.\d{6}e", text)


def test_long_formulas_remain_distinguishable_in_scores(data):
    prefix = "y ~ poly(x, 3) + poly(z, 3) + g + x:g + z:g + w + I(w^2) + sqrt(x) + abs(z) + "
    scores = fr.cross_validate([prefix + "firm", prefix + "h"], data)
    assert re.search(r"(?s)firm.*\+ h\b", str(scores))
    assert [label.get_text() for label in scores.plot().axes[0].get_xticklabels()] == ["firm", "h"]


def test_summary_omits_irrelevant_and_undefined_statistics(data):
    assert "VIF" not in str(fr.ols("y ~ x", data).summary())
    assert str(fr.lasso("y ~ x + z + g + h", data, alpha=0.8).summary()).count("zeroed") == 1
    for formula, rows, reason in [
        ("y ~ 1", data, "no term to test"),
        ("y ~ x", data[:5], "needs 8 rows"),
        ("y ~ x", data[:2], "as many coefficients as rows"),
        ("y ~ x", data.assign(y=1), "response is constant"),
        ("y ~ x", data.assign(y=data.x), "exact"),
    ]:
        text = " ".join(str(fr.ols(formula, rows).summary()).split())
        assert reason in text
        assert not re.search(r"\b(nan|inf)\b", text)


def test_a_quantile_fit_has_a_pseudo_r_squared(data):
    fit = fr.fit("y ~ x + z", data, "lad", quantile=0.8)
    expected = smf.quantreg("y ~ x + z", data).fit(0.8)
    assert_close(fit.prsquared, expected.prsquared, 1e-4)
    assert str(fit.summary()).startswith("Quantile Regression")
    assert f"{np.round(expected.prsquared, 3)}"[:4] in str(fit.summary())


def test_report_includes_marginal_effects_and_importance(data, tmp_path):
    fr.ols("y ~ x + h", data).report(tmp_path / "report.html")
    assert re.search(
        "(?s)marginal effects.*per unit.*v - u.*Importance", (tmp_path / "report.html").read_text()
    )


@pytest.mark.parametrize("solver", ["huber", "lad"])
def test_compare_shows_standard_errors_of_robust_fit(solver, data):
    fit = fr.fit("y ~ x", data, solver)
    printed_standard_errors = re.findall(r"\(([\d.]+)\)", str(fr.compare({"robust": fit})))
    np.testing.assert_allclose(np.array(printed_standard_errors, float), fit.bse, 1e-2)
