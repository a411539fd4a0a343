"""Observation and cluster counts for the small-sample corrections of robust covariances."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from formulareg.design.blocks import Block
from formulareg.design.rows.singletons import Singletons, find_singletons
from formulareg.estimation.covariance.clustered import get_cluster_dimensions, is_nested_in_clusters
from formulareg.estimation.covariance.scores import KeyedReduceFunction, SampleCounts
from formulareg.estimation.least_squares.solution import LeastSquaresSolution
from formulareg.estimation.level_separation import exclude_separated_rows
from formulareg.formula.varying_slopes import VaryingSlopes
from formulareg.runtime.arrays import Array

if TYPE_CHECKING:
    from formulareg.estimation.problem import Problem


@dataclass(eq=False)
class SampleSize:
    """Computes the `SampleCounts` of a least-squares fit.

    Without fixed effects every row counts, as in R. With them, singletons and separated rows are
    excluded, as in fixest. `problem` must have all rows, including separated ones.
    """

    problem: Problem
    fit: LeastSquaresSolution

    @property
    def _reduce_function(self) -> KeyedReduceFunction:
        if self.fit.separation is None:
            return self.problem.with_response_only().reduce_unprojected
        return exclude_separated_rows(self.problem, self.fit.separation.rules).reduce_unprojected

    @cached_property
    def singletons(self) -> Singletons:
        """The fixed-effect singletons among the rows that are not separated."""
        if self.fit.absorbed_effects is None or self.fit.separation is None:
            return self.problem.design.singletons
        return find_singletons(
            self._reduce_function,
            list(map(len, self.fit.absorbed_effects.level_weights)),
            self.problem.design.model_spec.expanded_terms.varying_slopes,
        )

    @property
    def nobs(self) -> int:
        """The number of counted observations."""
        return self.singletons.non_singleton_count

    def compute_counts(self) -> SampleCounts:
        """Return the counts of the observations, parameters and clusters."""
        fit, separation = self.fit, self.fit.separation
        df_resid = fit.observation_count - fit.rank
        if fit.absorbed_effects is not None and separation is not None:
            separated_rank = separation.column_rank + separation.fixed_effects_rank
            df_resid -= separation.observation_count - separated_rank
        dimensions = get_cluster_dimensions(self.problem.design)
        if not dimensions:
            return SampleCounts(self.nobs, df_resid)
        cluster_counts = self._count_clusters({name: len(key) for name, key in dimensions.items()})
        return SampleCounts(self.nobs, df_resid, cluster_counts, self._count_nested_parameters())

    def _count_clusters(self, level_counts: dict[str, int]) -> tuple[int, ...]:
        """Return the number of clusters with a counted row, for each key of `level_counts`."""
        if self.nobs == self.fit.observation_count:
            return tuple(level_counts.values())
        task = partial(_count_cluster_rows, self.singletons, level_counts)
        row_counts = self._reduce_function(task, keys=list(level_counts))
        return tuple(int(np.count_nonzero(counts)) for counts in row_counts)

    def _count_nested_parameters(self) -> int:
        """Count the fixed-effect parameters that are nested in clusters."""
        if self.fit.absorbed_effects is None:
            return 0
        design, singletons = self.problem.design, self.singletons
        keys = design.model_spec.fixed_effect_keys
        all_slopes = design.model_spec.expanded_terms.varying_slopes or [VaryingSlopes()] * len(
            keys
        )
        counted_rank = 1
        for key, is_counted, slopes in zip(
            keys, singletons.non_singleton_level_masks, all_slopes, strict=True
        ):
            level_count = int(is_counted.sum())
            counted_rank += level_count * len(slopes.variables)  # even if nested, as in fixest
            if slopes.has_intercept and not is_nested_in_clusters(design, key):
                counted_rank += level_count - 1
        return max(self.fit.absorbed_effects.rank - singletons.singleton_count - counted_rank, 0)


def _count_cluster_rows(
    singletons: Singletons, cluster_counts: dict[str, int], block: Block
) -> tuple[Array, ...]:
    """Count the non-singleton rows by cluster: (n_clusters,) for each key of `cluster_counts`."""
    is_counted = singletons.is_non_singleton(block.fixed_effect_codes)
    return tuple(
        np.bincount(block.keys[name], is_counted, cluster_count)
        for name, cluster_count in cluster_counts.items()
    )
