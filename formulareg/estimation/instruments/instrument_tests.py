"""Tests of the relevance and validity of instruments, and of endogeneity.

All follow the covariance estimator of the fit.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import linalg, special

from formulareg.estimation.covariance.linearized_scores import LinearizedScores, apply_estimator
from formulareg.estimation.covariance.linearized_solution import (
    LinearizedSolution,
    add_classical_covariance,
)
from formulareg.estimation.covariance.sandwich import CovarianceEstimator, get_estimator
from formulareg.estimation.estimates import Estimates, WaldTest
from formulareg.estimation.instruments.anderson_rubin import AndersonRubinTest
from formulareg.estimation.instruments.two_stage import IVSolution, Stages
from formulareg.estimation.least_squares.solve import solve_least_squares
from formulareg.type_aliases import FloatArray

if TYPE_CHECKING:
    from formulareg.estimation.problem import Problem

# Staiger and Stock's (1997) rule of thumb for the first-stage F statistic.
WEAK_INSTRUMENT_F = 10.0
_SINGULAR_RTOL = 1e-10


@dataclass(frozen=True, eq=False)
class InstrumentTests:
    """The first stages and specification tests of a fit, which a saved model stores.

    There are k endogenous columns and q instrument columns, not counting aliased ones.

    Attributes
    ----------
    endogenous_labels, instrument_labels : tuple of str
        The labels of those columns.
    first_stage_coefficients : ndarray of shape (3, k, q)
        The instruments' coefficients in each first stage, their standard errors and their df.
    first_stage_tests : ndarray of shape (k, 3)
        The `WaldTest` of the instruments in each first stage.
    conditional_statistics : ndarray of shape (k,)
        Sanderson and Windmeijer's (2016) F statistics, which allow for the other endogenous columns.
    endogeneity_test : ndarray of shape (3,)
        The `WaldTest` of Wu and Hausman: that of the first-stage residuals as added regressors.
    overidentification_statistic : float
        Sargan's statistic, or Hansen's J under a robust covariance. It is chi-squared with q - k df.
    anderson_rubin : AndersonRubinTest or None
        None unless k is 1 and the test is defined.
    """

    endogenous_labels: tuple[str, ...]
    instrument_labels: tuple[str, ...]
    first_stage_coefficients: FloatArray
    first_stage_tests: FloatArray
    conditional_statistics: FloatArray
    endogeneity_test: FloatArray
    overidentification_statistic: float
    anderson_rubin: AndersonRubinTest | None

    @property
    def overidentification_df(self) -> int:
        """The number of overidentifying restrictions, q - k."""
        return len(self.instrument_labels) - len(self.endogenous_labels)

    @property
    def overidentification_pvalue(self) -> float:
        """The p-value of `overidentification_statistic`."""
        return float(special.chdtrc(self.overidentification_df, self.overidentification_statistic))

    @property
    def weak_labels(self) -> list[str]:
        """The endogenous columns whose conditional F statistic is below `WEAK_INSTRUMENT_F`."""
        pairs = zip(self.endogenous_labels, self.conditional_statistics, strict=True)
        return [label for label, statistic in pairs if statistic < WEAK_INSTRUMENT_F]

    @classmethod
    def from_solution(cls, problem: Problem, solution: IVSolution) -> InstrumentTests:
        """Run the tests of `solution` on the rows of `problem`, which it solves."""
        tester = _Tester(problem, solution, solution.build_stages(problem))
        stages, first_stages = tester.stages, tester.first_stages
        return cls(
            tuple(problem.labels[index] for index in tester.endogenous_indices),
            tuple(np.array(stages.instrument_labels)[stages.instrument_mask].tolist()),
            np.stack([stage.tabulate_coefficients() for stage in first_stages], axis=1),
            np.array([stage.run_test() for stage in first_stages], float),
            tester.compute_conditional_statistics(),
            np.array(tester.test_endogeneity(), float),
            tester.compute_overidentification_statistic(),
            tester.build_anderson_rubin_test(),
        )


class _AuxiliaryFit(NamedTuple):
    """A regression whose `contrasts`, of shape (q, n_parameters), select the coefficients to test."""

    solution: LinearizedSolution
    estimates: Estimates
    contrasts: FloatArray

    @property
    def coefficients(self) -> FloatArray:
        return np.asarray(self.contrasts @ np.nan_to_num(self.estimates.params))

    @property
    def covariance(self) -> FloatArray:
        return self.estimates.compute_covariance(self.contrasts)

    def tabulate_coefficients(self) -> FloatArray:
        standard_errors = self.estimates.compute_standard_errors(self.contrasts)
        df = self.estimates.compute_df(self.contrasts)
        return np.array(np.broadcast_arrays(self.coefficients, standard_errors, df))

    def run_test(self) -> WaldTest:
        if self.solution.is_exact and self.coefficients.any():
            return WaldTest(np.inf, len(self.contrasts), self.solution.scale.df)
        return self.estimates.run_wald_test(self.contrasts, self.coefficients)

    @property
    def whitening(self) -> FloatArray:
        """The matrix that whitens the tested coefficients, which must be the last kept ones."""
        count = len(self.contrasts)
        return self.solution.cholesky_factor[-count:, -count:]


@dataclass(eq=False)
class _Tester:
    """Fits the auxiliary regressions of `solution`, the fit of `problem`."""

    problem: Problem
    solution: IVSolution
    stages: Stages

    @property
    def _estimator(self) -> CovarianceEstimator:
        return get_estimator(self.solution.cov_type, self.solution.max_lag)

    @property
    def _slopes(self) -> FloatArray:
        return self.solution.dense_slopes[: self.stages.columns.endogenous_count]

    @cached_property
    def endogenous_indices(self) -> list[int]:
        """The indices of the endogenous columns that are not aliased."""
        return np.flatnonzero(self.solution.kept_mask[: len(self._slopes)]).tolist()

    def _fit_auxiliary(self, problem: Problem, tested_count: int) -> _AuxiliaryFit:
        """Fit `problem`, and select those of its last `tested_count` columns that are not aliased."""
        fit = add_classical_covariance(solve_least_squares(problem), self._estimator.name)
        fit = apply_estimator(self._estimator, self.problem, fit, problem)
        contrasts = np.eye(tested_count, problem.width + 1, problem.width + 1 - tested_count)
        estimates = fit.build_estimates(problem.design.model_spec)
        return _AuxiliaryFit(fit, estimates, contrasts[fit.kept_mask[-tested_count:]])

    def _build_reduced_problem(self, index: int, weights: FloatArray) -> Problem:
        """Return the regression of joint column `index`, plus the first ones times `weights`."""
        shifts = np.zeros(self.stages.columns.response_index + 1)
        shifts[: len(weights)] = weights
        return self.stages.build_first_problem(index, shifts)

    def _fit_reduced_form(self, index: int, endogenous_weights: FloatArray) -> _AuxiliaryFit:
        problem = self._build_reduced_problem(index, endogenous_weights)
        return self._fit_auxiliary(problem, self.stages.columns.instrument_count)

    @cached_property
    def first_stages(self) -> list[_AuxiliaryFit]:
        """The first stage of each of `endogenous_indices`."""
        return [self._fit_reduced_form(index, np.zeros(0)) for index in self.endogenous_indices]

    @cached_property
    def _whitened_first_stages(self) -> FloatArray:
        """The fitted endogenous columns in an orthonormal basis of Z given W, of shape (q, k)."""
        coefficients = np.transpose([stage.coefficients for stage in self.first_stages])
        return np.asarray(self.first_stages[0].whitening @ coefficients)

    def compute_conditional_statistics(self) -> FloatArray:
        """Return the first-stage F of each column minus its own two-stage fit on the others."""
        instrument_count, count = self._whitened_first_stages.shape
        if count == 1:
            return np.array([self.first_stages[0].run_test().statistic])
        inverse_triangle = np.linalg.inv(np.linalg.qr(self._whitened_first_stages).R)
        precision = inverse_triangle @ inverse_triangle.T
        statistics = np.empty(count)
        for position, index in enumerate(self.endogenous_indices):
            weights = np.zeros(len(self._slopes))
            weights[self.endogenous_indices] = precision[position] / precision[position, position]
            weights[index] = 0
            statistics[position] = self._fit_reduced_form(index, weights).run_test().statistic
        return np.asarray(statistics * instrument_count / (instrument_count - count + 1))

    def test_endogeneity(self) -> WaldTest:
        """Return the test of the fitted endogenous columns, added to the least-squares model."""
        columns, count = self.stages.columns, len(self._slopes)
        terms = [*columns.endogenous_terms, *columns.exogenous_terms, *columns.endogenous_terms]
        shifts = np.zeros((columns.response_index + 1, len(columns.find_columns(terms)) + 1))
        shifts[:, -1 - count : -1] = self.stages.projection_shifts
        problem = columns.build_problem(terms, columns.response_index, shifts)
        fit = self._fit_auxiliary(problem, count)
        return fit.estimates.run_wald_test(fit.contrasts, fit.coefficients)

    def compute_overidentification_statistic(self) -> float:
        """Return the score statistic for the part of Z that is orthogonal to the second stage.

        With a robust variance of the scores, it equals the J statistic of two-step GMM.
        """
        instrument_count, count = self._whitened_first_stages.shape
        # With as many restrictions as clusters, J is the number of clusters whatever the data.
        if not 0 < instrument_count - count <= self.solution.df_inference or self.solution.is_exact:
            return np.nan
        response_index = self.stages.columns.response_index
        problem = self._build_reduced_problem(response_index, -self.solution.dense_slopes)
        fit = add_classical_covariance(solve_least_squares(problem))
        directions = np.linalg.qr(self._whitened_first_stages, "complete").Q[:, count:]
        whitened_slopes = (
            fit.cholesky_factor @ fit.slopes[fit.dense_columns][fit.kept_mask[fit.dense_columns]]
        )
        scores = whitened_slopes[-instrument_count:] @ directions
        if not self.solution.is_robust:
            nobs = self.problem.design.singletons.non_singleton_count
            return float(nobs * (scores @ scores) / self.solution.ssr)
        # With zero slopes, the residuals of the scores are the structural ones.
        null_fit = replace(fit, slopes=fit.slopes * 0)
        estimator = self._estimator
        if not estimator.is_serial:  # J has no leverage adjustment
            estimator = get_estimator("cluster" if self.solution.is_clustered else "HC0")
        estimate = estimator.estimate_uncorrected(LinearizedScores(self.problem, null_fit, problem))
        covariance = estimate.covariance.slope_covariance[-instrument_count:, -instrument_count:]
        variances, vectors = linalg.eigh(directions.T @ covariance @ directions)
        is_singular = variances[0] <= _SINGULAR_RTOL * variances[-1]
        return np.nan if is_singular else float(np.sum((scores @ vectors) ** 2 / variances))

    def build_anderson_rubin_test(self) -> AndersonRubinTest | None:
        """Return the test for a single endogenous column; None if its covariance is singular."""
        if len(self.endogenous_indices) > 1 or self.solution.is_exact:
            return None
        (index,), (first_stage,) = self.endogenous_indices, self.first_stages
        response_index, whitening = self.stages.columns.response_index, first_stage.whitening
        # In this unit, a change of 1 in t moves the response about as much as the residuals do.
        explained = np.sum(self._whitened_first_stages**2)
        unit = float(np.sqrt(self.solution.ssr / (first_stage.solution.ssr + explained)))
        step = unit * np.eye(len(self._slopes))[index]
        at_estimate = self._fit_reduced_form(response_index, -self._slopes)
        at_unit = self._fit_reduced_form(response_index, -self._slopes - step)
        constant, quadratic = at_estimate.covariance, unit**2 * first_stage.covariance
        covariances = np.array([constant, at_unit.covariance - constant - quadratic, quadratic])
        # A small-sample test may rescale the statistic, by a factor that the response does not affect.
        probe = np.sqrt(np.abs(constant.diagonal()))
        test = at_estimate.estimates.run_wald_test(at_estimate.contrasts, probe)
        if not np.isfinite(test.statistic):
            return None
        multiplier = probe @ np.linalg.solve(constant, probe) / test.df / test.statistic
        whitening = whitening / np.sqrt(self.solution.scale.variance)
        return AndersonRubinTest(
            float(self._slopes[index]),
            unit,
            np.array([at_estimate.coefficients, -unit * first_stage.coefficients]) @ whitening.T,
            multiplier * whitening @ covariances @ whitening.T,
            float(test.df_denominator),
        )
