"""The terms of an expanded formula, including its random effects in lme4's and mgcv's syntax."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from itertools import chain

from formulareg.formula.tree import (
    Call,
    Chain,
    Disjunction,
    Formula,
    Literal,
    Name,
    Node,
    collect_names,
    format_call,
)
from formulareg.formula.varying_slopes import VaryingSlopes

SMOOTH_FUNCTIONS = ("s", "te")

# A term, as the keys of its variables in the order written.
TermKeys = tuple[str, ...]
# A term outside the design matrix, as its variables in the order written.
TermNodes = tuple[Node, ...]


class TermType(Enum):
    """The special terms and parts of a formula, which only some solvers accept."""

    FIXED_EFFECTS = "fixed effects"
    SMOOTH = "smooths"
    RANDOM_EFFECTS = "random effects"
    INSTRUMENTS = "instruments"


@dataclass(frozen=True)
class RandomEffectsTerm:
    """A term `(terms | grouping_variables)` in lme4's syntax, with a single grouping factor.

    Attributes
    ----------
    node : Node
        The term as written. `(1 | a/b)` is the node of both terms that it expands to.
    intercept : bool
        Whether each group has a random intercept.
    terms : tuple of TermNodes
        The terms with random slopes, sorted stably by interaction order.
    grouping_variables : TermNodes
        The variables whose combinations of levels are the groups.
    is_correlated : bool
        False for `||`, under which the intercept and each column of `terms` are independent.
    term_keys : tuple of TermKeys
        `terms` as keys of `Terms.variables`, which do not change when lags are rewritten.
    """

    node: Node = field(compare=False)
    intercept: bool
    terms: tuple[TermNodes, ...]
    grouping_variables: TermNodes
    is_correlated: bool
    term_keys: tuple[TermKeys, ...] = field(compare=False)

    @property
    def group_label(self) -> str:
        """The label of the grouping factor. As in lme4, that of `a/b` is "b:a"."""
        is_nested = not self.smooth_call and any(
            isinstance(node, Chain) and "/" in node.operators
            for node in self.node.children[-1].iter_nodes()
        )
        nodes = self.grouping_variables[:: -1 if is_nested else 1]
        return ":".join(map(format_variable_name, nodes))

    @property
    def key(self) -> str:
        """The identity of the term, which ignores quoting and the order of variables and terms."""
        *terms, group = (
            sorted(node.key for node in term) for term in (*self.terms, self.grouping_variables)
        )
        return repr((self.intercept, sorted(terms), group, self.is_correlated))

    @property
    def smooth_call(self) -> Node | None:
        """The call `s(g, bs="re")` without `by`, or None if the term is in lme4's syntax."""
        node = self.node
        operands = node.children if isinstance(node, Chain) else split_by_argument(node)
        return next(filter(_is_random_smooth, operands), None)

    def __str__(self) -> str:
        if self.smooth_call:
            return self.node.text
        effects = format_sum(self.terms) or "1"
        bar, group = "|" if self.is_correlated else "||", format_sum([self.grouping_variables])
        return f"({'' if self.intercept else '0 + '}{effects} {bar} {group})"


