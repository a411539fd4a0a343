"""DataFrame and Series subclasses that print as formatted reports."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from typing import Any, cast

import pandas as pd

from formulareg.decorators import wrap_public_members
from formulareg.reporting.render.report import Report
from formulareg.reporting.render.tables import Notes, ReportTable
from formulareg.type_aliases import FilePath

# A table with more rows or columns than this uses the truncated display of pandas.
_MAX_PRINTED_LENGTH = 200

type PandasTable = pd.DataFrame | pd.Series[Any]


def build_table_report(table: PandasTable, title: str = "") -> Report:
    """Convert a DataFrame or Series to a `Report`, followed by `table.attrs["notes"]`.

    If `table.attrs["changes"]` names a column of term lists, each row of that column is shown as
    its difference from the preceding row. `table.attrs["headings"]` maps column names to the
    headings that are displayed for them.
    """
    frame = table.to_frame(table.name or "") if isinstance(table, pd.Series) else table
    notes = [Notes(table.attrs["notes"])] if table.attrs.get("notes") else []
    if has_changes := (changes_column := table.attrs.get("changes")) in list(frame.columns):
        frame = frame.assign(**{str(changes_column): _format_term_changes(frame[changes_column])})
    report_table = ReportTable.from_frame(frame)
    header, headings = report_table.header, table.attrs.get("headings", {})
    if has_changes:
        report_table = replace(report_table, formula_column=header.index(changes_column))
    if headings:
        displayed_header = [headings.get(name, name) for name in header]
        report_table = replace(report_table, header=displayed_header, data_header=header)
    return Report(title, "", [report_table, *notes])


def _format_term_changes(term_lists: Iterable[list[str]]) -> list[str]:
    """Format the first list in full, and each later list as its added and dropped terms."""
    rows = list(term_lists)
    texts = [", ".join(first_terms) or "(none)" for first_terms in rows[:1]]
    for previous_terms, current_terms in pairwise(rows):
        added = [f"+ {name}" for name in current_terms if name not in previous_terms]
        dropped = [f"- {name}" for name in previous_terms if name not in current_terms]
        texts.append(" ".join(added + dropped))
    return texts


@wrap_public_members
class _SavingMixin:
    """Mixin that provides `save` to a DataFrame or Series."""

    def save(self, path: FilePath) -> None:
        """Write the table and its notes to a file, in the format that its extension specifies.

        Parameters
        ----------
        path : str or Path
            The output file, with extension docx (Word), xlsx (Excel), txt, csv, tsv, json, html,
            htm, md or tex. Word and Excel files need the `formats` extra.
        """
        build_table_report(cast("PandasTable", self)).save(path)


class ReportFrame(_SavingMixin, pd.DataFrame):
    """A DataFrame that prints as a report. Operations on it return plain DataFrames."""

    def __repr__(self) -> str:
        is_printable = self.size and max(self.shape) <= _MAX_PRINTED_LENGTH
        return str(build_table_report(self) if is_printable else super().__repr__())

    def _repr_html_(self) -> str | None:
        return (
            build_table_report(self).as_html()
            if max(self.shape) <= _MAX_PRINTED_LENGTH
            else super()._repr_html_()  # type: ignore[misc]  # pandas-stubs omits it
        )


class ReportSeries(_SavingMixin, pd.Series):
    """A Series that prints as a report. Operations on it return plain Series."""

    def __repr__(self) -> str:
        return str(
            build_table_report(self) if 0 < len(self) <= _MAX_PRINTED_LENGTH else super().__repr__()
        )


def as_report_table[Table: PandasTable](table: Table) -> Table:
    """Wrap a DataFrame in a `ReportFrame`, or a Series in a `ReportSeries`, keeping its `attrs`."""
    report_table = (ReportSeries if isinstance(table, pd.Series) else ReportFrame)(table)
    report_table.attrs = table.attrs
    return cast("Table", report_table)
