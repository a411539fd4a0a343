"""The statistics of a fit on its training rows, which are computed on first use."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from formulareg.advice import format_call_advice, format_option_advice
from formulareg.data.columns import Batch
from formulareg.design.blocks import Block
from formulareg.design.design import sum_level_weights
from formulareg.design.encoding.encoder import Encoder
from formulareg.errors import NotAvailableError
from formulareg.estimation.covariance.autocovariance import LagProducts, reduce_in_time_order
from formulareg.estimation.least_squares.solution import LeastSquaresSolution
from formulareg.estimation.least_squares.solve import solve_least_squares
from formulareg.estimation.least_squares.vif import VarianceInflation
from formulareg.estimation.moments import Moments
from formulareg.estimation.problem import Problem
from formulareg.estimation.solution import Solution
from formulareg.estimation.submodels import Submodels
from formulareg.model.back_transform import BackTransform
from formulareg.model.likelihoods import Likelihoods
from formulareg.model.predictor_ranges import PredictorRanges, list_continuous_predictors
from formulareg.model.residual_sums import ResidualSums, divide_or_nan
from formulareg.model.row_mapping import reduce_training_rows, uses_sparse_prediction
from formulareg.type_aliases import FloatArray
lazy from formulareg.estimation.instruments.instrument_tests import InstrumentTests
lazy from formulareg.estimation.instruments.two_stage import IVSolution

if TYPE_CHECKING:
    from formulareg.model.fit import Fit

PLOT_SAMPLE_SIZE = 20_000  # observations sampled for plots of streamed or frequency-weighted data

# Maps values of shape (k, n_rows) and their block to weighted sums of shape (k, n_fits).
type Summation = Callable[[FloatArray, Block], FloatArray]


class TrainingStatistics:
    """The statistics of `fit` that may need a pass over its training rows, each computed once.

    A value in `fit.stored_statistics` takes the place of the property of the same name.

    Attributes
    ----------
    held_out_residuals : ndarray of shape (n_residuals,) or None
        Sorted cross-validation residuals, once `ensure_interval_residuals` has computed them.
    sampled_rows : Batch or None
        The sample of a streamed or frequency-weighted fit, once `plot_sample` has drawn it.
    first_stages : dict of str to Fit, or None
        The first stages of two-stage least squares, once `get_first_stages` has fitted them.
    uncorrected_fit : Fit or None
        The fit without a bias correction, once `get_uncorrected_fit` has fitted it.
    """

    held_out_residuals: FloatArray | None = None
    sampled_rows: Batch | None = None
    first_stages: dict[str, Fit] | None = None
    uncorrected_fit: Fit | None = None

    def __init__(self, fit: Fit) -> None:
        self.fit = fit
        for name, value in fit.stored_statistics.items():
            if value is not None:
                setattr(self, name, value)

    @cached_property
    def residual_sums(self) -> ResidualSums:
        """The sums over the residuals of the reported training rows."""
        residual_sums = self._reduce_residuals(sum_residuals)
        if not self.fit.options.has_time_or_panel:
            return residual_sums
        return replace(residual_sums, squared_difference_sum=self._sum_squared_differences())

    def _reduce_residuals(self, task: Callable[..., ResidualSums | None]) -> ResidualSums:
        """Merge `task(solution, block, batch)` over the reported training rows."""
        residual_sums: ResidualSums = reduce_training_rows(
            self.fit,
            "This statistic",
            partial(task, self.fit.solution),
            use_sparse=uses_sparse_prediction(self.fit),
        )
        return residual_sums

    @cached_property
    def likelihoods(self) -> Likelihoods:
        """The deviances and the log-likelihood on the training rows."""
        problem = self.fit.build_problem("This statistic")
        return Likelihoods.from_solution(problem, self.fit.solution, self.spans_constant)

    @cached_property
    def instrument_tests(self) -> InstrumentTests:
        """The first stages and specification tests of two-stage least squares."""
        solution = self.fit.solution
        assert isinstance(solution, IVSolution)
        return InstrumentTests.from_solution(self.fit.build_problem("This statistic"), solution)

    @property
    def rsquared(self) -> float:
        """R², or for a generalized model the proportion of the null deviance that is explained."""
        if self.fit.is_generalized:
            return 1 - divide_or_nan(self.likelihoods.deviance, self.likelihoods.null_deviance)
        return self.residual_sums.compute_rsquared(self.spans_constant)

    @cached_property
    def sds(self) -> FloatArray:
        """The weighted standard deviations (ddof=0) of the columns and, last, the response.

        The shape is (n_columns + 1,). The last element is 1 unless the family is Gaussian with the
        identity link.
        """
        fit = self.fit
        if fit.is_linearized and fit.linearized_solution.is_least_squares:
            return fit.linearized_solution.compute_column_stds()
        sds = _compute_column_sds(fit.build_problem("This statistic"))
        if not fit.family.is_gaussian_identity:  # leave the slopes on the link scale
            sds[-1] = 1.0
        return sds

    @cached_property
    def level_proportions(self) -> dict[str, FloatArray]:
        """Each level's proportion of the prior weight, as an array of shape (n_levels,) by factor.

        The proportion is 0 for a level whose rows are all separated.
        """
        fit = self.fit
        if not fit.model_spec.factors:
            return {}
        design = fit.require_training_data("An average over levels").design
        level_weights = design.compute_level_proportions()
        if fit.has_coefficients and fit.linear_solution.separation is not None:
            task = partial(_sum_finite_level_weights, fit.solution, design.encoder)
            finite_weights = reduce_training_rows(fit, "An average over levels", task)
            level_weights = {
                key: weights * (finite_weights[key] > 0) for key, weights in level_weights.items()
            }
        return {key: weights / weights.sum() for key, weights in level_weights.items()}

    @cached_property
    def predictor_bounds(self) -> dict[str, FloatArray]:
        """The minimum and maximum of each continuous predictor; empty if saved without them."""
        if self.fit.training is None:
            return {}
        model_spec, rows = (
            self.fit.model_spec,
            self.fit.require_training_data("A range").design.rows,
        )
        names = list_continuous_predictors(model_spec)
        ranges = rows.reduce(partial(PredictorRanges.from_batch, model_spec, names))
        return dict(zip(names, ranges.bounds.T.copy(), strict=True))

    @cached_property
    def smearing_factors(self) -> FloatArray | None:
        """Duan's smearing factors, of shape (n_terms, n_fits), where n_fits is 1 without `by=`.

        They are the weighted means of `BackTransform.compute_smearing_terms`. None if the response
        has no supported transform, or the family is not Gaussian with the identity link.
        """
        fit = self.fit
        if not fit.family.is_gaussian_identity:
            return None
        if not (back_transform := BackTransform.from_model_spec(fit.model_spec)):
            return None
        fit_count, sum_by_fit = self._get_summation()
        if not fit.solution.estimates_mean:  # quantiles commute with monotone transforms
            return back_transform.compute_smearing_terms(np.zeros(fit_count))
        purpose = 'In a model saved by an earlier release, scale="original"'
        sums = fit.build_problem(purpose).reduce_for_solution(
            fit.solution, partial(_sum_smearing_terms, back_transform, fit.solution, sum_by_fit)
        )
        with np.errstate(invalid="ignore"):
            return np.asarray(sums[:-1] / sums[-1])

    def _get_summation(self) -> tuple[int, Summation]:
        """Return the number of separate fits, and the function that sums over the rows of each."""
        return 1, _sum_weighted_rows

    @property
    def plot_sample(self) -> Batch:
        """The rows to plot: all of them, or a seeded sample if streamed or frequency-weighted."""
        rows = self.fit.get_reported_design("This plot").rows
        if rows.source.is_in_memory and rows.first_batch.frequencies is None:
            return rows.first_batch
        if self.sampled_rows is None:
            self.sampled_rows = rows.sample_observations(PLOT_SAMPLE_SIZE)
        return self.sampled_rows

    @property
    def uses_held_out_residuals(self) -> bool:
        """Whether prediction intervals come from cross-validation residuals."""
        return self.fit.solution.scale is None and self.fit.family.is_gaussian_identity

    @property
    def has_confidence_intervals(self) -> bool:
        """Whether the solution gives the variances of its predictions."""
        return self.fit.solution.scale is not None or self.fit.estimates is not None

    def check_prediction_intervals(self) -> None:
        """Raise `NotAvailableError` if the fit has no intervals for new observations."""
        if not (family := self.fit.family).is_gaussian_identity:
            raise NotAvailableError(
                f"A {family.name} fit has confidence intervals for the mean, but no prediction "
                f"intervals. Use {format_call_advice('predict', interval='confidence')}."
            )

    @property
    def standardized_slopes(self) -> FloatArray:
        """Each slope times sd(x) / sd(y), of shape (n_columns,); NaN if y is constant."""
        slopes = self.fit.coefficients[self.fit.model_spec.intercept :]
        return np.asarray(slopes * self.sds[:-1] / (self.sds[-1] or np.nan))

    @cached_property
    def spans_constant(self) -> bool:
        """Whether the model contains a constant, explicit or implicit, so that R² is centered."""
        if self.fit.model_spec.absorbed_effects:
            return True
        if self.fit.has_cov_type:
            return self.fit.linearized_solution.has_constant_in_span()
        model_spec = self.fit.model_spec
        has_cell_means = any(not model_spec.list_numeric_columns(term) for term in model_spec.terms)
        return model_spec.intercept or has_cell_means or not self.fit.has_coefficients

    @property
    def response_moments(self) -> Moments:
        """The moments whose last variable is the response, over the rows that R² describes."""
        has_singletons = self.fit.solution.absorbed_effects is not None and bool(
            self.fit.solution.absorbed_effects.non_singleton_level_masks
        )
        if self.fit.is_linearized and not has_singletons:
            return self.fit.linearized_solution.total_moments
        return self.residual_sums.response_moments

    @cached_property
    def least_squares_solution(self) -> LeastSquaresSolution:
        """The linearized solution, or else a least-squares fit of the design, for collinearity."""
        if self.fit.is_linearized:
            return self.fit.linearized_solution
        if isinstance(solution := self.fit.solution.build_collinearity_fit(), LeastSquaresSolution):
            return solution
        return solve_least_squares(self.fit.build_problem("This statistic").with_absorbed_factor())

    @property
    def has_submodels(self) -> bool:
        """Whether nested models can be derived from this one, which requires an unpenalized fit."""
        return self.fit.is_linearized and not self.fit.linearized_solution.is_penalized

    @cached_property
    def submodels(self) -> Submodels:
        """The nested models of this fit. Requires `has_submodels`."""
        return Submodels(self.fit.linearized_solution, self.fit.model_spec)

    @cached_property
    def variance_inflation(self) -> VarianceInflation:
        """The variance inflation factors of the design, or with instruments of the second stage."""
        fit = self.fit
        solution = fit.linearized_solution if fit.has_cov_type else self.least_squares_solution
        return VarianceInflation(solution, fit.model_spec)

    def _sum_squared_differences(self) -> float:
        """Return the Durbin-Watson numerator, in time order within units; NaN if a time repeats."""
        if (products := self._compute_lag_products(1, [0, 1, 2], by_period=False)) is None:
            return np.nan
        # Expand (e[t] - e[t - 1])**2. Power 0 is an indicator that the adjacent row exists.
        return float(products[1, 0, 2] + products[1, 2, 0] - 2 * products[1, 1, 1])

    def compute_autocorrelations(self, max_lag: int) -> FloatArray:
        """Return the residual autocorrelations at lags 1 to `max_lag`, of shape (max_lag,).

        Raises `NotAvailableError` if a time repeats within a panel unit.
        """
        if (products := self._compute_lag_products(max_lag, [1])) is None:
            raise NotAvailableError(
                "Autocorrelations require one row per time, but a time is repeated. For panel "
                f"data, identify the units, as in {format_option_advice(panel='firm')}."
            )
        return np.asarray(products[1:, 0, 0] / (products[0, 0, 0] or np.nan))

    def _compute_lag_products(
        self, max_lag: int, powers: list[int], by_period: bool = True
    ) -> FloatArray | None:
        """Return the lagged cross-products of the weighted residuals raised to each of `powers`.

        The shape is (max_lag + 1, n_powers, n_powers); the result is None if a time repeats. With
        `by_period`, lags count time periods, including missing ones, instead of rows.
        """
        design = self.fit.get_reported_design("This statistic")
        reduce = partial(Problem(design, self.fit.method).reduce_for_solution, self.fit.solution)
        compute_powers = partial(_compute_residual_powers, self.fit.solution, powers)
        lag_products = reduce_in_time_order(
            design,
            reduce,
            compute_powers,
            partial(LagProducts.from_series, max_lag),
            max_lag,
            by_period,
        )
        return None if lag_products is None else lag_products.products


def sum_residuals(solution: Solution, block: Block, batch: Batch) -> ResidualSums | None:
    """Return the sums over the residuals of `block`, or None if it is empty."""
    if not len(block):
        return None
    residuals = solution.compute_residuals(block)
    if not solution.family.is_gaussian_identity:  # the offset is on the link scale, so restore y
        block.values[-1] = block.response
    return ResidualSums.from_residuals(residuals, block)


def _sum_weighted_rows(values: FloatArray, block: Block) -> FloatArray:
    return np.asarray(values @ block.w[:, None])


def _sum_smearing_terms(
    back_transform: BackTransform, solution: Solution, sum_by_fit: Summation, block: Block
) -> FloatArray:
    """Return the weighted sums of the smearing terms; the last row sums the weights."""
    summands = back_transform.compute_smearing_terms(solution.compute_residuals(block))
    return sum_by_fit(np.vstack([summands, np.ones(len(block))]), block)


def _sum_finite_level_weights(
    solution: Solution, encoder: Encoder, block: Block, batch: Batch
) -> dict[str, FloatArray] | None:
    """Sum the weights by factor level over the rows that are not separated."""
    finite_rows = np.flatnonzero(np.isfinite(solution.predict(block)))
    return sum_level_weights(encoder, batch.take_rows(finite_rows)) if len(finite_rows) else None


def _compute_residual_powers(solution: Solution, powers: list[int], block: Block) -> FloatArray:
    weighted_residuals = solution.compute_residuals(block) * np.sqrt(block.w)
    return np.array([weighted_residuals**power for power in powers])


def _compute_column_sds(problem: Problem) -> FloatArray:
    """Return the weighted standard deviations of the columns and the response, in two passes."""

    def sum_centered_powers(
        power: int, centers: FloatArray, block: Block
    ) -> tuple[FloatArray, float]:
        """Return the weighted sums of `(column - center) ** power`, and the total weight.

        `centers` and the sums have shape (n_columns + 1,), with the response last. For sparse
        columns, the sums over all blocks are valid only if `centers` is zero or the means, and
        `power` is 1 or 2.
        """
        dense_indices, totals = block.dense_indices, np.zeros(len(centers))
        totals[dense_indices] = (block.values - centers[dense_indices, None]) ** power @ block.w
        if block.sparse_columns is not None:
            sparse_indices, total_weight = block.sparse_columns.column_indices, block.w.sum()
            totals[sparse_indices] = (
                block.w @ block.sparse_columns.matrix**power
                - total_weight * centers[sparse_indices] ** power
            )
        return totals, block.w.sum()

    reduce = partial(problem.reduce_unprojected, use_sparse=problem.use_sparse)
    column_sums, total_weight = reduce(partial(sum_centered_powers, 1, np.zeros(problem.width + 1)))
    sums_of_squares, _ = reduce(partial(sum_centered_powers, 2, column_sums / total_weight))
    return np.asarray(np.sqrt(np.maximum(sums_of_squares, 0) / total_weight))
