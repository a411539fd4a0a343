"""The result of stepwise or best subset selection."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING, cast

import numpy as np
import pandas as pd

from formulareg.errors import SettingError
from formulareg.formula.editing import restrict_terms
from formulareg.inference.marginal.estimates import as_name_list
from formulareg.messages import format_list
from formulareg.results.base import get_fit, wrap_fit
from formulareg.results.diagnostics import diagnose_fit
from formulareg.results.display_frames import as_report_table
from formulareg.results.glm import GLMResult
from formulareg.results.linear import LinearResult
from formulareg.results.ols import OLSResult
from formulareg.solvers import get_setting_fields
from formulareg.solvers.selection.search_record import SelectionRecord
from formulareg.solvers.solutions import SelectedSolution, is_sequential_search
lazy from formulareg.reporting.plots.search_path import build_search_path_charts
lazy from formulareg.resampling.refit import get_unpenalized_options, refit_model

if TYPE_CHECKING:
    from formulareg.reporting.diagnosis import Diagnosis
    from formulareg.reporting.plots.dispatch import ChartBuilder


class SelectionResult(LinearResult, solution=SelectedSolution):
    """A model chosen by stepwise or best subset selection. Excluded terms have coefficient 0."""

    @property
    def solution(self) -> SelectedSolution:
        """The solver's output, including the terms of each model on the search path."""
        return cast("SelectedSolution", self._fit.solution)

    def _list_step_terms(self, step: int) -> list[str]:
        terms = self._fit.model_spec.terms
        return [
            terms[term_index].label for term_index in np.flatnonzero(self.solution.term_masks[step])
        ]

    @property
    def selected(self) -> list[str]:
        """The labels of the selected terms, in formula order."""
        return self._list_step_terms(self.solution.selected_index)

    @property
    def path(self) -> pd.DataFrame:
        """The terms, ssr (or deviance), aic and bic of each model on the search path.

        The index is the step for stepwise selection, and the number of columns, from 1, for best
        subset selection. `terms` contains the full list of each model, but prints as its
        difference from the preceding row.
        """
        solution = self.solution
        columns = {
            "terms": list(map(self._list_step_terms, range(len(solution.ranks)))),
            self._fit.loss_labels.total_column: solution.losses,
            "aic": solution.aic,
            "bic": solution.bic,
        }
        table = pd.DataFrame(columns, self._path_index)
        table = table if is_sequential_search(self.method) else table[solution.ranks > 0]
        table.attrs["changes"] = "terms"
        return as_report_table(table)

    @property
    def _path_index(self) -> pd.Index[int]:
        if is_sequential_search(self.method):
            return pd.RangeIndex(len(self.solution.ranks), name="step")
        return pd.Index(self.solution.ranks, dtype=int, name="columns", copy=True)

    def refit(self, at: int | None = None, **settings: object) -> OLSResult | GLMResult:
        """Refit only the selected terms to the same rows, to obtain standard errors and tests.

        Parameters
        ----------
        at : int, optional
            The index label in `path` (a step or a number of columns) of the model to refit. The
            default is the selected model.
        **settings
            Settings of `ols`, or of `glm` if the search had a `family`, such as `cov_type`.

        Returns
        -------
        OLSResult or GLMResult
            The refitted model. Its tests are not adjusted for the selection, as a note states.
            Cross-validation and the bootstrap repeat the selection in each resample.
        """
        fit, model_spec = self._fit, self._fit.model_spec
        steps = self._path_index.tolist()
        if at is not None and at not in steps:
            raise SettingError(
                f"at must be an index label of path ({format_list(steps, 'or')}), not {at!r}."
            )
        is_selected = self.solution.term_masks[
            self.solution.selected_index if at is None else steps.index(at)
        ]
        terms = model_spec.expanded_terms
        selected, rejected = (
            list(compress(terms.terms, mask)) for mask in (is_selected, ~is_selected)
        )
        overrides: dict[str, object] = {
            "formula": restrict_terms(
                model_spec.original_terms, terms, selected, model_spec.dot_columns
            ),
            **get_unpenalized_options(fit),
        }
        solver = fit.require_training_data("refit()").solver
        search_settings = {name: getattr(solver, name) for name in get_setting_fields(solver)}
        forced_names = as_name_list(search_settings.pop("keep"))
        forced = [model_spec.require_term(name, "keep").variables for name in forced_names]
        term_labels = [
            tuple(map(terms.format_term, term_list)) for term_list in (selected, rejected, forced)
        ]
        search = SelectionRecord(self.method, search_settings, at, *term_labels)
        selected_fit = refit_model(fit, overrides | settings | {"search": search})
        notes = dict.fromkeys([*fit.data_notes, *selected_fit.data_notes])
        result = wrap_fit(replace(selected_fit, data_notes=tuple(notes)))
        return cast("OLSResult | GLMResult", result)

    def _diagnose(self) -> Diagnosis:
        note = "These checks are of the selected terms. Tests of a refit ignore the selection."
        return diagnose_fit(get_fit(self.refit()), get_unpenalized_options(self._fit), [note])

    def charts(self) -> Mapping[str, ChartBuilder]:
        """Return the kinds of plot, which show the search for "path".

        Returns
        -------
        dict
            For each kind, the function that builds its charts.
        """
        return {**super().charts(), "path": partial(build_search_path_charts, self._fit)}
