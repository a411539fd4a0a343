"""Locally weighted polynomial regression: Gaussian kernels, loess and nearest neighbors.

`lwlr` holds the solver and `solution` the fitted model. `smoother` dispatches each query to one of
the `*_sums` modules, which solve the local normal equations, or to the slower but more stable
`pointwise`. `local_polynomial` defines the types and the result layout that they share.
"""
