"""Lookup and validation of the terms that solver settings refer to."""

from formulareg.design.term_columns import Term
from formulareg.errors import SettingError
from formulareg.estimation.problem import Problem
from formulareg.messages import format_list


def find_term(problem: Problem, name: str, setting_name: str) -> Term | None:
    """Find the term that a solver setting refers to.

    Parameters
    ----------
    name : str
        The term as the user wrote it.
    setting_name : str
        The setting to name in the error that is raised if the formula has no such term.

    Returns
    -------
    Term or None
        None if the term is in the formula but not in this subproblem.
    """
    label = problem.design.model_spec.require_term(name, setting_name).label
    return next((term for term in problem.terms if term.label == label), None)


def find_shared_inputs(problem: Problem, term: Term) -> set[str]:
    """Return the names of the data columns of `term` that another term or an offset uses."""
    model_spec = problem.design.model_spec
    # A missing-value indicator does not change with the value of its variable.
    other_terms = [
        candidate
        for candidate in problem.terms
        if candidate is not term and not model_spec.is_missing_indicator(candidate)
    ]
    other_inputs = (name for other in other_terms for name in model_spec.list_term_columns(other))
    offset_inputs = model_spec.list_node_columns(*model_spec.expanded_terms.offsets)
    return set(model_spec.list_term_columns(term)).intersection([*other_inputs, *offset_inputs])


def check_main_effects_only(problem: Problem, method: str) -> None:
    """Raise `SettingError` unless the formula is an intercept plus plain variables.

    This is for methods that learn nonlinearities and interactions themselves, and so accept
    no basis expansions or interactions. The message names `method`.
    """
    unsupported_labels = [
        term.label for term in problem.terms if term.kind not in ("numeric", "factor")
    ]
    if unsupported_labels:
        raise SettingError(
            f"{method} estimates nonlinearity and interactions itself, so it does not accept "
            f"{format_list(unsupported_labels, 'or')}. List only the variables, as in y ~ x + z."
        )
    if not problem.intercept:
        raise SettingError(f"{method} always has an intercept. Remove the 0 or -1.")
