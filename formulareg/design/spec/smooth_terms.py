"""The smooth terms of a `ModelSpec`, with their design columns and penalties."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from formulareg.data.columns import Batch
from formulareg.design.spec.model_spec import ModelSpec
from formulareg.design.term_columns import Term
from formulareg.design.transforms.smooths import SmoothBasis
from formulareg.formula.tree import Call
from formulareg.messages import format_count
from formulareg.type_aliases import FloatArray, MaskArray


@dataclass(frozen=True, eq=False)
class SmoothTerm:
    """One penalized smooth. A term with a factor as its `by` variable has one for each level.

    Attributes
    ----------
    term : Term
        The design term that contains the smooth.
    call : Call
        The `s` or `te` call, without its `by` argument.
    smooth : SmoothBasis or None
        The spline basis, or None for a random effect in a model saved by an earlier release.
    columns : slice
        The design columns of the smooth.
    penalties : ndarray of shape (n_smoothing_parameters, n_smooth_columns)
        The diagonal of each penalty matrix.
    by_key : str or None
        The key of the variable that multiplies the smooth.
    level_code : int or None
        The level that the smooth applies to, if the `by` variable is a factor.
    has_mean : bool
        Whether the first column is the numeric `by` variable itself. This column is unpenalized,
        and carries the mean of the varying coefficient, which the centered basis omits.
    """

    label: str
    term: Term
    call: Call
    smooth: SmoothBasis | None
    columns: slice
    penalties: FloatArray
    by_key: str | None
    level_code: int | None
    has_mean: bool


def list_smooth_terms(
    model_spec: ModelSpec, terms: Sequence[Term] | None = None
) -> list[SmoothTerm]:
    """Return the smooths in `terms` (by default, all terms), in the order of the formula."""
    variable_indices = {key: index for index, key in enumerate(model_spec.expanded_terms.variables)}
    terms = model_spec.terms if terms is None else terms
    smooth_terms = (
        smooth_term
        for term in filter(model_spec.is_smooth, terms)
        for smooth_term in _iter_smooth_terms(model_spec, term)
    )
    return sorted(smooth_terms, key=lambda smooth_term: variable_indices[smooth_term.call.key])


def _iter_smooth_terms(model_spec: ModelSpec, term: Term) -> Iterator[SmoothTerm]:
    key, *by_keys = (key for key, _ in term.subterms[-1])
    call = cast(Call, model_spec.expanded_terms.variables[key])
    basis = model_spec.smooths[key]
    smooth = basis if isinstance(basis, SmoothBasis) else None
    penalties = smooth.penalties if smooth else np.ones((1, len(model_spec.factors[key].levels)))
    if has_mean := len(term.subterms) > 1:
        penalties = np.pad(penalties, ((0, 0), (1, 0)))
    coding = model_spec.factors.get(by_keys[0]) if by_keys else None
    label = ":".join(model_spec.variable_labels[variable_key] for variable_key in (key, *by_keys))
    column_count = penalties.shape[1]
    suffixes = coding.format_suffixes(is_full_rank=True) if coding else [""]
    for level_code, suffix in enumerate(suffixes):
        start = term.columns.start + level_code * column_count
        columns = slice(start, start + column_count)
        by_key_and_code = by_keys[0] if by_keys else None, level_code if coding else None
        yield SmoothTerm(
            label + suffix, term, call, smooth, columns, penalties, *by_key_and_code, has_mean
        )


def get_smooth_order(model_spec: ModelSpec, term: Term) -> int:
    """Return the number of variables of a smooth term, `by` included; 0 for a parametric term."""
    if not model_spec.is_smooth(term):
        return 0
    smooth = next(model_spec.smooths[key] for key in term.variables if key in model_spec.smooths)
    return len(term.variables) - 1 + (len(smooth.margins) if isinstance(smooth, SmoothBasis) else 1)


def compute_smooth_row_mask(
    model_spec: ModelSpec, smooth_term: SmoothTerm, batch: Batch
) -> MaskArray:
    """Return a boolean mask, of shape (n_rows,), of the rows that `smooth_term` applies to.

    These are the rows at its level if the `by` variable is a factor, and otherwise all rows.
    """
    if smooth_term.by_key is None or smooth_term.level_code is None:
        return np.ones(len(batch), bool)
    factor = model_spec.interpreter.evaluate_column(
        model_spec.expanded_terms.variables[smooth_term.by_key], batch
    ).factor
    return np.asarray(
        model_spec.factors[smooth_term.by_key].build_code_map(factor)[factor.values]
        == smooth_term.level_code
    )


def iter_reduced_knot_notes(model_spec: ModelSpec) -> Iterator[str]:
    """Yield a note for each smooth variable with too few distinct values for the requested `k`."""
    for key, smooth in model_spec.smooths.items():
        if isinstance(smooth, SmoothBasis):
            call = cast(Call, model_spec.expanded_terms.variables[key])
            for node, margin in zip(call.positional_arguments, smooth.margins, strict=True):
                if (k := len(margin.spline.knots)) < margin.requested_k:
                    distinct_count_text = format_count(margin.spline.basis_size, "distinct value")
                    yield (
                        f"In {key}, k is reduced from {margin.requested_k} to {k}, because "
                        f"{node.text} has {distinct_count_text}."
                    )
