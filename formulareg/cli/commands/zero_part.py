"""The `add` and `drop` of terms with the prefix `zero:`, in a zero-inflated or hurdle model."""

from formulareg.cli.fit_settings import ZERO_PART_SETTINGS
from formulareg.errors import SettingError
from formulareg.formula.expansion import expand_formula
from formulareg.results.base import Result, get_fit

_PREFIX_KEY = "`zero`"  # the key of the variable as which the prefix is parsed


def find_zero_setting(model: Result) -> str | None:
    """Return the name of the setting that defines the zero part of `model`, if it has one."""
    return next(filter(model.settings.get, ZERO_PART_SETTINGS), None)


def split_zero_terms(model: Result, operator: str, text: str) -> tuple[str, str] | None:
    """Return an update formula and a new zero part that add ("+") or drop ("-") the terms in `text`.

    Returns None if no term has the prefix. Raises `SettingError` if a term to drop is not in the
    part that it names.
    """
    terms = get_fit(model).model_spec.expanded_terms
    edits = expand_formula(f"~ {text}", allow_unencoded_terms=True)
    count_edits = [offset.text for offset in edits.offsets]
    zero_edits: list[str] = []
    for term in edits.terms:
        is_zero_term = _PREFIX_KEY in term and len(term) > 1 and _PREFIX_KEY not in terms.variables
        variables = tuple(key for key in term if not (is_zero_term and key == _PREFIX_KEY))
        label = edits.format_term(variables)
        if operator == "-":
            label = _find_part_term(model, label, is_zero_term)
        (zero_edits if is_zero_term else count_edits).append(label)
    if not zero_edits:
        return None
    old_zero_formula = f"~ {terms.parts[1].format_sides()[1]}"
    zero_terms = expand_formula(f" {operator} ".join([old_zero_formula, *zero_edits]))
    return f" {operator} ".join([". ~ .", *count_edits]), f"~ {zero_terms.format_sides()[1]}"


def _find_part_term(model: Result, label: str, is_zero_term: bool) -> str:
    """Return the term `label` as the formula has it, or raise if it is only in the other part."""
    terms, term_text = get_fit(model).model_spec.expanded_terms, model.term(label)
    part_terms = terms.zero_terms if is_zero_term else terms.terms
    if term_text not in map(terms.format_term, part_terms):
        part, other_prefix = ("zero", "") if is_zero_term else ("count", "zero:")
        raise SettingError(
            f"{label} is not a term of the {part} part. Type: drop {other_prefix}{label}"
        )
    return term_text
