"""Elastic net paths of a GLM, fitted to the full sample and its training folds simultaneously.

The method is proximal Newton. One matrix product per pass over the data gives the gradients of all
the models. A Hessian costs far more, so each model reuses its own until convergence slows. This
affects the iterates but not the solution.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, override

import numpy as np

from formulareg.advice import format_option_advice
from formulareg.design.blocks import Block
from formulareg.errors import DataError
from formulareg.estimation.folds import Folds, iter_fold_blocks, list_fold_keys
from formulareg.estimation.glm.irls import (
    check_response_range,
    compute_response_totals,
    run_irls,
)
from formulareg.estimation.moments import Moments
from formulareg.estimation.optimize.newton import (
    NewtonSettings,
    NewtonSolver,
    NewtonStep,
    StepModel,
    iter_running_indices,
)
from formulareg.estimation.separation import SeparatingDirection
from formulareg.estimation.solution import CoefficientPath
from formulareg.families.family import Family
from formulareg.runtime.merging import merge_all
from formulareg.runtime.progress import track_progress
from formulareg.runtime.threads import limit_blas_threads, map_parallel
from formulareg.solvers.shrinkage.iterative_path import PenalizedQuadratic
from formulareg.solvers.shrinkage.samples import CVSamples, DenseSample, Sample, require_dense
from formulareg.solvers.shrinkage.sparse_sample import SparseSample
from formulareg.type_aliases import FloatArray, MaskArray

if TYPE_CHECKING:
    from formulareg.estimation.problem import Problem

# Tolerances on the squared norm of the Newton step, relative to the mean null deviance. The step
# that meets the tolerance is still taken.
LOOSE_RTOL = 1e-7
TIGHT_RTOL = 1e-18
# The Hessian is recomputed if the ratio of consecutive squared step norms exceeds this.
_SLOW_CONVERGENCE_RATIO = 0.1
# The warm start is extrapolated from the path only if the ratio of consecutive alphas exceeds this.
_MIN_EXTRAPOLATION_RATIO = 0.7
_MAX_CACHED_ELEMENTS = 50_000_000
_MAX_HESSIAN_ELEMENTS = 25_000_000  # total over the models that are fitted simultaneously
_MIN_THREADED_ROWS = 10_000
_MAX_SERIAL_BLAS_COLUMNS = 30  # BLAS starts no threads for a Newton step of this size
_INFINITE_ALPHA = 1e30


class _FoldBlocks:
    """The data blocks split by fold, and cached for repeated passes if they fit in memory."""

    def __init__(self, problem: Problem, samples: CVSamples) -> None:
        self._samples = samples
        self._reduce = partial(
            problem.reduce,
            keys=list_fold_keys(problem.design),
            positions=True,
            use_sparse=samples.is_sparse,
            min_block_rows=min(2**15, 2**22 // (problem.width + 1)),
        )
        dense_column_count = problem.width - samples.is_sparse * int(problem.sparse_mask.sum())
        self._use_threads = problem.design.rows.row_count >= _MIN_THREADED_ROWS
        self._cached_blocks: list[tuple[int, Block]] | None = None
        if (
            samples.is_wide
            or problem.design.rows.row_count * (dense_column_count + 10) <= _MAX_CACHED_ELEMENTS
        ):
            self._cached_blocks = self.reduce(lambda fold_index, block: [(fold_index, block)])

    def reduce[T](self, task: Callable[[int, Block], T | None]) -> T:
        """Merge `task(fold_index, block)` over all blocks.

        `task` must not modify `block`, and may return None for some blocks but not for all.
        """
        result: T | None
        if self._cached_blocks is None:
            result = self._reduce(partial(_reduce_by_fold, task, self._samples.fold_split))
        elif self._use_threads:
            result = merge_all(map_parallel(lambda pair: task(*pair), self._cached_blocks, None))
        else:
            result = merge_all(task(*pair) for pair in self._cached_blocks)
        assert result is not None
        return result

    def build_reweighted_sample(self, family: Family, model: _PenalizedGLMState) -> Sample:
        """Return the sample of the training rows of `model`, with its current IRLS weights."""

        def reduce_reweighted[T](summarize_block: Callable[[Block], T]) -> T:
            mask, coefficients = model.training_mask, model.coefficients
            task: Callable[[int, Block], T | None] = partial(
                _summarize_reweighted_block, summarize_block, family, mask, coefficients
            )
            return self.reduce(task)

        if isinstance(full_sample := self._samples.full_sample, SparseSample):
            dense_origin = full_sample.origin[len(full_sample.sparse_dense_gram) :]
            return reduce_reweighted(partial(SparseSample.from_block, dense_origin))
        if self._samples.is_wide:
            rows = Block.from_blocks(reduce_reweighted(_wrap_in_list))
            return DenseSample.from_rows(rows, np.ones(len(rows), bool))
        return DenseSample.from_moments(reduce_reweighted(Moments.from_block))


class _PenalizedGLMState(StepModel[FloatArray, FloatArray]):
    """The proximal Newton state of one model: that of the full sample or of a training fold.

    An evaluation is the model's part of `_compute_block_sums`, of shape (2, n_columns + 4).

    Attributes
    ----------
    training_mask, test_mask : ndarray of shape (n_folds,)
        The folds that the model is fitted to and scored on.
    coefficients : ndarray of shape (n_columns + 1,)
        The end of the last Newton step, with the intercept last.
    quadratic : PenalizedQuadratic
        The Hessian approximation, up to the factor `information`.
    deviance, information : float
        Weighted means of the deviance and the Fisher information over the training rows, at the
        last accepted iterate. `deviance` is infinite until there is one.
    scores : ndarray of shape (n_columns + 1,)
        The negative gradient of half the mean deviance at that iterate, with the intercept last.
    """

    def __init__(
        self,
        sample: Sample,
        build_quadratic: partial[PenalizedQuadratic],
        build_reweighted_sample: Callable[[_PenalizedGLMState], Sample],
        training_mask: MaskArray,
        test_mask: MaskArray,
        start: FloatArray,
    ) -> None:
        self.training_mask, self.test_mask, self.coefficients = training_mask, test_mask, start
        self._build_quadratic = partial(build_quadratic, reference_sds=sample.compute_sds())
        self._build_reweighted_sample = build_reweighted_sample
        self._total_weight = sample.total_weight
        self.quadratic: PenalizedQuadratic = self._build_quadratic(sample)
        self.information = 0.0
        self.deviance, self.scores, self._evaluated_coefficients = np.inf, start, start
        self._squared_step_norm = np.inf
        self._alpha = _INFINITE_ALPHA
        self._previous_path_point = _INFINITE_ALPHA, start  # (alpha, coefficients)

    def build_solver(
        self, alpha: float, l1_ratio: float, settings: NewtonSettings
    ) -> NewtonSolver[FloatArray, FloatArray]:
        """Return the solver for a new penalty, warm started without a pass over the data.

        The start is extrapolated along a fine geometric grid of alphas. Otherwise it is a Newton
        step from the stored scores.
        """
        second_last_alpha, second_last_coefficients = self._previous_path_point
        last_alpha = self._alpha
        self._previous_path_point = last_alpha, self.coefficients
        self._alpha, self._l1_ratio, self._squared_step_norm = alpha, l1_ratio, np.inf
        self._tolerance, alpha_ratio = settings.rtol, alpha / last_alpha
        if self.deviance < np.inf:
            if alpha_ratio > _MIN_EXTRAPOLATION_RATIO and math.isclose(
                alpha_ratio, last_alpha / second_last_alpha
            ):
                self.coefficients = self.quadratic.extrapolate_path(
                    second_last_coefficients, self.coefficients
                )
            else:
                self._take_newton_step()
        accepted = self._evaluated_coefficients
        objective = self._add_penalty(self.deviance, accepted)
        return NewtonSolver(self, self.coefficients, settings, accepted, objective)

    def compute_objective(self, iterate: FloatArray, evaluation: FloatArray) -> float:
        """Return half the mean training deviance plus the penalty at `iterate`."""
        return self._add_penalty(evaluation[0, 0] / self._total_weight, iterate)

    @override
    def propose_step(self, iterate: FloatArray, evaluation: FloatArray) -> NewtonStep[FloatArray]:
        means = evaluation[0] / self._total_weight
        self.deviance, self.information, self.scores = means[0], means[2], means[3:]
        self._evaluated_coefficients = iterate
        previous_squared_norm, tolerance = self._squared_step_norm, self._tolerance
        self._take_newton_step()
        if self._squared_step_norm > max(
            _SLOW_CONVERGENCE_RATIO * previous_squared_norm, tolerance
        ):
            if (
                previous_squared_norm
                <= self._squared_step_norm
                < 1e8 * tolerance
                < self.deviance * LOOSE_RTOL
            ):  # tiny steps that no longer shrink are rounding error
                return NewtonStep(self.coefficients, self._squared_step_norm, should_stop=True)
            self.coefficients = iterate
            self.update_hessian()
            self._take_newton_step()
        return NewtonStep(self.coefficients, self._squared_step_norm)

    @override
    def halve_step(self, start: FloatArray, end: FloatArray) -> FloatArray:
        self._squared_step_norm = 0.0  # so that the next step counts as slow convergence
        return np.asarray((start + end) / 2)

    def update_hessian(self) -> None:
        """Recompute `quadratic` with the IRLS weights at `coefficients`, in one pass."""
        self.quadratic = self._build_quadratic(self._build_reweighted_sample(self))

    def estimate_held_out_deviance(self, sums: FloatArray) -> tuple[float, float]:
        """Return the mean deviance and the total weight of the held-out rows.

        `sums` holds their sums from before the last step, so the deviance gets a first-order
        correction for that step.
        """
        deviance = sums[0] - 2 * sums[3:] @ (self.coefficients - self._evaluated_coefficients)
        return deviance / (sums[1] or 1), sums[1]

    def _add_penalty(self, deviance: float, coefficients: FloatArray) -> float:
        # At infinite alpha the penalty is constant, and adding it could round away the deviance.
        if self._alpha == _INFINITE_ALPHA:
            return deviance / 2
        return deviance / 2 + self._alpha * self.quadratic.compute_penalty(
            coefficients, self._l1_ratio
        )

    def _take_newton_step(self) -> None:
        information = self.information
        self.coefficients, squared_step_norm = self.quadratic.compute_newton_step(
            self._evaluated_coefficients,
            self.scores / information,
            self._alpha / information,
            self._l1_ratio,
        )
        self._squared_step_norm = squared_step_norm * information


class GLMPathSolver:
    """Solver for the penalized GLM paths of the full sample and of its training folds.

    `build_quadratic` is a `functools.partial` of `PenalizedQuadratic` that takes a sample and has
    a `bounds` keyword. The constructor fits the model at infinite alpha, and raises `DataError` if
    the response is out of range for `family` or equals one of its limits in every row.

    Attributes
    ----------
    full_model : _PenalizedGLMState
        The model of the full sample.
    initial_quadratic : PenalizedQuadratic
        The quadratic of the full sample with the prior weights, before any IRLS reweighting.
    """

    def __init__(
        self,
        problem: Problem,
        family: Family,
        samples: CVSamples,
        build_quadratic: partial[PenalizedQuadratic],
        l1_ratio: float,
    ) -> None:
        self._family = family
        self._samples = samples
        self._build_quadratic = build_quadratic
        self._l1_ratio = l1_ratio
        self._fold_blocks = _FoldBlocks(problem, samples)
        self._build_reweighted_sample = partial(self._fold_blocks.build_reweighted_sample, family)
        out_of_range_count, response_total, offset_total, total_weight = self._fold_blocks.reduce(
            partial(_compute_response_sums, family)
        )
        check_response_range(family, int(out_of_range_count))
        if (response_mean := response_total / total_weight) in family.response_bounds:
            raise DataError(
                f"The response is constant, {response_mean:g} in every row, so the model cannot "
                "be fitted."
            )
        self._initial_coefficients = np.zeros(problem.width + 1)
        with np.errstate(all="ignore"):
            constant = (
                family.link_functions.link(np.array(response_mean)) - offset_total / total_weight
            )
        self._initial_coefficients[-1] = np.nan_to_num(constant) * problem.intercept
        all_folds_mask = np.ones(
            1 if samples.fold_split is None else samples.fold_split.fold_count, bool
        )
        if (bounds := build_quadratic.keywords["bounds"]) is not None:
            self._initial_coefficients[:-1] = self._initial_coefficients[:-1].clip(*bounds)
            self._initial_coefficients[-1] -= (
                problem.intercept
                * self._initial_coefficients[samples.full_sample.column_indices[:-1]]
                @ samples.full_sample.means[:-1]
            )
        self.full_model = _PenalizedGLMState(
            samples.full_sample,
            build_quadratic,
            self._build_reweighted_sample,
            all_folds_mask,
            ~all_folds_mask,
            self._initial_coefficients,
        )
        initial_sums = self._compute_sums([self.full_model], [self._initial_coefficients])
        self._null_deviance = float(initial_sums[0, 0, 0] / total_weight) + 1e-300
        self.initial_quadratic = self.full_model.quadratic
        self._solve_at_alpha([self.full_model], _INFINITE_ALPHA, 1.0, TIGHT_RTOL)

    @property
    def gradient(self) -> FloatArray:
        """The scores of the standardized penalized slopes, at infinite alpha until `fit_paths`."""
        return self.initial_quadratic.standardize_scores(self.full_model.scores)

    def fit_paths(
        self, alphas: FloatArray, tolerance: float, can_stop_early: bool
    ) -> tuple[CoefficientPath, list[FloatArray]]:
        """Fit all models along the decreasing `alphas`, in batches that limit the Hessians' memory.

        Return the full sample's path and, for each held-out fold, an array of shape (2, n_alphas)
        with its mean deviance and its total weight. `tolerance` is relative to the mean null
        deviance. If `can_stop_early`, the path ends once the deviance stops improving. Raise
        `ConvergenceError` if a model does not converge.
        """
        fold_split = self._samples.fold_split
        test_folds = [] if fold_split is None else list(enumerate(fold_split.tested))
        full_sample = self._samples.full_sample
        hessian_size = (
            1 if isinstance(full_sample, SparseSample) else require_dense(full_sample).vectors.size
        )
        batch_size = max(_MAX_HESSIAN_ELEMENTS // hessian_size, 1)
        first_batch = [
            self.full_model,
            *(self._build_fold_model(*pair) for pair in test_folds[: batch_size - 1]),
        ]
        coefficient_path, held_out_scores = self._fit_model_paths(
            first_batch, alphas, tolerance, can_stop_early
        )
        alphas = alphas[: len(coefficient_path)]
        for start in range(batch_size - 1, len(test_folds), batch_size):
            models = [
                self._build_fold_model(*pair) for pair in test_folds[start : start + batch_size]
            ]
            held_out_scores += self._fit_model_paths(models, alphas, tolerance, False)[1]
        path = CoefficientPath(
            "alpha",
            alphas,
            coefficient_path[:, -1],
            np.arange(len(self._initial_coefficients) - 1),
            coefficient_path[:, :-1],
        )
        return path, held_out_scores[1:]

    def refine_path_point(
        self, path: CoefficientPath, path_index: int
    ) -> tuple[CoefficientPath, float]:
        """Refit the point at `path_index` to `TIGHT_RTOL`, modifying `path` in place.

        Return the path without its all-zero columns, and the effective degrees of freedom at that
        point.
        """
        model, alpha = self.full_model, path.values[path_index]
        model.coefficients = np.r_[path.slopes[path_index], path.intercepts[path_index]]
        model.deviance = np.inf
        self._solve_at_alpha([model], alpha, self._l1_ratio, TIGHT_RTOL)
        path.slopes[path_index] = model.coefficients[:-1]
        path.intercepts[path_index] = model.coefficients[-1]
        if self._l1_ratio < 1:
            model.update_hessian()
        rescaled_path = replace(path, values=path.values / model.information)
        df = model.quadratic.compute_effective_df(rescaled_path, path_index, self._l1_ratio)
        active_columns = np.flatnonzero(path.slopes.any(axis=0))
        active_slopes = path.slopes[:, active_columns]
        return replace(path, column_indices=active_columns, slopes=active_slopes), df

    def _build_fold_model(self, sample_index: int, fold_index: int) -> _PenalizedGLMState:
        fold_split = self._samples.fold_split
        assert fold_split is not None
        fold_masks = fold_split.trains(fold_index), np.arange(fold_split.fold_count) == fold_index
        return _PenalizedGLMState(
            self._samples.fold_factories[sample_index]()[0],
            self._build_quadratic,
            self._build_reweighted_sample,
            *fold_masks,
            self._initial_coefficients,
        )

    def _fit_model_paths(
        self,
        models: Sequence[_PenalizedGLMState],
        alphas: FloatArray,
        tolerance: float,
        can_stop_early: bool,
    ) -> tuple[FloatArray, list[FloatArray]]:
        """Fit `models` along `alphas` simultaneously.

        Return the first model's coefficients, of shape (n_alphas, n_columns + 1), and each model's
        held-out mean deviances and weights, of shape (2, n_alphas).
        """
        coefficient_path, held_out_scores, previous_ratio = [], [], np.inf
        with track_progress("Computing the regularization path", len(alphas)) as advance:
            for alpha in alphas:
                held_out_scores.append(
                    self._solve_at_alpha(models, alpha, self._l1_ratio, tolerance)
                )
                coefficient_path.append(models[0].coefficients)
                advance(1)
                # As in glmnet, stop once the fraction of deviance explained exceeds 0.999 or,
                # with an L1 penalty, grows by a relative amount below 1e-5.
                deviance_ratio = models[0].deviance / self._null_deviance
                is_done = deviance_ratio < 1e-3 or (
                    self._l1_ratio
                    and 0 < previous_ratio - deviance_ratio < 1e-5 * (1 - deviance_ratio)
                )
                if can_stop_early and is_done and len(coefficient_path) > 5:
                    break
                previous_ratio = deviance_ratio
        return np.array(coefficient_path), list(np.transpose(held_out_scores, (1, 2, 0)))

    def _solve_at_alpha(
        self, models: Sequence[_PenalizedGLMState], alpha: float, l1_ratio: float, tolerance: float
    ) -> list[tuple[float, float]]:
        """Iterate `models` to convergence, and return each one's held-out deviance and weight."""
        tolerance *= self._null_deviance
        settings = NewtonSettings(
            tolerance,
            "The penalized fit did not converge. Try a larger alpha, or "
            f"{format_option_advice(link=self._family.supported_links[0])}.",
            objective_rtol=1e-10,
            objective_atol=tolerance,
        )
        is_wide = len(self._initial_coefficients) > _MAX_SERIAL_BLAS_COLUMNS
        with limit_blas_threads(is_wide):
            solvers = [model.build_solver(alpha, l1_ratio, settings) for model in models]
        for indices in iter_running_indices(solvers):
            iterates = [solvers[i].iterate for i in indices]
            evaluations = self._compute_sums([models[i] for i in indices], iterates)
            with limit_blas_threads(is_wide):
                for i, iterate, sums in zip(indices, iterates, evaluations, strict=True):
                    solvers[i].run_iteration(models[i].compute_objective(iterate, sums), sums)
        return [
            model.estimate_held_out_deviance(solver.evaluation[1])
            for model, solver in zip(models, solvers, strict=True)
        ]

    def _compute_sums(
        self, models: Sequence[_PenalizedGLMState], iterates: list[FloatArray]
    ) -> FloatArray:
        """Return the total of `_compute_block_sums` for `models` at `iterates`, from one pass."""
        coefficient_matrix = np.array(iterates)
        fold_masks = [(model.training_mask, model.test_mask) for model in models]
        return np.asarray(
            self._fold_blocks.reduce(
                partial(_compute_block_sums, self._family, coefficient_matrix, np.array(fold_masks))
            )
        )


