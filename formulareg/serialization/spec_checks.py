"""Validation of the `ModelSpec` of a loaded model, which would otherwise fail only on new rows."""

from collections.abc import Collection, Sized
from contextlib import suppress
from dataclasses import is_dataclass, replace
from math import prod

import numpy as np

from formulareg.data.columns import Batch, Column
from formulareg.design.response.response_types import BinaryResponse
from formulareg.design.rows.group_codes import GroupCodes
from formulareg.design.spec.model_spec import ModelSpec
from formulareg.design.time.lags import LagSpec
from formulareg.design.transforms.accumulators import Transform
from formulareg.design.transforms.indicators import IndicatorTransform
from formulareg.design.transforms.levels import RelabelTransform
from formulareg.design.transforms.scaling import CutTransform
from formulareg.errors import FormulaRegError
from formulareg.formula.tree import Call, Name, Node
from formulareg.serialization.array_shapes import check_shapes
from formulareg.serialization.field_types import check_field_types

_PLACEHOLDER_COLUMNS = {
    "number": Column("number", np.ones(1)),
    "boolean": Column("boolean", np.ones(1, bool)),
    "factor": Column("factor", np.zeros(1, np.intp), ["1"]),
    "date": Column("date", np.zeros(1, "datetime64[us]")),
}


def check_model_spec(model_spec: ModelSpec) -> None:
    """Raise `ValueError` unless the fitted state in `model_spec` matches its formula."""
    check_field_types(model_spec)
    terms = model_spec.expanded_terms
    if len(terms.varying_slopes) not in (0, len(terms.absorbed_effects)):
        raise ValueError("its varying slopes do not match its fixed effects")
    check_field_types(terms)
    _check_groups(model_spec)
    _check_response(model_spec)
    for transform in model_spec.fitted_transforms.values():
        _check_transform(transform)
    if model_spec.lag_spec is not None:
        _check_lag_spec(model_spec.lag_spec)
    _check_variables(model_spec)


def check_distinct_levels(model_spec: ModelSpec) -> None:
    """Raise `ValueError` if a factor of `model_spec` lists a level twice."""
    for coding in (*model_spec.factors.values(), *model_spec.by_groups):
        _check_distinct(coding.levels)


def _check_distinct(levels: Collection[object]) -> None:
    if len(set(levels)) < len(levels):
        raise ValueError("it has duplicate levels")


def _check_length(name: str, values: Sized, expected_length: int) -> None:
    if len(values) != expected_length:
        raise ValueError(f"its field {name} has length {len(values)}, not {expected_length}")


def _check_groups(model_spec: ModelSpec) -> None:
    terms = model_spec.expanded_terms
    node_tuples = [*terms.absorbed_effects]
    if model_spec.random_groups:
        node_tuples += [effects[0].grouping_variables for effects in terms.group_random_effects()]
    group_codes = (*model_spec.absorbed_effects, *model_spec.random_groups)
    if list(map(len, node_tuples)) != [len(codes.levels) for codes in group_codes]:
        raise ValueError("the levels of its groups do not match its formula")
    _check_length("group_levels", model_spec.by_groups, len(terms.by))
    for codes in group_codes:
        _check_group_codes(codes)


def _check_group_codes(codes: GroupCodes) -> None:
    for levels in codes.levels:
        _check_distinct(levels)
    if (ids := codes.combination_ids) is not None:
        _check_distinct(ids)
        if ((ids < 0) | (ids >= prod(map(len, codes.levels)))).any():
            raise ValueError("its array cells does not match the levels of its groups")
    if codes.is_labeled is not None:
        check_shapes(codes, is_labeled=("n",))
        labels = codes.levels[0] if ids is None else ids
        _check_length("levels", labels, int(codes.is_labeled.sum()))


def _check_response(model_spec: ModelSpec) -> None:
    if is_dataclass(response_type := model_spec.response_type):
        check_field_types(response_type)
    _check_distinct(response_type.outcome_labels)
    if isinstance(response_type, BinaryResponse):
        _check_length("outcomes", response_type.coding.levels, 2)


def _check_transform(transform: Transform) -> None:
    """Check the state that depends on the level, of which `_check_variables` tries only one."""
    match transform:
        case RelabelTransform():
            _check_length("targets", transform.target_levels, len(transform.training_coding.levels))
        case CutTransform():
            check_shapes(transform, breaks=(len(transform.labels) + 1,))
        case IndicatorTransform():
            _check_distinct(transform.cells)
            _check_length("proportions", transform.proportions, len(transform.cells))
            for cell in transform.cells:
                _check_length("cells", cell, len(transform.factors))
        case _ if not isinstance(transform, Transform):
            raise ValueError("its field fitted_transforms has a value of the wrong type")


def _check_lag_spec(lag_spec: LagSpec) -> None:
    for adstock in lag_spec.adstocks.values():
        history = adstock.history
        check_shapes(history, unit_codes=("n",), periods=("n",), values=("n",))
        _check_distinct(history.unit_labels)
        if ((history.unit_codes < 0) | (history.unit_codes >= len(history.unit_labels))).any():
            raise ValueError("the history of its adstock does not match its panel units")


@np.errstate(all="ignore")
def _check_variables(model_spec: ModelSpec) -> None:
    """Evaluate each expression on a placeholder row, and check its number of columns.

    Inconsistent state raises a built-in exception, whereas `FormulaRegError` only means that the
    placeholder is not a valid argument. The user's functions are not called.
    """
    terms, column_types = model_spec.expanded_terms, model_spec.column_types
    if not set(column_types.values()) <= _PLACEHOLDER_COLUMNS.keys():
        raise ValueError("it has an unknown column type")
    columns = {name: _PLACEHOLDER_COLUMNS[kind] for name, kind in column_types.items()}
    batch = Batch(columns, range(1))
    for node in replace(terms, instrument_variables={}).nodes:
        if isinstance(node, Name) and node.name not in column_types:
            raise ValueError("its column types do not match its formula")
        if _has_user_function(node, model_spec):
            continue
        with suppress(FormulaRegError):
            column = model_spec.interpreter.evaluate_column(node, batch)
            encoding = model_spec.variable_encodings.get(node.key)
            if isinstance(encoding, tuple):
                column_count = len(column.values) if column.kind == "matrix" else 1
                _check_length("shapes", encoding, column_count)


def _has_user_function(node: Node, model_spec: ModelSpec) -> bool:
    return any(
        isinstance(descendant, Call) and descendant.function in model_spec.functions
        for descendant in node.iter_nodes()
    )
