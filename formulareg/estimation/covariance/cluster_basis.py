"""An orthonormal basis of the columns through which one cluster's errors reach another's residuals.

Factors that are nested in the clusters are projected out, since they act within one cluster. The
dummy variables of the other factors become columns of the basis.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from formulareg.advice import format_option_advice
from formulareg.design.blocks import Block
from formulareg.errors import NotAvailableError
from formulareg.estimation.covariance.clustered import get_cluster_dimensions
from formulareg.estimation.covariance.degenerate_directions import ClusterRange
from formulareg.estimation.covariance_matrix import LinearCombinations
from formulareg.estimation.fixed_effects.level_basis import LevelBasis
from formulareg.estimation.fixed_effects.projection import AbsorbedEffects
from formulareg.estimation.least_squares.solution import LeastSquaresSolution
from formulareg.estimation.moments import Moments
from formulareg.runtime.merging import merge_all
from formulareg.type_aliases import FloatArray, IndexArray

if TYPE_CHECKING:
    from formulareg.estimation.problem import Problem

MAX_DUMMY_COLUMNS = 2000
_CHUNK_ELEMENTS = 2**22
_NULL_EIGENVALUE_TOLERANCE = 1e-10
_CONSTANT_WEIGHT_RTOL = 1e-12


@dataclass(frozen=True, eq=False)
class FactorLayout:
    """How the levels of a fixed effect or an absorbed factor lie in the clusters.

    Attributes
    ----------
    index : int
        The position of the factor in `_list_factor_codes`.
    level_weights : ndarray of shape (n_levels,)
        The total weight of each level.
    cluster_range : ClusterRange
        The first and last cluster of each level.
    has_constant_weights : bool
        Whether the observations of each level have equal weights.
    level_basis : LevelBasis or None
        The columns of each level, if it has varying slopes.
    """

    index: int
    level_weights: FloatArray
    cluster_range: ClusterRange
    has_constant_weights: bool
    level_basis: LevelBasis | None = None

    @property
    def effect_count(self) -> int:
        """The number of columns of each level."""
        return self.level_basis.effect_count if self.level_basis else 1

    @property
    def is_projected_out(self) -> bool:
        """Whether the factor is nested, and has the intercepts that a projection requires."""
        has_intercepts = self.level_basis is None or self.level_basis.has_intercept
        return self.cluster_range.is_nested and has_intercepts

    @cached_property
    def scales(self) -> FloatArray:
        """The multiplier that gives each dummy variable a norm of 1, or 0 for an empty level."""
        return np.where(self.level_weights > 0, self.level_weights, np.inf) ** -0.5

    @cached_property
    def local_indices(self) -> IndexArray:
        """The index of each nested level among those of its cluster, of shape (n_levels,)."""
        clusters = pd.Series(self.cluster_range.max_cluster)
        return np.asarray(clusters.groupby(clusters).cumcount() * (clusters >= 0))

    def build_dummies(self, block: Block, codes: IndexArray, is_local: bool = False) -> FloatArray:
        """Return the scaled dummy variables of `block` with `codes`, of shape (n_columns, n_rows).

        With `is_local`, the clusters share their columns, by `local_indices`.
        """
        indices = self.local_indices if is_local else np.arange(len(self.scales))
        values = self.scales[codes]
        if self.level_basis and (variables := block.slope_variables[self.index]):
            values = values * self.level_basis.build_columns(codes, variables.values).values
        dummies = np.zeros((self.effect_count, indices.max() + 1, len(codes)))
        dummies[:, indices[codes], np.arange(len(codes))] = values
        return dummies.reshape(-1, len(codes))


@dataclass(frozen=True, eq=False)
class ClusterBasis:
    """Columns that are orthonormal under the weights, and with the nested factors span the fit.

    In order, they are the indicators of the fit's groups unless those are nested, the whitened
    columns, and combinations of the crossed fixed effects.

    Attributes
    ----------
    fit : LeastSquaresSolution
        The fit.
    cluster_count : int
        The number of cluster codes.
    nested_factors, crossed_effects : tuple of FactorLayout
        The factors that are nested in the clusters, and the fixed effects that are not.
    nested_projection : AbsorbedEffects or None
        The projection of the dummy variables of `crossed_effects` onto `nested_factors`.
    crossed_whitener : ndarray of shape (n_crossed_levels, rank) or None
        The map from the residuals of that projection to orthonormal columns.
    """

    fit: LeastSquaresSolution
    cluster_count: int
    nested_factors: tuple[FactorLayout, ...]
    crossed_effects: tuple[FactorLayout, ...]
    nested_projection: AbsorbedEffects | None = None
    crossed_whitener: FloatArray | None = None

    @classmethod
    def from_problem(cls, problem: Problem, fit: LeastSquaresSolution, method: str) -> ClusterBasis:
        """Build the basis of `problem`, which is linearized at `fit`.

        Raises `NotAvailableError`, in the name of `method`, for multiway clustering or for more
        than `MAX_DUMMY_COLUMNS` levels that are not nested.
        """
        dimensions = get_cluster_dimensions(problem.design)
        if len(dimensions) > 1:
            raise NotAvailableError(
                f"{method} requires one column in cluster, not {len(dimensions)}."
            )
        factors = _find_layouts(problem, fit)
        nested = tuple(factor for factor in factors if factor.is_projected_out)
        crossed = tuple(factor for factor in factors if not factor.is_projected_out)
        if (level_count := _count_columns(crossed)) > MAX_DUMMY_COLUMNS:
            raise NotAvailableError(
                f"{method} supports at most {MAX_DUMMY_COLUMNS:,} levels of factors that are not "
                f"nested in the clusters, and this model has {level_count:,}. Use the Wald tests "
                f"of {format_option_advice(cov_type='cluster')}."
            )
        basis = cls(
            fit, len(dimensions["cluster"]), nested, crossed if fit.absorbed_effects else ()
        )
        return basis._whiten_crossed_effects(problem) if basis.crossed_effects else basis

    def _whiten_crossed_effects(self, problem: Problem) -> ClusterBasis:
        level_count = _count_columns(self.crossed_effects)

        def reduce[T](task: Callable[[Block], T]) -> T:
            return problem.reduce_unprojected(partial(self._run_on_dummies, level_count, task))

        projection = None
        if self.nested_factors:
            level_counts = [len(factor.scales) for factor in self.nested_factors]
            projection, moments = AbsorbedEffects.from_blocks(
                reduce,
                level_counts,
                np.zeros(level_count),
                self.fit.moments.observation_count,
                self._select_nested(problem.design.model_spec.expanded_terms.varying_slopes),
            )
        else:
            moments = reduce(Moments.from_block)
        eigenvalues, eigenvectors = np.linalg.eigh(moments.total_cross(centred=False))
        is_kept = eigenvalues > _NULL_EIGENVALUE_TOLERANCE
        whitener = eigenvectors[:, is_kept] / np.sqrt(eigenvalues[is_kept])
        return replace(self, nested_projection=projection, crossed_whitener=whitener)

    def _run_on_dummies[T](self, level_count: int, task: Callable[[Block], T], block: Block) -> T:
        return merge_all(
            task(self._build_dummy_block(chunk)) for chunk in iter_chunks(block, level_count)
        )

    def _build_dummy_block(self, block: Block) -> Block:
        """Return a block of the crossed dummy variables, with only the nested fixed effects."""
        codes = block.fixed_effect_codes
        return Block(
            np.vstack(
                [each.build_dummies(block, codes[each.index]) for each in self.crossed_effects]
            ),
            block.weights,
            counts=block.counts,
            fixed_effect_codes=self._select_nested(codes),
            slope_variables=self._select_nested(block.slope_variables),
        )

    def _select_nested[T](self, items: Sequence[T]) -> tuple[T, ...]:
        """Return the `items` of the nested factors, given one for each factor or none."""
        return tuple(items[factor.index] for factor in self.nested_factors if items)

    @property
    def group_count(self) -> int:
        """The number of leading columns that are group indicators."""
        return 0 if self.nested_factors else self.fit.is_centered * len(self.fit.mean_variances)

    @property
    def parameter_count(self) -> int:
        """The number of leading columns whose coefficients are parameters of the fit."""
        return self.group_count + int(self.fit.inverse_cholesky.shape[1])

    @property
    def column_count(self) -> int:
        """The number of columns."""
        whitener = self.crossed_whitener
        return self.parameter_count + (0 if whitener is None else int(whitener.shape[1]))

    @property
    def mean_map(self) -> FloatArray:
        """The map from the indicators' coefficients to the means: (n_groups, `group_count`)."""
        mean_sds = np.sqrt(self.fit.mean_variances)
        return np.eye(len(mean_sds), self.group_count) * mean_sds[:, None]

    def build_columns(self, block: Block) -> tuple[FloatArray, FloatArray]:
        """Return the columns, (`column_count`, n_rows), and the residuals of a working `block`."""
        x, fitted = self.fit.center_block(block)
        columns = np.zeros((self.column_count, len(block)))
        if self.group_count:
            group_codes = self.fit.get_group_codes(block)
            groups = 0 if group_codes is None else group_codes
            columns[groups, np.arange(len(block))] = np.sqrt(self.fit.mean_variances[groups])
        columns[self.group_count : self.parameter_count] = self.fit.inverse_cholesky.T @ x
        if self.crossed_whitener is not None:
            dummy_block = self._build_dummy_block(block)
            if self.nested_projection is not None:
                dummy_block = self.nested_projection.demean_block(dummy_block)
            columns[self.parameter_count :] = self.crossed_whitener.T @ dummy_block.values
        return columns, block.y - fitted

    def build_local_dummies(self, block: Block) -> list[FloatArray]:
        """Return the dummy variables of each nested factor, in columns that the clusters share."""
        codes = _list_factor_codes(self.fit, block)
        return [
            factor.build_dummies(block, codes[factor.index], True) for factor in self.nested_factors
        ]


