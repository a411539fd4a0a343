"""A formulaic model spec that describes a fit's terms and encodes new data as the fit does."""

import builtins
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pandas as pd
import patsy
from formulaic import ModelMatrix, SimpleFormula
from formulaic import ModelSpec as FormulaicModelSpec
from formulaic.parser.types import Factor, Term
from formulaic.transforms.contrasts import ContrastsState, CustomContrasts

from formulareg.design.spec.model_spec import ModelSpec
from formulareg.type_aliases import DataLike, FloatArray, MaskArray

# Maps new data to its design matrix and its offset, of shape (n_rows,).
type RowEncoder = Callable[[DataLike], tuple[pd.DataFrame, FloatArray]]


class _TermStructure(NamedTuple):
    """An entry of `structure` in a formulaic model spec: a term and its column labels."""

    term: Term
    scoped_terms: tuple[()]
    columns: list[str]


class _NamedTerm(Term, patsy.Term):  # type: ignore[misc]
    """A formulaic term that also has patsy's `name()` and intercept comparison."""

    def name(self) -> str:
        return str(self) if self.degree else "Intercept"

    def __eq__(self, other: object) -> bool:
        return not self.degree if other is patsy.INTERCEPT else super().__eq__(other)

    __hash__ = Term.__hash__
    __getstate__ = object.__getstate__  # patsy's override raises, to prevent pickling


@dataclass(frozen=True)
class ExportedModelSpec(FormulaicModelSpec):  # type: ignore[misc]
    """A model spec that delegates encoding to `encode_rows`, so formulaic evaluates no terms.

    statsmodels reads a spec through the attributes of its configured formula engine, which is
    patsy by default. `design_info`, `factor_infos`, `term_codings` and `slice` emulate the parts
    of patsy's interface that it uses.
    """

    encode_rows: RowEncoder = field(kw_only=True, repr=False)

    def get_model_matrix(self, data: DataLike, *_: object, **__: object) -> ModelMatrix:
        """Return the design matrix of `data`, without the offset. Other arguments are ignored."""
        return ModelMatrix(self.encode_rows(data)[0], spec=self)

    @property
    def design_info(self) -> SimpleNamespace:
        """The term names, the column slice of each term, and the column names."""
        slices = {term.name(): self.term_slices[term] for term in self.terms}
        return SimpleNamespace(
            term_names=list(slices), term_name_slices=slices, column_names=self.column_names
        )

    @property
    def factor_infos(self) -> dict[Factor, SimpleNamespace]:
        """The levels of each categorical factor, as `categories`."""
        states = self.factor_contrasts.items()
        return {factor: SimpleNamespace(categories=state.levels) for factor, state in states}

    @property
    def term_codings(self) -> dict[Term, list[SimpleNamespace]]:
        """For each term, one subterm that holds the contrast matrices of all the factors."""
        matrices = {
            factor: SimpleNamespace(matrix=np.asarray(state.get_coding_matrix()))
            for factor, state in self.factor_contrasts.items()
        }
        return {term: [SimpleNamespace(contrast_matrices=matrices)] for term in self.terms}

    def slice(self, term: str | _NamedTerm) -> builtins.slice:
        """Return the slice of design matrix columns for `term`, a term or its name."""
        slices: dict[str, slice] = self.design_info.term_name_slices
        return slices[term if isinstance(term, str) else term.name()]


def build_formulaic_spec(
    model_spec: ModelSpec, kept_mask: MaskArray, encode_rows: RowEncoder
) -> ExportedModelSpec:
    """Convert the terms of `model_spec` to a formulaic spec that encodes with `encode_rows`.

    `kept_mask`, of shape (n_columns,), selects the design columns to include, not counting the
    intercept. A term with no selected column is omitted.
    """
    structure, encoder_state = [], {}
    if model_spec.intercept:
        intercept = _NamedTerm([Factor("1", eval_method="literal")])
        structure.append(_TermStructure(intercept, (), ["Intercept"]))
    for term in model_spec.terms:
        if not (term_mask := kept_mask[term.columns]).any():
            continue
        factors = [
            Factor(model_spec.variable_labels[key], eval_method="lookup") for key in term.variables
        ]
        labels = np.array(model_spec.labels[term.columns], object)[term_mask].tolist()
        structure.append(_TermStructure(_NamedTerm(factors), (), labels))
        if term.coding is not None:
            levels = list(term.coding.levels)
            contrasts = ContrastsState(CustomContrasts(term.encode_levels()[:, term_mask]), levels)
            state = {"categories": levels, "contrasts": contrasts}
            encoder_state[term.label] = Factor.Kind.CATEGORICAL, state
    formula = SimpleFormula([entry.term for entry in structure], _ordering="none")
    return ExportedModelSpec(
        formula, structure=structure, encoder_state=encoder_state, encode_rows=encode_rows
    )
