"""Principal components regression."""

from dataclasses import dataclass
from typing import ClassVar, override

import numpy as np

from formulareg.solvers.shrinkage.components import ComponentSolver
from formulareg.type_aliases import FloatArray

_TIE_RTOL = 1e-9  # singular values with a smaller relative difference are tied


@dataclass(frozen=True)
class PCR(ComponentSolver):
    """Principal components regression: least squares on the directions of largest variance.

    The columns are standardized, and the response is regressed on their first `components`
    principal components. By default that number is selected by cross-validation. Coefficients are
    reported in the original units.
    """

    objective = "Least squares on the first principal components of the standardized columns."

    title: ClassVar[str] = "Principal Components"

    @override
    def _compute_scores(
        self, singular_values: FloatArray, response: FloatArray, max_count: int
    ) -> FloatArray:
        scores = np.eye(len(singular_values))
        # Every rotation of tied components is valid. Aligning the first of them with the response
        # makes the fit independent of rounding error and of the order of the columns.
        is_tied = singular_values[1:] >= (1 - _TIE_RTOL) * singular_values[:-1]
        tie_bounds = np.flatnonzero(np.diff(is_tied, prepend=False, append=False)).reshape(-1, 2)
        for first, last in tie_bounds:
            tie = slice(first, last + 1)
            scores[tie, tie] = np.linalg.qr(response[tie, None], mode="complete").Q.T
        return scores[:max_count]
