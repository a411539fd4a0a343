"""A solution with its linearization at the optimum, and the covariance that follows from it."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from operator import attrgetter
from typing import Any, Self, override

import numpy as np

from formulareg.design.blocks import Block
from formulareg.design.column_blocks import CodedColumns
from formulareg.design.spec.model_spec import ModelSpec
from formulareg.errors import NotAvailableError
from formulareg.estimation.covariance.cluster_df import ClusterDegreesOfFreedom
from formulareg.estimation.covariance_matrix import Covariance, LinearCombinations
from formulareg.estimation.estimates import Estimates, LinearEstimates, WaldTest
from formulareg.estimation.least_squares.solution import LeastSquaresSolution
from formulareg.estimation.problem import PassCache, Problem
from formulareg.estimation.solution import ErrorScale
from formulareg.runtime.arrays import Array
from formulareg.type_aliases import FloatArray, MaskArray

# A robust variance below this fraction of the classical variance is rounding error.
_CANCELLATION_RTOL = 1e-14
# An estimate is degenerate if more than this fraction of its variance is in degenerate directions.
_DEGENERATE_VARIANCE_RTOL = 1e-9
_LEAST_SQUARES_FIELDS = [field.name for field in fields(LeastSquaresSolution)]
_get_least_squares_values = attrgetter(*_LEAST_SQUARES_FIELDS)


@dataclass(frozen=True, eq=False, kw_only=True)
class LinearizedSolution(LeastSquaresSolution):
    """A fit with its linearization at the optimum, from which its covariance follows.

    The linearization is the weighted least-squares problem that has the same solution: the model
    itself for OLS, and the last IRLS iteration for a GLM or a GAM.

    Attributes
    ----------
    covariance : Covariance
        The covariance of the group means and the whitened slopes.
    cov_type : str
        The name of the covariance estimator; "nonrobust" for the classical one.
    max_lag : int or None
        The maximum lag of a HAC or Driscoll-Kraay covariance, and None for the other estimators.
    df_inference : int
        The degrees of freedom of t tests, and the denominator degrees of freedom of F tests.
    degenerate_directions : tuple of Covariance
        The directions whose variance a robust covariance cannot estimate, each as the covariance
        that it contributes for unit error variance.
    small_sample_correction : float
        The multiplier that is included in a robust `covariance`.
    cluster_df : ClusterDegreesOfFreedom or None
        For CR2, the degrees of freedom of each contrast, which replace `df_inference`.
    """

    covariance: Covariance
    cov_type: str
    max_lag: int | None
    df_inference: int
    degenerate_directions: tuple[Covariance, ...]
    small_sample_correction: float = 1.0
    cluster_df: ClusterDegreesOfFreedom | None = None

    @property
    def df_resid(self) -> int:
        """The residual degrees of freedom: the number of observations minus the rank."""
        return self.observation_count - self.rank

    @property
    def parameter_count(self) -> float:
        """The number of coefficients that an information criterion counts."""
        return self.rank

    @property
    def test_rank(self) -> float:
        """The degrees of freedom whose difference is that of a test between nested fits."""
        return self.rank

    @property
    def scale(self) -> ErrorScale:
        """The error variance `ssr / df_resid` (NaN if undefined), with `df_inference`.

        A family without a dispersion parameter has variance 1 and infinite degrees of freedom.
        """
        if not self.family.has_dispersion:
            return ErrorScale(1.0, np.inf)
        df_resid = self.df_resid
        return ErrorScale(self.ssr / df_resid if df_resid > 0 else np.nan, self.df_inference)

    @override
    def build_estimates(self, model_spec: ModelSpec) -> Estimates:
        return LinearizedEstimates(self, model_spec)

    @property
    def is_penalized(self) -> bool:
        """Whether `inverse_cholesky` includes a penalty, so submodels cannot be derived from it."""
        return False

    @property
    def is_least_squares(self) -> bool:
        """Whether the observed response was fitted, as opposed to an IRLS working response."""
        return True

    def to_working_block(self, block: Block) -> Block:
        """Return `block` with the response and weights for which this is a least-squares fit."""
        return block

    def linearize_problem(self, problem: Problem) -> Problem:
        """Return the weighted least-squares version of `problem` that this solution solves."""
        model_spec = problem.design.model_spec
        return replace(
            problem.with_transform(self.to_working_block),
            absorbed_term=model_spec.absorbable_term if self.has_absorbed_factor else None,
            initial_cache=PassCache(absorbed_effects=self.absorbed_effects),
        )

    @property
    def is_robust(self) -> bool:
        """Whether `covariance` is a sandwich estimator."""
        return self.cov_type != "nonrobust"

    @property
    def is_clustered(self) -> bool:
        """Whether `covariance` is cluster-robust, so that the cluster count limits its rank."""
        return self.cov_type in ("cluster", "CR2")

    def compute_standard_errors(self, combinations: LinearCombinations) -> FloatArray:
        """Return the standard error of each of `combinations`, of shape (n_combinations,).

        A robust standard error is NaN where `is_degenerate` is True.
        """
        unit_variances = self.compute_unit_variances(combinations)
        if not self.is_robust:
            return np.asarray(np.sqrt(self.scale.variance * unit_variances))
        variances = self.covariance.compute_variances(combinations)
        degenerate_variances = sum(
            direction.compute_variances(combinations) for direction in self.degenerate_directions
        )
        variances[self.is_degenerate(variances, degenerate_variances, unit_variances)] = np.nan
        return np.asarray(np.sqrt(variances))

    @cached_property
    def coefficient_standard_errors(self) -> FloatArray:
        """The standard errors of the intercept and slopes, of shape (n_columns + 1,)."""
        return self.compute_standard_errors(self.coefficient_combinations)

    def is_degenerate(
        self,
        variances: FloatArray,
        degenerate_variances: FloatArray | float,
        unit_variances: FloatArray,
    ) -> MaskArray:
        """Return a mask of the robust `variances` that the residuals cannot estimate.

        Such a variance has canceled to rounding error, or has a component in the degenerate
        directions. `degenerate_variances` is that component and `unit_variances` is the classical
        variance, both for unit error variance. All arrays have the same shape.
        """
        has_cancellation = variances < _CANCELLATION_RTOL * self.scale.variance * unit_variances
        return np.asarray(
            has_cancellation | (degenerate_variances > _DEGENERATE_VARIANCE_RTOL * unit_variances)
        )

    def compute_wald_statistic(
        self, combinations: LinearCombinations, estimates: FloatArray
    ) -> float:
        """Return the Wald F statistic for the hypothesis that all k `combinations` are zero.

        `estimates`, of shape (k,), has their estimated values. The result is NaN if k is 0, the
        fit is exact, or their covariance is singular or degenerate.
        """
        if not len(estimates) or self.is_exact or not self.scale.variance > 0:
            return np.nan
        # Orthonormalize under the classical covariance, so that the singularity test does not
        # depend on the columns' units and offsets.
        loadings = np.c_[
            combinations.mean_loadings * np.sqrt(self.mean_variances), combinations.slope_loadings
        ]
        transform = np.linalg.inv(np.linalg.qr(loadings.T).R).T
        orthonormal = combinations.combine_rows(transform)
        if np.isnan(self.compute_standard_errors(orthonormal)).any():
            return np.nan
        eigenvalues, eigenvectors = np.linalg.eigh(self.covariance.compute_matrix(orthonormal))
        if eigenvalues[0] <= _CANCELLATION_RTOL * max(eigenvalues[-1], self.scale.variance):
            return np.nan
        return float(np.mean((transform @ estimates @ eigenvectors) ** 2 / eigenvalues))

    def compute_df(self, combinations: LinearCombinations) -> FloatArray | float:
        """Return the degrees of freedom of the t test of each of `combinations`, or of all."""
        if self.cluster_df is None:
            return self.scale.df
        is_undefined = np.isnan(self.compute_standard_errors(combinations))
        return np.where(is_undefined, np.nan, self.cluster_df.compute_df(combinations))

    def run_wald_test(self, combinations: LinearCombinations, estimates: FloatArray) -> WaldTest:
        """Return the test of `compute_wald_statistic`, with its degrees of freedom.

        With CR2 it is the approximate Hotelling's T-squared test (HTZ), which scales the statistic.
        """
        statistic, df = self.compute_wald_statistic(combinations, estimates), len(estimates)
        if self.cluster_df is None or np.isnan(statistic):
            return self.build_wald_test(statistic, df)
        wishart_df = self.cluster_df.compute_wishart_df(combinations)
        if not (df_denominator := wishart_df - df + 1) > 0:
            return self.build_wald_test(np.nan, df)
        return WaldTest(statistic * df_denominator / wishart_df, df, df_denominator)

    def build_wald_test(self, statistic: float, df: int) -> WaldTest:
        """Return a test with the denominator degrees of freedom of all tests; NaN if they vary."""
        return WaldTest(statistic, df, self.scale.df if self.cluster_df is None else np.nan)

    @override
    def predict_with_df(
        self, block: Block, is_observation: bool
    ) -> tuple[FloatArray, FloatArray, FloatArray | float]:
        fitted, variances = self.predict_with_variance(block)
        if self.cluster_df is None:
            return fitted, variances, self.scale.df
        df = self.cluster_df.compute_df(self._combine_fitted_values(block))
        if is_observation:  # Satterthwaite's approximation for a sum of two variances
            proportions = variances / (variances + self.scale.variance)
            inverse_df = np.nan_to_num(proportions**2 / df)
            df = 1 / (inverse_df + (1 - proportions) ** 2 / self.df_inference)
        # A fitted value without variance has any degrees of freedom.
        return fitted, variances, np.where(np.isnan(df), self.df_inference, df)

    def _combine_fitted_values(self, block: Block) -> LinearCombinations:
        """Return the fitted values of `block` as combinations, without any fixed effects."""
        if self.absorbed_factor is not None and block.absorbed_codes is None:
            weights = np.c_[np.full(len(block), self.absorbed_factor.has_reference), block.x]
            return self.coefficient_combinations.combine_rows(weights)
        group_codes = self.get_group_codes(block)
        groups = CodedColumns(
            np.zeros(len(block), int) if group_codes is None else group_codes,
            len(self.mean_variances),
        )
        whitened = self.center_block(block)[0].T @ self.inverse_cholesky
        return LinearCombinations(groups.to_matrix(), whitened)

    def predict_with_variance(self, block: Block) -> tuple[FloatArray, FloatArray]:
        """Return the fitted values for `block` and their variances, each of shape (n_rows,).

        The variance is NaN for a degenerate or separated row. With absorbed fixed effects, raises
        `NotAvailableError` if the covariance is robust or the leverages are unavailable.
        """
        if self.has_absorbed_factor and block.absorbed_codes is None:
            # The block encodes the absorbed factor as dummy columns.
            standard_errors = self.compute_standard_errors(self._combine_fitted_values(block))
            return self.predict(block), standard_errors**2
        x, fitted = self.center_block(block)
        group_codes, whitened = self.get_group_codes(block), self.inverse_cholesky.T @ x
        variances = self.covariance.compute_fitted_variances(group_codes, whitened)
        if self.absorbed_effects is not None:
            if self.is_robust:
                raise NotAvailableError(
                    "Prediction intervals and confidence intervals are not available with both "
                    "robust standard errors and absorbed fixed effects. Use classical standard "
                    "errors, or write the factors as terms."
                )
            self.absorbed_effects.require_leverages("A confidence or prediction interval")
            variances += self.scale.variance * self.absorbed_effects.compute_leverages(block)
        elif self.is_robust:
            degenerate_variances = sum(
                direction.compute_fitted_variances(group_codes, whitened)
                for direction in self.degenerate_directions
            )
            unit_variances = self.compute_leverage(replace(block, weights=None), whitened)
            variances[self.is_degenerate(variances, degenerate_variances, unit_variances)] = np.nan
        if self.separation is not None:
            fitted = self.predict(block)
            variances[np.isinf(fitted)] = np.nan
        return fitted, variances

    @override
    def average_levels(self, level_proportions: FloatArray) -> Self:
        assert self.absorbed_factor is not None
        group_proportions = np.bincount(self.absorbed_factor.level_groups, level_proportions)
        return replace(
            super().average_levels(level_proportions),
            covariance=self.covariance.average_groups(group_proportions),
            cluster_df=self.cluster_df and self.cluster_df.average_groups(group_proportions),
            degenerate_directions=tuple(
                direction.average_groups(group_proportions)
                for direction in self.degenerate_directions
            ),
        )


class LinearizedEstimates(LinearEstimates[LinearizedSolution], Estimates):
    """The `Estimates` of a `LinearizedSolution`, whose covariance is never a dense matrix."""

    def _combine_coefficients(self, contrasts: FloatArray | None) -> LinearCombinations:
        combinations = self.solution.coefficient_combinations
        return combinations if contrasts is None else combinations.combine_rows(contrasts)

    @property
    @override
    def is_exact(self) -> bool:
        return self.solution.is_exact

    @override
    def compute_covariance(self, contrasts: FloatArray | None = None) -> FloatArray:
        return self.solution.covariance.compute_matrix(self._combine_coefficients(contrasts))

    @override
    def compute_standard_errors(self, contrasts: FloatArray | None = None) -> FloatArray:
        if contrasts is None:
            return self.solution.coefficient_standard_errors
        return self.solution.compute_standard_errors(self._combine_coefficients(contrasts))

    @override
    def compute_df(self, contrasts: FloatArray | None = None) -> FloatArray | float:
        if self.solution.cluster_df is None:
            return self.solution.scale.df
        return self.solution.compute_df(self._combine_coefficients(contrasts))

    @override
    def run_wald_test(self, contrasts: FloatArray, values: FloatArray) -> WaldTest:
        return self.solution.run_wald_test(self._combine_coefficients(contrasts), values)

    @override
    def find_violations(self, contrasts: FloatArray, rtol: float) -> Array:
        return self.solution.find_weight_violations(contrasts, rtol)


@dataclass(frozen=True, eq=False, kw_only=True)
class OLSSolution(LinearizedSolution):
    """An ordinary or weighted least-squares fit, with a classical or robust covariance."""


def add_classical_covariance(
    fit: LeastSquaresSolution, cov_type: str = "nonrobust", scale: float | None = None
) -> OLSSolution:
    """Return `fit` as an `OLSSolution` with the covariance for independent, homoscedastic errors.

    `scale` is the error variance, by default `ssr / df_resid`. `cov_type` is only recorded here;
    `apply_estimator` applies it.
    """
    return OLSSolution(**build_classical_fields(fit, cov_type, scale))


def build_classical_fields(
    fit: LeastSquaresSolution, cov_type: str, scale: float | None
) -> dict[str, Any]:
    """Return the keyword arguments of a `LinearizedSolution`; see `add_classical_covariance`."""
    df_resid, rank = fit.observation_count - fit.rank, fit.inverse_cholesky.shape[1]
    if scale is None:
        scale = fit.ssr / df_resid if df_resid > 0 else np.nan
    cross_covariance = np.zeros((len(fit.mean_variances), rank))
    return dict(
        zip(_LEAST_SQUARES_FIELDS, _get_least_squares_values(fit), strict=True),
        covariance=Covariance.from_independent_means(
            scale * fit.mean_variances, cross_covariance, scale * np.eye(rank)
        ),
        cov_type=cov_type,
        max_lag=None,
        df_inference=df_resid,
        degenerate_directions=(),
    )
