"""The table that `forecast` returns."""

from typing import ClassVar, Self

import numpy as np
import pandas as pd

from formulareg.data.conversion import from_pandas
from formulareg.design.time.lags import TIME_COLUMN
from formulareg.model.fit import Fit
from formulareg.reporting.render.charts import Chart, Line
from formulareg.results.display_frames import ReportFrame
from formulareg.results.drawings import Drawable


class Forecast(Drawable, ReportFrame):  # type: ignore[misc]  # overrides plot
    """The table of `forecast`. Its `plot()` shows the observed series and the forecast."""

    # pandas requires a subclass to declare its additional attributes in `_metadata`.
    _metadata: ClassVar[list[str]] = ["_observed_lines", "_response_label"]
    _observed_lines: list[Line]  # empty for a saved model
    _response_label: str

    @classmethod
    def from_table(cls, table: pd.DataFrame, fit: Fit, scale: str | None) -> Self:
        """Wrap the forecasts in `table`, and attach the observed series of `fit` on `scale`."""
        predictor = fit.predictor_class(fit, with_response=True, should_warn=False, scale=scale)
        forecast = cls(table)
        forecast.attrs = table.attrs
        forecast._observed_lines = []
        if fit.training is not None:
            times = fit.statistics.plot_sample.columns[TIME_COLUMN].to_float64()
            order = np.argsort(times)
            responses = predictor(fit.statistics.plot_sample)[1, order]
            forecast._observed_lines.append(Line(times[order], responses, 0, "observed"))
        forecast._response_label = (
            predictor.back_transform.response_name
            if predictor.back_transform
            else fit.response_label
        )
        return forecast

    def _build_chart(self) -> Chart:
        times = from_pandas(self.index.to_series())
        band = (self["lower"].to_numpy(), self["upper"].to_numpy()) if "lower" in self else None
        forecast_line = Line(times.to_float64(), self["fit"].to_numpy(), 1, "forecast", band)
        return Chart(
            "Forecast",
            str(self.index.name),
            self._response_label,
            [*self._observed_lines, forecast_line],
            x_dates=times.kind == "date",
        )
