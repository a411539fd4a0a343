"""Fits of a linear mixed model to responses that are simulated from its estimates."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import special

from formulareg.design.blocks import Block
from formulareg.errors import FormulaRegError
from formulareg.estimation.mixed.cross_products import CrossProducts, PartialProducts, sum_products
from formulareg.estimation.mixed.factorization import MixedSystem
from formulareg.estimation.mixed.linear_fit import build_solution
from formulareg.estimation.mixed.optimizer import minimize_criterion
from formulareg.estimation.mixed.simulation import DrawBatch, list_levels_by_first_row
from formulareg.estimation.mixed.solution import MixedSolution
from formulareg.estimation.mixed.whitening import MixedBasis
from formulareg.estimation.problem import Problem
from formulareg.runtime.merging import merge_all

_MAX_BATCH_DRAWS = 100  # the cost of a pass is quadratic in this
_MAX_BATCH_EFFECTS = 2**23  # random effects times draws


def iter_simulated_fits(
    problem: Problem, solution: MixedSolution, draw_count: int, seed: int
) -> Iterator[MixedSolution | FormulaRegError]:
    """Yield the fit to each of `draw_count` simulated responses, or the error that it raises.

    Only the estimated parameters of each fit are valid.
    """
    level_orders = list_levels_by_first_row(problem.design)
    effect_count = sum(
        len(modes) * len(levels) for modes, levels in zip(solution.modes, level_orders, strict=True)
    )
    batch_size = min(max(_MAX_BATCH_EFFECTS // effect_count, 1), _MAX_BATCH_DRAWS)
    for start in range(0, draw_count, batch_size):
        batch_draw_count = min(batch_size, draw_count - start)
        batch = DrawBatch.from_solution(solution, level_orders, batch_draw_count, (seed, start))
        yield from _iter_linear_fits(problem, solution, batch)


def _iter_linear_fits(
    problem: Problem, solution: MixedSolution, batch: DrawBatch
) -> Iterator[MixedSolution | FormulaRegError]:
    """Sum the cross-products of all responses of `batch` in one pass, and fit each from those."""
    level_counts, criterion = solution.products.level_counts, solution.criterion
    task = partial(
        _sum_simulated_products, solution.basis, solution.error_variance, level_counts, batch
    )
    products = CrossProducts.from_partial_products(
        problem.reduce(task, positions=True), level_counts
    )
    # The simulated columns are residuals from the estimated fixed effects.
    origin = replace(
        solution.basis.least_squares, intercept=solution.intercept, slopes=solution.slopes
    )
    basis = replace(solution.basis, least_squares=origin)
    for draw_index in range(len(batch)):
        columns = [*range(solution.rank), solution.rank + draw_index]
        system = MixedSystem(products.select_dense_columns(columns), criterion.system.coupling)
        try:
            optimum = minimize_criterion(replace(criterion, system=system), solution.loadings)
        except FormulaRegError as error:
            yield error
        else:
            yield build_solution(basis, optimum, 0.0)


def _sum_simulated_products(
    basis: MixedBasis,
    error_variance: float,
    level_counts: Sequence[int],
    batch: DrawBatch,
    block: Block,
) -> PartialProducts:
    """Return the products of `block`, with a dense column for each draw in place of the response."""

    def iter_chunk_products() -> Iterator[PartialProducts]:
        for chunk, random_parts, uniforms in batch.iter_chunks(block):
            responses = random_parts + special.ndtri(uniforms) * np.sqrt(error_variance / chunk.w)
            columns = basis.whiten_block(chunk)
            dense = np.vstack([columns.dense[:-1], responses])
            yield sum_products(columns._replace(dense=dense), level_counts)

    products: PartialProducts = merge_all(iter_chunk_products())
    return products
