"""Assumption checks for count and binomial responses."""

from abc import abstractmethod
from functools import cached_property, partial
from typing import override

import numpy as np
from scipy import special

from formulareg.data.columns import Batch
from formulareg.design.blocks import Block
from formulareg.estimation.solution import Solution
from formulareg.inference.diagnostics.checker import AssumptionChecker
from formulareg.inference.diagnostics.checks import (
    NOT_SIGNIFICANT_REASON,
    SIGNIFICANCE_LEVEL,
    Check,
)
from formulareg.inference.diagnostics.linear_checks import LinearChecker
from formulareg.model.row_mapping import reduce_training_rows
from formulareg.type_aliases import FloatArray

DISPERSION_THRESHOLD = 1.2
EXCESS_ZEROS_THRESHOLD = 0.02  # as a proportion of the observations
_NODE_COUNT = 9
# Upper bounds on the minimum and the mean of an integer response. Within the first pair it is
# treated as a count; within the second, only if it is also heteroscedastic.
_SMALL_COUNT_MINIMUM_LIMIT = 2
_SMALL_COUNT_MEAN_LIMIT = 30
_COUNT_MINIMUM_LIMIT = 20
_COUNT_MEAN_LIMIT = 300


class CountChecker(AssumptionChecker):
    """The checks of a count or binomial response's distribution."""

    # Lower than for least squares, as most of a count's Pearson statistic is irreducible noise.
    explained_fraction_threshold = 0.003

    @abstractmethod
    def sum_block_statistics(self, block: Block, batch: Batch) -> FloatArray:
        """Return `sum_count_statistics` of `block`."""

    @property
    @abstractmethod
    def dispersion_estimate(self) -> tuple[float, float]:
        """Pearson's statistic over its df, and the correction of the score test for the df."""

    @cached_property
    def count_statistics(self) -> FloatArray:
        """The sums of `sum_block_statistics` over the training rows."""
        return np.asarray(reduce_training_rows(self.fit, "diagnose()", self.sum_block_statistics))

    def check_overdispersion(self) -> Check:
        """Check for overdispersion with a score test.

        Rows with a small variance, whose squared residuals are unstable, are downweighted. A
        negative binomial fit, a binary response and a robust covariance always pass.
        """
        excess, expected, variance, fractional_count = self.count_statistics[:4]
        dispersion, df_correction = self.dispersion_estimate
        make_check = partial(Check, "overdispersion", "Pearson / df", dispersion)
        if self.fit.family.auxiliary_parameters:
            return make_check(None, "theta accounts for it")
        if self.fit.family.has_trials and not fractional_count:
            return make_check(None, "binary response")
        # Satterthwaite's approximation: match a scaled chi-squared to the mean and variance.
        df = 2 * expected**2 / variance
        variance_ratio = max(1 + excess / expected, 0) * df_correction
        if (pvalue := float(special.chdtrc(df, df * variance_ratio))) >= SIGNIFICANCE_LEVEL:
            return make_check(pvalue, NOT_SIGNIFICANT_REASON)
        if dispersion < DISPERSION_THRESHOLD:
            return make_check(pvalue, f"below {DISPERSION_THRESHOLD:g}")
        if self.fit.robust_cov_type:
            return make_check(pvalue, f"{self.fit.robust_cov_type} errors in use")
        finding = (
            f"The response is overdispersed: its variance is {dispersion:.3g} times that of the "
            f"{self.fit.family.name} distribution, so the standard errors are too small."
        )
        return make_check(pvalue, f"above {DISPERSION_THRESHOLD:g}", dispersion - 1, finding)

    def check_excess_zeros(self) -> Check:
        """Check whether the response has more zeros than the fitted distribution predicts.

        The one-sided p-value is a normal approximation with a continuity correction.
        """
        observed, expected, variance = self.count_statistics[4:7]
        pvalue = float(special.ndtr((expected + 0.5 - observed) / np.sqrt(variance + 0.25)))
        make_check = partial(Check, "excess zeros", "zeros", float(observed), pvalue)
        if pvalue >= SIGNIFICANCE_LEVEL:
            return make_check(NOT_SIGNIFICANT_REASON)
        if (excess_fraction := (observed - expected) / self.fit.nobs) < EXCESS_ZEROS_THRESHOLD:
            return make_check(f"only {excess_fraction:.1%} of the rows")
        finding = (
            f"The response has excess zeros: {observed:,.0f}, where the model expects "
            f"{expected:,.1f}."
        )
        return make_check(f"{expected:,.1f} expected", excess_fraction, finding)

    def check_zero_deficit(self) -> Check:
        """Check for fewer zeros than predicted, by the rule of `check_excess_zeros`."""
        observed, expected, variance = self.count_statistics[4:7]
        pvalue = float(special.ndtr((observed + 0.5 - expected) / np.sqrt(variance + 0.25)))
        deficit_fraction, finding = (expected - observed) / self.fit.nobs, ""
        if pvalue < SIGNIFICANCE_LEVEL and deficit_fraction >= EXCESS_ZEROS_THRESHOLD:
            finding = (
                f"The response has too few zeros: {observed:,.0f}, where the model expects "
                f"{expected:,.1f}."
            )
        check_args = "too few zeros", "zeros", float(observed), pvalue
        return Check(*check_args, f"{expected:,.1f} expected", deficit_fraction, finding)


