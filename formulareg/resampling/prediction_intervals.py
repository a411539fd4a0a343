"""Held-out residuals for the prediction intervals of methods that have no error variance."""

from formulareg.model.fit import Fit
lazy from formulareg.resampling.cross_validation import compute_held_out_residuals


def ensure_interval_residuals(fit: Fit, interval: str | None) -> Fit:
    """Return `fit`, after caching its held-out residuals in place if `interval` needs them."""
    if (
        interval == "prediction"
        and fit.statistics.uses_held_out_residuals
        and fit.statistics.held_out_residuals is None
    ):
        fit.statistics.held_out_residuals = compute_held_out_residuals(fit)
    return fit
