"""Back-transformation of predictions when the response is a logarithm or a square root."""

from dataclasses import dataclass
from typing import cast

import numpy as np

from formulareg.data.columns import Batch
from formulareg.design.formula_functions import FACTOR_FUNCTIONS, resolve_builtin_name
from formulareg.design.response.response_types import NominalResponse
from formulareg.design.spec.model_spec import ModelSpec
from formulareg.errors import SettingError
from formulareg.formula.tree import Call, Chain, Name, Node, Parenthesized
from formulareg.type_aliases import FloatArray

_LOG_BASES = {"log": np.e, "log1p": np.e, "log2": 2.0, "log10": 10.0}


@dataclass(frozen=True)
class BackTransform:
    """The inverse of a response `log(y + shift, base)`, or `sqrt(y + shift)` if `base` is None.

    `response_name` is the label of y.
    """

    response_name: str
    base: float | None
    shift: float

    @classmethod
    def from_model_spec(cls, model_spec: ModelSpec) -> BackTransform | None:
        """Parse the response; return None unless it is a built-in logarithm or square root."""
        node = _unwrap_node(model_spec.response)
        if not isinstance(node, Call) or node.function in model_spec.functions:
            return None
        if (function := resolve_builtin_name(node.function)) not in (*_LOG_BASES, "sqrt"):
            return None
        argument, base, shift = _unwrap_node(node.children[0]), _LOG_BASES.get(function), 0.0
        if node.children[1:] and (base := _evaluate_constant(model_spec, node.children[1])) is None:
            return None
        if isinstance(argument, Chain) and argument.operators in (("+",), ("-",)):
            (left, right), is_sum = argument.children, argument.operators == ("+",)
            if (addend := _evaluate_constant(model_spec, right)) is not None:
                argument, shift = left, addend if is_sum else -addend
            elif is_sum and (addend := _evaluate_constant(model_spec, left)) is not None:
                argument, shift = right, addend
        return cls(format_node_label(_unwrap_node(argument)), base, shift + (function == "log1p"))

    def invert_values(self, values: FloatArray) -> FloatArray:
        """Map transformed `values` to y elementwise. A negative square root is clipped to 0."""
        with np.errstate(over="ignore"):
            shifted_response = (
                np.maximum(values, 0) ** 2 if self.base is None else self.base**values
            )
        return np.asarray(shifted_response - self.shift)

    def differentiate_inverse(self, values: FloatArray) -> FloatArray:
        """Return the derivative of `invert_values` at `values`, elementwise."""
        if self.base is None:
            return np.asarray(2 * np.maximum(values, 0))
        with np.errstate(over="ignore"):
            return np.asarray(np.log(self.base) * self.base**values)

    def compute_smearing_terms(self, residuals: FloatArray) -> FloatArray:
        """Return the terms whose means are the smearing factors, of shape (n_terms, n_rows).

        For `residuals` e, these are base**e for a logarithm, and e and e**2 for a square root.
        """
        return np.array([residuals, residuals**2] if self.base is None else [self.base**residuals])

    def compute_smeared_mean(self, values: FloatArray, smearing_factors: FloatArray) -> FloatArray:
        """Return Duan's (1983) smearing estimate of the mean of y at the fitted `values`.

        This is the mean over the training residuals e of the inverse transform of `values` + e.
        `smearing_factors` has shape (n_terms, 1) or (n_terms, n_rows).
        """
        if self.base is None:
            # E[(v + e)**2] = (v + E[e])**2 + Var[e]
            return np.asarray(
                self.invert_values(values + smearing_factors[0])
                + smearing_factors[1]
                - smearing_factors[0] ** 2
            )
        return np.asarray(
            (self.invert_values(values) + self.shift) * smearing_factors[0] - self.shift
        )


def resolve_back_transform(model_spec: ModelSpec, scale: str | None) -> BackTransform | None:
    """Return the back-transform that predictions on `scale` need, or None if they need none.

    Raises `SettingError` if `scale` is neither None nor "original", or if it is "original" and the
    response has an unsupported transform. The caller handles "link".
    """
    if scale not in (None, "original"):
        raise SettingError(f"scale must be 'original', 'link' or omitted, not {scale!r}.")
    if scale is None or not is_response_transformed(model_spec):
        return None
    if (back_transform := BackTransform.from_model_spec(model_spec)) is None:
        raise SettingError(
            "scale='original' can back-transform log, log2, log10, log1p and sqrt, but not "
            f"{format_node_label(model_spec.response)}. Omit scale."
        )
    return back_transform


def is_response_transformed(model_spec: ModelSpec) -> bool:
    """Return whether the response is an expression instead of a single column."""
    return not isinstance(_unwrap_node(unwrap_categorical_response(model_spec)), Name)


def unwrap_categorical_response(model_spec: ModelSpec) -> Node | None:
    """Return the response: `y` for an ordinal or multinomial `factor(y, levels=[...])`."""
    node = model_spec.response
    is_categorical = isinstance(model_spec.response_type, NominalResponse)
    if is_categorical and isinstance(node, Call) and node.function in FACTOR_FUNCTIONS:
        return node.children[0]
    return node


def format_node_label(node: Node | None) -> str:
    """Return the name of `node` if it has one, and otherwise its source text."""
    return str(getattr(node, "name", None) or (node and node.text))


def _unwrap_node(node: Node | None) -> Node:
    """Strip any enclosing parentheses and `I()` calls from `node`."""
    assert node is not None
    is_wrapper = isinstance(node, Call) and node.function == "I" and len(node.children) == 1
    is_parenthesized = isinstance(node, Parenthesized) and node.text.startswith("(")
    return _unwrap_node(node.children[0]) if is_wrapper or is_parenthesized else node


def _evaluate_constant(model_spec: ModelSpec, node: Node) -> float | None:
    """Return the value of `node`, or None if it depends on a data column."""
    if model_spec.list_node_columns(node):
        return None
    value = model_spec.interpreter.evaluate_node(node, Batch({}, range(0)))
    return float(cast(float, value))
