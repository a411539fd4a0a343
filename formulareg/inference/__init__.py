"""Post-estimation analysis of a `Fit`: tests, marginal effects, diagnostics and forecasts."""
