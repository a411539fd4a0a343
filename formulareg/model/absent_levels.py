"""Estimability when a group's rows lack some factor levels of the shared `ModelSpec`."""

from dataclasses import replace
from functools import partial

import numpy as np

from formulareg.data.columns import Batch
from formulareg.design.design import Design
from formulareg.design.spec.indicator_terms import IndicatorCall, list_indicator_calls
from formulareg.estimation.least_squares.solution import LeastSquaresSolution
from formulareg.estimation.least_squares.solve import solve_least_squares
from formulareg.estimation.problem import Problem
from formulareg.estimation.solution import Linear
from formulareg.type_aliases import IndexArray


def mark_absent_levels(solution: Linear, problem: Problem) -> Linear:
    """Return `solution` with the coefficients that involve an absent level marked not estimable.

    If the reference level is absent, the intercept and the factor's other coefficients would be
    relative to a different level than their labels state. A penalized fit would silently predict an
    absent level, so it is given the linear dependencies of a least-squares fit.
    """
    design = problem.design
    model_spec, incomplete_factors = design.model_spec, _find_incomplete_indicators(design)
    if model_spec.factors:
        incomplete_factors |= {
            key
            for key, proportions in design.compute_level_proportions().items()
            if not proportions.all()
        }
    affected_terms = [term for term in problem.terms if incomplete_factors & set(term.variables)]
    if not affected_terms:
        return solution
    if isinstance(solution, LeastSquaresSolution) and solution.separation is None:
        terms, rank_solution = list(problem.terms), solution
    else:
        variables = {key for term in affected_terms for key in term.variables}
        variables |= set(model_spec.factors)
        terms = [term for term in problem.terms if variables >= set(term.variables)]
        subproblem = problem.restricted(terms)
        # A zero penalty bypasses the limit on the number of columns relative to rows.
        rank_solution = solve_least_squares(subproblem.with_penalty(np.zeros(subproblem.width)))
    if rank_solution.dependencies is None:
        return solution
    column_indices = problem.find_columns(terms)
    aliased_columns = column_indices[
        rank_solution.dependencies.find_pivot_columns(~rank_solution.kept_mask)
    ]
    is_affected, is_in_model = np.zeros((2, problem.width), bool)
    for term in affected_terms:
        is_affected[term.columns] = True
        is_in_model[term.columns] = (solution.slopes[term.columns] != 0).any()
    is_unidentified = np.zeros(problem.width + 1, bool)
    is_unidentified[np.r_[0, column_indices + 1]] = rank_solution.find_involved_coefficients(
        is_in_model[aliased_columns]
    )
    dependencies = solution.dependencies or rank_solution.dependencies.select_subset(
        is_affected[aliased_columns]
    ).expand_columns(column_indices, problem.width)
    return replace(solution, dependencies=dependencies, unidentified_mask=is_unidentified)


def _find_incomplete_indicators(design: Design) -> set[str]:
    """Return the keys of the calls of `i()` that have no row in a column, or none at a reference."""
    if not (calls := list_indicator_calls(design.model_spec)):
        return set()
    row_counts = design.rows.reduce(partial(_count_indicator_rows, calls))
    return {
        call.node.key
        for call, counts in zip(calls, row_counts, strict=True)
        if not counts[:-1].all() or (call.transform.has_reference and not counts[-1])
    }


def _count_indicator_rows(calls: list[IndicatorCall], batch: Batch) -> tuple[IndexArray, ...]:
    return tuple(call.count_rows(batch) for call in calls)
