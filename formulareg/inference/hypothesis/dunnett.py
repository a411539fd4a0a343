"""Dunnett's adjustment: the distribution of the largest |t| among correlated t statistics.

Comparisons of independent means with a common control have the one-factor correlations
r_ij = l_i * l_j, for which the distribution is an integral in two dimensions (Dunnett, 1955). Any
other correlation matrix takes the integral of its one-factor approximation, times a correction
from seeded quasi-Monte Carlo.

Everything is computed as a *multiplier* m(q) = P(max |Z_i| > q) / P(|Z_1| > q) of normal
statistics Z. It lies between 1 and their number, so tiny p-values keep their relative accuracy.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import special
lazy from scipy.interpolate import CubicSpline
lazy from scipy.stats import qmc

from formulareg.inference.hypothesis.multiple_comparisons import (
    build_sd_quadrature,
    invert_survival_function,
)
from formulareg.inference.hypothesis.wald import compute_two_sided_pvalues
from formulareg.type_aliases import FloatArray

# The values of q at which m(q) is tabulated. The normal tail underflows soon after the last.
_THRESHOLDS = np.r_[np.arange(0, 6, 0.05), np.arange(6, 10, 0.25), np.arange(10, 37.0)]
_NORMAL_TAILS = special.ndtr(-_THRESHOLDS)
_CORRELATION_ATOL = 1e-9  # correlations that differ by less are equal
_MAX_LOADING = 0.9995  # bounds the number of quadrature nodes
_SAMPLING_BUDGET = 2**27  # the number of points times the squared number of statistics
_MIN_POINTS, _MAX_POINTS = 2**8, 2**16


def adjust_dunnett(
    t: FloatArray, covariances: Iterable[FloatArray], df: FloatArray | float, alpha: float
) -> tuple[FloatArray, FloatArray]:
    """Return two-sided adjusted p-values and critical values, both with the shape of `t`.

    `t` has shape (n_families, n_contrasts), and `covariances` has the covariance matrix of each
    family's contrasts. A NaN statistic is not part of its family. `df` broadcasts against `t`.
    """
    pvalues = compute_two_sided_pvalues(t, df)
    critical_values = np.full(t.shape, -special.stdtrit(df, alpha / 2))
    distribution = None
    for index, (covariance, dfs) in enumerate(
        zip(covariances, np.broadcast_to(df, t.shape), strict=True)
    ):
        is_tested = ~np.isnan(t[index]) & (np.diag(covariance) > 0)
        if is_tested.sum() < 2:
            continue
        covariance = covariance[np.ix_(is_tested, is_tested)]
        standard_errors = np.sqrt(np.diag(covariance))
        correlation = covariance / standard_errors / standard_errors[:, None]
        if distribution is None or not distribution.has_correlation(correlation):
            distribution = MaxAbsoluteT.from_correlation(correlation)
        for contrast_df in np.unique(dfs[is_tested]).tolist():
            mask = is_tested & (dfs == contrast_df)
            survival_function = partial(distribution.compute_sf, df=contrast_df)
            pvalues[index, mask] = survival_function(np.abs(t[index, mask]))
            critical_values[index, mask] = invert_survival_function(survival_function, alpha)
    return pvalues, critical_values


@dataclass(frozen=True, eq=False)
class MaxAbsoluteT:
    """The distribution of max |T_i|, for a multivariate t vector T with a given `correlation`.

    `log_multiplier` interpolates log m(q).
    """

    correlation: FloatArray
    log_multiplier: CubicSpline

    @classmethod
    def from_correlation(cls, correlation: FloatArray) -> MaxAbsoluteT:
        """Tabulate the distribution for `correlation`, of shape (k, k), which may be singular."""
        is_duplicate = np.triu(np.abs(correlation) > 1 - _CORRELATION_ATOL, 1).any(axis=0)
        # A canonical order makes the sampling error independent of the order of the levels.
        order = np.argsort((correlation**2).sum(axis=1).round(6), kind="stable")
        order = order[~is_duplicate[order]]
        distinct_correlation = correlation[np.ix_(order, order)]
        loadings = _fit_loadings(distinct_correlation)
        multipliers = _integrate_one_factor(loadings)
        approximation = np.outer(loadings, loadings) + np.diag(1 - loadings**2)
        if np.abs(distinct_correlation - approximation).max() > _CORRELATION_ATOL:
            # Both estimates use the same points, so most of their sampling error cancels.
            normals = _draw_normals(len(order))
            multipliers *= _sample_multipliers(distinct_correlation, normals)
            multipliers /= _sample_multipliers(approximation, normals)
        return cls(correlation, CubicSpline(_THRESHOLDS, np.log(multipliers.clip(1, len(order)))))

    def has_correlation(self, correlation: FloatArray) -> bool:
        """Return whether `correlation` is that of this distribution, up to rounding."""
        return correlation.shape == self.correlation.shape and np.allclose(
            correlation, self.correlation, rtol=0, atol=_CORRELATION_ATOL
        )

    def compute_sf(self, t: FloatArray, df: float) -> FloatArray:
        """Return P(max |T_i| > `t`) elementwise, for `t` >= 0 and `df` degrees of freedom.

        This is P(|T_1| > t) times the mean of m(t * s), over the distribution of the standard
        deviation estimate s given that |T_1| > t. Up to a slowly varying factor, that is the
        distribution of s / sqrt(1 + t**2 / df), so one quadrature rule serves every t.
        """
        sds, sd_weights = build_sd_quadrature(df)
        finite_t = np.minimum(t, 1e100)
        thresholds = np.multiply.outer(finite_t / np.sqrt(1 + finite_t**2 / df), sds)
        weights = sd_weights * special.erfcx(thresholds / np.sqrt(2))
        multipliers = np.exp(self.log_multiplier(np.minimum(thresholds, _THRESHOLDS[-1])))
        mean_multipliers = np.average(multipliers, axis=-1, weights=weights)
        return np.asarray(np.minimum(compute_two_sided_pvalues(t, df) * mean_multipliers, 1))


def _fit_loadings(correlation: FloatArray) -> FloatArray:
    """Return loadings l, of shape (k,), with l_i * l_j close to the off-diagonal correlations.

    They solve r_ij * r_ik = l_i**2 * r_jk by least squares, which is exact for one factor.
    """
    off_diagonal = correlation - np.diag(np.diag(correlation))
    row_sums = (off_diagonal**2).sum(axis=1)
    numerators = np.vecdot(off_diagonal @ off_diagonal, off_diagonal)
    denominators = row_sums.sum() - 2 * row_sums
    # With only two correlated statistics, any loadings with the right product will do.
    squares = np.divide(
        numerators, denominators, out=np.sqrt(row_sums), where=denominators > 1e-12 * row_sums.sum()
    )
    signs = np.where(correlation[np.argmax(row_sums)] < 0, -1, 1)
    return np.asarray(signs * np.sqrt(squares.clip(0, _MAX_LOADING**2)))


def _integrate_one_factor(loadings: FloatArray) -> FloatArray:
    """Return m at `_THRESHOLDS`, for Z_i = l_i * U + sqrt(1 - l_i**2) * E_i.

    The statistics are independent given the factor U, which the trapezoidal rule integrates out.
    """
    loadings, counts = np.unique(np.abs(loadings).round(13), return_counts=True)
    sds = np.sqrt(1 - loadings**2)
    step = sds.min() / 4
    probabilities = []
    for threshold in _THRESHOLDS:
        # The integrand is even, and negligible except near U = l_i * threshold.
        start = max(loadings[0] * threshold - 8, 0)
        factor = np.arange(start + step / 2, loadings[-1] * threshold + 8, step)
        means = np.outer(factor, loadings)
        tails = special.ndtr((means - threshold) / sds) + special.ndtr((-means - threshold) / sds)
        log_none_exceed = np.log1p(-np.minimum(tails, 1 - 1e-16)) @ counts
        probabilities.append(-np.expm1(log_none_exceed) @ np.exp(-(factor**2) / 2))
    return np.asarray(np.array(probabilities) * step / np.sqrt(2 * np.pi) / _NORMAL_TAILS)


def _draw_normals(dimension: int) -> FloatArray:
    """Return seeded Sobol' points as standard normal vectors, of shape (dimension, n_points)."""
    point_count = np.clip(_SAMPLING_BUDGET / dimension**2, _MIN_POINTS, _MAX_POINTS)
    uniforms = qmc.Sobol(dimension, rng=0).random_base2(int(np.log2(point_count)))
    return np.asarray(special.ndtri(uniforms.T.clip(1e-12)))


