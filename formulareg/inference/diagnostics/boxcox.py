"""The Box-Cox power transformation of the response, estimated by profile likelihood."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
from scipy import special
lazy from scipy.interpolate import CubicSpline

from formulareg.design.blocks import Block
from formulareg.errors import DataError, NotAvailableError
from formulareg.estimation.covariance.linearized_solution import LinearizedSolution
from formulareg.messages import format_count
from formulareg.model.fit import Fit
from formulareg.model.grouped_fit import GroupedFit
from formulareg.solvers.settings import check_number
from formulareg.type_aliases import FloatArray

_SUBJECT = "The Box-Cox transformation"
_GRID_SIZE = 41
_MAX_PASSES = 16
_MAX_EXPONENT = 100.0  # the limit of |lambda * log(y)|, so that sums of squares do not overflow
# Added to 1 - R², so that rounding error does not dominate the likelihood of an exact fit.
_SSR_RTOL = 1e-13


@dataclass(frozen=True)
class BoxCoxProfile:
    """The profile log-likelihood of the Box-Cox parameter lambda, near its maximum.

    Attributes
    ----------
    log_likelihood : CubicSpline
        The profile. Its knots `x` span the interval, unless that is unbounded.
    estimate : float
        The maximum likelihood estimate of lambda.
    cutoff : float
        The log-likelihood at the limits of the interval.
    lower, upper : float
        The likelihood-ratio confidence limits; infinite if the profile stays above `cutoff`.
    """

    log_likelihood: CubicSpline
    estimate: float
    cutoff: float
    lower: float
    upper: float

    @classmethod
    def from_grid(
        cls, lambdas: FloatArray, log_likelihoods: FloatArray, max_decrease: float
    ) -> BoxCoxProfile:
        """Interpolate the grid, and find where it is within `max_decrease` of its maximum."""
        spline = CubicSpline(lambdas, log_likelihoods)
        candidates = np.r_[lambdas, spline.derivative().roots(extrapolate=False)]
        estimate = float(candidates[np.nanargmax(spline(candidates))])
        cutoff = float(spline(estimate)) - max_decrease
        crossings = spline.solve(cutoff, extrapolate=False)
        lower = crossings.min(initial=estimate) if log_likelihoods[0] < cutoff else -np.inf
        upper = crossings.max(initial=estimate) if log_likelihoods[-1] < cutoff else np.inf
        return cls(spline, estimate, cutoff, float(lower), float(upper))


def estimate_boxcox(fit: Fit, alpha: float = 0.05) -> pd.Series[float]:
    """Return the estimate `lambda` and its confidence limits `lower` and `upper`.

    See `compute_boxcox_profile`.
    """
    profile = compute_boxcox_profile(fit, alpha)
    return pd.Series({"lambda": profile.estimate, "lower": profile.lower, "upper": profile.upper})


def compute_boxcox_profile(fit: Fit, alpha: float = 0.05) -> BoxCoxProfile:
    """Profile the likelihood of `(y**lambda - 1) / lambda = X b + error` (Box and Cox, 1964).

    The errors are independent and normal, and the interval has level `1 - alpha`. Each pass over
    the rows evaluates a grid of lambdas, which is widened or narrowed until it fits the interval.

    Raises
    ------
    NotAvailableError
        Unless `fit` is unpenalized least squares without an offset, and the profile has a maximum.
    DataError
        If a value of the response is not positive.
    """
    check_number("alpha", alpha, 0, 1)
    likelihood = _ProfileLikelihood.from_fit(fit)
    max_decrease = float(special.chdtri(1, alpha)) / 2
    limit = likelihood.max_lambda
    bounds = np.array([-1, 1]) * min(3 / likelihood.max_log_ratio, limit)
    for _ in range(_MAX_PASSES):
        lambdas = np.linspace(bounds[0], bounds[1], _GRID_SIZE)
        log_likelihoods = likelihood.evaluate_grid(lambdas)
        first, last = np.flatnonzero(log_likelihoods >= log_likelihoods.max() - max_decrease)[
            [0, -1]
        ]
        is_open = np.array([first == 0, last == _GRID_SIZE - 1]) & (np.abs(bounds) < limit)
        if is_open.any():
            bounds = np.clip(bounds + np.ptp(bounds) * is_open * [-1, 1], -limit, limit)
        elif last - first < _GRID_SIZE // 3:
            bounds = lambdas[np.clip([first - 2, last + 2], 0, _GRID_SIZE - 1)]
        else:
            break
    profile = BoxCoxProfile.from_grid(lambdas, log_likelihoods, max_decrease)
    if abs(profile.estimate) >= limit or np.ptp(log_likelihoods) < 1e-6:
        raise NotAvailableError(
            f"The Box-Cox likelihood of {fit.response_label} has no maximum, so lambda is not "
            "estimable. The response may have too few distinct values."
        )
    return profile


@dataclass(frozen=True)
class _ProfileLikelihood:
    """The log-likelihood of `fit` as a function of lambda, maximized over the other parameters.

    The response is divided by its geometric mean, which makes the Jacobian constant.
    `max_log_ratio` is the largest absolute logarithm of that quotient.
    """

    fit: Fit
    geometric_mean: float
    max_log_ratio: float
    log_weight_sum: float

    @classmethod
    def from_fit(cls, fit: Fit) -> _ProfileLikelihood:
        """Check that the transformation is defined for `fit`, and summarize its response."""
        if isinstance(fit, GroupedFit):
            raise NotAvailableError(
                f"{_SUBJECT} needs a single model, but this fit has by=. Select one group."
            )
        if not fit.family.is_gaussian_identity:
            raise NotAvailableError(
                f"{_SUBJECT} needs a linear model with normal errors, but this fit has "
                f"family={fit.family.name!r} and link={fit.family.link!r}."
            )
        if not fit.statistics.has_submodels:
            raise NotAvailableError(
                f"{_SUBJECT} needs an unpenalized least-squares fit, but this fit has "
                f"solver={fit.method!r}. Fit the model with ols."
            )
        design = fit.require_training_data(_SUBJECT).design
        if design.sample_block().offset is not None:
            raise NotAvailableError(
                f"{_SUBJECT} is not defined with an offset, which is on the scale of the "
                "untransformed response. Remove offset() from the formula."
            )
        if (df_resid := fit.linearized_solution.df_resid) < 2:
            raise NotAvailableError(
                f"{_SUBJECT} needs at least 2 residual degrees of freedom, but this fit has "
                f"{df_resid}."
            )
        nonpositive_count, log_sum, log_weight_sum, extremes = design.reduce_without_columns(
            _summarize_response
        )
        if nonpositive_count:
            raise DataError(
                f"{_SUBJECT} needs a positive response, but {fit.response_label} is zero or "
                f"negative in {format_count(nonpositive_count, 'row')} (minimum "
                f"{min(extremes):g}). Add a constant to the response."
            )
        if min(extremes) == max(extremes):
            raise DataError(f"{_SUBJECT} is not defined, because {fit.response_label} is constant.")
        log_mean = log_sum / design.nobs
        return cls(fit, np.exp(log_mean), np.abs(np.log(extremes) - log_mean).max(), log_weight_sum)

    @property
    def _origin(self) -> float:
        """The scaled response that is transformed to 0. It matters only without a constant."""
        return 1.0 if self.fit.statistics.spans_constant else 1 / self.geometric_mean

    @property
    def max_lambda(self) -> float:
        """The largest absolute lambda that `evaluate_grid` accepts."""
        return _MAX_EXPONENT / max(self.max_log_ratio, abs(float(np.log(self._origin))))

    def evaluate_grid(self, lambdas: FloatArray) -> FloatArray:
        """Return the log-likelihood at each of `lambdas`, in one pass over the rows."""
        solution = self.fit.linearized_solution
        transform = partial(_build_block, solution, self.geometric_mean, self._origin, lambdas)
        problem = solution.linearize_problem(self.fit.build_problem(_SUBJECT))
        moments = problem.with_transform(transform, is_dense=True).moments()
        gram = moments.cross if solution.is_centered else moments.total_cross(False)
        rank = solution.inverse_cholesky.shape[1]
        products, total_ss = gram[:rank, rank:], gram.diagonal()[rank:]
        explained_ss = (products * np.linalg.solve(gram[:rank, :rank], products)).sum(axis=0)
        ssr = np.maximum(total_ss - explained_ss, 0) + _SSR_RTOL * total_ss + np.finfo(float).tiny
        log_variances = np.log(ssr / problem.nobs) + 2 * np.log(self.geometric_mean)
        return np.asarray(
            (self.log_weight_sum - problem.nobs * (np.log(2 * np.pi) + 1 + log_variances)) / 2
        )


def _summarize_response(block: Block) -> tuple[int, float, float, list[float]]:
    """Return the count of y <= 0, the sums of log(y) and log(weight), and the extremes of y."""
    weights = block.observation_weights
    return (
        int(block.sum_observations(block.y <= 0)),
        float(block.sum_observations(np.log(block.y))),
        0.0 if weights is None else float(block.sum_observations(np.log(weights))),
        [float(block.y.min()), float(block.y.max())],
    )


def _build_block(
    solution: LinearizedSolution,
    geometric_mean: float,
    origin: float,
    lambdas: FloatArray,
    block: Block,
) -> Block:
    """Return a block of the whitened columns, followed by a transformed response per lambda."""
    whitened = solution.inverse_cholesky.T @ solution.center_block(block)[0]
    responses = special.boxcox(block.y / geometric_mean, lambdas[:, None])
    responses -= special.boxcox(origin, lambdas[:, None])
    return replace(
        block,
        values=np.vstack([whitened, responses]),
        absorbed_codes=solution.get_group_codes(block),
    )
