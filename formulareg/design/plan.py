"""The cached plan of a formula: what a fit needs to know that does not depend on the rows.

Like a prepared statement, a plan is reused by every fit of the same formula to the same column
names. It holds no data and no fitted state. `design.spec.layout` has the part of the plan that
also depends on the factor levels.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from formulareg.data.columns import Batch, Column
from formulareg.design.comparisons import Comparison, find_comparisons
from formulareg.design.formula_functions import is_cut_at_quantiles, iter_names
from formulareg.design.interpreter import Interpreter
from formulareg.design.rows.missing_values import can_handle_missing
from formulareg.errors import FormulaError
from formulareg.formula.expansion import expand_formula
from formulareg.formula.parser import parse_formula
from formulareg.formula.terms import SMOOTH_FUNCTIONS, Terms
from formulareg.formula.tree import Call, Name, Node, collect_names, has_dot

PLAN_CACHE_SIZE = 64  # entries in each cache


@dataclass(frozen=True, eq=False)
class FormulaPlan:
    """The results of walking the expression trees of `terms`. They must not be modified.

    Plans are equal only if they have the same `Terms` object. Equal trees are not enough, since
    their source text and spans, which error messages show, may differ.
    """

    terms: Terms

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FormulaPlan) and other.terms is self.terms

    def __hash__(self) -> int:
        return id(self.terms)

    @staticmethod
    def from_terms(terms: Terms) -> FormulaPlan:
        """Return the cached plan of `terms`, creating it on first use."""
        return _get_cached_plan(FormulaPlan(terms))

    @cached_property
    def references(self) -> list[Name]:
        """The nodes that refer to a column or a constant, in order of appearance."""
        return [name for node in self.terms.nodes for name in iter_names(node)]

    @cached_property
    def names(self) -> set[str]:
        """Every name in the terms, including reserved words such as `Sum`."""
        return collect_names(self.terms.nodes)

    @cached_property
    def predictor_names(self) -> set[str]:
        """The columns and constants that the predictors or instruments name, not through `.`."""
        formula = self.terms.formula
        parts = filter(None, (formula.predictors, formula.instrument_part))
        return {name.name for part in parts for name in iter_names(part)}

    @cached_property
    def calls(self) -> list[Call]:
        """The distinct function calls, each after the calls in its arguments."""
        return list_calls(self.terms.nodes)

    @cached_property
    def smooth_calls(self) -> list[Call]:
        """Every occurrence of a call of one of `SMOOTH_FUNCTIONS`, at any depth, in preorder."""
        return [
            descendant
            for node in self.terms.nodes
            for descendant in node.iter_nodes()
            if isinstance(descendant, Call) and descendant.function in SMOOTH_FUNCTIONS
        ]

    @cached_property
    def comparisons(self) -> list[Comparison]:
        """The tests of a variable for equality or membership, at any depth."""
        return find_comparisons(self.terms.nodes)

    @cached_property
    def quantile_cuts(self) -> list[Node]:
        """The calls that satisfy `is_cut_at_quantiles`, at any depth."""
        descendants = (descendant for node in self.terms.nodes for descendant in node.iter_nodes())
        return list(filter(is_cut_at_quantiles, descendants))

    @cached_property
    def missing_aware_nodes(self) -> list[Node]:
        """The variables that can be missing in different rows than their input columns are."""
        return list(filter(can_handle_missing, self.terms.nodes))


@lru_cache(PLAN_CACHE_SIZE)
def _get_cached_plan(plan: FormulaPlan) -> FormulaPlan:
    """Return the first plan equal to `plan`. The cache keeps `terms` alive, so its id is unique."""
    return plan


def list_calls(nodes: Iterable[Node]) -> list[Call]:
    """Return the distinct calls in `nodes`, each after the calls in its arguments."""
    calls = {
        descendant.text: descendant
        for node in nodes
        for descendant in reversed(list(node.iter_nodes()))
        if isinstance(descendant, Call)
    }
    return list(calls.values())


@lru_cache(PLAN_CACHE_SIZE)
@np.errstate(all="ignore")
def find_numeric_variables(
    plan: FormulaPlan, numeric_columns: tuple[str, ...], env_names: tuple[str, ...]
) -> frozenset[str]:
    """Return the keys of the expressions in `plan` that are one numeric column for any data.

    They read only `numeric_columns`, and call neither a stateful transform nor one of `env_names`.
    The type of such an expression does not depend on the values, so a placeholder row shows it.
    An invalid expression is omitted, so that each fit reports its error.
    """
    interpreter = Interpreter(plan.terms.formula, {}, {})
    batch = Batch(dict.fromkeys(numeric_columns, Column("number", np.ones(1))), range(1))

    def is_numeric(node: Node) -> bool:
        if (
            any(name.name not in batch.columns for name in iter_names(node))
            or any(call.function in env_names for call in list_calls([node]))
            or interpreter.has_stateful_transform(node)
        ):
            return False
        try:
            return interpreter.evaluate_column(node, batch).kind == "number"
        except FormulaError:
            return False

    return frozenset(node.key for node in plan.terms.nodes if is_numeric(node))


@lru_cache(PLAN_CACHE_SIZE)
def expand_for_schema(
    formula: str,
    column_names: tuple[str, ...],
    reserved_columns: tuple[str | None, ...],
    constant_names: tuple[str, ...],
    allow_unencoded_terms: bool,
) -> tuple[Terms, tuple[str, ...]]:
    """Expand `formula` for data with `column_names`, and return `(terms, dot_columns)`.

    `.` expands to `dot_columns`: the columns that are not in `reserved_columns`, the response or
    the fixed effects. `constant_names` are the names in `env` that are not functions. Raise
    `FormulaError` if the model is empty, or if a removed variable has an unknown name.
    """
    parsed_formula, available_columns = parse_formula(formula), dict.fromkeys(column_names)
    interpreter = Interpreter(parsed_formula, dict.fromkeys(constant_names), {})
    dot_columns: tuple[str, ...] = ()
    if has_dot(parsed_formula.predictors):
        excluded_columns = set(reserved_columns)
        for node in filter(None, (parsed_formula.response, parsed_formula.absorbed_effects)):
            excluded_columns.update(interpreter.iter_columns(node, available_columns))
        dot_columns = tuple(name for name in available_columns if name not in excluded_columns)
    terms = expand_formula(formula, dot_columns, allow_unencoded_terms)
    if not (terms.terms or terms.intercept or terms.random_effects):
        raise parsed_formula.build_error(
            "The model has no terms and no intercept.", parsed_formula.predictors
        )
    # A removed variable is never evaluated, but an unknown name in it is still an error.
    for node in terms.removed_variables:
        interpreter.list_columns(iter_names(node), available_columns)
    return terms, dot_columns
