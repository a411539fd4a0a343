"""The chart of the Box-Cox profile log-likelihood."""

import numpy as np

from formulareg.inference.diagnostics.boxcox import compute_boxcox_profile
from formulareg.model.fit import Fit
from formulareg.reporting.render.charts import Chart, Layer, Line, Points, Rule


def build_boxcox_chart(fit: Fit) -> Chart:
    """Plot the profile log-likelihood of lambda, with its maximum and its 95% interval."""
    profile = compute_boxcox_profile(fit)
    log_likelihood, estimate = profile.log_likelihood, np.array([profile.estimate])
    lambdas = np.linspace(log_likelihood.x[0], log_likelihood.x[-1], 200)
    limits = np.clip([profile.lower, profile.upper], lambdas[0], lambdas[-1])
    # Show at least 3 significant digits, and enough to distinguish the limits.
    digit_count = 3 + max(int(np.log10(np.abs(limits).max() / np.ptp(limits))), 0)
    estimate_text, lower_text, upper_text = (
        f"{value:.{digit_count}g}" for value in (profile.estimate, profile.lower, profile.upper)
    )
    layers: list[Layer] = [
        Line(lambdas, log_likelihood(lambdas), 0),
        Points(estimate, log_likelihood(estimate), 3, errors=np.zeros(1)),
        Rule("y", profile.cutoff),
        Rule("x", limits[0], f"95% interval: {lower_text} to {upper_text}"),
        Rule("x", limits[1]),
    ]
    title = f"Box-Cox transformation of {fit.response_label}, lambda = {estimate_text}"
    return Chart(title, "lambda", "Profile log-likelihood", layers)
