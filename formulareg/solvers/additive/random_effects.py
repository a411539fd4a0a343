"""The REML criterion of an additive model with random effects.

A random effect is a penalty whose smoothing parameter is its precision. Its levels stay sparse, in
the factorization of a mixed model, so each effect takes only one row of the penalty diagonals.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple, override

import numpy as np

from formulareg.advice import format_option_advice
from formulareg.design.blocks import Block
from formulareg.design.column_blocks import CodedColumns
from formulareg.estimation.least_squares.solution import LeastSquaresSolution
from formulareg.estimation.mixed.identification import check_identified
from formulareg.estimation.mixed.linear_fit import build_basis
from formulareg.estimation.mixed.penalized import PenalizedFit, PenalizedSystem
from formulareg.estimation.mixed.solution import build_structures
from formulareg.estimation.problem import Problem
from formulareg.families.family import Family
from formulareg.solvers.additive.reml import FitSensitivity, ScaledPenalties, SmoothingCriterion
from formulareg.solvers.declarations import build_fixed_effects_error
from formulareg.type_aliases import FloatArray, IndexArray


def count_random_effects(problem: Problem) -> int:
    """Return the number of variances; raise an error for a model that `gam` cannot fit."""
    model_spec = problem.design.model_spec
    if model_spec.random_factors and model_spec.absorbed_effects:
        raise build_fixed_effects_error("An additive model with random effects")
    for factor in model_spec.random_factors:
        if len(factor.blocks) < len(factor.effect_labels):
            raise model_spec.expanded_terms.formula.build_error(
                "The gam solver does not estimate correlations between random effects.",
                next(term.node for term in factor.terms if term.terms and term.is_correlated),
                f"Write || for independent effects, or use {format_option_advice(solver='mixed')}.",
            )
    return sum(len(factor.blocks) for factor in model_spec.random_factors)


def build_checked_system(
    problem: Problem, base_fit: LeastSquaresSolution, family: Family
) -> PenalizedSystem:
    """Return the system of `problem`; raise `FormulaError` if a variance is not identified.

    `base_fit` has the largest penalty on its smooths, and no random effects.
    """
    transforms = build_basis(problem, base_fit)[0].random_transforms
    system = PenalizedSystem.from_problem(problem, base_fit, transforms)
    products = system.system.products
    check_identified(
        problem.design.model_spec,
        build_structures(products, system.block_sizes, problem.nobs),
        products,
        problem.nobs - 1 if family.has_dispersion else np.inf,
    )
    return system


def multiply_random_columns(
    vectors: FloatArray, block: Block, level_counts: list[int]
) -> list[FloatArray]:
    """Return `vectors` @ Z for each random effect of `block`, each of shape (k, n_levels)."""
    return [
        CodedColumns(codes, level_count, row).left_multiply(vectors)
        for (codes, values), level_count in zip(block.random_columns, level_counts, strict=True)
        for row in values
    ]


class MixedEvaluation(NamedTuple):
    """The criterion and the fit at `log_lambdas`; see `REMLEvaluation`."""

    log_lambdas: FloatArray
    value: float
    penalized_deviance: float
    fit: PenalizedFit

    @property
    def shrinkage(self) -> FloatArray:
        """The number of coefficients of each column or effect, minus their effective number."""
        return self.fit.shrinkage


@dataclass(eq=False)
class MixedREMLCriterion(SmoothingCriterion[MixedEvaluation]):
    """`REMLCriterion` for a problem with random effects.

    `log_det_gradient` is with respect to all the coefficients of `PenalizedFit`.
    """

    system: PenalizedSystem
    penalties: ScaledPenalties
    effective_nobs: float | None
    excess_deviance: float = 0.0
    log_det_gradient: FloatArray | None = None

    step_tolerance: ClassVar[float] = 1e-5

    @cached_property
    def _penalized_columns(self) -> IndexArray:
        is_penalized = self.penalties.diagonals[: self.system.column_count].any(axis=1)
        return np.flatnonzero(is_penalized & self.system.basis.least_squares.kept_mask)

    @property
    @override
    def unpenalized_rank(self) -> int:
        return self.system.basis.least_squares.rank - len(self._penalized_columns)

    @override
    def evaluate_at(self, log_lambdas: FloatArray) -> MixedEvaluation:
        fit = self.system.solve(self.penalties.compute_diagonal(log_lambdas))
        fixed_fit = fit.evaluation.fixed_fit
        deviance = max(fixed_fit.ssr + self.excess_deviance, 1e-12 * fixed_fit.ssr)
        value = (
            (deviance if self.df is None else self.df * np.log(deviance))
            + fit.evaluation.factorization.log_det
            + fixed_fit.log_det
            - np.log(fit.penalty[self._penalized_columns]).sum()
        )
        if self.log_det_gradient is not None:
            value += self.log_det_gradient @ fit.coefficients
        return MixedEvaluation(log_lambdas, value, deviance, fit)

    @override
    def differentiate_fit(self, evaluation: MixedEvaluation) -> FitSensitivity:
        fit, count = evaluation.fit, self.system.column_count
        components = self.penalties.diagonals * np.exp(evaluation.log_lambdas)
        rows = np.r_[self._penalized_columns, count : len(components)]
        fractions = components[rows] / fit.penalty[rows, None]
        sizes = np.r_[np.ones(count, int), self.system.level_counts]
        coefficient_components = np.pad(components.repeat(sizes, axis=0), ((1, 0), (0, 0)))
        penalty_gradients = coefficient_components * fit.coefficients[:, None]
        root, fixed = fit.covariance_root, slice(count + 1)
        jacobian = -root @ (root[fixed].T @ penalty_gradients[fixed])
        jacobian += fit.variance_derivatives[0] @ fractions[len(self._penalized_columns) :]
        return FitSensitivity(
            fit.coefficients,
            coefficient_components.sum(axis=1),
            penalty_gradients,
            jacobian,
            fit.shrinkage[rows] @ fractions,
            fractions.T @ fit.shrinkage_products[np.ix_(rows, rows)] @ fractions,
            sizes[rows] @ fractions,
            fractions.T * sizes[rows] @ fractions,
        )

    @override
    def differentiate_weight_term(
        self, evaluation: MixedEvaluation, jacobian: FloatArray
    ) -> tuple[FloatArray | float, FloatArray | float]:
        # Without the small second-order part, Newton's method converges to the same point.
        return 0.0 if self.log_det_gradient is None else self.log_det_gradient @ jacobian, 0.0
