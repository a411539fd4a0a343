"""What a solver declares about the formulas that it accepts."""

from formulareg.advice import format_option_advice
from formulareg.design.bound_formula import BoundFormula
from formulareg.design.response.response_types import (
    BINOMIAL_RESPONSES,
    NUMERIC_RESPONSES,
    NominalResponse,
    OrdinalResponse,
    ResponseType,
)
from formulareg.errors import FormulaRegError, SettingError
from formulareg.families.categorical import Multinomial, Ordinal
from formulareg.families.continuous import Gaussian
from formulareg.families.family import Family
from formulareg.families.registry import FAMILIES
from formulareg.formula.terms import Terms, TermType
from formulareg.formula.tree import Call, Formula, Node
from formulareg.migration_hints import INSTRUMENTS_HINT
from formulareg.solvers import get_solver_name
from formulareg.solvers.default_solver import choose_solver
from formulareg.solvers.settings import Solver

DEFAULT_ACCEPTED_TERMS = frozenset({TermType.FIXED_EFFECTS})
_CATEGORICAL_RESPONSES: dict[type[Family], frozenset[type[ResponseType]]] = {
    Multinomial: frozenset({NominalResponse}),
    Ordinal: frozenset({OrdinalResponse}),
}
# The message and hint of the `FormulaError` for a term that the solver does not accept.
_REJECTION_MESSAGES = {
    TermType.RANDOM_EFFECTS: (
        "The {} solver does not accept random-effects terms.",
        "A term such as (1 | g) specifies a mixed model. Use {option} (fr.{solver} in Python).",
    ),
    TermType.INSTRUMENTS: (
        "The {} solver does not accept instrumental variables.",
        "Two-stage least squares needs a numeric response, no family, and {ols_option}.",
    ),
    TermType.SMOOTH: (
        "A smooth term requires the gam solver, not {}.",
        "Use {option} to estimate its smoothness, or a regression spline such as ns(x, df=4).",
    ),
}


def get_accepted_terms(solver: Solver) -> frozenset[TermType]:
    """Return the solver's optional `accepted_terms`: the special terms that it can fit."""
    return getattr(solver, "accepted_terms", DEFAULT_ACCEPTED_TERMS)


def get_accepted_responses(solver: Solver) -> frozenset[type[ResponseType]]:
    """Return the solver's optional `accepted_responses`, or else the types that its family fits."""
    family = get_family_class(solver)
    default = BINOMIAL_RESPONSES if family.has_trials else NUMERIC_RESPONSES
    return getattr(solver, "accepted_responses", _CATEGORICAL_RESPONSES.get(family, default))


def get_zero_formula(solver: Solver) -> Formula | None:
    """Return the solver's optional `zero_formula`: the predictors of a model of excess zeros."""
    return getattr(solver, "zero_formula", None)


def get_family_class(solver: Solver) -> type[Family]:
    """Return the family that the solver's optional `family` setting names, or else `Gaussian`."""
    return FAMILIES.get(str(getattr(solver, "family", "")).lower(), Gaussian)


def check_accepted_terms(bound_formula: BoundFormula, solver: Solver) -> None:
    """Raise an error if the formula has a special term or part that `solver` does not accept."""
    terms, smooths = bound_formula.terms, _find_smooths(bound_formula)
    _check_fixed_effects_part(terms, get_family_class(solver))
    for smooth in smooths:
        is_nested = terms.variables.get(smooth.key) is not smooth
        if is_nested and TermType.SMOOTH in get_accepted_terms(solver):
            message = "A smooth must be a separate term. It cannot be nested in another expression."
            raise terms.formula.build_error(message, smooth)
    first_nodes = (
        (TermType.RANDOM_EFFECTS, terms.random_effects[0].node if terms.random_effects else None),
        (TermType.INSTRUMENTS, terms.formula.instrument_part),
        (TermType.SMOOTH, smooths[0] if smooths else None),
        (TermType.FIXED_EFFECTS, terms.absorbed_effects[0][0] if terms.absorbed_effects else None),
    )
    for term_type, node in first_nodes:
        if node and term_type not in get_accepted_terms(solver):
            raise _build_rejection_error(term_type, solver, terms.formula, node)


def _build_rejection_error(
    term_type: TermType, solver: Solver, formula: Formula, node: Node
) -> FormulaRegError:
    """Return the error for `node`, a term of `term_type` that `solver` does not accept."""
    solver_name = get_solver_name(solver)
    if term_type is TermType.FIXED_EFFECTS:  # a `SettingError`, since it can depend on the family
        qualifier = " with this family" if getattr(solver, "family", None) else ""
        if get_zero_formula(solver):
            return build_fixed_effects_error(
                "The part after | lists fixed effects, and not the terms of the zero part. A "
                "zero-inflated or hurdle model"
            )
        return build_fixed_effects_error(f"The {solver_name} solver{qualifier}")
    message, hint = _REJECTION_MESSAGES[term_type]
    if get_family_class(solver) in _CATEGORICAL_RESPONSES or get_zero_formula(solver):
        return formula.build_error(
            "An ordinal, multinomial, zero-inflated or hurdle model cannot have random effects, "
            "smooth terms or instruments.",
            node,
            "For grouped rows, set the cluster option. For a curve, use ns(x, df=4).",
        )
    default_name, family = choose_solver(formula.source), getattr(solver, "family", None)
    family_option = {} if family in (None, "gaussian") else {"family": family}
    option = format_option_advice(solver=default_name, **family_option)
    hint = hint.format(
        option=option, solver=default_name, ols_option=format_option_advice(solver="ols")
    )
    return formula.build_error(message.format(solver_name), node, hint)


def build_fixed_effects_error(solver_description: str) -> SettingError:
    """Return the error for a formula with fixed effects, which the solver does not accept."""
    return SettingError(
        f"{solver_description} cannot absorb fixed effects. Write them as terms, as in "
        "y ~ x + C(firm)."
    )


def _check_fixed_effects_part(terms: Terms, family: type[Family]) -> None:
    """Raise `FormulaError` if `|` appears to be used as in R's ivreg or pscl packages."""
    if (fixed_effects_node := terms.formula.absorbed_effects) is None:
        return
    repeated_nodes = [
        nodes[0]
        for nodes in terms.absorbed_effects
        if tuple(node.key for node in nodes) in terms.terms
    ]
    if family.is_count and (repeated_nodes or fixed_effects_node.text == "1"):
        raise terms.formula.build_error(
            "The part after | lists fixed effects, as in y ~ x | firm, and not a model for "
            "excess zeros.",
            repeated_nodes[0] if repeated_nodes else fixed_effects_node,
            "Remove that part, and use "
            f"{format_option_advice(zero_inflation=f'~ {fixed_effects_node.text}')} or "
            f"{format_option_advice(hurdle=f'~ {fixed_effects_node.text}')}.",
        )
    # Two-stage least squares would need an instrument for each other term.
    if repeated_nodes and len(terms.absorbed_effects) >= len(terms.terms):
        raise terms.formula.build_error(
            f"{repeated_nodes[0].text} is both a term and a fixed effect. The part after | lists "
            "fixed effects, as in y ~ x | firm, and not instruments.",
            repeated_nodes[0],
            f"Name each variable on only one side of the |. {INSTRUMENTS_HINT}",
        )


def _find_smooths(bound_formula: BoundFormula) -> list[Call]:
    """Return the calls of smooth functions at any depth, unless `env` redefines the function."""
    env = bound_formula.env
    return [
        call for call in bound_formula.plan.smooth_calls if not callable(env.get(call.function))
    ]
