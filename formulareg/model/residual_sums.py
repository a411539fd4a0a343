"""Mergeable sums over the residuals, and the error metrics and normality tests based on them."""

import math
from dataclasses import dataclass

import numpy as np

from formulareg.design.blocks import Block
from formulareg.estimation.moments import Moments
from formulareg.type_aliases import FloatArray


@dataclass(frozen=True, eq=False)
class ResidualSums:
    """Sufficient statistics of a sequence of residuals. Consecutive sequences merge with `+`.

    As in statsmodels, a weighted residual is the residual times the square root of its weight.

    Attributes
    ----------
    response_moments : Moments
        The weighted moments of the response.
    power_sums : ndarray of shape (4,)
        The sums of the first to fourth powers of the weighted residuals.
    squared_difference_sum : float
        The sum of squared differences of consecutive weighted residuals.
    first_residual, last_residual : float
        The weighted residuals at both ends, for the difference between two sequences.
    absolute_sum : float
        The sum of the absolute residuals times their weights.
    max_absolute : float
        The largest absolute residual, unweighted.
    log_weight_sum : float
        The sum of the logarithms of the weights, for the log-likelihood.
    """

    response_moments: Moments
    power_sums: FloatArray
    squared_difference_sum: float
    first_residual: float
    last_residual: float
    absolute_sum: float
    max_absolute: float
    log_weight_sum: float

    @classmethod
    def from_residuals(cls, residuals: FloatArray, block: Block) -> ResidualSums:
        """Summarize `residuals`, of shape (n_rows,), with the response and weights of `block`."""
        weights, counts, magnitudes = block.observation_weights, block.counts, np.abs(residuals)
        weighted_residuals = residuals if weights is None else residuals * np.sqrt(weights)
        squares, differences = weighted_residuals * weighted_residuals, np.diff(weighted_residuals)
        replicated_squares = squares if counts is None else squares * counts

        def sum_observations(values: FloatArray) -> float:
            return float(block.sum_observations(values))

        return cls(
            Moments.from_block(Block(block.values[-1:].copy(), block.weights, counts=counts)),
            np.array(
                [
                    sum_observations(weighted_residuals),
                    replicated_squares.sum(),
                    replicated_squares @ weighted_residuals,
                    replicated_squares @ squares,
                ]
            ),
            float(differences @ differences),
            float(weighted_residuals[0]),
            float(weighted_residuals[-1]),
            sum_observations(magnitudes if weights is None else magnitudes * weights),
            float(magnitudes.max()),
            0.0 if weights is None else sum_observations(np.log(weights)),
        )

    def __add__(self, other: ResidualSums) -> ResidualSums:
        return ResidualSums(
            self.response_moments + other.response_moments,
            self.power_sums + other.power_sums,
            self.squared_difference_sum
            + other.squared_difference_sum
            + (other.first_residual - self.last_residual) ** 2,
            self.first_residual,
            other.last_residual,
            self.absolute_sum + other.absolute_sum,
            max(self.max_absolute, other.max_absolute),
            self.log_weight_sum + other.log_weight_sum,
        )

    @property
    def ssr(self) -> float:
        """The weighted sum of squared residuals."""
        return float(self.power_sums[1])

    def compute_rsquared(self, centered: bool = True) -> float:
        """Return 1 - SSR / TSS, where TSS is about the mean if `centered`, else about zero."""
        return 1 - divide_or_nan(self.ssr, self.response_moments.total_cross(centered)[0, 0])

    def compute_error_metrics(self) -> dict[str, float]:
        """Return the weighted "mse", "rmse", "mae" and "r2", and the unweighted "max_error"."""
        total_weight = self.response_moments.total_weight
        return {
            "mse": self.ssr / total_weight,
            "rmse": math.sqrt(self.ssr / total_weight),
            "mae": self.absolute_sum / total_weight,
            "max_error": self.max_absolute,
            "r2": self.compute_rsquared(),
        }

    @property
    def durbin_watson(self) -> float:
        """The Durbin-Watson statistic, sum((e[t] - e[t - 1])**2) / sum(e**2)."""
        return divide_or_nan(self.squared_difference_sum, self.ssr)

    def compute_skew_and_kurtosis(self) -> tuple[float, float]:
        """Return the skewness and the kurtosis (3 if normal), without bias correction."""
        with np.errstate(all="ignore"):
            mean, second_moment, third_moment, fourth_moment = (
                self.power_sums / self.response_moments.observation_count
            )
            variance = second_moment - mean**2
            skew = (third_moment - 3 * mean * second_moment + 2 * mean**3) / variance**1.5
            kurtosis = (
                fourth_moment - 4 * mean * third_moment + 6 * mean**2 * second_moment - 3 * mean**4
            ) / variance**2
        return float(skew), float(kurtosis)

    def compute_jarque_bera(self) -> float:
        """Return the Jarque-Bera statistic, asymptotically chi-squared (2 df) under normality."""
        skew, kurtosis = self.compute_skew_and_kurtosis()
        return self.response_moments.observation_count / 6 * (skew**2 + (kurtosis - 3) ** 2 / 4)

    def compute_omnibus(self) -> float:
        """Return the D'Agostino-Pearson K-squared statistic; NaN with fewer than 8 observations."""
        if (n := self.response_moments.observation_count) < 8:
            return math.nan
        skew, kurtosis = self.compute_skew_and_kurtosis()
        return _compute_skew_zscore(skew, n) ** 2 + _compute_kurtosis_zscore(kurtosis, n) ** 2

    def compute_doornik_hansen(self) -> float:
        """Return the normality statistic of Doornik and Hansen (2008); NaN below 8 observations.

        Unlike the other two, it is close to chi-squared (2 df) in small samples, because it
        transforms the kurtosis given the skewness.
        """
        if (n := self.response_moments.observation_count) < 8:
            return math.nan
        skew, kurtosis = self.compute_skew_and_kurtosis()
        multiplier = (n + 5) * (n + 7) / (6 * (n - 3) * (n + 1) * (n**2 + 15 * n - 4))
        gamma_shape = multiplier * (
            (n - 2) * (n**2 + 27 * n - 70) + skew**2 * (n - 7) * (n**2 + 2 * n - 5)
        )
        chi2 = multiplier * (n**3 + 37 * n**2 + 11 * n - 313) * (kurtosis - 1 - skew**2)
        cube_root = math.cbrt(chi2 / (2 * gamma_shape))
        kurtosis_zscore = (cube_root - 1 + 1 / (9 * gamma_shape)) * math.sqrt(9 * gamma_shape)
        return _compute_skew_zscore(skew, n) ** 2 + kurtosis_zscore**2


