"""Candidate models of a search, the evaluator protocol, and its least-squares implementation."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from formulareg.runtime.compilation import record_expected_steps, select_implementation
from formulareg.runtime.threads import check_canceled
from formulareg.solvers.marginality import MarginalityConstraints
from formulareg.solvers.selection import sweep_operator
from formulareg.type_aliases import FloatArray, IndexArray, MaskArray

if TYPE_CHECKING:
    from formulareg.solvers.shrinkage.samples import DenseSample

_MAX_VIF = 1e6  # above this, a reverse sweep would lose too many digits
_MIN_RELATIVE_SSR = 1e-13  # a smaller SSR / TSS is rounding error


class CandidateModel(NamedTuple):
    """A subset of the terms, with its goodness of fit.

    Attributes
    ----------
    term_mask : ndarray of shape (n_terms,)
        A boolean mask of the included terms.
    rank : int
        The rank of their columns, excluding the intercept and fixed effects.
    loss : float
        The residual sum of squares, or the deviance.
    neg2_llf : float
        -2 times the log-likelihood.
    """

    term_mask: MaskArray
    rank: int
    loss: float
    neg2_llf: float


class ModelEvaluator(Protocol):
    """The current model of a search. A move toggles one term: it adds or removes it."""

    def select_terms(self, term_mask: MaskArray) -> CandidateModel:
        """Make the model with the terms in the boolean `term_mask` current, and return it."""

    def evaluate_moves(self, terms: IndexArray) -> tuple[FloatArray, IndexArray]:
        """Return -2 log-likelihood and the rank after toggling each term index in `terms`.

        Both have shape (len(terms),), and the current model does not change. -2 log-likelihood may
        be reported as infinite for a move that the search is certain not to take.
        """


class LeastSquaresEvaluator:
    """A `ModelEvaluator` for least squares that sweeps the correlation matrix of `sample`.

    Attributes
    ----------
    swept_matrix : ndarray of shape (n_columns + 1, n_columns + 1)
        The correlation matrix, with the response last, swept on the current model's columns.
    column_states : ndarray of shape (n_columns,)
        `EXCLUDED`, `SWEPT` or `ALIASED` for each column.
    """

    def __init__(
        self, sample: DenseSample, rules: MarginalityConstraints, intercept: bool, row_count: int
    ) -> None:
        self._term_starts = rules.column_starts
        self._row_count = row_count
        self._means = sample.means * intercept
        vectors = sample.vectors if intercept else np.c_[sample.vectors, sample.means]
        column_norms = np.linalg.norm(vectors, axis=1)
        is_varying = column_norms > sample.sd_tolerances
        self._inverse_norms = np.divide(
            1, column_norms, out=np.zeros(len(column_norms)), where=is_varying
        )
        self._total_sum_of_squares = column_norms[-1] ** 2 * sample.total_weight
        self._correlations = (
            vectors @ vectors.T * np.outer(self._inverse_norms, self._inverse_norms)
        )
        self._reset_sweeps()

    def _reset_sweeps(self) -> None:
        self.swept_matrix = self._correlations.copy()
        self.column_states = np.zeros(len(self.swept_matrix) - 1, np.int8)
        self._term_mask = np.zeros(len(self._term_starts) - 1, bool)

    def select_terms(self, term_mask: MaskArray) -> CandidateModel:
        """Sweep to the model of `term_mask`, and return it.

        To remove terms from an ill-conditioned model, this restarts from the unswept matrix.
        """
        if (self._term_mask & ~term_mask).any() and self.is_ill_conditioned:
            self._reset_sweeps()
        for term in np.flatnonzero(term_mask != self._term_mask):
            check_canceled()
            start, stop = self._term_starts[term : term + 2].tolist()
            record_expected_steps(
                sweep_operator.toggle_columns, (stop - start) * (20 + self.swept_matrix.size / 500)
            )
            select_implementation(sweep_operator.toggle_columns)(
                self.swept_matrix, self.column_states, start, stop
            )
        self._term_mask, relative_ssr = term_mask, max(self.swept_matrix[-1, -1], 0)
        return CandidateModel(
            term_mask,
            self._rank,
            relative_ssr * self._total_sum_of_squares,
            float(self._compute_neg2_llf(relative_ssr)),
        )

    def evaluate_moves(self, terms: IndexArray) -> tuple[FloatArray, IndexArray]:
        """Return -2 log-likelihood and the rank after toggling each of `terms`."""
        column_counts = np.diff(self._term_starts)[terms] + np.count_nonzero(
            self.column_states == sweep_operator.ALIASED
        )
        record_expected_steps(
            sweep_operator.evaluate_moves, 30 + 20 * int(column_counts[column_counts > 1].sum())
        )
        relative_ssr, rank_changes = select_implementation(sweep_operator.evaluate_moves)(
            self.swept_matrix, self.column_states, self._term_starts, terms
        )
        return self._compute_neg2_llf(relative_ssr), self._rank + rank_changes

    def compute_coefficients(self) -> FloatArray:
        """Return the current slopes and then the intercept, of shape (n_columns + 1,).

        Excluded and aliased columns have zero slopes.
        """
        scaled_slopes = self.swept_matrix[-1, :-1] * (self.column_states == sweep_operator.SWEPT)
        slopes = scaled_slopes * self._inverse_norms[:-1] / (self._inverse_norms[-1] or 1)
        return np.append(slopes, self._means[-1] - slopes @ self._means[:-1])

    @property
    def is_ill_conditioned(self) -> bool:
        """Whether a column of the current model has a variance inflation factor over `_MAX_VIF`."""
        return bool(-self.swept_matrix.diagonal().min() > _MAX_VIF)

    @property
    def _rank(self) -> int:
        return int(np.count_nonzero(self.column_states == sweep_operator.SWEPT))

    def _compute_neg2_llf(self, relative_ssr: float | FloatArray) -> FloatArray:
        """Return -2 times the Gaussian log-likelihood at each SSR / TSS in `relative_ssr`."""
        variance = (
            np.maximum(relative_ssr, _MIN_RELATIVE_SSR)
            * (self._total_sum_of_squares or 1)
            / self._row_count
        )
        return np.asarray(self._row_count * (np.log(2 * np.pi * variance) + 1))
