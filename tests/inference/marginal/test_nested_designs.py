"""Marginal means and effects in nested and crossed designs, against R and statsmodels."""

import numpy as np
import pytest
import statsmodels.formula.api as smf
from support import assert_close, write_parquet_parts

import formulareg as fr


@pytest.fixture(scope="module")
def npk_data():
    """Return unbalanced npk data with two plots at site a and four at site b.

    `plot` is unique across sites, whereas `rep` numbers the plots within each site.
    """
    data = fr.read("datasets::npk").drop([0, 9])
    return data.assign(
        site=np.where(data.block <= 2, "a", "b"),
        plot="B" + data.block.astype(str),
        rep="r" + np.where(data.block <= 2, data.block, data.block - 2).astype(str).astype(object),
    )


@pytest.fixture(scope="module")
def tooth_growth_fit():
    return fr.ols("len ~ supp * factor(dose)", "datasets::ToothGrowth")


@pytest.mark.parametrize(
    ("rhs", "variable", "expected_means", "expected_se"),  # from emmeans
    [
        ("site / plot + N", "site", [55.96041667, 55.12395833], [1.584705317, 1.077587242]),
        ("site / rep + N", "site", [55.96041667, 55.12395833], [1.584705317, 1.077587242]),
        ("plot + site + N", "N", [52.3546875, 58.7296875], [1.333901826, 1.282946296]),
        ("site * N + plot", "N", [52.185, 58.80681818], [1.467904171, 1.343208977]),
        ("site + plot + N", "plot", [54.47083333, 57.45], [2.403786919, 2.06566508]),
    ],
)
def test_nested_factor_is_averaged_within_parent_factor(
    npk_data, tmp_path, rhs, variable, expected_means, expected_se
):
    for source in (npk_data, write_parquet_parts(npk_data, tmp_path)):
        table = fr.ols(f"yield ~ {rhs}", source).means(variable)
        assert_close(table[["mean", "se"]][:2].T, [expected_means, expected_se], 1e-8)
        assert any("is nested in site" in note for note in table.attrs["notes"])


@pytest.mark.parametrize("factors", [["supp", "dose"], "supp:dose", "supp:factor(dose)"])
def test_pairwise_cell_contrasts_match_tukey_hsd(tooth_growth_fit, factors):
    table = tooth_growth_fit.pairs(factors)[["difference", "lower", "upper", "pvalue"]]
    assert len(table) == 15
    assert_close(
        table.loc["OJ:1 - OJ:0.5"], [9.47, 4.671876233, 14.26812377, 4.612303553e-06], 1e-5
    )
    assert_close(table.loc["VC:2 - VC:1"], [9.37, 4.571876233, 14.16812377, 5.774012985e-06], 1e-5)
    assert_close(
        tooth_growth_fit.means(factors)["mean"],
        tooth_growth_fit.data.frame().groupby(["supp", "dose"]).len.mean(),
    )


def test_means_averaged_over_interaction_have_a_note(tooth_growth_fit):
    assert "average over the interaction supp:factor(dose)" in repr(tooth_growth_fit.means("supp"))
    assert "hides" not in repr(tooth_growth_fit.means("supp", by="dose"))


def test_interaction_plot_has_one_line_per_level(tooth_growth_fit):
    ax = tooth_growth_fit.plot("interaction").axes[0]
    lines = [line.get_ydata() for line in ax.lines if line.get_linestyle() == "-"]
    assert_close(
        lines, tooth_growth_fit.data.frame().groupby(["supp", "dose"]).len.mean().unstack()
    )


def test_all_slopes_match_statsmodels_marginal_effects():
    data = fr.read("ISLR::Default")[:2000]
    reference_model = smf.logit("I(1 * (default == 'Yes')) ~ student + balance + income", data)
    expected = reference_model.fit(disp=0).get_margeff(dummy=True)
    fit = fr.glm("default ~ student + balance + income", data, family="binomial")
    table = fit.slopes()
    assert list(table.index) == ["student: Yes - No", "balance", "income"]
    assert_close(table[["slope", "se"]].T, [expected.margeff, expected.margeff_se], 1e-5)
    assert fit.slopes(by="student").index.names == ["variable", "student"]


def test_all_slopes_support_by_and_fixed_effects(data):
    params = smf.ols("y ~ x * g + h", data).fit().params
    table = fr.ols("y ~ x * g + h", data).slopes(by="g")
    assert_close(table.loc["x", "slope"], params["x"] + np.r_[0, params.filter(like="x:g")])
    assert list(fr.ols("y ~ x + z | g", data).slopes().index) == ["x", "z"]


def test_interaction_plot_treats_binary_column_as_factor():
    data = fr.read("datasets::npk")
    ax = fr.ols("yield ~ factor(block) + N * P * K", data).plot("interaction").axes[0]
    lines = [line.get_ydata() for line in ax.lines if line.get_linestyle() == "-"]
    assert_close(lines, data.groupby(["P", "N"])["yield"].mean().unstack())
