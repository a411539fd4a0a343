"""Generalized additive models: the `GAM` solver and its selection of smoothing parameters."""
