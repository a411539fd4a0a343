"""The rows and times of a forecast: the observed series followed by the future rows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral

import numpy as np
import pandas as pd

from formulareg.advice import format_option_advice
from formulareg.data.columns import Batch, Column
from formulareg.data.loading import as_source
from formulareg.data.sources.views import SourceView
from formulareg.design.encoding.apply_spec import require_columns
from formulareg.design.rows.row_labels import INDEX_VARIABLE
from formulareg.design.time.lags import TIME_COLUMN
from formulareg.design.time.period_codes import TIME_CODES
from formulareg.design.time.time_frequency import TimeFrequency
from formulareg.errors import DataError, NotAvailableError, SettingError
from formulareg.messages import format_list
from formulareg.model.evaluation import build_prediction_source
from formulareg.model.fit import Fit
from formulareg.solvers.settings import check_integer
from formulareg.type_aliases import DataLike

MAX_FORECAST_STEPS = 2000


@dataclass(frozen=True)
class ForecastHorizon:
    """The history of a single time series and the future rows to forecast, both sorted by time.

    Attributes
    ----------
    past_rows : DataFrame
        The input rows up to the last time that the fit used; none for a saved model.
    future_rows : DataFrame
        The rows to forecast, without the response.
    past_times, future_times : Column
        The time of each past row and of each future row.
    """

    past_rows: pd.DataFrame
    future_rows: pd.DataFrame
    past_times: Column
    future_times: Column

    @classmethod
    def from_fit(cls, fit: Fit, ahead: int | DataLike) -> ForecastHorizon:
        """Build the horizon from `ahead`: a number of steps, or a table of future rows.

        Raises `NotAvailableError` unless `fit` is of a single in-memory series with a time column,
        `SettingError` if `ahead` is a number but other predictors are needed, and `DataError` if
        the number of future rows is out of range or a time is not after the training period.
        """
        _check_single_series(fit)
        if not has_past_rows(fit):
            return cls._from_future_rows(fit, ahead)
        past_rows = _load_past_rows(fit)
        past_times = _evaluate_time_column(fit, past_rows)
        response_names = list_response_columns(fit)
        required_columns = [
            name
            for name in _list_input_columns(fit, fit.model_spec.predictors)
            if name not in response_names
        ]
        if np.isscalar(ahead) and not isinstance(ahead, str):
            future_rows = _build_future_rows(fit, past_rows, past_times, ahead, required_columns)
        else:
            future_rows = _load_future_rows(ahead, required_columns)
            if _has_label_times(fit):
                future_rows = _add_label_times(future_rows, past_times)
        future_times = _evaluate_time_column(fit, future_rows)
        if (
            future_times.missing_mask is not None
            or future_times.to_float64().min() <= past_times.to_float64()[-1]
        ):
            raise DataError(
                f"Each row of a forecast must have a time after {past_times.to_pandas()[-1]}, the "
                "last training time. For other rows, use predict."
            )
        order = np.argsort(future_times.to_float64(), kind="stable")
        return cls(past_rows, future_rows.iloc[order], past_times, future_times.take_rows(order))

    @classmethod
    def _from_future_rows(cls, fit: Fit, ahead: int | DataLike) -> ForecastHorizon:
        """Build the horizon of a model whose only dependence on the past is through adstocks."""
        required_columns = list(fit.model_spec.find_input_types(fit.model_spec.predictors))
        if np.isscalar(ahead) and not isinstance(ahead, str):
            raise _build_future_rows_error(required_columns)
        rows = _load_future_rows(ahead, required_columns)
        times = _evaluate_time_column(fit, rows)
        if times.missing_mask is not None:
            raise DataError("Each row of a forecast must have a time, but one is missing.")
        order = np.argsort(times.to_float64(), kind="stable")
        return cls(rows[:0], rows.iloc[order], times.take_rows(order[:0]), times.take_rows(order))

    def build_batch(self, fit: Fit, columns: list[str]) -> Batch:
        """Return `columns` for the future rows. Lags that refer to future responses are missing."""
        all_rows = pd.concat([self.past_rows, self.future_rows], ignore_index=True)
        batch = build_prediction_source(fit, all_rows, columns, "raise").load_batch(columns)
        return batch.take_rows(np.arange(len(self.past_rows), len(all_rows)))


def list_response_columns(fit: Fit) -> list[str]:
    """Return the names of the data columns that the formula's response reads."""
    assert fit.model_spec.response is not None
    return fit.model_spec.list_node_columns(fit.model_spec.response)


def has_past_rows(fit: Fit) -> bool:
    """Return whether the training rows of `fit` are in memory."""
    return fit.training is not None and fit.training.design.rows.source.is_in_memory


def _check_single_series(fit: Fit) -> None:
    options = fit.options
    if options.time is None or "time" in options.array_valued_options:
        raise NotAvailableError(
            "A forecast requires a fit with a time column, as in "
            f"{format_option_advice(time='date')}."
        )
    if options.panel or options.by:
        raise NotAvailableError(
            "A forecast requires a single time series, but this fit has panel or by. Use predict."
        )
    if not has_past_rows(fit):
        lag_spec = fit.model_spec.lag_spec
        if lag_spec and lag_spec.adstocks and not lag_spec.shifts:
            return  # an adstock holds its own history
        fit.require_training_data("A forecast")
        raise NotAvailableError(
            "A forecast requires the training rows in memory, and this data is streamed. Use "
            "predict."
        )


