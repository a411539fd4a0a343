"""Estimability checks for linear combinations of coefficients, and the warning when they fail."""

from typing import TYPE_CHECKING

import numpy as np

from formulareg.errors import NotAvailableError, emit_warning
from formulareg.estimation.estimates import Estimates
from formulareg.type_aliases import FloatArray, MaskArray

if TYPE_CHECKING:
    from formulareg.model.fit import Fit


def require_estimates(fit: Fit, purpose: str) -> Estimates:
    """Return `fit.estimates`; raise `NotAvailableError` if a saved model has no covariance."""
    if fit.estimates is None:
        raise NotAvailableError(
            f"{purpose} requires the covariance matrix of the coefficients, which this "
            f"{fit.method} model was saved without. Refit the model."
        )
    return fit.estimates


def find_estimability_violations(fit: Fit, contrasts: FloatArray, rtol: float = 1e-12) -> MaskArray:
    """Return a mask of the linear dependencies that each row of `contrasts` violates.

    `contrasts`, of shape (k, n_columns + 1), weights the intercept and slopes, with relative
    accuracy `rtol`. The result has shape (k, n_dependencies); a row with any True is not estimable.
    """
    if fit.estimates is not None:
        return fit.estimates.find_violations(contrasts, rtol)
    if fit.solution.dependencies is None:
        return np.zeros((contrasts.shape[0], 0), bool)
    return fit.statistics.least_squares_solution.find_weight_violations(
        contrasts, rtol, fit.solution.dependencies
    )


def describe_violations(fit: Fit, violation_mask: MaskArray) -> str:
    """Return a phrase naming the aliased column of each dependency that any row violates.

    `violation_mask` has shape (k, n_dependencies).
    """
    return fit.parametric_solution.describe_violations(fit.model_spec, violation_mask.any(axis=0))


def warn_not_estimable(fit: Fit, message_prefix: str, violation_mask: MaskArray) -> None:
    """Issue a `FormulaRegWarning` that starts with `message_prefix` and names aliased columns."""
    columns_text = describe_violations(fit, violation_mask)
    message = f"{message_prefix}, and is NaN: it depends on {columns_text}."
    emit_warning(message)
