"""Leave-one-out scores of OLS, from the leverages, and of a GLM, from batches of refits."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from formulareg.design.blocks import Block
from formulareg.design.spec.model_spec import ModelSpec
from formulareg.design.transforms.polynomials import PolynomialBasis
from formulareg.design.transforms.scaling import ScaleTransform
from formulareg.estimation.covariance.linearized_solution import LinearizedSolution
from formulareg.model.fit import Fit
from formulareg.model.likelihoods import compute_row_losses
from formulareg.resampling.reweighted_fits import ReweightedFits
from formulareg.type_aliases import FloatArray

_MAX_LEVERAGE = 1 - 1e-6  # above it, dividing by 1 - leverage loses too many digits


class DeletionScores(NamedTuple):
    """The scores of one held-out observation of each row.

    Attributes
    ----------
    scores : ndarray of shape (n_metrics, n_rows)
        NaN for a metric that does not apply.
    weights : ndarray of shape (n_rows,)
        The weight of that observation. NaN marks a row that needs a refit by the solver.
    counts : ndarray of shape (n_rows,)
        The number of observations in the row.
    """

    scores: FloatArray
    weights: FloatArray
    counts: FloatArray


def compute_deletion_scores(fit: Fit, metrics: Sequence[str]) -> DeletionScores | None:
    """Return the leave-one-out `metrics` of `fit`, or None if every row needs a refit.

    That is so for solvers other than `ols` and `glm`, and if the columns' span depends on the rows.
    """
    if (
        not fit.is_linearized
        or fit.search is not None
        or fit.options.missing == "impute"
        or fit.model_spec.absorbed_effects
        or not _has_fixed_span(fit.model_spec)
    ):
        return None
    solution, problem = fit.linearized_solution, fit.build_problem("Cross-validation")
    if fit.method == "ols":
        task = partial(_delete_by_leverage, solution)
        response, eta, weights, counts = np.hstack(problem.reduce_for_solution(solution, task))
    elif refits := ReweightedFits.from_fit(fit, problem.design):
        response, eta, weights, counts = _delete_by_refitting(refits)
    else:
        return None
    losses = compute_row_losses(fit.family, eta, response) if fit.is_generalized else {}
    losses["mse"] = (response - fit.family.compute_mean(eta)) ** 2
    scores = np.array([losses.get(name, np.nan * eta) for name in metrics])
    return DeletionScores(scores, np.where(np.isnan(eta), np.nan, weights / counts), counts)


def _has_fixed_span(model_spec: ModelSpec) -> bool:
    """Return whether fitting the transforms to other rows would give columns of the same span.

    That holds for `poly` and `scale` as main effects, beside an intercept.
    """
    terms = model_spec.expanded_terms
    use_counts = Counter(part.key for node in terms.nodes for part in node.iter_nodes())
    return all(
        isinstance(transform, PolynomialBasis | ScaleTransform)
        and model_spec.intercept
        and use_counts[key] == 1
        and [keys for keys in terms.terms if key in keys] == [(key,)]
        for key, transform in model_spec.fitted_transforms.items()
    )


def _stack_rows(block: Block, deleted_eta: FloatArray) -> FloatArray:
    """Return the response, `deleted_eta`, the weights and the counts, of shape (4, n_rows)."""
    counts = np.ones(len(block)) if block.counts is None else block.counts
    return np.array([block.response, deleted_eta, block.w, counts])


def _delete_by_leverage(solution: LinearizedSolution, block: Block) -> list[FloatArray]:
    x, fitted = solution.center_block(block)
    leverages = solution.compute_leverage(block, solution.inverse_cholesky.T @ x)
    is_regular = leverages < min(_MAX_LEVERAGE, solution.unit_leverage_threshold)
    residuals = (block.y - fitted) / np.where(is_regular, 1 - leverages, np.nan)
    return [_stack_rows(block, block.response - residuals)]


def _delete_by_refitting(refits: ReweightedFits) -> FloatArray:
    block = refits.block
    counts = 1 if block.counts is None else block.counts

    def get_frequencies(indices: range) -> FloatArray:
        return counts - np.eye(len(indices), len(block), indices.start)

    changes = refits.fit_batches(get_frequencies, len(block), "Cross-validating")
    return _stack_rows(block, refits.eta + np.vecdot(changes, refits.x.T))
