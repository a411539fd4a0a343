"""Validation of the arrays of a loaded mixed model, most of which are first used long after loading."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from formulareg.design.spec.model_spec import ModelSpec
from formulareg.estimation.glmm.solution import GeneralizedMixedSolution
from formulareg.estimation.least_squares.solution import LeastSquaresSolution
from formulareg.estimation.mixed.linear_fit import list_block_sizes
from formulareg.estimation.mixed.solution import MixedSolution
from formulareg.model.fit import Fit
from formulareg.model.grouped_fit import GroupedFit
from formulareg.runtime.arrays import Array
from formulareg.serialization.array_shapes import check_linear_solution


def check_mixed_solutions(fit: Fit) -> None:
    """Raise `ValueError` unless the arrays of `fit`, or of each of its groups, match its formula."""
    for solution in fit.solution.solutions if isinstance(fit, GroupedFit) else [fit.solution]:
        mixed_fit = solution.mixed_fit if isinstance(solution, LeastSquaresSolution) else solution
        if isinstance(mixed_fit, MixedSolution):
            _check_solution(mixed_fit, fit.model_spec)


def _check_solution(solution: MixedSolution, model_spec: ModelSpec) -> None:
    check_linear_solution(solution.basis.least_squares, model_spec.column_count)
    factors, products = model_spec.random_factors, solution.products
    counts = [
        *map(len, (solution.modes, solution.loadings, solution.basis.random_transforms)),
        len(products.level_sums),
    ]
    pair_count = len(factors) * (len(factors) - 1) // 2
    if (
        set(counts) != {len(factors)}
        or len(products.pair_sums) != pair_count
        or solution.block_sizes != list_block_sizes(factors)
    ):
        raise ValueError("its random effects do not match its formula")
    if isinstance(solution, GeneralizedMixedSolution):
        shapes = [array.shape for array in solution.covariance_derivatives]
        if not shapes or shapes != [(*shapes[0][:1], *item.shape) for item in solution.loadings]:
            raise ValueError("its array covariance_derivatives does not match its random effects")
    for name, array, shape in _iter_expected_shapes(solution, model_spec):
        if array.shape != shape:
            raise ValueError(f"its array {name} has shape {array.shape}, not {shape}")
    for cells, (first, second) in zip(products.pair_sums, combinations(factors, 2), strict=True):
        bounded_ids = np.r_[-1, cells.cell_ids, len(first.key) * len(second.key)]
        if cells.cell_ids.dtype.kind != "i" or (np.diff(bounded_ids) <= 0).any():
            raise ValueError("its array cell_ids does not match the levels of its groups")


def _iter_expected_shapes(
    solution: MixedSolution, model_spec: ModelSpec
) -> Iterator[tuple[str, Array, tuple[int, ...]]]:
    products, least_squares = solution.products, solution.basis.least_squares
    column_count = model_spec.column_count
    slope_count = int(least_squares.kept_mask.sum())
    rank = slope_count + least_squares.is_centered
    yield "whitener", least_squares.inverse_cholesky, (column_count, slope_count)
    yield "covariance_root", solution.covariance_root, (rank, rank)
    yield "gram", products.gram, (rank + 1, rank + 1)
    effect_counts = [len(factor.effect_labels) for factor in model_spec.random_factors]
    for index, count in enumerate(effect_counts):
        level_count = len(model_spec.random_factors[index].key)
        yield "modes", solution.modes[index], (count, level_count)
        yield "loadings", solution.loadings[index], (count, count)
        yield "random_transforms", solution.basis.random_transforms[index], (count, count)
        yield "level_sums", products.level_sums[index], (count + rank + 1, count, level_count)
    pairs = combinations(effect_counts, 2)
    for cells, (first_count, second_count) in zip(products.pair_sums, pairs, strict=True):
        yield "cell_ids", cells.cell_ids, (cells.size,)
        yield "sums", cells.sums, (second_count, first_count, cells.size)
