"""The choice of a response's type from its values and the types that the solver accepts."""

from collections.abc import Collection

from formulareg.advice import format_option_advice
from formulareg.data.columns import Column, Level
from formulareg.design.factors import Categorical, FactorCoding
from formulareg.design.interpreter import Interpreter
from formulareg.design.response.response_types import (
    BinaryResponse,
    NominalResponse,
    NumericResponse,
    OrdinalResponse,
    ResponseType,
    TrialsResponse,
)
from formulareg.errors import FormulaError
from formulareg.messages import format_list

MAX_RESPONSE_LEVELS = 500

type AcceptedTypes = Collection[type[ResponseType]]


def should_collect_levels(column: Column, accepted_types: AcceptedTypes) -> bool:
    """Return whether `choose_response_type` needs the levels of the response `column`."""
    is_categorical = NumericResponse not in accepted_types and column.kind != "matrix"
    return column.kind == "factor" or is_categorical


def choose_response_type(
    interpreter: Interpreter,
    column: Column,
    levels: list[Level] | None,
    accepted_types: AcceptedTypes,
    strict: bool,
) -> ResponseType:
    """Return the type of the response, or raise `FormulaError` if the solver does not accept it.

    `column` has a sample of the response, and `levels` its observed levels if it `should_collect_levels`.
    `strict` is False for a fold, which may lack the declared reference level.
    """
    node = interpreter.formula.response
    assert node is not None
    if levels is None:
        if column.kind != "matrix" or (
            len(column.levels) != 2 and NumericResponse in accepted_types
        ):
            return NumericResponse()
        if TrialsResponse in accepted_types:
            return TrialsResponse()
        raise interpreter.formula.build_error(
            f"The response must be a single column for this model, but {node.text} has "
            f"{len(column.levels)}.",
            node,
            "For counts of successes and failures, use "
            f"{format_option_advice(solver='glm', family='binomial')}.",
        )
    if NumericResponse not in accepted_types:
        is_ordinal = OrdinalResponse in accepted_types
        return _build_categorical_response(interpreter, column, levels, is_ordinal, strict)
    if BinaryResponse in accepted_types and len(levels) == 2:
        coding = interpreter.call_at_node(node, FactorCoding.from_levels, levels, column)
        return BinaryResponse(coding)
    raise _build_factor_error(interpreter, levels, BinaryResponse in accepted_types)


def _build_categorical_response(
    interpreter: Interpreter, column: Column, levels: list[Level], is_ordinal: bool, strict: bool
) -> NominalResponse:
    node, build_error = interpreter.formula.response, interpreter.formula.build_error
    assert node is not None
    if len(levels) > MAX_RESPONSE_LEVELS:
        raise build_error(
            f"The response {node.text} has {len(levels):,} levels; the limit is {MAX_RESPONSE_LEVELS}.",
            node,
            "Group them with cut() or lump(), or model the response as a number.",
        )
    has_order = column.has_order if isinstance(column, Categorical) else column.ordered
    if is_ordinal and not has_order and any(isinstance(level, str) for level in levels):
        raise build_error(
            f"An ordinal response needs an order, but {node.text} is text.",
            node,
            "List its levels from lowest to highest, in place of these alphabetical ones: "
            f"factor({node.text}, levels=[{', '.join(map(repr, levels[:12]))}"
            f"{', ...' * (len(levels) > 12)}]).",
        )
    coding = interpreter.call_at_node(node, FactorCoding.from_levels, levels, column, strict)
    declared_levels = column.declared_levels if isinstance(column, Categorical) else None
    all_levels = declared_levels or (column.levels if column.ordered else ())
    empty_levels = tuple(level for level in all_levels if coding.find_code(level) < 0)
    return (OrdinalResponse if is_ordinal else NominalResponse)(coding, empty_levels)


def _build_factor_error(
    interpreter: Interpreter, levels: list[Level], is_binomial: bool
) -> FormulaError:
    """Return the error for a categorical response that the solver cannot fit, with the alternatives."""
    node = interpreter.formula.response
    assert node is not None
    message = (
        f"The response {node.text} is categorical, but this model requires a numeric response."
    )
    if is_binomial:
        level_list = format_list(map(repr, levels))
        message = f"A binomial response must have two levels, but {node.text} has {level_list}."
    hint = f"For a 0/1 response, write I({node.text} == {levels[-1]!r})."
    if len(levels) > 2:
        hint = (
            f"Use {format_option_advice(solver='glm', family='multinomial')}, or for ordered levels "
            f"{format_option_advice(solver='glm', family='ordinal')}. {hint}"
        )
    elif is_binomial:
        hint = ""
    elif len(levels) == 2:
        hint += f" For logistic regression, use {format_option_advice(solver='glm', family='binomial')}."
    return interpreter.formula.build_error(message, node, hint)
