"""The profiled deviance of a linear mixed model, with its gradient and average information."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from formulareg.estimation.mixed.chart import Chart, FactorStructure, Loadings
from formulareg.estimation.mixed.factorization import Factorization, MixedSystem
from formulareg.linalg.batched import sum_outer_batch
from formulareg.type_aliases import FloatArray


class FixedFit(NamedTuple):
    """The generalized least-squares fit of the fixed effects, for one V.

    Attributes
    ----------
    coefficients : ndarray of shape (n_fixed,)
        The estimates.
    covariance_root : ndarray of shape (n_fixed, n_fixed)
        A matrix Q such that QQ' is their covariance for unit error variance.
    ssr : float
        r' V^-1 r for the residuals r, plus any penalty.
    log_det : float
        The term that REML adds to the deviance: log |X' V^-1 X| if there is no penalty.
    unpenalized_count : int
        The degrees of freedom that REML removes.
    """

    coefficients: FloatArray
    covariance_root: FloatArray
    ssr: float
    log_det: float
    unpenalized_count: int


def solve_fixed_effects(gram: FloatArray) -> FixedFit:
    """Return the unpenalized fit from `gram`, which is [X y]' V^-1 [X y]; NaN if it is singular."""
    root, info = lapack.dpotrf(gram)
    inverse = np.full(gram.shape, np.nan) if info else lapack.dtrtri(root)[0]
    return FixedFit(
        -inverse[:-1, -1] / inverse[-1, -1],
        inverse[:-1, :-1],
        float(inverse[-1, -1] ** -2),
        -2 * float(np.log(inverse.diagonal()[:-1]).sum()),
        len(gram) - 1,
    )


@dataclass(frozen=True, eq=False)
class Criterion:
    """-2 times the likelihood, maximized over the fixed effects and the error variance.

    It omits the constants that depend only on the weights and on the basis of the fixed effects.
    `solve_fixed` may minimize over further parameters, such as those of a penalty.
    """

    system: MixedSystem
    structures: Sequence[FactorStructure]
    observation_count: int
    is_restricted: bool
    solve_fixed: Callable[[FloatArray], FixedFit] = solve_fixed_effects

    def evaluate(self, loadings: Loadings) -> Evaluation:
        """Return the criterion at `loadings`."""
        factorization = Factorization(self.system, loadings)
        return Evaluation(factorization, self.solve_fixed(factorization.gram), self)


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The criterion at one point. Its derivatives require invertible loadings."""

    factorization: Factorization
    fixed_fit: FixedFit
    criterion: Criterion

    @property
    def df(self) -> int:
        """The divisor of the error variance."""
        criterion = self.criterion
        return (
            criterion.observation_count - criterion.is_restricted * self.fixed_fit.unpenalized_count
        )

    @property
    def error_variance(self) -> float:
        """The estimate of sigma^2."""
        return self.fixed_fit.ssr / self.df

    @property
    def deviance(self) -> float:
        """The value of the criterion; NaN if the residual sum of squares is not positive."""
        if not self.fixed_fit.ssr > 0:
            return math.nan
        return (
            self.factorization.log_det
            + self.criterion.is_restricted * self.fixed_fit.log_det
            + self.df * (1 + math.log(2 * math.pi * self.error_variance))
        )

    @cached_property
    def combinations(self) -> FloatArray:
        """The weights on [X y] of V-orthonormal fixed columns, and last of the residual."""
        coefficients, covariance_root, *_ = self.fixed_fit
        combinations = np.eye(len(coefficients) + 1)
        combinations[:-1, :-1], combinations[:-1, -1] = covariance_root, -coefficients
        return combinations

    @cached_property
    def _scores(self) -> list[FloatArray]:
        return self.factorization.compute_scores(self.combinations)

    @cached_property
    def expected_squares(self) -> list[FloatArray]:
        """For each factor, the expectation of `observed_squares` if Psi is correct."""
        traces = self.factorization.compute_traces()
        if not self.criterion.is_restricted:
            return traces
        return [
            trace - sum_outer_batch(scores[:-1])
            for trace, scores in zip(traces, self._scores, strict=True)
        ]

    @cached_property
    def observed_squares(self) -> list[FloatArray]:
        """For each factor, the sum over its levels of u u' / sigma^2, where u = Z' V^-1 r."""
        return [scores[-1] @ scores[-1].T / self.error_variance for scores in self._scores]

    @cached_property
    def gradients(self) -> list[FloatArray]:
        """The derivative of the deviance with respect to each factor's Psi."""
        return list(map(np.subtract, self.expected_squares, self.observed_squares, strict=True))

    def approximate_hessian(self, chart: Chart) -> FloatArray:
        """Return the Hessian in `chart`, whose origin is this point, by the average information.

        That is the mean of the observed and the expected Hessian in Psi, in which the traces cancel
        (Gilmour, Thompson and Cullis, 1995).
        """
        derivatives = chart.compute_covariance_derivatives()
        effects = [
            derivative @ scores[-1]
            for derivative, scores in zip(derivatives, self._scores, strict=True)
        ]
        products = np.vstack(
            [
                factor_effects.reshape(len(factor_effects), -1) @ scores.reshape(len(scores), -1).T
                for factor_effects, scores in zip(effects, self._scores, strict=True)
            ]
        )
        products[:, -1] /= math.sqrt(self.fixed_fit.ssr)
        information = self.factorization.compute_effect_gram(effects) - products @ products.T
        return np.asarray(
            information / self.error_variance + chart.compute_curvature(self.gradients)
        )
