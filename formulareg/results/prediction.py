"""The prediction, forecasting and scoring methods of `Result`."""

from __future__ import annotations

from contextlib import nullcontext
from typing import overload

import pandas as pd

from formulareg.decorators import wrap_public_members
from formulareg.model.evaluation import (
    build_prediction_job,
    compute_test_scores,
    describe_transformed_scale,
)
from formulareg.model.extrapolation import monitor_extrapolation
from formulareg.model.fit import Fit
from formulareg.resampling.prediction_intervals import ensure_interval_residuals
from formulareg.results.display_frames import as_report_table
from formulareg.solvers.settings import check_boolean
from formulareg.type_aliases import DataLike, FilePath, RowValues
lazy from formulareg.data.writing import write_rows
lazy from formulareg.inference.classification import build_confusion_matrix
lazy from formulareg.inference.forecasts import compute_forecast
lazy from formulareg.model.forecast_index import ForecastHorizon
lazy from formulareg.results.forecasts import Forecast


@wrap_public_members
class PredictionMixin:
    """Mixin that provides the methods of `Result` that apply the model to new data."""

    _fit: Fit

    def _prepare_prediction_fit(self, interval: str | None, random: bool) -> Fit:
        check_boolean("random", random)
        fit = ensure_interval_residuals(self._fit, interval)
        return fit if random else fit.ignore_groups()

    @overload
    def predict(
        self,
        new: DataLike | None = None,
        *,
        interval: None = None,
        alpha: float | None = None,
        unseen: str = "raise",
        weights: RowValues | None = None,
        scale: str | None = None,
        random: bool = True,
    ) -> pd.Series[float]: ...

    @overload
    def predict(
        self,
        new: DataLike | None = None,
        *,
        interval: str,
        alpha: float | None = None,
        unseen: str = "raise",
        weights: RowValues | None = None,
        scale: str | None = None,
        random: bool = True,
    ) -> pd.DataFrame: ...

    def predict(
        self,
        new: DataLike | None = None,
        *,
        interval: str | None = None,
        alpha: float | None = None,
        unseen: str = "raise",
        weights: RowValues | None = None,
        scale: str | None = None,
        random: bool = True,
    ) -> pd.Series[float] | pd.DataFrame:
        """Predict the response for each row, optionally with intervals.

        Parameters
        ----------
        $new
        $interval_and_alpha
        $unseen
        weights : float, str or array, optional
            The weights of the new observations, for prediction intervals. The default is 1.
        $prediction_scale
        random : bool
            For a mixed model, whether to use the random effects of known groups. False predicts
            for the population, as for a new group, and does not require the grouping columns.

        Returns
        -------
        Series or DataFrame
            The predictions, indexed by row label. With `interval`, the columns are fit, lower and
            upper. A prediction is NaN if a predictor is missing or if it is not estimable. An
            ordinal or multinomial fit has a column of probabilities for each level, and with
            `interval` those columns under each of fit, lower and upper.

        Warns
        -----
        FormulaRegWarning
            If a numeric predictor is outside its training range by more than half of that range.
        """
        fit = self._prepare_prediction_fit(interval, random)
        job = build_prediction_job(fit, new, interval, alpha, unseen, weights, scale)
        with nullcontext(job.task) if new is None else monitor_extrapolation(fit, job.task) as task:
            predictions: pd.Series[float] | pd.DataFrame = job.source.map_rows(job.columns, task)
        return predictions

    def forecast(
        self,
        ahead: int | DataLike,
        *,
        interval: str | None = None,
        alpha: float | None = None,
        scale: str | None = None,
    ) -> Forecast:
        """Forecast a time series beyond the last training time. The fit must have `time`.

        Lags start from the training data. Lags of the response then use the forecasts of earlier
        steps, never response values in `ahead`. Intervals account for the errors of earlier steps
        and for the uncertainty of the coefficients. An adstock continues from the training data.

        Parameters
        ----------
        ahead : int, DataFrame, mapping or path
            The number of steps, or the future rows if the model needs predictors other than time.
        $interval_and_alpha
        $prediction_scale

        Returns
        -------
        DataFrame
            The forecast `fit`, and with `interval` also lower and upper, indexed by time. The
            table has a `plot()` method.

        Examples
        --------
        >>> fit = fr.ols("value ~ lag(value)", "datasets::Nile", time="time")
        >>> fit.forecast(2, interval="prediction").index.tolist()
        [1971, 1972]
        """
        horizon = ForecastHorizon.from_fit(self._fit, ahead)
        table = compute_forecast(
            ensure_interval_residuals(self._fit, interval), horizon, interval, alpha, scale
        )
        return Forecast.from_table(table, self._fit, scale)

    def write_predictions(
        self,
        new: DataLike,
        path: FilePath | None = None,
        *,
        interval: str | None = None,
        alpha: float | None = None,
        unseen: str = "raise",
        scale: str | None = None,
        beside: bool = False,
        random: bool = True,
    ) -> list[str]:
        """Write predictions to a file in batches, without holding all of them in memory.

        Parameters
        ----------
        $new
        path : str or Path, optional
            A .csv, .tsv or .parquet file. The default is standard output.
        $interval_and_alpha
        $unseen
        $prediction_scale
        beside : bool
            Whether to write the columns of `new` before the predictions.
        random : bool
            For a mixed model, whether to use the random effects of known groups, as in `predict`.

        Returns
        -------
        list of str
            Notes on how the data was read, and on the scale of the predictions.
        """
        fit = self._prepare_prediction_fit(interval, random)
        job = build_prediction_job(fit, new, interval, alpha, unseen, None, scale)
        output_columns = ["fit", "lower", "upper"] if interval else ["fit"]
        if labels := fit.family.list_prediction_labels(scale == "link"):
            output_columns = [f"{name} {label}" for name in output_columns for label in labels]
        copied_columns = list(job.source.names) if beside else []
        output_path = None if path is None else str(path)
        with monitor_extrapolation(fit, job.task) as task:
            write_rows(job.source, job.columns, task, output_columns, output_path, copied_columns)
        notes = job.source.get_read_notes(job.columns)
        if scale_label := describe_transformed_scale(self._fit, scale):
            notes.append(f"The predictions are on the scale of {scale_label}.")
        return notes

    def score(
        self, new: DataLike, *, unseen: str = "raise", scale: str | None = None
    ) -> pd.Series[float]:
        """Compute prediction error metrics on test data.

        Parameters
        ----------
        new : DataFrame, mapping or path
            The test rows, including the response. Rows with missing values are excluded, and a row
            counts as many times as its value of the fit's `freq_weights`, if it has that column.
        $unseen
        scale : "original", optional
            Compute errors on the original scale of a log or square-root response.

        Returns
        -------
        Series
            The unweighted mse, rmse, mae, max_error and r2. For a generalized model, the mean
            deviance comes first, and a likelihood of counts adds log_loss. For a binomial model,
            log_loss, brier and auc, computed per trial, replace the other metrics; an ordinal or
            multinomial model has accuracy for auc. A note reports the number of excluded rows.
        """
        return as_report_table(compute_test_scores(self._fit, new, unseen, scale))

    def confusion(
        self, new: DataLike | None = None, *, threshold: float = 0.5, unseen: str = "raise"
    ) -> pd.DataFrame:
        """Compute the confusion matrix of a binomial, ordinal or multinomial model.

        Parameters
        ----------
        new : DataFrame, mapping or path, optional
            The test rows, including the response and any weights of the fit. The default is the
            training rows.
        threshold : float
            For a binomial model, the event is predicted if its probability is greater than this
            value. The other models predict the most probable level.
        $unseen

        Returns
        -------
        DataFrame
            The counts, with observed classes as rows and predicted classes as columns, and the
            event last. The accuracy, sensitivity, specificity and precision are in its notes and
            in `attrs`; more than two levels have only the accuracy.

        Examples
        --------
        >>> fit = fr.glm("I(Sales > 15) ~ TV", "marketing", family="binomial")
        >>> int(fit.confusion(threshold=0.3).to_numpy().sum())
        200
        """
        return as_report_table(build_confusion_matrix(self._fit, new, threshold, unseen))
