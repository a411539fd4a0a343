"""Rendering of reports as HTML, LaTeX and Markdown, with text escaped for each format."""

import html
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

from formulareg.messages import escape_control_characters
from formulareg.number_formats import is_number
from formulareg.reporting.render.tables import Notes, ReportTable, Section, SummaryItems

_PAGE_CSS = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430 }
body { max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.6rem; line-height: 1.2 }
h2 { margin: 2.2rem 0 .3rem; font-size: 1.25rem }
h1, p, li { overflow-wrap: anywhere }
nav ol { columns: 18rem }
a { color: #1f5fa8 }
h3 { margin: 2.2rem 0 .3rem; font-size: 1.25rem }
table { border-collapse: collapse; margin: 1rem 0; font-variant-numeric: tabular-nums }
table { display: block; overflow-x: auto }
th, td { padding: .22rem .8rem; border-bottom: 1px solid #dde2e8; white-space: nowrap }
th { border-bottom: 2px solid #8894a3 }
@media (max-width: 40rem) { th, td { padding: .2rem .35rem; font-size: .8rem } }
img { max-width: 100%; display: block; margin: 1rem 0 }
"""


@dataclass(frozen=True)
class _EscapedTable:
    """A table of formatted, escaped cells. `paddings` is their trailing space in digit widths."""

    header: list[str] | None
    rows: list[list[str]]
    is_left_aligned: list[bool]
    paddings: Sequence[Sequence[int]]
    rule_indices: Sequence[int] = ()


def _iter_escaped_sections(
    sections: Sequence[Section],
    escape: Callable[[str], str],
    format_number: Callable[[str], str] | None = None,
) -> Iterator[_EscapedTable | Notes]:
    """Yield the sections with `escape` applied, or `format_number` for numeric cells if given.

    Summary items become a table without a header, and empty notes are skipped.
    """

    def escape_cells(texts: Sequence[str]) -> list[str]:
        return [
            format_number(text)
            if format_number and is_number(text)
            else escape(escape_control_characters(text))
            for text in texts
        ]

    for section in sections:
        if isinstance(section, ReportTable):
            is_left_aligned = [
                index in section.left_aligned_columns for index in range(len(section.header))
            ]
            texts = [
                row + [""] * (len(is_left_aligned) - len(row)) for row in section.format_rows()
            ]
            rows = list(map(escape_cells, texts))
            yield _EscapedTable(
                escape_cells(section.header),
                rows,
                is_left_aligned,
                section.compute_paddings(texts),
                section.rule_indices,
            )
        elif isinstance(section, SummaryItems):
            lines = zip_longest(*section.format_items(), fillvalue=("", ""))
            rows = [escape_cells([text for pair in line for text in pair]) for line in lines]
            yield _EscapedTable(
                None, rows, [True, False] * len(section.columns), [[0] * len(row) for row in rows]
            )
        elif section.lines:
            yield replace(section, lines=escape_cells(section.lines))


def escape_html(text: str) -> str:
    """Escape HTML special characters, and prevent dollar signs from delimiting math."""
    # Notebooks typeset the text between two dollar signs unless they are in separate elements.
    return html.escape(text).replace("$", "<span>$</span>")


def _format_html_padding(digit_count: int) -> str:
    return (
        f"<span style='display:inline-block;width:{digit_count}ch'></span>" if digit_count else ""
    )


def render_html(title: str, subtitle: str, sections: Sequence[Section]) -> str:
    """Render a report as a `<div>` element that is excluded from MathJax typesetting."""

    def format_row(
        tag: str, cells: list[str], table: _EscapedTable, row_index: int | None = None
    ) -> str:
        paddings = [0] * len(cells) if row_index is None else table.paddings[row_index]
        cell_elements = (
            f"<{tag} style='text-align:{'left' if is_left_aligned else 'right'}'>"
            f"{text}{_format_html_padding(padding)}</{tag}>"
            for text, is_left_aligned, padding in zip(
                cells, table.is_left_aligned, paddings, strict=True
            )
        )
        border_style = (
            " style='border-top:2px solid #8894a3'" if row_index in table.rule_indices else ""
        )
        return f"<tr{border_style}>{''.join(cell_elements)}</tr>"

    lines = ['<div class="formulareg tex2jax_ignore mathjax_ignore">']
    if title:
        lines.append(f"<h3>{escape_html(escape_control_characters(title))}</h3>")
    if subtitle:
        lines.append(f"<p><code>{escape_html(escape_control_characters(subtitle))}</code></p>")
    for section in _iter_escaped_sections(sections, escape_html):
        if isinstance(section, Notes):
            template = "<li><code>{}</code></li>" if section.is_code else "<li>{}</li>"
            lines += [
                f"<p><b>{section.title}</b></p><ul>",
                *(template.format(line) for line in section.lines),
                "</ul>",
            ]
        else:
            head = (
                f"<thead>{format_row('th', section.header, section)}</thead>"
                if section.header
                else ""
            )
            body = (
                format_row("td", cells, section, row_index)
                for row_index, cells in enumerate(section.rows)
            )
            lines += [f"<table>{head}<tbody>", *body, "</tbody></table>"]
    return "\n".join([*lines, "</div>"])


def render_html_page(title: str, body: str) -> str:
    """Wrap the HTML fragment `body` in a complete document with an inline style sheet."""
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{html.escape(escape_control_characters(title[:200]))}</title>"
        f"<style>{_PAGE_CSS}</style>"
    )
    return f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n{body}\n</body></html>\n'


def _escape_markdown(text: str) -> str:
    """Escape HTML, inline Markdown syntax, and a leading marker that would start a list or rule."""
    escaped = re.sub(r"[\\`*_\[\]|$~#]", r"\\\g<0>", html.escape(text, quote=False))
    return re.sub(
        r"^([-+](?= |-|$))|^(\d+)(?=[.)] )",
        lambda match: f"{match[2] or ''}\\{match[1] or ''}",
        escaped,
    )


def render_markdown(title: str, subtitle: str, sections: Sequence[Section]) -> str:
    """Render a report as Markdown with pipe tables."""
    title, subtitle = (
        _escape_markdown(escape_control_characters(text)) for text in (title, subtitle)
    )
    blocks = [title and f"### {title}", subtitle]
    for section in _iter_escaped_sections(sections, _escape_markdown):
        if isinstance(section, Notes):
            blocks += [f"**{section.title}**", "\n".join(f"- {line}" for line in section.lines)]
        else:
            delimiter_row = [
                ":--" if is_left_aligned else "--:" for is_left_aligned in section.is_left_aligned
            ]
            rows = [section.header or [""] * len(delimiter_row), delimiter_row, *section.rows]
            blocks.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
    return "\n\n".join(filter(None, blocks))


_LATEX_ESCAPES = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    **{char: f"{{{char}}}" for char in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"$\sim$",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r'\texttt{"}',
}
# Lets the output compile without the booktabs package.
_BOOKTABS_FALLBACK = "".join(
    rf"\providecommand{{\{rule}}}{{\hline}}" for rule in ("toprule", "midrule", "bottomrule")
)
# Combining marks that pdfLaTeX supports on Latin letters.
_LATEX_ACCENTS = "\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327"


def _escape_latex_character(char: str) -> str:
    if char.isascii():
        return _LATEX_ESCAPES.get(char, char)
    base, *diacritics = list(unicodedata.normalize("NFD", char))
    is_accented = (
        char < "\u0180"
        and base.isascii()
        and len(diacritics) == 1
        and diacritics[0] in _LATEX_ACCENTS
    )
    if is_accented or char in "ßæÆøØœŒłŁ°±²³µ×£€¥§":  # noqa: RUF001
        return char
    # Other characters are errors in pdfLaTeX, which gets the code point instead. XeLaTeX and
    # LuaLaTeX, which define \Umathcode, get the character.
    return rf"\ifdefined\Umathcode {char}\else{{[}}U+{ord(char):04X}{{]}}\fi{{}}"


def _escape_latex(text: str) -> str:
    """Escape `text` for LaTeX, and break the ligatures that turn repeated hyphens into dashes."""
    return re.sub("-(?=-)", "-{}", "".join(map(_escape_latex_character, text)))


def _format_latex_number(text: str) -> str:
    """Typeset "<" and minus signs in math mode, except for the sign of an exponent."""
    return text.replace("<", "$<$").replace("-", "$-$").replace("e$-$", "e-")


def _pad_latex_cell(text: str, padding: int) -> str:
    """Append `padding` invisible digits. A significance star has the same width as a digit."""
    return text + rf"\phantom{{{'0' * padding}}}" if padding else text


def render_latex(title: str, subtitle: str, sections: Sequence[Section]) -> str:
    """Render a report as a LaTeX fragment, with a booktabs-style `tabular` for each table."""
    title, subtitle = (_escape_latex(escape_control_characters(text)) for text in (title, subtitle))
    blocks = [title and rf"\noindent\textbf{{{title}}}", subtitle and rf"\noindent {subtitle}"]
    blocks.append(_BOOKTABS_FALLBACK)
    for section in _iter_escaped_sections(sections, _escape_latex, _format_latex_number):
        if isinstance(section, Notes):
            lines = [rf"\noindent {line}\par" for line in section.lines]
            blocks.append("\n".join([r"{\smallskip\footnotesize", *lines, "}"]))
            continue
        column_spec = "".join(
            "l" if is_left_aligned else "r" for is_left_aligned in section.is_left_aligned
        )
        lines = [rf"\medskip\noindent\begin{{tabular}}{{{column_spec}}}", r"\toprule"]
        if section.header:
            lines += [" & ".join(section.header) + r" \\", r"\midrule"]
        for row_index, (row, paddings) in enumerate(
            zip(section.rows, section.paddings, strict=True)
        ):
            lines += [r"\midrule"] if row_index in section.rule_indices else []
            lines.append(" & ".join(map(_pad_latex_cell, row, paddings, strict=True)) + r" \\")
        blocks.append("\n".join([*lines, r"\bottomrule", r"\end{tabular}"]))
    return "\n\n".join(filter(None, blocks))
