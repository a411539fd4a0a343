"""Plots of mixed models."""

from contextlib import suppress

import numpy as np
import pytest
from support import assert_close, load_dataset, write_parquet_parts

import formulareg as fr
from formulareg.reporting.render.charts import Line

FORMULA = "Reaction ~ Days + (Days | Subject)"


@pytest.fixture(scope="module")
def fit():
    return fr.mixed(FORMULA, "lme4::sleepstudy")


def test_caterpillar_plot_has_the_modes_and_conditional_errors_of_lme4(fit):
    intercepts, slopes = (chart.layers[0] for chart in fit.charts()["random_effects"](None))
    assert (intercepts.names[0], slopes.names[0]) == ("337", "308")
    assert_close([intercepts.values[0], slopes.values[0]], [34.890, 9.199], rtol=1e-3)
    half_widths = [bars.limits[1][0] - bars.values[0] for bars in (intercepts, slopes)]
    assert_close(half_widths, 1.96 * np.array([12.071, 2.305]), rtol=1e-3)


def test_caterpillar_plot_of_many_levels_keeps_the_extremes():
    rng, g = np.random.default_rng(0), np.repeat(np.arange(5000), 2)
    fit = fr.mixed("y ~ (1 | g)", {"g": g, "y": rng.normal(size=5000)[g] + rng.normal(size=10000)})
    (chart,), modes = fit.charts()["random_effects"]("g"), fit.random_effects["g"]["Intercept"]
    assert len(chart.layers[0].y) <= 200
    assert_close(chart.layers[0].y[[0, -1]], [modes.min(), modes.max()])


def test_fit_plot_has_each_group_and_the_population(fit):
    layers = fit.charts()["fit"](None, None).layers
    groups, population = (layer for layer in layers if isinstance(layer, Line))
    subjects = fit.random_effects["Subject"].index
    expected = fit.predict({"Days": [9] * 18, "Subject": subjects})
    assert_close(np.sort(groups.y[groups.x == 9]), np.sort(expected))
    expected = fit.predict({"Days": [9]}, random=False, interval="confidence").iloc[0]
    assert_close([population.y[-1], *np.array(population.band)[:, -1]], expected)


def test_nested_levels_are_labeled_in_the_order_of_the_factor():
    fit = fr.mixed("Y ~ N + (1 | B/V)", "MASS::oats")
    assert "Victory:I " in fit.plot_text("random_effects", "B:V")
    with pytest.raises(fr.SettingError, match="grouping factor"):
        fit.plot_text("random_effects", "N")


def test_qq_plot_of_a_zero_variance_raises_with_the_reason():
    fit = fr.mixed("Yield ~ (1 | Batch)", "lme4::Dyestuff2")
    with pytest.raises(fr.NotAvailableError, match="positive variance"):
        fit.plot_text("random_effects_qq")


def test_loaded_model_plots_its_random_effects(fit, tmp_path):
    fit.save(tmp_path / "model.json")
    assert fr.load(tmp_path / "model.json").plot_text("random_effects") == fit.plot_text("ranef")


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("Reaction ~ (1 | Subject)", {}),
        ("Reaction ~ (Days | Subject)", {"weights": "Days + 1"}),
        ("log(Reaction) ~ Days + offset(Days / 99) + (1 | Subject)", {"freq_weights": "Days + 1"}),
    ],
)
def test_plots_of_streamed_fits_draw_or_give_a_reason(formula, options, tmp_path):
    data = write_parquet_parts(load_dataset("lme4::sleepstudy"), tmp_path)
    fit, drawn_kinds = fr.mixed(formula, data, **options), set()
    for kind in fit.charts():
        with suppress(fr.NotAvailableError):
            fit.plot_text(kind)
            drawn_kinds.add(kind)
    assert {"fit", "residuals", "qq", "random_effects", "random_effects_qq"} <= drawn_kinds
    assert "random slopes" in [check.name for check in fit.diagnose().checks]


def test_report_has_the_random_effects(fit, tmp_path):
    fit.report(tmp_path / "report.html")
    assert "<h2>Random effects</h2>" in (tmp_path / "report.html").read_text()
