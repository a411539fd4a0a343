"""Hypothesis tests: ANOVA, Wald, likelihood-ratio and smooth-term tests, and their adjustment."""
