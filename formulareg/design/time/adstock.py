"""Geometric carry-over, `x[t] + decay * adstock[t - 1]`, within each panel unit."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
lazy from scipy.linalg import solve_banded

from formulareg.errors import emit_warning
from formulareg.messages import format_count
from formulareg.type_aliases import FloatArray, IndexArray, MaskArray


@dataclass(frozen=True, eq=False)
class PanelSeries:
    """The values of one variable by unit and period.

    Attributes
    ----------
    unit_labels : tuple of str
        The label of each unit code.
    unit_codes, periods : ndarray of shape (n_rows,)
        The unit and the period of each value.
    values : ndarray of shape (n_rows,)
        NaN where missing.
    """

    unit_labels: tuple[str, ...]
    unit_codes: IndexArray
    periods: IndexArray
    values: FloatArray

    @classmethod
    def from_parts(cls, parts: list[PanelSeries]) -> PanelSeries:
        """Concatenate `parts` and sort the rows stably by unit and period."""
        labels = pd.Index(list(dict.fromkeys(x for part in parts for x in part.unit_labels)))
        unit_codes = np.concatenate(
            [labels.get_indexer(pd.Index(part.unit_labels))[part.unit_codes] for part in parts]
        )
        periods = np.concatenate([part.periods for part in parts])
        values = np.concatenate([part.values for part in parts])
        series = cls(tuple(labels), unit_codes, periods, values)
        return series.take_rows(np.lexsort([periods, unit_codes]))

    def take_rows(self, rows: IndexArray | MaskArray) -> PanelSeries:
        """Return the rows selected by an index array or a boolean mask."""
        return PanelSeries(
            self.unit_labels, self.unit_codes[rows], self.periods[rows], self.values[rows]
        )

    @cached_property
    def elapsed_periods(self) -> FloatArray:
        """The periods since the previous row of a sorted series; infinite where a unit starts."""
        is_same_unit = np.diff(self.unit_codes, prepend=-1) == 0
        return np.where(is_same_unit, np.diff(self.periods, prepend=0), np.inf)

    @cached_property
    def _search_keys(self) -> tuple[pd.Index[str], IndexArray, IndexArray]:
        """The unit labels, the distinct periods, and each row's increasing key of both."""
        distinct_periods, period_codes = np.unique(self.periods, return_inverse=True)
        keys = self.unit_codes * len(distinct_periods) + period_codes
        return pd.Index(self.unit_labels), distinct_periods, keys

    def find_rows(self, other: PanelSeries) -> IndexArray:
        """Return the index in this sorted series of each row of `other`, or -1 if it has none."""
        if not len(self.values):
            return np.full(len(other.values), -1)
        labels, distinct_periods, keys = self._search_keys
        unit_codes = labels.get_indexer(pd.Index(other.unit_labels))[other.unit_codes]
        period_codes = distinct_periods.searchsorted(other.periods)
        indices = keys.searchsorted(unit_codes * len(distinct_periods) + period_codes)
        indices = indices.clip(max=len(keys) - 1)
        is_match = (self.unit_codes[indices] == unit_codes) & (
            self.periods[indices] == other.periods
        )
        return np.where(is_match, indices, -1)

    def with_rows(self, new_rows: PanelSeries) -> PanelSeries:
        """Return this sorted series with `new_rows` added, replacing those at the same times.

        A missing value replaces nothing.
        """
        indices, is_observed = self.find_rows(new_rows), ~np.isnan(new_rows.values)
        values, is_replacement = self.values.copy(), (indices >= 0) & is_observed
        values[indices[is_replacement]] = new_rows.values[is_replacement]
        return self.from_parts([replace(self, values=values), new_rows.take_rows(indices < 0)])

    def compute_adstock(self, decay: float) -> FloatArray:
        """Return the adstock of each row of this sorted series, of shape (n_rows,).

        A period without a row adds nothing. A unit's series starts at its first observed value,
        and is NaN from any later missing one, since all later values depend on it.
        """
        if not len(self.values):
            return self.values
        is_missing, is_start = np.isnan(self.values), np.isinf(self.elapsed_periods)
        carry_factors = np.where(is_start, 0, decay**self.elapsed_periods)
        # The recursion is a lower bidiagonal system with a unit diagonal.
        bands = np.array([np.ones(len(is_start)), np.append(-carry_factors[1:], 0)])
        adstock = solve_banded((1, 0), bands, np.nan_to_num(self.values), check_finite=False)
        if decay and is_missing.any():
            has_started = pd.Series(~is_missing).groupby(self.unit_codes).cummax()
            is_missing |= (has_started & is_missing).groupby(self.unit_codes).cummax().to_numpy()
        return np.where(is_missing, np.nan, adstock)

    def summarize_rows(self, last_period: int, decay: float) -> PanelSeries:
        """Return this sorted series with at most two rows per unit up to `last_period`.

        The last of them holds the adstock, so that later rows have the same adstock as before.
        The first is zero, and marks the period in which the unit starts.
        """
        is_summarized, is_start = self.periods <= last_period, np.isinf(self.elapsed_periods)
        is_end = is_summarized & np.append((is_start | ~is_summarized)[1:], True)
        adstock = self.compute_adstock(decay)
        # NaN after an observed value is unknown, but NaN before the first one only delays it.
        has_started = np.isin(
            self.unit_codes, self.unit_codes[is_summarized & ~np.isnan(self.values)]
        )
        values = np.select([~is_summarized, is_end, has_started], [self.values, adstock, 0], np.nan)
        return replace(self, values=values).take_rows(~is_summarized | is_start | is_end)

    def find_unit_bounds(self, other: PanelSeries) -> tuple[FloatArray, FloatArray]:
        """Return the first and last period here of the unit of each row of `other`, or NaN."""
        bounds = pd.Series(self.periods).groupby(self.unit_codes).agg(["min", "max"])
        unit_codes = pd.Index(self.unit_labels).get_indexer(pd.Index(other.unit_labels))
        first_periods, last_periods = bounds.reindex(unit_codes).to_numpy(float)[other.unit_codes].T
        return first_periods, last_periods

    def count_absent_periods(self, row_mask: MaskArray | bool = True) -> int:
        """Return the number of periods without a row that directly precede those in `row_mask`."""
        elapsed_periods = self.elapsed_periods
        return int((elapsed_periods[np.isfinite(elapsed_periods) & row_mask] - 1).sum())


