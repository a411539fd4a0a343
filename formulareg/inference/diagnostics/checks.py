"""The outcome of an assumption check, and the rule and the tests that the checks share.

A check fails only if its effect is both statistically significant and large enough to matter, so a
correct model passes, and a negligible effect is not reported just because the sample is large.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy import special

from formulareg.type_aliases import FloatArray, IndexArray

# Level of each check; over six checks, the family-wise false positive rate is about 1%.
SIGNIFICANCE_LEVEL = 0.002
# Smallest effect to report, as a fraction of the variance of the residuals or of their squares.
EXPLAINED_FRACTION_THRESHOLD = 0.01
# The same for a model with several equations, as a fraction of its deviance.
DEVIANCE_FRACTION_THRESHOLD = 0.002
NOT_SIGNIFICANT_REASON = "not significant"


@dataclass(frozen=True)
class Remedy:
    """An alternative formula and fit options that mitigate a failed check."""

    formula: str
    options: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Check:
    """The outcome of one assumption check.

    Attributes
    ----------
    name : str
        The problem that is checked for, such as "heteroscedasticity".
    statistic : str
        Name of the test statistic.
    value : float
        Value of the test statistic.
    pvalue : float or None
        The p-value on which the verdict rests. None if no significance test applies.
    reason : str
        Short justification of the verdict.
    size : float
        Effect size, for comparison with the same check of another fit.
    finding : str
        Description of the problem; empty if the check passes.
    advice : tuple of str
        What to run for a failed check, in the syntax of the interface in use. It starts with an
        item for each of `remedies`.
    remedies : tuple of Remedy
        The refits that were found to mitigate the problem.
    """

    name: str
    statistic: str
    value: float
    pvalue: float | None
    reason: str
    size: float = 0.0
    finding: str = ""
    advice: tuple[str, ...] = ()
    remedies: tuple[Remedy, ...] = ()


class AuxiliaryTest(NamedTuple):
    """A test of an auxiliary regression, with the fraction of the variance that it explains."""

    statistic: float
    pvalue: float
    explained_fraction: float

    def adjust_pvalue(self, test_count: int) -> AuxiliaryTest:
        """Return this test with Bonferroni's adjustment for `test_count` tests."""
        return self._replace(pvalue=min(self.pvalue * test_count, 1.0))

    def is_failed(self, threshold: float = EXPLAINED_FRACTION_THRESHOLD) -> bool:
        """Return whether the test is significant, and explains more than `threshold`."""
        return self.pvalue < SIGNIFICANCE_LEVEL and self.explained_fraction > threshold

    def build_check(
        self,
        name: str,
        statistic: str,
        finding: str,
        threshold: float = EXPLAINED_FRACTION_THRESHOLD,
    ) -> Check:
        """Return the check that reports `finding` if the test `is_failed`."""
        fraction = self.explained_fraction
        check_args = name, statistic, self.statistic, self.pvalue
        if self.is_failed(threshold):
            return Check(*check_args, f"explains {fraction:.1%}", fraction, finding)
        if self.pvalue < SIGNIFICANCE_LEVEL:
            return Check(*check_args, f"explains only {fraction:.2%}")
        return Check(*check_args, NOT_SIGNIFICANT_REASON)


def find_worst_test(
    tests: Sequence[AuxiliaryTest], threshold: float = EXPLAINED_FRACTION_THRESHOLD
) -> int:
    """Return the index of the failed test that explains most, or else of the smallest p-value."""
    # Rounded so that floating-point error does not break ties.
    sort_keys = [
        (0, -round(test.explained_fraction, 9))
        if test.is_failed(threshold)
        else (1, round(test.pvalue, 9))
        for test in tests
    ]
    return sort_keys.index(min(sort_keys))


def run_group_means_test(
    group_codes: IndexArray,
    residuals: FloatArray,
    weights: FloatArray,
    fitted_df: float = 1.0,
    min_variance: float = 0.0,
) -> AuxiliaryTest:
    """Run the weighted one-way ANOVA of centered `residuals` by consecutive `group_codes`.

    The arrays have shape (n_rows,). `fitted_df` is the degrees of freedom between the groups that
    the fit has used. The explained fraction is in excess of its expectation under the null
    hypothesis. `min_variance` is a lower bound on the mean square within groups.
    """
    residual_sums = np.bincount(group_codes, residuals * weights)
    group_weights = np.bincount(group_codes, weights)
    between_ss = float(residual_sums**2 @ (1 / np.where(group_weights, group_weights, np.inf)))
    total_ss = float(residuals**2 @ weights)
    df, df_within = len(residual_sums) - fitted_df, len(group_codes) - len(residual_sums)
    within_mean_sq = max(max(total_ss - between_ss, 1e-300) / df_within, min_variance)
    statistic = between_ss / df / within_mean_sq
    return AuxiliaryTest(
        statistic,
        float(special.fdtrc(df, df_within, statistic)),
        (between_ss - df * within_mean_sq) / (total_ss or np.nan),
    )


def assign_quantile_bins(values: list[FloatArray], bin_counts: list[int]) -> IndexArray:
    """Return consecutive codes, shape (n_rows,), for the occupied cells of a grid of quantile bins.

    Variable `values[i]` is cut into `bin_counts[i]` bins of roughly equal size.
    """
    bin_codes = np.zeros(len(values[0]), int)
    for x, bin_count in zip(values, bin_counts, strict=True):
        bin_codes = bin_codes * bin_count + np.searchsorted(
            np.quantile(x, np.arange(1, bin_count) / bin_count), x
        )
    return np.asarray(np.unique(bin_codes, return_inverse=True)[1])


def compute_explained_sum_sq(
    gram: FloatArray, column_indices: IndexArray, tolerances: FloatArray | float = 0.0
) -> tuple[float, int]:
    """Regress the last column of `gram` on `column_indices`; return the explained sum and the rank.

    Columns whose diagonal entry does not exceed `tolerances` are dropped.
    """
    column_indices = column_indices[gram.diagonal()[column_indices] > tolerances]
    column_norms = np.sqrt(gram.diagonal()[column_indices])
    eigenvalues, eigenvectors = np.linalg.eigh(
        gram[np.ix_(column_indices, column_indices)] / np.outer(column_norms, column_norms)
    )
    projections = (gram[column_indices, -1] / column_norms) @ eigenvectors[:, eigenvalues > 1e-9]
    return float((projections**2 / eigenvalues[eigenvalues > 1e-9]).sum()), len(projections)
