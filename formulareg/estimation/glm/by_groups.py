"""IRLS for all the groups of `by=` at once: each pass fits every group's working response."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, override

import numpy as np

from formulareg.design.blocks import Block
from formulareg.estimation.by_groups import BatchedFits, ByGroupMoments
from formulareg.estimation.covariance.linearized_solution import build_classical_fields
from formulareg.estimation.glm.irls import BATCH_ITERATIONS, get_batch_tolerance
from formulareg.estimation.glm.iterates import InitialIterate
from formulareg.estimation.glm.solution import GLMSolution
from formulareg.estimation.optimize.newton import BatchSteps, minimize_batch
from formulareg.families.family import Family
from formulareg.type_aliases import FloatArray, IndexArray

if TYPE_CHECKING:
    from formulareg.estimation.problem import Problem

# All groups are centered together, so a larger working residual would cost the others digits.
_MAX_WORKING_RESIDUAL = 1e6


class BatchedGLMFits(BatchedFits):
    """GLMs with classical standard errors, as the least-squares fits of their last IRLS pass.

    `is_safe` is also False for a group that needs step halving or is separated. `family` must be
    `is_unconstrained`.
    """

    def __init__(
        self,
        problem: Problem,
        family: Family,
        group_ids: IndexArray,
        observation_counts: IndexArray,
    ) -> None:
        model = _GroupedIRLS(problem, family, group_ids, observation_counts)
        moments, self._deviances = model.maximize_likelihood()
        null_model = _GroupedIRLS(problem.restricted([]), family, group_ids, observation_counts)
        super().__init__(moments, observation_counts)
        self.family, self._iteration_counts = family, model.iteration_counts
        with np.errstate(all="ignore"):
            self.rsquared = 1 - self._deviances / null_model.maximize_likelihood()[1]
        self.is_safe &= np.isfinite(self.rsquared)

    @override
    def build_solution(self, group_index: int) -> GLMSolution:
        fields = build_classical_fields(
            self.build_least_squares(group_index),
            "nonrobust",
            None if self.family.has_dispersion else 1.0,
        )
        fields["family"] = self.family
        return GLMSolution(
            **fields,
            deviance=float(self._deviances[group_index]),
            iteration_count=int(self._iteration_counts[group_index]),
        )


class _GroupedIRLS:
    """The passes of IRLS. An iterate has each group's intercept and then its slopes."""

    def __init__(
        self, problem: Problem, family: Family, group_ids: IndexArray, group_sizes: IndexArray
    ) -> None:
        self._problem, self._family = problem, family
        self._group_ids, self._group_sizes = group_ids, group_sizes
        self.iteration_counts = np.ones(len(group_ids), int)

    @np.errstate(all="ignore")
    def maximize_likelihood(self) -> tuple[ByGroupMoments, FloatArray]:
        """Return each group's working moments and deviance at its optimum; NaN if it has none."""
        response_mean = float(np.mean(self._problem.sample_block().response))
        predict = partial(_predict_initial, InitialIterate(self._family, response_mean))
        moments = self._run_pass(self._group_ids, predict)[0]
        initial_fits = BatchedFits(moments, self._group_sizes)
        tolerance = get_batch_tolerance(self._family) / 10  # on a root mean square, not a maximum

        def evaluate_batch(indices: IndexArray, iterates: FloatArray) -> BatchSteps:
            self.iteration_counts[indices] += 1
            moments, deviances = self._run_pass(
                self._group_ids[indices], partial(_predict_groups, iterates)
            )
            ends = BatchedFits(moments, self._group_sizes[indices]).coefficients
            # The initial weights, unlike the current ones, do not vanish in separated rows.
            changes = initial_fits.compute_prediction_norms(indices, ends - iterates)
            return BatchSteps(deviances, ends, changes <= tolerance)

        starts = np.where(initial_fits.is_safe[:, None], initial_fits.coefficients, np.nan)
        coefficients = minimize_batch(evaluate_batch, starts, len(starts), BATCH_ITERATIONS)
        return self._run_pass(self._group_ids, partial(_predict_groups, coefficients))

    def _run_pass(
        self, group_ids: IndexArray, predict: Callable[[Block, IndexArray], FloatArray]
    ) -> tuple[ByGroupMoments, FloatArray]:
        task = partial(_sum_working_moments, self._family, group_ids, predict)
        result = self._problem.reduce(task, min_block_rows=2**15)
        assert result is not None  # every group has rows
        return result


def _predict_initial(iterate: InitialIterate, block: Block, _: IndexArray) -> FloatArray:
    return iterate.predict(block)


def _predict_groups(
    coefficients: FloatArray, block: Block, group_indices: IndexArray
) -> FloatArray:
    row_coefficients = coefficients.T.take(group_indices, axis=1)
    return np.asarray(
        row_coefficients[0] + np.einsum("ij,ij->j", row_coefficients[1:], block.values[:-1])
    )


def _sum_working_moments(
    family: Family,
    group_ids: IndexArray,
    predict: Callable[[Block, IndexArray], FloatArray],
    block: Block,
) -> tuple[ByGroupMoments, FloatArray] | None:
    """Return the working moments and the deviances of `group_ids` in `block`, which it overwrites.

    The deviance of a group with an invalid row is NaN.
    """
    if not (is_selected := np.isin(block.keys["by"], group_ids)).any():
        return None
    if not is_selected.all():
        block = block.take_rows(np.flatnonzero(is_selected))
    group_indices = ByGroupMoments.find_group_indices(group_ids, block)
    linear_predictor, response = predict(block, group_indices), block.response
    terms = family.compute_irls_terms(response, block.add_offset(linear_predictor))
    residuals = terms.scores / terms.information
    is_valid = (np.abs(residuals) + np.abs(linear_predictor) < _MAX_WORKING_RESIDUAL) & ~(
        family.is_out_of_range(response)
    )
    deviances = np.where(is_valid, terms.deviances * block.w, np.nan)
    block.weights = np.where(is_valid, terms.information * block.w, 1)
    block.values[-1] = np.where(is_valid, linear_predictor + residuals, 0)
    return (
        ByGroupMoments.from_indices(group_indices, len(group_ids), block),
        np.bincount(group_indices, deviances, len(group_ids)),
    )
