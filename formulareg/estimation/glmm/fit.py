"""Fitting a generalized linear mixed model: starting values, the optimization, and the solution."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from formulareg.design.blocks import Block
from formulareg.design.column_blocks import sum_by_code
from formulareg.design.spec.model_spec import ModelSpec
from formulareg.errors import SettingError
from formulareg.estimation.glm.irls import maximize_likelihood
from formulareg.estimation.glmm.laplace import LaplaceApproximator
from formulareg.estimation.glmm.objective import Objective, Point
from formulareg.estimation.glmm.optimizer import Optimum, minimize_deviance
from formulareg.estimation.glmm.quadrature import QuadratureApproximator
from formulareg.estimation.glmm.rows import Distribution, Rows, RowSource
from formulareg.estimation.glmm.solution import GeneralizedMixedSolution
from formulareg.estimation.least_squares.solution import LeastSquaresSolution
from formulareg.estimation.least_squares.solve import solve_least_squares
from formulareg.estimation.level_separation import exclude_separated_rows
from formulareg.estimation.mixed.chart import FactorStructure, is_singular_loading
from formulareg.estimation.mixed.cross_products import CrossProducts
from formulareg.estimation.mixed.identification import build_identification_error, check_identified
from formulareg.estimation.mixed.linear_fit import (
    build_basis,
    iter_boundary_notes,
    list_block_sizes,
)
from formulareg.estimation.mixed.optimizer import MAX_MULTIMODAL_ROWS
from formulareg.estimation.mixed.solution import build_structures
from formulareg.estimation.mixed.uncertainty import find_error_sources
from formulareg.estimation.mixed.whitening import MixedBasis
from formulareg.estimation.optimize.restart import select_better_fit
from formulareg.estimation.problem import Problem
from formulareg.families.family import Family
from formulareg.runtime.threads import limit_numpy_blas_threads
from formulareg.type_aliases import FloatArray

_INITIAL_DEVIATION = 0.7  # of each random effect, relative to the unit of the linear predictor
_POISSON_LIMIT_THETA = 1e12


def fit_generalized_mixed_model(
    problem: Problem, family: Family, node_count: int
) -> GeneralizedMixedSolution:
    """Maximize the likelihood by `node_count` quadrature nodes, or by Laplace's method for 1.

    Rows that the fixed effects separate are omitted, and recorded as in a GLM. Raises
    `FormulaError` if a variance is not identified, `SettingError` if quadrature is not possible,
    the errors of `maximize_likelihood`, and `ConvergenceError`.
    """
    model_spec = problem.design.model_spec
    _check_node_count(model_spec, node_count)
    pilot, objective, start = set_up_fit(problem, family, node_count)
    if family.name == "binomial":
        _reject_constant_groups(objective.approximator.source, model_spec)
    factors = model_spec.random_factors
    modes = [np.zeros((len(factor.effect_labels), len(factor.key))) for factor in factors]

    def fit_from(point: Point, best_deviance: float = math.inf) -> GeneralizedMixedSolution:
        optimum = minimize_deviance(
            objective, point, modes, best_deviance, problem.needs_covariance
        )
        return build_generalized_solution(objective, optimum, model_spec, node_count)

    with np.errstate(all="ignore"), limit_numpy_blas_threads(problem.nobs > 1000):
        solution = fit_from(start)
        if solution.singular_factors and problem.nobs <= MAX_MULTIMODAL_ROWS:
            large_start = start._replace(loadings=[5 * loading for loading in start.loadings])
            run_restart = partial(fit_from, large_start, -2 * solution.llf)
            solution = select_better_fit(solution, run_restart, lambda fit: -2 * fit.llf)
    notes = (
        *pilot.alias_notes,
        *solution.family.describe_auxiliary_limits(),
        *iter_boundary_notes(solution, factors),
        *_describe_extreme_variance(objective, solution),
    )
    return replace(
        solution,
        notes=notes,
        dependencies=pilot.dependencies,
        separation=pilot.separation,
        unbounded_mask=pilot.unbounded_mask,
    )


def _describe_extreme_variance(
    objective: Objective, solution: GeneralizedMixedSolution
) -> list[str]:
    if (deviation := objective.find_extreme_deviation(solution.loadings)) is None:
        return []
    return [
        f"The random effects have a standard deviation of {deviation:.3g} on the link scale, so "
        "they nearly separate the responses. The approximate likelihood and all estimates are "
        "unreliable. Remove a random-effects term, or collect more events."
    ]


def _reject_constant_groups(source: RowSource, model_spec: ModelSpec) -> None:
    """Raise `FormulaError` if no level of a random intercept has both a success and a failure.

    The likelihood then has no maximum at a finite variance, although its approximation has one.
    """
    outcome_sums = source.reduce(partial(_sum_outcomes, source.level_counts))
    for factor, sums in zip(model_spec.random_factors, outcome_sums, strict=True):
        has_repeats = (sums > 1).any(axis=1).all()  # of a success and of a failure
        if "Intercept" in factor.effect_labels and has_repeats and not sums.all(axis=0).any():
            cause = f"the response is constant within every level of {factor.label}"
            hint = f"Keep one row for each level of {factor.label}, and remove the term."
            raise build_identification_error(model_spec, factor, cause, hint)


def _sum_outcomes(level_counts: Sequence[int], rows: Rows) -> tuple[FloatArray, ...]:
    outcomes = np.array([rows.block.response, 1 - rows.block.response])
    return tuple(
        sum_by_code(codes, level_count, outcomes, rows.block.weights)
        for (codes, _), level_count in zip(rows.random, level_counts, strict=True)
    )


def _check_node_count(model_spec: ModelSpec, node_count: int) -> None:
    effect_count = sum(len(factor.effect_labels) for factor in model_spec.random_factors)
    if node_count > 1 and effect_count > 1:
        raise SettingError(
            f"quadrature={node_count} requires one scalar random effect, such as (1 | g), and this "
            f"model has {effect_count}. Omit quadrature to use Laplace's approximation."
        )


def set_up_fit(
    problem: Problem, family: Family, node_count: int
) -> tuple[LeastSquaresSolution, Objective, Point]:
    """Return the GLM without random effects, the objective on its unseparated rows, and a start."""
    pilot = maximize_likelihood(problem, family, should_absorb=False)
    if separation := pilot.fit.separation:
        problem = exclude_separated_rows(problem, separation.rules)
    basis = build_basis(problem, solve_least_squares(problem))[0]
    return pilot.fit, *_build_objective(problem, basis, pilot.fit, pilot.family, node_count)


def _build_objective(
    problem: Problem,
    basis: MixedBasis,
    pilot: LeastSquaresSolution,
    family: Family,
    node_count: int,
) -> tuple[Objective, Point]:
    """Return the objective, and a starting point from `pilot`, the GLM without random effects."""
    model_spec, moments = problem.design.model_spec, basis.least_squares.moments
    products = CrossProducts.from_problem(problem, basis.whiten_block)
    count = moments.observation_count
    structures = build_structures(products, list_block_sizes(model_spec.random_factors), count)
    coefficients, (squared_mean_sum, eta_squares, has_counts) = problem.reduce(
        partial(_summarize_pilot, basis, pilot, family)
    )
    # A count or a proportion of several trials can identify a random effect for each observation.
    has_known_variance = not Distribution(family).has_scale_parameter and (
        family.is_count or has_counts
    )
    check_identified(
        model_spec, structures, products, np.inf if has_known_variance else problem.nobs - 1
    )
    dispersion = pilot.ssr / moments.total_weight if family.has_dispersion else 1.0
    distribution = Distribution(family, dispersion)
    # A logarithm or a logit has a natural unit. Under another link it is that of the response.
    eta_unit = (
        0.1 * (eta_squares / moments.total_weight) ** 0.5
        if family.link_functions.is_bounded
        else 1.0
    )
    effect_unit = eta_unit * (moments.total_weight / count) ** 0.5
    mean_information = pilot.moments.total_weight / moments.total_weight / dispersion
    structures = [
        replace(structure, unit=structure.unit / mean_information**0.5) for structure in structures
    ]
    loadings = [_INITIAL_DEVIATION * effect_unit * np.eye(size) for size in products.effect_counts]
    if distribution.has_scale_parameter:
        # The standard error of 1 / theta at the Poisson limit is about 1 / sqrt(sum(mu^2)).
        unit = 1e-4 * dispersion**0.5 if family.has_dispersion else squared_mean_sum**-0.25
        structures.append(FactorStructure((slice(0, 1),), unit, 0))
        loadings.append(np.array([[max(distribution.scale_parameter / 2, unit**2) ** 0.5]]))
    source = RowSource(problem, basis)
    approximator = (
        LaplaceApproximator(source, effect_unit)
        if node_count == 1
        else QuadratureApproximator(source, effect_unit, node_count)
    )
    objective = Objective(
        approximator, distribution, structures, eta_unit * moments.total_weight**0.5
    )
    return objective, Point(coefficients, loadings)


def _summarize_pilot(
    basis: MixedBasis, pilot: LeastSquaresSolution, family: Family, block: Block
) -> tuple[FloatArray, FloatArray]:
    """Return the internal coefficients of `pilot`, and three sums.

    They are those of the weighted squares of the means and of the linear predictors, and the number
    of rows with several trials.
    """
    linear_predictor = pilot.predict_finite(block)
    eta, weights = block.add_offset(linear_predictor), block.observation_weights
    sums = [
        family.compute_mean(eta) ** 2 @ block.w,
        eta**2 @ block.w,
        0 if weights is None else (weights > 1).sum(),
    ]
    return basis.whiten_block(block).dense[:-1] @ (block.w * linear_predictor), np.array(sums)


def build_generalized_solution(
    objective: Objective, optimum: Optimum, model_spec: ModelSpec, node_count: int
) -> GeneralizedMixedSolution:
    """Convert `optimum` to the units of the data, with negligible variances set to zero."""
    basis = objective.approximator.source.basis
    coefficients, frame, factor_count = (
        optimum.point.coefficients,
        optimum.frame,
        len(optimum.modes),
    )
    loadings = list(
        map(
            FactorStructure.round_to_boundary,
            objective.structures,
            optimum.point.loadings,
            strict=True,
        )
    )
    approximation = objective.evaluate(Point(coefficients, loadings), optimum.modes).approximation
    distribution = objective.distribution
    if distribution.has_scale_parameter:
        distribution = distribution.with_scale_parameter(
            loadings[-1].item() ** 2 or 1 / _POISSON_LIMIT_THETA
        )
    rank, (sources, is_curved) = len(coefficients), find_error_sources(optimum.hessian)
    fixed_sources = sources[:, :rank] @ frame.fixed_directions.T
    params = basis.loadings @ coefficients
    # The pseudo-inverse removes the modes' tiny components in the directions that have no variance.
    modes = (
        transform @ loading @ np.linalg.pinv(loading) @ factor_modes
        for transform, loading, factor_modes in zip(
            basis.random_transforms, loadings, approximation.modes, strict=False
        )
    )
    return GeneralizedMixedSolution(
        float(params[0]),
        np.where(basis.least_squares.kept_mask, params[1:], np.nan),
        family=distribution.family,
        modes=tuple(modes),
        basis=basis,
        products=approximation.factorization.system.products.select_dense_columns(range(rank + 1)),
        loadings=tuple(loadings[:factor_count]),
        # The QR decomposition of the reversed columns gives the upper triangular root.
        covariance_root=np.linalg.qr(fixed_sources[:, ::-1], mode="r").T[::-1, ::-1].copy(),
        block_sizes=list_block_sizes(model_spec.random_factors),
        error_variance=1.0,
        llf=-approximation.deviance / 2,
        is_restricted=False,
        dispersion=distribution.dispersion,
        node_count=node_count,
        covariance_derivatives=tuple(
            frame.chart.differentiate_covariances(sources[:, rank:])[:factor_count]
        ),
        is_identified=is_curved or any(map(is_singular_loading, loadings)),
    )
