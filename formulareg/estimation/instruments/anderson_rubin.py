"""The confidence set of Anderson and Rubin (1949), which is valid however weak the instruments are."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy import linalg, special

from formulareg.type_aliases import FloatArray


@dataclass(frozen=True, eq=False)
class AndersonRubinTest:
    """The Wald test of the instruments in the regression of y - b d on [W, Z], as a function of b.

    With t = (b - `estimate`) / `unit`, their q coefficients are g(t) = g_0 + t g_1, and have the
    covariance V(t) = V_0 + t V_1 + t^2 V_2. The statistic is F = g' V^-1 g / q.

    Attributes
    ----------
    coefficients : ndarray of shape (2, q)
        g_0 and g_1.
    covariances : ndarray of shape (3, q, q)
        V_0, V_1 and V_2.
    df_denominator : float
        The denominator degrees of freedom of F.
    """

    estimate: float
    unit: float
    coefficients: FloatArray
    covariances: FloatArray
    df_denominator: float

    def _compute_statistic(self, t: float) -> float:
        coefficients = self.coefficients[0] + t * self.coefficients[1]
        covariance = np.tensordot([1, t, t * t], self.covariances, 1)
        return float(coefficients @ np.linalg.solve(covariance, coefficients) / len(coefficients))

    def find_intervals(self, alpha: float) -> list[tuple[float, float]]:
        """Return the disjoint intervals of the b that are not rejected at level `alpha`, in order.

        Their limits may be infinite, and the list may be empty.
        """
        (g_0, g_1), count = self.coefficients, self.coefficients.shape[1]
        critical_value = special.fdtri(count, self.df_denominator, 1 - alpha)
        # F equals the critical value where this quadratic matrix polynomial in t is singular.
        constant, linear, quadratic = count * critical_value * self.covariances - np.array(
            [np.outer(g_0, g_0), np.outer(g_0, g_1) + np.outer(g_1, g_0), np.outer(g_1, g_1)]
        )
        zero, identity = np.zeros((count, count)), np.eye(count)
        roots = linalg.eigvals(
            np.block([[zero, identity], [-constant, -linear]]),
            np.block([[identity, zero], [zero, quadratic]]),
        )
        limits = [-np.inf, *np.unique(roots[np.isfinite(roots) & (roots.imag == 0)].real), np.inf]
        intervals: list[tuple[float, float]] = []
        for lower, upper in pairwise(limits):
            interior_point = np.tan(np.arctan([lower, upper]).mean())
            if self._compute_statistic(interior_point) <= critical_value:
                is_adjacent = intervals and intervals[-1][1] == lower
                intervals.append((intervals.pop()[0] if is_adjacent else lower, upper))
        return [
            (float(self.estimate + self.unit * lower), float(self.estimate + self.unit * upper))
            for lower, upper in intervals
        ]
