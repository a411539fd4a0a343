"""The covariance estimators, and the table that maps each `cov_type` to one.

Each is a sum of products of the scores of a `ScoredModel`. To add an estimator, subclass
`CovarianceEstimator` and list it in `COVARIANCE_ESTIMATORS`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter
from typing import ClassVar, Self, Unpack, override

import numpy as np

from formulareg.advice import format_option_advice
from formulareg.design.blocks import Block
from formulareg.design.column_blocks import Matrix, sum_by_code
from formulareg.design.design import PassOptions
from formulareg.design.rows.group_codes import GroupKey
from formulareg.errors import DataError, SettingError
from formulareg.estimation.covariance.autocovariance import (
    BartlettAutocovariances,
    reduce_in_time_order,
    summarize_periods,
)
from formulareg.estimation.covariance.bias_reduction import BiasReduction
from formulareg.estimation.covariance.cluster_df import ClusterDegreesOfFreedom
from formulareg.estimation.covariance.cluster_rows import ClusterRows
from formulareg.estimation.covariance.clustered import get_cluster_keys
from formulareg.estimation.covariance.scores import ScoredModel
from formulareg.estimation.covariance_matrix import (
    Covariance,
    OuterProductSums,
    RowScores,
    build_cluster_covariance,
)
from formulareg.runtime.merging import TieredMerger
from formulareg.type_aliases import FloatArray

_DEGENERATE_NOTE = (
    "A robust standard error is NaN if it depends on {}, because the residuals there are zero by "
    "construction."
)
_NEGATIVE_VARIANCE_NOTE = (
    "The multiway clustered covariance matrix is not positive semidefinite, so some standard "
    "errors may be NaN."
)


@dataclass(frozen=True)
class CovarianceEstimate:
    """The result of a covariance estimator.

    Attributes
    ----------
    covariance : Covariance
        The covariance of the parameters, including the factor `correction`.
    df : int
        The degrees of freedom of t tests, and the denominator degrees of freedom of F tests.
    degenerate_directions : tuple of Covariance
        The directions whose variance the scores cannot estimate.
    correction : float
        The small-sample correction.
    notes : tuple of str
        The sentences to add to the summary.
    summary_items : dict of str to int or str
        The labeled values to add to the summary.
    max_lag : int or None
        The maximum lag that was used, or None if the estimator has no lags.
    cluster_df : ClusterDegreesOfFreedom or None
        If set, it gives each contrast its own degrees of freedom, in place of `df`.
    """

    covariance: Covariance
    df: int
    degenerate_directions: tuple[Covariance, ...] = ()
    correction: float = 1.0
    notes: tuple[str, ...] = ()
    summary_items: dict[str, int | str] = field(default_factory=dict)
    max_lag: int | None = None
    cluster_df: ClusterDegreesOfFreedom | None = None

    def with_correction(self, correction: float) -> Self:
        """Return this uncorrected estimate times the small-sample `correction`."""
        return replace(self, covariance=self.covariance.scale_by(correction), correction=correction)

    def with_degenerate_note(self, cause: str) -> Self:
        """Return this estimate, with a note that names `cause` if it has degenerate directions."""
        if not self.degenerate_directions:
            return self
        return replace(self, notes=(*self.notes, _DEGENERATE_NOTE.format(cause)))


@dataclass(frozen=True)
class CovarianceEstimator(ABC):
    """An estimator of the covariance of a model's parameters.

    Attributes
    ----------
    name : str
        The value of `cov_type` that selects it.
    is_robust : bool
        Whether it uses the scores.
    is_serial : bool
        Whether it has a `max_lag` field and multiplies the scores of different times. It then needs
        every row, and scores without `group_codes`.
    """

    name: ClassVar[str]
    is_robust: ClassVar[bool] = True
    is_serial: ClassVar[bool] = False

    @abstractmethod
    def estimate_uncorrected(self, model: ScoredModel) -> CovarianceEstimate:
        """Return the estimate for `model` without anything that depends on `model.counts`."""

    def compute_correction(self, model: ScoredModel) -> float:
        """Return the small-sample correction for `model`."""
        return 1.0

    def estimate(self, model: ScoredModel) -> CovarianceEstimate:
        """Return the estimate for `model`: the classical one if `model.df_resid` is not positive."""
        if model.df_resid <= 0:
            return Classical().estimate_uncorrected(model)
        estimate = self.estimate_uncorrected(model).with_correction(self.compute_correction(model))
        return estimate.with_degenerate_note("a row of leverage 1")


class Classical(CovarianceEstimator):
    """The covariance for independent errors with the variance that the model specifies."""

    name = "nonrobust"
    is_robust = False

    @override
    def estimate_uncorrected(self, model: ScoredModel) -> CovarianceEstimate:
        return CovarianceEstimate(model.classical_covariance, model.df_resid)


class HC0(CovarianceEstimator):
    """The heteroscedasticity-consistent covariance sum_i s_i s_i', for the scores s_i.

    Subclasses divide s_i by (1 - leverage) ** `leverage_power` (MacKinnon and White, 1985), and
    omit the rows of leverage 1.
    """

    name = "HC0"
    leverage_power: ClassVar[float] = 0.0

    @override
    def estimate_uncorrected(self, model: ScoredModel) -> CovarianceEstimate:
        sums, directions = model.reduce_scores(self._sum_block, self.leverage_power > 0)
        covariance = Covariance.from_independent_means(*sums)
        return CovarianceEstimate(covariance, model.df_resid, tuple(directions))

    def _sum_block(self, block: Block, scores: RowScores) -> OuterProductSums:
        """Return `scores.sum_outer_products()`, after adjusting `scores` in place for leverage."""
        if self.leverage_power:
            leverage = scores.leverage
            assert leverage is not None
            scores.scale_rows(np.where(leverage < 1, (1 - leverage) ** -self.leverage_power, 0.0))
        if block.counts is not None:
            # Repeated observations are independent: their products scale by count, not count**2.
            scores.scale_rows(1 / np.sqrt(block.counts))
        return scores.sum_outer_products()


class HC1(HC0):
    """HC0 times n / (n - k)."""

    name = "HC1"

    @override
    def compute_correction(self, model: ScoredModel) -> float:
        return model.counts.hc1_correction


class HC2(HC0):
    """The sum of s_i s_i' / (1 - leverage), which is unbiased for homoscedastic errors."""

    name = "HC2"
    leverage_power = 0.5


