"""Numerical estimation: least squares, GLMs, fixed effects and covariance estimators.

A solver receives a `Problem` (`problem`) and returns a `Solution` (`solution`). Most estimators
work from mergeable sufficient statistics (`moments`), so they can stream the data.
"""
