"""Penalized least squares with independent random effects, as an additive model needs.

A *penalty* here has shape (n_columns + n_effects,): the weight of each squared slope, and then the
precision of each random effect relative to that of the errors. The *coefficients* are the
intercept, the slopes, and then each effect in every level. Both are in the units of the data.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import override

import numpy as np

from formulareg.design.blocks import Block
from formulareg.estimation.covariance.linearized_solution import add_classical_covariance
from formulareg.estimation.glm.iterates import DampedIterate, Iterate
from formulareg.estimation.least_squares.solution import LeastSquaresSolution
from formulareg.estimation.mixed.criterion import (
    Criterion,
    Evaluation,
    FixedFit,
    solve_fixed_effects,
)
from formulareg.estimation.mixed.cross_products import CrossProducts
from formulareg.estimation.mixed.factorization import MixedSystem
from formulareg.estimation.mixed.solution import MixedSolution, build_structures
from formulareg.estimation.mixed.uncertainty import VarianceUncertainty
from formulareg.estimation.mixed.whitening import MixedBasis
from formulareg.estimation.moments import Moments
from formulareg.estimation.problem import Problem
from formulareg.type_aliases import FloatArray

_DIFFERENCE_STEP = 1e-4  # relative to an effect's variance plus its sampling variance in one level
_MAX_ZERO_VARIANCE = 1e-6  # relative to that sampling variance


@dataclass(frozen=True, eq=False)
class RandomPrior:
    """The `precisions` of the random effects of a `Problem`, with their `MixedBasis` transforms."""

    transforms: tuple[FloatArray, ...]
    precisions: FloatArray

    def add_random_effects(
        self, problem: Problem, fit: LeastSquaresSolution
    ) -> LeastSquaresSolution:
        """Return the solution of `problem`, given its `fit` without the random effects."""
        assert problem.penalty is not None
        system = PenalizedSystem.from_problem(problem, fit, self.transforms)
        return system.solve(np.r_[problem.penalty, self.precisions]).build_solution()

    def compute_penalty(self, iterate: Iterate) -> float:
        """Return the sum of the squared random effects of `iterate` times their precisions."""
        return _sum_squares(_interpolate_modes(iterate), self.precisions)


def _interpolate_modes(iterate: Iterate) -> list[FloatArray]:
    """Return the factors' modes at `iterate`; an empty list if it has none."""
    if isinstance(iterate, DampedIterate):
        start, end = _interpolate_modes(iterate.start), _interpolate_modes(iterate.end)
        step_size = iterate.step_size
        return [
            step_size * modes + (1 - step_size) * (start[index] if start else 0)
            for index, modes in enumerate(end)
        ]
    mixed_fit = iterate.mixed_fit if isinstance(iterate, LeastSquaresSolution) else None
    return list(mixed_fit.modes) if mixed_fit else []


def _sum_squares(modes: list[FloatArray], precisions: FloatArray) -> float:
    squares = [row @ row for factor_modes in modes for row in factor_modes]
    return float(precisions @ squares) if squares else 0.0


