"""Laplace's approximation to the deviance of a generalized mixed model, with its gradient.

At the conditional modes b it is -2 log p(y | b) + b' Psi^-1 b + log |I + Lambda' Z'WZ Lambda|, where
W is the observed information. The last term depends on every parameter through the linear
predictor: its derivative there is r = W' h, where h is each row's conditional variance. The effect
through b then needs only one more dense column, r / W, in the linear mixed model of the last step.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, override

import numpy as np

from formulareg.errors import ConvergenceError
from formulareg.estimation.glmm.rows import Distribution, Rows, RowSource
from formulareg.estimation.glmm.shifted import factorize_working_model
from formulareg.estimation.mixed.chart import Loadings
from formulareg.estimation.mixed.coupling import Coupling
from formulareg.estimation.mixed.cross_products import (
    CrossProducts,
    PartialProducts,
    WeightedColumns,
    sum_products,
)
from formulareg.estimation.mixed.factorization import Factorization
from formulareg.estimation.optimize.newton import (
    NewtonModel,
    NewtonSettings,
    NewtonStep,
    minimize_objective,
)
from formulareg.type_aliases import FloatArray

type Modes = Sequence[FloatArray]

_MODE_SETTINGS = NewtonSettings(
    1e-9, "The conditional modes of the random effects did not converge.", 100
)
_INDEFINITE_DECREMENT = 1e-8  # the iterate is at the modes, so the Hessian there is indefinite
_MAX_MODE_STEP = 4.0  # on the scale of the linear predictor


class Parameters(NamedTuple):
    """The fixed effects in the internal basis, invertible loadings, and the distribution."""

    coefficients: FloatArray
    loadings: Loadings
    distribution: Distribution


@dataclass(frozen=True, eq=False)
class Approximation:
    """An approximation to -2 times the log-likelihood at some parameters.

    Attributes
    ----------
    fixed_gradient : ndarray of shape (rank,)
        The derivative in the fixed effects.
    covariance_gradients : list of ndarray of shape (n_effects, n_effects)
        The derivative in each factor's Psi.
    scale_gradient, scale_information : float
        The derivative in the scale parameter, and an estimate of the second derivative.
    factorization : Factorization
        That of the working model at `modes`. Its dense columns start with X and the working response.
    scores : list of ndarray of shape (n_dense, n_effects, n_levels)
        Z' V^-1 times those columns.
    """

    deviance: float
    fixed_gradient: FloatArray
    covariance_gradients: list[FloatArray]
    scale_gradient: float
    scale_information: float
    modes: Modes
    factorization: Factorization
    scores: list[FloatArray]


class LaplaceApproximator:
    """Evaluates the approximation on the rows of `source`.

    `effect_unit` is the internal size of an effect that moves a typical linear predictor by 1.
    """

    def __init__(self, source: RowSource, effect_unit: float) -> None:
        self.source, self.effect_unit = source, effect_unit
        self._coupling: Coupling | None = None

    def factorize_products(self, products: PartialProducts, loadings: Loadings) -> Factorization:
        """Return the factorization of the working model whose merged sums are `products`."""
        cross_products = CrossProducts.from_partial_products(products, self.source.level_counts)
        factorization = factorize_working_model(cross_products, loadings, self._coupling)
        self._coupling = factorization.system.coupling
        return factorization

    def evaluate(self, parameters: Parameters, initial_modes: Modes) -> Approximation:
        """Return the approximation; raise `ConvergenceError` if the modes cannot be found."""
        model = _ModeModel(self, parameters)
        solver = minimize_objective(model, initial_modes, _MODE_SETTINGS)
        modes, previous = solver.step.end, solver.evaluation
        task = partial(_sum_gradient_terms, parameters, modes, previous, self.source.level_counts)
        (deviance, scale_gradient, scale_information), products = self.source.reduce(task)
        factorization = self.factorize_products(products, parameters.loadings)
        rank, gram = len(parameters.coefficients), factorization.gram
        scores = factorization.compute_scores(np.eye(len(gram), rank + 2))
        covariance_gradients = []
        for trace, factor_scores in zip(previous.compute_traces(), scores, strict=True):
            response_scores, slope_scores = factor_scores[rank:]
            products_sum = (slope_scores - response_scores) @ response_scores.T
            covariance_gradients.append(trace + (products_sum + products_sum.T) / 2)
        if parameters.distribution.has_scale_parameter:
            slope_modes = factorization.compute_modes(np.eye(len(gram))[:, [rank + 1]])
            for index, factor_modes in enumerate(slope_modes):
                level_scores = factorization.system.products.get_dense_products(index)[-1]
                scale_gradient += np.vdot(factor_modes, level_scores)
        return Approximation(
            float(
                deviance + _compute_penalty(model.precision_roots, modes) + factorization.log_det
            ),
            gram[:rank, rank + 1] - 2 * gram[:rank, rank],
            covariance_gradients,
            float(scale_gradient),
            float(scale_information),
            modes,
            factorization,
            scores,
        )


class _ModeModel(NewtonModel[Modes, Factorization]):
    """Newton's method for the conditional modes, which is penalized IRLS."""

    def __init__(self, approximator: LaplaceApproximator, parameters: Parameters) -> None:
        self._approximator, self._parameters = approximator, parameters
        self.precision_roots = [np.linalg.inv(loading) for loading in parameters.loadings]
        self._step_count, self._uses_absolute_weights = 0, False

    @override
    def evaluate_iterate(self, iterate: Modes) -> tuple[float, Factorization]:
        deviance, negative_count, factorization = self._factorize_at(iterate, False)
        # Away from the modes the Hessian can be indefinite. Absolute weights then give a descent step.
        self._uses_absolute_weights = negative_count > 0 and not math.isfinite(
            factorization.log_det
        )
        if self._uses_absolute_weights:
            factorization = self._factorize_at(iterate, True)[2]
        if not math.isfinite(factorization.log_det):
            return math.nan, factorization
        return deviance + _compute_penalty(self.precision_roots, iterate), factorization

    def _factorize_at(
        self, modes: Modes, uses_absolute_weights: bool
    ) -> tuple[float, float, Factorization]:
        """Return the deviance, the number of negative weights, and the working factorization."""
        source, parameters = self._approximator.source, self._parameters
        task = partial(
            _sum_working_products, parameters, modes, source.level_counts, uses_absolute_weights
        )
        (deviance, negative_count), products = source.reduce(task)
        return (
            deviance,
            negative_count,
            self._approximator.factorize_products(products, parameters.loadings),
        )

    @override
    def propose_step(self, iterate: Modes, evaluation: Factorization) -> NewtonStep[Modes]:
        new_modes = evaluation.compute_modes(np.ones((1, 1)))
        steps = [new[0] - old for new, old in zip(new_modes, iterate, strict=True)]
        decrement = _compute_penalty(self.precision_roots, steps) + sum(
            np.einsum(
                "am,abm,bm->", step, evaluation.system.products.get_effect_products(index), step
            )
            for index, step in enumerate(steps)
        )
        largest_step = max(np.abs(step).max() for step in steps) / self._approximator.effect_unit
        step_size = 1 / max(largest_step / _MAX_MODE_STEP, 1)
        self._step_count += 1
        if self._uses_absolute_weights and decrement < _INDEFINITE_DECREMENT:
            raise ConvergenceError(_MODE_SETTINGS.failure_message)
        # The gradient uses the last factorization, so that must have followed the parameters.
        return NewtonStep(
            [old + step_size * step for old, step in zip(iterate, steps, strict=True)],
            float(decrement),
            can_converge=self._step_count > 1,
        )

    @override
    def halve_step(self, start: Modes, end: Modes) -> Modes:
        return [(first + second) / 2 for first, second in zip(start, end, strict=True)]


