"""Application of a fitted `ModelSpec` to new data: type casts, missing values and unseen levels."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import cast

import numpy as np

from formulareg.advice import format_option_advice
from formulareg.data.columns import Batch, Column, ColumnKind
from formulareg.design.blocks import Block
from formulareg.design.encoding.encoder import Encoder, FactorCodes
from formulareg.design.factors import UNSEEN_CODE
from formulareg.design.spec.indicator_terms import list_indicator_calls
from formulareg.design.spec.model_spec import ModelSpec
from formulareg.errors import DataError, emit_warning
from formulareg.messages import (
    find_close_matches,
    format_count,
    format_list,
    format_suggestion,
    validate_choice,
)
from formulareg.runtime.arrays import Array
from formulareg.type_aliases import IndexArray

UNSEEN_POLICIES = ("raise", "missing", "average")


def require_columns(columns: Sequence[str], available_columns: Sequence[str]) -> None:
    """Raise `DataError` unless all of `columns` are in `available_columns`."""
    available_names = set(available_columns)
    if missing_columns := [name for name in columns if name not in available_names]:
        unused_columns = available_names.difference(columns)
        hint = (
            format_suggestion(missing_columns[0], unused_columns)
            if find_close_matches(missing_columns[0], unused_columns)
            else ""
        )
        raise DataError(
            f"The new data lacks {format_list(map(repr, missing_columns))}. {hint}".rstrip()
        )


def apply_to_batch(
    encoder: Encoder,
    batch: Batch,
    task: Callable[[Block], Array],
    output_count: int,
    unseen: str = "raise",
) -> Array:
    """Encode the new rows in `batch`, and return the results of `task` for each of them.

    Parameters
    ----------
    encoder : Encoder
        Encodes the rows as blocks.
    batch : Batch
        The new rows, which may have missing values.
    task : callable
        Maps a block to an array that broadcasts to (output_count, n_block_rows).
    output_count : int
        The number of results per row.
    unseen : {"raise", "missing", "average"}
        For a factor level that did not occur in training: raise `DataError`, return NaN, or
        average over the training levels, which requires `encoder.level_proportions`.

    Returns
    -------
    ndarray of shape (output_count, n_rows)
        NaN for a row with a missing value or a non-finite encoding. The latter also issues a
        `FormulaRegWarning`.
    """
    validate_choice("value of unseen", unseen, UNSEEN_POLICIES)
    results = np.full((output_count, len(batch)), np.nan)
    batch, row_indices = select_complete_rows(encoder.model_spec, batch)
    if not len(batch):
        return results
    with np.errstate(all="ignore"):
        codes = encoder.encode_factors(batch)
        if unseen == "average":
            for key, (_, code_map) in codes.items():
                code_map[code_map == UNSEEN_CODE] = encoder.model_spec.factors[key].average_code
        unknown_mask = _find_unknown_level_rows(encoder, batch, codes, unseen)
        if unknown_mask is not None:
            known_rows = np.flatnonzero(~unknown_mask)
            row_indices = known_rows if row_indices is None else row_indices[known_rows]
            batch = batch.take_rows(known_rows)
            codes = {
                key: (batch_codes[known_rows], code_map)
                for key, (batch_codes, code_map) in codes.items()
            }
        start, not_finite_count = 0, 0
        for block, _ in encoder.iter_blocks(batch, codes):
            stop = start + len(block)
            output_indices: slice | IndexArray = (
                slice(start, stop) if row_indices is None else row_indices[start:stop]
            )
            if not block.is_finite:
                finite_rows = block.find_finite_rows()
                not_finite_count += len(block) - len(finite_rows)
                output_indices = (
                    start + finite_rows
                    if row_indices is None
                    else row_indices[start:stop][finite_rows]
                )
                block = block.take_rows(finite_rows)
            if len(block):
                results[:, output_indices] = task(block)
            start = stop
    if not_finite_count:
        message = (
            f"The formula is not finite in {format_count(not_finite_count, 'row')}, where the "
            "result is NaN."
        )
        emit_warning(message)
    return results


def select_complete_rows(model_spec: ModelSpec, batch: Batch) -> tuple[Batch, Array | None]:
    """Cast `batch` to the training types, and drop the rows that lack a required value.

    Return the remaining rows and their indices in `batch`, where None means all rows.
    """
    batch = cast_to_training_schema(model_spec, batch) if len(batch) else batch
    if (
        not len(batch)
        or (missing_mask := model_spec.required_columns.compute_incomplete_mask(batch)) is None
    ):
        return batch, None
    row_indices = np.flatnonzero(~missing_mask)
    return batch.take_rows(row_indices), row_indices


def _find_unknown_level_rows(
    encoder: Encoder, batch: Batch, codes: FactorCodes, unseen: str
) -> Array | None:
    """Return a boolean mask of the rows with an unseen or undefined level, or None.

    If `unseen` is "raise", an unseen level raises `DataError` instead.
    """
    model_spec, unknown_mask = encoder.model_spec, None
    for key, (batch_codes, code_map) in codes.items():
        # The last entry of `code_map` is always negative: it is for the batch code -1.
        if code_map[:-1].min(initial=0) >= 0 and batch_codes.min() >= 0:
            continue
        level_codes = code_map.take(batch_codes)
        node = model_spec.expanded_terms.variables[key]
        factor = model_spec.interpreter.evaluate_column(node, batch).factor
        if unseen == "raise" and factor.has_unmatched_values:
            raise model_spec.expanded_terms.formula.build_error(str(factor.parse_error), node)
        if unseen == "raise" and (level_codes == UNSEEN_CODE).any():
            unseen_levels = [
                factor.levels[code] for code in np.unique(batch_codes[level_codes == UNSEEN_CODE])
            ]
            raise _build_unseen_level_error(
                model_spec.variable_labels[key], unseen_levels, model_spec.factors[key].levels
            )
        unknown_mask = level_codes < 0 if unknown_mask is None else unknown_mask | (level_codes < 0)
    for call in list_indicator_calls(model_spec) if unseen != "average" else ():
        terms = model_spec.terms if encoder.selected_terms is None else encoder.selected_terms
        is_encoded = any(call.node.key in term.variables for term in terms)
        if not is_encoded or not (mask := call.find_unseen_rows(batch)).any():
            continue
        if unseen == "raise":
            levels, training_levels = (
                [cell if cell[1:] else cell[0] for cell in cells]
                for cells in (
                    call.list_cells(batch.take_rows(np.flatnonzero(mask))),
                    call.transform.cells,
                )
            )
            raise _build_unseen_level_error(call.node.text, levels, training_levels)
        unknown_mask = mask if unknown_mask is None else unknown_mask | mask
    return unknown_mask


def _build_unseen_level_error(
    label: str, unseen_levels: Sequence[object], training_levels: Sequence[object]
) -> DataError:
    hint = format_suggestion(str(unseen_levels[0]), map(str, training_levels[:1000]))
    return DataError(
        f"{label} has {format_list(map(repr, unseen_levels))}, which did not occur in the "
        f"training data. {hint} Pass {format_option_advice(unseen='average')} to average over the "
        f"levels, or {format_option_advice(unseen='missing')} to predict NaN."
    )


def find_averaged_rows(
    model_spec: ModelSpec, batch: Batch, unseen: str = "average"
) -> dict[str, Array]:
    """Return, by factor key, a boolean mask of the rows predicted by averaging over its levels.

    These are the complete rows at a reserved level that training lacked and, if `unseen` is
    "average", at an unseen level. Each mask has shape (n_rows,).
    """
    masks = {key: np.zeros(len(batch), bool) for key in model_spec.factors}
    batch, row_indices = select_complete_rows(model_spec, batch)
    if len(batch):
        with np.errstate(all="ignore"):
            codes = Encoder(model_spec).encode_factors(batch, use_average=True)
        for key, (batch_codes, code_map) in codes.items():
            is_averaged = code_map == model_spec.factors[key].average_code
            if unseen == "average":
                is_averaged |= code_map == UNSEEN_CODE
            complete_rows = slice(None) if row_indices is None else row_indices
            masks[key][complete_rows] = is_averaged.take(batch_codes)
    return masks


def cast_to_training_schema(model_spec: ModelSpec, batch: Batch) -> Batch:
    """Return `batch` with each column cast to the type and time zone that it had in training.

    Raise `DataError` if a column cannot be cast.
    """
    cast_columns = {}
    for name, column in batch.columns.items():
        if column.kind != (column_type := model_spec.column_types.get(name, column.kind)):
            column = cast_columns[name] = _cast_column(name, column, column_type)
        if (
            column_type == "date"
            and name in model_spec.column_types
            and column.timezone != model_spec.time_zones.get(name)
        ):
            cast_columns[name] = column.with_timezone(model_spec.time_zones.get(name))
    return replace(batch, columns=batch.columns | cast_columns) if cast_columns else batch


def _cast_column(name: str, column: Column, column_type: str) -> Column:
    if column_type == "factor":
        return column.factor
    missing_mask, non_missing = column.missing_mask, column.drop_missing()
    if not len(non_missing):  # the inferred type of an all-missing column is arbitrary
        missing_values = np.full(
            len(column), np.datetime64("NaT", "us") if column_type == "date" else np.nan
        )
        return Column(cast(ColumnKind, column_type), missing_values, missing_mask=missing_mask)
    if column.parse_error:
        raise DataError(column.parse_error)
    if column_type == "number" and column.kind == "boolean":
        return Column("number", column.to_float64(), missing_mask=missing_mask)
    if (
        column_type == "boolean"
        and column.kind == "number"
        and np.isin(non_missing.values, (0, 1)).all()
    ):
        return Column("boolean", column.values != 0, missing_mask=missing_mask)
    if column_type == "date" and (dates := column.parse_text_dates()) is not None:
        return dates
    if column_type == "number" and column.kind == "factor":
        used_codes, codes = np.unique(column.values, return_inverse=True)
        with suppress(ValueError):
            numbers = np.array(
                [np.nan if code < 0 else column.levels[code] for code in used_codes], dtype=float
            )
            return Column("number", numbers[codes], missing_mask=missing_mask)
    example_value = non_missing.factor.levels[non_missing.factor.values[0]]
    raise DataError(
        f"Column {name!r} had {column_type}s in the training data, but has {example_value!r} in "
        "the new data."
    )
