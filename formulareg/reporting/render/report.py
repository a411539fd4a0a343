"""The `Report` class and its export to text, markup, JSON and CSV."""

import csv
import io
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from formulareg.decorators import wrap_public_members
from formulareg.messages import escape_spreadsheet_formula, validate_choice
from formulareg.reporting.render.markup import (
    render_html,
    render_html_page,
    render_latex,
    render_markdown,
)
from formulareg.reporting.render.plain_text import render_text
from formulareg.reporting.render.tables import Notes, ReportTable, Section, SummaryItems, is_nan
from formulareg.runtime.atomic_files import write_atomically, write_text
from formulareg.solvers.settings import check_integer
from formulareg.type_aliases import FilePath
lazy from formulareg.reporting.render.excel import render_xlsx
lazy from formulareg.reporting.render.word import render_docx

MIN_TEXT_WIDTH = 20
METHOD_BY_SUFFIX = {
    ".txt": "as_text",
    **dict.fromkeys((".csv", ".tsv"), "as_csv"),
    ".json": "as_json",
    **dict.fromkeys((".html", ".htm"), "as_html"),
    ".md": "as_markdown",
    ".tex": "as_latex",
}
TABLE_SUFFIXES = (*METHOD_BY_SUFFIX, ".docx", ".xlsx")


@wrap_public_members
@dataclass(frozen=True, repr=False)
class Report:
    """Tables and notes that print as text, display as HTML and export to other formats.

    Attributes
    ----------
    title, subtitle : str
        The heading and the line below it. Either may be empty.
    sections : sequence of ReportTable, SummaryItems or Notes
        The content, in display order.
    data : dict
        Additional top-level entries of the JSON document.
    csv_table : ReportTable or None
        The table of the CSV and TSV formats, if it is not the first of `sections`.
    """

    title: str
    subtitle: str
    sections: Sequence[Section]
    data: dict[str, Any] = field(default_factory=dict)
    csv_table: ReportTable | None = None

    def as_text(self, width: int | None = None) -> str:
        """Return the report as plain text.

        Parameters
        ----------
        width : int, optional
            The maximum length of a line, at least 20. A table that is wider is wrapped, split into
            blocks of columns, or printed as a record for each row. The default is no limit.

        Returns
        -------
        str
            The text, without a final line break.
        """
        if width is not None:
            check_integer("width", width, MIN_TEXT_WIDTH)
        return render_text(self.title, self.subtitle, self.sections, width)

    def as_html(self) -> str:
        """Return the report as an HTML fragment."""
        return render_html(self.title, self.subtitle, self.sections)

    def as_latex(self) -> str:
        """Return the report as a LaTeX fragment with booktabs tables."""
        return render_latex(self.title, self.subtitle, self.sections)

    def as_markdown(self) -> str:
        """Return the report as Markdown."""
        return render_markdown(self.title, self.subtitle, self.sections)

    def as_json(self) -> str:
        """Return the report as JSON at full precision, with null for non-finite values."""
        notes: list[str] = []
        statistics, tables = {}, []
        for section in self.sections:
            if isinstance(section, SummaryItems):
                statistics.update(
                    {label: value for column in section.columns for label, value in column.items()}
                )
            elif isinstance(section, Notes):
                notes += section.lines
            else:
                tables.append(
                    {"columns": section.data_header or section.header, "rows": section.rows}
                )
        document = {"title": self.title, **self.data, "statistics": statistics, "tables": tables}
        return json.dumps(_replace_non_finite(document | {"notes": notes}), indent=2)

    def as_csv(self) -> str:
        """Return the main table as CSV at full precision, or the statistics if there is none."""
        return self._format_delimited(",")

    def _format_delimited(self, delimiter: str) -> str:
        summary_columns = (
            column
            for section in self.sections
            if isinstance(section, SummaryItems)
            for column in section.columns
        )
        statistics = ReportTable(
            ["", "value"], [pair for column in summary_columns for pair in column.items()]
        )
        table = self.csv_table or next(
            (section for section in self.sections if isinstance(section, ReportTable)), statistics
        )
        buffer = io.StringIO()
        rows = (
            [_format_csv_cell(cell) for cell in row]
            for row in [table.data_header or table.header, *table.rows]
        )
        csv.writer(buffer, delimiter=delimiter, lineterminator="\n").writerows(rows)
        return buffer.getvalue().removesuffix("\n")

    def save(self, path: FilePath) -> None:
        """Write the report to a file, in the format that its extension specifies.

        Parameters
        ----------
        path : str or Path
            The output file, with extension docx (Word), xlsx (Excel), txt, csv, tsv, json, html,
            htm, md or tex. Word and Excel files need the `formats` extra.
        """
        suffix = Path(path).suffix.lower()
        validate_choice("file extension for a table", suffix, TABLE_SUFFIXES)
        if suffix not in METHOD_BY_SUFFIX:
            render = render_docx if suffix == ".docx" else render_xlsx
            document = render(self.title, self.subtitle, self.sections)
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(document)
            return
        content = (
            self._format_delimited("\t")
            if suffix == ".tsv"
            else getattr(self, METHOD_BY_SUFFIX[suffix])()
        )
        if suffix in (".html", ".htm"):
            content = render_html_page(self.title, content)
        write_text(path, f"{content}\n")

    __str__ = __repr__ = as_text
    _repr_html_ = as_html


def _format_csv_cell(cell: object) -> object:
    if isinstance(cell, str):
        return escape_spreadsheet_formula(cell)
    return None if is_nan(cell) else cell


def _replace_non_finite(value: object) -> object:
    """Recursively replace NaN and infinity, which JSON cannot represent, with None."""
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_replace_non_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
