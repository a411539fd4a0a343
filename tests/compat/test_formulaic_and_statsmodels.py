"""Design matrices match formulaic's, and `to_statsmodels()` matches a native statsmodels fit."""

import pickle
import subprocess
import sys

import formulaic
import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula
import statsmodels.formula.api as smf
from support import README_FORMULA, assert_close

import formulareg as fr


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ x * g + z:h",
        "y ~ 0 + g + x:h",
        "y ~ (x + z + h)**2 - x:z",
        "y ~ g / x",
        "y ~ C(g, contr.sum) * x",
        "y ~ C(g, contr.helmert) + C(h, contr.diff)",
        "y ~ C(w, contr.poly)",
        "y ~ poly(x, 3) + scale(z) + center(w)",
        "y ~ bs(x, df=5)",
        "y ~ 0 + cr(x, df=5)",
        "y ~ cc(x, df=4, constraints='center')",
    ],
)
def test_design_columns_match_formulaic(data, formula):
    expected = formulaic.model_matrix(formula, data).rhs.to_numpy(float)
    actual = fr.design_matrices(formula, data)[1].to_numpy()
    assert actual.shape == expected.shape
    # Column order may differ, so match each expected column to its nearest actual column.
    distances = np.abs(actual[:, :, None] - expected[:, None]).max(axis=0)
    assert_close(distances.min(axis=0), 0, atol=1e-9)


@pytest.mark.parametrize("text", ["y ~ x * g + np.log(w)", "y ~ 0 + g + {x * z}", "y ~ `x` + C(w)"])
def test_formulaic_formula_is_accepted(data, text):
    formula = formulaic.Formula(text)
    expected = sm.OLS(*formula.get_model_matrix(data)).fit()
    assert_close(fr.ols(formula, data).fittedvalues, expected.fittedvalues)
    assert fr.design_matrices(formula, data)[1].shape == expected.model.exog.shape
    assert len(fr.cross_validate(formula, data)) == 1


def test_formulaic_formula_is_not_executed_as_python(data, tmp_path):
    formula = formulaic.Formula(f"y ~ x + open({str(tmp_path / 'created')!r}, 'w')")
    with pytest.raises(fr.FormulaError):
        fr.ols(formula, data)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("engine", ["patsy", "formulaic"])
@pytest.mark.parametrize("formula", ["y ~ g + x + z", "y ~ g * x + h", "y ~ g * h"])
def test_export_supports_anova_and_pairwise_tests(data, formula, engine, monkeypatch):
    expected = smf.ols(formula, data).fit()
    expected_anova = sm.stats.anova_lm(expected, typ=2)
    expected_pairs = expected.t_test_pairwise("g").result_frame
    monkeypatch.setattr(statsmodels.formula.options, "formula_engine", engine)
    exported = fr.ols(formula, data).to_statsmodels()
    assert_close(sm.stats.anova_lm(exported, typ=2).loc[expected_anova.index], expected_anova, 1e-7)
    assert_close(exported.t_test_pairwise("g").result_frame, expected_pairs, 1e-7)


def test_ols_summary_does_not_import_formulaic_statsmodels_or_patsy():
    code = f"""
import sys
import formulareg as fr
str(fr.ols({README_FORMULA!r}, "marketing").summary())
print(sorted({{"formulaic", "statsmodels", "patsy", "pandas"}} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "['pandas']\n"


@pytest.mark.parametrize("engine", ["patsy", "formulaic"])
def test_export_has_formulaic_spec_under_either_engine(data, engine, monkeypatch):
    monkeypatch.setattr(statsmodels.formula.options, "formula_engine", engine)
    expected = smf.ols("y ~ g + x + np.log(w)", data).fit()
    exported = pickle.loads(pickle.dumps(fr.ols("y ~ g + x + log(w)", data).to_statsmodels()))
    spec = exported.model.data.model_spec
    assert isinstance(spec, formulaic.ModelSpec)
    assert_close(spec.get_model_matrix(data[:5]), expected.model.exog[:5])
    for new_data in (data[["w", "x", "g"]][:5], data[:5].to_dict("list"), data.iloc[0]):
        assert_close(
            exported.predict(new_data), expected.predict(data[:5])[: np.size(new_data["x"])]
        )
    assert_close(exported.predict(exported.model.data.orig_exog), expected.fittedvalues)
    assert_close(
        exported.get_prediction(data).summary_frame(), expected.get_prediction(data).summary_frame()
    )
    assert_close(
        exported.wald_test_terms(scalar=True).table, expected.wald_test_terms(scalar=True).table
    )
    for anova_type in (1, 3):
        assert_close(
            sm.stats.anova_lm(exported, typ=anova_type),
            sm.stats.anova_lm(expected, typ=anova_type),
            1e-7,
        )
    assert "log(w)" in str(exported.summary())


def test_glm_export_preserves_offset_trials_and_robust_covariance(data):
    data = data.assign(s=np.arange(len(data)) % 4, f=np.arange(len(data)) % 3 + 1)
    expected = smf.glm("s + f ~ x", data, offset=data.z, family=sm.families.Binomial()).fit()
    fit = fr.glm("cbind(s, f) ~ x + offset(z)", data, family="binomial")
    exported = fit.to_statsmodels()
    assert_close([exported.aic, exported.deviance], [expected.aic, expected.deviance], 1e-6)
    assert_close(exported.model.fit().llf, expected.llf, 1e-6)
    assert_close(exported.predict(data), expected.predict(data, offset=data.z), 1e-6)
    expected_frame = expected.get_prediction(data, offset=data.z).summary_frame()
    assert_close(exported.get_prediction(data).summary_frame(), expected_frame, 1e-5)
    assert "Binomial" in str(exported.summary())
    hc0_bse = smf.poisson("s ~ x", data).fit(cov_type="HC0", disp=False).bse
    exported = fr.glm("s ~ x", data, family="poisson", cov_type="HC1").to_statsmodels()
    assert_close(exported.bse, hc0_bse * np.sqrt(len(data) / (len(data) - 2)), 1e-5)


def test_export_of_group_without_reference_level_raises(data):
    grouped_data = data.assign(k=np.arange(len(data)) % 2).query("k == 1 or h != 'u'")
    fit = fr.ols("y ~ x + h", grouped_data, by="k")
    with pytest.raises(fr.NotAvailableError, match="lacks a reference level"):
        fit[0].to_statsmodels()
    assert_close(
        fit[1].to_statsmodels().params,
        smf.ols("y ~ x + h", grouped_data[grouped_data.k == 1]).fit().params[fit[1].params.index],
    )
