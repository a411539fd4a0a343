"""`i()`, the event-study plot and the test of pre-trends, against fixest and explicit columns."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from support import assert_close, write_parquet_parts

import formulareg as fr

YEARS = range(2000, 2006)
FORMULA = "y ~ i(year, treat, ref=2003) + x | unit + year"


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    data = pd.MultiIndex.from_product([range(24), YEARS], names=["unit", "year"]).to_frame(False)
    data["treat"], data["x"] = data.unit % 2, rng.normal(size=len(data))
    data["g"] = rng.choice(list("cab"), len(data))
    data["date"] = pd.to_datetime(data.year.astype(str))
    data["y"] = rng.poisson(np.exp(1 + 0.2 * data.x + 0.5 * data.treat * (data.year > 2003)))
    return data.assign(**{f"d{year}": data.treat * (data.year == year) for year in YEARS})


def get_suffixes(fit):
    return " ".join(label[label.index("[") + 1 : -1] for label in fit.params.index if "[" in label)


def test_organ_donation_coefficients_match_fixest():
    term = "i(Quarter_Num, I(1 * (State == 'California')), ref = 3)"
    fit = fr.ols(f"Rate ~ {term} | State + Quarter_Num", "causaldata::organ_donations")
    # R: feols() of the same formula, with fixest 0.14.
    expected = [-0.00294230769231, 0.00629615384615, -0.0215653846154, -0.0202923076923]
    assert_close(fit.params, [*expected, -0.0221653846154])
    assert_close(fit.ssr, 0.07823792)


# The columns that fixest 0.14 builds for these terms.
@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ("i(g)", "T.b T.c"),
        ("0 + i(g)", "a b c"),
        ("i(g, x)", "a b c"),
        ("i(g, 'b')", "a c"),
        ("0 + i(g, ref='b')", "a c"),
        ("i(g, x, ref=TRUE)", "b c"),
        ("i(g, treat == 1)", "a b c"),
        ("i(year - 2003, treat, ref=c(-1, -1000))", "-3 -2 0 1 2"),
        ("i(year, keep=2001:2003, ref=2002)", "2001 2003"),
        ("i(date, x, ref='2001-01-01', keep=c('2000-01-01', '2001-01-01'))", "2000-01-01"),
        ("i(treat, g)", "T.0:b T.0:c T.1:a T.1:b T.1:c"),
        ("i(g, factor(treat), ref='b')", "a:0 a:1 c:0 c:1"),
        ("i(treat, g, ref2='a')", "0:b 0:c 1:b 1:c"),
    ],
)
def test_columns_and_their_order_match_fixest(data, terms, expected, tmp_path):
    fit = fr.ols(f"y ~ {terms}", data)
    assert get_suffixes(fit) == expected
    fit.save(tmp_path / "model.json")
    assert_close(fr.load(tmp_path / "model.json").predict(data), fit.fittedvalues, atol=1e-12)


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("i(year, ref=1990)", "ref is 1990, but the rows used have no such level"),
        ("i(g, keep='@^a')", "keep is '@\\^a'"),
        ("i(g, ref='a', keep='a')", "has no column"),
        ("i(g, bin=2)", "no option 'bin'"),
        ("i(g, x, ref2=1)", "categorical second argument"),
        ("i(year, g, ref=TRUE)", "ambiguous"),
        ("i(year, poly(x, 2))", "single column"),
        ("i(year, treat, ref=x)", "must be a constant"),
        ("i(year, treat, x)", "ref must be a level"),
    ],
)
def test_unsupported_arguments_raise_with_the_reason(data, term, message):
    with pytest.raises(fr.FormulaError, match=message):
        fr.ols(f"y ~ {term}", data)


@pytest.mark.parametrize("options", [{}, {"cov_type": "HC1"}, {"cluster": "unit"}], ids=str)
def test_pretrend_test_follows_the_covariance_type(data, options):
    fit = fr.ols("y ~ i(year, treat, ref=2003) + treat + C(year)", data, **options)
    covariance = {"cov_type": "cluster", "cov_kwds": {"groups": data.unit}}
    expected = smf.ols("y ~ d2000 + d2001 + d2002 + d2004 + d2005 + treat + C(year)", data).fit(
        **(covariance if "cluster" in options else options), use_t=True
    )
    for before, hypothesis in {None: "d2000, d2001, d2002", 2002: "d2000, d2001"}.items():
        test, expected_test = fit.test_pretrends(before=before), expected.f_test(hypothesis)
        assert_close(test[["F", "pvalue"]], [expected_test.fvalue, expected_test.pvalue], 1e-7)


@pytest.mark.parametrize("options", [{}, {"solver": "glm", "family": "poisson"}], ids=str)
def test_plot_has_intervals_by_time_and_the_reference_at_zero(data, options):
    fit = fr.fit(FORMULA, data, **options)
    chart = fit.charts()["event_study"](None)
    estimates, reference, *_ = chart.layers
    assert estimates.x.tolist() == [2000, 2001, 2002, 2004, 2005]
    assert_close(estimates.y - estimates.errors, fit.conf_int()[0][:5])
    assert (reference.x.tolist(), reference.y.tolist()) == ([2003], [0])
    assert f"p = {fit.test_pretrends().pvalue:.3f}" in fit.plot_text("event_study", width=100)
    assert fit.plot("event_study").axes[0].get_xlabel() == "year"


@pytest.mark.parametrize("references", ["c(-1, -1000)", "c(-1000, -1)", "c(1000, -1)"])
def test_placeholder_for_never_treated_units_is_not_plotted_or_the_base(data, references):
    placeholder = -1000 if "-1000" in references else 1000
    data = data.assign(event_time=np.where(data.treat, data.year - 2004, placeholder))
    fit = fr.ols(f"y ~ i(event_time, ref={references}) + x | unit + year", data)
    assert fit.charts()["event_study"](None).layers[1].x.tolist() == [-1]
    assert_close(fit.test_pretrends(), fr.ols(FORMULA, data).test_pretrends())


def test_dates_and_ordered_text_are_periods(data):
    expected = fr.ols(FORMULA, data).test_pretrends()
    date_fit = fr.ols("y ~ i(date, treat, ref='2003-01-01') + x | unit + year", data)
    assert date_fit.charts()["event_study"](None).x_dates
    assert_close(date_fit.test_pretrends(), expected)
    waves = pd.Categorical.from_codes(data.year - 2000, list("zyxwvu"))
    text_fit = fr.ols("y ~ i(wave, treat, ref='w') + x | unit + year", data.assign(wave=waves))
    assert text_fit.charts()["event_study"](None).x_ticks == list("zyxwvu")
    assert_close(text_fit.test_pretrends(), expected)


def test_pretrend_test_raises_without_a_single_study_or_an_earlier_period(data):
    with pytest.raises(fr.NotAvailableError, match="reference period"):
        fr.ols("y ~ i(year, treat)", data).test_pretrends()
    with pytest.raises(fr.NotAvailableError, match="No period before year = 2000"):
        fr.ols("y ~ i(year, treat, ref=2000)", data).test_pretrends()
    fit = fr.ols("y ~ i(year, treat, ref=2003) + i(year, x, ref=2001)", data)
    with pytest.raises(fr.SettingError, match="term must name one"):
        fit.test_pretrends()
    assert fit.test_pretrends("i(year, x, ref=2001)").df == 1
    with pytest.raises(fr.SettingError, match="not a period"):
        fit.test_pretrends("i(year, x, ref=2001)", before=1990)


def test_unseen_levels_follow_the_unseen_option_as_factors_do(data):
    fit, expected = (fr.ols(f"y ~ {name}(g, ref='b') + x", data) for name in "iC")
    new_data = data[:4].assign(g=["a", "new", "b", None])
    for unseen in ("missing", "average"):
        assert_close(*(model.predict(new_data, unseen=unseen) for model in (fit, expected)))
    with pytest.raises(fr.DataError, match="'new', which did not occur"):
        fit.predict(new_data)
    rare_data = data.assign(g=data.g.mask(data.index == 0, "rare"))
    assert_close(*(fr.cross_validate(model, rare_data, folds=3) for model in (fit, expected)))


def test_by_group_without_the_reference_level_has_no_estimates(data):
    rows = data[(data.treat == 0) | (data.g != "b")]
    params = fr.ols("y ~ i(g, ref='b') + x", rows, by="treat").params
    assert_close(params, fr.ols("y ~ C(g, ref='b') + x", rows, by="treat").params)


def test_numeric_periods_are_categorical_in_marginal_effects(data, tmp_path):
    fit = fr.ols("y ~ i(year, ref=2000) + i(year, x)", write_parquet_parts(data, tmp_path))
    expected = fr.ols("y ~ C(year) + C(year):x", data)
    assert_close(fit.slopes("year"), expected.slopes("year"), 1e-6)
    assert_close(fit.slopes("x", by="year"), expected.slopes("x", by="year"), 1e-6)
    assert_close(fit.means("year"), expected.means("year"), 1e-6)


def test_indicators_can_be_endogenous_terms_and_instruments(data):
    data = data.assign(z=data.x + np.sin(data.index))
    fit = fr.ols("y ~ 1 | unit | i(treat, x) ~ i(treat, z)", data)
    columns = "I(x * (1 - treat)) + I(x * treat) ~ I(z * (1 - treat)) + I(z * treat)"
    assert_close(fit.coef_table(), fr.ols(f"y ~ 1 | unit | {columns}", data).coef_table())
    assert_close(fit.predict(data.drop(columns="z")), fit.fittedvalues)


@pytest.mark.parametrize("condition", ["unit < 3", "unit == 1 or treat == 0"])
def test_pretrend_test_with_too_few_clusters_is_nan_with_the_reason(data, condition):
    test = fr.ols(FORMULA, data.query(condition), cluster="unit").test_pretrends()
    assert np.isnan(test.pvalue)
    assert "too few clusters" in str(test)
