"""Conversion of scalars, arrays and record objects to and from JSON-compatible data."""

import dataclasses
import math
from typing import Any

import numpy as np
lazy from scipy.sparse import csr_array

from formulareg.errors import FormulaRegError, SettingError
from formulareg.estimation.by_groups import LazyGroupSolutions
from formulareg.estimation.lazy_path import LazyCoefficientPath
from formulareg.estimation.solution import Solution
from formulareg.runtime.arrays import LazyArray
from formulareg.serialization.field_types import check_field_types
from formulareg.serialization.schema import (
    get_record_tag,
    parse_record_fields,
    resolve_record_class,
)

_DTYPES = {"f": "float64", "i": "int64", "u": "int64", "b": "bool"}


def encode_value(value: Any) -> Any:
    """Return `value` as JSON-compatible data.

    None, strings, booleans and finite numbers are stored as they are, and tuples and lists as
    lists. Any other value becomes a dict with a "type" tag. A sparse matrix must be in CSR format.
    Raises `FormulaRegError` for an unsupported type.
    """
    if isinstance(value, LazyArray):
        value = np.asarray(value)
    if isinstance(value, LazyCoefficientPath):
        value = value.evaluate()
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"type": "float", "value": repr(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, tuple | list | LazyGroupSolutions):
        return list(map(encode_value, value))
    if isinstance(value, dict):
        return {
            "type": "dict",
            "items": [[encode_value(key), encode_value(item)] for key, item in value.items()],
        }
    if isinstance(value, np.ndarray) and value.dtype.kind in _DTYPES:
        # Preserve the memory layout, which determines summation order and therefore rounding.
        order: Any = "F" if value.flags.fnc else "C"
        numbers = value.ravel(order).tolist()
        if not np.isfinite(value).all():
            numbers = [number if math.isfinite(number) else repr(number) for number in numbers]
        layout = {"dtype": _DTYPES[value.dtype.kind], "shape": list(value.shape), "order": order}
        return {"type": "array", **layout, "values": numbers}
    if hasattr(value, "indptr"):
        csr_components = value.data, value.indices, value.indptr, value.shape
        return {"type": "sparse", "parts": encode_value(csr_components)}
    if (tag := get_record_tag(type(value))) is not None:
        return {"type": tag, "fields": _encode_fields(value, parse_record_fields(tag))}
    if isinstance(value, Solution):
        fields = _encode_fields(value, _map_plugin_fields(type(value)))
        return {"type": "plug-in", "class": type(value).__name__, "fields": fields}
    raise FormulaRegError(
        f"The model cannot be saved, because it contains a value of type {type(value).__name__}."
    )


def decode_value(value: Any) -> Any:
    """Return the object that `encode_value` encoded as `value`.

    Lists become tuples, and numeric arrays become float64 or int64. Raises `SettingError` if the
    solution class of a plug-in solver is not defined, and built-in exceptions such as `KeyError`
    for malformed data.
    """
    if isinstance(value, list):
        return tuple(decode_value(item) for item in value)
    if not isinstance(value, dict):
        return value
    match value["type"]:
        case "float":
            return float(value["value"])
        case "dict":
            return dict(decode_value(value["items"]))
        case "array" if value["dtype"] in _DTYPES.values():
            return np.array(value["values"], value["dtype"]).reshape(
                value["shape"], order=value["order"]
            )
        case "sparse":
            *csr_arrays, shape = decode_value(value["parts"])
            matrix = csr_array(tuple(csr_arrays), shape=shape)
            matrix.check_format()
            return matrix
        case "plug-in":
            cls = _find_plugin_class(value["class"])
            return cls(**_decode_fields(value, _map_plugin_fields(cls)))
        case tag:
            record = resolve_record_class(tag)(**_decode_fields(value, parse_record_fields(tag)))
            check_field_types(record)
            return record


def _encode_fields(value: Any, attributes_by_key: dict[str, str]) -> dict[str, Any]:
    return {key: encode_value(getattr(value, name)) for key, name in attributes_by_key.items()}


def _decode_fields(record: Any, attributes_by_key: dict[str, str]) -> dict[str, Any]:
    return {attributes_by_key[key]: decode_value(value) for key, value in record["fields"].items()}


def _map_plugin_fields(cls: type) -> dict[str, str]:
    """Map saved keys to attributes of `cls`. Fields inherited from a record keep its keys."""
    base_tag = next(filter(None, map(get_record_tag, cls.__mro__)), None)
    inherited = parse_record_fields(base_tag) if base_tag else {}
    keys_by_attribute = {name: key for key, name in inherited.items()}
    names = (field.name for field in dataclasses.fields(cls))
    return {keys_by_attribute.get(name, name): name for name in names}


def _find_plugin_class(class_name: str) -> type:
    """Return the plug-in `Solution` subclass named `class_name`, or raise `SettingError`.

    Only classes that are already defined are searched, so a file cannot name a module to import.
    """
    subclasses, plugin_class = Solution.__subclasses__(), None
    for cls in subclasses:
        subclasses += cls.__subclasses__()
        plugin_class = (
            cls if cls.__name__ == class_name and get_record_tag(cls) is None else plugin_class
        )
    if plugin_class is None:
        raise SettingError(
            f"The model requires the class {class_name}. Import or install the solver that defines "
            "it."
        )
    return plugin_class
