"""Validation of the constants that an expression compares with levels or row labels."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from formulareg.data.columns import Batch, Column
from formulareg.data.sources.base import Source
from formulareg.data.sources.views import SourceView
from formulareg.design.interpreter import Interpreter
from formulareg.design.rows.row_labels import (
    MAX_SUGGESTION_CANDIDATES,
    describe_unknown_labels,
    is_row_label_variable,
)
from formulareg.design.transforms.arithmetic import apply_binary_operator, to_numeric
from formulareg.errors import emit_warning
from formulareg.formula.tree import (
    MEMBERSHIP_OPERATORS,
    Call,
    Chain,
    Literal,
    Name,
    Node,
    Unary,
    collect_names,
)
from formulareg.messages import format_list, format_suggestion


@dataclass(frozen=True)
class Comparison:
    """A test, `node`, of `variable` for equality with `operand` or for membership in it."""

    node: Chain
    variable: Name
    operand: Node


def find_comparisons(nodes: Iterable[Node]) -> list[Comparison]:
    """Return the comparisons in `nodes`, at any depth, that have a name on one side."""
    return [
        Comparison(node, variable, operand)
        for root in nodes
        for node in root.iter_nodes()
        if isinstance(node, Chain)
        and len(node.operators) == 1
        and node.operators[0] in ("==", "!=", *MEMBERSHIP_OPERATORS)
        for variable, operand in (node.children, node.children[::-1])
        if isinstance(variable, Name)
    ]


def check_compared_values(
    comparisons: Iterable[Comparison],
    interpreter: Interpreter,
    source: Source,
    condition: Node | None = None,
) -> None:
    """Report each compared constant that matches no level or row label of `source`.

    A level may just be absent from these rows, so that is a `FormulaRegWarning`. Raise
    `FormulaError` for an unknown row label, for text that differs from a level only in case or
    surrounding spaces, and for the comparison `condition` if it would select no row.
    """
    for comparison in comparisons:
        name, node = comparison.variable.name, comparison.node
        is_label = is_row_label_variable(name, source) and source.has_column(name)
        values = _list_constants(comparison.operand, interpreter, source)
        values = [value for value in values if is_label or isinstance(value, str)]
        if not (values and source.has_column(name)):
            continue
        unmatched_values, levels = _find_unmatched_values(source, name, values, is_label)
        if not unmatched_values:
            continue
        if is_label:
            message = f"In {name}, {describe_unknown_labels(unmatched_values, levels)}"
            raise interpreter.formula.build_error(message, comparison.operand)
        message = f"{name} has no level {format_list(map(repr, unmatched_values), 'or')}."
        normalized_values = {value.strip().casefold() for value in unmatched_values}
        if variants := [level for level in levels if level.strip().casefold() in normalized_values]:
            hint = (
                f"Did you mean {format_list(map(repr, variants), 'or')}? Levels must match "
                "exactly, including spaces and case."
            )
            raise interpreter.formula.build_error(message, comparison.operand, hint)
        hint = format_suggestion(unmatched_values[0], levels)
        is_positive = node.operators[0] not in ("!=", "not in")
        if node is condition and is_positive and unmatched_values == values:
            raise interpreter.formula.build_error(message, comparison.operand, hint)
        emit_warning(f"{message} {hint}")


def _list_constants(operand: Node, interpreter: Interpreter, source: Source) -> list[Any]:
    """Return the distinct values that `operand` lists: none for a column or a computed range."""
    is_list = all(
        isinstance(node, Literal | Name | Unary)
        or (isinstance(node, Call) and node.function == "c")
        for node in operand.iter_nodes()
    )
    if not is_list or any(map(source.has_column, collect_names([operand]))):
        return []
    value = interpreter.evaluate_node(operand, Batch({}, range(0)))
    return list(dict.fromkeys(value if isinstance(value, tuple) else [value]))


def _find_unmatched_values(
    source: Source, name: str, values: list[Any], is_label: bool
) -> tuple[list[Any], list[Any]]:
    """Return the `values` that column `name` lacks, and some that it has, for suggestions.

    Earlier row filters are ignored. Reading stops as soon as every value has been found.
    """
    levels: dict[Any, None] = {}
    task = partial(_scan_partition, name, values, is_label)
    for unmatched_values, partition_levels in (
        SourceView.from_source(source).without_filters().map_partitions([name], task)
    ):
        if not (values := [value for value in values if value in unmatched_values]):
            break
        if len(levels) < MAX_SUGGESTION_CANDIDATES:
            levels |= partition_levels
    return values if levels else [], list(levels)


def _scan_partition(
    name: str, values: list[Any], is_label: bool, partition_index: int, batches: Iterator[Batch]
) -> tuple[set[Any], dict[Any, None]]:
    unmatched_values, levels = set(values), dict[Any, None]()
    for batch in batches:
        column = batch.columns[name].drop_missing()
        if len(column) and not (is_label or _is_text(column)):
            return set(), {}
        if column.kind == "factor":
            unmatched_values.difference_update(column.levels)
        else:
            unmatched_values = {
                value
                for value in unmatched_values
                if not (to_numeric(apply_binary_operator("==", column, value)) == 1).any()
            }
        if not unmatched_values:
            break
        if len(column) and len(levels) < MAX_SUGGESTION_CANDIDATES:
            levels |= dict.fromkeys(islice(column.factor.levels, MAX_SUGGESTION_CANDIDATES))
    return unmatched_values, levels


def _is_text(column: Column) -> bool:
    return column.kind == "factor" and all(isinstance(level, str) for level in column.levels)
