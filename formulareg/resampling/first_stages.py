"""The first stages of two-stage least squares, as fits of their own."""

from functools import partial

import numpy as np

from formulareg.data.columns import Batch, Column
from formulareg.data.sources.views import DerivedColumn, SourceView
from formulareg.design.encoding.apply_spec import apply_to_batch
from formulareg.design.encoding.encoder import Encoder
from formulareg.design.rows.row_filter import UsedRows
from formulareg.design.term_columns import Term
from formulareg.formula.editing import format_first_stage
from formulareg.formula.terms import Terms
from formulareg.formula.tree import wrap_in_backticks
from formulareg.model.fit import Fit
from formulareg.resampling.refit import FitConfig


def get_first_stages(fit: Fit) -> dict[str, Fit]:
    """Return the fit of each endogenous column on the instruments and the exogenous terms.

    The keys are the labels of the columns. The fits have the rows, weights, fixed effects and
    covariance type of `fit`. They are computed on first use, and a saved model contains them.
    """
    if fit.statistics.first_stages is None:
        model_spec = fit.model_spec
        fit.statistics.first_stages = {
            label: _fit_first_stage(fit, term, index, label)
            for term in model_spec.terms[: len(model_spec.expanded_terms.endogenous_terms)]
            for index, label in enumerate(model_spec.labels[term.columns])
        }
    return fit.statistics.first_stages


def _fit_first_stage(fit: Fit, term: Term, column_index: int, label: str) -> Fit:
    training, model_spec = fit.require_training_data("first_stage"), fit.model_spec
    source, response = (
        training.bound_formula.source,
        model_spec.original_terms.format_term(term.variables),
    )
    if term.kind != "numeric":  # no expression gives one column of such a term
        encoder = Encoder(model_spec, with_response=False, selected_terms=[term])
        compute = partial(_encode_column, encoder, column_index)
        column = DerivedColumn(label, tuple(model_spec.list_term_columns(term)), compute, True)
        source, response = (
            SourceView.from_source(source).with_columns(column),
            wrap_in_backticks(label),
        )
    elif _is_in_interaction(term, model_spec.original_terms):
        response = f"I({response})"  # a formula cannot have the same variable on both sides
    changes = {"formula": format_first_stage(model_spec.original_terms, response), "subset": None}
    prepared_fit = FitConfig.from_fit(fit).with_changes(changes).prepare_fit(source)
    bound_formula = prepared_fit.bound_formula
    row_filter = training.design.rows.row_filter + bound_formula.build_row_filter()
    rows = UsedRows(bound_formula.source, row_filter)
    return prepared_fit.fit(rows.as_source(None))


def _is_in_interaction(term: Term, terms: Terms) -> bool:
    """Return whether `term` is one variable that an exogenous term or an instrument contains."""
    return any(
        term.variables == (key,)
        for keys in terms.exogenous_terms + terms.instrument_terms
        for key in keys
    )


def _encode_column(encoder: Encoder, column_index: int, batch: Batch) -> Column:
    values = apply_to_batch(encoder, batch, lambda block: block.values[column_index], 1, "missing")
    return Column("number", values[0], missing_mask=np.isnan(values[0]))