def _compute_penalty(precision_roots: Sequence[FloatArray], modes: Modes) -> float:
    """Return b' Psi^-1 b, given the inverse of each factor's loadings."""
    pairs = zip(precision_roots, modes, strict=True)
    return float(sum(np.square(root @ effects).sum() for root, effects in pairs))


def _sum_working_products(
    parameters: Parameters,
    modes: Modes,
    level_counts: Sequence[int],
    uses_absolute_weights: bool,
    rows: Rows,
) -> tuple[FloatArray, PartialProducts]:
    """Return the deviance and the number of negative weights, and the working response's products.

    `uses_absolute_weights` replaces the weights with their absolute values.
    """
    random_part = rows.compute_random_part(modes)
    eta = rows.compute_eta(parameters.coefficients, random_part)
    deviances, scores, information, _ = parameters.distribution.compute_terms(rows.block, eta)
    weights = np.abs(information) if uses_absolute_weights else information
    columns = WeightedColumns(rows.random, (random_part + scores / weights)[None], weights)
    sums = np.array([deviances.sum(), np.count_nonzero(weights < 0)], float)
    return sums, sum_products(columns, level_counts)


def _sum_gradient_terms(
    parameters: Parameters,
    modes: Modes,
    factorization: Factorization,
    level_counts: Sequence[int],
    rows: Rows,
) -> tuple[FloatArray, PartialProducts]:
    """Return three sums, and the products of X, the working response, r / W and d(score) / W.

    The sums are -2 log p(y | b), its derivative in the scale parameter with that of the determinant
    at fixed modes, and the information about that parameter.
    """
    block, distribution = rows.block, parameters.distribution
    random_part = rows.compute_random_part(modes)
    eta = rows.compute_eta(parameters.coefficients, random_part)
    deviances, scores, information, slopes = distribution.compute_terms(block, eta, has_slope=True)
    variances = factorization.compute_conditional_variances(rows.random)
    dense = [rows.fixed, random_part + scores / information, slopes * variances / information]
    sums = np.array([deviances.sum() + distribution.compute_saturated_deviances(block).sum(), 0, 0])
    if distribution.has_scale_parameter:
        deviance_slopes, score_slopes, information_slopes = distribution.differentiate_terms(
            block, eta
        )
        row_gradients = deviance_slopes + information_slopes * variances
        squares = row_gradients**2 / (1 if block.counts is None else block.counts)
        sums[1:] = row_gradients.sum(), squares.sum() / 2
        dense.append(score_slopes / information)
    columns = WeightedColumns(rows.random, np.vstack(dense), information)
    return sums, sum_products(columns, level_counts)
