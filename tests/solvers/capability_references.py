"""Estimates of `y ~ x + g` that use no code of formulareg, for the solvers with standard errors."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import statsmodels.api as sm
from scipy import linalg, optimize, stats
from sklearn.linear_model import QuantileRegressor


class Estimates(NamedTuple):
    """Coefficients, their covariance, and the degrees of freedom of their t distribution."""

    params: np.ndarray
    covariance: np.ndarray
    df: float


def build_design(data):
    """Return the intercept, `x` and the indicator of `g`, of shape (n_rows, 3)."""
    return np.c_[np.ones(len(data)), data.x, data.g == "g001"]


def build_firm_indicators(data):
    return pd.get_dummies(data.firm).to_numpy(float)


def fit_statsmodels(solver, data, columns=(0, 1, 2), **options):
    """Return the statsmodels fit of `solver` to `columns` of the design."""
    y, design = data.y.to_numpy(), build_design(data)[:, columns]
    if solver == "glm":
        return sm.GLM(y, design, sm.families.Poisson()).fit(tol=1e-12, **options)
    if solver == "mixed":
        return sm.MixedLM(y, design, data.firm).fit(gtol=1e-8)
    return sm.OLS(y, design).fit(**options)


def compute_estimates(solver, data):
    estimators = {"mixed": estimate_mixed, "huber": estimate_huber, "lad": estimate_median}
    if solver in estimators:
        return estimators[solver](data)
    fit = fit_statsmodels(solver, data)
    return Estimates(fit.params, fit.cov_params(), np.inf if solver == "glm" else fit.df_resid)


def estimate_mixed(data):
    """Solve Henderson's equations at the REML variances. The firms' effects follow the slopes.

    The degrees of freedom are NaN, because Satterthwaite's differ between estimates.
    """
    fit = fit_statsmodels("mixed", data)
    design = np.c_[build_design(data), build_firm_indicators(data)]
    penalties = np.where(np.arange(design.shape[1]) < 3, 0, fit.scale / fit.cov_re[0, 0])
    inverse = linalg.inv(design.T @ design + np.diag(penalties))
    return Estimates(inverse @ design.T @ data.y, fit.scale * inverse, np.nan)


def estimate_huber(data):
    """Return the M-estimates, with Huber's small-sample correction of their covariance."""
    design, df = build_design(data), len(data) - 3
    fit = sm.RLM(data.y.to_numpy(), design).fit(conv="coefs", tol=1e-12)
    scores = np.clip(fit.resid, -1.345 * fit.scale, 1.345 * fit.scale)
    is_inner = scores == fit.resid
    correction = 1 + 3 * is_inner.var(ddof=1) / (len(data) * is_inner.mean() ** 2)
    variance = scores @ scores / df * (correction / is_inner.mean()) ** 2
    return Estimates(fit.params, variance * linalg.inv(design.T @ design), df)


def estimate_median(data):
    """Return the median regression, with the Hendricks-Koenker sandwich covariance."""
    design = build_design(data)
    hall_sheather_ratio = 1.5 * (stats.norm.ppf(0.975) * stats.norm.pdf(0)) ** 2
    bandwidth = np.cbrt(hall_sheather_ratio / len(data))
    lower, median, upper = (
        QuantileRegressor(quantile=0.5 + shift, alpha=0, fit_intercept=False)
        .fit(design, data.y)
        .coef_
        for shift in (-bandwidth, 0, bandwidth)
    )
    densities = 2 * bandwidth / (design @ (upper - lower))
    bread = linalg.inv(design.T * densities @ design)
    return Estimates(median, bread @ design.T @ design @ bread / 4, len(data) - 3)


def compute_laplace_means(data):
    """Return the conditional means of the Poisson model with an intercept for each firm."""
    design, firms, y = build_design(data), build_firm_indicators(data), data.y.to_numpy()

    def compute_means_and_loss(parameters):
        variance, modes = np.exp(parameters[-1]), np.zeros(firms.shape[1])
        for _ in range(30):  # Newton's method
            means = np.exp(design @ parameters[:-1] + firms @ modes)
            information = means @ firms + 1 / variance
            modes += ((y - means) @ firms - modes / variance) / information
        penalty = modes @ modes / variance + np.log(variance * information).sum()
        return means, penalty / 2 - stats.poisson.logpmf(y, means).sum()

    start = [*fit_statsmodels("glm", data).params, -3]
    optimum = optimize.minimize(lambda x: compute_means_and_loss(x)[1], start, jac="3-point")
    return compute_means_and_loss(optimum.x)[0]


def build_local_smoother(data, bandwidth):
    """Return the matrix that maps `y` to its local linear fit, with a Gaussian kernel in `x`."""
    design = build_design(data)
    root_weights = np.sqrt(stats.norm.pdf(design[:, 1], design[:, [1]], bandwidth))
    return np.array(
        [
            row @ linalg.pinv(weights[:, None] * design) * weights
            for row, weights in zip(design, root_weights, strict=True)
        ]
    )
