"""The residuals of some training rows, as arrays, and the test of their means in bins."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np

from formulareg.data.columns import Batch
from formulareg.design.blocks import Block
from formulareg.design.spec.model_spec import ModelSpec
from formulareg.estimation.glm.solution import linearize_block
from formulareg.estimation.solution import Linear, Solution
from formulareg.inference.diagnostics.checks import (
    Check,
    assign_quantile_bins,
    find_worst_test,
    run_group_means_test,
)
from formulareg.model.fit import Fit
from formulareg.model.row_mapping import map_new_rows
from formulareg.type_aliases import FloatArray
lazy from formulareg.estimation.mixed.solution import MixedSolution

_MAX_SAMPLE_ROWS = 100_000
_MAX_PREDICTORS = 30
_MIN_BINS, _MAX_BINS, _ROWS_PER_BIN = 3, 20, 10


def is_mixed_fit(fit: Fit) -> bool:
    """Return whether `fit` is a single fit of the mixed solver, with its random effects."""
    return bool(fit.model_spec.random_groups) and isinstance(fit.solution, MixedSolution)


@dataclass(frozen=True, eq=False)
class ResidualSample:
    """Training rows with their residuals, as a weighted least-squares problem.

    Attributes
    ----------
    linear_predictor : ndarray of shape (n_rows,)
        The fitted values on the link scale, without any offset.
    residuals, weights : ndarray of shape (n_rows,)
        The working residuals, centered at their weighted mean, and the working weights. For the
        Gaussian family these are the ordinary residuals and the prior weights.
    min_variance : float
        The error variance or dispersion of a mixed model, and otherwise 0. Conditional residuals
        are smaller than the errors on average, but their contrasts within groups need not be.
    """

    rows: Batch
    linear_predictor: FloatArray
    residuals: FloatArray
    weights: FloatArray
    min_variance: float = 0.0

    @classmethod
    def from_rows(cls, fit: Fit, rows: Batch) -> ResidualSample:
        """Compute the residuals of `fit` at `rows`, which have no frequency weights."""
        task = partial(_compute_working_residuals, fit.solution)
        linear_predictor, residuals, weights = np.nan_to_num(
            map_new_rows(fit, rows, task, 3, with_response=True, weights=fit.options.weights)
        )
        mean = residuals @ weights / (weights.sum() or 1.0)
        min_variance = (
            cast(MixedSolution, fit.solution).scale.variance if is_mixed_fit(fit) else 0.0
        )
        return cls(rows, linear_predictor, residuals - mean, weights, min_variance)

    @property
    def pearson_residuals(self) -> FloatArray:
        """The residuals scaled to equal variance, of shape (n_rows,)."""
        return np.asarray(self.residuals * np.sqrt(self.weights))

    @classmethod
    def from_fit(cls, fit: Fit) -> ResidualSample:
        """Compute the residuals of at most `_MAX_SAMPLE_ROWS` evenly spaced training rows."""
        rows = fit.statistics.plot_sample
        if len(rows) > _MAX_SAMPLE_ROWS:
            rows = rows.take_rows(np.arange(0, len(rows), -(-len(rows) // _MAX_SAMPLE_ROWS)))
        return cls.from_rows(fit, rows)

    def select_numeric_predictors(self, model_spec: ModelSpec) -> dict[str, FloatArray]:
        """Return the complete numeric columns that the terms use, by name."""
        names = (
            name for term in model_spec.terms for name in model_spec.list_numeric_columns(term)
        )
        return {
            name: column.to_float64()
            for name in list(dict.fromkeys(names))[:_MAX_PREDICTORS]
            if (column := self.rows.columns[name]).kind == "number" and column.missing_mask is None
        }

    def remove_linear_trend(self) -> FloatArray:
        """Return `residuals` minus their weighted least-squares line in `linear_predictor`."""
        x = self.linear_predictor - np.average(self.linear_predictor, weights=self.weights)
        weighted_x = self.weights * x
        slope = weighted_x @ self.residuals / (weighted_x @ x or np.inf)
        return np.asarray(self.residuals - slope * x)


def check_binned_residuals(
    sample: ResidualSample, variables: Mapping[str, FloatArray], threshold: float
) -> Check:
    """Check for nonlinearity by the mean residuals in quantile bins of each of `variables`.

    The p-value is Bonferroni-adjusted. `threshold` is as in `AuxiliaryTest.is_failed`.
    """
    bin_count = int(np.clip(len(sample.rows) // _ROWS_PER_BIN, _MIN_BINS, _MAX_BINS))
    tests = {
        name: run_group_means_test(
            codes, sample.residuals, sample.weights, min_variance=sample.min_variance
        )
        for name, values in variables.items()
        if (codes := assign_quantile_bins([values], [bin_count])).any()
    }
    if not tests:
        return Check("nonlinearity", "binned F", np.nan, None, "the fit is constant")
    adjusted_tests = [test.adjust_pvalue(len(tests)) for test in tests.values()]
    index = find_worst_test(adjusted_tests, threshold)
    finding = f"The residuals show nonlinearity in {list(tests)[index]}."
    return adjusted_tests[index].build_check("nonlinearity", "binned F", finding, threshold)


def _compute_working_residuals(solution: Solution, block: Block) -> FloatArray:
    """Return the linear predictor, the working residuals and their weights, as (3, n_rows)."""
    if solution.family.is_gaussian_identity:
        linear_predictor = solution.predict(block)
    else:
        assert isinstance(solution, Linear)
        linear_predictor, block = solution.predict_finite(block), linearize_block(solution, block)
    return np.array([linear_predictor, block.y - linear_predictor, block.w])
