"""The record of the model selection behind a fit, and a solver that repeats it for resampling."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import compress
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from formulareg.estimation.solution import Linear
from formulareg.formula.editing import add_terms
from formulareg.formula.terms import Terms
from formulareg.solvers import make_solver, with_classical_covariance
from formulareg.solvers.settings import Solver, setting
from formulareg.type_aliases import FoldsLike, RowValues
lazy from formulareg.solvers.selection.selector import Selector

if TYPE_CHECKING:
    from formulareg.estimation.problem import Problem


@dataclass(frozen=True)
class SelectionRecord:
    """How model selection chose the terms of a fit.

    Attributes
    ----------
    solver_name, settings
        The selection solver and its settings.
    path_index : int or None
        The step or model size that the user passed as `at` to `refit`. None if the criterion chose.
    selected, rejected, forced : tuple of str
        The terms, in formula syntax, that were included, excluded, and forced in by `keep`.
    """

    solver_name: str
    settings: dict[str, Any]
    path_index: int | None
    selected: tuple[str, ...]
    rejected: tuple[str, ...]
    forced: tuple[str, ...]

    @property
    def note(self) -> str:
        """The summary's caveat about inference after selection."""
        return (
            f"The terms were chosen by {self.solver_name.replace('_', ' ')} selection on these "
            "rows, so p-values are too small and confidence intervals too narrow."
        )

    def describe_resampling(self, sample_name: str, is_repeated: bool) -> str:
        """Return a note on whether each `sample_name`, such as "fold", repeated the search."""
        if is_repeated:
            return f"Each {sample_name} repeats the model selection."
        return (
            f"The model selection cannot be repeated in each {sample_name}, so the results are "
            "optimistic."
        )

    def drop_row_values(self) -> SelectionRecord:
        """Return a record in which any per-row fold labels are replaced by the number of folds."""
        if not np.ndim(folds := self.settings["folds"]):
            return self
        return replace(self, settings=self.settings | {"folds": len(set(folds))})

    def build_repeated_search(self, terms: Terms, estimator: Solver) -> tuple[str, RepeatedSearch]:
        """Return the formula of all candidate terms, and a solver that repeats the search on it.

        `terms` are those of the current fit. A term added since the search is forced into every
        model, and a term removed since is not a candidate. `estimator` fits the selected terms.
        """
        current_terms = list(map(terms.format_term, terms.terms))
        added_terms = [term for term in current_terms if term not in self.selected]
        keep = [*(term for term in self.forced if term in current_terms), *added_terms]
        selector = make_solver(self.solver_name, self.settings | {"keep": keep or None})
        assert isinstance(selector, Selector)
        formula = add_terms(terms, [term for term in self.rejected if term not in current_terms])
        folds, cluster = self.settings["folds"], getattr(estimator, "cluster", None)
        estimator = with_classical_covariance(estimator)
        return formula, RepeatedSearch(selector, estimator, self.path_index, folds, cluster)


@dataclass(frozen=True)
class RepeatedSearch:
    """A solver that selects terms with `selector` and then fits them with `estimator`.

    `path_index` is as in `SelectionRecord`.
    """

    selector: Selector
    estimator: Solver
    path_index: int | None
    folds: FoldsLike = setting(10, "the cross-validation folds of the model selection", column=True)
    cluster: RowValues | None = setting(
        None, "the column of clusters, each of which is resampled as a unit", column=True
    )

    treats_weights_as_trials: ClassVar[bool] = True

    @property
    def family(self) -> str | None:
        """The family name of `estimator`, or None if it has none."""
        return getattr(self.estimator, "family", None)

    def solve(self, problem: Problem) -> Linear:
        """Return the fit of the selected terms, with zero slopes for the other columns."""
        selection = replace(self.selector, folds=self.folds).solve(problem)
        index = selection.selected_index
        if self.path_index is not None:
            labels = self.selector.label_path(selection.ranks)
            index = int(np.abs(labels - self.path_index).argmin())
        terms = list(compress(problem.terms, selection.term_masks[index]))
        solution = self.estimator.solve(problem.restricted(terms))
        assert isinstance(solution, Linear)
        return solution.expand_columns(problem.find_columns(terms), problem.width)
