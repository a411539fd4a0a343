"""The solution of a generalized linear mixed model."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, override

import numpy as np

from formulareg.design.blocks import Block
from formulareg.design.spec.model_spec import ModelSpec
from formulareg.estimation.estimates import DenseEstimates, Estimates
from formulareg.estimation.glmm.shifted import factorize_working_model
from formulareg.estimation.mixed.factorization import Factorization
from formulareg.estimation.mixed.solution import MixedSolution
from formulareg.estimation.mixed.uncertainty import VarianceUncertainty
from formulareg.estimation.solution import ErrorScale
from formulareg.type_aliases import FloatArray


@dataclass(frozen=True, eq=False, kw_only=True)
class GeneralizedMixedSolution(MixedSolution):
    """A fitted generalized mixed model: the linear mixed model of its working response.

    That has `products` under the observed information, and an `error_variance` of 1. The covariance
    of the fixed effects comes from the Hessian in all parameters, and tests are asymptotic.

    Attributes
    ----------
    dispersion : float
        The estimated dispersion, or 1 if the family has none.
    node_count : int
        The number of quadrature nodes, which is 1 for Laplace's approximation.
    covariance_derivatives : tuple of ndarray of shape (n_sources, n_effects, n_effects)
        As `VarianceUncertainty.random`.
    is_identified : bool
        As in `VarianceUncertainty`.
    """

    dispersion: float
    node_count: int
    covariance_derivatives: tuple[FloatArray, ...]
    is_identified: bool

    reports_deviance: ClassVar[bool] = True

    @cached_property
    @override
    def _factorization(self) -> Factorization:
        return factorize_working_model(self.products, self.loadings)

    @property
    @override
    def parameter_count(self) -> int:
        separated_rank = self.separation.column_rank if self.separation else 0
        return super().parameter_count + len(self.family.auxiliary_parameters) + separated_rank

    @property
    @override
    def method_name(self) -> str:
        return "Laplace" if self.node_count == 1 else f"Quadrature, {self.node_count} nodes"

    @property
    @override
    def scale(self) -> ErrorScale:
        return ErrorScale(self.dispersion, np.inf)

    @cached_property
    @override
    def uncertainty(self) -> VarianceUncertainty:
        source_count = len(self.covariance_derivatives[0])
        return VarianceUncertainty(
            np.zeros((source_count, self.rank, self.rank)),
            list(self.covariance_derivatives),
            np.zeros(source_count),
            self.is_identified,
        )

    @override
    def build_estimates(self, model_spec: ModelSpec) -> Estimates:
        return DenseEstimates(self, model_spec, self.basis.loadings, self.fixed_covariance, np.inf)

    @override
    def predict_with_df(
        self, block: Block, is_observation: bool
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        fitted, variances, df = super().predict_with_df(block, is_observation)
        return fitted, np.where(np.isinf(fitted), np.nan, variances), df
