"""The variances of a mixed model: their table with intervals, the ICC and Nakagawa's R²."""

from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from formulareg.advice import format_call_advice
from formulareg.estimation.mixed.solution import MixedSolution
from formulareg.model.fit import Fit
from formulareg.solvers.settings import check_number
from formulareg.type_aliases import FloatArray

_LATENT_VARIANCES = {"logit": np.pi**2 / 3, "probit": 1.0, "cloglog": np.pi**2 / 6}


class VarianceComponent(NamedTuple):
    """A standard deviation or a correlation.

    Attributes
    ----------
    group, effect : str
        The labels of the grouping factor, and of the effect or the two effects.
    factor_index : int or None
        None for the residual.
    rows : tuple of int
        The effect, or the two effects, in the factor's covariance matrix.
    """

    group: str
    effect: str
    statistic: str
    estimate: float
    factor_index: int | None
    rows: tuple[int, ...]

    @property
    def label(self) -> str:
        """A label such as "sd(x | g)", "cor(Intercept, x | g)" or "sd(Residual)"."""
        function_name = "sd" if self.statistic == "sd" else "cor"
        return f"{function_name}({' | '.join(filter(None, [self.effect, self.group]))})"


def get_mixed_solution(fit: Fit) -> MixedSolution:
    """Return `fit.solution`, which must be a `MixedSolution`."""
    assert isinstance(fit.solution, MixedSolution)
    return fit.solution


def iter_variance_components(fit: Fit) -> Iterator[VarianceComponent]:
    """Yield each factor's standard deviations, then its correlations, and last the residual's."""
    solution = get_mixed_solution(fit)
    for index, (factor, covariance) in enumerate(
        zip(fit.model_spec.random_factors, solution.random_covariances, strict=True)
    ):
        labels, deviations = factor.effect_labels, np.sqrt(covariance.diagonal()).tolist()
        for row, (label, deviation) in enumerate(zip(labels, deviations, strict=True)):
            yield VarianceComponent(factor.label, label, "sd", deviation, index, (row,))
        for block in factor.blocks:
            for pair in combinations(range(block.start, block.stop), 2):
                correlation = covariance[pair] / (
                    deviations[pair[0]] * deviations[pair[1]] or np.nan
                )
                label = ", ".join(labels[row] for row in pair)
                yield VarianceComponent(
                    factor.label, label, "correlation", float(correlation.clip(-1, 1)), index, pair
                )
    if fit.family.is_gaussian_identity:
        yield VarianceComponent("Residual", "", "sd", solution.error_variance**0.5, None, ())


def build_variance_table(fit: Fit, alpha: float) -> pd.DataFrame:
    """Return the "statistic", "estimate", "lower" and "upper" of each variance component.

    The intervals are Wald intervals for the logarithm of a standard deviation and the inverse
    hyperbolic tangent of a correlation, as in R's nlme. An estimate on the boundary has none.
    """
    check_number("alpha", alpha, 0, 1)
    solution, components = get_mixed_solution(fit), list(iter_variance_components(fit))
    with np.errstate(all="ignore"):
        half_widths = np.array([-1, 1]) * -special.ndtri(alpha / 2)
        bounds = [_compute_interval(solution, component, half_widths) for component in components]
    index = pd.MultiIndex.from_tuples(
        [component[:2] for component in components], names=["group", "effect"]
    )
    table = pd.DataFrame(
        [component[2:4] for component in components], index, ["statistic", "estimate"]
    )
    table[["lower", "upper"]] = np.array(bounds)
    if table["upper"].isna().any():
        table.attrs["notes"] = [
            "An estimate on the boundary has no Wald interval. "
            f"{format_call_advice('bootstrap')} gives one."
        ]
    return table


def _compute_interval(
    solution: MixedSolution, component: VarianceComponent, half_widths: FloatArray
) -> FloatArray:
    uncertainty, estimate = solution.uncertainty, component.estimate
    if (index := component.factor_index) is None:
        derivatives = uncertainty.log_error_variance / 2
        return np.asarray(estimate * np.exp(half_widths * np.linalg.norm(derivatives)))
    if not (estimate if component.statistic == "sd" else abs(estimate) < 1 - 1e-9):
        return np.array([np.nan, np.nan])
    transform, covariance = (
        solution.basis.random_transforms[index],
        solution.random_covariances[index],
    )
    derivatives = transform @ uncertainty.random[index] @ transform.T
    log_derivatives = (
        sum(derivatives[:, row, row] / covariance[row, row] for row in component.rows) / 2
    )
    if component.statistic == "sd":
        return np.asarray(estimate * np.exp(half_widths * np.linalg.norm(log_derivatives)))
    scale = np.sqrt(np.prod([covariance[row, row] for row in component.rows]))
    row, column = component.rows
    derivatives = derivatives[:, row, column] / scale - estimate * log_derivatives
    standard_error = np.linalg.norm(derivatives) / (1 - estimate**2)
    return np.asarray(np.tanh(np.arctanh(estimate) + half_widths * standard_error))


def _compute_residual_variance(fit: Fit, solution: MixedSolution) -> float:
    """Return the variance of one observation, or of one binomial trial, on the link scale.

    A binomial has that of its latent variable. Other families have the lognormal approximation
    under a log link, or else the delta method, at the mean response (Nakagawa et al., 2017).
    """
    family = solution.family
    if family.has_trials:
        return _LATENT_VARIANCES[family.link]
    variance = solution.scale.variance
    if family.weights_are_precisions:
        variance /= solution.mean_weight
    if family.is_gaussian_identity:
        return variance
    mean = fit.statistics.response_moments.means[-1:]
    variance /= family.compute_irls_terms(mean, family.link_functions.link(mean)).information.item()
    return float(np.log1p(variance) if family.link_functions.is_log else variance)


class VariancePartition(NamedTuple):
    """The variance of the linear predictor of one observation, by source.

    The random part is averaged over the rows (Johnson, 2014).
    """

    fixed: float
    random: float
    residual: float

    @classmethod
    def from_fit(cls, fit: Fit, solution: MixedSolution | None = None) -> VariancePartition:
        """Compute the parts of `fit`, or of another `solution` for its rows, with the prior weights.

        The fixed part is NaN under separation, where the linear predictor is infinite.
        """
        solution = solution or get_mixed_solution(fit)
        moments, count = solution.basis.least_squares.moments, solution.observation_count
        slopes = np.nan_to_num(solution.slopes)
        size = count if fit.family.weights_are_precisions else max(count, moments.total_weight)
        fixed = slopes @ moments.cross[:-1, :-1] @ slopes / moments.total_weight * size / (size - 1)
        mean_weight = solution.mean_weight
        if solution.separation is not None:  # the internal columns are scaled over all rows
            mean_weight = fit.statistics.likelihoods.total_weight / fit.nobs
        # The internal columns of a block are orthogonal, so their covariances do not contribute.
        random = sum(np.square(loading).sum() for loading in solution.loadings) / mean_weight
        return cls(
            float(fixed) if solution.separation is None else np.nan,
            float(solution.error_variance * random),
            _compute_residual_variance(fit, solution),
        )

    @property
    def icc(self) -> float:
        """The adjusted intraclass correlation: the random effects' share of what is not fixed."""
        return self.random / (self.random + self.residual)

    @property
    def rsquared_marginal(self) -> float:
        """The share of the fixed effects (Nakagawa and Schielzeth, 2013)."""
        return self.fixed / sum(self)

    @property
    def rsquared_conditional(self) -> float:
        """The share of the fixed and random effects together."""
        return (self.fixed + self.random) / sum(self)
