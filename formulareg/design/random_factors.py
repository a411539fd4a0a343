"""The grouping factors of a mixed model, each with the columns that vary among its levels."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import pandas as pd

from formulareg.design.rows.group_codes import GroupKey
from formulareg.design.term_columns import (
    CodedSubterm,
    VariableEncoding,
    assign_term_columns,
    iter_coded_subterms,
    iter_column_labels,
)
from formulareg.formula.terms import RandomEffectsTerm, Terms, format_variable_name
from formulareg.type_aliases import FloatArray, MaskArray


@dataclass(frozen=True, eq=False)
class RandomFactor:
    """A grouping factor with the effects of all the random-effects terms that name it.

    Attributes
    ----------
    terms : tuple of RandomEffectsTerm
        Those terms.
    key : GroupKey
        The mapping from rows to levels.
    subterms : tuple of CodedSubterm
        The coded products whose columns are the effects. An empty one is the intercept.
    effect_labels : tuple of str
        The label of each effect.
    blocks : tuple of slice
        The ranges of effects that are correlated. Different ranges are independent.
    """

    terms: tuple[RandomEffectsTerm, ...]
    key: GroupKey
    subterms: tuple[CodedSubterm, ...]
    effect_labels: tuple[str, ...]
    blocks: tuple[slice, ...]

    @property
    def label(self) -> str:
        """The label of the grouping factor, such as "class:school"."""
        return self.terms[0].group_label

    def label_levels(self, values: FloatArray, has_rows: MaskArray) -> pd.DataFrame:
        """Return `values`, of shape (n_effects, n_levels), with a sorted row per level in `has_rows`."""
        names = [format_variable_name(node) for node in self.terms[0].grouping_variables]
        index = self.key.group_codes.build_index(names, has_rows)
        frame = pd.DataFrame(values.T[has_rows], index, list(self.effect_labels))
        with suppress(TypeError):  # levels of mixed types have no order
            return frame.sort_index()
        return frame

    @classmethod
    def from_terms(
        cls,
        random_terms: Sequence[RandomEffectsTerm],
        key: GroupKey,
        terms: Terms,
        variable_encodings: Mapping[str, VariableEncoding],
        variable_labels: Mapping[str, str],
    ) -> RandomFactor:
        """Code the effects of each of `random_terms` as the right side of a formula of its own."""
        subterms: list[CodedSubterm] = []
        labels: list[str] = []
        blocks: list[slice] = []
        for random_term in random_terms:
            start = len(labels)
            if random_term.intercept:
                subterms.append(())
                labels.append("Intercept")
            effects = replace(terms, intercept=random_term.intercept, terms=random_term.term_keys)
            codings = iter_coded_subterms(effects, variable_encodings, ())
            for term in assign_term_columns(effects, codings, variable_encodings, variable_labels):
                subterms += term.subterms
                labels += iter_column_labels(term, variable_encodings, variable_labels)
            blocks += _iter_blocks(start, len(labels), random_term.is_correlated)
        return cls(tuple(random_terms), key, tuple(subterms), tuple(labels), tuple(blocks))


def _iter_blocks(start: int, stop: int, is_correlated: bool) -> Iterator[slice]:
    step = stop - start if is_correlated else 1
    return (slice(index, index + step) for index in range(start, stop, step))
