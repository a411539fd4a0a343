"""Linear regression under other losses than squared error: Huber, quantile and minimax.

The solvers share the orthonormalized problem in `whitening`.
"""
