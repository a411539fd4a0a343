"""Time-series forecasts, which are recursive if the model has lags of the response."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from formulareg.advice import format_call_advice
from formulareg.data.columns import Batch, Column
from formulareg.design.blocks import Block
from formulareg.design.encoding.encoder import Encoder
from formulareg.errors import DataError, NotAvailableError, SettingError
from formulareg.inference.marginal.estimates import encode_design_at, estimate_linear_combinations
from formulareg.model.back_transform import (
    BackTransform,
    is_response_transformed,
    resolve_back_transform,
)
from formulareg.model.evaluation import (
    build_prediction_task,
    check_interval,
    describe_transformed_scale,
)
from formulareg.model.fit import Fit
from formulareg.model.forecast_index import ForecastHorizon, list_response_columns
from formulareg.model.prediction import compute_t_quantile
from formulareg.model.row_mapping import map_training_rows
from formulareg.type_aliases import FloatArray

# Finite-difference step for the impulse responses, as a multiple of the residual RMSE.
_RELATIVE_SHOCK_SIZE = 1e-3


def compute_forecast(
    fit: Fit,
    forecast_index: ForecastHorizon,
    interval: str | None,
    alpha: float | None,
    scale: str | None,
) -> pd.DataFrame:
    """Return a table of forecasts, indexed by the future times of `forecast_index`.

    Its columns are "fit" and, if `interval` is set, "lower" and "upper" at level 1 - `alpha`.
    `scale="original"` inverts a log or square-root transform of the response. Raises `DataError`
    if a required lag of the response is unavailable, and `NotAvailableError` if the model does not
    support a recursive forecast or its intervals.
    """
    if scale == "link":
        raise SettingError("scale must be 'original' or omitted for a forecast, not 'link'.")
    if fit.family.list_prediction_labels(False):
        raise NotAvailableError(
            f"This {fit.family.name} fit has no forecast of a number. For the probabilities of "
            f"future rows, use {format_call_advice('predict')}."
        )
    check_interval(fit, interval, alpha, None)
    rows = forecast_index.build_batch(fit, fit.model_spec.predictors)
    response_lags = _find_response_lags(fit)
    if response_lags:
        _check_lags_available(fit, forecast_index, rows, response_lags)
        table = _RecursiveForecaster(fit, rows, response_lags).build_forecast_table(
            interval, 0.05 if alpha is None else alpha, scale
        )
        notes = [
            "The forecast is recursive: later steps use earlier forecasts as the lagged response."
        ]
    else:
        task = build_prediction_task(fit, interval, alpha, "raise", None, scale)
        table, notes = pd.DataFrame(task(rows)), []
    if interval == "prediction":
        notes.append(
            "The intervals assume uncorrelated errors. Check the fit with "
            f"{format_call_advice('plot', 'acf')}."
        )
    table.index = pd.Index(forecast_index.future_times.to_pandas(), name=fit.options.time)
    column_names = ["fit", "lower", "upper"] if interval else ["fit"]
    table.columns = pd.Index(column_names, name=describe_transformed_scale(fit, scale))
    table.attrs["notes"] = notes
    return table


def _find_response_lags(fit: Fit) -> dict[str, int]:
    """Return the lag order of each predictor that is a lag of the response, by column name.

    Raises `NotAvailableError` for a lead of the response, or if the response cannot be recovered
    from a prediction.
    """
    model_spec = fit.model_spec
    shifts = model_spec.lag_spec.shifts if model_spec.lag_spec else {}
    response_names = list_response_columns(fit)
    for name, adstock in model_spec.lag_spec.adstocks.items() if model_spec.lag_spec else ():
        if not adstock.input_types.keys().isdisjoint(response_names):
            raise NotAvailableError(
                f"A forecast is not available with {name}, which reads the response. Use lags of "
                "the response instead."
            )
    response_lags = {
        name: lag
        for name, (column, lag) in shifts.items()
        if column in response_names and name in model_spec.predictors
    }
    if not response_lags:
        return {}
    if min(response_lags.values()) < 0:
        raise NotAvailableError("A model with a lead of its response cannot be forecast.")
    back_transform = BackTransform.from_model_spec(model_spec)
    name = back_transform.response_name if back_transform else fit.response_label
    is_number = model_spec.column_types.get(name) == "number" and not fit.family.has_trials
    if not is_number or (is_response_transformed(model_spec) and back_transform is None):
        raise NotAvailableError(
            "A recursive forecast requires a numeric response, or its log or square root, not "
            f"{fit.response_label}. Instead of diff(y) ~ x, write y ~ offset(lag(y)) + x."
        )
    return response_lags


def _check_lags_available(
    fit: Fit, forecast_index: ForecastHorizon, rows: Batch, response_lags: dict[str, int]
) -> None:
    """Raise `DataError` unless each lag is an observed value or the forecast of an earlier step."""
    assert fit.model_spec.lag_spec is not None
    time_frequency = fit.model_spec.lag_spec.time_frequency
    ticks = np.r_[
        time_frequency.to_ticks(forecast_index.past_times)[-1],
        time_frequency.to_ticks(forecast_index.future_times),
    ]
    if (np.diff(ticks) != time_frequency.step).any():
        raise DataError("A recursive forecast requires one row for each consecutive future time.")
    for name, lag in response_lags.items():
        missing_mask = rows.columns[name].missing_mask
        if missing_mask is not None and missing_mask[:lag].any():
            raise DataError(
                f"The forecast requires {name}, which is missing from the training series."
            )


@dataclass
class _RecursiveForecaster:
    """Forecaster that substitutes each step's prediction into the response lags of later steps.

    Attributes
    ----------
    rows : Batch
        The predictors, with one row per forecast step.
    response_lags : dict of str to int
        The lag order of each column of `rows` that is a lag of the response.
    """

    fit: Fit
    rows: Batch
    response_lags: dict[str, int]

    def build_forecast_table(
        self, interval: str | None, alpha: float, scale: str | None
    ) -> pd.DataFrame:
        """Return one row per step: the forecast, then its bounds if `interval` is set.

        The variance of a prediction interval adds the errors of all steps so far, propagated by
        the impulse responses and assumed uncorrelated, to the variance from the coefficients.
        """
        fit, horizon = self.fit, len(self.rows)
        back_transform = (
            resolve_back_transform(fit.model_spec, scale)
            if fit.family.is_gaussian_identity
            else None
        )
        if interval is None and back_transform is None:
            return pd.DataFrame(self.simulate_paths(np.zeros((horizon, 1)))[0])
        shock_size = _RELATIVE_SHOCK_SIZE * (
            fit.statistics.residual_sums.compute_error_metrics()["rmse"] or 1.0
        )
        paths, responses = self.simulate_paths(
            np.c_[np.zeros(horizon), shock_size * np.eye(horizon)]
        )
        forecasts = paths[:, 0]
        # Entry [i, j] is the derivative of step i with respect to the error at step j.
        impulse_responses = (paths[:, 1:] - paths[:, :1]) / shock_size
        error_scales = np.sqrt((impulse_responses**2).sum(axis=1))
        bounds = np.zeros((0, horizon))
        if interval is not None:
            variance = self._compute_standard_errors(impulse_responses, responses[:, 0], alpha) ** 2
            if interval == "prediction":
                variance += fit.linearized_solution.scale.variance * error_scales**2
            half_width = compute_t_quantile(fit, alpha) * np.sqrt(variance)
            bounds = forecasts + np.outer([-1, 1], half_width)
        if back_transform is not None:
            smearing_factors = self._compute_smearing_factors(back_transform, error_scales)
            forecasts = back_transform.compute_smeared_mean(forecasts, smearing_factors)
            bounds = (
                back_transform.invert_values(bounds)
                if interval == "prediction"
                else back_transform.compute_smeared_mean(bounds, smearing_factors)
            )
            bounds = np.sort(bounds, axis=0)  # a logarithm with a base below 1 is decreasing
        return pd.DataFrame(np.vstack([forecasts, bounds]).T)

    def simulate_paths(self, shocks: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Run the recursion with additive errors `shocks`, of shape (n_steps, n_paths).

        Returns the paths on the scale of the formula's left-hand side, and the same paths on the
        original scale of the response. Both have the shape of `shocks`.
        """
        predictor = self.fit.predictor_class(self.fit)
        back_transform = BackTransform.from_model_spec(self.fit.model_spec)
        paths, responses = np.zeros((2, *shocks.shape))
        for step, step_shocks in enumerate(shocks):
            batch = self.rows.take_rows(np.full(len(step_shocks), step))
            for name, lag in self.response_lags.items():
                if lag <= step:
                    batch.columns[name] = _make_numeric_column(responses[step - lag])
            paths[step] = predictor(batch)[0] + step_shocks
            responses[step] = (
                back_transform.invert_values(paths[step]) if back_transform else paths[step]
            )
        return paths, responses

    def _compute_standard_errors(
        self, impulse_responses: FloatArray, responses: FloatArray, alpha: float
    ) -> FloatArray:
        """Return the delta-method standard errors of the forecasts, of shape (n_steps,).

        An error in the coefficients perturbs every step's prediction, so it propagates through
        `impulse_responses`. `responses` holds the point forecasts on the original scale.
        """
        fit = self.fit
        if (
            not fit.is_linearized
            or not fit.family.is_gaussian_identity
            or fit.solution.absorbed_effects is not None
        ):
            raise NotAvailableError(
                "A recursive forecast has intervals only for least squares without fixed "
                "effects. Omit interval."
            )
        filled_columns = {
            name: _make_numeric_column(
                np.r_[self.rows.columns[name].to_float64()[:lag], responses[:-lag]]
            )
            for name, lag in self.response_lags.items()
        }
        rows = replace(self.rows, columns=self.rows.columns | filled_columns)
        design = encode_design_at(Encoder(fit.model_spec, with_response=False), rows).T
        gradients = np.c_[np.full(len(rows), fit.model_spec.intercept), design]
        return estimate_linear_combinations(
            fit, "forecast", impulse_responses @ gradients, alpha, 1e-7
        )["se"]

    def _compute_smearing_factors(
        self, back_transform: BackTransform, error_scales: FloatArray
    ) -> FloatArray:
        """Return Duan's smearing factors, of shape (n_factors, n_steps).

        For each step, the training residuals are multiplied by its entry of `error_scales`, the
        ratio of its forecast-error standard deviation to that of a single step.
        """

        def compute_residuals(block: Block) -> FloatArray:
            return np.array([self.fit.solution.compute_residuals(block), block.w])

        (residuals, weights), _ = map_training_rows(self.fit, "A forecast", compute_residuals)
        return np.array(
            [
                back_transform.compute_smearing_terms(error_scale * residuals)
                @ weights
                / weights.sum()
                for error_scale in error_scales
            ]
        ).T


def _make_numeric_column(values: FloatArray) -> Column:
    missing_mask = np.isnan(values)
    return Column("number", values, missing_mask=missing_mask if missing_mask.any() else None)
