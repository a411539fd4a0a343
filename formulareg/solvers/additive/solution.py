"""The solution of a GAM, with its Bayesian covariance and effective degrees of freedom."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, override

import numpy as np

from formulareg.design.blocks import Block
from formulareg.design.spec.model_spec import ModelSpec
from formulareg.estimation.covariance.linearized_solution import (
    LinearizedSolution,
    add_classical_covariance,
)
from formulareg.estimation.estimates import Estimates
from formulareg.estimation.glm.solution import linearize_block
from formulareg.type_aliases import FloatArray


@dataclass(frozen=True, eq=False, kw_only=True)
class GAMSolution(LinearizedSolution):
    """A penalized GLM fit.

    The inherited `inverse_cholesky` is that of X'WX + S, where S = diag(`penalty`).

    Attributes
    ----------
    deviance : float
        The deviance, without the penalty.
    iteration_count : int
        The number of IRLS iterations of the final fit.
    penalty : ndarray of shape (n_columns,)
        The weight of each squared slope in the penalty, including the smoothing parameters.
    smoothing_df : float
        The degrees of freedom that the information criteria add for estimating those.
    """

    deviance: float
    iteration_count: int
    penalty: FloatArray
    smoothing_df: float = 0.0

    reports_deviance: ClassVar[bool] = True

    def with_bayesian_covariance(self, dispersion_correction: float) -> GAMSolution:
        """Return a copy with the posterior covariance, dispersion * inverse(X'WX + S).

        On entry `ssr` must include the penalty. The copy's `ssr` excludes it and is divided by
        `dispersion_correction`, and its dispersion uses the effective degrees of freedom.
        """
        mixed_fit, penalty_value = self.mixed_fit, float(np.nansum(self.penalty * self.slopes**2))
        if mixed_fit is not None:
            penalty_value += mixed_fit.penalty_value
        ssr = max(self.ssr - penalty_value, 0.0) / dispersion_correction
        fit = replace(
            self, ssr=ssr, deviance=ssr if self.family.is_gaussian_identity else self.deviance
        )
        covariance = add_classical_covariance(fit, scale=fit.scale.variance).covariance
        if mixed_fit is not None:
            has_satterthwaite_df = self.is_least_squares and not self.is_exact
            mixed_fit = mixed_fit.with_error_variance(fit.scale.variance, has_satterthwaite_df)
        return replace(
            fit,
            covariance=covariance,
            cov_type="Bayesian",
            df_inference=fit.df_resid,
            mixed_fit=mixed_fit,
        )

    @property
    def has_satterthwaite_df(self) -> bool:
        """Whether each contrast has its own degrees of freedom, as in a linear mixed model."""
        return self.mixed_fit is not None and self.mixed_fit.has_satterthwaite_df

    @override
    def build_estimates(self, model_spec: ModelSpec) -> Estimates:
        if self.mixed_fit is not None and self.has_satterthwaite_df:
            return self.mixed_fit.build_estimates(model_spec)
        return super().build_estimates(model_spec)

    @override
    def predict_with_variance(self, block: Block) -> tuple[FloatArray, FloatArray]:
        if self.mixed_fit is None:
            return super().predict_with_variance(block)
        fitted, variances = self.predict(block), self.mixed_fit.predict_with_variance(block)[1]
        return fitted, np.where(np.isinf(fitted), np.nan, variances)

    @override
    def predict_with_df(
        self, block: Block, is_observation: bool
    ) -> tuple[FloatArray, FloatArray, FloatArray | float]:
        if self.mixed_fit is not None and self.has_satterthwaite_df:
            return self.predict(block), *self.mixed_fit.predict_with_df(block, is_observation)[1:]
        return super().predict_with_df(block, is_observation)

    @override
    def center_block(self, block: Block) -> tuple[FloatArray, FloatArray]:
        x, fitted = super().center_block(block)
        if self.mixed_fit is None:
            return x, fitted
        x[self.kept_mask] = self.cholesky_factor.T @ self.mixed_fit.project_columns(block)
        return x, self.predict_finite(block)

    @override
    def compute_leverage(self, block: Block, whitened: FloatArray) -> FloatArray:
        if self.mixed_fit is None:
            return super().compute_leverage(block, whitened)
        variances = self.mixed_fit.predict_with_variance(block)[1] / self.mixed_fit.error_variance
        weights = block.observation_weights
        return variances if weights is None else variances * weights

    @property
    @override
    def is_least_squares(self) -> bool:
        return self.family.is_gaussian_identity

    @property
    def is_penalized(self) -> bool:
        """Whether any slope has a nonzero penalty, or there are random effects."""
        return bool(self.penalty.any()) or self.mixed_fit is not None

    @property
    @override
    def is_robust(self) -> bool:
        return False

    @override
    def to_working_block(self, block: Block) -> Block:
        return block if self.family.is_gaussian_identity else linearize_block(self, block)

    @cached_property
    def shrinkage(self) -> FloatArray:
        """One minus the effective degrees of freedom of each column, or 0 if it is aliased."""
        return np.asarray(
            self.penalty * np.einsum("ij,ij->i", self.inverse_cholesky, self.inverse_cholesky)
        )

    @property
    def rank(self) -> float:  # type: ignore[override]  # effective degrees of freedom are fractional
        """The total effective degrees of freedom, which replace the rank in inherited formulas."""
        random_df = self.mixed_fit.penalized_fit.effect_dfs.sum() if self.mixed_fit else 0.0
        return float(super().rank - self.shrinkage.sum() + random_df)

    @property
    @override
    def parameter_count(self) -> float:
        return self.rank + self.smoothing_df

    @property
    @override
    def test_rank(self) -> float:
        """The total of `test_dfs`, with that of the random effects, plus `smoothing_df`."""
        if self.mixed_fit is None:
            bias_df = (self.test_dfs - self.kept_mask + self.shrinkage).sum()
        else:
            fit = self.mixed_fit.penalized_fit
            bias_df = fit.shrinkage.sum() - fit.shrinkage_products.sum()
        return self.parameter_count + float(bias_df)

    @cached_property
    def test_dfs(self) -> FloatArray:
        """The degrees of freedom of each column for hypothesis tests, of shape (n_columns,).

        These are the diagonal of 2F - F^2 for F = inverse(X'WX + S) X'WX, the effective degrees of
        freedom of a fit that is corrected for smoothing bias ("edf1" in mgcv).
        """
        if self.mixed_fit is not None:
            products = self.mixed_fit.penalized_fit.shrinkage_products[: len(self.slopes)]
            return np.asarray(self.kept_mask - products.sum(axis=1))
        scaled_factor = self.inverse_cholesky * np.sqrt(self.penalty)[:, None]
        return np.asarray(self.kept_mask - ((scaled_factor @ scaled_factor.T) ** 2).sum(axis=1))
