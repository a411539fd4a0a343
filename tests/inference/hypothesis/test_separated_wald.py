"""Wald tests of a generalized linear model in which one cell of an interaction is separated."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from support import assert_close

import formulareg as fr

pytestmark = pytest.mark.filterwarnings("ignore::formulareg.FormulaRegWarning")


@pytest.mark.parametrize("coding", ["g", "C(g, Helmert)", "C(g, ref='c')"])
def test_margins_of_a_separated_cell_have_no_wald_test_in_any_coding(coding):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": [*"abc"] * 60, "h": [*"uv"] * 90, "x": rng.normal(size=180)})
    is_separated = (data.g == "c") & (data.h == "v")
    data["y"] = (data.x + rng.logistic(size=180) > 0) * ~is_separated * 1
    fit = fr.glm(f"y ~ x + {coding} * h", data, family="binomial", cov_type="HC0")
    expected = sm.formula.logit("y ~ x + C(g + h)", data[~is_separated]).fit(cov_type="HC0", disp=0)
    assert_close(fit.anova(2).chi2, [expected.tvalues["x"] ** 2, *[np.nan] * 3], 1e-5)
    with pytest.raises(fr.NotAvailableError, match="an interaction that contains it"):
        fit.test("h")
