"""The random effects of an additive model, listed beside its smooths."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from formulareg.design.random_factors import RandomFactor
from formulareg.design.spec.model_spec import ModelSpec
from formulareg.errors import FormulaError
from formulareg.formula.expansion import expand_formula
from formulareg.formula.terms import RandomEffectsTerm
from formulareg.model.fit import Fit


class RandomEffect(NamedTuple):
    """One column of a random-effects term, with a variance of its own.

    Attributes
    ----------
    factor_index, row : int
        The index of its factor in `ModelSpec.random_factors`, and its index in that factor.
    effect_index : int
        Its index among the effects of all factors.
    """

    label: str
    term: RandomEffectsTerm
    factor_index: int
    row: int
    effect_index: int


def list_random_effects(model_spec: ModelSpec) -> list[RandomEffect]:
    """Return the random effects in formula order, each labeled in the syntax of its term."""
    effects: list[RandomEffect] = []
    for factor_index, factor in enumerate(model_spec.random_factors):
        terms_and_labels = (
            (term, label)
            for term in factor.terms
            for label in RandomFactor.from_terms(
                [term],
                factor.key,
                model_spec.expanded_terms,
                model_spec.variable_encodings,
                model_spec.variable_labels,
            ).effect_labels
        )
        for row, (term, effect_label) in enumerate(terms_and_labels):
            is_intercept = term.intercept and effect_label == "Intercept"
            if call := term.smooth_call:
                label = call.text if is_intercept else f"{call.text}:{effect_label}"
            else:
                label = f"({'1' if is_intercept else f'0 + {effect_label}'} | {factor.label})"
            effects.append(RandomEffect(label, term, factor_index, row, len(effects)))
    terms = model_spec.expanded_terms.random_effects
    return sorted(effects, key=lambda effect: terms.index(effect.term))


def find_random_effects(model_spec: ModelSpec, text: str) -> list[RandomEffect]:
    """Return the effects that `text` names, by a label or as terms in either syntax."""
    effects = list_random_effects(model_spec)
    if matches := [effect for effect in effects if effect.label == text.strip()]:
        return matches
    with suppress(FormulaError):
        named = expand_formula(f"~ {text}", allow_unencoded_terms=True)
        keys = {_get_term_key(term) for term in named.random_effects}
        matches = [effect for effect in effects if _get_term_key(effect.term) in keys]
        if not named.terms and keys == {_get_term_key(effect.term) for effect in matches}:
            return matches
    return []


def _get_term_key(term: RandomEffectsTerm) -> str:
    return replace(term, is_correlated=False).key


def build_mixed_fit(fit: Fit) -> Fit:
    """Return the additive `fit`, which has random effects, as a mixed model."""
    mixed_fit = fit.linearized_solution.mixed_fit
    assert mixed_fit is not None
    return replace(fit, solution=replace(mixed_fit, family=fit.family))
