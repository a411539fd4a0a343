"""`GroupedFit`, the container of the fits of the `by=` groups, with its statistics and predictor."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import ClassVar, override

import numpy as np

from formulareg.advice import format_call_advice
from formulareg.data.columns import Batch
from formulareg.design.blocks import Block
from formulareg.design.column_blocks import sum_by_code
from formulareg.design.encoding.apply_spec import cast_to_training_schema, select_complete_rows
from formulareg.errors import DataError, NotAvailableError, emit_warning
from formulareg.estimation.by_groups import ByGroupSolution
from formulareg.estimation.solution import Solution
from formulareg.model.back_transform import format_node_label
from formulareg.model.by_groups import format_group_label, iter_group_training_data
from formulareg.model.fit import Fit, TrainingContext
from formulareg.model.prediction import Predictor
from formulareg.model.prediction_warnings import PredictionWarnings
from formulareg.model.residual_sums import ResidualSums
from formulareg.model.training_statistics import Summation, TrainingStatistics, sum_residuals
from formulareg.type_aliases import FloatArray, IndexArray, MaskArray


class GroupedStatistics(TrainingStatistics):
    """The statistics of all groups together."""

    fit: GroupedFit

    @cached_property
    def residual_sums(self) -> ResidualSums:
        """The sums over the residuals of the groups that have a fit."""
        return self._reduce_residuals(_sum_fitted_residuals)

    @property
    @override
    def uses_held_out_residuals(self) -> bool:
        return False

    @property
    @override
    def has_confidence_intervals(self) -> bool:
        if self.fit.solution.scale is not None:
            return True
        solution = next(filter(None, self.fit.solution.solutions))
        return solution.build_estimates(self.fit.model_spec) is not None

    @override
    def check_prediction_intervals(self) -> None:
        super().check_prediction_intervals()
        if self.fit.solution.scale is None:
            raise NotAvailableError(
                "With by, this solver has prediction intervals only for a single group's fit: "
                "fit[key].predict(...)."
            )

    @override
    def _get_summation(self) -> tuple[int, Summation]:
        return len(self.fit.solution.group_ids), partial(_sum_by_group, self.fit.solution)


class GroupedPredictor(Predictor):
    """A predictor that takes each row's error variance and smearing factors from its group."""

    fit: GroupedFit

    def __post_init__(self) -> None:
        super().__post_init__()
        self.fit = replace(self.fit, stored_groups=None)

    @override
    def get_error_variances(self, batch: Batch) -> FloatArray:
        return self._gather_values(np.asarray(super().get_error_variances(batch)), batch)

    @override
    def _get_smearing_factors(self, batch: Batch) -> FloatArray:
        return self._gather_values(super()._get_smearing_factors(batch), batch)

    def _gather_values(self, values: FloatArray, batch: Batch) -> FloatArray:
        """Map `values`, of shape (..., n_groups), to the rows of `batch`: (..., n_rows)."""
        if not len(batch):
            return values[..., :0]
        model_spec = self.fit.model_spec
        with np.errstate(all="ignore"):
            group_ids = model_spec.compute_group_ids(cast_to_training_schema(model_spec, batch))
        return values[..., self.fit.solution.look_up_group_ids(group_ids)]

    @override
    def _report_missing_predictions(self, batch: Batch, counts: PredictionWarnings) -> None:
        counts.unfitted_group_count = _count_rows_without_fit(self.fit, batch, self.unseen)
        super()._report_missing_predictions(batch, counts)

    @override
    def _warn_not_estimable(self, message_prefix: str, violation_masks: list[MaskArray]) -> None:
        message = (
            f"{message_prefix}, and is NaN: it depends on a column that is aliased within the "
            "group."
        )
        emit_warning(message)


