"""The error for a call of a function that the formula language does not define."""

from formulareg.advice import format_option_advice
from formulareg.design.formula_functions import FUNCTIONS, STATEFUL_TRANSFORMS
from formulareg.errors import FormulaError
from formulareg.formula.expansion import expand_formula
from formulareg.formula.shifts import TIME_FUNCTIONS
from formulareg.formula.tree import Call, Chain, Formula, Name, collect_names
from formulareg.messages import find_close_matches, format_suggestion
from formulareg.migration_hints import FORMULA_FUNCTION_HINTS
from formulareg.type_aliases import Environment


def build_unknown_function_error(formula: Formula, call: Call, env: Environment) -> FormulaError:
    """Return the error for `call`, with our equivalent of an R function or a similar name."""
    name = call.function
    if name in TIME_FUNCTIONS:
        hint = (
            f"Specify one, such as {format_option_advice(time='year')}, or "
            f"{format_option_advice(time='index')} for the row numbers. For panel data, also "
            f"specify the unit column, such as {format_option_advice(panel='firm')}."
        )
        return formula.build_error(f"{name}() requires a time column.", call, hint)
    if name == "Error":
        message = "Error() declares error strata, which are those of a linear mixed model."
        hint = _describe_mixed_formula(formula, call) or "Write (1 | g) for each stratum g."
        return formula.build_error(message, call, f"{hint} Fit it with the mixed solver.")
    if name in FORMULA_FUNCTION_HINTS:
        hint = FORMULA_FUNCTION_HINTS[name]
    else:
        valid_names = [
            *FUNCTIONS,
            *STATEFUL_TRANSFORMS,
            *filter(lambda key: callable(env[key]), env),
        ]
        hint = format_suggestion(name, valid_names) if find_close_matches(name, valid_names) else ""
        hint += " To call a Python function, pass it in env=."
    return formula.build_error(f"Unknown function {name!r}.", call, hint.strip())


def _describe_mixed_formula(formula: Formula, call: Call) -> str:
    """Return `formula` in lme4's syntax, as a hint, or "" if `call` has no single argument."""
    if len(call.children) != 1:
        return ""
    strata = call.children[0]
    groups = [formula.source[slice(*strata.span)]]
    if not all(
        isinstance(node, Name) or (isinstance(node, Chain) and set(node.operators) <= {"/", ":"})
        for node in strata.iter_nodes()
    ):
        terms = expand_formula(f"~ {strata.text}")
        groups = list(map(terms.format_term, terms.terms))
    if not groups:
        return ""
    start, end = call.span
    intercepts = " + ".join(f"(1 | {group})" for group in groups)
    text = f"As a mixed model, this is {formula.source[:start]}{intercepts}{formula.source[end:]}."
    is_nested = len(collect_names([strata])) > 1
    residual_hint = " Omit a stratum with one row in each group, which is the residual."
    return text + residual_hint * is_nested
