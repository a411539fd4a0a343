"""The one-sided formula of the zero part of a zero-inflated or hurdle model."""

from dataclasses import replace

from formulareg.formula.expansion import expand_formula
from formulareg.formula.parser import parse_formula
from formulareg.formula.terms import SMOOTH_FUNCTIONS, Terms
from formulareg.formula.tree import Call, Dot, Formula, attach_node, has_dot, replace_spans


def parse_zero_formula(text: str) -> Formula:
    """Parse `text`, such as "~ z" or "z". Raise `FormulaError` if it has more than predictors."""
    formula = parse_formula(text if "~" in text else f"~ {text}")
    for node in formula.top_level_nodes:
        if node is not formula.predictors:
            raise formula.build_error('The zero part is a list of predictors, as in "~ z".', node)
    return formula


def add_zero_part(terms: Terms, formula: Formula) -> Terms:
    """Return `terms` with the zero part `formula`, in which `.` is the terms of the count part."""
    source = formula.source
    if has_dot(formula.predictors):
        rhs = " + ".join(map(terms.format_term, terms.terms)) or "1"
        dots = [node for node in formula.predictors.iter_nodes() if isinstance(node, Dot)]
        source = replace_spans(source, [(node.span, f"({rhs})") for node in dots])
    zero_terms = expand_formula(source)
    unsupported_nodes = [
        *zero_terms.offsets,
        *(
            node
            for node in zero_terms.nodes
            if isinstance(node, Call) and node.function in SMOOTH_FUNCTIONS
        ),
    ]
    for node in unsupported_nodes:
        raise zero_terms.formula.build_error(
            "The zero part cannot have an offset or a smooth.", node
        )
    if terms.formula.response and (
        repeated := zero_terms.variables.get(terms.formula.response.key)
    ):
        raise zero_terms.formula.build_error("The response cannot also be a predictor.", repeated)
    if not (zero_terms.terms or zero_terms.intercept):
        raise formula.build_error(
            "The zero part has no terms and no intercept.", formula.predictors
        )
    added_variables = {
        key: attach_node(node, terms.formula)
        for key, node in zero_terms.variables.items()
        if key not in terms.variables
    }
    return replace(
        terms,
        variables=terms.variables | added_variables,
        zero_terms=zero_terms.terms,
        zero_intercept=zero_terms.intercept,
    )
