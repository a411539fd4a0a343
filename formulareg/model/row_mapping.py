"""Tasks on the training rows or on new rows, encoded as the solution of a fit expects."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from formulareg.data.columns import Batch
from formulareg.design.blocks import Block
from formulareg.design.encoding.apply_spec import apply_to_batch
from formulareg.design.encoding.encoder import Encoder, EncoderOptions
from formulareg.estimation.solution import Solution
from formulareg.type_aliases import FloatArray, MaskArray

if TYPE_CHECKING:
    from formulareg.model.fit import Fit

_MAX_DENSE_PREDICTION_COLUMNS = 200


class _TrainingRowOptions(EncoderOptions, total=False):
    """The keyword arguments of `Design.reduce`."""

    keys: Sequence[str]
    positions: bool


class _NewRowOptions(EncoderOptions, total=False):
    """The fields of `Encoder` that the caller of `map_new_rows` may set."""

    with_response: bool
    weights: str | None
    fixed_codes: Mapping[str, int]


def reduce_training_rows[T](
    fit: Fit,
    purpose: str,
    task: Callable[[Block, Batch], T | None],
    **options: Unpack[_TrainingRowOptions],
) -> T:
    """Merge `task(block, batch)` over the reported training rows.

    The blocks are encoded as the solution expects, unless `options` overrides that.
    """
    pass_options: dict[str, Any] = fit.solution.get_encoding_options(fit.model_spec) | options
    return fit.get_reported_design(purpose).reduce(task, **pass_options)


def uses_sparse_prediction(fit: Fit) -> bool:
    """Return whether the solution supports sparse blocks, and the design is wide enough."""
    return (
        fit.solution.supports_sparse and fit.model_spec.column_count > _MAX_DENSE_PREDICTION_COLUMNS
    )


def map_training_rows[T: np.generic](
    fit: Fit,
    purpose: str,
    task: Callable[[Block], NDArray[T]],
    **options: Unpack[_TrainingRowOptions],
) -> tuple[NDArray[T], pd.Index]:
    """Apply `task` to the reported training rows, and return `(values, row_labels)`.

    `task` maps a block to an array of shape (..., n_block_rows), and `values` concatenates
    these along the last axis. `options` are passed to `reduce_training_rows`.
    """
    rows = fit.get_reported_design(purpose).rows
    is_streaming = not rows.source.is_in_memory
    block_results = reduce_training_rows(
        fit,
        purpose,
        lambda block, batch: [(task(block), is_streaming and batch.get_row_labels())],
        **options,
    )
    values, row_labels = zip(*block_results, strict=True)
    index = (
        row_labels[0].append(list(row_labels[1:]))
        if is_streaming
        else rows.first_batch.get_row_labels()
    )
    return np.concatenate(values, axis=-1), index


def map_new_rows(
    fit: Fit,
    batch: Batch,
    task: Callable[[Block], FloatArray | MaskArray],
    output_count: int = 1,
    unseen: str = "raise",
    **options: Unpack[_NewRowOptions],
) -> FloatArray:
    """Encode the new rows in `batch`, and return `task(block)` for them.

    The result has shape (output_count, n_rows), with NaN for incomplete rows. `unseen` is the
    policy for unseen levels, as in `apply_to_batch`, and `options` are passed to `Encoder`.
    """
    options.setdefault("with_response", False)
    encoding_options: dict[str, Any] = fit.solution.get_encoding_options(fit.model_spec) | options
    level_proportions = select_level_proportions(fit, unseen)
    encoder = Encoder(fit.model_spec, level_proportions=level_proportions, **encoding_options)
    return apply_to_batch(encoder, batch, task, output_count, unseen)


def compute_fitted_and_residuals(solution: Solution, block: Block) -> FloatArray:
    """Return the fitted means and the response residuals of `block`, of shape (2, n_rows)."""
    fitted = solution.predict(block)
    return np.array(
        [
            solution.family.compute_fitted_values(block, fitted),
            solution.family.compute_residuals(block, fitted),
        ]
    )


def select_level_proportions(fit: Fit, unseen: str) -> dict[str, FloatArray] | None:
    """Return the level proportions if predictions under `unseen` may need them, else None."""
    is_needed = unseen == "average" or fit.model_spec.has_averaged_levels
    return fit.statistics.level_proportions if is_needed else None