@dataclass(frozen=True, eq=False)
class PenalizedSystem:
    """The cross-products of a problem, from which its fit under any penalty follows."""

    basis: MixedBasis
    system: MixedSystem

    @classmethod
    def from_problem(
        cls, problem: Problem, fit: LeastSquaresSolution, transforms: tuple[FloatArray, ...]
    ) -> PenalizedSystem:
        """Sum the products in one pass, in the basis of `fit`, which has no random effects.

        `fit` must be penalized at least as much as any fit to come. Then every penalty is almost
        diagonal in its basis, and a large one costs no accuracy.
        """
        basis = MixedBasis(add_classical_covariance(fit), transforms)
        products = CrossProducts.from_problem(problem, basis.whiten_block)
        return cls(basis, MixedSystem(products))

    @property
    def column_count(self) -> int:
        """The number of design columns."""
        return len(self.basis.least_squares.slopes)

    @cached_property
    def scales(self) -> FloatArray:
        """The size of each internal effect in the units of the data, of shape (n_effects,)."""
        return np.concatenate([transform.diagonal() for transform in self.basis.random_transforms])

    @cached_property
    def level_counts(self) -> list[int]:
        """The number of levels of each effect."""
        products = self.system.products
        return [int(count) for count in np.repeat(products.level_counts, products.effect_counts)]

    @cached_property
    def information(self) -> FloatArray:
        """The mean over each effect's levels of its column's weighted sum of squares."""
        products = self.system.products
        sums = [
            products.get_effect_products(index).mean(axis=2).diagonal()
            for index in range(len(products.level_sums))
        ]
        return np.asarray(np.concatenate(sums) / self.scales**2)

    @property
    def block_sizes(self) -> tuple[tuple[int, ...], ...]:
        """See `MixedSolution.block_sizes`."""
        return tuple((1,) * count for count in self.system.products.effect_counts)

    def split_effects(self, values: FloatArray) -> list[FloatArray]:
        """Split `values`, of shape (n_effects, ...), by factor."""
        return np.split(values, np.cumsum(self.system.products.effect_counts)[:-1])

    def split_coefficients(self, values: FloatArray) -> list[FloatArray]:
        """Return each factor's part of `values`, (..., n_coefficients), shaped as its modes."""
        products = self.system.products
        shapes = list(zip(products.effect_counts, products.level_counts, strict=True))
        bounds = np.cumsum([self.column_count + 1, *np.prod(shapes, axis=1)])
        return [
            values[..., start:stop].reshape(*values.shape[:-1], *shape)
            for (start, stop), shape in zip(pairwise(bounds), shapes, strict=True)
        ]

    def build_criterion(self, penalty: FloatArray) -> Criterion:
        """Return the REML criterion of the variances, with the slopes' part of `penalty` fixed."""
        fit, products = self.basis.least_squares, self.system.products
        column_penalty = penalty[: self.column_count]
        is_penalized = (column_penalty > 0) & fit.kept_mask
        rows = np.c_[self.basis.loadings[1:], -fit.dense_slopes][is_penalized]
        penalty_gram = rows.T * column_penalty[is_penalized] @ rows
        # This keeps the residual sum of squares of an exact fit positive.
        penalty_gram[-1, -1] += 1e-15 * products.gram[-1, -1] + 1e-200
        count = fit.observation_count
        return Criterion(
            self.system,
            build_structures(products, self.block_sizes, count),
            count,
            True,
            partial(_solve_penalized, penalty_gram, len(penalty_gram) - 1 - len(rows)),
        )

    def solve(self, penalty: FloatArray) -> PenalizedFit:
        """Return the fit under `penalty`."""
        deviations = (penalty[self.column_count :] * self.scales**2) ** -0.5
        loadings = [np.diag(values) for values in self.split_effects(deviations)]
        return PenalizedFit(self, penalty, self.build_criterion(penalty).evaluate(loadings))


def _solve_penalized(
    penalty_gram: FloatArray, unpenalized_count: int, gram: FloatArray
) -> FixedFit:
    return solve_fixed_effects(gram + penalty_gram)._replace(unpenalized_count=unpenalized_count)