@dataclass(frozen=True, eq=False)
class Adstock:
    """The fitted state of a call of `adstock`.

    Attributes
    ----------
    expression : str
        The text of its first argument.
    decay : float
        The proportion that carries over from one period to the next.
    input_types : dict of str to str
        The training type of each data column that `expression` reads.
    history : PanelSeries
        The sorted values of `expression` in all rows of the data, which new rows continue. They
        may start at any time, as those held out do.
    last_summarized_period : int or None
        In a saved model, the period up to which `history` has only the result of
        `PanelSeries.summarize_rows`.
    """

    expression: str
    decay: float
    input_types: dict[str, str]
    history: PanelSeries
    last_summarized_period: int | None = None

    def summarize_history(self, last_period: int) -> Adstock:
        """Return a copy that holds only what the rows after `last_period` need."""
        history = self.history.summarize_rows(last_period, self.decay)
        return replace(self, history=history, last_summarized_period=last_period)

    def extend_series(self, new_rows: PanelSeries) -> FloatArray:
        """Return the adstock of each of the sorted `new_rows`, of shape (n_rows,).

        Issue a `FormulaRegWarning` if periods are absent before a new time, or if a row is NaN
        because the history before it is summarized.
        """
        history, is_unknown = self._select_history(new_rows)
        if unknown_count := int(is_unknown.sum()):
            message = (
                f"The adstock of {self.expression} is NaN in {format_count(unknown_count, 'row')} "
                "within the training period, because a saved model holds only its final value. "
                "Later rows continue from that value. To recompute it, include all rows from the "
                "first training time."
            )
            emit_warning(message)
        series = history.with_rows(new_rows.take_rows(~is_unknown))
        if absent_count := series.count_absent_periods(history.find_rows(series) < 0):
            message = f"In the new rows, {_describe_absent_periods(absent_count)}"
            emit_warning(message)
        values = np.append(series.compute_adstock(self.decay), np.nan)[series.find_rows(new_rows)]
        return np.where(is_unknown | np.isnan(new_rows.values), np.nan, values)

    def _select_history(self, new_rows: PanelSeries) -> tuple[PanelSeries, MaskArray]:
        """Return the history that `new_rows` continue, and a mask of those that it cannot serve.

        A summarized unit is recomputed from `new_rows` alone if they include its first period.
        """
        history = self.history
        if self.last_summarized_period is None:
            return history, np.zeros(len(new_rows.values), bool)
        summary = history.take_rows(history.periods <= self.last_summarized_period)
        first_periods, last_periods = summary.find_unit_bounds(new_rows)
        restarted_codes = new_rows.unit_codes[new_rows.periods <= first_periods]
        is_restarted = np.isin(new_rows.unit_codes, restarted_codes)
        restarted_starts, _ = new_rows.take_rows(is_restarted).find_unit_bounds(history)
        is_unknown = ~is_restarted & (new_rows.periods <= last_periods)
        return history.take_rows(np.isnan(restarted_starts)), is_unknown

    def build_notes(self) -> list[str]:
        """Return notes on the absent periods and the missing values of `history`."""
        notes, history = [], self.history
        if absent_count := history.count_absent_periods():
            notes.append(_describe_absent_periods(absent_count))
        is_observed = ~np.isnan(history.values)
        if not is_observed.all() and (
            lost_count := np.count_nonzero(
                np.isnan(history.compute_adstock(self.decay)) & is_observed
            )
        ):
            text = self.expression
            notes.append(
                f"The adstock of {text} is unknown in {format_count(int(lost_count), 'row')} after "
                f"a missing value. If missing means zero, write ifelse(is.na({text}), 0, {text}) "
                "inside adstock."
            )
        return notes


def _describe_absent_periods(period_count: int) -> str:
    """Return the sentence that says how `adstock` treats `period_count` periods without a row."""
    return (
        f"adstock decays over {format_count(period_count, 'period')} without a row, and counts "
        "the input there as zero."
    )
