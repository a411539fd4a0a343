"""Rewriting of `lag`, `lead`, `diff` and `adstock` calls as expressions of derived columns.

`diff(log(x))` becomes `log(x) - log(lag(x))`, in which `lag(x)` is an ordinary column. Every node
keeps its text, so labels stay as written, and the shifted and unshifted copies of a stateful
transform share their fitted state. A call of `adstock` becomes a column as a whole.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

from formulareg.formula.terms import TermNodes, Terms
from formulareg.formula.tree import (
    Call,
    Chain,
    Formula,
    Name,
    Node,
    Parenthesized,
    collect_names,
    quote_name,
)

SHIFT_FUNCTIONS = ("lag", "lead", "diff")
TIME_FUNCTIONS = (*SHIFT_FUNCTIONS, "adstock")
MAX_SHIFT = 100_000
MAX_SHIFTED_COLUMNS = 2000
# Functions that accept missing values and never return one.
MISSING_VALUE_FUNCTIONS = ("is.na", "impute", "addNA")


@dataclass(frozen=True)
class ShiftedName(Name):
    """A reference to a shifted column. In `lag(x)`, its `text` is "x" and its `name` "lag(x)"."""


def has_call(functions: Collection[str], *nodes: Node) -> bool:
    """Return whether any of `nodes` contains a call of one of `functions`."""
    return any(
        isinstance(descendant, Call) and descendant.function in functions
        for node in nodes
        for descendant in node.iter_nodes()
    )


@dataclass
class ShiftRewriter:
    """Rewrites shift calls, and records the shifted columns that the results refer to.

    Attributes
    ----------
    formula : Formula
        The formula whose source the error messages show.
    columns : collection of str
        The names of the data columns. Other names are constants, and are not shifted.
    evaluate_constant : callable
        Evaluates the argument that gives the number of periods, or the decay.
    env : mapping
        The user's constants and functions.
    shifts : dict of str to (str, int)
        The source column and the lag of each shifted column, by name. A lead is a negative lag.
    adstocks : dict of str to (Node, float)
        The rewritten argument and the decay of each adstock column, by name. A column follows any
        other that its argument reads.
    expansion_count : int
        The number of shifts expanded so far. It has its own limit, because nested calls multiply
        the work even when their shifted columns coincide.
    """

    formula: Formula
    columns: Collection[str]
    evaluate_constant: Callable[[Node], object]
    env: Mapping[str, object] = field(default_factory=dict)
    shifts: dict[str, tuple[str, int]] = field(default_factory=dict)
    adstocks: dict[str, tuple[Node, float]] = field(default_factory=dict)
    expansion_count: int = 0

    def rewrite_terms(self, terms: Terms) -> Terms:
        """Return `terms` with the variables of all its parts rewritten."""

        def rewrite_term(term: TermNodes) -> TermNodes:
            return tuple(map(self.rewrite_node, term))

        response = terms.formula.response
        return replace(
            terms,
            formula=replace(terms.formula, response=response and self.rewrite_node(response)),
            variables={key: self.rewrite_node(node) for key, node in terms.variables.items()},
            offsets=tuple(map(self.rewrite_node, terms.offsets)),
            absorbed_effects=tuple(map(rewrite_term, terms.absorbed_effects)),
            varying_slopes=tuple(
                slopes._replace(variables=rewrite_term(slopes.variables))
                for slopes in terms.varying_slopes
            ),
            random_effects=tuple(
                replace(
                    effect,
                    terms=tuple(map(rewrite_term, effect.terms)),
                    grouping_variables=rewrite_term(effect.grouping_variables),
                )
                for effect in terms.random_effects
            ),
            instrument_variables={
                key: self.rewrite_node(node) for key, node in terms.instrument_variables.items()
            },
        )

    def rewrite_node(self, node: Node, lag: int = 0) -> Node:
        """Return `node`, lagged by `lag` periods, with shifted columns in place of shift calls.

        New columns are added to `shifts`. Raise `FormulaError` for invalid periods, too many
        shifts, or a missing-value function such as `is.na` inside a shift.
        """
        if isinstance(node, Name):
            return self._shift_column(node, lag) if lag and node.name in self.columns else node
        if isinstance(node, Call) and node.function in SHIFT_FUNCTIONS:
            return self._rewrite_call(node, lag)
        if isinstance(node, Call) and node.function == "adstock":
            column = self._rewrite_adstock(node)
            return Parenthesized(
                node.text, node.span, (self._shift_column(column, lag) if lag else column,)
            )
        if isinstance(node, Call) and node.function in MISSING_VALUE_FUNCTIONS and lag:
            hint = (
                f"Write {node.function}(lag(x)), which also keeps the rows that have no lagged "
                "value."
            )
            raise self.formula.build_error(f"{node.function} cannot be inside a lag.", node, hint)
        return replace(
            node, children=tuple(self.rewrite_node(child, lag) for child in node.children)
        )

    def _shift_column(self, node: Name, lag: int) -> Name:
        periods_suffix = "" if abs(lag) == 1 else f", {abs(lag)}"
        name = f"{'lag' if lag > 0 else 'lead'}({quote_name(node.name)}{periods_suffix})"
        self.shifts[name] = node.name, lag
        return ShiftedName(node.text, node.span, (), name)

    def _rewrite_adstock(self, call: Call) -> Name:
        if call.keywords not in ((None, None), (None, "decay")):
            message = "adstock takes a column and a decay, as in adstock(tv, 0.6)."
            raise self.formula.build_error(message, call)
        operand, decay_node = call.children
        decay = self.evaluate_constant(decay_node)
        if (type(decay) is not int and type(decay) is not float) or not 0 <= decay <= 1:
            message = f"decay must be a number from 0 to 1, not {decay!r}."
            raise self.formula.build_error(message, decay_node)
        # Models that are compared share a source, so the name must identify the values.
        constants = "".join(
            f", {name}={self.env[name]!r}"
            for name in sorted(collect_names([operand]))
            if name in self.env and name not in self.columns
        )
        name = f"adstock({operand.text}, {decay!r}{constants})"
        self.adstocks[name] = self.rewrite_node(operand), float(decay)
        return ShiftedName(call.text, call.span, (), name)

    def _rewrite_call(self, call: Call, lag: int) -> Node:
        if call.keywords not in ((None,), (None, None), (None, "k"), (None, "n"), (None, "lag")):
            example = f"{call.function}(x, k=2)"
            raise self.formula.build_error(
                f"{call.function} takes a column and a number of periods, as in {example}.", call
            )
        periods = self.evaluate_constant(call.children[1]) if call.children[1:] else 1
        if not isinstance(periods, tuple):
            return Parenthesized(call.text, call.span, (self._expand_shift(call, periods, lag),))
        # A vector of periods gives a matrix, with a column labeled by each period.
        shifted_nodes = tuple(self._expand_shift(call, k, lag) for k in periods)
        return Call(
            call.text, call.span, shifted_nodes, "(named)", tuple(f"{k:g}" for k in periods)
        )

    def _expand_shift(self, call: Call, periods: object, lag: int) -> Node:
        """Return the expansion of `call` for one value of `periods`, lagged by a further `lag`."""
        if (
            (type(periods) is not int and type(periods) is not float)
            or not abs(periods) <= MAX_SHIFT
            or periods % 1
        ):
            message = (
                f"The number of periods must be an integer of magnitude at most {MAX_SHIFT:,}."
            )
            raise self.formula.build_error(message, call)
        self.expansion_count += 1
        if (
            len(self.shifts) >= MAX_SHIFTED_COLUMNS
            or self.expansion_count > 10 * MAX_SHIFTED_COLUMNS
        ):
            message = f"The formula expands to more lags than the limit of {MAX_SHIFTED_COLUMNS:,}."
            raise self.formula.build_error(message, call)
        operand, sign = call.children[0], -1 if call.function == "lead" else 1
        shifted_operand = self.rewrite_node(operand, lag + sign * int(periods))
        if call.function != "diff":
            return shifted_operand
        return Chain(
            call.text, call.span, (self.rewrite_node(operand, lag), shifted_operand), ("-",)
        )
