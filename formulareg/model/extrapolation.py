"""The warning about predictions far outside the training range of a predictor."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from formulareg.data.columns import Batch
from formulareg.data.sources.base import RowResults
from formulareg.errors import DataError, emit_warning
from formulareg.messages import format_list
from formulareg.model.fit import Fit
from formulareg.model.predictor_ranges import PredictorRanges, list_continuous_predictors
from formulareg.runtime.merging import merge_all
from formulareg.type_aliases import FloatArray

type _PredictionTask = Callable[[Batch], RowResults]


@contextmanager
def monitor_extrapolation(fit: Fit, task: _PredictionTask) -> Iterator[_PredictionTask]:
    """Yield `task` in a form that records the ranges of its batches, and warn once on exit.

    The warning names each predictor with a value more than half its training range outside that
    range. Batches that run later or in another process, as under Dask, are not checked.
    """
    names = list_continuous_predictors(fit.model_spec)
    find_ranges = partial(PredictorRanges.from_batch, fit.model_spec, names)
    batch_ranges: list[PredictorRanges] = []

    def run_task(batch: Batch) -> RowResults:
        results = task(batch)
        batch_ranges.append(find_ranges(batch))
        return results

    yield run_task
    if not (names and batch_ranges):
        return
    new_bounds = merge_all(batch_ranges).bounds
    rows = None if fit.training is None else fit.training.design.rows
    # The first batch lies within the training ranges, so it can spare a pass over streamed rows.
    if (
        rows is not None
        and not rows.source.is_in_memory
        and not find_ranges(rows.first_batch).is_far_outside(new_bounds).any()
    ):
        return
    try:
        bounds_by_name = fit.statistics.predictor_bounds
    except DataError, OSError:  # prediction does not require that the training data still exists
        return
    training_bounds = np.array([bounds_by_name.get(name, (np.nan, np.nan)) for name in names]).T
    _warn_if_far_outside(fit, names, training_bounds, new_bounds)


def _warn_if_far_outside(
    fit: Fit, names: list[str], training_bounds: FloatArray, new_bounds: FloatArray
) -> None:
    is_far = PredictorRanges(training_bounds).is_far_outside(new_bounds)
    # A constant column is aliased, and an infinite value gives NaN. Each has its own warning.
    is_far &= (training_bounds[0] < training_bounds[1]) & np.isfinite(new_bounds)
    descriptions = []
    for index in np.flatnonzero(is_far.any(axis=0)):
        is_date = fit.model_spec.column_types[names[index]] == "date"
        value, minimum, maximum = (
            np.datetime64(int(np.floor(bound)), "D") if is_date else f"{bound:g}"
            for bound in (new_bounds[is_far[:, index], index][-1], *training_bounds[:, index])
        )
        descriptions.append(f"{names[index]} = {value} (training range {minimum} to {maximum})")
    if descriptions:
        emit_warning(
            "The prediction extrapolates far outside the data, at "
            f"{format_list(descriptions, limit=3)}."
        )