def check_no_unpenalized_separation(
    problem: Problem, family: Family, penalties: FloatArray
) -> None:
    """Raise `DataError` if the terms whose `penalties` are all 0 cause separation.

    Only a penalty keeps the coefficients of separating terms finite.
    """
    unpenalized_terms = [term for term in problem.terms if not penalties[term.columns].any()]
    if unpenalized_terms and isinstance(
        run_irls(problem.restricted(unpenalized_terms), family, False), SeparatingDirection
    ):
        raise DataError(
            "The unpenalized terms predict some rows perfectly (separation), so their "
            "coefficients are not finite. Give them positive penalty_weights."
        )


def _reduce_by_fold[T](
    task: Callable[[int, Block], T | None], fold_split: Folds | None, block: Block
) -> T | None:
    """Merge `task(fold_index, fold_block)` over the folds that have rows in `block`."""
    result: T | None = merge_all([task(*pair) for pair in iter_fold_blocks(fold_split, block)])
    return result


def _wrap_in_list(block: Block) -> list[Block]:
    return [block]


def _compute_response_sums(family: Family, fold_index: int, block: Block) -> FloatArray:
    """Return the count of out-of-range responses, followed by `compute_response_totals(block)`."""
    return np.append(
        np.count_nonzero(family.is_out_of_range(block.response)), compute_response_totals(block)
    )


