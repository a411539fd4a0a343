"""Settings common to the shrinkage solvers, and selection of a path point by cross-validation."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, TypedDict

import numpy as np

from formulareg.errors import SettingError
from formulareg.estimation.solution import CoefficientPath, CVCurve
from formulareg.messages import validate_choice
from formulareg.solvers import get_solver_name
from formulareg.solvers.settings import check_folds, check_number, setting
from formulareg.solvers.shrinkage.samples import CVSamples, SamplePathFunction
from formulareg.solvers.term_lookup import find_term
from formulareg.type_aliases import FloatArray, FoldsLike

if TYPE_CHECKING:
    from formulareg.estimation.problem import Problem


class PathPointFields(TypedDict):
    """The keyword arguments of `Linear` that describe one point of a coefficient path."""

    intercept: float
    slopes: FloatArray
    path: CoefficientPath
    cv: CVCurve | None
    facts: dict[str, object]
    tuned: dict[str, float]
    notes: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class ShrinkageSolver:
    """Base class of the solvers that fit a coefficient path and cross-validate a point on it."""

    folds: FoldsLike = setting(
        10, "the number of cross-validation folds, or a column of fold labels", column=True
    )
    seed: int = setting(0, "the random seed for assigning rows to folds")
    rule: str = setting(
        "min", "min for the minimum cross-validated error, or 1se for the one-standard-error rule"
    )
    penalty_weights: Mapping[str, float] | None = setting(
        None, "a multiplier of each term's penalty, as term:0"
    )

    # What to suggest when the cross-validation error is lowest at the end of the path.
    path_end_hint: ClassVar[str]

    def __post_init__(self) -> None:
        check_folds(self.folds, self.seed)
        validate_choice("rule", self.rule, ("min", "1se"))
        if not isinstance(self.penalty_weights, Mapping | None):
            raise SettingError(
                f'penalty_weights must map terms to numbers, such as {{"TV": 0}}, not '
                f"{self.penalty_weights!r}."
            )
        for term, weight in (self.penalty_weights or {}).items():
            check_number(f"The penalty weight of {term}", weight, inclusive=True)

    def _check_binary_penalty_weights(self) -> None:
        """Raise `SettingError` unless every penalty weight is 0 or 1."""
        if not set((self.penalty_weights or {}).values()) <= {0, 1}:
            raise SettingError(
                f"For {get_solver_name(self)}, each of penalty_weights must be 0 (unpenalized) or "
                "1."
            )

    def _build_penalty_weights(self, problem: Problem) -> FloatArray:
        """Return each column's penalty weight, 1 by default, of shape (n_columns,)."""
        penalties = np.ones(problem.width)
        for name, weight in (self.penalty_weights or {}).items():
            if term := find_term(problem, name, "penalty_weights"):
                penalties[term.columns] = weight
        return penalties

    def _cross_validate_path(
        self, samples: CVSamples, fit_sample_path: SamplePathFunction
    ) -> tuple[CoefficientPath, CVCurve]:
        """Return the full sample's path and its cross-validation curve."""
        path, mse, se = samples.cross_validate_path(
            fit_sample_path, self._get_max_parallel_elements()
        )
        return path, self._build_cv_curve(path, mse, se)

    def _get_max_parallel_elements(self) -> int:
        """Return the limit on the total array elements of the folds that are fitted in parallel."""
        return 40_000_000

    def _build_cv_curve(self, path: CoefficientPath, mse: FloatArray, se: FloatArray) -> CVCurve:
        """Build the cross-validation curve of `path`, with the point that `rule` selects."""
        cv_curve = CVCurve(path.setting, path.values, mse, se, int(np.argmin(mse)))
        return (
            cv_curve
            if self.rule == "min"
            else replace(cv_curve, selected_index=cv_curve.find_one_se_index())
        )

    def _select_path_point(
        self,
        column_count: int,
        samples: CVSamples,
        path: CoefficientPath,
        cv_curve: CVCurve | None,
        setting_name: str,
        edge_hints: tuple[str, str],
    ) -> PathPointFields:
        """Return the keyword arguments of `Linear` at the selected point of `path`.

        `setting_name` names the tuned setting. If the cross-validation error is lowest at the start
        or the end of the path, a note gives the first or the second of `edge_hints`.
        """
        path_index = get_selected_index(cv_curve)
        slopes = np.zeros(column_count)
        slopes[path.column_indices] = path.slopes[path_index]
        tuned, notes = {setting_name: path.values[path_index].item()}, []
        summary_items: dict[str, object] = dict(tuned)
        if cv_curve is not None:
            summary_items["Chosen by"] = f"{len(samples.fold_factories)}-fold CV, rule {self.rule}"
            best_index = int(np.argmin(cv_curve.mse))
            if best_index in (0, len(path.values) - 1) and np.ptp(cv_curve.mse) > 0:
                hint = edge_hints[best_index > 0]
                notes.append(
                    "The minimum cross-validated error is at the boundary of the candidate "
                    f"values of {setting_name}: {hint}."
                )
        if self.penalty_weights:
            formatted_weights = (
                f"{term} {weight:g}" for term, weight in self.penalty_weights.items()
            )
            notes.append(f"Penalty weights: {', '.join(formatted_weights)}.")
        return {
            "intercept": float(path.intercepts[path_index]),
            "slopes": slopes,
            "path": path,
            "cv": cv_curve,
            "facts": summary_items,
            "tuned": tuned,
            "notes": tuple(notes),
        }

    def _build_solution_fields(
        self,
        column_count: int,
        samples: CVSamples,
        path: CoefficientPath,
        cv_curve: CVCurve | None,
        setting_name: str,
        df: float,
    ) -> PathPointFields:
        """Return `_select_path_point`, with the nonzero count and effective `df` in its facts."""
        edge_hints = (
            "the penalized terms do not improve prediction",
            f"{self.path_end_hint} or no penalty may predict better",
        )
        fields = self._select_path_point(
            column_count, samples, path, cv_curve, setting_name, edge_hints
        )
        fields["facts"] |= {
            "Non-zero coefficients": f"{np.count_nonzero(fields['slopes']):,} of {column_count:,}",
            "Effective df": df,
        }
        return fields


def get_selected_index(cv_curve: CVCurve | None) -> int:
    """Return the path index that `cv_curve` selects, or -1 (the last point) if it is None."""
    return -1 if cv_curve is None else cv_curve.selected_index