@dataclass(frozen=True)
class Terms:
    """An expanded formula. `str()` gives an equivalent formula with every term written out.

    Attributes
    ----------
    formula : Formula
        The parsed formula that was expanded.
    intercept : bool
        Whether the model spans a constant, through an intercept or fixed effects.
    terms : tuple of TermKeys
        The terms without offsets and random effects, sorted stably by interaction order, as in R.
        Any `endogenous_terms` come first.
    variables : dict of str to Node
        The variables of `terms`, then those of random slopes, by key and in order of appearance.
    offsets : tuple of Node
        The `offset(...)` calls.
    removed_variables : tuple of Node
        The variables that are written in the formula but remain in no term.
    by : tuple of Node
        The variables that define groups, each of which is fitted separately.
    absorbed_effects : tuple of TermNodes
        The variables of each fixed effect.
    zero_terms : tuple of TermKeys
        The terms of the model of excess zeros, whose variables are also in `variables`.
    zero_intercept : bool or None
        Whether that model has an intercept. None if there is no such model.
    varying_slopes : tuple of VaryingSlopes
        The slopes of each fixed effect. Empty if none of them has any.
    random_effects : tuple of RandomEffectsTerm
        The random-effects terms, in order of appearance.
    endogenous_terms, instrument_terms : tuple of TermKeys
        The two sides of the instrument part, each sorted stably by interaction order.
    instrument_variables : dict of str to Node
        The variables of `instrument_terms` that are not in `variables`. Prediction needs none.
    """

    formula: Formula
    intercept: bool
    terms: tuple[TermKeys, ...]
    variables: dict[str, Node]
    offsets: tuple[Node, ...]
    removed_variables: tuple[Node, ...]
    by: tuple[Node, ...] = ()
    absorbed_effects: tuple[TermNodes, ...] = ()
    random_effects: tuple[RandomEffectsTerm, ...] = ()
    endogenous_terms: tuple[TermKeys, ...] = ()
    instrument_terms: tuple[TermKeys, ...] = ()
    instrument_variables: dict[str, Node] = field(default_factory=dict)
    varying_slopes: tuple[VaryingSlopes, ...] = ()
    zero_terms: tuple[TermKeys, ...] = ()
    zero_intercept: bool | None = None

    @property
    def nodes(self) -> list[Node]:
        """Every expression evaluated per row, in any part of the formula or in `by`."""
        response = [self.formula.response] if self.formula.response else []
        variables = self.variables | self.instrument_variables
        return [*response, *variables.values(), *self.offsets, *self.grouping_nodes]

    @property
    def exogenous_terms(self) -> tuple[TermKeys, ...]:
        """The members of `terms` that are not endogenous."""
        return tuple(term for term in self.terms if term not in self.endogenous_terms)

    @property
    def parts(self) -> tuple[Terms, ...]:
        """The terms of each design matrix: these alone, or the count part and then the zero part."""
        if self.zero_intercept is None:
            return (self,)
        count_part = replace(self, zero_terms=(), zero_intercept=None)
        zero_part = replace(
            count_part, terms=self.zero_terms, intercept=self.zero_intercept, offsets=()
        )
        return count_part._drop_unused_variables(), zero_part._drop_unused_variables()

    def _drop_unused_variables(self) -> Terms:
        used_keys = set(chain(*self.terms))
        variables = {key: node for key, node in self.variables.items() if key in used_keys}
        return replace(self, variables=variables)

    @cached_property
    def with_instruments(self) -> Terms:
        """The terms of the design that two-stage least squares reads: regressors, then instruments."""
        return replace(
            self,
            terms=self.terms + self.instrument_terms,
            variables=self.variables | self.instrument_variables,
            instrument_variables={},
        )

    @property
    def grouping_nodes(self) -> list[Node]:
        """The variables of the fixed effects and their slopes, of random groups, and of `by`."""
        random_groups = (effect.grouping_variables for effect in self.random_effects)
        groupings = (*self.absorbed_effects, self.slope_nodes, *random_groups, self.by)
        return [node for nodes in groupings for node in nodes]

    @property
    def slope_nodes(self) -> list[Node]:
        """The variables that have a slope for each level of a fixed effect."""
        return [node for slopes in self.varying_slopes for node in slopes.variables]

    def format_absorbed_effects(self) -> str:
        """Return the expanded fixed-effects part, such as "state[year] + year"."""
        labels = self.absorbed_effect_labels
        if self.varying_slopes:
            labels = list(
                map(VaryingSlopes.format_effect, self.varying_slopes, labels, strict=True)
            )
        return " + ".join(labels)

    def group_random_effects(self) -> list[list[RandomEffectsTerm]]:
        """Return the random-effects terms of each distinct grouping factor, in formula order."""
        effects_by_factor: dict[frozenset[str], list[RandomEffectsTerm]] = {}
        for effect in self.random_effects:
            keys = frozenset(node.key for node in effect.grouping_variables)
            effects_by_factor.setdefault(keys, []).append(effect)
        return list(effects_by_factor.values())

    @property
    def absorbed_effect_labels(self) -> list[str]:
        """The label of each fixed effect, such as "sector:year"."""
        return [":".join(node.text for node in effect) for effect in self.absorbed_effects]

    def format_term(self, term: TermKeys) -> str:
        """Return the text of the variables of `term`, joined by colons."""
        nodes = (self.variables.get(key) or self.instrument_variables[key] for key in term)
        return ":".join(node.text for node in nodes)

    def format_sides(self) -> tuple[str, str]:
        """Return the text of the response and of the expanded predictors, without other parts."""
        term_labels = [
            *map(self.format_term, self.exogenous_terms),
            *(offset.text for offset in self.offsets),
            *map(str, self.random_effects),
        ]
        rhs = " + ".join(term_labels if self.intercept else ["0", *term_labels]) or "1"
        # Under missing="impute", a variable's indicator is added again unless it is subtracted.
        for node in self.removed_variables:
            is_indicator = isinstance(node, Call) and node.function == "is.na"
            if is_indicator and collect_names([node]) <= collect_names(self.variables.values()):
                rhs += f" - {node.text}"
        return self.formula.response_text, rhs

    def format_instrument_sides(self) -> tuple[str, str]:
        """Return the text of the endogenous terms and of the instruments; empty if there are none."""
        return (
            " + ".join(map(self.format_term, self.endogenous_terms)),
            " + ".join(map(self.format_term, self.instrument_terms)),
        )

    def __str__(self) -> str:
        parts = [" ~ ".join(self.format_sides()).lstrip(), self.format_absorbed_effects()]
        if self.endogenous_terms:
            parts.append(" ~ ".join(self.format_instrument_sides()))
        return " | ".join(filter(None, parts))


