"""Measures of how much each term or variable contributes to R²."""
