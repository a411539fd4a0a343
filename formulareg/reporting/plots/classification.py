"""Calibration and ROC charts of models that predict probabilities."""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy import special

from formulareg.errors import DataError
from formulareg.inference.classification import compute_block_outcomes, compute_new_data_outcomes
from formulareg.model.fit import Fit
from formulareg.model.likelihoods import compute_roc_curve
from formulareg.model.row_mapping import map_new_rows
from formulareg.reporting.plots.scatter_helpers import build_truncation_notes
from formulareg.reporting.render.charts import Chart, Layer, Line, Points
from formulareg.type_aliases import DataLike, FloatArray, IndexArray

_RANDOM_EFFECTS_NOTE = (
    "The random effects were estimated from these rows, so the predictions separate the outcomes "
    "better than they would on new data."
)
_BIN_COUNT, _ROC_POINT_COUNT, _MAX_SERIES = 10, 1000, 10


def _collect_outcomes(fit: Fit, new_data: DataLike) -> tuple[FloatArray, list[str]]:
    """Return the outcomes of `new_data` (if None, of the plot sample) and notes on dropped rows.

    The outcomes have shape (3, n_rows): linear predictor, event weight and non-event weight.
    """
    if new_data is not None:
        return compute_new_data_outcomes(fit, new_data, "average")
    task = partial(compute_block_outcomes, fit)
    outcomes = map_new_rows(
        fit, fit.statistics.plot_sample, task, 3, with_response=True, weights=fit.options.weights
    )
    return outcomes, [_RANDOM_EFFECTS_NOTE] if fit.model_spec.random_groups else []


def assign_equal_weight_bins(x: FloatArray, weights: FloatArray, bin_count: int) -> IndexArray:
    """Return a bin index for each value of `x`, so that the bins have about equal total weight.

    Indices are consecutive from 0 and increase with `x`. Tied values share a bin, so there may be
    fewer than `bin_count` bins.
    """
    value_indices = np.unique(x, return_inverse=True)[1]
    weight_totals = np.bincount(value_indices, weights)
    midpoint_quantiles = (weight_totals.cumsum() - weight_totals / 2) / weight_totals.sum()
    # A last value of negligible weight, such as a separated row, has a quantile of 1.
    bins = np.minimum((midpoint_quantiles * bin_count).astype(int), bin_count - 1)
    return np.unique(bins[value_indices], return_inverse=True)[1]


def build_calibration_chart(fit: Fit, *, new: DataLike = None) -> Chart:
    """Plot observed proportions against mean predicted probabilities, with 95% Wilson intervals.

    The rows are those of `new`, or the training rows if it is None. Bins have equal total binomial
    variance rather than equal counts, so that they do not cluster near 0 when events are rare.
    """
    (eta, events, non_events), notes = _collect_outcomes(fit, new)
    points = _bin_probabilities(fit, eta, events, events + non_events)
    return _build_calibration_panel([points], "" if new is None else " on new data", notes)


def build_outcome_calibration_chart(fit: Fit) -> Chart:
    """Return `build_calibration_chart` with a series for each level of a categorical response."""
    rows = fit.statistics.plot_sample
    predictor = fit.predictor_class(fit, with_response=True, should_warn=False)
    log_odds, _, codes, _ = predictor.predict_on_model_scale(rows)
    weights = rows.compute_weights(fit.options.weights)
    weights = np.ones(len(rows)) if weights is None else weights
    series = [
        replace(
            _bin_probabilities(fit, log_odds[code], weights * (codes[0] == code), weights),
            colour=code,
            label=f"{fit.response_label} = {level}",
        )
        for code, level in enumerate(predictor.labels[:_MAX_SERIES])
    ]
    notes = build_truncation_notes(len(series), len(predictor.labels), "outcomes")
    return _build_calibration_panel(series, "", notes)


def _bin_probabilities(fit: Fit, eta: FloatArray, events: FloatArray, trials: FloatArray) -> Points:
    """Return each bin's mean probability and observed proportion, with a 95% Wilson interval."""
    probabilities = fit.family.compute_mean(eta)
    bins = assign_equal_weight_bins(
        eta.round(10), trials * probabilities * (1 - probabilities), _BIN_COUNT
    )
    expected_events, observed_events, bin_trials = (
        np.bincount(bins, values) for values in (probabilities * trials, events, trials)
    )
    proportions, z = observed_events / bin_trials, float(special.ndtri(0.975))
    centers = (observed_events + z**2 / 2) / (bin_trials + z**2)
    half_widths = z * np.sqrt(observed_events * (1 - proportions) + z**2 / 4) / (bin_trials + z**2)
    error_bars = np.array(
        [proportions - centers + half_widths, centers + half_widths - proportions]
    ).clip(0)
    return Points(expected_events / bin_trials, proportions, 0, error_bars)


def _build_calibration_panel(series: list[Points], title_suffix: str, notes: list[str]) -> Chart:
    maxima = (np.max([item.x, item.y + np.asarray(item.errors)[1]]) for item in series)
    axis_limits, color = np.array([0, max(maxima)]), 3 if len(series) == 1 else -1
    layers: list[Layer] = [
        Line(axis_limits, axis_limits, color, "Perfect calibration", dashed=True),
        *series,
    ]
    title = f"Calibration{title_suffix}, 95% intervals"
    return Chart(title, "Predicted probability", "Observed proportion", layers, notes=notes)


def build_roc_chart(fit: Fit, *, new: DataLike = None) -> Chart:
    """Plot the ROC curve and its AUC on `new`, or on the training rows if it is None.

    Raise `DataError` if only one outcome occurs.
    """
    outcomes, notes = _collect_outcomes(fit, new)
    fpr, tpr = compute_roc_curve(*outcomes)
    if np.isnan(fpr + tpr).any():
        raise DataError(
            f"The roc plot needs both outcomes of {fit.response_label}, but the data has only one."
        )
    # Thin the curve uniformly in fpr + tpr, which increases from 0 to 2 along it.
    point_indices = np.unique(np.searchsorted(fpr + tpr, np.linspace(0, 2, _ROC_POINT_COUNT)))
    layers = [
        Line(fpr[point_indices], tpr[point_indices], 0, f"AUC = {np.trapezoid(tpr, fpr):.3f}"),
        Line(np.arange(2.0), np.arange(2.0), 3, "Random classifier", dashed=True),
    ]
    title = f"ROC curve, {'training' if new is None else 'new'} data"
    return Chart(title, "False positive rate", "True positive rate", layers, notes=notes)
