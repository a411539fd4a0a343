"""The result of fitting a separate model to each group."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from formulareg.errors import NotAvailableError, UnknownKeyError
from formulareg.estimation.by_groups import ByGroupSolution
from formulareg.families.multi_equation import MultiEquationFamily
from formulareg.messages import format_suggestion
from formulareg.reporting.render.report import Report
from formulareg.reporting.table_options import TableOptions
from formulareg.results.base import Result, wrap_fit
from formulareg.type_aliases import FloatArray
lazy from formulareg.model.by_groups import decode_group_keys
lazy from formulareg.reporting.grouped_summary import build_grouped_summary
lazy from formulareg.reporting.plots.by_groups import (
    build_group_coefficient_charts,
    build_group_fit_charts,
    build_group_residual_charts,
)

if TYPE_CHECKING:
    from formulareg.model.grouped_fit import GroupedFit
    from formulareg.reporting.plots.dispatch import ChartBuilder
    from formulareg.reporting.render.charts import Chart


class GroupedResult(Result, solution=ByGroupSolution):
    """A separate model for each group of `by`. `fit[key]` is the full result for one group."""

    _fit: GroupedFit

    @property
    def solution(self) -> ByGroupSolution:
        """The solver's output for all groups."""
        return self._fit.solution

    @cached_property
    def _group_labels(self) -> pd.Index[Any]:
        """The key of each group, as a MultiIndex if there are several grouping columns."""
        keys = decode_group_keys(self._fit.model_spec, self.solution.group_ids)
        names = [name.strip("()") if name == "(by)" else name for name in self._fit.options.by]
        index = pd.MultiIndex.from_arrays(keys, names=names)
        return index.get_level_values(0) if len(keys) == 1 else index

    def _build_group_table(self, values: FloatArray | None, name: str) -> pd.DataFrame:
        """Label `values` of shape (n_groups, n_coefficients); raise `NotAvailableError` if None."""
        if values is None:
            raise NotAvailableError(f"The {self.method} solver does not estimate {name}.")
        return pd.DataFrame(
            values, self._group_labels.view(), self._fit.coefficient_labels, copy=True
        )

    @property
    def params(self) -> pd.DataFrame:
        """The estimated coefficients, with one row per group."""
        return self._build_group_table(self.solution.coefficients, "coefficients")

    @property
    def bse(self) -> pd.DataFrame:
        """The standard errors of the coefficients, with one row per group."""
        return self._build_group_table(self._fit.compute_group_standard_errors(), "standard errors")

    @property
    def nobs(self) -> pd.Series[int]:  # type: ignore[override]
        """The number of observations in each group."""
        return pd.Series(self.solution.observation_counts, self._group_labels.view(), name="nobs")

    @property
    def rsquared(self) -> pd.Series[float]:  # type: ignore[override]
        """R² in each group."""
        return pd.Series(self.solution.rsquared, self._group_labels.view(), name="rsquared")

    def keys(self) -> list[Hashable]:
        """List the groups that have a fitted model. `dict(fit)` maps each to its result.

        Returns
        -------
        list
            The group keys, which are tuples if there are several grouping columns.
        """
        return list(self._group_labels[self.solution.is_fitted])

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self.keys())

    def __len__(self) -> int:
        return int(self.solution.is_fitted.sum())

    def __getitem__(self, key: Hashable) -> Any:
        """Return the result of the group `key`. Its class depends on the solver."""
        if isinstance(key, pd.Timestamp):
            key = np.datetime_as_string(key.to_datetime64(), unit="auto")
        if (group_index := self._index_by_key.get(key)) is None:
            hint = format_suggestion(str(key), map(str, self._group_labels[:1000]))
            raise UnknownKeyError(f"There is no group {key!r}. {hint}")
        if (fit := next(self._fit.iter_groups(np.array([group_index])))) is None:
            raise NotAvailableError(
                " ".join([f"The model could not be fitted to group {key!r}.", *self.notes])
            )
        return wrap_fit(fit)

    @cached_property
    def _index_by_key(self) -> dict[Hashable, int]:
        return {key: group_index for group_index, key in enumerate(self._group_labels)}

    def __repr__(self) -> str:
        return f"<{self.method} fits of {self.formula!r} in {len(self._group_labels):,} groups>"

    def _build_summary(self, options: TableOptions) -> Report:
        return build_grouped_summary(self._fit, self._group_labels, options)

    def charts(self) -> Mapping[str, ChartBuilder]:
        """Return the kinds of plot, which compare the groups: "fit", "residuals", "coefficients".

        Returns
        -------
        dict
            For each kind, the function that builds its charts.
        """
        builders: dict[str, ChartBuilder] = {
            "fit": partial(build_group_fit_charts, self._fit),
        }
        if not isinstance(self._fit.family, MultiEquationFamily):
            builders["residuals"] = partial(build_group_residual_charts, self._fit)
        if self.solution.coefficients is not None:
            builders["coefficients"] = partial(
                build_group_coefficient_charts, self._fit, self._group_labels
            )
        return builders

    def _build_overview_charts(self) -> list[Chart]:
        return self._build_charts(
            "coefficients" if "coefficients" in self.charts() else "fit", None, None, None
        )
