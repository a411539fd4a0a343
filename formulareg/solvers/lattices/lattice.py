"""The `Lattice` solver and its solution."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from math import comb
from typing import TYPE_CHECKING, ClassVar, override

import numpy as np

from formulareg.design.blocks import Block
from formulareg.errors import SettingError
from formulareg.estimation.solution import Solution
from formulareg.formula.terms import TermType
from formulareg.messages import validate_choice
from formulareg.runtime.threads import limit_blas_threads
from formulareg.solvers.lattices.keypoints import (
    LatticeInputs,
    choose_keypoint_counts,
    decode_levels,
)
from formulareg.solvers.lattices.parameterization import LatticeLayout
from formulareg.solvers.lattices.table_basis import TableBasis
from formulareg.solvers.lattices.tuning import (
    KeypointCandidate,
    cross_validate_candidates,
    fit_candidate,
)
from formulareg.solvers.settings import (
    check_folds,
    check_integer,
    check_no_tuning_settings,
    check_number,
    setting,
)
from formulareg.solvers.term_lookup import check_main_effects_only, find_shared_inputs, find_term
from formulareg.type_aliases import FloatArray, FoldsLike, IndexArray

if TYPE_CHECKING:
    from formulareg.estimation.problem import Problem

MAX_VERTICES = 4096
MAX_LEVELS = 200
_MAX_TABLE_COEFFICIENTS = 128  # beyond this, the highest-order interactions are omitted
_DIRECTION_SIGNS = {"increasing": 1, "decreasing": -1}


@dataclass(frozen=True, eq=False, kw_only=True)
class LatticeSolution(Solution):
    """A fitted lattice: one calibrator per term, and the coefficients of the lookup table.

    Attributes
    ----------
    column_starts : ndarray of shape (n_terms,)
        The index of each term's first design column.
    keypoints : tuple of ndarray
        For a numeric term, the knots of its calibrator, of shape (n_keypoints,). For a factor, the
        design row of each level, of shape (n_levels, n_term_columns).
    calibrators : tuple of ndarray
        For each term, the calibrated value in [0, 1] at each keypoint or level.
    lattice_size, interaction_order : int
        The fields of the `TableBasis`.
    coefficients : ndarray of shape (n_coefficients,)
        The table's coefficients in `basis`, in the units of the response.
    smoothness : float
        The weight of the roughness penalty.
    """

    column_starts: IndexArray
    keypoints: tuple[FloatArray, ...]
    calibrators: tuple[FloatArray, ...]
    lattice_size: int
    interaction_order: int
    coefficients: FloatArray
    smoothness: float

    @cached_property
    def basis(self) -> TableBasis:
        """The basis in which `coefficients` represents the table."""
        return TableBasis(len(self.column_starts), self.lattice_size, self.interaction_order)

    @override
    def predict(self, block: Block) -> FloatArray:
        coordinates = np.empty((len(self.column_starts), len(block)))
        for axis_coordinates, column_start, keypoints, keypoint_values in zip(
            coordinates, self.column_starts, self.keypoints, self.calibrators, strict=True
        ):
            if keypoints.ndim == 1:
                axis_coordinates[:] = np.interp(
                    block.values[column_start], keypoints, keypoint_values
                )
            else:
                axis_coordinates[:] = keypoint_values[decode_levels(block, column_start, keypoints)]
        # Sum in a fixed order, so that equal coordinates give bitwise equal predictions.
        total = np.zeros(len(block))
        for coefficient, column in zip(
            self.coefficients[1:], self.basis.evaluate_basis(coordinates)[1:], strict=True
        ):
            total += coefficient * column
        return np.asarray(self.coefficients[0] + total)


@dataclass(frozen=True)
class Lattice:
    """Calibrated lattice regression: an interpolated lookup table with monotonicity constraints.

    A piecewise-linear calibrator maps each term to [0, 1], and the prediction is the multilinear
    interpolation of a table at those values. The fit minimizes the mean squared error plus
    `smoothness` times a penalty on the curvature of the calibrators and on the table's interactions
    and curvature. The objective is not convex, so the result may be a local minimum.
    """

    monotone: Mapping[str, str] | None = setting(
        None, "each term's monotonicity constraint, as TV:increasing"
    )
    lattice_size: int = setting(2, "the number of lattice vertices along each term")
    keypoints: int | None = setting(
        None, "the number of keypoints of each calibrator; by default selected by cross-validation"
    )
    smoothness: float | None = setting(
        None, "the roughness penalty; by default selected by cross-validation"
    )
    folds: FoldsLike = setting(
        5, "the number of cross-validation folds, or a column of fold labels", column=True
    )
    seed: int = setting(0, "the random seed for assigning rows to folds")

    accepted_terms: ClassVar[frozenset[TermType]] = frozenset()

    def __post_init__(self) -> None:
        check_folds(self.folds, self.seed)
        check_integer("lattice_size", self.lattice_size, 2, 20)
        if self.keypoints is not None:
            check_integer("keypoints", self.keypoints, 2, 200)
        if self.smoothness is not None:
            check_number("smoothness", self.smoothness, inclusive=True)
            check_no_tuning_settings(self, "smoothness")
        if not isinstance(self.monotone, Mapping | None):
            raise SettingError(
                f'monotone must map terms to directions, such as {{"TV": "increasing"}}, not '
                f"{self.monotone!r}."
            )
        for direction in (self.monotone or {}).values():
            validate_choice("direction", direction, list(_DIRECTION_SIGNS))

    def solve(self, problem: Problem) -> LatticeSolution:
        """Return the lattice fitted to `problem`, cross-validating if `smoothness` is None.

        All rows are loaded into memory. Raises `SettingError` if the formula has interactions or no
        terms, has too many terms or levels, or shares a monotone term's variable with another term.
        """
        with limit_blas_threads():
            return self._fit_lattice(problem)

    def _fit_lattice(self, problem: Problem) -> LatticeSolution:
        terms = problem.terms
        basis = self._build_basis(problem)
        directions = self._resolve_directions(problem)
        for term in terms:
            if term.kind == "factor" and term.column_count >= MAX_LEVELS:
                raise SettingError(
                    f"{term.label} has more than {MAX_LEVELS} levels, the limit for a lattice. "
                    "Combine levels with lump()."
                )
        block = problem.rows()
        inputs = LatticeInputs(terms, directions, block)
        candidates = [
            KeypointCandidate(
                keypoint_count,
                LatticeLayout(
                    basis, inputs.compute_keypoints(keypoint_count), inputs.is_factor, directions
                ),
                inputs,
            )
            for keypoint_count in self._list_keypoint_counts(len(terms), len(block))
        ]
        if self.smoothness is None:
            best_candidate, cv_curve = cross_validate_candidates(
                candidates, block, problem.folds(self.folds, self.seed)
            )
            smoothness = float(cv_curve.values[cv_curve.selected_index])
        else:
            best_candidate, cv_curve, smoothness = candidates[-1], None, float(self.smoothness)
        optimizer = fit_candidate(best_candidate, block, smoothness)
        tuned: dict[str, object] = {"smoothness": smoothness}
        if not all(inputs.is_factor):
            tuned["keypoints"] = best_candidate.keypoint_count
        return LatticeSolution(
            column_starts=np.array([term.columns.start for term in terms]),
            keypoints=inputs.to_design_keypoints(best_candidate.layout.keypoints),
            calibrators=inputs.to_level_order(optimizer.compute_calibrators()),
            lattice_size=basis.lattice_size,
            interaction_order=basis.interaction_order,
            coefficients=optimizer.compute_table_coefficients(),
            cv=cv_curve,
            facts={"Lattice": _format_table_shape(basis), **tuned},
            notes=self._build_notes(basis),
            tuned=tuned,
            smoothness=smoothness,
            objective=(
                "The mean squared error + smoothness * (calibrator curvature + lattice torsion)."
            ),
        )

    def _list_keypoint_counts(self, term_count: int, row_count: int) -> list[int]:
        """Return the candidate numbers of keypoints per term, coarse before fine."""
        if self.keypoints is not None:
            return [int(self.keypoints)]
        coarse_count, fine_count = choose_keypoint_counts(term_count, row_count)
        return [coarse_count, fine_count] if self.smoothness is None else [fine_count]

    def _build_notes(self, basis: TableBasis) -> tuple[str, ...]:
        monotone = self.monotone or {}
        notes = [
            f"The fit is constrained to be {direction} in {name}."
            for name, direction in monotone.items()
        ]
        if basis.interaction_order < basis.dimension_count:
            notes.append(f"The lattice has interactions of up to {basis.interaction_order} terms.")
        return tuple(notes)

    def _build_basis(self, problem: Problem) -> TableBasis:
        """Return the basis of the highest interaction order within `_MAX_TABLE_COEFFICIENTS`.

        Pairwise interactions are included even if they exceed that limit.
        """
        term_count, lattice_size = len(problem.terms), int(self.lattice_size)
        check_main_effects_only(problem, "A lattice")
        if not term_count:
            raise SettingError("A lattice requires at least one predictor.")
        if term_count > 64 or lattice_size**term_count > MAX_VERTICES:
            max_terms = int(np.log(MAX_VERTICES + 0.5) / np.log(lattice_size))
            raise SettingError(
                f"A lattice over {term_count} predictors has {lattice_size}^{term_count} "
                f"vertices; the limit is {MAX_VERTICES:,}, which allows {max_terms} predictors at "
                f"lattice_size={lattice_size}."
            )
        coefficient_counts = np.cumsum(
            [
                comb(term_count, order) * (lattice_size - 1) ** order
                for order in range(term_count + 1)
            ]
        )
        max_order = int((coefficient_counts <= _MAX_TABLE_COEFFICIENTS).sum()) - 1
        return TableBasis(term_count, lattice_size, max(max_order, min(term_count, 2)))

    def _resolve_directions(self, problem: Problem) -> IndexArray:
        """Return 1 (increasing), -1 (decreasing) or 0 (unconstrained) for each term."""
        directions = np.zeros(len(problem.terms), int)
        for name, direction in (self.monotone or {}).items():
            if (term := find_term(problem, name, "monotone")) is None:
                continue
            if shared_inputs := find_shared_inputs(problem, term):
                raise SettingError(
                    f"The fit cannot be constrained to be monotone in {name}, because "
                    f"{min(shared_inputs)} is also in another term."
                )
            directions[list(problem.terms).index(term)] = _DIRECTION_SIGNS[direction]
        return directions


def _format_table_shape(basis: TableBasis) -> str:
    if basis.dimension_count < 5:
        return " x ".join([str(basis.lattice_size)] * basis.dimension_count)
    return f"{basis.lattice_size}^{basis.dimension_count}"
