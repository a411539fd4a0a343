"""Validation of decoded values against the annotations of the fields that hold them.

Annotations are read as text, so that none of the modules that they name is imported.
"""

import ast
import operator
from annotationlib import Format, get_annotations
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any

import numpy as np

from formulareg.serialization.schema import RECORDS

type _Predicate = Callable[[Any], bool]

_TYPES_BY_NAME: dict[str, type | tuple[type, ...]] = {
    "bool": int,
    **dict.fromkeys(("int", "float"), (int, float)),
    "Level": (str, int, float),
    "Cell": tuple,
    **dict.fromkeys(("Array", "LazyArray", "FloatArray", "IndexArray", "MaskArray"), np.ndarray),
    "str": str,
    "None": type(None),
}
_RECORD_CLASS_NAMES = {
    *(class_path.partition(":")[2] for class_path, _ in RECORDS.values()),
    *("Family", "MultiEquationFamily", "Solution"),
}


def check_field_types(record: object) -> None:
    """Raise `ValueError` if a field of the dataclass `record` contradicts its annotation."""
    for name, is_valid in _build_field_predicates(type(record)).items():  # type: ignore[arg-type]
        if not is_valid(getattr(record, name)):
            raise ValueError(f"its field {name} has a value of the wrong type")


@cache
def _build_field_predicates(cls: type) -> dict[str, _Predicate]:
    annotations: dict[str, str] = {}
    for base in reversed(cls.__mro__):
        annotations |= get_annotations(base, format=Format.STRING)
    return {
        field.name: _build_predicate(ast.parse(annotations[field.name], mode="eval").body)
        for field in fields(cls)
    }


def _build_predicate(annotation: ast.expr) -> _Predicate:
    """Return a test for the type `annotation`. An unrecognized type accepts any value."""
    match annotation:
        case ast.BinOp(left, ast.BitOr(), right):
            is_left, is_right = _build_predicate(left), _build_predicate(right)
            return lambda value: is_left(value) or is_right(value)
        case ast.Subscript(ast.Name("tuple"), ast.Tuple([item, ast.Constant()])):
            is_item = _build_predicate(item)
            return lambda value: isinstance(value, tuple) and all(map(is_item, value))
        case ast.Subscript(ast.Name("tuple"), ast.Tuple(items)):
            predicates = list(map(_build_predicate, items))
            return lambda value: (
                isinstance(value, tuple)
                and len(value) == len(predicates)
                and all(map(operator.call, predicates, value, strict=True))
            )
        case ast.Subscript(ast.Name("dict"), ast.Tuple([key, item])):
            is_key, is_item = _build_predicate(key), _build_predicate(item)
            return lambda value: (
                isinstance(value, dict)
                and all(map(is_key, value))
                and all(map(is_item, value.values()))
            )
        case ast.Name("SeparationRule"):
            return is_dataclass
    name = ast.unparse(annotation)
    if name in _TYPES_BY_NAME:
        return lambda value: isinstance(value, _TYPES_BY_NAME[name])
    if name in _RECORD_CLASS_NAMES:
        return lambda value: any(cls.__name__ == name for cls in type(value).__mro__)
    if name == "Matrix":
        return lambda value: getattr(value, "ndim", None) == 2
    return lambda _: True
