"""The chart of observed against predicted responses."""

import numpy as np

from formulareg.data.columns import Batch
from formulareg.errors import DataError, SettingError
from formulareg.model.evaluation import build_prediction_source
from formulareg.model.fit import Fit
from formulareg.reporting.plots.scatter_helpers import sample_row_indices
from formulareg.reporting.render.charts import Chart, Layer, Line, Points
from formulareg.type_aliases import DataLike, FloatArray


def build_observed_chart(fit: Fit, *, new: DataLike = None, scale: str | None = None) -> Chart:
    """Plot observed against predicted responses on `new`, or on the training rows if it is None.

    Raise `SettingError` if `scale` is "link", and `DataError` if no row is complete.
    """
    if scale == "link":
        raise SettingError(
            'scale="link" does not apply to the observed plot, which is on the response scale. '
            "Omit scale."
        )
    predictor = fit.predictor_class(fit, "average", with_response=True, scale=scale)

    def predict_with_response(batch: Batch) -> FloatArray:
        return predictor(batch)[[0, -2]]

    if new is None:
        pairs = predict_with_response(fit.statistics.plot_sample)
    else:
        columns = list(fit.model_spec.column_types)
        source = build_prediction_source(fit, new, columns, "average")
        pairs = np.hstack(
            source.reduce(columns, lambda _, batches: list(map(predict_with_response, batches)))
        )
    complete_pairs = pairs[:, ~np.isnan(pairs).any(axis=0)]
    if not complete_pairs.size:
        raise DataError(
            "The observed plot needs a complete row, but every row has a missing value."
        )
    predicted, observed = complete_pairs[:, sample_row_indices(complete_pairs.shape[1])]
    axis_limits = np.array([complete_pairs.min(), complete_pairs.max()])
    layers: list[Layer] = [
        Points(predicted, observed),
        Line(axis_limits, axis_limits, 3, "Observed = predicted", dashed=True),
    ]
    response_label = (
        predictor.back_transform.response_name if predictor.back_transform else fit.response_label
    )
    title = f"Observed vs predicted, {'training' if new is None else 'new'} data"
    notes = []
    if len(predicted) < pairs.shape[1]:
        notes.append(f"{len(predicted):,} of {pairs.shape[1]:,} rows are shown.")
    return Chart(
        title, f"Predicted {response_label}", f"Observed {response_label}", layers, notes=notes
    )
