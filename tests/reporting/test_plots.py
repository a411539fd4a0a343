"""The coordinates and labels that each plot draws, against statsmodels and scikit-learn."""

import re

import numpy as np
import pytest
import statsmodels.formula.api as smf
from matplotlib.figure import Figure
from scipy import stats
from sklearn.linear_model import ElasticNet
from statsmodels.stats.outliers_influence import variance_inflation_factor
from support import assert_close

import formulareg as fr
from formulareg.reporting.plots.classification import assign_equal_weight_bins
from formulareg.reporting.render.charts import Chart
from formulareg.reporting.render.figures import draw_figure

FORMULA = "y ~ x + z + w"


@pytest.fixture
def ols_fit(data):
    return fr.ols(FORMULA, data)


@pytest.fixture
def reference_fit(data):
    return smf.ols(FORMULA, data).fit()


def get_scatter_points(figure):
    """Return the first scatter of the first axes as x and y rows, of shape (2, n_points)."""
    return np.asarray(figure.axes[0].collections[0].get_offsets()).T


def find_longest_line(figure):
    """Return the line with the most points in the first axes, of shape (2, n_points)."""
    return max((line.get_xydata() for line in figure.axes[0].lines), key=len).T


def test_residual_plot_matches_statsmodels(data, ols_fit, reference_fit):
    assert_close(
        get_scatter_points(ols_fit.plot("residuals")),
        [reference_fit.fittedvalues, reference_fit.resid],
    )
    assert_close(get_scatter_points(ols_fit.plot("residuals", "z")), [data.z, reference_fit.resid])


def test_residual_smoother_shows_omitted_nonlinearity():
    x = np.linspace(-1, 1, 400)
    smooth_x, smooth_y = find_longest_line(
        fr.ols("y ~ x", {"x": x, "y": x**2}).plot("residuals", "x")
    )
    assert_close(smooth_y, smooth_x**2 - 1 / 3, atol=0.12)


def test_standardized_residual_plots_match_statsmodels(ols_fit, reference_fit):
    influence = reference_fit.get_influence()
    standardized_residuals = influence.resid_studentized_internal
    assert_close(
        get_scatter_points(ols_fit.plot("leverage")),
        [influence.hat_matrix_diag, standardized_residuals],
    )
    assert_close(
        get_scatter_points(ols_fit.plot("scale_location")),
        [reference_fit.fittedvalues, np.abs(standardized_residuals) ** 0.5],
    )
    # Blom's plotting positions.
    normal_quantiles = stats.norm.ppf((np.arange(1, 301) - 3 / 8) / (300 + 1 / 4))
    assert_close(
        get_scatter_points(ols_fit.plot("qq")), [normal_quantiles, np.sort(standardized_residuals)]
    )


def test_partial_residual_plot_matches_statsmodels(data, ols_fit, reference_fit):
    x, y = get_scatter_points(ols_fit.plot("partial", "x"))
    assert_close(x, data.x)
    assert_close(np.ptp(y - reference_fit.resid - reference_fit.params["x"] * data.x), 0, atol=1e-9)


def test_fitted_curve_matches_polyfit(data):
    x, y = find_longest_line(fr.ols("y ~ poly(x, 3)", data).plot("fit"))
    assert_close(y, np.polyval(np.polyfit(data.x, data.y, 3), x), 1e-8)


def test_vif_plot_matches_statsmodels(ols_fit, reference_fit):
    expected = [variance_inflation_factor(reference_fit.model.exog, column) for column in (1, 2, 3)]
    assert_close(
        sorted(bar.get_width() for bar in ols_fit.plot("vif").axes[0].patches), sorted(expected)
    )


def test_lasso_path_plot_matches_sklearn(data):
    alphas, x = [0.3, 0.1, 0.03], data[["x", "z", "w"]]
    figure = fr.lasso(FORMULA, data, alphas=alphas).plot("path")
    standardized_x = (x - x.mean()) / x.std(ddof=0)
    expected = [
        ElasticNet(alpha, l1_ratio=1, tol=1e-12).fit(standardized_x, data.y).coef_[0]
        for alpha in alphas
    ]
    plotted_paths = [
        line.get_ydata() for line in figure.axes[0].lines if len(line.get_ydata()) == 3
    ]
    assert any(np.allclose(line * data.y.std(), expected, 1e-2) for line in plotted_paths)


def test_means_plot_shows_cell_means_and_observations(data):
    figure = fr.ols("y ~ g * h", data).plot("means", "g", by="h")
    lines = [line for line in figure.axes[0].lines if line.get_linewidth() == 1.8]
    assert_close([line.get_ydata() for line in lines], data.groupby(["h", "g"]).y.mean().unstack())
    assert_close(get_scatter_points(figure)[1], data.y[data.h == "u"])


