"""Two-stage least squares.

Let V be the residuals of the endogenous columns D on the exogenous columns W and the instruments Z.
The estimates b are those of y on [D - V, W]. The regression of y - V b on the same columns has the
same estimates, and its residuals are the structural ones, y - [D, W] b. So it is an ordinary
least-squares problem to which every covariance estimator applies.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, override

import numpy as np

from formulareg.design.blocks import Block
from formulareg.errors import DataError
from formulareg.estimation.covariance.linearized_scores import apply_estimator
from formulareg.estimation.covariance.linearized_solution import (
    LinearizedSolution,
    build_classical_fields,
)
from formulareg.estimation.covariance.sandwich import CovarianceEstimator
from formulareg.estimation.instruments.joint_columns import JointColumns
from formulareg.estimation.least_squares.solution import LeastSquaresSolution
from formulareg.estimation.least_squares.solve import solve_least_squares
from formulareg.messages import format_count, format_list
from formulareg.type_aliases import FloatArray, MaskArray

if TYPE_CHECKING:
    from formulareg.estimation.problem import Problem

# An endogenous column is not identified if the instruments explain less of its variance than this.
_MIN_EXPLAINED_FRACTION = 1e-20


@dataclass(frozen=True, eq=False)
class Stages:
    """The first stages of a model, from which its second stage follows."""

    columns: JointColumns

    def build_first_problem(self, response_index: int, shifts: FloatArray | None = None) -> Problem:
        """Return the regression of one joint column on [W, Z].

        `shifts`, of shape (n_joint_columns,), adds a combination of the joint columns to it.
        """
        columns = self.columns
        terms = [*columns.exogenous_terms, *columns.instrument_terms]
        if shifts is not None:
            shifts = np.pad(shifts[:, None], ((0, 0), (len(columns.find_columns(terms)), 0)))
        return columns.build_problem(terms, response_index, shifts)

    @cached_property
    def first_fits(self) -> list[LeastSquaresSolution]:
        """The fit of each column of D on [W, Z]."""
        indices = range(self.columns.endogenous_count)
        return [solve_least_squares(self.build_first_problem(index)) for index in indices]

    @cached_property
    def projection_shifts(self) -> FloatArray:
        """-V as combinations of the joint columns, of shape (n_joint_columns, n_endogenous)."""
        count = self.columns.endogenous_count
        slopes = np.transpose([fit.dense_slopes for fit in self.first_fits])
        return np.vstack([-np.eye(count), slopes, np.zeros(count)])

    def build_second_problem(self, endogenous_slopes: FloatArray | None = None) -> Problem:
        """Return the regression of y, or of y - V @ `endogenous_slopes`, on [D - V, W]."""
        columns = self.columns
        terms = [*columns.endogenous_terms, *columns.exogenous_terms]
        shifts = np.zeros((columns.response_index + 1, len(columns.find_columns(terms)) + 1))
        shifts[:, : columns.endogenous_count] = self.projection_shifts
        if endogenous_slopes is not None:
            shifts[:, -1] = self.projection_shifts @ endogenous_slopes
        return columns.build_problem(terms, columns.response_index, shifts)

    @property
    def instrument_mask(self) -> MaskArray:
        """A mask over the columns of Z of those that are not aliased."""
        return self.first_fits[0].kept_mask[-self.columns.instrument_count :]

    @property
    def instrument_labels(self) -> list[str]:
        """The label of each column of Z."""
        return self.columns.problem.labels[-self.columns.instrument_count :]


@dataclass(frozen=True, eq=False, kw_only=True)
class IVSolution(LinearizedSolution):
    """A two-stage least-squares fit, whose `moments` are those of [D - V, W, y - V b].

    Attributes
    ----------
    within_tss : float
        The sum of squares of the observed response after any fixed effects are projected out.
    """

    within_tss: float

    @property
    @override
    def is_least_squares(self) -> bool:
        return False

    def build_stages(self, problem: Problem) -> Stages:
        """Fit the first stages again, on the `problem` that this solution solves."""
        return Stages(JointColumns.from_problem(problem, self.has_absorbed_factor))

    @override
    def to_working_block(self, block: Block) -> Block:
        raise TypeError("A block has no instruments. Use linearize_problem.")

    @override
    def linearize_problem(self, problem: Problem) -> Problem:
        stages = self.build_stages(problem)
        return stages.build_second_problem(self.dense_slopes[: stages.columns.endogenous_count])


def fit_two_stages(problem: Problem, estimator: CovarianceEstimator) -> IVSolution:
    """Fit `problem` by two-stage least squares, with the covariance of `estimator`.

    Raises `DataError` if the instruments do not identify the endogenous coefficients.
    """
    stages = Stages(JointColumns.from_problem(problem, can_absorb=not estimator.is_serial))
    columns = stages.columns
    if spanned_labels := [term.label for term in columns.endogenous_terms if not term.column_count]:
        raise _build_collinearity_error(columns, spanned_labels)
    _check_instruments(stages)
    fit = solve_least_squares(stages.build_second_problem())
    _check_identification(stages, fit)
    second_problem = stages.build_second_problem(fit.dense_slopes[: columns.endogenous_count])
    fit = solve_least_squares(second_problem)
    values = build_classical_fields(fit, estimator.name, None)
    values["notes"] = (*_describe_dropped_instruments(stages), *fit.notes)
    within_tss = float(columns.problem.moments().total_cross(centred=False)[-1, -1])
    solution = IVSolution(**values, within_tss=within_tss)
    return apply_estimator(estimator, problem, solution, second_problem)


def _describe_controls(columns: JointColumns) -> str:
    """Return the name of everything exogenous but the instruments, for a message."""
    has_effects = bool(columns.problem.design.model_spec.absorbed_effects)
    names = ["the exogenous predictors"] * bool(columns.exogenous_terms)
    return " and ".join(names + ["the fixed effects"] * has_effects) or "the intercept"


def _build_collinearity_error(columns: JointColumns, labels: list[str]) -> DataError:
    return DataError(
        f"The endogenous {format_list(labels)} is collinear with "
        f"{_describe_controls(columns)}, so it has no coefficient."
    )


def _check_instruments(stages: Stages) -> None:
    """Raise `DataError` if W and the fixed effects explain all columns of an instrument."""
    columns = stages.columns
    start = columns.instrument_terms[0].columns.start
    for term in columns.instrument_terms:
        if stages.instrument_mask[term.columns.start - start : term.columns.stop - start].any():
            continue
        # The other instruments may be what explains it, which only makes it redundant.
        problem = columns.build_problem([*columns.exogenous_terms, term], columns.response_index)
        if not solve_least_squares(problem).kept_mask[problem.terms[-1].columns].any():
            raise DataError(
                f"The instrument {term.label} is collinear with {_describe_controls(columns)}, so "
                "it has no variation of its own. Remove it, or remove what explains it."
            )


def _check_identification(stages: Stages, second_fit: LeastSquaresSolution) -> None:
    """Raise `DataError` unless `second_fit` estimates all that least squares could, and some of D."""
    columns, count = stages.columns, stages.columns.endogenous_count
    variances = np.vecdot(second_fit.inverse_cholesky[:count], second_fit.inverse_cholesky[:count])
    sums_of_squares = columns.problem.moments().cross.diagonal()[:count]
    is_identified = second_fit.kept_mask[:count] & (
        variances * sums_of_squares * _MIN_EXPLAINED_FRACTION < 1
    )
    if is_identified.all():
        return
    terms = [*columns.endogenous_terms, *columns.exogenous_terms]
    ols_fit = solve_least_squares(columns.build_problem(terms, columns.response_index))
    labels, is_estimable = np.array(columns.problem.labels[:count]), ols_fit.kept_mask[:count]
    if not is_estimable.any():
        raise _build_collinearity_error(columns, list(labels))
    instruments = np.array(stages.instrument_labels)[stages.instrument_mask]
    if len(instruments) < is_estimable.sum():
        raise DataError(
            f"There are too few instruments: {format_count(len(instruments), 'instrument')} "
            f"({format_list(instruments)}) for {is_estimable.sum():,} endogenous regressors "
            f"({format_list(labels[is_estimable])}). Each regressor needs an instrument of its own."
        )
    if (is_estimable & ~is_identified).any():
        raise DataError(
            f"The instruments do not identify {format_list(labels[is_estimable & ~is_identified])}: "
            f"they explain no variation in it beyond the other regressors. Add an instrument."
        )


def _describe_dropped_instruments(stages: Stages) -> list[str]:
    labels = np.array(stages.instrument_labels)[~stages.instrument_mask]
    if not len(labels):
        return []
    return [
        f"Dropped {format_count(len(labels), 'instrument')} collinear with the other exogenous "
        f"columns: {format_list(labels)}."
    ]
