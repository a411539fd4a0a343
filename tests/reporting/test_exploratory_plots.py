"""The box plots and scatterplot matrices of `look`."""

import numpy as np
import pytest
from matplotlib import cbook
from matplotlib.figure import Figure
from support import assert_close, make_glm_data, write_parquet_parts

import formulareg as fr


def test_box_plots_match_matplotlib_for_frames_and_files(tmp_path):
    data = make_glm_data("gamma", row_count=8000)
    for source in (data, write_parquet_parts(data, tmp_path)):
        layers = fr.look(source, "y", "g", by="h")._build_chart().layers
        for boxes, points, (_, rows) in zip(layers[:3], layers[3:], data.groupby("h"), strict=True):
            expected = cbook.boxplot_stats([group.y for _, group in rows.groupby("g")])
            keys = "whislo", "q1", "med", "q3", "whishi"
            assert_close(boxes.statistics, [[box[key] for key in keys] for box in expected])
            assert_close(np.sort(points.y), np.sort(np.hstack([box["fliers"] for box in expected])))


def test_text_box_plot_lists_the_median_of_each_level():
    drawing = fr.look({"y": [1, 2, 9, 4, 5, 6], "g": list("aaabbb")}, "y", "g")
    rows = [line.split() for line in drawing.plot_text().splitlines()[1:3]]
    assert [(row[0], float(row[-1])) for row in rows] == [("a", 2), ("b", 5)]
    assert len(drawing.plot().axes[0].patches) == 2


@pytest.mark.parametrize("variables", [["y", "log(x)", "z"], "y ~ log(x) * poly(z, 2)"])
def test_scatterplot_matrix_has_a_panel_for_each_pair(data, variables):
    axes = np.reshape(fr.look(data, variables).plot().axes, (3, 3))
    assert [ax.get_xlabel() for ax in axes[-1]] == ["y", "log(x)", "z"]
    assert_close(axes[0, 1].collections[0].get_offsets(), np.c_[np.log(data.x), data.y])
    assert_close(axes[2, 0].collections[0].get_offsets(), data[["y", "z"]])
    assert sum(bar.get_height() for bar in axes[1, 1].patches) == len(data)


def test_default_is_a_matrix_of_the_numeric_columns_that_fits_the_terminal(data):
    drawing = fr.look(data, by="h")
    text = drawing.plot_text(width=60)
    assert max(map(len, text.splitlines())) <= 60
    names = [line.split()[-1] for line in text.splitlines()[1:] if line[-1].isalpha()]
    assert names == ["y", "x", "z", "w", "firm"]
    axes = Figure().subplots(5, 5)
    drawing.plot(ax=axes)
    assert len(axes[1, 0].collections) == 3


def test_text_matrix_draws_columns_too_wide_for_tick_labels(data):
    drawing = fr.look(data.assign(x=data.x + 1e9), ["y", "x", "z", "w", "h"])
    assert drawing.plot_text(width=40).count("┌") == 10


def test_matrix_has_date_ticks_for_a_date_column():
    figure = fr.look("ggplot2::economics", ["pop", "date", "unemploy"]).plot()
    figure.canvas.draw()
    assert "2000" in [label.get_text() for label in figure.axes[3].get_yticklabels()]


def test_formula_with_one_predictor_is_a_scatter_plot(data):
    points = fr.look(data, "y ~ x").plot().axes[0].collections[0]
    assert_close(points.get_offsets(), data[["x", "y"]])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([["y", "z"], "x"], "y has 2 variables"), (["y ~ x + zz"], "zz"), (["g", "x"], "4 levels")],
)
def test_invalid_variables_raise_with_the_reason(data, arguments, message):
    with pytest.raises(fr.FormulaRegError, match=message):
        fr.look(data, *arguments)
