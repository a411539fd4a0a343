"""Residual diagnostic charts."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, cast

import numpy as np
from scipy import special

from formulareg.data.columns import Column
from formulareg.data.sources.views import SourceView
from formulareg.design.blocks import Block
from formulareg.design.rows.row_filter import format_option_name
from formulareg.design.time.lags import TIME_COLUMN
from formulareg.inference.diagnostics.envelope import ResidualModel
from formulareg.inference.diagnostics.influence import compute_influence
from formulareg.inference.diagnostics.residual_sample import is_mixed_fit
from formulareg.inference.marginal.estimates import resolve_variable
from formulareg.model.fit import Fit
from formulareg.model.likelihoods import compute_signed_residuals
from formulareg.model.row_mapping import (
    compute_fitted_and_residuals,
    map_new_rows,
)
from formulareg.reporting.plots.axis_labels import format_link_suffix
from formulareg.reporting.plots.scatter_helpers import (
    LABELED_POINT_COUNT,
    MAX_POINTS,
    PLOT_SEED,
    compute_axis_positions,
    find_largest_indices,
    fit_loess_line,
    format_sampled_title,
    label_points,
    list_random_group_columns,
    sample_scatter_points,
)
from formulareg.reporting.render.charts import Chart, Histogram, Layer, Line, Points, Rule
from formulareg.type_aliases import FloatArray, IndexArray
lazy from formulareg.inference.diagnostics.marginal_cdf import compute_marginal_cdf_bounds
lazy from formulareg.inference.diagnostics.mixed_checks import standardize_residuals

if TYPE_CHECKING:
    from formulareg.estimation.mixed.solution import MixedSolution

_DEVIANCE_LABEL_NOTE = "The labeled rows have the largest deviance residuals."
_MARGINAL_NOTE = "The residuals include the random effects, so those of a group are correlated."


def _estimate_gamma_dispersion(mean_deviance: float, weights: FloatArray | None) -> float:
    """Return the dispersion at which the expected deviance per observation is `mean_deviance`.

    This is the likelihood equation. Pearson's estimate is too variable for the Q-Q envelope, since
    it depends on the largest responses. An observation of shape k has an expected scaled deviance
    of 2k * (log(k) - digamma(k)), which is between 1 and 2, so the iteration converges quickly.
    """
    dispersion = mean_deviance
    for _ in range(20 if dispersion > 0 else 0):
        # Above the cap, the difference would lose its digits to cancellation.
        shapes = np.minimum((1.0 if weights is None else weights) / dispersion, 1e6)
        dispersion = mean_deviance / np.mean(
            2 * shapes * (np.log(shapes) - special.digamma(shapes))
        )
    return float(dispersion)


@dataclass(eq=False)
class ResidualCharts:
    """Builder of the residual charts of `fit`, which caches the residuals that they share.

    Per-row quantities are computed on `fit.statistics.plot_sample`. Models other than Gaussian with
    the identity link use randomized quantile residuals, but label the rows with the largest
    deviance residuals, which are not random. A family without a distribution function uses those.
    """

    fit: Fit

    @property
    def _is_marginal(self) -> bool:
        """Whether the residuals are relative to the response's distribution in a new group."""
        return is_mixed_fit(self.fit) and not self.fit.family.is_gaussian_identity

    def _evaluate_on_sample(
        self, task: Callable[[Block], FloatArray], output_count: int
    ) -> FloatArray:
        return map_new_rows(
            self.fit,
            self.fit.statistics.plot_sample,
            task,
            output_count,
            with_response=True,
            weights=self.fit.options.weights,
        )

    @cached_property
    def _fitted_and_residuals(self) -> FloatArray:
        """Fitted values on the link scale and residuals, of shape (2, n_rows).

        Gaussian residuals are multiplied by sqrt(weight), so that they have equal variance.
        """
        if not self.fit.family.has_likelihood:
            return self._compute_deviance_residuals()
        if not self.fit.family.is_gaussian_identity:
            return self._compute_quantile_residuals()
        outputs = self._evaluate_on_sample(
            partial(compute_fitted_and_residuals, self.fit.solution), 2
        )
        if (
            weights := self.fit.statistics.plot_sample.compute_weights(self.fit.options.weights)
        ) is not None:
            outputs[1] *= np.sqrt(weights)
        return outputs

    @property
    def _dispersion(self) -> float:
        """An estimate of the dispersion, or 1 if the residuals do not need it."""
        fit = self.fit
        if not fit.family.has_dispersion or self._is_marginal:
            return 1.0
        df = fit.linearized_solution.df_resid if fit.is_linearized else fit.nobs
        likelihoods = fit.statistics.likelihoods
        if fit.family.name == "gamma":
            weights = fit.statistics.plot_sample.compute_weights(fit.options.weights)
            return _estimate_gamma_dispersion(likelihoods.deviance / (df or np.nan), weights)
        return likelihoods.pearson_chi2 / (df or np.nan)

    def _compute_deviance_residuals(self) -> FloatArray:
        """Return the linear predictor and scaled deviance residuals, of shape (2, n_rows)."""
        solution, scale = self.fit.solution, self._dispersion**0.5

        def compute_residuals(block: Block) -> FloatArray:
            residuals = compute_signed_residuals(solution, block)[0] / scale
            return np.array([block.add_offset(solution.predict(block)), residuals])

        return self._evaluate_on_sample(compute_residuals, 2)

    def _compute_quantile_residuals(self) -> FloatArray:
        """Return the linear predictor and randomized quantile residuals, of shape (2, n_rows).

        These residuals are standard normal under the model, even for a discrete response (Dunn and
        Smyth, 1996).
        """
        fit, dispersion = self.fit, self._dispersion

        def compute_cdf_bounds(block: Block) -> FloatArray:
            eta = block.add_offset(fit.solution.predict(block))
            return np.array(
                [
                    eta,
                    block.response,
                    *fit.family.compute_cdf_bounds(block, fit.family.compute_mean(eta), dispersion),
                ]
            )

        task: Callable[[Block], FloatArray] = compute_cdf_bounds
        if self._is_marginal:
            task = partial(compute_marginal_cdf_bounds, cast("MixedSolution", fit.solution))
        eta, response, cdf_lower, cdf_upper = self._evaluate_on_sample(task, 4)
        # With one seed for all data, every plot of this size would share the same random pattern.
        seed = PLOT_SEED, zlib.crc32(response.astype(np.float32).tobytes())
        uniform_draws = np.random.default_rng(seed).uniform(size=len(eta))
        probabilities = cdf_lower + uniform_draws * (cdf_upper - cdf_lower)
        return np.array([eta, special.ndtri(probabilities.clip(1e-16, 1 - 1e-16))])

    @cached_property
    def _influence(self) -> FloatArray:
        return self._evaluate_on_sample(partial(compute_influence, self.fit.linearized_solution), 5)

    @cached_property
    def _standardized_residuals(self) -> FloatArray:
        if not self.fit.family.is_gaussian_identity:
            return np.asarray(self._fitted_and_residuals[1])
        if self.fit.is_linearized:
            return np.asarray(self._influence[1])
        if is_mixed_fit(self.fit):
            task = partial(standardize_residuals, cast("MixedSolution", self.fit.solution))
            return np.asarray(self._evaluate_on_sample(task, 1)[0])
        residuals = self._fitted_and_residuals[1]
        return np.asarray((residuals - residuals.mean()) / (residuals.std() or 1.0))

    @cached_property
    def _deviance_and_pearson_residuals(self) -> FloatArray:
        return self._evaluate_on_sample(partial(compute_signed_residuals, self.fit.solution), 2)

    def _compute_outlyingness(self, residuals: FloatArray) -> FloatArray:
        """Return the magnitudes by which the rows with the plotted `residuals` are labeled."""
        is_gaussian = self.fit.family.is_gaussian_identity
        return np.abs(residuals if is_gaussian else self._deviance_and_pearson_residuals[0])

    @property
    def _label_notes(self) -> list[str]:
        if self._is_marginal:
            return [_MARGINAL_NOTE, _DEVIANCE_LABEL_NOTE]
        family = self.fit.family
        return (
            []
            if family.is_gaussian_identity or not family.has_likelihood
            else [_DEVIANCE_LABEL_NOTE]
        )

    @property
    def _residual_label(self) -> str:
        if not self.fit.family.has_likelihood:
            return "Scaled deviance residual"
        if not self.fit.family.is_gaussian_identity:
            return "Quantile residual"
        if is_mixed_fit(self.fit):
            return f"Conditional residual{', weighted' if self.fit.options.weights else ''}"
        return "Weighted residual" if self.fit.options.weights else "Residual"

    @property
    def _standardized_label(self) -> str:
        return (
            "Standardized residual"
            if self.fit.family.is_gaussian_identity
            else self._residual_label
        )

    @property
    def _fitted_label(self) -> str:
        noun = "Population prediction" if self._is_marginal else "Fitted value"
        return f"{noun}{format_link_suffix(self.fit)}"

    def build_overview_charts(self) -> list[Chart]:
        """Return the residuals-vs-fitted, histogram, Q-Q and scale-location charts."""
        return [
            self.build_residual_chart(None),
            self.build_histogram_chart(),
            self.build_qq_chart(),
            self.build_scale_location_chart(),
        ]

    def build_residual_chart(self, name: str | None, *, scale: str | None = None) -> Chart:
        """Plot residuals against column `name`, or against the fitted values if it is None.

        If `scale` selects a back-transformation, the residuals are on the original response scale.
        """
        x, residuals = self._fitted_and_residuals
        label = self._residual_label
        if back_transform := self.fit.predictor_class(self.fit, scale=scale).back_transform:
            x, observed, _ = self.fit.predictor_class(self.fit, with_response=True, scale=scale)(
                self.fit.statistics.plot_sample
            )
            residuals, label = observed - x, f"Residual of {back_transform.response_name}"
        ticks: list[str] = []
        is_categorical = is_date = False
        magnitudes = self._compute_outlyingness(residuals)
        is_present = np.ones(len(x), bool)
        if name is not None:
            column = self._load_column(name)
            is_categorical, is_date = column.kind in ("factor", "boolean"), column.kind == "date"
            if name in list_random_group_columns(self.fit):
                is_categorical, is_date = True, False
            x, ticks = compute_axis_positions(self.fit, name, column, is_categorical)
            is_present = np.isfinite(x) if column.missing_mask is None else ~column.missing_mask
        labeled_points = self._label_extreme_points(x, residuals, magnitudes * is_present)
        x, residuals = x[is_present], residuals[is_present]
        layers: list[Layer] = [sample_scatter_points(x, residuals), Rule("y", 0)]
        layers += [] if is_categorical else [fit_loess_line(x, residuals)]
        return Chart(
            format_sampled_title(f"Residuals vs {name or 'fitted'}", self.fit),
            name or self._fitted_label,
            label,
            [*layers, labeled_points],
            x_ticks=ticks,
            notes=self._label_notes,
            x_dates=is_date,
        )

    def _label_extreme_points(self, x: FloatArray, y: FloatArray, magnitudes: FloatArray) -> Points:
        """Return the points of the sample with the largest `magnitudes`, with their row labels."""
        row_labels = self.fit.statistics.plot_sample.get_row_labels()
        indices = find_largest_indices(magnitudes, row_labels, LABELED_POINT_COUNT)
        return label_points(x, y, row_labels, indices)

    def _load_column(self, name: str) -> Column:
        """Return column `name` at the plotted rows; in-memory data also supplies unused columns."""
        sample, rows = (
            self.fit.statistics.plot_sample,
            self.fit.get_reported_design("This plot").rows,
        )
        source = self.fit.require_training_data("This plot").bound_formula.source
        if name == self.fit.options.time:
            return sample.columns[TIME_COLUMN]
        is_in_memory = sample is rows.first_batch and source.is_in_memory and name in source.names
        if name not in sample.columns and is_in_memory:
            full_batch = SourceView.from_source(source).without_filters().load_batch([name])
            return full_batch.columns[name].take_rows(np.asarray(sample.row_indices))
        return sample.columns[name if name in sample.columns else resolve_variable(self.fit, name)]

    def build_histogram_chart(self) -> Chart:
        """Plot a histogram of the residuals, with a normal curve of equal mean and variance."""
        residuals = self._fitted_and_residuals[1]
        bin_counts, edges = np.histogram(
            residuals, int(np.clip(2 * len(residuals) ** (1 / 3), 5, 80))
        )
        grid, std = np.linspace(edges[0], edges[-1], 200), residuals.std() or np.nan
        normal_density = np.exp(-(((grid - residuals.mean()) / std) ** 2) / 2) / (
            std * (2 * np.pi) ** 0.5
        )
        normal_curve = Line(
            grid, normal_density * len(residuals) * (edges[1] - edges[0]), 3, "Normal density"
        )
        return Chart(
            "Histogram of residuals",
            self._residual_label,
            "Count",
            [Histogram(edges, bin_counts), normal_curve],
        )

    def build_qq_chart(self) -> Chart:
        """Plot the sorted standardized residuals against normal quantiles, with a 95% envelope."""
        residuals = self._standardized_residuals
        order = np.argsort(residuals)[: np.count_nonzero(~np.isnan(residuals))]
        ranks = np.arange(len(order))
        # Blom's plotting positions (i - 3/8) / (n + 1/4), with i = ranks + 1.
        quantiles = np.full(len(residuals), np.nan)
        quantiles[order] = special.ndtri((ranks + 0.625) / (len(order) + 0.25))
        if len(order) > MAX_POINTS:
            # Thin uniformly on the normal quantile axis, so that the tails keep every point.
            ranks = np.unique((special.ndtr(np.linspace(-6, 6, 2000)) * len(order)).astype(int))
        x = quantiles[order[ranks]]
        # The envelope of independent residuals would be too narrow for correlated ones.
        has_envelope = len(order) > 1 and not self._is_marginal
        envelope = self._compute_envelope(ranks, len(order)) if has_envelope else None
        layers: list[Layer] = [
            Points(x, residuals[order[ranks]]),
            Line(x, x, 7, band=envelope, dashed=True),
            self._label_extreme_points(quantiles, residuals, self._compute_outlyingness(residuals)),
        ]
        return Chart(
            "Normal Q-Q, 95% pointwise envelope" if envelope else "Normal Q-Q",
            "Normal quantile",
            self._standardized_label,
            layers,
            notes=self._label_notes,
        )

    def _compute_envelope(
        self, ranks: IndexArray, residual_count: int
    ) -> tuple[FloatArray, FloatArray]:
        """Return the lower and upper bounds of the sorted residuals at `ranks`.

        They are simulated for up to `MAX_POINTS` observations if each has one residual, and are
        otherwise approximated.
        """
        fit, correlation = self.fit, 1.0
        if not fit.family.is_gaussian_identity:
            pair = self._standardized_residuals, self._deviance_and_pearson_residuals[1]
            with np.errstate(invalid="ignore", divide="ignore"):
                correlation = float(np.nan_to_num(np.corrcoef(*pair)[0, 1]))
        model = ResidualModel(correlation, fit.family.has_dispersion)
        lower, upper = (
            model.approximate_envelope(ranks, residual_count)
            if fit.nobs > MAX_POINTS or fit.nobs != len(self._standardized_residuals)
            else model.simulate_envelope(fit)
        )
        return lower, upper

    def build_scale_location_chart(self) -> Chart:
        """Plot sqrt(|standardized residual|) against the fitted values, with a loess curve."""
        x, y = self._fitted_and_residuals[0], np.sqrt(np.abs(self._standardized_residuals))
        title = format_sampled_title("Scale-location", self.fit)
        return Chart(
            title,
            self._fitted_label,
            f"sqrt |{self._standardized_label.lower()}|",
            [sample_scatter_points(x, y), fit_loess_line(x, y)],
        )

    def build_acf_chart(self) -> Chart:
        """Plot the residual autocorrelations, with 95% bounds under white noise."""
        row_count = self.fit.nobs
        unit_count = self.fit.require_training_data("This plot").design.panel_unit_count
        # R's default of 10 * log10(n) lags, raised to 24 to cover two years of monthly data.
        lag_count = max(
            min(max(int(10 * np.log10(row_count / unit_count)), 24), row_count // unit_count - 1), 1
        )
        lags = np.arange(1, lag_count + 1)
        autocorrelations = self.fit.statistics.compute_autocorrelations(lag_count)
        stem_heights = np.outer(autocorrelations, [0, 1, np.nan]).ravel()
        confidence_bound = float(special.ndtri(0.975) / np.sqrt(row_count))
        layers: list[Layer] = [
            Line(np.repeat(lags, 3), stem_heights, 0),
            Points(lags, autocorrelations),
            Rule("y", confidence_bound, "95% bounds"),
            Rule("y", -confidence_bound),
        ]
        time = self.fit.options.time
        x_label = f"Lag (ordered by {format_option_name(time) if time else 'row'})"
        return Chart("Autocorrelation of residuals", x_label, "Autocorrelation", layers)

    def build_leverage_chart(self) -> Chart:
        """Plot standardized residuals against leverage, with contours of Cook's distance."""
        leverage, standardized, _, cooks_distances, _ = self._influence
        if not self.fit.family.is_gaussian_identity:
            # The contours assume standardized Pearson residuals, so recover those from Cook's D.
            squared_residuals = (
                cooks_distances * self.fit.linearized_solution.rank * (1 - leverage) / leverage
            )
            standardized = np.sign(standardized) * np.sqrt(squared_residuals)
        layers: list[Layer] = [sample_scatter_points(leverage, standardized), Rule("y", 0)]
        y_limit = 1.15 * max(np.nan_to_num(np.abs(standardized)).max(), 2.5)
        grid = np.linspace(0.002, 1.05, 300) * min(leverage.max(), 0.95)
        # With many rows, D = 0.5 is outside the axes, so also draw about half the largest D.
        adaptive_level = float(f"{np.nan_to_num(cooks_distances).max() / 2:.0e}")
        contour_levels = (0.5, 1.0) if adaptive_level > 0.2 else (adaptive_level, 0.5)
        for color, contour_level in zip((1, 3), contour_levels, strict=True):
            contour = np.sqrt(
                contour_level * self.fit.statistics.least_squares_solution.rank * (1 - grid) / grid
            )
            if contour.min() < y_limit:
                x, y = np.r_[grid, np.nan, grid], np.r_[contour, np.nan, -contour]
                layers.append(
                    Line(
                        x,
                        np.where(abs(y) < 2 * y_limit, y, np.nan),
                        color,
                        f"Cook's D = {contour_level:g}",
                        dashed=True,
                    )
                )
        layers.append(self._label_extreme_points(leverage, standardized, cooks_distances))
        title = format_sampled_title("Residuals vs leverage", self.fit)
        y_label = f"Standardized {'Pearson ' * self.fit.is_generalized}residual"
        return Chart(title, "Leverage", y_label, layers, y_limits=(-y_limit, y_limit))
