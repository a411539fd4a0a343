"""Edits that produce the text of a modified formula, staying close to how it was written."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product, zip_longest

from formulareg.formula.expansion import expand_formula
from formulareg.formula.parser import parse_formula
from formulareg.formula.terms import TermKeys, Terms, split_by_argument
from formulareg.formula.tree import (
    Call,
    Chain,
    Dot,
    Literal,
    Name,
    Node,
    Parenthesized,
    collect_names,
    format_call,
    replace_spans,
)

_BASIS_FUNCTIONS = ("poly", "ns", "bs")


def update_formula(old_terms: Terms, update_text: str) -> str:
    """Apply `update_text`, such as `. ~ . + x`, to `old_terms`, as R's `update` does.

    Each `.` is replaced by the corresponding part of the old formula, and an omitted response,
    fixed-effects part or instrument part is kept. Return the text of the expanded result.
    """
    update = parse_formula(update_text)
    lhs, rhs = old_terms.format_sides()
    effects = old_terms.format_absorbed_effects()
    endogenous, instruments = old_terms.format_instrument_sides()
    sides = [
        (update.response, lhs),
        (update.predictors, f"({rhs})"),
        (update.absorbed_effects, f"({effects or 1})"),
    ]
    text = update.source
    if update.instrument_part:
        endogenous_side, instrument_side = update.instrument_part.children
        sides += [
            (endogenous_side, f"({endogenous or 1})"),
            (instrument_side, f"({instruments or 1})"),
        ]
    elif endogenous:
        text += f" | {endogenous} ~ {instruments}"
    replacements = [
        (node.span, replacement)
        for side, replacement in sides
        for node in (side.iter_nodes() if side else ())
        if isinstance(node, Dot)
    ]
    if effects and not update.absorbed_effects:
        replacements.append(((update.predictors.span[1],) * 2, f" | {effects}"))
    text = replace_spans(text, replacements)
    return str(expand_formula(text if update.response else lhs + text, allow_unencoded_terms=True))


def add_terms(terms: Terms, added_terms: Sequence[str]) -> str:
    """Return the formula with `added_terms` appended to its predictors."""
    formula = terms.formula
    return formula.format_with_sides(
        formula.response_text, " + ".join([formula.predictors.text, *added_terms])
    )


def replace_fixed_effects_with_random(terms: Terms) -> str:
    """Return the formula with a random intercept in place of each fixed effect after `|`."""
    slope_texts = [
        " + ".join(node.text for node in item.variables) for item in terms.varying_slopes
    ]
    pairs = zip_longest(slope_texts, terms.absorbed_effect_labels)
    intercepts = "".join(f" + ({slopes or 1} | {group})" for slopes, group in pairs if group != "1")
    return f"{terms.formula.response_text} ~ {terms.formula.predictors.text}{intercepts}"


def replace_response(terms: Terms, response: str) -> str:
    """Return the formula with `response` as its left-hand side."""
    return terms.formula.format_with_sides(response, terms.formula.predictors.text)


def format_first_stage(terms: Terms, response: str) -> str:
    """Return the formula of `response` on the instruments and the exogenous part of `terms`."""
    joint_terms = terms.with_instruments
    predictors = replace(
        joint_terms,
        terms=terms.instrument_terms + terms.exogenous_terms,
        endogenous_terms=(),
        offsets=(),
    ).format_sides()[1]
    return replace(terms.formula, instrument_part=None).format_with_sides(response, predictors)


def drop_terms(
    terms: Terms, dropped_terms: Sequence[TermKeys], dot_columns: tuple[str, ...]
) -> str:
    """Return the shortest formula without `dropped_terms`.

    The candidates are the original sum with those terms deleted, the original with them
    subtracted, and the remaining terms written out. `dot_columns` is the expansion of `.`.
    """
    formula = terms.formula
    subtracted_rhs = " - ".join([formula.predictors.text, *map(terms.format_term, dropped_terms)])
    subtracted_formula = formula.format_with_sides(formula.response_text, subtracted_rhs)
    remaining_terms = expand_formula(subtracted_formula, dot_columns, allow_unencoded_terms=True)
    candidates = [subtracted_formula, str(remaining_terms)]
    rhs, dropped_labels = terms.formula.predictors, set(map(terms.format_term, dropped_terms))
    if isinstance(rhs, Chain) and set(rhs.operators) == {"+"}:
        kept_labels = [
            operand.text for operand in rhs.children if operand.text not in dropped_labels
        ]
        shortened_formula = formula.format_with_sides(
            formula.response_text, " + ".join(kept_labels) or "1"
        )
        shortened_terms = expand_formula(shortened_formula, dot_columns, allow_unencoded_terms=True)
        if shortened_terms.terms == remaining_terms.terms:
            candidates.insert(0, shortened_formula)
    return min(candidates, key=len)


def restrict_terms(
    original_terms: Terms,
    expanded_terms: Terms,
    kept_terms: Sequence[TermKeys],
    dot_columns: tuple[str, ...],
) -> str:
    """Return the formula that has only the `kept_terms` of `expanded_terms`.

    `expanded_terms` is `original_terms` plus the `is.na` indicators that imputation added.
    Imputation would add the indicator of any remaining variable again, so one that is not kept is
    subtracted explicitly.
    """
    dropped_terms = [term for term in original_terms.exogenous_terms if term not in kept_terms]
    formula = parse_formula(drop_terms(original_terms, dropped_terms, dot_columns))
    rhs_parts = [formula.predictors.text]
    kept_names = collect_names(expanded_terms.variables[key] for term in kept_terms for key in term)
    for term in (term for term in expanded_terms.terms if term not in original_terms.terms):
        if term in kept_terms:
            rhs_parts.append(f"+ {expanded_terms.format_term(term)}")
        elif collect_names([expanded_terms.variables[term[0]]]) <= kept_names:
            rhs_parts.append(f"- {expanded_terms.format_term(term)}")
    return formula.format_with_sides(
        formula.response_text, " ".join(rhs_parts).removeprefix("1 + ")
    )


def split_base_and_power(node: Node) -> tuple[str, int]:
    """Return the text of the base of `node`, and its integer exponent.

    `I(x^2)` gives `("x", 2)`, and `I(a / b)` gives `("(a / b)", 1)`.
    """
    match node:
        case Call(function="I", children=(argument,)):
            return split_base_and_power(argument)
        case Chain(operators=("^",), children=(base, Literal(value=int(power)))):
            return base.text, power
        case Name() | Call() | Parenthesized():
            return node.text, 1
    return f"({node.text})", 1


def list_next_powers(terms: Terms, base: str, power_count: int) -> list[str]:
    """Return the `power_count` lowest terms `I(base^k)`, with k >= 2, that `terms` lacks."""
    existing_powers = {split_base_and_power(node) for node in terms.variables.values()}
    powers = (
        k
        for k in range(2, len(existing_powers) + power_count + 2)
        if (base, k) not in existing_powers
    )
    return [f"I({base}^{k})" for k in powers][:power_count]


def iter_larger_bases(terms: Terms) -> Iterator[str]:
    """Yield formulas in which the size argument of one `poly`, `ns` or `bs` call is increased.

    Each call is increased by 1, then each by 2, then each by 3.
    """
    for increment, node in product((1, 2, 3), terms.variables.values()):
        match node:
            case Call(children=(_, Literal(value=int(basis_size)))) if (
                node.function in _BASIS_FUNCTIONS
            ):
                call_prefix = node.text.removesuffix(f"{basis_size})")
                yield str(terms.formula).replace(
                    node.text, f"{call_prefix}{basis_size + increment})"
                )


def replace_with_smooths(terms: Terms, base_expressions: Sequence[str]) -> str:
    """Return the formula with `s(x)` for each x in `base_expressions`.

    The smooth replaces the main effects that are x, a power of x, or a basis expansion of x.
    """
    term_labels = []
    for term in terms.exogenous_terms:
        node = terms.variables[term[0]]
        is_basis = isinstance(node, Call) and node.function in _BASIS_FUNCTIONS
        base = node.children[0].text if is_basis else split_base_and_power(node)[0]
        term_labels.append(
            f"s({base})" if base in base_expressions and not term[1:] else terms.format_term(term)
        )
    term_labels += [*(offset.text for offset in terms.offsets), *map(str, terms.random_effects)]
    rhs = " + ".join(dict.fromkeys(["0"] * (not terms.intercept) + term_labels))
    return terms.formula.format_with_sides(terms.formula.response_text, rhs)


def list_basis_arguments(terms: Terms) -> list[str]:
    """Return the text of the first argument of each `poly`, `ns` or `bs` variable."""
    calls = (node for node in terms.variables.values() if isinstance(node, Call))
    return [call.children[0].text for call in calls if call.function in _BASIS_FUNCTIONS]


def replace_knot_counts(terms: Terms, call: Call, knot_counts: Sequence[int]) -> str:
    """Return the formula with `k` set to `knot_counts`, one per margin, in the smooth `call`.

    Every occurrence of `call` is changed, whatever its `by` argument.
    """
    k = (
        str(knot_counts[0])
        if len(set(knot_counts)) == 1
        else f"c({', '.join(map(str, knot_counts))})"
    )
    replacements = []
    for node in terms.formula.predictors.iter_nodes():
        if isinstance(node, Call) and split_by_argument(node)[0].key == call.key:
            arguments = [
                argument
                for argument in zip(node.keywords, node.children, strict=True)
                if argument[0] != "k"
            ]
            keywords, children = zip(*arguments, ("k", Literal(k, node.span, (), k)), strict=True)
            replacements.append((node.span, format_call(node.function, keywords, children)))
    return replace_spans(terms.formula.source, replacements)


def format_update(terms: Terms, formula: str, dot_columns: tuple[str, ...]) -> str:
    """Return the update formula, such as `. ~ . + z`, that turns `terms` into `formula`.

    The two must have the same intercept, offsets and fixed effects.
    """
    new_terms = expand_formula(formula, dot_columns, allow_unencoded_terms=True)
    old_labels, new_labels = (
        list(map(side.format_term, side.terms)) for side in (terms, new_terms)
    )
    changes = [
        *(f" - {label}" for label in old_labels if label not in new_labels),
        *(f" + {label}" for label in new_labels if label not in old_labels),
    ]
    response = new_terms.formula.response_text
    return f"{'.' if response == terms.formula.response_text else response} ~ .{''.join(changes)}"
