"""The regressors, instruments and response of a model, and regressions among those columns.

Both stages and every test regress some of these columns, or combinations of them, on others. One
pass therefore gives the moments and the fixed effects of all of them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Unpack, override

import numpy as np

from formulareg.design.blocks import Block
from formulareg.design.term_columns import Term
from formulareg.estimation.moments import Moments
from formulareg.estimation.problem import PassCache, Problem
from formulareg.type_aliases import FloatArray, IndexArray

if TYPE_CHECKING:
    from formulareg.design.design import Design, PassOptions

# A combination that is this much smaller than its terms is summed from the rows, not the moments.
_MAX_CANCELLATION = 300.0
# A factor is absorbed only if the other columns, within its levels, are this far from collinear.
_MIN_WITHIN_EIGENVALUE = 1e-9


@dataclass(frozen=True, eq=False)
class JointColumns:
    """The columns [D, W, Z, y]: endogenous and exogenous regressors, instruments and response.

    Column indices skip an absorbed factor, as `Moments` does.

    Attributes
    ----------
    problem : Problem
        The problem with all of these columns, which caches their moments and fixed effects.
    """

    problem: Problem

    @classmethod
    def from_problem(cls, problem: Problem, can_absorb: bool) -> JointColumns:
        """Add the instruments to `problem`, and absorb its largest factor if `can_absorb`."""
        joint_problem = Problem(
            _append_instruments(problem.design),
            problem.solver_name,
            is_resampled=problem.is_resampled,
        )
        absorbed_problem = joint_problem.with_absorbed_factor() if can_absorb else joint_problem
        is_absorbed = absorbed_problem.absorbed_term and _has_full_rank(absorbed_problem.moments())
        return cls(absorbed_problem if is_absorbed else joint_problem)

    @cached_property
    def endogenous_terms(self) -> Sequence[Term]:
        """The terms of D."""
        return self.problem.terms[
            : len(self.problem.design.model_spec.expanded_terms.endogenous_terms)
        ]

    @cached_property
    def exogenous_terms(self) -> list[Term]:
        """The terms of W."""
        return list(filter(self.problem.design.model_spec.is_exogenous, self.problem.terms))

    @cached_property
    def instrument_terms(self) -> Sequence[Term]:
        """The terms of Z."""
        return self.problem.terms[len(self.endogenous_terms) + len(self.exogenous_terms) :]

    @property
    def endogenous_count(self) -> int:
        """The number of columns of D, which are the first."""
        return int(self.endogenous_terms[-1].columns.stop)

    @property
    def instrument_count(self) -> int:
        """The number of columns of Z, which are the last before the response."""
        return sum(term.column_count for term in self.instrument_terms)

    @property
    def response_index(self) -> int:
        """The index of y, which is also the number of the other columns."""
        return len(self.problem.moments().origin) - 1

    def find_columns(self, terms: Sequence[Term]) -> IndexArray:
        """Return the indices of the columns of `terms`, except those of an absorbed factor."""
        absorbed_term = self.problem.absorbed_term
        indices = self.problem.find_columns([term for term in terms if term is not absorbed_term])
        if absorbed_term is None:
            return indices
        is_later = indices > absorbed_term.columns.start
        return np.where(is_later, indices - absorbed_term.column_count, indices)

    def build_problem(
        self, terms: Sequence[Term], response_index: int, shifts: FloatArray | None = None
    ) -> Problem:
        """Return the regression of the column at `response_index` on `terms`.

        `shifts`, of shape (n_joint_columns, n_selected_columns), adds a combination of the centered
        joint columns to each selected one, the response included. Centering subtracts any fixed
        effects, level means or mean, so the selected columns keep theirs.
        """
        column_indices = np.append(self.find_columns(terms), response_index)
        if shifts is None:
            shifts = np.zeros((self.response_index + 1, len(column_indices)))
        selection = _ColumnSelection(self.problem, column_indices, shifts)
        problem = _SelectedProblem(
            self.problem.design,
            self.problem.solver_name,
            selected_terms=terms,
            is_dense=True,
            selection=selection,
        )
        if (absorbed_term := self.problem.absorbed_term) is not None:
            problem = replace(problem, absorbed_term=problem.terms[terms.index(absorbed_term)])
        effects = self.problem.compute_absorbed_effects()
        cache = PassCache(
            selection.map_moments(), effects and effects.select_columns(column_indices)
        )
        problem = replace(problem, initial_cache=cache)
        if cache.moments is None:
            group_count = len(self.problem.moments().group_weights)
            cache.moments = problem.reduce(partial(Moments.from_block, group_count=group_count))
        return problem


def _append_instruments(design: Design) -> Design:
    model_spec = design.model_spec.append_instruments(design.rows.column_types)
    return replace(design, model_spec=model_spec, _is_verified_finite=False)


def _has_full_rank(moments: Moments) -> bool:
    """Return whether every level has rows, and no column is collinear within the levels."""
    norms = np.sqrt(moments.total_cross().diagonal()[:-1])
    if not (moments.group_weights.all() and norms.all()):
        return False
    correlations = moments.cross[:-1, :-1] / np.outer(norms, norms)
    return bool(np.linalg.eigvalsh(correlations)[0] > _MIN_WITHIN_EIGENVALUE)


@dataclass(frozen=True, eq=False)
class _ColumnSelection:
    """The map from the columns of `joint_problem` that `JointColumns.build_problem` defines."""

    joint_problem: Problem
    column_indices: IndexArray
    shifts: FloatArray

    @property
    def _is_centered(self) -> bool:
        return self.joint_problem.intercept or self.joint_problem.absorbed_term is not None

    def map_moments(self) -> Moments | None:
        """Return the moments of the selected columns, or None if cancellation would spoil them."""
        joint_moments = self.joint_problem.moments()
        moments = joint_moments.select_columns(self.column_indices)
        if not self.shifts.any():
            return moments
        weights = self.shifts.copy()
        weights[self.column_indices, np.arange(len(self.column_indices))] += 1
        cross = weights.T @ joint_moments.cross @ weights
        magnitudes = np.sqrt(np.abs(joint_moments.cross.diagonal())) @ np.abs(weights)
        if (magnitudes**2 > _MAX_CANCELLATION**2 * cross.diagonal()).any():
            return None
        if self._is_centered:
            return replace(moments, cross=cross)
        origin, shift = joint_moments.origin @ weights, weights.T @ joint_moments.shift
        return replace(moments, origin=origin, shift=shift, cross=cross)

    def map_block(self, block: Block) -> Block:
        """Return the selected columns of a block of the joint columns, which is overwritten."""
        values = block.values[self.column_indices]
        shifted_columns = np.flatnonzero(self.shifts.any(axis=0))
        shifts, moments = self.shifts[:, shifted_columns], self.joint_problem.moments()
        if not len(shifted_columns):
            return replace(block, values=values)
        centers: FloatArray | float = 0.0
        if (effects := self.joint_problem.compute_absorbed_effects()) is not None:
            centers = np.transpose(effects.compute_contribution(block, shifts))
        elif self._is_centered:
            block.values -= moments.origin[:, None]
            codes = [0] if block.absorbed_codes is None else block.absorbed_codes
            centers = (shifts.T @ moments.shift).take(codes, axis=1)
        values[shifted_columns] += shifts.T @ block.values - centers
        return replace(block, values=values)


@dataclass(frozen=True, eq=False, kw_only=True)
class _SelectedProblem(Problem):
    """A problem whose blocks are computed from those of the joint columns."""

    selection: _ColumnSelection

    @override
    def reduce_unprojected[T](
        self, task: Callable[[Block], T], **options: Unpack[PassOptions]
    ) -> T:
        joint_problem = self.selection.joint_problem
        if self.design.keys is not joint_problem.design.keys:  # an estimator has added a grouping
            design = replace(joint_problem.design, keys=self.design.keys)
            joint_problem = replace(joint_problem, design=design)
        problem = joint_problem.with_transform(self.selection.map_block)
        if self.block_transform is not None:
            problem = problem.with_transform(self.block_transform)
        return problem.reduce_unprojected(task, **options)

    @override
    def with_response_only(self) -> Problem:
        return self.selection.joint_problem.with_response_only()
