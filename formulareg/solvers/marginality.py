"""The marginality (hierarchy) constraints on the terms that model selection may add or remove."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from formulareg.design.spec.marginal_terms import iter_marginal_columns
from formulareg.solvers.term_lookup import find_term
from formulareg.type_aliases import IndexArray, MaskArray

if TYPE_CHECKING:
    from formulareg.estimation.problem import Problem


@dataclass(frozen=True)
class MarginalityConstraints:
    """The constraints that a subset of terms must satisfy to be a valid model.

    Attributes
    ----------
    column_starts : ndarray of shape (n_terms + 1,)
        The index of each term's first column, followed by the number of columns.
    requires_mask : ndarray of bool, of shape (n_terms, n_terms)
        Element (i, j) is True if term i may be included only together with term j.
    forced_mask : ndarray of bool, of shape (n_terms,)
        The terms that every model includes.
    """

    column_starts: IndexArray
    requires_mask: MaskArray
    forced_mask: MaskArray

    @classmethod
    def from_problem(cls, problem: Problem, keep: list[str]) -> MarginalityConstraints:
        """Build the constraints, forcing in the terms named in `keep` and those they require.

        A term requires its marginal terms (a:b requires a and b), and any earlier term whose
        columns span one of its margins.
        """
        terms, model_spec = problem.terms, problem.design.model_spec
        requires_mask = np.zeros((len(terms), len(terms)), bool)
        term_indices = {term.variables: index for index, term in enumerate(terms)}
        for index, term in enumerate(terms):
            # Without an intercept, the coding of a factor's main effect depends on earlier terms.
            if term.variables[1:] or (not problem.intercept and model_spec.list_factor_keys(term)):
                earlier_terms = terms[:index]
                coding_dependencies = [
                    other_term
                    for other_term, _ in iter_marginal_columns(model_spec, [term], earlier_terms)
                ]
                marginal_terms = [
                    other_term
                    for other_term in terms
                    if set(other_term.variables) < set(term.variables)
                ]
                for required_index in (
                    term_indices[other_term.variables]
                    for other_term in marginal_terms + coding_dependencies
                ):
                    requires_mask[index] |= requires_mask[required_index]
                    requires_mask[index, required_index] = True
        forced_mask = np.zeros(len(terms), bool)
        for forced_term in filter(None, (find_term(problem, name, "keep") for name in keep)):
            forced_mask[term_indices[forced_term.variables]] = True
        column_starts = np.array([0, *(term.columns.stop for term in terms)])
        return cls(
            column_starts, requires_mask, forced_mask | requires_mask[forced_mask].any(axis=0)
        )

    def find_addable_terms(self, included_mask: MaskArray) -> MaskArray:
        """Return a boolean mask of the excluded terms whose required terms are all included."""
        return np.asarray(~included_mask & ~self.requires_mask[:, ~included_mask].any(axis=1))

    def find_removable_terms(self, included_mask: MaskArray) -> MaskArray:
        """Return a boolean mask of the included terms that are neither forced nor required."""
        return np.asarray(
            included_mask & ~self.forced_mask & ~self.requires_mask[included_mask].any(axis=0)
        )
