"""Held-out prediction for levels of an unpenalized factor that a training fold does not contain."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from formulareg.design.term_columns import Term
from formulareg.estimation.solution import CoefficientPath
from formulareg.type_aliases import FloatArray

_MIN_LEVEL_PROPORTION = 1e-12  # a smaller proportion of the training weight is rounding error


class UnpenalizedFactor:
    """A factor term with penalty weight 0, and the map between its slopes and level effects."""

    def __init__(self, term: Term) -> None:
        self._term = term

    @cached_property
    def _coding_matrix(self) -> FloatArray:
        """The encoding of each level, of shape (n_levels, n_levels).

        A reduced-rank coding is preceded by a column of ones, which makes the matrix square.
        """
        rows = self._term.encode_levels()
        return np.hstack([np.ones((len(rows), len(rows) - self._term.column_count)), rows])

    @cached_property
    def _inverse_coding_matrix(self) -> FloatArray:
        return np.asarray(np.linalg.inv(self._coding_matrix))

    def average_unseen_levels(
        self, path: CoefficientPath, raw_means: FloatArray, means: FloatArray
    ) -> CoefficientPath:
        """Return `path` with the weighted mean effect for each level that has no training weight.

        The effect of such a level is otherwise arbitrary, and depends on the reference level.
        `raw_means` and `means` are the means of all training columns, before and after any fixed
        effects are projected out.
        """
        columns = np.r_[self._term.columns]
        constant_count = len(self._inverse_coding_matrix) - self._term.column_count
        level_proportions = (
            np.r_[np.ones(constant_count), raw_means[columns]] @ self._inverse_coding_matrix
        )
        if not (is_unseen := level_proportions < _MIN_LEVEL_PROPORTION).any():
            return path
        all_columns = np.union1d(path.column_indices, columns)
        slopes = np.zeros((len(path.values), len(all_columns)))
        slopes[:, np.searchsorted(all_columns, path.column_indices)] = path.slopes
        indices = np.searchsorted(all_columns, columns)
        level_effects = slopes[:, indices] @ self._coding_matrix[:, constant_count:].T
        level_effects[:, is_unseen] = (level_effects @ level_proportions)[:, None]
        averaged_slopes = (level_effects @ self._inverse_coding_matrix.T)[:, constant_count:]
        intercepts = path.intercepts - (averaged_slopes - slopes[:, indices]) @ means[columns]
        slopes[:, indices] = averaged_slopes
        return replace(path, intercepts=intercepts, column_indices=all_columns, slopes=slopes)
