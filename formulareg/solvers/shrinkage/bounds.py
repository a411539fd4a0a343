"""Parsing of the `bounds` setting: box constraints on the slopes, in the original units."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from formulareg.errors import SettingError
from formulareg.solvers.term_lookup import find_term
from formulareg.type_aliases import FloatArray

if TYPE_CHECKING:
    from formulareg.estimation.problem import Problem


def validate_bounds(bounds: object) -> dict[str, tuple[float, float]]:
    """Return `bounds` as a dict from name to `(lower, upper)`, with None replaced by infinity.

    Raise `SettingError` unless `bounds` is None or a mapping whose values are nonempty intervals.
    """
    if not isinstance(bounds, Mapping | None):
        raise SettingError(
            f'bounds must map terms to lower and upper bounds, such as {{"TV": (0, None)}}, not '
            f"{bounds!r}."
        )
    return {name: _parse_bound_pair(name, limits) for name, limits in (bounds or {}).items()}


def _parse_bound_pair(name: str, limits: Any) -> tuple[float, float]:
    """Return `(lower, upper)` from the unvalidated `limits` that the user gave for `name`."""
    if np.shape(limits) == (2,):  # the command line passes infinity as a string
        limits = [float(limit) if limit in ("inf", "-inf") else limit for limit in limits]
    if np.shape(limits) == (2,) and all(isinstance(limit, Real | None) for limit in limits):
        lower, upper = (
            default if limit is None else limit
            for limit, default in zip(limits, (-np.inf, np.inf), strict=True)
        )
        if lower <= upper and lower < np.inf and upper > -np.inf:
            return float(lower), float(upper)
    raise SettingError(
        f"The bounds of {name} must be a lower and an upper bound, such as (0, None), not "
        f"{limits!r}."
    )


def build_bounds_array(problem: Problem, bounds: object) -> FloatArray | None:
    """Return the lower and upper bounds of the slopes, of shape (2, n_columns), or None if unset.

    Each key of `bounds` is a column label or a term. Bounds on the same column are intersected,
    and `SettingError` is raised if the intersection is empty.
    """
    if not bounds:
        return None
    bounds_array = np.outer([-np.inf, np.inf], np.ones(problem.width))
    labels = np.array(problem.labels, object)
    for name, (lower, upper) in validate_bounds(bounds).items():
        column_mask = labels == name
        if name not in problem.design.model_spec.labels and (
            term := find_term(problem, name, "bounds")
        ):
            column_mask[term.columns] = True
        bounds_array[:, column_mask] = (
            bounds_array[0, column_mask].clip(lower),
            bounds_array[1, column_mask].clip(None, upper),
        )
    if (is_infeasible := bounds_array[0] > bounds_array[1]).any():
        raise SettingError(
            f"The bounds on {labels[is_infeasible][0]} are infeasible: the lower bound exceeds "
            "the upper bound."
        )
    return bounds_array