def _sample_multipliers(correlation: FloatArray, normals: FloatArray) -> FloatArray:
    """Estimate m at `_THRESHOLDS` from `normals`, of shape (k, n_points).

    The residuals W_j = Z_j - r_ij * Z_i are independent of Z_i, and a positive Z_i is the largest
    in absolute value when it exceeds b_i = max_j (|W_j| + r_ij * W_j) / (1 - r_ij**2). Hence
    P(max |Z_i| > q) = 2 * sum_i E[P(Z_i > max(q, b_i))], and one sample of b serves every q.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(correlation)
    z = (eigenvectors * np.sqrt(eigenvalues.clip(0))) @ eigenvectors.T @ normals
    bounds = np.empty_like(z)
    for index, row in enumerate(correlation[:, :, None]):
        variances = 1 - row**2
        variances[index] = np.inf
        residuals = z - row * z[index]
        bounds[index] = ((np.abs(residuals) + row * residuals) / variances).max(axis=0)
    bins = np.searchsorted(_THRESHOLDS, bounds.ravel())
    bin_count = len(_THRESHOLDS) + 1
    counts_below = np.bincount(bins, minlength=bin_count).cumsum()[:-1]
    tails_above = np.bincount(bins, special.ndtr(-bounds.ravel()), bin_count)[:0:-1].cumsum()[::-1]
    multipliers = (counts_below + tails_above / _NORMAL_TAILS) / z.shape[1]
    # m(0) is 1. Remove its sampling error in proportion to the probability, sparing the tail.
    probabilities = 2 * _NORMAL_TAILS * multipliers / multipliers[0]
    return np.asarray(multipliers / multipliers[0] ** probabilities)
