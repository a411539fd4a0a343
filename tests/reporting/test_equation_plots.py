"""Plots of ordinal, multinomial, zero-inflated and hurdle models, and rootograms."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import ROOT, assert_close, write_parquet_parts

import formulareg as fr
from formulareg.reporting.plots.dispatch import PLOT_KINDS

REFERENCE = json.loads((ROOT / "tests/reference/equation_effects.json").read_text())
DATA = pd.DataFrame(REFERENCE["data"])
COUNT_MODELS = {
    "zero_inflated": (
        "k ~ x * g + b + offset(log(t))",
        {"family": "poisson", "zero_inflation": "~ z + x", "weights": "w"},
    ),
    "hurdle": ("k ~ x * g + b", {"family": "negative_binomial", "hurdle": "~ z + g"}),
    "poisson": ("k ~ x + g + offset(log(t))", {"family": "poisson", "weights": "w"}),
    "negative_binomial": ("k ~ x + g", {"family": "negative_binomial"}),
}
EQUATION_MODELS = {
    **{family: ("y ~ x * g + z", {"family": family}) for family in ("ordinal", "multinomial")},
    **{name: COUNT_MODELS[name] for name in ("zero_inflated", "hurdle")},
}


def fit_model(name, data=DATA):
    formula, options = (EQUATION_MODELS | COUNT_MODELS)[name]
    return fr.glm(formula, data, **options)


def extract_frequencies(fit):
    """Return the bin edges, and the observed and expected frequencies, of the rootogram."""
    bars, line, *_ = fit.charts()["rootogram"]().layers
    assert_close(bars.bottoms + bars.heights, line.y)
    return bars.edges + 0.5, bars.heights**2, line.y**2


@pytest.mark.parametrize("name", COUNT_MODELS)
def test_rootogram_has_the_expected_frequencies_of_pscl(name):
    _, observed, expected = extract_frequencies(fit_model(name))
    assert_close(expected[:10], REFERENCE[name]["frequencies"], rtol=1e-4)
    weights = DATA.w if "weights" in COUNT_MODELS[name][1] else None
    assert_close(observed[:10], np.bincount(DATA.k, weights)[:10])


@pytest.mark.parametrize("formula", ["k ~ s(x) + g", "k ~ x | id"])
def test_rootogram_of_smooths_and_fixed_effects_sums_the_poisson_probabilities(formula):
    solver = fr.gam if "s(" in formula else fr.glm
    fit = solver(formula, DATA, family="poisson")
    edges, _, expected = extract_frequencies(fit)
    assert_close(expected, stats.poisson.pmf(edges[:-1, None], fit.fittedvalues).sum(axis=1), 1e-6)


def test_rootogram_bins_large_counts_and_keeps_zero_apart():
    data = DATA.assign(k=DATA.k * 100 + (DATA.k > 0) * DATA.id)
    fit = fr.glm("k ~ 1", data, family="negative_binomial", zero_inflation="~ 1")
    edges, observed, expected = extract_frequencies(fit)
    mean, odds = np.exp(fit.params)
    counts = stats.nbinom(fit.theta, fit.theta / (fit.theta + mean))
    probabilities = (np.diff(counts.cdf(edges - 1)) + odds * (edges[:-1] == 0)) / (1 + odds)
    assert len(observed) <= 62
    assert_close(observed[0], (data.k == 0).sum())
    assert_close(expected, len(data) * probabilities, rtol=1e-6)


def test_rootogram_of_streamed_files_uses_every_row(tmp_path):
    expected = extract_frequencies(fit_model("hurdle", write_parquet_parts(DATA, tmp_path)))[2]
    assert_close(expected[:10], REFERENCE["hurdle"]["frequencies"], rtol=1e-4)


def test_rootogram_needs_a_distribution_of_integers():
    with pytest.raises(fr.NotAvailableError, match="needs the poisson or negative_binomial"):
        fr.glm("k ~ x", DATA, family="quasipoisson").plot("rootogram")
    with pytest.raises(fr.NotAvailableError, match="t is not an integer"):
        fr.glm("t ~ x", DATA, family="poisson").plot("rootogram")


@pytest.mark.parametrize("name", ["ordinal", "multinomial"])
def test_fit_plot_shows_the_predicted_probabilities_with_their_intervals(name):
    fit = fit_model(name)
    charts = fit.charts()["fit"]("x", "g", at={"z": 1})
    assert [chart.title for chart in charts] == [f"g = {level}" for level in "abc"]
    assert "At z = 1." in charts[0].notes
    for level, line in enumerate(charts[1].layers[:3]):
        table = fit.predict(pd.DataFrame({"x": line.x, "g": "b", "z": 1}), interval="confidence")
        assert line.label == f"y = {level}"
        assert_close(np.transpose([line.y, *line.band]), table.xs(level, axis=1, level=1))


@pytest.mark.parametrize("name", ["ordinal", "multinomial", "hurdle"])
def test_fit_plot_on_the_link_scale_shows_the_linear_predictors(name):
    fit, values = fit_model(name), {"g": "b", "z": 1} | ({"b": 0} if name == "hurdle" else {})
    charts = fit.charts()["fit"]("x", None, at=values, scale="link")
    lines = [line for chart in charts for line in chart.layers[:-1]]
    expected = fit.predict(pd.DataFrame({"x": lines[0].x} | values), scale="link")
    assert_close(np.transpose([line.y for line in lines]), pd.DataFrame(expected))


@pytest.mark.parametrize("name", ["ordinal", "multinomial", "hurdle"])
def test_link_scale_plot_compares_the_values_of_by_on_one_axis(name):
    fit, values = fit_model(name), {"z": 1} | ({"b": 0} if name == "hurdle" else {})
    charts = fit.charts()["fit"]("x", "g", at=values, scale="link")
    for index, level in enumerate("abc"):
        lines = [chart.layers[index] for chart in charts]
        expected = fit.predict(pd.DataFrame({"x": lines[0].x, "g": level} | values), scale="link")
        assert {line.label for line in lines} == {f"g = {level}"}
        assert_close(np.transpose([line.y for line in lines]), pd.DataFrame(expected))


@pytest.mark.parametrize(("kind", "variable"), [("fit", "x"), ("means", "g"), ("slopes", "x")])
@pytest.mark.parametrize(
    ("name", "event"), [("zero_inflated", "a structural zero"), ("hurdle", "a positive count")]
)
def test_count_and_zero_parts_have_separate_axes_on_the_link_scale(kind, variable, name, event):
    count, zero = fit_model(name).charts()[kind](variable, None, scale="link")
    assert (count.title, zero.title) == ("Count part", "Zero part")
    assert count.y_label.endswith("k (log scale)")
    assert zero.y_label.endswith(f"log-odds of {event}")


def test_correlation_plot_has_each_column_of_both_parts_once():
    fit = fr.glm("k ~ x + t", DATA, family="poisson", hurdle="~ z + x")
    [heatmap] = fit.charts()["correlation"]().layers
    assert heatmap.names == ["x", "t", "zero:z"]
    assert_close(heatmap.values, DATA[["x", "t", "z"]].corr())


def test_grouped_fit_shows_both_parts_on_the_link_scale():
    fit = fr.glm("k ~ x", DATA, family="poisson", hurdle="~ x", by="b")
    titles = [chart.title for chart in fit.charts()["fit"](None, scale="link")]
    assert titles == [f"b = {b}: {part} part" for b in (0, 1) for part in ("Count", "Zero")]
    assert "R-squared is McFadden's" in str(fit.summary())


@pytest.mark.parametrize(
    ("formula", "solver"), [("z ~ x", "ols"), ("z ~ x", "huber"), ("z ~ x + (1 | id)", "mixed")]
)
def test_grouped_fit_shows_the_uncertainty_of_any_solver(formula, solver):
    fit, expected = (
        fr.fit(formula, DATA, solver, by="b"),
        fr.fit(formula, DATA[DATA.b == 1], solver),
    )
    [chart] = fit.charts()["coefficients"]("x")
    assert_close(np.array(chart.layers[0].limits)[:, 1], expected.conf_int().loc["x"], rtol=1e-5)
    assert f"({expected.bse['x']:.4f})" in str(fit.summary(digits=4))


def test_long_equation_title_stays_within_the_figure():
    levels = np.array(["Conservative", "Labour", "Liberal Democrat"])
    data = DATA.assign(vote=levels[DATA.y], political_knowledge=DATA.x)
    figure = fr.glm("vote ~ political_knowledge", data, family="multinomial").plot("coefficients")
    figure.canvas.draw()
    assert figure.axes[1].title.get_window_extent().x1 <= figure.bbox.x1


def test_fit_plot_of_a_hurdle_model_shows_the_expected_count():
    fit = fr.glm("k ~ x", DATA, family="poisson", hurdle="~ z")
    [chart] = fit.charts()["fit"]("z", None, at={"x": 0})
    line = chart.layers[-1]
    assert_close(line.y, fit.predict(pd.DataFrame({"z": line.x, "x": 0})))


def test_calibration_plot_of_a_saturated_model_is_on_the_diagonal():
    fit = fr.glm("y ~ g", DATA, family="multinomial", weights="w")
    _, *series = fit.charts()["calibration"]().layers
    assert len(series) == 3
    for points in series:
        assert_close(points.x, points.y, rtol=1e-6)


def test_means_and_slopes_plots_show_the_tables_by_outcome():
    fit = fit_model("multinomial")
    charts = fit.charts()
    assert_close(charts["means"]("g", None).layers[-1].y, fit.means("g").loc[2, "mean"])
    panel = charts["means"]("g", "z", at={"z": [0, 1]})[1]
    assert panel.title == "y = 1"
    assert_close(panel.layers[-1].y, fit.means("g", at={"z": 1}).loc[1, "mean"])
    assert_close(charts["slopes"]("x", "g").layers[1].y, fit.slopes("x", by="g").loc[1, "slope"])
    panel = charts["slopes"]("g", "z", at={"z": [1]})[2]
    assert_close(
        [item.y[0] for item in panel.layers[:2]], fit.slopes("g", {"z": 1}).loc[2, "slope"]
    )


def test_coefficient_plot_has_a_panel_for_each_part_with_a_selected_term():
    fit = fit_model("zero_inflated")
    build_charts, table = fit.charts()["coefficients"], fit.coef_table(exponentiate=True)
    count, zero = build_charts(terms="x", exponentiate=True)
    assert (count.x_label, zero.x_label) == ("Rate ratio (log scale)", "Odds ratio (log scale)")
    assert_close(np.ravel(zero.layers[0].limits), table.loc["zero:x", ["lower", "upper"]])
    assert [chart.title for chart in build_charts(terms="zero:x")] == [zero.title]
    with pytest.raises(fr.SettingError, match="unknown"):
        build_charts(terms="unknown")


def test_coefficient_plot_of_an_ordinal_model_takes_bootstrap_intervals():
    fit = fr.glm("y ~ x + z", DATA, family="ordinal")
    table = fit.bootstrap(10)
    [chart] = fit.charts()["coefficients"](bootstrap=table)
    assert_close(np.transpose(chart.layers[0].limits), table[["lower", "upper"]])


@pytest.mark.parametrize("name", EQUATION_MODELS)
def test_listed_kinds_render_as_text_and_the_others_raise(name):
    fit = fit_model(name)
    for kind in [None, *PLOT_KINDS]:
        if kind is None or kind in fit.charts():
            assert fit.plot_text(kind).strip()
        else:
            with pytest.raises(fr.NotAvailableError, match=f"no {kind} plot. The available kinds"):
                fit.plot_text(kind)
    for kind in (None, "fit", "means", "slopes"):
        assert "log" in fit.plot_text(kind, scale="link")


def test_link_scale_plot_omits_a_separated_linear_predictor():
    fit = fr.glm("y ~ g", DATA[(DATA.g != "c") | (DATA.y != 2)], family="multinomial")
    assert "Non-estimable values are omitted." in fit.plot_text("fit", scale="link")


def test_overview_omits_a_curve_that_is_not_estimable():
    text = fr.glm("y ~ x + I(x2)", DATA.assign(x2=2 * DATA.x), family="ordinal").plot_text()
    assert text.startswith("Calibration")


def test_grouped_fit_has_a_panel_of_probabilities_for_each_group():
    charts = fr.glm("y ~ x", DATA, family="ordinal", by="b").charts()
    [expected] = fr.glm("y ~ x", DATA[DATA.b == 1], family="ordinal").charts()["fit"](None, None)
    assert list(charts) == ["fit", "coefficients"]
    assert_close(charts["fit"](None)[1].layers[2].y, expected.layers[2].y, rtol=1e-6)


def test_text_plot_without_color_names_each_outcome():
    text = fit_model("ordinal").plot_text("fit")
    assert all(f"y = {level} ends at 0." in text for level in range(3))


@pytest.mark.slow
@pytest.mark.parametrize("name", EQUATION_MODELS)
def test_report_has_marginal_effects_and_plots(name, tmp_path):
    fit_model(name).report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    for heading in ("Average marginal effects", "Overview plots", "Coefficient plot"):
        assert f"<h2>{heading}</h2>" in page
    assert "pseudo R-squared is 0." in page


@pytest.mark.slow
def test_report_of_a_grouped_fit_repeats_no_image(tmp_path):
    fr.glm("y ~ x", DATA, family="ordinal", by="b").report(tmp_path / "report.html")
    images = re.findall(r'src="([^"]+)"', (tmp_path / "report.html").read_text())
    assert len(set(images)) == len(images) == 2