@dataclass(frozen=True, eq=False)
class PenalizedFit:
    """The fit of `system` under `penalty`.

    Below, C is the posterior covariance of the coefficients for unit error variance, and S is the
    diagonal matrix of their penalties.
    """

    system: PenalizedSystem
    penalty: FloatArray
    evaluation: Evaluation

    @property
    def precisions(self) -> FloatArray:
        """The random effects' part of `penalty`."""
        return self.penalty[self.system.column_count :]

    def _compute_modes(self, combinations: FloatArray) -> FloatArray:
        """Return the modes for each of the k `combinations`, of shape (n_modes, k)."""
        modes = self.evaluation.factorization.compute_modes(combinations)
        return np.hstack(
            [
                (transform @ values).reshape(len(values), math.prod(values.shape[1:]))
                for transform, values in zip(
                    self.system.basis.random_transforms, modes, strict=True
                )
            ]
        ).T

    @cached_property
    def coefficients(self) -> FloatArray:
        """The estimates, with zero where aliased."""
        basis = self.system.basis
        fixed = np.append(basis.least_squares.intercept, basis.least_squares.dense_slopes)
        fixed += basis.loadings @ self.evaluation.fixed_fit.coefficients
        return np.append(fixed, self._compute_modes(self.evaluation.combinations[:, -1:]))

    @cached_property
    def covariance_root(self) -> FloatArray:
        """Q, of shape (n_coefficients, rank), such that QQ' is C in the fixed effects' columns."""
        fixed_root = self.system.basis.loadings @ self.evaluation.fixed_fit.covariance_root
        return np.vstack([fixed_root, -self._compute_modes(self.evaluation.combinations[:, :-1])])

    @cached_property
    def _traces(self) -> FloatArray:
        """The trace of Z'PZ for each effect, where Py is the weighted residuals."""
        diagonals = [squares.diagonal() for squares in self.evaluation.expected_squares]
        return np.asarray(np.concatenate(diagonals) / self.system.scales**2)

    @property
    def effect_dfs(self) -> FloatArray:
        """The effective degrees of freedom of each random effect."""
        return np.asarray(self._traces.clip(0) / self.precisions)

    @cached_property
    def shrinkage(self) -> FloatArray:
        """The diagonal of CS, summed over each effect's levels, with the shape of `penalty`."""
        count = self.system.column_count
        root = self.system.basis.loadings[1:] @ self.evaluation.fixed_fit.covariance_root
        return np.append(
            self.penalty[:count] * np.vecdot(root, root), self.system.level_counts - self.effect_dfs
        )

    def _replace_variance(self, index: int, variance: float) -> PenalizedFit:
        penalty = self.penalty.copy()
        penalty[self.system.column_count + index] = 1 / variance
        return self.system.solve(penalty)

    @cached_property
    def variance_derivatives(self) -> tuple[FloatArray, FloatArray]:
        """Two derivatives in the log precisions, by forward differences.

        The first, of shape (n_coefficients, n_effects), is that of the coefficients. The second has
        the sums of squares of the blocks of I - S^1/2 C S^1/2, of shape (n_effects, n_effects).
        """
        variances = 1 / self.precisions
        steps = _DIFFERENCE_STEP * (variances + 1 / self.system.information)
        jacobian, products = [], []
        for index, (variance, step) in enumerate(zip(variances, steps, strict=True)):
            other = self._replace_variance(index, variance + step)
            jacobian.append((self.coefficients - other.coefficients) * variance / step)
            products.append((self._traces - other._traces) * variances * variance / step)
        return np.transpose(jacobian), (np.array(products) + np.transpose(products)) / 2

    @cached_property
    def shrinkage_products(self) -> FloatArray:
        """The squares of S^1/2 C S^1/2, summed over each effect's levels: square, as `penalty`."""
        system, count = self.system, self.system.column_count
        root = self.covariance_root[1 : count + 1] * np.sqrt(self.penalty[:count, None])
        effect_roots = np.split(
            self.covariance_root[count + 1 :], np.cumsum(system.level_counts)[:-1]
        )
        cross = np.array([np.vecdot(root @ (part.T @ part), root) for part in effect_roots])
        cross *= self.precisions[:, None]
        random_block = (
            np.diag(system.level_counts - 2 * self.effect_dfs) + self.variance_derivatives[1]
        )
        return np.block([[(root @ root.T) ** 2, cross.T], [cross, random_block]])

    def compute_extra_ssr(self, index: int) -> float:
        """Return the increase in the penalized sum of squares without the effect `index`."""
        reduced = self._replace_variance(index, 1e-12 / self.precisions[index])
        return max(reduced.evaluation.fixed_fit.ssr - self.evaluation.fixed_fit.ssr, 0.0)

    def compute_covariance(self, contrasts: FloatArray) -> FloatArray:
        """Return L C L' for the `contrasts` L, of shape (k, n_coefficients)."""
        system, count = self.system, len(contrasts)
        loadings, factorization = contrasts @ self.covariance_root, self.evaluation.factorization
        spherical = [
            loading @ transform @ values
            for loading, transform, values in zip(
                factorization.loadings,
                system.basis.random_transforms,
                system.split_coefficients(contrasts),
                strict=True,
            )
        ]
        gram = factorization.compute_effect_gram(
            list(map(np.matmul, factorization.loadings, spherical, strict=True))
        )
        prior = sum(np.tensordot(values, values, ((1, 2), (1, 2))) for values in spherical)
        explained = gram.reshape(len(spherical), count, -1, count).sum(axis=(0, 2))
        return np.asarray(loadings @ loadings.T + prior - explained)

    def build_solution(self) -> LeastSquaresSolution:
        """Return this fit as one by generalized least squares, whose `ssr` includes the penalty."""
        system, fixed_fit = self.system, self.evaluation.fixed_fit
        base_fit, start = system.basis.least_squares, int(system.basis.least_squares.is_centered)
        intercept = float(self.coefficients[0])
        slopes = np.where(
            base_fit.kept_mask, self.coefficients[1 : system.column_count + 1], np.nan
        )
        mixed_fit = PenalizedMixedSolution(
            intercept,
            slopes,
            dependencies=base_fit.dependencies,
            modes=tuple(system.split_coefficients(self.coefficients)),
            basis=system.basis,
            products=system.system.products,
            loadings=tuple(self.evaluation.factorization.loadings),
            covariance_root=fixed_fit.covariance_root,
            block_sizes=system.block_sizes,
            error_variance=1.0,
            llf=np.nan,
            is_restricted=True,
            penalty=self.penalty,
        )
        vars(mixed_fit)["penalized_fit"] = self
        return replace(
            base_fit,
            intercept=intercept,
            slopes=slopes,
            moments=_build_generalized_moments(base_fit, self.evaluation.factorization.gram),
            inverse_cholesky=base_fit.inverse_cholesky @ fixed_fit.covariance_root[start:, start:],
            ssr=fixed_fit.ssr,
            mixed_fit=mixed_fit,
        )