class HC3(HC0):
    """The sum of s_i s_i' / (1 - leverage) ** 2, which approximates the jackknife."""

    name = "HC3"
    leverage_power = 1.0


@dataclass(frozen=True)
class HAC(CovarianceEstimator):
    """The covariance of Newey and West (1987), within panel units.

    It is the sum of s_i s_j' over pairs of rows, with weights max(1 - lag / (`max_lag` + 1), 0).
    `max_lag=None` selects `compute_default_max_lag` of the mean number of observations per unit.
    Raises `DataError` if a time is repeated within a unit.
    """

    name = "HAC"
    is_serial = True

    max_lag: int | None = None

    @override
    def estimate_uncorrected(self, model: ScoredModel) -> CovarianceEstimate:
        design, directions = model.design, list[Covariance]()
        default_max_lag = compute_default_max_lag(design.nobs // design.panel_unit_count)
        max_lag = default_max_lag if self.max_lag is None else int(self.max_lag)

        def reduce[T](task: Callable[[Block], T], **options: Unpack[PassOptions]) -> T:
            nonlocal directions
            options["use_sparse"] = False
            result, directions = model.reduce_scores(partial(_run_on_scores, task), **options)
            return result

        summarize = partial(BartlettAutocovariances.from_scores, max_lag)
        sums = reduce_in_time_order(design, reduce, attrgetter("values"), summarize, max_lag)
        if sums is None:
            raise DataError(
                "HAC standard errors require one row per time, but a time is repeated. For panel "
                f"data, identify the units, as in {format_option_advice(panel='firm')}, or use "
                f"{format_option_advice(cov_type='DK')}."
            )
        frequency = design.time_frequency if design.model_spec.lag_spec is None else None
        return CovarianceEstimate(
            sums.to_covariance(),
            model.df_resid,
            tuple(directions),
            notes=tuple(frequency.describe_time_code()) if frequency else (),
            summary_items={"Lags": max_lag},
            max_lag=max_lag,
        )


def compute_default_max_lag(row_count: int) -> int:
    """Return the HAC lag of Newey and West (1994), floor(4 * (`row_count` / 100) ** (2 / 9))."""
    return int(4 * (row_count / 100) ** (2 / 9))


def _run_on_scores[T](task: Callable[[Block], T], block: Block, scores: RowScores) -> T:
    """Run `task` on a block whose `values` are the scores of one observation of each row."""
    if block.counts is not None:
        scores.scale_rows(1 / block.counts)
    values = np.vstack([scores.mean_scores, scores.slope_scores])
    return task(Block(values, keys=block.keys, counts=block.counts))


@dataclass(frozen=True)
class DriscollKraay(CovarianceEstimator):
    """The covariance of Driscoll and Kraay (1998): `HAC` of the sums of the scores at each time.

    For T distinct times, tests have T - 1 degrees of freedom, and `max_lag=None` selects
    `compute_default_max_lag` of T. Raises `SettingError` without a time column, and `DataError` if
    T is 1.
    """

    name = "DK"
    is_serial = True

    max_lag: int | None = None

    @override
    def estimate_uncorrected(self, model: ScoredModel) -> CovarianceEstimate:
        design = model.design
        if design.time is None:
            raise SettingError(
                "cov_type='DK' requires the column of each row's period, as in "
                f"{format_option_advice(cov_type='DK', time='year')}."
            )
        key = GroupKey.from_column_names(design.rows, (design.time,))
        if len(key) < 2:
            raise DataError(
                "Driscoll-Kraay standard errors require at least two periods, but time has one "
                "value."
            )
        frequency = design.time_frequency
        (sums, time_sums), directions = model.with_clusters(key).reduce_scores(
            partial(_sum_by_time, len(key)),
            keys=["cluster", "time"],
            time_frequency=frequency,
            use_sparse=False,
        )
        times = time_sums[0] / time_sums[1]
        periods = times.round().astype(int) if frequency else times.argsort().argsort()
        max_lag = compute_default_max_lag(len(key)) if self.max_lag is None else int(self.max_lag)
        summarize = partial(BartlettAutocovariances.from_scores, max_lag)
        return CovarianceEstimate(
            summarize_periods(sums, periods, summarize, max_lag).to_covariance(),
            len(key) - 1,
            tuple(directions),
            notes=tuple(frequency.describe_time_code())
            if frequency and design.model_spec.lag_spec is None
            else (),
            summary_items={"No. Periods": len(key), "Lags": max_lag},
            max_lag=max_lag,
        )

    @override
    def estimate(self, model: ScoredModel) -> CovarianceEstimate:
        return self.estimate_uncorrected(model).with_degenerate_note("a single period")


def _sum_by_time(time_count: int, block: Block, scores: RowScores) -> tuple[FloatArray, FloatArray]:
    """Return the sums of the scores, and of the times and of ones, for each "cluster" code."""
    codes = block.keys["cluster"]
    return (
        sum_by_code(codes, time_count, np.vstack([scores.mean_scores, scores.slope_scores])),
        sum_by_code(codes, time_count, np.vstack([block.keys["time"], np.ones(len(block))])),
    )


class Clustered(CovarianceEstimator):
    """The cluster-robust covariance sum_g S_g S_g', for the sum S_g of the scores in cluster g.

    Several dimensions are combined by inclusion-exclusion over their intersections (Cameron,
    Gelbach and Miller, 2011). Tests have G - 1 degrees of freedom, where G is the smallest cluster
    count of any dimension. Raises `DataError` if G is below 2.
    """

    name = "cluster"

    @override
    def estimate_uncorrected(self, model: ScoredModel) -> CovarianceEstimate:
        keys = get_cluster_keys(model.design)
        task = partial(_sum_by_cluster, {name: len(key) for name, key in keys.items()})
        sums, directions = model.reduce_scores(task, keys=list(keys))
        covariance = build_cluster_covariance(*sums.pop("cluster"))
        for name, cluster_sums in sums.items():
            sign = -((-1) ** len(keys[name].group_codes.levels))
            covariance = covariance.add_signed(build_cluster_covariance(*cluster_sums), sign)
        is_indefinite = sums and (np.linalg.eigvalsh(covariance.slope_covariance) < 0).any()
        notes = (_NEGATIVE_VARIANCE_NOTE,) if is_indefinite else ()
        return CovarianceEstimate(covariance, model.df_resid, tuple(directions), notes=notes)

    @override
    def compute_correction(self, model: ScoredModel) -> float:
        return model.counts.cluster_correction

    @override
    def estimate(self, model: ScoredModel) -> CovarianceEstimate:
        counts = model.counts.cluster_counts
        if min(counts) < 2:
            raise DataError(
                "Clustered standard errors require at least two clusters, but cluster has one "
                "value."
            )
        return replace(
            self.estimate_uncorrected(model).with_correction(self.compute_correction(model)),
            df=min(counts) - 1,
            summary_items={
                "No. Clusters": " x ".join(map(str, counts)) if counts[1:] else counts[0]
            },
        ).with_degenerate_note("a single cluster, such as the only treated one")


def _sum_by_cluster(
    cluster_counts: dict[str, int], block: Block, scores: RowScores
) -> dict[str, tuple[Matrix, FloatArray]]:
    return {
        name: scores.sum_by_cluster(block.keys[name], cluster_count)
        for name, cluster_count in cluster_counts.items()
    }


class CR2(Clustered):
    """`Clustered` with adjusted residuals, so that it is unbiased under a working model.

    See `bias_reduction` for the adjustment, and `cluster_df` for the degrees of freedom.
    """

    name = "CR2"

    @override
    def estimate_uncorrected(self, model: ScoredModel) -> CovarianceEstimate:
        reduction = model.build_bias_reduction()
        rows, directions = model.reduce_scores(
            partial(_compress_rows, reduction), keys=["cluster"], use_sparse=False
        )
        covariance, cluster_df = reduction.estimate(rows)
        return CovarianceEstimate(
            covariance, model.df_resid, tuple(directions), cluster_df=cluster_df
        )

    @override
    def compute_correction(self, model: ScoredModel) -> float:
        return 1.0


def _compress_rows(
    reduction: BiasReduction, block: Block, scores: RowScores
) -> TieredMerger[ClusterRows]:
    return reduction.compress_block(block)


COVARIANCE_ESTIMATORS: dict[str, CovarianceEstimator] = {
    estimator.name: estimator
    for estimator in (
        Classical(),
        HC0(),
        HC1(),
        HC2(),
        HC3(),
        HAC(),
        DriscollKraay(),
        Clustered(),
        CR2(),
    )
}


def get_estimator(cov_type: str, max_lag: int | None = None) -> CovarianceEstimator:
    """Return the estimator named `cov_type`. `max_lag` must be None unless it `is_serial`."""
    estimator = COVARIANCE_ESTIMATORS[cov_type]
    return estimator if max_lag is None else replace(estimator, max_lag=max_lag)  # type: ignore[call-arg]
