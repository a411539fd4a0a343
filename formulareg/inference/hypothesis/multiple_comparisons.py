"""Tukey, Holm and Bonferroni adjustments for multiple pairwise comparisons."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache

import numpy as np
from numpy.polynomial import Chebyshev
from scipy import special
lazy from scipy.interpolate import CubicSpline
lazy from scipy.optimize import brentq

from formulareg.design.column_blocks import split_indices_by_code
from formulareg.inference.hypothesis.wald import compute_two_sided_pvalues
from formulareg.runtime.arrays import Array
from formulareg.type_aliases import FloatArray

# Two standard normal variables differ by more than this with probability below 1e-270.
_MAX_NORMAL_RANGE = 50.0
_INTERPOLATION_DEGREE = 24


def adjust_for_multiplicity(
    method: str, t: Array, df: Array | float, alpha: float
) -> tuple[FloatArray, FloatArray]:
    """Return adjusted p-values and critical values, both with the shape of `t`.

    `t` has shape (n_families, n_pairs), and each row is adjusted separately by `method`:
    "tukey", "holm", "bonferroni" or "none". As in emmeans, a non-estimable (NaN) pair does not
    count toward the size of its family. Holm's method uses the Bonferroni critical value. `df`
    broadcasts against `t`.
    """
    pvalues = compute_two_sided_pvalues(t, df)
    critical_values = np.full(t.shape, -special.stdtrit(df, alpha / 2))
    comparison_counts = np.count_nonzero(~np.isnan(t), axis=1)
    for comparison_count in (
        np.unique(comparison_counts[comparison_counts > 1]).tolist() if method != "none" else ()
    ):
        row_mask = comparison_counts == comparison_count
        if method == "tukey":
            # Solves k * (k - 1) / 2 = comparison_count for the number of means k.
            mean_count = (1 + np.sqrt(1 + 8 * comparison_count)) / 2
            row_df = np.broadcast_to(df, t.shape)[row_mask]
            pvalues[row_mask], critical_values[row_mask] = _adjust_tukey(
                t[row_mask], row_df, mean_count, alpha
            )
        else:
            pvalues[row_mask] = (
                _adjust_holm(pvalues[row_mask], comparison_count)
                if method == "holm"
                else pvalues[row_mask] * comparison_count
            )
            bonferroni_values = -special.stdtrit(df, alpha / comparison_count / 2)
            np.copyto(critical_values, bonferroni_values, where=row_mask[:, None])
    return np.minimum(pvalues, 1), critical_values


def _adjust_tukey(
    t: FloatArray, df: FloatArray, mean_count: float, alpha: float
) -> tuple[FloatArray, FloatArray]:
    """Return the p-values and critical values of `t`, with the `df` of the same shape."""

    def compute_log_critical_ranges(inverse_dfs: FloatArray) -> FloatArray:
        with np.errstate(divide="ignore"):
            functions = [build_studentized_range_sf(mean_count, each) for each in 1 / inverse_dfs]
        return np.log([invert_survival_function(function, alpha) for function in functions])

    pvalues, critical_values = np.full((2, *t.shape), np.nan)
    distinct_dfs, codes = np.unique(df[is_defined := df > 0], return_inverse=True)
    ranges = np.sqrt(2) * np.abs(t[is_defined])
    defined_pvalues = np.empty(len(ranges))
    for pair_df, indices in zip(distinct_dfs.tolist(), split_indices_by_code(codes), strict=False):
        defined_pvalues[indices] = build_studentized_range_sf(mean_count, pair_df)(ranges[indices])
    inverse_dfs = 1 / distinct_dfs
    compute_logs: Callable[[FloatArray], FloatArray] = compute_log_critical_ranges
    # Satterthwaite's df differ for every pair, and a critical value is smooth in their reciprocal.
    if len(inverse_dfs) > _INTERPOLATION_DEGREE and np.ptp(inverse_dfs) > 0:
        domain = inverse_dfs.min(), inverse_dfs.max()
        compute_logs = Chebyshev.interpolate(compute_logs, _INTERPOLATION_DEGREE, domain)
    pvalues[is_defined] = defined_pvalues
    critical_values[is_defined] = np.exp(compute_logs(inverse_dfs))[codes] / np.sqrt(2)
    return pvalues, critical_values


def _adjust_holm(pvalues: FloatArray, comparison_count: int) -> FloatArray:
    """Return Holm's step-down adjustment of each row of `pvalues`, not yet capped at 1."""
    order = np.argsort(pvalues, axis=1)  # NaN sorts last
    scaled_pvalues = np.take_along_axis(pvalues, order, axis=1) * (
        comparison_count - np.arange(pvalues.shape[1])
    )
    return np.take_along_axis(
        np.maximum.accumulate(scaled_pvalues, axis=1), order.argsort(axis=1), axis=1
    )


