"""Term analysis for `missing="impute"`: the columns to fill, and their `is.na` indicators."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import chain

from formulareg.design.formula_functions import FACTOR_FUNCTIONS, iter_names
from formulareg.formula.shifts import ShiftedName
from formulareg.formula.terms import Terms
from formulareg.formula.tree import Call, Name, Node, collect_names

_FACTOR_INPUT_FUNCTIONS = (*FACTOR_FUNCTIONS, "relevel", "lump", "interaction", "addNA")


def find_imputable_predictors(terms: Terms, columns: Collection[str]) -> dict[str, Name]:
    """Map each predictor in `columns` to a node of the formula that refers to it.

    A column that also occurs in the response, an offset, a grouping variable or the instrument
    part is not imputed. An imputed endogenous regressor would make the instruments invalid.
    """
    variables = terms.variables | terms.instrument_variables
    non_imputed_nodes = [
        *(
            variables[key]
            for keys in terms.endogenous_terms + terms.instrument_terms
            for key in keys
        ),
        *terms.offsets,
        *terms.grouping_nodes,
        *filter(None, [terms.formula.response]),
    ]
    excluded_names = {name.name for node in non_imputed_nodes for name in iter_names(node)}
    names = (name for node in terms.variables.values() for name in iter_names(node))
    return {
        name_node.name: name_node
        for name_node in names
        if name_node.name in columns and name_node.name not in excluded_names
    }


def find_numeric_columns(terms: Terms, factor_columns: Collection[str]) -> set[str]:
    """Return the columns that need a fill value, because a level for missing values is not usable.

    A use of a column is categorical if it is a direct argument of a factor function such as `C`,
    or a bare variable in `factor_columns`. A column with any other use counts as numeric.
    """

    def iter_numeric_names(node: Node, is_factor_input: bool) -> Iterator[str]:
        if isinstance(node, Name) and not is_factor_input:
            yield node.name
        for child in node.children:
            yield from iter_numeric_names(
                child, isinstance(node, Call) and node.function in _FACTOR_INPUT_FUNCTIONS
            )

    return {
        name
        for node in terms.variables.values()
        for name in iter_numeric_names(node, isinstance(node, Name) and node.name in factor_columns)
    }


def build_missing_indicator(name: Name) -> Call:
    """Build the node `is.na(name)`. A shifted column is written as its call, such as `lag(x)`."""
    text = name.name if isinstance(name, ShiftedName) else name.text
    return Call(f"is.na({text})", name.span, (name,), "is.na", (None,))


def add_missing_indicators(terms: Terms, names: Sequence[Name]) -> Terms:
    """Return `terms` with an `is.na` term for each of `names`, after the other main effects.

    An indicator that the formula already includes or subtracts is not added.
    """
    removed_keys = {node.key for node in terms.removed_variables}
    indicators: dict[str, Node] = {}
    part_terms = []
    for part in terms.parts:
        used_names = collect_names(part.variables.values())
        added = {
            indicator.key: indicator
            for indicator in (
                build_missing_indicator(name) for name in names if name.name in used_names
            )
            if indicator.key not in part.variables.keys() | removed_keys
        }
        part_terms.append(sorted([*part.exogenous_terms, *((key,) for key in added)], key=len))
        indicators |= added
    return replace(
        terms,
        terms=(*terms.endogenous_terms, *part_terms[0]),
        zero_terms=tuple(chain(*part_terms[1:])),
        variables=terms.variables | indicators,
    )