@dataclass(frozen=True, eq=False)
class GroupedFit(Fit):
    """The fits of the `by=` groups. A group's `Fit` is built on demand from its solution.

    Attributes
    ----------
    stored_groups : sequence or None
        In a loaded model, each group's fit, or None for a group that could not be fitted.
    """

    solution: ByGroupSolution
    stored_groups: Sequence[Fit | None] | None = None

    statistics_class: ClassVar[type[TrainingStatistics]] = GroupedStatistics
    predictor_class: ClassVar[type[Predictor]] = GroupedPredictor

    @property
    @override
    def is_search_repeatable(self) -> bool:
        has_coefficients = self.solution.coefficients is not None
        return self.search is not None and has_coefficients and not self.model_spec.smooths

    def iter_groups(self, group_indices: IndexArray) -> Iterator[Fit | None]:
        """Yield the `Fit` of each of the increasing `group_indices`, or None if it has no fit."""
        if self.stored_groups is not None:
            yield from (self.stored_groups[group_index] for group_index in group_indices)
            return
        training_by_group = dict(
            iter_group_training_data(
                self.require_training_data("A group's fit"),
                self.solution.group_ids,
                self.solution.observation_counts,
                group_indices,
            )
        )
        for group_index in group_indices.tolist():
            solution = self.solution.solutions[group_index]
            training = training_by_group[group_index].scale_survey_weights()
            yield None if solution is None else self.build_group(group_index, solution, training)

    def build_group(
        self, group_index: int, solution: Solution, training: TrainingContext | None
    ) -> Fit:
        """Wrap the `solution` of one group in an ungrouped `Fit`."""
        group_label = format_group_label(self.model_spec, self.solution.group_ids[group_index])
        factors = self.statistics.smearing_factors
        return Fit(
            self.model_spec.ungrouped_spec,
            solution,
            self.method,
            int(self.solution.observation_counts[group_index]),
            (f"Only the rows where {group_label}.",),
            replace(self.options, subset=None, by=None),
            self.settings,
            training,
            self.search,
            {"smearing_factors": None if factors is None else factors[:, [group_index]]},
        )

    def compute_group_standard_errors(self) -> FloatArray | None:
        """Return shape (n_groups, n_coefficients), or None if the solver has no covariance."""
        if self.solution.standard_errors is not None:
            return self.solution.standard_errors
        shape = len(self.solution.group_ids), len(self.coefficient_labels)
        standard_errors = np.full(shape, np.nan)
        for group_index, solution in enumerate(self.solution.solutions):
            if solution is not None:
                fit = Fit(self.model_spec, solution, self.method, self.nobs, (), self.options, None)
                if fit.estimates is None:
                    return None
                standard_errors[group_index] = fit.standard_errors
        return standard_errors


def _sum_fitted_residuals(
    solution: ByGroupSolution, block: Block, batch: Batch
) -> ResidualSums | None:
    fitted_rows = np.flatnonzero(solution.is_fitted[solution.find_group_indices(block)])
    return sum_residuals(solution, block.take_rows(fitted_rows), batch)


def _sum_by_group(solution: ByGroupSolution, values: FloatArray, block: Block) -> FloatArray:
    return sum_by_code(solution.find_group_indices(block), len(solution.group_ids), values, block.w)


def _count_rows_without_fit(fit: GroupedFit, batch: Batch, unseen: str) -> int:
    """Count the complete rows whose `by=` group has no fit.

    An unseen group raises `DataError` if `unseen` is "raise" and no group label was redacted. Its
    rows are not counted if `unseen` is "missing".
    """
    model_spec = fit.model_spec
    if not len(batch := select_complete_rows(model_spec, batch)[0]):
        return 0
    group_indices = fit.solution.look_up_group_ids(model_spec.compute_group_ids(batch))
    if unseen == "raise" and not fit.solution.redacted_count and (group_indices < 0).any():
        first_unseen_row = batch.take_rows(np.flatnonzero(group_indices < 0)[:1])
        levels = (
            model_spec.interpreter.evaluate_column(node, first_unseen_row).factor
            for node in model_spec.expanded_terms.by
        )
        names = ", ".join(map(format_node_label, model_spec.expanded_terms.by))
        level_list = ", ".join(str(level.to_numpy()[0]) for level in levels)
        raise DataError(
            f"The fit has no group {names} = {level_list}. Use "
            f"{format_call_advice('predict', unseen='missing')} to get NaN."
        )
    is_unfitted = np.where(
        group_indices < 0, unseen != "missing", ~fit.solution.is_fitted[group_indices]
    )
    return int(np.count_nonzero(is_unfitted))