def build_studentized_range_sf(mean_count: float, df: float) -> Callable[[FloatArray], FloatArray]:
    """Return the vectorized survival function of the studentized range of `mean_count` means.

    SciPy's takes about 10 ms per value, and 40 levels give 780 pairs. Both integrals use the
    trapezoidal rule: first over the largest mean, then over the logarithm of the standard
    deviation estimate, which has `df` degrees of freedom.
    """
    log_sf, (sds, weights) = _build_log_range_sf(mean_count), build_sd_quadrature(df)

    def evaluate_sf(q: FloatArray) -> FloatArray:
        ranges = np.minimum(np.multiply.outer(q, sds), _MAX_NORMAL_RANGE)
        return np.asarray(np.exp(log_sf(ranges)) @ weights)

    return evaluate_sf


@lru_cache(maxsize=16)
def _build_log_range_sf(mean_count: float) -> CubicSpline:
    """Return the log survival function of the range of `mean_count` standard normal variables."""
    range_grid = _MAX_NORMAL_RANGE * np.linspace(0, 1, 1000)[:, None] ** 2
    maximum_grid = range_grid / 2 + np.linspace(-9, 9, 181)
    log_cdf = special.log_ndtr(maximum_grid)
    with np.errstate(divide="ignore"):
        log_prob_within = (mean_count - 1) * np.log1p(
            -np.exp(special.log_ndtr(maximum_grid - range_grid) - log_cdf)
        )
    density = (
        mean_count * np.exp((mean_count - 1) * log_cdf - maximum_grid**2 / 2) / np.sqrt(2 * np.pi)
    )
    # The spacing of `maximum_grid` is 0.1.
    return CubicSpline(
        range_grid[:, 0], np.log(0.1 * (density * -np.expm1(log_prob_within)).sum(axis=1))
    )


@lru_cache(maxsize=16)
def build_sd_quadrature(df: float) -> tuple[FloatArray, FloatArray]:
    """Return nodes and weights that average over s, where `df` * s**2 is chi-squared on `df`."""
    clipped_df = min(df, 1e9)
    gamma_bounds = (
        special.gammaincinv(clipped_df / 2, 1e-20),
        special.gammainccinv(clipped_df / 2, 1e-16),
    )
    lower, upper = np.log(np.array(gamma_bounds) * 2 / clipped_df) / 2
    log_sd_grid = np.linspace(lower, upper, 1000 if df < 5 else 300)
    weights = special.softmax(clipped_df * (log_sd_grid - np.expm1(2 * log_sd_grid) / 2))
    return np.exp(log_sd_grid), weights


def invert_survival_function(
    survival_function: Callable[[FloatArray], FloatArray], alpha: float
) -> float:
    """Return the positive value at which `survival_function` equals `alpha`."""

    def compute_excess_probability(log_q: float) -> float:
        return float(survival_function(np.exp(log_q))) - alpha

    return float(np.exp(brentq(compute_excess_probability, -12, 40, xtol=1e-12)))
