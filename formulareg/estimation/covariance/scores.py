"""What a covariance estimator needs from a model: its row scores, its bread and its counts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, Unpack

import numpy as np

from formulareg.design.blocks import Block
from formulareg.design.rows.group_codes import GroupKey
from formulareg.estimation.covariance_matrix import Covariance, RowScores

if TYPE_CHECKING:
    from formulareg.design.design import Design, PassOptions
    from formulareg.estimation.covariance.bias_reduction import BiasReduction


class KeyedReduceFunction(Protocol):
    """A pass over a fixed set of rows, whose blocks have the keys that the caller selects."""

    def __call__[T](self, task: Callable[[Block], T], /, **options: Unpack[PassOptions]) -> T:
        """Run `task` on every block, and return the results merged in row order."""


@dataclass(frozen=True)
class SampleCounts:
    """The counts that enter the small-sample corrections.

    Attributes
    ----------
    nobs, df_resid : int
        The number n of counted observations, and n - k for k parameters.
    cluster_counts : tuple of int
        The number of clusters in each clustering dimension.
    nested_parameter_count : int
        The number of parameters that are nested in the clusters.
    """

    nobs: int
    df_resid: int
    cluster_counts: tuple[int, ...] = ()
    nested_parameter_count: int = 0

    @property
    def hc1_correction(self) -> float:
        """The factor n / (n - k), or NaN if n = k."""
        return self.nobs / (self.df_resid or np.nan)

    @property
    def cluster_correction(self) -> float:
        """The factor G / (G - 1) * (n - 1) / (n - k), or NaN if n <= k.

        As in fixest, G is the smallest of `cluster_counts`, and k excludes nested parameters.
        """
        cluster_count, df = min(self.cluster_counts), self.df_resid + self.nested_parameter_count
        return cluster_count / (cluster_count - 1) * (self.nobs - 1) / df if df > 0 else np.nan


class ScoredModel(Protocol):
    """A fitted model whose estimates solve sum_i g_i = 0, for a function g_i of each row.

    The bread B is the inverse of minus the derivative of that sum. To first order, row i contributes
    its score B g_i to the estimation error.
    """

    @property
    def design(self) -> Design:
        """The rows, with their clusters, times and panel units."""

    @property
    def classical_covariance(self) -> Covariance:
        """The covariance if the model is correctly specified: B times any dispersion."""

    @property
    def df_resid(self) -> int:
        """The number of all observations minus the number of parameters."""

    @property
    def counts(self) -> SampleCounts:
        """The counts for the small-sample corrections, which may omit uninformative rows."""

    def with_clusters(self, key: GroupKey) -> ScoredModel:
        """Return the same model with the clusters `key`."""

    def build_bias_reduction(self) -> BiasReduction:
        """Return the adjustment for CR2. A model without a hat matrix raises `NotAvailableError`."""

    def reduce_scores[T](
        self,
        task: Callable[[Block, RowScores], T],
        needs_leverage: bool = False,
        **options: Unpack[PassOptions],
    ) -> tuple[T, list[Covariance]]:
        """Run `task` on every block and its scores, in one pass.

        Parameters
        ----------
        task : callable
            It may overwrite the scores, which include each row's weight and frequency weight.
        needs_leverage : bool
            Whether `RowScores.leverage` is required. If so, a model without leverages raises
            `NotAvailableError`.
        **options
            The options of `Design.reduce`, such as `keys`. A task that reads the design columns or
            `RowScores.slope_scores` must pass `use_sparse=False`.

        Returns
        -------
        result : object
            The results of `task`, merged in row order.
        degenerate_directions : list of Covariance
            The directions in which the scores, or their sums within the clusters that `keys`
            names, are zero by construction. The list may be empty.
        """
