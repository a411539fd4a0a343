"""Limits on the size and the numeric range of a `Problem`, checked before memory is allocated."""

from __future__ import annotations

from typing import TYPE_CHECKING

from formulareg.errors import DataError
from formulareg.messages import format_count

if TYPE_CHECKING:
    from formulareg.estimation.moments import Moments
    from formulareg.estimation.problem import Problem

MAX_MOMENT_COLUMNS = 10_000
MAX_ELEMENTS = 500_000_000  # per matrix: 4 GB of float64


def check_rows_loadable(problem: Problem, repeated: bool = True) -> None:
    """Raise `DataError` if `problem.rows(repeated)` cannot load the data.

    That is the case if the design exceeds the memory limit, or if the source streams and has
    more observations than columns. A solver can call this to fail before doing other work.
    """
    if not problem.design.rows.source.is_loadable and problem.nobs > problem.width:
        raise DataError(
            f"The {problem.solver_name} solver requires all rows in memory, and this data is "
            "streamed. Load it first, with fr.read(path), .collect(), .to_table() or .compute()."
        )
    check_memory_limit(problem, repeated)


def check_memory_limit(problem: Problem, repeated: bool = False) -> None:
    """Raise `DataError` if the dense design matrix would exceed `MAX_ELEMENTS`.

    With `repeated`, each row counts `freq_weights` times.
    """
    row_count = problem.nobs if repeated else problem.design.rows.row_count
    check_memory(problem, row_count * problem.width <= MAX_ELEMENTS, f"{row_count:,} rows of")


def check_sparse_memory_limit(problem: Problem) -> None:
    """Raise `DataError` if there are too many dense columns, even with sparse factors."""
    dense_count = problem.width - int(problem.sparse_mask.sum())
    check_memory(
        problem,
        dense_count <= MAX_MOMENT_COLUMNS and 10 * dense_count * problem.width <= MAX_ELEMENTS,
        "Folds of",
    )


def check_moments_memory(problem: Problem, copy_count: int) -> None:
    """Raise `DataError` if `copy_count` sets of moments would not fit in memory."""
    absorbed_count = problem.absorbed_term.column_count if problem.absorbed_term else 0
    dense_count = problem.width - absorbed_count
    if (
        problem.absorbed_term
        and dense_count <= MAX_MOMENT_COLUMNS
        and 8 * absorbed_count * dense_count > MAX_ELEMENTS
    ):
        raise DataError(
            f"The {absorbed_count:,} columns of {problem.absorbed_term.label} and {dense_count:,} "
            "other columns would not fit in memory. Absorb factors with many levels as fixed "
            "effects: y ~ x | g + h."
        )
    is_within_limit = (
        dense_count <= MAX_MOMENT_COLUMNS and copy_count * dense_count**2 <= MAX_ELEMENTS
    )
    check_memory(
        problem,
        is_within_limit,
        "The cross-products of" if copy_count == 1 else f"{copy_count:,} folds of",
    )


def check_memory(problem: Problem, is_within_limit: bool, message_prefix: str) -> None:
    """Unless `is_within_limit`, raise a `DataError` that names the widest dense term."""
    if not is_within_limit:
        dense_terms = [term for term in problem.terms if term is not problem.absorbed_term]
        widest_term = max(dense_terms, key=lambda term: term.column_count)
        dense_count = sum(term.column_count for term in dense_terms)
        raise DataError(
            f"{message_prefix} {dense_count:,} columns would not fit in memory. "
            f"The widest term is {widest_term.label}, "
            f"with {format_count(widest_term.column_count, 'column')}."
        )


def validate_moments(problem: Problem, moments: Moments) -> Moments:
    """Return `moments`, or raise `DataError` if a square could overflow or underflow."""
    is_in_range = [
        abs(mean) < 1e150
        and abs(sum_sq) < 1e300
        and (abs(mean) > 1e-140 or abs(sum_sq) > 1e-280 or mean == sum_sq == 0)
        for mean, sum_sq in zip(
            moments.origin.tolist(), moments.cross.diagonal().tolist(), strict=True
        )
    ]
    if not all(is_in_range):
        dense_labels = [
            label
            for term in problem.terms
            if term is not problem.absorbed_term
            for label in problem.labels[term.columns]
        ]
        name = [*dense_labels, "the response"][is_in_range.index(False)]
        raise DataError(
            f"The values of {name} are too large or too small: their squares overflow or "
            "underflow. Rescale them."
        )
    return moments
