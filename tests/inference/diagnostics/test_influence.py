"""The outlier test and DFBETAS, against R's car package and leave-one-out refits."""

import numpy as np
import pytest
from support import assert_close

import formulareg as fr


def test_outlier_test_and_dfbetas_match_r_on_duncan():
    fit = fr.ols("prestige ~ income + education", "carData::Duncan")
    table = fit.test_outliers()
    assert (len(table), table.index[0]) == (45, "minister")
    assert table["studentized"].abs().is_monotonic_decreasing
    # car::outlierTest and dfbetas in R 4.5.
    assert_close(table.iloc[0], [3.13451858389918, 0.142974078067407 / 45, 0.142974078067407])
    assert table["pvalue_bonferroni"].iloc[-1] == 1
    expected_dfbetas = [-0.0225343991720784, 0.000666206525914457, 0.035943865120886]
    assert_close(fit.dfbetas.loc["accountant"], expected_dfbetas)
    assert list(fit.dfbetas) == list(fit.params.index)


def test_poisson_outlier_test_and_dfbetas_match_r():
    fit = fr.glm("breaks ~ wool + tension", "datasets::warpbreaks", family="poisson")
    # car::outlierTest and dfbetas in R 4.5, with the levels of tension in alphabetical order.
    assert_close(
        fit.test_outliers().iloc[0], [4.490910589e00, 7.091931970e-06, 3.829643264e-04], 1e-5
    )
    assert_close(
        fit.dfbetas.iloc[0, :3],
        [-7.757790551e-02, 1.866539803e-01, -1.925494931e-01],
        1e-5,
    )


@pytest.mark.parametrize(
    "formula",
    ["y ~ x + z + g", "y ~ 0 + x + z", "y ~ x + I(2 * x) + z", "y ~ x + z | g", "y ~ x + C(unit)"],
)
def test_dfbetas_match_leave_one_out_refits(data, formula):
    data = data.assign(weight=1 + data.index % 3, unit=data.index % 40)
    fit = fr.ols(formula, data, weights="weight")
    for label in (0, 7, 41):
        refit = fr.ols(formula, data.drop(label), weights="weight")
        scales = fit.bse * np.sqrt(refit.scale / fit.scale)
        assert_close(fit.dfbetas.loc[label], (fit.params - refit.params) / scales, 1e-7)


def test_outlier_test_is_the_t_test_of_an_indicator(data):
    row = fr.ols("y ~ x | g", data).test_outliers().iloc[0]
    indicator_fit = fr.ols("y ~ x + g + shift", data.assign(shift=1 * (data.index == row.name)))
    assert_close(row[:2], [indicator_fit.tvalues["shift"], indicator_fit.pvalues["shift"]])


def test_row_with_leverage_one_is_last_and_not_counted(data):
    data.loc[5, "g"] = "alone"
    table = fr.ols("y ~ x + g", data).test_outliers()
    assert table.index[-1] == 5
    assert table.iloc[-1].isna().all()
    expected = fr.ols("y ~ x + g", data.drop(5)).test_outliers()
    assert_close(table.iloc[:-1], expected)


@pytest.mark.slow
def test_bonferroni_test_has_its_nominal_size():
    rng = np.random.default_rng(0)
    smallest_pvalues = [
        fr.ols("y ~ x", {"x": x, "y": x + noise}).test_outliers()["pvalue_bonferroni"].iloc[0]
        for x, noise in rng.normal(size=(600, 2, 25))
    ]
    assert 0.025 < np.mean(np.array(smallest_pvalues) < 0.05) < 0.08
