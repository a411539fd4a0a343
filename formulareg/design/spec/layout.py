"""The cached part of a plan that depends on the factor levels: coding, columns and labels.

The levels are found again in every fit. `FactorCoding.from_levels` returns one object for equal
codings, so the identity of a coding is a complete cache key.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

import pandas as pd

from formulareg.design.factors import MAX_CACHED_LEVELS, FactorCoding
from formulareg.design.plan import PLAN_CACHE_SIZE, FormulaPlan
from formulareg.design.term_columns import (
    CodedSubterm,
    Term,
    VariableEncoding,
    assign_term_columns,
    build_variable_labels,
    iter_coded_subterms,
    iter_column_labels,
)
from formulareg.formula.terms import Terms

type Subterms = tuple[tuple[CodedSubterm, ...], ...]


@dataclass(frozen=True, eq=False)
class ColumnLayout:
    """The columns of the design matrix and their labels. Fits share it, so it must not change."""

    expanded_terms: Terms
    variable_encodings: Mapping[str, VariableEncoding]
    subterms: Subterms

    @cached_property
    def variable_labels(self) -> Mapping[str, str]:
        """The display label of each variable, by key."""
        return build_variable_labels(self.expanded_terms.variables, self.variable_encodings)

    @cached_property
    def terms(self) -> tuple[Term, ...]:
        """The terms in design order, each with its slice of columns."""
        return assign_term_columns(
            self.expanded_terms, self.subterms, self.variable_encodings, self.variable_labels
        )

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """The labels of the design columns, without the intercept."""
        return tuple(
            label
            for term in self.terms
            for label in iter_column_labels(term, self.variable_encodings, self.variable_labels)
        )

    @property
    def intercept(self) -> bool:
        """Whether the design has an intercept. False with fixed effects, which absorb it."""
        return self.expanded_terms.intercept and not self.expanded_terms.absorbed_effects

    @cached_property
    def coefficient_index(self) -> pd.Index[str]:
        """`labels` as an index, after "Intercept" if the design has one."""
        labels = ["Intercept"] * self.intercept + list(self.labels)
        # Inferring the dtype would cache the pandas options of the first fit.
        return pd.Index(labels, dtype=pd.StringDtype(na_value=math.nan))


def get_subterms(
    terms: Terms, variable_encodings: Mapping[str, VariableEncoding], smooth_keys: tuple[str, ...]
) -> Subterms:
    """Return the full-rank coding of each of `terms`, as `iter_coded_subterms` yields it."""
    return _get_or_build(_build_subterms, terms, variable_encodings, smooth_keys)


def get_layout(
    terms: Terms, variable_encodings: Mapping[str, VariableEncoding], subterms: Subterms
) -> ColumnLayout:
    """Return the layout of `terms` with the coding `subterms`."""
    return _get_or_build(ColumnLayout, terms, variable_encodings, subterms)


def _build_subterms(
    terms: Terms, variable_encodings: Mapping[str, VariableEncoding], smooth_keys: tuple[str, ...]
) -> Subterms:
    return tuple(iter_coded_subterms(terms, variable_encodings, frozenset(smooth_keys)))


def _get_or_build[Option: Hashable, Result](
    build: Callable[[Terms, Mapping[str, VariableEncoding], Option], Result],
    terms: Terms,
    variable_encodings: Mapping[str, VariableEncoding],
    option: Option,
) -> Result:
    """Return `build(terms, variable_encodings, option)`, cached unless a factor is too large."""
    for encoding in variable_encodings.values():
        if isinstance(encoding, FactorCoding) and len(encoding.levels) > MAX_CACHED_LEVELS:
            return build(terms, variable_encodings, option)
    encoding_items = tuple(variable_encodings.items())
    result: Result = _build_cached(build, FormulaPlan(terms), encoding_items, option)
    return result


@lru_cache(2 * PLAN_CACHE_SIZE)
def _build_cached[Option: Hashable, Result](
    build: Callable[[Terms, Mapping[str, VariableEncoding], Option], Result],
    plan: FormulaPlan,
    encoding_items: tuple[tuple[str, VariableEncoding], ...],
    option: Option,
) -> Result:
    return build(plan.terms, dict(encoding_items), option)
