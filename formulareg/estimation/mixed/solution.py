"""The solution of a linear mixed model, with its predictions and their uncertainty."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise, starmap
from typing import override

import numpy as np

from formulareg.design.blocks import Block, RandomColumns
from formulareg.design.spec.model_spec import ModelSpec
from formulareg.estimation.estimates import Estimates
from formulareg.estimation.least_squares.solution import LeastSquaresSolution
from formulareg.estimation.mixed.chart import FactorStructure, is_singular_loading
from formulareg.estimation.mixed.criterion import Criterion
from formulareg.estimation.mixed.cross_products import CrossProducts
from formulareg.estimation.mixed.factorization import Factorization, MixedSystem
from formulareg.estimation.mixed.uncertainty import (
    SatterthwaiteEstimates,
    VarianceUncertainty,
    compute_quadratic_forms,
    compute_satterthwaite_df,
)
from formulareg.estimation.mixed.whitening import MixedBasis
from formulareg.estimation.solution import ErrorScale, Linear
from formulareg.type_aliases import FloatArray, MaskArray


@dataclass(frozen=True, eq=False, kw_only=True)
class MixedSolution(Linear):
    """A fitted linear mixed model. Its tuples have an item for each grouping factor.

    Attributes
    ----------
    modes : tuple of ndarray of shape (n_effects, n_levels)
        The conditional modes of the random effects, in the units of the data.
    basis : MixedBasis
        The internal basis, which the next three attributes use.
    products : CrossProducts
        The sufficient statistics, from which the uncertainty is computed on first use.
    loadings : tuple of ndarray of shape (n_effects, n_effects)
        Lambda. A column of zeros is a direction with no variance.
    covariance_root : ndarray of shape (rank, rank)
        The upper triangular Q for which QQ' is the unit covariance of the fixed effects.
    block_sizes : tuple of tuple of int
        The number of effects in each block of correlated effects.
    error_variance : float
        sigma^2.
    llf : float
        The log-likelihood, which is restricted if `is_restricted`.
    """

    modes: tuple[FloatArray, ...]
    basis: MixedBasis
    products: CrossProducts
    loadings: tuple[FloatArray, ...]
    covariance_root: FloatArray
    block_sizes: tuple[tuple[int, ...], ...]
    error_variance: float
    llf: float
    is_restricted: bool

    @property
    def observation_count(self) -> int:
        """The number of observations."""
        return self.basis.least_squares.observation_count

    @property
    def rank(self) -> int:
        """The number of fixed effects that are not aliased."""
        return len(self.covariance_root)

    @property
    def parameter_count(self) -> int:
        """The number of fixed effects, variances and covariances."""
        covariance_count = sum(
            size * (size + 1) // 2 for sizes in self.block_sizes for size in sizes
        )
        return self.rank + covariance_count + self.family.has_dispersion

    @property
    def method_name(self) -> str:
        """The estimation method, for the summary."""
        return "REML" if self.is_restricted else "ML"

    @property
    def scale(self) -> ErrorScale:
        """The error variance, with the residual degrees of freedom of the fixed effects."""
        return ErrorScale(self.error_variance, self.observation_count - self.rank)

    @cached_property
    def level_masks(self) -> list[MaskArray]:
        """For each factor, a mask of the levels that have rows."""
        return find_level_masks(self.products)

    @cached_property
    def random_covariances(self) -> list[FloatArray]:
        """The covariance matrix of each factor's effects, in the units of the data."""
        roots = map(np.matmul, self.basis.random_transforms, self.loadings, strict=True)
        return [self.error_variance * root @ root.T for root in roots]

    @property
    def singular_factors(self) -> list[int]:
        """The indices of the factors whose covariance is on the boundary."""
        return [
            index for index, loading in enumerate(self.loadings) if is_singular_loading(loading)
        ]

    @cached_property
    def fixed_covariance(self) -> FloatArray:
        """The covariance of the fixed effects in the internal basis."""
        return np.asarray(self.error_variance * self.covariance_root @ self.covariance_root.T)

    @cached_property
    def criterion(self) -> Criterion:
        """The criterion that `loadings` minimize."""
        structures = build_structures(self.products, self.block_sizes, self.observation_count)
        return Criterion(
            MixedSystem(self.products), structures, self.observation_count, self.is_restricted
        )

    @cached_property
    def uncertainty(self) -> VarianceUncertainty:
        """The sampling errors of the estimated variances."""
        df = self.observation_count - self.is_restricted * self.rank
        return VarianceUncertainty.from_optimum(
            self.criterion, self.loadings, self.fixed_covariance, self.error_variance, df
        )

    @cached_property
    def _factorization(self) -> Factorization:
        return Factorization(self.criterion.system, self.loadings)

    @cached_property
    def _column_modes(self) -> list[FloatArray]:
        """The effects that would be predicted if each internal fixed column were the response."""
        return self._factorization.compute_modes(np.eye(self.rank + 1, self.rank))

    @override
    def build_estimates(self, model_spec: ModelSpec) -> Estimates:
        return SatterthwaiteEstimates(
            self, model_spec, self.basis.loadings, self.fixed_covariance, self.scale.df
        )

    @override
    def predict_finite(self, block: Block) -> FloatArray:
        fitted = super().predict_finite(block)
        for columns, modes in zip(block.random_columns, self.modes, strict=False):
            fitted += columns.matvec(modes)
        return fitted

    @override
    def predict_with_variance(self, block: Block) -> tuple[FloatArray, FloatArray]:
        return self.predict_with_df(block, False)[:2]

    @override
    def predict_with_df(
        self, block: Block, is_observation: bool
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the variance of the prediction error, with Satterthwaite's degrees of freedom.

        The mean of a new group is that of the population, but an observation in it also has the
        variance between groups.
        """
        random, dense, _ = self.basis.whiten_block(block)
        random = [
            RandomColumns(np.where(has_rows[codes], codes, -1), values)
            for (codes, values), has_rows in zip(random, self.level_masks, strict=False)
        ]
        x, uncertainty = dense[:-1], self.uncertainty
        # These variances are treated as multiples of the error variance.
        conditional_variances = np.zeros(len(block))
        if any((codes >= 0).any() for codes, _ in random):
            for columns, modes in zip(random, self._column_modes, strict=True):
                x -= columns.matvec(modes)
            conditional_variances = (
                self.error_variance * self._factorization.compute_conditional_variances(random)
            )
        variances = compute_quadratic_forms(self.fixed_covariance, x) + conditional_variances
        derivatives = compute_quadratic_forms(uncertainty.fixed, x)
        error_variance = 0.0
        if is_observation:
            error_variance = self.error_variance / self.mean_weight
            for (codes, values), loading, covariance_derivatives in zip(
                random, self.loadings, uncertainty.random, strict=False
            ):
                new_values = values * (codes < 0)
                variances += self.error_variance * np.square(loading.T @ new_values).sum(axis=0)
                derivatives += compute_quadratic_forms(covariance_derivatives, new_values)
        derivatives += np.outer(
            uncertainty.log_error_variance, conditional_variances + error_variance
        )
        df = compute_satterthwaite_df(variances + error_variance, derivatives)
        return self.predict(block), variances, np.where(np.isnan(df), self.scale.df, df)

    @property
    def mean_weight(self) -> float:
        """The mean prior weight of an observation."""
        return self.basis.least_squares.moments.total_weight / self.observation_count

    def compute_mode_errors(self, factor_index: int) -> FloatArray:
        """Return the conditional standard deviations of a factor's effects, shaped as its modes."""
        effect_count, level_count = self.modes[factor_index].shape
        columns = [
            RandomColumns(
                np.full(effect_count * level_count, -1),
                np.zeros((len(modes), effect_count * level_count)),
            )
            for modes in self.modes
        ]
        columns[factor_index] = RandomColumns(
            np.tile(np.arange(level_count), effect_count),
            self.basis.random_transforms[factor_index].T.repeat(level_count, axis=1),
        )
        variances = self.error_variance * self._factorization.compute_conditional_variances(columns)
        return np.sqrt(variances).reshape(effect_count, level_count)

    @override
    def build_collinearity_fit(self) -> LeastSquaresSolution:
        fit = self.basis.least_squares
        start = int(fit.is_centered)
        # The slopes' covariance is that of the inverse of a Schur complement, whose root is this.
        root = self.covariance_root[start:, start:]
        return replace(fit, inverse_cholesky=fit.inverse_cholesky @ root)


def find_level_masks(products: CrossProducts) -> list[MaskArray]:
    """Return, for each factor, a mask of the levels in which a random-effects column is nonzero."""
    return [
        np.asarray(products.get_effect_products(index).any(axis=(0, 1)))
        for index in range(len(products.level_sums))
    ]


def build_structures(
    products: CrossProducts, block_sizes: tuple[tuple[int, ...], ...], observation_count: int
) -> list[FactorStructure]:
    """Return the structure of each factor, for `products` in the internal basis."""
    structures = []
    for sizes, has_rows in zip(block_sizes, find_level_masks(products), strict=True):
        blocks = tuple(starmap(slice, pairwise(accumulate(sizes, initial=0))))
        level_count = int(has_rows.sum())
        structures.append(
            FactorStructure(blocks, (level_count / observation_count) ** 0.5, level_count)
        )
    return structures