def _summarize_reweighted_block[T](
    summarize_block: Callable[[Block], T],
    family: Family,
    training_mask: MaskArray,
    coefficients: FloatArray,
    fold_index: int,
    block: Block,
) -> T | None:
    """Summarize a copy of `block` with IRLS weights, or return None if its fold is not training."""
    if not training_mask[fold_index]:
        return None
    irls_terms = family.compute_irls_terms(
        block.response, block.add_offset(coefficients[-1] + block.matvec(coefficients[:-1]))
    )
    weights = block.w * (irls_terms.information + 1e-10 * irls_terms.information.max())
    return summarize_block(replace(block, values=block.values.copy(), weights=weights))


@np.errstate(all="ignore")
def _compute_block_sums(
    family: Family,
    coefficient_matrix: FloatArray,
    fold_masks: MaskArray,
    fold_index: int,
    block: Block,
) -> FloatArray:
    """Return each model's weighted sums over `block`, of shape (n_models, 2, n_columns + 4).

    Axis 1 is (training, held-out), and is zero where `fold_masks`, of shape (n_models, 2, n_folds),
    excludes `fold_index`. Axis 2 holds the deviance, the weight, the Fisher information, the scores
    of the slopes and the score of the intercept.
    """
    linear_predictor = np.add(
        block.matvec(coefficient_matrix[:, :-1].T).T, coefficient_matrix[:, -1:], order="C"
    )
    irls_terms = family.compute_irls_terms(block.response, block.add_offset(linear_predictor))
    weights = block.w
    scores = irls_terms.scores * weights
    totals = (
        irls_terms.deviances @ weights,
        np.full(len(coefficient_matrix), weights.sum()),
        irls_terms.information @ weights,
    )
    sums = np.column_stack([*totals, block.left_multiply(scores), scores.sum(axis=1)])
    return np.where(fold_masks[:, :, fold_index, None], sums[:, None], 0)