def _build_generalized_moments(fit: LeastSquaresSolution, gram: FloatArray) -> Moments:
    """Return the moments under V^-1, from the `gram` of the internal columns of `fit`."""
    moments, kept_mask = fit.moments, fit.kept_mask
    # This matrix expresses the centered columns and response in the internal columns.
    expansion = np.zeros((len(gram), len(kept_mask) + 1))
    slope_rows = expansion[int(fit.is_centered) : -1, :-1]
    slope_rows[:, kept_mask] = fit.cholesky_factor
    if fit.dependencies is not None:
        slope_rows[:, ~kept_mask] = -slope_rows @ fit.dependencies.vectors
    expansion[:, -1] = expansion[:, :-1] @ fit.dense_slopes
    expansion[-1, -1] = 1
    if not fit.is_centered:
        cross = expansion.T @ gram @ expansion
        return replace(moments, origin=0 * moments.origin, shift=0 * moments.shift, cross=cross)
    means = gram[0] / gram[0, 0]
    return replace(
        moments,
        group_weights=moments.group_weights * gram[0, 0],
        shift=moments.shift + (means @ expansion)[:, None] / moments.total_weight**0.5,
        cross=expansion.T @ (gram - np.outer(means, gram[0])) @ expansion,
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class PenalizedMixedSolution(MixedSolution):
    """The random effects of a penalized fit, as a linear mixed model of its working response.

    Attributes
    ----------
    penalty : ndarray of shape (n_columns + n_effects,)
        See the module's description.
    has_satterthwaite_df : bool
        Whether degrees of freedom allow for the estimation of the variances. The smoothing
        parameters are treated as known in either case.
    """

    penalty: FloatArray
    has_satterthwaite_df: bool = False

    @cached_property
    def penalized_fit(self) -> PenalizedFit:
        """The fit with its effective degrees of freedom and derivatives."""
        return PenalizedSystem(self.basis, MixedSystem(self.products)).solve(self.penalty)

    @cached_property
    @override
    def criterion(self) -> Criterion:
        return self.penalized_fit.evaluation.criterion

    @cached_property
    @override
    def uncertainty(self) -> VarianceUncertainty:
        if self.has_satterthwaite_df:
            return VarianceUncertainty.from_optimum(
                self.criterion,
                self.loadings,
                self.fixed_covariance,
                self.error_variance,
                self.penalized_fit.evaluation.df,
            )
        fixed, *random = (
            np.zeros((0, *matrix.shape)) for matrix in (self.covariance_root, *self.loadings)
        )
        return VarianceUncertainty(fixed, random, np.zeros(0), True)

    @property
    def penalty_value(self) -> float:
        """The random effects' part of the penalized sum of squares."""
        return _sum_squares(list(self.modes), self.penalized_fit.precisions)

    def project_columns(self, block: Block) -> FloatArray:
        """Return V-orthonormal centered columns, minus what the random effects predict of them.

        The shape is (n_kept_columns, n_rows).
        """
        random, dense, _ = self.basis.whiten_block(block)
        x = dense[:-1]
        for columns, modes in zip(random, self._column_modes, strict=False):
            x -= columns.matvec(modes)
        return np.asarray(
            self.covariance_root[:, int(self.basis.least_squares.is_centered) :].T @ x
        )

    def with_error_variance(
        self, error_variance: float, has_satterthwaite_df: bool
    ) -> PenalizedMixedSolution:
        """Return the final solution, in which a negligible variance is exactly zero."""
        fit = self.penalized_fit
        is_positive = fit.system.information > _MAX_ZERO_VARIANCE * fit.precisions
        masks = fit.system.split_effects(is_positive[:, None].astype(float))
        return replace(
            self,
            modes=tuple(map(np.multiply, self.modes, masks, strict=True)),
            loadings=tuple(map(np.multiply, self.loadings, masks, strict=True)),
            error_variance=error_variance,
            has_satterthwaite_df=has_satterthwaite_df,
        )