def _has_label_times(fit: Fit) -> bool:
    """Return whether the times are the labels of the training rows, and not a column."""
    names = fit.require_training_data("A forecast").bound_formula.original_source.names
    return fit.options.time == INDEX_VARIABLE and INDEX_VARIABLE not in names


def _add_label_times(rows: pd.DataFrame, past_times: Column) -> pd.DataFrame:
    """Return `rows` with their labels as the time column. Rows numbered from 0 follow `past_times`."""
    if INDEX_VARIABLE in rows:
        return rows
    is_numbered = rows.index.equals(pd.RangeIndex(len(rows)))
    times = _generate_future_times(past_times, len(rows)) if is_numbered else rows.index
    return rows.assign(**{INDEX_VARIABLE: times})


def _list_input_columns(fit: Fit, columns: list[str]) -> list[str]:
    """Return the names of the input columns from which the time and `columns` are computed."""
    source = SourceView.from_source(fit.require_training_data("A forecast").bound_formula.source)
    return list(
        dict.fromkeys(
            [*source.find_input_columns([TIME_COLUMN]), *fit.model_spec.find_input_types(columns)]
        )
    )


def _evaluate_time_column(fit: Fit, rows: pd.DataFrame) -> Column:
    source = fit.options.add_time_and_panel_columns(as_source(rows), fit.model_spec.interpreter.env)
    return source.load_batch([TIME_COLUMN]).columns[TIME_COLUMN]


def _load_past_rows(fit: Fit) -> pd.DataFrame:
    """Return the input rows up to the last training time, sorted by time.

    Rows that `subset` excluded are included, because they provide history for lags.
    """
    training = fit.require_training_data("A forecast")
    input_columns = _list_input_columns(fit, list(fit.model_spec.column_types))
    rows = (
        SourceView.from_source(training.bound_formula.original_source)
        .without_filters()
        .load_batch(input_columns)
        .to_pandas()
    )
    if _has_label_times(fit):
        rows[INDEX_VARIABLE] = rows.index
    rows = rows.reset_index(drop=True)
    times = _evaluate_time_column(fit, rows).to_float64()
    last_time = training.design.rows.first_batch.columns[TIME_COLUMN].to_float64().max()
    order = np.argsort(times, kind="stable")
    return rows.iloc[order[times[order] <= last_time]]


def _load_future_rows(ahead: DataLike, columns: list[str]) -> pd.DataFrame:
    source = as_source(ahead)
    require_columns(columns, source.names)
    if INDEX_VARIABLE in source.names:  # it takes precedence over the row labels as the time
        columns = list(dict.fromkeys([*columns, INDEX_VARIABLE]))
    rows = source.map_rows(columns, Batch.to_pandas)
    if not 0 < len(rows) <= MAX_FORECAST_STEPS:
        raise DataError(f"ahead must have 1 to {MAX_FORECAST_STEPS:,} rows, not {len(rows):,}.")
    return rows


def _build_future_rows_error(required_columns: list[str]) -> SettingError:
    return SettingError(
        f"The forecast depends on {format_list(required_columns)}. Instead of a number of "
        "steps, give the future rows with those columns."
    )


def _build_future_rows(
    fit: Fit,
    past_rows: pd.DataFrame,
    past_times: Column,
    step_count: object,
    required_columns: list[str],
) -> pd.DataFrame:
    """Return the time column of the next `step_count` rows, which must be the only input."""
    check_integer("The number of forecast steps", step_count, 1, MAX_FORECAST_STEPS)
    assert isinstance(step_count, Integral)
    time_column = fit.options.time
    if required_columns != ([] if _has_label_times(fit) else [time_column]):
        raise _build_future_rows_error(required_columns)
    future_times = _generate_future_times(past_times, int(step_count))
    is_text = isinstance(past_rows[time_column].iloc[-1], str)
    return pd.DataFrame({time_column: future_times.astype(str) if is_text else future_times})


def _generate_future_times(past_times: Column, step_count: int) -> pd.Index:
    """Return the `step_count` times after `past_times`, at their inferred frequency."""
    frequency = TimeFrequency.from_times(past_times)
    past_index: pd.Index = pd.Index(frequency.decode_dates(past_times).to_pandas())
    last_time, steps = past_index[-1], np.arange(1, step_count + 1) * frequency.step
    if frequency.unit == "whole":
        integer_times: pd.Index = pd.Index(last_time + steps)
        return integer_times
    if frequency.unit == "fraction":
        ticks = frequency.to_ticks(past_times)[-1] + steps
        fractional_times: pd.Index = pd.Index(frequency.origin + ticks * frequency.tick_size)
        return fractional_times
    # A short month clips the day, so a series on the 30th continues from February 28 to March 30.
    past_dates = pd.DatetimeIndex(past_index)
    day = int(past_dates.day.max()) if past_dates[-1].is_month_end else past_dates[-1].day
    offset_factories: dict[str, Callable[[int], pd.offsets.BaseOffset]] = {
        "month": lambda n: pd.DateOffset(months=n, day=day),
        "weekday": pd.offsets.BDay,
        "day": lambda n: pd.DateOffset(days=n),
        "instant": pd.offsets.Micro,
    }
    is_month_end = frequency.unit == "month" and past_dates.is_month_end.all()
    make_offset = pd.offsets.MonthEnd if is_month_end else offset_factories[frequency.unit]
    dates = pd.DatetimeIndex([last_time + make_offset(n) for n in steps.tolist()])
    return (
        dates
        if frequency.time_code is None
        else TIME_CODES[frequency.time_code].encode(dates).astype(np.int64)
    )
