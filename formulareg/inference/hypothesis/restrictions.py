"""Hypotheses written as expressions in the coefficient labels, linearized at the estimates."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from formulareg.advice import format_call_advice
from formulareg.errors import FormulaError
from formulareg.estimation.estimates import Estimates
from formulareg.formula.parser import parse_hypotheses
from formulareg.formula.tree import (
    Call,
    Chain,
    Literal,
    Name,
    Node,
    Parenthesized,
    Unary,
    build_span_error,
    quote_name,
    wrap_in_backticks,
)
from formulareg.messages import format_suggestion
from formulareg.model.estimability import find_estimability_violations
from formulareg.model.fit import Fit
from formulareg.runtime.arrays import Array
from formulareg.type_aliases import FloatArray, MaskArray

# Each function returns its value and its derivative.
_FUNCTIONS: dict[str, Callable[[float], tuple[float, float]]] = {
    "exp": lambda u: (np.exp(u), np.exp(u)),
    "log": lambda u: (np.log(u), 1 / u),
    "sqrt": lambda u: (np.sqrt(u), 0.5 / np.sqrt(u)),
}
_OPERATORS = frozenset({"+", "-", "*", "/", "^", "**"})
# A derivative below this fraction of the terms that sum to it is rounding error.
_CANCELLATION_RTOL = 1e-14
_BRACKETED_LABEL = r"(?<![\w.])[\w.]+\[[^]`]*]"


class Restrictions(NamedTuple):
    """Hypotheses g(b) = 0 on the parameters b, linearized at the estimates.

    Attributes
    ----------
    contrasts : ndarray of shape (k, n_parameters)
        The gradient of each g. The rows are linearly independent.
    values : ndarray of shape (k,)
        Each g at the estimates.
    violations : ndarray of shape (n_checked, n_dependencies)
        A mask of the linear dependencies that make the hypotheses non-estimable.
    is_linear : bool
        Whether every g is linear, so that the linearization is exact.
    """

    contrasts: FloatArray
    values: FloatArray
    violations: Array
    is_linear: bool


def parse_restrictions(fit: Fit, estimates: Estimates, text: str) -> Restrictions:
    """Parse the comma-separated equations in `text`, and drop those that are redundant.

    Raises `FormulaError` if an equation is undefined or has a zero gradient at the estimates,
    contradicts earlier ones, or is non-estimable and names an aliased column.
    """
    label_indices = {label: index for index, label in enumerate(estimates.labels) if label}
    evaluator = _TangentEvaluator(
        _quote_labels(text, label_indices),
        label_indices,
        np.append(np.nan_to_num(estimates.params), 1),
        np.isnan(fit.parametric_solution.mask_undefined(estimates.params)),
    )
    rows: list[FloatArray] = []
    for lhs, rhs in parse_hypotheses(evaluator.source):
        row = evaluator.evaluate_equation(lhs, rhs)
        candidate_rows = np.array([*rows, row / np.abs(row[:-1]).max()])
        scaled_rows = candidate_rows
        if evaluator.nonlinear_operands:  # unlike a gradient, an elasticity has no units
            scaled_rows = candidate_rows * np.where(evaluator.point, np.abs(evaluator.point), 1)
            scaled_rows /= np.abs(scaled_rows[:, :-1]).max(axis=1, keepdims=True)
        if np.linalg.matrix_rank(scaled_rows[:, :-1]) > len(rows):
            rows.append(candidate_rows[-1])
            last_independent_row = row
        elif np.linalg.matrix_rank(scaled_rows) > len(rows):
            message = (
                "The gradient of this hypothesis is a linear combination of those before it, so "
                "the delta method cannot test them jointly. Test it separately."
                if evaluator.nonlinear_operands
                else "This hypothesis contradicts the preceding ones."
            )
            raise build_span_error(message, evaluator.source, lhs.span)
    # A single restriction keeps its original scale, because its estimate is reported.
    matrix = np.array(rows if len(rows) > 1 else [last_independent_row])
    checked_rows = np.vstack([matrix, *evaluator.nonlinear_operands])
    if (violations := find_estimability_violations(fit, checked_rows[:, :-1])).any():
        evaluator.check_not_aliased()
    is_linear = not evaluator.nonlinear_operands
    return Restrictions(matrix[:, :-1], matrix @ evaluator.point, violations, is_linear)


def _remove_whitespace(text: str) -> str:
    return "".join(text.split())


def _quote_labels(text: str, labels: Iterable[str]) -> str:
    """Wrap labels such as `g[T.b]` in backticks, so that the grammar parses them as names.

    Matching ignores whitespace and prefers the longest label. Quoted text is left unchanged.
    """
    compact_text = _remove_whitespace(text)
    matched_labels = [
        label
        for label in labels
        if _remove_whitespace(label) in compact_text and quote_name(label) != label
    ]
    matched_labels.sort(key=len, reverse=True)
    label_patterns = [
        "(" + r"\s*".join(map(re.escape, _remove_whitespace(label))) + ")"
        for label in matched_labels
    ]
    pattern = "|".join(
        [rf"(?<![\w.]){label_pattern}(?![\w.])" for label_pattern in label_patterns]
        + ["`[^`]*`", _BRACKETED_LABEL]
    )

    def quote_match(match: re.Match[str]) -> str:
        if not match.lastindex:  # an unknown label is quoted too, so that its error names it
            return match[0] if match[0].startswith("`") else wrap_in_backticks(match[0])
        return wrap_in_backticks(
            match[0] if match[0] in matched_labels else matched_labels[match.lastindex - 1]
        )

    return re.sub(pattern, quote_match, text)


@dataclass(frozen=True)
class _TangentEvaluator:
    """Forward-mode differentiation of expressions in the parameters.

    An expression evaluates to its *tangent* at the estimates, an affine function that is stored as
    the gradient followed by a constant: shape (n_parameters + 1,). Its value is `tangent @ point`.
    A linear expression is its own tangent, whatever the estimates.

    Attributes
    ----------
    source : str
        The hypothesis text, for error messages.
    label_indices : dict of str to int
        The index of each labeled parameter.
    point : ndarray of shape (n_parameters + 1,)
        The estimates, with 0 where aliased, followed by 1.
    aliased_mask : ndarray of shape (n_parameters,)
        A mask of the parameters that are reported as NaN.
    aliased_nodes : list of Name
        The references to those parameters that have been evaluated so far.
    nonlinear_operands : list of ndarray
        The tangents of the operands of nonlinear operations so far, which must be estimable.
    """

    source: str
    label_indices: dict[str, int]
    point: FloatArray
    aliased_mask: MaskArray
    aliased_nodes: list[Name] = field(default_factory=list)
    nonlinear_operands: list[FloatArray] = field(default_factory=list)

    def evaluate_equation(self, lhs: Node, rhs: Node | None) -> FloatArray:
        """Return the tangent of `lhs` - `rhs`; raise `FormulaError` if its gradient is zero."""
        operand_count = len(self.nonlinear_operands)
        with np.errstate(all="ignore"):
            tangent = self._evaluate_node(lhs)
            if rhs is not None:
                tangent = _add_tangents(tangent, -self._evaluate_node(rhs))
        if tangent[:-1].any():
            return tangent
        if len(self.nonlinear_operands) == operand_count:
            raise build_span_error(
                "This hypothesis does not involve any coefficient.", self.source, lhs.span
            )
        self.check_not_aliased()
        raise build_span_error(
            "The gradient of this hypothesis is zero at the estimates, so the delta method gives "
            f"no standard error. Restate it, or use {format_call_advice('bootstrap')}.",
            self.source,
            lhs.span,
        )

    def check_not_aliased(self) -> None:
        """Raise `FormulaError` if an aliased coefficient has been evaluated."""
        for node in self.aliased_nodes:
            raise build_span_error(
                f"{node.name} is aliased: it has no coefficient.", self.source, node.span
            )

    def _evaluate_node(self, node: Node) -> FloatArray:
        tangent = np.zeros(len(self.point))
        match node:
            case Literal(value=int() | float()) if np.isfinite(float(node.value)):
                tangent[-1] = node.value
            case Name():
                tangent[self._resolve_label(node)] = 1
            case Parenthesized():
                tangent = self._evaluate_node(node.children[0])
            case Unary(operator="+" | "-"):
                tangent = self._evaluate_node(node.children[0]) * (
                    -1 if node.operator == "-" else 1
                )
            case Chain() if _OPERATORS.issuperset(node.operators):
                tangent = self._evaluate_node(node.children[0])
                for operator, operand in zip(node.operators, node.children[1:], strict=True):
                    tangent = self._apply_operator(tangent, operator, self._evaluate_node(operand))
            case Call(keywords=(None,)) if self._is_function_call(node):
                argument = self._evaluate_node(node.children[0])
                value, derivative = _FUNCTIONS[node.function](np.float64(argument @ self.point))
                tangent = self._apply_chain_rule(value, [(derivative, argument)])
            case _:
                raise self._build_unknown_label_error(node.text, node)
        if not np.isfinite(tangent).all():
            self.check_not_aliased()
            raise build_span_error(
                f"{node.text} is undefined or not differentiable at the estimates. Check for a "
                "division by zero, an overflow, or a log or root of a value that is not positive.",
                self.source,
                node.span,
            )
        return tangent

    def _is_function_call(self, node: Call) -> bool:
        """Return whether `node` applies one of `_FUNCTIONS`, and is not a misspelled label."""
        argument = node.children[0]
        is_misspelled_label = (
            isinstance(argument, Name)
            and argument.name not in self.label_indices
            and any(label.startswith(f"{node.function}(") for label in self.label_indices)
        )
        return node.function in _FUNCTIONS and not is_misspelled_label

    def _resolve_label(self, node: Name) -> int:
        """Return the index of the coefficient that `node` names, or raise if there is none.

        Appends `node` to `aliased_nodes` if that coefficient is aliased.
        """
        if node.name not in self.label_indices:
            raise self._build_unknown_label_error(node.name, node)
        if self.aliased_mask[self.label_indices[node.name]]:
            self.aliased_nodes.append(node)
        return self.label_indices[node.name]

    def _build_unknown_label_error(self, name: str, node: Node) -> FormulaError:
        hint = format_suggestion(name, self.label_indices)
        return build_span_error(f"Unknown coefficient {name!r}.", self.source, node.span, hint)

    def _apply_operator(self, left: FloatArray, operator: str, right: FloatArray) -> FloatArray:
        if operator in ("+", "-"):
            return _add_tangents(left, right if operator == "+" else -right)
        u, v = np.float64(left @ self.point), np.float64(right @ self.point)
        if operator in ("^", "**"):
            return self._apply_chain_rule(
                u**v, [(v * u ** (v - 1), left), (u**v * np.log(u), right)]
            )
        if not right[:-1].any():
            return np.asarray(left * v if operator == "*" else left / v)
        if operator == "/":
            return self._apply_chain_rule(u / v, [(1 / v, left), (-u / v / v, right)])
        if not left[:-1].any():
            return np.asarray(u * right)
        return self._apply_chain_rule(u * v, [(v, left), (u, right)])

    def _apply_chain_rule(
        self, value: float, partials: list[tuple[float, FloatArray]]
    ) -> FloatArray:
        """Return the tangent of a function, from its `value` and its (derivative, operand) pairs."""
        tangent = np.zeros(len(self.point))
        for derivative, operand in partials:
            if operand[:-1].any():  # the derivative need not exist for a constant operand
                tangent = _add_tangents(tangent, derivative * operand)
                self.nonlinear_operands.append(operand)
        tangent[-1] = value - tangent[:-1] @ self.point[:-1]
        return tangent


def _add_tangents(left: FloatArray, right: FloatArray) -> FloatArray:
    """Return `left + right`, with zero for a derivative that has canceled to rounding error."""
    total: FloatArray = left + right
    total[:-1][np.abs(total[:-1]) < _CANCELLATION_RTOL * np.abs(left[:-1])] = 0
    return total
