"""The design columns of each term: non-redundant coding of factors, column order and labels."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, combinations, product
from math import prod
from typing import Literal

import numpy as np

from formulareg.design.factors import FactorCoding
from formulareg.formula.terms import TermKeys, Terms
from formulareg.formula.tree import Name, Node, wrap_in_backticks
from formulareg.runtime.arrays import Array

MAX_COLUMNS = 1_000_000
ZERO_PREFIX = "zero:"  # starts the labels of the zero part of a count model

# The coding of a factor, or the label suffix of each column of a numeric variable. A single
# numeric column is `("",)`.
VariableEncoding = FactorCoding | tuple[str, ...]
# A product of variables as `(key, is_full_rank)` pairs, with the first varying fastest across its
# columns. A factor has one indicator per level if `is_full_rank`, and contrast columns otherwise.
CodedSubterm = tuple[tuple[str, bool], ...]
TermKind = Literal["numeric", "factor", "basis", "interaction"]


@dataclass(frozen=True, eq=False)
class Term:
    """A term of the formula, with its columns in the design matrix.

    Attributes
    ----------
    label : str
        The labels of its variables, joined by ":".
    columns : slice
        The range of its columns in the design matrix, not counting the intercept.
    kind : str
        "interaction" for several variables. Otherwise "factor", "numeric" for a single numeric
        column, or "basis" for a matrix-valued variable such as a spline.
    variables : tuple of str
        The keys of its variables.
    subterms : tuple of CodedSubterm
        The coded products whose columns are concatenated to form the term.
    coding : FactorCoding or None
        The coding of the factor, if `kind` is "factor".
    prefix : str
        The start of `label` and of each column's label, which names the part of the model.
    """

    label: str
    columns: slice
    kind: TermKind
    variables: tuple[str, ...]
    subterms: tuple[CodedSubterm, ...]
    coding: FactorCoding | None = None
    prefix: str = ""

    @cached_property
    def column_count(self) -> int:
        """The number of design columns of the term."""
        return int(self.columns.stop - self.columns.start)

    def encode_levels(self) -> Array:
        """Return the design row of each level of a factor term, of shape (n_levels, n_columns)."""
        assert self.coding is not None
        level_count = len(self.coding.levels)
        return self.coding.encode_columns(
            np.arange(level_count), is_full_rank=self.column_count == level_count
        ).T.astype(float)


def build_variable_labels(
    variables: Mapping[str, Node], variable_encodings: Mapping[str, VariableEncoding]
) -> dict[str, str]:
    """Return the label of each variable, by key.

    An expression is labeled by its text and a column by its bare name. The name is wrapped in
    backticks if it could be mistaken for another variable, "Intercept", "Residual", an interaction
    or a level of another variable.
    """
    labels = {
        key: node.name if isinstance(node, Name) and node.text[0] == "`" else node.text
        for key, node in variables.items()
    }
    label_counts = Counter([*labels.values(), "Intercept", "Residual"])
    column_prefixes = tuple(
        labels[key] + delimiter
        for key in labels
        if variable_encodings[key] != ("",)
        for delimiter in "[.^"
    )
    for key, node in variables.items():
        label = labels[key]
        if isinstance(node, Name) and label == node.name:
            is_like_level_label = label.endswith("]") and label.startswith(column_prefixes)
            if label_counts[label] > 1 or ":" in label or is_like_level_label:
                labels[key] = wrap_in_backticks(label)
    return labels


def iter_coded_subterms(
    terms: Terms, variable_encodings: Mapping[str, VariableEncoding], smooth_keys: Collection[str]
) -> Iterator[tuple[CodedSubterm, ...]]:
    """Yield the subterms of each term, coded so that none repeats the span of an earlier term.

    The coding is structural and does not depend on the data. Terms with a variable in `smooth_keys`
    are coded in full, because their penalty makes them identifiable. The endogenous terms and the
    instruments are each coded as if they followed the exogenous terms.
    """
    if not terms.endogenous_terms:
        return chain.from_iterable(
            _iter_subterms_in_order(part, part.terms, variable_encodings, smooth_keys)
            for part in terms.parts
        )
    sides = terms.endogenous_terms, terms.instrument_terms
    exogenous_terms = [keys for keys in terms.terms if not any(keys in side for side in sides)]
    subterms_by_term: dict[TermKeys, tuple[CodedSubterm, ...]] = {}
    for side in sides:
        ordered_terms = [*exogenous_terms, *(keys for keys in side if keys in terms.terms)]
        subterms = _iter_subterms_in_order(terms, ordered_terms, variable_encodings, smooth_keys)
        subterms_by_term |= dict(zip(ordered_terms, subterms, strict=True))
    return map(subterms_by_term.__getitem__, terms.terms)


def _iter_subterms_in_order(
    terms: Terms,
    ordered_terms: Iterable[TermKeys],
    variable_encodings: Mapping[str, VariableEncoding],
    smooth_keys: Collection[str],
) -> Iterator[tuple[CodedSubterm, ...]]:
    variable_indices = {key: index for index, key in enumerate(terms.variables)}
    # Each subspace is a pair: the keys of numeric variables, and those of contrast-coded factors.
    spanned_subspaces: set[tuple[frozenset[str], frozenset[str]]] = set()
    if terms.intercept:
        spanned_subspaces.add((frozenset(), frozenset()))
    for keys in ordered_terms:
        if any(key in smooth_keys for key in keys):
            sorted_keys = sorted(keys, key=lambda key: key not in smooth_keys)
            yield tuple(
                _iter_smooth_subterms(
                    terms, sorted_keys, variable_encodings, smooth_keys, spanned_subspaces
                )
            )
            continue
        sorted_keys = sorted(keys, key=variable_indices.__getitem__)
        factor_keys = [
            key for key in sorted_keys if isinstance(variable_encodings[key], FactorCoding)
        ]
        numeric_keys = frozenset(keys).difference(factor_keys)
        yield tuple(
            tuple(
                (key, full_rank_by_factor.get(key, True))
                for key in sorted_keys
                if key in full_rank_by_factor or key in numeric_keys
            )
            for full_rank_by_factor in _choose_factor_codings(
                factor_keys, numeric_keys, spanned_subspaces
            )
        )


def _iter_smooth_subterms(
    terms: Terms,
    keys: list[str],
    variable_encodings: Mapping[str, VariableEncoding],
    smooth_keys: Collection[str],
    spanned_subspaces: set[tuple[frozenset[str], frozenset[str]]],
) -> Iterator[CodedSubterm]:
    """Yield the subterms of the smooth `keys[0]` times any `by` variable in `keys[1:]`.

    Updates `spanned_subspaces` in place. Raise `FormulaError` unless the multiplier is a single
    factor or numeric column.
    """
    smooth_key, *by_keys = keys
    for by_key in by_keys:
        is_factor = isinstance(variable_encodings[by_key], FactorCoding)
        if (
            by_keys[1:]
            or by_key in smooth_keys
            or not (is_factor or variable_encodings[by_key] == ("",))
        ):
            message = (
                "A smooth can interact with only one factor or numeric variable, as in s(x, by=g)."
            )
            hint = (
                "For a smooth of two variables, use te(x, z). For two factors, use "
                "by=interaction(g, h)."
            )
            raise terms.formula.build_error(message, terms.variables[by_key], hint)
        # The smooth is centered, so a varying coefficient also needs the main effect of `by_key`.
        is_varying_slope = not is_factor and not isinstance(
            variable_encodings[smooth_key], FactorCoding
        )
        if is_varying_slope and _choose_factor_codings([], frozenset([by_key]), spanned_subspaces):
            yield ((by_key, True),)
    yield tuple((key, True) for key in keys)


def assign_term_columns(
    terms: Terms,
    subterms_by_term: Iterable[tuple[CodedSubterm, ...]],
    variable_encodings: Mapping[str, VariableEncoding],
    variable_labels: Mapping[str, str],
) -> tuple[Term, ...]:
    """Return a `Term` for each of `terms`, with consecutive column ranges.

    Raise `FormulaError` if the design would have more than `MAX_COLUMNS` columns.
    """
    design_terms, start = [], 0
    prefixes = [""] * len(terms.terms) + [ZERO_PREFIX] * len(terms.zero_terms)
    all_terms = terms.terms + terms.zero_terms
    for keys, subterms, prefix in zip(all_terms, subterms_by_term, prefixes, strict=True):
        column_count = sum(
            prod(compute_subterm_shape(subterm, variable_encodings)) for subterm in subterms
        )
        if start + column_count > MAX_COLUMNS:
            message = (
                f"With {terms.format_term(keys)}, the design matrix has {start + column_count:,} "
                "columns"
            )
            raise terms.formula.build_error(
                f"{message}; the limit is {MAX_COLUMNS:,}.", terms.variables[keys[-1]]
            )
        label = prefix + ":".join(variable_labels[key] for key in keys)
        columns, encoding = slice(start, start + column_count), variable_encodings[keys[0]]
        coding = encoding if isinstance(encoding, FactorCoding) and len(keys) == 1 else None
        kind: TermKind = "factor" if coding else "numeric" if encoding == ("",) else "basis"
        kind = "interaction" if len(keys) > 1 else kind
        design_terms.append(Term(label, columns, kind, keys, subterms, coding, prefix))
        start += column_count
    return tuple(design_terms)


def compute_subterm_shape(
    subterm: CodedSubterm, variable_encodings: Mapping[str, VariableEncoding]
) -> list[int]:
    """Return the column count of each variable in `subterm`; their product is its own count."""
    return [
        _count_variable_columns(variable_encodings[key], is_full_rank)
        for key, is_full_rank in subterm
    ]


def _count_variable_columns(encoding: VariableEncoding, is_full_rank: bool) -> int:
    return (
        len(encoding.levels) - 1 + is_full_rank
        if isinstance(encoding, FactorCoding)
        else len(encoding)
    )


def _choose_factor_codings(
    factor_keys: list[str],
    numeric_keys: frozenset[str],
    spanned_subspaces: set[tuple[frozenset[str], frozenset[str]]],
) -> list[dict[str, bool]]:
    """Return the coded products of factors that add exactly what earlier terms do not span.

    Each product maps factor keys to `is_full_rank`. A term spans the product of the contrasts of
    every subset of its factors, times its numeric variables. The subsets that are not yet in
    `spanned_subspaces` are added to it in place. Two products that differ only by one
    contrast-coded factor are then merged, by coding that factor in full. This is patsy's algorithm.
    """
    codings = []
    for subset_size in range(len(factor_keys) + 1):
        for subset in combinations(factor_keys, subset_size):
            if (numeric_keys, frozenset(subset)) not in spanned_subspaces:
                spanned_subspaces.add((numeric_keys, frozenset(subset)))
                codings.append(dict.fromkeys(subset, False))
    while mergeable_pair := next(_iter_mergeable_codings(codings, factor_keys), None):
        smaller_index, larger_index, factor = mergeable_pair
        codings[larger_index][factor] = True
        del codings[smaller_index]
    return codings


def _iter_mergeable_codings(
    codings: list[dict[str, bool]], factor_keys: list[str]
) -> Iterator[tuple[int, int, str]]:
    """Yield `(smaller_index, larger_index, factor)` for each pair of `codings` that can merge.

    The larger coding equals the smaller one plus the contrast-coded `factor`.
    """
    indices_by_coding = {frozenset(coding.items()): index for index, coding in enumerate(codings)}
    for items, smaller_index in indices_by_coding.items():
        for factor in factor_keys:
            # `codings` is sorted by size, so `larger_index` is never 0.
            if factor not in codings[smaller_index] and (
                larger_index := indices_by_coding.get(items | {(factor, False)})
            ):
                yield smaller_index, larger_index, factor


def iter_column_labels(
    term: Term,
    variable_encodings: Mapping[str, VariableEncoding],
    variable_labels: Mapping[str, str],
) -> Iterator[str]:
    """Yield the label of each column of `term`, such as "x:g[T.b]", in column order."""
    for subterm in term.subterms:
        labels_by_variable = []
        # Reversed, because `product` varies its last argument fastest.
        for key, is_full_rank in reversed(subterm):
            encoding = variable_encodings[key]
            suffixes = (
                encoding.format_suffixes(is_full_rank)
                if isinstance(encoding, FactorCoding)
                else encoding
            )
            labels_by_variable.append([variable_labels[key] + suffix for suffix in suffixes])
        if len(labels_by_variable) == 1:
            yield from (term.prefix + label for label in labels_by_variable[0])
            continue
        keys = [key for key, _ in reversed(subterm)]
        formula_order = [keys.index(key) for key in term.variables if key in keys]
        yield from (
            term.prefix + ":".join(labels[index] for index in formula_order)
            for labels in product(*labels_by_variable)
        )
