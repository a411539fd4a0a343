"""Escaping and precision in text, HTML, Markdown, LaTeX, CSV, JSON and plot output.

Each output is parsed or compiled, and its content is compared with the fit's labels and values.
"""

import csv
import io
import json
import shutil
import subprocess
from html.parser import HTMLParser

import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure
from support import README_FORMULA, assert_close

import formulareg as fr

SPECIAL_LEVELS = [
    "0 first",
    "1. < HS Grad",
    "a_b|c",
    "50% & $x$ #1",
    "<script>{~^\\}",
    "é β 字",
    "\x1b[2J\nnew",
]
SPECIAL_COLUMN_NAME = "=cmd|$a_1$"


@pytest.fixture
def special_character_fit(data):
    data = data.assign(
        g=np.resize(SPECIAL_LEVELS, len(data)), **{SPECIAL_COLUMN_NAME: data.x * 1e9}
    )
    return fr.ols(f"y ~ `{SPECIAL_COLUMN_NAME}` + g + I(z / 1e12)", data)


class HTMLCollector(HTMLParser):
    """A parser that collects the tag names and the text content of an HTML string."""

    def __init__(self, text):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_text_summary_preserves_labels_and_precision(special_character_fit):
    text = str(special_character_fit.summary())
    assert "\x1b" not in text
    rows = {
        label: line.split(label)[1].split()
        for line in text.splitlines()[12:22]
        for label in (SPECIAL_COLUMN_NAME, "I(z / 1e12)")
        if line.startswith(label)
    }
    for label, fields in rows.items():
        assert_close(float(fields[0]), special_character_fit.params[label], 1e-4)
    assert len(rows) == 2
    assert "Reference levels: g = " in text


def test_html_output_escapes_special_characters(special_character_fit, tmp_path):
    special_character_fit.report(tmp_path / "page.html")
    for text in (
        special_character_fit.summary().as_html(),
        fr.compare(special_character_fit, special_character_fit).as_html(),
        (tmp_path / "page.html").read_text(),
    ):
        page = HTMLCollector(text)
        assert "script" not in page.tags
        assert all(level in page.text for level in SPECIAL_LEVELS[1:-1])
    assert "img" in page.tags
    assert "Findings" in page.text


def test_markdown_output_escapes_special_characters(special_character_fit):
    from markdown_it import MarkdownIt

    page = HTMLCollector(
        MarkdownIt().enable("table").render(special_character_fit.summary().as_markdown())
    )
    assert "table" in page.tags
    assert not page.tags & {"script", "em", "a"}
    assert all(f"g[T.{level}]" in page.text for level in SPECIAL_LEVELS[1:-1])


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_latex_compiles(special_character_fit, tmp_path):
    body = "\n\n".join(
        report.as_latex()
        for report in (
            special_character_fit.summary(),
            special_character_fit.diagnose(),
            fr.compare(special_character_fit),
        )
    )
    (tmp_path / "a.tex").write_text(
        f"\\documentclass{{article}}\\begin{{document}}\n{body}\n\\end{{document}}"
    )
    process = subprocess.run(
        ["pdflatex", "-halt-on-error", "a.tex"], cwd=tmp_path, capture_output=True, check=False
    )
    assert process.returncode == 0, process.stdout[-800:]


def test_csv_and_json_have_full_precision(special_character_fit):
    rows = list(csv.reader(io.StringIO(special_character_fit.summary().as_csv())))
    assert rows[2][0] == f"'{SPECIAL_COLUMN_NAME}"
    assert [float(row[1]) for row in rows[1:]] == special_character_fit.params.tolist()
    document = json.loads(special_character_fit.summary().as_json())
    assert document["params"] == special_character_fit.params.to_dict()


def test_plots_accept_axes_and_preserve_rcparams(special_character_fit):
    original_rcparams, figure = dict(matplotlib.rcParams), Figure()
    plot_arguments = [
        ("coefficients",),
        ("fit", SPECIAL_COLUMN_NAME, "g"),
        ("residuals", "g"),
        ("residuals", "w"),
        ("partial", "g"),
        ("loss", SPECIAL_COLUMN_NAME),
    ]
    for args, ax in zip(plot_arguments, figure.subplots(len(plot_arguments)), strict=True):
        assert special_character_fit.plot(*args, ax=ax) is figure
    figure.savefig(io.BytesIO(), format="svg")
    assert figure.axes[1].get_xlabel() == SPECIAL_COLUMN_NAME.replace("$", r"\$")
    assert str(dict(matplotlib.rcParams)) == str(original_rcparams)


def test_default_plot_has_four_residual_panels(marketing):
    fit = fr.ols(README_FORMULA, marketing)
    axes = fit.plot().axes
    assert [ax.get_title().partition(",")[0] for ax in axes] == [
        "Residuals vs fitted",
        "Histogram of residuals",
        "Normal Q-Q",
        "Scale-location",
    ]
    assert_close(
        axes[0].collections[0].get_offsets(), np.c_[fit.fittedvalues, fit.resid], atol=1e-12
    )
    influential_rows = fit.influence()["cooks_d"].nlargest(3).index
    labels = {text.get_text() for text in fit.plot("leverage").axes[0].texts}
    assert labels == set(map(str, influential_rows))


def test_the_summary_names_collinear_terms():
    summary = str(fr.ols("Balance ~ Income + Limit + Rating", "ISLR::Credit").summary())
    expected = "Limit is collinear with Rating"
    assert expected in summary.replace("Rating is collinear with Limit", expected)


def test_marketing_dataset_has_documented_significant_terms(marketing):
    fit = fr.ols("Sales ~ TV * Radio + I(TV^2) + Ethnicity", marketing)
    assert fit.pvalues[["TV:Radio", "I(TV^2)"]].max() < 1e-9 < 0.1 < fit.test("Ethnicity")["pvalue"]
