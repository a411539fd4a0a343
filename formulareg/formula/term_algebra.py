"""The operators `+ - * : / %in% ^` and `.` outside calls, as operations on sets of terms."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import combinations
from math import comb

from formulareg.formula.terms import (
    RandomEffectsTerm,
    TermKeys,
    TermNodes,
    parse_random_smooth,
    split_by_argument,
)
from formulareg.formula.tree import (
    Call,
    Chain,
    Disjunction,
    Dot,
    Formula,
    Literal,
    Name,
    Node,
    Parenthesized,
    Unary,
    has_dot,
    quote_name,
)

MAX_TERMS = 200_000
MAX_INTERACTION_ORDER = 12  # variables in one interaction
_LOGICAL_OPERATORS = ("&", "==", "!=", "<", "<=", ">", ">=", "in", "not in")
_MAX_GENERATED_TERMS = 5 * MAX_TERMS  # includes intermediate terms, to bound the total work

# An ordered set of terms, keyed by variable set so that `a:b` and `b:a` are the same term.
_TermSet = dict[frozenset[str], TermKeys]


class TermExpander:
    """Evaluates the term algebra on a tree, and records its variables and its intercept.

    A random-effects term takes part in sums as a term whose one key is in `random_effects`.
    """

    def __init__(
        self, formula: Formula, dot_columns: tuple[str, ...], is_caret_interaction: bool = False
    ) -> None:
        self.is_caret_interaction = is_caret_interaction  # `a^b` means `a:b`, as in fixest
        self.formula = formula
        self.dot_columns = dot_columns
        self.intercept = True
        self.variables: dict[str, Node] = {}
        self.random_effects: dict[str, RandomEffectsTerm] = {}
        self.generated_term_count = 0

    def expand_node(self, node: Node, is_added: bool = True) -> _TermSet:
        """Return the terms of `node`, updating `variables` and `intercept`.

        `is_added` is False under an odd number of minus signs, where `1` removes the intercept and
        `0` restores it.
        """
        if effect := parse_random_smooth(node):
            return self._register_random_effects([effect])
        match node:
            case Name() | Call():
                return _build_term_set(
                    [_merge_terms(self._register_variables(split_by_argument(node)).values())]
                )
            case Dot():
                self._check_term_limit(len(self.dot_columns), node)
                return self._register_variables(
                    Name(quote_name(name), node.span, (), name) for name in self.dot_columns
                )
            case Parenthesized():
                return self.expand_node(node.children[0], is_added)
            case Literal(value=0 | 1):
                self.intercept = is_added == bool(node.value)
                return {}
            case Literal():
                hint = (
                    f"For a column of that name, write `{node.value}`. Enclose arithmetic in I()."
                )
                raise self.formula.build_error(f"{node.text} is not a term.", node, hint)
            case Unary(operator="+" | "-"):
                operand_terms = self.expand_node(
                    node.children[0], is_added == (node.operator == "+")
                )
                return operand_terms if node.operator == "+" else {}
            case Chain(operators=("+" | "-", *_)):
                return self._expand_sum(node, is_added)
            case Chain(operators=("^",), children=(_, Name() | Call() | Chain())) if (
                self.is_caret_interaction
            ):
                return self._expand_product(replace(node, operators=(":",)))
            case Chain(operators=("^",)):
                return self._expand_power(node)
            case Chain() if set(node.operators) <= {"*", "/", ":", "%in%"}:
                return self._expand_product(node)
            case Disjunction() if not any(map(_is_condition, node.children)):
                return self._expand_random_effects(node)
        hint = f"For arithmetic or logic, write I({node.text[:80]})."
        raise self.formula.build_error("This operator is not defined for model terms.", node, hint)

    def _register_variables(self, nodes: Iterable[Node]) -> _TermSet:
        return _build_term_set((self.variables.setdefault(node.key, node).key,) for node in nodes)

    def _expand_random_effects(self, node: Disjunction) -> _TermSet:
        """Expand `(effects | groups)` into a random-effects term for each term of `groups`."""
        if len(node.bars) > 1:
            hint = "For nested groups write (1 | a/b), and for crossed ones (1 | a) + (1 | b)."
            raise self.formula.build_error(
                "A random-effects term can have only one | or ||.", node, hint
            )
        effect_side, group_side = node.children
        intercept, terms = expand_nonempty_part(
            self.formula, effect_side, "random effects", has_intercept=True
        )
        _, groups = expand_nonempty_part(self.formula, group_side, "grouping variables")
        self._check_term_limit(len(groups) * (intercept + len(terms)), node)
        # An intercept alone has no correlations, so `(1 || g)` is the same term as `(1 | g)`.
        is_correlated = node.bars == ("|",) or not terms
        term_keys = tuple(tuple(variable.key for variable in term) for term in terms)
        effects = [
            RandomEffectsTerm(node, intercept, terms, group, is_correlated, term_keys)
            for group in groups
        ]
        return self._register_random_effects(effects)

    def _register_random_effects(self, effects: Iterable[RandomEffectsTerm]) -> _TermSet:
        return _build_term_set(
            (self.random_effects.setdefault(effect.key, effect).key,) for effect in effects
        )

    def _expand_sum(self, node: Chain, is_added: bool) -> _TermSet:
        term_set: _TermSet = {}
        for operator, operand in zip(("+", *node.operators), node.children, strict=True):
            if operator == "-" and isinstance(operand, Unary):
                raise self.formula.build_error("A term cannot be preceded by two signs.", operand)
            if operator == "+" and isinstance(operand, Unary) and operand.operator == "-":
                operator, operand = "-", operand.children[0]
            operand_terms = self.expand_node(operand, is_added == (operator == "+"))
            for variable_set, term in operand_terms.items():
                if operator == "+":
                    term_set.setdefault(variable_set, term)
                else:
                    term_set.pop(variable_set, None)
        self._check_term_limit(len(term_set), node)
        return term_set

    def _expand_product(self, node: Chain) -> _TermSet:
        """Expand a chain of `:`, `*`, `/` and `%in%` from left to right.

        `a * b` is `a + b + a:b`. Nesting interacts with all variables of the outer operand:
        `(a + b) / c` is `a + b + a:b:c`, and `c %in% (a + b)` is `c:a:b`.
        """
        term_set = self._expand_operand(node.children[0])
        for operator, operand in zip(node.operators, node.children[1:], strict=True):
            operand_terms = self._expand_operand(operand)
            left_terms = (
                [_merge_terms(term_set.values())] if operator == "/" else list(term_set.values())
            )
            right_terms = (
                [_merge_terms(operand_terms.values())]
                if operator == "%in%"
                else list(operand_terms.values())
            )
            self._check_term_limit(len(left_terms) * len(right_terms), node)
            retained_by_operator = {
                "*": [*term_set.values(), *operand_terms.values()],
                "/": [*term_set.values()],
            }
            interactions = self._iter_interactions(
                ((left_term, right_term) for left_term in left_terms for right_term in right_terms),
                node,
            )
            term_set = _build_term_set([*retained_by_operator.get(operator, []), *interactions])
        return term_set

    def _expand_operand(self, node: Node) -> _TermSet:
        terms = self.expand_node(node)
        for key, effect in self.random_effects.items():
            if frozenset([key]) in terms:
                message = "A random-effects term cannot be in an interaction."
                hint = "Add it with +. For a random slope, write (x | g)."
                raise self.formula.build_error(message, effect.node, hint)
        if terms:
            return terms
        hint = "Enclose arithmetic in I(). Add or remove the intercept with + 1 or - 1."
        raise self.formula.build_error(
            f"{node.text} is not a term, so it cannot be in an interaction.", node, hint
        )

    def _expand_power(self, node: Chain) -> _TermSet:
        """Expand `(a + b + ...)^k` into the interactions of up to k of the terms."""
        base, exponent = node.children
        terms = list(self._expand_operand(base).values())
        if len(terms) == 1 and not has_dot(base):
            base_expression = base.children[0] if isinstance(base, Parenthesized) else base
            hint = (
                f"To raise to a power, write I({node.text}), or poly({base_expression.text}, "
                f"{exponent.text})."
            )
            raise self.formula.build_error(
                "In a formula, ^ expands interactions, as in (a + b)^2. It is not exponentiation.",
                node,
                hint,
            )
        match exponent:
            case Literal(value=int(order)) if order >= 1:
                subset_sizes = range(1, min(order, len(terms)) + 1)
            case _:
                raise self.formula.build_error(
                    "The interaction order after ^ must be a positive integer, not "
                    f"{exponent.text}.",
                    exponent,
                )
        # 20 sizes already give over a million subsets, so the rest need not be counted.
        self._check_term_limit(sum(comb(len(terms), size) for size in subset_sizes[:20]), node)
        term_subsets = (subset for size in subset_sizes for subset in combinations(terms, size))
        return _build_term_set(self._iter_interactions(term_subsets, node))

    def _iter_interactions(
        self, term_subsets: Iterable[Iterable[TermKeys]], node: Node
    ) -> Iterator[TermKeys]:
        for term_subset in term_subsets:
            if len(term := _merge_terms(term_subset)) > MAX_INTERACTION_ORDER:
                raise self.formula.build_error(
                    f"An interaction can have at most {MAX_INTERACTION_ORDER} variables, not "
                    f"{len(term)}.",
                    node,
                )
            yield term

    def _check_term_limit(self, term_count: int, node: Node) -> None:
        """Add `term_count` to the running total; raise `FormulaError` if either is too large."""
        self.generated_term_count += term_count
        if term_count > MAX_TERMS or self.generated_term_count > _MAX_GENERATED_TERMS:
            count_text = f"{term_count if term_count > MAX_TERMS else self.generated_term_count:,}"
            message = f"The formula expands to {count_text} terms; the limit is {MAX_TERMS:,}."
            raise self.formula.build_error(message, node)


def expand_part(
    formula: Formula, part: Node, message: str, is_caret_interaction: bool = False
) -> tuple[bool, tuple[TermNodes, ...]]:
    """Return the intercept flag and the terms of `part`, which is not the formula's predictors.

    Raise `FormulaError` with `message` if it contains `.`, an offset or a random-effects term.
    """
    for node in part.iter_nodes():
        if isinstance(node, Dot) or is_offset(node):
            raise formula.build_error(message, node)
    expander = TermExpander(formula, (), is_caret_interaction)
    terms = expander.expand_node(part).values()
    for effect in expander.random_effects.values():
        raise formula.build_error(message, effect.node, "Add random effects to the predictors.")
    return expander.intercept, tuple(
        tuple(expander.variables[key] for key in term) for term in terms
    )


def expand_nonempty_part(
    formula: Formula, part: Node, description: str, has_intercept: bool = False
) -> tuple[bool, tuple[TermNodes, ...]]:
    """Expand a side of a random-effects term or instrument part, sorted by interaction order.

    Only a side that `has_intercept` may remove the intercept, or consist of it. Raise
    `FormulaError` if the side is empty or contains the response.
    """
    message = f"Only {description} can be listed here, and at least one is required."
    intercept, terms = expand_part(formula, part, message)
    if not (terms or (has_intercept and intercept)):
        raise formula.build_error(message, part)
    if not (intercept or has_intercept):
        raise formula.build_error(f"The {description} have no intercept to remove.", part)
    for node in (node for term in terms for node in term):
        if formula.response and node.key == formula.response.key:
            raise formula.build_error(f"The response cannot be among the {description}.", node)
    return intercept, tuple(sorted(terms, key=len))


def is_offset(node: Node) -> bool:
    """Return whether `node` is a call of `offset`."""
    return isinstance(node, Call) and node.function == "offset"


def _is_condition(node: Node) -> bool:
    if isinstance(node, Unary):
        return node.operator == "!"
    return isinstance(node, Chain) and node.operators[0] in _LOGICAL_OPERATORS


def _build_term_set(terms: Iterable[TermKeys]) -> _TermSet:
    term_set: _TermSet = {}
    for term in terms:
        term_set.setdefault(frozenset(term), term)
    return term_set


def _merge_terms(terms: Iterable[TermKeys]) -> TermKeys:
    """Return the interaction of `terms`: their distinct variables, in order."""
    return tuple(dict.fromkeys(key for term in terms for key in term))