def compute_chi2_sf_2df(statistic: float) -> float:
    """Return P(X > `statistic`), where X is chi-squared with 2 degrees of freedom."""
    return math.exp(-statistic / 2)


def divide_or_nan(numerator: float, denominator: float) -> float:
    """Return `numerator / denominator`, or NaN unless `denominator` is positive."""
    return float(numerator / denominator) if denominator > 0 else math.nan


def _compute_skew_zscore(skew: float, n: int) -> float:
    """Transform the sample skewness to a z-score with a Johnson SU curve (D'Agostino, 1970)."""
    standardized_skew = skew * math.sqrt((n + 1) * (n + 3) / (6 * (n - 2)))
    beta2 = 3 * (n**2 + 27 * n - 70) * (n + 1) * (n + 3) / ((n - 2) * (n + 5) * (n + 7) * (n + 9))
    w_squared = math.sqrt(2 * (beta2 - 1)) - 1
    return math.asinh(standardized_skew * math.sqrt((w_squared - 1) / 2)) / math.sqrt(
        math.log(w_squared) / 2
    )


def _compute_kurtosis_zscore(kurtosis: float, n: int) -> float:
    """Transform the sample kurtosis to a z-score with a cube root (Anscombe and Glynn, 1983)."""
    variance = 24 * n * (n - 2) * (n - 3) / ((n + 1) ** 2 * (n + 3) * (n + 5))
    standardized_kurtosis = (kurtosis - 3 * (n - 1) / (n + 1)) / math.sqrt(variance)
    skew = 6 * (n**2 - 5 * n + 2) / ((n + 7) * (n + 9))
    skew *= math.sqrt(6 * (n + 3) * (n + 5) / (n * (n - 2) * (n - 3)))
    df = 6 + 8 / skew * (2 / skew + math.sqrt(1 + 4 / skew**2))
    cube_root = math.cbrt((1 - 2 / df) / (1 + standardized_kurtosis * math.sqrt(2 / (df - 4))))
    return (1 - 2 / (9 * df) - cube_root) * math.sqrt(9 * df / 2)
