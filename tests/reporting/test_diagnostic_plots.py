"""Added-variable, Cook's distance, Box-Cox and Q-Q plots, against refits and simulation."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import special
from support import FAMILIES, SOLVERS, assert_close, make_glm_data, write_parquet_parts

import formulareg as fr
from formulareg.reporting.plots.dispatch import PLOT_KINDS

DUNCAN_FORMULA = "prestige ~ income + education"


def compute_partial_residuals(reference_model, label, weights, response):
    """Return the weighted residuals of column `label` and of `response` on the other columns."""
    design = pd.DataFrame(reference_model.exog, columns=reference_model.exog_names)
    others = design.drop(columns=label).to_numpy()
    return [
        sm.WLS(np.asarray(values), others, weights).fit().wresid
        for values in (design[label], response)
    ]


@pytest.mark.parametrize(
    ("formula", "reference_formula", "label"),
    [
        ("y ~ x + z + h", "y ~ x + z + h", "h[T.v]"),
        ("y ~ 0 + x + z", "y ~ 0 + x + z", "z"),
        ("y ~ x + z + g", "y ~ x + z + g", "x"),
        ("y ~ x + z + g", "y ~ x + z + g", "g[T.g007]"),
        ("y ~ 0 + g + x", "y ~ 0 + g + x", "g[g007]"),
        ("y ~ x + z | g + h", "y ~ x + z + g + h", "z"),
        ("y ~ x + I(2 * x) + z", "y ~ x + z", "z"),
    ],
)
def test_added_variable_points_are_residuals_on_the_other_columns(
    formula, reference_formula, label
):
    data = make_glm_data("gamma", level_count=80)
    reference_fit = smf.wls(reference_formula, data, weights=data.w).fit()
    [chart] = fr.ols(formula, data, weights="w").charts()["added_variable"](label)
    points, line, _ = chart.layers
    expected = compute_partial_residuals(reference_fit.model, label, data.w, data.y)
    assert_close([points.x, points.y], expected, atol=1e-6)
    assert_close(line.y / line.x, reference_fit.params[label], 1e-6)


def test_added_variable_plot_of_a_glm_uses_the_working_response():
    data = make_glm_data("poisson")
    reference_fit = smf.glm("y ~ x + z", data, family=FAMILIES["poisson", "log"]).fit(tol=1e-13)
    working_response = np.log(reference_fit.mu) + reference_fit.resid_working
    expected = compute_partial_residuals(
        reference_fit.model, "z", reference_fit.mu, working_response
    )
    charts = fr.glm("y ~ x + z", data, family="poisson").charts()["added_variable"](None)
    assert_close([charts[1].layers[0].x, charts[1].layers[0].y], expected, atol=1e-5)
    assert "log scale" in charts[1].y_label


def test_added_variable_plot_labels_the_rows_that_car_labels():
    figure = fr.ols(DUNCAN_FORMULA, "carData::Duncan").plot("avPlots")
    assert [{text.get_text() for text in ax.texts} for ax in figure.axes] == [
        {"minister", "reporter", "conductor", "RR.engineer"},
        {"minister", "reporter", "RR.engineer"},
    ]


def test_added_variable_plot_of_a_term_has_a_panel_for_each_coefficient(data):
    figure = fr.ols("y ~ x + h", data).plot("added_variable", "h")
    assert [ax.get_xlabel() for ax in figure.axes] == ["h[T.v] | others", "h[T.w] | others"]


def test_repeated_rows_are_labeled_once(data):
    fit = fr.ols("y ~ x", data.assign(count=5), freq_weights="count")
    expected = smf.ols("y ~ x", data).fit().resid.abs().nlargest(3).index.astype(str)
    assert [text.get_text() for text in fit.plot("residuals").axes[0].texts] == list(expected)


def test_cooks_plot_matches_statsmodels():
    data = fr.read("carData::Duncan")
    expected = smf.ols(DUNCAN_FORMULA, data).fit().get_influence().cooks_distance[0]
    stems, labeled_points, *_ = fr.ols(DUNCAN_FORMULA, data).charts()["cooks"]().layers
    assert_close(stems.y[1::3], expected)
    assert labeled_points.names == ["minister", "conductor", "reporter"]


def test_cooks_plot_of_streamed_files_keeps_the_most_influential_row(tmp_path):
    data = make_glm_data("gamma", row_count=60_000)
    expected = smf.ols("y ~ x", data).fit().get_influence().cooks_distance[0]
    fit = fr.ols("y ~ x", write_parquet_parts(data, tmp_path))
    stems, labeled_points = fit.charts()["cooks"]().layers
    assert_close([np.nanmax(stems.y), labeled_points.x[0]], [expected.max(), expected.argmax()])


def test_influence_plots_of_a_search_show_the_selected_model(data):
    search = fr.stepwise("y ~ x + z + w", data)
    expected = smf.ols("y ~ x + z", data).fit().get_influence()
    assert_close(search.charts()["cooks"]().layers[0].y[1::3], expected.cooks_distance[0])
    assert_close(search.charts()["leverage"]().layers[0].x, expected.hat_matrix_diag)


def test_boxcox_plot_shows_the_estimate_and_interval_of_car():
    text = fr.ols(DUNCAN_FORMULA, "carData::Duncan").plot_text("boxCox")
    assert "lambda = 0.655" in text
    assert "95% interval: 0.375 to 0.957" in text


@pytest.mark.parametrize("kind", ["residuals", "qq"])
def test_logistic_residual_plots_label_the_largest_deviance_residuals(kind):
    data = fr.read("ISLR::Default").eval("event = 1 * (default == 'Yes')")
    reference_fit = smf.glm("event ~ balance", data, family=FAMILIES["binomial", "logit"]).fit()
    expected = reference_fit.resid_deviance.abs().nlargest(3).index.astype(str)
    figure = fr.glm("event ~ balance", data, family="binomial").plot(kind)
    assert [text.get_text() for text in figure.axes[0].texts] == list(expected)


def draw_normal_response(rng, data):
    return data.x + rng.normal(size=len(data)) / np.sqrt(data.w)


def draw_count_response(rng, data):
    return rng.poisson(np.exp(2 + data.x / 2))


def draw_binary_response(rng, data):
    return 1 * (rng.uniform(size=len(data)) < special.expit(data.x))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("formula", "row_count", "draw_response", "options"),
    [
        ("y ~ x + z", 15, draw_normal_response, {"weights": "w"}),
        ("y ~ x | pair + h", 60, draw_normal_response, {"weights": "w"}),
        ("y ~ x + z", 5500, draw_normal_response, {"weights": "w"}),
        ("y ~ x + z", 60, draw_normal_response, {"weights": "w", "solver": "ridge", "alpha": 0.01}),
        ("y ~ x + z", 60, draw_count_response, {"solver": "glm", "family": "poisson"}),
        ("y ~ x + z", 60, draw_binary_response, {"solver": "glm", "family": "binomial"}),
    ],
)
def test_qq_envelope_covers_95_percent_under_the_model(formula, row_count, draw_response, options):
    rng, positions = np.random.default_rng(1), np.arange(row_count)
    data = pd.DataFrame({"pair": positions // 2, "h": positions % 3}).assign(
        x=rng.normal(size=row_count),
        z=rng.exponential(size=row_count),
        w=rng.uniform(0.2, 5, row_count),
    )
    coverages = []
    for _ in range(100):
        fit = fr.fit(formula, data.assign(y=draw_response(rng, data)), **options)
        points, envelope, _ = fit.charts()["qq"]().layers
        coverages.append(np.mean((envelope.band[0] <= points.y) & (points.y <= envelope.band[1])))
    assert_close(np.mean(coverages), 0.95, atol=0.025)


def test_qq_envelope_excludes_skewed_residuals():
    fit = fr.ols("y ~ x", make_glm_data("gamma").eval("y = y ** 3"))
    points, envelope, _ = fit.charts()["qq"]().layers
    assert np.mean((points.y < envelope.band[0]) | (points.y > envelope.band[1])) > 0.5


def test_qq_envelope_with_frequency_weights_is_that_of_repeated_rows(data):
    fits = (
        fr.ols("y ~ x", data, freq_weights="w"),
        fr.ols("y ~ x", data.loc[data.index.repeat(data.w)]),
    )
    assert_close(*(fit.charts()["qq"]().layers[1].band for fit in fits), atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("solver", SOLVERS, ids=str)
def test_every_solver_draws_each_kind_that_it_lists(solver):
    formula = "y ~ x + z + (1 | g)" if solver == "mixed" else "y ~ x + z"
    fit = fr.fit(formula, make_glm_data("gamma", row_count=80), solver=solver)
    assert {"residuals", "histogram", "qq", "scale_location", "acf"} <= set(fit.charts())
    for kind in PLOT_KINDS:
        if kind in fit.charts():
            assert "\n" in fit.plot_text(kind)
        else:
            with pytest.raises(fr.NotAvailableError, match=f"no {kind} plot, which needs"):
                fit.plot_text(kind)


@pytest.mark.parametrize("kind", ["added_variable", "cooks", "boxcox", "slopes"])
def test_grouped_fit_asks_for_a_single_group(data, kind):
    with pytest.raises(fr.NotAvailableError, match="a single by= group"):
        fr.ols("y ~ x * z", data, by="h").plot(kind)