class GLMChecker(CountChecker, LinearChecker):
    """Assumption checks of a generalized linear model.

    The inherited checks apply to the weighted least-squares problem of the last IRLS iteration.
    """

    @override
    def sum_block_statistics(self, block: Block, batch: Batch) -> FloatArray:
        return sum_count_statistics(self.solution, block)

    @property
    @override
    def dispersion_estimate(self) -> tuple[float, float]:
        pearson_chi2, df = self.fit.statistics.likelihoods.pearson_chi2, self.solution.df_resid
        return pearson_chi2 / df, self.solution.observation_count / df


def sum_count_statistics(
    solution: Solution, block: Block, leverages: FloatArray | None = None
) -> FloatArray:
    """Return one block's sums for the overdispersion and excess-zeros checks, of shape (9,).

    Entries 0 to 2 are the weighted excess of the squared residuals over their expectation, that
    expectation, and the variance of the excess. Entry 3 counts the non-integer responses. Entries
    4 to 6 are the observed number of zeros, its expectation and its variance. Entries 7 and 8 are
    Pearson's statistic and its expectation. `leverages`, of shape (n_rows,), allow for the
    uncertainty of each fitted mean.
    """
    family, response = solution.family, block.response
    mean = family.compute_fitted_values(block, solution.predict(block))
    row_weights = block.observation_weights if block.trials is None else block.trials
    prior_weights = 1.0 if row_weights is None else row_weights
    is_binomial = family.has_trials
    residuals = prior_weights * (response - mean)
    variances = prior_weights * family.compute_variance(mean)
    retained = np.ones(len(block)) if leverages is None else 1 - leverages
    excess = residuals**2 - retained * variances - (1 - 2 * mean * is_binomial) * residuals
    score_weights = variances / (1 + variances)
    score_variances = 2 * score_weights**2 * np.maximum(1 - is_binomial / prior_weights, 1e-9)
    zeros = Block(np.zeros((1, len(block))))
    if leverages is None or not family.is_count:
        zero_probabilities = family.compute_cdf_bounds(zeros, mean, 1.0)[1]
    else:
        # Average over a lognormal mean, whose variance is the leverage times that of the response.
        log_sd = np.sqrt(leverages * variances) / (prior_weights * mean + 1e-300)
        nodes, weights = np.polynomial.hermite_e.hermegauss(_NODE_COUNT)
        means = mean * np.exp(np.outer(nodes, log_sd) - log_sd**2 / 2)
        zero_probabilities = (
            weights @ family.compute_cdf_bounds(zeros, means, 1.0)[1] / weights.sum()
        )
    summands = np.array(
        [
            excess / (1 + variances),
            retained * score_weights,
            retained * score_variances,
            response % 1 != 0,
            response == 0,
            zero_probabilities,
            zero_probabilities * (1 - zero_probabilities),
            residuals**2 / np.where(variances > 0, variances, np.inf),
            retained * (variances > 0),
        ]
    )
    return np.asarray(block.sum_observations(summands))


def suggest_family(checker: AssumptionChecker) -> str | None:
    """Return "binomial" for a 0/1 response, "poisson" for one that resembles counts, or None.

    `checker` belongs to a fit of the Gaussian family.
    """
    block_summaries = np.array(reduce_training_rows(checker.fit, "diagnose()", _summarize_response))
    minimum = block_summaries[:, 0].min()
    maximum = block_summaries[:, 1].max()
    total = block_summaries[:, 2].sum()
    if minimum < 0 or block_summaries[:, 3].any():
        return None
    if maximum == 1:
        return "binomial"
    # Prices and scores are integers too, but unlike counts are neither small nor heteroscedastic.
    if (
        minimum > _COUNT_MINIMUM_LIMIT
        or (mean := total / block_summaries[:, 4].sum()) > _COUNT_MEAN_LIMIT
    ):
        return None
    is_small = minimum <= _SMALL_COUNT_MINIMUM_LIMIT and mean <= _SMALL_COUNT_MEAN_LIMIT
    return "poisson" if is_small or checker.check_heteroscedasticity().finding else None


def _summarize_response(
    block: Block, batch: Batch
) -> list[tuple[float, float, float, np.bool_, float]]:
    """Return [(minimum, maximum, sum, has a non-integer value, observation count)] of the response."""
    y = block.response
    return [(y.min(), y.max(), block.sum_observations(y), (y % 1).any(), block.observation_count)]