def compute_coordinates(combinations: LinearCombinations, mean_map: FloatArray) -> FloatArray:
    """Return `combinations` as weights on the coefficients of the leading columns of a basis.

    `mean_map` is that of `ClusterBasis`. The shape is (n_combinations, n_parameters).
    """
    return np.hstack([combinations.mean_loadings @ mean_map, combinations.slope_loadings])


def iter_chunks(block: Block, column_count: int) -> Iterator[Block]:
    """Yield the rows of `block` in parts that are small enough to expand to `column_count`."""
    if len(block) * column_count <= _CHUNK_ELEMENTS:
        yield block
        return
    chunk_count = -(-len(block) * column_count // _CHUNK_ELEMENTS)
    yield from map(block.take_rows, np.array_split(np.arange(len(block)), chunk_count))


def _count_columns(factors: Sequence[FactorLayout]) -> int:
    return sum(len(factor.scales) * factor.effect_count for factor in factors)


def _list_factor_codes(fit: LeastSquaresSolution, block: Block) -> Sequence[IndexArray]:
    """Return the codes of the absorbed factor's groups, or else those of the fixed effects."""
    group_codes = fit.get_group_codes(block)
    return block.fixed_effect_codes if group_codes is None else [group_codes]


def _find_layouts(problem: Problem, fit: LeastSquaresSolution) -> list[FactorLayout]:
    if fit.absorbed_effects is not None:
        level_weights = fit.absorbed_effects.level_weights
    elif fit.has_absorbed_factor:
        level_weights = [fit.moments.group_weights]
    else:
        return []
    task = partial(_summarize_levels, fit, list(map(len, level_weights)))
    layouts = []
    for index, (cluster_range, sums) in enumerate(
        problem.reduce_unprojected(task, keys=["cluster"])
    ):
        counts, weights, squares = sums
        is_constant = (counts * squares <= weights**2 * (1 + _CONSTANT_WEIGHT_RTOL)).all()
        basis = fit.absorbed_effects.bases[index] if fit.absorbed_effects else None
        layouts.append(
            FactorLayout(index, level_weights[index], cluster_range, bool(is_constant), basis)
        )
    return layouts


def _summarize_levels(
    fit: LeastSquaresSolution, level_counts: Sequence[int], block: Block
) -> tuple[tuple[ClusterRange, tuple[FloatArray, ...]], ...]:
    """Return each factor's cluster range, and its sums of the weights to the powers 0, 1 and 2."""
    weights = block.observation_weights
    powers = block.counts, block.weights, None if weights is None else block.w * weights
    return tuple(
        (
            ClusterRange.from_codes(codes, level_count, block.keys["cluster"]),
            tuple(np.bincount(codes, power, level_count).astype(float) for power in powers),
        )
        for codes, level_count in zip(_list_factor_codes(fit, block), level_counts, strict=True)
    )
