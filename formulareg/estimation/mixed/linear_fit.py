"""Fitting a linear mixed model: passes over the data, the optimization, and the solution."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from formulareg.design.blocks import Block
from formulareg.design.random_factors import RandomFactor
from formulareg.estimation.covariance.linearized_solution import add_classical_covariance
from formulareg.estimation.least_squares.solution import LeastSquaresSolution
from formulareg.estimation.least_squares.solve import solve_least_squares
from formulareg.estimation.limits import MAX_ELEMENTS, check_memory
from formulareg.estimation.mixed.criterion import Criterion, Evaluation
from formulareg.estimation.mixed.cross_products import CrossProducts
from formulareg.estimation.mixed.factorization import MixedSystem
from formulareg.estimation.mixed.identification import check_identified
from formulareg.estimation.mixed.optimizer import build_exact_fit_error, minimize_criterion
from formulareg.estimation.mixed.solution import MixedSolution, build_structures
from formulareg.estimation.mixed.whitening import (
    MixedBasis,
    build_random_transform,
    compute_random_moments,
)
from formulareg.estimation.moments import Moments
from formulareg.estimation.problem import Problem
from formulareg.messages import format_list

MAX_EFFECTS_PER_LEVEL = 20


def fit_linear_mixed_model(problem: Problem, is_restricted: bool) -> MixedSolution:
    """Fit `problem` by REML if `is_restricted`, and otherwise by maximum likelihood.

    Raises `FormulaError` if a variance is not identified, `DataError` if the fit is exact or too
    large, and `ConvergenceError`.
    """
    model_spec = problem.design.model_spec
    factors, least_squares = model_spec.random_factors, solve_least_squares(problem)
    if least_squares.is_exact:
        raise build_exact_fit_error()
    basis, log_weight_sum = build_basis(problem, least_squares)
    products = CrossProducts.from_problem(problem, basis.whiten_block)
    block_sizes = list_block_sizes(factors)
    structures = build_structures(products, block_sizes, problem.nobs)
    check_identified(model_spec, structures, products, problem.nobs - 1)
    criterion = Criterion(MixedSystem(products), structures, problem.nobs, is_restricted)
    optimum = minimize_criterion(criterion)
    solution = build_solution(basis, optimum, log_weight_sum)
    return replace(solution, notes=(*solution.notes, *iter_boundary_notes(solution, factors)))


def list_block_sizes(factors: Sequence[RandomFactor]) -> tuple[tuple[int, ...], ...]:
    """Return the number of effects in each block of each of `factors`."""
    return tuple(tuple(block.stop - block.start for block in factor.blocks) for factor in factors)


def build_basis(problem: Problem, least_squares: LeastSquaresSolution) -> tuple[MixedBasis, float]:
    """Return the internal basis for `problem`, and the sum of the logarithms of its weights."""
    model_spec = problem.design.model_spec
    for factor in model_spec.random_factors:
        if (effect_count := len(factor.effect_labels)) > MAX_EFFECTS_PER_LEVEL:
            raise model_spec.expanded_terms.formula.build_error(
                f"Each level of {factor.label} has {effect_count:,} random effects; the limit is "
                f"{MAX_EFFECTS_PER_LEVEL}.",
                factor.terms[0].node,
                "For a factor f with many levels, write (1 | g/f) in place of (f | g).",
            )
        total_count = effect_count * len(factor.key)
        check_memory(
            problem,
            4 * total_count * problem.width <= MAX_ELEMENTS,
            f"{total_count:,} random effects on each of",
        )
    moments, log_weight_sum = problem.design.reduce_without_columns(_summarize_random_columns)
    transforms = tuple(
        build_random_transform(factor, factor_moments, model_spec)
        for factor, factor_moments in zip(model_spec.random_factors, moments, strict=True)
    )
    return MixedBasis(add_classical_covariance(least_squares), transforms), log_weight_sum


def _summarize_random_columns(block: Block) -> tuple[tuple[Moments, ...], float]:
    weights = block.observation_weights
    log_weight_sum = 0.0 if weights is None else float(block.sum_observations(np.log(weights)))
    return compute_random_moments(block), log_weight_sum


def build_solution(basis: MixedBasis, optimum: Evaluation, log_weight_sum: float) -> MixedSolution:
    """Convert the `optimum` of a criterion in `basis` to the units of the data."""
    least_squares, criterion = basis.least_squares, optimum.criterion
    changes = basis.loadings @ optimum.fixed_fit.coefficients
    modes = optimum.factorization.compute_modes(optimum.combinations[:, -1:])
    deviance = optimum.deviance + criterion.is_restricted * basis.log_det - log_weight_sum
    return MixedSolution(
        least_squares.intercept + float(changes[0]),
        least_squares.slopes + changes[1:],
        dependencies=least_squares.dependencies,
        notes=least_squares.alias_notes,
        modes=tuple(
            transform @ factor_modes[0]
            for transform, factor_modes in zip(basis.random_transforms, modes, strict=True)
        ),
        basis=basis,
        products=criterion.system.products,
        loadings=tuple(optimum.factorization.loadings),
        covariance_root=optimum.fixed_fit.covariance_root,
        block_sizes=tuple(
            tuple(block.stop - block.start for block in structure.blocks)
            for structure in criterion.structures
        ),
        error_variance=optimum.error_variance,
        llf=-deviance / 2,
        is_restricted=criterion.is_restricted,
    )


def iter_boundary_notes(solution: MixedSolution, factors: Sequence[RandomFactor]) -> Iterator[str]:
    """Yield a note for each factor whose estimated covariance is singular."""
    for index in solution.singular_factors:
        factor = factors[index]
        terms = " + ".join(map(str, factor.terms))
        variances = solution.random_covariances[index].diagonal()
        cause = "its effects are perfectly correlated"
        if not variances.all():
            labels = [
                label
                for label, variance in zip(factor.effect_labels, variances, strict=True)
                if not variance
            ]
            cause = f"the variance of {format_list(labels)} is estimated as zero"
        yield f"The fit is singular in {terms}: {cause}. This is a valid estimate on the boundary."
