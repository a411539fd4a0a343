"""Assembly of a fitted model's reports and plots into a self-contained HTML page."""

import base64
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from matplotlib.figure import Figure

from formulareg.errors import DataError, NotAvailableError
from formulareg.messages import escape_control_characters
from formulareg.model.fit import Fit
from formulareg.reporting.overview import iter_overview_sentences, list_definitions, list_findings
from formulareg.reporting.render.figures import render_offscreen
from formulareg.reporting.render.markup import escape_html, render_html_page
from formulareg.reporting.render.report import Report
from formulareg.reporting.render.tables import Notes


def build_report_page(
    fit: Fit,
    summary: Report,
    report_builders: Sequence[Callable[[], Report]],
    diagnostic_reports: Sequence[Report],
    figure_builders: Mapping[str, Callable[[], Figure]],
) -> str:
    """Return an HTML document: an overview, the contents, the reports, then the figures as PNG.

    A builder that raises `NotAvailableError` or `DataError` is skipped: a loaded model has no
    training data, and some computations are limited in size. The keys of `figure_builders` are the
    headings of the figures.
    """
    reports = [replace(summary, title="Model summary")]
    for build_report in report_builders:
        with suppress(NotAvailableError, DataError):
            reports.append(build_report())
    reports += diagnostic_reports
    sections = [(report.title, _render_report(fit, report)) for report in reports]
    for heading, build_figure in figure_builders.items():
        with suppress(NotAvailableError, DataError), render_offscreen():
            sections.append((heading, _render_figure(build_figure(), heading)))
    links = (
        f'<a href="#section-{number}">{_escape_text(heading)}</a>'
        for number, (heading, _) in enumerate(sections, 1)
    )
    fragments = [
        f"<h1>{_escape_text(summary.title)}</h1>",
        f"<p><code>{_escape_text(summary.subtitle)}</code></p>",
        f"<p>{_escape_text(' '.join(iter_overview_sentences(fit, reports)))}</p>",
        _render_list("ul", map(_escape_text, list_findings(reports))),
        f"<nav><h2>Contents</h2>{_render_list('ol', links)}</nav>",
        *(
            f'<section id="section-{number}"><h2>{_escape_text(heading)}</h2>\n{body}</section>'
            for number, (heading, body) in enumerate(sections, 1)
        ),
    ]
    return render_html_page(fit.model_spec.formula, "\n".join(fragments))


def _escape_text(text: str) -> str:
    return escape_html(escape_control_characters(text))


def _render_list(tag: str, items: Iterable[str]) -> str:
    elements = "".join(f"<li>{item}</li>" for item in items)
    return elements and f"<{tag}>{elements}</{tag}>"


def _render_report(fit: Fit, report: Report) -> str:
    sections = [*report.sections, Notes(list_definitions(fit, report), "Definitions")]
    return Report("", "", sections).as_html()


def _render_figure(figure: Figure, description: str) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    data_uri = f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    return f'<img alt="{description}" src="{data_uri}">'