def test_largest_residuals_are_labeled(data, reference_fit):
    figure = fr.ols(FORMULA, data.rename(index="row {}".format)).plot()
    expected_labels = [f"row {row}" for row in reference_fit.resid.abs().nlargest(3).index]
    assert [text.get_text() for text in figure.axes[0].texts] == expected_labels


def test_partial_plot_band_is_confidence_interval(data, ols_fit, reference_fit):
    band = ols_fit.plot("partial", "x").axes[0].collections[1].get_paths()[0].vertices
    x = band[:, 0] - data.x.mean()
    half_width = stats.t.ppf(0.975, 296) * reference_fit.bse["x"] * np.abs(x)
    assert_close(np.abs(band[:, 1] - reference_fit.params["x"] * x), half_width, 1e-6)


def test_coefficient_plot_selects_and_standardizes_terms(data, ols_fit):
    standardized_fit = smf.ols(FORMULA, data[["y", "x", "z", "w"]].apply(stats.zscore)).fit()
    ax = ols_fit.plot("coefficients", terms=["x", "w"], standardized=True).axes[0]
    assert_close(ax.lines[0].get_xdata(), standardized_fit.params[["x", "w"]])
    assert_close(
        [segment[:, 0] for segment in ax.collections[0].get_segments()],
        standardized_fit.conf_int().loc[["x", "w"]],
    )


def test_fitted_curve_uses_at_values(ols_fit, reference_fit):
    x, y = find_longest_line(ols_fit.plot("fit", "x", at={"z": 3, "w": 10}))
    assert_close(y, reference_fit.params @ np.array([1 + 0 * x, x, 3 + 0 * x, 10 + 0 * x]))


def test_correlation_plot_matches_pandas_and_importance_sums_to_rsquared(data, ols_fit):
    assert_close(
        ols_fit.plot("correlation").axes[0].images[0].get_array(), data[["x", "z", "w"]].corr()
    )
    bars = ols_fit.plot("importance").axes[0].patches
    assert_close(sum(bar.get_width() for bar in bars), ols_fit.rsquared)


def test_path_plot_labels_selected_terms():
    fit = fr.lasso("Salary ~ .", "ISLR::Hitters", rule="1se")
    labels = {text.get_text() for text in fit.plot("path").axes[0].texts}
    assert labels == set(fit.params[1:][fit.params != 0].index)


@pytest.mark.parametrize("plot_kind", ["fit", "residuals", "partial"])
def test_date_axis_has_date_tick_labels(plot_kind):
    fit = fr.ols("unemploy ~ date", "ggplot2::economics")
    (figure := fit.plot(plot_kind, "date")).canvas.draw()
    assert "2000" in [label.get_text() for label in figure.axes[0].get_xticklabels()]
    assert re.search(r"19\d\d +19\d\d.* 20\d\d", fit.plot_text(plot_kind, "date"))


def test_text_plot_axis_preserves_small_values(data):
    assert "0.0005" in fr.ols("I(y / 5000) ~ x", data).plot_text("residuals")


def test_path_and_cv_plots_both_invert_x_axis(data):
    fit = fr.lasso("y ~ x + z", data)
    assert all(fit.plot(plot_kind).axes[0].xaxis_inverted() for plot_kind in ("path", "cv"))


def test_numbered_model_names_set_x_axis_label(data):
    scores = fr.cross_validate({f"degree {k}": f"y ~ poly(x, {k})" for k in (1, 2)}, data, folds=3)
    assert scores.plot().axes[0].get_xlabel() == "degree"


def test_surface_does_not_put_a_fixed_variable_on_an_axis(data):
    fit = fr.ols("y ~ x + z + w", data)
    axes = fit.plot("surface", at={"x": 1}).axes[0]
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("z", "w")
    with pytest.raises(fr.SettingError, match="x is on an axis"):
        fit.plot("surface", "x", "z", at={"x": 1})


def test_category_ticks_are_drawn_in_a_subfigure():
    ax = Figure().subfigures(1, 2)[0].subplots()
    draw_figure([Chart("Means", "group", "y", [], x_ticks=["a", "b"])], ax=ax)
    assert [label.get_text() for label in ax.get_xticklabels()] == ["a", "b"]


def test_value_of_negligible_weight_shares_the_last_bin():
    bins = assign_equal_weight_bins(np.arange(5.0), np.array([1, 1, 1, 1, 1e-100]), 2)
    assert bins.tolist() == [0, 0, 1, 1, 1]