def format_variable_name(node: Node) -> str:
    """Return the bare name of a column, or the text of an expression."""
    return node.name if isinstance(node, Name) else node.text


def format_sum(terms: Iterable[TermNodes]) -> str:
    """Return the text of `terms`, such as "a + a:b"."""
    return " + ".join(":".join(node.text for node in term) for term in terms)


def iter_grouping_sides(node: Node) -> Iterator[Node]:
    """Yield the right side of each random-effects term in the predictors `node`."""
    if isinstance(node, Disjunction):
        yield node.children[-1]
    elif effect := parse_random_smooth(node):
        yield from effect.grouping_variables
    elif not isinstance(node, Call):
        for child in node.children:
            yield from iter_grouping_sides(child)


def split_by_argument(node: Node) -> list[Node]:
    """Split a smooth `s(x, by=g)` into `[s(x), g]`; return `[node]` for any other node."""
    if not (
        isinstance(node, Call) and node.function in SMOOTH_FUNCTIONS and "by" in node.keywords[1:]
    ):
        return [node]
    arguments = list(zip(node.keywords, node.children, strict=True))
    _, by_node = arguments.pop(node.keywords.index("by"))
    keywords, children = zip(*arguments, strict=True)
    text = format_call(node.function, keywords, children)
    return [Call(text, node.span, children, node.function, keywords), by_node]


def parse_random_smooth(node: Node) -> RandomEffectsTerm | None:
    """Return the random-effects term that `node` writes in mgcv's syntax, if it is one.

    `s(g, bs="re")` is `(1 | g)`. With `by=x`, or in an interaction with `x`, it is `(0 + x || g)`.
    """
    is_interaction = isinstance(node, Chain) and node.operators == (":",)
    call, *slopes = sorted(
        node.children if is_interaction else split_by_argument(node),
        key=lambda operand: not _is_random_smooth(operand),
    )
    if not _is_random_smooth(call) or any(map(_is_random_smooth, slopes)):
        return None
    if is_interaction and not isinstance(slopes[0], Name | Call):
        return None
    terms = tuple((slope,) for slope in slopes)
    term_keys = tuple((slope.key,) for slope in slopes)
    return RandomEffectsTerm(node, not slopes, terms, call.children[:1], not slopes, term_keys)


def _is_random_smooth(node: Node) -> bool:
    if not (isinstance(node, Call) and node.function == "s" and node.keywords == (None, "bs")):
        return False
    return isinstance(basis_type := node.children[1], Literal) and basis_type.value == "re"
