"""Expansion of all the parts of a formula into `Terms`."""

from dataclasses import replace
from functools import lru_cache
from itertools import chain

from formulareg.formula.parser import parse_expression, parse_formula
from formulareg.formula.term_algebra import (
    TermExpander,
    expand_nonempty_part,
    expand_part,
    is_offset,
)
from formulareg.formula.terms import (
    TermKeys,
    TermNodes,
    Terms,
    format_sum,
    iter_grouping_sides,
)
from formulareg.formula.tree import (
    Chain,
    Formula,
    Name,
    Node,
    attach_node,
    collect_names,
    quote_name,
)
from formulareg.formula.varying_slopes import split_varying_slopes
from formulareg.migration_hints import RANDOM_EFFECTS_HINT


@lru_cache(maxsize=64)
def expand_formula(
    source: str, dot_columns: tuple[str, ...] = (), allow_unencoded_terms: bool = False
) -> Terms:
    """Parse `source` and expand it into terms. Results are cached, and must not be modified.

    Parameters
    ----------
    source : str
        The formula.
    dot_columns : tuple of str
        The columns that `.` expands to, except those that are in the instrument part or that
        group random effects.
    allow_unencoded_terms : bool
        Whether to allow random-effects terms and an instrument part. The design matrix has no
        columns for them, so a caller that passes True must check that they are used.

    Raises
    ------
    FormulaError
        If the formula is invalid, or exceeds `MAX_TERMS` or `MAX_INTERACTION_ORDER`.
    """
    formula = parse_formula(source)
    if formula.double_bar:
        hint = "Use | instead. Uncorrelated random effects are a term in parentheses: (x || g)."
        raise formula.build_error(
            "|| cannot separate the parts of a formula.", formula.double_bar, hint
        )
    if dot_columns:
        reserved_nodes = [*iter_grouping_sides(formula.predictors), formula.instrument_part]
        reserved_names = collect_names(filter(None, reserved_nodes))
        dot_columns = tuple(name for name in dot_columns if name not in reserved_names)
    expander = TermExpander(formula, dot_columns)
    term_set = expander.expand_node(formula.predictors)
    random_effects = tuple(
        effect
        for key, effect in expander.random_effects.items()
        if term_set.pop(frozenset([key]), None)
    )
    terms = sorted(term_set.values(), key=len)
    offsets = {key: node for key, node in expander.variables.items() if is_offset(node)}
    for term in terms:
        if len(term) > 1 and (interacted_offsets := offsets.keys() & term):
            raise formula.build_error(
                "An offset cannot be in an interaction.", offsets[interacted_offsets.pop()]
            )
    used_keys = {key for term in terms for key in term}
    if formula.response and formula.response.key in used_keys:
        repeated_node = expander.variables[formula.response.key]
        raise formula.build_error("The response cannot also be a predictor.", repeated_node)
    variables = expander.variables.items()
    absorbed_effects, varying_slopes = split_varying_slopes(
        formula, _expand_absorbed_effects(formula), expander.intercept
    )
    if random_effects and not allow_unencoded_terms:
        message = "A random-effects term has no columns in a design matrix."
        raise formula.build_error(message, random_effects[0].node, RANDOM_EFFECTS_HINT)
    if formula.instrument_part and not allow_unencoded_terms:
        message = "An instrument part has no columns in a design matrix."
        raise formula.build_error(message, formula.instrument_part, "List its terms as predictors.")
    slope_variables = {
        node.key: node
        for effect in random_effects
        for term in effect.terms
        for node in term
        if node.key not in used_keys
    }
    expanded_terms = Terms(
        formula,
        # Fixed effects span a constant, so factors need contrasts as they do with an intercept.
        expander.intercept or bool(absorbed_effects),
        tuple(term for term in terms if term[0] not in offsets),
        {key: node for key, node in variables if key in used_keys and key not in offsets}
        | slope_variables,
        tuple(node for key, node in offsets.items() if key in used_keys),
        tuple(node for key, node in variables if key not in used_keys),
        absorbed_effects=absorbed_effects,
        varying_slopes=varying_slopes,
        random_effects=random_effects,
    )
    return _add_instrument_part(expanded_terms) if formula.instrument_part else expanded_terms


def _expand_absorbed_effects(formula: Formula) -> tuple[TermNodes, ...]:
    if formula.absorbed_effects is None:
        return ()
    message = "Only the grouping factors of fixed effects can be listed after |."
    return expand_part(formula, formula.absorbed_effects, message, is_caret_interaction=True)[1]


def _add_instrument_part(terms: Terms) -> Terms:
    """Return `terms` with the endogenous terms and the instruments of its formula."""
    assert terms.formula.instrument_part is not None
    endogenous_side, instrument_side = terms.formula.instrument_part.children
    endogenous = _expand_instrument_side(terms, endogenous_side, "endogenous regressors")
    instruments = _expand_instrument_side(terms, instrument_side, "instruments")
    instrument_sets = set(map(frozenset, instruments))
    for keys, nodes in endogenous.items():
        if frozenset(keys) in instrument_sets:
            message = f"{format_sum([nodes])} is endogenous, so it cannot also be an instrument."
            hint = "If it is exogenous, list it before the first |."
            raise terms.formula.build_error(message, endogenous_side, hint)
    variables = {
        node.key: node for node in chain(*endogenous.values()) if node.key not in terms.variables
    } | terms.variables
    return replace(
        terms,
        terms=(*endogenous, *terms.terms),
        variables=variables,
        endogenous_terms=tuple(endogenous),
        instrument_terms=tuple(instruments),
        instrument_variables={
            node.key: node for node in chain(*instruments.values()) if node.key not in variables
        },
    )


def _expand_instrument_side(terms: Terms, side: Node, role: str) -> dict[TermKeys, TermNodes]:
    """Expand one side of the instrument part, without the exogenous `terms` that a product implies.

    In `y ~ x | d * x ~ z * x`, `x` is exogenous. Raise `FormulaError` if the side lists it.
    """
    exogenous_sets = set(map(frozenset, terms.terms))
    has_product = any(
        isinstance(node, Chain) and "*" in node.operators for node in side.iter_nodes()
    )
    side_terms = {}
    for nodes in expand_nonempty_part(terms.formula, side, role)[1]:
        if frozenset(keys := tuple(node.key for node in nodes)) not in exogenous_sets:
            side_terms[keys] = nodes
        elif not has_product:
            raise terms.formula.build_error(
                f"{format_sum([nodes])} is an exogenous predictor, so it cannot also be among the "
                f"{role}.",
                nodes[0],
                "List each term once. An exogenous predictor is its own instrument.",
            )
    if not side_terms:
        raise terms.formula.build_error(f"All of the {role} are exogenous predictors.", side)
    return side_terms


def build_by_node(text: str, is_column: bool, formula: Formula) -> Node:
    """Build the node of a `by` variable from a column name or, unless `is_column`, an expression."""
    if is_column:
        return Name(quote_name(text), (0, len(formula.source)), (), text)
    return attach_node(parse_expression(text).predictors, formula)
