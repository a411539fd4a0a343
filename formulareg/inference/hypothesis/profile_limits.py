"""The limits of a profile-likelihood interval, for any model that can be fitted with a constraint."""

import math
from collections.abc import Callable
from functools import cache

lazy from scipy import optimize

from formulareg.errors import ConvergenceError

_MAX_BRACKET_STEPS = 40
_MAX_FAILURES = 6
_LIMIT_RTOL = 1e-6  # relative to the distance from the estimate
_FLAT_ATOL = 1e-7  # a change in the scaled deviance that counts as none


def find_profile_limits(
    compute_deviance: Callable[[float], float],
    min_deviance: float,
    max_increase: float,
    estimate: float,
    scale: float,
) -> tuple[float, float]:
    """Return the limits of the set where `compute_deviance(value) <= min_deviance + max_increase`.

    Parameters
    ----------
    compute_deviance : callable
        The minimum deviance (or -2 * log-likelihood) over the other parameters, with one coefficient
        fixed at the argument. It may raise `ConvergenceError` at an extreme value.
    min_deviance : float
        The unconstrained minimum or infimum.
    max_increase : float
        The chi-squared quantile times the dispersion.
    estimate : float
        The estimate of the coefficient, or NaN if separation makes it infinite.
    scale : float
        Its standard error or, if it has none, a change that moves the linear predictor by about 1.

    Returns
    -------
    tuple of float
        A limit is infinite if the deviance never rises enough, and NaN if the fits near it fail.
    """

    @cache
    def compute_ratio(value: float) -> float:
        """Return the root of the increase over `max_increase`, which is nearly linear in `value`."""
        try:
            return math.sqrt(max(compute_deviance(value) - min_deviance, 0) / max_increase)
        except ConvergenceError:
            return math.nan

    if math.isfinite(estimate):
        lower, upper = (
            _find_limit(
                lambda value: 0.0 if value == estimate else compute_ratio(value), estimate, step
            )
            for step in (-2 * scale, 2 * scale)
        )
        return lower, upper
    return _find_separated_limits(compute_ratio, scale)


def _find_limit(compute_ratio: Callable[[float], float], start: float, step: float) -> float:
    """Return the first value beyond `start`, in the direction of `step`, whose ratio is 1."""
    inner, failure_count = start, 0
    for _ in range(_MAX_BRACKET_STEPS):
        inner_ratio, ratio = compute_ratio(inner), compute_ratio(outer := inner + step)
        if not math.isfinite(ratio):
            step, failure_count = step / 4, failure_count + 1
            if failure_count > _MAX_FAILURES:
                break
        elif ratio >= 1:
            tolerance = _LIMIT_RTOL * abs(outer - start)
            try:
                return float(
                    optimize.brentq(lambda x: compute_ratio(x) - 1, inner, outer, xtol=tolerance)
                )
            except ValueError:  # a fit inside the bracket failed
                return math.nan
        elif not failure_count and inner_ratio**2 > _FLAT_ATOL > abs(ratio**2 - inner_ratio**2):
            return math.copysign(math.inf, step)
        else:
            # Extrapolate linearly to just past the limit, but at most double the step.
            growth = 1.2 * (1 - ratio) / (ratio - inner_ratio) if ratio > inner_ratio else 2
            inner, step = outer, step * min(max(growth, 0.05), 2)
    return math.nan


def _find_separated_limits(
    compute_ratio: Callable[[float], float], scale: float
) -> tuple[float, float]:
    """Return the limits of a coefficient without a finite estimate, whose profile is monotone."""
    for radius in (scale, 8 * scale, 64 * scale):
        difference = compute_ratio(radius) ** 2 - compute_ratio(-radius) ** 2
        if abs(difference) > _FLAT_ATOL:
            break
    else:
        is_flat = compute_ratio(scale) < 1
        return (-math.inf, math.inf) if is_flat else (math.nan, math.nan)
    ascent, limit = math.copysign(scale, difference), math.nan
    for exponent in range(_MAX_BRACKET_STEPS):
        if compute_ratio(start := -ascent * 2**exponent) < 1:
            limit = _find_limit(compute_ratio, start, -start)
            break
    return (-math.inf, limit) if difference > 0 else (limit, math.inf)
