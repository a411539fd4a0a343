"""Partial least squares regression."""

from dataclasses import dataclass
from typing import ClassVar, override

import numpy as np

from formulareg.runtime.threads import check_canceled
from formulareg.solvers.shrinkage.components import ComponentSolver
from formulareg.type_aliases import FloatArray

# The distance from the least-squares fit, relative to the response, that is rounding error.
_RESIDUAL_RTOL = 1e-13


@dataclass(frozen=True)
class PLS(ComponentSolver):
    """Partial least squares: least squares on the directions that covary most with the response.

    The columns are standardized. Each component weights them by their covariance with the residual
    of the earlier components, and the response is regressed on the first `components` of these. By
    default that number is selected by cross-validation. Coefficients are reported in the original
    units.
    """

    objective = "Least squares on the first PLS components of the standardized columns."

    title: ClassVar[str] = "Partial Least Squares"

    @override
    def _compute_scores(
        self, singular_values: FloatArray, response: FloatArray, max_count: int
    ) -> FloatArray:
        # The next score is X X' residual, orthogonalized against the earlier scores. In the basis
        # U, X X' is diagonal, so the product keeps its relative accuracy in every direction.
        scores, residual = np.empty((max_count, len(response))), response
        for count in range(max_count):
            check_canceled()
            residual = _orthogonalize(residual, scores[:count])
            if np.linalg.norm(residual) <= _RESIDUAL_RTOL:
                return scores[:count]
            score = _orthogonalize(singular_values**2 * residual, scores[:count])
            scores[count] = score / np.linalg.norm(score)
        return scores


def _orthogonalize(vector: FloatArray, basis: FloatArray) -> FloatArray:
    """Return `vector` minus its projection on the orthonormal rows of `basis`."""
    for _ in range(2):  # the second pass removes the error that cancellation leaves in the first
        vector = vector - basis @ vector @ basis
    return vector
