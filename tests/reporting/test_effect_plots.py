"""Plots of marginal effects, ratios, means and surfaces, and the scales that they name."""

import numpy as np
import pytest
import statsmodels.formula.api as smf
from support import FAMILIES, assert_close, make_glm_data

import formulareg as fr


def test_slopes_plot_matches_the_linear_combination_of_coefficients(data):
    chart = fr.ols("y ~ w + x * z", data).charts()["slopes"](None, None)
    line = chart.layers[0]
    contrasts = np.outer(line.x, [0, 0, 0, 0, 1]) + np.array([0, 0, 1, 0, 0])
    expected = smf.ols("y ~ w + x * z", data).fit().t_test(contrasts)
    assert chart.x_label == "z"
    assert_close(line.x[[0, -1]], [data.z.min(), data.z.max()])
    assert_close([line.y, *line.band], [expected.effect, *expected.conf_int().T], 1e-6)


def test_slopes_plot_by_a_factor_shows_the_slope_in_each_group(data):
    chart = fr.ols("y ~ h * x", data).charts()["slopes"](None, None)
    expected = [np.polyfit(rows.x, rows.y, 1)[0] for _, rows in data.groupby("h")]
    assert chart.x_ticks == ["u", "v", "w"]
    assert_close(chart.layers[0].y, expected, 1e-6)


def test_slopes_plot_of_a_factor_has_a_line_for_each_contrast(data):
    lines = fr.ols("y ~ h * x", data).charts()["slopes"]("h", "x").layers[:2]
    reference, *others = (np.polyfit(rows.x, rows.y, 1) for _, rows in data.groupby("h"))
    assert [line.label for line in lines] == ["v - u", "w - u"]
    for line, coefficients in zip(lines, others, strict=True):
        assert_close(line.y, np.polyval(coefficients - reference, line.x), 1e-6)


def test_slopes_plot_of_a_logistic_model_is_on_the_probability_scale():
    data = make_glm_data("binomial")
    reference_fit = smf.glm("y ~ x * z", data, family=FAMILIES["binomial", "logit"]).fit()
    chart = fr.glm("y ~ x * z", data, family="binomial").charts()["slopes"]("x", "z")
    z = chart.layers[0].x[10]
    p, params = reference_fit.predict(data.assign(z=z)), reference_fit.params
    expected = np.mean(p * (1 - p)) * (params["x"] + params["x:z"] * z)
    assert_close(chart.layers[0].y[10], expected, 1e-5)
    assert chart.y_label == "Effect on probability of y"


def test_variable_without_an_interaction_moderates_itself(data):
    line = fr.ols("y ~ poly(x, 2)", data).charts()["slopes"](None, None).layers[0]
    assert_close(line.y, np.polyval(np.polyder(np.polyfit(data.x, data.y, 2)), line.x), 1e-6)


def test_slopes_plot_of_additive_factors_asks_for_variables(data):
    with pytest.raises(fr.SettingError, match=r'plot\("slopes", "g", "h"\)'):
        fr.ols("y ~ g + h", data).plot("slopes")


@pytest.mark.parametrize(
    ("family", "link", "ratio_label", "link_label"),
    [
        ("binomial", "logit", "Odds ratio", "log-odds of y"),
        ("poisson", "log", "Rate ratio", "y (log scale)"),
    ],
)
def test_exponentiated_coefficients_are_on_a_log_axis(family, link, ratio_label, link_label):
    data = make_glm_data(family)
    reference_fit = smf.glm("y ~ x + z", data, family=FAMILIES[family, link]).fit()
    fit = fr.glm("y ~ x + z", data, family=family)
    ax = fit.plot("coefficients", exponentiate=True).axes[0]
    assert (ax.get_xscale(), ax.get_xlabel()) == ("log", f"{ratio_label} (log scale)")
    assert_close(ax.lines[0].get_xdata(), np.exp(reference_fit.params[1:]), 1e-6)
    assert_close(ax.lines[1].get_xdata(), 1)
    intervals = [segment[:, 0] for segment in ax.collections[0].get_segments()]
    assert_close(intervals, np.exp(reference_fit.conf_int()[1:]), 1e-5)
    assert fit.plot("coefficients").axes[0].get_xlabel() == f"Effect on {link_label}"


def test_standardized_ratio_is_per_standard_deviation_of_the_predictor_only():
    data = make_glm_data("gamma")
    expected = np.exp(np.polyfit(data.x, np.log(data.y), 1)[0] * data.x.std(ddof=0))
    figure = fr.ols("log(y) ~ x", data).plot("coefficients", standardized=True, exponentiate=True)
    assert_close(figure.axes[0].lines[0].get_xdata(), expected)


def test_grouped_coefficients_are_exponentiated():
    data = make_glm_data("gamma")
    figure = fr.ols("log(y) ~ x", data, by="h").plot("coefficients", "x", exponentiate=True)
    expected = [np.polyfit(rows.x, np.log(rows.y), 1)[0] for _, rows in data.groupby("h")]
    assert_close(figure.axes[0].lines[0].get_xdata(), np.exp(expected))


def test_exponentiate_is_rejected_for_an_untransformed_response(data):
    with pytest.raises(fr.SettingError, match="exponentiate needs"):
        fr.ols("y ~ x", data).plot("coefficients", exponentiate=True)


def test_means_on_the_original_scale_are_geometric_means():
    data = make_glm_data("gamma")
    chart = fr.ols("log(y) ~ h", data).charts()["means"](None, None, scale="original")
    assert_close(chart.layers[-1].y, np.exp(np.log(data.y).groupby(data.h).mean()))


def test_intervals_set_the_axis_of_the_means_plot():
    data = fr.read("ISLR::Wage")
    limits = smf.ols("wage ~ 0 + jobclass", data).fit().conf_int().to_numpy()
    lower, upper = fr.ols("wage ~ jobclass", data).plot("means").axes[0].get_ylim()
    assert lower < limits.min() < limits.max() < upper
    assert np.ptp(limits) > (upper - lower) / 2


def test_surface_is_masked_only_far_from_the_data():
    x = np.linspace(0, 1, 200)
    data = {"x": x, "z": x + 0.01 * np.sin(100 * x), "y": np.cos(9 * x)}
    heights = fr.ols("y ~ x * z", data).charts()["surface"](None, None).layers[0].heights
    assert np.isfinite(heights.diagonal()).all()
    assert np.isnan([heights[0, -1], heights[-1, 0], heights[15, 45]]).all()


def test_surface_of_a_factorial_design_is_not_masked():
    fit = fr.ols("log(cycles) ~ len + amp", "carData::Wool")
    assert np.isfinite(fit.charts()["surface"](None, None).layers[0].heights).all()


def test_vif_plot_names_the_generalized_definition_only_if_it_applies(data):
    assert fr.ols("y ~ x + z", data).plot("vif").axes[0].get_xlabel() == "VIF"
    assert "GVIF^(1/df)" in fr.ols("y ~ x + g", data).plot("vif").axes[0].get_xlabel()
