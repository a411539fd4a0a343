"""Numerical linear algebra on plain arrays, independent of formulas and data sources.

It provides a rank-revealing Cholesky factorization, conjugate gradients, compensated products and
the merging of means.
"""
