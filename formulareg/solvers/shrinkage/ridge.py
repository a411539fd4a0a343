"""Ridge regression."""

from dataclasses import dataclass

from formulareg.solvers.shrinkage.penalized import PenalizedSolver


@dataclass(frozen=True)
class Ridge(PenalizedSolver):
    """Ridge regression: least squares with an L2 penalty that shrinks the slopes toward zero.

    Minimizes

        sum(w * (y - b0 - x @ b)^2) / (2 * sum(w)) + alpha * |b|_2^2 / 2

    where w are the observation weights and the intercept b0 is not penalized. By default the
    columns of x are standardized and `alpha` is selected by cross-validation. Coefficients are
    reported in the original units. With `family`, the deviance replaces the sum of squares.
    """
